"""The state of the spectrum explorer: its settings, one or two segments, and their cursors.

Nothing here depends on ipywidgets. A setting that cannot be applied is reported as a `Finding`.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import numpy as np

from faultlib.core.dataset import Dataset
from faultlib.core.findings import Finding, Messages, format_finding
from faultlib.core.labels import UNLABELED
from faultlib.core.recording import Recording
from faultlib.spectra.harmonics import get_sideband_orders
from faultlib.spectra.modulation import (
    EnvelopeSpectrogram,
    choose_frame_length,
    compute_envelope_spectrogram,
)
from faultlib.spectra.order_tracking import track_speed
from faultlib.spectra.parameters import FREQUENCY_TOLERANCE
from faultlib.spectra.wsc import Spectrum, get_default_carriers, wsc
from faultlib.views.plots.panels import (
    FAULT_FREQUENCY_LABELS,
    MAX_INTERACTIVE_SAMPLES,
    MIN_CYCLIC_BINS,
    ORDER_MESSAGES,
    check_order_axis,
    choose_max_cyclic_hz,
    compute_band_depth,
    find_nearest_band,
    get_cyclic_axis,
)

# Sentinel values of the dropdowns, for which None would mean that no option is selected.
NO_RECORDING = -1
SAME_CHANNEL = -1
NO_NOISE = "none"

# The label of each cursor that has a checkbox, by its field in `ExplorerSettings`.
CURSOR_LABELS = FAULT_FREQUENCY_LABELS | {"shaft": "Shaft"}
FREE_CURSOR = "free"

# The longest segment whose WSC can be recomputed at each control change without a visible delay.
_MAX_SEGMENT_SAMPLES = 2**18
# The default segment resolves 0.5 Hz. At a low sample rate it is longer, to contain its wavelets.
_DEFAULT_SECONDS = 2.0
_MIN_DEFAULT_SAMPLES = 2048
# Wavelets other than Morlet's have wider bands: each carrier costs more, and fewer are needed.
_MORLET_CARRIER_COUNT = 80
_OTHER_CARRIER_COUNT = 24
# Upper limits as fractions of the sample rate.
_MAX_CARRIER_FRACTION = 0.49
_MAX_CYCLIC_FRACTION = 0.25


# Settings


@dataclass(frozen=True, kw_only=True)
class ExplorerSettings:
    """The value of each control. Times are in s; recordings and channels are indices."""

    recording: int
    channel: int = 0
    start: float = 0.0
    # The recording, channel and start time of the second segment.
    second: int = NO_RECORDING
    second_channel: int = SAME_CHANNEL
    second_start: float = 0.0
    # The duration of both segments.
    seconds: float
    # The signal-to-noise ratio after adding white noise, in dB.
    noise: float | str = NO_NOISE
    prewhiten: bool = False
    wavelet: str = "morlet"
    cycles: int = 6
    # The lowest and the highest carrier, and the end of the cyclic axis, in Hz.
    carriers: tuple[float, float]
    cyclic: float
    orders: bool = False
    band_hz: float
    decibels: bool = False
    patches: bool = False
    # Which cursors are enabled, and each one's number of harmonics and of sideband pairs.
    outer: bool = True
    inner: bool = True
    ball: bool = True
    cage: bool = False
    shaft: bool = False
    harmonics: int = 3
    sidebands: int = 0
    # The frequency of the free cursor, in the unit of the cyclic axis. 0 disables it.
    cursor: float = 0.0


def create_default_settings(data: Dataset) -> ExplorerSettings:
    """Create settings for the last recording, which in a sorted data set has a fault."""
    recording = data[-1]
    seconds = max(_DEFAULT_SECONDS, _MIN_DEFAULT_SAMPLES / recording.fs)
    seconds = min(seconds, get_max_segment_seconds(recording))
    low_hz, high_hz = get_default_carriers(recording.fs, round(seconds * recording.fs), 2)
    return ExplorerSettings(
        recording=len(data) - 1,
        seconds=seconds,
        carriers=(low_hz, high_hz),
        cyclic=choose_max_cyclic_hz(recording, seconds),
        band_hz=0.7 * high_hz,
    )


def get_max_segment_seconds(recording: Recording) -> float:
    """Return the duration of the longest segment of ``recording`` that the explorer analyses."""
    return min(recording.duration, _MAX_SEGMENT_SAMPLES / recording.fs)


def find_matching_channel(recording: Recording, channel: int, other: Recording) -> int | None:
    """Return the index in ``other`` of the channel ``channel`` of ``recording``, or None.

    Channels are matched by name, or by index if either recording has no channel names or both
    have only one channel.
    """
    is_multichannel = len(recording.data) > 1 or len(other.data) > 1
    if recording.channels and other.channels and is_multichannel:
        name = recording.channels[channel]
        return other.channels.index(name) if name in other.channels else None
    return channel if channel < len(other.data) else None


def round_frequency(frequency: float) -> float:
    """Round to five significant digits, which keeps the generated code readable."""
    return float(f"{frequency:.5g}")


# Segments


@dataclass(frozen=True)
class SegmentParameters:
    """The settings that determine one segment's WSC, clipped to the limits of its recording."""

    recording_index: int
    channel: int
    start: float
    stop: float
    snr_db: float | None
    prewhiten: bool
    wavelet: str
    cycles: int
    # The arguments of `np.geomspace`: lowest Hz, highest Hz and count.
    carriers: tuple[float, float, int]
    max_cyclic_hz: float
    orders: bool

    @property
    def wsc_options(self) -> dict[str, Any]:
        """The keyword arguments of `wsc`, except ``carrier_hz``."""
        options: dict[str, Any] = {"max_cyclic_hz": self.max_cyclic_hz}
        if self.orders:
            options["orders"] = True
        if self.wavelet == "morlet":
            options["cycles"] = self.cycles
        else:
            options["wavelet"] = self.wavelet
        return options


