"""A review's table of recordings, and the descriptions that its actions return."""

import json
from uuid import uuid4

import numpy as np
import pandas as pd
import pytest

import faultlib as fl

FS = 1000


def create_dataset(names="abcd", sample_count=10_300):
    noise = np.random.default_rng(0).standard_normal((len(names), sample_count))
    return fl.Dataset(
        fl.Recording(signal, FS, name=name) for signal, name in zip(noise, names, strict=True)
    )


def create_review(log_path=None, hop=1000):
    """Return a review of four recordings of 10.3 s. The first has the given label `normal`."""
    windows = create_dataset().windows(1000, hop)
    given = np.where(windows.recording == 0, "normal", None)
    return fl.Review(fl.SpectrumClassifier(), windows, given, log=log_path)


def append_step(log_path, suspect_spans=(), **labels):
    """Append a step that assigns a (label, confidence) by recording name, in the log's format."""
    keys = {recording.name: f"{recording.digest}/0" for recording in create_dataset()}
    window_spans = [[start, start + 1000] for start in range(0, 10_000, 1000)]
    entry = {"format": 3, "id": uuid4().hex, "time": "", "author": "model", "action": "step"}
    entry |= {"retrained": False, "recordings": list(keys.values()), "looks_like": {}}
    entry |= {"labels": [], "doubtful": [], "suspects": []}
    for name in "bcd":
        group = {"reason": "because unsure", "spans": {keys[name]: window_spans}}
        if name in labels:
            label, confidence = labels[name]
            values = {"label": label, "confidence": confidence, "reason": f"because {label}"}
            entry["labels"].append(group | values)
        else:
            entry["doubtful"].append(group)
    if suspect_spans:
        suspect = {"given": "normal", "likelier": "ball", "reason": "odd"}
        entry["suspects"].append(suspect | {"spans": {keys["a"]: suspect_spans}})
    with log_path.open("a") as file:
        file.write(json.dumps(entry) + "\n")


def assert_contains(text, *values):
    assert [value for value in values if value not in text] == [], text


def get_rows(review, *columns):
    return list(review.table[list(columns)].itertuples(index=False, name=None))


def test_table_is_sorted_by_status_and_confidence(log_path):
    review = create_review(log_path)
    append_step(log_path, b=("outer", 0.9), c=("inner", 0.6))
    review.refresh()
    assert get_rows(review, "name", "label", "author", "reason")[:3] == [
        ("d", None, None, "because unsure"),
        ("c", "inner", "model", "because inner"),
        ("b", "outer", "model", "because outer"),
    ]
    assert get_rows(review, "name", "label", "author")[3:] == [("a", "normal", "given")]
    np.testing.assert_allclose(review.table["confidence"], [np.nan, 0.6, 0.9, np.nan])
    assert set(get_rows(review, "start_s", "stop_s", "whole")) == {(0, 10.3, True)}
    review.label_recording("d", None)
    review.confirm(review.positions("c"))
    assert get_rows(review, "name") == [("b",), ("a",), ("d",), ("c",)]
    review.reject("outer")
    assert get_rows(review, "name", "label")[0] == ("b", None)


def test_suspect_label_is_listed_first_until_confirmed(log_path):
    review = create_review(log_path)
    append_step(log_path, suspect_spans=[[3000, 4000]], b=("x", 0.1), c=("x", 0.1), d=("x", 0.1))
    review.refresh()
    assert get_rows(review, "name", "suspect")[0] == ("a", True)
    assert_contains(review.table["reason"][0], "'ball'", "odd")
    assert_contains(review.confirm(review.positions("a")), "'normal'", "a (10 windows)")
    assert get_rows(review, "name", "suspect", "author")[-1] == ("a", False, "person")


@pytest.mark.parametrize("hop", [250, 500, 1000, 1500])
def test_label_recording_applies_from_start_time(hop):
    review = create_review(hop=hop)
    review.label_recording("b", "normal")
    review.label_recording(1, "outer", start=6.1)
    ranges = [
        row[1:] for row in get_rows(review, "name", "start_s", "stop_s", "label") if row[0] == "b"
    ]
    assert ranges == [(0, 6, "normal"), (6, 10.3, "outer")]


def test_uncovered_time_stays_unlabeled():
    windows = create_dataset("ab").windows(1000)
    windows = windows[windows.start < 7000]
    review = fl.Review(fl.SpectrumClassifier(), windows, windows.each("name"))
    assert sorted(get_rows(review, "name", "start_s", "label"), key=lambda row: row[:2]) == [
        *[("a", 0, "a"), ("a", 7, None), ("b", 0, "b"), ("b", 7, None)]
    ]
    with pytest.raises(fl.InputError, match=r"\ba from 8"):
        review.label_recording("a", "x", start=8)


def test_table_is_independent_of_window_order():
    review = create_review()
    order = np.random.default_rng(0).permutation(len(review.labels))
    shuffled = fl.Review(fl.SpectrumClassifier(), review.windows[order], review.labels[order])
    pd.testing.assert_frame_equal(shuffled.table, review.table)


