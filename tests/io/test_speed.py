"""The shaft speed from metadata, speed columns and tachometers."""

import numpy as np
import pytest
import soundfile

import faultlib as fl
from tests.io.helpers import (
    ACC,
    FS,
    OTHER_ACC,
    TABLE_FILES,
    TIME,
    read_expecting_note,
    read_with_notes,
    write_columns,
    write_text,
)

# Time axes at 1/200 of the sample rate, uniform and nonuniform, and at 4 times the sample rate.
SLOW_TIME = TIME[::200]
NONUNIFORM_TIME = SLOW_TIME**2 / 1.85
FAST_TIME = np.arange(8 * FS) / (4 * FS)


def compute_rpm(seconds):
    """Return the speed of the run-up that all tests use."""
    return 1200 + 300 * seconds


def compute_revolutions(seconds):
    return 20 * seconds + 2.5 * seconds**2


def generate_pulses(pulses_per_rev, seconds=TIME):
    return 5.0 * ((compute_revolutions(seconds) + 0.3) * pulses_per_rev % 1 < 0.3)


def generate_pickup_voltage(pulses_per_rev, width=0.05):
    """Return the derivative of a Gaussian for each pulse, with an amplitude that follows speed."""
    angle = ((compute_revolutions(TIME) + 0.8) * pulses_per_rev % 1 - 0.5) / width
    return -angle * np.exp(-(angle**2) / 2) * compute_rpm(TIME) / 1500 + OTHER_ACC / 200


def generate_pulse_times(pulses_per_rev):
    revolutions = np.arange(1, 50 * pulses_per_rev) / pulses_per_rev
    return np.interp(revolutions, compute_revolutions(TIME), TIME)


def assert_follows_run_up(recording, scale=1.0, tolerance=0.03):
    """Assert that the shaft angle is within ``tolerance`` revolutions of the scaled run-up."""
    error = recording.speed.interpolate_revolutions(TIME) - scale * compute_revolutions(TIME)
    assert np.abs(error).max() < tolerance


def write_with_header(directory, header):
    return write_text(directory / "a.csv", f"{header}\nacc\n" + "\n".join(map(str, ACC[:99])))


@pytest.mark.parametrize(
    "line",
    [
        *("Max RPM,3600", "Max. speed: 3600 rpm", "RatedRPM=2950", "RPM (max),3600"),
        *("Nominal speed (rpm),2950", "Nenndrehzahl: 2950", "Synchronous speed: 1500 rpm"),
        *("Speed: 3600 rpm max", "RPM: 2950 (rated)", "Nameplate: 4 kW, RPM 2950"),
        *("RPM: 600 to 900", "[Nameplate]\nRPM=2950\n[Run]", "Setpoint rpm: 1500"),
        *("rpm_max=3600", "Min RPM: 300", "Speed limit: 50 Hz"),
        *("Limiting speed: 9000 rpm", "Permissible RPM: 3000", "Bemessungsdrehzahl: 1450 U/min"),
    ],
)
def test_rating_in_header_is_not_shaft_speed(tmp_path, line):
    recording = read_with_notes(write_with_header(tmp_path, line), FS)
    assert (recording.rpm, list(recording.notes)) == (None, ["unclear speed"])
    path = write_with_header(tmp_path, f"{line}\nShaft speed (r/min): 1470")
    assert fl.read(path, FS).rpm == 1470


@pytest.mark.parametrize("unit", ["U/min", "r/min", "rev/min", "1/min", "min-1"])
def test_min_in_speed_unit_is_not_minimum(tmp_path, unit):
    assert fl.read(write_with_header(tmp_path, f"Speed: 1470 {unit}"), FS).rpm == 1470


def test_rating_in_struct_or_column_is_not_shaft_speed(tmp_path):
    path = write_columns(tmp_path / "a.mat", {"a": ACC, "nameplate": {"rpm": 2950}})
    assert read_with_notes(path, FS).rpm is None
    columns = {"a": ACC, "rated_rpm": 0 * ACC + 2950, "rpm": 0 * ACC + 1470}
    recording = fl.read(write_columns(tmp_path / "a.csv", columns), FS)
    assert (recording.channels, recording.rpm, recording.speed) == (("a",), 1470, None)


