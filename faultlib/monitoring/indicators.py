"""Condition indicators of a recording: RMS, velocity, crest factor and kurtosis."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from faultlib.core.kinematics import is_pulse_train
from faultlib.core.recording import Recording
from faultlib.core.units import get_unit_scale
from faultlib.spectra.power import compute_power_spectrum

ACCELERATION, VELOCITY, RMS = "acceleration_rms_m_s2", "velocity_rms_mm_s", "rms"
CREST_FACTOR, KURTOSIS = "crest_factor", "kurtosis"
INDICATORS = (ACCELERATION, VELOCITY, RMS, CREST_FACTOR, KURTOSIS)
# A common alarm limit for industrial machines. The correct one depends on size and support.
VELOCITY_LIMIT_MM_S = 4.5
# Signals are processed in blocks of this length, so that a long recording is never copied.
BLOCK_SAMPLES = 2**18
# The band in which ISO 20816 evaluates velocity.
_VELOCITY_LOW_HZ, _VELOCITY_HIGH_HZ = 10.0, 1000.0
# The equivalent noise bandwidth of a Hann window, in bins.
_HANN_BANDWIDTH = 1.5


class SignalStatistics(NamedTuple):
    """Statistics of one channel. ``peak``, ``rms`` and ``kurtosis`` are taken about the mean."""

    mean: float
    peak: float
    rms: float
    kurtosis: float


def compute_statistics(x: np.ndarray) -> SignalStatistics:
    """Compute the statistics of `x`, shape (sample,), without copying it."""
    mean = float(x.mean(dtype=float))
    low, high = float(x.min()), float(x.max())
    if low == high:
        return SignalStatistics(mean, peak=0.0, rms=0.0, kurtosis=np.nan)
    peak = max(high - mean, mean - low)
    sum_of_squares = sum_of_fourth_powers = 0.0
    for block in iterate_blocks(x):
        normalized = _normalize_block(block, mean, peak)
        squares = np.square(normalized, out=normalized)
        sum_of_squares += float(squares.sum(dtype=float))
        sum_of_fourth_powers += float(np.square(squares, out=squares).sum(dtype=float))
    power = sum_of_squares / len(x)
    kurtosis = sum_of_fourth_powers / len(x) / power**2
    return SignalStatistics(mean, peak, rms=peak * power**0.5, kurtosis=kurtosis)


def compute_channel_statistics(rec: Recording) -> list[SignalStatistics | None]:
    """Compute each channel's statistics, with None for a tachometer's pulse train."""
    return [None if is_pulse_train(x) else compute_statistics(x) for x in rec.data]


def compute_indicators(
    rec: Recording, statistics: list[SignalStatistics | None]
) -> tuple[np.ndarray, list[np.ndarray | None]]:
    """Compute each channel's condition indicators and velocity spectrum.

    Parameters
    ----------
    rec : Recording
    statistics : list
        The result of `compute_channel_statistics`.

    Returns
    -------
    indicators : ndarray, shape (channel, indicator)
        In the order of `INDICATORS`, all taken about the mean. NaN for a pulse train, and where the
        channel's unit cannot be converted. ``rms`` is in the channel's own unit. The kurtosis of
        Gaussian noise is 3.
    spectra : list of ndarray, shape (2, bin), or None
        Frequencies from 10 to 1,000 Hz, and the RMS velocity in mm/s of a tone at each. A channel
        without a unit is treated as an acceleration, so its spectrum has an arbitrary scale.
    """
    indicators = np.full((len(rec.data), len(INDICATORS)), np.nan)
    spectra: list[np.ndarray | None] = [None] * len(rec.data)
    for channel, stats in enumerate(statistics):
        if stats is None:
            continue
        if stats.peak == 0:
            indicators[channel, INDICATORS.index(RMS)] = 0
            continue
        unit = rec.units[channel] if rec.units else ""
        velocity_rms = np.nan
        velocity = _compute_velocity_power(rec.data[channel], rec.fs, unit, stats)
        if velocity is not None:
            hz, power = velocity
            spectra[channel] = np.array([hz, np.sqrt(_HANN_BANDWIDTH * power)], dtype=np.float32)
            if is_vibration_unit(unit):
                velocity_rms = power.sum() ** 0.5
        acceleration_rms = stats.rms * (get_unit_scale(unit, "acceleration") or np.nan)
        crest_factor = stats.peak / stats.rms
        indicators[channel] = (
            acceleration_rms,
            velocity_rms,
            stats.rms,
            crest_factor,
            stats.kurtosis,
        )
    return indicators, spectra


def is_vibration_unit(unit: str | None) -> bool:
    """Return whether `unit` is a unit of acceleration or of velocity."""
    return bool(get_unit_scale(unit, "acceleration") or get_unit_scale(unit, "velocity"))


def iterate_blocks(
    x: np.ndarray, length: int = BLOCK_SAMPLES, overlap: int = 0
) -> Iterator[np.ndarray]:
    """Yield a view of `x` every `length` samples, which extends `overlap` samples into the next."""
    for start in range(0, len(x) - overlap, length):
        yield x[start : start + length + overlap]


def _normalize_block(block: np.ndarray, mean: float, peak: float) -> np.ndarray:
    """Return a copy of `block` scaled to [-1, 1], where fourth powers cannot overflow float32."""
    normalized = block - np.float32(mean)
    normalized /= np.float32(peak)
    return normalized


def _compute_velocity_power(
    x: np.ndarray, fs: float, unit: str, stats: SignalStatistics
) -> tuple[np.ndarray, np.ndarray] | None:
    """Return the frequencies of the velocity band, and the power in (mm/s)² in each bin.

    Return None if `x` is too short, or if `unit` is that of another quantity.
    """
    segment_length = min(len(x), round(fs))  # one second, for a resolution of 1 Hz
    min_length = max(2 * fs / _VELOCITY_LOW_HZ, 2)  # two periods of the lowest frequency
    is_vibration = is_vibration_unit(unit) or not unit or get_unit_scale(unit, "voltage")
    if segment_length < min_length or not is_vibration:
        return None
    hz = np.fft.rfftfreq(segment_length, 1 / fs)
    band = (hz >= _VELOCITY_LOW_HZ) & (hz <= _VELOCITY_HIGH_HZ)
    if not band.any():
        return None

    # Welch's segments overlap by half, also across block boundaries.
    hop = segment_length // 2
    block_length = hop * max(BLOCK_SAMPLES // hop, 1)
    power_sum = np.zeros(len(hz))
    segment_count = 0
    for block in iterate_blocks(x, block_length, overlap=segment_length - hop):
        count = (len(block) - segment_length) // hop + 1
        if count:
            normalized = _normalize_block(block, stats.mean, stats.peak)
            power_sum += count * compute_power_spectrum(normalized, segment_length)
            segment_count += count
    power = power_sum[band] / segment_count * stats.peak**2

    if mm_per_s := get_unit_scale(unit, "velocity"):
        return hz[band], power * mm_per_s**2
    mm_per_s2 = 1000 * (get_unit_scale(unit, "acceleration") or 1.0)
    return hz[band], power * (mm_per_s2 / (2 * np.pi * hz[band])) ** 2
