"""Conventional names of columns and metadata entries, and the quantities that they denote."""

import re
from functools import lru_cache
from typing import NamedTuple

from faultlib.core.units import get_unit_scale, split_unit
from faultlib.io.content import get_leaf_name, get_scope

RATE_NAMES = (
    r"f_?s|sr|srate|abtast(rate|frequenz)|samples_per_sec(ond)?|sampled_at"
    r"|(sampl(e|ing)|samp|scan|acq(uisition)?)_?(rate|freq(uency)?)"
)
STEP_NAMES = r"dt|delta_?[xt]|t?interval|increment|time_?step|sampl(e|ing)_?period"
# A quantity of `core.units`, its names, and the unit that those imply. Any prefix is allowed.
_QUANTITIES = [
    (quantity, re.compile(rf"(\w*_)?({names})"), default_unit)
    for quantity, names, default_unit in [
        ("rate", RATE_NAMES, "Hz"),
        ("time", STEP_NAMES, "s"),
        ("speed", r"\w*speed|(shaft|rotation(al)?|rotating)_?(rate|freq(uency)?)", None),
        ("speed", r"\w*(rpm|drehzahl)|rpm\d+|^rpm(\d|_)\w*", "rpm"),
    ]
]

# Words that mark a rate or a speed as a limit. The "min" of "rev/min" is a minute.
LIMIT_WORDS = (
    r"max(?:imum|imal)?|(?<!/)(?<!\bper )(?<!\b[1ru] )(?<!\brev )min(?:imum|imal)?|limit(?:s|ing)?"
    r"|highest|lowest|permissible|allowable|allowed|höchst|grenz"
)
# Words that mark a speed as a rating or a set point, not a measurement.
RATING_WORDS = (
    r"rated|ratings?|nominal|nom|name ?plate|set ?points?|data ?sheet|catalog(?:ue)?"
    r"|typenschild|nenn|bemessungs|soll"
)
# These mark a rating only in the name of a speed, not in the surrounding text.
_WEAK_RATING_WORDS = (
    r"sync(?:hronous)?|design|critical|base|top|peak|idle|range|full scale|full load|no load|over"
    r"|alarm|trip|threshold|tolerance|resolution|slip|delta|error|^set|set$|target|command(?:ed)?"
    r"|cmd|demand|upper|lower|plate|ref(?:erence)?"
)
_LIMIT_NAME = re.compile(rf"\b(?:{LIMIT_WORDS})(?:\b|rpm|speed|drehzahl)")
_RATING_NAME = re.compile(
    rf"\b(?:{LIMIT_WORDS}|{RATING_WORDS}|{_WEAK_RATING_WORDS})(?:\b|rpm|speed|drehzahl)"
)
# A struct named "nameplate" or "limits" holds ratings; "base" or "max_load" holds a recording.
_RATING_STRUCT_NAME = re.compile(rf"\b(?:{LIMIT_WORDS}|{RATING_WORDS})$|name ?plate")
_SPEED_WORD = re.compile(r"rpm|drehzahl|speed|/min|min-1")

# Patterns for `matches_name`.
TIME_NAME = re.compile(
    r"time|stamp|elapsed|zeit|temps|tiempo|tempo|index_level|^t_|_t$"
    r"|^(t\d?|tout|[mu]?s|millis|micros|secs?|seconds)$"
)
FREQUENCY_NAME = re.compile(
    r"fr[eé](q|cu|kv)|(^|_)(k?hz|cpm|orders?|ordnung|bins?|quefrency)(_|$)|^(f|ff|fx|lines?)$"
)
PULSE_TIMES_NAME = re.compile(r"(^|_)(tach|key|encoder|pulse|trig)")
# The only tachometer word that may also name speed readings, or the tachometer's sample rate.
TACH_PREFIX = re.compile(r"(?<![a-z])tach")


class NamedQuantity(NamedTuple):
    """The physical quantity that a name denotes.

    Attributes
    ----------
    quantity : {"rate", "time", "speed", "rating"} or None
        A sample rate, a time step, the shaft speed, or a rated speed, limit or set point.
    unit_scale : float or None
        The factor that converts its unit to Hz, s or rpm; None if the unit is unknown.
    """

    quantity: str | None
    unit_scale: float | None = None


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Return the last informative component of a nested name in snake case.

    >>> normalize_name("rig.Shaft speed"), normalize_name("rig.time.values")
    ('shaft_speed', 'time')
    >>> normalize_name("acc[2]")
    'acc'
    """
    name = re.sub(r"\[\d+\]|(?<=.)\.(?i:data|values?)$|\.$", "", name)
    return "_".join(re.findall(r"[^\W_]+", get_leaf_name(name).lower()))


def matches_name(pattern: re.Pattern[str], name: str) -> bool:
    """Return whether ``pattern`` occurs in ``normalize_name(name)``."""
    return bool(pattern.search(normalize_name(name)))


def separate_words(name: str) -> str:
    """Return the words of a name in lower case with spaces between them, splitting camel case.

    >>> separate_words("rig.timeMs")
    'rig time ms'
    """
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).lower()))


@lru_cache(maxsize=4096)
def parse_quantity(name: str, unit: str | None = None) -> NamedQuantity:
    """Return the quantity that ``name`` denotes. A unit in ``name`` overrides ``unit``.

    >>> parse_quantity("Sampling rate (kHz)")
    NamedQuantity(quantity='rate', unit_scale=1000.0)
    >>> parse_quantity("shaft_speed_hz").unit_scale, parse_quantity("speed").unit_scale
    (60.0, None)
    >>> names = "Max. RPM", "nameplate.speed", "MaxSampleRate"
    >>> [parse_quantity(name).quantity for name in names]
    ['rating', 'rating', None]
    """
    name, unit_in_name = split_unit(name)
    unit = unit_in_name or unit
    words, scope_words = separate_words(get_leaf_name(name)), separate_words(get_scope(name))
    is_rating = _RATING_NAME.search(words) or _RATING_STRUCT_NAME.search(scope_words)
    if is_rating and _SPEED_WORD.search(f"{words} {unit}".lower()):
        return NamedQuantity("rating")
    if _LIMIT_NAME.search(words):
        return NamedQuantity(None)

    normalized = normalize_name(name)
    stem, _, suffix = normalized.rpartition("_")
    for quantity, pattern, default_unit in _QUANTITIES:
        if get_unit_scale(suffix, quantity) and pattern.fullmatch(stem):
            return NamedQuantity(quantity, get_unit_scale(suffix, quantity))
        if pattern.fullmatch(normalized):
            return NamedQuantity(quantity, get_unit_scale(unit or default_unit, quantity))
    return NamedQuantity(None)
