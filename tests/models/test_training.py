"""The training loop with an arbitrary torch module: initialization, seeding and global state."""

from concurrent.futures import ThreadPoolExecutor
from operator import attrgetter

import numpy as np
import pytest
import torch

import faultlib as fl
from tests.models.helpers import (
    NOISE,
    NOISE_LABELS,
    MixedLayerNetwork,
    get_random_states,
    simulate_dataset,
)


def build_model(steps=4, **parameters):
    return fl.TorchClassifier(MixedLayerNetwork, steps=steps, device="cpu", **parameters)


def fit_model(**parameters):
    return build_model(**parameters).fit(NOISE, NOISE_LABELS)


def test_fit_keeps_the_initial_weights_of_a_user_module():
    network = fit_model(steps=1, learning_rate=1e-12).network_
    for tensor, expected in [
        (network.layers[0].weight, 1),
        (network.layers[2].weight, 1),
        (network.layers[3].weight, 0.25),
        (network.gain, 1.5),
        (network.output.bias, 0.25),
    ]:
        np.testing.assert_allclose(tensor.detach(), expected)


def test_fit_depends_only_on_random_state():
    initial_states = get_random_states()
    expected = fit_model().predict_proba(NOISE)
    assert get_random_states() == initial_states
    staged = build_model()
    for _ in staged.staged_fit(NOISE, NOISE_LABELS, stages=4):
        torch.rand(3)
        staged.predict(NOISE)
    np.testing.assert_array_equal(staged.predict_proba(NOISE), expected)
    assert not np.allclose(fit_model(random_state=1).predict_proba(NOISE), expected)


def test_learning_curve_ends_at_the_score_of_a_plain_fit():
    train, test = fl.split(simulate_dataset(0, 1).windows(768))
    train, test = train[::4], test[::2]
    model = fl.HBSCMCCNN(steps=12)
    task = fl.protocols.Task(train, train.labels, test)
    curve = fl.learning_curve(model, task, seeds=[0], stages=3)
    assert curve["steps"].tolist() == [4, 8, 12]
    assert curve["accuracy"].iloc[-1] == model.fit(train, train.labels).score(test, test.labels)


def test_concurrent_fits_equal_a_serial_fit():
    with ThreadPoolExecutor(3) as pool:
        histories = list(pool.map(lambda _: fit_model().loss_history_, range(3)))
    assert histories == 3 * [fit_model().loss_history_]


@pytest.mark.skipif(not hasattr(torch.backends.cudnn, "conv"), reason="requires fp32_precision")
@pytest.mark.parametrize(("name", "precision"), [("cudnn", "tf32"), ("cudnn.conv", "ieee")])
def test_fit_preserves_user_cudnn_flags(name, precision, monkeypatch):
    backend = attrgetter(name)(torch.backends)
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    previous_precision = backend.fp32_precision
    backend.fp32_precision = precision
    try:
        assert len(fit_model().predict(NOISE)) == len(NOISE)
        assert backend.fp32_precision == precision
        assert torch.backends.cudnn.benchmark
    finally:
        backend.fp32_precision = previous_precision


@pytest.mark.parametrize("random_state", [0, None])
def test_load_model_restores_buffers_and_unregistered_random_state(random_state, tmp_path):
    model, initial_states = fit_model(random_state=random_state), get_random_states()
    model.save(tmp_path / "model")
    loaded = fl.load_model(tmp_path / "model", MixedLayerNetwork, device="cpu")
    np.testing.assert_array_equal(loaded.predict_proba(NOISE), model.predict_proba(NOISE))
    assert get_random_states() == initial_states
