"""The inputs of a new selection, the *challenger*, made from the source and the late labels.

The model in force, the *champion*, reads their rows and predicts the new ones.
"""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dshift.arrays import Array, hashed_uniform
from dshift.data.features.labels import UNLABELED, Classes
from dshift.data.features.rows import RowBlock, partition_spans
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.tables.stacked import ORIGIN_COLUMN, StackedTable
from dshift.data.tables.table import Batch, Table
from dshift.data.tables.views import SubsetTable
from dshift.decisions.labeled_predictions import LabeledPredictions
from dshift.decisions.rules import Decision, DecisionRule
from dshift.learners.examples import Inputs
from dshift.lifecycle.updates import recency
from dshift.lifecycle.updates.copies import Gathered, ThinnedTable
from dshift.lifecycle.updates.late_labels import LateLabels
from dshift.lifecycle.updates.marks import class_hashes
from dshift.lifecycle.updates.refitting import code_counts
from dshift.methods.stratified_sampling import MIN_CLASS_ROWS
from dshift.methods.two_sample_test import significant_auc
from dshift.pipeline.prediction.predictor import ModelOnStorage
from dshift.pipeline.selection.request import Request
from dshift.runtime.executor import Executor
from dshift.settings import Settings

SAMPLED_ROWS = 20_000
SAMPLED_CELLS = 2**21  # of the source, and of the labels, for choosing how the older rows count
TARGET_ROWS = 4000
NONE = np.zeros(0, bool)


class RowGroup(NamedTuple):
    """The rows of the class of this code, or of any if it is None, among the late labels or else in the source."""

    code: int | None
    is_source: bool = False


@dataclass(frozen=True)
class Trial:
    """A trial holds the tasks that workers run for an update, with the champion that they need."""

    champion: ModelOnStorage

    def answers(self, folder: Location | None, table: Table, rows: Array, classes: Classes) -> list[Array]:
        """Predict the rows at these sorted positions by the model in `folder`, or else by the champion.

        Returns:
            The probabilities, the predicted class codes, whether each row is supported, and the true class codes.
            All classes are coded by `classes`.
        """
        predictor = replace(self.champion, folder=folder or self.champion.folder).predictor()
        model = predictor.model
        label = table.require(predictor.model.label, "the label")
        own = np.array(classes.codes_for(model.classes.values))
        pieces = []
        decision = model.decision()

        def choose(batch: Batch) -> Array:
            """Return the indices within this batch of the rows to predict."""
            return rows[(batch.start <= rows) & (rows < batch.start + len(batch))] - batch.start

        for piece in predictor.read_chunks(table, (0, int(rows[-1]) + 1), [label], choose):
            prediction = piece.predict(decision)
            proba = np.zeros((len(prediction.codes), len(classes)), np.float32)
            proba[:, own] = prediction.proba
            labels = classes.encode(table.exact_values(piece.cells(label)))
            pieces.append((proba, own[prediction.codes], prediction.supported, labels))
        return list(map(np.concatenate, zip(*pieces, strict=True)))

    def sample(
        self, table: Table, span: tuple[int, int], share: float, always: Array, classes: Classes, file: Location
    ) -> None:
        """Save a random share of the labelled rows to `file`, with inverse-probability weights.

        The rows at the positions in `always` are saved too, with a weight of zero.
        """
        predictor = self.champion.predictor()
        blocks = []
        label = table.require(predictor.model.label, "the label")

        def choose(batch: Batch) -> Array:
            """Return the indices within this batch of the labelled rows to save."""
            positions = batch.start + np.arange(len(batch))
            labels = classes.encode(table.exact_values(batch.others[label]))
            return np.flatnonzero(
                ((hashed_uniform(positions, 0, 11) < share) | np.isin(positions, always)) & (labels != UNLABELED)
            )

        for piece in predictor.read_chunks(table, span, [label], choose):
            numbers = piece.numbers
            positions = piece.positions
            if piece.texts:  # trees read no text, but they can read what the champion makes of it
                numbers = np.hstack([numbers, piece.predict(Decision()).proba])
            labels = classes.encode(table.exact_values(piece.cells(label)))
            weights = np.where(np.isin(positions, always), 0, 1 / min(share or 1, 1))
            blocks.append(RowBlock(hashed_uniform(positions, 0, 12), positions, numbers, {}, labels, weights))
        records.save(file, blocks)

    def losses(self, files: Sequence[tuple[int, Location]], rates: Array) -> Array:
        """Return the Brier score of each sampled row of weight zero, under one schedule of sampling rates.

        Each file comes with the number of its part, which is its index in `rates`.
        """
        sample, inputs, counts = self._load_sample(files)
        assert sample.weights is not None
        weights = sample.weights * rates[sample.domains]
        return recency.losses(inputs, counts, sample.labels, weights, sample.weights == 0)

    def two_sample_auc(self, files: Sequence[tuple[int, Location]], code: int, other: RowGroup) -> float:
        """Return how well the sampled late rows of one class are told from another group. The source is part zero."""
        sample, inputs, counts = self._load_sample(files)
        is_source = sample.domains == 0
        is_own = ~is_source & (sample.labels == code)
        is_other = (is_source == other.is_source) & ((other.code is None) | (sample.labels == other.code))
        rows = np.flatnonzero(is_own | is_other)
        return significant_auc(inputs.take(rows), counts, is_own[rows])

    def _load_sample(self, files: Sequence[tuple[int, Location]]) -> tuple[RowBlock, Inputs, Array]:
        """Load sampled rows in a random order, with their inputs for trees and each category's count of codes."""
        blocks = zip(files, records.load_each([file for _, file in files]), strict=True)
        sample = RowBlock.concat_by_rank(
            replace(block, domains=np.full(len(block), part)) for (part, _), of_file in blocks for block in of_file
        )
        counts = np.zeros(sample.numbers.shape[1], int)
        known = code_counts(self.champion.predictor().model.schema)
        counts[: len(known)] = known
        inputs = Inputs(
            sample.numbers[:, counts == 0].astype(np.float32, "C"), sample.numbers[:, counts > 0].astype(np.int32, "C")
        )
        return sample, inputs, counts[counts > 0]


