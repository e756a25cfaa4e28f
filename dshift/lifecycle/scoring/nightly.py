"""A job's scoring step: join each late label to the batch that it is of, account for the rest, and measure.

A job takes this step twice. Before it predicts, it joins the labels that have come. Afterwards it keeps a copy of
tonight's predictions, and joins the labels that were waiting for them.
"""

import datetime
import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from dshift.arrays import Array
from dshift.errors import InputError
from dshift.lifecycle.batches import Batch
from dshift.lifecycle.history import History
from dshift.lifecycle.retention import expired_batches
from dshift.lifecycle.scoring.accounting import LabelCounts, LabelState
from dshift.lifecycle.scoring.batch_ledger import canonical_labels
from dshift.lifecycle.scoring.batch_scorer import BatchScore, BatchScorer, Obstacle, entry_count
from dshift.lifecycle.scoring.deliveries import Delivery
from dshift.lifecycle.scoring.joining import MISSING_HASH, REPEATED_KEYS, HashedKeys, join_by_hash, read_rows_by_key
from dshift.lifecycle.scoring.kept_predictions import PredictionCopies
from dshift.lifecycle.scoring.origins import reopen_batch
from dshift.lifecycle.scoring.routing import route_labels
from dshift.lifecycle.scoring.slices import slice_warnings
from dshift.lifecycle.scoring.waiting import Labels, WaitingEntry, WaitingLabels
from dshift.results.labels import BatchMetrics

log = logging.getLogger("dshift")
RESENT_SHARE = 0.95  # of a closed batch's labels, which a table must repeat to be taken for a file that grows
WEEK = datetime.timedelta(7)
STATE_OF_OBSTACLE = {
    Obstacle.NONE: LabelState.SCORED,
    Obstacle.REPEATED_KEY: LabelState.REPEATED_KEY,
    Obstacle.LEARNED: LabelState.LEARNED,
}


