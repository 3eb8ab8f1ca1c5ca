"""Predicates on the finite values of a column, which confirm the role that its name suggests."""

import numpy as np

from faultlib.core.kinematics import MIN_PULSES, are_pulse_times_regular

# Vibration can match a shape by chance for a few samples, but not for this many.
_MIN_SAMPLE_COUNT = 32
# Values whose range is a smaller fraction of their level differ only by rounding in float32.
_ROUNDING_ERROR = 1e-6
# An integer column with more distinct values holds ADC counts, not labels.
_MAX_CLASS_COUNT = 64
# Minimum mean number of rows per distinct label.
_MIN_ROWS_PER_CLASS = 4
# In a vibration recording, an hour, minute or second field changes at most once in this many rows.
_MIN_ROWS_PER_SECOND = 100

# A ramp has at least this length. Up to `_MIN_SAMPLE_COUNT` values, its steps must also be equal
# within this relative tolerance.
_MIN_RAMP_LENGTH = 4
_STEP_TOLERANCE = 1e-3
# Minimum fraction of a ramp's nonzero steps that have the same sign. The others are resets.
_MIN_MONOTONIC_FRACTION = 0.9
# For a counter: the maximum ratio of large to small steps, and the minimum reset in median steps.
_MAX_STEP_RATIO = 3
_MIN_RESET_STEPS = 4
# A step above this multiple of the median step is a gap. Rounding and jitter stay below it.
MIN_GAP_STEPS = 3.5
# The slopes of this many segments of a time column agree within this ratio.
_SLOPE_SEGMENT_COUNT = 8
_MAX_SLOPE_RATIO = 1.5

# Levels are compared among this many segments, so that a run-up is nearly flat in each.
_LEVEL_SEGMENT_COUNT = 32
# Maximum standard deviation of a speed within a segment, relative to its level.
_MAX_SPEED_DEVIATION = 0.2
# Zero speeds that are a smaller fraction of the readings are dropouts, not a standstill.
_MAX_DROPOUT_FRACTION = 0.1
# For stationary vibration: the maximum ratio of segment RMS values, and the maximum range of
# segment means relative to the RMS.
_MAX_RMS_RATIO = 5
_MAX_MEAN_RANGE = 2

# Noise magnitudes are Rayleigh-distributed: the minimum is below a fifth of the median, and the
# 99th percentile is 1.8 times as far from the median as the 1st. A symmetric distribution gives 1.
_MAX_MINIMUM_TO_MEDIAN = 0.2
_MIN_TAIL_RATIO = 1.3
# Minimum of (maximum - median) / (median - minimum) for an averaged spectrum.
_MIN_PEAK_RATIO = 10

# The threshold for a half cycle: the distance from the median as a fraction of the peak.
_CYCLE_THRESHOLD = 0.25
# Minimum amplitude ratio of a magnetic pickup's two half cycles. A resonance that decayed so slowly
# would keep ringing well above `_RINGING_THRESHOLD` times its peak.
_MIN_PULSE_SYMMETRY = 0.8
_RINGING_THRESHOLD = 0.1
# Minimum fraction of time that a pickup is below `_CYCLE_THRESHOLD`. For a sinusoid it is 0.16.
_MIN_IDLE_FRACTION = 0.6
# Cycles are periodic if there are at least this many and, for this fraction of the time, the
# relative change from one period to the next is at most this.
_MIN_CYCLE_COUNT = 8
_MIN_PERIODIC_FRACTION = 0.9
_MAX_PERIOD_CHANGE = 0.15
# Only this many leading samples are searched for cycles: 8 cycles at 600 rpm and 80 kHz.
_CYCLE_SAMPLE_COUNT = 2**16


def describe_shape(values: np.ndarray) -> dict[str, bool]:
    """Return the properties that several rules depend on, so that each is computed once."""
    return {
        "constant": is_constant(values),
        "positive": bool(values.min() > 0),
        "ramp": is_ramp(values),
    }


# --- Constants and labels ---


def is_constant(values: np.ndarray) -> bool:
    low, high = float(values.min()), float(values.max())
    return high - low <= _ROUNDING_ERROR * abs(high)


