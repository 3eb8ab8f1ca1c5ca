"""Sample identity: which recordings share samples, and at which time offset.

A sample is an index into a source channel (`SampleIdentity`). Derived recordings inherit that, and
exported copies declare it. `find_overlaps` detects undeclared copies from two summaries:

- A `Sketch` matches recordings that start at the same sample, however short or smooth they are. It
  is small enough to cache.
- `Landmarks` match recordings at any offset, such as excerpts of one long recording.

Both tolerate truncation, scaling, inversion and rounding. `locate_recordings` puts all recordings
that are connected by any of these, or by a declared ``source``, on one time axis.
"""

import hashlib
import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from faultlib.core.kinematics import is_pulse_train

if TYPE_CHECKING:
    from faultlib.core.recording import Recording

# Signals above this absolute correlation are copies: no two sensors agree to 40 dB.
_COPY_CORRELATION = 0.9999
# Approximate number of samples at which the channels of one recording are compared.
_CHANNEL_COMPARISON_SAMPLES = 2**14

# Sketches are indexed by their prefix: this many leading samples, normalized to unit length.
_PREFIX_LENGTH = 64
# Maximum distance between the prefixes of copies. A correlation r is a squared distance of 2 - 2r;
# twice that of `_COPY_CORRELATION` is allowed, because a short segment has a higher variance.
_MAX_PREFIX_DISTANCE = 0.02
# A sketch holds the prefix, then every 15th of the first 65,536 samples. The sketch of a truncated
# copy is the leading part of the original's.
_SKETCH_INDICES = np.r_[:_PREFIX_LENGTH, _PREFIX_LENGTH : 2**16 : 15]
# Approximate number of evenly spaced samples per channel that are hashed into a sketch's id.
_HASHED_SAMPLES = 2**14
# In hexadecimal digits.
_CHANNEL_ID_LENGTH = 16
# Number of nearest prefixes that are verified. It avoids quadratic time if all prefixes are equal.
_MAX_CANDIDATES = 8

# A landmark's code has one bit per first difference of the samples around it.
_CODE_BITS = 64
# A landmark is the extremum of three consecutive blocks. A long channel has longer blocks, so its
# landmarks are a subset of those of its excerpts.
_MIN_BLOCK_SAMPLES = _CODE_BITS // 2
_MAX_BLOCKS = 2**13
# Minimum number and fraction of the landmarks in an overlap that must match. Rounding and different
# block boundaries remove the others.
_MIN_MATCH_COUNT = 3
_MIN_MATCH_FRACTION = 1 / 4

_NUMBER = r"\d+(\.\d+)?(e-\d+)?"
SOURCE_SAMPLES_PATTERN = re.compile(rf"(\w*:\w* )+start:{_NUMBER} step:{_NUMBER}")

_SourceGraph = dict[int | str, list[tuple[int | str, float, float]]]


@dataclass(frozen=True, eq=False, repr=False)
class Sketch:
    """A bounded subsample of a recording that identifies it and its copies.

    Attributes
    ----------
    id : str
        A hash of the shape and the samples, independent of the file's path.
    samples : ndarray, shape (channel, sample)
        Excludes channels that may be equal in unrelated recordings: constants, linear ramps such as
        a counter, and pulse trains.
    channel_ids : tuple of str
        The `SampleIdentity.channel_ids` of a recording that is its own source.
    """

    id: str
    samples: np.ndarray
    channel_ids: tuple[str, ...] = ()


class SampleIdentity(NamedTuple):
    """Sample ``i`` of a recording is sample ``start + step * i`` of the channels ``channel_ids``.

    The source channels are the samples as they were read, so calibration, cropping, resampling and
    a corrected sample rate change no id and no sample's index.

    Attributes
    ----------
    channel_ids : tuple of str
        For each channel, a hash of its source channel. It is empty for a channel that may be equal
        in unrelated recordings, such as a dead sensor or a tachometer. At least one is not empty.
    start, step : float
        In samples of the source.
    """

    channel_ids: tuple[str, ...]
    start: float = 0.0
    step: float = 1.0

    def pick(self, indices: Sequence[int]) -> "SampleIdentity":
        """Return the identity of the channels at ``indices``."""
        ids = tuple(self.channel_ids[index] for index in indices)
        return self._replace(channel_ids=_ensure_id(ids, self.channel_ids))


