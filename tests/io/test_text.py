"""Text tables: layouts, headers, and malformed or truncated rows."""

import numpy as np
import pandas as pd
import pytest

import faultlib as fl
from tests.io.helpers import (
    ACC,
    FS,
    OTHER_ACC,
    TIME,
    read_expecting_note,
    read_with_notes,
    write_text,
)

SAMPLES = np.random.default_rng(0).standard_normal((2, 300)).round(5)
FIRST, SECOND = SAMPLES
SECONDS = np.arange(300) / 25_600
ROWS = "".join(f"{a},{b}\n" for a, b in SAMPLES.T)
TIMED_ROWS = "".join(f"{t:.8f},{a},{b}\n" for t, a, b in zip(SECONDS, *SAMPLES, strict=True))
SINGLE_COLUMN = "\n".join(map(str, FIRST))
ADC_COUNTS = np.round(2048 + 50 * ACC[:99]).astype(int)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.csv"


def format_csv(columns):
    return pd.DataFrame(columns).to_csv(index=False)


@pytest.mark.parametrize("seed", range(400))
def test_read_recovers_samples_from_random_layout(path, seed):
    rng = np.random.default_rng(seed)

    def choose_option(*options):
        return options[rng.integers(len(options))]

    channel_count, length = choose_option(1, 2, 5), choose_option(40, 333, 3000)
    fs = choose_option(2000, 12_000, 25_600, 48_000)
    samples = (rng.standard_normal((channel_count, length)) * choose_option(0.01, 1, 300)).round(6)
    separator = choose_option(",", ";", "\t", " ", ", ", "|")
    decimal = "." if "," in separator else choose_option(".", ",")
    number_format = choose_option(".6f", ".8E", ".9g", "+14.6f")
    names, units = [f"acc{i}" for i in range(channel_count)], ["m/s²"] * channel_count
    rows = [[format(x, number_format).replace(".", decimal) for x in row] for row in samples.T]

    axis = choose_option(None, "s", "ms", "timestamp", "index")
    heading_style = choose_option(None, "names", "brackets", "unit row")
    if axis == "ms" and heading_style in (None, "names"):
        heading_style = "brackets"
    has_times = axis in ("s", "ms", "timestamp")
    all_names, all_units = names, units
    if axis:
        seconds = np.arange(length) / fs
        timestamps = pd.Timestamp("2024-03-01 23:59:59.99") + pd.to_timedelta(seconds, "s")
        cells = {
            "s": [f"{t:.9f}".replace(".", decimal) for t in seconds + 3],
            "ms": [f"{t:.6f}".replace(".", decimal) for t in 1000 * seconds],
            "timestamp": timestamps.strftime(
                choose_option("%Y-%m-%dT%H:%M:%S.%f", "%d/%m/%Y %H:%M:%S.%f")
            ),
            "index": map(str, range(1, length + 1)),
        }[axis]
        rows = [[cell, *row] for cell, row in zip(cells, rows, strict=True)]
        all_names = ["Time" if has_times else "Sample", *names]
        all_units = [axis if axis in ("s", "ms") else "-", *units]
    heading_rows = {
        None: [],
        "names": [all_names],
        "brackets": [[f"{name} [{unit}]" for name, unit in zip(all_names, all_units, strict=True)]],
        "unit row": [all_names, all_units],
    }[heading_style]

    has_metadata = not has_times or choose_option(True, False)
    rate_line = choose_option(
        f"Sample rate: {fs} Hz", f"fs{separator}{fs}", f"# Sampling rate (kHz) = {fs / 1000}"
    )
    header = choose_option([], ["Pump 3, drive end", ""], ['"Logger X-200"', "Date: 01.03.2024"])
    header += [rate_line, f"RPM{separator}1480"] * has_metadata
    lines = [
        separator.join(row) + choose_option("", separator.strip()) * (seed % 7 == 0)
        for row in heading_rows + rows
    ]
    # In a single column, a blank line is a missing sample. Without an axis, so are empty cells.
    spacers = ("", separator.strip() * channel_count if axis else "")
    for _ in range(choose_option(0, 0, 3) if len(rows[0]) > 1 else 0):
        lines.insert(rng.integers(len(heading_rows), len(lines)), choose_option(*spacers))
    footer = choose_option(
        [], [""], ["", "End of data"], [f"Rows{separator}{length}", "Exported by X-200 v1.2"]
    )
    text = choose_option("\n", "\r\n", "\r").join(header + lines + footer)

    recording = fl.read(
        write_text(path, text, choose_option("utf-8", "utf-8-sig", "cp1252", "utf-16"))
    )
    np.testing.assert_allclose(recording.data, samples, rtol=1e-6)
    assert (recording.fs, recording.rpm) == (fs, 1480 if has_metadata else None)
    assert recording.channels == (tuple(names) if heading_style else None)
    assert recording.units == (tuple(units) if heading_style in ("brackets", "unit row") else None)


