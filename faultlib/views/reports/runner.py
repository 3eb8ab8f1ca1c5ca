"""Execution of a list of notebooks into an offline HTML report."""

import copy
import difflib
import logging
import os
import re
import time
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any
from urllib.parse import quote, unquote

import nbformat
import papermill
import plotly.io
import plotly.offline
from nbconvert import HTMLExporter
from nbconvert.preprocessors import CoalesceStreamsPreprocessor
from nbformat import NotebookNode
from papermill.execute import raise_for_execution_errors, remove_error_markers
from papermill.iorw import load_notebook_node
from pygments.formatters import HtmlFormatter

from faultlib.cache import hash_file
from faultlib.core.files import escape_path
from faultlib.core.validation import InputError, format_list
from faultlib.datasets.load import SIMULATED_NAMES, is_built_in
from faultlib.io.outputs import (
    DIAGNOSIS_PAGE,
    INDEX_PAGE,
    NOTEBOOK_TABLES,
    PLOTLY_SCRIPT,
    read_page_metadata,
    register_files,
)
from faultlib.views.reports.kernel import execute_notebook
from faultlib.views.reports.notebook import CONCLUSION_KEY, Conclusion
from faultlib.views.reports.output import OutputDirectory, format_current_time, write_html
from faultlib.views.reports.parameters import Parameter, find_parameters, inject_values, parse_value
from faultlib.views.style import HTML_CONFIG

logger = logging.getLogger(__name__)

_PLOTLY_MIME_TYPE = "application/vnd.plotly.v1+json"
# A Markdown link to a notebook in the same directory: [text](stem.ipynb#anchor).
_NOTEBOOK_LINK = re.compile(r"\[(?P<text>[^\]]*)\]\((?P<stem>[^/():]+)\.ipynb(?P<anchor>#[^)]*)?\)")


@dataclass
class PreparedNotebook:
    """A notebook, the ``parameters`` that it declares, and the ``values`` that it will receive."""

    path: Path
    content: NotebookNode
    parameters: dict[str, Parameter]
    values: dict[str, Any]

    @property
    def source(self) -> str:
        """The name or path of the data that the notebook will run on."""
        if "data" not in self.parameters:
            return "data that the notebook chooses"
        return str(self.values.get("data", self.parameters["data"].default))


@dataclass
class Chapter:
    """One notebook of a run, its data source and its outcome. ``seconds`` is None until it ends."""

    stem: str
    title: str
    source: str
    seconds: float | None = None
    failure: str | None = None
    stop_reason: str | None = None
    conclusions: list[Conclusion] = field(default_factory=list)
    tables: list[str] = field(default_factory=list)

    @property
    def url_stem(self) -> str:
        """The percent-encoded stem."""
        return _quote_stem(self.stem)


@dataclass
class WorkbookRun:
    """The content of the index page. ``failure`` is the error that aborted the whole run."""

    chapters: list[Chapter]
    parameters: dict[str, Any]
    unreadable: dict[str, str]
    omissions: list[str]
    start_time: str = field(default_factory=format_current_time)
    failure: str | None = None


def prepare_notebooks(
    paths: list[Path],
    arguments: dict[str, str],
    absolute_paths: dict[str, str],
    defaults: dict[str, Any],
) -> list[PreparedNotebook]:
    """Read the notebooks, and convert each argument for each notebook that declares its name.

    Parameters
    ----------
    paths : list of Path
    arguments : dict
        The command line's text for each parameter name.
    absolute_paths : dict
        Replacements for the ``arguments`` that are paths, if a notebook takes them as text.
    defaults : dict
        Values that replace a notebook's default of the same type, unless there is an argument.
    """
    notebooks = []
    for path in paths:
        try:
            content = _read_notebook(path)
            parameters = find_parameters(content)
            values = _select_defaults(defaults, parameters)
            for name in filter(parameters.__contains__, arguments):
                values[name] = _convert_argument(
                    name, arguments[name], absolute_paths.get(name), parameters[name]
                )
        except InputError as error:
            raise InputError(f"{path}: {error}") from error
        notebooks.append(PreparedNotebook(path, content, parameters, values))
    _validate_argument_names(arguments, notebooks)
    return notebooks


