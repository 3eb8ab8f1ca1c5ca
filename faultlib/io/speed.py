"""The shaft speed, from a keyword, a tachometer, a speed column or the file metadata."""

import math
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from faultlib.core.kinematics import (
    MIN_PULSES,
    SpeedTrace,
    compute_pulse_regularity,
    compute_speed_trace,
    detect_pulse_times,
)
from faultlib.core.units import get_unit_scale
from faultlib.core.validation import InputError, format_list, validate_positive
from faultlib.io import shapes
from faultlib.io.columns import UNSELECTED, Roles, find_time_columns, prefer_scope, select_columns
from faultlib.io.content import PULSE_TIMES, SPEED, TACHOMETER, Column
from faultlib.io.metadata import Entry, Metadata
from faultlib.io.names import parse_quantity
from faultlib.io.options import GIVEN, NO_COLUMN, ReadOptions
from faultlib.io.timing import MAX_RPM, Timing, convert_to_file_time, find_named_rates

# Relative tolerance within which two speeds are the same speed, rounded differently.
_ROUNDING_TOLERANCE = 0.002
# Maximum relative difference of a nominal speed from the measured one. Motor slip is less.
_MAX_SLIP = 0.05
# The factors that convert rpm, Hz and rad/s to rpm.
_SPEED_SCALES = np.array([1, 60, 30 / math.pi])
# Of the two values of "1.470", one that gives fewer revolutions in the recording is ruled out.
_MIN_REVOLUTIONS = 2
# Relative tolerance for rounding estimated pulses per revolution to an integer.
_PULSE_COUNT_TOLERANCE = 0.03
# Fewer readings may belong to different shafts, if their relative range exceeds the drift of a
# shaft at constant speed.
_MIN_READING_COUNT = 4
_MAX_DRIFT = 0.05
# A value that lasts longer, in s, is a constant speed and not a held reading. This is one second
# with a margin for rounding.
_MAX_HOLD_SECONDS = 1.01
# Minimum fraction of the recording that the readings or pulses must span.
_MIN_COVERAGE = 0.5
# Times that exceed the duration by this factor are in a smaller unit than seconds.
_MAX_DURATION_RATIO = 100
# Pulses with a lower fraction of regular intervals are noise that crosses the trigger level.
_MIN_REGULARITY = 0.5


class Speed(NamedTuple):
    """A mean speed, its source for display, and its trace if it varies. 0 is unknown or at rest."""

    rpm: float
    source: str
    trace: Any = None
    is_column: bool = False

    def agrees_with(self, other: "Speed") -> bool:
        """Return whether two speeds agree. An entry may be the nominal value of a column."""
        if self.is_column == other.is_column:
            return math.isclose(self.rpm, other.rpm, rel_tol=_ROUNDING_TOLERANCE)
        low, high = self.trace.rpm_range if self.trace else (self.rpm, self.rpm)
        return (1 - _MAX_SLIP) * low <= other.rpm <= (1 + _MAX_SLIP) * high


