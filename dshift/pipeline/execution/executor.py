"""Running a stage's tasks, in this process or on a Dask cluster, with progress and checkpoints."""

import contextlib
import logging
import pickle
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

import psutil
from threadpoolctl import threadpool_limits

from dshift.io.location import Location, requests
from dshift.io.retrying import retried
from dshift.pipeline.execution.checkpoints import Checkpointed
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.held import release

T = TypeVar("T")
log = logging.getLogger("dshift")

SMALL_CELLS = 2_000_000  # below this, starting workers takes longer than the work


class Backend(Protocol):
    slots: int  # tasks at once
    memory: int  # bytes for each
    remote: bool

    def run(self, calls: Sequence[Callable[[], Any]]) -> Iterator[tuple[int, Any]]:
        """Each call's place and answer, as it ends."""

    def require(self, locations: Sequence[Location]) -> None:
        """Fail unless every worker sees these."""

    def on_each(self, call: Callable[[], T]) -> dict[str, T]:
        """Its answer on each worker that is a process of its own."""


_shared: ContextVar[tuple[contextlib.ExitStack, list[Backend]] | None] = ContextVar("cluster", default=None)


class Threads:
    """The kernels release the GIL, so threads do for small data."""

    remote = False

    def __init__(self, options: ClusterOptions) -> None:
        self.slots, self.memory = options.worker_count(), options.memory()

    def run(self, calls: Sequence[Callable[[], Any]]) -> Iterator[tuple[int, Any]]:
        pool = ThreadPoolExecutor(self.slots)
        try:
            futures = {pool.submit(call): i for i, call in enumerate(calls)}
            for future in as_completed(futures):
                yield futures[future], future.result()
        except Exception:
            pool.shutdown(cancel_futures=True)  # nothing may still be writing when the caller tidies up
            raise
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def require(self, locations: Sequence[Location]) -> None:
        """These threads see what the caller sees."""

    def on_each(self, call: Callable[[], T]) -> dict[str, T]:
        return {}


class Cost(NamedTuple):
    """Of one task. A run records these, so that it can be replayed on a cluster of another size."""

    seconds: float
    requests: int  # to storage
    bytes: int  # that its process read and wrote meanwhile, where the system counts them


def _bytes_moved() -> int:
    try:
        counters = psutil.Process().io_counters()
        return counters.read_chars + counters.write_chars
    except (AttributeError, OSError, psutil.Error):  # only Linux has them, and some sandboxes hide them
        return 0


def _timed(call: Callable[[], T]) -> tuple[T, Cost]:
    start, moved, requests.count = time.perf_counter(), _bytes_moved(), 0
    answer = retried(call)
    return answer, Cost(round(time.perf_counter() - start, 3), requests.count, _bytes_moved() - moved)


class Executor:
    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.timings: dict[str, float] = {}
        self.stages: list[dict[str, Any]] = []  # each task's time. A task depends on all of the stage before it
        self._idle_since = time.perf_counter()
        self.listeners: list[Callable[[str, int, int], None]] = []

    def map(self, stage: str, tasks: Mapping[str, Callable[[], T]], keep: Location | None = None) -> list[T]:
        """The tasks' answers in order. With `keep`, each is stored there under its key, and never computed twice."""
        calls = [Checkpointed(keep / f"{key}.npz", call) if keep else call for key, call in tasks.items()]
        answers: list[Any] = [None] * len(calls)
        if not calls:
            return answers
        start, costs = time.perf_counter(), [Cost(0, 0, 0)] * len(calls)
        self._report(stage, 0, len(calls))
        for done, (place, timed) in enumerate(self.backend.run([partial(_timed, call) for call in calls]), 1):
            answers[place], costs[place] = timed
            self._report(stage, done, len(calls))
        end = time.perf_counter()
        self.timings[stage] = round(self.timings.get(stage, 0) + end - start, 3)
        record = {
            "stage": stage,
            "driver_seconds": round(start - self._idle_since, 3),
            "wall_seconds": round(end - start, 3),
            "answer_bytes": len(pickle.dumps(answers)) if self.backend.remote else 0,
        }
        self.stages.append(record | dict(zip(Cost._fields, map(list, zip(*costs, strict=True)), strict=True)))
        self._idle_since = end
        return answers

    def one(self, stage: str, call: Callable[[], T], keep: Location | None = None) -> T:
        return self.map(stage, {"only": call}, keep)[0]

    def _report(self, stage: str, done: int, total: int) -> None:
        log.info("%s: %d/%d", stage, done, total, extra={"stage": stage, "done": done, "total": total})
        for listener in self.listeners:
            listener(stage, done, total)


@contextlib.contextmanager
def executor_for(options: ClusterOptions, cells: int) -> Iterator[Executor]:
    """`cells` is the job's size, by which a small one is kept in this process unless a cluster is asked for."""
    if options.in_process or (cells < SMALL_CELLS and not options.asked_for):
        import scipy.optimize  # noqa: F401 - its own BLAS must be loaded to be limited

        try:
            with threadpool_limits(1):  # the tasks are the parallelism, here as on a cluster
                yield Executor(Threads(options))
        finally:
            release()
        return
    from dshift.pipeline.execution.cluster import dask_backend  # slow to import

    with contextlib.ExitStack() as private:
        stack, started = _shared.get() or (private, [])
        if not started:
            started.append(stack.enter_context(dask_backend(options)))
        yield Executor(started[0])


@contextlib.contextmanager
def one_cluster() -> Iterator[None]:
    """Within this, the first step that needs a cluster starts it and the later ones share it."""
    with contextlib.ExitStack() as stack:
        stack.callback(_shared.reset, _shared.set((stack, [])))
        yield
