"""Opening whatever the user names or passes as a `Table`, and opening it again later from a run's record of it.

The reader is chosen by an address's prefix, by a file's extension or first bytes, by what a folder holds, or by an
object's attributes. The readers of optional formats are reached through `registry`, and so are imported only if needed.
"""

import functools
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from dshift import registry
from dshift.data.files.location import Location
from dshift.data.files.redaction import redact_address
from dshift.data.tables.addresses import DATABASE_URL, DELTA_PREFIX, ICEBERG_PREFIX, find_delta_root, pinned_snapshot
from dshift.data.tables.arrow_types import is_text
from dshift.data.tables.csv_options import CsvOptions
from dshift.data.tables.csv_table import CsvTable
from dshift.data.tables.frames import (
    DaskFrameTable,
    FrameTable,
    class_has,
    coerce_to_frame,
    has_mixed_types,
    is_frame,
    to_arrow_column,
)
from dshift.data.tables.matrices import ArrowColumn, InMemoryOpener, MatrixTable, TableArrays, as_row_sliceable
from dshift.data.tables.numpy_files import open_numpy
from dshift.data.tables.parquet import ParquetTable
from dshift.data.tables.parts import PARQUET_EXTENSIONS, PICTURE_EXTENSION, find_parts, starts_as_parquet
from dshift.data.tables.stacked import StackedTable
from dshift.data.tables.table import Table
from dshift.errors import InputError, StorageError
from dshift.results.common import InputRecord

# These are refused by name, since any unknown file is otherwise read as CSV.
UNSUPPORTED_EXTENSIONS = (
    *("xls", "xlsx", "xlsm", "ods", "json", "jsonl", "ndjson", "pkl", "pickle", "feather", "arrow", "orc", "avro"),
    *("h5", "hdf5", "nc", "mat", "loom", "rds", "rdata", "sav", "dta", "sas7bdat"),
)
ZARR_METADATA_FILES = ("zarr.json", ".zgroup", ".zarray")
GIVEN_LABELS_COLUMN = "(label)"  # the column that holds labels which were passed beside the rows


def open_table(
    data: Any,
    role: str,
    csv: CsvOptions | None = None,
    label: str | None = None,
    layer: str | None = None,
    version: int | None = None,
    fingerprint: str | None = None,
) -> Table:
    """Open any supported input as a table.

    Args:
        data: A path, a URL, a frame, an array, an AnnData, or a pair of rows in memory and their labels. A `Table` is
            returned as it is.
        role: What the table is for, such as "source" or "target". Messages call data in memory by it.
        csv: How to read CSV files.
        label: The name of the label's column. Labels that come beside the rows are put under it.
        layer: The layer of an AnnData to read the genes from.
        version: The version of a Delta or Iceberg table to read, if not the latest.
        fingerprint: That which this version had when it was read before. It picks an Iceberg table's schema.
    """
    if isinstance(data, Table):
        return data
    if isinstance(data, str | os.PathLike | Location):
        required_label = label if role == "source" else None
        table = _open_managed_table(data, required_label, version, fingerprint)
        if table is None:
            location = Location.of(data)
            table = _open_stored(location, csv or CsvOptions(), layer, label)
            table.state_when_opened = (
                None if table.data_location else location.file_states()
            )  # a dataset is never changed in place
    else:
        rows, labels = data if isinstance(data, tuple) else (data, None)
        if labels is not None and isinstance(rows, str | os.PathLike):
            name = redact_address(os.fspath(rows))
            raise InputError(f"The labels of {name} must be one of its columns. Pass that column's name as `label`.")
        table = _open_in_memory(rows, labels, label or GIVEN_LABELS_COLUMN, f"the {role}", layer)
    if csv and csv.date_order:
        table.notation = replace(table.notation, date_order=csv.date_order)
        table.read_options = table.read_options or {"date_order": csv.date_order}
    return table


def open_tables(
    data: Any, role: str, csv: CsvOptions, label: str | None, ignored: Sequence[str], layer: str | None
) -> Table:
    """Open an input as `open_table` does, or stack a list of inputs into a table that knows where each row came from.

    Columns that are `ignored` need not be in every table of a list.
    """
    if not is_list_of_tables(data):
        return open_table(data, role, csv, label, layer)
    if len(data) == 1:
        return open_table(data[0], role, csv, label, layer)
    parts = [open_table(item, f"{role} {number}", csv, label, layer) for number, item in enumerate(data, 1)]
    return StackedTable(parts, ignored)


