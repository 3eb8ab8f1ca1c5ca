import html
import importlib.util
import io
import re
import shutil
from itertools import pairwise
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
from scipy.io import savemat

import faultlib as fl
from faultlib.cli import main

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
# 07 takes hours, and 08 is a template for a custom network.
RUN_NOTEBOOKS, CUSTOM_MODEL_NOTEBOOK = NOTEBOOKS[:6], NOTEBOOKS[7]
BROWSERS = ("chromium", "chromium-browser", "google-chrome")
DATA_REFERENCE = re.compile(r"dataset|survey =|survey\.|write_report")


def read_findings(path):
    """Return the stored fields of each `fl.finding` in an executed notebook."""
    outputs = [
        output for cell in nbformat.read(path, 4).cells for output in cell.get("outputs", [])
    ]
    metadata = [output.get("metadata", {}) for output in outputs]
    return [entry["faultlib_finding"] for entry in metadata if "faultlib_finding" in entry]


def copy_notebooks(tmp_path, *numbers):
    """Copy the notebooks with these numbers into a new directory, and return its path."""
    directory = tmp_path / "notebooks"
    directory.mkdir()
    for path in NOTEBOOKS:
        if int(path.name[:2]) in numbers:
            shutil.copy(path, directory)
    return str(directory)


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)
def test_notebook_has_no_outputs_short_cells_and_one_parameters_cell(path):
    cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
    assert not any(cell.outputs or cell.execution_count for cell in cells)
    assert [cell.metadata.get("tags") for cell in cells].count(["parameters"]) == 1
    for cell in cells[1:]:
        assert len(list(filter(None, cell.source.splitlines()))) <= 5
        assert path == CUSTOM_MODEL_NOTEBOOK or not re.search(
            r"\b(def|class|lambda|while)\b", cell.source
        )


def test_workbook_report_is_offline(report):
    pages = re.findall(r'href="(\d[^"]*\.html)"', (report / "index.html").read_text())
    assert pages == [f"{path.stem}.html" for path in RUN_NOTEBOOKS]
    for name in pages:
        page = (report / name).read_text(encoding="utf-8")
        assert "Plotly.newPlot" in page
        assert "simulated" in page
        assert '"showSendToCloud": false' in page
        assert not re.search(r'(src|href)="(https?:)?//', page)
        assert 'output_stderr"' not in page
        assert "jupyter.widget" not in (report / name).with_suffix(".ipynb").read_text("utf-8")
    assert not (report / "labels.jsonl").exists()
    # 05 reuses the fits of 03 and 04, and makes none of its own.
    newest = max(path.stat().st_mtime for path in (report / "cache").iterdir())
    assert newest <= (report / "04_relabeling.html").stat().st_mtime


def test_notebook_links_to_next_by_title():
    for path, next_path in pairwise(NOTEBOOKS):
        title = nbformat.read(next_path, 4).cells[0].source.splitlines()[0].removeprefix("# ")
        last = nbformat.read(path, 4).cells[-1].source
        assert last.startswith(f"Next: [{title}]({next_path.name})"), path.name


def test_index_lists_findings_of_every_chapter(report):
    index = html.unescape((report / "index.html").read_text("utf-8"))
    assert re.search("Data:</b> flywheel: 36 recordings.*simulated", index)
    for path in RUN_NOTEBOOKS:
        findings = read_findings(report / path.name)
        assert findings, path.name
        assert all(finding.text in index for finding in findings)


@pytest.mark.parametrize("stem", ["01_segmentation", "03_training", "05_tsne"])
def test_reference_case_shows_score_gap(report, stem):
    """Each of these findings compares a high score with a low one, and needs no training."""
    findings = read_findings(report / f"{stem}.ipynb")
    (reference_case,) = (finding for finding in findings if finding.name == "flywheel-varied")
    high, low = map(int, re.findall(r"(\d+)%", reference_case.text))
    assert high - low > 30


def test_tsne_notebook_runs_alone_on_cwru(tmp_path, data_home):
    arguments = ["--data", "cwru", "--quick", "-p", "per_class", "40"]
    assert (
        main(
            ["run", *arguments, "--notebooks", copy_notebooks(tmp_path, 5), "--out", str(tmp_path)]
        )
        == 0
    )
    findings = read_findings(tmp_path / "05_tsne.ipynb")
    simulated = {finding.name: finding.simulated for finding in findings}
    assert simulated == {"flywheel-varied": True, "cwru": False}


def test_custom_model_notebook_writes_table_and_figure(tmp_path):
    notebook = nbformat.read(CUSTOM_MODEL_NOTEBOOK, 4)
    can_export = any(map(shutil.which, BROWSERS)) and importlib.util.find_spec("kaleido")
    notebook.cells = [c for c in notebook.cells if can_export or "write_figure" not in c.source]
    # `faultlib run` skips the notebook under its original name.
    directory, out = Path(copy_notebooks(tmp_path)), tmp_path / "out"
    nbformat.write(notebook, directory / "09_mine.ipynb")
    parameters = {"steps": "3", "seeds": "1", "per_class": "20", "length": "512"}
    arguments = [word for name, value in parameters.items() for word in ("-p", name, value)]
    assert main(["run", "--notebooks", str(directory), "--out", str(out), *arguments]) == 0
    assert "fitted again" not in (out / "09_mine.html").read_text(encoding="utf-8")
    table = (out / "manuscript/table.tex").read_text(encoding="utf-8")
    assert all(word in table for word in ("WDCNN", "HB-SC-MCCNN", "bearing", "simulated"))
    if can_export:
        assert (out / "manuscript/comparison.pdf").read_bytes().startswith(b"%PDF")


