"""Export of a review's labels: a manifest of the source files, and copies where there are none.

``ranges`` is a table with one row per labelled time range of a recording. It has the columns
``recording``, ``start`` and ``stop`` (in samples), ``label``, ``author``, ``author_spans``,
``confidence`` and ``reason``.
"""

import hashlib
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from copy import copy as copy_object
from functools import lru_cache
from pathlib import Path
from typing import Any
from uuid import uuid4

import numpy as np
import pandas as pd

from faultlib.core.dataset import Windows
from faultlib.core.identity import format_source_samples, locate_recordings
from faultlib.core.recording import Recording
from faultlib.core.validation import InputError
from faultlib.io.manifest import read_manifest
from faultlib.io.manifest_rows import (
    ManifestRow,
    create_reference_row,
    format_cells,
    format_description_cells,
    write_copy,
)
from faultlib.io.options import SEGMENT_KEYWORDS
from faultlib.io.outputs import write_csv
from faultlib.io.read import FileReader
from faultlib.relabel.provenance import (
    NOBODY,
    PROVENANCE_COLUMNS,
    format_author_segments,
    parse_authors,
)

_MANIFEST_NAME = "manifest.csv"
# These locate a row's file in its original recording, so that a later split does not leak.
_SOURCE_COLUMNS = ("source", "source_id", "source_start_s", "source_samples")
# Only an export that has a value for them has these columns.
_OPTIONAL_COLUMNS = (*SEGMENT_KEYWORDS, "author_segments", "source_samples")
# Finer than one sample at any sample rate.
_TIME_DECIMALS = 9


def export_labels(
    windows: Windows, ranges: pd.DataFrame, output_directory: Path, *, copy: bool
) -> Path:
    """Write the manifest of ``ranges`` and the copies that it needs, and return its path."""
    labeled_ranges = ranges[ranges["label"].notna()]
    if labeled_ranges.empty:
        raise InputError("No recording has a label yet, so there is nothing to export.")
    with _write_directory(output_directory.resolve()) as temporary_directory:
        if copy:
            table = build_manifest(windows, labeled_ranges, None, temporary_directory)
        else:
            table = build_manifest(windows, ranges, output_directory, temporary_directory)
        write_csv(table, temporary_directory / _MANIFEST_NAME)
        read_manifest(temporary_directory / _MANIFEST_NAME)  # publish no table that `load` rejects
    return output_directory / _MANIFEST_NAME


@contextmanager
def _write_directory(directory: Path) -> Iterator[Path]:
    """Yield a temporary directory that `load` ignores, then rename it to ``directory``."""
    prefix = f".faultlib-{hashlib.sha256(os.fsencode(directory.name)).hexdigest()[:8]}-"
    contents = set(directory.glob("*")) - set(directory.glob(f"{prefix}*"))
    if contents or directory.is_file():
        raise InputError(f"{directory} is not empty. Pass a new or empty directory.")
    parent = directory.parent if _is_replaceable(directory) else directory
    temporary_directory = parent / f"{prefix}{uuid4().hex}"
    temporary_directory.mkdir(parents=True)
    try:
        yield temporary_directory
        if parent == directory:
            # The manifest is first, so that `load` reports any copy that is missing.
            for path in sorted(temporary_directory.iterdir(), reverse=True):
                path.rename(directory / path.name)
        else:
            if directory.exists():
                shutil.copymode(directory, temporary_directory)
                directory.rmdir()  # Windows does not rename onto a directory
            temporary_directory.rename(directory)
    finally:
        for path in parent.glob(f"{prefix}*"):  # including those of a process that was killed
            shutil.rmtree(path, ignore_errors=True)


def _is_replaceable(directory: Path) -> bool:
    """Return whether a rename can put another directory at the path ``directory``."""
    if not directory.exists():
        return True
    is_in_use = directory == Path.cwd() or os.path.ismount(directory)
    return not is_in_use and os.access(directory.parent, os.W_OK)


