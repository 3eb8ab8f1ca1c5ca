"""The header of a text table: column names, units, named numbers and the start time."""

import re
from itertools import filterfalse, product, starmap
from typing import NamedTuple

from faultlib.core.units import get_unit_scale, is_unit, split_unit
from faultlib.io.dates import MONTH_NAME
from faultlib.io.names import (
    FREQUENCY_NAME,
    LIMIT_WORDS,
    RATING_WORDS,
    matches_name,
    parse_quantity,
)
from faultlib.io.text_layout import (
    EMPTY,
    NUMBER,
    TEXT,
    TIMESTAMP,
    TextLayout,
    classify_cells,
    split_cells,
)

# The spaces that group the digits of a number.
_SPACE = re.compile("[\xa0\u2009\u202f]")


def _clean_lines(lines: list[str]) -> list[str]:
    """Return the lines that have a word character, without their comment prefixes."""
    return [_SPACE.sub(" ", line).lstrip("#%/! ") for line in lines if re.search(r"\w", line)]


# --- Column names and units ---

# Maximum number of characters of an unknown unit in a row of units.
_MAX_UNIT_LENGTH = 8
# A quoted name, or a word with its unit in brackets.
_SPACE_SEPARATED_NAME = re.compile(r'"[^"]*"|\S+(?: [(\[][^)\]]*.)?')
_UNIT_ROW_LABEL = re.compile(r"(?i)(y_)?units?(_label)?:?")
# Above a single column, "fs, 100", "fs = 100" and "Unit: g" are not column names.
_SINGLE_NAME = re.compile(r"(?!.*[,;|\t]\s*[-\d]|.*\w ?[:=] ?[-\d]|(?i:units?\b)).")


class ColumnHeading(NamedTuple):
    """The name of a column, and its unit. Either may be empty."""

    name: str
    unit: str


def parse_column_headings(header: list[str], layout: TextLayout) -> list[ColumnHeading]:
    """Return each column's name and unit, from the last header lines or a labelled row of units.

    There are more headings than columns in ``layout`` if the last columns are sparse.
    """
    column_count = len(layout.column_types)
    empty_row = [""] * column_count
    rows = [empty_row, empty_row]  # so that a shorter header is no special case
    labelled_units = [""]
    for line in _clean_lines(header):
        row = _split_header_line(line, layout)
        if _UNIT_ROW_LABEL.fullmatch(row[0]):
            labelled_units = ["", *row[1:]]
        else:
            rows.append(row + empty_row[len(row) :])

    has_unit_row = _is_unit_row(rows[-1], layout, has_names_above=_is_name_row(rows[-2], layout))
    units = rows.pop() if has_unit_row else labelled_units
    titles = rows[-1] if _is_name_row(rows[-1], layout) else empty_row
    titles = titles[: max(column_count, len(classify_cells(titles).rstrip(EMPTY)))]
    # A label either replaces the unit of the time column, or precedes the units.
    if not has_unit_row and any(units[len(titles) :]):
        units = units[1:]
    return list(map(_create_heading, titles, units + [""] * len(titles)))


def _create_heading(title: str, listed_unit: str) -> ColumnHeading:
    name, unit = split_unit(title)
    unit = unit or listed_unit.strip("[]()")
    return ColumnHeading(name, unit.removesuffix("-"))  # a dash alone means no unit


def _split_header_line(line: str, layout: TextLayout) -> list[str]:
    """Split a header line into cells. A name may contain spaces even if they are the separator."""
    if layout.separator != " ":
        return split_cells(line, layout.separator)
    column_count = len(layout.column_types)
    row = split_cells(re.sub(r"\s{2,}", "\t", line.strip()), "\t")
    if len(row) != column_count:
        row = split_cells("\t".join(_SPACE_SEPARATED_NAME.findall(line)), "\t")
    if TEXT + TIMESTAMP in layout.column_types and len(row) == column_count - 1:
        return row[:1] + row  # a date and its time of day are two columns with one name
    return row


