"""`fl.diagnose`. Tests also require a definite label, so that always abstaining fails them."""

import copy
import json
import tracemalloc

import numpy as np
import pandas as pd
import pytest
from pymatreader import read_mat
from scipy import signal

import faultlib as fl
from faultlib.datasets.load import PUBLIC_MANIFESTS
from faultlib.diagnosis.decision import _is_probably_normal, compute_verdict

FS = 12_000
DRIVE_END = fl.Bearing.from_orders(bpfi=5.4152, bpfo=3.5848, bsf=2.35675, ftf=0.39828)
# Its orders lie within 2% of the shaft's third, fourth and fifth harmonics.
FAN_END = fl.Bearing.from_orders(bpfi=4.9469, bpfo=3.053, bsf=1.9937, ftf=0.3817)
HZ = DRIVE_END.fault_hz(1800)
TIME = np.arange(4 * FS) / FS


def make_impacts(hz, seconds=4, seed=0):
    return fl.simulate.impacts(fault_hz=hz, seconds=seconds, random_state=seed).data[0]


def make_noise(seconds=4, seed=1):
    return np.random.default_rng(seed).standard_normal(round(seconds * FS))


def make_bursts(hz):
    """Return exactly periodic noise bursts, as a shaft or a gear causes."""
    return 3 * make_noise(seed=7) * np.exp(8 * (np.cos(2 * np.pi * hz * TIME) - 1))


def make_shaft_tones(hz=30):
    """Return the tones of unbalance and misalignment."""
    return sum(np.sin(2 * np.pi * k * hz * TIME + k) / k for k in (1, 2, 3))


def apply_load_zone(x, hz=30):
    """Modulate ``x`` as for a defect that passes through the load zone at ``hz``."""
    return x * (1 + 0.9 * np.cos(2 * np.pi * hz * TIME))


