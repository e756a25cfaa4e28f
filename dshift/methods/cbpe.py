"""Confidence-based performance estimation (CBPE): a classifier's metrics on rows that have no labels.

If a row's probability of a class is 0.8, it counts as 0.8 of a row of that class. Summing those fractions gives the
expected confusion matrix, and the metrics follow as they would from labels.

It assumes that the probabilities are calibrated on these rows, so it cannot see concept drift. The method is NannyML's
(its documentation, docs/how_it_works/performance_estimation.rst). There the calibration is part of the method. Here it
is left to the caller, which first matches the probabilities to the model's estimated error.
"""

from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.methods.metrics import EMPTY_COUNT, ClassCounts, auc_and_average_precision


class CbpeMetrics(NamedTuple):
    """The metrics that CBPE expects of one class. One that is undefined is None."""

    precision: float | None
    recall: float
    f1: float
    auc: float | None
    average_precision: float | None


def prediction_confidence(proba: Array, predictions: Array) -> Array:
    """Return each row's confidence: the probability of its predicted class, which CBPE takes as its chance to be right.

    Args:
        proba: Predicted probabilities, of shape (rows, classes).
        predictions: The predicted class of each row, of shape (rows,). It need not be the likeliest.

    Example:
        >>> prediction_confidence(np.array([[0.9, 0.1], [0.7, 0.3]]), np.array([0, 1])).tolist()
        [0.9, 0.3]
    """
    return proba[np.arange(len(predictions)), predictions]


def excess_error(proba: Array, predictions: Array) -> float:
    """Estimate by CBPE how much more often some predictions are wrong than the likeliest classes would be.

    This is the accuracy that a decision rule gives up, for example to find more of a rare class.

    Args:
        proba: Predicted probabilities, of shape (rows, classes).
        predictions: The predicted class of each row, of shape (rows,).

    Example:
        >>> round(excess_error(np.array([[0.9, 0.1], [0.7, 0.3]]), np.array([0, 1])), 3)
        0.2
    """
    return float(np.mean(proba.max(axis=1) - prediction_confidence(proba, predictions)))


def cbpe_class_metrics(class_proba: Array, is_predicted: Array, scores: Array | None = None) -> CbpeMetrics:
    """Estimate one class's precision, recall, F1, AUC and average precision without labels, by CBPE.

    Each row counts as a positive by its probability of the class, and as a negative by the rest. The precision is None
    if no row is predicted as the class.

    Args:
        class_proba: Each row's probability of the class, of shape (rows,).
        is_predicted: Whether each row is predicted as the class.
        scores: What the classifier ranks the rows by, if the probabilities are another model's.

    Example:
        >>> class_proba = np.array([0.9, 0.6, 0.4, 0.1])
        >>> metrics = cbpe_class_metrics(class_proba, class_proba > 0.5)
        >>> round(metrics.precision, 3), round(metrics.recall, 3)
        (0.75, 0.75)
    """
    counts = ClassCounts(
        true_positives=float(class_proba[is_predicted].sum()),
        actual=float(class_proba.sum()) + EMPTY_COUNT,
        predicted=int(is_predicted.sum()),
    )
    auc, average_precision = auc_and_average_precision(class_proba if scores is None else scores, positive=class_proba)
    return CbpeMetrics(
        precision=counts.precision if counts.predicted else None,
        recall=counts.recall,
        f1=counts.f1,
        auc=auc,
        average_precision=average_precision,
    )
