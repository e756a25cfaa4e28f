"""Joining a Dask cluster, checking that it suits the job, and running tasks on it.

Dask only schedules here. Tasks pass their results through storage, so the cluster holds next to nothing, and a worker
that dies loses only the task that it was running.
"""

import contextlib
import importlib.metadata
import logging
import queue
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import CancelledError
from typing import Any

import psutil
from distributed import Client, Future, KilledWorker, Security
from distributed.client import ClosedClientError
from distributed.comm import CommClosedError

from dshift.data.files.location import Location
from dshift.data.files.redaction import redacting_errors
from dshift.data.files.urls import parse_address
from dshift.errors import ClusterError, InputError, UnreachableError
from dshift.runtime.launch import local_cluster, shielded_from_signals, slurm_cluster, tls_settings
from dshift.runtime.tasks import Task, TaskReport, clear_worker_cache
from dshift.runtime.threads import one_thread
from dshift.runtime.watchdog import POLL_SECONDS, Watchdog
from dshift.runtime.workers import ClusterOptions

log = logging.getLogger("dshift")

CONNECT_SECONDS = 10  # for one try at reaching the scheduler
RETRY_SECONDS = 1  # between those tries
# How long to wait, unless the user gives a timeout.
WORKER_SECONDS = 120  # for workers, and for a scheduler whose address an operator put in the environment
TYPED_ADDRESS_SECONDS = 45  # for a scheduler whose address the user typed, which may be a slip
SLURM_QUEUE_SECONDS = 1800
TASKS_PER_WORKER = 10  # for which an adaptive cluster starts one worker, by Dask's default guess of a task's time


