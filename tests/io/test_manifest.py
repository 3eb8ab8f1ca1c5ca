"""Reading a manifest with `fl.load`, and creating or extending one with `fl.write_manifest`."""

import codecs
import datetime
import zipfile

import numpy as np
import openpyxl
import pandas as pd
import pytest

import faultlib as fl
from faultlib.cli import main
from tests.io.helpers import (
    ACC,
    FS,
    TIME,
    get_names,
    linux_only,
    write_columns,
    write_recordings,
    write_text,
)

FIRST, SECOND = np.random.default_rng(0).standard_normal((2, 500)).astype(np.float32)
MANIFEST = (
    "file,label,fs,rpm,bearing_id\nrig/a.mat,damage/inner,12000,1797.5,007\nrig/b.mat,,12000,,\n"
)


def load_with_manifest(directory, text, encoding="utf-8", **keywords):
    write_text(directory / "manifest.csv", text, encoding)
    return fl.load(directory, **keywords)


def get_attributes(dataset, *names):
    return [tuple(getattr(recording, name) for name in names) for recording in dataset]


@pytest.fixture
def directory(tmp_path):
    """A directory with the file a.mat, which has two signals and no metadata."""
    write_columns(tmp_path / "a.mat", {"x": FIRST, "y": SECOND})
    return tmp_path


@pytest.mark.parametrize(
    "text",
    [
        MANIFEST,
        "\ufeff" + MANIFEST.replace("\n", "\r\n"),
        MANIFEST.replace(",", ";").replace("7.5", "7,5"),
        MANIFEST.replace(",", "\t"),
        "Pump trials,,\n\n" + MANIFEST + ",,,,\n\n",
        MANIFEST.replace("file,label", " File , LABEL").replace("bearing_id", "Bearing ID"),
        MANIFEST.replace("damage/inner", " Damage / Inner ").replace("rig/", "rig\\"),
        MANIFEST.replace("12000", "1.2E+04").replace("1797.5", '"1,797.5"'),
        MANIFEST.replace("\n", ",notes\n"),
        MANIFEST.replace("\n", "\r"),
        MANIFEST.replace("file,label,fs,rpm", "File name,Class,Sample rate (Hz),Speed [rpm]"),
        MANIFEST.replace(",fs,", ",fs (kHz),").replace("12000", "12.000"),
    ],
)
def test_manifest_dialects_load_identically(tmp_path, text):
    write_columns(tmp_path / "rig/a.mat", {"x": FIRST})
    write_columns(tmp_path / "rig/b.mat", {"x": SECOND})
    dataset = load_with_manifest(tmp_path, text)
    assert get_attributes(dataset, "name", "label", "fs", "rpm", "bearing_id") == [
        ("rig/a.mat", "damage/inner", 12000, 1797.5, "007"),
        ("rig/b.mat", None, 12000, None, None),
    ]


