"""Constrained single-linkage clustering of segments.

An *anchor* is a segment whose type is known in advance: from a label, from its fault lines, or as
the healthy baseline. All anchors are linked to one extra node before any other link is made. A
minimum spanning tree has no cycle, so removing that node leaves at most one anchor per cluster.

The first functions find the labels that are unfit to be anchors. `Clustering` follows.
"""

from collections import Counter
from dataclasses import replace

import numpy as np
import pandas as pd
from scipy.sparse.csgraph import connected_components, minimum_spanning_tree
from sklearn.metrics import pairwise_distances_argmin

from faultlib.core.labels import NORMAL, get_classes, is_labeled, is_normal, join_parts, parse_parts
from faultlib.relabel.segments import (
    DRIFT_DB,
    MAX_SPEED_RATIO,
    Segment,
    SegmentVerdict,
    compare_pairwise,
    get_segment_indices,
)
from faultlib.relabel.similarity import Similarity

# Within this fraction of the threshold, segments are too similar for their labels to differ.
_NEAR_IDENTICAL_FRACTION = 0.5
# A label is outvoted where another is this many times as frequent.
_OUTVOTE_RATIO = 4
# A verdict with this confidence contradicts a label that names another part.
_CONTRADICTION_CONFIDENCE = 0.9
# A segment without impacts that is this far below a healthy one is of a stopped machine.
_STOPPED_DB = 20.0
# Link priorities. The lowest is linked first, and within one priority the shortest distance.
_NO_LINK, _LABEL, _SAME_LINES, _OTHER_ANCHOR, _SIMILAR = range(5)
# Far from all anchors, the threshold grows to this fraction of the distance from them: a strong
# fault varies more between bearings and loads than a healthy machine does.
_RELATIVE_THRESHOLD = 0.6
# Small differences accumulate as a bearing wears, so `normal` ends this many thresholds from an
# anchor.
_MAX_HEALTHY_DISTANCE = 1.5
# Spread of a fault without lines, relative to that of one with lines, whose spectrum also varies
# with the defect's size and location.
_LINELESS_SPREAD_RATIO = 0.6
# Bounds, in thresholds, on the distance to the nearest other type. The lower one prevents a
# confidence of 0 / 0, and beyond the upper one the distance adds no certainty.
_OTHER_TYPE_DISTANCE_RANGE = (1e-6, 3.0)
# Maximum confidence of a segment that joins a fault although its own verdict is `normal`.
_OVERRULED_CONFIDENCE = 0.5


def remove_labels(labels: np.ndarray, indices: np.ndarray) -> np.ndarray:
    """Return a copy of ``labels`` with None at ``indices``, which may be a mask."""
    remaining = labels.copy()
    remaining[indices] = None
    return remaining


def find_outvoted_labels(
    segments: list[Segment], labels: np.ndarray, distances: np.ndarray, threshold: float
) -> pd.Series:
    """Return the majority label of each window whose own is rare among near-identical segments.

    ``labels`` is (window,) and ``distances`` is (segment, segment). A class that has most of its
    labels in that neighborhood is small, not wrong, and is not reported.
    """
    indices = np.flatnonzero(is_labeled(labels))
    if len(indices) == 0:
        return pd.Series(index=indices, dtype=object)
    same_verdict = compare_pairwise(segment.verdict for segment in segments)
    near_identical = same_verdict & (distances < _NEAR_IDENTICAL_FRACTION * threshold)
    codes, classes = pd.factorize(labels[indices])
    segment_indices = get_segment_indices(segments)[indices]
    counts = np.zeros((len(segments), len(classes)))
    np.add.at(counts, (segment_indices, codes), 1)
    votes = near_identical @ counts
    support = votes[segment_indices, codes]
    is_locally_rare = _OUTVOTE_RATIO * support < votes.max(axis=1)[segment_indices]
    is_mostly_elsewhere = 2 * support <= counts.sum(axis=0)[codes]
    majority = pd.Series(classes[votes.argmax(axis=1)[segment_indices]], indices, dtype=object)
    return majority[is_locally_rare & is_mostly_elsewhere]


