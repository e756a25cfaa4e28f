"""This module tells whether a run has had a labelled row before, by a few hashes that are called its marks.

A row of a history's batch is known by that batch and its key. Any other table comes with no key, and a row's values
stand in for one. Where rows are often equal by chance, as in a table of a few categories, a row must also have the id
or the position that it had before.
"""

import datetime
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pandas.util import hash_array
from scipy.special import bdtrc

from dshift.arrays import Array, hash_integers
from dshift.data.features.labels import Classes, read_row_times
from dshift.data.features.roles import ID_NAME
from dshift.data.features.schema import Schema
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.tables.arrow_types import LogicalType, is_number, is_text, logical_type, stringify
from dshift.data.tables.normalization import as_utc_timestamps, normalize_keys
from dshift.data.tables.table import Table, batch_rows
from dshift.lifecycle.ledger import LedgerEntry
from dshift.methods.duplicate_detection import content_hashes
from dshift.stored import stored

MARKS_FILE = "marks.npz"
SURE = 0.9  # of the rows that look as if they were sent again, the least share that chance must not explain
SIGNIFICANCE = 1e-3
RESENT_SHARE = 0.5  # of a batch's rows. If more are those of other dates, it was sent again
LEAST_SCRAMBLED = 100
MOST_COLUMNS = 256  # are plenty to tell rows apart


@stored("row-marks")
@dataclass(frozen=True)
class Marks:
    """This class holds the hashes, positions and times by which labelled rows are recognised.

    Each array has an entry for each row.
    """

    ids: Array  # the same wherever the row comes again
    by_batch: Array  # whether its id is of a batch and a key
    contents: Array  # a hash of its cells
    labels: Array  # a hash of its class, or zero if it has none
    keys: Array  # a hash of its id column, or zero
    positions: Array  # in the table that it came in
    series: Array  # a hash of the table that it came in, or of its batch's date
    times: Array

    def __len__(self) -> int:
        """Return the number of rows."""
        return len(self.ids)

    def take(self, rows: Array) -> "Marks":
        """Return the marks of the rows that an index array or a mask selects."""
        return Marks(*(array[rows] for array in vars(self).values()))

    @staticmethod
    def joined(pieces: Sequence["Marks"]) -> "Marks":
        """Concatenate the marks of several sets of rows."""
        return Marks(*(np.concatenate([getattr(piece, field.name) for piece in pieces]) for field in fields(Marks)))

    @property
    def standing(self) -> Array:
        """Return whether each row has a label that no later row replaces."""
        labelled = self.labels != 0
        return labelled & ~pd.Index(np.where(labelled, self.ids, 0)).duplicated("last")

    def relevant_to(self, new: "Marks", sampled: float) -> "Marks":
        """Return the rows that may be among the new ones, and a sample of the others.

        The sample holds the share `sampled` of the rows, and is chosen by the hash of their values.
        """
        relevant = is_sampled(self.contents, sampled) | (self.keys != 0) & is_among(self.keys, new.keys)
        for name in ("ids", "contents", "positions"):
            relevant |= is_among(getattr(self, name), getattr(new, name))
        return self.take(relevant)


@dataclass(frozen=True)
class StoredMarks:
    """This class holds the contents of a ledger entry's file of marks."""

    columns: list[str]  # that the marks are of. They are the same throughout a ledger
    classes: list[Any]
    marks: Marks


def stored_marks(entries: Sequence[LedgerEntry]) -> list[StoredMarks]:
    """Load the file of marks of each entry."""
    return [StoredMarks(**content) for content in records.load_each([entry.folder / MARKS_FILE for entry in entries])]


def dated(marks: Marks, date: str | None) -> Marks:
    """Return the marks of rows that are of a batch of this date, or as they are if there is none."""
    if date is None:
        return marks
    day = datetime.date.fromisoformat(date).toordinal()
    return replace(marks, by_batch=np.ones(len(marks), bool), series=np.full(len(marks), day, np.uint64))


def is_sampled(contents: Array, share: float) -> Array:
    """Return whether each hash falls in a sample of this share, so that equal rows are sampled together."""
    return contents <= share * 2.0**64


def is_among(values: Array, others: Array) -> Array:
    """Return whether each value occurs in `others`."""
    return pd.Index(values).isin(others)


def numbered(values: Array) -> Array:
    """Return a hash of each value and of how often it occurred before, so that duplicates differ."""
    if pd.Index(values).is_unique:
        return hash_integers(values, 0, 13)
    before = pd.Series(values).groupby(values, sort=False).cumcount().to_numpy(np.uint64)
    return hash_integers(values + before, 0, 13)


def _paired(ours: Array, theirs: Array) -> Array:
    """Return for each of our values the index of an equal one of theirs, or -1.

    None of theirs is matched twice.
    """
    return pd.Index(numbered(theirs)).get_indexer(numbered(ours))


def chance_of_a_twin(known: Marks, sampled: float) -> float:
    """Estimate the probability that a fresh row has the same values as a known one.

    This is the Good-Turing estimate: the share of the known rows that have a duplicate.
    """
    sample = pd.Index(known.contents[is_sampled(known.contents, sampled)])
    return float(sample.duplicated(False).mean()) if len(sample) else 1.0