@pytest.mark.parametrize(
    "text",
    [
        pd.DataFrame(SAMPLES.T).to_csv(),
        pd.DataFrame(SAMPLES.T).to_csv(index=False),
        pd.DataFrame(SAMPLES.T).assign(label="inner", note="").to_csv(index=False, quoting=1),
        "\n".join(",".join(map(str, row)) for row in SAMPLES),
        "".join(f"9;39;39;{65_664 + 39 * i};{a};{b}\n" for i, (a, b) in enumerate(SAMPLES.T)),
        "".join(f'"{a}","{b}"\n'.replace(".", ",") for a, b in SAMPLES.T),
        "a,b\n" + ROWS.replace("\n", "\na,b\n# page\n", 3),
        ROWS.replace("-", "\N{MINUS SIGN}"),
        "300\n2\n" + ROWS,
        ROWS.replace(".", "\N{FULLWIDTH FULL STOP}"),
        "rpm,a,b\n1500" + "".join(f",{row}\n" for row in ROWS.split()),
        "a,b,rpm\n" + ROWS.replace("\n", ",1500\n\n", 1),
        "a,b\n-,-\n" + ROWS + ",1.5\nMean,0.25\n",
        "dt,3.90625e-5\n" + ROWS,
        f"Overload,0\n{ROWS}Overload,0\n",
        # Numbers as column names.
        *(f"{heading}\n{ROWS}" for heading in ("0,1", "1,2", "1470,2950")),
        # Rows of empty cells around the data, or after each row.
        f"a,b\n,\n{ROWS},\n,",
        "\n,\n".join(["a,b", *ROWS.split()]),
    ],
)
def test_read_recovers_samples_from_uncommon_layout(path, text):
    np.testing.assert_allclose(fl.read(write_text(path, text), 25_600).data, SAMPLES, rtol=1e-6)


@pytest.mark.parametrize("line_ending", ["\n\n", "\r\r\n", "\r\n\r\n"])
def test_double_spaced_single_column_has_no_missing_samples(path, line_ending):
    write_text(path, line_ending.join(["a", *map(str, ACC[:99]), ""]))
    assert fl.read(path, FS).data.shape == (1, 99)


@pytest.mark.parametrize("quote", ["", '"'])
def test_read_long_table_with_timestamps_and_labels(path, quote):
    # More rows than either parser processes in one chunk.
    rows = [
        f"12:00:{i / 10_000:07.4f},{i % 7 - 3}.{i % 10},{quote}ok{quote}" for i in range(300_000)
    ]
    recording = fl.read(write_text(path, "\n".join(["time,a,state", *rows])))
    assert (recording.fs, recording.channels, recording.duration) == (10_000, ("a",), 30)
    expected = [float(row.split(",")[1]) for row in rows[-2:]]
    np.testing.assert_allclose(recording.data[0, -2:], expected)


# --- Columns and header metadata ---


def test_noisy_speed_column_gives_speed_and_is_not_signal(path):
    write_text(path, format_csv({"t": SECONDS, "Speed (Hz)": 25 + SECOND / 100, "acc": FIRST}))
    recording = fl.read(path)
    assert (recording.channels, round(recording.rpm)) == (("acc",), 1500)


def test_single_column_heading_gives_name_and_unit(path):
    recording = fl.read(write_text(path, f"Pump\nde (g)\n{SINGLE_COLUMN}"), FS)
    assert (recording.channels, recording.units) == (("de",), ("g",))


