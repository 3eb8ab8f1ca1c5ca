"""The condition of a bearing, from its series of snapshots."""

import shutil

import numpy as np
import pandas as pd
import pytest

import faultlib as fl
from faultlib.monitoring.changes import compute_level_votes, compute_limits, detect_changes

FS, SECONDS = 12_000, 0.5
TIMES = np.arange(round(FS * SECONDS)) / FS
BEARING = fl.rigs.PUMP_BEARING


def make_noise(seed):
    return np.random.default_rng(seed).standard_normal(len(TIMES))


def make_impacts(seed, part="outer"):
    hz = BEARING.fault_hz(1480)[part]
    x = fl.simulate.impacts(fault_hz=hz, seconds=SECONDS, random_state=seed).data[0]
    return x / x.std()


def make_snapshot(time, x, **metadata):
    defaults = {"rpm": 1480, "bearing": BEARING, "machine": "pump", "time": time}
    return fl.Recording(x, FS, **defaults | metadata)


def survey_pump(fault_amplitudes, gains=None, **metadata):
    """Survey one series, given each snapshot's impact amplitude and overall gain."""
    gains = np.ones(len(fault_amplitudes)) if gains is None else gains
    snapshots = [
        make_snapshot(i, gain * (make_noise(i) + amplitude * make_impacts(i)), **metadata)
        for i, (amplitude, gain) in enumerate(zip(fault_amplitudes, gains, strict=True))
    ]
    return fl.survey(fl.Dataset(snapshots))


def get_codes(survey, name="pump"):
    return [finding.code for finding in survey.findings[name]]


def get_condition(survey):
    return survey.bearings.loc["pump", "condition"]


def test_fault_has_part_onset_and_level_ratio():
    survey = survey_pump([0] * 6 + [3] * 3)
    row = survey.bearings.loc["pump"]
    assert row[["condition", "part", "since"]].tolist() == ["fault", "outer", 6]
    assert row["level_ratio"] == pytest.approx(10**0.5, rel=0.05)
    lines, rise = survey.findings["pump"]
    assert (lines.code, lines.severity) == ("persistent_lines", "fault")
    assert [lines.values[key] for key in ("part", "time", "count", "total")] == ["outer", 6, 3, 3]
    assert (rise.code, rise.severity, rise.values["time"]) == ("persistent_rise", "warning", 6)
    assert row["check_next"] == lines.advice
    assert "outer" in lines.advice


@pytest.mark.parametrize(("count", "code"), [(1, "repeated_lines"), (4, "persistent_lines")])
@pytest.mark.parametrize("bearing", [BEARING, None])
def test_fault_states_whether_geometry_is_known(count, code, bearing):
    finding = survey_pump([3] * count, bearing=bearing).findings["pump"][0]
    assert (finding.code, finding.values["part"]) == (code, "outer")
    assert finding.values["has_geometry"] == (bearing is not None)


def test_fault_in_first_snapshot_has_no_onset():
    survey = survey_pump([1] * 6 + [4] * 3)
    assert (survey.trends["pump"].onset, survey.bearings.loc["pump", "since"]) == (None, 0)
    values = survey.findings["pump"][0].values
    assert (values["part"], values["offset"], values["is_onset"]) == ("outer", 0, False)


@pytest.mark.parametrize(
    ("fault_amplitudes", "condition", "code"),
    [
        ([0] * 5 + [3] + [0] * 3, "normal", "no_rise"),
        ([0] * 8 + [3], "warning", "unconfirmed_lines"),
        ([0, 0, 3] * 4 + [0], "warning", "intermittent_lines"),
        ([0] * 5 + [3] * 3 + [0] * 5, "normal", "past_lines"),
    ],
    ids=["outlier", "new", "intermittent", "repaired"],
)
def test_part_is_named_only_if_lines_persist(fault_amplitudes, condition, code):
    survey = survey_pump(fault_amplitudes)
    assert survey.bearings.loc["pump", ["condition", "part"]].tolist() == [condition, None]
    assert code in get_codes(survey)


def test_weak_evidence_accumulates():
    trend = survey_pump([0] * 8 + [0.21] * 24).trends["pump"]
    assert trend.parts == ["outer"]
    assert trend.onset >= 8


@pytest.mark.parametrize(("onset", "is_new"), [(8, True), (0, False)])
def test_lines_below_min_depth_are_warning_only_if_new(onset, is_new):
    signals = [make_noise(i) + (i >= onset) * 0.4 * make_impacts(i) for i in range(14)]
    survey = fl.survey(fl.Dataset(map(make_snapshot, range(14), signals)), min_depth=5)
    assert ("faint_lines" in get_codes(survey)) == is_new
    row = survey.bearings.loc["pump", ["condition", "part"]]
    assert row.tolist() == (["warning", "outer"] if is_new else ["normal", None])


