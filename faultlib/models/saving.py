"""The model file: one safetensors file with arrays as tensors and all else in a JSON header.

It contains no pickle. This module imports neither scikit-learn nor torch until a file is loaded.
"""

import hashlib
import json
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from faultlib import models
from faultlib.core.files import to_json_value, write_atomically
from faultlib.core.validation import InputError, validate_format_version

FORMAT_VERSION = 2
# A callable parameter is stored as this prefix followed by the callable's name.
NOT_STORED_PREFIX = "not stored: "
# The prefix of the tensors that belong to a torch network.
_NETWORK_PREFIX = "network_."
# The exceptions that a header with missing or invalid entries can cause.
_MALFORMED_HEADER_ERRORS = (KeyError, TypeError, ValueError, AttributeError, RuntimeError)


def is_saveable(model: object) -> bool:
    """Return whether the model's class is one of those that a model file may name."""
    name = type(model).__name__
    return name in models.__all__ and getattr(models, name) is type(model)


def save_model(model: Any, path: str | PathLike[str]) -> None:
    """Write a fitted model's parameters and fitted attributes to ``path``."""
    if not is_saveable(model):
        raise InputError(
            f"Only faultlib's own model classes can be saved, not {type(model).__name__}. For "
            "your own network, use fl.TorchClassifier."
        )
    arrays: dict[str, np.ndarray] = {}
    json_attributes: dict[str, Any] = {}
    for name, value in vars(model).items():
        if name == "network_":
            for tensor_name, array in model._export_network().items():
                arrays[_NETWORK_PREFIX + tensor_name] = array
        elif name.endswith("_"):
            if isinstance(value, np.ndarray) and value.dtype != object:
                arrays[name] = value
            else:
                json_attributes[name] = value
    header = {
        "format": FORMAT_VERSION,
        "written_by": version("faultlib"),
        "model": type(model).__name__,
        "settings": _serialize_parameters(model),
        "learned": json_attributes,
    }
    # safetensors ignores strides, so it would corrupt a non-contiguous array.
    arrays = {name: np.array(array, order="C") for name, array in arrays.items()}
    # The checksum covers the header as it will be read back, with JSON types only.
    header = json.loads(json.dumps(header, default=to_json_value))
    header["checksum"] = _compute_checksum(header, arrays)
    content = safetensors.numpy.save(arrays, {"faultlib": json.dumps(header)})
    with write_atomically(Path(path).expanduser()) as temporary_path:
        temporary_path.write_bytes(content)


def _serialize_parameters(model: Any) -> dict[str, Any]:
    """Return the constructor parameters, with each callable replaced by its name."""
    parameters = model.get_params(deep=False)
    for name, value in parameters.items():
        if callable(value):
            parameters[name] = NOT_STORED_PREFIX + getattr(value, "__name__", type(value).__name__)
    return parameters


def load_model(path: str | PathLike[str], build: Any = None, *, device: str = "auto") -> Any:
    """Load a model that ``model.save`` wrote on any machine. No code from the file is executed.

    Parameters
    ----------
    path : str or path
    build : function or class, optional
        For a `TorchClassifier`, the ``build`` that it was fitted with. It is rejected if its
        network has different layers or gives a different output for a test signal.
    device : str
        The torch device for a network; "auto" selects a GPU if one is available.

    Returns
    -------
    model
        The fitted model, with the parameters that it was saved with.

    Examples
    --------
    >>> import tempfile
    >>> import faultlib as fl
    >>> windows = fl.rigs.flywheel(n_bearings=1).windows(4096)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     fl.SpectrumClassifier(C=2).fit(windows, windows.labels).save(f"{directory}/model")
    ...     fl.load_model(f"{directory}/model")
    SpectrumClassifier(C=2)
    """
    try:
        with safetensors.safe_open(Path(path).expanduser(), "numpy") as file:
            header = json.loads((file.metadata() or {})["faultlib"])
            validate_format_version(path, header["format"], FORMAT_VERSION)
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        if corruption := _describe_corruption(header, arrays):
            raise InputError(
                f"{path} is corrupted: {corruption}. Restore a backup, or fit the model again."
            )
        return _restore_model(header, arrays, build, device)
    except InputError:
        raise
    except (OSError, safetensors.SafetensorError, *_MALFORMED_HEADER_ERRORS) as error:
        raise InputError(
            f"{path} is not a valid faultlib model file ({type(error).__name__}: {error}). "
            "Pass a file that model.save(...) wrote."
        ) from error


def _compute_checksum(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> str:
    """Return the SHA-256 of the header without its checksum, and of each array and its layout."""
    content = {key: value for key, value in header.items() if key != "checksum"}
    layout = {name: [array.dtype.name, array.shape] for name, array in arrays.items()}
    digest = hashlib.sha256(json.dumps([content, layout], sort_keys=True).encode())
    for name in sorted(arrays):
        digest.update(arrays[name].tobytes())
    return digest.hexdigest()


def _describe_corruption(header: dict[str, Any], arrays: dict[str, np.ndarray]) -> str | None:
    """Return the reason why the file counts as corrupted, or None if it is intact."""
    if header["format"] != 1 or "checksum" in header:
        is_intact = header.get("checksum") == _compute_checksum(header, arrays)
        return None if is_intact else "its content does not match its checksum"
    # Format 1 has no checksum. A fit never produces NaN, or a zero matrix for several classes.
    has_several_classes = len(header["learned"]["classes_"]) > 1
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            return f"{name} contains NaN or infinite values"
        if has_several_classes and array.ndim > 1 and not array.any():
            return f"{name} is all zeros"
    return None


def _restore_model(
    header: dict[str, Any], arrays: dict[str, np.ndarray], build: Any, device: str
) -> Any:
    """Construct the fitted model from a file's header and arrays."""
    if header["model"] not in models.__all__:
        raise KeyError(header["model"])
    model_class = getattr(models, header["model"])
    parameters = model_class._legacy_defaults | header["settings"]
    model = model_class(**parameters)
    if "device" in parameters:
        model.device = device
    if build is not None:
        if "build" not in parameters:
            raise InputError(
                f"The file contains a {model_class.__name__}, which takes no build. Omit build."
            )
        model.build = build
    model.kept_units_ = []  # older files state no units, so their input is not converted
    network_arrays = {}
    for name, value in (header["learned"] | arrays).items():
        if name.startswith(_NETWORK_PREFIX):
            network_arrays[name.removeprefix(_NETWORK_PREFIX)] = value
        elif name.endswith("_"):
            setattr(model, name, value)
    # Class names are stored as a JSON list, and integer classes as a tensor.
    if isinstance(model.classes_, list):
        model.classes_ = np.array(model.classes_, dtype=object)
    if network_arrays:
        model._restore_network(network_arrays)
    return model
