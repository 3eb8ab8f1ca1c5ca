"""The report in a real browser, with the network blocked."""

from playwright.sync_api import expect


def test_report_renders_every_figure_offline(page, report):
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.goto((report / "index.html").as_uri())
    links = page.locator("section h2 a").evaluate_all("links => links.map(a => a.href)")
    assert len(links) == 6
    for link in links:
        page.goto(link)
        figure_count = page.locator(".plotly-graph-div").count()
        assert figure_count > 0
        expect(
            page.locator(".plotly-graph-div:has(.cartesianlayer .trace, .hm image)")
        ).to_have_count(figure_count)
    assert (errors, page.blocked_urls) == ([], [])
