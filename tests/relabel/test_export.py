"""Exports of recordings that have no source file, and are therefore copied."""

import os
import re
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import faultlib as fl
from tests.relabel.helpers import (
    FS,
    OUTER,
    generate_noise,
    get_assigned_label,
    get_separation,
    open_review,
)

RELEASED_DIRECTORY = Path(__file__).parents[1] / "released/e42a41c"


def create_review_with_gaps(recordings, length=512):
    """Return a review in which every fifth window is unlabeled, which splits each recording."""
    windows = fl.Dataset(recordings).windows(length)
    labels = windows.labels
    labels[2::5] = None
    return fl.Review(fl.SpectrumClassifier(), windows, labels)


def create_two_recordings(shape=8192, **metadata):
    labels = enumerate(["normal", "outer"])
    return [
        fl.Recording(generate_noise(i, shape), FS, label=label, **metadata) for i, label in labels
    ]


def get_sample_labels(exported, recordings):
    """Return each sample's label, and assert that no sample is duplicated or modified."""
    by_source = {
        recording.place[0]: (recording, np.full(recording.data.shape[1], None))
        for recording in recordings
    }
    for segment in exported:
        source, labels = by_source[segment.source[0]]
        start = round(segment.source[1] * segment.fs)
        span = slice(start, start + segment.data.shape[1])
        np.testing.assert_array_equal(segment.data, source.data[:, span])
        assert set(labels[span]) == {None}
        labels[span] = segment.label
    return [labels.tolist() for _, labels in by_source.values()]


@pytest.mark.parametrize("seed", range(12))
def test_export_resolves_overlapping_labels_by_priority(seed, tmp_path):
    rng = np.random.default_rng(seed)
    review = open_review(None, hop=int(rng.choice([500, 750, 1500, 3000, 3500])))
    windows, given = review.windows, review.labels
    if seed % 2:
        review.step()
    model_indices = np.flatnonzero(review.authors == "model")
    assignments = [(i, review.labels[i]) for i in model_indices]
    assignments += [(i, label) for i, label in enumerate(given) if label]
    offset = rng.integers(len(windows) - 12)
    for _ in range(10):
        indices = rng.choice([offset + rng.integers(12), rng.integers(len(windows))], 2)
        label = rng.choice(["x", "y", "z", "normal", None])
        review.label(indices, label)
        if rng.random() < 0.2:
            review.undo()
        else:
            assignments += [(i, label) for i in indices]
    expected = [np.full(recording.data.shape[1], None) for recording in windows.recordings]
    for i, label in assignments:
        expected[windows.recording[i]][windows.start[i] :][: windows.length] = label
    # A gap between windows takes the label of the preceding one.
    for index, labels in enumerate(expected):
        starts = windows.start[windows.recording == index]
        for start, next_start in zip(starts, [*starts[1:], len(labels)], strict=True):
            stop = start + windows.length
            labels[stop:next_start] = labels[stop - 1]
    exported = fl.load(review.export(tmp_path / "out"))
    actual = get_sample_labels(exported, windows.recordings)
    assert actual == [labels.tolist() for labels in expected]


@pytest.mark.parametrize("action", ["accept", "reject"])
def test_class_decision_keeps_manual_label(action, tmp_path):
    review = open_review(None, hop=750).run()
    review.label([40], "odd")
    getattr(review, action)("normal")
    (odd,) = [
        recording for recording in fl.load(review.export(tmp_path)) if recording.label == "odd"
    ]
    assert (odd.source[1] * odd.fs, odd.data.shape[1]) == (30_000, 3000)


def test_export_round_trip_keeps_labels_and_metadata(tmp_path):
    review = open_review(None).run()
    review.rename(get_assigned_label(review, "outer"), "=pit")
    manifest = review.export(tmp_path / "out")
    assert "'=pit" in manifest.read_text()
    assert "given; model" in manifest.read_text()
    dataset = fl.load(manifest.parent)
    assert [recording.label for recording in dataset] == [
        "normal",
        "inner",
        "=pit",
        get_assigned_label(review, "wear"),
    ]
    np.testing.assert_array_equal(dataset[2].data, OUTER.data)
    assert (dataset[2].fs, dataset[2].rpm, dataset[2].bearing) == (12_000, 1800, OUTER.bearing)
    with pytest.raises(fl.InputError, match=re.escape(str(manifest.parent))):
        review.export(tmp_path / "out")


