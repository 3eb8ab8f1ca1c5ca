"""Assess bearings together, so that a fault is not attributed to a neighbor that picks it up."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pandas as pd

from faultlib.core.findings import Finding
from faultlib.core.labels import FAULT, PARTS, UNKNOWN
from faultlib.core.recording import normalize_id
from faultlib.diagnosis.crosstalk import SensorLines, find_sources
from faultlib.monitoring.changes import MIN_RISE, SUSPECT_PROBABILITY
from faultlib.monitoring.conditions import LATEST_SNAPSHOTS, MonitoredBearing, assess_bearing
from faultlib.monitoring.messages import format_bearing_name, format_findings
from faultlib.monitoring.summary import FAULT_PROBABILITY, RecordingSummary

# A recording's index, and one of its channels.
Sensor = tuple[int, int]
# The findings that a neighbor's fault does not explain.
_INDEPENDENT_CODES = ("high_velocity", "stopped_at_start", "stopped_at_end")


def assess_bearings(
    bearings: list[MonitoredBearing],
    summaries: Sequence[RecordingSummary],
    series: Sequence[pd.Series],
    standstills: Mapping[int, bool],
) -> None:
    """Remove crosstalk from `summaries`, assess each bearing, and revise those that it affects."""
    groups = _group_simultaneous(summaries, series)
    sources = _remove_crosstalk(summaries, groups, bearings)
    faulty_by_index: dict[int, list[MonitoredBearing]] = {}
    for bearing in bearings:
        assess_bearing(bearing, standstills)
        if bearing.condition == FAULT:
            for i in bearing.running_indices:
                faulty_by_index.setdefault(i, []).append(bearing)

    group_by_index = {i: group for group in groups for i in group}
    for bearing in bearings:
        if bearing.condition == FAULT:
            continue
        latest = bearing.running_indices[-LATEST_SNAPSHOTS:]
        simultaneous = (other for i in latest for other in group_by_index[i])
        neighbors = (neighbor for i in simultaneous for neighbor in faulty_by_index.get(i, []))
        sensors = ((i, channel) for i in latest for channel in bearing.channels)
        source_sensors = [sources[sensor] for sensor in sensors if sensor in sources]
        for neighbor in dict.fromkeys(neighbors):
            if _is_explained_by(bearing, neighbor, source_sensors):
                _attribute_to_neighbor(bearing, neighbor.name)
                break


def _group_simultaneous(
    summaries: Sequence[RecordingSummary], series: Sequence[pd.Series]
) -> list[list[int]]:
    """Partition the indices into groups that were recorded on one machine at one time.

    A group is the rows of one file, or one measurement round over the bearings of a ``machine``.
    """
    groups: dict[object, list[int]] = {}
    round_ids = dict(_assign_rounds(summaries, series))
    for i, summary in enumerate(summaries):
        # Segments of one file have different names, and unnamed recordings share no file.
        file_id = (summary.name, summary.machine, str(summary.time)) if summary.name else i
        groups.setdefault(round_ids.get(i, file_id), []).append(i)
    return list(groups.values())


def _assign_rounds(
    summaries: Sequence[RecordingSummary], series: Sequence[pd.Series]
) -> Iterator[tuple[int, object]]:
    """Yield each snapshot's index and round id. A new round starts when a bearing recurs."""
    by_machine: dict[object, list[pd.Series]] = {}
    for times in series:
        if machine := summaries[times.index[0]].machine:
            # Only times of the same kind can be sorted together.
            machine_id = normalize_id(machine), times.name, times.dtype.kind == "M"
            by_machine.setdefault(machine_id, []).append(times)
    for key, machine_series in by_machine.items():
        measurements = [
            (time, series_index, i)
            for series_index, times in enumerate(machine_series)
            for i, time in times.items()
        ]
        round_number = 0
        measured_series: set[int] = set()
        for _, series_index, i in sorted(measurements):
            if series_index in measured_series:
                round_number += 1
                measured_series.clear()
            measured_series.add(series_index)
            yield i, (key, round_number)


