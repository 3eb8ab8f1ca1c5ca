"""Evaluation on the named protocols, paired comparison of two models, and learning curves.

Windows of one bearing are correlated, so the bearings are the independent samples. Intervals come
from recomputing a score under other weights on the test bearings. A weight table has the shape
(bearing, weighting), and each weighting gives one score.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import joblib
import numpy as np
import pandas as pd
from scipy import stats
from sklearn.base import clone
from sklearn.metrics import roc_auc_score

from faultlib.core.dataset import Windows
from faultlib.core.runtime import import_plots
from faultlib.core.validation import (
    InputError,
    validate_choice,
    validate_integer,
    validate_keywords,
    validate_type,
)
from faultlib.experiments.protocols import CWRU_FAULT_PARTS, PROTOCOLS, Task
from faultlib.experiments.scoring import (
    Score,
    compare,
    count_new_types,
    create_label_counts,
    describe_conditions,
    describe_model_labels,
    format_score_name,
    get_grid_results,
    score,
)
from faultlib.relabel.provenance import count_model_labels

if TYPE_CHECKING:
    from faultlib.models.training import NetworkClassifier

_CONFIDENCE_LEVEL = 0.95
# Determines the ends of the interval to within about a twentieth of its width.
_BOOTSTRAP_RESAMPLE_COUNT = 1000
# A smaller standard error is rounding error: all bearings have the same difference.
_MIN_STANDARD_ERROR = 1e-12
_NOT_PAIRED_MESSAGE = (
    "The two models were not tested on the same windows, so their scores are not paired. "
    "Use the same split, protocol, draws and seeds for both."
)


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """An estimator's result on one protocol.

    Attributes
    ----------
    protocol, metric, split : str
    mean : float
        The metric's mean over ``by_class`` and over all ``fits``, from 0 to 1.
    interval : (float, float)
        95%, from a Bayesian bootstrap of the test ``bearings``. It covers the choice of bearings
        only, and so has zero width if all bearings have the same score.
    by_class : dict
        Each class's recall, or each part's AUROC.
    bearings, fits : int
    new_types : list of int
        The number of new types among the classes of each fitted estimator.
    jackknife : Series
        For each bearing, the mean without that bearing. Used by `paired_difference`.
    test_key : str
        A digest of the test windows.
    model_labels, test_labels : int
        The number of test labels that a model made, and of all test labels, over all ``fits``.
    """

    protocol: str
    metric: str
    mean: float
    interval: tuple[float, float]
    by_class: dict[str, float]
    split: str
    bearings: int
    fits: int
    new_types: list[int]
    jackknife: pd.Series
    test_key: str
    model_labels: int = 0
    test_labels: int = 0

    @property
    def table(self) -> pd.DataFrame:
        """`as_row` as a table of one row."""
        return compare({self.protocol: self})

    def as_row(self) -> dict[str, Any]:
        """Return the metrics and their conditions as one table row."""
        low, high = self.interval
        overall = {self.metric: self.mean, "low": low, "high": high}
        label_counts = create_label_counts(self.model_labels, self.test_labels)
        return overall | self.by_class | {"split": self.split} | label_counts

    def plot(self) -> Any:
        """Return a plotly figure of the mean, its interval and each class's score."""
        return import_plots().scores({self.protocol: self})

    def __repr__(self) -> str:
        conditions = "; ".join([f"split by {self.split}", *describe_model_labels(self.table)])
        return (
            f"<Evaluation {self.protocol}: {self.metric} {self.mean:.3f} ({self.interval[0]:.3f} "
            f"to {self.interval[1]:.3f} over {self.bearings} bearings); {conditions}>"
        )


