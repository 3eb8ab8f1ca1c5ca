"""The sample rate and the gaps of a recording, from time columns, counters and file metadata."""

from dataclasses import dataclass, field
from decimal import Decimal
from enum import IntEnum
from itertools import chain
from typing import NamedTuple

import numpy as np

from faultlib.core.units import get_unit_scale
from faultlib.core.validation import InputError, format_count, format_list
from faultlib.io import shapes
from faultlib.io.columns import (
    MIN_UNITLESS_RATE,
    TIME_UNIT_SCALES,
    Roles,
    find_counters,
    find_time_columns,
    get_tags,
)
from faultlib.io.content import BlockStart, Column, FileContent, Gap
from faultlib.io.metadata import Metadata
from faultlib.io.names import normalize_name, separate_words
from faultlib.io.options import ALL_BURSTS, GIVEN, ReadOptions

# Relative tolerance within which two sample rates are the same rate, rounded differently.
_RATE_TOLERANCE = 1e-3
# Maximum relative error of a time step that is stored with six digits.
_SIX_DIGIT_ERROR = 5e-6
# Upper limit of the relative error assumed for a step with few digits, or any rate would match it.
_MAX_STEP_ERROR = 0.02
# A longer interval in s is that between recordings, since vibration is not sampled below 20 Hz.
_MAX_SAMPLING_INTERVAL = 0.05
# The highest sample rate in Hz that is inferred from times without a unit, or from "12.800 kHz".
_MAX_INFERRED_RATE = 1e7
# ADC sample rates are multiples of these values in Hz, the most likely first.
_RATE_MULTIPLES = np.array([1000, 256, 100, 10, 1, 0.5])
# The range of the relative rounding of a rate: from float32 precision to 0.1%.
_MIN_ROUNDING, _MAX_ROUNDING = 1e-7, 1e-3
# Unix times from 2001 to 2065, in s.
_MIN_UNIX_TIME, _MAX_UNIX_TIME = 1e9, 3e9

# A recording below this rate in Hz and above this duration in s is plausible only for a shaft so
# slow that a revolution has `_MIN_SAMPLES_PER_SLOW_REVOLUTION` samples. A rate that is not certain
# has stricter limits.
_SLOW_LOGGER = (100, 60)
_SLOW_UNCERTAIN_LOGGER = (MIN_UNITLESS_RATE, 30)
_MIN_SAMPLES_PER_REVOLUTION, _MIN_SAMPLES_PER_SLOW_REVOLUTION = 2, 50
# A lower speed is plausible only if the recording holds a revolution. It may be in Hz.
_LOW_RPM = 60
# A lower number without a unit may be a rate in kHz, or a shaft's speed in Hz.
_MIN_CERTAIN_RATE = 1000
# The speed of the fastest turbines and spindles.
MAX_RPM = 500_000

# If more than this fraction of the samples is missing, the file holds bursts, not one recording.
_MAX_MISSING_FRACTION = 0.25
# Times that deviate from even spacing by more than this fraction of their span have no one rate.
_MAX_DRIFT_FRACTION = 0.02
# Times that decrease at more than this fraction of the samples are unordered, not reset.
_MAX_RESET_FRACTION = 0.25
# A logger sends more than this many packets, with fewer than this many samples each on average.
_MIN_PACKET_COUNT, _MAX_PACKET_LENGTH = 10, 256
# A block may start late by this many samples due to rounding, plus this multiple of its jitter.
_BLOCK_ROUNDING_SAMPLES, _JITTER_FACTOR = 1.5, 3
# Fewer rows with the same time are a packet, or an effect of rounding.
_MIN_BURST_LENGTH = 32
# Steps whose range is below this fraction of their mean cannot contain a missing sample.
_UNIFORM_STEP_TOLERANCE = 0.4
# Without jitter or coarse rounding, a step of this multiple of the lower quartile is a gap.
_MIN_EXACT_GAP_STEPS = 1.6
# Times that are rounded to about their step have some double steps, as if samples were missing.
# Common rates such as 800 Hz and 8,192 Hz give more than this fraction of them.
_MIN_ROUNDED_STEP_FRACTION = 0.12
# Written digits are finer than a step that is this multiple of the last digit.
_MIN_DIGITS_PER_STEP = 5
# A missing sample delays all later times. A long step is a gap if this fraction of its excess
# persists, comparing the mean delay over this many steps before and after it.
_MIN_PERSISTENT_FRACTION = 0.7
_DELAY_WINDOW = 32
# The resolution of rounded times is estimated from this many adjacent steps.
_RESOLUTION_WINDOW = 5