@dataclass
class NightlyScoring:
    """The scoring of one job on one date, which gathers what it finds.

    Attributes:
        history: The history, as the job sees it.
        key: The name of the key's column.
        days: How long a batch waits for its labels, and labels for their batch.
        label: The name of the model's label, if the job has a model.
        by: The columns by whose values each batch is sliced.
        open_batches: The job's batches that may still get labels, oldest first.
        expired: Its batches that no longer may, but still have copies.
        counts: What became of tonight's labels, and of those that were waiting.
        has_new_waiting: Whether some of tonight's own were put among those that wait.
        measured: The metrics of each batch that has new labels, by its date and name.
        measured_batches: The hashes that name those batches.
        warnings: What the user should know.
    """

    history: History
    key: str
    days: int
    label: str | None
    by: Sequence[str] = ()
    open_batches: list[BatchScorer] = field(default_factory=list)
    expired: list[BatchScorer] = field(default_factory=list)
    counts: LabelCounts = field(default_factory=Counter)
    has_new_waiting: bool = False
    measured: dict[str, BatchMetrics] = field(default_factory=dict)
    measured_batches: set[str] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)

    @property
    def _first_date(self) -> str:
        """This is the date `days` before tonight."""
        return str(self.history.date - datetime.timedelta(self.days))

    @property
    def _waiting(self) -> WaitingLabels:
        """These are the job's labels that wait for their batch."""
        assert self.history.addresses_on
        return WaitingLabels(self.history.location, self.history.addresses_on, self.key)

    def open(self) -> None:
        """Find the job's recent batches, and copy any of their predictions that the history lacks."""
        copies = PredictionCopies(self.history.location, self.key)
        dates = copies.dates() | {date for date in self.history.dates() if date >= self._first_date}
        batches = [
            batch
            for batch in self._own_batches(dates)
            if batch.date >= self._first_date or any(map(copies.has, batch.predicted))
        ]
        expired_names = {batch.name for batch in expired_batches(batches, self.history.date, self.days)}
        scorers = [BatchScorer(self.history, batch, copies) for batch in batches]
        self.open_batches = [scorer for scorer in scorers if scorer.batch.name not in expired_names]
        self.expired = [scorer for scorer in scorers if scorer.batch.name in expired_names]
        for scorer in self.open_batches:
            for revision in scorer.batch.predicted:
                copies.keep_output(revision)

    def _own_batches(self, dates: set[str]) -> list[Batch]:
        """Read the job's batches of these dates that have predictions."""
        return self.history.own([batch for batch in self.history.batches(dates) if batch.predicted], self.label)

    def remove_expired_copies(self) -> None:
        """Remove the history's copies of the predictions that can get no more labels."""
        for scorer in self.expired:
            for revision in scorer.batch.predicted:
                scorer.copies.remove(revision)

    def receive(self, delivery: Delivery | None, upcoming_keys: Callable[[], HashedKeys | None] | None = None) -> None:
        """Record a night's labels and the waiting ones under their batches, and keep those that have none yet.

        Args:
            delivery: The labels that have come, if any have.
            upcoming_keys: Reads the keys of tonight's batch, if that is still to be predicted.
        """
        waiting = self._read_waiting()
        pieces = [entry.labels for entry in waiting]
        waiting_count = sum(map(len, pieces))
        if delivery:
            self.counts += delivery.counts
            self.warnings += delivery.warnings
            pieces += [delivery.labels] if delivery.labels else []
        self.counts[LabelState.WAITING] = 0
        if not pieces:
            return

        # A label that comes again while it waits is one label, and the last holds.
        everything = Labels.concatenate(pieces)
        latest = everything.latest_indices()
        labels = everything.take(latest)
        is_new = latest >= waiting_count
        if waiting_count and is_new.any():
            held = everything.take(np.arange(waiting_count))
            held = held.take(held.latest_indices())
            is_new &= ~pd.Index(labels.hashes).isin(held.hashes)

        is_old, is_resent = (is_new & flags for flags in self._of_closed_batches(labels, is_new))
        is_deferred = self._may_be_of_tonight(labels, upcoming_keys)
        is_waiting = np.ones(len(labels), bool)
        is_waiting[~is_deferred] = self._record(labels.take(np.flatnonzero(~is_deferred)), is_resent[~is_deferred])
        for state, flags in (
            (LabelState.AMBIGUOUS, is_deferred & is_resent),
            (LabelState.TOO_LATE, ~is_deferred & is_old),
        ):
            self.counts[state] += int(np.sum(is_waiting & flags))
            is_waiting &= ~flags
        self.counts[LabelState.WAITING] = int(is_waiting.sum())

        # The waiting labels are settled last, so that a job which is killed before then joins them again.
        if (is_waiting & is_new).any():
            self.has_new_waiting = True
            self._waiting.add(labels.take(np.flatnonzero(is_waiting & is_new)), self.history.date, self._latest_night)
        still_waiting = labels.row_hashes[is_waiting]
        for entry in waiting:
            entry.settle(~pd.Index(entry.labels.row_hashes).isin(still_waiting))

    @property
    def _latest_night(self) -> str:
        """This is tonight's date; or in a backfill or under a wrong year, that of the night which ran last."""
        tonight = self.history.date
        last = max(self.open_batches, key=lambda scorer: scorer.batch.first_seen, default=None)
        last_night = datetime.date.fromisoformat(last.batch.date) if last else tonight
        return str(tonight if 0 <= (tonight - last_night).days <= self.days else last_night)

    @property
    def _oldest_open_date(self) -> str:
        """This is the first date whose batch may still get labels. Under a wrong year, it is over `days` ago."""
        return min([self._first_date, *(scorer.batch.date for scorer in self.open_batches)])

    def _read_waiting(self) -> list[WaitingEntry]:
        """Read the labels that still wait, and set aside those that have waited for over `days`.

        If an open batch is older than that, tonight's date may be wrong, and the days are counted from that batch's.
        """
        days = datetime.timedelta(self.days)
        oldest = datetime.date.fromisoformat(self._oldest_open_date)
        first = oldest if str(oldest) == self._first_date else oldest - days
        if not self.open_batches:
            return self._waiting.read("")
        entries = self._waiting.read(str(first - days - WEEK))
        for entry in entries:
            if entry.since < str(first):
                self.counts[LabelState.EXPIRED] += len(entry.labels)
                entry.settle(np.ones(len(entry.labels), bool))
        return [entry for entry in entries if entry.since >= str(first)]

    def _may_be_of_tonight(self, labels: Labels, upcoming_keys: Callable[[], HashedKeys | None] | None) -> Array:
        """Return whether each label has no date and a key of tonight's batch, and so must wait until that is known."""
        is_undated = np.isnat(labels.dates)
        is_predicted = any(scorer.batch.date == str(self.history.date) for scorer in self.open_batches)
        keys = upcoming_keys() if upcoming_keys and is_undated.any() and not is_predicted else None
        if keys is None:
            return np.zeros(len(labels), bool)
        column = labels.keys.column_beside(keys.are_numbers)
        return is_undated & pd.Index(labels.keys.columns()[column]).isin(keys.columns()[column])

    def _record(self, labels: Labels, is_resent: Array) -> Array:
        """Record and count the labels whose keys the open batches have. Return whether each matched none."""
        routing = route_labels(self.open_batches, labels, is_resent)
        is_unmatched = np.ones(len(labels), bool)
        is_unmatched[routing.ambiguous] = False
        self.counts[LabelState.AMBIGUOUS] += len(routing.ambiguous)
        for scorer, joined in routing.joins:
            scorer.record(joined, labels.values, self._arrival_date(scorer))
            is_unmatched[joined.label_indices] = False
            for obstacle, state in STATE_OF_OBSTACLE.items():
                self.counts[state] += int(np.sum(joined.obstacles == obstacle))
        return is_unmatched

    def _arrival_date(self, scorer: BatchScorer) -> str:
        """Return the date by which tonight's labels of a batch are ordered among its others.

        It is the job's, unless that cannot be right. A wrong date would otherwise outrank every later correction.
        """
        tonight = self.history.date
        batch_date = datetime.date.fromisoformat(scorer.batch.date)
        tomorrow = datetime.date.today() + datetime.timedelta(1)  # which it is already in some time zones
        is_plausible = abs((tonight - batch_date).days) <= self.days and not batch_date <= tomorrow < tonight
        return str(tonight) if is_plausible else scorer.latest_arrival()

    def _of_closed_batches(self, labels: Labels, is_new: Array) -> tuple[Array, Array]:
        """Return whether each label may be of a closed batch, and whether it is one of that batch's, sent again.

        A label with no date is known by that batch's ledger. Those are read from the newest back, until one has none of
        the keys. A table that has nearly all of a ledger's labels is a file that grows.
        """
        is_old = labels.dates < np.datetime64(self._oldest_open_date)
        is_resent = np.zeros(len(labels), bool)
        is_undated = is_new & np.isnat(labels.dates)
        open_dates = {scorer.batch.date for scorer in self.open_batches}
        closed_dates = [date for date in self.history.dates() if date < self._first_date and date not in open_dates]
        if not (is_undated.any() and closed_dates):
            return is_old, is_resent
        copies = PredictionCopies(self.history.location, self.key)
        keys = labels.keys.beside_numbers
        values = canonical_labels(labels.values)
        for batch in (batch for date in reversed(closed_dates) for batch in self._own_batches({date})):
            known = BatchScorer(self.history, batch, copies).labels_by_key()
            if not len(known):
                continue
            match = join_by_hash(known["key"].to_numpy(), [np.where(is_undated, keys, MISSING_HASH)])
            if not len(match.rows):
                break
            is_old[match.rows] = True
            same = match.rows[values[match.rows] == canonical_labels(known["label"])[match.label_indices]]
            is_resent[same] |= len(same) >= RESENT_SHARE * len(known)
        return is_old, is_resent

    def measure(self) -> None:
        """Score each batch that has labels which its score lacks, or that came tonight, as a rerun's gates need."""
        has_scored = False
        for scorer in self.open_batches:
            labeled = scorer.ledger.read()
            if not labeled:
                continue
            name = f"{scorer.batch.date} ({scorer.batch.latest.record['name']})"
            dates = {entry.record["came"] for each in labeled for entry in each.entries}
            is_due = str(self.history.date) in dates and name not in self.measured
            earlier = self.history.score_of(labeled[0].revision) or {}
            if not (is_due or entry_count(labeled) > earlier.get("entries", 0)):
                continue
            score = scorer.score()
            metrics = score.scored.metrics
            self.measured[name] = metrics
            self.measured_batches.add(scorer.batch.name)
            self.warnings += metrics.warnings + self._slice_warnings(scorer, score)
            shown = (
                "too few kinds of row to say how many" if metrics.accuracy is None else f"that {metrics.accuracy:.1%}"
            )
            log.info(
                "%s: %s labels show %s of the predictions were right", scorer.batch.date, f"{metrics.matched:,}", shown
            )
            has_scored = True
        if has_scored:
            self.history.write_report()

    def _slice_warnings(self, scorer: BatchScorer, score: BatchScore) -> list[str]:
        """Return a warning for each slice that is clearly worse, and for each column that cannot be read."""
        reopened = reopen_batch(scorer.batch.latest.origin) if self.by else None
        warnings = []
        for name in self.by:
            column = reopened and reopened.find(name)
            if not (reopened and column):
                warnings.append(
                    f"The batch of {scorer.batch.date} is gone or has no {name!r}, so score.by was left out."
                )
                continue
            indices, rows = read_rows_by_key(reopened, [column], self.key, score.keys)
            if len(indices):
                cells = reopened.exact_values(rows[column].combine_chunks())
                warnings += slice_warnings(name, score.scored.slices(name, cells, indices))
        return warnings

    def label_counts(self) -> dict[str, int]:
        """Return the count of labels in every state, even one that has none, so that a gauge of it is cleared."""
        return {state.value: self.counts[state] for state in LabelState}

    def final_warnings(self) -> list[str]:
        """Return each warning once, with advice on any labels that could not be scored."""
        warnings = list(self.warnings)
        if self.counts[LabelState.REPEATED_KEY]:
            warnings.append(REPEATED_KEYS.format(self.counts[LabelState.REPEATED_KEY]))
        uncopied = [each for each in self.open_batches if not any(map(each.copies.has, each.batch.predicted))]
        if self.counts[LabelState.WAITING] and uncopied:
            warnings.append(
                f"The predictions of {len(uncopied)} recent batches are gone or changed, or lack the key. If the "
                "waiting labels are theirs, score them with `dshift score`."
            )
        elif self.has_new_waiting and self.counts[LabelState.WAITING] and not self.counts[LabelState.SCORED]:
            warnings.append(
                "No label is of a batch of this job. If theirs is not still to come, check score.key and score.date. "
                "If the job's paths have changed, score its earlier batches with `dshift score`."
            )
        return list(dict.fromkeys(warnings))

    def ambiguity_error(self, is_dated: bool) -> InputError | None:
        """Return the error with which the job ends if some labels could be of several batches."""
        count = self.counts[LabelState.AMBIGUOUS]
        if not count:
            return None
        fix = 'Say which night they are of: set score.date to a column of the labels, or to such as "{date-1}".'
        if is_dated:
            fix = "Those batches have one date: give a key that tells their rows apart."
        return InputError(f"{count:,} keys of the labels are in several batches, so their labels were not used. {fix}")
