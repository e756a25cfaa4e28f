"""Hashing the rows of a partition of predictions, whatever files and order a compaction has put them in.

Each cell is hashed together with its row's position in the batch, and a column's hashes are summed. The sum does not
depend on the order of the rows, but changes if one is added, removed or edited.
"""

import hashlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from dshift.arrays import Array, hash_integers
from dshift.data.tables.cell_hashes import cell_hashes
from dshift.data.tables.table import Table, batch_rows

HASH_STREAM = 32  # the purpose of a seeded random stream. Stored hashes depend on this number


def hash_rows(table: Table, columns: Sequence[str], position_column: str) -> str:
    """Return a hash of these columns of a table, of which it may lack some, that does not depend on the rows' order."""
    names = [name for name in columns if name in table.types or name in table.embeddings]
    stored_names = [table.stored_name(name) for name in names]
    sums = np.zeros(len(names), np.uint64)
    for batch in table.batches(0, table.rows, batch_rows(table.width(names)), [], [*stored_names, position_column]):
        positions = batch.others[position_column].fill_null(-1).to_numpy()
        position_hashes = hash_integers(positions, 0, HASH_STREAM)
        sums += np.array([_sum_of_hashes(batch.others[name], position_hashes) for name in stored_names], np.uint64)
    return hashlib.sha256(repr((table.rows, names, sums.tolist())).encode()).hexdigest()


def _sum_of_hashes(cells: pa.Array, position_hashes: Array) -> np.uint64:
    """Return the sum of the hashes of the cells that are not missing, each mixed with that of its position."""
    is_present = cells.is_valid().to_numpy(zero_copy_only=False)
    mixed = cell_hashes(cells.drop_null()) + position_hashes[is_present]
    return hash_integers(mixed, 0, HASH_STREAM).sum()
