"""Lines in modulation spectra, and the harmonic test for each part's family of lines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy.special import ndtri

from faultlib.core.kinematics import Bearing
from faultlib.spectra.modulation import PLAIN, ModulationSpectra
from faultlib.spectra.parameters import FREQUENCY_TOLERANCE, SpectrumParameters
from faultlib.spectra.power import compute_prefix_sums, sum_ranges

# The harmonics that are measured. Slip blurs higher ones. `sum_harmonics` requires exactly four.
HARMONICS = np.arange(1, 5)
# The relative half-width of a sharp line, which covers only its two nearest bins.
SHARP_WIDTH = 0.0
# Default probability that Gaussian noise is detected as a fault's lines in a whole recording.
FALSE_ALARM = 0.01
# Default strength that a fault's lines need. Those of the healthy public recordings stay below it.
MIN_DEPTH = 0.25
# Number of trial steps that move the last harmonic by one bin, or the first by its half-width. At
# exactly 1.5, rounding errors would decide whether a wandering line gets 14 steps or 15.
_STEPS_PER_BIN = 1.501

# Single lines


class LineMeasurements(NamedTuple):
    """Measurements of lines, in arrays of one shape.

    Attributes
    ----------
    snr : array
        The mean power in a line's bins divided by the floor. Noise gives 1.
    z_score : array
        The excess over the floor, in standard deviations of noise.
    power : array
        The power above the floor, as a squared modulation depth. In noise it may be negative.
    """

    snr: np.ndarray
    z_score: np.ndarray
    power: np.ndarray


class MaskedSpectra:
    """Modulation spectra in which the multiples of some frequencies are masked.

    Parameters
    ----------
    spectra : ModulationSpectra
    masked_hz : sequence of float
        Such as the shaft speed. A frequency whose multiples are too dense to resolve is ignored.
    mask_bins : float, optional
        The mask's half-width around each multiple. By default that of ``spectra.parameters``.

    Attributes
    ----------
    unmasked : bool array, (cyclic,)
    """

    def __init__(
        self,
        spectra: ModulationSpectra,
        masked_hz: Sequence[float] = (),
        mask_bins: float | None = None,
    ) -> None:
        parameters = spectra.parameters
        mask_bins = parameters.mask_bins if mask_bins is None else mask_bins
        self.spectra = spectra
        min_hz = parameters.min_revolutions * spectra.bin_hz
        self.masked_hz = [hz for hz in masked_hz if hz >= min_hz]
        bins = np.arange(spectra.n_bins)
        self.unmasked = bins > 0
        for hz in self.masked_hz:
            distance = compute_distance_to_multiple(bins, hz / spectra.bin_hz)
            self.unmasked &= distance > mask_bins + parameters.mask_width * bins
        self._count_sums = compute_prefix_sums(self.unmasked)
        self._excess_sums: dict[bool, np.ndarray] = {}

    @cached_property
    def without_mask(self) -> "MaskedSpectra":
        """The same spectra with no mask, for measuring the masked lines."""
        return MaskedSpectra(self.spectra)

    def measure_lines(self, hz: np.ndarray, width: float, index: Any = ...) -> LineMeasurements:
        """Measure the lines at ``hz`` from their unmasked bins.

        Parameters
        ----------
        hz : array
            The lines' centre frequencies.
        width : float
            Their half-width as a fraction of the frequency. At least one bin is used.
        index : optional
            Selects on the axes before the cyclic one, such as a channel index.

        Returns
        -------
        LineMeasurements
            Arrays of (..., view, band, *hz.shape).
        """
        centre = hz / self.spectra.bin_hz
        low, high = compute_bin_range(centre, width * centre)
        count = sum_ranges(self._count_sums, low, high).clip(1)
        is_broad = width >= self.spectra.parameters.broad_width
        excess = sum_ranges(self._get_excess_sums(capped=is_broad)[index], low, high)
        snr = 1 + excess / count
        # Wilson and Hilferty's approximation: the cube root of a mean of noise bins is normal.
        z_score = (np.cbrt(snr) - (1 - 1 / (9 * count))) * (3 * np.sqrt(count))
        floor = self.spectra.floor[index].take(np.round(centre).astype(int), axis=-1, mode="clip")
        return LineMeasurements(snr, z_score, excess * floor)

    def _get_excess_sums(self, *, capped: bool) -> np.ndarray:
        """Return prefix sums of the unmasked bins' excess power, in multiples of the floor."""
        if capped not in self._excess_sums:
            excess = (self.spectra.snr - 1) * self.unmasked
            if capped:
                excess = np.minimum(excess, self.spectra.parameters.broad_peak_cap)
            self._excess_sums[capped] = compute_prefix_sums(excess)
        return self._excess_sums[capped]


