"""Assess each bearing's condition from the lines and the levels of its recordings."""

from collections import Counter
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.findings import Finding, Severity
from faultlib.core.labels import FAULT, NORMAL, PARTS, UNKNOWN
from faultlib.core.recording import format_recording_name
from faultlib.diagnosis.crosstalk import get_common_scales
from faultlib.diagnosis.messages import format_sentence
from faultlib.monitoring.changes import (
    BASELINE_SNAPSHOTS,
    CONFIRMATION_VOTES,
    SHARP_RISE,
    ConfirmedChange,
    SeriesAnalysis,
    drop_kurtosis,
    is_similar_rate,
    select_rms,
    stack_indicators,
    stack_lines,
)
from faultlib.monitoring.indicators import INDICATORS, VELOCITY, VELOCITY_LIMIT_MM_S
from faultlib.monitoring.messages import MIXED_SERIES_HINT
from faultlib.monitoring.series import group_by_bearing, has_identity
from faultlib.monitoring.summary import (
    FAULT_PROBABILITY,
    NOT_JUDGED,
    RecordingSummary,
    is_model_fault,
)

# From the worst to the best. A bearing has the condition at the index of its worst severity.
CONDITIONS = (FAULT, "warning", UNKNOWN, NORMAL)
_SEVERITIES = ("fault", "warning", "unknown", "info")
# A bearing's present state is that of the majority of this many latest snapshots.
LATEST_SNAPSHOTS = 5
# Intermittent evidence is counted over this many latest snapshots.
_RECENT_SNAPSHOTS = 12
_MIN_TREND_SNAPSHOTS = 3
# Below this probability a snapshot has no evidence of a part's fault.
_NEGLIGIBLE_PROBABILITY = 0.1
# From this probability on, a single verdict gives a warning.
_HIGH_PROBABILITY = 0.9
# Among unordered recordings, a part that this fraction names is a fault.
_MIN_FAULT_FRACTION = 0.25
# From this ratio of level to baseline on (12 dB), an inspection is urgent.
_URGENT_RATIO = 4.0
# A higher ratio of limit to baseline could mask a rise.
_MAX_LIMIT_RATIO = 2.5

_RECORD_AGAIN = "Record again soon, to confirm it."
_INSPECTION_TARGETS = {
    "inner": "the inner race and its fit on the shaft",
    "outer": "the outer race and its seat in the housing",
    "ball": "the rolling elements and the lubricant",
    "cage": "the cage and the lubricant",
}


@dataclass(eq=False, repr=False)
class MonitoredBearing:
    """One bearing's recordings and channels, and the result of `assess_bearing`.

    Attributes
    ----------
    name : str
    bearing_id : str or None
    channels : list of int
    indices, running_indices : list of int
        Its recordings in the data set: all of them, and those in which the machine runs.
    snapshots : list of RecordingSummary
        Those at ``running_indices``. An *offset* is an index into this list.
    times : Series or None
        The snapshots' times; None if the recordings are unordered.
    analysis : SeriesAnalysis or None
        None if the snapshots are unordered or too few.
    findings : list of Finding
        The reasons for the condition, worst first.
    parts : list of str
    channel : int or None
        The channel that the findings point to.
    level_ratio : float
        The latest RMS over its baseline, in the channel where that is highest.
    start_offset : int or None
        The snapshot from which the condition dates.
    has_onset : bool
        Whether a persistent change began there. False for a fault that the first snapshot already
        has, and for a rise that is not yet confirmed.
    evidence_offset : int
        The snapshot that shows the condition best.
    """

    name: str
    bearing_id: str | None
    channels: list[int]
    indices: list[int]
    running_indices: list[int]
    snapshots: list[RecordingSummary]
    times: pd.Series | None
    analysis: SeriesAnalysis | None = None
    findings: list[Finding] = field(default_factory=list)
    parts: list[str] = field(default_factory=list)
    channel: int | None = None
    level_ratio: float = np.nan
    start_offset: int | None = None
    has_onset: bool = False
    evidence_offset: int = -1

    @property
    def condition(self) -> str:
        """One of `CONDITIONS`."""
        return CONDITIONS[_SEVERITIES.index(self.findings[0].severity)] if self.findings else NORMAL

    @property
    def since(self) -> Any:
        """The time at ``start_offset``, or None."""
        if self.times is None or self.start_offset is None:
            return None
        return self.times.iloc[self.start_offset]

    def add_finding(self, code: str, severity: Severity, advice: str = "", **values: Any) -> None:
        """Insert a finding after those that are at least as severe."""
        self.findings.append(Finding(code, severity, values, advice))
        self.findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))

    def update_start(self, offset: int, *, is_onset: bool) -> None:
        """Date the condition from `offset`, unless it already dates from an earlier snapshot."""
        if self.start_offset is None or offset < self.start_offset:
            self.start_offset, self.has_onset = offset, is_onset

    def get_time_values(self, offset: int) -> dict[str, Any]:
        """Return the values ``time`` and ``ordered_by``, with which a finding dates a snapshot."""
        assert self.times is not None
        return {"time": self.times.iloc[offset], "ordered_by": self.times.name}

    def get_channel_name(self, channel: int, offset: int = -1) -> str | None:
        """Return the name of `channel` in a snapshot, or None if the bearing has one channel."""
        names = self.snapshots[offset].channels
        return names[channel] if len(self.channels) > 1 and channel < len(names) else None

    def has_geometry(self, channel: int) -> bool:
        """Return whether the latest snapshot has fault orders for `channel`."""
        orders = self.snapshots[-1].fault_orders
        return channel < len(orders) and bool(orders[channel])


