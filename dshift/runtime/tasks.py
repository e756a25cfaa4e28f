"""The nodes of a task graph, as a worker sees them.

A task is a call with a declared output. The outputs of other tasks that are among its arguments are its inputs, so the
graph's edges are never written by hand.

An output is a file in shared storage, and not a value in a worker's memory. So it outlives a worker that is killed, and
it is also the task's checkpoint: a rerun that finds it sound does not make the call again. The file's name
holds a hash of the call, so only the same call on the same inputs finds it.

Whatever else a task writes for later tasks is a *side file*. It lies beside the checkpoint and shares its name, so the
two always come from the same call.
"""

import dataclasses
import logging
import threading
import time
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar
from functools import partial
from types import MethodType
from typing import Any, Generic, NamedTuple, TypeVar

from dshift.arrays import spans
from dshift.data.files import records
from dshift.data.files.location import Location, request_counter, with_retries
from dshift.errors import DamagedError
from dshift.stored import TAG_OF_CLASS

T = TypeVar("T", covariant=True)
Cached = TypeVar("Cached")
log = logging.getLogger("dshift")

OUTPUT_SUFFIX = ".out"
MAX_INLINE_BYTES = 2**16  # an output so small also travels to the driver, and on with later tasks, to spare a read
MAX_SERIAL_READS = 4
READING_THREADS = 16

# The keys of the inputs of the task that is running in this thread.
_declared_inputs: ContextVar[frozenset[str]] = ContextVar("declared_inputs", default=frozenset())
# The file for the output of that task, if it stores one.
_output_file: ContextVar[Location | None] = ContextVar("output_file", default=None)

_slots_lock = threading.RLock()
_slots: dict[str, tuple[Hashable, Any]] = {}  # each slot's key and value


@dataclasses.dataclass(eq=False)
class TaskOutput(Generic[T]):
    """A handle on the value that a task will have stored: a future whose result is a file.

    Put it anywhere in the arguments of a later task, which then waits for it and can `load` it. The driver gets the
    value from `Executor.result`.

    Attributes:
        key: The key of its task. No other task has it, even in a later job on the same workers.
        file: Where the value is stored.
        content: The file's bytes, once its task has ended, if they are few.
    """

    key: str
    file: Location
    content: bytes | None = None

    def load(self) -> T:
        """Return the value, within a task that has this output among its inputs."""
        return next(load_inputs([self]))

    def read(self) -> T:
        """Return the value, with no check that it is an input. The driver does this once it has waited for it."""
        return records.unpack(self.content or records.read(self.file), self.file.name)

    def side_file(self, suffix: str) -> Location:
        """Return the file or folder that its task writes as `own_side_file(suffix)`."""
        return _side_file(self.file, suffix)


def own_side_file(suffix: str) -> Location:
    """Return where the running task writes the side file, or folder, whose name ends in this suffix."""
    file = _output_file.get()
    if file is None:
        raise RuntimeError("Only a task that stores its output can have side files.")
    return _side_file(file, suffix)


def _side_file(output_file: Location, suffix: str) -> Location:
    """Return the location that has this suffix in place of that of an output's file."""
    return output_file.sibling(output_file.name.removesuffix(OUTPUT_SUFFIX) + suffix)


def load_inputs(outputs: Sequence[TaskOutput[T]]) -> Iterator[T]:
    """Return the values of some of the running task's inputs, in order.

    Any other output might not exist yet, so reading one is refused.
    """
    for output in outputs:
        if output.key not in _declared_inputs.get():
            raise RuntimeError(f"{output.file} is no declared input of this task.")
    return read_outputs(outputs)


def read_outputs(outputs: Sequence[TaskOutput[T]]) -> Iterator[T]:
    """Yield the values of finished outputs in order, reading a few ahead to hide the storage's latency."""
    files_to_read = sum(not output.content for output in outputs)
    if files_to_read <= MAX_SERIAL_READS:
        yield from map(TaskOutput.read, outputs)
        return
    with ThreadPoolExecutor(READING_THREADS) as pool:
        for start, stop in spans(len(outputs), READING_THREADS):
            yield from pool.map(TaskOutput.read, outputs[start:stop])


