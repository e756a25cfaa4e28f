"""The one interface to every kind of input."""

import hashlib
import itertools
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.errors import InputError, listing, suggestion
from dshift.io.location import Location
from dshift.io.types import is_number, is_text
from dshift.io.values import Notation, blanked, loosely

ASKED = "dshift_row"  # the column that `ask` adds
ARRAYS = "dshift_arrays"  # the attribute that lists the columns of predictions in zarr, in their order
SHADOWED = " (gene)"  # ends the column of a gene that an annotation is named like
AS_STORED = "\0"  # ends the name by which a column is read as it is stored, to be copied
MOST_VALUES = 1000  # of a category or a label
BATCH_CELLS = 2**21
BATCH_ROWS = 2**16
SPARSE_BATCH_ROWS = 4096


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
    lists: Mapping[str, pa.DataType] = MappingProxyType({})  # the embeddings that are a column of lists
    extensions: Mapping[str, pa.DataType] = MappingProxyType({})  # the columns, such as of UUIDs, that are read as text
    categories: frozenset[str] = frozenset()  # columns of numbers that are declared to be categories
    mixed: frozenset[str] = frozenset()  # columns that held text beside other values, and were made text
    missing: tuple[str, ...] = ()  # columns that it lacks, and shows as blank
    notices: tuple[str, ...] = ()  # what its reader must tell the user
    hint = ""  # why a column might not be found
    notation = Notation()
    location: Location | None = None  # None for data in memory
    content: Location | None = None  # the part of that location which holds the data, if not all of it
    annotations: frozenset[str] = frozenset()  # columns that are features only if asked for by name
    key: str | None = None  # a column that names the rows, and goes with every prediction
    partial_overlap = False  # whether it is usual for two such tables to share only some columns
    gene_values: str | None = None  # "counts", "logged" or "scaled", once that has been judged
    layer: str | None = None  # of an AnnData, if its genes were not read from X
    layers: tuple[str, ...] = ()  # that it could have been read from
    typed = False  # whether its text is what someone typed in a CSV file, numbers included
    reading: object = None  # the options that it was read with
    stamp: list[object] | None = None  # of its files when it was opened
    copied_from: list[Location] | None = None
    cuts: Array | None = None  # the rows at which reading can start with no waste, if not at any; and the last
    seekable = True  # if not, `rows` is an estimate, and the table must be staged before work is spread

    @abstractmethod
    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        """Rows [start, stop) in batches of exactly `size`, but for the last."""

    def sparse_batches(
        self, span: tuple[int, int], size: int, names: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch] | None:
        """Batches whose numbers are a CSR matrix, if that is how the table holds these columns."""
        return None

    @property
    def locations(self) -> list[Location]:
        return [self.location] if self.location else []

    @property
    def origins(self) -> list[Location]:
        """Where the user keeps it, even if this is a staged copy."""
        return self.copied_from or self.locations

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
        return blanked(column, pc.equal(column, ""))

    def categories_of(self, column: pa.Array) -> pa.Array:
        """As `exact_values`, with text trimmed."""
        return self.exact_values(pc.utf8_trim_whitespace(column) if is_text(column.type) else column)

    def as_stored(self, name: str) -> str:
        """The name under which a batch has this column's own values, to be copied."""
        return name + AS_STORED if name in self.lists or name in self.extensions else name

    def stored_type(self, name: str) -> pa.DataType:
        """Of those values."""
        return self.lists.get(name) or self.extensions.get(name) or self.types[name]

    def holds_numbers(self, name: str) -> bool:
        return name in self.types and is_number(self.types[name])

    @cached_property
    def _by_loose_name(self) -> dict[str, list[str]]:
        spellings: dict[str, list[str]] = {}
        for name in (*self.types, *self.embeddings):
            spellings.setdefault(loosely(name), []).append(name)
        return spellings

    def find(self, name: str) -> str | None:
        """This table's spelling of a column's or an embedding's name."""
        if name in self.types or name in self.embeddings:
            return name
        matches = self._by_loose_name.get(loosely(name), [])
        if numbered := re.fullmatch(r"(column)?(\d+)", name):  # a frame's column 3 is an array's column3
            matches = matches or self._by_loose_name.get(numbered[2] if numbered[1] else f"column{name}", [])
        if len(matches) > 1:
            raise InputError(f"In {self.name}, {name!r} could mean {listing(matches)}. Spell it exactly.")
        return matches[0] if matches else None

    def require(self, name: str, purpose: str) -> str:
        spelling = self.find(name)
        if spelling is None:
            hint = suggestion(name, [*self.types, *self.embeddings])
            if "," in name and all(map(self.find, name.split(","))):
                hint = "To name several columns, repeat the option."
            raise InputError(f"{self.name} has no column {name!r} ({purpose}). {hint} {self.hint}".strip())
        return spelling


def unreadable_number(table: str, name: str, cell: str, row: int, more: str = "") -> InputError:
    return InputError(
        f"{table}: column {name!r} holds numbers, but row {row + 1:,} has {cell!r}. Mend the cell, or --ignore the "
        f"column. In a CSV file, say how numbers are written with --decimal or --thousands, or pass --missing {cell!r} "
        f"if that marks a missing cell.{more}"
    )


def distinct_names(names: Sequence[str], table: str, mend: str = "") -> list[str]:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(
            f"{table} has more than one column named {listing(repeated)}. Rename or remove the copies.{mend}"
        )
    return list(names)


def picked_rows(table: Table, names: Sequence[str], positions: Array) -> pa.Table:
    """These columns of the rows at these ascending positions."""
    pieces, stored = [], list(map(table.as_stored, names))
    size = min(batch_rows(table.width(names)), 4096)
    for batch in table.batches(int(positions[0]) * table.seekable, int(positions[-1]) + 1, size, [], stored):
        rows = positions[(batch.start <= positions) & (positions < batch.start + len(batch))] - batch.start
        pieces.append(pa.table([batch.others[name].take(rows) for name in stored], list(names)))
    return pa.concat_tables(pieces, promote_options="permissive")
