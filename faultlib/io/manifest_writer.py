"""Writing a manifest to fill in, and appending rows for new files to an existing one."""

import codecs
import csv
import os
import re
import shutil
from functools import partial
from itertools import chain
from os import PathLike
from pathlib import Path
from typing import Any

import pandas as pd

from faultlib.core.dataset import format_skipped
from faultlib.core.files import decode_text, escape_formula, escape_path, write_atomically
from faultlib.core.units import parse_number_candidates
from faultlib.core.validation import InputError, format_count, format_list, validate_keywords
from faultlib.io.dates import find_path_timestamp
from faultlib.io.directory import FileEntry, Inventory, create_inventory, infer_label, read_entry
from faultlib.io.manifest import (
    GEOMETRY_COLUMNS,
    ORDER_COLUMNS,
    parse_headings,
    read_manifest,
)
from faultlib.io.manifest_rows import format_file_cell
from faultlib.io.outputs import write_csv
from faultlib.io.read import FileReader
from faultlib.io.table import is_workbook, read_table

_NEW_MANIFEST_COLUMNS = (
    *("file", "label", "fs", "rpm", *GEOMETRY_COLUMNS, "contact_angle_deg", *ORDER_COLUMNS),
    *("bearing_id", "channels", "units", "mv_per_g", "tacho", "pulses_per_rev", "machine", "time"),
    "remark",
)
# Three decimals are excluded, because the mark could then separate thousands.
_DECIMAL_NUMBER = re.compile(r"^ *\d+([.,])(?:\d\d?|\d{4,}) *$", re.MULTILINE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-")
# Rows appended to UTF-16 use the byte order of the file, without another byte order mark.
_UTF_16_ENCODINGS = {codecs.BOM_UTF16_LE: "utf_16_le", codecs.BOM_UTF16_BE: "utf_16_be"}


def write_manifest(folder: str | PathLike[str], **keywords: Any) -> Path:
    """Create or extend the manifest of a directory, with a row to fill in for each recording.

    A new ``manifest.csv`` has the values from the files and the subdirectory names, and in
    ``remark`` the reason why a file cannot be read yet. An existing manifest keeps every byte, and
    rows for new files are appended. If that is not possible, as for a workbook, they are printed.

    Parameters
    ----------
    folder : str or path
        The directory of recordings. It is searched recursively.
    **keywords
        None is accepted. Write values such as ``fs`` into the manifest, or pass them to `load`.

    Returns
    -------
    Path
        The manifest.

    Examples
    --------
    >>> import tempfile
    >>> import numpy as np
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     acc = np.random.default_rng(0).standard_normal(12_000)
    ...     np.savez(f"{directory}/pump.npz", acc=acc, fs=12_000, rpm=1480)
    ...     pd.read_csv(write_manifest(directory))[["file", "fs", "rpm"]]
           file     fs   rpm
    0  pump.npz  12000  1480
    """
    validate_keywords(keywords, ["folder"])
    manifest, _, messages = _create_or_extend_manifest(folder)
    for message in messages:
        print(message)
    return manifest


def update_manifest(directory: str | PathLike[str]) -> str:
    """Write the manifest like `write_manifest`, and return a summary and the messages as text."""
    _, summary, messages = _create_or_extend_manifest(directory)
    return "\n".join([summary, *messages])


def _create_or_extend_manifest(directory: str | PathLike[str]) -> tuple[Path, str, list[str]]:
    """Return the manifest's path, a summary of the change, and messages that need user action."""
    path = Path(directory).expanduser()
    inventory = create_inventory(path)
    if not path.is_dir() and not inventory.manifests:
        raise InputError(
            f"{escape_path(path)} is not a directory. Pass the directory of recordings."
        )
    messages = format_skipped(inventory.skipped)
    if not inventory.manifests:
        manifest = path / "manifest.csv"
        write_csv(_create_table(path, inventory.entries), manifest)
        summary = f"Wrote {escape_path(manifest)}. Fill in what you know; keep only one manifest."
        return manifest, summary, messages

    manifest = inventory.manifests[0]
    name = escape_path(manifest)
    if manifest.parent != inventory.directory:
        raise InputError(
            f"A manifest in {escape_path(path)} would override those of its subdirectories: "
            f"{format_list(map(escape_path, inventory.manifests))}. Pass each subdirectory, or "
            "remove those manifests."
        )
    if not inventory.unlisted:
        return manifest, f"{name} lists every recording already.", messages
    entries = _create_unlisted_entries(inventory)
    table = _adapt_table(_create_table(inventory.directory, entries), manifest)
    row_count = format_count(len(table), "row")
    try:
        _append_rows(table, manifest)
    except InputError as error:
        messages.append(f"{name} was not changed. {error} Paste these lines below its last row:")
        messages.append(_format_rows(table, manifest, "\n").rstrip("\n"))
        return manifest, f"{name} lacks {row_count}.", messages
    files = format_list(map(escape_path, inventory.unlisted))
    return manifest, f"Added {row_count} to {name}: {files}. Fill in what you know.", messages


def _create_unlisted_entries(inventory: Inventory) -> list[FileEntry]:
    """Label by subdirectory only if the listed rows do, since subdirectories could be machines."""
    agreements = {
        entry.keywords["label"] == infer_label(entry.file)
        for entry in inventory.entries
        if "label" in entry.keywords
    }
    return [
        FileEntry(file, path_label=infer_label(file) if agreements == {True} else None)
        for file in inventory.unlisted
    ]


def _create_table(directory: Path, entries: list[FileEntry]) -> pd.DataFrame:
    rows = list(map(partial(_create_row, directory), entries))
    return pd.DataFrame(rows, columns=_NEW_MANIFEST_COLUMNS, dtype=object).fillna("")


def _create_row(directory: Path, entry: FileEntry) -> dict[str, str | None]:
    """Return the row for ``entry``. A cell overrides the file, so it is exact or left empty."""
    row = {"file": format_file_cell(entry.file), "label": entry.path_label}
    try:
        recording = read_entry(FileReader(directory / entry.file), entry, {})
    except InputError as error:
        return row | {"time": find_path_timestamp(entry.file), "remark": escape_path(str(error))}
    remarks = list(recording.notes.values())
    values, traces = {"fs": recording.fs, "rpm": recording.rpm}, {"rpm": recording.speed}
    for name in filter(values.get, values):
        text = f"{values[name]:.10g}"
        if recording.notes or traces.get(name) or parse_number_candidates(text) != [values[name]]:
            remarks.append(
                f"leave {name} empty to use the value in the file, about {values[name]:.6g}"
            )
        else:
            row[name] = text
    return row | {"time": recording.time, "remark": "; ".join(remarks)}


# --- Appending rows ---


def _adapt_table(table: pd.DataFrame, manifest: Path) -> pd.DataFrame:
    """Return ``table`` with the columns and the decimal mark of ``manifest``.

    A cell that could be misread is emptied, so that the value in the file is used.
    """
    existing = read_table(manifest)
    columns = pd.DataFrame(parse_headings(existing.headings))

    cells = map(str, chain.from_iterable(existing.rows.values()))
    marks = set(_DECIMAL_NUMBER.findall("\n".join(cells))) or {".", ","} - {existing.delimiter}
    substitution = {r"\.": marks.pop()} if len(marks) == 1 else {r".*\..*": ""}
    table = table.assign(**table[["fs", "rpm"]].replace(substitution, regex=True))

    # An ISO timestamp must not be mixed with hours, another date format or a date column.
    times = [row["time"] for row in read_manifest(manifest).values() if "time" in row]
    if "date" in set(columns["name"]) or not all(map(_ISO_DATE.match, times)):
        table = table.drop(columns="time")
    # A number in another unit, such as kHz, would have to be rounded.
    return table.reindex(columns=columns["name"].where(columns["scale"] == 1, ""), fill_value="")


def _format_rows(table: pd.DataFrame, manifest: Path, line_ending: str) -> str:
    """Return the rows of ``table`` as text with the delimiter and the quoting of ``manifest``."""
    existing = read_table(manifest)
    return table.map(escape_formula).to_csv(
        sep=existing.delimiter,
        quoting=csv.QUOTE_ALL if existing.is_quoted else csv.QUOTE_MINIMAL,
        lineterminator=line_ending,
        header=False,
        index=False,
    )


def _append_rows(table: pd.DataFrame, manifest: Path) -> None:
    """Append all rows atomically, or raise `InputError` and leave the file unchanged."""
    if is_workbook(manifest):
        raise InputError("It is a workbook, which could lose its formatting.")
    if not os.access(manifest, os.W_OK):
        raise InputError("It is read-only.")
    old_bytes = manifest.read_bytes()
    text, encoding = decode_text(old_bytes)
    encoding = _UTF_16_ENCODINGS.get(old_bytes[:2], encoding)
    line_ending = re.findall(r"\r\n?|\n", text)[0]
    new_text = _format_rows(table, manifest, line_ending)
    if not text.endswith(("\r", "\n")):
        new_text = line_ending + new_text
    try:
        new_bytes = new_text.encode(encoding)
    except UnicodeEncodeError as error:
        characters = new_text[error.start : error.end]
        raise InputError(
            f"Its encoding, {encoding}, cannot represent {characters!r}; UTF-8 can."
        ) from error
    # Replace the target of a symbolic link, not the link, and keep the permissions.
    target = manifest.resolve()
    with write_atomically(target) as temporary_path:
        temporary_path.write_bytes(old_bytes + new_bytes)
        shutil.copymode(target, temporary_path)
        read_table(temporary_path)  # fails if an unclosed quote in the last row takes in the rows
