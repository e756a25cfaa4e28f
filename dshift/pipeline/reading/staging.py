"""Putting a table where every worker can read any range of it."""

from functools import partial

from dshift.io.formats.frames import FrameTable
from dshift.io.formats.joined import StackedTable
from dshift.io.formats.matrices import MatrixTable
from dshift.io.formats.sparse_copy import sparse_copy
from dshift.io.location import Location
from dshift.io.table import Table
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.executor import Executor, executor_on
from dshift.pipeline.execution.threads import Threads


def staged(executor: Executor, table: Table, folder: Location) -> Table:
    copy = _seekable(executor, table, folder)
    copy.copied_from = table.origins
    return copy


def _seekable(executor: Executor, table: Table, folder: Location) -> Table:
    if isinstance(table, StackedTable):
        return table.with_parts([staged(executor, part, folder / f"part{i}") for i, part in enumerate(table.parts)])
    if not table.seekable:
        return (
            executor.one(f"Reading {table.name}", partial(table.stage, folder))
            if table.location
            else table.stage(folder)
        )
    if table.location or not executor.backend.remote:
        return table
    if isinstance(table, FrameTable) and table.holds_blobs:
        return table.as_parquet(folder / "rows.parquet")
    if isinstance(table, MatrixTable) and table.sparse:
        return sparse_copy(table, folder)
    from dshift.io.storage import dataset  # zarr is slow to import
    from dshift.pipeline.reading.copying import copy_table

    if dataset.read_manifest(folder) is None:
        with executor_on(Threads(ClusterOptions())) as here:
            dataset.commit(folder, copy_table(here, table, folder, None, {}, "data", folder / "work"))
    copy = dataset.open_zarr(folder, table.name)
    for unstored in ("categories", "mixed", "notices", "layer", "gene_values"):
        setattr(copy, unstored, getattr(table, unstored))
    return copy
