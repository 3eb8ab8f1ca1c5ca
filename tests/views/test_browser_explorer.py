"""The spectrum explorer in a real JupyterLab, at a laptop's screen size."""

from pathlib import Path

import nbformat
import pytest
from playwright.sync_api import expect

from tests.views.lab import wait_until

# A recording with an outer-race fault from 20 s on, and a shorter one at a lower sample rate.
EXPLORER_CELL = """import numpy as np
import faultlib as fl

bearing = fl.Bearing.from_orders(bpfi=5.4, bpfo=3.6, bsf=2.35, ftf=0.4)
x = np.random.default_rng(0).standard_normal((2, 360_000))
impacts = fl.simulate.impacts(fault_hz=108, snr_db=30, seconds=10).data[0]
x[0, -len(impacts):] += impacts / impacts.std()
metadata = {"rpm": 1800, "bearing": bearing, "units": ["g", "g"]}
long = fl.Recording(x, 12_000, channels=["DE", "FE"], name="long", **metadata)
short = fl.Recording(x[:, :6000], 6000, channels=["FE", "DE"], units=["V", "V"], name="short")
explorer = fl.explore(fl.Dataset([short, long]))
explorer"""
NOTEBOOK = Path(__file__).parents[2] / "notebooks" / "02_wsc_spectrograms.ipynb"
PLOT = "document.querySelector('.js-plotly-plot')"


@pytest.fixture
def explorer(lab, page):
    page.set_viewport_size({"width": 1366, "height": 768})
    lab.open_notebook(EXPLORER_CELL)
    widget = page.locator(".faultlib-explorer")
    widget.evaluate("widget => widget.scrollIntoView()")
    return widget


def get_axis_suffix(page, trace_name):
    """Return the suffix in the axis names of the first trace with this name, such as "3"."""
    return page.evaluate(f"{PLOT}.data.find(trace => trace.name == '{trace_name}').xaxis")[1:]


def get_panel(lab, trace_name):
    suffix = get_axis_suffix(lab.page, trace_name)
    return lab.get_subplot(f"x{suffix}y{suffix}")


def get_zoom(page, direction, trace_name):
    """Return the range of a trace's "x" or "y" axis, or None if that is not zoomed."""
    axis = page.evaluate(f"{PLOT}.layout.{direction}axis{get_axis_suffix(page, trace_name)}")
    return None if axis["autorange"] else axis["range"]


def test_explorer_fits_viewport_and_clicks_set_segment_band_and_cursor(lab, page, explorer):
    panels = [get_panel(lab, name) for name in ("envelope", "overview")]
    for element in (explorer.get_by_label("Recording"), *panels):
        expect(element).to_be_in_viewport(ratio=0.99)
    readouts = explorer.locator(".widget-readout:visible")
    expect(readouts).to_have_count(explorer.locator(".slider-container").count())
    assert readouts.evaluate_all(
        "all => all.every(r => r.innerText && r.scrollWidth <= r.clientWidth + 1)"
    )

    lab.click(get_panel(lab, "overview"), x=25 / 30)
    wait_until(lambda: lab.evaluate("23.5 < explorer.values['start'] < 24.5"))
    expect(explorer.locator(".annotation-text")).not_to_contain_text("0 to 2 s")
    lab.click(get_panel(lab, "wsc"), y=(5000 - 3000) / (5000 - 300))
    expect(explorer.locator(".ytitle")).to_contain_text("Depthat 30")
    lab.click(get_panel(lab, "envelope"), x=110 / (3.3 * 162), y=0.2)
    expect(explorer.get_by_text("Cursor at")).to_contain_text("BPFO")
    assert lab.evaluate("explorer.values['cursor']") == pytest.approx(108, abs=0.5)
    expect(explorer.locator(".textpoint", has_text="order 3.")).to_be_visible()

    explorer.get_by_label("Harmonics").fill("1")
    explorer.get_by_label("Sidebands").fill("3")
    explorer.get_by_label("Sidebands").press("Enter")
    page.wait_for_function(f"{PLOT}.data.find(t => t.name == 'inner sidebands').x.length == 18")
    assert lab.errors == []