def evaluate(
    estimator: Any,
    protocol: str = "unseen-bearing",
    *,
    draws: int | None = None,
    random_state: int = 0,
    **settings: Any,
) -> Evaluation:
    """Fit a clone of ``estimator`` on each of a protocol's splits, and score it.

    Parameters
    ----------
    estimator : scikit-learn estimator
        It receives `Windows`, which ``np.asarray`` converts to (window, channel, sample); put a
        ``FunctionTransformer`` before one that needs flat features. It gets the labelled windows
        only, unless its attribute ``uses_unlabeled`` is true.
    protocol : {"unseen-bearing", "other-rig", "six-class", "weak-fault", "new-type"}
        All use public recordings, which are downloaded once. The first is scored by AUROC, from
        ``predict_proba`` or ``decision_function``, and the others by balanced accuracy.
    draws : int, optional
        The number of random splits. The default is 50 for unseen-bearing, where each is used once
        with either healthy sensor held out, and 1 for the other protocols.
    random_state : int
        The seed of the first draw. The estimator's own seed is not changed.
    **settings
        For six-class ``pooled``, ``labels`` (a row of Table 6, "D1" by default) and ``length``;
        for weak-fault ``snr_db`` (-10); for new-type ``hidden`` ("outer").

    Returns
    -------
    Evaluation

    Examples
    --------
    >>> import faultlib as fl
    >>> fl.evaluate(fl.CyclicClassifier(), "other-rig").split  # doctest: +SKIP
    'rig'
    """
    validate_choice("protocol", protocol, PROTOCOLS)
    definition = PROTOCOLS[protocol]
    validate_keywords(settings, ["draws", "random_state", *definition.default_settings])
    metric = _AurocMetric() if definition.uses_auroc else _BalancedAccuracyMetric()
    can_predict = any(hasattr(estimator, name) for name in metric.required_methods)
    if not hasattr(estimator, "fit") or not can_predict:
        raise InputError(
            f"The estimator is {estimator!r}; {protocol} needs one with fit and "
            f"{' or '.join(metric.required_methods)}, such as fl.CyclicClassifier()."
        )
    first_seed = validate_integer("random_state", random_state, 0)
    draw_count = validate_integer("draws", definition.default_draws if draws is None else draws)

    by_class, new_types, test_digests = [], [], []
    test_bearings: list[str] = []
    model_label_count = 0
    seeds = range(first_seed, first_seed + draw_count)
    settings = definition.default_settings | settings
    for task in definition.generate_tasks(seeds, **settings):
        model = task.fit(estimator)
        by_class.append(metric.add_fit(model, task.test))
        new_types.append(count_new_types(model))
        test_bearings.extend(task.test.groups)
        test_digests.append(task.test.digest)
        model_label_count += count_model_labels(task.test, task.test.labels)

    bearings = list(dict.fromkeys(test_bearings))
    rng = np.random.default_rng(first_seed)
    # Unlike ordinary resampling, the Bayesian bootstrap never leaves a class without a bearing.
    weights = rng.exponential(size=(len(bearings), _BOOTSTRAP_RESAMPLE_COUNT))
    resampled = metric.compute_weighted(pd.DataFrame(weights, index=bearings))
    tail = (1 - _CONFIDENCE_LEVEL) / 2
    low, high = resampled.quantile([tail, 1 - tail])
    class_scores = pd.DataFrame(by_class)
    return Evaluation(
        protocol=protocol,
        metric=metric.name,
        mean=float(class_scores.mean(axis=1).mean()),
        interval=(low, high),
        by_class=class_scores.mean().to_dict(),
        split=definition.split,
        bearings=len(bearings),
        fits=len(by_class),
        new_types=new_types,
        jackknife=metric.compute_weighted(_build_jackknife_weights(bearings)),
        test_key=joblib.hash(test_digests),
        model_labels=model_label_count,
        test_labels=len(test_bearings),
    )


class _BalancedAccuracyMetric:
    """Accumulates each fit's results, to compute balanced accuracy under any bearing weights."""

    name = "balanced accuracy"
    required_methods = ("predict",)

    def __init__(self) -> None:
        self._counts: list[Any] = []

    def add_fit(self, model: Any, test: Windows) -> dict[str, float]:
        """Test a fitted model, and return each class's recall."""
        result = score(model, test)
        self._counts.append(result.by_bearing)
        return result.table["recall"].to_dict()

    def compute_weighted(self, weights: pd.DataFrame) -> pd.Series:
        return _compute_weighted_accuracy(_compute_bearing_contributions(self._counts), weights)


