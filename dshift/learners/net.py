"""A small neural net as arrays. With no hidden layer, it is a linear model."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.kernels import at, fast_kernel, kernel
from dshift.learners.examples import Inputs
from dshift.neighbors.simd import TILE_ROWS, TILE_UNITS, multiply_tile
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
        numbers, places = self.prepared(inputs)
        return _forward(numbers, places, self.vectors, *self._packed)[:, : len(self.offsets[-1])]

    @property
    def _packed(self) -> tuple[Array, Array]:
        """Each layer's matrix with its offset as a last row, padded to whole tiles, in one vector; and their shapes."""
        shapes = np.array([(len(matrix), -(-matrix.shape[1] // TILE_UNITS) * TILE_UNITS) for matrix in self.matrices])
        layers = [np.zeros((rows + 1, units), np.float32) for rows, units in shapes]
        for layer, matrix, offset in zip(layers, self.matrices, self.offsets, strict=True):
            layer[:-1, : len(offset)], layer[-1, : len(offset)] = matrix, offset
        return np.concatenate(layers, axis=None), shapes

    def prepared(self, inputs: Inputs) -> tuple[Array, Array]:
        """The numbers with zero for a blank, and the places of each row's vectors."""
        blank = np.isnan(inputs.numbers)
        first_blanks = len(self.vectors) - 2 * np.arange(len(self.blank_columns), 0, -1)
        places = np.hstack([inputs.codes + self.first_codes, blank[:, self.blank_columns] + first_blanks])
        numbers = np.where(blank, np.float32(0), inputs.numbers) if blank.any() else inputs.numbers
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


@kernel
def _forward(numbers: Array, places: Array, vectors: Array, layers: Array, shapes: Array) -> Array:
    """A tile of rows goes through every layer while it is in cache. BLAS would round a row by its place."""
    scores, widest = np.empty((len(numbers), shapes[-1, 1]), np.float32), shapes.max()
    units, sums = np.zeros((TILE_ROWS, widest), np.float32), np.zeros((TILE_ROWS, widest), np.float32)
    for start in range(0, len(numbers), TILE_ROWS):
        count, first = min(TILE_ROWS, len(numbers) - start), 0
        for row in range(at(count)):
            for column in range(at(numbers.shape[1])):
                sums[row, column] = numbers[at(start) + row, column]
        for layer in range(len(shapes)):
            units, sums, depth, width = sums, units, shapes[layer, 0], shapes[layer, 1]
            for unit in range(0, width, TILE_UNITS):
                multiply_tile(units, layers, sums, first + unit, depth, width, unit)
            first += (depth + 1) * width
            for row in range(at(count)):
                for column in range(places.shape[1] if layer == 0 else 0):
                    place = at(places[at(start) + row, column])
                    for unit in range(at(vectors.shape[1])):
                        sums[row, unit] += vectors[place, unit]
                for unit in range(at(width if layer < len(shapes) - 1 else 0)):
                    sums[row, unit] = max(sums[row, unit], np.float32(0))
        for row in range(at(count)):
            for unit in range(at(scores.shape[1])):
                scores[at(start) + row, unit] = sums[row, unit]
    return scores
