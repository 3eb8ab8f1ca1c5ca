"""Measurement of a whole recording: its channels, its speed and the logits pooled over segments."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.fft import next_fast_len
from scipy.special import expit

from faultlib.core.findings import Finding
from faultlib.core.kinematics import Bearing, SpeedTrace, is_pulse_train
from faultlib.core.labels import PARTS
from faultlib.core.recording import Recording
from faultlib.core.units import get_unit_scale
from faultlib.core.validation import validate_type
from faultlib.diagnosis.messages import make_input_error
from faultlib.diagnosis.segments import (
    MAX_LOGIT,
    DiagnosisOptions,
    MeasuredSegment,
    SegmentScores,
    measure_segment,
)
from faultlib.parallel import map_threaded
from faultlib.spectra.modulation import compute_modulation_spectra
from faultlib.spectra.order_tracking import estimate_speed_trace, get_speed_trace
from faultlib.spectra.parameters import DEFAULT_PARAMETERS, MIN_REVOLUTIONS
from faultlib.spectra.shaft import find_alternative_speed, suggest_shaft_speeds
from faultlib.spectra.wsc import MIN_SAMPLES

# Above this ratio of maximum to minimum speed, tones sweep through the bands and their contribution
# to a line's strength is corrected less well. `min_depth` is then multiplied by the factor.
_SWEEPING_RATIO = 1.1
_SWEEPING_DEPTH_FACTOR = 1.5


@dataclass(frozen=True, eq=False)
class RecordingMeasurement:
    """The input of the decision. A ``channel`` is an index into ``channels``.

    Attributes
    ----------
    recording : Recording
    channels : list of int
        The recording's indices of the channels that were evaluated.
    scores : SegmentScores
        The scores of the deciding segment, which has the most evidence of a fault.
    logits : array, (channel, part)
        Pooled over all segments.
    active_seconds, active_rpm : float
        The duration and the mean speed of the longest span without a dropout.
    acceleration_rms : float or None
        The highest RMS of any channel in m/s²; None unless all channels are accelerations.
    failed_precondition : Finding or None
        Why no part can be named, whatever the signal shows.
    notes : list of Finding
        Information on the speed and on dropouts.
    """

    recording: Recording
    channels: list[int]
    scores: SegmentScores
    logits: np.ndarray
    active_seconds: float
    active_rpm: float
    acceleration_rms: float | None
    failed_precondition: Finding | None
    notes: list[Finding]

    @property
    def probabilities(self) -> np.ndarray:
        """Each part's fault probability, (channel, part)."""
        return expit(self.logits)

    @property
    def max_logit_channel(self) -> int:
        """The channel with the highest logit."""
        return int(self.logits.max(axis=1).argmax())

    @property
    def units(self) -> list[str] | None:
        """The units of the evaluated channels, if they are known."""
        units = self.recording.units
        return [units[channel] for channel in self.channels] if units else None


