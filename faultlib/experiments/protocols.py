"""Experimental protocols: data preparation, and tasks that define the training and test windows.

The generic tasks come first, then the named protocols on public recordings that `evaluate` runs.
"""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from numbers import Integral
from os import PathLike
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd

from faultlib.core.dataset import Dataset, Windows, align_channels, find_common_channels
from faultlib.core.labels import NORMAL, get_classes, is_labeled, is_normal
from faultlib.core.locations import WindowLocations
from faultlib.core.recording import Recording
from faultlib.core.splitting import classify_separation, split
from faultlib.core.validation import (
    InputError,
    format_list,
    validate_choice,
    validate_fraction,
    validate_integer,
)
from faultlib.datasets.load import load

__all__ = ["Task", "held_out", "supervised_task", "table6", "table6_task"]

logger = logging.getLogger(__name__)

# Five windows of 128 samples, the minimum for a meaningful result.
_MIN_SAMPLE_COUNT = 640
# All recordings are resampled to the lowest rate, and windows must fit the shortest recording. So a
# recording is excluded if the median rate or duration exceeds its own by more than these factors.
_MAX_RATE_RATIO = 10
_MAX_DURATION_RATIO = 4

# Windows per fault class in Table 6. The healthy class has `_HEALTHY_FACTOR` times as many.
_TRAIN_WINDOW_COUNT, _TEST_WINDOW_COUNT, _HEALTHY_FACTOR = 880, 220, 5
# Labelled windows per fault class in the four groups of Table 6's data sets.
_LABEL_COUNTS = (660, 330, 165, 80)
# Approximate number of window offsets in the rarest class: twice the maximum that a task draws.
_CANDIDATE_COUNT = 12_000

# CWRU file numbers at no load. The next three numbers after a fault's are its loads 1 to 3.
_CWRU_HEALTHY_FILE = 97
_SIX_CLASS_FAULT_FILES = (105, 118, 130, 278, 282)
# The drive end's inner race, ball and outer race, with three defect sizes.
_DRIVE_END_FAULT_FILES = (105, 118, 130, 169, 185, 197, 209, 222, 234)
_CWRU_LOAD_COUNT = 4
_CWRU_SENSOR_LOCATIONS = {"DE": "drive end", "FE": "fan end"}
_CWRU_FS = 12_000
# Duration of the shortest CWRU recording at that rate, rounded down.
_CWRU_SECONDS = 10
CWRU_FAULT_PARTS = ("inner", "outer", "ball")
_HIT_SM_FAULT_PARTS = ("inner", "outer")
# In the new-type protocol, the training part of each healthy HIT-SM recording. The rest is tested.
_HEALTHY_TRAINING_SECONDS = 3


@dataclass(frozen=True, eq=False)
class Task:
    """The training windows and labels that a model receives, and its test windows.

    Attributes
    ----------
    train, test : Windows
    labels : object array, (window,)
        The training labels; None for an unlabeled window.
    details : dict
        Text and numbers that describe the task. Each becomes a column of a grid's results.

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.rigs.planetary(n_bearings=2).windows(4096))
    >>> task = Task.of(train, train.labels, test)
    >>> fl.score(task.fit(fl.SpectrumClassifier()), task.test).held_out
    'bearing'
    """

    train: Windows
    labels: np.ndarray
    test: Windows
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(cls, train: Windows, labels: np.ndarray, test: Windows, *, by: str = "") -> Self:
        """Create a task, and set the windows' ``split`` to their actual separation.

        ``by="random"`` always marks the split as leaking.
        """
        separation = classify_separation(train, test, by)
        return cls(replace(train, split=separation), labels, replace(test, split=separation))

    def fit(self, estimator: Any, cache: str | PathLike[str] | None = None) -> Any:
        """Fit a clone of ``estimator``, with the unlabeled windows only if it ``uses_unlabeled``.

        ``cache`` is a directory of fits, as for `fit_cached`.
        """
        # Imported here, so that `prepare` does not import scikit-learn.
        from faultlib.models.fitting import fit_cached

        is_used = is_labeled(self.labels) | getattr(estimator, "uses_unlabeled", False)
        return fit_cached(estimator, self.train[is_used], self.labels[is_used], cache)


