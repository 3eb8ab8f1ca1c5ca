import numpy as np
import pytest
from scipy.signal.windows import tukey

import faultlib as fl
from faultlib.core.filters import make_tukey_window

FS = 12_000
TIME = np.arange(2 * FS) / FS
NOISE = np.random.default_rng(0).standard_normal(len(TIME))
TONES = sum(np.sin(2 * np.pi * hz * TIME + hz) for hz in (800.7, 3000.3, 3107.2))


def compute_envelope_spectrum(recording):
    spectrum = fl.wsc(recording, carrier_hz=[3000], max_cyclic_hz=400)
    return spectrum.cyclic_hz, spectrum.values[0, 0] / spectrum.power[0, 0]


@pytest.mark.parametrize("tone_amplitude", [0, 10, 300])
def test_whitened_has_no_envelope_peak_from_taper_or_beats(tone_amplitude):
    _, depth = compute_envelope_spectrum(
        fl.Recording(NOISE + tone_amplitude * TONES, FS).whitened()
    )
    # The maximum of 800 bins of noise is about three times their median.
    assert depth.max() < 4 * np.median(depth)


def test_whitened_reveals_impacts_under_tones():
    impacts = fl.simulate.impacts(fault_hz=87, snr_db=-3, seconds=2, fs=FS).data[0]
    recording = fl.Recording(impacts / impacts.std() + 10 * TONES, FS)
    for signal, expected in ((recording, 107), (recording.whitened(), 87)):
        hz, depth = compute_envelope_spectrum(signal)
        assert hz[depth.argmax()] == pytest.approx(expected, abs=0.5)


@pytest.mark.parametrize("length", [3, 5, 40, 24_000])
def test_whitened_preserves_length_and_zeroes_constant_channel(length):
    x = np.stack([1e20 * NOISE[:length], np.full(length, 3.0)])
    whitened = fl.Recording(x, FS).whitened().data
    assert whitened.shape == x.shape
    assert np.sqrt(np.square(whitened).mean(axis=1)) == pytest.approx([1, 0], abs=1e-4)


@pytest.mark.parametrize("fs", [48_000, 51_200, 12_207.03125])
def test_resample_preserves_passband_and_rejects_aliases(fs):
    time = np.arange(int(fs)) / fs
    recording = fl.Recording(
        3 + np.sin(2 * np.pi * 5000 * time) + np.sin(2 * np.pi * 6050 * time), fs=fs
    )
    x = recording.resample(12_000).data[0, 3000:9000]
    amplitude = np.abs(np.fft.rfft(x * np.hanning(6001)[:-1])) / 1500
    assert amplitude[2500] == pytest.approx(1, abs=0.01)
    assert amplitude[2970:2980].max() < 1e-3
    assert x.mean() == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize("length", [9, 1000, 1001])
@pytest.mark.parametrize("fraction", [0.1, 0.25, 1])
def test_tukey_window_matches_scipy(length, fraction):
    expected = tukey(length, fraction)
    np.testing.assert_allclose(make_tukey_window(length, fraction), expected, atol=1e-6)
