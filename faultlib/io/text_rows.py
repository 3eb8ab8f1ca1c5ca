"""The data rows of a text table: validating every line, and parsing the cells."""

import io
import re
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain, takewhile
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow
import pyarrow.compute
import pyarrow.csv

from faultlib import parallel
from faultlib.core.validation import InputError, format_count
from faultlib.io.text_layout import (
    BLANK_OR_COMMENT,
    EMPTY,
    HEAD_LENGTH,
    MISSING_VALUE,
    NUMBER,
    TIMESTAMP,
    TextLayout,
    split_cells,
)

# Lines are validated in chunks of about 2**20 characters, which bounds the memory use.
_CHUNK = re.compile(r"(?s)(.{0,1048576}[^\n]*)\n?")
_DIGITS_TO_ZERO = str.maketrans("123456789", "000000000")
# Any type but these is parsed as text.
_DTYPES = defaultdict(lambda: "string", {NUMBER: "float64"})


class Rows(NamedTuple):
    """The data rows of a text.

    Attributes
    ----------
    table : pandas.DataFrame
        The cells: floats in the numeric columns, and text in the others.
    line_numbers : ndarray, shape (row,)
        The line number of each row, counted from 1.
    end_offset : int
        The offset in the text at which the last row ends.
    footer_rows : int
        The number of lines after the last row.
    skipped_lines : dict
        The blank lines, comments and repeated headers, by the index of the row that follows them.
    """

    table: pd.DataFrame
    line_numbers: np.ndarray
    end_offset: int
    footer_rows: int
    skipped_lines: dict[int, list[str]]

    @property
    def distinct_skipped_lines(self) -> list[str]:
        """The skipped lines in file order, each only once."""
        return list(dict.fromkeys(chain.from_iterable(self.skipped_lines.values())))


def read_rows(text: str, header: list[str], layout: TextLayout, footer_rows: int | None) -> Rows:
    """Validate and parse the lines below ``header``. A malformed row raises `InputError`."""
    start = sum(map(len, header)) + len(header)
    stop, footer_rows = _find_end_of_rows(text, start, layout, footer_rows)
    body = text[start:stop]
    first_number = len(header) + 1
    table = _parse_regular_rows(body, layout)
    if table is not None:
        return Rows(table, np.arange(len(table)) + first_number, stop, footer_rows, {})

    header_keys = {"".join(split_cells(line, layout.separator)[:1]) for line in header} - {""}
    skipped_lines = defaultdict(list)
    skipped_indices: list[int] = []
    missing_markers = {""}
    row_blocks = []
    block_start = 0
    for index, match in _find_irregular_lines(body, layout):
        line = match[0]
        if layout.row.line.match(line):
            missing_markers.update(re.findall(MISSING_VALUE, line))
        elif BLANK_OR_COMMENT.match(line) or split_cells(line, layout.separator)[0] in header_keys:
            skipped_lines[index - len(skipped_indices)].append(line)
            skipped_indices.append(index)
            row_blocks.append(body[block_start : match.start()])
            block_start = match.end() + 1
        else:
            raise create_row_error(text, first_number + index, layout)
    row_blocks.append(body[block_start:])

    table = _parse_validated_rows("".join(row_blocks), layout, sorted(missing_markers))
    line_indices = np.delete(np.arange(len(table) + len(skipped_indices)), skipped_indices)
    return Rows(table, line_indices + first_number, stop, footer_rows, dict(skipped_lines))


def create_row_error(text: str, line_number: int, layout: TextLayout) -> InputError:
    """Return the error for a malformed row, with the keyword value that skips it."""
    lines = text.removesuffix("\n").split("\n")
    problem = (
        f"Line {line_number} is {lines[line_number - 1].strip()[:80]!r}, but the other rows have "
        f"{format_count(layout.column_types.count(NUMBER), 'complete number')}."
    )
    keyword, direction, skipped_count = "header_rows", "above", line_number
    if line_number > len(lines) / 2:
        keyword, direction, skipped_count = "footer_rows", "below", len(lines) - line_number + 1
        lines.reverse()
    adjacent_lines = takewhile(
        lambda line: not layout.complete_row.prefix.match(line), lines[skipped_count:]
    )
    skipped_count += len(list(adjacent_lines))
    return InputError(
        f"{problem} If the file is truncated, or a sample or a quote is missing there, export it "
        f"again or remove the line. If neither it nor the lines {direction} it are data rows, "
        f"pass {keyword}={skipped_count}."
    )


