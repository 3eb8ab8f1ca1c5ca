"""Write the fixtures in e42a41c/. Run it with that commit's faultlib."""

import json
import lzma
from functools import partial
from pathlib import Path

import numpy as np
import torch

import faultlib as fl

OUTPUT_DIRECTORY = Path(__file__).parent / "e42a41c"
MANIFEST = """\
file,label,fs,rpm,n_elements,element_diameter,pitch_diameter,units,bearing_id,machine,time,simulated
"""


def write_recordings():
    directory = OUTPUT_DIRECTORY / "recordings"
    directory.mkdir(parents=True)
    fault_hz = fl.Bearing(9, 7.94, 39.04).fault_hz(1800)
    rows = []
    for seed, label in enumerate(["normal", "inner", "outer"] * 2):
        x = np.random.default_rng(seed).standard_normal(8192)
        if label != "normal":
            options = {"resonance_hz": 1500 if label == "inner" else 2800, "random_state": seed}
            impacts = fl.simulate.impacts(fault_hz=fault_hz[label], fs=8192, seconds=1, **options)
            x += 1.5 * impacts.data[0]
        np.save(directory / f"{seed}.npy", np.round(1000 * x).astype(np.int16))
        cells = f"8192,1800,9,7.94,39.04,mg,b{seed},pump,2024-03-0{seed + 1},true"
        rows.append(f"{seed}.npy,{label},{cells}\n")
    (directory / "manifest.csv").write_text(MANIFEST + "".join(rows))
    return fl.load(directory)


def write_models(data):
    training = {"steps": 30, "progress": False, "precision": "float32"}
    image = {"carrier_hz": [900, 1100, 1300, 1600, 1900, 2300, 2800, 3300], "n_cyclic": 24}
    models = [
        fl.SpectrumClassifier(),
        fl.CyclicClassifier(),
        fl.WSCCNN(patch_size=8, patch_overlap=2, **image, **training),
        fl.HBSCMCCNN(**training),
        fl.SoftmaxCNN(**training),
        fl.AutoencoderClassifier(features="statistics", **training),
        fl.DeepClustering(**training),
    ]
    windows, expected = data.windows(4096), {}
    for model in models:
        model.fit(windows, windows.labels)
        # Large layers keep only their largest weights, so that the files compress.
        with torch.no_grad():
            for weights in model.network_.parameters() if hasattr(model, "network_") else ():
                if weights.numel() > 2000:
                    weights *= weights.abs() >= weights.abs().flatten().topk(1500).values[-1]
        name = type(model).__name__
        model.save(path := OUTPUT_DIRECTORY / f"{name}.safetensors")
        path.with_suffix(".safetensors.xz").write_bytes(lzma.compress(path.read_bytes()))
        path.unlink()
        expected[name] = {
            "classes": model.classes_.tolist(),
            "probabilities": model.predict_proba(windows).round(6).tolist(),
            "embedding": model.transform(windows[:1])[0, :8].astype(float).round(6).tolist(),
        }
    return expected


def write_review(data):
    windows = data.windows(1024)
    labels = fl.hide_labels(windows, missing="outer")
    review = fl.Review(
        fl.SpectrumClassifier(), windows, labels, log=OUTPUT_DIRECTORY / "labels.jsonl"
    )
    review.run()
    review.rename("new type 1", "Outer Race")
    review.accept("inner")
    review.label([5, 6], "Ball")
    review.label([7], "ball")
    review.label([12], "unlabeled")
    review.label([13], None)
    review.retrain()
    review.label([20], "cage")
    review.undo()
    review.reject("normal")
    (OUTPUT_DIRECTORY / "labels.jsonl.lock").unlink(missing_ok=True)
    exported = fl.load(review.export(OUTPUT_DIRECTORY / "export"))
    return {
        "log": {"labels": review.labels.tolist(), "authors": review.authors.tolist()},
        "export": [[rec.label, rec.bearing_id, rec.rpm, rec.fs, rec.digest] for rec in exported],
    }


def write_cell(data):
    task = partial(fl.protocols.supervised_task, data, length=512, n_train=10, n_test=5)
    grid = fl.Grid(
        {"task": task},
        {"spectrum": fl.SpectrumClassifier()},
        folder=OUTPUT_DIRECTORY / "cells",
        seeds=1,
    )
    return json.loads(grid.run(n_jobs=1).iloc[0].to_json(double_precision=15))


if __name__ == "__main__":
    data = write_recordings()
    expected = {"models": write_models(data), **write_review(data), "cell": write_cell(data)}
    (OUTPUT_DIRECTORY / "expected.json").write_text(json.dumps(expected) + "\n")
