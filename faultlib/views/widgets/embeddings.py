"""The t-SNE explorer: two models' embeddings side by side, with one window in detail."""

from collections.abc import Mapping
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd
import plotly.graph_objects as go
from sklearn.base import BaseEstimator

from faultlib.core.dataset import Windows
from faultlib.core.labels import NORMAL, count_levels, get_classes, get_labels_at_level
from faultlib.core.levels import get_converted_units
from faultlib.core.recording import Recording
from faultlib.core.runtime import is_headless
from faultlib.core.validation import InputError, format_count
from faultlib.experiments.embedding import tsne
from faultlib.relabel.review import Review
from faultlib.relabel.spans import SpanIndex
from faultlib.spectra.wsc import wsc
from faultlib.views.plots.models import embedding
from faultlib.views.plots.panels import (
    add_panel,
    build_waveform_panel,
    build_wsc_panel,
    choose_max_cyclic_hz,
)
from faultlib.views.style import (
    FOREGROUND_COLOR,
    PlotlyDict,
    assign_colors,
    escape_text,
    format_labels,
)
from faultlib.views.widgets.components import LiveFigure, create_row
from faultlib.views.widgets.review_controls import (
    ControlEvent,
    EmbeddingMap,
    MapPanel,
    ReviewControls,
    assign_type_colors,
    build_legend,
    create_button,
    describe_window,
)

# Options of the color menu that depend on the review and on the model.
_CURRENT_LABEL, _PREDICTION = "present label", "prediction"
_TEST_WINDOW, _MISSING_VALUE = "test window", "not stated"
_GRID_AREAS = ["controls", "types", "map", "selection", "detail", "actions", "message"]


def explore_embedding(
    models: Mapping[str, BaseEstimator],
    train: Windows,
    test: Windows | None = None,
    *,
    review: Review | None = None,
) -> "EmbeddingExplorer | go.Figure":
    """Create a widget that shows the t-SNE of two models side by side. A click shows a window.

    Parameters
    ----------
    models : dict
        Fitted models by name. A model's t-SNE is computed when it is first displayed.
    train, test : Windows
        From the same call of ``windows``, as the two sides of a split are.
    review : Review, optional
        Allows training windows to be selected with the lasso and labelled in this review.

    Returns
    -------
    widget
        Under ``faultlib run``, a static figure of the first two models.

    Examples
    --------
    >>> import faultlib as fl
    >>> train, test = fl.split(fl.rigs.flywheel(n_bearings=2).windows(4096))
    >>> model = fl.SpectrumClassifier().fit(train, train.labels)
    >>> explorer = fl.explore_embedding({"spectrum": model}, train, test)
    """
    if not isinstance(models, Mapping) or not models:
        raise InputError("models is empty or not a dict; pass one such as {'cyclic': model}.")
    windows = train if test is None else train.followed_by(test)
    if is_headless():
        return embedding({name: tsne(models[name], windows) for name in list(models)[:2]})
    return EmbeddingExplorer(models, windows, np.arange(len(windows)) >= len(train), review)


