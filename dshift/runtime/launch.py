"""Starting and closing a cluster of dshift's own, on this machine or on Slurm."""

import contextlib
import logging
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager
from multiprocessing import resource_tracker
from typing import Any, TypeVar

import dask
from distributed import LocalCluster, Security

from dshift.errors import ClusterError, InputError
from dshift.runtime.workers import ClusterOptions

T = TypeVar("T")
# Dask keeps its last messages to each worker, with their tasks. Events share this limit, and `Watch` reads those.
OWN_SCHEDULER: dict[str, Any] = {"distributed.admin.low-level-log-length": 32}
OWN_CLUSTER = OWN_SCHEDULER | {
    # Tasks keep within the plan and Dask holds next to nothing, so a paused worker could free nothing.
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.profile.enabled": False,
    "distributed.nanny.environ.NUMBA_NUM_THREADS": 1,
    "distributed.nanny.pre-spawn-environ.DASK_LOGGING__DISTRIBUTED": "critical",  # they share the driver's stderr
    "distributed.nanny.pre-spawn-environ.ARROW_DEFAULT_MEMORY_POOL": "system",
    # With Dask's own setting, glibc hands every block of queries back to the kernel and faults it in again.
    "distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": 2**25,
    "distributed.nanny.pre-spawn-environ.MALLOC_MMAP_THRESHOLD_": 2**23,
    "distributed.scheduler.http.routes": [],
    "distributed.worker.http.routes": [],
}


@contextlib.contextmanager
def _signals_deferred() -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():  # handlers never run here
        yield
        return
    arrived: list[int] = []
    handlers = {n: signal.signal(n, lambda number, _: arrived.append(number)) for n in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if arrived:
            signal.raise_signal(arrived[0])


@contextlib.contextmanager
def shielded(manager: AbstractContextManager[T]) -> Iterator[T]:
    """The manager, with SIGINT and SIGTERM put off until it has been entered, or left."""
    stack = contextlib.ExitStack()
    try:
        with _signals_deferred():
            value = stack.enter_context(manager)
        yield value
    finally:
        with _signals_deferred():
            stack.close()


def security_of(options: ClusterOptions) -> Security:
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
def _interrupts_blocked() -> Iterator[None]:
    """Threads and workers started here inherit the block, so a terminal's Ctrl-C reaches the driver alone."""
    resource_tracker.ensure_running()  # now, since starting it lifts the block
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


@contextlib.contextmanager
def local_cluster(options: ClusterOptions, security: Security) -> Iterator[Any]:
    with _main_hidden(), dask.config.set(OWN_CLUSTER), _environment_kept():
        with _interrupts_blocked():
            cluster = LocalCluster(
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
            )
        with cluster:
            yield cluster


def _check_with_slurm(script: str) -> None:
    """dask-jobqueue would only log a refusal, and then wait for workers that never come."""
    try:
        trial = subprocess.run(["sbatch", "--test-only"], input=script, capture_output=True, text=True)
    except FileNotFoundError as error:
        raise ClusterError("sbatch is not on PATH. Run a job with [cluster.slurm] on a node of the cluster.") from error
    if trial.returncode:
        raise ClusterError(f"Slurm refused the workers' job: {trial.stderr.strip()}. Check [cluster.slurm].")


def _slurm_cluster_of(options: ClusterOptions, security: Security) -> Any:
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
        return SLURMCluster(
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


@contextlib.contextmanager
def slurm_cluster(options: ClusterOptions, security: Security) -> Iterator[Any]:
    with dask.config.set(OWN_SCHEDULER), _slurm_cluster_of(options, security) as cluster:
        _check_with_slurm(cluster.job_script())
        cluster.scale(options.workers or 1)
        yield cluster
