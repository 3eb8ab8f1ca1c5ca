"""The behavior that all estimators have in common."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import faultlib as fl
from tests.models.helpers import get_class_name, get_random_states, simulate_dataset

# These reach a high accuracy on the simulated data within the given steps.
CONVERGING_MODELS = [
    fl.HBSCMCCNN(steps=80),
    fl.HBSCMCCNN(steps=120, loss="cross-entropy"),
    fl.WSCCNN(steps=80, n_cyclic=100),
    fl.WSCCNN(steps=60, patch_size=None),
    fl.SoftmaxCNN(steps=200),
    fl.DeepClustering(steps=100),
    fl.SpectrumClassifier(),
]
ALL_MODELS = [
    *CONVERGING_MODELS,
    fl.AutoencoderClassifier(),
    fl.AutoencoderClassifier(features="statistics"),
    fl.HBSCMCCNN(hierarchy=False, dropout=0.2),
]


def clone_with_few_steps(model, **parameters):
    if hasattr(model, "steps"):
        parameters["steps"] = 3
    return clone(model).set_params(**parameters)


@pytest.fixture(scope="module")
def train_test():
    return fl.split(simulate_dataset(0, 1).windows(768))


@pytest.fixture(scope="module", params=CONVERGING_MODELS, ids=get_class_name)
def fitted_model(request, train_test):
    train, _ = train_test
    return clone(request.param).fit(train, train.labels)


def test_fit_converges_and_generalizes_to_other_bearings(fitted_model, train_test):
    result = fl.score(fitted_model, train_test[1])
    assert result.balanced_accuracy > 0.9
    assert set(result.split.values()) == {"bearing"}
    if history := getattr(fitted_model, "loss_history_", None):
        assert len(history) == fitted_model.steps
        assert np.mean(history[-10:]) < 0.8 * np.mean(history[:5])


def test_predict_agrees_with_probabilities_at_every_level(fitted_model, train_test):
    test = train_test[1].with_noise(-8)
    probabilities, predicted = fitted_model.predict_proba(test), fitted_model.predict(test)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (predicted == fitted_model.classes_[probabilities.argmax(axis=1)]).all()
    assert ((fitted_model.predict(test, level=1) == "normal") == (predicted == "normal")).all()
    parents = [label.split("/")[0] for label in predicted]
    assert fitted_model.predict(test, level=2).tolist() == parents
    assert (fitted_model.predict(test, level=5) == predicted).all()


def test_predict_is_invariant_to_gain_offset_and_channel_order(fitted_model, train_test):
    test = train_test[1][::5]
    expected = fitted_model.predict_proba(test)
    rescaled = test.data * np.array([[1e4], [1e-6]]) + np.array([[500], [0]])
    np.testing.assert_allclose(fitted_model.predict_proba(rescaled), expected, atol=1e-3)
    recordings = tuple(recording.pick(["b", "a"]) for recording in test.recordings)
    reordered = replace(test, recordings=recordings, channels=("b", "a"))
    np.testing.assert_allclose(fitted_model.predict_proba(reordered), expected, atol=1e-6)


def test_predict_rejects_other_sample_rate_or_channels(fitted_model, train_test):
    data = simulate_dataset(2)
    with pytest.raises(fl.InputError, match=r"8000 Hz.*windows\(768, fs=12000\)"):
        fitted_model.predict(data.windows(768, fs=8000))
    with pytest.raises(fl.InputError, match=r"'a'.*'a', 'b'"):
        fitted_model.predict(data.windows(768, channels="a"))
    with pytest.raises(fl.InputError, match="1 channels"):
        fitted_model.predict(train_test[1].data[:, :1])


@pytest.mark.parametrize("model", ALL_MODELS, ids=get_class_name)
class TestEveryModel:
    def test_fit_is_reproducible_and_preserves_global_random_state(self, model, train_test):
        train, initial_states = train_test[0][::3], get_random_states()
        first, second = (
            clone_with_few_steps(model).fit(train, train.labels).transform(train) for _ in range(2)
        )
        np.testing.assert_array_equal(first, second)
        assert get_random_states() == initial_states

    def test_fit_uses_only_the_given_labels(self, model, train_test):
        train = train_test[0][::3]
        labels = np.array((["x", "y", None, np.nan, ""] * 20)[: len(train)], dtype=object)
        classes = clone_with_few_steps(model).fit(train, labels).classes_
        assert [label for label in classes if "new type" not in label] == ["x", "y"]

    def test_fit_accepts_one_class_and_a_constant_channel(self, model):
        x = np.random.default_rng(0).standard_normal((6, 3, 101)) * np.array([[1], [0], [1]])
        windows = fl.Dataset(fl.Recording(row, fs=1000) for row in x).windows(101)
        fitted = clone_with_few_steps(model).fit(windows, ["normal"] * 3 + [None] * 3)
        assert set(fitted.predict(windows)) == {"normal"}
        assert np.isfinite(fitted.transform(windows)).all()

    def test_save_and_load_round_trip(self, model, train_test, tmp_path):
        train, test = train_test[0][::3], train_test[1][::7]
        fitted = clone_with_few_steps(model, keep_amplitude=["b"]).fit(train, train.labels)
        fitted.save(tmp_path / "model")
        loaded = fl.load_model(tmp_path / "model")
        np.testing.assert_array_equal(loaded.predict_proba(test), fitted.predict_proba(test))
        assert loaded.get_params() == fitted.get_params()
        assert (loaded.fs_, loaded.classes_.tolist()) == (12_000, fitted.classes_.tolist())


def test_keep_amplitude_applies_only_to_the_given_channels():
    labels = np.array(["normal", "wear"] * 100)
    x = np.random.default_rng(0).standard_normal((200, 2, 128))
    x[labels == "wear", 1] += 2
    for keep_amplitude, is_separable in ((False, False), ([0], False), ([1], True)):
        model = fl.HBSCMCCNN(steps=40, keep_amplitude=keep_amplitude).fit(x[:100], labels[:100])
        assert (model.score(x[100:], labels[100:]) > 0.9) == is_separable


@pytest.mark.parametrize(
    ("model", "modify_arguments", "pattern"),
    [
        (fl.HBSCMCCNN(), lambda x, y: (x[:10], y[:9]), "10"),
        (fl.HBSCMCCNN(), lambda x, y: (x, [None] * len(y)), "unlabeled"),
        (fl.HBSCMCCNN(), lambda x, y: (x, np.arange(len(y)) / 2), r"0\.5"),
        (fl.HBSCMCCNN(), lambda x, y: (x, [1, *["rub"] * len(y[1:])]), "'rub'"),
        (fl.HBSCMCCNN(), lambda x, y: (x.data[:, 0], y), r"X\[:, None, :\]"),
        (fl.HBSCMCCNN(), lambda x, y: (x.data * np.nan, y), "NaN"),
        (fl.HBSCMCCNN(loss="softmax"), lambda x, y: (x, y), "loss.*'softmax'"),
        (fl.HBSCMCCNN(dropout=1), lambda x, y: (x, y), "dropout"),
        (fl.HBSCMCCNN(steps=0), lambda x, y: (x, y), "steps"),
        (fl.HBSCMCCNN(precision="half"), lambda x, y: (x, y), "precision.*'half'"),
        (fl.HBSCMCCNN(learning_rate=1e12), lambda x, y: (x, y), "learning_rate"),
        (fl.WSCCNN(), lambda x, y: (x.data, y), "fs"),
        (fl.WSCCNN(carrier_hz=[900, 2000]), lambda x, y: (x, y), "2 carriers"),
    ],
)
def test_fit_with_invalid_input_raises_and_leaves_model_unfitted(
    model, modify_arguments, pattern, train_test
):
    train, test = train_test
    with pytest.raises(fl.InputError, match=pattern):
        model.fit(*modify_arguments(train, train.labels))
    with pytest.raises(NotFittedError):
        model.predict(test)
