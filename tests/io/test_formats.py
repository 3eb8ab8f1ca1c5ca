"""The binary file formats: valid, truncated and real files."""

import os
import struct
import tracemalloc
from pathlib import Path

import h5py
import nptdms
import numpy as np
import pandas as pd
import psutil
import pytest
import pyuff
import soundfile
from scipy.io import savemat

import faultlib as fl
from tests.io.helpers import (
    ACC,
    FS,
    NOON,
    OTHER_ACC,
    TIME,
    create_tdms_segments,
    create_uff_data_set,
    linux_only,
    read_expecting_note,
    write_columns,
    write_tdms,
    write_uff,
)

DE, FE = np.random.default_rng(0).standard_normal((2, 500)).astype(np.float32)
SIGNALS = {"de": DE, "fe": FE}
SECONDS = np.arange(500) / 25_600


def write_mat73(path, variables, **dataset_options):
    """Write MAT v7.3. A dict is a struct, and a list of dicts is a struct array."""

    def write_value(group, name, value):
        if isinstance(value, dict):
            struct_group = group.create_group(name)
            for field, item in value.items():
                write_value(struct_group, field, item)
        elif isinstance(value, list):
            struct_group, heap = group.create_group(name), group.file.require_group("#refs#")
            for field in value[0]:
                references = [[write_value(heap, str(len(heap)), item[field])] for item in value]
                struct_group.create_dataset(field, data=references, dtype=h5py.ref_dtype)
        else:
            is_text = isinstance(value, str)
            data = np.uint16(list(map(ord, value))) if is_text else np.float64(value)
            dataset = group.create_dataset(name, data=np.atleast_2d(data.T), **dataset_options)
            dataset.attrs["MATLAB_class"] = np.bytes_("char" if is_text else "double")
        return group[name].ref

    with h5py.File(path, "w", userblock_size=512) as file:
        for name, value in variables.items():
            write_value(file, name, value)
    with path.open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    return path


def write_mat5(path, variables):
    """Write the same variables as `write_mat73`, as MAT v5."""

    def convert_value(value):
        if isinstance(value, list):
            dtype = [(field, object) for field in value[0]]
            return np.array([tuple(item.values()) for item in value], dtype)
        if isinstance(value, dict):
            return {field: convert_value(item) for field, item in value.items()}
        return value

    savemat(path, convert_value(variables))
    return path


def write_tdms_example(path):
    properties = {"wf_increment": 1 / 25_600, "unit_string": "g"}
    with nptdms.TdmsWriter(path) as writer:
        for half in (slice(250), slice(250, None)):
            channels = [
                nptdms.ChannelObject("rig", name, values[half], properties)
                for name, values in SIGNALS.items()
            ]
            writer.write_segment([nptdms.RootObject({"RPM": 1480}), *channels])


def write_uff_example(path):
    data_sets = [
        create_uff_data_set(SECONDS, rsp_ent_name=name, data=values, ordinate_axis_units_lab="g")
        for name, values in SIGNALS.items()
    ]
    pyuff.UFF(str(path)).write_sets(data_sets, mode="overwrite")


def write_parquet_example(path):
    index = pd.Timestamp("2024-03-01 12:00") + pd.to_timedelta(SECONDS, "s")
    table = pd.DataFrame({"de (g)": DE, "fe (g)": FE, "rpm": 1480, "label": "inner"}, index)
    table.to_parquet(path)


WRITERS = {
    "a.mat": lambda path: savemat(path, {**SIGNALS, "dt": 1 / 25_600, "rpm": 1480}),
    "v73.mat": lambda path: write_mat73(path, {"rig": {**SIGNALS, "fs": 25_600, "rpm": 1480}}),
    "a.tdms": write_tdms_example,
    "a.uff": write_uff_example,
    "a.parquet": write_parquet_example,
    "a.wav": lambda path: soundfile.write(path, np.c_[DE, FE], 25_600, "FLOAT"),
    "a.npz": lambda path: np.savez(path, **SIGNALS, sample_rate=25_600, speed_rpm=1480),
    "a.npy": lambda path: np.save(path, np.c_[SECONDS, DE, FE]),
}


