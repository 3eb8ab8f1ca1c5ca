import hashlib
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import soundfile

import faultlib as fl
from faultlib.cli import main

ARCHIVE = ".faultlib-previous"
FS = 12_000
GEOMETRY = {"n_elements": 9, "element_diameter": 7.94, "pitch_diameter": 39.04}


def create_recording(seed, fault_amplitude=0.0):
    fault_hz = fl.Bearing(**GEOMETRY).fault_hz(1480)["outer"]
    impacts = fl.simulate.impacts(fault_hz=fault_hz, seconds=1, random_state=seed).data[0]
    samples = np.random.default_rng(seed).standard_normal(FS) + fault_amplitude * impacts
    return fl.Recording(samples, FS, rpm=1480)


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


@pytest.fixture
def data_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("FAULTLIB_CACHE", str(tmp_path / "cache"))
    (tmp_path / "mine").mkdir()
    names = ["=1+1.wav", "<img src=x>.wav", "cut.wav"]
    for seed, name in enumerate(names):
        soundfile.write(tmp_path / "mine" / name, create_recording(seed, seed).data.T / 20, FS)
    (tmp_path / "mine/cut.wav").write_bytes((tmp_path / "mine/cut.wav").read_bytes()[:9000])
    pd.DataFrame({"file": names, "rpm": 1480, **GEOMETRY}).to_csv(tmp_path / "mine/manifest.csv")
    return tmp_path / "mine"


def test_diagnose_writes_page_and_table_and_modifies_no_recording(data_directory, capsys):
    def hash_files():
        return {
            path: hashlib.sha256(path.read_bytes()).digest() for path in data_directory.iterdir()
        }

    before, out = hash_files(), data_directory.parent / "out"
    for _ in range(2):
        assert main(["diagnose", str(data_directory), "--out", str(out)]) == 3
    assert "could not read cut.wav" in capsys.readouterr().err
    assert sorted(path.name for path in out.iterdir()) == ["diagnosis.csv", "diagnosis.html"]
    table = pd.read_csv(out / "diagnosis.csv")
    assert table["recording"].tolist() == ["<img src=x>.wav", "'=1+1.wav", "cut.wav"]
    assert table["verdict"].tolist() == ["outer", "normal", "unreadable"]
    assert "9,000 bytes" in table["reason"].iloc[-1]
    assert "<img src=x>" not in (out / "diagnosis.html").read_text("utf-8")
    assert hash_files() == before


@pytest.mark.parametrize("name", ["diagnosis.csv", "diagnosis.html"])
def test_diagnose_keeps_user_file_with_conflicting_name(data_directory, name):
    (data_directory / name).write_text("mine")
    assert main(["diagnose", str(data_directory), "--out", str(data_directory)]) == 2
    assert (data_directory / name).read_text() == "mine"


@pytest.mark.parametrize(
    "arguments", [["nowhere"], ["mine", "--min-depth", "-1"], ["mine", "--typo"]]
)
def test_invalid_input_archives_previous_result(data_directory, monkeypatch, arguments):
    monkeypatch.chdir(data_directory.parent)
    out = Path("out")
    main(["diagnose", "mine", "--out", "out"])
    original_files = {path.name: path.read_bytes() for path in out.iterdir()}
    for _ in range(2):
        with pytest.raises(SystemExit, match="2"):
            sys.exit(main(["diagnose", *arguments, "--out", "out"]))
        assert list_names(out) == [ARCHIVE, "diagnosis.html"]
        assert " failed. " in (out / "diagnosis.html").read_text("utf-8")
        assert {
            path.name: path.read_bytes() for path in out.glob(f"{ARCHIVE}/*/*")
        } == original_files
    main(["diagnose", "mine", "--out", "out"])
    assert list_names(out) == sorted(original_files)


def test_diagnose_fails_if_no_recording_is_judged(data_directory, capsys):
    (data_directory / "manifest.csv").unlink()
    assert main(["diagnose", str(data_directory), "--out", str(data_directory)]) == 2
    assert re.search("No recording could be judged.*rpm", capsys.readouterr().err)
    assert "No recording could be judged" in (data_directory / "diagnosis.html").read_text("utf-8")


