"""A hash of a table's rows that depends on neither their order, nor their files, nor the columns that are not read.

A fingerprint of bytes changes when a database moves a row or a lakehouse compacts a file. This multiset hash does not:
it is the sum of the rows' hashes. It takes a pass over the rows, so it is compared only once the bytes differ.
"""

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array, hash_integers
from dshift.data.features.rows import partition_spans
from dshift.data.files.location import Location
from dshift.data.tables.cell_hashes import cell_hashes
from dshift.data.tables.table import Table, batch_rows
from dshift.methods.duplicate_detection import content_hashes
from dshift.pipeline.scan.staging import stage_table
from dshift.results.common import ContentHash
from dshift.runtime.executor import Executor, open_executor
from dshift.runtime.workers import ClusterOptions
from dshift.settings import fingerprint_of

HASH_STREAM = 31


def hash_content(executor: Executor, table: Table, columns: Sequence[str]) -> ContentHash | None:
    """Hash these columns of a seekable table, of which it may lack some. Single-cell counts are not hashed."""
    if table.partial_overlap:  # genes go by several names, and their files are not rewritten behind the user's back
        return None
    wanted = sorted(set(columns))
    present = {name: spelling for name in wanted if (spelling := table.find(name))}
    present = {name: spelling for name, spelling in present.items() if spelling not in table.absent_columns}
    names = list(dict.fromkeys(present.values()))
    spans = partition_spans(table.rows, table.width(names))
    sums = executor.map("Hashing the rows", {span: partial(_sum_hashes, table, span, names) for span in spans})
    unordered, ordered = np.sum(np.array(sums, np.uint64).reshape(-1, 2), axis=0).tolist()
    return ContentHash(
        columns=wanted,
        rows=fingerprint_of(list(present), table.rows, unordered),
        order=fingerprint_of(ordered),
    )


def hash_content_here(table: Table, columns: Sequence[str]) -> ContentHash | None:
    """Hash these columns of any table, on this process's threads."""
    with tempfile.TemporaryDirectory() as scratch, open_executor(ClusterOptions(in_process=True), 0) as executor:
        return hash_content(executor, stage_table(executor, table, Location.of(scratch)), columns)


def has_content(table: Table, recorded: Mapping[str, Any] | None, in_order: bool = False) -> bool:
    """Return whether a table still has the rows whose hash was recorded, and if asked, in the same order."""
    found = hash_content_here(table, recorded["columns"]) if recorded else None
    if not (recorded and found):
        return False
    return found.rows == recorded["rows"] and (not in_order or found.order == recorded["order"])


def _sum_hashes(table: Table, span: tuple[int, int], names: Sequence[str]) -> Array:
    """Return the sum of the hashes of a span's rows, and the same of hashes that depend on the rows' positions too."""
    floats = [name for name in names if name in table.types and pa.types.is_floating(table.types[name])]
    others = sorted(set(names) - set(floats))
    sums = np.zeros(2, np.uint64)
    for batch in table.batches(*span, batch_rows(table.width(names)), floats, others):
        hashes = content_hashes(batch.numbers)
        for name in others:
            hashes = hash_integers(hashes + cell_hashes(batch.others[name]), 0, HASH_STREAM)
        positions = np.arange(batch.start, batch.start + len(batch), dtype=np.uint64)
        with_positions = hash_integers(hashes + positions, 0, HASH_STREAM)
        sums += np.array([hashes.sum(), with_positions.sum()], np.uint64)
    return sums
