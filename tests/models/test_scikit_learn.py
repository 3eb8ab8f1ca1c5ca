"""The models in scikit-learn's meta-estimators and cross-validation, and in `fit_cached`."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.calibration import CalibratedClassifierCV
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import StackingClassifier, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_predict, cross_val_score
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import faultlib as fl
from tests.models.helpers import NOISE, get_class_name, simulate_dataset

# The frequency of each class's tone, in cycles per sample.
TONE_FREQUENCIES = {"normal": 0.0, "damage/inner": 0.1, "damage/outer": 0.3}
LINEAR_MODELS = {
    "spectrum": fl.SpectrumClassifier(),
    "cyclic": fl.CyclicClassifier(),
    "relabeled": fl.Relabeled(fl.SpectrumClassifier()),
}
ALL_MODELS = [
    *LINEAR_MODELS.values(),
    fl.CyclicNet(),
    fl.HBSCMCCNN(steps=2),
    fl.SoftmaxCNN(steps=2),
    fl.WSCCNN(steps=2, batch_size=4, patch_size=20, patch_overlap=0, n_cyclic=20),
    fl.DeepClustering(steps=2),
    fl.AutoencoderClassifier(steps=2),
]


@pytest.fixture(scope="module")
def windows():
    rng, angle = np.random.default_rng(0), 2 * np.pi * np.arange(2048)
    return fl.Dataset(
        fl.Recording(
            rng.standard_normal(2048) + 3 * np.sin(frequency * angle),
            2000,
            rpm=3000,
            bearing=fl.Bearing(9, 7.94, 39.04),
            label=label,
            bearing_id=f"{label}{index}",
        )
        for label, frequency in TONE_FREQUENCIES.items()
        for index in range(2)
    ).windows(512, hop=512)


@pytest.mark.parametrize("model", ALL_MODELS, ids=get_class_name)
def test_integer_classes_keep_their_values_and_dtype(model, windows, tmp_path):
    y = np.array([-1, 0, 10])[np.unique(windows.labels, return_inverse=True)[1]]
    # The second iteration loads the model from the cache.
    for _ in range(2):
        fitted = fl.fit_cached(model, windows, y, tmp_path)
        assert fitted.classes_.tolist() == [-1, 0, 10]
        predicted = fitted.predict(windows)
        assert predicted.dtype == y.dtype
        assert (predicted == fitted.classes_[fitted.predict_proba(windows).argmax(axis=1)]).all()
        assert fitted.score(windows, y) == np.mean(predicted == y)


def test_functions_that_require_class_names_reject_integer_classes(windows):
    y = np.r_[np.nan, np.arange(len(windows) - 1) % 2]
    model = fl.SpectrumClassifier().fit(windows, y)
    assert model.classes_.tolist() == [0, 1]
    with pytest.raises(fl.InputError, match="level"):
        model.predict(windows, level=1)
    with pytest.raises(fl.InputError, match="'damage/inner'"):
        model.score(windows, windows.labels)
    with pytest.raises(fl.InputError, match="classes"):
        fl.score(model, windows)
    with pytest.raises(fl.InputError, match="label"):
        fl.Relabeled(model).fit(windows, y)


@pytest.mark.parametrize("model", LINEAR_MODELS.values(), ids=get_class_name)
def test_cross_val_predict_supports_every_method(model, windows):
    y, cv = windows.labels, fl.Splitter(2)
    assert (cross_val_predict(model, windows, y, cv=cv) == y).all()
    probabilities = cross_val_predict(model, windows, y, cv=cv, method="predict_proba")
    assert (np.unique(y)[probabilities.argmax(axis=1)] == y).all()
    log_probabilities = cross_val_predict(model, windows, y, cv=cv, method="predict_log_proba")
    np.testing.assert_allclose(np.exp(log_probabilities), probabilities)


def test_cross_val_score_supports_networks():
    windows = simulate_dataset(0, 1).windows(256, hop=2000)
    scores = cross_val_score(fl.HBSCMCCNN(steps=2), windows, windows.labels, cv=fl.Splitter(2))
    assert scores.shape == (2,)


@pytest.mark.parametrize(
    "meta_estimator",
    [
        CalibratedClassifierCV(LINEAR_MODELS["cyclic"], cv=fl.Splitter(2)),
        CalibratedClassifierCV(LINEAR_MODELS["spectrum"], cv=fl.Splitter(2), ensemble=False),
        CalibratedClassifierCV(LINEAR_MODELS["relabeled"], cv=fl.Splitter(2), method="isotonic"),
        VotingClassifier(list(LINEAR_MODELS.items())),
        VotingClassifier(list(LINEAR_MODELS.items()), voting="soft"),
        StackingClassifier(list(LINEAR_MODELS.items()), cv=fl.Splitter(2)),
        OneVsRestClassifier(LINEAR_MODELS["spectrum"]),
    ],
    ids=get_class_name,
)
def test_meta_estimator_that_encodes_labels_predicts_class_names(meta_estimator, windows):
    assert fl.score(clone(meta_estimator).fit(windows, windows.labels), windows).accuracy == 1


def test_fit_cached_reuses_the_inner_fits_of_relabeled(windows, tmp_path):
    def get_modification_times():
        return {path: path.stat().st_mtime_ns for path in tmp_path.iterdir()}

    labels = np.where(np.arange(len(windows)) % 2, windows.labels, None)
    model = fl.Relabeled(fl.SpectrumClassifier())
    expected = fl.fit_cached(model, windows, labels, tmp_path).predict_proba(windows)
    modification_times = get_modification_times()
    assert modification_times
    cached = fl.fit_cached(model, windows, labels, tmp_path)
    assert get_modification_times() == modification_times
    for fitted in (cached, clone(model).fit(windows, labels)):
        np.testing.assert_array_equal(fitted.predict_proba(windows), expected)


class UserSubclass(fl.SpectrumClassifier):
    pass


@pytest.mark.parametrize(
    "model",
    [
        UserSubclass(),
        DummyClassifier(),
        make_pipeline(FunctionTransformer(), fl.SpectrumClassifier()),
        fl.CyclicClassifier(random_state=None),
        fl.Relabeled(fl.CyclicClassifier(random_state=None)),
    ],
)
def test_fit_cached_does_not_store_unsaveable_or_unseeded_models(model, windows, tmp_path):
    fitted = fl.fit_cached(model, windows, windows.labels, tmp_path)
    assert set(fitted.classes_) == set(TONE_FREQUENCIES)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("classes", [("normal", "inner"), (0, 1)])
def test_fit_cached_passes_only_labeled_windows_to_other_estimators(classes, tmp_path):
    flatten = FunctionTransformer(lambda x: np.reshape(x, (len(x), -1)))
    pipeline = make_pipeline(flatten, LogisticRegression())
    model = fl.fit_cached(pipeline, NOISE, [*classes, None] * 4, tmp_path)
    assert model.classes_.tolist() == sorted(classes)
