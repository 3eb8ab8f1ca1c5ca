"""Detect persistent changes in a series of snapshots, causally.

Each snapshot is compared with the earlier ones and gives a vote from -1 to 1. The votes enter a
one-sided cumulative sum (CUSUM), which ignores a single outlier and accumulates weak evidence.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from faultlib.core.labels import PARTS
from faultlib.core.levels import find_common_units, get_conversion_factors, is_convertible
from faultlib.core.units import parse_number_candidates
from faultlib.monitoring.indicators import (
    ACCELERATION,
    INDICATORS,
    KURTOSIS,
    RMS,
    VELOCITY,
    is_vibration_unit,
)
from faultlib.monitoring.summary import FAULT_PROBABILITY, RecordingSummary

# The number of snapshots in a baseline. With fewer, one transient or one light load would set it.
BASELINE_SNAPSHOTS = 5
# The sum that confirms a change: three full votes, or more partial ones.
CONFIRMATION_VOTES = 3
# The sum is capped, so that a few healthy snapshots after a repair end the change.
_MAX_VOTE_SUM = 5.0
# A confirmed change ends when the sum falls to this, which gives hysteresis.
_END_VOTE_SUM = 1.5

# The smallest level ratio that counts as a rise: 3 dB, or twice the power.
MIN_RISE = 1.4
# 6 dB, which is more than normal variations of the operating conditions explain.
SHARP_RISE = 2.0
# The first fifth of a series gives the machine's normal range of levels.
_EARLY_DIVISOR = 5
# Tukey's fence lies this many interquartile ranges above the upper quartile.
_FENCE_FACTOR = 1.5
# A limit lies at least this many standard deviations of the scatter above its baseline.
_SCATTER_DEVIATIONS = 3.0
# The median absolute difference of two independent normal values, in standard deviations.
_MEDIAN_ABSOLUTE_DIFFERENCE = 0.954

# From this probability on, a part votes for a fault. Healthy bearings have faint lines too, but
# stay below it on average.
SUSPECT_PROBABILITY = 0.25
# The vote at probability 0. Its magnitude is below the 1 of a named part, because missed weak
# faults are more frequent than false alarms.
_NO_FAULT_VOTE = -0.7
# Faint lines vote 1 where they are significant, and this where they are not. The sum then grows if
# they show in one snapshot of four; noise does so in one of hundreds.
_INSIGNIFICANT_VOTE = -0.3
# Faint lines are new if at most this fraction of the earlier snapshots has them, and the increase
# has a p-value below `_MAX_P_VALUE`.
_MAX_EARLIER_FRACTION = 0.1
_MAX_P_VALUE = 0.01

# Relative tolerances within one operating point. A level grows with about the square of the speed,
# and a sample rate that is derived from a time column is inexact.
_SPEED_TOLERANCE, _RATE_TOLERANCE, _LOAD_TOLERANCE = 0.07, 0.1, 0.1
# Away from a resonance, no level grows faster than this power of the speed.
_MAX_SPEED_EXPONENT = 3


class ConfirmedChange(NamedTuple):
    """A confirmed change of one indicator, or of one part's lines, in one channel.

    ``name`` is that of the indicator or part. ``first`` and ``last`` are the offsets in the series
    of the first and the last snapshot that vote for the change.
    """

    channel: int
    name: str
    first: int
    last: int
    is_ongoing: bool


class SeriesAnalysis:
    """The levels, limits and confirmed changes of one bearing's series.

    Every table has a row for each snapshot, and the columns (channel, indicator or part).

    Parameters
    ----------
    snapshots : sequence of RecordingSummary
        In time order, without those of a stopped machine.
    channels : list of int
        The bearing's channels.

    Attributes
    ----------
    levels, baselines, limits : DataFrame
        The trended indicators, and the baseline and limit that the earlier snapshots give each.
    probabilities : DataFrame
        Each part's probability of being faulty.
    rises : list of ConfirmedChange
        The ongoing rises of the indicators, earliest first.
    faults : list of ConfirmedChange
        The confirmed faults of the parts, including those that have ended.
    faint_lines : list of ConfirmedChange
        Ongoing significant lines of any strength that earlier snapshots did not have.
    """

    def __init__(self, snapshots: Sequence[RecordingSummary], channels: list[int]) -> None:
        self._snapshots = snapshots
        self.levels = _select_trended_levels(snapshots, channels)
        # An RMS that is trended in the files' own unit is comparable only within one quantity.
        self._requires_same_quantities = any(name == RMS for _, name in self.levels.columns)
        operating_points = self._assign_operating_points()

        log_levels = np.log(self.levels.where(self.levels > 0))
        log_baselines, log_limits = compute_limits(log_levels, operating_points)
        self.baselines, self.limits = np.exp(log_baselines), np.exp(log_limits)
        level_votes = compute_level_votes(log_levels, log_baselines, log_limits)
        rises = detect_changes(level_votes, operating_points=operating_points)
        self.rises = [rise for rise in rises if rise.is_ongoing]

        columns = pd.MultiIndex.from_product([channels, PARTS])

        def build_part_table(name: str) -> pd.DataFrame:
            values = stack_lines(snapshots, channels, name).reshape(len(snapshots), -1)
            return pd.DataFrame(values, columns=columns)

        self.probabilities = build_part_table("probability")
        part_votes = np.interp(
            self.probabilities, [0, SUSPECT_PROBABILITY, FAULT_PROBABILITY], [_NO_FAULT_VOTE, 0, 1]
        )
        # Lines fade as a spall spreads, so a fault does not end while a level is above its limit.
        self.faults = detect_changes(
            pd.DataFrame(part_votes, columns=columns),
            is_sustained=(level_votes > 0).any(axis=1).to_numpy(),
        )

        significant = build_part_table("significant").where(self.probabilities.notna())
        self.faint_lines = [
            change
            for change in detect_changes(significant.mask(significant == 0, _INSIGNIFICANT_VOTE))
            if change.is_ongoing and _has_new_lines(significant, change, operating_points)
        ]

    @cached_property
    def ratios(self) -> pd.DataFrame:
        """RMS and velocity divided by their baselines. Kurtosis is no amplitude, and is omitted."""
        return drop_kurtosis(self.levels / self.baselines)

    @cached_property
    def is_above_limit(self) -> np.ndarray:
        """For each cell of `ratios`, whether it exceeds its limit; False where there is none."""
        return drop_kurtosis(self.levels > self.limits).to_numpy(bool)

    def find_unexplained_rise(self) -> float | None:
        """Return the latest RMS over that of the first snapshots, at another speed or load.

        Return None unless the ratio is larger than the change of speed and load explains.
        """
        latest = self._snapshots[-1]
        rms = select_rms(self.levels).to_numpy()
        ratios = []
        unexplained_count = 0
        for early, early_rms in zip(self._snapshots[:BASELINE_SNAPSHOTS], rms, strict=False):
            if self._is_same_operating_point(latest, early):
                continue
            if not (self._is_same_acquisition(latest, early) and early_rms.all()):
                continue
            ratio = np.fmax.reduce(rms[-1] / early_rms, initial=0)
            ratios.append(ratio)
            if ratio > SHARP_RISE * _compute_max_expected_rise(early, latest):
                unexplained_count += 1
        return float(np.median(ratios)) if unexplained_count > BASELINE_SNAPSHOTS / 2 else None

    def find_early_rise(self) -> tuple[int, float] | None:
        """Find a sharp rise that came before there was a baseline, and so became the baseline.

        Return the offset of its first snapshot, and the RMS baseline over the RMS before the rise.
        """
        offsets = [
            offset
            for offset, snapshot in enumerate(self._snapshots)
            if self._is_same_operating_point(self._snapshots[-1], snapshot)
        ]
        rms = select_rms(self.levels).to_numpy()[offsets]
        baseline = select_rms(self.baselines).to_numpy()[-1]
        limit = select_rms(self.limits).to_numpy()[-1]
        # A snapshot is low if the baseline exceeds it by a sharp rise and beyond the scatter.
        is_low = (rms > 0) & (rms * np.fmax(limit / baseline, SHARP_RISE) < baseline)
        low_counts = is_low.argmin(axis=0)
        # A machine that returns to its first level has two operating modes, and no rise.
        low_counts[is_low.sum(axis=0) > low_counts] = 0
        if not low_counts.any():
            return None
        column = low_counts.argmax()
        low_count = low_counts[column]
        return offsets[low_count], float(baseline[column] / rms[:low_count, column].mean())

    def _assign_operating_points(self) -> np.ndarray:
        """Return an id for each snapshot, equal for snapshots whose levels are comparable."""
        representatives: list[RecordingSummary] = []
        point_ids = []
        for snapshot in self._snapshots:
            for point_id, representative in enumerate(representatives):
                if self._is_same_operating_point(representative, snapshot):
                    point_ids.append(point_id)
                    break
            else:
                point_ids.append(len(representatives))
                representatives.append(snapshot)
        return np.array(point_ids)

    def _is_same_operating_point(self, a: RecordingSummary, b: RecordingSummary) -> bool:
        return (
            math.isclose(a.rpm or 0, b.rpm or 0, rel_tol=_SPEED_TOLERANCE)
            and self._is_same_acquisition(a, b)
            and all(_is_same_load(*loads) for loads in _pair_loads(a, b))
        )

    def _is_same_acquisition(self, a: RecordingSummary, b: RecordingSummary) -> bool:
        return (
            is_similar_rate(a.fs, b.fs)
            and len(a.channels) == len(b.channels)
            and (not self._requires_same_quantities or _has_same_quantities(a, b))
        )


def _has_same_quantities(a: RecordingSummary, b: RecordingSummary) -> bool:
    """Return whether each channel's unit in `a` can be converted to its unit in `b`."""
    return a.units == b.units or all(
        is_convertible(a.get_unit(channel), b.get_unit(channel))
        for channel in range(len(a.channels))
    )


