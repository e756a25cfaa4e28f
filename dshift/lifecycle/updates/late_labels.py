"""The labels in a run's ledger, as an update sees them: by batch, with their weights and their order in time."""

import datetime
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from dshift.arrays import Array, indices_by_key
from dshift.data.features.labels import read_review_weights, read_row_ids, read_row_weights
from dshift.data.store.runs import learned_ledger_entries, run_group_column
from dshift.data.tables.table import Table
from dshift.lifecycle.ledger import LedgerEntry
from dshift.lifecycle.updates.copies import Gathered
from dshift.lifecycle.updates.marks import is_among, row_ids
from dshift.lifecycle.updates.newest import newest_rows, recency_of
from dshift.methods.effective_sample_size import scaled_to_effective_size
from dshift.methods.grouping import MISSING_KEY, groups_by_key
from dshift.methods.horvitz_thompson import resample_by_weight, usable_queue_weights
from dshift.methods.log_linear_pooling import DISCOUNT, batch_discounts
from dshift.options import REVIEW_WEIGHT


def was_given_to_select(entry: LedgerEntry) -> bool:
    """Return whether a ledger entry holds the target labels that the original selection was given."""
    return bool(entry.record.get("given_to_select")) or entry.record.get("outcome") == "These were given to select."


@dataclass(frozen=True)
class LateLabels:
    """The rows of a ledger's entries. Each array below has a value for each row, unless it says otherwise.

    Attributes:
        entries: The entries that are not set aside.
        rows: Their rows.
        sources: The source's tables, by the series of their rows.
        result: The result of the model in force.
        corrections_are_new: Whether corrected rows count as unseen, as they are to a model that is selected afresh.
    """

    entries: Sequence[LedgerEntry]
    rows: Gathered
    sources: dict[str, Table]
    result: dict[str, Any]
    corrections_are_new: bool = False

    def of_entries(self, entries: Sequence[LedgerEntry]) -> Array:
        """Return whether each row is of one of these entries."""
        names = {entry.identity for entry in entries}
        return np.array([entry.identity in names for entry in self.entries])[self.rows.entries]

    @cached_property
    def entry_batches(self) -> Array:
        """A number for each entry, which those of one batch share. A later batch has a higher one."""
        first_entries = self._first_entry_of_batch
        return np.unique(self._dates[first_entries] * len(self.entries) + first_entries, return_inverse=True)[1]

    @cached_property
    def batches(self) -> Array:
        """The number of each row's batch. A table that is of no batch counts as one."""
        return self.entry_batches[self.rows.entries]

    @cached_property
    def queue_weights(self) -> Array:
        """The Horvitz–Thompson weights: how many rows of its batch each stands for."""
        if any(source.find(REVIEW_WEIGHT) for source in self.sources.values()):  # the column is the user's own
            return np.ones(len(self.batches))
        weights = self.rows.column(REVIEW_WEIGHT, read_review_weights, np.nan)
        for batch in indices_by_key(self.batches):
            weights[batch] = usable_queue_weights(weights[batch])
        return weights

    @cached_property
    def sample_weights(self) -> Array:
        """The weights in the run's `--weight` column, and one where there is none."""
        column = self.result["settings"].get("weight")
        if not column:
            return np.ones(len(self.batches))
        return self.rows.column(
            column,
            lambda table, batch: read_row_weights(table, batch, table.find(column) or column, np.arange(len(batch))),
            1.0,
        )

    @cached_property
    def weights(self) -> Array:
        """What each row counts for in a risk. That is nothing if its label is withheld or has been replaced."""
        return self.queue_weights * self.sample_weights * self.rows.standing

    @cached_property
    def is_fair(self) -> Array:
        """Whether each row is in a sample of its batch that needs no Horvitz–Thompson weights, and is learned from."""
        is_drawn = np.ones(len(self.batches), bool)
        for batch in indices_by_key(self.batches):
            is_drawn[batch] = resample_by_weight(self.queue_weights[batch], self.rows.marks.ids[batch])
        return self.rows.standing & is_drawn

    @cached_property
    def is_learned(self) -> Array:
        """Whether each row is of an entry that the model in force has learned from."""
        learned = set(learned_ledger_entries(self.result))
        return self.of_entries(
            [entry for entry in self.entries if entry.identity in learned or was_given_to_select(entry)]
        )

    @cached_property
    def is_unseen(self) -> Array:
        """Whether each row can judge the model in force: it counts, and the model has never learned from it."""
        marks = self.rows.marks
        seen_ids = [marks.ids[self.is_learned & (marks.labels != 0)], *(ids for ids, _ in self.corrected_in_source)]
        is_new = ~is_among(marks.ids, np.concatenate(seen_ids))
        return (self.weights > 0) & (is_new | (self.is_correction & self.corrections_are_new))

    @cached_property
    def is_correction(self) -> Array:
        """Whether each row gives another label to a late row than the one that the model in force has learned."""
        marks = self.rows.marks
        replaced = np.flatnonzero(self.is_learned & ~self.rows.standing & (marks.labels != 0))
        replaced = replaced[np.argsort(self.rows.entries[replaced], kind="stable")]
        learned_labels = pd.Series(marks.labels[replaced], marks.ids[replaced])
        learned_labels = learned_labels[~learned_labels.index.duplicated(keep="last")]
        places = learned_labels.index.get_indexer(marks.ids)
        is_changed = (places >= 0) & (np.append(learned_labels, np.uint64(0))[places] != marks.labels)
        return is_changed & ~self.is_learned & self.rows.standing

    @cached_property
    def corrected_batches(self) -> Array:
        """The batches or tables in which the model in force learned the labels that have been corrected."""
        ids = self.rows.marks.ids
        return np.unique(self.batches[self.is_learned & is_among(ids, ids[self.is_correction])])

    @property
    def newest_date(self) -> str | None:
        """The date of the newest batch, if its labels came with one."""
        return self.entries[int(self.entry_batches.argmax())].record.get("date")

    @cached_property
    def corrected_in_source(self) -> list[tuple[Array, Array]]:
        """For each table of the source, the ids of the rows whose labels the ledger replaces, and a mask of them."""
        ids = self.rows.marks.ids
        if not any(entry.record.get("corrects_source", True) for entry in self.entries):
            return [(ids[:0], np.zeros(0, bool))] * len(self.sources)
        of_each = [row_ids(series, np.arange(table.rows)) for series, table in self.sources.items()]
        return [(own[flags := is_among(own, ids)], flags) for own in of_each]

    def discounted_weights(self, among: Array, discount: float = DISCOUNT) -> tuple[Array, Array]:
        """Return how many labels each of some rows counts for, and its batch's discount. Other rows get zeros."""
        indices = np.flatnonzero(among & (self.weights > 0))
        batches = [indices[rows] for rows in indices_by_key(self.batches[indices])]
        batches.sort(key=lambda rows: self.batches[rows[0]])
        counts = [scaled_to_effective_size(self.weights[rows]) for rows in batches]
        weights = np.zeros(len(among))
        discounts = np.zeros(len(among))
        of_batches = batch_discounts(np.array([own.sum() for own in counts]), discount)
        for rows, own, of_batch in zip(batches, counts, of_batches, strict=True):
            weights[rows] = of_batch * own
            discounts[rows] = of_batch
        return weights, discounts

    def newest_batches(self, among: Array) -> Array:
        """Return a mask of those of some rows that are of the newest batch, or of as many as make a full one."""
        return self.discounted_weights(among)[1] > DISCOUNT * 1.001

    def newest_quarter(self, among: Array) -> Array:
        """Return a mask of the newest quarter of some rows. No group is split."""
        first_entries = self._first_entry_of_batch[self.rows.entries]  # a batch's labels trickle in
        recency = recency_of(self.rows.marks, first_entries, self._dates)
        if self.groups is not None:
            recency = pd.Series(recency).groupby(self.groups).transform("min").to_numpy()
        return newest_rows(recency, among)

    @cached_property
    def groups(self) -> Array | None:
        """A group number for each row, or None if the run has no group column.

        Rows share a number only if they are of one group and of one entry. Where a group comes again in a later
        entry, it will do so in later batches too, so it need not be held out as a whole.
        """
        column = run_group_column(self.result)
        if not column:
            return None
        keys = self.rows.column(
            column, lambda table, batch: read_row_ids(table, batch, [column], np.arange(len(batch)))[:, 0], np.uint64(0)
        )
        keys_in_entry = np.where(keys == MISSING_KEY, keys, keys + self.rows.entries.astype(np.uint64))
        return groups_by_key(keys_in_entry, keys[:0]).originals

    @cached_property
    def _first_entry_of_batch(self) -> Array:
        """For each entry, the index of the first entry of its batch."""
        codes = pd.factorize(pd.Series([entry.record.get("batch") or entry.identity for entry in self.entries]))[0]
        return np.unique(codes, return_index=True)[1][codes]

    @cached_property
    def _dates(self) -> Array:
        """The date of each entry's batch, as an ordinal.

        A table with no date counts as newer than all that came before it, so it takes the latest date so far.
        """
        days = [
            datetime.date.fromisoformat(entry.record.get("date") or "0001-01-01").toordinal() for entry in self.entries
        ]
        return np.array(
            [day if day > 1 else latest for day, latest in zip(days, itertools.accumulate(days, max), strict=True)]
        )
