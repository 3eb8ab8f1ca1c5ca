"""`faultlib run` on tiny notebooks: the output directory, kernel lifetime and exit status."""

import asyncio
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import nbformat
import numpy as np
import psutil
import pytest
from playwright.sync_api import expect

import faultlib as fl
from faultlib.cli import main

requires_posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals and sockets")
ARCHIVE = ".faultlib-previous"
FS = 12_000
RUN = ["run", "--notebooks", "notebooks", "--out", "out"]
COMMAND = [sys.executable, "-c", "import sys; from faultlib.cli import main; sys.exit(main())"]
DIAGNOSE = "import faultlib as fl; fl.write_report(fl.survey(fl.load(data)))"
WORKERS = """
import faultlib as fl, joblib, pandas, time
fl.write_csv(pandas.DataFrame({"a": [1]}), "early.csv")
def work(i):
    open(f"../worker{i}", "w").close()
    time.sleep(600)
joblib.Parallel(2)(joblib.delayed(work)(i) for i in range(2))
"""


@pytest.fixture(autouse=True)
def change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_notebook(name, *sources):
    cells = [nbformat.v4.new_code_cell(source) for source in ('data = "flywheel"', *sources)]
    cells[0].metadata.tags = ["parameters"]
    kernel = {"name": "python3", "display_name": "Python 3", "language": "python"}
    path = Path("notebooks", f"{name}.ipynb")
    path.parent.mkdir(exist_ok=True)
    text = nbformat.writes(nbformat.v4.new_notebook(cells=cells, metadata={"kernelspec": kernel}))
    path.write_text(text, "utf-8")
    return path


def create_recording():
    return fl.Recording(np.random.default_rng(0).standard_normal(FS), FS, rpm=1480)


def write_recording(directory="mine", name="a.npz"):
    Path(directory).mkdir(exist_ok=True)
    np.savez(Path(directory, name), x=create_recording().data[0], fs=FS)
    return directory


def list_names(directory):
    return sorted(path.name for path in Path(directory).iterdir())


def list_visible(directory="out"):
    return [name for name in list_names(directory) if not name.startswith(".")]


def wait_until(predicate, timeout_seconds=120):
    deadline = time.monotonic() + timeout_seconds
    while not predicate():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.2)


def read_output(name):
    return Path("out", name).read_text("utf-8")


def test_run_archives_previous_run_and_keeps_user_files():
    write_recording("out")
    # b.csv represents a file that a data logger or the user saves while the notebook runs.
    other_process = (
        "import subprocess, sys; subprocess.run([sys.executable, '-c', 'open(\"b.csv\", \"w\")'])"
    )
    tables = 'for n in (1, 2): fl.write_csv(fl.load("a.npz").table, f"t{n}.csv")'
    write_notebook("1", DIAGNOSE, tables, other_process)
    assert main([*RUN, "--data", "out"]) == 0
    assert "No recording could be judged" in read_output("index.html")
    for name in ("index.html", "1.html"):
        assert f"</time> from {Path('out').resolve()}." in read_output(name)
    Path("notebooks/1.ipynb").unlink()
    Path("out/t1.csv").write_text("edited")

    write_notebook("2", "1 / 0")
    assert main(RUN) == 1
    user_files = ["a.npz", "b.csv", "t1.csv"]
    assert list_visible() == sorted(
        ["2.html", "2.ipynb", "index.html", "plotly.min.js", *user_files]
    )
    assert "diagnosis" not in read_output("index.html")
    assert "</time> from flywheel." in read_output("2.html")
    assert "flywheel, simulated" in read_output("index.html")
    (archived_run,) = Path("out", ARCHIVE).iterdir()
    assert {"1.html", "diagnosis.csv", "t2.csv"} < set(list_names(archived_run))
    assert main(["run", "--notebooks", "out", "--out", "out"]) == 2
    assert "2.ipynb" in list_visible()

    assert main([*RUN, "-p", "typo", "1"]) == 2
    assert list_visible() == sorted(["index.html", *user_files])
    assert re.search("failed. No notebook has a parameter.*typo", read_output("index.html"))
    fl.write_report(fl.survey(create_recording()), "out")
    assert list_visible() == sorted(["diagnosis.csv", "diagnosis.html", *user_files])