@pytest.mark.parametrize("seed", range(60))
def test_random_manifest_round_trips_in_random_dialect(tmp_path, seed):
    rng = np.random.default_rng(seed)

    def choose_option(*options):
        return options[rng.integers(len(options))]

    def vary_case_and_padding(text):
        return (
            choose_option("", " ")
            + choose_option(str.upper, str.title, str)(text)
            + choose_option("", "  ", "\xa0")
        )

    names = [f"rig {i}/mesure é,{i}.mat" for i in range(rng.integers(1, 5))]
    labels = ("normal", "défaut/inner", "a, b; c", None)
    expected = [
        (name, choose_option(*labels), choose_option(8000, 25_600), 1797.25, "007")
        for name in names
    ]
    for name in names:
        write_columns(tmp_path / name, {"x": FIRST})
    headings = ["file", "label", "fs", "rpm", "bearing id"]
    table = pd.DataFrame(expected, columns=headings, dtype=object)
    table["file"] = table["file"].str.replace("/", choose_option("/", "\\"))
    table["label"] = [label and vary_case_and_padding(label) for label in table["label"]]
    table = table.astype({"rpm": float}).iloc[:, rng.permutation(5)]
    table = table.rename(columns=vary_case_and_padding)
    if choose_option(True, False, False):
        offsets = {"startrow": choose_option(0, 3), "startcol": choose_option(0, 1)}
        table.to_excel(
            tmp_path / choose_option("Manifest.xlsx", "labels.xlsx"), index=False, **offsets
        )
    else:
        sep = choose_option(",", ";", "\t")
        text = table.to_csv(
            index=False, sep=sep, decimal=choose_option(".", ","), quoting=choose_option(0, 1)
        )
        text = choose_option("", f"Trials{sep * 4}\n\n", f"sep={sep}\n") + text
        text += choose_option("", f"{sep * 4}\n\n")
        encoding = choose_option("utf-8", "utf-8-sig", "cp1252", "utf-16")
        name = choose_option(
            "manifest.csv", "MANIFEST.CSV", "my labels.csv", "manifest.tsv", "manifest.txt"
        )
        (tmp_path / name).write_text(text, encoding, newline=choose_option("\n", "\r\n"))
    actual = get_attributes(fl.load(tmp_path), "name", "label", "fs", "rpm", "bearing_id")
    assert actual == expected


@pytest.mark.parametrize(
    ("text", "pattern"),
    [
        ("name,fs\na.mat,1", "'file'"),
        ("file,fs\n", "0 files"),
        ("file,fs\na.mat,1\nlost.mat,1", r"line 3.*lost\.mat"),
        ("file\na.mat", "line 2.*fs="),
        ("file,fs\na.mat,12 kHz", "line 2.*'12 kHz'"),
        ("file;fs\na.mat;12.000", r"'12\.000'.*12000"),
        ("file,fs\na.mat,12,000", "3 cells.* 2 headings"),
        ("file,fs,bearingid\na.mat,1,A", "'bearingid'.*'bearing_id'"),
        ("file,fs,bpfi\na.mat,1,5", r"'bpfo', 'bsf', 'ftf'\. "),
        ("file,fs,bpfi (Hz),bpfo,bsf,ftf\na.mat,1,5,3,2,1", "'Hz'.*bpfi"),
        ("file,ball diameter (in),pitch diameter (mm)\na.mat,1,9", "'in', 'mm'|'mm', 'in'"),
        ("file,fs,bpfi,bpfo,bsf,ftf\na.mat,1,3,5,2,1", "bpfo.*bpfi"),
        ("file,fs,Speed\na.mat,1,25", "'speed'.*unit"),
        ("file,fs\nA,1", r"'a\.mat'"),
        ("file,fs\na.mat\0,1", "line 2.*NUL"),
        ("file,fs,rpm\na.mat,1000,-5", "line 2.*rpm is -5"),
        (f"file,fs\n{'a' * 300}.mat,1", "line 2.*a{300}"),
        ("file,fs,label\na.mat,1,Unknown", "line 2.*'unknown'"),
        ("file,fs,units,mv_per_g\na.mat,1,g,100", r"line 2.*\bg\b.*volts"),
        ("file,fs,rpms\na.mat,1,900", "'rpms'.*'rpm'"),
        ("file,fs,Notes,notes\na.mat,1,a,b", "'notes'"),
        ('file,fs,mv_per_g\na.mat,1,"1,000"', "'1,000'.*1000"),
        ('file,fs,pulses_per_rev\na.mat,1,"1,024"', "'1,024'.*1024"),
        ("file,fs,simulated\na.mat,1,x", "simulated is 'x'"),
        ("file,fs,bpfi,bpfo,bsf,ftf\na.mat,1,5+6,3+4+4,2,0.4", "line 2.*'bpfo'"),
        ('file,fs,notes\na.mat,1,"6 inch\na.mat,1,none', "quote"),
        ("file,fs,Motor RPM,Pump RPM\na.mat,1,2950,1470", "2950.*1470"),
    ],
)
def test_invalid_manifest_error_names_line_and_value(directory, text, pattern):
    with pytest.raises(fl.InputError, match=pattern):
        load_with_manifest(directory, text, "latin-1")


