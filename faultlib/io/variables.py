"""File formats that store named variables: MAT, NPY, NPZ and Parquet."""

import fnmatch
import io
import json
import re
import warnings
import zipfile
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import filterfalse, product
from operator import attrgetter
from pathlib import Path
from typing import IO, Any, BinaryIO

import numpy as np

from faultlib.core.recording import MAX_CHANNELS
from faultlib.core.units import split_unit
from faultlib.core.validation import InputError
from faultlib.io.channels import create_column
from faultlib.io.content import TIME, Column, FileContent, Role, get_scope, validate_read_size

# Shorter arrays are file metadata, such as calibration tables.
MIN_SIGNAL_LENGTH = 32
# The minimum length of a vector that is a column, by dtype kind: numbers and times, and text.
_MIN_COLUMN_LENGTHS = dict.fromkeys("fiubMm", 2) | dict.fromkeys("OU", MIN_SIGNAL_LENGTH)
# Each value of a Parquet file is held as float64 in the table and as float32 in the recording.
_PARQUET_BYTES_PER_VALUE = 12
_MAT_HEADER_BYTES = 128
# The start of a compressed variable in MAT v7: its type, its byte count, and zlib's first byte.
_COMPRESSED_VARIABLE = re.compile(rb"\x0f\0\0\0(....)(x.*)", re.DOTALL)
_MATLAB_INTERNAL_NAME = re.compile("__(header|version|globals|function)|#")

# The paths of variables that give the names or the units of the columns in their struct. A single
# name or label is a channel's only in an element of an array, in Simulink's `signals` and in
# ControlDesk's `Y`. Elsewhere it is that of the machine or the fault.
_DESCRIPTION_PATH = re.compile(
    r"(?P<name>(.*\.)?((channel|column|signal)?_?(names|channels|columns)|(channel|signal)_?name)"
    r"|.*(\]|\.signals|\.Y)\.(name|label))|(.*\.)?(y_?|channel_?)?units?",
    re.IGNORECASE,
)
# The field that a single name or unit describes, if its struct has several vectors.
_DATA_FIELD = re.compile(r"\.(data|values?|y|signal|samples)(\[\d+\])*$", re.IGNORECASE)

_ColumnsByScope = dict[str, list[Column]]


# --- The formats ---


def read_mat(path: Path) -> FileContent:
    import pymatreader
    from scipy.io.matlab import matfile_version

    with path.open("rb") as stream:
        is_hdf5 = matfile_version(stream)[0] == 2
        # pymatreader returns the fields of v7.3 in an order that is not deterministic.
        measure_size, order_fields = (_measure_hdf5, sorted) if is_hdf5 else (_measure_v7, list)
        validate_read_size(2 * measure_size(stream))
    with warnings.catch_warnings():
        # pymatreader warns about each MATLAB object that it skips, and those are never signals.
        warnings.simplefilter("ignore")
        variables = pymatreader.read_mat(path)
    return _create_content(variables, order_fields)


def _measure_hdf5(stream: BinaryIO) -> int:
    """Return the byte count of the variables of a MAT v7.3 file after decompression."""
    import h5py

    sizes: list[int] = []
    with h5py.File(stream) as file:
        file.visititems(lambda _, item: sizes.append(getattr(item, "nbytes", 0)))
    return sum(sizes)


def _measure_v7(stream: BinaryIO) -> int:
    """Return the byte count of the compressed variables of a MAT file after decompression."""
    byte_count, offset = 0, stream.seek(_MAT_HEADER_BYTES)
    while match := _COMPRESSED_VARIABLE.match(stream.read(io.DEFAULT_BUFFER_SIZE)):
        tag = zlib.decompressobj().decompress(match[2], 8)  # a type and a byte count
        byte_count += int.from_bytes(tag[4:], "little")
        offset = stream.seek(offset + match.start(2) + int.from_bytes(match[1], "little"))
    return byte_count


