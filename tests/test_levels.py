"""No result depends on the unit in which a recording or a channel is expressed."""

import copy

import numpy as np
import pandas as pd
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler

import faultlib as fl
from tests.models.helpers import SMALL_IMAGE, build_small_cnn, get_class_name

FS, RPM = 12_000, 1480
BEARING = fl.rigs.PUMP_BEARING
# By quantity, each unit's size in the first unit.
UNIT_SIZES = {
    "acceleration": {"g": 1, "m/s²": 1 / 9.80665, "mg": 1e-3, "mm/s^2": 1 / 9806.65},
    "velocity": {"mm/s": 1, "in/s": 25.4, "m/s": 1000},
    "voltage": {"V": 1, "mV": 1e-3},
    "displacement": {"um": 1, "mil": 25.4, "m": 1e6},
}
BASE_UNITS = [next(iter(sizes)) for sizes in UNIT_SIZES.values()]
SIZES_BY_BASE_UNIT = dict(zip(BASE_UNITS, UNIT_SIZES.values(), strict=True))
SEEDS = range(3)


def simulate_recording(seed, fault_amplitudes, gain=1.0, unit="g", seconds=0.5, **keywords):
    """Return noise plus outer-race impacts, with one of `fault_amplitudes` for each channel."""
    fault_hz = BEARING.fault_hz(RPM)["outer"]
    impacts = fl.simulate.impacts(fault_hz=fault_hz, seconds=seconds, random_state=seed).data
    noise = np.random.default_rng(seed).standard_normal((len(fault_amplitudes), impacts.size))
    x = 0.1 * gain * (noise + np.c_[fault_amplitudes] * impacts / impacts.std())
    defaults = {"units": [unit] * len(x), "channels": list("abc")[: len(x)]}
    return fl.Recording(x, FS, rpm=RPM, bearing=BEARING, **defaults | keywords)


def reexpress_units(data, seed):
    """Return the same signals, with a random unit for each channel of each recording."""
    rng = np.random.default_rng(seed)
    names = ("rpm", "bearing", "label", "bearing_id", "channels", "name", "machine", "time")
    recordings = []
    for recording in data:
        choices = [list(SIZES_BY_BASE_UNIT[unit].items()) for unit in recording.units]
        units, sizes = zip(*(items[rng.integers(len(items))] for items in choices), strict=True)
        keywords = {name: getattr(recording, name) for name in names}
        recordings.append(
            fl.Recording(recording.data / np.c_[[*sizes]], FS, units=units, **keywords)
        )
    return fl.Dataset(recordings)


def replace_units(recording, units):
    """Return the same numbers under other units."""
    relabeled = copy.copy(recording)
    relabeled.units = units
    return relabeled


# Models

MODELS = [
    fl.SpectrumClassifier(),
    fl.CyclicClassifier(),
    fl.CyclicNet(),
    fl.HBSCMCCNN(),
    fl.SoftmaxCNN(),
    fl.DeepClustering(),
    fl.AutoencoderClassifier(features="statistics"),
    fl.WSCCNN(patch_size=None, **SMALL_IMAGE),
    fl.TorchClassifier(build_small_cnn),
]


@pytest.fixture(scope="module")
def level_data():
    """Two classes that differ only in their level."""
    return fl.Dataset(
        simulate_recording(seed, [0, 0], gain, label=label)
        for seed, (label, gain) in enumerate([("normal", 1), ("wear", 4)] * 2)
    )


def fit_briefly(model, windows, **parameters):
    if hasattr(model, "steps"):
        parameters |= {"steps": 5, "precision": "float32"}
    return clone(model).set_params(**parameters).fit(windows, windows.labels)


