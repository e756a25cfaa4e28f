"""A job's recent batches, with the labels that their ledgers hold, as tables for `update` to learn from.

A batch may be archived before its labels arrive, so the run keeps a copy of the columns that it reads for as long as
labels may still come.
"""

import logging
import uuid
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.tables.table import BATCH_ROWS, Table
from dshift.data.tables.views import SubsetTable
from dshift.errors import InputError
from dshift.lifecycle.batches import Revision
from dshift.lifecycle.scoring.batch_scorer import BatchScorer, StandingLabels, concat_labels, score_standing_labels
from dshift.lifecycle.scoring.joining import BESIDE_TEXT, END_OF_ANY_TABLE, join_by_hash, read_hashed_keys
from dshift.lifecycle.scoring.origins import reopen_batch
from dshift.lifecycle.updates.marks import id_column, id_hashes, row_ids
from dshift.lifecycle.updates.recorder import Labelled
from dshift.lifecycle.updates.update import Order, had_tables
from dshift.pipeline.scan.row_copies import columns_to_copy, open_copy, write_copies
from dshift.pipeline.scan.staging import stage_table
from dshift.runtime.executor import open_executor
from dshift.runtime.workers import ClusterOptions
from dshift.settings import fingerprint_of

FORMAT = 2  # a copy of format 1 has no file of keys, and its rows are in the order of their predictions
RECORD_FILE = "batch.json"
KEYS_FILE = "keys.npz"
WHOLE_SHARE = 0.99  # of a batch's rows, which must have labels for it to need no test of selection bias
log = logging.getLogger("dshift")


class _Keys(NamedTuple):
    """The hashes of each row's key, and of any column that is named like an id. A copy has neither column."""

    keys: Array
    ids: Array | None = None


def _read_keys(order: Order, table: Table, key: str) -> _Keys:
    """Read and hash a batch's keys and ids."""
    keys = read_hashed_keys(table, table.require(key, "the key")).beside_text
    column = id_column(table, list(map(table.find, order.load_model().schema.columns)))
    if column is None:
        return _Keys(keys)
    batches = table.batches(0, table.rows if table.seekable else END_OF_ANY_TABLE, BATCH_ROWS, [], [column])
    return _Keys(keys, np.concatenate([id_hashes(table, batch.others[column]) for batch in batches]))


def _copy_folder(order: Order, revision: Revision) -> Location:
    """Return the folder in which the run keeps its copy of a revision's rows."""
    return order.run.location / "batches" / f"{revision.record['date']}-{revision.record['fingerprint']}"


def _sound_revisions(scorer: BatchScorer) -> list[Revision]:
    """Return the latest revision of each version of a batch's files that was not broken, from the latest back."""
    by_files: dict[str, Revision] = {}
    for revision in reversed(scorer.batch.predicted):
        if revision.record["status"] != "broken":
            by_files.setdefault(revision.record["fingerprint"], revision)
    return list(by_files.values())


def keep_batches(order: Order, scorers: Sequence[BatchScorer], tonight: Table | None, options: ClusterOptions) -> None:
    """Copy the rows of each sound revision of these batches, unless that is done or they are gone.

    The table that the job has just predicted is not opened again: a database's rows may have changed already, and a
    history has no credentials.
    """
    for scorer in scorers:
        for revision in _sound_revisions(scorer):
            folder = _copy_folder(order, revision)
            if (folder / RECORD_FILE).exists():
                continue
            is_tonights = tonight and tonight.fingerprint() == revision.origin["input"]["fingerprint"]
            table = tonight if is_tonights else reopen_batch(revision.origin, order.settings.layer)
            is_dense = table and not table.partial_overlap  # a copy of counts would be many times their size
            if table and is_dense and table.find(scorer.copies.key):
                _copy_rows(order, table, scorer.copies.key, folder, options)


def _copy_rows(order: Order, table: Table, key: str, folder: Location, options: ClusterOptions) -> None:
    """Copy the columns of a batch that the run knows, and the hashes of its keys. The record is written last."""
    work = folder / f"work-{uuid.uuid4().hex}"  # a copy of this job may be at work beside it
    try:
        with open_executor(options, 0) as executor:
            staged = stage_table(executor, table, work)
            columns = columns_to_copy(staged, order.known_columns(), order.settings)
            rows = SubsetTable(staged, columns, np.arange(staged.rows))
            (description,) = write_copies(executor, {folder: rows}, None, work)
            records.save(folder / KEYS_FILE, _read_keys(order, staged, key)._asdict())
    finally:
        work.remove()
    (folder / RECORD_FILE).write_json({"format": FORMAT, "key": key} | description)


def remove_batches(order: Order, scorers: Sequence[BatchScorer]) -> None:
    """Remove the run's copies of these batches."""
    for scorer in scorers:
        for revision in scorer.batch.predicted:
            folder = _copy_folder(order, revision)
            (folder / RECORD_FILE).remove()
            folder.remove()