def earlier_rows(new: Marks, known: Marks, chance: float) -> Array:
    """Return for each new row its index among the known rows, or -1 if it is fresh.

    Rows are matched by id, and else by their values. A row that returns unchanged in the batch of another date is a
    fresh one, unless most of that batch does. `chance` is the probability that a fresh row equals a known one. No two
    known rows may have the same id.
    """
    found = pd.Index(new.ids).get_indexer(known.ids)
    places = np.full(len(new), -1)
    places[found[found >= 0]] = np.flatnonzero(found >= 0)
    is_by_id = places >= 0
    is_free = (found < 0) & is_among(known.contents, new.contents)

    def pair(ours: Array, theirs: Array, among: Array) -> None:
        """Match the unmatched new rows to unmatched known rows in `among` that have equal hashes."""
        rows = np.flatnonzero(places < 0)
        others = np.flatnonzero(among & is_free)
        if len(rows) and len(others):
            pairs = _paired(ours[rows], theirs[others])
            places[rows[pairs >= 0]] = others[pairs[pairs >= 0]]
            is_free[others[pairs[pairs >= 0]]] = False

    for name in ("keys", "positions"):
        if is_free.any() and getattr(new, name).any():
            ours = getattr(new, name)
            theirs = getattr(known, name)
            pair(new.contents + ours, known.contents + theirs, _in_step(new, known, ours, theirs))
    if _values_suffice(is_among(new.contents[places < 0], known.contents[is_free]), chance):
        pair(new.contents + new.labels, known.contents + known.labels, is_free)
        pair(new.contents, known.contents, is_free)

    is_of_other_date = known.by_batch & new.by_batch.any() & ~is_among(known.series, new.series[:1])
    has_returned = ~is_by_id & np.append(is_of_other_date, False)[places]
    earlier_keys = np.append(known.keys, 0)[places]
    has_other_key = has_returned & (new.keys != 0) & (earlier_keys != 0) & (new.keys != earlier_keys)
    places[has_other_key] = -1
    if np.sum(has_returned & ~has_other_key) <= RESENT_SHARE * np.sum(~is_by_id):
        places[has_returned] = -1
    return places


def _in_step(new: Marks, known: Marks, ours: Array, theirs: Array) -> Array:
    """Return whether each known row is of a table that has the new rows' values at nearly all the same places.

    `ours` and `theirs` are the places, which are ids or positions, of the new and the known rows.
    """
    distinct = np.flatnonzero(~pd.Index(ours).duplicated(False))
    found = pd.Index(ours[distinct]).get_indexer(theirs)
    is_shared = found >= 0
    agrees = pd.Series(known.contents[is_shared] == new.contents[distinct[found[is_shared]]])
    agreement = agrees.groupby(known.series[is_shared]).mean()
    return is_among(known.series, agreement.index[agreement >= SURE].to_numpy())


def _values_suffice(is_matched: Array, chance: float) -> bool:
    """Return whether so many rows equal known ones that, by a binomial test, nearly all of those were sent again."""
    if chance > 0.5 or not is_matched.any():
        return False
    share = is_matched.mean()
    resent_share = (share - chance) / (1 - chance)
    p_value = bdtrc(is_matched.sum() - 1, len(is_matched), chance)
    return bool(resent_share >= SURE * share and p_value < SIGNIFICANCE)


def identified(new: Marks, known: Marks, places: Array, chance: float) -> Marks:
    """Return the new rows' marks, with the ids that those rows had before.

    Fresh rows whose values tell them apart get ids made from those values, on which overlapping updates agree.
    """
    is_told = ~new.by_batch & (chance < 0.01) & ~is_among(new.contents, known.contents)
    ids = np.where(is_told, numbered(new.contents), new.ids)
    ids[places >= 0] = known.ids[places[places >= 0]]
    return replace(new, ids=ids)


def are_scrambled(labels: Array, earlier: Array) -> bool:
    """Return whether labels agree with the rows' earlier labels only about as often as shuffled ones would.

    That happens after a bad join. Corrections agree far more often, or else never.
    """
    if np.sum(labels != earlier) < LEAST_SCRAMBLED / 4 or len(labels) < LEAST_SCRAMBLED:
        return False
    shares = (pd.Series(each).value_counts(normalize=True) for each in (labels, earlier))
    by_chance = float(pd.Series.mul(*shares).sum())
    agreed = float(np.mean(labels == earlier))
    return by_chance / 2 < agreed < by_chance + (1 - by_chance) / 5


