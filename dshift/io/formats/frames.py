"""pandas, Polars, Arrow and Dask frames."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from dshift.errors import InputError
from dshift.io.columns.profile import MOST_VALUES
from dshift.io.formats.arrow_columns import describe_columns, rebatch
from dshift.io.formats.parquet import ParquetTable, stored_indexes
from dshift.io.location import Location
from dshift.io.table import Batch, Table, default_names


def arrow_column(values: Any) -> pa.Array:
    try:
        column = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # objects of several types
        column = pa.array([None if _is_blank(value) else str(value) for value in values])
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def _is_blank(value: Any) -> bool:
    import pandas as pd

    return pd.isna(value) is True


def from_records(rows: Any) -> Any:
    """A dict of one row's values, or a list of those, as a frame. Anything else is returned as it is."""
    import pandas as pd

    if isinstance(rows, dict) and any(value is None or pd.api.types.is_scalar(value) for value in rows.values()):
        rows = [rows]
    return pd.DataFrame(rows) if isinstance(rows, list) and rows and isinstance(rows[0], dict) else rows


def to_arrow(frame: Any) -> pa.Table:
    if not hasattr(frame, "iloc"):
        return frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
    numbered = list(frame.columns) == list(range(frame.shape[1]))
    names = default_names(frame.shape[1]) if numbered else [str(name) for name in frame.columns]
    return pa.table([arrow_column(column) for _, column in frame.items()], names)


class FrameTable(Table):
    def __init__(self, given: Any, name: str, beside: dict[str, pa.Array] | None = None) -> None:
        frame = to_arrow(given)
        self.categories = frozenset(
            column
            for column, kind in zip(frame.column_names, getattr(given, "dtypes", ()), strict=False)
            if 0 < len(getattr(getattr(kind, "categories", None), "values", ())) <= MOST_VALUES
        )
        self.annotations = stored_indexes(frame.schema)
        for column, values in (beside or {}).items():
            if len(values) != len(frame):
                raise InputError(f"{name} has {len(frame):,} rows but {len(values):,} labels.")
            frame = frame.append_column(column, values)
        self.name, self.rows, self._frame = name, len(frame), frame
        describe_columns(self, frame.schema, frame)

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        return rebatch(self, [self._frame.slice(start, stop - start)], start, size, numbers, others)

    @property
    def holds_blobs(self) -> bool:
        return any(pa.types.is_struct(kind) or "binary" in str(kind) for kind in self.types.values())

    def as_parquet(self, file: Location) -> Table:
        with file.writing() as path:
            pq.write_table(self._frame, path, row_group_size=1024)
        copy = ParquetTable(file, self.name)
        copy.categories = self.categories
        return copy


class DaskFrameTable(FrameTable):
    """Its first rows stand for it until its own scheduler has written it out."""

    seekable = False

    def __init__(self, frame: Any, name: str) -> None:
        super().__init__(frame.head(1000), name)
        self.rows, self._whole = (
            len(frame),
            frame.rename(columns=dict(zip(frame.columns, self._frame.column_names, strict=True))),
        )

    def fingerprint(self) -> str:
        return hashlib.sha256(
            repr((self.types, list(self._whole.map_partitions(_hash_partition).compute()))).encode()
        ).hexdigest()

    def stage(self, folder: Location) -> Table:
        self._whole.to_parquet(folder.url, write_index=False, storage_options=folder.options)
        staged = ParquetTable(folder, self.name)
        staged.categories = self.categories
        return staged


def _hash_partition(frame: Any) -> Any:
    import pandas as pd

    return pd.Series([hashlib.sha256(pd.util.hash_pandas_object(frame, index=False).to_numpy()).hexdigest()])
