"""The relabeling loop: segmentation, clustering, naming and retraining."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.linear_model import LogisticRegression

import faultlib as fl
from tests.relabel.helpers import (
    BEARING,
    FS,
    HEALTHY,
    INNER,
    OUTER,
    WEAR,
    generate_noise,
    simulate_recording,
)


def run_relabeling(recordings, missing=(), model=None, length=3000, **settings):
    windows = fl.Dataset(recordings).windows(length, hop=length // 2)
    labels = fl.hide_labels(windows, missing=missing)
    loop = fl.Relabeling(model or fl.SpectrumClassifier(), windows, labels, **settings)
    return loop.run(), windows


def label_from_scratch(recordings):
    """Return each recording's labels in time order, from a CyclicNet without given labels."""
    windows = fl.Dataset(recordings).windows(6000)
    labels = fl.Relabeling(fl.CyclicNet(), windows, None).run().labels
    return [list(dict.fromkeys(labels[windows.recording == i])) for i in range(len(recordings))]


def copy_recording(recording, samples=None, **overrides):
    metadata = {"rpm": recording.rpm, "bearing": recording.bearing, "label": recording.label}
    return fl.Recording(
        recording.data if samples is None else samples, recording.fs, **metadata | overrides
    )


class MeanClassifier(ClassifierMixin, BaseEstimator):
    """A third-party model whose embedding is a window's mean, which the spectrum omits."""

    def fit(self, X, y):
        self.classifier_ = LogisticRegression(C=100).fit(self.transform(X), y)
        self.classes_ = self.classifier_.classes_
        return self

    def transform(self, X):
        return np.asarray(X).mean(axis=2)

    def predict_proba(self, X):
        return self.classifier_.predict_proba(self.transform(X))

    def predict(self, X):
        return self.classifier_.predict(self.transform(X))


@pytest.mark.parametrize("missing", [[], ["wear"], ["inner", "wear"], ["inner", "outer", "wear"]])
def test_relabeling_finds_each_missing_type(missing):
    loop, windows = run_relabeling([HEALTHY, INNER, OUTER, WEAR], missing)
    assert len(loop.new_types) == len(missing)
    assert fl.score(loop.model, windows).accuracy == 1
    assert loop.done
    assert None not in loop.labels


@pytest.mark.parametrize(
    "model",
    [fl.HBSCMCCNN(steps=60), fl.WSCCNN(steps=60, patch_size=None), fl.CyclicClassifier()],
    ids=lambda model: type(model).__name__,
)
def test_retraining_adds_new_type_to_each_model(model):
    loop, _ = run_relabeling([HEALTHY, INNER, OUTER], ["outer"], model, length=1500)
    test_recordings = [
        simulate_recording("normal", resonance_hz=0, seed=9),
        simulate_recording("outer", part="outer", resonance_hz=4000, seed=9),
    ]
    result = fl.score(loop.model, fl.Dataset(test_recordings).windows(1500))
    assert result.matched == {"new type 1": "outer"}
    assert result.balanced_accuracy > 0.9
    assert loop.steps[0].new_types["looks_like"].str.contains("outer").tolist() == [True]
    assert not hasattr(model, "classes_")


def test_new_type_spans_bearings_and_speeds():
    outer_faults = [
        simulate_recording("outer", part="outer", resonance_hz=hz, rpm=rpm)
        for hz, rpm in ((1200, 1500), (5000, 2400))
    ]
    loop, windows = run_relabeling([HEALTHY, INNER, OUTER, *outer_faults], ["outer"])
    assert set(loop.labels[windows.labels == "outer"]) == {"new type 1"}


def test_known_fault_on_new_bearing_keeps_its_class():
    loop, _ = run_relabeling(
        [HEALTHY, INNER, OUTER, simulate_recording(None, part="inner", resonance_hz=4000, rpm=1500)]
    )
    assert not loop.new_types
    assert loop.labels[-1] == "inner"


def test_speed_difference_creates_no_type():
    loop, _ = run_relabeling([HEALTHY, INNER, simulate_recording(None, resonance_hz=1000, rpm=900)])
    assert not loop.new_types


