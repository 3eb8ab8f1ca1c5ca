"""`CyclicNet`: the pre-trained network, and fitting on top of it."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import faultlib as fl

# The bearing, speed in rpm, sample rate and resonance in Hz of two rigs.
RIGS = [
    (fl.Bearing(9, 7.94, 39.04), 1800, 12_000, 3000),
    (fl.Bearing(16, 8.4, 71.5, 15), 900, 25_600, 6500),
]
LABELS = ["normal", "inner", "outer", "ball", "inner+outer"]


def simulate_recording(label, rig_index=0, seed=0):
    bearing, rpm, fs, resonance_hz = RIGS[rig_index]
    x = np.random.default_rng(seed).standard_normal(3 * fs)
    parts = [] if label == "normal" else label.split("+")
    for index, part in enumerate(parts):
        x += fl.simulate.impacts(
            fault_hz=bearing.fault_hz(rpm)[part],
            resonance_hz=resonance_hz,
            fs=fs,
            seconds=3,
            random_state=seed + index,
        ).data[0]
    return fl.Recording(x, fs, rpm=rpm, bearing=bearing, label=label, bearing_id=f"{label}{seed}")


def simulate_windows(rig_index=0, seed=0):
    """Return three windows for each of `LABELS`."""
    recordings = [simulate_recording(label, rig_index, seed) for label in LABELS]
    return fl.Dataset(recordings).windows(seconds=1)


@pytest.mark.parametrize("rig_index", [0, 1])
def test_pretrained_model_classifies_any_bearing_speed_and_rate(rig_index):
    windows, model = simulate_windows(rig_index), fl.CyclicNet.pretrained()
    assert model.predict(windows).tolist() == windows.labels.tolist()
    assert model.predict(windows, level=1)[2:4].tolist() == ["normal", "fault"]
    part_probabilities = model.predict_parts(windows[windows.labels == "inner+outer"])
    assert part_probabilities.shape == (3, 1, 4)
    assert (part_probabilities[..., :2] > 0.5).all()
    assert (part_probabilities[..., 2:] < 0.2).all()


def test_embedding_nearest_neighbor_on_another_rig_has_the_same_fault():
    model, queries, references = fl.CyclicNet.pretrained(), simulate_windows(0), simulate_windows(1)
    distances = cdist(model.transform(queries), model.transform(references), "cityblock")
    assert references.labels[distances.argmin(axis=1)].tolist() == queries.labels.tolist()


def test_embedding_is_invariant_to_gain_offset_and_batch():
    recording, model = simulate_recording("outer"), fl.CyclicNet.pretrained()
    rescaled = fl.Recording(
        1e4 * recording.data + 50, recording.fs, rpm=recording.rpm, bearing=recording.bearing
    )
    batch = fl.Dataset([simulate_recording("inner"), recording]).windows(seconds=1)
    single = fl.Dataset(rescaled).windows(seconds=1)[1:2]
    np.testing.assert_allclose(model.transform(single)[0], model.transform(batch)[4], atol=0.02)


def test_fit_on_one_label_per_class_transfers_to_another_rig():
    train, test = simulate_windows()[::3], simulate_windows(rig_index=1, seed=5)
    model = fl.CyclicNet().fit(train, train.labels)
    assert model.predict(test).tolist() == test.labels.tolist()


@pytest.mark.parametrize("has_geometry", [True, False])
def test_fit_learns_classes_without_a_fault_frequency(flywheel, has_geometry):
    train, test = fl.split(flywheel.windows(seconds=0.5))
    X_train, X_test = (train, test) if has_geometry else (train.data, test.data)
    model = fl.CyclicNet().fit(X_train, train.labels)
    for label in ("wear", "cage rubbing", "normal", "surface damage/outer"):
        assert np.mean(model.predict(X_test[test.labels == label]) == label) > 0.9


@pytest.mark.parametrize("is_fitted", [True, False])
def test_loaded_model_uses_the_saved_weights_not_the_shipped_ones(is_fitted, tmp_path):
    windows = simulate_windows()
    model = fl.CyclicNet().fit(windows, windows.labels) if is_fitted else fl.CyclicNet.pretrained()
    shipped_embedding = model.transform(windows)
    model.weights_ = model.weights_ / 2
    model.save(tmp_path / "model.safetensors")
    loaded = fl.load_model(tmp_path / "model.safetensors")
    # New windows, so that no cached features are used.
    actual = loaded.predict_proba(simulate_windows())
    np.testing.assert_allclose(actual, model.predict_proba(windows))
    assert not np.allclose(loaded.transform(windows), shipped_embedding)
    assert loaded.spectrum_shape(windows).shape[0] == len(windows)


def test_pretrained_model_requires_speed_and_geometry():
    with pytest.raises(fl.InputError, match="rpm= and bearing="):
        fl.CyclicNet.pretrained().predict(simulate_windows().data)
