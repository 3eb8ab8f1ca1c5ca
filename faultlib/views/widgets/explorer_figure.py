"""The figure of the spectrum explorer, as a plain dict, with one column per segment.

The ``uirevision`` of each axis is derived from the settings that its values depend on, so the
browser keeps a zoom for as long as those settings are unchanged.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from faultlib.spectra.modulation import EnvelopeSpectrogram
from faultlib.spectra.wsc import compute_patch_corners
from faultlib.views.plots.panels import (
    COLOR_MAX_QUANTILE,
    Panel,
    add_panel,
    build_envelope_panel,
    build_power_panel,
    build_waveform_panel,
    build_wsc_panel,
    choose_power_units,
    compute_band_depth,
    compute_depth_range,
    compute_speed_curve,
    create_cursor_lines,
    create_depth_color_axis,
    create_line,
    create_overlay_line,
    find_nearest_band,
    get_depth_title,
)
from faultlib.views.style import (
    FOREGROUND_COLOR,
    MUTED_COLOR,
    SELECTION_COLOR,
    TEMPLATE,
    PlotlyDict,
    create_heading,
    escape_text,
    get_axis_suffix,
    get_color,
    get_unreserved_color,
    mark_simulated,
)
from faultlib.views.widgets.comparison_state import (
    FREE_CURSOR,
    AnalyzedSegment,
    ComparisonState,
    Cursor,
    ExplorerSettings,
)

# Each panel's top and bottom in pixels, and its left and right as fractions of a column. The
# controls and the first three panels fit into JupyterLab on a screen 768 pixels high.
_PANEL_BOUNDS = {
    "envelope": (0, 135, 0, 1),
    "wsc": (146, 266, 0, 1),
    "overview": (306, 401, 0, 1),
    "waveform": (446, 526, 0, 1),
    "power": (572, 662, 0, 0.47),
    "speed": (572, 662, 0.67, 1),
}
_PLOT_HEIGHT = max(bottom for _, bottom, _, _ in _PANEL_BOUNDS.values())
_MARGIN = {"l": 64, "r": 64, "t": 38, "b": 42}
# The x domain of each column, by the number of columns.
_COLUMN_DOMAINS = {1: [(0.0, 1.0)], 2: [(0.0, 0.455), (0.545, 1.0)]}
_MAX_TITLE_LENGTH = 56

# An image with more rows or columns than pixels would lose its thin lines.
_WSC_COLUMNS = 360
_OVERVIEW_ROWS = 90
# Each overview row is sampled at this many frequencies, which are closer together than its bins.
_SAMPLES_PER_OVERVIEW_ROW = 4
# The overview's color scale starts at about the highest noise bins and spans at least 12 dB.
_OVERVIEW_NOISE_DB = 3
_OVERVIEW_MIN_PEAK_DB = 15
# WSC-CNN's default image shape and patches, in carriers and cyclic bins.
_CNN_ROWS, _CNN_COLUMNS = 150, 200
_PATCH_SIZE, _PATCH_OVERLAP = 100, 50

_CURSOR_COLORS = {FREE_CURSOR: get_unreserved_color(0), "shaft": FOREGROUND_COLOR}
_AXIS_STYLE = {"zeroline": False, "linecolor": MUTED_COLOR}
_HOVER_VALUE = {"hovertemplate": "%{y:.3~r}<extra></extra>"}


@dataclass(frozen=True)
class CyclicZoom:
    """The ``uirevision`` counter of the cyclic axis, and its initial range if it is zoomed."""

    revision: int = 0
    range: tuple[float, float] | None = None


def build_explorer_figure(
    state: ComparisonState, zoom: CyclicZoom, *, skip_slow_overviews: bool = False
) -> PlotlyDict:
    """Build the figure of ``state``. Each trace has a ``name``, and its column index as ``meta``.

    With ``skip_slow_overviews``, an overview that would take long to compute is left empty.
    """
    layout: PlotlyDict = {
        "template": TEMPLATE,
        "height": _PLOT_HEIGHT + _MARGIN["t"] + _MARGIN["b"],
        "margin": _MARGIN,
        "font": {"size": 11},
        "showlegend": False,
        "hovermode": "x",
        "modebar": {"remove": ["lasso", "select"]},
        "annotations": [],
    }
    figure: PlotlyDict = {"data": [], "layout": layout}
    columns = []
    power_units = choose_power_units([segment.signal for segment in state.segments])
    for segment, cursors, unit in zip(state.segments, state.cursors, power_units, strict=True):
        is_skipped = skip_slow_overviews and state.is_overview_slow(segment)
        overview = None if is_skipped else state.get_overview(segment)
        columns.append(_build_panels(segment, overview, cursors, state.settings, unit))
    _link_axes(columns, state, zoom)

    for column_index, domain in enumerate(_COLUMN_DOMAINS[len(columns)]):
        segment = state.segments[column_index]
        layout["annotations"].append(_create_column_heading(segment, domain[0]))
        _add_column(figure, columns[column_index], column_index, domain)
        _add_cursors(figure, state.cursors[column_index], column_index, segment.cyclic_axis[-1])
    layout |= _create_color_axes(figure["data"], state.settings.decibels)
    return figure


# Layout


def _add_column(
    figure: PlotlyDict, panels: dict[str, Panel], column_index: int, domain: tuple[float, float]
) -> None:
    """Add one segment's panels. Left and right columns have alternating axis indices."""
    for row_index, (name, panel) in enumerate(panels.items()):
        for trace in panel.traces:
            trace["meta"] = column_index
        panel.x_axis |= _AXIS_STYLE
        panel.y_axis |= _AXIS_STYLE
        x_domain = np.interp(_PANEL_BOUNDS[name][2:], [0, 1], domain).tolist()
        add_panel(figure, panel, 2 * row_index + column_index, x_domain, _get_y_domain(name))


