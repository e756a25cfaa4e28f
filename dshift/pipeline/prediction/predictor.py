"""A saved model made ready to predict, and the one loop by which every command reads a table for it."""

import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa

from dshift.adaptation.classifier import Prediction, subset_of_rows
from dshift.arrays import Array, spans
from dshift.candidates.candidate import RowsFor
from dshift.data.features.encoding import EncodedBatch
from dshift.data.features.labels import domain_column, domain_key, read_row_domains
from dshift.data.files.location import Location
from dshift.data.store import models
from dshift.data.store.models import FileReader, FittedModel
from dshift.data.tables.table import Batch, Table
from dshift.decisions.rules import Decision
from dshift.learners.transforms import Side
from dshift.pipeline.prediction.explanations import Explainer
from dshift.pipeline.prediction.missing_values import MissingValueCheck
from dshift.runtime.hashing import UNHASHED
from dshift.runtime.tasks import cached_on_worker
from dshift.runtime.workers import index_memory, streaming_memory

# So many cells are scored at once. A row takes one for each class or for each adapter, whichever are more.
SCORED_CELLS = 2**20
MIN_CELLS_PER_ROW = 32
MIN_CELLS_PER_CORRECTED_ROW = 256  # where an adapter has corrections
MIN_SCORED_ROWS = 256


