"""Scanning a directory for possible recordings, with the reason for each item that is skipped."""

import heapq
import os
import re
import stat
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from faultlib.core.files import decode_text, escape_path
from faultlib.core.findings import Finding, format_finding
from faultlib.core.validation import InputError
from faultlib.io.outputs import list_report_files
from faultlib.io.read import FORMATS

# Why a file or a subdirectory is skipped.
MESSAGES = {
    "hidden": "hidden or temporary",
    "inaccessible": "cannot be opened ({reason}: {target})",
    "link_to_parent": "a symbolic link to a parent directory",
    "duplicate_link": "linked twice, and counted once ({target})",
    "python_environment": "a Python environment",
    "special_file": "not a regular file",
    "report": "part of a faultlib report",
    "unused_manifest": "a manifest that is not in use; to use a CSV, TSV or XLSX, pass its path",
    "unknown_suffix": (
        "no known format has that suffix; list a table of samples in the manifest, "
        "and save a manifest as CSV or XLSX"
    ),
}

RECORDING_SUFFIXES = (*FORMATS, ".csv", ".tsv", ".txt", ".lvm", ".dat", ".asc")
# Files that operating systems, editors and version control create.
_SYSTEM_FILE = re.compile(
    r"\.DS_Store|\._.*|__MACOSX|Thumbs\.db|desktop\.ini|~\$.*|\.~lock\..*|.*\.tdms_index"
    r"|\.git(ignore|attributes|keep)?|__pycache__|\.ipynb_checkpoints|\.faultlib.*",
    re.IGNORECASE,
)
_DOCUMENTATION_FILE = re.compile(
    r"(readme|licen[cs]e\b|makefile\b)([^.]*|.*\.(txt|md|rst|html|pdf))", re.IGNORECASE
)
# A directory with more files is probably a home directory or a drive, passed by mistake.
_MAX_FILE_COUNT = 100_000
# More skipped files with the same suffix and reason are reported as one entry.
_MAX_LISTED_SKIPS = 10
# Numbers in names are zero-padded to this width for sorting. It fits a Unix time in nanoseconds.
_SORT_KEY_DIGITS = 20


class _ScanItem(NamedTuple):
    """A file or a subdirectory, with its ``name`` in the scanned directory and its real ``path``.

    Items sort by their number of symbolic links, so that a file is found under its own name first.
    """

    link_count: int
    sort_key: tuple[str, str]
    name: str
    path: Path
    unresolved_path: Path
    is_in_report: bool


class Scan(NamedTuple):
    """The contents of a directory, by path relative to it.

    Attributes
    ----------
    files : list of str
        The possible recordings, in natural order.
    skipped : dict
        Why each of the other items is skipped.
    real_paths : dict
        The path of each item, with symbolic links resolved.
    """

    files: list[str]
    skipped: dict[str, Finding]
    real_paths: dict[str, str]


def scan_directory(directory: Path, listed: Iterable[str] = ()) -> Scan:
    """Scan ``directory`` recursively. The ``listed`` relative paths are never skipped."""
    listed_paths = list(map(PurePosixPath, map(normalize_path, listed)))
    parents = chain.from_iterable(path.parents for path in listed_paths)
    required = set(map(str, chain(listed_paths, parents)))
    root = Path(os.path.realpath(directory))
    files, skipped, real_paths = [], {}, {}
    visited = {root: "."}  # the first name of each real path
    pending = sorted(_list_children(root, "", 0))
    while pending:
        item = heapq.heappop(pending)
        real_paths[item.name] = str(item.path)
        try:
            if normalize_path(item.name) not in required:
                if is_ignored(item.unresolved_path):
                    continue
                if finding := _check_item(item, root, visited):
                    skipped[item.name] = finding
                    continue
            if item.path.is_dir():
                for child in _list_children(item.path, f"{item.name}/", item.link_count):
                    heapq.heappush(pending, child)
            else:
                files.append(item.name)
            visited.setdefault(item.path, item.name)
        except OSError as error:  # such as a symbolic link without a target
            values = {"reason": error.strerror, "target": item.path}
            skipped[item.name] = Finding("inaccessible", "info", values)
        if len(files) > _MAX_FILE_COUNT + len(listed_paths):
            raise InputError(
                f"{directory} has more than {_MAX_FILE_COUNT:,} recordings, which is the limit. "
                "Pass one of its subdirectories."
            )
    return Scan(sorted(files, key=get_natural_sort_key), skipped, real_paths)


