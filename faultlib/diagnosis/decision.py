"""The verdict on a measured recording: the first rule in `decide_verdict` that applies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from faultlib.core.findings import Finding
from faultlib.core.labels import NORMAL, PARTS, UNKNOWN
from faultlib.core.recording import Recording
from faultlib.core.units import get_unit_scale
from faultlib.diagnosis.crosstalk import group_by_source
from faultlib.diagnosis.measurement import (
    MIN_NORMAL_REVOLUTIONS,
    RecordingMeasurement,
    make_short_recording_finding,
    measure_recording,
)
from faultlib.diagnosis.segments import MAX_LOGIT, DiagnosisOptions
from faultlib.spectra.harmonics import FaultFamily
from faultlib.spectra.parameters import BROAD_WIDTH, WANDERING_WIDTH

# `normal` requires every part's probability to be below this. A suspect part has 0.4.
_MAX_NORMAL_PROBABILITY = 0.3
# The fraction of defects that show in vibration at all, which bounds the confidence in `normal`.
# About one in ten of CWRU's does not.
_DETECTABLE_FRACTION = 0.85
# Training on simulation justifies no higher confidence. A spreadsheet also never rounds it to 1.
_MAX_CONFIDENCE = 0.999
# Without a geometry, a ball or another machine may be mistaken for a race.
_MAX_CONFIDENCE_WITHOUT_GEOMETRY = 0.85
# Impacts excite resonances at several kilohertz, which a lower sample rate (Hz) may miss entirely.
_MIN_NORMAL_FS = 5000
# Almost every rotating machine exceeds this RMS in m/s², which is 0.0005 g.
_MIN_ACCELERATION_RMS = 0.005


@dataclass(frozen=True)
class Verdict:
    """The diagnosed condition of a recording's bearing. `faultlib.Diagnosis` adds the evidence.

    Attributes
    ----------
    label : str
        The first of ``parts``, else ``normal`` or ``unknown``.
    parts : list of str
        Every part that is named, strongest first.
    findings : tuple of Finding
        The deciding finding first. `faultlib.diagnosis.messages.MESSAGES` lists the codes.
    channel : int
        The recording's channel nearest the first fault; without one, that with the most evidence.
    confidence : float
        The probability that ``label`` is correct; NaN for ``unknown``.
    probabilities : dict
        Each part's fault probability, the maximum over the channels.
    impacts : bool
        Whether a part is named, or the label is ``unknown`` because of what the recording shows
        and not because it is unsuitable.
    """

    label: str
    parts: list[str]
    findings: tuple[Finding, ...]
    channel: int
    confidence: float
    probabilities: dict[str, float]
    impacts: bool


def compute_verdict(recording: Recording) -> Verdict:
    """Return the verdict of `faultlib.diagnose` at its defaults, without building its tables."""
    return decide_verdict(measure_recording(recording, DiagnosisOptions()))


def decide_verdict(measurement: RecordingMeasurement) -> Verdict:
    """Return the verdict of the first rule that applies."""
    scores, channel = measurement.scores, measurement.max_logit_channel

    # 1. The speed is contradicted, or the fault frequencies cannot be resolved.
    if measurement.failed_precondition:
        return _make_verdict(measurement, UNKNOWN, [measurement.failed_precondition], channel)

    # 2. A part is probably faulty. It is named, unless its sidebands contradict it.
    crosstalk = group_by_source(select_faults(measurement), measurement.units)
    if crosstalk:
        faults = sorted(crosstalk, key=lambda fault: -compute_score(measurement, fault))
        first = faults[0]
        mismatch = scores.check_sidebands(first.channel, first.part)
        if mismatch:
            return _make_verdict(measurement, UNKNOWN, [mismatch], first.channel, impacts=True)
        findings = [_make_fault_finding(measurement, fault, crosstalk[fault]) for fault in faults]
        if not measurement.recording.bearing:
            advice = "give the bearing's geometry to be sure"
            findings.append(Finding("no_geometry", "info", advice=advice))
        return _make_verdict(measurement, first.part, findings, first.channel, impacts=True)

    # 3. There are strong impacts without a harmless explanation.
    unexplained = scores.find_unexplained_impacts()
    if unexplained:
        channel, finding = unexplained
        return _make_verdict(measurement, UNKNOWN, [finding], channel, impacts=True)

    # 4. A part's probability is too low to name it and too high for `normal`.
    if not _is_probably_normal(measurement.probabilities.max(axis=0)):
        probabilities = measurement.probabilities[channel]
        values = {"part": PARTS[probabilities.argmax()], "probability": float(probabilities.max())}
        finding = Finding("suspected_fault", "unknown", values, "record for longer, or again later")
        return _make_verdict(measurement, UNKNOWN, [finding], channel, impacts=True)

    # 5. One segment shows a fault, too weakly to remain after pooling.
    if scores.has_fault:
        start, stop = scores.segment.seconds
        values = {"part": scores.most_probable_part, "start_seconds": start, "stop_seconds": stop}
        finding = Finding("intermittent_fault", "unknown", values, "record again later")
        channel = int(scores.logits.max(axis=1).argmax())
        return _make_verdict(measurement, UNKNOWN, [finding], channel, impacts=True)

    # 6. No fault shows, but the recording could have missed one.
    limitation = _check_detectability(measurement)
    if limitation:
        return _make_verdict(measurement, UNKNOWN, [limitation], channel)

    # 7. The bearing is normal. The evidence is taken from an accelerometer if there is one.
    units = measurement.units or ()
    accelerometers = [
        index for index, unit in enumerate(units) if get_unit_scale(unit, "acceleration")
    ]
    channel = max(
        accelerometers, key=lambda index: measurement.logits[index].max(), default=channel
    )
    finding = _make_no_fault_finding(measurement, channel)
    return _make_verdict(measurement, NORMAL, [finding], channel)


def select_faults(measurement: RecordingMeasurement) -> list[FaultFamily]:
    """Return the probable faults of all channels that have lines of their own, strongest first."""
    scores = measurement.scores
    # A part that only another segment indicates has no lines in the deciding one.
    is_probable = (measurement.logits > scores.options.min_logit) & (scores.logits > -MAX_LOGIT)
    faults = [
        scores.get_fault_family(channel, PARTS[index])
        for channel, index in np.argwhere(is_probable).tolist()
    ]
    faults.sort(key=lambda fault: -compute_score(measurement, fault))
    return [fault for rank, fault in enumerate(faults) if not _is_duplicate(fault, faults[:rank])]


def compute_score(measurement: RecordingMeasurement, family: FaultFamily) -> float:
    """Return the family's strength times its part's probability in its channel."""
    probability = measurement.probabilities[family.channel, PARTS.index(family.part)]
    return family.strength * float(probability)


def is_channel_normal(measurement: RecordingMeasurement, channel: int) -> bool:
    """Return whether ``channel`` on its own meets every condition for ``normal``."""
    return (
        not measurement.failed_precondition
        and not _check_detectability(measurement)
        and _is_probably_normal(measurement.probabilities[channel])
        and measurement.scores.logits[channel].max() <= 0
        and not measurement.scores.check_impacts(channel)
    )


def _is_duplicate(family: FaultFamily, stronger_faults: Sequence[FaultFamily]) -> bool:
    """Return whether ``family`` may be a stronger fault's lines, or a peak of its sidebands."""
    for other in stronger_faults:
        is_same_line = abs(other.hz / family.hz - 1) < 2 * WANDERING_WIDTH + other.width
        if other.channel == family.channel and (is_same_line or family.width == BROAD_WIDTH):
            return True
    return False


