"""Opening an Iceberg table. PyIceberg finds it by its own settings and plans the scan, and lake.py reads its files."""

import contextlib
import copy
import datetime
import importlib
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import numpy as np
import pyarrow as pa

from dshift.data.files.location import Location
from dshift.data.files.redaction import redacting_errors
from dshift.data.files.urls import parse_address
from dshift.data.tables.addresses import ICEBERG_PREFIX, RowFilter, pinned_snapshot, split_partition
from dshift.data.tables.inputs import has_fingerprint
from dshift.errors import DshiftError, InputError, StorageError, require_extra
from dshift.integrations.lake import DataFile, LakeTable, parse_filter


@dataclass(frozen=True)
class CatalogFile(Location):
    """A remote file, which is read with the credentials that the catalog gave."""

    io: Any = field(compare=False, repr=False)  # PyIceberg's `FileIO`, which holds them

    def open(self, read_ahead: bool = True) -> IO[bytes]:
        """Open the file for reading. PyIceberg decides how far it reads ahead."""
        return self.io.new_input(self.secret_url).open()

    def exists(self) -> bool:
        """Return whether the file is there."""
        return self.io.new_input(self.secret_url).exists()


@contextlib.contextmanager
def _iceberg_errors(address: str) -> Iterator[None]:
    """Turn the library's errors into a `StorageError` if they may be transient, and else into an `InputError`."""
    from pyiceberg import exceptions

    transient = (OSError, exceptions.ServerError, exceptions.ServiceUnavailableError)
    try:
        yield
    except DshiftError:
        raise
    except Exception as error:
        message = f"Cannot open {address}: {str(error).rstrip('.')}."
        if isinstance(error, transient) or type(error).__name__ == "OperationalError":  # of an SQL catalog
            raise StorageError(message) from error
        raise InputError(f"{message} Check its name, and the catalog's settings in .pyiceberg.yaml.") from error


def open_iceberg(address: str, snapshot: int | None = None, fingerprint: str | None = None) -> LakeTable:
    """Open an Iceberg table.

    Args:
        address: As iceberg:CATALOG.NAMESPACE.TABLE, which may be followed by the values of a partition.
        snapshot: Its id. By default it is the latest, or the one at which the running job first opened this table.
        fingerprint: That which the table had when this snapshot was read before. A change of schema makes no snapshot,
            so this is what tells which schema it was read under.
    """
    parsed = parse_address(address)
    if parsed.credentials:
        raise InputError(f"{parsed.public} takes no credentials. Put them in .pyiceberg.yaml.")
    require_extra("iceberg", "pyiceberg", address)
    name, where = split_partition(address.removeprefix(ICEBERG_PREFIX))
    if name.count(".") < 2:
        raise InputError(f"{address} must be written as iceberg:CATALOG.NAMESPACE.TABLE.")
    from pyiceberg.catalog import load_catalog

    catalog, _, identifier = name.partition(".")
    with redacting_errors(), _iceberg_errors(address):
        table = pinned_snapshot(ICEBERG_PREFIX + name, lambda: load_catalog(catalog).load_table(identifier))
        if snapshot is None:
            return _read_snapshot(table, None, where, address)
        schema_ids = _schema_ids(table, snapshot)
        for schema_id in schema_ids:
            with contextlib.suppress(InputError):  # this schema may lack a column of the filter
                candidate = _read_snapshot(_with_schema(table, schema_id), snapshot, where, address)
                if fingerprint and has_fingerprint(candidate, fingerprint):
                    return candidate
        return _read_snapshot(_with_schema(table, schema_ids[0]), snapshot, where, address)


def _schema_ids(table: Any, snapshot_id: int) -> list[int]:
    """Return the ids of the table's schemas: that with which a snapshot was written, then later ones, then the rest."""
    snapshot = table.snapshot_by_id(snapshot_id)
    if snapshot is None:
        raise InputError("Its snapshot has expired.")
    written_with = snapshot.schema_id or 0
    return sorted(table.schemas(), key=lambda schema_id: (schema_id < written_with, schema_id))


