"""The files that `fl.write_report` writes, and those that it must leave intact."""

import json
import re
import shutil
from datetime import datetime
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

import faultlib as fl

FS = 12_000
REPORT_FILES = ["diagnosis.csv", "diagnosis.html"]
ARCHIVE = ".faultlib-previous"


def make_recording(seed, fault=0.0, **metadata):
    bearing = fl.rigs.PUMP_BEARING
    hz = bearing.fault_hz(1480)["outer"]
    impacts = fl.simulate.impacts(fault_hz=hz, seconds=1, random_state=seed).data[0]
    x = np.random.default_rng(seed).standard_normal(FS) + fault * impacts
    return fl.Recording(x, FS, rpm=1480, bearing=bearing, name=str(seed), **metadata)


def read_verdicts(directory):
    return pd.read_csv(directory / "diagnosis.csv")["verdict"].tolist()


def list_names(directory):
    return sorted(path.name for path in directory.iterdir())


def write_legacy_run(directory):
    """Write the files that version 0.1.0 left after `faultlib run` and `faultlib tables`."""
    directory.mkdir()
    for stem in ("index", "diagnosis", "06_diagnosis", "07_paper_tables"):
        (directory / f"{stem}.html").write_text('<meta name="generator" content="faultlib">first')
    for name in ("06_diagnosis.ipynb", "07_paper_tables.ipynb"):
        metadata = {"papermill": {"output_path": f"/elsewhere/{name}"}}
        (directory / name).write_text(json.dumps({"metadata": metadata}))
    for name in ("diagnosis.csv", "table7.csv", "leakage.csv", "weak_faults.csv", "plotly.min.js"):
        (directory / name).write_text("first")
    return directory


@pytest.fixture(scope="module")
def healthy():
    return fl.survey(fl.Dataset(make_recording(0), name="first"))


@pytest.fixture(scope="module")
def faulty():
    return fl.survey(fl.Dataset(make_recording(1, 5), name="second"))


def test_interrupted_report_leaves_no_files(tmp_path, monkeypatch, healthy):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        fl.write_report(healthy, tmp_path)
    assert list_names(tmp_path) == []


def test_page_states_time_and_source(tmp_path, healthy):
    before = datetime.now().astimezone().replace(microsecond=0)
    page = fl.write_report(healthy, tmp_path).read_text("utf-8")
    written = re.search(r"<time>(.*?)</time>[^<]*first \(1 recording\)", page)[1]
    assert before <= datetime.fromisoformat(written) <= datetime.now().astimezone()


def test_report_archives_legacy_run_and_keeps_user_files(tmp_path, faulty):
    directory = write_legacy_run(tmp_path / "report")
    legacy_files = list_names(directory)
    user_files = ["a.csv", "copy.html", "copy.ipynb", "labels.jsonl"]
    originals = ["table7.csv", *legacy_files[:2], "table7.csv"]
    for name, original in zip(user_files, originals, strict=True):
        shutil.copy(directory / original, directory / name)
    for _ in range(2):
        fl.write_report(faulty, directory)
    assert list_names(directory) == sorted([ARCHIVE, *REPORT_FILES, *user_files])
    assert [list_names(run) for run in (directory / ARCHIVE).iterdir()] == [legacy_files]
    assert read_verdicts(directory) == ["outer"]


def test_edited_table_is_not_overwritten(tmp_path, healthy, faulty):
    table = fl.write_report(healthy, tmp_path).with_suffix(".csv")
    table.write_text("edited")
    for _ in range(2):
        with pytest.raises(fl.InputError, match=r"diagnosis\.csv"):
            fl.write_report(faulty, tmp_path)
    assert table.read_text() == "edited"