def find_bearings(
    summaries: Sequence[RecordingSummary],
    series: dict[str, pd.Series],
    standstills: Container[int],
    dataset_name: str,
) -> list[MonitoredBearing]:
    """Return the bearings of each series, other identified group, and remaining recording."""
    groups: list[tuple[str, list[int], pd.Series | None]] = [
        (name or dataset_name, times.index.tolist(), times) for name, times in series.items()
    ]
    series_indices = {i for _, indices, _ in groups for i in indices}
    unordered = [i for i in range(len(summaries)) if i not in series_indices]
    identified = [i for i in unordered if has_identity(summaries[i])]
    for name, indices in group_by_bearing(summaries, identified).items():
        groups.append((name, indices, None))
    for i in sorted(set(unordered) - set(identified)):
        groups.append((format_recording_name(summaries[i].name, i), [i], None))

    bearings = []
    name_counts = Counter[str]()
    for group_name, indices, times in groups:
        running = [i for i in indices if i not in standstills]
        snapshots = [summaries[i] for i in running]
        running_times = None if times is None else times[running]
        widest = max((summaries[i] for i in indices), key=lambda summary: len(summary.channels))
        channel_ids = widest.bearing_ids
        for bearing_id in dict.fromkeys(channel_ids):
            channels = [i for i, channel_id in enumerate(channel_ids) if channel_id == bearing_id]
            name = group_name
            if bearing_id and bearing_id != widest.bearing_id:
                name = name.replace(widest.bearing_id or "", bearing_id)
            name_counts[name] += 1
            if name_counts[name] > 1:
                name = f"{name} ({name_counts[name]})"
            bearings.append(
                MonitoredBearing(
                    name, bearing_id, channels, indices, running, snapshots, running_times
                )
            )
    return bearings


def assess_bearing(bearing: MonitoredBearing, standstills: Mapping[int, bool]) -> None:
    """Assess `bearing` from its own recordings. `standstills` is from `check_recordings`."""
    if not bearing.snapshots:
        bearing.add_finding("always_stopped", "unknown", "Record it while it runs.")
        return
    if bearing.times is not None and len(bearing.snapshots) >= _MIN_TREND_SNAPSHOTS:
        _assess_series(bearing, bearing.times)
    else:
        _assess_unordered(bearing)
    if bearing.times is not None:
        _report_standstills(bearing, standstills)


