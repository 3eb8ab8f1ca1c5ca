"""Grids and cached fits never return a stale result, and a cache failure never costs a result."""

import importlib
import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression

import faultlib as fl

from .grids import create_grid, get_cell_mtimes

ESTIMATOR_SOURCE = """
import os, threading
import numpy as np
from sklearn.base import BaseEstimator

ANSWER, LOCK, CALLS, RNG = ["normal"], threading.Lock(), [], np.random.default_rng(0)

def import_answer():
    from imported_late import ANSWER
    return ANSWER

class Constant(BaseEstimator):
    def fit(self, X, y):
        self.classes_ = [{answer}]
        return self

    def predict(self, X):
        return self.classes_ * len(X)
"""


def run_notebook_cell(answer):
    namespace = {"__name__": "__main__"}
    exec(ESTIMATOR_SOURCE.format(answer=answer), namespace)
    return namespace


def predicts_normal(results):
    """For each row, whether its model predicts ``normal``, which is right for one class in six."""
    return (results["level_1"] < 0.5).tolist()


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_grid_keys_variables_at_call_time(n_jobs, tmp_path):
    namespace = run_notebook_cell("ANSWER[0]")
    grid = create_grid(tmp_path, 1, model=namespace["Constant"]())
    namespace["ANSWER"][0] = "wear"
    assert predicts_normal(grid.run(n_jobs=n_jobs)) == [False]
    namespace["ANSWER"][0] = "normal"
    assert grid.results().empty
    assert predicts_normal(grid.run(n_jobs=n_jobs)) == [True]
    namespace["ANSWER"][0] = "wear"
    assert predicts_normal(grid.results()) == [False]


def test_grid_rejects_worker_with_other_module_state(tmp_path, monkeypatch):
    (tmp_path / "constant.py").write_text(ESTIMATOR_SOURCE.format(answer="ANSWER[0]"))
    monkeypatch.syspath_prepend(tmp_path)
    module = importlib.import_module("constant")
    module.ANSWER = ["wear"]
    grid = create_grid(tmp_path, 1, model=module.Constant())
    assert predicts_normal(grid.run(n_jobs=2)) == [False]
    # A module outside site-packages does not prevent reuse.
    assert len(create_grid(tmp_path, 1, model=module.Constant()).results()) == 1


def test_workers_compute_builtin_and_notebook_models(tmp_path, caplog):
    grid = create_grid(
        tmp_path,
        1,
        custom=run_notebook_cell("ANSWER[0]")["Constant"](),
        net=fl.HBSCMCCNN(steps=2),
        relabeled=fl.Relabeled(fl.CyclicClassifier()),
    )
    assert len(grid.run(n_jobs=2)) == 3
    assert caplog.records == []  # a job that a worker rejects is logged
    assert "0 still to compute" in repr(grid)


def test_model_that_reads_environment_is_refitted(tmp_path, monkeypatch, caplog):
    model = run_notebook_cell("os.environ['ANSWER']")["Constant"]()
    grid = create_grid(tmp_path, 2, custom=model, baseline=fl.SpectrumClassifier())
    for answer in ("normal", "wear"):
        monkeypatch.setenv("ANSWER", answer)
        assert grid.estimate_seconds(n_jobs=1) > 0
        results = grid.run(n_jobs=2)
        assert predicts_normal(results[results["model"] == "custom"]) == [answer == "normal"] * 2
        assert grid.results().equals(results)
    assert [record.args[0] for record in caplog.records] == ["custom", "custom"]
    assert len(fl.read_cells(tmp_path)) == 4


@pytest.mark.parametrize(
    "answer",
    [
        "LOCK and 'wear'",
        "np.random.choice(['wear'] * 2)",
        "RNG.choice(['wear'] * 2)",
        "CALLS.append(1) or 'wear'",
    ],
)
def test_uncacheable_model_gives_results_that_are_not_reused(answer, tmp_path):
    grid = create_grid(tmp_path, 2, model=run_notebook_cell(answer)["Constant"]())
    assert predicts_normal(grid.run(n_jobs=2)) == [False, False]
    assert predicts_normal(grid.results()) == [False, False]
    assert create_grid(tmp_path, 2, model=run_notebook_cell(answer)["Constant"]()).results().empty


def test_module_imported_during_fit_is_never_stale(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    for answer in ("normal", "wear"):
        (tmp_path / "imported_late.py").write_text(f"ANSWER = {answer!r}")
        importlib.invalidate_caches()
        model = run_notebook_cell("import_answer()")["Constant"]()
        results = create_grid(tmp_path, 1, model=model).run(n_jobs=1)
        del sys.modules["imported_late"]
        assert predicts_normal(results) == [answer == "normal"]


class ImportsOnFit(DummyClassifier):
    def fit(self, X, y):
        import draws_on_import  # noqa: F401

        return super().fit(X, y)


def test_library_that_draws_on_import_does_not_prevent_reuse(tmp_path):
    library = tmp_path / "library"
    distribution = library / "draws_on_import-1.0.dist-info"
    distribution.mkdir(parents=True)
    (library / "draws_on_import.py").write_text("import random\nrandom.random()")
    (distribution / "METADATA").write_text("Name: draws_on_import\nVersion: 1.0\n")
    (distribution / "RECORD").write_text("draws_on_import.py,sha256=0,29\n")
    script = (
        f"from {__name__} import *; grid = create_grid({str(tmp_path)!r}, 1, model=ImportsOnFit());"
        "grid.run(n_jobs=1); print(grid)"
    )
    root = Path(__file__).parents[2]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [root, library]))}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert "0 still to compute" in output


