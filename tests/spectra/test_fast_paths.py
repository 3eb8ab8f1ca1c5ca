"""Threads, torch and FFT shortcuts must give the reference results. Timings are in benchmarks/."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from scipy import signal

import faultlib as fl
from faultlib.parallel import map_threaded


@pytest.fixture
def two_threads(monkeypatch):
    monkeypatch.setattr("faultlib.parallel.THREADS", 2)


def test_map_threaded_is_concurrent_ordered_and_reentrant(two_threads):
    barrier = threading.Barrier(2, timeout=30)

    def compute_row(i):
        if i < 2:
            barrier.wait()
        return map_threaded(lambda j: i * j, range(3), 1e9)

    assert map_threaded(compute_row, range(9), 1e9) == [[0, i, 2 * i] for i in range(9)]


@pytest.mark.parametrize("failing_item", [0, 1, 7])
def test_map_threaded_propagates_exception(two_threads, failing_item):
    with pytest.raises(ZeroDivisionError):
        map_threaded(lambda i: 1 / (i - failing_item), range(8), 1e9)


def test_results_are_independent_of_thread_count(tmp_path):
    code = """import sys, numpy as np, faultlib as fl
data = fl.rigs.planetary(n_bearings=1)
windows = data.windows(seconds=1, hop=4001)
model = fl.CyclicClassifier().fit(windows, windows.labels)
tiled = fl.Recording(np.tile(data[1].data, 4), 15_360, rpm=2100, bearing=data[1].bearing)
diagnosis = fl.diagnose(tiled)
assert diagnosis.label == data[1].label
scores = list(diagnosis.scores.values())
np.savez(sys.argv[1], fl.wsc(data[1]).values, model.predict_proba(windows), scores)"""
    for thread_count in ("1", "2"):
        command = [sys.executable, "-c", code, tmp_path / f"{thread_count}.npz"]
        # The BLAS thread count is fixed, so that only faultlib's own threads vary.
        variables = {"OMP_NUM_THREADS": thread_count, "OPENBLAS_NUM_THREADS": "1"}
        subprocess.run(command, env=os.environ | variables, check=True)
    with np.load(tmp_path / "1.npz") as serial, np.load(tmp_path / "2.npz") as threaded:
        assert len(serial) == 3
        for name in serial:
            np.testing.assert_array_equal(threaded[name], serial[name])


@pytest.mark.parametrize("wavelet", ["morlet", "cgau4"])
@pytest.mark.parametrize("shape", [(1, 6007), (37, 1024)])
def test_wsc_torch_backend_matches_numpy(wavelet, shape):
    x = np.random.default_rng(0).standard_normal(shape)
    expected = fl.wsc(x, fs=12e3, wavelet=wavelet, device="cpu")
    actual = fl.wsc(x, fs=12e3, wavelet=wavelet, device="cpu:0")
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-4 * expected.values.max())
    np.testing.assert_allclose(actual.power, expected.power, rtol=1e-4)


@pytest.mark.parametrize("sample_count", [9, 150, 10_007])
@pytest.mark.parametrize("factor", [2, 3, 4])
def test_fft_decimation_matches_polyphase_filter(sample_count, factor):
    x = 5 + np.random.default_rng(0).standard_normal((2, sample_count))
    recording = fl.Recording(x, 1000 * factor)
    taps = signal.firwin(100 * factor + 1, 0.95 / factor, window=("kaiser", 7.86))
    expected = signal.resample_poly(recording.data, 1, factor, axis=1, window=taps, padtype="mean")
    np.testing.assert_allclose(recording.resample(1000).data, expected, atol=1e-5)


@pytest.mark.parametrize("fs", [4000, 2560])
def test_resample_preserves_constant_channel(fs):
    assert np.ptp(fl.Recording(np.full(10_007, 0.3), fs).resample(1000).data) == 0


def test_diagnosis_imports_neither_torch_nor_scikit_learn(tmp_path):
    code = """import sys, faultlib as fl
assert "numpy" not in sys.modules
fl.write_report(fl.survey(fl.rigs.run_to_failure(count=3)))
fl.plot.spectrum(fl.wsc(fl.simulate.impacts()))
print({"torch", "sklearn"} & set(sys.modules))"""
    output = subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True)
    assert output.strip() == "set()"
