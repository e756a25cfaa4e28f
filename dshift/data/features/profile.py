"""Summary statistics of each column of a table: its moments, and the counts of its values.

A profile is computed as a map and a reduce. Each batch gives one, and profiles add, so any worker can profile any span
of the table. `dshift.data.features.roles` then decides from the sum what each column is.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.data.tables.arrow_types import LogicalType, is_text, logical_type
from dshift.data.tables.notation import NUMBER_LIKE_PATTERN
from dshift.data.tables.table import MAX_CATEGORIES, SPARSE_BATCH_ROWS, Batch, Table, batch_rows
from dshift.errors import InputError
from dshift.stored import stored

MAX_MAGNITUDE = 1e50  # of a cell, so that no square or product of cells overflows


@stored("moments", sum_of_squares="scatter", minimum="least", maximum="most")
@dataclass(frozen=True)
class ColumnMoments:
    """The moments and extremes of each column, over its cells that hold a number. Each has shape (columns,).

    Attributes:
        count: The number of such cells.
        mean: Their mean, or zero if there are none.
        sum_of_squares: The sum of their squared deviations from the mean.
        minimum: The smallest, or NaN if there are none.
        maximum: The largest, or NaN if there are none.
    """

    count: Array
    mean: Array
    sum_of_squares: Array
    minimum: Array
    maximum: Array

    @classmethod
    def from_dense(cls, numbers: Array) -> "ColumnMoments":
        """Return the moments of a matrix of shape (rows, columns), in which NaN is a missing value."""
        minimum = np.fmin.reduce(numbers, axis=0, initial=np.nan)
        maximum = np.fmax.reduce(numbers, axis=0, initial=np.nan)
        is_missing = np.isnan(numbers)
        count = len(numbers) - is_missing.sum(axis=0)
        # Measuring from the minimum keeps the precision of a column that is far from zero.
        centred = np.subtract(numbers, minimum, order="F")  # one layout, so one order of summation
        centred[is_missing] = 0
        offset = centred.sum(axis=0) / np.maximum(count, 1)
        centred -= offset
        centred[is_missing] = 0
        mean = np.nan_to_num(minimum + offset)
        return cls(count, mean, np.einsum("ij,ij->j", centred, centred), minimum, maximum)

    @classmethod
    def from_sparse(cls, matrix: Any) -> "ColumnMoments":
        """Return the moments of a SciPy sparse matrix, counting both its stored cells and the zeros between them."""
        rows, width = matrix.shape
        matrix = matrix.tocsc()
        matrix.sum_duplicates()
        stored_cells = np.diff(matrix.indptr)
        zeros = rows - stored_cells
        values = matrix.data.astype(np.float64)
        is_present = ~np.isnan(values)
        values = values[is_present]
        columns = np.repeat(np.arange(width), stored_cells)[is_present]

        count = zeros + np.bincount(columns, minlength=width)
        mean = np.bincount(columns, values, width) / np.maximum(count, 1)
        sum_of_squares = np.bincount(columns, (values - mean[columns]) ** 2, width) + zeros * mean**2
        minimum = np.where(zeros > 0, 0.0, np.nan)
        maximum = minimum.copy()
        np.fmin.at(minimum, columns, values)
        np.fmax.at(maximum, columns, values)
        return cls(count, mean, sum_of_squares, minimum, maximum)

    def __add__(self, other: "ColumnMoments") -> "ColumnMoments":
        """Return the moments of both sets of rows together, by the pairwise update of a mean and a variance."""
        count = self.count + other.count
        difference = other.mean - self.mean
        other_share = other.count / np.maximum(count, 1)
        return ColumnMoments(
            count=count,
            mean=self.mean + difference * other_share,
            sum_of_squares=self.sum_of_squares + other.sum_of_squares + difference**2 * self.count * other_share,
            minimum=np.fmin(self.minimum, other.minimum),
            maximum=np.fmax(self.maximum, other.maximum),
        )


@stored(
    "values", present="filled", non_numeric="words", number_like="amounts", zero_padded="padded", all_digits="digits"
)
@dataclass(frozen=True)
class ValueProfile:
    """The distinct values of the label or of a column that was read as text, and how they are written.

    Attributes:
        present: The number of cells that are not missing.
        counts: The number of cells with each value, or None once there are too many distinct values to be categories.
        non_numeric: The number of cells that cannot be read as a number.
        number_like: How many of those still look like one, as an amount with a currency sign does.
        example: The first non-numeric cell.
        example_row: The position of that cell's row in the table.
        zero_padded: Whether some cell has leading zeros, as codes do.
        all_digits: Whether every cell is nothing but digits.
    """

    present: int
    counts: dict[object, int] | None
    non_numeric: int = 0
    number_like: int = 0
    example: str = ""
    example_row: int = 0
    zero_padded: bool = False
    all_digits: bool = True

    def __add__(self, other: "ValueProfile") -> "ValueProfile":
        """Return the profile of these rows followed by the other's."""
        counts = None
        if self.counts is not None and other.counts is not None:
            counts = dict(Counter(self.counts) + Counter(other.counts))
            if len(counts) > MAX_CATEGORIES:
                counts = None
        with_example = self if self.non_numeric else other
        return ValueProfile(
            present=self.present + other.present,
            counts=counts,
            non_numeric=self.non_numeric + other.non_numeric,
            number_like=self.number_like + other.number_like,
            example=with_example.example,
            example_row=with_example.example_row,
            zero_padded=self.zero_padded or other.zero_padded,
            all_digits=self.all_digits and other.all_digits,
        )


