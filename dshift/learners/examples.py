"""What every learner takes: rows of numbers and category codes, with their labels."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.kernels import at, kernel

LEAST_SCORE = -30.0  # below a row's largest. Lower ones would lead to denormal numbers, which are slow


@dataclass(frozen=True)
class Inputs:
    numbers: Array  # (rows, columns) of float32, NaN where blank
    codes: Array  # (rows, categorical columns) of int32

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Array | slice) -> "Inputs":
        return Inputs(self.numbers[rows], self.codes[rows])


@dataclass(frozen=True)
class Examples:
    """Labelled rows in a random order."""

    inputs: Inputs
    labels: Array
    weights: Array  # their mean is about one
    watched: Array  # true for the rows that are not learned from, but say when to stop
    code_counts: Array  # for each categorical column, how many codes it can have
    classes: int

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Array | slice) -> "Examples":
        return Examples(
            self.inputs.take(rows),
            self.labels[rows],
            self.weights[rows],
            self.watched[rows],
            self.code_counts,
            self.classes,
        )

    def log_prior(self) -> Array:
        """Of each class, and finite even for one that has no row."""
        mass = np.bincount(self.labels, self.weights, self.classes) + 0.01
        return np.log(mass / mass.sum())

    def loss(self, scores: Array) -> float:
        """The mean log loss of class scores for these rows."""
        return -float(np.average(log_softmax(scores)[np.arange(len(self)), self.labels], weights=self.weights))


@kernel
def below_largest(scores: Array, least: float) -> Array:
    """Each row less its largest, and no less than `least`. NumPy is slow to find the largest of a short row."""
    gaps = np.empty(scores.shape, np.float32)
    for row in range(at(len(scores))):
        largest = scores[row, 0]
        for column in range(at(scores.shape[1])):
            largest = max(largest, scores[row, column])
        for column in range(at(scores.shape[1])):
            gaps[row, column] = max(scores[row, column] - largest, np.float32(least))
    return gaps
