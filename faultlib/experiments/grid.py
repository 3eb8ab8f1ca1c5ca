"""Experiment grids: every model on every task with every seed, stored cell by cell."""

import json
import logging
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version
from itertools import chain
from os import PathLike
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import joblib
import pandas as pd
from sklearn.base import clone
from tqdm import tqdm

from faultlib.cache import Store, UncacheableError, compute_key, get_environment_key
from faultlib.core.files import to_json_value, write_atomically
from faultlib.core.labels import get_classes
from faultlib.core.runtime import import_plots
from faultlib.core.validation import (
    InputError,
    format_count,
    validate_format_version,
    validate_integer,
)
from faultlib.experiments.protocols import Task
from faultlib.experiments.scoring import count_new_types, get_grid_results, score
from faultlib.models.saving import is_saveable
from faultlib.models.training import get_global_random_state, use_single_thread
from faultlib.parallel import Job, map_processes
from faultlib.relabel.relabeling import Relabeled

FORMAT_VERSION = 1
_RECORDED_LIBRARIES = ("faultlib", "torch", "numpy", "scipy", "scikit-learn")
_logger = logging.getLogger(__name__)

Row = dict[str, Any]


@dataclass(frozen=True, eq=False)
class _Cell:
    """One model on one task with one seed.

    Attributes
    ----------
    names : dict
        The grid's names of the task, the model and the seed. They are not part of a key.
    model_index : int
        The index of the seeded estimator in the grid.
    task_key, model_key : str
        Equal where a stored result may be reused.
    uncacheable_reason : str
        Why the result may not be reused; empty if it may.
    first_fit_key : str
        Equal for cells that start by fitting the same model to the same windows; else empty.
    """

    names: Row
    task: Task
    model_index: int
    task_key: str = ""
    model_key: str = ""
    uncacheable_reason: str = ""
    first_fit_key: str = ""

    @property
    def filename(self) -> str:
        """The name of the result's file."""
        if self.uncacheable_reason:
            return self.uncacheable_filename
        return f"{joblib.hash(self.task_key + self.model_key, hash_name='sha1')}.json"

    @property
    def uncacheable_filename(self) -> str:
        """The name under which an uncacheable result is stored, for `read_cells` only."""
        return f"latest-{joblib.hash([self.task_key, self.names])}.json"


@dataclass(frozen=True)
class _CellResult:
    """The ``row`` of the cell with this ``filename``, or else the ``error`` that prevented it."""

    filename: str
    row: Row | None = None
    error: str = ""
    uncacheable_reason: str = ""


