"""A small neural net as arrays. With no hidden layer, it is a linear model."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.kernels import at, fast_kernel
from dshift.learners.examples import Inputs
from dshift.stored import stored


@stored("net")
@dataclass(frozen=True)
class Net:
    """Layers with a rectifier between them. Each category, and each blank number, adds a vector to the first."""

    matrices: tuple[Array, ...]
    offsets: tuple[Array, ...]
    vectors: Array  # (codes of every column, width of the first layer)
    first_codes: Array  # where each categorical column's vectors start
    blank_columns: Array  # the numbers that had blanks to learn from. Their vectors come last, two each

    def __call__(self, inputs: Inputs) -> Array:
        """Class scores of shape (rows, classes)."""
        units, places = self.prepared(inputs)
        for layer, (matrix, offset) in enumerate(zip(self.matrices, self.offsets, strict=True)):
            sums = np.tile(offset, (len(units), 1))
            if layer == 0:
                add_vectors(self.vectors, places, sums)
            else:
                np.maximum(units, 0, out=units)
            _add_products(units, matrix, sums)
            units = sums
        return units

    def prepared(self, inputs: Inputs) -> tuple[Array, Array]:
        """The numbers with zero for a blank, and the places of each row's vectors."""
        blank = np.isnan(inputs.numbers)
        first_blanks = len(self.vectors) - 2 * np.arange(len(self.blank_columns), 0, -1)
        places = np.hstack([inputs.codes + self.first_codes, blank[:, self.blank_columns] + first_blanks])
        numbers = np.where(blank, np.float32(0), inputs.numbers)
        return np.ascontiguousarray(numbers, np.float32), np.ascontiguousarray(places, np.int32)


def blank_net(inputs: Inputs, code_counts: Array, widths: list[int]) -> Net:
    """All zeros, with layers of these widths, for rows like these."""
    blank_columns = np.flatnonzero(np.isnan(inputs.numbers).any(axis=0))
    shapes = zip([inputs.numbers.shape[1], *widths[:-1]], widths, strict=True)
    return Net(
        matrices=tuple(np.zeros(shape, np.float32) for shape in shapes),
        offsets=tuple(np.zeros(width, np.float32) for width in widths),
        vectors=np.zeros((int(code_counts.sum()) + 2 * len(blank_columns), widths[0]), np.float32),
        first_codes=(np.cumsum(code_counts) - code_counts).astype(np.int32),
        blank_columns=blank_columns,
    )


@fast_kernel
def add_vectors(vectors: Array, places: Array, sums: Array) -> None:
    for row in range(len(sums)):
        for column in range(places.shape[1]):
            place = at(places[row, column])
            for unit in range(sums.shape[1]):
                sums[at(row), at(unit)] += vectors[place, at(unit)]


@fast_kernel
def add_to_vectors(slopes: Array, places: Array, vectors: Array) -> None:
    """The transpose of `add_vectors`."""
    for row in range(len(slopes)):
        for column in range(places.shape[1]):
            place = at(places[row, column])
            for unit in range(slopes.shape[1]):
                vectors[place, at(unit)] += slopes[at(row), at(unit)]


@fast_kernel
def _add_products(units: Array, matrix: Array, sums: Array) -> None:
    """A row at a time: BLAS rounds a row by its place in the batch. Zeros, which are most units, are skipped."""
    active = np.zeros(units.shape[1] + 4, np.uint32)
    values = np.zeros(units.shape[1] + 4, np.float32)
    for row in range(len(units)):
        count = 0
        for unit in range(units.shape[1]):
            active[at(count)], values[at(count)] = unit, units[at(row), at(unit)]
            count += units[at(row), at(unit)] != 0
        for i in range(count, count + 4):
            active[i], values[i] = 0, 0
        for i in range(0, count, 4):
            a, b, c, d = active[i], active[i + 1], active[i + 2], active[i + 3]
            x, y, z, w = values[i], values[i + 1], values[i + 2], values[i + 3]
            for out in range(sums.shape[1]):
                j = at(out)
                sums[at(row), j] += x * matrix[a, j] + y * matrix[b, j] + z * matrix[c, j] + w * matrix[d, j]
