"""Panel builders shared by the plain figures and the widgets.

A builder returns a `Panel` of plain dicts. `add_panel` inserts one into a figure dict, which is
many times faster to build than a plotly Figure because nothing is validated. A plotly Figure takes
the same dicts through ``add_traces``, ``update_xaxes`` and ``update_yaxes``.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from faultlib.core.findings import Finding, Messages
from faultlib.core.kinematics import SpeedTrace
from faultlib.core.levels import find_common_units, get_conversion_factors
from faultlib.core.recording import Recording
from faultlib.spectra.order_tracking import track_speed
from faultlib.spectra.power import compute_power_spectrum
from faultlib.spectra.wsc import Spectrum, get_default_max_cyclic_hz
from faultlib.views.style import FOREGROUND_COLOR, PlotlyDict, escape_text, get_axis_suffix

FAULT_FREQUENCY_LABELS = {
    "outer": "BPFO",
    "inner": "BPFI",
    "ball": "2\N{MULTIPLICATION SIGN}BSF",
    "cage": "FTF",
}
CARRIER_AXIS_TITLE = "Carrier (Hz)"
CYCLIC_AXIS_TITLE = "Cyclic frequency (Hz)"
ORDER_AXIS_TITLE = "Cyclic frequency (orders of shaft speed)"
_COMPACT_TITLE_STYLE = {"standoff": 4, "font": {"size": 11}}

# Estimating the speed from this many samples takes about a second. Figures in Hz wait no longer.
MAX_INTERACTIVE_SAMPLES = 2**20
# Minimum length of a cyclic axis, in bins.
MIN_CYCLIC_BINS = 4
# Default end of the cyclic axis in multiples of the highest fault frequency: 3 harmonics plus 10%.
_DEFAULT_AXIS_HARMONICS = 3.3

# Maximum points per curve. An envelope spectrum keeps more than a screen's pixels, for zooming.
_WAVEFORM_POINTS = 2000
_SPEED_POINTS = 600
_ENVELOPE_POINTS = 8000
_IMAGE_COLUMNS = 600
# Welch frame length, which gives about one bin per pixel.
_PSD_FRAME_LENGTH = 2048

# Height of an envelope spectrum's highest peak as a fraction of its panel; labels go above it.
PEAK_HEIGHT_FRACTION = 0.64
# A depth axis in dB starts at this quantile, so that the minima do not take up most of the panel.
_DEPTH_MIN_QUANTILE = 0.02
# A color scale ends at this quantile, so that a few high bins do not darken all others.
COLOR_MAX_QUANTILE = 0.998
_COLOR_RANGE_DB = 30
# Lower bounds that keep divisions and logarithms finite for a zero signal.
_MIN_POWER = 1e-35
_MIN_DEPTH = 1e-5

ORDER_MESSAGES: Messages = {
    "orders_at_standstill": "Orders need a rotating shaft, but the speed is 0 in this segment.",
    "orders_without_speed": "Orders need a speed, and {name} has none.",
}


@dataclass
class Panel:
    """The traces of one subplot and its two axes. An axis's ``title`` is a string."""

    traces: list[PlotlyDict]
    x_axis: PlotlyDict
    y_axis: PlotlyDict


def add_panel(
    figure: PlotlyDict,
    panel: Panel,
    axis_index: int,
    x_domain: Sequence[float],
    y_domain: Sequence[float],
    title_style: PlotlyDict = _COMPACT_TITLE_STYLE,
) -> None:
    """Insert ``panel`` into the ``data`` and ``layout`` of ``figure``, on the axes ``axis_index``.

    The domains are fractions of the plot area, from its left and from its bottom edge.
    """
    suffix = get_axis_suffix(axis_index)
    references = {"xaxis": f"x{suffix}", "yaxis": f"y{suffix}"}
    figure["data"] += [trace | references for trace in panel.traces]
    axes = {
        f"xaxis{suffix}": panel.x_axis | {"domain": x_domain, "anchor": f"y{suffix}"},
        f"yaxis{suffix}": panel.y_axis | {"domain": y_domain, "anchor": f"x{suffix}"},
    }
    for axis in axes.values():
        if "title" in axis:
            axis["title"] = {"text": axis["title"], **title_style}
    figure["layout"] |= axes


# Traces


def create_line(name: str, x: Any, y: Any, **line_style: Any) -> PlotlyDict:
    """Create a line trace. ``line_style`` sets its ``color``, ``width`` and ``dash``."""
    line = {"color": FOREGROUND_COLOR, "width": 1} | line_style
    return {"type": "scatter", "name": name, "x": x, "y": y, "mode": "lines", "line": line}


def create_overlay_line(name: str, x: Any, y: Any, **line_style: Any) -> PlotlyDict:
    """Create a line trace that ignores hovering and clicks."""
    return create_line(name, x, y, **line_style) | {"hoverinfo": "skip"}


def create_cursor_lines(name: str, x: np.ndarray, height: float, **line_style: Any) -> PlotlyDict:
    """Create one trace of vertical lines at ``x``, each from 0 to ``height``."""
    y = np.tile([0, height, np.nan], len(x))
    return create_overlay_line(name, np.repeat(x, 3), y, **line_style)


