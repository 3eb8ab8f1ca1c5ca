import numpy as np

import faultlib as fl
from faultlib.relabel.segments import find_distinct_windows


def test_distinct_windows_count_each_channel_and_time_once():
    recording = fl.Recording(np.random.default_rng(0).standard_normal((2, 2000)), 1000)
    first, second = recording.pick(0), recording.pick(1)
    scaled_copy = fl.Recording(2 * first.data, 1000)
    windows = fl.Dataset([first, first.crop(1, 2), scaled_copy, second]).windows(500)
    assert windows.recording[find_distinct_windows(windows)].tolist() == [0] * 4 + [3] * 4
