"""Loading a data set by name or path, and downloading the public ones."""

import logging
import os
import shutil
from collections.abc import Mapping, Sequence
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from faultlib.core.dataset import Dataset
from faultlib.core.files import write_atomically
from faultlib.core.validation import InputError, format_count, format_list, validate_keywords
from faultlib.io.directory import (
    Inventory,
    create_inventory,
    load_inventory,
    read_manifest_entries,
    select_files,
)
from faultlib.io.manifest import read_manifest
from faultlib.io.read import KEYWORDS
from faultlib.io.scan import contains_only_reports

_logger = logging.getLogger(__name__)

SIMULATED_NAMES = ("flywheel", "flywheel-varied", "planetary", "run-to-failure")
PUBLIC_MANIFESTS = {
    name: Path(__file__).parent / "sets" / f"{name.replace('-', '_')}.csv"
    for name in ("cwru", "hit-sm")
}
_BUILT_IN_PREFIX, _CATALOG_PREFIX = "builtin:", "bearing-datasets:"


def load(
    source: str | PathLike[str] = "builtin:flywheel",
    *,
    files: Sequence[str] | None = None,
    skip_unreadable: bool = False,
    **keywords: Any,
) -> Dataset:
    """Load a data set.

    Parameters
    ----------
    source : str or path
        A directory, with a manifest or with one subdirectory per label; a manifest; one recording;
        ``"flywheel"``, ``"flywheel-varied"``, ``"planetary"`` or ``"run-to-failure"`` (simulated);
        ``"cwru"`` or ``"hit-sm"`` (downloaded once into ``FAULTLIB_DATA`` or the user's cache); or
        ``"bearing-datasets:NAME"``. A built-in name that also exists in the working directory is an
        error: ``"./cwru"`` is always the directory, and ``"builtin:cwru"`` always the built-in set.
    files : list of str, optional
        Load, and download, only these files.
    skip_unreadable : bool
        Skip the files that cannot be read, and store their errors in ``unreadable``.
    **keywords
        Keywords of `read`, such as ``fs``, ``rpm`` and ``bearing``, for every file whose manifest
        cell is empty. They override the file and its path. A warning is logged if a cell differs.

    Returns
    -------
    Dataset
        With all its samples in memory. `survey` processes the same ``source`` one file at a time.

    Examples
    --------
    >>> load("flywheel")
    <Dataset flywheel: 36 recordings, 6 classes, 172 s at 10000 Hz, simulated>
    """
    validate_keywords(keywords, {*KEYWORDS, "files", "skip_unreadable"})
    name, contents = resolve_source(source, files, keywords)
    if isinstance(contents, Dataset):
        return contents
    return load_inventory(contents, name, skip_unreadable=skip_unreadable, defaults=keywords)


def resolve_source(
    source: str | PathLike[str], files: Sequence[str] | None, keywords: dict[str, Any]
) -> tuple[str, Inventory | Dataset]:
    """Return the name of ``source`` and its file inventory, or its `Dataset` if it has no files."""
    name, contents = _locate_source(source, files, keywords)
    if isinstance(contents, Inventory):
        _log_overridden_keywords(contents, keywords)
    return name, contents


def _log_overridden_keywords(inventory: Inventory, keywords: dict[str, Any]) -> None:
    """Log a warning for each of the ``keywords`` that a manifest cell contradicts."""
    if keywords.get("name") is not None:
        _logger.warning("name= is not used: each recording is named after its file.")
    for name, value in keywords.items():
        entries = [e for e in inventory.entries if _are_different(value, e.keywords.get(name))]
        if entries:
            _logger.warning(
                "%s= is not used for %s with another value in the manifest, first at %s. "
                "A keyword fills only empty cells.",
                name,
                format_count(len(entries), "recording"),
                entries[0].origin,
            )


def _are_different(keyword: Any, cell: Any) -> bool:
    """Return whether a keyword and a cell are both given, and differ. Metadata differ by key."""
    if keyword is None or cell is None:
        return False
    if isinstance(keyword, Mapping) and isinstance(cell, Mapping):
        return any(str(keyword[key]) != cell[key] for key in keyword.keys() & cell.keys())
    return not np.array_equal(np.ravel(keyword), np.ravel(cell))