def contains_only_reports(directory: Path) -> bool:
    """Return whether ``directory`` contains files of faultlib reports, and nothing else."""
    files, skipped, _ = scan_directory(directory)
    return not files and {finding.code for finding in skipped.values()} == {"report"}


def format_skip_reasons(skipped: dict[str, Finding]) -> dict[str, str]:
    """Return messages by printable name, with one entry for a large group of similar files."""
    names = sorted(skipped, key=get_natural_sort_key)
    groups = {name: (PurePosixPath(name).suffix.lower(), skipped[name].code) for name in names}
    group_sizes = Counter(groups.values())
    titles: dict[tuple[str, str], str] = {}
    messages: dict[str, str] = {}
    for name, group in groups.items():
        title = name
        if group_sizes[group] > _MAX_LISTED_SKIPS:
            summary = f"{name} and {group_sizes[group] - 1:,} more *{group[0]}"
            title = titles.setdefault(group, summary)
        message = escape_path(format_finding(skipped[name], MESSAGES))
        messages.setdefault(escape_path(title), message)
    return messages


def _list_children(directory: Path, prefix: str, link_count: int) -> Iterator[_ScanItem]:
    with os.scandir(directory) as children:
        report_names = list_report_files(directory)
        for child in children:
            path = directory / child.name
            yield _ScanItem(
                link_count=link_count + child.is_symlink(),
                sort_key=get_natural_sort_key(prefix + child.name),
                name=prefix + child.name,
                path=Path(os.path.realpath(path)) if child.is_symlink() else path,
                unresolved_path=path,
                is_in_report=child.name in report_names,
            )


def _check_item(item: _ScanItem, root: Path, visited: dict[Path, str]) -> Finding | None:
    """Return why ``item`` is skipped, or None for a possible recording or a directory to scan."""
    name, path = PurePosixPath(item.name), item.path
    if name.name.startswith((".", "~")):
        return Finding("hidden", "info")
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        if path in (root, *root.parents, *item.unresolved_path.parents):
            return Finding("link_to_parent", "info")
        if (path / "pyvenv.cfg").exists():
            return Finding("python_environment", "info")
    elif not stat.S_ISREG(mode):
        return Finding("special_file", "info")
    elif item.is_in_report or name.match("cache/*.safetensors"):
        return Finding("report", "info")
    # The last part of a name such as 2003.10.22.12.06.24 is not a suffix.
    elif re.sub(r"\.\d.*", "", name.suffix.lower()) not in (*RECORDING_SUFFIXES, ""):
        return Finding("unknown_suffix", "info")
    if path in visited:
        return Finding("duplicate_link", "info", {"target": visited[path]})
    return None


def is_ignored(path: Path) -> bool:
    """Return whether ``path`` is a system or documentation file, which is not even reported."""
    # Path.is_dir raises an error without search permission on the parent directory.
    is_document = _DOCUMENTATION_FILE.fullmatch(path.name) and not os.path.isdir(path)  # noqa: PTH112
    return bool(is_document or _SYSTEM_FILE.fullmatch(path.name))


def get_natural_sort_key(name: str) -> tuple[str, str]:
    """Return a key that sorts 9.wav before 10.wav."""
    return re.sub(r"\d+", lambda number: number[0].zfill(_SORT_KEY_DIGITS), name.lower()), name


def decode_path(name: str) -> str:
    """Decode the parts of a path that are not UTF-8, as an archive from Windows leaves them."""
    undecoded_part = r"(?<![^/])[^/]*[\udc80-\udcff][^/]*"
    return re.sub(undecoded_part, lambda part: decode_text(os.fsencode(part[0]))[0], name)


def normalize_path(name: str) -> str:
    """Return a key that is independent of case, encoding, Unicode form and path separator."""
    text = unicodedata.normalize("NFC", decode_path(name)).casefold()
    return str(PurePosixPath(text.strip().replace("\\", "/")))
