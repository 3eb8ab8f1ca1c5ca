import csv
import http.server
import shutil
import subprocess
import sys
import threading
from functools import partial

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import pytest

import faultlib as fl

SPECIAL_TEXTS = ["[a] 50% & $5_#", "*{x}^~\\input{y}", "<1|2> --x", "Δ ≥ 5 µm/s² → Lüfter\nneu"]
BROWSERS = ("chromium", "chromium-browser", "google-chrome")


def test_to_latex_formats_levels_numbers_and_notes():
    index = pd.MultiIndex.from_tuples([("D1", "a"), ("D1", "b")], names=["task", "model"])
    table = pd.DataFrame({"gain": [-0.126, np.nan], "n": [3, 4], "ok": [True, False]}, index)
    table.attrs["simulated"] = True
    text = fl.to_latex(table, digits=2, caption="5%", label="tab:gain_1")
    for line in (
        r"\caption{5\%}",
        r"\label{tab:gain_1}",
        r"\begin{tabular}{llrrl}",
        r"task & model & gain & n & ok \\",
        r"D1 & a & $-$0.13 & 3 & yes \\",
        r" & b & -- & 4 & no \\",
        r"{\footnotesize The data are simulated.\par}",
    ):
        assert line in text.splitlines()
    assert r"$<$0.001 \\" in fl.to_latex(pd.DataFrame({"p": [1e-9]}))
    with pytest.raises(fl.InputError, match="a}b"):
        fl.to_latex(table, label="a}b")


@pytest.mark.skipif(not (shutil.which("pdflatex") and shutil.which("pdftotext")), reason="no TeX")
def test_to_latex_escapes_special_characters(tmp_path):
    table = pd.DataFrame(
        {SPECIAL_TEXTS[0]: SPECIAL_TEXTS}, index=pd.Index(SPECIAL_TEXTS, name=SPECIAL_TEXTS[1])
    )
    fl.to_latex(table, tmp_path / "table.tex", caption=SPECIAL_TEXTS[1])
    (tmp_path / "paper.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs}\begin{document}\input{table}\end{document}"
    )
    run = partial(subprocess.run, cwd=tmp_path, check=True, capture_output=True, text=True)
    run(["pdflatex", "-interaction=nonstopmode", "paper.tex"])
    printed = run(["pdftotext", "paper.pdf", "-"]).stdout
    for text in ("[a] 50% &", r"\input{y}", "<1|2> --x"):
        assert text in printed


@pytest.mark.skipif(not any(map(shutil.which, BROWSERS)), reason="needs Chrome or Chromium")
def test_write_figure_writes_svg_without_network_requests(tmp_path):
    pytest.importorskip("kaleido")
    requests = []

    class RequestRecorder(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            requests.append(self.path)
            self.send_error(404)

    with http.server.HTTPServer(("127.0.0.1", 0), RequestRecorder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        figure = go.Figure(go.Scattergl(y=[1, 3, 2], mode="markers"), {"title": "$5 or $6"})
        figure.add_layout_image(source=f"http://127.0.0.1:{server.server_port}/logo.png")
        svg = fl.write_figure(figure, tmp_path / "new" / "a.svg", width=400).read_text()
        server.shutdown()
    assert requests == []
    assert svg.count('class="point"') == 3 and "$5 or $6" in svg and 'width="400"' in svg


def test_write_figure_rejects_unknown_format_and_missing_kaleido(tmp_path, monkeypatch):
    with pytest.raises(fl.InputError, match=r"choose one of '\.pdf', '\.svg'"):
        fl.write_figure(go.Figure(), tmp_path / "a.eps")
    monkeypatch.setitem(sys.modules, "kaleido", None)
    with pytest.raises(fl.InputError, match=r"pip install '\.\[figures\]'"):
        fl.write_figure(go.Figure(), tmp_path / "a.pdf")
    assert list(tmp_path.iterdir()) == []


def test_write_csv_escapes_formulas(tmp_path):
    fl.write_csv(pd.DataFrame({"=a": ["=1+1", "x"], "n": [-1.5, 2]}), tmp_path / "t.csv")
    with (tmp_path / "t.csv").open(encoding="utf-8-sig") as file:
        assert list(csv.reader(file)) == [["'=a", "n"], ["'=1+1", "-1.5"], ["x", "2.0"]]