def test_grid_returns_results_when_directory_is_not_writable(tmp_path, caplog):
    (tmp_path / "file").touch()
    grid = create_grid(tmp_path / "file" / "cells", 2, baseline=fl.SpectrumClassifier())
    assert len(grid.run(n_jobs=1)) == len(grid.results()) == 2
    assert [record.args[0] for record in caplog.records] == [str(grid.folder)]


def test_grid_reuses_cells_only_for_equal_inputs(tmp_path):
    results = create_grid(tmp_path).run(n_jobs=1)
    assert results[["model", "seed"]].to_numpy().tolist() == [
        [model, seed] for seed in (0, 1) for model in ("net", "baseline")
    ]
    assert {"torch", "numpy", "faultlib", "split", "simulated"} <= set(results)
    table = fl.summarise(results)
    assert table.loc["small", ["seeds", "split", "data"]].tolist() == [2, "bearing", "simulated"]
    mtimes = get_cell_mtimes(tmp_path)
    assert create_grid(tmp_path).estimate_seconds() == 0
    assert create_grid(tmp_path).run(n_jobs=1).equals(results)
    assert get_cell_mtimes(tmp_path) == mtimes
    assert create_grid(tmp_path, length=300).results().empty
    assert create_grid(tmp_path, net=fl.HBSCMCCNN(steps=26)).results().empty
    assert len(fl.read_cells(tmp_path)) == 4


def test_cells_share_their_first_fit(tmp_path):
    model = fl.SpectrumClassifier()
    grid = create_grid(tmp_path, 1, plain=model, relabeled=fl.Relabeled(model))
    original_fit = LogisticRegression.fit
    with mock.patch.object(LogisticRegression, "fit", autospec=True) as fit:
        fit.side_effect = original_fit
        assert len(grid.run(n_jobs=1)) == 2
    assert fit.call_count == 1


def test_fit_is_reused_only_for_equal_inputs(flywheel, tmp_path):
    windows = flywheel[::9].windows(64, hop=9000)
    model, labels = fl.HBSCMCCNN(steps=2), windows.labels
    first, second = (fl.fit_cached(model, windows, labels, tmp_path) for _ in range(2))
    np.testing.assert_array_equal(first.transform(windows), second.transform(windows))
    fl.fit_cached(fl.HBSCMCCNN(steps=2, progress=False), windows, labels, tmp_path)
    assert len(list(tmp_path.iterdir())) == 1
    fl.fit_cached(fl.HBSCMCCNN(steps=3), windows, labels, tmp_path)
    fl.fit_cached(model, windows.with_noise(0), labels, tmp_path)
    fl.fit_cached(model, windows, labels[::-1], tmp_path)
    fl.fit_cached(model, windows[::-1], labels, tmp_path)
    assert len(list(tmp_path.iterdir())) == 5
    for path in tmp_path.iterdir():
        path.write_bytes(b"truncated")
    assert fl.fit_cached(model, windows, labels, tmp_path).loss_history_ == first.loss_history_


def test_cached_fit_records_whether_data_were_simulated(tmp_path):
    samples = np.random.default_rng(0).standard_normal(512)
    for simulated in (False, True):
        dataset = fl.Dataset([fl.Recording(samples, 1000, simulated=simulated)])
        windows = dataset.windows(256, hop=256)
        model = fl.fit_cached(fl.SpectrumClassifier(), windows, ["a", "b"], tmp_path)
        assert model.simulated_ == simulated


def test_fit_is_returned_when_cache_is_not_writable(flywheel, tmp_path):
    (tmp_path / "file").touch()
    windows = flywheel[::3].windows(4096)
    model = fl.fit_cached(fl.SpectrumClassifier(), windows, windows.labels, tmp_path / "file")
    assert len(model.classes_) == 6


def test_editing_faultlib_invalidates_cached_fits(tmp_path):
    package = shutil.copytree(Path(fl.__file__).parent, tmp_path / "faultlib")
    fit = (
        "windows = fl.rigs.flywheel(n_bearings=1).windows(4096);"
        "fl.fit_cached(fl.SpectrumClassifier(), windows, windows.labels, 'cache')"
    )
    edit = f"open({str(package / 'parallel.py')!r}, 'a').write('# edited')"

    def count_fits_after(*statements):
        script = "; ".join(["import faultlib as fl, time", *statements])
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        return len(list((tmp_path / "cache").iterdir()))

    assert count_fits_after(fit, fit) == 1
    # After the edit the files no longer describe the code in memory, so nothing is stored.
    assert count_fits_after(fit, "time.sleep(0.1)", edit, fit) == 1
    assert count_fits_after(fit) == 2