@pytest.mark.parametrize("name", WRITERS)
def test_read_gives_same_recording_in_every_format_without_modifying_file(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    original_bytes = path.read_bytes()
    recording = fl.read(path)
    np.testing.assert_allclose(recording.data, [DE, FE], rtol=1e-5)
    assert recording.fs == 25_600
    assert recording.rpm == (None if name in ("a.uff", "a.wav", "a.npy") else 1480)
    assert recording.units == (("g", "g") if name in ("a.tdms", "a.uff", "a.parquet") else None)
    suffixes = recording.channels and [channel[-2:] for channel in recording.channels]
    assert suffixes == (None if name in ("a.wav", "a.npy") else ["de", "fe"])
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (original_bytes, [path])


@pytest.mark.parametrize("name", [*WRITERS, "a.csv"])
def test_read_accepts_non_utf8_file_name(tmp_path, name):
    WRITERS.get(name, lambda path: write_columns(path, {"t": TIME, "a": ACC}))(tmp_path / name)
    expected = fl.read(tmp_path / name)
    try:
        path = (tmp_path / name).rename(tmp_path / f"L\udcfcfter {name}")
    except OSError:
        pytest.skip("this file system accepts only UTF-8")
    assert fl.read(path).digest == expected.digest


def test_mat_nested_struct_gives_rate_and_speed(tmp_path):
    struct_fields = {"t": np.arange(500) / 2e3, "accel": DE, "Fs": 2000, "rpm": 1480}
    recording = fl.read(write_columns(tmp_path / "a.mat", {"rig": struct_fields}))
    assert (recording.fs, recording.rpm, recording.channels) == (2000, 1480, ("rig.accel",))
    np.testing.assert_array_equal(recording.data, [DE])


@pytest.mark.parametrize("matrix", [np.c_[DE, FE], np.r_[[DE, FE]], np.c_[np.arange(500), DE, FE]])
def test_mat_matrix_gives_channels_in_either_orientation(tmp_path, matrix):
    recording = fl.read(write_columns(tmp_path / "a.mat", {"x": matrix}), fs=FS)
    np.testing.assert_array_equal(recording.data, [DE, FE])


def test_mat_structs_have_separate_rates_and_units(tmp_path):
    variables = {
        "de": {"x": DE, "fs": 2000, "unit": "g"},
        "fe": {"x": FE[:99], "fs": 400, "unit": "V"},
    }
    recording = fl.read(write_columns(tmp_path / "a.mat", variables), channels="fe")
    assert (recording.fs, recording.units, recording.data.shape) == (400, ("V",), (1, 99))


def test_mat_name_and_unit_lists_describe_matrix(tmp_path):
    names, units = np.array(["DE", "FE"], object), np.array(["g", "m/s^2"], object)
    variables = {"data": np.c_[DE, FE], "t": SECONDS, "channel_names": names, "units": units}
    recording = fl.read(write_columns(tmp_path / "a.mat", variables))
    assert recording.fs == 25_600
    assert (recording.channels, recording.units) == (("DE", "FE"), ("g", "m/s^2"))


both_mat_versions = pytest.mark.parametrize("write_mat", [write_mat5, write_mat73])


@both_mat_versions
def test_mat_struct_array_elements_have_own_name_unit_and_rate(tmp_path, write_mat):
    elements = [
        {"Name": "DE", "Data": DE, "Unit": "g", "Fs": 2000},
        {"Name": "FE", "Data": FE, "Unit": "m/s^2", "Fs": 2000},
        {"Name": "casing", "Data": DE[:100], "Unit": "mm/s", "Fs": 400},
    ]
    path = write_mat(tmp_path / "a.mat", {"ch": elements})
    both, casing = fl.read(path, channels=[0, 1]), fl.read(path, channels="casing")
    assert (both.channels, both.units, both.fs) == (("DE", "FE"), ("g", "m/s^2"), 2000)
    assert (casing.units, casing.fs) == (("mm/s",), 400)
    np.testing.assert_array_equal(fl.read(path, channels="ch.Data[1]").data, [FE])


@both_mat_versions
def test_mat_x_index_assigns_time_base(tmp_path, write_mat):
    axes = [{"Name": "slow", "Data": np.arange(40) / 20}, {"Name": "fast", "Data": TIME}]
    channels = [
        {"Name": "shaft", "Data": np.linspace(1000, 2000, 40), "Unit": "rpm", "XIndex": 1},
        {"Name": "housing", "Data": ACC, "Unit": "g", "XIndex": 2},
    ]
    recording = fl.read(write_mat(tmp_path / "a.mat", {"run": {"X": axes, "Y": channels}}))
    assert (recording.channels, recording.units, recording.fs) == (("housing",), ("g",), FS)
    assert recording.speed.interpolate_rpm(0.975) == pytest.approx(1500, rel=0.01)


@both_mat_versions
@pytest.mark.parametrize("labels", [("de", "fe"), ("de",)])
def test_mat_simulink_labels_name_signals(tmp_path, write_mat, labels):
    signals = [{"values": SIGNALS[label], "dimensions": 1, "label": label} for label in labels]
    variables = {"scope": {"time": SECONDS, "signals": signals}}
    recording = fl.read(write_mat(tmp_path / "a.mat", variables))
    assert (recording.channels, recording.fs) == (labels, 25_600)


def test_mat_name_describes_data_field_and_not_time_field(tmp_path):
    elements = [{"name": name, "t": SECONDS, "y": x, "unit": "g"} for name, x in SIGNALS.items()]
    recording = fl.read(write_mat5(tmp_path / "a.mat", {"s": elements}))
    assert (recording.channels, recording.units, recording.fs) == (("de", "fe"), ("g", "g"), 25_600)


def test_mat_label_of_single_struct_is_no_channel_name(tmp_path):
    variables = {"rig": {"data": DE, "fs": FS, "label": "inner", "name": "pump 7"}}
    assert fl.read(write_mat5(tmp_path / "a.mat", variables)).channels == ("rig.data",)


ZEROS = np.zeros(2_000_000)
COMPRESSED_WRITERS = {
    "a.mat": lambda path: savemat(path, {"a": DE, "s": {"x": ZEROS}}, do_compression=True),
    "v73.mat": lambda path: write_mat73(path, {"s": {"x": ZEROS}}, compression="gzip"),
    "a.npz": lambda path: np.savez_compressed(path, x=ZEROS),
    "a.parquet": lambda path: pd.DataFrame({"x": ZEROS}).to_parquet(path),
    "a.flac": lambda path: soundfile.write(path, ZEROS, FS),
}


@pytest.mark.parametrize("name", COMPRESSED_WRITERS)
def test_memory_limit_rejects_compressed_file_before_decoding(tmp_path, monkeypatch, name):
    COMPRESSED_WRITERS[name](path := tmp_path / name)
    fl.inspect(write_columns(tmp_path / "import.mat", SIGNALS))
    monkeypatch.setattr("faultlib.core.runtime._MEMORY_LIMIT", limit := ZEROS.nbytes // 2)
    assert 2 * path.stat().st_size < limit
    tracemalloc.start()
    try:
        with pytest.raises(fl.InputError, match="GiB"):
            fl.read(path, fs=FS)
        assert tracemalloc.get_traced_memory()[1] < limit
    finally:
        tracemalloc.stop()


@linux_only
@pytest.mark.parametrize("name", WRITERS)
def test_plan_keeps_no_file_open_or_mapped(tmp_path, name):
    WRITERS[name](path := tmp_path / name)
    plan, process = fl.inspect(path), psutil.Process()
    assert str(path) not in {item.path for item in process.memory_maps() + process.open_files()}
    assert plan.problem is None


def test_numpy_formats_never_unpickle(tmp_path):
    marker_path = tmp_path / "unpickled"

    class TouchOnUnpickle:
        def __reduce__(self):
            return Path.touch, (marker_path,)

    np.savez(tmp_path / "a.npz", x=DE, meta=np.array([TouchOnUnpickle()]))
    np.save(tmp_path / "a.npy", np.array([TouchOnUnpickle()] * 40))
    np.testing.assert_array_equal(fl.read(tmp_path / "a.npz", fs=FS).data, [DE])
    with pytest.raises(fl.InputError, match="pickle"):
        fl.read(tmp_path / "a.npy", fs=FS)
    assert not marker_path.exists()


@pytest.mark.parametrize("fraction", [0, 0.002, 0.02, 0.3, 0.7, 0.98])
@pytest.mark.parametrize("name", WRITERS)
def test_read_rejects_truncated_file_with_name_and_size(tmp_path, name, fraction):
    WRITERS[name](path := tmp_path / name)
    size = int(fraction * path.stat().st_size)
    os.truncate(path, size)
    with pytest.raises(fl.InputError, match=rf"(?s){name}: .*\b{size:,} bytes"):
        fl.read(path, fs=25_600)


@pytest.mark.parametrize("name", [*WRITERS, "a.csv", "a.xlsx", "a"])
def test_read_rejects_file_of_another_format(tmp_path, name):
    (tmp_path / name).write_bytes(b"\x89PNG\r\n\x1a\n" + np.random.default_rng(0).bytes(4000))
    with pytest.raises(fl.InputError, match=rf"(?s){name}: .*(4,008 bytes|text)"):
        fl.read(tmp_path / name, fs=1000)


def test_tdms_truncated_within_segment_is_rejected(tmp_path):
    content = write_tdms(tmp_path / "a.tdms", create_tdms_segments([0, 1])).read_bytes()
    offset = content.rfind(b"TDSm")
    for size in (offset - 1, *range(offset + 1, offset + 200, 3), len(content) - 8):
        (tmp_path / "b.tdms").write_bytes(content[:size])
        with pytest.raises(fl.InputError, match=r"b\.tdms: .*truncated"):
            fl.read(tmp_path / "b.tdms")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("a.wav", {"format": variant}) for variant in ("WAV", "WAVEX", "RF64", "W64")),
        ("a.wav", {"endian": "BIG"}),
        ("a.flac", {}),
    ],
)
def test_audio_truncated_is_rejected(tmp_path, name, options):
    soundfile.write(path := tmp_path / name, np.tile(ACC, 4) / 8, FS, **options)
    assert fl.read(path).duration == 8
    for fraction in (0.999, 0.6, 0.1):
        os.truncate(path, size := int(fraction * path.stat().st_size))
        with pytest.raises(fl.InputError, match=f"{size:,} bytes"):
            fl.read(path)


