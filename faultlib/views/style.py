"""Colors, template, toolbar and text formatting of all figures."""

import html
import zlib
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from faultlib.core.labels import FAULT, PARTS, UNKNOWN, UNLABELED, is_normal, tokenize_label

# A figure, trace, axis or annotation in the format of plotly.js.
PlotlyDict = dict[str, Any]

# The default toolbar has a button that uploads the chart.
TOOLBAR_CONFIG = {"showSendToCloud": False, "displaylogo": False}
# For HTML pages only. JupyterLab resizes figures itself and its outputs have no fixed height, so
# a responsive figure collapses there when the theme changes.
HTML_CONFIG = TOOLBAR_CONFIG | {"responsive": True}

FOREGROUND_COLOR = "#1f2933"
MUTED_COLOR = "#b8bec6"
GRID_COLOR = "#e8ecf2"
BACKGROUND_COLOR = "#ffffff"
# Marks the selected band, segment or patch.
SELECTION_COLOR = "#ff2d55"
# The replacements that a `LiveFigure` applies under a dark theme.
DARK_THEME_COLORS = {
    FOREGROUND_COLOR: "#e4e7eb",
    MUTED_COLOR: "#6b7480",
    GRID_COLOR: "#2e3338",
    BACKGROUND_COLOR: "#111111",
}
# The first four (one per bearing part) and `_NORMAL_COLOR` are from Okabe and Ito's palette. The
# others are distant from those and from each other in Oklab, also under deuteranopia, and are
# visible on both white and black.
PALETTE = (
    *("#0072B2", "#D55E00", "#E69F00", "#CC79A7"),
    *("#DD00FF", "#6600FF", "#992233", "#22AADD", "#44CC77", "#FF77FF", "#881199"),
    *("#FF0066", "#8866DD", "#117700", "#AA99FF", "#335555", "#CC33AA", "#887711"),
)
_NORMAL_COLOR = "#009E73"
_FIXED_COLORS = {UNLABELED: MUTED_COLOR, UNKNOWN: MUTED_COLOR, FAULT: FOREGROUND_COLOR}
_PART_COLORS = dict(zip(PARTS, PALETTE, strict=False))
_UNRESERVED_COLORS = PALETTE[len(PARTS) :]
# The first unreserved colors are the most distinct. A label without a part tries them first.
_PREFERRED_COLOR_COUNT = 4

# For t-SNE coordinates, which have no unit.
UNITLESS_AXIS = {"showticklabels": False, "zeroline": False, "showgrid": False, "showline": True}
_DEFAULT_AXIS = {
    "gridcolor": GRID_COLOR,
    "linecolor": GRID_COLOR,
    "zerolinecolor": GRID_COLOR,
    "zerolinewidth": 2,
    "automargin": True,
    "ticks": "",
    "title": {"standoff": 12},
}
TEMPLATE = {
    "layout": {
        "font": {"color": FOREGROUND_COLOR, "size": 12},
        "paper_bgcolor": BACKGROUND_COLOR,
        "plot_bgcolor": BACKGROUND_COLOR,
        "colorway": PALETTE,
        "title": {"font": {"size": 15}, "x": 0.01},
        "xaxis": _DEFAULT_AXIS,
        "yaxis": _DEFAULT_AXIS,
        "hovermode": "closest",
        "hoverlabel": {"align": "left"},
        # Prevents plotly from parsing labels such as "007" as numbers.
        "autotypenumbers": "strict",
        "annotationdefaults": {"arrowcolor": FOREGROUND_COLOR, "arrowhead": 0, "arrowwidth": 1},
        "shapedefaults": {"line": {"color": FOREGROUND_COLOR}},
        "coloraxis": {"colorbar": {"outlinewidth": 0, "ticks": ""}},
    },
    "data": {"heatmap": [{"colorbar": {"outlinewidth": 0, "ticks": ""}}]},
}


def configure_renderers() -> None:
    """Apply `TOOLBAR_CONFIG` to every plotly renderer. Loading the renderers takes a second."""
    from plotly.io import renderers

    for _, renderer in renderers.items():
        if hasattr(renderer, "config"):
            renderer.config = {**(renderer.config or {}), **TOOLBAR_CONFIG}


def assign_colors(labels: Iterable[str]) -> dict[str, str]:
    """Map each label to a distinct color. ``normal`` and each bearing part have a reserved one.

    Colors repeat only if there are more labels than `PALETTE` has colors.
    """
    colors: dict[str, str] = {}
    for label in sorted(set(labels), key=lambda label: (_find_part_color(label) is None, label)):
        # The offset depends only on the label, so a label keeps its color across figures.
        offset = zlib.crc32(label.encode()) % _PREFERRED_COLOR_COUNT
        reserved = _NORMAL_COLOR if is_normal(label) else _find_part_color(label)
        preferred = _UNRESERVED_COLORS[offset:_PREFERRED_COLOR_COUNT]
        candidates = [reserved, *preferred, *_UNRESERVED_COLORS, *PALETTE]
        unused = (color for color in candidates if color and color not in colors.values())
        colors[label] = _FIXED_COLORS.get(label) or next(unused, get_unreserved_color(len(colors)))
    return colors


def get_color(label: str) -> str:
    """Return the color of a bearing part, or of a label that is the only one in its figure."""
    return assign_colors([label])[label]


def get_unreserved_color(index: int) -> str:
    """Return a color that is reserved neither for a part nor for ``normal``; ``index`` wraps."""
    return _UNRESERVED_COLORS[index % len(_UNRESERVED_COLORS)]


def _find_part_color(label: str) -> str | None:
    """Return the color of the first bearing part that ``label`` names, or None."""
    for word in tokenize_label(label):
        if word in _PART_COLORS:
            return _PART_COLORS[word]
    return None


def escape_text(value: Any) -> str:
    """Escape user-supplied text so that plotly interprets no tags, links or templates in it."""
    return html.escape(str(value), quote=False).replace("%{", "%&#123;")


def format_labels(values: Any) -> np.ndarray:
    """Convert ``values`` to an object array of strings, with `UNLABELED` for missing ones."""
    return pd.Series(values, dtype=object).fillna(UNLABELED).map(str).to_numpy(dtype=object)


def mark_simulated(title: str, simulated: bool) -> str:
    """Append "(simulated data)" to ``title`` if ``simulated`` is true."""
    return f"{title} (simulated data)" if simulated else title


def get_axis_suffix(index: int) -> str:
    """Return the suffix in plotly's axis names: "" for ``index`` 0, "2" for 1, and so on."""
    return str(index + 1) if index else ""


def create_heading(text: str, left: float) -> PlotlyDict:
    """Create an annotation above the panels, starting at the fraction ``left`` of their width."""
    return {
        "text": text,
        "xref": "paper",
        "x": left,
        "xanchor": "left",
        "yref": "paper",
        "y": 1,
        "yanchor": "bottom",
        "showarrow": False,
    }


def create_figure(
    title: str, *, simulated: bool = False, height: int = 380, **subplot_options: Any
) -> go.Figure:
    """Create an empty figure by ``make_subplots(**subplot_options)``. ``title`` is escaped."""
    figure = make_subplots(**subplot_options)
    figure.update_annotations(font_size=13)
    return figure.update_layout(
        template=TEMPLATE,
        title={"text": escape_text(mark_simulated(title, simulated))},
        height=height,
        margin={"l": 70, "r": 20, "t": 75 if "subplot_titles" in subplot_options else 55, "b": 55},
    )
