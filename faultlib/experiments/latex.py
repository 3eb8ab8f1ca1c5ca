"""Export of tables to LaTeX."""

import re
import unicodedata
from collections.abc import Iterable, Mapping
from numbers import Integral, Real
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.files import escape_path, write_atomically
from faultlib.core.validation import InputError, validate_integer, validate_type
from faultlib.experiments.scoring import compare

_GREEK_NAMES = """alpha beta gamma delta epsilon zeta eta theta iota kappa lambda mu nu xi pi rho
    sigma tau upsilon phi chi psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"""
_RELATIONS = {"≤": "leq", "≥": "geq", "≈": "approx", "≠": "neq", "∞": "infty"}


def _get_greek_letter(name: str) -> str:
    case = "CAPITAL" if name.istitle() else "SMALL"
    return unicodedata.lookup(f"GREEK {case} LETTER {name.upper().replace('LAMBDA', 'LAMDA')}")


# pandas escapes only these special characters, and none of the three groups below.
_COMMANDS = {character: f"\\{character}" for character in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
}
# LaTeX's default font has other glyphs at these code points.
_MISSING_FROM_FONT = {
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    '"': "''",
    "`": r"\textasciigrave{}",
}
# At the start of a row, these would be read as options of the line break before it.
_OPTION_CHARACTERS = {"[": "{[}", "]": "{]}", "*": "{*}"}
# pdfLaTeX supports these only in math mode.
_MATH_SYMBOLS = (
    {"\N{MINUS SIGN}": "$-$"}
    | {character: f"$\\{command}$" for character, command in _RELATIONS.items()}
    | {_get_greek_letter(name): f"$\\{name}$" for name in _GREEK_NAMES.split()}
)
_ESCAPES = str.maketrans(_COMMANDS | _MISSING_FROM_FONT | _OPTION_CHARACTERS | _MATH_SYMBOLS)


def to_latex(
    table: Any,
    path: str | PathLike[str] | None = None,
    *,
    caption: str | None = None,
    label: str | None = None,
    digits: int = 3,
) -> str:
    r"""Format a table as LaTeX, for a document that loads the package ``booktabs``.

    All text, including the caption, is escaped and never interpreted as a command. A result's
    notes, such as that its data are simulated, are printed below the table.

    Parameters
    ----------
    table : DataFrame, Series, a result with a ``table``, or a dict that `compare` takes
    path : path, optional
        A file to write, for ``\input``.
    caption, label : str, optional
        If either is given, the ``tabular`` is wrapped in a floating ``table``.
    digits : int
        Decimal places of floating-point numbers. Text cells, as from `summarise`, are not rounded.

    Returns
    -------
    str

    Examples
    --------
    >>> print(to_latex(pd.DataFrame({"model": ["R&D_1"], "accuracy": [0.95321]})))
    \begin{tabular}{lr}
    \toprule
    model & accuracy \\
    \midrule
    R\&D\_1 & 0.953 \\
    \bottomrule
    \end{tabular}
    <BLANKLINE>
    """
    table = _convert_to_dataframe(table)
    lines = _format_tabular(table, validate_integer("digits", digits, 0))
    notes = list(table.attrs.get("notes", ()))
    if table.attrs.get("simulated"):
        notes.append("The data are simulated.")
    if notes:
        lines += [r"\par\smallskip", rf"{{\footnotesize {_escape_text(' '.join(notes))}\par}}"]
    if caption is not None or label is not None:
        lines = [
            r"\begin{table}",
            r"\centering",
            *_format_caption(caption, label),
            *lines,
            r"\end{table}",
        ]
    text = "\n".join(lines) + "\n"
    if path is not None:
        with write_atomically(Path(path).expanduser()) as temporary_path:
            temporary_path.write_text(text, encoding="utf-8")
    return text


def _convert_to_dataframe(table: Any) -> pd.DataFrame:
    if isinstance(table, Mapping):
        table = compare(table)
    elif isinstance(table, pd.Series):
        table = table.to_frame("" if table.name is None else table.name)
    elif not isinstance(table, pd.DataFrame):
        table = getattr(table, "table", table)
    validate_type(
        table, pd.DataFrame, "a table, such as fl.summarise(results) or fl.compare(scores)"
    )
    if table.columns.empty:
        raise InputError("The table has 0 columns; it needs at least 1.")
    return table


