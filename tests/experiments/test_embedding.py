import numpy as np
import pytest
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import FunctionTransformer

import faultlib as fl
from faultlib.experiments.embedding import compute_tsne

LABELS = ["inner", "inner", "outer", "outer", "normal", None]


def find_nearest(points):
    return NearestNeighbors(n_neighbors=1).fit(points).kneighbors(return_distance=False)[:, 0]


@pytest.mark.parametrize("count", [60, 1000])
def test_tsne_is_reproducible_and_separates_clusters(count):
    cluster = np.arange(count) % 3
    features = np.random.default_rng(0).standard_normal((count, 60)) + 3 * cluster[:, None]
    state = np.random.get_state()[1].copy()  # noqa: NPY002
    points = compute_tsne(features, "euclidean")
    np.testing.assert_array_equal(compute_tsne(features, "euclidean"), points)
    assert (cluster[find_nearest(points)] == cluster).all()

    features[::6] += 20
    cluster[::6] = 3
    warm_started = compute_tsne(features, "manhattan", initial_points=points, random_state=None)
    assert np.mean(cluster[find_nearest(warm_started)] == cluster) > 0.97
    np.testing.assert_array_equal(np.random.get_state()[1], state)  # noqa: NPY002


def test_tsne_uses_model_metric():
    """In each group of four, the nearest to the first is the second in L1, the third in L2."""
    steps = np.zeros((4, 16))
    steps[1, 0], steps[2], steps[3] = 2, 0.25, 0.25
    steps[3, 0] += 2
    features = np.concatenate([steps + 50 * group for group in range(5)])
    windows = fl.Dataset(fl.Recording(np.arange(40), 10)).windows(2)

    class Model:
        transform, predict = staticmethod(lambda _: features), staticmethod(lambda _: "a")

    for metric, partner in (("manhattan", 1), ("euclidean", 2)):
        Model.metric = metric
        points = fl.tsne(Model(), windows, perplexity=1.5)[["x", "y"]]
        assert (find_nearest(points)[::4] % 4 == partner).all()
    assert fl.CyclicNet().metric == fl.HBSCMCCNN().metric == "manhattan"


@pytest.mark.parametrize(
    "features", [np.ones((9, 3)), np.arange(9.0)[:, None], np.eye(2), np.eye(4)]
)
def test_tsne_is_finite_for_degenerate_input(features):
    points = compute_tsne(features, "manhattan")
    assert points.shape == (len(features), 2)
    assert np.isfinite(points).all()


def create_windows(labels, hop=100, sample_count=500):
    noise = np.random.default_rng(0).standard_normal((len(labels), sample_count))
    recordings = [fl.Recording(x, 1000, label=name) for x, name in zip(noise, labels, strict=True)]
    return fl.Dataset(recordings).windows(100, hop=hop)


def create_model(coordinates):
    """Return a model that maps all windows of a recording to one scalar coordinate."""
    return FunctionTransformer(
        lambda windows: np.array(coordinates, float)[windows.recording, None]
    )


# 3,000 windows need more than one chunk of the distance matrix.
@pytest.mark.parametrize("sample_count", [500, 50_000])
def test_neighbours_distinguishes_bearing_from_fault_embedding(sample_count):
    models = {
        "by bearing": create_model([0, 10, 1, 11, 30, 40]),
        # The unlabeled recording is nearest to the first one, and must be ignored.
        "by fault": create_model([0, 2, 10, 12, 30, 1]),
    }
    table = fl.neighbours(models, create_windows(LABELS, sample_count=sample_count))
    assert table["own_bearing"].tolist() == [1, 1]
    assert table["same_label"].tolist() == [0, 1]
    assert table["bearings"].tolist() == [6, 6]


def test_neighbours_scores_constant_embedding_at_chance():
    table = fl.neighbours({"constant": create_model([0] * 4)}, create_windows(LABELS[:4]))
    assert table.loc["constant", ["own_bearing", "same_label"]].tolist() == pytest.approx(
        [4 / 19, 1 / 3]
    )


def test_neighbours_excludes_overlapping_windows():
    by_time = FunctionTransformer(lambda windows: np.c_[windows.start, 50 * windows.recording])
    table = fl.neighbours({"by time": by_time}, create_windows(LABELS[:2], hop=10))
    assert table.loc["by time", "own_bearing"] == 0


def test_neighbours_searches_among_training_windows():
    train, test = fl.split(create_windows(LABELS[:4]))
    models = {"by fault": create_model([0, 2, 10, 12])}
    assert np.isnan(fl.neighbours(models, test).loc["by fault", "same_label"])
    assert fl.neighbours(models, test, among=train).loc["by fault", "same_label"] == 1


def test_neighbours_excludes_the_same_samples_in_crops_and_copies():
    """Apart from its copies, each window is nearest to the other bearing's at the same time."""
    first, second = create_windows(LABELS[:2], sample_count=2000).recordings
    copy = fl.Recording(3 * first.data, first.fs, label=first.label)
    windows = fl.Dataset([first, first.crop(0, 1), copy, second]).windows(100)
    by_time = FunctionTransformer(lambda windows: np.c_[windows.start, windows.recording == 3])
    table = fl.neighbours({"by time": by_time}, windows)
    assert table.loc["by time", ["own_bearing", "bearings"]].tolist() == [0, 2]
