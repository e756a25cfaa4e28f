"""The source rows that every candidate is scored on.

Folds of whole domains differ in their class shares, and may lack classes. That must not count against a candidate. So
a map's answer is taken as a log likelihood ratio, free of the shares that it learned from, and every fold is judged at
the shares of the whole source, which the final model will go by.
"""

from dataclasses import dataclass, replace

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.selection.quality import brier_scores
from dshift.stored import stored

ABSENT = -30.0  # the log share of a class that some rows lack


def log_prior_of(labels: Array, weights: Array, classes: int) -> Array:
    mass = np.bincount(labels, weights, classes)
    return np.log(mass / mass.sum(), out=np.full(classes, ABSENT), where=mass > 0).clip(ABSENT)


def floor_of(log_prior: Array) -> Array:
    """What is added to each class's probability. No map is quite sure that a row is not of a class."""
    return np.minimum(np.exp(log_prior) / 25, 0.02)


def log_ratios(log_proba: Array, log_prior: Array) -> Array:
    """A map's log probabilities less the shares that it learned from. They have a floor, and are zero for a class
    that it never saw."""
    log_prior = log_prior.astype(log_proba.dtype)
    ratios = np.log(np.exp(np.maximum(log_proba, -60)) + floor_of(log_prior)) - log_prior
    return ratios if log_prior.min() > ABSENT else np.where(log_prior > ABSENT, ratios, 0)


@stored("held-out-rows")
@dataclass(frozen=True)
class HeldOutRows:
    """In a random order, so that the first of them are a fair sample."""

    rows: Array  # their places in the source's sample
    labels: Array
    weights: Array
    folds: Array
    domains: Array
    fold_log_priors: Array  # (folds, classes): of the rows that each fold's maps learn from
    log_prior: Array  # of the whole source

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Array | slice) -> "HeldOutRows":
        by_row = ("rows", "labels", "weights", "folds", "domains")
        return replace(self, **{name: getattr(self, name)[rows] for name in by_row})

    @property
    def fitted_log_prior(self) -> Array:
        """For each row, the shares that a model which has not seen its fold would go by."""
        return self.fold_log_priors[self.folds]

    def brier_scores(self, ratios: Array) -> Array:
        return brier_scores(np.exp(log_softmax(ratios + self.log_prior)), self.labels)

    @property
    def guessing_loss(self) -> float:
        return float(np.average(self.brier_scores(np.zeros((len(self), 1), np.float32)), weights=self.weights)) + 1e-9
