"""The diagnosis page in a real browser: on a desktop, in print, on a phone, without scripts."""

import numpy as np
import pytest
from playwright.sync_api import expect

import faultlib as fl

LONG_NAME = "Kühlwasserpumpe_Halle_7_Antriebsseite_radial_horizontal_" * 3
RENDERED_PLOT = ".js-plotly-plot:visible:has(.cartesianlayer .trace, .hm image)"
FAN_COUNT = 22


@pytest.fixture(scope="module")
def report_url(tmp_path_factory):
    """Write the report of a pump with a long name that fails on 3 March, and of healthy fans."""
    pump = list(fl.rigs.run_to_failure(part="ball", onset=8, count=12))
    for rec in pump:
        rec.machine, rec.bearing_id, rec.name = LONG_NAME, "drive end", f"{LONG_NAME}/{rec.name}"
    clipped = pump[-1].data.clip(-4, 4)
    pump[-1].data, pump[-1].notes = clipped, {"cut short": "fewer rows than promised"}
    noise = np.random.default_rng(0).standard_normal((FAN_COUNT, 3, 3000))
    fans = [
        fl.Recording(x, 12_000, machine=f"fan {n}", time=f"2024-02-0{day}", name=f"<i>{n}-{day}")
        for n, signals in enumerate(noise, start=1)
        for day, x in enumerate(signals, start=1)
    ]
    survey = fl.survey(fl.Dataset([*fans, *pump]))
    return fl.write_report(survey, tmp_path_factory.mktemp("page")).as_uri()


@pytest.fixture
def report_page(page, report_url):
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.set_viewport_size({"width": 1366, "height": 768})
    page.goto(report_url)
    yield page
    assert (errors, page.blocked_urls) == ([], [])


def get_row_names(page):
    return page.locator("#verdicts tbody:visible .name").all_inner_texts()


def assert_no_overflow(page, width):
    """Assert that no verdict or reason is collapsed, or overflows the right edge."""
    cells = page.locator(".condition, .reason, [data-verdict], .name")
    boxes = cells.evaluate_all("cells => cells.map(cell => cell.getBoundingClientRect().toJSON())")
    assert min(box["width"] for box in boxes) > 20
    assert max(box["right"] for box in boxes) <= width
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_first_screen_shows_bearing_part_and_onset(report_page):
    first = report_page.locator(".bearings tbody").first
    expect(first).to_be_in_viewport()
    expected = ["drive end", "fault", "ball", "2024-03-03 00:00", "baseline", "inspect"]
    assert [text for text in expected if text not in first.inner_text()] == []
    assert_no_overflow(report_page, 1366)

    first.get_by_role("link", name="Evidence").click()
    last = report_page.locator(f"#row-{3 * FAN_COUNT + 11}")
    headings = last.locator(f"{RENDERED_PLOT} .annotation-text")
    expect(headings).to_have_count(5)
    assert [text.split()[0] for text in headings.all_text_contents()[:2]] == ["ball:", "Velocity"]
    for check in ("risen level", "clipping", "cut short"):
        expect(last.locator(".reason")).to_contain_text(check)


def test_trend_figures_render_when_opened(report_page):
    trends = report_page.locator("details.trend")
    expect(trends).to_have_count(FAN_COUNT + 1)
    expect(trends.first.locator(RENDERED_PLOT)).to_have_count(2)
    report_page.locator(".bearings .name a").last.click()
    expect(trends.last.locator(RENDERED_PLOT)).to_have_count(2)


def test_rows_sort_and_filter(report_page):
    worst_first = get_row_names(report_page)
    report_page.get_by_role("button", name="Machine").click()
    assert [name.split("-")[0] for name in get_row_names(report_page)[3:30:24]] == ["<i>2", "<i>10"]
    time = report_page.get_by_role("button", name="Time")
    time.click()
    assert get_row_names(report_page)[0].endswith("-1")
    time.click()
    assert get_row_names(report_page)[0].endswith("snapshot 11")
    time.click()
    assert get_row_names(report_page) == worst_first

    report_page.get_by_label("Machine").select_option("fan 2")
    assert sorted(get_row_names(report_page)) == ["<i>2-1", "<i>2-2", "<i>2-3"]
    report_page.get_by_label("From").fill("2024-02-02T00:00")
    report_page.get_by_label("To", exact=True).fill("2024-02-02T00:00")
    assert get_row_names(report_page) == ["<i>2-2"]
    report_page.get_by_label("Machine").select_option("")
    assert len(get_row_names(report_page)) == FAN_COUNT
    report_page.get_by_label("Bearing").select_option("fan 7")
    assert get_row_names(report_page) == ["<i>7-2"]
    report_page.get_by_label("Filter the rows").fill("CHANNEL 1")
    assert get_row_names(report_page) == []


@pytest.mark.parametrize(
    ("medium", "width"), [("screen", 360), ("print", 718)], ids=["phone", "A4"]
)
def test_verdicts_and_reasons_fit_narrow_page(report_page, medium, width):
    report_page.emulate_media(media=medium)
    report_page.set_viewport_size({"width": width, "height": 800})
    expect(report_page.locator(f"#verdicts {RENDERED_PLOT}")).to_have_count(1)
    assert_no_overflow(report_page, width)


def test_findings_are_visible_without_scripts(browser, report_url):
    with browser.new_context(java_script_enabled=False) as context:
        page = context.new_page()
        page.goto(report_url)
        expect(page.locator(".bearings .reason").first).to_contain_text("2024-03-03")
        expect(page.locator("#verdicts .reason").first).to_be_visible()
        expect(page.get_by_label("Filter the rows")).to_be_hidden()
