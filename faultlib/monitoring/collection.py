"""Each recording's summary for a survey: from the cache, from workers, or computed here."""

import hashlib
import io
import json
import math
import os
import pickle
import sys
import tempfile
import threading
import weakref
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, fields, is_dataclass, replace
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Self

import joblib
import numpy as np
import pandas as pd
from tqdm import tqdm

from faultlib.cache import Store, UncacheableError, compute_key, get_environment_key, hash_file
from faultlib.core.dataset import Dataset
from faultlib.core.files import escape_path, get_file_size
from faultlib.core.identity import Sketch
from faultlib.core.recording import Recording
from faultlib.core.validation import InputError
from faultlib.io.directory import (
    FileEntry,
    Inventory,
    create_unreadable_error,
    format_errors,
    group_entries,
    read_entry,
)
from faultlib.io.read import FileReader
from faultlib.monitoring.quality import OmittedFiles
from faultlib.monitoring.summary import (
    RecordingSpectra,
    RecordingSummary,
    SurveySettings,
    WaterfallRow,
    downsample_spectra,
    summarize_recording,
)
from faultlib.parallel import Job, map_processes, map_threaded

_MIB = 2**20
# Work is measured in bytes of input. A smaller file takes as long as one of this size.
_MIN_WORK_BYTES = _MIB // 8
# Starting workers takes as long as this much work.
_STARTUP_WORK_BYTES = 48 * _MIB
# The work in one job: enough to outweigh its dispatch, and small enough to balance the load.
_BATCH_BYTES = 4 * _MIB
# The memory for workers and results by default. The rest of 2 GB is for this process.
_MEMORY_BUDGET_BYTES = 1500 * _MIB
# A worker needs this much for libraries and scratch arrays, plus some copies of the largest file.
_WORKER_BYTES = 350 * _MIB
_FILE_COPY_COUNT = 4
# The approximate memory of one recording's manifest entry, summary and table row.
_ROW_BYTES = 10_000
# The memory for all sketches, by which copies are detected, and the minimum length of each.
_TOTAL_SKETCH_BYTES = 64 * _MIB
_MIN_SKETCH_SAMPLES = 256
# A `_RecordArchive` moves from memory to a temporary file above this size.
_ARCHIVE_MEMORY_BYTES = 64 * _MIB
_CACHE_EXPIRY_DAYS = 30


@dataclass(frozen=True, slots=True)
class CacheEntry:
    """The file ``name`` of a store, which is valid only if it was written with ``key``.

    Its first line holds the key, a CRC-32 and the length of each record.
    """

    store: Store
    name: str
    key: str

    def read_records(self) -> list[bytes] | None:
        """Return the records, or None if they are missing, damaged or have another key."""
        return self.store.load(self.name, self._parse_file)

    def write_records(self, records: Sequence[bytes]) -> None:
        """Replace the file's content by ``records``."""
        content = b"".join([self._format_header(records), *records])
        self.store.save(self.name, lambda path: path.write_bytes(content))

    def bind_content(self, file_hash: str) -> Self:
        """Return the entry that is valid only for a source file with this hash."""
        return replace(self, key=self.key + file_hash)

    def derive_entry(self, purpose: str, *inputs: Any) -> Self:
        """Return the entry for a result that depends on these records and on plain ``inputs``."""
        name = _hash_name(f"{self.name} {purpose}")
        return replace(self, name=name, key=_hash_name(repr([self.key, inputs])))

    def _parse_file(self, path: Path) -> list[bytes] | None:
        stream = io.BytesIO(path.read_bytes())
        header = stream.readline()
        records = [stream.read(int(length)) for length in header.split()[2:]]
        return records if header == self._format_header(records) else None

    def _format_header(self, records: Sequence[bytes]) -> bytes:
        checksum = zlib.crc32(b"".join(records))
        lengths = " ".join(str(len(record)) for record in records)
        return f"{self.key} {checksum} {lengths}\n".encode()


@dataclass
class Collection:
    """Each recording's results by its index, and the cache entries of those that are cached."""

    summaries: list[RecordingSummary]
    spectra: Mapping[int, RecordingSpectra]
    waterfall_rows: Mapping[int, WaterfallRow | None]
    cache_entries: dict[int, CacheEntry]
    omitted: OmittedFiles


def collect_recordings(
    dataset: Dataset, settings: SurveySettings, n_jobs: int | None, scheduler: str | None
) -> Collection:
    """Summarize recordings in memory; by default in this process."""
    n_jobs = n_jobs or 1
    settings_key = _compute_settings_key(settings) if n_jobs != 1 or scheduler else None
    sizes = {index: recording.data.nbytes for index, recording in enumerate(dataset)}
    results = dict(
        _summarize_sources(list(dataset), sizes, settings, settings_key, n_jobs, scheduler)
    )
    summaries, spectra, waterfall_rows = zip(*(results[index] for index in sizes), strict=True)
    return Collection(
        summaries=list(summaries),
        spectra=dict(enumerate(spectra)),
        waterfall_rows=dict(enumerate(waterfall_rows)),
        cache_entries={},
        omitted=OmittedFiles(dataset.unreadable, dataset.unlisted, dataset.skipped),
    )


