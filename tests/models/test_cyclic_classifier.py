"""`CyclicClassifier`: transfer by order features, and classification by the spectrum."""

import numpy as np
import pytest
from scipy import signal
from sklearn.exceptions import NotFittedError
from sklearn.model_selection import GridSearchCV

import faultlib as fl

SMALL_BEARING = fl.Bearing(n_elements=9, element_diameter=7.94, pitch_diameter=39.04)
LARGE_BEARING = fl.Bearing(n_elements=16, element_diameter=8.4, pitch_diameter=71.5)


def simulate_rig(
    labels_by_state,
    *,
    bearing=SMALL_BEARING,
    rpm=1800,
    fs=12_000,
    resonance_hz=3000,
    seed=0,
    channels=None,
):
    """Return a recording of four seconds for each state: normal, wear or a bearing part."""
    rng, recordings = np.random.default_rng(seed), []
    for state, label in labels_by_state.items():
        x = rng.standard_normal(4 * fs)
        if state == "wear":
            x += 4 * signal.lfilter([1], [1, -0.9], rng.standard_normal(4 * fs))
        elif state != "normal":
            fault_hz = bearing.fault_hz(rpm)[state]
            x += fl.simulate.impacts(
                fault_hz=fault_hz, resonance_hz=resonance_hz, seconds=4, fs=fs, random_state=seed
            ).data[0]
        recordings.append(
            fl.Recording(x, fs, rpm=rpm, bearing=bearing, label=label, channels=channels)
        )
    return fl.Dataset(recordings)


def fit_model(windows, **parameters):
    return fl.CyclicClassifier(**parameters).fit(windows, windows.labels)


@pytest.fixture(scope="module")
def train_test(flywheel):
    return fl.split(flywheel.windows(1024))


@pytest.fixture(scope="module")
def flywheel_model(train_test):
    return fit_model(train_test[0])


@pytest.mark.parametrize("labels", [("normal", "inner", "outer"), ("normal", "A", "B")])
def test_model_transfers_to_another_bearing_speed_rate_and_channel(labels):
    labels_by_state = dict(zip(("normal", "inner", "outer"), labels, strict=True))
    train = simulate_rig(labels_by_state, channels=["DE"]).windows(seconds=1)
    test = simulate_rig(
        labels_by_state,
        bearing=LARGE_BEARING,
        rpm=1100,
        fs=25_600,
        resonance_hz=7000,
        seed=1,
        channels=["x"],
    ).windows(seconds=1)
    assert fit_model(train).score(test, test.labels) == 1


def test_model_learns_classes_without_a_fault_order(flywheel_model, train_test):
    _, test = train_test
    assert (fl.score(flywheel_model, test).table["recall"] > 0.85).all()
    assert set(flywheel_model.predict(test, level=1)) == {"normal", "fault"}
    assert "surface damage" in flywheel_model.predict(test, level=2)


def test_out_of_distribution_spectrum_separates_classes_that_orders_confuse():
    labels_by_state = {state: state for state in ("normal", "wear", "outer")}
    model = fit_model(simulate_rig(labels_by_state, seed=0).windows(2048, hop=512))
    group_by_class = dict(zip(model.classes_, model.kinds_, strict=True))
    assert group_by_class["normal"] == group_by_class["wear"] != group_by_class["outer"]
    filtered = fl.Dataset(
        fl.Recording(
            signal.lfilter([1, 0.8], 1, recording.data),
            recording.fs,
            rpm=recording.rpm,
            bearing=SMALL_BEARING,
        )
        for recording in simulate_rig(labels_by_state, seed=1)[1:]
    )
    predicted = model.predict(filtered.windows(2048)).reshape(2, -1)
    assert (predicted == [["wear"], ["outer"]]).mean() > 0.9


def test_fit_accepts_arrays_without_speed_or_geometry(train_test):
    train, test = train_test
    assert fl.CyclicClassifier().fit(train.data, train.labels).score(test.data, test.labels) > 0.9


