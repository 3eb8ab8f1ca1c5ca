"""Fixtures for browser tests: Chromium, and one JupyterLab server shared by all of them."""

import json
import os
import shutil
import subprocess
import sys
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.views.lab import TIMEOUT_S, LabDriver, wait_until

expect.set_options(timeout=1000 * TIMEOUT_S)


# Module scope: Playwright keeps an event loop running, which would interfere with other tests.
@pytest.fixture(scope="module")
def browser():
    path = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "chrome"))), None)
    if path is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs Chromium on the PATH")
    offline_flags = [
        "--disable-background-networking",
        "--disable-component-update",
        "--disable-quic",
    ]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=offline_flags)


@pytest.fixture
def page(browser):
    """A page that can reach only 127.0.0.1. ``page.blocked_urls`` lists its other requests."""
    page = browser.new_page(viewport={"width": 1280, "height": 2000})
    page.set_default_timeout(1000 * TIMEOUT_S)
    page.blocked_urls = []
    page.route(
        lambda url: url.startswith("http") and not url.startswith("http://127.0.0.1"),
        lambda route: (page.blocked_urls.append(route.request.url), route.abort()),
    )
    yield page
    page.close()


@pytest.fixture(scope="session")
def jupyter_server(tmp_path_factory):
    """The server's runtime information, with its ``url``, ``token`` and ``root_dir``."""
    root = tmp_path_factory.mktemp("jupyter")
    directories = {
        "JUPYTER_RUNTIME_DIR": str(root / "run"),
        "JUPYTER_CONFIG_DIR": str(root / "etc"),
    }
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--port=0"),
        f"--IdentityProvider.token={uuid.uuid4().hex}",
        "--LabApp.expose_app_in_browser=True",
        "--LabApp.extension_manager=readonly",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--ServerApp.tornado_settings={'page_config_data': {'buildCheck': False}}",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=root, env=os.environ | directories) as server:
        try:
            info_files = wait_until(
                lambda: [path for path in root.glob("run/jpserver-*.json") if path.stat().st_size]
            )
            yield json.loads(info_files[0].read_text())
        finally:
            server.terminate()


@pytest.fixture
def lab(page, jupyter_server, tmp_path):
    """JupyterLab in ``page``, with a separate directory, kernel and settings for this test."""
    lab = LabDriver(page, jupyter_server)
    yield lab
    page.screenshot(path=tmp_path / "screen.png")
    lab.close()


@pytest.fixture
def lock_file():
    """Return a context manager in which a file behaves as if it were open in a Windows program."""

    @contextmanager
    def lock(path, *, is_readable=True):
        def guard(operation):
            def call_unless_locked(*arguments, **keywords):
                paths = [argument for argument in arguments if isinstance(argument, Path)]
                if path.resolve() in map(Path.resolve, paths):
                    raise PermissionError(13, "The file is being used by another process")
                return operation(*arguments, **keywords)

            return call_unless_locked

        with pytest.MonkeyPatch.context() as patch:
            for name in ["replace", "rename", "unlink"] + ([] if is_readable else ["open"]):
                patch.setattr(Path, name, guard(getattr(Path, name)))
            yield

    return lock