@pytest.mark.parametrize("struct_name", ["base", "max_load", "data_set"])
def test_speed_in_recording_struct_is_not_rating(tmp_path, struct_name):
    variables = {struct_name: {"a": ACC, "fs": FS, "rpm": 1470}}
    recording = fl.read(write_columns(tmp_path / "a.mat", variables))
    assert (recording.fs, recording.rpm) == (FS, 1470)


@pytest.mark.parametrize(
    ("file", "speeds"),
    [
        ("a.csv", {"Motor RPM": 2 * compute_rpm(TIME), "Pump RPM": compute_rpm(TIME)}),
        ("a.csv", {"RPM1": 0 * TIME + 2950, "RPM2": 0 * TIME + 1500}),
        ("a.csv", {"Motor RPM": 0 * TIME, "Pump RPM": 0 * TIME + 1500}),
        ("a.mat", {"motor_rpm": 2950, "pump_rpm": compute_rpm(TIME)}),
        ("a.mat", {"motor": {"rpm": 2950}, "pump": {"rpm": 1500}}),
        ("a.mat", {"motor": {"rpm": 2950}, "rpm": 1500}),
        ("a.npz", {"rpm": [2950, 1500]}),
    ],
)
def test_conflicting_speeds_give_no_speed(tmp_path, file, speeds):
    path = write_columns(tmp_path / file, {"a": ACC, **speeds})
    recording = read_with_notes(path, FS)
    assert (recording.rpm, list(recording.notes)) == (None, ["unclear speed"])
    assert read_with_notes(path, FS, rpm=1500).rpm == pytest.approx(1500)


def test_header_speeds_must_agree(tmp_path):
    path = write_with_header(tmp_path, "Shaft 1 RPM: 2950\nShaft 2 RPM: 1470")
    assert read_with_notes(path, FS).rpm is None
    assert fl.read(write_with_header(tmp_path, "RPM: 1470\nSpeed: 24.5 Hz"), FS).rpm == 1470


def test_speed_column_keywords_select_column_and_unit(tmp_path):
    columns = {"a": ACC, "rpm": 0 * TIME + 2950, "n": compute_rpm(TIME) / 60}
    path = write_columns(tmp_path / "a.csv", columns)
    recording = fl.read(path, FS, speed_column="n", speed_column_unit="Hz")
    assert recording.channels == ("a",)
    assert_follows_run_up(recording)
    read_expecting_note("unclear speed", "speed_column_unit", path, FS, speed_column=2)
    assert read_with_notes(path, FS, speed_column="none").rpm is None


RPM_AT_10_HZ = compute_rpm(np.arange(40) / 10)


@pytest.mark.parametrize(
    ("file", "columns"),
    [
        *((file, {"rpm": compute_rpm(TIME)}) for file in TABLE_FILES),
        ("a.csv", {"Speed (rad/s)": -compute_rpm(TIME) * np.pi / 30}),
        ("a.csv", {"rpm": np.round(compute_rpm(TIME))}),
        ("a.csv", {"rpm": compute_rpm(SLOW_TIME).repeat(200)}),
        ("a.csv", {"rpm": np.where(np.arange(len(TIME)) % 200 == 37, compute_rpm(TIME), np.nan)}),
        ("a.csv", {"rpm": np.where(np.arange(len(TIME)) % 2, compute_rpm(TIME), np.nan)}),
        ("a.csv", {"rpm": np.where(ACC > 1.5, 0, compute_rpm(TIME))}),
        ("a.csv", {"rpm": compute_rpm(SLOW_TIME)}),
        ("a.csv", {"time 2": NONUNIFORM_TIME, "rpm": compute_rpm(NONUNIFORM_TIME)}),
        ("a.mat", {"rpm": compute_rpm(SLOW_TIME)}),
        ("a.mat", {"rpm": compute_rpm(np.linspace(0, 2, 9))}),
        ("a.mat", {"rpm": compute_rpm(NONUNIFORM_TIME), "t_rpm": NONUNIFORM_TIME}),
        ("a.mat", {"rpm": RPM_AT_10_HZ, "rpm_fs": 10}),
        ("a.mat", {"rpm": RPM_AT_10_HZ, "fs_rpm": 10, "fs": FS}),
        ("a.mat", {"speed": {"values": RPM_AT_10_HZ, "fs": 10, "unit": "rpm"}}),
        ("a.npz", {"rpm": compute_rpm(TIME), "nominal_rpm": 1500, "motor_rpm": 1450}),
        ("a.tdms", {"n": (RPM_AT_10_HZ, {"wf_increment": 0.1, "unit_string": "rpm"})}),
    ],
)
def test_speed_column_gives_trace(tmp_path, file, columns):
    recording = fl.read(write_columns(tmp_path / file, {"time": TIME, "a": ACC, **columns}))
    assert (recording.channels, recording.fs) == (("a",), FS)
    assert_follows_run_up(recording)


