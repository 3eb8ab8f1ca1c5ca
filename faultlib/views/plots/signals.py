"""Figures of recordings: waveform, shaft speed, power spectrum and wavelet cyclic spectrum."""

import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import plotly.graph_objects as go

from faultlib.core.dataset import Dataset
from faultlib.core.findings import format_finding
from faultlib.core.labels import UNLABELED
from faultlib.core.recording import Recording
from faultlib.core.validation import InputError, validate_keywords, validate_positive, validate_type
from faultlib.spectra.order_tracking import get_speed_trace, track_speed
from faultlib.spectra.wsc import Spectrum, compute_patch_corners, wsc
from faultlib.views.plots.panels import (
    FAULT_FREQUENCY_LABELS,
    ORDER_MESSAGES,
    PEAK_HEIGHT_FRACTION,
    build_envelope_panel,
    build_power_panel,
    build_waveform_panel,
    build_wsc_panel,
    check_order_axis,
    choose_max_cyclic_hz,
    choose_power_units,
    compute_depth_range,
    compute_speed_curve,
    create_depth_color_axis,
    find_nearest_band,
    get_cyclic_axis,
    track_speed_if_short,
)
from faultlib.views.style import SELECTION_COLOR, assign_colors, create_figure, escape_text

# More panels or lines than this cannot be distinguished on one screen.
_MAX_RECORDINGS = 12
_MAX_CHANNEL_NAMES = 3
# More outlines than this would hide the image.
_MAX_PATCHES = 60


def waveform(
    source: Recording | Dataset, *, channel: str | int = 0, seconds: float | None = None
) -> go.Figure:
    """Plot one channel of each recording, downsampled so that its peaks are preserved.

    Parameters
    ----------
    source : Recording or Dataset
        Only the first 12 recordings of a data set are drawn, which the title states.
    channel : str or int
        Channel name or index.
    seconds : float, optional
        Draw only the first ``seconds`` of each recording.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> fig = fl.plot.waveform(fl.simulate.impacts(), seconds=0.1)
    """
    recordings = [recording.pick(channel) for recording in _select_recordings(source)]
    names = _format_recording_names(recordings)
    colors = assign_colors(names)
    figure = _create_recordings_figure(
        f"Waveform of {_format_channel_names(recordings, channel)}",
        source,
        height=150 + 115 * len(recordings),
        rows=len(recordings),
        shared_xaxes=True,
        subplot_titles=list(map(escape_text, names)),
    )
    for row, (recording, name) in enumerate(zip(recordings, names, strict=True), start=1):
        panel = build_waveform_panel(recording, seconds=seconds, name="", color=colors[name])
        figure.add_traces(panel.traces, rows=row, cols=1).update_yaxes(panel.y_axis, row=row)
    return figure.update_xaxes(panel.x_axis, row=len(recordings)).update_layout(showlegend=False)


def speed(source: Recording | Dataset) -> go.Figure:
    """Plot the shaft speed of each recording against time.

    The legend states the source of each speed: measured, estimated from the signal around ``rpm``,
    or the stated ``rpm`` if the signal shows no variation.

    Parameters
    ----------
    source : Recording or Dataset
        Only the first 12 recordings of a data set are drawn, which the title states.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> fig = fl.plot.speed(fl.simulate.impacts(rpm=1800, speed_profile=(0.5, 1)))
    """
    recordings = _select_recordings(source)
    names = _format_recording_names(recordings)
    colors = assign_colors(names)
    figure = _create_recordings_figure("Shaft speed", source)
    for recording, name in zip(recordings, names, strict=True):
        times, rpm, speed_source = compute_speed_curve(recording, get_speed_trace(recording))
        # A measured speed is wide and translucent, so it stays visible under an equal estimate.
        line_style = {"width": 5} if recording.speed else {"width": 1.5, "dash": "dash"}
        # Plotly omits a trace without points from the legend.
        figure.add_scatter(
            x=times if len(times) else [None],
            y=rpm if len(rpm) else [None],
            name=escape_text(f"{name}: {speed_source}"),
            mode="lines",
            line={"color": colors[name], **line_style},
            opacity=0.4 if recording.speed else 1,
        )
    figure.update_xaxes(title="Time (s)").update_yaxes(title="Speed (rpm)")
    return figure.update_layout(showlegend=True)


def power(source: Recording | Dataset, *, channel: str | int = 0) -> go.Figure:
    """Plot the power spectral density of each recording, estimated by Welch's method.

    Recordings of one quantity are converted to the unit of the first. If the quantities differ, the
    legend states each unit.

    Parameters
    ----------
    source : Recording or Dataset
        Only the first 12 recordings of a data set are drawn, which the title states.
    channel : str or int
        Channel name or index.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> fig = fl.plot.power(fl.simulate.impacts(resonance_hz=3000))
    """
    recordings = [recording.pick(channel) for recording in _select_recordings(source)]
    names = _format_recording_names(recordings)
    colors = assign_colors(names)
    title = f"Power spectrum of {_format_channel_names(recordings, channel)}"
    figure = _create_recordings_figure(title, source)
    units = choose_power_units(recordings)
    for recording, name, unit in zip(recordings, names, units, strict=True):
        legend = f"{name}, in {unit}" if unit and len(set(units)) > 1 else name
        panel = build_power_panel(recording, unit, name=escape_text(legend), color=colors[name])
        figure.add_traces(panel.traces)
    return figure.update_xaxes(panel.x_axis).update_yaxes(panel.y_axis)


