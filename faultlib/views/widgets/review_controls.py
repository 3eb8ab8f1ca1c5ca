"""The components that the stepper and the t-SNE explorer share.

`ReviewControls` is the buttons, the legend of types and the list of recordings. `EmbeddingMap` is
the scatter plot of windows.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import anywidget
import ipywidgets
import numpy as np
import pandas as pd
import traitlets

from faultlib.core.dataset import Windows
from faultlib.core.labels import UNLABELED, is_normal, parse_parts
from faultlib.relabel.relabeling import get_recording_name
from faultlib.relabel.review import OverwriteError, Review
from faultlib.views.plots.panels import Panel, add_panel
from faultlib.views.style import (
    FOREGROUND_COLOR,
    GRID_COLOR,
    MUTED_COLOR,
    UNITLESS_AXIS,
    PlotlyDict,
    create_heading,
    escape_text,
    get_color,
    get_unreserved_color,
    mark_simulated,
)
from faultlib.views.widgets.components import ClickEvent, LiveFigure, StatusLine

ControlEvent = dict[str, Any]
_STYLESHEET = Path(__file__).with_suffix(".css").read_text(encoding="utf-8")
_CONFIRM_BUTTON, _CANCEL_BUTTON = "Overwrite", "Cancel"
# A map with more points is rendered with WebGL, and with smaller markers.
_MAX_SVG_POINTS = 3000
# As a fraction of the figure's width.
_PANEL_GAP = 0.02
_PANEL_AXIS: dict[str, Any] = UNITLESS_AXIS | {"mirror": True, "linecolor": GRID_COLOR}


class _ControlsState(ipywidgets.Widget):
    """The state that `ReviewControls` renders, and the channel for its events.

    It is a plain widget because an anywidget that takes over 2 s to start ignores later messages.

    Attributes
    ----------
    toolbar, actions : lists of dict
        From `create_button`: the buttons above the figures, and those below, beside the name field.
    status : str
    types : list of dict
        From `build_legend`.
    rows : dict of lists
        The columns of the recording list. If it is empty, the list is hidden.
    selection : dict
        Its ``title`` and ``detail``; the highlighted ``rows`` and ``type``; and ``start``, the
        time from which one recording is selected, which is absent for any other selection.
    channels : dict
        The ``names`` in the channel menu and the ``selected`` index. If empty, the menu is hidden.
    prompt : str
        A confirmation prompt. If it is not empty, it replaces the actions.
    handled_count : int
        The number of button presses handled. The browser blocks input while one is pending.
    """

    toolbar = traitlets.List[dict[str, Any]]().tag(sync=True)
    status = traitlets.Unicode().tag(sync=True)
    types = traitlets.List[dict[str, Any]]().tag(sync=True)
    rows = traitlets.Dict().tag(sync=True)
    selection = traitlets.Dict().tag(sync=True)
    channels = traitlets.Dict().tag(sync=True)
    actions = traitlets.List[dict[str, Any]]().tag(sync=True)
    prompt = traitlets.Unicode().tag(sync=True)
    handled_count = traitlets.Int().tag(sync=True)


def create_button(
    name: str, tooltip: str, *, enabled: bool = True, primary: bool = False
) -> dict[str, Any]:
    """Return an item of the state's ``toolbar`` or ``actions``."""
    return {"name": name, "tooltip": tooltip, "enabled": enabled, "primary": primary}


