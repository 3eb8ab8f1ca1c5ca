"""The documentation's examples give the results that it states, and its links resolve."""

import re
from pathlib import Path

import numpy as np
import pytest

import faultlib as fl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "data/README.md", *sorted(ROOT.glob("docs/*.md"))]


def check_readme(data, model, test, **_):
    assert fl.diagnose(data[-1]).label == data[-1].label
    assert set(test.split.values()) == {"bearing"}
    assert fl.score(model, test).balanced_accuracy > 0.9


def check_api(spec, model, test, **_):
    assert spec.values.shape == (1, 100, 3001)
    assert set(model.predict(test, level=1)) == {"normal", "fault"}


def check_cyclicnet(parts, model, test, **_):
    assert parts.shape == (len(test), 1, 4)
    assert (fl.load_model("model.safetensors").predict(test) == model.predict(test)).all()


def check_diagnosis(rec, diagnosis, **_):
    assert diagnosis.parts == [rec.label]


def check_files(rec, **_):
    assert rec.rpm == pytest.approx(1500, rel=0.01)  # the mean of 20 to 30 Hz
    assert rec.data.shape == (1, 24_000)


def check_methods(last_second, **_):
    assert last_second.rpm == pytest.approx(1690, rel=0.01)


def check_models(features, linear, proba, train, **_):
    assert list(features) == list(linear.get_feature_names_out())
    assert proba.shape == (len(train), 6)
    np.testing.assert_allclose(proba.sum(axis=1), 1, rtol=1e-5)


def check_own_data(survey, **_):
    assert survey.table["verdict"].tolist() == ["outer"]
    assert Path("report/diagnosis.html").exists()


def check_own_network(loop, loaded, test, samples, **_):
    assert (loaded.predict(test) == loop.model.predict(test)).all()
    assert samples.shape == (32, 3, 2048)
    assert "WDCNN" in Path("unseen_bearing.tex").read_text()


def check_relabeling(loop, **_):
    assert len(loop.new_types) == 2


def check_review(model, **_):
    assert set(model.classes_) == {"normal", "inner", "outer", "ball", "spall"}


def check_transfer(**_):
    latex = Path("transfer.tex").read_text()
    assert all(text in latex for text in ("north", "south", "tab:sites", "simulated"))


def check_widgets(review, labels, **_):
    assert review.labels.tolist() == labels.tolist()


def check_workbook(results, **_):
    assert results["task"].tolist() == ["0 dB", "-10 dB"] * 2
    assert len(fl.read_cells("runs/cells")) == 4


# Each receives the variables that the page's examples define.
CHECKS = {
    "README.md": check_readme,
    "api.md": check_api,
    "cyclicnet.md": check_cyclicnet,
    "diagnosis.md": check_diagnosis,
    "files.md": check_files,
    "methods.md": check_methods,
    "models.md": check_models,
    "own-data.md": check_own_data,
    "own-network.md": check_own_network,
    "relabeling.md": check_relabeling,
    "review.md": check_review,
    "transfer.md": check_transfer,
    "widgets.md": check_widgets,
    "workbook.md": check_workbook,
}


def extract_examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.S)


@pytest.mark.parametrize("page", list(filter(extract_examples, PAGES)), ids=lambda page: page.name)
def test_examples_give_stated_results(page, tmp_path, monkeypatch, request):
    code = "\n".join(extract_examples(page))
    if re.search(r"cwru|hit-sm|fl\.evaluate", code):
        request.getfixturevalue("data_home")
    monkeypatch.chdir(tmp_path)
    namespace = {}
    exec(code, namespace)
    CHECKS[page.name](**namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_link_targets_exist(page):
    targets = re.findall(r"\]\((?!http)([^)#]+)", page.read_text(encoding="utf-8"))
    assert [target for target in targets if not (page.parent / target).exists()] == []
