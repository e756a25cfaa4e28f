"""The late labels of one batch, as a ledger in its history."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.io.storage import outputs
from dshift.io.storage.ledger import ROWS, Entry, Ledger
from dshift.io.values import canonical

STANDING = ["row", "key", "label"]  # an entry also has what was predicted


@dataclass(frozen=True)
class BatchLabels:
    ledger: Ledger

    def entries(self) -> list[Entry]:
        """By the date on which they came, so that running an earlier night again undoes no correction."""
        return sorted(self.ledger.entries(), key=lambda entry: entry.record["came"])

    def add(self, labelled: pa.Table, came: str, record: dict[str, Any]) -> None:
        """Record the rows whose labels were not yet known on that date. The table starts with STANDING."""
        entries = self.entries()
        if earlier := [entry for entry in entries if entry.record["came"] <= came]:
            labelled = labelled.filter(_differ(labelled, standing(earlier)))
        if len(labelled):
            content = [came, [entry.identity for entry in entries], labelled.select(STANDING).to_pydict()]
            (folder,) = self.ledger.places([hashlib.sha256(repr(content).encode()).hexdigest()[:20]], entries)
            outputs.write_tables(folder / ROWS, labelled.schema, [labelled], len(labelled))
            Entry.commit(folder, record | {"came": came})


def standing(entries: Sequence[Entry]) -> pa.Table:
    """The last label of each row, in the order of the rows."""
    pieces = [outputs.read_back(entry.folder / ROWS).select(STANDING).replace_schema_metadata() for entry in entries]
    if len({piece["label"].type for piece in pieces}) > 1:
        pieces = [piece.set_column(2, "label", piece["label"].cast(pa.string())) for piece in pieces]
    joined = pa.concat_tables(pieces)
    from_the_end = np.unique(joined["row"].to_numpy()[::-1], return_index=True)[1]
    return joined.take(len(joined) - 1 - from_the_end)


def _differ(labelled: pa.Table, known: pa.Table) -> Array:
    rows, known_rows = labelled["row"].to_numpy(), known["row"].to_numpy()
    places = np.minimum(np.searchsorted(known_rows, rows), len(known) - 1)
    return (known_rows[places] != rows) | (_spelled(labelled["label"]) != _spelled(known["label"])[places])


def _spelled(labels: pa.ChunkedArray) -> Array:
    cells = labels.combine_chunks().dictionary_encode()
    return np.array([canonical(value) for value in cells.dictionary.to_pylist()], object)[cells.indices.to_numpy()]