class Offer(NamedTuple):
    """What some batches have for an update.

    Attributes:
        labelled: The rows to learn from.
        left_out: A sentence for each batch that has labels which cannot be learned from, by the batch's name.
    """

    labelled: list[Labelled]
    left_out: dict[str, str]


def labelled_batches(order: Order, scorers: Sequence[BatchScorer], offered: set[str]) -> Offer:
    """Return the rows of those batches that have labels which the run has not had, nor been `offered`."""
    had = had_tables(order.ledger.entries(), by_job=True) | offered
    offer = Offer([], {})
    for scorer in scorers:
        labelled, left_out = labelled_rows(order, scorer, had)
        offer.labelled.extend(labelled)
        if left_out:
            offer.left_out[scorer.batch.name] = left_out
    return offer


def labelled_rows(order: Order, scorer: BatchScorer, had: set[str]) -> tuple[list[Labelled], str | None]:
    """Return a batch's labelled rows, each from the latest sound revision with its key, and why any are left out."""
    batch = scorer.batch
    labeled = scorer.ledger.read()
    if not labeled:
        return [], None
    revisions = _sound_revisions(scorer)
    if not revisions:
        return [], f"The labels of {batch.date} were left out of the update, because their batch is broken."
    identities = [entry.identity for each in labeled for entry in each.entries]
    marks = [_table_mark(scorer, revision, identities) for revision in revisions]
    was_broken = any(each.revision.record["status"] == "broken" for each in labeled)
    if had.issuperset(marks) and not was_broken:
        return [], None

    standing = scorer.standing_labels(labeled)
    keys = np.concatenate([each.keys for each in standing])
    ids = np.concatenate([_row_ids(batch.name, each) for each in standing])
    labels = concat_labels(standing)
    weights = [each.weights for each in standing if each.weights is not None]
    queue_weights = pa.concat_arrays(weights) if len(weights) == len(standing) else None

    found = []
    is_gone = False
    is_left = np.ones(len(keys), bool)
    for revision, mark in zip(revisions, marks, strict=True):
        if not is_left.any():
            break
        opened = _open_rows(order, scorer, revision)
        if opened is None:
            is_gone = True
            continue
        table, own = opened
        match = join_by_hash(np.where(is_left, keys, np.uint64(0)), [own.keys])
        is_left[match.label_indices] = False
        if len(match.rows) and mark not in had:
            is_complete = len(match.rows) >= WHOLE_SHARE * revision.record["rows"]
            labelled = Labelled(
                table=table,
                mark=mark,
                batch=batch.predicted[0].record["batch"],
                date=batch.date,
                rows=match.rows,
                ids=ids[match.label_indices],
                id_hashes=None if own.ids is None else own.ids[match.rows],
                labels=labels.take(match.label_indices),
                weights=queue_weights and queue_weights.take(match.label_indices),
                is_whole=is_complete or score_standing_labels(standing).is_fair_sample,
            )
            found.append(labelled)
    if not is_left.any():
        return found, None
    if is_gone and is_left.all():
        log.warning(
            "The batch of %s is gone or has changed, so its labels are kept in the history and not learned from. "
            "Put it back at %s.",
            batch.date,
            batch.latest.record["name"],
        )
    cause = "their batch is gone or has changed" if is_gone else "only a broken revision of their batch has their rows"
    return found, f"{is_left.sum():,} labels of {batch.date} were left out of the update, because {cause}."


def _table_mark(scorer: BatchScorer, revision: Revision, identities: list[str]) -> str:
    """Return a fingerprint of a revision's rows with these entries of labels, by which the run knows them again."""
    fingerprint = revision.record["fingerprint"]
    if revision.is_legacy:
        return fingerprint_of(fingerprint, identities)
    return fingerprint_of(scorer.batch.name, fingerprint, revision.record["seen"], identities)  # it may be put back


def _row_ids(batch: str, standing: StandingLabels) -> Array:
    """Return the ids by which the run's ledger knows some labelled rows. An earlier release's go by their positions."""
    revision = standing.predictions.revision
    if revision.is_legacy:
        return row_ids(revision.name, standing.predictions.batch_positions(standing.rows))
    return row_ids(batch, standing.keys)


def _open_rows(order: Order, scorer: BatchScorer, revision: Revision) -> tuple[Table, _Keys] | None:
    """Open the run's copy of a revision's rows or else the original, with the hashes of their keys."""
    folder = _copy_folder(order, revision)
    key = scorer.copies.key
    if (folder / RECORD_FILE).exists():
        record = (folder / RECORD_FILE).read_json()
        if record["format"] > FORMAT:
            raise InputError(f"{folder} has format {record['format']}; this dshift reads {FORMAT}. Upgrade dshift.")
        if record.get("key") == key:
            return open_copy(folder, record), _Keys(**records.load(folder / KEYS_FILE))
        if record["format"] == 1 and (kept := scorer.copies.open(revision)):
            return open_copy(folder, record), _Keys(np.concatenate(list(kept.hashes(BESIDE_TEXT))))
    table = reopen_batch(revision.origin, order.settings.layer)
    return (table, _read_keys(order, table, key)) if table and table.find(key) else None
