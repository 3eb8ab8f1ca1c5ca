"""The adapter to bearing-datasets, on small sets built here from local files."""

import json
import shutil
import sys

import numpy as np
import pytest
from scipy.signal import resample_poly

import faultlib as fl

bearing_datasets = pytest.importorskip("bearing_datasets")

FS = 2000
NOISE = np.random.default_rng(0).standard_normal(FS)
BUILDER = """
import json
import numpy as np

CHANNELS = {channels!r}

def recordings(raw):
    for row in json.loads((raw / "rows.json").read_text()):
        with np.load(raw / (row["recording_id"] + ".npz")) as signals:
            yield {{**row, "signals": dict(signals)}}
"""
NEAR_ORDERS = {"bpfi": 5.4, "bpfo": 3.6, "bsf": 2.4, "ftf": 0.4}
FAR_ORDERS = {"bpfi": 4.9, "bpfo": 3.1, "bsf": 2.0, "ftf": 0.38}


def make_tone(hz, fs=FS, seconds=1.0):
    return np.sin(2 * np.pi * hz * np.arange(round(fs * seconds)) / fs)


def build_dataset(root, name, channels, recordings):
    spec_directory = root / "specs" / name
    (raw_directory := spec_directory / "raw").mkdir(parents=True)
    rows = []
    for recording_id, (signals, fields) in recordings.items():
        np.savez(raw_directory / f"{recording_id}.npz", **signals)
        fault = fields.get("fault_type", "unknown")
        location = "none" if fault == "normal" else "unknown"
        labels = {"native_label": fault, "fault_type": fault, "fault_location": location}
        rows.append({"recording_id": recording_id, **labels, **fields})
    (raw_directory / "rows.json").write_text(json.dumps(rows))
    common = {"sensor_location": "test_bearing", "fs": FS}
    channels = {channel: common | fields for channel, fields in channels.items()}
    (spec_directory / "builder.py").write_text(BUILDER.format(channels=channels))
    sources = [{"type": "local", "path": str(raw_directory)}]
    (spec_directory / "dataset.yaml").write_text(
        json.dumps({"name": name, "license": "none", "citation": "none", "sources": sources})
    )
    bearing_datasets.build(spec_directory, root)


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("built")
    channels = {
        "near": {"quantity": "acceleration", "unit": "g", **NEAR_ORDERS},
        "far": {"quantity": "acceleration", "unit": "unknown", **FAR_ORDERS},
        "amps": {"quantity": "current", "unit": "A", "fs": 500, **dict.fromkeys(NEAR_ORDERS, 0.0)},
    }
    signals = {
        "near": make_tone(700),
        "far": make_tone(90, seconds=1.1),
        "amps": make_tone(50, 500),
    }
    columns = ("fault_type", "bearing_id", "speed_rpm", "speed_profile")
    rig = {
        "sound": (signals, ("normal", "A", 1800.0, "constant")),
        "pitted": (signals, ("rolling_element", "B", 900.0, "unknown")),
        "ramp": (signals, ("outer+inner+outer", "unknown", 3000.0, "varying")),
        "idle": ({"far": make_tone(10)}, ("unknown", "none", 0.0, "constant")),
        "supply": ({"amps": make_tone(50, 500)}, ("electrical", "none", 1800.0, "constant")),
    }
    rig = {
        recording_id: (x, dict(zip(columns, fields, strict=True)))
        for recording_id, (x, fields) in rig.items()
    }
    for load, (_, fields) in enumerate(rig.values()):
        fields |= {"load": float(load), "load_unit": "hp"}
    build_dataset(root, "rig", channels, rig)
    counts = {"x": np.arange(100, dtype=np.int16)}
    life = {
        f"t{seconds}": (counts, {"run_id": "run 1", "time_s": seconds})
        for seconds in (0.0, 0.036, 5400.0)
    }
    build_dataset(root, "life", {"x": {}}, life)
    gap = {"good": ({"mic": make_tone(5)}, {}), "gap": ({"mic": np.array([0, np.nan, 1])}, {})}
    build_dataset(root, "audio", {"mic": {"quantity": "sound_pressure"}}, gap)
    channels = {
        "in_g": {"quantity": "acceleration", "unit": "V", "sensitivity": "100 mV/g"},
        "in_si": {"quantity": "acceleration", "unit": "mV", "sensitivity": "10 mV/(m/s^2)"},
        "in_volts": {"quantity": "acceleration", "unit": "V", "sensitivity": "unknown"},
    }
    build_dataset(root, "volts", channels, {"only": (dict.fromkeys(channels, NOISE), {})})
    channels = {
        "motor": {"quantity": "acceleration", "unit": "g", "sensor_location": "motor_bearing"},
        "gearbox": {"quantity": "acceleration", "unit": "g", "sensor_location": "gearbox"},
        "speed": {"quantity": "speed", "unit": "Hz", "fs": 2, "sensor_location": "motor_shaft"},
        "speed_time": {"quantity": "time", "unit": "s", "fs": 2},
    }
    signals = {"motor": NOISE, "gearbox": NOISE, "speed": np.array([10.0, 20, 30])}
    varying = {"speed_rpm": 1800.0, "speed_profile": "increasing"}
    run_ups = {
        "regular": (signals, varying),
        "irregular": (signals | {"speed_time": 1e9 + np.array([0, 0.25, 1])}, varying),
        "at_rest": (signals | {"speed": np.zeros(3)}, varying),
    }
    build_dataset(root, "run_up", channels, run_ups)
    # Resampling "slow" to the rate of "fast" would take hundreds of terabytes.
    signals = {"slow": np.zeros(100_000), "fast": np.zeros(100)}
    build_dataset(root, "huge", {"slow": {"fs": 1}, "fast": {"fs": 10**9}}, {"only": (signals, {})})
    return root


