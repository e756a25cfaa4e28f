"""A database's table or view as a `Table`.

A query has no fixed order, and its rows may change at any time. So it is run once, and its rows are kept as Parquet in
a temporary file. That file has no name, and so is never left behind, even if the process is killed.
"""

import copy
import hashlib
import shutil
import tempfile
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dshift.data.files.location import Location
from dshift.data.files.redaction import redacting_errors
from dshift.data.tables.addresses import split_partition
from dshift.data.tables.arrow_batches import batches_in_range, rebatch, set_column_types
from dshift.data.tables.arrow_types import LogicalType, logical_type, plain_type, to_plain
from dshift.data.tables.parquet import SNIFFED_LIST_ROWS, ParquetTable
from dshift.data.tables.table import AS_STORED_SUFFIX, BATCH_ROWS, Batch, Table, require_distinct_names
from dshift.errors import StorageError
from dshift.integrations import database_urls, databases

READERS = {"sqlite": databases.read_sqlite, "duckdb": databases.read_duckdb, "postgresql": databases.read_postgresql}


class DatabaseTable(Table):
    """A snapshot of a database's table, which is taken when it is opened.

    Args:
        address: The database's URL, then "#" and the table.
        label: A column that it must have. If it lacks that, the error comes before any row is read.
    """

    is_live = True
    seekable = False  # no worker can see the file

    def __init__(self, address: str, label: str | None = None) -> None:
        parsed = database_urls.parse_address(address)
        self.name = parsed.public_name
        self.copied_from = None if parsed.system == "postgresql" else [Location(parsed.database)]
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - it lives as long as this
        self._lock = threading.Lock()  # readers share the file's position

        table_name, where = split_partition(parsed.table)
        database = database_urls.connection_url(parsed) if parsed.system == "postgresql" else parsed.database
        reader = READERS[parsed.system](database, table_name, where, self.name)
        with redacting_errors(parsed.credentials), reader as stream:
            names = require_distinct_names(stream.schema.names, self.name)
            self.types = dict(zip(names, map(plain_type, stream.schema.types), strict=True))
            self.embeddings = {}
            if label:
                self.require(label, "the label")
            schema = pa.schema(self.types)
            self._write_snapshot(stream, schema)

        def first_cells(name: str) -> pa.Array:
            first_piece = next(self._read_snapshot(SNIFFED_LIST_ROWS, [name]), schema.empty_table())
            return to_plain(first_piece[name])

        set_column_types(self, schema, first_cells)

    @property
    def address(self) -> str:
        """The address by which it can be opened again, without any password."""
        return self.name

    def _write_snapshot(self, stream: databases.RowStream, schema: pa.Schema) -> None:
        """Write the rows to the temporary file, counting them and hashing each column on the way."""
        self.rows = 0
        hashers = [_ColumnHasher() for _ in schema]
        with pq.ParquetWriter(self._file, schema, write_page_checksum=True, write_statistics=False) as writer:
            for batch in stream.batches:
                columns = [to_plain(cells).cast(field.type) for cells, field in zip(batch.columns, schema, strict=True)]
                for hasher, cells in zip(hashers, columns, strict=True):
                    hasher.update(cells)
                try:
                    writer.write_table(pa.table(columns, schema=schema), BATCH_ROWS)
                except OSError as error:
                    raise StorageError(
                        f"Cannot keep {self.name} in {tempfile.gettempdir()}: {error}. Set TMPDIR."
                    ) from error
                self.rows += len(batch)
        self._column_hashes = [
            (field.name, str(field.type), hasher.hexdigests()) for field, hasher in zip(schema, hashers, strict=True)
        ]

    def _read_snapshot(self, size: int, columns: list[str]) -> Iterator[pa.Table]:
        """Yield these columns of the temporary file, in pieces of at most `size` rows."""
        with self._lock:
            pieces = pq.ParquetFile(self._file, pre_buffer=False).iter_batches(size, columns=columns, use_threads=False)
        while True:
            with self._lock:
                piece = next(pieces, None)
            if piece is None:
                return
            yield pa.table(piece)

    def fingerprint(self) -> str:
        """Hash the name, the type and the cells of each column, but for the label of a batch."""
        counted = [
            (name, type_name, hashes) for name, type_name, hashes in self._column_hashes if name != self.unhashed_column
        ]
        return hashlib.sha256(repr(counted).encode()).hexdigest()

    def with_label_unhashed(self, label: str | None) -> Table:
        """Return a view whose fingerprint leaves out the label, and so stays the same once labels are filled in."""
        batch = copy.copy(self)
        batch.unhashed_column = label and self.find(label)
        return batch

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        """Return the batches of rows [start, stop), by reading the snapshot from its first row."""
        columns = list(dict.fromkeys(name.removesuffix(AS_STORED_SUFFIX) for name in (*numbers, *others)))
        every_batch = rebatch(self, self._read_snapshot(size, columns), 0, size, numbers, others)
        return batches_in_range(every_batch, start, stop, size)

    def stage(self, folder: Location) -> Table:
        """Copy the snapshot into a folder that the workers can see, unless it is there already, and open that copy."""
        staged_file = folder / "rows.parquet"
        if not staged_file.exists():
            with staged_file.atomic_write() as path, path.open("wb") as file, self._lock:
                self._file.seek(0)
                shutil.copyfileobj(self._file, file)
        staged = ParquetTable(staged_file, self.name)
        staged.notation = self.notation
        return staged


class _ColumnHasher:
    """A running hash of a column's cells, which does not depend on how they are cut into batches.

    For that, three streams are hashed apart: which cells are null, the lengths of the rest, and their bytes.
    """

    def __init__(self) -> None:
        self._nulls = hashlib.sha256()
        self._lengths = hashlib.sha256()
        self._values = hashlib.sha256()

    def update(self, cells: pa.Array) -> None:
        """Add the next cells."""
        self._nulls.update(cells.is_null().to_numpy(zero_copy_only=False))
        present = cells.drop_null()
        meaning = logical_type(present.type)
        if meaning in (LogicalType.VECTOR, LogicalType.OTHER, LogicalType.NULL):
            self._values.update("".join(f"{cell!r}\n" for cell in present.to_pylist()).encode())
        elif meaning in (LogicalType.TEXT, LogicalType.BYTES):
            binary = present.cast(pa.large_binary())
            lengths = pc.binary_length(binary).to_numpy()
            self._lengths.update(lengths)
            self._values.update(_variable_width_bytes(binary, int(lengths.sum())))
        else:
            self._values.update(_fixed_width_bytes(present))

    def hexdigests(self) -> list[str]:
        """Return the three hashes."""
        return [digest.hexdigest() for digest in (self._nulls, self._lengths, self._values)]


def _variable_width_bytes(cells: pa.Array, total_length: int) -> Any:
    """Return the bytes of a `large_binary` array with no nulls, end to end, as a slice of Arrow's own buffer."""
    _, offsets, data = cells.buffers()
    start = int(np.frombuffer(offsets, np.int64)[cells.offset]) if len(cells) else 0
    return (data or b"")[start : start + total_length]


def _fixed_width_bytes(cells: pa.Array) -> Any:
    """Return the bytes of an array of a fixed width with no nulls, as a slice of Arrow's own buffer."""
    if pa.types.is_boolean(cells.type):  # Arrow packs those in bits
        cells = cells.cast(pa.int8())
    width = cells.type.byte_width
    data = cells.buffers()[1] or b""
    return data[cells.offset * width : (cells.offset + len(cells)) * width]
