"""Execution of one notebook with papermill, with cleanup of the kernel and its workers."""

import asyncio
import logging
import os
import signal
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path

from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import AsyncKernelManager
from jupyter_core.utils import ensure_event_loop
from nbformat import NotebookNode
from papermill.clientwrap import PapermillNotebookClient
from papermill.engines import NotebookExecutionManager

from faultlib.core.runtime import (
    HEADLESS_ENV_VAR,
    RUN_DIRECTORY_ENV_VAR,
    RUN_PID_ENV_VAR,
    terminate_descendants,
)
from faultlib.core.validation import InputError

# A Unix socket's path is limited to 103 bytes on macOS and 107 on Linux. The difference is reserved
# for the temporary subdirectory and the socket's name.
_MAX_SOCKET_DIRECTORY_LENGTH = 70
# Time for joblib's resource tracker to remove shared memory after the workers have exited.
_GRACE_SECONDS = 1
# A wait without a timeout cannot be interrupted on Windows.
_POLL_SECONDS = 0.1
_KERNEL_ARGUMENTS = (
    # A kernel logs the interrupt of an ordinary shutdown as an error.
    "--IPKernelApp.log_level=CRITICAL",
    # The extension watches this process. ipykernel's own watcher would leave the workers running.
    "--IPKernelApp.parent_handle=0",
    "--IPKernelApp.extra_extensions=faultlib.views.reports.notebook",
    "--IPKernelApp.reraise_ipython_extension_failures=True",
)


def execute_notebook(notebook: NotebookNode, working_directory: Path, *, echo: bool) -> None:
    """Execute ``notebook`` in place up to its first failing cell.

    ``echo`` forwards the cells' stdout and stderr. Raises RuntimeError if the kernel dies.
    """
    logging.getLogger("papermill").setLevel(logging.ERROR)
    # A temporary directory has mode 0700, so no other user can connect to the sockets in it.
    with (
        tempfile.TemporaryDirectory(dir=_find_socket_directory()) as socket_directory,
        ThreadPoolExecutor(1) as executor,
    ):
        manager = _create_kernel_manager(socket_directory)
        # In the main thread, a KeyboardInterrupt would abort the client's event loop and cleanup.
        future = executor.submit(_run_cells, notebook, manager, working_directory, echo)
        try:
            while wait([future], timeout=_POLL_SECONDS).not_done:
                pass
        finally:
            while not future.done():
                _kill_kernel(manager)
                wait([future], timeout=_POLL_SECONDS)
        future.result()


def _create_kernel_manager(socket_directory: str) -> AsyncKernelManager:
    manager = AsyncKernelManager(
        kernel_name="python3",
        # The user's own "python3" kernel may be another Python, without faultlib.
        kernel_spec_manager=KernelSpecManager(kernel_dirs=[]),
        connection_file=f"{socket_directory}/kernel.json",
    )
    if os.name == "posix":
        manager.transport, manager.ip = "ipc", f"{socket_directory}/kernel"
    return manager


def _run_cells(
    notebook: NotebookNode, manager: AsyncKernelManager, working_directory: Path, echo: bool
) -> None:
    environment = os.environ | {
        HEADLESS_ENV_VAR: "1",
        RUN_DIRECTORY_ENV_VAR: str(working_directory.resolve()),
        RUN_PID_ENV_VAR: str(os.getpid()),
        "PLOTLY_RENDERER": "plotly_mimetype",
    }
    progress = NotebookExecutionManager(notebook, progress_bar=False)
    client = PapermillNotebookClient(
        progress,
        km=manager,
        kernel_name="python3",
        timeout=None,
        extra_arguments=list(_KERNEL_ARGUMENTS),
        stdout_file=sys.stdout if echo else None,
        stderr_file=sys.stderr if echo else None,
    )
    # ZeroMQ requires add_reader, which the default event loop of Windows does not have.
    with closing(ensure_event_loop(prefer_selector_loop=True)) as loop:
        progress.notebook_start()
        try:
            client.execute(cwd=str(working_directory), env=environment)
        finally:
            progress.notebook_complete()
            loop.run_until_complete(_shut_down_kernel(manager))
            if client.kc:
                client.kc.stop_channels()


def _kill_kernel(manager: AsyncKernelManager) -> None:
    kernel = getattr(manager.provisioner, "process", None)
    if kernel and kernel.poll() is None:
        terminate_descendants(kernel.pid)
        kernel.kill()


async def _shut_down_kernel(manager: AsyncKernelManager) -> None:
    if await manager.is_alive():
        await manager.shutdown_kernel()
    elif manager.has_kernel:
        # The workers of a dead kernel are still in its process group, which gets these signals.
        await manager.signal_kernel(signal.SIGTERM)
        await asyncio.sleep(_GRACE_SECONDS)
        await manager.shutdown_kernel(now=True)


def _find_socket_directory() -> str | None:
    """Return the first writable temporary directory whose path is valid for a Unix socket."""
    if os.name != "posix":
        return None
    default = tempfile.gettempdir()
    for path in (default, os.environ.get("XDG_RUNTIME_DIR", ""), "/tmp", "/var/tmp", "/dev/shm"):
        is_valid = path.isascii() and len(path) <= _MAX_SOCKET_DIRECTORY_LENGTH
        if is_valid and os.access(path, os.W_OK):
            return path
    raise InputError(
        f"The kernel's sockets cannot be created in {default} or /tmp. Set TMPDIR to a directory "
        f"whose path has at most {_MAX_SOCKET_DIRECTORY_LENGTH} ASCII characters."
    )