class Rank(IntEnum):
    """The precedence of the sources of a sample rate."""

    KEYWORD = 0
    FILE = 1
    AMBIGUOUS = 2  # one of the two values of "25,600"


class Rate(NamedTuple):
    """A sample rate in Hz, its relative error, and its source for display.

    ``is_certain`` is False for a small number of which only the name says that it is a rate in Hz.
    """

    hz: float
    error: float
    source: str
    rank: Rank = Rank.FILE
    is_certain: bool = True

    def is_close(self, other: "Rate") -> bool:
        return abs(self.hz - other.hz) <= (_RATE_TOLERANCE + self.error + other.error) * self.hz


@dataclass
class Timing:
    """The sample rate of the signals, and the range of samples that is read.

    Attributes
    ----------
    rate : Rate
    sample_count : int
        The length of each signal in the file.
    rows : slice
        The samples that are read: all, or one burst.
    gaps : list of Gap
    origin : float
        The time of the first sample on the time axis of the file, in s.
    """

    rate: Rate
    sample_count: int
    rows: slice
    gaps: list[Gap] = field(default_factory=list)
    origin: float = 0.0

    @property
    def duration(self) -> float:
        """The duration of all samples in s, excluding gaps."""
        return self.sample_count / self.rate.hz

    @property
    def delay(self) -> float:
        """The time from the start of the file to the first sample that is read, in s."""
        first = self.rows.start
        missing_count = _count_missing([gap for gap in self.gaps if gap.sample <= first])
        return (first + missing_count) / self.rate.hz

    def remove_gaps(self, seconds: np.ndarray) -> np.ndarray:
        """Map times since the first sample to the time axis of the concatenated samples."""
        offsets, durations = np.transpose([Gap(0, 0), *self.gaps]) / self.rate.hz
        total_at_end = np.cumsum(durations)
        # The cumulative missing time at the start and at the end of each gap.
        missing_time = np.column_stack([total_at_end - durations, total_at_end]).ravel()
        edges = offsets.repeat(2) + missing_time
        return seconds - np.interp(seconds, edges, missing_time)

    def is_plausible(self, rpm: float | None) -> bool:
        """Return whether the rate, the duration and the speed can be those of a vibration signal.

        Otherwise one of them is probably in another unit, or is another quantity.
        """
        low_rate, long_duration = _SLOW_LOGGER if self.rate.is_certain else _SLOW_UNCERTAIN_LOGGER
        is_slow_logger = self.rate.hz < low_rate and self.duration > long_duration
        if not rpm:
            return not is_slow_logger
        minimum = (
            _MIN_SAMPLES_PER_SLOW_REVOLUTION if is_slow_logger else _MIN_SAMPLES_PER_REVOLUTION
        )
        min_rpm = min(_LOW_RPM, 60 / self.duration)
        return min_rpm <= rpm <= min(60 * self.rate.hz / minimum, MAX_RPM)


@dataclass
class _TimeColumnAnalysis:
    """The sample rates and discontinuities in the time columns and counters of the signals."""

    rates: list[Rate] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    resets: list[int] = field(default_factory=list)
    block_starts: list[BlockStart] = field(default_factory=list)


class _Spacing(NamedTuple):
    """The step of an increasing column in its own unit, and its gaps.

    ``drift`` is the range of the deviations from even spacing between gaps, in samples.
    """

    step: float
    drift: float
    gaps: list[Gap]


