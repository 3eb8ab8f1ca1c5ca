"""The spectrum explorer, operated through its controls without a browser."""

import sys
from types import SimpleNamespace

import numpy as np
import plotly.graph_objects as go
import pytest

import faultlib as fl
from tests.spectra.signals import BEARING, simulate_fault, simulate_varying_speed

BPFO_HZ = BEARING.bpfo * 30


def create_noise(channel_count=1, seconds=2, fs=12_000, **metadata):
    samples = np.random.default_rng(0).standard_normal((channel_count, round(seconds * fs)))
    return fl.Recording(samples, fs, **metadata)


def open_explorer(data, **settings):
    explorer = fl.explore(data)
    set_controls(explorer, **{"band_hz": 3000} | settings)
    return explorer


def set_controls(explorer, **settings):
    for name, value in settings.items():
        explorer.controls[name].value = value


def click_trace(explorer, name, x, column=0):
    explorer.live.on_click(SimpleNamespace(name=name, meta=column, x=x, y=0))


def get_trace(explorer, name, column=0):
    traces = explorer.live.figure["data"]
    return next(trace for trace in traces if (trace["name"], trace["meta"]) == (name, column))


def get_axis_title(explorer, direction, trace_name, column=0):
    """Return the title of a trace's "x" or "y" axis."""
    suffix = get_trace(explorer, trace_name, column)[f"{direction}axis"][1:]
    return explorer.live.figure["layout"][f"{direction}axis{suffix}"]["title"]["text"]


def get_headings(explorer):
    return [heading["text"] for heading in explorer.live.figure["layout"]["annotations"]]


def get_cursor_frequencies(explorer, name):
    return get_trace(explorer, name)["x"][::3]


def get_findings(explorer):
    """Return the values of each finding, by code."""
    return {finding.code: finding.values for finding in explorer.state.findings}


def is_error_shown(explorer):
    return "error-color" in explorer.message.value


def run_generated_code(explorer, monkeypatch, **variables):
    """Run the explorer's code in a notebook with ``variables``, and return the figures shown."""
    for name, value in variables.items():
        monkeypatch.setattr(sys.modules["__main__"], name, value, raising=False)
    figures = []
    monkeypatch.setattr(go.Figure, "show", lambda figure: figures.append(figure))
    exec(f"{explorer.call}.show()", variables)
    return figures


def test_generated_code_reproduces_both_columns(flywheel, monkeypatch):
    explorer = open_explorer(flywheel, recording=9, channel=2, seconds=0.3, start=1.5, second=0)
    set_controls(explorer, noise=-4, prewhiten=True, wavelet="cgau4", decibels=True)
    set_controls(explorer, harmonics=2, sidebands=2)
    figures = run_generated_code(explorer, monkeypatch, dataset=flywheel)
    assert len(figures) == 2
    for column, figure in enumerate(figures):
        image, envelope = figure.data
        np.testing.assert_array_equal(envelope.y, get_trace(explorer, "envelope", column)["y"])
        assert image.y == pytest.approx(get_trace(explorer, "wsc", column)["y"])
        assert figure.layout.yaxis2.title.text == get_axis_title(explorer, "y", "envelope", column)
        assert figure.layout.title.text.count("simulated") == 1
    assert "dataset[9].crop(1.5, 1.8)" in explorer.call


@pytest.mark.parametrize("expression", ["recording", "data[1]", "widget.data[0]", "Out[7].data[0]"])
def test_generated_code_uses_notebook_variables(expression, monkeypatch):
    recording = simulate_fault("outer")
    explorer = open_explorer(recording)
    variables = {
        "recording": {"recording": recording},
        "data[1]": {"data": fl.Dataset([create_noise(), recording])},
        "widget.data[0]": {"widget": explorer},
        "Out[7].data[0]": {"_": explorer, "_7": explorer, "Out": {7: explorer}},
    }
    [figure] = run_generated_code(explorer, monkeypatch, **variables[expression])
    assert f" {expression}.crop(" in explorer.call
    markers = {marker.text: marker.x for marker in figure.layout.annotations}
    assert markers["BPFO"] == pytest.approx(BPFO_HZ, rel=1e-4)


@pytest.mark.parametrize("measured", [True, False])
def test_orders_use_the_speed_of_the_segment(measured, monkeypatch):
    recording = simulate_varying_speed("outer", measured=measured)
    explorer = open_explorer(recording, seconds=1, start=3, cyclic=300)
    expected_hz = BEARING.bpfo * 1687.5 / 60
    assert get_cursor_frequencies(explorer, "outer")[0] == pytest.approx(expected_hz, rel=0.01)

    set_controls(explorer, orders=True)
    assert get_cursor_frequencies(explorer, "outer")[0] == pytest.approx(BEARING.bpfo)
    envelope = get_trace(explorer, "envelope")
    assert envelope["x"][envelope["y"].argmax()] == pytest.approx(BEARING.bpfo, rel=0.015)
    overview = get_trace(explorer, "overview")
    peak_rows = overview["z"][overview["y"] < 5].argmax(axis=0)
    assert overview["y"][peak_rows] == pytest.approx(BEARING.bpfo, abs=0.3)

    speed = get_trace(explorer, "speed")
    assert np.interp([1, 3], speed["x"], speed["y"]) == pytest.approx([1125, 1575], rel=0.01)
    assert ("measured" if measured else "estimated") in get_axis_title(explorer, "x", "speed")
    [figure] = run_generated_code(explorer, monkeypatch, recording=recording)
    np.testing.assert_array_equal(figure.data[1].y, envelope["y"])


