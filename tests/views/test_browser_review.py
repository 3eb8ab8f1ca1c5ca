"""The stepper and the t-SNE explorer in JupyterLab, at a laptop's viewport size."""

import json
import os
import signal

import numpy as np
import pytest
from playwright.sync_api import expect

import faultlib as fl
from tests.relabel.helpers import (
    BEARING,
    simulate_recording,
)
from tests.views.lab import LabDriver, wait_until

pytestmark = pytest.mark.browser

LAPTOP_VIEWPORT = {"width": 1366, "height": 768}
STEPPER_SOURCE = """import faultlib as fl
windows = fl.rigs.flywheel(n_bearings=1).windows(4096)
labels = fl.hide_labels(windows, missing=["wear", "cage rubbing"])
review = fl.Review(fl.SpectrumClassifier(), windows, labels, log={log!r})
fl.stepper(review)"""
DIRECTORY_SOURCE = f"""import faultlib as fl
data = fl.load("recordings", fs=12_000, rpm=1800, bearing=fl.Bearing.from_orders(**{vars(BEARING)}))
review = fl.Review(fl.CyclicNet(), data.windows(seconds=1), None, log="labels.jsonl")
fl.stepper(review)"""
LARGE_LIST_SOURCE = """import numpy as np, faultlib as fl
noise = np.random.default_rng(0).standard_normal((3000, 256))
data = fl.Dataset(fl.Recording(x, 1000, name=f"<i>{i}.wav") for i, x in enumerate(noise))
review = fl.Review(fl.SpectrumClassifier(), data.windows(256), ["normal"] + [None] * 2999)
fl.stepper(review)"""
EXPLORER_SOURCE = """import faultlib as fl
train, test = fl.split(fl.rigs.flywheel(n_bearings=2).windows(4096))
review = fl.Review(fl.SpectrumClassifier(), train, train.labels, log="labels.jsonl")
explorer = fl.explore_embedding({"spectrum": review.model}, train, test, review=review)
explorer"""


@pytest.fixture(autouse=True)
def set_laptop_viewport(page):
    page.set_viewport_size(LAPTOP_VIEWPORT)


def get_button(lab, name):
    return lab.page.locator(".jp-OutputArea").get_by_role("button", name=name, exact=True)


def wait_for_text(lab, text):
    """Wait until the widget displays `text` and accepts input."""
    expect(lab.page.locator(".jp-OutputArea").get_by_text(text).first).to_be_visible()
    expect(lab.page.locator(".fl-busy")).to_have_count(0)


def select_type(lab, label):
    lab.page.locator(f".fl-types [data-label='{label}']").click()
    wait_for_text(lab, f"{label}: ")


def get_row(lab, name):
    return lab.page.get_by_role("row").filter(has=lab.page.get_by_title(name, exact=True))


def read_log_actions(lab):
    log_path = lab.directory / "labels.jsonl"
    lines = log_path.read_text().splitlines() if log_path.exists() else []
    return [json.loads(line)["action"] for line in lines]


def assert_fits_viewport(lab):
    expect(lab.page.locator(".js-plotly-plot .cartesianlayer")).to_have_count(2)
    output = lab.page.locator(".jp-OutputArea-output:has(.fl-review)")
    output.evaluate("output => output.scrollIntoView()")
    expect(output).to_be_in_viewport(ratio=0.995)


def test_stepper_debounces_double_click_and_restores_state(lab, page):
    lab.open_notebook(STEPPER_SOURCE.format(log="labels.jsonl"))
    # The kernel may reply before or after the second click.
    get_button(lab, "Step").dblclick()
    wait_for_text(lab, "Step 1.")
    assert_fits_viewport(lab)
    select_type(lab, "new type 1")
    page.get_by_label("Name", exact=True).fill("normal")
    get_button(lab, "Rename or merge").dblclick(delay=200)
    wait_for_text(lab, "Merged 'new type 1' into 'normal'")
    select_type(lab, "new type 2")
    get_button(lab, "Reject").dblclick()
    wait_for_text(lab, "Rejected 'new type 2'")
    get_button(lab, "Back").dblclick(delay=200)
    wait_for_text(lab, "Undone: Rejected 'new type 2'")
    assert read_log_actions(lab) == ["step", "rename", "reject", "undo"]

    row_texts = page.get_by_role("row").all_text_contents()
    lab.reload_page()
    wait_for_text(lab, "Step 1.")
    expect(page.get_by_role("row")).to_have_text(row_texts)
    expect(page.locator(".annotation-text", has_text="Typical of")).to_be_visible()

    os.kill(lab.evaluate("__import__('os').getpid()"), signal.SIGKILL)
    page.locator(".jp-Dialog").get_by_role("button", name="Ok").click()
    assert lab.evaluate("'review' in globals()") is False
    page.reload()
    lab.run_all_cells()
    wait_for_text(lab, "Last in the log: Merged")
    lab.click_button("Back")
    wait_for_text(lab, "Undone: Merged")
    assert lab.errors == []


