"""`Recording`: samples, their sample rate, and metadata about the machine."""

import copy
import hashlib
import inspect
import math
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from numbers import Integral, Real
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec

import numpy as np
import pandas as pd

from faultlib.core.filters import add_noise, prewhiten_channel, resample_channels
from faultlib.core.identity import (
    SOURCE_SAMPLES_PATTERN,
    Ancestor,
    Landmarks,
    SampleIdentity,
    Sketch,
    compute_landmarks,
    compute_sketch,
    parse_source_samples,
)
from faultlib.core.kinematics import Bearing, SpeedTrace
from faultlib.core.labels import validate_label
from faultlib.core.runtime import import_plots
from faultlib.core.units import get_unit_scale
from faultlib.core.validation import (
    InputError,
    format_count,
    format_list,
    validate_keywords,
    validate_positive,
    validate_type,
)

# More than any rig has sensors: an array with more channels is transposed.
MAX_CHANNELS = 256
# Outside this range, one of the two sample rates is probably in kHz.
_RESAMPLING_RATIO_RANGE = (1e-3, 100)
ChannelSelection = str | int | Sequence[str | int]
_P = ParamSpec("_P")


class Origin(NamedTuple):
    """A recording's digest and sample rate, and the indices of the channels picked from it."""

    digest: str
    fs: float
    channels: tuple[int, ...]


@dataclass(frozen=True)
class SourceFile:
    """The file and the arguments of `read` that reproduce a recording.

    Attributes
    ----------
    path : Path
        Absolute.
    keywords : dict
        The keywords of `read` that determine the samples, the sample rate and the speed.
    columns : tuple
        For each channel, the name or index that selects it in ``channels``.
    """

    path: Path
    keywords: dict[str, Any]
    columns: tuple[str | int, ...]

    def pick(self, indices: list[int]) -> "SourceFile":
        """Return the arguments that read only the channels at ``indices``."""
        columns = tuple(self.columns[index] for index in indices)
        keywords = self.keywords | {"channels": list(columns)}
        for name in ("units", "mv_per_g"):
            if len(keywords.get(name, ())) > 1:
                keywords[name] = [keywords[name][index] for index in indices]
        return SourceFile(self.path, keywords, columns)

    def crop(self, start: float, stop: float) -> "SourceFile":
        """Return the arguments that read only seconds ``start`` to ``stop`` of the recording."""
        offset = self.keywords.get("segment_start_s", 0.0)
        segment = {"segment_start_s": offset + start, "segment_stop_s": offset + stop}
        return replace(self, keywords=self.keywords | segment)


def _reject_unknown_keywords(function: Callable[_P, None]) -> Callable[_P, None]:
    """Make ``function`` raise `InputError` instead of ``TypeError`` for an unknown keyword."""
    names = inspect.signature(function).parameters.keys() - {"self"}

    @wraps(function)
    def call_validated(*args: _P.args, **keywords: _P.kwargs) -> None:
        validate_keywords(keywords, names)
        function(*args, **keywords)

    return call_validated