def build_manifest(
    windows: Windows,
    ranges: pd.DataFrame,
    base_directory: Path | None,
    copy_directory: Path | None = None,
) -> pd.DataFrame:
    """Return a manifest with one row per item of ``ranges``.

    A row refers to its recording's source file, relative to ``base_directory``. If that is None or
    there is no such file, the range is written to ``copy_directory``. If that is None too, the
    row has no ``file``.
    """
    rows = list(_generate_rows(windows, ranges, base_directory, copy_directory))
    table = pd.DataFrame(rows, dtype=object)
    leading = ["file", *SEGMENT_KEYWORDS, "label", *PROVENANCE_COLUMNS]
    others = [column for column in table if column not in (*leading, *_SOURCE_COLUMNS)]
    unused = [column for column in _OPTIONAL_COLUMNS if column not in table]
    return table.reindex(columns=[*leading, *others, *_SOURCE_COLUMNS]).drop(columns=unused)


def _generate_rows(
    windows: Windows, ranges: pd.DataFrame, base_directory: Path | None, copy_directory: Path | None
) -> Iterator[ManifestRow]:
    locations = locate_recordings(windows.recordings)
    copy_count = 0
    get_reader = lru_cache(1)(FileReader)  # consecutive segments of a file decode it once
    for index, recording_ranges in ranges.groupby("recording"):
        recording, location = _remove_provenance(windows.recordings[index]), locations[index]
        reference = base_directory and create_reference_row(recording, base_directory, get_reader)
        default_names = [f"channel_{channel}" for channel in range(len(recording.data))]
        channel_names = recording.channels or windows.channels or default_names
        sample_counts = recording_ranges["stop"] - recording_ranges["start"]
        is_readable = sample_counts >= max(2, len(channel_names))  # the limits of a `Recording`
        for label_range in recording_ranges[is_readable].itertuples():
            start, stop = label_range.start / recording.fs, label_range.stop / recording.fs
            source_samples = recording.source_samples
            # `file_start` is the time in the recording, in seconds, at which the row's file starts.
            if reference:
                # It is negative if the recording is a segment of the file.
                file_start = -float(reference.get(SEGMENT_KEYWORDS[0], 0))
                row = reference | _format_time_range(recording, start, stop, -file_start)
            elif copy_directory:
                copy_count += 1
                file_start = start
                path = copy_directory / f"{copy_count:05}.mat"
                segment = recording.crop(start, stop)
                row = write_copy(segment, path, channel_names)
                source_samples = format_source_samples(segment)
            else:
                file_start = 0
                time_cells = _format_time_range(recording, start, stop, 0)
                row = format_description_cells(recording) | time_cells
            source_start = round(location.start + location.scale * file_start, _TIME_DECIMALS)
            source = recording.name, location.source, source_start, source_samples
            source_cells = format_cells(dict(zip(_SOURCE_COLUMNS, source, strict=True)))
            label_cells = _format_label_cells(label_range, recording.fs, source_start - file_start)
            yield row | label_cells | source_cells


def _format_time_range(
    recording: Recording, start: float, stop: float, offset: float
) -> ManifestRow:
    """Return the cells that crop a file, in which ``recording`` starts at ``offset`` seconds."""
    bounds = {}
    if start > 0 or stop < recording.duration:
        bounds[SEGMENT_KEYWORDS[0]] = round(offset + start, _TIME_DECIMALS)
    if stop < recording.duration:
        bounds[SEGMENT_KEYWORDS[1]] = round(offset + stop, _TIME_DECIMALS)
    return format_cells(bounds)


def _remove_provenance(recording: Recording) -> Recording:
    """Return a copy without `PROVENANCE_COLUMNS` in its metadata; a user's own are renamed."""
    cleaned = copy_object(recording)
    cleaned.metadata = metadata = recording.metadata.copy()
    for column in filter(recording.metadata.__contains__, PROVENANCE_COLUMNS):
        value = metadata.pop(column)
        if not parse_authors(recording):
            name = f"own_{column}"
            while name in metadata:
                name = f"own_{name}"
            metadata[name] = value
    return cleaned


def _format_label_cells(label_range: Any, fs: float, source_offset: float) -> ManifestRow:
    """Return the label and its provenance. The recording starts at ``source_offset`` seconds."""
    confidence = None if pd.isna(label_range.confidence) else round(label_range.confidence, 3)
    segments = {
        author: np.round(source_offset + np.array(spans) / fs, _TIME_DECIMALS).tolist()
        for author, spans in label_range.author_spans.items()
    }
    author = label_range.author or NOBODY
    provenance = author, confidence, label_range.reason, format_author_segments(segments)
    cells = dict(zip(PROVENANCE_COLUMNS, provenance, strict=True))
    return format_cells({"label": label_range.label, **cells})