@pytest.mark.parametrize(
    ("text", "channels"),
    [
        (format_csv({"t": SECONDS, "R": FIRST, "A": SECOND, "T": FIRST**3}), ("R", "A", "T")),
        (format_csv({"t": SECONDS, "Gearbox high speed": FIRST}), ("Gearbox high speed",)),
        (format_csv({"t": SECONDS, "Vibration speed (mm/s)": FIRST}), ("Vibration speed",)),
        (format_csv({"t": SECONDS, "a": FIRST, "Vitesse (tr/min)": 1480 + SECOND}), ("a",)),
        (format_csv({"micros": SECONDS * 1e6, "dt_us": 39 + (SECOND > 0), "a": FIRST}), ("a",)),
        (format_csv({"timestamp": 1.7e12 + SECONDS * 1e3, "a": FIRST}), ("a",)),
        (format_csv({"Time": [f"{t} sec" for t in SECONDS], "a": FIRST}), ("a",)),
        (f"Sample rate,25.6,kHz\nUnit: mm/s\n{SINGLE_COLUMN}", None),
        ("fs = 25.6k\n" + "".join(f"10:59:59.900 -> {value}\n" for value in FIRST), None),
    ],
)
def test_read_finds_signals_and_rate_among_misleading_columns(path, text, channels):
    recording = fl.read(write_text(path, text))
    assert (recording.channels, recording.fs) == (channels, 25_600)
    np.testing.assert_allclose(recording.data[0], FIRST, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "keywords", "check", "pattern"),
    [
        ("RPM: 900\n" + ROWS, {"rpm": 1480}, "contradicted speed", "rpm=1480.*900"),
        ("a (mV),b (mV)\n" + ROWS, {"units": "g"}, "contradicted unit", "'g'.*'mV'"),
        (format_csv({"a": FIRST, "b": [f"{x} g" for x in SECOND]}), {}, "unread column", "'b'"),
        (format_csv({"temp": 20 + SECONDS * 5, "a": FIRST}), {}, "unread column", "'temp'"),
        (
            format_csv({"micros": (39 * np.arange(300)) % 8192, "a": FIRST}),
            {},
            "gap in time",
            "8190 to 37",
        ),
    ],
)
def test_notes_are_reported_by_check(path, text, keywords, check, pattern):
    recording = read_expecting_note(check, pattern, write_text(path, text), 25_600, **keywords)
    assert fl.check(recording)["check"].tolist() == [check]


def test_constant_column_is_signal(path):
    write_text(path, pd.DataFrame({"t": SECONDS, "a": 0.0, "b": FIRST}).to_csv())
    assert fl.read(path).channels == ("a", "b")


def test_time_column_resolves_ambiguous_rate_in_header(path):
    write_text(path, "Sample rate: 25,600 Hz\ntime,a,b\n" + TIMED_ROWS)
    assert fl.read(path).fs == 25_600


@pytest.mark.parametrize(
    ("timestamp", "expected"),
    [
        ("14/03/2024 15:00:00", "2024-03-14 15:00:00"),
        ("3/14/2024 3:00:00 PM", "2024-03-14 15:00:00"),
        ("02.03.2024 15:00:00.25", "2024-03-02 15:00:00"),
        ("02/03/2024 15:00:00", "02/03/2024 15:00:00"),
    ],
)
def test_year_last_start_time_is_converted_only_if_unambiguous(path, timestamp, expected):
    assert fl.read(write_text(path, f"Start: {timestamp}\n{ROWS}"), FS).time == expected


@pytest.mark.parametrize(
    ("header", "expected"),
    [
        ("Date: 2024-03-01\nTime: 3:15:00 PM", "2024-03-01 15:15:00"),
        ("Time,9:15:00\nTime step,0.0005\nDate,2024-03-01", "2024-03-01 09:15:00"),
        ("Date: 2024-03-01, Time: 12:15:00 am, Operator: JS", "2024-03-01 00:15:00"),
        ("Date,14.03.2024,15:15:00", "2024-03-14 15:15:00"),
        ("Start time: 2024-03-01T00:15:00.5+02:00", "2024-02-29 22:15:00"),
        ("Recorded: March 1, 2024 3:15 PM UTC-5", "2024-03-01 20:15:00"),
        ("Time: 15:15:00", None),
    ],
)
def test_start_time_in_header_keeps_meridiem_and_zone(path, header, expected):
    assert fl.read(write_text(path, f"{header}\na,b\n{ROWS}"), FS).time == expected


