"""Laying a table out as the files that a job would have been sent: a source, and each night's batch and labels.

    source.parquet          the rows whose labels were known before the first prediction
    batches/DATE.parquet    the rows to predict on that date, with a key and without their labels
    labels/DATE.parquet     the labels that came on that date, by their key
    truth/DATE.parquet      the labels of that date's batch, which no job reads

So no label can reach a prediction early. The source and the batches are zarr datasets where Parquet would change
their meaning, as it would for a CSV file's cells or a matrix.
"""

import datetime
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.data.features.labels import read_row_times
from dshift.data.features.rows import partition_spans
from dshift.data.files.location import Location
from dshift.data.store import outputs
from dshift.data.tables.date_order import cached_date_order
from dshift.data.tables.sampling import sample_columns
from dshift.data.tables.table import BATCH_ROWS, Table
from dshift.data.tables.views import SubsetTable
from dshift.errors import InputError
from dshift.lifecycle.backtests.periods import Periods, cut_periods
from dshift.pipeline.scan.row_copies import copy_as_dataset, is_matrix, write_parquet_copy
from dshift.pipeline.scan.staging import stage_table
from dshift.results.base import Record
from dshift.runtime.executor import Executor

KEY = "backtest_row"  # the column that holds each row's position in the table
FEED_NAMES = ("source.parquet", "source.zarr", "batches", "labels", "truth")


class Night(Record):
    """One run of the job.

    Attributes:
        date: Its date.
        period: The start of the period that it predicts.
        is_counted: False for a period before `--start` whose labels had not come by then. The job predicts it only
            so that it can take those labels in.
    """

    date: str
    period: str | float
    is_counted: bool


class Feed(Record):
    """What has been laid out.

    Attributes:
        nights: Each period that has rows and is not in the source, in order.
        ending: The extension of the source and the batches.
        label: The label's column, as the table spells it.
        date_order: The order of day, month and year in the table's times, which one period alone may not show.
        longest_wait: The most days for which a batch waits for its labels.
        warnings: What the user should know of the table.
    """

    nights: list[Night]
    ending: str
    label: str
    date_order: str | None
    longest_wait: int
    warnings: list[str]


@dataclass(frozen=True)
class Schedule:
    """The user's `start`, `period` and `delay`. The first two may be None."""

    start: Any
    period: Any
    delay: int


def lay_out_feed(
    executor: Executor, given: Table, label: str, time: str, schedule: Schedule, folder: Location, work: Location
) -> Feed:
    """Write a table's rows into the folder as a job's inputs, and return the nights that they make."""
    table = stage_table(executor, given, work / "table")
    spans = partition_spans(table.rows, 1)
    read = executor.map("Reading the times", {span: partial(_read_times, table, time, span) for span in spans})
    times = np.concatenate([of_span for of_span, _ in read])
    distinct = np.unique(times[np.isfinite(times)])
    if not len(distinct):
        raise InputError(f"--time {time!r} is blank in every row of {table.name}. Name another column.")
    periods = cut_periods(distinct, any(are_dates for _, are_dates in read), schedule.start, schedule.period)
    if schedule.start is None:
        periods = replace(periods, first=min(periods.first + schedule.delay - 1, len(periods.starts) - 1))
    period_of_row = periods.of(times)

    # On the first night, only the labels that are `delay` periods old have come.
    last_known = periods.first - schedule.delay
    source_rows = np.flatnonzero((period_of_row >= 0) & (period_of_row <= last_known))
    if not len(source_rows):
        raise InputError(
            f"With --delay {schedule.delay}, no labels have come before {periods.names[periods.first]}. Give a later "
            "--start, or a shorter --delay."
        )
    predicted = np.unique(period_of_row[period_of_row > last_known]).tolist()
    rows_of = {period: np.flatnonzero(period_of_row == period) for period in predicted}

    columns = [*table.types, *table.embeddings]
    source = SubsetTable(table, columns, source_rows)
    ending = ".zarr" if given.is_csv_text or is_matrix(SubsetTable(given, columns, source_rows)) else ".parquet"
    copies = {folder / f"source{ending}": source}
    for period, rows in rows_of.items():
        features = [name for name in columns if name != label]
        copies[folder / "batches" / f"{periods.dates[period]}{ending}"] = SubsetTable(
            table, features, rows, {KEY: pa.array(rows)}
        )
    _write_copies(executor, copies, label, work)

    truth_of = {period: folder / "truth" / f"{periods.dates[period]}.parquet" for period in predicted}
    calls = {file.name: partial(_write_truth, table, label, rows_of[period], file) for period, file in truth_of.items()}
    executor.map("Keeping the labels apart", calls, work / "truth")
    arrivals = _arrivals(predicted, schedule.delay)
    calls = {
        str(night): partial(
            _deliver, [truth_of[period] for period in arrived], folder / "labels" / truth_of[night].name
        )
        for night, arrived in arrivals.items()
    }
    executor.map("Delaying the labels", calls, work / "labels")

    warnings = list(table.notices)
    if untimed := int(np.sum(period_of_row < 0)):
        warnings.append(f"{untimed:,} rows have no {time!r}, and were left out.")
    return Feed(
        nights=[_night(periods, period) for period in predicted],
        ending=ending,
        label=label,
        date_order=executor.run_one("Reading the times", partial(_date_order, table, time)),
        longest_wait=_longest_wait(periods.dates, arrivals),
        warnings=warnings,
    )