def ensure_list(value: Any) -> list[Any]:
    """Return the items of an iterable, or a list of one scalar or string."""
    return list(value) if pd.api.types.is_list_like(value) else [value]


def select_comparable(data: Dataset, ample_seconds: float = 2.5) -> Dataset:
    """Return the recordings and channels that can be windowed together, and log the exclusions.

    A recording of at least ``ample_seconds`` is never too short. The default fits five windows of
    half a second.
    """
    if data.unreadable:
        logger.warning(
            "Excluded as unreadable (fl.check gives the reasons): %s.", format_list(data.unreadable)
        )
    for omission in data.omissions():
        logger.warning("%s", omission)

    table = data.table
    has_low_rate = table["fs"] < table["fs"].median() / _MAX_RATE_RATIO
    min_seconds = _compute_min_seconds(table, table["fs"][~has_low_rate].min(), ample_seconds)
    is_short = ~has_low_rate & (table["seconds"] < min_seconds)
    is_excluded = has_low_rate | is_short
    if is_excluded.all():
        raise InputError(f"No recording has {_MIN_SAMPLE_COUNT} samples. Supply longer ones.")
    exclusions = {
        f"sampled over {_MAX_RATE_RATIO} times slower than the median": has_low_rate,
        "too short": is_short,
    }
    for reason, mask in exclusions.items():
        if mask.any():
            names = format_list(map(data.name_of, np.flatnonzero(mask)))
            logger.warning("Excluded as %s: %s.", reason, names)
    data, common = select_common_channels(data[~is_excluded])
    if common is not None:
        logger.warning(
            "The recordings differ in their channels, so only %s is used. "
            "The manifest's channels column selects others.",
            format_list(common) or "the first of each",
        )
    return data


def _compute_min_seconds(table: pd.DataFrame, fs: float, ample_seconds: float) -> float:
    """Return the duration below which a recording is excluded.

    One short recording must not shorten all windows, but each class keeps its longest recording.
    """
    lower_bound = _MIN_SAMPLE_COUNT / fs
    longest_by_class = table.groupby("label")["seconds"].max()
    usable = longest_by_class[longest_by_class >= lower_bound]
    threshold = min(ample_seconds, table["seconds"].median() / _MAX_DURATION_RATIO, *usable)
    return max(lower_bound, threshold)


def select_common_channels(data: Dataset) -> tuple[Dataset, list[str] | None]:
    """Return ``data`` with channels that can be aligned, and the names of the selected channels.

    The names are None if all channels are kept, and empty if each recording keeps only its first.
    """
    try:
        align_channels(list(data))
    except InputError:
        common = find_common_channels(list(data))
        return data.with_recordings(rec.pick(common or 0) for rec in data), common
    return data, None


