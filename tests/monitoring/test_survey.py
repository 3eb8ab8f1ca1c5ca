"""The table of recordings and the trends of `fl.survey`."""

import numpy as np
import pytest

import faultlib as fl

FS = 12_000
TIMES = np.arange(FS) / FS
PUMP_BEARING = fl.rigs.PUMP_BEARING


def make_snapshot(seed, fault=0.0, **metadata):
    hz = PUMP_BEARING.fault_hz(1480)["outer"]
    impacts = fl.simulate.impacts(fault_hz=hz, seconds=1, random_state=seed).data[0]
    x = np.random.default_rng(seed).standard_normal(FS) + fault * impacts
    defaults = {"rpm": 1480, "bearing": PUMP_BEARING, "name": str(seed)}
    return fl.Recording(x, FS, **defaults | metadata)


@pytest.mark.parametrize(("unit", "scale"), [("g", 9.80665), ("m/s^2", 1), ("mm/s²", 1e-3)])
def test_indicators_of_tone_match_analytic_values(unit, scale):
    # The offset and the tone at 3 kHz lie outside the velocity band.
    x = 1 + 2 * np.sin(2 * np.pi * 50.3 * TIMES)
    rows = fl.survey(
        fl.Dataset(
            fl.Recording(v, FS, units=[unit]) for v in (x, x + np.sin(2 * np.pi * 3000 * TIMES))
        )
    ).table.sort_index()
    row = rows.iloc[0]
    assert row["acceleration_rms_m_s2"] == pytest.approx(scale * 2**0.5, rel=2e-3)
    velocity = 1000 * scale * 2**0.5 / (2 * np.pi * 50.3)
    assert rows["velocity_rms_mm_s"].tolist() == pytest.approx([velocity] * 2, rel=2e-3)
    assert (row["crest_factor"], row["kurtosis"]) == pytest.approx((2**0.5, 1.5), rel=5e-3)


def test_si_indicators_require_convertible_unit():
    x = np.sin(2 * np.pi * 50 * TIMES)
    table = fl.survey(
        fl.Dataset(fl.Recording(x, FS, units=u) for u in (None, ["V"], ["in/s"]))
    ).table
    assert table["acceleration_rms_m_s2"].isna().all()
    assert table["velocity_rms_mm_s"].dropna().to_dict() == {2: pytest.approx(25.4 / 2**0.5, 1e-3)}


def test_table_is_sorted_worst_first():
    stopped = fl.Recording(
        make_snapshot(5).data / 100, FS, rpm=1480, bearing=PUMP_BEARING, name="5"
    )
    running = [
        make_snapshot(0),
        make_snapshot(1, 5),
        make_snapshot(2, rpm=None),
        make_snapshot(3, 0.5),
        make_snapshot(4, 9),
    ]
    table = fl.survey(fl.Dataset([*running, make_snapshot(6), make_snapshot(7), stopped])).table
    assert table.index[:3].tolist() == [4, 1, 3]
    assert table["verdict"].tolist() == ["outer"] * 3 + ["not judged"] * 2 + ["normal"] * 3
    assert "rpm" in table.loc[2, "reason"]
    assert "stopped machine" in table.loc[7, "checks"]
    assert table["confidence"].dropna().between(0.5, 0.999).all()


def test_saved_model_gives_verdict_or_reason(flywheel, tmp_path):
    train, test = fl.split(flywheel.windows(seconds=0.5))
    fl.SpectrumClassifier().fit(train, train.labels).save(tmp_path / "model.safetensors")
    wear = next(rec for rec in test.recordings[::-1] if rec.label == "wear")
    data = fl.Dataset([flywheel[0], wear.resample(20_000), wear.pick(0)])
    survey = fl.survey(data, model=tmp_path / "model.safetensors")
    table, finding = survey.table, survey.findings[survey.table.loc[1, "bearing"]][0]
    assert (finding.code, finding.values) == ("model_fault", {"verdict": "wear"})
    assert table["model_verdict"].to_dict() == {1: "wear", 0: "normal", 2: "not judged"}
    assert (table.index[0], table["verdict"].iloc[0]) == (1, "normal")
    assert "'vibration'" in table.loc[2, "model_reason"]


