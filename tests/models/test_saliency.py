"""Saliency and feature names, on signals whose discriminative modulation is known."""

import numpy as np
import pytest
from torch import nn

import faultlib as fl

FS, RPM = 8000, 1800
BEARING = fl.Bearing(9, 7.94, 39.04)
BPFO_HZ = BEARING.fault_hz(RPM)["outer"]
# The fault modulates one resonance. A distractor resonance has a deeper modulation in all classes.
FAULT_CARRIER_HZ, DISTRACTOR_CARRIER_HZ, DISTRACTOR_CYCLIC_HZ = 2300, 700, 47
WSCCNN_PARAMETERS = {
    "carrier_hz": np.geomspace(400, 3300, 32),
    "max_cyclic_hz": 200,
    "n_cyclic": 32,
    "patch_size": 32,
    "patch_overlap": 0,
    "steps": 60,
}


def generate_band_noise(center_hz, length, rng):
    in_band = np.abs(np.fft.rfftfreq(length, 1 / FS) / center_hz - 1) < 0.25
    noise = np.fft.irfft(np.fft.rfft(rng.standard_normal(length)) * in_band)
    return noise / noise.std()


def simulate_recording(label, seed, rpm=RPM, seconds=8):
    """Both labels give the same power spectrum. ``rpm`` is a scalar or a (start, end) pair."""
    rng, length = np.random.default_rng(seed), seconds * FS
    speed = np.linspace(*np.broadcast_to(rpm, 2), length)
    time = np.cumsum(speed) / RPM / FS

    def generate_resonance(carrier_hz, cyclic_hz, depth):
        envelope = np.exp(depth * np.cos(2 * np.pi * cyclic_hz * time))
        noise = generate_band_noise(carrier_hz, length, rng)
        return noise * envelope / np.sqrt(np.mean(envelope**2))

    x = generate_resonance(FAULT_CARRIER_HZ, BPFO_HZ, 0.8 if label == "outer" else 0)
    distractor = generate_resonance(DISTRACTOR_CARRIER_HZ, DISTRACTOR_CYCLIC_HZ, 1)
    x += distractor + 0.1 * rng.standard_normal(length)
    return fl.Recording(x, FS, rpm=speed, bearing=BEARING, label=label)


def simulate_windows(seed, **options):
    normal = simulate_recording("normal", seed, **options)
    outer = simulate_recording("outer", seed + 1, **options)
    return fl.Dataset([normal, outer]).windows(seconds=0.5)


def build_waveform_cnn(n_channels, n_classes):
    def build_block(in_channels, out_channels, kernel_size, stride):
        convolution = nn.Conv1d(in_channels, out_channels, kernel_size, stride)
        return convolution, nn.BatchNorm1d(out_channels), nn.ReLU()

    return nn.Sequential(
        *build_block(n_channels, 8, 16, 2),
        nn.AvgPool1d(8),
        *build_block(8, 8, 16, 1),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(8, n_classes),
    )


def assert_peak_at_fault(saliency, fault_cyclic):
    row, column = np.unravel_index(saliency.values.argmax(), saliency.values.shape)
    assert saliency.cyclic[column] == pytest.approx(fault_cyclic, rel=0.04)
    assert saliency.carrier_hz[row] == pytest.approx(FAULT_CARRIER_HZ, rel=0.25)
    assert saliency.lines["outer"] == pytest.approx(fault_cyclic)
    distractor_cyclic = fault_cyclic * DISTRACTOR_CYCLIC_HZ / BPFO_HZ
    distractor_column = np.abs(saliency.cyclic - distractor_cyclic).argmin()
    assert abs(saliency.by_cyclic[distractor_column]) < saliency.by_cyclic[column] / 2


@pytest.mark.parametrize(
    "model",
    [
        fl.TorchClassifier(build_waveform_cnn, steps=60, learning_rate=0.02, batch_size=16),
        fl.WSCCNN(**WSCCNN_PARAMETERS),
        fl.CyclicNet(),
    ],
    ids=["samples", "WSC", "order features"],
)
def test_saliency_peaks_at_the_discriminative_modulation(model):
    train = simulate_windows(0)
    model.fit(train, train.labels)
    saliency = fl.saliency(model, simulate_windows(10), "outer", n_windows=2, max_cyclic=200)
    assert not saliency.orders
    assert_peak_at_fault(saliency, BPFO_HZ)