def make_inverter_tones(hz, count, speeds=1.0):
    """Return a switching tone with sidebands ``hz`` apart, scaled by the relative ``speeds``."""
    beat = 2 * np.pi * hz * np.cumsum(speeds * np.ones(len(TIME))) / FS
    return sum(np.cos(2 * np.pi * 3000 * TIME + (k - count // 2) * beat) for k in range(count))


def diagnose_samples(x, bearing=DRIVE_END, rpm=1800, units=None, **options):
    return fl.diagnose(fl.Recording(x, FS, rpm=rpm, bearing=bearing, units=units), **options)


def get_codes(diagnosis):
    return [finding.code for finding in diagnosis.findings]


def get_values(diagnosis, code):
    return diagnosis.findings[get_codes(diagnosis).index(code)].values


@pytest.mark.parametrize("part", HZ)
@pytest.mark.parametrize("slip", [0.975, 1, 1.025])
def test_diagnose_names_each_part_despite_noise_and_slip(part, slip):
    diagnosis = diagnose_samples(make_impacts(HZ[part] * slip) + 2 * make_noise())
    assert diagnosis.label == max(diagnosis.scores, key=diagnosis.scores.get) == part
    assert diagnosis.evidence.loc[part, "hz"] == pytest.approx(HZ[part] * slip, rel=0.005)
    assert 2000 < diagnosis.evidence.loc[part, "carrier_hz"] < 5000


def test_lines_table_lists_harmonics_and_sidebands():
    diagnosis = diagnose_samples(
        make_impacts(HZ["inner"]) * (1 + 0.8 * np.cos(2 * np.pi * 30 * TIME)) + make_noise()
    )
    assert diagnosis.parts == ["inner"]
    lines = diagnosis.lines.query("part == 'inner'").set_index(["harmonic", "sideband"])
    assert lines.loc[(2, 0), "order"] == pytest.approx(2 * 5.4152, rel=0.005)
    assert lines.loc[(1, -1), "order"] == pytest.approx(4.4152, rel=0.005)
    assert lines.loc[(1, 0), "height_db"] > 15


def test_diagnose_refines_nominal_speed():
    diagnosis = diagnose_samples(
        make_impacts(HZ["outer"]) + make_noise() + np.sin(2 * np.pi * 30 * TIME), rpm=1875
    )
    assert diagnosis.label == "outer" and diagnosis.rpm == pytest.approx(1800, rel=0.003)


def test_noise_and_gear_modulation_are_normal():
    labels = [diagnose_samples(make_noise(1, seed)).label for seed in range(30)]
    assert labels.count("normal") >= 29 and set(labels) <= {"normal", "unknown"}
    angle = 2 * np.pi * 30.37 * TIME
    load = 1 + sum(0.2 * np.cos(k * angle + k) for k in range(1, 9))
    gears = load * (np.cos(47 * angle) + np.cos(94 * angle)) + 0.01 * make_noise()
    assert diagnose_samples(gears, FAN_END).label == "normal"


def test_diagnose_resolves_fault_from_adjacent_shaft_harmonic():
    looseness = make_bursts(30) + make_noise()
    assert diagnose_samples(looseness, FAN_END, rpm=1775).label in ("normal", "unknown")
    assert (
        diagnose_samples(looseness + make_impacts(3.053 * 30), FAN_END, rpm=1775).label == "outer"
    )


def test_impacts_at_integer_order_are_not_normal():
    assert diagnose_samples(make_noise(), FAN_END).label == "normal"
    assert diagnose_samples(make_bursts(90) + make_noise(), FAN_END).label != "normal"
    synchronous = diagnose_samples(2 * make_bursts(30) + make_noise())
    assert synchronous.label == "unknown" and get_codes(synchronous) == ["synchronous_impacts"]
    assert synchronous.families["explained_by"][0] == "shaft"


def test_other_hz_masks_its_multiples():
    other = make_bursts(108) + make_noise()
    assert diagnose_samples(other).label != "normal"
    named = diagnose_samples(other, other_hz=108)
    assert (named.label, named.families["explained_by"][0]) == ("normal", "other_hz")
    assert diagnose_samples(other + make_impacts(HZ["inner"]), other_hz=[50, 108]).parts == [
        "inner"
    ]


@pytest.mark.parametrize("order", [1 / 2, 1 / 3, 23 / 71, 23 / 47, 3.5848 / 2, 2.7, 6.6])
def test_unexplained_impacts_are_unknown_and_listed(order):
    assert diagnose_samples(make_noise() + make_shaft_tones()).label == "normal"
    diagnosis = diagnose_samples(make_bursts(30 * order) + make_noise() + make_shaft_tones())
    assert (diagnosis.label, diagnosis.parts) == ("unknown", [])
    first = diagnosis.families.iloc[0]
    assert (first["order"], first["explained_by"]) == (pytest.approx(order, rel=0.01), "nothing")


def test_families_table_excludes_sidebands():
    x = make_impacts(HZ["inner"]) * np.exp(2 * np.cos(2 * np.pi * 30 * TIME))
    diagnosis = diagnose_samples(x + make_noise())
    assert diagnosis.parts == ["inner"]
    families = diagnosis.families.query("strength > 0.25")
    assert sorted(families["explained_by"]) == ["inner", "shaft"]


def test_family_depth_matches_analytic_value():
    # The squared envelope of (1 + m cos) has a line of 2m / (1 + m² / 2) times its mean.
    x = (1 + 0.2 * np.cos(2 * np.pi * 41 * TIME)) * np.cos(2 * np.pi * 3200 * TIME)
    diagnosis = diagnose_samples(x + 0.01 * make_noise())
    assert diagnosis.label == "normal"
    family = diagnosis.families.query("40.9 < hz < 41.1")
    assert family["depth"].item() == pytest.approx(0.4 / 1.02, rel=0.03)


def test_diagnose_names_two_faults_strongest_first():
    diagnosis = diagnose_samples(
        1.3 * make_impacts(HZ["outer"])
        + apply_load_zone(make_impacts(HZ["inner"], seed=3))
        + make_noise()
    )
    assert (diagnosis.label, diagnosis.parts) == ("outer", ["outer", "inner"])
    assert [finding.values["part"] for finding in diagnosis.findings] == diagnosis.parts
    assert {"inner", "outer"} <= set(diagnosis.lines["part"]) & set(
        diagnosis.families["explained_by"]
    )
    assert 0.9 < diagnosis.confidence < 1 and diagnosis.probabilities["ball"] < 0.1


@pytest.mark.parametrize("seed", range(4))
def test_transients_do_not_mask_fault(seed):
    x, rng = make_impacts(HZ["outer"], seed=seed) + make_noise(), np.random.default_rng(seed)
    transient = (
        30 * np.abs(x).max() * np.exp(-400 * TIME[:300]) * np.sin(2 * np.pi * 2500 * TIME[:300])
    )
    for start in rng.integers(len(x) - 300, size=3):
        x[start : start + 300] += transient
    assert diagnose_samples(x).parts == ["outer"]


def test_random_impacts_are_unknown():
    impulses = make_noise(seed=3) * np.convolve(make_noise(seed=4) > 2.9, np.ones(25), "same")
    diagnosis = diagnose_samples(8 * impulses + make_noise())
    assert diagnosis.label == "unknown" and get_codes(diagnosis) == ["random_impacts"]
    assert (
        diagnose_samples(8 * impulses + make_noise() + 3 * make_impacts(HZ["outer"])).label
        == "outer"
    )


@pytest.mark.parametrize("sweep", [0, 0.2])
@pytest.mark.parametrize(("part", "count", "level"), [("outer", 5, 0.5), ("inner", 8, 0.3)])
def test_tone_beat_is_not_a_fault_and_masks_none(part, count, level, sweep):
    profile = (1 - sweep, 1 + sweep)
    speeds = np.linspace(*profile, len(TIME))
    inverter = level * make_inverter_tones(1.01 * HZ[part], count, speeds) + make_noise()
    diagnosis = diagnose_samples(inverter, rpm=1800 * speeds)
    assert not diagnosis.parts and max(diagnosis.probabilities.values()) < 0.5

    for faulty in ("inner", "outer"):
        options = {"rpm": 1800, "speed_profile": profile, "seconds": 4, "resonance_hz": 4500}
        fault = fl.simulate.impacts(fault_hz=HZ[faulty], **options)
        assert diagnose_samples(inverter + fault.data[0], rpm=fault.speed).parts == [faulty]


@pytest.mark.parametrize("noise_level", [1, 3])
def test_periodic_impacts_are_not_a_beat(noise_level):
    impulses = np.diff(np.floor(TIME * FS / 112), prepend=0)
    x = signal.lfilter(*signal.iirpeak(3000, 10, fs=FS), impulses)
    assert diagnose_samples(x / x.std() + noise_level * make_noise()).parts == ["outer"]


def test_lines_below_min_depth_are_normal_and_listed():
    diagnosis = diagnose_samples(make_impacts(HZ["outer"]) + make_noise(), min_depth=8)
    assert diagnosis.label == "normal" and "outer" in set(diagnosis.lines["part"])
    assert "outer" in get_values(diagnosis, "no_fault")["faint_parts"]


def test_lower_false_alarm_raises_threshold():
    x = make_impacts(HZ["outer"]) + 3 * make_noise()
    assert (
        diagnose_samples(x).parts == ["outer"] and not diagnose_samples(x, false_alarm=1e-200).parts
    )


@pytest.mark.parametrize(
    ("fs", "seconds", "rpm", "code", "values"),
    [
        (FS, 0.05, 1800, "short_recording", {"required_seconds": 1 / 3}),
        (FS, 0.25, 1800, "short_recording", {"required_seconds": 1 / 3}),
        (2000, 10, 600, "low_sample_rate", {"fs": 2000}),
        (FS, 1, 60_000, "undersampled_fault", {"fault_hz": 5415.2}),
    ],
)
def test_unsuitable_recording_is_unknown(fs, seconds, rpm, code, values):
    recording = fl.Recording(make_noise(seconds * fs / FS), fs, rpm=rpm, bearing=DRIVE_END)
    diagnosis = fl.diagnose(recording)
    assert diagnosis.label == "unknown" and np.isnan(diagnosis.confidence)
    finding = diagnosis.findings[0]
    assert (finding.code, finding.severity) == (code, "unknown")
    assert {name: finding.values[name] for name in values} == pytest.approx(values)
    assert finding.advice and finding.advice in diagnosis.reason
    assert diagnose_samples(make_noise(0.5)).label == "normal"


def test_diagnose_selects_channel_with_highest_amplitude():
    fault = make_impacts(HZ["outer"])
    x = np.array(
        [np.zeros(len(fault)), 0.2 * (fault + 0.1 * make_noise()), fault + make_noise(seed=2)]
    )
    diagnosis = diagnose_samples(x)
    assert (diagnosis.channel, diagnosis.parts) == (2, ["outer"])
    values = get_values(diagnosis, "fault")
    assert (values["channel"], values["crosstalk_channels"]) == (2, [1])
    assert "channel 2" in diagnosis.reason and "channel 1" in diagnosis.reason
    assert diagnose_samples(x, units=["g", "g", "µm"]).channel == 1
    assert diagnose_samples(x, units=["g", "g", "m/s2"]).channel == 1
    assert diagnose_samples(x * [[1], [1000], [1]], units=["g", "mg", "g"]).channel == 2


def test_channel_table_has_rows_for_each_channel():
    fault = make_impacts(HZ["outer"])
    diagnosis = diagnose_samples(
        [
            np.zeros(len(fault)),
            make_noise(),
            0.2 * (fault + make_noise()),
            fault + make_noise(seed=2),
        ]
    )
    table = diagnosis.by_channel
    assert diagnosis.label == "outer" and len(table) == 3 * 4
    assert table.query("named")[["channel", "part"]].values.tolist() == [[2, "outer"], [3, "outer"]]
    assert set(table.query("clear")["channel"]) == {1}
    quieter, louder = table.query("named")["amplitude"]
    assert quieter / louder == pytest.approx(0.2**2, rel=0.1)


def test_verdict_matches_diagnosis_and_flags_impacts():
    def get_verdict(x):
        return compute_verdict(fl.Recording(x, FS, rpm=1800, bearing=DRIVE_END))

    x = make_impacts(HZ["outer"]) + make_noise()
    named, diagnosis = get_verdict(x), diagnose_samples(x)
    assert named.parts == diagnosis.parts == ["outer"] and named.findings == diagnosis.findings
    assert named.impacts and get_values(named, "fault")["hz"] == pytest.approx(
        HZ["outer"], rel=0.005
    )
    foreign, short = (
        get_verdict(make_bursts(2.7 * 30) + make_noise()),
        get_verdict(make_noise(0.25)),
    )
    assert foreign.impacts
    assert get_values(foreign, "unexplained_impacts")["order"] == pytest.approx(2.7, rel=0.005)
    assert (short.label, short.impacts) == ("unknown", False)


def test_diagnose_skips_tachometer_channel():
    pulses = 5.0 * (HZ["outer"] * TIME % 1 < 0.05) + 0.01 * make_noise(seed=5)
    diagnosis = diagnose_samples([pulses, make_noise()])
    assert (diagnosis.label, diagnosis.channel) == ("normal", 1)
    with pytest.raises(fl.InputError) as error:
        diagnose_samples(pulses)
    assert error.value.finding.code == "pulse_train"


def test_diagnose_infers_race_without_geometry():
    for part, x in (
        ("outer", make_impacts(HZ["outer"])),
        ("inner", apply_load_zone(make_impacts(HZ["inner"]))),
    ):
        diagnosis = diagnose_samples(x + make_noise(), bearing=None)
        assert diagnosis.parts == [part] and get_codes(diagnosis) == ["fault", "no_geometry"]
        assert diagnosis.families.set_index("explained_by")["hz"][part] == pytest.approx(
            HZ[part], 0.01
        )
    ball = diagnose_samples(
        apply_load_zone(make_impacts(HZ["ball"]), HZ["cage"]) + make_noise(), bearing=None
    )
    assert ball.label in ("ball", "unknown")
    assert ball.families["sidebands"][0] == pytest.approx(0.398, abs=0.01)
    assert diagnose_samples(make_noise(), bearing=None).label == "normal"


def test_sideband_mismatch_is_unknown():
    other = fl.Bearing.from_orders(bpfi=7.585, bpfo=5.415, bsf=2.9, ftf=0.4165)
    assert diagnose_samples(make_impacts(HZ["inner"]) + make_noise(), other).parts == ["outer"]
    diagnosis = diagnose_samples(apply_load_zone(make_impacts(HZ["inner"])) + make_noise(), other)
    assert diagnosis.label == "unknown"
    assert get_values(diagnosis, "sideband_mismatch")["sideband_order"] == pytest.approx(
        1, abs=0.005
    )


@pytest.mark.parametrize("part", ["inner", "outer"])
@pytest.mark.parametrize("factor", [0.85, 0.92, 1.08, 1.15])
def test_diagnose_corrects_small_speed_error(part, factor):
    diagnosis = diagnose_samples(
        make_impacts(HZ[part]) + make_noise() + make_shaft_tones(), rpm=1800 * factor
    )
    assert diagnosis.parts == [part]
    assert get_values(diagnosis, "speed_corrected")["rpm"] == pytest.approx(1800, abs=0.5)
    assert diagnosis.rpm == pytest.approx(1800, rel=0.002)


@pytest.mark.parametrize("part", ["inner", "outer"])
@pytest.mark.parametrize("factor", [0.5, 1 / 1.5, 1.5])
def test_large_speed_error_reports_true_speed(part, factor):
    x = make_impacts(HZ[part]) + make_noise() + make_shaft_tones()
    diagnosis = diagnose_samples(x, rpm=1800 * factor)
    values = get_values(diagnosis, "speed_mismatch")
    assert diagnosis.label == "unknown" and values["part"] == part
    suggested_rpm = values["rpm"]
    assert suggested_rpm == pytest.approx(1800, rel=0.002) and diagnose_samples(
        x, rpm=suggested_rpm
    ).parts == [part]


def test_unexplained_impacts_report_matching_speed():
    x = apply_load_zone(make_impacts(HZ["inner"])) + make_noise()
    diagnosis = diagnose_samples(x, rpm=2300)
    values = diagnosis.findings[0].values
    assert diagnosis.label == "unknown" and values["matching_parts"][0] == "inner"
    suggested_rpm = values["matching_rpm"][0]
    assert suggested_rpm == pytest.approx(1800, rel=0.01) and diagnose_samples(
        x, rpm=suggested_rpm
    ).parts == ["inner"]


def test_second_shaft_does_not_override_stated_speed():
    assert diagnose_samples(
        make_impacts(HZ["outer"]) + make_noise() + make_shaft_tones(hz=24.7)
    ).parts == ["outer"]
    assert diagnose_samples(make_noise() + make_shaft_tones(hz=17), other_hz=17).label == "normal"


def test_missing_rpm_error_suggests_speed():
    x = make_impacts(HZ["outer"]) + make_noise() + make_shaft_tones()
    with pytest.raises(fl.InputError, match="rpm") as error:
        diagnose_samples(x, rpm=None)
    suggested_rpm = error.value.finding.values["suggested_rpm"][0]
    assert f"{suggested_rpm:.0f}" in str(error.value)
    assert suggested_rpm == pytest.approx(1800, abs=1) and diagnose_samples(
        x, rpm=suggested_rpm
    ).parts == ["outer"]


@pytest.mark.parametrize("measured", [True, False])
@pytest.mark.parametrize("profile", [(0.5, 1), (1, 0.7, 1, 0.7)])
def test_diagnose_tracks_varying_speed(measured, profile):
    for recording in fl.rigs.planetary(n_bearings=1, speed_profile=profile):
        recording.rpm = recording.speed if measured else recording.rpm
        diagnosis = fl.diagnose(recording)
        assert diagnosis.label == recording.label
        assert get_values(diagnosis, "speed_tracked")["measured"] is measured


@pytest.mark.parametrize("level", [0, 0.01])
@pytest.mark.parametrize("is_muted", [TIME < 2, TIME > 2, TIME < 2.8])
def test_dropout_is_not_a_speed_change(level, is_muted):
    x = np.where(
        is_muted,
        level * make_noise(seed=9),
        apply_load_zone(make_impacts(HZ["inner"])) + make_noise() + make_shaft_tones(),
    )
    diagnosis = diagnose_samples(x)
    assert diagnosis.parts == ["inner"] and "speed_tracked" not in get_codes(diagnosis)


@pytest.mark.parametrize("level", [0, 0.003])
def test_diagnose_evaluates_active_span(level):
    is_active = (TIME > 0.5) & (TIME < 1.5)
    looseness = 0.4 * make_bursts(30) + make_noise() + make_shaft_tones()
    for x, parts in ((looseness, []), (looseness + make_impacts(3.053 * 30), ["outer"])):
        diagnosis = diagnose_samples(np.where(is_active, x, level * make_noise(seed=9)), FAN_END)
        assert diagnosis.parts == parts and "dropouts" in get_codes(diagnosis)
    assert diagnosis.seconds == pytest.approx((0.5, 1.5), abs=0.07)


def test_short_active_span_is_unknown():
    assert diagnose_samples(make_noise() * (TIME < 1)).label == "normal"
    intermittent = diagnose_samples(make_noise() * (TIME % 1 < 0.2))
    assert intermittent.label == "unknown" and get_codes(intermittent)[0] == "short_recording"


def test_high_level_span_does_not_mask_fault():
    x = make_impacts(HZ["outer"]) + make_noise() * np.where(TIME < 1, 200, 1)
    assert diagnose_samples(x).parts == ["outer"]


def test_diagnose_evaluates_quiet_span_if_shaft_rotates_only_there():
    x = make_impacts(HZ["outer"]) * (TIME > 1) + make_noise() * np.where(TIME < 1, 200, 1)
    assert diagnose_samples(x, rpm=1800.0 * (TIME > 1.1)).parts == ["outer"]


def test_mains_hum_is_not_a_shaft_speed():
    assert diagnose_samples(make_noise() + 5 * make_shaft_tones(hz=50), rpm=1480).label == "normal"


def test_sensor_noise_level_is_unknown():
    assert get_codes(diagnose_samples(1e-4 * make_noise(), units=["g"])) == ["low_level"]
    assert diagnose_samples(1e-2 * make_noise(), units=["g"]).label == "normal"


def test_one_family_names_only_one_part():
    bearing = fl.Bearing.from_orders(bpfi=7.6, bpfo=5.4, bsf=2.72, ftf=0.415)
    assert diagnose_samples(
        apply_load_zone(make_impacts(163), 12.45) + make_noise(), bearing
    ).parts in (["ball"], ["outer"])


def test_race_inference_rejects_motor_hum_and_accepts_high_order():
    assert not diagnose_samples(make_bursts(4.08 * 30) + make_noise(), bearing=None).parts
    diagnosis = diagnose_samples(make_impacts(8.87 * 30) + make_noise(), bearing=None)
    assert diagnosis.parts == ["outer"] and diagnosis.confidence <= 0.85


def test_diagnose_skips_stationary_shaft():
    rpm = np.r_[np.zeros(30 * FS), np.full(20 * FS, 1800)]
    x = make_noise(50)
    x[30 * FS :] += make_impacts(HZ["outer"], 20)
    diagnosis = diagnose_samples(x, rpm=rpm)
    assert diagnosis.parts == ["outer"] and diagnosis.rpm > 1000


def test_diagnose_finds_late_fault_in_bounded_memory(monkeypatch):
    # With two threads, the peak varies by up to a factor of two with their timing.
    monkeypatch.setattr("faultlib.parallel.THREADS", 1)
    peaks = []
    for seconds in (30, 120):
        x = make_noise(seconds)
        x[-3 * FS :] += make_impacts(HZ["outer"], 3)
        recording = fl.Recording(x, FS, rpm=1800, bearing=DRIVE_END)
        tracemalloc.start()
        diagnosis = fl.diagnose(recording)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert diagnosis.label == "outer" and diagnosis.seconds[1] == pytest.approx(seconds)
    assert peaks[1] < 1.5 * peaks[0]


def test_sparse_high_speed_lines_are_not_a_beat(flywheel):
    verdicts = [
        fl.diagnose(recording)
        for recording in flywheel
        if recording.label.startswith("surface damage")
    ]
    assert {diagnosis.label for diagnosis in verdicts} >= {"inner", "outer", "ball"}
    assert not any("tone_beat" in get_codes(diagnosis) for diagnosis in verdicts)


def test_diagnose_labels_planetary_rig(planetary):
    assert [fl.diagnose(recording).label for recording in planetary] == [
        recording.label for recording in planetary
    ]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: fl.diagnose(make_noise()), "fl.Recording"),
        (lambda: diagnose_samples(make_noise(), rpm=None), "rpm"),
        (lambda: diagnose_samples(np.ones(FS)), "sample is 1"),
        (lambda: diagnose_samples(make_noise(), other_hz=[50, -1]), "other_hz is -1"),
        (lambda: diagnose_samples(make_noise(), false_alarm=2), "false_alarm is 2"),
        (lambda: diagnose_samples(make_noise(), min_depth=0), "min_depth is 0"),
        (lambda: fl.plot.diagnosis("inner"), "fl.diagnose"),
    ],
)
def test_diagnose_rejects_invalid_input(call, message):
    with pytest.raises(fl.InputError, match=message):
        call()


