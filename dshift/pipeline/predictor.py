"""A saved model made ready to label batches of rows."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from dshift.adapting.classifier import Prediction, some_rows
from dshift.arrays import Array, spans
from dshift.deciding.rules import Decision
from dshift.io.columns.schema import Encoded
from dshift.io.columns.side_columns import domain_column, domain_key, domains_of
from dshift.io.location import Location
from dshift.io.storage import model_file
from dshift.io.storage.model_file import FittedModel, Reader
from dshift.io.table import Table
from dshift.maps.candidate import RowsFor
from dshift.maps.feature_map import Side
from dshift.pipeline.explaining import reasons_of
from dshift.pipeline.lacking import Evidence
from dshift.pipeline.memory import index_memory, streaming_memory

SCORE_CELLS = 2**20  # rows times classes at once


class Piece(NamedTuple):
    numbers: Array
    texts: dict[str, Array]
    keys: Array | None  # of the rows' domains
    usable: Array


class Predictor:
    def __init__(self, model: FittedModel, read: Reader, memory_limit: Callable[[], int]) -> None:
        self.model, adapters = model, model.classifier.adapters
        self._classifier = model_file.opened(
            model.classifier, read, lambda: index_memory(memory_limit(), streaming_memory(model.schema))
        )
        self._evidence = Evidence(model)
        corrected = any(adapter.corrections for adapter in adapters)
        self._step = max(256, SCORE_CELLS // max(len(model.classes), len(adapters), 256 if corrected else 32))

    @classmethod
    def load(cls, folder: Location, memory_limit: Callable[[], int]) -> "Predictor":
        return cls(model_file.load_model(folder), model_file.reader_of(folder), memory_limit)

    def other_columns(self, table: Table) -> list[str]:
        """That must be read beside the features."""
        column = domain_column(table, self.model.domain) if self._classifier.adapters else None
        return [column] if column else []

    def keys_for(self, table: Table, keys: Array | None, rows: int) -> Array | None:
        """The rows' own keys; or else the table's, if it was one of a repeated --target."""
        if (
            keys is None
            and len(self._classifier.adapters) > 1
            and domain_key(table.name) in self._classifier.domains.keys
        ):
            return np.full(rows, domain_key(table.name))
        return keys

    def pieces(self, table: Table, encoded: Encoded, chosen: Array | None = None) -> Iterator[Piece]:
        """The batch's rows, or those chosen, in pieces that fit in memory however many classes there are."""
        known = set(self._classifier.domains.keys.tolist())
        named = [domains_of(table, encoded.batch, column, known)[0] for column in self.other_columns(table)]
        keys = self.keys_for(table, named[0] if named else None, len(encoded.batch))
        for span in spans(len(encoded.batch if chosen is None else chosen), self._step):
            rows = slice(*span) if chosen is None else chosen[slice(*span)]
            texts = {name: text[rows] for name, text in encoded.texts.items()}
            yield Piece(encoded.numbers[rows], texts, None if keys is None else keys[rows], encoded.usable[rows])

    def _rows_for(self, piece: Piece) -> RowsFor:
        return some_rows(partial(self.model.schema.take, piece.numbers, piece.texts), slice(None))

    def predict(self, piece: Piece, decision: Decision) -> Prediction:
        _, proba, supported = self._classifier.predict(self._rows_for(piece), piece.keys)
        return Prediction(
            decision(proba), proba, supported & piece.usable & self._evidence.is_enough(piece.numbers, piece.texts)
        )

    def reasons(self, piece: Piece, prediction: Prediction, count: int) -> list[list[str | None]]:
        return reasons_of(self.model, self._classifier, piece.numbers, piece.texts, piece.keys, prediction, count)

    def transform(self, table: Table, encoded: Encoded, side: Side) -> Array:
        pieces = self.pieces(table, encoded)
        return np.vstack([self._classifier.embed(self._rows_for(piece), side, piece.keys) for piece in pieces])

    def neighbors(self, table: Table, encoded: Encoded, k: int) -> Array:
        pieces = self.pieces(table, encoded)
        return np.vstack([self._classifier.neighbors(self._rows_for(piece), k, piece.keys) for piece in pieces])