class DaskBackend:
    """A `Backend` that runs tasks on a Dask cluster. Making one waits until the workers have joined.

    Attributes:
        client: The connection to the cluster.
        timeout: The seconds to wait for workers, at the start and whenever there are none.
    """

    remote = True

    def __init__(self, client: Client, options: ClusterOptions) -> None:
        self.client = client
        self.timeout = options.timeout or (SLURM_QUEUE_SECONDS if options.slurm else WORKER_SECONDS)
        self._wait_for_workers(options.workers or 1)
        self._watchdog = Watchdog(client, self.timeout)
        self._futures: dict[str, Future] = {}  # by key, of the tasks that have not been reported as ended
        self._ended: queue.SimpleQueue[Future] = queue.SimpleQueue()

        workers = client.scheduler_info(n_workers=-1)["workers"].values()
        self.slots = max(1, sum(worker["nthreads"] for worker in workers))
        per_thread = [(worker["memory_limit"] or options.worker_memory()) // worker["nthreads"] for worker in workers]
        self.memory = min(per_thread, default=options.worker_memory())
        if options.memory_limit:
            self.memory = min(self.memory, options.worker_memory())

    def _wait_for_workers(self, wanted: int) -> None:
        """Wait until so many workers have joined, or raise a `ClusterError` after the timeout."""
        present = self._worker_count()
        if present >= wanted:
            return
        log.info("Waiting up to %g s for workers: %d of %d have joined", self.timeout, present, wanted)
        # An adaptive cluster starts workers only for tasks. These need a resource that none has, so they stay waiting.
        demand = self.client.map(int, range(TASKS_PER_WORKER * wanted), pure=False, resources={"dshift-demand": 1})
        deadline = time.monotonic() + self.timeout
        try:
            while True:
                present = self._worker_count()
                if present >= wanted:
                    return
                if time.monotonic() > deadline:
                    raise ClusterError(
                        f"Only {present} of {wanted} workers joined within {self.timeout:g} s. "
                        "Check the workers' logs, or raise the job's cluster.timeout."
                    )
                time.sleep(0.1)
        finally:
            self.client.cancel(demand)

    def _worker_count(self) -> int:
        """Count the workers. Unlike `Client.wait_for_workers`, this counts paused ones, which the watchdog reports."""
        return len(self.client.nthreads())

    def check_versions(self) -> None:
        """Raise a `ClusterError` unless the scheduler and every worker have the driver's Python and dshift.

        Python is checked first, and with no code sent, since another Python's bytecode would crash the process.
        """

        # This is a local function, so that it is sent whole to processes that lack dshift.
        def installed_dshift() -> str | None:
            import importlib.metadata
            import importlib.util

            return importlib.metadata.version("dshift") if importlib.util.find_spec("dshift") else None

        versions: Any = self.client.get_versions()
        _refuse_other_version(
            "Python",
            on_driver=_python_version(versions["client"]),
            on_workers={name: _python_version(worker) for name, worker in versions["workers"].items()},
            on_scheduler=_python_version(versions["scheduler"]),
        )
        _refuse_other_version(
            "dshift",
            on_driver=importlib.metadata.version("dshift"),
            on_workers=self.client.run(installed_dshift),
            on_scheduler=self.client.run_on_scheduler(installed_dshift),
        )

    def require_visible(self, locations: Sequence[Location]) -> None:
        """Raise a `ClusterError` unless every worker can see these files."""
        for worker, unseen in self.client.run(_unseen_locations, locations).items():
            if unseen:
                raise ClusterError(
                    f"The worker {worker} cannot see {unseen[0]}. Keep inputs and outputs on storage that every "
                    "worker shares, and give the workers its credentials."
                )

    def run_on_workers(self, call: Callable[[], Any]) -> dict[str, Any]:
        """Make the call on every worker, and return the results by the worker's address."""
        return self.client.run(call)

    def submit(self, task: Task) -> None:
        """Send a task to the scheduler, which starts it once its inputs have ended."""
        if not self._futures:
            self._watchdog.note_progress()  # the time with nothing to do was no stall
        inputs = [self._futures[key] for key in task.inputs if key in self._futures]  # the others have ended
        with _as_cluster_errors():
            future = self.client.submit(_run_task, task, *inputs, key=task.key, priority=task.priority)
        future.add_done_callback(self._ended.put)
        self._futures[task.key] = future

    def next_done(self) -> tuple[str, TaskReport]:
        """Wait for the next task to end, watching the workers meanwhile, and return its key and its report."""
        with _as_cluster_errors():
            future = None
            while future is None or future.key not in self._futures:  # one that is not among those was cancelled
                self._watchdog.poll()
                with contextlib.suppress(queue.Empty):
                    future = self._ended.get(timeout=POLL_SECONDS)
            self._watchdog.note_progress()
            report = self._fetch(future)
            key = str(future.key)
            del self._futures[key]
            if not self._futures:
                self._watchdog.report_losses()
        return key, report

    def cancel(self, wait: bool) -> None:
        """Cancel every task. None runs in this process, so there is nothing to wait for."""
        unfinished = list(self._futures.values())
        self._futures = {}
        if unfinished and self.client.status == "running":
            self.client.cancel(unfinished)

    def _fetch(self, future: Future) -> TaskReport:
        """Fetch the report of a task that has ended, watching the workers while that takes long.

        Its worker may have died with the report, and another must then run the task again.
        """
        seconds = POLL_SECONDS
        while True:
            try:
                return future.result(timeout=seconds)
            except TimeoutError:
                if future.status == "error":  # the task itself raised this
                    raise
                # A report that exists and did not arrive in time is merely large.
                seconds = 2 * seconds if future.done() else POLL_SECONDS
                self._watchdog.poll()


def _run_task(task: Task, *inputs: TaskReport) -> TaskReport:
    """Run a task on a worker. The `inputs` only make Dask wait for those tasks, whose outputs are read from storage."""
    bytes_before = _io_bytes()
    with one_thread():
        value, cost = task()
    return TaskReport(value, cost._replace(bytes=_io_bytes() - bytes_before))


def _io_bytes() -> int:
    """Return the bytes that this process has read and written so far, or zero where the system does not say."""
    try:
        counters = psutil.Process().io_counters()
        return counters.read_chars + counters.write_chars
    except (AttributeError, OSError, psutil.Error):  # only Linux has them, and some sandboxes hide them
        return 0


@contextlib.contextmanager
def _as_cluster_errors() -> Iterator[None]:
    """Turn Dask's errors for lost workers and a lost scheduler into a `ClusterError` that says what to do."""
    try:
        yield
    except KilledWorker as error:
        raise ClusterError(
            "One task killed several workers, most likely by memory. Raise --memory-limit and rerun."
        ) from error
    except (CancelledError, CommClosedError, ClosedClientError) as error:
        raise ClusterError("The scheduler went away. Rerun to resume.") from error


def _python_version(versions: dict[str, Any]) -> str:
    """Return the major and minor version of Python, from one process's entry in `Client.get_versions`."""
    return ".".join(versions["host"]["python"].split(".")[:2])


def _refuse_other_version(
    package: str, on_driver: str, on_workers: Mapping[str, str | None], on_scheduler: str | None
) -> None:
    """Raise a `ClusterError` that names the first process whose version of the package is not the driver's."""
    versions = {f"worker {name}": version for name, version in on_workers.items()}
    versions["scheduler"] = on_scheduler
    for process, version in versions.items():
        if version != on_driver:
            state = f"has {package} {version}" if version else f"lacks {package}"
            raise ClusterError(f"The {process} {state}. Install {package} {on_driver} there.")


def _unseen_locations(locations: Sequence[Location]) -> list[str]:
    """Return those of the locations that this process cannot find, or may not read."""

    def is_seen(location: Location) -> bool:
        try:
            return location.exists()
        except (OSError, InputError):
            return False

    return [str(location) for location in locations if not is_seen(location)]


def _connect(target: Any, name: str, options: ClusterOptions, security: Security) -> Client:
    """Connect to a cluster or an address, trying again for a while, since a scheduler may start later than its job."""
    timeout = options.timeout or (TYPED_ADDRESS_SECONDS if options.scheduler else WORKER_SECONDS)
    deadline = time.monotonic() + timeout
    seconds_per_try = min(CONNECT_SECONDS, max(timeout, 3))
    fix = (
        "Check the address and any TLS settings, or leave out --scheduler and DASK_SCHEDULER_ADDRESS to start a local "
        "cluster."
    )
    has_warned = False
    while True:
        try:
            return Client(target, timeout=seconds_per_try, security=security, set_as_default=False)
        except (ValueError, RuntimeError, TypeError) as error:
            raise InputError(f"Cannot reach a Dask scheduler at {name} ({error}). {fix}") from error
        except OSError as error:
            if time.monotonic() + RETRY_SECONDS > deadline:
                raise UnreachableError(
                    f"Cannot reach a Dask scheduler at {name} ({error}). {fix} If it is only slow to start, raise the "
                    "job's cluster.timeout."
                ) from error
            if not has_warned:
                has_warned = True
                log.warning("No Dask scheduler answers at %s yet. Waiting up to %g s for it.", name, timeout)
            time.sleep(RETRY_SECONDS)


@contextlib.contextmanager
def dask_backend(options: ClusterOptions) -> Iterator[DaskBackend]:
    """Join the cluster at the options' address, or else start one on Slurm or on this machine.

    When the context ends, a cluster that was started is closed. One that was joined is left running, with the job's
    cached values cleared from its workers.
    """
    security = tls_settings(options)
    with contextlib.ExitStack() as stack:
        target = options.address
        if not target:
            launch = slurm_cluster if options.slurm else local_cluster
            target = stack.enter_context(shielded_from_signals(launch(options, security)))
        address = parse_address(str(target))
        # Dask would take them for a part of the host's name, and send them to a name server.
        if address.credentials and not address.public.startswith(("ws://", "wss://")):
            raise InputError(f"A scheduler's address takes no password and no query. Give {address.public}.")
        with redacting_errors(address.credentials):
            client = stack.enter_context(_connect(target, address.public, options, security))
        backend = DaskBackend(client, options)
        if options.address or options.slurm:
            backend.check_versions()
        log.info("Running on a Dask cluster with %d worker threads", backend.slots)
        try:
            yield backend
        finally:
            if options.address and client.status == "running":
                with contextlib.suppress(OSError):
                    client.run(clear_worker_cache, on_error="ignore")