class Grid:
    """Fit and score each model on each task, once for each seed.

    Each cell is stored in ``folder`` when it finishes, under a key of its samples, labels,
    parameters and code. A later run computes only the missing cells, and those whose estimator
    depends on something that no key covers, such as a file or the clock.

    Parameters
    ----------
    tasks : dict of name to function
        Each is called as ``task(random_state=seed)`` and returns a `Task`.
    models : dict of name to scikit-learn estimator
        Each is cloned, and every ``random_state`` in it is set to the seed. An estimator receives
        the unlabeled windows only if its ``uses_unlabeled`` is true, as it is for faultlib's.
    folder : path
        The directory of the stored cells, which any number of grids may share. If it cannot be
        written, a warning is logged and the results are still returned.
    seeds : int or list of int
        A number n means the seeds 0 to n - 1.

    Examples
    --------
    >>> from functools import partial
    >>> import faultlib as fl
    >>> task = partial(fl.protocols.supervised_task, fl.rigs.planetary(n_bearings=2))
    >>> fl.Grid({"clean": task}, {"baseline": fl.SpectrumClassifier()}, folder="cells", seeds=2)
    <Grid: 2 cells, 2 still to compute>
    """

    def __init__(
        self,
        tasks: Mapping[str, Callable[..., Task]],
        models: Mapping[str, Any],
        *,
        folder: str | PathLike[str],
        seeds: int | Iterable[int] = 10,
    ) -> None:
        self.folder = Path(folder).expanduser()
        seeds = (
            list(seeds)
            if isinstance(seeds, Iterable)
            else list(range(validate_integer("seeds", seeds)))
        )
        seeds = [validate_integer("A seed", seed, 0) for seed in seeds]
        if not (tasks and models and seeds):
            raise InputError("The grid is empty; pass at least 1 task, 1 model and 1 seed.")
        self._models: list[Any] = []
        self._cells = []
        for seed in seeds:
            first_index = len(self._models)
            self._models += [_clone_with_seed(model, seed) for model in models.values()]
            for task_name, create_task in tasks.items():
                task = create_task(random_state=seed)
                for model_index, model_name in enumerate(models, first_index):
                    names = {"task": task_name, "model": model_name, "seed": seed}
                    self._cells.append(_Cell(names | task.details, task, model_index))
        # The latest run's rows that are uncacheable or could not be written, by filename.
        self._unstored_rows: dict[str, Row] = {}

    def estimate_seconds(self, *, n_jobs: int = -1) -> float:
        """Estimate the duration of `run` in ``n_jobs`` processes, from each model's stored cells.

        For a model that has none, one cell is computed now and stored.
        """
        cells = self._compute_keys()
        timed_models = {row["model"] for row in self._load_rows(cells)}
        trial_cells: dict[str, _Cell] = {}
        for cell in cells:
            if cell.names["model"] not in timed_models:
                trial_cells.setdefault(cell.names["model"], cell)
        self._compute_cells(list(trial_cells.values()), n_jobs, None, progress=False)

        mean_seconds = pd.DataFrame(self._load_rows(cells)).groupby("model")["seconds"].mean()
        seconds = 0.0
        for cell in self._find_missing(cells):
            process_count = 1 if cell.uncacheable_reason else joblib.effective_n_jobs(n_jobs)
            seconds += mean_seconds[cell.names["model"]] / process_count
        return float(seconds)

    def run(self, *, n_jobs: int = -1, scheduler: str | None = None) -> pd.DataFrame:
        """Compute the missing cells.

        Each cell uses one thread, so the table does not depend on where it was computed, given
        equal hardware. A cell runs in this process unless a worker has an identical estimator.

        Parameters
        ----------
        n_jobs : int
            The number of local processes; -1 is one for each core. All may share one GPU.
        scheduler : str, optional
            The address of a Dask scheduler, whose workers then compute the cells.

        Returns
        -------
        DataFrame
            As from `results`.
        """
        cells = self._compute_keys()
        self._unstored_rows.clear()
        self._compute_cells(self._find_missing(cells), n_jobs, scheduler, progress=True)
        return pd.DataFrame(self._load_rows(cells))

    def results(self) -> pd.DataFrame:
        """Return each finished cell's scores, split, confusions, settings and versions."""
        return pd.DataFrame(self._load_rows(self._compute_keys()))

    def plot(self) -> Any:
        """Plot each model's scores on each task, from the finished cells, as a plotly figure."""
        return import_plots().comparison(get_grid_results(self.results()))

    def __repr__(self) -> str:
        missing = self._find_missing(self._compute_keys())
        return f"<Grid: {len(self._cells)} cells, {len(missing)} still to compute>"

    def _compute_keys(self) -> list[_Cell]:
        """Return the cells with current keys, since a notebook's variables change between calls."""
        tasks = {id(cell.task): cell.task for cell in self._cells}
        train_keys = {i: compute_key(task.train, task.labels) for i, task in tasks.items()}
        test_keys = {i: compute_key(task.test) for i, task in tasks.items()}
        model_keys = [_compute_model_key(model) for model in self._models]
        first_model_keys = [
            _compute_first_model_key(model, key)
            for model, (key, _) in zip(self._models, model_keys, strict=True)
        ]
        cells = []
        for cell in self._cells:
            train_key = train_keys[id(cell.task)]
            model_key, uncacheable_reason = model_keys[cell.model_index]
            first_model_key = first_model_keys[cell.model_index]
            keyed_cell = replace(
                cell,
                task_key=train_key + test_keys[id(cell.task)],
                model_key=model_key,
                uncacheable_reason=uncacheable_reason,
                first_fit_key=train_key + first_model_key if first_model_key else "",
            )
            cells.append(keyed_cell)
        return cells

    def _load_stored_row(self, cell: _Cell) -> Row | None:
        return None if cell.uncacheable_reason else _load_row(self.folder, cell.filename)

    def _load_rows(self, cells: list[_Cell]) -> list[Row]:
        rows = []
        for cell in cells:
            row = self._unstored_rows.get(cell.filename) or self._load_stored_row(cell)
            # A fit that modifies a value that it reads has changed its own key.
            if row := row or self._unstored_rows.get(cell.uncacheable_filename):
                # Another grid may have stored the same cell under other names.
                rows.append(row | cell.names)
        return rows

    def _find_missing(self, cells: list[_Cell]) -> list[_Cell]:
        return [cell for cell in cells if not self._load_stored_row(cell)]

    def _compute_cells(
        self, cells: list[_Cell], n_jobs: int, scheduler: str | None, *, progress: bool
    ) -> None:
        """Compute and store ``cells``. A cell that fails does not prevent the others."""
        cells_by_filename = {cell.filename: cell for cell in cells}
        jobs = self._create_jobs(cells_by_filename.values())
        batches = map_processes(
            _compute_batch, jobs, _compute_batch_key, n_jobs=n_jobs, scheduler=scheduler
        )
        errors = []
        uncacheable_reasons = {}
        for result in tqdm(
            chain.from_iterable(batches),
            "Cells",
            len(cells_by_filename),
            file=sys.stdout,
            disable=not (progress and cells),
            mininterval=5,
        ):
            cell = cells_by_filename[result.filename]
            if result.row is None:
                names = "{model!r} on {task!r} with seed {seed}".format_map(cell.names)
                errors.append(f"{names}: {result.error}")
                continue
            filename = cell.uncacheable_filename if result.uncacheable_reason else cell.filename
            is_stored = Store(self.folder).save(filename, partial(_write_row, result.row))
            if result.uncacheable_reason or not is_stored:
                self._unstored_rows |= {cell.filename: result.row, filename: result.row}
            if result.uncacheable_reason and progress:
                uncacheable_reasons[cell.names["model"]] = result.uncacheable_reason
        for name, reason in uncacheable_reasons.items():
            _logger.warning("%r is fitted again at every run, because it %s.", name, reason)
        if errors:
            raise InputError(f"{format_count(len(errors), 'cell')} failed, among them {errors[0]}")

    def _create_jobs(self, cells: Iterable[_Cell]) -> list[Job]:
        """Group the cells that start with the same fit into one job, so that they share it."""
        batches = defaultdict(list)
        for cell in cells:
            batches[cell.first_fit_key or cell.filename].append(cell)
        jobs = []
        for batch in batches.values():
            models = [self._models[cell.model_index] for cell in batch]
            jobs.append(Job(models, "".join(cell.model_key for cell in batch), batch))
        return jobs