def test_sparse_speed_column_needs_no_separator_in_empty_rows(tmp_path):
    rows = [f"{a},{compute_rpm(TIME[i])}" if i % 200 == 0 else f"{a}" for i, a in enumerate(ACC)]
    recording = fl.read(write_text(tmp_path / "a.csv", "\n".join(["a,rpm", *rows])), FS)
    assert recording.data.shape == (1, len(ACC))
    assert_follows_run_up(recording)


def test_speed_alternating_between_two_readings_is_not_pulse_train(tmp_path):
    path = write_columns(tmp_path / "a.csv", {"a": ACC, "rpm": 1470 + TIME * 20 // 1 % 2})
    assert fl.read(path, FS).rpm == pytest.approx(1470.5, abs=0.1)


def test_speed_step_is_not_smoothed(tmp_path):
    path = write_columns(tmp_path / "a.csv", {"a": ACC, "rpm": 900 + 600 * (TIME >= 1)})
    actual = fl.read(path, FS).speed.interpolate_rpm([0.5, 0.99, 1.01])
    np.testing.assert_allclose(actual, [900, 900, 1500])


def test_rpm_scales_trace_of_speed_column(tmp_path):
    path = write_columns(tmp_path / "a.csv", {"a": ACC, "rpm": compute_rpm(TIME)})
    recording = read_expecting_note("contradicted speed", "rpm=750", path, FS, rpm=750)
    assert_follows_run_up(recording, scale=0.5)


def test_zero_speed_adds_stopped_machine_note(tmp_path):
    recording = read_with_notes(write_columns(tmp_path / "a.csv", {"a": ACC, "rpm": 0 * ACC}), FS)
    assert (recording.rpm, list(recording.notes)) == (None, ["stopped machine"])


LONGER_FAST_TIME = np.r_[FAST_TIME, 2 + FAST_TIME[:999]]


@pytest.mark.parametrize(
    ("file", "columns"),
    [
        *((file, {"Key": generate_pulses(1.75)}) for file in TABLE_FILES),
        ("a.csv", {"Key": np.sin(2 * np.pi * 1.75 * compute_revolutions(TIME))}),
        ("a.csv", {"Key": generate_pulse_times(1.75)}),
        ("a.parquet", {"Key": generate_pulses(1.75) > 0}),
        ("a.mat", {"Key": generate_pulses(1.75, FAST_TIME)}),
        ("a.mat", {"Key": generate_pulses(1.75, LONGER_FAST_TIME), "Key_fs": 4 * FS}),
        ("a.mat", {"Key": generate_pulse_times(1.75)}),
        ("a.mat", {"Key": np.delete(generate_pulse_times(1.75), [20, 50])}),
        ("a.mat", {"Key": 1e3 * generate_pulse_times(1.75), "Key_unit": "ms"}),
        ("a.npz", {"time": TIME + 100, "Key": 100 + generate_pulse_times(1.75)}),
        ("a.tdms", {"Key": (generate_pulses(1.75, FAST_TIME), {"wf_increment": 1 / (4 * FS)})}),
    ],
)
def test_declared_tachometer_gives_trace(tmp_path, file, columns):
    path = write_columns(tmp_path / file, {"time": TIME, "a": ACC, **columns})
    recording = fl.read(path, tacho="Key", pulses_per_rev=1.75)
    assert (recording.channels, recording.fs) == (("a",), FS)
    assert_follows_run_up(recording, tolerance=0.06)


def test_short_pulse_time_variable_gives_trace(tmp_path):
    path = write_columns(tmp_path / "a.mat", {"a": ACC, "marks": generate_pulse_times(0.5)})
    assert_follows_run_up(fl.read(path, FS, tacho="marks", pulses_per_rev=0.5), tolerance=0.06)


def test_tachometer_by_index_defaults_to_one_pulse_per_revolution(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.c_[generate_pulses(1) / 8, ACC / 8], FS, "FLOAT")
    recording = fl.read(path, tacho=0, units=["V", "g"])
    assert (recording.units, len(recording.data)) == (("g",), 1)
    assert_follows_run_up(recording, tolerance=0.06)
    np.testing.assert_array_equal(read_with_notes(path, channels=1).data, recording.data)


@pytest.mark.parametrize(
    "columns",
    [
        {"ch2": generate_pulses(2)},
        {"Tacho": generate_pickup_voltage(2)},
        {"Tacho": np.sin(4 * np.pi * compute_revolutions(TIME))},
        {"Tacho": 2048 + 300 * np.sin(4 * np.pi * compute_revolutions(TIME))},
        {"RPM": 5.0 * ((compute_revolutions(TIME) + 0.3) * 2 % 1 > 0.035)},
    ],
)
def test_detected_tachometer_is_not_signal_and_gives_trace(tmp_path, columns):
    path = write_columns(tmp_path / "a.csv", {"a": ACC, **columns})
    recording = read_expecting_note("tachometer", "pulses_per_rev", path, FS)
    assert (recording.channels, recording.rpm) == (("a",), None)
    assert_follows_run_up(read_with_notes(path, FS, rpm=1480), tolerance=0.06)
    assert_follows_run_up(read_with_notes(path, FS, rpm=1200), scale=0.8, tolerance=0.06)
    assert_follows_run_up(fl.read(path, FS, pulses_per_rev=2), tolerance=0.06)
    assert fl.read(path, FS, rpm=1480, tacho="none").speed is None
    assert fl.read(path, FS, channels=["a", *columns]).channels == ("a", *columns)


@pytest.mark.parametrize(("offset", "gain"), [(0, 1), (2048, -900)])
def test_unnamed_magnetic_pickup_requires_tacho(tmp_path, offset, gain):
    columns = {"a": ACC, "ch2": offset + gain * generate_pickup_voltage(2)}
    path = write_columns(tmp_path / "a.csv", columns)
    with pytest.raises(fl.InputError, match="tacho='ch2'"):
        fl.read(path, FS)
    assert_follows_run_up(fl.read(path, FS, tacho="ch2", pulses_per_rev=2), tolerance=0.06)
    assert fl.read(path, FS, tacho="none").channels == ("a", "ch2")


def test_tachometer_with_pulses_per_rev_overrides_rpm(tmp_path):
    path = write_columns(tmp_path / "a.csv", {"a": ACC, "Key": generate_pulses(2)})
    keywords = {"rpm": 900, "tacho": "Key", "pulses_per_rev": 2}
    recording = read_expecting_note("contradicted speed", r"1499\.9.*900", path, FS, **keywords)
    assert_follows_run_up(recording, tolerance=0.06)


@pytest.mark.parametrize("pulses_per_rev", [0.5, 2])
@pytest.mark.parametrize("name", ["tach", "pulse_times", "marks", "times"])
def test_undeclared_pulse_times_cause_warning(tmp_path, name, pulses_per_rev):
    path = write_columns(tmp_path / "a.mat", {"a": ACC, name: generate_pulse_times(pulses_per_rev)})
    with pytest.warns(UserWarning, match=f"'{name}'.*tacho"):
        assert fl.read(path, FS).channels == ("a",)


@pytest.mark.parametrize(
    ("values", "pattern"),
    [
        (np.roll(ACC, 9), "'b'.*regular"),
        (0 * ACC, "0 pulses"),
        (compute_rpm(TIME), "speed_column"),
        (FS * generate_pulse_times(2), "'b'.*seconds"),
    ],
)
def test_tacho_rejects_column_without_valid_pulses(tmp_path, values, pattern):
    with pytest.raises(fl.InputError, match=pattern):
        fl.read(write_columns(tmp_path / "a.mat", {"a": ACC, "b": values}), FS, tacho="b")


def test_pulses_with_other_length_and_no_tachometer_name_are_ignored(tmp_path):
    path = write_columns(tmp_path / "a.mat", {"a": ACC, "i": generate_pulses(2)[:999], "rpm": 1480})
    recording = fl.read(path, FS, channels="a")
    assert (recording.rpm, recording.speed) == (1480, None)


@pytest.mark.parametrize("name", ["Response (Trigger)", "shock_pulse", "acc_tacho_side", "ch1"])
@pytest.mark.parametrize("is_rectified", [False, True])
def test_periodic_impacts_are_not_tachometer(tmp_path, name, is_rectified):
    impacts = np.exp(-300 * (TIME % 0.05)) * np.cos(2 * np.pi * 500 * TIME) + ACC / 1000
    columns = {"t": TIME, name: np.abs(impacts) if is_rectified else impacts, "a": ACC}
    recording = fl.read(write_columns(tmp_path / "a.csv", columns), FS, rpm=300)
    assert (recording.channels, recording.speed) == ((name, "a"), None)


@pytest.mark.parametrize("decay_rate", [100, 200, 350, 500])
@pytest.mark.parametrize("resonance_hz", [240, 300, 780])
@pytest.mark.parametrize("waveform", [np.sin, np.cos])
def test_noise_free_impacts_are_not_magnetic_pickup(tmp_path, decay_rate, resonance_hz, waveform):
    since_impact = np.arange(len(TIME)) % 100 / FS
    impacts = np.exp(-decay_rate * since_impact) * waveform(2 * np.pi * resonance_hz * since_impact)
    path = write_columns(tmp_path / "a.npz", {"a": ACC, "b": impacts})
    recording = read_with_notes(path, FS, rpm=1200)
    assert (recording.channels, recording.speed) == (("a", "b"), None)


def test_sinusoid_is_signal_with_note_only_next_to_other_vibration(tmp_path):
    sinusoid = np.sin(2 * np.pi * 4 * compute_revolutions(TIME))
    path = write_columns(tmp_path / "a.npz", {"a": ACC, "b": sinusoid})
    assert read_expecting_note("tachometer", "'b'.*tacho", path, FS).channels == ("a", "b")
    assert fl.read(path, FS, tacho="none").channels == ("a", "b")
    for columns in (
        {"b": sinusoid},
        {"a": sinusoid, "b": -sinusoid},
        {"a": ACC, "b (mm/s)": sinusoid},
    ):
        assert len(fl.read(write_columns(path, columns), FS).data) == len(columns)


@pytest.mark.parametrize("file", ["a.mat", "a.npz", "a.tdms"])
@pytest.mark.parametrize(
    ("name", "values"), [("rpm", compute_rpm(TIME)), ("tacho", generate_pulses(1))]
)
def test_speed_variable_belongs_to_signal_of_its_length(tmp_path, file, name, values):
    columns = {"steady": np.r_[ACC, OTHER_ACC], "run_up": ACC, name: values}
    path = write_columns(tmp_path / file, columns)
    steady = fl.read(path, FS, channels="steady", rpm=1500)
    assert (steady.rpm, steady.speed) == (1500, None)
    assert read_with_notes(path, FS, channels="steady").rpm is None
    assert_follows_run_up(read_with_notes(path, FS, channels="run_up", rpm=1500), tolerance=0.06)


@pytest.mark.parametrize("other_length", [40, 2000])
def test_speed_of_other_signal_adds_note_and_can_be_selected(tmp_path, other_length):
    columns = {"a": ACC, "b": OTHER_ACC[:other_length], "rpm": compute_rpm(TIME[::100])}
    path = write_columns(tmp_path / "a.mat", columns)
    read_expecting_note("unclear speed", "'rpm'.*speed_column", path, FS, channels="a")
    assert_follows_run_up(fl.read(path, FS, channels="a", speed_column="rpm"))


def test_speed_with_time_base_of_signal_belongs_to_it(tmp_path):
    slow = {"torque": OTHER_ACC[:40], "rpm": compute_rpm(np.arange(40) / 20), "fs": 20}
    path = write_columns(tmp_path / "a.mat", {"fast": {"a": ACC, "fs": FS}, "slow": slow})
    assert_follows_run_up(fl.read(path, channels="fast.a"))


@pytest.mark.parametrize(
    ("variables", "channel"),
    [
        ({"steady": {"a": ACC}, "run_up": {"a": OTHER_ACC, "rpm": compute_rpm(TIME)}}, "steady.a"),
        ({"data": ACC, "ru": OTHER_ACC, "ru_rpm": compute_rpm(TIME)}, "data"),
    ],
)
def test_speed_belongs_to_signal_of_its_struct_or_name(tmp_path, variables, channel):
    path = write_columns(tmp_path / "a.mat", variables)
    assert read_expecting_note("unclear speed", "rpm", path, FS, channels=channel).rpm is None


def test_steady_readings_need_no_time_base(tmp_path):
    columns = {"a": ACC, "current": OTHER_ACC[:400], "rpm": 1450 + ACC[:100]}
    path = write_columns(tmp_path / "a.mat", columns)
    assert fl.read(path, FS, channels="a").rpm == pytest.approx(1450, abs=1)


@pytest.mark.parametrize("rpm", [1275, 1500])
def test_rpm_of_segment_is_its_own_mean_or_that_of_the_file(tmp_path, rpm):
    path = write_columns(tmp_path / "a.csv", {"a": ACC, "rpm": compute_rpm(TIME)})
    assert fl.read(path, FS, rpm=rpm, segment_stop_s=0.5).rpm == pytest.approx(1275, rel=1e-3)


def test_each_struct_has_its_own_speed_trace(tmp_path):
    runs = {f"run{i}": {"a": ACC, "rpm": compute_rpm(TIME) * i} for i in (1, 2)}
    path = write_columns(tmp_path / "a.mat", runs)
    assert_follows_run_up(fl.read(path, FS, channels="run2.a"), scale=2, tolerance=0.06)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        *(("Shaft speed: 24.667 Hz", 1480.02), ("Speed: 24,667 Hz", 1480.02)),
        *(
            ("RPM: 1,470", 1470),
            ("RPM: 1\u202f470", 1470),
            ("Drehzahl: 1.470", 1470),
            ("Speed: 155.000 rad/s", 1480.14),
        ),
    ],
)
def test_speed_with_ambiguous_mark_is_the_plausible_value(tmp_path, text, expected):
    assert fl.read(write_with_header(tmp_path, text), FS).rpm == pytest.approx(expected, abs=0.01)


