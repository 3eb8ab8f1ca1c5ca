"""Timing, memory measurement and peer processes for the benchmarks."""

import contextlib
import ctypes
import gc
import platform
import statistics
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil

PEER_PYTHON = Path(__file__).parents[1] / ".venv-peers/bin/python"


def measure_median_seconds(
    calls: dict[str, Callable[[], object]], rounds: int = 3
) -> dict[str, float]:
    """Warm up each call, then time them interleaved, so that background load affects all."""
    times: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds):
        for name, call in calls.items():
            elapsed = 0.0
            # A fast call repeats for 0.2 s, after a warm-up run that is not timed.
            if not times[name] or times[name][-1] < 0.2:
                call()
            while elapsed < 0.2:
                start = time.perf_counter()
                call()
                times[name].append(time.perf_counter() - start)
                elapsed += times[name][-1]
    return {name: statistics.median(values) for name, values in times.items()}


@contextlib.contextmanager
def measure_resources(*, children: bool = False) -> Iterator[dict[str, float]]:
    """Yield a dict that receives ``seconds`` and ``mb``, the peak increase of resident memory."""
    process, done = psutil.Process(), threading.Event()

    def get_resident_mb() -> float:
        with contextlib.suppress(psutil.Error):
            processes = process.children(recursive=True) if children else [process]
            return sum(member.memory_info().rss for member in processes) / 1e6
        return 0

    def sample_memory() -> None:
        while not done.wait(0.1 if children else 0.002):
            result["mb"] = max(result["mb"], get_resident_mb() - before)

    gc.collect()
    # Memory that the allocator has kept would hide what the call needs.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
    result, before = {"mb": 0.0}, get_resident_mb()
    sampler = threading.Thread(target=sample_memory)
    sampler.start()
    start = time.perf_counter()
    try:
        yield result
    finally:
        result["seconds"] = time.perf_counter() - start
        done.set()
        sampler.join()
        result["mb"] = max(result["mb"], get_resident_mb() - before)


def print_timing(
    name: str, call: Callable[[], object], peer: Callable[[], object] | None = None
) -> float:
    """Print a call's time and peak memory, and its time over a peer's. A slow call runs once."""
    with measure_resources() as first:
        call()
    seconds = {"own": first["seconds"]}
    if peer or first["seconds"] < 3:
        seconds = measure_median_seconds({"own": call, **({"peer": peer} if peer else {})})
    ratio = f"{seconds['own'] / seconds['peer']:>8.2f} of the bare call's time" if peer else ""
    print(f"  {name:<52}{1e3 * seconds['own']:>10.2f} ms{first['mb']:>7.0f} MB{ratio}", flush=True)
    return seconds["own"]


def run_peer(name: str, *arguments: object) -> list[float]:
    """Return the seconds that command ``name`` of peers.py prints. Arrays are passed as files."""
    if not PEER_PYTHON.exists():
        print(f"    no peer: {PEER_PYTHON} is missing; make bench sets it up")
        return []
    with tempfile.TemporaryDirectory() as directory:
        command_arguments = list(map(str, arguments))
        for i, argument in enumerate(arguments):
            if isinstance(argument, np.ndarray):
                command_arguments[i] = f"{directory}/{i}.npy"
                np.save(command_arguments[i], argument)
        command = [PEER_PYTHON, Path(__file__).with_name("peers.py"), name, *command_arguments]
        output = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
    return list(map(float, output.split()))


def print_heading(title: str) -> None:
    """Print ``title`` with the hardware and the library versions."""
    import torch

    print(
        f"\n{title} ({platform.machine()}, {torch.get_num_threads()} threads, "
        f"Python {platform.python_version()}, torch {torch.__version__})"
    )
