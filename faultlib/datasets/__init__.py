"""Data sets by name: public recordings and simulated rigs."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["rigs", "simulate"])
