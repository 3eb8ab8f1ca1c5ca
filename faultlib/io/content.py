"""The format-independent content of a file, which every format reader returns."""

from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from faultlib.core.runtime import validate_memory_size

# The roles of a column, as a plan prints them.
SIGNAL = "signal"
TIME = "time"
COUNTER = "counter"
SPEED = "speed"
TACHOMETER = "tachometer"
PULSE_TIMES = "pulse times"
METADATA = "metadata"
SPECTRUM = "spectrum"
SKIPPED = "left out"  # reported in the note "unread column"
OVERRIDDEN = "not used"  # a keyword selected another column


class Role(NamedTuple):
    """How a column is used: one of the role names above, and the evidence, only for display."""

    name: str
    reason: str


class BlockStart(NamedTuple):
    """The index of the first sample of a block that has its own start time, and that time."""

    sample: int
    seconds: float


class Gap(NamedTuple):
    """The index of the sample that follows a gap, and the number of samples missing in it."""

    sample: int
    missing_count: float


@dataclass(eq=False)
class Column:
    """A table column, a variable or a channel.

    Attributes
    ----------
    name : str
        The name in the file, without the unit. May be empty.
    values : ndarray, shape (row,)
        Numbers, with NaN for an empty cell; or text.
    unit : str, optional
    step, start : float, optional
        The sampling interval, and the time of the first value, in s, if the format declares them.
        ``start`` is on a time axis that all columns of the file share.
    role : Role, optional
        The role that the format declares, as by a quantity code. It overrides name and values.
    times : Column, optional
        The time column that the format assigns to this column.
    block_starts : list of BlockStart
        Non-empty if the column was written in blocks that each have a start time.
    in_matrix : bool
        Whether the column is a slice of a matrix variable, whose name is then weak evidence.
    alias : str, optional
        A second name by which keywords select the column, such as the path of its variable.
    resolution : float
        The value of the last digit with which a text file writes the first cell.
    scope : str
        The name of the enclosing struct.
    title : str
        The unique name by which messages and keywords refer to the column: ``name``, with a
        number if it is repeated, or "column <index>" if it is empty.
    """

    name: str
    values: np.ndarray
    unit: str | None = None
    step: float | None = None
    start: float | None = None
    role: Role | None = None
    times: "Column | None" = None
    block_starts: list[BlockStart] = field(default_factory=list)
    in_matrix: bool = False
    resolution: float = np.inf
    alias: str | None = None
    scope: str = field(init=False)
    title: str = ""

    def __post_init__(self) -> None:
        self.scope = get_scope(self.name)

    @property
    def is_text(self) -> bool:
        return self.values.dtype.kind not in "fiu"

    @cached_property
    def valid_values(self) -> np.ndarray:
        """The values without empty cells, NaN and infinity."""
        if self.is_text:
            return self.values[self.values != ""]
        is_finite = np.isfinite(self.values)
        return self.values if is_finite.all() else self.values[is_finite]


@dataclass
class FileContent:
    """The columns and the metadata of a file.

    Attributes
    ----------
    columns : list of Column
    metadata : list of (str, value)
        Named numbers, arrays, and texts such as "25.6 kHz". A dot in a name separates a struct, a
        channel or a section from its field. A name may occur several times.
    start_time : str, optional
        When the first sample was recorded, as "YYYY-MM-DD hh:mm:ss", or as it is written.
    min_signal_length : int
        A column with fewer values is not a signal.
    line_numbers : ndarray, shape (row,), optional
        Text files only: the line number of each row, counted from 1.
    empty_rows : list of Gap
        Text files only: where rows without any number were skipped.
    skipped_variables : dict
        By name, the reason why a variable that could hold measurements is not a column.
    notes : dict
        Warnings of the format reader, by check name.
    """

    columns: list[Column]
    metadata: list[tuple[str, Any]] = field(default_factory=list)
    min_signal_length: int = 2
    start_time: str | None = None
    line_numbers: np.ndarray | None = None
    empty_rows: list[Gap] = field(default_factory=list)
    skipped_variables: dict[str, str] = field(default_factory=dict)
    notes: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        name_counts: Counter[str] = Counter()
        for index, column in enumerate(self.columns):
            name = column.name or f"column {index}"
            name_counts[name] += 1
            column.title = f"{name} {name_counts[name]}" if name_counts[name] > 1 else name


def get_scope(name: str) -> str:
    """Return the enclosing struct of a nested name: "rig.de" for "rig.de.acc"."""
    return name.rpartition(".")[0]


def get_leaf_name(name: str) -> str:
    """Return the last component of a nested name: "acc" for "rig.de.acc"."""
    return name.rpartition(".")[2]


def validate_read_size(byte_count: float) -> None:
    """Raise `InputError` if reading a file needs ``byte_count`` bytes, above the memory limit."""
    validate_memory_size(
        "Reading the file", byte_count, "Export it in shorter segments, or with fewer channels."
    )
