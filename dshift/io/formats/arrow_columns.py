"""From Arrow's many types to the few that a table's batches hold."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array, spans
from dshift.errors import InputError
from dshift.io.table import AS_STORED, Batch, Table, distinct_names
from dshift.io.values import as_floats, is_number


def plain_type(kind: pa.DataType) -> pa.DataType:
    """The same values, in a layout that all of Arrow's functions take."""
    if pa.types.is_dictionary(kind):
        return plain_type(kind.value_type)
    if isinstance(kind, pa.FixedShapeTensorType):
        return kind.storage_type
    return {"string_view": pa.large_string(), "binary_view": pa.large_binary()}.get(str(kind), kind)


def is_list_of_numbers(kind: pa.DataType) -> bool:
    tests = pa.types.is_list, pa.types.is_large_list, pa.types.is_fixed_size_list
    return any(test(kind) for test in tests) and is_number(kind.value_type)


def describe_columns(table: Table, schema: pa.Schema, first_rows: pa.Table | None) -> None:
    """Set the table's types and embeddings. A list of numbers is an embedding if it has one length in `seen`."""
    table.types, table.embeddings, table.lists = {}, {}, {}
    for name, kind in zip(distinct_names(schema.names, table.name), map(plain_type, schema.types), strict=True):
        lengths = []
        if is_list_of_numbers(kind) and pa.types.is_fixed_size_list(kind):
            lengths = [kind.list_size]
        elif is_list_of_numbers(kind) and first_rows is not None:
            lengths = pc.unique(pc.list_value_length(first_rows[name]).drop_null()).to_pylist()
        if len(lengths) == 1 and lengths[0]:
            table.embeddings[name], table.lists[name] = lengths[0], kind
        else:
            table.types[name] = kind


def rebatch(
    table: Table, pieces: Iterable[pa.Table], start: int, size: int, numbers: Sequence[str], others: Sequence[str]
) -> Iterator[Batch]:
    """Arrow tables of any sizes as batches of one size, so that no sum depends on how a file is chunked."""

    def as_batch(rows: pa.Table, first: int) -> Batch:
        matrix = np.empty((len(rows), len(numbers)), order="F")
        for i, name in enumerate(numbers):
            matrix[:, i] = as_floats(_plain(rows[name]))
        columns = {name: _plain(rows[name.removesuffix(AS_STORED)]) for name in others}
        vectors = {name: _vectors(table, name, columns[name], first) for name in others if name in table.embeddings}
        return Batch(first, matrix, columns | vectors)

    held: list[pa.Table] = []
    for piece in pieces:
        held.append(piece)
        if (count := sum(map(len, held))) >= size:
            joined = pa.concat_tables(held)
            for low, _ in spans(count - count % size, size):
                yield as_batch(joined.slice(low, size), start + low)
            held, start = [joined.slice(count - count % size)], start + count - count % size
    if sum(map(len, held)):
        yield as_batch(pa.concat_tables(held), start)


def _plain(column: pa.ChunkedArray) -> Any:
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_dictionary(array.type):
        array = array.dictionary.cast(plain_type(array.type)).take(array.indices)
    return array if array.type == plain_type(array.type) else array.cast(plain_type(array.type))


def _vectors(table: Table, name: str, lists: pa.Array, first: int) -> Array:
    """With a row of blanks for a missing list."""
    width = table.embeddings[name]
    lengths = pc.list_value_length(lists).fill_null(width).to_numpy()
    if len(odd := np.flatnonzero(lengths != width)):
        raise InputError(
            f"{table.name}: {name!r} has {lengths[odd[0]]} numbers in row {first + odd[0] + 1:,}, and {width} in its "
            "first rows. Pad its lists to one length, or --ignore the column."
        )
    cells = as_floats(lists.flatten()).reshape(-1, width)
    if not lists.null_count:
        return cells
    vectors = np.full((len(lists), width), np.nan, cells.dtype)
    vectors[lists.is_valid().to_numpy(zero_copy_only=False)] = cells
    return vectors


def as_text(column: Any) -> pa.Array:
    """Any type's values, as Python prints them."""
    return pa.array([None if value is None else str(value) for value in column.to_pylist()], pa.string())
