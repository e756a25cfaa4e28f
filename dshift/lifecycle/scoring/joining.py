"""Joining late labels to predictions by a key. The labels are held in memory, and the predictions are streamed.

Keys are compared by their hashes. How a key is hashed depends on what the other table's keys are: "007" equals 7 beside
numbers, and does not beside text. So each side's keys are hashed for the `LogicalType` of the other side's.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.data.features.labels import key_hashes
from dshift.data.tables.arrow_types import LogicalType, logical_type
from dshift.data.tables.normalization import canonical_value
from dshift.data.tables.sampling import read_rows_at
from dshift.data.tables.table import Table, batch_rows
from dshift.errors import InputError, quoted_list

MISSING_HASH = np.uint64(0)  # is the hash of a missing key, and matches nothing
END_OF_ANY_TABLE = 2**62  # where to stop reading a stream, whose number of rows is not known
SNIFFED_ROWS = 1000  # are read to tell which column is the label
BESIDE_TEXT = "key_beside_text"
BESIDE_NUMBERS = "key_beside_numbers"
REPEATED_KEYS = (
    "{:,} labelled keys are each in several rows of a batch, so their labels were set aside. Give a key that tells "
    "its rows apart."
)
Columns = dict[str, pa.Array]


def stream_columns(table: Table, names: Sequence[str]) -> Iterator[Columns]:
    """Yield the exact values of some columns, a batch of rows at a time. Raise an InputError if there are no rows."""
    names = list(dict.fromkeys(names))
    stop = table.rows if table.seekable else END_OF_ANY_TABLE
    is_empty = True
    for batch in table.batches(0, stop, batch_rows(len(names)), [], names):
        is_empty = False
        yield {name: table.exact_values(batch.others[name]) for name in names}
    if is_empty:
        raise InputError(f"{table.name} has no rows. Check the export that made it.")


def concat_columns(pieces: Sequence[Columns]) -> Columns:
    """Join pieces that have the same columns end to end."""
    return {name: pa.concat_arrays([piece[name] for piece in pieces]) for name in pieces[0]}


def read_columns(table: Table, names: Sequence[str]) -> Columns:
    """Read the whole of some columns into memory."""
    return concat_columns(list(stream_columns(table, names)))


def first_cells(table: Table, name: str) -> pa.Array:
    """Read one column of a table's first batch of rows."""
    return next(stream_columns(table, [name]))[name]


class Match(NamedTuple):
    """The result of joining late labels to predictions.

    Attributes:
        rows: The positions of the predictions that have a label, in order.
        label_indices: The index of each one's label among the late labels.
        repeated: The indices of the labels whose key several predictions have. Nothing says which of those each is of.
        prediction_count: The number of all the predictions.
    """

    rows: Array
    label_indices: Array
    repeated: Array
    prediction_count: int


def join_by_hash(label_hashes: Array, prediction_hashes: Iterable[Array]) -> Match:
    """Join labels to a stream of predictions, by the hashes of their keys. Of a key's several labels, the last holds.

    Example:
        >>> match = join_by_hash(np.array([5, 7, 9], np.uint64), [np.array([9, 7, 8, 7], np.uint64)])
        >>> match.rows.tolist(), match.label_indices.tolist(), match.repeated.tolist()
        ([0], [2], [1])
    """
    index = pd.Index(label_hashes)
    candidates = np.flatnonzero(~index.duplicated("last") & (label_hashes != MISSING_HASH))
    distinct = index[candidates]
    matched_rows = [np.arange(0)]
    matched_labels = [np.arange(0)]
    prediction_count = 0
    for piece in prediction_hashes:
        found = distinct.get_indexer(piece)
        matched = np.flatnonzero(found >= 0)
        matched_rows.append(prediction_count + matched)
        matched_labels.append(candidates[found[matched]])
        prediction_count += len(piece)
    rows = np.concatenate(matched_rows)
    label_indices = np.concatenate(matched_labels)
    is_repeated = pd.Index(label_indices).duplicated(False)
    return Match(
        rows[~is_repeated], label_indices[~is_repeated], np.unique(label_indices[is_repeated]), prediction_count
    )


@dataclass(frozen=True)
class HashedKeys:
    """Some keys in the form in which a history keeps them, since it holds no key as it was written.

    Attributes:
        beside_text: The hash of each by which it is compared with text.
        beside_numbers: That by which it is compared if either side's keys are numbers, so that "007" is 7.
        are_numbers: Whether these are numbers.
    """

    beside_text: Array
    beside_numbers: Array
    are_numbers: bool

    @classmethod
    def of(cls, keys: pa.Array) -> "HashedKeys":
        """Hash a column of keys."""
        are_numbers = logical_type(keys.type) == LogicalType.NUMBER
        beside_numbers = key_hashes(keys, LogicalType.NUMBER)
        return cls(beside_numbers if are_numbers else key_hashes(keys, LogicalType.TEXT), beside_numbers, are_numbers)

    @classmethod
    def concatenate(cls, pieces: Sequence["HashedKeys"]) -> "HashedKeys":
        """Join several sets of keys end to end."""
        return cls(
            np.concatenate([piece.beside_text for piece in pieces]),
            np.concatenate([piece.beside_numbers for piece in pieces]),
            any(piece.are_numbers for piece in pieces),
        )

    def take(self, rows: Array) -> "HashedKeys":
        """Return the keys that a mask or some indices select."""
        return HashedKeys(self.beside_text[rows], self.beside_numbers[rows], self.are_numbers)

    def columns(self) -> dict[str, Array]:
        """Return the two hashes under the names of their columns in a file."""
        return {BESIDE_TEXT: self.beside_text, BESIDE_NUMBERS: self.beside_numbers}

    def column_beside(self, others_are_numbers: bool) -> str:
        """Return the name of the hash by which both these and some other keys are compared."""
        return BESIDE_NUMBERS if self.are_numbers or others_are_numbers else BESIDE_TEXT


