"""Copying some of a user's rows into a run, so that they are later parsed exactly as the original table's were."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.data.features.profile import MAX_MAGNITUDE
from dshift.data.files.location import Location
from dshift.data.store import outputs
from dshift.data.tables.arrow_types import is_text, with_nulls
from dshift.data.tables.matrices import MatrixTable
from dshift.data.tables.notation import MISSING_MARKERS, Notation
from dshift.data.tables.parquet import ParquetTable
from dshift.data.tables.table import Batch, Table, batch_rows
from dshift.data.tables.views import SubsetTable
from dshift.options import REVIEW_WEIGHT
from dshift.runtime.executor import Executor
from dshift.settings import Settings

ROWS_FILE = "rows.parquet"
ROW_GROUP_ROWS = 8192
Json = dict[str, Any]


def role_columns(settings: Settings) -> list[str]:
    """Return the columns that describe a row and are no features, such as the label and the weight."""
    named = (settings.label, settings.domain, settings.time, settings.group, settings.weight)
    return [name for name in named if name]


def columns_to_copy(table: Table, known: Sequence[str], settings: Settings) -> list[str]:
    """Return the table's columns that have a role, and those `known` to the run that it was not told to ignore."""
    kept = set(map(table.find, known)) - set(map(table.find, settings.ignore))
    kept |= set(map(table.find, [*role_columns(settings), REVIEW_WEIGHT]))
    if table.partial_overlap:  # genes go by several names, and a cell's counts are scaled by all of them
        kept |= table.types.keys() - table.annotations
    return [name for name in (*table.types, *table.embeddings) if name in kept]


def write_copies(
    executor: Executor,
    tables: Mapping[Location, SubsetTable],
    label: str | None,
    scratch: Location,
    stem: str = "rows",
    numeric: Sequence[str] = (),
) -> list[Json]:
    """Copy each table into its folder under this name, and return for each the description that `open_copy` needs.

    In the `numeric` columns, a cell that is no finite number is copied as missing, since a source may have none.
    """
    matrices = {folder: table for folder, table in tables.items() if is_matrix(table)}
    for folder, table in matrices.items():
        copy_as_dataset(executor, table, folder / f"{stem}.zarr", label and table.find(label), scratch / folder.name)
    calls = {
        folder.name: partial(write_parquet_copy, table, folder / f"{stem}.parquet", numeric)
        for folder, table in tables.items()
        if folder not in matrices
    }
    executor.map("Keeping the rows", calls)
    return [
        {
            "name": table.name,
            "file": f"{stem}.zarr" if folder in matrices else f"{stem}.parquet",
            "typed": table.is_csv_text,
            "notation": asdict(table.notation),
            "annotations": sorted(table.annotations),
            "categorical": sorted(table.declared_categorical),
            "origins": list(map(str, table.origins)),
        }
        for folder, table in tables.items()
    ]


def copy_as_dataset(executor: Executor, table: Table, dataset: Location, label: str | None, work: Location) -> None:
    """Copy a seekable table into a zarr dataset, with its checkpoints in `work`, whose name the arrays take too."""
    from dshift.data.tables import datasets  # zarr is slow to import
    from dshift.pipeline.scan.copier import copy_table

    datasets.commit(dataset, copy_table(executor, table, dataset, label, {}, work.name, work))


def is_matrix(table: SubsetTable) -> bool:
    """Return whether the rows are of a matrix, which may be too wide for Parquet or have arrays that it cannot hold."""
    has_arrays = bool(table.embeddings.keys() - table.list_types.keys())
    return isinstance(table.underlying, MatrixTable) or table.partial_overlap or has_arrays


def write_parquet_copy(table: Table, file: Location, numeric: Sequence[str] = ()) -> None:
    """Write a table's rows to a Parquet file, in their stored types, and with only numbers in the `numeric` columns."""
    is_numeric = set(map(table.find, numeric))
    types = {name: table.stored_type(name) for name in (*table.types, *table.list_types)}
    if not table.is_csv_text:  # one bad cell has made such a column text
        types |= {name: pa.float64() for name in types if name in is_numeric and is_text(types[name])}
    schema = pa.schema(types.items())

    def copied(batch: Batch, name: str) -> pa.Array:
        cells = batch.others[table.stored_name(name)]
        if name not in is_numeric:
            return cells
        numbers, is_unreadable = table.notation.parse_numbers(cells)
        is_unreadable = is_unreadable | (np.abs(numbers) > np.float64(MAX_MAGNITUDE))
        if is_text(cells.type) and not is_text(types[name]):
            cells = pa.array(numbers, from_pandas=True)
        return with_nulls(cells, pa.array(is_unreadable)) if is_unreadable.any() else cells

    size = min(batch_rows(table.width(schema.names)), ROW_GROUP_ROWS)
    batches = table.batches(0, table.rows, size, [], list(map(table.stored_name, schema.names)))
    pieces = (pa.table([copied(batch, name) for name in schema.names], schema=schema) for batch in batches)
    outputs.write_tables(file, schema, pieces, table.rows)


def open_copy(folder: Location, description: Json) -> Table:
    """Open the copy in a folder."""
    file = folder / description["file"]
    if file.name.endswith(".zarr"):
        from dshift.data.tables.datasets import open_zarr  # zarr is slow to import

        table = open_zarr(file, description["name"])
    else:
        table = ParquetTable(file, description["name"])
    notation = description["notation"]
    own_markers = [marker for marker in notation["missing"] if marker not in MISSING_MARKERS]
    table.notation = Notation(**notation | {"missing": (*MISSING_MARKERS, *own_markers)})
    table.is_csv_text = description["typed"]
    table.annotations = frozenset(description["annotations"])
    table.declared_categorical |= frozenset(description.get("categorical", ()))
    table.copied_from = [Location.of(url) for url in description["origins"]]  # where pictures' paths start
    return table
