"""Looking up the rates, speeds, units and start time that apply to a column in a file's entries."""

import re
from datetime import datetime, timedelta
from itertools import product, starmap
from numbers import Real
from typing import NamedTuple

import numpy as np

from faultlib.core.units import get_unit_scale, parse_number_candidates
from faultlib.io.content import Column, FileContent, get_scope
from faultlib.io.dates import AmbiguousTimeError, find_path_timestamp, parse_timestamp
from faultlib.io.names import RATE_NAMES, STEP_NAMES, normalize_name, parse_quantity

# In "1470 1/min", the 1 belongs to the unit.
_NUMBER_AND_UNIT = re.compile(r"([\d., ']*\d(?<! 1(?=/))(?:[eE][-+]?\d+)?)\s*(\S*)\s*")
# Maximum number of characters of a number with its unit.
_MAX_ENTRY_LENGTH = 40
# "acc_fs", "tunit" and "fs_acc" are equivalent to the fields acc.fs, t.unit and acc.fs.
_QUALIFIED_NAMES = (
    re.compile(rf"(?P<owner>\w+?)(?:_|(?=unit))(?P<field>{RATE_NAMES}|{STEP_NAMES}|units?)"),
    re.compile(r"(?P<field>fs|sr|dt|unit)_(?P<owner>\w+)"),
)
_UNIT_KEYS = ("unit", "units")
_AXIS_UNIT_KEYS = tuple(
    f"{axis}{suffix}" for axis in ("x", "time", "t") for suffix in ("_unit", "_units", "unit")
)
_FAULT_FIELDS = (("inner", "outer"), ("bpfi", "bpfo"))
_START_TIME_KEYS = ("start_time", "wf_start_time", "timestamp", "datetime", "date", "time")


class Entry(NamedTuple):
    """A number in the metadata.

    Attributes
    ----------
    title : str
        Its name in the file.
    scope : str
        The struct or column that it belongs to.
    numbers : ndarray
        Its value as written, or both values of an ambiguous number such as "25,600".
    unit : str or None
    quantity : str or None
        As in `NamedQuantity`.
    candidates : list of float
        The positive ``numbers`` in Hz, s or rpm; none if the unit is unknown.
    """

    title: str
    scope: str
    numbers: np.ndarray
    unit: str | None
    quantity: str | None
    candidates: list[float]