def test_weak_fault_is_found_by_its_lines():
    loop, windows = run_relabeling(
        [HEALTHY, simulate_recording("outer", part="outer", snr_db=-9)], ["outer"]
    )
    assert set(loop.labels[windows.labels == "outer"]) == {"new type 1"}


def test_fault_with_lines_stays_apart_from_wide_class_without_lines():
    hidden = ["cage rubbing", "surface damage/outer"]
    loop, windows = run_relabeling(fl.rigs.flywheel(n_bearings=2), hidden, length=2048)
    assert sorted(fl.score(loop.model, windows).matched.values()) == hidden


def test_threshold_grows_with_spread_of_known_faults():
    outer_faults = [
        simulate_recording("outer", part="outer", resonance_hz=resonance_hz, snr_db=10)
        for resonance_hz in (3500, 5000)
    ]
    wear_faults = [
        simulate_recording("wear", resonance_hz=resonance_hz) for resonance_hz in (700, 1500)
    ]
    assert len(run_relabeling([HEALTHY, *wear_faults], ["wear"])[0].new_types) == 2
    assert len(run_relabeling([HEALTHY, *wear_faults, *outer_faults], ["wear"])[0].new_types) == 1


def test_faint_lines_are_not_labeled_normal():
    dataset = fl.load("flywheel")
    faint = next(recording for recording in dataset if recording.name == "inner 6")
    loop, _ = run_relabeling([*dataset[:6], faint], [faint.label], length=5000)
    assert loop.labels[-1] != "normal"


@pytest.mark.parametrize("snr_db", [3, -9])
def test_segmentation_finds_fault_onset(snr_db):
    samples = np.r_[
        HEALTHY.data[0],
        simulate_recording(None, part="outer", resonance_hz=4000, snr_db=snr_db).data[0],
    ]
    failing = fl.Recording(samples, 12_000, rpm=1800, bearing=BEARING, label="normal")
    loop, _ = run_relabeling([failing, INNER])
    assert (loop.labels[12], loop.labels[25]) == ("normal", "new type 1")


def test_relabeling_ignores_hidden_labels_and_keeps_given_ones():
    loop, windows = run_relabeling([HEALTHY, INNER, WEAR], ["wear"])
    unlabeled = [
        fl.Recording(recording.data, recording.fs, rpm=recording.rpm, bearing=BEARING)
        for recording in windows.recordings
    ]
    given = loop.given.copy()
    other_loop = fl.Relabeling(
        fl.SpectrumClassifier(), replace(windows, recordings=unlabeled), given
    ).run()
    assert other_loop.labels.tolist() == loop.labels.tolist()
    assert given.tolist() == loop.given.tolist()
    assert all(a == b for a, b in zip(given, loop.labels, strict=True) if a)


def test_relabeling_accepts_plain_array():
    windows = fl.Dataset([HEALTHY, INNER, WEAR]).windows(1000)
    labels = fl.hide_labels(windows, missing="wear")
    loop = fl.Relabeling(fl.SpectrumClassifier(), windows.data, labels).run()
    assert loop.new_types == ["new type 1"]


def test_suspect_labels_are_reported_and_kept():
    inner_faults = [
        simulate_recording("inner", part="inner", resonance_hz=resonance_hz)
        for resonance_hz in (1200, 2000)
    ]
    mislabeled = simulate_recording("inner", part="outer", resonance_hz=5200)
    windows = fl.Dataset([HEALTHY, *inner_faults, OUTER, mislabeled]).windows(3000, hop=1500)
    labels = windows.labels
    labels[3] = "outer"
    loop = fl.Relabeling(fl.SpectrumClassifier(), windows, labels)
    suspects = loop.step().suspects
    assert suspects["likelier"].to_dict() == {3: "normal"} | dict.fromkeys(range(92, 115), "outer")
    assert loop.labels.tolist() == labels.tolist()


