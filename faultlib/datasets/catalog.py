"""Adapter for data sets built by the optional package bearing-datasets."""

from collections.abc import Mapping, Sequence
from os import PathLike, fspath
from typing import Any

import numpy as np
import pandas as pd

from faultlib.core.dataset import Dataset
from faultlib.core.kinematics import Bearing, SpeedTrace
from faultlib.core.recording import Recording
from faultlib.core.runtime import validate_memory_size
from faultlib.core.units import get_unit_scale
from faultlib.core.validation import InputError, format_list, validate_choice
from faultlib.io.manifest import ORDER_COLUMNS

# The package's columns for operating conditions.
_CONDITION_COLUMNS = ("load", "load_unit", "operating_condition")
# The machines among the package's locations, which are named <machine>_<part>. Their shafts may
# turn at different speeds; the other locations, such as test_bearing, name no machine.
_MACHINES = {"motor", "gearbox", "pump", "generator", "axle"}


def from_bearing_datasets(
    name: str,
    *,
    where: Mapping[str, Any] | None = None,
    channels: Sequence[str] | None = None,
    root: str | PathLike[str] | None = None,
) -> Dataset:
    """Open a set that ``bearing-datasets build`` has built in ``root``. Nothing is downloaded.

    Requires the ``datasets`` extra. A recording's channels are resampled to the highest of their
    sample rates and truncated to the shortest. Volts are converted by the sensor's sensitivity if
    the set gives it. Without a constant speed, a speed channel gives the speed trace. The load and
    the operating condition are stored in ``metadata``.

    Parameters
    ----------
    name : str
        The set's name in that package, such as "cwru".
    where : dict, optional
        Maps metadata columns of the package to the value or list of values to keep.
    channels : sequence of str, optional
        By default the accelerometers. A recording keeps those that it has, and is skipped if it
        has none.
    root : str or path, optional
        The directory of built sets; by default the package's.

    Returns
    -------
    Dataset

    Examples
    --------
    >>> where = {"fault_type": ["normal", "inner"], "load": 0}
    >>> data = from_bearing_datasets("cwru", where=where, channels=["DE"])  # doctest: +SKIP
    """
    try:
        import bearing_datasets
    except ImportError as error:
        raise InputError(f"{error}. Run `pip install bearing-datasets`.") from error
    try:
        source = bearing_datasets.open(name, None if root is None else fspath(root))
        table = source.metadata()
    except (OSError, ValueError) as error:
        is_public = name in bearing_datasets.list_datasets()
        hint = "" if is_public else " No public set has that name; see `bearing-datasets list`."
        raise InputError(f"Cannot open {name!r}: {error}.{hint}") from error
    if not isinstance(where, Mapping | None):
        raise InputError(f"where is {where!r}; pass a dict, such as {{'fault_type': 'inner'}}.")
    conditions = dict(where or {})
    if channels is not None:
        conditions["channel"] = channels
    rows_by_recording = table.groupby("recording_id", sort=False)
    table = _select_rows(table, conditions)

    groups = table.assign(seconds=table.n_samples / table.fs).groupby("recording_id", sort=False)
    sample_counts = groups.size() * groups["seconds"].max() * groups["fs"].max()
    remedy = "Choose fewer recordings with where=, or fewer channels with channels=."
    byte_count = sample_counts.sum() * np.dtype(np.float32).itemsize
    validate_memory_size(f"{len(sample_counts):,} recordings of {name}", byte_count, remedy)

    recordings = []
    for recording_id, group in groups:
        rows = group.to_dict("records")
        if channels is not None and not isinstance(channels, str):
            rows.sort(key=lambda row: list(channels).index(row["channel"]))
        try:
            recording = _apply_sensitivities(_read_recording(source, rows), rows)
            if recording.rpm is None:
                all_rows = rows_by_recording.get_group(recording_id).to_dict("records")
                recording.rpm = _read_speed_trace(source, all_rows, rows, recording.duration)
            recordings.append(recording)
        except (OSError, ValueError) as error:
            raise InputError(f"Recording {recording_id} of {name}: {error}") from error
    return Dataset(recordings, name=name)


def _select_rows(table: pd.DataFrame, where: dict[str, Any]) -> pd.DataFrame:
    """Return the rows of ``table``, one per recording and channel, that satisfy ``where``."""
    if "quantity" in table and not {"channel", "quantity"} & set(where):
        if "acceleration" not in set(table["quantity"]):
            names = format_list(table["channel"].unique())
            raise InputError(f"No channel is an accelerometer. Pass channels= from {names}.")
        where = {**where, "quantity": "acceleration"}
    is_selected = np.ones(len(table), dtype=bool)
    for column, requested in where.items():
        if column not in table:
            raise InputError(f"where has {column!r}; the columns are {format_list(table, 99)}.")
        values = list(requested) if pd.api.types.is_list_like(requested) else [requested]
        for value in values:  # a misspelled value would silently drop a class
            validate_choice(column, value, table[column].drop_duplicates().tolist())
        is_selected &= table[column].isin(values).to_numpy()
    if not is_selected.any():
        raise InputError(f"No signal meets all of {where}. Remove or relax a condition.")
    return table[is_selected]


