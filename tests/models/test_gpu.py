"""Networks on a GPU: reproducibility, global random state, and agreement with the CPU."""

import numpy as np
import pytest
import torch
from sklearn.base import clone
from torch import nn

import faultlib as fl
from faultlib.models import pretraining
from tests.models.helpers import (
    SMALL_IMAGE,
    build_mlp,
    build_small_cnn,
    compute_semi_supervised_loss,
    get_random_states,
    simulate_dataset,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="requires a GPU")


class RecurrentNetwork(nn.Module):
    def __init__(self, n_channels, n_classes):
        super().__init__()
        self.frames = nn.Sequential(nn.LazyConv1d(8, 32, stride=32), nn.Dropout(0.2))
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.register_buffer("gain", torch.rand(8), persistent=False)
        self.head = nn.Linear(8, n_classes)

    def forward(self, x):
        return self.head(self.gain * self.lstm(self.frames(x).transpose(1, 2))[0].mean(dim=1))


MODELS = {
    "HB-SC-MCCNN": fl.HBSCMCCNN(),
    "HB-SC-MCCNN, float32": fl.HBSCMCCNN(precision="float32", channels=[0]),
    "HB-SC-MCCNN, softmax": fl.HBSCMCCNN(loss="cross-entropy"),
    "softmax CNN": fl.SoftmaxCNN(),
    "autoencoder": fl.AutoencoderClassifier(),
    "deep clustering": fl.DeepClustering(),
    "WSC-CNN": fl.WSCCNN(),
    "WSC-CNN, orders": fl.WSCCNN(orders=True, patch_size=None, optimizer="sgd"),
    "custom": fl.TorchClassifier(build_small_cnn),
    "custom, recurrent": fl.TorchClassifier(RecurrentNetwork),
    "custom, contrastive": fl.TorchClassifier(
        build_small_cnn, loss="contrastive", precision="bfloat16"
    ),
    "custom, class weights": fl.TorchClassifier(
        build_small_cnn, loss=nn.CrossEntropyLoss(torch.ones(4))
    ),
    "custom, semi-supervised": fl.TorchClassifier(
        build_mlp, input="orders", loss=compute_semi_supervised_loss, **SMALL_IMAGE
    ),
}


@pytest.fixture(scope="module")
def train_test():
    data = simulate_dataset(0, 1)
    for index, recording in enumerate(data):
        recording.rpm = np.linspace(1700, 1900, recording.data.shape[1]) if index % 2 else 1800
    return fl.split(data.windows(768, hop=1500))


@pytest.mark.parametrize("orders", [False, True])
def test_wsc_on_gpu_matches_cpu(orders, train_test):
    expected, actual = (
        fl.wsc(train_test[1], orders=orders, device=device).values for device in ("cpu", "auto")
    )
    np.testing.assert_allclose(actual, expected, atol=1e-4 * expected.max())


@pytest.mark.parametrize("name", MODELS)
def test_fit_is_reproducible_and_loads_on_either_device(name, train_test, tmp_path):
    train, test = train_test
    labels = fl.hide_labels(train, keep=0.8)
    model = clone(MODELS[name]).set_params(steps=30)
    initial_states = get_random_states(), torch.cuda.get_rng_state().tolist()
    first, second = (clone(model).fit(train, labels) for _ in range(2))
    assert next(first.network_.parameters()).is_cuda
    assert first.loss_history_ == second.loss_history_
    first.save(tmp_path / "model")
    for device in ("cpu", "cuda:0"):
        loaded = fl.load_model(tmp_path / "model", getattr(model, "build", None), device=device)
        np.testing.assert_allclose(loaded.predict_proba(test), first.predict_proba(test), atol=2e-3)
        np.testing.assert_allclose(loaded.transform(test), first.transform(test), 1e-2, 1e-2)
        assert next(loaded.network_.parameters()).device == torch.device(device)
    assert (get_random_states(), torch.cuda.get_rng_state().tolist()) == initial_states


def test_pretraining_is_reproducible():
    examples = pretraining.simulate_examples(16, n_jobs=1)
    first, second = (pretraining.train_network(examples, steps=5, device="cuda") for _ in range(2))
    np.testing.assert_equal(first, second)
