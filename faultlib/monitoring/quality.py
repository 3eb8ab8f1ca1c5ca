"""Quality checks: defects of recordings and data sets that would mislead a model or a diagnosis."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.dataset import Dataset, format_skipped
from faultlib.core.findings import Finding
from faultlib.core.identity import Sketch, find_duplicate_channels, find_overlaps
from faultlib.core.labels import is_normal, tokenize_label
from faultlib.core.levels import convert_to_si, find_common_units, get_conversion_factors
from faultlib.core.recording import Recording, format_recording_name
from faultlib.monitoring.indicators import (
    BLOCK_SAMPLES,
    SignalStatistics,
    compute_channel_statistics,
    compute_statistics,
    iterate_blocks,
)
from faultlib.monitoring.messages import format_findings
from faultlib.monitoring.series import TIME, SeriesNote, find_series

STOPPED, UNREADABLE = "stopped machine", "unreadable"
# Each finding with the index of its recording.
IndexedFindings = list[tuple[int, Finding]]

# A manifest column whose name starts with one of these distinguishes operating points.
_LOAD_PREFIXES = ("load", "torque", "power")
# Impacts raise the kurtosis above this. That of Gaussian noise is 3.
_IMPULSIVE_KURTOSIS = 4
# The spectrum of a sensor's own noise varies by less than this ratio. It is averaged over frames,
# and its bins exclude hum at the low end and the anti-alias filter's roll-off at the high end.
_WHITE_NOISE_RATIO = 3
_FRAME_SAMPLES, _MAX_FRAMES = 64, 256
_WHITE_NOISE_BINS = slice(3, 24)

_MIN_CLIPPED_SAMPLES = 4
# Distances from a channel's extreme value, as fractions of its range.
_AT_LIMIT, _NEAR_LIMIT = 1e-5, 0.01
# A sample is an outlier at this fraction of the range from the mean. In noise most samples are;
# few are only if a spike determines the range.
_OUTLIER_DISTANCE = 1 / 20
_MAX_SPIKE_SAMPLES = 4
# A signal of at most this many samples can have few outliers without a spike.
_SHORT_SIGNAL_SAMPLES = 200
# A run of one value is a gap from this length on, if it is also `_GAP_RATIO` times as long as the
# median run, which is long in a coarsely quantized signal.
_MIN_GAP_SAMPLES, _MIN_GAP_SECONDS = 64, 0.01
_GAP_RATIO = 20
# A channel has a dropout if the RMS of one eighth is this many times below the second highest.
# Each eighth needs enough samples for a stable RMS.
_DROPOUT_RATIO = 20
_MIN_SAMPLES_FOR_DROPOUT = 1024

# Minimum ratios of the reference level to the level of a stopped machine, and of a dead channel.
_STOPPED_RATIO = 10
_DEAD_RATIO = 100
# A machine's start raises the level by at least this ratio from one snapshot to the next.
_START_RATIO = 4
# A series' running level is its third highest without impacts, which ignores two transients.
_RUNNING_LEVEL_RANK = 3

# An interval of this many median intervals is a pause. The median needs `_MIN_INTERVALS` of them.
_PAUSE_INTERVALS = 5
_MIN_INTERVALS = 4
# A quantity is a confounder if this ratio separates a class from the other recordings, of which
# the fraction `_MAX_OVERLAP` may lie closer.
_CONFOUNDER_RATIOS = {"sample rate": 1.001, "speed": 1.05, "amplitude (RMS)": 2.0}
_MAX_OVERLAP = 0.03
_HEALTHY_SYNONYMS = {"healthy", "good", "ok", "baseline", "health", "nominal"}


@dataclass(eq=False, repr=False)
class RecordingProfile:
    """A recording without its samples: its attributes, and what the data set checks need.

    Attributes
    ----------
    name, label, machine, bearing_id, bearing_ids, time, fs, units, simulated, sketch
        As in `Recording`.
    stated_rpm : float or None
        The recording's ``rpm``.
    channels : tuple of str
        The channel names. An unnamed channel is named after its column in the file.
    fault_orders : list of dict
        For each channel, those of its bearing; empty if it has none.
    load : dict
        The metadata entries that state the load.
    check_findings : list of Finding
        The results of the checks that need no other recording.
    levels : ndarray, shape (channel,)
        The RMS about the mean; 0 for a tachometer.
    is_impulsive, is_white_noise : bool
        In the first block: whether any channel has impacts, and whether all are white noise.
    """

    name: str | None
    label: str | None
    machine: str | None
    bearing_id: str | None
    bearing_ids: tuple[str | None, ...]
    time: Any
    fs: float
    units: tuple[str, ...] | None
    simulated: bool
    sketch: Sketch
    stated_rpm: float | None
    channels: tuple[str, ...]
    fault_orders: list[dict[str, float]]
    load: dict[str, str]
    check_findings: list[Finding]
    levels: np.ndarray
    is_impulsive: bool
    is_white_noise: bool


@dataclass
class OmittedFiles:
    """The files of a directory that gave no recording. The attributes are those of `Dataset`."""

    unreadable: dict[str, str]
    unlisted: list[str]
    skipped: dict[str, str]

    def omissions(self) -> list[str]:
        """Return lines of text that name the unlisted and skipped files, with the reasons."""
        reason = "not in the manifest. `faultlib manifest FOLDER` adds the missing rows"
        return format_skipped(dict.fromkeys(self.unlisted, reason) | self.skipped)


def check(data: Dataset | Recording) -> pd.DataFrame:
    """Check the quality of a data set. Nothing is modified or dropped.

    The checks detect clipping, dead and duplicated channels, dropouts and gaps in time, a stopped
    machine, duplicate recordings, and confounders: a sample rate, speed or amplitude that alone
    separates a class from the rest. The result also lists unreadable, unlisted and skipped files,
    and tachometer channels, which are not analyzed as vibration.

    Parameters
    ----------
    data : Dataset or Recording

    Returns
    -------
    DataFrame
        A row for each finding, with the columns ``recording``, ``check`` and ``finding``. The index
        is that of the recording in `data`, or None for a finding about the whole data set.

    Examples
    --------
    >>> rec = Recording(np.random.default_rng(0).standard_normal(5000).clip(-2, 2), fs=1000)
    >>> check(rec)["check"].tolist()
    ['clipping']
    """
    data = data if isinstance(data, Dataset) else Dataset(data)
    profiles = [profile_recording(rec, compute_channel_statistics(rec)) for rec in data]
    series, series_notes = find_series(profiles)
    findings, _ = check_recordings(profiles, list(series.values()), series_notes)
    omitted = OmittedFiles(data.unreadable, data.unlisted, data.skipped)
    return build_check_table(profiles, findings, omitted)


def check_recordings(
    profiles: Sequence[RecordingProfile],
    series: list[pd.Series],
    series_notes: list[SeriesNote],
    faulty_indices: Collection[int] = (),
) -> tuple[IndexedFindings, dict[int, bool]]:
    """Check each recording, by itself and against the others.

    Parameters
    ----------
    profiles : sequence of RecordingProfile
    series, series_notes
        The results of `find_series`.
    faulty_indices : collection of int
        The recordings whose diagnosis names a part.

    Returns
    -------
    findings : list of (int, Finding)
    standstills : dict of bool
        By index, the recordings of a stopped machine, and whether that is certain.
    """
    ratios = _compute_level_ratios(profiles, series)
    stopped_findings, standstills = _find_standstills(profiles, series, ratios, faulty_indices)
    level_findings = [*_find_dead_channels(profiles, ratios), *stopped_findings]

    findings = [
        (i, finding) for i, profile in enumerate(profiles) for finding in profile.check_findings
    ]
    findings += sorted(level_findings, key=lambda item: item[0])
    findings += [*_find_duplicate_recordings(profiles), *_find_pauses(series)]
    for i, check_name, text in series_notes:
        findings.append((i, make_check_finding(check_name, "reader_note", text=text)))
    return findings, standstills


def build_check_table(
    profiles: Sequence[RecordingProfile], findings: IndexedFindings, omitted: OmittedFiles
) -> pd.DataFrame:
    """Build the result of `check`, adding the findings about the labels and the omitted files."""

    def format_cells(finding: Finding) -> tuple[str, str]:
        return finding.values["check"], format_findings([finding])

    rows: list[tuple[int | None, str, str, str]]
    rows = [(None, name, UNREADABLE, reason) for name, reason in omitted.unreadable.items()]
    rows += [
        (i, format_recording_name(profiles[i].name, i), *format_cells(finding))
        for i, finding in findings
    ]
    rows += [(None, "", *format_cells(finding)) for finding in _check_labels(profiles)]
    rows += [(None, name, "unlisted", "it is not in the manifest") for name in omitted.unlisted]
    rows += [(None, name, "skipped", reason) for name, reason in omitted.skipped.items()]
    return pd.DataFrame(
        [row[1:] for row in rows],
        index=pd.Index([row[0] for row in rows], object),
        columns=["recording", "check", "finding"],
    )


def make_check_finding(check_name: str, code: str, **values: Any) -> Finding:
    """Return a finding whose value ``check`` is its name in the tables' ``check`` column."""
    return Finding(code, "warning", {"check": check_name, **values})


