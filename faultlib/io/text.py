"""Reading a text file: normalizing its characters, and assembling its table and its header."""

import io
import re
import unicodedata
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path

import pandas as pd

from faultlib.core.files import read_text
from faultlib.core.recording import MAX_CHANNELS
from faultlib.core.validation import InputError
from faultlib.io import lvm
from faultlib.io.content import BlockStart, FileContent, validate_read_size
from faultlib.io.options import CHARACTER_NAMES, GIVEN, ReadOptions, SourcedValue
from faultlib.io.text_header import (
    find_start_time,
    join_header_lines,
    parse_declared_row_count,
    parse_header_metadata,
)
from faultlib.io.text_layout import HEAD_LENGTH, detect_layout, split_cells
from faultlib.io.text_table import TextTable, read_table
from faultlib.io.text_timestamps import parse_timestamps

# Peak memory as a multiple of the file size: the file is held as text, bytes and numbers.
_MEMORY_FACTOR = 5
# This many leading characters are searched for control characters and for what is replaced.
_PROBE_LENGTH = 2**12
# In a transposed file, the first channel is within this many lines of the start.
_TRANSPOSED_HEAD_LINES = 50

# Full-width characters, which become ASCII, and text that programs add, which is removed.
_NON_STANDARD_TEXT = re.compile(
    "([\uff01-\uff5e]+)"
    r"|^\d\d:\d\d:\d\d\.\d{3} -> "  # the arrival time in the Arduino serial monitor
    r"|(?<=\d) sec(?=[,;\t])"  # MATLAB's time unit
    r"|^;Headers, ?",  # a logger's label before the column names
    re.MULTILINE,
)
# The source that a plan shows for each detected layout parameter.
_LAYOUT_SOURCES = {
    "header_rows": "first numeric row",
    "separator": "majority of rows",
    "decimal": "majority of numbers",
    "footer_rows": "last numeric row",
}


def read_text_table(
    path: Path, options: ReadOptions, findings: dict[str, SourcedValue]
) -> FileContent:
    """Read a text file. The layout is added to ``findings`` before a bad row can raise an error."""
    validate_read_size(_MEMORY_FACTOR * path.stat().st_size)
    text = _normalize_text(read_text(path))
    head = text[:HEAD_LENGTH].split("\n")
    longest_line = max(head[:_TRANSPOSED_HEAD_LINES], key=len)
    separator = options.separator or next(filter(longest_line.count, "\t;,"), " ")
    if len(list(filter(None, split_cells(longest_line, separator)))) > MAX_CHANNELS:
        findings["orientation"] = SourcedValue(
            "one channel per line", f"over {MAX_CHANNELS} cells per line"
        )
        return _read_transposed_table(text, separator, options)

    sources = dict(_LAYOUT_SOURCES)
    declared_options = lvm.parse_declared_options(text[:HEAD_LENGTH])
    sources |= dict.fromkeys(declared_options, "LVM header")
    given_options = {name: value for name, value in vars(options).items() if value is not None}
    sources |= dict.fromkeys(given_options, GIVEN)
    options = ReadOptions(**declared_options | given_options)

    def add_findings(**values: int | str) -> None:
        for keyword, value in values.items():
            findings[keyword] = SourcedValue(CHARACTER_NAMES.get(value, value), sources[keyword])

    layout = detect_layout(head, options)
    add_findings(header_rows=layout.header_rows, separator=layout.separator, decimal=layout.decimal)
    if declared_options:
        table = read_table(text, lvm.mark_short_channels(layout, head), options)
        content = lvm.create_content(table, layout.separator)
    else:
        table = read_table(text, layout, options)
        content = _create_content(table, layout.separator)
    add_findings(header_rows=len(table.header), footer_rows=table.rows.footer_rows)
    return content


def _normalize_text(text: str) -> str:
    """Convert line endings to LF, and replace `_NON_STANDARD_TEXT` and the Unicode minus sign."""
    if re.search("[\0-\x08]", text[:_PROBE_LENGTH]):
        raise InputError(
            "The file is not text, and its suffix is not that of a MAT, TDMS, UFF, WAV, NPY, NPZ "
            "or Parquet file. Rename or convert it."
        )
    # A pass over the text takes as long as parsing, so each runs only if it is needed.
    if "\r\r\n" in text[:_PROBE_LENGTH]:  # from a CSV writer whose file translates line endings
        text = text.replace("\r\r\n", "\n")
    text = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
    if _NON_STANDARD_TEXT.search(text, 0, _PROBE_LENGTH):
        text = _NON_STANDARD_TEXT.sub(
            lambda match: unicodedata.normalize("NFKC", *match.groups("")), text
        )
    return text.replace("\N{MINUS SIGN}", "-")


def _read_transposed_table(text: str, separator: str, options: ReadOptions) -> FileContent:
    """Read a text in which each channel is one line, optionally starting with its name."""
    channels, header = [], []
    for line in text.split("\n"):
        if line.count(separator) >= MAX_CHANNELS and re.search(r"\d", line):
            channels.append(split_cells(line, separator))
        else:
            header.append(line)
    if len(channels) > MAX_CHANNELS:
        raise InputError(
            f"The table has {len(channels)} rows and more than {MAX_CHANNELS} columns, so neither "
            "axis can be the channels. Save each recording in a separate file."
        )

    text = "\n".join(map("\t".join, zip_longest(*channels, fillvalue=""))) + "\n"
    options = ReadOptions(separator="\t", decimal=options.decimal)
    try:
        layout = detect_layout(text[:HEAD_LENGTH].split("\n"), options)
        table = read_table(text, layout, replace(options, header_rows=layout.header_rows))
    except InputError as error:
        raise InputError(f"After transposing the table: {error}") from error
    table.header += header
    content = _create_content(table, separator)
    content.line_numbers = None
    return content


def _create_content(table: TextTable, separator: str) -> FileContent:
    """Add what the header and its repetitions between the rows state to ``table``."""
    row_count = len(table.rows.line_numbers)
    start_times = {}
    declared_count = block_start = 0
    for row, lines in table.get_header_blocks().items():
        block_header = join_header_lines(lines, separator)
        if re.search(r"\d:\d\d:\d\d", start_time := find_start_time(block_header)):
            start_times[row] = start_time
        if count := parse_declared_row_count(block_header):
            declared_count, block_start = count, row
    table.note_missing_rows(declared_count, row_count - block_start)
    if len(set(start_times.values())) > 1:
        block_starts = list(map(BlockStart, start_times, parse_timestamps(pd.Series(start_times))))
        for column in table.columns:
            column.block_starts = block_starts

    first_header = join_header_lines(table.header, separator)
    later_headers = join_header_lines(table.rows.distinct_skipped_lines, separator)
    return table.create_content(
        parse_header_metadata(first_header) + parse_header_metadata(later_headers),
        find_start_time(first_header, table.first_timestamp),
    )
