"""How soon HB-SC-MCCNN reaches 99%, against the same network trained the plain way."""

import argparse
import math
import statistics
import time
from itertools import pairwise

import numpy as np
import torch
from timing import print_heading
from torch import nn

import faultlib as fl
from faultlib.models.hbsc import (
    BLOCK_WIDTHS,
    KERNEL_SIZE,
    compute_contrastive_loss,
    compute_node_indices,
)
from faultlib.models.training import Objective

TARGET, SEEDS, CHECK_EVERY = 0.99, range(5), 10
# An untrained network can reach the target by chance, so it is also timed until it stays there.
CONSECUTIVE_CHECKS = 3


class PlainTrunk(nn.Module):
    def __init__(self, n_channels: int) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(inputs, outputs, KERNEL_SIZE, padding="same"),
                *(nn.ReLU(), nn.MaxPool1d(2), nn.Dropout(0.5)),
            )
            for inputs, outputs in pairwise((n_channels, *BLOCK_WIDTHS))
        )

    def forward(self, x: torch.Tensor) -> list[torch.Tensor]:
        return [(x := block(x)).mean(dim=2) for block in self.blocks]


class Plain(fl.HBSCMCCNN):
    """``Conv1d`` and two forward passes for each pair; start, optimizer and loss are the same."""

    def _build_network(self) -> nn.Module:
        network = super()._build_network()
        network.trunk = PlainTrunk(len(self.used_channels_))
        return network

    def _build_objective(
        self, X: fl.Windows, targets: np.ndarray, rng: np.random.Generator
    ) -> Objective:
        nodes = compute_node_indices(self.classes_)
        members = [np.flatnonzero(targets == target) for target in range(len(self.classes_))]
        torch.manual_seed(self.random_state)

        def embed(classes: np.ndarray) -> torch.Tensor:
            batch = [rng.choice(members[target]) for target in classes]
            return self.network_(self._to_tensor(self._scale_windows(X[batch])))

        def loss(step: int) -> torch.Tensor:
            left = rng.integers(len(members), size=self.batch_size)
            other = (left + rng.integers(1, len(members), size=len(left))) % len(members)
            right = np.where(np.arange(len(left)) % 2, left, other)
            energy = (embed(left) - embed(right)).abs().sum(dim=2)
            same = self._to_tensor(nodes[:, left] == nodes[:, right])
            return sum(
                compute_contrastive_loss(e, s, self.q) for e, s in zip(energy.T, same, strict=True)
            )

        return Objective(loss, self.steps)


def measure_time_to_target(model: fl.HBSCMCCNN, task: fl.protocols.Task) -> tuple[float, float]:
    """Training time until the target is first met, and until it holds. Checks are not timed."""
    test, finish, elapsed = task.test.sample(100), model._finish_stage, 0.0
    model._finish_stage = lambda X, targets: None
    first, streak = math.inf, []
    start = time.perf_counter()
    for _ in model.staged_fit(task.train, task.labels, stages=model.steps // CHECK_EVERY):
        elapsed += time.perf_counter() - start
        targets = [-1 if y is None else list(model.classes_).index(y) for y in task.labels]
        finish(task.train, np.array(targets))
        streak = [*streak, elapsed] if fl.score(model, test).balanced_accuracy >= TARGET else []
        first = min([first, *streak])
        if len(streak) == CONSECUTIVE_CHECKS:
            return first, streak[0]
        start = time.perf_counter()
    return first, math.inf


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--simulated", action="store_true", help="use the flywheel, not CWRU")
    simulated = parser.parse_args().simulated
    data = fl.rigs.flywheel(n_bearings=1) if simulated else fl.protocols.load_six_class()
    variants = {
        "plain, 16 pairs": (Plain, {"precision": "float32"}),
        "plain, 32 pairs": (Plain, {"precision": "float32", "batch_size": 32}),
        "faultlib, float32": (fl.HBSCMCCNN, {"precision": "float32"}),
        "faultlib, default": (fl.HBSCMCCNN, {}),
    }
    print(f"\nTraining to {TARGET:.0%} balanced accuracy on D4 of {data}, split by time")
    print_heading(f"HB-SC-MCCNN to 99%, median of {len(SEEDS)} seeds")
    runs: dict[str, list[tuple[float, float]]] = {name: [] for name in variants}
    for seed in SEEDS:
        task = fl.protocols.table6_task(data, "D4", random_state=seed)
        for name, (model_class, settings) in variants.items():
            model = model_class(**settings, device="cpu", progress=False, random_state=seed)
            if seed == SEEDS[0]:
                model_class(**{**model.get_params(), "steps": 3}).fit(
                    task.train, task.labels
                )  # warm up
            runs[name].append(measure_time_to_target(model, task))
    for i, goal in enumerate(("first reached", f"held for {CONSECUTIVE_CHECKS} checks")):
        times = {name: [result[i] for result in results] for name, results in runs.items()}
        medians = {name: statistics.median(values) for name, values in times.items()}
        best_plain = min(seconds for name, seconds in medians.items() if name.startswith("plain"))
        print(goal)
        for name, seconds in medians.items():
            per_seed = " ".join(f"{value:.1f}" for value in times[name])
            print(
                f"  {name:<20}{seconds:>7.2f} s{best_plain / seconds:>7.1f}x sooner   ({per_seed})"
            )


if __name__ == "__main__":
    main()
