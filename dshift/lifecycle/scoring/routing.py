"""Deciding which of a job's batches each late label is of."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from dshift.arrays import Array
from dshift.lifecycle.batches import Revision
from dshift.lifecycle.scoring.batch_scorer import BatchJoin, BatchScorer
from dshift.lifecycle.scoring.waiting import Labels


class Routing(NamedTuple):
    """The batch of each label.

    Attributes:
        joins: For each batch that some labels are of, its scorer and those labels.
        ambiguous: The indices of the labels that could be of several batches.
    """

    joins: list[tuple[BatchScorer, BatchJoin]]
    ambiguous: Array


def route_labels(scorers: Sequence[BatchScorer], labels: Labels, is_resent: Array) -> Routing:
    """Join each label to the one batch that has its key, and its date if it has one.

    Args:
        scorers: The open batches, oldest first.
        labels: The labels.
        is_resent: Whether each is one that a closed batch has had, and so is ambiguous if an open one has its key.
    """
    is_undated = np.isnat(labels.dates)
    joins = []
    for scorer in scorers:
        among = is_undated | (labels.dates == np.datetime64(scorer.batch.date))
        if among.any():
            joins.append((scorer, scorer.join(labels.keys, among)))
    joins = [(scorer, joined) for scorer, joined in joins if len(joined.label_indices)]
    batch_counts = np.zeros(len(labels), int)
    for _, joined in joins:
        batch_counts[joined.label_indices] += 1
    is_ambiguous = is_resent & (batch_counts > 0)
    chosen_batch = np.full(len(labels), -1)
    if batch_counts.max(initial=0) > 1:
        chosen_batch, ambiguous = _choose_batches(joins, labels, is_contested=batch_counts > 1)
        is_ambiguous[ambiguous] = True
    routed = []
    for number, (scorer, joined) in enumerate(joins):
        is_own = (batch_counts[joined.label_indices] == 1) | (chosen_batch[joined.label_indices] == number)
        is_own &= ~is_ambiguous[joined.label_indices]
        if is_own.any():
            routed.append((scorer, joined.take(is_own)))
    return Routing(routed, np.flatnonzero(is_ambiguous))


def _choose_batches(
    joins: Sequence[tuple[BatchScorer, BatchJoin]], labels: Labels, is_contested: Array
) -> tuple[Array, Array]:
    """Choose a batch for the labels whose key is in several, where a wrong date or a resent file is the cause.

    Batches that have the very same rows are one, and the label goes where its row has a label already, or else to the
    earliest. A row that was withdrawn from its batch gives way to one that was not.

    Returns:
        For each label, the index of its batch or -1; and the indices of the labels that remain ambiguous.
    """
    versions: dict[str, int] = {}
    pieces = []
    for number, (scorer, all_joined) in enumerate(joins):
        joined = all_joined.take(is_contested[all_joined.label_indices])
        standing_versions = np.array([_version_number(kept.revision, versions) for kept in joined.revisions])
        latest_version = _version_number(scorer.batch.latest, versions)
        keys = labels.keys.beside_numbers[joined.label_indices]
        columns = {
            "label": joined.label_indices,
            "has_label": pd.Index(keys).isin(scorer.labels_by_key()["key"].to_numpy()),
            "is_current": joined.is_current,
            "batch": number,
            "version": np.where(joined.is_current, latest_version, standing_versions[joined.ranks]),
        }
        pieces.append(pd.DataFrame(columns))
    candidates = pd.concat(pieces).sort_values(["has_label", "is_current", "batch"], ascending=[False, False, True])
    best = candidates.drop_duplicates("label")
    pairs = candidates.merge(best, on="label", suffixes=("", "_of_best"))
    is_rival = (pairs.version != pairs.version_of_best) & (pairs.is_current | ~pairs.is_current_of_best)
    ambiguous = pairs.label[is_rival].unique()

    chosen = np.full(len(labels), -1)
    chosen[best.label] = best.batch
    return chosen, ambiguous


def _version_number(revision: Revision, numbers: dict[str, int]) -> int:
    """Return a number that revisions share if they have the same files or the same rows, and add it to `numbers`."""
    hashes = [value for value in (revision.record["fingerprint"], revision.record["content"]) if value]
    number = next((numbers[value] for value in hashes if value in numbers), len(numbers))
    numbers.update(dict.fromkeys(hashes, number))
    return number
