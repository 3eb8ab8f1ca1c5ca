"""Train/test splits and cross-validation folds that share no bearing, recording or sample.

Each class gets the strictest separation that its data allow: by bearing, else by recording, else by
time. A *group* is a bearing or a source recording, and a *row* is the index of a window.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.dataset import Windows
from faultlib.core.labels import UNLABELED, get_classes, validate_label, validate_label_shape
from faultlib.core.locations import WindowLocations
from faultlib.core.validation import (
    InputError,
    validate_choice,
    validate_fraction,
    validate_integer,
    validate_type,
)

LEAKING = "random (leaks)"
# The possible separations between a class's test windows and the training windows, weakest first.
SEPARATION_LEVELS = (LEAKING, "time", "recording", "bearing")
_UNASSIGNED, _TRAIN, _TEST = -1, 0, 1


def group_rows(groups: np.ndarray, rows: np.ndarray) -> dict[int, np.ndarray]:
    """Partition ``rows`` by ``groups[rows]``, preserving their order."""
    indices: dict[Any, Any] = pd.Series(rows).groupby(groups[rows]).indices
    return {int(group): rows[members] for group, members in indices.items()}


def split(
    windows: Windows,
    *,
    test_size: float = 0.3,
    by: str = "bearing",
    random_state: int | None = 0,
) -> tuple[Windows, Windows]:
    """Split windows into a training and a test set, class by class.

    If a class has several bearings, whole bearings are held out; else whole recordings; else the
    end of its recording, and windows that cross the boundary are dropped. Unlabeled windows go to
    the training set unless their bearing is held out. Crops, copies and exported segments of a
    recording count as that recording. Recordings with a bearing in common, such as ``A+B`` and
    ``A+C``, are held out together.

    Parameters
    ----------
    windows : Windows
        From `Dataset.windows`.
    test_size : float
        The fraction of each class's bearings, recordings or time that is held out.
    by : {"bearing", "recording", "time", "random"}
        The strictest separation to try. ``"random"`` is the papers' split, and it leaks: test
        windows overlap or are adjacent to training windows.
    random_state : int or None
        Seed for selecting the bearings or recordings.

    Returns
    -------
    train, test : Windows
        In both, ``.split`` maps each class to the separation that it got.

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.load("planetary").windows())
    >>> test.split["inner"]
    'bearing'
    """
    train_size = 1 - validate_fraction("test_size", test_size)
    locations = _locate_windows(windows, by)
    rng = np.random.default_rng(random_state)
    train, test = _split_rows(windows, locations, train_size, by, rng)
    separation = classify_row_separation(locations, windows.labels, train, test, by)
    return replace(windows[train], split=separation), replace(windows[test], split=separation)


def _locate_windows(windows: Windows, by: str) -> WindowLocations:
    """Validate the arguments common to `split` and `Splitter`, and locate ``windows``."""
    validate_type(windows, Windows, "data.windows(...), which records each window's source")
    validate_choice("by", by, ("bearing", "recording", "time", "random"))
    return WindowLocations.from_windows(windows)


def _split_rows(
    windows: Windows,
    locations: WindowLocations,
    train_size: float,
    by: str,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the training rows and the test rows."""
    classes, class_names = _encode_classes(windows.labels, len(windows))
    rows_by_class = group_rows(classes, np.flatnonzero(classes >= 0))
    subset = np.full(len(windows), _UNASSIGNED)

    if by == "random":
        for rows in rows_by_class.values():
            subset[rows] = _TRAIN
            subset[_select_test_items(rng.permutation(rows), train_size)] = _TEST
        rows_by_class = {}
    # Each grouping assigns the classes that it can split. The remaining classes are split in time.
    for groups in locations.get_groupings(by):
        rows_by_class = _hold_out_groups(groups, rows_by_class, subset, train_size, rng)
    for rows in rows_by_class.values():
        for source_rows in group_rows(locations.source, rows).values():
            starts = locations.start[source_rows]
            boundary = _select_test_items(np.unique(starts), train_size)[0]
            subset[source_rows] = np.where(starts >= boundary, _TEST, _TRAIN)

    # Unlabeled windows go to the test set if their whole recording or bearing is held out.
    is_unlabeled = subset == _UNASSIGNED
    for groups in locations.get_groupings("bearing")[::-1]:
        test_groups = np.setdiff1d(groups[subset == _TEST], groups[subset == _TRAIN])
        subset[is_unlabeled & np.isin(groups, test_groups)] = _TEST
    is_test = subset == _TEST
    is_train = ~locations.find_overlapping(is_test)
    if by == "random":
        is_train |= subset == _TRAIN
    else:
        _check_training_classes(
            classes, class_names, is_train, windows.length, "a smaller test_size"
        )
    return np.flatnonzero(is_train), np.flatnonzero(is_test)


