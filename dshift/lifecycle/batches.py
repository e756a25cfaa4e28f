"""What a history's batches are called, and which job each belongs to.

A batch is named by its job and its date. A job is known by its *addresses* on that date: its run, its input and its
output. Each time that a batch is checked or predicted with other rows, another model or other options is a *revision*
of it, and has a record of its own.
"""

import datetime
import itertools
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any

from dshift.data.files.location import Location
from dshift.settings import fingerprint_of

Json = dict[str, Any]
REFERENCE_DATE = datetime.date(2000, 1, 1)  # on which jobs' addresses are compared, whatever their batches' dates


class Likeness(IntEnum):
    """What a job's addresses have in common with recorded ones. A job owns the likest batches of each date."""

    NONE = 0
    LEGACY = 1  # a record of format 1 or 2, which names no run
    LEGACY_SAME_INPUT = 2
    COMMAND_OF_SAME_RUN = 3
    SAME_RUN_AND_INPUT = 4
    SAME_OUTPUT = 5
    SAME_RUN_AND_OUTPUT = 6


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

    def likeness(self, recorded: "Addresses") -> Likeness:
        """Rank how surely some recorded addresses are this job's, on the same date."""
        run, batch, output = (self.shares(recorded, name) for name in ("run", "input", "output"))
        if output:
            return Likeness.SAME_RUN_AND_OUTPUT if run else Likeness.SAME_OUTPUT
        if recorded.run is None:
            return Likeness.LEGACY_SAME_INPUT if batch else Likeness.LEGACY
        if run and batch:
            return Likeness.SAME_RUN_AND_INPUT
        return Likeness.COMMAND_OF_SAME_RUN if run and not recorded.is_scheduled else Likeness.NONE

    def revises(self, recorded: "Addresses") -> bool:
        """Return whether predicting with these addresses revises the batch that has those, on the same date.

        Two job files with different outputs are two jobs, and two commands with different runs have two batches.
        """
        likeness = self.likeness(recorded)
        if likeness == Likeness.SAME_OUTPUT:
            return self.is_scheduled or recorded.run is None
        are_two_jobs = self.is_scheduled and recorded.is_scheduled and self.output and recorded.output
        return likeness == Likeness.SAME_RUN_AND_OUTPUT or (
            likeness == Likeness.SAME_RUN_AND_INPUT and not are_two_jobs
        )

    def fingerprint(self) -> str:
        """Return a hash of the addresses, which stays the same if the whole project is moved."""
        addresses = (self.run, self.input, self.output)
        return fingerprint_of(*(address and self._relative(address) for address in addresses))

    def to_json(self) -> Json:
        """Return the addresses as a record keeps them."""
        return asdict(self)


AddressesOn = Callable[[datetime.date], Addresses]


@dataclass(frozen=True)
class Owner:
    """The job or command that a batch is of, in a form that can be compared across dates without its job file.

    Attributes:
        addresses: Its addresses on the batch's date.
        reference: A job's addresses on `REFERENCE_DATE`. A command has none, nor has an earlier release's record.
        label: The name of its model's label, if that is known.
    """

    addresses: Addresses
    reference: Addresses | None = None
    label: str | None = None

    def likeness(self, other: "Owner") -> Likeness:
        """Rank how surely another batch's owner is this one."""
        if self.reference and other.reference:
            return self.reference.likeness(other.reference)
        if self.addresses.run is None or other.addresses.run is None:
            has_other_label = self.label and other.label and self.label != other.label
            return Likeness.NONE if has_other_label else Likeness.LEGACY
        return Likeness.COMMAND_OF_SAME_RUN if self.addresses.shares(other.addresses, "run") else Likeness.NONE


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
    def score_name(self) -> str:
        """The name of the file that holds its batch's score, if these predictions are the first to be scored."""
        return "-".join(filter(None, [self.record["batch"], self.record["model"]])) + ".json"

    def addresses(self, history: Location) -> Addresses:
        """Return where its job read and wrote."""
        if not self.is_legacy:
            return Addresses(**self.record["job"])
        url = self.origin.get("url")
        batch = self.origin.get("input", {}).get("url")
        return Addresses(str(history), run=None, input=batch, output=url and str(Location.of(url)))

    def owner(self, history: Location) -> Owner:
        """Return the job or command that recorded it."""
        reference = self.record.get("reference_job")
        return Owner(self.addresses(history), reference and Addresses(**reference), self.origin.get("label"))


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
    batches: Sequence[Batch], history: Location, addresses_on: AddressesOn, label: str | None, tonight: str
) -> list[Batch]:
    """Return those of a history's batches that are a job's own. An earlier release's must be of the job's `label`."""

    def likeness(job: Addresses, revision: Revision) -> Likeness:
        is_of_other_label = revision.is_legacy and label and revision.origin.get("label") not in (None, label)
        return Likeness.NONE if is_of_other_label else job.likeness(revision.addresses(history))

    own = []
    for date, group in itertools.groupby(batches, key=lambda batch: batch.date):
        job = addresses_on(datetime.date.fromisoformat(date))
        ranked = [(max(likeness(job, revision) for revision in batch.revisions), batch) for batch in group]
        best = max(rank for rank, _ in ranked)
        # Tonight's batch with another output is another job's, since this job is about to write its own.
        if date == tonight and job.output and best == Likeness.SAME_RUN_AND_INPUT:
            ranked = [(rank, batch) for rank, batch in ranked if not batch.latest.addresses(history).is_scheduled]
        own += [batch for rank, batch in ranked if rank == best != Likeness.NONE]
    return own


def batches_of_owner(batches: Sequence[Batch], history: Location, owner: Owner) -> list[Batch]:
    """Return those of a history's batches that are likest to be this owner's, on each date."""
    own = []
    for _, group in itertools.groupby(batches, key=lambda batch: batch.date):
        ranked = [(owner.likeness(batch.latest.owner(history)), batch) for batch in group]
        best = max(rank for rank, _ in ranked)
        own += [batch for rank, batch in ranked if rank == best != Likeness.NONE]
    return own


def normalised_record(record: Mapping[str, Any]) -> Json:
    """Return a batch's record of any format with the keys of today's. In an earlier one, `batch` is a fingerprint."""
    return {"model": None, "job": None, "content": None, "fingerprint": record["batch"], **record}