@pytest.mark.parametrize(
    ("channels", "units"),
    [
        (["DE"], ["g"]),
        (["Lager ü", "2", "X+", "a.b"], ["m/s²", "g", "", "mm/s"]),
        (["_x", "y" * 70], None),
        (["time", "speed", "label", "Key", "振动"], ["g", "rpm", "", "V", "g"]),
        (["Acc [DE]", "Vel (mm/s)"], ["g", "mm/s"]),
        (["Acc [DE]", "Acc [FE]"], None),
        (["a b", "a  b", "", "#N/A", "x1e", "=1"], None),
    ],
)
def test_two_exports_keep_channels_and_units(channels, units, tmp_path):
    dataset = create_two_recordings((len(channels), 8192), channels=channels, units=units)
    for directory in "ab":
        dataset = fl.load(create_review_with_gaps(dataset).export(tmp_path / directory))
        assert {(recording.channels, recording.units) for recording in dataset} == {
            (tuple(channels), units and tuple(units))
        }


@pytest.mark.parametrize("has_file", [False, True])
def test_two_exports_keep_any_metadata_and_bearing_ids(has_file, tmp_path):
    keys = ["speed", "timer", "unit", "file", "label", "Label", "Load (kN)", "load", "LOAD", "url"]
    values = ["25", "#N/A", "=1+1", "'=1", 'a "b", c', "a\nb", "-", "007", "# note", "1+" * 70_000]
    attributes = {"metadata": dict(zip(keys, values, strict=True)), "bearing_id": ["a+", None]}
    np.save(tmp_path / "pump.npy", generate_noise(0, (2, 1024)))
    dataset = [fl.read(tmp_path / "pump.npy", FS, label="#n/a", **attributes)]
    if not has_file:
        dataset = [dataset[0].with_noise(20)]
    for directory in "ab":
        manifest = create_review_with_gaps(dataset).export(tmp_path / directory)
        (recording,) = dataset = fl.load(manifest)
        assert recording.metadata.items() >= attributes["metadata"].items()
        assert (recording.label, recording.units) == ("#n/a", None)
        assert recording.bearing_ids == ("a+", None)
    assert len(list(tmp_path.rglob("*.mat"))) == (0 if has_file else 1)


def test_export_keeps_carriage_return_within_its_row(tmp_path):
    dataset = create_two_recordings(1024, metadata={"note": "first\rsecond"})
    exported = fl.load(create_review_with_gaps(dataset).export(tmp_path))
    assert set(exported.table["note"]) == {"first\nsecond"}


def test_log_applies_to_exported_copies(log_path, tmp_path):
    windows = fl.Dataset(create_two_recordings()).windows(512)
    review = fl.Review(fl.SpectrumClassifier(), windows, windows.labels, log=log_path)
    review.label([18], "odd")
    windows = fl.load(review.export(tmp_path / "out")).windows(512)
    labels = np.full(len(windows), "normal")
    reopened = fl.Review(fl.SpectrumClassifier(), windows, labels, log=log_path)
    assert np.flatnonzero(reopened.labels == "odd").tolist() == [18]


@pytest.mark.parametrize("copy", [False, True])
def test_split_after_two_exports_detects_shared_source(tmp_path, copy):
    dataset = create_two_recordings()
    dataset += [
        fl.Recording(recording.data[:, :7000].round(3), FS, label=recording.label)
        for recording in dataset
    ]
    original = fl.Dataset(dataset).windows(128)
    for directory, length in (("a", 512), ("b", 128)):
        dataset = fl.load(
            create_review_with_gaps(dataset, length).export(tmp_path / directory, copy=copy)
        )
        windows = dataset.windows(128, hop=32)
        train, test = fl.split(windows)
        assert test.split == {"normal": "time", "outer": "time"}
        starts = np.array([round(recording.source[1] * FS) for recording in dataset])
        for label in test.split:
            trained, tested = train[train.labels == label], test[test.labels == label]
            last = (starts[trained.recording] + trained.start).max()
            assert last + 128 <= (starts[tested.recording] + tested.start).min()
        assert set(get_separation(original, windows).values()) == {"random (leaks)"}