@dataclass(frozen=True)
class AnalyzedSegment:
    """One channel of a segment of ``recording``, and its WSC.

    ``tracked_recording`` is ``recording`` with its speed trace. ``signal`` is the cropped channel,
    after noise was added and after pre-whitening.
    """

    parameters: SegmentParameters
    name: str
    recording: Recording
    tracked_recording: Recording
    signal: Recording
    spectrum: Spectrum

    @property
    def cyclic_axis(self) -> np.ndarray:
        """The cyclic frequencies of ``spectrum``, in orders or in Hz."""
        return get_cyclic_axis(self.spectrum)

    @property
    def hz_per_unit(self) -> float:
        """Hz per unit of the cyclic axis: 1, or the mean shaft frequency if it is in orders."""
        return float(self.spectrum.cyclic_hz[1] / self.cyclic_axis[1])

    @property
    def title(self) -> str:
        """The name and the label of the recording."""
        return f"{self.name}: {self.recording.label or UNLABELED}"

    @property
    def subtitle(self) -> str:
        """The channel, the time range and the preprocessing."""
        parameters = self.parameters
        details = [
            self.recording.channel_name(parameters.channel),
            f"{parameters.start:g} to {parameters.stop:g} s",
        ]
        if parameters.snr_db is not None:
            details.append(f"SNR {parameters.snr_db:g} dB")
        if parameters.prewhiten:
            details.append("pre-whitened")
        return ", ".join(details)


