"""What a worker's memory goes to, and how many rows it can be asked to hold."""

from dshift.io.columns.schema import Schema
from dshift.io.table import batch_rows

MIB = 2**20
WORKER_BASE = 300 * MIB  # Python, Dask, Arrow and numba, idle
USABLE = 0.8  # of a worker's limit: Dask pauses it there
LEAST_INDEX = 24 * MIB
SAMPLE_ROWS, SAMPLE_CELLS = 10_000, 2**23


def sample_rows(width: int, most: int = SAMPLE_ROWS) -> int:
    """Of each table, for fitting maps and for the first round."""
    return max(2000, min(most, SAMPLE_CELLS // max(width, 1)))


def index_memory(limit: int, fixed: int) -> int:
    return max(LEAST_INDEX, int(limit * USABLE) - WORKER_BASE - fixed)


def streaming_memory(schema: Schema) -> int:
    """A batch in its several forms."""
    return 5 * 8 * batch_rows(schema.batch_width) * (schema.batch_width + 4)
