"""Conversion of log entries of formats 1 to 3, which refer to a recording by its digest.

Their keys are `Recording.origin`: a digest of the calibrated, cropped samples and, in format 3, the
indices of the channels in use, as in ``9f86.../0+2``. They list the span of each window. An alias
locates such a recording in its source. Once the log stores it, the digest is no longer needed.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

from faultlib.core.dataset import Windows
from faultlib.core.recording import Recording
from faultlib.core.validation import InputError
from faultlib.io.options import SEGMENT_KEYWORDS
from faultlib.io.read import FileReader
from faultlib.relabel.spans import SpanIndex, Spans, format_key, get_channel_ids, match_channel_sets

# Fields: ``digest``; ``channels``, the id by channel index; and in samples of the source, the
# recording's ``start``, ``stop`` and ``step`` between samples, and the ``hop`` of its windows.
Alias = dict[str, Any]

# The keywords that change a digest, and that a manifest may have gained since an entry was written.
_KEYWORD_GROUPS = (("mv_per_g", "units"), SEGMENT_KEYWORDS, ("channels",))
_GROUP_FIELDS = ("labels", "doubtful", "suspects")


class LogMigration:
    """Converts old entries for ``windows``, whose index is ``span_index``.

    Attributes
    ----------
    unsaved_aliases : list of dict
        Those that conversions have used, and that are not in the log.
    """

    def __init__(self, windows: Windows, span_index: SpanIndex) -> None:
        self.unsaved_aliases: list[Alias] = []
        self._windows = windows
        self._span_index = span_index
        self._aliases: dict[str, list[Alias]] = defaultdict(list)  # by digest

    def add_aliases(self, aliases: Iterable[Alias]) -> list[Alias]:
        """Register ``aliases``, and return those that are new. The first ``hop`` is kept."""
        added = []
        for alias in aliases:
            known = self._aliases[alias["digest"]]
            if all(alias | {"hop": other["hop"]} != other for other in known):
                known.append(alias)
                added.append(alias)
        return added

    def convert_entry(self, entry: dict[str, Any]) -> dict[str, Any]:
        """Return ``entry`` with the fields of format 4. A key without an alias matches nothing."""
        groups = {name: entry[name] for name in _GROUP_FIELDS if name in entry}
        converted = {name: list(map(self._convert_group, items)) for name, items in groups.items()}
        old_keys = entry.get("recordings", ())
        keys = [key for old_key in old_keys for key, _ in self._find_aliases(old_key)]
        return entry | converted | {"recordings": keys, "names": self._names}

    def _convert_group(self, group: dict[str, Any]) -> dict[str, Any]:
        spans: Spans = defaultdict(list)
        excluded: Spans = defaultdict(list)
        for old_key, old_spans in group["spans"].items():
            aliases = self._find_aliases(old_key)
            if not aliases:
                spans[old_key] = old_spans
            for key, alias in aliases:
                label_spans, excluded_spans = self._convert_spans(old_spans, key, alias)
                spans[key] += label_spans
                excluded[key] += excluded_spans
        for key in excluded:  # an overlapping recording may have logged one of these windows
            others = set(map(tuple, excluded[key])) - set(map(tuple, spans[key]))
            excluded[key] = list(map(list, others))
        return group | {"spans": spans, "excluded": excluded}

    def _convert_spans(
        self, old_spans: list[list[int]], key: str, alias: Alias
    ) -> tuple[list[list[int]], list[list[int]]]:
        """Return the spans for ``old_spans``, and the windows that are excluded unless logged."""
        spans = [[alias["start"] + round(alias["step"] * i) for i in span] for span in old_spans]
        covered = self._span_index.find_covered(key, spans)
        bounds = set(covered.values())
        # The bounds of a recording that was resampled before it was cropped were rounded twice.
        tolerance = 0 if alias["step"] == 1 else math.ceil(alias["step"])
        logged_bounds = _snap_spans(spans, sorted(bounds), tolerance)
        recordings = self._windows.recordings
        hops = {self._get_hop(recordings[i]) for i in set(self._windows.recording[list(covered)])}
        if logged_bounds <= bounds and alias["hop"] in hops:  # the windows are the logged ones
            return list(map(list, logged_bounds)), list(map(list, bounds))
        # A window after which no other fits also labels the end of its recording.
        for span in spans:
            if alias["stop"] - span[1] < span[1] - span[0]:
                span[1] = max(span[1], alias["stop"])
        return spans, []

    def _find_aliases(self, old_key: str) -> list[tuple[str, Alias]]:
        """Return each alias that matches ``old_key``, with the key of their common channels."""
        digest, _, channel_list = old_key.partition("/")
        found = self._current_aliases.pop(digest, [])
        if not found and not self._aliases[digest]:
            found = self._earlier_aliases.pop(digest, [])
        self.unsaved_aliases += self.add_aliases(found)

        # An empty set, as before format 3, is a subset of every channel selection.
        channels = frozenset(filter(None, channel_list.split("+")))
        aliases = self._aliases[digest]
        matches = match_channel_sets(channels, {frozenset(item["channels"]) for item in aliases})
        keyed_aliases = []
        for alias in aliases:
            ids = alias["channels"]
            if frozenset(ids) in matches:
                common_key = format_key(ids[index] for index in channels & ids.keys())
                keyed_aliases.append((common_key or format_key(ids.values()), alias))
        return keyed_aliases

    @cached_property
    def _names(self) -> dict[str, str]:
        return self._span_index.get_names(np.arange(len(self._windows)))

    @cached_property
    def _current_aliases(self) -> dict[str, list[Alias]]:
        return self._create_aliases(self._windows.recordings)

    @cached_property
    def _earlier_aliases(self) -> dict[str, list[Alias]]:
        return self._create_aliases(_read_earlier_versions(self._windows.recordings))

    def _create_aliases(self, recordings: Iterable[Recording]) -> dict[str, list[Alias]]:
        aliases = defaultdict(list)
        for index, recording in enumerate(recordings):
            digest, fs, channels = recording.origin
            _, start, step = recording.identity
            channel_ids = get_channel_ids(recording, index)
            alias = {
                "digest": digest,
                "channels": dict(zip(map(str, channels), channel_ids, strict=True)),
                "start": round(start),
                "stop": round(start + step * recording.data.shape[1]),
                "step": round(step * recording.fs / fs, 12),
                "hop": self._get_hop(recording),
            }
            aliases[digest].append(alias)
        return aliases

    def _get_hop(self, recording: Recording) -> int:
        """Return the windows' hop in samples of the source of ``recording``."""
        hop_s = (self._windows.hop or self._windows.length) / self._windows.fs
        return round(hop_s * recording.fs * recording.identity.step)


