"""Files that each release stored open unchanged. Never regenerate a fixture; add new ones."""

import json
import lzma
import shutil
from pathlib import Path

import numpy as np
import pytest

import faultlib as fl

from .write_2ac275e import RECORDINGS_DIRECTORY, build_network
from .write_8d40246 import describe_export, open_review

FIXTURES = Path(__file__).parent
RELEASES = ["e42a41c", "2ac275e"]
EXPECTED = {
    release: json.loads((FIXTURES / release / "expected.json").read_text()) for release in RELEASES
}
FORMAT_4_DIRECTORY = FIXTURES / "8d40246"
FORMAT_4_EXPECTED = json.loads((FORMAT_4_DIRECTORY / "expected.json").read_text())
MODELS = [(release, name) for release in RELEASES for name in EXPECTED[release]["models"]]


@pytest.fixture(scope="module")
def dataset():
    return fl.load(RECORDINGS_DIRECTORY)


def test_manifest_loads_same_recordings(dataset):
    assert [rec.label for rec in dataset] == ["normal", "inner", "outer"] * 2
    last = dataset[-1]
    assert (last.fs, last.rpm, last.units, last.bearing_id) == (8192, 1800, ("mg",), "b5")
    assert (last.machine, last.time, last.simulated) == ("pump", "2024-03-06", True)
    assert last.bearing == fl.Bearing(9, 7.94, 39.04)


@pytest.mark.parametrize(("release", "name"), MODELS)
def test_model_gives_same_predictions(release, name, dataset, tmp_path):
    path = tmp_path / "model.safetensors"
    path.write_bytes(lzma.decompress((FIXTURES / release / f"{name}.safetensors.xz").read_bytes()))
    model = fl.load_model(path, build_network if name == "TorchClassifier" else None)
    windows, expected = dataset.windows(4096), EXPECTED[release]["models"][name]
    assert type(model).__name__ == name
    assert model.classes_.tolist() == expected["classes"]
    np.testing.assert_allclose(model.predict_proba(windows), expected["probabilities"], atol=1e-4)
    np.testing.assert_allclose(
        model.transform(windows[:1])[0, :8], expected["embedding"], atol=1e-4
    )


@pytest.mark.parametrize("release", RELEASES)
def test_label_log_replays_same_labels(release, dataset, tmp_path):
    log_path = shutil.copy(FIXTURES / release / "labels.jsonl", tmp_path)
    windows = dataset.windows(1024)
    labels = fl.hide_labels(windows, missing="outer")
    review = fl.Review(fl.SpectrumClassifier(), windows, labels, log=log_path)
    assert review.labels.tolist() == EXPECTED[release]["log"]["labels"]
    assert review.authors.tolist() == EXPECTED[release]["log"]["authors"]


@pytest.mark.parametrize("release", RELEASES)
def test_label_log_replays_after_new_entry_and_crop(release, dataset, tmp_path):
    log_path = shutil.copy(FIXTURES / release / "labels.jsonl", tmp_path)
    windows = dataset.windows(1024)
    labels = fl.hide_labels(windows, missing="outer")
    fl.Review(fl.SpectrumClassifier(), windows, labels, log=log_path).label([1], "new")
    cropped = fl.Dataset(rec.crop(0.125, 1).whitened() for rec in dataset).windows(1024)
    is_kept = windows.start > 0
    review = fl.Review(fl.SpectrumClassifier(), cropped, labels[is_kept], log=log_path)
    expected = np.array(EXPECTED[release]["log"]["labels"])[is_kept].tolist()
    assert review.labels.tolist() == ["new", *expected[1:]]


def test_format_4_log_replays_same_labels(dataset, tmp_path):
    log_path = Path(shutil.copy(FORMAT_4_DIRECTORY / "labels.jsonl", tmp_path))
    # Whitening changes each digest, so the entries of format 3 need their stored aliases.
    review = open_review(fl.Dataset(rec.whitened() for rec in dataset), log_path)
    actual = {"labels": review.labels.tolist(), "authors": review.authors.tolist()}
    assert actual == FORMAT_4_EXPECTED["log"]


@pytest.mark.parametrize("name", ["export", "export_copy"])
def test_format_4_export_keeps_identity_metadata_and_authors(name):
    assert describe_export(FORMAT_4_DIRECTORY / name) == FORMAT_4_EXPECTED[name]


@pytest.mark.parametrize(
    ("release", "name"), [("e42a41c", "export"), ("2ac275e", "export"), ("2ac275e", "export_copy")]
)
def test_export_loads_same_samples_and_labels(release, name):
    exported = fl.load(FIXTURES / release / name)
    actual = [[rec.label, rec.bearing_id, rec.rpm, rec.fs, rec.digest] for rec in exported]
    assert actual == EXPECTED[release][name]


@pytest.mark.parametrize("release", RELEASES)
def test_grid_cell_loads_every_column(release):
    (row,) = fl.read_cells(FIXTURES / release / "cells").to_dict("records")
    assert row == pytest.approx(EXPECTED[release]["cell"])
