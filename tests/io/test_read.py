"""The keywords and the errors of `fl.read`, and the plan of `fl.inspect`."""

import re

import numpy as np
import pandas as pd
import pytest

import faultlib as fl
from faultlib.cli import main
from tests.io.helpers import (
    ACC,
    FS,
    OTHER_ACC,
    TIME,
    read_expecting_note,
    read_with_notes,
    write_columns,
    write_text,
)

ROWS = "".join(f"{a},{b}\n" for a, b in zip(ACC[:99], OTHER_ACC, strict=False))


def test_inspect_gives_values_with_sources_and_keywords(tmp_path):
    columns = {"t (ms)": 1e3 * TIME, "acc (g)": ACC, "temp": 20 + TIME, "rpm": 1200 + 300 * TIME}
    pd.DataFrame(columns).to_csv(tmp_path / "a.csv", sep=";", decimal=",", index=False)
    plan = fl.inspect(tmp_path / "a.csv", header_rows=1)
    assert plan.findings["header_rows"].source == "given"
    assert (plan.findings["separator"].value, plan.findings["fs"].value) == ("semicolon", FS)
    assert (list(plan.signals), plan.units) == (["acc"], ["g"])
    assert (list(plan.notes), plan.problem) == (["unread column"], None)
    for pattern in (
        r"1 +given +header_rows$",
        r"semicolon .* separator$",
        r"2000 Hz .*\bt +fs$",
        r"1206 to 1794 rpm, mean 1500 .*\brpm +rpm$",
        r"^1 +acc +g +4,000 +signal \(channel 0\)",
        r"^2 +temp +4,000 +left out",
    ):
        assert re.search(pattern, str(plan), re.MULTILINE)


@pytest.mark.parametrize(
    ("text", "problem", "findings", "checks"),
    [
        ("a,b\n" + ROWS, "fs=", {"fs": None, "header_rows": 1}, []),
        ("a,b\n" + ROWS + "x,0.5\n" + ROWS, "Line 101", {"separator": "comma"}, []),
        ("Motor RPM,2950\nPump RPM,1470\n" + ROWS, "fs=", {"rpm": None}, ["unclear speed"]),
        ("", "0 bytes", {}, []),
    ],
)
def test_inspect_gives_partial_plan_for_unreadable_file(tmp_path, text, problem, findings, checks):
    plan = fl.inspect(write_text(tmp_path / "a.csv", text), label="inner")
    assert problem in plan.problem
    assert {name: plan.findings[name].value for name in findings} == findings
    assert list(plan.notes) == checks
    assert all(message in str(plan) for message in [plan.problem, *plan.notes.values()])


def test_plan_escapes_terminal_control_characters(tmp_path):
    report = str(fl.inspect(write_text(tmp_path / "a.csv", "a\x1b[2J,b\n" + ROWS)))
    assert "\x1b" not in report
    assert r"a\x1b[2J" in report


@pytest.mark.parametrize(
    ("text", "keywords", "first_row", "shape"),
    [
        ("12,345\n13,999\n11,120\n" * 9, {"separator": ","}, [12, 345], (2, 27)),
        ("12,345\n13,999\n11,120\n" * 9, {"decimal": "comma"}, [12.345], (1, 27)),
        ("987;1,234\n-1,500;120\n3;4\n" * 6, {"decimal": "."}, [987, 1234], (2, 18)),
        (ROWS.replace(",", "~"), {"separator": "~"}, [ACC[0], OTHER_ACC[0]], (2, 99)),
        ("0.5,0.25\n" + ROWS, {"header_rows": 1}, [ACC[0], OTHER_ACC[0]], (2, 99)),
        ("0,1\n" + ROWS, {"header_rows": 0}, [0, 1], (2, 100)),
        (ROWS + "0.5,0.25\n0.5\n", {"footer_rows": 2}, [ACC[0], OTHER_ACC[0]], (2, 99)),
    ],
)
def test_layout_keywords_override_detection(tmp_path, text, keywords, first_row, shape):
    recording = fl.read(write_text(tmp_path / "a.csv", text), FS, **keywords)
    assert recording.data.shape == shape
    np.testing.assert_allclose(recording.data[:, 0], first_row, rtol=1e-6)