def test_wav_streaming_header_is_accepted_and_unfinalized_header_is_rejected(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", ACC / 8, FS)
    content = path.read_bytes()
    path.write_bytes(content[:40] + b"\xff" * 4 + content[44:])
    assert fl.read(path).duration == 2
    path.write_bytes(content + b"LIST" + struct.pack("<L", 100) + bytes(100))
    assert fl.read(path).duration == 2
    path.write_bytes(content[:40] + struct.pack("<L", 1000) + content[44:])
    with pytest.raises(fl.InputError, match=r"header.*1,000"):
        fl.read(path)


@pytest.mark.parametrize(
    ("name", "variant", "length_bytes"),
    [
        ("a.wav", "WAV", slice(40, 44)),
        ("a.wav", "RF64", slice(20, 44)),
        ("a.flac", "FLAC", slice(22, 26)),
    ],
)
def test_audio_header_without_length_is_rejected_with_cause(tmp_path, name, variant, length_bytes):
    soundfile.write(path := tmp_path / name, ACC / 8, FS, format=variant)
    content = bytearray(path.read_bytes())
    content[length_bytes] = bytes(len(content[length_bytes]))
    path.write_bytes(content)
    assert "header" in fl.inspect(path).problem


def test_wav_unfinalized_header_is_rejected_if_silence_follows_declared_length(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", np.r_[np.zeros(1000), ACC / 800], FS)
    content = path.read_bytes()
    path.write_bytes(content[:40] + struct.pack("<L", 1000) + content[44:])
    assert "header" in fl.inspect(path).problem


def write_uff_data_sets(path, *fields):
    """Write a data set 58 for each dict, and a data set 164 for each length factor."""
    data_sets = [
        create_uff_data_set(TIME[:400], **{"rsp_node": node} | item)
        if isinstance(item, dict)
        else {"type": 164, "units_code": 9, "length": item, "force": 1, "temp": 1, "temp_offset": 0}
        for node, item in enumerate(fields)
    ]
    pyuff.UFF(str(path)).write_sets(data_sets, mode="overwrite")
    return path


@pytest.mark.parametrize(
    ("length_factor", "fields", "expected_units"),
    [
        (1, {}, ("m/s2",)),
        (1000, {}, ("mm/s2",)),
        (1 / 0.3048, {}, ("ft/s2",)),
        (1 / 0.0254, {"ordinate_spec_data_type": 11}, ("in/s",)),
        (1000, {"ordinate_spec_data_type": 8}, ("mm",)),
        (1000, {"ordinate_axis_units_lab": "g"}, ("g",)),
        (1000, {"rsp_dir": -6}, None),
        (1000, {"ordinate_spec_data_type": 0}, None),
        (7, {}, None),
    ],
)
def test_uff_unit_system_gives_unit_without_rescaling(
    tmp_path, length_factor, fields, expected_units
):
    recording = fl.read(write_uff_data_sets(tmp_path / "a.uff", length_factor, fields))
    assert recording.units == expected_units
    np.testing.assert_array_equal(recording.data, np.float32([ACC[:400]]))


def test_uff_unit_system_applies_to_following_data_sets(tmp_path):
    path = write_uff_data_sets(tmp_path / "a.uff", {}, 1, {}, 1000, {})
    assert fl.read(path).units == ("", "m/s2", "mm/s2")


@pytest.mark.parametrize(
    ("data_type", "unit", "scale"), [(19, "NONE", 1), (19, "Hz", 1 / 60), (1, "1/min", 1)]
)
def test_uff_speed_ordinate_gives_speed_trace(tmp_path, data_type, unit, scale):
    speed = {"id1": "Time for shaft", "data": scale * np.linspace(600, 1200, 400)}
    speed |= {"ordinate_spec_data_type": data_type, "ordinate_axis_units_lab": unit}
    recording = fl.read(write_uff_data_sets(tmp_path / "a.uff", speed, {"id1": "DE"}))
    assert (recording.channels, recording.rpm) == (("DE",), pytest.approx(900, rel=0.01))


@pytest.mark.parametrize("unit", ["V", "NONE"])
def test_uff_speed_ordinate_without_speed_unit_may_be_tachometer(tmp_path, unit):
    pulses = {"id1": "Tacho", "data": 5.0 * (np.arange(400) % 40 < 4)}
    pulses |= {"ordinate_spec_data_type": 19, "ordinate_axis_units_lab": unit}
    path = write_uff_data_sets(tmp_path / "a.uff", pulses, {"id1": "DE"})
    assert fl.read(path, pulses_per_rev=2).rpm == pytest.approx(1500)


@pytest.mark.parametrize(
    ("id_line", "expected_time"),
    [
        ("05-Mar-24 07:08:09", "2024-03-05 07:08:09"),
        ("05-MAR-98 07:08:09", "1998-03-05 07:08:09"),
        ("5-Mar-04", "2004-03-05 00:00:00"),
        ("05/mar/2024 07:08:09", "2024-03-05 07:08:09"),
        ("Tue Mar 05 19:08:09 2024", "2024-03-05 19:08:09"),
        ("2024-03-05 07:08:09.250", "2024-03-05 07:08:09"),
        ("03/05/2024 07:08", "03/05/2024 07:08"),
        ("Run 5", None),
        ("NONE", None),
    ],
)
def test_uff_id_line_3_gives_time(tmp_path, id_line, expected_time):
    assert fl.read(write_uff_data_sets(tmp_path / "a.uff", {"id3": id_line})).time == expected_time


def test_uff_data_sets_are_stacked_only_if_created_together(tmp_path):
    def write_two_data_sets(time_of_day, **fields):
        second = {"id3": f"05-Mar-24 {time_of_day}", **fields}
        return write_uff_data_sets(tmp_path / "a.uff", {"id3": "05-Mar-24 07:00:00"}, second)

    assert len(fl.read(write_two_data_sets("07:00:02")).data) == 2
    assert "channels=" in fl.inspect(write_two_data_sets("07:00:02", rsp_node=0)).problem
    assert "channels=" in fl.inspect(path := write_two_data_sets("09:30:00")).problem
    assert fl.read(path, channels=1).time == "2024-03-05 09:30:00"


def test_uff_uneven_abscissa_belongs_to_its_data_set(tmp_path):
    fields = [{"abscissa_spacing": 0, "x": np.arange(400) / fs} for fs in (100, 1000)]
    path = write_uff_data_sets(tmp_path / "a.uff", *fields)
    assert [fl.read(path, channels=index).fs for index in (0, 1)] == [100, 1000]


def test_uff_full_id_line_selects_channel(tmp_path):
    fields = [{"rsp_ent_name": "Motor bear", "id1": f"Motor bearing {end}"} for end in "AB"]
    fields[1]["data"] = OTHER_ACC[:400]
    recording = fl.read(
        write_uff_data_sets(tmp_path / "a.uff", *fields), channels="Motor bearing B"
    )
    np.testing.assert_array_equal(recording.data, np.float32([OTHER_ACC[:400]]))


def write_tdms_groups(path, groups):
    """Write {group: (properties, {channel: (values, properties)})}."""
    with nptdms.TdmsWriter(path) as writer:
        for group, (properties, channels) in groups.items():
            objects = [nptdms.ChannelObject(group, name, *data) for name, data in channels.items()]
            writer.write_segment([nptdms.GroupObject(group, properties), *objects])
    return path


LABVIEW_EPOCH = np.datetime64("1904-01-01", "us")
HOUR = np.timedelta64(1, "h")
STAMPS = NOON + np.arange(len(ACC)) * (1_000_000 // FS)


@pytest.mark.parametrize(
    ("first", "second", "expected_time"),
    [
        ({"wf_start_time": LABVIEW_EPOCH}, {}, None),
        ({"wf_start_time": np.datetime64(0, "us")}, {"wf_start_offset": 0.0}, None),
        ({"wf_start_time": NOON, "wf_start_offset": 60.0}, {}, "2024-03-01 12:01:00"),
        ({"wf_start_time": NOON}, {"wf_start_time": LABVIEW_EPOCH}, "2024-03-01 12:00:00"),
        ({"wf_start_time": LABVIEW_EPOCH}, {"wf_start_time": NOON}, "2024-03-01 12:00:00"),
    ],
)
def test_tdms_start_time_ignores_epochs(tmp_path, first, second, expected_time):
    step = {"wf_increment": 1 / FS}
    channels = {"a": (ACC, step | first), "b": (OTHER_ACC, step | second)}
    recording = fl.read(write_columns(tmp_path / "a.tdms", channels))
    assert (recording.channels, recording.time) == (("a", "b"), expected_time)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [
        ("wf_start_time", NOON, NOON + 500_000),
        ("wf_start_time", LABVIEW_EPOCH, LABVIEW_EPOCH + 500_000),
        ("wf_start_offset", 0.0, 0.5),
    ],
)
def test_tdms_channels_with_different_starts_are_not_stacked(tmp_path, name, first, second):
    step = {"wf_increment": 1 / FS}
    channels = {"a": (ACC, step | {name: first}), "b": (OTHER_ACC, step | {name: second})}
    assert "0.5 s" in fl.inspect(write_columns(tmp_path / "a.tdms", channels)).problem


def test_tdms_groups_have_own_timestamps_and_speed(tmp_path):
    # LabVIEW writes these properties for an array without timing information.
    untimed = {"wf_increment": 1.0, "wf_start_time": LABVIEW_EPOCH, "wf_start_offset": 0.0}
    groups = {
        f"run {index}": (
            {"RPM": rpm},
            {"acc": (ACC, untimed), "stamp": (STAMPS + index * HOUR, untimed)},
        )
        for index, rpm in enumerate((900, 1500))
    }
    path = write_tdms_groups(tmp_path / "a.tdms", groups)
    assert "channels=" in fl.inspect(path).problem
    recording = fl.read(path, channels="run 1/acc")
    assert (recording.fs, recording.rpm, recording.time) == (FS, 1500, "2024-03-01 13:00:00")


def test_tdms_single_value_channel_is_metadata(tmp_path):
    settings = {
        "shaft speed": (np.array([24.667]), {"unit_string": "Hz"}),
        "fs": (np.array([FS]), {}),
    }
    groups = {"data": ({}, {"acc": (ACC, {})}), "settings": ({}, settings)}
    recording = fl.read(write_tdms_groups(tmp_path / "a.tdms", groups))
    assert (recording.fs, recording.rpm) == (FS, pytest.approx(1480.02))


@pytest.mark.parametrize("is_group_scale", [False, True])
def test_tdms_unit_requires_that_scale_is_applied(tmp_path, is_group_scale):
    counts = np.int16(1000 * ACC)

    def write_scaled_channel(scale_type, status):
        scale = {"NI_Scale[0]_Scale_Type": scale_type, "NI_Scaling_Status": status}
        scale |= {"NI_Scale[0]_Linear_Slope": 0.5, "NI_Scale[0]_Linear_Y_Intercept": 0.0}
        properties = {"wf_increment": 1 / FS, "unit_string": "g"}
        group = (scale, properties) if is_group_scale else ({}, properties | scale)
        return write_tdms_groups(tmp_path / "a.tdms", {"g": (group[0], {"a": (counts, group[1])})})

    linear = fl.read(write_scaled_channel("Linear", "unscaled"))
    np.testing.assert_array_equal(linear.data, [counts / 2])
    assert linear.units == fl.read(write_scaled_channel("Reciprocal", "scaled")).units == ("g",)
    raw = read_expecting_note(
        "unscaled channel", "'a'", write_scaled_channel("Reciprocal", "unscaled")
    )
    np.testing.assert_array_equal(raw.data, [counts])
    assert raw.units is None


@pytest.mark.parametrize("name", ["a.tdms", "a.npz", "a.parquet"])
def test_timestamp_column_gives_rate_and_time(tmp_path, name):
    recording = fl.read(write_columns(tmp_path / name, {"stamp": STAMPS, "acc": ACC}))
    assert (recording.fs, recording.time) == (FS, "2024-03-01 12:00:00")


def test_uff_truncated_after_opening_delimiter_is_rejected(tmp_path):
    path = write_uff(tmp_path / "a.uff", TIME[:99])
    path.write_bytes(path.read_bytes() + b"    -1\n")
    with pytest.raises(fl.InputError, match=r"a\.uff: .*truncated"):
        fl.read(path)


def test_mat_truncated_in_last_variable_is_rejected(tmp_path):
    first_size = write_columns(tmp_path / "a.mat", {"a": ACC}).stat().st_size
    content = write_columns(tmp_path / "a.mat", {"a": ACC, "b": OTHER_ACC}).read_bytes()
    for size in range(first_size + 1, first_size + 80, 3):
        (tmp_path / "b.mat").write_bytes(content[:size])
        with pytest.raises(fl.InputError, match=f"{size:,} bytes"):
            fl.read(tmp_path / "b.mat", FS)


@pytest.fixture
def formats_directory(data_home):
    if not (data_home / "formats").exists():
        pytest.skip("needs formats/ in FAULTLIB_DATA")
    return data_home / "formats"


@pytest.mark.parametrize(
    ("name", "keywords", "fs", "shape", "units"),
    [
        ("mfpt/PlanetBearing.mat", {}, 6104, (1, 244_160), None),
        ("ims/2003.10.22.12.06.24", {"fs": 20_000}, 20_000, (8, 20_480), None),
        ("tdms/raw1.tdms", {}, 50_000, (7, 2000), ("Volts",) * 7),
        ("tdms/Digital_Input.tdms", {"channels": "All Data"}, 2000, (1, 20_000), None),
        ("tdms/Digital_Input.tdms", {"channels": 1}, 40, (1, 400), None),
        ("uff/Sample_UFF58b_bin.uff", {}, 65_536, (1, 79_292), ("Pa",)),
        ("uff/electric_motor_vibration_signal.uff", {}, 51_200, (1, 181_504), ("m/s²",)),
        ("lvm/short.lvm", {}, 25_600, (2, 10), ("Newtons", "m/s^2")),
    ],
)
def test_read_real_files(formats_directory, name, keywords, fs, shape, units):
    recording = fl.read(formats_directory / name, **keywords)
    assert (recording.fs, recording.data.shape, recording.units) == (fs, shape, units)
    assert recording.rpm == (pytest.approx(37.37, abs=0.01) if "mfpt" in name else None)


def test_read_real_truncated_labview_file_adds_note(formats_directory):
    path = formats_directory / "lvm/multi_time_column.lvm"
    recording = read_expecting_note("cut short", r"51,200 .* 3\b", path)
    assert recording.fs == 51_200
    assert (recording.data.shape, recording.units) == ((2, 3), ("Volts", "g"))


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("ims/2003.10.22.12.06.24", "fs="),
        ("tdms/Digital_Input.tdms", "2000 Hz.*40 Hz.*0.8 Hz.*channels="),
        ("uff/sample_dataset58_psd.uff", "spectrum"),
        ("mat73/testfile1.mat", "secondvar"),
    ],
)
def test_read_rejects_real_files_without_unique_signal(formats_directory, name, pattern):
    with pytest.raises(fl.InputError, match=pattern):
        fl.read(formats_directory / name)