def test_diagnose_counts_model_prediction_as_judged(data_directory, tmp_path):
    (data_directory / "manifest.csv").unlink()
    windows = fl.Dataset([create_recording(0), create_recording(1, 5)]).windows(3000)
    model = fl.SpectrumClassifier().fit(windows, ["normal"] * 4 + ["outer"] * 4)
    model.save(tmp_path / "model")
    arguments = ["--model", str(tmp_path / "model"), "--out", str(tmp_path / "out")]
    assert main(["diagnose", str(data_directory), *arguments]) == 3


def test_fail_on_status_agrees_with_documented_grep_pattern(data_directory, capsys):
    table, arguments = (
        data_directory.parent / "out/diagnosis.csv",
        ["--out", str(data_directory.parent / "out")],
    )
    pattern = re.compile(",(inner|outer|ball|cage),0")
    assert main(["diagnose", str(data_directory), *arguments, "--fail-on", "fault"]) == 4
    assert "<img src=x>.wav: fault, outer race." in capsys.readouterr().out
    assert len(pattern.findall(table.read_text("utf-8"))) == 1

    healthy_file = str(data_directory / "=1+1.wav")
    assert (
        main(["diagnose", healthy_file, *arguments, "--rpm", "1480", "--fail-on", "unknown"]) == 0
    )
    assert not pattern.search(table.read_text("utf-8"))
    for condition, status in (("warning", 0), ("unknown", 4)):
        assert (
            main(["diagnose", healthy_file, *arguments, "--rpm", "60", "--fail-on", condition])
            == status
        )


def test_diagnose_prints_files_missing_from_manifest(data_directory, capsys):
    shutil.copy(data_directory / "=1+1.wav", data_directory / "new.wav")
    main(["diagnose", str(data_directory), "--out", str(data_directory.parent / "out")])
    assert re.search("new.wav.*not in the manifest", capsys.readouterr().out)


def test_path_argument_expands_tilde(tmp_path, monkeypatch):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert main(["new", "~/study"]) == 0
    assert (tmp_path / "home/study/01_segmentation.ipynb").is_file()


@pytest.fixture
def csv_path(tmp_path):
    """A CSV file without a sample rate, two directory levels below ``tmp_path``."""
    path = tmp_path / "inner" / "Monday" / "A.csv"
    path.parent.mkdir(parents=True)
    samples = np.random.default_rng(0).standard_normal((500, 2))
    np.savetxt(path, samples, delimiter=",", header="left,right", comments="")
    return path


def test_inspect_reports_missing_fs_and_accepts_flag(csv_path, capsys):
    assert main(["inspect", str(csv_path)]) == 2
    assert re.search("left.*right.*cannot be read", capsys.readouterr().out, re.S)
    assert main(["inspect", str(csv_path), "--fs", "25 600", "--time-column", "none"]) == 0
    assert capsys.readouterr().out == f"{fl.inspect(csv_path, 25_600, time_column='none')}\n"


def test_inspect_applies_each_manifest_row_unless_overridden(csv_path, tmp_path, capsys):
    rows = ["inner/Monday/A.csv,8000,left,0", r"inner\monday\a.csv,9000,right,1500"]
    (tmp_path / "manifest.csv").write_text("\n".join(["file,fs,channels,rpm", *rows]))
    (csv_path.parent / "manifest.csv").write_text("file,fs\nother.csv,100")
    (csv_path.parent.parent / "manifest.csv").write_text("file,fs\nother.csv,fast")
    assert main(["inspect", str(csv_path)]) == 0
    captured = capsys.readouterr()
    assert re.search("line 2.*8000 Hz.*line 3.*9000 Hz.*1500 rpm", captured.out, re.S)
    assert re.search("manifest.*fast", captured.err)
    assert main(["inspect", str(csv_path), "--fs", "7000"]) == 0
    assert re.findall(r"\d+ Hz", capsys.readouterr().out) == ["7000 Hz"] * 2


@pytest.mark.parametrize(
    ("arguments", "message"), [(["."], "not a file"), (["A.csv", "--fs", "x"], "fs")]
)
def test_inspect_rejects_invalid_input(csv_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(csv_path.parent)
    assert main(["inspect", *arguments]) == 2
    assert message in capsys.readouterr().err
