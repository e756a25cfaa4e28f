"""Reading a table's genes as sparse rows, and telling what their values are."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from dshift.errors import InputError
from dshift.io.columns.gene_names import genes_of
from dshift.io.table import Table, batch_rows
from dshift.kinds.cells.counts import SCALED, kind_of

GENE_ROWS = 2048  # that are held in all their genes at once
SEEN_ROWS = 256  # that tell counts from logs


def gene_batches(table: Table, span: tuple[int, int], size: int, columns: Sequence[str]) -> Iterator[Any]:
    """CSR matrices of `size` rows, which is a power of two, but for the last."""
    from scipy import sparse

    batches = table.sparse_batches(span, size, columns, [])
    if batches is not None:
        return (batch.numbers for batch in batches)
    step = min(size, batch_rows(len(columns)))
    dense = (sparse.csr_array(batch.numbers.astype(np.float32)) for batch in table.batches(*span, step, columns, []))
    return _joined(dense, size // step)


def _joined(pieces: Iterator[Any], count: int) -> Iterator[Any]:
    from scipy import sparse

    while some := list(itertools.islice(pieces, count)):
        yield sparse.vstack(some, "csr")


def values_of(table: Table) -> str:
    """Whether its genes hold counts, logs or scaled values. It is judged once, and travels with the table."""
    if table.gene_values is None:
        kinds = {values_of(part): part.name for part in getattr(table, "parts", ())}
        if len(kinds) > 1:
            held = ", and ".join(f"{name} holds {kind} values" for kind, name in kinds.items())
            raise InputError(f"{held}. Give the files of one table the same kind, with --layer if need be.")
        table.gene_values = next(iter(kinds)) if kinds else kind_of(first_cells(table))
    return table.gene_values


def first_cells(table: Table) -> Any:
    """The values in the first rows that are not zero."""
    columns = list(genes_of(table).values())
    return next(gene_batches(table, (0, min(table.rows, SEEN_ROWS)), SEEN_ROWS, columns)).data


def has_whole_counts(table: Table) -> bool:
    cells = first_cells(table)
    return bool(np.all((cells == np.rint(cells)) & (cells > 0) | ~np.isfinite(cells)))


def refuse_unlike_values(kind: str, owner: str, table: Table) -> None:
    """Counts can be logged to meet logs, but scaling cannot be undone."""
    if (kind == SCALED) != (values_of(table) == SCALED):
        scaled, other = (owner, table.name) if kind == SCALED else (table.name, owner)
        raise InputError(
            f"{scaled} holds scaled values, some below zero, and {other} does not. Give counts or logs in both. If "
            "those are kept in `raw` or a layer, name it with --layer."
        )