def telling_columns(schema: Schema, source: Table, time: str | None) -> list[str]:
    """Return the columns whose values are hashed to recognise a row.

    Every labelled table has them, since the model reads them.
    """
    names = [name for name in schema.columns if source.find(name)]
    names = names or [name for name in source.types if name not in source.annotations]  # it reads them as counts
    return list(dict.fromkeys([*names[:: -(-len(names) // MOST_COLUMNS)], *filter(None, [time])]))


def row_ids(series: str, places: Array) -> Array:
    """Return the ids of the rows that have these positions, or hashes of keys, in the table or batch of this name."""
    return hash_integers(places.astype(np.uint64) + np.uint64(int(series[:16], 16)), 0, 14)


def class_hashes(values: Sequence[Any]) -> Array:
    """Return a hash of each class's text, which is never zero."""
    return hash_array(np.array([str(value) for value in values], object)) | np.uint64(1)


@dataclass(frozen=True)
class Marker:
    """A marker computes the marks of a table's rows from a fixed set of columns."""

    columns: Sequence[str]
    label: str | None  # None for a batch, whose rows have no labels yet
    time: str | None
    classes: Classes | None = None
    is_usable: Callable[[Any], bool] | None = None  # says which labels count, if not all do

    def marks(self, table: Table, span: tuple[int, int], series: str) -> tuple[Marks, Counter[Any]]:
        """Return the marks of a span of rows, and the count of each label as it is spelled."""
        label = self.label and table.require(self.label, "the label")
        time = self.time and table.find(self.time)
        names = list(map(table.find, self.columns))
        key = id_column(table, names)
        numbers = [name for name in names if name and table.holds_numbers(name)]
        others = [*(name for name in names if name and name not in numbers), *filter(None, [label, time, key])]
        pieces = []
        counts = Counter[Any]()
        size = min(batch_rows(table.width(filter(None, names))), 8192)
        for batch in table.batches(*span, size, numbers, list(dict.fromkeys(others))):
            cells = dict(zip(numbers, _rounded(batch.numbers).T, strict=True))
            cells |= {name: _as_numbers(table, batch.others[name]) for name in names if name and name not in cells}
            blank = np.full(len(batch), np.nan)
            positions = np.arange(batch.start, batch.start + len(batch), dtype=np.uint64)
            labels = np.zeros(len(batch), np.uint64)
            if label:
                labels = self._labels(table.exact_values(batch.others[label]), counts)
            marks = Marks(
                ids=row_ids(series, positions),
                by_batch=np.zeros(len(batch), bool),
                contents=content_hashes(np.column_stack([cells.get(name or "", blank) for name in names])),
                labels=labels,
                keys=id_hashes(table, batch.others[key]) if key else np.zeros(len(batch), np.uint32),
                positions=positions,
                series=np.full(len(batch), int(series[:16], 16), np.uint64),
                times=read_row_times(table, batch, time)[0] if time else blank,
            )
            pieces.append(marks)
        return Marks.joined(pieces), counts

    def _labels(self, column: pa.Array, counts: Counter[Any]) -> Array:
        """Return the hash of each row's class, or zero if it has none, and add the labels to `counts`."""
        cells = column.dictionary_encode()
        values = cells.dictionary.drop_null().to_pylist()
        codes = cells.indices.fill_null(-1).to_numpy()
        counts.update(dict(zip(values, np.bincount(codes[codes >= 0], minlength=len(values)).tolist(), strict=True)))
        assert self.classes
        classes = self.classes.extended(values)
        hashes = class_hashes([classes.values[code] for code in classes.codes_for(values)])
        if self.is_usable:
            hashes[[not self.is_usable(value) for value in values]] = 0
        return np.append(hashes, np.uint64(0))[codes]

    def relevant(self, table: Table, span: tuple[int, int], series: str, new: Location, sampled: float) -> Marks:
        """Return the marks of just those rows that matter to the new ones, whose marks are in the file `new`."""
        return self.marks(table, span, series)[0].relevant_to(records.load(new), sampled)


def id_column(table: Table, features: Sequence[str | None]) -> str | None:
    """Return the table's own key, or else its first column that is named like an id and is none of the features."""
    return table.key or next((name for name in table.types if name not in features and ID_NAME.search(name)), None)


def id_hashes(table: Table, cells: pa.Array) -> Array:
    """Return a 32-bit hash of each of a table's ids."""
    return content_hashes(_as_numbers(table, cells, whole=True)[:, None]).astype(np.uint32)


def _rounded(numbers: Array) -> Array:
    """Round numbers to single precision, which any file format keeps."""
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32).astype(np.float64)


def _as_numbers(table: Table, column: Any, whole: bool = False) -> Array:
    """Return each value as a number if it holds one, and otherwise as a hash of what it holds.

    Numbers are rounded to single precision unless `whole` is set.
    """
    if isinstance(column, np.ndarray):
        return _as_float(content_hashes(_rounded(column)))
    cells = table.notation.clean(column)
    if logical_type(cells.type) == LogicalType.TIME:
        cells = as_utc_timestamps(cells).cast(pa.string())
    elif not (is_text(cells.type) or is_number(cells.type)):
        cells = stringify(cells.to_pylist())
    numbers, words = table.notation.parse_numbers(cells)
    numbers = numbers.astype(np.float64) if whole else _rounded(numbers)
    if words.any():
        texts = normalize_keys(cells.filter(words), False).to_numpy(zero_copy_only=False)
        numbers[words] = _as_float(hash_array(texts))
    return numbers


def _as_float(hashes: Array) -> Array:
    """Return the top 53 bits of each hash as a float, which holds them exactly."""
    return (hashes >> np.uint64(11)).astype(np.float64)