@pytest.mark.parametrize(
    "arguments", [{"recording": 4}, {"recording": "z"}, {"start": 11}, {"start": -1}, {"stop": 0}]
)
def test_label_recording_rejects_invalid_recording_or_time(arguments):
    review = create_review()
    with pytest.raises(fl.InputError):
        review.label_recording(**{"recording": 1, "label": "x"} | arguments)
    assert review.last_change is None


def test_label_recording_overwrites_given_labels_only_on_request():
    review = create_review()
    with pytest.raises(fl.InputError, match=r"'normal'.* 4 windows.*6 to 10 s.*overwrite"):
        review.label_recording("a", "outer", start=6)
    assert review.last_change is None
    message = review.label_recording("a", "outer", start=6, overwrite=True)
    assert_contains(message, "'normal'", "'outer'", "4 given")


def test_actions_and_undo_describe_their_changes(log_path):
    review = create_review(log_path)
    append_step(log_path, b=("outer", 0.9), c=("inner", 0.6))
    review.refresh()
    messages = [
        review.last_change,
        review.rename("inner", "pit"),
        review.rename("pit", "outer"),
        review.accept("outer"),
        review.reject("outer"),
        review.label_recording("d", "ball"),
    ]
    expected_values = [
        ("20 windows", "2 recordings", "'outer' (10)", "'inner' (10)", "10 windows unlabeled"),
        ("Renamed", "'inner'", "'pit'", "c (10 windows)"),
        ("Merged", "'pit'", "'outer'", "c (10 windows)"),
        ("Accepted", "'outer'", "20 windows", "2 recordings"),
        ("Rejected", "'outer'", "20 windows", "2 recordings"),
        ("unlabeled", "'ball'", "d (10 windows)"),
    ]
    for message, values in zip(messages, expected_values, strict=True):
        assert_contains(message, *values)
    resumed = create_review(log_path)
    pd.testing.assert_frame_equal(resumed.table, review.table)
    for message in reversed(messages):
        assert message in resumed.undo()
    pd.testing.assert_frame_equal(resumed.table, create_review().table)


def test_step_revises_only_model_labels(log_path):
    review = create_review(log_path)
    append_step(log_path, b=("outer", 0.9), c=("inner", 0.6), d=("cage", 0.5))
    review.refresh()
    review.rename("inner", "pit")
    before = review.table
    append_step(log_path, b=("ball", 0.7), c=("ball", 0.7))
    review = create_review(log_path)
    assert get_rows(review, "name", "label")[:3] == [("d", None), ("c", "pit"), ("b", "ball")]
    review.undo()
    pd.testing.assert_frame_equal(review.table, before)


def test_repeated_label_updates_confidence_without_change(log_path):
    review = create_review(log_path)
    append_step(log_path, b=("outer", 0.9), c=("inner", 0.6), d=("cage", 0.7))
    review.refresh()
    append_step(log_path, b=("outer", 0.5), c=("inner", 0.6), d=("ball", 0.7))
    review.refresh()
    assert get_rows(review, "name", "confidence")[0] == ("b", 0.5)
    assert set(review.steps[-1].changes["label"]) == {"ball"}
    assert_contains(review.last_change, "d (10 windows)", "'ball'")
    assert "outer" not in review.last_change


def test_review_is_not_done_after_recordings_are_added(log_path):
    review = create_review(log_path)
    append_step(log_path)
    review.refresh()
    assert review.done
    windows = create_dataset("abcde").windows(1000)
    given = np.where(windows.recording == 0, "normal", None)
    assert not fl.Review(fl.SpectrumClassifier(), windows, given, log=log_path).done


def test_rename_keeps_type_index(log_path):
    review = create_review(log_path)
    append_step(log_path, b=("outer", 0.9), c=("inner", 0.6))
    review.refresh()
    review.rename("outer", "a pit")
    review.label_recording("d", "outer")
    original_names, current_names = zip(*review.types, strict=True)
    assert original_names == ("normal", "inner", "outer", "outer")
    assert current_names == ("normal", "inner", "a pit", "outer")


@pytest.mark.parametrize("is_undeclared_copy", [False, True])
@pytest.mark.parametrize("hop", [1000, 1500])
def test_samples_held_out_through_another_recording_stay_unlabeled(is_undeclared_copy, hop):
    source, unrelated = create_dataset("ab")
    held_out = source.crop(4.2, 10)
    if is_undeclared_copy:
        held_out = fl.Recording(held_out.data, FS)
    windows = fl.Dataset([source.crop(0, 4.9), held_out, unrelated]).windows(1000, hop)
    train = windows[windows.recording != 1]
    table = fl.Review(fl.SpectrumClassifier(), train, np.full(len(train), "normal")).table
    labeled = table.dropna(subset="label")
    durations = (labeled["stop_s"] - labeled["start_s"]).groupby(labeled["recording"]).sum()
    assert durations.to_dict() == pytest.approx({0: np.sum(train.recording == 0), 2: 10.3})
