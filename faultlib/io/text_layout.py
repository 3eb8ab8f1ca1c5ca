"""The layout of a text table: separator, decimal mark, column types and first data row.

General CSV sniffers fail on the long headers of instruments and on decimal commas. This module
locates the numeric block first, and chooses the separator under which that block is most regular.
"""

import csv
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain, filterfalse, takewhile
from typing import NamedTuple

from faultlib.core.validation import InputError
from faultlib.io.options import ReadOptions

# --- Cells and rows ---

# The type of a cell or a column. Each is one letter, so that the types of a row are a string.
NUMBER = "n"
TIMESTAMP = "s"
EMPTY = "e"
TEXT = "t"
# What numpy, pandas and spreadsheets write for a missing number.
MISSING_VALUE = r"(?i:[-+]?(?:nan|inf|∞)|#?n/a|null|#\S+!)"
# A line that consists of these characters has only empty cells.
BLANK_CHARACTERS = ' \t,;|"'
BLANK_OR_COMMENT = re.compile(rf"[{BLANK_CHARACTERS}]*$|\s*# ")

# 12, -1.5, 1,5e-3 and 1,234.5, with either decimal mark.
_ANY_NUMBER = r"[-+]?(?:\d+(?:[.,]\d{3})*(?:[.,]\d+|\.)?|[.,]\d+)(?:[eE][-+]?\d+)?"
# 1 234.5, (1.5) and 1.5- cause an error. As text, their column would be ignored silently.
_UNSUPPORTED_NUMBER = r"[-+]?\d{1,3}(?:[ \xa0']\d{3})+[.,]?\d*|\(\d[\d.,]*\)|\d[\d.,]*-"
# A time of day, with an optional date before it and an optional AM, PM or time zone after it.
_TIMESTAMP = r"[-\w./ ]*\d:\d\d(?::\d\d)?(?:[.,]\d+)?(?: ?(?:[A-Za-z]++|[-+]\d\d(?::?\d\d)?))*"
_CELL_TYPE = re.compile(
    rf"(?P<{NUMBER}>{_ANY_NUMBER}|{_UNSUPPORTED_NUMBER})$"
    rf"|(?P<{TIMESTAMP}>{_TIMESTAMP})$"
    rf"|(?P<{EMPTY}>)$"
    rf"|(?P<{TEXT}>)"
)

# A line next to the complete rows is a malformed row, or part of the header or the footer. The
# kinds of its cells in the numeric columns decide which, again with one letter for each.
_FAILED_READING = (
    r"(?i:\W*(?:err(?:or)?(?:\W*\d+)?|(?:over|under)[ _-]?(?:load|flow|range)?|ov(?:f|l|ld|r)|ol"
    r"|out of range|invalid|missing|no data|none|na)\W*|#\w+\?|\?+)"
)
_CELL_KIND = re.compile(
    rf"(?P<v>[-+]?\d*[.,]\d[-+\d.,eE]*|[-+]?\d*[.,]\d+\D*|{MISSING_VALUE})$"  # a value
    rf"|(?P<f>{_FAILED_READING})$"  # a failed reading
    r"|(?P<i>[-+]?\d+\.?(?:[eE][-+]?\d+)?)$"  # an integer
    r"|(?P<p>[-+\d.,eE]*|\D*\d+[.,]\d+\D*)$"  # part of a number, or words around a decimal number
    r"|(?P<n>.*(?<!\w)\d)"  # a label with a number
    r"|(?P<w>)"  # a label of words
)
# A line with a label holds metadata, such as "dt,0.001", and so does "Overload,0".
_MALFORMED_ROW = re.compile("[vfip]*v[vfip]*|[fp]*f[fp]*")
# As the first line or in the footer, an integer may start a truncated row.
_MALFORMED_OUTER_ROW = re.compile(f"{_MALFORMED_ROW.pattern}|i[vfip]*")
# Directly below the column names, only a label followed by integers is metadata.
_MALFORMED_FIRST_ROW = re.compile(f"{_MALFORMED_ROW.pattern}|.*v.*|[^w]*i.*")
# How pandas writes a missing value in a single column, or a number whose quote is not closed.
_INVALID_QUOTES = re.compile(r'^""$|"[-+\d][^"]*$')
# Next to rows that start with a timestamp: a line that also does, or has only failed readings.
_MALFORMED_TIMED_ROW = re.compile(rf'[-\d./ T"]*\d:\d\d|(?>{_FAILED_READING})+$')


