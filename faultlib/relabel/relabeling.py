"""The relabeling loop: label unlabeled windows, discover missing fault types, and retrain.

`Relabeling` comes first, and then `_Proposal`, which computes stages 2 to 4 of one step:

1. Segments: windows that must share a label (`Relabeling.__init__`, once per loop).
2. Distances between the segments, in a `FeatureSpace` (`_Proposal.__init__`).
3. Clusters, constrained by the labels that are not suspect (`_Proposal.__init__`).
4. A label, a confidence and a reason for each window (`_Proposal.label_windows`).
5. Retraining (`Relabeling.step`).
"""

from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from typing import Any, Self

import numpy as np
import pandas as pd
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.dummy import DummyClassifier
from sklearn.metrics import pairwise_distances_argmin
from sklearn.utils import Tags, get_tags

from faultlib.core.dataset import Windows
from faultlib.core.findings import Finding, Messages, format_finding
from faultlib.core.labels import (
    NORMAL,
    UNKNOWN,
    generate_new_type_name,
    get_classes,
    is_labeled,
    is_new_type,
    is_normal,
    parse_parts,
    validate_labels,
)
from faultlib.core.recording import format_recording_name
from faultlib.core.runtime import import_plots
from faultlib.core.validation import (
    InputError,
    validate_choice,
    validate_fraction,
    validate_integer,
)
from faultlib.diagnosis.messages import format_reason
from faultlib.models.base import (
    Classifier,
    UnfittedError,
    has_numeric_labels,
    validate_targets,
    validate_windows,
)
from faultlib.models.cyclicnet import CyclicNet
from faultlib.models.fitting import fit_cached
from faultlib.models.linear import SpectrumClassifier, has_orders
from faultlib.relabel.clustering import (
    Clustering,
    find_contradicted_labels,
    find_outvoted_labels,
    remove_labels,
    split_by_label,
)
from faultlib.relabel.segments import (
    DRIFT_DB,
    SegmentVerdict,
    find_distinct_windows,
    find_segments,
    get_segment_indices,
    merge_segments,
)
from faultlib.relabel.similarity import FeatureSpace, Similarity, select_representatives

# More segments than this are merged, which bounds the (segment, segment) matrices.
_MAX_SEGMENTS = 1500
# Windows per segment of a plain array, since the spectrum of one short window is mostly scatter.
_ARRAY_SEGMENT_SIZE = 8
# CyclicNet's contrastive loss separates different faults by about 10; this is less than half.
_CYCLICNET_THRESHOLD = 4.0
# Minimum number of distinct windows of a new type that has no fault lines.
_MIN_TYPE_WINDOWS = 5
# Maximum number of windows over which a segment's class probabilities are averaged.
_MAX_PREDICTED_WINDOWS = 64
# Probability that the model must give to a branch of the labels for a new type to go under it.
_MIN_BRANCH_PROBABILITY = 0.9
# The loop has converged once a step finds no type and changes less than this fraction of windows.
_CONVERGENCE_FRACTION = 0.01
# Maximum number of candidates of `worth_labelling`, which bounds their (window, window) distances.
_MAX_CANDIDATES = 3000

