"""Modulation depth in a few wide bands of the WSC, plain and after cepstrum pre-whitening.

A defect's impacts occur at a nearly constant rate, but with random slip. That makes them
second-order cyclostationary: they show as lines in the spectrum of the squared envelope, and not in
the ordinary spectrum. The diagnosis and the order features both start from these spectra.
"""

import math
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from faultlib.core.filters import TAPER_FRACTION, make_tukey_window, prewhiten_tapered
from faultlib.spectra.order_tracking import AngleResampler, requires_resampling, resample_to_angle
from faultlib.spectra.parameters import SpectrumParameters
from faultlib.spectra.power import estimate_noise_floor
from faultlib.spectra.wsc import MIN_SAMPLES, compute_cyclic_spectrum, get_default_carriers, wsc

# Indices along the view axis.
PLAIN, PREWHITENED = 0, 1


@dataclass(frozen=True, eq=False)
class ModulationSpectra:
    """Cyclic spectra that are independent of the level. Indexing selects on the leading axes.

    Attributes
    ----------
    power : array, (..., view, band, cyclic)
        The squared modulation depth. The views are `PLAIN` and `PREWHITENED`.
    floor : array, (..., view, band, cyclic)
        The mean that ``power`` would have without its lines.
    signal_power : array, (..., cyclic)
        The ordinary power spectrum at the same frequencies, in which unbalance shows.
    band_power : array, (..., band)
        Each plain band's mean squared envelope, in the signal's unit squared.
    signal_fraction : array, (..., band)
        The fraction of a plain band's power that is not white noise.
    tone_fraction : array, (..., band)
        The fraction of that signal which is tones.
    carrier_hz : array, (band,)
    bin_hz : float
        The spacing of the cyclic frequencies, which start at 0.
    parameters : SpectrumParameters
        Used by every measurement on these spectra.
    """

    power: np.ndarray
    floor: np.ndarray
    signal_power: np.ndarray
    band_power: np.ndarray
    signal_fraction: np.ndarray
    tone_fraction: np.ndarray
    carrier_hz: np.ndarray
    bin_hz: float
    parameters: SpectrumParameters

    def __getitem__(self, key: Any) -> "ModulationSpectra":
        return replace(
            self,
            power=self.power[key],
            floor=self.floor[key],
            signal_power=self.signal_power[key],
            band_power=self.band_power[key],
            signal_fraction=self.signal_fraction[key],
            tone_fraction=self.tone_fraction[key],
        )

    @property
    def n_bins(self) -> int:
        """The length of the cyclic axis."""
        return self.power.shape[-1]

    @property
    def snr(self) -> np.ndarray:
        """``power`` divided by ``floor``, (..., view, band, cyclic). Noise has a mean of 1."""
        return self.power / self.floor

    @property
    def resonance_bands(self) -> np.ndarray:
        """A mask of the bands in which impacts may excite resonances, (band,)."""
        parameters = self.parameters
        fallback_hz = self.carrier_hz[parameters.min_resonance_bands - 1]
        return self.carrier_hz >= min(parameters.min_resonance_hz, fallback_hz)

    @property
    def tone_weight(self) -> np.ndarray:
        """The correction of each plain band's depths for its tones and white noise, (..., band).

        Tones beat as deeply as impacts modulate, so they lower the weight. White noise dilutes the
        depth, so it raises the weight.
        """
        penalty = self.parameters.tone_penalty * self.tone_fraction
        return (self.parameters.broadband_weight - penalty) / self.signal_fraction

    @property
    def band_weights(self) -> np.ndarray:
        """The weight of a depth as evidence of impacts, (..., view, band).

        A line's *strength* is its depth times this weight. Pre-whitened bands have the weight 1.
        """
        low_band_weight = self.parameters.low_band_weight
        plain = self.tone_weight * np.where(self.resonance_bands, 1, low_band_weight)
        return np.stack([plain, np.ones_like(plain)], axis=-2)

    @property
    def gaussian_floor(self) -> np.ndarray:
        """The floor of white Gaussian noise, (band,)."""
        return 4 * self.parameters.cycles / np.sqrt(2 * np.pi) * self.bin_hz / self.carrier_hz

    def select_passing_bands(self, cyclic_hz: Any, deviations: float = 1.0) -> np.ndarray:
        """Return a mask (..., band) of the bands that are wide enough to show ``cyclic_hz``.

        The sidebands must lie within ``deviations`` standard deviations of a band's Gaussian gain.
        The widest band is always selected.
        """
        min_carrier_hz = self.parameters.cycles * np.asarray(cyclic_hz)[..., None] / deviations
        return self.carrier_hz >= np.minimum(min_carrier_hz, self.carrier_hz[0])


