"""The ledger of one batch's late labels, in a history.

Each entry holds labels for rows of one revision's predictions, by their positions there, with what was predicted for
them. Its record has that `revision`, the name of the `key`, and the date on which the labels `came`.
"""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from dshift.arrays import Array
from dshift.data.files.location import Location
from dshift.data.store import outputs
from dshift.data.tables.normalization import canonical_value
from dshift.lifecycle.batches import Batch, Revision
from dshift.lifecycle.ledger import Ledger, LedgerEntry
from dshift.pipeline.scan.row_copies import ROWS_FILE

LABEL_COLUMNS = ["row", "key", "label"]  # the first columns of an entry. What was predicted follows them


@dataclass(frozen=True)
class LabeledRevision:
    """A revision that has labels.

    Attributes:
        revision: The revision.
        entries: Its entries in the order of their dates, so that running an earlier night again undoes no correction.
    """

    revision: Revision
    entries: list[LedgerEntry]


@dataclass(frozen=True)
class BatchLedger:
    """The ledger of a batch, in the history that is in a folder."""

    history: Location
    batch: Batch

    @property
    def _ledger(self) -> Ledger:
        """This is the ledger to which new entries go."""
        return Ledger(self.history / "labels" / self.batch.name)

    def read(self) -> list[LabeledRevision]:
        """Read the entries of each revision that has any, in the order in which those got their first."""
        by_revision: dict[str, list[LedgerEntry]] = {}
        for name, entry in [*self._legacy_entries(), *self._own_entries()]:
            by_revision.setdefault(name, []).append(entry)
        return [
            LabeledRevision(self._revision(name, entries[0]), sorted(entries, key=lambda entry: entry.record["came"]))
            for name, entries in by_revision.items()
        ]

    def _own_entries(self) -> list[tuple[str, LedgerEntry]]:
        """Read the entries that name their revision."""
        return [(entry.record["revision"], entry) for entry in self._ledger.entries() if "revision" in entry.record]

    def _legacy_entries(self) -> list[tuple[str, LedgerEntry]]:
        """Read the entries of format 2, which are in a ledger for the batch's files that other jobs may share."""
        legacy = [revision for revision in self.batch.predicted if revision.is_legacy]
        models = {revision.record["model"] for revision in legacy}
        return [
            (name, entry)
            for name in dict.fromkeys(revision.name for revision in legacy)
            for entry in Ledger(self.history / "labels" / name).entries()
            if "revision" not in entry.record and entry.record["model"] in models
        ]

    def _revision(self, name: str, first_entry: LedgerEntry) -> Revision:
        """Return the revision of this name. One that was scored without ever being recorded is known by its entry."""
        model = first_entry.record["model"]
        for revision in self.batch.predicted:
            if revision.name == name and revision.record["model"] == model:
                return revision
        return Revision("", self.batch.latest.record | {"model": model, "predictions": {"revision": name}})

    def add(self, revision: Revision, labeled: pa.Table, key: str, came: str) -> None:
        """Add an entry for the rows whose labels are news, if there are any.

        Args:
            revision: The revision whose rows they are.
            labeled: The labelled rows. Its first columns are `LABEL_COLUMNS`.
            key: The name of the key's column.
            came: The date on which the labels came, in ISO form.
        """
        entries = next((each.entries for each in self.read() if each.revision.name == revision.name), [])
        known_then = [entry for entry in entries if entry.record["came"] <= came]
        for known in filter(None, [known_then, entries if len(entries) > len(known_then) else []]):
            labeled = labeled.filter(_is_new_or_changed(labeled, latest_labels(known)))
        if not len(labeled):
            return
        identities = [entry.identity for entry in entries]
        identity = hashlib.sha256(repr([revision.name, came, identities]).encode())
        identity.update(labeled["row"].to_numpy().tobytes())
        identity.update(pd.util.hash_array(canonical_labels(labeled["label"])).tobytes())
        (folder,) = self._ledger.new_entry_folders([identity.hexdigest()[:20]], after=self._ledger.entries())
        outputs.write_tables(folder / ROWS_FILE, labeled.schema, [labeled], len(labeled))
        record: dict[str, Any] = {"revision": revision.name, "model": revision.record["model"]}
        LedgerEntry.commit(folder, record | {"key": key, "came": came})


def latest_labels(entries: Sequence[LedgerEntry]) -> pa.Table:
    """Return the last label that some entries of one revision give each row, in the order of the rows."""
    joined = concat_tables([outputs.read_own_parquet(entry.folder / ROWS_FILE) for entry in entries])
    last_from_the_end = np.unique(joined["row"].to_numpy()[::-1], return_index=True)[1]
    return joined.take(len(joined) - 1 - last_from_the_end)


def concat_tables(tables: Sequence[pa.Table]) -> pa.Table:
    """Join tables end to end, in the columns that all have. A column whose type differs among them becomes text."""
    columns = {}
    for name in tables[0].column_names:
        if all(name in table.column_names for table in tables):
            pieces = [table[name] for table in tables]
            if len({piece.type for piece in pieces}) > 1:
                pieces = [piece.cast(pa.string()) for piece in pieces]
            columns[name] = pa.chunked_array([chunk for piece in pieces for chunk in piece.chunks], pieces[0].type)
    return pa.table(columns)


def _is_new_or_changed(labeled: pa.Table, known: pa.Table) -> Array:
    """Return whether each labelled row is missing from `known`, which is sorted by row, or has another label there."""
    rows = labeled["row"].to_numpy()
    known_rows = known["row"].to_numpy()
    indices = np.minimum(np.searchsorted(known_rows, rows), len(known) - 1)
    is_new = known_rows[indices] != rows
    is_changed = canonical_labels(labeled["label"]) != canonical_labels(known["label"])[indices]
    return is_new | is_changed


def canonical_labels(labels: pa.Array | pa.ChunkedArray) -> Array:
    """Return each label in its canonical spelling, so that labels of different types can be compared."""
    encoded = (
        pa.chunked_array([labels] if isinstance(labels, pa.Array) else labels).combine_chunks().dictionary_encode()
    )
    spellings = np.array([canonical_value(value) for value in encoded.dictionary.to_pylist()], object)
    return spellings[encoded.indices.to_numpy()]