def test_cells_are_validated_before_files_are_opened(directory):
    text = "file,fs,header_rows\nmissing.csv,1,\na.mat,1,two"
    with pytest.raises(fl.InputError, match=r"line 3.*header_rows is 'two'"):
        load_with_manifest(directory, text, skip_unreadable=True)


def test_manifest_gives_geometry_or_orders_per_channel(directory):
    first, second = load_with_manifest(
        directory,
        "file,fs,channels,n_elements,element_diameter,pitch_diameter,contact_angle_deg,"
        "bpfi,bpfo,bsf,ftf\na.mat,1,x,12,6.35,31,15\na.mat,1,y+0,,,,,5+6,3+4,2,0.4\n",
    )
    assert first.bearing == fl.rigs.B7004C
    assert get_attributes(second.bearings, "bpfi", "bsf") == [(5, 2), (6, 2)]
    np.testing.assert_array_equal(second.data, [SECOND, FIRST])


def test_manifest_gives_units_and_converts_volts_to_g(directory):
    text = "file,fs,units,mv_per_g\na.mat,1,m/s²,\na.mat,1,,100+500\na.mat,1,mV,100"
    unconverted, volts, millivolts = load_with_manifest(directory, text, "cp1252")
    assert (unconverted.units, volts.units) == (("m/s²", "m/s²"), ("g", "g"))
    np.testing.assert_allclose(volts.data, [10 * FIRST, 2 * SECOND], rtol=1e-6)
    np.testing.assert_allclose(millivolts.data, [FIRST / 100, SECOND / 100], rtol=1e-6)


def test_mv_per_g_may_include_tachometer_channel(tmp_path):
    pulses = 5.0 * (np.arange(500) % 50 < 5)
    write_columns(tmp_path / "a.mat", {"x": FIRST, "key": pulses, "y": SECOND})
    text = "file,fs,mv_per_g\na.mat,1000,100+1+500\na.mat,1000,100+500"
    actual = [recording.data for recording in load_with_manifest(tmp_path, text)]
    np.testing.assert_allclose(actual, [[10 * FIRST, 2 * SECOND]] * 2, rtol=1e-6)


def test_integer_valued_float_in_channels_is_index(directory):
    (recording,) = load_with_manifest(directory, "file,fs,channels\na.mat,100,1.0")
    np.testing.assert_array_equal(recording.data, [SECOND])


def test_manifest_gives_reader_keywords(tmp_path):
    table = pd.DataFrame({"n": 1e3 * TIME, "a": ACC, "b": 5.0 * (TIME * 35 % 1 < 0.3)})
    table.to_csv(tmp_path / "a.txt", sep="\t", index=False)
    write_text(
        tmp_path / "manifest.tsv",
        "File\tSeparator\tHeader rows\tTime column\ttime_column_unit\tTacho\t"
        "Pulses per revolution\n"
        "a.txt\tTab\t1.0\tn\tms\t1\t1,75\n",
    )
    (recording,) = fl.load(tmp_path)
    assert (recording.fs, recording.channels, round(recording.rpm)) == (FS, ("a",), 1200)


def test_user_columns_become_metadata_of_recordings_and_windows(tmp_path):
    np.save(tmp_path / "a.npy", ACC)
    text = "file,label,Sample rate (kHz),Load (kN),Test Site,operator\na.npy,inner,2,1.50,007,\n"
    dataset = load_with_manifest(tmp_path, text)
    expected = {"load_kn": "1.50", "test_site": "007"}
    assert dataset[0].metadata == expected
    assert dataset.windows(512, fs=1000).each("metadata")[-1] == expected


