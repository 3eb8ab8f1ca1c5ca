"""`Plan`: how a file will be read, and the report that `inspect` prints."""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from faultlib.core.kinematics import SpeedTrace
from faultlib.io.content import Column, Role
from faultlib.io.options import OPTIONS, SourcedValue

# The names that a plan prints for its findings, where they differ from the keyword.
_FINDING_TITLES = {"fs": "sample rate", "rpm": "speed", "decimal": "decimal mark", "time": "start"}
_FINDING_FORMATS = {"fs": "{:.7g} Hz", "rpm": "{:.7g} rpm"}
_FINDING_KEYWORDS = {name: name for name in (*OPTIONS, "time")}
_KEYWORD_HELP = (
    "To override the role of a column, use channels, time_column, speed_column or tacho.\n"
    "To specify units, use units, time_column_unit, speed_column_unit or pulses_per_rev."
)


@dataclass(repr=False)
class Plan:
    """How a file will be read. Its ``repr`` is a report with the source of each value.

    Attributes
    ----------
    path : Path
    format : str
        The name of the format, such as "TDMS" or "text".
    findings : dict
        The ``value`` and the ``source`` of each parameter, by the keyword that overrides it.
    roles : dict
        The role of each column, and the reason for it.
    channels : list
        The columns that channel indices refer to: signals and tachometers.
    signals : dict
        The columns that are read, by name.
    units : list of str
        The unit of each signal; "" if it is unknown.
    rows : slice
        The samples that are read.
    notes : dict
        Warnings, by check name.
    problem : str or None
        Why the file cannot be read. The attributes that depend on the failed step are incomplete.
    """

    path: Path
    format: str
    findings: dict[str, SourcedValue] = field(default_factory=dict)
    roles: dict[Column, Role] = field(default_factory=dict)
    channels: list[Column] = field(default_factory=list)
    signals: dict[str, Column] = field(default_factory=dict)
    units: list[str] = field(default_factory=list)
    rows: slice = field(default_factory=lambda: slice(None))
    notes: dict[str, str] = field(default_factory=dict)
    problem: str | None = None

    def select_signal_values(self, values: Any) -> list[Any]:
        """If ``values`` has one for each of ``channels``, keep those of the signals."""
        values = np.atleast_1d(np.array(values, dtype=object)).tolist()
        signals = list(self.signals.values())
        is_in_file_order = list(filter(signals.__contains__, self.channels)) == signals
        if len(values) != len(self.channels) or not is_in_file_order:
            return values
        return [values[self.channels.index(column)] for column in signals]

    def __repr__(self) -> str:
        return _format_plan(self)


def _format_plan(plan: Plan) -> str:
    findings = list(map(_format_finding_row, plan.findings, plan.findings.values()))
    columns = [(str(i), *_format_column_row(plan, column)) for i, column in enumerate(plan.roles)]
    messages = [f"Note ({check}): {note}." for check, note in plan.notes.items()]
    if plan.problem:
        messages.append(f"The file cannot be read. {plan.problem}")
    sections = [
        f"{_escape_unprintable(plan.path)}: {plan.format} file",
        _format_table(("Parameter", "Value", "Source", "Keyword"), findings),
        _format_table(("Column", "Name", "Unit", "Values", "Role", "Reason"), columns),
        _KEYWORD_HELP if columns else "",
        "\n".join(map(_escape_unprintable, messages)),
    ]
    return "\n\n".join(filter(None, sections))


def _format_finding_row(name: str, finding: SourcedValue) -> tuple[str, ...]:
    value = finding.value
    if isinstance(value, SpeedTrace):
        low, high = value.rpm_range
        value = f"{low:.0f} to {high:.0f} rpm, mean {value.mean_rpm:.5g}"
    elif value is None:
        value = "unknown"
    elif name in _FINDING_FORMATS:
        value = _FINDING_FORMATS[name].format(np.mean(value))
    title = _FINDING_TITLES.get(name, name.replace("_", " "))
    return title, str(value), finding.source, _FINDING_KEYWORDS.get(name, "")


def _format_column_row(plan: Plan, column: Column) -> tuple[str, ...]:
    role = plan.roles[column]
    channel = f" (channel {plan.channels.index(column)})" if column in plan.channels else ""
    units = dict(zip(plan.signals.values(), plan.units, strict=False))
    unit = units.get(column, column.unit) or ""
    return column.title, unit, f"{len(column.valid_values):,}", role.name + channel, role.reason


def _format_table(header: tuple[str, ...], rows: list[tuple[str, ...]]) -> str:
    """Return ``rows`` as text with left-aligned columns, or "" if there are none."""
    cells = [list(map(_escape_unprintable, row)) for row in [header, *rows]]
    widths = np.char.str_len(cells).max(axis=0)
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines) if rows else ""


def _escape_unprintable(value: object) -> str:
    """Escape terminal control characters and the surrogates of names that are not UTF-8."""
    return re.sub("[^ -~]", lambda match: repr(match[0])[1:-1], str(value))
