"""Live and plain figures in a real JupyterLab."""

import pytest
from playwright.sync_api import expect

from tests.views.lab import wait_until

LIVE_FIGURE_CELL = """import numpy as np
from faultlib.views.widgets.components import LiveFigure

def create_points(title, trace_type="scatter", **layout):
    trace = {"type": trace_type, "mode": "markers", "x": np.arange(5.0), "y": np.arange(5) ** 2}
    return {"data": [trace], "layout": {"title": {"text": title}, "height": 400, **layout}}

events = []
live = LiveFigure(
    on_click=lambda click: events.append(click[:4]),
    on_select=lambda selection: events.append({k: v.tolist() for k, v in selection.items()}),
)
live.show(create_points("first"))
live"""
PLOT = "document.querySelector('.js-plotly-plot')"
# A widget's module is loaded from a blob. This blocks the page for 2.5 s at each such load.
DELAY_MODULE_LOADING = """() => {
    const createUrl = URL.createObjectURL;
    URL.createObjectURL = (blob) => {
        const end = Date.now() + 2500;
        setTimeout(() => { while (Date.now() < end); });
        const delay = "await new Promise(resolve => setTimeout(resolve, 2500));";
        return createUrl(new Blob([delay, blob], {type: blob.type}));
    };
}"""
DOUBLE_CLICK = """async (area) => {
    const {x, y} = document.querySelectorAll(".scatterlayer .point")[2].getBoundingClientRect();
    await new Promise(resolve => setTimeout(resolve, 500));
    const [getTime, now] = [Date.prototype.getTime, Date.now()];
    Date.prototype.getTime = () => now;
    for (const detail of [1, 2]) {
        const eventOptions = {bubbles: true, clientX: x + 3, clientY: y + 3, detail};
        area.dispatchEvent(new MouseEvent("mousedown", {...eventOptions, buttons: 1}));
        document.dispatchEvent(new MouseEvent("mouseup", eventOptions));
    }
    Date.prototype.getTime = getTime;
}"""


def show_figure(lab, title, arguments=""):
    lab.run_code(f"live.show(create_points({title!r}, {arguments}))")
    expect(lab.page.locator(".gtitle")).to_have_text(title)


def test_live_figure_works_after_slow_load_and_page_reload(lab, page):
    lab.load_notebook(LIVE_FIGURE_CELL)
    page.evaluate(DELAY_MODULE_LOADING)
    lab.run_all_cells()
    show_figure(lab, "second")
    lab.click(page.locator(".scatterlayer .point").nth(3))
    assert wait_until(lambda: lab.evaluate("events")) == [(0, 3, 3, 9)]
    expect(page.locator(".modebar-btn[data-title*='loud']")).to_have_count(0)
    assert lab.evaluate("len(str(live.get_state()) + str(live._state.get_state()))") < 20_000

    lab.reload_page()
    expect(page.locator(".gtitle")).to_have_text("second")
    show_figure(lab, "third")
    assert page.blocked_urls == []


def test_live_figure_keeps_zoom_by_uirevision_and_clears_selection(lab, page):
    lab.open_notebook(LIVE_FIGURE_CELL)
    show_figure(lab, "zoomed", "uirevision='a'")
    lab.drag(lab.get_subplot("xy"), (0.3, 0.3), (0.6, 0.9))
    zoom = wait_until(lambda: lab.evaluate("live.zoom"))["xaxis"]
    show_figure(lab, "same axes", "uirevision='a'")
    lab.set_theme("Dark")
    expect(page.locator(".gtitle")).to_have_css("fill", "rgb(228, 231, 235)")
    assert page.evaluate(f"{PLOT}.layout.xaxis.range") == pytest.approx(zoom)
    show_figure(lab, "other axes", "uirevision='b'")
    assert page.evaluate(f"{PLOT}.layout.xaxis.autorange") is True
    wait_until(lambda: lab.evaluate("live.zoom") == {})

    lab.drag(lab.get_subplot("xy"), (0.3, 0.3), (0.6, 0.9))
    wait_until(lambda: lab.evaluate("live.zoom"))
    # Without this delay, plotly would treat the drag and the click as a double click.
    page.wait_for_timeout(700)
    lab.click(page.locator(".scatterlayer .point").nth(2))
    assert wait_until(lambda: lab.evaluate("events and events.pop()")) == (0, 2, 2, 4)
    # Dispatched inside the page, so that CPU load cannot delay the second click.
    lab.get_subplot("xy").evaluate(DOUBLE_CLICK)
    wait_until(lambda: lab.evaluate("live.zoom") == {})

    for trace_type, tool in (("scatter", "lasso"), ("scattergl", "select")):
        show_figure(lab, tool, f"{trace_type!r}, dragmode={tool!r}, uirevision='b'")
        for right, expected_points in ((0.6, [0, 1, 2]), (0.4, [0, 1])):
            corners = [(0.02, 0.02), (right, 0.02), (right, 0.99), (0.02, 0.99)]
            lab.drag(lab.get_subplot("xy"), *(corners if tool == "lasso" else corners[::2]))
            assert wait_until(lambda: lab.evaluate("events and events.pop()")) == {
                0: expected_points
            }
            page.wait_for_function(f"!{PLOT}.data[0].selectedpoints")
            expect(page.locator(".selectionlayer path")).to_have_count(0)
    assert (lab.evaluate("events"), lab.errors) == ([], [])


def test_plain_figure_keeps_height_and_fills_width_after_theme_change(lab, page):
    lab.open_notebook("import faultlib as fl\nfl.plot.power(fl.simulate.impacts())")
    output = page.locator(".jp-RenderedPlotly")

    def fits_output():
        box, svg_box = output.bounding_box(), page.locator(".main-svg").first.bounding_box()
        sizes = (box["width"], box["height"], svg_box["height"])
        return sizes == pytest.approx((svg_box["width"], 380, 380), abs=8)

    for theme, width in (("Dark", 1000), ("Light", 1366)):
        lab.set_theme(theme)
        wait_until(fits_output)
        expect(page.locator(".main-svg").first).to_have_css(
            "background-color", "rgb(255, 255, 255)"
        )
        page.set_viewport_size({"width": width, "height": 768})
        wait_until(fits_output)
