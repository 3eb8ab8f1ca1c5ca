"""`faultlib diagnose` on a large directory: its memory, and its time again with 1% new files.

python benchmarks/survey.py [GB] [--seconds S] [--dir DIRECTORY] [--python]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from timing import measure_resources, print_heading

import faultlib as fl
from faultlib.datasets.rigs import PUMP_BEARING

FS, RPM, MACHINES = 51_200, 1480, 10


def write_files(directory: Path, indices: range, seconds: float) -> None:
    """Simulated snapshots of ten pumps in turn, the first of which has an outer-race fault."""
    hz = PUMP_BEARING.fault_hz(RPM)["outer"]
    fault = fl.simulate.impacts(fault_hz=hz, seconds=seconds, fs=FS).data[0]
    for index in indices:
        x = np.random.default_rng(index).standard_normal(len(fault), dtype=np.float32)
        np.save(directory / f"{index}.npy", x if index % MACHINES else x + fault)
    rows = {
        "file": [f"{index}.npy" for index in range(indices.stop)],
        "machine": [f"pump {index % MACHINES}" for index in range(indices.stop)],
        "time": [index // MACHINES for index in range(indices.stop)],
    }
    geometry = {"n_elements": 9, "element_diameter": 7.94, "pitch_diameter": 39.04}
    manifest = pd.DataFrame(rows).assign(fs=FS, rpm=RPM, units="m/s2", **geometry)
    manifest.to_csv(directory / "manifest.csv", index=False)


def time_command(title: str, root: Path, *, cache: bool = True) -> tuple[float, bytes]:
    """The command's seconds and its table. Its memory is that of all its processes together."""
    command = [Path(sys.executable).with_name("faultlib"), "diagnose", root / "data"]
    options = [] if cache else ["--no-cache"]
    with measure_resources(children=True) as run:
        subprocess.run(
            [*command, "--out", root / "out", *options],
            env=os.environ | {"FAULTLIB_CACHE": str(root / "cache")},
            check=True,
            stdout=subprocess.DEVNULL,
        )
    print(f"  {title:<52}{run['seconds']:>10.1f} s {run['mb']:>7.0f} MB", flush=True)
    return run["seconds"], (root / "out/diagnosis.csv").read_bytes()


def time_survey(title: str, root: Path, *, cache: bool = True) -> tuple[float, bytes]:
    """The seconds of `fl.survey` in this process, as in a notebook, and its table."""
    call = fl.survey  # which imports it
    start = time.perf_counter()
    table = call(root / "data", cache=root / "cache" if cache else False).table
    seconds = time.perf_counter() - start
    print(f"  {title:<52}{seconds:>10.1f} s", flush=True)
    return seconds, table.to_csv().encode()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gigabytes", type=float, nargs="?", default=1.0)
    parser.add_argument("--seconds", type=float, default=60.0, help="of each file")
    parser.add_argument(
        "--dir", help="a directory with enough free space; default: the temporary one"
    )
    parser.add_argument("--python", action="store_true", help="time fl.survey instead")
    arguments = parser.parse_args()
    count = max(round(arguments.gigabytes * 1e9 / (4 * FS * arguments.seconds)), 2)
    n_new = max(count // 100, 1)

    measure, name = (
        (time_survey, "fl.survey") if arguments.python else (time_command, "faultlib diagnose")
    )
    print_heading(f"{name} on {count:,} simulated files of {arguments.seconds:g} s at {FS} Hz")
    with tempfile.TemporaryDirectory(dir=arguments.dir) as directory:
        root = Path(directory)
        (root / "data").mkdir()
        write_files(root / "data", range(count), arguments.seconds)
        measure(f"{arguments.gigabytes:g} GB, for the first time", root)
        write_files(root / "data", range(count, count + n_new), arguments.seconds)
        cached_seconds, table = measure(f"again, with {n_new:,} more", root)
        uncached_seconds, expected = measure("the same without the cache", root, cache=False)
        cache_mb = sum(path.stat().st_size for path in (root / "cache").glob("*/*/*")) / 1e6
    same = "the same table" if table == expected else "ANOTHER TABLE"
    speedup = uncached_seconds / cached_seconds
    print(f"    {speedup:.1f} times as fast, with {same}; the cache takes {cache_mb:.0f} MB")
