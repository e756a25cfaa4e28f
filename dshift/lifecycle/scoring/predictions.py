"""A table that `predict` wrote, and what some late labels show of it.

The table is streamed, and only its labelled rows are held in memory. The other rows are needed only as a histogram,
against which the labelled ones are tested for selection bias.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.data.tables.normalization import canonical_value
from dshift.data.tables.table import Table
from dshift.decisions.estimates import class_prior_records
from dshift.errors import quoted_list
from dshift.lifecycle.scoring.joining import Columns, concat_columns, stream_columns
from dshift.lifecycle.scoring.label_selection import (
    OUTSIDE_QUEUE,
    QUEUE,
    QUEUE_ROLES,
    RANDOM,
    BinnedLabels,
    LabelSelection,
    Measurable,
    infer_label_selection,
    queue_roles,
    selection_warnings,
)
from dshift.lifecycle.scoring.measuring import ScoredRows, measure, measure_accepted
from dshift.lifecycle.scoring.origins import Origin
from dshift.lifecycle.scoring.slices import measure_slices
from dshift.lifecycle.track_records import Outcomes
from dshift.methods.confidence_intervals import Estimate
from dshift.methods.effective_sample_size import kish_effective_size
from dshift.methods.post_stratification import CONFIDENCE_BINS, confidence_bins
from dshift.methods.prediction_powered_inference import prediction_powered_prior
from dshift.methods.weighted_intervals import WeightedOutcomes
from dshift.options import (
    ACCEPTED,
    ADDED_OUTPUT_PATTERN,
    MONITORED,
    PROBABILITY,
    REVIEW_WEIGHT,
    STANDARD_OUTPUT_COLUMNS,
)
from dshift.results.common import Label
from dshift.results.labels import BatchMetrics, MonitoredMetrics, SliceMetrics


class MonitoredRows(NamedTuple):
    """The monitored model's answers for a batch's labelled rows.

    Attributes:
        classes: The classes that occur among its answers or the labels.
        rows: The labelled rows that it has an answer for.
        has_answer: Whether each of the batch's labelled rows is among those.
        measurable: Which of its metrics the labels can give.
    """

    classes: Sequence[Label]
    rows: ScoredRows
    has_answer: Array
    measurable: Measurable

    def slices(self, column: str, cells: pa.Array, indices: Array) -> list[SliceMetrics]:
        """Measure each slice of the batch's labelled rows at these indices, whose values in the column are `cells`."""
        has_answer = self.has_answer[indices]
        if not has_answer.any():
            return []
        own_indices = np.cumsum(self.has_answer)[indices[has_answer]] - 1
        rows = self.rows.take(own_indices)
        return measure_slices(column, cells.filter(has_answer), self.classes, rows, self.measurable)


@dataclass(frozen=True)
class ScoredBatch:
    """A batch's predictions, measured against the labels that have come.

    Attributes:
        positions: The positions in the batch of the rows that have labels, in order.
        labels: The label of each of those, as it was given.
        classes: The classes that occur among the predictions, their probabilities or the labels.
        rows: The labelled rows, with their classes as indices into `classes`.
        selection: How they were selected from the batch.
        metrics: What they show.
        monitored: The monitored model's answers for them, if it has any.
    """

    positions: Array
    labels: pa.Array
    classes: Sequence[Label]
    rows: ScoredRows
    selection: LabelSelection
    metrics: BatchMetrics
    monitored: MonitoredRows | None

    @property
    def outcomes(self) -> Outcomes | None:
        """These are the labelled predictions with their weights, or None if those do not represent the batch."""
        own = self.rows.outcomes
        if not self.selection.measurable.whole_batch:
            return None
        return Outcomes(self.classes, own.predictions, self.rows.confidence, own.labels, own.weights)

    @property
    def is_fair_sample(self) -> bool:
        """This is true if the labelled rows are a random sample of their batch, or its review queue."""
        return self.selection.mechanism in (RANDOM, QUEUE) and self.selection.measurable.whole_batch

    def slices(self, column: str, cells: pa.Array, indices: Array) -> list[SliceMetrics]:
        """Measure each slice of the labelled rows at these indices, whose values in the column are `cells`."""
        return measure_slices(column, cells, self.classes, self.rows.take(indices), self.selection.measurable)


class _OutputColumns(NamedTuple):
    """The names of the columns of a table of predictions that scoring reads. All but two are optional."""

    prediction: str
    confidence: str
    queue_weight: str | None
    probabilities: list[str]
    accepted: list[str]
    monitored: list[str]  # its prediction, its confidence and any probabilities

    @property
    def without_probabilities(self) -> list[str]:
        """These are the columns of the prediction, the confidence and any weight."""
        return [name for name in (self.prediction, self.confidence, self.queue_weight) if name]


