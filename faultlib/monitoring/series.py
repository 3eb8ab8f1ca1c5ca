"""Group recordings into a series for each bearing, ordered by time or by file number."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, pairwise
from numbers import Integral, Real
from typing import Any

import pandas as pd

from faultlib.core.labels import tokenize_label
from faultlib.core.recording import normalize_id
from faultlib.core.validation import InputError, format_list
from faultlib.io.dates import (
    MONTH_NAME,
    YEAR,
    SwappedDatesError,
    find_timestamp,
    mask_timestamps,
    parse_times,
)

# The `name` of a series, which identifies its sort key.
TIME, FILE_NUMBER = "time", "file number"
# A name identifies a machine or a sensor only if at least this many files share it.
_MIN_FILES_PER_NAME = 3
# Fewer numbered files cannot show a rise over a baseline, and are more often a set of loads.
_MIN_NUMBERED_FILES = 6
# Replaces a date in a path. No path contains it.
_DATE_MARK = "\0"
_SUFFIX = re.compile(r"\.[^\W\d_]\w{1,7}$")
_TOKEN = re.compile(r"([^\W\d_]+|\d+)")
# A number that is not attached to a word, unlike that in pump3.
_FREE_NUMBER = re.compile(r"(?<![^\W_])\d+")
# The parts of a file name, other than dates, that give a time or an operating condition.
_TIME_OR_OPERATING_CONDITION = re.compile(
    rf"""(?ix)
    (?<![a-z]) {MONTH_NAME} [-._\ ]? {YEAR} (?!\d)
    | (?<![a-z]) ({MONTH_NAME} | (mon|tues|wednes|thurs|fri|satur|sun)day | am | pm) (?![a-z])
    | (?<!\d) \d\d [01]\d [0-3]\d [-_\ T] [0-2]\d [0-5]\d ([0-5]\d)? (?!\d)
    | \d+ [_\ ]? (rpm|k?hz|hp|nm) (?![a-z])
    """
)
_TIME_COUNTER = re.compile(r"(?i)(?<![a-z])(hour|day|week|month|year)[-_ ]?\d+")
# The number in pump3 is more often a machine's than a counter.
_NUMBERED_MACHINE = re.compile(
    r"(?i)(?:pump|fan|motor|machine|bearing|blower|compressor|turbine|gearbox) ?[1-9]\d*"
)

# The index of a recording, the name of a check, and its text.
SeriesNote = tuple[int, str, str]


def find_series(recordings: Sequence[Any]) -> tuple[dict[str, pd.Series], list[SeriesNote]]:
    """Find the series of snapshots among `recordings`.

    Each bearing of a machine has its own series, and so has each sensor with separate rows or
    files. Without ``machine`` or ``bearing_id``, a series is the files of a directory whose names
    are equal but for a date and a counter. Files without a time need a counter.

    Parameters
    ----------
    recordings : sequence of Recording
        Or of any objects with ``name``, ``label``, ``machine``, ``bearing_id``, ``time`` and
        ``channels``.

    Returns
    -------
    series : dict of pandas.Series
        By series name: the sorted timestamps, running hours or file numbers, indexed by recording
        index. The ``name`` attribute of each is `TIME` or `FILE_NUMBER`.
    notes : list of SeriesNote
        "unclear time" for each bearing whose times cannot be parsed, and which has no series.
        "unclear machine" where file names may stand for several machines.
    """
    timed = [i for i, rec in enumerate(recordings) if rec.time is not None]
    untimed = [i for i, rec in enumerate(recordings) if rec.time is None and rec.name]
    series: dict[str, pd.Series] = {}

    groups, notes = _parse_group_times(recordings, group_by_bearing(recordings, timed))
    for bearing, times in groups.items():
        stems = _get_stems(recordings, times.index).str.replace(_TIME_COUNTER, "", regex=True)
        machines = _split_by_stem(recordings[times.index[0]], stems, times)
        notes += _check_machine_names(recordings, machines, stems)
        for machine, machine_times in machines.items():
            _insert_unique(series, _join_names(bearing, machine), machine_times.rename(TIME))

    for bearing, indices in group_by_bearing(recordings, untimed).items():
        # Files with different labels and no machine or bearing id are a data set, not a series.
        if has_identity(recordings[indices[0]]) or len({recordings[i].label for i in indices}) == 1:
            stems = _get_stems(recordings, indices)
            for machine, numbers in _find_numbered_series(stems).items():
                notes += _check_machine_names(recordings, {machine: numbers}, stems[numbers.index])
                _insert_unique(series, _join_names(bearing, machine), numbers.rename(FILE_NUMBER))
    return series, notes


# Grouping by metadata


def group_by_bearing(recordings: Sequence[Any], indices: Iterable[int]) -> dict[str, list[int]]:
    """Group `indices` by machine and bearing id, or else by directory, and then by sensor."""
    bearings: dict[tuple[str, ...], list[int]] = {}
    display_names: dict[tuple[str, ...], str] = {}
    for i in indices:
        identity = _get_identity(recordings[i])
        key = tuple(map(normalize_id, identity))
        display_names.setdefault(key, " ".join(identity))
        bearings.setdefault(key, []).append(i)

    groups: dict[str, list[int]] = {}
    for key, bearing_indices in bearings.items():
        for sensor, sensor_indices in _group_by_sensor(recordings, bearing_indices).items():
            _insert_unique(groups, _join_names(display_names[key], sensor), sensor_indices)
    return groups


def has_identity(rec: Any) -> bool:
    """Return whether the recording has a ``machine`` or a ``bearing_id``."""
    return bool(rec.machine or rec.bearing_id)


def _get_identity(rec: Any) -> list[str]:
    """Return the machine and bearing id, or else the directory path without its dated parts."""
    if has_identity(rec):
        return [str(part) for part in (rec.machine, rec.bearing_id) if part]
    return ["/".join(part for part in _list_directories(rec) if _DATE_MARK not in part)]


def _list_directories(rec: Any) -> list[str]:
    """Return the directories in the recording's name, with `_DATE_MARK` for each date."""
    path = (rec.name or "").rpartition("/")[0]
    # Without a time, a file is ordered by its number, which may restart in each directory.
    return (path if rec.time is None else mask_timestamps(path, _DATE_MARK)).split("/")