class ComparisonState:
    """The one or two segments of ``data`` that the settings select. Spectra are cached.

    ``on_progress`` is called with a message before a slow computation.

    Attributes
    ----------
    settings : ExplorerSettings
        The settings of the last successful `update`, or the defaults.
    segments : list of AnalyzedSegment
    cursors : list of list of Cursor
        By segment.
    findings : list of Finding
        The readout of the free cursor, and each setting that could not be applied.
    """

    def __init__(
        self, data: Dataset, on_progress: Callable[[str], object] = lambda text: None
    ) -> None:
        self.data = data
        self.settings = create_default_settings(data)
        self.segments: list[AnalyzedSegment] = []
        self.cursors: list[list[Cursor]] = []
        self.findings: list[Finding] = []
        self._on_progress = on_progress
        # The speed of a long recording is estimated only once orders have been requested.
        self._tracked_indices = {
            index
            for index, recording in enumerate(data)
            if recording.speed
            or not recording.rpm
            or recording.data.size <= MAX_INTERACTIVE_SAMPLES
        }
        self._overviews: dict[tuple[int, int, int, bool], EnvelopeSpectrogram] = {}
        self._get_segment = lru_cache(maxsize=2)(self._analyze_segment)

    def update(self, settings: ExplorerSettings) -> None:
        """Apply ``settings``. If this raises `InputError`, the attributes are unchanged.

        When the cyclic axis changes between Hz and orders, the free cursor is converted.
        """
        requests, findings = self._resolve_parameters(settings)
        if settings.orders and (finding := self._check_orders(requests)):
            findings += [finding, Finding("axis_in_hz", "info")]
            requests = [replace(parameters, orders=False) for parameters in requests]
        segments = [
            self._get_segment(parameters, parameters.recording_index in self._tracked_indices)
            for parameters in requests
        ]
        if self.segments and self.segments[0].parameters.orders != requests[0].orders:
            scale = self.segments[0].hz_per_unit / segments[0].hz_per_unit
            settings = replace(settings, cursor=round_frequency(settings.cursor * scale))

        if settings.cursor:
            findings.insert(0, _measure_free_cursor(segments[0], settings.cursor))
        for segment in segments:
            findings += _check_limits(segment, settings)
        self.cursors = []
        for segment in segments:
            cursors, cursor_findings = _compute_cursors(segment, settings)
            self.cursors.append(cursors)
            findings += cursor_findings
        self.settings, self.segments, self.findings = settings, segments, findings

    def is_overview_slow(self, segment: AnalyzedSegment) -> bool:
        """Return whether the recording is long and its overview is not cached yet."""
        is_long = segment.recording.data.shape[1] > MAX_INTERACTIVE_SAMPLES
        return is_long and _get_overview_key(segment) not in self._overviews

    def get_overview(self, segment: AnalyzedSegment) -> EnvelopeSpectrogram:
        """Return the overview of the segment's whole recording, computing it on first use."""
        key = _get_overview_key(segment)
        if key not in self._overviews:
            _, channel, length, prewhiten = key
            samples, fs = segment.recording.data[channel], segment.recording.fs
            self._overviews[key] = compute_envelope_spectrogram(
                samples, fs, length, whitened=prewhiten
            )
        return self._overviews[key]

    def _resolve_parameters(
        self, settings: ExplorerSettings
    ) -> tuple[list[SegmentParameters], list[Finding]]:
        """Return each segment's parameters, and a finding if the second lacks the channel."""
        first = self._clip_settings(settings, settings.recording, settings.channel, settings.start)
        if settings.second == NO_RECORDING:
            return [first], []
        recording, other = self.data[settings.recording], self.data[settings.second]
        channel: int | None = settings.second_channel
        if channel == SAME_CHANNEL:
            channel = find_matching_channel(recording, settings.channel, other)
        findings = []
        if channel is None:
            channel = 0
            values = {
                "name": self.data.name_of(settings.second),
                "requested": recording.channel_name(settings.channel),
                "shown": other.channel_name(channel),
            }
            findings.append(Finding("channel_missing", "warning", values))
        second = self._clip_settings(settings, settings.second, channel, settings.second_start)
        return [first, second], findings

    def _clip_settings(
        self, settings: ExplorerSettings, recording_index: int, channel: int, start: float
    ) -> SegmentParameters:
        recording = self.data[recording_index]
        seconds = min(settings.seconds, get_max_segment_seconds(recording))
        start = min(start, recording.duration - seconds)
        low_hz, high_hz = settings.carriers
        high_hz = min(high_hz, _MAX_CARRIER_FRACTION * recording.fs)
        # Equal carriers would give an image of zero height.
        low_hz = min(low_hz, 0.9 * high_hz)
        count = _MORLET_CARRIER_COUNT if settings.wavelet == "morlet" else _OTHER_CARRIER_COUNT
        max_cyclic_hz = max(settings.cyclic, MIN_CYCLIC_BINS / seconds)
        return SegmentParameters(
            recording_index=recording_index,
            channel=channel,
            start=round(start, 6),
            stop=round(start + seconds, 6),
            snr_db=None if isinstance(settings.noise, str) else settings.noise,
            prewhiten=settings.prewhiten,
            wavelet=settings.wavelet,
            cycles=settings.cycles,
            carriers=(round_frequency(low_hz), round_frequency(high_hz), count),
            max_cyclic_hz=round_frequency(min(max_cyclic_hz, _MAX_CYCLIC_FRACTION * recording.fs)),
            orders=settings.orders,
        )

    def _check_orders(self, requests: list[SegmentParameters]) -> Finding | None:
        """Track each recording's speed, and return the first reason why orders are unavailable."""
        for parameters in requests:
            if parameters.recording_index not in self._tracked_indices:
                self._on_progress("Estimating the speed of the whole recording (once only) ...")
                self._tracked_indices.add(parameters.recording_index)
            recording = track_speed(self.data[parameters.recording_index])
            if finding := check_order_axis(recording.crop(parameters.start, parameters.stop)):
                return finding
        return None

    def _analyze_segment(self, parameters: SegmentParameters, is_tracked: bool) -> AnalyzedSegment:
        recording = self.data[parameters.recording_index]
        tracked_recording = track_speed(recording) if is_tracked else recording
        signal = tracked_recording.crop(parameters.start, parameters.stop).pick(parameters.channel)
        if parameters.snr_db is not None:
            signal = signal.with_noise(parameters.snr_db)
        if parameters.prewhiten:
            signal = signal.whitened()
        carrier_hz = np.geomspace(*parameters.carriers)
        spectrum = wsc(signal, carrier_hz=carrier_hz, **parameters.wsc_options)[0]
        name = self.data.name_of(parameters.recording_index)
        return AnalyzedSegment(parameters, name, recording, tracked_recording, signal, spectrum)


