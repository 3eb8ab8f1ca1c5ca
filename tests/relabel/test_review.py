"""A review's decisions, and their replay from the log."""

import json
import shutil

import numpy as np
import pytest
from scipy.io import savemat

import faultlib as fl
from tests.relabel.helpers import (
    DATASET,
    HEALTHY,
    INNER,
    OUTER,
    WEAR,
    get_assigned_label,
    get_state,
    open_review,
)


def test_review_without_decisions_equals_relabeling(log_path):
    review = open_review(log_path).run()
    plain = fl.Relabeling(fl.SpectrumClassifier(), review.windows, open_review(None).labels).run()
    assert review.labels.tolist() == plain.labels.tolist()
    assert review.steps[0].new_types.equals(plain.steps[0].new_types.astype({"looks_like": object}))
    assert review.done


def test_review_resumes_and_undoes_every_state(log_path):
    review = open_review(log_path)
    states = [get_state(review)]
    for action in (
        review.step,
        lambda: review.rename(get_assigned_label(review, "outer"), "pit"),
        lambda: review.accept("pit"),
        lambda: review.reject(get_assigned_label(review, "wear")),
        lambda: review.label([0, 80], "odd"),
    ):
        action()
        states.append(get_state(review))
        assert get_state(open_review(log_path)) == states[-1] != states[-2]
    review.retrain()
    assert {"pit", "odd"} < set(open_review(log_path).model.classes_)
    log_content = log_path.read_text()
    for expected in states[-2::-1]:
        open_review(log_path).undo()
        assert get_state(open_review(log_path)) == expected
    assert log_path.read_text().startswith(log_content)
    authors = [json.loads(line)["author"] for line in log_content.splitlines()]
    assert authors == ["model"] + ["person"] * 5
    with pytest.raises(fl.InputError, match="undo"):
        open_review(log_path).undo()


def test_step_keeps_manual_decisions(log_path):
    review = open_review(log_path)
    review.label([20], "inner")
    review.label([21], None)
    review.run()
    review.reject(get_assigned_label(review, "wear"))
    review.run()
    assert review.labels[19:22].tolist() == ["normal", "inner", None]
    assert get_assigned_label(review, "wear") is None


def test_rename_keeps_model_as_author(log_path):
    review = open_review(log_path).run()
    review.rename(get_assigned_label(review, "wear"), get_assigned_label(review, "outer"))
    review.rename(get_assigned_label(review, "outer"), "inner")
    assert review.new_types == []
    assert review.summary().loc["inner", ["given", "model"]].tolist() == [5, 64]


def test_log_applies_to_moved_files_and_other_windows(log_path, tmp_path):
    (tmp_path / "a").mkdir()
    for recording in DATASET:
        savemat(tmp_path / f"a/{recording.label}.mat", {"x": recording.data})
    rows = [f"{recording.label}.mat,{recording.label},12000" for recording in DATASET]
    (tmp_path / "a/manifest.csv").write_text("\n".join(["file,label,fs", *rows]))
    first = open_review(log_path, fl.load(tmp_path / "a"))
    table = first.windows.table
    first.label(((table["label"] == "wear") & (table["stop"] <= 18_000)).to_numpy(), "worn")
    shutil.move(tmp_path / "a", tmp_path / "b")
    second = open_review(log_path, fl.load(tmp_path / "b")[::-1], length=800, hop=800, fs=8000)
    assert second.labels[:30].tolist() == ["worn"] * 15 + [None] * 15


def open_channel_review(log_path, *channel_selections, fs=12_000):
    """Return a review of a labeled recording, then of channel selections from a second one."""
    recording = fl.Recording(np.vstack([INNER.data, OUTER.data, WEAR.data]), 12_000).resample(fs)
    healthy = fl.Recording(
        np.tile(HEALTHY.data, (len(channel_selections[0]), 1)), 12_000, label="normal"
    )
    windows = fl.Dataset([healthy, *map(recording.pick, channel_selections)]).windows(seconds=0.25)
    return fl.Review(fl.SpectrumClassifier(), windows, windows.labels, log=log_path)


def get_selection_labels(review):
    return review.table.sort_values("recording")["label"].tolist()[1:]


def test_channel_selections_have_separate_labels(log_path):
    review = open_channel_review(log_path, [0], [1])
    review.label_recording(1, "first")
    assert get_selection_labels(review) == ["first", None]
    assert get_selection_labels(review.run()) == ["first", "new type 1"]
    assert get_selection_labels(open_channel_review(log_path, [1], [2], [0], fs=8000)) == [
        "new type 1",
        None,
        "first",
    ]
    with pytest.warns(UserWarning, match="1 decision"):
        assert get_selection_labels(open_channel_review(log_path, [2])) == [None]


