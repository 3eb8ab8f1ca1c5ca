"""Envelope spectra with their fault frequencies, as evidence for a diagnosis or for a label."""

import math
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import plotly.graph_objects as go

from faultlib.core.recording import Recording
from faultlib.core.validation import InputError, validate_type
from faultlib.diagnosis.evidence import Diagnosis
from faultlib.monitoring.summary import RecordingSpectra
from faultlib.monitoring.survey import Survey
from faultlib.spectra.harmonics import HARMONICS
from faultlib.spectra.parameters import BAND_CYCLES, FREQUENCY_TOLERANCE, RELATIVE_CARRIERS
from faultlib.spectra.wsc import MIN_SAMPLES, wsc
from faultlib.views.plots.panels import (
    CYCLIC_AXIS_TITLE,
    FAULT_FREQUENCY_LABELS,
    Panel,
    add_panel,
    build_waveform_panel,
    choose_max_cyclic_hz,
    compute_depth_image,
    create_cursor_lines,
    create_line,
    round_to_list,
    track_speed_if_short,
)
from faultlib.views.style import (
    FOREGROUND_COLOR,
    GRID_COLOR,
    MUTED_COLOR,
    TEMPLATE,
    PlotlyDict,
    create_heading,
    escape_text,
    get_axis_suffix,
    get_color,
    mark_simulated,
)

# A heading and the panel below it.
_HeadedPanel = tuple[str, Panel]

# Characters per title line that fit a notebook's width.
_TITLE_WIDTH = 100
# In pixels. The gap holds a row's x axis and the next row's headings.
_ROW_HEIGHT = 150
_ROW_GAP = 95
_LEGEND_HEIGHT = 40
_LINE_HOVER_TEMPLATE = (
    "%{x:.4g} Hz, order %{customdata[0]:.3f}, %{customdata[1]:.0f} dB over the floor"
)
# Number of shaft harmonics that the velocity spectrum marks.
_SHAFT_HARMONICS = 10
# A line's marker has the height of the highest bin within the larger of these two distances.
_MARKER_RADIUS_FRACTION = 0.005
_MARKER_RADIUS_BINS = 1.5

# The upper four carriers of the diagnosis, as fractions of the sample rate. In the lower, narrower
# bands, noise alone has a large modulation depth.
_SEGMENT_CARRIERS = RELATIVE_CARRIERS[:4]
# A segment's depth axis reaches at least this value, so that noise alone does not fill it.
_MIN_AXIS_DEPTH = 0.4
# A grid line marks each shaft harmonic only if the axis ends below this order.
_MAX_GRID_ORDER = 60
_CURSOR_HARMONICS = 5
_COLUMN_DOMAINS = ([0, 0.48], [0.52, 1])


# The evidence for a diagnosis. It uses rounded lists, because a report may embed 1,000 of these.


def diagnosis(found: Diagnosis | Survey, position: int | None = None) -> go.Figure:
    """Plot each part's envelope spectrum with its expected and its detected lines.

    The diagnosed part comes first.

    Parameters
    ----------
    found : Diagnosis or Survey
        For a survey, the figure also shows the velocity spectrum.
    position : int, optional
        For a survey, the index of a row of its ``table``. Default: that of the worst bearing.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> figure = fl.plot.diagnosis(fl.diagnose(fl.rigs.run_to_failure(onset=0, count=1)[0]))
    >>> figure.layout.annotations[0].text[:5]
    'outer'
    """
    validate_type(
        found, Diagnosis | Survey, "the result of fl.diagnose(recording) or fl.survey(data)"
    )
    if isinstance(found, Diagnosis):
        spectra = RecordingSpectra(found, velocity=None, velocity_channel="", is_scaled=False)
        name = found.name
        verdict = f"{'+'.join(found.parts) or found.label}; {found.reason}"
    else:
        position = found.bearings["evidence"].iloc[0] if position is None else position
        if position not in found.table.index[found.table["channel"].notna()]:
            raise InputError(
                f"position is {position!r}; pass the index of a recording in survey.table."
            )
        spectra = found.found.get_spectra(position)
        row = found.table.loc[position]
        name = row["recording"]
        verdict = f"{row['verdict']}; {row['reason']}"
    channel_name = spectra.diagnosis.channel_name if spectra.diagnosis else None
    source = ", ".join(filter(None, [name, channel_name]))
    title = mark_simulated(f"{source}: {verdict}" if source else verdict, found.simulated)
    figure = build_diagnosis_figure(spectra, title, max_points=10_000)
    return go.Figure(figure).update_layout(template=TEMPLATE)