def test_time_column_keywords_override_detection(tmp_path):
    columns = {"time": TIME / 2, "ticks": 500 * np.arange(len(TIME)), "a": ACC}
    path = write_columns(tmp_path / "a.csv", columns)
    for column in ("ticks", 1):
        recording = fl.read(path, time_column=column, time_column_unit="us")
        assert (recording.fs, recording.channels) == (FS, ("a",))
    assert fl.read(path, 500, time_column="none").channels == ("a",)


def test_fs_overrides_file_with_note(tmp_path):
    path = write_columns(tmp_path / "a.mat", {"x": ACC, "sr": 2000})
    assert read_expecting_note("contradicted rate", "fs=1000.*sr = 2000", path, 1000).fs == 1000


def test_channels_matches_part_of_name(tmp_path):
    path = write_columns(tmp_path / "a.mat", {"X1_DE_time": ACC, "X1_FE_time": OTHER_ACC})
    recording = fl.read(path, fs=FS, channels=["FE", "de"], label="inner")
    np.testing.assert_array_equal(recording.data, np.float32([OTHER_ACC, ACC]))
    assert recording.label == "inner"


def test_channels_selects_column_of_any_role(tmp_path):
    columns = {"time": TIME, "n": np.arange(len(TIME)), "rpm": 1500 + TIME, "label": 0 * TIME + 3}
    other_columns = {"temp": 20 + TIME, "fs": 0 * TIME + FS, "a": ACC}
    path = write_columns(tmp_path / "a.csv", columns | other_columns)
    recording = fl.read(path, channels=[*columns, "temp", "fs", "column 6"])
    np.testing.assert_allclose(recording.data[:4], list(columns.values()), rtol=1e-6)
    np.testing.assert_allclose(recording.data[6], ACC, rtol=1e-6)
    assert (recording.fs, round(recording.rpm)) == (FS, 1501)


@pytest.mark.parametrize(
    "keywords",
    [
        *({"header_rows": -1}, {"header_rows": 500}, {"footer_rows": 500}, {"separator": "ab"}),
        *({"decimal": ";"}, {"time_column": "c"}, {"time_column": 2}, {"time_column_unit": "g"}),
        *({"tacho": True}, {"tacho": 1.5}, {"pulses_per_rev": 0}, {"burst": "last"}),
        *({"channels": []}, {"speed_column_unit": "km/h"}),
    ],
)
def test_read_names_invalid_keyword(tmp_path, keywords):
    with pytest.raises(fl.InputError, match=next(iter(keywords))):
        fl.read(write_text(tmp_path / "a.csv", "a,b\n" + ROWS), FS, **keywords)


def test_inspect_command_accepts_every_reader_keyword(tmp_path, capsys):
    pulses = 5.0 * (TIME * 25 % 1 < 0.3)
    columns = {"n": 1e3 * TIME, "a": ACC, "b": pulses, "c": 0 * TIME + 25}
    flags = {
        **{"fs": FS, "rpm": 1500, "channels": "a", "units": "g", "burst": 0},
        **{"header_rows": 1, "footer_rows": 0, "separator": "comma", "decimal": "point"},
        **{"time_column": "n", "time_column_unit": "ms", "tacho": "b", "pulses_per_rev": 1},
        **{"speed_column": "c", "speed_column_unit": "Hz"},
    }
    path = write_columns(tmp_path / "a.csv", columns)
    arguments = [f"--{name}={value}" for name, value in flags.items()]
    assert main(["inspect", str(path), *arguments]) == 0
    assert capsys.readouterr().out.strip() == str(fl.inspect(path, **flags))


