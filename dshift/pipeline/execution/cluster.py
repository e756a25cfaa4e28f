"""Joining a Dask cluster, checking its workers, and running tasks on it."""

import contextlib
import functools
import importlib.metadata
import itertools
import logging
import queue
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

from dask.sizeof import sizeof
from distributed import Client, KilledWorker, Security
from distributed.comm import CommClosedError
from threadpoolctl import ThreadpoolController

from dshift.errors import ClusterError, InputError, UnreachableError
from dshift.io.location import Location, without_secrets
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.health import LOOK_SECONDS, Watch
from dshift.pipeline.execution.held import release
from dshift.pipeline.execution.launch import local_cluster, security_of, slurm_cluster
from dshift.pipeline.execution.shield import shielded

log = logging.getLogger("dshift")

CONNECT_SECONDS = 10
TYPED_ADDRESS_SECONDS = 45  # it may be a slip. One from the environment is an operator's, and gets WORKER_SECONDS
TASKS_FOR_A_WORKER = 10  # that Dask, by its default guess of a task's time, starts one worker for
WORKER_SECONDS, QUEUE_SECONDS = 120, 1800


@functools.cache
def _thread_pools() -> ThreadpoolController:
    return ThreadpoolController()


class Sized:
    """A task's answer that tells Dask its true size: it would take any dataclass for about 50 bytes."""

    def __init__(self, call: Callable[[], Any]) -> None:
        with _thread_pools().limit(
            limits=1
        ):  # BLAS rounds otherwise on more threads, and a joined worker may have them
            self.answer = call()

    def __sizeof__(self) -> int:
        return _size(self.answer)


def _size(value: Any) -> int:
    if isinstance(value, list | tuple):
        return sum(map(_size, value))
    if isinstance(value, dict):
        return _size(list(value.values()))
    return _size(vars(value)) if hasattr(value, "__dataclass_fields__") else int(sizeof(value))


class DaskBackend:
    remote = True

    def __init__(self, client: Client, options: ClusterOptions) -> None:
        self.client = client
        self.patience = options.timeout or (QUEUE_SECONDS if options.slurm else WORKER_SECONDS)
        self._wait_for(options.workers or 1)
        self._watch = Watch(client, self.patience)
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        self.slots = max(1, sum(worker["nthreads"] for worker in workers))
        shares = [(worker["memory_limit"] or options.memory()) // worker["nthreads"] for worker in workers]
        self.memory = min(shares, default=options.memory())
        if options.memory_limit:
            self.memory = min(self.memory, options.memory())

    def _wait_for(self, wanted: int) -> None:
        if (present := self._workers()) >= wanted:
            return
        log.info("Waiting up to %g s for workers: %d of %d have joined", self.patience, present, wanted)
        # An adaptive cluster starts workers only for tasks. These need a resource that none has, so they stay waiting.
        demand = self.client.map(int, range(TASKS_FOR_A_WORKER * wanted), pure=False, resources={"dshift-demand": 1})
        deadline = time.monotonic() + self.patience
        try:
            while (present := self._workers()) < wanted:
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"Only {present} of {wanted} workers joined within {self.patience:g} s. "
                        "Check the workers' logs, or raise the job's cluster.timeout."
                    )
                time.sleep(0.1)
        finally:
            self.client.cancel(demand)

    def _workers(self) -> int:
        """Paused ones count too: the watch reports those, and `Client.wait_for_workers` would not."""
        return len(self.client.nthreads())

    def check_versions(self) -> None:
        """Python's comes first, and with no code sent: another Python's bytecode would crash the process."""

        def installed() -> str | None:  # local, so that it is sent whole to processes that lack dshift
            import importlib.metadata
            import importlib.util

            return importlib.metadata.version("dshift") if importlib.util.find_spec("dshift") else None

        versions: Any = self.client.get_versions()
        pythons = {name: _python_of(of_worker) for name, of_worker in versions["workers"].items()}
        _refuse_other("Python", _python_of(versions["client"]), pythons, _python_of(versions["scheduler"]))
        ours = importlib.metadata.version("dshift")
        _refuse_other("dshift", ours, self.client.run(installed), self.client.run_on_scheduler(installed))

    def require(self, locations: Sequence[Location]) -> None:
        for worker, unseen in self.client.run(_unseen, locations).items():
            if unseen:
                raise ClusterError(
                    f"The worker {worker} cannot see {unseen[0]}. Keep inputs and outputs on storage that every "
                    "worker shares, and give the workers its credentials."
                )

    def on_each(self, call: Callable[[], Any]) -> dict[str, Any]:
        return self.client.run(call)

    def run(self, calls: Sequence[Callable[[], Any]]) -> Iterator[tuple[int, Any]]:
        waiting, running = iter(enumerate(calls)), dict[Any, int]()
        self._watch.task_ended()
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            while True:
                # A bounded window keeps the driver and the scheduler flat however many tasks there are.
                for place, call in itertools.islice(waiting, max(64, 8 * self.slots) - len(running)):
                    future = self.client.submit(Sized, call, pure=False)
                    future.add_done_callback(ended.put)
                    running[future] = place
                if not running:
                    self._watch.report_losses()
                    return
                self._watch.look()
                try:
                    future = ended.get(timeout=LOOK_SECONDS)
                except queue.Empty:
                    continue
                self._watch.task_ended()
                answer = self._fetched(future).answer
                yield running.pop(future), answer
        except KilledWorker as error:
            raise ClusterError(
                "One task killed several workers, most likely by memory. Raise --memory-limit and rerun."
            ) from error
        except (CancelledError, CommClosedError) as error:
            raise ClusterError("The scheduler went away. Rerun to resume.") from error
        finally:
            if running and self.client.status == "running":
                self.client.cancel(list(running))

    def _fetched(self, future: Any) -> Sized:
        """Its worker may have died with the answer, which another must then compute again."""
        seconds = LOOK_SECONDS
        while True:
            try:
                return future.result(timeout=seconds)
            except TimeoutError:
                if future.status == "error":  # the task's own
                    raise
                seconds = 2 * seconds if future.done() else LOOK_SECONDS  # one that is there is only large
                self._watch.look()