@pytest.mark.parametrize(
    "heading",
    [
        *("operator", "decimals", "bursts", "tach", "header", "time_unit", "Rated RPM"),
        "source_start_s",
    ],
)
def test_user_column_with_similar_name_does_not_affect_reading(directory, heading):
    (expected,) = fl.load(directory, fs=FS)
    (recording,) = load_with_manifest(directory, f"file,source,{heading}\na.mat,lab,7", fs=FS)
    assert recording.metadata["source"] == "lab"
    names = ("digest", "file", "label", "rpm", "time", "bearing", "source", "simulated")
    assert get_attributes([recording], *names) == get_attributes([expected], *names)


@pytest.mark.parametrize(
    ("text", "rpm"),
    [
        ("file,Motor RPM,Pump RPM,rpm\na.mat,2950,1470,900", 900),
        ("file,Speed (rpm),Speed (Hz)\na.mat,1470,24.5", 1470),
    ],
)
def test_several_speed_columns_need_exact_heading_or_equal_values(directory, text, rpm):
    assert load_with_manifest(directory, text, fs=FS)[0].rpm == rpm


@pytest.mark.parametrize(
    ("text", "time"),
    [
        ("file,Date\na.mat,45352.5", "2024-03-01 12:00:00"),
        ("file,time\na.mat,45352.5", "45352.5"),
        ("file,date,time\na.mat,45352,14:30", "2024-03-01 14:30"),
        ("file,Time (h)\na.mat,45352", "45352 h"),
        ("file,time [hours]\na.mat,45400.5", "45400.5 h"),
    ],
)
def test_heading_distinguishes_serial_dates_from_hours(directory, text, time):
    assert load_with_manifest(directory, text, fs=FS)[0].time == time


@linux_only
def test_escaped_byte_in_file_cell_is_not_path_separator(tmp_path):
    write_recordings(tmp_path, "rig/L\udcfcfter.npz")
    dataset = load_with_manifest(tmp_path, "file\nrig\\L\\udcfcfter.npz")
    assert (get_names(dataset), dataset.unlisted) == ([r"rig/L\udcfcfter.npz"], [])


def test_speed_in_hz_with_three_decimals_is_not_ambiguous(directory):
    (recording,) = load_with_manifest(directory, "file,Speed (Hz)\na.mat,24.667", fs=FS)
    assert recording.rpm == pytest.approx(1480.02)


def test_prefixed_heading_is_metadata_verbatim(directory):
    metadata = {"unit": "A1", "speed": "25", "timer": "3", "Speed (rpm)": "900", "file": "b"}
    headings = ",".join(f"metadata:{key}" for key in metadata)
    text = f"file,{headings}\na.mat,{','.join(metadata.values())}"
    (recording,) = load_with_manifest(directory, text, fs=FS)
    assert (recording.metadata, recording.units, recording.rpm) == (metadata, None, None)


@pytest.mark.parametrize("name", ["manifest.csv", "manifest.xlsx"])
def test_cell_text_keeps_quotes_and_apostrophes(directory, name):
    texts = ['6" pipe', '"A"', 'pipe 6"', "'t Hart", "operator's", "#1", "007"]
    table = pd.DataFrame({"file": '"a.mat"', "machine": texts})
    (table.to_csv if name.endswith("csv") else table.to_excel)(directory / name, index=False)
    assert [recording.machine for recording in fl.load(directory, fs=FS)] == texts


def test_text_that_write_csv_escaped_loads_unchanged(directory):
    texts = ["=1+1", "'=1+1", "''-2", "@home", "#N/A", "'#REF!", "'plain"]
    fl.write_csv(pd.DataFrame({"file": "a.mat", "note": texts}), directory / "manifest.csv")
    assert [recording.metadata["note"] for recording in fl.load(directory, fs=FS)] == texts


# --- Keywords ---


def test_keyword_fills_empty_cells_and_overridden_keyword_is_logged(tmp_path, caplog):
    write_recordings(tmp_path, "a.npz", "b.npz", rpm=600)
    write_text(tmp_path / "manifest.csv", "file,rpm,fs,site\na.npz,900,1000,north\nb.npz,,,")
    dataset = fl.load(tmp_path, rpm=1200, fs=1000, simulated=True, metadata={"rig": 2})
    assert get_attributes(dataset, "rpm", "simulated", "metadata") == [
        (900, True, {"rig": 2, "site": "north"}),
        (1200, True, {"rig": 2}),
    ]
    (message,) = caplog.messages
    assert "rpm=" in message
    assert "line 2" in message


