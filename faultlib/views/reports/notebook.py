"""Code that runs in a notebook's kernel: `finding`, `prepare`, and the extension for runs.

Kernels of ``faultlib run`` import this module before their first cell, so it imports the numerical
libraries only on demand.
"""

import html
import importlib
import os
import sys
from dataclasses import asdict, dataclass
from os import PathLike
from typing import TYPE_CHECKING, Any

from IPython import get_ipython
from IPython.display import display

from faultlib.core.runtime import RUN_PID_ENV_VAR, exit_with_process
from faultlib.core.validation import InputError, format_count

if TYPE_CHECKING:
    from faultlib.core.dataset import Dataset

# The key under which a cell output's metadata holds the fields of a `Conclusion`.
CONCLUSION_KEY = "faultlib_finding"
_CONCLUSION_STYLE = "border-left: 4px solid #0072b2; padding: .3em .8em; font-size: 1.1em"
_IRI_GRAMMAR_MODULE = "rfc3987_syntax"


@dataclass(frozen=True)
class Conclusion:
    """The ``text`` passed to `finding`, with the ``name`` and ``description`` of its data set."""

    text: str
    name: str | None = None
    description: str | None = None
    simulated: bool = False

    def __repr__(self) -> str:
        return f"{self.text} (Simulated data.)" if self.simulated else self.text

    def _repr_html_(self) -> str:
        # Without the class, JupyterLab typesets text between two dollar signs as mathematics.
        text = html.escape(repr(self))
        return f'<p class="mathjax_ignore" style="{_CONCLUSION_STYLE}">{text}</p>'


def finding(text: str, data: "Dataset | None" = None) -> None:
    """Display a notebook's result. The index page of ``faultlib run`` repeats it.

    Parameters
    ----------
    text : str
        A sentence that states the result. It is displayed verbatim, never as Markdown or HTML.
    data : Dataset, optional
        The data set that the result is based on. The index page describes it, and a result on
        simulated data is marked as such.

    Examples
    --------
    >>> import faultlib as fl
    >>> data = fl.load("flywheel")
    >>> finding(f"There are {len(data)} recordings.", data)
    There are 36 recordings. (Simulated data.)
    """
    if data is None:
        conclusion = Conclusion(text)
    else:
        description = repr(data).removeprefix("<Dataset ").removesuffix(">")
        conclusion = Conclusion(text, data.name, description, data.simulated)
    display(conclusion, metadata={CONCLUSION_KEY: asdict(conclusion)})


class _InsufficientDataError(InputError):
    """Stops a notebook without failing it. Outside a kernel it is an ordinary InputError."""


def prepare(
    source: "Dataset | str | PathLike[str]", *, classes: int = 0, ample_seconds: float = 2.5
) -> "Dataset":
    """Select the recordings that can be windowed together, and log a warning for each exclusion.

    Excluded are unreadable files, recordings with a far shorter duration or lower sample rate than
    the median, and channels that not all recordings have.

    Parameters
    ----------
    source : Dataset, str or path
        A data set, or any source that `load` accepts.
    classes : int
        Minimum number of labelled classes that the next step requires.
    ample_seconds : float
        A recording of at least this duration is kept, regardless of the other durations.

    Returns
    -------
    Dataset

    Raises
    ------
    InputError
        If no recording or too few classes remain; the message says what to supply. A notebook
        prints it without a traceback, and stops at that cell without failing.

    Examples
    --------
    >>> prepare("flywheel", classes=2)
    <Dataset flywheel: 36 recordings, 6 classes, 172 s at 10000 Hz, simulated>
    """
    from faultlib.core.dataset import Dataset
    from faultlib.datasets.load import load
    from faultlib.experiments.protocols import select_comparable

    data = source if isinstance(source, Dataset) else load(source, skip_unreadable=True)
    try:
        data = select_comparable(data, ample_seconds)
        if len(data.classes) < classes:
            raise InputError(
                f"The next step needs at least {format_count(classes, 'labelled class')}, and "
                f"{data.name} has {len(data.classes)}. Fill the manifest's label column, or sort "
                "the files into a subdirectory for each class."
            )
    except InputError as error:
        shell = get_ipython()
        if hasattr(shell, "kernel"):
            shell.set_custom_exc((_InsufficientDataError,), _stop_notebook)
        raise _InsufficientDataError(str(error)) from None
    return data


def _stop_notebook(shell: Any, kind: type, error: Exception, *_: Any, **options: Any) -> None:
    """Show ``error`` without a traceback. The cell counts as aborted, so no later cell runs."""
    print(f"This notebook ends here. {error}")
    # papermill accepts an aborted cell only if it shows SystemExit(0), which JupyterLab would show
    # in red. Only an interactive front end sets allow_stdin.
    if not shell.get_parent()["content"].get("allow_stdin"):
        shell.showtraceback((SystemExit, SystemExit(0), None), exception_only=True)


def load_ipython_extension(shell: object) -> None:
    """Set up a kernel of ``faultlib run``."""
    # After a killed run, the kernel and its workers would write into the next run.
    exit_with_process(int(os.environ[RUN_PID_ENV_VAR]))
    _preload_nbformat()


def _preload_nbformat() -> None:
    """Import nbformat, which plotly needs to show a figure, without `_IRI_GRAMMAR_MODULE`.

    nbformat imports jsonschema, which imports that module if it is installed (as it is with
    JupyterLab) for a format that no notebook schema uses. Compiling the grammar takes a second.
    """
    if _IRI_GRAMMAR_MODULE in sys.modules:
        return
    sys.modules[_IRI_GRAMMAR_MODULE] = None  # type: ignore[assignment]  # makes its import fail
    try:
        importlib.import_module("nbformat")
    finally:
        del sys.modules[_IRI_GRAMMAR_MODULE]