def read_hashed_keys(table: Table, column: str) -> HashedKeys:
    """Read and hash the whole of a table's column of keys."""
    return HashedKeys.concatenate([HashedKeys.of(piece[column]) for piece in stream_columns(table, [column])])


def read_rows_by_key(table: Table, names: Sequence[str], key: str, wanted: Array) -> tuple[Array, pa.Table]:
    """Read some columns of the rows whose keys have the `wanted` hashes beside text, in the table's own order.

    Returns:
        The index in `wanted` of each row that was found, and those rows.
    """
    match = join_by_hash(wanted, [read_hashed_keys(table, table.require(key, "given to --key")).beside_text])
    return match.label_indices, read_rows_at(table, names, match.rows) if len(match.rows) else pa.table({})


class JoinCounts(NamedTuple):
    """What became of the labels in a join. `ScoreResult` describes each count."""

    labels: int
    repeated_labels: int
    unmatched_labels: int
    blank_labels: int
    warnings: list[str]


@dataclass(frozen=True)
class LateLabels:
    """The rows of a table of labels that have a key, a label and any date that is needed.

    Attributes:
        keys: Each one's key.
        labels: Each one's label.
        dates: The date of each one's batch, as it is spelled, if the table has a column for that.
        is_usable: Whether each row of the table is among these.
    """

    keys: pa.Array
    labels: pa.Array
    dates: pa.Array | None
    is_usable: pa.Array
    _hash_cache: dict[LogicalType, Array] = field(default_factory=dict)

    @classmethod
    def read(cls, table: Table, key: str, label: str, date: str | None = None) -> "LateLabels":
        """Read the labels from these columns of a table. Raise an InputError if every label is missing."""
        columns = read_columns(table, [key, label, date] if date else [key, label])
        if columns[label].null_count == len(columns[label]):
            raise InputError(
                f"The label {label!r} of {table.name} is blank in every row. Score it once some are filled in."
            )
        is_usable = functools.reduce(pc.and_, (cells.is_valid() for cells in columns.values()))
        return cls(
            keys=columns[key].filter(is_usable),
            labels=columns[label].filter(is_usable),
            dates=columns[date].filter(is_usable) if date else None,
            is_usable=is_usable,
        )

    def read_slice_column(self, table: Table, column: str) -> pa.Array:
        """Read these rows' cells in a column of their table that was given to `--by`."""
        name = table.require(column, "given to --by")
        return read_columns(table, [name])[name].filter(self.is_usable)

    @property
    def meaning(self) -> LogicalType:
        """This is what the keys are, such as numbers or text."""
        return logical_type(self.keys.type)

    def hashes(self, other_meaning: LogicalType) -> Array:
        """Return the hashes by which these keys are compared with keys of another meaning."""
        if other_meaning not in self._hash_cache:
            self._hash_cache[other_meaning] = key_hashes(self.keys, other_meaning)
        return self._hash_cache[other_meaning]

    def counts(self, match: Match, meaning: LogicalType) -> JoinCounts:
        """Count the labels that a join to keys of this meaning left out, and warn of repeated keys."""
        hashes = self.hashes(meaning)
        distinct_count = len(pd.unique(hashes))
        warnings = conflict_warnings(hashes, self.labels)
        if len(match.repeated):
            warnings.append(REPEATED_KEYS.format(len(match.repeated)))
        return JoinCounts(
            labels=distinct_count,
            repeated_labels=len(hashes) - distinct_count,
            unmatched_labels=distinct_count - len(match.rows) - len(match.repeated),
            blank_labels=len(self.is_usable) - len(self.keys),
            warnings=warnings,
        )


def conflict_warnings(hashes: Array, labels: pa.Array) -> list[str]:
    """Return a warning if some of the keys that have these hashes have labels that differ."""
    pairs = pd.DataFrame({"key": hashes, "label": labels.dictionary_encode().indices.to_numpy()}).drop_duplicates()
    count = pairs.key[pairs.key.duplicated()].nunique()
    return [f"{count:,} keys have labels that differ. The last of each was used."] if count else []


def find_label_column(
    labels: Table, keys: Sequence[str], label: str | None, classes: Callable[[], Iterable[Any]]
) -> str:
    """Return the name of the column that holds the late labels.

    Where nothing records the model's label, it is the one column that holds only the predicted classes.

    Args:
        labels: The table of late labels.
        keys: Its columns that are known not to be the label.
        label: The name that the user gave or that the model recorded, if any.
        classes: Gives the classes that were predicted.
    """
    # A name in brackets is a placeholder, which a model has if its labels were given as an array.
    if label and (labels.find(label) or not label.startswith("(")):
        return labels.require(label, "the label: name another with --label")
    candidates = [name for name in labels.types if name not in keys]
    if len(candidates) > 1:
        known = set(map(canonical_value, classes()))
        first_batch = next(labels.batches(0, labels.rows, SNIFFED_ROWS, [], candidates))
        cells = {name: labels.exact_values(first_batch.others[name]).drop_null() for name in candidates}
        candidates = [name for name in candidates if len(cells[name]) and _canonical_values(cells[name]) <= known]
    if len(candidates) != 1:
        raise InputError(
            f"Say which column of {labels.name} is the label, with --label. It has {quoted_list(labels.types)}."
        )
    return candidates[0]


def _canonical_values(cells: pa.Array) -> set[str]:
    """Return the canonical spellings of a column's distinct values."""
    return set(map(canonical_value, pc.unique(cells).to_pylist()))
