"""Exports whose manifest refers to the recordings' source files."""

import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import faultlib as fl
from tests.relabel.helpers import generate_noise, get_separation

FS, SAMPLE_COUNT = 4000, 10_300
BEARING = fl.Bearing(9, 7.94, 39.04, 7)
TACHO_PULSES = 5.0 * (np.cumsum(np.linspace(20, 24, SAMPLE_COUNT)) * 2 / FS % 1 < 0.3)


@pytest.fixture
def data_directory(tmp_path):
    """Files that require different read options, and a manifest with those options."""
    data_directory = tmp_path / "data"
    data_directory.mkdir()
    np.save(data_directory / "plain.npy", generate_noise(0, (2, SAMPLE_COUNT)))
    savemat(
        data_directory / "Lüfter 2.mat",
        dict(zip("xyz", generate_noise(1, (3, SAMPLE_COUNT)), strict=True)),
    )
    np.savez(
        data_directory / "tacho.npz",
        a=generate_noise(2, SAMPLE_COUNT),
        key=TACHO_PULSES,
        b=generate_noise(3, SAMPLE_COUNT),
    )
    text = pd.DataFrame(generate_noise(4, (SAMPLE_COUNT, 2))).to_csv(
        sep="|", decimal=",", header=False, index=False
    )
    (data_directory / "volts.txt").write_text(f"1|2\n{text}")
    rows = [
        {"file": "plain.npy", "label": "normal", "rpm": 1797.125, "units": "g+m/s2", "load": "=2"},
        {"file": "Lüfter 2.mat", "channels": "z+x", "rpm": 0, "machine": "fan", "time": "120 h"},
        {"file": "tacho.npz", "tacho": "key", "pulses_per_rev": 2, "reason": "noisy"},
        {"file": "volts.txt", "separator": "|", "decimal": "comma", "header_rows": 1},
    ]
    rows[1] |= {"bpfi": "5.4+4.9", "bpfo": "3.6+3.1", "bsf": 2, "ftf": 0.4, "bearing_id": "b 1"}
    rows[3] |= {"mv_per_g": "100+10.5", "units": "mV"}
    pd.DataFrame(rows).to_csv(data_directory / "manifest.csv", index=False)
    return data_directory


def load_dataset(data_directory):
    return fl.load(data_directory, fs=FS, bearing=BEARING)


def create_review(dataset, **window_options):
    windows = fl.Dataset(dataset).windows(500, **window_options)
    given = np.where(windows.recording == 0, "normal", None)
    return fl.Review(fl.SpectrumClassifier(), windows, given)


def get_attributes(recording):
    names = "digest fs rpm channels units bearings bearing_id machine time simulated"
    revolutions = recording.speed and recording.speed.revolutions.tolist()
    return [*(getattr(recording, name) for name in names.split()), revolutions]


def list_exported_files(manifest):
    return sorted(path.name for path in manifest.parent.iterdir())


def test_export_refers_to_source_files_with_read_options(data_directory, tmp_path):
    dataset = load_dataset(data_directory)
    review = create_review(dataset, fs=2000)
    review.label_recording("tacho.npz", "outer")
    manifest = review.export(tmp_path / "out")
    assert list_exported_files(manifest) == ["manifest.csv"]
    table = pd.read_csv(manifest)
    assert list(table)[:5] == ["file", "label", "labelled_by", "confidence", "reason"]
    assert table["file"][0] == "../data/plain.npy"
    assert table["labelled_by"].tolist() == ["given", "nobody", "person", "nobody"]

    moved = tmp_path / "moved"
    moved.mkdir()
    for name in ("data", "out"):
        shutil.move(tmp_path / name, moved)
    exported = fl.load(moved / "out")
    assert list(map(get_attributes, exported)) == list(map(get_attributes, dataset))
    assert [recording.label for recording in exported] == ["normal", None, "outer", None]
    assert (exported[0].metadata["load"], exported[2].metadata["own_reason"]) == ("=2", "noisy")


def test_export_refers_to_selected_channels_and_time_range(data_directory, tmp_path):
    dataset = [
        recording.crop(0.1, 2.5).pick(1).crop(0.2, 2.1)
        for recording in load_dataset(data_directory)
    ]
    manifest = create_review(dataset).export(tmp_path / "out")
    assert list_exported_files(manifest) == ["manifest.csv"]
    for first, second in zip(fl.load(manifest), dataset, strict=True):
        assert get_attributes(first)[3:-1] == get_attributes(second)[3:-1]
        assert (first.digest, first.rpm) == (second.digest, pytest.approx(second.rpm))
        assert first.place == (second.place[0], pytest.approx(0.3))


