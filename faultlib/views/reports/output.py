"""The output directory of a run: locking it, archiving the previous run, and publishing files."""

import logging
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import Self
from uuid import uuid4

import jinja2
from filelock import FileLock, Timeout

from faultlib.cache import hash_file
from faultlib.core.files import escape_path, write_atomically
from faultlib.core.runtime import get_run_directory
from faultlib.core.validation import InputError
from faultlib.io.outputs import (
    DIAGNOSIS_PAGE,
    DIAGNOSIS_TABLE,
    INDEX_PAGE,
    PLOTLY_SCRIPT,
    REGISTRY,
    is_user_file,
    list_run_files,
    read_page_metadata,
    register_files,
)

logger = logging.getLogger(__name__)

_ARCHIVE = ".faultlib-previous"
_STAGING_PREFIX = ".faultlib-staging-"
_LOCK_FILE = ".faultlib.lock"
# Long enough for a concurrent diagnosis to be written, but not for the notebooks to run.
_LOCK_TIMEOUT_SECONDS = 5
# Identified by the pages' meta tags, so that a diagnosis consists of two files and no registry.
_UNREGISTERED = (INDEX_PAGE, DIAGNOSIS_PAGE, DIAGNOSIS_TABLE)
_TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("faultlib.views.reports"), autoescape=True, trim_blocks=True
)


def format_current_time() -> str:
    """Return the local time with its UTC offset."""
    return datetime.now().astimezone().isoformat(" ", "seconds")


def write_html(path: Path, template: str, *, title: str, source: str, **context: object) -> None:
    """Render ``template`` to ``path``. The page states the current time and its data ``source``."""
    chunks = _TEMPLATES.get_template(template).generate(
        context, title=title, source=source, written=format_current_time()
    )
    with path.open("w", encoding="utf-8", errors="backslashreplace") as file:
        file.writelines(chunks)


