"""The ``faultlib`` command."""

import argparse
import io
import logging
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NoReturn

from faultlib.core.runtime import configure_allocator
from faultlib.core.validation import InputError, format_list
from faultlib.io.options import OPTIONS
from faultlib.io.outputs import DIAGNOSIS_PAGE, INDEX_PAGE, list_run_files, read_page_metadata

# The notebooks' parameters that are paths.
_PATH_PARAMETERS = ("data", "cache", "cells", "log", "model")
_DATA_HELP = (
    "a directory, a manifest, one file, flywheel, flywheel-varied, planetary, run-to-failure, cwru "
    "or hit-sm; if a directory has such a name, write ./NAME or builtin:NAME"
)
_TABLES_NOTEBOOK = "07_paper_tables.ipynb"
# The tables take hours, and the other notebook is a template for the user's own network.
_EXCLUDED_FROM_RUN = (_TABLES_NOTEBOOK, "08_your_own_model.ipynb")
_FRONT_PAGES = {"run": INDEX_PAGE, "tables": INDEX_PAGE, "diagnose": DIAGNOSIS_PAGE}
# Exit statuses. After a signal the status is 128 plus the signal number, as in a shell.
_EXIT_CELL_FAILED = 1
_EXIT_BAD_INPUT = 2
_EXIT_UNREADABLE = 3
_EXIT_CONDITION = 4
# The values of --fail-on, most severe first. Each includes those before it.
_FAILING_CONDITIONS = ("fault", "warning", "unknown")
# The HTML page lists all bearings.
_MAX_PRINTED_BEARINGS = 20


class _SigtermInterrupt(KeyboardInterrupt):
    """Raised on SIGTERM, so that it is handled like Ctrl-C."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status, as listed in docs/own-data.md."""
    configure_allocator()
    # File names can have undecodable bytes, or characters outside a Windows pipe's code page.
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    try:
        with _handle_sigterm(), _log_to_stderr():
            options = _parse_arguments(arguments)
            return options.action(options)
    except (InputError, OSError) as error:
        _print_error(str(error))
        return _EXIT_BAD_INPUT
    except KeyboardInterrupt as interrupt:
        _print_error("interrupted")
        return 128 + (signal.SIGTERM if isinstance(interrupt, _SigtermInterrupt) else signal.SIGINT)


def _print_error(message: str) -> None:
    print(f"faultlib: {message}", file=sys.stderr)


@contextmanager
def _log_to_stderr() -> Iterator[None]:
    """Show the library's log records of level INFO and above on stderr."""
    logger = logging.getLogger("faultlib")
    handler = logging.StreamHandler()
    previous_level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        yield
    finally:
        logger.setLevel(previous_level)
        logger.removeHandler(handler)


@contextmanager
def _handle_sigterm() -> Iterator[None]:
    def raise_interrupt(*_: object) -> NoReturn:
        raise _SigtermInterrupt

    # Only the main thread may set a handler.
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous_handler = signal.signal(signal.SIGTERM, raise_interrupt)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


def _parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    try:
        return _build_parser().parse_args(arguments)
    except SystemExit as system_exit:
        if system_exit.code:
            _mark_output_failed(arguments)
        raise