def _is_probably_normal(probabilities: np.ndarray) -> bool:
    """Return whether each part's fault is improbable, and P(normal) exceeds 0.5."""
    is_each_improbable = probabilities.max() < _MAX_NORMAL_PROBABILITY
    return bool(is_each_improbable and _compute_normal_probability(probabilities) > 0.5)


def _compute_normal_probability(probabilities: np.ndarray) -> float:
    """Return the probability that no part is faulty, from each part's fault probability."""
    return _DETECTABLE_FRACTION * float(np.prod(1 - probabilities))


def _check_detectability(measurement: RecordingMeasurement) -> Finding | None:
    """Return a finding if the sample rate, the level or the duration could conceal a fault."""
    fs, rms = measurement.recording.fs, measurement.acceleration_rms
    if fs < _MIN_NORMAL_FS:
        advice = f"sample at {_MIN_NORMAL_FS:,} Hz or, better, at 20,000"
        return Finding("low_sample_rate", "unknown", {"fs": fs}, advice)
    if rms is not None and rms < _MIN_ACCELERATION_RMS:
        advice = "check that the machine is running, and the sensor and its unit"
        return Finding("low_level", "unknown", {"acceleration_rms": rms}, advice)
    if measurement.active_seconds * measurement.active_rpm / 60 < MIN_NORMAL_REVOLUTIONS:
        return make_short_recording_finding(measurement.active_rpm, measurement.active_seconds)
    return None


def _make_fault_finding(
    measurement: RecordingMeasurement, fault: FaultFamily, crosstalk_channels: list[int]
) -> Finding:
    """Return the finding for ``fault``, with channels as indices into the recording."""
    recording, channel = measurement.recording, measurement.channels[fault.channel]
    other_channels = [measurement.channels[index] for index in dict.fromkeys(crosstalk_channels)]
    values = {
        "part": fault.part,
        "hz": fault.hz,
        "strength": fault.strength,
        "has_lines": fault.is_significant and fault.width < BROAD_WIDTH,
        "channel": channel,
        "channel_name": recording.channel_name(channel) if len(measurement.channels) > 1 else None,
        "crosstalk_channels": other_channels,
        "crosstalk_channel_names": [recording.channel_name(index) for index in other_channels],
    }
    return Finding("fault", "fault", values)


def _make_no_fault_finding(measurement: RecordingMeasurement, channel: int) -> Finding:
    """Return the finding for ``normal``, which lists the significant lines that are too faint."""
    parts = PARTS if measurement.recording.bearing else ()
    families = [measurement.scores.get_fault_family(channel, part) for part in parts]
    faint = {family.part: family.strength for family in families if family.is_significant}
    values = {"faint_parts": list(faint), "strengths": list(faint.values())}
    return Finding("no_fault", "info", values)


def _make_verdict(
    measurement: RecordingMeasurement,
    label: str,
    findings: list[Finding],
    channel: int,
    *,
    impacts: bool = False,
) -> Verdict:
    """Complete a rule's result with the confidence, the probabilities and the notes."""
    probabilities = measurement.probabilities.max(axis=0)
    limit = _MAX_CONFIDENCE if measurement.recording.bearing else _MAX_CONFIDENCE_WITHOUT_GEOMETRY
    if label == UNKNOWN:
        confidence = math.nan
    elif label == NORMAL:
        confidence = min(_compute_normal_probability(probabilities), limit)
    else:
        confidence = min(float(measurement.probabilities[channel, PARTS.index(label)]), limit)
    return Verdict(
        label=label,
        parts=[finding.values["part"] for finding in findings if finding.code == "fault"],
        findings=(*findings, *measurement.notes),
        channel=measurement.channels[channel],
        confidence=confidence,
        probabilities=dict(zip(PARTS, probabilities.tolist(), strict=True)),
        impacts=impacts,
    )
