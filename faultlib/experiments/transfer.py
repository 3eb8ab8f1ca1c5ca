"""Transfer experiments between domains: groups of recordings by speed, load, machine or data set.

`transfer` prepares the recordings, assigns them to domains, builds a task for each source and
target, runs the tasks as a grid, and returns a `Transfer`.
"""

import copy
import html
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import pairwise, product
from numbers import Real
from os import PathLike
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.dataset import (
    MIN_WINDOWS_PER_RECORDING,
    Dataset,
    Windows,
    resolve_window_length,
)
from faultlib.core.findings import Finding, Messages, format_finding
from faultlib.core.labels import get_classes, is_normal, validate_label
from faultlib.core.locations import WindowLocations
from faultlib.core.recording import (
    ChannelSelection,
    Recording,
    format_recording_name,
    get_bearing_spellings,
    normalize_id,
)
from faultlib.core.runtime import import_plots
from faultlib.core.splitting import (
    SEPARATION_LEVELS,
    FoldAssignment,
    classify_row_separation,
    group_rows,
)
from faultlib.core.units import parse_number_candidates
from faultlib.core.validation import (
    InputError,
    format_count,
    format_list,
    validate_choice,
    validate_integer,
    validate_positive,
    validate_type,
)
from faultlib.datasets.load import load
from faultlib.experiments.grid import Grid
from faultlib.experiments.protocols import Task, ensure_list, select_common_channels
from faultlib.experiments.scoring import format_label_notes, format_mean_and_std, format_split
from faultlib.io.manifest import tokenize_heading
from faultlib.io.names import parse_quantity

DomainSelector = str | Sequence[str] | Callable[[Recording], Any]
LabelMapping = Mapping[str, str | None] | Callable[[str], str | None]

_ALL_LABELS = "all"
_ALL_OTHERS, _TARGET_ONLY = "all others", "target only"
# One fold each for a target's test, labelled and unlabeled windows.
_FOLD_COUNT = 3
# Ten shaft revolutions at 600 rpm, which the models that work in orders require.
_DEFAULT_WINDOW_SECONDS = 1.0
# More domains usually result from a measured value that differs in every recording.
_MAX_DOMAIN_COUNT = 12

# The metadata column with the name of a recording's data set.
_DATA_SET_COLUMN = "data set"
_RECORDING_ATTRIBUTES = ("rpm", "machine", "bearing_id", "fs")
# An induction motor's slip changes its speed by up to about this fraction as the load changes.
_DEFAULT_TOLERANCE = 0.03
# A recording whose maximum speed exceeds its minimum by this factor is in the domain "varying".
_VARYING_SPEED_RATIO = 1.2
_MISSING_VALUES = ("", "-", "?", "n/a", "na", "nan", "unknown")

# Joins several names in one cell of the results.
_NAME_SEPARATOR = "; "
_SETTING_COLUMNS = ("model", "labels", "unlabeled")
_MARK_SHARED, _MARK_UNCERTAIN, _MARK_MISSING_CLASS, _MARK_FEWER_LABELS = "*", "?", "†", "‡"
_LEGEND = {
    _MARK_SHARED: "Source and target share a bearing.",
    _MARK_UNCERTAIN: "They may share a bearing: some recordings have no bearing_id.",
    _MARK_MISSING_CLASS: "A tested class has no label in training.",
    _MARK_FEWER_LABELS: "The target has fewer labels available than were requested.",
}
MESSAGES: Messages = {
    "dropped_classes": lambda classes: f"Excluded by rename: {format_list(classes)}.",
    "unknown_domain": lambda names, column: (
        f"Excluded {format_count(len(names), 'recording')} without a known {column}: "
        f"{format_list(names)}."
    ),
    "short_recordings": lambda names, seconds: (
        f"Excluded {format_count(len(names), 'recording')} shorter than a window of "
        f"{seconds:.3g} s: {format_list(names)}."
    ),
    "different_channels": lambda channels: (
        "The recordings differ in their channels; "
        f"only {format_list(channels) or 'the first of each'} is used."
    ),
    "window_length": "Windows have {length} samples at {fs:g} Hz.",
    "resampled": lambda rates: (
        f"Recordings at {' and '.join(f'{rate:g}' for rate in rates)} Hz are resampled."
    ),
    "unlabeled_domains": lambda domains: (
        f"Domains without labels are neither source nor target: {format_list(domains)}."
    ),
}