def _hold_out_groups(
    groups: np.ndarray,
    rows_by_class: dict[int, np.ndarray],
    subset: np.ndarray,
    train_size: float,
    rng: np.random.Generator,
) -> dict[int, np.ndarray]:
    """Fill ``subset`` for the classes that can be split by group, and return the other classes.

    A group is in the same subset for all classes: one bearing can be first healthy, then worn.
    """
    groups_by_class = {code: np.unique(groups[rows]) for code, rows in rows_by_class.items()}
    # A class's only group must be in the training set.
    is_tested: dict[int, bool] = {
        class_groups[0]: False
        for class_groups in groups_by_class.values()
        if len(class_groups) == 1
    }
    remaining = {}
    # Classes with the fewest groups are the most constrained, so they go first.
    for code in sorted(rows_by_class, key=lambda code: len(groups_by_class[code])):
        rows = rows_by_class[code]
        shuffled = rng.permutation(groups_by_class[code])
        selected = _select_test_items(shuffled, train_size)
        # Groups held out for an earlier class count towards this class's test fraction.
        missing_count = len(selected) - sum(is_tested.get(group, False) for group in shuffled)
        selected_first = np.r_[selected, shuffled[: -len(selected)]]
        unassigned = [group for group in selected_first if group not in is_tested]
        proposal = is_tested | {group: i < missing_count for i, group in enumerate(unassigned)}
        test_groups = [group for group in shuffled if proposal[group]]
        if 0 < len(test_groups) < len(shuffled):
            is_tested = proposal
            subset[rows] = np.where(np.isin(groups[rows], test_groups), _TEST, _TRAIN)
        else:
            remaining[code] = rows
    return remaining


def _select_test_items(items: np.ndarray, train_size: float) -> np.ndarray:
    """Return the last ``1 - train_size`` of ``items``: at least one, and not all of several."""
    train_count = max(int(len(items) * train_size + 0.5), 1)
    return items[min(train_count, len(items) - 1) :]


def _encode_classes(y: Any, window_count: int) -> tuple[np.ndarray, list[Any]]:
    """Return each window's class code (-1 if unlabeled) and the class names.

    If no window is labeled, all form one class. ``y`` may be numeric, as some scikit-learn tools
    pass encoded labels.
    """
    values = validate_label_shape(y, window_count)
    labels = [validate_label(value) if isinstance(value, str) else value for value in values]
    classes, names = pd.factorize(np.array(labels, dtype=object), sort=True)
    return (classes, list(names)) if len(names) else (np.zeros(window_count, int), [UNLABELED])


def _check_training_classes(
    classes: np.ndarray, class_names: list[Any], train: np.ndarray, window_length: int, remedy: str
) -> None:
    """Raise `InputError` if a class has no window in ``train`` (indices or a mask)."""
    missing = np.setdiff1d(classes[classes >= 0], classes[train])
    if len(missing):
        code = missing[0]
        raise InputError(
            f"The {np.sum(classes == code)} windows of {class_names[code]!r} cannot be split in "
            f"time: all overlap the test segment. Use windows shorter than {window_length} "
            f"samples, {remedy}, or a longer recording."
        )


def classify_separation(train: Windows, test: Windows, by: str = "") -> dict[str, str]:
    """Return each test class's actual separation from ``train``, one of `SEPARATION_LEVELS`."""
    locations = WindowLocations.from_windows(train, test)
    labels = np.concatenate([train.labels, test.labels])
    train_rows, test_rows = np.split(np.arange(len(labels)), [len(train)])
    return classify_row_separation(locations, labels, train_rows, test_rows, by)


def classify_row_separation(
    locations: WindowLocations,
    labels: np.ndarray,
    train: np.ndarray,
    test: np.ndarray,
    by: str = "",
) -> dict[str, str]:
    """As `classify_separation`, for rows ``train`` and ``test`` of one set of windows."""
    shares_samples = locations.find_overlapping(train)
    shares_source = np.isin(locations.source, locations.source[train])
    shares_bearing = locations.find_sharing_bearing(train)
    # A training recording without a bearing id might be from the held-out bearing.
    used_rows = np.r_[train, test]
    labels_without_id = set(labels[used_rows][~locations.has_bearing_ids[used_rows]])
    test_labels = labels[test]
    separation = {}
    for label in get_classes(test_labels):
        rows = test[test_labels == label]
        if by == "random" or shares_samples[rows].any():
            separation[label] = LEAKING
        elif shares_source[rows].any():
            separation[label] = "time"
        elif shares_bearing[rows].any() or label in labels_without_id:
            separation[label] = "recording"
        else:
            separation[label] = "bearing"
    return separation


