import numpy as np
import pandas as pd
import pytest

import faultlib as fl

SAMPLES = np.random.default_rng(0).standard_normal((2, 4000))


@pytest.mark.parametrize(
    ("call", "pattern"),
    [
        (lambda: fl.Recording(SAMPLES), "fs=None"),
        (lambda: fl.Recording(SAMPLES, fs=0), "fs is 0"),
        (lambda: fl.Recording(SAMPLES, fs="12k"), "fs is '12k'"),
        (lambda: fl.Recording([], fs=1), r"\(0,\)"),
        (lambda: fl.Recording([1.0], fs=1), r"\(1,\)"),
        (lambda: fl.Recording([0, 1, np.nan, np.inf], fs=1), r"2 NaN.*\(2,\)"),
        (lambda: fl.Recording(np.ma.masked_less(SAMPLES, -3), fs=1), "NaN"),
        (lambda: fl.Recording([0, 1e39], fs=1), r"1e\+39"),
        (lambda: fl.Recording(SAMPLES.T, fs=1), r"\(4000, 2\).*x\.T"),
        (lambda: fl.Recording(SAMPLES + 1j, fs=1), "complex128"),
        (lambda: fl.Recording([[1, 2], [3]], fs=1), "rectangular"),
        (lambda: fl.Recording(SAMPLES, fs=1, channels=["a"]), r"channels .*\['a'\]"),
        (lambda: fl.Recording(SAMPLES, fs=1, bearing=[fl.rigs.B7004C]), "^bearing "),
        (lambda: fl.Recording(SAMPLES, fs=1, bearing_id=[*"ABC"]), "^bearing_id "),
        (lambda: fl.Recording(SAMPLES, fs=1, source_samples="start:x"), "^source_samples "),
        (lambda: fl.Recording(SAMPLES, fs=1, lable="a"), "'lable'.*'label'"),
        (lambda: fl.Recording(SAMPLES, fs=1, label=3), "label is 3"),
        (lambda: fl.Recording(SAMPLES, fs=1, label="Unknown"), "'Unknown'"),
        (lambda: fl.Recording(SAMPLES, fs=1).pick("DE"), "'DE'"),
        (lambda: fl.Recording(SAMPLES, fs=1).pick([]), "^channels "),
        (lambda: fl.Recording(SAMPLES, fs=1).in_g([1, 2, 3]), "mv_per_g"),
    ],
)
def test_recording_rejects_invalid_arguments(call, pattern):
    with pytest.raises(fl.InputError, match=pattern):
        call()


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, " "])
def test_recording_treats_missing_bearing_id_as_none(missing):
    assert fl.Recording(SAMPLES, fs=1, bearing_id=missing).bearing_id is None


@pytest.mark.parametrize("mv_per_g", [100, [100], [100, 100]])
def test_in_g_broadcasts_sensitivity(mv_per_g):
    recording = fl.Recording(SAMPLES, fs=1, units=["V", "mV"]).in_g(mv_per_g)
    np.testing.assert_allclose(recording.data, SAMPLES * [[10], [0.01]], rtol=1e-6)


def test_recording_copies_samples():
    x = np.ones(100, np.float32)
    recording = fl.Recording(x, fs=10)
    x[:] = 2
    assert recording.data.shape == (1, 100)
    assert (recording.data == 1).all()


def test_pick_selects_bearings_and_units():
    bearings = [fl.rigs.B7004C, fl.rigs.PLANET_BEARING]
    recording = fl.Recording(SAMPLES, fs=1, channels=["a", "b"], units=["g", "V"], bearing=bearings)
    digest, picked = recording.digest, recording.pick("b")
    assert (picked.channels, picked.units, picked.bearings) == (("b",), ("V",), (bearings[1],))
    assert picked.digest != digest
    np.testing.assert_array_equal(picked.data[0], recording.data[1])


def test_crop_records_source_offset():
    original = fl.Recording(np.random.default_rng(0).standard_normal((2, 1000)), fs=100)
    segment = original.pick(1).crop(2, 9).with_noise(0).crop(1.5, 3)
    assert (original.source, segment.source) == (None, (original.place[0], 3.5))
    assert fl.Recording(original.data, fs=100, source=("run", 10)).crop(2, 3).source == ("run", 12)


@pytest.mark.parametrize("source", ["ab", ("run",), ("run", "2"), ("run", np.nan), (7, 0), ("", 0)])
def test_recording_rejects_invalid_source(source):
    with pytest.raises(fl.InputError, match=r"^source "):
        fl.Recording(np.zeros(8), fs=1, source=source)


@pytest.mark.parametrize("bearing_id", ["DE+DE+NDE", " DE + DE+NDE", ["DE", "DE", "NDE"]])
def test_pick_selects_bearing_ids(bearing_id):
    recording = fl.Recording(SAMPLES[[0, 1, 0]], fs=1, bearing_id=bearing_id)
    assert recording.bearing_ids == ("DE", "DE", "NDE")
    picked = [recording.pick(channels).bearing_id for channels in ([2, 0], [1, 0], 2)]
    assert picked == ["NDE+DE", "DE", "NDE"]


def test_bearing_id_without_a_part_per_channel_applies_to_all():
    recording = fl.Recording(SAMPLES[[0, 1, 0]], fs=1, bearing_id="A+B")
    assert recording.pick([2, 0]).bearing_ids == ("A+B", "A+B")
    recording.bearing_id = 7
    assert recording.bearing_ids == ("7", "7", "7")


def test_recording_shares_only_the_samples_of_a_recording():
    original = fl.Recording(SAMPLES, fs=1, label="a")
    recording = fl.Recording(original, fs=2)
    assert recording.data is original.data
    assert (recording.fs, recording.label) == (2, None)
