"""A cache key changes with everything that can change a result, and is equal between processes.

The cases call `compute_key` directly, since fitting a model for each would take minutes.
tests/experiments/test_reuse.py covers the same mechanism through `fl.Grid`.
"""

import importlib
import linecache
import os
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import scipy

import faultlib as fl
from faultlib.cache import UncacheableError, compute_key
from faultlib.core.identity import format_source_samples

IMPORTS = """
import collections, dataclasses, datetime, enum, functools, os, pathlib, re, threading, time, types
import numpy as np, pandas as pd, pywt, scipy.signal, scipy.stats, torch
from sklearn.base import BaseEstimator
from sklearn.decomposition import PCA
from sklearn.ensemble import RandomForestClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
import faultlib as fl
"""


def compute_cell_key(cell):
    """Return the key of the variable ``f`` that a notebook cell defines."""
    namespace = {"__name__": "__main__"}
    exec(IMPORTS, namespace)
    # Like IPython, register the source under a file name that is new for each execution.
    filename = f"<cell {len(linecache.cache)}>"
    linecache.cache[filename] = len(cell), None, cell.splitlines(True), filename
    exec(compile(cell, filename, "exec"), namespace)
    return compute_key(namespace["f"])


# Each case is evaluated with $ replaced by 1 and by 2.
VALUES = [
    "[0, $]",
    "{'a': {'b': ($,)}}",
    "{'a', 'b', $}",
    "dict.fromkeys([$, 3 - $])",
    "[1, 1.0][$ - 1]",
    "slice($)",
    "np.zeros(4, ['i4', 'f4'][$ - 1])",
    "np.zeros(($, 2 // $))",
    "np.arange(8)[::$][:3]",
    "np.array([[$], None], dtype=object)",
    "np.ma.array([1, 2], mask=[$ == 1, 0])",
    "np.float32($)",
    "np.datetime64('2020-01-0$')",
    "[np.sin, np.cos][$ - 1]",
    "[np.mean, np.median][$ - 1]",
    "[torch.tanh, torch.fft.rfft][$ - 1]",
    "[scipy.signal.welch, scipy.stats.kurtosis][$ - 1]",
    "[pywt.dwt, pywt.wavedec][$ - 1]",
    "scipy.stats.norm($)",
    "np.vectorize(lambda x: $)",
    "pd.DataFrame({'a': [$], 'b': ['x']})",
    "torch.full((2,), $)",
    "torch.nn.LeakyReLU($)",
    "torch.no_grad()(lambda: $)",
    "types.SimpleNamespace(gain=$)",
    "collections.namedtuple('P', 'a')($)",
    "collections.defaultdict(list, a=$)",
    "enum.Enum('E', {'A': $}).A",
    "re.compile('$')",
    "datetime.date(2020, 1, $)",
    "functools.partial(np.clip, max=$)",
    "functools.cache(lambda: $)",
    "[$].count",
    "fl.Bearing(9, $, 39)",
    "StandardScaler().fit([[$]])",
    "RandomForestClassifier(random_state=$)",
    "PCA(1).fit([[0, 0], [$, 3]])",
    "make_pipeline(FunctionTransformer(kw_args={'a': $}), fl.SpectrumClassifier())",
]
CODE = [
    "def h(): return $\ndef g(): return g() + h()\ndef f(): return [g() for _ in 'a']",
    "def f(x, gain=$): pass",
    "def f(x, *, gain=[$]): pass",
    "def f(x): return dict(a$=x)",
    "def f(x): return x.a$",
    "def make(gain): return lambda: lambda: gain\nf = make([$])",
    "def f(): return f.gain\nf.gain = $",
    "def f(x): return np.random.default_rng($).random()",
    "def f(x):\n import scipy.fft as fft\n return [fft.rfft, fft.fft][$ - 1]",
    "def f(x): return torch.utils.data.DataLoader(torch.utils.data.TensorDataset(x), $)",
    "class f(torch.nn.Module):\n def forward(self, x): return torch.nn.functional.relu(x) * $",
    "def f(x): return fl.wsc(x, fs=$)",
    "class B: gain = [$]\nclass C(B): pass\nf = C()",
    "class C:\n __slots__ = ('a',)\n def __call__(self): pass\nf = C(); f.a = $",
    "class C:\n def m(self): pass\nc = C(); c.a = $; f = c.m",
    "class C:\n def __getstate__(self): return {}\nf = C(); f.a = $",
    "class f:\n @property\n def p(self): return $",
    "class f:\n @staticmethod\n def p(): return $",
    "class f:\n @functools.cached_property\n def p(self): return $",
    "@dataclasses.dataclass\nclass f:\n a: list = dataclasses.field(default_factory=lambda: [$])",
    "class C(fl.SpectrumClassifier):\n def _embed(self, x): return $\nf = C()",
    "class C(BaseEstimator):\n def fit(self, X, y): return G\nG = $; f = C()",
    "m = types.ModuleType('m'); m.a = $\ndef f(): return m.a",
    "m = types.ModuleType('m'); m.a = $\ndef f(): return getattr(m, 'a')",
    "m = types.ModuleType('m'); m.a = $\ndef g(module): return module.a\ndef f(): return g(m)",
    "RNG = np.random.default_rng($)\ndef f(): return RNG.random()",
    "def f(net, state):\n net.eval()\n net.load_state_dict(state)\n return $",
]