def collect_files(
    inventory: Inventory,
    defaults: dict[str, Any],
    settings: SurveySettings,
    n_jobs: int | None,
    scheduler: str | None,
    cache_directory: Path | None,
) -> Collection:
    """Summarize a directory's files. No process holds more than one file's samples at a time."""
    directory, entries = inventory.directory.resolve(), inventory.entries
    settings_key = _compute_settings_key(settings)
    row_cache = []
    if cache_directory and settings_key:
        with suppress(UncacheableError):
            shared_key = compute_key(settings_key, defaults)
            row_cache = _create_cache_entries(cache_directory, directory, entries, shared_key)

    # Results are held by manifest row: the summaries in memory, and the rest in archives.
    summaries: dict[int, RecordingSummary] = {}
    spectra, waterfall_rows = _RecordArchive(), _RecordArchive()
    cache_entries = {}
    errors: dict[int, str] = {}

    def add_records(row: int, records: list[bytes]) -> None:
        summary_record, spectra_record, waterfall_record = records
        summary = summaries[row] = _deserialize_record(summary_record)
        summary.sketch = _truncate_sketch(summary.sketch, _TOTAL_SKETCH_BYTES // len(entries))
        spectra.add_record(row, spectra_record)
        waterfall_rows.add_record(row, waterfall_record)

    for row, cache_entry in _find_stored_entries(row_cache, directory, entries):
        if records := cache_entry.read_records():
            add_records(row, records)
            cache_entries[row] = cache_entry

    missing_entries = ((row, entry) for row, entry in enumerate(entries) if row not in summaries)
    sources = [
        _FileSource(path, file_entries, defaults, needs_hash=bool(row_cache or scheduler))
        for path, file_entries in group_entries(directory, missing_entries).items()
    ]
    sizes = {
        index: max(get_file_size(source.path), _MIN_WORK_BYTES * len(source.entries))
        for index, source in enumerate(sources)
    }
    n_jobs = n_jobs or _choose_process_count(list(sizes.values()), len(entries))
    results = _summarize_sources(sources, sizes, settings, settings_key, n_jobs, scheduler)
    for index, result in results:
        # On another machine the same path may be another file, or none.
        if scheduler and result.file_hash != hash_file(sources[index].path):
            result = _summarize_file(sources[index], settings)
        errors |= result.errors
        for row, records in result.records.items():
            add_records(row, records)
            if row_cache and result.file_hash:
                cache_entries[row] = row_cache[row].bind_content(result.file_hash)
                cache_entries[row].write_records(records)
    if cache_directory and row_cache:
        Store(cache_directory).remove_unused(_CACHE_EXPIRY_DAYS)

    if not summaries:
        raise create_unreadable_error(inventory, errors)
    unlisted = [escape_path(file) for file in inventory.unlisted]
    # The readable rows get consecutive indices, as in the data set that `load` returns.
    indices = {row: index for index, row in enumerate(sorted(summaries))}
    spectra.rename_keys(indices)
    waterfall_rows.rename_keys(indices)
    return Collection(
        summaries=[summaries[row] for row in indices],
        spectra=spectra,
        waterfall_rows=waterfall_rows,
        cache_entries={indices[row]: entry for row, entry in cache_entries.items()},
        omitted=OmittedFiles(format_errors(inventory, errors), unlisted, inventory.skipped),
    )


def _compute_settings_key(settings: SurveySettings) -> str | None:
    """Return the key of the settings, their model and the code, or None if there is none."""
    try:
        return compute_key(settings, get_environment_key())
    except UncacheableError:
        return None


# Computing


class _FileSource(NamedTuple):
    """One file to read, and the manifest entries to summarize from it, by row."""

    path: Path
    entries: dict[int, FileEntry]
    defaults: dict[str, Any]
    needs_hash: bool


class _FileResult(NamedTuple):
    """By row, the serialized results of `summarize_recording`, or else the error from reading.

    ``file_hash`` is None if it was not requested, or if the file changed while it was read.
    """

    records: dict[int, list[bytes]]
    errors: dict[int, str]
    file_hash: str | None


def _summarize_sources(
    sources: Sequence[Recording | _FileSource],
    sizes: Mapping[int, int],
    settings: SurveySettings,
    settings_key: str | None,
    n_jobs: int,
    scheduler: str | None,
) -> Iterator[tuple[int, Any]]:
    """Yield the index and the result of each source whose index is in ``sizes``, in any order."""
    jobs = [
        Job(settings, settings_key, {index: sources[index] for index in batch})
        for batch in _split_into_batches(sizes)
    ]
    batches = map_processes(
        _summarize_batch, jobs, _compute_settings_key, n_jobs=n_jobs, scheduler=scheduler
    )
    results = chain.from_iterable(batches)
    yield from tqdm(results, "Recordings", len(sizes), delay=5, leave=False, disable=None)


def _summarize_batch(
    settings: SurveySettings, sources: Mapping[int, Recording | _FileSource]
) -> list[tuple[int, Any]]:
    results: list[tuple[int, Any]] = []
    for index, source in sources.items():
        if isinstance(source, Recording):
            results.append((index, summarize_recording(source, settings)))
        else:
            results.append((index, _summarize_file(source, settings)))
    return results


def _summarize_file(source: _FileSource, settings: SurveySettings) -> _FileResult:
    version = _get_file_version(source.path)
    file_hash = hash_file(source.path) if source.needs_hash else None
    reader = FileReader(source.path)
    records, errors = {}, {}
    for row, entry in source.entries.items():
        try:
            recording = read_entry(reader, entry, source.defaults)
        except InputError as error:
            errors[row] = str(error)
            continue
        if row == next(reversed(source.entries)):
            del reader  # the decoded file would add to the peak memory of the analysis
        summary, spectra, waterfall_row = summarize_recording(recording, settings)
        values = summary, downsample_spectra(spectra), waterfall_row
        records[row] = list(map(_serialize_record, values))
    is_unchanged = version == _get_file_version(source.path)  # a logger may still be writing
    return _FileResult(records, errors, file_hash if is_unchanged else None)


def _get_file_version(path: Path) -> tuple[int, ...]:
    """Return the attributes that change when a file is written or replaced."""
    try:
        status = path.stat()
    except OSError:
        return ()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _split_into_batches(sizes: Mapping[Any, int]) -> list[list[Any]]:
    """Split the keys, in order, into lists of about `_BATCH_BYTES` of work or one larger item."""
    batches: list[list[Any]] = []
    batch_bytes = 0
    for key, size in sizes.items():
        if not batches or batch_bytes >= _BATCH_BYTES:
            batches.append([])
            batch_bytes = 0
        batches[-1].append(key)
        batch_bytes += max(size, _MIN_WORK_BYTES)
    return batches


def _choose_process_count(file_sizes: list[int], row_count: int) -> int:
    """Return one process for each core, if they are worth starting and fit into the memory."""
    if sum(max(size, _MIN_WORK_BYTES) for size in file_sizes) < _STARTUP_WORK_BYTES:
        return 1
    process_bytes = _WORKER_BYTES + _FILE_COPY_COUNT * max(file_sizes)
    memory_limit = (_MEMORY_BUDGET_BYTES - _ROW_BYTES * row_count) // process_bytes
    return max(min(joblib.cpu_count(), memory_limit, len(file_sizes)), 1)


# Caching


def _create_cache_entries(
    cache_directory: Path, directory: Path, entries: Sequence[FileEntry], shared_key: str
) -> list[CacheEntry]:
    """Return each manifest row's entry, before `CacheEntry.bind_content`."""
    # A result contains some of the recording's samples, which may be confidential.
    store = Store(cache_directory / _hash_name(directory), mode=0o700)
    cache_entries = []
    row_counts = Counter[str]()
    for entry in entries:
        # The name is that of the file, with the row's index among that file's rows. It survives
        # edits of the manifest, so a new result replaces the old one.
        name = _hash_name(f"{row_counts[entry.file]} {entry.file}")
        row_counts[entry.file] += 1
        # A row holds only plain values, which are faster to hash as one pickle.
        key = compute_key(shared_key.encode(), pickle.dumps((entry.keywords, entry.path_label)))
        cache_entries.append(CacheEntry(store, name, key))
    return cache_entries


def _find_stored_entries(
    cache_entries: Sequence[CacheEntry], directory: Path, entries: Sequence[FileEntry]
) -> Iterator[tuple[int, CacheEntry]]:
    """Yield each row that has a stored result, with the entry for its file's content."""
    paths = {
        row: directory / entries[row].file
        for row, entry in enumerate(cache_entries)
        if os.access(entry.store.directory / entry.name, os.R_OK)
    }
    # Every byte is hashed, since a file can change and keep its size and modification time.
    batches = _split_into_batches({path: get_file_size(path) for path in paths.values()})
    file_hashes: dict[Path, str | None] = {}
    for batch_hashes in map_threaded(_hash_files, batches, samples=_BATCH_BYTES):
        file_hashes |= batch_hashes
    for row, path in paths.items():
        if file_hash := file_hashes[path]:
            yield row, cache_entries[row].bind_content(file_hash)


def _hash_files(paths: list[Path]) -> dict[Path, str | None]:
    return {path: hash_file(path) for path in paths}


def _hash_name(name: str | Path) -> str:
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:32]