# Limits, votes and the cumulative sum


def compute_limits(
    log_levels: pd.DataFrame, operating_points: np.ndarray
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Compute each level's baseline and limit from the earlier levels at its operating point.

    Parameters
    ----------
    log_levels : DataFrame, shape (snapshot, indicator)
        Natural logarithms.
    operating_points : int ndarray, shape (snapshot,)

    Returns
    -------
    log_baselines, log_limits : DataFrame, shape (snapshot, indicator)
        A baseline is NaN for an operating point's first snapshot, and a limit for its first five.
    """
    baselines, limits = np.full((2, *log_levels.shape), np.nan)
    for point_id in np.unique(operating_points):
        rows = np.flatnonzero(operating_points == point_id)
        values = pd.DataFrame(log_levels.to_numpy()[rows])
        earlier = values.shift()
        median = earlier.expanding().median().to_numpy()
        if len(rows) <= BASELINE_SNAPSHOTS:
            baselines[rows] = median
            continue
        # The running minimum of the median follows a bearing's run-in, but no upward drift.
        has_baseline = earlier.notna().cumsum() >= BASELINE_SNAPSHOTS
        min_median = np.fmin.accumulate(np.where(has_baseline, median, np.nan), axis=0)
        baselines[rows] = np.where(np.isnan(min_median), median, min_median)

        lower, upper = (values.expanding().quantile(q).to_numpy() for q in (0.25, 0.75))
        last_early = np.maximum(np.arange(len(rows)) // _EARLY_DIVISOR, BASELINE_SNAPSHOTS) - 1
        early_range = (upper + _FENCE_FACTOR * (upper - lower))[last_early] - min_median
        # Successive differences measure the scatter regardless of steps and drift.
        median_difference = earlier.diff().abs().expanding().median().to_numpy()
        scatter = median_difference / _MEDIAN_ABSOLUTE_DIFFERENCE
        margin = np.fmax(
            _SCATTER_DEVIATIONS * scatter, np.minimum(early_range, math.log(SHARP_RISE))
        )
        limits[rows] = min_median + np.fmax(margin, math.log(MIN_RISE))
    return (
        pd.DataFrame(baselines, log_levels.index, log_levels.columns),
        pd.DataFrame(limits, log_levels.index, log_levels.columns),
    )


def compute_level_votes(
    levels: pd.DataFrame, baselines: pd.DataFrame, limits: pd.DataFrame
) -> pd.DataFrame:
    """Vote 1 above the limit, from 0 at the limit to -1 at the baseline; NaN without a limit."""
    level, baseline, limit = levels.to_numpy(), baselines.to_numpy(), limits.to_numpy()
    below_limit = np.maximum((level - limit) / (limit - baseline), -1)
    return pd.DataFrame(np.where(level > limit, 1.0, below_limit), levels.index, levels.columns)


def detect_changes(
    votes: pd.DataFrame,
    *,
    operating_points: np.ndarray | None = None,
    is_sustained: np.ndarray | None = None,
) -> list[ConfirmedChange]:
    """Return the changes that the cumulative sum of each column confirms, earliest first.

    Parameters
    ----------
    votes : DataFrame, shape (snapshot, (channel, name))
        From -1 to 1. NaN is skipped.
    operating_points : int ndarray, shape (snapshot,), optional
        An operating point that first occurs during a change has no healthy baseline. Its votes are
        skipped until that change ends.
    is_sustained : bool ndarray, shape (snapshot,), optional
        Where other evidence prevents a confirmed change from ending.

    Examples
    --------
    >>> votes = pd.DataFrame({(0, "rms"): [-1, 1, -1, -1, 0.5, 0.5, -0.2, 0.6, 0.9, 0.8]})
    >>> detect_changes(votes)
    [ConfirmedChange(channel=0, name='rms', first=4, last=9, is_ongoing=True)]
    """
    changes = [
        ConfirmedChange(channel, name, *interval)
        for (channel, name), column in zip(votes.columns, votes.to_numpy().T, strict=True)
        for interval in _run_cusum(column, operating_points, is_sustained)
    ]
    return sorted(changes, key=lambda change: change.first)


def _run_cusum(
    votes: np.ndarray, operating_points: np.ndarray | None, is_sustained: np.ndarray | None
) -> list[tuple[int, int, bool]]:
    """Return (first, last, is_ongoing) for each change that one column of votes confirms."""
    if votes[votes > 0].sum() < CONFIRMATION_VOTES:
        return []
    intervals = []
    vote_sum = 0.0
    first = last = 0
    is_confirmed = False
    points_with_baseline = set()
    for i, vote in enumerate(votes.tolist()):
        point_id = None if operating_points is None else operating_points[i]
        if not is_confirmed:
            points_with_baseline.add(point_id)
        if np.isnan(vote) or point_id not in points_with_baseline:
            continue
        if is_confirmed and vote < 0 and is_sustained is not None and is_sustained[i]:
            continue
        if vote > 0:
            last = i
            if vote_sum == 0:
                first = i
        vote_sum = min(max(vote_sum + vote, 0.0), _MAX_VOTE_SUM)
        if vote_sum >= CONFIRMATION_VOTES:
            is_confirmed = True
        elif is_confirmed and vote_sum <= _END_VOTE_SUM:
            intervals.append((first, last, False))
            vote_sum = 0.0
            is_confirmed = False
    if is_confirmed:
        intervals.append((first, last, True))
    return intervals


def _has_new_lines(
    significant: pd.DataFrame, change: ConfirmedChange, operating_points: np.ndarray
) -> bool:
    """Test whether the lines are significant more often from `change` on, by Fisher's exact test.

    Only operating points that occur on both sides count, since a new one may reveal old lines.
    """
    shared = np.intersect1d(operating_points[: change.first], operating_points[change.first :])
    flags = significant[change.channel, change.name][np.isin(operating_points, shared)].dropna()
    before, after = flags[flags.index < change.first], flags[flags.index >= change.first]
    if len(before) < BASELINE_SNAPSHOTS or before.sum() > _MAX_EARLIER_FRACTION * len(before):
        return False
    from scipy.stats import fisher_exact  # slow to import, and rarely needed

    counts = [[(group == 1).sum(), (group == 0).sum()] for group in (before, after)]
    return bool(fisher_exact(counts, alternative="less").pvalue < _MAX_P_VALUE)


# Operating points


def is_similar_rate(fs_a: float, fs_b: float) -> bool:
    """Return whether two sample rates cover about the same band."""
    return math.isclose(fs_a, fs_b, rel_tol=_RATE_TOLERANCE)


def _compute_max_expected_rise(before: RecordingSummary, after: RecordingSummary) -> float:
    """Return the largest level ratio that the change of speed and load explains; inf if unknown."""
    if bool(before.rpm) != bool(after.rpm):
        return math.inf
    speed_ratio = after.rpm / before.rpm if before.rpm and after.rpm else 1
    factor = max(speed_ratio, 1) ** _MAX_SPEED_EXPONENT
    for loads in _pair_loads(before, after):
        if _is_same_load(*loads):
            continue
        a, b = map(_parse_load, loads)
        if not (a and b and a / b > 0):
            return math.inf
        # Gears rattle at a light load, so the level may rise when the load changes either way.
        factor *= max(a / b, b / a)
    return factor


def _pair_loads(a: RecordingSummary, b: RecordingSummary) -> list[tuple[str, str]]:
    """Return both snapshots' values for each load column that both have."""
    return [(a.load[name], b.load[name]) for name in a.load if name in b.load]


def _is_same_load(load_a: str, load_b: str) -> bool:
    """Compare two loads as numbers if both are numeric, and otherwise as text."""
    a, b = _parse_load(load_a), _parse_load(load_b)
    if a is None or b is None:
        return load_a == load_b
    return math.isclose(a, b, rel_tol=_LOAD_TOLERANCE)


def _parse_load(load: str) -> float | None:
    candidates = parse_number_candidates(load.rstrip("% "))
    return candidates[0] if candidates else None


# Tables over snapshots


def stack_indicators(snapshots: Sequence[RecordingSummary], channels: list[int]) -> np.ndarray:
    """Return the indicators of `channels`, shape (snapshot, channel, indicator).

    A channel's RMS is converted to the latest of its units that measures the same quantity.
    """
    indicators = _stack_channels([snapshot.indicators for snapshot in snapshots], channels)
    for column, channel in enumerate(channels):
        units = [snapshot.get_unit(channel) for snapshot in snapshots]
        latest_units = find_common_units(reversed(units))
        factors = get_conversion_factors(units, [latest_units[unit] for unit in units])
        indicators[:, column, INDICATORS.index(RMS)] *= factors
    return indicators


def stack_lines(
    snapshots: Sequence[RecordingSummary], channels: list[int], name: str
) -> np.ndarray:
    """Return ``lines[name]`` of `channels`, shape (snapshot, channel, part)."""
    return _stack_channels([snapshot.lines[name] for snapshot in snapshots], channels)


def _stack_channels(arrays: list[np.ndarray], channels: list[int]) -> np.ndarray:
    """Stack `channels` of (channel, column) arrays into (snapshot, channel, column).

    A channel that a snapshot lacks is NaN.
    """
    values = np.full((len(arrays), max(channels) + 1, arrays[0].shape[1]), np.nan)
    for row, array in zip(values, arrays, strict=True):
        row[: len(array)] = array[: len(row)]
    return values[:, channels]


def drop_kurtosis(table: pd.DataFrame) -> pd.DataFrame:
    """Keep the RMS and velocity columns of a table with the columns (channel, indicator)."""
    return table.loc[:, [name != KURTOSIS for _, name in table.columns]]


def select_rms(table: pd.DataFrame) -> pd.DataFrame:
    """Keep each channel's RMS column, which is in m/s² or in the files' unit."""
    return table.loc[:, [name in (ACCELERATION, RMS) for _, name in table.columns]]


def _select_trended_levels(
    snapshots: Sequence[RecordingSummary], channels: list[int]
) -> pd.DataFrame:
    """Return RMS, velocity and kurtosis of the channels with a vibration unit, or else of all."""
    vibration_channels = [c for c in channels if is_vibration_unit(snapshots[-1].get_unit(c))]
    columns = {}
    for channel in vibration_channels or channels:
        values = stack_indicators(snapshots, [channel])[:, 0]
        indicators = dict(zip(INDICATORS, values.T, strict=True))
        is_calibrated = np.sum(~np.isnan(indicators[ACCELERATION])) == np.sum(indicators[RMS] > 0)
        for name in (ACCELERATION if is_calibrated else RMS, VELOCITY, KURTOSIS):
            columns[channel, name] = indicators[name]
    return pd.DataFrame(columns).dropna(axis=1, how="all")