def find_inputs(value: Any, searched: dict[int, tuple[Any, list[TaskOutput]]]) -> list[TaskOutput]:
    """Return the distinct outputs that are anywhere within a call's arguments.

    Args:
        value: A call, or anything within one.
        searched: The outputs within each container that has been searched, by its `id`. It spares a stage's calls
            from searching what they share. The container is kept beside them, so that its `id` is not reused.
    """
    if isinstance(value, TaskOutput):
        return [value]
    children: Iterable[Any]
    if isinstance(value, partial):
        children = [value.func, *value.args, *value.keywords.values()]
    elif isinstance(value, MethodType):
        children = [value.__self__]
    elif isinstance(value, list | tuple):
        children = value
    elif isinstance(value, Mapping):
        children = value.values()
    elif dataclasses.is_dataclass(value) and type(value) not in TAG_OF_CLASS:  # a stored class can hold no output
        children = vars(value).values()
    else:
        return []
    if id(value) not in searched:
        found = [output for child in children for output in find_inputs(child, searched)]
        searched[id(value)] = (value, list(dict.fromkeys(found)))
    _, outputs = searched[id(value)]
    return outputs


class Cost(NamedTuple):
    """What one task cost. A run records these, so that it can be replayed on a cluster of another size.

    Attributes:
        seconds: Its wall time.
        requests: The requests that it made to storage.
        bytes: The bytes that its worker read and wrote meanwhile, where the system counts them.
    """

    seconds: float
    requests: int
    bytes: int = 0


class TaskReport(NamedTuple):
    """What a task sends back to the driver when it ends.

    Attributes:
        value: The call's result, if the task has no output. Otherwise the output's bytes, or None if they are many.
        cost: What the task cost.
    """

    value: Any
    cost: Cost


@dataclasses.dataclass(frozen=True)
class Task:
    """One node of the graph, as it is sent to a worker.

    Attributes:
        key: Its unique name.
        call: The work to do.
        inputs: The keys of the tasks whose outputs it reads.
        file: Where its result is stored. With None, the result goes to the driver alone.
        priority: Of two tasks that are ready, that with the higher priority starts first.
    """

    key: str
    call: Callable[[], Any]
    inputs: tuple[str, ...]
    file: Location | None
    priority: int

    def __call__(self) -> TaskReport:
        """Make the call unless its checkpoint exists, trying again after a passing failure of the storage."""
        start = time.perf_counter()
        request_counter.count = 0
        call = partial(_call_with_checkpoint, self.call, self.file) if self.file else self.call
        inputs_token = _declared_inputs.set(frozenset(self.inputs))
        file_token = _output_file.set(self.file)
        try:
            value = with_retries(call)
        finally:
            _output_file.reset(file_token)
            _declared_inputs.reset(inputs_token)
        seconds = round(time.perf_counter() - start, 3)
        return TaskReport(value, Cost(seconds, request_counter.count))


def _call_with_checkpoint(call: Callable[[], Any], file: Location) -> bytes | None:
    """Store the call's result in the file, unless a sound one is there. Return the file's bytes, if they are few."""
    content = None
    if file.exists():
        try:
            content = records.read(file)
        except DamagedError as error:
            log.warning("%s Computing it again.", error)
    if content is None:
        content = records.pack(call())
        records.write(file, content)
    return content if len(content) <= MAX_INLINE_BYTES else None


def cached_on_worker(slot: str, key: Hashable, make: Callable[[], Cached]) -> Cached:
    """Return a value from this process's cache, making it first if need be, so that a worker's tasks can share it.

    The cache has a few named slots, and each holds one value. So a worker keeps no more than its plan of memory counted
    on, however many tasks and jobs it runs.

    Args:
        slot: Which slot to use: "sample", "split", "sample-folds", "columns", or "bulk" for a model with its indexes.
        key: Identifies the value. If the slot holds one with another key, that is dropped before this one is made.
        make: Loads or computes the value.
    """
    with _slots_lock:
        if slot not in _slots or _slots[slot][0] != key:
            _slots.pop(slot, None)
            _slots[slot] = (key, make())
        _, value = _slots[slot]
        return value


def clear_worker_cache() -> None:
    """Empty every slot of this process's cache, at the end of a job."""
    _slots.clear()
