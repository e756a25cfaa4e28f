"""Reading one version of a lakehouse table, Delta or Iceberg, as the Parquet files that its log lists.

The format's own library only says which files make up the version, and which of their rows are deleted. The files are
then read like any Parquet, so that each worker can read its own rows. What a file does not say for itself is filled
in here: the values of its partition, and the columns that were renamed or added after it was written.
"""

import hashlib
import os
import re
import zlib
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from dshift.arrays import Array, cached_property
from dshift.data.files.location import Location
from dshift.data.tables.addresses import RowFilter
from dshift.data.tables.arrow_batches import set_column_types
from dshift.data.tables.arrow_types import plain_type
from dshift.data.tables.parquet import REMOTE_FOOTER_THREADS, ParquetTable, footer_schema, read_footer
from dshift.data.tables.table import BATCH_ROWS
from dshift.errors import InputError, suggest_name

FIELD_ID = b"PARQUET:field_id"  # the key of a column's id in its Arrow metadata
UUID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")
TRAILER_BYTES = 8  # after a Parquet file's footer: its length, and the magic bytes


@dataclass(frozen=True)
class DataFile:
    """One Parquet file of a lakehouse table."""

    location: Location
    partition_values: Mapping[str, pa.Scalar] = field(default_factory=dict)  # by column: the same for all its rows
    # A bit for each row, set if it is deleted or filtered out. It is compressed, since it travels with every task.
    dropped_bitmap: bytes = b""
    # From the log: Delta's time of modification, or the Iceberg snapshot that added it. It tells apart the files that
    # have had one path.
    revision: int | None = None

    def without_rows(self, is_dropped: Array) -> "DataFile":
        """Return a copy in which these rows are dropped too. The mask may be shorter than the file."""
        row_count = max(len(is_dropped), len(self._dropped_bits))
        bits = np.pad(is_dropped, (0, row_count - len(is_dropped))) | ~self.kept_rows(row_count)
        if not bits.any():
            return self
        return replace(self, dropped_bitmap=zlib.compress(np.packbits(bits).tobytes()))

    def kept_rows(self, row_count: int) -> Array:
        """Return for each of the file's first rows whether it is to be read."""
        bits = self._dropped_bits[:row_count]
        return np.pad(bits, (0, row_count - len(bits))) == 0

    @property
    def packed_bitmap(self) -> bytes:
        """The bitmap of dropped rows without its compression, whose bytes may differ between builds of zlib."""
        return zlib.decompress(self.dropped_bitmap) if self.dropped_bitmap else b""

    @property
    def _dropped_bits(self) -> Array:
        """The bitmap as a 0 or a 1 for each row. It may end before the file does."""
        return np.unpackbits(np.frombuffer(self.packed_bitmap, np.uint8))


def parse_filter(where: RowFilter, schema: pa.Schema, table_name: str) -> dict[str, pa.Scalar]:
    """Return the values that an address filters rows by, each in its column's type.

    The value for a column of timestamps is a date, which stands for that whole day.
    """
    values = {}
    for name, text in where.items():
        if name not in schema.names:
            raise InputError(
                f"{table_name} has no column {name!r} to take a partition by. {suggest_name(name, schema.names)}"
            )
        column_type = plain_type(schema.field(name).type)
        value_type = pa.date32() if pa.types.is_timestamp(column_type) else column_type
        try:
            values[name] = pa.scalar(text).cast(value_type)
        except pa.ArrowException as error:
            raise InputError(f"In {table_name}, {name!r} is of type {column_type}, which {text!r} is not.") from error
    return values


