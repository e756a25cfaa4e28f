"""The driver's side of a task graph: submitting stages of tasks, waiting for outputs, and recording what they cost.

The *driver* is the process that the user started. A *stage* is a group of like tasks, which the user sees as one line
of progress. It is no barrier: a task starts as soon as its inputs exist, whatever the rest of its stage or the stages
before it are doing.
"""

import contextlib
import logging
import pickle
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from dshift.data.files.location import Location
from dshift.results.common import StageCosts
from dshift.runtime.backends import Backend, ThreadBackend
from dshift.runtime.hashing import CallHasher
from dshift.runtime.tasks import (
    OUTPUT_SUFFIX,
    Cost,
    Task,
    TaskOutput,
    TaskReport,
    clear_worker_cache,
    find_inputs,
    read_outputs,
)
from dshift.runtime.threads import one_thread
from dshift.runtime.workers import ClusterOptions

T = TypeVar("T")
K = TypeVar("K")
log = logging.getLogger("dshift")

MIN_CLUSTER_CELLS = 2_000_000  # for a smaller job, starting workers takes longer than the work
# The backend is given only a window of the tasks at once, so the scheduler's load is flat however many there are.
MIN_WINDOW = 128
WINDOW_PER_SLOT = 8
URGENT_PRIORITY = 1  # that of any other task is zero or less


@dataclass
class Stage:
    """The record of a group of like tasks. Tasks are known here by their *number*, which counts through all stages.

    Attributes:
        name: What the user sees in the line of progress.
        driver_seconds: The time that the driver worked, and did not wait, since it submitted the stage before.
        awaited: The numbers of the tasks that it waited for in that time.
        inputs: For each of the stage's tasks, the numbers of its inputs.
        costs: The cost of each of its tasks that has ended, by number.
        answer_bytes: The size of what those sent back to the driver from other processes.
        started: When its first task could start.
        ended: When its latest task ended.
    """

    name: str
    driver_seconds: float
    awaited: list[int]
    inputs: list[list[int]] = field(default_factory=list)
    costs: dict[int, Cost] = field(default_factory=dict)
    answer_bytes: int = 0
    started: float | None = None
    ended: float = 0.0

    @property
    def wall_seconds(self) -> float:
        """The time from when its first task could start until its last one ended."""
        return round(self.ended - (self.started or self.ended), 3)

    def to_record(self) -> StageCosts:
        """Return the stage's entry in `result.json`, in which each cost is a list with an item for each task."""
        costs = [self.costs[number] for number in sorted(self.costs)]
        return StageCosts(
            stage=self.name,
            driver_seconds=round(self.driver_seconds, 3),
            awaited=self.awaited,
            wall_seconds=self.wall_seconds,
            answer_bytes=self.answer_bytes,
            inputs=self.inputs,
            seconds=[cost.seconds for cost in costs],
            requests=[cost.requests for cost in costs],
            bytes=[cost.bytes for cost in costs],
        )


class JobCosts(NamedTuple):
    """What a job cost: the seconds of each stage by its name, and the detailed costs of each."""

    timings: dict[str, float]
    stages: list[StageCosts]


class _Submission(NamedTuple):
    """A call that is to become a task. With no output, its result is sent to the driver and is not stored."""

    key: str
    call: Callable[[], Any]
    output: TaskOutput | None


