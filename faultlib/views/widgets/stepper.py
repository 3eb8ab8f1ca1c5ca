"""The relabeling stepper: a review's labels, the evidence for each, and buttons to correct them.

The widget's components come first: the selection, the recording list, the evidence figure and the
t-SNE. `Stepper` connects them to a `Review`.
"""

import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import ipywidgets
import numpy as np
import pandas as pd
import plotly.graph_objects as go

from faultlib.core.files import escape_path
from faultlib.core.labels import (
    UNLABELED,
    get_classes,
    is_normal,
    match_label_spelling,
    parse_parts,
)
from faultlib.core.runtime import get_run_directory, is_headless
from faultlib.core.validation import InputError, format_count, validate_type
from faultlib.experiments.embedding import compute_tsne
from faultlib.io.outputs import write_csv
from faultlib.relabel.provenance import ACCEPTED, AUTHOR_SEPARATOR, MODEL
from faultlib.relabel.relabeling import get_recording_name
from faultlib.relabel.review import Review, describe_windows
from faultlib.relabel.segments import get_segment_indices
from faultlib.views.plots.evidence import (
    SegmentColumn,
    build_segment_comparison,
    compute_segment_envelope,
)
from faultlib.views.plots.models import embedding
from faultlib.views.style import format_labels
from faultlib.views.widgets.components import ClickEvent, LiveFigure, StatusLine
from faultlib.views.widgets.review_controls import (
    ControlEvent,
    EmbeddingMap,
    MapPanel,
    ReviewControls,
    assign_type_colors,
    build_legend,
    create_button,
)

# The t-SNE is recomputed after each retraining, which would be slow with more windows.
_MAX_TSNE_POINTS = 2000
# Maximum number of samples in an envelope spectrum, which then takes about 0.1 s.
_MAX_ENVELOPE_SAMPLES = 2**17
_ENVELOPE_CACHE_SIZE = 32
_EVIDENCE_HEIGHT = 200
# Relabeling converges in two or three steps, so this limit only stops one that oscillates.
_MAX_STEPS = 10
# The buttons that act on the selection.
_DECISION_BUTTONS = ("Label selection", "Accept", "Reject", "Rename or merge")
_HEADLESS_MANIFEST_NAME = "relabeled.csv"
_GRID_AREAS = [
    *("notice notice", "toolbar toolbar", "types types", "list map", "selection selection"),
    *("evidence evidence", "actions actions", "message message"),
]


def stepper(review: Review) -> "Stepper | go.Figure":
    """Create a widget to step through a review, inspect each label's evidence, and correct it.

    Parameters
    ----------
    review : Review
        Each button calls one of its methods, so a script can do everything that the widget does.

    Returns
    -------
    widget
        Under ``faultlib run``, a static figure of the t-SNE map. A review without steps is then
        first run to convergence, in memory. If the review has a log, its `Review.manifest` is
        written to the run's output directory as ``relabeled.csv``.

    Examples
    --------
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(4096)
    >>> review = fl.Review(fl.SpectrumClassifier(), windows, fl.hide_labels(windows, missing=1))
    >>> widget = fl.stepper(review)
    """
    validate_type(review, Review, "fl.Review(model, windows, labels)")
    if not is_headless():
        return Stepper(review)
    if not review.steps:
        review.run()
    output_directory = get_run_directory()
    if output_directory and review.log.path:
        write_csv(review.manifest(output_directory), output_directory / _HEADLESS_MANIFEST_NAME)
    tsne = _CachedTsne(review)
    table = review.windows[tsne.indices].table
    table[["x", "y"]] = tsne.get_points()
    table["present label"] = review.labels[tsne.indices]
    table.attrs["simulated"] = review.windows.simulated
    return embedding(table, by="present label")


