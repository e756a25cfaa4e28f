"""Recording a batch's late labels, and scoring each against the prediction that stands for its row.

Until a batch has a label, its latest predictions stand. From then on the labelled revision's do, and another revision
supplies only the rows that this lacks. So labelling a batch again never changes a score.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dshift.arrays import Array
from dshift.data.tables.frames import FrameTable
from dshift.errors import InputError
from dshift.lifecycle.batches import Batch, Revision
from dshift.lifecycle.history import History
from dshift.lifecycle.scoring.batch_ledger import BatchLedger, LabeledRevision, concat_tables, latest_labels
from dshift.lifecycle.scoring.joining import BESIDE_NUMBERS, BESIDE_TEXT, MISSING_HASH, HashedKeys, join_by_hash
from dshift.lifecycle.scoring.kept_predictions import KeptPredictions, PredictionCopies
from dshift.lifecycle.scoring.predictions import PredictionTable, ScoredBatch
from dshift.options import REVIEW_WEIGHT


class Obstacle(IntEnum):
    """What keeps a label from being scored, though its batch has its key."""

    NONE = 0
    REPEATED_KEY = 1  # several rows have the key
    LEARNED = 2  # the model had learned from the row before it predicted it


class BatchJoin(NamedTuple):
    """The labels whose keys a batch has. Each array has an entry for each of them.

    Attributes:
        revisions: The batch's predictions, in the order in which they stand.
        label_indices: The label's index among those that were joined.
        ranks: The index in `revisions` of the prediction that stands for it.
        rows: Its row in that revision's table.
        obstacles: What keeps it from being scored, if anything. If so, it has no rank or row.
        is_current: Whether its key is in the latest revision, and so has not been withdrawn.
    """

    revisions: list[KeptPredictions]
    label_indices: Array
    ranks: Array
    rows: Array
    obstacles: Array
    is_current: Array

    def take(self, chosen: Array) -> "BatchJoin":
        """Return the labels that a mask or some indices select."""
        return BatchJoin(self.revisions, *(array[chosen] for array in self[1:]))


class StandingLabels(NamedTuple):
    """The latest label of each row of one revision that stands for its key.

    Attributes:
        predictions: The revision's predictions.
        rows: The rows of their table, in order.
        keys: The hash beside text of each one's key.
        labels: Each one's label.
        weights: Each one's weight in a review queue, if they are of one.
    """

    predictions: KeptPredictions
    rows: Array
    keys: Array
    labels: pa.Array
    weights: pa.Array | None


class BatchScore(NamedTuple):
    """What all of a batch's labels show, and those labels by revision."""

    scored: ScoredBatch
    standing: list[StandingLabels]

    @property
    def keys(self) -> Array:
        """This is the hash beside text of each labelled row's key."""
        return np.concatenate([each.keys for each in self.standing])