def transfer(
    models: Any,
    data: Any,
    by: DomainSelector | None = None,
    *,
    labels: int | str | Sequence[int | str] = 0,
    unlabeled: bool | Sequence[bool] = False,
    unseen_bearings: bool = False,
    sources: Any = None,
    targets: Any = None,
    tolerance: float | None = None,
    bins: Sequence[float] | None = None,
    rename: LabelMapping | None = None,
    channels: ChannelSelection | Mapping[str, ChannelSelection] | None = None,
    length: int | None = None,
    seconds: float | None = None,
    fs: float | None = None,
    seeds: int | Iterable[int] = _FOLD_COUNT,
    folder: str | PathLike[str] | None = None,
    n_jobs: int = -1,
    scheduler: str | None = None,
) -> "Transfer":
    """Train on each domain (speed, load, machine or data set), and test on each other domain.

    Each target is divided into three folds, class by class: by bearing, else by recording, else by
    time. The seeds test these folds in turn. The target's labelled and unlabeled windows come from
    the other two folds, and are separated from each other in the same way.

    Parameters
    ----------
    models : scikit-learn estimator, or a dict of them by name
    data : Dataset, or a source for `load`; or several of those, as a list or by name
    by : str, list of str, or function of a recording
        The variable that defines the domains: ``"speed"``, ``"machine"``, or any other column of
        the manifest (a key of ``Recording.metadata``). For several data sets, it defaults to the
        data set.
    labels : int or "all", or a list of those
        The number of labelled target windows per class in the training set.
    unlabeled : bool, or a list
        Whether the training set also has unlabeled target windows.
    unseen_bearings : bool
        Remove the tested bearings from the source, in each class that has other bearings there.
    sources, targets : list of names, optional
        By default every domain. Sources may also be ``"all others"`` and ``"target only"``.
    tolerance : float, optional
        Sorted numbers form one domain until their relative gap exceeds this fraction. The default
        is 0.03, or 0 for a column of integers other than the speed.
    bins : list of float, optional
        Bin edges that group numbers into domains, instead of ``tolerance``.
    rename : dict or function, optional
        Maps old labels to new ones, to unify the class names of data sets. None excludes a class.
    channels : names or indices, or a dict of those by data set, optional
        By default those that all recordings have, or else the first of each.
    length, seconds : optional
        The window, in samples or seconds; windows overlap by half. By default one second, or less
        where recordings are too short for that.
    fs : float, optional
        The rate in Hz to which all are resampled; by default the lowest.
    seeds, folder, n_jobs, scheduler
        As for `Grid` and `Grid.run`. Without ``folder``, no result is stored for a later run.

    Returns
    -------
    Transfer
        Its ``table`` has a row for each source and a column for each target.

    Examples
    --------
    >>> import faultlib as fl
    >>> result = fl.transfer(fl.CyclicNet(), "cwru", by="load", labels=[0, 5])  # doctest: +SKIP
    >>> result.table  # doctest: +SKIP
    """
    if not isinstance(models, Mapping):
        models = {type(models).__name__: models}
    for model in models.values():
        if not hasattr(model, "fit"):
            raise InputError(
                f"A model is of type {type(model).__name__}; pass an estimator, such as "
                "fl.CyclicNet(), and then the data."
            )
    settings = _combine_settings(labels, unlabeled)
    data_sets = _load_data_sets(data)
    if by is None and len(data_sets) == 1:
        raise InputError("by is None; pass a variable such as by='speed', or several data sets.")

    findings: list[Finding] = []
    recordings = _rename_labels(_pool_recordings(data_sets, channels), rename, findings)
    column, domains = _assign_domains(
        recordings, _DATA_SET_COLUMN if by is None else by, tolerance=tolerance, bins=bins
    )
    table = Dataset(recordings).table.assign(recording=recordings, domain=domains)
    table = _exclude_recordings(
        table, table["domain"].isna(), findings, "unknown_domain", column=column
    )
    windows, table = _cut_windows(table, length, seconds, fs, findings)
    window_domains = table["domain"].to_numpy(dtype=object)[windows.recording]

    builder = _TaskBuilder(windows, window_domains, column, unseen_bearings)
    pairs = _list_domain_pairs(table, column, sources, targets, findings)
    if settings == [(0, False)]:
        _validate_common_fault(table)
    tasks = _create_task_functions(builder, pairs, settings)
    storage = TemporaryDirectory(prefix="faultlib-") if folder is None else nullcontext(folder)
    with storage as directory:
        grid = Grid(tasks, models, folder=directory, seeds=seeds)
        results = grid.run(n_jobs=n_jobs, scheduler=scheduler)
    return Transfer(results, list(domains.categories), findings)


