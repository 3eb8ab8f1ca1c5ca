"""A directory is surveyed one file at a time, and a cached result is never stale."""

import os
import re
import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from torch import nn

import faultlib as fl
from faultlib.monitoring.collection import _choose_process_count

GEOMETRY = {"n_elements": 9, "element_diameter": 7.94, "pitch_diameter": 39.04}


@pytest.fixture
def directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTLIB_CACHE", str(tmp_path / "cache"))
    directory = tmp_path / "pump"
    directory.mkdir()
    for i, rec in enumerate(fl.rigs.run_to_failure(onset=1, count=4)):
        np.save(directory / f"{i}.npy", rec.data[0, :6400])
    (directory / "truncated.npy").write_bytes(b"\x93NUMPY")
    files = ["0.npy", "truncated.npy", "1.npy", "2.npy", "3.npy"]
    columns = {"fs": 12_800, "rpm": 1480, "units": "g", "time": range(5), **GEOMETRY}
    pd.DataFrame({"file": files, **columns}).to_csv(directory / "manifest.csv", index=False)
    return directory


def get_cache_inodes():
    """Identify the cache's files. A recomputed result replaces its file, and so has a new inode."""
    paths = Path(os.environ["FAULTLIB_CACHE"]).glob("*/*/*")
    return {(path, path.stat().st_ino) for path in paths}


def count_cache_writes(function, *arguments, **options):
    before = get_cache_inodes()
    function(*arguments, **options)
    return len(get_cache_inodes() - before)


def assert_surveys_equal(one, other):
    for name in ("table", "bearings", "checks"):
        assert_frame_equal(getattr(one, name), getattr(other, name), check_exact=True)
    assert_frame_equal(one.trends["pump"].envelopes(), other.trends["pump"].envelopes())
    for index, diagnosis in one.found.items():
        assert_frame_equal(diagnosis.evidence, other.found[index].evidence)


def test_directory_survey_equals_dataset_survey_and_caches_files(directory):
    first = fl.survey(directory)
    assert_surveys_equal(first, fl.survey(fl.load(directory, skip_unreadable=True)))
    assert count_cache_writes(fl.survey, directory) == 0
    assert_surveys_equal(first, fl.survey(directory))

    np.save(directory / "truncated.npy", np.random.default_rng(0).standard_normal(6400))
    assert count_cache_writes(fl.survey, directory) == 1
    assert_surveys_equal(fl.survey(directory), fl.survey(directory, cache=False))
    assert first.found[3].label == "outer"


def test_changed_content_with_same_size_and_mtime_is_recomputed(directory):
    path = directory / "3.npy"
    before, status = fl.survey(directory), path.stat()
    path.write_bytes((directory / "0.npy").read_bytes())
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    verdicts = [survey.table.loc[3, "verdict"] for survey in (before, fl.survey(directory))]
    assert verdicts == ["outer", "normal"]


def fit_model(labels):
    windows = fl.rigs.run_to_failure(onset=1, count=2).windows(3200)
    return fl.SpectrumClassifier().fit(windows, np.repeat(labels, 4))


def test_cache_key_covers_manifest_row_settings_and_model(directory):
    def count_recomputed(**options):
        return count_cache_writes(fl.survey, directory, files=["0.npy", "3.npy"], **options)

    assert (count_recomputed(), count_recomputed()) == (2, 0)
    manifest = directory / "manifest.csv"
    manifest.write_text(manifest.read_text().replace("3.npy,12800,1480", "3.npy,12800,1490"))
    assert count_recomputed() == 1
    for change in ({"min_depth": 0.3}, {"other_hz": [100]}, {"machine": "fan"}):
        assert (count_recomputed(**change), count_recomputed()) == (2, 2)
    one, other = fit_model(["normal", "outer"]), fit_model(["outer", "normal"])
    assert [count_recomputed(model=model) for model in (one, one, other)] == [2, 0, 2]


def test_cache_key_covers_whole_speed_trace(directory):
    steady = pd.Series(np.full(6400, 1480.0))
    faster = steady.mask((steady.index > 100) & (steady.index < 6300), 1490)
    for rpm in (steady, faster):
        table = fl.survey(directory / "0.npy", fs=12_800, rpm=rpm).table
        assert table["rpm"][0] == pytest.approx(rpm.mean(), abs=0.1)


def get_report_figures(survey, directory):
    return re.findall(
        r'data-figure="([^"]+)"', fl.write_report(survey, directory).read_text("utf-8")
    )


def test_cached_figure_is_redrawn_when_verdict_changes(directory, tmp_path):
    output_directory = tmp_path / "output_directory"
    first = get_report_figures(fl.survey(directory), output_directory)
    assert count_cache_writes(get_report_figures, fl.survey(directory), output_directory) == 0
    assert get_report_figures(fl.survey(directory), output_directory) == first

    # With three files at 1,000 times its level, the last file is taken for a stopped machine.
    for i in range(3):
        np.save(directory / f"{i}.npy", 1000 * np.load(directory / f"{i}.npy"))
    survey = fl.survey(directory)
    assert survey.table.loc[3, "verdict"] == "not judged"
    assert get_report_figures(survey, output_directory) == get_report_figures(
        fl.survey(directory, cache=False), output_directory
    )