def test_new_type_is_nested_under_predicted_branch():
    known = [
        simulate_recording(f"damage/{part}", part=part, resonance_hz=3000)
        for part in ("inner", "ball")
    ]
    unseen = simulate_recording("damage/outer", part="outer", resonance_hz=3000)
    loop, _ = run_relabeling([HEALTHY, *known, unseen, WEAR], ["damage/outer", "wear"])
    assert sorted(name[:-2] for name in loop.new_types) == ["damage/new type", "new type"]


def test_predict_abstains_only_on_request():
    loop, _ = run_relabeling([HEALTHY, INNER])
    test = fl.Dataset([simulate_recording("normal", resonance_hz=0, seed=5), WEAR]).windows(3000)
    assert "unknown" not in loop.predict(test)
    assert loop.predict(test, abstain=True).tolist() == ["normal"] * 12 + ["unknown"] * 12


def test_worth_labelling_selects_missing_classes():
    loop, windows = run_relabeling([HEALTHY, INNER, OUTER, WEAR], ["outer", "wear"])
    assert set(windows.labels[loop.worth_labelling(2)]) == {"outer", "wear"}
    assert len(set(loop.worth_labelling(1000))) == sum(label is None for label in loop.given)


def test_hbsc_finds_missing_cwru_type(data_home):
    task = fl.protocols.table6_task(fl.protocols.load_six_class(), "D23", random_state=7)
    model = fl.Relabeled(fl.HBSCMCCNN()).fit(task.train, task.labels)
    result = fl.score(model, task.test)
    assert list(result.matched.values()) == ["drive end/ball"]
    assert result.balanced_accuracy > 0.99


@pytest.mark.parametrize("parts", [("inner", "outer"), ("ball", "outer"), ("ball", "inner")])
@pytest.mark.parametrize(("label", "expected"), [(None, "new type 1"), ("both", "both")])
def test_weak_compound_fault_is_not_normal(parts, label, expected):
    def simulate_compound(label, seed):
        first, second = (
            simulate_recording(None, part=part, snr_db=-6, seed=seed + i).data
            for i, part in enumerate(parts)
        )
        samples = (first + second) / np.sqrt(2)
        return fl.Recording(samples, 12_000, rpm=1800, bearing=BEARING, label=label)

    windows = fl.Dataset(
        [HEALTHY, simulate_compound(label, 1), simulate_compound(None, 3)]
    ).windows(3000, hop=1500)
    relabeling = fl.Relabeling(fl.SpectrumClassifier(), windows, windows.labels).run()
    assert set(relabeling.labels[windows.recording == 2]) == {expected}


def test_unlabeled_start_names_types_by_parts():
    compound = copy_recording(INNER, INNER.data + OUTER.data)
    outer = simulate_recording(None, part="outer", resonance_hz=1200, rpm=1500)
    healthy = simulate_recording(None, resonance_hz=0, seed=4, rpm=1500)
    labels = label_from_scratch([HEALTHY, INNER, OUTER, compound, outer, healthy])
    assert labels == [["normal"], ["inner"], ["outer"], ["inner+outer"], ["outer"], ["normal"]]


def test_unlabeled_start_finds_loud_type_without_lines():
    outer_faults = [
        simulate_recording(None, part="outer", resonance_hz=4000, seed=seed) for seed in (1, 2)
    ]
    assert label_from_scratch([WEAR, HEALTHY, *outer_faults]) == [
        ["new type 1"],
        ["normal"],
        *[["outer"]] * 2,
    ]


def test_unlabeled_start_separates_weak_fault_from_healthy():
    weak = simulate_recording(None, part="outer", snr_db=-9)
    healthy = [simulate_recording(None, resonance_hz=0, seed=seed) for seed in range(3)]
    assert label_from_scratch([weak, *healthy]) == [["outer"], *[["normal"]] * 3]


def test_unlabeled_start_labels_different_healthy_machines_normal():
    assert (
        label_from_scratch([HEALTHY, WEAR, simulate_recording(None, resonance_hz=5000)])
        == [["normal"]] * 3
    )


