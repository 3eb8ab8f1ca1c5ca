"""Deciding how to read a decoded file.

Each value comes from the first of these that gives it: a keyword or manifest cell, the metadata
that the format declares, and a conventional name.
"""

import re
from itertools import chain, product
from numbers import Integral
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.units import are_different_units, split_unit
from faultlib.core.validation import InputError, format_count, format_list
from faultlib.io import shapes
from faultlib.io.columns import (
    CONSTANT,
    MAGNITUDES_OR_ENVELOPE,
    PERIODIC,
    UNSELECTED,
    find_counters,
    find_spectra,
    find_time_columns,
    get_tags,
    infer_roles,
    select_columns,
    validate_wide_format,
)
from faultlib.io.content import (
    COUNTER,
    METADATA,
    OVERRIDDEN,
    PULSE_TIMES,
    SIGNAL,
    SKIPPED,
    SPECTRUM,
    SPEED,
    TACHOMETER,
    TIME,
    Column,
    FileContent,
    Role,
)
from faultlib.io.metadata import Metadata, parse_start_time
from faultlib.io.options import GIVEN, NO_COLUMN, ReadOptions, SourcedValue
from faultlib.io.plan import Plan
from faultlib.io.speed import SpeedFinder
from faultlib.io.timing import (
    RATE_ADVICE,
    Rate,
    Timing,
    convert_step_to_rate,
    determine_timing,
    find_start,
    format_speed_advice,
)

# For each keyword, the role that it assigns, followed by the other roles that it overrides.
_ROLE_KEYWORDS = {
    "time_column": (TIME, COUNTER),
    "speed_column": (SPEED,),
    "tacho": (TACHOMETER, PULSE_TIMES),
}
# Maximum number of columns that are listed in an error and in the note "unread column".
_MAX_COLUMNS_IN_ERROR = 40
_MAX_COLUMNS_IN_NOTE = 5
# Channels of one acquisition start within this many seconds, despite multiplexing and filters.
_MAX_START_DIFFERENCE = 0.01
# A start above this value (three years) is a Unix time, not an offset.
_MAX_OFFSET_SECONDS = 1e8


