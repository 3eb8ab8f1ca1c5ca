"""The display text for each finding code of the quality checks and the survey."""

from collections.abc import Iterable
from typing import Any

import pandas as pd

from faultlib.core.findings import Finding, Messages, format_finding
from faultlib.core.labels import NORMAL
from faultlib.core.validation import format_count
from faultlib.diagnosis.messages import MESSAGES as DIAGNOSIS_MESSAGES
from faultlib.monitoring.indicators import ACCELERATION, KURTOSIS, RMS, VELOCITY
from faultlib.monitoring.series import FILE_NUMBER

MIXED_SERIES_HINT = (
    "if the files are of several machines or loads, fill in the manifest's machine or load"
)
_INDICATOR_NAMES = {ACCELERATION: "RMS", RMS: "RMS", VELOCITY: "velocity", KURTOSIS: "kurtosis"}


def format_findings(findings: Iterable[Finding]) -> str:
    """Join the texts of `findings`, without their advice, into one line."""
    return "; ".join(format_finding(finding, MESSAGES) for finding in findings)


def format_bearing_name(name: str) -> str:
    """Return `name` for use in a sentence, where a bare number needs the word "bearing"."""
    return f"bearing {name}" if name.isdecimal() else name


def format_snapshot_time(time: Any, ordered_by: str) -> str:
    """Format a timestamp, running hours or a file number. `ordered_by` is the series' ``name``."""
    if ordered_by == FILE_NUMBER:
        return f"file {time}"
    if isinstance(time, pd.Timestamp):
        return f"{time:%Y-%m-%d %H:%M}"
    return f"{time:,.10g} h"


def _format_channel(channel: str | None) -> str:
    return f" in {channel}" if channel else ""


def _format_duplicate_recording(original: str, conflicting_label: str | None, **_: Any) -> str:
    text = f"it has the samples of {original}"
    return f"{text}, labeled {conflicting_label}" if conflicting_label else text


def _format_confounder(
    quantity: str, label: str, low: float, high: float, overlap_count: int, **_: Any
) -> str:
    span = " to ".join(dict.fromkeys([f"{low:.5g}", f"{high:.5g}"]))
    rest = f"all but {overlap_count} of the rest" if overlap_count else "the rest"
    return f"the {quantity} alone, {span}, separates {label!r} from {rest}: a confounder"


def _format_geometry_caveat(has_geometry: bool) -> str:
    return "" if has_geometry else " (without the geometry, it may be another part or machine)"


def _format_repeated_lines(
    part: str,
    strength: float,
    channel: str | None,
    count: int,
    total: int,
    has_geometry: bool = True,
) -> str:
    text = f"{part} lines of strength {strength:.2f}{_format_channel(channel)}"
    if total > 1:
        text += f", in {count} of {total} recordings"
    return text + _format_geometry_caveat(has_geometry)


def _format_dated_lines(
    part: str, channel: str | None, time: Any, ordered_by: str, offset: int, is_onset: bool
) -> str:
    lines, start = f"{part} lines{_format_channel(channel)}", format_snapshot_time(time, ordered_by)
    if is_onset:
        return f"{lines} since {start}"
    if offset:
        return f"{lines} from the first snapshot that could show them, {start}"
    return f"{lines} from the first snapshot"


def _format_persistent_lines(count: int, total: int, has_geometry: bool, **lines: Any) -> str:
    text = f"{_format_dated_lines(**lines)}, named in {count} of {format_count(total, 'snapshot')}"
    if count < total / 2:
        text += ": weak evidence that accumulates"
    return text + _format_geometry_caveat(has_geometry)


def _format_past_lines(part: str, time: Any, end_time: Any, ordered_by: str) -> str:
    start, end = format_snapshot_time(time, ordered_by), format_snapshot_time(end_time, ordered_by)
    return f"{part} lines showed from {start} to {end}, and have disappeared"


def _format_persistent_rise(
    indicators: list[str], channel: str | None, time: Any, ordered_by: str
) -> str:
    start = format_snapshot_time(time, ordered_by)
    names = ", ".join(dict.fromkeys(_INDICATOR_NAMES[name] for name in indicators))
    return f"a persistent rise began at {start}{_format_channel(channel)}: {names}"


def _format_neighbor_fault(neighbor: str, raises_level: bool) -> str:
    effect = "raises its level and " if raises_level else ""
    name = format_bearing_name(neighbor)
    return f"it picks up the fault of {name}, which {effect}would mask a weak fault of its own"