def _locate_source(
    source: str | PathLike[str], files: Sequence[str] | None, keywords: dict[str, Any]
) -> tuple[str, Inventory | Dataset]:
    name = resolve_built_in_name(source)
    if name is None:
        path = Path(source).expanduser()
        if not path.exists():
            raise InputError(
                f"{str(source)!r} is not a directory, a file or one of "
                f"{format_list([*SIMULATED_NAMES, *PUBLIC_MANIFESTS])}."
            )
        inventory = create_inventory(path)
        name = inventory.directory.resolve().name
        return name, inventory if files is None else select_files(inventory, files)
    if name in PUBLIC_MANIFESTS:
        return name, _fetch_public_set(PUBLIC_MANIFESTS[name], files)
    if files is not None or keywords:
        raise InputError(f"{source!r} has no files. Omit {format_list(keywords or ['files'])}.")
    if name in SIMULATED_NAMES:
        from faultlib.datasets import rigs

        return name, getattr(rigs, name.replace("-", "_"))()
    from faultlib.datasets.catalog import from_bearing_datasets

    return name, from_bearing_datasets(name.removeprefix(_CATALOG_PREFIX))


def is_built_in(source: str | PathLike[str]) -> bool:
    """Return whether ``source`` has the syntax of a data set name rather than of a path."""
    names = (*SIMULATED_NAMES, *PUBLIC_MANIFESTS)
    prefixes = (_BUILT_IN_PREFIX, _CATALOG_PREFIX)
    return isinstance(source, str) and (source in names or source.startswith(prefixes))


def resolve_built_in_name(source: str | PathLike[str]) -> str | None:
    """Return the data set that ``source`` names, or None for a path. Raise if it could be both."""
    if not is_built_in(source):
        return None
    name = str(source).removeprefix(_BUILT_IN_PREFIX)
    names = (*SIMULATED_NAMES, *PUBLIC_MANIFESTS)
    if name not in names and not name.startswith(_CATALOG_PREFIX):
        raise InputError(f"There is no built-in set {name!r}; choose one of {format_list(names)}.")
    if source in names and _is_local_data(name):
        raise InputError(
            f"{name!r} is ambiguous: it names both {Path(name).absolute()} and a built-in set. "
            f"Pass ./{name} for the path, or {_BUILT_IN_PREFIX}{name} for the built-in set."
        )
    return name


def _is_local_data(name: str) -> bool:
    """Return whether the relative path ``name`` exists, and is not a download cache or a report."""
    path = Path(name)
    if not path.is_dir():
        return os.path.lexists(path)
    if name in PUBLIC_MANIFESTS:
        cache_directory = get_data_directory() / PUBLIC_MANIFESTS[name].stem
        if cache_directory.exists() and path.samefile(cache_directory):
            return False
    return not contains_only_reports(path)


def get_data_directory() -> Path:
    """Return the directory of the public data sets: ``FAULTLIB_DATA``, else the user's cache."""
    import pooch

    return Path(os.environ.get("FAULTLIB_DATA") or pooch.os_cache("faultlib")).expanduser()


def _fetch_public_set(manifest: Path, files: Sequence[str] | None) -> Inventory:
    """Verify or download the ``files`` of ``manifest`` (by default all); return their inventory."""
    import pooch
    from tqdm import tqdm

    directory = get_data_directory() / manifest.stem
    inventory = Inventory(directory, read_manifest_entries(manifest), [manifest])
    if files is not None:
        inventory = select_files(inventory, files)
    requested = {entry.file for entry in inventory.entries}
    rows = [row for row in read_manifest(manifest).values() if row["file"] in requested]

    missing = []
    for row in rows:
        path = directory / row["file"]
        if not path.exists():
            missing.append(row)
        # pooch would overwrite a file with another hash, which may be the user's edited copy.
        elif (digest := pooch.file_hash(str(path))) != row["sha256"]:
            raise InputError(
                f"{path} has SHA-256 {digest}, but the published file has {row['sha256']}. "
                "Move or delete it, and it will be downloaded again."
            )
    pooch.get_logger().setLevel("WARNING")
    description = f"Downloading to {directory}"
    with tqdm(missing, desc=description, unit="file", disable=not missing) as progress:
        for index, row in enumerate(progress):
            try:
                # pooch's file has mode 0600; a copy follows the umask, as a shared directory needs.
                with (
                    TemporaryDirectory() as download_directory,
                    write_atomically(directory / row["file"]) as temporary_path,
                ):
                    checksum = f"sha256:{row['sha256']}"
                    download = pooch.retrieve(row["url"], checksum, "download", download_directory)
                    shutil.copyfile(download, temporary_path)
            except (OSError, ValueError) as error:
                raise InputError(
                    f"Could not download {row['url']} ({error}). Put these files into {directory}: "
                    f"{format_list(row['file'] for row in missing[index:])}. Or set FAULTLIB_DATA "
                    f"to the directory that contains {directory.name}/."
                ) from error
    return inventory
