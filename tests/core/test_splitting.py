import numpy as np
import pytest
from sklearn.dummy import DummyClassifier
from sklearn.model_selection import GridSearchCV, GroupKFold, cross_val_predict

import faultlib as fl


def get_separation(train, test):
    return fl.protocols.Task.of(train, train.labels, test).test.split


def make_dataset(*rows, length=400):
    """Return one recording per (label, bearing_id), with a unique value for every sample."""
    return fl.Dataset(
        fl.Recording(np.arange(length) + i * length, fs=100, label=label, bearing_id=bearing)
        for i, (label, bearing) in enumerate(rows)
    )


def test_split_uses_strictest_separation_per_class():
    data = make_dataset(("a", 1), ("a", 1), ("a", 2), ("a", 2), ("b", 3), ("b", 3), ("c", 4))
    train, test = fl.split(data.windows(40, hop=10))
    assert test.split == train.split == {"a": "bearing", "b": "recording", "c": "time"}
    assert set(train.labels) == set(test.labels) == {"a", "b", "c"}


def test_random_split_is_marked_as_leaking():
    train, test = fl.split(make_dataset(("a", 1), ("a", 2)).windows(40, hop=10), by="random")
    assert test.split == {"a": "random (leaks)"} == get_separation(train, test)
    assert np.intersect1d(train.data, test.data).size


@pytest.mark.parametrize("seed", range(8))
def test_split_keeps_bearing_with_several_labels_in_one_subset(seed):
    data = make_dataset(
        *[(label, bearing) for label in ("normal", "worn") for bearing in "ABC"], (None, "A")
    )
    train, test = fl.split(data.windows(40), random_state=seed)
    assert set(train.each("bearing_id")).isdisjoint(test.each("bearing_id"))
    assert set(test.split.values()) == {"bearing"}
    assert len(train) + len(test) == 70


def test_split_treats_duplicates_as_one_recording():
    duplicates = [
        fl.Recording(np.arange(400), fs=100, label="a", bearing_id=None) for _ in range(2)
    ]
    train, test = fl.split(fl.Dataset(duplicates).windows(40, hop=10))
    assert test.split == {"a": "time"}
    assert not np.intersect1d(train.data, test.data).size


def test_split_treats_duplicates_with_different_ids_as_one_recording():
    duplicates = [fl.Recording(np.arange(400), fs=100, label="a", bearing_id=i) for i in "AB"]
    train, test = fl.split(fl.Dataset(duplicates).windows(40, hop=10))
    assert not np.intersect1d(train.data, test.data).size


@pytest.mark.parametrize("seed", range(60))
def test_train_and_test_share_no_sample(seed):
    rng = np.random.default_rng(seed)
    rows = [
        (rng.choice(["a", "b", "c", None]), rng.choice(["A", "B", "C", "D", None]))
        for _ in range(rng.integers(1, 9))
    ]
    length = int(rng.integers(8, 50))
    windows = make_dataset(*rows).windows(length, hop=int(rng.integers(1, length + 9)))
    by = rng.choice(["bearing", "recording", "time"])
    folds = [
        (windows[train], windows[test]) for train, test in fl.Splitter(3, by=by).split(windows)
    ]
    for train, test in [fl.split(windows, by=by, random_state=seed), *folds]:
        assert len(train) and len(test)
        assert not np.intersect1d(train.data, test.data).size
        assert set(train.labels) - {None} == set(test.labels) - {None}
        for label, separation in get_separation(train, test).items():
            held_out = set(test[test.labels == label].each("bearing_id"))
            assert separation != "bearing" or held_out.isdisjoint(train.each("bearing_id"))


def test_split_rejects_too_short_class():
    with pytest.raises(fl.InputError, match=r"'a'.* 300 "):
        fl.split(make_dataset(("a", 1)).windows(300, hop=10))


def test_splitter_holds_out_each_bearing_once_in_grid_search(flywheel):
    windows = flywheel.windows(4096)
    held_out = [
        bearing_id
        for _, test in fl.Splitter(3).split(windows)
        for bearing_id in set(windows[test].each("bearing_id"))
    ]
    assert sorted(held_out) == sorted(recording.bearing_id for recording in flywheel)
    search = GridSearchCV(fl.SpectrumClassifier(), {"C": [0.1, 1]}, cv=fl.Splitter(3))
    assert search.fit(windows, windows.labels).best_score_ > 0.6


def make_noise(seed, shape=4000):
    return np.random.default_rng(seed).standard_normal(shape)


def make_recording(x, fs=100, **keywords):
    return fl.Recording(x, fs, **{"label": "a", **keywords})


def test_bearing_ids_ignore_case_and_whitespace():
    windows = make_dataset(("a", "Pump1-A"), ("a", "pump 1-a"), ("a", "PUMP1 -A")).windows(40)
    assert fl.split(windows)[1].split == {"a": "recording"}
    assert get_separation(windows[:10], windows[10:]) == {"a": "recording"}
    for table in (windows.table, fl.Dataset(windows.recordings).table):
        assert set(table["bearing_id"]) == {"Pump1-A"}