def append_markdown(path, *sources):
    content = nbformat.read(path, 4)
    content.cells += [nbformat.v4.new_markdown_cell(source) for source in sources]
    nbformat.write(content, path)


def test_index_lists_escaped_findings_and_links_point_to_pages():
    source = "fl.finding(f'<b>{6 * 7}</b> *windows*.', fl.load(data))"
    first = write_notebook("1", "import faultlib as fl", source, "fl.prepare(data, classes=99)")
    append_markdown(first, "Never reached.", "Next: [two](2%20b.ipynb), or [nine](9.ipynb).")
    write_notebook("2 b", "1")
    assert main(RUN) == 0
    for name in ("index.html", "1.html"):
        assert "&lt;b&gt;42&lt;/b&gt; *windows*. (Simulated data.)" in read_output(name)
    assert re.search("flywheel: 36 recordings.*simulated", read_output("index.html"))
    assert '<a href="2%20b.html">two</a>' in read_output("1.html")
    assert not re.search('Never reached|href="9', read_output("1.html"))
    assert "(2%20b.ipynb)" in read_output("1.ipynb")


def test_index_distinguishes_reference_case_from_run_data():
    reference_case = "fl.finding('Known.', fl.rigs.planetary(n_bearings=1))"
    write_notebook("1", "import faultlib as fl", reference_case)
    assert main([*RUN, "--data", write_recording()]) == 0
    assert f"<b>Data:</b> {Path('mine').resolve()}." in read_output("index.html")
    assert re.search("known case.*planetary: 4 recordings", read_output("index.html"))


def test_archive_is_kept_until_a_run_succeeds():
    for source, status, archive_count in [("1", 0, 0), ("1 / 0", 1, 1), ("1", 0, 0)]:
        write_notebook("1", source)
        assert main(RUN) == status
        assert len(list(Path("out").glob(f"{ARCHIVE}/*/1.html"))) == archive_count


@pytest.mark.parametrize(
    "name", ["index.html", "plotly.min.js", "07_paper_tables.html", "table7.csv"]
)
def test_run_rejects_name_conflict_with_user_file(capsys, name):
    Path("out").mkdir()
    Path("out", name).write_text("mine")
    assert main(["tables", "--out", "out"]) == 2
    assert str(Path("out", name)) in capsys.readouterr().err
    assert (list_names("out"), read_output(name)) == ([name], "mine")


@requires_posix
@pytest.mark.parametrize("name", ["SIGTERM", "SIGINT", "SIGKILL"])
def test_signal_terminates_kernel_and_workers(name):
    survey = fl.survey(create_recording())
    fl.write_report(survey, "out")
    write_notebook("1", WORKERS)
    run = psutil.Popen([*COMMAND, *RUN], stderr=subprocess.PIPE, text=True)
    try:
        wait_until(lambda: len(list(Path().glob("worker*"))) == 2)
        child_pids = [process.pid for process in run.children(recursive=True)]
        run.send_signal(signal.Signals[name])
        stderr = run.communicate(timeout=90)[1]
    finally:
        if run.poll() is None:
            run.terminate()
    assert len(child_pids) >= 3
    wait_until(lambda: not any(map(is_running, child_pids)))
    if name != "SIGKILL":
        assert run.returncode == 128 + signal.Signals[name]
        assert "Traceback" not in stderr
        assert stderr.endswith("faultlib: interrupted\n")
    assert re.search("(has not finished|did not finish).*not run", read_output("index.html"), re.S)
    assert list_visible() == ["early.csv", "index.html", "plotly.min.js"]
    fl.write_report(survey, "out")
    assert list_visible() == ["diagnosis.csv", "diagnosis.html"]


def test_run_locks_output_directory_and_publishes_each_finished_notebook():
    write_notebook("1", "1")
    diagnose = [*COMMAND, "diagnose", "flywheel", "--out", "../out"]
    write_notebook(
        "2",
        "import os, subprocess",
        "assert os.path.exists('1.html') and '1.html' in open('index.html').read()",
        # The variables of this run would mark the command as a part of it.
        "env = {k: v for k, v in os.environ.items() if not k.startswith('FAULTLIB_RUN')}",
        f"assert subprocess.run({diagnose!r}, env=env).returncode == 2",
    )
    assert main(RUN) == 0
    pages = ["1.html", "1.ipynb", "2.html", "2.ipynb", "index.html", "plotly.min.js"]
    assert list_names("out") == [".faultlib-files", *pages]


