"""The input of saved models: CyclicClassifier's engineered features and CyclicNet's features.

This module is frozen. The shipped weights and every saved model were fitted to exactly these
features, in this order. Changing any number here requires new weights and a new model format.
`FEATURE_PARAMETERS` is independent of the diagnosis's parameters, so tuning those changes nothing
here. The features do depend on the definitions of the WSC (with its default cyclic range), of
pre-whitening and of order tracking.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from scipy.special import expit
from threadpoolctl import ThreadpoolController

from faultlib.core.dataset import Windows
from faultlib.core.kinematics import Bearing
from faultlib.core.labels import PARTS
from faultlib.core.recording import Recording
from faultlib.parallel import map_threaded
from faultlib.spectra.harmonics import (
    HARMONICS,
    FamilyTrials,
    MaskedSpectra,
    compute_bin_range,
    compute_distance_to_multiple,
    get_sideband_orders,
    make_trial_frequencies,
    measure_trials,
    sum_harmonics,
)
from faultlib.spectra.modulation import (
    PLAIN,
    PREWHITENED,
    ModulationSpectra,
    compute_modulation_spectra,
)
from faultlib.spectra.order_tracking import (
    compute_window_angles,
    compute_window_speeds,
    get_speed_trace,
)
from faultlib.spectra.parameters import SpectrumParameters
from faultlib.spectra.power import compute_prefix_sums, sum_ranges
from faultlib.spectra.shaft import refine_shaft_speed
from faultlib.spectra.wsc import get_default_max_cyclic_hz

FEATURE_PARAMETERS = SpectrumParameters(
    relative_carriers=0.4 / 1.5 ** np.arange(8),
    cycles=4.0,
    min_carrier_bin=3,
    min_cyclic_bins=16,
    taper_samples=64,
    max_taper_fraction=0.25,
    max_fault_multiple=4.8,
    transient_rms_ratio=2.0,
    transient_reference_quantile=0.7,
    transient_blocks_per_revolution=2,
    transient_min_block_samples=16,
    floor_width=0.25,
    floor_min_bins=8,
    floor_clip_ratio=4,
    floor_clip_correction=1.02,
    min_resonance_hz=2000.0,
    min_resonance_bands=3,
    low_band_weight=0.5,
    broadband_weight=0.8,
    tone_penalty=0.55,
    min_signal_fraction=0.2,
    min_cell_bins=32,
    max_cells=128,
    white_noise_quantile=0.1,
    wandering_width=0.003,
    broad_width=0.02,
    broad_peak_cap=8.0,
    min_revolutions=8,
    mask_bins=1.5,
    mask_width=0.001,
    tolerance=0.03,
    max_trial_steps=400,
    min_impacts=4,
    max_harmonic_ratio=2,
    mirror_ratio=2,
    leakage_fraction=0.5,
    burst_harmonics=5,
    unmasked_weight=0.5,
    min_strength=0.01,
    speed_tolerance=0.05,
    speed_trials=801,
    speed_max_harmonic=12,
    speed_min_snr=15.0,
    frequency_error_bins=1.5,
    min_frequency_error_bins=0.1,
)
_TOLERANCE = FEATURE_PARAMETERS.tolerance

# Engineered features: a window's modulation at its bearing's fault orders

# A channel's features: those that are comparable between rigs, the strength of each part's harmonic
# family, and the profile, which is a coarse cyclic spectrum.
PORTABLE_FEATURES = slice(0, 11)
STRENGTH_FEATURES = slice(11, 15)
PROFILE_FEATURES = slice(15, 111)
N_ENGINEERED_FEATURES = PROFILE_FEATURES.stop
# The profile's highest frequency divided by its lowest, which is typically below the cage's.
_PROFILE_RANGE = 80
# Spacing of the trial frequencies in bins. One step moves the last harmonic by less than a bin.
_TRIAL_STEP_BINS = 1 / 6
# Half-width of the mask around a shaft harmonic, in bins: by default; if the harmonics are at most
# `_DENSE_SPACING_BINS` apart; and for a broad peak, which even their leakage would resemble.
_MASK_BINS = 1.0
_DENSE_MASK_BINS = 0.5
_BROAD_MASK_BINS = 2.0
_DENSE_SPACING_BINS = 16
# A family's strength is weighted by 0.5 at this z-score, and by almost 1 at two above it.
_MIDPOINT_Z_SCORE = 4
# The views in which each race's lines are measured. An outer-race defect's impacts are nearly
# identical, so pre-whitening may remove them as tones. Faint inner-race lines are common in healthy
# rigs, and count only if they remain after pre-whitening.
_RACE_VIEWS = {"inner": (PREWHITENED,), "outer": (PLAIN, PREWHITENED)}
# Lower limit of a broad peak's signal-to-noise ratio, so that a notch is not evidence.
_MIN_PEAK_SNR = 0.3
# The ball's ripple is measured between these multiples of its fault frequency, at these relative
# periods. Slip only slows a ball, but the stated speed may be slightly low.
_RIPPLE_MULTIPLES = (0.5, 3.5)
_RIPPLE_PERIODS = np.array([0.975, 0.99, 1, 1.01])
# Degree of the polynomial that removes the floor's shape from the ripple.
_RIPPLE_TREND_DEGREE = 3
# Bursts are measured in the floor at these multiples of the ball's fault frequency.
_BURST_MULTIPLES = np.linspace(0.25, 1.5, 16)
# Scale factors that match these features to the others, and the limit of the burst feature.
_DEPTH_SCALE = 2
_PEAK_SCALE = 3
_RIPPLE_SCALE = 10
_MAX_BURST_LOG_RATIO = 3


def compute_engineered_features(
    x: np.ndarray, fs: float, shaft_hz: Any, bearings: Any, angles: np.ndarray | None
) -> np.ndarray:
    """`CyclicClassifier`'s `FeatureFunction`. Without a speed, only the profile is set, in Hz."""
    if shaft_hz:
        max_hz = FEATURE_PARAMETERS.get_max_cyclic_hz(shaft_hz, bearings)
    else:
        max_hz = get_default_max_cyclic_hz(fs, x.shape[2])
    spectra = compute_modulation_spectra(x, fs, max_hz, FEATURE_PARAMETERS, angles=angles)
    return extract_engineered_features(spectra, max_hz, shaft_hz, bearings)