def split_cells(line: str, separator: str) -> list[str]:
    """Return the cells of a line, without quotes and padding."""
    if separator == " ":
        line = " ".join(line.split())
    row = next(csv.reader([line], delimiter=separator, skipinitialspace=True), [])
    return list(map(str.strip, row))


def classify_cells(row: list[str], classes: re.Pattern[str] = _CELL_TYPE) -> str:
    """Return a letter for each cell: `NUMBER`, `TIMESTAMP`, `EMPTY` or `TEXT` by default.

    >>> classify_cells(["12:00:00.5", "-1,5e-3", "", "ok"])
    'snet'
    """
    return "".join(str(match.lastgroup) for match in map(classes.match, row) if match)


def _get_required_types(types: str) -> str:
    """Return ``types`` up to the last number or timestamp. The cells after that are optional."""
    return types.rstrip(EMPTY + TEXT)


class RowPatterns(NamedTuple):
    """The regular expressions for a row: all its line, its start, and a start with more numbers."""

    line: re.Pattern[str]
    prefix: re.Pattern[str]
    overfull_prefix: re.Pattern[str]


@dataclass(frozen=True)
class TextLayout:
    """The format of the data rows of a text file.

    Attributes
    ----------
    separator : str
        One character. A space stands for any run of spaces and tabs.
    column_types : str
        A letter for each column, as from `classify_cells`. An `EMPTY` column is sparse.
    decimal : str
        The decimal mark, "." or ",". The other of the two may separate thousands.
    header_rows : int
        The number of lines above the first data row.
    is_decimal_assumed : bool
        Whether each comma could also separate thousands, as in 2,048.
    """

    separator: str
    column_types: str
    decimal: str = "."
    header_rows: int = 0
    is_decimal_assumed: bool = field(default=False, repr=False)

    @property
    def thousands(self) -> str:
        """The thousands separator."""
        return ".,".replace(self.decimal, "")

    def get_numeric_cells(self, row: list[str]) -> list[str]:
        """Return the cells of ``row`` in the numeric columns; fewer if the row is short."""
        typed_cells = zip(row, self.column_types, strict=False)
        return [cell for cell, column_type in typed_cells if column_type == NUMBER]

    def split_numeric_cells(self, line: str) -> list[str]:
        """Split ``line``, and return the cells in the numeric columns."""
        return self.get_numeric_cells(split_cells(line, self.separator))

    def is_malformed_row(self, line: str, previous_line: str | None = None) -> bool:
        """Return whether a line next to the complete rows is a row with a missing or invalid cell.

        ``previous_line`` is None for the first line of the file and for lines below the data.
        """
        if self.column_types[0] == TIMESTAMP and re.match(r'"?\w', line):
            return bool(_MALFORMED_TIMED_ROW.match(line))
        if previous_line is None:
            pattern = _MALFORMED_OUTER_ROW
        elif re.fullmatch(f"{TEXT}{{2,}}", classify_cells(self.split_numeric_cells(previous_line))):
            pattern = _MALFORMED_FIRST_ROW
        else:
            pattern = _MALFORMED_ROW
        cells = self.split_numeric_cells(_INVALID_QUOTES.sub("nan", line))
        return bool(pattern.fullmatch(classify_cells(cells, _CELL_KIND)))

    @cached_property
    def number_pattern(self) -> str:
        """The regular expression for one number, with or without thousands separators."""
        return self._build_number_pattern(rf"\d++|\d{{1,3}}(?:[{self.thousands}]\d{{3}})+")

    @cached_property
    def complete_row(self) -> RowPatterns:
        """The patterns of a data row without missing values."""
        return self._compile_row_patterns(self._numeric_cell)

    @cached_property
    def row(self) -> RowPatterns:
        """The patterns of a data row, possibly with missing values."""
        missing_cell = f'{MISSING_VALUE}|"{MISSING_VALUE}"|""|'
        return self._compile_row_patterns(f"(?:{self._numeric_cell}|{missing_cell})")

    @property
    def _numeric_cell(self) -> str:
        unquoted = self.number_pattern
        if self.separator == self.thousands:
            unquoted = self._build_number_pattern(r"\d++")
        return f'(?:{unquoted}|"{self.number_pattern}")'

    def _build_number_pattern(self, integer: str) -> str:
        decimal = re.escape(self.decimal)
        return rf"[-+]?(?:(?:{integer})(?:{decimal}\d*+)?|{decimal}\d+)(?:[eE][-+]?\d+)?"

    def _compile_row_patterns(self, numeric_cell: str) -> RowPatterns:
        """Return the patterns of a row whose numeric cells match ``numeric_cell``.

        The quantifiers are possessive, so that a line that does not match fails in linear time.
        """
        separators = re.escape(self.separator)
        padding = "[" + " \t".replace(self.separator, "") + "]*+"
        delimiter = padding + separators + padding
        if self.separator == " ":
            separators, padding, delimiter = r" \t", r"[ \t]*+", r"[ \t]++"

        text = rf'(?:"[^"\n]*+")++|(?!")[^{separators}\n]*+'
        patterns = {
            NUMBER: numeric_cell,
            TIMESTAMP: rf"(?=[^{separators}\n]*\d:\d)(?:{text})",
            EMPTY: f"(?:{text})",
            TEXT: f"(?:{text})",
        }
        required_cells = list(map(patterns.__getitem__, _get_required_types(self.column_types)))
        if self.column_types[0] == EMPTY:  # text there is the key of a header line
            required_cells[0] = f"{self._numeric_cell}?"
        optional_count = len(self.column_types) - len(required_cells)
        optional_cells = f"(?:{delimiter}(?:{text})){{0,{optional_count}}}+"
        cells = padding + delimiter.join(required_cells) + optional_cells

        # Cells after the last column may hold comments, but no numbers, which would be lost.
        end_of_cell = rf"(?={delimiter}|[ \t]*$)"
        extra_number = f"(?:{self._numeric_cell}|{_UNSUPPORTED_NUMBER}){end_of_cell}"
        comments = f"(?:{delimiter}(?!{extra_number})(?:{text}))*+"
        not_blank = rf'(?:(?=""$)|(?![{BLANK_CHARACTERS}]*+$))'
        line = rf"{not_blank}{cells}{comments}[ \t]*$"
        prefix = cells + end_of_cell
        return RowPatterns(re.compile(line), re.compile(prefix), re.compile(f"(?!{line}){prefix}"))