@dataclass(frozen=True)
class BatchScorer:
    """One batch of a history, with its ledger and the copies of its predictions."""

    history: History
    batch: Batch
    copies: PredictionCopies

    @cached_property
    def ledger(self) -> BatchLedger:
        """This is the batch's ledger."""
        return BatchLedger(self.history.location, self.batch)

    def _predictions_of(self, labeled: LabeledRevision) -> KeptPredictions:
        """Open the predictions of a revision that has labels, from its copy or else from its ledger."""
        return self.copies.open(labeled.revision) or KeptPredictions.from_ledger(labeled)

    def _in_standing_order(self, preferred: Revision | None) -> list[KeptPredictions]:
        """Open the revisions that have labels, then any `preferred` one, and then the rest from the latest back."""
        # Releases before the ledger kept a score and not its labels.
        scored = [each for each in self.batch.predicted[:-1] if each.is_legacy and self.history.score_of(each)]
        others = [*scored, *filter(None, [preferred]), *reversed(self.batch.predicted)]
        labeled = self.ledger.read() if len(others) > 1 else []  # one revision needs no ranking
        ranked = {each.revision.name: self._predictions_of(each) for each in labeled}
        for revision in others:
            if revision.name not in ranked and (kept := self.copies.open(revision)):
                ranked[revision.name] = kept
        return list(ranked.values())

    def join(self, keys: HashedKeys, among: Array | None = None, preferred: Revision | None = None) -> BatchJoin:
        """Find the prediction that stands for each label's key.

        Args:
            keys: The labels' keys.
            among: Whether each label may be of this batch. By default all may.
            preferred: The revision to score if none has been yet, in place of the latest.
        """
        revisions = self._in_standing_order(preferred)
        ranks = np.full(len(keys.beside_text), -1)
        rows = np.full(len(ranks), -1)
        obstacles = np.zeros(len(ranks), np.int8)
        is_current = np.zeros(len(ranks), bool)
        for rank, kept in enumerate(revisions):
            column = keys.column_beside(kept.has_number_keys)
            hashes = keys.columns()[column]
            match = join_by_hash(
                hashes if among is None else np.where(among, hashes, MISSING_HASH), kept.hashes(column)
            )
            is_learned = np.isin(kept.batch_positions(match.rows), self.history.learned_rows(kept.revision))
            obstacles[match.repeated] = Obstacle.REPEATED_KEY
            obstacles[match.label_indices[is_learned]] = Obstacle.LEARNED
            stands = ~is_learned & (ranks[match.label_indices] < 0)
            ranks[match.label_indices[stands]] = rank
            rows[match.label_indices[stands]] = match.rows[stands]
            if kept.revision.name == self.batch.latest.name:
                is_current[np.concatenate([match.label_indices, match.repeated])] = True
        obstacles[ranks >= 0] = Obstacle.NONE
        found = np.flatnonzero((ranks >= 0) | (obstacles != Obstacle.NONE))
        return BatchJoin(revisions, found, ranks[found], rows[found], obstacles[found], is_current[found])

    def labels_by_key(self) -> pa.Table:
        """Return the `label` of each labelled row, and the hash beside numbers of its `key`."""
        tables = [latest_labels(each.entries).select(["key", "label"]) for each in self.ledger.read()]
        return concat_tables(tables) if tables else pa.table({"key": pa.array([], pa.uint64()), "label": pa.nulls(0)})

    def record(self, joined: BatchJoin, labels: pa.Array, came: str) -> None:
        """Add the joined labels to the ledger, with what was predicted for them. `came` is their date, in ISO form."""
        for rank, kept in enumerate(joined.revisions):
            own = np.flatnonzero(joined.ranks == rank)
            if not len(own):
                continue
            own = own[np.argsort(joined.rows[own])]
            rows = joined.rows[own]
            labeled = {
                "row": kept.batch_positions(rows),
                "key": kept.predicted.read_rows(rows, [BESIDE_NUMBERS])[BESIDE_NUMBERS],
                "label": labels.take(joined.label_indices[own]),
            }
            self.ledger.add(kept.revision, pa.table(labeled | kept.predicted.read_answers(rows)), self.copies.key, came)

    def latest_arrival(self) -> str:
        """Return the last date on which labels came, or the batch's own if that is later."""
        dates = [entry.record["came"] for each in self.ledger.read() for entry in each.entries]
        return max([self.batch.date, *dates])

    def standing_labels(self, labeled_revisions: Sequence[LabeledRevision]) -> list[StandingLabels]:
        """Return the labels of each of these revisions. An earlier release may have labelled a key in two of them."""
        standing = []
        earlier_keys = np.zeros(0, np.uint64)
        for labeled in labeled_revisions:
            kept = self._predictions_of(labeled)
            latest = latest_labels(labeled.entries)
            rows = kept.table_rows(latest["row"].to_numpy())
            keys = kept.predicted.read_rows(rows, [BESIDE_TEXT, BESIDE_NUMBERS])
            is_by_our_key = all(entry.record["key"] == self.copies.key for entry in labeled.entries)
            if is_by_our_key and not np.array_equal(keys[BESIDE_NUMBERS], latest["key"]):
                raise moved_rows_error(kept.table.name)
            own_keys = keys[BESIDE_TEXT].to_numpy()
            is_first = ~pd.Index(own_keys).isin(earlier_keys)
            latest = latest.filter(is_first)
            weights = latest[REVIEW_WEIGHT].combine_chunks() if REVIEW_WEIGHT in latest.column_names else None
            labels = latest["label"].combine_chunks()
            standing.append(StandingLabels(kept, rows[is_first], own_keys[is_first], labels, weights))
            earlier_keys = np.concatenate([earlier_keys, own_keys])
        return standing

    def score(self) -> BatchScore:
        """Measure the standing predictions against all the batch's labels, and add that score to the history."""
        while True:
            labeled = self.ledger.read()
            standing = self.standing_labels(labeled)
            scored = score_standing_labels(standing)
            self.history.add_score(labeled[0].revision, scored.metrics, entry_count(labeled))
            self.history.track_record_files.keep_outcomes(labeled[0].revision.score_name, scored.outcomes)
            if entry_count(self.ledger.read()) == entry_count(labeled):  # else another job's labels came meanwhile
                return BatchScore(scored, standing)


def moved_rows_error(name: str) -> InputError:
    """Return the error for predictions that have been edited since they were first scored."""
    return InputError(
        f"The rows of {name} are not those that were scored before. Give the file as predict wrote it, or score it "
        "without --history."
    )


def entry_count(labeled: Sequence[LabeledRevision]) -> int:
    """Return how many entries some revisions have in all."""
    return sum(len(each.entries) for each in labeled)


def concat_labels(standing: Sequence[StandingLabels]) -> pa.Array:
    """Join the labels of several revisions end to end."""
    return concat_tables([pa.table({"label": each.labels}) for each in standing])["label"].combine_chunks()


def score_standing_labels(standing: Sequence[StandingLabels]) -> ScoredBatch:
    """Measure a batch against its labels, taking each key's prediction from the first revision that was scored."""
    predictions, rows = standing_predictions(standing)
    return predictions.score(rows, concat_labels(standing))


def standing_predictions(standing: Sequence[StandingLabels]) -> tuple[PredictionTable, Array]:
    """Return the prediction that stands for each of a batch's keys, and the sorted rows of those that have labels."""
    first = standing[0]
    if len(standing) == 1:
        return first.predictions.predicted, first.rows
    taken_keys = np.concatenate([each.keys for each in standing])
    tables = []
    is_labeled = []
    for each in standing:
        table = each.predictions.to_arrow()
        keys = table[BESIDE_TEXT].to_numpy()
        has_label = np.isin(np.arange(len(table)), each.rows)
        stands = has_label | ~pd.Index(keys).isin(taken_keys)
        tables.append(table.filter(stands))
        is_labeled.append(has_label[stands])
        taken_keys = np.concatenate([taken_keys, keys])
    frame = FrameTable(concat_tables(tables), first.predictions.table.name)
    return PredictionTable(frame, first.predictions.revision.origin), np.flatnonzero(np.concatenate(is_labeled))