def _group_by_sensor(recordings: Sequence[Any], indices: list[int]) -> dict[str, list[int]]:
    """Group one bearing's `indices` by channel names. A single group has the key ""."""
    members = [recordings[i] for i in indices]
    channel_sets = {rec.channels for rec in members}
    # Channel names that rarely recur were generated by a logger, and identify no sensor.
    has_recurring_names = len(channel_sets) <= len(members) / _MIN_FILES_PER_NAME
    files_and_channels = {(rec.name, rec.channels) for rec in members if rec.name}
    has_shared_file = len({name for name, _ in files_and_channels}) < len(files_and_channels)
    if len(channel_sets) == 1 or not (has_recurring_names or has_shared_file):
        return {"": indices}

    # A file whose channels are a prefix of another file's has the same sensors.
    longest_first = sorted(filter(None, channel_sets), key=lambda names: (-len(names), names))
    sensors: dict[str, list[int]] = {}
    for i, rec in zip(indices, members, strict=True):
        longest = ()
        if rec.channels:
            count = len(rec.channels)
            longest = next(names for names in longest_first if names[:count] == rec.channels)
        sensors.setdefault(" ".join(longest), []).append(i)
    return sensors if len(sensors) > 1 else {"": indices}


def _join_names(*names: str) -> str:
    return " ".join(filter(None, names))


