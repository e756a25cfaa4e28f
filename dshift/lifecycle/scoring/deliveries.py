"""Reading the table of labels that has come for a job."""

import datetime
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.data.tables.arrow_types import is_text
from dshift.data.tables.normalization import as_utc_timestamps, canonical_value
from dshift.data.tables.table import BATCH_ROWS, Table
from dshift.errors import InputError
from dshift.lifecycle.scoring.accounting import LabelCounts, LabelState, is_placeholder
from dshift.lifecycle.scoring.joining import (
    END_OF_ANY_TABLE,
    HashedKeys,
    LateLabels,
    conflict_warnings,
    find_label_column,
)
from dshift.lifecycle.scoring.waiting import UNDATED, Labels

ZONED_MIDNIGHT = r"^(\d{4}-\d\d-\d\d)[ T]00:00(:00(\.0+)?)?[-+]\d\d:?\d\d$"


@dataclass(frozen=True)
class Delivery:
    """One night's table of labels.

    Attributes:
        labels: The last label of each of its rows' keys, or None if all are missing.
        counts: The number of its other rows, by why they are set aside.
        warnings: What the user should know of it.
    """

    labels: Labels | None
    counts: LabelCounts
    warnings: list[str] = field(default_factory=list)


def read_delivery(table: Table, key: str, label: str | None, date: str | None, classes: Sequence[Any]) -> Delivery:
    """Read a table of labels.

    Args:
        table: The table.
        key: Its column of keys.
        label: Its column of labels, if that is known.
        date: The date of the labels' batch, or a column that has each one's, or None.
        classes: The model's classes.
    """
    key = table.require(key, "given to --key")
    day = _as_date(date)
    date_column = table.require(date, "given as score.date") if date and not day else None
    label = find_label_column(table, [key, date_column or key], label, lambda: classes)
    row_count, label_count = _count_labels(table, label)
    if not label_count:  # a table may be made before its labels come
        return Delivery(None, Counter({LabelState.MISSING: row_count}))

    late = LateLabels.read(table, key, label, date_column)
    if late.dates is None:
        dates = np.full(len(late.keys), np.datetime64(day) if day else UNDATED)
    else:
        dates = _parse_dates(late.dates, f"{table.name}: score.date {date_column!r}")
    given = Labels(HashedKeys.of(late.keys), late.labels, dates)

    known = set(map(canonical_value, classes))
    distinct = pc.unique(given.values).to_pylist()
    placeholders = [value for value in distinct if is_placeholder(value) and canonical_value(value) not in known]
    is_real = ~pc.is_in(given.values, pa.array(placeholders, given.values.type)).to_numpy(zero_copy_only=False)
    real = given.take(np.flatnonzero(is_real))
    last = real.take(real.latest_indices())
    counts = {
        LabelState.MISSING: len(late.is_usable) - len(given),
        LabelState.PLACEHOLDER: len(given) - len(real),
        LabelState.REPEATED: len(real) - len(last),
    }
    warnings = conflict_warnings(real.row_hashes, real.values) if len(last) < len(real) else []
    return Delivery(last if len(last) else None, Counter(counts), warnings)


def _count_labels(table: Table, label: str) -> tuple[int, int]:
    """Count a table's rows and its labels, as far as the first piece of it that has any."""
    row_count = 0
    stop = table.rows if table.seekable else END_OF_ANY_TABLE
    for batch in table.batches(0, stop, BATCH_ROWS, [], [label]):
        row_count += len(batch)
        if label_count := len(table.exact_values(batch.others[label]).drop_null()):
            return row_count, label_count
    return row_count, 0


def _as_date(text: str | None) -> datetime.date | None:
    """Return the date that a text spells in ISO form, or None if it spells none."""
    try:
        return datetime.date.fromisoformat(text or "")
    except ValueError:
        return None


def _parse_dates(cells: pa.Array, column: str) -> Array:
    """Return the day of each cell, and refuse one that is not a date. `column` starts that message.

    A midnight in any zone stands for its own date, and any other time for its day in UTC.
    """
    if getattr(cells.type, "tz", None):
        cells = cells.cast(pa.string())
    if is_text(cells.type):
        cells = pc.replace_substring_regex(cells, ZONED_MIDNIGHT, r"\1")
    days = as_utc_timestamps(cells).cast(pa.date32(), safe=False)
    if days.null_count:
        cell = cells.filter(days.is_null())[0].as_py()
        raise InputError(f"{column} has {cell!r}. Write each batch's date as 2030-01-31.")
    return days.to_numpy(zero_copy_only=False)