@pytest.mark.parametrize(
    ("fault_count", "condition", "code"),
    [(0, "normal", "no_fault"), (1, "warning", "occasional_lines"), (2, "fault", "repeated_lines")],
)
def test_unordered_recordings_are_fault_if_a_quarter_name_the_part(fault_count, condition, code):
    signals = [make_noise(i) + 3 * (i < fault_count) * make_impacts(i) for i in range(5)]
    survey = fl.survey(fl.Dataset(make_snapshot(None, x) for x in signals))
    assert (get_condition(survey), get_codes(survey)) == (condition, [code])


@pytest.mark.parametrize(
    ("sample_count", "rpm", "code"),
    [(3000, 1480, "short_recording"), (6000, None, "missing_speed")],
)
def test_unknown_bearing_has_finding_and_advice_of_diagnosis(sample_count, rpm, code):
    survey = fl.survey(make_snapshot(None, make_noise(0)[:sample_count], rpm=rpm))
    (finding,) = survey.findings["pump"]
    assert (finding.code, get_condition(survey)) == (code, "unknown")
    assert survey.bearings.loc["pump", "check_next"] == finding.advice
    assert "rpm" in finding.advice


def test_risen_level_is_warning():
    survey = survey_pump([0] * 9, [1] * 6 + [1.6] * 3)
    row = survey.bearings.loc["pump"]
    assert row[["condition", "part", "since"]].tolist() == ["warning", None, 6]
    assert get_codes(survey) == ["persistent_rise"]


def test_high_velocity_is_warning():
    unbalance = 4 * np.sin(2 * np.pi * 24.67 * TIMES)
    channels = [0.1 * (make_noise(0) + make_impacts(0)), unbalance + 0.1 * make_noise(1)]
    recordings = [
        make_snapshot(None, x, units=["m/s2"] * len(x), machine=None)
        for x in (channels[1:], channels)
    ]
    survey = fl.survey(fl.Dataset(recordings))
    assert survey.bearings["condition"].tolist() == ["fault", "warning"]
    assert get_codes(survey, survey.bearings.index[1]) == ["high_velocity"]
    assert survey.table["channel"].tolist() == ["channel 0"] * 2
    assert survey.table["velocity_rms_mm_s"].tolist() == pytest.approx([18.2] * 2, rel=0.05)
    assert survey.table["checks"].str.contains("high level").all()


@pytest.mark.parametrize("change", [{"rpm": 1800}, {"metadata": {"load": "100"}}])
def test_new_operating_point_neither_starts_nor_ends_a_rise(change):
    def compute_trend(gains, change_index):
        initial = {"metadata": {"load": "50"}}
        snapshots = [
            make_snapshot(
                i, gain * make_noise(i), **initial | (change if i >= change_index else {})
            )
            for i, gain in enumerate(gains)
        ]
        return fl.survey(fl.Dataset(snapshots)).trends["pump"]

    healthy = compute_trend([1] * 6 + [2.5] * 6, 6)
    assert (healthy.condition, healthy.onset) == ("normal", None)
    assert compute_trend([1] * 5 + [3] * 14, 8).onset == 5


def test_rise_beyond_speed_change_is_warning():
    snapshots = [make_snapshot(i, make_noise(i)) for i in range(6)]
    snapshots += [make_snapshot(i, 6 * make_noise(i), rpm=1700) for i in range(6, 12)]
    survey = fl.survey(fl.Dataset(snapshots))
    assert (get_condition(survey), survey.trends["pump"].onset) == ("warning", None)
    (finding,) = survey.findings["pump"]
    assert (finding.code, finding.values) == ("unexplained_rise", {"ratio": pytest.approx(6, 0.05)})


@pytest.mark.parametrize(
    ("before", "after", "condition"),
    [
        ("50", "57", "warning"),
        ("57 %", "50 %", "warning"),
        ("20", "100", "normal"),
        ("0", "50", "normal"),
        ("idle", "full", "normal"),
    ],
)
def test_load_change_explains_only_proportional_rise(before, after, condition):
    snapshots = [make_snapshot(i, make_noise(i), metadata={"load": before}) for i in range(6)]
    snapshots += [
        make_snapshot(i, 5 * make_noise(i), metadata={"load": after}) for i in range(6, 12)
    ]
    assert get_condition(fl.survey(fl.Dataset(snapshots))) == condition