SAMPLES = make_noise(0, (2, 4000))
COPIES = {
    "shortened": make_recording(SAMPLES[:, :3000]),
    "scaled": make_recording(3 - 9.81 * SAMPLES),
    "rounded": make_recording(SAMPLES.round(3)),
    "one shared channel": make_recording([make_noise(1), SAMPLES[0]]),
}


@pytest.mark.parametrize("name", COPIES)
@pytest.mark.parametrize("keywords", [{}, {"fs": 50}, {"channels": 0}])
def test_split_and_check_detect_same_copies(name, keywords):
    data = fl.Dataset([make_recording(SAMPLES), COPIES[name]])
    assert "duplicate recording" in set(fl.check(data)["check"])
    windows = data.windows(100, hop=30, **keywords)
    train, test = fl.split(windows)
    assert test.split == {"a": "time"}
    assert train.start.max() + 100 <= test.start.min()
    original = windows.recording == 0
    assert get_separation(windows[original], windows[~original]) == {"a": "random (leaks)"}


@pytest.mark.parametrize("seed", range(6))
def test_split_keeps_many_copies_in_one_subset(seed):
    copies = [SAMPLES.round(digits)[:, : 4000 - 7 * i] for digits in (2, 7) for i in range(12)]
    signals = [*copies, make_noise(1, SAMPLES.shape), make_noise(2, SAMPLES.shape)]
    data = fl.Dataset(make_recording(x, bearing_id=i) for i, x in enumerate(signals))
    _, test = fl.split(data.windows(500), random_state=seed)
    assert test.split == {"a": "bearing"}
    assert len(set(test.recording) & set(range(24))) in (0, 24)


def test_split_aligns_copies_with_different_sample_rates():
    train, test = fl.split(
        fl.Dataset([make_recording(SAMPLES), make_recording(SAMPLES, fs=200)]).windows(100)
    )
    assert test.split == {"a": "time"}
    assert ((train.start + 100) * (1 + train.recording)).max() <= (
        test.start * (1 + test.recording)
    ).min()


@pytest.mark.parametrize("transform", [lambda x: x, lambda x: 3 - 9.81 * x, lambda x: x.round(3)])
@pytest.mark.parametrize("fs", [100, 50])
def test_split_aligns_overlapping_excerpts(transform, fs):
    original = np.random.default_rng(0).standard_normal(20_000)
    offsets = np.random.default_rng(1).permutation([0, 1, *range(1500, 18_000, 1500)])
    excerpts = [original[offset : offset + 2048] for offset in offsets]
    data = fl.Dataset(make_recording(transform(x) if i % 2 else x) for i, x in enumerate(excerpts))
    train, test = fl.split(data.windows(seconds=2, fs=fs))
    assert test.split == {"a": "time"}
    starts = [subset.start * 100 / fs + offsets[subset.recording] for subset in (train, test)]
    assert starts[0].max() + 200 <= starts[1].min() + 1


def test_split_keeps_excerpt_with_its_source():
    signals = np.random.default_rng(0).standard_normal((4, 400_000))
    data = fl.Dataset(make_recording(x) for x in [*signals, signals[0, 301_234:303_234]])
    for seed in range(5):
        _, test = fl.split(data.windows(1000), random_state=seed)
        assert test.split == {"a": "recording"}
        assert (0 in test.recording) == (4 in test.recording)


def test_split_finds_no_overlap_in_similar_tones_or_impacts():
    time = np.arange(12_000)
    rng = np.random.default_rng(0)
    tones = [np.sin(time / 8 + seed) + 0.02 * rng.standard_normal(len(time)) for seed in range(3)]
    impacts = [fl.simulate.impacts(seconds=1, random_state=seed).data[0] for seed in range(3)]
    for signals in (tones, impacts):
        windows = fl.Dataset(make_recording(x) for x in signals).windows(1000)
        assert fl.split(windows)[1].split == {"a": "recording"}


def test_split_ignores_shared_counter_and_tachometer():
    shared = [np.arange(4000), np.arange(4000) % 50 < 10]
    data = fl.Dataset(make_recording([*shared, make_noise(seed)]) for seed in range(3))
    assert fl.split(data.windows(100))[1].split == {"a": "recording"}


def test_split_treats_derived_recordings_as_one_source():
    original = make_recording(make_noise(0))
    segments = [
        original.crop(0, 25),
        original.with_noise(0).crop(5, 40).crop(10, 35),
        original.whitened(),
    ]
    offsets = np.array([0, 1500, 0])
    train, test = fl.split(fl.Dataset(segments).windows(100, hop=70))
    assert test.split == {"a": "time"}
    assert (train.start + offsets[train.recording]).max() + 100 <= (
        test.start + offsets[test.recording]
    ).min()