def read_cells(folder: str | PathLike[str]) -> pd.DataFrame:
    """Read every cell that any grid has stored in a directory, with any code or parameters.

    Parameters
    ----------
    folder : path

    Returns
    -------
    DataFrame
        A row for each cell, as from `Grid.results`.

    Examples
    --------
    >>> len(read_cells("a directory without cells"))
    0
    """
    directory = Path(folder).expanduser()
    rows = [_load_row(directory, path.name) for path in sorted(directory.glob("*.json"))]
    return pd.DataFrame([row for row in rows if row])


def _clone_with_seed(template: Any, seed: int) -> Any:
    """Return a clone in which every estimator has ``random_state=seed`` and no progress bar."""
    model = clone(template)
    overrides = {"random_state": seed, "progress": False}
    for name in model.get_params():
        parameter = name.rpartition("__")[2]
        if parameter in overrides:
            model.set_params(**{name: overrides[parameter]})
    return model


def _compute_model_key(model: Any) -> tuple[str, str]:
    """Return the model's key and "", or else "" and the reason why it has no key."""
    try:
        return compute_key(model, Task, score, get_environment_key()), ""
    except UncacheableError as error:
        return "", str(error)


def _compute_first_model_key(model: Any, model_key: str) -> str:
    """Return the key of the estimator that ``model`` fits first, or "" if it cannot be saved."""
    first_model = model.model if isinstance(model, Relabeled) else model
    if not model_key or not is_saveable(first_model):
        return ""
    return model_key if first_model is model else _compute_model_key(first_model)[0]


def _compute_batch_key(models: list[Any]) -> str:
    return "".join(_compute_model_key(model)[0] for model in models)


def _compute_batch(models: list[Any], cells: list[_Cell]) -> list[_CellResult]:
    """Fit and score ``cells``, which share their common fits through a temporary cache."""
    with TemporaryDirectory(prefix="faultlib-") if len(cells) > 1 else nullcontext() as cache:
        return [_compute_cell(*pair, cache) for pair in zip(models, cells, strict=True)]


def _compute_cell(model: Any, cell: _Cell, cache: str | None) -> _CellResult:
    task = cell.task
    random_state = get_global_random_state()
    module_count = len(sys.modules)
    start = time.perf_counter()
    try:
        with use_single_thread():
            fitted = task.fit(model, cache)
            result = score(fitted, task.test)
    except InputError as error:
        return _CellResult(cell.filename, error=str(error))
    by_bearing = result.by_bearing
    row = {
        **cell.names,
        **result.as_row(),
        # Only faultlib's models record that their training data were simulated.
        "simulated": result.simulated or bool(getattr(task.train, "simulated", False)),
        "new_types": count_new_types(fitted),
        "missing_types": len(set(result.split) - set(get_classes(task.labels))),
        "seconds": time.perf_counter() - start,
        "confusion": json.dumps(result.confusion.to_dict("split"), default=to_json_value),
        "by_bearing": None if by_bearing is None else json.dumps(by_bearing.to_dict("list")),
        "settings": " ".join(repr(model).split()),
        **{library: version(library) for library in _RECORDED_LIBRARIES},
    }
    reason = cell.uncacheable_reason
    if not reason and get_global_random_state() != random_state:
        if len(sys.modules) > module_count:
            # Some libraries draw a random number on import. A second fit tells the two apart.
            return _compute_cell(model, cell, None)
        reason = "draws from a global random generator"
    if not reason and _compute_model_key(model)[0] != cell.model_key:
        reason = "modifies a value that it reads, or imports a module of yours while it runs"
    return _CellResult(cell.filename, row, uncacheable_reason=reason)


def _write_row(row: Row, path: Path) -> None:
    with write_atomically(path) as temporary_path:
        content = json.dumps({"format": FORMAT_VERSION, "row": row})
        temporary_path.write_text(content, encoding="utf-8")


def _load_row(directory: Path, filename: str) -> Row | None:
    """Return a stored cell's row, or None if its file is missing or incomplete."""

    def read_cell(path: Path) -> tuple[int, Row]:
        content = json.loads(path.read_text(encoding="utf-8"))
        return content["format"], content["row"]

    stored = Store(directory).load(filename, read_cell)
    if stored is None:
        return None
    format_version, row = stored
    validate_format_version(directory / filename, format_version, FORMAT_VERSION)
    return row
