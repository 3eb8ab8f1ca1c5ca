"""Parsing of units, column headings and locale-dependent numbers."""

import math
import re
from contextlib import suppress
from functools import lru_cache

from babel.numbers import NumberFormatError, parse_decimal

# The SI unit of each quantity that a vibration sensor can give.
SI_UNITS = {"acceleration": "m/s2", "velocity": "m/s", "displacement": "m", "voltage": "V"}
_STANDARD_GRAVITY = 9.80665  # m/s²
# Quantity -> a unit's scale relative to the base unit -> its spellings, in the normalized form of
# `get_unit_scale` (lower-case ASCII).
_SPELLINGS: dict[str, dict[float, str]] = {
    "acceleration": {
        1.0: "m/s2 m/s/s ms-2 m/sec2 mps2",
        _STANDARD_GRAVITY: "g gs g's gn",
        _STANDARD_GRAVITY / 1000: "mg",
        1e-2: "cm/s2 cm/sec2",
        1e-3: "mm/s2 mm/sec2",
        1e-6: "um/s2",
        0.0254: "in/s2 in/sec2 inch/s2",
        0.3048: "ft/s2 ft/sec2",
    },
    "velocity": {
        1.0: "mm/s mm/sec",
        1e3: "m/s m/sec",
        10.0: "cm/s cm/sec",
        1e-3: "um/s",
        25.4: "in/s in/sec inch/s ips",
        304.8: "ft/s ft/sec",
    },
    "displacement": {
        1.0: "m",
        1e-2: "cm",
        1e-3: "mm",
        1e-6: "um",
        0.0254: "in",
        2.54e-5: "mil mils",
        0.3048: "ft",
    },
    "voltage": {1.0: "mv", 1e3: "v volt volts"},
    "time": {
        1.0: "s sec secs second seconds",
        1e-3: "ms msec millis millisecond milliseconds",
        1e-6: "us usec micros microsecond microseconds",
        1e-9: "ns nsec nanos nanoseconds",
        60.0: "min minutes",
        3600.0: "h hr hours",
        86_400.0: "days",
    },
    "rate": {
        1.0: "hz s/s sa/s sps samples/s",
        1e3: "k khz ks/s ksa/s ksps",
        1e6: "mhz ms/s msa/s msps",
    },
    "speed": {
        1.0: "rpm cpm min-1 1/min r/min u/min tr/min rev/min",
        60.0: "hz rps rev/s",
        30 / math.pi: "rad/s",
    },
    # Never converted; listed so that they are not parsed as channel names.
    "other": {1.0: "n nm newtons pa a db deg degrees ° °c degc % - counts lsb eu order orders"},
}
# Maps superscripts and Greek letters to ASCII, and deletes power and product signs.
_TO_ASCII = str.maketrans("²µμ⁻", "2uu-", "^* ·")
_NAME_AND_UNIT = re.compile(
    r"(?P<name>.*?)\s*(?:"
    r"\[(?P<square>.*)\]"  # acc [g]
    r"|\((?P<round>.*)\)"  # acc (g)
    r"| in (?P<word>\S+)"  # acc in g
    r"|(?<![ :]..)(?<![ :].) ?/ ?(?P<slash>\S+)"  # acc / g, but not the slash of "acc m/s"
    r")"
)
_SENSOR_AND_UNIT = re.compile(r"(?i).*(?:acc|vib).*_(?P<unit>m?g|mps2)")

# Decimal mark -> a locale that uses it, and that locale's thousands separator.
_NUMBER_LOCALES = {".": ("en", ","), ",": ("de", ".")}
_GROUP_SPACE = re.compile(r"[\s'\u2019]")
# Excludes what only Python's `Decimal` accepts: "nan", "inf" and "1_000".
_NUMBER_CHARACTERS = re.compile(r"-?[\d.,][\d.,\s'\u2019]*([eE][-+]?\d+)?")


@lru_cache(maxsize=4096)
def get_unit_scale(unit: str | None, quantity: str) -> float | None:
    """Return the factor from ``unit`` to the base unit, or None if it is no unit of ``quantity``.

    The base units are m/s², mm/s, m, mV, s, Hz and rpm.

    >>> get_unit_scale("m/s^2", "acceleration"), get_unit_scale("kHz", "rate")
    (1.0, 1000.0)
    >>> get_unit_scale("V", "velocity") is None
    True
    """
    spelling = (unit or "").strip("()[] ").translate(_TO_ASCII).lower()
    for scale, spellings in _SPELLINGS[quantity].items():
        if spelling in spellings.split():
            return scale
    return None


