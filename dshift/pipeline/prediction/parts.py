"""The task graph of a `predict`: predict each part of a table, and meanwhile check a sample of it.

Each task writes its part of the predictions to a file. If the check repairs a column, the parts are predicted again. If
the output has a review queue, or if the check sets other thresholds for `accept`, a further round of tasks revises
those files.
"""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.adaptation.track_record import TrackRecord
from dshift.arrays import Array, spans
from dshift.data.features.encoding import EncodedBatch
from dshift.data.features.read_counts import ReadCounts
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.store import models, outputs
from dshift.data.store.models import FittedModel
from dshift.data.store.outputs import COORDINATES_COLUMN
from dshift.data.tables.table import Table
from dshift.decisions.review_queue import ReviewQueue, build_review_queue
from dshift.options import SUPPORTED
from dshift.pipeline import realign as realign_pipeline
from dshift.pipeline.check import BatchCheck
from dshift.pipeline.prediction.batch import BatchSample, BatchSampler
from dshift.pipeline.prediction.columns import (
    OutputColumns,
    accepted_count,
    read_review_priorities,
    with_review_queue,
)
from dshift.pipeline.prediction.predictor import ModelOnStorage
from dshift.results.batches import CheckResult
from dshift.runtime.executor import Executor
from dshift.runtime.tasks import TaskOutput, cached_on_worker, own_side_file

# A part has PART_ROWS rows, unless the table would then have too few parts or too many.
PART_ROWS = 2**16
MIN_PART_ROWS = 4096
MIN_PARTS = 16
MAX_PARTS = 256  # unless there are workers for more, or they would be too large
PARTS_PER_SLOT = 8  # that there may always be, for each task that can run at once
LOCAL_PARTS_PER_SLOT = 4  # into which a local file is split, even within its row groups
# Whatever those say, a part is limited by the memory that its output takes, and by the time that its encoders take.
PART_CELLS = 2**22
PART_SECONDS = 10
MIN_ENCODED_PART_ROWS = 64  # however slow the encoders are
PARTS_PER_PRESAMPLED_PART = 8  # at most one part in so many is read twice

# The suffixes of the tasks' side files.
SAMPLE_SUFFIX = "-sample.npz"
CHANGED_MODEL_SUFFIX = "-model"
PRECEDENT_SUFFIX = "-precedent.npz"

Span = tuple[int, int]
Accept = Callable[[pa.Table], pa.Table]
PendingCheck = TaskOutput[tuple[Mapping[str, Any], bool]]  # a checkpoint gives a `CheckResult` back as a plain dict
QueueAndStarts = tuple[ReviewQueue, list[int]]  # a review queue, and the row at which each part starts


@dataclass(frozen=True)
class TaskFile:
    """A task's side file, by that task's output and its suffix. A later task that is passed this waits for the file."""

    output: TaskOutput[Any]
    suffix: str

    @property
    def file(self) -> Location:
        """Where the task writes it."""
        return self.output.side_file(self.suffix)