@dataclass(frozen=True)
class _Selection:
    """The target of the next action: ``window_indices``, else ``rows``, else the ``type``.

    Attributes
    ----------
    window_indices : int array
        Picked on the map.
    rows : tuple of int
        Row indices of a `_RecordingList`.
    type : str or None
        A label. It also filters the list.
    start : float or None
        If one row is selected, select its recording from this time, in seconds, to its end.
    """

    window_indices: np.ndarray = field(default_factory=lambda: np.zeros(0, dtype=int))
    rows: tuple[int, ...] = ()
    type: str | None = None
    start: float | None = None

    @property
    def is_type(self) -> bool:
        """Whether a whole type is selected."""
        return self.type is not None and not self.rows and len(self.window_indices) == 0


class _RecordingList:
    """A snapshot of `Review.table`, with the labels of its rows and of the windows as strings."""

    def __init__(self, review: Review) -> None:
        self._review = review
        self.table = review.table
        self.row_labels = format_labels(self.table["label"])
        self.window_labels = format_labels(review.labels)
        self.classes = get_classes(review.labels)
        self.find_typical_window = cache(review.typical)

    def format_columns(self) -> dict[str, list[Any]]:
        """Return the ``rows`` of the controls' state."""
        table = self.table
        names = [
            row.name if row.whole else f"{row.name}, {row.start_s:.4g}-{row.stop_s:.4g} s"
            for row in table.itertuples()
        ]
        return {
            "name": names,
            "label": self.row_labels.tolist(),
            "author": [(author or "").replace(ACCEPTED, "accepted") for author in table["author"]],
            "confidence": table["confidence"].to_numpy(dtype=object, na_value=None).tolist(),
            "reason": table["reason"].tolist(),
            "suspect": table["suspect"].tolist(),
        }

    def find_window_row(self, window_index: int) -> int:
        """Return the index of the row that contains the midpoint of a window."""
        windows = self._review.windows
        midpoint = (windows.start[window_index] + windows.length / 2) / windows.fs
        return self._find_row(windows.recording[window_index], midpoint)

    def remap_selection(self, selection: _Selection, previous: "_RecordingList") -> _Selection:
        """Replace each selected row of ``previous`` by the row that now contains its start time."""
        starts = previous.table.loc[list(selection.rows), ["recording", "start_s"]]
        rows = {self._find_row(*start) for start in starts.itertuples(index=False)}
        return replace(selection, rows=tuple(sorted(rows)))

    def _find_row(self, recording_index: int, seconds: float) -> int:
        """Return the index of a recording's last row that starts at or before ``seconds``."""
        starts = self.table["start_s"].to_numpy()
        has_started = (self.table["recording"].to_numpy() == recording_index) & (starts <= seconds)
        return int(np.where(has_started, starts, -1).argmax())

    def get_window_indices(self, selection: _Selection) -> np.ndarray:
        """Return the indices of the windows in ``selection``."""
        review = self._review
        rows = self.table.iloc[list(selection.rows)]
        if len(rows) == 1 and selection.start is not None:
            return review.positions(rows["recording"].item(), selection.start)
        if selection.is_type:
            return np.flatnonzero(self.window_labels == selection.type)
        if len(selection.window_indices) or rows.empty:
            return selection.window_indices
        is_selected = np.isin(review.windows.recording, rows.loc[rows["whole"], "recording"])
        for row in rows[~rows["whole"] & rows["covered"]].itertuples():
            is_selected[review.positions(row.recording, row.start_s, row.stop_s)] = True
        return np.flatnonzero(is_selected)

    def describe_selection(self, selection: _Selection, indices: np.ndarray) -> tuple[str, str]:
        """Return a title and a detail line for ``selection``, whose windows are at ``indices``."""
        if not (len(indices) or selection.rows):
            return "Nothing is selected.", "Click a recording, a type or a point, or draw a lasso."
        title = describe_windows(self._review.windows, indices)
        if selection.is_type:
            descriptions = self._review.summary()["looks_like"].dropna()
            return f"{selection.type}: {title}", descriptions.get(selection.type, "")
        if len(selection.rows) != 1:
            counts = pd.Series(self.window_labels[indices]).value_counts()
            return title, ", ".join(f"{label} ({count:,})" for label, count in counts.items())
        row = self.table.iloc[selection.rows[0]]
        details = [self.row_labels[selection.rows[0]], row["author"]]
        if pd.notna(row["confidence"]):
            details.append(f"confidence {row['confidence']:.2f}")
        return title, " · ".join(filter(None, [*details, row["reason"]]))


