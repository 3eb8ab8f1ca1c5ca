import numpy as np
import pytest
from scipy.signal import resample_poly

import faultlib as fl
from faultlib.core.kinematics import is_pulse_train

FS = 12_800
TIME = np.arange(4 * FS) / FS
RPM = 900 + 200 * TIME + 80 * np.sin(2 * np.pi * TIME / 1.5)
REVOLUTIONS = (np.cumsum(RPM) - RPM / 2 - RPM[0] / 2) / 60 / FS
NOISE = np.random.default_rng(0).standard_normal(len(TIME))


def test_bearing_matches_published_flywheel_frequencies():
    hz = fl.Bearing(12, 6.35, 31.0, 15).fault_hz(6000)
    assert hz == pytest.approx(
        {"inner": 718.7, "outer": 481.3, "ball": 469.0, "cage": 40.1}, abs=0.1
    )


def test_bearing_ball_fault_order_is_twice_bsf():
    bearing = fl.Bearing.from_orders(bpfi=5.4152, bpfo=3.5848, bsf=2.3567, ftf=0.39828)
    assert bearing.fault_orders["ball"] == pytest.approx(4.7134)


@pytest.mark.parametrize(
    ("geometry", "parameter"), [((9, 40, 8), "element_diameter"), ((9.5, 8, 40), "n_elements")]
)
def test_bearing_rejects_invalid_geometry(geometry, parameter):
    with pytest.raises(fl.InputError, match=parameter):
        fl.Bearing(*geometry)


def test_rpm_array_sets_mean_and_trace():
    recording = fl.Recording(NOISE, FS, rpm=RPM)
    assert recording.rpm == pytest.approx(RPM.mean(), rel=1e-4)
    np.testing.assert_allclose(
        recording.speed.interpolate_revolutions(TIME), REVOLUTIONS, atol=1e-4
    )
    np.testing.assert_allclose(recording.speed.interpolate_rpm(TIME), RPM, rtol=1e-3)


def test_constant_rpm_array_sets_no_trace():
    recording = fl.Recording(NOISE, FS, rpm=np.full(len(NOISE), -1500))
    assert (recording.rpm, recording.speed) == (1500, None)


def test_speed_trace_survives_crop_resample_and_pick():
    recording = fl.Recording([NOISE, NOISE**2], FS, rpm=RPM).crop(1, 3).resample(5120).pick(1)
    assert recording.rpm == pytest.approx(RPM[FS : 3 * FS].mean(), rel=1e-4)
    assert recording.speed.interpolate_rpm(0.5) == pytest.approx(RPM[FS * 3 // 2], rel=1e-3)


def test_windows_digest_depends_on_speed_trace():
    up, down = (fl.Dataset(fl.Recording(NOISE, FS, rpm=rpm)).windows() for rpm in (RPM, RPM[::-1]))
    assert up.digest != down.digest


@pytest.mark.parametrize(
    ("rpm", "pattern"),
    [(RPM[::2], r"rpm .*\(25600,\)"), (0 * RPM, "rpm is 0"), (RPM * np.nan, "rpm .*NaN")],
)
def test_recording_rejects_invalid_rpm_array(rpm, pattern):
    with pytest.raises(fl.InputError, match=pattern):
        fl.Recording(NOISE, FS, rpm=rpm)


def read_speed_trace(directory, tachometer, pulses_per_rev=1):
    """Read the trace from a file in which ``tachometer`` is a pulse signal or pulse times."""
    np.savez(directory / "run.npz", acc=NOISE, key=tachometer, fs=FS)
    return fl.read(directory / "run.npz", tacho="key", pulses_per_rev=pulses_per_rev).speed


def compute_angle_error(trace):
    """Return the RMS angle error in revolutions, ignoring a constant offset."""
    return np.std((trace.interpolate_revolutions(TIME) - REVOLUTIONS)[FS // 10 : -FS // 10])


@pytest.mark.parametrize("pulses_per_rev", [0.5, 1, 1.75, 2, 60])
@pytest.mark.parametrize("seed", range(5))
def test_tachometer_corrects_missed_and_spurious_pulses(pulses_per_rev, seed, tmp_path):
    rng = np.random.default_rng(seed)
    times = np.interp(
        np.arange(0.3, REVOLUTIONS[-1] * pulses_per_rev) / pulses_per_rev, REVOLUTIONS, TIME
    )
    indices = len(times) * np.arange(1, 7) // 7 + rng.integers(-1, 2, 6)
    spurious = times[indices[::2]] + rng.uniform(0.02, 0.98, 3) * np.diff(times)[indices[::2]]
    corrupted = np.sort(np.r_[np.delete(times, indices[1::2]), spurious])
    trace = read_speed_trace(tmp_path, corrupted, pulses_per_rev)
    assert compute_angle_error(trace) < 0.001 + 0.015 / pulses_per_rev


def make_pulse_signal(shape):
    oversampled_phase = np.interp(np.arange(8 * len(TIME)) / 8 / FS, TIME, REVOLUTIONS) % 1
    return {
        "digital": 5.0 * (REVOLUTIONS % 1 < 0.05),
        "square": 5.0 * (REVOLUTIONS % 1 < 0.5),
        "narrow": 5.0 * (REVOLUTIONS % 1 < 0.004),
        "anti-aliased": resample_poly(5.0 * (oversampled_phase < 0.05), 1, 8),
        "keyphasor": -8 - 6.0 * (REVOLUTIONS % 1 < 0.08),
        "pickup": 5 * np.sin(2 * np.pi * np.minimum(REVOLUTIONS % 1 / 0.1, 1)),
    }[shape] + 0.1 * NOISE


@pytest.mark.parametrize(
    "shape", ["digital", "square", "narrow", "anti-aliased", "keyphasor", "pickup"]
)
def test_tachometer_gives_angle_for_any_pulse_shape(shape, tmp_path):
    assert compute_angle_error(read_speed_trace(tmp_path, make_pulse_signal(shape))) < 0.002
    assert is_pulse_train(make_pulse_signal(shape)) == (shape != "pickup")


@pytest.mark.parametrize(
    "x",
    [
        NOISE,
        NOISE.clip(-0.1, 0.1),
        np.sin(2 * np.pi * REVOLUTIONS),
        fl.simulate.impacts().data[0],
        np.zeros(1000),
        1.0 * (TIME > 2),
    ],
)
def test_is_pulse_train_rejects_other_signals(x):
    assert not is_pulse_train(x)


def test_tachometer_requires_pulses_within_recording(tmp_path):
    with pytest.raises(fl.InputError, match="0 pulses"):
        read_speed_trace(tmp_path, np.zeros(len(TIME)))