def _read_notebook(path: Path) -> NotebookNode:
    try:
        notebook = remove_error_markers(load_notebook_node(str(path.resolve())))
    except ValueError as error:
        raise InputError(f"It is not a valid Jupyter notebook: {error}") from error
    notebook.metadata.papermill["output_path"] = path.name
    return notebook


def _select_defaults(defaults: dict[str, Any], parameters: dict[str, Parameter]) -> dict[str, Any]:
    return {
        name: value
        for name, value in defaults.items()
        if name in parameters and type(value).__name__ in parameters[name].types
    }


def _convert_argument(name: str, text: str, absolute_path: str | None, parameter: Parameter) -> Any:
    if parameter.is_read:
        raise InputError(
            f"The 'parameters' cell uses {name}, before it is set to {text!r}. Move that use to a "
            "later cell."
        )
    types = parameter.types
    if absolute_path and types <= {"none"}:  # A file may be named 2024.
        types |= {"str"}
    try:
        value = parse_value(text, types)
    except InputError as error:
        raise InputError(f"The value {text!r} of {name} {error}.") from error
    return type(value)(absolute_path) if absolute_path and isinstance(value, str | Path) else value


def _validate_argument_names(arguments: dict[str, str], notebooks: list[PreparedNotebook]) -> None:
    declared = sorted({name for notebook in notebooks for name in notebook.parameters})
    for name in sorted(arguments.keys() - declared):
        message = f"No notebook has a parameter {name!r}; they have {format_list(declared)}."
        # --quick permits a short run, which notebooks that do not train already are.
        if name == "quick":
            logger.warning("%s They run in full.", message)
            continue
        if similar := difflib.get_close_matches(name, declared):
            message += f" Did you mean {similar[0]!r}?"
        raise InputError(message)


def run_notebooks(
    notebooks: list[PreparedNotebook],
    output: OutputDirectory,
    *,
    unreadable: dict[str, str],
    omissions: list[str],
    echo: bool = False,
) -> list[Chapter]:
    """Execute notebooks in order, each in a new kernel, and publish each page when it is finished.

    A notebook's working directory is ``output.path``, so relative paths refer to files that persist
    between runs, such as cached fits and label logs. ``echo`` forwards the cells' output streams.
    """
    paths = [notebook.path for notebook in notebooks]
    chapters = [
        Chapter(path.stem, _find_title(notebook.content) or path.stem, notebook.source)
        for path, notebook in zip(paths, notebooks, strict=True)
    ]
    parameters = {name: value for notebook in notebooks for name, value in notebook.values.items()}
    names = [INDEX_PAGE, PLOTLY_SCRIPT]
    for path in paths:
        names += [path.name, f"{path.stem}.html", *NOTEBOOK_TABLES.get(path.stem, ())]
    output.reserve(names)

    run = WorkbookRun(chapters, parameters, unreadable, omissions)
    try:
        with output.publish() as staging:
            (staging / PLOTLY_SCRIPT).write_text(plotly.offline.get_plotlyjs(), encoding="utf-8")
        for prepared, chapter in zip(notebooks, chapters, strict=True):
            _publish_index(run, output)
            path = prepared.path
            logger.info("%s ...", escape_path(path.name))
            notebook = _build_executable_copy(prepared, output.path)
            start = time.perf_counter()
            chapter.failure = _execute_chapter(notebook, output.path, echo)
            seconds = time.perf_counter() - start
            _publish_chapter(notebook, chapter, [path.stem for path in paths], output)
            chapter.seconds = seconds
            status = "failed" if chapter.failure else f"{seconds:.0f} s"
            logger.info("%s %s", escape_path(path.name), status)
    except BaseException as error:
        run.failure = str(error) or "It was interrupted."
        raise
    finally:
        _publish_index(run, output)
    output.is_complete = not any(chapter.failure for chapter in chapters)
    return chapters


