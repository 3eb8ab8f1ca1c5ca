"""The mean shaft speed from the shaft's harmonics: refining, checking or suggesting it."""

import numpy as np

from faultlib.spectra.harmonics import HARMONICS, interpolate_peak_offset
from faultlib.spectra.modulation import ModulationSpectra
from faultlib.spectra.parameters import SpectrumParameters
from faultlib.spectra.power import estimate_noise_floor

# Refining a stated speed. The order features use this, so its constants are `SpectrumParameters`.


def refine_shaft_speed(spectra: ModulationSpectra, stated_hz: float) -> np.ndarray:
    """Return the speed that the shaft's harmonics show near ``stated_hz``, or else ``stated_hz``.

    Parameters
    ----------
    spectra : ModulationSpectra
        With the leading axes (..., channel). The channels share one shaft.
    stated_hz : float

    Returns
    -------
    array, (...)
        In Hz.
    """
    parameters, shape = spectra.parameters, spectra.signal_power.shape[:-2]
    tolerance = parameters.speed_tolerance
    if stated_hz * tolerance <= spectra.bin_hz / 2:
        return np.full(shape, stated_hz)

    # (item, spectrum, bin): all views and bands of all channels, and their ordinary spectra.
    flat_shape = (int(np.prod(shape)), -1, spectra.n_bins)
    snr = np.concatenate(
        [spectra.snr.reshape(flat_shape), _compute_signal_snr(spectra).reshape(flat_shape)], axis=1
    )
    line_scores = np.log(snr.max(axis=1) / parameters.speed_min_snr).clip(0)

    # A series without its first harmonic could equally be a fault's family. The first harmonic is
    # therefore located first, and the others may only move the speed within its uncertainty.
    speeds = stated_hz * (1 + np.linspace(-tolerance, tolerance, parameters.speed_trials))
    bins = speeds / spectra.bin_hz
    scores = _score_first_harmonic(snr, line_scores, bins, parameters)
    item, trial = np.nonzero(scores > 0)
    harmonics = np.arange(2, parameters.speed_max_harmonic + 1)
    harmonic_scores = _interpolate_bins(line_scores, item, np.outer(harmonics, bins[trial]))
    harmonic_scores *= harmonics[:, None] ** -0.5
    # A single higher line may belong to a fault, so the strongest is excluded.
    scores[item, trial] += harmonic_scores.sum(axis=0) - harmonic_scores.max(axis=0)
    return np.where(scores.any(axis=1), speeds[scores.argmax(axis=1)], stated_hz).reshape(shape)


def _score_first_harmonic(
    snr: np.ndarray, line_scores: np.ndarray, bins: np.ndarray, parameters: SpectrumParameters
) -> np.ndarray:
    """Return scores (item, trial): a parabola at each line, as wide as its frequency error."""
    max_snr = snr.max(axis=1)
    searched = np.arange(max(round(bins[0]), 1), min(round(bins[-1]) + 1, max_snr.shape[1] - 1))
    is_peak = max_snr[:, searched] >= np.maximum(max_snr[:, searched - 1], max_snr[:, searched + 1])
    item, index = np.nonzero(is_peak & (line_scores[:, searched] > 0))
    peak_bin = searched[index]

    clearest = snr[item, :, peak_bin].argmax(axis=1)
    left, peak, right = (np.sqrt(snr[item, clearest, peak_bin + side]) for side in (-1, 0, 1))
    centre = peak_bin + interpolate_peak_offset(left, peak, right)
    # The uncertainty in bins is due to noise, to speed fluctuation and to the interpolation.
    error = np.maximum(parameters.frequency_error_bins / peak, parameters.wandering_width * centre)
    error = error.clip(parameters.min_frequency_error_bins)
    heights = line_scores[item, peak_bin, None]
    parabolas = heights * (1 - ((bins - centre[:, None]) / error[:, None]) ** 2)

    scores = np.zeros((len(snr), len(bins)))
    for row, parabola in zip(item, parabolas, strict=True):
        np.maximum(scores[row], parabola, out=scores[row])
    return scores


def _compute_signal_snr(spectra: ModulationSpectra) -> np.ndarray:
    """Return the ordinary power spectrum divided by its noise floor."""
    return spectra.signal_power / estimate_noise_floor(spectra.signal_power, spectra.parameters)


def _interpolate_bins(values: np.ndarray, row: np.ndarray | int, bins: np.ndarray) -> np.ndarray:
    """Interpolate ``row`` of ``values`` (row, bin) linearly at ``bins``; 0 beyond the last bin."""
    last_bin = values.shape[1] - 1
    left_bin = np.minimum(bins.astype(int), last_bin - 1)
    flat_index = row * values.shape[1] + left_bin
    left, right = values.take(flat_index), values.take(flat_index + 1)
    return np.where(bins <= last_bin, left + (right - left) * (bins - left_bin), 0)