@pytest.mark.parametrize(
    ("time_format", "start", "expected"),
    [
        ("%m/%d/%Y %I:%M:%S.%f %p", "2024-03-14 12:59:59", "2024-03-14 12:59:59"),
        ("%m/%d/%Y;%I:%M:%S.%f;%p", "2024-03-14 23:59:59", "2024-03-14 23:59:59"),
        ("%H:%M:%S,%f;%d.%m.%Y", "2024-02-29 23:59:59", "2024-02-29 23:59:59"),
        ("%Y-%m-%dT%H:%M:%S.%f+02:00", "2024-03-01 01:59:59", "2024-02-29 23:59:59"),
        ("%d/%m/%Y %H:%M:%S.%f", "2024-03-02 23:59:59", "02/03/2024 23:59:59.000000"),
        ("%H:%M:%S.%f", "2024-03-02 23:59:59", None),
        ("%M:%S.%f", "2024-03-02 10:59:59", None),
    ],
)
def test_timestamps_give_rate_and_start_across_rollover(path, time_format, start, expected):
    timestamps = (pd.Timestamp(start) + pd.to_timedelta(TIME, "s")).strftime(time_format)
    rows = [f"{timestamp};{value}\n" for timestamp, value in zip(timestamps, ACC, strict=True)]
    recording = read_with_notes(write_text(path, "".join(rows)))
    assert (recording.fs, recording.time) == (FS, expected)
    assert "gap in time" not in recording.notes


def test_bursts_at_same_time_of_day_are_separated_by_date_column(path):
    rows = [
        f"{day}.03.2024;12:00:{seconds:09.6f};{value}\n"
        for day in (13, 15)
        for seconds, value in zip(TIME, ACC, strict=True)
    ]
    recording = fl.read(write_text(path, "".join(rows)), burst=1)
    assert (recording.time, recording.fs, recording.duration) == ("2024-03-15 12:00:00", FS, 2)


def test_repeated_header_must_match_first_header(path):
    def write_concatenated(second_header):
        return write_text(path, f"# fs: 2000\n# rpm: 1470\na,b\n{ROWS}{second_header}\n{ROWS}")

    assert fl.read(write_concatenated("# fs: 2000\n# rpm: 1470\na,b")).rpm == 1470
    read_expecting_note("unclear speed", "1470.*900", write_concatenated("# rpm: 900"))
    with pytest.raises(fl.InputError, match=r"2000.*4000"):
        fl.read(write_concatenated("# fs: 4000"))
    with pytest.raises(fl.InputError, match=r"Line 304 .*'a', 'c'"):
        fl.read(write_concatenated("a,c"))
    with pytest.raises(fl.InputError, match=r"Line 304 .*mV"):
        fl.read(write_concatenated("a,b (mV)"))


@pytest.mark.parametrize(
    ("heading", "samples"),
    [
        ("0", ADC_COUNTS),
        ("25600", ADC_COUNTS),
        ("1470.5", ACC),
        ("0", ACC),
        ("about 0.5", ACC),
        ("about 2050", ADC_COUNTS),
    ],
)
def test_number_above_single_column_is_skipped_with_note(path, heading, samples):
    write_text(path, "\n".join([heading, *map(str, samples)]))
    recording = read_expecting_note("first row", f"line 1, '{heading}', .*header_rows=0", path, FS)
    np.testing.assert_allclose(recording.data[0], samples, rtol=1e-6)
    if not heading.startswith("about"):
        assert read_with_notes(path, FS, header_rows=0).data[0, 0] == float(heading)
    assert fl.read(path, FS, header_rows=1).data.shape == (1, len(samples))


@pytest.mark.parametrize("samples", [SAMPLES, np.round(2048 + 50 * SAMPLES)])
@pytest.mark.parametrize("header", [[], ["x;y"]])
def test_first_row_with_extra_cells_is_sample(path, samples, header):
    rows = [f"{a:g} ;{b:g} " for a, b in samples.T]
    rows[0] += ";17;18"
    recording = read_expecting_note(
        "extra cells", "17;18", write_text(path, "\n".join([*header, *rows, ""])), FS
    )
    np.testing.assert_allclose(recording.data, samples, rtol=1e-5)

    rows[1] += ";19"
    with pytest.raises(fl.InputError, match=f"Line {len(header) + 2} "):
        fl.read(write_text(path, "\n".join([*header, *rows, ""])), FS)


