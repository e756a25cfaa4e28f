"""Opening an Iceberg table. PyIceberg finds it by its own settings and plans the scan, and lake.py reads its files."""

import contextlib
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
from dshift.data.tables.addresses import ICEBERG_PREFIX, pinned_snapshot, split_partition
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


def open_iceberg(address: str, snapshot: int | None = None) -> LakeTable:
    """Open an Iceberg table.

    Args:
        address: As iceberg:CATALOG.NAMESPACE.TABLE, which may be followed by the values of a partition.
        snapshot: Its id. By default it is the latest, or the one at which the running job first opened this table.
    """
    parsed = parse_address(address)
    if parsed.credentials:
        raise InputError(f"{parsed.public} takes no credentials. Put them in .pyiceberg.yaml.")
    require_extra("iceberg", "pyiceberg", address)
    name, where = split_partition(address.removeprefix(ICEBERG_PREFIX))
    if name.count(".") < 2:
        raise InputError(f"{address} must be written as iceberg:CATALOG.NAMESPACE.TABLE.")
    from pyiceberg.catalog import load_catalog
    from pyiceberg.io.pyarrow import schema_to_pyarrow

    catalog, _, identifier = name.partition(".")
    with redacting_errors(), _iceberg_errors(address):
        table = pinned_snapshot(ICEBERG_PREFIX + name, lambda: load_catalog(catalog).load_table(identifier))
        scan = table.scan(snapshot_id=snapshot)
        schema = schema_to_pyarrow(scan.projection(), include_field_ids=False)
        for column, value in parse_filter(where, schema, address).items():
            scan = scan.filter(_row_filter(column, value.as_py(), schema.field(column).type))
        files = [_data_file(table, task, schema) for task in _plan_oldest_first(table, scan)]

        location = _location(table, table.location())
        if not location.is_local:
            location = _location(table, table.metadata_location)
        scanned_snapshot = scan.snapshot()
        version = scanned_snapshot.snapshot_id if scanned_snapshot else None
        field_ids = {column.name: column.field_id for column in scan.projection().fields}
        return LakeTable(address, location, version, schema, files, where, field_ids)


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


def _plan_oldest_first(table: Any, scan: Any) -> list[Any]:
    """Return the scan's task for each file, in the order of their commits, so that appended rows come last."""
    tasks = sorted(scan.plan_files(), key=lambda task: task.file.file_path)
    if len(tasks) < 2:
        return tasks
    sequence_numbers = {}
    for manifest in scan.snapshot().manifests(table.io):
        for entry in manifest.fetch_manifest_entry(table.io):
            sequence_numbers[entry.data_file.file_path] = entry.sequence_number or 0
    return sorted(tasks, key=lambda task: sequence_numbers[task.file.file_path])


def _location(table: Any, url: str) -> Location:
    """Return the location of a URL in the table's metadata. A remote one is read with the catalog's credentials."""
    is_short_file_url = url.startswith("file:/") and "://" not in url
    location = Location.of(url.removeprefix("file:") if is_short_file_url else url)
    return location if location.is_local else CatalogFile(location.url, table.io, credentials=location.credentials)


def _data_file(table: Any, task: Any, schema: pa.Schema) -> DataFile:
    """Return the file that a scan's task reads, without the rows that its positional delete files list."""
    from pyiceberg.io.pyarrow import _read_all_delete_files

    path = task.file.file_path
    if task.file.file_format != "PARQUET":
        raise InputError(f"{path} is not Parquet. Rewrite the table's files as Parquet.")
    file = DataFile(_location(table, path), _partition_values(table, task, schema))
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
