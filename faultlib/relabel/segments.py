"""Segmentation of recordings into stationary segments, whose windows share one label.

A recording is split where its spectrum changes, and where fault lines begin. Each segment is then
diagnosed once. Relabeling clusters these segments, not single windows.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from sklearn.cluster import MiniBatchKMeans

from faultlib.core.dataset import Windows
from faultlib.core.findings import Finding
from faultlib.core.labels import NORMAL, join_parts, parse_parts
from faultlib.core.levels import find_inconvertible_units
from faultlib.core.locations import WindowLocations
from faultlib.core.recording import Recording
from faultlib.core.splitting import group_rows
from faultlib.core.validation import InputError
from faultlib.diagnosis.decision import compute_verdict
from faultlib.spectra.order_tracking import compute_window_speeds, track_speed

# RMS spectral difference that one machine shows from day to day.
DRIFT_DB = 2.0
# Speeds within this ratio are one operating point. Beyond it, spectra differ for any bearing.
MAX_SPEED_RATIO = 1.1
# Minimum length on each side of a change point. A shorter change is a transient.
_MIN_SEGMENT_SECONDS = 2.0
_MIN_SEGMENT_WINDOWS = 3
# Minimum spectral shift at a change point, relative to the windows' median scatter.
_MIN_SHIFT_TO_SCATTER = 2.0
# Number and length of the chunks that are diagnosed to locate the onset of fault lines.
_MAX_ONSET_CHUNKS = 12
_MIN_CHUNK_REVOLUTIONS = 60
# A part's fault counts as absent from a chunk below this probability.
_ABSENCE_PROBABILITY = 0.1
# Maximum number of windows from which a segment's RMS is estimated.
_MAX_RMS_WINDOWS = 16


@dataclass(frozen=True)
class SegmentVerdict:
    """The diagnosis of a segment. The defaults mean that it could not be diagnosed.

    Equality and hashing use only the first four attributes.

    Attributes
    ----------
    parts : str or None
        The faulty parts as a label, such as ``inner+outer``.
    bearing_index : int or None
        The faulty bearing, if the channels monitor bearings of different geometries.
    has_impacts : bool
        True for an identified fault, and for strong impacts that match no part.
    is_normal : bool
    channel : int
        Index of the channel with the strongest evidence, among all of the windows' channels.
    confidence, probabilities, findings
        As in `Verdict`.
    """

    parts: str | None = None
    bearing_index: int | None = None
    has_impacts: bool = False
    is_normal: bool = False
    channel: int = field(default=0, compare=False)
    confidence: float = field(default=np.nan, compare=False)
    probabilities: dict[str, float] = field(default_factory=dict, compare=False)
    findings: tuple[Finding, ...] = field(default=(), compare=False)


@dataclass(frozen=True, eq=False)
class Segment:
    """The windows at ``window_indices``. ``rms`` is per channel, and NaN if it is unknown."""

    window_indices: np.ndarray
    verdict: SegmentVerdict = field(default_factory=SegmentVerdict)
    machine: str | None = None
    rpm: float = np.nan
    rms: tuple[float, ...] = (np.nan,)


def find_segments(
    windows: Windows | np.ndarray, spectra: np.ndarray, channels: list[int]
) -> list[Segment]:
    """Split each recording at its change points and at the onset of fault lines.

    ``spectra`` is (window, feature), scaled so that Euclidean distances are in dB RMS. Only
    ``channels`` are diagnosed. A plain array has no recordings, so each window is one segment.
    """
    if not isinstance(windows, Windows):
        return [Segment(np.array([index])) for index in range(len(windows))]
    rpm = windows.each("rpm").astype(float)
    is_rotating = rpm > 0
    if is_rotating.any():
        rpm[is_rotating] = 60 * compute_window_speeds(windows[is_rotating]).shaft_hz
    segments = []
    time_order = np.argsort(windows.start, kind="stable")
    for recording_index, recording_windows in group_rows(windows.recording, time_order).items():
        machine = windows.recordings[recording_index].machine
        for stationary in _split_at_change_points(windows, recording_windows, spectra, rpm):
            for indices, verdict in _split_at_onset(windows, stationary, channels):
                median_rpm = float(np.median(rpm[indices]))
                rms = _estimate_rms(windows[indices], channels)
                segments.append(Segment(indices, verdict, machine, median_rpm, rms))
    return segments


def _estimate_rms(windows: Windows, channels: list[int]) -> tuple[float, ...]:
    """Return each channel's median RMS over evenly spaced windows, which are of one recording.

    It is NaN if the recording measures another quantity than ``windows.units``.
    """
    recording = windows.recordings[windows.recording[0]]
    if find_inconvertible_units(recording.units or (), windows.units or ()):
        return (np.nan,) * len(channels)
    samples = windows[:: len(windows) // _MAX_RMS_WINDOWS + 1].data[:, channels]
    return tuple(np.median(samples.std(axis=2), axis=0).tolist())


def _split_at_change_points(
    windows: Windows, indices: np.ndarray, spectra: np.ndarray, rpm: np.ndarray
) -> Iterator[np.ndarray]:
    """Yield the window indices of each stationary interval, found by binary segmentation."""
    stack = [indices]
    while stack:
        indices = stack.pop()
        split = _find_change_point(windows, indices, spectra)
        if split and _is_significant_shift(indices[:split], indices[split:], spectra, rpm):
            stack += [indices[split:], indices[:split]]
        else:
            yield indices


def _find_change_point(windows: Windows, indices: np.ndarray, spectra: np.ndarray) -> int | None:
    """Return the offset in ``indices`` of the largest shift of the mean spectrum.

    Returns None if no split leaves both sides long enough.
    """
    start = windows.start[indices]
    count_before = np.arange(len(indices))
    count_after = len(indices) - count_before
    min_sample_count = np.minimum(start - start[0], start[-1] + windows.length - start)
    splits = np.flatnonzero(
        (min_sample_count >= _MIN_SEGMENT_SECONDS * windows.fs)
        & (np.minimum(count_before, count_after) >= _MIN_SEGMENT_WINDOWS)
    )
    if len(splits) == 0:
        return None
    # The CUSUM statistic: the reduction in squared error if each side has its own mean.
    sums = np.cumsum(spectra[indices] - spectra[indices].mean(axis=0), axis=0)[splits - 1]
    return int(splits[np.argmax((sums**2).sum(axis=1) / (count_before * count_after)[splits])])


def _is_significant_shift(
    early: np.ndarray, late: np.ndarray, spectra: np.ndarray, rpm: np.ndarray
) -> bool:
    """Whether two sets of windows differ by more than drift, scatter or speed would explain."""
    speeds = np.median(rpm[early]), np.median(rpm[late])
    if max(speeds) > MAX_SPEED_RATIO * min(speeds):
        return False
    before, after = np.median(spectra[early], axis=0), np.median(spectra[late], axis=0)
    residuals = np.vstack([spectra[early] - before, spectra[late] - after])
    scatter = np.median(np.linalg.norm(residuals, axis=1))
    return bool(np.linalg.norm(after - before) > max(DRIFT_DB, _MIN_SHIFT_TO_SCATTER * scatter))


def _split_at_onset(
    windows: Windows, indices: np.ndarray, channels: list[int]
) -> list[tuple[np.ndarray, SegmentVerdict]]:
    """Diagnose an interval, and split it in two if its fault lines begin inside it.

    A weak fault does not change the spectrum, so change point detection misses its onset.
    """
    verdict = _diagnose_windows(windows[indices], channels)
    if not verdict.parts:
        return [(indices, verdict)]
    rpm = windows.recordings[windows.recording[indices[0]]].rpm or 0
    revolutions = (np.ptp(windows.start[indices]) + windows.length) / windows.fs * rpm / 60
    chunk_count = min(int(revolutions / _MIN_CHUNK_REVOLUTIONS), _MAX_ONSET_CHUNKS, len(indices))
    onset = 0
    for chunk in np.array_split(indices, max(chunk_count, 1))[:-1]:
        if not _is_part_absent(_diagnose_windows(windows[chunk], channels), verdict):
            break
        onset += len(chunk)
    if onset > 0:
        early = _diagnose_windows(windows[indices[:onset]], channels)
        late = _diagnose_windows(windows[indices[onset:]], channels)
        if _is_part_absent(early, late):
            return [(indices[:onset], early), (indices[onset:], late)]
    return [(indices, verdict)]


def _is_part_absent(early: SegmentVerdict, late: SegmentVerdict) -> bool:
    """Whether ``early`` is conclusive and excludes a faulty part of ``late``."""
    if not (early.is_normal or early.parts) or not late.parts:
        return False
    return any(early.probabilities[part] < _ABSENCE_PROBABILITY for part in parse_parts(late.parts))


def _diagnose_windows(windows: Windows, channels: list[int]) -> SegmentVerdict:
    """Diagnose ``channels`` of ``windows``, which are of one recording and in time order."""
    source = windows.recordings[windows.recording[0]]
    if not source.rpm:
        return SegmentVerdict()
    try:
        recording = _crop_longest_interval(windows).pick(channels)
        verdict = compute_verdict(recording)
    except InputError:  # no channel contains vibration
        return SegmentVerdict()
    bearings = recording.bearings
    is_located = bool(verdict.parts) and len(set(bearings)) > 1
    # The crop carries the source's estimated speed trace as if it were measured.
    findings = tuple(
        replace(finding, values=finding.values | {"measured": bool(source.speed)})
        if finding.code == "speed_tracked"
        else finding
        for finding in verdict.findings
    )
    return SegmentVerdict(
        parts=join_parts(verdict.parts) or None,
        bearing_index=bearings.index(bearings[verdict.channel]) if is_located else None,
        has_impacts=bool(verdict.parts) or verdict.impacts,
        is_normal=verdict.label == NORMAL,
        channel=channels[verdict.channel],
        confidence=verdict.confidence,
        probabilities=verdict.probabilities,
        findings=findings,
    )


def _crop_longest_interval(windows: Windows) -> Recording:
    """Return the longest contiguous signal that ``windows`` cover. Gaps may be test data."""
    is_gap = np.diff(windows.start) > windows.length
    starts = windows.start[np.r_[True, is_gap]]
    stops = windows.start[np.r_[is_gap, True]] + windows.length
    longest = np.argmax(stops - starts)
    recording = track_speed(windows.recordings[windows.recording[0]])
    recording = recording.crop(starts[longest] / windows.fs, stops[longest] / windows.fs)
    for snr_db, seed in windows.noise:
        recording = recording.with_noise(snr_db, random_state=seed)
    return recording


def merge_segments(segments: list[Segment], features: np.ndarray, count: int) -> list[Segment]:
    """Reduce ``segments`` to about ``count`` by k-means. Only equal verdicts are merged."""
    if len(segments) <= count:
        return segments
    k_means = MiniBatchKMeans(count, n_init=1, reassignment_ratio=0, random_state=0)
    clusters = k_means.fit_predict(compute_centers(segments, features))
    groups: dict[tuple[int, SegmentVerdict], list[Segment]] = {}
    for cluster, segment in zip(clusters, segments, strict=True):
        groups.setdefault((cluster, segment.verdict), []).append(segment)
    return [
        replace(group[0], window_indices=np.concatenate([item.window_indices for item in group]))
        for group in groups.values()
    ]


def compute_centers(segments: list[Segment], features: np.ndarray) -> np.ndarray:
    """Return each segment's median features, (segment, feature), which transients do not shift."""
    return pd.DataFrame(features).groupby(get_segment_indices(segments)).median().to_numpy(float)