@pytest.mark.parametrize("keep_amplitude", [False, True, ["b"]], ids=str)
@pytest.mark.parametrize("model", MODELS, ids=get_class_name)
def test_saved_model_predicts_equally_in_any_unit(model, keep_amplitude, level_data, tmp_path):
    windows = level_data.windows(3000)
    fitted = fit_briefly(model, windows, keep_amplitude=keep_amplitude)
    fitted.save(tmp_path / "model")
    loaded = fl.load_model(tmp_path / "model", getattr(model, "build", None))
    expected = fitted.predict_proba(windows)
    for seed, predictor in enumerate([fitted, loaded]):
        reordered = reexpress_units(level_data, seed).windows(3000, channels=["b", "a"])
        np.testing.assert_allclose(predictor.predict_proba(reordered), expected, atol=2e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_fit_is_equal_in_any_unit(seed, level_data):
    windows, mixed = level_data.windows(3000), reexpress_units(level_data, seed).windows(3000)
    expected, actual = (
        fit_briefly(fl.SpectrumClassifier(), train, keep_amplitude=True).predict_proba(windows)
        for train in (windows, mixed)
    )
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_other_quantity_is_refused_only_where_the_amplitude_is_kept(level_data):
    windows = level_data.windows(3000)
    velocity = fl.Dataset(replace_units(rec, ("mm/s", "g")) for rec in level_data).windows(3000)
    for keep_amplitude in (False, ["b"]):
        model = fit_briefly(fl.SpectrumClassifier(), windows, keep_amplitude=keep_amplitude)
        assert np.array_equal(model.predict_proba(velocity), model.predict_proba(windows))
    model = fit_briefly(fl.SpectrumClassifier(), windows, keep_amplitude=["a"])
    with pytest.raises(fl.InputError, match=r"'mm/s'.*'g'"):
        model.predict(velocity)


def test_fit_refuses_mixed_quantities_where_the_amplitude_is_kept(level_data):
    with pytest.warns(UserWarning, match="'V'"):
        windows = fl.Dataset([*level_data, replace_units(level_data[0], ("V", "V"))]).windows(3000)
    fit_briefly(fl.SpectrumClassifier(), windows)
    with pytest.raises(fl.InputError, match=r"'V'.*'g'"):
        fit_briefly(fl.SpectrumClassifier(), windows, keep_amplitude=True)


def test_unstated_unit_is_not_converted(level_data):
    windows = level_data.windows(3000)
    unstated = fl.Dataset(replace_units(rec, None) for rec in level_data).windows(3000)
    for train in (windows, unstated, windows.data):
        model = fl.SpectrumClassifier(keep_amplitude=True).fit(train, windows.labels)
        for test in (unstated, windows.data):
            assert np.array_equal(model.predict_proba(test), model.predict_proba(windows))


def test_model_file_without_units_converts_nothing(level_data, tmp_path):
    model = fit_briefly(fl.SpectrumClassifier(), level_data.windows(3000), keep_amplitude=True)
    windows = reexpress_units(level_data, 0).windows(3000)
    expected = model.predict_proba(windows.data)
    del model.kept_units_
    model.save(tmp_path / "model")
    assert np.array_equal(fl.load_model(tmp_path / "model").predict_proba(windows), expected)


def test_saliency_is_equal_in_any_unit(level_data):
    windows = level_data.windows(1024)
    model = fit_briefly(fl.SpectrumClassifier(), windows, keep_amplitude=True)
    expected, actual = (
        fl.saliency(model, data.windows(1024), "wear", n_windows=2).by_power
        for data in (level_data, reexpress_units(level_data, 0))
    )
    np.testing.assert_allclose(actual, expected, atol=1e-3)


def test_torch_dataset_is_in_the_units_of_the_windows(level_data):
    windows = fl.Dataset([level_data[0], *reexpress_units(level_data, 0)[1:]]).windows(3000)
    samples = np.array([item.numpy() for item, _ in windows.to_torch()])
    np.testing.assert_allclose(samples, level_data.windows(3000).data, rtol=1e-5)


# Models in a survey


def compute_log_rms(windows):
    return np.log(np.asarray(windows).std(axis=2))


def fit_rms_pipeline(windows):
    steps = FunctionTransformer(compute_log_rms), StandardScaler(), LogisticRegression()
    return make_pipeline(*steps).fit(windows, windows.labels)


def survey_model_verdicts(data, model):
    return fl.survey(data, model=model).table.sort_index()["model_verdict"].tolist()


def test_survey_converts_to_the_units_of_the_model(level_data, caplog):
    windows = level_data.windows(3000)
    own = fl.SpectrumClassifier(keep_amplitude=True)
    external = fit_rms_pipeline(windows)
    external.units_ = windows.units
    models = [external, *(m.fit(windows, windows.labels) for m in (own, make_pipeline(clone(own))))]
    data = fl.Dataset([*reexpress_units(level_data, 0), replace_units(level_data[0], ("V", "V"))])
    for model in models:
        assert survey_model_verdicts(data, model) == [*level_data.table["label"], "not judged"]
    assert not caplog.records


def test_survey_warns_if_units_differ_and_the_model_states_none(level_data, caplog):
    windows, mixed = level_data.windows(3000), reexpress_units(level_data, 0)[:2]
    external = fit_rms_pipeline(windows)
    fl.survey(level_data[:2], model=external)
    fl.survey(mixed, model=fl.SpectrumClassifier().fit(windows, windows.labels))
    assert not caplog.records
    fl.survey(mixed, model=external)
    assert "units_" in caplog.text


# Relabeling


@pytest.mark.parametrize("seed", SEEDS)
def test_relabeling_is_equal_in_any_unit(seed):
    gains_and_faults = [(1, 0), (1, 0), (1.1, 0), (3, 0), (1, 2), (1, 2)]
    data = fl.Dataset(
        simulate_recording(index, [fault, 0], gain, seconds=2)
        for index, (gain, fault) in enumerate(gains_and_faults)
    )

    def compute_labels(data):
        windows = data.windows(6000)
        labels = np.where(windows.recording == 0, "normal", None)
        return fl.Relabeling(fl.SpectrumClassifier(), windows, labels).run().labels.tolist()

    assert compute_labels(reexpress_units(data, seed)) == compute_labels(data)


def test_relabeling_compares_no_levels_of_different_quantities():
    data = fl.Dataset(
        simulate_recording(index, [0], gain, unit, seconds=2)
        for index, (gain, unit) in enumerate([(1, "g"), (0.01, "V"), (0.01, "g")])
    )
    with pytest.warns(UserWarning, match="'V'"):
        windows = data.windows(6000)
    labels = np.where(windows.recording == 0, "normal", None)
    loop = fl.Relabeling(fl.SpectrumClassifier(), windows, labels).run()
    # The last recording is that of a stopped machine.
    assert loop.labels[windows.start == 0].tolist() == ["normal", "normal", None]


# Diagnosis and monitoring


def simulate_plant(unit):
    """Return recordings whose conditions depend on comparisons between channels and over time."""
    counter = iter(range(100))

    def simulate(*arguments, **keywords):
        seed = next(counter)
        return simulate_recording(seed, *arguments, unit=unit, name=f"r{seed}", **keywords)

    rise = [simulate([0], gain, machine="fan", time=i) for i, gain in enumerate([1] * 6 + [3] * 3)]
    standstill = simulate([0], 0.001, machine="fan", time=9)
    # The fault is nearest to channel "b", and channel "a" picks it up.
    series = [simulate([1.5, 3], machine="pump", time=i) for i in range(4)]
    unordered = [simulate([1.5, 3], bearing_id="spare") for _ in range(2)]
    two_bearings = simulate([1.5, 4], bearing_id=["left", "right"])
    # The same modulation depth at several levels.
    faults = [simulate([3], gain) for gain in (2, 0.5, 4)]
    return fl.Dataset([*rise, standstill, *series, *unordered, two_bearings, *faults])


@pytest.mark.parametrize("unit", BASE_UNITS)
def test_survey_is_equal_in_any_unit(unit):
    data = simulate_plant(unit)
    expected = fl.survey(data)
    assert expected.bearings.loc["fan", "level_ratio"] == pytest.approx(3, rel=0.1)
    assert expected.bearings.loc[["pump", "spare", "right"], "channel"].tolist() == ["b"] * 3
    assert expected.bearings.loc["left", "condition"] == "unknown"

    for seed in SEEDS[:2]:
        actual = fl.survey(reexpress_units(data, seed))
        pd.testing.assert_frame_equal(actual.bearings, expected.bearings, rtol=1e-3)
        pd.testing.assert_frame_equal(actual.checks, expected.checks)
        sizes = actual.table["unit"].map(SIZES_BY_BASE_UNIT[unit])
        table = actual.table.assign(rms=actual.table["rms"] * sizes, unit=expected.table["unit"])
        pd.testing.assert_frame_equal(table, expected.table, rtol=1e-3)
        for name, trend in actual.trends.items():
            levels = trend.table.copy()
            if "rms" in levels:
                levels["rms"] *= SIZES_BY_BASE_UNIT[unit][trend.unit]
            pd.testing.assert_frame_equal(levels, expected.trends[name].table, rtol=1e-3, atol=1e-4)


def test_change_of_quantity_is_no_rise():
    units = ["V"] * 6 + ["counts"] * 3
    data = fl.Dataset(
        simulate_recording(i, [0], 1 if unit == "V" else 5, unit, machine="fan", time=i)
        for i, unit in enumerate(units)
    )
    assert "persistent_rise" not in [finding.code for finding in fl.survey(data).findings["fan"]]


def test_check_compares_the_levels_of_classes_in_one_unit(level_data):
    def has_confounder(data):
        return "class given away" in fl.check(data)["check"].tolist()

    equal = fl.Dataset(
        simulate_recording(seed, [0], label=label) for seed, label in enumerate(["normal", "wear"])
    )
    for seed in SEEDS:
        assert has_confounder(reexpress_units(level_data, seed))
        assert not has_confounder(reexpress_units(equal, seed))
    assert not has_confounder(fl.Dataset([level_data[0], replace_units(level_data[1], ("V", "V"))]))


def test_survey_follows_the_bearing_ids_of_picked_channels():
    recording = simulate_recording(0, [3, 0, 0], bearing_id=["DE", "NDE", "NDE"], seconds=2)
    for channels in (["a", "b", "c"], ["c", "a", "b"], ["b", "a"]):
        survey = fl.survey(recording.pick(channels))
        assert survey.bearings["condition"].to_dict() == {"DE": "fault", "NDE": "normal"}
        assert survey.table["bearing"].tolist() == ["DE"]


# Figures


def test_power_spectra_are_drawn_in_the_first_unit(level_data):
    mixed = fl.Dataset([level_data[0], *reexpress_units(level_data, 0)[1:]])
    for actual, expected in zip(*(fl.plot.power(d).data for d in (mixed, level_data)), strict=True):
        np.testing.assert_allclose(actual.y, expected.y, atol=1e-2)
        assert actual.name == expected.name


def test_power_legend_states_the_units_of_different_quantities(level_data):
    data = fl.Dataset([level_data[0], replace_units(level_data[1], ("V", "V"))])
    assert [line.name for line in fl.plot.power(data).data] == ["normal, in g", "wear, in V"]