def test_speed_that_is_plausible_with_either_mark_adds_note(tmp_path):
    text = "Speed: 1.250 Hz\nacc\n" + "\n".join(map(str, np.tile(ACC, 6)))
    path = write_text(tmp_path / "a.csv", text)
    assert read_expecting_note("unclear speed", "75.*75000", path, 10_000).rpm is None


@pytest.mark.parametrize("rpm", [5e7, np.linspace(-5e7, 1444, len(ACC)), 0 * ACC + 5e7])
def test_implausible_speed_in_file_is_not_used(tmp_path, rpm):
    path = write_columns(tmp_path / "a.mat", {"a": ACC, "rpm": rpm})
    assert read_expecting_note("unclear speed", "specify rpm", path, FS).rpm is None
    recording = read_with_notes(path, FS, rpm=1500)
    assert (recording.rpm, recording.speed) == (1500, None)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_speed_that_is_constant_within_rounding_is_no_channel(tmp_path, dtype):
    rpm = dtype(1796) + np.spacing(dtype(1796)) * np.sign(ACC).astype(dtype)
    recording = fl.read(write_columns(tmp_path / "a.mat", {"a": ACC, "X097RPM": rpm}), FS)
    assert (recording.channels, recording.speed) == (("a",), None)
    assert recording.rpm == pytest.approx(1796)


def test_speed_column_selects_a_single_number(tmp_path):
    keywords = {"fs": FS, "speed_column_unit": "Hz"}
    path = write_columns(tmp_path / "a.mat", {"a": ACC, "fs": 24.5})
    assert fl.read(path, speed_column="fs", **keywords).rpm == 1470
    assert fl.read(write_with_header(tmp_path, "n: 24.5"), speed_column="n", **keywords).rpm == 1470
