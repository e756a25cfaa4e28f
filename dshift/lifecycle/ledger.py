"""A ledger of late labels: an append-only log, kept as a folder of entries to which files are only ever added.

A run has a ledger of the labels that `update` was given, and a history has one for each batch that was scored and for
each night's labels that wait for their batch.

An entry's name is a hash of what it holds and of the entries before it. So copies of one job write the same entry, and
other jobs never write each other's. Its record is written last, so it is there whole or not at all. What later happens
to an entry is noted by adding a small marker file to its folder.
"""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any

from dshift.data.files.location import Location
from dshift.errors import InputError

# Before 3, an entry names a batch by its files. In 1, it holds a whole table, and has its outcome in its record.
FORMAT = 3
ENTRY_NAME = re.compile(r"\d{6}-[0-9a-f]{20}")  # its number in the sequence, and its identity
RECORD_FILE = "labels.json"
JUDGED_FILE = "judged.json"
CLEARED_FILE = "cleared-of-noise.json"
READER_THREADS = 16  # for the small files of remote storage, each of which takes a round trip


class SetAsideReason(StrEnum):
    """Why an entry is set aside, so that no model learns from it."""

    ROLLBACK = "rollback"  # the model that learned from it was rolled back
    SCRAMBLED = "scrambled"  # it gives known rows other labels, at random
    NOISE = "noise"  # no model could predict it, which more labels of its kind may yet change
    PICKED = "picked"  # its rows have selection bias, which would bias the class prior and the risks
    REFUSED = "refused"  # its update ended on bad input

    @property
    def file(self) -> str:
        """This is the name of the marker file that sets an entry aside for this reason."""
        return f"set-aside-{self}.json"


@dataclass(frozen=True)
class LedgerEntry:
    """One delivery of labels in a ledger.

    Attributes:
        folder: Where its rows, its record and its markers are.
        record: What was noted about the labels when they came.
        files: The names of the files that were in its folder when it was read.
        is_read_only: Whether a dry run has read it, so that no marker is written.
    """

    folder: Location
    record: dict[str, Any]
    files: frozenset[str] = frozenset()
    is_read_only: bool = False

    @classmethod
    def commit(cls, folder: Location, record: dict[str, Any]) -> "LedgerEntry":
        """Write an entry's record, which makes it part of the ledger. Its rows must be in the folder already."""
        record = {"format": FORMAT} | record
        (folder / RECORD_FILE).write_json(record)
        return cls(folder, record)

    @property
    def identity(self) -> str:
        """This is the hash in the entry's name, by which a model records that it learned from it."""
        return self.folder.name.partition("-")[2]

    @property
    def sequence_number(self) -> int:
        """This is the entry's position in the ledger, from 1. Jobs that overlap may give two entries the same."""
        return int(self.folder.name.partition("-")[0])

    @property
    def is_judged(self) -> bool:
        """This is true if an update that had the entry came to its end."""
        return JUDGED_FILE in self.files or bool(self.record.get("outcome"))

    @property
    def set_aside_reason(self) -> SetAsideReason | None:
        """This is the reason for which the entry is set aside, or None if it is not, or is no longer."""
        is_lifted = {SetAsideReason.REFUSED: self.is_judged, SetAsideReason.NOISE: CLEARED_FILE in self.files}
        for reason in SetAsideReason:
            if reason.file in self.files and not is_lifted.get(reason):
                return reason
        return None

    def judge(self, outcome: str) -> None:
        """Note that an update which had this entry came to its end, with its outcome in words."""
        self._mark(JUDGED_FILE, {"outcome": outcome})

    def clear_of_noise(self) -> None:
        """Note that the labels are not noise. This overrules any marker that says so, even a later one."""
        self._mark(CLEARED_FILE, {})

    def set_aside(self, reason: SetAsideReason) -> None:
        """Note that no model should learn from this entry."""
        self._mark(reason.file, {"reason": reason})

    def _mark(self, name: str, content: dict[str, Any]) -> None:
        """Add a marker file to the entry's folder."""
        if not self.is_read_only:
            (self.folder / name).write_json(content)


@dataclass(frozen=True)
class Ledger:
    """A folder of entries.

    Attributes:
        location: The folder.
        original: For a dry run, the real ledger, whose entries come first and are left as they are.
    """

    location: Location
    original: "Ledger | None" = None

    def with_drafts_in(self, folder: Location) -> "Ledger":
        """Return a view of this ledger whose new entries go to another folder."""
        return Ledger(folder, original=self)

    def entries(self) -> list[LedgerEntry]:
        """Read the committed entries, in the order in which they were added."""
        folders = [self.location / name for name in self.location.names() if ENTRY_NAME.fullmatch(name)]
        if self.location.is_local:
            entries = list(map(_read_entry, folders))
        else:
            with ThreadPoolExecutor(READER_THREADS) as pool:
                entries = list(pool.map(_read_entry, folders))
        earlier = [replace(entry, is_read_only=True) for entry in self.original.entries()] if self.original else []
        return earlier + [entry for entry in entries if entry is not None]

    def new_entry_folders(self, identities: Sequence[str], after: Sequence[LedgerEntry]) -> list[Location]:
        """Return the folders for new entries that have these identities, numbered to follow the entries `after`."""
        last = max((entry.sequence_number for entry in after), default=0)
        return [self.location / f"{number:06}-{identity}" for number, identity in enumerate(identities, last + 1)]


def _read_entry(folder: Location) -> LedgerEntry | None:
    """Read the entry in a folder, or return None if it has not been committed."""
    files = frozenset(folder.names())
    if RECORD_FILE not in files:
        return None
    record = (folder / RECORD_FILE).read_json()
    if record["format"] > FORMAT:
        raise InputError(f"{folder} has labels format {record['format']}; this dshift reads {FORMAT}. Upgrade dshift.")
    return LedgerEntry(folder, record, files)
