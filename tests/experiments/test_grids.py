"""Running a grid: failed cells, interruption, workers and Dask."""

import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pandas as pd
import psutil
import pytest
from sklearn.dummy import DummyClassifier

import faultlib as fl

from .grids import create_grid, get_cell_mtimes, wait_until


def test_failed_cell_does_not_prevent_other_cells(tmp_path):
    grid = create_grid(tmp_path, 1, bad=fl.HBSCMCCNN(steps=0), dummy=DummyClassifier())
    with pytest.raises(fl.InputError, match=r"'bad'.*steps"):
        grid.run(n_jobs=1)
    assert grid.results()["balanced_accuracy"].tolist() == [pytest.approx(1 / 6)]


def test_killed_grid_resumes(tmp_path):
    script = f"from {__name__} import *; create_grid({str(tmp_path)!r}, 4).run(n_jobs=1)"
    with subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[2]) as child:
        wait_until(lambda: get_cell_mtimes(tmp_path))
        child.kill()
    before = get_cell_mtimes(tmp_path)
    assert 0 < len(before) < 8
    assert len(create_grid(tmp_path, 4).run(n_jobs=2)) == 8
    assert before.items() <= get_cell_mtimes(tmp_path).items()


def test_dask_gives_same_table_after_losing_worker(tmp_path):
    distributed = pytest.importorskip("distributed")
    local = create_grid(tmp_path / "local", 4).run(n_jobs=1)
    settings = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0", "silence_logs": 50}
    with distributed.LocalCluster(n_workers=2, threads_per_worker=1, **settings) as cluster:
        worker_pid = cluster.workers[0].pid

        def kill_worker():
            wait_until(lambda: get_cell_mtimes(tmp_path / "dask"))
            os.kill(worker_pid, signal.SIGKILL)
            cell_counts.append(len(get_cell_mtimes(tmp_path / "dask")))

        cell_counts, thread = [], threading.Thread(target=kill_worker)
        thread.start()
        remote = create_grid(tmp_path / "dask", 4).run(scheduler=cluster.scheduler_address)
        thread.join()
    assert cell_counts[0] < 8
    pd.testing.assert_frame_equal(remote.drop(columns="seconds"), local.drop(columns="seconds"))


def test_sigterm_terminates_workers_with_long_tmpdir(tmp_path):
    long_directory = tmp_path / ("long" * 40)
    long_directory.mkdir()
    script = (
        f"from {__name__} import *; create_grid({str(tmp_path)!r}, "
        "quick=fl.SpectrumClassifier(), endless=fl.HBSCMCCNN(steps=10**7)).run(n_jobs=2)"
    )
    root, env = Path(__file__).parents[2], os.environ | {"TMPDIR": str(long_directory)}
    with subprocess.Popen([sys.executable, "-c", script], cwd=root, env=env) as parent:
        try:
            wait_until(lambda: get_cell_mtimes(tmp_path))
        finally:
            workers = psutil.Process(parent.pid).children(recursive=True)
            parent.terminate()

    def get_running_workers():
        running = psutil.wait_procs(workers, timeout=0)[1]
        return [worker for worker in running if worker.status() != "zombie"]

    try:
        assert len(workers) >= 2
        wait_until(lambda: not get_running_workers())
    finally:
        for worker in get_running_workers():
            worker.kill()
