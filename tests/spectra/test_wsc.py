import numpy as np
import pytest
import pywt

import faultlib as fl

FS = 12_000
NOISE = np.random.default_rng(0).standard_normal(6000)


def compute_reference_wsc(x, carriers, n_cyclic, cycles):
    """Evaluate the definition with full-length FFTs."""
    hz = np.fft.fftfreq(len(x), 1 / FS)
    hz[hz == -FS / 2] = FS / 2
    gains = 2 * np.exp(-((cycles * (hz / carriers[:, None] - 1)) ** 2) / 2)
    envelope = np.abs(np.fft.ifft(np.fft.fft(x - x.mean()) * gains)) ** 2
    return 2 * np.abs(np.fft.rfft(envelope)[:, 1:n_cyclic]) / len(x)


@pytest.mark.parametrize(
    ("amplitude", "depth", "cycles"), [(3, 0.5, 6), (1e-12, 0.1, 12), (1e9, 1, 4)]
)
def test_wsc_of_modulated_tone_matches_analytic_height(amplitude, depth, cycles):
    t = np.arange(FS) / FS
    x = amplitude * (1 + depth * np.cos(2 * np.pi * 100 * t)) * np.cos(2 * np.pi * 2000 * t)
    spectrum = fl.wsc(x, fs=FS, carrier_hz=[2000], max_cyclic_hz=500, cycles=cycles)
    sideband_depth = depth * np.exp(-((cycles * 100 / 2000) ** 2) / 2)
    expected = np.zeros(501)
    expected[[100, 200]] = 2 * sideband_depth, sideband_depth**2 / 2
    np.testing.assert_allclose(spectrum.values[0] / amplitude**2, expected, atol=1e-4)
    assert spectrum.power[0] / amplitude**2 == pytest.approx(1 + sideband_depth**2 / 2, rel=1e-4)
    np.testing.assert_allclose(spectrum.cyclic_hz, np.arange(501))


@pytest.mark.parametrize("seed", range(25))
def test_wsc_matches_full_length_definition(seed):
    rng = np.random.default_rng(seed)
    x = rng.standard_normal(rng.choice([997, 1024, 4099, 6000])) + 50
    carriers, cycles = rng.uniform(300, 5900, rng.integers(1, 40)), rng.uniform(2, 15)
    spectrum = fl.wsc(
        x, fs=FS, carrier_hz=carriers, max_cyclic_hz=rng.uniform(50, 2000), cycles=cycles
    )
    expected = compute_reference_wsc(x, carriers, len(spectrum.cyclic_hz), cycles)
    # The reference aliases in broad bands, so the error is relative to each band's power.
    error = np.abs(spectrum.values[:, 1:] - expected).max(axis=1) / spectrum.power
    assert error.max() < 3e-3


@pytest.mark.parametrize(
    ("wavelet", "pywt_wavelet", "centre"),
    [
        ("morlet", f"cmor{36 / (2 * np.pi**2)}-1.0", 1.0),
        ("cmor1.5-1.0", "cmor1.5-1.0", 1.0),
        ("fbsp2-1.0-1.5", "fbsp2-1.0-1.5", 1.5),
        ("shan0.5-1.0", "shan0.5-1.0", 1.0),
        # The n-th derivative of exp(-it - t^2) peaks at (1 + sqrt(1 + 8n)) / 2 radians.
        ("cgau1", "cgau1", 2 / (2 * np.pi)),
        ("cgau6", "cgau6", 4 / (2 * np.pi)),
    ],
)
def test_wsc_matches_pywt(wavelet, pywt_wavelet, centre):
    x = np.pad(NOISE, 3000)
    carriers = np.array([200.0, 300, 450])
    spectrum = fl.wsc(x, fs=FS, carrier_hz=carriers, max_cyclic_hz=100, wavelet=wavelet)

    def compute_envelope(signal):
        return np.abs(pywt.cwt(signal, centre * FS / carriers, pywt_wavelet, precision=16)[0]) ** 2

    tones = np.cos(2 * np.pi * carriers[:, None] * np.arange(len(x)) / FS)
    gain = np.array([compute_envelope(tone)[i, 3000:9000].mean() for i, tone in enumerate(tones)])
    expected = 2 * np.abs(np.fft.rfft(compute_envelope(x))[:, 1:101]) / len(x) / gain[:, None]
    assert np.abs(spectrum.values[:, 1:] - expected).max() < 0.02 * expected.max()


