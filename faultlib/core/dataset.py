"""`Dataset`, a collection of recordings, and `Windows`, fixed-length segments of them."""

import hashlib
import warnings
from collections.abc import Iterable, Iterator
from dataclasses import astuple, dataclass, replace
from typing import Any, overload

import numpy as np
import pandas as pd

from faultlib.core.filters import add_noise, validate_snr
from faultlib.core.labels import is_normal
from faultlib.core.levels import get_conversion_factors, is_convertible
from faultlib.core.locations import WindowLocations
from faultlib.core.recording import (
    ChannelSelection,
    Recording,
    format_recording_name,
    get_bearing_ids,
)
from faultlib.core.runtime import import_plots, validate_memory_size
from faultlib.core.validation import (
    InputError,
    format_count,
    format_list,
    validate_integer,
    validate_positive,
    validate_type,
)

# In samples, as in the paper of the hierarchical Siamese CNN.
_DEFAULT_WINDOW_LENGTH = 1024
# Minimum number of windows with which a recording can be split in time into train and test.
MIN_WINDOWS_PER_RECORDING = 5
# Memory for one window's indices, including the copies that a split makes.
_BYTES_PER_WINDOW = 64


class Dataset:
    """A collection of recordings that are analysed together.

    ``data[i]`` is a recording; a slice, a mask or a list of indices selects a subset.

    Parameters
    ----------
    recordings : iterable of Recording
        At least one. They may differ in length, sample rate and channels.
    name : str
        The data set's name in reports.

    Attributes
    ----------
    recordings : tuple of Recording
    unreadable : dict
        The error for each file that ``load(..., skip_unreadable=True)`` skipped.
    unlisted : list
        The recordings in the directory that are missing from its manifest.
    skipped : dict
        The reason for each other file or subdirectory that `load` skipped. Many files of one type
        share an entry. A subset keeps ``unlisted`` and ``skipped``, but not ``unreadable``.

    Examples
    --------
    >>> noise = np.random.default_rng(0).standard_normal((2, 4096))
    >>> data = Dataset(Recording(x, fs=1024, label=y) for x, y in zip(noise, ["normal", "outer"]))
    >>> data
    <Dataset data: 2 recordings, 2 classes, 8 s at 1024 Hz>
    >>> data[data.table["label"] == "outer"].windows(length=1024, hop=512).shape
    (7, 1, 1024)
    """

    def __init__(self, recordings: Iterable[Recording] | Recording, *, name: str = "data") -> None:
        self.recordings = (recordings,) if isinstance(recordings, Recording) else tuple(recordings)
        self.name = name
        self.unreadable: dict[str, str] = {}
        self.unlisted: list[str] = []
        self.skipped: dict[str, str] = {}
        if not self.recordings:
            raise InputError("The data set has 0 recordings; it needs at least 1.")
        for item in self.recordings:
            validate_type(item, Recording, "each signal as fl.Recording(x, fs=...)")

    def __len__(self) -> int:
        return len(self.recordings)

    def __iter__(self) -> Iterator[Recording]:
        return iter(self.recordings)

    @overload
    def __getitem__(self, key: int) -> Recording: ...
    @overload
    def __getitem__(self, key: slice | list[Any] | np.ndarray | pd.Series) -> "Dataset": ...
    def __getitem__(self, key: Any) -> "Recording | Dataset":
        if isinstance(key, int | np.integer):
            return self.recordings[key]
        return self.with_recordings(self.recordings[index] for index in np.arange(len(self))[key])

    def with_recordings(self, recordings: Iterable[Recording]) -> "Dataset":
        """Return a data set of ``recordings`` with the same name, ``unlisted`` and ``skipped``."""
        dataset = Dataset(recordings, name=self.name)
        dataset.unlisted, dataset.skipped = self.unlisted.copy(), self.skipped.copy()
        return dataset

    @property
    def simulated(self) -> bool:
        """Whether any recording is simulated."""
        return any(recording.simulated for recording in self)

    @property
    def classes(self) -> list[str]:
        """The distinct labels: normal first, then the faults, sorted."""
        labels = {recording.label for recording in self if recording.label}
        return sorted(labels, key=lambda label: (not is_normal(label), label))

    @property
    def table(self) -> pd.DataFrame:
        """One row per recording, with its ``metadata`` as additional columns."""
        table = pd.DataFrame(
            {
                "name": recording.name,
                "label": recording.label,
                "bearing_id": bearing_id,
                "rpm": recording.rpm,
                "fs": recording.fs,
                "seconds": recording.duration,
                "channels": len(recording.data),
                "simulated": recording.simulated,
            }
            for recording, bearing_id in zip(self, get_bearing_ids(self.recordings), strict=True)
        )
        return _join_metadata(table, self.recordings, np.arange(len(self)))

    def name_of(self, position: Any) -> str:
        """Return the display name of the recording at index ``position``."""
        return format_recording_name(self.recordings[position].name, position)

    def omissions(self) -> list[str]:
        """Return messages that list the files and subdirectories that were not read, and why."""
        lines = []
        if self.unlisted:
            lines.append(
                f"Left out {format_list(self.unlisted)}: not in the manifest. "
                "`faultlib manifest FOLDER` adds the missing rows."
            )
        return lines + format_skipped(self.skipped)

    def examples(self) -> "Dataset":
        """Return the first recording of each label, and the first unlabeled one."""
        return self[~self.table["label"].duplicated().to_numpy()]

    def window_length(self, samples: int | None = None, *, seconds: float = 0.5) -> int:
        """Return a window length, reduced if necessary so that every recording has five windows.

        Parameters
        ----------
        samples : int, optional
            The requested length, at the lowest sample rate in the data set.
        seconds : float
            The requested length in seconds, if ``samples`` is not given.

        Returns
        -------
        int
            In samples.
        """
        fs = min(recording.fs for recording in self)
        if samples is None:
            samples = round(validate_positive("seconds", seconds) * fs)
        min_sample_count = min(recording.duration for recording in self) * fs
        max_length = int(min_sample_count / MIN_WINDOWS_PER_RECORDING)
        return min(validate_integer("samples", samples, 2), max_length)

    def windows(
        self,
        length: int | None = None,
        hop: int | None = None,
        *,
        seconds: float | None = None,
        fs: float | None = None,
        channels: ChannelSelection | None = None,
    ) -> "Windows":
        """Segment into complete windows, ordered by recording and time. Samples are read lazily.

        A recording shorter than one window is an error. If it is a segment of a longer recording,
        as in an export where labels overlapped, it is skipped with a warning instead.

        Parameters
        ----------
        length : int, optional
            The window length in samples; 1024 by default.
        hop : int, optional
            The number of samples between window starts; ``length`` by default.
        seconds : float, optional
            The window length in seconds, instead of ``length``.
        fs : float, optional
            The windows' sample rate in Hz. The default is the lowest in the data set, because
            upsampling leaves an empty band by which a model could identify the file.
        channels : names or indices, optional
            All by default. Named channels are matched by name across recordings.

        Returns
        -------
        Windows
            Of shape (window, channel, sample).

        Examples
        --------
        >>> Dataset(Recording(np.zeros(24_000), fs=12_000)).windows(seconds=0.5, hop=3000)
        <Windows: 7 x 1 x 6000 (window, channel, sample) at 12000 Hz, from 1 recording>
        """
        fs = min(recording.fs for recording in self) if fs is None else validate_positive("fs", fs)
        length = resolve_window_length(length, seconds, fs)
        hop = validate_integer("hop", length if hop is None else hop)
        recordings, channel_names = align_channels(
            [recording if channels is None else recording.pick(channels) for recording in self]
        )
        recordings = [recording.resample(fs) for recording in recordings]
        sample_counts = np.array([recording.data.shape[1] for recording in recordings])
        _check_lengths(recordings, sample_counts, length)
        window_counts = np.maximum((sample_counts - length) // hop + 1, 0)
        total = window_counts.sum()
        validate_memory_size(f"{total:,} windows", _BYTES_PER_WINDOW * total, "Use a larger hop.")
        return Windows(
            recordings=tuple(recordings),
            recording=np.repeat(np.arange(len(recordings)), window_counts),
            start=np.concatenate([np.arange(count) * hop for count in window_counts]),
            length=length,
            channels=channel_names,
            hop=hop,
            units=_choose_units(recordings),
        )

    def plot(self, *, channel: str | int = 0, seconds: float | None = None) -> Any:
        """Return a plotly figure of one channel's waveform in each of the first 12 recordings."""
        return import_plots().waveform(self, channel=channel, seconds=seconds)

    def __repr__(self) -> str:
        rates = " and ".join(f"{fs:g}" for fs in sorted({recording.fs for recording in self}))
        text = (
            f"{format_count(len(self), 'recording')}, {format_count(len(self.classes), 'class')}, "
            f"{sum(recording.duration for recording in self):.0f} s at {rates} Hz"
        )
        if self.simulated:
            text += ", simulated"
        counts = {
            "unreadable": len(self.unreadable),
            "unlisted": len(self.unlisted),
            "skipped": len(self.skipped),
        }
        omitted = [f"{count:,} {reason}" for reason, count in counts.items() if count]
        if omitted:
            text += f"; {', '.join(omitted)} (listed by fl.check)"
        return f"<Dataset {self.name}: {text}>"


def _join_metadata(
    table: pd.DataFrame, recordings: Iterable[Recording], indices: np.ndarray
) -> pd.DataFrame:
    """Add the metadata of ``recordings`` at ``indices``. A key that is a column gets a prefix."""
    metadata = pd.DataFrame([recording.metadata for recording in recordings])
    metadata = metadata.rename(columns={name: f"metadata:{name}" for name in table.columns})
    return table.join(metadata.iloc[indices].set_axis(table.index))


def format_skipped(skipped: dict[str, str]) -> list[str]:
    """Return one message per reason in ``skipped``, listing its files and subdirectories."""
    names_by_reason: dict[str, list[str]] = {}
    for name, reason in skipped.items():
        names_by_reason.setdefault(reason, []).append(name)
    return [
        f"Left out {format_list(names)}: {reason}." for reason, names in names_by_reason.items()
    ]


def resolve_window_length(length: int | None, seconds: float | None, fs: float) -> int:
    """Return the window length in samples from ``length``, ``seconds`` or the default."""
    if seconds is not None:
        if length is not None:
            raise InputError(f"Pass length ({length}) or seconds ({seconds}), not both.")
        length = round(validate_positive("seconds", seconds) * fs)
    return validate_integer("length", _DEFAULT_WINDOW_LENGTH if length is None else length, 2)


def find_common_channels(recordings: list[Recording]) -> list[str]:
    """Return the channel names that every recording has, in the order of the first recording."""
    return [
        name
        for name in recordings[0].channels or ()
        if all(name in (recording.channels or ()) for recording in recordings)
    ]


def align_channels(recordings: list[Recording]) -> tuple[list[Recording], tuple[str, ...] | None]:
    """Return the recordings with one channel order, and the channel names if they all agree."""
    remedy = "Select the same channels in all recordings with channels=."
    first = recordings[0]
    for index, recording in enumerate(recordings):
        if len(recording.data) != len(first.data):
            raise InputError(
                f"Recording {recording.name or index} has {len(recording.data)} channels and "
                f"recording {first.name or 0} has {len(first.data)}. {remedy}"
            )
    name_tuples = list(dict.fromkeys(item.channels for item in recordings if item.channels))
    if len({frozenset(names) for names in name_tuples}) == 1:
        order = name_tuples[0]
        return [item.pick(order) if item.channels else item for item in recordings], order
    # Data loggers often name variables after the file, so disjoint names are matched by index.
    tuples_by_name: dict[str, tuple[str, ...]] = {}
    for names in name_tuples:
        for name in names:
            if (earlier_names := tuples_by_name.setdefault(name, names)) != names:
                raise InputError(
                    f"Some recordings have the channels {format_list(earlier_names)} and others "
                    f"{format_list(names)}. {remedy}"
                )
    return recordings, None


def _choose_units(recordings: list[Recording]) -> tuple[str, ...] | None:
    """Return each channel's first stated unit, and warn of those that cannot be converted to it."""
    units = []
    for stated in zip(*dict.fromkeys(rec.units for rec in recordings if rec.units), strict=True):
        first = next(filter(None, stated), "")
        units.append(first)
        if others := {unit for unit in stated if unit and not is_convertible(unit, first)}:
            warnings.warn(
                f"Channel {len(units) - 1} is in {first!r} in some recordings and in "
                f"{format_list(sorted(others))} in others, so their levels cannot be compared. "
                "Correct units, or convert volts with mv_per_g.",
                stacklevel=3,
            )
    return tuple(units) or None


def _check_lengths(recordings: list[Recording], sample_counts: np.ndarray, length: int) -> None:
    """Raise for a recording shorter than ``length``, or only warn if it has a ``source``."""
    is_short = sample_counts < length
    short = np.flatnonzero(is_short).tolist()
    invalid = short if is_short.all() else [i for i in short if not recordings[i].source]
    if invalid:
        index = min(invalid, key=lambda i: sample_counts[i])
        raise InputError(
            f"Recording {recordings[index].name or index} has {sample_counts[index]} samples at "
            f"{recordings[index].fs:g} Hz, fewer than one window of {length}. Use a length of "
            f"at most {sample_counts[index]}, or remove that recording."
        )
    if short:
        names = format_list(format_recording_name(recordings[i].name, i) for i in short)
        labels = np.array([recording.label for recording in recordings], dtype=object)
        lost_labels = sorted(set(labels[is_short]) - set(labels[~is_short]) - {None})
        note = f" That leaves no window of {format_list(lost_labels)}." if lost_labels else ""
        warnings.warn(
            f"Left out {format_count(len(short), 'segment')} shorter than a window of {length}: "
            f"{names}.{note} The shortest has {sample_counts.min()} samples.",
            stacklevel=3,
        )


@dataclass(frozen=True, eq=False, repr=False)
class Windows:
    """Equal-length segments of recordings at one sample rate, created by `Dataset.windows`.

    Indexing selects windows and returns `Windows`, as scikit-learn expects.

    Attributes
    ----------
    recordings : tuple of Recording
        All recordings of the data set, with one sample rate and one channel order.
    recording, start : int arrays, (window,)
        Each window's index into ``recordings``, and the index of its first sample.
    length : int
        In samples.
    channels : tuple of str or None
        The channel names, if all recordings agree on them.
    split : dict or None
        Set by `split`: the separation between train and test that each class got.
    noise : tuple
        The signal-to-noise ratio in dB and the seed of each call of `with_noise`.
    hop : int or None
        The number of samples between window starts, before any windows were selected.
    units : tuple of str or None
        For each channel, the first unit that a recording states. ``data`` is converted to it.
    """

    recordings: tuple[Recording, ...]
    recording: np.ndarray
    start: np.ndarray
    length: int
    channels: tuple[str, ...] | None = None
    split: dict[str, str] | None = None
    noise: tuple[tuple[float, int], ...] = ()
    hop: int | None = None
    units: tuple[str, ...] | None = None

    @property
    def fs(self) -> float:
        """The sample rate in Hz."""
        return self.recordings[0].fs

    @property
    def shape(self) -> tuple[int, int, int]:
        """(window, channel, sample)."""
        return len(self), len(self.recordings[0].data), self.length

    @property
    def simulated(self) -> bool:
        """Whether any window is simulated."""
        return bool(self.each("simulated").any())

    @property
    def labels(self) -> np.ndarray:
        """Each window's label or None, as a new object array that is safe to modify."""
        return self.each("label")

    def each(self, attribute: str) -> np.ndarray:
        """Return ``attribute`` of each window's recording, as an object array."""
        values = (getattr(recording, attribute) for recording in self.recordings)
        return np.fromiter(values, dtype=object)[self.recording]

    @property
    def data(self) -> np.ndarray:
        """The samples in ``units``, as a new float32 array of shape (window, channel, sample)."""
        validate_memory_size(
            f"The samples of {len(self):,} windows",
            np.prod(self.shape, dtype=float) * np.dtype(np.float32).itemsize,
            "Read them in batches, as in windows[:1000].data, or use a larger hop.",
        )
        data = np.empty(self.shape, dtype=np.float32)
        for window, index, start in zip(data, self.recording, self.start, strict=True):
            recording = self.recordings[index]
            window[:] = recording.data[:, start : start + self.length]
            if self.units and recording.units and recording.units != self.units:
                window *= np.array(get_conversion_factors(recording.units, self.units))[:, None]
            for noise_index, (snr_db, seed) in enumerate(self.noise):
                rng = np.random.default_rng([seed, noise_index, index, start])
                window[:] = add_noise(window, snr_db, rng)
        return data

    @property
    def table(self) -> pd.DataFrame:
        """One row per window, with its recording, label, bearing, speed, range and metadata."""
        table = pd.DataFrame(
            {
                "recording": self.recording,
                "name": self.each("name"),
                "label": self.labels,
                "bearing_id": get_bearing_ids(self.recordings)[self.recording],
                "rpm": self.each("rpm").astype(float),
                "start": self.start,
                "stop": self.start + self.length,
            }
        )
        return _join_metadata(table, self.recordings, self.recording)

    @property
    def groups(self) -> np.ndarray:
        """Each window's group of bearings, for scikit-learn's ``groups=``.

        Recordings that share a bearing or samples are one group, named after its bearings, as in
        ``a+b+c``. A recording without a ``bearing_id`` counts as a bearing.
        """
        return WindowLocations.from_windows(self).bearing_name

    @property
    def digest(self) -> str:
        """A hash of all the model inputs in these windows. It excludes the labels."""
        sources: list[tuple[Any, ...]] = []
        speed_traces = []
        for recording in self.recordings:
            orders = [astuple(bearing) if bearing else None for bearing in recording.bearings]
            sources.append((recording.digest, recording.rpm, orders))
            if recording.speed:
                speed_traces.append(recording.speed.revolutions.tobytes())
            if self.units and recording.units != self.units:  # `data` converts it
                sources.append((recording.units, self.units))
        settings = repr((sources, self.fs, self.length, self.channels, self.noise)).encode()
        indices = self.recording.tobytes() + self.start.tobytes()
        return hashlib.sha256(settings + b"".join(speed_traces) + indices).hexdigest()

    def with_noise(self, snr_db: float, *, random_state: int = 0) -> "Windows":
        """Return a copy with white noise per window, ``snr_db`` below each channel's variance."""
        parameters = (validate_snr(snr_db), validate_integer("random_state", random_state, 0))
        return replace(self, noise=(*self.noise, parameters))

    def sample(
        self, per_class: int, *, consecutive: bool = False, random_state: int | None = 0
    ) -> "Windows":
        """Return at most ``per_class`` windows of each label, in their original order.

        Parameters
        ----------
        per_class : int
            The unlabeled windows count as one additional class.
        consecutive : bool
            Take windows from the start of every recording instead of at random. Contiguous
            segments are long enough to resolve fault frequencies.
        random_state : int or None

        Returns
        -------
        Windows
        """
        if consecutive:
            rank_in_recording = pd.Series(self.start).groupby(self.recording).rank()
            order = rank_in_recording.to_numpy().argsort(kind="stable")
        else:
            order = np.random.default_rng(random_state).permutation(len(self))
        labels = pd.Series(self.labels[order])
        rank_in_class = labels.groupby(labels, dropna=False).cumcount().to_numpy()
        return self[np.sort(order[rank_in_class < validate_integer("per_class", per_class)])]

    def followed_by(self, *others: "Windows") -> "Windows":
        """Concatenate with ``others`` from the same `Dataset.windows` call, as after a split."""
        if any(other.recordings is not self.recordings for other in others):
            raise InputError(
                "The windows come from different calls of Dataset.windows. Select all from one."
            )
        if any(other.noise != self.noise for other in others):
            raise InputError(
                "The windows differ in their added noise, so they cannot be concatenated. Call "
                "with_noise with the same arguments on all of them, or on none."
            )
        return replace(
            self,
            recording=np.concatenate([windows.recording for windows in (self, *others)]),
            start=np.concatenate([windows.start for windows in (self, *others)]),
        )

    def to_torch(self, labels: Any = None, *, classes: Any = None) -> Any:
        """Return the windows as a torch ``Dataset``, for a ``DataLoader``.

        Parameters
        ----------
        labels : array, (window,), optional
            Overrides the recordings' labels, for example with the result of `hide_labels`.
        classes : list of str, optional
            The classes in index order, such as a model's ``classes_``. The default is the sorted
            classes of ``labels`` if given, else those of all the recordings, so that both subsets
            of a split agree.

        Returns
        -------
        torch.utils.data.Dataset
            Each item is a float32 tensor (channel, sample), unscaled and in ``units``, and the
            index of its class in the attribute ``classes``, or -1 if it is unlabeled.

        Examples
        --------
        >>> import faultlib as fl
        >>> from torch.utils.data import DataLoader
        >>> windows = fl.rigs.flywheel(n_bearings=1).windows(1024)
        >>> samples, targets = next(iter(DataLoader(windows.to_torch(), batch_size=8)))
        >>> samples.shape, targets.shape
        (torch.Size([8, 3, 1024]), torch.Size([8]))
        """
        from faultlib.core.torch_dataset import WindowDataset

        return WindowDataset(self, labels, classes)

    def __len__(self) -> int:
        return len(self.start)

    def __getitem__(self, key: Any) -> "Windows":
        if isinstance(key, tuple):
            key, *other_axes = key
            if any(axis_key is not Ellipsis for axis_key in other_axes):
                raise InputError(
                    "Windows are indexed by window only. For channels or samples, index .data."
                )
        return replace(
            self, recording=np.ravel(self.recording[key]), start=np.ravel(self.start[key])
        )

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.data, dtype=dtype)

    def __repr__(self) -> str:
        shape = " x ".join(map(str, self.shape))
        recordings = format_count(len(np.unique(self.recording)), "recording")
        text = f"{shape} (window, channel, sample) at {self.fs:g} Hz, from {recordings}"
        if self.simulated:
            text += ", simulated"
        return f"<Windows: {text}>"