def test_first_line_with_extra_cells_and_outlier_is_header(path):
    recording = read_expecting_note(
        "first row", "line 1,", write_text(path, f"0.0005,4096,2\n{ROWS}"), FS
    )
    np.testing.assert_allclose(recording.data, SAMPLES, rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "keyword", "value"),
    [
        (f"a,b\n0.5,ERR\n0.5,ERR\n{ROWS}", "header_rows", 3),
        (f"a,b\n{ROWS}0.5\n0.25\nEnd\n", "footer_rows", 3),
    ],
)
def test_error_gives_keyword_value_that_skips_malformed_rows(path, text, keyword, value):
    with pytest.raises(fl.InputError, match=rf"{keyword}={value}\b"):
        fl.read(write_text(path, text), FS)
    np.testing.assert_allclose(fl.read(path, FS, **{keyword: value}).data, SAMPLES, rtol=1e-6)


def test_leading_integer_samples_are_not_header(path):
    rows = [f"{a},{b}" for a, b in zip(ADC_COUNTS, ADC_COUNTS[::-1], strict=True)]
    write_text(path, "\n".join(["a,b", *rows[:2], "# restarted", *rows[2:], ""]))
    assert fl.read(path, FS).data.shape == (2, 99)

    write_text(path, "\n".join(["a,b", *rows[:2], "restarted", *rows[2:], ""]))
    read_expecting_note("first row", "line 2,", path, FS)

    rows = [f"12:00:{i / FS:07.4f},{value:g}\n" for i, value in enumerate([0, *FIRST])]
    assert fl.read(write_text(path, "".join(rows))).data.shape == (1, 301)


def test_comma_before_three_digits_in_every_number_adds_note(path):
    write_text(path, "acc\n" + "".join(f'"{count:,}"\n' for count in ADC_COUNTS))
    read_expecting_note("unclear decimal", "decimal='point'", path, FS)
    np.testing.assert_allclose(fl.read(path, FS, decimal="point").data[0], ADC_COUNTS)
    np.testing.assert_allclose(fl.read(path, FS, decimal="comma").data[0], ADC_COUNTS / 1000, 1e-6)


def test_row_of_totals_is_skipped_with_note(path):
    values = np.c_[ACC[:99] + 1, OTHER_ACC[:99]].round(5)
    write_text(path, "".join(f"{a:.5f},{b:.5f}\n" for a, b in [*values, values.sum(axis=0)]))
    assert read_expecting_note("total row", "line 100 ", path, FS).data.shape == (2, 99)


# --- Ambiguous, malformed and truncated files ---