class EmbeddingExplorer(ipywidgets.GridBox):
    """The widget of `explore_embedding`.

    It has the dropdown ``controls`` by name, the t-SNE ``map``, the ``detail`` figure of one
    window, and ``review_controls``. ``selected`` holds the indices of the selected windows.
    """

    def __init__(
        self,
        models: Mapping[str, Any],
        windows: Windows,
        is_test: np.ndarray,
        review: Review | None,
    ) -> None:
        self.models, self.windows, self.review = models, windows, review
        self.selected = np.zeros(1, dtype=int)
        self._is_test = is_test
        self._color_columns = _build_color_columns(windows, is_test)
        self._tsne_tables: dict[str, pd.DataFrame] = {}
        self.review_controls = ReviewControls(self._handle_press, self._handle_select)
        self.map = EmbeddingMap(windows, self._handle_map_pick, height=240)
        self.detail = LiveFigure()
        names = list(models)
        color_options = ["label", _PREDICTION, *list(self._color_columns)[1:]]
        if review:
            color_options.insert(1, _CURRENT_LABEL)
            # The review may have other windows, so the two sets are matched by sample spans.
            self._span_index = SpanIndex(windows)
            self._review_span_index = SpanIndex(review.windows)
            self.review_controls.state.actions = [
                create_button("Label selection", "Assign this name to the selection", primary=True),
                create_button("Back", "Undo the review's last step or decision"),
            ]
            review.watch(self._render_map)
        self.controls = {
            "left": _create_dropdown("Left", names),
            "right": _create_dropdown("Right", names, min(1, len(names) - 1)),
            "colour": _create_dropdown("Colour by", color_options),
        }
        for control in self.controls.values():
            control.observe(
                lambda change: self.review_controls.update_selection(self._render_map), "value"
            )
        self._render_map()
        self._handle_map_pick(self.selected)
        widgets = {
            "controls": create_row(*self.controls.values()),
            "map": self.map,
            "detail": self.detail,
        }
        super().__init__(**self.review_controls.build_grid(_GRID_AREAS, "100%", **widgets))

    def _handle_map_pick(self, indices: np.ndarray) -> None:
        self.review_controls.update_selection(lambda: self._set_selection(indices))

    def _handle_select(self, event: ControlEvent) -> None:
        if "type" in event:
            self._set_selection(np.flatnonzero(self._panels[0].labels == event["type"]))

    def _handle_press(self, event: ControlEvent) -> str:
        assert self.review is not None
        self.controls["colour"].value = _CURRENT_LABEL
        if event["press"] == "Back":
            return self.review.undo()
        if not event["name"].strip():
            raise InputError("The name is empty. Enter a label, such as 'outer'.")
        train_indices = self.selected[~self._is_test[self.selected]]
        selection = self._span_index.encode_windows(train_indices)
        indices = self._review_span_index.find_windows(selection)
        if len(indices) == 0:
            raise InputError("No selected window is in the review, which has no test windows.")
        message = self.review.label(indices, event["name"], overwrite=event.get("overwrite", False))
        if len(train_indices) < len(self.selected):
            message += " Test windows are never labelled."
        self._set_selection(self.selected[:0])
        return message

    def _render_map(self) -> None:
        color_by = self.controls["colour"].value
        self._panels: list[MapPanel] = []
        if self.review:
            self._color_columns[_CURRENT_LABEL] = self._get_review_labels(self.review)
        for name in (self.controls["left"].value, self.controls["right"].value):
            if name not in self._tsne_tables:
                self.review_controls.message.show_text(f"Computing t-SNE for {name} ...")
                self._tsne_tables[name] = tsne(self.models[name], self.windows)
                self.review_controls.message.show_text("")
            table = self._tsne_tables[name]
            columns = self._color_columns | {_PREDICTION: table["predicted"]}
            points, labels = table[["x", "y"]].to_numpy(), format_labels(columns[color_by])
            self._panels.append(MapPanel(f"t-SNE of {name}", points, labels))
        left, right = self._panels
        color_map = assign_colors(np.concatenate([left.labels, right.labels]))
        if color_by == _CURRENT_LABEL and self.review:
            color_map = assign_type_colors(self.review) | {_TEST_WINDOW: FOREGROUND_COLOR}
        self.map.set_panels(self._panels, color_map)
        # The legend has the labels of both panels, with their counts in the left one.
        items = {
            item["label"]: item | {"count": 0} for item in build_legend(right.labels, color_map)
        }
        items |= {item["label"]: item for item in build_legend(left.labels, color_map)}
        self.review_controls.state.types = list(items.values())
        self._render_selection()

    def _get_review_labels(self, review: Review) -> np.ndarray:
        """Return the current label in ``review`` of each of this widget's windows."""
        labels = np.full(len(self.windows), None, dtype=object)
        for label in get_classes(review.labels):
            indices = np.flatnonzero(review.labels == label)
            selection = self._review_span_index.encode_windows(indices)
            labels[self._span_index.find_windows(selection)] = label
        labels[self._is_test] = _TEST_WINDOW
        return labels

    def _set_selection(self, indices: np.ndarray) -> None:
        self.selected = indices
        self._render_selection()
        if len(indices):
            self.detail.show(_build_window_figure(self.windows[indices[:1]]))

    def _render_selection(self) -> None:
        self.map.draw_selection(self.selected)
        selection = {"title": f"{format_count(len(self.selected), 'window')} selected"}
        if len(self.selected) == 1:
            selection["title"] = describe_window(self.windows, self.selected[0])
            selection["detail"] = self._describe_predictions(self.selected[0])
        elif len(self.selected):
            selection["detail"] = f"Below is {describe_window(self.windows, self.selected[0])}."
        self.review_controls.state.selection = selection

    def _describe_predictions(self, index: int) -> str:
        """Return the labels of the window at ``index``, and the displayed models' predictions."""
        details = {
            name: self._color_columns[name][index]
            for name in ("label", _CURRENT_LABEL)
            if name in self._color_columns
        }
        for name in (self.controls["left"].value, self.controls["right"].value):
            details[f"{name} predicts"] = self._tsne_tables[name]["predicted"][index]
        values = format_labels(list(details.values()))
        return " · ".join(f"{name}: {value}" for name, value in zip(details, values, strict=True))