def get_segment_indices(segments: list[Segment]) -> np.ndarray:
    """Return the index of each window's segment, (window,)."""
    sizes = [len(segment.window_indices) for segment in segments]
    window_indices = np.concatenate([segment.window_indices for segment in segments])
    return np.repeat(np.arange(len(segments)), sizes)[window_indices.argsort()]


def compare_pairwise(values: Iterable[Any]) -> np.ndarray:
    """Return the square mask of the pairs of ``values`` that are equal. None equals None."""
    codes = pd.factorize(np.fromiter(values, dtype=object))[0]
    return codes[:, None] == codes


def find_distinct_windows(windows: Windows | np.ndarray) -> np.ndarray:
    """Return a mask of windows that overlap by at most half, so that no signal counts twice."""
    if not isinstance(windows, Windows):
        return np.ones(len(windows), dtype=bool)
    locations = WindowLocations.from_windows(windows)
    # Different channels of one source are different signals, so each selection has its own axis.
    axes_by_source: dict[str, dict[frozenset[str], int]] = {}
    axes = np.zeros(len(windows.recordings), dtype=int)
    for index, recording in enumerate(windows.recordings):
        known = axes_by_source.setdefault(recording.place[0], {})
        axes[index] = known.setdefault(frozenset(recording.identity.channel_ids), len(known))
    offsets = axes[windows.recording] * locations.stop.max() + locations.start
    order = np.argsort(offsets, kind="stable")
    offsets = offsets[order]
    is_distinct = np.zeros(len(windows), dtype=bool)
    index = 0
    while index < len(windows):
        is_distinct[order[index]] = True
        index = int(np.searchsorted(offsets, offsets[index] + windows.length // 2))
    return is_distinct
