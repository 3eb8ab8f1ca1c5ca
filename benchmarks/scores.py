"""Scores on bearings and rigs that a model has not seen."""

import argparse
import tempfile

import numpy as np
import pandas as pd
from scipy import signal, stats
from scipy.spatial.distance import cdist
from sklearn.ensemble import RandomForestClassifier
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import RidgeClassifierCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from timing import PEER_PYTHON, run_peer

import faultlib as fl
from faultlib.experiments.protocols import build_other_rig_task, load_cwru_sensor_windows


def create_lookup_transformer(windows, features):
    """Return a transformer of precomputed features, each of which depends on one window only."""
    table = {}
    for part, rows in zip(windows, features, strict=True):
        table |= dict(zip(zip(part.each("name"), part.start, strict=True), rows, strict=True))
    return FunctionTransformer(
        lambda X: np.array([table[key] for key in zip(X.each("name"), X.start, strict=True)])
    )


def compute_forest_features(windows, scaled=False):
    """Vieira et al.'s: five statistics, and envelope peaks at five harmonics of each fault."""
    x = windows.data[:, 0].astype(float)
    x = stats.zscore(x, axis=1) if scaled else x
    rms = np.sqrt((x**2).mean(axis=1))
    moments = [rms, np.ptp(x, axis=1), stats.kurtosis(x, axis=1), stats.skew(x, axis=1)]
    spectra = np.abs(np.fft.rfft(np.abs(signal.hilbert(x)))) / x.shape[1]
    hz = np.fft.rfftfreq(x.shape[1], 1 / windows.fs)
    peaks = [
        [
            spectrum[np.abs(hz - line) <= max(0.02 * line, hz[1])].max()
            for part in ("outer", "inner", "ball")
            for line in bearing.fault_hz(rpm)[part] * np.arange(1, 6)
        ]
        for spectrum, rpm, (bearing,) in zip(
            spectra, windows.each("rpm"), windows.each("bearings"), strict=True
        )
    ]
    return np.column_stack([*moments, np.abs(x).max(axis=1) / rms, peaks])


def compute_minirocket_features(windows):
    """Its biases are set on the two 48 kHz records, which no protocol here tests."""
    held_out = fl.load("cwru", files=["97.mat", "174.mat"]).windows(seconds=1, fs=12_000).data
    arrays = (
        held_out.reshape(-1, 1, held_out.shape[2]),
        np.concatenate([part.data for part in windows]),
    )
    with tempfile.TemporaryDirectory() as directory:
        run_peer("features", *(stats.zscore(x, axis=2) for x in arrays), f"{directory}/out.npy")
        return np.split(np.load(f"{directory}/out.npy"), [len(windows[0])])


def score_models(draws):
    windows = load_cwru_sensor_windows(), build_other_rig_task().test
    models = {
        "CyclicNet": fl.CyclicNet(),
        "CyclicClassifier": fl.CyclicClassifier(),
        "published forest": make_pipeline(
            create_lookup_transformer(windows, map(compute_forest_features, windows)),
            RandomForestClassifier(random_state=0),
        ),
        "the same, level-free": make_pipeline(
            create_lookup_transformer(
                windows, [compute_forest_features(part, scaled=True) for part in windows]
            ),
            RandomForestClassifier(random_state=0),
        ),
        "power spectrum": fl.SpectrumClassifier(),
    }
    if PEER_PYTHON.exists():
        models["MiniRocket"] = make_pipeline(
            create_lookup_transformer(windows, compute_minirocket_features(windows)),
            StandardScaler(),
            RidgeClassifierCV(alphas=np.logspace(-3, 3, 10)),
        )
    else:
        print(f"No MiniRocket row: {PEER_PYTHON} is missing; make scores sets it up.")
    for protocol, count, goal in (("unseen-bearing", draws, 0.97), ("other-rig", 1, 0.99)):
        rows = {k: fl.evaluate(v, protocol, draws=count).as_row() for k, v in models.items()}
        print(f"\n{protocol} (goal {goal}); low and high bound a 95% interval over bearings")
        print(pd.DataFrame.from_dict(rows, orient="index").round(3).to_string(), flush=True)
    task = build_other_rig_task(fs=51_200)
    for name in ("CyclicNet", "CyclicClassifier"):
        score = fl.score(task.fit(models[name]), task.test)
        print(f"{name}, with HIT-SM left at 51.2 kHz: {score}")


def score_neighbors(model):
    """The fraction of windows whose nearest neighbour on another CWRU bearing has the same fault.

    First for CWRU's own windows, then for HIT-SM's.
    """
    signals, other = load_cwru_sensor_windows(), build_other_rig_task().test
    cwru, other = (part[part.labels != "normal"] for part in (signals, other))
    points, ids = model.transform(cwru), cwru.each("bearing_id")
    within = cdist(points, points, "cityblock")
    within[ids[:, None] == ids] = np.inf
    across = cdist(model.transform(other), points, "cityblock")
    return (
        np.mean(cwru.labels[within.argmin(axis=1)] == cwru.labels),
        np.mean(cwru.labels[across.argmin(axis=1)] == other.labels),
    )


def score_unlabeled_auroc(net):
    """The unseen-bearing protocol, for a model that is never fitted."""
    return fl.evaluate(FrozenEstimator(net), "unseen-bearing").mean


def score_embeddings():
    print("\nNearest neighbour on another bearing, and on another rig (goals 0.90 and 0.98)")
    net, signals = fl.CyclicNet.pretrained(), load_cwru_sensor_windows()
    # The baseline's embedding does not depend on its labels.
    baseline = fl.CyclicClassifier().fit(signals, ["normal"] * len(signals))
    for name, model in (("CyclicNet, with no labels", net), ("CyclicClassifier", baseline)):
        print("  {}: {:.3f}, {:.3f}".format(name, *score_neighbors(model)))
    print(f"unseen-bearing AUROC with no labels (goal 0.93): {score_unlabeled_auroc(net):.3f}")
    print("HIT-SM with no labels:", fl.score(net, build_other_rig_task(fs=51_200).test), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=50, help="draws of unseen-bearing")
    score_embeddings()
    score_models(parser.parse_args().draws)
