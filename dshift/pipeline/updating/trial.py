"""The tasks of an update that read rows, all under the champion's schema unless they say otherwise."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dshift.arrays import Array, uniform
from dshift.deciding.rules import Decision
from dshift.io import records
from dshift.io.columns.classes import UNLABELED, Classes
from dshift.io.location import Location
from dshift.io.rows import Block
from dshift.io.table import Batch, Table
from dshift.learners.examples import Inputs
from dshift.pipeline.predictor import ModelOnStorage
from dshift.pipeline.updating import recency


@dataclass(frozen=True)
class Trial:
    champion: ModelOnStorage

    def answers(
        self, folder: Location | None, table: Table, rows: Array, classes: Classes
    ) -> tuple[Array, Array, Array]:
        """A model's probabilities and predictions for the rows at these positions, and their labels, by `classes`."""
        predictor = replace(self.champion, folder=folder or self.champion.folder).predictor()
        model, label = predictor.model, table.require(predictor.model.label, "the label")
        own = np.array(classes.code_of(model.classes.values))
        pieces, decision = [], model.decision()

        def choose(batch: Batch) -> Array:
            return rows[(batch.start <= rows) & (rows < batch.start + len(batch))] - batch.start

        for piece in predictor.pieces(table, (0, int(rows[-1]) + 1), [label], choose):
            prediction = piece.predict(decision)
            proba = np.zeros((len(prediction.codes), len(classes)), np.float32)
            proba[:, own] = prediction.proba
            pieces.append((proba, own[prediction.codes], classes.encode(table.exact_values(piece.cells(label)))))
        proba, codes, labels = map(np.concatenate, zip(*pieces, strict=True))
        return proba, codes, labels

    def sample(
        self, table: Table, span: tuple[int, int], share: float, always: Array, classes: Classes, file: Location
    ) -> None:
        """Save a random share of the labelled rows, weighted to undo that; and those at `always`, at weight zero."""
        predictor, blocks = self.champion.predictor(), []
        label = table.require(predictor.model.label, "the label")

        def choose(batch: Batch) -> Array:
            positions, labels = (
                batch.start + np.arange(len(batch)),
                classes.encode(table.exact_values(batch.others[label])),
            )
            return np.flatnonzero(
                ((uniform(positions, 0, 11) < share) | np.isin(positions, always)) & (labels != UNLABELED)
            )

        for piece in predictor.pieces(table, span, [label], choose):
            numbers, positions = piece.numbers, piece.positions
            if piece.texts:  # trees read no text, but they can read what the champion makes of it
                numbers = np.hstack([numbers, piece.predict(Decision()).proba])
            labels = classes.encode(table.exact_values(piece.cells(label)))
            weights = np.where(np.isin(positions, always), 0, 1 / min(share, 1))
            blocks.append(Block(uniform(positions, 0, 12), positions, numbers, {}, labels, weights))
        records.save(file, blocks)

    def losses(self, files: Sequence[tuple[int, Location]], rates: Array) -> Array:
        """Under one schedule, on the sampled rows of weight zero. Each file comes with the number of its part."""
        blocks = zip(files, records.load_each([file for _, file in files]), strict=True)
        sample = Block.in_order(
            replace(block, domains=np.full(len(block), part)) for (part, _), of_file in blocks for block in of_file
        )
        features = self.champion.predictor().model.schema.features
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