def test_label_applies_to_channel_subset_and_superset(log_path):
    open_channel_review(log_path, [1, 0], [1, 2]).label_recording(1, "mine")
    assert get_selection_labels(open_channel_review(log_path, [0, 1], [1, 2])) == ["mine", None]
    assert get_selection_labels(open_channel_review(log_path, [0], [2])) == ["mine", None]
    assert get_selection_labels(open_channel_review(log_path, [0, 1, 2])) == ["mine"]


def test_format_2_label_applies_to_every_channel_selection(log_path):
    digest = fl.Recording(np.vstack([INNER.data, OUTER.data, WEAR.data]), 12_000).digest
    spans = {digest: [[start, start + 3000] for start in range(0, 36_000, 3000)]}
    entry = {"format": 2, "id": "1", "time": "", "author": "person", "action": "label"}
    log_path.write_text(json.dumps(entry | {"labels": [{"label": "old", "spans": spans}]}))
    review = open_channel_review(log_path, [0], [1])
    assert get_selection_labels(review) == ["old", "old"]
    review.label_recording(2, "new")
    assert get_selection_labels(open_channel_review(log_path, [0], [1])) == ["old", "new"]


def test_review_skips_entries_of_other_datasets(log_path):
    before = get_state(open_review(log_path).run())
    other = open_review(log_path, fl.rigs.flywheel(n_bearings=1)[:2])
    assert not other.steps
    other.label([0], "x")
    other.undo()
    with pytest.raises(fl.InputError, match="undo"):
        other.undo()
    assert get_state(open_review(log_path)) == before


def test_log_drops_truncated_line_and_reports_corrupt_line(log_path):
    open_review(log_path).label([0], "a")
    line = log_path.read_bytes()
    for tail in (line[:3], line[:90]):
        log_path.write_bytes(line + tail)
        open_review(log_path).label([1], "b")
        assert open_review(log_path).labels[:2].tolist() == ["a", "b"]
    log_path.write_bytes(line.strip())
    open_review(log_path).label([1], "c")
    assert open_review(log_path).labels[:2].tolist() == ["a", "c"]
    for content in (line[:90] + b"\n" + line, b"my notes"):
        log_path.write_bytes(content)
        with pytest.raises(fl.InputError, match="line 1,"):
            open_review(log_path)
        assert log_path.read_bytes() == content


def test_headless_review_does_not_write_log(log_path, monkeypatch):
    open_review(log_path).label([50], "mine")
    before = log_path.read_bytes()
    monkeypatch.setenv("FAULTLIB_HEADLESS", "1")
    review = open_review(log_path).run()
    assert review.labels[50] == "mine"
    assert review.steps
    assert log_path.read_bytes() == before


def test_label_is_normalized_and_validated(log_path):
    review = open_review(log_path)
    for index, text in enumerate(["Ball", " ball ", "Cage \\ WORN  out", "Unlabeled", "INNER"]):
        review.label([index], text)
    assert review.labels[:5].tolist() == ["ball", "ball", "cage/worn out", None, "inner"]
    assert set(review.authors[:5]) == {"person"}
    log_content = log_path.read_bytes()
    for name in ("unlabeled", " ", "/", "Unknown/", 3):
        with pytest.raises(fl.InputError):
            review.rename("ball", name)
    assert log_path.read_bytes() == log_content


def test_label_matches_existing_class_ignoring_case(log_path):
    windows = DATASET.windows(3000)
    given = np.array(
        [{"normal": "Normal", "inner": "Pit/Inner"}.get(label) for label in windows.labels]
    )
    review = fl.Review(fl.SpectrumClassifier(), windows, given, log=log_path).run()
    review.label([0], "pit / inner")
    review.label([1], "PIT/Ball")
    review.rename(get_assigned_label(review, "wear").upper(), "normal")
    review.rename(get_assigned_label(review, "outer"), "Outer Race")
    review.accept("Outer Race")
    assert review.labels[:2].tolist() == ["Pit/Inner", "Pit/ball"]
    assert (get_assigned_label(review, "wear"), get_assigned_label(review, "outer")) == (
        "Normal",
        "outer race",
    )


def test_failed_retraining_writes_no_entry(log_path, monkeypatch):
    review = open_review(log_path)
    review.label([0], "odd")
    log_content = log_path.read_bytes()
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(fl.SpectrumClassifier, "fit", lambda *_: 1 / 0)
        review.retrain()
    assert log_path.read_bytes() == log_content
