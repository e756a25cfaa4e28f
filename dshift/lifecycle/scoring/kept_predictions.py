"""A history's own copies of recent predictions, whose keys are hashed.

The user's file may be archived, or replaced by a revision, before the labels come.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.data.files.location import Location
from dshift.data.store import outputs
from dshift.data.tables.arrow_types import LogicalType, logical_type
from dshift.data.tables.frames import FrameTable
from dshift.data.tables.parquet import ParquetTable
from dshift.data.tables.table import Table
from dshift.integrations.delta_destination import recorded_destination
from dshift.lifecycle.batches import Revision
from dshift.lifecycle.scoring.batch_ledger import LabeledRevision, latest_labels
from dshift.lifecycle.scoring.joining import (
    BESIDE_NUMBERS,
    BESIDE_TEXT,
    Columns,
    HashedKeys,
    read_columns,
    stream_columns,
)
from dshift.lifecycle.scoring.predictions import PredictionTable, added_columns, as_flags
from dshift.options import ACCEPTED, CONFIDENCE, MONITORED, PREDICTION, PROBABILITY, REVIEW_WEIGHT
from dshift.settings import fingerprint_of

NUMBER_KEYS = LogicalType.NUMBER.name.lower()  # ends the name of a copy whose keys were numbers


@dataclass(frozen=True)
class KeptPredictions:
    """The predictions of one revision, as the history has them.

    Attributes:
        revision: The revision.
        table: The two hashes of each row's key, and what was predicted for it.
        has_number_keys: Whether the keys were numbers.
        positions: The position in the batch of each of the table's rows, if it has only some of them.
    """

    revision: Revision
    table: Table
    has_number_keys: bool
    positions: Array | None = None

    @classmethod
    def from_ledger(cls, labeled: LabeledRevision) -> "KeptPredictions":
        """Return the predictions of just the labelled rows, which is all that is left of a revision with no copy."""
        rows = latest_labels(labeled.entries)
        keys = {BESIDE_TEXT: rows["key"], BESIDE_NUMBERS: rows["key"]}
        answers = {name: rows[name] for name in rows.column_names if name not in ("row", "key", "label")}
        table = FrameTable(pa.table(keys | answers), labeled.revision.record["name"])
        return cls(labeled.revision, table, has_number_keys=True, positions=rows["row"].to_numpy())

    @property
    def predicted(self) -> PredictionTable:
        """These are the predictions, to be scored."""
        return PredictionTable(self.table, self.revision.origin)

    def hashes(self, column: str) -> Iterator[Array]:
        """Yield one of the hashes of the keys, in pieces."""
        return (piece[column].to_numpy() for piece in stream_columns(self.table, [column]))

    def to_arrow(self) -> pa.Table:
        """Read the whole table into memory."""
        return pa.table(read_columns(self.table, list(self.table.types)))

    def batch_positions(self, rows: Array) -> Array:
        """Return the positions in the batch of these rows of the table."""
        return rows if self.positions is None else self.positions[rows]

    def table_rows(self, positions: Array) -> Array:
        """Return the rows of the table that have these positions in the batch."""
        return positions if self.positions is None else np.searchsorted(self.positions, positions)


@dataclass(frozen=True)
class PredictionCopies:
    """The folder of copies in a history, for labels that are joined by one key.

    Attributes:
        history: The history's folder.
        key: The name of the key's column.
    """

    history: Location
    key: str

    @property
    def _folder(self) -> Location:
        """This is the folder of the copies."""
        return self.history / "predictions"

    @cached_property
    def _files(self) -> dict[str, Location]:
        """These are the copies, by their names without the kind of their keys."""
        names = [name for name in self._folder.names() if name.endswith(".parquet")]
        return {name.rpartition("-")[0]: self._folder / name for name in names}

    def dates(self) -> set[str]:
        """Return the dates of which some job's predictions are kept."""
        return {stem.rpartition("-")[0] for stem in self._files}

    def _stem(self, revision: Revision) -> str:
        """Return the name of a revision's copy, without the kind of its keys."""
        output = revision.origin.get("output") if revision.is_legacy else revision.record["batch"]
        return f"{revision.record['date']}-{fingerprint_of(revision.name, output, self.key)}"

    def has(self, revision: Revision) -> bool:
        """Return whether a revision has a copy."""
        return self._stem(revision) in self._files

    def open(self, revision: Revision) -> KeptPredictions | None:
        """Open a revision's copy, if it has one."""
        file = self._files.get(self._stem(revision))
        if file is None:
            return None
        table = ParquetTable(file, revision.origin.get("url"))
        return KeptPredictions(revision, table, has_number_keys=file.name.endswith(f"-{NUMBER_KEYS}.parquet"))

    def keep_output(self, revision: Revision) -> None:
        """Copy a revision's output, unless that is done, or the output is gone, has changed or lacks the key."""
        if self.has(revision) or "url" not in revision.origin:
            return
        destination = recorded_destination(revision.origin["url"])
        if destination.has_fingerprint(revision.origin["output"]):
            table = destination.read()
            if table.find(self.key):
                self.keep(revision, table)

    def keep(self, revision: Revision, table: Table) -> None:
        """Copy the predictions that a revision wrote."""
        key = table.require(self.key, "given to --key")
        scored = (PROBABILITY, REVIEW_WEIGHT, MONITORED, ACCEPTED)
        names = [PREDICTION, CONFIDENCE, *(name for name in added_columns(table) if name.startswith(scored))]

        def copied(name: str, cells: pa.Array) -> pa.Array | Array:
            """Return a column's cells in their own type, however the output spells them."""
            if name in (PREDICTION, MONITORED + PREDICTION):
                return cells
            return as_flags(cells) if name == ACCEPTED else table.notation.parse_numbers(cells)[0]

        def hashed(columns: Columns) -> pa.Table:
            """Return a piece of the predictions, with the hashes in place of the key."""
            answers = {name: copied(name, columns[name]) for name in names}
            return pa.table(HashedKeys.of(columns[key]).columns() | answers)

        pieces = map(hashed, stream_columns(table, [key, *names]))
        first = next(pieces)
        stem = self._stem(revision)
        file = self._folder / f"{stem}-{logical_type(table.types[key]).name.lower()}.parquet"
        outputs.write_tables(file, first.schema, itertools.chain([first], pieces), table.rows)
        self._files[stem] = file

    def remove(self, revision: Revision) -> None:
        """Remove a revision's copy, if it has one."""
        file = self._files.pop(self._stem(revision), None)
        if file:
            file.remove()