class Landmarks(NamedTuple):
    """The local extrema of one channel, sorted by code.

    Each code holds the signs of the first differences around the sample at that index.
    """

    indices: np.ndarray
    codes: np.ndarray
    channel_length: int


class Overlap(NamedTuple):
    """Sample 0 of the recording at index ``later`` is sample ``shift`` of that at ``earlier``."""

    later: int
    earlier: int
    shift: int = 0


class Ancestor(NamedTuple):
    """A recording from which another is derived, and the offset ``start`` into it, in seconds."""

    sketch: Sketch
    landmarks: tuple[Landmarks, ...]
    fs: float
    start: float


class SourceLocation(NamedTuple):
    """Maps a recording's time ``t`` to ``start + scale * t`` in ``source``, in seconds.

    ``scale`` is 1 unless the same samples are listed at two sample rates.
    """

    source: str
    start: float
    scale: float


# By a data set's first sketch: the ids of all its sketches, and their overlaps.
_overlap_cache: WeakKeyDictionary[Sketch, tuple[list[str], list[Overlap]]] = WeakKeyDictionary()


def compute_sketch(data: np.ndarray) -> Sketch:
    """Return the sketch of ``data``, float32 of shape (channel, sample)."""
    # Label logs and exports store these ids, so their definitions must not change.
    odd_step = (data.shape[1] // _HASHED_SAMPLES) | 1
    subsample = np.ascontiguousarray(data[:, ::odd_step])
    # The checksum covers the samples that the subsample omits, at a fraction of a hash's cost.
    checksums = data.view(np.uint32).sum(axis=1, dtype=np.uint32).tolist()
    hashes = [
        _hash_bytes(repr((data.shape[1], checksum)).encode() + x.tobytes())[:_CHANNEL_ID_LENGTH]
        for x, checksum in zip(subsample, checksums, strict=True)
    ]

    is_binary = (subsample == subsample.min(axis=1, keepdims=True)) | (
        subsample == subsample.max(axis=1, keepdims=True)
    )
    indices = _SKETCH_INDICES[data.shape[1] > _SKETCH_INDICES]
    samples = data[:, indices]
    is_linear = _is_copy(_normalize_rows(samples), _normalize_rows(indices[None])[0])
    has_pulses = np.array([is_pulse_train(x[: indices[-1]]) for x in data])
    is_generic = is_binary.all(axis=1) | is_linear | has_pulses

    recording_id = _hash_bytes(repr(data.shape).encode() + subsample.tobytes())
    channel_ids = _ensure_id(tuple(np.where(is_generic, "", hashes).tolist()), hashes)
    return Sketch(recording_id, samples[~is_generic], channel_ids)


def _hash_bytes(payload: bytes) -> str:
    return hashlib.sha256(payload).hexdigest()[:32]


def _ensure_id(ids: tuple[str, ...], recording_ids: Sequence[str]) -> tuple[str, ...]:
    """Return ``ids`` or, if all are empty, an id that is derived from the whole recording."""
    if any(ids):
        return ids
    return (_hash_bytes("+".join(sorted(recording_ids)).encode())[:_CHANNEL_ID_LENGTH],) * len(ids)


def format_source_samples(segment: "Recording") -> str:
    """Return the text by which a file that holds ``segment.data`` keeps ``segment.identity``.

    It maps the id of each channel's own samples to its source's, so it stays valid for any
    selection and order of the file's channels.
    """
    channel_ids, start, step = segment.identity
    pairs = zip(segment.sketch.channel_ids, channel_ids, strict=True)
    mapping = [f"{own_id}:{source_id}" for own_id, source_id in pairs]
    return " ".join([*mapping, f"start:{start}", f"step:{step}"])


def parse_source_samples(text: str, own_ids: Sequence[str]) -> SampleIdentity:
    """Invert `format_source_samples` for a recording whose own samples have ``own_ids``.

    If ``text`` describes other samples, the recording is its own source.
    """
    fields = dict(re.findall(r"(\w+):(\S*)", text))
    ids = tuple(fields.get(own_id, "") for own_id in own_ids)
    if not any(ids):
        return SampleIdentity(tuple(own_ids))
    return SampleIdentity(ids, float(fields["start"]), float(fields["step"]))


def compute_landmarks(x: np.ndarray) -> Landmarks:
    """Return the landmarks of the channel ``x``, (sample,)."""
    block_length = max(_MIN_BLOCK_SAMPLES, math.ceil(len(x) / _MAX_BLOCKS))
    blocks = x[: len(x) // block_length * block_length].reshape(-1, block_length)
    if len(blocks) < 3:
        return Landmarks(np.empty(0, np.intp), np.empty(0, np.uint64), len(x))

    indices, bits = [], []
    for sign, offsets in ((1, blocks.argmax(axis=1)), (-1, blocks.argmin(axis=1))):
        extrema = block_length * np.arange(len(blocks)) + offsets
        heights = sign * x[extrema]
        peaks = extrema[1:-1][(heights[1:-1] > heights[:-2]) & (heights[1:-1] >= heights[2:])]
        # A minimum is encoded as a maximum of the inverted signal.
        context = sign * sliding_window_view(x, _CODE_BITS + 1)[peaks - _CODE_BITS // 2]
        indices.append(peaks)
        bits.append(context[:, 1:] > context[:, :-1])
    codes = np.packbits(np.concatenate(bits)).view(np.uint64)

    # A repeated code, as in a tone or a pulse train, can also occur in unrelated recordings.
    codes, first_indices, counts = np.unique(codes, return_index=True, return_counts=True)
    is_unique = counts == 1
    return Landmarks(np.concatenate(indices)[first_indices[is_unique]], codes[is_unique], len(x))


def find_overlaps(
    sketches: Sequence[Sketch], landmarks: Sequence[Sequence[Landmarks]] = ()
) -> list[Overlap]:
    """Return overlaps that connect all recordings that share samples in at least one channel.

    Parameters
    ----------
    sketches : sequence of Sketch
        One per recording.
    landmarks : sequence of sequence of Landmarks, optional
        Per recording and channel. Without them, only recordings that start at the same sample are
        matched, and the result is sorted.

    Returns
    -------
    list of Overlap
        A spanning set, not every overlapping pair.
    """
    shifted = list(_match_landmarks(landmarks)) if landmarks else []
    return shifted + sorted(_match_sketches(sketches))


def find_duplicate_channels(data: np.ndarray, is_ignored: np.ndarray) -> list[Overlap]:
    """Pair each channel of ``data`` that copies earlier channels with the first of those."""
    if len(data) == 1:
        return []
    rows = _normalize_rows(data[:, :: data.shape[1] // _CHANNEL_COMPARISON_SAMPLES + 1])
    rows[is_ignored] = 0
    matches = np.tril(_is_copy(rows, rows), -1)
    return [Overlap(later, int(row.argmax())) for later, row in enumerate(matches) if row.any()]


def locate_recordings(recordings: Sequence["Recording"]) -> list[SourceLocation]:
    """Return each recording's location. Crops and copies of one recording get the same source."""
    edges = _build_source_graph(recordings)
    locations: dict[int | str, SourceLocation] = {}
    for root, recording in enumerate(recordings):
        if root in locations:
            continue
        # The first recording of a connected component defines the component's time axis.
        locations[root] = SourceLocation(*recording.place, 1.0)
        stack: list[int | str] = [root]
        while stack:
            node = stack.pop()
            source, start, scale = locations[node]
            for neighbour, shift, ratio in edges[node]:
                if neighbour not in locations:
                    neighbour_start = start + scale * shift
                    locations[neighbour] = SourceLocation(source, neighbour_start, scale * ratio)
                    stack.append(neighbour)
    return [locations[index] for index in range(len(recordings))]


def _build_source_graph(recordings: Sequence["Recording"]) -> _SourceGraph:
    """Return adjacency lists over recordings (by index) and their ancestors and sources (by id).

    An edge ``(neighbour, start, scale)`` maps the neighbour's time ``t`` to ``start + scale * t``.
    """
    edges: _SourceGraph = defaultdict(list)

    def add_edge(child: int | str, parent: str, start: float, scale: float = 1.0) -> None:
        edges[parent].append((child, start, scale))
        edges[child].append((parent, -start / scale, 1 / scale))

    source_ids = {recording.source[0] for recording in recordings if recording.source}
    ancestors_by_id: dict[str, Ancestor] = {}  # each at its first listed sample rate
    for index, recording in enumerate(recordings):
        channel_ids, start, step = recording.identity
        for channel_id in filter(None, channel_ids):  # its axis counts samples
            add_edge(index, channel_id, start, step * recording.fs)
        for ancestor in recording.lineage:
            scale = ancestor.fs / ancestors_by_id.setdefault(ancestor.sketch.id, ancestor).fs
            add_edge(index, ancestor.sketch.id, ancestor.start * scale, scale)
        if recording.source:
            add_edge(index, *recording.source)
        elif recording.name in source_ids:  # export format 1 identifies a source by its name
            add_edge(index, str(recording.name), 0.0)

    ancestors = list(ancestors_by_id.values())
    for later, earlier, shift in _match_ancestors(ancestors):
        child, parent = ancestors[later], ancestors[earlier]
        add_edge(child.sketch.id, parent.sketch.id, shift / parent.fs, child.fs / parent.fs)
    return edges


def _match_ancestors(ancestors: list[Ancestor]) -> list[Overlap]:
    """Return `find_overlaps`, memoized because every split and score of a data set repeats it."""
    sketches = [ancestor.sketch for ancestor in ancestors]
    ids = [sketch.id for sketch in sketches]
    cached_ids, overlaps = _overlap_cache.get(sketches[0], ([], []))
    if cached_ids != ids:
        # A channel without an id, such as a tachometer, is no evidence of a copy.
        landmarks = [list(compress(item.landmarks, item.sketch.channel_ids)) for item in ancestors]
        overlaps = find_overlaps(sketches, landmarks)
        _overlap_cache[sketches[0]] = ids, overlaps
    return overlaps


class _ChannelSets:
    """Disjoint sets of recordings, addressed by index into the flattened list of their channels.

    Matching skips channels whose recordings are already connected.
    """

    def __init__(self, channels_by_recording: Sequence[Any]) -> None:
        self.channels = [channel for channels in channels_by_recording for channel in channels]
        self._set_ids = np.arange(len(channels_by_recording))
        self.recordings = np.repeat(self._set_ids, list(map(len, channels_by_recording)))

    def is_connected(self, channel: int, others: Any) -> Any:
        """Return whether ``channel`` is in the same set as ``others``, an index or an array."""
        return self._set_ids[self.recordings[others]] == self._set_ids[self.recordings[channel]]

    def connect(self, later: int, earlier: int, shift: int = 0) -> Overlap:
        """Merge the sets of two channels, and return the overlap of their recordings."""
        overlap = Overlap(int(self.recordings[later]), int(self.recordings[earlier]), shift)
        is_merged = self._set_ids == self._set_ids[overlap.later]
        self._set_ids[is_merged] = self._set_ids[overlap.earlier]
        return overlap


def _match_sketches(sketches: Sequence[Sketch]) -> Iterator[Overlap]:
    """Yield overlaps between recordings with equal ids, or with a pair of correlated channels."""
    from scipy.spatial import KDTree

    first_by_id: dict[str, int] = {}
    samples: list[Any] = []
    for index, sketch in enumerate(sketches):
        first = first_by_id.setdefault(sketch.id, index)
        samples.append(sketch.samples if first == index else ())
        if first != index:
            yield Overlap(index, first)

    sets = _ChannelSets(samples)
    if not sets.channels:
        return
    prefixes = _normalize_rows(np.array([_get_prefix(x) for x in sets.channels]))
    # Both signs are indexed, because a copy may be inverted.
    tree = KDTree(np.vstack([prefixes, -prefixes]))
    neighbour_counts = tree.query_ball_point(prefixes, _MAX_PREFIX_DISTANCE, return_length=True)
    for later in np.flatnonzero(neighbour_counts > 1).tolist():  # the count includes the query
        neighbours = tree.query_ball_point(prefixes[later], _MAX_PREFIX_DISTANCE)
        candidates = np.array(neighbours) % len(prefixes)
        is_earlier = sets.recordings[candidates] < sets.recordings[later]
        candidates = candidates[is_earlier & ~sets.is_connected(later, candidates)]
        nearest_first = np.argsort(-np.abs(prefixes[candidates] @ prefixes[later]), kind="stable")
        for earlier in candidates[nearest_first[:_MAX_CANDIDATES]]:
            pair = sets.channels[later], sets.channels[earlier]
            if not sets.is_connected(later, earlier) and _are_correlated(*pair):
                yield sets.connect(later, earlier)


def _get_prefix(x: np.ndarray) -> np.ndarray:
    """Return the first non-constant block of ``x``, which may start with silence."""
    start = np.argmax(x != x[0]) // _PREFIX_LENGTH * _PREFIX_LENGTH
    return np.resize(x[start : start + _PREFIX_LENGTH], _PREFIX_LENGTH)


def _are_correlated(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two channels are copies over the length of the shorter one."""
    length = min(len(first), len(second))
    return bool(_is_copy(*_normalize_rows(np.array([first[:length], second[:length]]))))


def _normalize_rows(x: np.ndarray) -> np.ndarray:
    """Scale rows to zero mean and unit norm, so dot products are correlations. Constants give 0."""
    x = x - x.mean(axis=1, keepdims=True, dtype=float)
    return x / np.linalg.norm(x, axis=1, keepdims=True).clip(1e-30)


def _is_copy(rows: np.ndarray, other_rows: np.ndarray) -> np.ndarray:
    """Return, for each pair of normalized rows, whether they exceed `_COPY_CORRELATION`."""
    return np.abs(rows @ other_rows.T) > _COPY_CORRELATION


def _match_landmarks(landmarks: Sequence[Sequence[Landmarks]]) -> Iterator[Overlap]:
    """Yield overlaps between recordings whose landmarks match at one shift."""
    sets = _ChannelSets(landmarks)
    for later, earlier, shift in _find_candidate_shifts(sets.channels):
        pair = sets.channels[later], sets.channels[earlier]
        if not sets.is_connected(later, earlier) and _are_aligned(*pair, shift):
            yield sets.connect(later, earlier, shift)


def _find_candidate_shifts(channels: Sequence[Landmarks]) -> list[list[int]]:
    """Return (later channel, earlier channel, shift) for channels that have codes in common."""
    codes = np.concatenate([channel.codes for channel in channels])
    # sort is cheaper than argsort, and typically shows that no code is shared.
    sorted_codes = np.sort(codes)
    shared_codes = sorted_codes[1:][sorted_codes[1:] == sorted_codes[:-1]]
    shared = np.flatnonzero(np.isin(codes, shared_codes))
    shared = shared[np.argsort(codes[shared], kind="stable")]

    # Pairing a landmark only with the previous one of equal code avoids quadratic time on many
    # excerpts of one recording.
    is_pair = codes[shared[1:]] == codes[shared[:-1]]
    later, earlier = shared[1:][is_pair], shared[:-1][is_pair]
    owners = np.repeat(np.arange(len(channels)), [len(channel.codes) for channel in channels])
    indices = np.concatenate([channel.indices for channel in channels])
    pairs = [owners[later], owners[earlier], indices[earlier] - indices[later]]
    candidates, counts = np.unique(np.column_stack(pairs), axis=0, return_counts=True)
    # Unrelated recordings share single codes by chance, but rarely two at the same shift.
    return candidates[counts > 1].tolist()


def _are_aligned(later: Landmarks, earlier: Landmarks, shift: int) -> bool:
    """Return whether enough landmarks match where the channels overlap at ``shift``."""
    shifted = later.indices + shift
    _, in_later, in_earlier = np.intersect1d(
        later.codes, earlier.codes, assume_unique=True, return_indices=True
    )
    match_count = np.sum(shifted[in_later] == earlier.indices[in_earlier])

    start, stop = max(shift, 0), min(shift + later.channel_length, earlier.channel_length)
    max_count = min(
        np.sum((start <= indices) & (indices < stop)) for indices in (shifted, earlier.indices)
    )
    return bool(match_count >= max(_MIN_MATCH_COUNT, _MIN_MATCH_FRACTION * max_count))