def test_stepper_reports_conflict_with_second_kernel(lab, browser, jupyter_server):
    source = STEPPER_SOURCE.format(log=str(lab.directory / "labels.jsonl"))
    lab.open_notebook(source)
    lab.click_button("Step")
    wait_for_text(lab, "Step 1.")
    with browser.new_page(viewport=LAPTOP_VIEWPORT) as page:
        page.set_default_timeout(120_000)
        other = LabDriver(page, jupyter_server)
        other.open_notebook(source)
        select_type(other, "new type 1")
        page.get_by_label("Name", exact=True).fill("theirs")
        page.keyboard.press("Enter")
        wait_for_text(other, "Renamed 'new type 1' to 'theirs'")
        other.close()
    select_type(lab, "new type 1")
    lab.click_button("Reject")
    wait_for_text(lab, "Another kernel has changed 'new type 1'")
    expect(lab.page.get_by_role("row").filter(has_text="theirs")).to_have_count(1)
    assert (read_log_actions(lab), lab.errors, other.errors) == (["step", "rename"], [], [])


def test_unlabeled_directory_is_labeled_exported_and_trained_on(lab, page):
    (lab.directory / "recordings").mkdir()
    parts = {"a": None, "b": None, "c": "inner", "d": "inner", "e": "outer", "f": "outer"}
    for seed, (name, part) in enumerate(parts.items()):
        recording = simulate_recording(None, part=part, resonance_hz=3000 if part else 0, seed=seed)
        np.save(lab.directory / f"recordings/{name}.npy", recording.data)
    lab.open_notebook(DIRECTORY_SOURCE)
    lab.click_button("Step")
    wait_for_text(lab, "Step 1.")
    for name, part in parts.items():
        expect(get_row(lab, f"{name}.npy")).to_contain_text(f"{part or 'normal'}model")

    get_row(lab, "b.npy").click()
    wait_for_text(lab, "b.npy (3 windows)")
    page.get_by_label("From (s)").fill("2")
    page.get_by_label("Name", exact=True).fill("loose")
    lab.click_button("Label selection")
    wait_for_text(lab, "Changed 1 window of b.npy (2 to 3 s) from 'normal' to 'loose'")
    get_row(lab, "c.npy").click()
    page.keyboard.press("a")
    wait_for_text(lab, "Accepted 'inner' for c.npy")
    expect(page.locator(".jp-Cell")).to_have_count(1)  # JupyterLab's own A inserts a cell
    lab.click_button("Export")
    wait_for_text(lab, "manifest.csv")

    (manifest,) = lab.directory.glob("labels_*/*")
    dataset = fl.load(manifest)
    assert [(recording.label, recording.duration) for recording in dataset] == [
        *[("normal", 3), ("normal", 2), ("loose", 1)],
        *[("inner", 3), ("inner", 3), ("outer", 3), ("outer", 3)],
    ]
    windows = dataset.windows(seconds=1)
    test_dataset = fl.Dataset(
        simulate_recording(part, part=part, seed=9) for part in ("inner", "outer")
    )
    model = fl.CyclicNet().fit(windows, windows.labels)
    assert model.predict(test_dataset.windows(seconds=1)).tolist() == ["inner"] * 3 + ["outer"] * 3


def test_large_list_supports_sort_search_and_shortcuts(lab, page):
    lab.open_notebook(LARGE_LIST_SOURCE)
    wait_for_text(lab, "2,999 unlabeled")
    assert page.get_by_role("row").count() < 30
    for first_name in ("<i>0.wav", "<i>2999.wav"):
        lab.click_button("Recording")
        expect(page.get_by_role("row").first).to_contain_text(first_name)
    page.get_by_role("row").first.click()
    page.keyboard.press("ArrowDown")
    page.keyboard.press("Shift+ArrowDown")
    page.keyboard.press("1")
    wait_for_text(lab, "Changed 2 windows of 2 recordings from unlabeled to 'normal'")
    wait_for_text(lab, "<i>2996.wav (1 window)")
    assert lab.evaluate("review.labels[-4:].tolist()") == [None, "normal", "normal", None]
    page.get_by_label("Find").fill(">123.")
    expect(page.get_by_role("row")).to_have_count(1)


def test_explorer_describes_click_and_labels_lasso_after_confirmation(lab, page):
    lab.open_notebook(EXPLORER_SOURCE)
    page.get_by_label("Colour by").select_option("bearing")
    wait_for_text(lab, "wear 2")
    assert_fits_viewport(lab)
    detail = page.locator(".js-plotly-plot").last
    lab.drag(detail.locator(".nsewdrag").first, (0.4, 0.2), (0.6, 0.8))
    is_autoranged = "plot => plot._fullLayout.xaxis.autorange"
    wait_until(lambda: not detail.evaluate(is_autoranged))
    lab.click(page.locator(".scatterlayer .point").nth(100))
    wait_until(lambda: lab.evaluate("explorer.selected.tolist()") != [0])
    wait_for_text(lab, "spectrum predicts: ")
    wait_until(lambda: detail.evaluate(is_autoranged))

    corners = [(0.01, 0.01), (0.99, 0.01), (0.99, 0.99), (0.01, 0.99), (0.01, 0.02)]
    lab.drag(lab.get_subplot("xy"), *corners)
    wait_for_text(lab, "132 windows selected")
    page.get_by_label("Name", exact=True).fill("seen")
    get_button(lab, "Label selection").dblclick(delay=200)
    wait_for_text(lab, "Overwrite the given label")
    assert read_log_actions(lab) == []
    lab.click_button("Overwrite")
    wait_for_text(lab, "seen (66)")
    opacities = page.locator(".scatterlayer .point").evaluate_all(
        "points => points.map((point) => point.style.opacity)"
    )
    assert set(opacities) == {"1"}
    lab.click_button("Back")
    wait_for_text(lab, "Undone")
    expect(page.locator("[data-label='seen']")).to_have_count(0)
    assert lab.errors == []