def _remove_crosstalk(
    summaries: Sequence[RecordingSummary], groups: list[list[int]], bearings: list[MonitoredBearing]
) -> dict[Sensor, Sensor]:
    """Clear the lines that reach a sensor from another, and revise the verdicts that they gave.

    Return the source of each sensor whose cleared lines were evidence of a fault.
    """
    bearing_names = {
        (i, channel): bearing.name
        for bearing in bearings
        for i in bearing.indices
        for channel in bearing.channels
    }
    sources = {}
    source_names: dict[int, str] = {}
    for group in groups:
        group_lines = [entry for i in group for entry in _list_lines(summaries[i], i)]
        for target, source in sorted(find_sources(group_lines, one_per_fault=False).items()):
            if source is None:
                continue
            sensor, source_sensor = group_lines[target].sensor, group_lines[source].sensor
            i, channel = sensor
            lines, cell = summaries[i].lines, (channel, PARTS.index(group_lines[target].part))
            if lines["probability"][cell] >= SUSPECT_PROBABILITY:
                sources[sensor] = source_sensor
            lines["probability"][cell] = 0
            lines["significant"][cell] = False
            # A diagnosis has already accounted for crosstalk within its own recording.
            if source_sensor[0] != i:
                source_names[i] = bearing_names[source_sensor]
    for i, name in source_names.items():
        _revise_verdict(summaries[i], name)
    return sources


def _list_lines(summary: RecordingSummary, index: int) -> Iterator[SensorLines]:
    lines = summary.lines
    is_above_noise = lines["significant"] | (lines["probability"] >= SUSPECT_PROBABILITY)
    for channel, part in np.argwhere(lines["amplitude"] > 0).tolist():
        yield SensorLines(
            sensor=(index, channel),
            part=PARTS[part],
            hz=lines["hz"].item(channel, part),
            amplitude=lines["amplitude"].item(channel, part),
            unit=summary.get_unit(channel),
            is_above_noise=is_above_noise.item(channel, part),
        )


def _revise_verdict(summary: RecordingSummary, neighbor_name: str) -> None:
    """Drop the parts that `summary` no longer shows without the lines of a neighbor."""
    probabilities = dict(zip(PARTS, np.nan_to_num(summary.lines["probability"]).T, strict=True))
    kept = [part for part in summary.parts if probabilities[part].max() > FAULT_PROBABILITY]
    dropped = [part for part in summary.parts if part not in kept]
    if not dropped:
        return
    values = {"parts": dropped, "neighbor": neighbor_name}
    finding = Finding("transmitted_lines", "info" if kept else "unknown", values)
    summary.parts = kept
    if not kept:
        summary.verdict, summary.confidence = UNKNOWN, math.nan
        summary.findings, summary.reason = (finding,), format_findings([finding])
        return
    if kept[0] != summary.verdict:
        summary.verdict = kept[0]
        summary.confidence = min(summary.confidence, float(probabilities[kept[0]].max()))
    summary.findings += (finding,)
    summary.reason += f"; {format_findings([finding])}"


def _is_explained_by(
    bearing: MonitoredBearing, neighbor: MonitoredBearing, source_sensors: list[Sensor]
) -> bool:
    """Return whether the fault of `neighbor` explains the lines or the rise of `bearing`.

    It explains lines of the same part, and a rise that is later and smaller than its own.
    """
    has_other_parts = not set(bearing.parts) <= set(neighbor.parts)
    has_larger_rise = bearing.level_ratio > max(neighbor.level_ratio, MIN_RISE)
    if has_other_parts or has_larger_rise:
        return False
    if bearing.since is not None and neighbor.since is not None:
        return bool(bearing.since >= neighbor.since)
    return any(
        i in neighbor.indices and channel in neighbor.channels for i, channel in source_sensors
    )


def _attribute_to_neighbor(bearing: MonitoredBearing, neighbor_name: str) -> None:
    """Replace the findings that crosstalk explains by ``unknown``, since it could mask a fault."""
    bearing.findings = [
        finding for finding in bearing.findings if finding.code in _INDEPENDENT_CODES
    ]
    bearing.parts = []
    bearing.start_offset, bearing.has_onset = None, False
    bearing.add_finding(
        "neighbor_fault",
        "unknown",
        f"Measure it again once {format_bearing_name(neighbor_name)} is repaired.",
        neighbor=neighbor_name,
        raises_level=bearing.level_ratio >= MIN_RISE,
    )