def _get_overview_key(segment: AnalyzedSegment) -> tuple[int, int, int, bool]:
    parameters, recording = segment.parameters, segment.recording
    length = choose_frame_length(recording.data.shape[1], recording.fs, parameters.max_cyclic_hz)
    return parameters.recording_index, parameters.channel, length, parameters.prewhiten


def _check_limits(segment: AnalyzedSegment, settings: ExplorerSettings) -> list[Finding]:
    """Return a finding for each setting that was clipped. The 1% margins allow for rounding."""
    name, fs = segment.name, segment.recording.fs
    max_seconds = get_max_segment_seconds(segment.recording)
    carrier_hz = segment.spectrum.carrier_hz
    findings = []
    if settings.seconds > max_seconds:
        findings.append(Finding("length_clipped", "info", {"name": name, "seconds": max_seconds}))
    if settings.carriers[1] > fs / 2 or settings.cyclic > 1.01 * _MAX_CYCLIC_FRACTION * fs:
        findings.append(Finding("axes_clipped", "info", {"name": name, "fs": fs}))
    if not 0.99 * carrier_hz[0] <= settings.band_hz <= 1.01 * carrier_hz[-1]:
        band_hz = carrier_hz[find_nearest_band(segment.spectrum, settings.band_hz)]
        findings.append(Finding("band_clipped", "info", {"name": name, "band_hz": band_hz}))
    return findings


# Cursors. Their frequencies are in the unit of the cyclic axis.


@dataclass(frozen=True)
class Cursor:
    """The frequencies of one harmonic family that lie on the cyclic axis, in the axis's unit."""

    name: str
    label: str
    harmonics: np.ndarray
    sidebands: np.ndarray


