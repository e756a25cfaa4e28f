"""Several tables as one, with the rows of each in turn.

The tables may have different formats, spell their columns' names differently, and hold one column in different types.
An added column says which table each row came from, so that each table can be a domain.
"""

import copy
import hashlib
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from dshift import registry
from dshift.arrays import spans
from dshift.data.files.location import Location
from dshift.data.tables.arrow_types import as_floats, is_number, is_text
from dshift.data.tables.date_order import SNIFFED_CELLS, unify_date_order
from dshift.data.tables.notation import is_numeric_text
from dshift.data.tables.table import Batch, Table, unreadable_number_error
from dshift.errors import InputError, quoted_list

ORIGIN_COLUMN = "(table)"  # the column that says which table a row came from
MAX_NAMED_PARTS = 3  # the most parts that a stack's name lists, or whose notices of one kind it repeats


class StackedTable(Table):
    """The rows of several tables in turn, with their columns matched by name.

    Args:
        parts: The tables. The first one's spelling of each column's name is kept.
        ignored: Columns that will not be used, and that some of the tables may therefore lack.
    """

    def __init__(self, parts: Sequence[Table], ignored: Collection[str] = ()) -> None:
        first = parts[0]
        self.parts = list(parts)
        self.name = _stack_name(parts)
        self.rows = sum(part.rows for part in parts)
        self.seekable = all(part.seekable for part in parts)
        self.partial_overlap = first.partial_overlap
        self.is_csv_text = any(part.is_csv_text for part in parts)
        self.annotations = frozenset({ORIGIN_COLUMN}).union(*(part.annotations for part in parts))
        self.notation = next((part.notation for part in parts if part.is_csv_text), first.notation)
        self.read_options = next((part.read_options for part in parts if part.read_options), None)
        self.key = first.key if all(part.key == first.key for part in parts) else None
        self.layer = first.layer
        self.declared_categorical = frozenset[str]().union(*(part.declared_categorical for part in parts))
        self.notices = _stack_notices(parts)
        self._check_compatible(ignored)

        shared = [name for name in first.types if all(part.find(name) for part in parts)]
        self.types = {name: self._common_type(name) for name in shared}
        self.types[ORIGIN_COLUMN] = pa.string()
        for name in ignored:  # an ignored column must still be found, even if only some of the parts have it
            if name not in shared and any(part.find(name) for part in parts):
                self.types[name] = pa.null()
        self.embeddings = {
            name: width
            for name, width in first.embeddings.items()
            if all(part.embeddings.get(name) == width for part in parts)
        }

    def _check_compatible(self, ignored: Collection[str]) -> None:
        """Raise an `InputError` if the parts write numbers differently, or if one lacks a column that is needed."""
        by_notation = {replace(part.notation, date_order=None): part for part in self.parts if part.is_csv_text}
        if len(by_notation) > 1:
            examples = _stack_name(list(by_notation.values()))
            raise InputError(f"The files {examples} write their numbers differently. Export them alike.")
        if self.partial_overlap:
            return
        optional = {*ignored, *self.annotations}
        every_column = dict.fromkeys(name for part in self.parts for name in part.types)
        for part in self.parts:
            lacking = [name for name in every_column if name not in optional and not part.find(name)]
            if lacking:
                raise InputError(
                    f"{part.name} lacks {quoted_list(lacking)}, which another table has. Add or --ignore it."
                )

    def _common_type(self, name: str) -> pa.DataType:
        """Return the type in which the stack gives a column: the parts' own, else a wider number, else text."""
        types = {part.types[part.require(name, "as in the first table")] for part in self.parts} - {pa.null()}
        if len(types) <= 1:
            return next(iter(types), pa.null())
        declared = {part.types[part.find(name) or name] for part in self.parts if not part.is_csv_text} - {pa.null()}
        if declared and all(map(is_number, declared)) and self.is_csv_text:
            types = declared  # a CSV file's text is read as the other tables declare it
            if types == {pa.bool_()}:
                return pa.bool_()
        if all(map(pa.types.is_integer, types)):
            return pa.int64()
        return pa.float64() if all(map(is_number, types)) else pa.string()

    @property
    def locations(self) -> list[Location]:
        """The files or folders of all the parts."""
        return [location for part in self.parts for location in part.locations]

    @property
    def stacked_tables(self) -> list[Table]:
        """The parts."""
        return self.parts

    def fingerprint(self) -> str:
        """Return a hash of the parts' fingerprints, in their order."""
        return hashlib.sha256(repr([part.fingerprint() for part in self.parts]).encode()).hexdigest()

    def legacy_fingerprint(self) -> str | None:
        """Return a hash of the parts' fingerprints in release 0.5, if any of those is not the same as today's."""
        if not any(part.legacy_fingerprint() for part in self.parts):
            return None
        fingerprints = [part.legacy_fingerprint() or part.fingerprint() for part in self.parts]
        return hashlib.sha256(repr(fingerprints).encode()).hexdigest()

    def has_changed(self) -> bool:
        """Return whether any part has been written to since it was opened."""
        return any(part.has_changed() for part in self.parts)

    def with_parts(self, parts: Sequence[Table]) -> "StackedTable":
        """Return the same stack, read from these seekable copies of its parts."""
        stacked = copy.copy(self)
        stacked.parts = list(parts)
        stacked.rows = sum(part.rows for part in parts)
        stacked.seekable = True
        stacked.notices = _stack_notices(parts)
        return stacked

    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        """Read a range of rows in batches, which may span several parts. Until it is staged, only the first is read."""
        if not self.seekable:  # only its first rows are wanted, and a part's number of rows is an estimate
            first = self.parts[0]
            yield from self._read_part(first, start, min(stop, first.rows), size, numbers, others)
            return
        for low, high in spans(stop, size, start):
            pieces: list[Batch] = []
            for part, span in self._split_range(low, high):
                pieces.extend(self._read_part(part, *span, size, numbers, others))
            columns = {}
            for name in others:
                concatenate = np.concatenate if name in self.embeddings else pa.concat_arrays
                columns[name] = concatenate([piece.others[name] for piece in pieces])
            yield Batch(low, np.concatenate([piece.numbers for piece in pieces]), columns)

    def sparse_batches(
        self, span: tuple[int, int], size: int, names: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch] | None:
        """Read batches of CSR matrices. Return None if any part is dense, or if other columns are wanted too."""
        from scipy import sparse

        if others or any(part.sparse_batches((0, 0), size, names, []) is None for part in self.parts):
            return None

        def read_batch(low: int, high: int) -> Batch:
            pieces: list[Batch] = []
            for part, part_span in self._split_range(low, high):
                pieces.extend(part.sparse_batches(part_span, size, names, []) or ())
            return Batch(low, sparse.vstack([piece.numbers for piece in pieces], "csr"), {})

        start, stop = span
        return (read_batch(low, high) for low, high in spans(stop, size, start))

    def _split_range(self, low: int, high: int) -> Iterator[tuple[Table, tuple[int, int]]]:
        """Yield each part that holds some of the stack's rows [low, high), with the range of those rows within it."""
        offset = 0
        for part in self.parts:
            start = max(low - offset, 0)
            stop = min(high - offset, part.rows)
            if start < stop:
                yield part, (start, stop)
            offset += part.rows

    def _read_part(
        self, part: Table, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        """Read a range of one part's rows as the stack gives them, parsing any of the `numbers` that are CSV text."""
        to_parse = [name for name in numbers if part.is_csv_text and not part.holds_numbers(part.find(name) or name)]
        if not to_parse:
            yield from self._read_converted(part, start, stop, size, numbers, others)
            return
        numeric = [name for name in numbers if name not in to_parse]
        as_arrays = list(dict.fromkeys([*others, *to_parse]))
        for batch in self._read_converted(part, start, stop, size, numeric, as_arrays):
            columns = dict(zip(numeric, batch.numbers.T, strict=True))
            columns |= {name: as_floats(batch.others[name]) for name in to_parse}
            matrix = np.column_stack([columns[name] for name in numbers]).astype(np.float64)
            yield Batch(batch.start, matrix, batch.others)

    def _read_converted(
        self, part: Table, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        """Read a range of one part's rows under the stack's names, with the `others` in the stack's types."""
        spelling = {
            name: part.require(name, "as in the first table") for name in (*numbers, *others) if name != ORIGIN_COLUMN
        }
        own_numbers = [spelling[name] for name in numbers]
        own_others = [spelling[name] for name in others if name != ORIGIN_COLUMN]
        for batch in part.batches(start, stop, size, own_numbers, own_others):
            columns = {}
            for name in others:
                column = pa.repeat(part.name, len(batch)) if name == ORIGIN_COLUMN else batch.others[spelling[name]]
                if name in self.types:  # an embedding needs no conversion
                    column = self._to_common_type(part, batch.start, name, column)
                columns[name] = column
            yield Batch(batch.start, batch.numbers, columns)

    def _to_common_type(self, part: Table, start: int, name: str, column: pa.Array) -> pa.Array:
        """Convert cells of one part, from its row `start` on, to the type of the stack's column."""
        common_type = self.types[name]
        if part.is_csv_text and is_text(column.type) and is_number(common_type):
            return self._parse_numbers(part, start, name, column)
        cells = column.cast(common_type)
        if is_text(cells.type) and not is_numeric_text(cells.drop_null()[:SNIFFED_CELLS]):
            cells = registry.picture_files.anchor_relative_paths(
                part, cells
            )  # a picture's path is relative to its own table
        return unify_date_order(self.parts, part, name, cells)

    def _parse_numbers(self, part: Table, start: int, name: str, column: pa.Array) -> pa.Array:
        """Parse a CSV file's text as the numeric type that the other parts declare, or raise an `InputError`."""
        numbers, is_unparsed = part.notation.parse_numbers(column)
        if is_unparsed.any():
            row = int(is_unparsed.argmax())
            raise unreadable_number_error(part.name, name, column[row].as_py(), start + row)
        try:
            return pa.array(numbers, from_pandas=True).cast(self.types[name])
        except pa.ArrowInvalid as error:
            raise InputError(
                f"{part.name}: {name!r} is no {self.types[name]}, as it is in the other tables. Export them alike."
            ) from error


def _stack_name(parts: Sequence[Table]) -> str:
    """Return the parts' names joined, or of many parts, only the first and the last with their number."""
    if len(parts) <= MAX_NAMED_PARTS:
        return " + ".join(part.name for part in parts)
    return f"{parts[0].name} + … + {parts[-1].name} ({len(parts):,} tables)"


def _stack_notices(parts: Sequence[Table]) -> tuple[str, ...]:
    """Return the parts' notices. Where many are of one kind, the last stands for them all, and counts the others.

    Notices are of one kind if they differ only in the table's name, in numbers and in quoted names.
    """
    by_kind: dict[tuple[str, ...], list[str]] = {}
    for part in parts:
        for notice in part.notices:
            without_name = notice.replace(part.name, "")
            without_quotations = re.sub(r"'[^']*'", "", without_name)
            words = tuple(re.findall(r"[A-Za-z]+", without_quotations))
            by_kind.setdefault(words, []).append(notice)
    notices = []
    for alike in by_kind.values():
        if len(alike) <= MAX_NAMED_PARTS:
            notices += alike
        else:
            notices.append(f"{alike[-1]} The other tables have {len(alike) - 1:,} more such warnings.")
    return tuple(notices)
