"""Pre-training of `CyclicNet` on simulated machines. `make pretrain` runs this module."""

import argparse
import sys
import time
from pathlib import Path
from typing import NamedTuple

import joblib
import numpy as np
import safetensors.numpy
import torch
from torch import nn
from torch.nn import functional
from tqdm import tqdm

from faultlib.core.files import write_atomically
from faultlib.core.runtime import select_device
from faultlib.core.validation import InputError, validate_integer
from faultlib.datasets.machines import simulate_training_example
from faultlib.models.hbsc import compute_contrastive_loss
from faultlib.models.network import WEIGHT_SHAPES, WEIGHTS_PATH, NetworkOutputs, run_network
from faultlib.models.training import (
    Objective,
    build_cosine_schedule,
    run_optimizer,
    should_use_bfloat16,
    use_single_thread,
)
from faultlib.spectra.features import compute_network_features

# The training budget and optimizer parameters of the shipped weights.
_DEFAULT_EXAMPLE_COUNT = 240_000
_DEFAULT_STEP_COUNT = 24_000
_BATCH_SIZE = 128
_LEARNING_RATE = 3e-3
_WEIGHT_DECAY = 0.1
_WARMUP_STEP_COUNT = 200
# Noise is added to the features, so that the network does not rely on the simulator's precision.
_FEATURE_NOISE_STD = 0.2
# The Q of the contrastive loss, which is about the L1 distance between different faults.
_Q = 10.0
# The contrastive terms reach 2 Q, and would dominate the cross-entropy at a weight of 1.
_CONTRASTIVE_WEIGHT = 0.1
# The shallow branch's targets follow from the deep branch's, so its losses have lower weights.
_COARSE_ENTROPY_WEIGHT = 1 / 2
_COARSE_CONTRASTIVE_WEIGHT = 1 / 3


class PretrainingSet(NamedTuple):
    """The network's inputs and targets for simulated machines.

    Attributes
    ----------
    features : float16 array, (machine, part, candidate, feature)
        From `faultlib.spectra.features.extract_network_features`.
    faults : array, (machine, part)
        Soft labels, from 0 to 1.
    nuisances : bool array, (machine, nuisance)
        Which of `faultlib.datasets.machines.NUISANCES` each machine has.
    """

    features: np.ndarray
    faults: np.ndarray
    nuisances: np.ndarray


def simulate_examples(count: int, *, random_state: int = 0, n_jobs: int = -1) -> PretrainingSet:
    """Simulate random machines, and compute the network's input for each.

    Parameters
    ----------
    count : int
        The number of machines. Each takes 7 kB of memory.
    random_state : int
        A machine depends only on this seed and its index, not on ``n_jobs``.
    n_jobs : int
        The number of worker processes, as in joblib: -1 is one per core.

    Returns
    -------
    PretrainingSet
    """
    indices = range(validate_integer("count", count))
    tasks = (joblib.delayed(_simulate_example)(random_state, index) for index in indices)
    examples = joblib.Parallel(n_jobs, return_as="generator")(tasks)
    progress = tqdm(examples, "Simulating", count, file=sys.stdout, delay=3, mininterval=30)
    features, faults, nuisances = zip(*progress, strict=True)
    return PretrainingSet(np.array(features), np.array(faults, np.float32), np.array(nuisances))


