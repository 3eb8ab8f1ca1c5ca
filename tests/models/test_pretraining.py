"""CyclicNet's input features, shipped weights and pre-training."""

import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
import torch

import faultlib as fl
from faultlib.datasets.machines import NUISANCES, simulate_training_example
from faultlib.models import pretraining
from faultlib.models.network import (
    WEIGHT_SHAPES,
    WEIGHTS_PATH,
    load_pretrained_weights,
    run_network,
)
from faultlib.spectra.features import (
    N_NETWORK_FEATURES,
    compute_engineered_features,
    compute_network_features,
)


def test_shipped_weights_are_small_and_match_the_layers():
    assert WEIGHTS_PATH.stat().st_size < 2e6
    assert {name: array.shape for name, array in load_pretrained_weights().items()} == WEIGHT_SHAPES


def test_features_equal_those_of_model_format_2():
    """Compare random projections of the features. Other values require a new model format."""
    rng, time = np.random.default_rng(0), np.arange(12_000) / 12_000
    bursts = np.exp(6 * (np.cos(2 * np.pi * 107.3 * time) - 1))
    x = rng.standard_normal(12_000) * (1 + 3 * bursts) + np.sin(2 * np.pi * 29.9 * time)
    arguments = x.astype(np.float32)[None, None], 12_000, 30.0, [fl.Bearing(9, 7.94, 39.04)]
    for features, expected in (
        (compute_network_features(*arguments)[0], [-19.897, 23.47, -34.829]),
        (compute_engineered_features(*arguments, None), [-27.302, 42.612, -46.737]),
    ):
        projections = rng.standard_normal((3, features.size)) @ features.ravel()
        np.testing.assert_allclose(projections, expected, atol=0.01)


def test_network_gives_the_same_outputs_in_numpy_and_torch():
    features = np.random.default_rng(0).standard_normal(
        (3, 4, 5, N_NETWORK_FEATURES), dtype=np.float32
    )
    weights = load_pretrained_weights()
    tensors = {name: torch.tensor(array) for name, array in weights.items()}
    torch_outputs = run_network(tensors, torch.tensor(features), torch)
    for array, tensor in zip(run_network(weights, features), torch_outputs, strict=True):
        np.testing.assert_allclose(array, tensor.numpy(), rtol=1e-3, atol=1e-3)


def test_simulator_generates_nuisances_with_and_without_a_fault():
    examples = [simulate_training_example(np.random.default_rng([7, i])) for i in range(150)]
    faulty = np.array([example.faults.max() > 0.5 for example in examples])
    nuisances = np.array([example.nuisances for example in examples])
    assert all(np.isfinite(example.x).all() for example in examples)
    wrong_speed = nuisances[:, list(NUISANCES).index("wrong speed")]
    assert wrong_speed.any()
    assert not faulty[wrong_speed].any()
    assert nuisances[faulty, :3].any(axis=0).all()
    assert nuisances[~faulty, :3].any(axis=0).all()


def test_pretraining_converges_and_the_command_reproduces_it(tmp_path):
    examples, initial_state = pretraining.simulate_examples(60, n_jobs=1), torch.get_rng_state()
    weights = pretraining.train_network(examples, steps=150)
    assert torch.equal(initial_state, torch.get_rng_state())
    logits = run_network(weights, examples.features.astype(np.float32)).parts
    assert np.mean((logits > 0) == (examples.faults > 0.5)) > 0.95
    command = [sys.executable, "-m", "faultlib.models.pretraining", "--out", tmp_path / "weights"]
    subprocess.run([*command, "--examples", "60", "--steps", "150", "--jobs", "1"], check=True)
    np.testing.assert_equal(safetensors.numpy.load_file(tmp_path / "weights"), weights)


@pytest.mark.parametrize(("flag", "value"), [("device", "abacus"), ("jobs", "0"), ("out", ".")])
def test_command_rejects_invalid_option_without_writing(flag, value, monkeypatch, capsys, tmp_path):
    options = ["--out", str(tmp_path / "weights.safetensors"), "--examples", "1", "--steps", "1"]
    monkeypatch.setattr(sys, "argv", ["pretraining", *options, f"--{flag}", value])
    with pytest.raises(SystemExit):
        pretraining.main()
    # The usage text before the error lists every flag.
    _, _, error = capsys.readouterr().err.partition("error:")
    assert flag in error
    assert not any(tmp_path.iterdir())