class _AurocMetric:
    """Accumulates each fit's scores, to compute the mean one-versus-rest AUROC of the parts."""

    name = "AUROC"
    required_methods = ("predict_proba", "decision_function")

    def __init__(self) -> None:
        self._rankings: list[tuple[np.ndarray, np.ndarray, np.ndarray]] = []

    def add_fit(self, model: Any, test: Windows) -> dict[str, float]:
        """Test a fitted model, and return each part's AUROC."""
        method = getattr(model, "predict_proba", None) or model.decision_function
        by_class = dict(zip(model.classes_, np.asarray(method(test)).T, strict=True))
        aurocs, bearings = {}, test.groups
        for part in CWRU_FAULT_PARTS:
            positive = test.labels == part
            self._rankings.append((by_class[part], positive, bearings))
            aurocs[part] = float(roc_auc_score(positive, by_class[part]))
        return aurocs

    def compute_weighted(self, weights: pd.DataFrame) -> pd.Series:
        aurocs = [_compute_weighted_auroc(*ranking, weights) for ranking in self._rankings]
        return pd.DataFrame(aurocs).mean()


def _build_jackknife_weights(bearings: Sequence[str]) -> pd.DataFrame:
    """Return one weighting per bearing, in which that bearing has weight 0 and the others 1."""
    return pd.DataFrame(1 - np.eye(len(bearings)), index=bearings, columns=bearings)


def _compute_bearing_contributions(fits: Iterable[pd.DataFrame]) -> pd.DataFrame:
    """Return each bearing's contribution to the mean balanced accuracy of several fits.

    ``fits`` holds each fit's `Score.by_bearing`.

    Returns
    -------
    DataFrame
        By bearing, the maximum (``possible``) and the actual (``achieved``) contribution.
    """
    contributions = []
    for counts in fits:
        class_size = counts.groupby("label")["windows"].transform("sum")
        per_window = 1 / (class_size * counts["label"].nunique())
        contributions.append(
            pd.DataFrame(
                {
                    "bearing": counts["bearing"],
                    "possible": per_window * counts["windows"],
                    "achieved": per_window * counts["right"],
                }
            )
        )
    return pd.concat(contributions).groupby("bearing", sort=False).sum() / len(contributions)


def _compute_weighted_accuracy(contributions: pd.DataFrame, weights: pd.DataFrame) -> pd.Series:
    """Return the balanced accuracy under each weighting."""
    return (contributions["achieved"] @ weights) / (contributions["possible"] @ weights)


def _compute_weighted_auroc(
    scores: np.ndarray, positive: np.ndarray, bearings: np.ndarray, weights: pd.DataFrame
) -> pd.Series:
    """Return the AUROC under each weighting: P(a positive window outscores a negative one).

    ``scores``, ``positive`` and ``bearings`` have one entry for each window. A tie counts half.
    """
    by_window = weights.loc[bearings].to_numpy()
    positives, negatives = by_window[positive], by_window[~positive]
    above = (1 + np.sign(scores[positive, None] - scores[~positive])) / 2
    ordered_pairs = (positives * (above @ negatives)).sum(axis=0)
    all_pairs = positives.sum(axis=0) * negatives.sum(axis=0)
    return pd.Series(ordered_pairs / all_pairs, index=weights.columns)