def _snap_spans(
    spans: list[list[int]], bounds: list[tuple[int, int]], tolerance: int
) -> set[tuple[int, int]]:
    """Replace each span by an item of the sorted ``bounds`` that is within ``tolerance`` of it."""
    snapped = set()
    for start, stop in spans:
        index = bisect_left(bounds, (start - tolerance,))
        nearest = bounds[index] if index < len(bounds) else (start, stop)
        is_near = max(abs(nearest[0] - start), abs(nearest[1] - stop)) <= tolerance
        snapped.add(nearest if is_near else (start, stop))
    return snapped


def _read_earlier_versions(recordings: Iterable[Recording]) -> Iterator[Recording]:
    """Yield the files of ``recordings`` as read without each subset of `_KEYWORD_GROUPS`."""
    versions: dict[Path, dict[str, dict[str, Any]]] = defaultdict(dict)
    for file in filter(None, (recording.file for recording in recordings)):
        for groups in product(*(((), group) for group in _KEYWORD_GROUPS)):
            omitted = {name for group in groups for name in group}
            keywords = {name: file.keywords[name] for name in file.keywords if name not in omitted}
            if keywords != file.keywords:
                versions[file.path][repr(keywords)] = keywords
    for path, keyword_sets in versions.items():
        reader = FileReader(path)
        for keywords in keyword_sets.values():
            with suppress(InputError, OSError):  # then no entry refers to that version
                yield reader.read(**keywords)