def _get_y_domain(panel_name: str) -> list[float]:
    """Convert a panel's pixel bounds to fractions of the plot height, from the bottom."""
    top, bottom, _, _ = _PANEL_BOUNDS[panel_name]
    return [1 - bottom / _PLOT_HEIGHT, 1 - top / _PLOT_HEIGHT]


def _link_axes(columns: list[dict[str, Panel]], state: ComparisonState, zoom: CyclicZoom) -> None:
    """Link the cyclic axes of all envelope spectra and WSCs, and the envelopes' depth axes."""
    settings = state.settings
    max_cyclic = max(segment.cyclic_axis[-1] for segment in state.segments)
    cyclic_axis = _create_default_range(0, max_cyclic)
    cyclic_axis["uirevision"] = f"zoom {zoom.revision}"
    if zoom.range:
        cyclic_axis |= {"range": zoom.range, "autorange": False}

    depths = np.concatenate([panels["envelope"].traces[0]["y"] for panels in columns])
    depth_axis = _create_default_range(*compute_depth_range(depths, settings.decibels))
    parameters = [segment.parameters for segment in state.segments]
    depth_axis["uirevision"] = str((parameters, settings.band_hz, settings.decibels))

    for column_index, panels in enumerate(columns):
        envelope = panels["envelope"]
        envelope.x_axis |= cyclic_axis
        envelope.y_axis |= depth_axis
        panels["wsc"].x_axis |= cyclic_axis | {"matches": "x"}
        if column_index > 0:
            envelope.x_axis["matches"] = "x"
            envelope.y_axis["matches"] = "y"


def _set_revision(axis: PlotlyDict, *dependencies: Any) -> None:
    """Keep the zoom of ``axis`` while its title and ``dependencies`` are unchanged."""
    axis["uirevision"] = str((axis["title"], *dependencies))


def _create_default_range(low: float, high: float) -> PlotlyDict:
    """Create the axis properties that set its range while it is not zoomed."""
    return {"autorangeoptions": {"minallowed": low, "maxallowed": high}}


def _create_column_heading(segment: AnalyzedSegment, left: float) -> PlotlyDict:
    title = segment.title
    if len(title) > _MAX_TITLE_LENGTH:
        half_length = _MAX_TITLE_LENGTH // 2
        title = f"{title[:half_length]}…{title[-half_length:]}"
    subtitle = mark_simulated(segment.subtitle, segment.recording.simulated)
    text = f"<b>{escape_text(title)}</b><br>{escape_text(subtitle)}"
    return create_heading(text, left) | {"align": "left", "font": {"size": 12}}


def _create_color_axes(traces: list[PlotlyDict], decibels: bool) -> PlotlyDict:
    """Create the color axis of the WSCs and that of the overviews."""
    images = [trace["z"] for trace in traces if trace["name"] == "wsc"]
    wsc_axis = create_depth_color_axis(images, decibels)
    wsc_axis["colorbar"] = _create_colorbar("wsc", get_depth_title(decibels))
    overviews = [trace["z"] for trace in traces if trace["name"] == "overview"]
    peaks_db = [np.nanquantile(overview, COLOR_MAX_QUANTILE) for overview in overviews]
    overview_axis = {
        "colorscale": "Cividis",
        "cmin": _OVERVIEW_NOISE_DB,
        "cmax": max([_OVERVIEW_MIN_PEAK_DB, *peaks_db]),
        "colorbar": _create_colorbar("overview", "dB over noise"),
    }
    return {"coloraxis": wsc_axis, "coloraxis2": overview_axis}