def _find_title(notebook: NotebookNode) -> str | None:
    """Return the first top-level Markdown heading."""
    texts = (cell.source for cell in notebook.cells if cell.cell_type == "markdown")
    lines = (line for text in texts for line in text.splitlines())
    return next((line[2:] for line in lines if line.startswith("# ")), None)


def _build_executable_copy(prepared: PreparedNotebook, working_directory: Path) -> NotebookNode:
    """Return a copy of the notebook with its values injected, whose outputs are freed with it."""
    values = dict(prepared.values)
    source = prepared.source
    if is_built_in(source) and os.path.lexists(working_directory / source):
        # In the kernel, the bare name would match both the built-in data set and that path.
        values["data"] = f"builtin:{source}"
    notebook = copy.deepcopy(prepared.content)
    inject_values(notebook, values)
    return notebook


def _execute_chapter(notebook: NotebookNode, working_directory: Path, echo: bool) -> str | None:
    """Execute ``notebook`` in place, and return the description of its failure, if any."""
    try:
        execute_notebook(notebook, working_directory, echo=echo)
        raise_for_execution_errors(notebook, None)
    except papermill.PapermillExecutionError as error:
        return f"cell {error.exec_count}: {error.ename}: {error.evalue}"
    except RuntimeError as error:  # the kernel died, for example because it ran out of memory
        return f"{type(error).__name__}: {error}"
    return None


def _publish_chapter(
    notebook: NotebookNode, chapter: Chapter, stems: list[str], output: OutputDirectory
) -> None:
    """Publish the executed notebook and its page, and store its results in ``chapter``."""
    chapter.conclusions = [
        Conclusion(**cell_output.metadata[CONCLUSION_KEY])
        for cell_output in _list_outputs(notebook)
        if CONCLUSION_KEY in cell_output.get("metadata", {})
    ]
    tables = NOTEBOOK_TABLES.get(chapter.stem, ())
    chapter.tables = [name for name in tables if (output.path / name).exists()]
    # These names were reserved, so they belong to the run even if `write_csv` did not write them.
    register_files(output.path, {name: hash_file(output.path / name) for name in chapter.tables})
    executed_count = _extract_stop_reason(notebook, chapter)
    with output.publish() as staging:
        # A path that is not UTF-8 is written as escapes, which a JSON parser restores.
        (staging / f"{chapter.stem}.ipynb").write_text(
            nbformat.writes(notebook), encoding="utf-8", errors="backslashreplace"
        )
        write_html(
            staging / f"{chapter.stem}.html",
            "chapter.html",
            title=chapter.title,
            source=chapter.source,
            body=_render_notebook(notebook, executed_count, stems),
            code_style=HtmlFormatter().get_style_defs(".highlight"),
        )


def _list_outputs(notebook: NotebookNode) -> list[NotebookNode]:
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def _extract_stop_reason(notebook: NotebookNode, chapter: Chapter) -> int:
    """Handle a cell that stopped the notebook without failing; return the number of cells run.

    Only that cell's stdout is kept, and its last line becomes ``chapter.stop_reason``.
    """
    for index, cell in enumerate(notebook.cells):
        outputs = cell.get("outputs", [])
        if not chapter.failure and any(output.get("ename") == "SystemExit" for output in outputs):
            cell.outputs = [output for output in outputs if output.get("name") == "stdout"]
            stdout = "".join(output.text for output in cell.outputs)
            chapter.stop_reason = stdout.strip().rpartition("\n")[2]
            return index + 1
    return len(notebook.cells)