def test_label_keyword_overrides_subdirectory_name(tmp_path):
    write_recordings(tmp_path, "pump1/a.npz")
    assert fl.load(tmp_path, label="normal").classes == ["normal"]


@pytest.mark.parametrize("function", [fl.load, fl.survey, fl.write_manifest])
def test_unknown_keyword_is_rejected(directory, function):
    with pytest.raises(fl.InputError, match="'rmp'"):
        function(directory, rmp=900)
    assert [path.name for path in directory.iterdir()] == ["a.mat"]


# --- Workbooks ---


def write_workbook(directory, rows, merged_ranges=()):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for cell_range in merged_ranges:
        workbook.active.merge_cells(cell_range)
    workbook.save(directory / "manifest.xlsx")
    return directory / "manifest.xlsx"


def test_workbook_cells_keep_their_types(directory):
    rows = [
        ["file", "rpm", "bearing_id", "simulated", "time", "load"],
        ["a.mat", 59.125, "001", True, datetime.datetime(2024, 3, 2, 14, 30), 1.125],
        ["a.mat", 900, 1, False, datetime.timedelta(hours=1200.5), 2],
        ["a.mat", "900,5", None, None, 1.125],
    ]
    write_workbook(directory, rows)
    dataset = fl.load(directory, fs=FS)
    assert get_attributes(dataset, "rpm", "bearing_id", "simulated", "time", "metadata") == [
        (59.125, "001", True, "2024-03-02 14:30:00", {"load": "1.125"}),
        (900, "1", False, "1200:30:00", {"load": "2"}),
        (900.5, None, False, "1.1250", {}),
    ]


def test_merged_cells_fill_rows_that_have_values(directory):
    rows = [
        ["Pump trials"],
        ["file", "channels", "rpm", "notes"],
        ["a.mat", "x", 900, "wet"],
        [None, "y"],
        [],
        ["a.mat", "x"],
    ]
    write_workbook(directory, rows, ["A1:E1", "D2:E2", "A3:A5", "C3:C5", "D3:E4"])
    assert get_attributes(fl.load(directory, fs=FS), "channels", "rpm", "metadata") == [
        (("x",), 900, {"notes": "wet"}),
        (("y",), 900, {"notes": "wet"}),
        (("x",), None, {}),
    ]


@pytest.mark.parametrize("error", ["#N/A", "#REF!", "#NAME?", "#WERT!", "#¡DIV/0!", "####"])
@pytest.mark.parametrize("heading", ["rpm", "bearing_id", "site"])
def test_spreadsheet_error_is_rejected(directory, heading, error):
    workbook = write_workbook(directory, [["file", heading], ["a.mat", error]])
    text_file = write_text(directory / "manifest.csv", f"file,{heading}\na.mat,{error}")
    for manifest in (workbook, text_file):
        with pytest.raises(fl.InputError, match=f"line 2.*'{heading}'.*{error[:4]}"):
            fl.load(manifest, fs=FS)


def test_unescaped_error_text_in_metadata_of_export_is_kept(directory):
    write_text(directory / "manifest.csv", "file,labelled_by,site\na.mat,person,#N/A")
    assert fl.load(directory, fs=FS)[0].metadata["site"] == "#N/A"