@pytest.mark.parametrize(
    ("initial_gains", "condition"),
    [
        ([0.2], "unknown"),
        ([0.2, 0.2], "warning"),
        ([0.7, 0.7], "normal"),
        ([3, 2], "normal"),
        ([0.2, 1, 1, 0.2], "normal"),
    ],
)
def test_sharp_rise_before_baseline_is_not_normal(initial_gains, condition):
    gains = initial_gains + [1] * 12
    survey = survey_pump([0] * len(gains), gains)
    assert get_condition(survey) == condition
    assert ("early_rise" in get_codes(survey)) == (condition != "normal")


def test_start_is_uncertain_if_low_snapshots_are_not_white_noise(tmp_path):
    tone = 3 * np.sin(2 * np.pi * 500 * TIMES)
    for i in range(14):
        np.save(tmp_path / f"{i}.npy", (make_noise(i) + tone) * (1 if i < 5 else 15))
    manifest = pd.DataFrame({"file": [f"{i}.npy" for i in range(14)], "time": range(14)})

    def survey_with_speeds(rpm):
        manifest.assign(fs=FS, machine="pump", rpm=rpm).to_csv(tmp_path / "manifest.csv")
        survey = fl.survey(tmp_path, cache=False)
        return get_condition(survey), get_codes(survey)

    assert survey_with_speeds(1480) == ("unknown", ["start_or_failure", "no_rise"])
    assert survey_with_speeds([0] * 5 + [1480] * 9) == ("normal", ["no_rise", "stopped_at_start"])


def test_stopped_machine_is_not_judged_despite_fault_lines():
    running = [make_noise(i) + (i >= 5) * 2 * make_impacts(i) for i in range(8)]
    stopped = [0.01 * make_impacts(i, "inner") + 0.002 * make_noise(i) for i in (8, 9, 10)]
    snapshots = [make_snapshot(i, x, machine=None) for i, x in enumerate(running + stopped)]
    survey = fl.survey(fl.Dataset(snapshots))
    assert survey.table.loc[[8, 9, 10], "verdict"].tolist() == ["not judged"] * 3
    assert (survey.trends["data"].parts, survey.trends["data"].latest) == (["outer"], "outer")
    assert 10 not in survey.found
    finding = survey.findings["data"][-1]
    assert (finding.code, finding.values) == ("stopped_at_end", {"count": 3})


def test_standby_machine_is_normal_when_it_runs():
    assert get_condition(survey_pump([0] * 20, [0.01] * 7 + [1] + [0.01] * 9 + [1] * 3)) == "normal"


def make_coupled_signals(i, fault_amplitudes=(1, 0)):
    """Simulate two bearings on one shaft, with faults from snapshot 5 on and a crosstalk of 0.2."""
    first, second = (
        3 * (i >= 5) * amplitude * make_impacts(i + 50 * n)
        for n, amplitude in enumerate(fault_amplitudes)
    )
    return [make_noise(i) + first + 0.2 * second, 0.3 * make_noise(100 + i) + second + 0.2 * first]


def make_single_row(i, x):
    return [make_snapshot(i, x, machine=None, bearing_id="1+2")]


def make_rows_of_one_file(i, x):
    return [make_snapshot(i, x[n], machine=None, bearing_id=n + 1, name=f"{i}.csv") for n in (0, 1)]


def make_measurement_round(i, x):
    return [make_snapshot(i + n / 10, x[n], bearing_id=n + 1) for n in (0, 1)]


@pytest.mark.parametrize("layout", [make_single_row, make_rows_of_one_file, make_measurement_round])
def test_bearing_with_only_crosstalk_is_unknown(layout):
    survey = fl.survey(fl.Dataset(r for i in range(8) for r in layout(i, make_coupled_signals(i))))
    conditions = survey.bearings.set_index("bearing_id")["condition"]
    assert conditions.to_dict() == {"1": "fault", "2": "unknown"}
    source, neighbor = survey.bearings.index
    (finding,) = survey.findings[neighbor]
    assert (finding.code, finding.values["neighbor"]) == ("neighbor_fault", source)
    assert set(survey.table.query("verdict == 'outer'")["bearing"]) == {source}


def test_crosstalk_revises_diagnosis_of_neighboring_recording():
    survey = fl.survey(fl.Dataset(make_rows_of_one_file(5, make_coupled_signals(5))))
    assert survey.table["verdict"].to_dict() == {0: "outer", 1: "unknown"}
    (finding,) = survey.found[1].findings
    assert finding.code == "transmitted_lines"
    assert finding.values == {"parts": ["outer"], "neighbor": "1"}


def test_equal_faults_on_one_shaft_are_both_named():
    rounds = [make_measurement_round(i, make_coupled_signals(i, (1, 1))) for i in range(8)]
    survey = fl.survey(fl.Dataset(rec for recordings in rounds for rec in recordings))
    assert survey.bearings["condition"].tolist() == ["fault", "fault"]