def extract_engineered_features(
    spectra: ModulationSpectra, max_hz: float, shaft_hz: Any, bearings: Any
) -> np.ndarray:
    """Return (window, channel, feature) from ``spectra`` of (window, channel), up to ``max_hz``."""
    n_windows, n_channels = spectra.power.shape[:2]
    features = np.zeros((n_windows, n_channels, N_ENGINEERED_FEATURES), dtype=np.float32)
    features[..., PROFILE_FEATURES] = _extract_profile(spectra, max_hz)
    for bearing in dict.fromkeys(bearings or ()):
        # Channels with equal bearings are measured together.
        channels = [channel for channel, other in enumerate(bearings) if other == bearing]
        window, channel = np.arange(n_windows).repeat(len(channels)), np.tile(channels, n_windows)
        fault_features = _extract_fault_features(spectra[window, channel], shaft_hz, bearing)
        features[window, channel, : PROFILE_FEATURES.start] = fault_features
    return features


def compute_profile_edges(max_hz: float) -> np.ndarray:
    """Return the edges of the profile's bins, as cyclic frequencies up to ``max_hz``."""
    n_bins = PROFILE_FEATURES.stop - PROFILE_FEATURES.start
    return np.geomspace(max_hz / _PROFILE_RANGE, max_hz, n_bins + 1)


def _extract_profile(spectra: ModulationSpectra, max_hz: float) -> np.ndarray:
    """Return the log depth in the plain resonance bands, on a logarithmic cyclic axis."""
    edges = compute_profile_edges(max_hz) / spectra.bin_hz
    low = np.round(edges[:-1]).astype(int).clip(1, spectra.n_bins - 1)
    high = np.maximum(np.round(edges[1:]).astype(int), low + 1)
    power = spectra.power[..., PLAIN, spectra.resonance_bands, :].mean(axis=-2)
    return np.log(sum_ranges(compute_prefix_sums(power), low, high) / (high - low) + 1e-6) / 2


def _extract_fault_features(
    spectra: ModulationSpectra, shaft_hz: float, bearing: Bearing
) -> np.ndarray:
    """Return the portable features and the strengths, (item, feature), with the shaft masked."""
    is_dense = shaft_hz <= _DENSE_SPACING_BINS * spectra.bin_hz
    masked = MaskedSpectra(spectra, [shaft_hz], _DENSE_MASK_BINS if is_dense else _MASK_BINS)
    step_hz = _TRIAL_STEP_BINS * spectra.bin_hz
    race_features, strengths = [], []
    for part in PARTS:
        hz = make_trial_frequencies(bearing, part, shaft_hz, step_hz, FEATURE_PARAMETERS)
        trials = measure_trials(masked, hz, FEATURE_PARAMETERS.wandering_width, part, shaft_hz)
        weighted = trials.strength * expit(2 * (trials.z_score - _MIDPOINT_Z_SCORE))
        strengths.append(weighted.max(axis=(1, 2, 3)))
        offsets = (hz / (bearing.fault_orders[part] * shaft_hz) - 1) / _TOLERANCE
        for view in _RACE_VIEWS.get(part, ()):
            race_features += _measure_race(trials, offsets, view, spectra.resonance_bands)

    masked = MaskedSpectra(spectra, [shaft_hz], _BROAD_MASK_BINS)
    ball_hz = bearing.fault_orders["ball"] * shaft_hz
    # A ball rolls on and off its defect, which gives bursts and broad peaks, and rarely lines.
    ball_features = [
        _measure_broad_peaks(masked, ball_hz),
        _measure_ripple(masked, ball_hz),
        _measure_bursts(spectra, ball_hz),
    ]
    return np.column_stack([*race_features, *ball_features, *strengths])