# Checks of one recording


def profile_recording(
    rec: Recording, statistics: list[SignalStatistics | None]
) -> RecordingProfile:
    """Run the checks that need the samples, given the result of `compute_channel_statistics`."""
    names = _get_channel_names(rec)
    findings = [
        make_check_finding(check_name, "reader_note", text=text)
        for check_name, text in rec.notes.items()
    ]
    for name, x, stats in zip(names, rec.data, statistics, strict=True):
        if stats is None:
            findings.append(make_check_finding("tachometer", "tachometer_channel", channel=name))
        else:
            findings += _check_channel(name, x, stats.mean, rec.fs)
    is_tachometer = np.array([stats is None for stats in statistics])
    for later, earlier, _ in find_duplicate_channels(rec.data, is_tachometer):
        pair = {"channel": names[later], "original": names[earlier]}
        findings.append(make_check_finding("duplicated channel", "duplicated_channel", **pair))

    levels = np.array([stats.rms if stats else 0.0 for stats in statistics])
    blocks = [x[:BLOCK_SAMPLES] for x, level in zip(rec.data, levels, strict=True) if level > 0]
    return RecordingProfile(
        name=rec.name,
        label=rec.label,
        machine=rec.machine,
        bearing_id=rec.bearing_id,
        bearing_ids=rec.bearing_ids,
        time=rec.time,
        fs=rec.fs,
        units=rec.units,
        simulated=rec.simulated,
        sketch=rec.sketch,
        stated_rpm=rec.rpm,
        channels=names,
        fault_orders=[bearing.fault_orders if bearing else {} for bearing in rec.bearings],
        load={
            name: str(value)
            for name, value in rec.metadata.items()
            if str(name).lower().startswith(_LOAD_PREFIXES)
        },
        check_findings=findings,
        levels=levels,
        is_impulsive=any(compute_statistics(x).kurtosis > _IMPULSIVE_KURTOSIS for x in blocks),
        is_white_noise=all(map(_is_white_noise, blocks)),
    )


