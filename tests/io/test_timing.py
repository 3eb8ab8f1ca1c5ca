"""Sample rates, gaps and bursts."""

import numpy as np
import pandas as pd
import pytest
import pyuff

import faultlib as fl
from tests.io.helpers import (
    ACC,
    FS,
    NOON,
    OTHER_ACC,
    TIME,
    create_tdms_segments,
    create_uff_data_set,
    read_expecting_note,
    read_with_notes,
    write_columns,
    write_tdms,
    write_text,
    write_uff,
)


@pytest.mark.parametrize(
    ("file", "columns"),
    [
        ("a.csv", {"Time (min)": TIME / 60, "a": ACC}),
        ("a.csv", {"Time (h)": TIME / 3600, "a": ACC}),
        ("a.csv", {"TimeMin": TIME / 60, "a": ACC}),
        ("a.csv", {"X [µs]": TIME * 1e6, "a": ACC}),
        ("a.parquet", {"time_ms": TIME * 1e3, "a": ACC}),
        ("a.parquet", {"elapsed": (TIME * 1e6).round().astype("m8[us]"), "a": ACC}),
        ("a.mat", {"t": TIME * 1e3, "t_unit": "ms", "a": ACC, "unit": "g"}),
        ("a.mat", {"x": TIME * 1e3, "x_unit": "ms", "a": ACC}),
        ("a.mat", {"time": {"data": TIME * 1e3, "unit": "ms"}, "a": ACC}),
        ("a.npz", {"dt": 1e3 / FS, "time_unit": "ms", "a": ACC}),
        ("a.npz", {"fs": FS / 1e3, "fs_unit": "kHz", "a": ACC}),
        ("a.tdms", {"t": (TIME * 1e3, {"unit_string": "ms"}), "a": ACC}),
        ("a.tdms", {"a": (ACC, {"wf_increment": 1e3 / FS, "wf_xunit_string": "ms"})}),
    ],
)
def test_rate_uses_declared_time_unit(tmp_path, file, columns):
    recording = fl.read(write_columns(tmp_path / file, columns))
    assert (recording.fs, len(recording.data)) == (FS, 1)


@pytest.mark.parametrize("spacing", [0, 1])
def test_rate_uses_uff_abscissa_unit(tmp_path, spacing):
    fields = {"abscissa_axis_units_lab": "ms", "abscissa_spacing": spacing}
    assert fl.read(write_uff(tmp_path / "a.uff", 1e3 * TIME[:300], **fields)).fs == FS


def test_rate_uses_axis_unit_in_text_header(tmp_path):
    text = "X unit: ms\nY unit: g\nDelta X: 0.5\n" + "\n".join(map(str, ACC))
    recording = fl.read(write_text(tmp_path / "a.txt", text))
    assert (recording.fs, recording.units) == (FS, ("g",))


@pytest.mark.parametrize("decimals", [4, 5, 6, 9])
@pytest.mark.parametrize("fs", [8192, 12_000, 25_600, 48_000])
def test_rounded_times_give_exact_rate_without_gaps(tmp_path, fs, decimals):
    values = np.random.default_rng(0).standard_normal(fs)
    text = "".join(f"{i / fs:.{decimals}f},{value:.3f}\n" for i, value in enumerate(values))
    assert fl.read(write_text(tmp_path / "a.csv", text)).fs == fs


@pytest.mark.parametrize("time_format", [".3g", ".2e", ".4g", ".3f"])
@pytest.mark.parametrize(("fs", "length"), [(2000, 4000), (12_000, 15_000), (25_600, 3000)])
def test_low_precision_times_give_exact_rate_without_gaps(tmp_path, time_format, fs, length):
    rows = (f"{i / fs:{time_format}},{value}" for i, value in enumerate(np.resize(ACC, length)))
    assert fl.read(write_text(tmp_path / "a.csv", "\n".join(["time,a", *rows]))).fs == fs


def test_tdms_rate_change_is_rejected(tmp_path):
    segments = [{"a": (ACC, {"wf_increment": step})} for step in (1e-3, 1e-4)]
    with pytest.raises(fl.InputError, match="sample 4,000"):
        fl.read(write_tdms(tmp_path / "a.tdms", segments))


def test_tdms_channels_with_disjoint_times_are_rejected(tmp_path):
    first, second = create_tdms_segments([0, 3600])
    with pytest.raises(fl.InputError, match=r"'a', 'b'.*3600 s"):
        fl.read(write_columns(tmp_path / "a.tdms", {"a": first["a"], "b": second["a"]}))