def test_speed_of_long_recording_is_estimated_only_for_orders():
    recording = simulate_varying_speed("outer", (0.9, 1), seconds=88, measured=False)
    assert recording.data.size > 2**20
    explorer = open_explorer(recording)
    assert "as stated" in get_axis_title(explorer, "x", "speed")
    for orders in (True, False):
        set_controls(explorer, orders=orders)
        assert "estimated" in get_axis_title(explorer, "x", "speed")
        assert get_trace(explorer, "overview")["z"].size


def test_orders_and_cursors_are_unavailable_at_standstill():
    explorer = open_explorer(simulate_varying_speed("outer", (0, 0, 1)), seconds=1, orders=True)
    expected_codes = {"orders_at_standstill", "axis_in_hz", "cursors_at_standstill"}
    assert set(get_findings(explorer)) == expected_codes
    assert "(Hz)" in get_axis_title(explorer, "x", "wsc")
    set_controls(explorer, start=3)
    assert expected_codes.isdisjoint(get_findings(explorer))
    assert "orders" in get_axis_title(explorer, "x", "wsc")


def test_channels_are_matched_by_name_and_keep_their_units():
    data = fl.Dataset(
        [
            create_noise(2, channels=["FE", "DE"], units=["m/s2", "m/s2"], name="swapped"),
            create_noise(1, channels=["DE"], name="single"),
            create_noise(2, channels=["DE", "FE"], units=["g", "g"]),
        ]
    )
    explorer = open_explorer(data, channel=1, second=0)
    assert [segment.signal.channels for segment in explorer.state.segments] == [("FE",), ("FE",)]
    assert all("FE, 0 to 2 s" in heading for heading in get_headings(explorer))
    assert [get_axis_title(explorer, "y", "waveform", column) for column in (0, 1)] == ["g", "m/s2"]

    set_controls(explorer, second=1)
    expected = {"name": "single", "requested": "FE", "shown": "DE"}
    assert get_findings(explorer)["channel_missing"] == expected
    assert "DE, 0 to 2 s" in get_headings(explorer)[1]

    set_controls(explorer, recording=0, second=0, second_channel=1)
    assert (explorer.controls["channel"].label, explorer.values["channel"]) == ("FE", 0)
    assert [segment.signal.channels for segment in explorer.state.segments] == [("FE",), ("DE",)]


def test_clipped_settings_are_reported_and_shown_in_titles():
    short = create_noise(seconds=1, fs=6000, name="short")
    data = fl.Dataset([short, create_noise(seconds=8, fs=24_000)])
    explorer = open_explorer(data, second=0, start=5, second_start=5, band_hz=9000)
    titles = [get_axis_title(explorer, "y", "envelope", column) for column in (0, 1)]
    for column, title in enumerate(titles):
        assert title.endswith(f"at {get_trace(explorer, 'band', column)['y'][0]:.0f} Hz")
    assert titles[1].endswith("at 2940 Hz")
    assert "5 to 7 s" in get_headings(explorer)[0] and "0 to 1 s" in get_headings(explorer)[1]
    findings = get_findings(explorer)
    assert findings["length_clipped"] == {"name": "short", "seconds": 1}
    assert findings["axes_clipped"] == {"name": "short", "fs": 6000}
    assert findings["band_clipped"] == {"name": "short", "band_hz": pytest.approx(2940)}
    assert "2940" in explorer.message.value
    set_controls(explorer, recording=0)
    assert explorer.values["start"] == pytest.approx(0, abs=1e-6)


def test_invalid_settings_show_an_error_and_keep_the_figure():
    explorer = open_explorer(create_noise(), seconds=0.02)
    previous_figure = explorer.live.figure
    set_controls(explorer, cycles=40)
    assert is_error_shown(explorer) and "carrier" in explorer.message.value
    assert explorer.live.figure is previous_figure and "cycles=6" in explorer.call
    set_controls(explorer, seconds=1)
    assert not is_error_shown(explorer)


@pytest.mark.parametrize(
    ("metadata", "settings", "code", "expected_values"),
    [
        (
            {"bearing": BEARING},
            {},
            "cursors_without_metadata",
            {"cursors": ["outer", "inner", "ball"], "name": "a", "missing": ["speed (rpm)"]},
        ),
        (
            {"rpm": 1800},
            {"shaft": True},
            "cursors_without_metadata",
            {"cursors": ["outer", "inner", "ball"], "name": "a", "missing": ["bearing geometry"]},
        ),
        ({}, {"orders": True}, "orders_without_speed", {"name": "a"}),
        ({}, {"cursor": 50}, "free_cursor", {"hz": 50, "rpm": None}),
        (
            {"rpm": 1800, "bearing": BEARING},
            {"cyclic": 120},
            "harmonics_off_axis",
            {"counts": {"outer": 1, "inner": 0, "ball": 0}},
        ),
        (
            {"rpm": 1800, "bearing": BEARING},
            {"inner": False, "ball": False, "sidebands": 1},
            "no_sidebands",
            {"cursors": ["outer"]},
        ),
    ],
)
def test_unavailable_cursor_is_reported(metadata, settings, code, expected_values):
    explorer = open_explorer(create_noise(name="a", **metadata), **settings)
    assert get_findings(explorer)[code] == expected_values