def _insert_unique(groups: dict[str, Any], name: str, group: Any) -> None:
    """Insert `group` under `name`, with a numeric suffix if that key exists."""
    key, count = name, 1
    while key in groups:
        count += 1
        key = _join_names(name, f"({count})")
    groups[key] = group


# Parsing times


def _parse_group_times(
    recordings: Sequence[Any], groups: dict[str, list[int]]
) -> tuple[dict[str, pd.Series], list[SeriesNote]]:
    """Return each group's sorted times, and a note for each group whose times are unclear."""
    column = None
    if len(groups) > 1:
        # The whole column may show its format, or a spreadsheet's swap, where one group does not.
        try:
            column = _parse_recording_times(recordings, sorted(chain(*groups.values())))
        except SwappedDatesError as error:
            return {}, [(indices[0], "unclear time", str(error)) for indices in groups.values()]
        except InputError:
            pass
    times, notes = {}, []
    for name, indices in groups.items():
        try:
            times[name] = _parse_recording_times(recordings, indices)
        except InputError as error:
            if column is None:
                notes.append((indices[0], "unclear time", str(error)))
            else:
                times[name] = column[indices]
    return {name: series.sort_values(kind="stable") for name, series in times.items()}, notes


def _parse_recording_times(recordings: Sequence[Any], indices: list[int]) -> pd.Series:
    texts = [_convert_time_to_text(recordings[i].time) for i in indices]
    names = [recordings[i].name or "" for i in indices]
    return parse_times(texts, names).set_axis(indices)


def _convert_time_to_text(time: object) -> str:
    """Return `time` as text. A number is running hours, unless it is a date such as 20240301."""
    is_date = isinstance(time, Integral) and find_timestamp(str(time))
    if isinstance(time, Real) and not is_date:
        # With three decimals, the point could be parsed as a thousands separator.
        return f"{float(time):.9f} h"
    return str(time)


# Grouping by file name


def _get_stems(recordings: Sequence[Any], indices: Iterable[int]) -> pd.Series:
    """Return each name without its suffix, dates, operating condition and label's words."""
    stems = {}
    for i in indices:
        rec = recordings[i]
        # `_get_identity` has grouped by the other directories.
        parts = [part for part in _list_directories(rec) if has_identity(rec) or _DATE_MARK in part]
        parts.append(mask_timestamps(_SUFFIX.sub("", (rec.name or "").rpartition("/")[2])))
        stem = _TIME_OR_OPERATING_CONDITION.sub("_", "/".join(parts).replace(_DATE_MARK, "_"))
        label_words = set(tokenize_label(rec.label or ""))
        tokens = _TOKEN.split(stem)
        stem = "".join(token for token in tokens if token.lower() not in label_words)
        stems[i] = _normalize_stem(stem)
    return pd.Series(stems, dtype=object)


def _normalize_stem(stem: str) -> str:
    """Remove each "#", and the separators that are left over where a part was removed."""
    return re.sub(r"([-_./ ])[-_./ ]+", r"\1", stem.replace("#", "")).strip("-_./ ")


def _list_counters(stem: str) -> dict[str, int]:
    """Return each number in `stem`, keyed by the stem with "#" instead of that number.

    The most likely counter is first: free numbers precede attached ones, and later ones earlier.

    >>> _list_counters("07_pump3")
    {'#_pump3': 7, '07_pump#': 3}
    """
    free_ends = {m.end() for regex in (_FREE_NUMBER, _TIME_COUNTER) for m in regex.finditer(stem)}
    matches = sorted(re.finditer(r"\d+", stem), key=lambda m: (m.end() not in free_ends, -m.end()))
    # A float holds 15 digits exactly, so a longer number is truncated to its last 15.
    return {f"{stem[: m.start()]}#{stem[m.end() :]}": int(m[0][-15:]) for m in matches}


def _select_patterns(candidates: pd.Series, min_count: int) -> pd.Series:
    """Return the first of each file's patterns that `min_count` files share, or else ""."""
    counts = Counter(key for patterns in candidates for key in set(map(str.casefold, patterns)))
    return candidates.map(
        lambda patterns: next((p for p in patterns if counts[p.casefold()] >= min_count), "")
    )


