"""The authors of labels, and the metadata in which an export keeps them.

An exported row lists its authors in ``labelled_by``. If it has several, ``author_segments`` gives
each one's time ranges as JSON, in seconds on the axis of `Recording.source`.
"""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.dataset import Windows
from faultlib.core.recording import Recording, normalize_id
from faultlib.core.splitting import group_rows

GIVEN, MODEL, PERSON, ACCEPTED = "given", "model", "person", "model, accepted by a person"
NOBODY = "nobody"
AUTHORS = (GIVEN, MODEL, ACCEPTED, PERSON)
AUTHOR_SEPARATOR = "; "
PROVENANCE_COLUMNS = ("labelled_by", "confidence", "reason", "author_segments")
# A window with samples by several authors has the first of these: it is never upgraded.
_AUTHOR_PRECEDENCE = (MODEL, ACCEPTED, GIVEN, PERSON)
# A cell may have been edited, so an author is matched regardless of case and whitespace.
_AUTHORS_BY_KEY = {normalize_id(author): author for author in (*AUTHORS, NOBODY)}
# A longer cell is truncated by a spreadsheet.
_MAX_CELL_LENGTH = 32_767


def parse_authors(recording: Recording) -> list[str]:
    """Return the authors in ``labelled_by``; none if that is absent or a column of the user's."""
    cell = normalize_id(str(recording.metadata.get("labelled_by")))
    keys = cell.split(AUTHOR_SEPARATOR.strip())
    return [_AUTHORS_BY_KEY[key] for key in keys] if set(keys) <= _AUTHORS_BY_KEY.keys() else []


def format_author_segments(segments: Mapping[str, list[list[float]]]) -> str | None:
    """Return the cell for each author's [start, stop] times; None for one author, or too many."""
    cell = json.dumps(segments, separators=(",", ":"))
    return cell if len(segments) > 1 and len(cell) <= _MAX_CELL_LENGTH else None


def read_provenance(windows: Windows, labels: np.ndarray) -> pd.DataFrame:
    """Return the ``author``, ``confidence`` and ``reason`` that an export stored for ``labels``.

    The table is indexed by window. It has only the windows whose item of ``labels`` is the label
    of an exported recording.
    """
    is_exported = np.array([bool(parse_authors(item)) for item in windows.recordings])
    is_stored = is_exported[windows.recording] & pd.notna(labels) & (labels == windows.labels)
    values = np.full((len(windows), 3), None)
    indices = np.flatnonzero(is_stored)
    for index, members in group_rows(windows.recording, indices).items():
        recording = windows.recordings[index]
        values[members, 0] = _find_authors(recording, windows.start[members], windows.length)
        values[members, 1:] = [recording.metadata.get(name) for name in ("confidence", "reason")]
    table = pd.DataFrame(values[indices], indices, ["author", "confidence", "reason"], dtype=object)
    confidence = pd.to_numeric(table["confidence"], errors="coerce").astype(float)
    table["confidence"] = confidence.where(table["author"].isin((MODEL, ACCEPTED)))
    table["reason"] = table["reason"].where(table["reason"].notna(), "came with the data")
    return table


def count_model_labels(windows: Any, labels: np.ndarray) -> int:
    """Return how many of ``labels`` a model made, whether or not a person accepted them."""
    if not isinstance(windows, Windows):
        return 0
    return int(read_provenance(windows, labels)["author"].isin((MODEL, ACCEPTED)).sum())


def _find_authors(recording: Recording, starts: np.ndarray, length: int) -> np.ndarray:
    """Return the author of each window of an exported ``recording``."""
    listed = [author for author in _AUTHOR_PRECEDENCE if author in parse_authors(recording)]
    # A label in a row of NOBODY was typed into the manifest after the export.
    authors = np.full(len(starts), listed[0] if listed else GIVEN, dtype=object)
    segments = _parse_author_segments(recording)
    for author in filter(segments.__contains__, reversed(listed)):
        # Resampling may move a bound by one sample, which is not an overlap.
        started_counts = segments[author][:, 0].searchsorted(starts + length - 1)
        ended_counts = segments[author][:, 1].searchsorted(starts + 1, side="right")
        authors[started_counts > ended_counts] = author
    return authors


def _parse_author_segments(recording: Recording) -> dict[str, np.ndarray]:
    """Return each author's sample ranges, (range, 2). An absent or invalid cell has none."""
    try:
        segments = json.loads(recording.metadata["author_segments"])
        return {
            author: np.round((np.reshape(times, (-1, 2)) - recording.place[1]) * recording.fs)
            for author, times in segments.items()
        }
    except (KeyError, ValueError, TypeError, AttributeError):
        return {}