_PART_NAMES = {"inner": "inner race", "outer": "outer race", "ball": "rolling element"}
MESSAGES: Messages = {
    # Why a window has its label.
    "labeled_recording": "is similar to labelled windows of its own recording",
    "labeled_windows": "is similar to labelled windows",
    "fault_lines": format_reason,
    "baseline": "shows no fault, and has a healthy level for its speed",
    "isolated": "its {space} is unlike any other",
    "similar_windows": "its {space} is like that of other windows of this type",
    "similar_recording": "its {space} is like that of {recording}",
    "similar_without_lines": "shows no fault lines, but its {space} is like that of {recording}",
    # Why it stays unlabeled.
    "silent": "is silent: check that the machine was running, and check the sensor",
    "small_cluster": "too few windows are similar to it to form a type",
    "suspect_recording": "its recording's labels are suspect: {likelier!r} is likelier",
    "drifted": "has drifted away from the healthy recordings",
    "unexpected_impacts": lambda findings: (
        f"resembles healthy recordings, but {format_reason(findings)}"
    ),
    "low_probability": "resembles {label!r}, but the model's probability is {probability:.2f}",
    # Why a given label is suspect.
    "outvoted": "lies among another class's windows",
    "contradicted": "has another class's fault lines",
}


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """The result of one relabeling step.

    Attributes
    ----------
    number : int
        Starts at 1.
    changes : DataFrame
        Indexed by window: the ``label`` that the model assigned, its ``confidence`` and the
        ``reason``.
    new_types : DataFrame
        Indexed by name: the number of ``windows``, and the description ``looks_like``.
    doubtful : Series
        Indexed by window: the reason why it stays unlabeled.
    suspects : DataFrame
        Indexed by window: a ``given`` label that appears wrong, the ``likelier`` label, and the
        ``reason``. Given labels are never changed.
    retrained : bool
        Whether enough labels changed for the model to be refitted.
    """

    number: int
    changes: pd.DataFrame
    new_types: pd.DataFrame
    doubtful: pd.Series
    suspects: pd.DataFrame
    retrained: bool

    def __repr__(self) -> str:
        descriptions = self.new_types["looks_like"]
        new_types = ", ".join(f"{name} ({text})" for name, text in descriptions.items())
        return (
            f"<Step {self.number}: {len(self.changes)} windows model-labelled, "
            f"{len(self.doubtful)} left unlabeled, {len(self.suspects)} given labels suspect; "
            f"found {new_types or 'no new type'}>"
        )


def build_type_table(descriptions: dict[str, str], changes: pd.DataFrame) -> pd.DataFrame:
    """Return `Step.new_types`, from each type's description and the step's ``changes``."""
    table = pd.Series(descriptions, dtype=object).to_frame("looks_like")
    table["windows"] = [np.sum(changes["label"] == name) for name in table.index]
    return table