# Holding the results of many files


def _truncate_sketch(sketch: Sketch, max_bytes: int) -> Sketch:
    if sketch.samples.nbytes <= max_bytes:
        return sketch
    sample_count = max(max_bytes // sketch.samples[:, 0].nbytes, _MIN_SKETCH_SAMPLES)
    return replace(sketch, samples=sketch.samples[:, :sample_count].copy())


class _RecordArchive(Mapping[int, Any]):
    """Serialized values by index in a temporary file, deserialized on access."""

    def __init__(self) -> None:
        self._file = tempfile.SpooledTemporaryFile(_ARCHIVE_MEMORY_BYTES)  # noqa: SIM115
        self._spans: dict[int, tuple[int, int]] = {}
        self._lock = threading.Lock()
        weakref.finalize(self, self._file.close)

    def add_record(self, index: int, record: bytes) -> None:
        """Append a result of `_serialize_record`."""
        with self._lock:
            self._spans[index] = self._file.seek(0, os.SEEK_END), len(record)
            self._file.write(record)

    def rename_keys(self, new_keys: Mapping[int, int]) -> None:
        """Move each value from its ``index`` to ``new_keys[index]``."""
        self._spans = {new: self._spans[old] for old, new in new_keys.items()}

    def __getitem__(self, index: int) -> Any:
        offset, length = self._spans[index]
        with self._lock:
            self._file.seek(offset)
            record = self._file.read(length)
        return _deserialize_record(record)

    def __iter__(self) -> Iterator[int]:
        return iter(self._spans)

    def __len__(self) -> int:
        return len(self._spans)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a plain dict, since a temporary file cannot be pickled."""
        return dict, (dict(self),)


def _serialize_record(value: Any) -> bytes:
    """Return one line of JSON followed by the bytes of the arrays. No pickle is involved."""
    array_bytes = bytearray()
    header = json.dumps(_encode_value(value, array_bytes), separators=(",", ":"))
    return header.encode() + b"\n" + array_bytes


def _deserialize_record(record: bytes) -> Any:
    header, _, array_bytes = record.partition(b"\n")
    return _decode_value(json.loads(header), array_bytes)


def _encode_value(value: Any, array_bytes: bytearray) -> Any:
    """Return a scalar unchanged, and any other value as a list that starts with a type tag.

    A numeric array is appended to ``array_bytes``, and its list holds the offset.
    """
    if isinstance(value, np.generic):
        value = value.item()
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
        offset = len(array_bytes)
        array_bytes.extend(value.tobytes())
        return ["array", value.dtype.str, value.shape, offset]
    if isinstance(value, list | np.ndarray):
        return ["list", *(_encode_value(item, array_bytes) for item in value)]
    if isinstance(value, tuple):
        return ["tuple", *(_encode_value(item, array_bytes) for item in value)]
    if isinstance(value, dict):
        return ["dict", {name: _encode_value(item, array_bytes) for name, item in value.items()}]
    if isinstance(value, pd.DataFrame):
        columns = {name: column.to_numpy() for name, column in value.items()}
        index = None if isinstance(value.index, pd.RangeIndex) else value.index.tolist()
        return ["table", _encode_value(columns, array_bytes), _encode_value(index, array_bytes)]
    if is_dataclass(value) and type(value).__module__.startswith("faultlib."):
        attributes = {field.name: getattr(value, field.name) for field in fields(value)}
        class_path = type(value).__module__, type(value).__name__
        return ["dataclass", *class_path, _encode_value(attributes, array_bytes)]
    return str(value)  # such as a datetime that was passed as a recording's time


def _decode_value(value: Any, array_bytes: bytes) -> Any:
    if not isinstance(value, list):
        return value
    tag, *items = value
    if tag == "array":
        dtype, shape, offset = items
        return np.frombuffer(array_bytes, dtype, math.prod(shape), offset).reshape(shape).copy()
    if tag == "dict":
        return {name: _decode_value(item, array_bytes) for name, item in items[0].items()}
    items = [_decode_value(item, array_bytes) for item in items]
    if tag == "list":
        return items
    if tag == "tuple":
        return tuple(items)
    if tag == "table":
        columns, index = items
        return pd.DataFrame(columns, index)
    module_name, class_name, attributes = items
    # A record can construct nothing but faultlib's dataclasses.
    constructor = getattr(sys.modules[module_name], class_name)
    if not (module_name.startswith("faultlib.") and is_dataclass(constructor)):
        raise ValueError(f"{module_name}.{class_name} is not a dataclass of faultlib.")
    return constructor(**attributes)  # type: ignore[operator]
