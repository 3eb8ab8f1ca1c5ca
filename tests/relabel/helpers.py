"""Simulated recordings and reviews that the relabeling tests share."""

import numpy as np

import faultlib as fl

FS = 12_000
BEARING = fl.Bearing.from_orders(bpfi=5.4152, bpfo=3.5848, bsf=2.3567, ftf=0.39828)


def simulate_recording(label, *, part=None, resonance_hz=3000, rpm=1800, seed=0, snr_db=3):
    """Return 3 s of white noise plus the impacts of `part`, or else plus band-limited noise.

    With no `part` and `resonance_hz=0`, it is white noise alone.
    """
    rng = np.random.default_rng([seed, resonance_hz])
    samples = rng.standard_normal(3 * FS)
    if part:
        impacts = fl.simulate.impacts(
            fault_hz=BEARING.fault_hz(rpm)[part],
            resonance_hz=resonance_hz,
            seconds=3,
            random_state=seed,
        )
        samples += 10 ** (snr_db / 20) * impacts.data[0]
    elif resonance_hz:
        lags = np.arange(40)
        impulse_response = np.cos(lags * resonance_hz / 1910) * 0.9**lags
        samples += np.convolve(rng.standard_normal(3 * FS), impulse_response, "same")
    return fl.Recording(samples, FS, rpm=rpm, bearing=BEARING, label=label)


def generate_noise(seed, shape=8192):
    return np.random.default_rng(seed).standard_normal(shape)


HEALTHY = simulate_recording("normal", resonance_hz=0)
INNER = simulate_recording("inner", part="inner", resonance_hz=2000)
OUTER = simulate_recording("outer", part="outer", resonance_hz=4000)
WEAR = simulate_recording("wear", resonance_hz=1000)
DATASET = fl.Dataset([HEALTHY, INNER, OUTER, WEAR])


def open_review(log_path, dataset=DATASET, length=3000, hop=1500, fs=None):
    """Return a review in which no `outer` or `wear` window has a given label."""
    windows = dataset.windows(length, hop, fs=fs)
    labels = fl.hide_labels(windows, missing=set(dataset.classes) & {"outer", "wear"})
    return fl.Review(fl.SpectrumClassifier(), windows, labels, log=log_path)


def get_state(review):
    predictions = review.model.predict(review.windows)
    return review.labels.tolist(), review.authors.tolist(), len(review.steps), predictions.tolist()


def get_assigned_label(review, true_label):
    """Return the one label that `review` has for all windows of the class `true_label`."""
    (label,) = set(review.labels[review.windows.labels == true_label])
    return label


def get_separation(train, test):
    """Return the separation of `test` from `train` for each class."""
    return fl.protocols.Task.of(train, train.labels, test).test.split
