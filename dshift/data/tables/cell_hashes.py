"""Hashing each cell of a column by its exact value, the same in any process and however the column is cut up."""

import numpy as np
import pyarrow as pa

from dshift.arrays import Array, hash_integers
from dshift.data.tables.arrow_types import LogicalType, as_floats, logical_type, stringify
from dshift.data.tables.normalization import as_utc_timestamps
from dshift.methods.duplicate_detection import content_hashes

HASH_STREAM = 33  # the purpose of a seeded random stream. Stored hashes depend on this number


def cell_hashes(cells: pa.Array | Array) -> Array:
    """Return a 64-bit hash of each cell, which is zero for a missing one. An embedding's cells are a matrix's rows."""
    if isinstance(cells, np.ndarray):
        return content_hashes(cells)
    meaning = logical_type(cells.type)
    if meaning == LogicalType.TIME:
        cells = as_utc_timestamps(cells).cast(pa.int64())
    if pa.types.is_integer(cells.type):
        hashes = hash_integers(cells.fill_null(0).to_numpy(), 0, HASH_STREAM)
    elif pa.types.is_boolean(cells.type) or pa.types.is_floating(cells.type):
        hashes = content_hashes(as_floats(cells)[:, None])
    else:
        texts = cells if meaning in (LogicalType.TEXT, LogicalType.BYTES) else stringify(cells.to_pylist())
        encoded = texts.dictionary_encode()
        distinct = content_hashes(encoded.dictionary.to_numpy(zero_copy_only=False).astype(object)[:, None])
        hashes = np.append(distinct, np.uint64(0))[encoded.indices.fill_null(-1).to_numpy()]
    return np.where(cells.is_valid().to_numpy(zero_copy_only=False), hashes, np.uint64(0))
