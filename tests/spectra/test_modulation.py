"""Numerical functions on modulation spectra, against analytic answers."""

import numpy as np
import pytest
from scipy import signal

import faultlib as fl
from faultlib.spectra.beats import remove_tones
from faultlib.spectra.harmonics import SHARP_WIDTH, MaskedSpectra, get_sideband_orders
from faultlib.spectra.modulation import (
    choose_frame_length,
    compute_envelope_spectrogram,
    compute_modulation_spectra,
)
from faultlib.spectra.parameters import DEFAULT_PARAMETERS
from faultlib.spectra.power import compute_power_spectrum
from faultlib.spectra.shaft import refine_shaft_speed
from tests.spectra.signals import BEARING

FS = 12_000


def make_noise(shape, dtype=float):
    return np.random.default_rng(0).standard_normal(shape, dtype=dtype)


def compute_spectra(x, max_cyclic_hz):
    return compute_modulation_spectra(x, FS, max_cyclic_hz, DEFAULT_PARAMETERS)


def test_noise_floor_equals_mean_power_of_noise():
    spectra = compute_spectra(make_noise((8, 2 * FS)), 500)
    assert spectra.snr[..., :3, 50:].mean() == pytest.approx(1, abs=0.04)


def test_line_has_modulation_depth_and_does_not_raise_floor():
    noise = make_noise(10 * FS)
    envelope = np.sqrt(1 + 0.4 * np.cos(2 * np.pi * 100 * np.arange(len(noise)) / FS))
    plain, modulated = compute_spectra(noise, 400), compute_spectra(noise * envelope, 400)
    line = MaskedSpectra(modulated).measure_lines(np.array([100.0]), SHARP_WIDTH)
    assert line.power[0, 0, 0] ** 0.5 == pytest.approx(0.4, abs=0.04)
    assert modulated.floor[0, 0, 1000] == pytest.approx(plain.floor[0, 0, 1000], rel=0.25)


def test_prewhitening_removes_beat_of_two_tones():
    time = np.arange(2 * FS) / FS
    x = np.sin(2 * np.pi * 3000 * time) + np.sin(2 * np.pi * 3107 * time)
    x += 0.1 * make_noise(len(time))
    plain_depth, prewhitened_depth = compute_spectra(x, 400).power[:, 1, 214] ** 0.5
    assert plain_depth > 0.9 and prewhitened_depth < 0.15


@pytest.mark.parametrize("length", [150, 6000])
def test_power_spectrum_matches_scipy_welch(length):
    x = make_noise((3, length))
    _, density = signal.welch(x, nperseg=min(length, 256), nfft=256, detrend=False)
    # scipy does not double the first and the last bin.
    power = compute_power_spectrum(x, 256)
    np.testing.assert_allclose(power[:, 1:-1], density[:, 1:-1] / 256, rtol=1e-5)


def test_speed_refinement_is_independent_for_each_window():
    time = np.arange(2 * FS) / FS
    x = make_noise((3, 1, len(time)))
    for window, hz in ((0, 29.13), (2, 30.71)):
        x[window] += sum(np.sin(2 * np.pi * k * hz * time) / k for k in (1, 2, 3))
    shaft_hz = refine_shaft_speed(compute_spectra(x, 500), 30.0)
    assert shaft_hz == pytest.approx([29.13, 30.0, 30.71], abs=0.05)


def test_tone_removal_preserves_noise():
    time = np.arange(2 * FS + 1) / FS
    noise = make_noise(len(time), np.float32)
    tones = sum(np.cos(2 * np.pi * (3000 + 107 * k) * time) for k in range(5)).astype(np.float32)
    period = FS / 107
    assert remove_tones(tones, period, is_sweeping=False)[1000:-1000].var() < 0.01 * tones.var()
    assert remove_tones(noise, period, is_sweeping=False) is None
    residual = remove_tones(tones + noise, period, is_sweeping=False)
    assert np.corrcoef(residual, noise)[0, 1] > 0.9


def test_sideband_orders_belong_to_rotating_race():
    assert get_sideband_orders(BEARING) == {"inner": 1, "ball": BEARING.ftf}
    planet = get_sideband_orders(fl.rigs.PLANET_BEARING)
    assert "inner" not in planet and planet["outer"] == pytest.approx(fl.rigs.PLANET_SPIN_ORDER)


@pytest.mark.parametrize("whitened", [False, True])
def test_spectrogram_normalizes_noise_and_locates_short_burst(whitened):
    x = make_noise(100 * FS, np.float32)
    burst = np.arange(int(61.3 * FS), int(61.45 * FS))
    x[burst] *= 1 + np.cos(2 * np.pi * 500 * burst / FS)
    length = choose_frame_length(len(x), FS, 2500)
    spectrogram = compute_envelope_spectrogram(x, FS, length, whitened=whitened)
    assert len(spectrogram.seconds) <= 240 and spectrogram.cyclic_hz[-1] >= 2500
    # The maximum over seven bands, each a mean of five frames, exceeds their common mean of 1.
    assert 1 < np.median(spectrogram.snr[:, 1:10]) < 2.2
    column, cyclic_bin = np.unravel_index(spectrogram.snr.argmax(), spectrogram.snr.shape)
    assert spectrogram.seconds[column] == pytest.approx(61.4, abs=0.4)
    assert spectrogram.cyclic_hz[cyclic_bin] == pytest.approx(500, abs=12)
