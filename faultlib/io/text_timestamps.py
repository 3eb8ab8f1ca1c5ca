"""Converting the timestamps of a text table to seconds.

A recording has many rows in each second. Arrow splits off the fractions, so that pandas and
`dates` parse only the few distinct times of day and dates.
"""

import re
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute

from faultlib.core.validation import InputError
from faultlib.io.dates import parse_times

# The text before the fraction, its digits, and the text after it. No character can match two ways,
# so RE2 needs only one pass, which is three times faster.
_PARTS = r"^(?P<head>[^:]*:[\d:]*)(?:[.,](?P<digits>\d+))?(?P<tail>(?:[\t A-Za-z+-][\t -~]*)?)$"
# A timestamp without its fraction. A zone's name is left out, since all rows share it.
_FIELDS = re.compile(
    r"(?m)^(?:(.*?)T?(\d+:\d\d(?::\d\d)?(?: ?[AaPp][Mm])?(?: ?[-+]\d\d(?::?\d\d)?)?))?.*"
)
# Excel shows a time as mm:ss.f, or as mm:ss.
_MINUTES_AND_SECONDS = re.compile(r"\d+:\d\d|[^:]*:\d\d[.,]\d+")
_SECOND = np.timedelta64(1, "s")
_SECONDS_PER_HOUR = 3600
_SECONDS_PER_DAY = 86_400


def parse_timestamps(timestamps: pd.Series) -> np.ndarray:
    """Return the seconds since the midnight before the first timestamp; NaN for an invalid one.

    >>> parse_timestamps(pd.Series(["1 May 2024 11:59:59,5 PM", "3 May 2024 12:00:00 AM"]))
    array([ 86399.5, 172800. ])
    """
    texts = pyarrow.table({"texts": timestamps})["texts"].cast("string")
    with suppress(pyarrow.ArrowInvalid):  # the cast is ten times faster, but requires ISO 8601
        texts[:1].cast(pyarrow.timestamp("ns"))  # a failing cast formats an error for each cell
        times = texts.cast(pyarrow.timestamp("ns")).to_numpy()
        return (times - times[0].astype("datetime64[D]")) / _SECOND

    heads, digits, tails = pyarrow.compute.extract_regex(texts, _PARTS).flatten()
    fractions = _join_texts("0.", digits, "0").cast("float64").to_numpy()
    encoded = _join_texts(heads, tails).fill_null("").combine_chunks().dictionary_encode()
    dates, times = np.array(_FIELDS.findall("\n".join(encoded.dictionary.to_pylist())), object).T
    period = _SECONDS_PER_DAY
    if _MINUTES_AND_SECONDS.fullmatch(timestamps.iloc[0]):
        times, period = "0:" + times, _SECONDS_PER_HOUR
    indices = encoded.indices.to_numpy()
    seconds = _parse_times_of_day(times)[indices] + fractions

    date_indices, distinct_dates = pd.factorize(dates)
    if len(distinct_dates) > 1:
        with suppress(InputError):
            midnights = parse_times(list(distinct_dates + " 00:00")).to_numpy()
            return seconds + ((midnights - midnights[0]) / _SECOND)[date_indices[indices]]
    # Without dates, or with ambiguous ones, a step back by nearly a period is a rollover.
    return np.unwrap(seconds, period=period)


def _join_texts(*parts: pyarrow.ChunkedArray | str) -> pyarrow.ChunkedArray:
    return pyarrow.compute.binary_join_element_wise(*parts, "")


def _parse_times_of_day(texts: np.ndarray) -> np.ndarray:
    """Return the seconds since midnight, in UTC if the texts have an offset."""
    times = pd.to_datetime("1970-01-01T" + texts, errors="coerce", utc=True, format="mixed")
    seconds = (times.tz_localize(None).to_numpy() - np.datetime64(0, "s")) / _SECOND
    is_invalid = np.isnan(seconds)  # or an elapsed time of over 24 hours
    seconds[is_invalid] = pd.to_timedelta(texts[is_invalid], errors="coerce").to_numpy() / _SECOND
    return seconds