def test_formula_needs_stored_value(directory):
    manifest = write_workbook(directory, [["file", "rpm"], ["a.mat", "=15*60"], ["a.mat", '=""']])
    with pytest.raises(fl.InputError, match=r"line 2.*'rpm'.*formula"):
        fl.load(directory, fs=FS)

    # Store the results, as a spreadsheet application does.
    with zipfile.ZipFile(manifest) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    sheet = members["xl/worksheets/sheet1.xml"].replace(b'<c r="B3"', b'<c r="B3" t="str"')
    members["xl/worksheets/sheet1.xml"] = sheet.replace(b"60</f>", b"60</f><v>900</v>")
    with zipfile.ZipFile(manifest, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    assert get_attributes(fl.load(directory, fs=FS), "rpm") == [(900,), (None,)]


def test_corrupt_workbook_is_input_error(directory):
    write_text(directory / "manifest.xlsx", "file\na.mat")
    with pytest.raises(fl.InputError, match=r"manifest\.xlsx"):
        fl.load(directory)


# --- Creating and extending a manifest ---


def test_new_manifest_loads_like_directory_and_is_not_overwritten(tmp_path):
    write_columns(tmp_path / "inner/=a.mat", {"x": np.tile(ACC, 5), "fs": 1000, "rpm": 37.125})
    write_columns(tmp_path / "-b.mat", {"x": SECOND})
    assert main(["manifest", str(tmp_path)]) == 0
    content = (manifest := tmp_path / "manifest.csv").read_bytes()
    first_row = pd.read_csv(manifest).iloc[0]
    assert first_row["file"] == "'-b.mat"
    assert "fs=" in first_row["remark"]
    assert get_attributes(fl.load(tmp_path, fs=5), "name", "label", "fs", "rpm") == [
        ("-b.mat", None, 5, None),
        ("inner/=a.mat", "inner", 1000, 37.125),
    ]
    assert main(["manifest", str(tmp_path)]) == 0
    assert manifest.read_bytes() == content


def test_new_manifest_omits_inexact_or_varying_values(tmp_path):
    write_recordings(tmp_path, "a.npz", fs=1e5 / 3, rpm=37.125)
    columns = {"x": ACC[:1000], "fs": 1000, "rpm": np.linspace(850, 950, 1000)}
    pd.DataFrame(columns).to_csv(tmp_path / "b.csv", index=False)

    def load_values():
        return [(rec.fs, rec.rpm, rec.speed is None, rec.notes) for rec in fl.load(tmp_path)]

    expected = load_values()
    table = pd.read_csv(fl.write_manifest(tmp_path))
    assert load_values() == expected
    assert table["rpm"].isna().all()
    assert "33333.3" in table["remark"][0]


@pytest.mark.parametrize(
    ("original", "appended"),
    [
        ("file,fs,rpm\na.npz,1000,900\n", "b.npz,1000,1797.5\n"),
        ("file,fs,rpm\r\na.npz,1000,900", "\r\nb.npz,1000,1797.5\r\n"),
        ("file\ra.npz\r", "b.npz\r"),
        ("Trials;;\n\nSpeed (rpm);Notes;File name\n900,5;ok;a.npz\n", "1797,5;;b.npz\n"),
        ("file;fs;rpm\na.npz;1000;900\n", "b.npz;1000;\n"),
        ("\tfile\trpm\n\ta.npz\t900.5\n", "\tb.npz\t1797.5\n"),
        ('"file","fs"\n"a.npz","1000"\n', '"b.npz","1000"\n'),
        ("file,fs (kHz),Speed (Hz)\na.npz,1,15\n", "b.npz,,\n"),
        ("file,Date,Time,fs\na.npz,2024-03-01,14:30,1000\n", "b.npz,,,1000\n"),
    ],
)
@pytest.mark.parametrize(
    ("bom", "encoding"), [(b"", "utf-8"), (codecs.BOM_UTF8, "utf-8"), (b"\xfe\xff", "utf-16-be")]
)
def test_rows_are_appended_once_in_existing_dialect(tmp_path, original, appended, bom, encoding):
    write_recordings(tmp_path, "a.npz", "b.npz", rpm=1797.5)
    (manifest := tmp_path / "manifest.csv").write_bytes(bom + original.encode(encoding))
    for _ in range(2):
        fl.write_manifest(tmp_path)
        assert manifest.read_bytes() == bom + (original + appended).encode(encoding)
    assert get_attributes(fl.load(tmp_path), "name", "fs", "rpm")[1] == ("b.npz", 1000, 1797.5)


def test_manifest_command_lists_appended_files(tmp_path, capsys):
    write_recordings(tmp_path, "a.npz", "b.npz")
    write_text(tmp_path / "manifest.csv", "file\na.npz\n")
    assert main(["manifest", str(tmp_path)]) == 0
    assert "'b.npz'" in capsys.readouterr().out
    assert main(["manifest", str(tmp_path)]) == 0
    assert "'b.npz'" not in capsys.readouterr().out


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252", "utf-16"])
def test_appended_file_names_round_trip(tmp_path, encoding):
    new_names = ["# 1.npz", "=2.npz", "a; b.npz", "Gebläse.npz"]
    write_recordings(tmp_path, "é.npz", *new_names)
    manifest = write_text(tmp_path / "labels.csv", "file;label\né.npz;défaut\n", encoding)
    assert fl.write_manifest(tmp_path) == manifest
    dataset = fl.load(tmp_path)
    assert [name.removeprefix("./") for name in get_names(dataset)] == ["é.npz", *new_names]
    assert (dataset.classes, dataset.omissions()) == (["défaut"], [])


@pytest.mark.parametrize(
    ("row", "label"), [("Inner/a.npz,inner", "outer"), ("pump/a.npz,normal", None)]
)
def test_appended_row_has_directory_label_only_if_existing_rows_do(tmp_path, row, label):
    write_recordings(tmp_path, row.split(",")[0], "outer/b.npz")
    write_text(tmp_path / "manifest.csv", f"file,label\n{row}\n")
    fl.write_manifest(tmp_path)
    assert fl.load(tmp_path)[1].label == label


@pytest.mark.parametrize(("time", "expected"), [("2024-01-01", "2024-03-01 00:00:00"), ("900", "")])
def test_date_is_not_appended_to_running_hours(tmp_path, time, expected):
    write_recordings(tmp_path, "a.npz", "20240301.npz")
    write_text(tmp_path / "manifest.csv", f"file,time\na.npz,{time}\n")
    assert fl.write_manifest(tmp_path).read_text().splitlines()[-1] == f"20240301.npz,{expected}"


def test_rows_for_workbook_are_printed(tmp_path, capsys):
    write_recordings(tmp_path, "a.npz", "b.npz")
    table = pd.DataFrame({"Notes": ["ok"], "fs": [1000], "File name": ["a.npz"]})
    table.to_excel(workbook := tmp_path / "manifest.xlsx", index=False)
    original_bytes = workbook.read_bytes()
    assert fl.write_manifest(tmp_path) == workbook
    assert capsys.readouterr().out.splitlines()[-1] == "\t1000\tb.npz"
    assert workbook.read_bytes() == original_bytes


@pytest.mark.parametrize(
    ("text", "cause"),
    [("file,label\na.npz,défaut\n", "'泵'"), ('file,notes\na.npz,"6 inch\n', "quote")],
)
def test_rows_that_cannot_be_appended_are_printed(tmp_path, capsys, text, cause):
    write_recordings(tmp_path, "a.npz", "泵.npz")
    manifest = write_text(tmp_path / "manifest.csv", text, "cp1252")
    fl.write_manifest(tmp_path)
    message, row = capsys.readouterr().out.splitlines()
    assert cause in message
    assert row == "泵.npz,"
    assert manifest.read_bytes() == text.encode("cp1252")
    assert len(list(tmp_path.iterdir())) == 3


@linux_only
def test_appending_preserves_symbolic_link_and_permissions(tmp_path):
    write_recordings(tmp_path, "data/a.npz", "data/b.npz")
    target = write_text(tmp_path / "shared.csv", "file\na.npz\n")
    target.chmod(0o660)
    (tmp_path / "data/manifest.csv").symlink_to(target)
    assert fl.write_manifest(tmp_path / "data").is_symlink()
    assert (target.read_text(), target.stat().st_mode & 0o777) == ("file\na.npz\nb.npz\n", 0o660)
