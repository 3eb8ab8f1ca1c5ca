"""TDMS files of National Instruments."""

import io
import math
import re
from collections import ChainMap, Counter, defaultdict
from itertools import compress, repeat
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from faultlib.core.validation import InputError, format_list
from faultlib.io.channels import (
    convert_to_seconds,
    convert_to_unix_time,
    create_column,
    declare_abscissa,
)
from faultlib.io.content import BlockStart, Column, FileContent, validate_read_size

# LabVIEW counts time from 1904, and writes that epoch for a waveform without a date. A clock that
# was never set starts in 1970.
_LABVIEW_EPOCH = convert_to_unix_time(np.datetime64("1904-01-01"))
_MIN_UNIX_TIME = convert_to_unix_time(np.datetime64("1971-01-01"))
_EPOCH_DATE = re.compile(r"19(03|04|70)-\d\d-\d\dT")
# Relative tolerance for the rounding of ``wf_increment`` between segments.
_INCREMENT_TOLERANCE = 1e-3
_CHANNEL_PROPERTY = re.compile(r"wf_increment|unit_string|NI_Scale\[.*")
_SCALE_TYPE_PROPERTY = re.compile(r"NI_Scale\[\d+\]_Scale_Type")
# A sample is held as float32 in the recording, and at least as large once it is scaled.
_BYTES_PER_SAMPLE = 8

_Properties = dict[str, Any]


def read_tdms(path: Path) -> FileContent:
    """Return a column for each channel. Properties and single-value channels are metadata."""
    from nptdms import TdmsFile

    with path.open("rb") as stream:
        starts_by_path = _read_block_starts(stream)
        stream.seek(0)
        file = TdmsFile.read(stream)

    metadata = _list_metadata("", file.properties)
    channels = []
    for group in file.groups():
        metadata += _list_metadata(f"{group.name}.", group.properties)
        channels += group.channels()
    validate_read_size(_BYTES_PER_SAMPLE * sum(map(len, channels)))
    name_counts = Counter(channel.name for channel in channels)
    columns, unscaled_names, notes = [], [], {}
    for channel in channels:
        full_name = f"{channel.group_name}/{channel.name}"
        name = channel.name if name_counts[channel.name] == 1 else full_name
        metadata += _list_metadata(f"{name}.", channel.properties)
        unit = channel.properties.get("unit_string", "")
        if _has_unsupported_scale(channel, file):
            unit = ""
            unscaled_names.append(name)
            notes["unscaled channel"] = (
                f"npTDMS cannot apply the scale of {format_list(unscaled_names)}, so the values "
                "are raw and have no unit; export the scaled data"
            )
        if len(channel) <= 1:
            key = f"{channel.group_name}.{channel.name} [{unit}]".removesuffix(" []")
            metadata += zip(repeat(key), channel[:])
            continue
        column = create_column(name, channel[:], unit)
        column.scope, column.alias = channel.group_name, full_name
        _declare_timing(column, channel.properties, starts_by_path[channel.path])
        columns.append(column)
    content = FileContent(columns, metadata, notes=notes)
    _reconcile_starts(content)
    return content


def _list_metadata(prefix: str, properties: _Properties) -> list[tuple[str, Any]]:
    items = properties.items()
    return [(prefix + key, value) for key, value in items if not _EPOCH_DATE.match(str(value))]


def _has_unsupported_scale(channel: Any, file: Any) -> bool:
    """Return whether a channel has a scale that npTDMS ignores, so that its values are raw."""
    from nptdms.scaling import get_scaling

    levels = channel.properties, file[channel.group_name].properties, file.properties
    properties = ChainMap(*levels)
    is_declared = any(map(_SCALE_TYPE_PROPERTY.fullmatch, properties))
    is_applied = properties.get("NI_Scaling_Status") == "scaled"
    return is_declared and not is_applied and get_scaling(*levels) is None