def test_export_writes_time_ranges_only_where_label_changes(data_directory, tmp_path):
    dataset = load_dataset(data_directory)
    review = create_review(dataset)
    review.label_recording(2, "inner")
    review.label_recording(2, "outer", start=0.5, stop=1.125)
    manifest = review.export(tmp_path / "out")
    ranges = pd.read_csv(manifest)[["segment_start_s", "segment_stop_s"]].fillna(-1)
    assert ranges.values.tolist() == [
        [-1, -1],
        [-1, -1],
        [0, 0.5],
        [0.5, 1.125],
        [1.125, -1],
        [-1, -1],
    ]
    segments = fl.load(manifest)[2:5]
    np.testing.assert_array_equal(
        np.hstack([recording.data for recording in segments]), dataset[2].data
    )
    assert segments[1].name == "../data/tacho.npz, from 0.5 s"
    assert segments[0].rpm < segments[1].rpm < segments[2].rpm
    windows = segments[[0, 2]].windows(100)
    assert fl.split(windows)[1].split == {"inner": "time"}
    assert get_separation(dataset[[2]].windows(100), windows) == {"inner": "random (leaks)"}


def test_export_copies_modified_recordings(data_directory, tmp_path):
    dataset = list(load_dataset(data_directory))
    np.save(data_directory / "plain.npy", generate_noise(9, (2, SAMPLE_COUNT)))
    dataset[1] = dataset[1].with_noise(0)
    dataset[2].rpm = np.linspace(600, 900, SAMPLE_COUNT)
    dataset[3].rpm, dataset[3].machine = 1480, "pump"
    manifest = create_review(dataset).export(tmp_path / "out")
    assert list_exported_files(manifest) == ["00001.mat", "00002.mat", "00003.mat", "manifest.csv"]
    exported = fl.load(manifest)
    assert [recording.digest for recording in exported] == [
        recording.digest for recording in dataset
    ]
    assert [recording.rpm for recording in exported] == [
        1797.125,
        None,
        pytest.approx(750, abs=0.1),
        1480,
    ]
    assert get_attributes(exported[3]) == get_attributes(dataset[3])


def test_export_with_copy_omits_unlabeled_recordings(data_directory, tmp_path):
    dataset = load_dataset(data_directory)
    manifest = create_review(dataset).export(tmp_path / "out", copy=True)
    shutil.rmtree(data_directory)
    (exported,) = fl.load(manifest)
    assert (exported.digest, exported.label, exported.bearing) == (
        dataset[0].digest,
        "normal",
        BEARING,
    )


def test_second_export_keeps_provenance(tmp_path):
    windows = fl.rigs.flywheel(n_bearings=1)[:2].windows(4096)
    review = fl.Review(fl.SpectrumClassifier(), windows, fl.hide_labels(windows, missing=1)).run()
    first = pd.read_csv(review.export(tmp_path / "a"))
    assert "model" in first["labelled_by"].tolist()
    windows = fl.load(tmp_path / "a").windows(4096)
    second = fl.Review(fl.SpectrumClassifier(), windows, windows.labels).export(tmp_path / "b")
    columns = ["label", "labelled_by", "confidence", "reason"]
    pd.testing.assert_frame_equal(pd.read_csv(second)[columns], first[columns])


def test_nested_export_does_not_label_parent_directory(tmp_path):
    for seed in range(2):
        np.save(tmp_path / f"{seed}.npy", generate_noise(seed))
    create_review(fl.load(tmp_path, fs=FS)).export(tmp_path / "labels")
    dataset = fl.load(tmp_path, fs=FS)
    assert [(recording.name, recording.label) for recording in dataset] == [
        ("0.npy", None),
        ("1.npy", None),
    ]
    assert "labels/manifest.csv" in dataset.skipped


def test_run_table_is_loaded_only_by_its_path(tmp_path, monkeypatch):
    for seed in range(2):
        np.save(tmp_path / f"{seed}.npy", generate_noise(seed))
    table = create_review(fl.load(tmp_path, fs=FS)).manifest(tmp_path)
    with monkeypatch.context() as patch:
        patch.setenv("FAULTLIB_RUN_FOLDER", str(tmp_path))
        fl.write_csv(table, tmp_path / "relabeled.csv")
    assert fl.load(tmp_path, fs=FS).classes == []
    assert fl.load(tmp_path / "relabeled.csv").classes == ["normal"]


def test_manifest_equals_exported_table(data_directory, tmp_path):
    review = create_review(load_dataset(data_directory))
    fl.write_csv(review.manifest(tmp_path / "out"), tmp_path / "table.csv")
    assert review.export(tmp_path / "out").read_text() == (tmp_path / "table.csv").read_text()


@pytest.mark.parametrize(("start", "stop"), [(2, 1), (-1, 1), (9, ""), ("0:01", "")])
def test_load_rejects_invalid_time_range(data_directory, start, stop):
    manifest = data_directory / "manifest.csv"
    manifest.write_text(f"file,segment_start_s,segment_stop_s\nplain.npy,{start},{stop}")
    with pytest.raises(fl.InputError, match=r"line 2.*segment"):
        fl.load(data_directory, fs=FS)
