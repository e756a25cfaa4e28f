"""What `check` and `predict` need of a history of batches. `lifecycle/history.py` implements it."""

import datetime
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from dshift.adaptation.track_record import TrackRecord
from dshift.arrays import Array
from dshift.data.features.labels import Classes
from dshift.data.files.location import Location
from dshift.data.tables.table import Table
from dshift.results.labels import DropTest


class BatchVersion(NamedTuple):
    """What a batch held when it was read. That tells whether it was revised or repeats another, and does not name it.

    Attributes:
        fingerprint: The fingerprint of its files.
        content: The hash of its rows in any order, if that was taken.
    """

    fingerprint: str
    content: str | None = None

    def is_recorded_in(self, record: Mapping[str, Any]) -> bool:
        """Return whether one of a history's records is of the same files or the same rows."""
        return record["fingerprint"] == self.fingerprint or bool(self.content and record["content"] == self.content)


class BatchHistory(Protocol):
    """A record of the batches that a job has checked."""

    @property
    def date(self) -> datetime.date:
        """The date of the batch that is being added."""

    def refuse_inputs(self, inputs: Sequence[Location]) -> None:
        """Raise an InputError if the history would be written over one of these inputs."""

    def earlier(self, dates: int, version: BatchVersion) -> list[dict[str, Any]]:
        """Return this job's records of so many earlier dates, and any earlier one of these files, oldest first."""

    def drop_test(self) -> DropTest:
        """Test whether the labels of this job's batches show that its accuracy has dropped."""

    def track_record(self, version: BatchVersion, result: dict[str, Any], classes: Classes) -> TrackRecord:
        """Return what this job's earlier batches say of the model that has this result and these classes."""

    def note_precedent(self, version: BatchVersion, content: bytes) -> None:
        """Keep the summary of a batch's columns."""

    def note_learned_rows(self, revision: str, positions: Array) -> None:
        """Note which rows of some predictions their model had learned from already."""

    def add_batch(
        self,
        version: BatchVersion,
        model: str | None,
        table: Table,
        check: dict[str, Any],
        predictions: dict[str, Any] | None = None,
    ) -> None:
        """Record a batch's check, and any predictions that the model of this fingerprint made of it."""
