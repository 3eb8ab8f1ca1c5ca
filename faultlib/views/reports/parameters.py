"""Notebook parameters: their declarations, the parsing of command-line values, and injection.

papermill's versions of these steps match lines by a regular expression, and inject tuples and sets
as strings.
"""

import ast
import json
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from IPython.core.inputtransformer2 import TransformerManager
from nbformat import NotebookNode
from nbformat.v4 import new_code_cell

from faultlib.core.validation import InputError

_PARAMETERS_TAG = "parameters"
_INJECTED_TAG = "injected-parameters"
_TEXT_TYPES = {"str", "Path"}
_NUMBER_TYPES = {"int", "float"}
_CONTAINER_TYPES = {"list", "tuple", "set", "dict"}
_KNOWN_TYPES = {"none", "bool", *_TEXT_TYPES, *_NUMBER_TYPES, *_CONTAINER_TYPES}
_KEYWORDS = {"true": True, "false": False, "none": None, "null": None}
_CELL_MAGIC = re.compile(r"\A\s*%%.*")
# Escapes that stand for a backslash, a quote or a Unicode character. The others, such as \n and \t,
# occur in Windows paths by accident.
_INTENDED_ESCAPE = re.compile(r"""\\[\\"'u]""")
_NESTED_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


@dataclass(frozen=True)
class Parameter:
    """A variable that a notebook's ``parameters`` cell assigns.

    Attributes
    ----------
    default : str
        The default value, as text.
    types : frozenset of str
        The names of the types in its annotation and of its default. Empty if unknown.
    is_read : bool
        Whether the cell reads the variable, which happens before a value is injected.
    """

    default: str
    types: frozenset[str]
    is_read: bool


def find_parameters(notebook: NotebookNode) -> dict[str, Parameter]:
    """Return the variables that the cells tagged ``parameters`` assign, by name."""
    parameters: dict[str, Parameter] = {}
    for cell in filter(_is_parameters_cell, notebook.cells):
        for name, parameter in _parse_cell(cell.source).items():
            if name not in parameters or parameter.is_read:
                parameters[name] = parameter
    if not parameters:
        raise InputError("No cell tagged 'parameters' assigns a variable. Add one that sets data.")
    return parameters


def _is_parameters_cell(cell: NotebookNode) -> bool:
    return cell.cell_type == "code" and _PARAMETERS_TAG in cell.metadata.get("tags", [])


def _parse_cell(source: str) -> dict[str, Parameter]:
    # IPython would turn the body of a cell magic, such as %%time, into a string.
    code = TransformerManager().transform_cell(_CELL_MAGIC.sub("", source))
    try:
        with warnings.catch_warnings(action="ignore"):  # The kernel shows them.
            nodes = list(_walk_global_scope(ast.parse(code)))
    except SyntaxError as error:
        raise InputError(f"The 'parameters' cell is not valid Python: {error}.") from error

    read_names = {
        node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)
    }
    parameters = {}
    for node in nodes:
        if not isinstance(node, ast.Assign | ast.AnnAssign):
            continue
        annotated_types = _parse_annotation(getattr(node, "annotation", None))
        for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
            for name, default in _unpack_assignment(target, node.value or ast.Constant(None)):
                text = default.value if isinstance(default, ast.Constant) else ast.unparse(default)
                types = (annotated_types | _infer_types(default)) & _KNOWN_TYPES
                parameters[name] = Parameter(str(text), frozenset(types), name in read_names)
    return parameters


