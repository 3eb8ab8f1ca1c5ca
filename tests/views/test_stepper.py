"""The stepper and the t-SNE explorer, driven by the events that a browser would send."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest

import faultlib as fl
from tests.relabel.helpers import (
    BEARING,
    get_assigned_label,
    open_review,
)


def press_button(widget, button, **fields):
    """Send a button press, and return the displayed message."""
    widget.review_controls.handle_event(
        {"press": button, "name": "", "start": None, "next": None} | fields
    )
    return widget.review_controls.message.value


def click_figure(figure, trace=0, point=0, x=0):
    figure.on_click(SimpleNamespace(trace=trace, point=point, x=x))


def get_legend_colors(widget):
    return {entry["label"]: entry["color"] for entry in widget.review_controls.state.types}


def select_recording(stepper, name):
    stepper.review_controls.handle_event(
        {"rows": [stepper.review_controls.state.rows["name"].index(name)]}
    )


def get_evidence_titles(stepper):
    return [annotation["text"] for annotation in stepper.evidence.figure["layout"]["annotations"]]


@pytest.fixture
def stepper(tmp_path):
    """A stepper whose review has assigned recordings 2 and 3 to two new types."""
    return fl.stepper(open_review(tmp_path / "log").run())


def test_step_and_back_update_recording_list():
    stepper = fl.stepper(open_review(None))
    before = stepper.review_controls.state.rows
    assert "undo" in press_button(stepper, "Back")
    assert "82 windows" in press_button(stepper, "Step")
    rows = stepper.review_controls.state.rows
    assert rows["label"] == stepper.review.table["label"].tolist()
    assert sorted(rows["name"]) == [f"recording {i}" for i in range(4)]
    assert stepper.review_controls.state.status == "Step 1. Done. 4 not checked"
    assert "82 windows" in press_button(stepper, "Back")
    assert stepper.review_controls.state.rows == before
    assert "82 windows" in press_button(stepper, "Run to the end")


def test_evidence_peak_is_at_fault_cursor(stepper):
    select_recording(stepper, "recording 2")
    traces = stepper.evidence.figure["data"]
    selected, typical = (trace for trace in traces if trace.get("name") == "pre-whitened")
    cursor = next(trace for trace in traces if trace.get("name") == "outer")
    # The label names no part, so the second harmonic is marked because of the diagnosis.
    assert np.unique(cursor["x"])[:2].tolist() == [BEARING.bpfo, 2 * BEARING.bpfo]
    for trace in (selected, typical):
        assert trace["x"][trace["y"].argmax()] == pytest.approx(BEARING.bpfo, rel=0.01)
    stepper.review_controls.handle_event({"name": "Inner "})
    assert get_evidence_titles(stepper) == [
        "Selected: recording 2, 0 to 3 s",
        "Typical of inner: recording 1, 0 to 3 s",
    ]


@pytest.mark.parametrize(
    "metadata", [{}, {"rpm": 1500}, {"rpm": np.linspace(0, 900, 4000).round(-3)}]
)
@pytest.mark.parametrize("length", [40, 500])
def test_evidence_without_geometry_explains_missing_cursors(metadata, length):
    signals = [np.random.default_rng(0).standard_normal((2, 4000)), np.zeros((2, 4000))]
    windows = fl.Dataset(fl.Recording(signal, 1000, **metadata) for signal in signals).windows(
        length, 500
    )
    given = np.where(windows.recording == 0, "normal", None)
    stepper = fl.stepper(fl.Review(fl.SpectrumClassifier(), windows, given))
    for point in (0, 7, 15):
        click_figure(stepper.map, point=point)
        assert "Press Step" in stepper.review_controls.message.value
        assert "cursors" in stepper.evidence.figure["layout"]["xaxis2"]["title"]["text"]


def test_label_selection_advances_to_next_row(stepper):
    select_recording(stepper, "recording 3")
    next_row = stepper.review_controls.state.rows["name"].index("recording 1")
    assert "worn" in press_button(stepper, "Label selection", name="Worn", next=next_row)
    assert get_assigned_label(stepper.review, "wear") == "worn"
    assert stepper.review_controls.state.selection["title"] == "recording 1 (23 windows)"


def test_waveform_click_sets_selection_start(stepper):
    select_recording(stepper, "recording 3")
    click_figure(stepper.evidence, x=1.53)
    assert stepper.review_controls.state.selection["start"] == 1.5
    assert get_evidence_titles(stepper)[0] == "Selected: recording 3, 1.5 to 3 s"
    assert "start=9" in press_button(stepper, "Label selection", name="worse", start=9)
    press_button(stepper, "Label selection", name="worse", start=1.5)
    assert stepper.review_controls.state.rows["name"][-1] == "recording 3, 1.5-3 s"


def test_overwriting_given_labels_requires_confirmation(stepper):
    select_recording(stepper, "recording 0")
    for response in ("Cancel", "another selection", "Overwrite"):
        assert get_assigned_label(stepper.review, "normal") == "normal"
        press_button(stepper, "Label selection", name="ball")
        assert "'normal' on 5 windows" in stepper.review_controls.state.prompt
        if response == "another selection":
            select_recording(stepper, "recording 0")
            response = "Overwrite"
        press_button(stepper, response)
        assert not stepper.review_controls.state.prompt
    assert get_assigned_label(stepper.review, "normal") == "ball"


@pytest.mark.parametrize("button", ["Reject", "Rename or merge"])
def test_repeated_press_modifies_no_other_type(stepper, button):
    review = stepper.review
    stepper.review_controls.handle_event({"type": get_assigned_label(review, "wear")})
    press_button(stepper, button, name="inner")
    labels_after_first_press = review.labels.tolist()
    press_button(stepper, button, name="inner")
    assert review.labels.tolist() == labels_after_first_press
    assert review.new_types == [get_assigned_label(review, "outer")]


def test_type_color_is_stable_across_rename_step_and_restart(stepper, tmp_path):
    before, name = get_legend_colors(stepper), get_assigned_label(stepper.review, "outer")
    assert len(set(before.values())) == 4
    stepper.review_controls.handle_event({"type": name})
    press_button(stepper, "Rename or merge", name="a <b>ball")
    press_button(stepper, "Step")
    before["a <b>ball"] = before.pop(name)
    assert (
        get_legend_colors(stepper)
        == before
        == get_legend_colors(fl.stepper(open_review(tmp_path / "log")))
    )
    assert "recording 2 at 0 s<br>a &lt;b&gt;ball" in stepper.map.figure["data"][0]["hovertext"]


def test_review_plot_spans_given_to_current_labels(stepper):
    review = stepper.review
    unlabeled_count = pd.isna(review.given).sum()
    review.rename(get_assigned_label(review, "wear"), "worn")
    review.reject(get_assigned_label(review, "outer"))
    counts = {bar.name: bar.x for bar in review.plot().data}
    assert counts["unlabeled"][0] == unlabeled_count
    current_counts = pd.Series(review.labels).fillna("unlabeled").value_counts().to_dict()
    assert {label: by_step[-1] for label, by_step in counts.items()} == current_counts


def test_lasso_selection_is_highlighted_until_labeled(stepper):
    stepper.map.on_select({0: np.array([10, 11]), 1: np.array([0])})
    assert len(stepper.map.figure["data"][1]["x"]) == 2
    press_button(stepper, "Label selection", name="odd")
    assert np.flatnonzero(stepper.review.labels == "odd").tolist() == [10, 11]
    assert len(stepper.map.figure["data"][1]["x"]) == 0


def test_conflict_renders_other_kernels_change(stepper, tmp_path):
    name = get_assigned_label(stepper.review, "outer")
    stepper.review_controls.handle_event({"type": name})
    open_review(tmp_path / "log").rename(name, "pit")
    assert "kernel" in press_button(stepper, "Accept")
    assert "pit" in stepper.review_controls.state.rows["label"]
    assert name not in get_legend_colors(stepper)


def test_explorer_label_and_undo_update_both_widgets(stepper):
    review, windows = stepper.review, stepper.review.windows
    explorer = fl.explore_embedding({"a": review.model}, windows[::2], windows[1::2], review=review)
    for option in explorer.controls["colour"].options:
        explorer.controls["colour"].value = option
        assert explorer.map.figure["data"][1]["marker"]["color"].min() >= 0
    explorer.map.on_select({1: np.array([5, 60])})
    assert "Test windows" in press_button(explorer, "Label selection", name="seen")
    assert np.flatnonzero(review.labels == "seen").tolist() == [10]
    assert get_legend_colors(explorer)["seen"] == get_legend_colors(stepper)["seen"]
    assert "seen" in press_button(explorer, "Back")
    assert "seen" not in get_legend_colors(explorer) | get_legend_colors(stepper)


def test_explorer_click_highlights_and_describes_window():
    review = open_review(None)
    explorer = fl.explore_embedding({"first": review.model}, review.windows)
    click_figure(explorer.map, trace=1, point=48)
    predicted = review.model.predict(review.windows[48])[0]
    assert explorer.review_controls.state.selection == {
        "title": "recording 2 at 0.25 s",
        "detail": f"label: outer · first predicts: {predicted}",
    }
    points, _, outline, *_ = explorer.map.figure["data"]
    assert outline["x"].tolist() == [points["x"][48]]


def test_headless_widgets_return_figures_and_write_manifest(stepper, tmp_path, monkeypatch):
    press_button(stepper, "Export")
    (exported,) = tmp_path.glob("labels_*/manifest.csv")
    monkeypatch.setenv("FAULTLIB_HEADLESS", "1")
    monkeypatch.setenv("FAULTLIB_RUN_FOLDER", str(tmp_path))
    review = open_review(tmp_path / "log")
    for figure in (fl.stepper(review), fl.explore_embedding({"a": review.model}, review.windows)):
        assert type(figure) is go.Figure
        assert sum(len(trace.x) for trace in figure.data) == len(review.windows)
    columns = ["label", "labelled_by", "confidence", "reason"]
    assert pd.read_csv(tmp_path / "relabeled.csv")[columns].equals(pd.read_csv(exported)[columns])