@pytest.mark.parametrize("live_count", [5, 0])
def test_bearing_with_dead_sensor_is_unknown(live_count):
    snapshots = [
        make_snapshot(i, [make_noise(i), (i < live_count) * make_noise(9 + i)], bearing_id="A+B")
        for i in range(6)
    ]
    survey = fl.survey(fl.Dataset(snapshots))
    assert survey.bearings["condition"].to_dict() == {"pump A": "normal", "pump B": "unknown"}
    assert get_codes(survey, "pump B")[0] == "no_signal"


def test_snapshot_with_missing_channel_stays_in_series():
    snapshots = [
        make_snapshot(i, [make_noise(i), make_noise(9 + i)][: 1 + i % 2]) for i in range(6)
    ]
    assert len(fl.survey(fl.Dataset(snapshots)).trends["pump"].table) == 6


def test_mixed_machines_do_not_give_no_rise():
    assert get_codes(survey_pump([0] * 12, [1, 4] * 6)) == ["high_scatter"]
    simultaneous = fl.survey(fl.Dataset(make_snapshot(i // 2, make_noise(i)) for i in range(8)))
    assert get_codes(simultaneous) == ["repeated_times"]


def test_short_series_gives_too_few_snapshots():
    (finding,) = survey_pump([0] * 5).findings["pump"]
    assert (finding.code, finding.values) == (
        "too_few_snapshots",
        {"count": 5, "required_count": 8},
    )


def find_ongoing_rises(log_levels):
    """Call the detector directly, since a false alarm rate needs 10,000 snapshots."""
    table = pd.DataFrame({(channel, "rms"): x for channel, x in enumerate(log_levels.T)})
    votes = compute_level_votes(table, *compute_limits(table, np.zeros(len(table))))
    return [change for change in detect_changes(votes) if change.is_ongoing]


@pytest.mark.parametrize("scatter", [0.05, 0.15, 0.3])
def test_detector_ignores_scatter_and_dates_fourfold_step(scatter):
    log_levels = np.random.default_rng(0).normal(0, scatter, (100, 100))
    assert len(find_ongoing_rises(log_levels)) <= 1
    log_levels[70:] += np.log(4)
    rises = find_ongoing_rises(log_levels)
    assert (len(rises), np.median([rise.first for rise in rises])) == (100, 70)


def test_limit_depends_only_on_earlier_snapshots():
    def compute_thresholds(gains):
        snapshots = [
            make_snapshot(i, g * make_noise(i)[:256], rpm=None) for i, g in enumerate(gains)
        ]
        return fl.survey(fl.Dataset(snapshots)).trends["pump"].thresholds

    gains = np.random.default_rng(0).lognormal(0, 0.2, 60)
    original, changed = map(compute_thresholds, (gains, np.r_[gains[:40], gains[40:] / 3]))
    assert original.iloc[:41].equals(changed.iloc[:41])
    assert not original.equals(changed)


def require_directory(data_home, name):
    if not (data_home / name).is_dir():
        pytest.skip(f"needs {name} in FAULTLIB_DATA (see data/README.md)")
    return data_home / name


def test_ims_test_2_is_outer_race_fault_of_bearing_1(data_home, tmp_path):
    # All snapshots around the onset and at the final standstill, and a subset of the others.
    files = sorted(require_directory(data_home, "ims_test2").glob("2004.*"))
    for file in [*files[:42:3], *files[42:48], *files[48:-2:4], *files[-2:]]:
        shutil.copy(file, tmp_path)
    bearing = fl.Bearing.from_orders(bpfi=8.908, bpfo=7.092, bsf=4.197, ftf=0.4433)
    metadata = {"fs": 20_000, "rpm": 2000, "bearing": bearing, "bearing_id": "1+2+3+4"}
    bearings = fl.survey(tmp_path, cache=False, n_jobs=1, **metadata).bearings
    assert bearings["condition"].to_dict() == {"1": "fault"} | dict.fromkeys("234", "unknown")
    assert bearings.loc["1", "part"] == "outer"
    since = bearings.loc["1", "since"]
    assert pd.Timestamp("2004-02-16 00:32") <= since <= pd.Timestamp("2004-02-16 08:33")


def test_femto_runs_end_in_warning_with_onset_after_first_tenth(data_home):
    survey = fl.survey(require_directory(data_home, "femto"), fs=25_600, cache=False, n_jobs=1)
    assert survey.bearings["condition"].tolist() == ["warning"] * 6
    for trend in survey.trends.values():
        assert trend.onset > trend.table.index[-1] / 10
