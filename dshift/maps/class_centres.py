"""Where each class lies, in units of the spread within a class. It aligns a domain that may hold only a few classes."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.maps.feature_map import Linear
from dshift.maps.linear import class_moments, discriminant, matrix_power, within_class
from dshift.stored import stored

SHRINKAGE = 0.5  # of the covariance within a class, towards a sphere
FEW_ROWS = 5  # a class with so many rows in a domain counts for half in its offset
ROUNDS = 3


def class_statistics(numbers: Array, labels: Array, weights: Array, classes: int) -> tuple[Array, Array, Array]:
    """Each class's mass and mean, and the shrunk covariance within a class."""
    mass, sums, second = class_moments(numbers, (labels[:, None] == np.arange(classes)) * weights[:, None])
    return mass, sums / np.maximum(mass, 1e-12)[:, None], within_class(mass, sums, second, SHRINKAGE)


@stored("class-centres")
@dataclass(frozen=True)
class ClassCentres:
    means: Array  # (classes that the source has, columns)
    whitener: Array
    scores: Linear

    @classmethod
    def of(cls, numbers: Array, labels: Array) -> "ClassCentres":
        present, codes = np.unique(labels, return_inverse=True)
        numbers = np.nan_to_num(numbers).astype(np.float64)
        mass, means, within = class_statistics(numbers, codes, np.ones(len(codes)), len(present))
        return cls(means, matrix_power(within, -0.5), discriminant(means, within, mass / mass.sum()))

    def offset(self, numbers: Array) -> Array:
        """How far a domain lies from the source, judged class by class, so that its class shares do not matter."""
        numbers = np.nan_to_num(numbers).astype(np.float64)
        offset = np.zeros(numbers.shape[1])
        for _ in range(ROUNDS):
            proba = np.exp(log_softmax(self.scores(numbers - offset)))
            sizes = proba.sum(axis=0)
            moves = (proba.T @ numbers - sizes[:, None] * self.means) / (sizes[:, None] + 1e-9)
            offset = self._common_move(moves, sizes / (sizes + FEW_ROWS))
        return offset

    def _common_move(self, moves: Array, weights: Array) -> Array:
        """A class that moved unlike the rest counts less, as it may be a new one. Staying put counts as one class, so
        a domain of one class is moved half way."""
        common = np.zeros(moves.shape[1])
        for _ in range(10):
            gaps = np.linalg.norm((moves - common) @ self.whitener, axis=1) + 1e-9
            pulls = weights / np.maximum(gaps, np.average(gaps, weights=weights))
            pulls *= weights.sum() / pulls.sum()
            common = pulls @ moves / (pulls.sum() + 1)
        return common