def test_disabled_cache_writes_nothing(directory):
    assert count_cache_writes(fl.survey, directory, cache=False) == 0


def test_cache_removes_only_expired_results(directory, tmp_path):
    fl.survey(directory)
    root = next((tmp_path / "cache").iterdir())
    (user_file := next(root.glob("*/")) / "notes.txt").touch()
    for path in root.rglob("*"):
        os.utime(path, (0, 0))
    assert count_cache_writes(fl.survey, directory, files=["0.npy"]) == 0
    assert len(get_cache_inodes()) == 2
    assert user_file.exists()


def test_damaged_or_unwritable_cache_gives_same_survey(directory, tmp_path):
    first = fl.survey(directory)
    stored = [path for path in (tmp_path / "cache").glob("*/*/*")]
    assert len(stored) == 4
    stored[0].write_bytes(stored[0].read_bytes()[:-50])
    for path in stored[1:]:
        path.write_bytes(path.read_bytes().replace(b"outer", b"inner"))
    assert_surveys_equal(first, fl.survey(directory))
    assert_surveys_equal(first, fl.survey(directory, cache=directory / "0.npy"))


def test_peak_memory_is_independent_of_file_count(tmp_path):
    x = np.random.default_rng(0).standard_normal(2**17 + 16, dtype="f")
    for i in range(16):
        np.save(tmp_path / f"{chr(97 + i)}.npy", x[i : i + 2**17])
    options = {"fs": 51_200, "units": "g", "cache": False, "n_jobs": 1}

    def measure_peak_memory(source):
        tracemalloc.start()
        try:
            fl.survey(source, **options)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    single_file_peak = measure_peak_memory(tmp_path / "a.npy")
    assert measure_peak_memory(tmp_path) < single_file_peak + 4 * x.nbytes


@pytest.mark.parametrize(
    ("file_bytes", "file_count", "min_count", "max_count"),
    [(10**7, 1000, 2, 5), (10**9, 10, 1, 1), (10**5, 100_000, 1, 1)],
)
def test_default_process_count_fits_memory(
    file_bytes, file_count, min_count, max_count, monkeypatch
):
    """This calls an internal function, since the files would take 10 GB."""
    monkeypatch.setattr("joblib.cpu_count", lambda: 64)
    assert min_count <= _choose_process_count([file_bytes] * file_count, file_count) <= max_count


def test_workers_give_same_table(directory, caplog):
    assert_surveys_equal(
        fl.survey(directory, cache=False, n_jobs=2), fl.survey(directory, cache=False)
    )
    assert caplog.records == []  # a job that a worker rejects is logged


def test_dask_gives_same_table(directory, caplog):
    distributed = pytest.importorskip("distributed")
    options = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with distributed.LocalCluster(n_workers=1, threads_per_worker=1, **options) as cluster:
        remote = fl.survey(directory, cache=False, scheduler=cluster.scheduler_address)
    assert_surveys_equal(remote, fl.survey(directory, cache=False))
    assert not [record for record in caplog.records if record.name.startswith("faultlib")]


class CrestFactorClassifier:
    """An estimator that derives from neither faultlib nor scikit-learn."""

    classes_ = ("normal", "impacts")

    def predict_proba(self, windows):
        x = np.asarray(windows)[:, 0]
        is_impulsive = np.abs(x).max(axis=1) > 5 * x.std(axis=1)
        return np.c_[~is_impulsive, is_impulsive]


def build_network(n_channels, n_classes):
    filters = nn.Conv1d(n_channels, 8, 16, stride=2)
    return nn.Sequential(filters, nn.AdaptiveMaxPool1d(1), nn.Flatten(), nn.Linear(8, n_classes))


def test_survey_accepts_any_probabilistic_estimator():
    data = fl.rigs.run_to_failure(onset=1, count=8)[[0, 7]]
    windows, labels = data.windows(800), np.repeat(["normal", "impacts"], 16)
    pipeline = make_pipeline(fl.SpectrumClassifier(), LogisticRegression()).fit(windows, labels)
    flat = LogisticRegression(C=100).fit(windows.data[:, 0], labels)
    network = fl.TorchClassifier(build_network, steps=5, random_state=0).fit(windows, labels)
    for model in (CrestFactorClassifier(), pipeline, flat):
        verdicts = fl.survey(data, model=model).table["model_verdict"]
        assert verdicts.to_dict() == {0: "normal", 1: "impacts"}
    expected = network.predict_proba(data[[1]].windows(800, 400)).mean(axis=0).max()
    assert fl.survey(data[1], model=network).table["model_confidence"][0] == pytest.approx(expected)
    with pytest.raises(fl.InputError, match="fitted"):
        fl.survey(data, model=LogisticRegression())
