"""Views that add columns to a table, or keep only some of its rows and columns, without copying it."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array, spans
from dshift.data.files.location import Location
from dshift.data.tables.arrow_types import as_floats
from dshift.data.tables.table import Batch, Table
from dshift.errors import InputError, quoted_list


class ExtendedTable(Table):
    """A table with more columns that were passed beside it in memory, such as sample weights. They are never features.

    Args:
        table: The underlying table, which must be seekable.
        columns: The columns to add, each under the name of its keyword argument in parentheses.
    """

    def __init__(self, table: Table, columns: dict[str, pa.Array]) -> None:
        if not table.seekable:
            raise InputError(f"Put {quoted_list(name.strip('()') for name in columns)} in a column of {table.name}.")
        for name, column in columns.items():
            if len(column) != table.rows:
                raise InputError(f"{table.name} has {table.rows:,} rows, but `{name.strip('()')}` has {len(column):,}.")
        self._table = table
        self._added = columns
        self.copy_metadata_from(table)
        self.types = table.types | {name: column.type for name, column in columns.items()}
        self.annotations |= set(columns)

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        """Read the underlying table's batches, with any of the added columns that are asked for."""
        own_numbers = [name for name in numbers if name not in self._added]
        own_others = [name for name in others if name not in self._added]
        for batch in self._table.batches(start, stop, size, own_numbers, own_others):
            added = {name: column.slice(batch.start, len(batch)) for name, column in self._added.items()}
            matrix = batch.numbers
            for i, name in enumerate(numbers):
                if name in added:
                    matrix = np.insert(matrix, i, as_floats(added[name]), axis=1)
            added_others = {name: added[name] for name in others if name in added}
            yield Batch(batch.start, matrix, batch.others | added_others)

    def sparse_batches(
        self, span: tuple[int, int], size: int, names: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch] | None:
        """Read the underlying table's sparse batches. Return None if it has none, or if other columns are wanted."""
        return None if others else self._table.sparse_batches(span, size, names, [])


class PaddedTable(Table):
    """A table with the columns that it lacks filled with missing values, so that a model can still read it.

    Args:
        table: The underlying table.
        widths: For each column that it lacks, the width if that is an embedding, and otherwise None.
    """

    def __init__(self, table: Table, widths: Mapping[str, int | None]) -> None:
        self.copy_metadata_from(table)
        self.location = table.location
        self.chunk_boundaries = table.chunk_boundaries
        self.seekable = table.seekable
        self._table = table
        self._widths = widths
        self.absent_columns = tuple(widths)
        self.types = table.types | {name: pa.null() for name, width in widths.items() if not width}
        self.embeddings = table.embeddings | {name: width for name, width in widths.items() if width}

    def stage(self, folder: Location) -> Table:
        """Stage the underlying table, and pad the copy."""
        return PaddedTable(self._table.stage(folder), self._widths)

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        """Read the underlying table's batches, each with all the columns of missing values among its `others`."""
        own_others = [name for name in others if name not in self._widths]
        for batch in self._table.batches(start, stop, size, numbers, own_others):
            padding = {
                name: np.full((len(batch), width), np.nan) if width else pa.nulls(len(batch))
                for name, width in self._widths.items()
            }
            yield Batch(batch.start, batch.numbers, batch.others | padding)


class SubsetTable(Table):
    """Some of the rows and columns of a table, and perhaps new columns for those rows.

    Args:
        table: The underlying table.
        columns: The columns to keep.
        rows: The positions of the rows to keep, in ascending order.
        beside: More columns, with a value for each kept row. Each replaces any column of the same name.
    """

    def __init__(
        self, table: Table, columns: Iterable[str], rows: Array, beside: Mapping[str, pa.Array] | None = None
    ) -> None:
        self.underlying = table
        self._positions = rows
        self._added = dict(beside or {})
        replaced = {table.find(name) for name in self._added}
        self.copy_metadata_from(table, set(columns) - replaced)
        self.types |= {name: column.type for name, column in self._added.items()}
        self.annotations |= set(self._added)
        self.rows = len(rows)

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        """Scan the underlying table, and gather the kept rows into batches."""
        positions = self._positions[start:stop]
        if not len(positions):
            return
        own_others = [name for name in others if name not in self._added]
        if not (numbers or own_others):  # a reader that is asked for no column may give no rows
            for low, high in spans(start + len(positions), size, start):
                yield Batch(low, np.zeros((high - low, 0)), {name: self._added[name][low:high] for name in others})
            return
        pending: list[Batch] = []
        for batch in self.underlying.batches(int(positions[0]), int(positions[-1]) + 1, size, numbers, own_others):
            low, high = np.searchsorted(positions, [batch.start, batch.start + len(batch)])
            pending.append(_take_rows(batch, positions[low:high] - batch.start))
            pending_rows = sum(map(len, pending))
            is_last = high == len(positions)
            while pending_rows >= size or (pending_rows and is_last):
                joined = _concatenate_batches(pending)
                count = min(pending_rows, size)
                ready = _take_rows(joined, np.arange(count))
                added = {name: self._added[name].slice(start, count) for name in others if name in self._added}
                yield Batch(start, ready.numbers, ready.others | added)
                pending = [_take_rows(joined, np.arange(count, pending_rows))]
                pending_rows -= count
                start = start + count


def _take_rows(batch: Batch, rows: Array) -> Batch:
    """Return the rows at these positions within a batch."""

    def take(column: Any) -> Any:
        return column[rows] if isinstance(column, np.ndarray) else column.take(rows)

    return Batch(batch.start, batch.numbers[rows], {name: take(column) for name, column in batch.others.items()})


def _concatenate_batches(batches: Sequence[Batch]) -> Batch:
    """Join batches of the same columns into one, which starts where the first does."""

    def concatenate(columns: list[Any]) -> Any:
        return np.concatenate(columns) if isinstance(columns[0], np.ndarray) else pa.concat_arrays(columns)

    others = {name: concatenate([batch.others[name] for batch in batches]) for name in batches[0].others}
    return Batch(batches[0].start, np.concatenate([batch.numbers for batch in batches]), others)