def paired_difference(
    results: Any, first: Any, second: Any, *, over: str = "bearing"
) -> pd.DataFrame:
    """Estimate the score difference of two models on the same test windows, with an interval.

    Windows of one bearing are correlated, so the bearings are the samples. The standard error comes
    from a leave-one-bearing-out jackknife, and the interval from Student's t distribution. If all
    bearings have equal weight, this is the paired t-test of their accuracies.

    Parameters
    ----------
    results : dict, DataFrame or Transfer
        Results of `score` or `evaluate` by name, or those of a grid or of `transfer`.
    first, second : str
        The names of the two models.
    over : {"bearing", "seed"}
        What the interval covers: the choice of test bearings, after averaging over a grid's seeds,
        or the choice of seeds on these bearings. A recording without a ``bearing_id`` counts as a
        separate bearing.

    Returns
    -------
    DataFrame
        A row for each task: both scores from 0 to 1, their ``difference`` (first minus second),
        the ``low`` and ``high`` ends of its 95% interval, the two-sided ``p``, the number of
        ``bearings`` or ``seeds``, and the split. The score is balanced accuracy, or the metric of
        an `Evaluation`. One bearing or seed gives no interval, and equal differences no ``p``.

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.load("planetary").windows(4096))
    >>> models = {"strong": fl.SpectrumClassifier(C=0.01), "weak": fl.SpectrumClassifier(C=10)}
    >>> scores = {name: fl.score(m.fit(train, train.labels), test) for name, m in models.items()}
    >>> fl.paired_difference(scores, "strong", "weak")["bearings"].tolist()
    [8]
    """
    validate_choice("over", over, ("bearing", "seed"))
    if first == second:
        raise InputError(f"Both models are {first!r}. Name two different ones.")
    if isinstance(results, Mapping):
        rows = _compare_named_results(results, first, second, over)
    else:
        rows = _compare_grid_results(get_grid_results(results), first, second, over)
    table = pd.DataFrame.from_dict(rows, orient="index").rename_axis("task")
    table.columns = [format_score_name(first), format_score_name(second), *table.columns[2:]]
    return table


def _compare_named_results(
    results: Mapping, first: Any, second: Any, over: str
) -> dict[str, dict[str, Any]]:
    for name in (first, second):
        validate_choice("A model's name", name, results)
        validate_type(
            results[name], Score | Evaluation, "results of fl.score or fl.evaluate, by name"
        )
    if over == "seed":
        raise InputError("These results have one seed each. For over='seed', run a grid.")
    a, b = results[first], results[second]
    if isinstance(a, Score) and isinstance(b, Score):
        row = _compare_over_bearings([a.by_bearing], [b.by_bearing])
        return {"test windows": row | describe_conditions(pd.DataFrame([a.as_row(), b.as_row()]))}
    if type(a) is not type(b) or a.test_key != b.test_key:
        raise InputError(_NOT_PAIRED_MESSAGE)
    row = _compute_t_interval(a.mean, b.mean, a.jackknife - b.jackknife, "bearings")
    return {a.protocol: row | {"metric": a.metric} | describe_conditions(a.table)}


def _compare_grid_results(
    results: pd.DataFrame, first: str, second: str, over: str
) -> dict[str, dict[str, Any]]:
    for name in (first, second):
        validate_choice("A model's name", name, results["model"].unique())
    rows = {}
    for task, cells in results.groupby("task", sort=False):
        a, b = (cells[cells["model"] == name].set_index("seed") for name in (first, second))
        if a.index.has_duplicates or b.index.has_duplicates:
            raise InputError(
                f"{task!r} has several results for one model and seed, as fl.read_cells gives "
                "after a change. Pass the results of one grid."
            )
        # A grid that was stopped may have a seed for one model only.
        a, b = a.align(b, join="inner", axis=0)
        if a.empty:
            continue
        if over == "seed":
            row = _compare_over_seeds(a, b)
        else:
            row = _compare_over_bearings(_parse_bearing_counts(a), _parse_bearing_counts(b))
        rows[task] = row | describe_conditions(pd.concat([a, b]))
    if not rows:
        raise InputError(_NOT_PAIRED_MESSAGE)
    return rows