@pytest.mark.parametrize("previous", ["report", "legacy run"])
def test_directory_is_consistent_and_reusable_after_kill_at_any_step(
    tmp_path, monkeypatch, healthy, faulty, previous
):
    monkeypatch.setattr("plotly.offline.get_plotlyjs", lambda: "")
    directory, states = tmp_path / "report", []
    if previous == "report":
        fl.write_report(healthy, directory)
    else:
        write_legacy_run(directory)
    old_contents = {path.name: path.read_bytes() for path in directory.iterdir()}

    def wrap_with_copy(operation):
        """A copy of the directory before `operation` is the state that a kill would leave."""

        def copy_and_call(*arguments, **keywords):
            states.append(shutil.copytree(directory, tmp_path / str(len(states))))
            return operation(*arguments, **keywords)

        return copy_and_call

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink", "mkdir"):
            patch.setattr(Path, name, wrap_with_copy(getattr(Path, name)))
        fl.write_report(faulty, directory)
    assert len(states) > 10
    for state in states:
        contents = {path.name: path.read_bytes() for path in state.glob("[!.]*")}
        assert len({old_contents.get(name) == content for name, content in contents.items()}) <= 1
        assert "diagnosis.csv" not in contents or "diagnosis.html" in contents
        fl.write_report(faulty, state)
        assert [name for name in list_names(state) if name[0] != "."] == REPORT_FILES


def test_locked_directory_is_rejected_and_unchanged(tmp_path, healthy, faulty):
    fl.write_report(healthy, tmp_path)
    with FileLock(tmp_path / ".faultlib.lock"):
        before = list_names(tmp_path)
        with pytest.raises(fl.InputError, match=tmp_path.name):
            fl.write_report(faulty, tmp_path)
        assert (list_names(tmp_path), read_verdicts(tmp_path)) == (before, ["normal"])


@pytest.mark.parametrize("is_readable", [True, False])
@pytest.mark.parametrize("previous", ["report", "legacy run"])
def test_locked_table_leaves_no_stale_page_and_is_replaced_once_closed(
    tmp_path, healthy, faulty, lock_file, previous, is_readable
):
    directory = tmp_path / "report"
    if previous == "report":
        fl.write_report(healthy, directory)
    else:
        write_legacy_run(directory)
    with lock_file(directory / "diagnosis.csv", is_readable=is_readable):
        for _ in range(2):
            with pytest.raises(fl.InputError, match=r"diagnosis\.csv.*another process"):
                fl.write_report(faulty, directory)
            assert [name for name in list_names(directory) if name[0] != "."] == REPORT_FILES
            page = (directory / "diagnosis.html").read_text("utf-8")
            assert re.search(r'name="notice".*diagnosis\.csv', page, re.S)
    fl.write_report(faulty, directory)
    assert read_verdicts(directory) == ["outer"]


def test_table_that_was_edited_while_locked_is_kept(tmp_path, healthy, lock_file):
    table = fl.write_report(healthy, tmp_path).with_suffix(".csv")
    with lock_file(table, is_readable=False), pytest.raises(fl.InputError):
        fl.write_report(healthy, tmp_path)
    table.write_text("edited")
    with pytest.raises(fl.InputError):
        fl.write_report(healthy, tmp_path)
    assert table.read_text() == "edited"


def test_table_still_belongs_to_run_after_failed_rewrite(tmp_path, healthy, lock_file):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAULTLIB_RUN_FOLDER", str(tmp_path.resolve()))
        fl.write_csv(pd.DataFrame([1]), tmp_path / "a.csv")
        with lock_file(tmp_path / "a.csv"), pytest.raises(PermissionError, match=r"a\.csv"):
            fl.write_csv(pd.DataFrame([2]), tmp_path / "a.csv")
    fl.write_report(healthy, tmp_path)
    assert list_names(tmp_path) == [ARCHIVE, *REPORT_FILES]


def test_registry_cannot_name_file_outside_directory(tmp_path, healthy):
    (tmp_path / "report").mkdir()
    (tmp_path / "user.csv").write_text("user data")
    registry = tmp_path / "report" / ".faultlib-files"
    registry.write_text('{"file": "../user.csv", "sha256": null}\n{"fi')
    fl.write_report(healthy, tmp_path / "report")
    assert (tmp_path / "user.csv").read_text() == "user data"
    assert not registry.exists()


def test_table_keeps_all_digits_of_time(tmp_path):
    hours = [12_345.125, 12_345.25]
    data = fl.Dataset(make_recording(seed, time=time) for seed, time in enumerate(hours))
    fl.write_report(fl.survey(data), tmp_path)
    assert sorted(pd.read_csv(tmp_path / "diagnosis.csv")["time"]) == hours
