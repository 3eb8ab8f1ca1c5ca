"""Removing a few pure tones from a signal, to distinguish their beat from a train of impacts.

Uniformly spaced tones, such as an inverter's switching frequency and its sidebands, give the
envelope the same harmonics as impacts at that spacing. But a beat consists of those tones alone.
Impacts are short, so they spread over a wide band or, if exactly periodic, over many weaker tones.
"""

import numpy as np
import scipy.fft
from numpy.lib.stride_tricks import sliding_window_view

# Frame length in periods, which is also the number of bins in a cell. Long frames detect fainter
# tones, and short frames follow moving ones. At a constant speed it is half the signal, in range.
_STATIONARY_FRAME_PERIODS = (48, 192)
_SWEEPING_FRAME_PERIODS = 16
# A cell's prominence is its maximum divided by its median, each averaged over this many frames.
_AVERAGED_FRAMES = 7
# A cell contains a tone if its prominence is this many times that of noise.
_MIN_PROMINENCE_RATIO = 1.5
# Only this many of the strongest tones are removed, within this many cells on either side. Each
# multiple of a switching frequency has up to about eight significant sidebands.
_MAX_TONES = 10
_NEIGHBOURHOOD_CELLS = 12
# Ranked by prominence, stationary tones must also drop by this ratio within two ranks, after at
# least the three tones that make two harmonics. In noise, exactly periodic impacts show only a few
# tones too, but those decay along the flanks of a resonance by at most 4 within two ranks.
_MIN_DROP_RATIO = 6
_MIN_TONES = 3


def remove_tones(x: np.ndarray, period: float, *, is_sweeping: bool) -> np.ndarray | None:
    """Remove the few strongest tones in each region of the spectrum, and the bins between them.

    Each frame's spectrum is divided into *cells* whose width is the spacing of the tones.

    Parameters
    ----------
    x : float32 array, (sample,)
    period : float
        The period of the beats or impacts, in samples.
    is_sweeping : bool
        Whether the speed varies enough to move the tones.

    Returns
    -------
    float32 array, (sample,), or None
        None if the signal contains no such tones.
    """
    if is_sweeping:
        frame_periods = _SWEEPING_FRAME_PERIODS
    else:
        frame_periods = int(np.clip(len(x) / period / 2, *_STATIONARY_FRAME_PERIODS))
    hop = scipy.fft.next_fast_len(round(frame_periods * period / 2), real=True)
    # At unit scale the powers neither overflow nor underflow in float32.
    peak = np.abs(x).max() or np.float32(1)
    # With 50% overlap, a sine taper in both analysis and synthesis reconstructs the signal.
    taper = np.sin(np.pi * (np.arange(2 * hop) + 0.5) / (2 * hop)).astype(np.float32)
    padded = np.pad((x - x.mean()) / peak, (hop, hop + -len(x) % hop))
    fourier = scipy.fft.rfft(sliding_window_view(padded, 2 * hop)[::hop] * taper)

    n_cells = fourier.shape[1] // frame_periods
    cell_bins = fourier[:, : n_cells * frame_periods]
    power = np.square(np.abs(cell_bins)).reshape(len(fourier), n_cells, frame_periods)
    is_removed = _select_tone_cells(power, is_sweeping)
    if not is_removed.any():
        return None
    cell_bins[is_removed.repeat(frame_periods, axis=1)] = 0

    frames = scipy.fft.irfft(fourier) * (peak * taper)
    return (frames[:-1, hop:] + frames[1:, :hop]).ravel()[: len(x)]


def _select_tone_cells(power: np.ndarray, is_sweeping: bool) -> np.ndarray:
    """Return a mask (frame, cell) of the cells to remove, from ``power`` (frame, cell, bin)."""
    n_bins, frame_radius = power.shape[-1], _AVERAGED_FRAMES // 2
    sorted_power = np.sort(power, axis=-1)
    maximum = _get_neighbourhoods(sorted_power[..., -1], frame_radius, axis=0).sum(axis=-1)
    median = _get_neighbourhoods(sorted_power[..., n_bins // 2], frame_radius, axis=0).sum(axis=-1)
    # The power of noise is exponentially distributed.
    noise_prominence = (np.log(n_bins) + np.euler_gamma) / np.log(2)
    prominence = maximum / median.clip(1e-30)
    tone_power = np.where(prominence > _MIN_PROMINENCE_RATIO * noise_prominence, maximum, 0)
    nearby_power = _get_neighbourhoods(tone_power, _NEIGHBOURHOOD_CELLS, axis=1)
    rank = (nearby_power > tone_power[..., None]).sum(axis=-1)
    is_strong_tone = (tone_power > 0) & (rank < _MAX_TONES)
    if is_sweeping:
        # Even exactly periodic impacts then form no tones, since high harmonics move too fast.
        return is_strong_tone
    ranked = np.sort(_get_neighbourhoods(prominence, _NEIGHBOURHOOD_CELLS, axis=1))[..., ::-1]
    stronger = ranked[..., _MIN_TONES - 1 : _MAX_TONES]
    weaker = ranked[..., _MIN_TONES + 1 : _MAX_TONES + 2]
    has_drop = ((stronger > _MIN_DROP_RATIO * weaker) & (weaker > 0)).any(axis=-1)
    return is_strong_tone & has_drop


def _get_neighbourhoods(values: np.ndarray, radius: int, axis: int) -> np.ndarray:
    """Return zero-padded windows of ±``radius`` along ``axis``, on a new last axis."""
    padding = [(radius, radius) if index == axis else (0, 0) for index in range(values.ndim)]
    return sliding_window_view(np.pad(values, padding), 2 * radius + 1, axis=axis)
