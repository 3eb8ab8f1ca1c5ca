"""Cache keys, and the file store that holds fits, grid cells and survey results.

A key is the SHA-256 of a cloudpickle stream that is never loaded. The stream includes the user's
code and faultlib's computing code as they are in memory. An installed library is identified by its
version. Where a result may depend on anything else, there is no key and the caller computes again.
"""

import builtins
import hashlib
import inspect
import logging
import os
import re
import sys
import sysconfig
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, is_dataclass
from functools import cache, cached_property
from importlib import metadata
from operator import attrgetter
from pathlib import Path
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType, SimpleNamespace
from typing import Any, TypeVar
from uuid import uuid4

import cloudpickle
import numpy as np

import faultlib
from faultlib.core.dataset import Windows
from faultlib.core.files import escape_path

Value = TypeVar("Value")

_logger = logging.getLogger(__name__)

# The distributions that faultlib reads files or computes with, by import name.
_DEPENDENCIES = {
    "charset_normalizer": "charset-normalizer",
    "cloudpickle": "cloudpickle",
    "nptdms": "npTDMS",
    "numpy": "numpy",
    "pandas": "pandas",
    "pyarrow": "pyarrow",
    "pymatreader": "pymatreader",
    "pyuff": "pyuff",
    "pywt": "PyWavelets",
    "scipy": "scipy",
    "sklearn": "scikit-learn",
    "soundfile": "soundfile",
    "torch": "torch",
}
# These packages are hashed as they are in memory, so that a patched constant changes the key.
# The others hold machine-specific values, and only their source files are hashed.
_COMPUTING_PACKAGES = tuple(
    f"faultlib.{name}." for name in ("spectra", "models", "diagnosis", "relabel", "experiments")
)
# Any other module of the standard library may read files, the environment or the clock.
_PURE_MODULES = frozenset(
    """abc array bisect builtins cmath collections collections_abc contextlib copy copyreg
    dataclasses datetime decimal enum fractions functools hashlib heapq itertools json logging math
    numbers operator re reprlib statistics string struct textwrap types typing warnings""".split()  # noqa: SIM905
)
_IMPURE_BUILTINS = frozenset(("eval", "exec", "globals", "hash", "id", "input", "__import__"))
# Names of functions and modules that read files, the network, the environment or the clock.
_IMPURE_NAME = re.compile(
    r"(load|read|open|fetch|download)(txt|mat|arff|_(?!state_dict)\w+)?|imread|memmap|hub|io|"
    r"(gen)?from_?(txt|file|regex|pretrained)|\w+File|os|pathlib|glob|subprocess|"
    r"time|now|utcnow|today|__globals__"
)
_UNSEEDED_GENERATOR = re.compile(r"(default_rng|RandomState)\((seed=)?(None)?\)")
# Class attributes that differ between processes or never affect a result.
_CLASS_METADATA = frozenset(
    """__abstractmethods__ __annotate_func__ __annotations__ __annotations_cache__
    __dataclass_fields__ __dataclass_params__ __dict__ __firstlineno__ __orig_bases__ __parameters__
    __slotnames__ __weakref__ _abc_impl""".split()  # noqa: SIM905
)
# What an estimator can read from a window's recording, in addition to `Windows.digest`.
_get_recording_metadata = attrgetter(
    *("label", "bearing_id", "bearing_ids", "name", "machine", "time", "channels", "units"),
    *("simulated", "source", "identity", "metadata"),
)
_SCALAR_TYPES = {type(None), bool, int, float, str}
_DAY_SECONDS = 86_400
# The names of files and directories that `Store.remove_unused` may delete.
_HASHED_NAME = re.compile(r"[0-9a-f]{32}")


class UncacheableError(Exception):
    """A result may depend on something that no key covers. The message gives the cause."""