@pytest.mark.parametrize(("part", "seed"), [("outer", 1), ("inner", 2), ("ball", 3)])
def test_onset_of_simulated_run_to_failure(part, seed):
    data = fl.rigs.run_to_failure(part=part, onset=14, count=24, random_state=seed)
    survey = fl.survey(data[::-1])
    trend, finding = survey.trends["pump"], survey.findings["pump"][0]
    assert 14 <= trend.table.index.get_loc(trend.onset) <= 15
    assert (finding.code, finding.values["part"]) == ("persistent_lines", part)
    depths = trend.envelopes().iloc[-1]
    assert depths.loc[2:].idxmax() == pytest.approx(PUMP_BEARING.fault_orders[part], abs=0.1)


def survey_series(faults, **metadata):
    data = [make_snapshot(i, fault, time=str(10 * i), **metadata) for i, fault in enumerate(faults)]
    return fl.survey(fl.Dataset(data))


def test_temporary_rise_has_no_onset():
    survey = survey_series([0] * 7 + [5] + [0] * 3 + [3] * 4 + [0] * 6 + [5, 5])
    assert survey.trends["data"].onset is None


def test_levels_give_onset_without_speed():
    survey = survey_series([0] * 9 + [1, 1, 2, 1.5, 2], rpm=None)
    trend, (finding,) = survey.trends["data"], survey.findings["data"]
    assert (trend.onset, finding.code, finding.values["time"]) == (90, "persistent_rise", 90)
    assert finding.values["indicators"] == ["rms", "kurtosis"]
    assert fl.plot.waterfall(trend).layout.xaxis.title.text == "Cyclic frequency (Hz)"


def test_slow_drift_is_rise_and_unit_change_is_not():
    def find_onset(gains, units):
        noise = np.random.default_rng(0).standard_normal((len(gains), 2000))
        rows = enumerate(zip(noise * np.c_[gains], units, strict=True))
        data = fl.Dataset(fl.Recording(x, FS, units=[unit], time=str(i)) for i, (x, unit) in rows)
        return fl.survey(data).trends["data"].onset

    assert 10 <= find_onset(np.linspace(1, 2.2, 60), ["g"] * 60) <= 30
    assert find_onset([1] * 10 + [9.81] * 10, ["g"] * 10 + ["m/s2"] * 10) is None


@pytest.mark.parametrize(
    ("rates", "gains", "onset"),
    [
        ([5120] * 7 + [25_600] * 9, [1] * 16, None),
        ([5120] * 7 + [25_600] * 12, [1] * 15 + [2] * 4, 15),
        ([25_600] * 3 + [5120] + [25_600] * 12, [1] * 10 + [2] * 6, 10),
        ([25_600 + i % 3 for i in range(12)], [1] * 8 + [2] * 4, 8),
    ],
)
def test_levels_are_compared_within_one_sample_rate(rates, gains, onset):
    rng = np.random.default_rng(0)
    data = fl.Dataset(
        # The noise density is constant, so the power grows with the bandwidth.
        fl.Recording(rng.normal(0, gain * np.sqrt(fs / 25_600), 4000), fs, time=i)
        for i, (fs, gain) in enumerate(zip(rates, gains, strict=True))
    )
    assert fl.survey(data).trends["data"].onset == onset


def test_bearings_of_one_machine_have_separate_trends():
    data = [
        make_snapshot(
            i,
            3 * (i in (8, 10)),
            machine="Fan" if i % 3 else "fan",
            time=str(i),
            bearing_id="AB"[i % 2],
        )
        for i in range(12)
    ]
    trends = fl.survey(fl.Dataset(data)).trends
    assert {name.lower(): t.latest for name, t in trends.items()} == {
        "fan a": "outer",
        "fan b": "normal",
    }
    assert (trends["fan A"].condition, trends["fan A"].parts) == ("warning", [])


def test_impacts_matching_no_part_are_unknown():
    survey = fl.survey(fl.Dataset([make_snapshot(0), make_snapshot(1, 2, rpm=1250)]))
    assert survey.table["verdict"].tolist() == ["unknown", "normal"]
    finding = survey.findings["1"][0]
    assert (finding.code, int(finding.values["hz"])) == ("unexplained_impacts", 88)
    matches = zip(finding.values["matching_parts"], finding.values["matching_rpm"], strict=True)
    assert dict(matches)["outer"] == pytest.approx(1480, abs=10)