def test_sideband_cursors_have_requested_count_and_shaft_spacing():
    explorer = open_explorer(simulate_fault("inner"), harmonics=1, sidebands=3)
    expected = 30 * (BEARING.bpfi + np.array([-3, -2, -1, 1, 2, 3]))
    assert get_cursor_frequencies(explorer, "inner sidebands") == pytest.approx(expected)


def test_free_cursor_interpolates_peak_and_converts_to_orders():
    times = np.arange(24_000) / 12_000
    samples = create_noise().data * np.sqrt(1 + 0.9 * np.cos(2 * np.pi * 108.2 * times))
    explorer = open_explorer(fl.Recording(samples, 12_000, rpm=1800, bearing=BEARING))
    click_trace(explorer, "envelope", x=110)
    expected_hz = [108.2, 216.4, 324.6]
    assert get_cursor_frequencies(explorer, "free") == pytest.approx(expected_hz, abs=0.15)
    readout = get_findings(explorer)["free_cursor"]
    assert (readout["nearest"], readout["deviation"]) == ("outer", pytest.approx(0.006, abs=5e-4))
    assert "3.60" in explorer.message.value
    set_controls(explorer, orders=True)
    assert get_cursor_frequencies(explorer, "free")[0] == pytest.approx(108.2 / 30, abs=0.002)
    assert explorer.values["cursor"] == get_cursor_frequencies(explorer, "free")[0]


@pytest.mark.parametrize("prewhiten", [False, True])
def test_overview_shows_onset_and_click_moves_only_that_segment(prewhiten):
    samples = create_noise(seconds=30).data[0].copy()
    impacts = fl.simulate.impacts(fault_hz=BPFO_HZ, snr_db=30, seconds=10).data[0]
    samples[-len(impacts) :] += 0.6 * impacts / impacts.std()
    explorer = open_explorer(fl.Recording(samples, 12_000), second=0, prewhiten=prewhiten)
    overview = get_trace(explorer, "overview")
    line_db = overview["z"][np.abs(overview["y"] - BPFO_HZ) < 12].max(axis=0)
    end_times = overview["x"][1:]
    assert np.median(line_db[end_times < 20]) < 7 and np.median(line_db[end_times > 20.5]) > 10
    assert np.median(overview["z"][0]) < 7

    click_trace(explorer, "overview", x=25, column=1)
    assert "0 to 2 s" in get_headings(explorer)[0] and "24 to 26 s" in get_headings(explorer)[1]
    click_trace(explorer, "overview", x=29.9)
    assert "28 to 30 s" in get_headings(explorer)[0]
    envelope = get_trace(explorer, "envelope")
    assert envelope["y"][np.abs(envelope["x"] - BPFO_HZ) < 1].max() > 8 * np.median(envelope["y"])


@pytest.mark.parametrize(
    "recording",
    [
        create_noise(seconds=0.004),
        create_noise(seconds=300, fs=10),
        fl.Recording(np.zeros(5000), 12_000, rpm=900, bearing=BEARING),
    ],
    ids=["48 samples", "10 Hz", "all zero"],
)
def test_degenerate_recording_is_drawn_with_every_option(recording):
    explorer = fl.explore(recording)
    for name in ("decibels", "prewhiten", "orders", "patches"):
        set_controls(explorer, **{name: True})
        assert not is_error_shown(explorer)
    click_trace(explorer, "envelope", x=0)
    assert np.isfinite(get_trace(explorer, "wsc")["z"]).all()
    assert explorer.values["cursor"] > 0


def test_explorer_escapes_user_text(monkeypatch):
    tag = "<a href='x'>\n\""
    recording = create_noise(name=tag, label=tag, channels=[tag], units=[tag])
    explorer = open_explorer(recording)
    explorer.show_call.click()
    [heading] = get_headings(explorer)
    unit = get_axis_title(explorer, "y", "waveform")
    for text in (heading, unit, explorer.code.value, explorer.message.value):
        assert "&lt;a href" in text and "<a href" not in text
    assert len(run_generated_code(explorer, monkeypatch, recording=recording)) == 1


def test_headless_explorer_is_plain_figure_of_last_and_first_recording(flywheel, monkeypatch):
    monkeypatch.setenv("FAULTLIB_HEADLESS", "1")
    figure = fl.explore(flywheel)
    assert [trace.meta for trace in figure.data if trace.name == "wsc"] == [0, 1]
    assert "normal" in figure.layout.annotations[1].text
