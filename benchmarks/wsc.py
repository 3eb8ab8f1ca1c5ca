"""``fl.wsc`` against the same spectrum through ssqueezepy, ptwt and PyWavelets."""

import cProfile
import os
import pstats
import re
import subprocess
import sys
from functools import partial

import numpy as np
import ptwt
import pywt
import scipy.fft
import torch
from released import ROOT, extract_release
from timing import measure_median_seconds, measure_resources, print_heading, print_timing

import faultlib as fl
from faultlib import parallel

os.environ["SSQ_PARALLEL"] = "1"
import ssqueezepy

FS, MAX_CYCLIC_HZ, CYCLES = 12_000, 500, 6.0
CARRIER_HZ = np.geomspace(300, 5000, 100)
CASES = {
    "500 windows of 1,024": (500, 1024),
    "4 s": (1, 48_000),
    "4 s, prime length, 8 channels": (8, 48_017),
    "60 s, prime length": (1, 720_007),
}
CMOR = f"cmor{CYCLES**2 / (2 * np.pi**2):.6f}-1.0"
MORLET = ssqueezepy.Wavelet(("morlet", {"mu": CYCLES, "dtype": "float32"}))
# Each release is timed in a fresh process, as a user's script would be.
SCRIPT = """
import timeit, numpy as np, faultlib as fl
x = np.random.default_rng(0).standard_normal({shape}, dtype=np.float32)
call = lambda: fl.wsc(x, fs={fs}, carrier_hz={carriers}, max_cyclic_hz={top})
print(np.median(timeit.repeat(call, number=1, repeat=max(9, 5_000_000 // x.size))))
"""


def run_faultlib(x: np.ndarray) -> np.ndarray:
    return fl.wsc(x, fs=FS, carrier_hz=CARRIER_HZ, max_cyclic_hz=MAX_CYCLIC_HZ).values


def compute_cyclic_spectrum(coefficients: np.ndarray) -> np.ndarray:
    """The peers' last step, done as fast as scipy can on the same threads."""
    envelope = coefficients.real**2 + coefficients.imag**2
    n_cyclic = MAX_CYCLIC_HZ * envelope.shape[-1] // FS + 1
    return np.abs(scipy.fft.rfft(envelope, workers=torch.get_num_threads())[..., :n_cyclic])


def run_ssqueezepy(x: np.ndarray, padtype: str | None) -> np.ndarray:
    scales = (CYCLES * FS / (2 * np.pi * CARRIER_HZ))[::-1].astype(np.float32)
    spectra = [
        compute_cyclic_spectrum(ssqueezepy.cwt(rows, MORLET, scales=scales, padtype=padtype)[0])
        for rows in np.array_split(x, -(-len(x) // 20))
    ]
    return np.concatenate(spectra)[:, ::-1]


def run_pywt(x: np.ndarray) -> np.ndarray:
    return compute_cyclic_spectrum(pywt.cwt(x, FS / CARRIER_HZ, CMOR, method="fft")[0]).swapaxes(
        0, 1
    )


def run_ptwt(x: np.ndarray) -> np.ndarray:
    return compute_cyclic_spectrum(
        ptwt.cwt(torch.from_numpy(x), FS / CARRIER_HZ, CMOR)[0].numpy()
    ).swapaxes(0, 1)


def measure_fft_fraction(x: np.ndarray) -> float:
    """Return the fraction of the time that ``fl.wsc`` spends inside FFTs, on one thread."""
    profile = cProfile.Profile()
    threads, parallel.THREADS = parallel.THREADS, 1
    profile.runcall(lambda: [run_faultlib(x) for _ in range(5)])
    parallel.THREADS = threads
    stats = pstats.Stats(profile)
    fft_seconds = [
        row[2] for (_, _, name), row in stats.stats.items() if re.search(r"\.[rc]2c>", name)
    ]
    return sum(fft_seconds) / stats.total_tt


def compute_correlation(a: np.ndarray, b: np.ndarray) -> float:
    """Median over bands of the correlation along cyclic frequency; the peers scale bands freely."""
    pairs = zip(a[0, :, 1:], b[0, :, 1:], strict=True)
    return float(np.median([np.corrcoef(*pair)[0, 1] for pair in pairs]))


def main() -> None:
    print_heading(f"WSC, {len(CARRIER_HZ)} carriers, cyclic frequencies to {MAX_CYCLIC_HZ} Hz")
    for case, shape in CASES.items():
        x = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
        calls = {
            "fl.wsc": partial(run_faultlib, x),
            "ssqueezepy, unpadded": partial(run_ssqueezepy, x, None),
            "ssqueezepy, padded": partial(run_ssqueezepy, x, "reflect"),
            "ptwt.cwt": partial(run_ptwt, x),
            "pywt.cwt(method='fft')": partial(run_pywt, x),
        }
        seconds = measure_median_seconds(calls)
        print(f"{case}: {measure_fft_fraction(x):.0%} of fl.wsc's time is inside FFTs")
        for name, call in calls.items():
            with measure_resources() as run:
                spectrum = call()
            print(
                f"  {name:<24}{seconds[name] * 1e3:>10.1f} ms{run['mb']:>7.0f} MB"
                f"{seconds[name] / seconds['fl.wsc']:>8.1f}x"
                f"   correlation {compute_correlation(run_faultlib(x), spectrum):.4f}"
            )


def time_order_tracking() -> None:
    print_heading("In orders, from half to full speed, over the time at a steady speed")
    for seconds in (4, 60):
        x = np.random.default_rng(0).standard_normal(seconds * FS, dtype=np.float32)
        steady, run_up = (
            fl.Recording(x, FS, rpm=v) for v in (1350, np.linspace(900, 1800, len(x)))
        )
        spectrum = partial(fl.wsc, carrier_hz=CARRIER_HZ, max_cyclic_hz=MAX_CYCLIC_HZ)
        print_timing(
            f"{seconds} s", partial(spectrum, run_up, orders=True), partial(spectrum, steady)
        )


def time_in_subprocess(directory: object, shape: tuple[int, int]) -> float:
    """Time the ``fl.wsc`` that Python imports from ``directory``."""
    script = SCRIPT.format(shape=shape, fs=FS, carriers=CARRIER_HZ.tolist(), top=MAX_CYCLIC_HZ)
    return float(subprocess.check_output([sys.executable, "-c", script], cwd=str(directory)))


def compare_with_release() -> None:
    with extract_release() as release:
        if not release:
            return
        print_heading("Over the time of faultlib 0.1.0, which changed the allocator on import")
        for case, shape in CASES.items():
            ratios = [
                time_in_subprocess(ROOT, shape) / time_in_subprocess(release, shape)
                for _ in range(3)
            ]
            print(f"  {case:<32}{np.median(ratios):>6.2f}", flush=True)


if __name__ == "__main__":
    main()
    compare_with_release()
    time_order_tracking()