@dataclass
class SpeedFinder:
    """Determines the speed of ``signals``, and adds warnings to ``notes``."""

    metadata: Metadata
    roles: Roles
    signals: list[Column]
    timing: Timing
    options: ReadOptions
    notes: dict[str, str]

    def determine_speed(self) -> Speed:
        rpm = self.options.rpm
        if rpm is None:
            return self._apply_tachometer(self._choose_file_speed(self._find_file_speeds()))
        if not np.isscalar(rpm):  # a trace or a speed for each sample, which `Recording` validates
            return Speed(np.mean(getattr(rpm, "mean_rpm", rpm)), GIVEN, rpm)
        if rpm == 0:
            self.notes["stopped machine"] = "rpm is 0"
            return Speed(0, GIVEN)
        return self._apply_tachometer(self._apply_given_speed(validate_positive("rpm", rpm)))

    # --- Speed columns and metadata ---

    def _find_file_speeds(self) -> list[Speed]:
        """Return the speeds of the speed columns, followed by those in the metadata."""
        speeds = []
        for column in self._select_own_columns(SPEED):
            try:
                speeds.append(self._convert_speed_column(column))
            except InputError as error:
                self.notes["unclear speed"] = f"a speed column is ignored ({error})"
        if self.options.speed_column in (None, NO_COLUMN):
            for entry in self.metadata.find("speed", self.signals):
                speeds += [Speed(rpm, entry.title) for rpm in self._select_plausible(entry)]
        return speeds

    def _select_own_columns(self, *role_names: str) -> list[Column]:
        """Return the columns with one of ``role_names``, except those of other signals."""
        columns = prefer_scope(select_columns(self.roles, *role_names), self.signals[0])
        return list(filter(self._belongs_to_signals, columns))

    def _belongs_to_signals(self, column: Column) -> bool:
        """Return whether ``column`` applies to the signals, and not to one that is not read.

        Beside signals of other lengths it needs their length, a time base or a steady value. If it
        has another signal's length, its time base must last as long as they do.
        """
        if self.roles[column].reason == GIVEN:
            return True
        length, sample_count = len(column.values), self.timing.sample_count
        others = [other for other, role in self.roles.items() if role == UNSELECTED]
        other_lengths = {len(other.values) for other in others} - {sample_count}
        if length == sample_count or not other_lengths:
            is_part_of = partial(_is_part_of, column)
            return any(map(is_part_of, self.signals)) or not any(map(is_part_of, others))
        seconds = self._find_declared_times(column)
        if seconds is None:
            return length not in other_lengths and _is_steady(column.valid_values)
        tolerance = max(_MAX_SLIP, 2 / length)
        has_duration = math.isclose(np.nanmax(seconds), self.timing.duration, rel_tol=tolerance)
        return has_duration or length not in other_lengths

    def _select_plausible(self, entry: Entry) -> list[float]:
        """Rule out one value of a number such as "24.667 Hz" if the recording cannot resolve it."""
        candidates = entry.candidates
        lower, upper = candidates[0], candidates[-1]
        if not self.timing.is_plausible(upper):
            return [lower]
        return [upper] if lower / 60 * self.timing.duration < _MIN_REVOLUTIONS else candidates

    def _choose_file_speed(self, speeds: list[Speed]) -> Speed:
        """Return the first trace or else the first speed, if all others agree with it."""
        if not speeds:
            if ratings := [e.title for e in self.metadata.entries if e.quantity == "rating"]:
                problem = f"{format_list(ratings)} is not the shaft speed; specify rpm"
                self.notes.setdefault("unclear speed", problem)
            for column in select_columns(self.roles, SPEED):
                problem = (
                    f"by its length or name, {column.title!r} belongs to a signal that is not "
                    f"read; specify rpm, or speed_column={column.title!r} only if it was recorded "
                    "together with this signal"
                )
                self.notes.setdefault("unclear speed", problem)
            return Speed(0, "not in the file")
        chosen = max(speeds, key=lambda speed: (bool(speed.trace), speed.is_column, speed.rpm > 0))
        if not chosen.rpm:
            self.notes["stopped machine"] = f"{chosen.source} is 0"
        elif chosen.rpm > MAX_RPM or not all(map(chosen.agrees_with, speeds)):
            self.notes["unclear speed"] = (
                f"the file gives no one plausible speed ({_format_speeds(speeds)}); specify rpm "
                "or speed_column"
            )
            return Speed(0, "unclear in the file")
        return chosen

    def _apply_given_speed(self, rpm: float) -> Speed:
        """Return ``rpm``, with the trace of a speed column scaled to that mean."""
        speeds = self._find_file_speeds()
        candidates = [speed for speed in speeds if _are_within_slip(rpm, speed.rpm)]
        if speeds and not candidates:
            self.notes["contradicted speed"] = (
                f"using rpm={rpm:g}, but the file gives {_format_speeds(speeds)}"
            )
            # The only speed column may be that of a shaft behind a gear.
            is_only_column = sum(speed.is_column for speed in speeds) == 1
            candidates = speeds if is_only_column else []
        for speed in sorted(candidates, key=lambda speed: abs(speed.rpm - rpm)):
            if speed.trace:
                source = f"{GIVEN}, with the trace of {speed.source}"
                return Speed(rpm, source, speed.trace.scale_to_mean(rpm))
        return Speed(rpm, GIVEN)

    def _get_rpm_per_unit(self, column: Column) -> float:
        """Return a speed column's unit in rpm: from a keyword, the column, or a match with rpm."""
        unit = self.options.speed_column_unit or column.unit
        means = _SPEED_SCALES * np.abs(column.valid_values).mean()
        matching = _SPEED_SCALES[np.isclose(means, self.options.rpm or np.nan, rtol=_MAX_SLIP)]
        quantity, named_scale = parse_quantity(column.name)
        scales = [get_unit_scale(unit, "speed"), quantity == "speed" and named_scale, *matching]
        if not any(scales):
            raise InputError(
                f"{column.title!r} has no unit; if it is the shaft speed, specify speed_column_unit"
            )
        return float(next(filter(None, scales)))

    def _convert_speed_column(self, column: Column) -> Speed:
        source = f"column {column.title}"
        rpm = self._get_rpm_per_unit(column) * np.abs(column.values.astype(float))
        is_valid = shapes.get_valid_speed_mask(rpm)
        readings = rpm[is_valid]
        if shapes.is_constant(readings):
            return Speed(float(readings[0]), source, is_column=True)
        are_several_shafts = len(readings) < _MIN_READING_COUNT and not _is_steady(readings)
        if are_several_shafts or readings.max() > MAX_RPM:
            raise InputError(
                f"{column.title!r} has {len(readings):,} values from {readings.min():,.0f} to "
                f"{readings.max():,.0f} rpm, which are no plausible trace; specify rpm"
            )
        seconds = self._compute_sample_times(column)
        is_valid &= np.isfinite(seconds)
        seconds, rpm = _remove_held_readings(seconds[is_valid], rpm[is_valid])
        self._validate_coverage(column, seconds)
        trace = SpeedTrace.from_rpm(seconds, rpm, duration=self.timing.duration)
        trace = self._crop_to_burst(trace)
        return Speed(trace.mean_rpm, source, trace if trace.mean_rpm else None, is_column=True)

    # --- Tachometers ---

    def _apply_tachometer(self, known: Speed) -> Speed:
        """Return the speed of the tachometer, or else ``known``.

        A tachometer that no keyword declares is used only if it is the only one and the ``known``
        speed is a number, from which its pulses per revolution follow.
        """
        columns = self._select_own_columns(TACHOMETER, PULSE_TIMES)
        is_declared = (self.options.tacho, self.options.pulses_per_rev) != (None, None)
        if not (columns or self.options.pulses_per_rev):
            return known
        titles = format_list(column.title for column in columns)
        problem = "for the speed, specify tacho and pulses_per_rev"
        if len(columns) == 1 and is_declared:
            return self._convert_pulses(columns[0], known)
        if len(columns) == 1 and known.rpm and not known.trace:
            try:
                known = self._convert_pulses(columns[0], known)
                problem = f"the speed trace is from the {known.source}"
            except InputError as error:
                problem = f"they give no speed ({error})"
        found = f"the pulses in {titles} are not vibration" if columns else "no pulses were found"
        self.notes["tachometer"] = f"{found}; {problem}"
        return known

    def _convert_pulses(self, column: Column, known: Speed) -> Speed:
        """Return the speed of a tachometer. It replaces the ``known`` speed, or is scaled to it."""
        seconds = self._compute_pulse_times(column)

        def create_trace(pulse_count: float) -> SpeedTrace:
            trace = compute_speed_trace(seconds, pulse_count, duration=self.timing.duration)
            return self._crop_to_burst(trace)

        pulses_per_rev = self.options.pulses_per_rev or 1
        trace = create_trace(pulses_per_rev)
        if known.rpm and not self.options.pulses_per_rev:
            ratio = trace.mean_rpm / known.rpm
            # Above 16, several integers could be within the tolerance.
            if abs(round(ratio) - ratio) <= _PULSE_COUNT_TOLERANCE * ratio < 0.5:
                pulses_per_rev, trace = round(ratio), create_trace(round(ratio))
            else:
                pulses_per_rev, trace = ratio, create_trace(ratio).scale_to_mean(known.rpm)
        if known.rpm and not _are_within_slip(known.rpm, trace.mean_rpm):
            self.notes["contradicted speed"] = (
                f"using the tachometer's {trace.mean_rpm:.5g} rpm, and not {known.rpm:.5g} "
                f"({known.source})"
            )
        self.notes.pop("unclear speed", None)
        source = f"pulses in {column.title}, with pulses_per_rev={pulses_per_rev:.5g}"
        return Speed(trace.mean_rpm, source, trace)

    def _compute_pulse_times(self, column: Column) -> np.ndarray:
        """Return the pulse times in s from the first sample, for pulses or a list of times."""
        if self.roles[column].name == PULSE_TIMES:
            seconds = self._align_times(column, column.valid_values)
        else:
            pulse_indices = detect_pulse_times(column.valid_values, 1.0)
            sample_times = self._compute_sample_times(column)[np.isfinite(column.values)]
            seconds = np.interp(pulse_indices, np.arange(len(sample_times)), sample_times)
        if len(seconds) >= MIN_PULSES:
            if compute_pulse_regularity(seconds) < _MIN_REGULARITY:
                raise InputError(
                    f"{column.title!r} has no regular pulses. Check tacho; for speed readings, "
                    "pass speed_column."
                )
            self._validate_coverage(column, seconds)
        return seconds

    # --- The time base of a speed column or a tachometer ---

    def _compute_sample_times(self, column: Column) -> np.ndarray:
        """Return the time of each value of ``column``, in s from the signals' first sample."""
        seconds = self._find_declared_times(column)
        if seconds is not None:
            return seconds
        count, valid_count = len(column.values), len(column.valid_values)
        # A short variable that was saved in a table fills only the first rows.
        is_padded = 1 < valid_count <= count / 2 and np.isfinite(column.values[:valid_count]).all()
        length = valid_count if is_padded else count
        # The values are every nth sample if their count divides the length, and otherwise span it.
        is_decimated = self.timing.sample_count % length == 0
        seconds = np.linspace(0, self.timing.duration, length, endpoint=not is_decimated)
        return np.r_[seconds, np.full(count - length, np.nan)]

    def _find_declared_times(self, column: Column) -> np.ndarray | None:
        """Return the times from a rate or a time column that ``column`` has for itself, or None."""
        timing, count = self.timing, len(column.values)
        if column.step:
            # Without gaps, the start times of the format are on the time axis of the samples.
            has_offset = timing.origin and not timing.gaps
            offset = (column.start or timing.origin) - timing.origin
            return np.arange(count) * column.step + (offset if has_offset else 0)
        for times in find_time_columns(column, self.roles):
            if times not in find_time_columns(self.signals[0], self.roles):
                return self._align_times(times, times.values)
        rates = find_named_rates(self.metadata, [column], math.inf)
        is_own = rates and rates != find_named_rates(self.metadata, self.signals, math.inf)
        return np.arange(count) / rates[-1].hz if is_own else None

    def _align_times(self, column: Column, times: np.ndarray) -> np.ndarray:
        """Convert the ``times`` in ``column`` to s from the first sample.

        They count either from the origin of the file's time axis or from the first sample. The one
        that puts more of them within the recording is chosen.
        """
        seconds = convert_to_file_time(column, times)
        candidates = map(self.timing.remove_gaps, (seconds - self.timing.origin, seconds))
        return max(candidates, key=lambda candidate: len(self._select_within_recording(candidate)))

    def _select_within_recording(self, seconds: np.ndarray) -> np.ndarray:
        return seconds[(seconds >= 0) & (seconds <= self.timing.duration)]

    def _validate_coverage(self, column: Column, seconds: np.ndarray) -> None:
        """Raise `InputError` if the times span far too much or too little, as in a wrong unit."""
        duration = self.timing.duration
        inside = self._select_within_recording(seconds)
        step = np.ptp(seconds) / max(len(seconds) - 1, 1)
        span = inside.max(initial=-np.inf) - inside.min(initial=np.inf) + 2 * step
        if span < _MIN_COVERAGE * duration or seconds[-1] > _MAX_DURATION_RATIO * duration:
            raise InputError(
                f"{column.title!r} spans {seconds[0]:.4g} to {seconds[-1]:.4g} s, and the "
                f"recording 0 to {duration:.4g} s. Its times must be in seconds, or have their "
                "unit in their name. For speed readings, pass speed_column."
            )

    def _crop_to_burst(self, trace: SpeedTrace) -> SpeedTrace:
        rows, fs = self.timing.rows, self.timing.rate.hz
        return trace.crop(rows.start / fs, rows.stop / fs)


