import os
import stat

import pandas as pd
import pytest

import faultlib as fl
from faultlib.core.files import decode_text

TABLE = pd.DataFrame({"label": ["outer"]})


@pytest.mark.skipif(os.name != "posix", reason="only POSIX can fsync a directory")
def test_write_csv_syncs_file_before_rename_and_directory_after(tmp_path, monkeypatch):
    target, fsync_calls = tmp_path / "table.csv", []

    def fake_fsync(descriptor):
        fsync_calls.append((stat.S_ISDIR(os.fstat(descriptor).st_mode), target.exists()))

    monkeypatch.setattr(os, "fsync", fake_fsync)
    fl.write_csv(TABLE, target)
    assert fsync_calls == [(False, False), (True, True)]
    assert target.read_text("utf-8-sig").split() == ["label", "outer"]


def test_write_csv_keeps_old_file_if_fsync_fails(tmp_path, monkeypatch):
    def fake_fsync(descriptor):
        raise OSError("No space left on device")

    (tmp_path / "table.csv").write_bytes(b"old")
    monkeypatch.setattr(os, "fsync", fake_fsync)
    with pytest.raises(OSError, match="No space"):
        fl.write_csv(TABLE, tmp_path / "table.csv")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]


def test_write_csv_escapes_surrogates_and_formulas(tmp_path):
    fl.write_csv(
        pd.DataFrame({"file": ["L\udcfcfter.wav", "=1"]}, dtype=object), tmp_path / "a.csv"
    )
    assert (tmp_path / "a.csv").read_text("utf-8-sig").split() == [
        "file",
        r"L\udcfcfter.wav",
        "'=1",
    ]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "heading", ["°", "µ,²", "Lüfter (m/s²) €", "„a“;±;§", "# coding: koi8-r é"]
)
@pytest.mark.parametrize("row_count", [0, 1000])
def test_decode_text_detects_encoding_of_numeric_text(encoding, heading, row_count):
    numbers = "-0.5;+1e-3\r" * row_count
    for text in (heading + numbers, numbers + heading):
        assert decode_text(text.encode(encoding))[0] == text


def test_decode_text_keeps_numbers_in_other_code_page():
    assert decode_text("加速度、g\n0.5\n".encode("shift_jis"))[0].endswith("g\n0.5\n")
    assert decode_text(b"") == ("", "utf_8")