def is_unit(text: str) -> bool:
    """Return whether the header cell ``text`` is a unit rather than a channel name."""
    # "H" means horizontal far more often than hours.
    is_recognized = text.lower() != "h" and any(
        get_unit_scale(text, quantity) for quantity in _SPELLINGS
    )
    return text.startswith("[") or is_recognized


def are_different_units(first: str, second: str) -> bool:
    """Return whether both units are recognized and differ in quantity or scale."""
    first_scales = [get_unit_scale(first, quantity) for quantity in _SPELLINGS]
    second_scales = [get_unit_scale(second, quantity) for quantity in _SPELLINGS]
    return any(first_scales) and any(second_scales) and first_scales != second_scales


def split_unit(heading: str) -> tuple[str, str | None]:
    """Split a column ``heading`` into its name and its unit, which is None if there is none.

    >>> split_unit("Acc X (m/s^2)"), split_unit("Response (Trigger)")
    (('Acc X', 'm/s^2'), ('Response (Trigger)', None))
    """
    match = _NAME_AND_UNIT.fullmatch(heading)
    if match and match["name"] and not heading.startswith("1/"):  # "1/s" is itself a unit
        unit = (match["square"] or match["round"] or match["word"] or match["slash"] or "").strip()
        # Square brackets contain a unit, even an unrecognized one, unless it is an index: acc[0].
        is_in_square_brackets = match["square"] and not unit.isdecimal()
        if is_in_square_brackets or _is_unit_suffix(match["name"], unit):
            return match["name"], unit
    match = _SENSOR_AND_UNIT.fullmatch(heading)
    return heading, match["unit"] if match else None


def _is_unit_suffix(name: str, text: str) -> bool:
    """Return whether ``text`` after ``name`` is a unit, not a sensor location like (A) or (H)."""
    if text == "h":
        return name.lower() in ("t", "time", "zeit")
    return is_unit(text) and text.lower() not in ("a", "m", "n")


def get_si_scale(unit: str | None) -> tuple[str, float] | None:
    """Return the quantity of a vibration ``unit`` and its factor to SI, or None if it is unknown.

    The quantity is a key of `SI_UNITS`.

    >>> get_si_scale("g"), get_si_scale("mm/s"), get_si_scale("counts")
    (('acceleration', 9.80665), ('velocity', 0.001), None)
    """
    for quantity, si_unit in SI_UNITS.items():
        scale, si_scale = get_unit_scale(unit, quantity), get_unit_scale(si_unit, quantity)
        if scale and si_scale:
            return quantity, scale / si_scale
    return None


def parse_number_candidates(text: str) -> list[float]:
    """Return the values of ``text``, ascending: two if its separator is ambiguous, none if invalid.

    >>> [parse_number_candidates(text) for text in ("25,600", "1,797.5", "0.125", "fast")]
    [[25.6, 25600.0], [1797.5], [0.125], []]
    """
    candidates = sorted(set(parse_number_by_decimal_mark(text).values()))
    # Released exports have speeds such as 597.125, so a point after three digits marks decimals.
    return candidates[:1] if re.fullmatch(r"\d{3}\.\d{3}", text.strip()) else candidates


def parse_number_by_decimal_mark(text: str) -> dict[str, float]:
    """Return the value of ``text`` for each decimal mark with which it is valid.

    >>> parse_number_by_decimal_mark("1,500"), parse_number_by_decimal_mark("1 500,5")
    ({'.': 1500.0, ',': 1.5}, {',': 1500.5})
    """
    text = text.strip().replace("\N{MINUS SIGN}", "-").removeprefix("+")
    if not _NUMBER_CHARACTERS.fullmatch(text):
        return {}
    values = {}
    for decimal_mark, (locale, group_mark) in _NUMBER_LOCALES.items():
        grouped, space_count = _GROUP_SPACE.subn(group_mark, text)
        if space_count and group_mark in text:
            continue  # a number has one kind of thousands separator
        # Strict parsing accepts a thousands separator only between groups of three digits.
        with suppress(NumberFormatError, ArithmeticError):
            values[decimal_mark] = float(parse_decimal(grouped, locale, strict=True))
    return values
