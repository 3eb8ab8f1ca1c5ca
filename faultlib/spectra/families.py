"""Harmonic families in a modulation spectrum, found without a bearing geometry.

Frequencies are in fractional bins of the cyclic spectrum, unless their name ends in ``_hz``. Only
the diagnosis uses this module.
"""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from faultlib.spectra.harmonics import (
    HARMONICS,
    MaskedSpectra,
    interpolate_peak_offset,
    sum_harmonics,
)
from faultlib.spectra.modulation import PLAIN, ModulationSpectra
from faultlib.spectra.parameters import DEFAULT_PARAMETERS, FREQUENCY_TOLERANCE, WANDERING_WIDTH

# These limits bound the time, which is quadratic in the number of lines. Peaks are the candidates
# for lines, before leakage is discarded.
_MAX_PEAKS = 480
_MAX_LINES = 120
_MAX_FAMILIES = 8
# Modulation below this order is a change of load or speed.
_MIN_ORDER = 0.1
# Without this minimum, rounding errors would be significant in a noise-free signal.
_MIN_LINE_DEPTH = 0.02
# A band shows little modulation beyond this many standard deviations of its gain.
_BAND_DEVIATIONS = 4 / 3
# The floor is an estimate, which lengthens the tail of the noise distribution by about this factor.
_TAIL_FACTOR = 1.25
# A peak within this many bins of one that is this many times higher is that line's leakage.
_LEAKAGE_BINS = 2
_LEAKAGE_RATIO = 2
# A line's power is taken only from bands in which its signal-to-noise ratio is this fraction of its
# maximum. Otherwise noise in a heavily weighted band could replace it.
_MIN_RELATIVE_SNR = 1 / 4
# Uncertainty of a line's frequency in bins. That of its n-th harmonic is n times larger.
_FREQUENCY_ERROR_BINS = 0.25
# High multiples coincide with lines by chance, so one in this many lower harmonics must be present.
_MAX_SPARSITY = 3
# A single line scores this fraction of its power, so that it can still form a family.
_SINGLE_LINE_WEIGHT = 0.1
# A family's odd harmonics have at least this fraction of the power of its even ones.
_MIN_ODD_RATIO = 0.5
# Sidebands need this fraction of their harmonic's depth on both sides. The given number of pairs
# around each harmonic then belongs to the family.
_MIN_SIDEBAND_RATIO = 0.15
_SIDEBAND_PAIRS = 5
# Maximum sideband spacing as a fraction of the fundamental. At 0.5 they would be half orders.
_MAX_SIDEBAND_SPACING = 0.48
# Below this order, a pair around a line is another family's sum and difference with the shaft.
_MIN_ORDER_WITH_SIDEBANDS = 1.5
# Minimum z-score of a harmonic that contributes to its family's depth.
_MIN_HARMONIC_Z_SCORE = 2


@dataclass(frozen=True)
class HarmonicFamily:
    """Lines at the multiples of one frequency, possibly with sidebands.

    Attributes
    ----------
    hz : float
        The fundamental frequency.
    harmonic_count : int
        The number of its multiples that were detected.
    sideband_hz : float
        The sideband spacing; 0 without sidebands.
    sideband_ratio : float
        The weaker sideband's depth divided by its harmonic's.
    depth : float
        The combined modulation depth of the first four harmonics, in the plain view of ``band``.
    strength : float
        Their depth times the band's weight, in ``view`` and ``band``.
    snr_db : float
        The strongest harmonic's signal-to-noise ratio there.
    view, band : int
        The indices in `ModulationSpectra` at which the strength is highest.
    """

    hz: float
    harmonic_count: int
    sideband_hz: float
    sideband_ratio: float
    depth: float
    strength: float
    snr_db: float
    view: int
    band: int


