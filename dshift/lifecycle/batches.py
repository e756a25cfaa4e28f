"""What a history's batches are called, and which job each belongs to.

A batch is named by its job and its date. A job is known by its *addresses* on that date: its run, its input and its
output. Each time that a batch is checked or predicted with other rows, another model or other options is a *revision*
of it, and has a record of its own.
"""

import datetime
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any

from dshift.data.files.location import Location
from dshift.settings import fingerprint_of

Json = dict[str, Any]


@dataclass(frozen=True)
class Addresses:
    """Where a job reads and writes on one date. None of these holds a secret.

    Attributes:
        history: The history's folder, against which the others are compared once a project has been moved.
        run: The run's folder. A record of format 1 or 2 has none.
        input: The batch, or None if that was in memory.
        output: The predictions, or None if the batch was only checked.
        is_scheduled: Whether they are a job file's, and not a command's.
    """

    history: str
    run: str | None
    input: str | None = None
    output: str | None = None
    is_scheduled: bool = False

    def shares(self, other: "Addresses", name: str) -> bool:
        """Return whether both have the same address of this name, in full or relative to their histories."""
        own, theirs = getattr(self, name), getattr(other, name)
        if own is None or theirs is None:
            return False
        return own == theirs or self._relative(own) == other._relative(theirs)

    def _relative(self, address: str) -> str:
        """Return a local path relative to a local history, and any other address as it is."""
        return (
            os.path.relpath(address, self.history)
            if os.path.isabs(address) and os.path.isabs(self.history)
            else address
        )

    def is_same_job(self, other: "Addresses") -> bool:
        """Return whether both apply one run to one input, or write one output. So one address can be edited."""
        return (self.shares(other, "run") and self.shares(other, "input")) or self.shares(other, "output")

    def to_json(self) -> Json:
        """Return the addresses as a record keeps them."""
        return asdict(self)


AddressesOn = Callable[[datetime.date], Addresses]


@dataclass(frozen=True)
class Revision:
    """One check or prediction of a batch.

    Attributes:
        file: The name of its record's file.
        record: That record, as `History` reads it.
    """

    file: str
    record: Json

    @property
    def origin(self) -> Json:
        """What its predictions are of and where they went. It is empty if the batch was only checked."""
        return self.record["predictions"] or {}

    @property
    def is_legacy(self) -> bool:
        """Whether its record is of format 1 or 2, which named a batch by its files."""
        return self.record["job"] is None

    @property
    def name(self) -> str:
        """The hash by which a ledger's entries name these predictions."""
        if self.is_legacy:
            return self.record["fingerprint"]
        return self.origin.get("revision") or fingerprint_of(self.record["fingerprint"], self.record["model"])

    @property
    def is_repeat(self) -> bool:
        """Whether its rows are those of an earlier date's batch."""
        return any(column["fault"] == "stale" for column in self.record["columns"])

    @property
    def score_name(self) -> str:
        """The name of the file that holds its batch's score, if these predictions are the first to be scored."""
        return "-".join(filter(None, [self.record["batch"], self.record["model"]])) + ".json"

    def addresses(self, history: Location) -> Addresses:
        """Return where its job read and wrote."""
        if not self.is_legacy:
            return Addresses(**self.record["job"])
        url = self.origin.get("url")
        return Addresses(str(history), run=None, output=url and str(Location.of(url)))


@dataclass(frozen=True)
class Batch:
    """The rows that one job had on one date.

    Attributes:
        name: A hash that stays the same however they are revised.
        date: The date, in ISO form.
        revisions: Each check and prediction of them, oldest first.
    """

    name: str
    date: str
    revisions: tuple[Revision, ...]

    @cached_property
    def predicted(self) -> list[Revision]:
        """The revisions that have predictions, oldest first."""
        return [revision for revision in self.revisions if revision.origin]

    @property
    def latest(self) -> Revision:
        """The revision that stands: the last to be predicted, or else the last to be checked."""
        return (self.predicted or self.revisions)[-1]

    @property
    def first_seen(self) -> str:
        """The time at which it was first recorded."""
        return self.revisions[0].record["seen"]


def group_into_batches(revisions: Iterable[Revision]) -> list[Batch]:
    """Group revisions by their batches, and sort those by date and then by when they were first recorded.

    A legacy record has no batch's name. It belongs with the earlier ones of its date that have the same output.
    """
    groups: dict[tuple[str, str], list[Revision]] = {}
    legacy_names: dict[tuple[str, str], str] = {}
    for revision in sorted(revisions, key=lambda each: (each.record["date"], each.record["seen"])):
        date = revision.record["date"]
        name = revision.record["batch"]
        if revision.is_legacy:
            output = revision.origin.get("url", revision.file)
            name = legacy_names.setdefault((date, output), fingerprint_of(date, revision.file))
        groups.setdefault((date, name), []).append(revision)
    return [Batch(name, date, tuple(group)) for (date, name), group in groups.items()]


def batches_of_job(
    batches: Sequence[Batch], history: Location, addresses_on: AddressesOn, label: str | None
) -> list[Batch]:
    """Return those of a history's batches that are a job's own.

    On a date when the job has none, it takes those that a command made with its run, and those of an earlier release
    whose model has its `label`.
    """
    by_date: dict[str, list[Batch]] = {}
    for batch in batches:
        by_date.setdefault(batch.date, []).append(batch)
    own = []
    for date, of_date in by_date.items():
        job = addresses_on(datetime.date.fromisoformat(date))
        ranks = [min(_claim(job, revision, history, label) for revision in batch.revisions) for batch in of_date]
        best = min(ranks)
        own += [batch for batch, rank in zip(of_date, ranks, strict=True) if rank == best < NOT_OURS]
    return own


NOT_OURS = 3


def _claim(job: Addresses, revision: Revision, history: Location, label: str | None) -> int:
    """Rank how surely a revision is a job's own, from 0 to `NOT_OURS`."""
    recorded = revision.addresses(history)
    has_same_run = job.shares(recorded, "run")
    if job.is_same_job(recorded):
        return 0 if has_same_run else 1
    if revision.is_legacy:
        return 2 if label is None or revision.origin.get("label") in (None, label) else NOT_OURS
    return 2 if has_same_run and not recorded.is_scheduled else NOT_OURS


def normalised_record(record: Mapping[str, Any]) -> Json:
    """Return a batch's record of any format with the keys of today's. In an earlier one, `batch` is a fingerprint."""
    return {"model": None, "job": None, "content": None, "fingerprint": record["batch"], **record}
