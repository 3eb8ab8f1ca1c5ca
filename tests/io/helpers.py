"""Test signals, and functions that write them in each file format."""

import sys
import warnings

import nptdms
import numpy as np
import pandas as pd
import pytest
import pyuff
from scipy.io import savemat

import faultlib as fl

FS = 2000
TIME = np.arange(2 * FS) / FS
ACC, OTHER_ACC = np.random.default_rng(0).standard_normal((2, len(TIME))).round(5)
# A file name for each format that `write_columns` supports.
TABLE_FILES = ("a.csv", "a.mat", "a.npz", "a.parquet", "a.tdms")
NOON = np.datetime64("2024-03-01T12:00:00", "us")

linux_only = pytest.mark.skipif(
    sys.platform != "linux", reason="needs symbolic links and file names that are not UTF-8"
)


def write_columns(path, columns):
    """Write in the format of the suffix. For TDMS, a column may be (values, properties)."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".csv":
        series = {name: pd.Series(values) for name, values in columns.items()}
        pd.DataFrame(series).to_csv(path, index=False)
    elif path.suffix == ".parquet":
        pd.DataFrame(columns).to_parquet(path)
    elif path.suffix == ".mat":
        savemat(path, columns)
    elif path.suffix == ".npz":
        np.savez(path, **columns)
    else:
        write_tdms(path, [columns])
    return path


def write_text(path, text="", encoding="utf-8"):
    """Write ``text`` without translating its line endings."""
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def write_recordings(directory, *names, **variables):
    """Write an NPZ file with one signal and ``fs=1000`` for each name, whatever its suffix."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        with (directory / name).open("wb") as file:
            np.savez(file, x=ACC[:1000], **({"fs": 1000} | variables))


def write_tdms(path, segments):
    with nptdms.TdmsWriter(path) as writer:
        for segment in segments:
            channels = [
                nptdms.ChannelObject("g", name, *(data if isinstance(data, tuple) else (data, {})))
                for name, data in segment.items()
            ]
            writer.write_segment(channels)
    return path


def create_tdms_segments(start_seconds):
    """Split `ACC` into equal segments that start ``start_seconds`` after `NOON`."""
    return [
        {"a": (block, {"wf_increment": 1 / FS, "wf_start_time": NOON + int(1e6 * start)})}
        for block, start in zip(np.split(ACC, len(start_seconds)), start_seconds, strict=True)
    ]


def create_uff_data_set(abscissa, **fields):
    return {
        **{"type": 58, "func_type": 1, "binary": 0, "x": abscissa, "data": ACC[: len(abscissa)]},
        **{"rsp_dir": 3, "rsp_node": 1, "ref_dir": 0, "ref_node": 0, "abscissa_spacing": 1},
        **{"abscissa_spec_data_type": 17, "ordinate_spec_data_type": 12},
        **{"orddenom_spec_data_type": 0, **fields},
    }


def write_uff(path, abscissa, **fields):
    pyuff.UFF(str(path)).write_sets([create_uff_data_set(abscissa, **fields)], mode="overwrite")
    return path


def read_with_notes(path, *arguments, **keywords):
    """Call `fl.read` and allow notes. Elsewhere their warnings are errors under pytest."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", category=UserWarning)
        return fl.read(path, *arguments, **keywords)


def read_expecting_note(check, pattern, path, *arguments, **keywords):
    """Call `fl.read`, and assert that ``check`` is its only note and warns with ``pattern``."""
    with pytest.warns(UserWarning, match=pattern):
        recording = fl.read(path, *arguments, **keywords)
    assert list(recording.notes) == [check]
    return recording


def get_names(dataset):
    return [recording.name for recording in dataset]
