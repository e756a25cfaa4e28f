"""Reading back a sheet that `ask` wrote for cells. It has no genes, so its rows are looked up in the target."""

import numpy as np
import pyarrow as pa

from dshift.errors import InputError
from dshift.io.formats.matrices import Arrays, ArrowColumn, InMemory, MatrixTable
from dshift.io.table import ASKED, Table, batch_rows
from dshift.kinds.cells.anndata_table import KEY


def only_names_cells(labeled: Table) -> bool:
    return bool(labeled.find(ASKED) and labeled.find(KEY)) and not labeled.partial_overlap


def with_targets_rows(sheet: Table, target: Table | None, label: str) -> Table:
    """The target's rows that the sheet names, with the sheet's labels."""
    if target is None or not (key := target.key):
        raise InputError(f"{sheet.name} only names cells. Give the AnnData that it was asked of as --target.")
    names = {name: sheet.require(name, "which `ask` wrote") for name in (ASKED, key, label)}
    batches = list(sheet.batches(0, 2**32, batch_rows(len(names)), [], list(names.values())))
    if not batches:
        return sheet
    given = {name: pa.concat_arrays([batch.others[spelling] for batch in batches]) for name, spelling in names.items()}
    mismatch = InputError(f"The rows of {sheet.name} are not those of {target.name}. Give the --target that was asked.")
    positions = sheet.notation.numbers(given[ASKED])[0]
    if not ((positions >= 0) & (positions < target.rows)).all():
        raise mismatch

    genes = [name for name in target.types if name not in target.annotations]
    rows = Arrays(np.empty((len(positions), len(genes))), genes)
    rows.columns = {name: ArrowColumn(column) for name, column in given.items()}
    rows.embeddings = {name: np.empty((len(positions), width)) for name, width in target.embeddings.items()}
    size = batch_rows(len(genes))
    parts, offsets = np.divmod(positions.astype(np.int64), size)
    for part in np.unique(parts).tolist():
        span, here = (part * size, min((part + 1) * size, target.rows)), np.flatnonzero(parts == part)
        [batch] = target.batches(*span, size, genes, [key, *target.embeddings])
        if batch.others[key].take(offsets[here]).to_pylist() != given[key].take(here).to_pylist():
            raise mismatch
        rows.matrix[here] = batch.numbers[offsets[here]]
        for name, embedding in rows.embeddings.items():
            embedding[here] = batch.others[name][offsets[here]]
    table = MatrixTable(InMemory(rows), sheet.name, None)
    table.typed, table.notation, table.partial_overlap = sheet.typed, sheet.notation, True
    return table
