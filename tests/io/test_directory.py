"""`fl.load` reads each file of a directory once, or reports it as omitted."""

import hashlib
import os
import tracemalloc
import zipfile
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
from scipy.io import wavfile

import faultlib as fl
from faultlib.cli import main
from tests.io.helpers import ACC, get_names, linux_only, write_recordings, write_text

# "Lüfter" in Latin-1, as Python decodes it on Linux, and as faultlib shows it.
LATIN_1_NAME, ESCAPED_NAME = "L\udcfcfter", r"L\udcfcfter"


def test_load_labels_by_subdirectory_without_manifest(tmp_path):
    for name in ("Normal/10", "Normal/9", "Damage/Inner/2024-03-01/a", "unlabeled/b", "c", ".d"):
        write_recordings(tmp_path, f"{name}.npz")
    for name in ("README.txt", "photo.jpg", "runs/1/07_paper_tables.ipynb", "runs/1/table7.csv"):
        write_text(tmp_path / name, "no recording")
    dataset = fl.load(tmp_path, rpm=900)
    assert [(recording.name, recording.label, recording.time) for recording in dataset] == [
        ("c.npz", None, None),
        ("Damage/Inner/2024-03-01/a.npz", "damage/inner", "2024-03-01 00:00:00"),
        ("Normal/9.npz", "normal", None),
        ("Normal/10.npz", "normal", None),
        ("unlabeled/b.npz", None, None),
    ]
    assert {recording.rpm for recording in dataset} == {900}
    assert get_names(fl.load(tmp_path / "c.npz")) == ["c.npz"]


@pytest.mark.parametrize(
    ("subdirectory", "label"),
    [("2024/03/01", None), ("inner/13-03-2024", "inner"), ("inner/1/2000", "inner/1/2000")],
)
def test_date_in_subdirectories_is_not_part_of_label(tmp_path, subdirectory, label):
    write_recordings(tmp_path, f"{subdirectory}/a.npz")
    assert fl.load(tmp_path)[0].label == label


def test_load_error_for_unknown_source_lists_built_in_sets():
    with pytest.raises(fl.InputError, match=r"'flywhel'.*'flywheel'"):
        fl.load("flywhel")


def test_load_rejects_several_manifests(tmp_path):
    write_recordings(tmp_path, "a.npz")
    pd.DataFrame({"file": ["a.npz"], "label": ["inner"]}).to_excel(tmp_path / "manifest.xlsx")
    write_text(tmp_path / "manifest.csv", "file\na.npz")
    with pytest.raises(fl.InputError, match=r"'manifest.csv', 'manifest.xlsx'"):
        fl.load(tmp_path)
    assert fl.load(tmp_path / "manifest.xlsx").classes == ["inner"]


def test_load_skips_unreadable_files_only_on_request_and_reports_them(tmp_path):
    write_recordings(tmp_path, "a.npz", "unlisted.npz")
    (tmp_path / "b.npz").touch()
    write_text(tmp_path / "manifest.csv", "file\na.npz\nb.npz\nc.npz")
    with pytest.raises(fl.InputError, match=r"(?s)b\.npz.*0 bytes.*c\.npz.*skip_unreadable="):
        fl.load(tmp_path)
    findings = fl.check(fl.load(tmp_path, skip_unreadable=True))
    assert findings[["recording", "check"]].to_numpy().tolist() == [
        ["b.npz", "unreadable"],
        ["c.npz", "unreadable"],
        ["unlisted.npz", "unlisted"],
    ]


def test_load_reads_recordings_with_documentation_names(tmp_path):
    names = ["Licence tests/a.npz", "readme_run.npz"]
    write_recordings(tmp_path, *names)
    write_text(tmp_path / "README.de.md", "Nur Text")
    dataset = fl.load(tmp_path)
    assert (get_names(dataset), dataset.omissions()) == (names, [])


@linux_only
def test_load_follows_symbolic_links_without_cycles_or_duplicates(tmp_path):
    names = ("plant/pump1/a.npz", "nas/pump2/a.npz", "nas/b.npz", "nas/other/a.npz")
    write_recordings(tmp_path, *names)
    targets = {
        "pump2": "../nas/pump2",
        "b.npz": "../nas/b.npz",
        "again": "pump1",
        "copy.npz": "pump1/a.npz",
        "pump3": "../unmounted",
        "self": "self",
        "up": "..",
        "../nas/pump2/up": "..",
    }
    for link, target in targets.items():
        (tmp_path / "plant" / link).symlink_to(target)
    dataset = fl.load(tmp_path / "plant")
    assert get_names(dataset) == ["b.npz", "pump1/a.npz", "pump2/a.npz"]
    assert set(dataset.skipped) == {"again", "copy.npz", "pump3", "self", "up", "pump2/up"}
    assert "pump1" in dataset.skipped["again"]
    assert "unmounted" in dataset.skipped["pump3"]