def read_npy(path: Path) -> FileContent:
    with path.open("rb") as stream:
        return _create_content(_read_array(stream))


def read_npz(path: Path) -> FileContent:
    variables: dict[str, Any] = {}
    with zipfile.ZipFile(path) as archive:
        validate_read_size(2 * sum(map(attrgetter("file_size"), archive.infolist())))
        for member in fnmatch.filter(archive.namelist(), "*.npy"):
            name = member.removesuffix(".npy")
            variables[name] = "a pickle, which is never opened"
            with archive.open(member) as stream, suppress(InputError):
                variables[name] = _read_array(stream)
    return _create_content(variables)


def _read_array(stream: IO[bytes]) -> np.ndarray:
    """Return the array of an NPY stream. Raise `InputError` only if it holds Python objects."""
    npy = np.lib.format
    # The headers of versions 2 and 3 differ only in the encoding of field names.
    header_readers = {(1, 0): npy.read_array_header_1_0}
    *_, dtype = header_readers.get(npy.read_magic(stream), npy.read_array_header_2_0)(stream)
    if dtype.hasobject:
        raise InputError("The file holds a pickle, which is never opened. Save a numeric array.")
    stream.seek(0)
    return npy.read_array(stream, allow_pickle=False)


def read_parquet(path: Path) -> FileContent:
    import pyarrow.parquet

    with path.open("rb") as stream, pyarrow.parquet.ParquetFile(stream) as file:
        value_count = file.metadata.num_rows * file.metadata.num_columns
        validate_read_size(_PARQUET_BYTES_PER_VALUE * value_count)
        table = file.read()
    variables: dict[str, Any] = _decode_metadata(table.schema)
    variables.pop("pandas", None)  # the description of the pandas index
    attrs = variables.pop("PANDAS_ATTRS", "{}")
    variables |= json.loads(attrs)
    for field, column in zip(table.schema, table.columns, strict=True):
        properties = _decode_metadata(field)
        unit = properties.get("unit", properties.get("units", ""))
        if pyarrow.types.is_decimal(field.type):
            column = column.cast("float64")
        variables[f"{field.name} [{unit}]".removesuffix(" []")] = column.to_numpy()
    return _create_content(variables)


def _decode_metadata(schema_or_field: Any) -> dict[str, str]:
    metadata = schema_or_field.metadata or {}
    return {key.decode(): value.decode(errors="replace") for key, value in metadata.items()}


# --- Variables ---


def _create_content(variables: Any, order_fields: Callable[..., Any] = list) -> FileContent:
    """Convert vectors and narrow matrices to columns, and all other variables to metadata."""
    content_columns, metadata, skipped = [], [], {}
    columns_by_scope: _ColumnsByScope = defaultdict(list)
    for name, path, array in _flatten_variables(variables, "", "", order_fields):
        columns = _create_columns(name, array)
        for column in columns:
            column.scope, column.alias = get_scope(path), column.name
        content_columns += columns
        columns_by_scope[get_scope(path)] += columns
        if not columns:
            metadata.append((path, array[()]))
            if array.size >= MIN_SIGNAL_LENGTH and array.dtype.kind in "fiuc":
                skipped[name] = f"{array.dtype} array of shape {array.shape}"
    for path, value in metadata:
        _apply_description(columns_by_scope[get_scope(path)], path, np.atleast_1d(value))
        if path.endswith(".XIndex"):
            _assign_time_base(columns_by_scope, path, value)
    return FileContent(content_columns, metadata, MIN_SIGNAL_LENGTH, skipped_variables=skipped)