def test_explorer_keeps_valid_zoom_and_labels_each_column(lab, page, explorer):
    lab.drag(get_panel(lab, "envelope"), (0.1, 0.6), (0.4, 0.95))
    zoom_hz = wait_until(lambda: lab.evaluate("explorer.live.zoom").get("xaxis"))
    assert get_zoom(page, "y", "envelope")
    explorer.get_by_label("dB", exact=True).check()
    expect(explorer.locator(".ytitle")).to_contain_text("(dB)")
    assert get_zoom(page, "x", "envelope") == pytest.approx(zoom_hz)
    assert get_zoom(page, "y", "envelope") is None

    explorer.get_by_label("Orders").check()
    expect(explorer.locator(".x3title")).to_contain_text("orders")
    explorer.get_by_label("Pre-whiten").check()
    expect(explorer.locator(".annotation-text")).to_contain_text("pre-whitened")
    assert get_zoom(page, "x", "wsc") == pytest.approx([hz / 30 for hz in zoom_hz], rel=1e-3)
    explorer.get_by_label("Pre-whiten").uncheck()

    get_panel(lab, "waveform").scroll_into_view_if_needed()
    lab.drag(get_panel(lab, "waveform"), (0.1, 0.5), (0.2, 0.5))
    wait_until(lambda: get_zoom(page, "x", "waveform"))
    lab.run_code("explorer.controls['start'].value = 100")
    expect(explorer.locator(".annotation-text")).to_contain_text("28 to 30 s")
    assert get_zoom(page, "x", "waveform") is None

    explorer.get_by_label("Beside it").select_option(index=1)
    expect(explorer.locator(".annotation-text").last).to_contain_text("DE, 0 to 1 s")
    expect(explorer.locator(".y2title")).to_contain_text("at 2940 Hz")
    expect(explorer.locator(".y7title, .y8title")).to_have_text(["g", "V"])
    expect(explorer.get_by_text("short has no speed")).to_be_visible()

    lab.set_theme("Dark")
    lab.run_code("explorer.controls['seconds'].value = 0.001")
    lab.run_code("explorer.controls['cycles'].value = 40")
    expect(explorer.locator(".annotation-text").first).to_have_css("fill", "rgb(228, 231, 235)")
    lab.run_code("explorer.controls['carriers'].value = 10, 100")
    expect(explorer.get_by_text("last valid settings")).to_have_css("color", "rgb(244, 67, 54)")
    assert lab.errors == []


def test_generated_code_reproduces_the_figure_in_notebook_02(lab, page):
    cells = [cell.source for cell in nbformat.read(NOTEBOOK, 4).cells if cell.cell_type == "code"]
    prepare = next(cell for cell in cells if "fl.prepare" in cell).splitlines()[0]
    explore = next(cell for cell in cells if "fl.explore" in cell)
    lab.open_notebook(f"{cells[0]}\nimport faultlib as fl\n{prepare}", explore)
    page.get_by_label("Recording").select_option(index=4)
    page.get_by_label("Pre-whiten").check()
    lab.click_button("Show the call")
    call = page.locator(".faultlib-explorer pre")
    expect(call).to_contain_text(".whitened()")
    expect(page.locator(".annotation-text").first).to_contain_text("pre-whitened")

    code, cells = call.inner_text(), page.locator(".jp-CodeCell .cm-content")
    cell_count = cells.count()
    page.get_by_role("button", name="Click to add a cell").click()
    cells.nth(cell_count).fill(code)
    page.keyboard.press("Shift+Enter")
    expect(page.locator(".jp-RenderedPlotly .gtitle")).to_contain_text("pre-whitened")
    get_envelope = "plot => Array.from(plot._fullData.find(trace => trace.type == 'scatter').y)"
    reproduced = page.locator(".jp-RenderedPlotly").evaluate(get_envelope)
    assert reproduced == page.evaluate(f"Array.from({PLOT}.data[0].y)")
