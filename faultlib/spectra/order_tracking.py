"""Order tracking: the shaft angle of a signal, resampling to it, and its estimation from vibration.

Resonances are stationary in time, while impacts are synchronous with the shaft. A signal is
therefore demodulated in time, and only its envelope is resampled to shaft angle.

An *angle* is an array of the shaft's rotation at uniformly spaced times from the start of a signal
to its end, beginning at 0. Its unit is the span of the spectrum: bin ``k`` has ``k`` periods in it.
"""

import copy
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view
from scipy.sparse import csc_array

from faultlib.core.dataset import Windows
from faultlib.core.kinematics import SpeedTrace, make_time_grid
from faultlib.core.recording import Recording
from faultlib.core.validation import InputError, validate_type
from faultlib.parallel import map_threaded

# The speed and the angle of recordings and windows

# Below this fraction of its recording's mean speed, a shaft is considered stationary.
_STATIONARY_FRACTION = 0.02
# Each recording's estimated trace, with the `rpm` that it was estimated for.
_trace_cache: WeakKeyDictionary[Recording, tuple[float, SpeedTrace | None]] = WeakKeyDictionary()


def track_speed(rec: Recording) -> Recording:
    """Estimate the speed trace from a recording's vibration, and set it as if it were measured.

    `wsc`, `diagnose` and the models do this automatically. Call it before `Recording.crop`: a
    segment then keeps its own part of the trace. Otherwise it would take the whole recording's
    ``rpm`` as its mean speed.

    Parameters
    ----------
    rec : Recording
        Its ``rpm`` is taken as the mean speed. It needs at least 24 revolutions, and 48 samples per
        revolution.

    Returns
    -------
    Recording
        A copy with the trace as its ``speed``. A recording that already has a trace, has a constant
        speed or has no ``rpm`` is returned unchanged.

    Examples
    --------
    >>> import faultlib as fl
    >>> run_up = fl.simulate.impacts(rpm=1800, speed_profile=(0.5, 1), seconds=4)
    >>> no_tacho = fl.Recording(run_up.data, run_up.fs, rpm=1350)
    >>> round(fl.track_speed(no_tacho).crop(3, 4).rpm, -2)
    1700.0
    """
    validate_type(rec, Recording, "a Recording")
    trace = get_speed_trace(rec)
    if rec.speed or not trace:
        return rec
    tracked = copy.copy(rec)
    tracked.rpm = trace
    return tracked


def get_speed_trace(recording: Recording) -> SpeedTrace | None:
    """Return the measured trace, else the cached estimate; None if the speed is constant."""
    if recording.speed or not recording.rpm:
        return recording.speed
    cached_rpm, trace = _trace_cache.get(recording, (None, None))
    if cached_rpm != recording.rpm:
        trace = estimate_speed_trace(recording.data, recording.fs, recording.rpm)
        _trace_cache[recording] = recording.rpm, trace
    return trace


class WindowSpeeds(NamedTuple):
    """Each window's mean speed in Hz, and whether that is taken from a speed trace."""

    shaft_hz: np.ndarray
    tracked: np.ndarray


def compute_window_speeds(windows: Windows) -> WindowSpeeds:
    """Return the speed in each of ``windows``, whose recordings all have an ``rpm``.

    A window with a stationary shaft has no orders. It gets its recording's mean speed and is not
    tracked, so it is analysed in time, where it shows no bearing lines.
    """
    indices = np.unique(windows.recording)
    recordings = [windows.recordings[index] for index in indices]
    traces = map_threaded(get_speed_trace, recordings, recordings[0].data.size)
    shaft_hz = windows.each("rpm").astype(float) / 60
    is_tracked = np.zeros(len(windows), dtype=bool)
    duration = windows.length / windows.fs
    for index, trace in zip(indices, traces, strict=True):
        if trace:
            rows = np.flatnonzero(windows.recording == index)
            start = windows.start[rows] / windows.fs
            window_hz = (
                trace.interpolate_revolutions(start + duration)
                - trace.interpolate_revolutions(start)
            ) / duration
            is_tracked[rows] = window_hz >= _STATIONARY_FRACTION * shaft_hz[rows]
            shaft_hz[rows] = np.where(is_tracked[rows], window_hz, shaft_hz[rows])
    return WindowSpeeds(shaft_hz, is_tracked)


def compute_window_angles(windows: Windows, shaft_hz: float) -> np.ndarray:
    """Return angles (window, time) that move each window's lines to a constant ``shaft_hz``."""
    return compute_revolutions(windows) / (shaft_hz * windows.length / windows.fs)


