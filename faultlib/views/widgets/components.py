"""Components shared by the widgets: a control row, a status line and an updatable figure."""

import contextlib
import html
import io
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import anywidget
import ipywidgets
import numpy as np
import traitlets
from plotly.offline import get_plotlyjs

from faultlib.core.validation import InputError
from faultlib.views.style import (
    DARK_THEME_COLORS,
    TEMPLATE,
    TOOLBAR_CONFIG,
    PlotlyDict,
    configure_renderers,
)

configure_renderers()

# Each JupyterLab theme sets this variable to a red that suits its background.
_ERROR_COLOR = "var(--jp-error-color1, #b3261e)"
_LIVE_CONFIG = TOOLBAR_CONFIG | {
    # "reset" would restore the ranges of the first figure, even after it has been replaced.
    "doubleClick": "autosize",
    "doubleClickDelay": 300,
    "modeBarButtonsToRemove": ["resetScale2d"],
}


def create_row(*children: Any) -> ipywidgets.HBox:
    """Create a row of controls that wraps at the edge of the window."""
    return ipywidgets.HBox(children, layout={"flex_flow": "row wrap", "align_items": "center"})


class _CallbackStream(io.StringIO):
    """A replacement for ``sys.stdout`` that passes each non-empty line to ``callback``."""

    def __init__(self, callback: Callable[[str], None]) -> None:
        super().__init__()
        self._callback = callback

    def write(self, line: str) -> int:
        if line.strip():
            self._callback(line.strip())
        return len(line)


class StatusLine(ipywidgets.HTML):
    """A line of text that shows the progress of an action, and then its result or error."""

    def show_text(self, text: object, color: str = "inherit") -> None:
        """Show ``text``, with HTML escaped."""
        style = f"color:{color};line-height:1.35"
        self.value = f'<div style="{style}">{html.escape(str(text))}</div>'

    def run_action(self, action: Callable[[], str]) -> None:
        """Call ``action`` and show what it prints, and then its return value or its exception."""
        try:
            with contextlib.redirect_stdout(_CallbackStream(self.show_text)):
                self.show_text(action())
        except (InputError, OSError) as error:
            self.show_text(error, _ERROR_COLOR)
        except Exception as error:
            self.show_text(f"Unexpected error: {error!r}", _ERROR_COLOR)
            raise


class ClickEvent(NamedTuple):
    """A click on a data point: the ``trace`` index, the ``point`` index and its coordinates.

    For a heat map, ``point`` is [row, column]. The trace's ``name`` and ``meta`` remain valid if
    the kernel has replaced the figure since the click, but the indices may not.
    """

    trace: int
    point: Any
    x: Any
    y: Any
    name: str | None = None
    meta: Any = None


class _PlotlyBundle(ipywidgets.Widget):
    """The plotly.js source of the plotly package. It is 5 MB, so a kernel sends one shared copy."""

    source = traitlets.Bytes().tag(sync=True)
    _instance: ClassVar["_PlotlyBundle | None"] = None

    @classmethod
    def get_instance(cls) -> "_PlotlyBundle":
        if cls._instance is None or cls._instance.comm is None:
            cls._instance = cls(source=get_plotlyjs().encode())
        return cls._instance


class _FigureState(ipywidgets.Widget):
    """The current figure, and the message channel for its events.

    An anywidget that takes a busy browser more than 2 s to initialize is still rendered, but
    ignores all later messages. A plain widget has no such timeout, so all updates go through it.
    """

    figure = traitlets.Dict().tag(sync=True)


class LiveFigure(anywidget.AnyWidget):
    """An updatable figure that fills its width, follows the theme and persists over a page reload.

    Parameters
    ----------
    on_click : callable, optional
        Called with a `ClickEvent`. Traces with ``hoverinfo="skip"`` are not clickable.
    on_select : callable, optional
        Called after a lasso or box selection with ``{trace index: array of point indices}``, which
        is empty if no point is inside. The selection outline is then cleared.

    Attributes
    ----------
    figure : dict
        The figure that was last shown. It is empty until the first `show`.
    """

    _esm = Path(__file__).with_suffix(".js").read_text(encoding="utf-8")
    _state_id = traitlets.Unicode().tag(sync=True)
    _bundle_id = traitlets.Unicode().tag(sync=True)
    _config = traitlets.Dict(_LIVE_CONFIG).tag(sync=True)
    _dark_theme_colors = traitlets.Dict(DARK_THEME_COLORS).tag(sync=True)

    def __init__(
        self,
        *,
        on_click: Callable[[ClickEvent], object] | None = None,
        on_select: Callable[[dict[int, np.ndarray]], object] | None = None,
    ) -> None:
        self.on_click, self.on_select = on_click, on_select
        self._reported_zoom: dict[str, dict[str, Any]] = {}
        self._state = _FigureState()
        self._state.on_msg(self._handle_browser_event)
        self.show({"data": [], "layout": {}})
        bundle = _PlotlyBundle.get_instance()
        super().__init__(_state_id=self._state.model_id, _bundle_id=bundle.model_id)

    def show(self, figure: PlotlyDict) -> None:
        """Replace the displayed figure by the ``data`` and ``layout`` of ``figure``.

        An axis keeps the user's zoom only while its ``uirevision``, or else the layout's, is set
        and unchanged.
        """
        self.figure = figure
        layout = {"template": TEMPLATE} | figure["layout"]
        self._state.figure = _serialize_value({"data": figure["data"], "layout": layout})

    @property
    def zoom(self) -> dict[str, list[float]]:
        """The zoomed axis ranges that the next `show` would keep, such as ``{"xaxis2": [0, 50]}``.

        A range that the browser reported for an earlier ``uirevision`` is omitted.
        """
        layout = self._state.figure["layout"]
        return {
            axis: zoom["range"]
            for axis, zoom in self._reported_zoom.items()
            if zoom["revision"] == layout.get(axis, {}).get("uirevision", layout.get("uirevision"))
        }

    def close(self) -> None:
        """Remove the figure from the page and release its state."""
        self._state.close()
        super().close()

    def _handle_browser_event(self, widget: Any, event: dict[str, Any], buffers: Any) -> None:
        if "zoom" in event:
            self._reported_zoom = event["zoom"]
        elif "click" in event and self.on_click:
            self.on_click(ClickEvent(**event["click"]))
        elif "selection" in event and self.on_select:
            selection = event["selection"].items()
            self.on_select({int(trace): np.array(points) for trace, points in selection})


def _serialize_value(value: Any) -> Any:
    """Convert ``value`` to JSON types, with arrays, which must be numeric, as binary buffers."""
    if isinstance(value, Mapping):
        return {key: _serialize_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_serialize_value(item) for item in value]
    if isinstance(value, np.generic):
        return _serialize_value(value.item())
    if isinstance(value, np.ndarray):
        dtype = value.dtype.name if value.dtype.name in ("float32", "int32") else "float64"
        return {"dtype": dtype, "shape": value.shape, "buffer": value.astype(dtype).tobytes()}
    if isinstance(value, float) and not math.isfinite(value):
        return None
    return value
