"""Boosted trees as arrays, and the walk that finds a row's leaves.

Every tree is complete: node i has the children 2i + 1 and 2i + 2. A row is first cut into bins, and a node holds a
bit for each bin of its column, which is set if the row goes right. So numbers, blanks and categories take one path,
with no branch. A leaf holds a score for every class, so one tree serves them all.
"""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, spans
from dshift.caching import cached_property
from dshift.kernels import at, kernel
from dshift.learners.examples import Inputs
from dshift.learners.sifting import Flips
from dshift.neighbors.simd import COUNTED, count_below
from dshift.stored import stored

BLANK_BIN = 0
BLOCK_ROWS = 256
SCORED_ROWS = 2048  # at once, so that their leaves in every tree stay in cache


@stored("trees")
@dataclass(frozen=True)
class Trees:
    edges: Array  # (numeric columns, at most 255): between the bins, ascending and padded with infinity
    columns: Array  # (trees, nodes): the numbers come first, then the categories
    goes_right: Array  # (trees, nodes, words) of 64 bits
    leaves: Array  # (trees, nodes + 1, outputs)
    base: Array  # (outputs,). Two classes have one output: the second's log odds

    def __call__(self, inputs: Inputs) -> Array:
        """Class scores of shape (rows, classes)."""
        bins, outputs = binned(inputs, self.edges), np.tile(self.base, (len(inputs), 1))
        for low, high in spans(len(bins), SCORED_ROWS):
            add_leaves(self.leaves_of(bins[low:high], 0, len(self.leaves)), self.leaves, outputs[low:high])
        return class_scores(outputs)

    def leaves_of(self, bins: Array, first: int, stop: int) -> Array:
        """Each row's leaf in these trees, of shape (trees, rows). An operation on a set costs about as much as a step
        of the walk, so that is quicker for a few rows, and for splits among very many categories."""
        if self._flips.operations(len(bins)) < len(bins) * len(self.leaves) * self._flips.depth:
            return self._flips.leaves(bins, first, stop)
        return walk(bins, self.columns[first:stop], self.goes_right[first:stop])

    @cached_property
    def _flips(self) -> Flips:
        bin_counts = np.full(max(len(self.edges), self.columns.max(initial=0) + 1), 64 * self.goes_right.shape[2])
        bin_counts[: len(self.edges)] = bin_counts_of(self.edges)
        return Flips.of(self.columns, self.goes_right, bin_counts)


def bin_counts_of(edges: Array) -> Array:
    return np.isfinite(edges).sum(axis=1) + 2


def class_scores(outputs: Array) -> Array:
    return np.hstack([-outputs / 2, outputs / 2]) if outputs.shape[1] == 1 else outputs


def binned(inputs: Inputs, edges: Array) -> Array:
    """Each cell's bin, of shape (rows, columns)."""
    width = inputs.numbers.shape[1]
    bins = np.empty((len(inputs), width + inputs.codes.shape[1]), np.uint16)
    fine = np.full((width, COUNTED * COUNTED), np.inf, np.float32)
    fine[:, : edges.shape[1]] = edges
    coarse = np.ascontiguousarray(fine[:, COUNTED - 1 :: COUNTED])
    _bin_numbers(np.ascontiguousarray(inputs.numbers, np.float32), coarse, fine, bins)
    bins[:, width:] = inputs.codes
    return bins


@kernel
def _bin_numbers(numbers: Array, coarse: Array, fine: Array, bins: Array) -> None:
    """Two comparisons of a vector each: with the last edge of each run of edges, and then within the cell's run."""
    for start in range(0, len(numbers), BLOCK_ROWS):
        for column in range(numbers.shape[1]):
            for row in range(start, min(start + BLOCK_ROWS, len(numbers))):
                cell = numbers[at(row), at(column)]
                run = count_below(coarse, column * COUNTED, cell)
                below = run * COUNTED + count_below(fine, (column * COUNTED + run) * COUNTED, cell)
                bins[at(row), at(column)] = BLANK_BIN if np.isnan(cell) else below + 1


@kernel
def walk(bins: Array, columns: Array, goes_right: Array) -> Array:
    """Each row's leaf in each tree, of shape (trees, rows)."""
    leaves = np.empty((len(columns), len(bins)), np.uint16)
    for start in range(0, len(bins), BLOCK_ROWS):
        for tree in range(len(columns)):
            block = slice(start, start + BLOCK_ROWS)
            _walk_block(bins[block], columns[tree], goes_right[tree], leaves[tree, block])
    return leaves


@kernel
def _walk_block(bins: Array, columns: Array, goes_right: Array, nodes: Array) -> None:
    """Rows descend a level at a time, so that their loads overlap."""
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
def add_leaves(reached: Array, leaves: Array, outputs: Array) -> None:
    """Add to each row's outputs the scores of the leaves that it reached, a tree at a time."""
    for tree in range(len(reached)):
        leaf_of_row, values = reached[tree], leaves[tree]
        if outputs.shape[1] == 1:
            sums, scores = outputs.reshape(-1), values.reshape(-1)
            for row in range(len(sums)):
                sums[at(row)] += scores[leaf_of_row[at(row)]]
            continue
        for row in range(len(outputs)):
            leaf = leaf_of_row[at(row)]
            for output in range(outputs.shape[1]):
                outputs[at(row), at(output)] += values[leaf, at(output)]