@stored("profile")
@dataclass(frozen=True)
class Profile:
    """The summary statistics of some columns, over some rows of a table.

    Attributes:
        rows: The number of rows. If a label was asked for, only the rows that have one are counted and profiled.
        moments: The moments of the columns, in the order in which they were asked for.
        values: The values of the label and of each column that was read as text, by name.
    """

    rows: int
    moments: ColumnMoments
    values: dict[str, ValueProfile]

    def __add__(self, other: "Profile") -> "Profile":
        """Return the profile of these rows followed by the other's."""
        values = {name: own + other.values[name] for name, own in self.values.items()}
        return Profile(self.rows + other.rows, self.moments + other.moments, values)


def can_profile(table: Table, name: str) -> bool:
    """Return whether a column holds numbers or text, and so could be a number or a category."""
    return logical_type(table.types[name]) in (LogicalType.NUMBER, LogicalType.TEXT)


def profile_span(
    table: Table, columns: Sequence[str], label: str | None, as_text: Sequence[str], span: tuple[int, int]
) -> Profile:
    """Profile some columns over a span of the table's rows.

    Args:
        table: The table to read.
        columns: The columns to profile.
        label: The label's column, if the rows that lack a label are to be left out. Its values are counted.
        as_text: Columns of numbers whose distinct values are wanted too.
        span: The half-open interval of rows.
    """
    numeric_columns = [name for name in columns if table.holds_numbers(name) and name not in as_text]
    text_columns = [name for name in columns if not table.holds_numbers(name) or name in as_text]
    counted_columns = [*text_columns, label] if label else text_columns
    index_of = {name: index for index, name in enumerate(columns)}

    def profile_batch(batch: Batch) -> Profile:
        """Profile the rows of one batch."""
        values = {}
        is_kept = np.ones(len(batch), bool)
        if label:
            labels = table.exact_values(batch.others[label])
            values[label] = ValueProfile(*_count_values(labels))
            is_kept = labels.is_valid().to_numpy(zero_copy_only=False)
        kept_rows = int(is_kept.sum())
        if hasattr(batch.numbers, "tocsc"):
            return Profile(kept_rows, _sparse_moments(table, batch, columns, is_kept), values)

        matrix = batch.numbers
        if text_columns:
            matrix = np.empty((len(batch), len(columns)), order="F")
            matrix[:, [index_of[name] for name in numeric_columns]] = batch.numbers
        for name in text_columns:
            numbers, is_non_numeric = table.notation.parse_numbers(batch.others[name])
            matrix[:, index_of[name]] = numbers
            cells = table.category_values(batch.others[name])
            values[name] = _profile_values(cells, is_kept, is_non_numeric & is_kept, batch.start)
        if table.partial_overlap:  # one gene must not stop the run
            matrix[np.isinf(matrix)] = np.nan
        refuse_huge(matrix, columns, table.name, batch.start)
        return Profile(kept_rows, ColumnMoments.from_dense(matrix if is_kept.all() else matrix[is_kept]), values)

    batches = None
    if numeric_columns and not text_columns:
        batches = table.sparse_batches(span, SPARSE_BATCH_ROWS, numeric_columns, counted_columns)
    if batches is None:
        batches = table.batches(*span, batch_rows(len(columns)), numeric_columns, counted_columns)
    no_values = {name: ValueProfile(0, {}) for name in counted_columns}
    of_no_rows = Profile(0, ColumnMoments.from_dense(np.empty((0, len(columns)))), no_values)
    return sum(map(profile_batch, batches), of_no_rows)