def _is_unit_row(row: list[str], layout: TextLayout, *, has_names_above: bool) -> bool:
    if NUMBER in classify_cells(row):
        return False
    cells = list(filter(None, layout.get_numeric_cells(row)))
    are_all_units = set(map(is_unit, cells)) == {True}
    if not has_names_above:
        return are_all_units and min(map(len, cells)) > 1  # V and H are then names
    # One unknown unit must not turn the other units into names.
    has_known_unit = any(starmap(get_unit_scale, product(cells, ("time", "acceleration"))))
    return are_all_units or (has_known_unit and max(map(len, cells)) <= _MAX_UNIT_LENGTH)


def _is_name_row(row: list[str], layout: TextLayout) -> bool:
    """Return whether ``row`` names the columns. Titles have empty cells, and metadata a number."""
    if len(row) == 1:
        return bool(_SINGLE_NAME.match(row[0]))
    names = layout.get_numeric_cells(row)
    # Names may be numbers after the unnamed index of pandas or after a time column.
    is_metadata = NUMBER in classify_cells(row) and row[0].lower() not in ("", "time")
    required_names = names[-1:] + names[1:]  # the first of several columns may be an index
    return all(required_names) and "=" not in "".join(names) and not is_metadata


# --- Named numbers and axis units ---

# Only this many characters of a line are searched for entries, which bounds the search time.
_MAX_LINE_LENGTH = 1000
# "Sample rate: 25.6 kHz". The unit is a lookahead, since it may be the name of the next entry.
_ENTRY = re.compile(
    r"(?P<name>[^\W\d][^\d:=;,|\t\n\"]*?)"
    r"[ \t:=;,|\"]+"
    r"(?P<number>\d+(?:[ ']\d{3})*(?:[.,]\d+)*(?:[eE][-+]?\d+)?)"
    r"(?=[ \t;,\"]*[(\[]?(?P<unit>1/min|min\^?-1|[^\s\d:=;,\")\]]*)(?![^\s;,\")\]]|\s*[:=]))"
)
_SECTION = re.compile(r"\[(.*)\]\s*")
# The label of "Nameplate: 4 kW, RPM 2950", or a section such as [Rated values].
_RATING_LABEL = re.compile(r"(?i)(name ?plate|\brat(?:ed|ings?)\b|typenschild)\D*[:\]]")
# The text after the number in "3600 rpm max", and in the ranges "600 to 3600" and "600-3600".
_SPEED_QUALIFIER = re.compile(
    rf"(?i)\s*(?:[^\s\d(]+\s*)?\(?\b(?:(?P<word>{LIMIT_WORDS}|{RATING_WORDS})\W*$|to \d)"
    r"|\s*(?:-|\.\.)\s*\d"
)
# "Y axis unit: g", "X dimension: Time" and "Unit: mm/s".
_AXIS_UNIT = re.compile(
    r"(?im)^\W*(?:y|vertical|(?P<x_axis>x|horizontal|time))?[-_ ]?(?:axis)?[_ ]?"
    r"(?:units?(?:_label)?|(?<=x.)dimension)[\s:=;\"]+(?P<unit>[^\s;,\"]+)"
)
# "Number of samples: 4096", possibly with the number repeated for each column.
_SAMPLE_COUNT = re.compile(
    r"(?im)^\W*(?:(?:number|no|num|n|total)[\W_]*(?:of\W*)?)?"
    r"(?:samples|points|rows|sample count|record length)"
    r"[\s:=;,\"]+(?P<count>\d+)(?:[ \t;,\"]+(?P=count))*[ \t;,\"]*$"
)


def join_header_lines(lines: list[str], separator: str) -> str:
    """Return header ``lines`` as the text that the functions below parse."""
    text = "\n".join(_clean_lines(lines))
    if separator != ",":
        return text
    # Commas separate the cells of "fs,25600,1", but not of "fs: 25,600".
    return re.sub(r"(?m)^[^:=,\n]*,.*", lambda line: "\t".join(split_cells(line[0], ",")), text)


