import numpy as np
import pytest

import faultlib as fl


def make_ramp(sample_count, offset=0, **keywords):
    return fl.Recording(np.arange(sample_count) + offset, **{"fs": 100, **keywords})


def make_multichannel(names):
    return fl.Recording([np.full(64, ord(name[0])) for name in names], 100, channels=names)


def test_windows_are_complete_and_ordered_by_recording_and_time():
    windows = fl.Dataset([make_ramp(11, label="a"), make_ramp(6, 100)]).windows(length=4, hop=3)
    assert windows.data[:, 0, 0].tolist() == [0, 3, 6, 100]
    assert windows.labels.tolist() == ["a", "a", "a", None]
    assert windows.table["stop"].tolist() == [4, 7, 10, 4]
    assert windows.shape == windows.data.shape == (4, 1, 4)


@pytest.mark.parametrize("key", [[2, 0], np.array([2, 0]), slice(2, None, -2), ([2, 0], ...)])
def test_windows_indexing_selects_windows(key):
    assert fl.Dataset([make_ramp(12)]).windows(4)[key].data[:, 0, 0].tolist() == [8, 0]


def test_windows_return_copies_of_labels_and_data():
    windows = fl.Dataset([make_ramp(8, label="a")]).windows(4)
    windows.labels[:], windows.data[:] = None, -1
    assert windows.labels.tolist() == ["a", "a"]
    assert windows.data.min() == 0


def test_windows_resample_to_lowest_rate():
    tones = [np.sin(2 * np.pi * 500 * np.arange(fs) / fs) for fs in (48_000, 12_000)]
    windows = fl.Dataset([fl.Recording(x, len(x)) for x in tones]).windows(seconds=0.1)
    assert (windows.fs, len(windows)) == (12_000, 20)
    np.testing.assert_allclose(windows.data[5], windows.data[15], atol=1e-3)


def test_windows_match_channels_by_name():
    windows = fl.Dataset([make_multichannel(["a", "b"]), make_multichannel(["b", "a"])]).windows(64)
    assert windows.channels == ("a", "b")
    np.testing.assert_array_equal(*windows.data)
    assert (
        fl.Dataset([make_multichannel(["a1", "b1"]), make_multichannel(["a2", "b2"])])
        .windows(64)
        .channels
        is None
    )


@pytest.mark.parametrize(
    ("recordings", "keywords", "pattern"),
    [
        ([make_ramp(10, name="short")], {"length": 11}, "short.* 10 .* 11"),
        ([make_ramp(10)], {"length": 4, "hop": 0}, "hop is 0"),
        ([make_ramp(10)], {"length": 4.5}, "length is 4.5"),
        ([make_ramp(64), make_multichannel(["a", "b"])], {"length": 4}, "2 channels.*channels="),
        (
            [make_multichannel(["a", "b"]), make_multichannel(["a", "c"])],
            {"length": 4},
            "'a', 'b'.*'a', 'c'",
        ),
        ([], {}, "0 recordings"),
        ([np.zeros(9)], {}, "ndarray"),
    ],
)
def test_windows_reject_invalid_arguments(recordings, keywords, pattern):
    with pytest.raises(fl.InputError, match=pattern):
        fl.Dataset(recordings).windows(**keywords)


def test_windows_read_lazily_and_check_memory():
    windows = fl.Dataset([make_ramp(4_000_000)]).windows(2_000_000, hop=1)
    assert windows[-1].data[0, 0, 0] == 2_000_000
    with pytest.raises(fl.InputError, match=r"GiB.*hop"):
        _ = windows.data


def test_with_noise_has_requested_power_and_is_independent_per_window():
    tone = fl.Recording(5 + 3 * np.sin(np.arange(30_000)), fs=100)
    clean = fl.Dataset([tone]).windows(20_000, hop=10_000)
    noisy = clean.with_noise(-10)
    noise = (noisy.data - clean.data)[:, 0]
    assert noise.var(axis=1) == pytest.approx([45, 45], rel=0.05)
    assert abs(np.corrcoef(noise[0, 10_000:], noise[1, :10_000])[0, 1]) < 0.05
    np.testing.assert_array_equal(noisy[1].data[0], noisy.data[1])


def test_followed_by_preserves_noise_and_rejects_mismatch():
    windows = fl.Dataset([make_ramp(16)]).windows(4)
    first, second = windows[:2].with_noise(0), windows[2:].with_noise(0)
    np.testing.assert_array_equal(first.followed_by(second).data, [*first.data, *second.data])
    with pytest.raises(fl.InputError, match="with_noise"):
        windows[:2].followed_by(second)


def test_sample_limits_each_class_and_unlabeled_windows():
    windows = fl.Dataset(
        [make_ramp(40, label="a"), make_ramp(8, label="b"), make_ramp(40)]
    ).windows(4)
    assert windows.sample(3).labels.tolist() == ["a"] * 3 + ["b"] * 2 + [None] * 3
    assert windows.sample(3, consecutive=True).start.tolist() == [0, 4, 8, 0, 4, 0, 4, 8]


def test_dataset_table_appends_metadata_without_overwriting_columns():
    metadata = [{"load": "2", "fs": "fast"}, {}, {"sensor": "DE"}]
    table = fl.Dataset(make_ramp(8, fs=4, metadata=values) for values in metadata).table
    assert table["fs"].tolist() == [4, 4, 4]
    assert table["load"].fillna("").tolist() == ["2", "", ""]
    assert table["sensor"].fillna("").tolist() == ["", "", "DE"]


def test_windows_skip_short_segment_and_warn_of_lost_class():
    segment = make_ramp(3, label="b", name="tail", source=("run", 0))
    with pytest.warns(UserWarning, match="'tail'.*'b'"):
        windows = fl.Dataset([make_ramp(8, label="a"), segment]).windows(4)
    assert windows.labels.tolist() == ["a", "a"]


def test_windows_table_has_metadata_without_losing_its_own_columns():
    data = fl.Dataset([make_ramp(8, metadata={"load": 2, "start": "cold"}), make_ramp(8)])
    table = data.windows(4)[[3, 1]].table
    assert table["start"].tolist() == [4, 4]
    assert table["load"].fillna(-1).tolist() == [-1, 2]
    assert table["metadata:start"][1] == "cold"


def test_windows_convert_each_channel_to_its_first_unit():
    units = [None, ["g", "mm/s"], ["m/s²", "m/s"]]
    windows = fl.Dataset(fl.Recording(np.ones((2, 4)), 1, units=pair) for pair in units).windows(4)
    assert windows.units == windows[2].units == ("g", "mm/s")
    np.testing.assert_allclose(windows.data[:, :, 0], [[1, 1], [1, 1], [1 / 9.80665, 1000]])


def test_windows_warn_of_units_that_cannot_be_converted():
    with pytest.warns(UserWarning, match="'g'.*'V'"):
        windows = fl.Dataset(make_ramp(4, units=unit) for unit in ("g", "V")).windows(4)
    np.testing.assert_array_equal(*windows.data)