class Predictor:
    """A model that is ready to predict the rows of any table.

    Args:
        model: The model, as it was saved.
        read: Reads the model's other files, which hold any source rows that it votes with.
        memory_limit: Returns the bytes that this process may use. It is called only if an index needs them.

    Attributes:
        model: The same model.
        classifier: Its classifier, with its indexes opened.
        missing_value_check: Tells which rows lack the values that it needs.
    """

    def __init__(self, model: FittedModel, read: FileReader, memory_limit: Callable[[], int]) -> None:
        self.model = model
        self.classifier = models.open_indexes(
            model.classifier, read, lambda: index_memory(memory_limit(), streaming_memory(model.schema))
        )
        self.missing_value_check = MissingValueCheck(model)
        adapters = model.classifier.adapters
        has_corrections = any(adapter.corrections for adapter in adapters)
        min_cells_per_row = MIN_CELLS_PER_CORRECTED_ROW if has_corrections else MIN_CELLS_PER_ROW
        cells_per_row = max(len(model.classes), len(adapters), min_cells_per_row)
        self._rows_at_once = max(MIN_SCORED_ROWS, SCORED_CELLS // cells_per_row)

    def domain_keys(self, table: Table, own_keys: Array | None, rows: int) -> Array | None:
        """Return the keys of some rows' domains, or None if nothing says which those are.

        They are the rows' own keys if they have any; or else the table's, if it was one of a repeated --target.
        """
        if own_keys is not None or len(self.classifier.adapters) <= 1:
            return own_keys
        table_key = domain_key(table.name)
        return np.full(rows, table_key) if table_key in self.classifier.domains.keys else None

    def read_chunks(
        self,
        table: Table,
        span: tuple[int, int],
        others: Sequence[str] = (),
        choose: Callable[[Batch], Array] | None = None,
        on_read: Callable[[EncodedBatch], None] = lambda _: None,
    ) -> Iterator["RowChunk"]:
        """Yield a span of rows a few at a time, so that they fit in memory however many classes there are.

        Args:
            table: The table to read.
            span: The first row, and the row after the last.
            others: Columns to read beside the features.
            choose: Returns the indices of the wanted rows of each batch that is read. By default all are wanted.
            on_read: Is shown the whole of each batch that is read.
        """
        column = domain_column(table, self.model.domain) if self.classifier.adapters else None
        other_columns = [*others, column] if column else list(others)
        known_domains = set(self.classifier.domains.keys.tolist())
        for encoded in self.model.schema.read(table, span, other_columns, choose):
            on_read(encoded)
            batch = encoded.batch
            chosen = choose(batch) if choose else None
            own_keys = read_row_domains(table, batch, column, known_domains)[0] if column else None
            keys = self.domain_keys(table, own_keys, len(batch))
            row_count = len(batch) if chosen is None else len(chosen)
            for start, stop in spans(row_count, self._rows_at_once):
                rows = slice(start, stop) if chosen is None else chosen[start:stop]
                yield RowChunk(self, table, encoded, rows, keys)


class RowChunk:
    """Some rows of a table that have been read for a model, with all that the model can say of them.

    Attributes:
        numbers: The rows as the model's schema read them and its repairs restored them, of shape (rows, columns).
        texts: Their texts, by feature.
        keys: The keys of their domains, if those are known.
    """

    def __init__(
        self, predictor: Predictor, table: Table, encoded: EncodedBatch, rows: Array | slice, keys: Array | None
    ) -> None:
        self._predictor = predictor
        self._table = table
        self._encoded = encoded
        self._rows = rows
        self.numbers = predictor.model.repairs.undone(encoded.numbers[rows])
        self.texts = {name: text[rows] for name, text in encoded.texts.items()}
        self.keys = None if keys is None else keys[rows]

    @property
    def positions(self) -> Array:
        """The rows' positions in the table."""
        return self._encoded.batch.start + np.arange(len(self._encoded.batch))[self._rows]

    def cells(self, column: str) -> pa.Array:
        """Return the rows' cells in one of the columns that were read beside the features."""
        cells = self._encoded.batch.others[column]
        return cells[self._rows] if isinstance(self._rows, slice) else cells.take(self._rows)

    @property
    def rows_for(self) -> RowsFor:
        """The function that gives these rows in the features that a candidate asks for."""
        model = self._predictor.model
        numbers = model.repairs.imputed(self.numbers)
        return subset_of_rows(partial(model.schema.take_inputs, numbers, self.texts), slice(None))

    @property
    def given_rows_for(self) -> RowsFor:
        """The function that gives these rows as they came, with no repair."""
        return partial(self._predictor.model.schema.take_inputs, self._encoded.numbers[self._rows], self.texts)

    def predict(self, decision: Decision) -> Prediction:
        """Predict the rows. One is supported if it lies near the source, and has the values that the model needs."""
        _, proba, is_near_source = self._predictor.model.predict(self.numbers, self.texts, self.keys)
        is_usable = self._encoded.usable[self._rows]
        has_enough_values = self._predictor.missing_value_check.has_enough(self.numbers, self.texts)
        return Prediction(decision(proba), proba, is_near_source & is_usable & has_enough_values)

    def explainer(self, prediction: Prediction, quoted: Mapping[str, str]) -> Explainer:
        """Return the explainer of these rows' predictions.

        Args:
            prediction: What `predict` gave.
            quoted: The columns that reasons quote, with the table's name for each. They must have been read.
        """
        return Explainer(
            model=self._predictor.model,
            classifier=self._predictor.classifier,
            table=self._table,
            numbers=self.numbers,
            texts=self.texts,
            quoted_cells={column: self.cells(name) for column, name in quoted.items()},
            given_domain_keys=self.keys,
            prediction=prediction,
        )

    def coordinates(self, side: Side) -> Array:
        """Return the rows' coordinates in the space that the source and the target share, as rows of this side."""
        return self._predictor.classifier.embed(self.rows_for, side, self.keys)

    def neighbors(self, k: int) -> Array:
        """Return the positions in the source of each row's k nearest rows, nearest first."""
        return self._predictor.classifier.neighbors(self.rows_for, k, self.keys)


@dataclass(frozen=True)
class ModelOnStorage:
    """A reference to a saved model, which a task is sent in place of the model. Each worker loads it only once.

    Attributes:
        folder: The model's folder.
        memory: The bytes that a worker may use for it and its indexes. It changes no answer.
        cache: A folder in which its encoders keep their output.
        index_folder: The folder that holds its source rows, if it is a changed copy of the model there.
        token: Makes the reference unique, so that no worker takes a model that it loaded for an earlier job.
    """

    folder: Location
    memory: int = field(metadata=UNHASHED)
    cache: Location | None = None
    index_folder: Location | None = None
    token: str = field(default_factory=lambda: uuid.uuid4().hex, metadata=UNHASHED)

    def load(self) -> Predictor:
        """Read the model afresh, and make it ready to predict."""
        model = models.load_model(self.folder).with_cache(self.cache)
        return Predictor(model, models.model_file_reader(self.index_folder or self.folder), lambda: self.memory)

    def predictor(self) -> Predictor:
        """Return the model that this worker holds, loading it first if it holds another."""
        return cached_on_worker("bulk", self, self.load)