def test_plot_marks_lines_and_escapes_name():
    x = make_impacts(HZ["outer"]) + make_noise()
    recording = fl.Recording(x, FS, rpm=1800, bearing=DRIVE_END, name="<b>", simulated=True)
    fig = fl.diagnose(recording).plot()
    assert "&lt;b&gt;: outer" in fig.layout.title.text and "simulated" in fig.layout.title.text
    markers = next(t for t in fig.data if t.name == "Harmonic seen")
    np.testing.assert_allclose(markers.x, HZ["outer"] * np.arange(1, 5), rtol=0.005)
    assert "normal" in diagnose_samples(make_noise()).plot().layout.title.text
    for samples, first in (
        (x, "outer"),
        (make_noise(), "shaft"),
        (make_bursts(41) + make_noise(), "order 1.36"),
    ):
        assert diagnose_samples(samples, None).plot().layout.annotations[0].text.startswith(first)


def test_cwru_clear_faults_are_named_and_no_part_is_wrong(cwru):
    grades = pd.read_csv(PUBLIC_MANIFESTS["cwru"], index_col="file")["grade"].dropna()
    for recording in (recording.pick("DE") for recording in cwru if recording.name in grades):
        part, diagnosis = recording.label.partition("/")[2], fl.diagnose(recording)
        assert set(diagnosis.parts) <= {part}
        # These two are graded as clear, but their lines are as faint as a healthy bearing's.
        if grades[recording.name].startswith("Y") and recording.name not in ("121.mat", "197.mat"):
            assert diagnosis.label == part