def is_list_of_tables(data: Any) -> bool:
    """Return whether this is a list of tables, and not a list of rows or any other single table."""

    def is_table(item: Any) -> bool:
        if isinstance(item, tuple):  # a pair of rows and labels, or else one row's values
            return not np.isscalar(item[0])
        return (
            isinstance(item, str | os.PathLike | Table)
            or getattr(item, "ndim", 0) == 2
            or is_frame(item)
            or _is_anndata(item)
        )

    return isinstance(data, list) and bool(data) and all(map(is_table, data))


def input_has_arrived(address: str) -> bool:
    """Return whether an awaited input is there: a file at this address, or any row if it names a managed table.

    A managed table is one that a database or a lakehouse keeps.
    """
    table = _open_managed_table(address, label=None, version=None, fingerprint=None)
    return bool(table.rows) if table else Location.of(address).exists()


def _open_managed_table(data: Any, label: str | None, version: int | None, fingerprint: str | None) -> Table | None:
    """Open a table that a database or a lakehouse keeps, or return None if the address names no such table.

    A database's table that lacks the `label` is refused before its rows are read.
    """
    address = data.url if isinstance(data, Location) else os.fspath(data)
    if DATABASE_URL.match(address):
        return pinned_snapshot(address, lambda: registry.database_table.DatabaseTable(address, label))
    if address.startswith(ICEBERG_PREFIX):
        return registry.iceberg.open_iceberg(address, version, fingerprint)
    location = Location.of(data if isinstance(data, Location) else address.removeprefix(DELTA_PREFIX))
    may_be_delta = "=" in location.name or location.is_folder()  # a partition need not have a folder
    found = find_delta_root(location) if may_be_delta else None
    if found:
        root, where = found
        return registry.delta.open_delta(root, where, str(location), version)
    if address.startswith(DELTA_PREFIX):
        raise InputError(f"{location} is no Delta table. Check the path.")
    return None


def _open_stored(location: Location, csv: CsvOptions, layer: str | None, label: str | None) -> Table:
    """Open a file or a folder with the reader that its name or its content calls for."""
    if not location.exists():
        raise InputError(f"{location} does not exist. Check the path.")
    extension = location.name.lower().rpartition(".")[2]
    if location.is_folder():
        is_zarr = extension == "zarr" or any((location / name).exists() for name in ZARR_METADATA_FILES)
        if not is_zarr:
            return _open_folder(location, csv, label)
        if _is_anndata_store(location):
            return registry.anndata_table.open_anndata(location, str(location), layer)
        from dshift.data.tables.datasets import open_zarr  # zarr is slow to import

        return open_zarr(location)
    if extension in ("parquet", "pq", "parq"):
        return ParquetTable(location)
    if extension in ("npy", "npz"):
        return MatrixTable(functools.partial(open_numpy, location), str(location), location)
    if extension == "h5ad":
        return registry.anndata_table.open_anndata(location, str(location), layer)
    if extension in ("sqlite", "sqlite3", "db", "duckdb"):
        scheme = "duckdb" if extension == "duckdb" else "sqlite"
        raise InputError(f"Name one table of that database, as in {scheme}:///{location}#orders.")
    if extension in UNSUPPORTED_EXTENSIONS:
        raise InputError(f"dshift does not read .{extension} files such as {location}. Export it as CSV or Parquet.")
    if extension != "csv" and starts_as_parquet(location):
        return ParquetTable(location)
    return CsvTable(location, csv)


def _open_folder(folder: Location, csv: CsvOptions, label: str | None) -> Table:
    """Open a folder of pictures, of Parquet files or of CSV files."""
    if not folder.name.lower().endswith(PARQUET_EXTENSIONS):
        files = list(folder.files())
        if any(PICTURE_EXTENSION.search(file.name) for file in files):
            pictures = registry.picture_folders.open_picture_folder(folder, files, label or "label")
            if pictures:
                return pictures
    parts = find_parts(folder)
    first = parts.files[0]
    if first.name.lower().endswith(PARQUET_EXTENSIONS) or starts_as_parquet(first):
        return ParquetTable(folder, parts=parts)
    return CsvTable(folder, csv, parts)


def _is_anndata_store(location: Location) -> bool:
    """Return whether a zarr store holds an AnnData."""
    return (location / "obs").exists() and (location / "var").exists()


def _is_anndata(data: Any) -> bool:
    """Return whether an object is an AnnData, without importing that library."""
    return class_has(data, "obsm")