def test_model_receives_corrected_speed():
    unbalance = sum(np.sin(2 * np.pi * k * 1480 / 60 * TIMES) / k for k in (1, 2, 3))
    rec = fl.Recording(make_snapshot(0, 2).data + unbalance, FS, rpm=1650, bearing=PUMP_BEARING)
    row = fl.survey(rec, model=fl.CyclicNet.pretrained()).table.iloc[0]
    assert (row["verdict"], row["model_verdict"]) == ("outer", "outer")
    assert row["rpm"] == pytest.approx(1480, rel=0.005)


def test_parts_column_lists_every_named_part():
    hz = PUMP_BEARING.fault_hz(1480)["inner"]
    inner = fl.simulate.impacts(fault_hz=hz, seconds=1, resonance_hz=4200).data
    rec = fl.Recording(make_snapshot(0, 3).data + 2 * inner, FS, rpm=1480, bearing=PUMP_BEARING)
    row = fl.survey(rec).table.iloc[0]
    assert set(row["parts"].split("+")) == {"inner", "outer"}
    assert row["parts"].startswith(row["verdict"]) and row["confidence"] < 1


def test_channel_without_fault_is_strongest_vibration_channel():
    noise = make_snapshot(0).data[0]
    x = [
        0.1 * noise**3,
        5.0 * (25 * TIMES % 1 < 0.1),
        4 * np.sin(2 * np.pi * 24.67 * TIMES) + 0.1 * noise,
    ]
    rec = fl.Recording(x, FS, rpm=1480, bearing=PUMP_BEARING, units=["m/s2", "g", "m/s2"])
    row = fl.survey(rec).table.iloc[0]
    assert (row["channel"], row["velocity_rms_mm_s"]) == ("channel 2", pytest.approx(18.2, 0.02))


@pytest.mark.parametrize("unit", ["m/s²", "g", "mm/s", "V", None])
def test_trend_plot_has_every_trended_indicator(unit):
    data = fl.rigs.run_to_failure(count=4)
    for rec in data:
        rec.units = unit and (unit,)
    trend = fl.survey(data).trends["pump"]
    trace_names = {trace.name for trace in fl.plot.trend(trend).data}
    assert trace_names == set(trend.table) - {"crest_factor"}
    assert trace_names & {"rms", "acceleration_rms_m_s2"}


def make_pump_series(*amplitudes):
    """Simulate a series, given each snapshot's (noise, outer-race impact) amplitudes."""
    rng = np.random.default_rng(0)
    impacts = fl.simulate.impacts(fault_hz=PUMP_BEARING.fault_hz(1480)["outer"], seconds=1).data
    signals = [
        rng.normal(0, noise, FS) + fault * np.roll(impacts, 99 * i)
        for i, (noise, fault) in enumerate(amplitudes)
    ]
    metadata = {"rpm": 1480, "bearing": PUMP_BEARING, "machine": "pump"}
    return fl.Dataset(fl.Recording(x, FS, time=i, **metadata) for i, x in enumerate(signals))


HEALTHY, STOPPED, FAILED = (0.1, 0), (0.002, 0), (0.1, 1.6)


@pytest.mark.parametrize(
    ("amplitudes", "stopped", "onset"),
    [
        ([HEALTHY] * 10 + [(0.1, 0.1 * 2**k) for k in range(4)] + [FAILED] * 10, [], 10),
        ([HEALTHY] * 10 + [FAILED] * 12, [], 10),
        ([STOPPED] * 2 + [HEALTHY] * 4 + [STOPPED] + [HEALTHY] * 4 + [FAILED] * 14, [0, 1, 6], 11),
        ([STOPPED] * 8 + [HEALTHY] * 12, list(range(8)), None),
    ],
)
def test_healthy_snapshots_before_severe_fault_are_not_standstill(amplitudes, stopped, onset):
    survey = fl.survey(make_pump_series(*amplitudes))
    assert sorted(survey.checks.query("check == 'stopped machine'").index) == stopped
    assert survey.trends["pump"].onset == onset


@pytest.mark.parametrize("fs", [25_600, 48_000])
def test_resampling_does_not_change_model_verdict(fs):
    windows = make_pump_series(*[HEALTHY] * 6, *[(0.1, 0.1)] * 6).windows(3000)
    model = fl.SpectrumClassifier().fit(windows, np.repeat(["normal", "outer"], 24))
    healthy = fl.Recording(np.random.default_rng(1).standard_normal(2 * fs), fs)
    row = fl.survey(healthy, model=model).table.iloc[0]
    assert row["model_verdict"] == "normal"
    assert str(fs) in row["model_reason"]
