"""The labels that wait for their batch, in a history.

`waiting/DATE/` is a ledger of those that came on one date. An entry holds the hashes of their keys, and its record the
addresses of their job. Once some have found a batch, a small file in its folder says which, so nothing is rewritten.
"""

import datetime
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dshift.arrays import Array
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.store import outputs
from dshift.lifecycle.batches import Addresses, AddressesOn, Likeness
from dshift.lifecycle.ledger import Ledger, LedgerEntry
from dshift.lifecycle.scoring.batch_ledger import canonical_labels, concat_tables
from dshift.lifecycle.scoring.joining import BESIDE_NUMBERS, BESIDE_TEXT, HashedKeys
from dshift.pipeline.scan.row_copies import ROWS_FILE
from dshift.settings import fingerprint_of

UNDATED = np.datetime64("NaT", "D")


@dataclass(frozen=True)
class Labels:
    """Some late labels, as a job holds them.

    Attributes:
        keys: Each one's key.
        values: Each one's label.
        dates: The date of each one's batch, or `UNDATED` if the job does not say.
    """

    keys: HashedKeys
    values: pa.Array
    dates: Array

    def __len__(self) -> int:
        return len(self.values)

    @classmethod
    def concatenate(cls, pieces: Sequence["Labels"]) -> "Labels":
        """Join several sets of labels end to end."""
        values = concat_tables([pa.table({"label": piece.values}) for piece in pieces])["label"].combine_chunks()
        keys = HashedKeys.concatenate([piece.keys for piece in pieces])
        return cls(keys, values, np.concatenate([piece.dates for piece in pieces]))

    def take(self, rows: Array) -> "Labels":
        """Return the labels at these indices."""
        return Labels(self.keys.take(rows), self.values.take(rows), self.dates[rows])

    @property
    def row_hashes(self) -> Array:
        """This is a hash of each one's key and date, which all the labels of one row share."""
        return self.keys.beside_text + pd.util.hash_array(self.dates.view(np.int64))

    def latest_indices(self) -> Array:
        """Return the index of each row's last label."""
        return np.flatnonzero(~pd.Index(self.row_hashes).duplicated("last"))

    @property
    def hashes(self) -> Array:
        """This is a hash of each one's key, date and label."""
        return self.row_hashes + pd.util.hash_array(canonical_labels(self.values))


class WaitingEntry(NamedTuple):
    """The labels of one entry that still wait, their rows in it, and the date from which they have waited."""

    entry: LedgerEntry
    rows: Array
    labels: Labels
    since: str
    settled_prefix: str  # of the files that say which wait no longer, for this job

    def settle(self, is_settled: Array) -> None:
        """Note that these of its labels wait no longer."""
        rows = self.rows[is_settled]
        if len(rows):
            name = hashlib.sha256(rows.tobytes()).hexdigest()[:20]
            records.save(self.entry.folder / f"{self.settled_prefix}{name}.npz", rows)


@dataclass(frozen=True)
class WaitingLabels:
    """The labels of one job that wait in a history.

    Attributes:
        history: The history's folder.
        addresses_on: Gives the job's addresses on any date.
        key: The name of the key's column.
    """

    history: Location
    addresses_on: AddressesOn
    key: str

    def read(self, first_date: str) -> list[WaitingEntry]:
        """Read the entries whose labels have waited since this date or later, in the order of their writing."""
        folder = self.history / "waiting"
        waiting = []
        for since in folder.names():
            entries = Ledger(folder / since).entries() if since >= first_date else []
            waiting += [
                _unsettled(entry, since, self._settled_prefix(entry)) for entry in entries if self._is_ours(entry)
            ]
        waiting.sort(key=lambda each: each.entry.record["written"])
        return [each for each in waiting if len(each.rows)]

    def _is_ours(self, entry: LedgerEntry) -> bool:
        """Return whether this job added an entry."""
        job = self.addresses_on(datetime.date.fromisoformat(entry.record["came"]))
        return entry.record["key"] == self.key and job.likeness(Addresses(**entry.record["job"])) != Likeness.NONE

    def _settled_prefix(self, entry: LedgerEntry) -> str:
        """Return how this job's notes on an entry are named. Another job of the same run and input has its own."""
        job = self.addresses_on(datetime.date.fromisoformat(entry.record["came"]))
        is_own_output = job.output is None or job.shares(Addresses(**entry.record["job"]), "output")
        return f"settled-{'own' if is_own_output else fingerprint_of(job.output)}-"

    def add(self, labels: Labels, came: datetime.date, since: str) -> None:
        """Add an entry for some labels that came with the job of one date, and that wait from the date `since`."""
        ledger = Ledger(self.history / "waiting" / since)
        entries = ledger.entries()
        job = self.addresses_on(came).to_json()
        content = hashlib.sha256(labels.hashes.tobytes()).hexdigest()
        identity = fingerprint_of(job, content, [entry.identity for entry in entries])
        (folder,) = ledger.new_entry_folders([identity], after=entries)
        table = pa.table(labels.keys.columns() | {"label": labels.values, "date": labels.dates})
        outputs.write_tables(folder / ROWS_FILE, table.schema, [table], len(table))
        record = {"came": str(came), "job": job, "key": self.key, "has_number_keys": labels.keys.are_numbers}
        written = datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")
        LedgerEntry.commit(folder, record | {"written": written})


def _unsettled(entry: LedgerEntry, since: str, settled_prefix: str) -> WaitingEntry:
    """Read those of an entry's labels that still wait."""
    table = outputs.read_own_parquet(entry.folder / ROWS_FILE)
    is_waiting = np.ones(len(table), bool)
    for rows in records.load_each([entry.folder / name for name in entry.files if name.startswith(settled_prefix)]):
        is_waiting[rows] = False
    keys = HashedKeys(table[BESIDE_TEXT].to_numpy(), table[BESIDE_NUMBERS].to_numpy(), entry.record["has_number_keys"])
    labels = Labels(keys, table["label"].combine_chunks(), table["date"].to_numpy().astype(UNDATED.dtype))
    rows = np.flatnonzero(is_waiting)
    return WaitingEntry(entry, rows, labels.take(rows), since, settled_prefix)