def test_relative_paths_refer_to_output_directory_in_every_run():
    Path("input.txt").write_text("x")
    append = "open('kept/log.txt', 'a').write(open('../input.txt').read())"
    write_notebook("1", "import os; os.makedirs('kept', exist_ok=True)", append)
    for _ in range(2):
        assert main(RUN) == 0
    assert read_output("kept/log.txt") == "xx"


def test_locked_table_of_notebook_leaves_only_a_failure_notice(capsys, lock_file):
    write_table = "import faultlib as fl, pandas; fl.write_csv(pandas.DataFrame([1]), 'a.csv')"
    write_notebook("1", write_table)
    assert main(RUN) == 0
    with lock_file(Path("out", "a.csv")):
        assert main(RUN) == 2
    assert "a.csv" in capsys.readouterr().err
    assert list_visible() == ["a.csv", "index.html"]
    assert re.search("failed.*a.csv", read_output("index.html"))
    write_notebook("1", "1")
    assert main(RUN) == 0
    assert "a.csv" not in list_visible()


@requires_posix
@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_report_files_follow_umask(umask):
    write_notebook(
        "1", "import faultlib as fl, pandas; fl.write_csv(pandas.DataFrame(), 'a/b.csv')"
    )
    previous_umask = os.umask(umask)
    try:
        assert main(["run", "--notebooks", "notebooks"]) == 0
    finally:
        os.umask(previous_umask)
    modes = {(path.is_dir(), path.stat().st_mode & 0o777) for path in Path("runs").rglob("*")}
    assert modes == {(True, 0o777 & ~umask), (False, 0o666 & ~umask)}


def test_kernel_client_gets_selector_event_loop_on_windows(monkeypatch):
    loops = []

    def create_selector_loop():
        loops.append(asyncio.SelectorEventLoop())
        return loops[-1]

    windows = SimpleNamespace(platform="win32", version_info=sys.version_info)
    policy = SimpleNamespace(new_event_loop=create_selector_loop)
    monkeypatch.setattr("jupyter_core.utils.sys", windows)
    monkeypatch.setattr(asyncio, "WindowsSelectorEventLoopPolicy", lambda: policy, raising=False)
    write_notebook("1", "1")
    assert main(RUN) == 0
    assert [loop.is_closed() for loop in loops] == [True]


def test_kernel_ends_with_killed_run_although_its_parent_id_is_constant():
    # On Windows, os.getppid() keeps returning the id of a parent that has ended.
    source = """
import os, pathlib, time
os.getppid = lambda pid=os.getppid(): pid
pathlib.Path("pid.part").write_text(str(os.getpid()))
os.replace("pid.part", "pid")
time.sleep(120)
"""
    write_notebook("1", source)
    with subprocess.Popen([*COMMAND, *RUN]) as run:
        try:
            wait_until(Path("out", "pid").exists)
        finally:
            run.kill()
    wait_until(lambda: not is_running(int(read_output("pid"))), timeout_seconds=30)


def test_user_file_created_during_run_is_not_overwritten():
    write_notebook("1", "open('1.ipynb', 'w').write('mine')")
    assert main(RUN) == 2
    assert list_names("out") == [".faultlib-files", "1.ipynb", "index.html", "plotly.min.js"]
    assert read_output("1.ipynb") == "mine"
    assert "did not finish" in read_output("index.html")


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_dead_kernel_fails_only_its_notebook(capsys):
    worker = "subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(600)'])"
    start = f"import pathlib, subprocess, sys; pathlib.Path('pid').write_text(str({worker}.pid))"
    write_notebook("1", start, "print('so' + ' far')", "import os; os._exit(1)")
    write_notebook("2", "import sys; sys.exit(1)")
    assert main(RUN) == 1
    assert re.search(r"1.ipynb failed.*died.*2.ipynb failed", capsys.readouterr().err, re.S)
    assert "so far" in read_output("1.html")
    assert os.name != "posix" or not is_running(int(read_output("pid")))