def _parse_bearing_counts(cells: pd.DataFrame) -> list[pd.DataFrame | None]:
    """Return each cell's `Score.by_bearing`; None for a cell stored by release 0.1.0."""
    stored = cells.get("by_bearing", [None] * len(cells))
    return [pd.DataFrame(json.loads(text)) if isinstance(text, str) else None for text in stored]


def _compare_over_bearings(first: list[Any], second: list[Any]) -> dict[str, Any]:
    """Compare two models, given the `Score.by_bearing` of each of their fits."""
    if any(counts is None for counts in first + second):
        raise InputError(
            "A result has no by_bearing counts. Score the models on Windows, not on "
            "an array, or run the grid again."
        )
    if list(map(_get_test_set, first)) != list(map(_get_test_set, second)):
        raise InputError(_NOT_PAIRED_MESSAGE)
    a, b = _compute_bearing_contributions(first), _compute_bearing_contributions(second)
    weights = _build_jackknife_weights(a.index)
    jackknife = _compute_weighted_accuracy(a, weights) - _compute_weighted_accuracy(b, weights)
    return _compute_t_interval(a["achieved"].sum(), b["achieved"].sum(), jackknife, "bearings")


def _get_test_set(counts: pd.DataFrame) -> set[tuple[str, str, int]]:
    return set(zip(counts["bearing"], counts["label"], counts["windows"], strict=True))


def _compare_over_seeds(first: pd.DataFrame, second: pd.DataFrame) -> dict[str, Any]:
    a, b = first["balanced_accuracy"], second["balanced_accuracy"]
    differences = a - b
    jackknife = (differences.sum() - differences) / (len(differences) - 1)
    return _compute_t_interval(a.mean(), b.mean(), jackknife, "seeds")


def _compute_t_interval(
    first: float, second: float, jackknife: pd.Series, sample_unit: str
) -> dict[str, Any]:
    """Return a result row. ``jackknife`` holds the score difference without each sample in turn."""
    difference, count = first - second, len(jackknife)
    margin, p = np.nan, np.nan
    if count > 1:
        standard_error = np.sqrt((count - 1) * jackknife.var(ddof=0))
        t_distribution = stats.t(count - 1)
        margin = t_distribution.interval(_CONFIDENCE_LEVEL)[1] * standard_error
        if standard_error > _MIN_STANDARD_ERROR:
            p = 2 * t_distribution.sf(abs(difference) / standard_error)
    return {
        "first": first,
        "second": second,
        "difference": difference,
        # With few samples, the t interval can exceed the possible range of a difference.
        "low": np.maximum(difference - margin, -1),
        "high": np.minimum(difference + margin, 1),
        "p": p,
        sample_unit: count,
    }


def learning_curve(
    model: "NetworkClassifier", task: Task, *, seeds: Iterable[int] = (0, 1, 2), stages: int = 7
) -> pd.DataFrame:
    """Score a network on the test windows at several stages of training, without affecting it.

    Parameters
    ----------
    model : a network
        A clone is trained for each seed.
    task : Task
    seeds : list of int
    stages : int
        The number of evenly spaced scores per seed.

    Returns
    -------
    DataFrame
        A row for each ``seed`` and number of ``steps``, with the scores and their split.
        ``fl.plot.learning_curves`` draws it.

    Examples
    --------
    >>> import faultlib as fl
    >>> data = fl.rigs.planetary(n_bearings=2)
    >>> task = fl.protocols.supervised_task(data, length=256, n_train=10, n_test=5)
    >>> fl.learning_curve(fl.SoftmaxCNN(steps=4), task, seeds=[0], stages=2)["steps"].tolist()
    [2, 4]
    """
    rows = []
    for seed in seeds:
        network = clone(model).set_params(random_state=seed)
        for progress in network.staged_fit(task.train, task.labels, stages=stages):
            row = {"seed": seed, "steps": len(network.loss_history_)}
            if hasattr(network, "n_passes_"):
                row["passes"] = round(progress * network.n_passes_, 2)
            rows.append(row | score(network, task.test).as_row())
    return pd.DataFrame(rows)