def _flatten_variables(
    value: Any, name: str, path: str, order_fields: Callable[..., Any]
) -> Iterator[tuple[str, str, np.ndarray]]:
    """Yield every array in nested structs and cells, with its name and its path.

    They differ only in a struct array, which pymatreader returns as a list for each field: the name
    is ``Y.Data[6]``, and the path is ``Y[6].Data``, whose scope is the element.
    """
    match value:
        case dict() if _is_struct_array(value):
            for key, index in product(order_fields(value), range(max(map(len, value.values())))):
                names = f"{name}.{key}[{index}]", f"{path}[{index}].{key}"
                yield from _flatten_variables(value[key][index], *names, order_fields)
        case dict():
            for key in filterfalse(_MATLAB_INTERNAL_NAME.match, order_fields(value)):
                names = f"{name}.{key}", f"{path}.{key}"
                yield from _flatten_variables(value[key], *names, order_fields)
        case np.ndarray(dtype=np.dtype(names=[*keys])):  # a structured array
            fields = dict(zip(keys, map(value.__getitem__, keys), strict=True))
            yield from _flatten_variables(fields, name, path, order_fields)
        case list() if set(map(type, value)) - {str}:
            for index, item in enumerate(value):
                names = f"{name}[{index}]", f"{path}[{index}]"
                yield from _flatten_variables(item, *names, order_fields)
        case _:
            yield name.removeprefix("."), path.removeprefix("."), np.squeeze(np.asarray(value))


def _is_struct_array(fields: dict[str, Any]) -> bool:
    values = fields.values()
    return set(map(type, values)) == {list} and len(set(map(len, values))) == 1


def _create_columns(name: str, array: np.ndarray) -> list[Column]:
    """Return one column for a vector, and one for each index of a matrix's shorter axis."""
    base_name, unit = split_unit(name)
    match sorted(array.shape), array.dtype.kind:
        case _, "U" if _DESCRIPTION_PATH.fullmatch(name):
            return []
        case [length], kind if length >= _MIN_COLUMN_LENGTHS.get(kind, np.inf):
            return [create_column(base_name, array, unit)]
        case [count, length], "f" | "i" | "u" if (
            count <= MAX_CHANNELS and length >= MIN_SIGNAL_LENGTH
        ):
            channels = np.moveaxis(array, array.shape.index(count), 0)
            return [
                Column(f"{base_name}[{index}]" if base_name else "", values, unit, in_matrix=True)
                for index, values in enumerate(channels)
            ]
    return []


def _apply_description(siblings: list[Column], path: str, texts: np.ndarray) -> None:
    """If the variable at ``path`` gives names or units, assign them to columns of its struct."""
    match = _DESCRIPTION_PATH.fullmatch(path)
    if not match or texts.dtype.kind != "U":
        return

    def rank_column(column: Column) -> tuple[bool, ...]:
        """Rank a matrix, or for one text the data field, above a time vector and short vectors."""
        is_data_field = texts.size == 1 and bool(_DATA_FIELD.search(str(column.alias)))
        return is_data_field, len(column.values) >= MIN_SIGNAL_LENGTH, column.in_matrix

    best_rank = max(map(rank_column, siblings), default=None)
    targets = [column for column in siblings if rank_column(column) == best_rank]
    if texts.shape != (len(targets),):
        return
    for column, text in zip(targets, np.char.strip(texts).tolist(), strict=True):
        column.name, unit = split_unit(text) if match["name"] else (column.name, text)
        column.unit = unit or column.unit


def _assign_time_base(columns_by_scope: _ColumnsByScope, path: str, index: Any) -> None:
    """Apply ControlDesk's ``Y(i).XIndex``: the times of ``Y(i)`` are in ``X(index)``."""
    scope = get_scope(path)
    axis_scope = f"{get_scope(scope)}.X".removeprefix(".")
    offset = int(np.max(index, initial=0)) - 1  # `index` may be empty
    # pymatreader returns an array of one element as a struct.
    axes = columns_by_scope[f"{axis_scope}[{offset}]"] + columns_by_scope[axis_scope]
    for times, column in product(axes, columns_by_scope[scope]):
        times.role, times.unit = Role(TIME, f"XIndex of {column.name}"), times.unit or "s"
        column.times = times
