"""Helpers for the tests of grids. Subprocesses import them too."""

import time
from functools import partial

import faultlib as fl


def create_grid(directory, seeds=2, length=256, **models):
    dataset = fl.rigs.flywheel(n_bearings=2)
    task = partial(fl.protocols.supervised_task, dataset, length=length, n_train=20, n_test=10)
    models = models or {"net": fl.HBSCMCCNN(steps=25), "baseline": fl.SpectrumClassifier()}
    return fl.Grid({"small": task}, models, folder=directory, seeds=seeds)


def get_cell_mtimes(directory):
    return {path: path.stat().st_mtime_ns for path in directory.glob("*.json")}


def wait_until(condition, timeout=120):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)
