"""Directories of recordings: matching their files to manifests, and loading them."""

import os
import posixpath
import random
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, filterfalse
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np

from faultlib.core.dataset import Dataset
from faultlib.core.files import escape_path, get_file_size, read_text
from faultlib.core.findings import Finding
from faultlib.core.labels import normalize_label, validate_label
from faultlib.core.recording import Recording
from faultlib.core.runtime import validate_memory_size
from faultlib.core.validation import InputError, format_count, format_list
from faultlib.io.dates import find_path_timestamp, mask_timestamps
from faultlib.io.manifest import create_keywords, locate_errors, read_manifest
from faultlib.io.options import SEGMENT_KEYWORDS
from faultlib.io.outputs import list_run_files
from faultlib.io.read import FileReader
from faultlib.io.scan import (
    RECORDING_SUFFIXES,
    decode_path,
    format_skip_reasons,
    get_natural_sort_key,
    is_ignored,
    normalize_path,
    scan_directory,
)
from faultlib.io.table import split_at_header

_SPREADSHEET_SUFFIXES = (".csv", ".tsv", ".xlsx")
_MANIFEST_SUFFIXES = (*_SPREADSHEET_SUFFIXES, ".txt")
_SPREADSHEET_NAMES = ("manifest.csv", "manifest.tsv", "manifest.xlsx")
_MANIFEST_NAMES = (*_SPREADSHEET_NAMES, "manifest.txt")
_UNLABELED_PATH = re.compile(r"(unlabell?ed|unknown)(/.*)?")
_OUTSIDE_PATH = re.compile(r"(\.\.|[A-Za-z]:)?/")
_NUMERIC_LINE = re.compile(r"[-+\d.,;:\seE]*\d\s*")
# A larger file is a recording, and is not searched for a manifest header.
_MAX_MANIFEST_BYTES = 2**25
# The header of a manifest is within this many bytes of its start.
_MANIFEST_HEAD_BYTES = 2**12
# Maximum number of unreadable files whose reasons an error lists.
_MAX_LISTED_FAILURES = 3
# The memory for the files with a suffix is projected once this many of them have been decoded.
_MIN_PROJECTION_FILE_COUNT = 3


@dataclass
class FileEntry:
    """One recording to read.

    Attributes
    ----------
    file : str
        The path relative to the directory of the inventory.
    keywords : dict
        Keywords of `read`.
    origin : str, optional
        The manifest and the line number that list the file, for display.
    path_label : str, optional
        The label that its subdirectories form, if no manifest applies to the file.
    """

    file: str
    keywords: dict[str, Any] = field(default_factory=dict)
    origin: str | None = None
    path_label: str | None = None


@dataclass
class Inventory:
    """The recordings of a data set, and the files of its directory that are not read.

    Attributes
    ----------
    directory : Path
    entries : list of FileEntry
    manifests : list of Path
        The manifests that are in use.
    unlisted : list of str
        Recordings that are missing from the manifest of their directory.
    skipped : dict
        By name, why a file or a subdirectory is not read.
    """

    directory: Path
    entries: list[FileEntry]
    manifests: list[Path] = field(default_factory=list)
    unlisted: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)


# --- The inventory ---


def create_inventory(source: Path) -> Inventory:
    """Return the inventory of a directory, a manifest or a single recording.

    A manifest at the top level applies to the whole directory. Without one, the manifest of a
    subdirectory applies to that subdirectory, and all other files are labelled by their paths.
    """
    if manifests := _find_manifests(source):
        return _join_manifests_and_files(manifests[0].parent, manifests)
    if not source.is_dir():
        return Inventory(source.parent, [FileEntry(source.name)])
    inventory = _join_manifests_and_files(source, _find_nested_manifests(source))
    if not inventory.entries:
        raise InputError(
            f"{escape_path(source)} has no manifest and no recordings. A recording has one of the "
            f"suffixes {', '.join(RECORDING_SUFFIXES)}, or none. Skipped: "
            f"[{format_list(inventory.skipped)}]."
        )
    return inventory


def read_manifest_entries(manifest: Path, subdirectory: str = "") -> list[FileEntry]:
    """Return an entry for each row. All cells are validated before any recording is opened."""
    entries = []
    for line_number, row in read_manifest(manifest).items():
        origin = f"{escape_path(manifest)}, line {line_number}"
        with locate_errors(origin):
            keywords = create_keywords(row)
        file = posixpath.join(subdirectory, keywords.pop("name"))
        entries.append(FileEntry(file, keywords, origin))
    return entries


