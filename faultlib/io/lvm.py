"""The headers of LabVIEW measurement files (LVM), whose rows are an ordinary text table.

A file has a file header, and segments that each may have a header. A header line holds a tag and,
in a segment header, a value in the column of each channel. An X column, named X_Value, precedes
each channel, or only the first; it is empty if X_Columns is No. The headers are recognized by
their content, since such files are often named .txt.
"""

import re
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.validation import InputError, format_list
from faultlib.io.channels import declare_abscissa
from faultlib.io.content import METADATA, TIME, BlockStart, Column, FileContent, Role
from faultlib.io.text_header import find_start_time, join_header_lines, parse_header_metadata
from faultlib.io.text_layout import EMPTY, TextLayout, split_cells
from faultlib.io.text_table import TextTable

_X_COLUMN_NAME = "X_Value"
_COLUMN_NAMES_LINE = re.compile(
    rf'(?s)\*\*\*End_of_Header\*\*\*.*?\n"?{_X_COLUMN_NAME}"?(?P<separator>[\t,;])'
)
# The declared mark counts if the first row uses it. A spreadsheet may have converted the rows.
_DECIMAL_SEPARATOR = re.compile(
    rf"Decimal_Separator.([.,])(?s:.*?)\n{_X_COLUMN_NAME}(?!\1).*\n.*\d\1\d"
)
# The tags that are applied to each channel, and so are no metadata of the file.
_CHANNEL_TAG_LINE = re.compile(r"(?m)^\W*(Delta_X|X_Dimension|[XY]_Unit_Label)\b.*")
# LabVIEW writes 19 decimals of a second, of which 6 are kept.
_TIMESTAMP_DTYPE = f"U{len('2024/03/01 12:00:00.000000')}"
# LabVIEW writes this Delta_X for an array without timing information.
_PLACEHOLDER_STEP = 1


def parse_declared_options(head: str) -> dict[str, Any]:
    """Return the layout keywords that an LVM header in ``head`` declares; none for other text."""
    match = _COLUMN_NAMES_LINE.search(head)
    if not match:
        return {}
    options = {"header_rows": head.count("\n", 0, match.end()) + 1, "separator": match["separator"]}
    return options | dict(zip(["decimal"], _DECIMAL_SEPARATOR.findall(head), strict=False))


class _SegmentHeaders:
    """The values of each tag in the segment headers, as arrays of shape (segment, column)."""

    def __init__(self, blocks: list[list[str]], separator: str, column_count: int) -> None:
        self._separator = separator
        self._empty_row = [""] * column_count
        self._headers = list(map(self._parse_header, blocks))

    def _parse_header(self, lines: list[str]) -> dict[str, list[str]]:
        """The Date and Time of the first segment replace those of the file header."""
        cells_by_tag = {}
        for line in lines:
            tag, *cells = split_cells(line, self._separator) + self._empty_row
            cells_by_tag[tag] = ["", *cells[: len(self._empty_row) - 1]]
        return cells_by_tag

    def get_texts(self, tag: str) -> np.ndarray:
        return np.array([header.get(tag, self._empty_row) for header in self._headers])

    def get_numbers(self, tag: str) -> np.ndarray:
        """Return the numbers, with 0 for an empty cell."""
        texts = np.char.replace(self.get_texts(tag), ",", ".")
        return np.nan_to_num(pd.to_numeric(texts.ravel(), errors="coerce")).reshape(texts.shape)

    def get_starts(self) -> np.ndarray:
        """Return the time of each channel's first sample in s: a Unix time if the file has dates.

        Date and Time include X0, so X0 counts only where they repeat those of the first channel.
        """
        texts = np.char.add(np.char.add(self.get_texts("Date"), " "), self.get_texts("Time"))
        texts = np.char.replace(texts, ",", ".").astype(_TIMESTAMP_DTYPE)
        times = pd.to_datetime(texts.ravel(), errors="coerce", format="ISO8601").to_numpy()
        seconds = (times.reshape(texts.shape) - np.datetime64(0, "s")) / np.timedelta64(1, "s")
        # A waveform without a start time has LabVIEW's epoch, 1904.
        seconds = np.where(seconds > 0, seconds, np.nanmax(seconds[0], initial=0))
        offsets = self.get_numbers("X0")
        return np.where(seconds == seconds[0, 1], seconds + offsets - offsets[0, 1], seconds)

    def get_sample_counts(self) -> np.ndarray:
        """Return Samples. An X column has the count of the channel that follows it."""
        counts = self.get_numbers("Samples").astype(int)
        return np.where(self.get_texts("Samples") == "", np.roll(counts, -1, axis=1), counts)


