"""Bearing fault frequencies, shaft speed over time, and speed from tachometer pulses."""

import math
from dataclasses import dataclass
from numbers import Real
from typing import Any, Self

import numpy as np

from faultlib.core.validation import InputError, validate_integer, validate_positive


@dataclass(frozen=True, init=False)
class Bearing:
    """A bearing's fault frequencies, in orders (multiples of shaft speed).

    The constructor takes the geometry. It assumes that the inner ring rotates with the shaft and
    that there is no slip. For any other arrangement, or for data sheet values, use `from_orders`.

    Parameters
    ----------
    n_elements : int
        The number of balls or rollers in one row.
    element_diameter, pitch_diameter : float
        The diameters of a rolling element and of the pitch circle, in the same unit.
    contact_angle_deg : float
        The angle between the load on an element and the radial plane, in degrees.

    Attributes
    ----------
    bpfi, bpfo : float
        The ball pass frequencies of the inner and the outer race.
    bsf : float
        The ball spin frequency. A ball defect strikes both races, so it appears at ``2 * bsf``.
    ftf : float
        The fundamental train frequency: the rotation frequency of the cage.

    Examples
    --------
    >>> bearing = Bearing(12, element_diameter=6.35, pitch_diameter=31.0, contact_angle_deg=15)
    >>> round(bearing.bpfo, 2), round(bearing.fault_hz(rpm=6000)["outer"], 1)
    (4.81, 481.3)
    """

    bpfi: float
    bpfo: float
    bsf: float
    ftf: float

    def __init__(
        self,
        n_elements: int,
        element_diameter: float,
        pitch_diameter: float,
        contact_angle_deg: float = 0.0,
    ) -> None:
        n_elements = validate_integer("n_elements", n_elements, 3)
        element_diameter = validate_positive("element_diameter", element_diameter)
        pitch_diameter = validate_positive("pitch_diameter", pitch_diameter)
        if element_diameter >= pitch_diameter:
            raise InputError(
                f"element_diameter is {element_diameter:g} and must be below pitch_diameter, "
                f"{pitch_diameter:g}. Pass both in the same unit."
            )
        if not isinstance(contact_angle_deg, Real) or not 0 <= contact_angle_deg <= 90:
            raise InputError(f"contact_angle_deg is {contact_angle_deg!r}; pass 0 to 90 degrees.")
        ratio = element_diameter / pitch_diameter * math.cos(math.radians(contact_angle_deg))
        self._set_orders(
            bpfi=n_elements * (1 + ratio) / 2,
            bpfo=n_elements * (1 - ratio) / 2,
            bsf=pitch_diameter / element_diameter * (1 - ratio**2) / 2,
            ftf=(1 - ratio) / 2,
        )

    @classmethod
    def from_orders(cls, *, bpfi: float, bpfo: float, bsf: float, ftf: float) -> Self:
        """Create a bearing from the orders on its data sheet.

        Parameters
        ----------
        bpfi, bpfo, bsf, ftf : float
            In multiples of shaft speed. ``bsf`` is half of a "ball defect frequency".

        Returns
        -------
        Bearing

        Examples
        --------
        >>> Bearing.from_orders(bpfi=5.42, bpfo=3.58, bsf=2.36, ftf=0.4).fault_orders["ball"]
        4.72
        """
        bearing = cls.__new__(cls)
        bearing._set_orders(bpfi=bpfi, bpfo=bpfo, bsf=bsf, ftf=ftf)
        return bearing

    def _set_orders(self, **orders: float) -> None:
        # A frozen dataclass does not allow plain assignment.
        for name, order in orders.items():
            object.__setattr__(self, name, validate_positive(name, order))

    @property
    def fault_orders(self) -> dict[str, float]:
        """The repetition order of a defect, keyed by "inner", "outer", "ball" and "cage"."""
        return {"inner": self.bpfi, "outer": self.bpfo, "ball": 2 * self.bsf, "cage": self.ftf}

    def fault_hz(self, rpm: float) -> dict[str, float]:
        """Return the fault frequency of each part.

        Parameters
        ----------
        rpm : float
            The shaft speed.

        Returns
        -------
        dict
            Frequencies in Hz, keyed by "inner", "outer", "ball" and "cage".
        """
        shaft_hz = validate_positive("rpm", rpm) / 60
        return {part: order * shaft_hz for part, order in self.fault_orders.items()}