def _is_part_of(column: Column, signal: Column) -> bool:
    """Return whether ``column`` is in the struct of ``signal``, or is named like its field."""
    is_in_struct = signal.scope != "" and column.scope == signal.scope
    return is_in_struct or column.name.startswith(f"{signal.name}_")


def _is_steady(readings: np.ndarray) -> bool:
    return bool(np.ptp(readings) <= _MAX_DRIFT * np.abs(readings).max())


def _are_within_slip(first: float, second: float) -> bool:
    return math.isclose(first, second, rel_tol=_MAX_SLIP)


def _format_speeds(speeds: list[Speed]) -> str:
    return format_list(f"{speed.source} = {speed.rpm:.5g}" for speed in speeds)


def _remove_held_readings(seconds: np.ndarray, rpm: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Remove the repeated values of a logger that holds each reading until the next one."""
    run_starts = np.flatnonzero(np.r_[True, rpm[1:] != rpm[:-1]])
    if not _MIN_READING_COUNT < len(run_starts) <= len(rpm) / 2:
        return seconds, rpm
    start_times = seconds[run_starts]
    # The first run may be incomplete, and equal readings make other runs last several periods.
    period = np.quantile(np.diff(start_times)[1:], 0.25)
    if period > _MAX_HOLD_SECONDS:
        return seconds, rpm
    # A run of several periods was last measured one period before its end.
    last_times = np.maximum(start_times, np.r_[start_times[1:], seconds[-1]] - period)
    return np.column_stack([start_times, last_times]).ravel(), rpm[run_starts].repeat(2)