def mark_short_channels(layout: TextLayout, head: list[str]) -> TextLayout:
    """Make the channels sparse that have fewer samples than a segment has rows."""
    types = list(layout.column_types)
    header = head[: layout.header_rows]
    counts = _SegmentHeaders([header], layout.separator, len(types)).get_sample_counts()[0]
    return replace(layout, column_types="".join(np.where(counts < counts.max(), EMPTY, types)))


def create_content(table: TextTable, separator: str) -> FileContent:
    """Apply the segment headers to the columns of ``table``."""
    blocks = table.get_header_blocks()
    first_rows = np.array(list(blocks))
    headers = _SegmentHeaders(list(blocks.values()), separator, len(table.columns))
    counts = headers.get_sample_counts()
    segment_lengths = counts.max(axis=1).clip(1)
    # The offset of each row in its segment. With Multi_Headings No, one header serves all segments.
    row_counts = np.diff(first_rows, append=len(table.rows.line_numbers))
    offsets = np.arange(row_counts.sum()) - first_rows.repeat(row_counts)
    offsets %= segment_lengths.repeat(row_counts)
    table.note_missing_rows(segment_lengths[-1], offsets[-1] + 1)

    for column, column_counts, starts in zip(
        table.columns, counts.T, headers.get_starts().T, strict=True
    ):
        first_samples = first_rows
        if 0 < column_counts[0] < segment_lengths[0]:
            is_sample = (offsets < column_counts.repeat(row_counts)) | pd.notna(column.values)
            column.values = column.values[is_sample]
            first_samples = np.r_[0, np.cumsum(is_sample)][first_rows]
        column.start = float(starts[0])
        if np.ptp(starts):
            column.block_starts = list(map(BlockStart, first_samples.tolist(), starts.tolist()))
    _declare_axes(table.columns, headers)

    header = join_header_lines(table.header, separator)
    metadata = parse_header_metadata(_CHANNEL_TAG_LINE.sub("", header))
    return table.create_content(metadata, find_start_time(header))


def _declare_axes(columns: list[Column], headers: _SegmentHeaders) -> None:
    """Set the step, the unit and the X column of each channel."""
    steps = headers.get_numbers("Delta_X")
    if np.any(steps != steps[0]):
        raise InputError(
            f"The segments differ in Delta_X: {format_list(np.unique(steps[steps > 0]).tolist())}. "
            "Save each recording in a separate file."
        )
    steps = np.where(steps[0] == _PLACEHOLDER_STEP, 0, steps[0]).tolist()
    dimensions = headers.get_texts("X_Dimension")[0].tolist()
    x_units = headers.get_texts("X_Unit_Label")[0].tolist()
    units = headers.get_texts("Y_Unit_Label")[0].tolist()
    x_index = 0
    for index, column in enumerate(columns):
        if column.name == _X_COLUMN_NAME:
            x_index = index
            column.unit = x_units[index + 1]
            column.role = Role(METADATA, "empty or incomplete X column")
            continue
        declare_abscissa(column, dimensions[index], x_units[index], steps[index])
        column.unit = units[index] or column.unit
        # With X_Columns One, the X values are those of the first channel.
        x_sampling = steps[x_index + 1], len(columns[x_index].valid_values)
        if (steps[index], len(column.values)) == x_sampling:
            column.times = columns[x_index]
            column.times.role = Role(TIME, "X column")
