"""Doing a run's work once: its status meanwhile, and what an attempt that fails leaves behind."""

import contextlib
import datetime
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

from dshift.errors import DshiftError, InputError, UnreadableError
from dshift.io.location import Location, without_secrets
from dshift.io.run_folder import RunFolder
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.executor import Executor, executor_for

T = TypeVar("T")
log = logging.getLogger("dshift")
STATUS_SECONDS = 2.0


class Status:
    def __init__(self, work: Location) -> None:
        self.file, self._written = work / "status.json", 0.0
        self._state: dict[str, Any] = {"format": 1, "stage": "starting", "done": 0, "total": 0, "error": None}

    def __call__(self, stage: str, done: int, total: int) -> None:
        self._state |= {"stage": stage, "done": done, "total": total}
        if done == 0 or time.monotonic() - self._written > STATUS_SECONDS:
            self.write()

    def write(self, **changes: Any) -> None:
        now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        self.file.write_json(self._state | changes | {"updated": now})
        self._written = time.monotonic()


def do_once(
    work: Callable[[Executor, Location], T],
    finished: Callable[[], T | None],
    run: RunFolder,
    fingerprint: str,
    inputs: Sequence[Location | None],
    options: ClusterOptions,
    cells: int,
    out: Location | None = None,
) -> T:
    """Call `work` with a folder for its checkpoints, unless `finished` finds its answer stored.

    `out` is where that answer is, if not in the run's own folder.
    """
    if (answer := finished()) is None:
        try:
            with executor_for(options, cells) as executor, _attempt(run, fingerprint, executor, inputs):
                return work(executor, run.work(fingerprint))
        except Exception:
            # A copy of this job that finishes first clears the work away from under this one.
            if (answer := finished()) is None:
                raise
    log.info("%s is finished already", out or run.location)
    run.clear_work(fingerprint)
    return answer


@contextlib.contextmanager
def _attempt(run: RunFolder, fingerprint: str, executor: Executor, inputs: Sequence[Location | None]) -> Iterator[None]:
    """Bad input leaves nothing; other failures leave the work, to be resumed."""
    status = Status(run.work(fingerprint))
    status.write()
    executor.backend.require([*filter(None, inputs), status.file])  # which also proves that the folder is shared
    executor.listeners.append(status)
    try:
        yield
    except Exception as error:
        if isinstance(error, UnreadableError) and fingerprint in str(error):
            run.clear_work(fingerprint)  # a rerun would trust the checkpoint that vouches for the damaged file
        elif not isinstance(error, InputError):
            with contextlib.suppress(DshiftError):
                status.write(error=without_secrets(str(error)))
        else:
            if not run.result_of(fingerprint):
                run.model(fingerprint).remove()
            run.clear_work(fingerprint)
        raise
    finally:
        executor.listeners.remove(status)
    run.clear_work()