def _python_of(versions: dict[str, Any]) -> str:
    return ".".join(versions["host"]["python"].split(".")[:2])


def _refuse_other(package: str, ours: str, workers: Mapping[str, str | None], scheduler: str | None) -> None:
    for process, version in (
        {f"worker {name}": theirs for name, theirs in workers.items()} | {"scheduler": scheduler}
    ).items():
        if version != ours:
            state = f"has {package} {version}" if version else f"lacks {package}"
            raise ClusterError(f"The {process} {state}. Install {package} {ours} there.")


def _unseen(locations: Sequence[Location]) -> list[str]:
    def seen(location: Location) -> bool:
        try:
            return location.exists()
        except (OSError, InputError):
            return False

    return [str(location) for location in locations if not seen(location)]


def _connect(target: Any, options: ClusterOptions, security: Security) -> Client:
    """A scheduler may start later than the job that uses it."""
    patience = options.timeout or (TYPED_ADDRESS_SECONDS if options.scheduler else WORKER_SECONDS)
    deadline, name = time.monotonic() + patience, without_secrets(str(target))
    mend = (
        "Check the address and any TLS settings, or leave out --scheduler and DASK_SCHEDULER_ADDRESS to start a local "
        "cluster."
    )
    warned = False
    while True:
        try:
            return Client(
                target, timeout=min(CONNECT_SECONDS, max(patience, 3)), security=security, set_as_default=False
            )
        except (ValueError, RuntimeError, TypeError) as error:
            raise InputError(f"Cannot reach a Dask scheduler at {name} ({error}). {mend}") from error
        except OSError as error:
            if time.monotonic() + 1 > deadline:
                raise UnreachableError(
                    f"Cannot reach a Dask scheduler at {name} ({error}). {mend} If it is only slow to start, raise the "
                    "job's cluster.timeout."
                ) from error
            if not warned:
                warned = True
                log.warning("No Dask scheduler answers at %s yet. Waiting up to %g s for it.", name, patience)
            time.sleep(1)


@contextlib.contextmanager
def dask_backend(options: ClusterOptions) -> Iterator[DaskBackend]:
    security = security_of(options)
    with contextlib.ExitStack() as stack:
        launch = slurm_cluster if options.slurm else local_cluster
        target = options.address or stack.enter_context(shielded(launch(options, security)))
        client = stack.enter_context(_connect(target, options, security))
        backend = DaskBackend(client, options)
        if options.address or options.slurm:
            backend.check_versions()
        log.info("Running on a Dask cluster with %d worker threads", backend.slots)
        try:
            yield backend
        finally:
            if options.address and client.status == "running":
                with contextlib.suppress(OSError):
                    client.run(release, on_error="ignore")