class Relabeling:
    """Propagate a few labels to all windows, and discover the fault types that have no label.

    A copy of ``model`` is fitted to the given labels. Each step then clusters the recordings by
    similarity, assigns a known class where the cluster and the model agree, creates a new type
    for each cluster that has no label, and retrains.

    Parameters
    ----------
    model : estimator
        Any classifier with ``predict_proba``. A `CyclicNet` also works without any label, and
        then names the types that it finds.
    windows : Windows or array, (window, channel, sample)
        ``windows.labels`` is never read.
    labels : array, (window,), or None
        None for each unlabeled window, or a single None if all are unlabeled.
    similarity : {"embedding", "spectrum"}, optional
        ``"embedding"`` is the L1 distance in the model's ``transform``, recomputed after each
        retraining, as in [1]_. ``"spectrum"`` is the power spectrum in dB, together with the fault
        lines that `diagnose` identifies. The default is ``"embedding"`` for a `CyclicNet`, and
        ``"spectrum"`` for any other model.
    confidence : float
        The minimum probability that the model must give to a known class to assign it.
    cache : path, optional
        A directory in which fitted models are cached; see `fit_cached`.

    Attributes
    ----------
    given, labels : object arrays, (window,)
        The given labels, which never change, and their union with the model's labels.
    model, first_model : estimator
        Fitted to ``labels`` and to ``given``, respectively.
    steps : list of Step

    References
    ----------
    .. [1] "Intelligent Early Fault Diagnosis of Space Flywheel Rotor System" (HB-SC-MCCNN).

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(4096)
    >>> labels = fl.hide_labels(windows, missing=["wear"])
    >>> loop = fl.Relabeling(fl.SpectrumClassifier(), windows, labels).run()
    >>> set(loop.labels[windows.labels == "wear"])
    {'new type 1'}
    """

    def __init__(
        self,
        model: Any,
        windows: Any,
        labels: Any,
        *,
        similarity: str | None = None,
        confidence: float = 0.8,
        cache: str | PathLike[str] | None = None,
    ) -> None:
        is_classifier = hasattr(model, "fit") and hasattr(model, "predict_proba")
        if isinstance(model, type) or not is_classifier:
            raise InputError(
                f"model is {model!r}; pass an estimator that has fit and predict_proba, such as "
                "fl.CyclicNet()."
            )
        default_similarity = "embedding" if isinstance(model, CyclicNet) else "spectrum"
        self.similarity = default_similarity if similarity is None else similarity
        validate_choice("similarity", self.similarity, ("embedding", "spectrum"))
        self.windows = validate_windows(windows)
        window_count = len(self.windows)
        self.given = validate_labels(
            [None] * window_count if labels is None else labels, window_count
        )
        self.labels = self.given.copy()
        self.confidence = validate_fraction("confidence", confidence)
        self.steps: list[Step] = []
        self._unfitted_model = model
        self._cache_directory = cache
        self._started_unlabeled = not is_labeled(self.given).any()
        self.model = self.first_model = self._fit_model(self.labels)
        if self.similarity == "embedding" and not hasattr(self.model, "transform"):
            raise InputError(
                f"similarity is 'embedding', but {type(self.model).__name__} has no transform "
                "method. Pass similarity='spectrum'."
            )
        self._spectrum_model = _fit_spectrum_model(model, self.windows)
        self._spectra = self._spectrum_model.spectrum_shape(self.windows)
        channels = self._spectrum_model.used_channels_
        self.segments = find_segments(self.windows, self._spectra, channels)
        self._embedding_model: Any = None
        self._embedding = np.zeros(0)

    def step(self) -> Step:
        """Label the unlabeled windows where possible, and retrain.

        The labels that the model assigned in earlier steps may be revised.

        Returns
        -------
        Step
            The changes.
        """
        step = self._propose_step(~is_labeled(self.given))
        labels = self.labels.copy()
        labels[step.changes.index] = step.changes["label"]
        labels[step.doubtful.index] = None
        if step.retrained:
            self.model = self._fit_model(labels)
        self.labels = labels
        self.steps.append(step)
        return step

    def _propose_step(self, is_assignable: np.ndarray, *, include_unchanged: bool = False) -> Step:
        """Compute the next step for the windows in the mask ``is_assignable``, without applying it.

        With ``include_unchanged``, its ``changes`` also list the labels that stay the same, with
        their updated confidence.
        """
        proposal = _Proposal(self, remove_labels(self.labels, is_assignable))
        table, descriptions = proposal.label_windows()
        table, current_labels = table[is_assignable], self.labels[is_assignable]
        has_label = table["label"].notna()
        changes = table[has_label & (table["label"] != current_labels)]
        change_count = len(changes) + np.sum(~has_label & is_labeled(current_labels))

        new_types = build_type_table(descriptions, changes)
        new_types = new_types[(new_types["windows"] > 0) & ~new_types.index.isin(self.labels)]
        retrain = len(new_types) > 0 or change_count >= _CONVERGENCE_FRACTION * len(is_assignable)
        return Step(
            number=len(self.steps) + 1,
            changes=table[has_label] if include_unchanged else changes,
            new_types=new_types,
            doubtful=table.loc[~has_label, "reason"],
            suspects=proposal.suspects,
            retrained=bool(retrain),
        )

    def _get_similarity(self) -> Similarity:
        spectra = FeatureSpace("spectrum", self._spectra, "euclidean", DRIFT_DB)
        is_cyclicnet = isinstance(self.model, CyclicNet)
        if self.similarity == "spectrum" or (is_cyclicnet and not has_orders(self.windows)):
            return Similarity(spectra, uses_verdicts=True)
        if self._embedding_model is not self.model:
            self._embedding = self._compute_embedding(self.windows)
            self._embedding_model = self.model
        if not is_cyclicnet:
            embedding = FeatureSpace("embedding", self._embedding, "manhattan", None)
            return Similarity(embedding, uses_verdicts=False)
        # A CyclicNet's embedding encodes only impacts, so the spectrum compares everything else.
        embedding = FeatureSpace("embedding", self._embedding, "manhattan", _CYCLICNET_THRESHOLD)
        return Similarity(spectra, uses_verdicts=True, impact_space=embedding)

    def _get_primary_space(self) -> FeatureSpace:
        similarity = self._get_similarity()
        return similarity.impact_space or similarity.space

    def _compute_embedding(self, windows: Any) -> np.ndarray:
        embedding = np.asarray(self.model.transform(windows))
        return embedding.reshape(len(embedding), -1)

    def _fit_model(self, labels: np.ndarray) -> Any:
        """Return a copy of the model fitted to ``labels``, or the pre-trained one without any."""
        model = self._unfitted_model
        classes = get_classes(labels)
        if not classes:
            if not isinstance(model, CyclicNet):
                raise InputError(
                    f"All {len(labels)} windows are unlabeled, and {type(model).__name__} requires "
                    "labels. Label at least 1 window, for example as 'normal', or pass "
                    "fl.CyclicNet()."
                )
            return type(model).pretrained(**model.get_params())
        try:
            return fit_cached(model, self.windows, labels, self._cache_directory)
        except ValueError as error:
            if isinstance(model, Classifier):
                raise
            if len(classes) > 1:
                raise InputError(
                    f"{type(model).__name__} could not be fitted: {error} Its input has shape "
                    "(window, channel, sample), so use a pipeline that extracts features first."
                ) from error
            # Most scikit-learn classifiers reject a single class, which needs no training.
            return DummyClassifier().fit(np.zeros((1, 1)), np.array(classes, dtype=object))

    def run(self, max_steps: int = 3) -> Self:
        """Call `step` until the labels have converged.

        Parameters
        ----------
        max_steps : int
            The maximum number of steps to add.

        Returns
        -------
        Relabeling
            This object.
        """
        for _ in range(validate_integer("max_steps", max_steps)):
            if self.done:
                break
            self.step()
        return self

    @property
    def done(self) -> bool:
        """Whether the last step changed too little to retrain, or labelled every window."""
        return bool(self.steps and (not self.steps[-1].retrained or is_labeled(self.labels).all()))

    @property
    def new_types(self) -> list[str]:
        """The names of the types that were discovered and are still in use."""
        names = [name for step in self.steps for name in step.new_types.index]
        return [name for name in dict.fromkeys(names) if name in self.labels]

    @property
    def features(self) -> np.ndarray:
        """The embedding or the spectra that are currently compared, (window, feature)."""
        return self._get_primary_space().features

    def predict(self, X: Any, *, abstain: bool = False) -> np.ndarray:
        """Predict labels with the retrained model.

        Parameters
        ----------
        X : Windows or array, (window, channel, sample)
        abstain : bool
            Predict ``unknown`` for a window that is beyond the threshold from every labelled one.

        Returns
        -------
        object array, (window,)
        """
        predictions = np.array(self.model.predict(X), dtype=object)
        has_label = is_labeled(self.labels)
        if abstain and has_label.any():
            space = self._get_similarity().space
            if space.name == "spectrum":
                features = self._spectrum_model.spectrum_shape(X)
            else:
                features = self._compute_embedding(X)
            threshold = _Proposal(self, self.labels).clustering.threshold
            predictions[space.find_outliers(features, has_label, threshold)] = UNKNOWN
        return predictions

    def worth_labelling(self, count: int = 10) -> np.ndarray:
        """Select the windows whose manual labels would be most informative, best first.

        Each one most reduces the other windows' spectral distance to a labelled window. A window's
        weight rises from 1 to 2 as the model's highest probability for it falls.

        Parameters
        ----------
        count : int
            The maximum number of windows.

        Returns
        -------
        int array
            Indices into ``windows``.
        """
        count = validate_integer("count", count)
        is_given = is_labeled(self.given)
        candidates = np.flatnonzero(find_distinct_windows(self.windows) & ~is_given)
        candidates = candidates[:: len(candidates) // _MAX_CANDIDATES + 1]
        if len(candidates) == 0:
            return candidates
        weights = np.ones(len(candidates))
        if is_labeled(self.labels).any():
            weights = 2 - self.model.predict_proba(self.windows[candidates]).max(axis=1)
        points, labeled_points = self._spectra[candidates], self._spectra[is_given]
        return candidates[select_representatives(points, labeled_points, weights, count)]

    def typical(self, label: str) -> int:
        """Find the window that is nearest to the median `features` of the class ``label``.

        Parameters
        ----------
        label : str

        Returns
        -------
        int
            An index into ``windows``.
        """
        validate_choice("label", label, get_classes(self.labels))
        space = self._get_primary_space()
        indices = np.flatnonzero(self.labels == label)
        points = space.features[indices]
        center = np.median(points, axis=0, keepdims=True)
        (nearest,) = pairwise_distances_argmin(center, points, metric=space.metric)
        return int(indices[nearest])

    def plot(self) -> Any:
        """Plot the number of windows per label, before the first step and after each.

        Returns
        -------
        plotly.graph_objects.Figure
        """
        return import_plots().relabeling(self)

    def __repr__(self) -> str:
        given_count, labeled_count = is_labeled(self.given).sum(), is_labeled(self.labels).sum()
        return (
            f"<Relabeling by {self.similarity} after {len(self.steps)} steps: {given_count} given, "
            f"{labeled_count - given_count} model-labelled, "
            f"{len(self.labels) - labeled_count} unlabeled; {len(self.new_types)} new types>"
        )


class _Proposal:
    """One step's clustering, and the labels that follow from it. It modifies none of its inputs.

    Parameters
    ----------
    loop : Relabeling
        Provides the windows, their segments and current labels, and the fitted model.
    fixed_labels : object array, (window,)
        The labels that the step must keep, and None elsewhere.

    Attributes
    ----------
    clustering : Clustering
    suspects : DataFrame
        As in `Step`.
    """

    def __init__(self, loop: Relabeling, fixed_labels: np.ndarray) -> None:
        self._loop = loop
        self._fixed_labels = fixed_labels
        self._known_classes = get_classes(fixed_labels)
        windows, similarity = loop.windows, loop._get_similarity()
        space = similarity.space
        if isinstance(windows, Windows):
            segment_count, coordinates = len(windows), windows.start[:, None]
        else:
            segment_count, coordinates = len(windows) // _ARRAY_SEGMENT_SIZE + 1, space.features

        # Segments, and their distances.
        segments = merge_segments(loop.segments, space.features, min(segment_count, _MAX_SEGMENTS))
        distances = space.compute_distances(segments)

        # One label per segment. Suspect labels are reported, and do not constrain the clusters.
        min_threshold = space.compute_min_threshold(fixed_labels)
        outvoted = find_outvoted_labels(segments, fixed_labels, distances, min_threshold)
        trusted_labels = remove_labels(fixed_labels, outvoted.index.to_numpy())
        self._segments, self._segment_labels = split_by_label(segments, trusted_labels, coordinates)
        if len(self._segments) > len(segments):
            distances = space.compute_distances(self._segments)
        self._segment_indices = get_segment_indices(self._segments)
        self._verdicts = [segment.verdict for segment in self._segments]
        self._contradicted = find_contradicted_labels(self._verdicts, self._segment_labels)
        self._segment_labels[list(self._contradicted)] = None
        self.suspects = self._build_suspect_table(outvoted, trusted_labels)

        # Clusters.
        self.clustering = Clustering(
            self._segments,
            self._segment_labels,
            similarity,
            distances,
            started_unlabeled=loop._started_unlabeled,
        )

    def _build_suspect_table(self, outvoted: pd.Series, trusted_labels: np.ndarray) -> pd.DataFrame:
        contradicted = pd.Series(self._segment_indices).map(self._contradicted)
        contradicted = contradicted[pd.notna(trusted_labels)].dropna()
        table = pd.concat(
            pd.DataFrame({"likelier": likelier, "reason": MESSAGES[code]})
            for code, likelier in (("outvoted", outvoted), ("contradicted", contradicted))
        ).sort_index()
        table.insert(0, "given", self._fixed_labels[table.index])
        return table.astype(object).rename_axis("window")

    def label_windows(self) -> tuple[pd.DataFrame, dict[str, str]]:
        """Return each window's ``label``, ``confidence`` and ``reason``, and the new types.

        The new types map a name to its description. To join a known class, a segment needs a model
        probability of at least `Relabeling.confidence`, unless its fault lines decide.
        """
        table = self.clustering.table.astype({"label": object})
        descriptions = self._name_new_types(table)
        reasons = []
        for index, row in table.iterrows():
            label, veto = row["label"], self._find_veto(index, row)
            indices = self._segments[index].window_indices
            model_labels = self._loop.labels[indices[pd.isna(self._fixed_labels[indices])]]
            # The model was fitted to its own earlier labels, so it cannot validate those.
            joins_known_class = label in self._known_classes and label not in model_labels
            if not veto and joins_known_class and row["basis"] != "lines":
                probability = self._probabilities.loc[index].get(label, 0.0)
                table.loc[index, "confidence"] = min(row["confidence"], probability)
                if probability < self._loop.confidence:
                    values = {"label": label, "probability": probability}
                    veto = Finding("low_probability", "unknown", values)
            if veto:
                table.loc[index, ["label", "confidence"]] = None, np.nan
            reasons.append(veto or self._explain_label(index))
        table["reason"] = [format_finding(reason, MESSAGES) for reason in reasons]
        window_table = table[["label", "confidence", "reason"]].iloc[self._segment_indices]
        return window_table.reset_index(drop=True).rename_axis("window"), descriptions

    @cached_property
    def _probabilities(self) -> pd.DataFrame:
        """The model's mean probabilities over evenly spaced windows, (segment, class)."""
        groups = [segment.window_indices for segment in self._segments]
        sample = np.concatenate(
            [indices[:: len(indices) // _MAX_PREDICTED_WINDOWS + 1] for indices in groups]
        )
        model, windows = self._loop.model, self._loop.windows
        table = pd.DataFrame(model.predict_proba(windows[sample]), columns=model.classes_)
        return table.groupby(self._segment_indices[sample]).mean()

    def _name_new_types(self, table: pd.DataFrame) -> dict[str, str]:
        """Set ``label`` in ``table`` for the unlabeled clusters, and return their descriptions.

        If the loop began without labels, a type with fault lines is named after its parts. Given
        labels have their own naming scheme, so other types are numbered, and keep their number.
        """
        descriptions: dict[str, str] = {}
        current_labels = self._loop.labels
        is_distinct = find_distinct_windows(self._loop.windows)
        for _, members in table[table["label"].isna() & ~table["is_silent"]].groupby("cluster"):
            in_cluster = np.isin(self._segment_indices, members.index)
            has_lines = (members["basis"] == "lines").any()
            if not has_lines and np.sum(is_distinct & in_cluster) < _MIN_TYPE_WINDOWS:
                continue
            verdicts = [self._verdicts[index] for index in members.index]
            verdict = next((verdict for verdict in verdicts if verdict.parts), verdicts[0])
            used_names = [*self._known_classes, *descriptions]
            current_name = pd.Series(current_labels[in_cluster], dtype=object).mode().get(0)
            if self._loop._started_unlabeled and has_lines:
                name = str(verdict.parts)
                if verdict.bearing_index is not None:
                    name += f" at {self._get_channel_name(verdict.bearing_index)}"
            elif current_name and is_new_type(current_name) and current_name not in used_names:
                name = current_name
            else:
                leaf = generate_new_type_name([*used_names, *get_classes(current_labels)])
                name = self._find_branch(members.index, verdict) + leaf
            table.loc[members.index, "label"] = name
            descriptions[name] = self._describe_type(verdict)
        # The healthy baseline is a new type too, if no label was healthy.
        for name in set(table["label"].dropna()) - {*self._known_classes, *descriptions}:
            descriptions[name] = "no sign of a fault"
        return descriptions

    def _find_branch(self, members: pd.Index, verdict: SegmentVerdict) -> str:
        """Return the deepest label prefix for a new type, such as ``damage/``, or else "".

        A model assigns an unseen type to some class, so its probabilities are not sufficient. The
        branch's classes must also have lines in the new type's channel, or none if it has none.
        """
        branches = {
            label[: index + 1]
            for label in self._known_classes
            for index, character in enumerate(label)
            if character == "/"
        }
        for branch in sorted(branches, key=len, reverse=True):
            classes = [label for label in self._probabilities if label.startswith(branch)]
            channels = {
                other.channel
                for other, label in zip(self._verdicts, self._segment_labels, strict=True)
                if other.parts and label in classes
            }
            lines_agree = verdict.channel in channels if verdict.parts else not channels
            probability = self._probabilities.loc[members, classes].mean().sum()
            if lines_agree and probability >= _MIN_BRANCH_PROBABILITY and not is_normal(branch):
                return branch
        return ""

    def _describe_type(self, verdict: SegmentVerdict) -> str:
        if not verdict.parts:
            return "impacts that match no part" if verdict.has_impacts else "no fault lines"
        parts = " and ".join(_PART_NAMES.get(part, part) for part in parse_parts(verdict.parts))
        if self._loop.windows.shape[1] > 1:
            return f"looks like {parts}, nearest {self._get_channel_name(verdict.channel)}"
        return f"looks like {parts}"

    def _get_channel_name(self, channel: int) -> str:
        names = getattr(self._loop.windows, "channels", None)
        return names[channel] if names else f"channel {channel}"

    def _find_veto(self, index: int, row: pd.Series) -> Finding | None:
        """Return why segment ``index`` must not take its cluster's label, or None if it may."""
        if row["is_silent"]:
            return Finding("silent", "unknown")
        if pd.isna(row["label"]):
            return Finding("small_cluster", "unknown")
        if index in self._contradicted:
            return Finding("suspect_recording", "unknown", {"likelier": self._contradicted[index]})
        if not is_normal(row["label"]) or row["basis"] == "label":
            return None
        if row["has_drifted"]:
            return Finding("drifted", "unknown")
        verdict = self._verdicts[index]
        healthy_segments = np.flatnonzero(self._segment_labels == row["label"])
        if verdict.has_impacts and verdict not in [self._verdicts[i] for i in healthy_segments]:
            return Finding("unexpected_impacts", "unknown", {"findings": verdict.findings})
        return None

    def _explain_label(self, index: int) -> Finding:
        """Return why segment ``index`` is in its cluster."""
        basis, neighbor, label = self.clustering.table.loc[index, ["basis", "neighbor", "label"]]
        verdict, windows = self._verdicts[index], self._loop.windows
        if basis == "label":
            code = "labeled_recording" if isinstance(windows, Windows) else "labeled_windows"
            return Finding(code, "info")
        if basis == "lines":
            return Finding("fault_lines", "fault", {"findings": verdict.findings})
        if basis == "baseline":
            return Finding("baseline", "info")
        if neighbor < 0:
            return Finding("isolated", "info", {"space": basis})
        if not isinstance(windows, Windows):
            return Finding("similar_windows", "info", {"space": basis})
        recording_index = windows.recording[self._segments[neighbor].window_indices[0]]
        values = {"space": basis, "recording": get_recording_name(windows, recording_index)}
        if verdict.is_normal and (pd.isna(label) or not is_normal(label)):
            return Finding("similar_without_lines", "warning", values)
        return Finding("similar_recording", "info", values)


def get_recording_name(windows: Windows, recording_index: int) -> str:
    """Return the display name of ``windows.recordings[recording_index]``."""
    return format_recording_name(windows.recordings[recording_index].name, recording_index)


def _fit_spectrum_model(model: Any, windows: Any) -> SpectrumClassifier:
    """Return a feature extractor for spectra, with the channels and scaling of ``model``.

    Fitting only resolves those settings, so one placeholder label is sufficient.
    """
    spectrum_model = SpectrumClassifier()
    if isinstance(model, Classifier):
        spectrum_model.set_params(channels=model.channels, keep_amplitude=model.keep_amplitude)
    return spectrum_model.fit(windows, [NORMAL] + [None] * (len(windows) - 1))


class Relabeled(ClassifierMixin, BaseEstimator):
    """`Relabeling` as an estimator, for grids: ``fit`` runs the loop and keeps its last model.

    Parameters
    ----------
    model : estimator
    similarity : {"embedding", "spectrum"}, optional
        As for `Relabeling`.

    Attributes
    ----------
    model_ : estimator
        The model, retrained with the given labels and its own.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(4096)
    >>> labels = fl.hide_labels(windows, missing=["wear"])
    >>> "new type 1" in fl.Relabeled(fl.SpectrumClassifier()).fit(windows, labels).classes_
    True
    """

    uses_unlabeled = True

    def __init__(self, model: Any, similarity: str | None = None) -> None:
        self.model = model
        self.similarity = similarity

    def fit(self, X: Any, y: Any) -> Self:
        """Relabel the windows ``X`` from the partial labels ``y``, and retrain."""
        return self._fit_with_cache(X, y, None)

    def _fit_with_cache(self, X: Any, y: Any, cache: str | PathLike[str] | None) -> Self:
        X = validate_windows(X)
        labels = validate_targets(y, len(X))
        if has_numeric_labels(labels) and is_labeled(labels).all():
            # scikit-learn's tools pass complete numeric labels. The loop requires class names.
            self.model_ = fit_cached(self.model, X, labels, cache)
        else:
            loop = Relabeling(self.model, X, labels, similarity=self.similarity, cache=cache)
            self.model_ = loop.run().model
        self.classes_ = self.model_.classes_
        return self

    def predict(self, X: Any, level: int | None = None) -> np.ndarray:
        """Predict labels, including the new types, with the retrained model."""
        model = self._get_fitted_model()
        return model.predict(X) if level is None else model.predict(X, level)

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the retrained model's probabilities, (window, class)."""
        return self._get_fitted_model().predict_proba(X)

    def predict_log_proba(self, X: Any) -> np.ndarray:
        """Return the natural logarithm of `predict_proba`."""
        return self._get_fitted_model().predict_log_proba(X)

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy on the labelled windows. `faultlib.score` reports more metrics."""
        return self._get_fitted_model().score(X, y, sample_weight)

    @property
    def n_features_in_(self) -> int:
        """The number of channels, under scikit-learn's attribute name."""
        return self.model_.n_features_in_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags = get_tags(self.model).input_tags
        return tags

    def _get_fitted_model(self) -> Any:
        if not hasattr(self, "model_"):
            raise UnfittedError("This Relabeled is not fitted. Call fit(windows, labels) first.")
        return self.model_
