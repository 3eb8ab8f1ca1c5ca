"""Windows, patches, each model's fit and predict, a relabeling step and t-SNE."""

from functools import partial

import numpy as np
import torch
from timing import measure_resources, print_heading, print_timing, run_peer

import faultlib as fl

NETWORKS = fl.HBSCMCCNN, fl.WSCCNN, fl.SoftmaxCNN, fl.AutoencoderClassifier, fl.DeepClustering


def simulate_windows(count: int, channels: int, length: int, seed: int = 0) -> fl.Windows:
    """Return windows of new recordings, whose features are not cached. Extra channels are noise."""
    rig = fl.rigs.planetary(n_bearings=2, random_state=seed)
    recordings = []
    for i, rec in enumerate(rig):
        noise = np.random.default_rng([seed, i]).standard_normal((channels - 1, rec.data.shape[1]))
        metadata = {"rpm": rec.rpm, "bearing": rec.bearing, "label": rec.label}
        recordings.append(fl.Recording(np.vstack([rec.data, noise]), rec.fs, **metadata))
    hop = (rig[0].data.shape[1] - length) * len(rig) // count
    return fl.Dataset(recordings).windows(length, hop)[:count]


def time_windowing() -> None:
    for channels, samples in ((1, 120_011), (8, 12_000_017)):
        x = np.random.default_rng(0).standard_normal((channels, samples), dtype=np.float32)
        data, size = fl.Dataset(fl.Recording(x, 48_000)), f"{channels} x {samples:,}"
        windows = data.windows(1021, hop=64)
        print_timing(
            f"{size}: {len(windows):,} overlapping windows", partial(data.windows, 1021, hop=64)
        )
        print_timing(f"{size}: fl.split", partial(fl.split, windows))
        print_timing(
            f"{size}: the samples of {len(windows[::16]):,}", partial(np.asarray, windows[::16])
        )
        print_timing(f"{size}: windows at 12 kHz", partial(data.windows, fs=12_000))
        print_timing(f"{size}: fl.check", partial(fl.check, data))
    for count, channels in ((1, 1), (100, 8)):
        spec = fl.wsc(simulate_windows(count, channels, 7681))
        print_timing(f"patches of a spectrum {spec.values.shape}", spec.patches)


def time_once(name: str, call: partial) -> float:
    with measure_resources() as run:
        call()
    print(f"  {name:<52}{1e3 * run['seconds']:>10.0f} ms{run['mb']:>7.0f} MB", flush=True)
    return run["seconds"]


def compare_with_minirocket(count: int, channels: int, length: int) -> None:
    print_heading(f"{count:,} windows of {channels} x {length:,}")
    train, test = (simulate_windows(count, channels, length, seed) for seed in (1, 2))
    arrays = train.data, train.labels.astype(str), test.data
    peer = run_peer("minirocket", *arrays, torch.get_num_threads())
    for model in (fl.CyclicNet(), fl.CyclicClassifier()):
        train, test = (simulate_windows(count, channels, length, seed) for seed in (1, 2))
        name = type(model).__name__
        seconds = [time_once(f"{name}.fit", partial(model.fit, train, train.labels))]
        seconds.append(time_once(f"{name}.predict", partial(model.predict, test)))
        if peer:
            fit, predict = np.divide(peer, seconds)
            print(f"    aeon's MiniRocket takes {fit:.1f} and {predict:.1f} times as long")


def time_models(count: int, channels: int) -> None:
    print_heading(f"Default settings, {count:,} windows of {channels} x 1,021 (WSC-CNN: 7,681)")
    for model_class in (fl.SpectrumClassifier, *NETWORKS):
        length = 7681 if model_class is fl.WSCCNN else 1021
        train, test = (simulate_windows(count, channels, length, seed) for seed in (1, 2))
        model = model_class(progress=False) if model_class in NETWORKS else model_class()
        time_once(f"{model_class.__name__}.fit", partial(model.fit, train, train.labels))
        time_once(f"{model_class.__name__}.predict", partial(model.predict, test))


def time_relabeling(count: int, channels: int) -> None:
    print_heading(f"With CyclicClassifier, {count:,} windows of {channels} x 7,681")
    train, loops = simulate_windows(count, channels, 7681), []
    start = partial(fl.Relabeling, fl.CyclicClassifier(), train, fl.hide_labels(train, missing=1))
    time_once("fl.Relabeling: first fit and grouping", partial(lambda: loops.append(start())))
    time_once("a step, with retraining", partial(loops[0].step))
    time_once("fl.tsne", partial(fl.tsne, loops[0].model, train))


if __name__ == "__main__":
    warmup_windows = simulate_windows(40, 1, 7681)
    fl.tsne(fl.CyclicClassifier().fit(warmup_windows, warmup_windows.labels), warmup_windows)
    fl.CyclicNet().fit(warmup_windows, warmup_windows.labels)
    fl.HBSCMCCNN(steps=2).fit(warmup_windows, warmup_windows.labels)
    print_heading("Windows and patches")
    time_windowing()
    for case in ((100, 1, 12_007), (1000, 1, 12_000), (200, 8, 12_007), (2000, 1, 2053)):
        compare_with_minirocket(*case)
    for case in ((200, 1), (2000, 1), (200, 8)):
        time_models(*case)
    for case in ((400, 1), (4000, 1), (400, 8)):
        time_relabeling(*case)
