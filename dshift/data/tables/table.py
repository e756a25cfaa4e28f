"""`Table`, the one interface to every kind of input.

A CSV file, a Parquet folder, a data frame, a matrix and a database query all look alike to the rest of dshift: named
columns, of which any range of rows can be read in batches. The caller says which columns it wants as one matrix of
floats, and which as Arrow arrays:

    for batch in table.batches(0, table.rows, 4096, numbers=["age", "income"], others=["city"]):
        batch.numbers  # a matrix of shape (rows, 2)
        batch.others["city"]  # an Arrow array

A table holds no open file, so it can be pickled and sent to a worker, which then reads its own range. Some inputs, such
as a CSV file, can be read only from the start. They are *staged* first: copied once into a format that can seek.
"""

import hashlib
import itertools
import re
import uuid
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.data.files.location import Location
from dshift.data.tables.arrow_types import (
    is_number,
    is_text,
    with_nulls,
)
from dshift.data.tables.normalization import normalize_name
from dshift.data.tables.notation import Notation
from dshift.errors import InputError, quoted_list, suggest_name

ASKED_ROW_COLUMN = "dshift_row"  # the column that `ask` adds, with each row's position in the target
ARRAY_ORDER_ATTRIBUTE = "dshift_arrays"  # the zarr attribute that lists the columns of predictions, in their order
SHADOWED_GENE_SUFFIX = " (gene)"  # ends the column name of a gene that has the same name as an annotation
AS_STORED_SUFFIX = "\0"  # after a column's name, asks for its values as they are stored, in order to copy them
MAX_CATEGORIES = 1000  # the limit on the distinct values of a categorical column or a label
BATCH_CELLS = 2**21  # the size of batch to aim for
BATCH_ROWS = 2**16  # the largest batch, however narrow the table
MIN_BATCH_ROWS = 256
SPARSE_BATCH_ROWS = 4096


def batch_rows(width: int) -> int:
    """Return how many rows a batch of this many columns should have.

    It is a power of two, so that the batches of any two widths nest.
    """
    fitting_rows = BATCH_CELLS // max(width, 1)
    power_of_two = (1 << fitting_rows.bit_length()) >> 1  # rounded down
    return max(MIN_BATCH_ROWS, min(BATCH_ROWS, power_of_two))