@dataclass(frozen=True)
class Store:
    """A directory of cached results. A failed read or write only costs a recomputation.

    ``mode`` is the permission mask with which ``directory`` is created.
    """

    directory: Path
    mode: int = 0o777

    def load(self, name: str, read: Callable[[Path], Value]) -> Value | None:
        """Return ``read(path)``, or None if the file ``name`` is missing or damaged."""
        path = self.directory / name
        try:
            value = read(path)
        except (OSError, ValueError, KeyError, TypeError):
            return None
        with suppress(OSError):
            os.utime(path, ns=(time.time_ns(), path.stat().st_mtime_ns))  # for `remove_unused`
        return value

    def save(self, name: str, write: Callable[[Path], object]) -> bool:
        """Call ``write`` on a temporary path and rename that to ``name``; return whether it worked.

        The file is not synced, so ``read`` must detect incomplete content.
        """
        temporary_path = self.directory / uuid4().hex
        try:
            self.directory.mkdir(self.mode, parents=True, exist_ok=True)
            write(temporary_path)
            temporary_path.replace(self.directory / name)
        except OSError as error:
            _log_write_failure(self.directory, error.strerror)
            with suppress(OSError):
                temporary_path.unlink()
            return False
        return True

    def remove_unused(self, days: int) -> None:
        """Delete the subdirectories' files that were not used for ``days``; at most once a day."""
        marker = self.directory / ".last-cleanup"
        now = time.time()
        with suppress(OSError):
            if marker.exists() and now - marker.stat().st_mtime < _DAY_SECONDS:
                return
            marker.touch()
            for subdirectory in _list_hashed_names(self.directory):
                for path in _list_hashed_names(subdirectory):
                    if now - path.stat().st_atime > days * _DAY_SECONDS:
                        path.unlink()
                with suppress(OSError):  # the directory is not empty
                    subdirectory.rmdir()


@cache
def _log_write_failure(directory: Path, reason: str) -> None:
    """Log each failure once, since a survey saves thousands of files."""
    _logger.warning("Cannot store results in %s (%s).", escape_path(directory), reason)


def _list_hashed_names(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if _HASHED_NAME.fullmatch(path.name)]


def compute_key(*values: Any) -> str:
    """Return 32 hex digits that differ if ``values``, or any code that they refer to, differ.

    Raises `UncacheableError` if that code may read files, the environment or the clock, or if a
    value cannot be pickled.
    """
    try:
        return _KeyPickler().compute_digest(values)
    except UncacheableError:
        raise
    except Exception as error:  # pickling runs the objects' own code, which may raise anything
        raise UncacheableError(f"holds an object that cannot be pickled ({error})") from error


def get_environment_key() -> str:
    """Return a key of faultlib's files, the dependencies' versions and scikit-learn's config.

    Raises `UncacheableError` if a file changed after faultlib was imported, since the files then
    do not describe the code in memory.
    """
    package = Path(faultlib.__file__).parent
    paths = sorted([*package.rglob("*.py"), *package.rglob("*.safetensors")])
    modified = max(max(status.st_mtime, status.st_ctime) for status in map(Path.stat, paths))
    if modified > faultlib._IMPORT_TIME:  # type: ignore[attr-defined]
        raise UncacheableError("uses a faultlib whose files changed after it was imported")
    sklearn = sys.modules.get("sklearn")
    transform_output = sklearn.get_config()["transform_output"] if sklearn else "default"
    return f"{_hash_environment(tuple(paths))} {transform_output}"


@cache
def _hash_environment(paths: tuple[Path, ...]) -> str:
    versions = [
        [distribution.version for distribution in metadata.distributions(name=name)][:1]
        for name in _DEPENDENCIES.values()
    ]
    return compute_key(repr([sys.version_info[:2], versions, list(map(hash_file, paths))]))


def hash_file(path: str | Path) -> str | None:
    """Return the SHA-256 of a file's content, or None if ``path`` is not a readable file."""
    with suppress(OSError):
        if os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on long strings)
            with Path(path).open("rb") as file:
                return hashlib.file_digest(file, "sha256").hexdigest()
    return None