class Executor:
    """Builds a job's task graph as the job goes along, and runs it on threads or on a cluster.

    `submit` starts calls and returns handles on their outputs, without waiting. A call that has such a handle among its
    arguments depends on that task, and `result` waits for one on the driver. `map` submits and waits in one step. A
    stored output is also a checkpoint, so a job that is run again makes only the calls that had not ended. It
    is known by the hash of its call, so a job whose plan has changed also makes the calls that the change reaches.

    A call takes no arguments, so it is usually a `functools.partial`. It must be picklable, and it may be made twice if
    its worker dies. A result that is to be stored must be one that `dshift.data.files.records` can write.

    Attributes:
        backend: What runs the tasks.
        listeners: Functions to tell of progress. Each gets a stage's name, its tasks that have ended, and its total.
    """

    def __init__(self, backend: Backend) -> None:
        self.backend = backend
        self.listeners: list[Callable[[str, int, int], None]] = []
        self._hasher = CallHasher()
        self._stages: list[Stage] = []
        self._number_of_key: dict[str, int] = {}
        self._unfinished: dict[str, tuple[Stage, TaskOutput | None]] = {}  # by key, whether it has been sent or not
        self._unsent: deque[Task] = deque()  # those that wait for room in the backend's window
        self._unstarted: list[tuple[Stage, list[Task]]] = []  # the stages of which no task is ready yet
        self._unstored_results: dict[str, Any] = {}  # by key, of the tasks that have no output
        # These two describe the driver's own work since it submitted the latest stage.
        self._awaited: set[int] = set()
        self._busy_since = time.perf_counter()

    def submit(self, stage: str, calls: Mapping[K, Callable[[], T]], folder: Location) -> dict[K, TaskOutput[T]]:
        """Start a stage of calls without waiting, and return their outputs under the same names.

        Args:
            stage: The stage's name, which the user sees.
            calls: The calls, by a name that is the same in every attempt at the job.
            folder: The folder for the outputs. Each is a file that is named by its call's name and hash.
        """
        hashes = self._hasher.hash_stage(calls.values())
        outputs = {
            name: _new_output(call, folder / str(name), call_hash)
            for (name, call), call_hash in zip(calls.items(), hashes, strict=True)
        }
        self._add_stage(stage, [_Submission(output.key, calls[name], output) for name, output in outputs.items()])
        return outputs

    def submit_one(self, stage: str, call: Callable[[], T], stem: Location, urgent: bool = False) -> TaskOutput[T]:
        """Start a stage of one call without waiting, and return its output.

        Args:
            stage: The stage's name, which the user sees.
            call: The call.
            stem: The output's file, without the call's hash and the suffix.
            urgent: Whether it goes before the other tasks that are ready, which go in the order of their submission.
        """
        (call_hash,) = self._hasher.hash_stage([call])
        output = _new_output(call, stem, call_hash)
        self._add_stage(stage, [_Submission(output.key, call, output)], urgent)
        return output

    def results(self, outputs: Iterable[TaskOutput[T]]) -> list[T]:
        """Wait for these outputs and return their values. Other tasks go on, and the error of any task is raised."""
        wanted = list(outputs)
        self._wait([output.key for output in wanted])
        return list(read_outputs(wanted))

    def result(self, output: TaskOutput[T]) -> T:
        """Wait for one output, and return its value."""
        return self.results([output])[0]

    def map(self, stage: str, calls: Mapping[Any, Callable[[], T]], keep: Location | None = None) -> list[T]:
        """Run a stage of calls, and return their results in order. They are stored only if `keep` is a folder."""
        if keep:
            return self.results(self.submit(stage, calls, keep).values())
        submissions = [_Submission(_new_key(call), call, output=None) for call in calls.values()]
        keys = [submission.key for submission in submissions]
        self._add_stage(stage, submissions)
        self._wait(keys)
        return [self._unstored_results.pop(key) for key in keys]

    def run_one(self, stage: str, call: Callable[[], T], keep: Location | None = None) -> T:
        """Run a stage of one call, and return its result. It is stored only if `keep` is a folder."""
        return self.map(stage, {"only": call}, keep)[0]

    def finish(self) -> JobCosts:
        """Wait for every task, and return the costs that go into the job's result."""
        self._wait(list(self._unfinished))
        timings: dict[str, float] = {}
        for stage in self._stages:
            timings[stage.name] = round(timings.get(stage.name, 0.0) + stage.wall_seconds, 3)
        return JobCosts(timings, [stage.to_record() for stage in self._stages])

    def _add_stage(self, name: str, submissions: Sequence[_Submission], urgent: bool = False) -> None:
        """Make a task of each submission, with the outputs among its arguments as its inputs, and queue it."""
        if not submissions:
            return
        stage = Stage(name, driver_seconds=time.perf_counter() - self._busy_since, awaited=sorted(self._awaited))
        tasks = []
        searched: dict[int, Any] = {}
        for key, call, output in submissions:
            number = len(self._number_of_key)
            inputs = tuple(found.key for found in find_inputs(call, searched))
            file = output.file if output else None
            tasks.append(Task(key, call, inputs, file, priority=URGENT_PRIORITY if urgent else -number))
            stage.inputs.append([self._number_of_key[input_key] for input_key in inputs])
            self._number_of_key[key] = number
            self._unfinished[key] = (stage, output)
        self._stages.append(stage)
        self._unstarted.append((stage, tasks))
        self._unsent += tasks
        self._advance()
        self._busy_since = time.perf_counter()
        self._awaited = set()

    def _advance(self) -> None:
        """Start the clock of each stage whose first task has become ready, and fill the backend's window."""
        still_unstarted = []
        for stage, tasks in self._unstarted:
            if any(self._unfinished.keys().isdisjoint(task.inputs) for task in tasks):
                stage.started = time.perf_counter()
                self._report_progress(stage)
            else:
                still_unstarted.append((stage, tasks))
        self._unstarted = still_unstarted

        window = max(MIN_WINDOW, WINDOW_PER_SLOT * self.backend.slots)
        with_backend = len(self._unfinished) - len(self._unsent)
        for _ in range(min(window - with_backend, len(self._unsent))):
            self.backend.submit(self._unsent.popleft())

    def _wait(self, keys: Sequence[str]) -> None:
        """Record tasks as they end, and send more, until these have ended."""
        start = time.perf_counter()
        self._awaited.update(self._number_of_key[key] for key in keys)
        for key in keys:
            while key in self._unfinished:
                ended_key, report = self.backend.next_done()
                self._record_end(ended_key, report)
                self._advance()
        self._busy_since += time.perf_counter() - start  # waiting does not count as the driver's work

    def _record_end(self, key: str, report: TaskReport) -> None:
        """Keep what a task sent back, and add its cost to its stage."""
        stage, output = self._unfinished.pop(key)
        if output:
            output.content = report.value
        else:
            self._unstored_results[key] = report.value
        stage.costs[self._number_of_key[key]] = report.cost
        stage.ended = time.perf_counter()
        if self.backend.remote:
            stage.answer_bytes += len(pickle.dumps(report.value))
        self._report_progress(stage)

    def _report_progress(self, stage: Stage) -> None:
        """Tell the log and the listeners how many of a stage's tasks have ended."""
        done = len(stage.costs)
        total = len(stage.inputs)
        log.info("%s: %d/%d", stage.name, done, total, extra={"stage": stage.name, "done": done, "total": total})
        for listener in self.listeners:
            listener(stage.name, done, total)


