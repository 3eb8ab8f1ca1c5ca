"""Manifests: tables that list the files of a data set, with the keywords for reading each.

Headings become columns, each cell becomes a typed value, and a row of values becomes keywords.
"""

import difflib
import json
import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from faultlib.core.files import escape_path
from faultlib.core.kinematics import Bearing
from faultlib.core.labels import normalize_label, validate_label
from faultlib.core.units import parse_number_candidates, split_unit
from faultlib.core.validation import InputError, format_list
from faultlib.io.dates import convert_serial_date
from faultlib.io.names import parse_quantity
from faultlib.io.options import NO_COLUMN, OPTIONS, SEGMENT_KEYWORDS, ReadOptions
from faultlib.io.table import FILE_HEADING, Cell, clean_cell, read_table

# The parsed values of a row's filled cells, by column name.
RowValues = dict[str, Any]

GEOMETRY_COLUMNS = ("n_elements", "element_diameter", "pitch_diameter")
ORDER_COLUMNS = ("bpfi", "bpfo", "bsf", "ftf")
_BEARING_COLUMNS = (*GEOMETRY_COLUMNS, "contact_angle_deg", *ORDER_COLUMNS)
# The columns that are keywords of `read`.
_KEYWORD_COLUMNS = (
    *OPTIONS,
    *SEGMENT_KEYWORDS,
    *("label", "bearing_id", "machine", "time", "simulated", "mv_per_g", "source_samples"),
)
# Any other column becomes metadata of the recording.
_KNOWN_COLUMNS = {
    *("file", "sha256", "url", "source_id", "source_start_s", "source_channels"),
    *_BEARING_COLUMNS,
    *_KEYWORD_COLUMNS,
}
# The rest of a heading with this prefix is a metadata key, whatever it would mean otherwise.
_METADATA_PREFIX = "metadata:"
# A heading that is similar to one of these is an error: ignoring a misspelled bearing_id would
# silently weaken every split. Rarer options are omitted, so that they reserve no similar headings.
_SPELL_CHECKED_COLUMNS = {
    *("file", "label", "fs", "rpm", "channels", "units", "mv_per_g", "pulses_per_rev"),
    *("simulated", "bearing_id", "machine", "time", *_BEARING_COLUMNS),
}
# The difflib ratio of a word of four or more letters to itself with a letter added exceeds this.
_MIN_SIMILARITY = 0.85
_DATE_HEADING = "date|date_?time"
# Unambiguous alternative headings. Each applies only if its column is not also present.
_HEADING_SYNONYMS = {
    "file": FILE_HEADING,
    "label": "labels|class",
    "channels": "channel",
    "units": "unit",
    "time": f"timestamp|{_DATE_HEADING}",
    "n_elements": "(n|no|number)_(of_)?(balls|rollers|(rolling_)?elements)",
    "element_diameter": "(ball|roller|rolling_element)_diameter",
    "contact_angle_deg": "contact_angle",
    "tacho": "tacho?(meter)?_(channel|column)",
    "pulses_per_rev": "ppr|pulses?_?(per_?)?(rev(olution)?|turn)s?",
}
_QUANTITY_COLUMNS: dict[str | None, str] = {"rate": "fs", "speed": "rpm"}
_HOUR_UNITS = ("h", "hr", "hrs", "hour", "hours")
# In a date column, a number in this range is a serial date of the years 1954 to 2119.
_MIN_SERIAL_DATE, _MAX_SERIAL_DATE = 20_000, 80_000
_TIME_OF_DAY = re.compile(r"\d\d?:\d\d(:[\d.]+)?( ?[ap]m)?", re.IGNORECASE)
# Text such as 1,024 is ambiguous in a column whose values reach 1024. Elsewhere it has decimals.
_MAX_VALUES = {"fs": math.inf, "rpm": math.inf, "pulses_per_rev": math.inf, "mv_per_g": 1000}
# Two speeds within this ratio are the same speed, rounded in different units.
_MAX_SPEED_RATIO = 1.002
_BOOLEANS = {
    **dict.fromkeys(("true", "yes", "y", "1", "1.0"), True),
    **dict.fromkeys(("false", "no", "n", "0", "0.0", "-", "n/a", "none"), False),
}
# Cells that name no column of a file. With None, the column is detected.
_COLUMN_WORDS: dict[str | int, str | None] = {
    **dict.fromkeys((NO_COLUMN, "no", "false", "-", "n/a"), NO_COLUMN),
    **dict.fromkeys(("yes", "true")),
}
# The escape sequence for a byte of a file name that is not UTF-8.
_ESCAPED_BYTE = re.compile(r"\\u(dc[89a-f][0-9a-f])")