class _EvidenceFigure(LiveFigure):
    """The envelope spectra of the selection and of a typical segment of a type, side by side.

    ``channel`` is the index of the displayed channel, or None for each side's clearest.
    """

    def __init__(self, review: Review, on_click: Callable[[ClickEvent], object]) -> None:
        self._review = review
        self.channel: int | None = None
        self._segment_indices = get_segment_indices(review.segments)
        self._compute_envelope = lru_cache(_ENVELOPE_CACHE_SIZE)(compute_segment_envelope)
        super().__init__(on_click=on_click)

    def show_comparison(
        self, recording_list: _RecordingList, selection: _Selection, label: str | None = None
    ) -> None:
        """Show ``selection`` beside the type ``label``, else its own type, else a healthy one."""
        selected, selected_label = self._build_selected_column(recording_list, selection)
        classes = recording_list.classes
        candidates = [label, selected_label, *filter(is_normal, classes), *classes]
        label = next((candidate for candidate in candidates if candidate in classes), None)
        if label is None:
            typical = SegmentColumn("A typical member of its type is shown here after a step.")
        elif selected.envelope:
            duration = selected.envelope.stop - selected.envelope.start
            typical = self._build_typical_column(recording_list, label, duration)
        else:
            typical = SegmentColumn("")
        self.show(build_segment_comparison(selected, typical, height=_EVIDENCE_HEIGHT))

    def _build_selected_column(
        self, recording_list: _RecordingList, selection: _Selection
    ) -> tuple[SegmentColumn, str | None]:
        """Return the figure column of ``selection``, and its label."""
        windows = self._review.windows
        if len(selection.window_indices) and selection.start is None:
            index = selection.window_indices[0]
            recording_index, label = windows.recording[index], self._review.labels[index]
            start = windows.start[index] / windows.fs
            stop = start + windows.length / windows.fs
            return self._build_column("Selected", recording_index, start, stop, label), label
        if selection.is_type:
            prefix = "Most doubtful"
            row = recording_list.table[recording_list.row_labels == selection.type].iloc[0]
        elif selection.rows:
            prefix = "Selected"
            row = recording_list.table.iloc[selection.rows[0]]
        else:
            return SegmentColumn(""), None
        start, stop = row["start_s"], row["stop_s"]
        if selection.start is not None:
            start, stop = selection.start, windows.recordings[row["recording"]].duration
        stop = min(stop, start + max(_MAX_ENVELOPE_SAMPLES, windows.length) / windows.fs)
        return self._build_column(prefix, row["recording"], start, stop, row["label"]), row["label"]

    def _build_typical_column(
        self, recording_list: _RecordingList, label: str, duration: float
    ) -> SegmentColumn:
        """Return a column at the typical window. Equal durations give equal noise floors."""
        windows = self._review.windows
        index = recording_list.find_typical_window(label)
        row = recording_list.table.iloc[recording_list.find_window_row(index)]
        start = min(windows.start[index] / windows.fs, row["stop_s"] - duration)
        start = max(start, row["start_s"])
        stop = min(start + duration, row["stop_s"])
        return self._build_column(f"Typical of {label}", row["recording"], start, stop, label)

    def _build_column(
        self, prefix: str, recording_index: int, start: float, stop: float, label: str | None
    ) -> SegmentColumn:
        windows = self._review.windows
        recording = windows.recordings[recording_index]
        envelope = self._compute_envelope(recording, start, stop, self.channel)
        name = get_recording_name(windows, recording_index)
        title = f"{prefix}: {name}, {start:.4g} to {stop:.4g} s"
        if envelope is None:
            title += ", is too short for a spectrum"
        # Mark the harmonics of the parts that the label names, else of those that were diagnosed.
        index = self.find_nearest_window(recording_index, (start + stop) / 2)
        verdict = self._review.segments[self._segment_indices[index]].verdict
        return SegmentColumn(
            title, envelope, parse_parts(label or "") or parse_parts(verdict.parts or "")
        )

    def find_nearest_window(self, recording_index: int, seconds: float) -> int:
        """Return the index of the recording's window that starts nearest to ``seconds``."""
        windows = self._review.windows
        indices = np.flatnonzero(windows.recording == recording_index)
        return int(indices[np.abs(windows.start[indices] / windows.fs - seconds).argmin()])