def parse_header_metadata(header: str) -> list[tuple[str, str]]:
    r"""Return the named numbers with their units, and the axis units.

    >>> parse_header_metadata("Speed: 3600 rpm max\n[Run]\nfs = 25.6 kHz")
    [('Speed max', '3600 rpm'), ('Run.fs', '25.6 kHz')]
    """
    entries = []
    section = ""
    for line in header.split("\n"):
        if _SECTION.fullmatch(line):
            section = line
        for match in _ENTRY.finditer(line, 0, _MAX_LINE_LENGTH):
            unit = match["unit"] if is_unit(match["unit"]) else ""
            entries.append((_get_entry_name(match, section), f"{match['number']} {unit}".strip()))
    for x_axis, unit in _AXIS_UNIT.findall(header):
        if is_unit(unit) or matches_name(FREQUENCY_NAME, unit):  # "Unit: Pump 3" is a machine
            entries.append(("x unit" if x_axis else "unit", unit))
    return entries


def _get_entry_name(entry: re.Match[str], section: str) -> str:
    """Return the name of an `_ENTRY` with its scope, and with the words that qualify a speed."""
    # Here a dot ends an abbreviation, and must not be read as a scope separator.
    name = " ".join(entry["name"].replace(".", " ").split())
    qualifier = _SPEED_QUALIFIER.match(entry.string, entry.end())
    if qualifier and parse_quantity(name).quantity == "speed":
        name = f"{name} {qualifier.groupdict('range')['word']}"
    prefix = section + entry.string[: entry.start()]
    scopes = _RATING_LABEL.findall(prefix) + _SECTION.findall(section)
    return ".".join([*scopes[:1], name])


def parse_declared_row_count(header: str) -> int:
    """Return the number of samples if a header line declares it and nothing else, or else 0."""
    return int(next(iter(_SAMPLE_COUNT.findall(header)), 0))


# --- The start time ---

# From a key such as "Start time" to the end of the line with the first digit.
_TIME_ENTRY = re.compile(r"(?im)^\W*(?:start|date|time|recorded|created)\D*+.*")
# A run of the characters and words that dates and times of day consist of.
_TIME_TEXT = re.compile(
    rf"(?:\b(?i:{MONTH_NAME})[-. ]+)?\d"
    rf"(?:[-+\d/.:_ ]|,(?=\d| \d)|(?i:{MONTH_NAME}|[\t,]?[ap]\.? ?m\b)"
    r"|(?<=\d)(?i:h(?=\d)|(?:st|nd|rd|th)\b)"
    r"|T(?=\d)|(?:Z|UTC|MES?Z|[A-Z]{2,3}T)\b)*"
)
DATE = re.compile(rf"(?i)\d{{1,4}}([-./_ ]) ?\d\d?\1 ?\d+|\b20\d{{6}}|{MONTH_NAME}\W*\d")
_TIME_OF_DAY = re.compile(r"\d[:h]\d\d")


def find_start_time(header: str, first_timestamp: str = "") -> str:
    r"""Return the first date with its time of day, as written. Either may be absent.

    The ``first_timestamp`` of a time column takes precedence if it has a date. Without one it may
    be the elapsed time.

    >>> find_start_time("Date: 1 Mar 2024\nTime step: 0.01\nTime: 3:15 PM; Operator: JS")
    '1 Mar 2024 3:15 PM'
    """
    texts = _TIME_TEXT.findall("\n".join(_TIME_ENTRY.findall(header)))
    date = next(filter(DATE.search, [first_timestamp, *texts]), "")
    times = filter(_TIME_OF_DAY.search, [date, *filterfalse(DATE.search, texts), first_timestamp])
    return " ".join(dict.fromkeys([date, next(times, "")])).strip()
