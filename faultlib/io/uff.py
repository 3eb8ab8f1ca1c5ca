"""Data sets 58 (a function) and 164 (units) of the Universal File Format."""

import re
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.units import get_unit_scale
from faultlib.io.channels import convert_to_seconds, convert_to_unix_time, declare_abscissa
from faultlib.io.content import SIGNAL, SPECTRUM, SPEED, TIME, Column, FileContent, Role
from faultlib.io.dates import AmbiguousTimeError, parse_timestamp

# The format's codes for data sets, function types, specific data types and directions.
_FUNCTION, _UNITS = 58, 164
_TIME_FUNCTION_TYPES = (0, 1)  # general, and time response
_DISPLACEMENT, _VELOCITY, _ACCELERATION = 8, 11, 12
_TIME, _FREQUENCY, _RPM, _ORDER = 17, 18, 19, 20
_DIRECTIONS = dict(enumerate(("X", "Y", "Z", "RX", "RY", "RZ"), start=1))
_MAX_TRANSLATION_DIRECTION = 3
# The role of an ordinate and its quantity in `core.units`, by specific data type. Displacement has
# none, since a proximity probe may be a tachometer.
_ORDINATES = {
    _VELOCITY: (SIGNAL, "velocity"),
    _ACCELERATION: (SIGNAL, "acceleration"),
    _RPM: (SPEED, "speed"),
}
# The units that no unit system changes, by specific data type.
_FIXED_UNITS = {_TIME: "s", _FREQUENCY: "Hz", _RPM: "rpm"}
# The length units of data set 164, by their number per metre.
_LENGTH_UNITS = {1: "m", 3.28: "ft", 39.37: "in", 100: "cm", 1000: "mm", 1e6: "µm"}
# ID line 3 is the time at which a function was created, and an exporter creates the channels of a
# recording one after another. A longer interval between two data sets, in s, starts a recording.
_MAX_EXPORT_INTERVAL = 30
# Each data set starts and ends with a delimiter line. This matches those at the end of the file.
_LAST_DELIMITERS = re.compile(rb"(?:    -1[\s\0\x1a]*)*\Z")
# Enough bytes for two delimiters, even if each is padded to 80 characters.
_TAIL_BYTES = 400

_DataSet = dict[str, Any]


def read_uff(path: Path) -> FileContent:
    """Return a column for each data set of type 58."""
    import pyuff

    file = pyuff.UFF(str(path))
    _validate_last_delimiter(path)
    data_sets, default_units = [], _FIXED_UNITS
    for index, set_type in enumerate(file.get_set_types()):
        if set_type == _FUNCTION:
            data_sets.append(file.read_sets(index) | {"default_units": default_units})
        elif set_type == _UNITS:  # it applies to the data sets that follow
            default_units = _read_default_units(file, index)

    names = _get_unique_names(data_sets)
    dates = [data_set["id3"] for data_set in data_sets]
    starts = _compute_recording_starts(dates, names, path)
    columns = []
    for data_set, name, start in zip(data_sets, names, starts, strict=True):
        columns += _create_columns(data_set, name, start)
    metadata = [(f"{name}.start time", date) for name, date in zip(names, dates, strict=True)]
    return FileContent(columns, [*metadata, ("data sets", file.get_set_types())])


def _validate_last_delimiter(path: Path) -> None:
    """Raise EOFError if the last data set is not closed, since pyuff skips it silently."""
    with path.open("rb") as stream:
        stream.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        delimiters = _LAST_DELIMITERS.findall(stream.read())[0]
    if delimiters.count(b"-1") != 1:
        raise EOFError("truncated: the last data set has no closing delimiter")


def _read_default_units(file: Any, index: int) -> dict[int, str]:
    """Return, by specific data type, the units of the data set 164 at ``index``."""
    # The length unit stays unknown if it is user-defined, or if pyuff raises its bare Exception.
    with suppress(Exception):
        length = _LENGTH_UNITS[round(file.read_sets(index)["length"], 2)]
        units = {_DISPLACEMENT: length, _VELOCITY: f"{length}/s", _ACCELERATION: f"{length}/s2"}
        return _FIXED_UNITS | units
    return _FIXED_UNITS


