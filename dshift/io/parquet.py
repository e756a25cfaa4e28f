"""Parquet files and folders, read in place."""

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.parquet as pq

from dshift.errors import DamagedError, InputError, listing
from dshift.io.location import Location
from dshift.io.table import Batch, Table, arrow_layout, rebatch

READ_BUFFER = 2**18  # without one, a row group's columns are read whole


def _part_order(file: Location) -> list[tuple[str, int]]:
    """So that part.2 comes before part.10."""
    return [(text, int(digits or -1)) for text, digits in re.findall(r"(\D*)(\d*)", file.url)]


class ParquetTable(Table):
    def __init__(self, location: Location, name: str | None = None) -> None:
        self.location, self.name = location, name or str(location)
        files = [file for file in location.files() if not re.search(r"/[._]", file.url[len(location.url) :])]
        if location.is_folder():
            files = [file for file in files if file.name.lower().endswith((".parquet", ".pq", ".parq"))]
        if not files:
            raise InputError(f"{location} holds no .parquet file and is no zarr store. Name the file itself.")
        self._groups: list[tuple[Location, int, int, int]] = []  # file, row group, first row, end
        self.rows, schemas = 0, {}
        for file in sorted(files, key=_part_order):
            try:
                with file.failing_to("read"), file.open() as content:
                    metadata = pq.read_metadata(content)
            except DamagedError as error:
                raise InputError(
                    f"{file} is not a readable Parquet file ({error.__cause__}). Export it again."
                ) from error
            schemas[file] = metadata.schema.to_arrow_schema().remove_metadata()
            for group in range(metadata.num_row_groups):
                self._groups.append((file, group, self.rows, self.rows + metadata.row_group(group).num_rows))
                self.rows = self._groups[-1][-1]
        self.types, self.embeddings = arrow_layout(self._common(schemas), self.name)

    def _common(self, schemas: dict[Location, pa.Schema]) -> pa.Schema:
        first = next(iter(schemas.values()))
        for file, schema in schemas.items():
            if odd := set(schema.names) ^ set(first.names):
                raise InputError(
                    f"{file} and the first file of its folder differ in the columns {listing(sorted(odd))}."
                )
        try:
            return pa.unify_schemas(list(schemas.values()), promote_options="permissive") if len(schemas) > 1 else first
        except pa.ArrowException as error:
            raise InputError(
                f"The files of {self.name} differ in a column's type ({error}). Export them alike."
            ) from error

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        columns = list(dict.fromkeys([*numbers, *others]))
        return rebatch(self._pieces(start, stop, size, columns), start, size, numbers, others)

    def _pieces(self, start: int, stop: int, size: int, columns: list[str]) -> Iterator[pa.Table]:
        for file, group, row, end in self._groups:
            if end <= start or row >= stop:
                continue
            with file.failing_to("read"), file.open() as content:
                reader = pq.ParquetFile(
                    content, buffer_size=READ_BUFFER, pre_buffer=False, page_checksum_verification=True
                )
                for piece in reader.iter_batches(size, [group], columns, use_threads=False):
                    low, high = max(start - row, 0), min(stop - row, len(piece))
                    if low < high:
                        yield pa.table(piece.slice(low, high - low)).select(columns)
                    row += len(piece)
                    if row >= stop:
                        return
