"""Reading the marks of labelled rows. The same cells give the same marks, from a CSV file as from Parquet."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pandas.util import hash_array

from dshift.arrays import Array, scramble
from dshift.io import records
from dshift.io.columns.classes import Classes
from dshift.io.columns.roles import ID_NAME
from dshift.io.columns.schema import Schema
from dshift.io.columns.side_columns import times_of
from dshift.io.location import Location
from dshift.io.table import Table, batch_rows
from dshift.io.types import Meaning, is_number, is_text, meaning_of, printed
from dshift.io.values import as_keys, as_times
from dshift.pipeline.updating.identity import Marks
from dshift.selection.split import content_hashes

MOST_COLUMNS = 256  # are plenty to tell rows apart


def telling_columns(schema: Schema, source: Table, time: str | None) -> list[str]:
    """Columns that every labelled table has, since the model reads them."""
    names = [name for name in schema.columns if source.find(name)]
    names = names or [name for name in source.types if name not in source.annotations]  # it reads them as counts
    return list(dict.fromkeys([*names[:: -(-len(names) // MOST_COLUMNS)], *filter(None, [time])]))


def row_ids(series: str, positions: Array) -> Array:
    """Of the rows at these positions in a table or a batch, which `series` is a hash of."""
    return scramble(positions.astype(np.uint64) + np.uint64(int(series[:16], 16)), 0, 14)


def class_hashes(values: Sequence[Any]) -> Array:
    return hash_array(np.array([str(value) for value in values], object)) | np.uint64(1)


@dataclass(frozen=True)
class Marker:
    columns: Sequence[str]
    label: str
    time: str | None
    classes: Classes

    def marks(self, table: Table, span: tuple[int, int], series: str) -> tuple[Marks, Counter[Any]]:
        """Also the count of each label as it is spelled."""
        label, time = table.require(self.label, "the label"), self.time and table.find(self.time)
        names = list(map(table.find, self.columns))
        key = table.key or next((name for name in table.types if name not in names and ID_NAME.search(name)), None)
        numbers = [name for name in names if name and table.holds_numbers(name)]
        others = [*(name for name in names if name and name not in numbers), *filter(None, [label, time, key])]
        pieces, counts = [], Counter[Any]()
        size = min(batch_rows(table.width(filter(None, names))), 8192)
        for batch in table.batches(*span, size, numbers, list(dict.fromkeys(others))):
            cells = dict(zip(numbers, _rounded(batch.numbers).T, strict=True))
            cells |= {name: _as_numbers(table, batch.others[name]) for name in names if name and name not in cells}
            blank = np.full(len(batch), np.nan)
            positions = np.arange(batch.start, batch.start + len(batch), dtype=np.uint64)
            keys = _as_numbers(table, batch.others[key], whole=True)[:, None] if key else None
            marks = Marks(
                ids=row_ids(series, positions),
                by_batch=np.zeros(len(batch), bool),
                contents=content_hashes(np.column_stack([cells.get(name or "", blank) for name in names])),
                labels=self._labels(table.exact_values(batch.others[label]), counts),
                keys=np.zeros(len(batch), np.uint32) if keys is None else content_hashes(keys).astype(np.uint32),
                positions=positions,
                series=np.full(len(batch), int(series[:16], 16), np.uint64),
                times=times_of(table, batch, time)[0] if time else blank,
            )
            pieces.append(marks)
        return Marks.joined(pieces), counts

    def _labels(self, column: pa.Array, counts: Counter[Any]) -> Array:
        cells = column.dictionary_encode()
        values, codes = cells.dictionary.drop_null().to_pylist(), cells.indices.fill_null(-1).to_numpy()
        counts.update(dict(zip(values, np.bincount(codes[codes >= 0], minlength=len(values)).tolist(), strict=True)))
        classes = self.classes.extended(values)
        hashes = class_hashes([classes.values[code] for code in classes.code_of(values)])
        return np.append(hashes, np.uint64(0))[codes]

    def relevant(self, table: Table, span: tuple[int, int], series: str, new: Location, sampled: float) -> Marks:
        """The marks of just those rows that matter to the new ones, whose own marks are in a file."""
        return self.marks(table, span, series)[0].relevant_to(records.load(new), sampled)


def _rounded(numbers: Array) -> Array:
    """To the precision that any file keeps."""
    with np.errstate(over="ignore"):
        return numbers.astype(np.float32).astype(np.float64)


def _as_numbers(table: Table, column: Any, whole: bool = False) -> Array:
    """A cell's number if it holds one, and else a hash of what it holds."""
    if isinstance(column, np.ndarray):
        return _as_float(content_hashes(_rounded(column)))
    cells = table.notation.cleaned(column)
    if meaning_of(cells.type) == Meaning.TIME:
        cells = as_times(cells).cast(pa.string())
    elif not (is_text(cells.type) or is_number(cells.type)):
        cells = printed(cells.to_pylist())
    numbers, words = table.notation.numbers(cells)
    numbers = numbers.astype(np.float64) if whole else _rounded(numbers)
    if words.any():
        texts = as_keys(cells.filter(words), False).to_numpy(zero_copy_only=False)
        numbers[words] = _as_float(hash_array(texts))
    return numbers


def _as_float(hashes: Array) -> Array:
    return (hashes >> np.uint64(11)).astype(np.float64)