class _KeyPickler(cloudpickle.Pickler):
    """Pickles into a hash, replacing whatever differs between processes by its content."""

    def __init__(self) -> None:
        self._hash = hashlib.sha256()
        super().__init__(SimpleNamespace(write=self._hash.update), protocol=4)
        # Definitions are pickled from a queue, since recursion would exceed the stack limit.
        self._queue: deque[Any] = deque()
        self._definitions: dict[Any, int] = {}
        self._function_copies: set[FunctionType] = set()
        self._module_names: set[str] = set()
        # A user's module contributes each attribute whose name occurs in any code or string.
        self._unvisited_attributes: dict[ModuleType, dict[str, Any]] = {}
        self._names: set[str] = set()

    def compute_digest(self, root: Any) -> str:
        """Hash ``root`` and every object and module that it refers to."""
        self._queue.append(root)
        while self._queue:
            while self._queue:
                self.dump(self._queue.popleft())
            for attributes in self._unvisited_attributes.values():
                names = sorted(self._names & attributes.keys())
                self._queue.extend([name, attributes.pop(name)] for name in names)
        modules = sorted({_describe_module(name) for name in self._module_names})
        self._hash.update(repr(modules).encode())
        return self._hash.hexdigest()[:32]

    def persistent_id(self, value: Any) -> Any:
        """Return what to pickle in place of ``value``, or None to pickle ``value`` itself."""
        value_type = type(value)
        # Pickle memoizes by identity, but equal immutable values must give equal streams.
        if value_type is str:
            self._names.add(value)
            return f"{value!r} {hash_file(os.path.expanduser(value))}".encode()  # noqa: PTH111
        if value_type is tuple:
            return [b"tuple", *value]
        if value_type in (set, frozenset):
            return [b"set", *sorted(value, key=compute_key)]
        if value_type in (np.ndarray, np.memmap, np.str_) or isinstance(value, np.number):
            return _describe_array(np.asarray(value))
        if isinstance(value, np.dtype):
            return repr(value).encode()
        if isinstance(value, CodeType):
            return _describe_code(value).encode()
        if isinstance(value, ModuleType):
            self._add_module(value.__name__)
            if not _is_library(value.__name__):
                self._unvisited_attributes.setdefault(value, dict(vars(value)))
            return value.__name__.encode()
        if isinstance(value, type | FunctionType) and value not in self._function_copies:
            return self._describe_definition(value)
        return None

    def reducer_override(self, value: Any) -> Any:
        """Return pickle's reduce tuple for an object whose own would be unstable or incomplete."""
        if isinstance(value, FunctionType):
            return super().reducer_override(value)
        if isinstance(value, BuiltinFunctionType):
            self._add_module(value.__module__ or "builtins", value.__qualname__)
        state = _describe_instance(value)
        if state is not None:
            return type(value), (), state
        if hasattr(value, "__dict__") and not _is_library(type(value).__module__):
            self._queue.append(vars(value))  # `__getstate__` may omit what the methods read
        return NotImplemented

    def _add_module(self, module_name: str, name: str = "") -> None:
        """Record a dependency on ``module_name.name``, and reject one that may do I/O."""
        self._module_names.add(module_name)
        package = module_name.partition(".")[0]
        is_standard = package in sys.stdlib_module_names and _is_library(package)
        if (
            (is_standard and package.lstrip("_") not in _PURE_MODULES)
            or (package == "builtins" and name in _IMPURE_BUILTINS)
            or _IMPURE_NAME.fullmatch(name)
        ):
            raise UncacheableError(f"uses {module_name}.{name}".rstrip("."))

    def _describe_definition(self, definition: Any) -> list[Any]:
        """Identify a library's class or function by name, and queue the content of any other."""
        module_name = _get_module_name(definition)
        is_function = isinstance(definition, FunctionType)
        name = definition.__code__.co_qualname if is_function else definition.__qualname__
        if definition not in self._definitions:
            self._definitions[definition] = len(self._definitions)
            self._add_module(module_name, name)
            if _is_library(module_name):
                # A library's decorator holds the decorated function in its closure.
                is_wrapper = is_function and "<locals>" in name
                self._queue.append(definition.__closure__ if is_wrapper else None)
            elif is_function:
                self._queue.append(self._copy_function(definition))
            else:
                members = sorted(vars(definition).keys() - _CLASS_METADATA)
                self._queue.append([definition.__bases__, type(definition)])
                self._queue.extend([member, vars(definition)[member]] for member in members)
        return [f"{module_name}.{name}".encode(), self._definitions[definition]]

    def _copy_function(self, function: FunctionType) -> FunctionType:
        """Return a copy that cloudpickle pickles by value, with the globals that it reads."""
        codes = list(_walk_code(function.__code__))
        names = {name for code in codes for name in code.co_names}
        namespace = function.__globals__
        if _get_module_name(function).startswith("faultlib."):
            used = {name: namespace[name] for name in names & namespace.keys()}
            used = {name: value for name, value in used.items() if _is_patchable(value)}
        else:
            strings = [item for code in codes for item in code.co_consts if type(item) is str]
            _validate_pure_function(function, names, strings)
            self._queue.extend([strings, _find_local_imports(names)])
            self._names |= names
            namespace = vars(builtins) | namespace
            used = {name: namespace[name] for name in names & namespace.keys()}
        # In a list, a module does not make cloudpickle add whichever submodules are imported.
        copy_globals = {name: [value] for name, value in used.items()}
        copy = FunctionType(
            function.__code__,
            copy_globals | {"__name__": "__main__"},
            "copy",
            function.__defaults__,
            function.__closure__,
        )
        copy.__kwdefaults__ = function.__kwdefaults__
        copy.__doc__ = None
        vars(copy).update(vars(function))
        self._function_copies.add(copy)
        return copy


