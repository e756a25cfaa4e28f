"""A table as a part of a challenger's source: in the source's columns, and with only some of its rows labelled."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array, uniform
from dshift.io.columns.classes import Classes
from dshift.io.table import Batch, Table

SHARED = ("rows", "lists", "categories", "notation", "location", "key", "partial_overlap", "typed", "layer", "stamp")


class ThinnedTable(Table):
    """A row with no label is passed over by every sample, so blanking labels drops rows without moving any."""

    def __init__(
        self,
        table: Table,
        columns: Sequence[str],
        defaults: Mapping[str, Any],
        label: str,
        classes: Classes,
        rates: Array,
        dropped: Array,
    ) -> None:
        """Of `columns`, those that the table lacks are left out unless they have `defaults`. A row is kept at its
        class's rate, unless it is `dropped`."""
        vars(self).update({name: getattr(table, name) for name in SHARED})
        present = {table.find(name) for name in columns}
        self._defaults = {name: pa.scalar(value) for name, value in defaults.items() if not table.find(name)}
        self.name, self.annotations, self.copied_from = table.name, table.annotations, table.origins
        self.types = {name: kind for name, kind in table.types.items() if name in present}
        self.types |= {name: value.type for name, value in self._defaults.items()}
        self.embeddings = {name: width for name, width in table.embeddings.items() if name in present}
        self._table, self._label, self._classes, self._rates = table, table.require(label, "the label"), classes, rates
        self._dropped = np.packbits(dropped)

    def fingerprint(self) -> str:
        return hashlib.sha256(
            self._table.fingerprint().encode() + self._rates.tobytes() + self._dropped.tobytes()
        ).hexdigest()

    def changed(self) -> bool:
        return self._table.changed()

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        own_numbers, own_others = (
            [name for name in names if name not in self._defaults] for names in (numbers, others)
        )
        for batch in self._table.batches(start, stop, size, own_numbers, own_others):
            matrix = batch.numbers
            for place in (i for i, name in enumerate(numbers) if name in self._defaults):
                matrix = np.insert(matrix, place, self._defaults[numbers[place]].as_py(), axis=1)
            columns = batch.others | {
                name: pa.repeat(self._defaults[name], len(batch)) for name in others if name in self._defaults
            }
            if self._label in columns:
                columns[self._label] = self._thinned(columns[self._label], batch.start)
            yield Batch(batch.start, matrix, columns)

    def sparse_batches(
        self, span: tuple[int, int], size: int, names: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch] | None:
        return None if others else self._table.sparse_batches(span, size, names, [])

    def _thinned(self, labels: pa.Array, start: int) -> pa.Array:
        rows = np.arange(len(labels))
        dropped = uniform(start + rows, 0, 10) >= self._rates[self._classes.encode(self.exact_values(labels))]
        if len(self._dropped):
            dropped |= (
                np.unpackbits(self._dropped[start // 8 : (start + len(rows)) // 8 + 1])[start % 8 :][: len(rows)] > 0
            )
        return labels.take(pa.array(rows, mask=dropped))
