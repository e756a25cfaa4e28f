"""A table with blank columns in the place of those that it lacks."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from dshift.io.location import Location
from dshift.io.table import Batch, Table

DESCRIPTION = ("name", "rows", "lists", "extensions", "categories", "mixed", "notices", "notation", "location")
MORE = ("annotations", "key", "partial_overlap", "gene_values", "layer", "typed", "reading", "cuts", "seekable")


class PaddedTable(Table):
    def __init__(self, table: Table, widths: Mapping[str, int | None]) -> None:
        """`widths` has the width of each missing embedding, and None for any other missing column."""
        vars(self).update({name: getattr(table, name) for name in (*DESCRIPTION, *MORE)})
        self._table, self._widths, self.missing, self.copied_from = table, widths, tuple(widths), table.origins
        self.types = table.types | {name: pa.null() for name, width in widths.items() if not width}
        self.embeddings = table.embeddings | {name: width for name, width in widths.items() if width}

    def stage(self, folder: Location) -> Table:
        return PaddedTable(self._table.stage(folder), self._widths)

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        for batch in self._table.batches(start, stop, size, numbers, [n for n in others if n not in self._widths]):
            blanks = {
                name: np.full((len(batch), width), np.nan) if width else pa.nulls(len(batch))
                for name, width in self._widths.items()
            }
            yield Batch(batch.start, batch.numbers, batch.others | blanks)