def select_files(inventory: Inventory, files: Sequence[str]) -> Inventory:
    """Return the inventory of only ``files``. The other files are not reported as omitted."""
    requested = set(map(escape_path, files))
    available = dict.fromkeys(map(escape_path, _list_files(inventory.entries)))
    if missing := sorted(requested.difference(available)):
        raise InputError(
            f"There is no {format_list(missing)} among the files {format_list(available)}."
        )
    entries = [entry for entry in inventory.entries if escape_path(entry.file) in requested]
    return Inventory(inventory.directory, entries, inventory.manifests)


def _list_files(entries: Iterable[FileEntry]) -> list[str]:
    return [entry.file for entry in entries]


def find_file_entries(path: Path) -> tuple[list[FileEntry], list[str]]:
    """Return the entries for a file in the nearest manifest that lists it, searching upwards.

    The second result holds the error message of each invalid manifest that was passed.
    """
    target = _get_target_key(path)
    errors: list[str] = []
    # Not resolved, because a manifest lists a symbolic link by the name of the link.
    parents = Path(os.path.abspath(path)).parents  # noqa: PTH100
    for directory in filter(lambda parent: os.access(parent, os.R_OK), parents):
        try:
            entries = list(chain(*map(read_manifest_entries, _find_manifests(directory))))
        except InputError as error:
            errors.append(str(error))
            continue
        if matches := [e for e in entries if _get_target_key(directory / e.file) == target]:
            return matches, errors
    return [], errors


def _get_target_key(path: Path) -> str:
    """Return a key that is equal for all paths by which a manifest may name the same file."""
    return normalize_path(os.path.realpath(path))


def _join_manifests_and_files(directory: Path, manifests: list[Path]) -> Inventory:
    """List the rows of ``manifests``, and the files to which none of them applies."""
    entries, manifest_names = [], []
    for manifest in manifests:
        manifest_names.append(manifest.relative_to(directory).as_posix())
        entries += read_manifest_entries(manifest, posixpath.dirname(manifest_names[-1]))
    scan = scan_directory(directory, [*manifest_names, *_list_files(entries)])
    _resolve_file_names(entries, scan.files)

    # Through symbolic links, a manifest may reach a file by another path than the scan did.
    listed = {*manifest_names, *_list_files(entries)}
    listed_targets = set(map(os.path.realpath, map(directory.joinpath, listed)))

    def is_listed(name: str) -> bool:
        return scan.real_paths[name] in listed_targets

    skipped = {name: scan.skipped[name] for name in filterfalse(is_listed, scan.skipped)}
    manifest_directories = set(map(PurePosixPath, map(posixpath.dirname, manifest_names)))
    unlisted = []
    for name in filterfalse(is_listed, scan.files):
        if _is_manifest(directory / name):
            skipped[name] = Finding("unused_manifest", "info")
        elif manifest_directories.isdisjoint(PurePosixPath(name).parents):
            entries.append(FileEntry(name, path_label=infer_label(name)))
        else:
            unlisted.append(name)
    return Inventory(directory, entries, manifests, unlisted, format_skip_reasons(skipped))


def _resolve_file_names(entries: list[FileEntry], files: list[str]) -> None:
    """Set each entry to the one file that differs from it only in case or encoding, if any."""
    keys = list(map(normalize_path, files))
    files_by_key, file_counts = dict(zip(keys, files, strict=True)), Counter(keys)
    for entry in entries:
        key = normalize_path(entry.file)
        if file_counts[key] == 1 and files_by_key[key] != posixpath.normpath(entry.file):
            entry.file = files_by_key[key]


def infer_label(file: str) -> str | None:
    """Return the label formed by the directory names of ``file``, except those that are dates."""
    masked = mask_timestamps(posixpath.dirname(decode_path(file)), "\0")
    label = normalize_label(re.sub("[^/]*\0[^/]*", "", masked))
    return None if _UNLABELED_PATH.fullmatch(label) else validate_label(label)


# --- Finding manifests ---


def _find_manifests(source: Path) -> list[Path]:
    """Return a directory's table named ``manifest``, else its only table with a ``file`` column.

    If ``source`` is a file, return it if it is such a table. The list has at most one item.
    """
    try:
        paths = sorted(source.iterdir()) if source.is_dir() else [source]
    except OSError as error:
        raise InputError(f"{escape_path(source)} cannot be opened ({error.strerror}).") from error
    paths = [path for path in filterfalse(is_ignored, paths) if path.name[0] not in ".~"]
    manifests = _select_manifests(filter(_has_manifest_name, paths), source)
    manifests = manifests or _select_manifests(paths, source)
    if len(manifests) > 1:
        names = format_list(map(os.path.basename, manifests))
        raise InputError(
            f"{escape_path(source)} has several manifests: {names}. "
            "Remove all but one, or pass the path of the correct one instead of the directory."
        )
    return manifests


