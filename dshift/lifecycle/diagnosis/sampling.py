"""Reading a random sample of a table's labelled rows, with what each model predicts for them."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array, hashed_uniform
from dshift.data.features.checked import checked_values
from dshift.data.features.labels import UNLABELED, read_review_weights, read_row_ids, read_row_weights
from dshift.data.features.rows import partition_spans
from dshift.data.tables.table import BATCH_ROWS, Batch, Table
from dshift.methods.duplicate_detection import first_occurrences
from dshift.methods.grouping import MISSING_KEY
from dshift.methods.horvitz_thompson import usable_queue_weights
from dshift.pipeline.prediction.predictor import ModelOnStorage, Predictor, RowChunk
from dshift.runtime.executor import Executor
from dshift.runtime.tasks import cached_on_worker

MAX_ROWS = 40_000
MIN_ROWS = 2000  # however wide they are
MAX_CELLS = 2**21  # in columns and in classes
SAMPLING_STREAM = 42


@dataclass(frozen=True)
class LabeledSample:
    """Labelled rows with the models' answers. A class that dshift's model lacks has the code after its last.

    Attributes:
        draws: The uniform draw by which each was sampled.
        cells: A number or a code for each of the held-out sample's features.
        labels: The true classes.
        queue_weights: Any weights in a review queue.
        weights: Any weights of the user's, times those once the whole sample is drawn.
        groups: A number that rows which belong together share.
        predictions: dshift's predictions.
        proba: Its probabilities.
        monitored: The monitored model's decisions, with -1 where it has none.
        monitored_proba: Its probabilities.
    """

    draws: Array
    cells: Array
    labels: Array
    queue_weights: Array
    weights: Array
    groups: Array
    predictions: Array
    proba: Array
    monitored: Array | None
    monitored_proba: Array | None

    def take(self, rows: Array) -> "LabeledSample":
        """Return the rows that a mask or some indices select."""
        arrays: dict[str, Any] = {name: value[rows] for name, value in vars(self).items() if value is not None}
        return replace(self, **arrays)

    @classmethod
    def concatenate(cls, samples: Sequence["LabeledSample"]) -> "LabeledSample":
        """Join samples end to end."""
        columns = [[getattr(sample, field.name) for sample in samples] for field in fields(cls)]
        arrays: list[Any] = [None if pieces[0] is None else np.concatenate(pieces) for pieces in columns]
        return cls(*arrays)


@dataclass(frozen=True)
class SamplingTasks:
    """The tasks that sample a seekable table, as methods.

    Attributes:
        models: The model whose features are read, and then the one that predicts if that is another.
        table: The table.
        names: The features to keep.
        label: The label's column.
        group: The column that says which rows belong together, if there is one.
        queue_weight: The column of a review queue's weights, if there is one.
        weight: The column of the run's sample weights, if there is one.
    """

    models: tuple[ModelOnStorage, ...]
    table: Table
    names: tuple[str, ...]
    label: str
    group: str | None
    queue_weight: str | None
    weight: str | None

    def run(self, executor: Executor, width: int, classes: int) -> tuple[LabeledSample | None, int]:
        """Return the sample in a random order, or None if no row has a label; and the number of labelled rows."""
        spans = partition_spans(self.table.rows, width)
        labeled_rows = sum(executor.map("Counting the labels", {span: partial(self.count, span) for span in spans}))
        size = max(MIN_ROWS, min(MAX_ROWS, MAX_CELLS // max(len(self.names), 4 * classes)))
        calls = {span: partial(self.sample, span, size / max(labeled_rows, 1)) for span in spans}
        pieces = [piece for of_span in executor.map("Sampling the labelled rows", calls) for piece in of_span]
        if not pieces:
            return None, 0
        sample = LabeledSample.concatenate(pieces)
        sample = sample.take(np.argsort(sample.draws))
        own_groups = first_occurrences(sample.cells) if sample.cells.shape[1] else np.arange(len(sample.draws))
        groups = np.where(sample.groups == MISSING_KEY, own_groups.astype(np.uint64), sample.groups)
        sample = replace(sample, weights=sample.weights * usable_queue_weights(sample.queue_weights), groups=groups)
        return sample.take(sample.weights > 0), labeled_rows

    def count(self, span: tuple[int, int]) -> int:
        """Return how many of a span's rows have a label, and refuse one whose weight is invalid."""
        count = 0
        for batch in self.table.batches(*span, BATCH_ROWS, [], list(filter(None, [self.label, self.weight]))):
            rows = np.flatnonzero(self._is_labeled(batch))
            count += len(self._weights(batch, rows))
        return count

    def sample(self, span: tuple[int, int], rate: float) -> list[LabeledSample]:
        """Draw each labelled row of a span with this probability, and return those in pieces."""
        predictors = cached_on_worker("bulk", self.models, lambda: [model.load() for model in self.models])
        others = list(dict.fromkeys(filter(None, [self.label, self.group, self.queue_weight, self.weight])))

        def choose(batch: Batch) -> Array:
            is_drawn = hashed_uniform(batch.start + np.arange(len(batch)), 0, SAMPLING_STREAM) < rate
            return np.flatnonzero(is_drawn & self._is_labeled(batch))

        def cells_of(chunk: RowChunk) -> Array:
            return checked_values(predictors[0].model.schema, self.names, chunk.given_rows_for, len(chunk.positions))

        pieces = []
        for chunk in predictors[-1].read_chunks(self.table, span, others, choose):
            cells = cells_of(chunk) if len(predictors) == 1 else np.zeros((len(chunk.positions), 0))
            pieces.append(self._piece(predictors[-1], chunk, cells, others))
        if len(predictors) == 1 or not pieces:
            return pieces
        cells = np.vstack([cells_of(chunk) for chunk in predictors[0].read_chunks(self.table, span, others, choose)])
        return [replace(LabeledSample.concatenate(pieces), cells=cells)]

    def _is_labeled(self, batch: Batch) -> Array:
        """Return whether each row of a batch has a label."""
        return self.table.exact_values(batch.others[self.label]).is_valid().to_numpy(zero_copy_only=False)

    def _weights(self, batch: Batch, rows: Array) -> Array:
        """Return the sample weights of some rows of a batch."""
        return read_row_weights(self.table, batch, self.weight, rows) if self.weight else np.ones(len(rows))

    def _piece(self, predictor: Predictor, chunk: RowChunk, cells: Array, others: Sequence[str]) -> LabeledSample:
        """Predict some sampled rows."""
        model = predictor.model
        rows = len(chunk.positions)
        columns: dict[str, pa.Array] = {name: chunk.cells(name) for name in others}
        batch = Batch(int(chunk.positions[0]), np.zeros((rows, 0)), columns)
        labels = model.classes.encode(self.table.exact_values(columns[self.label]))
        prediction = chunk.predict(model.decision())
        answers = model.monitored.answers_in(model.classes, chunk.given_rows_for) if model.monitored else None
        return LabeledSample(
            draws=hashed_uniform(chunk.positions, 0, SAMPLING_STREAM),
            cells=cells,
            labels=np.where(labels == UNLABELED, len(model.classes), labels),
            queue_weights=read_review_weights(self.table, batch) if self.queue_weight else np.ones(rows),
            weights=self._weights(batch, np.arange(rows)),
            groups=read_row_ids(self.table, batch, [self.group or ""], np.arange(rows))[:, 0],
            predictions=prediction.codes,
            proba=prediction.proba,
            monitored=answers.codes if answers else None,
            monitored_proba=answers.proba if answers else None,
        )