def find_envelope_peak(
    segment: AnalyzedSegment, band_hz: float, frequency: float, radius: float
) -> float:
    """Return the frequency of the highest envelope peak within ``radius`` of ``frequency``.

    ``frequency``, ``radius`` and the result are in the unit of the cyclic axis. The result is
    interpolated, since an error of half a bin would move a cursor's tenth harmonic by five bins.
    """
    depth = compute_band_depth(segment.spectrum, find_nearest_band(segment.spectrum, band_hz))
    bin_width = segment.cyclic_axis[1]
    distances = np.abs(segment.cyclic_axis - frequency)
    candidates = np.flatnonzero(distances <= max(radius, 2 * bin_width))
    peak = max(candidates[depth[candidates].argmax()], 1)
    if peak == len(depth) - 1 or not depth[peak]:
        return float(peak * bin_width)
    # With a rectangular window, each bin's height is inverse to its distance from the line.
    direction = 1 if depth[peak + 1] > depth[peak - 1] else -1
    fraction = depth[peak + direction] / (depth[peak] + depth[peak + direction])
    return float((peak + direction * fraction) * bin_width)


def _compute_cursors(
    segment: AnalyzedSegment, settings: ExplorerSettings
) -> tuple[list[Cursor], list[Finding]]:
    """Return the enabled cursors that are available, and findings on what cannot be drawn."""
    known = _compute_known_frequencies(segment)
    enabled = [name for name in CURSOR_LABELS if getattr(settings, name)]
    unavailable = [name for name in enabled if name not in known]
    findings = [_explain_unavailable_cursors(segment, unavailable)] if unavailable else []

    fundamentals = {name: known[name] for name in enabled if name in known}
    if settings.cursor:
        fundamentals[FREE_CURSOR] = settings.cursor
    bearing = segment.signal.bearings[0]
    spacing_orders = {FREE_CURSOR: 1.0} | (get_sideband_orders(bearing) if bearing else {})
    spacings = {name: spacing_orders.get(name, 0) * known.get("shaft", 0) for name in fundamentals}
    cursors = [
        _create_cursor(name, fundamental, spacings[name], segment, settings)
        for name, fundamental in fundamentals.items()
    ]

    harmonic_counts = {
        cursor.name: len(cursor.harmonics)
        for cursor in cursors
        if len(cursor.harmonics) < settings.harmonics
    }
    if harmonic_counts:
        findings.append(Finding("harmonics_off_axis", "info", {"counts": harmonic_counts}))
    if settings.sidebands and cursors and not any(spacings.values()):
        findings.append(Finding("no_sidebands", "info", {"cursors": list(fundamentals)}))
    return cursors, findings


def _compute_known_frequencies(segment: AnalyzedSegment) -> dict[str, float]:
    """Return the shaft's frequency if the speed is known, and each part's if the bearing is too."""
    bearing, rpm = segment.signal.bearings[0], segment.signal.rpm
    if not rpm:
        return {}
    shaft_frequency = rpm / 60 / segment.hz_per_unit
    orders = {"shaft": 1.0} | (bearing.fault_orders if bearing else {})
    return {name: order * shaft_frequency for name, order in orders.items()}


def _create_cursor(
    name: str,
    fundamental: float,
    sideband_spacing: float,
    segment: AnalyzedSegment,
    settings: ExplorerSettings,
) -> Cursor:
    """Create a cursor, which has no sidebands if ``sideband_spacing`` is 0."""

    def select_on_axis(values: np.ndarray) -> np.ndarray:
        return values[(values > 0) & (values <= segment.cyclic_axis[-1])]

    harmonics = select_on_axis(fundamental * np.arange(1, settings.harmonics + 1))
    pair_count = settings.sidebands if sideband_spacing else 0
    offsets = sideband_spacing * np.r_[-pair_count:0, 1 : pair_count + 1]
    label = CURSOR_LABELS.get(name) or _format_frequency(
        fundamental * segment.hz_per_unit, segment.signal.rpm
    )
    return Cursor(name, label, harmonics, select_on_axis(harmonics[:, None] + offsets))