class _CachedTsne:
    """The t-SNE of `Review.features`, for the evenly spaced windows at ``indices``."""

    def __init__(self, review: Review) -> None:
        count = len(review.labels)
        self.indices = np.linspace(0, count - 1, min(count, _MAX_TSNE_POINTS)).astype(int)
        self._review = review
        self._features = np.zeros(0)
        self._points: np.ndarray | None = None

    def get_points(self) -> np.ndarray:
        """Return the points, (window, 2). They are recomputed if the features have changed."""
        features = self._review.features[self.indices]
        if self._points is None or not np.array_equal(features, self._features):
            self._points = compute_tsne(features, self._review.metric, initial_points=self._points)
            self._features = features
        return self._points


class Stepper(ipywidgets.GridBox):
    """The widget of `stepper`: ``review_controls``, a t-SNE ``map`` and the ``evidence`` figure.

    ``notice`` is visible while the log has decisions that match no window.
    """

    def __init__(self, review: Review) -> None:
        self.review = review
        self.selection = _Selection()
        self._tsne = _CachedTsne(review)
        self._is_handling_press = False
        self.review_controls = controls = ReviewControls(self._handle_press, self._handle_select)
        map_windows = review.windows[self._tsne.indices]
        self.map = EmbeddingMap(map_windows, self._handle_map_pick, height=243)
        self.evidence = _EvidenceFigure(review, self._handle_evidence_click)
        self.notice = StatusLine()
        self.notice.add_class("fl-notice")
        self._select_channel(0)
        self._render_review()
        self._set_selection(_Selection(rows=(0,)))
        if review.last_change:
            controls.show_message(f"Last in the log: {review.last_change}")
        else:
            controls.show_message("Press Step, and the model proposes a label for each recording.")
        review.watch(self._handle_review_change)
        widgets = {"map": self.map, "evidence": self.evidence, "notice": self.notice}
        super().__init__(**controls.build_grid(_GRID_AREAS, "66fr 34fr", **widgets))

    def _handle_select(self, event: ControlEvent) -> None:
        if "name" in event:
            label = match_label_spelling(event["name"], self._list.classes)
            if label in self._list.classes or not label:
                self.evidence.show_comparison(self._list, self.selection, label)
        elif "channel" in event:
            self._select_channel(event["channel"])
            self.evidence.show_comparison(self._list, self.selection)
        elif "rows" in event:
            self._set_selection(_Selection(rows=tuple(event["rows"]), type=self.selection.type))
        elif "type" in event:
            self._set_selection(_Selection(type=event["type"]))
        else:
            self._set_selection(replace(self.selection, start=event["start"]))

    def _handle_map_pick(self, point_indices: np.ndarray) -> None:
        indices = self._tsne.indices[point_indices]
        rows = (self._list.find_window_row(indices[0]),) if len(indices) == 1 else ()
        selection = _Selection(indices, rows)
        self.review_controls.update_selection(lambda: self._set_selection(selection))

    def _handle_evidence_click(self, click: ClickEvent) -> None:
        """Start the selection at the time that was clicked in its waveform, which is trace 0."""
        if click.trace == 0 and len(self.selection.rows) == 1:
            recording_index = self._list.table["recording"][self.selection.rows[0]]
            index = self.evidence.find_nearest_window(recording_index, click.x)
            start = float(self.review.windows.start[index] / self.review.windows.fs)
            self.review_controls.handle_event({"start": round(start, 4)})

    def _handle_review_change(self) -> None:
        """Render a change that a notebook cell or another widget made to the review."""
        if not self._is_handling_press:
            self._render_keeping_selection()
            last_change = self.review.last_change or "nothing."
            self.review_controls.show_message(f"Last in the log: {last_change}")

    def _handle_press(self, event: ControlEvent) -> str:
        selection = replace(self.selection, start=event.get("start"))
        previous_list = self._list
        actions = {
            "Step": self._run_step,
            "Run to the end": self._run_to_convergence,
            "Back": self.review.undo,
            "Retrain": self.review.retrain,
            "Export": self._export_labels,
            **dict.fromkeys(_DECISION_BUTTONS, lambda: self._apply_decision(event, selection)),
        }
        self._is_handling_press = True
        try:
            message = actions[event["press"]]()
        except BaseException:  # a failed action may still have read other kernels' entries
            self._render_keeping_selection()
            raise
        finally:
            self._is_handling_press = False
        self._render_review()
        self._set_selection(self._get_next_selection(event, selection, previous_list))
        return message

    def _get_next_selection(
        self, event: ControlEvent, selection: _Selection, previous_list: _RecordingList
    ) -> _Selection:
        """Return the selection after a press that acted on ``selection`` in ``previous_list``."""
        button_name = event["press"]
        if button_name in ("Export", "Retrain"):
            return self._list.remap_selection(self.selection, previous_list)
        if button_name not in _DECISION_BUTTONS:
            return _Selection(rows=(0,))
        if button_name == "Rename or merge":
            return _Selection(type=match_label_spelling(event["name"], self._list.classes))
        if selection.rows and event.get("next") is not None:
            next_row = _Selection(rows=(event["next"],), type=selection.type)
            return self._list.remap_selection(next_row, previous_list)
        # Never select another type, which a repeated press would then modify.
        return _Selection()

    def _run_step(self) -> str:
        self.review.step()
        return str(self.review.last_change)

    def _run_to_convergence(self) -> str:
        review = self.review
        review.refresh()
        previous_step_count, previous_labels = len(review.steps), review.labels
        review.run(_MAX_STEPS)
        changed = np.flatnonzero(review.labels != previous_labels)
        steps = format_count(len(review.steps) - previous_step_count, "step")
        return f"{steps} changed the labels of {describe_windows(review.windows, changed)}."

    def _apply_decision(self, event: ControlEvent, selection: _Selection) -> str:
        review = self.review
        button_name, name = event["press"], event.get("name", "")
        indices = self._list.get_window_indices(selection)
        label = str(selection.type)
        if len(indices) == 0:
            raise InputError("No window is selected. Click a recording, a type or a point first.")
        if button_name in ("Reject", "Rename or merge") and not selection.is_type:
            raise InputError(f"{button_name} acts on a whole type. Click one above the list.")
        if button_name == "Accept":
            return review.accept(label) if selection.is_type else review.confirm(indices)
        if button_name == "Reject":
            return review.reject(label)
        if not name.strip():
            raise InputError("The name is empty. Enter one, such as 'outer'.")
        if button_name == "Rename or merge":
            return review.rename(label, name)
        return review.label(indices, name, overwrite=event.get("overwrite", False))

    def _export_labels(self) -> str:
        parent_directory = self.review.log.path.parent if self.review.log.path else Path.cwd()
        manifest = self.review.export(parent_directory / time.strftime("labels_%Y-%m-%d_%H%M%S"))
        message = f"Wrote {escape_path(manifest)}"
        if copy_count := len(list(manifest.parent.glob("*.mat"))):
            copies = format_count(copy_count, "segment")
            return f"{message}, and copied {copies} without a source file."
        return f"{message}, which refers to your source files."

    def _select_channel(self, menu_index: int) -> None:
        """Select an item of the channel menu. Item 0 is the clearest channel."""
        windows = self.review.windows
        if windows.shape[1] > 1:
            names = windows.channels or [f"channel {index}" for index in range(windows.shape[1])]
            menu = {"names": ["Clearest channel", *names], "selected": menu_index}
            self.review_controls.state.channels = menu
            self.evidence.channel = None if menu_index == 0 else menu_index - 1

    def _render_keeping_selection(self) -> None:
        previous_list = self._list
        self._render_review()
        self._set_selection(self._list.remap_selection(self.selection, previous_list))

    def _render_review(self) -> None:
        review, state, indices = self.review, self.review_controls.state, self._tsne.indices
        self._list = _RecordingList(review)
        color_map = assign_type_colors(review)
        title = f"t-SNE of {format_count(len(indices), 'window')}"
        if len(indices) < len(review.labels):
            title += f" out of {len(review.labels):,}"
        panel = MapPanel(title, self._tsne.get_points(), self._list.window_labels[indices])
        self.map.set_panels([panel], color_map)
        self.notice.show_text(review.unmatched_message)
        self.notice.layout.display = None if review.unmatched_count else "none"
        with state.hold_sync():
            state.rows = self._list.format_columns()
            state.types = build_legend(self._list.row_labels, color_map)
            state.toolbar = _build_toolbar(review)
            state.status = _format_status(review, self._list.table)
            state.selection = {}
            state.prompt = ""

    def _set_selection(self, selection: _Selection) -> None:
        state = self.review_controls.state
        if selection.type not in self._list.row_labels:
            selection = replace(selection, type=None)
        indices = self._list.get_window_indices(selection)
        self.selection = selection
        title, detail = self._list.describe_selection(selection, indices)
        fields: dict[str, Any] = {"rows": selection.rows, "type": selection.type}
        if len(selection.rows) == 1:
            fields["start"] = selection.start
        with state.hold_sync():
            state.selection = fields | {"title": title, "detail": detail}
            state.actions = _build_actions(self.review, selection, indices)
        self.evidence.show_comparison(self._list, selection)
        self.map.draw_selection(np.flatnonzero(np.isin(self._tsne.indices, indices)))


