"""The cells of a manifest, from delimited text or from the first sheet of a workbook."""

import csv
import io
import re
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from datetime import timedelta
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from faultlib.core.files import SPREADSHEET_ERROR, read_text, unescape_formula
from faultlib.core.validation import InputError

# Only a workbook has numbers. Its dates become ISO text, which has one interpretation.
Cell = str | int | float

FILE_HEADING = r"file(?:[ _-]?(?:name|path))?|path"
# The heading of the file column. The groups are the delimiters before and after it.
_HEADER_PATTERN = re.compile(
    rf'(?:^|([,;\t]))[ "\xa0]*(?:{FILE_HEADING})[ "\xa0]*(?:([,;\t])|$)', re.I | re.M
)


class Table(NamedTuple):
    """The header of a manifest and the rows below it.

    Attributes
    ----------
    headings : list of str
    rows : dict
        The cells of each row by line number, with "" for an empty cell and None for a formula that
        has no stored value. `clean_cell` validates one.
    delimiter : str
        For a workbook a tab, which separates the cells of pasted text.
    is_quoted : bool
        Whether every heading is in quotes.
    """

    headings: list[str]
    rows: dict[int, list[Any]]
    delimiter: str
    is_quoted: bool


def is_workbook(path: Path) -> bool:
    """Return whether ``path`` has the suffix of a workbook."""
    return path.suffix.lower() == ".xlsx"


def read_table(path: Path) -> Table:
    """Read a table, without title rows, empty rows, comments and repetitions of the header."""
    try:
        table = _read_workbook(path) if is_workbook(path) else _parse_text(read_text(path))
    except Exception as error:  # a corrupt workbook fails in zipfile, the XML parser or openpyxl
        raise InputError(f"Not a readable manifest: {error}") from error
    rows = {}
    for line_number, cells in table.rows.items():
        texts = _strip_cells(cells)
        if any(texts) and texts != table.headings and not texts[0].startswith("# "):
            rows[line_number] = cells
    return table._replace(rows=rows)


def clean_cell(cell: Cell | None, heading: str, is_literal: bool) -> Cell:
    """Return a cell without padding and formula escape. Raise `InputError` if it has no value.

    If ``is_literal``, the text of a spreadsheet error is a value.
    """
    if cell is None:
        raise InputError(
            f"The {heading!r} cell is a formula with no stored value. Open the workbook in a "
            "spreadsheet application and save it, or type the value."
        )
    if not isinstance(cell, str):
        return cell
    if SPREADSHEET_ERROR.fullmatch(text := cell.strip()) and not is_literal:
        raise InputError(
            f"The {heading!r} cell is the spreadsheet error {text}. Correct it, or empty it."
        )
    return unescape_formula(text)


def split_at_header(text: str) -> tuple[int, str, list[str]]:
    """Return the header's line number, its delimiter, and the lines from the header on."""
    text = re.sub(r"\r\n?", "\n", text)
    # A title such as "File" also matches, so a match with a delimiter takes precedence.
    matches = _HEADER_PATTERN.finditer(text)
    header = max(matches, key=lambda match: any(match.groups()), default=None)
    if header is None:
        raise InputError(
            "there is no 'file' column. Start it (a workbook's first sheet) with headings such as "
            "file,label,fs"
        )
    line_index = text.count("\n", 0, header.start())
    delimiter = "".join(header.groups(""))[:1] or ","
    return line_index + 1, delimiter, io.StringIO(text).readlines()[line_index:]


def _strip_cells(cells: Iterable[Any]) -> list[str]:
    return [str(cell).strip() for cell in cells]


def _parse_text(text: str) -> Table:
    header_line, delimiter, lines = split_at_header(text)
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))  # an export's metadata may be long
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
    headings = _strip_cells(next(reader))
    rows = {}
    for cells in reader:
        line_number = header_line + reader.line_num - 1
        if any(_strip_cells(cells[len(headings) :])):
            raise InputError(
                f"line {line_number} has {len(cells)} cells under {len(headings)} headings. "
                f"Put quotes around a cell that contains {delimiter!r}."
            )
        rows[line_number] = cells
    if "\n" in "".join(_strip_cells(chain.from_iterable(rows.values()))):
        _validate_quotes(lines, delimiter)
    return Table(headings, rows, delimiter, lines[0].count('"') >= 2 * len(headings))


def _validate_quotes(lines: list[str], delimiter: str) -> None:
    """Raise `InputError` for an unclosed quote, which joins the following rows into one cell."""
    try:
        list(csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True))
    except csv.Error as error:
        raise InputError(
            'a cell starts with a quote that is not closed. Close it; an inner quote is written "".'
        ) from error


def _read_workbook(path: Path) -> Table:
    import openpyxl
    from openpyxl.cell.read_only import EMPTY_CELL

    # openpyxl loads either the formulas or their stored values.
    formula_sheet = openpyxl.load_workbook(path, keep_links=False).worksheets[0]
    column_count = formula_sheet.max_column
    rows: dict[int, list[Any]] = defaultdict(lambda: [""] * column_count)
    with closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook:
        value_sheet = workbook.worksheets[0]
        value_sheet.reset_dimensions()  # some applications write wrong ones
        for cell in chain.from_iterable(value_sheet.rows):
            if cell is not EMPTY_CELL and (value := _convert_cell(cell, formula_sheet)) != "":
                rows[cell.row][cell.column - 1] = value

    lines = ["\t".join(_strip_cells(cells)).replace("\n", " ") for cells in rows.values()]
    header_index = split_at_header("\n".join(lines))[0] - 1
    (_, header_cells), *numbered_rows = list(rows.items())[header_index:]
    data_rows = dict(numbered_rows)
    for merged in formula_sheet.merged_cells.ranges:
        for row, column in merged.cells:
            # A row with no value of its own only adds height to the merged cells above it.
            if data_rows.keys() >= {row, merged.min_row}:
                data_rows[row][column - 1] = data_rows[merged.min_row][merged.min_col - 1]
    return Table(_strip_cells(header_cells), data_rows, "\t", is_quoted=False)


def _convert_cell(cell: Any, formula_sheet: Any) -> Cell | None:
    """Return the stored value of an openpyxl cell, or None for a formula that has none."""
    value = cell.value
    if value is None:
        # A formula whose result is an empty string has the stored type "str".
        data_types = formula_sheet.cell(cell.row, cell.column).data_type, cell.data_type
        return None if data_types == ("f", "n") else ""
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(value.total_seconds()), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return value if cell.data_type == "n" else str(value)