def test_split_connects_segments_by_source_name():
    segments = [make_recording(make_noise(i), source=("run.mat", 40 * i)) for i in (1, 2)]
    windows = fl.Dataset([*segments, make_recording(make_noise(0, 8000), name="run.mat")]).windows(
        100
    )
    first, second, original = (windows[windows.recording == i] for i in range(3))
    assert get_separation(first, second) == get_separation(original, second) == {"a": "time"}
    assert get_separation(original, first) == {"a": "random (leaks)"}


@pytest.mark.parametrize("seed", range(60))
def test_splitter_tests_each_window_once_without_overlap(seed):
    rng = np.random.default_rng(seed)
    rows = [
        (rng.choice(["a", "b", "c", None]), rng.choice([*"ABCDEFG", None]))
        for _ in range(rng.integers(1, 12))
    ]
    windows = make_dataset(*rows).windows(20, hop=int(rng.integers(4, 25)))
    y = windows.labels
    y[rng.random(len(y)) < rng.choice([0, 0.4])] = None
    y[: rng.choice([0, 12])] = "d"
    splitter = fl.Splitter(int(rng.integers(2, 7)), by=rng.choice(["bearing", "recording", "time"]))
    folds = list(splitter.split(windows, y))
    assert sorted(np.concatenate([test for _, test in folds])) == list(range(len(windows)))
    for train, test in folds:
        assert not np.intersect1d(windows[train].data, windows[test].data).size
        assert set(y[train]) - {None} == set(y) - {None}


@pytest.mark.parametrize("n_splits", [2, 3, 5, 7])
@pytest.mark.parametrize("bearings", [{"a": "AB", "b": "CDE"}, {"a": "ABC", "b": "ABC"}])
def test_splitter_holds_out_whole_bearings_for_any_fold_count(n_splits, bearings):
    rows = [(label, bearing) for label, bearing_ids in bearings.items() for bearing in bearing_ids]
    windows = make_dataset(*rows, (None, "A"), (None, "Z")).windows(40, hop=10)
    folds = list(fl.Splitter(n_splits).split(windows))
    assert sum(len(test) for _, test in folds) == len(windows)
    for train, test in folds:
        assert get_separation(windows[train], windows[test]) == {"a": "bearing", "b": "bearing"}
        assert set(windows[train].each("bearing_id")).isdisjoint(windows[test].each("bearing_id"))


@pytest.mark.parametrize("by", ["bearing", "random"])
def test_splitter_accepts_encoded_labels(by):
    windows = make_dataset(
        *[(label, label + number) for label in "ba" for number in "123"]
    ).windows(40, hop=10)
    splitter, y = fl.Splitter(5, by=by), windows.labels
    encoded = np.unique(y, return_inverse=True)[1]
    np.testing.assert_equal(list(splitter.split(windows, encoded)), list(splitter.split(windows)))
    proba = cross_val_predict(DummyClassifier(), windows, y, cv=splitter, method="predict_proba")
    assert proba.shape == (len(windows), 2)


def test_splitter_rejects_more_folds_than_windows():
    with pytest.raises(fl.InputError, match=r"n_splits is 5.* 4 "):
        next(fl.Splitter(5).split(make_dataset(("a", 1)).windows(100)))


def make_two_bearing_windows(*ids):
    recordings = (
        make_recording(make_noise(seed, (2, 400)), bearing_id=bearing_id)
        for seed, bearing_id in enumerate(ids)
    )
    return fl.Dataset(recordings).windows(100)


def get_bearings(windows):
    return {bearing_id.lower() for ids in windows.each("bearing_ids") for bearing_id in ids}


@pytest.mark.parametrize("seed", range(4))
def test_recordings_with_a_common_bearing_are_held_out_together(seed):
    windows = make_two_bearing_windows("A+B", "a + C", "D+C", "E+F", "F+G", "H")
    assert set(windows.groups) == {"a+b+c+d", "e+f+g", "h"}
    folds = [
        *fl.Splitter(3, random_state=seed).split(windows),
        *GroupKFold(3).split(windows, groups=windows.groups),
    ]
    subsets = [(windows[train], windows[test]) for train, test in folds]
    for train, test in [fl.split(windows, random_state=seed), *subsets]:
        assert get_bearings(train).isdisjoint(get_bearings(test))
        assert get_separation(train, test) == {"a": "bearing"}


@pytest.mark.parametrize("seed", range(4))
def test_split_holds_out_replaced_bearings_if_one_is_common_to_all(seed):
    windows = make_two_bearing_windows(*["A+B", "A+C", "A+D"] * 3)
    train, test = fl.split(windows, random_state=seed)
    assert test.split == {"a": "recording"}
    assert get_bearings(train) & get_bearings(test) == {"a"}
    replaced = fl.Dataset(windows.recordings).windows(100, channels=1)
    assert fl.split(replaced, random_state=seed)[1].split == {"a": "bearing"}


def test_separation_depends_only_on_the_windows_in_use():
    windows = make_two_bearing_windows("A+B", "B+C", "C+D", ["E", None])
    first, second, third, unknown = (windows[windows.recording == i] for i in range(4))
    assert get_separation(first, third) == {"a": "bearing"}
    assert get_separation(first, second) == get_separation(first, unknown) == {"a": "recording"}