def _render_notebook(notebook: NotebookNode, executed_count: int, stems: list[str]) -> str:
    """Return the HTML of the first ``executed_count`` cells and of the link to the next chapter."""
    notebook, _ = CoalesceStreamsPreprocessor().preprocess(copy.deepcopy(notebook), {})
    notebook.cells[executed_count:] = [
        cell
        for cell in notebook.cells[executed_count:]
        if cell.cell_type == "markdown" and cell.source.startswith("Next:")
    ]
    _rewrite_links(notebook, stems)
    for output in _list_outputs(notebook):
        if _PLOTLY_MIME_TYPE in output.get("data", {}):
            output.data = {"text/html": _render_figure(output.data[_PLOTLY_MIME_TYPE])}
    body, _ = _get_exporter().from_notebook_node(notebook)
    return body


def _rewrite_links(notebook: NotebookNode, stems: list[str]) -> None:
    """Redirect links to the notebooks in ``stems`` to their pages, and unlink other notebooks."""

    def rewrite_link(link: re.Match[str]) -> str:
        stem = unquote(link["stem"])
        if stem not in stems:
            return f"{link['text']} (`{stem}.ipynb`, which is not part of this report)"
        return f"[{link['text']}]({_quote_stem(stem)}.html{link['anchor'] or ''})"

    for cell in notebook.cells:
        if cell.cell_type == "markdown":
            cell.source = _NOTEBOOK_LINK.sub(rewrite_link, cell.source)


def _quote_stem(stem: str) -> str:
    """Percent-encode the file system bytes of ``stem``, which need not be UTF-8."""
    return quote(os.fsencode(stem))


def _render_figure(figure: dict[str, Any]) -> str:
    return plotly.io.to_html(
        figure,
        config=HTML_CONFIG,
        include_plotlyjs=False,
        full_html=False,
        validate=False,
        default_height=figure["layout"].get("height", 450),
    )


@cache
def _get_exporter() -> HTMLExporter:
    """Return the exporter that all chapters share, so that its templates are compiled once."""
    return HTMLExporter(
        template_name="basic",  # The other templates fetch MathJax and require.js from the network.
        exclude_input_prompt=True,
        exclude_output_prompt=True,
        optimistic_validation=True,
    )


def _publish_index(run: WorkbookRun, output: OutputDirectory) -> None:
    with output.publish() as staging:
        write_html(
            staging / INDEX_PAGE,
            "index.html",
            title="faultlib report",
            source=" and ".join(dict.fromkeys(chapter.source for chapter in run.chapters)),
            run=run,
            is_finished=all(chapter.seconds is not None for chapter in run.chapters),
            diagnosis=read_page_metadata(output.path / DIAGNOSIS_PAGE),
            **_describe_data(run.chapters),
        )


def _describe_data(chapters: list[Chapter]) -> dict[str, Any]:
    """Return the index template's descriptions of the run's data and of its reference cases.

    A reference case is a built-in simulated data set that a notebook uses besides the run's data.
    """
    sources = dict.fromkeys(chapter.source.removeprefix("builtin:") for chapter in chapters)
    conclusions = [item for chapter in chapters for item in chapter.conclusions if item.description]
    data: dict[str | None, str | None] = {}
    reference_cases: dict[str | None, str | None] = {}
    for conclusion in conclusions:
        name = conclusion.name
        is_reference_case = conclusion.simulated and name in SIMULATED_NAMES and name not in sources
        descriptions = reference_cases if is_reference_case else data
        descriptions.setdefault(name, conclusion.description)
    if not data:  # No notebook has called `finding` on the run's data yet.
        data = {name: f"{name}, simulated" if name in SIMULATED_NAMES else name for name in sources}
    has_simulated_result = any(conclusion.simulated for conclusion in conclusions)
    return {
        "data": list(data.values()),
        "reference_cases": list(reference_cases.values()),
        "has_simulated_data": has_simulated_result or sources.keys() & SIMULATED_NAMES,
    }
