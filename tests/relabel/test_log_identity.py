"""Logged decisions follow their samples through changes to the manifest and to the windows."""

import json
import re

import numpy as np
import pandas as pd
import pytest

import faultlib as fl
from tests.relabel.helpers import generate_noise

FS, SAMPLE_COUNT = 1000, 8700
# The rows of pump.npy after an edit of the manifest.
MANIFEST_EDITS = {
    "sensitivity": [{"mv_per_g": 100}],
    "units": [{"units": "m/s2"}],
    "one channel": [{"channels": 1}],
    "channel order": [{"channels": "1+0", "mv_per_g": "10+100"}],
    "segment": [{"segment_start_s": 1, "segment_stop_s": 7}],
    "two segments": [{"segment_stop_s": 3}, {"segment_start_s": 3, "mv_per_g": 50}],
}


@pytest.fixture(autouse=True)
def write_recordings(tmp_path):
    for seed, name in enumerate(["healthy", "pump"]):
        np.save(tmp_path / f"{name}.npy", generate_noise(seed, (2, SAMPLE_COUNT)))


def open_review(log_path, rows=({},), file="pump.npy", **window_options):
    """Return a review of a healthy recording, and of the manifest ``rows`` of ``file``."""
    healthy = {"file": "healthy.npy", "label": "normal", "channels": rows[0].get("channels")}
    manifest = log_path.parent / "manifest.csv"
    table = pd.DataFrame([healthy, *({"file": file} | row for row in rows)], dtype=object)
    table.assign(fs=FS).to_csv(manifest, index=False)
    windows = fl.load(manifest).windows(**{"seconds": 1} | window_options)
    return fl.Review(fl.SpectrumClassifier(), windows, windows.labels, log=log_path)


def get_labels_by_time(review):
    """Return the label of each window of the second file, by its start in seconds."""
    windows = review.windows
    starts = np.array([item.place[1] for item in windows.recordings])[windows.recording]
    times = starts + windows.start / windows.fs
    return dict(
        zip(times[windows.recording > 0], review.labels[windows.recording > 0], strict=True)
    )


def assert_spall_starts_at_4_s(review):
    labels = get_labels_by_time(review)
    assert labels == {time: "spall" if time >= 4 else None for time in labels}
    assert set(labels.values()) == {None, "spall"}


def write_format_3_label(log_path, rows=({},), start=4000):
    """Write the entry by which format 3 labelled the windows of 1 s from the sample ``start``."""
    recording = open_review(log_path, rows).windows.recordings[1]
    starts = range(start, recording.data.shape[1] - 999, 1000)
    spans = {f"{recording.digest}/0+1": [[start, start + 1000] for start in starts]}
    entry = {"format": 3, "id": "1", "time": "", "author": "person", "action": "label"}
    log_path.write_text(json.dumps(entry | {"labels": [{"label": "spall", "spans": spans}]}) + "\n")


@pytest.mark.parametrize("edit", MANIFEST_EDITS)
@pytest.mark.parametrize("format_version", [3, 4])
def test_label_survives_manifest_edit(log_path, edit, format_version):
    if format_version == 3:
        write_format_3_label(log_path)
    else:
        open_review(log_path).label_recording(1, "spall", start=4)
    (log_path.parent / "pump.npy").rename(log_path.parent / "renamed.npy")
    assert_spall_starts_at_4_s(open_review(log_path, MANIFEST_EDITS[edit], "renamed.npy"))


def test_label_of_segment_applies_to_whole_file(log_path):
    open_review(log_path, [{"segment_start_s": 4, "mv_per_g": 10}]).label_recording(1, "spall")
    assert_spall_starts_at_4_s(open_review(log_path, fs=500))


def test_matched_old_log_survives_later_edits(log_path):
    write_format_3_label(log_path, [{"segment_start_s": 2, "mv_per_g": 100}], start=2000)
    old_content = log_path.read_text()
    open_review(log_path, [{"segment_start_s": 2, "mv_per_g": 100}])
    migrated_content = log_path.read_text()
    assert migrated_content.startswith(old_content)
    assert_spall_starts_at_4_s(open_review(log_path, [{"mv_per_g": 10}]))
    assert log_path.read_text() == migrated_content

    review = open_review(log_path, [{"channels": 0}], hop=500)
    assert {label for time, label in get_labels_by_time(review).items() if time >= 4} == {"spall"}
    review.undo()
    assert set(get_labels_by_time(open_review(log_path)).values()) == {None}


@pytest.mark.parametrize("logged_options", [{"seconds": 2}, {"hop": 250}, {"hop": 3000}])
def test_whole_recording_label_covers_any_windows(log_path, logged_options):
    open_review(log_path, **logged_options).label_recording(1, "spall")
    for options in ({"seconds": 0.1}, {"hop": 125}, {"seconds": 3}, {"seconds": 0.3, "fs": 770}):
        assert set(get_labels_by_time(open_review(log_path, **options)).values()) == {"spall"}


def test_old_whole_recording_label_covers_tail(log_path):
    write_format_3_label(log_path, start=0)
    assert set(get_labels_by_time(open_review(log_path, seconds=0.1)).values()) == {"spall"}


