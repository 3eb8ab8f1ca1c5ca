import numpy as np
import pytest
from scipy import signal

import faultlib as fl
from tests.spectra.signals import BEARING, simulate_fault, simulate_varying_speed

FS, RPM = 12_000, 1500
RELATIVE_TIME = np.arange(6 * FS) / (6 * FS)
SPEED_PROFILES = {
    "ramp": 2 * RELATIVE_TIME - 1,
    "oscillation": np.sin(2 * np.pi * 3 * RELATIVE_TIME),
    "load step": np.tanh(40 * (RELATIVE_TIME - 0.4)),
    "irregular": (np.sin(8 * RELATIVE_TIME + 1) + 0.5 * np.sin(23 * RELATIVE_TIME)) / 1.5,
}


def make_rpm(profile, depth=0.25):
    relative = 1 + depth * SPEED_PROFILES[profile]
    return RPM * relative / relative.mean()


def make_noise(seed=0):
    return np.random.default_rng(seed).standard_normal(len(RELATIVE_TIME))


def apply_resonance(impulses):
    return signal.lfilter(*signal.iirpeak(3000, 10, fs=FS), impulses)


def make_impacts(rpm, order=3.58):
    """Return impacts that are synchronous with the shaft and excite a fixed resonance."""
    x = apply_resonance(np.diff(np.floor(order * np.cumsum(rpm) / 60 / FS), prepend=0))
    return x / x.std()


def estimate_trace(recording):
    return fl.track_speed(recording).speed


def make_modulated_tone(rpm, order, depth=0.2):
    revolutions = np.cumsum(rpm) / 60 / FS
    return (1 + depth * np.cos(2 * np.pi * order * revolutions)) * np.cos(
        2 * np.pi * 3000 * 6 * RELATIVE_TIME
    )


@pytest.mark.parametrize("rpm", [*map(make_rpm, SPEED_PROFILES), make_rpm("ramp", depth=1)])
@pytest.mark.parametrize("order", [2, 19])
def test_tracked_line_has_constant_speed_height(rpm, order):
    recording = fl.Recording(make_modulated_tone(rpm, order), FS, rpm=rpm)
    spectrum = fl.wsc(recording, orders=True, max_order=20, carrier_hz=[3000], cycles=1)
    heights = spectrum.values[0, 0]
    assert spectrum.cyclic_orders[heights.argmax()] == pytest.approx(order, abs=1e-3)
    assert heights.max() == pytest.approx(0.4, rel=0.05)
    assert spectrum.cyclic_orders[-1] == pytest.approx(20, abs=0.01)
    assert spectrum.cyclic_hz == pytest.approx(spectrum.cyclic_orders * recording.rpm / 60)


def test_orders_at_constant_speed_only_rescale_axis():
    recording = fl.Recording(
        make_impacts(np.full(len(RELATIVE_TIME), RPM)) + make_noise(), FS, rpm=RPM
    )
    plain, tracked = (fl.wsc(recording, orders=o, carrier_hz=[2000, 3000]) for o in (False, True))
    np.testing.assert_array_equal(tracked.values, plain.values)
    np.testing.assert_allclose(tracked.cyclic_orders, plain.cyclic_hz / 25)
    assert plain.cyclic_orders is None and "orders" in repr(tracked)


def test_windows_share_order_axis():
    profiles = [
        make_rpm("ramp"),
        np.full(len(RELATIVE_TIME), 900),
        np.full(len(RELATIVE_TIME), 1800),
    ]
    data = fl.Dataset([fl.Recording(make_modulated_tone(rpm, 4), FS, rpm=rpm) for rpm in profiles])
    spectrum = fl.wsc(
        data.windows(seconds=2), orders=True, max_order=9, carrier_hz=[3000], cycles=2
    )
    np.testing.assert_allclose(
        spectrum.cyclic_orders[spectrum.values.argmax(axis=-1)], 4, atol=0.01
    )
    np.testing.assert_allclose(spectrum.values.max(axis=-1), 0.4, rtol=0.3)