def compute_bin_range(centre: np.ndarray, half_width: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return a line's half-open range of bins, which includes at least the two nearest."""
    half_width = np.maximum(half_width, 1)
    return np.ceil(centre - half_width).astype(int), np.ceil(centre + half_width).astype(int)


def compute_distance_to_multiple(value: Any, step: Any) -> Any:
    """Return the distance of ``value`` from the nearest multiple of ``step``."""
    return np.abs(value - step * np.round(value / step))


def interpolate_peak_offset(left: np.ndarray, peak: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return a line's offset from its peak bin, in bins, from the amplitudes of three bins.

    Without a taper, each nearest bin's amplitude is inversely proportional to its distance.
    """
    return np.where(right > left, right / (peak + right), -left / (peak + left))


# The harmonic test


@dataclass(frozen=True)
class FaultFamily:
    """The best harmonic family for one part in one channel.

    Attributes
    ----------
    channel : int
    part : str
    hz : float
        The frequency of the first harmonic.
    view, band : int
        The indices in `ModulationSpectra` at which the family is clearest.
    width : float
        The lines' relative half-width: sharp, wandering or broad.
    significance : float
        The z-score divided by the threshold that the false-alarm rate implies.
    strength : float
        The combined modulation depth of the harmonics, times the band's weight.
    amplitude : float
        The lines' magnitude in the signal's unit squared, for comparing sensors.
    """

    channel: int
    part: str
    hz: float
    view: int
    band: int
    width: float
    significance: float
    strength: float
    amplitude: float

    @property
    def is_significant(self) -> bool:
        """Whether noise gives such lines less often than the false-alarm rate."""
        return self.significance >= 1


class FamilyTrials(NamedTuple):
    """Measurements of a family at each trial frequency.

    ``lines`` are (..., view, band, harmonic, trial), and the others (..., view, band, trial).
    """

    lines: LineMeasurements
    z_score: np.ndarray
    strength: np.ndarray


def find_fault_family(
    masked: MaskedSpectra,
    channel: int,
    bearing: Bearing,
    part: str,
    shaft_hz: float,
    false_alarm: float,
) -> FaultFamily:
    """Return the strongest significant family of ``part``, or else the most significant one.

    ``masked`` has one leading axis, of channels. ``false_alarm`` applies jointly to all trial
    frequencies, widths, views and bands.
    """
    spectra, parameters = masked.spectra, masked.spectra.parameters
    fault_hz = bearing.fault_orders[part] * shaft_hz
    widths = [SHARP_WIDTH, parameters.wandering_width]
    if part == "ball":
        widths.append(parameters.broad_width)
    candidates = []
    for width in widths:
        step_hz = max(spectra.bin_hz / HARMONICS[-1], width * fault_hz) / _STEPS_PER_BIN
        hz = make_trial_frequencies(bearing, part, shaft_hz, step_hz, parameters)
        lines, z_score, strength = measure_trials(masked, hz, width, part, shaft_hz, channel)
        z_threshold = -ndtri(false_alarm / (z_score.size * len(widths)))
        significance = z_score.clip(0) / z_threshold

        # Significance selects the frequency within a band, and strength then selects the band.
        is_best_in_band = z_score == z_score.max(axis=-1, keepdims=True)
        rank = np.where(
            is_best_in_band & (significance >= 1), 1 + strength, significance.clip(max=1)
        )
        best = np.unravel_index(rank.argmax(), rank.shape)
        view, band, trial = (int(index) for index in best)

        plain_depths = np.sqrt(lines.power[PLAIN, :, :, trial].sum(axis=-1).clip(0))
        amplitudes = plain_depths * spectra.band_power[channel]
        family = FaultFamily(
            channel=channel,
            part=part,
            hz=float(hz[trial]),
            view=view,
            band=band,
            width=width,
            significance=float(significance[best]),
            strength=float(strength[best]),
            amplitude=float(amplitudes[spectra.select_passing_bands(fault_hz)].max()),
        )
        candidates.append((rank[best], family))
    return max(candidates, key=lambda pair: pair[0])[1]


def make_trial_frequencies(
    bearing: Bearing, part: str, shaft_hz: float, step_hz: float, parameters: SpectrumParameters
) -> np.ndarray:
    """Return the frequencies within tolerance of ``part`` that are not nearer to another part."""
    all_orders = np.array(list(bearing.fault_orders.values()))
    order, tolerance = bearing.fault_orders[part], parameters.tolerance
    n_steps = min(int(tolerance * order * shaft_hz / step_hz), parameters.max_trial_steps)
    trials = order * (1 + tolerance * np.arange(-n_steps, n_steps + 1) / max(n_steps, 1))
    is_nearest = np.abs(trials - order) <= np.abs(trials[:, None] - all_orders).min(axis=1)
    return shaft_hz * trials[is_nearest]


def measure_trials(
    masked: MaskedSpectra,
    hz: np.ndarray,
    width: float,
    part: str,
    shaft_hz: float,
    index: Any = ...,
) -> FamilyTrials:
    """Measure a family at each of the frequencies ``hz``, in every view and band.

    A family that cannot belong to a fault gets a z-score of 0. ``width`` and ``index`` are as in
    `MaskedSpectra.measure_lines`.
    """
    spectra, parameters = masked.spectra, masked.spectra.parameters
    lines = masked.measure_lines(np.outer(HARMONICS, hz), width, index)
    z_score = sum_harmonics(lines.z_score, axis=-2) / len(HARMONICS) ** 0.5
    z_score = np.minimum(z_score, parameters.max_harmonic_ratio * lines.z_score[..., 0, :])
    capped = np.minimum(lines.power, parameters.max_harmonic_ratio**2 * lines.power[..., :1, :])
    power = sum_harmonics(capped, axis=-2).clip(1e-30)

    z_score *= spectra.select_passing_bands(hz[0])[:, None]
    z_score *= hz >= parameters.min_impacts * spectra.bin_hz
    for masked_hz in masked.masked_hz:
        nearest_hz = masked_hz * np.round(hz / masked_hz)
        distance_hz = np.abs(hz - nearest_hz)
        is_near = distance_hz < (parameters.tolerance + width) * hz
        if is_near.any():
            leakage = _estimate_leakage(masked, hz[is_near], nearest_hz[is_near], width, index)
            is_resolved = distance_hz[is_near] > width * hz[is_near]
            z_score[..., is_near] *= is_resolved & (power[..., is_near] > leakage)

    if part == "cage":
        # A damaged ball also modulates at the cage frequency, but together with random bursts.
        n_bins = int(parameters.burst_harmonics * hz[0] / spectra.bin_hz) + 1
        burst_power = spectra.floor[index][..., :n_bins].sum(axis=-1, keepdims=True)
        power *= (power / (power + burst_power)) ** 2
    weights = spectra.band_weights[index].astype(np.float32)
    if shaft_hz < parameters.min_revolutions * spectra.bin_hz:
        weights *= parameters.unmasked_weight
    strength = weights[..., None] * np.sqrt(power)
    return FamilyTrials(lines, z_score * (strength > parameters.min_strength), strength)


def _estimate_leakage(
    masked: MaskedSpectra, hz: np.ndarray, masked_hz: np.ndarray, width: float, index: Any
) -> np.ndarray:
    """Return the power that may leak into the family at each ``hz`` from that at ``masked_hz``."""
    parameters = masked.spectra.parameters
    source = masked.without_mask.measure_lines(np.outer(HARMONICS, masked_hz), SHARP_WIDTH, index)
    distance_bins = (np.abs(hz - masked_hz) / masked.spectra.bin_hz).astype(np.float32)
    modelled = (
        parameters.leakage_fraction * sum_harmonics(source.power, axis=-2) / (1 + distance_bins)
    )
    mirror = masked.measure_lines(np.outer(HARMONICS, 2 * masked_hz - hz), width, index)
    return np.maximum(parameters.mirror_ratio * sum_harmonics(mirror.power, axis=-2), modelled)


def sum_harmonics(values: np.ndarray, axis: int) -> np.ndarray:
    """Sum four harmonics, clipping the largest to the second so that no single line dominates."""
    # A sorting network, because numpy sorts short rows slowly.
    a, b, c, d = np.moveaxis(values, axis, 0)
    min_ab, min_cd = np.minimum(a, b), np.minimum(c, d)
    smaller_max = np.minimum(np.maximum(a, b), np.maximum(c, d))
    second_largest = np.maximum(smaller_max, np.maximum(min_ab, min_cd))
    return min_ab + min_cd + smaller_max + second_largest


def get_sideband_orders(
    bearing: Bearing, tolerance: float = FREQUENCY_TOLERANCE
) -> dict[str, float]:
    """Return the order at which each moving part carries its defect through the load zone.

    A ball moves with the cage. Only the rotating race is listed: usually the inner one, but the
    outer in a planet bearing. The stationary race's order is an integer multiple of the cage's.
    """
    # The two races' orders sum to the number of elements times the rotating race's order.
    order_sum = bearing.bpfi + bearing.bpfo
    if math.isclose(bearing.bpfo / bearing.ftf, order_sum, rel_tol=tolerance):
        return {"inner": 1.0, "ball": bearing.ftf}
    element_counts = {"inner": bearing.bpfo / bearing.ftf, "outer": bearing.bpfi / bearing.ftf}
    race, n_elements = min(element_counts.items(), key=lambda item: abs(math.remainder(item[1], 1)))
    return {race: order_sum / max(round(n_elements), 1), "ball": bearing.ftf}
