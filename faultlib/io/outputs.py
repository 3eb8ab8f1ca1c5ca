"""CSV output, and the registry that distinguishes a run's files from the user's files."""

import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from os import PathLike
from pathlib import Path

import pandas as pd

from faultlib.cache import hash_file
from faultlib.core.files import escape_formula, write_atomically
from faultlib.core.runtime import get_run_directory

INDEX_PAGE = "index.html"
DIAGNOSIS_PAGE = "diagnosis.html"
DIAGNOSIS_TABLE = "diagnosis.csv"
PLOTLY_SCRIPT = "plotly.min.js"
# JSON Lines: the name and SHA-256 of each version of each file of the run.
REGISTRY = ".faultlib-files"
# The tables that the workbook's notebooks write, by notebook stem.
NOTEBOOK_TABLES = {
    "04_relabeling": ("relabeled.csv",),
    "07_paper_tables": ("table7.csv", "leakage.csv", "weak_faults.csv", "few_samples.csv"),
}
# A generated page has its meta tags within this many bytes of its start.
_HEAD_BYTES = 1024
_META_TAG = re.compile(r'<meta name="([\w-]+)" content="([\w-]*)">')

# The name and SHA-256 of one version of a run's file. None accepts any content.
_Entry = tuple[str, str | None]


def write_csv(table: pd.DataFrame, path: str | PathLike[str]) -> None:
    """Write a table as UTF-8 CSV in which a spreadsheet evaluates no cell as a formula.

    Text that starts like a formula is prefixed with an apostrophe. The file is replaced atomically.
    Under ``faultlib run``, a new file directly in the output directory belongs to the run.

    Parameters
    ----------
    table : pandas.DataFrame
        Its index is not written.
    path : str or path
        Missing parent directories are created.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     write_csv(pd.DataFrame({"label": ["outer", "=1+1"]}), f"{directory}/labels.csv")
    ...     Path(directory, "labels.csv").read_text("utf-8-sig").split()
    ['label', 'outer', "'=1+1"]
    """
    path = Path(path).expanduser()
    with write_atomically(path) as temporary_path:
        escaped = table.map(escape_formula).rename(columns=escape_formula)
        # Without the byte order mark, Excel shows m/s² as m/sÂ².
        escaped.to_csv(temporary_path, index=False, encoding="utf-8-sig")
        if path.parent.resolve() == get_run_directory() and not is_user_file(path):
            register_files(path.parent, {path.name: hash_file(temporary_path)})


def read_page_metadata(path: Path) -> dict[str, str]:
    """Return the ``meta`` tags of a readable page that faultlib generated; else an empty dict."""
    head = b""
    with suppress(OSError), path.open("rb") as file:
        head = file.read(_HEAD_BYTES)
    tags = dict(_META_TAG.findall(head.decode("latin_1")))
    return tags if tags.get("generator") == "faultlib" else {}


def register_files(directory: Path, checksums: Mapping[str, str | None]) -> None:
    """Register each name in ``checksums`` as a run's file, with its SHA-256.

    Call this before a file is renamed into ``directory``, so that a killed run leaves no
    unregistered file.
    """
    with (directory / REGISTRY).open("a") as registry:
        for name, checksum in checksums.items():
            registry.write(json.dumps({"file": name, "sha256": checksum}) + "\n")
        registry.flush()
        os.fsync(registry.fileno())


def is_user_file(path: Path) -> bool:
    """Return whether ``path`` exists and is not an unmodified file of a run."""
    return os.path.lexists(path) and not _verify_checksums(path.parent, {path})


def list_run_files(directory: Path) -> dict[str, str | None]:
    """Return the SHA-256, by name, of each unmodified file that a run wrote into ``directory``.

    Pages are last, and must be moved last: ``diagnosis.csv`` is identified only by its page.
    """
    return _verify_checksums(directory, set(directory.iterdir()))


def list_report_files(directory: Path) -> set[str]:
    """Return the names that are not recordings: a run's files, and its tables even if modified."""
    names = {DIAGNOSIS_TABLE, *list_run_files(directory)}
    for notebook in directory.glob("*.ipynb"):
        names.update(NOTEBOOK_TABLES.get(notebook.stem, ()))
    return names


def _verify_checksums(directory: Path, paths: set[Path]) -> dict[str, str | None]:
    """Return the SHA-256, by name, of those ``paths`` that are unmodified files of a run."""
    entries = _read_entries(directory)
    last_checksums = dict(entries)
    registered = filter(Path.is_file, paths.intersection(map(directory.joinpath, last_checksums)))
    verified = {}
    for path in sorted(registered, key=lambda path: (path.suffix == ".html", path.name)):
        # A file that another program has locked cannot be read, and keeps its last checksum.
        checksum = hash_file(path) or last_checksums[path.name]
        if {(path.name, checksum), (path.name, None)}.intersection(entries):
            verified[path.name] = checksum
    return verified


def _read_entries(directory: Path) -> list[_Entry]:
    entries: list[_Entry] = []
    # The index and the diagnosis are identified by their meta tags, and need no registry.
    if read_page_metadata(directory / INDEX_PAGE):
        entries.append((INDEX_PAGE, None))
    if diagnosis := read_page_metadata(directory / DIAGNOSIS_PAGE):
        entries += [(DIAGNOSIS_PAGE, None), (DIAGNOSIS_TABLE, diagnosis.get("table-sha256"))]
    has_registry = (directory / REGISTRY).exists()
    return entries + (_read_registry(directory) if has_registry else _infer_registry(directory))


def _read_registry(directory: Path) -> list[_Entry]:
    entries = []
    for line in (directory / REGISTRY).read_bytes().splitlines():
        # A line that was truncated by a full disk names a file that was never published.
        with suppress(ValueError, KeyError, TypeError):
            entry = json.loads(line)
            entries.append((str(entry["file"]), entry["sha256"]))
    return entries


def _infer_registry(directory: Path) -> list[_Entry]:
    """Identify the files of release 0.1.0, which wrote no registry. Renamed copies are excluded."""
    names: list[str] = []
    for page in filter(read_page_metadata, directory.glob("*.html")):
        notebook = page.with_suffix(".ipynb")
        if _read_output_name(notebook) == notebook.name:
            names += [PLOTLY_SCRIPT, notebook.name, page.name, *NOTEBOOK_TABLES.get(page.stem, ())]
    return list(dict.fromkeys(names).items())


def _read_output_name(notebook: Path) -> str | None:
    """Return the file name under which papermill saved an executed notebook."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return Path(json.loads(notebook.read_bytes())["metadata"]["papermill"]["output_path"]).name
    return None
