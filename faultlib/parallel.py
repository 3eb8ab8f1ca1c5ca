"""Parallel maps over threads and over processes. Results do not depend on the worker count."""

import logging
import os
import pickle
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

import cloudpickle
import joblib

from faultlib.core.runtime import exit_with_process
from faultlib.core.validation import InputError

Item = TypeVar("Item")
Result = TypeVar("Result")

_logger = logging.getLogger(__name__)

# More threads mostly wait for the global interpreter lock, and each needs scratch memory.
_MAX_THREADS = 8
# An item with fewer samples takes less time to compute than to dispatch to a thread.
_MIN_SAMPLES = 2**16
_THREAD_NAME_PREFIX = "faultlib"
_CONNECT_TIMEOUT_SECONDS = 10


def _get_default_thread_count() -> int:
    # joblib and Dask set this variable in their workers to avoid oversubscription.
    requested = os.environ.get("OMP_NUM_THREADS", "")
    count = max(1, int(requested)) if requested.isdecimal() else joblib.cpu_count()
    return min(count, _MAX_THREADS)


THREADS = _get_default_thread_count()


def get_thread_count(item_count: int) -> int:
    """Return the number of threads that `map_threaded` can use for ``item_count`` items."""
    return min(THREADS, item_count)


def map_threaded(
    function: Callable[[Item], Result], items: Iterable[Item], samples: float
) -> list[Result]:
    """Return ``list(map(function, items))``, in threads if each item has enough ``samples``.

    A nested call runs serially, since waiting for the pool from inside it would deadlock.
    """
    items = list(items)
    is_worthwhile = get_thread_count(len(items)) > 1 and samples >= _MIN_SAMPLES
    if is_worthwhile and not threading.current_thread().name.startswith(_THREAD_NAME_PREFIX):
        return list(_get_thread_pool(THREADS, os.getpid()).map(function, items))
    return list(map(function, items))


@cache
def _get_thread_pool(thread_count: int, process_id: int) -> ThreadPoolExecutor:
    """Return one pool for each ``process_id``, since a forked process inherits no threads."""
    return ThreadPoolExecutor(thread_count, thread_name_prefix=_THREAD_NAME_PREFIX)


class Job(NamedTuple):
    """One call ``function(parameters, data)`` of `map_processes`.

    ``parameters`` may contain the user's code, such as an estimator. ``key`` is their cache key
    in the calling process; a job without one never runs on a worker.
    """

    parameters: Any
    key: str | None
    data: Any


def map_processes(
    function: Callable[[Any, Any], Result],
    jobs: Sequence[Job],
    get_key: Callable[[Any], str | None],
    *,
    n_jobs: int,
    scheduler: str | None,
) -> Iterator[Result]:
    """Yield ``function(job.parameters, job.data)`` for each job, in order of completion.

    Jobs run on a Dask ``scheduler``'s workers, or else in ``n_jobs`` local processes. A worker
    imports modules for itself, so it runs a job only if ``get_key(job.parameters)`` equals
    ``job.key`` there. All other jobs run in this process.
    """
    remaining = dict(enumerate(jobs))
    has_workers = scheduler or joblib.effective_n_jobs(n_jobs) > 1
    pickled_jobs = _pickle_parameters(jobs) if has_workers else {}
    if pickled_jobs:
        map_id = uuid4().hex
        calls = [(function, get_key, map_id, index, job) for index, job in pickled_jobs.items()]
        responses = _run_on_dask(calls, scheduler) if scheduler else _run_on_joblib(calls, n_jobs)
        for index, result in filter(None, responses):
            del remaining[index]
            yield result
    if rejected := remaining.keys() & pickled_jobs.keys():
        _logger.warning(
            "%d of %d jobs run in this process: the workers have other code or library versions.",
            len(rejected),
            len(jobs),
        )
    for job in remaining.values():
        yield function(job.parameters, job.data)


def _pickle_parameters(jobs: Sequence[Job]) -> dict[int, Job]:
    """Return, by index, the jobs that can run on a worker, with their parameters as bytes."""
    pickled = {}
    for key, parameters in {job.key: job.parameters for job in jobs if job.key}.items():
        with suppress(pickle.PicklingError, TypeError):
            pickled[key] = cloudpickle.dumps(parameters)  # includes code that a notebook defined
    return {
        index: job._replace(parameters=pickled[job.key])
        for index, job in enumerate(jobs)
        if job.key and job.key in pickled
    }


def _run_job(
    function: Callable[[Any, Any], Result],
    get_key: Callable[[Any], str | None],
    map_id: str,
    index: int,
    job: Job,
) -> tuple[int, Result] | None:
    """On a worker, return ``index`` and the job's result, or None if the key differs."""
    if _compute_worker_key(get_key, job.parameters, map_id) != job.key:
        return None
    # Each job gets its own copy, since a Dask worker runs jobs in several threads.
    return index, function(pickle.loads(job.parameters), job.data)


@lru_cache(maxsize=1)
def _compute_worker_key(
    get_key: Callable[[Any], str | None], pickled_parameters: bytes, map_id: str
) -> str | None:
    """Workers outlive a map, so ``map_id`` makes them compute the key again for each."""
    try:
        return get_key(pickle.loads(pickled_parameters))
    except (ImportError, AttributeError):
        return None


def _run_on_joblib(calls: list[Any], n_jobs: int) -> Iterator[Any]:
    parallel = joblib.Parallel(
        n_jobs,
        return_as="generator_unordered",
        batch_size=1,
        initializer=exit_with_process,
        initargs=(os.getpid(),),
    )
    return parallel(joblib.delayed(_run_job)(*arguments) for arguments in calls)


def _run_on_dask(calls: list[Any], scheduler: str) -> Iterator[Any]:
    try:
        from distributed import Client, as_completed
    except ImportError as error:
        raise InputError("scheduler requires Dask: pip install '.[cluster]'.") from error
    try:
        client = Client(scheduler, timeout=_CONNECT_TIMEOUT_SECONDS, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot connect to the Dask scheduler {scheduler!r} ({error}). Check the address, or "
            "omit scheduler to run on this machine."
        ) from error
    with client:
        # No reference to a future is kept, so the cluster frees each result after delivering it.
        futures = (client.submit(_run_job, *arguments, pure=False) for arguments in calls)
        for future in as_completed(futures, loop=client.loop):
            yield future.result()
