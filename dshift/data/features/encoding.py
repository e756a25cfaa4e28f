"""Turning a table's batches into the matrix that a `Schema` describes, and counting what was amiss in their cells."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.candidates.encoders import UNSEEN_CODE
from dshift.data.features.feature import FIRST_CATEGORY_CODE, Feature
from dshift.data.features.profile import MAX_MAGNITUDE, huge_number_error
from dshift.data.features.read_counts import MAX_NAMED, ReadCounts
from dshift.data.files.redaction import redact_address
from dshift.data.tables.arrow_types import free_texts, is_text, logical_type
from dshift.data.tables.table import Batch, Table, unreadable_number_error
from dshift.errors import InputError
from dshift.learners.examples import MISSING_CODE

SHOWN_PATH_CHARACTERS = 200  # of a picture's path in a notice, counted from its end


@dataclass(frozen=True)
class EncodedBatch:
    """One batch of a table, encoded by a schema.

    Attributes:
        batch: The batch as it was read, with any further columns that were asked for.
        numbers: The encoded matrix, of shape (rows, the schema's width).
        texts: The strings of each text feature, of shape (rows,), by its name. A missing one is empty.
        counts: What was amiss in the batch's cells.
        usable: For each row, whether it has every text and picture that the model needs.
    """

    batch: Batch
    numbers: Array
    texts: dict[str, Array]
    counts: ReadCounts
    usable: Array


class BatchEncoder:
    """Encodes the batches of one table as a schema's features.

    Args:
        table: The table to read.
        features: The schema's features.
        column_names: The table's column for each feature, or None if the feature is derived or absent.
        column_indices: Each feature's columns in the encoded matrix, by its name.
        mean: The source's mean of each encoded column.
        compact: Whether missing values stay NaN. Otherwise they are imputed by `mean`.
    """

    def __init__(
        self,
        table: Table,
        features: Sequence[Feature],
        column_names: Sequence[str | None],
        column_indices: dict[str, Array],
        mean: Array,
        compact: bool,
    ) -> None:
        self._table = table
        self._features = features
        self._column_indices = column_indices
        self._mean = mean
        self._compact = compact
        self._derivations = {feature.name: feature.derived for feature in features if feature.derived}
        present = [(name, feature) for name, feature in zip(column_names, features, strict=True) if name]
        # Numbers that the table stores as numbers arrive as one matrix. The other columns are converted one by one.
        self._direct = {
            name: feature for name, feature in present if feature.kind == "number" and table.holds_numbers(name)
        }
        self._converted = {name: feature for name, feature in present if name not in self._direct}
        self._direct_indices = [int(column_indices[feature.name][0]) for feature in self._direct.values()]
        self._all_direct = len(self._direct) == len(features)

    def read(
        self, span: tuple[int, int], size: int, others: Sequence[str], choose: Callable[[Batch], Array] | None
    ) -> Iterator[EncodedBatch]:
        """Yield the span's rows in encoded batches of `size` rows. The other arguments are those of `Schema.read`."""
        table = self._table
        derivers = {name: derivation.deriver(table, span, size) for name, derivation in self._derivations.items()}
        derived_from = [column for derivation in self._derivations.values() for column in derivation.columns(table)]
        separate_columns = list(dict.fromkeys([*self._converted, *others, *derived_from]))
        for batch in table.batches(*span, size, list(self._direct), separate_columns):
            encoded = self._allocate(batch)
            numbers = encoded.numbers
            chosen = choose(batch) if choose else np.arange(len(batch))
            for name, derive in derivers.items():
                columns = self._columns_of(name)
                numbers[:, columns] = 0
                numbers[chosen, columns] = derive(batch, chosen)
            for derivation in self._derivations.values():
                encoded.counts.truncated |= derivation.truncation_counts(table, batch)
            if not self._all_direct:
                numbers[:, self._direct_indices] = batch.numbers
            for name, feature in self._converted.items():
                self._convert(name, feature, encoded)
            self._flag_unusable_rows(encoded)
            # A NaN fails this comparison too, so one quick test shows that nothing is huge and nothing is missing.
            if not -MAX_MAGNITUDE <= numbers.min(initial=0) <= numbers.max(initial=0) <= MAX_MAGNITUDE:
                self._handle_missing_and_huge(encoded)
            yield encoded

    def _allocate(self, batch: Batch) -> EncodedBatch:
        """Return the batch with every feature missing, or with its own matrix if that is already the encoding."""
        order: Literal["C", "F"] = "F" if self._compact else "C"
        numbers = batch.numbers if self._all_direct else np.full((len(batch), len(self._mean)), np.nan, order=order)
        texts = {feature.name: np.full(len(batch), "", object) for feature in self._features if feature.kind == "text"}
        return EncodedBatch(batch, numbers, texts, ReadCounts(), usable=np.ones(len(batch), bool))

    def _columns_of(self, feature_name: str) -> slice:
        """Return the columns of the matrix that hold a feature."""
        indices = self._column_indices[feature_name]
        return slice(indices[0], indices[-1] + 1)

    def _convert(self, name: str, feature: Feature, encoded: EncodedBatch) -> None:
        """Write the feature into `encoded`, from the batch's column of this name."""
        column = encoded.batch.others[name]
        if feature.kind == "text":
            encoded.texts[feature.name] = np.array(free_texts(column, self._table.name), object)
        elif feature.kind == "embedding":
            encoded.numbers[:, self._columns_of(feature.name)] = column
        elif feature.kind == "number":
            encoded.numbers[:, self._column_indices[feature.name][0]] = self._parse_numbers(name, feature, encoded)
        else:
            self._write_codes(feature, self._category_codes(name, feature, encoded.batch), encoded)

    def _parse_numbers(self, name: str, feature: Feature, encoded: EncodedBatch) -> Array:
        """Return the numbers of a column that the table does not store as numbers. Other text counts as missing."""
        table = self._table
        batch = encoded.batch
        column = batch.others[name]
        numbers, is_non_numeric = table.notation.parse_numbers(column)
        if not is_non_numeric.any():
            return numbers
        if not is_text(column.type):
            raise InputError(
                f"{table.name}: {name!r} is {logical_type(column.type)} here, and was a number in the source. "
                "Convert it to the source's unit."
            )
        row = int(is_non_numeric.argmax())
        first = unreadable_number_error(table.name, name, str(column[row].as_py()), batch.start + row)
        encoded.counts.add_unreadable(feature.column, int(is_non_numeric.sum()), first)
        return numbers

    def _category_codes(self, name: str, feature: Feature, batch: Batch) -> Array:
        """Return each row's code in a categorical column. Each distinct value is looked up only once."""
        column = batch.others[name]
        if is_text(column.type):
            cells = column.dictionary_encode()
            distinct = pc.utf8_trim_whitespace(cells.dictionary)
        else:
            cells = self._table.exact_values(column).dictionary_encode()
            distinct = cells.dictionary
        # Text such as "NA" is a missing value, unless the source had it as a category.
        spells_missing = self._table.notation.clean(distinct).is_null().to_pylist()
        indices = feature.category_indices(distinct.to_pylist())
        # The index -1, of a value that is no category, becomes UNSEEN_CODE.
        distinct_codes = [
            MISSING_CODE if is_missing and index < 0 else index + FIRST_CATEGORY_CODE
            for index, is_missing in zip(indices, spells_missing, strict=True)
        ]
        # A null cell takes the last entry.
        return np.array([*distinct_codes, MISSING_CODE])[cells.indices.fill_null(-1).to_numpy()]

    def _write_codes(self, feature: Feature, codes: Array, encoded: EncodedBatch) -> None:
        """Write a categorical feature as codes or as one-hot columns, and count its missing and unseen values."""
        indices = self._column_indices[feature.name]
        if feature.kind == "code":
            encoded.numbers[:, indices[0]] = codes
            missing = int(np.sum(codes == MISSING_CODE))
            if missing:  # one-hot columns have NaN instead, which is counted with that of the numbers
                encoded.counts.missing[feature.name] = missing
        else:
            # The row for a missing value is all NaN, and that for an unseen value is all zero.
            row_of_code = np.vstack([np.full(feature.width, np.nan), np.eye(feature.width + 1, feature.width, -1)])
            encoded.numbers[:, indices] = row_of_code[codes]
        unseen = int(np.sum(codes == UNSEEN_CODE))
        if unseen:
            encoded.counts.unseen[feature.name] = unseen

    def _flag_unusable_rows(self, encoded: EncodedBatch) -> None:
        """Flag and count the rows that lack a text or a picture which the model needs."""
        for feature in self._features:
            column = self._table.find(feature.column) if feature.needs_value else None
            if not column:
                continue
            if feature.kind == "text":
                is_missing = encoded.texts[feature.name] == ""
            else:
                is_missing = np.isnan(encoded.numbers[:, self._column_indices[feature.name][0]])
            rows = np.flatnonzero(is_missing)
            encoded.usable[rows] = False
            if len(rows):
                encoded.counts.unusable[feature.column] = len(rows)
                encoded.counts.examples += [_describe_row(encoded.batch, column, row) for row in rows[:MAX_NAMED]]

    def _handle_missing_and_huge(self, encoded: EncodedBatch) -> None:
        """Make huge values missing, and count both kinds. Impute them too, unless the schema is compact."""
        numbers = encoded.numbers
        feature_of_column = [feature for feature in self._features for _ in range(feature.width)]
        is_huge = np.abs(numbers) > np.float64(MAX_MAGNITUDE)
        for index in np.flatnonzero(is_huge.any(axis=0)):
            rows = np.flatnonzero(is_huge[:, index])
            name = feature_of_column[index].column
            first = huge_number_error(self._table.name, name, numbers[rows[0], index], encoded.batch.start + rows[0])
            encoded.counts.add_unreadable(name, len(rows), first)
            numbers[rows, index] = np.nan
        is_missing = np.isnan(numbers)
        if not self._compact:
            np.copyto(numbers, self._mean, where=is_missing)
        missing = is_missing.sum(axis=0)
        for index in np.flatnonzero(missing):
            feature = feature_of_column[index]
            if not feature.needs_value:  # those rows are counted as unusable
                encoded.counts.missing[feature.column] = int(missing[index])


def _describe_row(batch: Batch, column: str, row: int) -> str:
    """Return the words for a row in a notice: its number, and the path that its cell holds, if any."""
    cell = batch.others[column][row].as_py()
    path = cell.get("path") if isinstance(cell, dict) else cell
    description = f"row {batch.start + row + 1:,}"
    if isinstance(path, str) and path.strip():
        description += f" ({redact_address(path)[-SHOWN_PATH_CHARACTERS:]})"
    return description