def _mark_output_failed(arguments: Sequence[str] | None) -> None:
    """Record a usage error as a failed run, so that --out holds no stale results."""
    from faultlib.views.reports.output import OutputDirectory

    lenient_parser = argparse.ArgumentParser(add_help=False)
    lenient_parser.add_argument("command", nargs="?")
    lenient_parser.add_argument("--out", type=_parse_path, nargs="?")
    options, _ = lenient_parser.parse_known_args(arguments)
    if options.command in _FRONT_PAGES:
        output = OutputDirectory(options.out, _FRONT_PAGES[options.command], "no data")
        with suppress(InputError), output:
            raise InputError("Its command line is invalid.")


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="faultlib", description="Diagnose weak bearing faults.")
    commands = parser.add_subparsers(dest="command", required=True)

    def add_command(
        name: str, action: Callable[..., int], description: str
    ) -> argparse.ArgumentParser:
        command = commands.add_parser(name, help=description, description=description)
        command.set_defaults(action=action)
        return command

    run = add_command("run", _run_workbook, "execute the workbook into an offline report")
    _add_run_options(run)
    _add_fail_on_option(run)

    tables = add_command(
        "tables",
        _run_workbook,
        "execute the papers' experiment grids, which takes hours; they resume",
    )
    _add_run_options(tables)
    tables.set_defaults(fail_on=None)

    diagnose = add_command("diagnose", _run_diagnose, "write only the diagnosis, in seconds")
    _add_diagnose_options(diagnose)
    _add_fail_on_option(diagnose)

    inspect = add_command(
        "inspect",
        _run_inspect,
        "show how a file will be read, and why; each option overrides one inference",
    )
    inspect.add_argument("file", type=_parse_path, metavar="FILE")
    for name, help_text in OPTIONS.items():
        # Messages name the keyword with underscores, so that spelling is a flag too.
        flags = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        inspect.add_argument(*flags, metavar="VALUE", help=help_text)

    manifest = add_command(
        "manifest", _run_manifest, "add a row to a directory's manifest for each recording"
    )
    manifest.add_argument("directory", type=_parse_path, metavar="DIR")

    new = add_command("new", _run_new, "copy the notebooks into a directory")
    new.add_argument("directory", type=_parse_path, metavar="DIR")
    return parser


def _parse_path(text: str) -> Path:
    """Expand a leading tilde, which no shell does in ``--out=~/report``."""
    try:
        return Path(text).expanduser()
    except RuntimeError:  # unknown user name after the tilde
        return Path(text)


def _add_run_options(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--data", action="append", default=[], metavar="NAME_OR_FOLDER", help=_DATA_HELP
    )
    command.add_argument("--out", type=_parse_path, metavar="DIR", help="default: new, under runs/")
    command.add_argument("--quick", action="store_true", help="a smoke test with minimal training")
    command.add_argument(
        "--notebooks",
        type=_parse_path,
        metavar="DIR",
        help="run your own copies, from faultlib new",
    )
    command.add_argument(
        "-p",
        dest="parameters",
        nargs=2,
        action="append",
        default=[],
        metavar=("NAME", "VALUE"),
        help="set a parameter in each notebook that has it, with the type that it has there",
    )


def _add_diagnose_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("data", metavar="NAME_OR_FOLDER", help=_DATA_HELP)
    command.add_argument("--model", metavar="FILE", help="add this saved model's predictions")
    command.add_argument(
        "--other-hz",
        type=float,
        nargs="+",
        action="extend",
        metavar="HZ",
        help="frequencies that are not bearing faults",
    )
    command.add_argument("--min-depth", type=float, help="minimum strength for a verdict")
    command.add_argument("--out", type=_parse_path, metavar="DIR", help="default: new, under runs/")
    for name in ("fs", "rpm"):
        help_text = f"{OPTIONS[name]}, where the manifest has none"
        command.add_argument(f"--{name}", type=float, metavar="VALUE", help=help_text)
    command.add_argument(
        "--n-jobs", type=int, metavar="N", help="processes; default: what fits the cores and 2 GB"
    )
    command.add_argument("--scheduler", metavar="ADDRESS", help="use this Dask scheduler's workers")
    command.add_argument(
        "--no-cache", action="store_true", help="do not read or write cached per-file results"
    )


def _add_fail_on_option(command: argparse.ArgumentParser) -> None:
    command.add_argument(
        "--fail-on",
        choices=_FAILING_CONDITIONS,
        help=f"exit with status {_EXIT_CONDITION} if a bearing's condition is this, or worse",
    )


def _list_notebooks(directory: Path | None = None) -> list[Path]:
    if directory is None:
        # A wheel has the notebooks inside the package; a checkout has them beside it.
        package = Path(__file__).parent
        directory = next(filter(Path.is_dir, [package / "notebooks", package.parent / "notebooks"]))
    return sorted(directory.glob("[0-9]*.ipynb"))


