"""A ledger's entries as a few tables, so that a year of nights costs what their rows do."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from dshift.arrays import Array
from dshift.io.location import Location
from dshift.io.storage import outputs
from dshift.io.storage.ledger import ROWS, Entry
from dshift.io.table import Table
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.updating import copies, recency
from dshift.pipeline.updating.identity import Marks

FEW_ENTRIES = 8  # of one age, which stay apart
SMALL_ENTRY = 2**16  # rows. A larger one is read where it lies
PART_BYTES = 2**27


@dataclass(frozen=True)
class Gathered:
    """The rows of all the tables in turn. The tables of the oldest entries come first."""

    tables: Sequence[Table]
    ages: Array  # of each table, as `recency.ages` gives them
    marks: Marks
    entries: Array  # each row's entry, by its place in the ledger

    def by_table(self, values: Array) -> list[Array]:
        return np.split(values, np.cumsum([table.rows for table in self.tables])[:-1])

    @cached_property
    def standing(self) -> Array:
        in_order = np.argsort(self.entries, kind="stable")
        return self.marks.take(in_order).standing[np.argsort(in_order)]


def gather(
    executor: Executor, entries: Sequence[Entry], marks: Sequence[Marks], newest: int, work: Location
) -> Gathered:
    """The last `newest` entries have just come."""
    ages, groups = recency.ages(len(entries), newest), list[list[int]]()
    for age in np.unique(ages)[::-1]:
        places = np.flatnonzero(ages == age).tolist()
        small = [i for i in places if entries[i].record["file"] == ROWS and len(marks[i]) < SMALL_ENTRY]
        small = small if len(small) > FEW_ENTRIES else []
        groups += [*filter(None, [small]), *([i] for i in sorted(set(places) - set(small)))]
    tasks = {str(i): partial(_joined, [entries[j] for j in group], work / str(i)) for i, group in enumerate(groups)}
    tables, members = list[Table](), list[list[int]]()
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


def _joined(entries: Sequence[Entry], folder: Location) -> list[tuple[Table, list[int]]]:
    """Each table is of entries that read alike, and comes with their places."""
    if len(entries) == 1:
        return [(copies.opened(entries[0].folder, entries[0].record), [0])]
    parts, waiting = list[tuple[Table, list[int]]](), dict[str, dict[int, pa.Table]]()

    def write(pieces: dict[int, pa.Table]) -> None:
        place = folder / str(len(parts))
        with (place / ROWS).writing() as path:
            pq.write_table(pa.concat_tables(pieces.values()), path, row_group_size=8192)
        parts.append((copies.opened(place, entries[max(pieces)].record), list(pieces)))

    for place, entry in enumerate(entries):
        rows, record = outputs.read_back(entry.folder / ROWS), entry.record
        folders = [url.rpartition("/")[0] for url in record["origins"]]
        kind = repr([rows.schema.types, rows.schema.names, record["typed"], record["notation"], folders])
        waiting.setdefault(kind, {})[place] = rows
        if place % 16 == 15 and sum(piece.nbytes for piece in waiting[kind].values()) > PART_BYTES:
            write(waiting.pop(kind))
    for pieces in waiting.values():
        write(pieces)
    return parts
