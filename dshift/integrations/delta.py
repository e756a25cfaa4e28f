"""Opening a Delta Lake table. The `deltalake` package reads its transaction log, and lake.py reads its files."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from dshift.arrays import Array
from dshift.data.files.location import Location
from dshift.data.files.redaction import redacting_errors
from dshift.data.tables.addresses import RowFilter, pinned_snapshot
from dshift.errors import InputError, StorageError, require_extra
from dshift.integrations.lake import DataFile, LakeTable

PHYSICAL_NAME = b"delta.columnMapping.physicalName"  # in a column's metadata: its name in the files


@contextlib.contextmanager
def delta_errors(root: Location, action: str) -> Iterator[None]:
    """Turn the library's errors into an `InputError` if trying again is useless, and else into a `StorageError`.

    Args:
        root: The table's folder.
        action: "read" or "write", for the message.
    """
    require_extra("delta", "deltalake", f"The Delta table {root}")
    from deltalake import exceptions

    permanent = (exceptions.DeltaProtocolError, exceptions.SchemaMismatchError, exceptions.TableNotFoundError)
    with redacting_errors():
        try:
            yield
        except (exceptions.DeltaError, exceptions.SchemaMismatchError, OSError) as error:
            one_line = " ".join(str(error).split())
            error_class = InputError if isinstance(error, permanent) else StorageError
            raise error_class(f"Cannot {action} the Delta table {root}: {one_line}") from error


def storage_options() -> dict[str, str]:
    """Return the library's options. It reads the same variables as s3fs, but must be allowed an endpoint of HTTP."""
    lacks_tls = os.environ.get("AWS_ENDPOINT_URL", "").startswith("http://")
    return {"allow_http": "true"} if lacks_tls else {}


def read_log(root: Location, version: int | None = None) -> Any:
    """Read the table's transaction log up to a version, by default the latest, as a `deltalake.DeltaTable`."""
    with delta_errors(root, "read"):
        from deltalake import DeltaTable

        return DeltaTable(root.url, version, storage_options())


def open_delta(root: Location, where: RowFilter, name: str, version: int | None = None) -> LakeTable:
    """Open a Delta table.

    Args:
        root: The table's folder.
        where: The value that each of some columns must have, for a row to be read.
        name: Its address, by which messages call it too.
        version: By default it is the latest, or the one at which the running job first opened this table.
    """
    log = pinned_snapshot(root.url, lambda: read_log(root)) if version is None else read_log(root, version)
    return table_from_log(log, root, where, name)


def table_from_log(log: Any, root: Location, where: RowFilter, name: str) -> LakeTable:
    """Return the version of the table that a log describes, with its oldest files first."""
    with delta_errors(root, "read"):
        schema = pa.schema(log.schema().to_arrow())
        add_actions = pa.table(log.get_add_actions(flatten=False))  # a row for each data file
        has_deletion_vectors = "deletionVectors" in (log.protocol().reader_features or ())
        deletion_vectors = pa.table(log.deletion_vectors()) if has_deletion_vectors and len(add_actions) else None
    deleted_rows = _deleted_rows(deletion_vectors, log.table_uri, root) if deletion_vectors else {}
    if len(add_actions):
        add_actions = add_actions.sort_by([("modification_time", "ascending"), ("path", "ascending")])

    is_partitioned = "partition" in add_actions.column_names
    files = []
    for row in range(len(add_actions)):
        path = add_actions["path"][row].as_py()
        location = _file_location(path, log.table_uri, root)
        partition_values = dict(add_actions["partition"][row].items()) if is_partitioned else {}
        file = DataFile(location, partition_values, revision=add_actions["modification_time"][row].as_py())
        if location in deleted_rows:
            file = file.without_rows(deleted_rows.pop(location))
        files.append(file)
    if deleted_rows:  # to go on would be to read those rows as if they were live
        unlisted = next(iter(deleted_rows))
        raise InputError(f"{name} has a deletion vector for {unlisted}, which is none of its files. Compact the table.")

    physical_names = {
        column.name: column.metadata[PHYSICAL_NAME].decode()
        for column in schema
        if PHYSICAL_NAME in (column.metadata or {})
    }
    return LakeTable(name, root, root, log.version(), schema, files, where, physical_names)


def _file_location(uri: str, table_uri: str, root: Location) -> Location:
    """Return the location of a data file, from a URI that is absolute or is relative to the table.

    The library resolves links in the table's own URI. So a file within the table is put under `root`, to have the same
    location in either form.
    """
    path = unquote(uri).removeprefix(unquote(table_uri).rstrip("/") + "/")
    return Location.of(path) if "://" in path else root / path


def _deleted_rows(deletion_vectors: pa.Table, table_uri: str, root: Location) -> dict[Location, Array]:
    """Return a mask of the deleted rows of each file, from the library's table of URIs and of kept rows."""
    masks = {}
    for uri, is_kept in zip(*deletion_vectors.columns, strict=True):
        masks[_file_location(uri.as_py(), table_uri, root)] = ~is_kept.values.to_numpy(zero_copy_only=False)
    return masks