def _select_manifests(paths: Iterable[Path], source: Path) -> list[Path]:
    """Return the manifests among ``paths``. A report's table is one only if it is ``source``."""
    manifests = filter(partial(_is_manifest, expected_suffixes=_SPREADSHEET_SUFFIXES), paths)
    return [path for path in manifests if path == source or path.name not in list_run_files(source)]


def _find_nested_manifests(directory: Path) -> list[Path]:
    """Return the outermost manifests of the subdirectories that have a file named ``manifest``."""
    scan = scan_directory(directory)
    paths = map(directory.joinpath, filter(_has_manifest_name, [*scan.files, *scan.skipped]))
    # A directory is sorted before its subdirectories.
    subdirectories = sorted(set(map(os.path.dirname, paths)), key=get_natural_sort_key)
    found = chain.from_iterable(map(_find_manifests, map(Path, subdirectories)))
    manifests: dict[Path, Path] = {}
    for manifest in filterfalse(_is_export_of_outside_files, found):
        if manifests.keys().isdisjoint(manifest.parents):
            manifests[manifest.parent] = manifest
    return list(manifests.values())


def _is_export_of_outside_files(manifest: Path) -> bool:
    """Return whether a review exported it for files outside its directory, not to be relabelled."""
    rows = read_manifest(manifest).values()
    return any(_OUTSIDE_PATH.match(row.get("file", "")) for row in rows if "labelled_by" in row)


def _has_manifest_name(path: str | Path) -> bool:
    return os.path.basename(path).lower() in _MANIFEST_NAMES  # noqa: PTH119


def _is_manifest(path: Path, expected_suffixes: Sequence[str] = ()) -> bool:
    """Return whether a file is a list of recordings, and so not a recording itself.

    With one of the ``expected_suffixes`` a ``file`` column suffices, so that wrong paths in it get
    their own error. Otherwise a cell must name an existing file, because notes and logger headers
    also contain the word "file".
    """
    suffix = path.suffix.lower()
    if path.name.lower() in _SPREADSHEET_NAMES:
        return True
    if suffix not in _MANIFEST_SUFFIXES or not 0 < get_file_size(path) <= _MAX_MANIFEST_BYTES:
        return False
    try:
        _, _, (_, *lines) = split_at_header(read_text(path, _MANIFEST_HEAD_BYTES))
    except Exception:  # it is unreadable, or has no such header
        return False
    # A logger header may also have a line such as "File,run1.csv", but numeric rows follow it.
    if not lines or any(map(_NUMERIC_LINE.fullmatch, lines)):
        return False
    names = set(re.split(r'[ "]*[,;\t\n][ "]*', "\n".join(["", *lines, ""]).replace("\\", "/")))
    # Path.is_file raises an error for a cell that is too long to be a file name.
    listed_paths = map(path.parent.joinpath, names - {path.name})
    is_expected = suffix in expected_suffixes or _has_manifest_name(path)
    return is_expected or any(map(os.path.isfile, listed_paths))


# --- Loading ---


def load_inventory(
    inventory: Inventory, name: str, *, skip_unreadable: bool, defaults: dict[str, Any]
) -> Dataset:
    """Read each entry with its own keywords, and with ``defaults`` for those that it lacks."""
    entries_by_path = group_entries(inventory.directory, enumerate(inventory.entries))
    paths = list(entries_by_path)
    memory = _MemoryProjection(paths)
    random.Random(0).shuffle(paths)  # so that the first files are a sample of all
    recordings, errors = {}, {}
    for path in paths:
        reader = FileReader(path)
        for index, entry in entries_by_path[path].items():
            try:
                recordings[index] = read_entry(reader, entry, defaults)
            except InputError as error:
                errors[index] = str(error)
            else:
                memory.add_samples(path, recordings[index].data.nbytes)
        memory.complete_file(path)
    max_error_count = max(len(inventory.entries) - 1, 0) if skip_unreadable else 0
    if len(errors) > max_error_count:
        raise create_unreadable_error(inventory, errors)
    dataset = Dataset(list(map(recordings.__getitem__, sorted(recordings))), name=escape_path(name))
    dataset.unreadable = format_errors(inventory, errors)
    dataset.unlisted = list(map(escape_path, inventory.unlisted))
    dataset.skipped = inventory.skipped
    return dataset


