import json
from itertools import combinations, product

import numpy as np
import pandas as pd
import pytest
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyClassifier
from sklearn.linear_model import LogisticRegression

import faultlib as fl

FS = 256
TONES = {"normal": 20, "inner": 50, "outer": 90}


def create_machine(loads=(0, 1), bearings=3, seconds=6, seed=0, fs=FS, labels=TONES, **attributes):
    """Each class is a tone. Every bearing runs at every load."""
    rng, recordings = np.random.default_rng(seed), []
    for load, label, number in product(loads, labels, range(bearings)):
        time = np.arange(seconds * fs) / fs
        x = np.sin(2 * np.pi * labels[label] * time) + 0.1 * rng.normal(size=len(time))
        fields = {"label": label, "bearing_id": f"{label} {number} of {seed}"} | attributes
        recordings.append(fl.Recording(x, fs, metadata={"load_kn": str(load)}, **fields))
    return fl.Dataset(recordings)


class PeakClassifier(BaseEstimator):
    """Predicts the class whose median spectral peak is nearest."""

    def fit(self, X, y):
        self.peaks_ = pd.Series(self._find_peaks(X)).groupby(y).median()
        self.classes_ = self.peaks_.index.to_numpy()
        return self

    def predict(self, X):
        return self.classes_[
            np.abs(self._find_peaks(X)[:, None] - self.peaks_.to_numpy()).argmin(1)
        ]

    def _find_peaks(self, X):
        return np.abs(np.fft.rfft(X.data[:, 0])).argmax(axis=1)


def run_transfer(data, by=None, **settings):
    return fl.transfer(PeakClassifier(), data, by, n_jobs=1, **settings)


def collect_task(data, seed=0, **settings):
    """Return the task that `fl.transfer` runs from load 0 to load 1, with its result as details."""
    received = []

    class Spy(DummyClassifier):
        uses_unlabeled = True

        def fit(self, X, y):
            received.extend([X, y])
            return super().fit(X, X.labels)

        def predict(self, X):
            received.append(X)
            return super().predict(X)

    settings |= {"sources": 0, "targets": 1, "seeds": [seed], "length": FS, "n_jobs": 1}
    result = fl.transfer(Spy(), data, "load_kn", **settings)
    return fl.protocols.Task(*received, details=result.results.iloc[0].to_dict())


def collect_domains(recordings, by, **settings):
    """Return the ``by`` column and each recording's domain. Their labels must be unique."""
    result = run_transfer(
        fl.Dataset(recordings), by, sources="all others", labels=1, seeds=1, **settings
    )
    rows = result.results
    domains = {
        label: target
        for target, confusion in zip(rows["target"], rows["confusion"], strict=True)
        for label in json.loads(confusion)["index"]
    }
    return rows["by"].iloc[0], [domains.get(rec.label) for rec in recordings]


def create_noise(index, **attributes):
    samples = np.random.default_rng(index).standard_normal(999)
    return fl.Recording(samples, 100, label=f"fault {index}", **attributes)


def get_finding_values(result):
    return {finding.code: finding.values for finding in result.findings}


def get_locations(windows):
    return set(zip(windows.recording, windows.start, strict=True))


