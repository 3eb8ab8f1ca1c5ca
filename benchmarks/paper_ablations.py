"""Ablations of the two papers' networks, with one component removed at a time.

Cells are stored in --folder, so an interrupted run resumes, and --seeds can be raised later.
"""

import argparse
import time
from functools import partial

import numpy as np
import pandas as pd
import torch
from scipy import stats
from torch import nn

import faultlib as fl
from faultlib.experiments import protocols


class StripDropout(nn.Module):
    """The dropout of 0.1.0: each mask is cut, at a random offset, from one random strip."""

    strip = None

    def forward(self, x):
        if not self.training:
            self.strip = None
            return x
        if self.strip is None or len(self.strip) < 2 * x.numel():
            self.strip = 2 * torch.randint(2, (2 * x.numel(),)).to(x)
        return x * self.strip.as_strided(x.shape, x.stride(), int(torch.randint(x.numel(), ())))


class CorrelatedMasks(fl.HBSCMCCNN):
    def _build_network(self):
        network = super()._build_network()
        network.trunk.dropout = StripDropout()
        return network


def create_flywheel_task(random_state):
    data = fl.load("builtin:flywheel")
    return protocols.supervised_task(data, length=1024, n_test=200, random_state=random_state)


def create_six_class_task(random_state):
    """Noise and few labels keep the scores below 100%, where no difference could show."""
    data = protocols.load_six_class(pooled=True)
    return protocols.supervised_task(
        data, length=1024, snr_db=-10, n_train=80, n_test=200, by="time", random_state=random_state
    )


def create_cwru_bearings_task(random_state):
    """Inner, outer and ball faults at either end of the motor, both sensors, split by bearing."""
    faults = [rec.pick(["DE", "FE"]) for rec in fl.load("builtin:cwru") if rec.fs == 12_000]
    return protocols.supervised_task(
        fl.Dataset(faults), length=1024, n_test=200, random_state=random_state
    )


def create_planetary_task(random_state):
    return protocols.supervised_task(fl.load("builtin:planetary"), random_state=random_state)


def create_weak_fault_task(random_state):
    return protocols.supervised_task(
        protocols.load_weak_fault(), snr_db=-10, random_state=random_state
    )


def create_hierarchy_grid(**settings):
    tasks = {
        "flywheel (simulated)": create_flywheel_task,
        "CWRU six-class, -10 dB, 80 labels": create_six_class_task,
        "CWRU faults": create_cwru_bearings_task,
    }
    network = partial(fl.HBSCMCCNN, **settings)
    models = {
        "HB-SC-MCCNN": network(),
        "no hierarchy": network(hierarchy=False),
        "softmax": network(loss="cross-entropy"),
        "no hierarchy, softmax": network(hierarchy=False, loss="cross-entropy"),
        "one channel": network(channels=[0]),
        "no dropout": network(dropout=0),
        "correlated dropout masks": CorrelatedMasks(**settings),
        "spectrum baseline": fl.SpectrumClassifier(),
    }
    return tasks, models


def create_patches_grid(**settings):
    tasks = {
        "planetary (simulated)": create_planetary_task,
        "CWRU weak-fault, -10 dB": create_weak_fault_task,
    }
    models = {
        "WSC-CNN": fl.WSCCNN(**settings),
        "no patches": fl.WSCCNN(patch_size=None, **settings),
        "spectrum baseline": fl.SpectrumClassifier(),
    }
    return tasks, models


def compare_with_first_model(results):
    """Balanced accuracy (%) over seeds, and its difference from the first model's, seed by seed."""
    scores = 100 * results.pivot(index="seed", columns="model", values="balanced_accuracy")
    scores = scores[results["model"].unique()]
    gain = scores.sub(scores.iloc[:, 0], axis=0)
    margin = stats.t.ppf(0.975, len(gain) - 1) * gain.std() / np.sqrt(len(gain))
    columns = {"mean": scores.mean(), "sd": scores.std(), "difference": gain.mean()}
    return pd.DataFrame(columns).assign(low=gain.mean() - margin, high=gain.mean() + margin)


def main():
    grids = {"hb-sc-mccnn": create_hierarchy_grid, "wsc-cnn": create_patches_grid}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--paper", choices=grids, help="by default both")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--steps", type=int, help="in place of each network's default")
    parser.add_argument("--folder", default="runs/paper_ablations")
    options = parser.parse_args()
    settings = {"device": options.device}
    if options.steps:
        settings["steps"] = options.steps
    for paper in [options.paper] if options.paper else grids:
        start = time.perf_counter()
        grid = fl.Grid(*grids[paper](**settings), folder=options.folder, seeds=options.seeds)
        for task, results in grid.run(n_jobs=options.jobs).groupby("task", sort=False):
            print(f"\n{task}; split by {' or '.join(results['split'].unique())}")
            print(
                f"Balanced accuracy (%) over {options.seeds} seeds; 95% interval of the difference"
            )
            print(compare_with_first_model(results).round(1).to_string(), flush=True)
        print(f"\n{paper}: {time.perf_counter() - start:.0f} s on {options.device}")


if __name__ == "__main__":
    main()
