"""Dates in headers, file names and columns, and numbers with locale-dependent separators."""

import numpy as np
import pandas as pd
import pytest

import faultlib as fl
from faultlib.core.units import parse_number_candidates
from faultlib.io.dates import AmbiguousTimeError, find_path_timestamp, parse_times, parse_timestamp

MARCH_DATES = [pd.Timestamp(2024, 3, 1), pd.Timestamp(2024, 3, 13)]
DATED_NAMES = ["pump_2024-03-01.wav", "pump_20240313.wav"]
SIX_DIGIT_COLUMNS = [
    ["240301", "240313"],
    ["010324", "130324"],
    ["10324", "130324"],
    ["030124", "031324"],
]


def survey_times(texts, names=("a.wav", "b.wav", "c.wav")):
    """Return the parsed times of one machine's recordings, and the "unclear time" messages."""
    rng = np.random.default_rng(0)
    recordings = [
        fl.Recording(rng.standard_normal(500), 2000, name=name, machine="pump", time=text)
        for name, text in zip(names, texts, strict=False)
    ]
    survey = fl.survey(fl.Dataset(recordings))
    messages = survey.checks.query("check == 'unclear time'")["finding"].tolist()
    return [time for _, time in sorted(survey.times.items())], messages


@pytest.mark.parametrize("texts", SIX_DIGIT_COLUMNS)
def test_six_digits_are_ambiguous_between_dates_and_hours(texts):
    times, (message,) = survey_times(texts)
    assert times == []
    assert f"{int(texts[0])} h" in message


@pytest.mark.parametrize("texts", SIX_DIGIT_COLUMNS)
def test_file_names_resolve_six_digit_dates(texts):
    assert survey_times(texts, DATED_NAMES) == (MARCH_DATES, [])


@pytest.mark.parametrize("separator", [" ", "_", "T"])
def test_six_digit_date_with_time_of_day_needs_file_name(separator):
    texts = [f"240301{separator}1430", f"240313{separator}06:00:05"]
    times, (message,) = survey_times(texts)
    assert times == []
    assert "2001-03-24 or 2024-03-01" in message
    expected = [pd.Timestamp("2024-03-01 14:30:00"), pd.Timestamp("2024-03-13 06:00:05")]
    assert survey_times(texts, DATED_NAMES) == (expected, [])


@pytest.mark.parametrize(
    ("texts", "hours"),
    [
        (["240301 h", "240313 h"], [240_301, 240_313]),
        (["100000", "100150", "100200"], [100_000, 100_150, 100_200]),
        (["10324", "11224"], [10_324, 11_224]),
    ],
)
def test_other_large_numbers_are_running_hours(texts, hours):
    assert survey_times(texts) == (hours, [])


def test_plain_number_among_dates_is_rejected():
    times, (message,) = survey_times(["13/03/2024", "10324"])
    assert times == []
    assert "'10324'" in message


@pytest.mark.parametrize(
    ("date_format", "min_count"),
    # Without file names, yy-mm-dd is always ambiguous with dd-mm-yy, and dd.mm.yy rarely is.
    [("%d/%m/%y", 45), ("%m/%d/%y", 51), ("%y-%m-%d", 0), ("%d.%m.%y", 54), ("%m-%d-%Y", 51)],
)
def test_random_date_series_is_parsed_correctly_or_rejected(date_format, min_count):
    # The parser is called directly, because 600 surveys would take minutes.
    rng = np.random.default_rng(0)
    parsed_count = 0
    for _ in range(60):
        start = pd.Timestamp(2001, 1, 1) + pd.Timedelta(days=rng.integers(9000))
        step = pd.Timedelta(days=rng.choice([1, 7, 30]))
        expected = [start + i * step for i in range(rng.integers(3, 15))]
        texts = [time.strftime(date_format) for time in expected]
        assert parse_times(texts, [f"{time:%Y%m%d}.wav" for time in expected]).tolist() == expected
        try:
            actual = parse_times(texts)
        except fl.InputError:
            continue
        assert actual.tolist() == expected
        parsed_count += 1
    assert parsed_count >= min_count


@pytest.mark.parametrize(
    "text",
    [
        "14-Mar-24 15:09:03",
        "14-Mrz-24 15:09:03",
        "2024-03-14 3:09:03 PM",
        "3/14/2024 3:09:03 p.m.",
        "2024/03/14 15:09:03,123456789",
        "2024-03-14T17:09:03.5+02:00",
        "2024-03-14 9:09:03 UTC-6",
        "Thu Mar 14 16:09:03 CET 2024",
        "20240314T150903Z",
        "1710428943",
        "2024_03_14_15_09_03",
        "14.03.2024 15.09.03",
        "started 14/03/2024 3:09:03 PM by operator 2",
    ],
)
def test_header_timestamp_is_parsed(text):
    assert parse_timestamp(text) == "2024-03-14 15:09:03"


@pytest.mark.parametrize(
    "text", ["", "NONE", "now", "15:09", "2000", "10-35", "14 Mar", "2048 samples", "2024-13-01"]
)
def test_text_without_date_has_no_timestamp(text):
    assert parse_timestamp(text) is None


def test_ambiguous_header_date_needs_its_file_name():
    with pytest.raises(AmbiguousTimeError, match="2024-02-03 or 2024-03-02"):
        parse_timestamp("02/03/2024 06:00", "20240101.csv")
    assert parse_timestamp("02/03/2024 06:00", "20240302.csv") == "2024-03-02 06:00:00"
    assert parse_timestamp("02.03.2024 06:00") == "2024-03-02 06:00:00"


@pytest.mark.parametrize(
    ("path", "expected"),
    [
        ("2003.10.22.12.06.24", "2003-10-22 12:06:24"),
        ("pump_20240301_1430.wav", "2024-03-01 14:30:00"),
        ("2024_0301_143005.wav", "2024-03-01 14:30:05"),
        ("2024-03-01 2.30 PM.wav", "2024-03-01 14:30:00"),
        ("2024/03/01/acc.wav", "2024-03-01 00:00:00"),
        ("20240301_1450rpm.wav", "2024-03-01 00:00:00"),
        ("run_2048_1024.wav", None),
        ("run_2000_0512.wav", None),
        ("2048_01_02.wav", None),
        ("SN20240301.wav", None),
        ("20240231.wav", None),
    ],
)
def test_path_timestamp_excludes_rates_speeds_and_serial_numbers(path, expected):
    assert find_path_timestamp(path) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("24.667", [24.667, 24_667]),
        ("-1,125", [-1125, -1.125]),
        ("25600.000", [25_600]),
        ("0.125", [0.125]),
        ("597.125", [597.125]),
        ("1.797,50", [1797.5]),
        ("1 000,500", [1000.5]),
        ("+12'000", [12_000]),
        ("1,2E+03", [1200]),
        *((text, []) for text in ["", "nan", "inf", "1_000", "1,2,3", "1 2", "2024-03-01"]),
    ],
)
def test_number_has_one_candidate_for_each_valid_decimal_mark(text, expected):
    assert parse_number_candidates(text) == expected