# Speed is constant between two points of a trace. At this spacing, the angle error at an
# acceleration of 6,000 rpm/s is below 0.01 degrees.
_STEP_SECONDS = 1e-3
# Minimum number of steps, so that a trace of a few milliseconds can still vary.
_MIN_STEPS = 16
# `rpm_range` is taken over the means of this many segments, which suppresses jitter.
_RANGE_SEGMENTS = 50
# Times within this tolerance differ only by rounding.
_TOLERANCE_SECONDS = 1e-7


@dataclass(frozen=True, eq=False, repr=False)
class SpeedTrace:
    """The shaft angle as a piecewise linear function of time.

    Attributes
    ----------
    seconds : ndarray, shape (point,)
        Increasing times, from 0 to the recording's duration.
    revolutions : ndarray, shape (point,)
        The shaft angle at those times: non-decreasing, from 0.

    Examples
    --------
    >>> ramp = SpeedTrace.from_rpm([0, 10], [600, 1800], duration=10)
    >>> round(ramp.mean_rpm), round(float(ramp.interpolate_rpm(2.5)))
    (1200, 900)
    >>> round(float(ramp.interpolate_revolutions(10)))
    200
    """

    seconds: np.ndarray
    revolutions: np.ndarray

    @classmethod
    def from_rpm(cls, seconds: Any, rpm: Any, *, duration: float) -> Self:
        """Integrate the speeds ``rpm``, measured at the increasing times ``seconds``.

        The first and last speed extend to 0 and ``duration``. The sign of ``rpm``, which is the
        direction of rotation, is ignored.
        """
        times = np.asarray(seconds, dtype=float)
        speeds = np.abs(np.asarray(rpm, dtype=float))
        if speeds.ndim != 1 or speeds.shape != times.shape or not len(speeds):
            raise InputError(
                f"rpm has shape {speeds.shape} and its times have shape {times.shape}; pass one "
                "time for each speed."
            )
        is_finite = np.isfinite(speeds).all()
        if not is_finite or not speeds.any():
            problem = "is 0 throughout" if is_finite else "has NaN or infinity"
            raise InputError(f"rpm {problem}; pass finite speeds, some of them above 0.")
        grid = make_time_grid(duration)
        if len(times) > 2 * len(grid):
            # Integrate dense readings before decimating them, so that speed ripple is not aliased.
            edges = np.r_[min(times[0], 0), _compute_midpoints(times), max(times[-1], duration)]
            revolutions = np.interp(grid, edges, _integrate_steps(speeds, edges)) / 60
            return cls(grid, revolutions - revolutions[0])
        step_speeds = np.interp(_compute_midpoints(grid), times, speeds)
        return cls(grid, _integrate_steps(step_speeds, grid) / 60)

    @classmethod
    def from_constant_rpm(cls, rpm: float, duration: float) -> Self:
        """Create the trace of a constant speed over ``duration`` seconds."""
        return cls(np.array([0, duration]), np.array([0, rpm / 60 * duration]))

    @property
    def mean_rpm(self) -> float:
        """The time-averaged speed."""
        return float(60 * self.revolutions[-1] / self.seconds[-1])

    @property
    def rpm_range(self) -> tuple[float, float]:
        """The minimum and maximum speed, each averaged over 1/50 of the trace."""
        edges = np.linspace(0, self.seconds[-1], _RANGE_SEGMENTS + 1)
        speeds = 60 * np.diff(self.interpolate_revolutions(edges)) / np.diff(edges)
        return float(speeds.min()), float(speeds.max())

    def interpolate_revolutions(self, seconds: Any) -> np.ndarray:
        """Return the shaft angle in revolutions at the times ``seconds``."""
        return np.interp(seconds, self.seconds, self.revolutions)

    def interpolate_seconds(self, revolutions: Any) -> np.ndarray:
        """Return the times at which the shaft reaches the angles ``revolutions``."""
        return np.interp(revolutions, self.revolutions, self.seconds)

    def interpolate_rpm(self, seconds: Any) -> np.ndarray:
        """Return the speed in rpm at the times ``seconds``."""
        speeds = 60 * np.diff(self.revolutions) / np.diff(self.seconds)
        return np.interp(seconds, _compute_midpoints(self.seconds), speeds)

    def crop(self, start: float, stop: float) -> "SpeedTrace":
        """Return the trace from ``start`` to ``stop`` seconds, with time and angle reset to 0."""
        # A point within rounding error of either end would create a zero-length step.
        bounds = [start + _TOLERANCE_SECONDS, stop - _TOLERANCE_SECONDS]
        first, last = np.searchsorted(self.seconds, bounds)
        seconds = np.r_[start, self.seconds[first:last], stop]
        revolutions = self.interpolate_revolutions(seconds)
        return SpeedTrace(seconds - start, revolutions - revolutions[0])

    def scale_to_mean(self, rpm: float) -> "SpeedTrace":
        """Return the trace scaled to a mean speed of ``rpm``, as by a gear ratio."""
        return SpeedTrace(self.seconds, self.revolutions * (rpm / self.mean_rpm))

    def __repr__(self) -> str:
        low, high = self.rpm_range
        return f"<SpeedTrace: {low:.0f} to {high:.0f} rpm in {self.seconds[-1]:.3g} s>"


