"""Export of figures to PDF, SVG and PNG files."""

from collections.abc import Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import plotly.graph_objects as go

from faultlib.core.files import write_atomically
from faultlib.core.validation import InputError, validate_choice, validate_integer, validate_type

# 19 cm at 96 pixels per inch, about the width of two journal columns.
_DEFAULT_WIDTH = 720
# PNG dots per layout pixel, which gives about 300 dots per inch.
_PNG_SCALE = 3
# Without these, Chrome checks for updates and fetches any URL that a figure contains.
_OFFLINE_FLAGS = (
    "--disable-background-networking",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


def write_figure(
    figure: Any, path: str | PathLike[str], *, width: int | None = None, height: int | None = None
) -> Path:
    """Write a figure as PDF, SVG or PNG.

    Requires the ``figures`` extra and Chrome, Chromium or Edge, which renders the figure without
    network access. In PDF and SVG, text, lines and markers are vector graphics, and a heat map is
    an embedded image. Text between dollar signs is not typeset as mathematics.

    Parameters
    ----------
    figure : plotly figure, or a result with a ``plot`` method
    path : path
        The suffix selects the format: ``.pdf``, ``.svg`` or ``.png``.
    width, height : int, optional
        In pixels, at 96 per inch. Default: the figure's own size, else a width of 720 (19 cm).

    Returns
    -------
    Path
        The written file.

    Examples
    --------
    >>> import faultlib as fl
    >>> figure = fl.plot.waveform(fl.load("planetary")[0])
    >>> fl.write_figure(figure, "waveform.pdf")  # doctest: +SKIP
    PosixPath('waveform.pdf')
    """
    path = Path(path).expanduser()
    suffix = path.suffix.lower()
    validate_choice("The suffix of path", suffix, (".pdf", ".svg", ".png"))
    # A DataFrame also has a plot method, but that one uses matplotlib.
    if type(figure).__module__.startswith("faultlib") and hasattr(figure, "plot"):
        figure = figure.plot()
    validate_type(
        figure, go.Figure | go.FigureWidget, "a figure, such as fl.plot.comparison(results)"
    )
    options: dict[str, Any] = {"format": suffix[1:], "scale": _PNG_SCALE if suffix == ".png" else 1}
    if width is None:
        width = int(figure.layout.width or _DEFAULT_WIDTH)
    options["width"] = validate_integer("width", width)
    if height is not None:
        options["height"] = validate_integer("height", height)

    image = _render_image(_replace_webgl_traces(figure), options)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(image)
    return path


def _replace_webgl_traces(figure: go.Figure) -> dict[str, Any]:
    """Return ``figure`` as a dict with SVG traces for WebGL ones, which would be rasterized."""
    figure_dict = figure.to_dict()
    for trace in figure_dict["data"]:
        if trace.get("type") == "scattergl":
            trace["type"] = "scatter"
    return figure_dict


def _render_image(figure: dict[str, Any], options: dict[str, Any]) -> bytes:
    try:
        import kaleido
        from choreographer.browsers import Chromium
        from choreographer.errors import ChromeNotFoundError
    except ImportError as error:
        raise InputError("Writing a figure needs kaleido: pip install '.[figures]'.") from error

    class OfflineChromium(Chromium):
        def get_cli(self) -> Sequence[str]:
            return [*super().get_cli(), *_OFFLINE_FLAGS]

    # By default kaleido loads MathJax from the network; plotly.js comes from the installed plotly.
    browser_options = {"mathjax": False, "browser_cls": OfflineChromium}
    try:
        return kaleido.calc_fig_sync(figure, opts=options, kopts=browser_options)
    except ChromeNotFoundError as error:
        raise InputError(
            "Writing a figure needs Chrome, Chromium or Edge, and none was found. Install one, "
            "set BROWSER_PATH to its executable, or run plotly_get_chrome to download one."
        ) from error
