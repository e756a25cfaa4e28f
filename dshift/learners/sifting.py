"""Finding the leaves of many rows at once, with a bit for each row.

A *flip* is a bin that a node sends the other way than the bin before it: a split of numbers has one, and a split of
categories several. A row goes right if an odd number of the node's flips lie at or below its bin. So with the set of
rows at or above each bin, a flip costs one operation for a whole block of rows, where a walk takes a step for each.
"""

from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.kernels import at, inlined, kernel
from dshift.learners.row_sets import SET_ROWS, WORDS, append_bits, choose, toggle
from dshift.neighbors.simd import lowest_lane


class Flips(NamedTuple):
    depth: int
    tree_starts: Array  # where each tree's flips start
    nodes: Array  # of each flip
    bins: Array  # of each flip, numbered through all the columns
    column_starts: Array  # where each column's bins start. They end at its last flip

    @classmethod
    def of(cls, columns: Array, goes_right: Array, bin_counts: Array) -> "Flips":
        changes = goes_right ^ (goes_right << at(1))
        changes[:, :, 1:] ^= goes_right[:, :, :-1] >> at(63)
        trees, nodes, bins = _listed(changes, columns, bin_counts)
        of_flips, last_bins = columns[trees, nodes], np.zeros(len(bin_counts), np.int32)
        np.maximum.at(last_bins, of_flips, bins)
        column_starts = np.append(0, np.cumsum(last_bins + 1))
        return cls(
            depth=columns.shape[1].bit_length(),
            tree_starts=np.searchsorted(trees, np.arange(len(columns) + 1)),
            nodes=nodes.astype(np.uint16),
            bins=(column_starts[of_flips] + bins).astype(np.uint32),
            column_starts=column_starts,
        )

    def operations(self, rows: int) -> int:
        """On sets, to sift so many rows through every tree."""
        of_block = len(self.bins) + 2 * (len(self.tree_starts) << self.depth) + 2 * int(self.column_starts[-1])
        return of_block * -(-rows // SET_ROWS)

    def leaves(self, bins: Array, first: int, stop: int) -> Array:
        """Each row's leaf in these trees, of shape (trees, rows)."""
        return _sift(bins, self.depth, self.tree_starts[first : stop + 1], self.nodes, self.bins, self.column_starts)


@kernel
def _listed(changes: Array, columns: Array, bin_counts: Array) -> Array:
    """The tree, the node and the bin of each bit that is set, if a row can have that bin."""
    total = 0
    for word in changes.ravel():
        while word:
            word, total = word & (word - at(1)), total + 1
    found, count = np.empty((3, total), np.int32), 0
    for (tree, node, place), word in np.ndenumerate(changes):
        while word:
            found[0, count], found[1, count], found[2, count] = tree, node, 64 * place + lowest_lane(np.int64(word))
            count += found[2, count] < bin_counts[columns[tree, node]]
            word &= word - at(1)
    return found[:, :count]


@inlined
def _empty_sets(count: int) -> Array:
    """Each in one cache line."""
    words = np.empty((count + 1) * WORDS, np.uint64)
    first = -(np.int64(words.ctypes.data) // 8) % WORDS
    return words[first : first + count * WORDS].reshape(count, WORDS)


@kernel
def _sift(bins: Array, depth: int, tree_starts: Array, nodes: Array, flips: Array, column_starts: Array) -> Array:
    leaves = np.empty((len(tree_starts) - 1, len(bins)), np.uint16)
    at_or_above, rightward = _empty_sets(column_starts[-1]), _empty_sets(1 << depth)
    leaf_of_row = np.empty(SET_ROWS, np.uint16)
    for start in range(0, len(bins), SET_ROWS):
        block = bins[start : start + SET_ROWS]
        _fill_sets(block, column_starts, at_or_above)
        for tree in range(len(leaves)):
            rightward[:] = 0
            for flip in range(tree_starts[tree], tree_starts[tree + 1]):
                toggle(rightward, nodes[at(flip)], at_or_above, flips[at(flip)])
            _descend(rightward, depth, leaf_of_row)
            for row in range(len(block)):
                leaves[at(tree), at(start + row)] = leaf_of_row[at(row)]
    return leaves


@inlined
def _fill_sets(block: Array, column_starts: Array, at_or_above: Array) -> None:
    at_or_above[:] = 0
    for column in range(len(column_starts) - 1):
        first, last = column_starts[column], column_starts[column + 1] - 1
        for row in range(len(block)):
            at_or_above[at(min(first + block[at(row), at(column)], last)), at(row >> 6)] |= at(1) << at(row & 63)
        for place in range(last, first, -1):
            toggle(at_or_above, place - 1, at_or_above, place)


@inlined
def _descend(rightward: Array, depth: int, leaf_of_row: Array) -> None:
    """`rightward` has the rows that each node would send right. A level's sets are merged in pairs, by the turns that
    the rows took above it, until its first holds the turn that each row takes at its own node."""
    leaf_of_row[:] = 0
    for level in range(depth):
        first = (1 << level) - 1
        for above in range(level - 1, -1, -1):
            for pair in range(1 << above):
                choose(rightward, first + pair, (1 << above) - 1, first + 2 * pair, first + 2 * pair + 1)
        append_bits(leaf_of_row, rightward, first)
