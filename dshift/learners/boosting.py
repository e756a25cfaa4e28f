"""Fitting boosted trees: each round grows one tree on a window of the rows."""

import math
from dataclasses import replace

import numpy as np

from dshift.arrays import Array
from dshift.kernels import at, kernel
from dshift.learners.examples import Examples
from dshift.learners.growing import PENALTY, grow
from dshift.learners.quads import whole_quads
from dshift.learners.trees import BLOCK_ROWS, Trees, add_trees, binned, class_scores, find_leaves

RATE, MANY_CLASS_RATE = 0.1, 0.15
LARGEST_STEP = 4.0  # Newton's step is far too long for a rare class
WINDOW_ROWS, MANY_CLASS_WINDOW_ROWS = 150_000, 50_000
PATIENCE = 20  # rounds without a gain on the watched rows


def depth_for(rows: int, classes: int) -> int:
    """Deeper with more rows, and with more classes, which share each tree."""
    return int(np.clip(math.log2(max(rows, 2)) / 2 - 1.5 + math.log2(classes) / 2, 3, 9))


def window_for(rows: int, classes: int) -> int:
    return min(WINDOW_ROWS if classes <= 3 else MANY_CLASS_WINDOW_ROWS, max(min(rows, 500), rows // 2))


def columns_for(width: int) -> int:
    """That each node tries. Fewer than all spread the trees' reliance, which serves them under a shift."""
    return min(width, math.ceil(1.2 * math.sqrt(width)))


def fit_trees(examples: Examples, rounds: int, seed: int) -> Trees:
    rng = np.random.default_rng(seed)
    learned, watched = examples.take(~examples.watched), examples.take(examples.watched)
    edges = _edges(learned.inputs.numbers[:20_000], 255 if examples.classes == 2 and len(learned) > 20_000 else 63)
    bins, watched_bins = binned(learned.inputs, edges), binned(watched.inputs, edges)
    bin_counts = np.concatenate([np.isfinite(edges).sum(axis=1) + 2, examples.code_counts]).astype(np.int64)

    log_prior = learned.log_prior()
    base = (np.diff(log_prior) if examples.classes == 2 else log_prior).astype(np.float32)
    nodes = 2 ** depth_for(len(learned), examples.classes) - 1
    columns = np.zeros((rounds, nodes), np.int32)
    goes_right = np.zeros((rounds, nodes, -(-bin_counts.max() // 64)), np.uint64)
    leaves = np.zeros((rounds, nodes + 1, len(base)), np.float32)
    outputs, watched_outputs = np.tile(base, (len(learned), 1)), np.tile(base, (len(watched), 1))
    best_loss, kept = math.inf, rounds
    size = window_for(len(learned), examples.classes)
    by_column = np.hstack([bins.T, bins[:size].T]).copy(order="C")  # a window may wrap around the end
    for tree, first in enumerate(rng.integers(len(learned), size=rounds)):
        window = _window(first, size, len(learned))
        slopes, curvatures = _slopes(outputs[window], learned.labels[window], learned.weights[window])
        tried = (
            rng.integers(len(bin_counts), size=(nodes, 1))
            + rng.permutation(len(bin_counts))[None, : columns_for(len(bin_counts))]
        )
        tried %= len(bin_counts)
        grow(by_column, first, slopes, bin_counts, len(edges), tried, columns[tree], goes_right[tree])
        leaf_of_row = _leaves_of(bins, columns[tree], goes_right[tree])
        leaves[tree] = _leaf_values(leaf_of_row[window], nodes + 1, slopes, curvatures)
        _add_leaves(leaf_of_row, leaves[tree], outputs)
        if len(watched):
            last = columns[tree : tree + 1], goes_right[tree : tree + 1], leaves[tree : tree + 1]
            add_trees(watched_bins, *last, watched_outputs)
            if (loss := watched.loss(class_scores(watched_outputs))) < best_loss:
                best_loss, kept = loss, tree + 1
            elif tree >= kept + PATIENCE:
                break
    return Trees(edges, columns[:kept], goes_right[:kept], leaves[:kept], base)


def refit_leaves(trees: Trees, examples: Examples) -> Trees:
    """The same splits, with leaves boosted afresh on other rows."""
    bins, leaves = binned(examples.inputs, trees.edges), np.empty_like(trees.leaves)
    outputs = np.tile(trees.base, (len(examples), 1))
    for tree, (columns, goes_right) in enumerate(zip(trees.columns, trees.goes_right, strict=True)):
        slopes, curvatures = _slopes(outputs, examples.labels, examples.weights)
        leaf_of_row = _leaves_of(bins, columns, goes_right)
        leaves[tree] = _leaf_values(leaf_of_row, len(columns) + 1, slopes, curvatures)
        _add_leaves(leaf_of_row, leaves[tree], outputs)
    return replace(trees, leaves=leaves)


def blend_trees(first: Trees, second: Trees, share: float) -> Trees:
    """Of trees that share their splits."""
    return replace(first, leaves=first.leaves + share * (second.leaves - first.leaves))


def _edges(numbers: Array, count: int) -> Array:
    """Midway between values, at even quantiles; or between all of a column's values, if they are few."""
    edges = np.full((numbers.shape[1], count), np.inf, np.float32)
    for column, cells in enumerate(np.sort(numbers.T, axis=1)):
        cells = cells[~np.isnan(cells)]
        values = np.unique(cells)
        below = np.arange(len(values) - 1)
        if len(values) >= count:  # one edge is left spare, so that the bins and the blank fill whole words
            quantiles = cells[np.arange(1, count) * len(cells) // count]
            tails = np.array([8, 40])  # the few rows at either end may be a class of their own
            tails = tails[tails < len(cells) // count]
            quantiles[: len(tails)], quantiles[len(quantiles) - len(tails) :] = cells[tails], cells[-1 - tails]
            below = np.unique(np.minimum(np.searchsorted(values, quantiles), len(values) - 2))
        edges[column, : len(below)] = values[below] / 2 + values[below + 1] / 2
    return edges


def _window(first: int, size: int, rows: int) -> Array | slice:
    """The rows are in a random order, so a run of them is a sample. It may wrap around the end."""
    return slice(first, first + size) if first + size <= rows else np.r_[first:rows, : first + size - rows]


def _slopes(outputs: Array, labels: Array, weights: Array) -> tuple[Array, Array]:
    """Of the log loss: what `grow` takes, and each output's own curvature."""
    if outputs.shape[1] == 1:
        shares = 1 / (1 + np.exp(-np.clip(outputs, -30, 30)))
    else:
        shares = np.exp(np.maximum(outputs - outputs.max(axis=1, keepdims=True), -30))
        shares /= shares.sum(axis=1, keepdims=True)
    slopes = np.zeros((len(outputs), whole_quads(outputs.shape[1] + 2)), np.float32)
    _fill_slopes(shares, labels.astype(np.int32) - (outputs.shape[1] == 1), weights.astype(np.float32), slopes)
    return slopes, shares


@kernel
def _fill_slopes(shares: Array, labels: Array, weights: Array, slopes: Array) -> None:
    """`shares` becomes the curvatures."""
    for row in range(len(shares)):
        total = np.float32(0)
        for output in range(shares.shape[1]):
            share = shares[row, output]
            slopes[row, output] = weights[row] * (np.float32(labels[row] == output) - share)
            shares[row, output] = weights[row] * share * (np.float32(1) - share)
            total += shares[row, output]
        slopes[row, -2], slopes[row, -1] = total, 1


@kernel
def _leaves_of(bins: Array, columns: Array, goes_right: Array) -> Array:
    leaf_of_row = np.empty(len(bins), np.uint32)
    for start in range(0, len(bins), BLOCK_ROWS):
        find_leaves(bins[start : start + BLOCK_ROWS], columns, goes_right, leaf_of_row[start : start + BLOCK_ROWS])
    return leaf_of_row


@kernel
def _add_leaves(leaf_of_row: Array, values: Array, outputs: Array) -> None:
    for row in range(len(leaf_of_row)):
        for output in range(values.shape[1]):
            outputs[at(row), at(output)] += values[leaf_of_row[at(row)], at(output)]


def _leaf_values(leaf_of_row: Array, leaves: int, slopes: Array, curvatures: Array) -> Array:
    slope, curvature = (_sums_by_leaf(leaf_of_row, part, leaves) for part in (slopes, curvatures))
    step = slope[:, : curvature.shape[1]] / (curvature + PENALTY)
    return (RATE if step.shape[1] == 1 else MANY_CLASS_RATE) * np.clip(step, -LARGEST_STEP, LARGEST_STEP)


@kernel
def _sums_by_leaf(leaf_of_row: Array, values: Array, leaves: int) -> Array:
    sums = np.zeros((leaves, values.shape[1]), np.float32)
    for row in range(len(values)):
        leaf = leaf_of_row[row]
        for column in range(values.shape[1]):
            sums[leaf, at(column)] += values[at(row), at(column)]
    return sums