def _get_channel_names(rec: Recording) -> tuple[str, ...]:
    if rec.channels:
        return rec.channels
    columns = rec.file.columns if rec.file else range(len(rec.data))
    return tuple(f"channel {column}" if isinstance(column, int) else column for column in columns)


def _check_channel(name: str, x: np.ndarray, mean: float, fs: float) -> Iterator[Finding]:
    """Check the channel `name` for a constant value, clipping, spikes, gaps and dropouts."""
    low, high = x.min(), x.max()
    if low == high:
        yield make_check_finding("dead channel", "constant_channel", channel=name, value=float(low))
        return
    span = high - low
    clipped_count = _count_clipped(x, high, span, sign=1) + _count_clipped(x, low, span, sign=-1)
    if clipped_count:
        yield make_check_finding(
            "clipping", "clipping", channel=name, count=clipped_count, total=len(x)
        )

    outlier_count = sum(
        int(np.count_nonzero(np.abs(block - mean) > _OUTLIER_DISTANCE * span))
        for block in iterate_blocks(x)
    )
    if outlier_count <= _MAX_SPIKE_SAMPLES and len(x) > _SHORT_SIGNAL_SAMPLES:
        yield make_check_finding("spike", "spike", channel=name, count=outlier_count)

    start, length = _find_longest_constant_run(x)
    if length >= max(_MIN_GAP_SAMPLES, _MIN_GAP_SECONDS * fs) and low < x[start] < high:
        run = {"value": float(x[start]), "start": start / fs, "seconds": length / fs}
        yield make_check_finding("gap in time", "constant_run", channel=name, **run)
    elif outlier_count > _MAX_SPIKE_SAMPLES and len(x) >= _MIN_SAMPLES_FOR_DROPOUT:
        levels = sorted(compute_statistics(eighth).rms for eighth in np.array_split(x, 8))
        if levels[-2] > _DROPOUT_RATIO * levels[0]:
            yield make_check_finding("partly quiet", "dropout", channel=name)


