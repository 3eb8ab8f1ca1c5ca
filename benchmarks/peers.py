"""The peers that need an older numpy, and so run in an environment of their own.

peers.py features FIT.npy WINDOWS.npy OUT.npy    MiniRocket's features, for scores.py
peers.py minirocket TRAIN.npy LABELS.npy TEST.npy THREADS    prints seconds to fit and to predict
peers.py kurtogram SIGNAL.npy FS    prints seconds
"""

import contextlib
import io
import sys
import time

import numpy as np


def write_minirocket_features(fit, windows, output_path):
    from aeon.transformations.collection.convolution_based import MiniRocket

    np.save(output_path, MiniRocket(random_state=0).fit(np.load(fit)).transform(np.load(windows)))


def time_minirocket(train, labels, test, threads):
    from aeon.classification.convolution_based import MiniRocketClassifier

    train, labels, test = np.load(train), np.load(labels), np.load(test)
    model = MiniRocketClassifier(n_jobs=int(threads), random_state=0)
    # The first call compiles the numba code.
    warmup_indices = np.linspace(0, len(train) - 1, 12).astype(int)
    model.fit(train[warmup_indices], labels[warmup_indices]).predict(test[:2])
    start = time.perf_counter()
    model.fit(train, labels)
    fitted = time.perf_counter()
    model.predict(test)
    print(fitted - start, time.perf_counter() - fitted)


def time_kurtogram(signal, fs):
    from openconmo import benchmark_methods, kurtogram, utils

    def diagnose(x, fs):
        centre, width = kurtogram.fast_kurtogram(x, fs)[3:5]
        with contextlib.redirect_stdout(io.StringIO()):
            benchmark_methods.envelope(utils.bandpass_filter(x, fs, centre, width), fs)

    channels, times = np.load(signal).astype(float), []
    diagnose(channels[0, :20_000], float(fs))
    while sum(times) < 1:
        start = time.perf_counter()
        for x in channels:
            diagnose(x, float(fs))
        times.append(time.perf_counter() - start)
    print(np.median(times))


if __name__ == "__main__":
    {
        "features": write_minirocket_features,
        "minirocket": time_minirocket,
        "kurtogram": time_kurtogram,
    }[sys.argv[1]](*sys.argv[2:])