def compute_revolutions(signal: Recording | Windows | np.ndarray) -> np.ndarray:
    """Return the revolutions since each window's start, (window, time), at uniform times.

    A recording is one window. If no speed varies, the only times are the start and the end.
    """
    if isinstance(signal, Recording):
        zero = np.zeros(1, dtype=int)
        signal = Windows((signal,), recording=zero, start=zero, length=signal.data.shape[1])
    if not isinstance(signal, Windows) or None in signal.each("rpm"):
        raise InputError(
            "Orders need the shaft's speed. Give each recording rpm=, as a number or with one "
            "value for each sample, or read it with tacho=."
        )
    duration = signal.length / signal.fs
    traces = {i: get_speed_trace(signal.recordings[i]) for i in np.unique(signal.recording)}
    times = make_time_grid(duration) if any(traces.values()) else np.array([0, duration])
    revolutions = signal.each("rpm").astype(float)[:, None] / 60 * times
    for index, trace in traces.items():
        if trace:
            rows = signal.recording == index
            revolutions[rows] = trace.interpolate_revolutions(
                signal.start[rows, None] / signal.fs + times
            )
    revolutions -= revolutions[:, :1]
    n_stationary = np.sum(revolutions[:, -1] == 0)
    if n_stationary:
        raise InputError(
            f"The shaft is stationary throughout {n_stationary} of the windows, so they have no "
            "orders. Crop the recordings to where it rotates."
        )
    return revolutions


# Resampling from time to angle

# Points of the angular grid per output bin. Aliases are attenuated by 38 dB at the last bin, and by
# 68 dB at the middle one.
_ANGLE_OVERSAMPLING = 4
# With this many points per sample, linear interpolation has an error below 5%.
_TIME_UPSAMPLING = 4
# A deviation from a linear angle below this shifts no phase in 10,000 bins by 4 degrees.
_LINEARITY_TOLERANCE = 1e-6


def requires_resampling(angles: np.ndarray) -> bool:
    """Return whether any of ``angles`` (..., time) deviates from a linear angle from 0 to 1."""
    return bool(np.abs(angles - np.linspace(0, 1, angles.shape[-1])).max() >= _LINEARITY_TOLERANCE)


class AngleResampler:
    """Converts complex spectra in time to spectra in shaft angle, on the same scale.

    Each time sample is spread onto the angular grid, weighted by the angle that it covers. Unlike
    interpolating the envelope at uniform angles, this cannot alias where the shaft is slow.

    Parameters
    ----------
    angle : array, (time,)
    n_bins : int
        The length of the output spectra.
    max_input_bins : int
        The maximum length of the input spectra.

    Attributes
    ----------
    n_input_bins : int
        The number of input bins that are read: enough for ``n_bins`` at the maximum speed.
    """

    def __init__(self, angle: np.ndarray, n_bins: int, max_input_bins: int) -> None:
        max_speed = np.diff(angle).max() * (len(angle) - 1)
        self.n_input_bins = min(max(math.ceil(n_bins * max_speed - 1e-6), 2), max_input_bins)
        self._n_times = scipy.fft.next_fast_len(2 * self.n_input_bins, real=True)
        n_angles = scipy.fft.next_fast_len(_ANGLE_OVERSAMPLING * n_bins, real=True)

        sample_edges = np.arange(self._n_times + 1) - 0.5
        edges = np.interp(sample_edges, np.linspace(0, self._n_times, len(angle)), angle)
        weights = (np.diff(edges) / edges[-1]).astype(np.float32)
        coordinates = (edges[1:] + edges[:-1]) / 2 * n_angles
        self._spreading_matrix = _make_spreading_matrix(coordinates, weights, n_angles)
        # The B-spline is a low-pass filter, whose gain is equalised.
        gain = np.square(np.square(np.sinc(np.arange(n_bins, dtype=np.float32) / n_angles)))
        self._equaliser = (1 / gain).astype(np.complex64)
        # The leakage of a constant into the other bins, if the angle ends below 1.
        self._leakage = self._transform_envelopes(np.ones((self._n_times, 1), dtype=np.float32))
        self._leakage[:, 0] = 0

    def __call__(self, spectra: np.ndarray) -> np.ndarray:
        """Convert ``spectra`` (..., bin) in time to (..., ``n_bins``) in angle."""
        rows = spectra[..., : self.n_input_bins].reshape(-1, self.n_input_bins)
        result = self._transform_envelopes(
            scipy.fft.irfft(rows.T, self._n_times, axis=0, norm="forward")
        )
        result -= result[:, :1] * self._leakage
        return result.reshape(*spectra.shape[:-1], -1)

    def _transform_envelopes(self, envelopes: np.ndarray) -> np.ndarray:
        """Return the spectra in angle, (row, bin), of ``envelopes`` (time, row)."""
        spectra = scipy.fft.rfft((self._spreading_matrix @ envelopes).T)
        return spectra[:, : len(self._equaliser)] * self._equaliser


