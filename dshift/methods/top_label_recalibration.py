"""Recalibrating a classifier from its predictions and confidences alone, which is all that every output holds.

Each row is given its confidence for the predicted class, and an even share of the rest for every other class. A
log-linear pool of that one classifier is then fitted to the labels. With two classes nothing is lost. With more,
iterative proportional fitting deals the rest out again by the rows' own probabilities.
"""

import numpy as np

from dshift.arrays import Array
from dshift.methods.cbpe import prediction_confidence
from dshift.methods.log_linear_pooling import LogLinearPool, fit_log_linear_pool

FITTING_ROUNDS = 10
EPSILON = 1e-12


def fit_top_label_recalibration(
    predictions: Array, confidence: Array, labels: Array, weights: Array, classes: int
) -> LogLinearPool:
    """Fit a temperature and an intercept for each class to some labelled predictions.

    Args:
        predictions: The predicted class of each row.
        confidence: Its probability.
        labels: The true class of each row. The code `classes` stands for any class that the classifier lacks.
        weights: How many labels each row counts for.
        classes: How many classes the classifier has.

    Example:
        >>> labels = np.arange(1000) % 10 < 3  # the classifier is 95% sure, and right 70% of the time
        >>> pool = fit_top_label_recalibration(np.zeros(1000, int), np.full(1000, 0.95), labels * 1, np.ones(1000), 2)
        >>> recalibrated_proba(pool, np.array([[0.95, 0.05]]), np.array([0])).round(1).tolist()
        [[0.7, 0.3]]
    """
    proba = _evenly_spread(predictions, confidence, classes)
    return fit_log_linear_pool(proba[None], labels, weights, prior_weights=np.ones(1))


def recalibrated_proba(pool: LogLinearPool, proba: Array, predictions: Array) -> Array:
    """Return some rows' probabilities after recalibration. What they lack of one is that of an unknown class."""
    classes = proba.shape[1]
    pooled = pool([_evenly_spread(predictions, prediction_confidence(proba, predictions), classes)])[:, :classes]
    is_predicted = np.arange(classes) == predictions[:, None]
    wanted = np.where(is_predicted, 0, pooled)
    rest = np.where(is_predicted, 0, proba + pool.smoothing[:classes])
    for _ in range(FITTING_ROUNDS):
        rest *= wanted.sum(axis=0) / (rest.sum(axis=0) + EPSILON)
        rest *= wanted.sum(axis=1, keepdims=True) / (rest.sum(axis=1, keepdims=True) + EPSILON)
    return np.where(is_predicted, pooled, rest)


def _evenly_spread(predictions: Array, confidence: Array, classes: int) -> Array:
    """Return the probabilities that a prediction and its confidence suggest, with a last column of zeros."""
    proba = np.zeros((len(predictions), classes + 1))
    proba[:, :classes] = ((1 - confidence) / max(classes - 1, 1))[:, None]
    proba[np.arange(len(predictions)), predictions] = confidence
    return proba