def _find_end_of_rows(
    text: str, start: int, layout: TextLayout, footer_rows: int | None
) -> tuple[int, int]:
    """Return the offset at which the last data row ends, and the number of lines after it."""
    stop = len(text) - 1 if text.endswith("\n") else len(text)
    tail = text[max(start, stop - HEAD_LENGTH) : stop].split("\n")
    for footer_count, line in enumerate(reversed(tail)):
        if footer_count == footer_rows:
            return stop, footer_count
        # In a line of totals, the first numeric cell is empty or holds a label.
        if footer_rows is None and any(layout.split_numeric_cells(line)[:1]):
            if layout.row.line.match(line):
                return stop, footer_count
            if layout.is_malformed_row(line):
                raise create_row_error(text, text.count("\n", 0, stop) + 1, layout)
        stop -= len(line) + 1
    raise InputError(
        f"There are no numeric rows in the last {HEAD_LENGTH:,} characters. Check header_rows "
        "and footer_rows."
    )


def _find_irregular_lines(body: str, layout: TextLayout) -> Iterator[tuple[int, re.Match[str]]]:
    """Yield the line index and the match of each line that is not a complete row."""
    irregular_line = re.compile(rf"^(?!{layout.complete_row.line.pattern}).*", re.MULTILINE)
    index = counted_offset = 0
    for chunk in _CHUNK.finditer(body):
        # Lines that differ only in their digits are matched once, which is five times faster.
        distinct_lines = set(chunk[1].translate(_DIGITS_TO_ZERO).split("\n"))
        if any(map(irregular_line.match, distinct_lines)):
            for match in irregular_line.finditer(body, *chunk.span(1)):
                index += body.count("\n", counted_offset, match.start())
                counted_offset = match.start()
                yield index, match


def _parse_regular_rows(text: str, layout: TextLayout) -> pd.DataFrame | None:
    """Parse ``text`` if every line is a complete row with exactly the layout's cells.

    The result equals that of `_parse_validated_rows`. Arrow validates while it parses, several
    times faster than Python can match lines. For any other text the result is None, and the caller
    must validate each line.
    """
    column_types = layout.column_types
    if column_types[0] == EMPTY:  # Arrow would accept the key of a header line there
        return None
    buffer = pyarrow.scalar(text, pyarrow.large_string()).as_buffer()
    dtypes = _get_dtypes(layout)
    try:
        table = pyarrow.csv.read_csv(
            buffer,
            pyarrow.csv.ReadOptions(column_names=list(dtypes), use_threads=parallel.THREADS > 1),
            pyarrow.csv.ParseOptions(delimiter=layout.separator, ignore_empty_lines=False),
            pyarrow.csv.ConvertOptions(
                column_types=dtypes, null_values=[], decimal_point=layout.decimal
            ),
        )
    except pyarrow.ArrowInvalid:
        return None
    if '"' in text and not _has_valid_quotes(np.frombuffer(buffer, np.uint8), layout, len(table)):
        return None
    if not all(map(_is_complete_column, table.columns, column_types)):
        return None
    return table.to_pandas(split_blocks=True, use_threads=False)


def _get_dtypes(layout: TextLayout) -> dict[str, str]:
    return {str(index): _DTYPES[letter] for index, letter in enumerate(layout.column_types)}


def _has_valid_quotes(text_bytes: np.ndarray, layout: TextLayout, row_count: int) -> bool:
    """Return whether quotes enclose whole cells within a line. Arrow reads ``"1"2`` as 12."""
    quotes = np.flatnonzero(text_bytes == ord('"'))
    opening, closing = quotes[::2], quotes[1::2]
    line_count = np.count_nonzero(text_bytes == ord("\n")) + 1
    before = text_bytes[opening[opening > 0] - 1]
    after = text_bytes[closing[closing < len(text_bytes) - 1] + 1]
    adjacent = np.concatenate([before, after])
    is_at_cell_edge = (adjacent == ord(layout.separator)) | (adjacent == ord("\n"))
    return line_count == row_count and bool(is_at_cell_edge.all())


def _is_complete_column(column: pyarrow.ChunkedArray, column_type: str) -> bool:
    """Return whether a timestamp column has only timestamps. Arrow has validated the numbers."""
    if column_type == TIMESTAMP:
        return pyarrow.compute.all(pyarrow.compute.match_substring_regex(column, r"\d:\d")).as_py()
    return True


def _parse_validated_rows(
    text: str, layout: TextLayout, missing_markers: list[str]
) -> pd.DataFrame:
    """Parse lines that are all data rows, to floats in numeric columns and to text in others."""
    dtypes = _get_dtypes(layout)
    # pandas takes the column count from the first line, but a row may have fewer or more cells.
    first_line = layout.separator.join(dtypes)
    return pd.read_csv(
        io.BytesIO(f"{first_line}\n{text}".encode()),
        sep=layout.separator.replace(" ", r"\s+"),
        decimal=layout.decimal,
        thousands=layout.thousands,
        usecols=list(dtypes),
        index_col=False,
        dtype=dtypes,
        keep_default_na=False,
        na_values=dict.fromkeys(layout.get_numeric_cells(list(dtypes)), missing_markers),
        skipinitialspace=True,
        skip_blank_lines=False,
    )