def _create_colorbar(panel_name: str, title: str) -> PlotlyDict:
    bottom, top = _get_y_domain(panel_name)
    return {
        "x": 1,
        "xpad": 6,
        "y": bottom,
        "yanchor": "bottom",
        "ypad": 0,
        "len": top - bottom,
        "thickness": 10,
        "title": {"text": title, "side": "right", "font": {"size": 11}},
    }


# Panels


def _build_panels(
    segment: AnalyzedSegment,
    overview: EnvelopeSpectrogram | None,
    cursors: list[Cursor],
    settings: ExplorerSettings,
    power_unit: str,
) -> dict[str, Panel]:
    """Build one segment's panels, in the order of `_PANEL_BOUNDS`."""
    band_index = find_nearest_band(segment.spectrum, settings.band_hz)
    band_hz = segment.spectrum.carrier_hz[band_index]
    return {
        "envelope": _build_envelope(segment, band_index, settings),
        "wsc": _build_wsc(segment, band_hz, settings),
        "overview": _build_overview(segment, overview, cursors),
        "waveform": _build_waveform(segment),
        "power": _build_power(segment, band_hz, power_unit),
        "speed": _build_speed(segment),
    }


def _build_envelope(segment: AnalyzedSegment, band_index: int, settings: ExplorerSettings) -> Panel:
    """Build the envelope spectrum, with a marker on the bin at the free cursor."""
    panel = build_envelope_panel(segment.spectrum, band_index, decibels=settings.decibels)
    line = panel.traces[0]
    # float32 halves the bytes that are sent to the browser.
    line |= _HOVER_VALUE | {"x": line["x"].astype(np.float32)}
    panel.x_axis = {"showticklabels": False}
    cyclic = segment.cyclic_axis[1:]
    if 0 < settings.cursor <= cyclic[-1]:
        depth = compute_band_depth(segment.spectrum, band_index, decibels=settings.decibels)[1:]
        index = np.abs(cyclic - settings.cursor).argmin()
        marker = {"symbol": "circle-open", "size": 9, "color": _CURSOR_COLORS[FREE_CURSOR]}
        panel.traces.append(_create_markers("peak", [cyclic[index]], [depth[index]], marker))
    return panel


def _build_wsc(segment: AnalyzedSegment, band_hz: float, settings: ExplorerSettings) -> Panel:
    """Build the WSC, with a line at the selected band and optionally the patch grid."""
    panel = build_wsc_panel(segment.spectrum, decibels=settings.decibels, max_columns=_WSC_COLUMNS)
    # In hover mode "x", the axis already shows the cyclic frequency.
    panel.traces[0]["hovertemplate"] = "carrier %{y:.0f} Hz: %{z:.3~r}<extra></extra>"
    carrier_hz = segment.spectrum.carrier_hz
    cyclic_range = [0, segment.cyclic_axis[-1]]
    panel.traces.append(_create_band_line(cyclic_range, [band_hz, band_hz]))
    if settings.patches:
        panel.traces.append(_create_patch_grid(cyclic_range, carrier_hz))
    panel.y_axis |= _create_default_range(carrier_hz[0], carrier_hz[-1])
    _set_revision(panel.y_axis, segment.parameters.carriers)
    return panel


def _create_patch_grid(cyclic_range: list[float], carrier_hz: np.ndarray) -> PlotlyDict:
    """Outline WSC-CNN's default patches, with its input image scaled to the displayed axes."""
    carrier_rows = np.linspace(0, _CNN_ROWS, len(carrier_hz))
    x, y = [], []
    corners = compute_patch_corners((_CNN_ROWS, _CNN_COLUMNS), _PATCH_SIZE, _PATCH_OVERLAP)
    for row, column in corners:
        left, right = np.interp([column, column + _PATCH_SIZE], [0, _CNN_COLUMNS], cyclic_range)
        low, high = np.interp([row, row + _PATCH_SIZE], carrier_rows, carrier_hz)
        x += [left, right, right, left, left, None]
        y += [low, low, high, high, low, None]
    return create_overlay_line("patches", x, y, color="white", dash="dot")


