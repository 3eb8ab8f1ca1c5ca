"""LabVIEW measurement files: what their headers declare for each channel and segment."""

from itertools import zip_longest

import numpy as np
import pytest

import faultlib as fl
from tests.io.helpers import ACC, FS, OTHER_ACC, read_expecting_note, write_text

CHANNELS = {"a": ACC[:100], "b": OTHER_ACC[:100]}
DEFAULT_TAGS = {
    "Date": "2024/03/01",
    "Time": "12:00:01.1234567890123456789",
    "Y_Unit_Label": "g",
    "X_Dimension": "Time",
    "X0": 0,
    "Delta_X": 1 / FS,
}


def format_segment(channels=CHANNELS, x_columns="No", has_header=True, **tags):
    """Return the rows of cells. A tag is one value, or a list with one for each channel."""
    tags = {"Samples": [len(values) for values in channels.values()]} | DEFAULT_TAGS | tags
    tags = {tag: np.broadcast_to(value, len(channels)) for tag, value in tags.items()}
    columns = []
    for index, (name, values) in enumerate(channels.items()):
        if index == 0 or x_columns == "Multi":
            x_values = tags["X0"][index] + tags["Delta_X"][index] * np.arange(len(values))
            x_cells = [] if x_columns == "No" else [f"{x:.6f}" for x in x_values]
            columns.append([*[""] * len(tags), "X_Value", *x_cells])
        columns.append([*(value[index] for value in tags.values()), name, *values])
    columns[0][: len(tags)] = tags
    rows = [list(row) for row in zip_longest(*columns, fillvalue="")]
    tag_rows, names, samples = rows[: len(tags)], rows[len(tags)], rows[len(tags) + 1 :]
    header = [[""], ["Channels", len(channels)], *tag_rows, ["***End_of_Header***"]]
    return [*header, [*names, "Comment"], *samples] if has_header else samples


def write_lvm(path, *segments, separator="\t", decimal="."):
    rows = [["LabVIEW Measurement", ""], ["Decimal_Separator", "."]]
    rows += [["Date", "2024/03/01"], ["Time", "11:00:00.5"], ["***End_of_Header***", ""]]
    rows += [row for segment in segments for row in segment]
    text = "".join(separator.join(map(str, row)) + "\r\n" for row in rows)
    return write_text(path, text.replace(".", decimal))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.txt"


@pytest.mark.parametrize("x_columns", ["No", "One", "Multi"])
@pytest.mark.parametrize(("separator", "decimal"), ["\t.", "\t,", ",."])
def test_header_gives_rate_units_and_start(path, x_columns, separator, decimal):
    segment = format_segment(x_columns=x_columns, Y_Unit_Label=["g", "m/s^2"])
    recording = fl.read(write_lvm(path, segment, separator=separator, decimal=decimal))
    np.testing.assert_allclose(recording.data, list(CHANNELS.values()), rtol=1e-6)
    assert (recording.fs, recording.time) == (FS, "2024-03-01 12:00:01")
    assert (recording.channels, recording.units) == (("a", "b"), ("g", "m/s^2"))


@pytest.mark.parametrize("x_columns", ["No", "One", "Multi"])
@pytest.mark.parametrize("names", ["ab", "ba"])
def test_each_channel_has_own_rate_and_length(path, x_columns, names):
    channels = {name: {"a": ACC[:100], "b": OTHER_ACC[:80]}[name] for name in names}
    steps = [{"a": 1 / 2500, "b": 1 / 2000}[name] for name in names]
    write_lvm(path, format_segment(channels, x_columns, Delta_X=steps))
    with pytest.raises(fl.InputError, match="channels="):
        fl.read(path)
    for name, step in zip(names, steps, strict=True):
        recording = fl.read(path, channels=name)
        assert recording.fs == round(1 / step)
        np.testing.assert_allclose(recording.data[0], channels[name], rtol=1e-6)


def test_slow_channel_continues_in_each_segment(path):
    segments = [
        format_segment({"a": ACC[:100], "b": block}, has_header=not index, Delta_X=[5e-4, 1e-3])
        for index, block in enumerate(np.split(OTHER_ACC[:150], 3))
    ]
    recording = fl.read(write_lvm(path, *segments), channels="b")
    np.testing.assert_allclose(recording.data[0], OTHER_ACC[:150], rtol=1e-6)


@pytest.mark.parametrize("tags", [{"Time": ["12:00:01", "12:01:01"]}, {"X0": [0, 60]}])
def test_channels_with_different_starts_are_not_stacked(path, tags):
    write_lvm(path, format_segment(**tags))
    with pytest.raises(fl.InputError, match="60 s"):
        fl.read(path)
    assert fl.read(path, channels="b").time == "2024-03-01 12:01:01"


@pytest.mark.parametrize(
    "tags", [{"Time": "12:01:01.1234"}, {"X0": 60}, {"Time": "12:01:01.1234", "X0": 60}]
)
def test_later_segment_is_burst_with_own_start(path, tags):
    write_lvm(path, format_segment(), format_segment(**tags))
    with pytest.raises(fl.InputError, match="burst=0"):
        fl.read(path)
    assert fl.read(path, burst=1).time == "2024-03-01 12:01:01"


def test_segments_with_different_steps_are_rejected(path):
    with pytest.raises(fl.InputError, match=r"0\.0005.*0\.001"):
        fl.read(write_lvm(path, format_segment(), format_segment(Delta_X=0.001)))


def test_step_is_in_unit_of_abscissa(path):
    segment = format_segment(x_columns="One", X_Unit_Label="ms", Delta_X=0.5)
    assert fl.read(write_lvm(path, segment)).fs == FS
    with pytest.raises(fl.InputError, match="spectrum"):
        fl.read(write_lvm(path, format_segment(X_Dimension="Frequency")), FS)


@pytest.mark.parametrize("x_columns", ["No", "One"])
def test_placeholder_step_gives_no_rate(path, x_columns):
    write_lvm(path, format_segment(x_columns=x_columns, Delta_X=1))
    with pytest.raises(fl.InputError, match="no sample rate"):
        fl.read(path)
    assert fl.read(path, FS).duration == 100 / FS


@pytest.mark.parametrize("repeats_header", [True, False])
@pytest.mark.parametrize("segment_count", [1, 3])
def test_file_truncated_between_rows_adds_note(path, repeats_header, segment_count):
    segments = [format_segment(has_header=repeats_header or not i) for i in range(segment_count)]
    assert fl.read(write_lvm(path, *segments)).data.shape == (2, 100 * segment_count)
    write_lvm(path, *segments[:-1], segments[-1][:-30])
    read_expecting_note("cut short", r" 100 rows.* 70\b", path)