class LakeTable(ParquetTable):
    """One version of a Delta or Iceberg table, without its deleted rows.

    Args:
        name: Its address, by which messages call it too.
        location: Where it is stored.
        root: The folder into which the format's own writers put its data files.
        version: The Delta version or the Iceberg snapshot, if it has one.
        schema: Its columns at that version.
        files: Its data files, in the order in which their rows are read.
        where: The value that each of some columns must have, for a row to be read.
        physical_ids: The name or the field id that a column has in the files, since columns can be renamed.
    """

    is_live = True

    def __init__(
        self,
        name: str,
        location: Location,
        root: Location,
        version: int | None,
        schema: pa.Schema,
        files: Sequence[DataFile],
        where: RowFilter,
        physical_ids: Mapping[str, str | int],
    ) -> None:
        self.name = name
        self.location = location
        self.version = version
        self._root = root
        self._physical_ids = physical_ids
        self._schema = pa.schema([pa.field(column.name, plain_type(column.type)) for column in schema])
        wanted = parse_filter(where, schema, name)
        self._data_files = {
            file.location: self._filter_rows(file, wanted) for file in files if _partition_matches(file, wanted)
        }
        self._index_row_groups(list(self._data_files))

        # A file that is left with no rows must not count in the fingerprint.
        group_has_rows = np.diff(self._group_starts) > 0
        files_with_rows = [self._files[index] for index in np.unique(self._group_files[group_has_rows])]
        if files_with_rows != self._files:
            self._index_row_groups(files_with_rows)
        self._data_files = {file: self._data_files[file] for file in self._files}
        set_column_types(self, self._schema, self._first_rows)

    @property
    def address(self) -> str:
        """The address by which it can be opened again."""
        return self.name

    def fingerprint(self) -> str:
        """Hash what identifies its files, their dropped rows and partitions, and its columns.

        A later version that leaves these as they are is the same table.
        """
        return self._hash_names(*self._distinctions)

    def legacy_fingerprint(self) -> str | None:
        """Return release 0.5's fingerprint, which knew files and columns by their names alone, if it is another."""
        return self._hash_names() if self._distinctions else None

    def _hash_names(self, *distinctions: object) -> str:
        """Hash its files' names, their dropped rows and partitions, and its columns, with anything more."""
        files = [(location.name, file.packed_bitmap) for location, file in self._data_files.items()]
        partitions = [sorted(map(str, file.partition_values.items())) for file in self._data_files.values()]
        columns = [(column.name, str(column.type)) for column in self._schema]
        return hashlib.sha256(repr((files, partitions, columns, *distinctions)).encode()).hexdigest()

    @cached_property
    def _distinctions(self) -> list[object]:
        """What identifies each file and each column for which a name is not enough. Most tables have none.

        The format's own writers put a UUID in each file's name, and never change a file. One that was imported, by
        Iceberg's `add_files` or Delta's `CONVERT`, may be called `part-0.parquet` like the one that it replaces.
        """
        imported = [
            file
            for location, file in self._data_files.items()
            if not (UUID.search(location.name) and location.url.startswith(f"{self._root.url}/"))
        ]
        with ThreadPoolExecutor(REMOTE_FOOTER_THREADS) as pool:
            return [*pool.map(self._identify_file, imported), *self._ambiguous_columns()]

    def _identify_file(self, file: DataFile) -> tuple[str, int | None, str]:
        """Return a file's path, its revision, and a hash of its footer, which shows if it was overwritten in place."""
        location = file.location
        size = read_footer(location, self.open_id).serialized_size + TRAILER_BYTES
        with location.wrapping_errors("read"), location.open(read_ahead=False) as content:
            content.seek(-size, os.SEEK_END)
            footer_hash = hashlib.sha256(content.read(size)).hexdigest()
        return str(location).removeprefix(str(self._root)), file.revision, footer_hash

    def _ambiguous_columns(self) -> list[tuple[str, str | int]]:
        """Return the name and the physical id of each column that the last file lacks, or has under another's name.

        A column that is dropped and added again keeps its name, and loses its values without a change to any file.
        """
        if not self._files:
            return []
        last = self._data_files[self._files[-1]]
        stored_names = {name: stored for stored, name in self._columns_in_file(last, self._schema.names).items()}
        ambiguous = []
        for name, physical_id in self._physical_ids.items():
            stored = stored_names.get(name)
            is_absent = stored is None and name not in last.partition_values
            if is_absent or (stored != name and stored in self._physical_ids):
                ambiguous.append((name, physical_id))
        return ambiguous

    def _filter_rows(self, file: DataFile, wanted: Mapping[str, pa.Scalar]) -> DataFile:
        """Drop the file's rows that lack a wanted value, by reading each such column that it is not partitioned by."""
        for name in wanted.keys() - file.partition_values.keys():
            footer = read_footer(file.location, self.open_id)
            chunks = []
            for piece in self._read_with_dropped_rows(file, list(range(footer.num_row_groups)), BATCH_ROWS, [name]):
                chunks += piece[name].chunks
            cells = pa.chunked_array(chunks, self._schema.field(name).type)
            file = file.without_rows(~_equals(cells, wanted[name]).to_numpy())
        return file

    def _kept_rows_by_group(self, file: Location, footer: pq.FileMetaData) -> list[Array]:
        """Return for each row group of a file the mask of its rows that are read."""
        group_ends = np.cumsum(super()._group_rows(file, footer))
        return np.split(self._data_files[file].kept_rows(footer.num_rows), group_ends[:-1])

    def _group_rows(self, file: Location, footer: pq.FileMetaData) -> list[int]:
        """Count the rows of each row group of a file, without the dropped ones."""
        if not self._data_files[file].dropped_bitmap:
            return super()._group_rows(file, footer)
        return [int(is_kept.sum()) for is_kept in self._kept_rows_by_group(file, footer)]

    def _read_groups(self, file: Location, groups: list[int], size: int, columns: list[str]) -> Iterator[pa.Table]:
        """Yield these row groups of a file in pieces of at most `size` rows, without the dropped ones."""
        data_file = self._data_files[file]
        pieces = self._read_with_dropped_rows(data_file, groups, size, columns)
        if not data_file.dropped_bitmap:
            yield from pieces
            return
        kept_by_group = self._kept_rows_by_group(file, read_footer(file, self.open_id))
        is_kept = np.concatenate([kept_by_group[group] for group in groups])
        start = 0
        for piece in pieces:
            mask = is_kept[start : start + len(piece)]
            start += len(piece)
            # A piece with no columns has only its length.
            yield piece.filter(mask) if columns else piece.slice(0, int(mask.sum()))

    def _read_with_dropped_rows(
        self, file: DataFile, groups: list[int], size: int, columns: list[str]
    ) -> Iterator[pa.Table]:
        """Yield every row of these row groups. A column that was added after the file was written is all null."""
        table_names = self._columns_in_file(file, columns)
        absent = set(columns) - set(table_names.values())
        nulls = {name: pa.scalar(None, self._schema.field(name).type) for name in absent}
        constants = nulls | dict(file.partition_values)
        for piece in self._read_stored_groups(file.location, groups, size, list(table_names)):
            if table_names:
                piece = piece.rename_columns([table_names[name] for name in piece.column_names])
            yield self._conform_to_schema(piece, constants, columns)

    def _columns_in_file(self, file: DataFile, columns: list[str]) -> dict[str, str]:
        """Return those of these columns that are read from the file: the table's name for each, by the file's."""
        file_schema = footer_schema(read_footer(file.location, self.open_id))
        name_by_field_id = {
            int(column.metadata[FIELD_ID]): column.name for column in file_schema if FIELD_ID in (column.metadata or {})
        }
        table_names = {}
        for name in columns:
            if name in file.partition_values:
                continue
            physical_id = self._physical_ids.get(name, name)
            physical_name: str | None
            if isinstance(physical_id, str):
                physical_name = physical_id
            elif name_by_field_id:
                physical_name = name_by_field_id.get(physical_id)
            else:  # the file was written without field ids
                physical_name = name
            if physical_name is not None and physical_name in file_schema.names:
                table_names[physical_name] = name
        return table_names


def _equals(cells: pa.ChunkedArray, value: pa.Scalar) -> pa.ChunkedArray:
    """Return for each cell whether it equals the value once it has that type. So a timestamp equals its date."""
    return pc.equal(cells.cast(value.type, safe=False), value).fill_null(False)


def _partition_matches(file: DataFile, wanted: Mapping[str, pa.Scalar]) -> bool:
    """Return whether the file has the wanted value in each of those columns that it is partitioned by."""
    for name in wanted.keys() & file.partition_values.keys():
        cell = pa.chunked_array([pa.repeat(file.partition_values[name], 1)])
        if not _equals(cell, wanted[name])[0].as_py():
            return False
    return True