@pytest.mark.parametrize("missing_count", [1, 2, 50])
def test_gap_adds_note_and_does_not_bias_rate(tmp_path, missing_count):
    rows = [f"{i / 25_600:.8f},{ACC[i]},{OTHER_ACC[i]}" for i in range(300)]
    del rows[100 : 100 + missing_count]
    path = write_text(tmp_path / "a.csv", "\n".join(rows))
    recording = read_expecting_note("gap in time", rf" {missing_count} sample.*sample 100\b", path)
    assert recording.fs == 25_600
    assert fl.check(recording)["check"].tolist() == ["gap in time"]


@pytest.mark.parametrize("separator", [",", ";", "\t"])
@pytest.mark.parametrize("columns", [["a", "b"], ["t", "a", "b"]])
def test_rows_of_empty_cells_are_missing_samples(tmp_path, separator, columns):
    path = tmp_path / "a.csv"
    table = pd.DataFrame({"t": TIME, "a": ACC, "b": OTHER_ACC}, columns=columns)
    table.iloc[1000:1020] = np.nan
    table.to_csv(path, sep=separator, index=False)
    read_expecting_note("gap in time", " 20 samples.* 1 gap.*sample 1,000", path, FS)
    table.iloc[1000:3000] = np.nan
    table.to_csv(path, sep=separator, index=False)
    with pytest.raises(fl.InputError, match="2 bursts"):
        fl.read(path, FS)
    np.testing.assert_allclose(fl.read(path, FS, burst=1).data[0], ACC[3000:], 1e-6)


def write_labview_blocks(path, start_seconds):
    text = "".join(
        f"Time\t{(NOON + int(1e6 * start)).item():%H:%M:%S.%f}\nDelta_X\t{1 / FS}\nX_Value\ta\n"
        + "".join(f"\t{value}\n" for value in block)
        for block, start in zip(np.split(ACC, len(start_seconds)), start_seconds, strict=True)
    )
    return write_text(path, text)