def _explain_unavailable_cursors(segment: AnalyzedSegment, names: list[str]) -> Finding:
    signal = segment.signal
    values = {"cursors": names, "name": segment.name}
    if signal.speed and not signal.rpm:
        return Finding("cursors_at_standstill", "warning", values)
    required = {"speed (rpm)": signal.rpm, "bearing geometry": signal.bearings[0]}
    missing = [key for key, value in required.items() if not value]
    return Finding("cursors_without_metadata", "warning", values | {"missing": missing})


def _measure_free_cursor(segment: AnalyzedSegment, frequency: float) -> Finding:
    """Return the cursor's frequency, and its relative deviation from the nearest known one."""
    values: dict[str, Any] = {"hz": frequency * segment.hz_per_unit, "rpm": segment.signal.rpm}
    deviations = {
        name: frequency / known - 1 for name, known in _compute_known_frequencies(segment).items()
    }
    nearest = min(deviations, key=lambda name: abs(deviations[name]), default=None)
    if nearest and abs(deviations[nearest]) <= FREQUENCY_TOLERANCE:
        values |= {"nearest": nearest, "deviation": deviations[nearest]}
    return Finding("free_cursor", "info", values)


# Display


def format_findings(findings: Iterable[Finding]) -> str:
    """Join the message and the advice of each finding into one line, omitting duplicates."""
    texts = (f"{format_finding(finding, MESSAGES)} {finding.advice}" for finding in findings)
    return " ".join(dict.fromkeys(map(str.strip, texts)))


def _format_frequency(hz: float, rpm: float | None) -> str:
    return f"{hz:.5g} Hz, order {60 * hz / rpm:.4g}" if rpm else f"{hz:.5g} Hz"


def _format_cursor_names(names: Iterable[str]) -> str:
    return ", ".join(CURSOR_LABELS.get(name, "the free cursor") for name in names)


def _format_free_cursor(
    hz: float, rpm: float | None, nearest: str | None = None, deviation: float = 0.0
) -> str:
    text = f"Cursor at {_format_frequency(hz, rpm)}"
    if nearest:
        direction = "above" if deviation > 0 else "below"
        text += f", {abs(deviation):.1%} {direction} {CURSOR_LABELS[nearest]}"
    return f"{text}." if rpm else f"{text}. Its order needs a speed."


def _format_harmonics_off_axis(counts: dict[str, int]) -> str:
    """``counts`` is the number of harmonics that lie on the axis, by cursor name."""
    descriptions = [
        _format_cursor_names([name]) + (f" from harmonic {count + 1}" if count else "")
        for name, count in counts.items()
    ]
    return f"Past the end of the axis (raise Cyclic to): {', '.join(descriptions)}."


MESSAGES: Messages = {
    **ORDER_MESSAGES,
    "axis_in_hz": "The axis stays in Hz.",
    "channel_missing": "{name} has no {requested}, and shows {shown}.",
    "length_clipped": "At most {seconds:.3g} s of {name} can be shown at once.",
    "axes_clipped": "The sample rate of {name}, {fs:g} Hz, limits its axes.",
    "band_clipped": "The band lies outside the carriers, so {name} shows {band_hz:.0f} Hz.",
    "free_cursor": _format_free_cursor,
    "harmonics_off_axis": _format_harmonics_off_axis,
    "cursors_at_standstill": lambda cursors, name: (
        f"No {_format_cursor_names(cursors)}: the speed of {name} is 0 in this segment."
    ),
    "cursors_without_metadata": lambda cursors, name, missing: (
        f"No {_format_cursor_names(cursors)}: {name} has no {' and no '.join(missing)}."
    ),
    "no_sidebands": lambda cursors: (
        f"No sidebands for {_format_cursor_names(cursors)}: they need a speed, and a defect that "
        "rotates through the load zone."
    ),
}