def _build_overview(
    segment: AnalyzedSegment, overview: EnvelopeSpectrogram | None, cursors: list[Cursor]
) -> Panel:
    """Build the recording's envelope spectrum against time, with the segment outlined."""
    parameters = segment.parameters
    max_cyclic = parameters.max_cyclic_hz
    if parameters.orders and segment.tracked_recording.rpm:
        # Use the whole recording's mean speed, so that the axis does not depend on the segment.
        max_cyclic /= segment.tracked_recording.rpm / 60
    traces = [_create_overview_image(segment, overview, max_cyclic)] if overview else []
    start, stop = parameters.start, parameters.stop
    x, y = [start, stop, stop, start, start], [0, 0, max_cyclic, max_cyclic, 0]
    traces.append(create_overlay_line("segment", x, y, color=SELECTION_COLOR, width=2))
    for cursor in cursors:
        marker = {"symbol": "triangle-right", "size": 8, "color": _get_cursor_color(cursor)}
        tick = _create_markers("tick", [0], cursor.harmonics[:1], marker)
        traces.append(tick | {"cliponaxis": False})

    x_title = "Time (s) in the whole recording's overview"
    if parameters.prewhiten:
        x_title += ", pre-whitened"
    if parameters.snr_db is not None:
        x_title += ", no noise added"
    y_title = "Orders" if parameters.orders else "Cyclic (Hz)"
    x_axis = {"title": x_title} | _create_default_range(0, segment.recording.duration)
    y_axis = {"title": y_title} | _create_default_range(0, max_cyclic)
    _set_revision(x_axis, parameters.recording_index)
    _set_revision(y_axis, max_cyclic)
    return Panel(traces, x_axis, y_axis)


def _create_overview_image(
    segment: AnalyzedSegment, overview: EnvelopeSpectrogram, max_cyclic: float
) -> PlotlyDict:
    """Create the heat map, by maxima over bins. In orders, scale each column by its speed."""
    times, duration = overview.seconds, segment.recording.duration
    bin_hz, bin_count = overview.cyclic_hz[1], len(overview.cyclic_hz)
    hz_per_unit = np.full(len(times), segment.hz_per_unit)
    speed = segment.tracked_recording.speed
    if segment.parameters.orders and speed:
        # A column spans one frame, which lasts 1 / bin_hz, or several averaged frames.
        half_width = max(1 / bin_hz, duration / len(times)) / 2
        starts, stops = speed.interpolate_revolutions([times - half_width, times + half_width])
        hz_per_unit = (stops - starts) / (2 * half_width)
    frequency_count = _SAMPLES_PER_OVERVIEW_ROW * _OVERVIEW_ROWS
    frequencies = (np.arange(frequency_count) + 0.5) * max_cyclic / frequency_count
    bins = np.rint(hz_per_unit[:, None] * frequencies / bin_hz).astype(int)
    snr = np.take_along_axis(overview.snr, bins.clip(max=bin_count - 1), axis=1)
    snr[bins >= bin_count] = np.nan
    rows = snr.reshape(len(snr), _OVERVIEW_ROWS, -1).max(axis=2).T
    return {
        "type": "heatmap",
        "name": "overview",
        # Column edges instead of centers, so that the image spans the whole recording.
        "x": np.r_[0, (times[1:] + times[:-1]) / 2, duration],
        "y": frequencies.reshape(_OVERVIEW_ROWS, -1).mean(axis=1),
        "z": (10 * np.log10(rows.clip(1e-3))).astype(np.float32),
        "coloraxis": "coloraxis2",
        "hovertemplate": "%{y:.3~r}: %{z:.0f} dB. Click to go here<extra></extra>",
    }


def _build_waveform(segment: AnalyzedSegment) -> Panel:
    parameters = segment.parameters
    panel = build_waveform_panel(segment.signal, time_offset=parameters.start)
    panel.traces[0] |= _HOVER_VALUE
    _set_revision(panel.x_axis, parameters.start, parameters.stop)
    _set_revision(panel.y_axis, segment.title, segment.subtitle)
    return panel


def _build_power(segment: AnalyzedSegment, band_hz: float, unit: str) -> Panel:
    """Build the power spectrum, with a line at the selected band."""
    panel = build_power_panel(segment.signal, unit)
    line = panel.traces[0]
    line |= _HOVER_VALUE
    panel.traces.append(_create_band_line([band_hz, band_hz], [line["y"].min(), line["y"].max()]))
    panel.y_axis["title"] = "dB per Hz"
    _set_revision(panel.x_axis, segment.signal.fs)
    _set_revision(panel.y_axis, segment.title, segment.subtitle)
    return panel