def _open_in_memory(data: Any, labels: Any, label: str, name: str, layer: str | None) -> Table:
    """Wrap a Python object as a table called `name`, with any `labels` as one more column called `label`."""
    data = coerce_to_frame(data)
    added = {} if labels is None else {label: _label_column(labels)}
    if _is_anndata(data):
        return registry.anndata_table.open_anndata(data, name, layer, added)
    if class_has(data, "map_partitions"):  # a Dask frame
        if not added:
            return DaskFrameTable(data, name)
        data = data.compute()  # the labels are in memory, and only their order ties them to the rows
    if is_frame(data) or isinstance(data, dict):
        table: Table = FrameTable(data, name, added)
    else:
        matrix = as_row_sliceable(data if hasattr(data, "shape") else np.asarray(data))
        columns = {key: ArrowColumn(column) for key, column in added.items()}
        arrays = TableArrays(matrix, columns=columns, sparse=hasattr(matrix, "format"))
        table = MatrixTable(InMemoryOpener(arrays), name, None)
    if added and is_text(added[label].type) and has_mixed_types(np.ravel(labels)):
        table.mixed_type_columns |= {label}
    return table


def _label_column(labels: Any) -> pa.Array:
    """Convert labels to an Arrow array, and raise an `InputError` unless there is one for each row."""
    labels = np.asarray(labels)
    if labels.ndim == 0 or labels.size != len(labels):
        raise InputError(f"The labels must be a column's name, or one value for each row; not of shape {labels.shape}.")
    return to_arrow_column(labels.ravel())


def input_record(table: Table) -> InputRecord:
    """Return what a result keeps of an input: enough to open it again, and to tell whether it has changed."""
    record = InputRecord(
        name=table.name, fingerprint=table.fingerprint(), reading=table.read_options, url=table.address
    )
    if table.version is not None:
        record["version"] = table.version
    if table.unhashed_column:
        record["unread"] = table.unhashed_column
    if isinstance(table, StackedTable):
        record["parts"] = [input_record(part) for part in table.parts]
    return record


def has_fingerprint(table: Table, fingerprint: str) -> bool:
    """Return whether this is the table's fingerprint, today or in release 0.5."""
    return fingerprint in (table.fingerprint(), table.legacy_fingerprint())


def rerun_input_record(table: Table, recorded: dict[str, Any] | None) -> InputRecord:
    """Return the record of an input, for a job whose last result has this record of it, if any.

    An unchanged table keeps the fingerprint that release 0.5 gave it, so that the job stays finished. That fingerprint
    does not show a file that was replaced by one of the same name, so the recorded version is opened and compared.
    """
    record = input_record(table)
    legacy = table.legacy_fingerprint()
    if not (recorded and legacy and recorded.get("fingerprint") == legacy):
        return record
    try:
        recorded_tables = reopen_input(recorded, "")
    except InputError:
        return record
    fingerprints = [part["fingerprint"] for part in record.get("parts", [record])]
    is_unchanged = [each.fingerprint() for each in recorded_tables] == fingerprints
    return record.updated(fingerprint=legacy) if is_unchanged else record


def reopen_input(
    record: dict[str, Any], advice: str, label: str | None = None, layer: str | None = None
) -> list[Table]:
    """Open again the input that `input_record` described.

    Args:
        record: The description.
        advice: What the user should do if the input is not there as it was. It ends the error's message.
        label: The name of the label's column.
        layer: The layer of an AnnData to read the genes from.

    Returns:
        The tables that were stacked, or else the one table.

    Raises:
        InputError: If a table was in memory, is gone or has changed.
    """
    return [_reopen_part(part, advice, label, layer) for part in record.get("parts", [record])]


def _reopen_part(record: dict[str, Any], advice: str, label: str | None, layer: str | None) -> Table:
    """Open one recorded table again, and check that its fingerprint is the same."""
    url = record["url"]
    if not url:
        raise InputError(f"{record['name']} was in memory. {advice}")
    is_file = "version" not in record and not DATABASE_URL.match(url)
    if is_file and not Location.of(url).exists():
        raise InputError(f"{record['name']} is gone. {advice}")
    try:
        csv = CsvOptions(**(record["reading"] or {}))
        table = open_table(url, "", csv, label, layer, record.get("version"), record["fingerprint"])
        table = table.with_label_unhashed(record.get("unread"))
    except (StorageError, InputError) as error:
        if "version" not in record:
            raise
        raise InputError(
            f"Version {record['version']} of {record['name']} cannot be read ({error}). {advice}"
        ) from error
    if not has_fingerprint(table, record["fingerprint"]):
        raise InputError(f"{record['name']} has changed since the run. {advice}")
    return table
