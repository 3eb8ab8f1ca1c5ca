"""``fl.diagnose`` against openconmo's fast kurtogram, and a directory through the command."""

import copy
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import soundfile
from scipy.signal import iirpeak, lfilter
from timing import measure_resources, print_heading, print_timing, run_peer

import faultlib as fl
from faultlib.datasets.rigs import PUMP_BEARING
from faultlib.spectra.order_tracking import estimate_speed_trace

CASES = {
    "1 s at 12 kHz, prime length": (1, 12_007, 12_000),
    "10 s at 12 kHz": (1, 120_000, 12_000),
    "10 s at 12 kHz, prime length, 8 channels": (8, 120_011, 12_000),
    "1 minute at 51.2 kHz": (1, 3_072_000, 51_200),
    "10 minutes at 51.2 kHz, prime length": (1, 30_720_007, 51_200),
}


def simulate_signal(channels: int, samples: int, fs: float, seed: int = 0) -> np.ndarray:
    """Return white noise plus an outer-race fault."""
    hz = PUMP_BEARING.fault_hz(1480)["outer"]
    fault = fl.simulate.impacts(fault_hz=hz, fs=fs, seconds=1000 / hz).data[0]
    noise = np.random.default_rng(seed).standard_normal((channels, samples), dtype=np.float32)
    return noise + np.resize(fault, samples) * np.float32(seed % 3 / 2)


def diagnose_copy(rec: fl.Recording) -> fl.Diagnosis:
    """Diagnose a copy, so that the previous call's speed trace is not reused."""
    return fl.diagnose(copy.copy(rec))


def time_varying_speed(seconds: int, fs: int) -> None:
    time = np.arange(seconds * fs) / fs
    noise = np.random.default_rng(0).standard_normal(len(time), dtype=np.float32)

    def simulate_recording(rpm: np.ndarray, stated: float | np.ndarray) -> fl.Recording:
        passes = np.floor(np.cumsum(rpm) / 60 / fs * PUMP_BEARING.bpfo)
        fault = lfilter(*iirpeak(3000, 10, fs=fs), np.diff(passes, prepend=0))
        return fl.Recording(noise + fault / fault.std(), fs, rpm=stated, bearing=PUMP_BEARING)

    steady, oscillating = (
        np.full(len(time), 1480.0),
        1480 * (1 + 0.25 * np.sin(2 * np.pi * time / 5)),
    )
    rec = simulate_recording(steady, 1480)
    print_timing("steady", partial(diagnose_copy, rec))
    print_timing(
        "of which the check for a varying speed", partial(estimate_speed_trace, rec.data, fs, 1480)
    )
    print_timing(
        "25% each way, with a trace",
        partial(diagnose_copy, simulate_recording(oscillating, oscillating)),
    )
    print_timing(
        "25% each way, only the mean", partial(diagnose_copy, simulate_recording(oscillating, 1480))
    )


def time_command(count: int, fs: int, suffix: str) -> None:
    x = simulate_signal(1, count * fs, fs, seed=1).reshape(count, fs) / 20
    with tempfile.TemporaryDirectory() as directory:
        names = [f"{i}.{suffix}" for i in range(count)]
        for name, row in zip(names, x, strict=True):
            if suffix == "wav":
                soundfile.write(Path(directory, name), row, fs)
            else:
                Path(directory, name).write_text("\n".join(map("{:.5f}".format, row.tolist())))
        columns = {"n_elements": 9, "element_diameter": 7.94, "pitch_diameter": 39.04, "units": "g"}
        columns |= {"fs": fs, "rpm": 1480, "machine": "pump", "time": range(count)}
        pd.DataFrame({"file": names, **columns}).to_csv(Path(directory, "manifest.csv"))
        command = [Path(sys.executable).with_name("faultlib"), "diagnose", directory]
        with measure_resources(children=True) as run:
            subprocess.run(
                [*command, "--out", Path(directory, "out")], check=True, capture_output=True
            )
        size = Path(directory, "out/diagnosis.html").stat().st_size / 1e6
    name = f"{count:,} {suffix} files of 1 s at {fs} Hz"
    print(f"  {name:<52}{run['seconds']:>10.1f} s {run['mb']:>7.0f} MB; the page has {size:.1f} MB")


if __name__ == "__main__":
    print_heading("fl.diagnose")
    for name, (channels, samples, fs) in CASES.items():
        rec = fl.Recording(
            simulate_signal(channels, samples, fs, 1), fs, rpm=1480, bearing=PUMP_BEARING
        )
        seconds = print_timing(name, partial(diagnose_copy, rec))
        # Its default kurtogram refuses a signal as short as the first.
        if 20_000 < samples < 10**7 and (peer := run_peer("kurtogram", rec.data, fs)):
            print(f"    openconmo's kurtogram and envelope: {peer[0] / seconds:.1f} times as long")
    print_heading("fl.diagnose on 10 s at 12 kHz, by how the speed is known")
    time_varying_speed(10, 12_000)
    print_heading("The same on 10 minutes at 51.2 kHz")
    time_varying_speed(600, 51_200)
    print_heading("faultlib diagnose DIRECTORY, with a trend")
    time_command(10, 12_000, "wav")
    time_command(1000, 12_000, "csv")
    time_command(1000, 51_200, "wav")