def _build_color_columns(windows: Windows, is_test: np.ndarray) -> dict[str, np.ndarray]:
    """Return each window's value for the color options that do not depend on a model."""
    labels, table = windows.labels, windows.table
    columns = {"label": labels}
    for level in range(1, count_levels(get_classes(labels) or [NORMAL])):
        columns[f"level {level}"] = get_labels_at_level(labels, level)
    columns["bearing"] = table["bearing_id"].fillna(_MISSING_VALUE).to_numpy()
    columns["speed"] = table["rpm"].map(_format_speed).to_numpy()
    columns["split"] = np.where(is_test, "test", "train")
    return columns


def _format_speed(rpm: float) -> str:
    """Round to two significant digits, so that the speeds of one set point share a color."""
    if rpm > 0:
        rounded = float(f"{rpm:.2g}")
        return f"{rounded:g} rpm"
    return _MISSING_VALUE


def _create_dropdown(description: str, options: list[str], index: int = 0) -> ipywidgets.Dropdown:
    layout = {"width": "270px"}
    return ipywidgets.Dropdown(description=description, options=options, index=index, layout=layout)


def _build_window_figure(window: Windows) -> PlotlyDict:
    """Build the waveform and the WSC of the first channel of one window."""
    recording = window.recordings[window.recording[0]]
    signal = Recording(window.data[0, 0], recording.fs)
    waveform = build_waveform_panel(signal, time_offset=window.start[0] / signal.fs)
    waveform.traces[0]["hoverinfo"] = "x+y"
    units = get_converted_units(recording.units, window.units)
    unit = f" ({units[0]})" if units and units[0] else ""
    waveform.y_axis["title"] = escape_text(recording.channel_name(0) + unit)
    spectrum = wsc(signal, max_cyclic_hz=choose_max_cyclic_hz(recording, signal.duration))[0]
    colorbar = {"title": {"text": "Depth"}, "thickness": 12}
    layout = {
        "height": 205,
        "margin": {"l": 70, "r": 20, "t": 8, "b": 40},
        "font": {"size": 11},
        "showlegend": False,
        "coloraxis": {"colorscale": "Viridis", "colorbar": colorbar},
    }
    figure = {"data": [], "layout": layout}
    add_panel(figure, waveform, 0, [0, 0.45], [0, 1])
    add_panel(figure, build_wsc_panel(spectrum, max_columns=300), 1, [0.55, 1], [0, 1])
    return figure