@pytest.mark.parametrize("profile", SPEED_PROFILES)
def test_track_speed_recovers_profile_despite_hum(profile):
    rpm = make_rpm(profile)
    hum = 3 * np.sin(2 * np.pi * 50 * 6 * RELATIVE_TIME) + np.sin(
        2 * np.pi * 100 * 6 * RELATIVE_TIME
    )
    recording = fl.Recording(make_impacts(rpm) + make_noise() + hum, FS, rpm=RPM)
    assert (
        np.median(np.abs(estimate_trace(recording).interpolate_rpm(6 * RELATIVE_TIME) / rpm - 1))
        < 0.003
    )
    spectrum = fl.wsc(recording, orders=True, carrier_hz=[3000], max_order=6)
    assert spectrum.cyclic_orders[spectrum.values.argmax()] == pytest.approx(3.58, rel=0.005)


@pytest.mark.parametrize("impact_rate", [0, 3, 20, 100])
@pytest.mark.parametrize("seed", range(3))
def test_track_speed_finds_no_trace_in_noise_or_random_impacts(impact_rate, seed):
    impulses = np.random.default_rng([1, seed]).random(len(RELATIVE_TIME)) < impact_rate / FS
    assert (
        estimate_trace(
            fl.Recording(make_noise(seed) + 100 * apply_resonance(impulses), FS, rpm=RPM)
        )
        is None
    )


@pytest.mark.parametrize("noise_level", [1, 2])
@pytest.mark.parametrize("seed", range(3))
def test_track_speed_ignores_late_fault_onset(noise_level, seed):
    x = noise_level * np.random.default_rng(seed).standard_normal(20 * FS)
    x[-4 * FS :] += fl.simulate.impacts(fault_hz=90, seconds=4, random_state=seed).data[0]
    assert estimate_trace(fl.Recording(x, FS, rpm=RPM)) is None


def test_track_speed_joins_segments_of_long_recording():
    rpm = np.interp(np.arange(110 * FS) / FS, [0, 45, 80, 110], [1200, 1200, 1900, 1500])
    x = make_impacts(rpm) + np.random.default_rng(0).standard_normal(len(rpm))
    trace = estimate_trace(fl.Recording(x, FS, rpm=rpm.mean()))
    np.testing.assert_allclose(trace.interpolate_rpm(np.arange(1, 110)), rpm[FS::FS], rtol=0.005)


@pytest.mark.parametrize(("period", "depth"), [(1, 0.25), (5, 0.05)])
def test_track_speed_detects_oscillating_speed(period, depth):
    time = np.arange(40 * FS) / FS
    rpm = RPM * (1 + depth * np.sin(2 * np.pi * time / period))
    x = make_impacts(rpm) + np.random.default_rng(0).standard_normal(len(rpm))
    trace = estimate_trace(fl.Recording(x, FS, rpm=RPM))
    assert np.median(np.abs(trace.interpolate_rpm(time) / rpm - 1)) < depth / 25


def test_track_speed_finds_no_trace_at_constant_speed(planetary, flywheel):
    assert not any(map(estimate_trace, [*planetary, *flywheel]))


@pytest.mark.parametrize(
    ("samples", "options", "message"),
    [
        (make_noise(), {"fs": FS, "orders": True}, "rpm="),
        (fl.Recording(make_noise(), FS), {"orders": True}, "rpm="),
        (fl.Recording(make_noise(), FS, rpm=RPM), {"max_order": 9}, "max_order"),
        (
            fl.Dataset(fl.Recording(make_noise(), FS, rpm=RPM * (RELATIVE_TIME > 0.5))).windows(
                seconds=1
            ),
            {"orders": True},
            "3 of the windows",
        ),
    ],
)
def test_wsc_rejects_orders_without_speed(samples, options, message):
    with pytest.raises(fl.InputError, match=message):
        fl.wsc(samples, **options)


def test_crop_retains_its_part_of_estimated_trace():
    run_up, constant = simulate_varying_speed("outer", measured=False), simulate_fault("outer")
    assert fl.track_speed(run_up).crop(3, 4).rpm == pytest.approx(1687.5, rel=0.01)
    assert run_up.speed is None
    assert fl.track_speed(constant) is constant


def test_trend_line_has_same_order_for_any_speed_profile():
    snapshots = [
        simulate_varying_speed("outer", profile, measured=profile[0] < 1)
        for profile in [(0.5, 1), (1, 0.6), (1, 1)]
    ]
    for hour, recording in enumerate(snapshots):
        recording.machine, recording.time = "pump", str(hour)
    (trend,) = fl.survey(fl.Dataset(snapshots)).trends.values()
    depths = trend.envelopes().loc[:, :5]
    assert depths.idxmax(axis=1).tolist() == pytest.approx([BEARING.bpfo] * 3, abs=0.06)
    assert depths.max(axis=1).min() > 0.5
