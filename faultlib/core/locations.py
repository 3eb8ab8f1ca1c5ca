"""Locations of windows: which of them share samples, a source recording or a bearing.

A *row* is the index of a window. Arguments named ``rows`` may also be masks.
"""

from collections import defaultdict
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from faultlib.core.identity import locate_recordings

if TYPE_CHECKING:
    from faultlib.core.dataset import Windows


@dataclass(frozen=True, eq=False)
class WindowLocations:
    """The source recording, bearings and sample range of each window. Indexing selects windows.

    All attributes have the shape (window,). Codes are in order of first appearance.

    Attributes
    ----------
    source : int array
        Equal for windows of one source recording, including its crops, copies and exports.
    bearing_keys : array of frozenset
        The normalized ids of the source's bearings. A source without ids is its own bearing.
    bearing_set : int array
        Equal for windows with equal ``bearing_keys``.
    bearing : int array
        Equal for windows that are connected by shared bearings, as ``A+B`` and ``A+C`` are.
    has_bearing_ids : bool array
        Whether each channel of the window's recording has a bearing id.
    start, stop : int array
        In samples, on one axis along which the sources are concatenated.
    bearing_name : array of str
        A name for ``bearing``: the sorted keys that it connects, joined by ``+``.
    """

    source: np.ndarray
    bearing_keys: np.ndarray
    bearing_set: np.ndarray
    bearing: np.ndarray
    has_bearing_ids: np.ndarray
    start: np.ndarray
    stop: np.ndarray
    bearing_name: np.ndarray

    @classmethod
    def from_windows(cls, *window_sets: "Windows") -> Self:
        """Locate the concatenation of ``window_sets``."""
        index_by_recording: dict[Any, int] = {}
        index_arrays, bound_arrays = [], []
        for windows in window_sets:
            for recording in windows.recordings:
                index_by_recording.setdefault(recording, len(index_by_recording))
            indices = np.array([index_by_recording[recording] for recording in windows.recordings])
            index_arrays.append(indices[windows.recording])
            bound_arrays.append((windows.start[:, None] + [0, windows.length]) / windows.fs)
        recordings = list(index_by_recording)
        recording_index, bounds_seconds = np.concatenate(index_arrays), np.concatenate(bound_arrays)

        sources, starts, scales = zip(*locate_recordings(recordings), strict=True)
        keys_by_source: dict[str, frozenset[str]] = defaultdict(frozenset)
        for name, recording in zip(sources, recordings, strict=True):
            keys_by_source[name] |= recording.bearing_keys
        # A normalized id has no space, so it cannot equal such a name.
        key_sets = [keys_by_source[name] or frozenset([f"recording {name}"]) for name in sources]
        bearing_names = _name_connected_bearings(key_sets)

        def expand_values(values: Any) -> np.ndarray:
            return np.fromiter(values, dtype=object)[recording_index]

        def expand_codes(values: Any) -> np.ndarray:
            codes = pd.factorize(np.fromiter(values, dtype=object))[0]
            return pd.factorize(codes[recording_index])[0]

        # Convert the bounds to samples of the source, at the highest sample rate.
        source = expand_codes(sources)
        start, scale = np.array([starts, scales])[:, recording_index, None]
        fs = max(windows.fs for windows in window_sets)
        bounds = np.round((start + scale * bounds_seconds) * fs).astype(np.int64)
        bounds -= bounds.min(initial=0)
        bounds += source[:, None] * bounds.max(initial=0)
        return cls(
            source=source,
            bearing_keys=expand_values(key_sets),
            bearing_set=expand_codes(key_sets),
            bearing=expand_codes(bearing_names),
            has_bearing_ids=np.array([all(rec.bearing_ids) for rec in recordings])[recording_index],
            start=bounds[:, 0],
            stop=bounds[:, 1],
            bearing_name=expand_values(bearing_names),
        )

    def __getitem__(self, rows: np.ndarray) -> Self:
        return type(self)(*(getattr(self, field.name)[rows] for field in fields(self)))

    def get_groupings(self, by: str) -> tuple[np.ndarray, ...]:
        """Return the group arrays that a split with this ``by`` tries, strictest first."""
        if by != "bearing":
            return (self.source,) if by == "recording" else ()
        if np.array_equal(self.bearing, self.bearing_set):
            return self.bearing, self.source
        # If a bearing that was never replaced connects all, the others can still be held out.
        return self.bearing, self.bearing_set, self.source

    def get_bearing_keys(self, rows: np.ndarray) -> frozenset[str]:
        """Return the keys of all the bearings of ``rows``."""
        return frozenset().union(*set(self.bearing_keys[rows]))

    def find_sharing_bearing(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the windows that have a bearing in common with ``rows``."""
        keys = self.get_bearing_keys(rows)
        _, first_rows, codes = np.unique(self.bearing_set, return_index=True, return_inverse=True)
        return ~np.fromiter(map(keys.isdisjoint, self.bearing_keys[first_rows]), bool)[codes]

    def find_overlapping(self, rows: np.ndarray) -> np.ndarray:
        """Return a mask of the windows that share a sample with ``rows``."""
        order = np.argsort(self.start[rows])
        starts, stops = self.start[rows][order], self.stop[rows][order]
        # Of the rows that start before a window stops, one must stop after the window starts.
        started_counts = np.searchsorted(starts, self.stop)
        max_stops = np.maximum.accumulate(np.r_[0, stops])
        return max_stops[started_counts] > self.start


def _name_connected_bearings(key_sets: list[frozenset[str]]) -> list[str]:
    """Return, for each set, the sorted keys of all the sets that common keys connect it to."""
    sets_by_key = defaultdict(list)
    for keys in set(key_sets):
        for key in keys:
            sets_by_key[key].append(keys)
    names: dict[str, str] = {}
    for root in sets_by_key:
        if root in names:
            continue
        connected, stack = {root}, [root]
        while stack:
            found = frozenset().union(*sets_by_key[stack.pop()]) - connected
            connected |= found
            stack += found
        names |= dict.fromkeys(connected, "+".join(sorted(connected)))
    return [names[min(keys)] for keys in key_sets]