def measure_recording(recording: Recording, options: DiagnosisOptions) -> RecordingMeasurement:
    """Determine the speed of ``recording``, score each of its segments and pool their logits."""
    validate_type(recording, Recording, "one fl.Recording(x, fs=..., rpm=..., bearing=...)")
    channels = _select_vibration_channels(recording)
    vibration = recording.pick(channels)
    fs, stated_rpm = vibration.fs, vibration.rpm
    if stated_rpm is None:
        raise make_input_error(_make_missing_speed_finding(vibration))

    all_samples = [slice(0, vibration.data.shape[1])]
    active_spans, quiet_spans = _split_at_dropouts(vibration.data, 60 * fs / stated_rpm)
    varying_trace = _find_speed_trace(vibration, stated_rpm, max(active_spans, key=_get_length))
    trace = varying_trace or SpeedTrace.from_constant_rpm(stated_rpm, vibration.duration)
    min_rpm, max_rpm = trace.rpm_range
    if max_rpm > _SWEEPING_RATIO * min_rpm:
        options = replace(options, min_depth=_SWEEPING_DEPTH_FACTOR * options.min_depth)
    spans = _split_into_segments(vibration, trace, active_spans)
    if not spans:
        # The level is high only while the shaft is stationary, so the rest is not a dropout.
        active_spans, quiet_spans = all_samples, []
        spans = _split_into_segments(vibration, trace, active_spans)

    middle = measure_segment(vibration, trace, spans.pop(len(spans) // 2))
    spans += _split_into_segments(vibration, trace, quiet_spans)
    speed_ratio, speed_finding = _check_speed(middle, vibration.bearings, options)
    scores, logits = _score_segments(vibration, trace, middle, spans, speed_ratio, options)
    scores.reject_beats()
    for beat in scores.beats:
        logits[beat.channel, PARTS.index(beat.part)] = -MAX_LOGIT

    speed_factor = speed_ratio or 1.0
    longest_span = max(active_spans, key=_get_length)
    active_trace = trace.crop(longest_span.start / fs, longest_span.stop / fs)
    active_rpm = speed_factor * (active_trace.mean_rpm or stated_rpm)
    active_seconds = float(active_trace.seconds[-1])
    failed_precondition = _check_resolution(vibration, active_rpm, active_seconds)
    if failed_precondition:
        logits[:] = -MAX_LOGIT

    notes = []
    if speed_ratio is None:
        failed_precondition = speed_finding
    elif speed_finding:
        notes.append(speed_finding)
    if varying_trace:
        values = {
            "min_rpm": float(speed_factor * min_rpm),
            "max_rpm": float(speed_factor * max_rpm),
            "measured": bool(vibration.speed),
        }
        notes.append(Finding("speed_tracked", "info", values))
    if active_spans != all_samples:
        notes.append(Finding("dropouts", "info", {"seconds": active_seconds}))
    return RecordingMeasurement(
        recording=recording,
        channels=channels,
        scores=scores,
        logits=logits,
        active_seconds=active_seconds,
        active_rpm=active_rpm,
        acceleration_rms=_compute_acceleration_rms(vibration),
        failed_precondition=failed_precondition,
        notes=notes,
    )


# Channels

# The RMS is computed in blocks of this many samples, so that a long recording is not copied.
_RMS_BLOCK_SAMPLES = 2**20


def _select_vibration_channels(recording: Recording) -> list[int]:
    """Return the indices of the channels that are neither constant nor a tachometer signal."""
    varying = np.flatnonzero(np.ptp(recording.data, axis=1)).tolist()
    if not varying:
        values = {"value": float(recording.data[0, 0])}
        raise make_input_error(Finding("constant_signal", "unknown", values, "check the sensor"))
    channels = [channel for channel in varying if not is_pulse_train(recording.data[channel])]
    if not channels:
        advice = "select a vibration sensor with channels=, and the pulses with tacho="
        raise make_input_error(Finding("pulse_train", "unknown", advice=advice))
    return channels


def _compute_acceleration_rms(recording: Recording) -> float | None:
    """Return the highest RMS of any channel in m/s², or None unless all are accelerations."""
    scales = [get_unit_scale(unit, "acceleration") or 0.0 for unit in recording.units or ()]
    if not scales or not all(scales):
        return None
    block_count = math.ceil(recording.data.size / _RMS_BLOCK_SAMPLES)
    blocks = np.array_split(recording.data, block_count, axis=1)
    variances = np.mean([block.var(axis=1, dtype=float) for block in blocks], axis=0)
    return float((np.sqrt(variances) * scales).max())


# Dropouts

# A channel is muted where its peak-to-peak range per revolution is this many times below the given
# quantile of all revolutions. That is 26 dB, more than a load zone or a ball's bursts cause.
_MUTED_RATIO = 20
_REFERENCE_QUANTILE = 0.9


def _split_at_dropouts(
    samples: np.ndarray, samples_per_revolution: float
) -> tuple[list[slice], list[slice]]:
    """Split (channel, sample) where a channel is muted, as by a loose cable or a machine stop.

    A spectrum over both an active and a muted span has wider lines and a higher floor than its
    length implies. The shaft's harmonics then leak past their mask, and noise appears significant.

    Returns
    -------
    active_spans : list of slice
        The spans with the fewest muted channels that are long enough to evaluate; if there is
        none, the longest.
    quiet_spans : list of slice
        The other spans that are long enough and not constant. A fault may show only there.
    """
    sample_count = samples.shape[1]
    unsplit: tuple[list[slice], list[slice]] = [slice(0, sample_count)], []
    block_length = max(round(samples_per_revolution), MIN_SAMPLES)
    block_count = sample_count // block_length
    if block_count <= MIN_REVOLUTIONS:
        return unsplit
    ranges = np.array(
        [
            np.ptp(row[: block_count * block_length].reshape(-1, block_length), axis=1)
            for row in samples
        ]
    )
    reference = np.quantile(ranges, _REFERENCE_QUANTILE, axis=1, keepdims=True)
    is_muted = ranges <= reference / _MUTED_RATIO
    for row in is_muted:
        for run in _find_runs(row[None]):
            # A shorter run may be the interval between two impacts.
            if _get_length(run) < MIN_REVOLUTIONS:
                row[run] = False
    if not is_muted.any():
        return unsplit

    runs = _find_runs(is_muted)
    min_muted_count = is_muted.sum(axis=0).min()
    active_runs = [run for run in runs if is_muted[:, run.start].sum() == min_muted_count]
    quiet_runs = [run for run in runs if run not in active_runs and ranges[:, run].any()]
    long_active_runs = [run for run in active_runs if _get_length(run) >= MIN_REVOLUTIONS]
    if not long_active_runs and ranges[is_muted].any():
        # The active runs are transients on a low-level signal, which is the one to evaluate.
        return unsplit

    def convert_to_span(run: slice) -> slice:
        # The transition lies somewhere within a run's first and last block, so both are dropped.
        trim = 1 if _get_length(run) > 2 else 0
        start = 0 if run.start == 0 else (run.start + trim) * block_length
        stop = sample_count if run.stop == block_count else (run.stop - trim) * block_length
        return slice(start, stop)

    return (
        [convert_to_span(run) for run in long_active_runs or [max(active_runs, key=_get_length)]],
        [convert_to_span(run) for run in quiet_runs if _get_length(run) >= MIN_REVOLUTIONS],
    )


def _find_runs(states: np.ndarray) -> list[slice]:
    """Return the column ranges of (row, block) within which no row changes."""
    changes = 1 + np.flatnonzero((states[:, 1:] != states[:, :-1]).any(axis=0))
    return [slice(*bounds) for bounds in pairwise([0, *changes.tolist(), states.shape[1]])]


def _get_length(span: slice) -> int:
    return span.stop - span.start


# Speed

# Within this ratio of the stated speed, shaft lines belong to the stated shaft. Beyond it they may
# belong to another shaft, or the sample rate may be wrong.
_MAX_CORRECTION_RATIO = 1.3
# Relative tolerance for matching a speed with a frequency in `other_hz`.
_OTHER_HZ_TOLERANCE = 0.01
# Speed suggestions use at most this many samples over all channels, which keeps the error fast, and
# need at least this many per channel.
_MAX_SUGGESTION_SAMPLES = 2**19
_MIN_SUGGESTION_SAMPLES = 256
# The fourth harmonic of 15,000 rpm, the highest speed that is suggested.
_MAX_SUGGESTION_HZ = 1000.0


def _make_missing_speed_finding(recording: Recording) -> Finding:
    """Return the finding for a recording without ``rpm``, with the speeds its lines suggest."""
    samples = recording.data[:, : _MAX_SUGGESTION_SAMPLES // len(recording.data)]
    speeds = []
    if samples.shape[1] >= _MIN_SUGGESTION_SAMPLES:
        spectra = compute_modulation_spectra(
            samples, recording.fs, _MAX_SUGGESTION_HZ, DEFAULT_PARAMETERS
        )
        speeds = suggest_shaft_speeds(spectra)
    suggested_rpm = [60 * hz for hz in speeds]
    listed = " or ".join(f"{rpm:.0f}" for rpm in suggested_rpm)
    suggestion = f"{listed} rpm, the likeliest first" if listed else "no speed"
    advice = (
        f"its spectrum suggests {suggestion}. Pass rpm or tacho to fl.read, fill the manifest's "
        "rpm column, or use --rpm"
    )
    return Finding("missing_speed", "unknown", {"suggested_rpm": suggested_rpm}, advice)


def _find_speed_trace(recording: Recording, rpm: float, longest_span: slice) -> SpeedTrace | None:
    """Return the measured or estimated speed trace, or None if the speed is constant."""
    # An estimate drifts during a dropout, so the longest active span must confirm the variation.
    needs_confirmation = not recording.speed and _get_length(longest_span) < recording.data.shape[1]
    if needs_confirmation and not estimate_speed_trace(
        recording.data[:, longest_span], recording.fs, rpm
    ):
        return None
    return get_speed_trace(recording)


def _check_speed(
    segment: MeasuredSegment, bearings: Sequence[Bearing | None], options: DiagnosisOptions
) -> tuple[float | None, Finding | None]:
    """Compare the stated speed with the shaft's lines.

    Returns
    -------
    ratio : float or None
        The speed to use, divided by the stated one. None if the lines contradict the stated speed
        by too much to correct it.
    finding : Finding or None
        None if the stated speed is accepted.
    """
    alternative_hz = find_alternative_speed(segment.spectra, segment.stated_hz)
    if alternative_hz is None or any(
        math.isclose(alternative_hz, hz, rel_tol=_OTHER_HZ_TOLERANCE) for hz in options.other_hz
    ):
        return 1.0, None
    stated = SegmentScores(segment, bearings, options)
    alternative = SegmentScores(segment.refine_speed(alternative_hz), bearings, options)
    if stated.has_fault and not alternative.has_fault:
        # A fault's lines confirm the stated speed, so the other lines belong to another shaft.
        return 1.0, None

    shaft_hz = alternative.segment.shaft_hz
    ratio = shaft_hz / segment.stated_hz
    values = {"rpm": 60 * shaft_hz, "stated_rpm": 60 * segment.stated_hz}
    if 1 / _MAX_CORRECTION_RATIO <= ratio <= _MAX_CORRECTION_RATIO:
        return ratio, Finding("speed_corrected", "info", values)
    part = alternative.most_probable_part if alternative.has_fault else None
    advice = (
        f"check rpm, and fs, which may be {ratio:.3g} times the true rate; if it is another shaft, "
        "name it in other_hz"
    )
    return None, Finding("speed_mismatch", "unknown", {**values, "part": part}, advice)


# Segments

# Target segment length. Slip blurs the lines of a longer segment.
_SEGMENT_REVOLUTIONS = 280
# Memory limit, in samples over all channels. Each sample needs about 90 bytes.
_MAX_SEGMENT_SAMPLES = 2**21
# A shorter segment could not show a fault, so these take precedence over the memory limit.
_MIN_SEGMENT_REVOLUTIONS = 16
_MIN_SEGMENT_SAMPLES = 2**12
# Maximum number of segments that are measured concurrently. Each needs up to 200 MB.
_MAX_CONCURRENT_SEGMENTS = 2


def _split_into_segments(
    recording: Recording, trace: SpeedTrace, spans: Sequence[slice]
) -> list[slice]:
    """Split each of ``spans`` into segments, and drop those in which the shaft barely rotates."""

    def count_revolutions(span: slice) -> float:
        start, stop = span.start / recording.fs, span.stop / recording.fs
        return float(trace.interpolate_revolutions(stop) - trace.interpolate_revolutions(start))

    segments = []
    for span in spans:
        sample_count, revolutions = _get_length(span), count_revolutions(span)
        target_count = max(
            round(revolutions / _SEGMENT_REVOLUTIONS),
            math.ceil(len(recording.data) * sample_count / _MAX_SEGMENT_SAMPLES),
        )
        max_count = min(
            sample_count // _MIN_SEGMENT_SAMPLES, int(revolutions / _MIN_SEGMENT_REVOLUTIONS)
        )
        count = max(min(target_count, max_count), 1)
        # Segments overlap slightly, so that their length can be a fast FFT length.
        length = min(next_fast_len(math.ceil(sample_count / count)), sample_count)
        starts = np.linspace(span.start, span.stop - length, count).astype(int)
        segments += [slice(start, start + length) for start in starts.tolist()]
    rotating = [span for span in segments if count_revolutions(span) > 0]
    min_revolutions = min(MIN_REVOLUTIONS, max(map(count_revolutions, rotating), default=0))
    return [span for span in rotating if count_revolutions(span) >= min_revolutions]


def _score_segments(
    recording: Recording,
    trace: SpeedTrace,
    first_segment: MeasuredSegment,
    other_spans: list[slice],
    speed_ratio: float | None,
    options: DiagnosisOptions,
) -> tuple[SegmentScores, np.ndarray]:
    """Return the deciding segment's scores, and the logits (channel, part) of all segments pooled.

    ``speed_ratio`` is from `_check_speed`. The pooled logit is max(mean, max - log(segment_count)),
    whose second term detects a fault that starts late.
    """

    def score_segment(segment: MeasuredSegment) -> SegmentScores:
        if speed_ratio is None:
            segment = replace(segment, shaft_hz=segment.stated_hz)
        elif speed_ratio != 1:
            segment = segment.refine_speed(speed_ratio * segment.stated_hz)
        return SegmentScores(segment, recording.bearings, options)

    first_scores = score_segment(first_segment)

    def score_batch(spans: list[slice]) -> tuple[SegmentScores, list[np.ndarray]]:
        # Only the deciding segment's spectra are retained, which bounds the memory.
        deciding, logits = first_scores, []
        for span in spans:
            scores = score_segment(measure_segment(recording, trace, span))
            deciding = _select_deciding(deciding, scores)
            logits.append(scores.logits)
        return deciding, logits

    batch_count = _MAX_CONCURRENT_SEGMENTS
    batches = [other_spans[offset::batch_count] for offset in range(batch_count)]
    samples_per_batch = sum(map(_get_length, other_spans)) / batch_count
    deciding, segment_logits = first_scores, [first_scores.logits]
    for batch_deciding, batch_logits in map_threaded(score_batch, batches, samples_per_batch):
        deciding = _select_deciding(deciding, batch_deciding)
        segment_logits += batch_logits
    logits = np.array(segment_logits)
    return deciding, np.maximum(logits.mean(axis=0), logits.max(axis=0) - math.log(len(logits)))


def _select_deciding(first: SegmentScores, second: SegmentScores) -> SegmentScores:
    """Prefer a segment with a fault, then one with unexplained impacts, then the higher logit."""

    def get_rank(scores: SegmentScores) -> tuple[bool, bool, float]:
        is_abnormal = scores.has_fault or scores.find_unexplained_impacts() is not None
        return scores.has_fault, is_abnormal, scores.logits.max()

    return first if first is second else max(first, second, key=get_rank)


# Resolution

# Impacts of the slowest race or ball defect that are needed to name a part. With fewer, the bins
# are too coarse to separate the parts.
_MIN_IMPACTS = 8
# Revolutions that are needed for `normal`: four of the cage.
MIN_NORMAL_REVOLUTIONS = 10
# The lowest and the highest fault order of a typical bearing, for use without a geometry.
_TYPICAL_FAULT_ORDERS = (3.0, 5.5)
# The cyclic axis ends at fs / 4, so two harmonics need more than eight samples between impacts.
_MIN_SAMPLES_PER_IMPACT = 9


def _check_resolution(recording: Recording, rpm: float, seconds: float) -> Finding | None:
    """Return a finding if the sample rate or the duration cannot resolve the fault frequencies."""
    orders = [
        bearing.fault_orders[part]
        for bearing in recording.bearings
        if bearing
        for part in ("inner", "outer", "ball")
    ]
    fault_hz = np.array(orders or _TYPICAL_FAULT_ORDERS) * rpm / 60
    max_fault_hz = float(fault_hz.max())
    required_fs = _MIN_SAMPLES_PER_IMPACT * max_fault_hz
    if recording.fs < required_fs:
        values = {"fault_hz": max_fault_hz, "required_fs": required_fs, "fs": recording.fs}
        advice = "check rpm and the bearing, or sample faster"
        return Finding("undersampled_fault", "unknown", values, advice)
    if seconds * fault_hz.min() < _MIN_IMPACTS:
        return make_short_recording_finding(rpm, seconds)
    return None


def make_short_recording_finding(rpm: float, seconds: float) -> Finding:
    """Return the finding for a duration of ``seconds`` that is too short at ``rpm``."""
    required_seconds = float(MIN_NORMAL_REVOLUTIONS * 60 / rpm)
    advice = (
        f"record more than {MIN_NORMAL_REVOLUTIONS} revolutions, which at {rpm:.0f} rpm take "
        f"{required_seconds:.3g} s"
    )
    values = {"seconds": seconds, "required_seconds": required_seconds}
    return Finding("short_recording", "unknown", values, advice)