def find_families(
    spectra: ModulationSpectra, shaft_hz: float, false_alarm: float
) -> list[HarmonicFamily]:
    """Group one channel's lines into harmonic families.

    The search is greedy: the family with the most power is removed with its sidebands, and the
    search continues among the remaining lines.

    Parameters
    ----------
    spectra : ModulationSpectra
        With no leading axes.
    shaft_hz : float
    false_alarm : float
        The probability that noise is detected as a line anywhere in the spectra.

    Returns
    -------
    list of HarmonicFamily
        Strongest first. Each line belongs to at most one.
    """
    shaft = shaft_hz / spectra.bin_hz
    frequencies, powers = _detect_lines(spectra, shaft, false_alarm)
    unmasked = MaskedSpectra(spectra)
    families: list[HarmonicFamily] = []
    is_unassigned = np.ones(len(frequencies), dtype=bool)
    while is_unassigned.any() and len(families) < _MAX_FAMILIES:
        fundamental, is_member = _find_strongest_family(frequencies, powers, is_unassigned)
        spacing, sideband_ratio = _find_sidebands(frequencies, powers, fundamental, shaft)

        hz = fundamental * spectra.bin_hz
        lines = unmasked.measure_lines(hz * HARMONICS, WANDERING_WIDTH)
        # A line of an earlier family does not add to this one's strength.
        is_own = ~np.isin(
            HARMONICS, np.round(frequencies[is_member & ~is_unassigned] / fundamental)
        )
        is_detected = lines.z_score > _MIN_HARMONIC_Z_SCORE
        depths = np.sqrt((lines.power * is_detected * is_own).sum(axis=-1))
        is_passed = spectra.select_passing_bands(hz, _BAND_DEVIATIONS)
        strengths = depths * spectra.band_weights * is_passed
        view, band = np.unravel_index(strengths.argmax(), strengths.shape)
        family = HarmonicFamily(
            hz=hz,
            harmonic_count=int(np.sum(is_member & is_unassigned)),
            sideband_hz=spacing * spectra.bin_hz,
            sideband_ratio=sideband_ratio,
            depth=float(depths[PLAIN, band]),
            strength=float(strengths[view, band]),
            snr_db=float(10 * np.log10((lines.snr[view, band] * is_own).max().clip(1))),
            view=int(view),
            band=int(band),
        )
        families.append(family)

        is_unassigned &= ~is_member
        if spacing:
            is_unassigned &= ~_is_sideband(frequencies, fundamental, spacing)
    return sorted(families, key=lambda family: -family.strength)


