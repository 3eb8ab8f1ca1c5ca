import hashlib
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.io import savemat

import faultlib as fl
from faultlib.cli import main
from faultlib.datasets.load import PUBLIC_MANIFESTS


@pytest.fixture
def server(tmp_path, monkeypatch):
    """Serve the public set "testrig" on loopback, until ``stop()`` is called."""
    served_directory = tmp_path / "served"
    served_directory.mkdir()
    http_server = ThreadingHTTPServer(
        ("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served_directory)
    )
    lines = ["file,label,fs,sha256,url"]
    for name in ("a.mat", "b.mat"):
        savemat(served_directory / name, {"x": np.sin(np.arange(100))})
        digest = hashlib.sha256((served_directory / name).read_bytes()).hexdigest()
        lines.append(f"{name},inner,100,{digest},http://127.0.0.1:{http_server.server_port}/{name}")
    (tmp_path / "testrig.csv").write_text("\n".join(lines))
    monkeypatch.setitem(PUBLIC_MANIFESTS, "testrig", tmp_path / "testrig.csv")
    monkeypatch.setenv("FAULTLIB_DATA", str(tmp_path / "home"))
    threading.Thread(target=http_server.serve_forever, args=(0.01,), daemon=True).start()

    def stop():
        http_server.shutdown()
        http_server.server_close()

    yield SimpleNamespace(stop=stop)
    stop()


def test_load_downloads_once_with_progress(server, capsys):
    assert len(fl.load("testrig")) == 2
    assert "2/2" in capsys.readouterr().err
    server.stop()
    assert len(fl.load("testrig")) == 2


def test_load_downloads_only_requested_files(server, tmp_path):
    fl.load("testrig", files=["b.mat"])
    assert [path.name for path in (tmp_path / "home/testrig").iterdir()] == ["b.mat"]


def test_download_has_permissions_of_any_new_file(server, tmp_path):
    fl.load("testrig")
    (tmp_path / "new").touch()
    assert (tmp_path / "home/testrig/a.mat").stat().st_mode == (tmp_path / "new").stat().st_mode


def test_download_error_names_directory_and_missing_files(server, tmp_path):
    server.stop()
    with pytest.raises(fl.InputError, match=r"home.testrig.*'a.mat', 'b.mat'"):
        fl.load("testrig")


def test_corrupt_download_is_discarded(server, tmp_path):
    (tmp_path / "served/a.mat").write_bytes(b"<html>moved</html>")
    with pytest.raises(fl.InputError, match="SHA256"):
        fl.load("testrig")
    assert not list((tmp_path / "home/testrig").iterdir())


def test_modified_local_file_is_reported_and_preserved(server, tmp_path):
    (tmp_path / "home/testrig").mkdir(parents=True)
    (tmp_path / "home/testrig/a.mat").write_bytes(b"mine")
    with pytest.raises(fl.InputError, match="SHA-256"):
        fl.load("testrig")
    assert (tmp_path / "home/testrig/a.mat").read_bytes() == b"mine"


def test_ambiguous_name_starts_no_download(server, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "testrig").mkdir()
    savemat("testrig/mine.mat", {"x": np.sin(np.arange(100)), "fs": 100})
    with pytest.raises(fl.InputError, match=r"\./testrig .*builtin:testrig"):
        fl.load("testrig")
    assert not (tmp_path / "home").exists()
    assert [recording.name for recording in fl.load("./testrig")] == ["mine.mat"]
    public = fl.load("builtin:testrig")
    assert (public.name, [recording.name for recording in public]) == (
        "testrig",
        ["a.mat", "b.mat"],
    )


def test_download_cache_does_not_make_name_ambiguous(server, tmp_path, monkeypatch):
    fl.load("testrig")
    monkeypatch.chdir(tmp_path / "home")
    assert fl.load("testrig").classes == ["inner"]


def test_cwru_has_48_khz_normal_recording_and_bearing_per_channel(cwru):
    healthy = cwru[0]
    assert (healthy.label, healthy.fs, healthy.channels) == ("normal", 48_000, ("DE", "FE"))
    assert [bearing.bpfo for bearing in healthy.bearings] == [3.5848, 3.0530]
    windows = cwru.windows(12_000)
    assert windows.fs == 12_000
    assert np.sum(windows.labels == "normal") == 5
    separation = fl.split(windows)[1].split
    assert separation.pop("normal") == "time"
    assert set(separation.values()) == {"bearing"}


def test_hit_sm_loads_with_varying_variable_names(hit_sm):
    assert hit_sm.classes == ["normal", "inner", "outer"]
    assert hit_sm.windows(51_200).shape == (105, 1, 51_200)


@pytest.mark.parametrize("create_path", [Path.mkdir, Path.touch])
def test_ambiguous_name_is_rejected_with_both_alternatives(
    create_path, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    create_path(Path("flywheel"))
    assert main(["diagnose", "flywheel", "--out", "report"]) == 2
    message = capsys.readouterr().err
    assert "./flywheel" in message
    assert "builtin:flywheel" in message
    for data in (fl.load("builtin:flywheel"), fl.load()):
        assert (data.name, data.simulated) == ("flywheel", True)


def test_report_directory_does_not_make_name_ambiguous(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fl.write_report(fl.survey(fl.Dataset(fl.simulate.impacts())), "flywheel")
    assert len(fl.load("flywheel")) == 36
    np.savez("flywheel/mine.npz", x=np.sin(np.arange(99)), fs=100)
    with pytest.raises(fl.InputError, match="builtin:flywheel"):
        fl.load("flywheel")
    assert [recording.name for recording in fl.load(Path("flywheel"))] == ["mine.npz"]


def test_load_rejects_unknown_built_in_name():
    with pytest.raises(fl.InputError, match=r"'flywhel'.*'flywheel'"):
        fl.load("builtin:flywhel")