def is_integer_valued(values: np.ndarray) -> bool:
    return not np.any(values % 1)


def is_rarely_changing(values: np.ndarray) -> bool:
    return bool(np.count_nonzero(values[1:] != values[:-1]) <= len(values) // _MIN_ROWS_PER_SECOND)


def has_few_classes(values: np.ndarray) -> bool:
    """Return whether the values are a few distinct integers that each occur several times."""
    max_class_count = min(_MAX_CLASS_COUNT, len(values) / _MIN_ROWS_PER_CLASS)
    return is_integer_valued(values) and len(np.unique(values)) < max_class_count


# --- Times and counters ---


def compute_steps(values: np.ndarray) -> np.ndarray:
    """Return consecutive differences as floats, exact even for Unix times in nanoseconds."""
    signed = values if values.dtype.kind == "f" else values.astype(np.int64)
    return np.diff(signed).astype(float, copy=False)


def is_mostly_monotonic(values: np.ndarray) -> bool:
    """Return whether nearly all nonzero steps have the same sign."""
    rise_count = np.count_nonzero(values[1:] > values[:-1])
    fall_count = np.count_nonzero(values[1:] < values[:-1])
    return bool(max(rise_count, fall_count) > _MIN_MONOTONIC_FRACTION * (rise_count + fall_count))


def is_increasing(values: np.ndarray) -> bool:
    """Return whether there are enough values for pulse times, and each exceeds the previous."""
    return np.count_nonzero(values[1:] > values[:-1]) == max(len(values), MIN_PULSES) - 1


def are_pulse_times(values: np.ndarray) -> bool:
    """Return whether a few increasing values are regular and fractional, unlike a lookup table."""
    return (
        is_increasing(values)
        and not is_integer_valued(values)
        and are_pulse_times_regular(values.astype(float))
    )


def is_ramp(values: np.ndarray) -> bool:
    """Return whether the values are monotonic, or increase evenly with resets like a counter."""
    if len(values) < _MIN_RAMP_LENGTH or not is_mostly_monotonic(values):
        return False
    steps = compute_steps(values)
    if len(values) <= _MIN_SAMPLE_COUNT:
        return bool(np.allclose(steps, steps[0], rtol=_STEP_TOLERANCE, atol=0))
    if steps.min() * steps.max() >= 0:
        # A channel that is constant except for one or two steps is not a ramp.
        return bool(np.count_nonzero(steps) > 2)
    small, median, large = np.quantile(np.abs(steps[steps != 0]), [0.1, 0.5, 0.9])
    return bool(
        large <= _MAX_STEP_RATIO * small and -steps[steps < 0].max() > _MIN_RESET_STEPS * median
    )


def has_constant_slope(values: np.ndarray) -> bool:
    """Return whether a ramp has a constant slope, like time. Gaps and resets are ignored."""
    slopes = []
    for steps in np.array_split(compute_steps(values), _SLOPE_SEGMENT_COUNT):
        rises = steps[steps > 0]
        if len(rises) < _MIN_SAMPLE_COUNT:
            return True  # too few to measure a slope, as for times in whole seconds
        slopes.append(steps[np.abs(steps) <= MIN_GAP_STEPS * np.median(rises)].mean())
    low_slope, high_slope = np.quantile(slopes, [0.2, 0.8])
    return bool(high_slope <= _MAX_SLOPE_RATIO * low_slope)


def is_counter(values: np.ndarray) -> bool:
    """Return whether a ramp consists of integers and increases at most steps."""
    return is_integer_valued(values) and bool(np.mean(values[1:] > values[:-1]) > 0.5)


def is_shuffled_ramp(values: np.ndarray) -> bool:
    """Return whether the sorted values are evenly spaced."""
    small, median, large = np.quantile(compute_steps(np.sort(values)), [0.1, 0.5, 0.9])
    return bool(large - small < median / 2)


# --- Speeds and tachometers ---


def get_valid_speed_mask(values: np.ndarray) -> np.ndarray:
    """Return the mask of the speed readings that are neither empty nor tachometer dropouts."""
    is_finite, is_zero = np.isfinite(values), values == 0
    zeros_are_rare = np.count_nonzero(is_zero) < _MAX_DROPOUT_FRACTION * np.count_nonzero(is_finite)
    return is_finite & ~(is_zero & zeros_are_rare)


def _split_into_segments(values: np.ndarray) -> np.ndarray:
    """Return up to `_LEVEL_SEGMENT_COUNT` rows of equal length, without the remainder."""
    segment_count = max(1, min(_LEVEL_SEGMENT_COUNT, len(values) // 4))
    return values[: len(values) // segment_count * segment_count].reshape(segment_count, -1)


def is_slowly_varying(values: np.ndarray) -> bool:
    """Return whether the values, without dropouts, stay near a slowly changing level."""
    segments = _split_into_segments(values[get_valid_speed_mask(values)])
    deviation = np.sqrt(segments.var(axis=1, dtype=float).mean())
    level = np.abs(segments.mean(axis=1, dtype=float)).max()
    return bool(deviation <= _MAX_SPEED_DEVIATION * level)


def is_steady(values: np.ndarray) -> bool:
    """Return whether the values vary slowly, and by less than a factor of 2."""
    return bool(values.min() > values.max() / 2) and is_slowly_varying(values)


def has_one_cycle_per_period(values: np.ndarray, peak_fraction: float = _CYCLE_THRESHOLD) -> bool:
    """Return whether each period crosses +-``peak_fraction`` of the peak once in each direction.

    This holds for a magnetic pickup and for a sinusoid. An impact rings for several cycles.
    """
    head = values[:_CYCLE_SAMPLE_COUNT]
    centered = head - head.mean()
    outside = np.flatnonzero(np.abs(centered) > peak_fraction * np.abs(centered).max())
    is_above = centered[outside] > 0
    periods = np.diff(outside[1:][is_above[1:] & ~is_above[:-1]])
    if len(periods) < _MIN_CYCLE_COUNT - 1:
        return False
    matches_previous = np.abs(np.diff(periods)) <= _MAX_PERIOD_CHANGE * periods[:-1]
    return bool(np.average(matches_previous, weights=periods[1:]) >= _MIN_PERIODIC_FRACTION)


def has_pickup_pulses(values: np.ndarray) -> bool:
    """Return whether the values are idle between symmetric bipolar pulses, as at a keyway."""
    centered = values - np.median(values)
    smaller_peak, larger_peak = sorted([centered.max(), -centered.min()])
    idle_fraction = np.mean(np.abs(centered) <= _CYCLE_THRESHOLD * larger_peak)
    return bool(
        smaller_peak >= _MIN_PULSE_SYMMETRY * larger_peak
        and idle_fraction >= _MIN_IDLE_FRACTION
        and has_one_cycle_per_period(values, _RINGING_THRESHOLD)
    )


# --- Spectra ---


def are_magnitudes(values: np.ndarray) -> bool:
    """Return whether the values are non-negative and distributed like the lines of a spectrum.

    They come close to 0 and have a long upper tail or, if averaged, have high peaks and no deep
    dips. ADC counts are symmetric about their median.
    """
    if len(values) < _MIN_SAMPLE_COUNT or values.min() < 0:
        return False
    minimum, low, median, high, maximum = np.quantile(values, [0, 0.01, 0.5, 0.99, 1])
    has_long_tail = high - median > _MIN_TAIL_RATIO * (median - low)
    has_peaks = maximum - median > _MIN_PEAK_RATIO * (median - minimum)
    return bool(has_peaks or (has_long_tail and minimum <= _MAX_MINIMUM_TO_MEDIAN * median))


def is_nonstationary(values: np.ndarray) -> bool:
    """Return whether segments differ in mean or RMS, as the bands of a spectrum do.

    The vibration of a machine at constant speed and load is stationary.
    """
    if len(values) < _LEVEL_SEGMENT_COUNT * _MIN_SAMPLE_COUNT:
        return False
    segments = _split_into_segments(values.astype(float))
    rms = segments.std(axis=1)
    has_drifting_mean = np.ptp(segments.mean(axis=1)) > _MAX_MEAN_RANGE * np.median(rms)
    return bool(has_drifting_mean or rms.max() > _MAX_RMS_RATIO * rms.min())
