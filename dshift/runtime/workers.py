"""The workers that the user asks for, and how each one's memory is shared out."""

import os
from dataclasses import dataclass, field
from typing import Any

from dshift.data.features.schema import Schema
from dshift.data.tables.table import batch_rows
from dshift.errors import InputError
from dshift.settings import check_count

MIB = 2**20
IDLE_WORKER_BYTES = 300 * MIB  # what Python, Dask, Arrow and numba take in an idle worker
USABLE_MEMORY_SHARE = 0.8  # the share of its memory limit at which Dask pauses a worker
MIN_INDEX_BYTES = 24 * MIB  # what a nearest-neighbour index is allowed, however little is left
MIN_SAMPLE_ROWS = 2000
SAMPLE_ROWS = 10_000
MAX_SAMPLE_CELLS = 2**23  # a wide table's sample has fewer rows, so as to stay within this


@dataclass(frozen=True)
class ClusterOptions:
    """Where a job's tasks are to run. With the defaults, a large job starts a local cluster and a small one does not.

    Attributes:
        workers: The number of workers to start, or to wait for. By default, one is started for each CPU.
        memory_limit: Each worker's memory, in bytes or as text such as "4GiB".
        scheduler: The address of a Dask scheduler to join.
        timeout: The seconds to wait for the scheduler and the workers.
        slurm: The arguments of dask-jobqueue's `SLURMCluster`, to start the workers through Slurm.
        host: The address that a cluster of dshift's own listens on.
        tls: The paths of the "ca_file", the "cert" and the "key", to encrypt the cluster's traffic.
        in_process: Whether to run on this process's threads, however large the job is.
    """

    workers: int | None = None
    memory_limit: str | int | None = None
    scheduler: str | None = field(default=None, repr=False)  # it may hold credentials
    timeout: float | None = None
    slurm: dict[str, Any] | None = None
    host: str = "127.0.0.1"
    tls: dict[str, str] | None = None
    in_process: bool = False

    def __post_init__(self) -> None:
        """Refuse a number of workers or a size of memory that makes no sense."""
        check_count("workers", self.workers, most=10_000)
        if self.slurm:
            given = f"cluster.slurm.memory {self.slurm['memory']!r}"
        elif self.memory_limit is not None:
            given = f"--memory-limit {self.memory_limit!r}"
        else:
            return
        if self.worker_memory() <= 0:
            raise InputError(f"{given} is no size. Write one such as 4GiB.")

    @property
    def address(self) -> str | None:
        """The address of the scheduler to join, from the options or else from the environment. None joins none."""
        if self.scheduler:
            return self.scheduler
        if self.slurm or self.in_process:
            return None
        return os.environ.get("DASK_SCHEDULER_ADDRESS")

    @property
    def cluster_requested(self) -> bool:
        """Whether the user asked for a cluster in any way, so that even a small job should run on one."""
        return bool(self.address or self.slurm or self.workers or self.memory_limit)

    def worker_count(self) -> int:
        """Return the number of workers or threads to start."""
        from dask.system import CPU_COUNT

        return self.workers or CPU_COUNT

    def worker_memory(self) -> int:
        """Return each worker's memory in bytes, or zero if the size that was given cannot be read.

        By default, the workers share this machine's memory. A cluster that is joined reports its own once it is
        reached, and until then each of its workers is taken to be as large as this machine.
        """
        from dask.utils import parse_bytes

        try:
            if self.slurm:
                return parse_bytes(self.slurm["memory"]) // self.slurm["cores"]
            if self.memory_limit is not None:
                return parse_bytes(self.memory_limit)
        except ValueError:
            return 0
        from distributed.system import MEMORY_LIMIT

        return MEMORY_LIMIT if self.address else MEMORY_LIMIT // self.worker_count()


def sample_rows(width: int, max_rows: int = SAMPLE_ROWS) -> int:
    """Return how many rows to sample from a table of this width, for fitting maps and for a race's first round."""
    return max(MIN_SAMPLE_ROWS, min(max_rows, MAX_SAMPLE_CELLS // max(width, 1)))


def index_memory(limit: int, reserved: int) -> int:
    """Return the bytes left for nearest-neighbour indexes in a worker with this limit, when some are `reserved`."""
    return max(MIN_INDEX_BYTES, int(limit * USABLE_MEMORY_SHARE) - IDLE_WORKER_BYTES - reserved)


def streaming_memory(schema: Schema) -> int:
    """Return the bytes that one batch takes in its several forms, while a worker streams through a table."""
    copies = 5
    bytes_per_cell = 8
    columns = schema.batch_width + 4  # with a few beside the features
    return copies * bytes_per_cell * batch_rows(schema.batch_width) * columns