def _select_given_options(options: argparse.Namespace, names: Iterable[str]) -> dict[str, Any]:
    """Return the options among ``names`` that were given on the command line."""
    return {name: getattr(options, name) for name in names if getattr(options, name) is not None}


def _run_manifest(options: argparse.Namespace) -> int:
    from faultlib.io.manifest_writer import update_manifest

    print(update_manifest(options.directory))
    return 0


def _run_inspect(options: argparse.Namespace) -> int:
    from faultlib.io.directory import FileEntry, find_file_entries
    from faultlib.io.manifest import parse_cells
    from faultlib.io.read import inspect

    file = options.file
    if not file.is_file():
        raise InputError(f"{file} is not a file. Pass one recording.")
    flags = parse_cells(
        {name: text for name, text in _select_given_options(options, OPTIONS).items() if text}
    )
    entries, problems = find_file_entries(file)
    for problem in problems:
        _print_error(f"skipped a manifest: {problem}")
    status = 0
    for entry in entries or [FileEntry(file.name)]:
        if entry.origin:
            print(f"With the keywords of {entry.origin}:")
        plan = inspect(file, **entry.keywords | flags)
        print(plan)
        if plan.problem:
            status = _EXIT_BAD_INPUT
    return status


def _run_diagnose(options: argparse.Namespace) -> int:
    from faultlib.views.reports.output import OutputDirectory

    # Enter before the slow imports, so that an interrupt during them leaves no stale results.
    with OutputDirectory(options.out, DIAGNOSIS_PAGE, options.data) as output:
        from faultlib.monitoring.survey import survey
        from faultlib.views.reports.verdicts import (
            count_judged,
            format_bearing_lines,
            write_diagnosis,
        )

        names = ("model", "other_hz", "min_depth", "fs", "rpm", "n_jobs", "scheduler")
        result = survey(
            options.data, cache=not options.no_cache, **_select_given_options(options, names)
        )
        for line in [
            *result.left_out.omissions(),
            repr(result),
            *format_bearing_lines(result, _MAX_PRINTED_BEARINGS),
        ]:
            print(line)
        print(f"Report: {write_diagnosis(result, output, _resolve_source(options.data))}")
    status = _report_unreadable(result.left_out.unreadable)
    if not count_judged(result):
        _print_error(f"No recording could be judged. {result.table['reason'].iloc[0]}")
        return _EXIT_BAD_INPUT
    return _check_condition(result.bearings["condition"].iloc[0], options.fail_on) or status


def _check_condition(worst: str, fail_on: str | None) -> int:
    """Return the exit status for the ``worst`` bearing condition, and print it if it fails."""
    if fail_on and worst in _FAILING_CONDITIONS[: _FAILING_CONDITIONS.index(fail_on) + 1]:
        _print_error(f"a bearing's condition is {worst!r}")
        return _EXIT_CONDITION
    return 0


def _resolve_source(source: str) -> str:
    """Return a name or path for ``source`` that is independent of the working directory."""
    from faultlib.datasets.load import is_built_in

    return source if is_built_in(source) else _resolve_path(source)


def _resolve_path(path: str) -> str:
    return str(Path(path).expanduser().resolve())


def _report_unreadable(unreadable: dict[str, str]) -> int:
    for name, reason in unreadable.items():
        _print_error(f"could not read {name}: {reason}")
    return _EXIT_UNREADABLE if unreadable else 0


def _run_new(options: argparse.Namespace) -> int:
    directory = options.directory
    if existing := [path.name for path in _list_notebooks() if (directory / path.name).exists()]:
        raise InputError(
            f"{directory} already has {format_list(existing)}. Choose an empty directory."
        )
    directory.mkdir(parents=True, exist_ok=True)
    for path in _list_notebooks():
        shutil.copyfile(path, directory / path.name)
    print(f"Copied the notebooks into {directory}. Open them with jupyter lab.")
    return 0


