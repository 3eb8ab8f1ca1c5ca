"""The first release, run from the project's history, for comparisons."""

import io
import pickle
import subprocess
import sys
import tarfile
import tempfile
from contextlib import contextmanager
from dataclasses import asdict
from pathlib import Path

COMMIT = "e42a41c"
ROOT = Path(__file__).parents[1]
# This script runs in a subprocess on the release's source. An InputError gives "refused".
_SERVER = """
import pickle, sys
import faultlib as fl
while sys.stdin.buffer.peek(1):
    x, fs, rpm, orders = pickle.load(sys.stdin.buffer)
    bearings = [fl.Bearing.from_orders(**each) for each in orders] or None
    try:
        label = fl.diagnose(fl.Recording(x, fs, rpm=rpm, bearing=bearings)).label
    except fl.InputError:
        label = "refused"
    print(label, flush=True)
"""


@contextmanager
def extract_release():
    """Yield a directory with the release's source, or None outside a git clone."""
    source = subprocess.run(["git", "archive", COMMIT, "faultlib"], cwd=ROOT, capture_output=True)
    if source.returncode:
        yield None
        return
    with tempfile.TemporaryDirectory() as directory:
        with tarfile.open(fileobj=io.BytesIO(source.stdout)) as archive:
            archive.extractall(directory, filter="data")
        yield directory


@contextmanager
def start_release_process():
    """Yield a function that returns the release's verdict, or None without its source."""
    with extract_release() as directory:
        if not directory:
            yield None
            return
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen([sys.executable, "-c", _SERVER], cwd=directory, **pipes) as server:

            def request_verdict(rec):
                orders = [asdict(bearing) for bearing in rec.bearings if bearing]
                pickle.dump((rec.data, rec.fs, rec.rpm, orders), server.stdin)
                server.stdin.flush()
                return server.stdout.readline().decode().strip()

            yield request_verdict
