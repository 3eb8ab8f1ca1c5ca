"""The role of each column: the one that its format declares, or else the first rule that fits.

A name or a unit only suggests a role, and the values must confirm it. The last section detects
spectra and tables in long format, which would be misread as time histories.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from functools import lru_cache
from itertools import dropwhile, takewhile
from typing import Any, NamedTuple

import numpy as np

from faultlib.core.kinematics import has_regular_pulses, is_pulse_train
from faultlib.core.units import get_unit_scale
from faultlib.core.validation import InputError, format_list
from faultlib.io import shapes
from faultlib.io.content import (
    COUNTER,
    METADATA,
    OVERRIDDEN,
    PULSE_TIMES,
    SIGNAL,
    SKIPPED,
    SPECTRUM,
    SPEED,
    TACHOMETER,
    TIME,
    Column,
    FileContent,
    Role,
)
from faultlib.io.metadata import Metadata
from faultlib.io.names import (
    FREQUENCY_NAME,
    PULSE_TIMES_NAME,
    TACH_PREFIX,
    TIME_NAME,
    matches_name,
    parse_quantity,
)

Roles = dict[Column, Role]

# --- Tags: what the name and the unit of a column suggest ---

_SENSOR_WORDS = r"(^|_)(acc(?!ur|um)|vib|beschl|schwing)"
_NAME_TAGS = {
    # "DE_1470rpm" and "gearbox high speed" name a sensor by its operating condition or location.
    "sensor": re.compile(
        rf"^(?!.*{TACH_PREFIX.pattern}).*({_SENSOR_WORDS}|\d\d_?rpm|rpm_?\d{{3}}"
        r"|(^|_)(high|low|hi|lo|mid|medium|intermediate)_?(speed|rpm)$)"
    ),
    # "encoder" or "trigger" can be part of a vibration sensor's name, so they match only alone.
    "tachometer": re.compile(
        rf"^(?!.*{_SENSOR_WORDS}).*(?<![a-z])(tach|key_?phas)"
        r"|^(key|kph?|ttl|opr|ppr|rpm|trig(ger)?|encoder|pulses?)(_?\d*|_[abzv])$"
    ),
    "tach": TACH_PREFIX,
    "pulse": PULSE_TIMES_NAME,
    "time": TIME_NAME,
    "clock": re.compile(
        r"^(date|year|month|day|hours?|minutes?|seconds?|(time(_?stamp)?|zeit)(_[mun]?s)?)$"
    ),
    "time-step": re.compile(r"^dt$|(^|_)(dt|delta_?t|interval|time_?step)_[mun]?s$"),
    "axis": re.compile(r"^x$|^x_|^$"),
    "frequency": FREQUENCY_NAME,
    "spectrum": re.compile(r"spe[ck]tr|(^|_)(fft|psd)(_|$)"),
    "label": re.compile(r"^(labels?|class|target)$"),
    # LabVIEW writes the columns X_Value and Comment even if they are empty.
    "remark": re.compile(r"^(comments?|notes?|remarks?|x_value|)$"),
}
_QUANTITY_TAGS: dict[str | None, set[str]] = {
    "rate": {"sampling"},
    "time": {"sampling"},
    "speed": {"speed"},
}
# The tag for a unit of each quantity.
_UNIT_TAGS = {
    "acceleration": "vibration",
    "velocity": "vibration",
    "time": "time",
    "rate": "frequency",
    "speed": "speed-unit",
}


def get_tags(column: Column) -> frozenset[str]:
    """Return the roles and properties that the name, the unit and the format suggest."""
    conditions = {
        "axis": column.in_matrix,
        "matrix": column.in_matrix,
        "timed": column.step or column.times,
    }
    return _get_heading_tags(column.name, column.unit or "") | select_tags(conditions)


@lru_cache(maxsize=4096)
def _get_heading_tags(name: str, unit: str) -> frozenset[str]:
    quantity, unit_scale = parse_quantity(name, unit)
    tags = {tag for tag, pattern in _NAME_TAGS.items() if matches_name(pattern, name)}
    tags |= {tag for quantity, tag in _UNIT_TAGS.items() if get_unit_scale(unit, quantity)}
    # A "speed" in mm/s is vibration.
    if unit_scale or not unit:
        tags |= _QUANTITY_TAGS.get(quantity, set())
    conditions = {
        "speed": get_unit_scale(unit, "speed") == 1,  # unlike Hz, rpm always denotes a speed
        "rating": quantity == "rating",
        "frequency": matches_name(FREQUENCY_NAME, unit),
        "unit": unit,
    }
    tags |= select_tags(conditions)
    return frozenset(tags - {"sensor"} if "speed-unit" in tags else tags)


def select_tags(conditions: dict[str, Any]) -> set[str]:
    """Return the tags whose condition is true."""
    return {tag for tag, condition in conditions.items() if condition}


# --- Roles ---


class _Rule(NamedTuple):
    """Assigns ``role`` to a column with all ``required`` tags and none of the ``excluded``.

    The tags are separated by spaces. Besides those of `get_tags` and `shapes.describe_shape`, there
    are "short" for too few values for a signal, "sparse" for empty cells, and "unpaired" for a
    length that no other column has. The values must also satisfy ``predicate``.
    """

    required: str
    excluded: str
    role: Role
    predicate: Callable[[np.ndarray], object] = len


def _apply_rules(rules: Iterable[_Rule], tags: frozenset[str], values: np.ndarray) -> Role | None:
    """Return the role of the first rule that fits, or None."""
    for required, excluded, role, predicate in rules:
        if (
            tags >= set(required.split())
            and tags.isdisjoint(excluded.split())
            and predicate(values)
        ):
            return role
    return None


UNSELECTED = Role(OVERRIDDEN, "not in channels")
CONSTANT = Role(METADATA, "constant value")
PERIODIC = Role(SIGNAL, "one cycle per period, like a magnetic pickup")
_CLOCK_FIELD = Role(METADATA, "field of a date or time of day")
_SEVERAL_LABELS = Role(SKIPPED, "several labels, but a recording has only one")
_RATING = Role(SKIPPED, "a limit, rating or set point, not the shaft speed")
_PULSE_TIMES = Role(PULSE_TIMES, "tachometer name and increasing values")
_UNNAMED_PULSE_TIMES = Role(SKIPPED, "increasing values (if they are pulse times, specify tacho)")
_NAMED_TIME = Role(TIME, "time name and monotonic values")
_UNNAMED_TIME = Role(TIME, "monotonic values")
_TIME_STEPS = Role(METADATA, "time steps between rows")
_REMARKS = Role(METADATA, "remarks")
_NAMED_SPEED = Role(SPEED, "speed name and slowly varying values")
_PULSE_TRAIN = Role(TACHOMETER, "regular switching between two levels")
_NAMED_PULSES = Role(TACHOMETER, "tachometer name and regular pulses")
_TACHOMETER_READINGS = Role(SPEED, "tachometer name and slowly varying values")

_NUMBER_RULES = (
    _Rule("label constant", "matrix", CONSTANT),
    _Rule("rating constant", "", CONSTANT),
    _Rule("sampling constant positive", "", CONSTANT),
    _Rule("label", "matrix", _SEVERAL_LABELS, shapes.has_few_classes),
    _Rule("rating", "sensor", _RATING, shapes.is_slowly_varying),
    _Rule("time-step", "", _TIME_STEPS, shapes.is_slowly_varying),
    _Rule("sampling time unit", "", _TIME_STEPS, shapes.is_slowly_varying),
    # A time column has the length of its signal.
    _Rule("unpaired pulse", "speed", _PULSE_TIMES, shapes.is_increasing),
    _Rule("unpaired", "speed short vibration", _UNNAMED_PULSE_TIMES, shapes.is_increasing),
    _Rule("unpaired short", "speed vibration", _UNNAMED_PULSE_TIMES, shapes.are_pulse_times),
    _Rule("time", "vibration speed-unit", _NAMED_TIME, shapes.is_mostly_monotonic),
    _Rule("speed constant", "", _NAMED_SPEED),
    # A speed that alternates between two readings also switches between two levels.
    _Rule("speed", "sensor", _NAMED_SPEED, shapes.is_steady),
    _Rule("tachometer", "ramp sparse", _PULSE_TRAIN, is_pulse_train),
    _Rule("", "ramp sensor sparse unpaired", _PULSE_TRAIN, is_pulse_train),
    _Rule("speed", "sensor", _NAMED_SPEED, shapes.is_slowly_varying),
    _Rule("speed short", "sensor", _NAMED_SPEED),
    _Rule("tachometer", "short sparse", _NAMED_PULSES, has_regular_pulses),
    _Rule("tach positive", "ramp short unit", _TACHOMETER_READINGS, shapes.is_slowly_varying),
    _Rule("clock", "matrix vibration", _CLOCK_FIELD, shapes.is_rarely_changing),
    _Rule("time unit constant", "vibration", _CLOCK_FIELD),
    _Rule("short", "", Role(METADATA, "too few values for a signal")),
    _Rule("clock time", "matrix vibration", Role(TIME, "time name"), shapes.is_shuffled_ramp),
    _Rule("axis ramp", "timed vibration", _UNNAMED_TIME, shapes.has_constant_slope),
    _Rule("ramp", "vibration", Role(COUNTER, "increasing integers"), shapes.is_counter),
    _Rule("ramp", "vibration", Role(SKIPPED, "monotonic values")),
    _Rule("constant", "", Role(SIGNAL, "constant values")),
    _Rule("", "sensor vibration", PERIODIC, shapes.has_one_cycle_per_period),
    _Rule("", "", Role(SIGNAL, "varying values")),
)

_DATE = re.compile(r"\d{1,4}[-./ ]\w{1,3}[-./ ]\d{1,4}")
_DECIMAL_NUMBER = re.compile(r"\d[.,]\d")
_TEXT_RULES = (
    _Rule("", "", Role(METADATA, "dates"), lambda cells: _DATE.fullmatch(cells[0])),
    _Rule("", "sparse", Role(METADATA, "constant text"), lambda cells: (cells == cells[0]).all()),
    _Rule("remark", "axis", _REMARKS, lambda cells: not _DECIMAL_NUMBER.search(cells[0])),
)


def select_columns(roles: Roles, *role_names: str) -> list[Column]:
    """Return the columns that have one of ``role_names``, in file order."""
    return [column for column, role in roles.items() if role.name in role_names]


def infer_roles(content: FileContent) -> Roles:
    """Return the role of each column, before keywords are applied and spectra are detected."""
    length_counts = Counter(map(_get_unpadded_length, content.columns))
    roles = {}
    for column in content.columns:
        conditions = {
            "short": len(column.values) < content.min_signal_length,
            "sparse": len(column.valid_values) < len(column.values),
            "unpaired": length_counts[_get_unpadded_length(column)] == 1 < len(length_counts),
        }
        tags = get_tags(column) | select_tags(conditions)
        roles[column] = column.role or _infer_role(column, tags)
    return roles | _find_unnamed_clock_fields(roles)


def _get_unpadded_length(column: Column) -> int:
    """Return the length, treating a mostly empty column as a short variable padded in a table."""
    valid_count, length = len(column.valid_values), len(column.values)
    return valid_count if valid_count <= length / 2 else length


def _infer_role(column: Column, tags: frozenset[str]) -> Role:
    values = column.valid_values
    if not len(values):
        return Role(METADATA if tags & {"remark", "short"} else SKIPPED, "empty")
    if column.is_text:
        role = _apply_rules(_TEXT_RULES, tags, values)
    else:
        tags = tags | select_tags(shapes.describe_shape(values))
        role = _apply_rules(_NUMBER_RULES, tags, values)
    return role or Role(SKIPPED, f"non-numeric cells such as {str(values[0])[:40]!r}")


def _find_unnamed_clock_fields(roles: Roles) -> Roles:
    """Find leading unnamed hour, minute and second columns that precede a sub-second time."""

    def is_clock_field(column: Column) -> bool:
        return (
            not (column.name or column.is_text)
            and shapes.is_rarely_changing(column.values)
            and shapes.is_integer_valued(column.values)
        )

    fields = list(takewhile(is_clock_field, roles))
    following = list(roles)[len(fields) : len(fields) + 1]
    precede_time = set(following) & set(select_columns(roles, TIME))
    return dict.fromkeys(fields, _CLOCK_FIELD) if precede_time else {}


def find_counters(column: Column, roles: Roles) -> list[Column]:
    """Return the counters that have the length of ``column``."""
    return _select_paired(select_columns(roles, COUNTER), column)


def _select_paired(candidates: list[Column], column: Column) -> list[Column]:
    """Return the ``candidates`` with the length of ``column``, preferably from its struct."""
    paired = [other for other in candidates if len(other.values) == len(column.values)]
    return prefer_scope(paired, column)


def prefer_scope(candidates: list[Column], column: Column) -> list[Column]:
    """Return the ``candidates`` in the struct of ``column`` or, if there are none, all."""
    return [other for other in candidates if other.scope == column.scope] or candidates


def find_time_columns(column: Column, roles: Roles) -> list[Column]:
    """Return the time columns of ``column``.

    Unless the format assigns one, they have its length, and those in its struct take precedence.
    If each signal has its own, as in t, x, t, y, only the nearest preceding ones belong to it.
    """
    times = select_columns(roles, TIME)
    if column.times in times:
        return [column.times]
    times = _select_paired(times, column)
    ordered = select_columns(roles, TIME, SIGNAL, SPEED, TACHOMETER)
    preceding = list(takewhile(lambda other: other is not column, ordered))
    backwards = dropwhile(lambda other: other not in times, reversed(preceding))
    return list(takewhile(lambda other: other in times, backwards))[::-1] or times


# --- Tables that are not time histories ---

# The lowest sample rate in Hz at which times without a unit are taken as seconds: 200 Hz, with a
# margin for rounding. Times in milliseconds would give less.
MIN_UNITLESS_RATE = 199.0
# The common units of time columns, in s.
TIME_UNIT_SCALES = np.array([1, 1e-3, 1e-6, 1e-9])
# A spectrum ends at fs / 2, or at fs / 2.56 in an analyser.
_MAX_FREQUENCY_FRACTIONS = np.array([1 / 2, 1 / 2.56])
# An axis is time if its step equals the sampling interval within this relative tolerance.
_SAMPLING_INTERVAL_TOLERANCE = 0.05
# Maximum relative variation of the spacing of spectral lines, including rounding.
_LINE_TOLERANCE = 0.2
# Maximum distance, in steps, of the ends of a frequency axis from 0 and the maximum frequency.
_AXIS_END_TOLERANCE = 1.01
# With fewer distinct values, as from a sensor at rest, quantization determines the distribution.
_MIN_QUANTIZATION_LEVELS = 16
# The unit of a level, or of a density as in g²/Hz. Plain Hz may be a speed.
_SPECTRAL_UNIT = re.compile(r"(?i)^db|[^k]hz")
# A table is in long format if, within this many rows, a column cycles through its sensor names at
# least this many times.
_LONG_FORMAT_ROW_COUNT = 48
_MIN_LONG_FORMAT_CYCLES = 3


def _is_non_negative(values: np.ndarray) -> bool:
    return bool(values.min() >= 0)


def _are_varying_magnitudes(values: np.ndarray) -> bool:
    return shapes.are_magnitudes(values) and shapes.is_nonstationary(values)


def _are_finely_quantized_magnitudes(values: np.ndarray) -> bool:
    return shapes.are_magnitudes(values) and len(np.unique(values)) >= _MIN_QUANTIZATION_LEVELS


MAGNITUDES_OR_ENVELOPE = Role(SIGNAL, "non-negative values without a time column")
_ON_FREQUENCIES = Role(SPECTRUM, "the abscissa is frequency, not time")
_NAMED_SPECTRUM = Role(SPECTRUM, "it has the name or the unit of one, and no time column")
_MAGNITUDES = Role(SPECTRUM, "it holds magnitudes, and the abscissa is not known to be time")
_OTHER_STEP = Role(SPECTRUM, "the step of the abscissa is not 1 / fs")
# The tags are those of a signal, those of `_get_axis_tags` for the axes of its table, "first" for
# the table's first signal, and "axis-first" if an axis precedes that.
_SPECTRUM_RULES = (
    _Rule("frequency-axis", "time-axis fine-axis", _ON_FREQUENCIES),
    _Rule("frequency-axis", "", _ON_FREQUENCIES, shapes.are_magnitudes),
    _Rule("first spectral-unit", "time-axis fine-axis", _NAMED_SPECTRUM),
    _Rule("first spectrum", "time-axis fine-axis", _NAMED_SPECTRUM, _is_non_negative),
    _Rule("first other-axis", "time-axis fine-axis", _MAGNITUDES, shapes.are_magnitudes),
    _Rule("first fine-axis", "time-axis", _MAGNITUDES, _are_varying_magnitudes),
    # Only its axis reveals a spectrum in decibels, phases or complex parts.
    _Rule("from-zero to-maximum", "time-axis counter", _OTHER_STEP),
    _Rule("from-zero to-maximum", "time-axis", _OTHER_STEP, shapes.is_nonstationary),
    _Rule(
        "from-zero axis-first",
        "time-axis counter scaled-time",
        _OTHER_STEP,
        shapes.is_nonstationary,
    ),
    _Rule("first", "time-axis fine-axis", MAGNITUDES_OR_ENVELOPE, _are_finely_quantized_magnitudes),
)


def find_spectra(roles: Roles, metadata: Metadata, fs: float | None) -> Roles:
    """Find the spectra among the signals. Columns of equal length form one table."""
    tables: dict[int, Roles] = defaultdict(dict)
    for column in select_columns(roles, SIGNAL, TIME, COUNTER, SPEED, SKIPPED):
        tables[len(column.valid_values)][column] = roles[column]

    spectra: Roles = {}
    for table in tables.values():
        signals = select_columns(table, SIGNAL)
        axes = select_columns(table, TIME, COUNTER, SPEED, SKIPPED)
        axis_tags = set().union(*(_get_axis_tags(x, table[x], fs or np.nan) for x in axes))
        for signal in signals:
            conditions = {
                "frequency-axis": matches_name(
                    FREQUENCY_NAME, metadata.find_axis_unit(signal.name)
                ),
                "spectral-unit": _SPECTRAL_UNIT.search(metadata.find_signal_unit(signal)),
                "time-axis": signal.step or signal.times,
                "first": signal is signals[0],
                "axis-first": next(iter(table)) in axes,
            }
            tags = get_tags(signal) | axis_tags | select_tags(conditions)
            if role := _apply_rules(_SPECTRUM_RULES, tags, signal.valid_values):
                # The phases or imaginary parts of a spectrum resemble signals.
                is_whole_table = role.name == SPECTRUM and "time-axis" not in tags
                spectra |= dict.fromkeys(signals if is_whole_table else [signal], role)
    return spectra


def _get_axis_tags(axis: Column, role: Role, fs: float) -> set[str]:
    """Return what the name and the step of a possible abscissa suggest. ``fs`` may be NaN."""
    tags, values = get_tags(axis), axis.valid_values
    if role.name == TIME and tags & {"time", "frequency"} == {"time"}:
        return {"time-axis"}
    if axis.is_text or not shapes.is_ramp(values):
        return set()
    if "speed" in tags:
        return {"other-axis"}
    if "frequency" in tags:
        return {"frequency-axis"}
    steps = shapes.compute_steps(values)
    step = steps.clip(0).mean()
    tolerance = _AXIS_END_TOLERANCE * step
    is_interval = np.abs(step * TIME_UNIT_SCALES * fs - 1) < _SAMPLING_INTERVAL_TOLERANCE
    conditions = {
        "other-axis": True,
        "time-axis": is_interval[0] and role.name == TIME,
        "scaled-time": is_interval.any(),
        # Without fs, steps in orders or kHz are as small as steps in seconds.
        "fine-axis": np.isnan(fs) and step < 1 / MIN_UNITLESS_RATE,
        "counter": step == 1,
        "from-zero": 0 <= values[0] <= tolerance < fs and np.ptp(steps) <= _LINE_TOLERANCE * step,
        "to-maximum": (np.abs(values[-1] - _MAX_FREQUENCY_FRACTIONS * fs) <= tolerance).any(),
    }
    return select_tags(conditions)


def validate_wide_format(roles: Roles) -> None:
    """Raise `InputError` if several sensors share one column, which would be read as one signal."""
    axes = select_columns(roles, TIME, COUNTER)
    has_repeated_times = any(np.ptp(axis.values[:2]) == 0 for axis in axes)
    for column in roles:
        head = column.values[:_LONG_FORMAT_ROW_COUNT].tolist()
        sensor_count = len(set(head) - {""})
        is_periodic = (
            1 < sensor_count <= len(head) / _MIN_LONG_FORMAT_CYCLES
            and head[sensor_count:] == head[:-sensor_count]
        )
        # Numeric sensor ids can be distinguished from a signal only if times are repeated.
        if is_periodic and (column.is_text or has_repeated_times):
            raise InputError(
                "The table is in long format, with one row for each sensor and time "
                f"({format_list(head[:sensor_count])} in {column.title!r}). Save it with a "
                "column for each sensor."
            )
