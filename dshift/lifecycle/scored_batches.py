"""A history's latest batches with their scores, as its page and its test for a drop in accuracy read them."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dshift.data.files.location import Location
from dshift.lifecycle.batches import Batch, Owner, Revision, batches_of_owner
from dshift.lifecycle.drops import detect_drops, is_testable
from dshift.pipeline.history_findings import with_measured_drop

WINDOW_DATES = 60  # that the page shows, and that the test reads at a time
MAX_WINDOWS = 3  # that the test reads, where labels are rare or come months late
ENOUGH_SCORES = 10  # of one job, for the test to read no further back
ACTIVE_DATES = 2  # a job that has a batch on one of so many latest dates has its drop shown on the page
Json = dict[str, Any]


@dataclass(frozen=True)
class ScoredBatches:
    """One reading of a history, from its latest date backwards. No record is read twice.

    Attributes:
        history: The history's folder.
        dates: The dates that have a record, in order.
        read_batches: Reads every job's batches of some dates, oldest first.
        read_records: Reads some of the history's files.
    """

    history: Location
    dates: Sequence[str]
    read_batches: Callable[[Collection[str]], list[Batch]]
    read_records: Callable[[Sequence[Location]], list[Json]]
    _windows: dict[int, list[Batch]] = field(default_factory=dict, init=False)
    _scores: dict[str, Json] = field(default_factory=dict, init=False)

    def records_of(self, owner: Owner) -> list[Json]:
        """Return the standing record of each of one job's latest batches, with its `score` or None, oldest first."""
        records: list[Json] = []
        unseen = set(self._score_names)
        for index in range(MAX_WINDOWS):
            if index and (not unseen or sum(map(is_testable, records)) >= ENOUGH_SCORES):
                break
            batches = self._window(index)
            unseen -= {revision.score_name for batch in batches for revision in batch.predicted}
            records = self._records(batches_of_owner(batches, self.history, owner)) + records
        return records

    def reported_records(self) -> list[Json]:
        """Return the standing record of each batch of the latest dates, oldest first. Each has its `score`, or None.

        The last batch of each active job also has that job's `drop`, and the status and the findings that follow from
        it now: labels may have come since the batch was checked.
        """
        batches = self._window(0)
        records = self._records(batches)
        tested: set[str] = set()
        for index, batch in reversed(list(enumerate(batches))):
            if batch.date not in self.dates[-ACTIVE_DATES:]:
                break
            if batch.name in tested:
                continue
            owner = batch.latest.owner(self.history)
            tested.update(each.name for each in batches_of_owner(batches, self.history, owner))
            drop, monitored_drop = detect_drops(self.records_of(owner))
            assert drop
            records[index] = with_measured_drop(records[index], drop).to_dict() | {"drop": drop}
            if monitored_drop:
                records[index]["monitored_drop"] = monitored_drop
        return records

    @cached_property
    def _score_names(self) -> set[str]:
        """These are the names of all the files of scores."""
        return set((self.history / "scores").names())

    def _window(self, index: int) -> list[Batch]:
        """Read the batches of one window of dates. The latest has the index 0."""
        if index not in self._windows:
            dates = self.dates[::-1][index * WINDOW_DATES : (index + 1) * WINDOW_DATES]
            self._windows[index] = self.read_batches(set(dates)) if dates else []
        return self._windows[index]

    def _records(self, batches: Sequence[Batch]) -> list[Json]:
        """Return each batch's standing record with its `score`, or None."""
        scored = [self._scored_revision(batch) for batch in batches]
        names = [revision.score_name for revision in scored if revision and revision.score_name not in self._scores]
        scores = self.read_records([self.history / "scores" / name for name in names])
        self._scores.update(zip(names, scores, strict=True))
        return [
            _with_score(batch, revision, self._scores[revision.score_name])
            if revision
            else batch.latest.record | {"score": None}
            for batch, revision in zip(batches, scored, strict=True)
        ]

    def _scored_revision(self, batch: Batch) -> Revision | None:
        """Return the revision of a batch whose predictions were scored, if it has a score."""
        return next((each for each in batch.predicted if each.score_name in self._score_names), None)


def _with_score(batch: Batch, scored: Revision, score: Json) -> Json:
    """Return a batch's standing record with its score, and with what was said of the predictions that were scored."""
    # One model's revisions share a score's file, and an earlier release did not note which of them was scored.
    same_model = [revision for revision in batch.predicted if revision.score_name == scored.score_name]
    revision = next((each for each in same_model if each.name == score.get("revision")), same_model[-1])
    said = {key: revision.record.get(key) for key in ("model", "target_error", "expected", "promise", "evidence")}
    if "monitored" in revision.record:
        said["monitored"] = revision.record["monitored"]
    usual_error = revision.origin.get("usual_error")
    if usual_error is None:  # an earlier release kept only the batch's own estimate
        usual_error = revision.record["target_error"]["estimate"]
    score = score | {"usual_error": usual_error, "status": revision.record["status"], "file": scored.score_name}
    return batch.latest.record | said | {"score": score}
