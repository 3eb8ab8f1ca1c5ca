"""Data and networks that several model test files use."""

import lzma
import random
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.nn import functional

import faultlib as fl

# The fault frequency and resonance of each faulty class, in Hz.
FAULT_AND_RESONANCE_HZ = {
    "damage/inner": (160, 2000),
    "damage/outer": (90, 3000),
    "rub": (40, 4500),
}
SMALL_IMAGE = {"carrier_hz": np.geomspace(1000, 5000, 12), "n_cyclic": 16}
# Minimal input for tests that do not depend on accuracy.
NOISE = np.random.default_rng(0).standard_normal((12, 2, 32))
NOISE_LABELS = ["normal", "inner"] * 6


def simulate_dataset(*seeds, rpm=None):
    """Return one two-channel recording per class and seed. Faults are on channel "a" only."""
    recordings = []
    for seed in seeds:
        rng = np.random.default_rng(seed)
        for label in ["normal", *FAULT_AND_RESONANCE_HZ]:
            x = rng.standard_normal((2, 24_000))
            if label != "normal":
                fault_hz, resonance_hz = FAULT_AND_RESONANCE_HZ[label]
                impacts = fl.simulate.impacts(
                    fault_hz=fault_hz, resonance_hz=resonance_hz, random_state=seed
                )
                x[0] += 2 * impacts.data[0]
            metadata = {"label": label, "bearing_id": f"{label}{seed}", "channels": ["a", "b"]}
            recordings.append(fl.Recording(x, 12_000, rpm=rpm, **metadata))
    return fl.Dataset(recordings)


def read_format_1_model(class_name):
    """Return the content of a model file that release e42a41c wrote."""
    directory = Path(__file__).parents[1] / "released" / "e42a41c"
    return lzma.decompress((directory / f"{class_name}.safetensors.xz").read_bytes())


def get_random_states():
    """Return the states of the global generators of numpy, Python and torch."""
    _, key, *position = np.random.get_state()  # noqa: NPY002
    return key.tolist(), position, random.getstate(), torch.get_rng_state().tolist()


def get_class_name(model):
    return type(model).__name__


def build_small_cnn(n_channels, n_classes, activation=nn.ReLU, width=16):
    return nn.Sequential(
        nn.Conv1d(n_channels, width, 16, stride=4),
        nn.BatchNorm1d(width),
        activation(),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(width, n_classes),
    )


def build_mlp(n_channels, n_classes):
    return nn.Sequential(nn.Flatten(), nn.LazyLinear(24), nn.ReLU(), nn.Linear(24, n_classes))


def compute_semi_supervised_loss(logits, targets, batch):
    """Return the cross-entropy plus an entropy penalty on the unlabeled windows."""
    probabilities = batch.network(batch.unlabeled).softmax(dim=1)
    entropy = torch.special.entr(probabilities).sum(1).mean()
    return functional.cross_entropy(logits, targets) + 0.1 * entropy


class MixedLayerNetwork(nn.Module):
    """Has many layer types, custom initial values, random buffers and a stochastic output."""

    def __init__(self, n_channels, n_classes):
        super().__init__()
        self.layers = nn.Sequential(
            nn.BatchNorm1d(n_channels),
            nn.LazyLinear(8),
            nn.LayerNorm(8),
            nn.PReLU(),
            nn.Dropout(0.3),
        )
        self.positional_embedding = nn.Embedding(n_channels, 8)
        self.attention = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True)
        self.lstm = nn.LSTM(8, 8, batch_first=True)
        self.gain = nn.Parameter(torch.full((8,), 1.5))
        self.register_buffer("shift", torch.rand(8))
        self.register_buffer("mixing", torch.randn(8, 8), persistent=False)
        self.register_buffer("drift", torch.zeros(()), persistent=False)
        self.unregistered = torch.rand(8) * random.random() * np.random.random()  # noqa: NPY002
        self.output = nn.Linear(8, n_classes)
        nn.init.constant_(self.output.bias, 0.25)

    def forward(self, x):
        if self.training:
            self.drift += 0.1
        x = self.attention(self.layers(x) + self.positional_embedding.weight)
        x = self.lstm(x)[0][:, -1].float() * self.gain + self.shift + self.unregistered + self.drift
        return self.output(x @ self.mixing + 0.01 * torch.randn_like(x))