def _walk_global_scope(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the descendants of ``node`` in source order, except in functions and classes."""
    for child in ast.iter_child_nodes(node):
        if not isinstance(child, _NESTED_SCOPES):
            yield child
            yield from _walk_global_scope(child)


def _unpack_assignment(target: ast.expr, value: ast.expr) -> Iterator[tuple[str, ast.expr]]:
    """Yield each name in ``target`` with its part of ``value``, which is ``...`` if unknown."""
    match target:
        case ast.Name(id=name):
            yield name, value
        case ast.Starred(value=inner):
            yield from _unpack_assignment(inner, ast.List([], ast.Load()))
        case ast.Tuple(elts=targets) | ast.List(elts=targets):
            values = getattr(value, "elts", [])
            if len(values) != len(targets):
                values = [ast.Constant(...)] * len(targets)
            for pair in zip(targets, values, strict=True):
                yield from _unpack_assignment(*pair)


def _parse_annotation(annotation: ast.expr | None) -> set[str]:
    """Return the type names in a union, without their arguments: list[str] gives list."""
    match annotation:
        case ast.BinOp(left=left, right=right):
            return _parse_annotation(left) | _parse_annotation(right)
        case ast.Tuple(elts=members):
            return set().union(*map(_parse_annotation, members))
        case ast.Subscript(value=generic, slice=arguments):
            names = _parse_annotation(generic)
            if names == {"Optional"}:
                return _parse_annotation(arguments) | {"none"}
            return _parse_annotation(arguments) if names == {"Union"} else names
        case ast.Constant(value=None):
            return {"none"}
        case ast.Constant(value=str(quoted)):
            with suppress(SyntaxError):
                return _parse_annotation(ast.parse(quoted, mode="eval").body)
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return {name}
    return set()


def _infer_types(default: ast.expr) -> set[str]:
    """Return the name of the type of a literal, or of a constructor call such as Path("a")."""
    match default:
        case ast.Constant(value=None):
            return {"none"}
        case ast.Constant(value=value):
            return {type(value).__name__}
        case ast.UnaryOp(op=ast.USub() | ast.UAdd(), operand=operand):
            return _infer_types(operand)
        case ast.JoinedStr():
            return {"str"}
        case ast.Call(func=constructor):
            return _parse_annotation(constructor)
        case ast.List() | ast.Tuple() | ast.Set() | ast.Dict():
            return {type(default).__name__.lower()}
    return set()


def parse_value(text: str, types: frozenset[str]) -> Any:
    """Convert command-line ``text`` for a parameter of the given ``types``.

    >>> [parse_value("1e3", frozenset([name])) for name in ("str", "int", "float")]
    ['1e3', 1000, 1000.0]
    """
    text_type = Path if "Path" in types and "str" not in types else str
    literal_types = types - _TEXT_TYPES - {"none"}
    if types & _TEXT_TYPES and not literal_types:
        return None if "none" in types and text.lower() == "none" else text_type(text)

    try:
        value = _parse_literal(text, is_number=bool(types & _NUMBER_TYPES))
    except ValueError:
        if text.lstrip().startswith(("[", "(", "{", '"', "'")):
            raise InputError(
                "is not a Python literal. Quote each string in it, and double each backslash"
            ) from None
        value = text_type(text)
    if value is None or not literal_types or type(value).__name__ in types:
        return value
    with suppress(TypeError):
        return _convert_literal(value, literal_types)
    if types & _TEXT_TYPES:
        return text_type(text)
    raise InputError(
        f"does not have the parameter's type, {' or '.join(sorted(literal_types))}. Pass a Python "
        "literal of that type, or annotate the parameter with a union, such as int | str"
    )


def _parse_literal(text: str, *, is_number: bool) -> Any:
    """Return the value of one Python or JSON literal. Raise ValueError for other ``text``."""
    if text.strip().lower() in _KEYWORDS:
        return _KEYWORDS[text.strip().lower()]
    if "\\" not in _INTENDED_ESCAPE.sub("", text):
        # The brackets reject "1,5" and "3#a", which Python would read as (1, 5) and 3.
        with suppress(ValueError, SyntaxError, TypeError):
            (value,) = ast.literal_eval(f"[{text}]")
            return value
        with suppress(ValueError):
            return json.loads(text)
    if is_number:
        return float(text)  # 007 and inf
    raise ValueError(text)


def _convert_literal(value: Any, types: frozenset[str]) -> Any:
    """Return ``value`` as one of ``types`` if that is exact, or unchanged if it is compatible.

    Raises TypeError otherwise.
    """
    value_type = type(value).__name__
    if value_type in _NUMBER_TYPES:
        for scalar_type in (int, float, bool):
            with suppress(ValueError, OverflowError):  # NaN and infinity
                if scalar_type.__name__ in types and scalar_type(value) == value:
                    return scalar_type(value)
        if types & _NUMBER_TYPES:
            return value
    # A number is often the default of a parameter that also takes several.
    if value_type in _CONTAINER_TYPES and types & (_NUMBER_TYPES | _CONTAINER_TYPES):
        return value
    raise TypeError(value_type)


def inject_values(notebook: NotebookNode, values: dict[str, Any]) -> None:
    """Insert after each ``parameters`` cell a cell that assigns ``values`` to its variables.

    The cells that an earlier run injected are removed.
    """
    cells = []
    for cell in notebook.cells:
        if _INJECTED_TAG in cell.metadata.tags:
            continue
        cells.append(cell)
        declared = _parse_cell(cell.source) if _is_parameters_cell(cell) else {}
        lines = [f"{name} = {_format_value(values[name])}" for name in declared if name in values]
        if lines:
            metadata = {"tags": [_INJECTED_TAG], "papermill": {}}
            cells.append(new_code_cell("\n".join(["# Parameters", *lines]), metadata=metadata))
    notebook.cells = cells
    as_json = json.dumps(values, skipkeys=True, default=str)
    notebook.metadata.papermill["parameters"] = json.loads(as_json, parse_constant=str)


def _format_value(value: Any) -> str:
    """Return a Python expression for ``value`` that depends on no import."""
    if isinstance(value, Path):
        return f"__import__('pathlib').Path({str(value)!r})"
    if re.search(r"\b(inf|nan)\b", repr(value)):  # repr writes these as undefined names
        return f"(lambda inf, nan: {value!r})(float('inf'), float('nan'))"
    return repr(value)
