"""This module joins the rows of a run's ledger into the few tables that a challenger reads."""

import hashlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dshift.arrays import Array, hashed_uniform
from dshift.data.features.labels import Classes
from dshift.data.files.location import Location
from dshift.data.store import outputs
from dshift.data.tables.table import BATCH_ROWS, Batch, Table
from dshift.lifecycle.ledger import LedgerEntry
from dshift.lifecycle.updates import recency
from dshift.lifecycle.updates.marks import Marks
from dshift.pipeline.scan.row_copies import ROWS_FILE, open_copy
from dshift.runtime.executor import Executor

FEW_ENTRIES = 8  # of one age, which stay apart
SMALL_ENTRY = 2**16  # rows. A larger one is read where it lies
PART_BYTES = 2**27


class ThinnedTable(Table):
    """This view subsamples a table by replacing some of its labels with missing values.

    Every sample passes over a row with no label, so this drops rows without moving any.
    """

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
        """Wrap a table, so that each row is kept at its class's rate unless it is `dropped`.

        Of `columns`, those that the table lacks are left out unless they have `defaults`.
        """
        self.copy_metadata_from(table, set(filter(None, map(table.find, columns))))
        self.location = table.location
        self.state_when_opened = table.state_when_opened
        self.notices = ()
        self._defaults = {name: pa.scalar(value) for name, value in defaults.items() if not table.find(name)}
        self.types |= {name: value.type for name, value in self._defaults.items()}
        self._table = table
        self._label = table.require(label, "the label")
        self._classes = classes
        self._rates = rates
        self._dropped = np.packbits(dropped)

    def fingerprint(self) -> str:
        """Return a hash of the underlying table, the sampling rates and the dropped rows."""
        return hashlib.sha256(
            self._table.fingerprint().encode() + self._rates.tobytes() + self._dropped.tobytes()
        ).hexdigest()

    def has_changed(self) -> bool:
        """Return whether the underlying table has changed since it was opened."""
        return self._table.has_changed()

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        """Yield the table's batches, with default columns added and dropped rows' labels removed."""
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
        """Return the underlying table's sparse batches, or None if `others` are asked for too."""
        return None if others else self._table.sparse_batches(span, size, names, [])

    def _thinned(self, labels: pa.Array, start: int) -> pa.Array:
        """Return the labels of the rows from `start` on, with missing values for the dropped rows."""
        rows = np.arange(len(labels))
        dropped = hashed_uniform(start + rows, 0, 10) >= self._rates[self._classes.encode(self.exact_values(labels))]
        if len(self._dropped):
            dropped |= (
                np.unpackbits(self._dropped[start // 8 : (start + len(rows)) // 8 + 1])[start % 8 :][: len(rows)] > 0
            )
        return labels.take(pa.array(rows, mask=dropped))


@dataclass(frozen=True)
class Gathered:
    """This class holds the rows of a ledger's entries, as a sequence of tables.

    The tables of the oldest entries come first. Arrays over rows run through all the tables in turn.
    """

    tables: Sequence[Table]
    ages: Array  # of each table, as `recency.ages` gives them
    marks: Marks
    entries: Array  # each row's entry, by its place in the ledger

    def by_table(self, values: Array) -> list[Array]:
        """Split an array that has a value for each row into one array for each table."""
        return np.split(values, np.cumsum([table.rows for table in self.tables])[:-1])

    def column(self, name: str, read: Callable[[Table, Batch], Array], blank: Any) -> Array:
        """Read one column through all the tables, by applying `read` to each batch.

        The rows of a table that lacks the column get the value `blank`.
        """
        pieces = list[Array]()
        for table in self.tables:
            if spelled := table.find(name):
                pieces += [read(table, batch) for batch in table.batches(0, table.rows, BATCH_ROWS, [], [spelled])]
            else:
                pieces.append(np.full(table.rows, blank))
        return np.concatenate(pieces)

    def without_labels(self, is_withheld: Array) -> "Gathered":
        """Return the same rows, of which some count as having no label."""
        labels = np.where(is_withheld, np.uint64(0), self.marks.labels)
        return replace(self, marks=replace(self.marks, labels=labels))

    @cached_property
    def standing(self) -> Array:
        """Return whether each row has a label that no later row of the ledger replaces."""
        in_order = np.argsort(self.entries, kind="stable")
        return self.marks.take(in_order).standing[np.argsort(in_order)]


def gather(
    executor: Executor, entries: Sequence[LedgerEntry], marks: Sequence[Marks], newest: int, work: Location
) -> Gathered:
    """Read a ledger's entries as a few tables, joining the small entries of one age if they are many.

    The last `newest` entries are those that have just arrived.
    """
    ages = recency.ages(len(entries), newest)
    groups = list[list[int]]()
    for age in np.unique(ages)[::-1]:
        places = np.flatnonzero(ages == age).tolist()
        small = [i for i in places if entries[i].record["file"] == ROWS_FILE and len(marks[i]) < SMALL_ENTRY]
        small = small if len(small) > FEW_ENTRIES else []
        groups += [*filter(None, [small]), *([i] for i in sorted(set(places) - set(small)))]
    tasks = {str(i): partial(_joined, [entries[j] for j in group], work / str(i)) for i, group in enumerate(groups)}
    tables = list[Table]()
    members = list[list[int]]()
    for group, parts in zip(groups, executor.map("Reading the labels", tasks), strict=True):
        tables += [table for table, _ in parts]
        members += [[group[place] for place in places] for _, places in parts]
    in_turn = [place for places in members for place in places]
    return Gathered(
        tables,
        ages[[places[0] for places in members]],
        Marks.joined([marks[place] for place in in_turn]),
        np.repeat(in_turn, [len(marks[place]) for place in in_turn]),
    )


def _joined(entries: Sequence[LedgerEntry], folder: Location) -> list[tuple[Table, list[int]]]:
    """Concatenate entries that have the same schema and notation into tables, written in `folder`.

    Each table is returned with the indices of its entries.
    """
    if len(entries) == 1:
        return [(open_copy(entries[0].folder, entries[0].record), [0])]
    parts = list[tuple[Table, list[int]]]()
    waiting = dict[str, dict[int, pa.Table]]()

    def write(pieces: dict[int, pa.Table]) -> None:
        """Write these entries' rows as one Parquet file, and add its table to the result."""
        place = folder / str(len(parts))
        with (place / ROWS_FILE).atomic_write() as path:
            pq.write_table(pa.concat_tables(pieces.values()), path, row_group_size=8192)
        parts.append((open_copy(place, entries[max(pieces)].record), list(pieces)))

    for place, entry in enumerate(entries):
        rows = outputs.read_own_parquet(entry.folder / ROWS_FILE)
        record = entry.record
        folders = [url.rpartition("/")[0] for url in record["origins"]]
        kind = repr([rows.schema.types, rows.schema.names, record["typed"], record["notation"], folders])
        waiting.setdefault(kind, {})[place] = rows
        if place % 16 == 15 and sum(piece.nbytes for piece in waiting[kind].values()) > PART_BYTES:
            write(waiting.pop(kind))
    for pieces in waiting.values():
        write(pieces)
    return parts