class ReviewControls(anywidget.AnyWidget):
    """A toolbar, a legend of types, a list of recordings, and action buttons.

    A button's event includes the text of the input fields, so it never acts on a stale name. A
    double click counts as one press.

    Parameters
    ----------
    on_press : callable
        Receives ``{"press": button name, "name": ..., "start": ..., "next": ...}``, and returns a
        message. If it raises an `OverwriteError` and the user confirms, it is called again with
        ``"overwrite": True``.
    on_select : callable
        Receives a dict with one of the keys ``rows``, ``type``, ``start``, ``channel``, ``name``.
    """

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _state_id = traitlets.Unicode().tag(sync=True)
    _style = traitlets.Unicode(_STYLESHEET).tag(sync=True)

    def __init__(
        self, on_press: Callable[[ControlEvent], str], on_select: Callable[[ControlEvent], None]
    ) -> None:
        self.state, self.message = _ControlsState(), StatusLine()
        self._on_press, self._on_select = on_press, on_select
        self._unconfirmed_event: ControlEvent = {}
        self._last_message = ""
        self.state.on_msg(lambda widget, event, buffers: self.handle_event(event))
        super().__init__(_state_id=self.state.model_id)

    def handle_event(self, event: ControlEvent) -> None:
        """Handle a button press or a selection from the browser."""
        if "press" not in event:
            self.update_selection(lambda: self._on_select(event))
            return
        self._last_message = ""
        self.message.show_text("Working ...")
        try:
            self.message.run_action(lambda: self.show_message(self._handle_press(event)))
        finally:
            self.state.handled_count += 1

    def update_selection(self, update: Callable[[], object]) -> None:
        """Dismiss any prompt and call ``update``. The last message stays unless it fails."""

        def run_update() -> str:
            update()
            return self._last_message

        self.state.prompt = ""
        self.message.run_action(run_update)

    def show_message(self, message: str) -> str:
        """Display ``message`` until the next button press, and return it."""
        self._last_message = message
        self.message.show_text(message)
        return message

    def _handle_press(self, event: ControlEvent) -> str:
        was_prompted = bool(self.state.prompt)
        self.state.prompt = ""
        if event["press"] in (_CONFIRM_BUTTON, _CANCEL_BUTTON):
            if event["press"] == _CANCEL_BUTTON or not was_prompted:
                return "Nothing was changed."
            event = self._unconfirmed_event | {"overwrite": True}
        try:
            return self._on_press(event)
        except OverwriteError as error:
            self._unconfirmed_event = event
            self.state.prompt = f"Overwrite {error.description}?"
            return ""

    def build_grid(self, areas: list[str], columns: str, **widgets: Any) -> dict[str, Any]:
        """Return the keywords of a ``GridBox`` with these controls and ``widgets``.

        ``areas`` and ``columns`` are the CSS grid template. Each widget's keyword is its area.
        """
        widgets["message"] = self.message
        for area, widget in widgets.items():
            widget.layout.grid_area = area
            widget.layout.min_width = "0"
        layout = {
            "grid_template_areas": " ".join(f'"{line}"' for line in areas),
            "grid_template_columns": columns,
            "grid_gap": "3px 10px",
            "width": "100%",
        }
        return {"children": [self, *widgets.values()], "layout": layout}


def assign_type_colors(review: Review) -> dict[str, str]:
    """Return each label's color, in order of appearance. It is stable under steps and renaming."""
    unreserved_colors = map(get_unreserved_color, itertools.count())
    used_colors = set()
    type_colors = {}
    for original_name, current_name in review.types:
        color = get_color(original_name)
        is_reserved = is_normal(original_name) or len(parse_parts(original_name)) == 1
        if not is_reserved or color in used_colors:
            color = next(unreserved_colors)
        used_colors.add(color)
        if current_name is not None:
            type_colors[current_name] = color
    return type_colors | {UNLABELED: MUTED_COLOR}


def build_legend(labels: np.ndarray, color_map: Mapping[str, str]) -> list[dict[str, Any]]:
    """Return the ``label``, ``color`` and ``count`` of each distinct item of ``labels``."""
    counts = pd.Series(labels).value_counts()
    return [
        {"label": label, "color": color, "count": int(counts[label])}
        for label, color in color_map.items()
        if label in counts
    ]


def describe_window(windows: Windows, index: int) -> str:
    """Return the recording and start time of a window, as in "pump.wav at 2.5 s"."""
    seconds = windows.start[index] / windows.fs
    return f"{get_recording_name(windows, windows.recording[index])} at {seconds:.5g} s"


class MapPanel(NamedTuple):
    """One t-SNE: its ``points``, (window, 2), and the ``labels`` that color them, (window,)."""

    title: str
    points: np.ndarray
    labels: np.ndarray