# --- Detecting the layout ---

# The layout is detected from this many characters at the start of the file.
HEAD_LENGTH = 2**16
# In order of priority. The comma is last because it may be a decimal mark.
_SEPARATORS = "\t;| ,"
# About this many lines are sampled, so that a few irregular ones do not determine the layout.
_SAMPLED_LINE_COUNT = 24
# They are the numeric ones among this many lines, most of which may belong to the header.
_CANDIDATE_LINE_COUNT = 256
# A separator is a candidate if it matches this fraction of the lines that the best one matches.
_MIN_MATCH_FRACTION = 0.7
# A line of integers is compared with this many following lines to decide if it is a data row.
_COMPARED_LINE_COUNT = 8
# Fractional parts start with any digit; ADC counts have fewer distinct leading digits than this.
_MIN_LEADING_DIGITS = 5

_STARTS_WITH_NUMBER = re.compile(r"[\s\",;|]*[-+]?[.,]?\d")
_INTEGER = re.compile(r"[-+]?\d+([eE].*)?")
# No integer is written 05 or -0, but the two parts of -0,05 are.
_DECIMAL_FRAGMENT = re.compile(r"0\d+.*|-0")
_THOUSANDS_GROUPING = re.compile(r"[-+]?[1-9]\d{0,2}([.,])\d{3}(\1\d{3})*")
_LAST_MARK = re.compile(r"(?m)([.,])[^.,\n]*$")


class _SeparatorFit(NamedTuple):
    """The result of splitting the sampled lines at one separator.

    Attributes
    ----------
    layout : TextLayout
        The separator, and the cell types of most lines.
    match_count : int
        The number of lines that have those types.
    text_cell_count : int
        The number of text cells in such a line. A wrong separator leaves numbers joined as text.
    numbers : list of str
        The numeric cells of those lines, in row-major order.
    """

    layout: TextLayout
    match_count: int
    text_cell_count: int
    numbers: list[str]