@dataclass(frozen=True)
class Challenge:
    """A challenge holds the source and the late labels, and makes a challenger's inputs from them."""

    executor: Executor
    trial: Trial
    settings: Settings
    classes: Classes  # of the champion and of every label that stands
    costs: DecisionRule | None  # the champion's rule, if that came from a file
    source_sizes: dict[Any, int]  # of the source's classes
    labels: LateLabels
    work: Location

    @property
    def rows(self) -> Gathered:
        """The rows of the late labels."""
        return self.labels.rows

    @property
    def sources(self) -> list[Table]:
        """The source's tables."""
        return list(self.labels.sources.values())

    def source_tables(self, rates: Array | None = None) -> list[Table]:
        """Return the source without the labels that the ledger replaces, and perhaps with each class subsampled."""
        return [
            self._thinned(table, self._all if rates is None else rates, corrected)
            for table, (_, corrected) in zip(self.sources, self.labels.corrected_in_source, strict=True)
        ]

    def answers(self, model: Location | None, chosen: Array) -> LabeledPredictions:
        """Predict the chosen rows by the model in this folder, or by the champion if there is none."""
        tasks = {
            str(i): partial(self.trial.answers, model, table, np.flatnonzero(flags), self.classes)
            for i, (table, flags) in enumerate(zip(self.rows.tables, self.rows.by_table(chosen), strict=True))
            if flags.any()
        }
        pieces = zip(*self.executor.map("Labelling the newest rows", tasks), strict=True)
        proba, codes, supported, labels = map(np.concatenate, pieces)
        return LabeledPredictions(proba, codes, supported, labels, self.labels.weights[chosen])

    def two_sample_aucs(self, chosen: Array, pairs: Sequence[tuple[int, RowGroup]]) -> list[float]:
        """Return for each pair of a class and a group how well that class's chosen rows are told from the group."""
        folder = self.work / "classes" / uuid.uuid4().hex
        parts = [
            (1, table, (0, table.rows), 0.0, np.flatnonzero(flags))
            for table, flags in zip(self.rows.tables, self.rows.by_table(chosen), strict=True)
            if flags.any()
        ]
        if any(group.is_source for _, group in pairs):
            share = SAMPLED_ROWS / sum(table.rows for table in self.sources)
            for table in self.sources:
                spans = partition_spans(table.rows, table.width(table.types))
                parts += [(0, table, span, share, np.arange(0)) for span in spans]
        files = [(part[0], folder / f"{number}.npz") for number, part in enumerate(parts)]
        calls = {
            file.name: partial(self.trial.sample, table, span, share, always, self.classes, file)
            for (_, table, span, share, always), (_, file) in zip(parts, files, strict=True)
        }
        self.executor.map("Sampling", calls)
        tests = {pair: partial(self.trial.two_sample_auc, files, *pair) for pair in pairs}
        return self.executor.map("Testing a new class", tests)

    def _thinned(self, table: Table, rates: Array, dropped: Array) -> Table:
        """Return a view of a table in the source's columns, with its labels subsampled by class."""
        first = self.sources[0]
        settings = self.settings
        # The champion's own columns were asked for already. Any other may be blank, unless it is a gene.
        spare = (*settings.ignore, *first.annotations, *(() if first.partial_overlap else first.types))
        defaults = dict.fromkeys((*spare, *filter(None, [settings.time])))
        defaults |= {name: value for name, value in ((settings.domain, table.name), (settings.weight, 1.0)) if name}
        defaults = {spelling: value for name, value in defaults.items() if (spelling := first.find(name))}
        return ThinnedTable(
            table, [*first.types, *first.embeddings], defaults, settings.label or "", self.classes, rates, dropped
        )

    @cached_property
    def _all(self) -> Array:
        """Return a sampling rate of one for every class, which keeps all rows."""
        return np.ones(len(self.classes))

    def schedule(self, held_out: Array, scored: Array, width: int, has_drifted: bool) -> Array:
        """Choose the rate at which to keep the rows of the source, and of each table of labels.

        Each schedule is tried by a quick model and judged on the `scored` rows. The held-out rows have no say.
        """
        rows = self.rows
        room = max(2000, min(SAMPLED_ROWS, SAMPLED_CELLS // max(width, 1)))
        parts = [(0, table, room / sum(source.rows for source in self.sources), np.arange(0)) for table in self.sources]
        dropped = rows.by_table(held_out | ~self.labels.is_fair)
        to_score = rows.by_table(scored)
        for i, table in enumerate(rows.tables):
            size = room / 2 / (len(rows.tables) if rows.ages[i] else np.sum(rows.ages == 0))
            parts.append(
                (i + 1, self._thinned(table, self._all, dropped[i]), size / table.rows, np.flatnonzero(to_score[i]))
            )
        tasks = dict[str, Any]()
        files = list[tuple[int, Location]]()
        for part, table, share, always in parts:
            for span in partition_spans(table.rows, width):
                files.append((part, self.work / "samples" / f"{len(files)}.npz"))
                tasks[str(len(tasks))] = partial(
                    self.trial.sample, table, span, share, always, self.classes, files[-1][1]
                )
        self.executor.map("Sampling", tasks)
        choices = recency.schedules(rows.ages)
        tasks = {str(i): partial(self.trial.losses, files, rates) for i, rates in enumerate(choices)}
        return choices[recency.choose(self.executor.map("Weighing the older rows", tasks), has_drifted)]

    def request(self, rates: Array, held_out: Array, has_target: bool) -> Request:
        """Build the request from which the challenger is selected.

        Its target, if the run had one, is the newest rows without their labels.
        """
        rows = self.rows
        newest = int(np.sum(self.rows.ages == 0))
        in_full = np.repeat(rates[1:] == 1, [table.rows for table in rows.tables]) & self.labels.is_fair
        recent = [np.sum(rows.marks.labels[in_full] == label) for label in class_hashes(self.classes.values)]
        floors = np.zeros(len(self.classes))  # so that no class is forgotten
        for code, size in zip(self.classes.codes_for(list(self.source_sizes)), self.source_sizes.values(), strict=True):
            floors[code] = MIN_CLASS_ROWS / max(size, 1) if recent[code] < MIN_CLASS_ROWS else 0
        parts = self.source_tables(np.maximum(floors, rates[0])) if rates[0] or floors.any() else []
        sets = [
            self._thinned(table, self._all * rate, dropped)
            for table, rate, dropped in zip(
                rows.tables, rates[1:], rows.by_table(held_out | ~self.labels.is_fair), strict=True
            )
            if rate
        ]
        tables = {"source": self._stacked([*parts, *sets])}
        if has_target:
            tables["target"] = self._stacked([self._thinned(table, self._all, NONE) for table in self._newest_tables()])
        if self.settings.rule == "target-risk":
            tables["labeled"] = self._stacked(sets[-newest:])
        return Request(tables, self.settings, self.classes, self.costs)

    def _newest_tables(self) -> list[Table]:
        """Return the tables of the newest rows, which serve as the challenger's target.

        A review queue leaves few rows that are a fair sample, so those of earlier queues join them.
        """
        rows = self.rows
        newest = [table for table, age in zip(rows.tables, rows.ages, strict=True) if not age]
        if np.array_equal(self.labels.is_fair, rows.standing):
            return newest
        recent = self.labels.is_fair & (np.cumsum(self.labels.is_fair[::-1])[::-1] <= TARGET_ROWS)
        return [
            SubsetTable(table, [*table.types, *table.embeddings], np.flatnonzero(flags))
            for table, flags in zip(rows.tables, rows.by_table(recent), strict=True)
            if flags.any()
        ]

    def _stacked(self, parts: Sequence[Table]) -> Table:
        """Concatenate tables, each as its own domain if the source had several tables."""
        stacked = StackedTable(parts, self.settings.ignore)
        if len(self.sources) == 1:  # else each table was a domain, and so is each set
            del stacked.types[ORIGIN_COLUMN]
        return stacked