def _measure_race(
    trials: FamilyTrials, offsets: np.ndarray, view: int, bands: np.ndarray
) -> list[np.ndarray]:
    """Return the log signal-to-noise ratio and the depth of a race's best family, each (item,).

    ``offsets`` range from -1 to 1 over the tolerance. At its edges the ratio is weighted by 0.5.
    """
    snr = trials.lines.snr[:, view, bands].mean(axis=1)
    log_snr = sum_harmonics(np.log(snr.clip(1)), axis=1) / len(HARMONICS)
    best = log_snr.argmax(axis=1)
    power = trials.lines.power[np.arange(len(best)), view, :, :, best][:, bands].mean(axis=1)
    depth = np.sqrt(sum_harmonics(power, axis=1).clip(0))
    return [(log_snr * (1 - offsets**2 / 2)).max(axis=1), _DEPTH_SCALE * np.tanh(depth)]


def _measure_broad_peaks(masked: MaskedSpectra, ball_hz: float) -> np.ndarray:
    """Return the log signal-to-noise ratio around the ball's first two harmonics, (item, view)."""
    bands = masked.spectra.select_passing_bands(ball_hz)
    peaks = masked.measure_lines(ball_hz * HARMONICS[:2], FEATURE_PARAMETERS.broad_width)
    snr = peaks.snr[:, :, bands]
    return _PEAK_SCALE * np.log(snr.clip(_MIN_PEAK_SNR).mean(axis=2)).mean(axis=2)


def _measure_ripple(masked: MaskedSpectra, ball_hz: float) -> np.ndarray:
    """Return the floor's ripple, (item, view), from a defect that recurs after one ball spin."""
    spectra = masked.spectra
    multiples = np.arange(spectra.n_bins) * spectra.bin_hz / ball_hz
    low, high = _RIPPLE_MULTIPLES
    is_used = masked.unmasked & (multiples > low) & (multiples < high)
    # The spin frequency is half the fault frequency.
    cosines = np.cos(4 * np.pi * multiples[is_used, None] / _RIPPLE_PERIODS)
    trends = np.linalg.qr(np.vander(multiples[is_used], _RIPPLE_TREND_DEGREE + 1))[0]
    cosines -= trends @ (trends.T @ cosines)
    log_power = np.log(spectra.power[:, :, spectra.resonance_bands]).mean(axis=2)
    return _RIPPLE_SCALE / max(is_used.sum(), 1) * (log_power[..., is_used] @ cosines).max(axis=-1)


def _measure_bursts(spectra: ModulationSpectra, ball_hz: float) -> np.ndarray:
    """Return the log ratio of the plain floor to that of Gaussian noise, (item,)."""
    bands = spectra.resonance_bands
    bins = np.round(_BURST_MULTIPLES * ball_hz / spectra.bin_hz).astype(int)
    floor = spectra.floor[:, PLAIN].take(bins, axis=-1, mode="clip")[:, bands]
    log_ratio = np.log(floor / spectra.gaussian_floor[bands, None])
    return log_ratio.mean(axis=(1, 2)).clip(0, _MAX_BURST_LOG_RATIO)


# Network features: harmonic stacking
#
# For each part, five *candidates* are selected: a band, and a fundamental near the part's order.
# The spectra are sampled at each candidate's harmonics and sidebands, and where other sources would
# have lines too. The result has one shape for any geometry, speed, sample rate and length.
# Frequencies are in fractional bins of the cyclic spectrum, unless their name ends in `_hz`.

N_NETWORK_FEATURES = 171
# Half-widths as fractions of the frequency: of a slightly wandering line, and of a broad peak.
_LINE_WIDTH = 0.002
_PEAK_WIDTH = 0.025
# Depths are compressed by arcsinh above this one. Fainter lines occur in healthy rigs.
_UNIT_DEPTH = 0.1
# Spacing of the trial fundamentals in bins, which moves the fourth harmonic by half a bin, and the
# range of the number of steps on each side.
_CANDIDATE_STEP_BINS = 1 / 8
_CANDIDATE_STEP_RANGE = (2, 20)
# A line within this many bins of a shaft harmonic may be its leakage.
_SHAFT_LEAKAGE_BINS = 1.2
# A band is searched if a part's sidebands lie within this many standard deviations of its gain.
_BAND_DEVIATIONS = 4 / 3
# Penalties on a trial's score: in a band that is too narrow; at the edge of the tolerance, so that
# ties go to the nearest frequency; and outside a candidate's allowed bands or frequencies.
_NARROW_BAND_PENALTY = 100.0
_OFFSET_PENALTY = 0.3
_EXCLUSION_PENALTY = 1000.0
_N_UPPER_BANDS = 4
# A family may be every n-th line of a denser one. These are the divisors n, and the first of each
# group of them that is pooled into one feature.
_DIVISORS = np.arange(2, 33)
_DIVISOR_GROUP_STARTS = np.array([2, 3, 4, 5, 9, 16])
# Lines must be more than this many bins apart to be resolved.
_RESOLUTION_BINS = 2.5
# The floor is sampled at these multiples of a candidate's fundamental, with this relative
# half-width. Its log ratio to the floor of Gaussian noise is clipped to the given range.
_FLOOR_MULTIPLES = np.arange(1, 14) / 4
_FLOOR_WIDTH = 0.1
_FLOOR_LOG_RANGE = (-4, 6)
# A ripple that is measured on this many bins is shrunk by a factor of 0.7.
_RIPPLE_SHRINKAGE_BINS = 10
# The lowest bins contain slow load changes, and are excluded from a band's maximum depth.
_N_LOAD_BINS = 3