def _build_speed(segment: AnalyzedSegment) -> Panel:
    """Build the speed of the whole recording, with the segment highlighted."""
    parameters = segment.parameters
    times, rpm, source = compute_speed_curve(segment.recording, segment.tracked_recording.speed)
    x_axis: PlotlyDict = {"title": f"Speed, {source}", "ticksuffix": " s"}
    y_axis: PlotlyDict = {"title": "rpm"}
    _set_revision(x_axis, parameters.recording_index)
    _set_revision(y_axis, parameters.recording_index, source)
    if not len(rpm):
        blank_axis = {"showticklabels": False, "showgrid": False}
        placeholder = create_overlay_line("speed", [None], [None])
        return Panel([placeholder], x_axis | blank_axis, y_axis | blank_axis)
    x_axis |= _create_default_range(0, segment.recording.duration)
    # At constant speed the axis would otherwise span 1 rpm, with tick labels too long to fit.
    y_axis["autorangeoptions"] = {"include": [0.9 * rpm.mean(), 1.1 * rpm.mean()]}
    x = np.linspace(parameters.start, parameters.stop, 100)
    y = np.interp(x, times, rpm)
    highlight = create_overlay_line("segment", x, y, color=SELECTION_COLOR, width=3)
    highlight |= {"mode": "lines+markers", "marker": {"size": 5, "maxdisplayed": 1}}
    return Panel([create_line("speed", times, rpm) | _HOVER_VALUE, highlight], x_axis, y_axis)


def _create_band_line(x: list[float], y: list[float]) -> PlotlyDict:
    return create_overlay_line("band", x, y, color=SELECTION_COLOR, dash="dash")


def _create_markers(name: str, x: Any, y: Any, marker: PlotlyDict) -> PlotlyDict:
    return create_overlay_line(name, x, y) | {"mode": "markers", "marker": marker}


# Cursors


def _add_cursors(
    figure: PlotlyDict, cursors: list[Cursor], column_index: int, max_cyclic: float
) -> None:
    """Overlay the cursors on the envelope spectrum, on a fixed y axis that a zoom cannot move."""
    envelope_suffix = get_axis_suffix(column_index)
    cursor_suffix = get_axis_suffix(2 * len(_PANEL_BOUNDS) + column_index)
    figure["layout"][f"yaxis{cursor_suffix}"] = {
        "range": [0, 1],
        "fixedrange": True,
        "visible": False,
        "overlaying": f"y{envelope_suffix}",
    }
    common = {"xaxis": f"x{envelope_suffix}", "yaxis": f"y{cursor_suffix}", "meta": column_index}
    for rank, cursor in enumerate(cursors):
        # Adjacent labels are staggered, and the long label of the free cursor is above them all.
        height = 0.89 if cursor.name == FREE_CURSOR else 0.8 - 0.09 * (rank % 3)
        name, color = cursor.name, _get_cursor_color(cursor)
        lines = [
            create_cursor_lines(name, cursor.harmonics, height, color=color, dash="dash"),
            create_cursor_lines(
                f"{name} sidebands", cursor.sidebands, 0.55, color=color, dash="dot"
            ),
        ]
        figure["data"] += [line | common | {"opacity": 0.7} for line in lines]
        figure["data"].append(_create_cursor_labels(cursor, height, max_cyclic) | common)


def _create_cursor_labels(cursor: Cursor, height: float, max_cyclic: float) -> PlotlyDict:
    """Label the fundamental with the cursor's name, and each harmonic with its number."""
    count = len(cursor.harmonics)
    labels = [cursor.label]
    if cursor.name == FREE_CURSOR:
        # This label is long, so it is the only one and extends away from the nearer axis end.
        is_left = count > 0 and cursor.harmonics[0] < max_cyclic / 2
        text_position = "top right" if is_left else "top left"
    else:
        labels += [f"\N{MULTIPLICATION SIGN}{number}" for number in range(2, count + 1)]
        text_position = "top center"
    return create_overlay_line("names", cursor.harmonics, [height] * count) | {
        "mode": "text",
        "text": labels,
        "textposition": text_position,
        "textfont": {"color": _get_cursor_color(cursor), "size": 11},
    }


def _get_cursor_color(cursor: Cursor) -> str:
    return _CURSOR_COLORS.get(cursor.name) or get_color(cursor.name)
