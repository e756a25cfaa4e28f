"""Boosted trees as arrays, and the walk that scores rows with them.

Every tree is complete: node i has the children 2i + 1 and 2i + 2. A row is first cut into bins, and a node holds a
bit for each bin of its column, which is set if the row goes right. So numbers, blanks and categories take one path,
with no branch. A leaf holds a score for every class, so one tree serves them all.
"""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.kernels import at, kernel
from dshift.learners.examples import Inputs
from dshift.stored import stored

BLANK_BIN = 0
BLOCK_ROWS = 256


@stored("trees")
@dataclass(frozen=True)
class Trees:
    edges: Array  # (numeric columns, 2ⁿ - 1): between the bins, ascending and padded with infinity
    columns: Array  # (trees, nodes): the numbers come first, then the categories
    goes_right: Array  # (trees, nodes, words) of 64 bits
    leaves: Array  # (trees, nodes + 1, outputs)
    base: Array  # (outputs,). Two classes have one output: the second's log odds

    def __call__(self, inputs: Inputs) -> Array:
        """Class scores of shape (rows, classes)."""
        outputs = np.tile(self.base, (len(inputs), 1))
        add_trees(binned(inputs, self.edges), self.columns, self.goes_right, self.leaves, outputs)
        return class_scores(outputs)


def class_scores(outputs: Array) -> Array:
    return np.hstack([-outputs / 2, outputs / 2]) if outputs.shape[1] == 1 else outputs


def binned(inputs: Inputs, edges: Array) -> Array:
    """Each cell's bin, of shape (rows, columns)."""
    width = inputs.numbers.shape[1]
    bins = np.empty((len(inputs), width + inputs.codes.shape[1]), np.uint16)
    _bin_numbers(np.ascontiguousarray(inputs.numbers, np.float32), edges, bins)
    bins[:, width:] = inputs.codes
    return bins


@kernel
def _bin_numbers(numbers: Array, edges: Array, bins: Array) -> None:
    """A binary search. A block's rows take each step together, so that their loads overlap."""
    values, below = np.empty(BLOCK_ROWS, np.float32), np.empty(BLOCK_ROWS, np.uint32)
    for start in range(0, len(numbers), BLOCK_ROWS):
        count = min(BLOCK_ROWS, len(numbers) - start)
        for column in range(numbers.shape[1]):
            for i in range(count):
                values[i], below[i] = numbers[at(start + i), at(column)], 0
            step = (edges.shape[1] + 1) >> 1
            while step:
                for i in range(count):
                    below[i] += step * (edges[at(column), at(below[i] + step - 1)] < values[i])
                step >>= 1
            for i in range(count):
                bins[at(start + i), at(column)] = BLANK_BIN if np.isnan(values[i]) else below[i] + 1


@kernel
def find_leaves(bins: Array, columns: Array, goes_right: Array, nodes: Array) -> None:
    """Put each row's leaf of one tree in `nodes`. Rows descend a level at a time, so that their loads overlap."""
    nodes[:] = 0
    level_end = 0
    while level_end < len(columns):
        for row in range(len(bins)):
            node = at(nodes[at(row)])
            row_bin = at(bins[at(row), at(columns[node])])
            right = (goes_right[node, row_bin >> at(6)] >> (row_bin & at(63))) & at(1)
            nodes[at(row)] = at(2) * node + at(1) + right
        level_end = 2 * level_end + 1
    for row in range(len(bins)):
        nodes[at(row)] -= len(columns)


@kernel
def add_trees(bins: Array, columns: Array, goes_right: Array, leaves: Array, outputs: Array) -> None:
    leaf_of_row = np.empty(BLOCK_ROWS, np.uint32)
    for start in range(0, len(bins), BLOCK_ROWS):
        block, sums = bins[start : start + BLOCK_ROWS], outputs[start : start + BLOCK_ROWS]
        for tree in range(len(columns)):
            find_leaves(block, columns[tree], goes_right[tree], leaf_of_row)
            values = leaves[tree]
            if sums.shape[1] == 1:
                for row in range(len(block)):
                    sums[at(row), 0] += values[leaf_of_row[at(row)], 0]
                continue
            for row in range(len(block)):
                leaf = leaf_of_row[at(row)]
                for output in range(sums.shape[1]):
                    sums[at(row), at(output)] += values[leaf, at(output)]