@pytest.mark.parametrize(
    ("variables", "keywords", "pattern"),
    [
        ({"x": ACC}, {}, "fs=12_000"),
        ({"x": ACC, "fs": 1, "sr": 2}, {}, "fs = 1.*sr = 2"),
        ({"x": ACC, "y": OTHER_ACC[:99]}, {"fs": 1}, r"x \(4000\).*y \(99\).*channels="),
        ({"X1_DE": ACC, "X2_DE": OTHER_ACC}, {"fs": 1, "channels": "DE"}, "'X1_DE', 'X2_DE'"),
        ({"x": ACC}, {"fs": 1, "channels": "y"}, "'y'.*'x'"),
        ({"note": "hello", "gain": 2}, {"fs": 1}, "'gain', 'note'"),
        ({"x": np.r_[ACC, np.nan]}, {"fs": 1}, "4000.*'x'.*1 NaN"),
    ],
)
def test_read_error_lists_values_in_file(tmp_path, variables, keywords, pattern):
    with pytest.raises(fl.InputError, match=rf"a\.mat.*{pattern}"):
        fl.read(write_columns(tmp_path / "a.mat", variables), **keywords)


def test_read_and_load_reject_file_above_memory_limit(tmp_path):
    with (tmp_path / "a.csv").open("wb") as file:
        file.truncate(2**41)
    with pytest.raises(fl.InputError, match=r"4,096\.0 GiB"):
        fl.read(tmp_path / "a.csv", fs=1)
    with pytest.raises(fl.InputError, match="GiB"):
        fl.load(tmp_path)


@pytest.mark.parametrize("seed", range(150))
def test_read_agrees_with_inspect_for_random_columns_and_keywords(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def choose_option(*options):
        return options[rng.integers(len(options))]

    def generate_values(count):
        t, x = TIME[:count], ACC[:count]
        return choose_option(
            *(x, x, t, -t, 0 * t, 1500 + t, t // 0.01, t % 0.02, np.abs(x), t * 90 % 1 < 0.5),
            *(t + (t > 0.01), np.where(x > 0, t, np.nan), np.arange(count, dtype="u1")),
        )

    names = ("a", "b", "time", "x", "rpm", "speed", "tacho", "f", "fs", "t_rpm", "label")
    length = choose_option(2, 3, 40, 200)
    columns = {
        choose_option(*names): generate_values(choose_option(length, length, length, 5))
        for _ in range(4)
    }
    name = choose_option(*columns)
    keywords = {"fs": choose_option(FS, FS, None), "rpm": choose_option(None, None, 1500)}
    keywords[choose_option("tacho", "speed_column", "time_column", "channels", "label")] = name
    keywords |= choose_option({}, {}, {"pulses_per_rev": 2}, {"burst": choose_option(0, 1)})
    path = write_columns(tmp_path / choose_option("a.csv", "a.npz"), columns)
    plan = fl.inspect(path, **keywords)
    assert path.name in str(plan)
    if plan.problem:
        with pytest.raises(fl.InputError, match=re.escape(plan.problem)):
            read_with_notes(path, **keywords)
    else:
        assert read_with_notes(path, **keywords).channels == tuple(plan.signals)


@pytest.mark.parametrize("function", [fl.read, fl.inspect])
def test_unknown_keyword_is_rejected_with_near_miss(tmp_path, function):
    with pytest.raises(fl.InputError, match=r"'chanels'.*'channels'"):
        function(write_columns(tmp_path / "a.npz", {"a": ACC}), FS, chanels="a")


@pytest.mark.parametrize("bearing_id", ["A+T+B", ["A", "T", "B"], "A+B"])
def test_bearing_ids_may_count_the_tachometer(tmp_path, bearing_id):
    columns = {"a": ACC, "tacho": 5.0 * (TIME * 25 % 1 < 0.3), "b": OTHER_ACC}
    path = write_columns(tmp_path / "a.csv", columns)
    assert fl.read(path, FS, tacho="tacho", bearing_id=bearing_id).bearing_ids == ("A", "B")
