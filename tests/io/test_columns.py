"""The roles that the reader infers for columns, and the detection of spectra."""

import numpy as np
import pytest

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
    write_uff,
)

HZ, MAGNITUDES = np.fft.rfftfreq(len(ACC), 1 / FS), np.abs(np.fft.rfft(ACC)) / len(ACC)
REAL_PART, IMAGINARY_PART = ACC[: len(HZ)], OTHER_ACC[: len(HZ)]
RESONANCE = 1 + 50 / (1 + ((HZ - 600) / 40) ** 2)
MISLEADING_NAMES = [
    *("DE_1470rpm", "acc_fs", "vib_SR", "ch_sr", "fs", "dt", "high_speed", "acc_rpm", "label"),
    *("target", "class", "time_data", "X105_DE_time", "date", "index", "seconds", "x", "t1"),
    *("tacho", "freq", "interval", "max_rpm_run", "trigger", "line", "ch1_rpm1470"),
]


@pytest.mark.parametrize("offset", [0, 1, 2048])
@pytest.mark.parametrize("name", MISLEADING_NAMES)
def test_noise_column_is_signal_regardless_of_name(tmp_path, name, offset):
    if offset == 2048 and name in ("tacho", "max_rpm_run", "dt"):
        name = f"acc_{name[0]}"  # with this offset, those are a plausible speed or time step
    columns = {"time": TIME, name: ACC + offset, "b": OTHER_ACC}
    recording = fl.read(write_columns(tmp_path / "a.csv", columns))
    assert (recording.channels, recording.fs, recording.rpm) == ((name, "b"), FS, None)


@pytest.mark.parametrize("name", ["speed", "shaft_rpm", "Drehzahl"])
def test_zero_mean_column_with_speed_name_is_signal(tmp_path, name):
    assert fl.read(write_columns(tmp_path / "a.csv", {name: ACC}), FS).channels == (name,)


