"""A saved model made ready to label batches of rows."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import numpy as np

from dshift.adapting.classifier import some_rows
from dshift.arrays import Array, spans
from dshift.io import records
from dshift.io.location import Location
from dshift.io.model_file import LearnedModel, SavedModel
from dshift.io.schema import Encoded
from dshift.io.side_columns import domain_column, domain_key, domains_of
from dshift.io.table import Table
from dshift.maps.feature_map import Domain
from dshift.maps.scored import RowsFor
from dshift.neighbors.index import Index, Points
from dshift.neighbors.sharded import build_index
from dshift.pipeline.memory import index_memory, streaming_memory
from dshift.selection.classifier import Classifier, Prediction

SCORE_CELLS = 2**20  # rows times classes at once


def reader_of(folder: Location) -> Callable[[str], Any]:
    return lambda name: records.load(folder / name)


def predictor_of(
    model: SavedModel | LearnedModel, read: Callable[[str], Any], memory_limit: Callable[[], int]
) -> "VotingPredictor | LearnedPredictor":
    """`read` gives the content of one of the model's files."""
    return LearnedPredictor(model) if isinstance(model, LearnedModel) else VotingPredictor(model, read, memory_limit())


def _rows_for(model: SavedModel | LearnedModel, encoded: Encoded) -> RowsFor:
    return partial(model.schema.take, encoded.numbers, encoded.texts)


class VotingPredictor:
    def __init__(self, model: SavedModel, read: Callable[[str], Any], memory_limit: int) -> None:
        self.model, classes = model, len(model.classes)
        room = index_memory(memory_limit, streaming_memory(model.schema)) // len(model.members)

        def index(blocks: Iterable[Points], engine: str | None) -> Index:
            return (
                read(engine).index(Points.join(list(blocks)), classes) if engine else build_index(blocks, classes, room)
            )

        indexes = [index(map(read, files), engine) for files, engine in zip(model.rows, model.engines, strict=True)]
        self._classifier = Classifier(model.members, indexes)

    def other_columns(self, table: Table) -> list[str]:
        return []

    def predictions(self, table: Table, encoded: Encoded) -> Iterator[Prediction]:
        """Of the batch's rows in turn, in pieces that fit in memory however many classes there are."""
        rows_for = _rows_for(self.model, encoded)
        for low, high in spans(len(encoded.batch), max(256, SCORE_CELLS // len(self.model.classes))):
            yield self._classifier.predict(some_rows(rows_for, slice(low, high)))

    def transform(self, table: Table, encoded: Encoded, side: Domain) -> Array:
        fitted = self.model.members[0].map
        return fitted.embed(_rows_for(self.model, encoded)(fitted.inputs), side)


class LearnedPredictor:
    def __init__(self, model: LearnedModel) -> None:
        self.model, self._classifier = model, model.classifier
        corrected = any(side.corrections for side in self._classifier.sides)
        self._step = max(
            256, SCORE_CELLS // max(len(model.classes), len(self._classifier.sides), 256 if corrected else 32)
        )

    def other_columns(self, table: Table) -> list[str]:
        """That must be read beside the features."""
        column = domain_column(table, self.model.domain) if self._classifier.sides else None
        return [column] if column else []

    def keys_for(self, table: Table, own: Array | None, rows: int) -> Array | None:
        """The rows' own keys; or else the table's, if it was one of a repeated --target."""
        if own is None and len(self._classifier.sides) > 1 and domain_key(table.name) in self._classifier.domains.keys:
            return np.full(rows, domain_key(table.name))
        return own

    def _keys(self, table: Table, encoded: Encoded) -> Array | None:
        known = set(self._classifier.domains.keys.tolist())
        own = [domains_of(table, encoded.batch, column, known)[0] for column in self.other_columns(table)]
        return self.keys_for(table, own[0] if own else None, len(encoded.batch))

    def predictions(self, table: Table, encoded: Encoded) -> Iterator[Prediction]:
        rows_for, keys = _rows_for(self.model, encoded), self._keys(table, encoded)
        for low, high in spans(len(encoded.batch), self._step):
            yield self._classifier.predict(
                some_rows(rows_for, slice(low, high)), None if keys is None else keys[low:high]
            )

    def transform(self, table: Table, encoded: Encoded, side: Domain) -> Array:
        rows_for, keys = _rows_for(self.model, encoded), self._keys(table, encoded)
        return np.vstack(
            [
                self._classifier.embed(
                    some_rows(rows_for, slice(low, high)), side, None if keys is None else keys[low:high]
                )
                for low, high in spans(len(encoded.batch), self._step)
            ]
        )