class Splitter:
    """A scikit-learn cross-validator (``cv=``) with the same separation as `split`.

    Each fold holds out a different part of each class's bearings, recordings or time, and every
    window is tested in exactly one fold. If a class has fewer bearings than folds, some are held
    out more than once: each of those folds tests a part of the bearing and trains on none of it.

    Parameters
    ----------
    n_splits : int
        The number of folds.
    by, random_state
        As for `split`, but ``random_state`` cannot be None: every call must give the same folds.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.planetary(n_bearings=3).windows(seconds=1)
    >>> [len(test) for train, test in fl.Splitter(3).split(windows)]
    [40, 40, 40]
    """

    def __init__(self, n_splits: int = 3, *, by: str = "bearing", random_state: int = 0) -> None:
        self.n_splits = validate_integer("n_splits", n_splits, 2)
        self.by = by
        self.random_state = validate_integer("random_state", random_state, 0)

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        """Return the number of folds."""
        return self.n_splits

    def split(
        self, X: Windows, y: Any = None, groups: Any = None
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yield the training and test indices of each fold. ``y`` defaults to ``X.labels``."""
        locations = _locate_windows(X, self.by)
        classes, class_names = _encode_classes(X.labels if y is None else y, len(X))
        rng = np.random.default_rng(self.random_state)
        folds = FoldAssignment(locations, classes, self.n_splits, self.by, rng)
        filled_count = len(np.unique(folds.test_fold))
        if filled_count < self.n_splits:
            raise InputError(
                f"n_splits is {self.n_splits}, but the {len(X)} windows fill only {filled_count} "
                "folds. Use fewer folds, or shorter windows."
            )
        for fold in range(self.n_splits):
            train, test = folds.get_rows(fold)
            _check_training_classes(classes, class_names, train, X.length, "more folds")
            yield train, test

    def __repr__(self) -> str:
        return f"Splitter({self.n_splits}, by={self.by!r}, random_state={self.random_state})"


class FoldAssignment:
    """Assigns each class's bearings, else its recordings, else its time segments to folds.

    Parameters
    ----------
    locations : WindowLocations
    classes : int array, (window,)
        Class codes from 0; -1 for an unlabeled window.
    fold_count : int
    by : str
        The strictest separation to try, as for `split`.
    rng : numpy.random.Generator

    Attributes
    ----------
    test_fold : int array, (window,)
        The one fold that tests each window.
    """

    def __init__(
        self,
        locations: WindowLocations,
        classes: np.ndarray,
        fold_count: int,
        by: str,
        rng: np.random.Generator,
    ) -> None:
        self._locations = locations
        self._classes = classes
        self._fold_count = fold_count
        self._is_random = by == "random"
        self.test_fold = np.full(len(classes), _UNASSIGNED)
        # (window, fold): whether the fold holds out the window's group. A group that several folds
        # hold out is tested in parts, and excluded from training in all of them.
        self._is_held_out = np.zeros((len(classes), fold_count), dtype=bool)
        if self._is_random:
            shuffled = rng.permutation(len(classes))
            stratified = shuffled[np.argsort(classes[shuffled], kind="stable")]
            self.test_fold[stratified] = np.arange(len(classes)) % fold_count
        else:
            for groups in locations.get_groupings(by):
                self._assign_by_group(groups, rng)
            self._assign_by_time()

    def get_rows(self, fold: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the training rows and the test rows of ``fold``."""
        is_test = self.test_fold == fold
        is_excluded = is_test | self._is_held_out[:, fold]
        if not self._is_random:
            is_excluded |= self._locations.find_overlapping(is_test)
        return np.flatnonzero(~is_excluded), np.flatnonzero(is_test)

    def _get_unassigned_rows(self) -> tuple[list[np.ndarray], np.ndarray]:
        """Return the rows without a fold: one array per class, and the unlabeled rows."""
        rows_by_class = group_rows(self._classes, np.flatnonzero(self.test_fold == _UNASSIGNED))
        unlabeled = rows_by_class.pop(-1, np.zeros(0, dtype=int))
        return list(rows_by_class.values()), unlabeled

    def _assign_by_group(self, groups: np.ndarray, rng: np.random.Generator) -> None:
        """Assign folds to the classes that can be split by ``groups``."""
        rows_by_class, unlabeled = self._get_unassigned_rows()
        groups_by_class = [rng.permutation(np.unique(groups[rows])) for rows in rows_by_class]
        splittable = [class_groups for class_groups in groups_by_class if len(class_groups) > 1]
        is_held_out = _distribute_groups(splittable, groups.max() + 1, self._fold_count)
        is_assigned = np.zeros(len(is_held_out), dtype=bool)
        for class_groups, rows in zip(groups_by_class, rows_by_class, strict=True):
            has_fold_without_training = is_held_out[class_groups].all(axis=0).any()
            if len(class_groups) > 1 and not has_fold_without_training:
                is_assigned[class_groups] = True
                self._assign_rows(rows, groups, is_held_out)
        # Unlabeled windows take their group's folds. A group with no label is assigned to one fold.
        unlabeled_groups = np.setdiff1d(groups[unlabeled], groups[self._classes >= 0])
        is_held_out[unlabeled_groups, np.arange(len(unlabeled_groups)) % self._fold_count] = True
        is_assigned[unlabeled_groups] = True
        self._assign_rows(unlabeled[is_assigned[groups[unlabeled]]], groups, is_held_out)

    def _assign_rows(self, rows: np.ndarray, groups: np.ndarray, is_held_out: np.ndarray) -> None:
        """Divide each group's ``rows`` equally among the folds that hold the group out."""
        self._is_held_out[rows] = is_held_out[groups[rows]]
        for group, members in group_rows(groups, rows).items():
            folds = np.flatnonzero(is_held_out[group])
            self.test_fold[members] = folds[np.arange(len(members)) * len(folds) // len(members)]

    def _assign_by_time(self) -> None:
        """Divide each source that is still unassigned into one time segment per fold."""
        rows_by_class, unlabeled = self._get_unassigned_rows()
        sources, starts = self._locations.source, self._locations.start
        next_fold = 0
        for class_rows in rows_by_class:
            for rows in group_rows(sources, class_rows).values():
                unique_starts, rank = np.unique(starts[rows], return_inverse=True)
                if len(unique_starts) >= self._fold_count:
                    self.test_fold[rows] = rank * self._fold_count // len(unique_starts)
                else:  # fewer windows than folds: continue round-robin across such sources
                    self.test_fold[rows] = (next_fold + rank) % self._fold_count
                    next_fold += len(unique_starts)
        # An unlabeled window takes the fold of the nearest labeled one, which minimizes the number
        # of training windows lost to overlap.
        labeled_by_source = group_rows(sources, np.flatnonzero(self._classes >= 0))
        for source, rows in group_rows(sources, unlabeled).items():
            if source in labeled_by_source:
                labeled = labeled_by_source[source]
                labeled = labeled[np.argsort(starts[labeled])]
                midpoints = (starts[labeled[1:]] + starts[labeled[:-1]]) / 2
                nearest = labeled[np.searchsorted(midpoints, starts[rows])]
                self.test_fold[rows] = self.test_fold[nearest]
            else:
                self.test_fold[rows] = source % self._fold_count


def _distribute_groups(
    groups_by_class: list[np.ndarray], group_count: int, fold_count: int
) -> np.ndarray:
    """Return a (group, fold) mask of the folds that hold out each group.

    A group has the same folds for all classes: one bearing can be first healthy, then worn.
    """
    groups_by_class = sorted(groups_by_class, key=len)
    group_counts = np.array([len(class_groups) for class_groups in groups_by_class])
    classes_by_group = defaultdict(list)
    for code, class_groups in enumerate(groups_by_class):
        for group in class_groups:
            classes_by_group[group].append(code)
    is_held_out = np.zeros((group_count, fold_count), dtype=bool)
    held_out_counts = np.zeros((len(groups_by_class), fold_count), dtype=int)  # (class, fold)

    def is_required_for_training(group: int) -> np.ndarray:
        """Return, per fold, whether ``group`` is the last training group of one of its classes."""
        codes = classes_by_group[group]
        training_counts = group_counts[codes, None] - held_out_counts[codes]
        return training_counts.min(axis=0) <= 1

    def hold_out_group(group: int, fold: int) -> None:
        is_held_out[group, fold] = True
        held_out_counts[classes_by_group[group], fold] += 1

    for group, codes in classes_by_group.items():
        # Prefer a fold that keeps training data for every class. Break ties by the fewest held-out
        # groups of this group's rarest class, then of all its classes, then of all classes.
        criteria = [
            is_required_for_training(group),
            held_out_counts[codes[0]],
            held_out_counts[codes].sum(axis=0),
            held_out_counts.sum(axis=0),
        ]
        hold_out_group(group, np.lexsort(criteria[::-1])[0])
    # With more folds than groups, some are held out again, so that each fold tests each class.
    for code, class_groups in enumerate(groups_by_class):
        for fold in np.flatnonzero(held_out_counts[code] == 0).tolist():
            candidates = [
                group for group in class_groups if not is_required_for_training(group)[fold]
            ]
            if candidates:
                hold_out_group(min(candidates, key=lambda group: is_held_out[group].sum()), fold)
    return is_held_out