def test_load_skips_report_but_not_recordings_in_same_directory(tmp_path):
    write_recordings(tmp_path, "pump1/a.npz", "pump1/deeper/b.npz")
    main(["diagnose", str(tmp_path / "pump1"), "--out", str(tmp_path / "pump1")])
    dataset = fl.load(tmp_path)
    assert get_names(dataset) == ["pump1/a.npz", "pump1/deeper/b.npz"]
    assert set(dataset.skipped) == {"pump1/diagnosis.csv", "pump1/diagnosis.html"}


def test_load_reports_skipped_files_except_system_files(tmp_path, monkeypatch, caplog):
    write_recordings(tmp_path, "a.npz", "license-1.npz", ".b.npz", ".old/c.npz", "locked/d.npz")
    for name in (
        *("e.dxd", "manifest.ods", "env/pyvenv.cfg", "env/lib/f.txt"),
        *("README.txt", "LICENSE", ".DS_Store", "._a.npz", "Thumbs.db", ".git/HEAD"),
        *(f"photos/{i}.jpg" for i in range(30)),
    ):
        write_text(tmp_path / name)
    scandir = os.scandir

    def scan_unless_locked(path):
        if path.name == "locked":
            raise PermissionError(13, "Permission denied")
        return scandir(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scan_unless_locked)
        dataset = fl.load(tmp_path)
    assert get_names(dataset) == ["a.npz", "license-1.npz"]
    assert set(dataset.skipped) == {
        *(".b.npz", ".old", "locked", "e.dxd", "manifest.ods", "env"),
        "photos/0.jpg and 29 more *.jpg",
    }
    assert any("'locked'" in line and "Permission denied" in line for line in dataset.omissions())
    assert "7 skipped" in repr(dataset[:1])
    fl.prepare(dataset)
    assert caplog.messages == dataset.omissions()


def test_load_reads_listed_files_regardless_of_name(tmp_path):
    write_recordings(tmp_path, ".raw/a.npz", ".raw/b.npz", "export/c.npz")
    write_text(tmp_path / "d.log", "\n".join(map(str, ACC)))
    write_text(tmp_path / "export/labels.csv", "file,label\nc.npz,inner")
    write_text(tmp_path / "manifest.csv", "file,fs\n.raw/a.npz,\nd.log,1000")
    dataset = fl.load(tmp_path)
    assert get_names(dataset) == [".raw/a.npz", "d.log"]
    assert dataset.unlisted == [".raw/b.npz", "export/c.npz"]
    assert list(dataset.skipped) == ["export/labels.csv"]
    assert "'.raw/b.npz', 'export/c.npz'" in dataset.omissions()[0]
    assert fl.load(tmp_path, files=["d.log"]).omissions() == []


def test_load_uses_outermost_subdirectory_manifest(tmp_path):
    write_recordings(tmp_path, "pump/a.npz", "pump/new.npz", "pump/old/b.npz", "inner/c.npz")
    write_text(tmp_path / "pump/manifest.csv", "file,label,rpm\na.npz,normal,900\nold/b.npz,,")
    write_text(tmp_path / "pump/old/manifest.csv", "file,label\nb.npz,outer")
    dataset = fl.load(tmp_path)
    assert [(recording.name, recording.label, recording.rpm) for recording in dataset] == [
        ("pump/a.npz", "normal", 900),
        ("pump/old/b.npz", None, None),
        ("inner/c.npz", "inner", None),
    ]
    assert dataset.unlisted == ["pump/new.npz"]
    assert list(dataset.skipped) == ["pump/old/manifest.csv"]
    with pytest.raises(fl.InputError, match=r"pump.manifest\.csv"):
        fl.write_manifest(tmp_path)


@pytest.mark.parametrize("name", ["manifest.tsv", "manifest.txt", "labels.tsv", "labels.txt"])
def test_load_finds_tab_separated_manifest(tmp_path, name):
    write_recordings(tmp_path, "a.npz")
    write_text(tmp_path / name, "file\tlabel\na.npz\tinner\n", "utf-16")
    dataset = fl.load(tmp_path)
    assert (get_names(dataset), dataset.classes, dataset.omissions()) == (["a.npz"], ["inner"], [])


def test_text_with_file_heading_but_no_paths_is_not_manifest(tmp_path):
    write_recordings(tmp_path, "a.npz")
    write_text(tmp_path / "notes.txt", "Path, north side\nwas wet")
    dataset = fl.load(tmp_path, skip_unreadable=True)
    assert (get_names(dataset), list(dataset.unreadable)) == (["a.npz"], ["notes.txt"])


@linux_only
def test_load_escapes_non_utf8_audio_file_name(tmp_path):
    wavfile.write(tmp_path / f"{LATIN_1_NAME}.wav", 1000, ACC.astype(np.float32))
    assert get_names(fl.load(tmp_path)) == [f"{ESCAPED_NAME}.wav"]


@linux_only
def test_manifest_matches_names_across_case_encoding_and_separator(tmp_path):
    other_names = ["Gebla\u0308se.npz", "pump\\a.npz", "B.NPZ"]
    write_recordings(tmp_path, f"{LATIN_1_NAME}.npz", *other_names)
    text = "file\nLüfter.npz\nGebläse.npz\npump\\a.npz\nb.npz"
    write_text(tmp_path / "manifest.csv", text, "cp1252")
    dataset = fl.load(tmp_path)
    assert get_names(dataset) == [f"{ESCAPED_NAME}.npz", *other_names]
    assert dataset.omissions() == []