def _make_spreading_matrix(coordinates: np.ndarray, weights: np.ndarray, size: int) -> csc_array:
    """Return the matrix that spreads each sample over four grid points with a cubic B-spline."""
    left = coordinates.astype(np.int32)
    fraction = (coordinates - left).astype(np.float32)
    complement = 1 - fraction
    first, last = complement**2 * complement / 6, fraction**2 * fraction / 6
    second, third = 2 / 3 - fraction**2 + 3 * last, 2 / 3 - complement**2 + 3 * first
    values = np.stack([basis * weights for basis in (first, second, third, last)], axis=1)
    rows = np.stack([(left + offset) % size for offset in (-1, 0, 1, 2)], axis=1)
    column_starts = np.arange(0, values.size + 1, 4, dtype=np.int32)
    return csc_array((values.ravel(), rows.ravel(), column_starts), shape=(size, len(coordinates)))


def resample_to_angle(x: np.ndarray, angle: np.ndarray) -> np.ndarray:
    """Resample ``x`` (..., sample) to as many uniform steps of ``angle``, which spans it.

    Tones that are synchronous with the shaft become stationary, and resonances move.
    """
    n_samples = x.shape[-1]
    size = scipy.fft.next_fast_len(n_samples, real=True)
    fourier = scipy.fft.rfft(x, size, norm="forward")
    upsampled = scipy.fft.irfft(fourier, _TIME_UPSAMPLING * size, norm="forward")
    steps = np.linspace(0, angle[-1], n_samples, endpoint=False)
    coordinates = np.interp(steps, angle, np.linspace(0, _TIME_UPSAMPLING * n_samples, len(angle)))
    indices = coordinates.astype(np.intp)
    left = upsampled.take(indices, axis=-1, mode="wrap")
    right = upsampled.take(indices + 1, axis=-1, mode="wrap")
    return left + (right - left) * (coordinates - indices).astype(np.float32)


# Estimating the speed without a tachometer
#
# A recording is searched only if its lines drift, and a trace is accepted only if it sharpens them.

# The range of orders that is tracked: from below the shaft to the third harmonic of most faults.
_MIN_ORDER = 0.6
_MAX_ORDER = 24.0
# Fewer revolutions give too few frames to distinguish a trace from noise.
_MIN_REVOLUTIONS = 24
# A long recording is tracked in overlapping segments, which bounds the memory.
_SEGMENT_REVOLUTIONS = 1000
_OVERLAP_REVOLUTIONS = 50
# A trace must add this much sharpness per channel, and vary by this fraction. A smaller variation
# is as likely to be the rolling elements' slip.
_MIN_SHARPNESS_GAIN = 3.0
_MIN_SPEED_VARIATION = 0.015
# Lines drift if, for any of these frame lengths in revolutions, adjacent frames correlate with this
# z-score. Short frames detect a fast change, and long frames a small one.
_DRIFT_FRAME_REVOLUTIONS = (16, 5, 1.5)
_DRIFT_Z_SCORE = 4.0
# A row is stationary if the mean spectra of this many groups of frames all have this correlation.
_FRAME_GROUP_COUNT = 4
_STATIONARY_CORRELATION = 0.5
# Sharpness is measured in frames of this length, from lines above this signal-to-noise ratio. Noise
# that was warped to align short frames does not reach it.
_SHARPNESS_REVOLUTIONS = 200
_SHARPNESS_SNR = 12.0
# The speed variation is measured between these quantiles, to ignore outlier frames.
_VARIATION_QUANTILES = (0.15, 0.85)
# A frame has lines if its correlation with the mean of the clearest frames is this fraction of the
# maximum, after a median filter over adjacent frames. Noise correlates only in isolated frames.
_TEMPLATE_FRAME_COUNT = 3
_MIN_RELATIVE_CORRELATION = 0.4
_MEDIAN_FILTER_FRAMES = 5
# A feature that is wider than this belongs to the noise's spectral shape.
_MAX_LINE_BINS = 9