def _read_times(table: Table, column: str, span: tuple[int, int]) -> tuple[Array, bool]:
    """Return the times of a span of rows, and whether they are dates."""
    read = [read_row_times(table, batch, column) for batch in table.batches(*span, BATCH_ROWS, [], [column])]
    return np.concatenate([times for times, _ in read]), any(are_dates for _, are_dates in read)


def _date_order(table: Table, column: str) -> str | None:
    """Return the order in which a column's text has the day, month and year, or None if no cell depends on it."""
    return cached_date_order(table, column, sample_columns(table, [column])[column]) or None


def _write_copies(executor: Executor, copies: dict[Location, SubsetTable], label: str, work: Location) -> None:
    """Write each table to its location, in the format of that extension."""
    calls = {}
    for out, table in copies.items():
        if out.name.endswith(".zarr"):
            copy_as_dataset(executor, table, out, table.find(label), work / out.name.removesuffix(".zarr"))
        else:
            calls[out.name] = partial(write_parquet_copy, table, out)
    executor.map("Splitting the periods", calls, work / "periods")


def _write_truth(table: Table, label: str, rows: Array, file: Location) -> None:
    """Write the key and the label of the rows at these positions. A missing label is null."""
    subset = SubsetTable(table, [label], rows)
    labels = [
        table.exact_values(batch.others[label]) for batch in subset.batches(0, len(rows), BATCH_ROWS, [], [label])
    ]
    truth = pa.table({KEY: rows, label: pa.chunked_array(labels)})
    outputs.write_tables(file, truth.schema, [truth], len(truth))


def _arrivals(predicted: Sequence[int], delay: int) -> dict[int, list[int]]:
    """Return for each night the periods whose labels it is the first to have."""
    arrivals = defaultdict(list)
    for period in predicted:
        place = int(np.searchsorted(predicted, period + delay))
        if place < len(predicted):
            arrivals[predicted[place]].append(period)
    return arrivals


def _deliver(truths: Sequence[Location], file: Location) -> None:
    """Write the labels that some periods have as one night's file, if they have any."""
    labels = pa.concat_tables(map(outputs.read_own_parquet, truths)).drop_null()
    if len(labels):
        outputs.write_tables(file, labels.schema, [labels], len(labels))


def _night(periods: Periods, period: int) -> Night:
    """Return the night that predicts one period."""
    return Night(date=str(periods.dates[period]), period=periods.names[period], is_counted=period >= periods.first)


def _longest_wait(dates: Sequence[datetime.date], arrivals: dict[int, list[int]]) -> int:
    """Return the most days between a batch and its labels."""
    return max([0, *((dates[night] - dates[arrived[0]]).days for night, arrived in arrivals.items())])