def default_names(width: int) -> list[str]:
    """Return the names that columns get when the input gives them none: `column0`, `column1` and so on."""
    return [f"column{i}" for i in range(width)]


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a table, in the columns that the caller asked for.

    Attributes:
        start: The position of its first row in the table.
        numbers: The columns that were asked for as numbers, of shape (rows, columns), with NaN for a missing value.
        others: Each of the other columns by name: an Arrow array, or for an embedding a matrix of shape (rows, width).
    """

    start: int
    numbers: Array
    others: dict[str, Any]

    def __len__(self) -> int:
        return self.numbers.shape[0]


class Table(ABC):
    """Named columns, of which any worker can read a range of rows.

    A column holds either one value for each row, or an *embedding*: a vector of fixed width for each row. A subclass
    sets `name`, `rows`, `types` and `embeddings`, and implements `batches`. Every other attribute has a default.
    """

    name: str  # what messages call it
    rows: int  # the number of rows, which is an estimate unless the table is seekable
    # A random id for this opening of the table. It survives pickling, so a process can cache what it learns under it.
    open_id: str

    # Its columns.
    types: dict[str, pa.DataType]  # the Arrow type of each column that is no embedding
    embeddings: dict[str, int]  # the width of each embedding
    list_types: Mapping[str, pa.DataType] = MappingProxyType({})  # the type of each embedding that is a column of lists
    # The stored type of each column, such as one of UUIDs, that has an Arrow extension type and is read as text.
    extension_types: Mapping[str, pa.DataType] = MappingProxyType({})
    declared_categorical: frozenset[str] = (
        frozenset()
    )  # the columns that are declared categorical, even if they hold numbers
    mixed_type_columns: frozenset[str] = (
        frozenset()
    )  # the columns that held text beside other values, and were turned into text
    absent_columns: tuple[str, ...] = ()  # the columns that the input lacks, and that are filled with missing values
    annotations: frozenset[str] = frozenset()  # the columns, such as an index, that are features only on request
    key: str | None = None  # the column that identifies the rows, and is copied beside every prediction

    # How it was read.
    is_csv_text = False  # whether its cells are raw text from a CSV file, so that its numbers are text too
    notation = Notation()  # how its text writes numbers, missing values and dates
    read_options: dict[str, Any] | None = None  # the CSV options that it was read with
    notices: tuple[str, ...] = ()  # the reader's warnings for the user
    missing_column_hint = ""  # advice to add to the error when a column is not found

    # Where it is stored.
    location: Location | None = None  # None for data in memory
    data_location: Location | None = None  # the part of that location which holds the data, if not all of it
    copied_from: list[Location] | None = None  # where the user's own data is, if this is a copy or a view
    seekable = True  # whether reading can start at any row. If not, it must be staged before workers share it
    # The rows at which reading can start without waste, and then the number of rows. None if any row will do.
    chunk_boundaries: Array | None = None

    # How it is recognised again.
    state_when_opened: list[object] | None = None  # the sizes and times of its files when it was opened
    is_live = False  # whether a database or a lakehouse keeps it, so that its rows may be filled in as time passes
    version: int | None = None  # which version was opened, if the table keeps its earlier ones
    unhashed_column: str | None = None  # a column that is left out of its fingerprint
    fingerprint_covers_pictures = False  # whether its fingerprint already covers the picture files that its cells name

    # Single-cell data, in which the columns are genes.
    partial_overlap = False  # whether it is usual for two such tables to share only some of their columns
    gene_values: str | None = None  # "counts", "logged" or "scaled", once that has been detected
    layer: str | None = None  # the AnnData layer that the genes were read from, if not X
    layers: tuple[str, ...] = ()  # the layers that they could have been read from

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        """Give each new table its random id, so that no subclass's constructor has to."""
        table = super().__new__(cls)
        table.open_id = uuid.uuid4().hex
        return table

    @abstractmethod
    def batches(
        self, start: int, stop: int, size: int, numbers: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch]:
        """Read a range of rows in batches.

        Args:
            start: The first row to read.
            stop: The row to stop before.
            size: The exact number of rows in each batch but the last.
            numbers: The numeric columns to return together as one matrix of floats.
            others: The columns and embeddings to return each as an array of its own. To copy a column unconverted,
                ask for it by its `stored_name`.
        """

    def sparse_batches(
        self, span: tuple[int, int], size: int, names: Sequence[str], others: Sequence[str]
    ) -> Iterator[Batch] | None:
        """Read as `batches` does, but with the columns in `names` as a sparse CSR matrix.

        Returns:
            The batches of the rows in the half-open range `span`, or None if those columns are not stored sparsely.
        """
        return None

    def stage(self, folder: Location) -> "Table":
        """Return a seekable table of the same rows.

        One that cannot seek writes a copy into the folder, unless the copy is there already.
        """
        return self

    def copy_metadata_from(self, table: "Table", columns: Collection[str] | None = None) -> None:
        """Copy the metadata of another table, of which this one is a view.

        Only what describes the content is copied, and not where or how the rows are stored.

        Args:
            table: The underlying table.
            columns: The columns that this view keeps, if not all.
        """
        self.name = table.name
        self.rows = table.rows
        self.types = table.types
        self.embeddings = table.embeddings
        self.list_types = table.list_types
        self.extension_types = table.extension_types
        self.declared_categorical = table.declared_categorical
        self.mixed_type_columns = table.mixed_type_columns
        self.annotations = table.annotations
        self.key = table.key
        self.notices = table.notices
        self.notation = table.notation
        self.is_csv_text = table.is_csv_text
        self.read_options = table.read_options
        self.partial_overlap = table.partial_overlap
        self.gene_values = table.gene_values
        self.layer = table.layer
        self.copied_from = table.origins
        if columns is not None:
            self.types = _only_columns(table.types, columns)
            self.embeddings = _only_columns(table.embeddings, columns)
            self.list_types = _only_columns(table.list_types, columns)
            self.extension_types = _only_columns(table.extension_types, columns)
            self.annotations = table.annotations.intersection(columns)
            self.key = table.key if table.key in columns else None

    @property
    def address(self) -> str | None:
        """The path or URL by which the table can be opened again, without secrets. None for data in memory."""
        return str(self.location) if self.location else None

    @property
    def locations(self) -> list[Location]:
        """The files or folders that the rows are read from."""
        return [self.location] if self.location else []

    @property
    def stacked_tables(self) -> list["Table"]:
        """The tables that were stacked to make this one, or else just itself."""
        return [self]

    @property
    def is_query(self) -> bool:
        """Whether a database's query gave the rows, so that they may come in another order the next time."""
        return self.is_live and not self.seekable

    @property
    def origins(self) -> list[Location]:
        """The files or folders in which the user keeps the data, even if this table is a staged copy."""
        return self.copied_from or self.locations

    def fingerprint(self) -> str:
        """Return a hash of the table's files, or of its cells if it is in memory, by which a rerun recognises it."""
        if self.location and self.data_location:
            return self.data_location.name + self.data_location.fingerprint()
        if self.location:
            return self.location.fingerprint()
        numbers = [name for name, data_type in self.types.items() if pa.types.is_floating(data_type)]
        floats = set(numbers)
        others = [name for name in (*self.types, *self.embeddings) if name not in floats]
        size = batch_rows(self.width(others) + len(numbers))
        digest = hashlib.sha256(repr((self.types, self.embeddings)).encode())
        for batch in self.batches(0, self.rows, size, numbers, others):
            for array in (batch.numbers, *batch.others.values()):
                digest.update(bytes_to_hash(array))
        return digest.hexdigest()

    def legacy_fingerprint(self) -> str | None:
        """Return the fingerprint that release 0.5 gave this table, or None if that is the same as today's."""
        return None

    def with_label_unhashed(self, label: str | None) -> "Table":
        """Return this table with a fingerprint that will not change when its labels are filled in later.

        A table that cannot leave one column out of its fingerprint returns itself.
        """
        return self

    def has_changed(self) -> bool:
        """Return whether the table's files have been written to since it was opened."""
        if self.location is None or self.state_when_opened is None:
            return False
        return not self.location.exists() or self.state_when_opened != self.location.file_states()

    def width(self, names: Iterable[str]) -> int:
        """Return how many values these columns hold in a row, counting each dimension of an embedding."""
        return sum(self.embeddings.get(name, 1) for name in names)

    @cached_property
    def unnamed_width(self) -> int:
        """The number of columns if they are known by position alone, as an array's are, and otherwise zero."""
        width = next(i for i in itertools.count() if f"column{i}" not in self.types)
        named_columns = set(self.types) - set(default_names(width))
        return width if named_columns <= self.annotations else 0

    def holds_numbers(self, name: str) -> bool:
        """Return whether this column has a numeric type. A CSV file's columns never have, since they are text."""
        return name in self.types and is_number(self.types[name])

    def exact_values(self, column: pa.Array) -> pa.Array:
        """Return cells of this table in the form in which labels and ids are compared, with missing values null.

        Outside a CSV file only empty text is missing, and text such as "NA" means what it says.
        """
        if self.is_csv_text or not is_text(column.type):
            return self.notation.clean(column)
        column = column.cast(pa.string())
        return with_nulls(column, pc.equal(column, ""))

    def category_values(self, column: pa.Array) -> pa.Array:
        """Return cells of this table as categories: their `exact_values`, with text trimmed of spaces."""
        if is_text(column.type):
            column = pc.utf8_trim_whitespace(column)
        return self.exact_values(column)

    def stored_name(self, name: str) -> str:
        """Return the name by which to ask `batches` for a column's unconverted values, in order to copy them.

        Under its plain name, a column of lists comes as a matrix, and one of an extension type as text.
        """
        is_converted = name in self.list_types or name in self.extension_types
        return name + AS_STORED_SUFFIX if is_converted else name

    def stored_type(self, name: str) -> pa.DataType:
        """Return the Arrow type of a column's unconverted values."""
        return self.list_types.get(name) or self.extension_types.get(name) or self.types[name]

    def find(self, name: str) -> str | None:
        """Return this table's spelling of the name of a column or an embedding, or None if it has no such column.

        An exact match wins. Otherwise case and spacing are ignored, `3` and `column3` agree, and so do a space and an
        underscore.

        Raises:
            InputError: If several columns match, and none exactly.
        """
        if name in self.types or name in self.embeddings:
            return name
        matches = self._columns_by_normalized_name.get(normalize_name(name), [])
        numbered = re.fullmatch(r"(column)?(\d+)", name)
        if numbered and not matches:  # a frame's column 3 is an array's column3
            prefix, number = numbered.groups()
            other_spelling = number if prefix else f"column{name}"
            matches = self._columns_by_normalized_name.get(other_spelling, [])
        if not matches:
            matches = self._columns_by_words.get(_as_words(name), [])
        if len(matches) > 1:
            raise InputError(f"In {self.name}, {name!r} could mean {quoted_list(matches)}. Spell it exactly.")
        return matches[0] if matches else None

    def require(self, name: str, purpose: str) -> str:
        """Return this table's spelling of a column's name, as `find` does, but raise an `InputError` if it has none.

        Args:
            name: The name to look for.
            purpose: What the column is needed for, such as "the label", to be shown in the error.
        """
        spelling = self.find(name)
        if spelling is not None:
            return spelling
        hint = suggest_name(name, [*self.types, *self.embeddings])
        if "," in name and all(map(self.find, name.split(","))):
            hint = "To name several columns, repeat the option."
        raise InputError(f"{self.name} has no column {name!r} ({purpose}). {hint} {self.missing_column_hint}".strip())

    @cached_property
    def _columns_by_normalized_name(self) -> dict[str, list[str]]:
        """The columns' names, grouped by what they are when case and spacing are ignored."""
        spellings: dict[str, list[str]] = {}
        for name in (*self.types, *self.embeddings):
            spellings.setdefault(normalize_name(name), []).append(name)
        return spellings

    @cached_property
    def _columns_by_words(self) -> dict[str, list[str]]:
        """The names that have spaces or underscores, by their words, since a header may have one for the other."""
        return {
            _as_words(name): spellings
            for name, spellings in self._columns_by_normalized_name.items()
            if _as_words(name) != name or " " in name
        }