def build_diagnosis_figure(spectra: RecordingSpectra, title: str, max_points: int) -> PlotlyDict:
    """Build the figure of `diagnosis` without a template, with at most ``max_points`` per curve."""
    parts = _build_part_panels(spectra.diagnosis, max_points) if spectra.diagnosis else []
    velocity = [] if spectra.velocity is None else [_build_velocity_panel(spectra, max_points)]
    return _arrange_rows([row for row in (parts[:1], velocity, parts[1:]) if row], title)


def _build_part_panels(result: Diagnosis, max_points: int) -> list[_HeadedPanel]:
    """Build a panel for each part on one scale: diagnosed parts first, then by descending score."""
    max_depth = round(1.1 * float(max(depth[2:].max() for depth in result.spectra.values())), 3)
    evidence = result.evidence.to_dict("index")
    all_lines = result.lines[["sideband", "hz", "order", "height_db"]].to_numpy(float)
    diagnosed = [part for part in result.parts if part in evidence]
    others = sorted(
        set(evidence) - set(diagnosed), key=lambda part: (-result.scores.get(part, 0), part)
    )
    panels = []
    for part in diagnosed + others:
        row = evidence[part]
        strength = f"strength {row['depth']:.2f}" if row["significant"] else "no lines"
        band = f"{row['carrier_hz']:.0f} Hz band"
        if row["whitened"]:
            band += ", pre-whitened"
        lines = all_lines[result.lines["part"].to_numpy() == part]
        traces = _create_part_curves(result, part, row["expected_hz"], max_depth, max_points)
        traces += _create_line_markers(result, part, lines)
        y_axis = {"title": "Modulation depth", "range": [0, 1.05 * max_depth]}
        panel = Panel(traces, {"title": CYCLIC_AXIS_TITLE}, y_axis)
        panels.append((f"{part}: {strength}{_format_subheading(band)}", panel))
    return panels


