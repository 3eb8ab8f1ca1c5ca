"""The features of saved models. No public function returns the network's input."""

import numpy as np
import pytest

import faultlib as fl
from faultlib.core.labels import PARTS
from faultlib.spectra.features import (
    PORTABLE_FEATURES,
    STRENGTH_FEATURES,
    compute_engineered_features,
    compute_network_features,
    compute_order_features,
)
from tests.spectra.signals import BEARING, simulate_fault, simulate_varying_speed

FS = 12_000
# Its fault orders are within 2% of shaft harmonics.
FAN_END = fl.Bearing.from_orders(bpfi=4.9469, bpfo=3.053, bsf=1.9937, ftf=0.3817)


def make_windows(*recordings):
    return fl.Dataset(recordings).windows(seconds=1)


def compute_features(windows, **options):
    return compute_order_features(windows, in_orders=True, fs=windows.fs, **options)


def compute_strengths(windows):
    return compute_features(windows)[:, 0, STRENGTH_FEATURES]


def project_features(features):
    return np.random.default_rng(1).standard_normal((3, features.size)) @ features.ravel()


def test_features_equal_those_of_saved_models():
    """The expected values are random projections of the features of release 0.2.0.

    A failure means that saved models and the shipped weights would receive different input.
    """
    time = np.arange(FS) / FS
    x = np.random.default_rng(0).standard_normal((2, 1, len(time)))
    # Impacts, a modulated tone, shaft harmonics and a transient exercise the main stages.
    x[0] *= 1 + 3 * np.exp(8 * (np.cos(2 * np.pi * 108.1 * time) - 1))
    x[1] += 3 * (1 + np.cos(2 * np.pi * 160 * time)) * np.cos(2 * np.pi * 1500 * time)
    x += sum(np.sin(2 * np.pi * k * 30.2 * time) / k for k in (1, 2, 3))
    x[1, :, 5000:5100] *= 10
    x = x.astype(np.float32)
    loose = x * (1 + 2 * np.exp(8 * (np.cos(2 * np.pi * 30.2 * time) - 1))).astype(np.float32)
    angles = np.linspace(0, 1, 50)[None] ** 1.02

    cases = [
        (compute_engineered_features(x, FS, 30.0, [BEARING], None), [14.6504, 26.9608, -5.2536]),
        (compute_engineered_features(x, FS, None, None, None), [21.9408, 29.7318, -7.1902]),
        (compute_engineered_features(x, FS, 30.0, [BEARING], angles), [13.8155, 28.2445, -5.1802]),
        (compute_network_features(x, FS, 30.0, [BEARING])[0], [45.0133, -114.4912, 38.091]),
        (compute_engineered_features(loose, FS, 30.0, [FAN_END], None), [12.5524, 14.3111, 1.0108]),
        (
            compute_engineered_features(x[..., :3000], FS, 30.0, [BEARING], None),
            [39.189, -0.6661, 43.2623],
        ),
    ]
    for features, expected in cases:
        np.testing.assert_allclose(project_features(features), expected, atol=0.005)
    # In so short a window, rounding errors differ by about 0.02 between instruction sets.
    short, _ = compute_network_features(x[..., :100], FS, 30.0, [BEARING])
    np.testing.assert_allclose(project_features(short), [47.08, 0.66, 62.66], atol=0.2)


@pytest.mark.parametrize(("rpm", "fs"), [(1800, 12_000), (900, 25_600), (3000, 20_000)])
@pytest.mark.parametrize("part", ["inner", "outer", "ball"])
def test_strength_is_highest_for_faulty_part_at_any_speed_and_rate(part, rpm, fs):
    strengths = compute_strengths(make_windows(simulate_fault(part, rpm=rpm, fs=fs)))
    assert (strengths.argmax(axis=1) == PARTS.index(part)).all()


def test_features_are_invariant_to_scale_and_offset():
    original = simulate_fault("outer")
    scaled = fl.Recording(1e4 * original.data + 50, FS, rpm=original.rpm, bearing=BEARING)
    np.testing.assert_allclose(
        compute_features(make_windows(original)), compute_features(make_windows(scaled)), atol=0.02
    )


def test_features_ignore_shaft_harmonic_at_ball_order():
    # The ball order is 3.987, a third of a bin from the shaft's fourth harmonic.
    noise = np.random.default_rng(0).standard_normal(480_000)
    envelope = 1 + 0.3 * np.cos(2 * np.pi * 120 * np.arange(len(noise)) / FS)
    plain, modulated = (
        compute_features(make_windows(fl.Recording(x, FS, rpm=1800, bearing=FAN_END)))
        for x in (noise, noise * envelope)
    )
    assert np.abs((plain - modulated)[..., PORTABLE_FEATURES].mean(axis=0)).max() < 0.25


def test_feature_cache_depends_on_window_noise_and_speed():
    windows = make_windows(simulate_fault("outer"), simulate_fault("inner", rpm=1500))
    original = compute_features(windows)
    np.testing.assert_array_equal(compute_features(windows[[3, 0, 0]]), original[[3, 0, 0]])
    assert not np.allclose(compute_features(windows.with_noise(-5)), original)
    windows.recordings[0].rpm = 1000
    assert not np.allclose(compute_features(windows)[0], original[0])


@pytest.mark.parametrize("measured", [True, False])
@pytest.mark.parametrize("part", ["inner", "outer"])
def test_strength_in_run_up_matches_constant_speed(part, measured):
    strengths = compute_strengths(make_windows(simulate_varying_speed(part, measured=measured)))
    expected = compute_strengths(make_windows(simulate_fault(part, rpm=1350)))
    column = PARTS.index(part)
    assert (strengths.argmax(axis=1) == column).all()
    assert strengths[:, column] == pytest.approx(expected[:, column].mean(), rel=0.3)


def test_tracking_changes_only_windows_with_varying_speed():
    windows = make_windows(simulate_fault("outer", rpm=1350), simulate_varying_speed("outer"))
    tracked, untracked = compute_features(windows), compute_features(windows, tracking=False)
    is_constant = windows.recording == 0
    np.testing.assert_array_equal(tracked[is_constant], untracked[is_constant])
    max_tracked = tracked[~is_constant, 0, STRENGTH_FEATURES].max()
    assert untracked[~is_constant, 0, STRENGTH_FEATURES].max() < max_tracked / 2


def test_features_depend_on_speed_trace_and_not_on_other_windows():
    profile = (0.99, 1.01, 0.99)
    windows = make_windows(simulate_varying_speed("outer", profile))
    single = compute_features(make_windows(simulate_varying_speed("outer", profile))[1])
    np.testing.assert_allclose(compute_features(windows)[1:2], single, atol=1e-4)
    # A different trace with the same mean speed in that window.
    windows.recordings[0].rpm = np.repeat([1800, 1800, 1200, 2418, 1800, 1800, 1800, 1800], 6000)
    assert not np.allclose(compute_features(windows)[1:2], single, atol=0.1)


def test_strength_is_low_only_while_shaft_is_stationary():
    recording = simulate_varying_speed("inner", (0, 0, 0, 1, 1), seconds=8)
    strengths = compute_strengths(make_windows(recording))
    assert strengths[:4].max() < 0.1 < strengths[6:, PARTS.index("inner")].min()
