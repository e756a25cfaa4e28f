"""A ledger of late labels: a folder of entries, to which files are only ever added.

An entry is named for what it holds and for the entries before it. So copies of one job write the same entry, and other
jobs never write each other's. Its record is written last, so it is there whole or not at all.
"""

import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from dshift.errors import InputError
from dshift.io.location import Location

FORMAT = 2  # an entry of format 1 holds all of a table, repeats included, and has its outcome in its record
ENTRY = re.compile(r"\d{6}-[0-9a-f]{20}")
RECORD, JUDGED, CLEARED = "labels.json", "judged.json", "cleared-of-noise.json"
ROWS = "rows.parquet"


class Reason(StrEnum):
    """For which an entry is set aside."""

    ROLLBACK = "rollback"
    SCRAMBLED = "scrambled"  # it gives known rows other labels, at random
    NOISE = "noise"  # no model could predict it, which more labels of its kind may yet change
    REFUSED = "refused"  # its update ended on bad input

    @property
    def file(self) -> str:
        return f"set-aside-{self}.json"


@dataclass(frozen=True)
class Entry:
    folder: Location
    record: dict[str, Any]
    files: frozenset[str] = frozenset()

    @classmethod
    def commit(cls, folder: Location, record: dict[str, Any]) -> "Entry":
        """Once its rows are in the folder."""
        (folder / RECORD).write_json(record := {"format": FORMAT} | record)
        return cls(folder, record)

    @property
    def identity(self) -> str:
        return self.folder.name.partition("-")[2]

    @property
    def is_judged(self) -> bool:
        """Whether an update that had it came to its end."""
        return JUDGED in self.files or bool(self.record.get("outcome"))

    @property
    def aside_for(self) -> Reason | None:
        lifted = {Reason.REFUSED: self.is_judged, Reason.NOISE: CLEARED in self.files}
        return next((reason for reason in Reason if reason.file in self.files and not lifted.get(reason)), None)

    def judge(self, outcome: str) -> None:
        (self.folder / JUDGED).write_json({"outcome": outcome})

    def clear_of_noise(self) -> None:
        (self.folder / CLEARED).write_json({})

    def set_aside(self, reason: Reason) -> None:
        (self.folder / reason.file).write_json({"reason": reason})


@dataclass(frozen=True)
class Ledger:
    location: Location

    def entries(self) -> list[Entry]:
        """In the order in which they came."""
        folders = [self.location / name for name in self.location.names() if ENTRY.fullmatch(name)]
        if self.location.local:
            return list(filter(None, map(_read, folders)))
        with ThreadPoolExecutor(16) as pool:
            return list(filter(None, pool.map(_read, folders)))

    def places(self, identities: Sequence[str], after: Sequence[Entry]) -> list[Location]:
        """The folders for new entries."""
        last = max((int(entry.folder.name[:6]) for entry in after), default=0)
        return [self.location / f"{number:06}-{name}" for number, name in enumerate(identities, last + 1)]


def _read(folder: Location) -> Entry | None:
    if RECORD not in (files := frozenset(folder.names())):
        return None
    record = (folder / RECORD).read_json()
    if record["format"] > FORMAT:
        raise InputError(f"{folder} has labels format {record['format']}; this dshift reads {FORMAT}. Upgrade dshift.")
    return Entry(folder, record, files)
