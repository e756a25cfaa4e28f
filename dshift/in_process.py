"""Applying a model to a table on threads of this process, for the methods of `Model` that answer in memory."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from dshift import advice
from dshift.arrays import spans
from dshift.data.features.encoding import EncodedBatch
from dshift.data.features.read_counts import ReadCounts
from dshift.data.files.location import Location
from dshift.data.store.models import FittedModel
from dshift.data.tables.table import Table
from dshift.pipeline.prediction.batch import BatchSample, sample_batch
from dshift.pipeline.prediction.missing_values import pad_missing_columns
from dshift.pipeline.prediction.predictor import Predictor, RowChunk
from dshift.pipeline.scan.staging import stage_table
from dshift.runtime.executor import open_executor
from dshift.runtime.workers import ClusterOptions

T = TypeVar("T")
IN_PROCESS = ClusterOptions(in_process=True)
MAX_UNTHREADED_ROWS = 1024  # so few are labelled sooner than threads start
TASKS_PER_THREAD = 2


def map_pieces(
    predictor: Predictor, table: Table, function: Callable[[Table, RowChunk], T], other_columns: Sequence[str] = ()
) -> list[T]:
    """Return the function's answer for each piece of a table's rows, in order, and warn of what reading them showed.

    Args:
        predictor: The model that encodes the rows.
        table: The rows.
        function: It is called with the table, or a seekable copy of it, and one piece.
        other_columns: Columns to read beside the features.
    """
    schema = predictor.model.schema
    for notice in (*table.notices, *schema.notices(table)):
        advice.warn(notice)
    counts_by_start: dict[int, ReadCounts] = {}

    def keep_counts(encoded: EncodedBatch) -> None:
        counts_by_start[encoded.batch.start] = encoded.counts

    def answer_span(rows: Table, span: tuple[int, int]) -> list[T]:
        return [
            function(rows, piece) for piece in predictor.read_chunks(rows, span, other_columns, on_read=keep_counts)
        ]

    has_encoder = bool(schema.row_seconds)  # which has threads of its own
    if table.seekable and (table.rows <= MAX_UNTHREADED_ROWS or has_encoder):
        answers = answer_span(table, (0, table.rows))
    else:
        answers = _map_spans_on_threads(table, answer_span)

    counts = sum((counts_by_start[start] for start in sorted(counts_by_start)), ReadCounts())
    counts.refuse_unreadable_columns(table.rows)
    notices = [
        *counts.unreadable_notices(),
        counts.unusable_notice(table.name),
        counts.mostly_new_notice(table.name, table.rows),
        *counts.truncation_notices(table.name),
    ]
    for notice in filter(None, notices):
        advice.warn(notice)
    return answers


def _map_spans_on_threads(table: Table, answer_span: Callable[[Table, tuple[int, int]], list[T]]) -> list[T]:
    """Split the table into spans of rows, answer each on a thread, and return all the answers in order."""
    with contextlib.ExitStack() as stack:
        executor = stack.enter_context(open_executor(IN_PROCESS, 0))
        if not table.seekable:
            scratch = stack.enter_context(tempfile.TemporaryDirectory())
            table = stage_table(executor, table, Location.of(scratch))
            for notice in table.notices:
                advice.warn(notice)
        span_rows = max(MAX_UNTHREADED_ROWS, math.ceil(table.rows / (TASKS_PER_THREAD * executor.backend.slots)))
        tasks = {str(span): partial(answer_span, table, span) for span in spans(table.rows, span_rows)}
        answers: list[T] = []
        for answers_of_span in executor.map("Labelling", tasks):
            answers += answers_of_span
        return answers


def draw_sample(model: FittedModel, table: Table, cluster: ClusterOptions = IN_PROCESS) -> tuple[Table, BatchSample]:
    """Return a batch with its rows counted and its missing columns padded, and a random sample of it.

    Workers read the batch only if the user asked for them, and if they can open it as it is.
    """
    if not (cluster.cluster_requested and table.seekable and table.location):
        cluster = IN_PROCESS
    with tempfile.TemporaryDirectory() as scratch, open_executor(cluster, 0) as executor:
        if not table.seekable:
            table = stage_table(executor, table, Location.of(scratch))
        if not table.absent_columns:
            table = pad_missing_columns(model, table)
        return table, sample_batch(executor, model, table)
