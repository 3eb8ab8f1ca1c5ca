"""Figures of one bearing over time, built as plain dicts because a report may have hundreds."""

from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go

from faultlib.core.labels import PARTS
from faultlib.core.validation import validate_type
from faultlib.monitoring.indicators import ACCELERATION, KURTOSIS, RMS, VELOCITY
from faultlib.monitoring.messages import format_bearing_name
from faultlib.monitoring.series import FILE_NUMBER
from faultlib.monitoring.survey import Trend
from faultlib.views.plots.panels import (
    COLOR_MAX_QUANTILE,
    CYCLIC_AXIS_TITLE,
    FAULT_FREQUENCY_LABELS,
    ORDER_AXIS_TITLE,
    round_to_list,
)
from faultlib.views.style import (
    FOREGROUND_COLOR,
    TEMPLATE,
    PlotlyDict,
    escape_text,
    get_axis_suffix,
    get_color,
    mark_simulated,
)

_ALARM_COLOR = "#a61b1b"
_EXPECTED_ARGUMENT = "one of fl.survey(data).trends"
# From this many snapshots on, a trace has no markers.
_MARKER_LIMIT = 200


def trend(history: Trend) -> go.Figure:
    """Plot level, kurtosis and fault lines against time, with the limits and the onset.

    Parameters
    ----------
    history : Trend
        One of a survey's ``trends``.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> pump = fl.survey(fl.rigs.run_to_failure(onset=8, count=12)).trends["pump"]
    >>> fl.plot.trend(pump).layout.title.text
    'pump, channel 0: fault, outer (simulated data)'
    """
    validate_type(history, Trend, _EXPECTED_ARGUMENT)
    return go.Figure(build_trend_figure(history)).update_layout(template=TEMPLATE)


def waterfall(history: Trend) -> go.Figure:
    """Plot the snapshots' envelope spectra as a heatmap, where a fault is a vertical stripe.

    Parameters
    ----------
    history : Trend
        One of a survey's ``trends``.

    Returns
    -------
    plotly.graph_objects.Figure

    Examples
    --------
    >>> import faultlib as fl
    >>> pump = fl.survey(fl.rigs.run_to_failure(count=3)).trends["pump"]
    >>> len(fl.plot.waterfall(pump).data[0].y)
    3
    """
    validate_type(history, Trend, _EXPECTED_ARGUMENT)
    return go.Figure(build_waterfall_figure(history)).update_layout(template=TEMPLATE)


def build_trend_figure(history: Trend) -> PlotlyDict:
    """Build the figure of `trend`, without the template."""
    panels = _select_panels(history)
    verdict = ", ".join([history.condition, *history.parts])
    layout = _build_layout(history, verdict, height=130 + 115 * len(panels))
    layout["xaxis"] = _build_time_axis(history) | {"anchor": "free", "position": 0}
    layout["legend"] = {"orientation": "h", "x": 1, "xanchor": "right", "y": 1, "yanchor": "bottom"}

    times = _serialize_times(history.table.index)
    traces: list[PlotlyDict] = []
    thresholds = history.thresholds.dropna(axis="columns", how="all")
    is_limit_in_legend = False
    for row, (title, columns) in enumerate(panels):
        layout[f"yaxis{get_axis_suffix(row)}"] = {
            "domain": [1 - (row + 1) / len(panels), 1 - (row + 0.12) / len(panels)],
            "title": {"text": title},
            "rangemode": "tozero",
        }
        axes = {"x": times, "yaxis": f"y{get_axis_suffix(row)}"}
        for name in columns:
            traces.append(axes | _build_indicator_trace(name, history.table[name]))
            if name in thresholds:
                limit = _build_limit_trace(thresholds[name])
                traces.append(axes | limit | {"showlegend": not is_limit_in_legend})
                is_limit_in_legend = True
    if history.onset is not None:
        (onset,) = _serialize_times(pd.Index([history.onset]))
        line = _build_dashed_line(_ALARM_COLOR, x0=onset, x1=onset, y0=0, y1=1, yref="paper")
        layout["shapes"] = [line | {"name": "onset", "showlegend": True}]
    return {"data": traces, "layout": layout}


