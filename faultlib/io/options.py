"""The keywords that override what the reader detects in a file.

The command line imports this module to build its parser, so it imports no file format.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from numbers import Integral
from typing import Any, NamedTuple

from faultlib.core.recording import ChannelSelection
from faultlib.core.units import get_unit_scale
from faultlib.core.validation import InputError, validate_integer, validate_positive

# The help text of each field of `ReadOptions`.
OPTIONS = {
    "fs": "The sample rate in Hz",
    "rpm": "The mean shaft speed",
    "channels": "The signals to read: column names, or channel indices from 0",
    "units": "The unit of all signals, or one for each",
    "header_rows": "The number of lines above the first data row of a text file",
    "footer_rows": "The number of lines below the last data row of a text file",
    "separator": "The column separator of a text file: comma, semicolon, tab, space or a character",
    "decimal": "The decimal mark of a text file: point or comma",
    "time_column": "The time column: its name, its index from 0, or none",
    "time_column_unit": "The unit of the time column, such as s, ms or us",
    "speed_column": "The shaft speed column: its name, its index from 0, or none",
    "speed_column_unit": "The unit of the speed column, such as rpm, Hz or rad/s",
    "tacho": "The tachometer pulses or pulse times: a name, a channel index from 0, or none",
    "pulses_per_rev": "The number of tachometer pulses per shaft revolution",
    "burst": "The index from 0 of the burst to read; or all, to concatenate the bursts",
}
# The keywords that crop a recording after it is read.
SEGMENT_KEYWORDS = ("segment_start_s", "segment_stop_s")
# The keyword value that assigns a role to no column.
NO_COLUMN = "none"
# The value of ``burst`` that concatenates the bursts.
ALL_BURSTS = "all"
# The source of a value that a keyword specified.
GIVEN = "given"
# Separators and decimal marks have names, because a manifest cell cannot hold a tab or a space.
CHARACTER_NAMES: dict[Any, str] = {
    ",": "comma",
    ";": "semicolon",
    "\t": "tab",
    " ": "space",
    ".": "point",
}
_CHARACTERS = {name: character for character, name in CHARACTER_NAMES.items()} | {r"\t": "\t"}


class SourcedValue(NamedTuple):
    """A value in a plan, and a description of its source that is only for display."""

    value: Any
    source: str


@dataclass
class ReadOptions:
    """The validated keywords in `OPTIONS`. A field that is None is detected from the file."""

    fs: float | None = None
    rpm: Any = None
    channels: ChannelSelection | None = None
    units: str | Sequence[str] | None = None
    header_rows: int | None = None
    footer_rows: int | None = None
    separator: str | None = None
    decimal: str | None = None
    time_column: str | int | None = None
    time_column_unit: str | None = None
    speed_column: str | int | None = None
    speed_column_unit: str | None = None
    tacho: str | int | None = None
    pulses_per_rev: float | None = None
    burst: int | str | None = None

    def __post_init__(self) -> None:
        for name, parse in _PARSERS.items():
            if (value := getattr(self, name)) is not None:
                setattr(self, name, parse(name, value))


def _parse_burst(name: str, value: Any) -> int | str:
    return value if value == ALL_BURSTS else validate_integer(name, value, 0)


def _parse_column(name: str, value: Any) -> Any:
    if isinstance(value, bool) or not isinstance(value, str | Integral):
        raise InputError(f"{name} is {value!r}; pass a name, an index or {NO_COLUMN!r}.")
    return value


def _parse_unit(name: str, value: Any, quantity: str, examples: str) -> str:
    if not get_unit_scale(str(value), quantity):
        raise InputError(f"{name} is {value!r}; pass a unit such as {examples}.")
    return str(value)


def _parse_character(name: str, value: Any, pattern: str, examples: str) -> str:
    """Return the character that ``value`` is or names, which must match ``pattern``."""
    character = _CHARACTERS.get(str(value).lower(), str(value))
    if not re.fullmatch(pattern, character, re.ASCII):
        raise InputError(f"{name} is {value!r}; pass {examples}.")
    return character


_PARSERS: dict[str, Callable[[str, Any], Any]] = {
    "fs": validate_positive,
    "header_rows": partial(validate_integer, minimum=0),
    "footer_rows": partial(validate_integer, minimum=0),
    "separator": partial(
        _parse_character,
        pattern=r'(?![A-Za-z\d.+\-"\r\n])[\0-\x7f]',
        examples="'comma', 'semicolon', 'tab', 'space' or a character that is in no number",
    ),
    "decimal": partial(_parse_character, pattern="[.,]", examples="'point' or 'comma'"),
    "time_column": _parse_column,
    "time_column_unit": partial(_parse_unit, quantity="time", examples="s, ms or us"),
    "speed_column": _parse_column,
    "speed_column_unit": partial(_parse_unit, quantity="speed", examples="rpm, Hz or rad/s"),
    "tacho": _parse_column,
    "pulses_per_rev": validate_positive,
    "burst": _parse_burst,
}