def test_real_healthy_recordings_are_normal(cwru, hit_sm):
    healthy = [recording for recording in (*cwru, *hit_sm) if recording.label == "normal"]
    assert [fl.diagnose(recording).label for recording in healthy] == ["normal"] * 4


def test_cwru_fan_end_fault_is_named_despite_speed_error(cwru):
    recording = copy.copy(next(recording for recording in cwru if recording.name == "279.mat"))
    recording.rpm = 1732
    diagnosis = fl.diagnose(recording)
    assert (diagnosis.label, diagnosis.channel) == ("inner", 1) and 1765 < diagnosis.rpm < 1785


def test_mfpt_planet_bearing_shows_outer_race_lines(data_home):
    path = data_home / "formats/mfpt/PlanetBearing.mat"
    if not path.exists():
        pytest.skip("needs MFPT's PlanetBearing.mat")
    file = read_mat(path)["bearing"]
    bearing = fl.Bearing.from_orders(bpfi=13.04, bpfo=10.24, bsf=4.73 / 2, ftf=1.12)
    recording = fl.Recording(file["gs"], file["sr"], rpm=60 * file["rate"], bearing=bearing)
    diagnosis = fl.diagnose(recording)
    assert set(diagnosis.parts) <= {"outer"} and set(diagnosis.lines["part"]) == {"outer"}
    # The recording's tones must not mask an added fault.
    options = {"fs": recording.fs, "seconds": recording.duration, "resonance_hz": 2000}
    fault = fl.simulate.impacts(fault_hz=bearing.fault_hz(recording.rpm)["inner"], **options).data
    x = recording.data + recording.data.std() * fault
    assert (
        fl.diagnose(fl.Recording(x, recording.fs, rpm=recording.rpm, bearing=bearing)).label
        == "inner"
    )


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("seconds", [1, 2])
def test_fault_near_integer_order_does_not_bias_speed(seconds, seed):
    bearing = fl.Bearing(8, 6.75, 28.5)  # BPFO is 3.05 orders
    hz, t = bearing.fault_hz(1797)["outer"], np.arange(seconds * FS) / FS
    fault = fl.simulate.impacts(fault_hz=hz, snr_db=0, seconds=seconds, random_state=seed)
    x = fault.data + 0.5 * np.sin(2 * np.pi * 1797 / 60 * t)
    diagnosis = fl.diagnose(fl.Recording(x, FS, rpm=1797, bearing=bearing))
    assert (diagnosis.label, diagnosis.rpm) == ("outer", pytest.approx(1797, rel=0.004))


