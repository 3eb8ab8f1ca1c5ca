"""Reading a file: decode it, create a plan, and create the recording from the plan."""

import math
import re
import warnings
from collections.abc import Callable
from inspect import signature
from numbers import Real
from operator import attrgetter
from os import PathLike
from pathlib import Path
from typing import Any, cast

import numpy as np

from faultlib.core.recording import ChannelSelection, Recording, SourceFile, parse_bearing_ids
from faultlib.core.validation import InputError, format_list, validate_keywords
from faultlib.io.audio import read_audio
from faultlib.io.content import Column, FileContent, validate_read_size
from faultlib.io.options import OPTIONS, SEGMENT_KEYWORDS, ReadOptions, SourcedValue
from faultlib.io.plan import Plan
from faultlib.io.planning import Planner
from faultlib.io.tdms import read_tdms
from faultlib.io.text import read_text_table
from faultlib.io.uff import read_uff
from faultlib.io.variables import read_mat, read_npy, read_npz, read_parquet

# The name and the reader of each format, by file suffix. Any other file is read as text.
FORMATS: dict[str, tuple[str, Callable[[Path], FileContent]]] = {
    ".mat": ("MAT", read_mat),
    ".npy": ("NPY", read_npy),
    ".npz": ("NPZ", read_npz),
    ".parquet": ("Parquet", read_parquet),
    ".pq": ("Parquet", read_parquet),
    ".tdms": ("TDMS", read_tdms),
    ".uff": ("UFF", read_uff),
    ".uff58": ("UFF", read_uff),
    ".uf58": ("UFF", read_uff),
    ".ufb": ("UFF", read_uff),
    ".unv": ("UFF", read_uff),
    ".wav": ("sound", read_audio),
    ".flac": ("sound", read_audio),
}
# A given speed within this relative tolerance of a segment's mean is that mean, rounded.
_SEGMENT_SPEED_TOLERANCE = 0.01
_AMBIGUOUS_NAME = re.compile(r"\+|^\d+$")
# The options on which the decoded columns and their units depend.
_get_content_options = attrgetter(
    "header_rows", "footer_rows", "separator", "decimal", "time_column_unit"
)
# All keywords of `read`.
KEYWORDS = {*OPTIONS, *SEGMENT_KEYWORDS, "mv_per_g", *signature(Recording).parameters} - {"x"}


def read(
    path: str | PathLike[str],
    fs: float | None = None,
    *,
    channels: ChannelSelection | None = None,
    **keywords: Any,
) -> Recording:
    """Read a MAT, TDMS, UFF 58, WAV, FLAC, NPY, NPZ or Parquet file, or a text table.

    The sample rate, speed, channel names, units and start time are taken from the file if it has
    them. Time, counter, speed and tachometer columns are not signals. A problem that is not an
    error, such as a gap in time or a skipped column, causes a warning and is stored in the
    recording's ``notes``. `inspect` shows what is detected, and each keyword overrides its part.

    Parameters
    ----------
    path : str or path
        The file. Its suffix determines the format; a file with any other suffix is read as text.
    fs : float, optional
        The sample rate in Hz. It is never guessed, so it is required if the file has none.
    channels : names or indices, optional
        A name selects any column, and may be a unique part of the column's name: ``"DE"`` selects
        ``X105_DE_time``. By default all signals, which must have the same length and sample rate.
    tacho : name or index, optional
        A pulse channel, or a variable of pulse times, from which the speed trace is computed.
    pulses_per_rev : float, optional
        By default the value that matches the mean speed if that is known, and otherwise 1.
    rpm : float, optional
        The mean speed. A speed column or a tachometer still determines its variation over time.
    header_rows, footer_rows, separator, decimal : optional
        The layout of a text file: the numbers of lines above and below the data rows, the column
        separator and the decimal mark. A character may be named, as ``"semicolon"`` or ``"point"``.
    time_column, speed_column : name, index from 0, or "none", optional
        The time column, and the column or the single number that holds the shaft speed.
    units : str, or one for each channel, optional
        The unit of the signals, such as ``"g"``. The samples are not converted.
    time_column_unit, speed_column_unit : str, optional
        Such as ``"ms"`` and ``"Hz"``.
    mv_per_g : float, or one for each channel, optional
        The sensitivity that converts volts to g.
    burst : int or "all", optional
        The index of the burst to read, if the file was recorded in bursts.
    segment_start_s, segment_stop_s : float, optional
        Read only the segment between these times, in seconds from the first sample.
    **keywords
        Any other keyword of `Recording`, such as ``bearing`` and ``label``.

    Returns
    -------
    Recording
        Its ``data`` are float32 of shape (channel, sample), and its ``file`` holds the path and
        these keywords.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     np.save(f"{directory}/pump.npy", np.random.default_rng(0).standard_normal(24_000))
    ...     read(f"{directory}/pump.npy", fs=12_000, rpm=1480)
    <Recording pump.npy: 1 channel, 2 s at 12000 Hz, 1480 rpm>
    """
    path = Path(path).expanduser()
    keywords.setdefault("name", path.name)
    try:
        recording = FileReader(path).read(fs=fs, channels=channels, **keywords)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    for note in recording.notes.values():
        warnings.warn(f"{path}: {note}.", stacklevel=2)
    return recording