def determine_timing(
    content: FileContent,
    metadata: Metadata,
    roles: Roles,
    signals: list[Column],
    options: ReadOptions,
    notes: dict[str, str],
) -> Timing:
    """Return the timing of ``signals``, and add warnings to ``notes``."""
    first = signals[0]
    sample_count = len(first.values)
    times = list(dict.fromkeys(chain.from_iterable(find_time_columns(x, roles) for x in signals)))
    counters = find_counters(first, roles)
    analysis = _TimeColumnAnalysis(block_starts=first.block_starts)
    for column in counters + times:
        _analyze_time_column(column, column in times, options, analysis, notes)

    rates = analysis.rates + find_named_rates(metadata, signals + times, _MAX_SAMPLING_INTERVAL)
    if first.step:
        declared = convert_step_to_rate(first.step, "channel metadata")
        # A format that declares both a step and a time column may round the step.
        rates = [declared, *analysis.rates] if first.times else [declared]
    if options.fs:
        rates.append(Rate(options.fs, 0, GIVEN, Rank.KEYWORD))
    if not rates:
        raise _create_missing_rate_error(metadata, times)
    rate = _choose_rate(rates, notes)

    # With a time column, it tells whether empty rows are missing samples or only spacing.
    empty_rows = [] if counters + times else content.empty_rows
    gaps = analysis.gaps or _find_block_gaps(analysis.block_starts, rate.hz) or empty_rows
    edges = [0, *sorted({*analysis.resets, *dict(gaps)}), sample_count]
    if options.burst in (None, ALL_BURSTS):
        rows = slice(0, sample_count)
        _check_gaps(gaps, edges, options.burst, notes)
    else:
        rows = _select_burst(edges, int(options.burst))
        notes.pop("gap in time", None)
    return Timing(rate, sample_count, rows, gaps, find_start(first, roles) or 0.0)


def find_start(column: Column, roles: Roles) -> float | None:
    """Return the time in s of the first value of ``column`` on the file's axis, if it has one."""
    times = find_time_columns(column, roles)
    if column.start is not None or not times:
        return column.start
    return float(convert_to_file_time(times[0], times[0].valid_values[:1])[0])


def convert_to_file_time(column: Column, times: np.ndarray) -> np.ndarray:
    """Convert ``times`` from the unit and origin of ``column`` to s on the file's time axis."""
    return (column.start or 0) + times.astype(float) * (get_seconds_per_unit(column) or 1)


# --- The sample rate ---

RATE_ADVICE = (
    "Specify it in Hz: in the manifest's fs column, as --fs 12000, or as fs=12_000 in Python."
)


def format_speed_advice(rate: Rate) -> str:
    """Return how to read a number as the speed, although it has the name of a sample rate."""
    return (
        f"if {rate.source!r} is the shaft's speed in Hz, specify speed_column={rate.source!r} and "
        "speed_column_unit='Hz'"
    )


def convert_step_to_rate(step: float, source: str = "") -> Rate:
    """Return the sample rate for a ``step`` in s, with the error that its last digit implies."""
    hz = _round_rate(1 / step, _SIX_DIGIT_ERROR)
    if hz % 10 == 0:  # a step such as 0.001 has few digits because it is exact
        return Rate(hz, 0, source)
    resolution = 10.0 ** int(Decimal(f"{step:.15g}").as_tuple().exponent)
    return Rate(hz, min(0.5 * resolution / step, _MAX_STEP_ERROR), source)


def _round_rate(hz: float, tolerance: float) -> float:
    """Round ``hz`` to the first of `_RATE_MULTIPLES` that is within the relative ``tolerance``.

    >>> _round_rate(25_599.7, 1e-4), _round_rate(25_599.7, 1e-6)
    (25600.0, 25599.7)
    """
    rates = np.r_[_RATE_MULTIPLES * np.round(hz / _RATE_MULTIPLES), hz]
    return float(rates[np.abs(rates - hz) <= tolerance * hz][0])


def find_named_rates(metadata: Metadata, columns: list[Column], max_step: float) -> list[Rate]:
    """Return the rates that the entries for ``columns`` give as a rate or as a time step."""
    rates = []
    for entry in metadata.find("rate", columns):
        possible = [hz for hz in entry.candidates if hz <= _MAX_INFERRED_RATE]
        rank = Rank.AMBIGUOUS if len(possible) > 1 else Rank.FILE
        is_certain = bool(entry.unit) or entry.candidates[0] >= _MIN_CERTAIN_RATE
        rates += [Rate(hz, 0, entry.title, rank, is_certain) for hz in possible]
    for entry in metadata.find("time", columns):
        if entry.candidates[0] < max_step:
            rates.append(convert_step_to_rate(entry.candidates[0], entry.title))
    return rates