PACKET_TIMES = np.arange(300) // 10 / 100 + np.tile(SECONDS[:10], 30)
REPEATED_TIMES = SECONDS[:150].repeat(2)


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("Sample rate: 25,600 Hz\n" + ROWS, r"25\.6.*25600.*fs="),
        ("fs,12000\ntime,a,b\n" + TIMED_ROWS, "(?=.*12000)(?=.*25600).*fs="),
        (
            "time,a\n" + "".join(f"{i / 25.6},{x}\n" for i, x in enumerate(FIRST)),
            "time_column_unit",
        ),
        ("time,a,b\n" + TIMED_ROWS + TIMED_ROWS, "'time'.* to 0 .*sample 300"),
        ("a,b\n" + ROWS + "0.5", r"Line 302 .*'0\.5'"),
        ("a,b\n" + ROWS + "0.5,-", "Line 302"),
        ("a,b\n" + ROWS + "0.5,\n" + ROWS, "Line 302"),
        ("a,b\n" + ROWS + "OVERLOAD,1.5\n" + ROWS, "Line 302"),
        ("a,b\n" + ROWS + "0.5,1,5\n" + ROWS, "Line 302"),
        ("a,b\nNaN,0.5\n" + ROWS, "Line 2 "),
        ("a,b\n,0.5\n" + ROWS, "Line 2 "),
        ("a,b\n,2109\n" + "2117,2109\n2212,2327\n" * 30, "Line 2 "),
        ("about 0.5,0.5\n" + ROWS, "Line 1 "),
        (f'a\n""\n{SINGLE_COLUMN}', "Line 2 "),
        ("a,b\nERR,0.5\n" + ROWS, "Line 2 "),
        ("#DIV/0!,0.5\n" + ROWS, "Line 1 "),
        ("a;b\n" + "0,5;1 575\n" * 40, "1 575"),
        ("a,b\n" + ROWS.replace(".", ","), "semicolons.*separator='comma'"),
        ("".join(f"{i % 7 + 1},{100 + i}\n" for i in range(99)), "1,100.*decimal=.*separator="),
        ("Logger\n" + "2117,2109\n2212,2327\n1980,2001\n" * 30, "2117,2109.*decimal=.*separator="),
        ("a;b\n" + "987;1,234\n-1,500;120\n" * 20, "1,234.*decimal="),
        ("time\n" + "\n".join(map(str, SECONDS)), r"'time \(300\): time'"),
        ("Logging interval: 60 s\n" + ROWS, "no sample rate"),
        (format_csv({"t": PACKET_TIMES, "a": FIRST}), "no sample rate"),
        (format_csv({"temp": 20 + SECONDS * 5, "a": FIRST}), "no sample rate.*'temp'"),
        (format_csv({"t": REPEATED_TIMES, "id": ["DE", "FE"] * 150, "a": FIRST}), "long format"),
        (format_csv({"t": REPEATED_TIMES, "id": [1, 2] * 150, "a": FIRST}), "long format"),
        (format_csv({"Frequency (Hz)": SECONDS * 1e5, "Amplitude": FIRST}), "spectrum"),
        ("time,a,b\n", "'time,a,b'"),
        ("\n\n", "blank"),
        ("<html>Not found</html>", "'<html>Not found</html>'"),
    ],
)
def test_read_error_names_ambiguous_or_malformed_value(path, text, pattern):
    with pytest.raises(fl.InputError, match=rf"a\.csv.*({pattern})"):
        fl.read(write_text(path, text))


def read_or_none(path, text, **keywords):
    """Return the samples of ``text`` as a list, or None if it is rejected."""
    try:
        return fl.read(write_text(path, text), FS, **keywords).data.tolist()
    except fl.InputError:
        return None


@pytest.mark.parametrize("decimal", [".", ","])
@pytest.mark.parametrize(
    "cell",
    [
        *("1", "-1.", "+.5", " 1e5 ", "1E-5", "1,5", "1.234,5", "1,234", "1.234", '"1"', "", " "),
        *("nan", "NaN(1)", "-inf", "Infinity", "1e999", "0x10", "1_0", "1d5", "1e", "1e+", "."),
        *("-", "--1", "+-1", "1 2", "1;2", "1#", "1f", "\x0c1", "\ufeff1", "1\n", "1\n# note"),
        *('"1"2', '""1', '"1', '1"', '"1\n"', '"1;2"', ' "1"', '"1,5"', '"1.5"', '""'),
    ],
)
def test_fast_and_validating_parsers_agree(path, cell, decimal):
    keywords = {"separator": ";", "decimal": decimal, "header_rows": 0, "channels": [0, 1]}
    rows = "1;2\n-4;5\n3;-7\n"
    for line in (f"{cell};3", f"3;{cell}"):
        fast = read_or_none(path, f"{rows}{line}\n{rows}{rows}", **keywords)
        # A comment between the rows rules out the fast parser.
        validated = read_or_none(path, f"{rows}{line}\n{rows}# comment\n{rows}", **keywords)
        assert fast == validated
        assert fast is not None or cell not in ("1", '"1"')


@pytest.mark.parametrize("row_format", ["{value};{state}", "{state};{value}"])
def test_quote_that_spans_rows_is_rejected(path, row_format):
    states = ["ok"] * 99
    states[50], states[52] = '"a', 'c"'
    rows = [row_format.format(value=v, state=s) for v, s in zip(ACC[:99], states, strict=True)]
    text = "\n".join([row_format.format(value="a", state="state"), *rows])
    with pytest.raises(fl.InputError, match="Line 52 "):
        fl.read(write_text(path, text), FS, channels="a")