@pytest.mark.parametrize("file", TABLE_FILES)
@pytest.mark.parametrize(
    "values",
    [
        50 * np.sin(2 * np.pi * TIME),
        np.round(20 * np.sin(2 * np.pi * TIME)),
        np.r_[np.arange(300.0), ACC[300:]],
        np.r_[np.zeros(1500), ACC[1500:]],
        np.exp(-40 * (TIME % 0.1)) * (1 + ACC[(TIME // 0.1).astype(int)] ** 2),
    ],
)
def test_column_with_monotonic_start_is_signal(tmp_path, file, values):
    path = write_columns(tmp_path / file, {"time": TIME, "probe": values, "b": OTHER_ACC})
    assert fl.read(path).channels == ("probe", "b")


@pytest.mark.parametrize(
    ("file", "values"),
    [
        ("a.csv", 20 + TIME),
        ("a.csv", np.where(TIME < 1, "ok", "overload")),
        ("a.csv", np.full(len(TIME), np.nan)),
        ("a.parquet", ACC.astype(str)),
        ("a.npz", ACC + 1j),
        ("a.mat", ACC.reshape(40, 10, 10)),
    ],
)
def test_skipped_column_adds_note_unless_channels_is_given(tmp_path, file, values):
    path = write_columns(tmp_path / file, {"extra": values, "a": ACC})
    assert read_expecting_note("unread column", "'extra'", path, FS).channels == ("a",)
    assert fl.read(path, FS, channels="a").notes == {}


def test_unnamed_nonlinear_ramp_is_not_time(tmp_path):
    np.save(tmp_path / "a.npy", np.c_[20 + TIME**2, ACC])
    read_expecting_note("unread column", "'column 0'", tmp_path / "a.npy", FS)


def test_unnamed_ramp_after_time_column_adds_note(tmp_path):
    np.save(tmp_path / "a.npy", np.c_[TIME, ACC, 20 + TIME**2])
    assert read_expecting_note("unread column", "'column 2'", tmp_path / "a.npy").fs == FS


def assert_rejected_as_spectrum(path, *arguments, **keywords):
    # The path itself contains the name of the test.
    with pytest.raises(fl.InputError, match=f"{path.name}: .*spectrum"):
        fl.read(path, *arguments, **keywords)


@pytest.mark.parametrize("file", TABLE_FILES)
@pytest.mark.parametrize(
    ("axis_name", "axis"),
    [("f", HZ), ("x", HZ), ("abszisse", HZ / 24.5), ("rpm", 60 * HZ), ("n", np.arange(len(HZ)))],
)
def test_spectrum_is_rejected_regardless_of_axis_name(tmp_path, file, axis_name, axis):
    path = write_columns(tmp_path / file, {axis_name: axis, "y": MAGNITUDES})
    for keywords in ({}, {"fs": FS}, {"fs": FS, "channels": "y"}):
        assert_rejected_as_spectrum(path, **keywords)
    assert read_with_notes(path, FS, time_column="none", channels="y").data.shape == (1, len(HZ))


@pytest.mark.parametrize(
    "columns",
    [
        {"Fréquence": HZ, "re": REAL_PART, "im": IMAGINARY_PART},
        {"a [kHz]": HZ / 1000, "b": 20 * np.log10(MAGNITUDES)},
        {"a": HZ, "b (dB)": 20 * np.log10(MAGNITUDES)},
        {"a": HZ, "b": 20 * np.log10(MAGNITUDES)},
        {"a": HZ / 3, "b": 1 + MAGNITUDES / 10 + (HZ == 100)},
        {"a": np.geomspace(1, 900, len(HZ)), "b": MAGNITUDES, "phase": REAL_PART},
        {"FFT": MAGNITUDES},
        {"b (dB)": 20 * np.log10(MAGNITUDES)},
        {"b [g²/Hz]": MAGNITUDES**2},
        {"1/s": HZ, "b": MAGNITUDES},
        {"x": HZ * 3, "b": 20 * np.log10(RESONANCE * MAGNITUDES)},
        {"x": HZ * 3, "re": RESONANCE * REAL_PART, "im": RESONANCE * IMAGINARY_PART},
        {"x": HZ * 3, "phase": REAL_PART, "b": RESONANCE * MAGNITUDES},
    ],
)
def test_spectrum_is_rejected_in_other_representations(tmp_path, columns):
    assert_rejected_as_spectrum(write_columns(tmp_path / "a.csv", columns), FS)


def test_spectrum_with_kilohertz_axis_is_rejected(tmp_path):
    columns = {"x": HZ / 1000, "y": RESONANCE * MAGNITUDES}
    assert_rejected_as_spectrum(write_columns(tmp_path / "a.csv", columns))


def test_spectrum_is_rejected_by_declared_abscissa(tmp_path):
    labview_text = "X_Dimension\tFrequency\nDelta_X\t0.01\n" + "\n".join(map(str, ACC))
    order_axis = {"wf_increment": 0.01, "wf_xunit_string": "orders"}
    for path in (
        write_text(tmp_path / "a.lvm", labview_text),
        write_columns(tmp_path / "a.tdms", {"a": (ACC, order_axis)}),
        write_uff(tmp_path / "a.uff", HZ, func_type=0, abscissa_spec_data_type=20),
        write_uff(tmp_path / "b.uff", HZ, func_type=0, abscissa_axis_units_lab="CPM"),
    ):
        assert_rejected_as_spectrum(path, FS)


@pytest.mark.parametrize("file", ["a.csv", "a.mat"])
def test_spectrum_next_to_time_history_is_skipped(tmp_path, file):
    path = write_columns(tmp_path / file, {"t": TIME, "a": ACC, "f": HZ, "lines": MAGNITUDES})
    assert read_expecting_note("unread column", "'lines'", path).channels == ("a",)


def test_magnitudes_without_axis_are_read_with_note(tmp_path):
    np.save(path := tmp_path / "a.npy", RESONANCE * MAGNITUDES)
    read_expecting_note("unclear signal", "time_column", path, FS)
    assert fl.read(path, FS, time_column="none").notes == {}


def test_coarsely_quantized_signal_is_not_spectrum(tmp_path):
    values = np.random.default_rng(0).choice([0, 0.002, 0.005], 5000, p=[0.15, 0.8, 0.05])
    np.save(tmp_path / "a.npy", values)
    assert fl.read(tmp_path / "a.npy", FS).notes == {}


@pytest.mark.parametrize("axis", [TIME, 1000 * TIME, np.arange(len(TIME))])
def test_growing_signal_with_unnamed_time_axis_is_not_spectrum(tmp_path, axis):
    np.save(tmp_path / "a.npy", np.c_[axis, ACC * TIME**2])
    assert fl.read(tmp_path / "a.npy", FS).data.shape == (1, len(TIME))


@pytest.mark.parametrize("values", [np.abs(ACC), 2048 + np.round(50 * ACC)])
def test_nonnegative_signal_with_time_axis_is_not_spectrum(tmp_path, values):
    assert fl.read(write_columns(tmp_path / "a.csv", {"time": TIME, "a": values})).fs == FS
    np.save(tmp_path / "a.npy", np.c_[TIME, values])
    assert fl.read(tmp_path / "a.npy").fs == FS


@pytest.mark.parametrize("order", [[0, 1, 2], [0, 2, 1]])
def test_unnamed_tachometer_is_not_spectrum(tmp_path, order):
    table = np.c_[TIME, 5.0 * (20 * TIME % 1 < 0.1), ACC]
    np.savetxt(path := tmp_path / "a.txt", table[:, order])
    recording = read_expecting_note("tachometer", "tacho", path)
    np.testing.assert_array_equal(recording.data, np.float32([ACC]))