def _assess_series(bearing: MonitoredBearing, times: pd.Series) -> None:
    """Assess what persists. What only the latest snapshots show gives at most a warning."""
    analysis = bearing.analysis = SeriesAnalysis(bearing.snapshots, bearing.channels)
    latest_ratios = select_rms(analysis.ratios).iloc[-1]
    if len(latest_ratios):
        highest = latest_ratios.fillna(0).argmax()
        bearing.channel = int(latest_ratios.index[highest][0])
        bearing.level_ratio = float(latest_ratios.iloc[highest])
    _report_confirmed_lines(bearing, analysis)
    _report_rise(bearing, analysis)
    _report_high_velocity(bearing, latest_count=1)
    if not bearing.parts:
        _report_unconfirmed_lines(bearing)
    _report_model_fault(bearing, latest_count=CONFIRMATION_VOTES)
    if bearing.condition == NORMAL:
        _report_inconclusive(bearing, latest_count=LATEST_SNAPSHOTS)
        _report_absent_rise(bearing, analysis, times)
    for fault in analysis.faults:
        if fault.name not in bearing.parts and fault.channel == bearing.channel:
            interval = bearing.get_time_values(fault.first) | {"end_time": times.iloc[fault.last]}
            bearing.add_finding("past_lines", "info", part=fault.name, **interval)


def _assess_unordered(bearing: MonitoredBearing) -> None:
    """Assess recordings that have no order, or are too few for a trend."""
    total = len(bearing.snapshots)
    _report_repeated_lines(bearing)
    _report_high_velocity(bearing, latest_count=total)
    _report_model_fault(bearing, latest_count=total)
    if bearing.condition == NORMAL:
        _report_inconclusive(bearing, latest_count=total)
    if bearing.findings:
        return
    normal = [summary for summary in bearing.snapshots if summary.verdict == NORMAL]
    for finding in normal[-1].findings if normal else [Finding("no_fault_in_channels", "info")]:
        bearing.add_finding(finding.code, "info", **finding.values)
    if count := sum(not _is_clear(summary, bearing.channels) for summary in bearing.snapshots):
        bearing.add_finding("partly_inconclusive", "info", count=count, total=total)


# Lines


def _report_repeated_lines(bearing: MonitoredBearing) -> None:
    """Report each part that any recording names: by how many do, and then by strength."""
    snapshots, channels = bearing.snapshots, bearing.channels
    # These have the shape (recording, channel, part).
    is_named = stack_lines(snapshots, channels, "probability") > FAULT_PROBABILITY
    strengths = np.where(is_named, stack_lines(snapshots, channels, "strength"), 0)
    amplitudes = np.where(is_named, _stack_amplitudes(bearing), -1)

    counts = is_named.any(axis=1).sum(axis=0)
    for part_index in np.lexsort((-strengths.max(axis=(0, 1)), -counts)):
        part, count = PARTS[part_index], int(counts[part_index])
        if not count:
            break
        nearest = int(amplitudes[..., part_index].max(axis=0).argmax())
        channel, channel_strengths = channels[nearest], strengths[:, nearest, part_index]
        if bearing.condition == NORMAL:
            bearing.channel = channel
            bearing.evidence_offset = int(channel_strengths.argmax())
        values: dict[str, Any] = {
            "part": part,
            "strength": float(channel_strengths.max()),
            "channel": bearing.get_channel_name(channel),
            "count": count,
            "total": len(snapshots),
        }
        if count >= _MIN_FAULT_FRACTION * len(snapshots):
            bearing.parts.append(part)
            values["has_geometry"] = bearing.has_geometry(channel)
            bearing.add_finding("repeated_lines", "fault", _advise_on_part(bearing, part), **values)
        else:
            bearing.add_finding("occasional_lines", "warning", _RECORD_AGAIN, **values)