def _get_unique_names(data_sets: list[_DataSet]) -> list[str]:
    """Return the name of each data set, with its node and direction if the name is not unique."""
    label_counts: Counter[str] = Counter()
    for data_set in data_sets:
        label_counts.update({data_set["rsp_ent_name"], data_set["id1"]})
    del label_counts[""]
    names = []
    for data_set in data_sets:
        name = _parse_field(data_set["rsp_ent_name"]) or _parse_field(data_set["id1"])
        point = f"{data_set['rsp_node']}{_DIRECTIONS.get(abs(data_set['rsp_dir']), '')}"
        names.append(name if label_counts[name] == 1 else f"{name or 'node'} {point}")
    return names


def _compute_recording_starts(dates: list[str], names: list[str], path: Path) -> list[float]:
    """Return, for each data set, the Unix time of its recording; 0 if the file has no date."""
    times = pd.Series([_parse_date(date, path) for date in dates], dtype=float).ffill().bfill()
    # A point that is measured again is another recording, however soon it follows.
    max_intervals = np.where(pd.Index(names).duplicated(), 0, _MAX_EXPORT_INTERVAL)
    continues_recording = times.diff().abs() <= max_intervals
    return times.mask(continues_recording).ffill().fillna(0).tolist()


def _parse_date(text: str, path: Path) -> float:
    """Return ID line 3 as a Unix time, or NaN if it is no date.

    Either value of an ambiguous date separates recordings. It is negated, so it gives no start.
    """
    try:
        return convert_to_unix_time(np.datetime64(parse_timestamp(text, path.as_posix()), "s"))
    except AmbiguousTimeError as error:
        return -convert_to_unix_time(np.datetime64(error.values[0], "s"))


def _create_columns(data_set: _DataSet, name: str, recording_start: float) -> list[Column]:
    """Return the column of a data set, preceded by a time column if the spacing is uneven."""
    count = data_set["num_pts"]
    values = data_set["data"][:count]
    if len(values) < count:
        raise EOFError(f"truncated after {len(values)} of {count} samples")
    column = Column(name, values.real, _get_unit(data_set), alias=data_set["id1"])
    has_spectral_axis = data_set["abscissa_spec_data_type"] in (_FREQUENCY, _RPM, _ORDER)
    is_time_function = data_set["func_type"] in _TIME_FUNCTION_TYPES
    if has_spectral_axis or not is_time_function or np.iscomplexobj(values):
        column.role = Role(SPECTRUM, "the abscissa is frequency, order, speed or lag, not time")
        return [column]

    column.role = _get_role(data_set)
    axis_unit = _parse_unit(data_set["abscissa_axis_units_lab"])
    column.start = recording_start + convert_to_seconds(data_set["abscissa_min"], axis_unit)
    axis_name = _parse_field(data_set["abscissa_axis_lab"])
    declare_abscissa(column, axis_name, axis_unit, data_set["abscissa_inc"])
    if data_set["abscissa_spacing"]:  # 1 is even, and 0 is uneven
        return [column]
    column.step = column.start = None
    times, role = data_set["x"][:count], Role(TIME, f"the abscissa of {name}")
    column.times = Column("time", times, axis_unit or "s", start=recording_start, role=role)
    return [column.times, column]


def _get_unit(data_set: _DataSet) -> str | None:
    """Return the unit label of the ordinate, which takes precedence, or else its type's unit."""
    is_rotation = abs(data_set["rsp_dir"]) > _MAX_TRANSLATION_DIRECTION
    default_units = _FIXED_UNITS if is_rotation else data_set["default_units"]
    label = _parse_unit(data_set["ordinate_axis_units_lab"])
    return label or default_units.get(data_set["ordinate_spec_data_type"])


def _get_role(data_set: _DataSet) -> Role | None:
    """Return the role of an ordinate if its unit label fits its type. Else it may hold pulses."""
    data_type = data_set["ordinate_spec_data_type"]
    unit = _parse_unit(data_set["ordinate_axis_units_lab"])
    is_rpm = get_unit_scale(unit, "speed") == 1  # a speed, even if the type is "general"
    role_name, quantity = _ORDINATES.get(_RPM if is_rpm else data_type, _ORDINATES[_ACCELERATION])
    role = Role(role_name, f"the ordinate is {quantity}")
    return role if get_unit_scale(unit, quantity) else None


def _parse_unit(label: str) -> str:
    # pyuff replaces µ and ², the two non-ASCII characters of units, by U+FFFD.
    return _parse_field(re.sub("^\ufffd", "µ", label).replace("\ufffd", "²"))


def _parse_field(field: str) -> str:
    """Return ``field``, or an empty string for the placeholder NONE."""
    return re.sub("(?i)^none$", "", field)