def _run_workbook(options: argparse.Namespace) -> int:
    from faultlib.views.reports.output import OutputDirectory

    is_tables = options.command == "tables"
    paths = _list_notebooks(options.notebooks)
    if is_tables:
        paths = [path for path in paths if path.name == _TABLES_NOTEBOOK]
    else:
        paths = [path for path in paths if path.name not in _EXCLUDED_FROM_RUN]
    if options.out:
        _validate_notebook_locations(paths, options.out.resolve())
    pairs = [*(("data", text) for text in options.data), *options.parameters]
    if options.quick:
        pairs.append(("quick", "true"))
    defaults = {"quick": False, "cache": "cache"}
    if is_tables:
        defaults["cells"] = _resolve_path("runs/cells")

    source = dict(pairs).get("data", "the notebooks' data")
    with OutputDirectory(options.out, INDEX_PAGE, source) as output:
        from faultlib.views.reports.runner import prepare_notebooks, run_notebooks

        if not paths:
            raise InputError(
                f"{options.notebooks} has no notebook to run. Fill it with faultlib new."
            )
        arguments = _collect_arguments(pairs)
        absolute_paths = _resolve_path_arguments(arguments)
        notebooks = prepare_notebooks(paths, arguments, absolute_paths, defaults)
        input_paths = {
            name: arguments[name]
            for name in absolute_paths
            if any(isinstance(notebook.values.get(name), str | Path) for notebook in notebooks)
        }
        unreadable, omissions = _preload_inputs(input_paths)
        chapters = run_notebooks(
            notebooks, output, unreadable=unreadable, omissions=omissions, echo=is_tables
        )
        print(f"Report: {output.path / INDEX_PAGE}")

    status = _report_unreadable(unreadable)
    if options.fail_on:
        worst = read_page_metadata(output.path / DIAGNOSIS_PAGE).get("condition")
        if worst is None:
            _print_error("--fail-on needs a diagnosis, and no notebook wrote one.")
            status = _EXIT_BAD_INPUT
        else:
            status = _check_condition(worst, options.fail_on) or status
    for chapter in chapters:
        if chapter.failure:
            _print_error(f"{chapter.stem}.ipynb failed: {chapter.failure}")
            status = _EXIT_CELL_FAILED
    return status


def _collect_arguments(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Return the text of each notebook parameter by name. A name may occur only once."""
    arguments: dict[str, str] = {}
    for name, text in pairs:
        if name in arguments:
            raise InputError(
                f"The parameter {name} is given twice, as {arguments[name]!r} and {text!r}. Pass "
                "one value for each run."
            )
        arguments[name] = text
    return arguments


def _resolve_path_arguments(arguments: dict[str, str]) -> dict[str, str]:
    """Return the path parameters as absolute paths, because kernels run in the output directory."""
    absolute_paths = {}
    for name in filter(arguments.__contains__, _PATH_PARAMETERS):
        if not arguments[name]:  # usually an unset shell variable
            raise InputError(f"The value of {name} is empty. Pass a path, or omit the option.")
        resolve = _resolve_source if name == "data" else _resolve_path
        absolute_paths[name] = resolve(arguments[name])
    return absolute_paths


def _validate_notebook_locations(notebooks: list[Path], output_directory: Path) -> None:
    """Reject notebooks that are a previous run's output, which is archived before they run."""
    for path in notebooks:
        is_in_output = path.resolve().parent == output_directory
        if is_in_output and path.name in list_run_files(output_directory):
            raise InputError(f"The report would overwrite the notebook {path}. Use another --out.")


def _preload_inputs(paths: dict[str, str]) -> tuple[dict[str, str], list[str]]:
    """Load the data and the model; return the unreadable files and the other omissions.

    This shows a download's progress, and rejects an invalid manifest before any notebook runs.
    """
    if "model" in paths:
        from faultlib.models.saving import load_model

        load_model(paths["model"])
    if "data" not in paths:
        return {}, []

    from faultlib.datasets.load import load

    data = load(paths["data"], skip_unreadable=True)
    omissions = data.omissions()
    print(*omissions, data, sep="\n")
    return data.unreadable, omissions
