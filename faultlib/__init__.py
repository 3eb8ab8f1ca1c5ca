"""Diagnose weak bearing faults from vibration. The public names are in ``__init__.pyi``."""

import time as _time

import lazy_loader

# The cache treats source files that were modified after this time as different from the code in
# memory.
_IMPORT_TIME = _time.time()

# Names load on first use, so reading a file never waits for torch or plotly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
