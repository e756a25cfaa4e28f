"""The tasks of an update that read rows, all under the champion's schema unless they say otherwise."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dshift.arrays import Array, take_rows, uniform
from dshift.io import records
from dshift.io.columns.classes import UNLABELED, Classes
from dshift.io.location import Location
from dshift.io.rows import Block
from dshift.io.storage import model_file
from dshift.io.table import Batch, Table
from dshift.learners.examples import Inputs
from dshift.pipeline.execution.held import held
from dshift.pipeline.predictor import Predictor
from dshift.pipeline.updating import recency


@dataclass(frozen=True)
class Trial:
    champion: Location  # its folder
    cache: Location
    memory: int
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def _predictor(self, folder: Location | None = None) -> Predictor:
        place = folder or self.champion

        def load() -> Predictor:
            return Predictor(
                model_file.load_model(place).caching(self.cache), model_file.reader_of(place), lambda: self.memory
            )

        return held("bulk", (self.token, place), load)

    def answers(
        self, folder: Location | None, table: Table, rows: Array, classes: Classes
    ) -> tuple[Array, Array, Array]:
        """A model's probabilities and predictions for the rows at these positions, and their labels, by `classes`."""
        predictor = self._predictor(folder)
        model, label = predictor.model, table.require(predictor.model.label, "the label")
        own = np.array(classes.code_of(model.classes.values))
        pieces, decision = [], model.decision()

        def choose(batch: Batch) -> Array:
            return rows[(batch.start <= rows) & (rows < batch.start + len(batch))] - batch.start

        for encoded in model.schema.read(
            table, (0, int(rows[-1]) + 1), [label, *predictor.other_columns(table)], choose
        ):
            if len(chosen := choose(encoded.batch)):
                labels = classes.encode(table.exact_values(encoded.batch.others[label]))[chosen]
                predictions = [predictor.predict(piece, decision) for piece in predictor.pieces(table, encoded, chosen)]
                proba = np.zeros((len(chosen), len(classes)), np.float32)
                proba[:, own] = np.concatenate([prediction.proba for prediction in predictions])
                pieces.append((proba, own[np.concatenate([prediction.codes for prediction in predictions])], labels))
        proba, codes, labels = map(np.concatenate, zip(*pieces, strict=True))
        return proba, codes, labels

    def sample(
        self, table: Table, span: tuple[int, int], share: float, always: Array, classes: Classes, file: Location
    ) -> None:
        """Save a random share of the labelled rows, weighted to undo that; and those at `always`, at weight zero."""
        predictor, blocks = self._predictor(), []
        label = table.require(predictor.model.label, "the label")

        def choose(batch: Batch) -> Array:
            positions, labels = (
                batch.start + np.arange(len(batch)),
                classes.encode(table.exact_values(batch.others[label])),
            )
            return np.flatnonzero(
                ((uniform(positions, 0, 11) < share) | np.isin(positions, always)) & (labels != UNLABELED)
            )

        for encoded in predictor.model.schema.read(table, span, [label, *predictor.other_columns(table)], choose):
            rows = choose(encoded.batch)
            numbers = take_rows(encoded.numbers, rows)
            if encoded.texts:  # trees read no text, but they can read what the champion makes of it
                pieces = predictor.pieces(table, encoded, rows)
                proba = [predictor.predict(piece, predictor.model.decision()).proba for piece in pieces]
                numbers = np.hstack([numbers, np.vstack([np.zeros((0, len(predictor.model.classes))), *proba])])
            positions, labels = (
                encoded.batch.start + rows,
                classes.encode(table.exact_values(encoded.batch.others[label])),
            )
            weights = np.where(np.isin(positions, always), 0, 1 / min(share, 1))
            blocks.append(Block(uniform(positions, 0, 12), positions, numbers, {}, labels[rows], weights))
        records.save(file, Block.joined(blocks))

    def losses(self, files: Sequence[tuple[int, Location]], rates: Array) -> Array:
        """Under one schedule, on the sampled rows of weight zero. Each file comes with the number of its part."""
        blocks = zip(files, records.load_each([file for _, file in files]), strict=True)
        sample = Block.in_order(replace(block, domains=np.full(len(block), part)) for (part, _), block in blocks)
        features = self._predictor().model.schema.features
        counts = np.zeros(sample.numbers.shape[1], int)
        known = [len(f.categories) + 2 if f.kind == "code" else 0 for f in features for _ in f.mean]
        counts[: len(known)] = known
        inputs = Inputs(
            sample.numbers[:, counts == 0].astype(np.float32, "C"), sample.numbers[:, counts > 0].astype(np.int32, "C")
        )
        assert sample.weights is not None
        return recency.losses(
            inputs, counts[counts > 0], sample.labels, sample.weights * rates[sample.domains], sample.weights == 0
        )
