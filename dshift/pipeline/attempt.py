"""One attempt at a run: its status while it works, and what it leaves behind if it fails."""

import contextlib
import datetime
import time
from collections.abc import Iterator
from typing import Any

from dshift.errors import DshiftError, InputError, UnreadableError
from dshift.io.location import Location, without_secrets
from dshift.io.run_folder import RunFolder
from dshift.pipeline.executor import Executor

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


def watch(executor: Executor, work: Location, inputs: list[Location | None]) -> Status:
    """Start the status file, which also proves that the workers share the folder."""
    status = Status(work)
    status.write()
    executor.backend.require([*(location for location in inputs if location), status.file])
    executor.listeners.append(status)
    return status


@contextlib.contextmanager
def attempt(run: RunFolder, fingerprint: str, executor: Executor, inputs: list[Location | None]) -> Iterator[Location]:
    """Gives the folder for the work. Bad input leaves nothing; other failures leave the work, to be resumed."""
    status = watch(executor, run.work(fingerprint), inputs)
    try:
        yield run.work(fingerprint)
    except Exception as error:
        if isinstance(error, UnreadableError) and fingerprint in str(error):
            run.clear_work(fingerprint)  # a rerun would trust the checkpoint that vouches for the damaged file
        elif not isinstance(error, InputError):
            with contextlib.suppress(DshiftError):
                status.write(error=without_secrets(str(error)))
        else:
            if (run.result() or {}).get("fingerprint") != fingerprint:
                run.model(fingerprint).remove()
            run.clear_work(fingerprint)
        raise
    finally:
        executor.listeners.remove(status)
    run.clear_work()