@pytest.mark.parametrize("fs", [1000, 730])
def test_old_log_selects_same_windows_of_overlapping_crops(log_path, fs):
    source = fl.Recording(generate_noise(0), FS, label="normal").resample(fs)
    dataset = fl.Dataset([source.crop(0.103, 5), source.crop(0.2, 8)])
    windows = dataset.windows(211, hop=50, fs=500)
    spans = {item.digest: [] for item in dataset}
    selected = [3, 5, 9, int(np.sum(windows.recording == 0)) + 3]
    for index, start in zip(windows.recording[selected], windows.start[selected], strict=True):
        spans[dataset[index].digest].append([round(i * fs / 500) for i in (start, start + 211)])
    entry = {"format": 2, "id": "1", "time": "", "author": "person", "action": "label"}
    log_path.write_text(json.dumps(entry | {"labels": [{"label": "spall", "spans": spans}]}))
    review = fl.Review(fl.SpectrumClassifier(), windows, windows.labels, log=log_path)
    assert np.flatnonzero(review.labels == "spall").tolist() == selected


def test_label_skips_overlapping_windows_that_were_not_selected(log_path):
    review = open_review(log_path, hop=250)
    review.label([40, 42], "spall")
    for labels in (review.labels, open_review(log_path, hop=250).labels):
        assert np.flatnonzero(labels == "spall").tolist() == [40, 42]


@pytest.mark.parametrize("format_version", [3, 4])
def test_unmatched_decision_is_reported_and_kept(log_path, format_version):
    if format_version == 3:
        write_format_3_label(log_path)
    else:
        review = open_review(log_path)
        review.label_recording(1, "spall", start=4)
        review.label_recording(1, "undone", start=5)
        review.undo()
    with pytest.warns(UserWarning, match=r"1 decision\b.*pump\.npy.*spall"):
        review = open_review(log_path, [{"segment_stop_s": 3}])
    assert review.unmatched_count == 1
    stepper = fl.stepper(review)
    stepper.review_controls.handle_event({"press": "Step"})
    assert len(review.steps) == 1
    assert re.search(r"1 decision\b.*pump\.npy.*spall", stepper.notice.value)
    assert stepper.notice.layout.display is None
    review.undo()
    review.label([0], "normal")
    review = open_review(log_path)
    assert_spall_starts_at_4_s(review)
    assert fl.stepper(review).notice.layout.display == "none"


def test_review_rejects_unknown_keyword():
    windows = fl.Dataset(fl.Recording(generate_noise(0), FS, label="normal")).windows()
    with pytest.raises(fl.InputError, match=r"'readonly'.*'read_only'"):
        fl.Review(fl.SpectrumClassifier(), windows, windows.labels, readonly=True)


@pytest.mark.parametrize("channel", [np.zeros(SAMPLE_COUNT), np.arange(SAMPLE_COUNT) % 50 < 5])
def test_label_does_not_reach_another_file_with_an_equal_generic_channel(log_path, channel):
    for seed, name in enumerate(["pump", "fan"], start=1):
        np.save(log_path.parent / f"{name}.npy", [generate_noise(seed, SAMPLE_COUNT), channel])
    rows = [{"channels": 1}, {"channels": 1, "file": "fan.npy"}]
    open_review(log_path, rows).label_recording(1, "dead")
    review = open_review(log_path, rows[::-1], seconds=2)
    assert [set(review.labels[review.positions(index)]) for index in (1, 2)] == [{None}, {"dead"}]


def label_each_window(log_path, labels, **window_options):
    """Give the first windows of pump.npy ``labels``, in one decision each."""
    review = open_review(log_path, **window_options)
    for index, label in zip(review.positions(1), labels, strict=False):
        review.label([index], label)
    return review


def test_separate_decisions_label_a_longer_window_together(log_path):
    short = label_each_window(log_path, "aaaa" + "abab" + "abcb", seconds=0.5)
    with pytest.warns(UserWarning, match=r"\b2 decisions"):
        long = open_review(log_path, seconds=2)
    assert list(get_labels_by_time(long).values()) == ["a", "b", "b", None]

    # Undoing a decision, or overwriting its samples, removes it from the sum.
    for _ in range(2):
        short.undo()
    short.label_recording(1, "c", start=4.5, stop=5)
    short.label_recording(1, "b", start=5.5, stop=6)
    long.refresh()
    with pytest.warns(UserWarning, match=r"\b4 decisions"):
        reopened = open_review(log_path, seconds=2)
    for review in (long, reopened):
        assert list(get_labels_by_time(review).values()) == ["a", "b", None, None]
        assert review.unmatched_count == 4


def test_separate_decisions_skip_an_overlapping_window_between_them(log_path):
    review = open_review(log_path, hop=100)
    expected = review.positions(1)[[0, 12]].tolist()
    for index in expected:
        review.label([index], "spall")
    assert np.flatnonzero(review.labels == "spall").tolist() == expected


@pytest.mark.filterwarnings("error")
def test_conflicting_labels_of_joined_channels_are_reported(log_path):
    review = open_review(log_path, [{"channels": 0}, {"channels": 1}])
    review.label_recording(1, "spall")
    review.label_recording(2, "spall")
    open_review(log_path)
    review.label_recording(2, "wear", start=5)
    with pytest.warns(UserWarning, match=r"3 windows.*pump\.npy"):
        joined = open_review(log_path)
    assert joined.labels[joined.positions(1)].tolist() == ["spall"] * 5 + ["wear"] * 3
    joined.label_recording(1, "wear", start=5)
    open_review(log_path)
    review.refresh()
    review.label_recording(1, "spall")
    open_review(log_path, [{"channels": 0}, {"channels": 1}])  # separate channels may differ
