"""Power spectra: Welch's estimate, and the noise floor under a spectrum's lines."""

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

from faultlib.spectra.parameters import SpectrumParameters

# A frame of this length resolves resonances, and fits several times in a window of 1,024 samples.
DEFAULT_FRAME_LENGTH = 256
# Above this fraction of the sample rate, a spectrum shows the anti-alias filter.
_PASSBAND_FRACTION = 0.45
# Euler's constant: the mean logarithm of noise power is this far below the logarithm of its mean.
_LOG_BIAS = 0.58


def compute_power_spectrum(x: np.ndarray, frame_length: int) -> np.ndarray:
    """Estimate the power spectrum by Welch's method, with Hann frames that overlap by half.

    This equals ``scipy.signal.welch`` without detrending. That function takes over twice as long,
    and importing it would add a third to the time of a small survey.

    Parameters
    ----------
    x : array, (..., sample)
    frame_length : int
        In samples. A shorter signal is zero-padded, so that the bins stay the same.

    Returns
    -------
    array, (..., frame_length // 2 + 1)
        The one-sided power in each bin, in the signal's unit squared.
    """
    length = min(frame_length, x.shape[-1])
    frames = sliding_window_view(x, length, axis=-1)[..., :: length // 2, :]
    taper = np.hanning(length + 1)[:-1].astype(np.float32)
    fourier = scipy.fft.rfft(frames * taper, frame_length)
    power = (fourier.real**2 + fourier.imag**2).mean(axis=-2)
    return power * (2 / (frame_length * (taper**2).sum()))


def compute_log_spectrum(x: np.ndarray, frame_length: int = DEFAULT_FRAME_LENGTH) -> np.ndarray:
    """Return each bin's log power, (window, feature), for (window, channel, sample) of scale 1."""
    power = compute_power_spectrum(x, frame_length)[..., : int(_PASSBAND_FRACTION * frame_length)]
    return np.log(power + 1e-12).reshape(len(x), -1)


def estimate_noise_floor(power: np.ndarray, parameters: SpectrumParameters) -> np.ndarray:
    """Estimate the mean that a power spectrum would have without its lines.

    The initial estimate is a local geometric mean, which is insensitive to lines. The bins are
    clipped at a multiple of it, and their local arithmetic mean is the floor.

    Parameters
    ----------
    power : array, (..., bin)
        Positive, and not averaged over frames. The bin at 0 Hz is ignored.
    parameters : SpectrumParameters

    Returns
    -------
    float32 array, (..., bin)
    """
    bins = np.arange(power.shape[-1])
    half_width = np.maximum(parameters.floor_width * bins, parameters.floor_min_bins).astype(int)
    low = np.maximum(bins - half_width, 1)
    high = np.minimum(bins + half_width + 1, len(bins))
    counts = (high - low).astype(np.float32)

    def compute_local_mean(values: np.ndarray) -> np.ndarray:
        return sum_ranges(compute_prefix_sums(values), low, high) / counts

    initial = np.exp(compute_local_mean(np.log(power)) + _LOG_BIAS)
    clipped = np.minimum(power, parameters.floor_clip_ratio * initial)
    return parameters.floor_clip_correction * compute_local_mean(clipped) + 1e-30


def compute_prefix_sums(values: np.ndarray) -> np.ndarray:
    """Return cumulative sums along the last axis with a leading zero, for `sum_ranges`.

    They are float64, because the sum of a range is a small difference between two of them.
    """
    prefix_sums = np.empty((*values.shape[:-1], values.shape[-1] + 1))
    prefix_sums[..., 0] = 0
    np.cumsum(values, axis=-1, out=prefix_sums[..., 1:], dtype=float)
    return prefix_sums


def sum_ranges(prefix_sums: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """Return the sum over each half-open range of bins [``low``, ``high``).

    Bins outside the axis count as zero. The result is float32, with the shape of ``low`` in place
    of the last axis.
    """
    sums = prefix_sums.take(high, axis=-1, mode="clip")
    sums -= prefix_sums.take(low, axis=-1, mode="clip")
    return sums.astype(np.float32)