def find_extreme_indices(values: np.ndarray, max_points: int = _WAVEFORM_POINTS) -> np.ndarray:
    """Return the indices of each block's minimum and maximum, to downsample and keep all peaks."""
    block_length = math.ceil(2 * len(values) / max_points)
    if block_length <= 2:
        return np.arange(len(values))
    padded = np.pad(values, (0, -len(values) % block_length), mode="edge")
    blocks = padded.reshape(-1, block_length)
    starts = np.arange(len(blocks)) * block_length
    return np.unique([starts + blocks.argmin(axis=1), starts + blocks.argmax(axis=1)])


def round_to_list(values: np.ndarray, decimals: int) -> list[Any]:
    """Convert an array to a list of rounded floats, which is short in JSON."""
    return values.astype(float).round(decimals).tolist()


# Waveform, power spectrum and speed


def build_waveform_panel(
    recording: Recording,
    *,
    channel: int = 0,
    seconds: float | None = None,
    time_offset: float = 0.0,
    name: str = "waveform",
    **line_style: Any,
) -> Panel:
    """Build the waveform of the first ``seconds``, on a time axis starting at ``time_offset`` s."""
    samples = recording.data[channel]
    if seconds is not None:
        samples = samples[: max(2, round(seconds * recording.fs))]
    indices = find_extreme_indices(samples)
    line = create_line(name, time_offset + indices / recording.fs, samples[indices], **line_style)
    unit = escape_text(recording.units[channel]) if recording.units else "Amplitude"
    return Panel([line], {"title": "Time (s)"}, {"title": unit})


def choose_power_units(recordings: Sequence[Recording]) -> list[str]:
    """Return for each recording's first channel the first unit that measures the same quantity."""
    units = [recording.units[0] if recording.units else "" for recording in recordings]
    common_units = find_common_units(units)
    return [common_units[unit] for unit in units]


def build_power_panel(
    recording: Recording, unit: str, *, name: str = "power", **line_style: Any
) -> Panel:
    """Build the power spectral density of the first channel, in dB re 1 ``unit`` squared per Hz."""
    (factor,) = get_conversion_factors(recording.units[:1] if recording.units else [""], [unit])
    samples = recording.data[0]
    power = compute_power_spectrum(factor * (samples - samples.mean()), _PSD_FRAME_LENGTH)
    density_db = 10 * np.log10(power * _PSD_FRAME_LENGTH / recording.fs + _MIN_POWER)
    frequency_hz = np.fft.rfftfreq(_PSD_FRAME_LENGTH, 1 / recording.fs)
    line = create_line(name, frequency_hz, density_db, **line_style)
    return Panel([line], {"title": "Frequency (Hz)"}, {"title": "Power density (dB per Hz)"})


def compute_speed_curve(
    recording: Recording, trace: SpeedTrace | None
) -> tuple[np.ndarray, np.ndarray, str]:
    """Return times in s, speeds in rpm and their source. ``trace`` is None at constant speed."""
    if trace:
        edges = np.linspace(0, recording.duration, _SPEED_POINTS + 1)
        rpm = 60 * np.diff(trace.interpolate_revolutions(edges)) / np.diff(edges)
        return (edges[1:] + edges[:-1]) / 2, rpm, "measured" if recording.speed else "estimated"
    if recording.rpm:
        return np.array([0, recording.duration]), np.full(2, recording.rpm), "as stated"
    return np.empty(0), np.empty(0), "not given"


def track_speed_if_short(recording: Recording) -> Recording:
    """Apply `track_speed` unless ``recording`` has more than `MAX_INTERACTIVE_SAMPLES` samples."""
    return track_speed(recording) if recording.data.size <= MAX_INTERACTIVE_SAMPLES else recording


# The cyclic axis


def check_order_axis(segment: Recording) -> Finding | None:
    """Return the reason why ``segment`` cannot have an axis in shaft orders, or None if it can."""
    if segment.rpm:
        return None
    if segment.speed:
        return Finding("orders_at_standstill", "warning", {}, "Choose another segment, or use Hz.")
    values = {"name": segment.name or "this recording"}
    return Finding("orders_without_speed", "warning", values, "Add rpm, or use Hz.")


def choose_max_cyclic_hz(recording: Recording, seconds: float) -> float:
    """Return the default end of the cyclic axis, in Hz, for a segment of ``seconds``."""
    bearing = recording.bearings[0]
    sample_count = round(seconds * recording.fs)
    if not (bearing and recording.rpm):
        return get_default_max_cyclic_hz(recording.fs, sample_count)
    highest_fault_hz = max(bearing.fault_hz(recording.rpm).values())
    max_hz = min(_DEFAULT_AXIS_HARMONICS * highest_fault_hz, recording.fs / 8)
    return max(max_hz, MIN_CYCLIC_BINS * recording.fs / sample_count)


