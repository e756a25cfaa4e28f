"""Log-linear pooling: stacking several classifiers and recalibrating them, by one multinomial logistic regression.

The regression has a non-negative weight for each classifier's log probabilities, and an intercept for each class. So a
classifier that is no good gets no weight, the sum of the weights is an inverse temperature, and the intercepts follow
label shift. With one classifier it is bias-corrected temperature scaling (Alexandari, Kundaje and Shrikumar, 2020).

It must be fitted on prequential predictions: those that were made before their labels came. Older batches are
discounted exponentially, which assumes that the latest are the best guide to the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.stored import stored

DISCOUNT = 0.3  # what a batch counts for, against the next
FULL_BATCH_LABELS = 300  # a batch with fewer labels discounts the earlier ones by less
MIN_DISCOUNT = 0.005  # a batch that would count for less is left out
SMOOTHING = 0.005  # of each class's share. It is added to the probabilities, so that labels can overturn a sure mistake
WEIGHT_PENALTY = 30.0  # the ridge penalty on the weights' distance from their prior, in nats
INTERCEPT_PENALTY = 10.0


@stored("log-linear-pool")
@dataclass(frozen=True)
class LogLinearPool:
    """A fitted pool, which gives softmax(intercepts + Σ weight · log(proba + smoothing)).

    Attributes:
        weights: One for each classifier.
        intercepts: One for each class.
        smoothing: What is added to each class's probability before its logarithm.
    """

    weights: Array
    intercepts: Array
    smoothing: Array

    def __call__(self, member_proba: Sequence[Array | None] | Array) -> Array:
        """Pool each classifier's probabilities, of shape (rows, classes). A later one with no weight may be None."""
        scores = self.intercepts
        for weight, proba in zip(self.weights, member_proba, strict=True):
            if proba is not None:
                scores = scores + weight * np.log(proba + self.smoothing)
        return np.exp(log_softmax(scores))


def fit_log_linear_pool(member_proba: Array, labels: Array, weights: Array, prior_weights: Array) -> LogLinearPool:
    """Fit a log-linear pool by minimising the ridge-penalised log loss, with L-BFGS-B.

    Args:
        member_proba: Each classifier's probabilities, of shape (classifiers, rows, classes).
        labels: The true class of each row.
        weights: How many labels each row counts for.
        prior_weights: The classifiers' weights if there were no labels.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> sound, useless = rng.dirichlet([1, 1], size=(2, 5000))
        >>> labels = (rng.random(5000) < sound[:, 1]).astype(int)
        >>> pool = fit_log_linear_pool(np.array([useless, sound]), labels, np.ones(5000), np.array([1.0, 0.0]))
        >>> pool.weights.round().tolist()
        [0.0, 1.0]
    """
    from scipy.optimize import minimize

    members, rows, classes = member_proba.shape
    counts = np.bincount(labels, weights, classes)
    smoothing = SMOOTHING * (counts + 1) / (counts.sum() + classes)
    logs = np.log(member_proba + smoothing).reshape(members, -1)
    true_cells = np.arange(rows) * classes + labels
    prior = np.concatenate([prior_weights, np.zeros(classes)])
    penalties = np.repeat([WEIGHT_PENALTY, INTERCEPT_PENALTY], [members, classes])
    observed = np.concatenate([logs[:, true_cells] @ weights, counts])

    def loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        """Return the penalised loss and its gradient. The weights come first, and then the intercepts."""
        log_proba = log_softmax((parameters[:members] @ logs).reshape(rows, classes) + parameters[members:])
        expected_counts = np.exp(log_proba) * weights[:, None]
        expected = np.concatenate([logs @ expected_counts.ravel(), np.ones(rows) @ expected_counts])
        distance = parameters - prior
        loss = penalties @ distance**2 / 2 - weights @ log_proba.ravel()[true_cells]
        return loss, expected - observed + penalties * distance

    limits = [(0.0, None)] * members + [(None, None)] * classes
    best = minimize(loss_and_gradient, prior, jac=True, method="L-BFGS-B", bounds=limits, options={"ftol": 1e-7}).x
    return LogLinearPool(best[:members], best[members:], smoothing)


def batch_discounts(label_counts: Array) -> Array:
    """Return the exponential discount of each batch, oldest first, given how many labels each is worth.

    The newest has one. A batch that is too old to matter has zero.

    Example:
        >>> batch_discounts(np.array([1000, 1000, 1000])).round(2).tolist()
        [0.09, 0.3, 1.0]
    """
    steps = np.minimum(1, label_counts / FULL_BATCH_LABELS)
    discounts = DISCOUNT ** (steps.sum() - np.cumsum(steps))
    return np.where(discounts < MIN_DISCOUNT, 0.0, discounts)
