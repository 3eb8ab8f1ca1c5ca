"""Additive noise, resampling, tapering and cepstrum pre-whitening, along the last axis."""

from fractions import Fraction
from numbers import Real
from typing import Any

import numpy as np

from faultlib.core.validation import InputError
from faultlib.parallel import map_threaded

# Maximum denominator of the rational resampling ratio. It bounds the anti-alias filter's length.
_MAX_DENOMINATOR = 10_000
# The anti-alias filter: taps per sample of the lower rate, cutoff as a fraction of the lower
# Nyquist frequency, and Kaiser beta. It attenuates that frequency by 80 dB, and scipy's default
# filter by only 6 dB.
_TAPS_PER_SAMPLE = 100
_CUTOFF_FRACTION = 0.95
_KAISER_BETA = 7.86

# The fraction of a signal that `prewhiten_tapered` tapers.
TAPER_FRACTION = 0.1
# Each tone takes two coefficients of the linear predictor, so about 100 tones are extrapolated.
_PREDICTOR_ORDER = 256
# Number of samples at each end that the predictor is fitted to. Speed changes little over them.
_PREDICTOR_FIT_SAMPLES = 2**14
# Each end is extended by this fraction of the signal, up to the horizon of a reliable prediction.
_EXTENSION_FRACTION, _MAX_EXTENSION_SAMPLES = 0.05, 2**12
# The RMS trend is smoothed over 1/16 of the signal. That affects about the first ten bins of an
# envelope spectrum, where no fault can be resolved.
_RMS_BLOCKS, _RMS_SMOOTHING_BLOCKS = 256, 16


def validate_snr(snr_db: Any) -> float:
    """Return ``snr_db`` as a float, if it is a number from -100 to 200."""
    if not isinstance(snr_db, Real) or not -100 <= float(snr_db) <= 200:
        raise InputError(f"snr_db is {snr_db!r}; pass a number from -100 to 200.")
    return float(snr_db)


def add_noise(x: np.ndarray, snr_db: float, rng: np.random.Generator) -> np.ndarray:
    """Return ``x`` plus white noise whose power is ``snr_db`` below each row's variance."""
    noise_std = x.std(axis=-1, keepdims=True) * 10 ** (-validate_snr(snr_db) / 20)
    return x + noise_std * rng.standard_normal(x.shape, dtype=np.float32)


def resample_channels(x: np.ndarray, ratio: float) -> np.ndarray:
    """Resample ``x``, (channel, sample), to ``ratio`` times its sample rate."""
    from scipy import signal

    up, down = Fraction(ratio).limit_denominator(_MAX_DENOMINATOR).as_integer_ratio()
    if up == down:
        return x
    factor = max(up, down)
    tap_count = _TAPS_PER_SAMPLE * factor + 1
    taps = signal.firwin(tap_count, _CUTOFF_FRACTION / factor, window=("kaiser", _KAISER_BETA))

    def resample_row(row: np.ndarray) -> np.ndarray:
        mean = np.float32(row.mean(dtype=float))
        if up > 1:
            return signal.resample_poly(row - mean, up, down, window=taps).astype(x.dtype) + mean
        # Equivalent to resample_poly for pure decimation, and several times faster.
        return signal.oaconvolve(row - mean, taps.astype(x.dtype), "same")[::down] + mean

    return np.array(map_threaded(resample_row, x, x.shape[1]))


def make_tukey_window(length: int, fraction: float) -> np.ndarray:
    """Return a float32 Tukey window whose cosine tapers cover ``fraction`` of ``length``.

    Importing ``scipy.signal`` for its version would add over a third to a small survey's run time.
    """
    window = np.ones(length, dtype=np.float32)
    taper_length = fraction * (length - 1) / 2
    taper = np.sin(np.pi / 2 * np.arange(int(taper_length) + 1) / max(taper_length, 1e-9)) ** 2
    window[: len(taper)] = taper
    window[length - len(taper) :] = taper[::-1]
    return window