def test_saliency_uses_orders_at_varying_speed():
    train, run_up = simulate_windows(0), simulate_windows(10, rpm=(1400, 2200), seconds=2)
    model = fl.WSCCNN(**WSCCNN_PARAMETERS, orders=True).fit(train, train.labels)
    saliency = fl.saliency(model, run_up[run_up.labels == "outer"], n_windows=2, max_cyclic=6)
    assert saliency.orders
    assert_peak_at_fault(saliency, BEARING.fault_orders["outer"])
    figure = saliency.plot()
    assert "orders" in figure.layout.xaxis3.title.text
    assert figure.layout.shapes[1].x0 in saliency.lines.values()


class BandPowerModel:
    """A model whose odds are the second channel's power near the fault's resonance."""

    classes_ = np.array(["normal", "outer"])

    def predict_proba(self, windows):
        in_band = np.abs(np.fft.rfftfreq(windows.length, 1 / FS) / FAULT_CARRIER_HZ - 1) < 0.4
        odds = np.sum(np.abs(np.fft.rfft(windows.data[:, 1])[:, in_band]) ** 2, axis=1)
        return np.column_stack([np.ones(len(odds)), odds]) / (1 + odds[:, None])


@pytest.fixture(scope="module")
def windows_without_speed():
    x = np.vstack([np.zeros(FS), simulate_recording("outer", 0, seconds=1).data[0]])
    return fl.Dataset([fl.Recording(x, FS, channels=["constant", "vibration"])]).windows(2000)


def test_saliency_of_a_power_model_is_in_power_only(windows_without_speed):
    saliency = fl.saliency(BandPowerModel(), windows_without_speed, "outer")
    assert saliency.by_power.sum() == pytest.approx(np.log(2), rel=0.1)
    assert np.abs(saliency.by_cyclic).max() < saliency.by_power.max() / 20
    assert saliency.lines == {}
    unused = fl.saliency(BandPowerModel(), windows_without_speed, channel="constant")
    assert np.abs(unused.by_power).max() < 1e-5


@pytest.mark.parametrize(
    ("model", "options", "pattern"),
    [
        (BandPowerModel(), {"orders": True}, "rpm"),
        (BandPowerModel(), {"label": "ball"}, "label.*'ball'"),
        (fl.WSCCNN(), {}, "model.*WSCCNN"),
    ],
)
def test_saliency_rejects_invalid_arguments(model, options, pattern, windows_without_speed):
    with pytest.raises(fl.InputError, match=pattern):
        fl.saliency(model, windows_without_speed, **options)


@pytest.mark.parametrize("has_orders", [True, False])
def test_cyclic_classifier_feature_names_match_their_columns(has_orders):
    windows = simulate_windows(0, seconds=2)
    if not has_orders:
        for recording in windows.recordings:
            recording.bearing = None
    model = fl.CyclicClassifier().fit(windows, windows.labels)
    table = model.set_output(transform="pandas").transform(windows)
    assert table.columns.is_unique
    means = table.groupby(windows.labels).mean().rename(columns=lambda name: name.split(": ")[1])
    increase = means.loc["outer"] - means.loc["normal"]

    def parse_frequency(feature_name):
        return float(feature_name.split()[2])

    peak_cyclic = parse_frequency(increase.filter(like="modulation at").idxmax())
    unit_hz = BEARING.fault_hz(RPM)["inner"] if has_orders else 1
    assert peak_cyclic * unit_hz == pytest.approx(BPFO_HZ, rel=0.04)
    peak_carrier_hz = parse_frequency(means.loc["normal"].filter(like="power at").idxmax())
    assert peak_carrier_hz == pytest.approx(DISTRACTOR_CARRIER_HZ, rel=0.25)
    if has_orders:
        assert increase.filter(like="strength").idxmax() == "outer fault strength"