def _as_words(name: str) -> str:
    """Return a name with its case and spacing normalised, and with spaces for its underscores."""
    return normalize_name(name).replace("_", " ")


def _only_columns(by_column: Mapping[str, Any], columns: Collection[str]) -> dict[str, Any]:
    """Return the entries for these columns, in the mapping's own order."""
    return {name: value for name, value in by_column.items() if name in columns}


def bytes_to_hash(array: Array | pa.Array) -> bytes:
    """Return the bytes that stand for a NumPy or Arrow array in a fingerprint."""
    return array.tobytes() if isinstance(array, np.ndarray) else repr(array.to_pylist()).encode()


def unreadable_number_error(table: str, name: str, cell: str, row: int, more: str = "") -> InputError:
    """Return the error for a cell that is no number, in a column of numbers.

    Args:
        table: The table's name.
        name: The column's name.
        cell: The text of the cell.
        row: Its row, counted from zero.
        more: Further advice, with a leading space.
    """
    return InputError(
        f"{table}: column {name!r} holds numbers, but row {row + 1:,} has {cell!r}. Mend the cell, or --ignore the "
        f"column. In a CSV file, say how numbers are written with --decimal or --thousands, or pass --missing {cell!r} "
        f"if that marks a missing cell.{more}"
    )


def require_distinct_names(names: Sequence[str], table: str, advice: str = "") -> list[str]:
    """Return the columns' names as a list, or raise an `InputError` that ends with `advice` if any is repeated."""
    repeated = [name for name, count in Counter(names).items() if count > 1]
    if repeated:
        raise InputError(
            f"{table} has more than one column named {quoted_list(repeated)}. Rename or remove the copies.{advice}"
        )
    return list(names)
