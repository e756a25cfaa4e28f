"""From Arrow tables to a table's types and batches."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array, spans
from dshift.errors import InputError
from dshift.io.table import AS_STORED, Batch, Table, distinct_names
from dshift.io.types import Meaning, as_text, holds_text, is_named, is_text, meaning_of, plain, plain_type
from dshift.io.values import as_floats

BYTES_SEEN = 64  # the first cells, which say whether bytes are text


def describe_columns(table: Table, schema: pa.Schema, first_rows: Callable[[str], pa.Array]) -> None:
    """Set the table's types and embeddings. Lists are an embedding if they have one length in a column's first rows."""
    table.types, table.embeddings, table.lists = {}, {}, {}
    table.extensions = {field.name: field.type for field in schema if is_named(field.type)}
    for name, kind in zip(distinct_names(schema.names, table.name), map(plain_type, schema.types), strict=True):
        lengths: list[int] = []
        if meaning_of(kind) == Meaning.VECTOR:
            fixed = pa.types.is_fixed_size_list(kind)
            lengths = (
                [kind.list_size] if fixed else pc.unique(pc.list_value_length(first_rows(name)).drop_null()).to_pylist()
            )
        elif meaning_of(kind) == Meaning.BYTES:
            cells = first_rows(name).drop_null()[:BYTES_SEEN]
            kind = pa.large_string() if len(cells) and holds_text(cells) else kind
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
            matrix[:, i] = as_floats(plain(rows[name]))
        columns = {name: _column(table, name, rows[name.removesuffix(AS_STORED)]) for name in others}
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


def _column(table: Table, name: str, chunks: pa.ChunkedArray) -> pa.Array:
    if name.endswith(AS_STORED) and is_named(chunks.type):
        return chunks.combine_chunks()
    column = plain(chunks)
    if meaning_of(column.type) != Meaning.BYTES or not is_text(table.types[name]):
        return column
    try:
        return as_text(column)
    except pa.ArrowInvalid as error:
        raise InputError(
            f"{table.name}: {name!r} starts as UTF-8 text, and then holds other bytes. Decode it."
        ) from error


def _vectors(table: Table, name: str, lists: pa.Array, first: int) -> Array:
    """With a row of blanks for a missing list."""
    width = table.embeddings[name]
    lengths = pc.list_value_length(lists).fill_null(width).to_numpy()
    if len(odd := np.flatnonzero(lengths != width)):
        raise InputError(
            f"{table.name}: {name!r} has {lengths[odd[0]]} numbers in row {first + odd[0] + 1:,}, and {width} in its "
            "first rows. Pad its lists to one length, or --ignore the column."
        )
    cells = as_floats(plain(lists.flatten())).reshape(-1, width)
    if not lists.null_count:
        return cells
    vectors = np.full((len(lists), width), np.nan, cells.dtype)
    vectors[lists.is_valid().to_numpy(zero_copy_only=False)] = cells
    return vectors