def _report_confirmed_lines(bearing: MonitoredBearing, analysis: SeriesAnalysis) -> None:
    """Report the ongoing faults by descending amplitude, or else the largest faint lines."""
    amplitudes = _stack_amplitudes(bearing).reshape(len(bearing.snapshots), -1)
    weighted = analysis.probabilities * amplitudes

    def sum_amplitudes(change: ConfirmedChange) -> float:
        return weighted[change.channel, change.name].iloc[change.first :].sum()

    faults = [fault for fault in analysis.faults if fault.is_ongoing]
    changes = sorted(faults or analysis.faint_lines, key=sum_amplitudes, reverse=True)
    for change in changes if faults else changes[:1]:
        channel, part = change.channel, change.name
        if part in bearing.parts:
            continue
        if not bearing.parts:
            bearing.channel = channel
            bearing.evidence_offset = change.last
        bearing.parts.append(part)

        start, is_onset = _find_start_of_lines(bearing, analysis, channel, part)
        bearing.update_start(start, is_onset=is_onset)
        values = bearing.get_time_values(start) | {
            "part": part,
            "channel": bearing.get_channel_name(channel),
            "offset": start,
            "is_onset": is_onset,
        }
        if faults:
            probabilities = analysis.probabilities[channel, part].iloc[start:]
            bearing.add_finding(
                "persistent_lines",
                "fault",
                _advise_on_part(bearing, part),
                count=int((probabilities > FAULT_PROBABILITY).sum()),
                total=len(probabilities),
                has_geometry=bearing.has_geometry(channel),
                **values,
            )
        else:
            advice = "Check the lubrication, and record more often and for longer."
            bearing.add_finding("faint_lines", "warning", advice, **values)


def _find_start_of_lines(
    bearing: MonitoredBearing, analysis: SeriesAnalysis, channel: int, part: str
) -> tuple[int, bool]:
    """Return the offset from which a part's ongoing lines date, and whether they were new then."""
    first = min(
        change.first
        for change in (*analysis.faults, *analysis.faint_lines)
        if change.is_ongoing and (change.channel, change.name) == (channel, part)
    )
    # An earlier snapshot could have shown the lines if it was judged, at no lower a sample rate.
    fs = bearing.snapshots[first].fs
    comparable = [
        offset
        for offset, snapshot in enumerate(bearing.snapshots[:first])
        if snapshot.fs > fs or is_similar_rate(snapshot.fs, fs)
    ]
    probabilities = analysis.probabilities[channel, part]
    earlier = probabilities.iloc[comparable].dropna()
    # A weak fault is often missed, so the earlier probabilities must be far lower.
    if len(earlier) >= BASELINE_SNAPSHOTS:
        is_new = earlier.mean() < probabilities.iloc[first:].mean() / 2
    else:
        is_new = len(earlier) > 1 and earlier.max() < _NEGLIGIBLE_PROBABILITY
    return (first, True) if is_new else (min([first, *earlier.index]), False)


def _report_unconfirmed_lines(bearing: MonitoredBearing) -> None:
    """Report the parts that recent snapshots name, but too few consecutive ones for a fault."""
    recent = bearing.snapshots[-_RECENT_SNAPSHOTS:]
    by_part = np.nan_to_num(stack_lines(recent, bearing.channels, "probability")).max(axis=1).T
    for part, probabilities in zip(PARTS, by_part, strict=True):
        is_named = probabilities > FAULT_PROBABILITY
        if _is_intermittent(is_named):
            advice = f"{_RECORD_AGAIN} {format_sentence(MIXED_SERIES_HINT)}"
            counts = {"count": int(is_named.sum()), "total": len(recent)}
            bearing.add_finding("intermittent_lines", "warning", advice, part=part, **counts)
        elif count := _count_trailing(is_named):
            is_probable = count > 1 or probabilities[-1] >= _HIGH_PROBABILITY
            severity: Severity = "warning" if is_probable else "unknown"
            bearing.add_finding(
                "unconfirmed_lines", severity, _RECORD_AGAIN, part=part, count=count
            )
        else:
            continue
        bearing.evidence_offset = int(np.flatnonzero(is_named)[-1]) - len(recent)


def _report_model_fault(bearing: MonitoredBearing, latest_count: int) -> None:
    """Report a fault that the user's model predicts for at least half of the latest snapshots."""
    latest = bearing.snapshots[-latest_count:]
    verdicts = Counter(summary.model_prediction.get("model_verdict") for summary in latest)
    for verdict, count in verdicts.most_common():
        if is_model_fault(verdict) and count >= len(latest) / 2:
            advice = "Check the model's verdict against the evidence and the levels."
            bearing.add_finding("model_fault", "warning", advice, verdict=verdict)
            return


