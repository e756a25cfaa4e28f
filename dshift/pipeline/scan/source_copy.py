"""A run's own copy of its source, from which `update` learns once the original is gone or has changed.

A small source is copied whole. Of a large one, a two-stage sample is kept: random rows from a few evenly spaced spans,
so that the cost does not grow with the source.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.data.files.location import Location
from dshift.data.store.runs import RunFolder
from dshift.data.tables.table import Table
from dshift.data.tables.views import PaddedTable, SubsetTable
from dshift.errors import InputError
from dshift.pipeline.scan.row_copies import columns_to_copy, open_copy, role_columns, write_copies
from dshift.runtime.executor import Executor
from dshift.settings import Settings, fingerprint_of

FORMAT = 1
RECORD_FILE = "source.json"
USUAL_BYTES = 2**24  # of the copy of a source that can be opened again, so that it adds little to a `select`
MAX_BYTES = 2**28  # of one that was in memory, or whose rows are so large that it would have under MIN_ROWS
MIN_ROWS = 10_000
MEASURED_ROWS = 16  # from which the size of a row is estimated
SAMPLED_SPANS = 16
SPAN_OVERSAMPLING = 4  # the spans hold so many times the rows that are drawn from them


class SourceCopy(NamedTuple):
    """The copy of a source.

    Attributes:
        tables: Each of its tables, under the name by which a ledger knows that table's rows.
        rows: The number of rows that the original had.
    """

    tables: dict[str, Table]
    rows: int


def source_table_names(fingerprints: Sequence[str]) -> list[str]:
    """Return the names by which a ledger knows the source's tables, given their fingerprints."""
    return [fingerprint_of(index, fingerprint) for index, fingerprint in enumerate(fingerprints)]


def keep_source(
    executor: Executor,
    folder: Location,
    tables: Mapping[str, Table],
    settings: Settings,
    is_in_memory: bool,
    work: Location,
) -> None:
    """Copy a source into a folder, unless that holds it already. Its record is written last.

    Args:
        executor: Runs the tasks.
        folder: The run's folder for the copy.
        tables: The source's seekable tables, by the names that `source_table_names` gives.
        settings: The run's settings. The columns that they ignore are left out.
        is_in_memory: Whether the source has no address to open it by.
        work: A folder for scratch files.
    """
    record = _read_record(folder)
    if record and record["of"] == list(tables):
        return
    if any(table.partial_overlap for table in tables.values()):  # a dense copy of counts is many times their size
        return
    columns = {
        name: columns_to_copy(table, [*table.types, *table.embeddings], settings) for name, table in tables.items()
    }
    rows = sum(table.rows for table in tables.values())
    row_bytes = max(_row_bytes(table, columns[name]) for name, table in tables.items())
    kept_rows = MAX_BYTES / row_bytes
    if not is_in_memory:
        kept_rows = min(kept_rows, max(MIN_ROWS, USUAL_BYTES / row_bytes))
    share = min(1.0, kept_rows / rows)

    subsets = {}
    for name, table in tables.items():
        copy_name = name if share == 1 else fingerprint_of(name, "sample")  # its rows have other positions
        subsets[folder / copy_name] = SubsetTable(table, columns[name], _sampled_rows(table.rows, share))
    descriptions = write_copies(executor, subsets, settings.label, work, stem="source")
    parts = [{"folder": part.name} | description for part, description in zip(subsets, descriptions, strict=True)]
    (folder / RECORD_FILE).write_json({"format": FORMAT, "of": list(tables), "rows": rows, "parts": parts})
    for replaced in record["parts"] if record else ():
        if folder / replaced["folder"] not in subsets:
            (folder / replaced["folder"]).remove()


def _row_bytes(table: Table, columns: Sequence[str]) -> float:
    """Estimate the size of a row in these columns. Each value counts as a double, plus any text or picture."""
    bulky = [name for name in columns if name in table.types and not table.holds_numbers(name)]
    size = 8.0 * table.width(columns)
    if bulky and table.rows:
        first = next(table.batches(0, min(table.rows, MEASURED_ROWS), MEASURED_ROWS, [], bulky))
        # The cells are copied first, since a slice would count its parent's buffers.
        size += sum(cells.take(np.arange(len(first))).nbytes for cells in first.others.values()) / len(first)
    return size


def _sampled_rows(rows: int, share: float) -> Array:
    """Return the sorted positions of a share of the rows, drawn at random from evenly spaced spans."""
    if share == 1 or not rows:
        return np.arange(rows)
    count = max(1, int(share * rows))
    span_rows = -(-min(rows, SPAN_OVERSAMPLING * count) // SAMPLED_SPANS)
    starts = np.linspace(0, rows - span_rows, SAMPLED_SPANS).astype(int)
    in_spans = np.unique(starts[:, None] + np.arange(span_rows))
    return np.sort(np.random.default_rng(0).choice(in_spans, min(count, len(in_spans)), replace=False))


def open_source_copy(folder: Location, settings: Settings) -> SourceCopy | None:
    """Open the copy in a folder, or return None if there is none."""
    record = _read_record(folder)
    if record is None:
        return None
    tables = {part["folder"]: open_copy(folder / part["folder"], part) for part in record["parts"]}
    return SourceCopy({name: with_named_columns(table, settings) for name, table in tables.items()}, record["rows"])


def with_named_columns(table: Table, settings: Settings) -> Table:
    """Return the table with missing values for each column that the settings name and it lacks, as an ignored one."""
    absent = [name for name in (*settings.ignore, *role_columns(settings)) if not table.find(name)]
    return PaddedTable(table, dict.fromkeys(absent)) if absent else table


def _read_record(folder: Location) -> dict[str, Any] | None:
    """Read the record of the copy in a folder, if there is one, and refuse one of a later format."""
    file = folder / RECORD_FILE
    if not file.exists():
        return None
    record = file.read_json()
    if record["format"] > FORMAT:
        raise InputError(f"{file} has format {record['format']}; this dshift reads {FORMAT}. Upgrade dshift.")
    return record


def remove_unused_copies(run: RunFolder, result: Mapping[str, Any]) -> None:
    """Remove the copies of sources from which neither the model in force nor an earlier one descends."""
    in_use = run.base_fingerprints(result)
    unfinished = {folder.name for folder in run.unfinished_work()}
    for folder in (run.location / "sources").children():
        if folder.name not in in_use | unfinished:
            folder.remove()