def spectrum(
    spec: Spectrum,
    *,
    lines: Mapping[str, float | Sequence[float]] | None = None,
    band_hz: float | None = None,
    decibels: bool = False,
    patches: tuple[int, int] | None = None,
    title: str = "Wavelet cyclic spectrum",
) -> go.Figure:
    """Plot a WSC above its envelope spectrum, both as modulation depth (``values / power``).

    Parameters
    ----------
    spec : Spectrum
        In Hz or in orders. Only its first channel or window is drawn; index ``spec`` to select
        another.
    lines : dict, optional
        Cyclic frequencies to mark, by name, in the unit of ``spec``: ``bearing.fault_hz(rpm)`` or
        ``bearing.fault_orders``. In a list, the first is labelled and the others get a tick.
    band_hz : float, optional
        Draw the envelope spectrum of the nearest carrier. Default: the mean over all carriers.
    decibels : bool
        Show depths as ``20 log10(depth)``.
    patches : (int, int), optional
        Size and overlap, in bins, of the patches to outline. Only the first 60 are drawn.
    title : str

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> spec = fl.wsc(fl.simulate.impacts(fault_hz=87), max_cyclic_hz=300)
    >>> fig = fl.plot.spectrum(spec, lines={"87 Hz": [87, 174, 261]}, band_hz=3000)
    """
    validate_type(spec, Spectrum, "the result of fl.wsc(...)")
    leading_shape = spec.power.shape[:-1]
    if math.prod(leading_shape) > 1:
        title += f", first of {math.prod(leading_shape)}"
    spec = spec[(0,) * len(leading_shape)]
    figure = create_figure(
        title,
        simulated=spec.simulated,
        height=520,
        rows=2,
        shared_xaxes=True,
        row_heights=[0.7, 0.3],
        vertical_spacing=0.04,
    )
    image = build_wsc_panel(spec, decibels=decibels)
    figure.add_traces(image.traces, rows=1, cols=1).update_yaxes(image.y_axis, row=1)

    band_index = None
    if band_hz is not None:
        band_index = find_nearest_band(spec, validate_positive("band_hz", band_hz))
        line_style = {"color": SELECTION_COLOR, "width": 1, "dash": "dash"}
        figure.add_hline(spec.carrier_hz[band_index], line=line_style, row=1, col=1)
    envelope = build_envelope_panel(spec, band_index, decibels=decibels)
    depth_range = compute_depth_range(envelope.traces[0]["y"], decibels)
    figure.add_traces(envelope.traces, rows=2, cols=1).update_xaxes(envelope.x_axis, row=2)
    figure.update_yaxes(envelope.y_axis | {"range": depth_range}, row=2)

    _add_frequency_markers(figure, spec, lines or {}, row=2, column=1)
    if patches:
        _add_patch_outlines(figure, spec, *patches)
    color_axis = create_depth_color_axis([image.traces[0]["z"]], decibels)
    return figure.update_layout(coloraxis=color_axis, showlegend=False)


def spectra(
    data: Dataset, *, channel: str | int = 0, seconds: float = 2.0, **settings: Any
) -> go.Figure:
    """Plot the WSC of the start of each recording, on one color scale.

    Fault frequencies are marked for recordings with a speed and a bearing geometry.

    Parameters
    ----------
    data : Dataset
        Only the first 12 recordings are drawn, which the title states.
    channel : str or int
        Channel name or index.
    seconds : float
        Duration to analyse in each recording.
    **settings
        Passed to `wsc`. With ``orders=True``, recordings at different speeds are aligned.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> fig = fl.plot.spectra(fl.rigs.flywheel(n_bearings=1)[:2], seconds=0.5)
    """
    validate_keywords(settings, ["channel", "seconds", *inspect.getfullargspec(wsc).kwonlyargs])
    orders = settings.get("orders", False)
    tracked_recordings = map(
        track_speed if orders else track_speed_if_short, _select_recordings(data)
    )
    segments = [recording.crop(0, seconds).pick(channel) for recording in tracked_recordings]
    row_count, column_count = math.ceil(len(segments) / 2), min(len(segments), 2)
    figure = _create_recordings_figure(
        f"Wavelet cyclic spectra of {_format_channel_names(segments, channel)}",
        data,
        height=130 + 250 * row_count,
        rows=row_count,
        cols=column_count,
        vertical_spacing=0.26 / row_count,
        horizontal_spacing=0.07,
        subplot_titles=list(map(escape_text, _format_recording_names(segments))),
    )
    for index, segment in enumerate(segments):
        row, column = index // column_count + 1, index % column_count + 1
        spec = _compute_segment_wsc(segment, settings)
        panel = build_wsc_panel(spec)
        figure.add_traces(panel.traces, rows=row, cols=column)
        bearing = segment.bearings[0]
        if bearing and segment.rpm:
            lines = bearing.fault_orders if orders else bearing.fault_hz(segment.rpm)
            _add_frequency_markers(figure, spec, lines, row=row, column=column, on_image=True)
    figure.update_xaxes(panel.x_axis, row=row_count).update_yaxes(panel.y_axis, col=1)
    images = [trace.z for trace in figure.data]
    return figure.update_layout(coloraxis=create_depth_color_axis(images, decibels=False))