class Metadata:
    """The named numbers and texts of a file.

    An entry applies to its column or struct, or to all columns if it belongs to none.
    """

    def __init__(self, content: FileContent) -> None:
        self._owner_keys = {_get_key(title) for title, _ in content.metadata}
        self._owned_scopes: set[str] = set()
        for column in content.columns:
            self._owner_keys.add(_get_key(column.name))
            # A struct that holds only texts and short arrays describes the whole file.
            is_long = len(column.values) >= content.min_signal_length and not column.is_text
            self._owned_scopes |= _list_scopes(column) if is_long else {_get_key(column.name)}

        self._texts: dict[tuple[str, str], str] = {}
        numbers: list[tuple[str, list[float], str | None]] = []
        for title, value in content.metadata:
            if isinstance(value, Real):
                numbers.append((title, [float(value)], None))
            elif isinstance(value, str | np.datetime64):
                text, name = str(value).strip(), self._qualify_name(title)
                self._texts.setdefault((get_scope(name), normalize_name(name)), text)
                match = _NUMBER_AND_UNIT.fullmatch(text[:_MAX_ENTRY_LENGTH])
                if match and (candidates := parse_number_candidates(match[1])):
                    numbers.append((title, candidates, match[2]))
        self._fields = {normalize_name(title) for title, _, _ in numbers}
        self.entries = list(starmap(self._create_entry, numbers))

    def _qualify_name(self, title: str) -> str:
        """Return the name of an entry such as ``acc_fs`` as a field of ``acc``, if that exists."""
        for pattern in _QUALIFIED_NAMES:
            match = pattern.fullmatch(normalize_name(title))
            if match and (key := f"{get_scope(title)}/{match['owner']}") in self._owner_keys:
                return f"{key}.{match['field']}"
        return title

    def _create_entry(self, title: str, numbers: list[float], unit: str | None) -> Entry:
        name = self._qualify_name(title)
        # Beside fault frequencies, "rate" is the shaft's, of which they are multiples.
        if normalize_name(title) == "rate" and any(map(self._fields.issuperset, _FAULT_FIELDS)):
            name = "shaft_rate_hz"
        is_step = parse_quantity(name).quantity == "time"
        unit = unit or self.find_unit(title) or (self.find_time_unit(name) if is_step else None)
        quantity, scale = parse_quantity(name, unit)
        # A stopped or missing tachometer logs 0.
        candidates = [scale * number for number in numbers if 0 < number < np.inf] if scale else []
        return Entry(title, get_scope(name), np.array(numbers), unit, quantity, candidates)

    def add_constant_column(self, column: Column) -> None:
        """Add the value of a column that repeats one number, such as the sample rate."""
        value = float(column.valid_values[0])
        self.entries.append(self._create_entry(column.name, [value], column.unit))

    def pop_as_columns(self, title: object) -> list[Column]:
        """Remove the numbers that are named ``title``, and return each as a column."""
        matches = [entry for entry in self.entries if entry.title == title]
        self.entries = [entry for entry in self.entries if entry.title != title]
        return [Column(e.title, e.numbers, e.unit, title=e.title) for e in matches]

    def find(self, quantity: str, columns: list[Column]) -> list[Entry]:
        """Return the "rate", "time" or "speed" entries of ``columns``, or else of the file."""
        entries = [e for e in self.entries if e.quantity == quantity and e.candidates]
        own_scopes = set().union(*map(_list_scopes, columns))
        # All sensors share the shaft.
        other_scopes = set() if quantity == "speed" else self._owned_scopes
        own_entries = [entry for entry in entries if entry.scope in own_scopes]
        return own_entries or [entry for entry in entries if entry.scope not in other_scopes]

    def find_unit(self, name: str) -> str | None:
        """Return the unit that an entry such as ``rpm_unit`` declares for ``name``."""
        return self._find_text([_get_key(name)], _UNIT_KEYS)

    def find_signal_unit(self, column: Column) -> str:
        """Return the unit of a signal, else that of its struct or the whole file, or ""."""
        unit = self._find_text([column.scope, ""], (*_UNIT_KEYS, "y_unit"))
        return column.unit or ("" if get_unit_scale(unit, "time") else unit)

    def find_axis_unit(self, name: str) -> str:
        """Return the unit of the abscissa of the column or entry ``name``, or ""."""
        return self._find_text([get_scope(name), ""], _AXIS_UNIT_KEYS)

    def find_time_unit(self, name: str) -> str | None:
        """Return the unit of time that the entries declare for a time column or a time step."""
        unit = self._find_text([get_scope(name), ""], _AXIS_UNIT_KEYS + _UNIT_KEYS)
        return unit if get_unit_scale(unit, "time") else None

    def find_start_text(self, column: Column) -> str:
        """Return the start of ``column`` as it is written. Date and time may be two entries."""
        scopes = [column.name, column.scope, *dict(self._texts.keys())]
        return " ".join(self._find_text(scopes, (key,)) for key in _START_TIME_KEYS).strip()

    def _find_text(self, scopes: list[str], keys: tuple[str, ...]) -> str:
        """Return the first text whose scope and normalized name are among these, or ""."""
        return next(filter(None, map(self._texts.get, product(scopes, keys))), "")


def _get_key(name: str) -> str:
    """Return a variable's name in the form in which `_qualify_name` makes it an entry's scope."""
    return f"{get_scope(name)}/{normalize_name(name)}"


def _list_scopes(column: Column) -> set[str]:
    return {_get_key(column.name), column.name, column.scope} - {""}


def parse_start_time(text: str, path: str, delay: int) -> str | None:
    """Return the time ``delay`` seconds after the date in ``text``, as "YYYY-MM-DD hh:mm:ss".

    A date whose day and month are ambiguous is returned as it is written, unless ``path`` has one.
    """
    try:
        timestamp = parse_timestamp(text, path)
    except AmbiguousTimeError:
        # The dates of the machine's other files may still resolve the ambiguity.
        return None if find_path_timestamp(path) else text
    return timestamp and str(datetime.fromisoformat(timestamp) + timedelta(seconds=delay))
