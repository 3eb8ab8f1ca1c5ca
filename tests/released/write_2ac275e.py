"""Write the fixtures in 2ac275e/. Run it with that commit's faultlib."""

import json
import lzma
from functools import partial
from pathlib import Path

import torch
from torch import nn

import faultlib as fl

OUTPUT_DIRECTORY = Path(__file__).parent / "2ac275e"
RECORDINGS_DIRECTORY = Path(__file__).parent / "e42a41c" / "recordings"


def build_network(n_channels, n_classes):
    convolution = nn.Conv1d(n_channels, 8, 16, stride=4)
    pooling = nn.AdaptiveMaxPool1d(1)
    return nn.Sequential(convolution, pooling, nn.Flatten(), nn.Linear(8, n_classes))


def prune_weights(network):
    """Keep the 1,500 largest weights of each large layer, so that the file compresses."""
    with torch.no_grad():
        for weights in network.parameters():
            if weights.numel() > 2000:
                weights *= weights.abs() >= weights.abs().flatten().topk(1500).values[-1]


def write_models(dataset):
    training = {"steps": 30, "progress": False, "precision": "float32"}
    image = {"carrier_hz": [900, 1100, 1300, 1600, 1900, 2300, 2800, 3300], "n_cyclic": 24}
    models = [
        fl.SpectrumClassifier(),
        fl.CyclicClassifier(),
        fl.CyclicNet(),
        fl.WSCCNN(patch_size=8, patch_overlap=2, **image, **training),
        fl.HBSCMCCNN(**training),
        fl.SoftmaxCNN(**training),
        fl.AutoencoderClassifier(features="statistics", **training),
        fl.DeepClustering(**training),
        fl.TorchClassifier(build_network, **training),
    ]
    windows, expected = dataset.windows(4096), {}
    for model in models:
        model.fit(windows, windows.labels)
        if isinstance(getattr(model, "network_", None), nn.Module):
            prune_weights(model.network_)
        name = type(model).__name__
        path = OUTPUT_DIRECTORY / f"{name}.safetensors"
        model.save(path)
        path.with_suffix(".safetensors.xz").write_bytes(lzma.compress(path.read_bytes()))
        path.unlink()
        expected[name] = {
            "classes": model.classes_.tolist(),
            "probabilities": model.predict_proba(windows).round(6).tolist(),
            "embedding": model.transform(windows[:1])[0, :8].astype(float).round(6).tolist(),
        }
    return expected


def write_review(dataset):
    windows = dataset.windows(1024)
    labels = fl.hide_labels(windows, missing="outer")
    log_path = OUTPUT_DIRECTORY / "labels.jsonl"
    review = fl.Review(fl.SpectrumClassifier(), windows, labels, log=log_path)
    review.run()
    review.rename("new type 1", "Outer Race")
    review.accept("inner")
    review.label([5, 6], "Ball")
    review.label([12], "unlabeled")
    review.label_recording(4, "spall", start=0.5, overwrite=True)
    review.retrain()
    review.label([20], "cage")
    review.undo()
    review.reject("normal")
    expected = {"log": {"labels": review.labels.tolist(), "authors": review.authors.tolist()}}
    for name, copy in [("export", False), ("export_copy", True)]:
        exported = fl.load(review.export(OUTPUT_DIRECTORY / name, copy=copy))
        expected[name] = [
            [rec.label, rec.bearing_id, rec.rpm, rec.fs, rec.digest] for rec in exported
        ]
    log_path.with_suffix(".jsonl.lock").unlink(missing_ok=True)
    return expected


def write_cell(dataset):
    task = partial(fl.protocols.supervised_task, dataset, length=512, n_train=10, n_test=5)
    models = {"spectrum": fl.SpectrumClassifier()}
    grid = fl.Grid({"task": task}, models, folder=OUTPUT_DIRECTORY / "cells", seeds=1)
    return json.loads(grid.run(n_jobs=1).iloc[0].to_json(double_precision=15))


if __name__ == "__main__":
    dataset = fl.load(RECORDINGS_DIRECTORY)
    expected = {"models": write_models(dataset), **write_review(dataset)}
    expected["cell"] = write_cell(dataset)
    (OUTPUT_DIRECTORY / "expected.json").write_text(json.dumps(expected) + "\n")
