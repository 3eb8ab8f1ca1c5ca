from functools import partial
from typing import ClassVar

import numpy as np
import pytest
from scipy import stats
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import RidgeClassifier
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

import faultlib as fl

FAULT_PARTS = ("inner", "outer", "ball")


class Oracle(BaseEstimator):
    """Predicts the true label, or a new type for a class that was absent from its training."""

    fitted_labels: ClassVar[list] = []

    def __init__(self, uses_unlabeled=False):
        self.uses_unlabeled = uses_unlabeled

    def fit(self, X, y):
        self.fitted_labels.append(y)
        self.classes_ = [*set(y) - {None}, "new type 1"]
        return self

    def predict(self, X):
        return [label if label in self.classes_ else "new type 1" for label in X.labels]


def collect_tasks(protocol, **settings):
    """Return the tasks that `fl.evaluate` passes to an estimator."""
    tasks = []

    class Spy(DummyClassifier):
        uses_unlabeled = True

        def fit(self, X, y):
            self.training_ = X, y
            return super().fit(X, X.labels)

        def predict_proba(self, X):
            tasks.append(fl.protocols.Task(*self.training_, X))
            return super().predict_proba(X)

        def predict(self, X):
            return self.classes_[self.predict_proba(X).argmax(axis=1)]

    fl.evaluate(Spy(), protocol, draws=1, **settings)
    return tasks


def test_evaluate_rejects_invalid_arguments_before_download():
    with pytest.raises(fl.InputError, match="'unseen'"):
        fl.evaluate(DummyClassifier(), "unseen")
    with pytest.raises(fl.InputError, match="'hidden'"):
        fl.evaluate(DummyClassifier(), "other-rig", hidden="inner")
    with pytest.raises(fl.InputError, match="predict_proba"):
        fl.evaluate(Oracle())
    with pytest.raises(fl.InputError, match="draws"):
        fl.evaluate(DummyClassifier(), draws=0)


def test_unseen_bearing_shares_no_bearing_and_swaps_healthy_sensor(data_home):
    first, second = collect_tasks("unseen-bearing")
    assert (len(first.train), len(first.test)) == (840, 600)
    assert set(first.test.split.values()) == {"bearing"}
    ids = [set(task.test.each("bearing_id")) for task in (first, second)]
    assert len(ids[0]) == 7 and ids[0] ^ ids[1] == {"DE_healthy", "FE_healthy"}


def test_auroc_agrees_with_scikit_learn(data_home):
    log_std = FunctionTransformer(lambda X: np.log(np.asarray(X).std(axis=2)))
    model, aurocs = make_pipeline(log_std, RidgeClassifier()), []
    for task in collect_tasks("unseen-bearing", random_state=3):
        scores = model.fit(task.train, task.labels).decision_function(task.test).T
        columns = dict(zip(model.classes_, scores, strict=True))
        aurocs.append(
            [roc_auc_score(task.test.labels == part, columns[part]) for part in FAULT_PARTS]
        )
    result = fl.evaluate(model, draws=1, random_state=3)
    assert [result.by_class[part] for part in FAULT_PARTS] == pytest.approx(np.mean(aurocs, axis=0))
    assert result.interval[0] < result.mean == pytest.approx(np.mean(aurocs))
    assert result.mean < result.interval[1] and (result.fits, result.bearings) == (2, 8)


@pytest.mark.parametrize(
    ("protocol", "chance"), [("other-rig", 1 / 3), ("six-class", 1 / 6), ("weak-fault", 1 / 4)]
)
def test_constant_prediction_scores_chance(data_home, protocol, chance):
    assert fl.evaluate(DummyClassifier(), protocol).mean == pytest.approx(chance)


@pytest.mark.parametrize(("hidden", "known"), [("outer", "inner"), ("inner", "outer")])
def test_new_type_hides_one_race_and_tests_third_bearings(data_home, hidden, known):
    (task,) = collect_tasks("new-type", hidden=hidden)
    assert set(task.labels) == {"normal", known, None}
    assert task.test.split == {"inner": "bearing", "normal": "time", "outer": "bearing"}
    assert len(set(task.train[task.train.labels == hidden].each("bearing_id"))) == 2