def _describe_instance(value: Any) -> Any:
    """Return the state that identifies ``value``, or None if its pickled state does."""
    if isinstance(value, Windows):
        recordings = list(map(_get_recording_metadata, value.recordings))
        return repr(
            [value.digest, value.shape, value.split, value.hop, value.units, recordings]
        ).encode()
    if isinstance(value, cached_property):
        return value.func
    if value is np.random.mtrand._rand:
        return "global generator"  # held by many objects that never draw from it
    torch = sys.modules.get("torch")
    if torch and isinstance(value, torch.Tensor):  # its pickle contains a memory address
        content = value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
        return [repr(value.dtype), value.requires_grad, list(value.shape), content]
    attributes = getattr(value, "__dict__", {})
    if "__wrapped__" in attributes and _is_library(type(value).__module__):
        return value.__wrapped__  # such as `functools.cache`, which pickles by name
    if hasattr(type(value), "get_params") and not type(value).__module__.startswith("sklearn."):
        # scikit-learn's own estimators draw from the global generator, which a grid detects.
        is_fitted = any(name.endswith("_") for name in attributes)
        is_unseeded = any(attributes.get(name, 0) is None for name in ("random_state", "seed"))
        if is_unseeded and not is_fitted:
            raise UncacheableError(f"has a {type(value).__name__} with random_state=None")
        if type(value).__module__.startswith("faultlib."):
            return sorted(item for item in attributes.items() if item[0] != "progress")
    return None


def _describe_array(array: np.ndarray) -> list[Any]:
    if not array.dtype.hasobject:
        content: Any = hashlib.sha256(np.ascontiguousarray(array).view(np.uint8).data).digest()
    else:
        content = array.ravel().tolist()
        if set(map(type, content)) <= _SCALAR_TYPES:  # labels, which are too many to visit
            content = repr(content).encode()
    return [array.dtype, array.shape, content]


def _walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield ``code`` and the code objects nested in it."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _walk_code(constant)


def _describe_code(constant: Any) -> str:
    """Format a code object without its file name, which differs in each notebook kernel."""
    if isinstance(constant, frozenset):
        return repr(sorted(map(repr, constant)))
    if not isinstance(constant, CodeType):
        return repr(constant)
    signature = constant.co_argcount, constant.co_kwonlyargcount, constant.co_varnames
    body = constant.co_code, constant.co_exceptiontable, constant.co_names, constant.co_freevars
    return repr([signature, body, list(map(_describe_code, constant.co_consts))])