class Recording:
    """Synchronous samples from one or more sensors, at one sample rate.

    Parameters
    ----------
    x : array, (sample,) or (channel, sample)
        The samples, which are copied. A `Recording` gives its samples and nothing else.
    fs : float
        Sample rate in Hz.
    rpm : float, or an array with one value per sample, optional
        Shaft speed. If it varies, the attribute ``rpm`` is its mean and ``speed`` its trace.
    bearing : Bearing, or a list with one per channel, optional
    label : str, optional
        ``normal`` or a fault. A slash separates hierarchy levels, as in ``surface damage/inner``.
    bearing_id : str, or a list with one per channel, optional
        Identifies the physical bearing, ignoring case and whitespace; ``"A+B"`` also gives one per
        channel. `split` keeps all recordings of a bearing in the same subset.
    channels, units : list of str, optional
        The name and the unit of each channel.
    name, machine : str, optional
        The recording's name in tables, and the machine that it was measured on.
    time : str, optional
        A timestamp, or operating hours. A machine's recordings with a ``time`` form its trend.
    simulated : bool
        Marks every figure and score as based on simulated data.
    source : (str, float), optional
        For a segment of a longer recording: that recording's id and the offset into it, in seconds.
        `split` treats the segments of one source as one recording. `crop` and exports set it.
    source_samples : str, optional
        The cell of that name in an export's manifest, by which a copy keeps its ``identity``.
    metadata : dict, optional
        Any other values, such as ``{"load": 2}``. `load` stores a manifest's extra columns here, as
        strings.

    Attributes
    ----------
    data : float32 array, (channel, sample)
        Read-only. `crop`, `pick`, `resample`, `with_noise`, `whitened` and `in_g` return modified
        copies of the recording.
    file : SourceFile or None
        The ``path`` and the ``keywords`` with which `read` created it. `crop`, `pick` and
        `resample` preserve it; the other methods that change the samples set it to None.
    speed : SpeedTrace or None
        The measured speed over time; None if the speed is constant or unknown.
    notes : dict
        Problems that `read` found in the file, such as a gap in time. `check` reports them.

    Examples
    --------
    >>> Recording(np.zeros(24_000), fs=12_000, label="inner")
    <Recording: 1 channel, 2 s at 12000 Hz, inner>
    """

    @_reject_unknown_keywords
    def __init__(
        self,
        x: Any,
        fs: float | None = None,
        *,
        rpm: float | np.ndarray | SpeedTrace | None = None,
        bearing: Bearing | Sequence[Bearing] | None = None,
        label: str | None = None,
        bearing_id: str | Sequence[str | None] | None = None,
        channels: Sequence[str] | None = None,
        units: Sequence[str] | None = None,
        name: str | None = None,
        machine: str | None = None,
        time: str | None = None,
        simulated: bool = False,
        source: tuple[str, float] | None = None,
        source_samples: str | None = None,
        metadata: Mapping[str, Any] | None = None,
    ) -> None:
        data = x.data if isinstance(x, Recording) else np.atleast_2d(validate_samples(x))
        if data.ndim > 2 or len(data) > MAX_CHANNELS or data.shape[1] < max(2, len(data)):
            raise InputError(
                f"The signal has shape {np.shape(x)}, but must be (channel, sample), with at least "
                f"2 samples, more samples than channels and at most {MAX_CHANNELS} channels. "
                "If channels are columns, pass x.T."
            )
        # A read-only array that owns its memory cannot change, so it needs no copy.
        is_immutable = data.base is None and not data.flags.writeable
        self.data = data if is_immutable else data.copy()
        self.data.flags.writeable = False
        self.fs = validate_sample_rate(fs)
        self.rpm = rpm
        self.bearing: Bearing | tuple[Bearing, ...] | None
        if isinstance(bearing, Bearing):
            self.bearing = bearing
        else:
            self.bearing = self._validate_per_channel("bearing", bearing, Bearing)
        self.label = validate_label(label)
        self.bearing_id = bearing_id
        self.channels = self._validate_per_channel("channels", channels, str)
        self.units = self._validate_per_channel("units", units, str)
        self.name = name
        self.machine = machine
        self.time = time
        self.simulated = simulated
        self.source = None if source is None else _validate_source(source)
        self.source_samples = _validate_source_samples(source_samples)
        validate_type(metadata, Mapping | None, "metadata as a dict, such as {'load': 2}")
        self.metadata = dict(metadata or {})
        self._ancestors: tuple[Ancestor, ...] = ()
        self.file: SourceFile | None = None
        self.notes: dict[str, str] = {}
        if self.channels and len(set(self.channels)) < len(self.channels):
            raise InputError(f"channels is {channels!r}; pass a unique name for each channel.")

    def _validate_per_channel(
        self, name: str, values: Any, item_type: type
    ) -> tuple[Any, ...] | None:
        if values is None:
            return None
        items = tuple(values) if np.ndim(values) else (values,)
        if len(items) != len(self.data) or not all(isinstance(item, item_type) for item in items):
            raise InputError(
                f"{name} is {values!r}; pass one {item_type.__name__} for each of the "
                f"{len(self.data)} channels."
            )
        return items

    @property
    def rpm(self) -> float | None:
        """The mean shaft speed. Setting it also replaces ``speed``."""
        return self._rpm

    @rpm.setter
    def rpm(self, value: Any) -> None:
        if np.ndim(value):
            value = self._convert_speeds(np.asarray(value))
        self.speed = value if isinstance(value, SpeedTrace) else None
        if self.speed:
            # Orders are undefined for a segment in which the shaft is stationary.
            self._rpm = self.speed.mean_rpm or None
        else:
            self._rpm = None if value is None else validate_positive("rpm", value)

    def _convert_speeds(self, speeds: np.ndarray) -> SpeedTrace | float:
        """Convert per-sample ``speeds`` to a trace, or to one number if they are constant."""
        sample_count = self.data.shape[1]
        if speeds.squeeze().shape != (sample_count,) or speeds.dtype.kind not in "fiu":
            raise InputError(
                f"rpm has shape {speeds.shape} and type {speeds.dtype}; pass one number, or one "
                f"for each of the {sample_count} samples."
            )
        speeds = speeds.ravel()
        seconds = np.arange(sample_count) / self.fs
        trace = SpeedTrace.from_rpm(seconds, speeds, duration=self.duration)
        return trace if np.ptp(speeds) else abs(float(speeds[0]))

    @property
    def bearing_id(self) -> str | None:
        """The physical bearing's id, or each channel's joined by ``+`` if they differ."""
        return self._bearing_id

    @bearing_id.setter
    def bearing_id(self, value: Any) -> None:
        if np.ndim(value):
            ids = [_parse_bearing_id(item) for item in value]
            if len(ids) not in (1, len(self.data)):
                raise InputError(
                    f"bearing_id is {value!r}; pass one id, or one for each of the "
                    f"{len(self.data)} channels."
                )
            self._bearing_ids = tuple(ids * (len(self.data) // len(ids)))
            self._bearing_id = "+".join(id_ or "" for id_ in ids) if len(set(ids)) > 1 else ids[0]
        else:
            self._bearing_id = _parse_bearing_id(value)
            self._bearing_ids = parse_bearing_ids(self._bearing_id, len(self.data))

    @property
    def bearing_ids(self) -> tuple[str | None, ...]:
        """For each channel, the id of the bearing that its sensor is mounted on."""
        return self._bearing_ids

    @property
    def duration(self) -> float:
        """The length in seconds."""
        return self.data.shape[1] / self.fs

    @property
    def bearings(self) -> tuple[Bearing | None, ...]:
        """For each channel, the bearing that its sensor is mounted on."""
        return self.bearing if isinstance(self.bearing, tuple) else (self.bearing,) * len(self.data)

    @cached_property
    def digest(self) -> str:
        """The SHA-256 of the samples, which identifies them independently of the file name."""
        return hashlib.sha256(self.data.data).hexdigest()

    @cached_property
    def identity(self) -> SampleIdentity:
        """Each sample's source channel and index in it. The methods' results inherit it."""
        return parse_source_samples(self.source_samples or "", self.sketch.channel_ids)

    @cached_property
    def origin(self) -> Origin:
        """The digest, sample rate and channels before `pick` or `resample`, as in older logs."""
        return Origin(self.digest, self.fs, tuple(range(len(self.data))))

    @cached_property
    def sketch(self) -> Sketch:
        """A bounded subsample, used to detect copies."""
        return compute_sketch(self.data)

    @cached_property
    def landmarks(self) -> tuple[Landmarks, ...]:
        """Each channel's encoded local extrema, used to detect overlaps with other recordings."""
        return tuple(compute_landmarks(channel) for channel in self.data)

    @property
    def lineage(self) -> tuple[Ancestor, ...]:
        """The recordings from which its methods derived this one, oldest first, then itself."""
        return (*self._ancestors, Ancestor(self.sketch, self.landmarks, self.fs, 0.0))

    @property
    def place(self) -> tuple[str, float]:
        """The original recording's id and the offset into it in seconds: ``source``, if set."""
        if self.source:
            return self.source
        original = self._ancestors[0] if self._ancestors else self
        return original.sketch.id, 0.0

    @property
    def bearing_key(self) -> str | None:
        """``bearing_id``, case-folded and without whitespace, for comparisons."""
        return None if self.bearing_id is None else normalize_id(self.bearing_id)

    @property
    def bearing_keys(self) -> frozenset[str]:
        """The normalized ids of all the bearings that ``bearing_id`` names."""
        return frozenset(filter(None, _split_bearing_id(self.bearing_key)))

    def channel_name(self, index: Any) -> str:
        """Return the display name of the channel at ``index``."""
        return self.channels[index] if self.channels else f"channel {index}"

    def crop(self, start: float, stop: float) -> "Recording":
        """Return the segment from ``start`` to ``stop`` seconds; ``stop`` is clipped to the end."""
        start_index = round(start * self.fs)
        stop_index = round(min(stop * self.fs, self.data.shape[1]))
        if not 0 <= start_index < stop_index - 1:
            raise InputError(
                f"The segment from {start:g} to {stop:g} s is invalid; pass start and stop "
                f"at least 2 samples apart, between 0 and {self.duration:g} s."
            )
        # A view would keep all of this recording's samples in memory.
        cropped = self._copy_with_data(self.data[:, start_index:stop_index].copy())
        _, source_start, step = self.identity
        cropped.identity = self.identity._replace(start=source_start + step * start_index)
        start, stop = start_index / self.fs, stop_index / self.fs
        source_id, source_offset = self.place
        cropped.source = source_id, source_offset + start
        cropped.file = self.file and self.file.crop(start, stop)
        cropped._ancestors = tuple(
            ancestor._replace(start=ancestor.start + start) for ancestor in self.lineage
        )
        if self.speed:
            cropped.rpm = self.speed.crop(start, stop)
        return cropped

    def with_noise(self, snr_db: float, *, random_state: int | None = 0) -> "Recording":
        """Return a copy with white noise added, ``snr_db`` below each channel's variance."""
        rng = np.random.default_rng(random_state)
        return self._copy_with_data(add_noise(self.data, snr_db, rng))

    def in_g(self, mv_per_g: float | Sequence[float]) -> "Recording":
        """Return a copy converted from voltage to g.

        ``mv_per_g`` is one sensitivity in mV/g, or one per channel. A channel without a unit is
        assumed to be in volts.
        """
        units = self.units or [""] * len(self.data)
        sensitivities = np.ravel(mv_per_g).tolist()
        if len(sensitivities) == 1:
            sensitivities *= len(units)
        if len(sensitivities) != len(units):
            raise InputError(f"mv_per_g has {len(sensitivities)} values; pass 1 or {len(units)}.")
        gains = []
        for unit, sensitivity in zip(units, sensitivities, strict=True):
            millivolts = get_unit_scale(unit or "V", "voltage")
            if not millivolts:
                raise InputError(f"A channel is in {unit}, not volts. Omit mv_per_g.")
            gains.append([millivolts / validate_positive("mv_per_g", sensitivity)])
        scaled = self._copy_with_data(self.data * np.array(gains, np.float32))
        scaled.units = ("g",) * len(units)
        return scaled

    def whitened(self) -> "Recording":
        """Return a copy after cepstrum pre-whitening, which removes tones and preserves impacts.

        Every frequency gets the same magnitude and keeps its phase, so the result has no unit.
        """
        whitened = self._copy_with_data(np.array([prewhiten_channel(x) for x in self.data]))
        whitened.units = None
        return whitened

    def pick(self, channels: ChannelSelection) -> "Recording":
        """Return the recording with only ``channels`` (names or indices), in that order."""
        indices = get_channel_indices(channels, self.channels, len(self.data))
        if not indices:
            raise InputError(f"channels is {channels!r}; choose at least one.")
        if indices == list(range(len(self.data))):
            return self
        picked = self._copy_with_data(self.data[indices])
        picked.identity = self.identity.pick(indices)
        picked.bearing_id = [self.bearing_ids[index] for index in indices]
        origin_channels = tuple(self.origin.channels[index] for index in indices)
        picked.origin = self.origin._replace(channels=origin_channels)
        picked.file = self.file and self.file.pick(indices)
        for attribute in ("channels", "units", "bearing"):
            values = getattr(self, attribute)
            if isinstance(values, tuple):
                setattr(picked, attribute, tuple(values[index] for index in indices))
        return picked

    def resample(self, fs: float) -> "Recording":
        """Return the recording resampled to ``fs`` Hz, with an anti-alias filter."""
        fs = validate_sample_rate(fs)
        if fs == self.fs:
            return self
        min_ratio, max_ratio = _RESAMPLING_RATIO_RANGE
        if not min_ratio <= fs / self.fs <= max_ratio:
            raise InputError(
                f"Cannot resample {self.fs:g} Hz to {fs:g} Hz: the ratio must be between "
                f"{min_ratio:g} and {max_ratio:g}. Check that both rates are in Hz."
            )
        resampled = self._copy_with_data(resample_channels(self.data, fs / self.fs))
        resampled.fs = fs
        resampled.identity = self.identity._replace(step=self.identity.step * self.fs / fs)
        resampled.origin = self.origin
        resampled.file = self.file
        return resampled

    def plot(self, *, channel: str | int = 0, seconds: float | None = None) -> Any:
        """Return a plotly figure of one channel's waveform, or of its first ``seconds``."""
        return import_plots().waveform(self, channel=channel, seconds=seconds)

    def _copy_with_data(self, data: np.ndarray) -> "Recording":
        """Return a copy that has ``data`` as its samples and this recording in its lineage."""
        derived = copy.copy(self)
        for cached_attribute in ("digest", "origin", "sketch", "landmarks"):
            derived.__dict__.pop(cached_attribute, None)
        derived.identity = self.identity
        derived._ancestors = self.lineage
        derived.file = None
        derived.metadata = self.metadata.copy()
        derived.data = np.ascontiguousarray(data, dtype=np.float32)
        derived.data.flags.writeable = False
        return derived

    def __repr__(self) -> str:
        details = [
            format_count(len(self.data), "channel"),
            f"{self.duration:.3g} s at {self.fs:g} Hz",
        ]
        if self.speed:
            min_rpm, max_rpm = self.speed.rpm_range
            details.append(f"{min_rpm:.0f} to {max_rpm:.0f} rpm")
        elif self.rpm:
            details.append(f"{self.rpm:.0f} rpm")
        if self.label:
            details.append(self.label)
        if self.simulated:
            details.append("simulated")
        name = f" {self.name}" if self.name else ""
        return f"<Recording{name}: {', '.join(details)}>"


def validate_samples(x: Any, subject: str = "The signal") -> np.ndarray:
    """Return ``x`` as a finite, non-empty, contiguous float32 array, copying only if necessary.

    ``subject`` names ``x`` at the start of error messages.
    """
    try:
        array = np.ma.filled(x, np.nan) if np.ma.is_masked(x) else np.asarray(x)
    except (ValueError, TypeError) as error:
        raise InputError(f"{subject} is not a rectangular array of numbers: {error}") from error
    if array.dtype.kind not in "fiu" or array.ndim == 0:
        raise InputError(
            f"{subject} is a {type(x).__name__} of {array.dtype} with shape {array.shape}; "
            "pass an array of real numbers, with time as its last axis."
        )
    if array.size == 0:
        raise InputError(f"{subject} is empty (shape {array.shape}); pass at least 2 samples.")
    with np.errstate(over="ignore"):
        samples = np.ascontiguousarray(array, dtype=np.float32)
    # min and max propagate NaN, and allocate no temporary array.
    if not (np.isfinite(samples.min()) and np.isfinite(samples.max())):
        is_finite = np.isfinite(samples)
        index = tuple(int(i) for i in np.unravel_index(is_finite.argmin(), is_finite.shape))
        raise InputError(
            f"{subject} has {is_finite.size - is_finite.sum()} NaN or infinite values, the first "
            f"({array[index]}) at index {index}; none is allowed. Remove them or interpolate."
        )
    return samples


def validate_sample_rate(fs: Any) -> float:
    """Return ``fs`` as a positive float. A missing sample rate is an error, never inferred."""
    if fs is None:
        raise InputError("The sample rate is missing (fs=None). Pass it in Hz, as in fs=12_000.")
    return validate_positive("fs", fs)


def _validate_source(source: Any) -> tuple[str, float]:
    match source:
        case (str() as source_id, Real() as start) if source_id and math.isfinite(start):
            return source_id, float(start)
    raise InputError(f"source is {source!r}; pass an id and a start in seconds, as ('run 7', 2.5).")


def _validate_source_samples(text: Any) -> str | None:
    if text is not None and not SOURCE_SAMPLES_PATTERN.fullmatch(str(text)):
        raise InputError(f"source_samples is {text!r}; pass it as the export wrote it, or omit it.")
    return text


def get_channel_indices(
    selection: ChannelSelection, names: Sequence[str] | None, channel_count: int
) -> list[int]:
    """Return the non-negative indices of the channels that ``selection`` gives by name or index."""
    channels: Any = [selection] if isinstance(selection, str | Integral) else selection
    indices = []
    for channel in channels:
        if names and channel in names:
            indices.append(names.index(channel))
        elif isinstance(channel, Integral) and -channel_count <= int(channel) < channel_count:
            indices.append(int(channel) % channel_count)
        else:
            name_hint = f" or one of {format_list(names)}" if names else ""
            raise InputError(
                f"There is no channel {channel!r}; pass an index from 0 to "
                f"{channel_count - 1}{name_hint}."
            )
    return indices


def format_recording_name(name: str | None, index: Any) -> str:
    """Return a recording's display name: ``name``, or else one based on ``index``.

    >>> format_recording_name("pump.wav", 3), format_recording_name(None, 3)
    ('pump.wav', 'recording 3')
    """
    return name or f"recording {index}"


def _parse_bearing_id(value: Any) -> str | None:
    """Return ``value`` as a stripped string, or None for a blank or missing table cell."""
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return None
    return str(value).strip() or None


def parse_bearing_ids(text: str | None, channel_count: int) -> tuple[str | None, ...]:
    """Return each channel's bearing id: its part of ``text`` if that has one each, else ``text``.

    >>> parse_bearing_ids("A + B", 2), parse_bearing_ids("A+B", 3)
    (('A', 'B'), ('A+B', 'A+B', 'A+B'))
    """
    parts = _split_bearing_id(text)
    return parts if len(parts) == channel_count > 1 and all(parts) else (text,) * channel_count


def _split_bearing_id(text: str | None) -> tuple[str, ...]:
    return tuple(part.strip() for part in (text or "").split("+"))


def normalize_id(text: str) -> str:
    """Return the comparison key of an id: NFKC-normalized, case-folded and without whitespace.

    >>> normalize_id("Pump 1-A") == normalize_id("pump1-a")
    True
    """
    return "".join(unicodedata.normalize("NFKC", str(text)).casefold().split())


def get_bearing_ids(recordings: Sequence[Recording]) -> np.ndarray:
    """Return each recording's ``bearing_id``, in the spelling of that bearing's first recording."""
    spellings: dict[str | None, str | None] = {}
    ids = [
        spellings.setdefault(recording.bearing_key, recording.bearing_id)
        for recording in recordings
    ]
    return np.array(ids, dtype=object)


def get_bearing_spellings(recordings: Sequence[Recording]) -> dict[str, str]:
    """Map each of the recordings' ``bearing_keys`` to the first spelling of its id."""
    ids = (part for rec in reversed(recordings) for part in _split_bearing_id(rec.bearing_id))
    return {normalize_id(part): part for part in ids}
