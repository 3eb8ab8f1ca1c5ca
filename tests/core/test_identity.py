"""A sample keeps its identity through every conversion, and unrelated samples never share one."""

import gc
import weakref

import numpy as np
import pytest

import faultlib as fl
from faultlib.core.identity import format_source_samples

FS, SAMPLE_COUNT = 1000, 8000
SAMPLES = np.random.default_rng(0).standard_normal((3, SAMPLE_COUNT)).astype(np.float32)
INDICES = np.arange(SAMPLE_COUNT)
SHARED_CHANNELS = {
    "dead": np.zeros(SAMPLE_COUNT),
    "counter": INDICES,
    "tachometer": INDICES % 50 < 10,
    "slow tachometer": INDICES % 5000 < 10,
    "noisy tachometer": 5 * (INDICES % 50 < 10) + 0.02 * SAMPLES[2],
}


def get_separation(first, second):
    first, second = (fl.Dataset(recording).windows(100) for recording in (first, second))
    return fl.protocols.Task.of(first, first.labels, second).test.split["a"]


def test_derived_recording_keeps_source_channels_and_indices():
    original = fl.Recording(SAMPLES, FS)
    first, _, third = original.identity.channel_ids
    derived = original.in_g(100).crop(1, 7).pick([2, 0]).resample(FS / 4).crop(2, 3)
    assert derived.identity == ((third, first), 3000, 4)


@pytest.mark.parametrize(
    ("keywords", "channels", "start"),
    [
        ({"mv_per_g": 100}, [0, 1, 2], 0),
        ({"units": ["g"] * 3}, [0, 1, 2], 0),
        ({"channels": [2, 0]}, [2, 0], 0),
        ({"fs": 2 * FS, "segment_start_s": 1.5, "channels": [1]}, [1], 3000),
    ],
)
def test_identity_is_independent_of_path_and_keywords(tmp_path, keywords, channels, start):
    for name in ("before.npy", "after.npy"):
        np.save(tmp_path / name, SAMPLES.T)
    ids = fl.read(tmp_path / "before.npy", fs=FS).identity.channel_ids
    identity = fl.read(tmp_path / "after.npy", **{"fs": FS} | keywords).identity
    assert identity == (tuple(ids[channel] for channel in channels), start, 1)


def test_one_different_sample_changes_channel_id():
    samples = np.random.default_rng(0).standard_normal(200_000)
    changed = np.where(np.arange(len(samples)) == 7, 0, samples)
    assert fl.Recording(samples, FS).identity != fl.Recording(changed, FS).identity


@pytest.mark.parametrize("name", SHARED_CHANNELS)
def test_shared_channel_does_not_connect_recordings(name):
    first, second = (fl.Recording([x, SHARED_CHANNELS[name]], FS, label="a") for x in SAMPLES[:2])
    assert get_separation(first, second) == "recording"
    for channels in ([0, 1], [1]):
        ids, other_ids = (set(rec.pick(channels).identity.channel_ids) for rec in (first, second))
        assert ids & other_ids <= {""} != ids


def test_copy_keeps_identity_for_any_channel_selection():
    original = fl.Recording(SAMPLES, FS, label="a")
    segment = original.with_noise(0).resample(FS / 2).crop(2, 3)
    declared = {"label": "a", "source_samples": format_source_samples(segment)}
    copy = fl.Recording(segment.data[[2, 1]], segment.fs, **declared)
    assert copy.identity == segment.pick([2, 1]).identity
    assert get_separation(original.crop(2.5, 4), copy) == "random (leaks)"
    assert get_separation(original.crop(3, 4), copy) == "time"
    # The declaration does not apply to a file whose samples were replaced.
    assert fl.Recording(SAMPLES, FS, **declared).identity == original.identity


def test_segment_does_not_retain_its_parent():
    original = fl.Recording(SAMPLES[0], FS)
    samples, segment = weakref.ref(original.data), original.crop(1, 2)
    del original
    gc.collect()
    assert samples() is None
    assert segment.identity.start == 1000