def _stack_amplitudes(bearing: MonitoredBearing) -> np.ndarray:
    """Return the lines' amplitudes in SI units, shape (snapshot, channel, part).

    They are 0 in a channel that measures another quantity.
    """
    scales = [
        get_common_scales([snapshot.get_unit(channel) for channel in bearing.channels])
        for snapshot in bearing.snapshots
    ]
    amplitudes = stack_lines(bearing.snapshots, bearing.channels, "amplitude")
    return amplitudes * np.square(scales)[..., None]


def _advise_on_part(bearing: MonitoredBearing, part: str) -> str:
    target = _INSPECTION_TARGETS[part]
    if bearing.level_ratio >= _URGENT_RATIO:
        return f"At this level, inspect {target} as soon as possible."
    return f"Check its envelope spectrum in the report, then plan to inspect {target}."


def _is_intermittent(flags: np.ndarray) -> bool:
    """Return whether enough `flags` are set to confirm a change, but not consecutively."""
    return bool(flags.sum() >= CONFIRMATION_VOTES and np.diff(np.flatnonzero(flags)).max() > 1)


def _count_trailing(flags: np.ndarray) -> int:
    """Count the consecutive set flags at the end of `flags`."""
    return len(flags) if flags.all() else int(flags[::-1].argmin())


# Levels


def _report_rise(bearing: MonitoredBearing, analysis: SeriesAnalysis) -> None:
    """Report the first kind of rise that applies, from the most to the least certain."""
    advice = _advise_on_rise(bearing)
    if analysis.rises:
        earliest = analysis.rises[0]
        bearing.add_finding(
            "persistent_rise",
            "warning",
            advice,
            indicators=list(dict.fromkeys(rise.name for rise in analysis.rises)),
            channel=bearing.get_channel_name(earliest.channel),
            **bearing.get_time_values(earliest.first),
        )
        bearing.update_start(earliest.first, is_onset=True)
        if not bearing.parts:
            bearing.channel = earliest.channel
        return

    ratios = analysis.ratios
    # Where there is no limit yet, only a sharp rise counts.
    has_no_limit = drop_kurtosis(analysis.limits).isna().to_numpy(bool)
    is_sharp = (ratios.to_numpy() >= SHARP_RISE) & (analysis.is_above_limit | has_no_limit)
    elevated_count = _count_trailing((is_sharp | analysis.is_above_limit).any(axis=1))
    recent_sharp = is_sharp.any(axis=1)[-_RECENT_SNAPSHOTS:]
    if recent_sharp[-1] or elevated_count > 1:
        bearing.add_finding(
            "unconfirmed_rise",
            "warning",
            f"{_RECORD_AGAIN} {advice}",
            indicator=ratios.iloc[-1].idxmax()[1],
            ratio=float(ratios.iloc[-1].max()),
            count=elevated_count,
        )
        bearing.update_start(len(ratios) - elevated_count, is_onset=False)
    elif _is_intermittent(recent_sharp):
        advice = format_sentence(MIXED_SERIES_HINT)
        bearing.add_finding("intermittent_rise", "warning", advice, count=int(recent_sharp.sum()))
    elif ratio := analysis.find_unexplained_rise():
        advice = f"Record again at the first speed and load. {advice}"
        bearing.add_finding("unexplained_rise", "warning", advice, ratio=ratio)
    elif early_rise := analysis.find_early_rise():
        offset, ratio = early_rise
        # A single low snapshot may have been recorded before the machine reached its speed.
        severity: Severity = "warning" if offset > 1 else "unknown"
        bearing.add_finding(
            "early_rise", severity, advice, ratio=ratio, **bearing.get_time_values(offset)
        )


def _advise_on_rise(bearing: MonitoredBearing) -> str:
    advice = "Check that load, speed and the sensor's mounting are unchanged. If so, "
    if bearing.level_ratio >= _URGENT_RATIO:
        advice += "inspect the bearing as soon as possible."
    else:
        advice += "check the lubrication, and plan an inspection."
    if not bearing.snapshots[-1].rpm:
        advice += " To name a part, give the rpm and the bearing's geometry."
    return advice