def _create_missing_rate_error(metadata: Metadata, times: list[Column]) -> InputError:
    problem = "The file gives no sample rate"
    if numbers := [f"{entry.title} = {entry.numbers[-1]:g}" for entry in metadata.entries]:
        problem += f" among {format_list(numbers, 6)}"
    if times and not get_seconds_per_unit(times[0]):
        problem += f", and no unit (time_column_unit) for the times in {times[0].title!r}"
    return InputError(f"{problem}. {RATE_ADVICE}")


def _choose_rate(rates: list[Rate], notes: dict[str, str]) -> Rate:
    """Return the most precise of the highest-ranking ``rates``, which must agree."""
    best, *others = sorted(rates, key=lambda rate: (rate.rank, rate.error))
    listed = format_list(f"{rate.source} = {rate.hz:g}" for rate in rates)
    if any(other.rank == best.rank and not best.is_close(other) for other in others):
        raise InputError(f"The file gives several sample rates ({listed}). {RATE_ADVICE}")
    if others and not any(map(best.is_close, others)):
        notes["contradicted rate"] = f"using fs={best.hz:g}, but the rates are {listed}"
        if not others[0].is_certain:
            notes["contradicted rate"] += f"; {format_speed_advice(others[0])}"
    return best


# --- Gaps and bursts ---


def _check_gaps(gaps: list[Gap], edges: list[int], burst: object, notes: dict[str, str]) -> None:
    """Report the gaps of a file that is read whole. Long ones require the keyword ``burst``."""
    if not gaps:
        return
    missing_count = _count_missing(gaps)
    description = (
        f"about {format_count(round(missing_count), 'sample')} missing in "
        f"{format_count(len(gaps), 'gap')}, the first before sample {gaps[0].sample:,}"
    )
    if burst is None and missing_count > _MAX_MISSING_FRACTION * edges[-1]:
        raise InputError(
            f"The file holds {len(edges) - 1:,} bursts, not one recording: {description}. Pass "
            "burst=0 for the first (a manifest can have a row for each), or burst='all' to "
            "concatenate them."
        )
    notes["gap in time"] = description


def _select_burst(edges: list[int], index: int) -> slice:
    """Return the samples between the ``edges`` of the burst at ``index``."""
    burst_count = len(edges) - 1
    if index >= burst_count:
        raise InputError(
            f"burst is {index}, but the file has {format_count(burst_count, 'burst')}."
        )
    return slice(edges[index], edges[index + 1])


def _count_missing(gaps: list[Gap]) -> float:
    return sum(gap.missing_count for gap in gaps)


def _list_gaps(samples: np.ndarray, missing_counts: np.ndarray) -> list[Gap]:
    return list(map(Gap, samples.astype(int).tolist(), missing_counts.tolist()))


def _find_block_gaps(block_starts: list[BlockStart], fs: float) -> list[Gap]:
    """Return a gap for each block that does not start where the previous one ends."""
    samples, seconds = np.reshape(block_starts, (-1, 2)).T
    lengths = np.diff(samples)
    delays = np.diff(seconds) * fs - lengths  # in samples
    # A block that appears to start early gives the jitter of the start times.
    jitter = -delays[delays > -lengths].min(initial=0)
    rounding = fs * shapes.is_integer_valued(seconds)  # the times may be in whole seconds
    is_gap = np.abs(delays) > _BLOCK_ROUNDING_SAMPLES + max(_JITTER_FACTOR * jitter, rounding)
    return _list_gaps(samples[1:][is_gap], np.abs(delays[is_gap]))


# --- Time columns and counters ---


def get_seconds_per_unit(column: Column) -> float | None:
    """Return the time unit in s if it is certain, as in "time [ms]", "time_ms" or Unix times."""
    if column.unit or get_tags(column).isdisjoint({"time", "pulse"}):
        return get_unit_scale(column.unit, "time")
    words = normalize_name(column.name).split("_")
    words += separate_words(column.name).split()[-1:]  # as in timeMs
    named_scales = [get_unit_scale(word, "time") for word in reversed(words)]
    seconds = column.valid_values[0] * TIME_UNIT_SCALES
    unix_scales = TIME_UNIT_SCALES[(seconds > _MIN_UNIX_TIME) & (seconds < _MAX_UNIX_TIME)]
    return next(filter(None, named_scales + unix_scales.tolist()), None)