def held_out(
    data: Dataset,
    length: int | None = None,
    *,
    seconds: float = 0.5,
    per_class: int = 400,
    random_state: int = 0,
) -> tuple[Windows, Windows]:
    """Cut and `split` windows as the notebooks do, with at most ``per_class`` of each class.

    Windows of ``length`` samples overlap by half, and the training windows are consecutive, so that
    together they resolve fault frequencies. Windows of ``seconds`` overlap by three quarters. Both
    kinds are shortened if a recording would have fewer than five.

    Parameters
    ----------
    data : Dataset
    length : int, optional
        Window length in samples.
    seconds : float
        Window duration, used if ``length`` is None.
    per_class : int
        Maximum number of windows per class in each of the two sets.
    random_state : int

    Returns
    -------
    train, test : Windows

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = held_out(fl.rigs.planetary(n_bearings=2), per_class=10)
    >>> train.shape
    (40, 1, 7680)
    """
    window_length = data.window_length(length, seconds=seconds)
    windows = data.windows(window_length, hop=window_length // (2 if length else 4))
    train, test = split(windows, random_state=random_state)
    return train.sample(per_class, consecutive=bool(length)), test.sample(per_class)


def hide_labels(
    windows: Windows, *, keep: float = 0.2, missing: Iterable[str] | int = ()
) -> np.ndarray:
    """Return labels for only the start of each recording, and none for the ``missing`` classes.

    Parameters
    ----------
    windows : Windows
    keep : float
        The fraction of each recording's windows that keep their label.
    missing : list of str, or int
        The classes that lose all labels: their names, or their number, counted from the last
        class. A number never includes the healthy class or, if there is none, the first class.

    Returns
    -------
    object array, (window,)
        None where the label is hidden.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.planetary(n_bearings=1)[:2].windows(seconds=5)
    >>> fl.hide_labels(windows, keep=0.5, missing=["inner"]).tolist()
    ['normal', None, None, None]
    """
    labels = windows.labels
    if isinstance(missing, Integral | int):
        healthy_first = sorted(get_classes(labels), key=is_normal, reverse=True)
        last_first = healthy_first[1:][::-1]
        missing = last_first[: validate_integer("missing", missing, 0)]
    missing = ensure_list(missing)
    for label in missing:
        validate_choice("A class in missing", label, get_classes(labels))
    starts = pd.Series(windows.start).groupby(windows.recording)
    kept_count = np.ceil(validate_fraction("keep", keep) * starts.transform("size"))
    is_late = starts.rank(method="first") > kept_count
    labels[is_late.to_numpy() | pd.Series(labels).isin(missing).to_numpy()] = None
    return labels


def table6(data: Dataset) -> pd.DataFrame:
    """Return the labelled window counts of the data sets in the HB-SC-MCCNN paper's Table 6.

    Five fault classes give D1 to D28. Faults lose their labels in order from last to first.

    Parameters
    ----------
    data : Dataset
        With one healthy class, and at least one fault.

    Returns
    -------
    DataFrame
        A row for each data set, and a column for each class.

    Examples
    --------
    >>> import faultlib as fl
    >>> table6(fl.rigs.flywheel(n_bearings=1)).loc["D24"].tolist()
    [320, 0, 80, 80, 80, 80]
    """
    healthy = [label for label in data.classes if is_normal(label)]
    labels = dict.fromkeys(rec.label for rec in data if rec.label)
    faults = [label for label in labels if label not in healthy]
    if len(healthy) != 1 or not faults:
        raise InputError(
            f"Table 6 needs one 'normal' class and at least 1 fault; the data have "
            f"{format_list(data.classes) or 'no labels'}. Add or rename labels in the manifest."
        )
    fault_count = len(faults)
    # D1 to D4 label every fault, and D5 to D24 all but one.
    label_counts = [[count] * fault_count for count in _LABEL_COUNTS]
    for count in _LABEL_COUNTS:
        for missing in reversed(range(fault_count)):
            label_counts.append([0 if fault == missing else count for fault in range(fault_count)])
    # The healthy class has as many labels as all faults together, capped by its window count.
    rows = [
        [min(sum(fault_counts), _HEALTHY_FACTOR * max(fault_counts)), *fault_counts]
        for fault_counts in label_counts
        if any(fault_counts)
    ]
    # D25 to D28 lack two faults or more, and keep all the healthy labels of D1.
    max_count = _LABEL_COUNTS[0]
    for missing_count in range(min(2, fault_count), fault_count + 1):
        rows.append(
            [_HEALTHY_FACTOR * max_count]
            + [max_count] * (fault_count - missing_count)
            + [0] * missing_count
        )
    names = [f"D{number}" for number in range(1, len(rows) + 1)]
    return pd.DataFrame(rows, index=names, columns=[*healthy, *faults])


def table6_task(
    data: Dataset, name: str, *, length: int = 1024, by: str = "bearing", random_state: int = 0
) -> Task:
    """Draw one of the data sets of `table6` from ``data``.

    Test windows are held out by `split`. Labelled and unlabeled windows come from separate
    segments of the training recordings, each in proportion to its number of windows.

    Parameters
    ----------
    data : Dataset
    name : str
        A row of `table6`, such as "D4".
    length : int
        Window length in samples.
    by, random_state
        As for `split`.

    Returns
    -------
    Task
        880 training and 220 test windows of each fault, and five times as many healthy ones.

    Examples
    --------
    >>> import faultlib as fl
    >>> task = table6_task(fl.rigs.flywheel(n_bearings=1), "D24")
    >>> len(task.train), len(task.test)
    (8800, 2200)
    """
    label_counts = table6(data)
    validate_choice("name", name, label_counts.index)
    rng = np.random.default_rng(random_state)
    candidates = _cut_candidate_windows(data, length)
    train, test = split(candidates, test_size=0.2, by=by, random_state=random_state)
    labeled_parts, unlabeled_parts, test_parts = [], [], []
    train_labels, test_labels = train.labels, test.labels
    for label, count in label_counts.loc[name].items():
        weight = _HEALTHY_FACTOR if is_normal(label) else 1
        class_windows = train[train_labels == label]
        early, late = (
            _split_by_time(class_windows, count / (weight * _TRAIN_WINDOW_COUNT))
            if count
            else (class_windows, class_windows)
        )
        labeled_parts.append(_draw_windows(early, count, rng))
        unlabeled_parts.append(_draw_windows(late, weight * _TRAIN_WINDOW_COUNT - count, rng))
        test_parts.append(
            _draw_windows(test[test_labels == label], weight * _TEST_WINDOW_COUNT, rng)
        )
    # Shuffle, so that a window's index does not reveal its hidden class.
    train = Windows.followed_by(*labeled_parts, *unlabeled_parts)
    labels = train.labels
    labels[sum(map(len, labeled_parts)) :] = None
    order = rng.permutation(len(train))
    return Task.of(train[order], labels[order], Windows.followed_by(*test_parts), by=by)


def supervised_task(
    data: Dataset,
    *,
    length: int | None = None,
    seconds: float = 0.5,
    snr_db: float | None = None,
    n_train: int = 400,
    n_test: int = 70,
    by: str = "bearing",
    random_state: int = 0,
) -> Task:
    """Draw the WSC-CNN paper's task: fully labelled, class-balanced windows with optional noise.

    Parameters
    ----------
    data : Dataset
    length : int, optional
        Window length in samples.
    seconds : float
        Window duration, used if ``length`` is None.
    snr_db : float, optional
        Signal-to-noise ratio in dB of added white noise, drawn independently for each window.
    n_train, n_test : int
        Windows per class, at random offsets. Windows within one set may overlap each other.
    by, random_state
        As for `split`.

    Returns
    -------
    Task

    Examples
    --------
    >>> import faultlib as fl
    >>> supervised_task(fl.rigs.planetary(n_bearings=2), n_train=5).train.shape
    (20, 1, 7680)
    """
    candidates = _cut_candidate_windows(data, length, seconds if length is None else None)
    if snr_db is not None:
        candidates = candidates.with_noise(snr_db, random_state=random_state)
    train, test = split(candidates, by=by, random_state=random_state)
    train = train.sample(n_train, random_state=random_state)
    return Task.of(train, train.labels, test.sample(n_test, random_state=random_state), by=by)


def _cut_candidate_windows(
    data: Dataset, length: int | None, seconds: float | None = None
) -> Windows:
    """Return labelled windows with a hop small enough to approximate uniformly random offsets."""
    fs = min(rec.fs for rec in data)
    class_seconds = data.table.groupby("label")["seconds"].sum()
    if class_seconds.empty:
        raise InputError("The data have no labels; a task needs at least 1. Add them first.")
    hop = max(1, int(class_seconds.min() * fs / _CANDIDATE_COUNT))
    windows = data.windows(length, hop, seconds=seconds)
    return windows[is_labeled(windows.labels)]


def _split_by_time(windows: Windows, early_fraction: float) -> tuple[Windows, Windows]:
    """Split each source recording's windows into early and late ones that share no sample."""
    locations = WindowLocations.from_windows(windows)
    starts = pd.Series(locations.start).groupby(locations.source)
    first, last = starts.transform("min").to_numpy(), starts.transform("max").to_numpy()
    length = (locations.stop - locations.start).max()
    if (last - first < length).any():
        raise InputError(
            "A recording is too short for disjoint labelled, unlabeled and test windows of "
            f"{windows.length} samples. Use shorter windows or longer recordings."
        )
    offset, boundary = locations.start - first, early_fraction * (last - first - length)
    return windows[offset <= boundary], windows[offset >= boundary + length]


def _draw_windows(windows: Windows, count: int, rng: np.random.Generator) -> Windows:
    return windows[np.sort(rng.choice(len(windows), count, replace=count > len(windows)))]


def load_six_class(*, pooled: bool = False) -> Dataset:
    """Load six CWRU classes with both sensors: at no load, or if ``pooled`` at all four loads."""
    data = _load_cwru(_SIX_CLASS_FAULT_FILES, load_count=_CWRU_LOAD_COUNT if pooled else 1)
    return Dataset(data, name="CWRU six-class")


def load_weak_fault() -> Dataset:
    """Load four CWRU classes at no load, with the drive-end sensor."""
    data = _load_cwru(_SIX_CLASS_FAULT_FILES[:3], load_count=1)
    return Dataset([rec.pick("DE") for rec in data], name="CWRU weak-fault")


def load_drive_end() -> Dataset:
    """Load the classes of `load_weak_fault`, with three bearings per fault at four loads."""
    data = _load_cwru(_DRIVE_END_FAULT_FILES, load_count=_CWRU_LOAD_COUNT)
    return Dataset([rec.pick("DE") for rec in data], name="CWRU drive end")


def _load_cwru(fault_files: Iterable[int], load_count: int) -> Dataset:
    """Load the healthy file at no load, and ``fault_files`` at the first ``load_count`` loads."""
    numbers = [_CWRU_HEALTHY_FILE]
    for first in fault_files:
        numbers += range(first, first + load_count)
    return load("builtin:cwru", files=[f"{number}.mat" for number in numbers])


def load_cwru_sensor_windows() -> Windows:
    """Load ten one-second windows from each sensor of the 72 CWRU fault recordings at 12 kHz.

    A sensor is assigned the bearing at its own end, and is healthy if the fault is at the other.
    """
    signals = []
    for rec in load("builtin:cwru"):
        if rec.fs != _CWRU_FS:
            continue
        for channel, sensor_location in _CWRU_SENSOR_LOCATIONS.items():
            fault_location, _, part = str(rec.label).partition("/")
            is_faulty = fault_location == sensor_location
            sensor = rec.pick(channel)
            signals.append(
                Recording(
                    sensor.data[:, : _CWRU_SECONDS * _CWRU_FS],
                    rec.fs,
                    rpm=rec.rpm,
                    bearing=sensor.bearings[0],
                    label=part if is_faulty else NORMAL,
                    bearing_id=rec.bearing_id if is_faulty else f"{channel}_healthy",
                    name=f"{rec.name} {channel}",
                )
            )
    return Dataset(signals).windows(seconds=1)


def _generate_unseen_bearing_tasks(seeds: range) -> Iterator[Task]:
    """Hold out one of the three bearings of each end and part, and each healthy sensor in turn."""
    windows = load_cwru_sensor_windows()
    ids, labels = windows.each("bearing_id"), windows.labels
    ends = np.array([name.partition("_")[0] for name in ids])
    by_part_and_end = pd.Series(ids).groupby([labels, ends]).unique()
    for seed in seeds:
        rng = np.random.default_rng(seed)
        test_ids = [rng.choice(names) for names in by_part_and_end.drop(NORMAL)]
        for (healthy,) in by_part_and_end[NORMAL]:
            is_test = np.isin(ids, [*test_ids, healthy])
            yield Task.of(windows[~is_test], labels[~is_test], windows[is_test])


def build_other_rig_task(fs: float = _CWRU_FS) -> Task:
    """Train on CWRU and test on HIT-SM at ``fs`` Hz. The default suits fixed-rate estimators."""
    train = load_cwru_sensor_windows()
    return Task.of(train, train.labels, load("builtin:hit-sm").windows(seconds=1, fs=fs))


def _generate_new_type_tasks(seeds: range, hidden: str) -> Iterator[Task]:
    """Yield HIT-SM tasks without labels for ``hidden``, in 1 s windows with a hop of 0.25 s.

    The training set has two bearings of each fault at all speeds, and the start of the healthy
    recordings. The test set has the third bearings and the end of the healthy recordings. In the
    other classes, the first half of each training recording is labelled.
    """
    validate_choice("hidden", hidden, _HIT_SM_FAULT_PARTS)
    data = load("builtin:hit-sm")
    windows = data.windows(seconds=1, hop=round(data[0].fs / 4))
    ids, true_labels = windows.each("bearing_id"), windows.labels
    is_healthy = true_labels == NORMAL
    boundary = _HEALTHY_TRAINING_SECONDS * windows.length
    for seed in seeds:
        rng = np.random.default_rng(seed)
        test_ids = [rng.choice(np.unique(ids[true_labels == part])) for part in _HIT_SM_FAULT_PARTS]
        is_held_out = np.isin(ids, test_ids)
        is_train = np.where(is_healthy, windows.start + windows.length <= boundary, ~is_held_out)
        is_test = np.where(is_healthy, windows.start >= boundary, is_held_out)
        train = windows[is_train]
        labels = hide_labels(train, keep=0.5, missing=hidden)
        # Shuffle, so that a window's index does not reveal its hidden class.
        order = rng.permutation(len(train))
        yield Task.of(train[order], labels[order], windows[is_test])


def _generate_six_class_tasks(
    seeds: range, pooled: bool, labels: str, length: int
) -> Iterator[Task]:
    data = load_six_class(pooled=pooled)
    for seed in seeds:
        yield table6_task(data, labels, length=length, by="time", random_state=seed)


def _generate_weak_fault_tasks(seeds: range, snr_db: float | None) -> Iterator[Task]:
    data = load_weak_fault()
    return (supervised_task(data, snr_db=snr_db, random_state=seed) for seed in seeds)


def _generate_other_rig_tasks(seeds: range) -> Iterator[Task]:
    return (build_other_rig_task() for _ in seeds)


class EvaluationProtocol(NamedTuple):
    """A named protocol of `evaluate`.

    Attributes
    ----------
    generate_tasks : function
        Yields the tasks, given a range of seeds and the settings as keywords.
    default_settings : dict
    split : str
        What is held out.
    default_draws : int
        The default number of seeds.
    uses_auroc : bool
        Whether the metric is AUROC instead of balanced accuracy.
    """

    generate_tasks: Callable[..., Iterator[Task]]
    default_settings: dict[str, Any]
    split: str
    default_draws: int = 1
    uses_auroc: bool = False


PROTOCOLS = {
    "unseen-bearing": EvaluationProtocol(
        _generate_unseen_bearing_tasks, {}, "bearing", default_draws=50, uses_auroc=True
    ),
    "other-rig": EvaluationProtocol(_generate_other_rig_tasks, {}, "rig"),
    "six-class": EvaluationProtocol(
        _generate_six_class_tasks, {"pooled": False, "labels": "D1", "length": 1024}, "time"
    ),
    "weak-fault": EvaluationProtocol(_generate_weak_fault_tasks, {"snr_db": -10}, "time"),
    "new-type": EvaluationProtocol(
        _generate_new_type_tasks, {"hidden": "outer"}, "bearing (normal: time)"
    ),
}