@linux_only
def test_non_utf8_names_are_escaped_in_report_and_manifest(tmp_path):
    directory = tmp_path / LATIN_1_NAME
    write_recordings(directory, f"{LATIN_1_NAME}/{LATIN_1_NAME}.npz")
    write_text(directory / f"{LATIN_1_NAME}.mat")
    write_text(directory / f"{LATIN_1_NAME}.jpg")
    for _ in ("without a manifest", "with a manifest"):
        dataset = fl.load(directory, skip_unreadable=True)
        assert (dataset.name, dataset.classes) == (ESCAPED_NAME, ["lüfter"])
        assert get_names(dataset) == [f"{ESCAPED_NAME}/{ESCAPED_NAME}.npz"]
        assert list(dataset.unreadable) == [f"{ESCAPED_NAME}.mat"]
        assert (list(dataset.skipped), dataset.unlisted) == ([f"{ESCAPED_NAME}.jpg"], [])
        page = fl.write_report(fl.survey(dataset), tmp_path / "report")
        assert f"{ESCAPED_NAME}.npz" in page.read_text()
        assert ESCAPED_NAME in page.with_suffix(".csv").read_text()
        fl.write_manifest(directory)
    assert len(fl.load(directory, files=get_names(dataset))) == 1


# --- Memory ---


def write_interleaved_segments(directory, segment_count):
    """List each second of two files at 4 kHz, in alternating rows. Return their samples."""
    samples = np.random.default_rng(0).standard_normal((2, segment_count, 4000), dtype="f")
    rows = ["file,fs,rpm,segment_start_s,segment_stop_s"]
    for start in range(segment_count):
        rows += [f"{name}.npz,4000,1500,{start},{start + 1}" for name in "ab"]
    write_text(directory / "manifest.csv", "\n".join(rows))
    for name, values in zip("ab", samples, strict=True):
        np.savez(directory / f"{name}.npz", x=values.ravel())
    return samples


def spy_on(monkeypatch, module, name):
    monkeypatch.setattr(module, name, spy := Mock(wraps=getattr(module, name)))
    return spy


def test_load_decodes_each_file_once_and_keeps_row_order(tmp_path, monkeypatch):
    samples = write_interleaved_segments(tmp_path, 40)
    decoder = spy_on(monkeypatch, zipfile, "ZipFile")
    tracemalloc.start()
    try:
        dataset = fl.load(tmp_path)
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert decoder.call_count == 2
    assert peak_bytes < 5 * samples.nbytes
    actual = [recording.data[0] for recording in dataset]
    np.testing.assert_array_equal(actual, samples.swapaxes(0, 1).reshape(80, -1))


def test_survey_decodes_and_hashes_each_file_once(tmp_path, monkeypatch):
    (directory := tmp_path / "data").mkdir()
    write_interleaved_segments(directory, 2)
    expected = fl.survey(fl.load(directory)).table
    decoder, hasher = (
        spy_on(monkeypatch, zipfile, "ZipFile"),
        spy_on(monkeypatch, hashlib, "file_digest"),
    )
    for run_count in (1, 2):
        pd.testing.assert_frame_equal(fl.survey(directory, cache=tmp_path / "c").table, expected)
        hashed = [call for call in hasher.call_args_list if call.args[0].name.endswith(".npz")]
        assert (decoder.call_count, len(hashed)) == (2, 2 * run_count)


@pytest.fixture
def memory_limit(monkeypatch):
    """Limit the memory to that of 50 signals like `ACC`."""
    monkeypatch.setattr("faultlib.core.runtime._MEMORY_LIMIT", 50 * 4 * len(ACC))


@pytest.mark.usefixtures("memory_limit")
def test_load_rejects_compressed_files_after_decoding_few(tmp_path, monkeypatch):
    for index in range(60):
        np.savez_compressed(tmp_path / f"{index}.npz", x=np.sign(ACC).astype("i2"))
    decoder = spy_on(monkeypatch, zipfile, "ZipFile")
    with pytest.raises(fl.InputError, match=r"60 files.*files="):
        fl.load(tmp_path, fs=1000, skip_unreadable=True)
    assert 0 < decoder.call_count < 5


@pytest.mark.usefixtures("memory_limit")
def test_load_counts_every_row_of_one_file(tmp_path):
    np.save(tmp_path / "a.npy", ACC)
    write_text(tmp_path / "manifest.csv", "file\n" + "a.npy\n" * 60)
    with pytest.raises(fl.InputError, match="files="):
        fl.load(tmp_path, fs=1000)


@pytest.mark.usefixtures("memory_limit")
def test_load_accepts_files_that_are_larger_than_their_samples(tmp_path):
    for index in range(20):
        np.savetxt(tmp_path / f"{index}.txt", ACC)
        wavfile.write(tmp_path / f"{index}.wav", 1000, (1000 * ACC).astype("i2"))
    assert len(fl.load(tmp_path, fs=1000)) == 40