@dataclass(frozen=True)
class PredictionTasks:
    """The tasks of a `predict`, as methods, with what they all need.

    Attributes:
        model: The model that predicts.
        table: The batch, where every worker can read it.
        columns: The columns to write.
        with_coordinates: Whether each row's coordinates in the shared space are written too.
        run_result: What the check needs of the run's result.
        exempt: The columns whose faults the check passes over.
        track: What a history's labels say of the model, if the batch has a history.
        changed_by: The task that saves the model, if it is changed for the batch. Holding it makes the others wait.
    """

    model: ModelOnStorage
    table: Table
    columns: OutputColumns
    with_coordinates: bool
    run_result: dict[str, Any]
    exempt: Sequence[str]
    track: TrackRecord | None
    changed_by: PendingCheck | None = None

    def predict_part(self, span: Span, suffix: str, with_sample: bool) -> tuple[int, int, ReadCounts]:
        """Write a span's predictions to the side file with this suffix, and perhaps its share of the batch's sample.

        Returns:
            How many rows are unsupported and how many are accepted, and the counts of the values that were amiss.
        """
        predictor = self.model.predictor()
        columns = cached_on_worker("columns", self.model, lambda: self.columns.with_thresholds(predictor.model))
        sampler = BatchSampler.for_model(predictor.model, self.table)
        read_counts: list[ReadCounts] = []
        samples: list[BatchSample] = []

        def on_read(encoded: EncodedBatch) -> None:
            """Count and sample the rows as they pass, so that they are read only once."""
            read_counts.append(encoded.counts)
            if with_sample:
                samples.append(sampler.sample_rows(encoded))

        chunk_tables = []
        other_columns = [*columns.input_columns(self.table), *sampler.domain_columns]
        for chunk in predictor.read_chunks(self.table, span, other_columns, on_read=on_read):
            chunk_table = columns.predict_rows(self.table, chunk)
            if self.with_coordinates:
                points = chunk.coordinates("target")
                vectors = pa.FixedSizeListArray.from_arrays(points.ravel(), points.shape[1])
                chunk_table = chunk_table.append_column(COORDINATES_COLUMN, vectors)
            chunk_tables.append(chunk_table)
        predictions = pa.concat_tables(chunk_tables)
        _write_part(own_side_file(suffix), predictions)
        if with_sample:
            records.save(own_side_file(SAMPLE_SUFFIX), BatchSample.concatenate(samples))
        unsupported_count = len(predictions) - pc.sum(predictions[SUPPORTED]).as_py()
        return unsupported_count, accepted_count(predictions), sum(read_counts, ReadCounts())

    def sample_part(self, span: Span) -> None:
        """Write a span's share of the batch's sample, without predicting it."""
        sampler = BatchSampler.for_model(self.model.predictor().model, self.table)
        records.save(own_side_file(SAMPLE_SUFFIX), sampler.sample_span(span))

    def check_batch(self, samples: Sequence[TaskFile], realign: bool) -> tuple[CheckResult, bool]:
        """Check the batch on its parts' samples, with the model repaired for it, and with `realign` also adapted.

        Returns:
            The check, and whether the model has changed. If so, it is saved as a side file.
        """
        predictor = self.model.predictor()
        sample = BatchSample.concatenate(list(records.load_each([part.file for part in samples])))
        check = BatchCheck(predictor, self.run_result, self.table, sample, self.exempt, self.track)
        model = realign_pipeline.realign(check) if realign else check.repaired_model()
        has_changed = realign or model is not predictor.model
        if has_changed:
            models.save_model(own_side_file(CHANGED_MODEL_SUFFIX), model)
        if self.track:
            own_side_file(PRECEDENT_SUFFIX).write(check.stored_record())
        columns = self.columns.with_thresholds(model)
        result = check.result(model, realign, columns)
        return result.updated(notes=[*result.notes, *columns.decision.notices]), has_changed

    def with_model_of(self, check: PendingCheck) -> "PredictionTasks":
        """Return the tasks with the model that a check saves."""
        index_folder = self.model.index_folder or self.model.folder
        model = replace(self.model, folder=check.side_file(CHANGED_MODEL_SUFFIX), index_folder=index_folder)
        return replace(self, model=model, changed_by=check)