def _combine_settings(labels: Any, unlabeled: Any) -> list[tuple[int | str, bool]]:
    """Return each distinct combination of a ``labels`` value and an ``unlabeled`` value."""
    name = f"labels, if not {_ALL_LABELS!r},"
    counts = [
        count if count == _ALL_LABELS else validate_integer(name, count, 0)
        for count in ensure_list(labels)
    ]
    choices = ensure_list(unlabeled)
    for choice in choices:
        validate_choice("unlabeled", choice, (False, True))
    settings = list(dict.fromkeys(product(counts, map(bool, choices))))
    if not settings:
        raise InputError("labels or unlabeled is an empty list; give each at least 1 value.")
    return settings


def _load_data_sets(data: Any) -> dict[str, Dataset]:
    def load_source(source: Any) -> Dataset:
        validate_type(
            source, Dataset | str | PathLike, "a data set, as from fl.load, or its directory"
        )
        return source if isinstance(source, Dataset) else load(source)

    if isinstance(data, Mapping):
        return {str(name): load_source(source) for name, source in data.items()}
    sets = [load_source(source) for source in (data if isinstance(data, list | tuple) else [data])]
    if len({data_set.name for data_set in sets}) < len(sets):
        raise InputError("Two data sets have the same name. Name them, as in {'old': a, 'new': b}.")
    return {data_set.name: data_set for data_set in sets}


def _pool_recordings(data_sets: dict[str, Dataset], channels: Any) -> list[Recording]:
    """Return copies of all recordings with the selected channels, and the data set as metadata."""
    channels_by_set = (
        channels if isinstance(channels, Mapping) else dict.fromkeys(data_sets, channels)
    )
    for name in channels_by_set:
        validate_choice("A data set in channels", name, data_sets)
    recordings = []
    for name, data in data_sets.items():
        selected = channels_by_set.get(name)
        for rec in data:
            copied = copy.copy(rec if selected is None else rec.pick(selected))
            if len(data_sets) > 1:
                copied.metadata = rec.metadata | {_DATA_SET_COLUMN: name}
            recordings.append(copied)
    return recordings


def _rename_labels(
    recordings: list[Recording], rename: LabelMapping | None, findings: list[Finding]
) -> list[Recording]:
    """Relabel ``recordings`` in place, and return those whose class is not mapped to None."""
    if rename is None:
        return recordings
    classes = Dataset(recordings).classes
    if callable(rename):
        rename = {label: rename(label) for label in classes}
    validate_type(rename, Mapping, "rename as a dict, such as {'IR': 'inner'}, or as a function")
    for label in rename:
        validate_choice("A label to rename", label, classes)
    dropped = [label for label, new in rename.items() if validate_label(new) is None]
    if dropped:
        findings.append(Finding("dropped_classes", "info", {"classes": dropped}))
    kept = [rec for rec in recordings if rec.label not in dropped]
    for rec in kept:
        rec.label = rec.label and rename.get(rec.label, rec.label)
    return kept


def _exclude_recordings(
    table: pd.DataFrame, mask: pd.Series, findings: list[Finding], code: str, **values: Any
) -> pd.DataFrame:
    """Return ``table`` without the rows in ``mask``, and add a finding that names them."""
    names = [format_recording_name(rec.name, i) for i, rec in table["recording"][mask].items()]
    finding = Finding(code, "warning", {"names": names, **values})
    if mask.all():
        raise InputError(f"{format_finding(finding, MESSAGES)} No recording is left.")
    if names:
        findings.append(finding)
    return table[~mask]