def test_catalog_selects_accelerometers_by_default(root):
    data = fl.from_bearing_datasets("rig", root=root)
    assert data.name == "rig"
    assert [recording.name for recording in data] == ["sound", "pitted", "ramp", "idle"]
    assert (data[0].channels, data[0].units, data[0].fs) == (("near", "far"), ("g", ""), FS)
    assert (data[3].channels, data[3].units) == (("far",), None)
    np.testing.assert_array_equal(data[0].data, np.float32([make_tone(700), make_tone(90)]))
    assert data[:3].windows(length=1000).shape == (6, 2, 1000)


def test_catalog_maps_labels_ids_speeds_and_orders(root):
    data = fl.from_bearing_datasets("rig", root=root)
    assert [recording.label for recording in data] == ["normal", "ball", "inner+outer", None]
    assert [recording.bearing_id for recording in data] == ["A", "B", None, None]
    assert [recording.rpm for recording in data] == [1800, 900, None, None]
    assert data[0].bearings == (
        fl.Bearing.from_orders(**NEAR_ORDERS),
        fl.Bearing.from_orders(**FAR_ORDERS),
    )
    assert (data[0].machine, data[0].time) == (None, None)


def test_catalog_converts_volts_by_sensitivity(root):
    recording = fl.from_bearing_datasets("volts", root=root)[0]
    assert recording.units == ("g", "m/s^2", "V")
    np.testing.assert_allclose(recording.data, np.outer([10, 0.1, 1], NOISE), rtol=1e-6)
    volts = fl.Recording([NOISE] * 3, FS)
    assert (recording.identity, recording.origin) == (volts.identity, volts.origin)


def test_catalog_takes_varying_speed_from_speed_channel_of_same_machine(root):
    regular, irregular, at_rest = fl.from_bearing_datasets("run_up", channels=["motor"], root=root)
    assert regular.speed.interpolate_rpm(0.25) == pytest.approx(900, rel=0.02)
    assert irregular.speed.interpolate_rpm(0.25) == pytest.approx(1200, rel=0.02)
    assert at_rest.rpm is None
    assert fl.from_bearing_datasets("run_up", channels=["gearbox"], root=root)[0].rpm is None


def test_catalog_orders_match_bearing_orders():
    from bearing_datasets.bearings import fault_orders

    bearing = fl.Bearing(12, 6.35, 31.0, 15)
    assert fault_orders(12, 6.35, 31.0, 15) == pytest.approx(vars(bearing), abs=1e-5)


def test_catalog_resamples_to_highest_channel_rate(root):
    recording = fl.from_bearing_datasets("rig", channels=["amps", "near"], root=root)[0]
    assert (recording.channels, recording.units, recording.fs) == (("amps", "near"), ("A", "g"), FS)
    assert recording.bearing is None
    np.testing.assert_allclose(recording.data[0, 300:-300], make_tone(50)[300:-300], atol=1e-3)
    np.testing.assert_array_equal(recording.data[1], np.float32(make_tone(700)))