def _group_by_pattern(values: pd.Series, patterns: pd.Series) -> dict[str, pd.Series]:
    """Split `values` by their `patterns`, ignoring case. A group that has all gets the key ""."""
    groups: dict[str, pd.Series] = {}
    for _, group in values.groupby(patterns.str.casefold(), sort=False):
        name = _normalize_stem(patterns[group.index[0]])
        _insert_unique(groups, "" if len(group) == len(patterns) else name, group)
    return groups


def _split_by_stem(first: Any, stems: pd.Series, times: pd.Series) -> dict[str, pd.Series]:
    """Split the sorted `times` by stem, or else by stem without a counter or without numbers."""
    if first.bearing_id and times.is_unique:
        stems = stems.str.replace(_FREE_NUMBER, "#", regex=True)
    candidates = stems.map(lambda stem: [stem, *_list_counters(stem), re.sub(r"\d+", "#", stem)])
    # A file without a counter belongs to those with one.
    candidates = candidates.map(lambda patterns: list(map(_normalize_stem, patterns)))
    groups = _group_by_pattern(times, _select_patterns(candidates, _MIN_FILES_PER_NAME))
    # The files of a given machine may be renamed, but names that alternate are different sensors.
    large_groups = [group for group in groups.values() if len(group) >= _MIN_FILES_PER_NAME]
    if has_identity(first) and all(a.max() < b.min() for a, b in pairwise(large_groups)):
        return {"": times}
    return groups


def _find_numbered_series(stems: pd.Series) -> dict[str, pd.Series]:
    """Return the sorted counters of each group of `stems` that are equal but for a counter.

    >>> stems = pd.Series([f"pump{pump}_{n}" for pump in (1, 2) for n in range(8, 14)])
    >>> {name: numbers.tolist() for name, numbers in _find_numbered_series(stems).items()}
    {'pump1': [8, 9, 10, 11, 12, 13], 'pump2': [8, 9, 10, 11, 12, 13]}
    """
    counters = stems.map(_list_counters)
    patterns = _select_patterns(counters, _MIN_NUMBERED_FILES)
    numbers = pd.Series({i: counters[i][pattern] for i, pattern in patterns.items() if pattern})
    return {
        name: group.sort_values()
        for name, group in _group_by_pattern(numbers, patterns).items()
        if len(group) >= _MIN_NUMBERED_FILES and group.is_unique
    }


def _check_machine_names(
    recordings: Sequence[Any], groups: dict[str, pd.Series], stems: pd.Series
) -> list[SeriesNote]:
    """Return a note if `stems` split a series, or if one series may be of several machines."""
    index = stems.index[0]
    if len(groups) > 1 and not recordings[index].bearing_id:
        result = f"as {len(groups)} machines: {format_list(groups)}"
    elif not has_identity(recordings[index]) and not _is_counted(stems, *groups.values()):
        result = "as one machine, but may be of several"
    else:
        return []
    text = (
        f"The file names differ in more than a date and a counter. They are followed {result}. "
        "Fill in the manifest's machine and bearing_id columns."
    )
    return [(index, "unclear machine", text)]


def _is_counted(stems: pd.Series, times: pd.Series) -> bool:
    """Return whether `stems` are equal, or differ only in numbers that rise with `times`."""
    stems = stems.str.casefold()
    words = {(re.sub(r"\d+", "#", stem), *_NUMBERED_MACHINE.findall(stem)) for stem in stems}
    numbers = [list(map(int, re.findall(r"\d+", stem))) for stem in stems]
    columns = map(list, zip(*numbers, strict=False))
    is_rising = times.is_unique and all(column == sorted(column) for column in columns)
    return stems.nunique() == 1 or (len(words) == 1 and is_rising)
