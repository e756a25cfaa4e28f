"""Making a job idempotent: its work is done once, however many attempts that takes.

A job is known by the fingerprint of its inputs and settings. An *attempt* is one execution of it. The attempts at one
job share a work folder, which holds their checkpoints and a status file. So an attempt resumes where the last one
stopped, and one that finds the job finished does nothing.

Attempts may split the work differently, since they may have other workers or memory. Each checkpoint is named by the
hash of its task's inputs, so they share only the tasks that they have in common.
"""

import contextlib
import datetime
import importlib.metadata
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from dshift.data.files.location import Location
from dshift.data.files.redaction import redact_message
from dshift.data.store.runs import RunFolder
from dshift.data.tables.table import Table
from dshift.errors import ChangedError, DamagedError, DshiftError, InputError, StorageError, UserCodeError
from dshift.runtime.executor import Executor, open_executor
from dshift.runtime.workers import ClusterOptions

T = TypeVar("T")
log = logging.getLogger("dshift")

STATUS_FILE = "status.json"
STATUS_INTERVAL_SECONDS = 2.0
CHECKPOINT_VERSION = 4  # of what the tasks store
ABANDONED_AFTER = datetime.timedelta(days=1)  # with no write to its status file


class StatusFile:
    """The file in which an attempt reports its progress, and any error that ended it.

    Attributes:
        file: Where it is.
    """

    def __init__(self, work: Location) -> None:
        self.file = work / STATUS_FILE
        self._written_at = 0.0
        self._versions = {"release": importlib.metadata.version("dshift"), "checkpoints": CHECKPOINT_VERSION}
        self._state: dict[str, Any] = {"format": 1, "stage": "starting", "done": 0, "total": 0, "error": None}
        self._state |= self._versions

    def is_from_another_version(self) -> bool:
        """Return whether the file was left by an attempt with another release, or another format of checkpoints."""
        if not self.file.exists():
            return False
        written = self.file.read_json()
        return any(written.get(key) != version for key, version in self._versions.items())

    def report_progress(self, stage: str, done: int, total: int) -> None:
        """Note a stage's progress. It is written at the start of a stage, and then every few seconds."""
        self._state |= {"stage": stage, "done": done, "total": total}
        if done == 0 or time.monotonic() - self._written_at > STATUS_INTERVAL_SECONDS:
            with contextlib.suppress(StorageError):  # progress is not worth failing for
                self.write()

    def write(self, error: str | None = None) -> None:
        """Write the progress so far, with the time and any error's message."""
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.file.write_json(self._state | {"error": error, "updated": now})
        self._written_at = time.monotonic()


def refuse_changed_inputs(inputs: Sequence[Table]) -> None:
    """Raise a `ChangedError` if any table has been written to since it was opened. Call this just before a commit."""
    for table in inputs:
        if table.has_changed():
            raise ChangedError(f"{table.name} changed while it was being read, so nothing was saved. Run this again.")


def run_once(
    work: Callable[[Executor, Location], T],
    finished: Callable[[], T | None],
    run: RunFolder,
    fingerprint: str,
    inputs: Sequence[Table],
    options: ClusterOptions,
    cells: int,
    out: Location | None = None,
    keep_other_work: bool = False,
) -> T:
    """Return a job's result, doing or resuming its work only if that result is not stored already.

    Args:
        work: Does the job and commits its result. It gets an executor, and a folder for its checkpoints.
        finished: Returns the job's stored result, or None if there is none.
        run: The folder under which the attempts keep their work.
        fingerprint: Identifies the job. It must cover the cells of its inputs in their order, as no checkpoint does.
        inputs: The tables that it reads, which every worker must be able to see.
        options: Where the user wants the tasks to run.
        cells: The job's size, by which a small one is kept in this process.
        out: Where the result is, for the log, if that is not the run's own folder.
        keep_other_work: Whether other jobs may be at work in the same run. Success then clears away only this job's
            work and any that has been abandoned, and not that of every job.
    """
    result = finished()
    if result is None:
        try:
            with open_executor(options, cells) as executor, _attempt(run, fingerprint, executor, inputs):
                result = work(executor, run.work_folder(fingerprint))
            if keep_other_work:
                for cleared in [fingerprint, *_abandoned_fingerprints(run)]:
                    run.clear_work(cleared)
            else:
                run.clear_work(None)
            return result
        except Exception:
            # A copy of this job that finishes first clears the work away from under this one.
            result = finished()
            if result is None:
                raise
    log.info("%s is finished already", out or run.location)
    run.clear_work(fingerprint)
    return result


@contextlib.contextmanager
def _attempt(run: RunFolder, fingerprint: str, executor: Executor, inputs: Sequence[Table]) -> Iterator[None]:
    """Prepare the work folder, keep the status file current within the context, and tidy up after a failure."""
    status = StatusFile(run.work_folder(fingerprint))
    with contextlib.suppress(DamagedError):
        if status.is_from_another_version():
            run.clear_work(fingerprint)  # its checkpoints may mean something else
    status.write()
    input_locations = [location for table in inputs for location in table.locations]
    executor.backend.require_visible(
        [*input_locations, status.file]
    )  # the status file proves that the folder is shared
    executor.listeners.append(status.report_progress)
    try:
        try:
            yield
        except Exception:
            executor.backend.cancel(wait=True)
            refuse_changed_inputs(inputs)  # an input that changed is the likely cause, so its error is raised instead
            raise
    except Exception as error:
        _tidy_after_failure(error, run, fingerprint, status)
        raise
    finally:
        executor.listeners.remove(status.report_progress)


def _abandoned_fingerprints(run: RunFolder) -> Iterator[str]:
    """Yield the fingerprint of each unfinished job whose status file has long been silent."""
    for work in run.unfinished_work():
        with contextlib.suppress(StorageError):
            status = (work / STATUS_FILE).read_json()
            updated = datetime.datetime.fromisoformat(status["updated"])
            if datetime.datetime.now(datetime.UTC) - updated > ABANDONED_AFTER:
                yield work.name


def _tidy_after_failure(error: Exception, run: RunFolder, fingerprint: str, status: StatusFile) -> None:
    """Leave nothing behind after bad input. After a failure that may pass, keep the work so that it can be resumed."""
    is_damaged_work = isinstance(error, DamagedError) and fingerprint in str(error)
    is_bad_input = isinstance(error, InputError | ChangedError) and not isinstance(error, UserCodeError)
    if is_damaged_work:
        run.clear_work(fingerprint)  # a rerun would trust the checkpoint of the task that wrote the damaged file
    elif is_bad_input:
        if not run.finished_result(fingerprint):
            run.model_folder(fingerprint).remove()
        run.clear_work(fingerprint)
    else:
        with contextlib.suppress(DshiftError):
            status.write(error=redact_message(str(error)))