def _count_clipped(x: np.ndarray, limit: float, span: float, *, sign: int) -> int:
    """Count the samples clipped at `limit`: the maximum for `sign` 1, the minimum for -1.

    An unclipped signal has fewer samples at its extreme value than near it.
    """
    at_threshold = sign * limit - _AT_LIMIT * span
    near_threshold = sign * limit - _NEAR_LIMIT * span
    at_count = near_count = 0
    for block in iterate_blocks(x):
        signed = sign * block
        at_count += int(np.count_nonzero(signed >= at_threshold))
        near_count += int(np.count_nonzero(signed >= near_threshold))
    if at_count < _MIN_CLIPPED_SAMPLES or at_count <= near_count - at_count:
        return 0
    # A coarsely quantized signal or a square wave has no samples near the limit, so compare with
    # the next quantization level too.
    next_level = max(
        (sign * block).max(where=sign * block < at_threshold, initial=-np.inf)
        for block in iterate_blocks(x)
    )
    next_count = sum(np.count_nonzero(sign * block == next_level) for block in iterate_blocks(x))
    return at_count if at_count > 2 * next_count + 1 else 0


def _find_longest_constant_run(x: np.ndarray) -> tuple[int, int]:
    """Return the start and length of the longest run of one value, or (0, 0) if it is typical."""
    repeat_count = sum(
        np.count_nonzero(block[1:] == block[:-1]) for block in iterate_blocks(x, overlap=1)
    )
    if repeat_count < _MIN_GAP_SAMPLES - 1:
        return 0, 0
    longest_start = max_length = 0
    histogram = Counter[int]()
    for starts, lengths in _iterate_constant_runs(x):
        if lengths.max() > max_length:
            longest_start, max_length = int(starts[lengths.argmax()]), int(lengths.max())
        distinct, counts = np.unique(lengths, return_counts=True)
        histogram.update(dict(zip(distinct.tolist(), counts.tolist(), strict=True)))
    # A sample that differs from both neighbors counts as a run of length 1.
    distinct, counts = np.array(sorted(histogram.items())).T
    middle_ranks = [(counts.sum() - 1) // 2, counts.sum() // 2]
    median_length = distinct[np.searchsorted(counts.cumsum(), middle_ranks, side="right")].mean()
    return (longest_start, max_length) if max_length > _GAP_RATIO * median_length else (0, 0)


def _iterate_constant_runs(x: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yield the starts and lengths of the runs of one value, block by block."""
    current_start = 0
    for block_index, block in enumerate(iterate_blocks(x, overlap=1)):
        stops = block_index * BLOCK_SAMPLES + 1 + np.flatnonzero(block[1:] != block[:-1])
        if len(stops):
            starts = np.r_[current_start, stops[:-1]]
            yield starts, stops - starts
            current_start = stops[-1]
    yield np.array([current_start]), np.array([len(x) - current_start])


def _is_white_noise(x: np.ndarray) -> bool:
    """Return whether the spectrum of `x` is as flat as that of a sensor's own noise."""
    frame_count = min(len(x) // _FRAME_SAMPLES, _MAX_FRAMES)
    frames = x[: frame_count * _FRAME_SAMPLES].reshape(-1, _FRAME_SAMPLES)
    spectra = np.fft.rfft(frames * np.hanning(_FRAME_SAMPLES))
    power = (np.abs(spectra) ** 2).sum(axis=0)[_WHITE_NOISE_BINS]
    return bool(power.max() <= _WHITE_NOISE_RATIO * power.min())


# Stopped machines and dead channels


@dataclass(eq=False, repr=False)
class _LevelRatios:
    """Reference levels divided by each recording's level.

    Attributes
    ----------
    to_peers : ndarray, shape (recording, channel)
        The reference is the median of the recording's peers: its series, machine or class.
    has_peers : bool ndarray, shape (recording,)
        False for a recording without any of those, whose peers are all other such recordings.
    to_highest : ndarray, shape (recording,)
        With the highest of three references, in the channel with the smallest ratio. A machine may
        be stopped most of the time, so the references are the peers' median, the upper quartile of
        all recordings of the same quantities, and the running level of the series. NaN for a
        snapshot whose level is low only relative to a later fault.
    """

    to_peers: np.ndarray
    has_peers: np.ndarray
    to_highest: np.ndarray


def _find_standstills(
    profiles: Sequence[RecordingProfile],
    series: list[pd.Series],
    ratios: _LevelRatios,
    faulty_indices: Collection[int],
) -> tuple[IndexedFindings, dict[int, bool]]:
    """Decide which recordings are of a stopped machine.

    Returns the findings that the reader has not already reported and, by index, whether each
    standstill is certain. A low level alone is not, since the later level may be a sudden failure.
    """
    series_indices = {i for times in series for i in times.index}
    is_below_peers = ratios.has_peers & (np.fmin.reduce(ratios.to_peers, axis=1) > _STOPPED_RATIO)
    findings, standstills = [], {}
    for i, profile in enumerate(profiles):
        ratio = float(ratios.to_highest[i])
        is_declared = any(finding.values["check"] == STOPPED for finding in profile.check_findings)
        is_low = ratio > _STOPPED_RATIO and (is_below_peers[i] or profile.is_white_noise)
        if is_low and not is_declared:
            findings.append((i, make_check_finding(STOPPED, "low_recording_level", ratio=ratio)))
        # A level that is low only relative to other machines may be a quiet machine's with a fault.
        keeps_verdict = i in faulty_indices and not (i in series_indices or profile.machine)
        if (is_declared or is_low) and not keeps_verdict:
            standstills[i] = is_declared or profile.is_white_noise
    return findings, standstills


def _find_dead_channels(
    profiles: Sequence[RecordingProfile], ratios: _LevelRatios
) -> Iterator[tuple[int, Finding]]:
    """Report each channel far below its peers, unless all channels are low, as at a standstill."""
    is_running = ratios.to_highest <= _STOPPED_RATIO
    for i, channel in np.argwhere(is_running[:, None] & (ratios.to_peers > _DEAD_RATIO)).tolist():
        name, ratio = profiles[i].channels[channel], float(ratios.to_peers[i, channel])
        yield i, make_check_finding("dead channel", "low_channel_level", channel=name, ratio=ratio)


def _convert_levels(
    profiles: Sequence[RecordingProfile],
) -> tuple[list[np.ndarray], list[list[str]]]:
    """Return each recording's levels and their units, which are one for each quantity."""
    stated = [profile.units or ("",) * len(profile.levels) for profile in profiles]
    common = find_common_units(unit for units in stated for unit in units)
    targets = [[common[unit] for unit in units] for units in stated]
    factors = map(get_conversion_factors, stated, targets)
    return [profile.levels * row for profile, row in zip(profiles, factors, strict=True)], targets


def _compute_level_ratios(
    profiles: Sequence[RecordingProfile], series: list[pd.Series]
) -> _LevelRatios:
    converted, common_units = _convert_levels(profiles)
    levels = pd.DataFrame([dict(enumerate(row)) for row in converted]).replace(0, np.nan)
    units = pd.Series(map(str, common_units))
    peers = pd.Series([rec.machine or rec.label or "" for rec in profiles], dtype=object)
    running_levels = np.full(levels.shape, np.nan)
    for series_index, times in enumerate(series):
        peers[times.index] = f"series {series_index}"
        without_impacts = [i for i in times.index if not profiles[i].is_impulsive]
        if len(without_impacts) >= _RUNNING_LEVEL_RANK and units[times.index].nunique() == 1:
            sorted_levels = np.sort(levels.to_numpy()[without_impacts], axis=0)
            running_levels[times.index] = sorted_levels[-_RUNNING_LEVEL_RANK]

    to_peers = levels.groupby([units, peers]).transform("median") / levels
    to_quartile = levels.groupby(units).transform("quantile", 0.75) / levels
    by_channel = np.fmax(np.fmax(to_peers, to_quartile), running_levels / levels)
    to_highest = by_channel.min(axis=1).to_numpy(copy=True)
    is_low = to_highest > _STOPPED_RATIO
    # A recording's channels may measure different quantities, each in any unit.
    max_levels = np.array(
        [max(map(convert_to_si, *pair)) for pair in zip(converted, common_units, strict=True)]
    )
    to_highest[_find_healthy_snapshots(profiles, series, max_levels, is_low)] = np.nan
    return _LevelRatios(to_peers.to_numpy(), (peers != "").to_numpy(), to_highest)


def _find_healthy_snapshots(
    profiles: Sequence[RecordingProfile],
    series: list[pd.Series],
    levels: np.ndarray,
    is_low: np.ndarray,
) -> list[int]:
    """Return the snapshots at or above the initial running level, in series that start low.

    The initial level may be low only relative to a later fault. A fault grows gradually or adds
    impacts, and a machine's start does neither.
    """
    healthy = []
    for times in series:
        indices = times.index.to_numpy()
        low_count = int(is_low[indices].argmin())
        if not low_count:
            continue
        last_low, first_high = indices[low_count - 1], indices[low_count]
        # Trace the lowest running level backward, through steps smaller than a start.
        lowest = levels[last_low if profiles[first_high].is_impulsive else first_high]
        for earlier in levels[indices[:low_count]][::-1]:
            if earlier > lowest / _START_RATIO:
                lowest = min(lowest, earlier)
        # This includes later snapshots, since a repair restores about that level.
        healthy += indices[levels[indices] > lowest / _START_RATIO].tolist()
    return healthy


# Duplicates, pauses and labels


def _find_duplicate_recordings(
    profiles: Sequence[RecordingProfile],
) -> Iterator[tuple[int, Finding]]:
    for later, earlier, _ in find_overlaps([profile.sketch for profile in profiles]):
        original = profiles[earlier]
        finding = make_check_finding(
            "duplicate recording",
            "duplicate_recording",
            original=format_recording_name(original.name, earlier),
            conflicting_label=None if original.label == profiles[later].label else original.label,
        )
        yield later, finding


def _find_pauses(series: Iterable[pd.Series]) -> Iterator[tuple[int, Finding]]:
    for times in series:
        intervals = times.diff().dropna()
        if times.name != TIME or len(intervals) < _MIN_INTERVALS:
            continue
        median = intervals[intervals.astype(bool)].median()
        for i, interval in intervals[intervals > _PAUSE_INTERVALS * median].items():
            yield i, make_check_finding("gap in time", "pause", ratio=interval / median)


def _check_labels(profiles: Sequence[RecordingProfile]) -> Iterator[Finding]:
    """Report a healthy class that is not labeled ``normal``, and each confounder of each class."""
    labeled = [profile for profile in profiles if profile.label]
    labels = np.array([profile.label for profile in labeled], dtype=object)
    classes = sorted(set(labels), key=lambda label: (not is_normal(label), label))
    if not any(map(is_normal, classes)):
        for label in classes:
            if _HEALTHY_SYNONYMS & set(tokenize_label(label)[:1]):
                yield make_check_finding("label", "healthy_synonym", label=label)
    if len(classes) < 2:
        return

    levels, units = _convert_levels(labeled)
    channels = [int(np.argmax(row > 0)) for row in levels]
    quantities = {
        "sample rate": np.array([rec.fs for rec in labeled]),
        "speed": np.array([rec.stated_rpm or 0 for rec in labeled]),
    }
    if len({units[i][channel] for i, channel in enumerate(channels)}) == 1:
        quantities["amplitude (RMS)"] = np.array([levels[i][c] for i, c in enumerate(channels)])
    for quantity, values in quantities.items():
        if values.min() <= 0:  # unknown for some recording
            continue
        ratio = _CONFOUNDER_RATIOS[quantity]
        for label in classes:
            inside, others = values[labels == label], values[labels != label]
            low, high = float(inside.min()), float(inside.max())
            is_overlapping = (others > low / ratio) & (others < high * ratio)
            if is_overlapping.mean() <= _MAX_OVERLAP:
                yield make_check_finding(
                    "class given away",
                    "confounder",
                    quantity=quantity,
                    label=label,
                    low=low,
                    high=high,
                    overlap_count=int(is_overlapping.sum()),
                )
