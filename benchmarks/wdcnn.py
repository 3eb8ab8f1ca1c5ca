"""A WDCNN-style network as a baseline, beside the built-in models, on bearings it has not seen."""

import argparse
import time

import joblib
from torch import nn

import faultlib as fl
from faultlib.models.training import use_single_thread

PROTOCOLS = ("unseen-bearing", "other-rig")


def build_block(inputs, outputs, kernel=3, stride=1):
    convolution = nn.Conv1d(inputs, outputs, kernel, stride, padding=kernel // 2)
    return nn.Sequential(convolution, nn.BatchNorm1d(outputs), nn.ReLU(), nn.MaxPool1d(2))


def build_wdcnn(n_channels, n_classes):
    """The network of docs/own-network.md: one wide first kernel, then small ones."""
    wide = build_block(n_channels, 16, kernel=64, stride=16)
    narrow = build_block(16, 32), build_block(32, 64), build_block(64, 64), build_block(64, 64)
    head = nn.Linear(64, 100), nn.BatchNorm1d(100), nn.ReLU(), nn.Linear(100, n_classes)
    return nn.Sequential(wide, *narrow, nn.AdaptiveAvgPool1d(1), nn.Flatten(), *head)


def evaluate_model(model, protocol, draws):
    with use_single_thread():
        return fl.evaluate(model, protocol, draws=draws if protocol == "unseen-bearing" else None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--jobs", type=int, default=-1)
    parser.add_argument("--draws", type=int, default=50, help="of unseen-bearing; 2 fits each")
    parser.add_argument("--steps", type=int, default=400)
    options = parser.parse_args()
    settings = {"steps": options.steps, "device": options.device, "progress": False}
    models = {
        "WDCNN": fl.TorchClassifier(build_wdcnn, **settings),
        "WDCNN, contrastive": fl.TorchClassifier(build_wdcnn, loss="contrastive", **settings),
        "SpectrumClassifier": fl.SpectrumClassifier(),
        "CyclicNet": fl.CyclicNet(),
    }
    start = time.perf_counter()
    cells = [(protocol, name) for protocol in PROTOCOLS for name in models]
    jobs = (joblib.delayed(evaluate_model)(models[name], p, options.draws) for p, name in cells)
    scores = dict(zip(cells, joblib.Parallel(options.jobs)(jobs), strict=True))
    for cell, score in scores.items():
        print(cell[1], score)
    print(f"{time.perf_counter() - start:.0f} s on {options.device}")


if __name__ == "__main__":
    main()