def detect_layout(lines: list[str], options: ReadOptions) -> TextLayout:
    """Detect the layout from the first ``lines`` of a text. Values in ``options`` take precedence.

    >>> detect_layout(["Pump 3", "t;acc", "0,0;1,25", "0,1;-0,5"], ReadOptions())
    TextLayout(separator=';', column_types='nn', decimal=',', header_rows=2)
    """
    body = list(filter(str.strip, lines[options.header_rows :]))
    candidates = _select_evenly(body, _CANDIDATE_LINE_COUNT)
    numeric_lines = list(filter(_STARTS_WITH_NUMBER.match, candidates)) or candidates
    sample = _select_evenly(numeric_lines, _SAMPLED_LINE_COUNT)
    separators = options.separator or _SEPARATORS
    fit, *other_fits = _rank_separators(sample, separators)
    if not fit.numbers:
        raise InputError(
            f"The file starts with {lines[0][:60]!r}. In its first {HEAD_LENGTH:,} characters, the "
            "lines below the header have no numbers, or are blank. Check the file and header_rows."
        )
    # A row such as 12,345 holds two integers or one decimal number.
    if other_fits and fit.layout.separator == "," and all(map(_INTEGER.fullmatch, fit.numbers)):
        header = list(takewhile(lambda line: not _STARTS_WITH_NUMBER.match(line), lines))
        if (options.decimal or _resolve_comma(fit, other_fits[0], header)) == ",":
            fit = other_fits[0]

    layout = (
        replace(fit.layout, decimal=options.decimal)
        if options.decimal
        else _detect_decimal_mark(fit)
    )
    if layout.column_types == NUMBER:
        layout = _detect_sparse_separator(layout, body, separators)
    if options.header_rows is None:
        return replace(layout, header_rows=_count_header_rows(lines, layout, sample[-1]))
    return replace(layout, header_rows=options.header_rows)