def _format_status(review: Review, table: pd.DataFrame) -> str:
    status = f"Step {len(review.steps)}."
    if review.stale:
        status += " Step again to use your changes."
    elif review.done:
        status += " Done."
    masks = {
        "unlabeled": table["label"].isna() & table["covered"],
        "suspect": table["suspect"],
        "not checked": table["author"].map(lambda cell: MODEL in str(cell).split(AUTHOR_SEPARATOR)),
    }
    counts = [
        f"{table.loc[mask, 'recording'].nunique():,} {name}"
        for name, mask in masks.items()
        if mask.any()
    ]
    return f"{status} {', '.join(counts)}".strip()


def _build_toolbar(review: Review) -> list[dict[str, Any]]:
    can_undo = review.last_change is not None
    return [
        create_button("Step", "The model labels the undecided windows", primary=not review.done),
        create_button("Run to the end", "Step until the labels have converged"),
        create_button("Back", "Undo the last step or decision", enabled=can_undo),
        create_button("Retrain", "Fit the model to your changes", enabled=review.stale),
        create_button("Export", "Write a manifest of the recordings with their labels"),
    ]


def _build_actions(
    review: Review, selection: _Selection, indices: np.ndarray
) -> list[dict[str, Any]]:
    is_type = selection.is_type and selection.type != UNLABELED
    has_labels = bool(pd.notna(review.labels[indices]).any())
    can_rename = is_type and selection.type in review.new_types
    return [
        create_button(
            "Label selection",
            "Assign this name to the selection, as your own label",
            enabled=len(indices) > 0,
            primary=not can_rename,
        ),
        create_button("Accept", "Confirm the labels of the selection", enabled=has_labels),
        create_button("Reject", "Remove the model's labels of the selected type", enabled=is_type),
        create_button(
            "Rename or merge",
            "Rename the selected type; the name of another type merges the two",
            enabled=can_rename,
            primary=can_rename,
        ),
    ]