def _select_recordings(source: Recording | Dataset) -> list[Recording]:
    """Return the first `_MAX_RECORDINGS` recordings of ``source``."""
    validate_type(source, Recording | Dataset, "a Recording or a Dataset")
    if isinstance(source, Recording):
        return [source]
    return list(source.recordings[:_MAX_RECORDINGS])


def _create_recordings_figure(title: str, source: Recording | Dataset, **options: Any) -> go.Figure:
    """Create an empty figure whose title states whether recordings are omitted or simulated."""
    if isinstance(source, Dataset) and len(source) > _MAX_RECORDINGS:
        title += f", first {_MAX_RECORDINGS} of {len(source)} recordings"
    simulated = any(recording.simulated for recording in _select_recordings(source))
    return create_figure(title, simulated=simulated, **options)


def _format_recording_names(recordings: list[Recording]) -> list[str]:
    """Return each recording's label, followed by its name if the label is not unique."""
    labels = [recording.label or recording.name or UNLABELED for recording in recordings]
    names = []
    for label, recording in zip(labels, recordings, strict=True):
        needs_name = labels.count(label) > 1 and recording.label and recording.name
        names.append(f"{label} ({recording.name})" if needs_name else label)
    return names


def _format_channel_names(recordings: list[Recording], channel: str | int) -> str:
    """Join the channel names of single-channel recordings; one index may be different sensors."""
    default = f"channel {channel}"
    names = dict.fromkeys(
        recording.channels[0] if recording.channels else default for recording in recordings
    )
    return " or ".join(names) if len(names) <= _MAX_CHANNEL_NAMES else default


def _compute_segment_wsc(segment: Recording, settings: dict[str, Any]) -> Spectrum:
    """Compute the WSC, by default up to the third harmonic of the highest fault frequency."""
    if settings.get("orders") and (finding := check_order_axis(segment)):
        raise InputError(f"{format_finding(finding, ORDER_MESSAGES)} {finding.advice}")
    if "max_order" not in settings:
        settings = {"max_cyclic_hz": choose_max_cyclic_hz(segment, segment.duration)} | settings
    return wsc(segment, **settings)[0]


def _add_frequency_markers(
    figure: go.Figure,
    spec: Spectrum,
    lines: Mapping[str, float | Sequence[float]],
    *,
    row: int,
    column: int,
    on_image: bool = False,
) -> None:
    """Add a tick at each frequency in ``lines``. Unlike a full line, a tick covers no peak."""
    families = sorted((np.ravel(frequencies).tolist(), name) for name, frequencies in lines.items())
    colors = assign_colors(lines)
    for rank, (frequencies, name) in enumerate(families):
        color = "white" if on_image else colors[name]
        for index, frequency in enumerate(frequencies):
            if frequency > get_cyclic_axis(spec)[-1]:
                continue
            has_label = index == 0
            figure.add_annotation(
                text=escape_text(FAULT_FREQUENCY_LABELS.get(name, name)) if has_label else "",
                x=frequency,
                y=0 if on_image else PEAK_HEIGHT_FRACTION + 0.03,
                yref="y domain",
                ax=0,
                # Adjacent labels are staggered so that they do not overlap.
                ay=-(12 + 11 * (rank % 3)) if has_label else -6,
                font={"color": color, "size": 10},
                bgcolor="rgba(0,0,0,0.55)" if on_image else "rgba(255,255,255,0.8)",
                arrowcolor=color,
                arrowwidth=1,
                borderpad=0,
                row=row,
                col=column,
            )


def _add_patch_outlines(figure: go.Figure, spec: Spectrum, size: int, overlap: int) -> None:
    """Outline the first patch in the selection color, and the others with white dots."""
    first_style = {"color": SELECTION_COLOR, "width": 3}
    other_style = {"color": "white", "width": 1, "dash": "dot"}
    corners = compute_patch_corners(spec.values.shape, size, overlap)[:_MAX_PATCHES]
    for index, (row, column) in enumerate(corners):
        x0, x1 = get_cyclic_axis(spec)[[column, column + size - 1]]
        y0, y1 = spec.carrier_hz[[row, row + size - 1]]
        line_style = other_style if index else first_style
        figure.add_shape(type="rect", x0=x0, x1=x1, y0=y0, y1=y1, line=line_style, row=1, col=1)