def build_waterfall_figure(history: Trend) -> PlotlyDict:
    """Build the figure of `waterfall`, without the template."""
    depths = history.envelopes()
    heatmap = {
        "type": "heatmap",
        "x": round_to_list(depths.columns.to_numpy(), 3),
        "y": _serialize_times(depths.index),
        "z": round_to_list(depths.to_numpy(), 2),
        "colorscale": "Viridis",
        "zmin": 0,
        "zmax": float(np.quantile(depths, COLOR_MAX_QUANTILE)),
        "colorbar": {"title": {"text": "Depth"}, "thickness": 12},
        "hovertemplate": "%{x:.4g}, at %{y}: depth %{z:.2f}<extra></extra>",
    }
    is_in_orders = depths.columns.name == "order"
    orders = history.fault_orders if is_in_orders else {}
    layout = _build_layout(history, "envelope spectra", height=420)
    layout["xaxis"] = {"title": {"text": ORDER_AXIS_TITLE if is_in_orders else CYCLIC_AXIS_TITLE}}
    layout["yaxis"] = _build_time_axis(history)
    layout["annotations"] = [
        {
            "text": FAULT_FREQUENCY_LABELS[part],
            "font": {"color": get_color(part), "size": 10},
            "x": orders[part],
            "y": 1,
            "yref": "y domain",
            "ax": 0,
            # Adjacent labels alternate in height, so that they do not overlap.
            "ay": -12 - 12 * (index % 2),
        }
        for index, part in enumerate(sorted(orders, key=lambda part: orders[part]))
    ]
    if history.onset is not None:
        (onset,) = _serialize_times(pd.Index([history.onset]))
        line = _build_dashed_line("white", x0=0, x1=1, xref="paper", y0=onset, y1=onset)
        layout["shapes"] = [line]
    return {"data": [heatmap], "layout": layout}


def _select_panels(history: Trend) -> list[tuple[str, list[str]]]:
    """Return the axis title and the columns of each panel that has a column in the table."""
    candidates = [
        ("RMS (m/s²)", [ACCELERATION]),
        (f"RMS ({escape_text(history.unit)})" if history.unit else "RMS", [RMS]),
        ("Velocity (mm/s)", [VELOCITY]),
        ("Kurtosis", [KURTOSIS]),
        ("Strength of lines", list(PARTS)),
    ]
    panels = []
    for title, columns in candidates:
        if measured := [name for name in columns if name in history.table]:
            panels.append((title, measured))
    return panels


def _build_indicator_trace(name: str, values: pd.Series) -> PlotlyDict:
    return {
        "name": name,
        "y": _serialize_values(values),
        "mode": "lines+markers" if len(values) < _MARKER_LIMIT else "lines",
        "line": {"color": get_color(name) if name in PARTS else FOREGROUND_COLOR, "width": 1},
        "marker": {"size": 4},
        "showlegend": name in PARTS,
    }


def _build_limit_trace(thresholds: pd.Series) -> PlotlyDict:
    return {
        "name": "limit",
        "y": _serialize_values(thresholds),
        "mode": "lines",
        "line": {"color": _ALARM_COLOR, "width": 1.5, "dash": "dot"},
        "legendgroup": "limit",
    }


def _build_layout(history: Trend, subject: str, height: int) -> PlotlyDict:
    """Build a layout whose title names the bearing, the channel and `subject`."""
    source = format_bearing_name(history.machine)
    if not source.endswith(history.channel_name):
        source += f", {history.channel_name}"
    return {
        "title": {"text": escape_text(mark_simulated(f"{source}: {subject}", history.simulated))},
        "height": height,
        "margin": {"l": 70, "r": 20, "t": 80, "b": 50},
    }


def _build_dashed_line(color: str, **coordinates: Any) -> PlotlyDict:
    return {"type": "line", "line": {"color": color, "width": 1.5, "dash": "dash"}, **coordinates}


def _build_time_axis(history: Trend) -> PlotlyDict:
    index = history.table.index
    if index.dtype.kind == "M":
        return {"title": {"text": "Date"}, "type": "date"}
    title = "Number in the file's name" if index.name == FILE_NUMBER else "Running hours"
    return {"title": {"text": title}, "type": "linear"}


def _serialize_times(index: pd.Index) -> list[Any]:
    return index.astype(str).tolist() if index.dtype.kind == "M" else index.tolist()


def _serialize_values(values: pd.Series) -> list[float | None]:
    """Round to four significant digits, and replace NaN, which JSON lacks, by None."""
    return [None if np.isnan(value) else float(f"{value:.4g}") for value in values]