def test_released_export_is_split_by_source():
    dataset = fl.load(RELEASED_DIRECTORY / "export")
    first, second = (dataset[[i]].windows(1024) for i in (3, 5))
    assert get_separation(first, second) == {"inner": "time"}
    assert fl.split(dataset[[3, 5]].windows(1024))[1].split == {"inner": "time"}


def test_released_export_without_names_keeps_sources(tmp_path):
    manifest = shutil.copytree(RELEASED_DIRECTORY / "export", tmp_path / "export") / "manifest.csv"
    manifest.write_bytes(re.sub(rb"\d\.npy", b"", manifest.read_bytes()))
    sources = [recording.source[0] for recording in fl.load(manifest)]
    assert np.unique(sources, return_inverse=True)[1].tolist() == [0, 0, 0, 1, 1, 1, 2, 3, 4, 5]


def test_export_keeps_range_shorter_than_window(tmp_path):
    windows = fl.Dataset(create_two_recordings((2, 2048), rpm=np.linspace(900, 990, 2048))).windows(
        512, hop=3
    )
    review = fl.Review(fl.SpectrumClassifier(), windows, windows.labels)
    review.label([1], "odd")
    review.label([2], "odder")
    shapes = [
        (recording.label, recording.data.shape) for recording in fl.load(review.export(tmp_path))
    ]
    assert shapes[:3] == [("normal", (2, 3)), ("odd", (2, 3)), ("odder", (2, 512))]


def test_export_keeps_non_vibration_channels(tmp_path):
    other_channels = [np.arange(8192), np.arange(8192) % 64 < 9, np.ones(8192)]
    dataset = [
        fl.Recording([*other_channels, *recording.data], FS, label=recording.label, rpm=900)
        for recording in create_two_recordings()
    ]
    exported = fl.load(create_review_with_gaps(dataset).export(tmp_path))
    assert get_sample_labels(exported, dataset)[0][:1025] == ["normal"] * 1024 + [None]
    for recording in exported:
        assert (recording.rpm, recording.speed, recording.notes) == (900, None, {})


def test_two_exports_keep_speed_trace(tmp_path):
    rpm = np.linspace(-600, 2400, 8192).clip(0)
    dataset = create_two_recordings(rpm=rpm)
    for directory in "ab":
        dataset = fl.load(create_review_with_gaps(dataset).export(tmp_path / directory))
        assert dataset[0].rpm is None
        rotating = [recording for recording in dataset if recording.source[1] > 0.2]
        assert rotating
        for recording in rotating:
            expected_rpm = rpm[round(recording.source[1] * FS) :][: recording.data.shape[1]]
            assert recording.rpm == pytest.approx(expected_rpm.mean(), rel=1e-3)
            np.testing.assert_allclose(
                recording.speed.interpolate_rpm(np.arange(len(expected_rpm)) / FS),
                expected_rpm,
                atol=6,
            )


def test_failed_export_leaves_no_files_and_can_be_retried(tmp_path, monkeypatch):
    review = create_review_with_gaps(create_two_recordings())

    def raise_disk_full(*_):
        assert list(tmp_path.rglob("*.mat"))
        raise OSError("No space left on device")

    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "replace", raise_disk_full)
        review.export(tmp_path / "out")
    assert list(tmp_path.iterdir()) == []
    assert len(fl.load(review.export(tmp_path / "out"))) == len(review.table)


@pytest.mark.parametrize("target", ["new", "empty", "working directory"])
def test_killed_export_is_not_loaded_and_can_be_retried(tmp_path, monkeypatch, target):
    review = create_review_with_gaps(create_two_recordings())
    directory = tmp_path / "out"
    if target != "new":
        directory.mkdir()
    if target == "working directory":
        monkeypatch.chdir(directory)

    def interrupt_rename(path, _):
        assert list(tmp_path.rglob("manifest.csv"))
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Path, "rename", interrupt_rename)
        patch.setattr(shutil, "rmtree", lambda *_, **__: None)  # a killed process removes nothing
        review.export(directory)
    for path in (directory, tmp_path):
        with pytest.raises(fl.InputError):
            fl.load(path, fs=FS)
    review.export(directory)
    assert len(fl.load("." if target == "working directory" else directory)) == len(review.table)
    assert list(tmp_path.rglob(".*")) == []


