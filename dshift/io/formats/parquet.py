"""Parquet files and folders, read in place."""

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from dshift.errors import DamagedError, InputError, listing
from dshift.io.formats.arrow_columns import describe_columns, is_list_of_numbers, plain_type, rebatch
from dshift.io.formats.parquet_folders import partition_columns, parts_of
from dshift.io.location import Location
from dshift.io.table import AS_STORED, Batch, Table, distinct_names

READ_BUFFER = 2**18  # without one, a row group's columns are read whole
MEASURED_LISTS = 4096  # the first rows, which say whether a column of lists is an embedding


def stored_indexes(schema: pa.Schema) -> frozenset[str]:
    """The columns that pandas reads as the frame's index."""
    named = (schema.pandas_metadata or {}).get("index_columns", ())
    return frozenset(
        name for name in schema.names if name in named or re.fullmatch(r"__(index_level_\d+|null_dask_index)__", name)
    )


def _metadata(file: Location) -> pq.FileMetaData:
    try:
        with file.failing_to("read"), file.open() as content:
            return pq.read_metadata(content)
    except DamagedError as error:
        raise InputError(f"{file} is not a readable Parquet file ({error.__cause__}). Export it again.") from error


class ParquetTable(Table):
    def __init__(self, location: Location, name: str | None = None) -> None:
        self.location, self.name = location, name or str(location)
        files, self.notices = parts_of(location) if location.is_folder() else ([location], ())
        self._groups: list[tuple[Location, int, int, int]] = []  # file, row group, first row, end
        self.rows, schemas = 0, {}
        for file in files:
            metadata = _metadata(file)
            schemas[file] = metadata.schema.to_arrow_schema()
            for group in range(metadata.num_row_groups):
                self._groups.append((file, group, self.rows, self.rows + metadata.row_group(group).num_rows))
                self.rows = self._groups[-1][-1]
        indexes = frozenset[str]().union(*map(stored_indexes, schemas.values()))
        stored = self._common(schemas, indexes)
        self._keys = {
            name: by_file for name, by_file in partition_columns(location, files).items() if name not in stored.names
        }
        fields = [*stored, *(pa.field(name, by_file[files[0]].type) for name, by_file in self._keys.items())]
        self._schema = pa.schema(fields)
        self.annotations = frozenset(self._keys) | indexes.intersection(stored.names)
        if named := sorted(name for name in indexes.intersection(stored.names) if not name.startswith("__")):
            self.notices += (
                f"{listing(named)} is the index of {self.name}, and so no feature. Reset it to make it one.",
            )
        lists = [field.name for field in stored if is_list_of_numbers(field.type)]
        first_rows = list(self._pieces(0, MEASURED_LISTS, MEASURED_LISTS, lists)) if lists else []
        describe_columns(self, self._schema, pa.concat_tables(first_rows) if first_rows else None)

    def _common(self, schemas: dict[Location, pa.Schema], indexes: frozenset[str]) -> pa.Schema:
        """The columns of every part. Only an index may be missing from some."""
        first = next(iter(schemas.values()))
        shared = set(first.names).intersection(*(schema.names for schema in schemas.values()))
        plain = []
        for file, schema in schemas.items():
            if odd := (set(distinct_names(schema.names, str(file))) ^ set(first.names)) - indexes:
                raise InputError(
                    f"{file} and the first file of its folder differ in the columns {listing(sorted(odd))}."
                )
            plain.append(pa.schema((field.name, plain_type(field.type)) for field in schema if field.name in shared))
        try:
            return pa.unify_schemas(plain, promote_options="permissive") if len(plain) > 1 else plain[0]
        except pa.ArrowException as error:
            raise InputError(
                f"The files of {self.name} differ in a column's type ({error}). Export them alike."
            ) from error

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        columns = list(dict.fromkeys(name.removesuffix(AS_STORED) for name in (*numbers, *others)))
        return rebatch(self, self._pieces(start, stop, size, columns), start, size, numbers, others)

    def _pieces(self, start: int, stop: int, size: int, columns: list[str]) -> Iterator[pa.Table]:
        stored = [name for name in columns if name not in self._keys]
        for file, group, row, end in self._groups:
            if end <= start or row >= stop:
                continue
            with file.failing_to("read"), file.open() as content:
                reader = pq.ParquetFile(
                    content, buffer_size=READ_BUFFER, pre_buffer=False, page_checksum_verification=True
                )
                for piece in reader.iter_batches(size, [group], stored, use_threads=False):
                    low, high = max(start - row, 0), min(stop - row, len(piece))
                    if low < high:
                        yield self._completed(pa.table(piece.slice(low, high - low)), file, columns)
                    row += len(piece)
                    if row >= stop:
                        return

    def _completed(self, piece: pa.Table, file: Location, columns: list[str]) -> pa.Table:
        """With the columns that the file's path holds, and in the types of the whole folder."""
        if not columns:
            return piece.select([])
        arrays = [
            pa.repeat(self._keys[name][file], len(piece)) if name in self._keys else piece[name] for name in columns
        ]
        kinds = [self._schema.field(name).type for name in columns]
        alike = [
            column if column.type == kind else column.cast(kind, safe=False)
            for column, kind in zip(arrays, kinds, strict=True)
        ]
        return pa.table(alike, columns)
