"""Joining labels to predictions by a key. The predictions are streamed, and only those with a label are held."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.errors import InputError, NoMatchError, listing
from dshift.io.table import Table, batch_rows
from dshift.io.values import as_keys


class Match(NamedTuple):
    rows: Array  # the positions of the predictions that have a label
    columns: dict[str, pa.Array]  # of those rows
    truth: pa.Array
    counts: dict[str, Any]
    guesses: Counter[Any]  # these two are of all the predictions: how often each class was, and its probabilities' sum
    totals: Array


def columns_of(table: Table, names: Sequence[str]) -> Iterator[dict[str, pa.Array]]:
    names, batch = list(dict.fromkeys(names)), None
    for batch in table.batches(0, table.rows if table.seekable else 2**62, batch_rows(len(names)), [], names):
        yield {name: table.exact_values(batch.others[name]) for name in names}
    if batch is None:
        raise InputError(f"{table.name} has no rows. Check the export that made it.")


def _joined(pieces: Sequence[dict[str, pa.Array]]) -> dict[str, pa.Array]:
    return {name: pa.concat_arrays([piece[name] for piece in pieces]) for name in pieces[0]}


def matched(
    predictions: Table,
    our_key: str,
    answers: list[str],
    probabilities: list[str],
    labels: Table,
    their_key: str,
    label: str,
) -> Match:
    """Of a key's several labels, the last one holds. The first of `answers` is the column of predicted classes."""
    import pandas as pd

    late = _joined(list(columns_of(labels, [their_key, label])))
    if late[label].null_count == len(late[label]):
        raise InputError(
            f"The label {label!r} of {labels.name} is blank in every row. Score it once some are filled in."
        )
    usable = pc.and_(late[their_key].is_valid(), late[label].is_valid())
    given = late[label].filter(usable)
    codes, keys = pd.factorize(as_keys(late[their_key].filter(usable), predictions.types[our_key]).to_pandas())
    last = np.zeros(len(keys), int)
    last[codes] = np.arange(len(codes))

    places, pieces, guesses, totals, count = [], [], Counter[Any](), np.zeros(len(probabilities)), 0
    for columns in columns_of(predictions, [our_key, *answers, *probabilities]):
        found = keys.get_indexer(as_keys(columns[our_key], labels.types[their_key]).to_pandas())
        rows = np.flatnonzero(found >= 0)
        places.append((count + rows, found[rows]))
        pieces.append({name: column.take(rows) for name, column in columns.items()})
        guesses.update(
            {entry["values"]: entry["counts"] for entry in pc.value_counts(columns[answers[0]].drop_null()).to_pylist()}
        )
        totals += [np.nansum(predictions.notation.numbers(columns[name])[0], dtype=float) for name in probabilities]
        count += len(found)
    rows, found = map(np.concatenate, zip(*places, strict=True))
    if not len(rows):
        raise NoMatchError(
            f"No key of {labels.name} is among the predictions: it has {listing(late[their_key][:3].to_pylist())}, and "
            f"they have {listing(columns[our_key][:3].to_pylist())}. Check --key, and that the labels are "
            "of this batch."
        )
    differs = pc.not_equal(given, given.take(last[codes])).to_numpy(zero_copy_only=False)
    conflicts, used = len(np.unique(codes[differs])), len(np.unique(found))
    warnings = [f"{conflicts:,} keys have labels that differ. The last of each was used."] if conflicts else []
    if shared := len(found) - used:
        warnings.append(f"{shared:,} predictions repeat another's key, and were scored against the same label.")
    counts = {"predictions": count, "labels": len(keys), "repeated_labels": len(codes) - len(keys)}
    counts |= {"unmatched_labels": len(keys) - used, "blank_labels": len(usable) - len(codes)}
    return Match(rows, _joined(pieces), given.take(last[found]), counts | {"warnings": warnings}, guesses, totals)