def make_time_grid(duration: float) -> np.ndarray:
    """Return the times in seconds at which a trace of this ``duration`` stores its angle."""
    return np.linspace(0, duration, max(math.ceil(duration / _STEP_SECONDS), _MIN_STEPS) + 1)


def _compute_midpoints(times: np.ndarray) -> np.ndarray:
    return (times[1:] + times[:-1]) / 2


def _integrate_steps(values: np.ndarray, edges: np.ndarray) -> np.ndarray:
    """Return the cumulative integral, at each edge, of the step function with these ``values``."""
    return np.r_[0, np.cumsum(values * np.diff(edges))]


# Comparing two intervals takes three pulses.
MIN_PULSES = 3
# A shorter signal may alternate between two levels by chance.
_MIN_PULSE_TRAIN_SAMPLES = 32
# Approximate number of samples from which the amplitude distribution is estimated.
_SUBSAMPLE_COUNT = 4096

# Minimum fraction of a pulse train's samples that are near one of its two levels. A sine has 0.59,
# and vibration is concentrated midway between them.
_MIN_LEVEL_FRACTION = 0.8
_LEVEL_TOLERANCE = 0.2  # fraction of the signal's range
# Minimum fraction of a pulse's width that is near its top. A Gaussian pulse has 0.72, and the
# decaying envelope of an impact at most 0.51.
_MIN_TOP_FRACTION = 0.6
_TOP_TOLERANCE = 0.3  # fraction of the signal's range
# Minimum fraction of a tachometer's intervals that are within `_MAX_JITTER` of the local median.
_MIN_REGULARITY = 0.8
_MAX_JITTER = 0.15  # fraction of the interval

# Pulses are negative if the idle level is above this fraction of the range. A square wave or a
# magnetic pickup idles at 0.5.
_INVERTED_IDLE_LEVEL = 0.7
# The low and high thresholds of the Schmitt trigger, as fractions from the idle level to the top.
_TRIGGER_THRESHOLDS = (0.25, 0.5)
# Length of the running median of intervals, which is robust to a few missed or spurious pulses.
_INTERVAL_FILTER_LENGTH = 9
# An edge within this fraction of an interval after the previous one is contact bounce.
_BOUNCE_FRACTION = 0.1
# The two intervals around a spurious pulse sum to one local interval; around a true pulse, to two.
_MAX_SPURIOUS_INTERVAL_SUM = 1.4