@pytest.mark.parametrize("has_one_label", [False, True])
def test_healthy_bearing_does_not_join_fault_with_similar_spectrum(has_one_label):
    healthy = [
        simulate_recording("normal", resonance_hz=resonance_hz)
        for resonance_hz in (1000, 2500, 4000)
    ]
    faulty = [
        copy_recording(
            OUTER,
            recording.data
            + simulate_recording(None, part="outer", resonance_hz=4000, snr_db=6).data,
        )
        for recording in (
            simulate_recording(None, resonance_hz=resonance_hz, seed=1)
            for resonance_hz in (2600, 4100)
        )
    ]
    windows = fl.Dataset([*healthy, *faulty]).windows(6000)
    given = np.where(windows.recording == 0, "normal", None) if has_one_label else None
    labels = fl.Relabeling(fl.CyclicNet(), windows, given).run().labels
    (fault,) = set(labels[windows.labels == "outer"])
    assert fault not in labels[windows.labels == "normal"]
    assert has_one_label or set(labels[windows.labels == "normal"]) == {"normal"}


@pytest.mark.parametrize("gain", [0, 1e-3])
def test_silent_recording_stays_unlabeled(gain):
    silent = copy_recording(HEALTHY, gain * WEAR.data)
    assert label_from_scratch([silent, HEALTHY, OUTER]) == [[None], ["normal"], ["outer"]]


def test_segmentation_finds_onset_of_second_fault():
    inner = np.r_[
        INNER.data[0], simulate_recording(None, part="inner", resonance_hz=2000, seed=1).data[0]
    ]
    outer = np.r_[
        np.zeros(36_000), simulate_recording(None, part="outer", resonance_hz=2000, seed=2).data[0]
    ]
    assert label_from_scratch([copy_recording(INNER, inner + outer)]) == [["inner", "inner+outer"]]


@pytest.mark.parametrize("wrong_label", ["normal", "inner"])
def test_contradicted_label_does_not_propagate(wrong_label):
    same_fault = simulate_recording(None, part="outer", resonance_hz=4000, seed=1)
    loop, windows = run_relabeling([copy_recording(OUTER, label=wrong_label), same_fault])
    assert set(loop.steps[0].suspects["likelier"]) == {"outer"}
    assert wrong_label not in loop.labels[windows.recording == 1]


def test_model_for_flat_features_raises_with_input_shape():
    with pytest.raises(fl.InputError, match=r"\(window, channel, sample\)"):
        run_relabeling([HEALTHY, INNER], model=LogisticRegression())


def test_unlabeled_start_works_without_geometry():
    recordings = [copy_recording(recording, bearing=None) for recording in (HEALTHY, OUTER)]
    assert label_from_scratch(recordings) == [["normal"], ["outer"]]


def test_unlabeled_start_without_speed_assigns_no_normal():
    recordings = [
        copy_recording(recording, bearing=None, rpm=None) for recording in (HEALTHY, OUTER)
    ]
    assert label_from_scratch(recordings) == [["new type 1"], ["new type 2"]]


def test_unlabeled_start_requires_cyclicnet():
    with pytest.raises(fl.InputError, match="CyclicNet"):
        fl.Relabeling(fl.SpectrumClassifier(), fl.Dataset([HEALTHY]).windows(3000), None)


def test_segmentation_ignores_transient():
    samples = simulate_recording(None, part="inner", resonance_hz=2000, seed=3).data.copy()
    samples[0, 20_000:20_050] += 200 * np.hanning(50)
    assert label_from_scratch([HEALTHY, copy_recording(INNER, samples)]) == [["normal"], ["inner"]]


def test_gradual_drift_stops_being_normal():
    band_noise = WEAR.data - simulate_recording(None, resonance_hz=1000, seed=1).data
    drifting = [
        copy_recording(
            HEALTHY,
            simulate_recording(None, resonance_hz=0, seed=i).data + 0.05 * 1.3**i * band_noise,
            label=None,
        )
        for i in range(14)
    ]
    loop, windows = run_relabeling([HEALTHY, *drifting])
    assert set(loop.labels[windows.recording == 1]) == {"normal"}
    assert "normal" not in loop.labels[windows.recording == 14]