@pytest.mark.parametrize("hop", [100, 400, 650])
@pytest.mark.parametrize("copy", [False, True])
def test_export_of_subset_labels_exactly_its_windows(tmp_path, hop, copy):
    recordings = create_two_recordings(6100)
    windows = fl.Dataset(recordings).windows(400, hop)
    subsets = [fl.split(windows)[0], windows[1:-1], windows[::7]]
    subsets += [windows[train] for train, _ in fl.Splitter(3).split(windows)]
    for number, subset in enumerate(subsets):
        expected = np.full((2, 6100), None)
        for index, start, label in zip(subset.recording, subset.start, subset.labels, strict=True):
            expected[index, start : start + 400] = label
        review = fl.Review(fl.SpectrumClassifier(), subset, subset.labels)
        exported = fl.load(review.export(tmp_path / str(number), copy=copy))
        assert get_sample_labels(exported, recordings) == expected.tolist()


def test_export_can_be_windowed_and_trained_on(tmp_path):
    windows = fl.Dataset(create_two_recordings(rpm=1800)).windows(1024, hop=64)
    review = fl.Review(fl.SpectrumClassifier(), windows, windows.labels)
    review.label([20], "inner")
    review.label([21], "ball")
    dataset = fl.load(review.export(tmp_path / "export"))
    with pytest.warns(UserWarning, match=r"00002\.mat.*'inner'.*\b64\b"):
        exported_windows = dataset.windows(1024)
    assert list(exported_windows.labels) == [
        dataset[int(i)].label for i in exported_windows.recording
    ]
    train, test = fl.split(exported_windows[exported_windows.labels != "ball"])
    assert len(fl.CyclicClassifier().fit(train, train.labels).predict(test)) == len(test)
    assert set(dataset.windows(64).labels) == {"normal", "inner", "ball", "outer"}
    with pytest.raises(fl.InputError, match=r"10,?000"):
        dataset.windows(10_000)


def test_export_keeps_offset_of_overlapping_recordings(tmp_path):
    source = generate_noise(0, 12_000)
    recordings = [
        fl.Recording(source[3000:], FS, label="a"),
        fl.Recording(source[:9000], FS, label="b"),
    ]
    windows = fl.Dataset(recordings).windows(1000)
    review = fl.Review(fl.SpectrumClassifier(), windows, windows.labels)
    later, earlier = fl.load(review.export(tmp_path))
    assert later.source[0] == earlier.source[0]
    assert later.source[1] - earlier.source[1] == pytest.approx(0.25)


@pytest.mark.parametrize("names", [["X+", "Y+", "Z+"], ["speed", "left", "right"]])
@pytest.mark.parametrize("order", [[2, 0, 1], [2], [1, 0]])
def test_channel_names_and_bearing_ids_follow_edited_channels(names, order, tmp_path):
    recordings = create_two_recordings((3, 8192), channels=names, bearing_id=["a", None, "c"])
    path = create_review_with_gaps(recordings).export(tmp_path)
    table = pd.read_csv(path, dtype=str)
    keys = table["channels"][0].split("+")
    table.assign(channels="+".join(keys[index] for index in order)).to_csv(path, index=False)
    actual, expected = fl.load(path)[0], recordings[0].pick(order)
    assert (actual.channels, actual.bearing_ids) == (expected.channels, expected.bearing_ids)
    np.testing.assert_array_equal(actual.data, expected.data[:, :1024])


@pytest.mark.parametrize("channels", [None, [1, 0]])
def test_bearing_ids_of_source_file_stay_with_their_channels(channels, tmp_path):
    np.save(tmp_path / "pump.npy", generate_noise(0, (2, 8192)))
    attributes = {"channels": channels, "label": "normal", "bearing_id": ["a", None]}
    recording = fl.read(tmp_path / "pump.npy", FS, **attributes)
    exported = fl.load(create_review_with_gaps([recording]).export(tmp_path / "export"))[0]
    assert exported.bearing_ids == ("a", None)
    np.testing.assert_array_equal(exported.data, recording.data[:, :1024])
