"""pandas, Polars, Arrow and Dask frames."""

import hashlib
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from dshift.io.location import Location
from dshift.io.parquet import ParquetTable
from dshift.io.table import Batch, Table, arrow_layout, default_names, rebatch


def arrow_column(values: Any) -> pa.Array:
    try:
        column = pa.array(values, from_pandas=True)
    except (pa.ArrowException, OverflowError):  # objects of several types
        column = pa.array([None if value is None else str(value) for value in values])
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    return column.dictionary_decode() if pa.types.is_dictionary(column.type) else column


def to_arrow(frame: Any) -> pa.Table:
    if not hasattr(frame, "iloc"):
        return frame.to_arrow() if hasattr(frame, "to_arrow") else pa.table(frame)
    numbered = list(frame.columns) == list(range(frame.shape[1]))
    names = default_names(frame.shape[1]) if numbered else [str(name) for name in frame.columns]
    return pa.table([arrow_column(column) for _, column in frame.items()], names)


class FrameTable(Table):
    def __init__(self, frame: pa.Table, name: str) -> None:
        self.name, self.rows, self._frame = name, len(frame), frame
        self.types, self.embeddings = arrow_layout(frame.schema, name)

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        return rebatch([self._frame.slice(start, stop - start)], start, size, numbers, others)


class DaskFrameTable(FrameTable):
    """Its first rows stand for it until its own scheduler has written it out."""

    seekable = False

    def __init__(self, frame: Any, name: str) -> None:
        super().__init__(to_arrow(frame.head(1000)), name)
        self.rows, self._whole = len(frame), frame.rename(columns=dict(zip(frame.columns, self.types, strict=False)))

    def fingerprint(self) -> str:
        return hashlib.sha256(
            repr((self.types, list(self._whole.map_partitions(_hash_partition).compute()))).encode()
        ).hexdigest()

    def stage(self, folder: Location) -> Table:
        self._whole.to_parquet(folder.url, write_index=False, storage_options=folder.options)
        return ParquetTable(folder, self.name)


def _hash_partition(frame: Any) -> Any:
    import pandas as pd

    return pd.Series([hashlib.sha256(pd.util.hash_pandas_object(frame, index=False).to_numpy()).hexdigest()])