def estimate_speed_trace(x: np.ndarray, fs: float, rpm: float) -> SpeedTrace | None:
    """Estimate the speed trace from a vibration signal.

    Parameters
    ----------
    x : array, (channel, sample)
    fs : float
        The sample rate in Hz.
    rpm : float
        The mean speed, which the signal does not determine.

    Returns
    -------
    SpeedTrace or None
        None if the signal shows no variation, or is too short or too coarsely sampled to show one.
    """
    n_samples, samples_per_revolution = x.shape[1], 60 * fs / rpm
    is_too_short = n_samples < _MIN_REVOLUTIONS * samples_per_revolution
    if is_too_short or samples_per_revolution < 2 * _MAX_ORDER:
        return None
    n_segments = math.ceil(n_samples / samples_per_revolution / _SEGMENT_REVOLUTIONS)
    edges = np.linspace(0, n_samples, n_segments + 1).astype(int)
    overlap = round(_OVERLAP_REVOLUTIONS * samples_per_revolution)
    spans = [slice(max(start - overlap, 0), stop) for start, stop in pairwise(edges)]
    traces = map_threaded(
        lambda span: _estimate_segment_trace(x[:, span], fs, rpm), spans, x.size / n_segments
    )
    if not any(traces):
        return None

    # Each segment's trace has an arbitrary scale, which is matched to its predecessor's overlap.
    grid = make_time_grid(n_samples / fs)
    revolutions = np.zeros(len(grid))
    for trace, span, edge in zip(traces, spans, edges[:-1], strict=True):
        trace = trace or SpeedTrace.from_constant_rpm(rpm, (span.stop - span.start) / fs)
        seconds = np.array([span.start, edge, span.stop]) / fs
        start, joint, end = np.searchsorted(grid, seconds - 1e-9)
        local = trace.interpolate_revolutions(grid[start : end + 1] - seconds[0])
        shared, new = local[: joint - start + 1], local[joint - start :]
        scale = (revolutions[joint] - revolutions[start]) / (shared[-1] - shared[0]) if edge else 1
        revolutions[joint : end + 1] = revolutions[joint] + scale * (new - new[0])
    return SpeedTrace(grid, revolutions).scale_to_mean(rpm)


def _estimate_segment_trace(x: np.ndarray, fs: float, rpm: float) -> SpeedTrace | None:
    """Return the trace of one segment, (channel, sample), or None if it shows no variation."""
    grid = make_time_grid(x.shape[1] / fs)
    revolutions = rpm / 60 * grid[-1]
    rows = _demodulate_channels(x, revolutions)
    if not _has_drifting_lines(rows, revolutions):
        return None

    # Each search's result is refined, and so is a constant speed. A better start skips passes.
    spectra = scipy.fft.rfft(rows, norm="forward")
    linear_angle = np.linspace(0, 1, len(grid))
    initial_angles = [
        _search_angle(rows, linear_angle, revolutions, search) for search in _SEARCH_PASSES
    ]
    angles = [
        _refine_angle(spectra, initial_angle, revolutions, _REFINEMENT_PASSES[n_skipped:])
        for n_skipped, initial_angle in enumerate([*initial_angles, linear_angle])
    ]

    sharpness = np.array(
        [
            _compute_sharpness(_resample_rows(spectra, angle, revolutions), revolutions)
            for angle in angles
        ]
    )
    sharpness -= _compute_sharpness(rows, revolutions)
    # (angle, row), averaged over channels. Row 0 is the signal, and the others are its envelopes.
    row_gains = sharpness.reshape(len(angles), len(x), -1).mean(axis=1)
    # Any trace smears mains hum, so a loss in the signal's own spectrum is ignored.
    gains = row_gains[:, 0].clip(0) + row_gains[:, 1:].sum(axis=1)
    angle = angles[gains.argmax()]
    if (
        gains.max() <= _MIN_SHARPNESS_GAIN
        or _measure_speed_variation(spectra, angle, revolutions) <= _MIN_SPEED_VARIATION
    ):
        return None
    return SpeedTrace(grid, revolutions * angle)


def _has_drifting_lines(rows: np.ndarray, revolutions: float) -> bool:
    """Return whether any row has lines that persist between adjacent frames, but not throughout.

    Stationary lines and noise fail this test, which saves the search.
    """

    def compute_scores(rows: np.ndarray, frame_revolutions: float) -> np.ndarray:
        frame_revolutions = min(frame_revolutions, revolutions / _FRAME_GROUP_COUNT)
        return _compute_spectrogram(rows, revolutions, frame_revolutions, hop=1).score_lines()

    scores = compute_scores(rows, _DRIFT_FRAME_REVOLUTIONS[0])
    # Stationary lines beat in shorter frames, which would look like a drift.
    may_drift = ~_is_stationary(scores)
    if not may_drift.any():
        return False
    return _has_correlated_frames(scores[may_drift]) or any(
        _has_correlated_frames(compute_scores(rows[may_drift], frame_revolutions))
        for frame_revolutions in _DRIFT_FRAME_REVOLUTIONS[1:]
    )


def _is_stationary(scores: np.ndarray) -> np.ndarray:
    """Return for each row of ``scores`` (row, frame, bin) whether all frames have the same lines.

    Frames are grouped by their similarity to the clearest one. If the speed oscillates many times,
    groups by time would all be smeared equally, and appear stationary.
    """
    clearest = np.square(scores).sum(axis=2).argmax(axis=1)
    similarity = np.einsum("rfb,rb->rf", scores, scores[np.arange(len(scores)), clearest])
    ranked = np.array([row[order] for row, order in zip(scores, similarity.argsort(), strict=True)])
    groups = np.array_split(ranked, _FRAME_GROUP_COUNT, axis=1)
    means = np.stack([group.mean(axis=1) for group in groups], axis=1)
    means /= np.linalg.norm(means, axis=2, keepdims=True).clip(1e-30)
    correlations = means @ means.transpose(0, 2, 1)
    return correlations.min(axis=(1, 2)) > _STATIONARY_CORRELATION