def _detect_lines(
    spectra: ModulationSpectra, shaft: float, false_alarm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the frequencies and weighted powers of the significant lines in any view and band."""
    cyclic_hz = np.arange(spectra.n_bins) * spectra.bin_hz
    is_passed = spectra.select_passing_bands(cyclic_hz, _BAND_DEVIATIONS).T
    snr = spectra.snr
    snr *= is_passed & (spectra.power > _MIN_LINE_DEPTH**2)
    snr = snr.reshape(-1, spectra.n_bins)
    snr[:, : int(_MIN_ORDER * shaft)] = 0
    threshold = _TAIL_FACTOR * (math.log(snr.size) - math.log(false_alarm))
    max_snr = snr.max(axis=0)
    bins, frequencies = _find_peaks(max_snr, threshold)

    weighted = spectra.power[..., bins] * spectra.band_weights[..., None] ** 2
    is_reliable = snr[:, bins] > _MIN_RELATIVE_SNR * max_snr[bins]
    powers = (weighted.reshape(is_reliable.shape) * is_reliable).max(axis=0)
    strongest = np.sort(np.argsort(-powers)[:_MAX_LINES])
    return frequencies[strongest], powers[strongest]


def _find_peaks(snr: np.ndarray, threshold: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the bins of the peaks above ``threshold``, and their interpolated frequencies."""
    interior = snr[1:-1]
    is_peak = (interior > threshold) & (interior >= snr[:-2]) & (interior > snr[2:])
    bins = 1 + np.flatnonzero(is_peak)
    bins = bins[bins >= DEFAULT_PARAMETERS.min_impacts - 1]
    bins = np.sort(bins[np.argsort(-snr[bins])[:_MAX_PEAKS]])
    # A peak next to a higher one is that line's leakage, or the same line shifted by slip.
    is_adjacent = np.abs(bins[:, None] - bins) <= _LEAKAGE_BINS + 2 * WANDERING_WIDTH * bins
    is_higher = snr[bins] > _LEAKAGE_RATIO * snr[bins, None]
    bins = bins[~(is_adjacent & is_higher).any(axis=1)]
    left, peak, right = (np.sqrt(snr[bins + side]) for side in (-1, 0, 1))
    return bins, bins + interpolate_peak_offset(left, peak, right)


def _compute_tolerance(frequency: Any, harmonic: Any) -> Any:
    """Return the maximum distance in bins of a line from its expected frequency in a family."""
    return 0.5 + _FREQUENCY_ERROR_BINS * harmonic + WANDERING_WIDTH * frequency


def _find_strongest_family(
    frequencies: np.ndarray, powers: np.ndarray, is_unassigned: np.ndarray
) -> tuple[float, np.ndarray]:
    """Return the fundamental whose multiples have the most unassigned power, and their mask."""
    # Every unassigned line is a trial fundamental. The arrays are (trial, line).
    trials = frequencies[is_unassigned, None]
    for _ in range(2):
        harmonic = np.round(frequencies / trials)
        tolerance = np.minimum(_compute_tolerance(frequencies, np.sqrt(harmonic)), trials / 4)
        is_member = (harmonic > 0) & (np.abs(frequencies - harmonic * trials) <= tolerance)
        is_member &= _MAX_SPARSITY * is_member.cumsum(axis=1) >= harmonic
        # A least-squares fit to the members refines the fundamental for the next iteration.
        weights = is_member * harmonic * powers
        fitted = (weights @ frequencies) / (weights * harmonic).sum(axis=1).clip(1e-30)
        trials = np.where(fitted > 0, fitted, frequencies[is_unassigned])[:, None]
    trials = trials[:, 0]

    # A faint dense family may include a strong line, and a sideband is one strong line. Only a true
    # fundamental has several strong harmonics. The array is (harmonic, trial).
    unassigned_powers = powers * is_unassigned
    scores = np.array(
        [(is_member & (harmonic == k)) @ unassigned_powers / k**0.5 for k in HARMONICS]
    )
    best = int((sum_harmonics(scores, axis=0) + _SINGLE_LINE_WEIGHT * scores[0]).argmax())
    # If the first harmonic is not the strongest, the even harmonics alone may score higher.
    is_half = np.abs(2 * trials - trials[best]) <= _compute_tolerance(trials[best], 2)
    has_odd_harmonics = scores[::2].sum(axis=0) > _MIN_ODD_RATIO * scores[1::2].sum(axis=0)
    subharmonics = np.flatnonzero(is_half & has_odd_harmonics)
    if len(subharmonics):
        best = int(subharmonics[-1])
    is_member[best, np.flatnonzero(is_unassigned)[best]] = True
    return float(trials[best]), is_member[best]


def _find_sidebands(
    frequencies: np.ndarray, powers: np.ndarray, fundamental: float, shaft: float
) -> tuple[float, float]:
    """Return the spacing and the ``sideband_ratio`` of the pair around ``fundamental``, or zeros.

    The deepest pair is selected, unless one is spaced by the shaft speed. Modulation by the shaft
    gives lines at every sum and difference, many of which form pairs too.
    """
    if fundamental < _MIN_ORDER_WITH_SIDEBANDS * shaft:
        return 0.0, 0.0
    offsets = frequencies - fundamental
    distances = np.abs(offsets)
    min_distance = _LEAKAGE_BINS + FREQUENCY_TOLERANCE * fundamental
    is_in_range = (distances > min_distance) & (distances < _MAX_SIDEBAND_SPACING * fundamental)
    # Every lower line is paired with every upper line. The arrays are (lower, upper).
    lower = np.flatnonzero(is_in_range & (offsets < 0))[:, None]
    upper = np.flatnonzero(is_in_range & (offsets > 0))
    spacings = (offsets[upper] - offsets[lower]) / 2
    is_symmetric = np.abs(offsets[lower] + offsets[upper]) <= _compute_tolerance(fundamental, 2)
    ratios = np.sqrt(np.minimum(powers[lower], powers[upper]) / powers[distances.argmin()])
    is_pair = is_symmetric & (ratios >= _MIN_SIDEBAND_RATIO)

    is_candidate = is_pair & (np.abs(spacings - shaft) <= 0.5 + FREQUENCY_TOLERANCE * shaft)
    if not is_candidate.any():
        # Lines of another family may be symmetric by chance, but rarely at the second harmonic too.
        errors = np.abs(np.abs(frequencies - 2 * fundamental) - spacings[..., None])
        is_candidate = is_pair & (errors <= _compute_tolerance(2 * fundamental, 2)).any(axis=-1)
    if not is_candidate.any():
        return 0.0, 0.0
    best = (ratios * is_candidate).argmax()
    return float(spacings.flat[best]), float(ratios.flat[best])


def _is_sideband(frequencies: np.ndarray, fundamental: float, spacing: float) -> np.ndarray:
    """Return a mask of the lines at a small multiple of ``spacing`` from any harmonic."""
    harmonics = fundamental * np.arange(1, frequencies.max() / fundamental + 2)
    offsets = frequencies - harmonics[:, None]
    multiples = np.round(offsets / spacing).clip(-_SIDEBAND_PAIRS, _SIDEBAND_PAIRS)
    errors = np.abs(offsets - spacing * multiples)
    return (errors <= _compute_tolerance(frequencies, 1 + np.abs(multiples))).any(axis=0)
