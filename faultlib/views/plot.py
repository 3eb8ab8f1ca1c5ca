"""``fl.plot``: every function returns a plotly figure."""

from faultlib.views.plots.evidence import diagnosis
from faultlib.views.plots.models import embedding, loss, progress, relabeling, saliency
from faultlib.views.plots.scores import (
    comparison,
    confusion,
    differences,
    learning_curves,
    scores,
    split,
    transfer,
)
from faultlib.views.plots.signals import power, spectra, spectrum, speed, waveform
from faultlib.views.plots.trends import trend, waterfall
from faultlib.views.style import configure_renderers

configure_renderers()

__all__ = [
    "comparison",
    "confusion",
    "diagnosis",
    "differences",
    "embedding",
    "learning_curves",
    "loss",
    "power",
    "progress",
    "relabeling",
    "saliency",
    "scores",
    "spectra",
    "spectrum",
    "speed",
    "split",
    "transfer",
    "trend",
    "waterfall",
    "waveform",
]