def _has_correlated_frames(scores: np.ndarray) -> bool:
    """Return whether adjacent frames correlate in any row, after subtracting the mean frame."""
    residuals = scores - scores.mean(axis=1, keepdims=True)
    variance = np.square(residuals).mean(axis=(1, 2)).clip(1e-30)
    correlation = (residuals[:, 1:] * residuals[:, :-1]).mean(axis=(1, 2)) / variance
    # Subtracting the mean biases the correlation of any two frames by this much.
    correlation += 1 / (residuals.shape[1] - 1)
    # After tapering, only every second bin is independent.
    standard_error = math.sqrt(2 / residuals[0, 1:].size)
    return bool(correlation.max() > _DRIFT_Z_SCORE * standard_error)


def _compute_sharpness(rows: np.ndarray, revolutions: float) -> np.ndarray:
    """Return each row's line prominence, at a far finer resolution than the search uses."""
    spectrogram = _compute_spectrogram(rows, revolutions, _SHARPNESS_REVOLUTIONS, hop=0.5)
    snr = (spectrogram.power / spectrogram.estimate_floor())[..., spectrogram.orders > _MIN_ORDER]
    # The square favours one line over the two that a load step splits it into. The logarithm keeps
    # one row from outweighing all others.
    return np.log1p(np.square((snr / _SHARPNESS_SNR - 1).clip(0)).sum(axis=2).mean(axis=1))


def _measure_speed_variation(spectra: np.ndarray, angle: np.ndarray, revolutions: float) -> float:
    """Return the relative variation of the speed over the frames that have lines.

    In the other frames, as before a fault begins, the trace is arbitrary.
    """
    from scipy.ndimage import median_filter, uniform_filter1d

    frame_revolutions = _SEARCH_PASSES[-1].frame_revolutions
    rows = _resample_rows(spectra, angle, revolutions)
    spectrogram = _compute_spectrogram(rows, revolutions, frame_revolutions, hop=0.5)
    scores = spectrogram.score_lines()
    # An incorrect trace warps the noise's spectral shape, which must not count as lines.
    scores -= uniform_filter1d(scores, _MAX_LINE_BINS)
    clearest = np.square(scores).sum(axis=(0, 2)).argsort()[-_TEMPLATE_FRAME_COUNT:]
    template = scores[:, clearest].mean(axis=1)
    correlation = median_filter(np.einsum("rfb,rb->f", scores, template), _MEDIAN_FILTER_FRAMES)
    centres = spectrogram.centres[correlation > _MIN_RELATIVE_CORRELATION * correlation.max()]
    if not len(centres):
        return 0.0

    # Frames span equal angles, so a frame's duration is inversely proportional to its speed.
    half_width = frame_revolutions / revolutions / 2
    times = np.linspace(0, 1, len(angle))
    start, stop = np.interp([centres - half_width, centres + half_width], angle, times)
    return float(np.ptp(np.quantile(np.log(stop - start), _VARIATION_QUANTILES)))


# Order spectrograms of a signal and its envelopes

# Octave bands, as fractions of the sample rate, whose envelopes are tracked besides the signal.
_RELATIVE_CARRIERS = 0.32 / 2 ** np.arange(4)
_CYCLES = 3.0
# Frequencies are retained up to the maximum order at this multiple of the mean speed.
_SPEED_HEADROOM = 1.25
# Demodulation runs in blocks of about this many samples, which bounds the memory.
_BLOCK_SAMPLES = 2**19
# The floor is smoothed over 1 / 12 of the axis, two orders, which is wider than any line.
_FLOOR_SMOOTHING_DIVISOR = 12
# A frame is silent if its mean log power is this far below the given quantile of all frames. That
# is 35 dB, or 17 dB in the signal of an envelope.
_SILENCE_LOG_RATIO = 8.0
_LEVEL_QUANTILE = 0.9
# A line's score is linear in the signal-to-noise ratio up to this value, and logarithmic above.
_SCORE_KNEE_SNR = 3