def write_noise(name, sample_count, channels=("x",), **variables):
    rng = np.random.default_rng(list(name.encode()))
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    savemat(name, {channel: rng.standard_normal(sample_count) for channel in channels} | variables)


DIRECTORIES = {
    "unlabeled": {"a": (3000, "x", 8000), "b": (3501, "x", 16_000)},
    "one file": {"normal/a": (5000, "x", 8000)},
    "one class and an unlabeled file": {"inner/a": (9000, "x", 8000), "b": (9000, "y", 8000)},
    "tiny": {"normal/a": (40, "x", 8000), "inner/b": (700, "x", 8000)},
    "too tiny": {"normal/a": (40, "x", 8000)},
    "mixed": {
        "normal/a": (30_000, "xy", 8000),
        "normal/stub": (100, "x", 8000),
        "<b>worn/a": (4001, "xyz", 12_000),
        "<b>worn/b": (50_000, "q", 48_000),
        "temperature": (5000, "x", 1),
        "c": (9000, "yx", 8000),
    },
}


def uses_run_data(cell, path):
    """The other cells use reference cases, which the `report` fixture covers."""
    if path.name.startswith(("02", "06")):
        return bool(DATA_REFERENCE.search(cell.source))
    return "known-case" not in cell.metadata.get("tags", ())


@pytest.mark.parametrize("kind", DIRECTORIES)
def test_notebooks_run_or_stop_with_advice_on_any_directory(tmp_path, monkeypatch, kind):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("FAULTLIB_HEADLESS", "1")
    for name, (sample_count, channels, fs) in DIRECTORIES[kind].items():
        write_noise(f"mine/{name}.mat", sample_count, channels, fs=fs)
    stopped = []
    for path in RUN_NOTEBOOKS:
        cells = [cell for cell in nbformat.read(path, 4).cells if cell.cell_type == "code"]
        sources = [cell.source for cell in cells[1:] if uses_run_data(cell, path)]
        namespace = {"fl": fl}
        exec(cells[0].source, namespace)
        namespace.update(data="mine", quick=True, per_class=20)
        try:
            with pd.option_context("display.max_colwidth", 50, "display.max_rows", 60):
                exec("\n".join(sources), namespace)
        except fl.InputError as error:
            assert re.search("Fill the manifest|Supply longer", str(error))
            stopped.append(int(path.name[:2]))
    expected = {"unlabeled": [1, 3, 5], "too tiny": [1, 2, 3, 4, 5], "mixed": []}
    assert stopped == expected.get(kind, [1, 3, 5])
    assert len(pd.read_csv("diagnosis.csv")) == len(DIRECTORIES[kind])


def test_run_lists_unreadable_file_and_continues(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_noise("mine/<b>worn/a.mat", 9000, fs=8000)
    # A broken user kernel with the same name must not be used.
    Path("jupyter/kernels/python3").mkdir(parents=True)
    Path("jupyter/kernels/python3/kernel.json").write_text(
        '{"argv": ["false"], "language": "python"}'
    )
    monkeypatch.setenv("JUPYTER_PATH", str(tmp_path / "jupyter"))
    Path("mine/broken.wav").write_text("RIFF")
    assert main(["run", "--data", "mine", "--notebooks", copy_notebooks(tmp_path, 3, 6)]) == 3
    assert "could not read broken.wav" in capsys.readouterr().err
    (index,) = Path("runs").glob("*/index.html")
    assert re.search(r"diagnosis.csv.*broken.wav.*needs at least 2", index.read_text("utf-8"), re.S)
    assert not any("<b>worn" in page.read_text("utf-8") for page in index.parent.glob("*.html"))


def test_tables_prints_duration_estimate(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["tables", "--quick", "--out", "report"]) == 0
    assert re.search(r"Expect about \d+ minutes", capsys.readouterr().out)
    assert len(Path("report/table7.csv").read_text().splitlines()) == 1 + 7
    assert len(list(Path("runs/cells").glob("*.json"))) == 7 + 6 + 6 + 5


def test_failing_cell_sets_exit_status(tmp_path, capsys):
    arguments = [
        "--notebooks",
        copy_notebooks(tmp_path, 1),
        "--out",
        str(tmp_path),
        "-p",
        "length",
        "-5",
    ]
    assert main(["run", *arguments]) == 1
    assert re.search(r"01_segmentation\.ipynb failed.*InputError.*-5", capsys.readouterr().err)
    assert re.search("failed:", (tmp_path / "index.html").read_text())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["-p", "lenght", "9"], "'length'?"), (["--data", "nowhere"], "nowhere")],
)
def test_run_rejects_invalid_arguments_without_output(tmp_path, capsys, arguments, message):
    assert main(["run", "--out", str(tmp_path / "out"), *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_copied_notebooks_are_not_overwritten(tmp_path):
    assert main(["new", str(tmp_path)]) == 0
    path = tmp_path / NOTEBOOKS[0].name
    edited = path.read_text("utf-8").replace("From recordings", "My notes")
    path.write_text(edited, "utf-8")
    assert main(["new", str(tmp_path)]) == 2
    assert main(["run", "--out", str(tmp_path)]) == 2
    assert path.read_text("utf-8") == edited


def test_diagnose_escapes_unencodable_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.stdout", io.TextIOWrapper(io.BytesIO(), "cp1252"))
    write_noise("泵/a.mat", 9000, fs=8000)
    assert main(["diagnose", "泵", "--out", "报告"]) == 2
    assert "Diagnosis of 泵" in Path("报告/diagnosis.html").read_text(encoding="utf-8")