@pytest.mark.parametrize(
    ("similarity", "expected_types"), [("embedding", ["new type 1"]), ("spectrum", [])]
)
def test_embedding_similarity_uses_model_transform(similarity, expected_types):
    offsets = {"normal": 0, "high": 1, "higher": 3}
    recordings = [
        copy_recording(
            HEALTHY,
            simulate_recording(None, resonance_hz=0, seed=offset).data + offset,
            label=label,
        )
        for label, offset in offsets.items()
    ]
    loop, _ = run_relabeling(recordings, ["higher"], MeanClassifier(), similarity=similarity)
    assert loop.new_types == expected_types


def test_embedding_is_recomputed_after_retraining():
    windows = fl.Dataset([HEALTHY, INNER, WEAR]).windows(1000)
    labels = fl.hide_labels(windows, missing="wear")
    loop = fl.Relabeling(fl.HBSCMCCNN(steps=30), windows, labels, similarity="embedding")
    before = loop.features
    assert list(loop.step().new_types.index) == ["new type 1"]
    assert np.array_equal(loop.features, loop.model.transform(windows))
    assert not np.array_equal(loop.features, before)


def test_third_party_model_starts_from_one_class():
    loop, windows = run_relabeling(
        [HEALTHY, copy_recording(WEAR, WEAR.data + 1)], ["wear"], MeanClassifier()
    )
    assert set(loop.model.predict(windows[windows.labels == "wear"])) == {"new type 1"}


def test_relabeling_ignores_samples_outside_windows():
    samples = np.r_[
        HEALTHY.data[0], OUTER.data[0], simulate_recording(None, resonance_hz=0, seed=2).data[0]
    ]
    windows = fl.Dataset([HEALTHY, copy_recording(HEALTHY, samples, label=None)]).windows(3000)
    windows = windows[(windows.start < 36_000) | (windows.start >= 72_000)]
    loop = fl.Relabeling(fl.CyclicNet(), windows, None).run()
    assert set(loop.labels) == {"normal"}


def test_step_reports_confidence_and_reason():
    loop, _ = run_relabeling([HEALTHY, INNER, OUTER, WEAR], ["outer", "wear"])
    changes = loop.steps[0].changes
    assert changes["confidence"].between(0, 1).all()
    assert changes["reason"].str.len().min() > 10


@pytest.mark.parametrize("is_measured", [False, True])
def test_reason_distinguishes_estimated_from_measured_speed(is_measured):
    rpm = np.linspace(1500, 2100, 4 * FS)
    phase = np.cumsum(rpm) / 60 / FS
    impulses = np.diff(np.floor(phase * BEARING.bpfo), prepend=0)
    lags = np.arange(40)
    samples = 12 * np.convolve(impulses, np.cos(2 * lags) * 0.85**lags, "same")
    samples += generate_noise(0, len(rpm)) + sum(np.sin(2 * np.pi * k * phase) for k in (1, 2, 3))
    ramp = fl.Recording(samples, FS, rpm=rpm if is_measured else 1800, bearing=BEARING)
    step = fl.Relabeling(fl.CyclicNet(), fl.Dataset([ramp]).windows(FS), None).step()
    (reason,) = set(step.changes["reason"])
    assert "tracked" in reason
    assert ("measured" in reason) == is_measured


def test_manual_label_keeps_model_labels_of_same_class():
    recordings = [HEALTHY, WEAR, simulate_recording("wear", resonance_hz=1000, seed=1)]
    windows = fl.Dataset(recordings).windows(3000)
    labels = fl.hide_labels(windows, missing="wear")
    review = fl.Review(fl.SpectrumClassifier(), windows, labels, confidence=0.99999).run()
    review.label_recording(1, "new type 1")
    review.step()
    assert set(review.labels[windows.recording == 2]) == {"new type 1"}


def test_unlabeled_start_recovers_hit_sm_labels(data_home):
    windows = fl.load("hit-sm").windows(seconds=1)
    loop = fl.Relabeling(fl.CyclicNet(), windows, None).run()
    assert loop.labels.tolist() == windows.labels.tolist()
