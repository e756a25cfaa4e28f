"""Running tasks on threads of this process. The kernels release the GIL, so threads do for small data."""

import queue
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from dshift.io.location import Location
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.tasks import Done, Task

T = TypeVar("T")


class Threads:
    remote = False

    def __init__(self, options: ClusterOptions) -> None:
        self.slots, self.memory = options.worker_count(), options.memory()
        self._pool = ThreadPoolExecutor(self.slots)
        self._waiting, self._running = dict[str, Task](), dict[Future[Done], str]()
        self._ended = queue.SimpleQueue[Future[Done]]()

    def submit(self, task: Task) -> None:
        self._waiting[task.key] = task
        self._start_ready()

    def _start_ready(self) -> None:
        """Each thread has one more in line, for when the driver is busy."""
        unfinished = {*self._waiting, *self._running.values()}
        for task in sorted(self._waiting.values(), key=lambda task: -task.priority):
            if len(self._running) >= 2 * self.slots:
                return
            if unfinished.isdisjoint(task.inputs):
                future = self._pool.submit(self._waiting.pop(task.key))
                self._running[future] = task.key
                future.add_done_callback(self._ended.put)

    def next_done(self) -> tuple[str, Done]:
        future = self._ended.get()
        done, key = future.result(), self._running.pop(future)
        self._start_ready()
        return key, done

    def cancel(self, wait: bool) -> None:
        self._pool.shutdown(wait, cancel_futures=True)

    def require(self, locations: Sequence[Location]) -> None:
        """These threads see what the caller sees."""

    def on_each(self, call: Callable[[], T]) -> dict[str, T]:
        return {}