def split_by_label(
    segments: list[Segment], labels: np.ndarray, coordinates: np.ndarray
) -> tuple[list[Segment], np.ndarray]:
    """Return segments that have at most one label each, and those labels, (segment,).

    In a segment with several ``labels``, each window joins the labelled window that is nearest in
    ``coordinates``, (window, coordinate).
    """
    split_segments, segment_labels = [], []
    for segment in segments:
        indices = segment.window_indices
        has_label = is_labeled(labels[indices])
        labeled = indices[has_label]
        classes = sorted(set(labels[labeled]))
        if len(classes) < 2:
            split_segments.append(segment)
            segment_labels.append(classes[0] if classes else None)
            continue
        neighbors = pairwise_distances_argmin(coordinates[indices], coordinates[labeled])
        nearest_labels = labels[labeled[neighbors]]
        nearest_labels[has_label] = labels[labeled]
        for label in classes:
            split_segments.append(replace(segment, window_indices=indices[nearest_labels == label]))
            segment_labels.append(label)
    return split_segments, np.array(segment_labels, dtype=object)


def find_contradicted_labels(verdicts: list[SegmentVerdict], labels: np.ndarray) -> dict[int, str]:
    """Return a likelier label for each segment that has fault lines which its class lacks."""
    majority = _find_majority_verdicts(verdicts, labels)
    fault_classes = {verdict: label for label, verdict in majority.items() if not is_normal(label)}
    likelier = {}
    for index, (label, verdict) in enumerate(zip(labels, verdicts, strict=True)):
        if not label or not verdict.parts:
            continue
        label_parts = set(parse_parts(label))
        names_other_parts = label_parts and label_parts.isdisjoint(parse_parts(verdict.parts))
        is_refuted = names_other_parts and verdict.confidence >= _CONTRADICTION_CONFIDENCE
        class_verdict = majority.get(label, SegmentVerdict())
        if verdict == class_verdict:
            if is_refuted:
                likelier[index] = verdict.parts
        elif is_refuted or is_normal(label):
            likelier[index] = fault_classes.get(verdict, verdict.parts)
        elif class_verdict.parts and verdict in fault_classes:
            likelier[index] = fault_classes[verdict]
    return likelier


def _find_majority_verdicts(
    verdicts: list[SegmentVerdict], labels: np.ndarray
) -> dict[str, SegmentVerdict]:
    """Return the verdict that more than half of each class's segments share, where one exists.

    A healthy class needs two such segments, since a single healthy label may be wrong.
    """
    class_sizes = Counter(labels)
    return {
        label: verdict
        for (label, verdict), count in Counter(zip(labels, verdicts, strict=True)).items()
        if label and 2 * count > class_sizes[label] and (count > 1 or not is_normal(label))
    }