class Planner:
    """Fills in ``plan`` step by step, so that it is partial if a step raises `InputError`."""

    def __init__(self, plan: Plan, content: FileContent, options: ReadOptions) -> None:
        self.plan, self.content, self.options = plan, content, options
        self.metadata = Metadata(content)

    @property
    def signals(self) -> list[Column]:
        return list(self.plan.signals.values())

    def complete_plan(self) -> None:
        self.plan.notes |= self.content.notes
        self._assign_roles()
        self._assign_signals()
        self._assign_units()
        timing = self._assign_timing()
        rpm = self._assign_speed(timing)
        self._check_plausibility(timing, rpm)
        self._assign_start_time(timing)

    # --- Roles ---

    def _assign_roles(self) -> None:
        plan, options = self.plan, self.options
        for column in self.content.columns:
            column.unit = column.unit or self.metadata.find_unit(column.name)
        plan.roles = infer_roles(self.content)
        if options.time_column is None:
            plan.roles |= find_spectra(plan.roles, self.metadata, options.fs)
        plan.channels = select_columns(plan.roles, SIGNAL, TACHOMETER)
        # A single number can be selected too. A speed column of that name is preferred.
        scalars = self.metadata.pop_as_columns(options.speed_column)
        for column, role in plan.roles.items():
            if role == CONSTANT:
                self.metadata.add_constant_column(column)
        plan.roles |= dict.fromkeys(scalars, CONSTANT)
        for keyword, role_names in _ROLE_KEYWORDS.items():
            if getattr(options, keyword) is not None:
                self._apply_role_keyword(keyword, role_names)
        for column in select_columns(plan.roles, TIME):
            unit = options.time_column_unit or column.unit
            column.unit = unit or self.metadata.find_time_unit(column.name)
        validate_wide_format(plan.roles)

    def _apply_role_keyword(self, keyword: str, role_names: tuple[str, ...]) -> None:
        roles, key = self.plan.roles, getattr(self.options, keyword)
        overridden = select_columns(roles, *role_names)
        roles |= dict.fromkeys(overridden, Role(OVERRIDDEN, f"{keyword} is {key!r}"))
        if key == NO_COLUMN:
            return
        indexed = self.plan.channels if keyword == "tacho" else list(roles)
        column = self._find_column(key, keyword, preferred=overridden, indexed=indexed)
        holds_times = keyword == "tacho" and shapes.is_mostly_monotonic(column.valid_values)
        roles[column] = Role(role_names[holds_times], GIVEN)

    def _find_column(
        self, key: str | int, keyword: str, *, preferred: list[Column], indexed: list[Column]
    ) -> Column:
        """Return the numeric column that the value ``key`` of ``keyword`` selects.

        ``key`` is an index into ``indexed``, a name, a unique part of a name, or "column 3". If a
        name matches several columns, the ``preferred`` ones take precedence.
        """
        columns = list(self.plan.roles)
        if isinstance(key, Integral):
            matches = indexed[key:][:1] if key >= -len(indexed) else []
        else:
            matches = _match_columns(str(key), columns, preferred)
        if len(matches) != 1:
            titles = [column.title for column in matches or columns]
            raise InputError(
                f"The {keyword} {key!r} matches {format_count(len(matches), 'column')}. Pass an "
                f"index below {len(indexed)}, or one of "
                f"{format_list(titles, _MAX_COLUMNS_IN_ERROR)}."
            )
        column = matches[0]
        if column.is_text or not len(column.valid_values):
            cells = format_list(column.values[:1].tolist())
            raise InputError(f"The {keyword} {key!r} holds no numbers, but cells such as {cells}.")
        return column

    # --- Signals ---

    def _assign_signals(self) -> None:
        plan, channels = self.plan, self.options.channels
        inferred_roles = dict(plan.roles)
        if channels is None:
            plan.signals = {column.title: column for column in select_columns(plan.roles, SIGNAL)}
            self._note_skipped_columns()
        else:
            self._select_channels(np.atleast_1d(np.array(channels, object)).tolist())
        for column in select_columns(plan.roles, SPECTRUM):
            if column in self.signals or not plan.signals:
                raise InputError(
                    f"The file holds a spectrum, not a time history: {plan.roles[column].reason}. "
                    "Export the raw time signal. If this is one and its format does not declare "
                    "otherwise, pass time_column: a name, or 'none'."
                )
        if not plan.signals:
            raise self._create_no_signal_error()
        self._validate_common_sampling()
        axes = [find_time_columns(x, plan.roles) for x in self.signals]
        for column in chain(self.signals, find_counters(self.signals[0], plan.roles), *axes):
            self._validate_no_missing_values(column)
        if inferred_roles[self.signals[0]] == MAGNITUDES_OR_ENVELOPE:
            plan.notes["unclear signal"] = (
                f"{self.signals[0].title!r} is read as a time signal, but has no time column and "
                "is non-negative, like a spectrum; export the raw signal, or if this is one, "
                "specify time_column='none'"
            )
        if (channels, self.options.tacho) == (None, None):
            self._check_for_pickups()

    def _select_channels(self, keys: list[str | int]) -> None:
        """Make exactly these columns signals. Times, speeds and given roles are kept."""
        plan = self.plan
        for key in keys:
            column = self._find_column(
                key, "channel", preferred=plan.channels, indexed=plan.channels
            )
            plan.signals[key if isinstance(key, str) else column.title] = column
        if not 0 < len(keys) == len(plan.signals):
            raise InputError(f"channels is {keys!r}. List each channel once, or omit it for all.")
        plan.roles |= dict.fromkeys(select_columns(plan.roles, SIGNAL), UNSELECTED)
        for column in self.signals:
            role = plan.roles[column]
            if role.reason != GIVEN and role.name not in (TIME, COUNTER, SPEED, SPECTRUM):
                plan.roles[column] = Role(SIGNAL, GIVEN)

    def _note_skipped_columns(self) -> None:
        """Add the note "unread column". Tachometers have their own note."""
        roles = self.plan.roles
        measured = select_columns(roles, SIGNAL, SPEED, TACHOMETER)
        used_axes = set().union(*(find_time_columns(column, roles) for column in measured))
        skipped = dict(self.content.skipped_variables)
        for column in select_columns(roles, SKIPPED, SPECTRUM, TIME):
            is_named_time = roles[column].name == TIME and "time" in get_tags(column)
            if not (is_named_time or column in used_axes):
                skipped[column.title] = roles[column].reason
        if skipped:
            descriptions = [f"{title!r} ({reason})" for title, reason in skipped.items()]
            listed = "; ".join(descriptions[:_MAX_COLUMNS_IN_NOTE])
            self.plan.notes["unread column"] = f"{len(skipped)} skipped: {listed}"

    def _create_no_signal_error(self) -> InputError:
        contents = [f"{_describe_sampling(x)}: {role.name}" for x, role in self.plan.roles.items()]
        contents += dict(self.content.metadata)
        contents.sort(key=lambda text: (text.count("."), text))
        return InputError(
            "No signal was found: a signal is a vector of at least "
            f"{self.content.min_signal_length} real numbers that are not times, speeds or pulses; "
            f"with channels=, any numeric column is read. The file holds {format_list(contents)}."
        )

    def _validate_common_sampling(self) -> None:
        """Raise `InputError` unless the signals have one length, one rate and one start."""
        advice = (
            "Select matching signals with channels=, or in the manifest's channels column; and "
            "specify a tachometer with tacho."
        )
        samplings = format_list(map(_describe_sampling, self.signals), _MAX_COLUMNS_IN_ERROR)
        if len({(len(column.values), column.step) for column in self.signals}) > 1:
            raise InputError(f"The signals differ in length or sample rate: {samplings}. {advice}")
        starts: set[Any] = {find_start(column, self.plan.roles) for column in self.signals} - {None}
        difference = max(starts, default=0) - min(starts, default=0)
        dates = {self.metadata.find_start_text(x) for x in self.signals if x.start is None}
        if difference > _MAX_START_DIFFERENCE or len(dates) > 1:
            evidence = format_list(sorted(dates)) if len(dates) > 1 else f"{difference:.4g} s apart"
            raise InputError(
                f"The signals {format_list(self.plan.signals)} were not recorded together: their "
                f"start times are {evidence}. {advice}"
            )

    def _validate_no_missing_values(self, column: Column) -> None:
        missing_count = len(column.values) - len(column.valid_values)
        if not missing_count:
            return
        row = int(np.isfinite(column.values).argmin())
        line_numbers = self.content.line_numbers
        location = f"Index {row}" if line_numbers is None else f"Line {line_numbers[row]}"
        raise InputError(
            f"{location} has no number in {column.title!r}, which has {missing_count:,} NaN, "
            f"infinite or empty of {format_count(len(column.values), 'value')}. A sample is "
            "missing there, or the file is truncated. Export it again, remove those rows, or "
            "select other columns with channels=."
        )

    def _check_for_pickups(self) -> None:
        """Report a signal that oscillates once per period, beside others that do not."""
        periodic = [column for column in self.signals if self.plan.roles[column] == PERIODIC]
        has_tachometer = select_columns(self.plan.roles, TACHOMETER, PULSE_TIMES)
        if has_tachometer or len(periodic) in (0, len(self.signals)):
            return
        title = periodic[0].title
        advice = (
            f"if it is one, specify tacho={title!r} and pulses_per_rev, and otherwise tacho='none'"
        )
        # As vibration, a pickup's pulses would be diagnosed as a fault's impacts.
        if shapes.has_pickup_pulses(periodic[0].values):
            raise InputError(f"{title!r} has the pulses of a magnetic pickup; {advice}.")
        self.plan.notes["tachometer"] = (
            f"{title!r} is read as vibration, but is periodic like a magnetic pickup; {advice}"
        )

    def _assign_units(self) -> None:
        plan, units = self.plan, self.options.units
        plan.units = file_units = list(map(self.metadata.find_signal_unit, self.signals))
        if isinstance(units, str):
            units = [units] * len(file_units)
        if units is not None:
            plan.units = plan.select_signal_values(units) or file_units
        if any(map(are_different_units, map(str, plan.units), file_units)):
            plan.notes["contradicted unit"] = (
                f"using {format_list(plan.units)}, but the file gives {format_list(file_units)}"
            )

    # --- Rate, speed and start ---

    def _assign_timing(self) -> Timing:
        plan = self.plan
        plan.findings["fs"] = SourcedValue(self.options.fs, "see below")
        try:
            timing = determine_timing(
                self.content, self.metadata, plan.roles, self.signals, self.options, plan.notes
            )
        except InputError:
            # A speed that is a number needs no sample rate, and a manifest can list it.
            if not select_columns(plan.roles, SPEED, TACHOMETER, PULSE_TIMES):
                count = len(self.signals[0].values)
                self._assign_speed(Timing(Rate(count, 0, ""), count, slice(0, count)))
            raise
        plan.findings["fs"] = SourcedValue(timing.rate.hz, timing.rate.source)
        plan.rows = timing.rows
        if self.options.burst is not None:
            samples = f"samples {plan.rows.start:,} to {plan.rows.stop - 1:,}"
            plan.findings["burst"] = SourcedValue(samples, GIVEN)
        sample_count = plan.rows.stop - plan.rows.start
        if sample_count < max(2, len(plan.signals)):
            raise InputError(
                f"The file has {format_count(sample_count, 'sample')} of "
                f"{format_count(len(plan.signals), 'signal')}, but a recording needs at least 2 "
                "samples, and more samples than signals."
            )
        return timing

    def _assign_speed(self, timing: Timing) -> float:
        """Return the mean speed in rpm, or 0 if it is unknown."""
        plan = self.plan
        finder = SpeedFinder(
            self.metadata, plan.roles, self.signals, timing, self.options, plan.notes
        )
        speed = finder.determine_speed()
        value = (speed.rpm or None) if speed.trace is None else speed.trace
        plan.findings["rpm"] = SourcedValue(value, speed.source)
        return speed.rpm

    def _check_plausibility(self, timing: Timing, rpm: float) -> None:
        """Reject an implausible rate that only a name suggests, and report any other."""
        if timing.is_plausible(rpm):
            return
        rate = timing.rate
        problem = (
            f"{timing.duration:,.4g} s at a sample rate of {rate.hz:g} Hz ({rate.source}), with "
            f"rpm={rpm or None}, is implausible for vibration"
        )
        if not rate.is_certain:
            self.plan.findings["fs"] = SourcedValue(None, "see below")
            raise InputError(
                f"The file's rate is unclear: {problem}. {RATE_ADVICE} Also, "
                f"{format_speed_advice(rate)}."
            )
        self.plan.notes["implausible value"] = f"{problem}; check that fs is in Hz, and rpm in rpm"

    def _assign_start_time(self, timing: Timing) -> None:
        """Find the time of the first sample that is read: that of the signals or of the burst."""
        first = self.signals[0]
        text = self.content.start_time or self.metadata.find_start_text(first)
        roles = self.plan.roles
        # The last of these that has a date is the most specific.
        for column in [*select_columns(roles, METADATA), *find_time_columns(first, roles), first]:
            if (column.start or 0) > _MAX_OFFSET_SECONDS:
                text = str(pd.Timestamp(column.start, unit="s"))
        path = self.plan.path.as_posix()
        if text and (start_time := parse_start_time(text, path, round(timing.delay))):
            self.plan.findings["time"] = SourcedValue(start_time, "file metadata")


def _match_columns(name: str, columns: list[Column], preferred: list[Column]) -> list[Column]:
    """Return the matches for ``name`` of the strictest search that has any."""
    base_name = " ".join(split_unit(name)[0].split())
    words = r"\s+".join(map(re.escape, base_name.split()))
    substring = re.compile(rf"(?<![a-z0-9]){words}(?![a-z0-9])", re.IGNORECASE)
    searches = (
        lambda column: {name, base_name} & {column.title, column.alias},
        lambda column: base_name.lower() == f"column {columns.index(column)}",
        lambda column: base_name.lower() == column.title.lower(),
        lambda column: substring.search(column.name),
    )
    for search, candidates in product(searches, (preferred, columns)):
        if matches := list(filter(search, candidates)):
            return matches
    return []


def _describe_sampling(column: Column) -> str:
    rate = f" at {convert_step_to_rate(column.step).hz:g} Hz" if column.step else ""
    return f"{column.title} ({len(column.values)}){rate}"