class _OrderSpectrogram(NamedTuple):
    """Power spectra of successive frames.

    Attributes
    ----------
    power : array, (row, frame, bin)
    orders : array, (bin,)
    centres : array, (frame,)
        As fractions of the total length.
    """

    power: np.ndarray
    orders: np.ndarray
    centres: np.ndarray

    def estimate_floor(self) -> np.ndarray:
        """Return the power without lines: a smooth spectral shape, scaled to each frame's level."""
        from scipy.ndimage import uniform_filter1d

        log_power = np.log(self.power)
        level = log_power.mean(axis=2, keepdims=True)
        reference = np.quantile(level, _LEVEL_QUANTILE, axis=1, keepdims=True).astype(np.float32)
        is_active = level >= reference - _SILENCE_LOG_RATIO
        shape = (log_power - level).mean(axis=1, keepdims=True, where=is_active)
        shape = uniform_filter1d(shape, max(len(self.orders) // _FLOOR_SMOOTHING_DIVISOR, 1))
        # A silent frame contains only leakage, which must not be amplified into lines.
        level = np.where(is_active, level, reference)
        return np.exp(shape + np.float32(np.euler_gamma)) * np.exp(level)

    def score_lines(self, floor: np.ndarray | None = None) -> np.ndarray:
        """Return the compressed signal-to-noise ratio, (row, frame, bin). Noise scores about 0."""
        snr = self.power / (self.estimate_floor() if floor is None else floor)
        scores = np.log1p(snr / _SCORE_KNEE_SNR)
        return scores - scores.mean(axis=-1, keepdims=True)


def _demodulate_channels(x: np.ndarray, revolutions: float) -> np.ndarray:
    """Return each channel of ``x`` followed by its envelopes, decimated to the tracked orders.

    ``x`` is (channel, sample). The result is (row, time), with zero mean and unit variance.
    """
    # Deferred: `wsc(orders=True)` estimates the speed, and the estimate uses the WSC's transform.
    from faultlib.spectra.wsc import compute_envelope_spectra, get_wavelet_filter

    n_channels, n_samples = x.shape
    n_blocks = math.ceil(x.size / _BLOCK_SAMPLES)
    length = scipy.fft.next_fast_len(math.ceil(n_samples / n_blocks), real=True)
    n_bins = math.ceil(_SPEED_HEADROOM * _MAX_ORDER * revolutions * length / n_samples)
    n_times = scipy.fft.next_fast_len(2 * n_bins, real=True)
    n_bins = min(n_bins, length // 2)
    peak = np.maximum(x.max(axis=1), -x.min(axis=1))[:, None].clip(1e-30)
    # A narrower band's envelope has only leakage at the higher orders, which looks like a drift.
    carriers = _RELATIVE_CARRIERS[_RELATIVE_CARRIERS * n_samples >= _MAX_ORDER * revolutions / 2]
    band = get_wavelet_filter("morlet", _CYCLES)

    blocks = []
    for start in range(0, n_samples, length):
        block = x[:, start : start + length] / peak
        # Reflected padding avoids a step in the envelopes.
        block = np.pad(block, [(0, 0), (0, length - block.shape[1])], "reflect")
        spectra = np.empty((n_channels, 1 + len(carriers), n_bins), dtype=np.complex64)
        spectra[:, 0] = scipy.fft.rfft(block, norm="forward")[:, :n_bins]
        compute_envelope_spectra(block, carriers * length, band, spectra[:, 1:])
        blocks.append(scipy.fft.irfft(spectra, n_times, norm="forward").reshape(-1, n_times))
    rows = np.hstack(blocks)[:, : round(n_samples * n_times / length)]
    rows -= rows.mean(axis=1, keepdims=True)
    return rows / rows.std(axis=1, keepdims=True).clip(1e-30)


def _resample_rows(spectra: np.ndarray, angle: np.ndarray, revolutions: float) -> np.ndarray:
    """Return the rows at uniform steps of ``angle``, from their complex ``spectra`` in time."""
    n_bins = min(math.ceil(_MAX_ORDER * revolutions), spectra.shape[1])
    resampled = AngleResampler(angle, n_bins, spectra.shape[1])(spectra)
    n_steps = scipy.fft.next_fast_len(2 * n_bins, real=True)
    return scipy.fft.irfft(resampled, n_steps, norm="forward")


def _compute_spectrogram(
    rows: np.ndarray, revolutions: float, frame_revolutions: float, *, hop: float, padding: int = 1
) -> _OrderSpectrogram:
    """Compute the spectra of Hann-tapered frames of ``rows``, which span ``revolutions``.

    ``hop`` is a fraction of the frame length, and ``padding`` is the zero-padding factor.
    """
    samples_per_revolution = rows.shape[1] / revolutions
    length = min(round(frame_revolutions * samples_per_revolution), rows.shape[1])
    last_start = rows.shape[1] - length
    starts = np.linspace(0, last_start, round(last_start / (hop * length)) + 1).astype(int)
    frames = sliding_window_view(rows, length, axis=1)[:, starts]
    frames -= frames.mean(axis=2, keepdims=True)
    frames *= np.hanning(length).astype(np.float32)

    size = scipy.fft.next_fast_len(padding * length, real=True)
    orders = np.fft.rfftfreq(size, 1 / samples_per_revolution)
    orders = orders[orders <= _MAX_ORDER]
    power = np.square(np.abs(scipy.fft.rfft(frames, size)[..., : len(orders)])) + 1e-12
    return _OrderSpectrogram(power, orders, (starts + length / 2) / rows.shape[1])


# Aligning the frames on a logarithmic axis
#
# All synchronous lines scale with the speed. On a logarithmic frequency axis, each short frame is
# therefore one template, shifted by the logarithm of the speed. The template and the shifts are
# estimated alternately, without the bearing's geometry.


class _AlignmentPass(NamedTuple):
    """A frame length, and the step and the maximum of the shifts as log speed ratios."""

    frame_revolutions: float
    step: float
    max_shift: float


# Short frames follow a fast change, and long frames a faint line. Each refinement resolves the
# residual of the previous pass. One step moves the middle orders by about half a bin.
_SEARCH_PASSES = (
    _AlignmentPass(frame_revolutions=2.5, step=0.025, max_shift=0.7),
    _AlignmentPass(frame_revolutions=7, step=0.01, max_shift=0.6),
)
_REFINEMENT_PASSES = (
    _AlignmentPass(frame_revolutions=3.5, step=0.008, max_shift=0.1),
    _AlignmentPass(frame_revolutions=7, step=0.004, max_shift=0.06),
    _AlignmentPass(frame_revolutions=14, step=0.002, max_shift=0.02),
    _AlignmentPass(frame_revolutions=28, step=0.001, max_shift=0.008),
)
# At this hop, as a fraction of the frame length, the tapers cover all samples uniformly.
_ALIGNMENT_HOP = 0.3
# Number of frames, spread over the recording, that are tried as the initial template.
_INITIAL_TEMPLATE_COUNT = 4
# A refinement starts from a far better template than a search, and needs fewer iterations.
_SEARCH_ITERATIONS = 3
_REFINEMENT_ITERATIONS = 2
# This quantile of a bin's power over the frames is hum or a resonance. The floor is raised to the
# given multiple of it.
_BACKGROUND_QUANTILE = 0.15
_BACKGROUND_MARGIN = 2
# Changing the shift by n steps between frames costs weight * n ** exponent times a frame's typical
# score. The exponent is below 2, so that a load step is not smoothed out.
_TRANSITION_WEIGHT = 0.03
_TRANSITION_EXPONENT = 1.5
# Quantile of the frames that gives the typical score. It is high enough to exclude silent frames.
_TYPICAL_SCORE_QUANTILE = 0.7


def _search_angle(
    rows: np.ndarray, linear_angle: np.ndarray, revolutions: float, search: _AlignmentPass
) -> np.ndarray:
    """Return a coarse angle for demodulated ``rows``, at any speed within ``search.max_shift``."""
    frame_revolutions, step, max_shift = search
    spectrogram = _compute_spectrogram(
        rows, revolutions, frame_revolutions, hop=_ALIGNMENT_HOP, padding=2
    )
    # Hum and resonances are in every frame, and would bias the estimate to a constant speed.
    background = np.quantile(spectrogram.power, _BACKGROUND_QUANTILE, axis=1, keepdims=True)
    floor = np.maximum(
        spectrogram.estimate_floor(), _BACKGROUND_MARGIN * background.astype(np.float32)
    )
    frames = _resample_to_log_orders(spectrogram.score_lines(floor), spectrogram.orders, step)

    energy = np.square(frames).sum(axis=(1, 2))
    groups = np.array_split(np.arange(len(frames)), _INITIAL_TEMPLATE_COUNT)
    templates = frames[[group[energy[group].argmax()] for group in groups]]
    shifts = _align_frames(frames, templates, round(max_shift / step), _SEARCH_ITERATIONS)
    return _apply_speed_ratios(linear_angle, spectrogram.centres, shifts * step)


def _refine_angle(
    spectra: np.ndarray, angle: np.ndarray, revolutions: float, passes: Sequence[_AlignmentPass]
) -> np.ndarray:
    """Refine ``angle`` with each of ``passes``. ``spectra`` are the rows' spectra in time."""
    for frame_revolutions, step, max_shift in passes:
        if 2 * frame_revolutions < revolutions:
            rows = _resample_rows(spectra, angle, revolutions)
            spectrogram = _compute_spectrogram(
                rows, revolutions, frame_revolutions, hop=_ALIGNMENT_HOP, padding=3
            )
            frames = _resample_to_log_orders(spectrogram.score_lines(), spectrogram.orders, step)
            mean = frames.mean(axis=0, keepdims=True)
            shifts = _align_frames(frames, mean, round(max_shift / step), _REFINEMENT_ITERATIONS)
            angle = _apply_speed_ratios(angle, spectrogram.centres, shifts * step)
    return angle


def _resample_to_log_orders(scores: np.ndarray, orders: np.ndarray, step: float) -> np.ndarray:
    """Resample (row, frame, bin) to (frame, row, log order), with equal weight per input bin."""
    log_spaced = np.exp(np.arange(math.log(_MIN_ORDER), math.log(orders[-1]), step))
    index, fraction = np.divmod(log_spaced / orders[1], 1)
    weight = np.sqrt(log_spaced * step)
    frames = np.ascontiguousarray(scores.transpose(1, 0, 2))
    result = frames.take(index.astype(int), axis=-1)
    result *= (weight * (1 - fraction)).astype(np.float32)
    right = frames.take(index.astype(int) + 1, axis=-1)
    right *= (weight * fraction).astype(np.float32)
    result += right
    return result


def _align_frames(
    frames: np.ndarray, templates: np.ndarray, max_shift: int, n_iterations: int
) -> np.ndarray:
    """Return each frame's shift against a common template, in steps.

    ``templates`` is (template, row, log order). All are refined together, and the one that then
    matches the frames best determines the shifts.
    """
    for iteration in range(1, n_iterations + 1):
        scores = np.stack(
            [_correlate_frames(frames, template, max_shift) for template in templates], axis=1
        )
        paths = _find_viterbi_paths(scores)
        if iteration < n_iterations or len(templates) > 1:
            templates = np.array([_average_frames(frames, path, max_shift) for path in paths.T])
    best = np.square(templates).sum(axis=(1, 2)).argmax()

    # Parabolic interpolation gives the fractional part of each shift.
    frame, shift = np.arange(len(frames)), paths[:, best].clip(1, 2 * max_shift - 1)
    left, middle, right = (scores[frame, best, shift + side] for side in (-1, 0, 1))
    fraction = (right - left) / (2 * (2 * middle - left - right)).clip(1e-9)
    return shift + fraction.clip(-0.5, 0.5) - max_shift


def _correlate_frames(frames: np.ndarray, template: np.ndarray, max_shift: int) -> np.ndarray:
    """Return the cross-correlation (frame, shift) with ``template``, for shifts of ±max_shift."""
    padded = np.pad(template, [(0, 0), (max_shift, max_shift)])
    shifted = sliding_window_view(padded, template.shape[1], axis=1)[:, ::-1].transpose(1, 0, 2)
    return frames.reshape(len(frames), -1) @ shifted.reshape(2 * max_shift + 1, -1).T


def _average_frames(frames: np.ndarray, path: np.ndarray, max_shift: int) -> np.ndarray:
    """Return the mean (row, log order) of ``frames`` after undoing the shifts in ``path``."""
    n_frames, n_rows, width = frames.shape
    total = np.zeros((n_rows, width + 2 * max_shift), dtype=np.float32)
    for shift in np.unique(path).tolist():
        start = 2 * max_shift - shift
        total[:, start : start + width] += frames[path == shift].sum(axis=0)
    return total[:, max_shift:-max_shift] / n_frames


def _find_viterbi_paths(scores: np.ndarray) -> np.ndarray:
    """Return the best shift indices (frame, template) for ``scores`` (frame, template, shift)."""
    n_frames, n_templates, n_shifts = scores.shape
    prominence = scores.max(axis=2) - np.median(scores, axis=2)
    typical_score = np.quantile(prominence, _TYPICAL_SCORE_QUANTILE, axis=0)
    distance = np.abs(np.arange(n_shifts) - np.arange(n_shifts)[:, None])
    # (from, template, to), because numpy computes a maximum fastest along the first axis.
    penalty = (
        _TRANSITION_WEIGHT * typical_score[:, None] * distance[:, None] ** _TRANSITION_EXPONENT
    ).astype(np.float32)

    totals = scores.copy()
    for frame in range(1, n_frames):
        totals[frame] += np.maximum.reduce(totals[frame - 1].T[..., None] - penalty)
    templates = np.arange(n_templates)
    paths = np.empty((n_frames, n_templates), dtype=int)
    paths[-1] = totals[-1].argmax(axis=1)
    for frame in range(n_frames - 2, -1, -1):
        paths[frame] = (totals[frame] - penalty[paths[frame + 1], templates]).argmax(axis=1)
    return paths


def _apply_speed_ratios(
    angle: np.ndarray, centres: np.ndarray, log_ratios: np.ndarray
) -> np.ndarray:
    """Return ``angle`` with its speed multiplied by exp(``log_ratios``) at the frame centres."""
    extended = np.pad(log_ratios, 1, "reflect", reflect_type="odd")
    smoothed = np.convolve(extended, [0.25, 0.5, 0.25], "valid")
    # A ramp is extrapolated through the half frame at each end.
    mirrored = np.interp([2 * centres[0], 2 * centres[-1] - 1], centres, smoothed)
    at_start, at_end = 2 * smoothed[[0, -1]] - mirrored
    interpolated = np.interp(angle[1:], np.r_[0, centres, 1], np.r_[at_start, smoothed, at_end])
    corrected = np.r_[0, np.cumsum(np.diff(angle) * np.exp(interpolated))]
    return corrected / corrected[-1]