# Searching a wide range of speeds, for the diagnosis

# Noise stays below these signal-to-noise ratios in the ordinary spectrum, and in the best band.
_MIN_TONE_SNR = 12.0
_MIN_MODULATION_SNR = 20.0
# A stated speed is compared with these multiples: slightly beyond half to double, 0.08% apart.
_ALTERNATIVE_RATIOS = np.geomspace(1 / 2.3, 2.3, 2001)
# An alternative speed needs this many of the first four harmonics, and this multiple of the stated
# speed's score.
_MIN_HARMONICS = 3
_MIN_SCORE_RATIO = 2.0
# Number of trial speeds without a stated one, and the score factor for a speed without a tone.
_SUGGESTION_TRIALS = 8001
_NO_TONE_WEIGHT = 0.25
_MAX_SUGGESTIONS = 3
# Mains hum has harmonics like a shaft's, at these frequencies and with this relative drift.
_MAINS_HZ = (50, 60, 100, 120)
_MAINS_DRIFT = 0.004


def find_alternative_speed(spectra: ModulationSpectra, stated_hz: float) -> float | None:
    """Return a speed in Hz far from ``stated_hz`` that fits the lines clearly better, or None."""
    speeds = stated_hz * _ALTERNATIVE_RATIOS
    scores, is_shaft_like = _score_speeds(spectra, speeds)
    is_near = np.abs(_ALTERNATIVE_RATIOS - 1) <= spectra.parameters.speed_tolerance
    alternative_scores = np.where(is_shaft_like & ~is_near, scores, 0)
    if alternative_scores.max() > _MIN_SCORE_RATIO * scores[is_near].max():
        return float(speeds[alternative_scores.argmax()])
    return None


def suggest_shaft_speeds(spectra: ModulationSpectra) -> list[float]:
    """Return up to `_MAX_SUGGESTIONS` speeds in Hz that fit the lines, the most likely first."""
    min_bin = spectra.parameters.min_revolutions
    max_bin = max(spectra.n_bins / len(HARMONICS), min_bin)
    speeds = np.geomspace(min_bin, max_bin, _SUGGESTION_TRIALS) * spectra.bin_hz
    scores, is_shaft_like = _score_speeds(spectra, speeds)
    # A fault's lines are modulation. Unbalance is a tone, which indicates a shaft.
    scores *= np.where(is_shaft_like, 1, _NO_TONE_WEIGHT)
    # Fault frequencies are several times the shaft speed, so lower speeds are preferred.
    scores /= np.sqrt(speeds)
    suggestions: list[float] = []
    while len(suggestions) < _MAX_SUGGESTIONS and scores.max() > 0:
        suggestions.append(float(speeds[scores.argmax()]))
        ratio = speeds / suggestions[-1]
        deviation = np.abs(ratio / np.round(ratio).clip(1) - 1)
        scores[deviation < spectra.parameters.speed_tolerance] = 0
    return suggestions


def _score_speeds(spectra: ModulationSpectra, speeds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each speed's score, and whether it is a tone with harmonics, as unbalance is."""
    bins = np.outer(HARMONICS, speeds / spectra.bin_hz)

    def score_harmonics(snr: np.ndarray, threshold: float) -> np.ndarray:
        max_snr = snr.reshape(-1, spectra.n_bins).max(axis=0, keepdims=True)
        return _interpolate_bins(np.log(max_snr / threshold).clip(0), 0, bins)

    tone_scores = score_harmonics(_compute_signal_snr(spectra), _MIN_TONE_SNR)
    line_scores = tone_scores + score_harmonics(spectra.snr, _MIN_MODULATION_SNR)
    scores = (HARMONICS**-0.5 @ line_scores) * (line_scores[0] > 0)
    is_shaft_like = (tone_scores[0] > 0) & ((line_scores > 0).sum(axis=0) >= _MIN_HARMONICS)
    is_shaft_like &= bins[0] >= spectra.parameters.min_revolutions
    for mains_hz in _MAINS_HZ:
        # The flanks of hum score as lines too. Nearby speeds are excluded only if the peak is hum.
        is_near = np.abs(speeds / mains_hz - 1) <= spectra.parameters.speed_tolerance
        peak_hz = speeds[np.argmax(tone_scores[0] * is_near)]
        if abs(peak_hz - mains_hz) < _MAINS_DRIFT * mains_hz + spectra.bin_hz / 2:
            is_shaft_like &= ~is_near
    return scores, is_shaft_like