class EmbeddingMap(LiveFigure):
    """Scatter plots of ``windows``, side by side.

    ``on_pick`` receives the index of a clicked window, or the indices inside a lasso, as an array.
    """

    def __init__(
        self, windows: Windows, on_pick: Callable[[np.ndarray], object], *, height: int
    ) -> None:
        self._windows, self._height, self._on_pick = windows, height, on_pick
        self._hover_texts = [
            escape_text(describe_window(windows, index)) for index in range(len(windows))
        ]
        super().__init__(on_click=self._handle_click, on_select=self._handle_lasso)

    def set_panels(self, panels: Sequence[MapPanel], color_map: Mapping[str, str]) -> None:
        """Set the points and their colors. The next `draw_selection` renders them."""
        layout: PlotlyDict = {
            "height": self._height,
            "margin": {"l": 1, "r": 1, "t": 20, "b": 1},
            "dragmode": "lasso",
            "showlegend": False,
            "annotations": [],
            # Keeps the zoom until the points move.
            "uirevision": str([hash(panel.points.tobytes()) for panel in panels]),
        }
        self._unselected_figure: PlotlyDict = {"data": [], "layout": layout}
        width = (1 + _PANEL_GAP) / len(panels)
        for index, panel in enumerate(panels):
            left = index * width
            scatter = Panel([self._build_trace(panel, color_map)], _PANEL_AXIS, _PANEL_AXIS)
            x_domain = [left, min(left + width - _PANEL_GAP, 1)]
            add_panel(self._unselected_figure, scatter, index, x_domain, [0, 1])
            title = escape_text(mark_simulated(panel.title, self._windows.simulated))
            layout["annotations"].append(create_heading(title, left) | {"font": {"size": 11}})

    def draw_selection(self, indices: np.ndarray) -> None:
        """Render the map, with the points at ``indices`` on top and outlined."""
        traces = self._unselected_figure["data"]
        overlays = []
        for trace in traces:
            points = {"x": trace["x"][indices], "y": trace["y"][indices]}
            overlay = trace | points | {"hoverinfo": "skip", "hovertext": ""}
            marker = trace["marker"] | {"color": trace["marker"]["color"][indices]}
            if len(indices) == 1:
                marker["size"] = 11
            # Larger markers underneath outline a dense cluster, which marker borders would hide.
            outline = {"color": FOREGROUND_COLOR, "size": marker["size"] + 5}
            overlays += [overlay | {"marker": outline}, overlay | {"marker": marker}]
        self.show(self._unselected_figure | {"data": traces + overlays})

    def _build_trace(self, panel: MapPanel, color_map: Mapping[str, str]) -> PlotlyDict:
        # Colors are sent as integer codes into a color scale that has one stop per label.
        stops = [*color_map.values(), MUTED_COLOR]
        scale = [[index / (len(stops) - 1), stop] for index, stop in enumerate(stops)]
        codes = pd.Index(list(color_map)).get_indexer(panel.labels).astype(np.int32)
        uses_svg = len(codes) <= _MAX_SVG_POINTS
        marker = {"color": codes, "colorscale": scale, "cmin": 0, "cmax": len(stops) - 1}
        escaped_labels = {label: escape_text(label) for label in color_map}
        return {
            "type": "scatter" if uses_svg else "scattergl",
            "mode": "markers",
            "x": panel.points[:, 0].astype(np.float32),
            "y": panel.points[:, 1].astype(np.float32),
            "marker": marker | {"size": 6 if uses_svg else 3},
            "hoverinfo": "text",
            "hovertext": [
                f"{hover_text}<br>{escaped_labels[label]}"
                for hover_text, label in zip(self._hover_texts, panel.labels, strict=True)
            ],
        }

    def _handle_click(self, click: ClickEvent) -> None:
        self._on_pick(np.array([click.point]))

    def _handle_lasso(self, points: dict[int, np.ndarray]) -> None:
        # A lasso covers one panel, whose trace precedes the overlays of the current selection.
        self._on_pick(points[min(points)] if points else np.zeros(0, dtype=int))
