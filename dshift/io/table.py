"""The one interface to every kind of input."""

import hashlib
import itertools
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array, spans
from dshift.errors import InputError, listing, suggestion
from dshift.io.cells import Notation, as_floats, is_number, is_text, loosely
from dshift.io.location import Location

ASKED = "dshift_row"  # the column that `ask` adds
BATCH_CELLS = 2**21
BATCH_ROWS = 2**16


def batch_rows(width: int) -> int:
    """A power of two, so that the batches of any two widths nest."""
    return max(256, min(BATCH_ROWS, 1 << (BATCH_CELLS // max(width, 1)).bit_length() >> 1))


def default_names(width: int) -> list[str]:
    return [f"column{i}" for i in range(width)]


@dataclass(frozen=True)
class Batch:
    start: int
    numbers: Array  # (rows, columns asked for as numbers), NaN where missing
    others: dict[str, Any]  # Arrow arrays as stored; 2-D arrays for embeddings

    def __len__(self) -> int:
        return self.numbers.shape[0]


class Table(ABC):
    """Named columns that any worker can read a range of. It holds no open file, so it can be sent to one."""

    name: str
    rows: int
    types: dict[str, pa.DataType]
    embeddings: dict[str, int]  # widths
    notation = Notation()
    location: Location | None = None  # None for data in memory
    content: Location | None = None  # the part of that location which holds the data, if not all of it
    annotations: frozenset[str] = frozenset()  # columns that are features only if asked for by name
    key: str | None = None  # a column that names the rows, and goes with every prediction
    partial_overlap = False  # whether it is usual for two such tables to share only some columns
    typed = False  # whether its text is what someone typed in a CSV file, numbers included
    reading: object = None  # the options that it was read with
    stamp: list[object] | None = None  # of its files when it was opened
    seekable = True  # if not, `rows` is an estimate, and the table must be staged before work is spread

    @abstractmethod
    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        """Rows [start, stop) in batches of exactly `size`, but for the last."""

    def sparse_batches(
        self, span: tuple[int, int], names: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch] | None:
        """Batches whose numbers are a CSR matrix, if that is how the table holds these columns."""
        return None

    @property
    def locations(self) -> list[Location]:
        return [self.location] if self.location else []

    def changed(self) -> bool:
        """Whether it has been written to since it was opened."""
        if self.location is None or self.stamp is None:
            return False
        return not self.location.exists() or self.stamp != self.location.stamp()

    def stage(self, folder: Location) -> "Table":
        """A seekable copy, written in the folder unless it is there already."""
        return self

    def fingerprint(self) -> str:
        if self.location:
            return self.content.name + self.content.fingerprint() if self.content else self.location.fingerprint()
        numbers = [name for name, kind in self.types.items() if pa.types.is_floating(kind)]
        floats = set(numbers)
        others = [name for name in (*self.types, *self.embeddings) if name not in floats]
        digest = hashlib.sha256(repr((self.types, self.embeddings)).encode())
        for batch in self.batches(0, self.rows, batch_rows(self.width(others) + len(numbers)), numbers, others):
            for part in (batch.numbers, *batch.others.values()):
                digest.update(part.tobytes() if isinstance(part, np.ndarray) else repr(part.to_pylist()).encode())
        return digest.hexdigest()

    def width(self, names: Iterable[str]) -> int:
        return sum(self.embeddings.get(name, 1) for name in names)

    @cached_property
    def unnamed_width(self) -> int:
        """How many columns it has, if they are known by position alone; else zero."""
        width = next(i for i in itertools.count() if f"column{i}" not in self.types)
        return width if set(self.types) - set(default_names(width)) <= self.annotations else 0

    def exact_values(self, column: pa.Array) -> pa.Array:
        """For labels and ids, with missing cells null. Outside a CSV file, text such as "NA" means what it says."""
        if self.typed or not is_text(column.type):
            return self.notation.cleaned(column)
        column = column.cast(pa.string())
        return pc.if_else(pc.equal(column, ""), None, column)

    def holds_numbers(self, name: str) -> bool:
        return name in self.types and is_number(self.types[name])

    @cached_property
    def _by_loose_name(self) -> dict[str, list[str]]:
        found: dict[str, list[str]] = {}
        for name in (*self.types, *self.embeddings):
            found.setdefault(loosely(name), []).append(name)
        return found

    def find(self, name: str) -> str | None:
        """This table's spelling of a column's or an embedding's name."""
        if name in self.types or name in self.embeddings:
            return name
        matches = self._by_loose_name.get(loosely(name), [])
        if len(matches) > 1:
            raise InputError(f"In {self.name}, {name!r} could mean {listing(matches)}. Spell it exactly.")
        return matches[0] if matches else None

    def require(self, name: str, purpose: str) -> str:
        found = self.find(name)
        if found is None:
            hint = suggestion(name, [*self.types, *self.embeddings])
            if "," in name and all(map(self.find, name.split(","))):
                hint = "To name several columns, repeat the option."
            elif "column0" in self.types:
                hint += " If its first line names the columns, pass --header."
            raise InputError(f"{self.name} has no column {name!r} ({purpose}). {hint}")
        return found


def distinct_names(names: Sequence[str], table: str) -> list[str]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{table} has more than one column named {listing(repeated)}. Rename or remove the copies.")
    return list(names)


def arrow_layout(schema: pa.Schema, table: str) -> tuple[dict[str, pa.DataType], dict[str, int]]:
    """The columns' types, and the widths of the fixed-size lists, which are embeddings."""
    types, embeddings = {}, {}
    for name, kind in zip(distinct_names(schema.names, table), schema.types, strict=True):
        if pa.types.is_fixed_size_list(kind) and is_number(kind.value_type):
            embeddings[name] = kind.list_size
        else:
            types[name] = kind.value_type if pa.types.is_dictionary(kind) else kind
    return types, embeddings


def rebatch(
    pieces: Iterable[pa.Table], start: int, size: int, numbers: Sequence[str], others: Sequence[str]
) -> Iterator[Batch]:
    """Arrow tables of any sizes as batches of one size, so that no sum depends on how a file is chunked."""
    held: list[pa.Table] = []
    for piece in pieces:
        held.append(piece)
        if (count := sum(map(len, held))) >= size:
            joined = pa.concat_tables(held, promote_options="permissive")
            for low, _ in spans(count - count % size, size):
                yield _as_batch(joined.slice(low, size), start + low, numbers, others)
            held, start = [joined.slice(count - count % size)], start + count - count % size
    if sum(map(len, held)):
        yield _as_batch(pa.concat_tables(held, promote_options="permissive"), start, numbers, others)


def _as_batch(table: pa.Table, start: int, numbers: Sequence[str], others: Sequence[str]) -> Batch:
    matrix = np.empty((len(table), len(numbers)), order="F")
    for i, name in enumerate(numbers):
        matrix[:, i] = as_floats(_plain(table[name]))
    return Batch(start, matrix, {name: _plain(table[name]) for name in others})


def _plain(column: pa.ChunkedArray) -> Any:
    array = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_fixed_size_list(array.type) and is_number(array.type.value_type):
        width = array.type.list_size
        return as_floats(array.values.slice(array.offset * width, len(array) * width)).reshape(-1, width)
    return array.dictionary_decode() if pa.types.is_dictionary(array.type) else array