@requires_posix
def test_kernel_socket_is_private_with_long_tmpdir(tmp_path, monkeypatch):
    long_directory = tmp_path / ("t" * 120)
    long_directory.mkdir()
    monkeypatch.setenv("TMPDIR", str(long_directory))
    monkeypatch.setattr("tempfile.tempdir", None)
    source = """
import ipykernel, os
connection = ipykernel.get_connection_info(unpack=True)
assert connection["transport"] == "ipc"
assert os.stat(os.path.dirname(connection["ip"])).st_mode & 0o077 == 0
"""
    write_notebook("1", source)
    assert main(RUN) == 0


@pytest.mark.skipif(sys.platform != "linux", reason="other systems refuse such names")
def test_run_accepts_non_utf8_names_with_braces():
    name = os.fsdecode(b"L\xfcfter {1}")
    write_recording(name, f"{name}.npz")
    write_notebook(f"1 {name}", DIAGNOSE, "print(data); data")
    shutil.move("notebooks", f"{name} notebooks")
    out = Path(f"{name} out")
    arguments = ["--data", name, "--notebooks", f"{name} notebooks", "--out", str(out)]
    for _ in range(2):
        assert main(["run", *arguments]) == 0
    assert "1%20L%FCfter%20%7B1%7D.html" in (out / "index.html").read_text("utf-8")
    assert main(["diagnose", name, "--out", str(out)]) == 2
    assert list_visible(out) == ["diagnosis.csv", "diagnosis.html"]
    assert main(["manifest", name]) == 0


@pytest.mark.parametrize("data", [[], ["--data", "flywheel"]])
def test_built_in_name_is_not_shadowed_by_output_subdirectory(data):
    Path("out").mkdir()
    write_recording("out/flywheel")
    write_notebook("1", "import faultlib as fl; assert fl.load(data).simulated")
    assert main([*RUN, *data]) == 0


def test_run_rejects_name_of_both_built_in_set_and_directory(capsys):
    write_recording("flywheel")
    write_notebook("1", "import faultlib as fl; assert not fl.load(data).simulated")
    assert main([*RUN, "--data", "flywheel"]) == 2
    assert re.search(r"\./flywheel.*builtin:flywheel", capsys.readouterr().err)
    assert main([*RUN, "--data", "./flywheel"]) == 0


def test_prepare_raises_in_script_with_too_few_classes():
    with pytest.raises(fl.InputError, match="2 labelled classes"):
        fl.prepare(write_recording(), classes=2)


@pytest.mark.parametrize("runner", ["faultlib", "papermill"])
def test_prepare_stops_notebook_without_failure(runner):
    path = write_notebook("1", "import faultlib as fl; fl.prepare(data, classes=2); 1 / 0", "1 / 0")
    if runner == "faultlib":
        assert main([*RUN, "--data", write_recording()]) == 0
        assert "This notebook ends here" in read_output("index.html")
        assert "SystemExit" not in read_output("1.html") + read_output("1.ipynb")
        executed = nbformat.read("out/1.ipynb", 4)
    else:
        arguments = [path, "1.ipynb", "-p", "data", write_recording()]
        subprocess.run([sys.executable, "-m", "papermill", *arguments], check=True)
        executed = nbformat.read("1.ipynb", 4)
    assert "needs at least 2 labelled classes" in executed.cells[2].outputs[0].text
    assert executed.cells[3].outputs == []


@pytest.mark.browser
def test_prepare_stops_jupyterlab_run_all_without_error_output(lab):
    write_recording(lab.directory / "mine")
    source = 'import faultlib as fl\nfl.plot.spectra(fl.load("mine")).show()\n'
    source += 'fl.finding("<b>$1</b> or *$2*")\n'
    lab.open_notebook(source + 'dataset = fl.prepare("mine", classes=2)\ncontinued = True')
    message = lab.page.get_by_text("This notebook ends here")
    expect(message).to_be_visible()
    expect(lab.page.locator(".jp-OutputArea p")).to_have_text("<b>$1</b> or *$2*")
    lab.page.evaluate(
        "jupyterapp.shell.currentWidget.model.sharedModel"
        ".addCell({cell_type: 'code', source: 'continued = True'})"
    )
    lab.run_all_cells()
    expect(lab.page.get_by_text("[2]:")).to_be_visible()
    expect(message).to_be_visible()
    expect(lab.page.locator('[data-mime-type="application/vnd.jupyter.stderr"]')).to_have_count(0)
    assert not lab.evaluate("'continued' in dir()")
    expect(lab.page.locator("mjx-container")).to_have_count(0)
