"""Scoring of new types, hidden labels, and the tasks of the first paper's Table 6."""

import numpy as np
import pandas as pd
import pytest

import faultlib as fl


class FixedPredictor:
    def __init__(self, *predictions):
        self.predictions, self.classes_ = predictions, sorted(set(predictions))

    def predict(self, X):
        return self.predictions


def test_score_matches_new_types_one_to_one():
    expected = ["normal", "normal", "a/x", "a/x", "a/x", "a/y", "b", None]
    model = FixedPredictor(
        "normal", "b", "new type 1", "new type 1", "new type 2", "new type 1", "b"
    )
    result = fl.score(model, np.zeros((8, 1, 1)), expected)
    assert result.accuracy == pytest.approx(4 / 7)
    assert result.level_accuracy[0] == pytest.approx(6 / 7)
    assert result.confusion.to_numpy().sum() == 7
    assert len(set(result.matched.values())) == len(result.matched)


def test_score_reports_split_and_simulated_data(flywheel):
    train, test = fl.split(flywheel[2:].windows(4096))
    result = fl.score(fl.SpectrumClassifier().fit(train, train.labels), test)
    assert "split by bearing (normal: time); simulated data" in repr(result)
    assert result.table["split by"]["wear"] == "bearing"


@pytest.mark.parametrize("count", [2, np.int64(2)])
def test_hide_labels_with_count_hides_last_classes(flywheel, count):
    labels = fl.hide_labels(flywheel.windows(4096), missing=count)
    assert set(flywheel.classes) - set(labels) == set(flywheel.classes[-2:])


def test_table6_matches_paper(flywheel):
    table = fl.protocols.table6(flywheel)
    assert len(table) == 28
    assert table.loc[["D1", "D4", "D5", "D13", "D24", "D25", "D28"]].to_numpy().tolist() == [
        [3300, 660, 660, 660, 660, 660],
        [400, 80, 80, 80, 80, 80],
        [2640, 660, 660, 660, 660, 0],
        [1320, 330, 0, 330, 330, 330],
        [320, 0, 80, 80, 80, 80],
        [3300, 660, 660, 660, 0, 0],
        [3300, 0, 0, 0, 0, 0],
    ]


@pytest.mark.parametrize("length", [1024, 10_000])
def test_table6_task_subsets_share_no_samples(flywheel, length):
    task = fl.protocols.table6_task(flywheel[::3], "D24", length=length)
    is_labelled = pd.notna(task.labels)
    assert (is_labelled.sum(), len(task.train), len(task.test)) == (640, 8800, 2200)
    assert (task.labels[is_labelled] == task.train.labels[is_labelled]).all()
    assert "cage rubbing" not in task.labels
    assert set(task.test.split.values()) == {"time"}
    for recording in np.unique(task.train.recording[is_labelled]):
        is_own = task.train.recording == recording
        offsets = np.subtract.outer(
            *(task.train.start[is_own & mask] for mask in (is_labelled, ~is_labelled))
        )
        assert np.abs(offsets).min() >= length
