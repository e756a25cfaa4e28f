"""Some rows and columns of a seekable table, as a table."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.io.table import Batch, Table

SHARED = ("name", "categories", "mixed", "notation", "partial_overlap", "typed", "layer", "gene_values")


class PickedTable(Table):
    def __init__(
        self, table: Table, columns: Iterable[str], rows: Array, beside: Mapping[str, pa.Array] | None = None
    ) -> None:
        """`rows` ascend. `beside` has more columns for those rows, which take the place of any of their names."""
        vars(self).update({name: getattr(table, name) for name in SHARED})
        self.whole, self._rows, self._beside = table, rows, dict(beside or {})
        names = set(columns) - set(map(table.find, self._beside))
        self.types, self.embeddings, self.lists, self.extensions = (
            {name: value for name, value in described.items() if name in names}
            for described in (table.types, table.embeddings, table.lists, table.extensions)
        )
        self.types |= {name: column.type for name, column in self._beside.items()}
        self.annotations = (table.annotations & names) | set(self._beside)
        self.rows, self.key, self.copied_from = len(rows), table.key if table.key in names else None, table.origins

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        wanted, own = self._rows[start:stop], [name for name in others if name not in self._beside]
        if not len(wanted):
            return
        pieces = list[Batch]()
        for batch in self.whole.batches(int(wanted[0]), int(wanted[-1]) + 1, size, numbers, own):
            low, high = np.searchsorted(wanted, [batch.start, batch.start + len(batch)])
            pieces.append(_taken(batch, wanted[low:high] - batch.start))
            while (held := sum(map(len, pieces))) >= size or (held and high == len(wanted)):
                joined, count = _joined(pieces), min(held, size)
                first = _taken(joined, np.arange(count))
                beside = {name: self._beside[name].slice(start, count) for name in others if name in self._beside}
                yield Batch(start, first.numbers, first.others | beside)
                pieces, start = [_taken(joined, np.arange(count, held))], start + count


def _taken(batch: Batch, rows: Array) -> Batch:
    def take(column: Any) -> Any:
        return column[rows] if isinstance(column, np.ndarray) else column.take(rows)

    return Batch(batch.start, batch.numbers[rows], {name: take(column) for name, column in batch.others.items()})


def _joined(pieces: Sequence[Batch]) -> Batch:
    def join(columns: list[Any]) -> Any:
        return np.concatenate(columns) if isinstance(columns[0], np.ndarray) else pa.concat_arrays(columns)

    others = {name: join([piece.others[name] for piece in pieces]) for name in pieces[0].others}
    return Batch(pieces[0].start, np.concatenate([piece.numbers for piece in pieces]), others)
