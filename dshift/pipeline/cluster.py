"""Starting, joining, checking and closing a Dask cluster."""

import contextlib
import importlib.metadata
import itertools
import logging
import os
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError
from typing import Any

import dask
from dask.sizeof import sizeof
from distributed import Client, KilledWorker, LocalCluster, Security
from distributed.comm import CommClosedError

from dshift.errors import ClusterError, InputError
from dshift.io.location import Location, without_secrets
from dshift.pipeline.cluster_options import ClusterOptions
from dshift.pipeline.held import release

log = logging.getLogger("dshift")

CONNECT_SECONDS = 10
WORKER_SECONDS, QUEUE_SECONDS = 120, 1800
OWN_CLUSTER = {
    # Tasks keep within the plan and Dask holds next to nothing, so a paused worker could free nothing.
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.profile.enabled": False,
    "distributed.nanny.environ.NUMBA_NUM_THREADS": 1,
    "distributed.nanny.pre-spawn-environ.ARROW_DEFAULT_MEMORY_POOL": "system",
    # With Dask's own setting, glibc hands every block of queries back to the kernel and faults it in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**25,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**23,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


class Sized:
    """A task's answer that tells Dask its true size: it would take any dataclass for about 50 bytes."""

    def __init__(self, call: Callable[[], Any]) -> None:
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


def _security(options: ClusterOptions) -> Security:
    """The job's files, or else whatever Dask's own configuration says."""
    if not options.tls:
        return Security()
    files = {
        f"tls_{role}_{part}": options.tls[part]
        for role in ("client", "scheduler", "worker")
        for part in ("cert", "key")
    }
    return Security(require_encryption=True, tls_ca_file=options.tls["ca_file"], **files)


@contextlib.contextmanager
def _main_hidden() -> Iterator[None]:
    """Workers need nothing from the user's script, and would run it again if it has no `__main__` guard."""
    main = vars(sys.modules["__main__"])
    hidden: dict[str, Any] = {name: main[name] for name in ("__file__", "__spec__") if name in main}
    main.pop("__file__", None)
    main["__spec__"] = None
    try:
        yield
    finally:
        main.update(hidden)


@contextlib.contextmanager
def _environment_kept() -> Iterator[None]:
    """Dask sets its workers' thread counts in this process's environment, and leaves them there."""
    before = {name: os.environ.get(name) for name in dask.config.get("distributed.nanny.pre-spawn-environ")}
    try:
        yield
    finally:
        for name, value in before.items():
            os.environ.pop(name, None)
            os.environ.update({} if value is None else {name: value})


@contextlib.contextmanager
def _local(options: ClusterOptions, security: Security) -> Iterator[Any]:
    with (
        _main_hidden(),
        dask.config.set(OWN_CLUSTER),
        _environment_kept(),
        LocalCluster(
            n_workers=options.worker_count(),
            threads_per_worker=1,
            memory_limit=options.memory(),
            host=options.host,
            protocol="tls://" if security.require_encryption else "tcp://",
            security=security,
            dashboard_address=None,
            scheduler_kwargs={"dashboard_address": "127.0.0.1:0"},
            worker_dashboard_address="127.0.0.1:0",
            silence_logs=logging.CRITICAL,
        ) as cluster,
    ):
        yield cluster


def _check_with_slurm(script: str) -> None:
    """dask-jobqueue would only log a refusal, and then wait for workers that never come."""
    try:
        trial = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise ClusterError("sbatch is not on PATH. Run a job with [cluster.slurm] on a node of the cluster.") from error
    if trial.returncode:
        raise ClusterError(f"Slurm refused the workers' job: {trial.stderr.strip()}. Check [cluster.slurm].")


@contextlib.contextmanager
def _slurm(options: ClusterOptions, security: Security) -> Iterator[Any]:
    handler = signal.getsignal(signal.SIGINT)
    try:
        from dask_jobqueue import SLURMCluster
    except ImportError as error:
        raise InputError("To start a Slurm cluster, install dshift's `slurm` extra.") from error
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, handler)  # that import makes an interrupt exit with status 0
    given = dict(options.slurm or {})
    listen = {"interface": given["interface"]} if given.get("interface") else {"host": options.host}
    extra = ["--no-dashboard", "--dashboard-address", "127.0.0.1:0", *given.pop("worker_extra_args", ())]
    if listen.get("host") == "127.0.0.1":
        extra += ["--host", "127.0.0.1"]
    prologue = ["export NUMBA_NUM_THREADS=1", *given.pop("job_script_prologue", ())]
    try:
        cluster = SLURMCluster(
            job_name="dshift-worker",
            processes=given["cores"],
            worker_extra_args=extra,
            job_script_prologue=prologue,
            security=security if security.require_encryption else None,
            protocol="tls://" if security.require_encryption else None,
            scheduler_options={"dashboard": False, "dashboard_address": "127.0.0.1:0", **listen},
            **given,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise ClusterError(f"Cannot start the Slurm cluster: {error}") from error
    with cluster:
        _check_with_slurm(cluster.job_script())
        cluster.scale(options.workers or 1)
        yield cluster


@contextlib.contextmanager
def dask_backend(options: ClusterOptions) -> Iterator[DaskBackend]:
    security = _security(options)
    with contextlib.ExitStack() as stack:
        target = options.address or stack.enter_context((_slurm if options.slurm else _local)(options, security))
        try:
            client = Client(target, timeout=options.timeout or CONNECT_SECONDS, security=security, set_as_default=False)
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