def _cut_windows(
    table: pd.DataFrame,
    length: int | None,
    seconds: float | None,
    fs: float | None,
    findings: list[Finding],
) -> tuple[Windows, pd.DataFrame]:
    """Return windows at one sample rate, and the rows of ``table`` that are long enough."""
    rate = table["fs"].min() if fs is None else validate_positive("fs", fs)
    if length is None and seconds is None:
        seconds = _choose_window_seconds(table)
    length = resolve_window_length(length, seconds, rate)
    is_short = (table["seconds"] * rate).round() < length
    table = _exclude_recordings(
        table, is_short, findings, "short_recordings", seconds=length / rate
    )

    data, common = select_common_channels(Dataset(table["recording"]))
    if common is not None:
        findings.append(Finding("different_channels", "warning", {"channels": common}))
    windows = data.windows(length, hop=length // 2, fs=rate)
    findings.append(Finding("window_length", "info", {"length": length, "fs": rate}))
    if other_rates := sorted(set(table["fs"]) - {rate}):
        findings.append(Finding("resampled", "info", {"rates": other_rates}))
    return windows, table


def _choose_window_seconds(table: pd.DataFrame) -> float:
    """Return the longest duration, up to the default, at which every class fills all folds."""
    limits = [_DEFAULT_WINDOW_SECONDS]
    for _, durations in table.groupby(["domain", "label"], observed=True)["seconds"]:
        longest = durations.nlargest(_FOLD_COUNT)
        # One recording is divided in time, or each fold gets a recording of one window or more.
        by_time = longest.iloc[0] / MIN_WINDOWS_PER_RECORDING
        by_recording = longest.iloc[-1] if len(longest) == _FOLD_COUNT else 0
        limits.append(max(by_time, by_recording))
    return min(limits)


def _list_domain_pairs(
    table: pd.DataFrame, column: str, sources: Any, targets: Any, findings: list[Finding]
) -> list[tuple[str, str]]:
    """Return the (source, target) pairs to run."""
    class_counts = table.groupby("domain", observed=True)["label"].nunique()
    domains = list(class_counts.index[class_counts > 0])
    if unlabeled := list(class_counts.index[class_counts == 0]):
        findings.append(Finding("unlabeled_domains", "warning", {"domains": unlabeled}))
    if len(domains) < 2:
        raise InputError(
            f"By {column}, the labelled recordings form {format_count(len(domains), 'domain')} "
            f"({format_list(domains)}), and transfer needs 2. Choose another column or, for "
            "numbers, a smaller tolerance or bins."
        )
    if len(domains) > _MAX_DOMAIN_COUNT and sources is None and targets is None:
        raise InputError(
            f"By {column} there are {len(domains)} domains ({format_list(domains)}), and all pairs "
            f"are run for at most {_MAX_DOMAIN_COUNT}. Merge them with tolerance= or bins=, or use "
            f"targets= or sources=, as in sources={_ALL_OTHERS!r}."
        )
    if reserved_names := {_ALL_OTHERS, _TARGET_ONLY} & set(domains):
        raise InputError(
            f"A domain is called {format_list(reserved_names)}, which is reserved. Rename it."
        )

    all_sources = [*domains, _ALL_OTHERS, _TARGET_ONLY]
    default_sources = all_sources if len(domains) > 2 else [*domains, _TARGET_ONLY]
    sources = _validate_domain_names("A source", sources, all_sources) or default_sources
    targets = _validate_domain_names("A target", targets, domains) or domains
    pairs = []
    for source, target in product(sources, targets):
        has_single_class = source == _TARGET_ONLY and class_counts[target] == 1
        if source != target and not has_single_class:
            pairs.append((source, target))
    return pairs


def _validate_domain_names(parameter: str, requested: Any, choices: list[str]) -> list[str]:
    names = (
        [] if requested is None else [_format_domain_name(name) for name in ensure_list(requested)]
    )
    for name in names:
        validate_choice(parameter, name, choices)
    return list(dict.fromkeys(names))


def _validate_common_fault(table: pd.DataFrame) -> None:
    """Without target data, a model can predict only faults that occur in another domain."""
    labeled = table.dropna(subset="label")
    faults = labeled[~labeled["label"].map(is_normal).astype(bool)]
    domain_counts = faults.groupby("label")["domain"].nunique()
    if faults["domain"].nunique() > 1 and domain_counts.max() == 1:
        raise InputError(
            f"No fault has the same label in two domains: {format_list(domain_counts.index)}. "
            "Match them with rename={'old label': 'new label'}, or give labels from the target."
        )


def _create_task_functions(
    builder: "_TaskBuilder", pairs: list[tuple[str, str]], settings: list[tuple[int | str, bool]]
) -> dict[str, Callable[..., Task]]:
    tasks: dict[str, Callable[..., Task]] = {}
    for (label_count, unlabeled), (source, target) in product(settings, pairs):
        if source == _TARGET_ONLY and label_count == 0:
            continue
        name = f"{source} → {target}, {_format_label_count(label_count)}"
        if unlabeled:
            name += " and unlabeled windows"
        tasks[name] = partial(builder.build_task, source, target, label_count, unlabeled)
    if not tasks:
        raise InputError("No source is left for any target. Choose other sources or targets.")
    return tasks


def _assign_domains(
    recordings: Sequence[Recording],
    by: DomainSelector,
    *,
    tolerance: float | None,
    bins: Sequence[float] | None,
) -> tuple[str, pd.Categorical]:
    """Return the name of the variable that defines the domains, and each recording's domain.

    See `transfer` for the parameters. An unknown domain is NaN.
    """
    if callable(by):
        return "domain", _group_values([by(rec) for rec in recordings], tolerance, bins)
    requested = list(by) if isinstance(by, list | tuple) else [by]
    if not requested or (bins is not None and len(requested) > 1):
        raise InputError(f"by is {by!r}; name at least 1 column, and with bins exactly 1.")
    groups = {}
    for name in requested:
        column = _find_column(name, recordings)
        values = [_get_column_value(rec, column) for rec in recordings]
        # Speeds are measurements, not ids, even if they are integers.
        column_tolerance = (
            _DEFAULT_TOLERANCE if tolerance is None and column == "rpm" else tolerance
        )
        groups[column] = _group_values(values, column_tolerance, bins)
    known = pd.DataFrame(groups).dropna().sort_values(list(groups))
    names = pd.Series([", ".join(row) for row in known.to_numpy()], known.index, dtype=object)
    domains = pd.Categorical(names.reindex(range(len(recordings))), categories=names.unique())
    return ", ".join(groups), domains


def _format_domain_name(value: Any) -> str:
    """Return the domain name for ``value``: 2 and 2.0 both give "2"."""
    if isinstance(value, Real) and not isinstance(value, bool):
        return np.format_float_positional(float(value), precision=6, trim="-")
    return str(value).strip()


def _find_column(name: Any, recordings: Sequence[Recording]) -> str:
    """Return the column that matches ``name`` by its words: "Load" matches ``load_hp``."""
    metadata_columns = dict.fromkeys(column for rec in recordings for column in rec.metadata)
    columns = [*metadata_columns, *_RECORDING_ATTRIBUTES]
    if name in columns:
        return name
    requested = tokenize_heading(str(name))
    words = {column: tokenize_heading(str(column)) for column in columns}
    matches = [column for column in columns if words[column] == requested]
    if not matches and (requested == ["speed"] or parse_quantity(str(name))[0] == "speed"):
        return "rpm"
    matches = matches or [
        column for column in columns if words[column][: len(requested)] == requested
    ]
    if len(matches) != 1:
        raise InputError(
            f"by is {name!r}; choose one of {format_list(matches or columns, 30)}. Any further "
            "column of the manifest, or key of a recording's metadata, can be used."
        )
    return matches[0]


def _get_column_value(rec: Recording, column: str) -> Any:
    if column in rec.metadata or column not in _RECORDING_ATTRIBUTES:
        return rec.metadata.get(column)
    if column != "rpm":
        return getattr(rec, column)
    if rec.speed:
        min_rpm, max_rpm = rec.speed.rpm_range
        if max_rpm > _VARYING_SPEED_RATIO * min_rpm:
            return "varying"
    return rec.rpm and round(rec.rpm, 1)


def _group_values(
    values: list[Any], tolerance: float | None, bins: Sequence[float] | None
) -> pd.Categorical:
    """Return each value's domain. The categories are sorted numbers, then text in input order."""
    filled_values = pd.Series(values, dtype=object).to_numpy(na_value="")
    texts = [_format_domain_name(value) for value in filled_values]
    numbers: dict[str, float] = {}
    spellings: dict[str, str] = {}
    names: dict[str, str] = {}
    for text in texts:
        if text.lower() in _MISSING_VALUES:
            continue
        candidates = parse_number_candidates(text)
        # 1,000 may be one or a thousand, so it is treated as text.
        is_ambiguous = len(candidates) > 1 and "," in text
        if candidates and not is_ambiguous:
            numbers[text] = candidates[0]
        else:
            names[text] = spellings.setdefault(normalize_id(text), text)
    distinct = sorted(set(numbers.values()))
    ranges = (
        _group_by_tolerance(distinct, tolerance) if bins is None else _group_by_bins(distinct, bins)
    )
    names |= {text: ranges[number] for text, number in numbers.items() if number in ranges}
    order = dict.fromkeys([*ranges.values(), *spellings.values()])
    return pd.Categorical([names.get(text) for text in texts], categories=list(order))


def _group_by_tolerance(numbers: list[float], tolerance: float | None) -> dict[float, str]:
    """Map sorted numbers to group names. A relative gap above ``tolerance`` starts a new group."""
    if tolerance is None:
        # Integers may be ids, such as machines 101 and 102.
        tolerance = 0 if all(number.is_integer() for number in numbers) else _DEFAULT_TOLERANCE
    if not isinstance(tolerance, Real) or not 0 <= tolerance < 1:
        raise InputError(f"tolerance is {tolerance!r}; pass a fraction from 0 to 1, such as 0.03.")
    is_gap = [
        upper - lower > tolerance * max(abs(lower), abs(upper))
        for lower, upper in pairwise(numbers)
    ]
    groups = np.split(np.array(numbers), np.flatnonzero(is_gap) + 1)
    return {number: _format_range(group[0], group[-1]) for group in groups for number in group}


def _group_by_bins(numbers: list[float], bins: Sequence[float]) -> dict[float, str]:
    """Map numbers to bin names, binned as by ``np.histogram``. Out-of-range numbers are omitted."""
    edges = np.asarray(bins)
    if edges.dtype.kind not in "fiu" or edges.ndim != 1 or not np.all(np.diff(edges) > 0):
        raise InputError(f"bins is {bins!r}; pass increasing edges, such as [0, 1000, 2000].")
    names: dict[float, str] = {}
    for lower, upper in pairwise(edges):
        inside = [number for number in numbers if lower <= number <= upper]
        # A number on an edge is assigned to the upper bin.
        names |= dict.fromkeys(inside, _format_range(lower, upper))
    return names


def _format_range(lowest: float, highest: float) -> str:
    low, high = _format_domain_name(lowest), _format_domain_name(highest)
    return low if low == high else f"{low} to {high}"


def _format_label_count(label_count: int | str) -> str:
    """Return text such as "1 label" or "all labels"."""
    return "all labels" if label_count == _ALL_LABELS else format_count(label_count, "label")


@dataclass(frozen=True, eq=False)
class _TaskBuilder:
    """Builds the task for a source and a target. Rows are indices into ``windows``.

    Attributes
    ----------
    windows : Windows
    domains : object array, (window,)
    column : str
        The variable that defines the domains.
    unseen_bearings : bool
        Whether the tested bearings are removed from the source, in classes that have others.
    """

    windows: Windows
    domains: np.ndarray
    column: str
    unseen_bearings: bool

    @cached_property
    def _locations(self) -> WindowLocations:
        return WindowLocations.from_windows(self.windows)

    @cached_property
    def _class_indices(self) -> np.ndarray:
        """Each window's class index, or -1 if it has no label."""
        return pd.factorize(self.windows.labels, sort=True)[0]

    def build_task(
        self,
        source: str,
        target: str,
        label_count: int | str,
        unlabeled: bool,
        *,
        random_state: int,
    ) -> Task:
        """Return the task of one grid cell.

        For one target and seed, the test windows are the same in every task, and the labelled ones
        for a smaller ``label_count`` are a subset of those for a larger one.
        """
        available, test = self._split_target(target, random_state)
        rng = np.random.default_rng(random_state)
        labeled = self._select_labeled(available, test, label_count, rng)
        hidden = self._select_separated(labeled, available) if unlabeled else available[:0]
        source_rows = self._select_source(source, target, test)

        train = np.concatenate([source_rows, labeled, hidden])
        labels = self.windows.labels
        labels[hidden] = None
        # Shuffle, so that a window's index does not reveal its hidden class.
        train = np.random.default_rng(random_state).permutation(train)
        split = self._classify_separation(train, test)
        tested_classes = get_classes(self.windows.labels[test])
        counts = pd.Series(labels[labeled]).value_counts().reindex(tested_classes, fill_value=0)
        has_ids = self._locations.has_bearing_ids[np.r_[source_rows, test]]
        missing_classes = sorted(set(tested_classes) - set(labels[train]))
        details = {
            "by": self.column,
            "source": source,
            "target": target,
            "labels": label_count,
            "unlabeled": unlabeled,
            "shared_bearings": _NAME_SEPARATOR.join(self._list_shared_bearings(source_rows, test)),
            "lacks_bearing_ids": len(source_rows) > 0 and not has_ids.all(),
            "missing_classes": _NAME_SEPARATOR.join(missing_classes),
            "fewest_labels": int(counts.min()),
            "unlabeled_windows": len(hidden),
            "weakest_split": min(split.values(), key=SEPARATION_LEVELS.index),
            "test_from_labelled": self._format_separation(labeled, test),
            "test_from_unlabeled": self._format_separation(hidden, test),
            "unlabeled_from_labelled": self._format_separation(labeled, hidden),
        }
        test_windows = replace(self.windows[test], split=split)
        return Task(self.windows[train], labels[train], test_windows, details)

    def _split_target(self, target: str, seed: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the target's rows available for training, and the test rows of the seed's fold."""
        rows = np.flatnonzero(self.domains == target)
        locations = self._locations[rows]
        repeat, fold = divmod(seed, _FOLD_COUNT)
        rng = np.random.default_rng(repeat)
        folds = FoldAssignment(locations, self._class_indices[rows], _FOLD_COUNT, "bearing", rng)
        available, test = (rows[indices] for indices in folds.get_rows(fold))
        test = test[self._class_indices[test] >= 0]
        if len(test) == 0:
            raise InputError(
                f"The target {target!r} has too few labelled windows for {_FOLD_COUNT} folds. Use "
                f"windows shorter than {self.windows.length} samples, or choose other targets."
            )
        return available, test

    def _select_labeled(
        self,
        available: np.ndarray,
        test: np.ndarray,
        label_count: int | str,
        rng: np.random.Generator,
    ) -> np.ndarray:
        available = available[self._class_indices[available] >= 0]
        if label_count == _ALL_LABELS:
            return available
        by_class = group_rows(self._class_indices, available).values()
        selected = [
            self._order_for_labeling(rows, test, rng)[: int(label_count)] for rows in by_class
        ]
        return np.concatenate([available[:0], *selected])

    def _order_for_labeling(
        self, rows: np.ndarray, test: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Order one class's rows so that a prefix is separated from as many others as possible."""
        locations = self._locations
        for groups in locations.get_groupings("bearing"):
            shuffled = rng.permutation(np.unique(groups[rows]))
            if len(shuffled) > 1:
                # Labels come from half of the groups, and from a further one only if needed.
                rows = rng.permutation(rows)
                rank = pd.Index(shuffled).get_indexer(groups[rows]).clip((len(shuffled) - 1) // 2)
                return rows[np.argsort(rank, kind="stable")]
        # Within one recording, labels lie far from its test windows, or else close together.
        starts = locations.start[rows]
        test_starts = locations.start[test[locations.source[test] == locations.source[rows[0]]]]
        if len(test_starts):
            distance = np.maximum(test_starts.min() - starts, starts - test_starts.max())
            return rows[np.argsort(-distance, kind="stable")]
        return rows[np.argsort(np.abs(starts - rng.choice(starts)), kind="stable")]

    def _select_separated(self, others: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Return each class's rows separated from ``others`` by bearing, recording or else time."""
        locations = self._locations
        rows = rows[~locations.find_overlapping(others)[rows]]
        is_separated = [~locations.find_sharing_bearing(others)] + [
            ~np.isin(groups, groups[others]) for groups in (locations.bearing_set, locations.source)
        ]
        kept = [rows[:0]]
        for class_rows in group_rows(self._class_indices, rows).values():
            candidates = (class_rows[mask[class_rows]] for mask in is_separated)
            kept.append(next(filter(len, candidates), class_rows))
        return np.concatenate(kept)

    def _select_source(self, source: str, target: str, test: np.ndarray) -> np.ndarray:
        if source == _TARGET_ONLY:
            return test[:0]
        is_source = self.domains != target if source == _ALL_OTHERS else self.domains == source
        # A copy of a tested recording may be listed in another domain.
        rows = np.flatnonzero(is_source & ~self._locations.find_overlapping(test))
        return np.sort(self._select_separated(test, rows)) if self.unseen_bearings else rows

    def _list_shared_bearings(self, source: np.ndarray, test: np.ndarray) -> list[str]:
        """Return the ids (else recording names) of the tested bearings that are in the source."""
        source_keys = self._locations.get_bearing_keys(source)
        shared = test[self._locations.find_sharing_bearing(source)[test]]
        recordings = self.windows.recordings
        spellings = get_bearing_spellings(recordings)
        names = set()
        for index in np.unique(self.windows.recording[shared]):
            ids = {spellings[key] for key in recordings[index].bearing_keys & source_keys}
            names |= ids or {format_recording_name(recordings[index].name, index)}
        return sorted(names)

    def _classify_separation(self, train: np.ndarray, test: np.ndarray) -> dict[str, str]:
        return classify_row_separation(self._locations, self.windows.labels, train, test)

    def _format_separation(self, first: np.ndarray, second: np.ndarray) -> str:
        split = self._classify_separation(first, second) if len(first) else {}
        return format_split(split) if split else ""


@dataclass(frozen=True, eq=False, repr=False)
class Transfer:
    """The result of `transfer`. It prints as its ``table`` and ``notes``.

    Attributes
    ----------
    results : DataFrame
        A grid row for each source, target, setting, model and seed. Besides its ``split``, each
        has the ``shared_bearings`` of source and test windows, and the separation of the target's
        three parts: ``test_from_labelled``, ``test_from_unlabeled`` and
        ``unlabeled_from_labelled``.
    domains : list of str
        The domain names, in table order.
    findings : list of Finding
        What was excluded or converted in preparing the data. ``preparation`` is their text.
    """

    results: pd.DataFrame
    domains: list[str]
    findings: list[Finding]

    @property
    def preparation(self) -> list[str]:
        """A sentence for each exclusion or conversion of the data."""
        return [format_finding(finding, MESSAGES) for finding in self.findings]

    @property
    def scores(self) -> pd.DataFrame:
        """Sources by targets: the mean balanced accuracy over the seeds, from 0 to 1.

        Models and settings with several values are outer levels of the row index.
        """
        return self._pivot_results(lambda rows: rows["balanced_accuracy"].mean())

    @property
    def marks(self) -> pd.DataFrame:
        """Sources by targets: the marks that `legend` explains."""
        return self._pivot_results(_compute_marks).fillna("")

    @property
    def table(self) -> pd.DataFrame:
        """`scores` as text in percent, with standard deviations, marks and the weakest split."""

        def format_cell(rows: pd.DataFrame) -> str:
            percent = format_mean_and_std(100 * rows["balanced_accuracy"])
            return f"{percent} {_compute_marks(rows)}".strip()

        table = self._pivot_results(format_cell).fillna("")
        splits = self.results.groupby(self._row_levels, sort=False)["weakest_split"]
        weakest = splits.agg(lambda names: min(names, key=SEPARATION_LEVELS.index))
        table.insert(len(table.columns), "weakest split", weakest, allow_duplicates=True)
        table.attrs["notes"] = self.notes
        return table

    @property
    def legend(self) -> list[str]:
        """The meaning of each mark that the table has."""
        used = set("".join(self.marks.to_numpy().ravel()))
        return [f"{mark} {text}" for mark, text in _LEGEND.items() if mark in used]

    @property
    def notes(self) -> list[str]:
        """What the table shows, its legend, and how the data were prepared."""
        rows = self.results
        notes = [" ".join(self._describe_table()), *self.legend]
        if shared := _format_unique_names(rows["shared_bearings"]):
            notes.append(f"Shared bearings: {shared}.")
        elif not rows["lacks_bearing_ids"].any():
            notes.append("No source has a bearing that its target is tested on.")
        if missing := _format_unique_names(rows["missing_classes"]):
            notes.append(f"Classes that count as wrong where they have no label: {missing}.")
        if rows["simulated"].any():
            notes.append("The data are simulated.")
        return notes + format_label_notes(rows) + self.preparation

    def plot(self) -> Any:
        """Return the table as a plotly heat map."""
        return import_plots().transfer(self)

    @property
    def _row_levels(self) -> list[str]:
        return [*(name for name in _SETTING_COLUMNS if self.results[name].nunique() > 1), "source"]

    def _pivot_results(self, aggregate: Callable[[pd.DataFrame], Any]) -> pd.DataFrame:
        levels = [*self._row_levels, "target"]
        orders = {name: list(self.results[name].unique()) for name in _SETTING_COLUMNS}
        orders |= {"source": [*self.domains, _ALL_OTHERS, _TARGET_ONLY], "target": self.domains}
        # Grouping by indices instead of names keeps the order, and lets 5 and "all" share a level.
        indices = [self.results[name].map(orders[name].index) for name in levels]
        cells = {key: aggregate(rows) for key, rows in self.results.groupby(indices)}
        table = pd.Series(cells).rename_axis(levels).unstack()
        for name in self._row_levels:
            table = table.rename(index=dict(enumerate(orders[name])), level=name)
        return table.rename(columns=dict(enumerate(orders["target"])))

    def _describe_table(self) -> list[str]:
        """Return sentences on the conditions that all cells of the table share."""
        first = self.results.iloc[0]
        varied = self._row_levels
        model = "" if "model" in varied else f" of {first['model']}"
        sentences = [f"Balanced accuracy{model} in percent, held out by {first['by']}."]
        seed_count = self.results["seed"].nunique()
        if seed_count > 1:
            sentences.append(f"The mean of {seed_count} seeds, with the standard deviation.")
        from_target = []
        if "labels" not in varied:
            from_target.append(f"{_format_label_count(first['labels'])} of each class")
        if "unlabeled" not in varied:
            from_target.append(
                "unlabeled windows" if first["unlabeled"] else "no unlabeled windows"
            )
        if from_target:
            sentences.append(f"The target gives {' and '.join(from_target)}.")
        return sentences

    def __repr__(self) -> str:
        table = self.table
        return "\n".join([table.to_string(), *table.attrs["notes"]])

    def _repr_html_(self) -> str:
        table = self.table
        notes = "<br>".join(map(html.escape, table.attrs["notes"]))
        return f"{table.to_html()}<p>{notes}</p>"


def _compute_marks(rows: pd.DataFrame) -> str:
    """Return the marks of one table cell, given its result rows for all seeds."""
    marks = ""
    if any(rows["shared_bearings"]):
        marks += _MARK_SHARED
    elif rows["lacks_bearing_ids"].any():
        marks += _MARK_UNCERTAIN
    if any(rows["missing_classes"]):
        marks += _MARK_MISSING_CLASS
    requested = rows["labels"].iloc[0]
    if rows["fewest_labels"].min() < (1 if requested == _ALL_LABELS else requested):
        marks += _MARK_FEWER_LABELS
    return marks


def _format_unique_names(cells: pd.Series) -> str:
    """Format the distinct names in a results column of `_NAME_SEPARATOR`-joined names."""
    names = set(_NAME_SEPARATOR.join(cells).split(_NAME_SEPARATOR)) - {""}
    return format_list(sorted(names))
