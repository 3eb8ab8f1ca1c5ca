"""The columns of a text table, and the checks on its first, last and skipped lines."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from functools import reduce
from itertools import compress

import numpy as np
import pandas as pd

from faultlib.core.units import parse_number_by_decimal_mark, split_unit
from faultlib.core.validation import InputError, format_count, format_list
from faultlib.io.content import Column, FileContent, Gap
from faultlib.io.options import ReadOptions
from faultlib.io.text_header import DATE, ColumnHeading, parse_column_headings
from faultlib.io.text_layout import (
    BLANK_CHARACTERS,
    EMPTY,
    HEAD_LENGTH,
    MISSING_VALUE,
    NUMBER,
    TEXT,
    TIMESTAMP,
    TextLayout,
    classify_cells,
    split_cells,
)
from faultlib.io.text_rows import Rows, create_row_error, read_rows
from faultlib.io.text_timestamps import parse_timestamps

# With fewer rows, one row may be the sum of the others, or an outlier, by chance.
_MIN_COMPARED_ROWS = 32
# Relative tolerance for the rounding of a total.
_TOTAL_TOLERANCE = 1e-4
# An outlier is this many times further from the midrange than any other value.
_OUTLIER_RATIO = 2
# If this many rows before the last end in equally many decimals, fewer mean truncation.
_TRUNCATION_CHECK_ROWS = 49
# With at least this many rows, a blank line after each is double spacing, not a missing sample.
_MIN_DOUBLE_SPACED_ROWS = 4
# "about 0.5", "0.5 g" and "about 2048", but not the entry "dt: 0.5" or the name "Channel 1".
_WORDS_AROUND_SAMPLE = re.compile(r"^(?:[^\d:=,;]*\s)?(-?\d+[.,]\d+|-?\d{3,})\D*$")
# One decimal says nothing of the resolution, since pandas writes an integer as 1.0.
_DECIMALS = re.compile(r"^[-+]?\d*[.,](\d{2,20})$")
_NON_BLANK = re.compile(f"[^{BLANK_CHARACTERS}]")
_MERIDIEM = re.compile("(?i)[ap]m")


@dataclass
class TextTable:
    """A parsed text table, whose header has supplied only the column names and units.

    Attributes
    ----------
    columns : list of Column
    header : list of str
        The lines above the first row.
    rows : Rows
    empty_rows : list of Gap
        Where skipped lines may represent missing samples.
    first_timestamp : str
        The first cell of a timestamp column, with its date; empty if there is no such column.
    notes : dict
        Warnings, by check name.
    """

    columns: list[Column]
    header: list[str]
    rows: Rows
    empty_rows: list[Gap]
    first_timestamp: str
    notes: dict[str, str]

    def get_header_blocks(self) -> dict[int, list[str]]:
        """Return the header, and the later lines with text, by the index of the following row."""
        blocks = self.rows.skipped_lines | {0: self.header + self.rows.skipped_lines.get(0, [])}
        return {
            row: blocks[row] for row in sorted(blocks) if re.search(r"\w", "".join(blocks[row]))
        }

    def create_content(self, metadata: list[tuple[str, str]], start_time: str) -> FileContent:
        return FileContent(
            self.columns,
            metadata,
            start_time=start_time,
            line_numbers=self.rows.line_numbers,
            empty_rows=self.empty_rows,
            notes=self.notes,
        )

    def note_skipped_line(self, index: int) -> None:
        """Add the note "first row" for a header line that could be a sample."""
        self.notes["first row"] = (
            f"line {index + 1}, {self.header[index].strip()[:40]!r}, is skipped as a header line; "
            f"specify header_rows={index} if it is a sample, and otherwise {len(self.header)}"
        )

    def note_missing_rows(self, declared_count: int, actual_count: int) -> None:
        """Add the note "cut short" if the last block has fewer rows than its header declares."""
        if actual_count < declared_count:
            self.notes["cut short"] = (
                f"the header declares {format_count(declared_count, 'row')}, but the last block "
                f"of rows has {actual_count:,}"
            )


def read_table(text: str, layout: TextLayout, options: ReadOptions) -> TextTable:
    """Parse ``text``. A first row of outliers, such as a rate or a count, joins the header."""
    table = _read_table(text, layout, options.footer_rows)
    if options.header_rows is not None:
        return table
    # A first row with extra cells is a sample only if all its values resemble the others.
    combine = any if "extra cells" in table.notes else all
    if combine(map(_starts_with_outlier, table.columns)):
        index = layout.header_rows
        table = _read_table(text, replace(layout, header_rows=index + 1), options.footer_rows)
        table.note_skipped_line(index)
    else:
        _note_samples_in_header(table, layout)
    return table


def _read_table(text: str, layout: TextLayout, footer_rows: int | None) -> TextTable:
    *header, first_line, _ = f"{text[:HEAD_LENGTH]}\n".split("\n", layout.header_rows + 1)
    headings = parse_column_headings(header, layout)
    layout = replace(layout, column_types=layout.column_types.ljust(len(headings), EMPTY))

    notes = {}
    if layout.is_decimal_assumed:
        notes["unclear decimal"] = (
            f"the comma in {first_line.strip()[:40]!r} is read as the decimal mark; specify "
            "decimal='comma' if it is, and decimal='point' if it separates thousands"
        )
    if prefix := layout.complete_row.overfull_prefix.match(first_line):
        start = sum(map(len, header)) + len(header)
        text = text[: start + prefix.end()] + text[start + len(first_line) :]
        notes["extra cells"] = (
            f"line {len(header) + 1} has more cells than the other rows, and "
            f"{first_line[prefix.end() :].strip(BLANK_CHARACTERS)[:80]!r} is not read; specify "
            f"header_rows={len(header) + 1} if the line is not a sample"
        )

    rows = read_rows(text, header, layout, footer_rows)
    _validate_repeated_names(text, rows, header, headings, layout)
    empty_rows = _find_empty_rows(rows, header, layout)
    if footer_rows is None:
        if _ends_with_totals(rows.table, layout):
            notes["total row"] = (
                f"line {rows.line_numbers[-1]} holds the column sums, and is skipped; specify "
                f"footer_rows={rows.footer_rows} if it is a sample"
            )
            rows = rows._replace(
                table=rows.table[:-1],
                line_numbers=rows.line_numbers[:-1],
                footer_rows=rows.footer_rows + 1,
            )
        elif _ends_with_truncated_number(text, rows, layout):
            raise InputError(
                f"{create_row_error(text, rows.line_numbers[-1], layout)} If its last number is "
                "complete, pass footer_rows=0."
            )
    columns, first_timestamp = _create_columns(rows.table, headings, layout)
    for column, cell in zip(columns, split_cells(first_line, layout.separator), strict=False):
        column.resolution = 10.0 ** -len("".join(_DECIMALS.findall(cell)))
    return TextTable(columns, header, rows, empty_rows, first_timestamp, notes)


# --- Columns ---


def _create_columns(
    table: pd.DataFrame, headings: list[ColumnHeading], layout: TextLayout
) -> tuple[list[Column], str]:
    """Return the columns, and the first timestamp."""
    columns = []
    first_timestamp = ""
    for label, column_type, (name, unit) in zip(table, layout.column_types, headings, strict=True):
        if column_type == NUMBER:
            columns.append(Column(name, table[label].to_numpy(), unit))
        elif column_type == TIMESTAMP:
            timestamps = _join_timestamp_cells(table, label)
            first_timestamp = timestamps.iloc[0]
            columns.append(Column(name or "time", parse_timestamps(timestamps), "s"))
        else:
            columns.append(Column(name, _parse_sparse_column(table[label], layout), unit))
    return columns, first_timestamp


def _join_timestamp_cells(table: pd.DataFrame, label: str) -> pd.Series:
    """Return a timestamp column, with the date, and the AM or PM, that other columns hold."""
    first_row = table.iloc[0].map(str)
    if DATE.search(first_row[label]):
        return table[label]
    date_labels = list(compress(table, map(DATE.fullmatch, first_row)))
    meridiem_labels = list(compress(table, map(_MERIDIEM.fullmatch, first_row)))
    parts = map(table.get, [*date_labels[:1], label, *meridiem_labels[:1]])
    return reduce(lambda left, right: left + " " + right, parts)


def _parse_sparse_column(column: pd.Series, layout: TextLayout) -> np.ndarray:
    """Return floats if all non-empty cells are numbers, and otherwise the text."""
    column = column.fillna("").str.strip()
    number_or_missing = re.compile(f"{layout.number_pattern}|{MISSING_VALUE}|-*")
    if not all(map(number_or_missing.fullmatch, column.unique())):
        return column.to_numpy(object)
    normalized = column.str.replace(layout.thousands, "").str.replace(layout.decimal, ".")
    return pd.to_numeric(normalized, errors="coerce").to_numpy(float, na_value=np.nan)


# --- The first and the last row ---


def _is_outlier(value: float, others: np.ndarray) -> bool:
    if others.dtype != float or len(others) < _MIN_COMPARED_ROWS:
        return False
    low, high = others.min(), others.max()
    return bool(0 < _OUTLIER_RATIO * (high - low) / 2 < abs(value - (low + high) / 2))


def _starts_with_outlier(column: Column) -> bool:
    return not column.name and _is_outlier(column.values[0], column.values[1:])


def _note_samples_in_header(table: TextTable, layout: TextLayout) -> None:
    """Add a note if a header line is written like a sample, and is within their range.

    pandas names an unnamed column 0, and a sine starts with 0. With several columns, the last
    header line is exempt: such numbers are column names.
    """
    samples = table.columns[layout.column_types.index(NUMBER)].values
    lines = list(filter(layout.complete_row.line.match, table.header[:-1]))
    if len(table.columns) == 1:
        lines += table.header[-1:]
    low, high = samples.min(), samples.max()
    for line in reversed(lines):
        cell = "".join(layout.split_numeric_cells(line)[:1])
        values = parse_number_by_decimal_mark(_WORDS_AROUND_SAMPLE.sub(r"\1", cell))
        if low <= values.get(layout.decimal, np.nan) <= high:
            table.note_skipped_line(table.header.index(line))


def _ends_with_totals(table: pd.DataFrame, layout: TextLayout) -> bool:
    """Return whether the last row is the sum of the others, and exceeds them in some column."""
    columns = [table[label].to_numpy() for label in layout.get_numeric_cells(list(table))]
    return (
        len(table) >= _MIN_COMPARED_ROWS
        and all(map(_ends_with_sum, columns))
        and any(map(_ends_with_maximum, columns))
    )


def _ends_with_sum(values: np.ndarray) -> bool:
    return math.isclose(values[-1], values[:-1].sum(), rel_tol=_TOTAL_TOLERANCE)


def _ends_with_maximum(values: np.ndarray) -> bool:
    return np.abs(values).argmax() == len(values) - 1


def _ends_with_truncated_number(text: str, rows: Rows, layout: TextLayout) -> bool:
    """Return whether an unterminated last row has lost decimals, digits or its exponent."""
    if rows.end_offset < len(text):
        return False
    tail = text[-HEAD_LENGTH:].split("\n")[-_TRUNCATION_CHECK_ROWS - 1 :]
    endings = re.findall(rf"(?m)^.*?([{layout.decimal}]\d+(?:[eE][-+]?\d+)?|)$", "\n".join(tail))
    lengths = list(map(len, endings))
    if lengths.count(lengths[0]) == _TRUNCATION_CHECK_ROWS and lengths[-1] < lengths[0]:
        return True
    # As if 2048 became 20, or 9.8e-05 became 9.8.
    last_column = rows.table.iloc[:, -1]
    last, others = last_column.iloc[-1], last_column.iloc[:-1].dropna().to_numpy()
    return _is_outlier(last, others) and bool(
        abs(last) < np.abs(others).min() or re.search("[eE]-", text)
    )


# --- Lines between the rows: blank lines, comments and repeated headers ---


def _find_empty_rows(rows: Rows, header: list[str], layout: TextLayout) -> list[Gap]:
    """Return the gaps where skipped lines may represent missing samples.

    With several columns, such a line is a row of empty cells. With one column it repeats the last
    header line, which may then mark a failed reading and not be a name. A blank line in a single
    column raises `InputError`, like any empty cell.
    """
    row_count = len(rows.line_numbers)
    lines_by_row = {row: lines for row, lines in rows.skipped_lines.items() if 0 < row < row_count}
    line_counts = Counter(map(len, lines_by_row.values()))
    if line_counts[1] + 1 == row_count >= _MIN_DOUBLE_SPACED_ROWS:
        return []

    gaps = []
    for row, lines in lines_by_row.items():
        texts = list(filter(_NON_BLANK.search, lines))
        if len(layout.column_types) > 1:
            # Empty rows around a comment or a repeated header are spacing.
            markers = []
            missing_rows = [line for line in lines if len(split_cells(line, layout.separator)) > 1]
        elif texts:
            markers = header[-1:]
            missing_rows = texts
        else:
            raise InputError(
                f"Line {rows.line_numbers[row] - len(lines)} is blank, so a sample of the only "
                "column is missing. Fill it in, or remove the line if no sample belongs there."
            )
        if missing_rows and set(texts) == set(markers):
            gaps.append(Gap(row, len(missing_rows)))
    return gaps


def _validate_repeated_names(
    text: str, rows: Rows, header: list[str], headings: list[ColumnHeading], layout: TextLayout
) -> None:
    """Raise `InputError` for concatenated files whose column names or units differ."""
    for line in sorted(set(rows.distinct_skipped_lines) - set(header)):
        cells = split_cells(line, layout.separator)
        is_name_row = classify_cells(cells).rstrip(EMPTY) == TEXT * len(headings)
        if is_name_row and split_unit(cells[0])[0] == headings[0].name:
            line_number = text.split("\n").index(line) + 1
            raise InputError(
                f"Line {line_number} has different column names than the header: "
                f"{format_list(cells)}. Save each recording in a separate file."
            )
