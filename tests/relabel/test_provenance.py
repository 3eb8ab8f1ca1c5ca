"""A model's labels stay the model's after an export, in reviews and in scores."""

import numpy as np
import pandas as pd
import pytest

import faultlib as fl
from tests.relabel.helpers import get_assigned_label, open_review


@pytest.fixture(scope="module")
def review():
    """A review with labels by all four authors, several of which share a recording."""
    review = open_review(None, hop=3000).run()
    review.rename(get_assigned_label(review, "outer"), "outer")
    review.rename(get_assigned_label(review, "wear"), "wear")
    review.confirm(review.positions(2, start=2))
    review.label_recording(3, "wear", start=1, stop=2)
    assert len(set(review.authors)) == 4
    return review


@pytest.fixture(scope="module")
def exported(review, tmp_path_factory):
    return fl.load(review.export(tmp_path_factory.mktemp("export")))


def create_review(dataset):
    windows = dataset.windows(seconds=0.25)
    return fl.Review(fl.SpectrumClassifier(), windows, windows.labels)


def is_by_model(authors):
    return np.array([author.startswith("model") for author in authors])


def test_second_review_keeps_model_as_author(review, exported, tmp_path):
    second = create_review(exported).run()
    expected_authors = np.where(review.authors == "person", "given", review.authors)
    assert second.authors.tolist() == expected_authors.tolist()
    assert second.labels.tolist() == review.labels.tolist()
    assert set(second.given[second.authors == "model"]) == {None}
    columns = ["label", "labelled_by", "author_segments"]
    reexported = fl.load(second.export(tmp_path, copy=True))
    pd.testing.assert_frame_equal(reexported.table[columns], exported.table[columns])

    second.rename("outer", "pit")
    second.accept("pit")
    assert set(second.authors[second.positions(2)]) == {"model, accepted by a person"}


def test_authors_follow_crop_and_resampling(review, exported):
    second = create_review(fl.Dataset([exported[3].crop(0.5, 2.5).resample(7000)]))
    assert second.authors.tolist() == ["model"] * 2 + ["given"] * 4 + ["model"] * 2


def test_label_that_differs_from_export_is_given(exported):
    windows = exported.windows(3000)
    second = fl.Review(fl.SpectrumClassifier(), windows, np.full(len(windows), "other"))
    assert set(second.authors) == {"given"}
    assert fl.score(second.model, windows, second.labels).model_labels == 0


def test_score_counts_model_labels(review, exported):
    windows = exported.windows(3000)
    model = fl.SpectrumClassifier().fit(windows, windows.labels)
    is_model_label = is_by_model(review.authors)
    score = fl.score(model, windows)
    assert score.model_labels == is_model_label.sum()
    scores = {"a": score, "b": fl.score(model, windows)}
    difference = fl.paired_difference(scores, "a", "b")
    figures = [score.plot(), fl.plot.scores(scores), fl.plot.differences(difference)]
    texts = [repr(score), fl.to_latex(score), fl.to_latex(difference)]
    for text in texts + [figure.layout.title.text for figure in figures]:
        assert f"{is_model_label.sum()} of 48 test labels" in text

    independent = fl.score(model, windows[~is_model_label])
    assert "model" not in independent.conditions
    table = fl.compare({"a": score, "independent": independent})
    assert table["model_labels"].fillna(0).tolist() == [is_model_label.sum(), 0]


def test_grid_and_evaluation_count_model_labels(review, exported, tmp_path, monkeypatch):
    windows = exported.windows(3000)
    task = fl.protocols.Task.of(windows[::2], windows.labels[::2], windows[1::2])
    expected = f"{is_by_model(review.authors[1::2]).sum()} of 24 test labels"
    models = {"spectrum": fl.SpectrumClassifier()}
    fl.Grid({"task": lambda random_state: task}, models, folder=tmp_path, seeds=2).run(n_jobs=1)
    results = fl.read_cells(tmp_path)
    assert expected in fl.to_latex(fl.summarise(results))
    assert expected in fl.plot.comparison(results).layout.title.text
    assert expected in fl.plot.confusion(results, task="task", model="spectrum").layout.title.text

    protocol = fl.protocols.PROTOCOLS["other-rig"]._replace(generate_tasks=lambda seeds: [task])
    monkeypatch.setitem(fl.protocols.PROTOCOLS, "other-rig", protocol)
    evaluation = fl.evaluate(fl.SpectrumClassifier(), "other-rig")
    assert expected in repr(evaluation)
    assert expected in evaluation.plot().layout.title.text


def test_own_column_named_labelled_by_is_kept(tmp_path):
    metadata = {"labelled_by": "Anna", "own_labelled_by": "x"}
    dataset = fl.Dataset(fl.Recording(np.sin(np.arange(9000)), 8000, label="a", metadata=metadata))
    (recording,) = fl.load(create_review(dataset).export(tmp_path))
    names = ["labelled_by", "own_labelled_by", "own_own_labelled_by"]
    assert [recording.metadata[name] for name in names] == ["given", "x", "Anna"]


@pytest.mark.parametrize("cell", ["Model", " MODEL ", "given;Model,  accepted by a person"])
def test_edited_author_is_matched_regardless_of_case_and_spacing(review, cell, tmp_path):
    path = review.export(tmp_path)
    pd.read_csv(path, dtype=str).assign(labelled_by=cell, author_segments="").to_csv(
        path, index=False
    )
    second = create_review(fl.load(path))
    assert is_by_model(second.authors).all()
    assert fl.score(second.model, second.windows).model_labels == len(second.windows)