def is_pulse_train(x: np.ndarray) -> bool:
    """Return whether ``x`` alternates regularly between two levels, which vibration never does."""
    if len(x) < _MIN_PULSE_TRAIN_SAMPLES:
        return False
    low, high = _estimate_levels(x)
    subsample = _subsample_signal(x).astype(float)
    distance = np.minimum(np.abs(subsample - low), np.abs(subsample - high))
    if np.mean(distance < _LEVEL_TOLERANCE * (high - low)) < _MIN_LEVEL_FRACTION:
        return False

    middle = (low + high) / 2
    pulse_samples = x[x > middle] if np.median(subsample) < middle else x[x < middle]
    is_at_top = np.abs(pulse_samples - middle) > (0.5 - _TOP_TOLERANCE) * (high - low)
    has_flat_tops = np.count_nonzero(is_at_top) >= _MIN_TOP_FRACTION * len(pulse_samples)
    return bool(has_flat_tops) and has_regular_pulses(x)


def has_regular_pulses(x: np.ndarray) -> bool:
    """Return whether ``x``, of any waveform, triggers at nearly equal intervals."""
    return are_pulse_times_regular(detect_pulse_times(x, 1.0))


def are_pulse_times_regular(times: np.ndarray) -> bool:
    """Return whether the increasing ``times`` are regular enough to be tachometer pulses."""
    return compute_pulse_regularity(times) >= _MIN_REGULARITY


def compute_pulse_regularity(times: np.ndarray) -> float:
    """Return the fraction of pulse intervals that are within `_MAX_JITTER` of the local median."""
    times = _debounce_pulses(times)
    if len(times) < MIN_PULSES:
        return 0.0
    intervals = np.diff(times)
    return float(np.mean(np.abs(intervals / _smooth_intervals(intervals) - 1) < _MAX_JITTER))


def detect_pulse_times(x: np.ndarray, fs: float) -> np.ndarray:
    """Return the leading edges of pulses of either polarity, in seconds, by a Schmitt trigger."""
    low, high = _estimate_levels(x)
    if not high > low:
        return np.zeros(0)
    level = (x.astype(np.float32) - np.float32(low)) / np.float32(high - low)
    if np.median(_subsample_signal(level)) > _INVERTED_IDLE_LEVEL:
        level = 1 - level
    # A magnetic pickup idles midway between its peaks, so thresholds start from the idle level.
    idle_level = min(float(np.median(_subsample_signal(level))), 0.5)
    low_threshold, high_threshold = idle_level + (1 - idle_level) * np.array(_TRIGGER_THRESHOLDS)

    # A crossing counts only if the level has been below the low threshold since the previous one.
    crossings = np.flatnonzero((level[:-1] < high_threshold) & (level[1:] >= high_threshold))
    low_counts = np.searchsorted(np.flatnonzero(level < low_threshold), crossings, side="right")
    edges = crossings[np.diff(low_counts, prepend=0) > 0]
    fractional_offsets = (high_threshold - level[edges]) / (level[edges + 1] - level[edges])
    return (edges + fractional_offsets) / fs