class _BatchTotals(NamedTuple):
    """What one pass over all of a batch's predictions finds.

    Attributes:
        histograms: For each predicted value, the counts of its rows, of shape (QUEUE_ROLES, CONFIDENCE_BINS).
        proba_sums: The sum of each column of probabilities.
    """

    histograms: dict[Any, Array]
    proba_sums: Array


@dataclass(frozen=True)
class PredictionTable:
    """The predictions of one batch.

    Attributes:
        table: The table that `predict` wrote, or a history's copy of it.
        origin: What was noted when it was written.
    """

    table: Table
    origin: Origin

    def read_answers(self, positions: Array) -> Columns:
        """Read the prediction, the confidence, and any queue weight and acceptance of these rows, for a ledger."""
        names = self._output_columns()
        cells = self.read_rows(positions, [*names.without_probabilities, *names.accepted, *names.monitored[:2]])
        answers = {"prediction": cells[names.prediction]} | {name: cells[name] for name in names.monitored[:1]}
        for name in (*names.without_probabilities[1:], *names.monitored[1:2]):
            answers[name] = pa.array(self._as_floats(cells[name]))
        return answers | {name: pa.array(as_flags(cells[name])) for name in names.accepted}

    def score(self, positions: Array, labels: pa.Array) -> ScoredBatch:
        """Measure the predictions against the labels of the rows at these positions, undoing any selection bias."""
        names = self._output_columns()
        totals = self._sum_batch(names)
        cells = self.read_rows(positions, [*names.without_probabilities, *names.probabilities, *names.accepted])

        # The predictions, the labels and the names of the columns may each spell a class in their own way.
        coder = _ClassCoder()
        predicted = coder.add(_fill_unassigned(cells[names.prediction]))
        true = coder.add(labels)
        with_proba = coder.add(pa.array([name.removeprefix(PROBABILITY) for name in names.probabilities], pa.string()))
        ever_predicted = coder.add(pa.array(list(totals.histograms)))
        classes, code_of = coder.sorted_classes()
        predictions = code_of[predicted]
        label_codes = code_of[true]
        proba_codes = code_of[with_proba]
        predicted_codes = code_of[ever_predicted]

        histogram = np.zeros((len(classes), QUEUE_ROLES, CONFIDENCE_BINS))
        np.add.at(histogram, predicted_codes, list(totals.histograms.values()))
        confidence = self._as_floats(cells[names.confidence])
        queue_weights = np.zeros(len(labels))
        if names.queue_weight:
            queue_weights = np.nan_to_num(self._as_floats(cells[names.queue_weight]))
        binned = BinnedLabels(predictions, confidence_bins(confidence), label_codes, queue_weights)
        selection = infer_label_selection(histogram.swapaxes(0, 1), binned)

        proba_columns = [self._as_floats(cells[name]) for name in names.probabilities]
        rows = ScoredRows(
            outcomes=WeightedOutcomes.from_batch(predictions, label_codes, selection.weights, len(classes)),
            confidence=confidence,
            class_proba=dict(zip(proba_codes.tolist(), proba_columns, strict=True)),
        )
        warnings = selection_warnings(classes, selection)
        unknown_codes = sorted(set(label_codes.tolist()) - set(predicted_codes.tolist()) - set(rows.class_proba))
        if unknown_codes:
            warnings.append(
                f"The labels {quoted_list(classes[code] for code in unknown_codes)} were never predicted, and count as "
                "mistakes. Check that they are spelled as in the source."
            )
        shares = []
        if selection.measurable.whole_batch:
            proba_sums = np.bincount(proba_codes, totals.proba_sums, len(classes)) if rows.class_proba else None
            shares = class_prior_records(classes, _estimate_class_prior(rows, selection, histogram, proba_sums))
        accepted = measure_accepted(rows, as_flags(cells[ACCEPTED]), selection.measurable) if names.accepted else None
        metrics = BatchMetrics(
            matched=len(labels),
            picking=selection.mechanism,
            warnings=warnings,
            **measure(classes, rows, selection.measurable),
            shares=shares,
            estimated=self.origin.get("target_error"),
            usual_error=self.origin.get("usual_error"),
            effective_rows=kish_effective_size(selection.weights),
            accepted=accepted,
        )
        monitored = self._monitored_rows(names.monitored, positions, labels, classes, selection)
        if monitored:
            expected = self.origin.get("monitored") or {}
            of_monitored = MonitoredMetrics(
                **measure(monitored.classes, monitored.rows, monitored.measurable),
                matched=int(monitored.has_answer.sum()),
                effective_rows=kish_effective_size(monitored.rows.outcomes.weights),
                estimated=expected.get("target_error"),
                usual_error=expected.get("usual_error"),
            )
            metrics = metrics.updated(monitored=of_monitored)
        return ScoredBatch(positions, labels, classes, rows, selection, metrics, monitored)

    def _monitored_rows(
        self, names: list[str], positions: Array, labels: pa.Array, known: Sequence[Label], selection: LabelSelection
    ) -> MonitoredRows | None:
        """Read the monitored model's answers for the labelled rows, if it has any.

        Args:
            names: Its columns.
            positions: The positions of the labelled rows.
            labels: Their labels.
            known: The classes in which `selection` says what can be measured.
            selection: How the labelled rows were selected.
        """
        if not names:
            return None
        cells = self.read_rows(positions, names)
        prediction, confidence, *probabilities = names
        has_answer = ~np.isnan(self._as_floats(cells[confidence]))
        if not has_answer.any():
            return None
        coder = _ClassCoder()
        known_numbers = [coder.add(pa.array([label]))[0] for label in known]
        predicted = coder.add(cells[prediction].filter(has_answer))
        true = coder.add(labels.filter(has_answer))
        with_proba = coder.add(
            pa.array([name.removeprefix(MONITORED + PROBABILITY) for name in probabilities], pa.string())
        )
        classes, code_of = coder.sorted_classes()

        measurable = Measurable.everything(len(classes))
        if not selection.measurable.whole_batch:  # what was picked by dshift's predictions has no other's precision
            measurable = Measurable(np.zeros(len(classes), bool), np.zeros(len(classes), bool))
            measurable.recalls[code_of[known_numbers]] = selection.measurable.recalls
        weights = selection.weights[has_answer]
        proba_columns = [self._as_floats(cells[name])[has_answer] for name in probabilities]
        rows = ScoredRows(
            outcomes=WeightedOutcomes.from_batch(code_of[predicted], code_of[true], weights, len(classes)),
            confidence=self._as_floats(cells[confidence])[has_answer],
            class_proba=dict(zip(code_of[with_proba].tolist(), proba_columns, strict=True)),
        )
        return MonitoredRows(classes, rows, has_answer, measurable)

    def _output_columns(self) -> _OutputColumns:
        """Find the columns that scoring reads, and raise an InputError if the prediction or confidence is missing."""
        prediction, confidence = (
            self.table.require(name, "which predict writes") for name in STANDARD_OUTPUT_COLUMNS[:2]
        )
        added = added_columns(self.table)
        return _OutputColumns(
            prediction,
            confidence,
            queue_weight=REVIEW_WEIGHT if REVIEW_WEIGHT in added else None,
            probabilities=[name for name in added if name.startswith(PROBABILITY)],
            accepted=[name for name in added if name == ACCEPTED],
            monitored=[name for name in added if name.startswith(MONITORED)],
        )

    def _sum_batch(self, names: _OutputColumns) -> _BatchTotals:
        """Stream all the predictions, to count them by value, role and confidence, and to sum their probabilities."""
        shape = (QUEUE_ROLES, CONFIDENCE_BINS)
        histograms = defaultdict[Any, Array](lambda: np.zeros(shape))
        proba_sums = np.zeros(len(names.probabilities))
        for piece in stream_columns(self.table, [*names.without_probabilities, *names.probabilities]):
            encoded = _fill_unassigned(piece[names.prediction]).dictionary_encode()
            values = encoded.dictionary.to_pylist()
            roles = queue_roles(self._as_floats(piece[names.queue_weight])) if names.queue_weight else OUTSIDE_QUEUE
            bins = confidence_bins(self._as_floats(piece[names.confidence]))
            flat_indices = (encoded.indices.to_numpy() * QUEUE_ROLES + roles) * CONFIDENCE_BINS + bins
            counts = np.bincount(flat_indices, minlength=len(values) * QUEUE_ROLES * CONFIDENCE_BINS)
            for value, histogram in zip(values, counts.reshape(-1, *shape), strict=True):
                histograms[value] += histogram
            proba_sums += [np.nansum(self._as_floats(piece[name])) for name in names.probabilities]
        return _BatchTotals(histograms, proba_sums)

    def read_rows(self, positions: Array, names: Sequence[str]) -> Columns:
        """Read some columns of the rows at these positions, which must be in order."""
        pieces = []
        start = 0
        for piece in stream_columns(self.table, names):
            stop = start + len(piece[names[0]])
            first, last = np.searchsorted(positions, [start, stop])
            pieces.append({name: column.take(positions[first:last] - start) for name, column in piece.items()})
            start = stop
        return concat_columns(pieces)

    def _as_floats(self, cells: pa.Array) -> Array:
        """Return a column's cells as numbers, by the table's own notation."""
        return self.table.notation.parse_numbers(cells)[0].astype(float)