class ManifestColumn(NamedTuple):
    """A heading as it is written, its column name, and its unit in Hz or rpm if it has one."""

    heading: str
    name: str
    scale: float = 1


_EXPORT_COLUMN = ManifestColumn("labelled_by", "labelled_by")


def read_manifest(path: Path) -> dict[int, RowValues]:
    """Return the rows of a manifest by line number."""
    with locate_errors(escape_path(path)):
        table = read_table(path)
        columns = parse_headings(table.headings)
        if not table.rows:
            raise InputError("It lists 0 files. Add a line for each recording.")
    rows = {}
    for line_number, cells in table.rows.items():
        with locate_errors(f"{escape_path(path)}, line {line_number}"):
            rows[line_number] = _parse_row(columns, cells)
    _add_missing_source_ids(rows.values())
    return rows


def parse_cells(cells: Mapping[str, str]) -> RowValues:
    """Parse and validate one row, which is given by heading.

    >>> parse_cells({"fs": "25 600", "Speed (Hz)": "24.667", "tacho": "2", "channels": "DE+0"})
    {'fs': 25600.0, 'rpm': 1480.02, 'tacho': 2, 'channels': ['DE', 0]}
    """
    return _parse_row(parse_headings(list(cells)), list(cells.values()))


@contextmanager
def locate_errors(location: str) -> Iterator[None]:
    """Prefix ``location`` to the message of an `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{location}: {error}") from error


# --- Headings ---


def parse_headings(headings: Sequence[str]) -> list[ManifestColumn]:
    """Return the column of each heading, which may be in any case, have a unit, or be a synonym."""
    names = list(map(_normalize_heading, headings))
    unavailable = set(names)
    columns = []
    for heading, name in zip(headings, names, strict=True):
        column = _resolve_synonym(heading, name)
        is_available = column.name not in unavailable - {name}
        columns.append(column if is_available else ManifestColumn(heading, name))
        unavailable |= {column.name} - {"rpm"}  # several speeds are compared in each row
    _validate_columns(columns)
    return columns


def tokenize_heading(heading: str) -> list[str]:
    """Return the lower-case words of ``heading``, without its unit."""
    return re.findall(r"[^\W_]+", split_unit(heading)[0].lower())


def format_metadata_heading(key: str) -> str:
    """Return a heading that loads as the metadata ``key``, whatever the other columns are.

    >>> [format_metadata_heading(key) for key in ("load_hp", "Load", "unit", "timer")]
    ['load_hp', 'metadata:Load', 'metadata:unit', 'metadata:timer']
    """
    names = {_resolve_synonym(key, "_".join(tokenize_heading(key))).name}
    names.update(_find_similar_names(key, _SPELL_CHECKED_COLUMNS))
    is_plain = names == {key} - _KNOWN_COLUMNS - {"", "source", "speed"}
    return key if is_plain else _METADATA_PREFIX + key


def _normalize_heading(heading: str) -> str:
    return heading if heading.startswith(_METADATA_PREFIX) else "_".join(tokenize_heading(heading))


def _resolve_synonym(heading: str, name: str) -> ManifestColumn:
    """Return the column that a heading denotes unless another heading denotes it too."""
    quantity, scale = parse_quantity(heading)
    is_other_quantity = re.match(rf"{_METADATA_PREFIX}|(.*_)?tach(?!.*(rpm|speed))", name)
    if scale and quantity in _QUANTITY_COLUMNS and not is_other_quantity:
        return ManifestColumn(heading, _QUANTITY_COLUMNS[quantity], scale)
    matches = (column for column, regex in _HEADING_SYNONYMS.items() if re.fullmatch(regex, name))
    return ManifestColumn(heading, next(matches, name))


def _find_similar_names(name: str, names: Iterable[str]) -> list[str]:
    return difflib.get_close_matches(name, names, n=1, cutoff=_MIN_SIMILARITY)


def _validate_columns(columns: list[ManifestColumn]) -> None:
    """Raise `InputError` for a duplicate, a probable misspelling, or a bearing in a wrong unit."""
    names = [column.name for column in columns]
    if duplicates := set(Counter(names) - Counter(set(names))) - {"", "rpm"}:
        raise InputError(f"It has two columns named {min(duplicates)!r}. Remove or rename one.")
    for name in sorted(set(names) - _KNOWN_COLUMNS):
        if similar := _find_similar_names(name, _SPELL_CHECKED_COLUMNS.difference(names)):
            raise InputError(
                f"It has a column {name!r}. Rename it to {similar[0]!r} if that is what it holds, "
                f"or else to {_METADATA_PREFIX + name!r}."
            )
    units = dict(zip(names, map(_get_unit, columns), strict=True))
    diameter_units = set(map(units.get, GEOMETRY_COLUMNS[1:])) - {None, ""}
    if len(diameter_units) > 1:
        raise InputError(f"Its diameters are in {format_list(diameter_units)}. Use one unit.")
    if "hz" in map(units.get, ORDER_COLUMNS):
        raise InputError(
            "It gives the bearing in 'Hz'. Give bpfi, bpfo, bsf and ftf as multiples of the shaft "
            "speed."
        )


def _get_unit(column: ManifestColumn) -> str:
    return (split_unit(column.heading)[1] or "").lower()


# --- Cells ---


def format_value(value: Any) -> str:
    """Return text that is parsed as ``value``, whichever column it is in.

    >>> format_value(12000.0), format_value(59.125)
    ('12000', '59.1250')
    """
    if not isinstance(value, float | np.floating):
        return str(value)
    text = np.format_float_positional(value, trim="-")
    # With three decimals, the point could be read as a thousands separator.
    return f"{text}0" if len(parse_number_candidates(text)) > 1 else text


def _parse_row(columns: Sequence[ManifestColumn], cells: Sequence[Cell | None]) -> RowValues:
    row: RowValues = {}
    values = defaultdict(list)  # only a speed can have several columns
    is_export = _EXPORT_COLUMN in columns
    for column, raw_cell in zip(columns, cells, strict=False):
        # Exports up to format 3 wrote metadata such as "#N/A" without an escape.
        is_literal = is_export and column.name not in _KNOWN_COLUMNS
        if column.name and (cell := clean_cell(raw_cell, column.heading, is_literal)) != "":
            values[column.name].append(_PARSERS.get(column.name, _parse_text)(column, cell))
            row[column.name] = values[column.name][0]
    speeds = list(map(abs, values["rpm"]))
    if max(speeds, default=0) > _MAX_SPEED_RATIO * min(speeds, default=0):
        raise InputError(
            f"The row gives several speeds: {format_list(speeds)} rpm. Rename the column of the "
            "bearing's shaft to rpm."
        )
    if not speeds and parse_number_candidates(row.get("speed", "")):
        raise InputError(
            f"The heading 'speed' has no unit. Rename it to rpm or speed (Hz), or to "
            f"{_METADATA_PREFIX}speed if it is not the shaft speed."
        )
    if "date" in row and _TIME_OF_DAY.fullmatch(row.get("time", "")):
        row["time"] = f"{row['date'].removesuffix(' 00:00:00')} {row['time']}"
    ReadOptions(**{name: row.get(name) for name in OPTIONS})  # validate before any file is opened
    return row


def _parse_text(_: ManifestColumn, cell: Cell) -> str:
    return str(cell)


@lru_cache(maxsize=4096)  # most cells repeat, such as the rate and the geometry
def _list_numbers(cell: Cell) -> list[float]:
    """Return the numbers that a cell may denote. Only text can be ambiguous."""
    return parse_number_candidates(cell) if isinstance(cell, str) else [float(cell)]


def _parse_number(column: ManifestColumn, cell: Cell) -> float:
    values = _list_numbers(cell)
    if not values:
        raise InputError(
            f"{column.name} is {cell!r}. Write a plain number without a unit, or leave it empty. "
            "Start a row that is only a title with '# '."
        )
    # In a larger unit, such as a rate in kHz or a speed in Hz, no value reaches 1000.
    if column.scale != 1:
        return round(values[0] * column.scale, 9)  # so that 25.6 kHz is exactly 25600 Hz
    if len(values) > 1 and abs(values[1]) <= _MAX_VALUES.get(column.name, 0):
        raise InputError(
            f"{column.name} is {cell!r}, where the separator could mark thousands or decimals. "
            f"Write {values[1]:g} or {values[0]:.4f}."
        )
    return values[0]


def _split_list(cell: Cell) -> Sequence[Cell]:
    """Split per-channel values at plus signs, except that of an exponent as in 1.2E+04."""
    return re.split(r"\s*(?<!\d[eE])\+\s*", cell) if isinstance(cell, str) else [cell]


def _parse_numbers(column: ManifestColumn, cell: Cell) -> list[float]:
    return [_parse_number(column, item) for item in _split_list(cell)]


def _parse_name_or_integer(cell: Cell) -> str | int:
    # pandas writes 1 as 1.0 in a column that has empty cells.
    match = re.fullmatch(r"(\d+)(?:[.,]0)?", str(cell))
    return int(match[1]) if match else str(cell)


def _parse_units(_: ManifestColumn, cell: Cell) -> Cell | Sequence[Cell]:
    units = _split_list(str(cell))
    return units if len(units) > 1 else units[0]


def _parse_boolean(column: ManifestColumn, cell: Cell) -> bool:
    if (value := _BOOLEANS.get(str(cell).lower())) is None:
        raise InputError(f"{column.name} is {cell!r}. Write true or false.")
    return value


def _parse_json_object(column: ManifestColumn, cell: Cell) -> dict[str, Any]:
    try:
        return {name: list(values) for name, values in dict(json.loads(str(cell))).items()}
    except (ValueError, TypeError) as error:
        raise InputError(f"{column.name} is {cell!r}. Restore it as it was exported.") from error


def _parse_path(_: ManifestColumn, cell: Cell) -> str:
    if "\0" in str(cell):
        raise InputError("The file name contains a NUL character. Type it again.")
    path = re.sub(r'^"(.*)"$', r"\1", str(cell))  # Windows copies a path with quotes around it
    return _ESCAPED_BYTE.sub(lambda match: chr(int(match[1], 16)), path).replace("\\", "/")


def _parse_time(column: ManifestColumn, cell: Cell) -> str:
    """Return a time as text. The heading may declare that a number is hours, or a serial date."""
    if _get_unit(column) in _HOUR_UNITS:
        return re.sub(r"^[\d\s.,']+$", r"\g<0> h", format_value(cell))
    if re.fullmatch(_DATE_HEADING, _normalize_heading(column.heading)):
        days = max(_list_numbers(cell), default=0)
        if _MIN_SERIAL_DATE <= days <= _MAX_SERIAL_DATE:
            return str(convert_serial_date(days))
    return format_value(cell)


# The parser of each column. The other columns hold text.
_PARSERS: dict[str, Callable[[ManifestColumn, Cell], Any]] = {
    "file": _parse_path,
    "label": lambda _, cell: validate_label(normalize_label(str(cell))),
    "mv_per_g": _parse_numbers,
    "units": _parse_units,
    "simulated": _parse_boolean,
    "source_channels": _parse_json_object,
    "channels": lambda _, cell: list(map(_parse_name_or_integer, _split_list(cell))),
    **dict.fromkeys(("time", "date"), _parse_time),
    **dict.fromkeys(("fs", "rpm", "pulses_per_rev", *SEGMENT_KEYWORDS), _parse_number),
    "source_start_s": _parse_number,
    **dict.fromkeys(
        ("header_rows", "footer_rows", "burst"),
        lambda _, cell: _parse_name_or_integer(str(cell).lower()),
    ),
    **dict.fromkeys(
        ("time_column", "speed_column", "tacho"),
        lambda _, cell: _COLUMN_WORDS.get(str(cell).lower(), _parse_name_or_integer(cell)),
    ),
    # Only the group of bearing columns that is used has to hold numbers.
    **dict.fromkeys(_BEARING_COLUMNS, lambda _, cell: cell),
}


# --- Keywords ---


def create_keywords(row: RowValues) -> dict[str, Any]:
    """Return the keywords of `read` for a row. ``name`` is the path of the file."""
    if "file" not in row:
        raise InputError(
            f"The 'file' cell is empty in the row with {format_list(row.values())}. Fill it in."
        )
    metadata = {
        name.removeprefix(_METADATA_PREFIX): value
        for name, value in row.items()
        if name not in _KNOWN_COLUMNS
    }
    source = row.get("source_id"), row.get("source_start_s")
    values = row | {
        "name": row["file"],
        "bearing": _parse_bearings(row),
        "source": None if None in source else source,
        "metadata": metadata,
    }
    names = ("name", "bearing", "source", "metadata", "source_channels", *_KEYWORD_COLUMNS)
    return {name: values[name] for name in names if values.get(name) is not None}


def _add_missing_source_ids(rows: Iterable[RowValues]) -> None:
    """Replace the ``source`` of an export's rows, which is only for display, by a ``source_id``.

    Format 1 has no ids. It has the recording's name or, without one, only the order of its files.
    """
    exported = [row for row in rows if row.keys() >= {"file", "labelled_by"}]
    unnamed_id, previous_start = "", math.inf
    for row in sorted(exported, key=lambda row: (len(row["file"]), row["file"])):
        start = row.get("source_start_s", math.inf)
        if start <= previous_start:
            unnamed_id = f"source of {row['file']}"
        row.setdefault("source_id", row.pop("source", unnamed_id))
        previous_start = start


def _parse_bearings(row: RowValues) -> Bearing | list[Bearing] | None:
    """Return the bearing of a row, or one for each channel if a cell has several values."""
    groups = [group for group in (ORDER_COLUMNS, GEOMETRY_COLUMNS) if row.keys() & group]
    if not groups:
        return None
    # The first group that is complete: the orders take precedence.
    names: Sequence[str] = max(groups, key=lambda group: row.keys() >= set(group))
    if missing := sorted(set(names) - row.keys()):
        raise InputError(
            f"The bearing lacks {format_list(missing)}. Fill in all of {format_list(names)}."
        )
    create_bearing = _create_bearing_from_orders
    if names == GEOMETRY_COLUMNS:
        names, create_bearing = (*names, "contact_angle_deg"), _create_bearing_from_geometry
    values = [_parse_numbers(ManifestColumn(name, name), row.get(name, 0)) for name in names]
    try:
        columns = np.array(np.broadcast_arrays(*values))  # one value applies to all channels
    except ValueError as error:
        raise InputError(
            f"Give each of {format_list(names)} one value, or one for each channel joined by '+'."
        ) from error
    bearings = list(map(create_bearing, columns.T.tolist()))
    return bearings if len(bearings) > 1 else bearings[0]


def _create_bearing_from_orders(values: list[Any]) -> Bearing:
    bpfi, bpfo, bsf, ftf = values
    if bpfo > bpfi:
        raise InputError("bpfo is above bpfi, which is impossible for a bearing. Swap them.")
    return Bearing.from_orders(bpfi=bpfi, bpfo=bpfo, bsf=bsf, ftf=ftf)


def _create_bearing_from_geometry(values: list[Any]) -> Bearing:
    count, element_diameter, pitch_diameter, angle = values
    count = int(count) if count.is_integer() else count
    return Bearing(count, element_diameter, pitch_diameter, contact_angle_deg=angle)