def _select_evenly(lines: list[str], min_count: int) -> list[str]:
    return lines[:: max(1, len(lines) // min_count)]


def _rank_separators(sample: list[str], separators: str) -> list[_SeparatorFit]:
    """Sort by the fewest text cells and then the most columns, with the irregular fits last."""
    # All separators that occur in no line give the same single column. The first represents them.
    characters = {separators[0], *"".join(sample)}
    fits = [_fit_separator(sample, char) for char in separators if char in characters]
    min_match_count = _MIN_MATCH_FRACTION * max(fit.match_count for fit in fits)
    return sorted(
        fits,
        key=lambda fit: (
            fit.match_count < min_match_count,
            fit.text_cell_count,
            -len(fit.layout.column_types),
        ),
    )


def _fit_separator(sample: list[str], separator: str) -> _SeparatorFit:
    """Split ``sample`` at ``separator``, and find the most common types of the numeric lines."""
    rows_by_types = defaultdict(list)
    row_types = []
    for line in sample:
        row = split_cells(line, separator)
        row_types.append(classify_cells(row))
        rows_by_types[_get_required_types(row_types[-1])].append(row)
    common_types = max(
        rows_by_types, key=lambda types: (NUMBER in types, len(rows_by_types[types])), default=""
    )
    layout = TextLayout(separator, common_types)

    # A matching line has a number. Its other numeric cells may be empty, in sparse columns.
    sparse_types = re.compile(
        f"(?=.*{NUMBER})" + common_types.replace(NUMBER, f"[{NUMBER}{EMPTY}]")
    )
    matching_types = list(filter(sparse_types.match, row_types))
    text_cell_count = "".join(matching_types[-1:]).count(TEXT)
    numbers = list(chain.from_iterable(map(layout.get_numeric_cells, rows_by_types[common_types])))
    return _SeparatorFit(layout, len(matching_types), text_cell_count, numbers)


def _resolve_comma(comma_fit: _SeparatorFit, other_fit: _SeparatorFit, header: list[str]) -> str:
    """Return the decimal mark of rows that the comma splits into integers, or raise an error."""
    numbers = comma_fit.numbers
    is_other_regular = other_fit.match_count >= _MIN_MATCH_FRACTION * comma_fit.match_count
    may_be_decimal = is_other_regular and not other_fit.text_cell_count
    if any(map(_DECIMAL_FRAGMENT.fullmatch, numbers)):
        if may_be_decimal:
            return ","
        raise InputError(
            "The comma appears to be both the decimal mark and the separator. Save the file with "
            "semicolons or tabs, or pass separator='comma' if all numbers are integers."
        )

    first_column = list(map(float, numbers[:: len(comma_fit.layout.column_types)]))
    is_counter = first_column == sorted(set(first_column))
    last_header_line = "\n".join(header).rstrip(", \n").rpartition("\n")[2]
    name_count = len(split_cells(last_header_line, ","))
    if not may_be_decimal or is_counter or name_count > 1:
        return "."
    # A single name may also be a title above two columns of ADC counts.
    if name_count and len({number[0] for number in numbers[1::2]}) >= _MIN_LEADING_DIGITS:
        return ","
    raise InputError(
        f"{','.join(numbers[:2])} could be one number with a decimal comma, or two columns. "
        "Pass decimal='comma' or separator='comma'."
    )


def _detect_decimal_mark(fit: _SeparatorFit) -> TextLayout:
    """Set the most common last mark. Numbers like 1,234 count only if there are no others."""
    layout = fit.layout
    marks = _LAST_MARK.findall("\n".join(filterfalse(_THOUSANDS_GROUPING.fullmatch, fit.numbers)))
    if not marks:
        text = "\n".join(fit.numbers)
        marks = _LAST_MARK.findall(text)
        layout = replace(layout, is_decimal_assumed="," in marks)
        # Three decimals in every number are common. But next to 987, 1,234 may be an integer.
        if match := re.match(r"(?ms)(?=.*^-?\d{3}$).*?^([^\n]*[.,][^\n]*)", text):
            raise InputError(
                f"In {match[1]} the separator could mark thousands or decimals. Pass "
                "decimal='point' or decimal='comma'."
            )
    mark, _ = Counter([*marks, "."]).most_common(1)[0]
    return replace(layout, decimal=mark)


def _detect_sparse_separator(layout: TextLayout, lines: list[str], separators: str) -> TextLayout:
    """For a single column, detect a sparse second column that has no separator when empty."""
    other_lines = list(filterfalse(layout.complete_row.line.match, lines))
    for separator in separators.replace(layout.decimal, ""):
        two_columns = TextLayout(separator, NUMBER + NUMBER, layout.decimal)
        if len(list(filter(two_columns.complete_row.line.match, other_lines))) > 1:
            return replace(layout, separator=separator)
    return layout


def _count_header_rows(lines: list[str], layout: TextLayout, example_line: str) -> int:
    """Return the number of lines above the first data row, which may be malformed."""
    header_rows = 0
    for index, (previous_line, line) in enumerate(zip([None, *lines], lines, strict=False)):
        if layout.complete_row.prefix.match(line):  # the first row may have extra cells
            next_lines = lines[index + 1 : index + 1 + _COMPARED_LINE_COUNT]
            if not _is_numeric_header(line, next_lines, layout):
                return header_rows
            header_rows = index + 1
        # A malformed first row must raise an error, and not be skipped as part of the header.
        elif not layout.is_malformed_row(line, previous_line):
            header_rows = index + 1
    raise InputError(
        f"The numeric rows have no consistent layout, as in {example_line[:60]!r}. Check "
        "separator, decimal and header_rows, and save the file without thousands separators."
    )


def _is_numeric_header(line: str, next_lines: list[str], layout: TextLayout) -> bool:
    """Return whether a line that matches the layout holds a count, a rate or column numbers."""
    cells = layout.split_numeric_cells(line)
    if TIMESTAMP in layout.column_types or re.search(f"[{layout.decimal}eE]", "".join(cells)):
        return False
    next_lines = list(filterfalse(BLANK_OR_COMMENT.match, next_lines))
    if not all(map(layout.row.prefix.match, next_lines[:-1])):  # the last may be a footer
        return True

    # Integers can be distinguished from the samples only if all samples have decimals.
    samples = list(filter(None, chain.from_iterable(map(layout.split_numeric_cells, next_lines))))
    integer_parts = re.findall(rf"(\d*)[{layout.decimal}]", " ".join(samples))
    if len(integer_parts) < max(len(samples), 1):
        return False
    values = [int(cell.replace(layout.thousands, "")) for cell in cells]
    are_column_numbers = values in (list(range(len(values))), list(range(1, len(values) + 1)))
    return are_column_numbers or max(map(abs, values)) >= 10 ** (max(map(len, integer_parts)) + 1)