def _analyze_time_column(
    column: Column,
    is_time: bool,
    options: ReadOptions,
    analysis: _TimeColumnAnalysis,
    notes: dict[str, str],
) -> None:
    """Add the rate, gaps, resets or bursts of a time column or a counter to ``analysis``."""
    values = column.values
    steps = shapes.compute_steps(values)
    if not is_time:
        steps = _unwrap_steps(values, steps)
    scale = get_seconds_per_unit(column)
    if (steps < 0).any():
        analysis.resets += _check_resets(column, steps, options, notes)
    elif scale and (burst_starts := _find_burst_starts(steps * scale)):
        analysis.block_starts = burst_starts
    elif np.count_nonzero(steps) >= min(len(steps), 2) > 0:
        spacing = _measure_spacing(steps, is_time and _may_be_resolution(column, steps))
        if spacing.drift > max(_MAX_DRIFT_FRACTION * len(values), _MAX_PACKET_LENGTH / 2):
            raise InputError(
                f"The sample rate changes within the file: {column.title!r} is up to "
                f"{spacing.drift:,.0f} samples from even spacing. Resample the file, or pass fs "
                "and time_column='none'."
            )
        # The times at which small packets arrived give no rate, and the intervals are no gaps.
        max_missing = _MAX_MISSING_FRACTION * len(values)
        is_packetized = len(spacing.gaps) > max(_MIN_PACKET_COUNT, len(values) / _MAX_PACKET_LENGTH)
        are_arrivals = is_packetized and _count_missing(spacing.gaps) > max_missing
        # No sample is missing if the times span the duration at the given rate.
        missing_count = steps.sum() * (scale or 1) * (options.fs or np.inf) - len(steps)
        if missing_count > (max_missing if are_arrivals else 0.5):
            analysis.gaps = spacing.gaps or analysis.gaps
        if not are_arrivals:
            analysis.rates += _convert_spacing_to_rates(column, spacing)


def _convert_spacing_to_rates(column: Column, spacing: _Spacing) -> list[Rate]:
    """Return the sample rate of a time column, or none if its unit is uncertain."""
    scale = get_seconds_per_unit(column)
    # Each segment between gaps contributes an error of up to the drift.
    error = spacing.drift * (1 + len(spacing.gaps)) / (len(column.values) - 1)
    hz = _round_rate(1 / (spacing.step * (scale or 1)), min(error + _MIN_ROUNDING, _MAX_ROUNDING))
    is_in_seconds = not column.unit and MIN_UNITLESS_RATE <= hz <= _MAX_INFERRED_RATE
    return [Rate(hz, error, f"time column {column.title}")] if scale or is_in_seconds else []


def _unwrap_steps(values: np.ndarray, steps: np.ndarray) -> np.ndarray:
    """Return ``steps`` without the wraparounds of integers at a power of two or of ten."""
    resets = np.flatnonzero(steps < 0)
    peaks = values[resets].astype(float).clip(1)
    powers = np.minimum(2 ** np.ceil(np.log2(peaks)), 10 ** np.ceil(np.log10(peaks)))
    reaches_power = powers - peaks <= 2 * max(np.quantile(steps, 0.9), 1)
    unwrapped = steps.copy()
    unwrapped[resets] += np.where(reaches_power, powers, 0)
    return unwrapped


def _check_resets(
    column: Column, steps: np.ndarray, options: ReadOptions, notes: dict[str, str]
) -> list[int]:
    """Return and report the samples at which times decrease, as in concatenated recordings."""
    values = column.values
    resets = np.flatnonzero(steps < 0) + 1
    has_time_name = "time" in get_tags(column)
    is_timer = not has_time_name and shapes.is_integer_valued(values)
    if is_timer and _unwrap_steps(values, steps).min() >= 0:
        return []

    sample = resets[0]
    before, after = values[sample - 1], values[sample]
    change = f"{column.title!r} decreases from {before:g} to {after:g} at sample {sample}"
    if len(resets) > _MAX_RESET_FRACTION * len(values) or (has_time_name and not options.fs):
        raise InputError(
            f"The time column {change}. Save each recording in a separate file, sorted by time; "
            "or pass fs, with burst=0 for the first recording; or pass time_column='none'."
        )
    notes["gap in time"] = f"the time column {change}"
    return resets.tolist()


