"""The process's environment: memory, lifetime, the torch device, headless runs and plotly."""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath
from types import ModuleType
from typing import TYPE_CHECKING

import psutil

from faultlib.core.validation import InputError

if TYPE_CHECKING:
    import torch

# `faultlib run` sets these in its kernels.
HEADLESS_ENV_VAR = "FAULTLIB_HEADLESS"
RUN_DIRECTORY_ENV_VAR = "FAULTLIB_RUN_FOLDER"
RUN_PID_ENV_VAR = "FAULTLIB_RUN_PID"
# Much shorter than the start-up time of the next run.
_PROCESS_POLL_SECONDS = 0.1
# The maximum mmap threshold that glibc accepts, in bytes. See mallopt(3).
_MMAP_THRESHOLD = 2**25


def get_usable_memory(root: Path = Path("/")) -> int:
    """Return the physical memory or, if lower, the cgroup limit of a container or job, in bytes."""
    limits = [psutil.virtual_memory().total]
    for path in _find_cgroup_limit_files(root):
        # If a cgroup has no limit, the file is missing or contains "max".
        with suppress(OSError, ValueError):
            limits.append(int(path.read_text()))
    return min(limits)


def _find_cgroup_limit_files(root: Path) -> Iterator[Path]:
    """Yield the memory limit files of this process's Linux cgroup and of all its ancestors."""
    try:
        memberships = (root / "proc/self/cgroup").read_text(errors="surrogateescape")
    except OSError:
        return
    for membership in memberships.splitlines():
        _, controllers, group = membership.split(":", 2)
        if not controllers:  # cgroup v2
            mount, file_name = root / "sys/fs/cgroup", "memory.max"
        elif "memory" in controllers.split(","):
            mount, file_name = root / "sys/fs/cgroup/memory", "memory.limit_in_bytes"
        else:
            continue
        # In a container, the listed path may be the host's, of which only a suffix is mounted.
        parts = PurePosixPath(group).parts[1:]
        while parts and not mount.joinpath(*parts).is_dir():
            parts = parts[1:]
        for depth in range(len(parts) + 1):
            yield mount.joinpath(*parts[:depth], file_name)


# Maximum size of one result, in bytes. The other half of the memory is for processing it.
_MEMORY_LIMIT = get_usable_memory() / 2


def validate_memory_size(subject: str, byte_count: float, remedy: str) -> None:
    """Raise `InputError` if ``byte_count`` exceeds half of the usable memory."""
    if byte_count > _MEMORY_LIMIT:
        raise InputError(
            f"{subject} would take {byte_count / 2**30:,.1f} GiB, and the limit is "
            f"{_MEMORY_LIMIT / 2**30:.1f} GiB (half of this machine's or container's memory). "
            f"{remedy}"
        )


def configure_allocator() -> None:
    """Make glibc retain freed memory for reuse, in this process and its child processes.

    By default it unmaps the temporary arrays of an FFT or a training step, and the next one causes
    a page fault for every page. The setting is process-wide, so only the ``faultlib`` command calls
    this. Other allocators ignore it.
    """
    os.environ.setdefault("MALLOC_MMAP_THRESHOLD_", str(_MMAP_THRESHOLD))
    os.environ.setdefault("MALLOC_TRIM_THRESHOLD_", str(2 * _MMAP_THRESHOLD))
    # glibc has already read this process's environment, but it raises both thresholds dynamically
    # when a block of nearly that size is freed. No page of the block is touched.
    bytes(_MMAP_THRESHOLD - 2**16)


def exit_with_process(pid: int) -> None:
    """End this process and its descendants when ``pid`` ends, even by SIGKILL.

    The process is polled by its id, because on Windows an orphan's parent id does not change.
    """

    def wait_and_exit() -> None:
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(_PROCESS_POLL_SECONDS)
        terminate_descendants(os.getpid())
        os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def terminate_descendants(pid: int) -> None:
    """Terminate every descendant of the process ``pid``."""
    with suppress(psutil.NoSuchProcess):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.NoSuchProcess, psutil.AccessDenied):
                child.terminate()


def select_device(device: str) -> "torch.device":
    """Return the torch device named ``device``. ``"auto"`` is CUDA if available, else the CPU."""
    import torch

    if device == "auto":
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError, TypeError) as error:
        raise InputError(
            f"device is {device!r}, which torch cannot use here ({error}). Pass 'auto' or 'cpu'."
        ) from error


def is_headless() -> bool:
    """Return True under ``faultlib run``, where widgets are static and label logs are read-only."""
    return bool(os.environ.get(HEADLESS_ENV_VAR))


def get_run_directory() -> Path | None:
    """Return the resolved output directory under ``faultlib run``, and None otherwise."""
    directory = os.environ.get(RUN_DIRECTORY_ENV_VAR)
    return Path(directory) if directory else None


def import_plots() -> ModuleType:
    """Import ``faultlib.plot``, and with it plotly, for the ``plot`` method of a result.

    This is the only import of ``views`` from a lower package.
    """
    from faultlib.views import plot

    return plot