# A bearing's findings include those of its recordings' diagnoses.
MESSAGES: Messages = {
    **DIAGNOSIS_MESSAGES,
    # Quality checks
    "reader_note": "{text}",
    "tachometer_channel": "{channel} is a pulse train, and is not analyzed as vibration",
    "constant_channel": "{channel} is constant at {value:zg}",
    "clipping": lambda channel, count, total, **_: (
        f"{channel} has {format_count(count, 'sample')} ({count / total:.2%}) at its limit"
    ),
    "spike": lambda channel, count, **_: (
        f"{channel} has {format_count(count, 'sample')} far beyond all others"
    ),
    "constant_run": "{channel} is constant at {value:g} for {seconds:.3g} s from {start:.3g} s",
    "dropout": "{channel} is partly silent: the machine stopped, or a cable is loose",
    "duplicated_channel": "{channel} duplicates {original}",
    "low_channel_level": "the RMS of {channel} is {ratio:.0f} times lower than in other recordings",
    "low_recording_level": "its RMS is {ratio:.0f} times lower than that of other recordings",
    "duplicate_recording": _format_duplicate_recording,
    "pause": "it follows a pause of {ratio:.0f} median intervals",
    "healthy_synonym": f"{{label!r}} counts as a fault, because only {NORMAL!r} is healthy",
    "confounder": _format_confounder,
    "high_level": "{channel} has {velocity:.1f} mm/s",
    "risen_level": lambda indicator, channel, ratio, **_: (
        f"the {_INDICATOR_NAMES[indicator]} of {channel} is {ratio:.1f} times its baseline"
    ),
    # The verdict on one recording
    "diagnosis_error": lambda text: text.rstrip("."),
    "standstill": "the machine seems to be stopped",
    "transmitted_lines": lambda parts, neighbor: (
        f"{' and '.join(parts)} lines show, but they come from {format_bearing_name(neighbor)}, "
        "where they are far stronger"
    ),
    # A bearing's lines
    "repeated_lines": _format_repeated_lines,
    "occasional_lines": _format_repeated_lines,
    "persistent_lines": _format_persistent_lines,
    "faint_lines": lambda **lines: (
        f"faint {_format_dated_lines(**lines)}, which were not there before"
    ),
    "intermittent_lines": "{part} lines are intermittent: in {count} of the last {total} snapshots",
    "unconfirmed_lines": lambda part, count: (
        f"{part} lines have shown for only {format_count(count, 'snapshot')}"
    ),
    "past_lines": _format_past_lines,
    "model_fault": "the model predicts {verdict}",
    "neighbor_fault": _format_neighbor_fault,
    # A bearing's level
    "high_velocity": lambda channel, velocity: (
        f"the velocity is high{_format_channel(channel)}: {velocity:.1f} mm/s"
    ),
    "persistent_rise": _format_persistent_rise,
    "unconfirmed_rise": lambda indicator, ratio, count: (
        f"{_INDICATOR_NAMES[indicator]} is {ratio:.1f} times its baseline, but has been elevated "
        f"for only {format_count(count, 'snapshot')}"
    ),
    "intermittent_rise": (
        "the level is twice its baseline or more in {count} recent snapshots, but not in between"
    ),
    "unexplained_rise": (
        "RMS is {ratio:.1f} times that at the first speed and load, more than the change explains"
    ),
    "early_rise": lambda ratio, time, ordered_by: (
        f"RMS rose {ratio:.1f} times at {format_snapshot_time(time, ordered_by)} and stayed "
        "elevated, so its baseline may not be healthy"
    ),
    "repeated_times": (
        f"several snapshots share each time, which could mask a rise; {MIXED_SERIES_HINT}"
    ),
    "too_few_snapshots": "{count} snapshots are too few to show a rise; it takes {required_count}",
    "no_baseline": "there is no baseline yet at this speed, load and sample rate",
    "high_scatter": (
        f"the level's scatter could mask a rise to {{ratio:.1f}} times; {MIXED_SERIES_HINT}"
    ),
    "no_rise": "no persistent rise in {count} snapshots",
    # Whether a bearing can be called normal
    "weak_evidence": "there are signs of a fault, too weak to name a part",
    "no_signal": "its sensor gives no vibration signal",
    "no_fault_in_channels": "no fault shows",
    "partly_inconclusive": "{count} of {total} recordings could not rule a fault out",
    "always_stopped": "the machine is stopped",
    "stopped_at_start": lambda count: (
        f"the machine seems to be stopped in the first {format_count(count, 'snapshot')}"
    ),
    "start_or_failure": lambda count: (
        f"the machine seems to be stopped in the first {format_count(count, 'snapshot')}, or its "
        "level has since jumped"
    ),
    "stopped_at_end": lambda count: (
        f"the machine is stopped in the last {format_count(count, 'snapshot')}"
    ),
}