def _estimate_class_prior(
    rows: ScoredRows, selection: LabelSelection, histogram: Array, proba_sums: Array | None
) -> list[Estimate]:
    """Estimate the whole batch's class prior, by prediction-powered inference.

    Args:
        rows: The labelled rows.
        selection: How they were selected.
        histogram: The counts of all the batch's rows, of shape (classes, QUEUE_ROLES, CONFIDENCE_BINS).
        proba_sums: The sum of each class's probability over the batch. If no probabilities were written it is None,
            and each prediction counts as a probability of 1.
    """
    outcomes = rows.outcomes
    codes = range(len(histogram))
    if proba_sums is None:
        proba_sums = histogram.sum(axis=(1, 2))
        columns = [(outcomes.predictions == code).astype(float) for code in codes]
    else:
        zeros = np.zeros(len(outcomes.labels))
        columns = [rows.class_proba.get(code, zeros) for code in codes]
    labeled_proba = np.column_stack(columns)

    has_only_the_queue = selection.mechanism == QUEUE and not histogram[:, OUTSIDE_QUEUE].any()
    if has_only_the_queue:  # the file lacks the rest of its batch
        mean_proba = np.average(labeled_proba, axis=0, weights=outcomes.weights)
    else:
        mean_proba = proba_sums / histogram.sum()
    return prediction_powered_prior(mean_proba, labeled_proba, outcomes.labels, outcomes.weights)


