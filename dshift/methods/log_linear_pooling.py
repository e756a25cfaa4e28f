"""Log-linear pooling: stacking several classifiers and recalibrating them, by one multinomial logistic regression.

The regression has a non-negative weight for each classifier's log probabilities, and an intercept for each class. So a
classifier that is no good gets no weight, the sum of the weights is an inverse temperature, and the intercepts follow
label shift. With one classifier it is bias-corrected temperature scaling (Alexandari, Kundaje and Shrikumar, 2020).

It must be fitted on prequential predictions: those that were made before their labels came. Older batches are
discounted exponentially. The class prior can move from one batch to the next, so the intercepts have a short memory.
Which classifier is best changes slowly, and one odd batch must not decide it, so the weights may have a long one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.stored import stored

DISCOUNT = 0.25  # what a batch counts for against the next, in a short memory
SLOW_DISCOUNT = 0.75  # and in a long one
FULL_BATCH_LABELS = 300  # a batch with fewer labels discounts the earlier ones by less
MIN_DISCOUNT = 0.05  # a batch that would count for less is left out
SMOOTHING = 0.005  # of each class's share. It is added to the probabilities, so that labels can overturn a sure mistake
WEIGHT_PENALTY = 30.0  # the ridge penalty on the weights' distance from their prior, in nats
INTERCEPT_PENALTY = 10.0
MIN_LOGIT_VARIANCE = 1e-4  # a model with less predicts only the class prior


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
    counts = np.bincount(labels, weights, member_proba.shape[2])
    smoothing = SMOOTHING * (counts + 1) / (counts.sum() + len(counts))
    prior = LogLinearPool(prior_weights, np.zeros(len(counts)), smoothing)
    return _fit(prior, member_proba, labels, weights, weight_limits=[(0.0, None)] * len(prior_weights))


def refit_intercepts(pool: LogLinearPool, member_proba: Array, labels: Array, weights: Array) -> LogLinearPool:
    """Fit a pool's intercepts again, to rows that are weighted otherwise. Its own intercepts are the prior."""
    counts = weights > 0
    fixed = [(weight, weight) for weight in pool.weights.tolist()]
    return _fit(pool, member_proba[:, counts], labels[counts], weights[counts], weight_limits=fixed)


def _fit(
    prior: LogLinearPool,
    member_proba: Array,
    labels: Array,
    weights: Array,
    weight_limits: Sequence[tuple[float, float | None]],
) -> LogLinearPool:
    """Return the pool of least log loss under a Gaussian prior around `prior`, with its weights within limits."""
    from scipy.optimize import minimize

    # The classes come before the rows, since NumPy is slow along a short last axis.
    members, rows, classes = member_proba.shape
    logs = np.log(member_proba + prior.smoothing).transpose(0, 2, 1).reshape(members, -1)
    centre = np.concatenate([prior.weights, prior.intercepts])
    penalties = np.repeat([WEIGHT_PENALTY, INTERCEPT_PENALTY], [members, classes])
    observed = np.concatenate(
        [logs[:, labels * rows + np.arange(rows)] @ weights, np.bincount(labels, weights, classes)]
    )

    def loss_and_gradient(parameters: Array) -> tuple[float, Array]:
        """Return the penalised loss and its gradient. The weights come first, and then the intercepts."""
        scores = (parameters[:members] @ logs).reshape(classes, rows) + parameters[members:, None]
        largest = scores.max(axis=0)
        exponentials = np.exp(scores - largest)
        totals = exponentials.sum(axis=0)
        expected_counts = exponentials * (weights / totals)
        expected = np.concatenate([logs @ expected_counts.ravel(), expected_counts.sum(axis=1)])
        distance = parameters - centre
        loss = weights @ (largest + np.log(totals)) - observed @ parameters + penalties @ distance**2 / 2
        return loss, expected - observed + penalties * distance

    limits = [*weight_limits, *[(None, None)] * classes]
    best = minimize(loss_and_gradient, centre, jac=True, method="L-BFGS-B", bounds=limits, options={"ftol": 1e-7}).x
    return LogLinearPool(best[:members], best[members:], prior.smoothing)


def match_calibration(proba: Array, before: Array, after: Array, smoothing: Array) -> Array:
    """Return an earlier model's probabilities as a later one would give them, by moment matching of their logits.

    Args:
        proba: The earlier model's probabilities of rows that are not at hand, of shape (rows, classes).
        before: Its probabilities of some other rows.
        after: The later model's probabilities of those other rows. They must be positive.
        smoothing: What the later model adds to each class's probability before its logarithm.

    Example:
        >>> before, after = np.array([[0.5, 0.5], [0.75, 0.25]]), np.array([[0.5, 0.5], [0.9, 0.1]])
        >>> match_calibration(np.array([[0.25, 0.75]]), before, after, np.zeros(2)).round(2).tolist()
        [[0.1, 0.9]]
    """
    old_logits = _centred_logits(before + smoothing)
    new_logits = _centred_logits(after)
    scale = np.sqrt(new_logits.var(axis=0).sum() / max(old_logits.var(axis=0).sum(), MIN_LOGIT_VARIANCE))
    deviations = _centred_logits(proba + smoothing) - old_logits.mean(axis=0)
    return np.exp(log_softmax(new_logits.mean(axis=0) + scale * deviations))


def _centred_logits(proba: Array) -> Array:
    """Return the log probabilities less their mean in each row."""
    logs = np.log(proba, dtype=np.float64)
    return logs - logs.mean(axis=1, keepdims=True)


def batch_discounts(label_counts: Array, discount: float = DISCOUNT) -> Array:
    """Return the exponential discount of each batch, oldest first, given how many labels each is worth.

    The newest has one. A batch that is too old to matter has zero.

    Example:
        >>> batch_discounts(np.array([1000, 1000, 1000])).round(2).tolist()
        [0.06, 0.25, 1.0]
    """
    steps = np.minimum(1, label_counts / FULL_BATCH_LABELS)
    discounts = discount ** (steps.sum() - np.cumsum(steps))
    return np.where(discounts < MIN_DISCOUNT, 0.0, discounts)