def compute_modulation_spectra(
    x: np.ndarray,
    fs: float,
    max_cyclic_hz: float,
    parameters: SpectrumParameters,
    *,
    padded_length: int | None = None,
    angles: np.ndarray | None = None,
    shaft_hz: float | None = None,
) -> ModulationSpectra:
    """Compute the modulation spectra of ``x``, plain and after cepstrum pre-whitening.

    Cepstrum pre-whitening sets the real cepstrum to zero except for its first value. That equals
    giving every frequency the same magnitude and keeping its phase. It removes gear and shaft tones
    and their beats, and leaves impacts [1]_. It also removes a fault that modulates a tone, so both
    views are kept.

    Parameters
    ----------
    x : array, (..., sample)
    fs : float
        The sample rate in Hz.
    max_cyclic_hz : float
        The end of the cyclic axis, which is limited to fs / 4.
    parameters : SpectrumParameters
    padded_length : int, optional
        A fast FFT length slightly above that of ``x``, to which it is zero-padded.
    angles : array, (1 or len(x), time), optional
        For order tracking, as in `compute_cyclic_spectrum`. Frequencies then refer to the speed
        that covers one unit of angle in the signal's duration.
    shaft_hz : float, optional
        If given, transients are attenuated, both before and after pre-whitening, which amplifies
        what remains of them.

    Returns
    -------
    ModulationSpectra
        With the leading axes of ``x``.

    References
    ----------
    .. [1] L. Barbini, M. Eltabach and J. L. du Bois, "Application of cepstrum prewhitening on
       non-stationary signals", 2018.
    """
    n_unpadded = x.shape[-1]
    n_samples = padded_length or n_unpadded
    if angles is not None and not requires_resampling(angles):
        angles = None

    x = x - x.mean(axis=-1, keepdims=True, dtype=float).astype(np.float32)
    peak = np.abs(x).max(axis=-1, keepdims=True).clip(1e-30).astype(float)
    x *= (1 / peak).astype(np.float32)
    if shaft_hz:
        _limit_transients(x, fs / shaft_hz, parameters)

    views = np.zeros((*x.shape[:-1], 2, n_samples), dtype=np.float32)
    # A discontinuity between the two ends would show in every band as an impact.
    taper_fraction = min(parameters.taper_samples / n_unpadded, parameters.max_taper_fraction)
    views[..., PLAIN, :n_unpadded] = x * make_tukey_window(n_unpadded, taper_fraction)
    # Pre-whitening removes only stationary tones, so it is applied in shaft angle.
    resampled_angles = None
    if angles is not None:
        x, resampled_angles = _resample_unpadded(x, angles, n_samples)
    views[..., PREWHITENED, :n_unpadded], fourier = prewhiten_tapered(x, n_samples)
    if shaft_hz:
        _limit_transients(views[..., PREWHITENED, :n_unpadded], fs / shaft_hz, parameters)

    min_carrier = parameters.min_carrier_bin / n_samples
    carrier_hz = np.maximum(parameters.relative_carriers, min_carrier) * fs
    transform = partial(
        compute_cyclic_spectrum,
        carrier_hz=carrier_hz,
        max_cyclic_hz=min(max(max_cyclic_hz, parameters.min_cyclic_bins * fs / n_samples), fs / 4),
        cycles=parameters.cycles,
    )
    if angles is None:
        spectrum = transform(views, fs, None)
        values, band_power = spectrum.values, spectrum.power
    else:
        plain = transform(views[..., PLAIN, :], fs, angles)
        prewhitened = transform(views[..., PREWHITENED, :], fs, resampled_angles)
        values = np.stack([plain.values, prewhitened.values], axis=-3)
        band_power = np.stack([plain.power, prewhitened.power], axis=-2)
    band_power = band_power.clip(1e-20)
    power = (values / band_power[..., None]) ** 2 + 1e-12

    taper_energy = float(np.square(make_tukey_window(n_unpadded, TAPER_FRACTION)).sum())
    density = np.abs(fourier).clip(1e-12) ** 2 * (2 / taper_energy)
    plain_power = band_power[..., PLAIN, :]
    # Resampling has moved the resonances, so the density no longer matches the plain bands' power.
    signal_fraction, tone_fraction = _estimate_band_composition(
        density, plain_power if angles is None else None, carrier_hz / fs, parameters
    )
    magnitudes = _compute_magnitudes(fourier, resampled_angles, power.shape[-1])
    return ModulationSpectra(
        power=power,
        floor=estimate_noise_floor(power, parameters),
        signal_power=magnitudes.clip(1e-12) ** 2,
        band_power=plain_power * peak**2,
        signal_fraction=signal_fraction,
        tone_fraction=tone_fraction,
        carrier_hz=carrier_hz,
        bin_hz=fs / n_samples,
        parameters=parameters,
    )