def group_entries(
    directory: Path, entries: Iterable[tuple[int, FileEntry]]
) -> dict[Path, dict[int, FileEntry]]:
    """Group indexed ``entries`` by their file, so that one reader serves all of a file's rows."""
    groups: dict[Path, dict[int, FileEntry]] = defaultdict(dict)
    for index, entry in entries:
        groups[directory / entry.file][index] = entry
    return dict(groups)


def read_entry(reader: FileReader, entry: FileEntry, defaults: dict[str, Any]) -> Recording:
    """Read an entry, with ``defaults`` for its empty cells. Its path has the lowest precedence."""
    keywords: dict[str, Any] = defaults | entry.keywords | {"name": escape_path(entry.file)}
    if isinstance(defaults.get("metadata"), Mapping):
        keywords["metadata"] = {**defaults["metadata"], **keywords["metadata"]}
    if not keywords.keys().isdisjoint(SEGMENT_KEYWORDS):
        keywords["name"] += f", from {keywords.get('segment_start_s', 0):g} s"
    try:
        recording = reader.read(**keywords)
    except OSError as error:
        raise InputError(f"The file cannot be opened ({error.strerror}).") from error
    recording.label = recording.label or entry.path_label
    if recording.time is None:
        recording.time = find_path_timestamp(entry.file)
    return recording


def format_errors(inventory: Inventory, errors: Mapping[int, str]) -> dict[str, str]:
    """Return the error messages by printable file name. ``errors`` has them by entry index."""
    return {
        escape_path(inventory.entries[index].file): escape_path(errors[index])
        for index in sorted(errors)
    }


def create_unreadable_error(inventory: Inventory, errors: Mapping[int, str]) -> InputError:
    """Return one error for the unreadable entries. ``errors`` has their messages by index."""
    lines = []
    for index in sorted(errors)[:_MAX_LISTED_FAILURES]:
        entry = inventory.entries[index]
        parts = entry.origin, str(inventory.directory / entry.file), errors[index]
        lines.append(escape_path(": ".join(filter(None, parts))))
    total = format_count(len(inventory.entries), "recording")
    lines.append(f"{len(errors):,} of {total} cannot be read.")
    if len(errors) < len(inventory.entries):
        lines.append("With skip_unreadable=True the other files are loaded.")
    elif not inventory.manifests:
        command = f"faultlib manifest {escape_path(inventory.directory)}"
        lines.append(f"`{command}` writes a manifest to fill in.")
    return InputError("\n".join(lines))


class _MemoryProjection:
    """Projects the memory for a data set's samples from the files that have been decoded.

    A file's size alone does not give it: samples may be compressed, 16-bit, or text.
    """

    def __init__(self, paths: Sequence[Path]) -> None:
        self._subject = f"The samples of the {len(paths):,} files"
        # By suffix: the number of files and their bytes on disk, and the bytes of their samples.
        self._totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._completed: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        self._decoded_bytes: dict[str, float] = defaultdict(float)
        self._projected_bytes: dict[str, float] = {}
        for path in paths:
            self._totals[path.suffix] += _measure_file(path)

    def add_samples(self, path: Path, byte_count: int) -> None:
        """Count the samples of one recording. Raise `InputError` above the memory limit."""
        self._decoded_bytes[path.suffix] += byte_count
        self._validate_size(self._decoded_bytes)

    def complete_file(self, path: Path) -> None:
        """Count a file as decoded. Raise `InputError` if the projection exceeds the limit."""
        suffix = path.suffix
        self._completed[suffix] += _measure_file(path)
        if self._completed[suffix][0] >= _MIN_PROJECTION_FILE_COUNT:
            # The smaller factor is used, since files may differ in length or in compression.
            factor = min(self._totals[suffix] / self._completed[suffix])
            self._projected_bytes[suffix] = factor * self._decoded_bytes[suffix]
            self._validate_size(self._decoded_bytes | self._projected_bytes)

    def _validate_size(self, byte_counts: dict[str, float]) -> None:
        remedy = "Load a subset with files=, or use fl.survey, which holds one file at a time."
        validate_memory_size(self._subject, sum(byte_counts.values()), remedy)


def _measure_file(path: Path) -> tuple[int, int]:
    """Return a count of 1, and the size in bytes, which is at least 1 so that it can divide."""
    return 1, max(get_file_size(path), 1)