@pytest.mark.parametrize("cell", [f"G = {value}\ndef f(): return G" for value in VALUES] + CODE)
def test_key_changes_with_value_or_code(cell):
    first, second = cell.replace("$", "1"), cell.replace("$", "2")
    assert compute_cell_key(first) == compute_cell_key(first) != compute_cell_key(second)


@pytest.mark.parametrize(
    "body",
    [
        "open(x).read()",
        "np.load(x)",
        "np.loadtxt(x)",
        "pd.read_csv(x)",
        "torch.load(x)",
        "fl.read(x)",
        "fl.load(x)",
        "fl.load_model(x)",
        "PATH.read_text()",
        "os.environ['A']",
        "os.getenv('A')",
        "time.time()",
        "datetime.datetime.now()",
        "pd.Timestamp.now()",
        "np.datetime64('now')",
        "globals()[x]",
        "eval(x)",
        "np.random.default_rng()",
        "return lambda: h()",
        "LOCK",
        "renamed(x)",
        "STREAM",
        "UNSEEDED",
        "import os; os.listdir()",
        "from time import time as t; t()",
    ],
)
def test_impure_code_has_no_key(body):
    values = """
PATH, LOCK = pathlib.Path('a'), threading.Lock()
from numpy import load as renamed
STREAM, UNSEEDED = (n for n in [1]), fl.Relabeled(fl.CyclicClassifier(random_state=None))
def h(): return np.random.default_rng(None)
"""
    with pytest.raises(UncacheableError):
        compute_cell_key(f"{values}def g(x): {body}\ndef f(x): return g(x)")


def test_key_ignores_unreferenced_variables_and_line_numbers():
    cell = "def f(x): return np.clip(x, 0, max=1)"
    assert compute_cell_key(cell) == compute_cell_key(f"UNUSED = time.time()\n\n{cell}")


def test_key_covers_content_of_named_file(tmp_path):
    path = tmp_path / "weights"
    keys = []
    for content in ("a", "b", "a"):
        path.write_text(content)
        keys.append(compute_cell_key(f"f = FunctionTransformer(kw_args={{'a': {str(path)!r}}})"))
    assert keys[0] == keys[2] != keys[1]


@pytest.fixture
def import_source(tmp_path, monkeypatch):
    """Return a function that writes a module outside site-packages and imports it."""
    monkeypatch.syspath_prepend(tmp_path)

    def write_and_import(name, source):
        (tmp_path / f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        monkeypatch.setitem(sys.modules, name, None)  # restores `sys.modules` after the test
        del sys.modules[name]
        return importlib.import_module(name)

    return write_and_import


@pytest.mark.parametrize("name", ["mine", "colorsys", "iniconfig"])  # two shadow a library
@pytest.mark.parametrize(
    "cell",
    [
        "import {0}\ndef f(): return {0}.features()",
        "def f():\n import {0}\n return {0}.features()",
        "def f():\n from {0} import features\n return features()",
    ],
)
def test_key_covers_user_module_in_memory(cell, name, import_source):
    source = "import os\nGAIN = OTHER = 1\ndef features(): return GAIN\ndef g(): return os.sep"
    module = import_source(name, source)
    cell = cell.format(name)
    before = compute_cell_key(cell)
    module.OTHER = 2
    assert compute_cell_key(cell) == before
    module.GAIN = 2
    assert compute_cell_key(cell) != before


def test_key_covers_library_version(monkeypatch):
    cell = "def f(): return scipy.signal.welch"
    before = compute_cell_key(cell)
    monkeypatch.setattr(scipy, "__version__", "99")
    assert compute_cell_key(cell) != before


def test_key_covers_patched_faultlib_code(monkeypatch):
    before = compute_key(fl.Relabeled(fl.SpectrumClassifier()))
    monkeypatch.setattr(fl.Relabeling, "step", lambda self: None)
    assert compute_key(fl.Relabeled(fl.SpectrumClassifier())) != before


def test_key_is_equal_in_another_process():
    models = "[getattr(fl, name)() for name in ('HBSCMCCNN', 'WSCCNN', 'CyclicNet')]"
    values = f"{models}, fl.Relabeled(fl.DeepClustering()), fl.score, set('abcdef')"
    script = f"import faultlib as fl, faultlib.cache as c; print(c.compute_key({values}))"
    environment = os.environ | {"PYTHONHASHSEED": "7", "OMP_NUM_THREADS": "3"}
    output = subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)
    assert output.strip() == compute_key(*eval(values))


def test_key_of_windows_depends_on_units_bearing_ids_and_identity():
    def compute_windows_key(recording, **changes):
        return compute_key(replace(fl.Dataset(recording).windows(4), **changes))

    samples = np.random.default_rng(0).standard_normal((2, 8))
    original = fl.Recording(samples, 1, units=["g", "g"], bearing_id="A+B")
    one_id = fl.Recording(samples, 1, units=["g", "g"], bearing_id=["A+B"])
    declared = format_source_samples(original).replace("start:0.0", "start:8.0")
    later = fl.Recording(samples, 1, units=["g", "g"], bearing_id="A+B", source_samples=declared)
    keys = list(map(compute_windows_key, (original, one_id, later)))
    assert len({*keys, compute_windows_key(original, units=("mg", "mg"))}) == 4
