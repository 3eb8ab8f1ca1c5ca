"""The figures of `fl.plot`."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import plotly.colors
import plotly.io
import pytest
from scipy.spatial.distance import pdist

import faultlib as fl
from tests.spectra.signals import BEARING, simulate_varying_speed


def get_label_colors(labels):
    """Return the color that a t-SNE figure gives each label."""
    table = pd.DataFrame({"x": 0.0, "y": 0.0, "name": "", "start": 0, "label": labels})
    return {trace.name: trace.marker.color for trace in fl.plot.embedding(table).data}


def test_spectrum_peaks_at_fault_frequency_and_marks_simulated_data():
    figure = fl.plot.spectrum(fl.wsc(fl.simulate.impacts(fault_hz=87, seconds=20, snr_db=-5)))
    image, envelope = figure.data
    assert envelope.x[envelope.y.argmax()] == pytest.approx(87, abs=1)
    assert image.z.shape[1] <= 600
    assert "simulated" in figure.layout.title.text
    assert (figure.layout.xaxis2.title.text, figure.layout.yaxis.title.text) == (
        "Cyclic frequency (Hz)",
        "Carrier (Hz)",
    )


def test_waveform_downsampling_keeps_peaks():
    x = np.zeros(1_000_003)
    x[[123_457, -1]] = 9, -4
    line = fl.plot.waveform(fl.Recording(x, fs=1000)).data[0]
    assert len(line.x) <= 2000
    assert (line.y.max(), line.y.min(), line.x[line.y.argmax()]) == (9, -4, 123.457)


def test_figures_escape_user_text():
    tag = '<a href="x">'
    rng = np.random.default_rng(0)
    metadata = {"name": tag, "bearing_id": tag, "channels": [tag], "units": [tag]}
    data = fl.Dataset(
        fl.Recording(rng.standard_normal(4000), 1000, label=label, **metadata)
        for label in (tag, "normal")
    )
    train, test = fl.split(data.windows(200))
    loop = fl.Relabeling(fl.SpectrumClassifier(), train, fl.hide_labels(train)).run()
    figures = [
        *(plot(data) for plot in (fl.plot.waveform, fl.plot.speed, fl.plot.power, fl.plot.spectra)),
        fl.plot.split(train, test),
        fl.plot.confusion(fl.score(loop.model, test)),
        fl.plot.embedding(fl.tsne(loop.model, test)),
        fl.plot.relabeling(loop),
    ]
    for figure in figures:
        assert "&lt;a href" in str(figure.to_dict())
        assert "<a href" not in str(figure.to_dict())


def test_classes_get_distinct_colors(flywheel):
    colors = get_label_colors(flywheel.classes)
    assert len(set(colors.values())) == 6
    assert get_label_colors(["inner"])["inner"] == colors["surface damage/inner"]


def test_label_colors_are_distinct_and_visible_on_white_and_black():
    labels = ["normal", "normal/new", "inner", "outer", *(f"new type {n}" for n in range(1, 13))]
    rgb = np.array(list(map(plotly.colors.hex_to_rgb, get_label_colors(labels).values())))
    assert pdist(rgb).min() > 60
    luminance = (rgb / 255) ** 2.2 @ [0.2126, 0.7152, 0.0722]
    assert 0.06 < luminance.min() < luminance.max() < 0.55


def test_toolbar_has_no_upload_button():
    fl.plot.waveform(fl.Recording(np.arange(100.0), fs=100))
    assert plotly.io.renderers["plotly_mimetype"].config["showSendToCloud"] is False


def test_order_spectrum_has_axis_markers_and_patches_in_orders():
    spec = fl.wsc(simulate_varying_speed("outer"), orders=True, max_order=5)
    figure = fl.plot.spectrum(spec, lines=BEARING.fault_orders, patches=(100, 50))
    envelope = figure.data[1]
    assert envelope.x[envelope.y.argmax()] == pytest.approx(BEARING.bpfo, rel=0.005)
    assert "orders" in figure.layout.xaxis2.title.text
    assert {marker.text for marker in figure.layout.annotations} & {"BPFO", "BPFI"} == {"BPFO"}
    assert max(shape.x1 for shape in figure.layout.shapes) == pytest.approx(5, abs=0.02)


@pytest.mark.parametrize("settings", [{}, {"max_order": 5}])
def test_order_spectra_align_with_fault_markers(settings):
    data = fl.Dataset(
        [simulate_varying_speed("outer"), simulate_varying_speed("outer", (1, 0.6), measured=False)]
    )
    figure = fl.plot.spectra(data, orders=True, **settings)
    for image in figure.data:
        peak = image.x[image.z[:, image.x < 5].mean(axis=0).argmax()]
        assert peak == pytest.approx(BEARING.bpfo, rel=0.015)
    assert [marker.x for marker in figure.layout.annotations if marker.text == "BPFO"] == [
        BEARING.bpfo
    ] * 2


def test_speed_legend_names_each_source():
    noise = np.random.default_rng(0).standard_normal(24_000)
    recordings = [simulate_varying_speed("outer"), simulate_varying_speed("outer", measured=False)]
    recordings += [fl.Recording(noise, 12_000, rpm=rpm) for rpm in (900, None)]
    lines = fl.plot.speed(fl.Dataset(recordings)).data
    for line, source in zip(
        lines, ["measured", "estimated", "as stated", "not given"], strict=True
    ):
        assert line.name.endswith(source)
    for line in lines[:2]:
        assert np.interp([1, 3], line.x, line.y) == pytest.approx([1125, 1575], rel=0.01)
    assert set(lines[2].y) == {900}


def test_recordings_with_equal_labels_get_distinct_names_and_colors(flywheel):
    lines = fl.plot.power(flywheel[:4]).data
    assert [line.name for line in lines[2:]] == ["normal (normal 3)", "cage rubbing"]
    assert len({line.line.color for line in lines}) == 4


def test_split_shows_gap_in_training_bar_at_test_windows():
    data = fl.Dataset(fl.Recording(np.arange(1000.0) + i, 100, label="normal") for i in range(2))
    windows = data.windows(100)
    is_test = np.isin(np.arange(20), [4, 5])
    train, test = fl.plot.split(windows[~is_test], windows[is_test]).data
    assert list(zip(train.y, train.base, train.x, strict=True)) == [
        (0, 0, 4),
        (0, 6, 4),
        (1, 0, 10),
    ]
    assert list(zip(test.y, test.base, test.x, strict=True)) == [(0, 4, 2)]


def test_relabeling_figures_show_labels_that_later_steps_changed_or_removed():
    def create_step(number, changes, doubtful):
        changes = pd.DataFrame({"label": changes})
        return SimpleNamespace(number=number, changes=changes, doubtful=pd.Series(doubtful))

    loop = SimpleNamespace(
        windows=SimpleNamespace(labels=np.array(["normal", "inner", "inner", "normal"], object)),
        given=np.array(["normal", "inner", None, None]),
        labels=np.array(["normal", "inner", "inner", None]),
        steps=[
            create_step(1, {2: "normal", 3: "normal"}, {}),
            create_step(2, {2: "inner"}, {3: "too far"}),
        ],
    )
    counts = {bar.name: list(bar.x) for bar in fl.plot.relabeling(loop).data}
    assert counts == {"normal": [1, 3, 1], "inner": [1, 1, 2], "unlabeled": [2, 0, 1]}
    percentages = {line.name: list(line.y) for line in fl.plot.progress(loop).data}
    assert percentages == {"right": [50, 75, 75], "wrong": [0, 25, 0], "unlabeled": [50, 0, 25]}


def test_dataset_plot_draws_each_waveform():
    data = fl.Dataset(fl.Recording(gain * np.arange(100), fs=100) for gain in (1, 2))
    assert [line.y.max() for line in data.plot(seconds=0.5).data] == [49, 98]


def test_unknown_keyword_is_an_input_error(flywheel):
    with pytest.raises(fl.InputError, match="'decibels'"):
        fl.wsc(flywheel[0].crop(0, 0.2)).plot(decibel=True)
    with pytest.raises(fl.InputError, match="'orders'"):
        fl.plot.spectra(flywheel[:1], order=True)
