import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

import faultlib as fl
from faultlib.datasets.load import PUBLIC_MANIFESTS
from faultlib.io.manifest import read_manifest


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Assign tests that share an expensive fixture to the same worker."""
    for item in items:
        fixtures = getattr(item, "fixturenames", ())
        group = next((name for name in ("report", "lab") if name in fixtures), item.path.stem)
        item.add_marker(pytest.mark.xdist_group(group))
        if "browser" in fixtures:
            item.add_marker(pytest.mark.browser)


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    """Fail any test that resolves a host other than the loopback address."""
    resolve = socket.getaddrinfo

    def resolve_loopback(host, *args, **kwargs):
        if host not in ("127.0.0.1", "localhost", None):
            raise RuntimeError(f"A test tried to reach {host}")
        return resolve(host, *args, **kwargs)

    monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback)
    monkeypatch.setenv("no_proxy", "*")


@pytest.fixture(scope="session", autouse=True)
def temporary_cache(tmp_path_factory):
    """Redirect the survey cache, so that no test reads or writes the user's."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("FAULTLIB_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="session")
def data_home():
    """The directory of the real recordings; the tests never download them."""
    home = Path(os.environ.get("FAULTLIB_DATA", "")).expanduser()
    for manifest in PUBLIC_MANIFESTS.values():
        files = [home / manifest.stem / row["file"] for row in read_manifest(manifest).values()]
        if "FAULTLIB_DATA" not in os.environ or not all(file.exists() for file in files):
            pytest.skip("needs the real recordings: set FAULTLIB_DATA (see data/README.md)")
    return home


@pytest.fixture(scope="session")
def cwru(data_home):
    return fl.load("cwru")


@pytest.fixture(scope="session")
def hit_sm(data_home):
    return fl.load("hit-sm")


@pytest.fixture(scope="session")
def flywheel():
    return fl.rigs.flywheel(n_bearings=3)


@pytest.fixture(scope="session")
def planetary():
    return fl.rigs.planetary(n_bearings=3)


@pytest.fixture(scope="session")
def report(tmp_path_factory):
    """The output directory of one `faultlib run --quick`."""
    directory = tmp_path_factory.mktemp("report")
    command = [Path(sys.executable).with_name("faultlib"), "run", "--quick", "--out", directory]
    subprocess.run([*command, "-p", "per_class", "60"], check=True)
    return directory