def _with_schema(table: Any, schema_id: int) -> Any:
    """Return a view of the table in which this schema is the current one, by which PyIceberg binds a filter's names."""
    view = copy.copy(table)
    view.metadata = table.metadata.model_copy(update={"current_schema_id": schema_id})
    return view


def _read_snapshot(table: Any, snapshot_id: int | None, where: RowFilter, address: str) -> LakeTable:
    """Return a snapshot, by default the latest, under the table's current schema."""
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    schema = schema_to_pyarrow(table.schema(), include_field_ids=False)
    scan = table.scan(snapshot_id=snapshot_id)
    for column, value in parse_filter(where, schema, address).items():
        scan = scan.filter(_row_filter(column, value.as_py(), schema.field(column).type))
    files = [_data_file(table, task, schema, entry.snapshot_id) for task, entry in _plan_oldest_first(table, scan)]

    root = _location(table, table.location().rstrip("/"))
    location = root if root.is_local else _location(table, table.metadata_location)
    snapshot = scan.snapshot()
    version = snapshot.snapshot_id if snapshot else None
    field_ids = {column.name: column.field_id for column in table.schema().fields}
    return LakeTable(address, location, root, version, schema, files, where, field_ids)


def _row_filter(column: str, value: Any, column_type: pa.DataType) -> Any:
    """Return the expression by which Iceberg prunes the files without this value. For timestamps it is a whole day."""
    # Imported so that mypy does not see it: its annotations do not match its constructors.
    expressions: Any = importlib.import_module("pyiceberg.expressions")
    if not pa.types.is_timestamp(column_type):
        return expressions.EqualTo(column, value)
    start = datetime.datetime.combine(value, datetime.time(), datetime.UTC if column_type.tz else None)
    end = start + datetime.timedelta(days=1)
    return expressions.And(
        expressions.GreaterThanOrEqual(column, start.isoformat()), expressions.LessThan(column, end.isoformat())
    )


def _plan_oldest_first(table: Any, scan: Any) -> list[tuple[Any, Any]]:
    """Return the scan's task and the manifest's entry for each file, oldest first, so that appended rows come last."""
    tasks = sorted(scan.plan_files(), key=lambda task: task.file.file_path)
    if not tasks:
        return []
    entries = {}
    for manifest in scan.snapshot().manifests(table.io):
        for entry in manifest.fetch_manifest_entry(table.io):
            entries[entry.data_file.file_path] = entry
    tasks.sort(key=lambda task: entries[task.file.file_path].sequence_number or 0)
    return [(task, entries[task.file.file_path]) for task in tasks]


def _location(table: Any, url: str) -> Location:
    """Return the location of a URL in the table's metadata. A remote one is read with the catalog's credentials."""
    is_short_file_url = url.startswith("file:/") and "://" not in url
    location = Location.of(url.removeprefix("file:") if is_short_file_url else url)
    return location if location.is_local else CatalogFile(location.url, table.io, credentials=location.credentials)


def _data_file(table: Any, task: Any, schema: pa.Schema, added_by: int) -> DataFile:
    """Return the file that a scan's task reads, and that this snapshot added, without its deleted rows."""
    from pyiceberg.io.pyarrow import _read_all_delete_files

    path = task.file.file_path
    if task.file.file_format != "PARQUET":
        raise InputError(f"{path} is not Parquet. Rewrite the table's files as Parquet.")
    file = DataFile(_location(table, path), _partition_values(table, task, schema), revision=added_by)
    if task.delete_files:
        for positions in _read_all_delete_files(table.io, [task]).get(path, ()):
            is_deleted = np.bincount(positions.to_numpy().astype(np.int64)) > 0
            file = file.without_rows(is_deleted)
    return file


def _partition_values(table: Any, task: Any, schema: pa.Schema) -> dict[str, pa.Scalar]:
    """Return the value of each column that a task's file is partitioned by as it is, and not by its day or bucket."""
    from pyiceberg.transforms import IdentityTransform

    values = {}
    for index, partition_field in enumerate(table.specs()[task.file.spec_id].fields):
        if isinstance(partition_field.transform, IdentityTransform):
            name = table.schema().find_column_name(partition_field.source_id)
            if name in schema.names:
                values[name] = pa.scalar(task.file.partition[index], schema.field(name).type)
    return values