def test_catalog_maps_run_to_bearing_and_operating_hours(root, monkeypatch):
    monkeypatch.setenv("BEARING_DATASETS_ROOT", str(root))
    data = fl.from_bearing_datasets("life")
    assert [recording.time for recording in data] == ["0", "0.00001", "1.5"]
    assert {(recording.machine, recording.bearing_id, recording.label) for recording in data} == {
        ("run 1", "run 1", None)
    }
    assert (data[0].rpm, data[0].bearing, data[0].units) == (None, None, None)
    np.testing.assert_array_equal(data[0].data, [np.arange(100)])


@pytest.mark.parametrize(
    ("options", "expected_names"),
    [
        ({"where": {"speed_rpm": 900}}, ["pitted"]),
        ({"where": {"fault_type": ["normal", "unknown"], "bearing_id": "A"}}, ["sound"]),
        ({"where": {"quantity": "current", "speed_rpm": 1800}}, ["sound", "supply"]),
        ({"channels": "near"}, ["sound", "pitted", "ramp"]),
    ],
)
def test_catalog_filters_by_where_and_channels(root, options, expected_names):
    assert [
        recording.name for recording in fl.from_bearing_datasets("rig", root=root, **options)
    ] == expected_names


@pytest.mark.parametrize(
    ("name", "options", "pattern"),
    [
        ("cwru", {}, "bearing-datasets build cwru"),
        ("crwu", {}, "'crwu'.*bearing-datasets list"),
        ("rig", {"where": "load == 0"}, "^where .*load == 0"),
        ("rig", {"where": {"rpm": 900}}, "'rpm'.*'speed_rpm'"),
        ("rig", {"where": {"fault_type": ["normal", "ball"]}}, "'ball'.*'rolling_element'"),
        ("rig", {"where": {"fault_type": "normal", "speed_rpm": 900}}, "'speed_rpm': 900"),
        ("rig", {"channels": ["near", "top"]}, "'top'.*'near', 'far', 'amps'"),
        ("rig", {"channels": []}, r"'channel': \[\]"),
        ("audio", {}, "channels=.*'mic'"),
        ("audio", {"channels": ["mic"]}, "gap.*audio.*NaN"),
    ],
)
def test_catalog_rejects_invalid_arguments(root, name, options, pattern):
    with pytest.raises(fl.InputError, match=pattern):
        fl.from_bearing_datasets(name, root=root, **options)


def test_catalog_checks_memory_before_reading_signals(root, tmp_path):
    shutil.copytree(root / "huge", tmp_path / "huge", ignore=shutil.ignore_patterns("signals"))
    with pytest.raises(fl.InputError, match=r"only.*huge"):
        fl.from_bearing_datasets("huge", channels=["slow"], root=tmp_path)
    with pytest.raises(fl.InputError, match=r"GiB.*where="):
        fl.from_bearing_datasets("huge", root=tmp_path)
    assert len(fl.from_bearing_datasets("huge", channels=["slow"], root=root)) == 1


def test_catalog_requires_root(tmp_path, monkeypatch):
    monkeypatch.delenv("BEARING_DATASETS_ROOT", raising=False)
    monkeypatch.setenv("APPDATA", str(tmp_path))
    with pytest.raises(fl.InputError, match="root="):
        fl.from_bearing_datasets("cwru")


def test_catalog_reports_missing_package(monkeypatch):
    monkeypatch.setitem(sys.modules, "bearing_datasets", None)
    with pytest.raises(fl.InputError, match="pip install bearing-datasets"):
        fl.from_bearing_datasets("cwru")


def test_catalog_stores_load_as_table_column(root):
    table = fl.from_bearing_datasets("rig", root=root).table.set_index("name")
    assert table.loc["pitted", ["load", "load_unit"]].tolist() == [1, "hp"]


def test_cwru_manifest_speeds_match_shaft_lines(cwru):
    # 174.mat lasts 1.3 s and has no shaft line.
    for recording in (recording for recording in cwru if recording.name != "174.mat"):
        signal = resample_poly(recording.data[0], 1, round(recording.fs / 500))
        amplitude_by_rpm = np.abs(np.fft.rfft(signal * np.hanning(len(signal)), 500 * 60))
        line_rpm = 1700 + amplitude_by_rpm[1700:1820].argmax()
        assert recording.rpm == pytest.approx(line_rpm, abs=3), recording.name