def _create_part_curves(
    result: Diagnosis, part: str, expected_hz: float, height: float, max_points: int
) -> list[PlotlyDict]:
    """Create the expected harmonics' bands, the spectrum, its noise floor and shaft harmonics."""
    max_hz = (HARMONICS[-1] + 0.5) * expected_hz
    bin_hz = float(result.cyclic_hz[1])
    bins = slice(1, max(math.ceil(max_hz / bin_hz), 2))
    corners_hz = np.outer(
        HARMONICS * expected_hz, 1 + FREQUENCY_TOLERANCE * np.array([-1, -1, 1, 1])
    )
    tolerance_bands = {
        "name": f"Expected, within {FREQUENCY_TOLERANCE:.0%}",
        "x": round_to_list(corners_hz.ravel(), 2),
        "y": [0, height, height, 0] * len(corners_hz),
        "mode": "none",
        "fill": "toself",
        "fillcolor": get_color(part),
        "opacity": 0.18,
        "hoverinfo": "skip",
    }
    spectrum = _create_curve("Modulation", result.spectra[part][bins], bin_hz, bin_hz, max_points)
    floor = _create_curve("Noise floor", result.floors[part][bins], bin_hz, bin_hz, max_points // 8)
    floor["line"] = {"color": MUTED_COLOR, "width": 2}
    return [tolerance_bands, spectrum, floor, _create_shaft_markers(result.rpm, max_hz, height)]


def _create_line_markers(result: Diagnosis, part: str, lines: np.ndarray) -> list[PlotlyDict]:
    """Mark the detected ``lines``, with the columns sideband, Hz, order and height in dB."""
    min_radius_hz = _MARKER_RADIUS_BINS * float(result.cyclic_hz[1])
    is_sideband = lines[:, 0] != 0
    traces = []
    for name, selected, marker in (
        ("Harmonic seen", lines[~is_sideband], {"size": 9, "symbol": "circle"}),
        ("Sideband seen", lines[is_sideband], {"size": 6, "symbol": "diamond"}),
    ):
        hz = selected[:, 1:2]
        radius_hz = np.maximum(_MARKER_RADIUS_FRACTION * hz, min_radius_hz)
        is_near = np.abs(result.cyclic_hz - hz) <= radius_hz
        trace = {
            "name": name,
            "x": round_to_list(hz[:, 0], 2),
            "y": round_to_list(np.where(is_near, result.spectra[part], 0).max(axis=1), 3),
            "mode": "markers",
            "marker": {"color": get_color(part), **marker},
            "customdata": round_to_list(selected[:, 2:], 3),
            "hovertemplate": _LINE_HOVER_TEMPLATE,
        }
        traces.append(trace)
    return traces


def _build_velocity_panel(spectra: RecordingSpectra, max_points: int) -> _HeadedPanel:
    assert spectra.velocity is not None
    hz, velocity = spectra.velocity
    heading = f"Velocity spectrum of {escape_text(spectra.velocity_channel)}"
    unit = "mm/s, RMS"
    if not spectra.is_scaled:
        heading += _format_subheading("without a unit, the signal is taken for an acceleration")
        velocity, unit = velocity / velocity.max().clip(1e-30), "relative"
    height = 1.1 * float(velocity.max())
    step_hz = float(hz[-1] - hz[0]) / max(len(hz) - 1, 1)
    curve = _create_curve("Velocity", velocity, float(hz[0]), step_hz, max_points)
    traces = [curve | {"showlegend": False}]
    if spectra.diagnosis:
        rpm = spectra.diagnosis.rpm
        max_hz = min(float(hz[-1]), (_SHAFT_HARMONICS + 0.5) * rpm / 60)
        traces.append(_create_shaft_markers(rpm, max_hz, height))
    y_axis = {"title": f"Velocity ({unit})", "range": [0, 1.05 * height]}
    return heading, Panel(traces, {"title": "Frequency (Hz)"}, y_axis)


def _format_subheading(text: str) -> str:
    return f'<br><span style="font-size:11px">{text}</span>'


def _create_curve(
    name: str, values: np.ndarray, first_hz: float, step_hz: float, max_points: int
) -> PlotlyDict:
    """Create a line of evenly spaced ``values``, downsampled by maxima so that no peak is lost."""
    block_length = math.ceil(len(values) / max_points)
    maxima = np.maximum.reduceat(values, np.arange(0, len(values), block_length))
    # The largest value keeps four significant digits.
    decimals = 3 - math.floor(math.log10(max(float(maxima.max()), 1e-9)))
    return {
        "name": name,
        "x0": first_hz + step_hz * (block_length - 1) / 2,
        "dx": step_hz * block_length,
        "y": round_to_list(maxima, decimals),
        "mode": "lines",
        "line": {"color": FOREGROUND_COLOR, "width": 1},
    }


def _create_shaft_markers(rpm: float, max_hz: float, height: float) -> PlotlyDict:
    harmonics_hz = np.arange(1, max_hz * 60 / rpm) * rpm / 60
    return {
        "name": "Shaft harmonic",
        "x": round_to_list(harmonics_hz, 2),
        "y": [height] * len(harmonics_hz),
        "mode": "markers",
        "marker": {"color": MUTED_COLOR, "symbol": "triangle-down"},
        "hovertemplate": "%{x:.4g} Hz",
    }


def _arrange_rows(rows: list[list[_HeadedPanel]], title: str) -> PlotlyDict:
    """Combine rows of panels into one figure. Only a row's first panel has y labels."""
    title_lines = [escape_text(line) for line in textwrap.wrap(title, _TITLE_WIDTH)]
    margin = {"l": 60, "r": 20, "t": 60 + 20 * len(title_lines), "b": 50 + _LEGEND_HEIGHT}
    plot_height = max(len(rows), 1) * (_ROW_HEIGHT + _ROW_GAP) - _ROW_GAP
    layout: PlotlyDict = {
        "title": {"text": "<br>".join(title_lines), "y": 1, "yanchor": "top", "pad": {"t": 22}},
        "height": margin["t"] + plot_height + margin["b"],
        "margin": margin,
        "legend": {"orientation": "h", "y": -50 / plot_height, "yanchor": "top"},
        "annotations": [],
    }
    figure: PlotlyDict = {"data": [], "layout": layout}
    axis_index = 0
    for row_index, row in enumerate(rows):
        top = 1 - row_index * (_ROW_HEIGHT + _ROW_GAP) / plot_height
        y_domain = [max(top - _ROW_HEIGHT / plot_height, 0), top]
        for column_index, (heading, panel) in enumerate(row):
            left, right = column_index / len(row), (column_index + 1) / len(row)
            x_domain = [left, right - 0.02 if right < 1 else 1]
            if column_index > 0:
                panel.y_axis |= {"title": "", "showticklabels": False}
            add_panel(figure, panel, axis_index, x_domain, y_domain, title_style={"standoff": 4})
            suffix = get_axis_suffix(axis_index)
            references = {"xref": f"x{suffix} domain", "yref": f"y{suffix} domain"}
            style = {"align": "left", "font": {"size": 13}}
            layout["annotations"].append(create_heading(heading, 0) | references | style)
            axis_index += 1
    _group_legend_entries(figure["data"])
    return figure


def _group_legend_entries(traces: list[PlotlyDict]) -> None:
    """Give traces of the same name one legend entry, on the first of them that has points."""
    listed_names = set()
    for trace in traces:
        is_first = trace["name"] not in listed_names and len(trace["y"]) > 0
        trace["legendgroup"] = trace["name"]
        trace.setdefault("showlegend", is_first)
        if is_first:
            listed_names.add(trace["name"])


# Two segments side by side, for reviewing labels


@dataclass(frozen=True, eq=False)
class SegmentEnvelope:
    """The envelope spectrum of one channel of a segment.

    Attributes
    ----------
    start, stop : float
        Times in ``recording``, in s.
    cyclic : array, (bin,)
        In shaft orders if the speed is known (``in_orders``), else in Hz.
    raw_depth, prewhitened_depth : arrays, (bin,)
        Maximum modulation depth over the bands, without and with cepstrum pre-whitening.
    """

    recording: Recording
    start: float
    stop: float
    channel: int
    in_orders: bool
    cyclic: np.ndarray
    raw_depth: np.ndarray
    prewhitened_depth: np.ndarray


@dataclass(frozen=True)
class SegmentColumn:
    """One column of a segment comparison. The harmonics of ``parts`` get cursors."""

    title: str
    envelope: SegmentEnvelope | None = None
    parts: Sequence[str] = ()


def compute_segment_envelope(
    recording: Recording, start: float, stop: float, channel: int | None
) -> SegmentEnvelope | None:
    """Compute the envelope spectrum from ``start`` to ``stop`` s; None if that is too short.

    If ``channel`` is None, use the one whose highest line exceeds its median by the most.
    """
    if round((stop - start) * recording.fs) <= MIN_SAMPLES:
        return None
    segment = track_speed_if_short(recording).crop(start, stop)
    cyclic, raw = _compute_max_depths(segment)
    _, prewhitened = _compute_max_depths(segment.whitened())
    if channel is None:
        channel = int(np.argmax(prewhitened.max(axis=1) - np.median(prewhitened, axis=1)))
    in_orders = bool(segment.rpm)
    return SegmentEnvelope(
        recording, start, stop, channel, in_orders, cyclic, raw[channel], prewhitened[channel]
    )


def _compute_max_depths(segment: Recording) -> tuple[np.ndarray, np.ndarray]:
    """Return the cyclic axis and the maximum modulation depth over the bands, (channel, bin)."""
    is_tracked = bool(segment.speed and segment.rpm)
    # Omit carriers whose wavelet is longer than the segment.
    carriers = _SEGMENT_CARRIERS[_SEGMENT_CARRIERS * segment.data.shape[1] > 2 * BAND_CYCLES]
    spectrum = wsc(
        segment,
        carrier_hz=carriers * segment.fs,
        cycles=BAND_CYCLES,
        max_cyclic_hz=choose_max_cyclic_hz(segment, segment.duration),
        orders=is_tracked,
    )
    cyclic, depths = compute_depth_image(spectrum)
    if segment.rpm and not is_tracked:
        cyclic = cyclic * 60 / segment.rpm
    return cyclic, depths.max(axis=1)


def build_segment_comparison(
    left: SegmentColumn, right: SegmentColumn, *, height: int
) -> PlotlyDict:
    """Build a figure of each column's waveform, with the segment shaded, and envelope spectrum.

    If ``left`` has an envelope, trace 0 is its waveform.
    """
    columns = (left, right)
    peaks = [column.envelope.prewhitened_depth.max() for column in columns if column.envelope]
    max_depth = 1.3 * max([_MIN_AXIS_DEPTH, *peaks])
    layout: PlotlyDict = {
        "height": height,
        "margin": {"l": 50, "r": 8, "t": 20, "b": 36},
        "font": {"size": 11},
        "hovermode": "x",
        "showlegend": False,
        "annotations": [],
        "shapes": [],
        # Unless a left column replaces them, plotly would draw these across the whole figure.
        "xaxis": {"visible": False},
        "yaxis": {"visible": False},
    }
    figure = {"data": [], "layout": layout}
    for index, (column, domain) in enumerate(zip(columns, _COLUMN_DOMAINS, strict=True)):
        layout["annotations"].append(create_heading(escape_text(column.title), domain[0]))
        if not column.envelope:
            continue
        waveform = _build_recording_panel(column.envelope)
        spectrum = _build_segment_panel(column.envelope, column.parts, max_depth)
        if index == 0:
            spectrum.y_axis["title"] = "Modulation depth"
        for axis in (waveform.x_axis, waveform.y_axis, spectrum.x_axis, spectrum.y_axis):
            axis["automargin"] = False
        add_panel(figure, waveform, 2 * index, domain, [0.82, 1])
        add_panel(figure, spectrum, 2 * index + 1, domain, [0, 0.7])
        layout["shapes"].append(_create_segment_shading(column.envelope, 2 * index))
    return figure


def _build_recording_panel(envelope: SegmentEnvelope) -> Panel:
    """Build the waveform of the whole recording, without axis titles."""
    recording = envelope.recording
    [line] = build_waveform_panel(recording, channel=envelope.channel, width=0.5).traces
    line["hovertemplate"] = "%{y:.3g}<extra></extra>"
    return Panel([line], {"range": [0, recording.duration], "ticksuffix": " s"}, {"visible": False})


def _create_segment_shading(envelope: SegmentEnvelope, axis_index: int) -> PlotlyDict:
    suffix = get_axis_suffix(axis_index)
    return {
        "type": "rect",
        "xref": f"x{suffix}",
        "x0": envelope.start,
        "x1": envelope.stop,
        "yref": f"y{suffix} domain",
        "y0": 0,
        "y1": 1,
        "fillcolor": MUTED_COLOR,
        "opacity": 0.4,
        "line": {"width": 0},
        "layer": "below",
    }


def _build_segment_panel(
    envelope: SegmentEnvelope, parts: Sequence[str], max_depth: float
) -> Panel:
    """Build the raw and pre-whitened envelope spectra, with a cursor at each fault frequency."""
    recording, cyclic = envelope.recording, envelope.cyclic
    hover_formats = {"xhoverformat": ".4g", "yhoverformat": ".2f"}
    traces = [
        create_line("as recorded", cyclic, envelope.raw_depth, color=MUTED_COLOR) | hover_formats,
        create_line("pre-whitened", cyclic, envelope.prewhitened_depth) | hover_formats,
    ]
    title = "Orders of shaft speed" if envelope.in_orders else CYCLIC_AXIS_TITLE
    if len(recording.data) > 1:
        title += f", in {recording.channel_name(envelope.channel)}"
    bearing = recording.bearings[envelope.channel]
    if not envelope.in_orders:
        title += "; no cursors without a speed"
    elif not bearing:
        title += "; no cursors without a bearing"
    else:
        for part, order in bearing.fault_orders.items():
            harmonic_count = _CURSOR_HARMONICS if part in parts else 1
            orders = order * np.arange(1, harmonic_count + 1)
            traces.append(_create_part_cursor(part, orders, max_depth))
    x_axis: PlotlyDict = {"title": escape_text(title), "range": [0, cyclic[-1]]}
    if envelope.in_orders and cyclic[-1] < _MAX_GRID_ORDER:
        x_axis["minor"] = {"dtick": 1, "showgrid": True, "gridcolor": GRID_COLOR}
    return Panel(traces, x_axis, {"range": [0, max_depth]})


def _create_part_cursor(part: str, orders: np.ndarray, max_depth: float) -> PlotlyDict:
    """Create dotted lines at ``orders``, with the fault frequency's label above the first."""
    # The ball's label is lower, so that it does not overlap those of the two races.
    height = max_depth * (0.78 if part == "ball" else 0.88)
    color = get_color(part)
    return create_cursor_lines(part, orders, height, color=color, dash="dot") | {
        "mode": "lines+text",
        # The second point is the top of the first line.
        "text": ["", FAULT_FREQUENCY_LABELS[part]],
        "textposition": "top center",
        "textfont": {"color": color, "size": 10},
        "zorder": -1,
    }
