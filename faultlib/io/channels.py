"""The parts of a channel's declaration that the binary formats share: data type and abscissa."""

import re
from typing import Any

import numpy as np

from faultlib.core.units import get_unit_scale
from faultlib.io.content import SPECTRUM, Column, Role
from faultlib.io.names import FREQUENCY_NAME, TIME_NAME, matches_name

_SECOND = np.timedelta64(1, "s")
_TIME_AXIS_NAME = re.compile(f"{TIME_NAME.pattern}|sample")


def create_column(name: str, values: np.ndarray, unit: str | None) -> Column:
    """Return a column of numbers or text. Times become seconds from the first value."""
    match values.dtype.kind:
        case "f" | "i" | "u":
            return Column(name, values, unit)
        case "b":
            return Column(name, values.astype(np.uint8), unit)
        case "m" | "M":  # timedelta and datetime
            start = convert_to_unix_time(values[0])
            return Column(name, (values - values[0]) / _SECOND, "s", start=start)
    return Column(name, values.astype(str))


def convert_to_unix_time(time: Any) -> float:
    """Return the seconds from the zero of the type of ``time``, which is 1970 for a datetime64."""
    return float((time - np.zeros_like(time)) / _SECOND)


def declare_abscissa(column: Column, name: str, unit: str, step: float) -> None:
    """Set the step of ``column`` if its abscissa is time in a known unit, or mark it a spectrum.

    ``name`` and ``unit`` are those of the abscissa, and ``step`` is in that unit, by default s.
    A time axis in an unknown unit or in samples gives no step.
    """
    description = f"{name} {unit}".strip()
    seconds_per_unit = get_unit_scale(unit or "s", "time")
    is_time = seconds_per_unit or matches_name(_TIME_AXIS_NAME, description)
    if matches_name(FREQUENCY_NAME, description) or not is_time:
        column.role = Role(SPECTRUM, f"the abscissa is {description}, not time")
    elif seconds_per_unit and 0 < step < np.inf:
        column.step = seconds_per_unit * step


def convert_to_seconds(offset: float, unit: str | None) -> float:
    """Convert an ``offset`` on the abscissa to s. Without a time ``unit``, it is unchanged."""
    return offset * (get_unit_scale(unit, "time") or 1)