def _validate_pure_function(function: FunctionType, names: set[str], strings: list[str]) -> None:
    """Reject a user's function whose ``names`` or ``strings`` suggest I/O or unseeded draws."""
    clock_strings = {"now", "today"}.intersection(strings)  # as in `np.datetime64("now")`
    if impure := sorted(filter(_IMPURE_NAME.fullmatch, names | clock_strings)):
        raise UncacheableError(f"uses {impure[0]!r} in {function.__qualname__}")
    if names & {"default_rng", "RandomState"}:
        with suppress(OSError):  # the source is not available
            if _UNSEEDED_GENERATOR.search(inspect.getsource(function.__code__)):
                raise UncacheableError(f"has an unseeded generator in {function.__qualname__}")


def _is_patchable(value: Any) -> bool:
    """Whether a global of faultlib is a constant or code that a user may replace in memory."""
    if isinstance(value, type | FunctionType):
        is_pure = not _IMPURE_NAME.fullmatch(value.__name__)
        return is_pure and not _is_library(_get_module_name(value))
    return isinstance(value, int | float | str | tuple | np.ndarray) or is_dataclass(value)


def _find_local_imports(names: set[str]) -> list[Any]:
    """Return the user's modules, and the libraries' hashes, that a function may import by name.

    A user's module that is first imported during a fit changes the key, so callers compare the
    keys from before and after.
    """
    imports: list[Any] = []
    for name in sorted(names):
        package = name.partition(".")[0]
        if not _is_library(package) and name in sys.modules:
            imports += [sys.modules[package], sys.modules[name]]
        elif package not in _DEPENDENCIES and (files := _get_installed_files(package)):
            imports.append(repr(sorted(files.values())).encode())
    return imports


def _get_module_name(definition: Any) -> str:
    """Return the module that defines a class or function, ignoring `functools.wraps`."""
    if isinstance(definition, FunctionType):
        return definition.__globals__.get("__name__") or ""
    return definition.__module__


def _is_library(module_name: str) -> bool:
    """Whether a module is identified by its version, and not by its content in memory."""
    package = module_name.partition(".")[0]
    if package == "faultlib":
        return not module_name.startswith(_COMPUTING_PACKAGES)
    if package in _DEPENDENCIES:
        return True
    if package == "__main__" or package not in sys.modules:
        return False
    return _is_installed(package, vars(sys.modules[package]).get("__file__"))


@cache
def _is_installed(package: str, path: str | None) -> bool:
    """Whether ``path`` is the installed ``package``, and not a user's module of that name."""
    if package in sys.stdlib_module_names:
        standard_directory = Path(sysconfig.get_path("stdlib")).resolve()
        return not path or Path(path).resolve().is_relative_to(standard_directory)
    files = _get_installed_files(package)
    return Path(path) in files if path else bool(files)


def _describe_module(module_name: str) -> str:
    """Return a library's version and installed checksums, or the hash of a user's source file."""
    package = module_name.partition(".")[0]
    if package in ("__main__", "faultlib") or package not in sys.modules:
        return ""
    if not _is_library(module_name):
        path = getattr(sys.modules.get(module_name), "__file__", None)
        return f"{module_name} {path and hash_file(path)}"
    if package in sys.stdlib_module_names:
        return ""
    checksums = [] if package in _DEPENDENCIES else sorted(_get_installed_files(package).values())
    return f"{package} {getattr(sys.modules[package], '__version__', '')} {checksums}"


@cache
def _get_installed_files(package: str) -> dict[Path, str]:
    """Return the installer's checksum of each source file; none for an editable installation."""
    checksums = {}
    for name in _get_distribution_names().get(package, ()):
        version = metadata.version(name)
        for file in metadata.files(name) or ():
            if file.hash and file.parts[0].partition(".")[0] == package:
                # The checksums of binaries differ between the machines of a cluster.
                checksum = file.hash.value if file.suffix == ".py" else ""
                checksums[Path(file.locate())] = f"{version} {checksum}"
    return checksums


_get_distribution_names = cache(metadata.packages_distributions)
