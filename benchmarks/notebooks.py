"""``faultlib run``, as ``make run`` calls it: each notebook's time, and the whole."""

import subprocess
import sys
import tempfile
from pathlib import Path

from timing import measure_resources, print_heading

if __name__ == "__main__":
    print_heading("faultlib run")
    with tempfile.TemporaryDirectory() as directory, measure_resources(children=True) as run:
        command = [Path(sys.executable).with_name("faultlib"), "run", "--out", directory]
        subprocess.run([*command, *sys.argv[1:]], check=True)
    print(f"In all {run['seconds']:.0f} s, and at most {run['mb']:.0f} MB")
