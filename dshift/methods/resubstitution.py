"""Telling whether a classifier's probabilities were made on its own training rows (resubstitution).

A model that has seen the labels is right more often than its own probabilities expect, and more often than a fresh
learner can be. Either alone is innocent: a forest is underconfident on any rows, and a model may have better inputs
than the learner. So both must hold, each by a wide margin. Slight overfitting passes unnoticed.
"""

from collections.abc import Callable

import numpy as np

from dshift.arrays import Array
from dshift.methods.metrics import brier_scores

MAX_MISTAKE_RATIO = 0.7  # of its mistakes to those that its probabilities expect
MAX_LOSS_RATIO = 0.7  # of its Brier score to the fresh learner's
MIN_Z = 4.0


def looks_resubstituted(proba: Array, labels: Array, out_of_fold_proba: Callable[[], Array]) -> bool:
    """Test whether some probabilities are too good to have been made without these rows' labels.

    Args:
        proba: The probabilities in question, of shape (rows, classes).
        labels: The true class of each row.
        out_of_fold_proba: Gives a fresh learner's probabilities of the same rows. It is called only if needed.

    Example:
        >>> labels = np.arange(1000) % 2
        >>> memorised = 0.8 * np.eye(2)[labels] + 0.1
        >>> looks_resubstituted(memorised, labels, lambda: np.full((1000, 2), 0.5))
        True
    """
    mistakes = np.sum(proba.argmax(axis=1) != labels)
    expected_mistakes = np.sum(1 - proba.max(axis=1))
    limit = min(MAX_MISTAKE_RATIO * expected_mistakes, expected_mistakes - MIN_Z * np.sqrt(expected_mistakes))
    if mistakes > max(limit, 0):  # a fully grown tree expects no mistake, and makes none
        return False
    losses = brier_scores(proba, labels)
    fresh_losses = brier_scores(out_of_fold_proba(), labels)
    gains = fresh_losses - losses
    is_significant = gains.mean() > MIN_Z * gains.std() / np.sqrt(len(labels))
    return bool(is_significant and losses.mean() < MAX_LOSS_RATIO * fresh_losses.mean())
