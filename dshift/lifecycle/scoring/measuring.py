"""The records of what labelled rows show: the accuracy, the calibration and each class's metrics, with intervals."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.lifecycle.scoring.label_selection import Measurable
from dshift.methods.calibration_error import expected_calibration_error
from dshift.methods.confidence_intervals import Estimate
from dshift.methods.quantification import class_frequencies
from dshift.methods.weighted_intervals import WeightedOutcomes, auc_and_average_precision_intervals
from dshift.results.common import Label
from dshift.results.labels import (
    AcceptedMetrics,
    Calibration,
    CalibrationBin,
    ClassMetrics,
    MeasuredError,
    MetricIntervals,
    Metrics,
)


@dataclass(frozen=True)
class ScoredRows:
    """Some predictions that have labels.

    Attributes:
        outcomes: Each row's predicted class, true class and weight.
        confidence: Each row's confidence, of shape (rows,).
        class_proba: Each row's probability of a class, by the class's code, where `predict` wrote those.
    """

    outcomes: WeightedOutcomes
    confidence: Array
    class_proba: dict[int, Array]

    def take(self, rows: Array) -> "ScoredRows":
        """Return the rows that a mask or some indices select."""
        class_proba = {code: column[rows] for code, column in self.class_proba.items()}
        return ScoredRows(self.outcomes.take(rows), self.confidence[rows], class_proba)


def measure(classes: Sequence[Label], rows: ScoredRows, measurable: Measurable) -> Metrics:
    """Measure some predictions against their labels. A metric that the labels cannot give without bias is None."""
    outcomes = rows.outcomes
    by_class = [_measure_class(rows, code, label, measurable) for code, label in enumerate(classes)]
    error = outcomes.error() if measurable.whole_batch else None
    if error is None:
        return Metrics(accuracy=None, error=None, baseline=None, classes=by_class, calibration=None)
    is_right = outcomes.predictions == outcomes.labels
    return Metrics(
        accuracy=float(np.average(is_right, weights=outcomes.weights)),
        error=MeasuredError(value=error.value, low=error.low, high=error.high),
        baseline=float(class_frequencies(outcomes.labels, outcomes.weights).max()),
        classes=by_class,
        calibration=_measure_calibration(rows.confidence, is_right, outcomes.weights),
    )


def measure_accepted(rows: ScoredRows, is_accepted: Array, measurable: Measurable) -> AcceptedMetrics | None:
    """Measure the error of the accepted rows, unless none has a label or the labels cannot give it without bias."""
    if not (measurable.whole_batch and is_accepted.any()):
        return None
    error = rows.outcomes.take(is_accepted).error()
    if error is None:
        return None
    measured = MeasuredError(value=error.value, low=error.low, high=error.high)
    return AcceptedMetrics(rows=int(is_accepted.sum()), error=measured)


def _measure_class(rows: ScoredRows, code: int, label: Label, measurable: Measurable) -> ClassMetrics:
    """Measure those of one class's metrics that the labels can give, each with its interval."""
    outcomes = rows.outcomes
    is_positive = outcomes.labels == code
    estimates: dict[str, Estimate | None] = {}
    if measurable.recalls[code]:
        estimates["recall"] = outcomes.recall(code)
    if measurable.precisions[code]:
        estimates["precision"] = outcomes.precision(code)
    if measurable.whole_batch:
        estimates["f1"] = outcomes.f1(code)
    if measurable.whole_batch and code in rows.class_proba:
        ranking = auc_and_average_precision_intervals(rows.class_proba[code], is_positive, outcomes.weights)
        if ranking is not None:
            estimates["auc"], estimates["average_precision"] = ranking

    defined = {name: estimate for name, estimate in estimates.items() if estimate is not None}
    values = {name: estimate.value for name, estimate in defined.items()}
    return ClassMetrics(
        label=label,
        rows=int(is_positive.sum()),
        recall=values.get("recall"),
        precision=values.get("precision"),
        f1=values.get("f1"),
        auc=values.get("auc"),
        average_precision=values.get("average_precision"),
        ranges=MetricIntervals(**{name: [estimate.low, estimate.high] for name, estimate in defined.items()}),
    )


def _measure_calibration(confidence: Array, is_right: Array, weights: Array) -> Calibration:
    """Measure the expected calibration error, with its reliability diagram."""
    reliability = expected_calibration_error(confidence, is_right, weights)
    return Calibration(
        confidence=reliability.mean_confidence,
        gap=reliability.calibration_error,
        bins=[
            CalibrationBin(rows=point.rows, confidence=point.confidence, accuracy=point.accuracy)
            for point in reliability.bins
        ],
    )
