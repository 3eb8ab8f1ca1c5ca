"""Converting a recording to the manifest row that reads it again, from its file or from a copy."""

import json
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.files import escape_formula, escape_path
from faultlib.core.recording import Recording, parse_bearing_ids
from faultlib.core.validation import InputError
from faultlib.io.manifest import create_keywords, format_metadata_heading, format_value, parse_cells
from faultlib.io.options import CHARACTER_NAMES, NO_COLUMN
from faultlib.io.read import FileReader

# The text of a row's cells, by heading.
ManifestRow = dict[str, str]
# A channel name that a cell and a MAT file both keep: no index, exponent, unit or padding.
_PLAIN_NAME = re.compile(r"[^\W\d]\w*([ -]\w+)*(?<!\d[eE])")


def format_file_cell(path: str) -> str:
    """Return the ``file`` cell for ``path``. A line that starts with "# " would be a comment."""
    return escape_path(f"./{path}" if path.startswith("#") else path)


def format_cells(values: Mapping[str, Any]) -> ManifestRow:
    """Format ``values`` as manifest cells, omitting those that are None.

    >>> format_cells({"fs": 12000.0, "rpm": 59.125, "channels": ["DE", 2], "label": None})
    {'fs': '12000', 'rpm': '59.1250', 'channels': 'DE+2'}
    """
    return {heading: _format_cell(value) for heading, value in values.items() if value is not None}


def _format_cell(value: Any) -> str:
    text = "+".join(map(format_value, np.atleast_1d(np.array(value, dtype=object))))
    # The csv module does not quote a carriage return, which would end the row.
    return re.sub(r"\r\n?", "\n", text).strip()


def format_description_cells(recording: Recording, **channel_values: Any) -> ManifestRow:
    """Return the cells for the bearing, machine, time and metadata of a recording.

    ``channel_values`` are lists that a cell with ``+`` cannot represent. They are read in the
    order of the file's columns, so a row that selects other columns fails its verification.
    """
    bearings = np.array(recording.bearing, dtype=object, ndmin=1)  # one, or one for each channel
    orders = pd.DataFrame(map(asdict, filter(None, bearings)))
    if parse_bearing_ids(recording.bearing_id, len(recording.data)) != recording.bearing_ids:
        channel_values["bearing_id"] = recording.bearing_ids
    values = orders.to_dict("list") | {
        "bearing_id": recording.bearing_id,
        "machine": recording.machine,
        "time": recording.time,
        "simulated": recording.simulated or None,
        "source_channels": json.dumps(channel_values) if channel_values else None,
    }
    keys = map(escape_path, map(_format_cell, recording.metadata))
    headings = map(format_metadata_heading, keys)
    return format_cells(values | dict(zip(headings, recording.metadata.values(), strict=True)))


def create_reference_row(
    recording: Recording, directory: Path, get_reader: Callable[[Path], FileReader]
) -> ManifestRow | None:
    """Return the row by which a manifest in ``directory`` reads a recording from its source file.

    The row is verified by reading it. The result is None if the recording has no file, if the
    recording or the file changed after reading, or if a cell cannot represent a keyword.
    Resampling does not count as a change: the row then gives the recording at the file's rate.
    """
    if recording.file is None:
        return None
    keywords = dict(recording.file.keywords)
    for name in keywords.keys() & {"separator", "decimal"}:
        keywords[name] = CHARACTER_NAMES.get(keywords[name], keywords[name])
    # These may have been set after reading. With mv_per_g, ``units`` is that of the file.
    if recording.units and "mv_per_g" not in keywords:
        keywords["units"] = recording.units
    if recording.rpm and not recording.speed:
        keywords["rpm"] = recording.rpm
    directory = directory.resolve()
    file_cell = format_file_cell(_get_portable_path(recording.file.path, directory).as_posix())
    row = format_cells({"file": file_cell, **keywords}) | format_description_cells(recording)
    saved_cells: Any = dict(zip(row, map(escape_formula, row.values()), strict=True))
    try:
        parsed_keywords = create_keywords(parse_cells(saved_cells))
        path = Path(os.path.normpath(directory / parsed_keywords["name"]))
        reloaded = get_reader(path).read(**parsed_keywords).resample(recording.fs)
    except (InputError, OSError):
        return None
    return row if _is_same_recording(reloaded, recording) else None


def _get_portable_path(path: Path, directory: Path) -> Path:
    """Return ``path`` relative to ``directory``, or absolute if they share only the root."""
    common_parents = set(path.parents[:-1]) & {directory, *directory.parents}
    return Path(os.path.relpath(path, directory)) if common_parents else path


def _is_same_recording(first: Recording, second: Recording) -> bool:
    get_content = attrgetter("digest", "channels", "units", "bearings", "bearing_ids")
    if get_content(first) != get_content(second):
        return False
    if first.speed and second.speed:
        times = second.speed.seconds
        return np.allclose(
            first.speed.interpolate_revolutions(times), second.speed.revolutions, rtol=0, atol=1e-6
        )
    return (first.speed, first.rpm) == (second.speed, second.rpm)


def write_copy(recording: Recording, path: Path, names: Sequence[str]) -> ManifestRow:
    """Write a recording to a MAT file with the channel ``names``; return the row that reads it."""
    from scipy.io import savemat  # imported here, since reading does not need scipy

    struct_names = list(map("channel_{}".format, range(len(names))))
    channel_values = {}
    if not all(map(_PLAIN_NAME.fullmatch, names)):
        channel_values["channel_names"], names = names, struct_names
    units = recording.units or [""] * len(names)
    # Each channel is a struct, because not every name is a valid MATLAB identifier.
    variables: dict[str, Any] = {
        struct_names[index]: {"data": samples, "names": names[index], "units": units[index]}
        for index, samples in enumerate(recording.data)
    }
    # Every role is specified, so that the reader infers nothing.
    keywords = {"file": path.name, "fs": recording.fs, "rpm": recording.rpm, "channels": names}
    keywords |= dict.fromkeys(("speed_column", "time_column", "tacho"), NO_COLUMN)
    if recording.speed:
        seconds = np.arange(recording.data.shape[1]) / recording.fs
        variables["rpm"] = recording.speed.interpolate_rpm(seconds)
        keywords |= {"speed_column": "rpm", "rpm": recording.speed.mean_rpm}  # 0 if stationary
    savemat(path, variables)
    return format_cells(keywords) | format_description_cells(recording, **channel_values)