def _format_caption(caption: str | None, label: str | None) -> list[str]:
    lines = [rf"\caption{{{_escape_text(caption or '')}}}"]
    if label is not None:
        # A label is a key, which \ref must spell in the same way, so it cannot be escaped.
        if not all(character.isalnum() or character in ":-_./" for character in str(label)):
            raise InputError(f"label is {label!r}; use only letters, digits and ':-_./'.")
        lines.append(rf"\label{{{label}}}")
    return [*lines, r"\smallskip"]


def _format_tabular(table: pd.DataFrame, digits: int) -> list[str]:
    # An unnamed integer index is omitted.
    is_numbered = table.index.names == [None] and pd.api.types.is_integer_dtype(table.index)
    index_names = [] if is_numbered else list(table.index.names)
    row_headings = [[]] * len(table) if is_numbered else _format_headings(table.index)
    columns = [column for _, column in table.items()]
    cells = [_format_column(column, digits) for column in columns]
    alignment = ["l"] * len(index_names)
    alignment += ["r" if _is_numeric_column(column) else "l" for column in columns]

    header = []
    if table.columns.nlevels == 1 and table.columns.name is not None:
        title = rf"\multicolumn{{{len(columns)}}}{{l}}{{{_escape_text(table.columns.name)}}}"
        header.append([""] * len(index_names) + [title])
    for level in zip(*_format_headings(table.columns), strict=True):
        header.append([""] * len(index_names) + list(level))
    header[-1][: len(index_names)] = ["" if n is None else _escape_text(n) for n in index_names]
    body = [[*heading, *row] for heading, *row in zip(row_headings, *cells, strict=True)]
    return [
        rf"\begin{{tabular}}{{{''.join(alignment)}}}",
        r"\toprule",
        *map(_format_row, header),
        r"\midrule",
        *map(_format_row, body),
        r"\bottomrule",
        r"\end{tabular}",
    ]


def _format_headings(index: pd.Index) -> list[list[str]]:
    """Return each key's text by level. An outer level is blank if it repeats the previous key's."""
    headings = []
    previous: tuple[Any, ...] = ()
    for key in index if isinstance(index, pd.MultiIndex) else zip(index):
        texts = [_escape_text(part) for part in key]
        for level in range(len(key) - 1):
            if key[: level + 1] == previous[: level + 1]:
                texts[level] = ""
        headings.append(texts)
        previous = key
    return headings


def _format_column(column: pd.Series, digits: int) -> list[str]:
    cells = [_format_cell(value, digits) for value in column.astype(object)]
    if column.name == "p":
        # A p-value is never reported as zero.
        zero, smallest = _format_cell(0.0, digits), _format_cell(10.0**-digits, digits)
        cells = [f"$<${smallest}" if cell == zero else cell for cell in cells]
    return cells


def _format_cell(value: Any, digits: int) -> str:
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return "--"
    if isinstance(value, bool | np.bool_):
        return "yes" if value else "no"
    if isinstance(value, Real):
        number = str(value) if isinstance(value, Integral) else f"{value:z.{digits}f}"
        return number.replace("-", "$-$").replace("inf", r"$\infty$")
    return _escape_text(value)


def _is_numeric_column(column: pd.Series) -> bool:
    """Return whether all values are numbers or start with one, such as "98.10 (0.20)"."""
    return all(str(value).lstrip("-")[:1].isdigit() for value in column.dropna())


def _format_row(cells: Iterable[str]) -> str:
    return " & ".join(cells) + r" \\"


def _escape_text(value: Any) -> str:
    text = unicodedata.normalize("NFC", escape_path(str(value)))
    visible = "".join(character if character.isprintable() else " " for character in text)
    escaped = " ".join(visible.split()).translate(_ESCAPES)
    # LaTeX opens a quotation with backticks, and would join two hyphens into a dash.
    escaped = re.sub(r"(?<![^\s(])'+", lambda quotes: "`" * len(quotes[0]), escaped)
    return escaped.replace("--", "-{}-{}")