def _new_output(call: Callable[[], T], stem: Location, call_hash: str) -> TaskOutput[T]:
    """Return a handle on the output of a new task, whose file is named by the stem and the hash of the call."""
    return TaskOutput(_new_key(call), stem.sibling(f"{stem.name}-{call_hash}{OUTPUT_SUFFIX}"))


def _new_key(call: Callable[[], Any]) -> str:
    """Return a unique key for a task. It starts with its function's name, by which Dask's dashboard groups tasks."""
    function = getattr(call, "func", call)  # that of a `partial`
    name = getattr(function, "__name__", "task")
    return f"{name.strip('_<>')}-{uuid.uuid4().hex}"


@contextlib.contextmanager
def executor_on(backend: Backend) -> Iterator[Executor]:
    """Open an executor on this backend, whose tasks are all dropped when the context ends.

    After an error, no task in this process is still writing when the caller tidies up. An interrupt does not wait.
    """
    try:
        yield Executor(backend)
    except BaseException as error:
        backend.cancel(wait=isinstance(error, Exception))
        raise
    backend.cancel(wait=True)


@dataclass
class _LazyCluster:
    """A Dask cluster that is started or joined when it is first needed, and is left when `stack` closes."""

    stack: contextlib.ExitStack
    backend: Backend | None = None

    def get(self, options: ClusterOptions) -> Backend:
        """Return the cluster's backend, starting it with these options if this is the first call."""
        from dshift.runtime.cluster import dask_backend  # slow to import

        if self.backend is None:
            self.backend = self.stack.enter_context(dask_backend(options))
        return self.backend


_shared_cluster: ContextVar[_LazyCluster | None] = ContextVar("cluster", default=None)


@contextlib.contextmanager
def open_executor(options: ClusterOptions, cells: int) -> Iterator[Executor]:
    """Open an executor for one job, on this process's threads or on a Dask cluster.

    Args:
        options: Where the user wants the tasks to run.
        cells: The job's size, in cells of a table. A small job stays in this process unless a cluster is asked for.
    """
    with contextlib.ExitStack() as stack:
        backend: Backend
        if options.in_process or (cells < MIN_CLUSTER_CELLS and not options.cluster_requested):
            stack.callback(clear_worker_cache)
            stack.enter_context(one_thread())
            backend = ThreadBackend(options)
        else:
            cluster = _shared_cluster.get() or _LazyCluster(stack)
            backend = cluster.get(options)
        yield stack.enter_context(executor_on(backend))


@contextlib.contextmanager
def shared_cluster() -> Iterator[None]:
    """Let the jobs within this context share one cluster, which the first that needs it starts."""
    if _shared_cluster.get():  # they share an outer context's
        yield
        return
    with contextlib.ExitStack() as stack:
        token = _shared_cluster.set(_LazyCluster(stack))
        stack.callback(_shared_cluster.reset, token)
        yield
