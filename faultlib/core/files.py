"""Text decoding, atomic file writes, and escaping of paths and spreadsheet cells."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from os import PathLike
from pathlib import Path
from typing import Any
from uuid import uuid4

import charset_normalizer
import numpy as np
import pandas as pd

# The first encoding that decodes every byte is used. UTF-16 and UTF-32 require a byte order mark.
# Latin-1 decodes any bytes, so numbers remain readable in text from another code page.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_NON_ASCII_BYTES = bytes(range(128, 256))
# What a spreadsheet shows or saves in place of a value, in any language: #DIV/0!, #WERT!, #N/A.
SPREADSHEET_ERROR = re.compile(
    r"#[¡¿]?[^\W\da-z][^\sa-z]*[!?]|#(?:[^\W\da-z]/[^\W\da-z]|NV|GETTING_DATA)|#{3,}|Err:5\d\d"
)
# Text that a spreadsheet would evaluate. Apostrophes may precede it, to make escaping reversible.
_EVALUATED_TEXT = re.compile(rf"'*(?:[-=+@\t\r]|(?:{SPREADSHEET_ERROR.pattern})\s*$)")


def read_text(path: Path, size: int = -1) -> str:
    """Decode the first ``size`` bytes of a text file, by default all.

    For an .xlsx workbook, return the first sheet as tab-separated text.
    """
    if path.suffix.lower() == ".xlsx":
        sheet = pd.read_excel(path, header=None, dtype=str, keep_default_na=False)
        return sheet.to_csv(sep="\t", header=False, index=False, lineterminator="\n")
    with path.open("rb") as file:
        raw = file.read(size)
    if len(raw) == size:
        raw = raw.rstrip(_NON_ASCII_BYTES)  # the last multi-byte character may be truncated
    text, _ = decode_text(raw)
    return text


def decode_text(raw: bytes) -> tuple[str, str]:
    """Return the decoded text and the name of the detected encoding.

    >>> decode_text("m/s²".encode("utf-8")), decode_text("m/s²".encode("cp1252"))
    (('m/s²', 'utf_8'), ('m/s²', 'cp1252'))
    """
    # chunk_size=0 disables the natural-language heuristics, which fail on tables of numbers.
    matches = charset_normalizer.from_bytes(
        raw, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    return str(matches[0]), matches[0].encoding


def get_file_size(path: Path) -> int:
    """Return the size in bytes, or 0 if the file is not accessible."""
    try:
        return path.stat().st_size
    except OSError:
        return 0


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, then fsync it and rename it to ``path``."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid4().hex}.part")
    try:
        yield temporary_path
        # Without fsync, a power failure can leave ``path`` as an empty or partial file.
        with temporary_path.open("r+b") as file:
            os.fsync(file.fileno())
        try:
            temporary_path.replace(path)
        except PermissionError as error:  # on Windows, also if a program has the file open
            message = "Cannot replace the file; close it in other programs or check its permissions"
            raise PermissionError(error.errno, message, str(path)) from error
        _sync_directory(path.parent)
    finally:
        temporary_path.unlink(missing_ok=True)


def _sync_directory(directory: Path) -> None:
    """Make a rename durable. On Windows and some network drives it is only atomic."""
    with suppress(OSError):
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def to_json_value(value: Any) -> Any:
    """Convert a numpy scalar or array to Python values, for ``json.dumps(default=...)``."""
    return np.asarray(value).tolist()


def escape_path(path: str | PathLike[str]) -> str:
    r"""Return ``path`` as printable text, with backslash escapes for bytes that are not UTF-8.

    >>> print(escape_path("Lüfter.wav"), escape_path("L\udcfcfter.wav"))
    Lüfter.wav L\udcfcfter.wav
    """
    return os.fspath(path).encode("utf-8", "backslashreplace").decode("utf-8")


def escape_formula(cell: object) -> object:
    """Prefix an apostrophe to a string ``cell`` that a spreadsheet would evaluate as a formula."""
    if not isinstance(cell, str):
        return cell
    text = escape_path(cell)
    return f"'{text}" if _EVALUATED_TEXT.match(text) else text


def unescape_formula(text: str) -> str:
    """Undo `escape_formula`. Any other apostrophe is part of the text.

    >>> unescape_formula("'=1+1"), unescape_formula("'#N/A"), unescape_formula("'t Hart")
    ('=1+1', '#N/A', "'t Hart")
    """
    return text.removeprefix("'") if _EVALUATED_TEXT.match(text) else text