def test_wsc_batches_windows_and_channels(flywheel):
    windows = flywheel[:2].windows(1000).with_noise(0)[::9]
    spectrum = fl.wsc(windows)
    assert spectrum.values.shape == (len(windows), 3, 100, 101)
    assert spectrum.values.dtype == np.float32
    assert spectrum.simulated
    single = fl.wsc(fl.Recording(windows.data[7, 1], fs=10_000))
    np.testing.assert_allclose(
        spectrum[7, 1].values, single.values[0], atol=2e-3 * single.values.max()
    )


def test_wsc_peaks_at_fault_and_resonance_frequencies():
    spectrum = fl.wsc(fl.simulate.impacts(fault_hz=113, resonance_hz=2500, snr_db=-10))[0]
    carrier, cyclic = np.unravel_index(spectrum.values.argmax(), spectrum.values.shape)
    assert spectrum.cyclic_hz[cyclic] == pytest.approx(113, abs=0.6)
    assert spectrum.carrier_hz[carrier] == pytest.approx(2500, rel=0.1)


def test_wsc_of_constant_signal_is_zero():
    assert not fl.wsc(np.full(512, 7.0), fs=FS).values.any()


@pytest.mark.parametrize(
    ("x", "options", "message"),
    [
        (NOISE, {"fs": None}, "fs"),
        (np.r_[NOISE, np.nan], {}, "NaN"),
        ([], {}, "empty"),
        (NOISE[:10], {}, "10 samples.*32"),
        (NOISE[:64], {"carrier_hz": [100]}, "64 samples.*100 Hz.*291"),
        (NOISE[:600], {"max_cyclic_hz": 5}, "600 samples.*2400"),
        (NOISE, {"carrier_hz": [100, 7000]}, "7000 Hz.*6000 Hz"),
        (NOISE, {"carrier_hz": [0, 100]}, "carrier is 0"),
        (NOISE, {"carrier_hz": [np.nan]}, "carrier is nan"),
        (NOISE, {"carrier_hz": []}, "carrier_hz"),
        (NOISE, {"max_cyclic_hz": 9000}, "max_cyclic_hz is 9000"),
        (NOISE, {"wavelet": "morl"}, "'morl'"),
        (NOISE, {"wavelet": "cmor"}, "'cmor'"),
        (NOISE, {"wavelet": "db4"}, "'db4'"),
        (NOISE, {"wavelet": "cgau4", "cycles": 9}, "cycles=9"),
        (NOISE, {"device": "abacus"}, "'abacus'"),
        (NOISE * 1e25, {}, "float32"),
        (fl.Recording(NOISE, fs=8000), {}, "8000 Hz"),
    ],
)
def test_wsc_rejects_invalid_input(x, options, message):
    with pytest.raises(fl.InputError, match=message):
        fl.wsc(x, **{"fs": FS, **options})


def test_wsc_rejects_result_larger_than_memory():
    windows = fl.Dataset([fl.Recording(np.zeros(3_000_000), fs=FS)]).windows(2_000_000, hop=1)
    with pytest.raises(fl.InputError, match="GiB"):
        fl.wsc(windows)


def test_patches_overlap_and_cover_spectrum():
    spectrum = fl.wsc(NOISE, fs=FS, carrier_hz=np.geomspace(300, 5000, 130), max_cyclic_hz=398)
    patches = spectrum.patches(size=100, overlap=50)
    assert patches.shape == (6, 100, 100)
    corners = [(row, column) for row in (0, 30) for column in (0, 50, 100)]
    expected = [spectrum.values[row : row + 100, column : column + 100] for row, column in corners]
    np.testing.assert_array_equal(patches, expected)
    with pytest.raises(fl.InputError, match="130 carriers"):
        spectrum.patches(size=150)
    with pytest.raises(fl.InputError, match="overlap is 100"):
        spectrum.patches(overlap=100)


def test_spectrum_plot_matches_plot_function():
    spectrum = fl.wsc(NOISE, fs=FS, max_cyclic_hz=100)
    assert spectrum.plot(title="Noise") == fl.plot.spectrum(spectrum, title="Noise")