def _read_recording(source: Any, rows: list[dict[str, Any]]) -> Recording:
    """Read one recording from its metadata ``rows``, one per channel."""
    # Drop placeholders: as a bearing id, one would merge unrelated bearings.
    fields = {key: value for key, value in rows[0].items() if value not in ("none", "unknown")}
    # Use the highest sample rate, so that a slow channel does not remove the band of the impacts.
    fs = max(row["fs"] for row in rows)
    signals = [Recording(source.signal(row["signal_id"]), row["fs"]).resample(fs) for row in rows]
    length = min(signal.data.shape[1] for signal in signals)
    units = [row.get("unit", "").replace("unknown", "") for row in rows]
    parts = set(fields.get("fault_type", "unknown").replace("rolling_element", "ball").split("+"))
    rpm = _get_number(fields, "speed_rpm")
    hours = _get_number(fields, "time_s") / 3600
    return Recording(
        np.concatenate([signal.data[:, :length] for signal in signals]),
        fs,
        # If the speed varies, speed_rpm is its maximum.
        rpm=rpm if rpm > 0 and fields.get("speed_profile", "constant") == "constant" else None,
        bearing=_parse_bearings(rows),
        label="+".join(sorted(parts - {"unknown"})),
        bearing_id=fields.get("bearing_id", fields.get("run_id")),  # one bearing per run
        channels=[row["channel"] for row in rows],
        units=units if any(units) else None,
        name=str(rows[0]["recording_id"]),
        machine=str(fields["run_id"]) if "run_id" in fields else None,
        time=np.format_float_positional(hours, 7, trim="-") if np.isfinite(hours) else None,
        metadata={key: fields[key] for key in _CONDITION_COLUMNS if pd.notna(fields.get(key))},
    )


def _apply_sensitivities(recording: Recording, rows: list[dict[str, Any]]) -> Recording:
    """Convert each channel in volts that has a sensitivity, such as "100 mV/g", to its unit."""
    from bearing_datasets.units import convert, parse_sensitivity

    units_by_index = {}
    gains = np.ones((len(rows), 1), np.float32)
    for index, row in enumerate(rows):
        sensitivity = parse_sensitivity(row.get("sensitivity", "none"))
        if sensitivity and get_unit_scale(row.get("unit"), "voltage"):
            *_, unit = sensitivity
            units_by_index[index] = unit
            gains[index] = convert(np.ones(1), row["unit"], unit, row["sensitivity"])
    if not (recording.units and units_by_index):
        return recording
    converted = recording._copy_with_data(recording.data * gains)
    converted.units = tuple(units_by_index.get(i, unit) for i, unit in enumerate(recording.units))
    converted.origin = recording.origin  # label logs of formats 1 to 3 identify the volts
    return converted


def _read_speed_trace(
    source: Any, rows: list[dict[str, Any]], sensor_rows: list[dict[str, Any]], duration: float
) -> SpeedTrace | None:
    """Return the trace of the only speed channel among ``rows`` that fits the sensors, or None.

    It must have a speed unit, and not be on another machine than the sensors of ``sensor_rows``.
    """
    speed_rows = [
        row
        for row in rows
        if row.get("quantity") == "speed"
        and get_unit_scale(row.get("unit"), "speed")
        and len(_get_machines([row, *sensor_rows])) <= 1
    ]
    if len(speed_rows) != 1:
        return None
    (speed_row,) = speed_rows
    rpm = source.signal(speed_row["signal_id"], unit="rpm")
    seconds = np.arange(len(rpm)) / speed_row["fs"]
    # For irregular readings, fs is the mean rate, and a time channel holds the exact times.
    for row in rows:
        if get_unit_scale(row["unit"], "time") and row["n_samples"] == len(rpm):
            times = source.signal(row["signal_id"], unit="s")
            seconds = times - times[0]
    is_usable = np.isfinite(rpm).all() and rpm.any()
    return SpeedTrace.from_rpm(seconds, rpm, duration=duration) if is_usable else None


def _get_machines(rows: list[dict[str, Any]]) -> set[str]:
    return {row["sensor_location"].partition("_")[0] for row in rows} & _MACHINES


def _parse_bearings(rows: list[dict[str, Any]]) -> list[Bearing] | None:
    """Return each channel's bearing, or None if an order is missing. ``bsf`` is as in `Bearing`."""
    bearings = []
    for row in rows:
        orders = {name: _get_number(row, name) for name in ORDER_COLUMNS}
        if not all(order > 0 for order in orders.values()):
            return None
        bearings.append(Bearing.from_orders(**orders))
    return bearings


def _get_number(row: dict[str, Any], column: str) -> float:
    return float(pd.to_numeric(row.get(column, np.nan), errors="coerce"))