def _find_burst_starts(steps: np.ndarray) -> list[BlockStart]:
    """Return the start of each burst, if all its rows have that time. ``steps`` are in s."""
    ticks = np.flatnonzero(steps)
    if not 0 < len(ticks) <= 2 * len(steps) / _MIN_BURST_LENGTH:
        return []
    starts = np.r_[0, ticks + 1]
    lengths = np.diff(starts, append=len(steps) + 1)
    # Times that are truncated to whole seconds or minutes also repeat, but in runs of unequal
    # length, since the first run is incomplete.
    resolution = 60 if np.ptp(lengths) else 1
    if steps[ticks].min() <= (1 + _MAX_ROUNDING) * resolution:
        return []
    return list(map(BlockStart, starts.tolist(), np.r_[0, np.cumsum(steps[ticks])].tolist()))


def _may_be_resolution(column: Column, steps: np.ndarray) -> bool:
    """Return whether the smallest step may be that to which the values were rounded."""
    step = steps[steps > 0].min()
    if step > _MIN_DIGITS_PER_STEP * column.resolution:
        return False
    is_power_of_ten = abs(np.log10(step) - np.round(np.log10(step))) < _MAX_STEP_ERROR
    return bool(is_power_of_ten or step <= 2 * np.spacing(np.abs(column.values).max()))


def _measure_spacing(steps: np.ndarray, may_be_rounded: bool) -> _Spacing:
    """Return the spacing of times with rounding, jitter or gaps. A tick is a nonzero step."""
    if np.ptp(steps) < _UNIFORM_STEP_TOLERANCE * steps.mean():
        return _Spacing(steps.mean(), np.ptp(np.cumsum(steps / steps.mean() - 1)), [])
    from scipy.ndimage import maximum_filter, median_filter

    ticks = np.flatnonzero(steps)
    times = np.cumsum(steps)[ticks]
    if len(ticks) < len(steps):
        # Rounded times tick half a resolution early. With a fixed number of significant digits,
        # the resolution grows with the time.
        times -= median_filter(steps[ticks], _RESOLUTION_WINDOW, mode="nearest") / 2
    durations, sample_counts = np.diff(times), np.diff(ticks)

    # First find the gaps that jitter and rounding cannot explain. Jitter also shortens steps.
    quartile_step = np.quantile(durations / sample_counts, 0.25)
    jitter = 1 - steps.min() / quartile_step
    limit = _MIN_EXACT_GAP_STEPS + _JITTER_FACTOR * jitter
    ratios = durations / (sample_counts * quartile_step)
    is_gap = ratios > min(limit + may_be_rounded, shapes.MIN_GAP_STEPS)

    # The step between those is precise enough to find the other gaps.
    step = durations[~is_gap].sum() / sample_counts[~is_gap].sum()
    excess = np.where(is_gap, 0, durations - sample_counts * step)
    # A gap rounds to at least one sample. Where times repeat, a tick may also be one sample late.
    has_repeats = maximum_filter(sample_counts, _RESOLUTION_WINDOW) > 1
    min_gap = np.where(has_repeats, 1.5, 0.5) * step
    is_gap |= (excess > min_gap) & _is_persistent(excess)

    step = durations[~is_gap].sum() / sample_counts[~is_gap].sum()
    missing_counts = durations / step - sample_counts
    drift = np.ptp(np.cumsum(missing_counts[~is_gap]))
    # Rare double steps are reported as gaps. They may be due to rounding, so `step` includes them.
    is_double = ratios > limit
    is_gap |= is_double & (is_double.mean() < _MIN_ROUNDED_STEP_FRACTION)
    return _Spacing(step, drift, _list_gaps(ticks[1:][is_gap] + 1, missing_counts[is_gap]))


def _is_persistent(excess: np.ndarray) -> np.ndarray:
    """Return the mask of steps whose excess persists. That of rounding and jitter cancels out."""
    delay = np.pad(np.cumsum(excess), _DELAY_WINDOW, mode="edge")
    mean_delay = np.convolve(delay, np.ones(_DELAY_WINDOW) / _DELAY_WINDOW, "valid")
    before, after = mean_delay[: len(excess)], mean_delay[_DELAY_WINDOW:-1]
    return after - before > _MIN_PERSISTENT_FRACTION * excess
