"""How the label log refers to windows: by source channels and sample ranges of the source.

A key is a recording's ids from `get_channel_ids`, sorted and joined by ``+``. Neither keys nor
spans depend on paths, calibration, cropping, resampling or window settings.
"""

import hashlib
from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.dataset import Windows
from faultlib.core.identity import locate_recordings
from faultlib.core.recording import Recording, format_recording_name
from faultlib.core.splitting import group_rows

# By key: [start, stop) ranges, in samples of the source.
Spans = dict[str, list[list[int]]]
# In hexadecimal digits.
_NAME_HASH_LENGTH = 16


def get_channel_ids(recording: Recording, index: int) -> tuple[str, ...]:
    """Return the `SampleIdentity.channel_ids` of the recording at ``index``.

    A source that has only channels such as a dead sensor may equal an unrelated one. Its ids then
    end in a hash of the recording's name.
    """
    ids, sketch = recording.identity.channel_ids, recording.lineage[0].sketch
    if len(sketch.samples) or not set(ids) <= set(sketch.channel_ids):
        return ids
    name = format_recording_name(recording.name, index)
    suffix = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:_NAME_HASH_LENGTH]
    return tuple(f"{channel_id}-{suffix}" for channel_id in ids)


def format_key(channel_ids: Iterable[str]) -> str:
    """Return the key of a recording with ``channel_ids``."""
    return "+".join(sorted(set(channel_ids) - {""}))


def match_channel_sets(
    channels: frozenset[str], candidates: Collection[frozenset[str]]
) -> list[frozenset[str]]:
    """Return the candidate that equals ``channels``, else all its subsets and supersets."""
    if channels in candidates:
        return [channels]
    return [candidate for candidate in candidates if candidate < channels or candidate > channels]


def compute_label_stops(windows: Windows) -> np.ndarray:
    """Return the index of the sample at which each window's label ends.

    That is the window's end. If ``windows`` has every window of a source, the samples that no
    window covers go with the preceding one. Otherwise a split may have held them out, through
    any crop or copy of that source.
    """
    hop = windows.hop or windows.length
    sample_counts = np.array([item.data.shape[1] for item in windows.recordings])
    window_counts = pd.Series(windows.start).groupby(windows.recording).nunique()
    window_counts = window_counts.reindex(range(len(sample_counts)), fill_value=0)
    is_complete = window_counts >= (sample_counts - windows.length) // hop + 1
    if not is_complete.all():
        sources = np.array([item.source for item in locate_recordings(windows.recordings)])
        is_complete = is_complete.groupby(sources).transform("all")
    sample_counts = sample_counts[windows.recording]
    stops = windows.start + windows.length
    is_last = stops + hop > sample_counts
    extended_stops = np.where(is_last, sample_counts, np.maximum(stops, windows.start + hop))
    return np.where(is_complete.to_numpy()[windows.recording], extended_stops, stops)


def merge_spans(spans: Iterable[list[int]]) -> list[list[int]]:
    """Return the union of ``spans`` as sorted, disjoint spans.

    >>> merge_spans([[4, 6], [0, 2], [1, 3], [6, 7]])
    [[0, 3], [4, 7]]
    """
    merged: list[list[int]] = []
    for start, stop in sorted(spans):
        if merged and start <= merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged


class SpanIndex:
    """Converts between window indices and selections of source samples.

    A selection has the ``spans`` that its windows label, and refers to each window that these cover
    at least by half. Overlapping windows that were not selected are listed as ``excluded``.

    Attributes
    ----------
    recording_keys : list of str
        The sorted keys of the recordings that have windows.
    label_stops : int array, (window,)
        The result of `compute_label_stops`.
    """

    def __init__(self, windows: Windows) -> None:
        identities = [recording.identity for recording in windows.recordings]
        offsets = np.array([round(identity.start) for identity in identities])[windows.recording]
        steps = np.array([identity.step for identity in identities])[windows.recording]
        self.label_stops = compute_label_stops(windows)
        bounds = np.c_[windows.start, windows.start + windows.length, self.label_stops]
        bounds = offsets[:, None] + np.round(bounds * steps[:, None]).astype(int)
        # Python lists, since most entries refer to a few windows.
        self._starts, self._stops, self._span_stops = bounds.T.tolist()
        self._max_length = int((bounds[:, 1] - bounds[:, 0]).max())
        self._windows = windows
        channel_ids = map(get_channel_ids, windows.recordings, range(len(identities)))
        keys = np.array(list(map(format_key, channel_ids)), dtype=object)
        self._keys = keys[windows.recording]
        key_codes, distinct_keys = pd.factorize(self._keys)
        self.recording_keys = sorted(distinct_keys)
        self._duplicate_codes = pd.factorize(pd.MultiIndex.from_arrays([key_codes, bounds[:, 0]]))[
            0
        ]

        self._sorted_indices: dict[frozenset[str], list[int]] = {}  # by channel set, in time order
        self._channel_sets: dict[str, list[frozenset[str]]] = defaultdict(list)  # by channel id
        for code, indices in group_rows(key_codes, np.argsort(bounds[:, 0], kind="stable")).items():
            channels = frozenset(distinct_keys[code].split("+"))
            self._sorted_indices[channels] = indices.tolist()
            for channel_id in channels:
                self._channel_sets[channel_id].append(channels)

    def encode_windows(self, indices: Any) -> dict[str, Spans]:
        """Return the selection of the windows at ``indices``."""
        selected = set(np.asarray(indices).tolist())
        label_spans = defaultdict(list)
        for index in sorted(selected):
            label_spans[self._keys[index]].append([self._starts[index], self._span_stops[index]])
        spans = {key: merge_spans(items) for key, items in label_spans.items()}
        excluded = {}
        for key in spans:
            others = self.find_covered(key, spans[key])
            if bounds := set(others.values()) - {
                others[index] for index in selected & others.keys()
            }:
                excluded[key] = list(map(list, sorted(bounds)))
        return {"spans": spans, "excluded": excluded}

    def encode_table(self, table: pd.DataFrame) -> list[dict[str, Any]]:
        """Return each distinct row of ``table``, which is indexed by window, with its selection."""
        groups = []
        for values, rows in table.groupby(list(table.columns), dropna=False, sort=False):
            cells = [None if pd.isna(value) else value for value in values]
            group = dict(zip(table.columns, cells, strict=True))
            groups.append(group | self.encode_windows(rows.index))
        return groups

    def get_names(self, indices: np.ndarray) -> dict[str, str]:
        """Return by key the name of a recording of the windows at ``indices``."""
        recording_indices, first = np.unique(self._windows.recording[indices], return_index=True)
        return {
            key: format_recording_name(self._windows.recordings[index].name, index)
            for key, index in zip(self._keys[indices[first]], recording_indices, strict=True)
        }

    def include_duplicates(self, indices: np.ndarray) -> np.ndarray:
        """Return ``indices`` plus the windows with the same span, which the log cannot separate."""
        return np.flatnonzero(np.isin(self._duplicate_codes, self._duplicate_codes[indices]))

    def find_windows(self, selection: Mapping[str, Any]) -> np.ndarray:
        """Return the sorted indices of the windows that ``selection`` refers to."""
        indices = set().union(*self.find_windows_by_key(selection).values())
        return np.array(sorted(indices), dtype=int)

    def find_windows_by_key(self, selection: Mapping[str, Any]) -> dict[str, list[int]]:
        """Return, for each key of ``selection``, the indices of the windows that it refers to."""
        indices = {}
        for key, spans in selection["spans"].items():
            excluded = set(map(tuple, selection["excluded"].get(key, ())))
            covered = self.find_covered(key, spans)
            indices[key] = [index for index, bounds in covered.items() if bounds not in excluded]
        return indices

    def find_covered(self, key: str, spans: list[list[int]]) -> dict[int, tuple[int, int]]:
        """Return by index the bounds of the windows of ``key`` that ``spans`` cover by half."""
        starts, stops = self._starts, self._stops
        covered_counts: Counter[int] = Counter()
        for index, start, stop in self.find_overlaps(key, spans):
            covered_counts[index] += min(stop, stops[index]) - max(start, starts[index])
        return {
            index: (starts[index], stops[index])
            for index, count in covered_counts.items()
            if 2 * count >= stops[index] - starts[index]
        }

    def find_overlaps(self, key: str, spans: list[list[int]]) -> Iterator[tuple[int, int, int]]:
        """Yield a window's index, and the start and stop of a span that overlaps that window."""
        starts, stops = self._starts, self._stops
        for indices in self.match_key(key):
            for start, stop in merge_spans(spans):
                first = bisect_right(indices, start - self._max_length, key=starts.__getitem__)
                for index in indices[first : bisect_left(indices, stop, key=starts.__getitem__)]:
                    if stops[index] > start:
                        yield index, start, stop

    def get_bounds(self, index: int) -> tuple[int, int]:
        """Return the start and stop of the window at ``index``, in samples of its source."""
        return self._starts[index], self._stops[index]

    def get_common_channels(self, key: str, index: int) -> set[str]:
        """Return the channel ids that ``key`` has in common with the window at ``index``."""
        return set(key.split("+")) & set(self._keys[index].split("+"))

    def match_key(self, key: str) -> list[list[int]]:
        """Return the window indices of each channel set that matches ``key``, in time order."""
        channels = frozenset(key.split("+"))
        candidates = {item for name in channels for item in self._channel_sets.get(name, ())}
        return [self._sorted_indices[item] for item in match_channel_sets(channels, candidates)]