def write_time_column_blocks(path, start_seconds):
    block_times = TIME[: len(TIME) // len(start_seconds)]
    times = np.concatenate([start + block_times for start in start_seconds])
    return write_columns(path, {"time": times, "a": ACC})


BLOCK_WRITERS = {
    "a.tdms": lambda path, start_seconds: write_tdms(path, create_tdms_segments(start_seconds)),
    "a.lvm": write_labview_blocks,
    "a.csv": write_time_column_blocks,
    "a.mat": write_time_column_blocks,
}


@pytest.mark.parametrize("name", BLOCK_WRITERS)
def test_bursts_require_burst_keyword(tmp_path, name):
    path = BLOCK_WRITERS[name](tmp_path / name, [0, 3600, 7200, 10_800])
    with pytest.raises(fl.InputError, match=r"4 bursts.*burst=0"):
        fl.read(path, FS)
    np.testing.assert_allclose(fl.read(path, burst=2).data[0], ACC[2000:3000], rtol=1e-6)
    recording = read_expecting_note("gap in time", "3 gaps.*sample 1,000", path, burst="all")
    assert recording.duration == 2
    with pytest.raises(fl.InputError, match=r"burst is 4.*4 bursts"):
        fl.read(path, burst=4)


@pytest.mark.parametrize("name", BLOCK_WRITERS)
def test_contiguous_blocks_are_one_recording(tmp_path, name):
    assert fl.read(BLOCK_WRITERS[name](tmp_path / name, [0, 0.5, 1, 1.5])).duration == 2
    path = BLOCK_WRITERS[name](tmp_path / name, [0, 0.5, 1.01, 1.51])
    read_expecting_note("gap in time", " 20 samples.* 1 gap", path)


@pytest.mark.parametrize("start_seconds", [[0, 0, 0, 0], [0, 0.503, 0.999, 1.502]])
def test_repeated_or_jittering_block_start_is_not_gap(tmp_path, start_seconds):
    path = write_tdms(tmp_path / "a.tdms", create_tdms_segments(start_seconds))
    assert fl.read(path).duration == 2


def test_burst_has_own_start_time_and_speed(tmp_path):
    segments = create_tdms_segments([0, 3600])
    for segment, rpm in zip(segments, (900.0, 1500.0), strict=True):
        segment["rpm"] = (np.full(10, rpm), segment["a"][1] | {"wf_increment": 0.1})
    recording = fl.read(write_tdms(tmp_path / "a.tdms", segments), burst=1)
    assert (recording.time, recording.rpm) == ("2024-03-01 13:00:00", pytest.approx(1500))


@pytest.mark.parametrize("time_format", ["%Y-%m-%d %H:%M:%S.%f", "%d.%m.%Y %H:%M:%S.%f"])
def test_burst_on_later_day_has_timestamp_of_its_first_row(tmp_path, time_format):
    seconds = np.r_[TIME[:2000], 49 * 3600 + TIME[:2000]]
    times = (NOON + pd.to_timedelta(seconds, "s")).strftime(time_format)
    recording = fl.read(write_columns(tmp_path / "a.csv", {"time": times, "a": ACC}), burst=1)
    assert (recording.time, recording.fs, recording.duration) == ("2024-03-03 13:00:00", FS, 1)


def test_time_reset_adds_note_and_separates_bursts(tmp_path):
    np.savetxt(path := tmp_path / "a.txt", np.c_[np.tile(TIME[:2000], 2), ACC])
    read_expecting_note("gap in time", "0.9995 to 0 ", path, FS)
    assert fl.read(path, FS, burst=1).duration == 1


@pytest.mark.parametrize("burst_count", [2, 4])
def test_constant_timestamp_per_block_marks_bursts(tmp_path, burst_count):
    timestamps = np.repeat(1.7e9 + 3600 * np.arange(burst_count), len(ACC) // burst_count)
    path = write_columns(tmp_path / "a.csv", {"timestamp": timestamps, "a": ACC})
    with pytest.raises(fl.InputError, match="fs="):
        fl.read(path)
    with pytest.raises(fl.InputError, match=f"{burst_count} bursts"):
        fl.read(path, FS)
    expected = np.split(ACC, burst_count)[1]
    np.testing.assert_allclose(fl.read(path, FS, burst=1).data[0], expected, 1e-6)


def test_timestamps_truncated_to_minutes_are_not_bursts(tmp_path):
    timestamps = 1.7e9 + 60 * np.floor((59.3 + TIME) / 60)
    path = write_columns(tmp_path / "a.csv", {"timestamp": timestamps, "a": ACC})
    assert fl.read(path, FS).notes == {}


@pytest.mark.parametrize(
    ("fs", "period", "drop_count"),
    [(5000, 30, 2), (5000, 30, 1), (5000, 8, 1), (25_600, 64, 1), (1000, 50, 1), (10_000, 30, 2)],
)
def test_regularly_dropped_samples_are_gaps(tmp_path, fs, period, drop_count):
    indices = np.flatnonzero(np.arange(len(ACC)) % period >= drop_count)
    columns = {"time": (indices / fs).round(6), "a": ACC[indices]}
    path = write_columns(tmp_path / "a.csv", columns)
    gap_count = (len(ACC) - 1) // period
    read_expecting_note("gap in time", f" {gap_count} gaps", path)
    assert "gap in time" in read_with_notes(path, fs).notes


@pytest.mark.parametrize("name", ["n", "t2"])
def test_empty_cell_in_counter_or_later_time_column_is_rejected(tmp_path, name):
    columns = {"n": np.arange(len(TIME), dtype=float), "t1": TIME, "a": ACC, "t2": TIME.copy()}
    columns[name][100] = np.nan
    with pytest.raises(fl.InputError, match=f"100.*'{name}'"):
        fl.read(write_columns(tmp_path / "a.npz", columns | {"b": OTHER_ACC}))


@pytest.mark.parametrize("period", [6, 50])
def test_written_digits_distinguish_dropped_samples_from_rounding(tmp_path, period):
    rows = [f"{i / 10_000:.6f},{ACC[i]}" for i in range(len(ACC)) if (i + 1) % period]
    path = write_text(tmp_path / "a.csv", "\n".join(["time,a", *rows, ""]))
    assert read_expecting_note("gap in time", "gaps", path).fs == 10_000


def test_wrapping_counter_has_gaps_only_where_it_skips(tmp_path):
    indices = np.delete(np.arange(len(ACC)), [100, 1000])
    path = write_columns(tmp_path / "a.csv", {"n": indices % 256, "a": ACC[indices]})
    read_expecting_note("gap in time", "2 samples missing in 2 gaps", path, FS)


@pytest.mark.parametrize(
    ("key", "values"), [("unit_string", ("g", "m/s2")), ("NI_Scale[0]_Linear_Slope", (1.0, 10.0))]
)
def test_tdms_unit_or_scale_change_is_rejected(tmp_path, key, values):
    segments = [{"a": (ACC, {"wf_increment": 1 / FS, key: value})} for value in values]
    with pytest.raises(fl.InputError, match=f"sample 4,000 changes from {values[0]}"):
        fl.read(write_tdms(tmp_path / "a.tdms", segments))


@pytest.mark.parametrize("step", [np.nan, np.inf, -1e-3])
def test_invalid_tdms_increment_gives_no_rate(tmp_path, step):
    path = write_columns(tmp_path / "a.tdms", {"a": (ACC, {"wf_increment": step})})
    with pytest.raises(fl.InputError, match="fs="):
        fl.read(path)


def test_structs_with_different_start_entries_are_not_stacked(tmp_path):
    runs = {f"run{day}": {"a": ACC, "start_time": f"2024-03-0{day} 10:00:00"} for day in (1, 2)}
    path = write_columns(tmp_path / "a.mat", runs)
    with pytest.raises(fl.InputError, match=r"2024-03-01.*2024-03-02.*channels="):
        fl.read(path, FS)
    assert fl.read(path, FS, channels="run2.a").time == "2024-03-02 10:00:00"


def test_uff_data_sets_with_ambiguous_dates_are_not_stacked(tmp_path):
    dates = {"a": "03/04/2024 14:30:00", "b": "03/04/2024 18:30:00"}
    data_sets = [create_uff_data_set(TIME[:300], id1=name, id3=dates[name]) for name in dates]
    pyuff.UFF(str(path := tmp_path / "a.uff")).write_sets(data_sets, mode="overwrite")
    with pytest.raises(fl.InputError, match="channels="):
        fl.read(path)
    assert fl.read(path, channels="b").time == dates["b"]


@pytest.mark.parametrize("time", ["2:30 p. m.", "2:30:00,PM", "14h30", "15:30 MEZ"])
def test_start_time_keeps_its_period_and_zone(tmp_path, time):
    text = f"Date: 2024-03-13 {time}\nacc\n" + "\n".join(map(str, ACC))
    assert fl.read(write_text(tmp_path / "a.csv", text), FS).time == "2024-03-13 14:30:00"


def test_labelled_units_apply_to_columns_beside_a_sparse_one(tmp_path):
    rows = [f"{t},{a},{1500 if i % 400 == 0 else ''}" for i, (t, a) in enumerate(np.c_[TIME, ACC])]
    path = write_text(tmp_path / "a.csv", "\n".join(["Unit,g,rpm", "time,a,n", *rows, ""]))
    recording = fl.read(path)
    assert (recording.units, recording.rpm) == (("g",), 1500)


def test_counter_that_regularly_skips_has_gaps(tmp_path):
    indices = np.flatnonzero(np.arange(len(ACC)) % 6)
    path = write_columns(tmp_path / "a.csv", {"n": indices, "a": ACC[indices]})
    read_expecting_note("gap in time", "666 gaps", path, FS)


def test_rounded_times_that_span_the_duration_at_fs_have_no_gaps(tmp_path):
    columns = {"time_ms": np.round(np.arange(len(ACC)) / 0.952), "a": ACC}
    assert fl.read(write_columns(tmp_path / "a.csv", columns), 952).notes == {}


@pytest.mark.parametrize("ratio", [1.25, 1.5])
def test_changing_sample_rate_is_rejected(tmp_path, ratio):
    times = np.r_[TIME[:2000], 1 + ratio * TIME[:2000]]
    path = write_columns(tmp_path / "a.csv", {"time": times, "a": ACC})
    with pytest.raises(fl.InputError, match="time_column='none'"):
        fl.read(path)


@pytest.mark.parametrize("delay", [0.05, 1.5])
def test_channels_that_start_at_different_times_are_not_stacked(tmp_path, delay):
    first, second = create_tdms_segments([0, delay])
    tdms_path = write_columns(tmp_path / "a.tdms", {"a": first["a"], "b": second["a"]})
    columns = {"t1": TIME, "a": ACC, "t2": TIME + delay, "b": OTHER_ACC}
    for path in (tdms_path, write_columns(tmp_path / "a.csv", columns)):
        with pytest.raises(fl.InputError, match=f"{delay} s.*channels="):
            fl.read(path)
        assert fl.read(path, channels="b").fs == FS


@pytest.mark.parametrize("rpm", [None, 1492, 300])
def test_implausible_rate_without_unit_is_rejected(tmp_path, rpm):
    path = write_columns(tmp_path / "a.mat", {"a": ACC, "fs": 24.87})
    with pytest.raises(fl.InputError, match=r"24\.87 Hz.*fs=.*speed_column='fs'"):
        fl.read(path, rpm=rpm)


@pytest.mark.parametrize(("fs", "rpm"), [(25.6, None), (25.6, 1480), (FS, 5e7), (FS, 24.5)])
def test_implausible_keywords_are_used_with_note(tmp_path, fs, rpm):
    path = write_columns(tmp_path / "a.mat", {"a": ACC})
    recording = read_expecting_note("implausible value", "fs", path, fs, rpm=rpm)
    assert (recording.fs, recording.rpm) == (fs, rpm)


def test_low_rate_is_plausible_for_slow_shaft(tmp_path):
    assert fl.read(write_columns(tmp_path / "a.mat", {"a": ACC, "fs": 50, "rpm": 12})).fs == 50


def test_rate_with_ambiguous_mark_needs_another_source(tmp_path):
    rows = "".join(f"{t};{a}\n" for t, a in zip(TIME, ACC, strict=True))
    path = write_text(tmp_path / "a.csv", f"Sample rate: 2,000 Hz\ntime;a\n{rows}")
    assert fl.read(path).fs == FS
    with pytest.raises(fl.InputError, match=r"= 2'.*= 2000'"):
        fl.read(path, time_column="none")
