"""Joining a Dask cluster, checking its workers, and running tasks on it."""

import contextlib
import functools
import importlib.metadata
import itertools
import logging
import queue
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

from dask.sizeof import sizeof
from distributed import Client, KilledWorker
from distributed.comm import CommClosedError
from threadpoolctl import ThreadpoolController

from dshift.errors import ClusterError, InputError
from dshift.io.location import Location, without_secrets
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.held import release
from dshift.pipeline.execution.launch import local_cluster, security_of, slurm_cluster
from dshift.pipeline.execution.shield import shielded

log = logging.getLogger("dshift")

CONNECT_SECONDS = 10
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
        wanted = options.workers or 1
        try:
            client.wait_for_workers(wanted, timeout=self.patience)
        except TimeoutError as error:
            raise ClusterError(
                f"Only {len(client.nthreads())} of {wanted} workers joined within {self.patience:g} s. "
                "Check the workers' logs, or raise the job's cluster.timeout."
            ) from error
        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        self.slots = sum(worker["nthreads"] for worker in workers)
        self.memory = min((worker["memory_limit"] or options.memory()) // worker["nthreads"] for worker in workers)
        if options.memory_limit:
            self.memory = min(self.memory, options.memory())

    def check_versions(self) -> None:
        def installed() -> str | None:  # local, so that it is sent whole to processes that lack dshift
            import importlib.metadata
            import importlib.util

            return importlib.metadata.version("dshift") if importlib.util.find_spec("dshift") else None

        ours = importlib.metadata.version("dshift")
        found = {f"worker {name}": version for name, version in self.client.run(installed).items()}
        for process, version in (found | {"scheduler": self.client.run_on_scheduler(installed)}).items():
            if version != ours:
                state = f"has dshift {version}" if version else "lacks dshift"
                raise ClusterError(f"The {process} {state}. Install dshift {ours} there.")

    def require(self, locations: Sequence[Location]) -> None:
        for worker, unseen in self.client.run(_unseen, locations).items():
            if unseen:
                raise ClusterError(
                    f"The worker {worker} cannot see {unseen[0]}. Keep inputs and outputs on storage that every "
                    "worker shares, and give the workers its credentials."
                )

    def run(self, calls: Sequence[Callable[[], Any]]) -> Iterator[tuple[int, Any]]:
        waiting, running, idle = iter(enumerate(calls)), dict[Any, int](), 0
        ended: queue.SimpleQueue[Any] = queue.SimpleQueue()
        try:
            while True:
                # A bounded window keeps the driver and the scheduler flat however many tasks there are.
                for place, call in itertools.islice(waiting, max(64, 8 * self.slots) - len(running)):
                    future = self.client.submit(Sized, call, pure=False)
                    future.add_done_callback(ended.put)
                    running[future] = place
                if not running:
                    return
                try:
                    future = ended.get(timeout=2)
                except queue.Empty:
                    idle = 0 if self.client.nthreads() else idle + 2
                    if idle > self.patience:
                        raise ClusterError(f"The cluster has had no worker for {idle} s. Rerun to resume.") from None
                    continue
                answer = future.result().answer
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


def _unseen(locations: Sequence[Location]) -> list[str]:
    def seen(location: Location) -> bool:
        try:
            return location.exists()
        except (OSError, InputError):
            return False

    return [str(location) for location in locations if not seen(location)]


@contextlib.contextmanager
def dask_backend(options: ClusterOptions) -> Iterator[DaskBackend]:
    security = security_of(options)
    with contextlib.ExitStack() as stack:
        launch = slurm_cluster if options.slurm else local_cluster
        target = options.address or stack.enter_context(shielded(launch(options, security)))
        try:
            client = Client(
                target, timeout=max(options.timeout or 0, CONNECT_SECONDS), security=security, set_as_default=False
            )
        except (OSError, ValueError, RuntimeError, TypeError) as error:
            raise InputError(
                f"Cannot reach a Dask scheduler at {without_secrets(str(target))} ({error}). Check the address and any "
                "TLS settings, or leave out --scheduler and DASK_SCHEDULER_ADDRESS to start a local cluster."
            ) from error
        stack.enter_context(client)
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