def test_sidebands_of_masked_family_name_no_other_part(cwru):
    outer = [
        recording.pick("FE")
        for recording in cwru
        if recording.name in ("294.mat", "296.mat", "297.mat")
    ]
    labels = {fl.diagnose(recording.crop(i, i + 1)).label for recording in outer for i in range(4)}
    assert "outer" in labels and labels <= {"outer", "unknown", "normal"}


def test_cwru_recordings_with_dropouts_get_no_wrong_part(cwru):
    named = set()
    for recording in cwru:
        if recording.name in ("172.mat", "224.mat", "272.mat", "292.mat", "296.mat"):
            x = recording.crop(0, 5).data.copy()
            x[:, 7200:52_200] = 0
            parts = set(
                fl.diagnose(fl.Recording(x, FS, rpm=recording.rpm, bearing=recording.bearing)).parts
            )
            assert parts <= {recording.label.partition("/")[2]}
            named |= parts
    assert "inner" in named


def test_line_outside_speed_tolerance_does_not_change_speed():
    t = TIME[:FS]
    for depth in np.linspace(0.1, 0.2, 6):
        x = make_noise(1) * (1 + depth * np.cos(2 * np.pi * 28.3 * t))
        assert diagnose_samples(x).rpm == pytest.approx(1800)


def test_normal_requires_probability_above_half():
    assert _is_probably_normal(np.array([0.25, 0.01, 0.01, 0.01]))
    assert not _is_probably_normal(np.array([0.25, 0.25, 0.01, 0.01]))


def test_findings_hold_plain_values():
    fault = make_impacts(HZ["outer"]) + make_noise()
    diagnoses = [
        diagnose_samples([0.2 * fault, fault + make_shaft_tones()], rpm=1600),
        diagnose_samples(make_bursts(81) + make_noise()),
        diagnose_samples(make_noise(0.25)),
    ]
    for diagnosis in diagnoses:
        values = [finding.values for finding in diagnosis.findings]
        # A numpy scalar either fails to serialize or changes its repr.
        assert values and repr(json.loads(json.dumps(values))) == repr(values)