def _fill_unassigned(predictions: pa.Array) -> pa.Array:
    """Give missing predictions a name. In a CSV file, an `--unassigned` such as "?" reads as a missing value."""
    if not predictions.null_count:
        return predictions
    return predictions.cast(pa.string()).fill_null("(unassigned)")


def as_flags(cells: pa.Array) -> Array:
    """Return whether each cell is true. A CSV file or a database may hold a flag as text or as a number."""
    encoded = cells.cast(pa.string()).fill_null("").dictionary_encode()
    is_true = [spelling.lower() in ("true", "1") for spelling in encoded.dictionary.to_pylist()]
    return np.array(is_true, bool)[encoded.indices.to_numpy()]


def added_columns(predictions: Table) -> list[str]:
    """Return the columns that `predict` wrote. They follow the kept ones, which may be named much like them."""
    names = list(predictions.types)
    first_added = names.index(predictions.require(STANDARD_OUTPUT_COLUMNS[0], "which predict writes"))
    optional = [name for name in names[first_added:] if re.fullmatch(ADDED_OUTPUT_PATTERN, name, re.DOTALL)]
    return [*STANDARD_OUTPUT_COLUMNS, *optional]


class _ClassCoder:
    """Numbers the classes of several columns, which may spell one class in different ways, such as 1 and "1.0".

    A value is matched by its exact spelling, or else by its canonical spelling to a value of an earlier column. So two
    classes that one column tells apart, such as "01" and "1", are not merged with each other.
    """

    def __init__(self) -> None:
        self._values: list[Any] = []
        self._by_exact_spelling: dict[str, int] = {}
        self._by_canonical_spelling: dict[str, int] = {}

    def add(self, column: pa.Array) -> Array:
        """Take in a column, and return the number of each cell's class, in the order in which they were first seen."""
        of_earlier_columns = dict(self._by_canonical_spelling)
        encoded = column.dictionary_encode()
        numbers = []
        for value in encoded.dictionary.to_pylist():
            spelling = canonical_value(value)
            number = self._by_exact_spelling.get(str(value), of_earlier_columns.get(spelling))
            if number is None:
                number = len(self._values)
                self._values.append(value)
                self._by_exact_spelling[str(value)] = number
                self._by_canonical_spelling[spelling] = number
            numbers.append(number)
        return np.array(numbers, int)[encoded.indices.to_numpy()]

    def sorted_classes(self) -> tuple[list[Any], Array]:
        """Return the classes in order of spelling, and the code in that order of each number that `add` gave."""
        order = sorted(range(len(self._values)), key=lambda number: str(self._values[number]))
        return [self._values[number] for number in order], np.argsort(order)