def test_model_learns_from_three_labels_per_class(planetary):
    train, test = fl.split(planetary.windows(seconds=1))
    assert fit_model(train.sample(3)).score(test, test.labels) > 0.9


def test_probabilities_are_calibrated_on_short_windows():
    train, test = fl.split(fl.load("planetary").windows(1024))
    model = fit_model(train)
    probabilities = model.predict_proba(test)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    accuracy = model.score(test, test.labels)
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.1)


@pytest.mark.parametrize("length", [32, 256, 12_000])
def test_fit_accepts_one_label_and_an_all_zero_window(length):
    x = np.r_[np.zeros(length), np.random.default_rng(0).standard_normal(2 * length)]
    recording = fl.Recording(x, 12_000, rpm=1800, bearing=SMALL_BEARING)
    windows = fl.Dataset([recording]).windows(length)
    model = fl.CyclicClassifier().fit(windows, [None, "normal", None])
    assert list(model.predict(windows)) == ["normal"] * 3
    assert np.isfinite(model.transform(windows)).all()


def test_predict_is_invariant_to_labels_names_and_gain(flywheel_model, train_test):
    _, test = train_test
    recordings = tuple(
        fl.Recording(100 * source.data, source.fs, rpm=source.rpm, bearing=source.bearing)
        for source in test.recordings
    )
    anonymous = fl.Windows(recordings, test.recording, test.start, test.length)
    expected = flywheel_model.predict_proba(test[::10])
    np.testing.assert_allclose(flywheel_model.predict_proba(anonymous[::10]), expected, atol=0.01)


def test_predict_matches_channels_by_name(flywheel, train_test):
    model = fit_model(train_test[0], channels=["vibration", "friction torque"])
    reordered = flywheel[:4].windows(1024, channels=["friction torque", "vibration"])
    expected = model.predict_proba(flywheel[:4].windows(1024))
    np.testing.assert_allclose(model.predict_proba(reordered), expected, atol=1e-3)


def test_save_and_load_round_trip(flywheel_model, train_test, tmp_path):
    train, test = train_test
    array_model = fl.CyclicClassifier().fit(train.data, train.labels)
    for model, X in ((flywheel_model, test), (array_model, test.data)):
        model.save(tmp_path / "model")
        loaded = fl.load_model(tmp_path / "model")
        np.testing.assert_array_equal(loaded.predict_proba(X), model.predict_proba(X))
        assert loaded.get_params() == model.get_params()


def test_grid_search_selects_channels(train_test):
    train, _ = train_test
    search = GridSearchCV(fl.CyclicClassifier(), {"channels": [[1], None]}, cv=fl.Splitter(2))
    assert search.fit(train, train.labels).best_params_ == {"channels": None}


def test_model_rejects_invalid_input(flywheel, flywheel_model, train_test):
    train, test = train_test
    with pytest.raises(fl.InputError, match="rpm= and bearing="):
        flywheel_model.predict(test.data)
    with pytest.raises(fl.InputError, match="2 channels"):
        flywheel_model.predict(flywheel.windows(channels=[0, 1]))
    with pytest.raises(fl.InputError, match=r"\bC\b"):
        fit_model(train, C=0)
    with pytest.raises(fl.InputError) as raised:
        fl.CyclicClassifier().predict(test)
    assert isinstance(raised.value, NotFittedError)


def test_predict_rejects_another_sample_rate_without_orders(flywheel):
    data = fl.Dataset([fl.Recording(flywheel[0].data, 10_000, label="normal")])
    with pytest.raises(fl.InputError, match=r"5000 Hz.*fs=10000"):
        fit_model(data.windows()).predict(data.windows(fs=5000))


def test_predict_rejects_another_sample_rate_if_classes_need_the_spectrum(flywheel):
    model = fit_model(flywheel.windows(seconds=0.5))
    with pytest.raises(fl.InputError, match=r"20000 Hz.*windows\(5000, fs=10000\)"):
        model.predict(flywheel[:1].windows(seconds=0.5, fs=20_000))