def _sparse_moments(table: Table, batch: Batch, columns: Sequence[str], is_kept: Array) -> ColumnMoments:
    """Return the moments of the kept rows of a batch whose numbers are a CSR matrix, and refuse a huge value."""
    matrix: Any = batch.numbers
    if table.partial_overlap and matrix.dtype.kind == "f":  # one gene must not stop the run
        matrix.data[np.isinf(matrix.data)] = np.nan
    huge_cells = np.flatnonzero(np.abs(matrix.data) > np.float64(MAX_MAGNITUDE))
    if len(huge_cells):
        row = int(np.searchsorted(matrix.indptr, huge_cells[0], "right")) - 1
        refuse_huge(matrix[[row]].toarray(), columns, table.name, batch.start + row)
    return ColumnMoments.from_sparse(matrix[np.flatnonzero(is_kept)])


def _count_values(cells: pa.Array) -> tuple[int, dict[object, int] | None]:
    """Return how many cells are not missing, and the count of each value unless there are too many values."""
    present = cells.drop_null()
    # The first cells of a column of ids already show that there are too many, which spares counting them all.
    if len(pc.unique(present[: 4 * MAX_CATEGORIES])) > MAX_CATEGORIES:
        return len(present), None
    counted = pc.value_counts(present)
    if len(counted) > MAX_CATEGORIES:
        return len(present), None
    counts = zip(counted.field("values").to_pylist(), counted.field("counts").to_pylist(), strict=True)
    return len(present), dict(counts)


def _profile_values(cells: pa.Array, is_kept: Array, is_non_numeric: Array, start: int) -> ValueProfile:
    """Profile one batch of a column that was read as text.

    Args:
        cells: The batch's cells, with missing ones null.
        is_kept: Which rows to profile.
        is_non_numeric: Which rows are kept, and hold something other than a number.
        start: The position of the batch's first row in the table.
    """
    kept = cells.filter(is_kept)
    present, counts = _count_values(kept)
    non_numeric = cells.filter(is_non_numeric)
    if len(non_numeric):
        return ValueProfile(
            present,
            counts,
            non_numeric=len(non_numeric),
            number_like=pc.sum(pc.match_substring_regex(non_numeric, NUMBER_LIKE_PATTERN)).as_py(),
            example=non_numeric[0].as_py(),
            example_row=start + int(is_non_numeric.argmax()),
            all_digits=False,
        )
    if not is_text(cells.type):
        return ValueProfile(present, counts)
    # Arrow's `any` and `all` skip the missing cells.
    return ValueProfile(
        present,
        counts,
        zero_padded=pc.any(pc.match_substring_regex(kept, r"^0\d"), min_count=0).as_py(),
        all_digits=pc.all(pc.ascii_is_decimal(kept), min_count=0).as_py(),
    )


def refuse_huge(numbers: Array, names: Sequence[str], table_name: str, start: int) -> None:
    """Raise an `InputError` that names the first cell which is infinite, or too large to compute with.

    Args:
        numbers: A matrix of shape (rows, columns), which may hold NaN.
        names: The name of each column.
        table_name: What the message calls the table.
        start: The position of the matrix's first row in the table.
    """
    lowest = np.fmin.reduce(numbers, None, initial=0)
    highest = np.fmax.reduce(numbers, None, initial=0)
    if max(-lowest, highest) > MAX_MAGNITUDE:
        row, column = np.argwhere(np.abs(numbers) > MAX_MAGNITUDE)[0]
        raise huge_number_error(table_name, names[column], numbers[row, column], start + row)


def huge_number_error(table_name: str, name: str, value: float, row: int) -> InputError:
    """Return the error for a cell that is infinite, or too large to compute with. `row` is counted from zero."""
    size = "infinite" if np.isinf(value) else f"beyond ±{MAX_MAGNITUDE:g}"
    return InputError(
        f"{table_name}: column {name!r} is {size} in row {row + 1:,}. "
        "Replace the value, blank it so that it is imputed, or --ignore the column."
    )