def _limit_transients(
    x: np.ndarray, samples_per_revolution: float, parameters: SpectrumParameters
) -> None:
    """Attenuate, in place, each block of ``x`` (..., sample) whose RMS is far above most others.

    One transient would otherwise raise the floor of every cyclic spectrum above a fault's lines.
    """
    n_samples = x.shape[-1]
    n_blocks = round(
        parameters.transient_blocks_per_revolution * n_samples / samples_per_revolution
    )
    n_blocks = max(min(n_blocks, n_samples // parameters.transient_min_block_samples), 1)
    edges = np.linspace(0, n_samples, n_blocks + 1).astype(int)

    # Differencing emphasises the high frequencies, where unbalance does not mask a transient.
    differences = np.diff(x, prepend=x[..., :1])
    energy = np.add.reduceat(np.square(differences), edges[:-1], axis=-1)
    rms = np.sqrt(energy / np.diff(edges))
    reference = np.quantile(rms, parameters.transient_reference_quantile, axis=-1, keepdims=True)
    limit = parameters.transient_rms_ratio * reference
    gains = np.where((rms > limit) & (limit > 0), limit / rms.clip(1e-30), 1)

    for row in map(tuple, np.argwhere(gains.min(axis=-1) < 1)):
        _apply_block_gains(x[row], gains[row], edges)


def _apply_block_gains(x: np.ndarray, gains: np.ndarray, edges: np.ndarray) -> None:
    """Scale the blocks of ``x`` in place, with linear ramps that never exceed a block's gain."""
    padded = np.pad(gains, 1, mode="edge")
    edge_gains = np.minimum(padded[:-1], padded[1:]).astype(np.float32)
    for block in np.flatnonzero(np.minimum(edge_gains[:-1], edge_gains[1:]) < 1):
        samples = x[edges[block] : edges[block + 1]]
        samples *= np.linspace(
            edge_gains[block], edge_gains[block + 1], len(samples), endpoint=False
        )


def _resample_unpadded(
    x: np.ndarray, angles: np.ndarray, padded_length: int
) -> tuple[np.ndarray, np.ndarray]:
    """Resample ``x`` to uniform steps of ``angles``, which span ``padded_length`` samples.

    Also return the linear angles of the result after padding.
    """
    unpadded_fraction = x.shape[-1] / padded_length
    times = np.linspace(0, 1, angles.shape[1])
    unpadded = np.array([np.interp(unpadded_fraction * times, times, angle) for angle in angles])
    items = x.reshape(len(angles), -1, x.shape[-1])
    resampled = [
        resample_to_angle(item, angle) for item, angle in zip(items, unpadded, strict=True)
    ]
    return np.reshape(resampled, x.shape), unpadded[:, [0, -1]] / unpadded_fraction


def _compute_magnitudes(fourier: np.ndarray, angles: np.ndarray | None, n_bins: int) -> np.ndarray:
    """Return the first ``n_bins`` magnitudes of the signal's spectrum, on the cyclic axis."""
    if angles is None or not requires_resampling(angles):
        return np.abs(fourier[..., :n_bins])
    n_input_bins = fourier.shape[-1]
    items = fourier.reshape(len(angles), -1, n_input_bins)
    tracked = [
        AngleResampler(angle, n_bins, n_input_bins)(item)
        for item, angle in zip(items, angles, strict=True)
    ]
    return np.abs(tracked).reshape(*fourier.shape[:-1], n_bins)


def _estimate_band_composition(
    density: np.ndarray,
    band_power: np.ndarray | None,
    relative_carriers: np.ndarray,
    parameters: SpectrumParameters,
) -> tuple[np.ndarray, np.ndarray]:
    """Return each plain band's ``signal_fraction`` and ``tone_fraction``, (..., band).

    ``density`` is the power density, (..., bin). If ``band_power`` is None, it is derived from it.
    """
    n_cells = int(np.clip(density.shape[-1] // parameters.min_cell_bins, 1, parameters.max_cells))
    cells = density[..., : density.shape[-1] // n_cells * n_cells]
    cells = cells.reshape(*cells.shape[:-1], n_cells, -1)
    # The geometric mean, corrected by Euler's constant, is the mean of noise and ignores tones.
    broadband = np.exp(np.log(cells).mean(axis=-1) + np.euler_gamma)
    centres = (np.arange(n_cells) + 0.5) / (2 * n_cells)
    power_gains = np.exp(-((parameters.cycles * (centres / relative_carriers[:, None] - 1)) ** 2))
    if band_power is None:
        band_power = cells.mean(axis=-1) @ power_gains.T / n_cells

    # The top fifth is excluded, since the anti-alias filter may have attenuated the noise there.
    passband = broadband[..., : 1 + n_cells * 4 // 5]
    noise_level = np.quantile(passband, parameters.white_noise_quantile, axis=-1, keepdims=True)
    band_noise_fraction = noise_level * power_gains.mean(axis=-1) / band_power
    total_noise_fraction = noise_level / broadband.mean(axis=-1, keepdims=True)
    # A quiet band of a clean signal is at the noise level too, but that noise masks nothing.
    noise_fraction = np.minimum(band_noise_fraction, total_noise_fraction)
    signal_fraction = (1 - noise_fraction).clip(parameters.min_signal_fraction)

    broadband_fraction = broadband @ power_gains.T / n_cells / band_power
    return signal_fraction, ((1 - broadband_fraction) / signal_fraction).clip(0, 1)


# Modulation against time

# Seven wide bands cover the default carriers, so that no resonance has to be known.
_SPECTROGRAM_BANDS = 7
_SPECTROGRAM_CYCLES = 4
# Cyclic bins per frame. A panel displays fewer, and frames stay short enough to locate an onset.
_SPECTROGRAM_BINS = 256
_MAX_FRAME_LENGTH = 2**18
# Frames overlap to reach the minimum number of columns, and are averaged to stay below the maximum.
_MIN_COLUMNS = 40
_MAX_COLUMNS = 240
# Maximum number of samples that are transformed at a time, which bounds the memory.
_BATCH_SAMPLES = 2**20


class EnvelopeSpectrogram(NamedTuple):
    """The envelope spectra of successive frames.

    Attributes
    ----------
    seconds : array, (column,)
        The centre of each column.
    cyclic_hz : array, (cyclic,)
    snr : array, (column, cyclic)
        The squared modulation depth divided by that of white noise, the maximum over the bands.
    """

    seconds: np.ndarray
    cyclic_hz: np.ndarray
    snr: np.ndarray


def choose_frame_length(n_samples: int, fs: float, max_cyclic_hz: float) -> int:
    """Return the largest power of two whose bins reach ``max_cyclic_hz``, up to n_samples / 2."""
    limit = min(_SPECTROGRAM_BINS * fs / max_cyclic_hz, n_samples / 2, _MAX_FRAME_LENGTH)
    return max(2 ** math.floor(math.log2(limit)), MIN_SAMPLES)


def compute_envelope_spectrogram(
    x: np.ndarray, fs: float, length: int, *, whitened: bool = False
) -> EnvelopeSpectrogram:
    """Compute the envelope spectra of frames of ``length`` samples that cover ``x`` (sample,)."""
    # Pre-whitening tapers a frame's ends, so each frame gets a margin that is then discarded.
    max_margin = (len(x) - length) // 2
    margin = min(math.ceil(1.25 * TAPER_FRACTION * length), max_margin) if whitened else 0
    frames = sliding_window_view(x, length + 2 * margin)
    n_frames = max(math.ceil(len(x) / length), _MIN_COLUMNS)
    frames_per_column = math.ceil(n_frames / _MAX_COLUMNS)
    n_columns = min(math.ceil(n_frames / frames_per_column), len(frames))
    starts = np.linspace(0, len(frames) - 1, n_columns * frames_per_column).astype(int)
    starts = starts.reshape(n_columns, -1)

    carrier_hz = get_default_carriers(fs, length, _SPECTROGRAM_BANDS)
    # In white noise, a bin's mean squared depth is 4 divided by the time-bandwidth product.
    bandwidth_hz = math.sqrt(2 * math.pi) * carrier_hz / _SPECTROGRAM_CYCLES
    noise_floor = 4 / (bandwidth_hz * length / fs)
    max_hz = min(_SPECTROGRAM_BINS * fs / length, fs / 4)
    n_batches = min(math.ceil(starts.size * length / _BATCH_SAMPLES), n_columns)
    snr = []
    for batch in np.array_split(starts, n_batches):
        rows = frames[batch]
        rows -= rows.mean(axis=-1, keepdims=True)
        if whitened:
            rows, _ = prewhiten_tapered(rows, rows.shape[-1])
            rows = rows[..., margin : margin + length]
        spectrum = wsc(
            rows, fs=fs, carrier_hz=carrier_hz, cycles=_SPECTROGRAM_CYCLES, max_cyclic_hz=max_hz
        )
        depth = spectrum.values / np.maximum(spectrum.power, 1e-35)[..., None]
        snr.append((np.square(depth).mean(axis=1) / noise_floor[:, None]).max(axis=1))
    seconds = (starts.mean(axis=1) + margin + length / 2) / fs
    return EnvelopeSpectrogram(seconds, spectrum.cyclic_hz, np.concatenate(snr))
