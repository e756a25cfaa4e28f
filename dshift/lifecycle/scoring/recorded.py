"""`score --history`: finding the batch that some predictions are of, adding labels to its ledger, and scoring them."""

import datetime
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from dshift.arrays import Array
from dshift.data.files.location import Location
from dshift.data.tables.frames import FrameTable
from dshift.errors import InputError
from dshift.lifecycle.batches import Addresses, Batch, Revision, normalised_record
from dshift.lifecycle.drops import DropTests
from dshift.lifecycle.history import History
from dshift.lifecycle.retention import DEFAULT_DAYS, expired_batches
from dshift.lifecycle.scoring.batch_ledger import BatchLedger, concat_tables
from dshift.lifecycle.scoring.batch_scorer import (
    BatchScorer,
    StandingLabels,
    concat_labels,
    moved_rows_error,
    standing_predictions,
)
from dshift.lifecycle.scoring.joining import (
    BESIDE_TEXT,
    HashedKeys,
    join_by_hash,
    read_columns,
    read_hashed_keys,
)
from dshift.lifecycle.scoring.kept_predictions import KeptPredictions, PredictionCopies
from dshift.lifecycle.scoring.predictions import PredictionTable, ScoredBatch

LEARNED = "The model had learned {:,} of these rows before it predicted them, so their labels cannot judge it."
RELABELED = (
    "The batch had labels before this model predicted it. The predictions that were made before those came were scored."
)


class RecordedScore(NamedTuple):
    """What all of a batch's labels show of the rows of some predictions.

    Attributes:
        scored: The metrics, and the positions among those predictions of the rows that have labels.
        warnings: What the user should know beyond the metrics' own warnings.
        note: The batch's name and date and the key, by which `update` knows those rows again.
        drops: The tests for a drop in accuracy, over the batches of this one's job.
    """

    scored: ScoredBatch
    warnings: list[str]
    note: dict[str, Any] | None
    drops: DropTests


def score_in_history(
    history: History, predicted: PredictionTable, address: str | None, key: str, positions: Array, labels: pa.Array
) -> RecordedScore:
    """Add labels to their batch's ledger, record its score, and measure the rows of these predictions.

    Args:
        history: The history.
        predicted: The predictions, with their origin.
        address: Where they are.
        key: Their column of keys.
        positions: The sorted positions of those that have got a label.
        labels: Those labels.
    """
    batch, revision = _find_revision(history, predicted, address)
    copies = PredictionCopies(history.location, key)
    if not copies.has(revision):
        copies.keep(revision, predicted.table)
    scorer = BatchScorer(history, batch, copies)
    own_keys = read_hashed_keys(predicted.table, key)

    joined = scorer.join(own_keys.take(positions), preferred=revision)
    if len(joined.label_indices) < len(positions):
        raise moved_rows_error(predicted.table.name)
    learned_count = int(np.sum(joined.ranks < 0))
    if learned_count == len(positions):
        raise InputError(f"{LEARNED.format(learned_count)} Score predictions of other rows.")
    # They are dated no earlier than any entry before them, so that they overrule those.
    arrivals = [entry.record["came"] for each in scorer.ledger.read() for entry in each.entries]
    scorer.record(joined, labels, max([str(history.date), *arrivals]))
    whole = scorer.score()
    _remove_expired_copies(history, copies, batch)
    history.write_report()

    drops = history.drop_tests_of(revision)
    warnings = drops.in_words()
    if learned_count:
        warnings.append(LEARNED.format(learned_count))
    standing = whole.standing
    match = join_by_hash(whole.keys, [own_keys.beside_text])
    scored_revisions = [each.predictions.revision for each in standing]
    is_as_recorded = [each.name for each in scored_revisions] == [revision.name]
    if is_as_recorded and np.array_equal(match.rows, whole.scored.positions):
        scored = whole.scored
    else:
        if any(each.record["model"] != revision.record["model"] for each in scored_revisions):
            warnings.append(RELABELED)
            predicted = _with_standing_predictions(own_keys, standing, copies.open(revision))
        scored = predicted.score(match.rows, concat_labels(standing).take(match.label_indices))

    is_known_by_values = any(each.is_legacy for each in batch.predicted) or not revision.file
    note: dict[str, Any] | None = None if is_known_by_values else {"batch": batch.name, "date": batch.date, "key": key}
    if note and whole.scored.is_fair_sample:
        note["is_fair_sample"] = True
    return RecordedScore(scored, warnings, note, drops)


def _find_revision(history: History, predicted: PredictionTable, address: str | None) -> tuple[Batch, Revision]:
    """Return the batch and the revision that some predictions are, which need not have been recorded.

    If the same work was recorded on several dates, it is the one that has labels, or else the earliest.
    """
    origin = predicted.origin
    found = [
        (batch, revision)
        for batch in history.batches_with_files(origin["batch"])
        for revision in batch.predicted
        if all(revision.origin.get(name) == origin.get(name) for name in ("batch", "model", "revision"))
    ]
    if len(found) > 1:
        found = [pair for pair in found if str(Location.of(pair[1].origin["url"])) == address] or found
        found = [pair for pair in found if BatchLedger(history.location, pair[0]).read()] or found
    if found:
        return found[0]
    job = Addresses(str(history.location), run=None).to_json() if origin.get("revision") else None
    record = {"batch": origin["batch"], "model": origin.get("model"), "predictions": origin, "job": job}
    record |= {"date": str(history.date), "name": predicted.table.name, "seen": ""}
    revision = Revision("", normalised_record(record))
    return Batch(origin["batch"], str(history.date), (revision,)), revision


def _with_standing_predictions(
    keys: HashedKeys, standing: list[StandingLabels], kept: KeptPredictions | None
) -> PredictionTable:
    """Return for each of these keys of a revision the prediction that stands for it, or else the revision's own."""
    assert kept
    predictions, _ = standing_predictions(standing)
    earlier = pa.table(read_columns(predictions.table, list(predictions.table.types)))
    both = concat_tables([earlier, kept.to_arrow()])
    firsts = np.flatnonzero(~pd.Index(both[BESIDE_TEXT].to_numpy()).duplicated())
    rows = firsts[pd.Index(both[BESIDE_TEXT].to_numpy()[firsts]).get_indexer(keys.beside_text)]
    return replace(predictions, table=FrameTable(both.take(rows), predictions.table.name))


def _remove_expired_copies(history: History, copies: PredictionCopies, scored: Batch) -> None:
    """Remove the copies that earlier commands made, of batches long before this one. A job removes its own."""
    date = datetime.date.fromisoformat(scored.date)
    if min(copies.dates()) >= str(date - datetime.timedelta(DEFAULT_DAYS)):
        return
    batches = [
        batch
        for batch in history.batches(copies.dates())
        if not any(each.is_legacy or each.addresses(history.location).is_scheduled for each in batch.revisions)
    ]
    for batch in expired_batches(batches, date, DEFAULT_DAYS):
        for revision in batch.predicted:
            copies.remove(revision)