def _simulate_example(seed: int, index: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return one machine's row of each field of a `PretrainingSet`."""
    machine = simulate_training_example(np.random.default_rng([seed, index]))
    # The simulator's time unit is one sample, so the sample rate is 1.
    network_input, _ = compute_network_features(
        machine.x[None, None], 1.0, machine.stated_speed, [machine.bearing]
    )
    return network_input[0].astype(np.float16), machine.faults, machine.nuisances


def train_network(
    examples: PretrainingSet,
    *,
    steps: int = _DEFAULT_STEP_COUNT,
    contrastive_weight: float = _CONTRASTIVE_WEIGHT,
    random_state: int = 0,
    device: str = "auto",
) -> dict[str, np.ndarray]:
    """Train the network from random initial weights.

    Parameters
    ----------
    examples : PretrainingSet
        From `simulate_examples`. The entire set is copied to the device.
    steps : int
        The number of batches of 128 machines.
    contrastive_weight : float
        The weight of the contrastive loss relative to the cross-entropy.
    random_state : int
        The same seed gives the same weights on the same machine and device.
    device : str
        A torch device name; "auto" selects a GPU if one is available.

    Returns
    -------
    dict of float32 arrays
        The weights for `faultlib.models.network.run_network`.
    """
    torch_device = select_device(device)
    features = torch.from_numpy(examples.features).to(torch_device)
    faults = torch.from_numpy(examples.faults).to(torch_device)
    weights = _initialize_weights(random_state).to(torch_device)

    def compute_loss(step: int) -> torch.Tensor:
        batch = torch.randint(len(features), (_BATCH_SIZE,), device=torch_device)
        x = features[batch].float()
        # All candidates of a part get the same noise, so that pooling cannot average it out.
        x += _FEATURE_NOISE_STD * torch.randn_like(x[:, :, :1])
        outputs = run_network(dict(weights), x, torch)
        return _compute_total_loss(outputs, faults[batch], contrastive_weight)

    optimizer = torch.optim.AdamW(
        weights.parameters(), _LEARNING_RATE, weight_decay=_WEIGHT_DECAY, fused=True
    )
    losses = run_optimizer(
        weights,
        Objective(compute_loss, validate_integer("steps", steps)),
        optimizer,
        build_cosine_schedule(steps, _WARMUP_STEP_COUNT),
        seed=random_state,
        use_bfloat16=should_use_bfloat16("auto", torch_device),
        progress_title="Training",
    )
    with use_single_thread():
        for _ in losses:
            pass
    return {name: tensor.detach().cpu().numpy() for name, tensor in weights.items()}


def _initialize_weights(seed: int) -> nn.ParameterDict:
    """Return Gaussian weights with a variance of 1 / fan-in."""
    generator = torch.Generator().manual_seed(seed)
    weights = {
        name: torch.randn(shape, generator=generator) / shape[0] ** 0.5
        for name, shape in WEIGHT_SHAPES.items()
    }
    return nn.ParameterDict(weights)


def _compute_total_loss(
    outputs: NetworkOutputs, faults: torch.Tensor, contrastive_weight: float
) -> torch.Tensor:
    """Return the weighted sum of both branches' cross-entropies and contrastive losses."""
    parts, faulty, coarse, fine = (output.float() for output in outputs)
    any_fault = 1 - (1 - faults).prod(dim=1, keepdim=True)
    cross_entropy = functional.binary_cross_entropy_with_logits
    fine_entropy = faults.shape[1] * cross_entropy(parts, faults)
    coarse_entropy = _COARSE_ENTROPY_WEIGHT * cross_entropy(faulty, any_fault[:, 0])
    fine_contrastive = _compute_soft_pairs_loss(fine, faults)
    coarse_contrastive = _COARSE_CONTRASTIVE_WEIGHT * _compute_soft_pairs_loss(coarse, any_fault)
    contrastive = coarse_contrastive + fine_contrastive
    return fine_entropy + coarse_entropy + contrastive_weight * contrastive


def _compute_soft_pairs_loss(embedding: torch.Tensor, faults: torch.Tensor) -> torch.Tensor:
    """Return the contrastive loss over all pairs. Y is the probability that their labels agree."""
    first, second = faults[:, None], faults[None]
    same = (first * second + (1 - first) * (1 - second)).prod(dim=2)
    return compute_contrastive_loss(torch.cdist(embedding, embedding, p=1), same, _Q)


def main() -> None:
    """Simulate the examples, train the network, and write its weights."""
    parser = argparse.ArgumentParser(description="Pre-train CyclicNet on simulated machines.")
    parser.add_argument("--out", type=Path, default=WEIGHTS_PATH, help="default: the shipped file")
    parser.add_argument(
        "--examples", type=int, default=_DEFAULT_EXAMPLE_COUNT, help="number of simulated machines"
    )
    parser.add_argument("--steps", type=int, default=_DEFAULT_STEP_COUNT, help="number of batches")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--jobs", type=int, default=-1, help="worker count; default: one per core")
    parser.add_argument("--device", default="auto", help="default: a GPU if one is available")
    options = parser.parse_args()

    # Validate all options before the long simulation.
    try:
        device = select_device(options.device)
        validate_integer("--examples", options.examples)
        validate_integer("--steps", options.steps)
        validate_integer("--seed", options.seed, 0)
    except InputError as error:
        parser.error(str(error))
    if options.jobs == 0:
        parser.error("--jobs is 0; pass a number of workers, or -1 for one per core.")
    if options.out.is_dir():
        parser.error(f"--out is the directory {options.out}; pass a file path.")

    with write_atomically(options.out) as temporary_path:
        temporary_path.touch()  # fails now if the output directory is not writable
        start = time.perf_counter()
        examples = simulate_examples(
            options.examples, random_state=options.seed, n_jobs=options.jobs
        )
        seconds = time.perf_counter() - start
        print(f"Simulated {options.examples:,} machines in {seconds:.0f} s", flush=True)
        start = time.perf_counter()
        weights = train_network(
            examples, steps=options.steps, random_state=options.seed, device=str(device)
        )
        print(f"Trained on {device} in {time.perf_counter() - start:.0f} s")
        temporary_path.write_bytes(safetensors.numpy.save(weights))
    print(f"Wrote {options.out}")


if __name__ == "__main__":
    main()
