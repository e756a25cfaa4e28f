"""Copies of a user's rows in a run, which read as the table that they came from did."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import pyarrow as pa

from dshift.io.formats.matrices import MatrixTable
from dshift.io.formats.parquet import ParquetTable
from dshift.io.formats.picked import PickedTable
from dshift.io.location import Location
from dshift.io.storage import outputs
from dshift.io.storage.ledger import ROWS
from dshift.io.table import Table, batch_rows
from dshift.io.values import Notation
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.settings import Settings

DATASET = "rows.zarr"
Record = dict[str, Any]


def columns_to_keep(table: Table, known: Sequence[str], settings: Settings) -> list[str]:
    """Those that the run knows, but none that it was told to ignore."""
    needed = filter(None, (settings.label, settings.domain, settings.time, settings.weight))
    kept = (set(map(table.find, known)) - set(map(table.find, settings.ignore))) | set(map(table.find, needed))
    if table.partial_overlap:  # genes go by several names, and a cell's counts are scaled by all of them
        kept |= table.types.keys() - table.annotations
    return [name for name in (*table.types, *table.embeddings) if name in kept]


def write(
    executor: Executor, tables: Mapping[Location, PickedTable], label: str | None, scratch: Location
) -> list[Record]:
    """Copy each table into its folder. Returns what `opened` needs to know of each."""
    matrices = {folder: table for folder, table in tables.items() if isinstance(table.whole, MatrixTable)}
    for folder, table in matrices.items():
        from dshift.io.storage import dataset  # zarr is slow to import
        from dshift.pipeline.reading.copying import copy_table

        place, work = folder / DATASET, scratch / folder.name
        dataset.commit(place, copy_table(executor, table, place, label and table.find(label), {}, folder.name, work))
    frames = {folder: table for folder, table in tables.items() if folder not in matrices}
    executor.map("Keeping the rows", {folder.name: partial(_copy, frames[folder], folder / ROWS) for folder in frames})
    return [
        {
            "name": table.name,
            "file": DATASET if folder in matrices else ROWS,
            "typed": table.typed,
            "notation": asdict(table.notation),
            "annotations": sorted(table.annotations),
            "origins": list(map(str, table.origins)),
        }
        for folder, table in tables.items()
    ]


def _copy(table: Table, file: Location) -> None:
    schema = pa.schema((name, table.stored_type(name)) for name in (*table.types, *table.lists))
    names = list(map(table.as_stored, schema.names))
    batches = table.batches(0, table.rows, min(batch_rows(table.width(schema.names)), 8192), [], names)
    pieces = (pa.table([batch.others[name] for name in names], schema=schema) for batch in batches)
    outputs.write_tables(file, schema, pieces, table.rows)


def opened(folder: Location, record: Record) -> Table:
    if record["file"] == DATASET:
        from dshift.io.storage.dataset import open_zarr  # zarr is slow to import

        table = open_zarr(folder / DATASET, record["name"])
    else:
        table = ParquetTable(folder / ROWS, record["name"])
    spelling = record["notation"]
    table.notation = Notation(spelling["decimal"], spelling["thousands"], tuple(spelling["missing"]))
    table.typed, table.annotations = record["typed"], frozenset(record["annotations"])
    table.copied_from = [Location.of(url) for url in record["origins"]]  # where pictures' paths start
    return table
