"""`load_model` on invalid, corrupted and older files."""

import json
import re

import numpy as np
import pytest
import safetensors.numpy

import faultlib as fl
from tests.models.helpers import read_format_1_model

X = np.random.default_rng(0).standard_normal((6, 1, 64))


def get_data_offset(content):
    """Return the offset of the first tensor in a safetensors file."""
    return 8 + int.from_bytes(content[:8], "little")


@pytest.fixture
def model_path(tmp_path):
    path = tmp_path / "model"
    fl.SpectrumClassifier().fit(X, ["normal", "inner"] * 3).save(path)
    return path


def test_load_model_rejects_empty_truncated_and_foreign_files(model_path):
    truncated = model_path.read_bytes()[:-9]
    for content in (b"", truncated, b"\x80\x04pickle", safetensors.numpy.save({"x": np.ones(1)})):
        model_path.write_bytes(content)
        with pytest.raises(fl.InputError, match=re.escape(str(model_path))):
            fl.load_model(model_path)


def test_load_model_rejects_a_newer_format(tmp_path):
    header = json.dumps({"format": 3, "written_by": "9.0"})
    safetensors.numpy.save_file({}, tmp_path / "model", {"faultlib": header})
    with pytest.raises(fl.InputError, match=r"format (version )?3"):
        fl.load_model(tmp_path / "model")


def test_load_model_detects_a_flipped_bit(model_path):
    rng, original = np.random.default_rng(0), model_path.read_bytes()
    data_offset = get_data_offset(original)
    for offset in [*range(data_offset), *range(data_offset, len(original), 7)]:
        content = bytearray(original)
        content[offset] ^= 1 << rng.integers(8)
        model_path.write_bytes(content)
        with pytest.raises(fl.InputError):
            fl.load_model(model_path)


def test_load_model_verifies_the_checksum_if_the_format_number_is_altered(model_path):
    model_path.write_bytes(model_path.read_bytes().replace(b'format\\": 2', b'format\\": 1'))
    with pytest.raises(fl.InputError, match=" checksum"):
        fl.load_model(model_path)


@pytest.mark.parametrize("class_name", ["CyclicClassifier", "SpectrumClassifier", "HBSCMCCNN"])
@pytest.mark.parametrize(("fill_byte", "pattern"), [(b"\0", "zeros"), (b"\xff", "NaN")])
def test_load_model_detects_overwritten_tensors_in_format_1(
    class_name, fill_byte, pattern, tmp_path
):
    content = read_format_1_model(class_name)
    header = content[: get_data_offset(content)]
    (tmp_path / "model").write_bytes(header.ljust(len(content), fill_byte))
    with pytest.raises(fl.InputError, match=pattern):
        fl.load_model(tmp_path / "model")


def test_load_model_accepts_zero_weights_for_one_class_in_format_1(tmp_path):
    path = tmp_path / "model"
    fl.SpectrumClassifier().fit(X, ["normal"] * 6).save(path)
    with safetensors.safe_open(path, "numpy") as file:
        header = json.loads(file.metadata()["faultlib"]) | {"format": 1}
    del header["checksum"]
    arrays = safetensors.numpy.load(path.read_bytes())
    path.write_bytes(safetensors.numpy.save(arrays, {"faultlib": json.dumps(header)}))
    assert set(fl.load_model(path).predict(X)) == {"normal"}


@pytest.mark.parametrize(
    ("class_name", "parameter"), [("CyclicClassifier", "order_tracking"), ("WSCCNN", "orders")]
)
def test_load_model_disables_order_tracking_for_format_1(class_name, parameter, tmp_path):
    (tmp_path / "model").write_bytes(read_format_1_model(class_name))
    assert fl.load_model(tmp_path / "model").get_params()[parameter] is False