class OutputDirectory:
    """Context manager for exclusive use of a directory, which holds one run at a time.

    An existing directory is locked on entry and its previous run is archived, so that no later
    failure leaves stale results. A missing one is created only by `reserve` or `publish`, so that
    invalid input creates nothing.

    Parameters
    ----------
    path : Path or None
        None selects a new directory under ``runs/``.
    front_page : str
        File name of the run's main page. It is a failure notice until a result replaces it.
    source : str
        Description of the run's data.

    Attributes
    ----------
    is_complete : bool
        Set it to False after a partial failure, to keep all archived runs.
    """

    def __init__(self, path: Path | None, front_page: str, source: str) -> None:
        self.is_complete = True
        self._path = path.expanduser() if path else None
        self._front_page = front_page
        self._source = source
        self._start_time = format_current_time()
        self._lock: FileLock | None = None
        self._archived_run: Path | None = None

    @property
    def path(self) -> Path:
        """The directory. The default directory is named on first access."""
        if self._path is None:
            self._path = Path("runs", f"{datetime.now():%Y-%m-%d_%H%M%S}_{uuid4().hex[:8]}")
        return self._path

    def __enter__(self) -> Self:
        if self._path and self._path.exists():
            self._acquire()
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if not self._lock:
            return
        try:
            if error is None and self.is_complete:
                self._remove_superseded_runs()
            if error is not None and _is_notice(self.path / self._front_page):
                self._publish_notice(failure=str(error) or "It was interrupted.")
            if self._archived_run and self._archived_run.exists():
                logger.warning("Moved the previous run to %s.", escape_path(self._archived_run))
        finally:
            self._release()

    def reserve(self, names: Iterable[str] = ()) -> None:
        """Create and lock the directory. Raise InputError if the user owns one of ``names``."""
        if not self._lock:
            self._acquire()
        for name in names:
            if is_user_file(self.path / name):
                raise InputError(
                    f"The report would overwrite {self.path / name}, which faultlib did not write, "
                    "or which was changed since or cannot be read. Move it, or choose another "
                    "output directory."
                )

    @contextmanager
    def publish(self) -> Iterator[Path]:
        """Yield a temporary directory, then rename the files in it into the output directory.

        Nothing is published if the block raises, or if one of the names belongs to a user's file.
        """
        self.reserve()
        # A subdirectory is on the same file system, which an atomic rename requires.
        staging = self.path / f"{_STAGING_PREFIX}{uuid4().hex}"
        staging.mkdir()
        try:
            yield staging
            self._rename_files(sorted(staging.iterdir()))
        finally:
            shutil.rmtree(staging, ignore_errors=True)

    def _rename_files(self, files: list[Path]) -> None:
        self.reserve(file.name for file in files)
        if registered := [file for file in files if file.name not in _UNREGISTERED]:
            register_files(self.path, {file.name: hash_file(file) for file in registered})
        # No table may be visible beside the page of another version: remove the old tables, then
        # rename the pages, then the new tables.
        pages = [file for file in files if file.suffix == ".html"]
        attachments = [file for file in files if file not in pages]
        for file in attachments:
            (self.path / file.name).unlink(missing_ok=True)
        for file in pages + attachments:
            with write_atomically(self.path / file.name) as temporary_path:  # also calls fsync
                file.replace(temporary_path)

    def _acquire(self) -> None:
        if self.path.is_file():
            raise InputError(f"{self.path} is a file. Pass the output directory of the report.")
        self.path.mkdir(parents=True, exist_ok=True)
        # In a kernel of `faultlib run`, the parent process holds the lock.
        if self.path.resolve() == get_run_directory():
            return
        lock = FileLock(self.path / _LOCK_FILE)
        try:
            lock.acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise InputError(
                f"Another run is writing into {self.path}. Wait until it ends, or choose another "
                "output directory."
            ) from None
        self._lock = lock
        try:
            self._archive_previous_run()
        except BaseException:
            self._release()
            raise

    def _release(self) -> None:
        # Unlinked while locked, so that a waiting run locks a new file. Windows unlinks on release.
        with suppress(OSError):
            (self.path / _LOCK_FILE).unlink()
        if self._lock:
            self._lock.release()
        self._lock = None

    def _archive_previous_run(self) -> None:
        """Move the previous run's files to the archive, or delete them if none is a result."""
        directory = self.path
        for staging in directory.glob(f"{_STAGING_PREFIX}*"):  # left by a killed run
            shutil.rmtree(staging, ignore_errors=True)
        checksums = list_run_files(directory)
        files = [directory / name for name in checksums]
        if files:
            # The registry identifies the files that remain after an interrupt, or are locked.
            register_files(directory, checksums)
        if any(map(_is_result, files)):
            timestamp = datetime.now().strftime("%Y-%m-%d_%H%M%S_%f")
            self._archived_run = directory / _ARCHIVE / timestamp
            self._archived_run.mkdir(parents=True)
        failure = self._remove_files(files)
        if not failure:
            (directory / REGISTRY).unlink(missing_ok=True)
        if files and not os.path.lexists(directory / self._front_page):
            self._publish_notice(failure)
        if failure:
            raise InputError(failure)

    def _remove_files(self, files: list[Path]) -> str | None:
        """Archive or delete ``files``; return a message that names those that remain, if any."""
        errors = []
        for file in files:
            try:
                file.open("rb").close()  # An unreadable file's checksum was not verified.
                if self._archived_run:
                    file.replace(self._archived_run / file.name)
                else:
                    file.unlink()
            except OSError as error:  # Windows neither renames nor deletes an open file.
                errors.append(f"{file} ({error.strerror or error})")
        if not errors:
            return None
        return (
            f"Cannot move the previous run's {', '.join(errors)}. Close each file "
            "in the program that has it open, such as Excel, or choose another output directory."
        )

    def _remove_superseded_runs(self) -> None:
        """Delete each archived run for which this run has a new version of every file."""
        archive = self.path / _ARCHIVE
        names = list_run_files(self.path)
        for run in archive.glob("[0-9]*/"):
            if all(file.name in names for file in run.iterdir()):
                shutil.rmtree(run, ignore_errors=True)  # A later run removes a locked file.
        with suppress(OSError):  # missing or not empty
            archive.rmdir()

    def _publish_notice(self, failure: str | None) -> None:
        with self.publish() as staging:
            write_html(
                staging / self._front_page,
                "notice.html",
                title="No results",
                source=self._source,
                start_time=self._start_time,
                failure=failure,
                archive=_ARCHIVE if (self.path / _ARCHIVE).exists() else None,
            )


def _is_notice(path: Path) -> bool:
    return "notice" in read_page_metadata(path)


def _is_result(path: Path) -> bool:
    return path.name not in (INDEX_PAGE, PLOTLY_SCRIPT) and not _is_notice(path)