def compute_speed_trace(times: Any, pulses_per_rev: float, *, duration: float) -> SpeedTrace:
    """Compute the speed trace from pulse times, correcting for missed and spurious pulses.

    Parameters
    ----------
    times : array_like, shape (pulse,)
        In seconds from the recording's first sample.
    pulses_per_rev : float
    duration : float
        The recording's duration in seconds. Speed is constant before the first pulse and after the
        last.

    Returns
    -------
    SpeedTrace

    Examples
    --------
    >>> pulses = np.delete(np.arange(0.01, 2, 0.02), [10, 50, 51])
    >>> round(compute_speed_trace(pulses, 2, duration=2).mean_rpm, 3)
    1500.0
    """
    from scipy.interpolate import PchipInterpolator

    pulses_per_rev = validate_positive("pulses_per_rev", pulses_per_rev)
    times = np.asarray(times, dtype=float)
    if times.ndim != 1 or not np.isfinite(times).all() or (np.diff(times) < 0).any():
        raise InputError("The tachometer's pulse times must be finite and increasing.")
    times = _remove_spurious_pulses(_debounce_pulses(np.unique(times)))
    pulse_count = np.count_nonzero((times >= 0) & (times <= duration))
    if pulse_count < MIN_PULSES:
        raise InputError(
            f"The tachometer has {pulse_count} pulses within the recording's {duration:.4g} s; at "
            f"least {MIN_PULSES} are required. Check that tacho names the pulse signal, or the "
            "pulse times in seconds from the first sample."
        )

    # An interval of twice the local median contains a missed pulse.
    intervals = np.diff(times)
    mark_steps = np.round(intervals / _smooth_intervals(intervals)).clip(1)
    marks = np.r_[0, np.cumsum(mark_steps)]
    # Use one mark per revolution, because an encoder's marks are not exactly evenly spaced.
    is_reference_mark = marks % math.ceil(pulses_per_rev) == 0
    if np.count_nonzero(is_reference_mark) >= MIN_PULSES:
        times, marks = times[is_reference_mark], marks[is_reference_mark]

    # A monotonic spline keeps the angle non-decreasing.
    spline = PchipInterpolator(times, marks / pulses_per_rev)
    grid = make_time_grid(duration)
    clipped_grid = grid.clip(times[0], times[-1])
    revolutions = spline(clipped_grid) + spline(clipped_grid, nu=1) * (grid - clipped_grid)
    return SpeedTrace(grid, revolutions - revolutions[0])


def _subsample_signal(x: np.ndarray) -> np.ndarray:
    # An even step is more likely to divide the pulse period.
    odd_step = (len(x) // _SUBSAMPLE_COUNT) | 1
    return x[::odd_step]


def _estimate_levels(x: np.ndarray) -> tuple[float, float]:
    """Return the median minimum and maximum of five blocks, which ignores glitches in two."""
    blocks = np.array_split(x, min(5, len(x)))
    low, high = np.median([(block.min(), block.max()) for block in blocks], axis=0)
    return float(low), float(high)


def _smooth_intervals(intervals: np.ndarray, percentile: int = 50) -> np.ndarray:
    """Return a running ``percentile``. One above 50 is robust to many spurious short intervals."""
    from scipy.ndimage import percentile_filter

    return percentile_filter(intervals, percentile, _INTERVAL_FILTER_LENGTH, mode="mirror")


def _debounce_pulses(times: np.ndarray) -> np.ndarray:
    if len(times) < MIN_PULSES:
        return times
    intervals = np.diff(times)
    is_new_pulse = intervals > _BOUNCE_FRACTION * _smooth_intervals(intervals, percentile=75)
    return times[np.r_[True, is_new_pulse]]


def _remove_spurious_pulses(times: np.ndarray) -> np.ndarray:
    """Remove each pulse whose two adjacent intervals sum to about one local interval."""
    while len(times) > MIN_PULSES:
        intervals = np.diff(times)
        sums = (intervals[:-1] + intervals[1:]) / _smooth_intervals(intervals, percentile=60)[1:]
        # Of two adjacent candidates, remove only the one whose sum is closer to 1.
        error = np.pad(np.abs(sums - 1), 1, constant_values=np.inf)
        is_local_minimum = (error[1:-1] <= error[:-2]) & (error[1:-1] < error[2:])
        is_spurious = is_local_minimum & (sums < _MAX_SPURIOUS_INTERVAL_SUM)
        if not is_spurious.any():
            break
        times = np.delete(times, 1 + np.flatnonzero(is_spurious))
    return times