def inspect(
    path: str | PathLike[str],
    fs: float | None = None,
    *,
    channels: ChannelSelection | None = None,
    **keywords: Any,
) -> Plan:
    """Return the plan by which `read` would read a file with these keywords. Print it for a report.

    Parameters
    ----------
    path, fs, channels, **keywords
        As for `read`.

    Returns
    -------
    Plan
        If `read` would reject the file, the plan is partial and its ``problem`` is the reason.

    Examples
    --------
    >>> import tempfile
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     np.save(f"{directory}/pump.npy", np.random.default_rng(0).standard_normal(24_000))
    ...     plan = inspect(f"{directory}/pump.npy", fs=12_000)
    >>> plan.findings["fs"].value
    12000.0
    """
    path = Path(path).expanduser()
    try:
        options, _ = _split_keywords({"fs": fs, "channels": channels, **keywords})
        return FileReader(path).create_plan(options)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error


class FileReader:
    """Reads segments and channels of one file, which is decoded once for all of them."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._contents: dict[tuple, tuple[FileContent, dict[str, SourcedValue]]] = {}
        self._plans: dict[str, Plan] = {}
        self._samples: dict[tuple, Recording] = {}

    def read(self, **keywords: Any) -> Recording:
        """Read like `read`, but emit no warnings and omit the path from error messages."""
        options, attributes = _split_keywords(keywords)
        key = repr(options)
        if key not in self._plans:
            self._plans[key] = self.create_plan(options)
        plan = self._plans[key]
        if plan.problem:
            # A skipped column may be the cause of the problem.
            skipped = plan.notes.get("unread column")
            raise InputError(f"{plan.problem} Note: {skipped}." if skipped else plan.problem)

        sensitivities = attributes.pop("mv_per_g", None)
        start = attributes.pop("segment_start_s", None)
        stop = attributes.pop("segment_stop_s", None)
        samples = self._stack_signals(plan)
        recording = _create_recording(plan, samples, attributes)
        recording.file = _create_source_file(plan, options)
        if (start, stop) != (None, None):
            # Fingerprinting the whole file takes longer than cropping it.
            recording.sketch, recording.landmarks = samples.sketch, samples.landmarks
            recording = recording.crop(start or 0.0, recording.duration if stop is None else stop)
            # The given speed scales the trace of the whole file, unless it is the segment's own.
            if recording.speed and isinstance(options.rpm, Real):
                unscaled = self.read(**keywords | {"rpm": None})
                if math.isclose(unscaled.rpm or 0, options.rpm, rel_tol=_SEGMENT_SPEED_TOLERANCE):
                    return unscaled
        if sensitivities is not None:
            sensitivities = plan.select_signal_values(sensitivities)
            source_file = cast(SourceFile, recording.file)
            source_file.keywords["mv_per_g"] = sensitivities
            recording = recording.in_g(sensitivities)
            recording.file = source_file
        return recording

    def create_plan(self, options: ReadOptions) -> Plan:
        """Return the plan, partial if a step fails. Raise `InputError` if the path is no file."""
        _validate_is_file(self.path)
        format_name, _ = FORMATS.get(self.path.suffix.lower(), ("text", None))
        plan = Plan(self.path, format_name)
        layout = _get_content_options(options)
        try:
            if layout not in self._contents:
                self._contents[layout] = self._decode(plan, options), dict(plan.findings)
            content, layout_findings = self._contents[layout]
            plan.findings |= layout_findings
            Planner(plan, content, options).complete_plan()
        except InputError as error:
            plan.problem = str(error)
        return plan

    def _decode(self, plan: Plan, options: ReadOptions) -> FileContent:
        byte_count = self.path.stat().st_size
        if not byte_count:
            raise InputError("The file is empty (0 bytes). Export or copy it again.")
        validate_read_size(2 * byte_count)  # the decoded content, and the recording
        try:
            if known_format := FORMATS.get(self.path.suffix.lower()):
                return known_format[1](self.path)
            return read_text_table(self.path, options, plan.findings)
        except InputError:
            raise
        except Exception as error:  # each library raises its own exceptions for a corrupt file
            raise InputError(
                f"The file is not a valid {plan.format} file ({str(error).strip()}); it has "
                f"{byte_count:,} bytes. Export or copy it again."
            ) from error

    def _stack_signals(self, plan: Plan) -> Recording:
        """Return the signals of ``plan`` as a recording without attributes."""
        key = (*plan.signals.values(), plan.rows.start, plan.rows.stop)
        if key not in self._samples:
            signals = [column.values[plan.rows] for column in plan.signals.values()]
            sample_count = len(signals) * len(signals[0])
            validate_read_size(sample_count * (signals[0].itemsize + np.float32().itemsize))
            data = np.empty((len(signals), len(signals[0])), dtype=np.float32)
            with np.errstate(over="ignore"):
                np.stack(signals, out=data, casting="unsafe")
            data.flags.writeable = False  # so that no recording copies it
            self._samples[key] = Recording(data, plan.findings["fs"].value)
        return self._samples[key]


def _split_keywords(keywords: dict[str, Any]) -> tuple[ReadOptions, dict[str, Any]]:
    """Return the keywords that determine the plan, and the others."""
    validate_keywords(keywords.keys() - {"source_channels"}, KEYWORDS)  # only an export has it
    attributes = dict(keywords)
    return ReadOptions(**{name: attributes.pop(name, None) for name in OPTIONS}), attributes


def _validate_is_file(path: Path) -> None:
    if not path.is_file():
        siblings = path.parent.glob("*.*")
        similar = format_list(x.name for x in siblings if x.stem.lower() == path.stem.lower())
        hint = f"Did you mean {similar}?" if similar else "For a directory, use fl.load."
        raise InputError(f"There is no such file. {hint}")


def _create_recording(plan: Plan, samples: Recording, attributes: dict[str, Any]) -> Recording:
    """Describe ``samples`` by ``plan`` and by ``attributes``, further keywords of `Recording`."""
    if attributes.get("time") is None:
        attributes["time"] = plan.findings.get("time", SourcedValue(None, "")).value
    # A value for each channel may also count the tachometers.
    bearing_id = attributes.get("bearing_id")
    if str(bearing_id).count("+") + 1 == len(plan.channels) > len(plan.signals):
        attributes["bearing_id"] = parse_bearing_ids(str(bearing_id), len(plan.channels))
    for name in ("bearing", "bearing_id"):
        if isinstance(attributes.get(name), list | tuple):
            attributes[name] = plan.select_signal_values(attributes[name])
    # An export lists these in the order of the file's columns, so they follow any `channels`.
    for name, values in attributes.pop("source_channels", {}).items():
        values_by_column = dict(zip(plan.roles, values, strict=False))
        attributes[name] = list(map(values_by_column.get, plan.signals.values()))
    are_named = all(column.name for column in plan.signals.values())
    channel_names = attributes.pop("channel_names", list(plan.signals) if are_named else None)
    recording = Recording(
        samples,
        plan.findings["fs"].value,
        rpm=plan.findings["rpm"].value,
        channels=channel_names,
        units=plan.units if any(plan.units) else None,
        **attributes,
    )
    recording.notes = dict(plan.notes)
    return recording


def _create_source_file(plan: Plan, options: ReadOptions) -> SourceFile:
    keywords = {name: value for name, value in vars(options).items() if value is not None}
    if not isinstance(options.rpm, Real):  # a manifest cell cannot hold a speed trace
        keywords.pop("rpm", None)
    if options.units is not None:
        keywords["units"] = plan.units

    def get_key(name: str, column: Column) -> str | int:
        # In a manifest cell, "X+" would be two channels, and "2" an index.
        needs_index = not column.name or _AMBIGUOUS_NAME.search(name)
        return plan.channels.index(column) if needs_index and column in plan.channels else name

    columns = tuple(map(get_key, plan.signals, plan.signals.values()))
    # A symbolic link is not resolved, because its own suffix determines the format.
    return SourceFile(plan.path.parent.resolve() / plan.path.name, keywords, columns)