def submit_predictions(
    executor: Executor, tasks: PredictionTasks, model: FittedModel, realign: bool, part_ending: str, work: Location
) -> tuple[list[TaskFile], PendingCheck]:
    """Submit the tasks that predict each part of the batch, and the one that checks it.

    A part is sampled as it is predicted. The last few are sampled ahead, at the price of reading them twice, so that
    the check runs beside them. To be realigned, the model needs the whole sample first. A bad column is rare, so it
    costs a second pass over the batch, and a sound batch pays nothing for it.

    Returns:
        The parts in the order of their rows, as files with the extension `part_ending`; and the batch's check.
    """
    table = tasks.table
    slots = executor.backend.slots
    span_of = {f"{start}-{stop}": (start, stop) for start, stop in _part_spans(table, model, tasks.columns, slots)}
    names = list(span_of)
    suffix = f".{part_ending}"

    presampled_count = len(names) if realign else min(slots, len(names) // PARTS_PER_PRESAMPLED_PART)
    presampled_names = names[len(names) - presampled_count :]
    sample_calls = {name: partial(tasks.sample_part, span_of[name]) for name in presampled_names}
    presampled: dict[str, TaskOutput[Any]] = executor.submit("Sampling the batch", sample_calls, work / "sampled")

    check: PendingCheck
    if realign:
        samples = [TaskFile(presampled[name], SAMPLE_SUFFIX) for name in names]
        realign_call = partial(tasks.check_batch, samples, realign=True)
        check = executor.submit_one("Realigning", realign_call, work / "checked")
        tasks = tasks.with_model_of(check)

    predict_calls = {
        name: partial(tasks.predict_part, span, suffix, with_sample=name not in presampled)
        for name, span in span_of.items()
    }
    predicted = executor.submit(f"Labelling {table.rows:,} rows", predict_calls, work / "parts")

    if not realign:
        samples = [TaskFile(presampled.get(name, predicted[name]), SAMPLE_SUFFIX) for name in names]
        check_call = partial(tasks.check_batch, samples, realign=False)
        check = executor.submit_one("Checking the batch", check_call, work / "checked", urgent=True)
        _, is_repaired = executor.result(check)
        if is_repaired:
            executor.results(predicted.values())  # so that none of them is left running, or fails unseen
            repaired = tasks.with_model_of(check)
            calls = {
                name: partial(repaired.predict_part, span, suffix, with_sample=False) for name, span in span_of.items()
            }
            predicted = executor.submit("Labelling the repaired rows", calls, work / "repaired")
    return [TaskFile(predicted[name], suffix) for name in names], check


def _part_spans(table: Table, model: FittedModel, columns: OutputColumns, slots: int) -> list[Span]:
    """Split the table's rows into enough parts to keep every worker busy.

    A row group is read from its start, so parts end where the groups do, unless there would then be too few.
    """
    max_rows_by_memory = 1 << (PART_CELLS // len(columns.schema(table))).bit_length()  # a power of two
    max_rows_by_time = max(MIN_ENCODED_PART_ROWS, int(PART_SECONDS / (model.schema.row_seconds + 1e-9)))
    max_rows = min(max_rows_by_memory, max_rows_by_time)
    max_parts = max(MAX_PARTS, PARTS_PER_SLOT * slots)
    wanted_rows = max(MIN_PART_ROWS, min(table.rows // MIN_PARTS, PART_ROWS), table.rows // max_parts)
    part_rows = min(max_rows, wanted_rows)
    if table.chunk_boundaries is None:
        return list(spans(table.rows, part_rows))

    # Move each boundary on to the next row group's start, and then split evenly any part that has grown too large.
    wanted_boundaries = [*range(0, table.rows, part_rows), table.rows]
    boundaries = np.unique(table.chunk_boundaries[np.searchsorted(table.chunk_boundaries, wanted_boundaries)]).tolist()
    parts_per_slot = LOCAL_PARTS_PER_SLOT if table.location and table.location.is_local else 1
    max_unsplit_rows = min(max_rows, max(2 * part_rows, table.rows // (slots * parts_per_slot)))
    parts: list[Span] = []
    for start, stop in itertools.pairwise(boundaries):
        split_count = math.ceil((stop - start) / max_unsplit_rows)
        parts += spans(stop, math.ceil((stop - start) / split_count), start)
    return parts


def submit_revision(
    executor: Executor, parts: Sequence[TaskFile], review_rows: int | None, accept: Accept | None, folder: Location
) -> list[TaskFile]:
    """Submit the tasks that copy the parts, adding what only the whole batch can say. Return the copies.

    Args:
        executor: Runs the tasks.
        parts: The predictions as they were first written.
        review_rows: The size of the review queue, if there is one.
        accept: Marks the accepted rows afresh, if the batch has thresholds of its own.
        folder: Where the copies and their checkpoints go.
    """
    queue = None
    if review_rows:
        queue = executor.submit_one("Filling the queue", partial(_fill_queue, parts, review_rows), folder / "queue")
    calls = {number: partial(_revise_part, part, number, queue, accept) for number, part in enumerate(parts)}
    revised = executor.submit("Revising the parts", calls, folder / "parts")
    return [TaskFile(revised[number], part.suffix) for number, part in enumerate(parts)]


def _fill_queue(parts: Sequence[TaskFile], size: int) -> QueueAndStarts:
    """Choose the batch's review queue, reading one part at a time. Also return the row at which each part starts."""
    starts = [0]

    def read_priorities(part: TaskFile) -> Array:
        """Return a part's priorities for review, and note where the next part starts."""
        predictions = _read_part(part.file)
        starts.append(starts[-1] + len(predictions))
        return read_review_priorities(predictions)

    queue = build_review_queue(map(read_priorities, parts), size)
    return queue, starts


def _revise_part(part: TaskFile, number: int, queue: TaskOutput[QueueAndStarts] | None, accept: Accept | None) -> int:
    """Copy the part of this number with its rows of any review queue, and return how many rows are accepted."""
    predictions = _read_part(part.file)
    if queue:
        review_queue, starts = queue.load()
        predictions = with_review_queue(predictions, starts[number], review_queue)
    if accept:
        predictions = accept(predictions)
    _write_part(own_side_file(part.suffix), predictions)
    return accepted_count(predictions)


def _read_part(file: Location) -> pa.Table:
    """Read a part's predictions, in the format that the file's extension names."""
    if file.name.endswith(".parquet"):
        return outputs.read_own_parquet(file)
    return next(outputs.read_arrow_parts([file]))


def _write_part(file: Location, predictions: pa.Table) -> None:
    """Write a part's predictions, in the format that the file's extension names."""
    if file.name.endswith(".parquet"):
        outputs.write_tables(file, predictions.schema, [predictions], len(predictions))
    else:
        outputs.write_arrow_part(file, predictions)