def prewhiten_tapered(x: np.ndarray, fft_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Apply cepstrum pre-whitening (unit magnitude, original phase), tapering both ends.

    Without a taper, each tone's spectral leakage would become a transient at the ends. The taper
    remains in the result, and appears in an envelope spectrum as a peak near 0 Hz. Use
    `prewhiten_channel` if the lowest cyclic frequencies matter.

    Parameters
    ----------
    x : array, (..., sample)
        With zero mean.
    fft_length : int
        At least the signal's length.

    Returns
    -------
    whitened : array, (..., sample)
        With an RMS of about 1.
    spectrum : complex array, (..., fft_length // 2 + 1)
        The spectrum of the tapered signal, before pre-whitening.
    """
    from scipy import fft

    length = x.shape[-1]
    spectrum = fft.rfft(x * make_tukey_window(length, TAPER_FRACTION), fft_length)
    phasors = spectrum * (1 / np.abs(spectrum).clip(1e-12))
    whitened = fft.irfft(phasors, fft_length, norm="ortho")[..., :length]
    # Whitening amplifies the residual leakage in the tapered ends, so they are set to zero.
    margin = int(length * TAPER_FRACTION / 2)
    window = np.pad(make_tukey_window(length - 2 * margin, TAPER_FRACTION), margin)
    return whitened * window, spectrum


def prewhiten_channel(x: np.ndarray) -> np.ndarray:
    """Apply cepstrum pre-whitening to ``x``, (sample,), and scale the result to unit RMS.

    The taper is applied to an extrapolation of ``x`` that is then discarded, so it does not
    modulate the result.
    """
    from scipy import fft

    x = x - x.mean(dtype=float).astype(x.dtype)
    if not x.any():
        return x
    x /= np.abs(x).max()
    prefix, suffix = _extrapolate_signal(x[::-1])[::-1], _extrapolate_signal(x)
    extended = np.concatenate([prefix, x, suffix], dtype=np.float32)
    fft_length = fft.next_fast_len(len(extended), real=True)
    spectrum = fft.rfft(extended, fft_length)
    whitened = fft.irfft(spectrum / np.abs(spectrum).clip(1e-12), fft_length, norm="ortho")
    whitened = whitened[len(prefix) : len(prefix) + len(x)]
    # Whitening moves power from the middle of a periodic signal to its ends; restore the RMS trend.
    gain = _compute_rms_trend(x) / _compute_rms_trend(whitened)
    whitened *= np.interp(np.linspace(0, len(gain) - 1, len(x)), np.arange(len(gain)), gain)
    return whitened / np.sqrt(np.square(whitened).mean(dtype=float)).astype(whitened.dtype)


def _extrapolate_signal(x: np.ndarray) -> np.ndarray:
    """Return the linear prediction (Yule-Walker) of the samples after ``x``, tapered to zero.

    Tones continue without a discontinuity, which pre-whitening would convert into an impulse.
    """
    from scipy import fft, linalg, signal

    length = min(int(len(x) * _EXTENSION_FRACTION) + 1, _MAX_EXTENSION_SAMPLES)
    tail = x[-_PREDICTOR_FIT_SAMPLES:].astype(float)
    order = min(_PREDICTOR_ORDER, len(tail) // 4 + 1)
    power = np.abs(fft.rfft(tail * np.hanning(len(tail)), 2 * len(tail))) ** 2
    correlation = fft.irfft(power)[: order + 1]
    # Diagonal loading keeps the system non-singular for pure tones and for silence.
    correlation[0] += 1e-9 * correlation[0] + 1e-30
    denominator = np.r_[1, -linalg.solve_toeplitz(correlation[:-1], correlation[1:])]
    state = signal.lfiltic([1], denominator, tail[::-1][:order])
    predicted, _ = signal.lfilter([1], denominator, np.zeros(length), zi=state)
    return predicted * make_tukey_window(2 * length, 1)[length:]


def _compute_rms_trend(x: np.ndarray) -> np.ndarray:
    """Return the smoothed RMS of up to `_RMS_BLOCKS` equal blocks of ``x``."""
    from scipy.ndimage import gaussian_filter1d

    edges = np.linspace(0, len(x), min(_RMS_BLOCKS, len(x)) + 1).astype(int)
    power = np.add.reduceat(np.square(x), edges[:-1], dtype=float) / np.diff(edges)
    return np.sqrt(gaussian_filter1d(power, _RMS_SMOOTHING_BLOCKS / 2.5) + 1e-30)
