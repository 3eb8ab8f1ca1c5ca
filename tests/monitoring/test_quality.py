"""The quality checks of `fl.check`."""

import re
import tracemalloc

import numpy as np
import pytest

import faultlib as fl


def make_vibration(seed, channel_count=2, sample_count=12_000):
    """Simulate a running machine: a tone in colored noise."""
    noise = np.random.default_rng(seed).standard_normal((channel_count, sample_count + 1))
    return noise[:, 1:] + 0.8 * noise[:, :-1] + np.sin(np.arange(sample_count) * 0.9 + seed)


def check_signals(*signals, **metadata):
    """Return (index, check) for `signals`, which follow four recordings without defects."""
    signals = [*map(make_vibration, range(1, 5)), *signals]
    table = fl.check(fl.Dataset(fl.Recording(x, fs=12_000, **metadata) for x in signals))
    return list(zip(table.index, table["check"], strict=True))


def make_corrupted(index, value):
    x = make_vibration(0)
    x[index] = value(x) if callable(value) else value
    return x


@pytest.mark.parametrize(
    ("x", "check"),
    [
        (make_corrupted(0, lambda x: x[0].clip(-3, 3)), "clipping"),
        (make_corrupted(0, lambda x: x[0].clip(None, 4.2)), "clipping"),
        (make_corrupted(1, lambda x: (x[1] * 50).round().clip(-128, 127) / 50), "clipping"),
        (make_corrupted(1, 2.5), "dead channel"),
        (make_corrupted(1, lambda x: x[1] * 1e-4), "dead channel"),
        (make_corrupted(1, lambda x: 1 - 3 * x[0]), "duplicated channel"),
        (make_corrupted((0, slice(5000, 5600)), 0), "gap in time"),
        (np.random.default_rng(0).normal(0, 0.01, (2, 12_000)), "stopped machine"),
        (make_corrupted((0, [7, 900]), -9999), "spike"),
        (make_corrupted((0, slice(6000, None)), lambda x: x[0, 6000:] / 500), "partly quiet"),
        (make_vibration(2), "duplicate recording"),
        ((2 * make_vibration(2)[:, :9000]).round(3), "duplicate recording"),
        (-make_vibration(2), "duplicate recording"),
        (make_corrupted(1, make_vibration(2)[1]), "duplicate recording"),
    ],
)
def test_check_finds_exactly_the_injected_defect(x, check):
    assert check_signals(x) == [(4, check)]


@pytest.mark.parametrize("seed", range(20))
def test_check_accepts_quantized_signals_and_tones(seed):
    step = np.random.default_rng(seed).choice([1e-6, 0.05, 0.5, 2])
    tone = np.sin(np.arange(12_000) * 2 * np.pi / [[100 + seed], [37.7]]) * 2
    assert check_signals((make_vibration(10 + seed) / step).round() * step, tone) == []


def test_low_level_is_stopped_only_within_its_machine():
    assert check_signals(make_vibration(0) / 100) == []
    assert check_signals(make_vibration(0) / 100, machine="pump") == [(4, "stopped machine")]


@pytest.mark.parametrize(
    ("gain", "metadata", "quantity"),
    [(1, {"fs": 48_000}, "sample rate"), (1, {"rpm": 900}, "speed"), (5, {}, "amplitude")],
)
def test_check_finds_confounder(gain, metadata, quantity):
    defaults = {"fs": 12_000, "rpm": 1800}
    data = [
        fl.Recording(make_vibration(i), label=["inner", "outer"][i % 2], **defaults)
        for i in range(4)
    ]
    data += [
        fl.Recording(gain * make_vibration(i), label="normal", **defaults | metadata)
        for i in (4, 5)
    ]
    (finding,) = fl.check(fl.Dataset(data))["finding"]
    assert quantity in finding
    assert "'normal'" in finding


def test_check_finds_pause_and_synonym_of_normal():
    times = enumerate([0, 1, 2, 3, 4, 30, 31])
    data = [fl.Recording(make_vibration(i), fs=1, time=str(t), label="healthy") for i, t in times]
    assert fl.check(fl.Dataset(data))["check"].tolist() == ["gap in time", "label"]


def test_simulated_rigs_have_no_findings(flywheel, planetary):
    assert fl.check(flywheel).empty
    assert fl.check(planetary).empty


def test_check_finds_known_confounders_of_public_sets(cwru, hit_sm):
    assert fl.check(cwru)["finding"].str.contains("sample rate.*48000.*'normal'").any()
    assert fl.check(hit_sm)["finding"].str.contains("amplitude.*'normal'").all()


def test_check_finds_duplicate_with_leading_silence():
    signals = [np.r_[np.zeros(200), make_vibration(seed)[0]] for seed in range(20)]
    data = fl.Dataset(fl.Recording(x, fs=12_000) for x in [*signals, signals[13][:9000].round(3)])
    duplicates = fl.check(data).query("check == 'duplicate recording'")
    assert duplicates.index.tolist() == [20]
    assert "recording 13" in duplicates.loc[20, "finding"]


def test_tachometer_is_reported_and_excluded_from_levels():
    pulses = 5.0 * (np.arange(12_000) % 400 < 40)
    signals = [[pulses, make_vibration(seed)[0] / (1 if seed else 100)] for seed in range(5)]
    table = fl.check(fl.Dataset(fl.Recording(x, fs=12_000, machine="pump") for x in signals))
    checks = list(zip(table.index, table["check"], strict=True))
    assert checks == [*((i, "tachometer") for i in range(5)), (0, "stopped machine")]


def test_check_lists_skipped_files():
    data = fl.Dataset(fl.Recording(make_vibration(0), fs=12_000))
    data.skipped = {"old": "it holds a report"}
    assert fl.check(data).to_numpy().tolist() == [["old", "skipped", "it holds a report"]]


def test_long_recording_is_checked_blockwise_without_copy():
    x = (2 * np.random.default_rng(0).standard_normal(2**22, dtype="f")).round()
    x[2**20 - 300 : 2**20 + 300] = 0.5
    x[:: 2**18] = -20
    x[2**20] = 0.5
    rec = fl.Recording(x, fs=12_000)
    tracemalloc.start()
    try:
        table = fl.check(rec)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    clipping, gap = table["finding"]
    assert re.search(r"\b15\b", clipping)
    assert re.search(r"0\.05 s.*87\.4 s", gap)
    assert peak < x.nbytes


@pytest.mark.parametrize(("gain", "expected"), [(1, []), (0.001, ["dead channel"])])
def test_check_converts_units_before_it_compares_levels(gain, expected):
    rows = [("normal", "g", 1)] * 3 + [("wear", "m/s2", 9.81)] * 3
    recordings = [
        fl.Recording(scale * make_vibration(seed), 12_000, label=label, units=[unit] * 2)
        for seed, (label, unit, scale) in enumerate(rows)
    ]
    samples = 1000 * make_vibration(9) * [[1], [gain]]
    recordings.append(fl.Recording(samples, 12_000, label="wear", units=["mg"] * 2))
    assert fl.check(fl.Dataset(recordings))["check"].tolist() == expected