def get_half_windows(windows):
    return {
        (index, start + half) for index, start in get_locations(windows) for half in (0, FS // 2)
    }


def split_target_parts(task):
    is_target = np.array([metadata["load_kn"] == "1" for metadata in task.train.each("metadata")])
    has_label = pd.notna(task.labels)
    return task.train[is_target & has_label], task.train[is_target & ~has_label], task.test


@pytest.mark.parametrize(
    ("settings", "separation"),
    [
        ({}, "bearing"),
        ({"bearing_id": None}, "recording"),
        ({"bearings": 1, "seconds": 12}, "time"),
    ],
)
@pytest.mark.parametrize("seed", range(3))
def test_target_parts_have_strictest_possible_separation(settings, separation, seed):
    task = collect_task(create_machine(**settings), seed, labels=5, unlabeled=True)
    parts = split_target_parts(task)
    assert pd.Series(parts[0].labels).value_counts().to_dict() == dict.fromkeys(TONES, 5)
    assert set(parts[1].labels) == set(parts[2].labels) == set(TONES)
    for a, b in combinations(parts, 2):
        assert get_half_windows(a).isdisjoint(get_half_windows(b))
        assert set(a.recording).isdisjoint(b.recording) == (separation != "time")
    separations = [value for name, value in task.details.items() if "_from_" in name]
    assert separations == [separation] * 3


def test_seeds_test_each_target_window_once_for_all_settings():
    data = create_machine()
    tested = [get_locations(collect_task(data, seed).test) for seed in range(3)]
    whole_target = {
        (index, start)
        for index, start in get_locations(data.windows(FS, hop=FS // 2))
        if index >= 9
    }
    assert set.union(*tested) == whole_target and sum(map(len, tested)) == len(whole_target)

    labeled_sets = []
    for label_count in (0, 1, 5, "all"):
        labeled, hidden, test = split_target_parts(collect_task(data, labels=label_count))
        assert get_locations(test) == tested[0] and len(hidden) == 0
        labeled_sets.append(get_locations(labeled))
    assert (
        set()
        == labeled_sets[0]
        < labeled_sets[1]
        < labeled_sets[2]
        < labeled_sets[3]
        == whole_target - tested[0]
    )


def test_source_excludes_copies_of_test_recordings():
    data = create_machine(bearing_id=None)
    copies = [
        fl.Recording(rec.data, FS, label=rec.label, metadata={"load_kn": "0"}) for rec in data
    ]
    task = collect_task(fl.Dataset([*data[9:], *copies]))
    assert {x.tobytes() for x in task.train.data}.isdisjoint(x.tobytes() for x in task.test.data)


def test_marks_show_shared_and_possibly_shared_bearings():
    data = fl.Dataset(
        [
            *create_machine(),
            *create_machine([2], seed=1),
            *create_machine([3], seed=2, bearing_id=None),
        ]
    )
    result = run_transfer(data, "Load", sources=[0, "all others"], seeds=1)
    assert result.marks.to_dict("index") == {
        "0": {"0": "", "1": "*", "2": "", "3": "?"},
        "all others": {"0": "*", "1": "*", "2": "?", "3": "?"},
    }
    assert result.table.loc["0"].tolist() == ["", "100.00 *", "100.00", "100.00 ?", "recording"]
    assert result.results.set_index("task").loc["0 → 2, 0 labels", "split"] == "bearing"
    shared = result.results.set_index("task").loc["0 → 1, 0 labels", "shared_bearings"].split("; ")
    assert len(shared) == 3 and all(name in repr(result) for name in shared)


def test_unseen_bearings_removes_test_bearings_from_source():
    task = collect_task(create_machine(), unseen_bearings=True)
    assert set(task.train.each("bearing_id")).isdisjoint(task.test.each("bearing_id"))
    assert set(task.labels) == set(TONES) and set(task.test.split.values()) == {"bearing"}


def test_class_missing_from_source_needs_a_target_label():
    data = {
        "two": create_machine([0], labels={"normal": 20, "inner": 50}),
        "three": create_machine([0], seed=1),
    }
    result = run_transfer(data, labels=[0, 1, 99], sources="two", seeds=1)
    assert result.scores["three"].tolist() == pytest.approx([2 / 3, 1, 1])
    assert result.marks["three"].tolist() == ["†", "", "‡"]
    assert result.results["fewest_labels"].tolist() == [0, 1, 22]


def test_data_sets_may_differ_in_rate_channels_and_class_names():
    second = create_machine(
        [0], seed=1, fs=2 * FS, labels={"normal": 20, "IR": 50, "OR": 90, "cage": 9}
    )
    stereo = [
        fl.Recording(np.vstack([rec.data, 0 * rec.data]), rec.fs, label=rec.label) for rec in second
    ]
    data = {"ours": create_machine([0]), "<i>theirs": fl.Dataset(stereo)}
    with pytest.raises(fl.InputError, match="rename="):
        run_transfer(data)
    result = run_transfer(data, rename={"IR": "inner", "OR": "outer", "cage": None}, seeds=1)
    assert result.results["balanced_accuracy"].tolist() == [1, 1]
    assert get_finding_values(result) == {
        "dropped_classes": {"classes": ["cage"]},
        "different_channels": {"channels": []},
        "window_length": {"length": FS, "fs": FS},
        "resampled": {"rates": [2 * FS]},
    }
    assert "'cage'" in repr(result) and "512 Hz" in repr(result)
    assert "<i>" not in result._repr_html_()
    assert data["<i>theirs"].classes == ["normal", "IR", "OR", "cage"]


def test_excluded_recordings_are_listed_in_findings():
    short, unknown = (create_machine([load], bearings=1, name=load)[0] for load in ("1", "n/a"))
    result = run_transfer(
        fl.Dataset([*create_machine(), short.crop(0, 0.5), unknown]), "load_kn", seeds=1
    )
    values = get_finding_values(result)
    assert values["unknown_domain"] == {"names": ["n/a"], "column": "load_kn"}
    assert values["short_recordings"] == {"names": ["1"], "seconds": 1}
    assert "'n/a'" in result.preparation[0] and result.preparation[0] in result.notes


@pytest.mark.parametrize(
    ("values", "settings", "expected"),
    [
        (["101", "102", "101.0", ""], {}, ["101", "102", "101", None]),
        (["0,99", "1.01", "2", "Idle", " idle"], {}, ["0.99 to 1.01"] * 2 + ["2", "Idle", "Idle"]),
        (["500", "1,000", "1.250"], {}, ["500", "1,000", "1.25"]),
        ([100, 104, 200, np.nan], {"tolerance": 0.05}, ["100 to 104"] * 2 + ["200", None]),
        ([0, 5, 10, 11], {"bins": [0, 5, 10]}, ["0 to 5", "5 to 10", "5 to 10", None]),
    ],
)
def test_values_are_grouped_into_domains(values, settings, expected):
    recordings = [create_noise(index, metadata={"x": value}) for index, value in enumerate(values)]
    assert collect_domains(recordings, "x", **settings) == ("x", expected)


def test_run_up_has_own_domain_and_columns_combine():
    speeds = [np.linspace(600, 1200, 999), 900, 905, 900]
    recordings = [
        create_noise(index, rpm=rpm, machine=name)
        for index, (rpm, name) in enumerate(zip(speeds, "aaab", strict=True))
    ]
    column, domains = collect_domains(recordings, ["Shaft speed (rpm)", "machine"])
    assert column == "rpm, machine"
    assert domains == ["varying, a", "900 to 905, a", "900 to 905, a", "900 to 905, b"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "by is None"),
        ({"by": "colour"}, "'colour'.*'load_kn', 'rpm'"),
        ({"by": "speed"}, "18 recordings.*rpm"),
        ({"by": "fs"}, "1 domain"),
        ({"by": lambda rec: rec.digest}, "18 domains"),
        ({"by": "load", "labels": 0.5}, "labels.*0.5"),
        ({"by": "load", "targets": 7}, "'7'.*'0', '1'"),
        ({"by": "load", "seconds": 60}, "60 s"),
    ],
)
def test_transfer_rejects_invalid_arguments(settings, message):
    with pytest.raises(fl.InputError, match=message):
        run_transfer(create_machine(), **settings)


def test_transfer_resumes_from_stored_cells(tmp_path):
    settings = {"sources": 0, "seeds": 1, "folder": tmp_path, "n_jobs": 1}
    first, second = (
        fl.transfer(fl.SpectrumClassifier(), create_machine([0, 1, 2]), "load", **settings)
        for _ in range(2)
    )
    assert len(first.results) == 2
    # The rows include each cell's duration, which a second computation would change.
    pd.testing.assert_frame_equal(first.results, second.results, check_exact=True)
    assert first.plot().data[0].z.tolist() == [[100, 100]]


def test_transfer_fits_source_once_for_all_targets(monkeypatch):
    fitted = []
    fit = LogisticRegression.fit

    def record_fit(self, *arguments, **keywords):
        fitted.append(self)
        return fit(self, *arguments, **keywords)

    monkeypatch.setattr(LogisticRegression, "fit", record_fit)
    data = create_machine([0, 1, 2])
    result = fl.transfer(fl.SpectrumClassifier(), data, "load", sources=0, seeds=1, n_jobs=1)
    assert (len(fitted), len(result.results)) == (1, 2)


def test_transfer_names_the_shared_bearing_of_several():
    def create_domain(load, ids):
        noise = np.random.default_rng(load).standard_normal((2, 2, 6 * FS))
        return [
            fl.Recording(
                x,
                FS,
                label=label,
                bearing_id=[f"{label} {name}" for name in ids],
                metadata={"load": load},
            )
            for x, label in zip(noise, ("normal", "inner"), strict=True)
        ]

    data = fl.Dataset(create_domain(0, "AB") + create_domain(1, "BC") + create_domain(2, "CD"))
    results = run_transfer(data, "load", sources=0, seeds=1).results.set_index("target")
    assert results["shared_bearings"].to_dict() == {"1": "inner B; normal B", "2": ""}
    assert results["weakest_split"].to_dict() == {"1": "recording", "2": "bearing"}