class Clustering:
    """Clusters of partly labelled segments.

    Parameters
    ----------
    segments : list of Segment
    labels : object array, (segment,)
    similarity : Similarity
    distances : array, (segment, segment)
        In ``similarity.space``.
    started_unlabeled : bool
        Whether the relabeling began without labels. If not, only the healthy labels determine
        the threshold of ``normal``.

    Attributes
    ----------
    table : DataFrame
        One row per segment, with these columns:

        - ``cluster``: the cluster's index.
        - ``label``: the label of the cluster's anchor, or None for a new type.
        - ``basis``: what assigned it: ``label``, ``lines``, ``baseline`` or a space's name.
        - ``neighbor``: the index of the nearest linked segment, or -1.
        - ``confidence``: from 0 to 1.
        - ``is_silent``: whether it is unlabeled, and constant or of a stopped machine.
        - ``has_drifted``: whether it is too far from every healthy anchor to be ``normal``.
    threshold : float
        The linkage threshold in ``similarity.space``: the distance that separates two types.
    """

    def __init__(
        self,
        segments: list[Segment],
        labels: np.ndarray,
        similarity: Similarity,
        distances: np.ndarray,
        *,
        started_unlabeled: bool,
    ) -> None:
        if not similarity.uses_verdicts:
            segments = [replace(segment, verdict=SegmentVerdict()) for segment in segments]
        space, impact_space = similarity.space, similarity.impact_space
        self._labels, self._distances = labels, distances
        self._verdicts = _remove_rig_lines(segments, labels)
        self._line_keys = np.array([_get_line_key(verdict) for verdict in self._verdicts], object)

        # Masks, (segment,).
        self._labeled = is_labeled(labels)
        self._labeled_healthy = np.array([bool(label) and is_normal(label) for label in labels])
        self._has_lines = is_labeled(self._line_keys)
        self._has_impacts = np.array([verdict.has_impacts for verdict in self._verdicts])
        self._diagnosed_normal = np.array([verdict.is_normal for verdict in self._verdicts])
        self._silent, baseline, self._loud = _compare_levels(segments, self._labeled_healthy)

        # Thresholds.
        window_labels = labels[get_segment_indices(segments)]
        fault_spread = self._estimate_fault_spread()
        healthy_spread = self._compute_median_spread(remove_labels(labels, ~self._labeled_healthy))
        healthy_threshold = max(healthy_spread, space.compute_min_threshold(window_labels))
        self.threshold = float(max(healthy_threshold, fault_spread))

        # Anchors.
        if started_unlabeled:
            healthy_threshold = self.threshold
            baseline = self._diagnosed_normal & ~self._silent
            # A high level overrules `normal` only once faults show how much bearings differ.
            if fault_spread > 0:
                baseline &= ~self._loud
        self._baseline = baseline & ~self._labeled
        self._anchored_by_verdict = (self._has_lines | self._baseline) & ~self._labeled
        self._anchored = self._labeled | self._anchored_by_verdict
        self._maybe_healthy = self._find_linked_to_healthy(healthy_threshold)

        # Distances in units of each pair's threshold, so that pairs below 1 are similar.
        scaled = self._scale_distances(healthy_threshold)
        space_names = np.full(scaled.shape, space.name, dtype=object)
        if impact_space:
            impact_threshold = impact_space.compute_min_threshold(window_labels)
            impact_scaled = impact_space.compute_distances(segments) / impact_threshold
            nearer = np.outer(self._has_impacts, self._has_impacts) & (impact_scaled < scaled)
            scaled[nearer] = impact_scaled[nearer]
            space_names[nearer] = impact_space.name
        same_lines = _find_same_lines(self._verdicts, labels, scaled < 1)
        scaled[self._find_forbidden_pairs(same_lines)] = np.inf

        clusters, links = self._link_segments(scaled, same_lines)
        self.table = self._build_table(clusters, links, scaled, space_names)
        self._add_confidence(scaled)

    def _estimate_fault_spread(self) -> float:
        """Return the spread of a fault without lines, or 0 if it cannot be estimated.

        It is the larger of that of such classes, and of that inferred from the faults with lines.
        """
        class_has_lines = pd.Series(self._labels).isin(self._labels[self._has_lines]).to_numpy()
        without_lines = remove_labels(self._labels, class_has_lines | self._labeled_healthy)
        inferred = _LINELESS_SPREAD_RATIO * self._compute_median_spread(self._line_keys)
        return max(self._compute_median_spread(without_lines), inferred)

    def _compute_median_spread(self, classes: np.ndarray) -> float:
        spreads = self._compute_spreads(classes)
        return float(np.median(spreads)) if spreads else 0.0

    def _compute_spreads(self, classes: np.ndarray) -> list[float]:
        """Return the longest spanning tree edge of each class that has two segments or more."""
        spreads = []
        for label in get_classes(classes):
            members = np.flatnonzero(classes == label)
            if len(members) > 1:
                # scipy reads a distance of 0 as no edge, so all are offset by 1.
                tree = minimum_spanning_tree(self._distances[np.ix_(members, members)] + 1)
                spreads.append(tree.max() - 1)
        return spreads

    def _find_linked_to_healthy(self, healthy_threshold: float) -> np.ndarray:
        """Return a mask of the segments without impacts that are connected to a healthy anchor."""
        no_impacts = ~self._has_impacts
        links = (self._distances < healthy_threshold) & np.outer(no_impacts, no_impacts)
        return _find_connected((self._labeled_healthy | self._baseline) & no_impacts, links)

    def _scale_distances(self, healthy_threshold: float) -> np.ndarray:
        """Return each distance divided by its pair's threshold, (segment, segment)."""
        healthy = self._maybe_healthy | self._labeled_healthy
        either_healthy = np.logical_or.outer(healthy, healthy)
        thresholds = np.where(either_healthy, healthy_threshold, self.threshold)
        known = self._labeled | self._baseline
        to_known = self._distances[:, known].min(axis=1) if known.any() else np.zeros(len(known))
        relative_thresholds = _RELATIVE_THRESHOLD * np.minimum.outer(to_known, to_known)
        return self._distances / np.maximum(thresholds, relative_thresholds)

    def _find_forbidden_pairs(self, same_lines: np.ndarray) -> np.ndarray:
        """Return a mask of the pairs that are dissimilar at any distance."""
        other_lines = np.outer(self._has_lines, self._has_lines) & ~same_lines
        # A weak fault barely changes the spectrum, so it must not absorb its healthy neighbors.
        no_fault_evidence = ~self._has_impacts & ~self._loud & ~self._labeled
        healthy_and_faulty = np.outer(self._maybe_healthy | no_fault_evidence, self._has_impacts)
        return other_lines | healthy_and_faulty | healthy_and_faulty.T

    def _find_novel_pairs(self, similar: np.ndarray) -> np.ndarray:
        """Return a mask of the pairs that reach no anchor and lie within a known fault's spread.

        These are faults too, and the healthy threshold would split them by bearing.
        """
        novel = ~_find_connected(self._anchored, similar)
        known_faults = np.where(self._labeled, self._labels, self._line_keys)
        known_faults[self._labeled_healthy] = None
        max_spread = max(self._compute_spreads(known_faults), default=0.0)
        agree_on_impacts = self._has_impacts[:, None] == self._has_impacts
        return np.outer(novel, novel) & agree_on_impacts & (self._distances <= max_spread)

    def _link_segments(
        self, scaled: np.ndarray, same_lines: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return each segment's cluster, and the mask of the links, (segment, segment)."""
        similar = scaled < 1
        similar |= self._find_novel_pairs(similar)
        priority = np.select([same_lines, similar], [_SAME_LINES, _SIMILAR], _NO_LINK)
        priority[self._silent, :] = _NO_LINK
        priority[:, self._silent] = _NO_LINK
        # arctan / 2 is monotonic and stays below 1, which is the step between priorities.
        link_costs = np.where(priority == _NO_LINK, 0, priority + np.arctan(scaled) / 2)
        # The extra node is last.
        costs = np.pad(np.triu(link_costs, 1), (0, 1))
        costs[:-1, -1] = np.select(
            [self._labeled, self._anchored_by_verdict], [_LABEL, _OTHER_ANCHOR], _NO_LINK
        )
        links = minimum_spanning_tree(costs).toarray()[:-1, :-1] > 0
        return connected_components(links, directed=False)[1], links | links.T

    def _build_table(
        self, clusters: np.ndarray, links: np.ndarray, scaled: np.ndarray, space_names: np.ndarray
    ) -> pd.DataFrame:
        """Return ``table`` without its ``confidence`` and ``has_drifted`` columns."""
        neighbor = np.where(links, scaled, np.inf).argmin(axis=1)
        anchor_labels = pd.Series(np.where(self._baseline, NORMAL, self._labels), dtype=object)
        table = pd.DataFrame({"cluster": clusters})
        table["label"] = anchor_labels.groupby(clusters).transform("first")
        table["neighbor"] = np.where(links.any(axis=1), neighbor, -1)
        table["basis"] = space_names[np.arange(len(clusters)), neighbor]
        table.loc[self._baseline, "basis"] = "baseline"
        table.loc[self._has_lines, "basis"] = "lines"
        table.loc[self._labeled, "basis"] = "label"
        table["is_silent"] = self._silent & ~self._labeled
        return table

    def _add_confidence(self, scaled: np.ndarray) -> None:
        """Add ``confidence`` and ``has_drifted``, from each segment's distance to its anchor."""
        table, by_verdict = self.table, self._anchored_by_verdict
        types = np.where(table["label"].isna(), table["cluster"], table["label"])
        same_type = compare_pairwise(types)
        to_anchors = np.where(same_type & self._anchored, scaled, np.inf)
        has_anchor = np.isfinite(to_anchors.min(axis=1))
        to_anchor = np.where(has_anchor, to_anchors.min(axis=1), 1.0)
        to_other = np.where(same_type, np.inf, scaled).min(axis=1).clip(*_OTHER_TYPE_DISTANCE_RANGE)

        of_verdict = np.where(by_verdict, [verdict.confidence for verdict in self._verdicts], 1.0)
        # The confidence of the nearest anchor is an upper bound.
        of_anchor = np.where(has_anchor, of_verdict[to_anchors.argmin(axis=1)], 1.0)
        of_margin = np.minimum(to_other / (to_other + to_anchor), of_anchor)
        table["confidence"] = np.where(by_verdict, of_verdict, of_margin)

        joins_fault = table["cluster"].isin(table["cluster"][self._has_lines])
        overruled = joins_fault & self._diagnosed_normal
        table.loc[overruled, "confidence"] = table["confidence"].clip(upper=_OVERRULED_CONFIDENCE)
        table["has_drifted"] = self._maybe_healthy & (to_anchor > _MAX_HEALTHY_DISTANCE)


def _compare_levels(
    segments: list[Segment], labeled_healthy: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compare each segment's RMS with that of the same machine at the same speed.

    The level is the only evidence that separates a fault without lines from another bearing.

    Returns
    -------
    silent : mask, (segment,)
        Constant, or far below a running machine.
    baseline : mask, (segment,)
        The lowest level that is diagnosed ``normal``, where no healthy label is comparable.
    loud : mask, (segment,)
        In some channel above every healthy label or, without one, above the lowest segment
        without impacts.
    """
    rms = np.array([segment.rms for segment in segments])
    with np.errstate(divide="ignore"):
        channel_db = np.where(rms > 0, 20 * np.log10(rms), np.nan)
    mean_db = pd.DataFrame(channel_db).mean(axis=1).to_numpy()
    no_impacts = np.array([not segment.verdict.has_impacts for segment in segments])
    normal = np.array([segment.verdict.is_normal for segment in segments])
    rpm = np.array([segment.rpm for segment in segments])
    # An unknown speed is NaN, and so is comparable with every other.
    other_speed = np.maximum.outer(rpm, rpm) > MAX_SPEED_RATIO * np.minimum.outer(rpm, rpm)
    comparable = compare_pairwise(segment.machine for segment in segments) & ~other_speed

    max_normal_db = np.fmax.reduce(np.where(comparable & normal, mean_db, -np.inf), axis=1)
    silent = (rms == 0).all(axis=1) | (no_impacts & (mean_db < max_normal_db - _STOPPED_DB))
    baseline = np.zeros(len(segments), dtype=bool)
    loud = np.zeros(len(segments), dtype=bool)
    level_order = np.argsort(mean_db, kind="stable")
    running = level_order[~silent[level_order]]
    for index in running:
        if normal[index] and not (comparable[index] & (labeled_healthy | baseline)).any():
            baseline[index] = True
        references = np.flatnonzero(comparable[index] & labeled_healthy)
        if len(references) == 0:
            references = running[comparable[index, running] & no_impacts[running]][:1]
        if len(references):
            excess_db = channel_db[index] - np.fmax.reduce(channel_db[references])
            loud[index] = (excess_db > DRIFT_DB).any()
    return silent, baseline, loud


def _remove_rig_lines(segments: list[Segment], labels: np.ndarray) -> list[SegmentVerdict]:
    """Return the verdicts without the lines of most healthy segments, which are the rig's own."""
    verdicts = [segment.verdict for segment in segments]
    majority = _find_majority_verdicts(verdicts, labels)
    rig_verdicts = {verdict for label, verdict in majority.items() if is_normal(label)}
    return [
        replace(verdict, parts=None, bearing_index=None) if verdict in rig_verdicts else verdict
        for verdict in verdicts
    ]


def _get_line_key(verdict: SegmentVerdict) -> str | None:
    """Return a key that is equal for equal fault lines, or None if there are none."""
    return f"{verdict.parts} {verdict.bearing_index}" if verdict.parts else None


def _find_same_lines(
    verdicts: list[SegmentVerdict], labels: np.ndarray, similar: np.ndarray
) -> np.ndarray:
    """Return a mask of the pairs that have a fault of the same parts on the same bearing.

    A label that names parts substitutes for lines that are too faint to detect. If it is more
    specific, as ``fan end/inner`` is, the pair must also be ``similar``.
    """
    parts = np.array([verdict.parts for verdict in verdicts], dtype=object)
    has_lines = is_labeled(parts)
    for index in np.flatnonzero(~has_lines & is_labeled(labels)):
        parts[index] = join_parts(parse_parts(labels[index])) or None
    same_bearing = compare_pairwise(verdict.bearing_index for verdict in verdicts)
    label_is_only_parts = ~has_lines & (labels == parts)
    both_have_lines = np.outer(has_lines, has_lines) & same_bearing
    one_has_lines = np.outer(has_lines, ~has_lines) & (similar | label_is_only_parts)
    return compare_pairwise(parts) & (both_have_lines | one_has_lines | one_has_lines.T)


def _find_connected(sources: np.ndarray, links: np.ndarray) -> np.ndarray:
    """Return a mask of the segments that ``links`` connect to one in the mask ``sources``."""
    components = connected_components(links, directed=False)[1]
    return np.isin(components, components[sources])