def _declare_timing(column: Column, properties: _Properties, starts: list[BlockStart]) -> None:
    """Set the step and the start of a waveform. A timestamp channel keeps its own start."""
    axis_name, axis_unit = properties.get("wf_xname", ""), properties.get("wf_xunit_string", "")
    declare_abscissa(column, axis_name, axis_unit, properties.get("wf_increment", 0))
    # LabVIEW writes an increment of 1 s for an array without timing information.
    if column.step == 1:
        column.step = None
    if starts and column.start is None:
        column.start, column.block_starts = starts[0].seconds, starts


def _reconcile_starts(content: FileContent) -> None:
    """If some columns have a date, let the earliest replace the starts of those without one."""
    starts = np.array([column.start for column in content.columns], dtype=float)
    has_date = starts >= _MIN_UNIX_TIME
    for column in compress(content.columns, ~has_date & has_date.any()):
        column.start = None  # it is on another time axis
    dates = starts[has_date].astype("datetime64[s]")
    content.start_time = min(np.datetime_as_string(dates).tolist(), default=None)


def _read_block_starts(stream: BinaryIO) -> dict[str, list[BlockStart]]:
    """Return, by channel path, the segments that set a new start time, and reject a truncated file.

    npTDMS keeps only the last value of a property, so a subclass of its reader records each one.
    """
    from nptdms.reader import TdmsReader

    starts_by_path: dict[str, list[BlockStart]] = defaultdict(list)
    properties_by_path: dict[str, _Properties] = defaultdict(dict)

    class BlockStartReader(TdmsReader):
        complete_size = 0

        def _read_segment_metadata(self, *arguments: Any) -> Any:
            segment, properties = super()._read_segment_metadata(*arguments)
            if not segment.segment_incomplete:
                self.complete_size = segment.next_segment_pos
            for path, pairs in (properties or {}).items():
                sample = getattr(self.object_metadata.get(path), "num_values", 0)
                previous = properties_by_path[path]
                current = properties_by_path[path] = previous | dict(pairs)
                if sample:
                    _validate_unchanged(previous, dict(pairs), f"{path} at sample {sample:,}")
                start = _get_start_seconds(current)
                if start != _get_start_seconds(previous):
                    starts_by_path[path].append(BlockStart(sample, start))
            return segment, properties

    reader = BlockStartReader(stream)
    reader.read_metadata()
    if reader.complete_size < stream.seek(0, io.SEEK_END):
        raise EOFError("truncated in the last segment")
    return starts_by_path


def _validate_unchanged(previous: _Properties, new: _Properties, location: str) -> None:
    """Raise `InputError` if a property changes that npTDMS would apply to earlier samples too."""
    for key in filter(_CHANNEL_PROPERTY.fullmatch, previous.keys() & new.keys()):
        old_value, value = previous[key], new[key]
        # An increment of 0 is a placeholder, and others are rounded differently in each segment.
        is_rounded = key == "wf_increment" and (
            not old_value * value or math.isclose(old_value, value, rel_tol=_INCREMENT_TOLERANCE)
        )
        if old_value != value and not is_rounded:
            raise InputError(
                f"The {key} of {location} changes from {old_value} to {value}. Save each recording "
                "in a separate file."
            )


def _get_start_seconds(properties: _Properties) -> float:
    """Return a waveform's start as a Unix time; in s from 0 without a date; -inf without either."""
    if properties.keys().isdisjoint(("wf_start_time", "wf_start_offset")):
        return -math.inf
    time = properties.get("wf_start_time")
    seconds = getattr(time, "seconds", 0) + round(getattr(time, "second_fractions", 0) / 2**64, 6)
    unix_time = _LABVIEW_EPOCH + seconds
    since_epoch = min(seconds, unix_time, key=abs)  # since 1904 or 1970
    offset = properties.get("wf_start_offset", 0)
    offset = convert_to_seconds(offset, properties.get("wf_xunit_string"))
    return offset + (unix_time if unix_time >= _MIN_UNIX_TIME else since_epoch)