class _Candidates(NamedTuple):
    """Each candidate's item index, band index and fundamental, as (item, part, candidate)."""

    item: np.ndarray
    band: np.ndarray
    fundamental: np.ndarray


class _LineSampler:
    """Samples lines in the spectra of many items, each at its own frequencies.

    The items are concatenated along the cyclic axis, so that one index array serves all views and
    bands. A ``band`` of None selects all bands, on a new axis after the views.
    """

    def __init__(self, spectra: ModulationSpectra) -> None:
        self.spectra = spectra
        # (item, view, band, bin) becomes (view, band, item * bin).
        snr, log_power, floor = (
            np.moveaxis(values, 0, 2)
            for values in (spectra.snr, np.log(spectra.power), spectra.floor)
        )
        shape = (*floor.shape[:2], -1)
        self._snr_sums = compute_prefix_sums(snr).reshape(shape)
        self._log_power_sums = compute_prefix_sums(log_power).reshape(shape)
        # One bin of padding gives the floor the same indices as the prefix sums.
        self._floor = np.pad(floor, [(0, 0), (0, 0), (0, 0), (0, 1)]).reshape(shape)

    def sample_lines(
        self,
        item: np.ndarray,
        band: np.ndarray | None,
        centre: np.ndarray,
        width: float = _LINE_WIDTH,
    ) -> np.ndarray:
        """Return (4, ...): significance in both views, then depth in both, scaled to about 1."""
        excess, count = self._sum_excess(item, band, centre, width)
        nearest_bin = np.round(centre).astype(int).clip(1, self.spectra.n_bins - 1)
        floor, offset = self._locate_spectra(self._floor, item, band)
        depth = np.sqrt((excess * floor.take(offset + nearest_bin, axis=-1)).clip(0))
        significance = _compress_z_score(excess, count)
        return np.concatenate([significance / 2, np.arcsinh(depth / _UNIT_DEPTH)])

    def sample_significance(self, item: np.ndarray, centre: np.ndarray, width: float) -> np.ndarray:
        """Return the compressed z-score, (view, band, ...)."""
        return _compress_z_score(*self._sum_excess(item, None, centre, width))

    def sample_log_power(
        self, item: np.ndarray, band: np.ndarray, centre: np.ndarray, half_width: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the mean log power around each centre, (view, ...), and the number of bins."""
        sums, count = self._sum_bins(self._log_power_sums, item, band, centre, half_width)
        return sums / count.clip(1), count

    def _sum_excess(
        self, item: np.ndarray, band: np.ndarray | None, centre: np.ndarray, width: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a line's excess in multiples of the floor, and its bin count; 0 off the axis."""
        sums, count = self._sum_bins(self._snr_sums, item, band, centre, width * centre)
        return sums - count, count

    def _sum_bins(
        self,
        prefix_sums: np.ndarray,
        item: np.ndarray,
        band: np.ndarray | None,
        centre: np.ndarray,
        half_width: np.ndarray,
    ) -> tuple[np.ndarray, np.ndarray]:
        edges = compute_bin_range(centre, half_width)
        low, high = (edge.clip(1, self.spectra.n_bins) for edge in edges)
        rows, offset = self._locate_spectra(prefix_sums, item, band)
        return sum_ranges(rows, offset + low, offset + high), (high - low).astype(np.float32)

    def _locate_spectra(
        self, values: np.ndarray, item: np.ndarray, band: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a view of ``values``, and each spectrum's offset along its last axis."""
        offset = item * (self.spectra.n_bins + 1)
        if band is None:
            return values, offset
        return values.reshape(len(values), -1), offset + band * values.shape[-1]


def _compress_z_score(excess: np.ndarray, count: np.ndarray) -> np.ndarray:
    """Return arcsinh(z / 2), where z is the z-score of ``excess`` over ``count`` bins."""
    return np.arcsinh(excess * (0.5 / np.sqrt(count.clip(1))))


def compute_network_features(
    x: np.ndarray,
    fs: float,
    stated_hz: float,
    bearings: Sequence[Bearing],
    angles: np.ndarray | None = None,
) -> tuple[np.ndarray, ModulationSpectra]:
    """Return `extract_network_features` of ``x`` (window, channel, sample), and the spectra.

    Each (window, channel) is one item. Each window's speed is refined from its shaft's lines, near
    ``stated_hz``. The spectra have the leading axes (window, channel).
    """
    n_windows, n_channels = x.shape[:2]
    max_hz = FEATURE_PARAMETERS.get_max_cyclic_hz(stated_hz, bearings)
    spectra = compute_modulation_spectra(
        x, fs, max_hz, FEATURE_PARAMETERS, angles=angles, shaft_hz=stated_hz
    )
    shaft_hz = refine_shaft_speed(spectra, stated_hz).repeat(n_channels)
    items = spectra[np.divmod(np.arange(n_windows * n_channels), n_channels)]
    return extract_network_features(items, shaft_hz, [*bearings] * n_windows), spectra


def extract_network_features(
    spectra: ModulationSpectra, shaft_hz: np.ndarray, bearings: Sequence[Bearing]
) -> np.ndarray:
    """Return the input of `CyclicNet`'s network.

    Parameters
    ----------
    spectra : ModulationSpectra
        With one leading axis, of items: channels, or the channels of several windows. They are read
        with `FEATURE_PARAMETERS`, whichever parameters they were computed with.
    shaft_hz : array, (item,)
    bearings : sequence of Bearing
        One for each item.

    Returns
    -------
    float32 array, (item, part, candidate, feature)
        Five candidates and `N_NETWORK_FEATURES` features, each scaled to about 1.
    """
    spectra = replace(spectra, parameters=FEATURE_PARAMETERS)
    sampler = _LineSampler(spectra)
    # These arrays broadcast against (item, part, candidate).
    shaft = (np.asarray(shaft_hz) / spectra.bin_hz)[:, None, None]
    geometries = {bearing: _describe_geometry(bearing) for bearing in set(bearings)}
    orders, race_order, is_rotating = (
        np.array(field)[..., None]
        for field in zip(*(geometries[bearing] for bearing in bearings), strict=True)
    )
    expected = orders * shaft
    cage = expected[:, [PARTS.index("cage")]]

    candidates = _find_candidates(sampler, expected, shaft)
    # (significance or depth in each view, line, item, part, candidate)
    lines = np.concatenate(
        [
            _sample_related_lines(sampler, candidates, shaft, race_order * shaft, cage),
            _sample_all_bands(sampler, candidates),
            _sample_denser_families(sampler, candidates),
        ],
        axis=1,
    )
    groups = [
        np.swapaxes(lines, 0, 1),
        np.swapaxes(_sample_floor(sampler, candidates), 0, 1),
        _compute_context_features(spectra, candidates, shaft, expected, is_rotating),
    ]
    shape = candidates.fundamental.shape
    features = np.concatenate([group.reshape(-1, *shape) for group in groups], dtype=np.float32)
    return np.ascontiguousarray(np.moveaxis(features, 0, -1))


def _describe_geometry(bearing: Bearing) -> tuple[list[float], list[float], list[bool]]:
    """Return each part's order, the rotating race's sideband order, and a mask of that race."""
    spacings = get_sideband_orders(bearing, _TOLERANCE)
    race = "inner" if "inner" in spacings else "outer"
    orders = [bearing.fault_orders[part] for part in PARTS]
    return orders, [spacings[race]], [part == race for part in PARTS]


def _find_candidates(sampler: _LineSampler, expected: np.ndarray, shaft: np.ndarray) -> _Candidates:
    """Return the five most prominent families near each part's ``expected`` frequency."""
    spectra = sampler.spectra
    item = np.arange(len(expected))[:, None, None]
    # Offsets range from -1 to 1, in steps that suit an item's highest frequency. An item that needs
    # fewer steps than another repeats its end values.
    n_steps = _TOLERANCE / _CANDIDATE_STEP_BINS * expected.max(axis=(1, 2))
    n_steps = np.clip(n_steps, *_CANDIDATE_STEP_RANGE).astype(int)
    offsets = (np.arange(-n_steps.max(), n_steps.max() + 1) / n_steps[:, None]).clip(-1, 1)[:, None]
    trials = expected * (1 + _TOLERANCE * offsets)

    # (view, band, harmonic, item, part, trial)
    harmonics = np.multiply.outer(HARMONICS, trials)
    sharp = sampler.sample_significance(item, harmonics, _LINE_WIDTH)
    shaft_distance = compute_distance_to_multiple(harmonics, shaft)
    is_off_shaft = shaft_distance > _SHAFT_LEAKAGE_BINS + _LINE_WIDTH * harmonics
    broad = sampler.sample_significance(
        item, np.multiply.outer(HARMONICS[:2], expected), _PEAK_WIDTH
    )

    # (view, band, item, part, trial). The first harmonic has double weight.
    def score_family(lines: np.ndarray) -> np.ndarray:
        return sum_harmonics(lines, axis=2) + lines[:, :, 0]

    off_shaft = score_family(sharp * is_off_shaft)
    broad_peak = broad[:, :, 0] + broad[:, :, 1] / 2

    is_passed = spectra.select_passing_bands(expected * spectra.bin_hz, _BAND_DEVIATIONS)
    penalty = _NARROW_BAND_PENALTY * ~np.moveaxis(is_passed, -1, 0) + _OFFSET_PENALTY * offsets**2
    is_upper = (np.arange(len(spectra.carrier_hz)) < _N_UPPER_BANDS)[:, None, None, None]
    scores = [
        # Away from the shaft's harmonics: in the upper bands of each view, and in the lower bands.
        off_shaft[PLAIN] - (penalty + _EXCLUSION_PENALTY * ~is_upper),
        off_shaft[PREWHITENED] - (penalty + _EXCLUSION_PENALTY * ~is_upper),
        off_shaft.max(axis=0) - (penalty + _EXCLUSION_PENALTY * is_upper),
        # The best overall, and the best broad peak at exactly the expected frequency.
        score_family(sharp).max(axis=0) - penalty,
        broad_peak.max(axis=0) - (penalty + _EXCLUSION_PENALTY * (offsets != 0)),
    ]
    best = [
        np.moveaxis(score, 0, 2).reshape(*expected.shape[:2], -1).argmax(-1) for score in scores
    ]
    band, trial = np.divmod(np.stack(best, axis=-1), trials.shape[-1])
    fundamental = np.take_along_axis(trials, trial, axis=-1)
    return _Candidates(np.broadcast_to(item, band.shape), band, fundamental)


def _sample_related_lines(
    sampler: _LineSampler,
    candidates: _Candidates,
    shaft: np.ndarray,
    race: np.ndarray,
    cage: np.ndarray,
) -> np.ndarray:
    """Sample each candidate's harmonics and sidebands, and the related shaft and cage lines."""
    item, band, fundamental = candidates

    def sample_centres(*centres: np.ndarray, width: float = _LINE_WIDTH) -> np.ndarray:
        stacked = np.stack([np.broadcast_to(centre, fundamental.shape) for centre in centres])
        return sampler.sample_lines(item, band, np.abs(stacked), width)

    def average_pairs(*pairs: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
        lower, upper = zip(*pairs, strict=True)
        return (sample_centres(*lower) + sample_centres(*upper)) / 2

    shaft_harmonics = [np.round(k * fundamental / shaft) * shaft for k in (1, 2, 3)]
    groups = [
        # Harmonics and half orders, then broad peaks.
        sample_centres(*(k * fundamental for k in (*HARMONICS, 0.5, 1.5))),
        sample_centres(*(k * fundamental for k in (1, 2, 3, 0.5)), width=_PEAK_WIDTH),
        # Sidebands, and the shaft and cage lines that cause them.
        sample_centres(fundamental - race, fundamental + race, shaft, cage),
        average_pairs(
            (2 * fundamental - race, 2 * fundamental + race),
            (fundamental - 2 * race, fundamental + 2 * race),
            (fundamental - cage, fundamental + cage),
            (2 * fundamental - cage, 2 * fundamental + cage),
            (2 * shaft, 3 * shaft),
            (2 * cage, 3 * cage),
            (shaft_harmonics[0] - shaft, shaft_harmonics[0] + shaft),
        ),
        # The nearest shaft harmonics, which may be the source of the candidate's lines.
        sample_centres(*shaft_harmonics),
    ]
    return np.concatenate(groups, axis=1)


def _sample_all_bands(sampler: _LineSampler, candidates: _Candidates) -> np.ndarray:
    """Average two harmonics over the upper and over the lower bands. Impacts are broadband."""
    harmonics = np.multiply.outer(HARMONICS[:2], candidates.fundamental)
    lines = sampler.sample_lines(candidates.item, None, harmonics)
    upper, lower = lines[:, :_N_UPPER_BANDS], lines[:, _N_UPPER_BANDS:]
    return np.stack([upper.mean(axis=(1, 2)), lower.mean(axis=(1, 2))], axis=1)


def _sample_denser_families(sampler: _LineSampler, candidates: _Candidates) -> np.ndarray:
    """Score the family at ``fundamental / n``, with the maximum over each group of divisors n."""
    item, band, fundamental = (field.ravel() for field in candidates)
    # Only resolvable families are sampled. A short window has few.
    row, column = np.nonzero(fundamental / _DIVISORS[:, None] > _RESOLUTION_BINS)
    item, band, fundamental, n = item[column], band[column], fundamental[column], _DIVISORS[row]

    # The denser family's first line, and its lines next to the candidate's first harmonics.
    multiples = [np.ones_like(n), n - 1, n + 1, 2 * n - 1, 2 * n + 1, 3 * n - 1]
    total, minimum = 0.0, np.inf
    for multiple in multiples:
        lines = sampler.sample_lines(item, band, fundamental * (multiple / n))
        total, minimum = total + lines, np.minimum(minimum, lines)

    # Sidebands coincide with some of these lines, but only a true family has all of them.
    scores = np.zeros((len(lines), len(_DIVISORS), candidates.fundamental.size), dtype=np.float32)
    scores[:, row, column] = (total / len(multiples) + minimum) / 2
    groups = np.split(scores, _DIVISOR_GROUP_STARTS[1:] - _DIVISORS[0], axis=1)
    best = np.stack([group.max(axis=1) for group in groups], axis=1)
    return best.reshape(*best.shape[:2], *candidates.fundamental.shape)


def _sample_floor(sampler: _LineSampler, candidates: _Candidates) -> np.ndarray:
    """Sample the floor's level relative to Gaussian noise, and its ripple. Bursts raise both."""
    item, band, fundamental = candidates
    centres = np.multiply.outer(_FLOOR_MULTIPLES, fundamental)
    log_power, count = sampler.sample_log_power(item, band, centres, _FLOOR_WIDTH * fundamental)
    # The mean logarithm of noise power is below the logarithm of its mean by Euler's constant.
    log_gaussian = (np.log(sampler.spectra.gaussian_floor) - np.euler_gamma).astype(np.float32)
    level = np.where(count > 0, log_power - log_gaussian[band], 0).clip(*_FLOOR_LOG_RANGE)
    ripple = 2 * level[:, 1:-1] - level[:, :-2] - level[:, 2:]
    ripple *= np.sqrt(count[1:-1] / (count[1:-1] + _RIPPLE_SHRINKAGE_BINS))
    return np.concatenate([level[:, ::4] / 2, ripple], axis=1)


def _compute_context_features(
    spectra: ModulationSpectra,
    candidates: _Candidates,
    shaft: np.ndarray,
    expected: np.ndarray,
    is_rotating: np.ndarray,
) -> np.ndarray:
    """Return the features that qualify the lines. The literals only scale each to about 1."""
    item, band, fundamental = candidates
    carrier = spectra.carrier_hz[band] / spectra.bin_hz
    shaft_harmonic = np.round(fundamental / shaft) * shaft
    density = spectra.band_power / spectra.carrier_hz
    relative_density = density / density.max(axis=1, keepdims=True)
    power_fraction = spectra.band_power / spectra.band_power.sum(axis=1, keepdims=True)
    max_depth = np.arcsinh(np.sqrt(spectra.power[..., _N_LOAD_BINS:].max(axis=-1)) / _UNIT_DEPTH)
    features = [
        # The frequency resolution and the bandwidth.
        np.log(shaft / 50) / 2,
        np.log(fundamental / 100) / 2,
        np.log(carrier / fundamental / 20),
        # The candidate's distance from the part's order, and from the nearest shaft harmonic.
        np.abs(fundamental / expected - 1) / _TOLERANCE,
        np.arcsinh(np.abs(fundamental - shaft_harmonic)) / 2,
        np.arcsinh(np.abs(fundamental / np.maximum(shaft_harmonic, 1) - 1) * 200) / 2,
        # The band: its index, its tones and noise, its relative power and its maximum depth.
        band / 4,
        np.log(spectra.tone_weight)[item, band],
        np.log(relative_density + 1e-6)[item, band] / 4,
        np.log(power_fraction + 1e-6)[item, band] / 4,
        max_depth[item, PLAIN, band],
        max_depth[item, PREWHITENED, band],
        # Whether the part is the rotating race.
        is_rotating,
    ]
    return np.stack([np.broadcast_to(feature, fundamental.shape) for feature in features])


# Features of many windows: each at its own speed, in chunks, and cached

# Samples per chunk: enough to amortise Python's overhead, and few enough for the CPU cache.
_CHUNK_SAMPLES = 2**18
# Tracked windows are resampled to the nearest speed on a grid with this ratio, so that many can be
# measured at once. Their lines keep their orders, and only the bin width differs, by up to 2%.
_SPEED_GRID_RATIO = 1.04
# Relabeling and cross-validation fit the same windows many times.
_feature_cache: WeakKeyDictionary[Recording, dict[Any, np.ndarray]] = WeakKeyDictionary()
_THREAD_POOLS = ThreadpoolController()

# Maps samples (window, channel, sample), the sample rate, the speed in Hz, each channel's bearing
# and the windows' angles to features (window, channel, feature).
FeatureFunction = Callable[[np.ndarray, float, Any, Any, np.ndarray | None], np.ndarray]


class _OperatingPoint(NamedTuple):
    """What windows in one chunk have in common. Without a speed they are measured in Hz."""

    shaft_hz: float | None = None
    bearings: Any = None
    is_tracked: bool = False


def compute_order_features(
    X: Windows | np.ndarray,
    *,
    in_orders: bool,
    fs: float,
    tracking: bool = True,
    measure: FeatureFunction = compute_engineered_features,
) -> np.ndarray:
    """Compute each window's modulation features, which are independent of the signal's level.

    Parameters
    ----------
    X : Windows, or an array (window, channel, sample)
    in_orders : bool
        Measure at the bearings' fault orders. Every window then needs a speed and bearings.
    fs : float
        The sample rate in Hz.
    tracking : bool
        If a recording's speed varies, measure each window in shaft angle, at its own speed.
    measure : FeatureFunction
        It must be hashable, since it is part of the cache key.

    Returns
    -------
    array, (window, channel, feature)
    """

    def measure_chunk(job: tuple[np.ndarray, _OperatingPoint]) -> np.ndarray:
        rows, (shaft_hz, bearings, is_tracked) = job
        chunk: Any = X[rows]
        angles = compute_window_angles(chunk, shaft_hz) if shaft_hz and is_tracked else None
        return measure(np.asarray(chunk), fs, shaft_hz, bearings, angles)

    all_rows = np.arange(len(X))
    if not isinstance(X, Windows):
        jobs = [(rows, _OperatingPoint()) for rows in _split_into_chunks(all_rows, X)]
        return np.concatenate(map_threaded(measure_chunk, jobs, _CHUNK_SAMPLES))

    caches = [_feature_cache.setdefault(X.recordings[index], {}) for index in X.recording]
    keys: list[Any] = [None] * len(X)
    jobs = []
    groups = (
        _group_by_operating_point(X, tracking) if in_orders else [(all_rows, _OperatingPoint())]
    )
    for rows, point in groups:
        for row in rows.tolist():
            keys[row] = (_make_window_key(X, row, point), fs, measure)
        missing = np.array([row for row in rows if keys[row] not in caches[row]], dtype=int)
        jobs += [(chunk, point) for chunk in _split_into_chunks(missing, X)]

    n_missing = sum(len(rows) for rows, _ in jobs)
    samples_per_job = n_missing * X.shape[1] * X.length / max(len(jobs), 1)
    # BLAS threads would compete with these, and double the time by spinning between calls.
    with _THREAD_POOLS.limit(limits=1, user_api="blas"):
        results = map_threaded(measure_chunk, jobs, samples_per_job)
    for (rows, _), features in zip(jobs, results, strict=True):
        for row, window_features in zip(rows, features, strict=True):
            caches[row][keys[row]] = window_features
    return np.array([cache[key] for cache, key in zip(caches, keys, strict=True)])


def group_by_kinematics(windows: Windows) -> Iterator[tuple[np.ndarray, float | None, Any]]:
    """Yield the indices of windows with equal stated speeds and bearings, with both values.

    The speed is in Hz. Both values are None if either is missing.
    """
    groups: dict[tuple[float | None, Any], list[int]] = {}
    for index in np.unique(windows.recording):
        rpm, bearings = windows.recordings[index].rpm, windows.recordings[index].bearings
        key = (rpm / 60, bearings) if rpm and all(bearings) else (None, None)
        groups.setdefault(key, []).append(index)
    for (shaft_hz, group_bearings), indices in groups.items():
        yield np.flatnonzero(np.isin(windows.recording, indices)), shaft_hz, group_bearings


def _group_by_operating_point(
    X: Windows, tracking: bool
) -> Iterator[tuple[np.ndarray, _OperatingPoint]]:
    """Yield the indices of windows that can be measured together, with their operating point."""
    if not tracking:
        for rows, stated_hz, bearings in group_by_kinematics(X):
            yield rows, _OperatingPoint(stated_hz, bearings)
        return
    speeds, is_tracked = compute_window_speeds(X)
    grid_steps = np.round(np.log(speeds) / np.log(_SPEED_GRID_RATIO))
    tracked_rows: dict[_OperatingPoint, list[int]] = {}
    for rows, stated_hz, bearings in group_by_kinematics(X):
        yield rows[~is_tracked[rows]], _OperatingPoint(stated_hz, bearings)
        for row in rows[is_tracked[rows]]:
            grid_hz = float(_SPEED_GRID_RATIO ** grid_steps[row])
            point = _OperatingPoint(grid_hz, bearings, is_tracked=True)
            tracked_rows.setdefault(point, []).append(row)
    for point, members in tracked_rows.items():
        yield np.array(members), point


def _make_window_key(X: Windows, row: int, point: _OperatingPoint) -> tuple[Any, ...]:
    """Return a key that identifies the window at ``row`` within its recording's cache."""
    index = int(X.recording[row])
    # Added noise is seeded with the recording's index in the data set.
    noise = (X.noise, index) if X.noise else None
    trace = get_speed_trace(X.recordings[index]) if point.is_tracked else None
    return int(X.start[row]), X.length, noise, point, trace


def _split_into_chunks(rows: np.ndarray, X: Windows | np.ndarray) -> list[np.ndarray]:
    if not len(rows):
        return []
    n_chunks = math.ceil(len(rows) * X.shape[1] * X.shape[2] / _CHUNK_SAMPLES)
    return np.array_split(rows, min(n_chunks, len(rows)))