@pytest.mark.parametrize("uses_unlabeled", [False, True])
def test_new_type_passes_unlabeled_windows_on_request_and_matches_new_types(
    data_home, uses_unlabeled
):
    result = fl.evaluate(Oracle(uses_unlabeled), "new-type")
    assert (None in set(Oracle.fitted_labels[-1])) == uses_unlabeled
    assert result.mean == pytest.approx(1) and result.new_types == [1]


def test_cyclic_classifier_generalizes_to_unseen_bearings_and_other_rig(data_home):
    assert fl.evaluate(fl.CyclicClassifier(), draws=5, random_state=2000).mean > 0.93
    assert fl.evaluate(fl.CyclicClassifier(), "other-rig").mean > 0.99


def test_score_ignores_order_of_compound_fault_parts():
    X, true_labels = np.zeros((3, 1, 64)), ["gear/ball+inner", "gear/ball+inner", "pump/ball+inner"]
    model = DummyClassifier().fit(X, ["gear/inner+ball"] * 3)
    assert fl.score(model, X, true_labels).table["recall"].tolist() == [1, 0]


class PartlyCorrectModel:
    """Correct for the first ``counts[i]`` windows of recording ``i``."""

    classes_ = ("inner", "normal")

    def __init__(self, counts):
        self.counts = np.array(counts)

    def predict(self, X):
        return np.where(X.start // X.length < self.counts[X.recording], X.labels, "wrong")


@pytest.fixture
def windows():
    """Ten windows from each of six bearings."""
    noise = np.random.default_rng(0).normal(size=(6, 640))
    labels = ["normal", "inner"] * 3
    recordings = [
        fl.Recording(x, 1000, label=labels[i], bearing_id=f"b{i}") for i, x in enumerate(noise)
    ]
    return fl.Dataset(recordings).windows(64)


def test_paired_difference_equals_t_test_for_equal_weights(windows):
    correct_counts = {"a": np.array([10, 9, 7, 10, 4, 8]), "b": np.array([8, 9, 3, 7, 5, 4])}
    scores = {
        name: fl.score(PartlyCorrectModel(counts), windows)
        for name, counts in correct_counts.items()
    }
    table = fl.paired_difference(scores, "a", "b")
    expected = stats.ttest_rel(correct_counts["a"] / 10, correct_counts["b"] / 10)
    assert table.iloc[0, :7].tolist() == pytest.approx(
        [0.8, 0.6, 0.2, *expected.confidence_interval(), expected.pvalue, 6]
    )
    assert fl.plot.differences(table).data[0].x == pytest.approx([0.2])
    assert fl.plot.scores(scores).data[-1].x == pytest.approx([0.8, 0.6])


def test_paired_difference_needs_several_bearings_and_same_windows(windows):
    a, b = PartlyCorrectModel([10] * 6), PartlyCorrectModel([5] * 6)
    scores = {"a": fl.score(a, windows[:10]), "b": fl.score(b, windows[:10])}
    row = fl.paired_difference(scores, "a", "b").iloc[0]
    assert row["difference"] == pytest.approx(0.5) and row[["low", "high", "p"]].isna().all()
    with pytest.raises(fl.InputError, match="same windows"):
        fl.paired_difference(scores | {"b": fl.score(b, windows[10:20])}, "a", "b")


def test_paired_difference_agrees_with_grid_means(planetary, tmp_path):
    task = partial(fl.protocols.supervised_task, planetary, length=256, n_train=10, n_test=10)
    models = {"a": fl.SpectrumClassifier(), "b": DummyClassifier()}
    results = fl.Grid({"t": task}, models, folder=tmp_path, seeds=3).run(n_jobs=1)
    a, b = (results["balanced_accuracy"][results["model"] == name] for name in "ab")
    over_bearings = fl.paired_difference(results, "a", "b").loc["t"]
    assert over_bearings[["a", "b"]].tolist() == pytest.approx([a.mean(), b.mean()])
    assert over_bearings[["split", "data"]].tolist() == ["bearing", "simulated"]
    over_seeds = fl.paired_difference(results, "a", "b", over="seed").loc["t"]
    interval = stats.ttest_rel(a.to_numpy(), b.to_numpy()).confidence_interval()
    assert over_seeds[["low", "high"]].tolist() == pytest.approx(list(interval))
    assert fl.summarise(results, "new_types").loc["t", "a"] == "0.00 (0.00)"
    with pytest.raises(fl.InputError, match="by_bearing"):
        fl.paired_difference(results.drop(columns="by_bearing"), "a", "b")
