"""How `--data` and `-p` reach a notebook's variables."""

import math
from pathlib import Path

import nbformat
import pytest
from IPython.core.inputtransformer2 import TransformerManager
from nbformat.v4 import new_code_cell, new_notebook

from faultlib.cli import main

RUN = ["run", "--notebooks", ".", "--out", "out"]


def write_notebook(*cells, name="1.ipynb"):
    """Write a notebook whose cells are sources of `parameters` cells, or cell objects."""
    cells = [
        new_code_cell(cell, metadata={"tags": ["parameters"]}) if isinstance(cell, str) else cell
        for cell in cells
    ]
    nbformat.write(new_notebook(cells=cells), name)


@pytest.fixture(autouse=True)
def change_to_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def namespaces(monkeypatch):
    """The variables of each notebook, which runs in this process and not in a kernel."""
    results = []

    def execute_cells(notebook, *_, **__):
        results.append({})
        for cell in notebook.cells:
            exec(TransformerManager().transform_cell(cell.source), results[-1])

    monkeypatch.setattr("faultlib.views.reports.runner.execute_notebook", execute_cells)
    monkeypatch.setattr("faultlib.views.reports.runner._render_notebook", lambda *_: "")
    monkeypatch.setattr("plotly.offline.get_plotlyjs", lambda: "")
    return results


@pytest.mark.parametrize(
    "source",
    [
        "x = 1  # x=2 is faster",
        "a = 'b=c#'; x = 1",
        "x: int | None = None",
        "x: int",
        "a = x = 1",
        "a, (x, *b) = 'c', (1, 2)",
        "a, x = range(2)",
        "x = (\n    1  # ==\n)",
        "x = dict(a=1)['a']",
        "if 1 == 1:\n    x = 1",
        "  x = 1\r\n  a = 2",
        "def f(x):\n    x = str(x)\nx = 1",
    ],
)
def test_value_reaches_any_form_of_assignment(namespaces, source):
    write_notebook(source)
    assert main([*RUN, "-p", "x", "5"]) == 0
    assert repr(namespaces[0]["x"]) == "5"


@pytest.mark.parametrize(
    ("declaration", "text", "expected"),
    [
        *[
            ("= 'a'", text, text)
            for text in ["007", "1e3", "true", "none", "[1, 2]", "", r"C:\new\"a'", "轴承 ü\n"]
        ],
        ("= f'{1}'", "2", "2"),
        (": str | None = None", "1e3", "1e3"),
        (": str | None = 'a'", "None", None),
        (": int | str = 1", "true", "true"),
        (": int | str = 'auto'", "5", 5),
        (": list[str] | str = []", "5", "5"),
        ("= Path('a')", "2024", Path("2024")),
        ("= 1", "007", 7),
        ("= 1", "1e3", 1000),
        ("= -1", "-7.5", -7.5),
        ("= 1", "none", None),
        ("= 1", '["wear"]', ["wear"]),
        ("= 0.5", "3", 3.0),
        ("= 0.5", "inf", math.inf),
        ("= False", "TRUE", True),
        ("= True", "0", False),
        ("= []", "[1, 2.0]", [1, 2.0]),
        ("= []", "[0, 1e999]", [0, math.inf]),
        (': "str | None" = None', "12", "12"),
        ("= []", r"['C:\\new', 'ü']", [r"C:\new", "ü"]),
        ("= {}", '{"a": [true, null]}', {"a": [True, None]}),
        ("= {}", "{1: (2, 3), (4,): {5}}", {1: (2, 3), (4,): {5}}),
        ("= (1, 2)", "(3, 4)", (3, 4)),
        ("= None", "1e3", 1000.0),
        ("= None", "false", False),
        ("= None", "'12'", "12"),
        *[("= None", text, text) for text in ["007", "3#a", "tcp://a:1", r"C:\new", "it's"]],
    ],
)
def test_value_has_declared_type(namespaces, declaration, text, expected):
    write_notebook(f"from pathlib import Path\nx {declaration}")
    assert main([*RUN, "-p", "x", text]) == 0
    assert repr(namespaces[0]["x"]) == repr(expected)


@pytest.mark.parametrize(
    ("source", "arguments", "culprit"),
    [
        *[
            (f"rate = {default}", ["-p", "rate", text], "rate")
            for default, text in [
                ("1", "fast"),
                ("1", "true"),
                ("0.5", "0,2"),
                ("False", "no"),
                ("False", "2"),
                ("[]", "5"),
                ("[]", r"['C:\new']"),
                ("None", "[D4, D24]"),
            ]
        ],
        ("rate = 1\nnyquist = rate / 2", ["-p", "rate", "2"], "rate"),
        ("rate = 1", ["-p", "rate", "2", "-p", "rate", "3"], "rate"),
        ("rate = 1", ["--data", "planetary"], "data"),
        ("a = 1\ndef f():\n    rate = 1", ["-p", "rate", "2"], "rate"),
        ("data = 'a'", ["--data", "planetary", "-p", "data", "flywheel"], "data"),
        ("data = 'a'", ["--data", "planetary", "--data", "flywheel"], "data"),
        ("data = 'a'", ["--data", ""], "data"),
        ("quick = False", ["--quick", "-p", "quick", "false"], "quick"),
        ("rate = = 1", [], "1.ipynb"),
        ("# rate = 1", [], "1.ipynb"),
    ],
)
def test_run_is_refused_before_it_writes(namespaces, capsys, source, arguments, culprit):
    write_notebook(source)
    assert main([*RUN, *arguments]) == 2
    assert culprit in capsys.readouterr().err
    assert not Path("out").exists()


def test_each_notebook_gets_its_own_type(namespaces):
    write_notebook("log = 'a.jsonl'; cache = 'a'; cells = None")
    write_notebook("log = False; cache = True; cells = 1; model = 1", name="2.ipynb")
    assert main([*RUN, "-p", "log", "true", "-p", "cells", "12", "-p", "model", "2"]) == 0
    values = [[variables[name] for name in ("log", "cache", "cells")] for variables in namespaces]
    assert values[0] == [str(Path("true").resolve()), "cache", str(Path("12").resolve())]
    assert values[1] == [True, True, 12]


def test_values_follow_each_parameters_cell_and_replace_earlier_injection(namespaces):
    earlier = new_code_cell("a = b = c = 9", metadata={"tags": ["injected-parameters"]})
    write_notebook("a = 1", "b = 1; c = a + 1", earlier)
    assert main([*RUN, "-p", "a", "5", "-p", "b", "7"]) == 0
    assert [namespaces[0][name] for name in "abc"] == [5, 7, 6]


def test_quick_without_parameter_is_reported_and_marks_no_smoke_test(namespaces, capsys):
    write_notebook("a = 1")
    assert main([*RUN, "--quick"]) == 0
    assert "'quick'" in capsys.readouterr().err
    assert "smoke test" not in Path("out/index.html").read_text("utf-8")


def test_kernel_receives_values_in_cell_with_magics():
    source = "%%capture\n%precision 3\n!echo a=1\ndata = 'flywheel'  # fs=1\nband = (1, 2)"
    write_notebook(source, new_code_cell("print(data, band, type(band).__name__)"))
    assert main([*RUN, "--data", "planetary", "-p", "band", "(3, 4)"]) == 0
    executed = nbformat.read("out/1.ipynb", 4)
    assert executed.cells[-1].outputs[0].text == "planetary (3, 4) tuple\n"
    assert executed.metadata.papermill.parameters == {"data": "planetary", "band": [3, 4]}