def _report_absent_rise(
    bearing: MonitoredBearing, analysis: SeriesAnalysis, times: pd.Series
) -> None:
    """Report that there is no rise, or why the series could not have shown one."""
    count, required_count = len(times), BASELINE_SNAPSHOTS + CONFIRMATION_VOTES
    if times.nunique() <= count / 2:
        bearing.add_finding("repeated_times", "info")
        return
    if count < required_count:
        bearing.add_finding("too_few_snapshots", "info", count=count, required_count=required_count)
        return
    limit_ratio = float(drop_kurtosis(analysis.limits / analysis.baselines).iloc[-1].min())
    if np.isnan(limit_ratio):
        bearing.add_finding("no_baseline", "info")
    elif limit_ratio > _MAX_LIMIT_RATIO:
        bearing.add_finding("high_scatter", "info", ratio=limit_ratio)
    else:
        bearing.add_finding("no_rise", "info", count=count)


def _report_high_velocity(bearing: MonitoredBearing, latest_count: int) -> None:
    indicators = stack_indicators(bearing.snapshots[-latest_count:], bearing.channels)
    velocities = np.nan_to_num(indicators[..., INDICATORS.index(VELOCITY)])
    highest = float(velocities.max())
    if highest >= VELOCITY_LIMIT_MM_S:
        row, column = np.argwhere(velocities == highest)[0]
        name = bearing.get_channel_name(bearing.channels[column], offset=row - len(indicators))
        advice = "Check the velocity spectrum for unbalance, misalignment or looseness."
        bearing.add_finding("high_velocity", "warning", advice, channel=name, velocity=highest)


# Whether `normal` can be claimed


def _report_inconclusive(bearing: MonitoredBearing, latest_count: int) -> None:
    """Report ``unknown`` unless most of the latest snapshots are clear and the last was judged."""
    latest, channels = bearing.snapshots[-latest_count:], bearing.channels
    inconclusive = [summary for summary in latest if not _is_clear(summary, channels)]
    if len(inconclusive) < len(latest) / 2 and _get_judged_channels(latest[-1], channels):
        return
    last = inconclusive[-1]
    if last.verdict in (NOT_JUDGED, UNKNOWN):
        findings = last.findings
    elif _get_judged_channels(last, channels):
        findings = (Finding("weak_evidence", "unknown"),)
    else:
        findings = (Finding("no_signal", "unknown", advice="check the sensor and its cable"),)
    cause, *remarks = findings
    advice = format_sentence(cause.advice or "record again, for longer")
    bearing.add_finding(cause.code, "unknown", advice, **cause.values)
    bearing.findings += [replace(remark, severity="info") for remark in remarks]


def _get_judged_channels(summary: RecordingSummary, channels: list[int]) -> list[int]:
    """Return those of `channels` in which a part could have been named."""
    is_judged = ~np.isnan(summary.lines["probability"]).all(axis=1)
    return [channel for channel in channels if channel < len(is_judged) and is_judged[channel]]


def _is_clear(summary: RecordingSummary, channels: list[int]) -> bool:
    """Return whether `channels` could have shown a fault, and show none."""
    judged = _get_judged_channels(summary, channels)
    return bool(judged and (summary.verdict == NORMAL or summary.lines["clear"][judged].all()))


def _report_standstills(bearing: MonitoredBearing, standstills: Mapping[int, bool]) -> None:
    """Report the snapshots of a stopped machine at the start and at the end of a series."""
    indices, running = bearing.indices, bearing.running_indices
    leading_count = indices.index(running[0])
    trailing_count = len(indices) - indices.index(running[-1]) - 1
    if leading_count:
        is_certain = all(standstills[i] for i in indices[:leading_count])
        # A machine that stops again is on standby, and one low snapshot is no earlier level.
        has_later_standstill = leading_count + len(running) < len(indices)
        if is_certain or has_later_standstill or leading_count == 1:
            bearing.add_finding("stopped_at_start", "info", count=leading_count)
        else:
            advice = "If it was, give them an rpm of 0. If it ran, inspect it as soon as possible."
            bearing.add_finding("start_or_failure", "unknown", advice, count=leading_count)
    if trailing_count:
        bearing.add_finding("stopped_at_end", "info", count=trailing_count)