def test_unclosed_quote_is_rejected(path):
    rows = [f"{value};ok" for value in ACC[:99]]
    assert len(read_or_none(path, "\n".join(["a;state", *rows]))[0]) == 99
    rows[50] = '0.5;"ok'
    assert read_or_none(path, "\n".join(["a;state", *rows]), channels="a") is None


@pytest.mark.parametrize("line", ["0.5", "0.5,1,5", "0.5,x", "0.5,", "0.5,nan"])
def test_malformed_row_is_located_in_long_file(path, line):
    with pytest.raises(fl.InputError, match="Line 90002 "):
        fl.read(write_text(path, f"a,b\n{ROWS * 300}{line}\n{ROWS}"), FS)


def test_row_without_timestamp_is_rejected(path):
    rows = [f"12:00:{i / 1000:06.3f},{value}" for i, value in enumerate(FIRST)]
    rows[100] = "lost,0.5"
    with pytest.raises(fl.InputError, match="Line 101 "):
        fl.read(write_text(path, "\n".join(rows)))


@pytest.mark.parametrize("cell", ["", '""', " ", "NaN"])
def test_empty_cell_in_single_column_is_rejected(path, cell):
    rows = ["a", *map(str, ACC[:50]), cell, *map(str, ACC[51:99])]
    with pytest.raises(fl.InputError, match="Line 52 "):
        fl.read(write_text(path, "\n".join(rows)), FS)


def test_empty_cell_in_single_workbook_column_is_rejected(tmp_path):
    pd.DataFrame({"a": [*ACC[:50], None, *ACC[:50]]}).to_excel(tmp_path / "a.xlsx", index=False)
    with pytest.raises(fl.InputError, match="Line 52 "):
        fl.read(tmp_path / "a.xlsx", FS)


@pytest.mark.parametrize("word", ["ERR", "OVERLOAD", "Error 12", "<over range>", "None", "#NAME?"])
@pytest.mark.parametrize("header", [[], ["acc"]])
def test_failed_first_reading_is_not_column_name(path, word, header):
    write_text(path, "\n".join([*header, word, *map(str, ACC[:99])]))
    with pytest.raises(fl.InputError, match=f"Line {len(header) + 1} .*header_rows"):
        fl.read(path, FS)
    assert fl.read(path, FS, header_rows=len(header) + 1).data.shape == (1, 99)


def test_repeated_name_in_single_column_is_missing_sample(path):
    rows = ["Fehler", *map(str, ACC[:50]), "Fehler", "Fehler", *map(str, ACC[52:99])]
    write_text(path, "\n".join(rows))
    read_expecting_note("gap in time", r" 2 samples.* 1 gap.*sample 50\b", path, FS)


@pytest.mark.parametrize("removed_count", [1, 2, 4])
def test_last_number_with_fewer_decimals_is_rejected(path, removed_count):
    text = "\n".join(f"{value / 100:.4e}" for value in ACC[:99])
    with pytest.raises(fl.InputError, match="Line 99 "):
        fl.read(write_text(path, text[:-removed_count]), FS)


@pytest.mark.parametrize("last_line", ["9.87", "9.87e-0"])
def test_last_number_with_truncated_exponent_is_rejected(path, last_line):
    write_text(path, "\n".join([*(f"{value / 1000:g}" for value in ACC[:500]), last_line]))
    with pytest.raises(fl.InputError, match="Line 501 "):
        fl.read(path, FS)
    assert fl.read(path, FS, footer_rows=0).data.shape == (1, 501)


def test_last_integer_with_truncated_digits_is_rejected(path):
    with pytest.raises(fl.InputError, match="Line 99 "):
        fl.read(write_text(path, "\n".join(map(str, ADC_COUNTS))[:-2]), FS)


def test_fewer_rows_than_declared_add_note(path):
    write_text(path, f"Number of samples: 4000\n{SINGLE_COLUMN}")
    read_expecting_note("cut short", r"4,000 rows.* 300\b", path, FS)


@pytest.mark.parametrize("direction", [1, -1])
def test_oversized_header_or_footer_is_rejected_with_limit(path, direction):
    parts = ["a remark\n" * 8000, "0.5\n-0.25\n" * 50]
    with pytest.raises(fl.InputError, match="65,536 characters"):
        fl.read(write_text(path, "".join(parts[::direction])), FS)
