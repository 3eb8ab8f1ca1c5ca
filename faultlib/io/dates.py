"""Parsing dates and running hours, as people, loggers and spreadsheets write them.

A text has a *candidate* value for each format that fits it: 02/03/2024 has one for day first and
one for month first. A column keeps the formats that fit all its rows. If several values remain,
`AmbiguousTimeError` lists them. dateutil parses a date only after its fields have been put in ISO
order, since it silently falls back on another order than the requested one.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime, timedelta
from functools import lru_cache, partial
from operator import itemgetter
from typing import Any

import pandas as pd
from dateutil import parser

from faultlib.core.units import parse_number_by_decimal_mark
from faultlib.core.validation import InputError

MONTH_NAME = (
    "(?:jan(?:uary)?|feb(?:ruary)?|mar(?:ch)?|apr(?:il)?|may|june?|july?|aug(?:ust)?"
    "|sep(?:t|tember)?|oct(?:ober)?|nov(?:ember)?|dec(?:ember)?)"
)
# The years 1970 to 2047. In a name, 2048 is a sample rate or a length.
YEAR = r"(?:19[7-9]\d|20[0-3]\d|204[0-7])"
_END_OF_NUMBER = r"(?!\d|[_ ]?(?:rpm|k?hz)(?![a-z]|[-_ =]?\d))"
_NAME_TIME = (
    r"(?:[-._ T]*(?P<hour>[01]\d|2[0-3]|\d(?=[-.:_\d]{3,6}[_ ]?[ap]m))[-.:_h]?(?P<minute>[0-5]\d)"
    r"(?:[-.:_m]?(?P<second>[0-5]\d))?(?:[_ ]?(?P<period>[ap]m)(?![a-z]))?)?" + _END_OF_NUMBER
)
# 20240301, 2024-03-01_1430, 2024/03/01.
_YEAR_FIRST_NAME = re.compile(
    r"(?<!\d)(?<!sn)(?<!sn[-_ ])(?<!serial)(?<!serial[-_ ])"
    r"(?!(?:19\d|200|204)\d[-._]\d{4})"  # 2000_1024 is two numbers, and 2024_0301 a date
    rf"(?P<year>{YEAR})[-./_]?(?P<month>0[1-9]|1[0-2])[-./_]?(?P<day>[0-2]\d|3[01]){_NAME_TIME}",
    re.IGNORECASE,
)
# 13-03-2024, 2Mar2024, Mar_2_2024_1430.
_DAY_OR_MONTH = rf"(?<!\d)\d\d?(?!\d)|{MONTH_NAME}"
_YEAR_LAST_NAME = re.compile(
    rf"(?!(?<=[a-z])\d+[-._ ]{MONTH_NAME})"  # in pump1_Mar2024, the 1 is not a day
    rf"({_DAY_OR_MONTH})[-._ ]?({_DAY_OR_MONTH})[-._ ]?(?<!\d)({YEAR}){_NAME_TIME}",
    re.IGNORECASE,
)

# Three numbers with one separator: 2024-03-01, 02/03/2024, 2. 3. 24.
_NUMERIC_DATE = re.compile(
    r"(?<![\d.:/-])(\d{4}|\d\d?)([-./_ ]) ?(\d\d?)\2 ?(\d{4}|\d\d?)(?![\d:])(?:[-_T](?=\d)|[.,]*)"
)
_YEAR_LAST_DATE = re.compile(r"(?<![\d.:/_-])\d\d?([-./ ]) ?\d\d?\1 ?\d\d")
_TIME_OF_DAY = re.compile(r"([01]?\d|2[0-3])(:[0-5]\d){1,2}(\.\d+)?( ?[ap]m)?", re.IGNORECASE)
# A date with its time of day, among other words.
_EMBEDDED_TIMESTAMP = re.compile(
    rf"(?:\d{{8}}|\d+[-./_ ](?:\d\d?|{MONTH_NAME})[-./_ ]\d+)"
    r"(?:[T_ ,-]+\d\d?(?:[-.:_]?\d\d){1,2}(?!\d)(?:[.,]\d+)?(?: ?[ap]m)?(?: ?[-+]\d\d:?\d\d)?)?",
    re.IGNORECASE,
)
_UNIX_TIME = r"1\d{9}(?:\.\d+)?"  # seconds since 1970, for the years 2001 to 2033
_BEFORE_TIME = r"(?=(?:\d{4}|\d{6})?(?!\d))"
# Substitutions for the notations that `_NUMERIC_DATE` or dateutil would reject or misread.
_NORMALIZATIONS: list[tuple[str, Any]] = [
    (rf"^{_UNIX_TIME}$", lambda match: str(datetime.fromtimestamp(float(match[0]), UTC))),
    (rf"^({YEAR})[-./_]?([01]\d)[-./_]?([0-3]\d){_BEFORE_TIME}[-._T]?", r"\1-\2-\3 "),  # 20240301
    (rf"^([0-3]?\d)([0-3]\d)(20\d\d){_BEFORE_TIME}[-._T]?", r"\1/\2/\3 "),  # 01032024
    (r"^(\d\d)(\d\d)(\d\d)(?=$|,? \d|[-_T]\d)", r"\1/\2/\3"),  # 240301
    (r"(?:UTC|GMT) ?(?=[-+]\d)", ""),  # dateutil inverts the sign of UTC+2, as POSIX does
    (r"(?i)(?<=\d)[ ,]?([ap])\.? ?m\b\.?", r" \1m"),  # 2:30 p. m.
    (r"\b(\d\d?)h(\d\d)\b", r"\1:\2"),  # 14h30
    (r"(?<![\d:])((?:1[3-9]|2\d):[\d:.]+) ?[Pp][Mm]", r"\1"),  # 13:15 PM
    # The abbreviations that programs on German systems write.
    (r"\bM(?:rz|.r)\b", "Mar"),
    (r"\bMai\b", "May"),
    (r"\bOkt\b", "Oct"),
    (r"\bDez\b", "Dec"),
]
# 14.30, 14-30-05: dateutil requires colons.
_TIME_WITHOUT_COLONS = re.compile(r"^\d\d?([-._ ]\d\d){1,2}")
# Offsets in hours. CST, IST and BST each name several zones, so a header's time with one stays
# local, and a column's is an error.
_ZONE_OFFSETS = {"CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "JST": 9, "EST": -5, "EDT": -4}
_ZONE_OFFSETS |= {"CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7, "MEZ": 1, "MESZ": 2}
_ZONE_NAME = re.compile(r":\d\d(?: ?[AP]M)? ([A-Z]{2,4}T)\b")
# A date has one of these. dateutil would also read 2000 and 10-35 as dates.
_YEAR_OR_MONTH_NAME = re.compile(rf"(?i)\d{{4}}[-/]\d|\d[-/]\d{{4}}|{MONTH_NAME}")
_MIN_YEAR = 1900
_PERIOD_START_HOURS = {"am": 0, "pm": 12}
_TIMESTAMP_FORMAT = "%Y-%m-%d %H:%M:%S"

_DAY_FIRST, _MONTH_FIRST, _YEAR_FIRST = _DATE_ORDERS = ("%d %m %y", "%m %d %y", "%y %m %d")
# A spreadsheet's serial date counts days from this epoch.
_SERIAL_EPOCH = datetime(1899, 12, 30)
# The serial dates of the years 2000 to 2035. They could also be running hours.
_SERIAL_RANGE = range(36_526, 49_675)
# Year first is ruled out if it stretches a column by this factor, as days read as years do.
_MAX_YEAR_FIRST_STRETCH = 3
_HOUR_UNIT = re.compile(r" ?(h|hrs?|hours?)\.?$", re.IGNORECASE)
# 20240301, 202403011430 and 01032024 are too large for running hours.
_LONG_NUMERIC_DATE = re.compile(
    rf"({YEAR}\d{{4}}|[0-3]?\d[0-3]\d20\d\d)(\d{{6}})?|{YEAR}\d{{8}}|{_UNIX_TIME}"
)
_ELAPSED_TIME = re.compile(r"(\d+):([0-5]\d)(?::([0-5]\d(?:\.\d+)?))?")
_INTEGER_ROW = re.compile(r"(?m)^-?\d{1,3}(?![\d.,:])")
_PADDED_ROW = re.compile(r"(?m)^-?\d+([.,])\d\d0(?![\d.,])")
_ADVICE = "In the manifest's time column, write dates like 2024-03-01 14:30, or hours like 1200 h."

# The value, a datetime or hours, for each format that fits a text. A format is a date order, a
# decimal mark or "serial".
_Candidates = dict[str, Any]


class AmbiguousTimeError(InputError):
    """A time has several valid ``values``, which the message lists."""

    values: Sequence[Any] = ()


class SwappedDatesError(AmbiguousTimeError):
    """A spreadsheet may have swapped day and month in some rows of a column."""


def parse_timestamp(text: str, path: str = "") -> str | None:
    """Return the date in a header's ``text`` as "YYYY-MM-DD hh:mm:ss", or None if it has none.

    A time with a zone is converted to UTC. `AmbiguousTimeError` is raised if the order of day,
    month and year is ambiguous, unless one order gives the date in ``path``.

    >>> parse_timestamp("14-Mar-24 3:59:13.5 PM +02:00"), parse_timestamp("15:59")
    ('2024-03-14 13:59:13', None)
    """
    text = " ".join(text.split())
    for candidates in map(_list_dates, [text, *_EMBEDDED_TIMESTAMP.findall(text)]):
        if candidates:
            formats = _find_column_formats([text], [candidates])
            return format(_select_value(text, candidates, formats, path), _TIMESTAMP_FORMAT)
    return find_timestamp(text)


def parse_times(texts: Sequence[str], paths: Sequence[str] | None = None) -> pd.Series:
    """Parse a column of times, which are all dates or all running hours.

    Parameters
    ----------
    texts : sequence of str
        The times as they were written.
    paths : sequence of str, optional
        The path of each row's file. A date in it resolves an ambiguous time of that row only.

    Returns
    -------
    pandas.Series
        Timestamps, or hours as floats.

    Examples
    --------
    >>> parse_times(["02/03/2024", "13/03/2024"])[0], parse_times(["0,5", "1,000"]).tolist()
    (Timestamp('2024-03-02 00:00:00'), [0.5, 1.0])
    """
    paths = paths or [""] * len(texts)
    texts = list(map(_complete_time_of_day, texts, paths))
    # A spreadsheet drops the leading zero of a date such as 010324.
    has_six_digit_row = re.search(r"(?m)^\d{6}$", "\n".join(texts))
    pad = partial(re.sub, r"^(?=\d{5}$)", "0" if has_six_digit_row else "")
    rows = [_list_hours(text) | _list_dates(pad(text)) for text in texts]
    if {} in rows:
        text = texts[rows.index({})]
        raise InputError(f"The time {text!r} is neither a date nor running hours. {_ADVICE}")
    if zones := set(_ZONE_NAME.findall("\n".join(texts))) - {*_ZONE_OFFSETS, "UTC", "GMT"}:
        raise InputError(f"The time zone {min(zones)} is unknown. Write its offset, as in +05:30.")
    formats = _find_column_formats(texts, rows)
    values = list(map(_select_value, texts, rows, [formats] * len(rows), paths))

    text_by_type = dict(zip(map(type, values), texts, strict=True))
    if len(text_by_type) > 1:
        raise InputError(f"The time {text_by_type[float]!r} is a number among dates. {_ADVICE}")
    # Times of day wrap around at midnight, and nothing distinguishes the days.
    if all(map(_TIME_OF_DAY.fullmatch, texts)) and values != sorted(values):
        raise InputError(f"The time {texts[0]!r} has no date. {_ADVICE}")
    times = pd.Series(values)
    _reject_swapped_dates(texts, times, paths)
    return times


def convert_serial_date(days: float) -> datetime:
    """Convert a spreadsheet's serial date to a datetime, rounded to seconds.

    >>> str(convert_serial_date(45352.25))
    '2024-03-01 06:00:00'
    """
    return _SERIAL_EPOCH + timedelta(seconds=round(days * 86_400))


# --- Dates in file names ---


def find_timestamp(name: str) -> str | None:
    """Return the first year-first date in a file ``name``, with its time of day, or None.

    >>> find_timestamp("pump/2003.10.22.12.06.24"), find_timestamp("run_2048_1024.wav")
    ('2003-10-22 12:06:24', None)
    """
    match = _YEAR_FIRST_NAME.search(name)
    if match is None:
        return None
    *fields, period = match.groups("0")
    year, month, day, hour, minute, second = map(int, fields)
    if period != "0":
        hour = hour % 12 + _PERIOD_START_HOURS[period.lower()]
    with suppress(ValueError):
        return str(datetime(year, month, day, hour, minute, second))
    return None


def find_path_timestamp(path: str) -> str | None:
    """Return the year-first timestamp in the file name, or else in the directory names."""
    return find_timestamp(path.rpartition("/")[2]) or find_timestamp(path)


def mask_timestamps(name: str, mask: str = "_") -> str:
    """Replace each date in a file name, with its time of day, by ``mask``.

    >>> mask_timestamps("pump1 2024-03-01 14.30"), mask_timestamps("fan 13Mar2024 run2")
    ('pump1 _', 'fan _ run2')
    """
    return _YEAR_LAST_NAME.sub(mask, _YEAR_FIRST_NAME.sub(mask, name))


def _find_file_date(path: str) -> str:
    """Return the unambiguous date in ``path`` as "YYYY-MM-DD", or an empty string."""
    match = _YEAR_LAST_NAME.search(_YEAR_FIRST_NAME.sub("_", path.rpartition("/")[2]))
    dates = set(_list_dates(match.expand(r"\1 \2 \3")).values()) if match else set()
    return str(dates.pop() if len(dates) == 1 else find_path_timestamp(path) or "")[:10]


def _complete_time_of_day(text: str, path: str) -> str:
    """Normalize whitespace, and prefix a time of day with the date in ``path``."""
    text = " ".join(text.split())
    return f"{_find_file_date(path)} {text}".strip() if _TIME_OF_DAY.fullmatch(text) else text


# --- The candidates of one text ---


def _list_dates(text: str) -> _Candidates:
    """Return the value of ``text`` for each date order with which it is valid."""
    # Most times come from `parse_timestamp` or `find_timestamp`, and this is ten times faster.
    with suppress(ValueError):
        return dict.fromkeys(_DATE_ORDERS, datetime.strptime(text, _TIMESTAMP_FORMAT))
    for pattern, replacement in _NORMALIZATIONS:
        text = re.sub(pattern, replacement, text)
    candidates = {}
    for order in _DATE_ORDERS:
        with suppress(ValueError, ArithmeticError):
            candidates[order] = _parse_datetime(_convert_to_iso_order(text, order))
    return candidates


def _convert_to_iso_order(text: str, order: str) -> str:
    """Rewrite the numeric date in ``text`` as YYYY-MM-DD. Raise `ValueError` if it is invalid."""
    if not _NUMERIC_DATE.search(text):
        return text
    prefix, first, _, second, third, suffix = _NUMERIC_DATE.split(text, maxsplit=1)
    if len(first) == 4:
        order = "%Y %m %d"  # valid in a column of any order
    elif len(third) == 4:
        order = order.replace("%y", "%Y")
    date = datetime.strptime(f"{first} {second} {third}", order).date()
    suffix = _TIME_WITHOUT_COLONS.sub(lambda match: re.sub(r"\D", ":", match[0]), suffix.strip())
    return f"{date} {suffix} {prefix}"


@lru_cache(maxsize=1)  # most dates are the same in all three orders
def _parse_datetime(text: str) -> datetime:
    """Parse ``text`` with dateutil, or raise `ValueError`. A zone is converted to UTC."""
    time = parser.parse(text, default=datetime.min, tzinfos=_get_zone_offset)
    # A text without a year gets that of `default`.
    if time.year < _MIN_YEAR or not _YEAR_OR_MONTH_NAME.search(text):
        raise ValueError(f"{text!r} is not a date")
    return time.astimezone(UTC).replace(tzinfo=None)


def _get_zone_offset(name: str, offset: int | None) -> int:
    """Return the offset from UTC in seconds, which is 0 without a known zone."""
    return offset or 3600 * _ZONE_OFFSETS.get(name, 0)


def _list_hours(text: str) -> _Candidates:
    """Return the hours that ``text`` denotes by decimal mark, and its value as a serial date."""
    if match := _ELAPSED_TIME.fullmatch(text):
        hours, minutes, seconds = map(float, match.groups("0"))
        return dict.fromkeys(".,", hours + minutes / 60 + seconds / 3600)
    if _LONG_NUMERIC_DATE.fullmatch(text):
        return {}
    candidates: _Candidates = parse_number_by_decimal_mark(_HOUR_UNIT.sub("", text))
    if re.fullmatch(r"\d{5}([.,]\d+)?", text) and int(text[:5]) in _SERIAL_RANGE:
        candidates["serial"] = convert_serial_date(min(candidates.values()))
    return candidates


# --- Choosing among candidates ---


def _find_column_formats(texts: list[str], rows: list[_Candidates]) -> set[str]:
    """Return the formats that fit all ``rows``."""
    formats = set(rows[0]).intersection(*rows)
    column = "\n".join(texts)
    # In dates with dots, the day precedes the month.
    if _DAY_FIRST in formats and set(_YEAR_LAST_DATE.findall(column)) == {"."}:
        formats.discard(_MONTH_FIRST)
    # A format that writes 900 without decimals does not pad 1.1 to 1,100.
    if {".", ","} <= formats and _INTEGER_ROW.search(column):
        formats -= set(_PADDED_ROW.findall(column))
    if _YEAR_FIRST in formats:
        min_span = min(map(partial(_compute_span, rows), formats & set(_DATE_ORDERS)))
        if _compute_span(rows, _YEAR_FIRST) > _MAX_YEAR_FIRST_STRETCH * min_span:
            formats.remove(_YEAR_FIRST)
    return formats


def _compute_span(rows: list[_Candidates], order: str) -> timedelta:
    times = sorted(map(itemgetter(order), rows))
    return times[-1] - times[0]


def _reject_swapped_dates(texts: list[str], times: pd.Series, paths: Sequence[str]) -> None:
    """Raise an error if a spreadsheet with another locale may have converted part of a column.

    It converts the dates up to the 12th of a month, with day and month swapped, and leaves the
    others as text.
    """
    cells = pd.Series(texts)
    is_text = cells.map(_YEAR_LAST_DATE.search).notna()
    # A spreadsheet displays all converted cells alike, with or without a month name.
    has_one_format = cells[~is_text].str.contains(MONTH_NAME, case=False).nunique() == 1
    if not (is_text.any() and has_one_format and is_text.equals(times.dt.day > 12)):
        return
    for row, time in times[~is_text & (times.dt.day != times.dt.month)].items():
        if _find_file_date(paths[row]) != f"{time:%Y-%m-%d}":
            raise SwappedDatesError(
                f"The time {texts[row]!r} is in one column with {texts[is_text.idxmax()]!r}, so a "
                f"spreadsheet may have swapped its day and month: it could be {time:%Y-%m-%d} or "
                f"{time:%Y-%d-%m}. {_ADVICE}"
            )


def _select_value(text: str, candidates: _Candidates, formats: set[str], path: str) -> Any:
    """Return the only value of ``text`` in the column's ``formats``, or that on its file's date."""
    values = set(map(candidates.__getitem__, formats or candidates))
    if len(values) == 1:
        return values.pop()
    value_by_date = {str(value)[:10]: value for value in values}
    with suppress(KeyError):
        return value_by_date[_find_file_date(path)]
    descriptions = " or ".join(sorted(map(_format_value, values)))
    error = AmbiguousTimeError(f"The time {text!r} could be {descriptions}. {_ADVICE}")
    error.values = sorted(values, key=str)
    raise error


def _format_value(value: datetime | float) -> str:
    """Format a candidate so that it can be copied into a manifest without being ambiguous."""
    if isinstance(value, datetime):
        return f"{value:%Y-%m-%d}"
    return f"{value:.4f}".removesuffix(".0000") + " h"