def get_cyclic_axis(spectrum: Spectrum) -> np.ndarray:
    """Return the cyclic axis in orders if ``spectrum`` has them, else in Hz."""
    return spectrum.cyclic_hz if spectrum.cyclic_orders is None else spectrum.cyclic_orders


def _get_cyclic_title(spectrum: Spectrum) -> str:
    return CYCLIC_AXIS_TITLE if spectrum.cyclic_orders is None else ORDER_AXIS_TITLE


# Modulation depth: the WSC image and the envelope spectrum


def build_wsc_panel(
    spectrum: Spectrum, *, decibels: bool = False, max_columns: int = _IMAGE_COLUMNS
) -> Panel:
    """Build the WSC as a heat map of modulation depth on the figure's ``coloraxis``."""
    cyclic, depth = compute_depth_image(spectrum, max_columns)
    x_hover = "cyclic %{x:.1f} Hz" if spectrum.cyclic_orders is None else "order %{x:.3f}"
    image = {
        "type": "heatmap",
        "name": "wsc",
        "x": cyclic,
        "y": spectrum.carrier_hz,
        "z": _scale_depth(depth, decibels),
        "coloraxis": "coloraxis",
        "hovertemplate": x_hover + "<br>carrier %{y:.0f} Hz<br>depth %{z:.2f}<extra></extra>",
    }
    return Panel([image], {"title": _get_cyclic_title(spectrum)}, {"title": CARRIER_AXIS_TITLE})


def build_envelope_panel(spectrum: Spectrum, band_index: int | None, *, decibels: bool) -> Panel:
    """Build the envelope spectrum of one carrier, or the mean of all if ``band_index`` is None."""
    if band_index is None:
        cyclic, image = compute_depth_image(spectrum)
        depth = _scale_depth(image.mean(axis=0), decibels)
        title = "Mean depth (dB)" if decibels else "Mean depth"
    else:
        depth = compute_band_depth(spectrum, band_index, decibels=decibels)[1:]
        indices = find_extreme_indices(depth, _ENVELOPE_POINTS)
        cyclic, depth = get_cyclic_axis(spectrum)[1:][indices], depth[indices]
        title = f"{get_depth_title(decibels)}<br>at {spectrum.carrier_hz[band_index]:.0f} Hz"
    line = create_line("envelope", cyclic, depth)
    return Panel([line], {"title": _get_cyclic_title(spectrum)}, {"title": title})


def compute_depth_image(
    spectrum: Spectrum, columns: int = _IMAGE_COLUMNS
) -> tuple[np.ndarray, np.ndarray]:
    """Return the cyclic axis, (column,), and the modulation depth, (..., carrier, column).

    There are at most ``columns`` columns, all above 0 Hz. Each is the maximum of its bins, so no
    line is lost.
    """
    cyclic = get_cyclic_axis(spectrum)[1:]
    starts = np.arange(0, len(cyclic), math.ceil(len(cyclic) / columns))
    centers = np.add.reduceat(cyclic, starts) / np.diff([*starts, len(cyclic)])
    maxima = np.maximum.reduceat(spectrum.values[..., 1:], starts, axis=-1)
    return centers, maxima / np.maximum(spectrum.power, _MIN_POWER)[..., None]


def find_nearest_band(spectrum: Spectrum, band_hz: float) -> int:
    """Return the index of the carrier nearest to ``band_hz``."""
    return int(np.abs(spectrum.carrier_hz - band_hz).argmin())


def compute_band_depth(
    spectrum: Spectrum, band_index: int, *, decibels: bool = False
) -> np.ndarray:
    """Return one carrier's envelope spectrum as modulation depth, (bin,)."""
    depth = spectrum.values[band_index] / max(spectrum.power[band_index], _MIN_POWER)
    return _scale_depth(depth, decibels)


def compute_depth_range(depths: np.ndarray, decibels: bool) -> tuple[float, float]:
    """Return the y range of an envelope spectrum, with space for labels above its highest peak."""
    low = float(np.quantile(depths, _DEPTH_MIN_QUANTILE)) if decibels else 0.0
    height = float(depths.max()) - low
    if height == 0:  # a zero signal
        height = 1.0
    return low, low + height / PEAK_HEIGHT_FRACTION


def create_depth_color_axis(images: Sequence[np.ndarray], decibels: bool) -> PlotlyDict:
    """Create one ``coloraxis`` for the ``z`` arrays of several WSC panels."""
    depths = np.concatenate([image.ravel() for image in images])
    high = float(np.quantile(depths, COLOR_MAX_QUANTILE))
    return {
        "colorscale": "Viridis",
        "cmin": high - _COLOR_RANGE_DB if decibels else 0.0,
        "cmax": high,
        "colorbar": {"title": {"text": get_depth_title(decibels)}, "thickness": 12},
    }


def _scale_depth(depth: np.ndarray, decibels: bool) -> np.ndarray:
    """Return ``depth`` unchanged, or in dB with a minimum of -100."""
    return 20 * np.log10(depth.clip(_MIN_DEPTH)) if decibels else depth


def get_depth_title(decibels: bool) -> str:
    """Return the title of a depth axis or color bar."""
    return "Depth (dB)" if decibels else "Depth"
