"""``import faultlib``, and ``fl.read`` against the bare call of each format's library."""

import csv
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import h5py
import nptdms
import numpy as np
import pandas as pd
import pymatreader
import pyuff
import soundfile
from scipy.io import savemat
from timing import measure_median_seconds, print_heading, print_timing

import faultlib as fl

FS = 25_600
SIZES = {"1 x 25,601": (1, 25_601), "1 x 2,560,021": (1, 2_560_021), "8 x 256,019": (8, 256_019)}


def time_imports() -> None:
    codes = {
        "numpy, scipy.signal and pandas": "import numpy, scipy.signal, pandas",
        "import faultlib": "import faultlib",
        "... and fl.load, which reads": "import faultlib as fl; fl.load",
        "... and fl.diagnose": "import faultlib as fl; fl.diagnose",
    }
    run = partial(subprocess.run, check=True)
    seconds = measure_median_seconds(
        {k: partial(run, [sys.executable, "-c", v]) for k, v in codes.items()}
    )
    for name, value in seconds.items():
        print(f"  {name:<52}{1e3 * value:>10.0f} ms{value / next(iter(seconds.values())):>8.2f}")


def write_mat73(path: Path, table: pd.DataFrame) -> None:
    with h5py.File(path, "w", userblock_size=512) as file:
        for name in table:
            variable = file.create_dataset(name, data=table[[name]].T)
            variable.attrs["MATLAB_class"] = np.bytes_("double")
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")


def write_tdms(path: Path, table: pd.DataFrame) -> None:
    with nptdms.TdmsWriter(path) as writer:
        properties = {"wf_increment": 1 / FS}
        writer.write_segment(
            [nptdms.ChannelObject("g", n, table[n].to_numpy(), properties) for n in table]
        )


def write_uff(path: Path, table: pd.DataFrame) -> None:
    common = {"type": 58, "func_type": 1, "binary": 0, "x": np.arange(len(table)) / FS}
    common |= dict.fromkeys(("rsp_dir", "ref_dir", "ref_node", "orddenom_spec_data_type"), 0)
    common |= {"abscissa_spacing": 1, "abscissa_spec_data_type": 17, "ordinate_spec_data_type": 12}
    sets = [common | {"rsp_node": i, "data": table[n].to_numpy()} for i, n in enumerate(table)]
    pyuff.UFF(str(path)).write_sets(sets, mode="overwrite")


def add_time_index(table: pd.DataFrame) -> pd.DataFrame:
    return table.set_axis(pd.Index(np.arange(len(table)) / FS, name="time"))


def write_timestamps(path: Path, table: pd.DataFrame) -> None:
    times = pd.Timestamp(2024, 3, 1) + pd.to_timedelta(np.arange(len(table)) / FS, "s")
    table.set_axis(times.rename("time")).to_csv(path, float_format="%.6f")


def write_quoted(path: Path, table: pd.DataFrame) -> None:
    add_time_index(table).to_csv(path, float_format="%.8f", quoting=csv.QUOTE_ALL)


# For each file: how it is written, and the bare call that reads it.
FORMATS = {
    "v5.mat": (lambda p, t: savemat(p, t.to_dict("series")), pymatreader.read_mat),
    "v73.mat": (write_mat73, pymatreader.read_mat),
    "a.tdms": (write_tdms, nptdms.TdmsFile.read),
    "a.uff": (write_uff, lambda p: pyuff.UFF(str(p)).read_sets()),
    "a.wav": (lambda p, t: soundfile.write(p, t / 8, FS, "PCM_24"), soundfile.read),
    "a.npy": (lambda p, t: np.save(p, t.to_numpy()), np.load),
    "a.npz": (lambda p, t: np.savez(p, **t), lambda p: dict(np.load(p))),
    "a.parquet": (lambda p, t: add_time_index(t).to_parquet(p), pd.read_parquet),
    "a.csv": (lambda p, t: add_time_index(t).to_csv(p, float_format="%.8f"), pd.read_csv),
    "semicolons.csv": (
        lambda p, t: t.to_csv(p, sep=";", decimal=",", float_format="%.6f", index=False),
        partial(pd.read_csv, sep=";", decimal=","),
    ),
    "timestamps.csv": (write_timestamps, partial(pd.read_csv, parse_dates=["time"])),
    "quoted.csv": (write_quoted, pd.read_csv),
}

if __name__ == "__main__":
    print_heading("Importing, with Python's start")
    time_imports()
    for size, (channels, samples) in SIZES.items():
        print_heading(f"fl.read, {size} samples")
        x = np.random.default_rng(0).standard_normal((channels, samples))
        table = pd.DataFrame({f"acc{i}": row for i, row in enumerate(x)})
        for name, (write, read_directly) in FORMATS.items():
            with tempfile.TemporaryDirectory() as directory:
                path = Path(directory, name)
                write(path, table)
                print_timing(name, partial(fl.read, path, FS), partial(read_directly, path))
