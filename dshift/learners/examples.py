"""What every learner takes: rows of numbers and category codes, with their labels and weights."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.kernels import kernel, unsigned

# The lowest that a score is taken to be, relative to its row's largest. Lower ones would lead to denormal numbers,
# which are slow.
MIN_RELATIVE_SCORE = -30.0
MISSING_CODE = 0  # of a category. A missing number is NaN


@dataclass(frozen=True)
class Inputs:
    """Encoded rows without labels: the numeric columns, and the categorical ones as codes."""

    numbers: Array  # (rows, numeric columns) of float32, with NaN for a missing value
    codes: Array  # (rows, categorical columns) of int32

    def __len__(self) -> int:
        return len(self.numbers)

    def take(self, rows: Array | slice) -> "Inputs":
        """Return the rows at these indices, or in this mask or slice."""
        return Inputs(self.numbers[rows], self.codes[rows])


@dataclass(frozen=True)
class Examples:
    """Labelled rows to train on. They must be in a random order, since learners take a run of them as a sample."""

    inputs: Inputs
    labels: Array  # class codes, from zero
    weights: Array  # their mean is about one
    is_early_stopping: Array  # true for the early-stopping set, which a learner that stops early does not train on
    code_counts: Array  # for each categorical column, how many codes it can have
    classes: int

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Array | slice) -> "Examples":
        """Return the examples at these indices, or in this mask or slice."""
        return Examples(
            self.inputs.take(rows),
            self.labels[rows],
            self.weights[rows],
            self.is_early_stopping[rows],
            self.code_counts,
            self.classes,
        )

    def log_prior(self) -> Array:
        """Return the log of the weighted class prior, smoothed so that it is finite for a class with no rows."""
        mass = np.bincount(self.labels, self.weights, self.classes) + 0.01
        return np.log(mass / mass.sum())

    def loss(self, scores: Array) -> float:
        """Return the weighted mean log loss of class scores for these rows, of shape (rows, classes)."""
        log_likelihoods = log_softmax(scores)[np.arange(len(self)), self.labels]
        return -float(np.average(log_likelihoods, weights=self.weights))


@kernel
def subtract_row_max(scores: Array, floor: float) -> Array:
    """Return each row's scores less its largest, and at least `floor`, as the first step of a stable softmax.

    This is a kernel because NumPy is slow to find the largest of a short row.
    """
    relative = np.empty(scores.shape, np.float32)
    for row in range(unsigned(len(scores))):
        largest = scores[row, 0]
        for column in range(unsigned(scores.shape[1])):
            largest = max(largest, scores[row, column])
        for column in range(unsigned(scores.shape[1])):
            relative[row, column] = max(scores[row, column] - largest, np.float32(floor))
    return relative
