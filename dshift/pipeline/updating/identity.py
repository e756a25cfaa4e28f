"""Whether a labelled row is one that the run has had: pure functions of a few hashes for each row.

A row that a job brings is known by its batch and its place there. Any other is known by its cells. Where rows are alike
by chance, as in a table of a few categories, it must also have the key or the position that it had before.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace

import numpy as np
import pandas as pd
from scipy.special import bdtrc

from dshift.arrays import Array, scramble
from dshift.stored import stored

UNLIKELY = 1e-4  # the chance at which a likeness is taken for no accident
SURE = 0.9  # the least share of the rows that look like repeats which must be
FEW_COPIES = 3  # cells that more rows share do not tell a row
LEAST_SCRAMBLED = 100


@stored("row-marks")
@dataclass(frozen=True)
class Marks:
    """Each array has an entry for each row."""

    ids: Array  # the same wherever the row comes again
    by_batch: Array  # whether its id is of a batch and a place in it
    contents: Array  # a hash of its cells
    labels: Array  # a hash of its class, or zero if it has none
    keys: Array  # a hash of its id column, or zero
    positions: Array  # in the table that it came in
    series: Array  # the same for the rows of a file that has grown
    times: Array

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, rows: Array) -> "Marks":
        return Marks(*(array[rows] for array in vars(self).values()))

    @staticmethod
    def joined(pieces: Sequence["Marks"]) -> "Marks":
        return Marks(*(np.concatenate([getattr(piece, field.name) for piece in pieces]) for field in fields(Marks)))

    @property
    def standing(self) -> Array:
        """Whether each row has a label that no later row replaces."""
        labelled = self.labels != 0
        return labelled & ~pd.Index(np.where(labelled, self.ids, 0)).duplicated("last")

    def relevant_to(self, new: "Marks", sampled: float) -> "Marks":
        """The rows that may be among the new ones, and a share of the others, chosen by their cells."""
        relevant = is_sampled(self.contents, sampled) | (self.keys != 0) & is_among(self.keys, new.keys)
        for name in ("ids", "contents", "positions"):
            relevant |= is_among(getattr(self, name), getattr(new, name))
        return self.take(relevant)


def is_sampled(contents: Array, share: float) -> Array:
    return contents <= share * 2.0**64


def is_among(values: Array, others: Array) -> Array:
    return pd.Index(values).isin(others)


def numbered(values: Array) -> Array:
    """A hash of each value and of how often it came before, so that copies differ."""
    if pd.Index(values).is_unique:
        return scramble(values, 0, 13)
    before = pd.Series(values).groupby(values, sort=False).cumcount().to_numpy(np.uint64)
    return scramble(values + before, 0, 13)


def _paired(ours: Array, theirs: Array) -> Array:
    """For each of our values, the place of an equal one of theirs, or -1. None of theirs is taken twice."""
    return pd.Index(numbered(theirs)).get_indexer(numbered(ours))


def chance_of_a_twin(known: Marks, sampled: float) -> float:
    """That a fresh row has the cells of a known one. By Good and Turing, it is the share of those that have a twin."""
    sample = pd.Index(known.contents[is_sampled(known.contents, sampled)])
    return float(sample.duplicated(False).mean()) if len(sample) else 1.0


def earlier_rows(new: Marks, known: Marks, chance: float) -> Array:
    """For each new row, its place among the known ones, or -1. No two known rows have one id."""
    found = pd.Index(new.ids).get_indexer(known.ids)
    places = np.full(len(new), -1)
    places[found[found >= 0]] = np.flatnonzero(found >= 0)
    is_free = (found < 0) & ~(known.by_batch & new.by_batch.any()) & is_among(known.contents, new.contents)

    def pair(ours: Array, theirs: Array, among: Array) -> None:
        rows, others = np.flatnonzero(places < 0), np.flatnonzero(among & is_free)
        if len(rows) and len(others):
            pairs = _paired(ours[rows], theirs[others])
            places[rows[pairs >= 0]] = others[pairs[pairs >= 0]]
            is_free[others[pairs[pairs >= 0]]] = False

    for name in ("keys", "positions"):
        if is_free.any() and getattr(new, name).any():
            ours, theirs = getattr(new, name), getattr(known, name)
            pair(new.contents + ours, known.contents + theirs, _in_step(new, known, ours, theirs))
    if is_free.any() and _contents_tell(int(is_among(new.contents, known.contents).sum()), len(new), chance):
        codes = pd.factorize(known.contents)[0]
        is_telling = np.bincount(codes)[codes] <= FEW_COPIES
        pair(new.contents + new.labels, known.contents + known.labels, is_telling)
        pair(new.contents, known.contents, is_telling)
    return places


def _in_step(new: Marks, known: Marks, ours: Array, theirs: Array) -> Array:
    """Whether each known row is of a series that nearly always has the new rows' cells at the same places."""
    distinct = np.flatnonzero(~pd.Index(ours).duplicated(False))
    found = pd.Index(ours[distinct]).get_indexer(theirs)
    shared = np.flatnonzero(found >= 0)
    if not len(shared):
        return np.zeros(len(known), bool)
    twins = distinct[found[shared]]
    cells = pd.factorize(new.contents)[0]
    commonness = (np.bincount(cells)[cells] / len(new))[twins]  # of a match by chance
    series, names = pd.factorize(known.series[shared])
    tried, agreed = np.bincount(series), np.bincount(series, known.contents[shared] == new.contents[twins])
    by_chance = bdtrc(agreed.astype(int) - 1, tried, np.minimum(np.bincount(series, commonness) / tried, 1))
    return is_among(known.series, names[(agreed >= SURE * tried) & (by_chance < UNLIKELY)])


def _contents_tell(twins: int, rows: int, chance: float) -> bool:
    """Whether so many twins of known rows are nearly all repeats."""
    if chance > 0.5:
        return False
    repeats = (twins - chance * rows) / (1 - chance)
    return repeats >= SURE * twins and bdtrc(twins - 1, rows, chance) < max(UNLIKELY, 0.01 * (twins == rows))


def identified(new: Marks, known: Marks, places: Array, chance: float) -> Marks:
    """The new rows under the ids and the series that they had before. Fresh ones whose cells tell them apart get ids
    of those cells, on which overlapping updates agree."""
    had, earlier = places >= 0, known.take(places[places >= 0])
    is_told = ~new.by_batch & (chance < 0.01) & ~is_among(new.contents, known.contents)
    ids, by_batch = np.where(is_told, numbered(new.contents), new.ids), new.by_batch.copy()
    ids[had], by_batch[had] = earlier.ids, earlier.by_batch
    in_place = earlier.series[earlier.positions == new.positions[had]]
    series = np.full(len(new), in_place[-1]) if len(in_place) else new.series
    return replace(new, ids=ids, by_batch=by_batch, series=series)


def are_scrambled(labels: Array, earlier: Array) -> bool:
    """Whether rows' labels agree with their earlier ones about as often as shuffled ones would, as after a bad join.
    Corrections agree far more often, or else never."""
    if np.sum(labels != earlier) < LEAST_SCRAMBLED / 4 or len(labels) < LEAST_SCRAMBLED:
        return False
    shares = (pd.Series(each).value_counts(normalize=True) for each in (labels, earlier))
    by_chance, agreed = float(pd.Series.mul(*shares).sum()), float(np.mean(labels == earlier))
    return by_chance / 2 < agreed < by_chance + (1 - by_chance) / 5
