"""Growing one tree on the slopes of the loss, from histograms."""

import numpy as np

from dshift.arrays import Array
from dshift.kernels import Scalar, at, fast_kernel, kernel
from dshift.learners.quads import QUAD, add_quad

PENALTY = 1.0  # on a leaf's value, in units of curvature
CATEGORY_PENALTY = 10.0  # draws a category of few rows towards the rest
LEAST_ROWS = 10  # of a leaf
BLOCK_ROWS = 1024  # whose slopes stay in cache while each column is counted


@kernel
def grow(
    bins: Array,
    first: int,
    slopes: Array,
    bin_counts: Array,
    numeric: int,
    tried: Array,
    columns: Array,
    goes_right: Array,
) -> None:
    """Fill in `columns` and `goes_right`, which start as zeros. A node that is not split sends every row left.

    `bins` is (columns, rows), and its first `numeric` columns are ordered. `slopes` is of the rows from `first` on:
    each one's gradients, then zeros, its curvature and a one, in whole quads. `tried` is (nodes, some): the columns
    that each node may split on.
    """
    rows = np.arange(len(slopes)).astype(np.uint32)
    bounds = np.zeros((2 * len(columns) + 1, 2), np.int64)
    bounds[0, 1] = len(rows)
    spare, gathered = np.empty_like(rows), np.empty((BLOCK_ROWS, slopes.shape[1]), np.float32)
    histograms = np.empty((tried.shape[1], bin_counts.max(), slopes.shape[1]), np.float32)
    right, best_right = np.empty(bin_counts.max(), np.bool_), np.empty(bin_counts.max(), np.bool_)
    for node in range(len(columns)):
        start, stop = bounds[node, 0], bounds[node, 1]
        node_rows, best_gain, middle = rows[start:stop], 0.0, stop
        if len(node_rows) >= 2 * LEAST_ROWS:
            for low in range(0, len(node_rows), BLOCK_ROWS):
                block = node_rows[low : low + BLOCK_ROWS]
                _gather(slopes, block, gathered)
                for i, column in enumerate(tried[node]):
                    if not low:
                        histograms[i, : bin_counts[column]] = 0
                    _count(bins[column, first:], gathered, block, histograms[i])
            for i, column in enumerate(tried[node]):
                gain = _best_split(histograms[i, : bin_counts[column]], column < numeric, right)
                if gain > best_gain:
                    best_gain, columns[node] = gain, column
                    right, best_right = best_right, right
        if best_gain > 0:
            for place in range(bin_counts[columns[node]]):
                goes_right[node, place >> 6] |= at(best_right[place]) << at(place & 63)
            middle = start + _partition(node_rows, bins[columns[node], first:], best_right, spare)
        bounds[2 * node + 1, 0], bounds[2 * node + 1, 1] = start, middle
        bounds[2 * node + 2, 0], bounds[2 * node + 2, 1] = middle, stop


@kernel
def _gather(slopes: Array, rows: Array, gathered: Array) -> None:
    width = slopes.shape[1]
    gathered[: len(rows)] = 0
    for channel in range(0, width, QUAD):
        for i in range(len(rows)):
            add_quad(gathered, i * width + channel, slopes, rows[at(i)] * width + channel)


@kernel
def _count(column: Array, slopes: Array, rows: Array, histogram: Array) -> None:
    """Add these rows to the histogram. `slopes` are theirs, in their order."""
    width = slopes.shape[1]
    if width == QUAD:  # two classes: a loop so short would cost more than its body
        for i in range(len(rows)):
            add_quad(histogram, column[rows[at(i)]] * QUAD, slopes, i * QUAD)
        return
    for i in range(len(rows)):
        place = column[rows[at(i)]] * width
        for channel in range(0, width, QUAD):
            add_quad(histogram, place + channel, slopes, i * width + channel)


@kernel
def _partition(rows: Array, column: Array, right: Array, spare: Array) -> int:
    """Move the rows that go left to the front, and count them."""
    lefts = rights = 0
    for row in rows:
        rows[at(lefts)] = spare[at(rights)] = row
        rights += right[column[row]]
        lefts += not right[column[row]]
    for i in range(rights):
        rows[lefts + i] = spare[i]
    return lefts


@fast_kernel
def _best_split(histogram: Array, ordered: bool, right: Array) -> Scalar:
    """The gain of the best cut of one column. `right` gets the side of each bin."""
    total = np.zeros(histogram.shape[1], np.float32)
    order, filled = np.empty(len(histogram), np.int64), 0
    for place in range(len(histogram)):
        if histogram[place, -1] >= (1 if ordered else LEAST_ROWS / 2):
            order[filled] = place
            filled += 1
        if histogram[place, -1]:
            for channel in range(0, len(total), QUAD):
                add_quad(total, channel, histogram, place * len(total) + channel)
    order = order[:filled]
    penalty = PENALTY if ordered else CATEGORY_PENALTY
    if not ordered:
        _sort_categories(histogram, total, order)
    gain, cut, left_rows = _best_cut(histogram, total, order, penalty)
    if not ordered:  # the categories of few rows stay on the right, so the other end of the order must be tried too
        other_gain, other_cut, other_rows = _best_cut(histogram, total, order[::-1].copy(), penalty)
        if other_gain > gain:
            gain, cut, left_rows, order = other_gain, other_cut, other_rows, order[::-1].copy()
        for place in range(len(histogram)):
            right[place] = histogram[place, -1] > 0 or left_rows < total[-1] / 2
        for place in order[:cut]:
            right[place] = False
        return gain
    blank_right = left_rows < total[-1] / 2 and not histogram[0, -1]  # unseen blanks follow most of the rows
    if histogram[0, -1]:
        order_without = order[1:]
        other_gain, other_cut, _ = _best_cut(histogram, total, order_without, penalty)
        if other_gain > gain:
            gain, cut, order, blank_right = other_gain, other_cut, order_without, True
    if gain > 0:
        last_left = (order[cut - 1] + order[cut] - 1) // 2 if cut < len(order) else len(histogram)
        for place in range(len(histogram)):
            right[place] = place > last_left
        right[0] = blank_right
    return gain


@fast_kernel
def _best_cut(histogram: Array, total: Array, order: Array, penalty: float) -> tuple[float, int, float]:
    """Sending the first bins of `order` left: the best gain, how many bins, and how many rows."""
    outputs = len(total) - 2
    left = np.zeros_like(total)
    unsplit = 0.0
    for output in range(outputs):
        unsplit += total[output] ** 2 / (total[-2] + penalty)
    best_gain, best_cut, best_rows = 0.0, 0, 0.0
    for cut in range(len(order)):
        for channel in range(0, len(total), QUAD):
            add_quad(left, channel, histogram, order[at(cut)] * len(total) + channel)
        if left[-1] < LEAST_ROWS or total[-1] - left[-1] < LEAST_ROWS:
            continue
        on_left = on_right = np.float32(0)
        for output in range(outputs):
            on_left += left[at(output)] ** 2
            on_right += (total[at(output)] - left[at(output)]) ** 2
        gain = on_left / (left[-2] + penalty) + on_right / (total[-2] - left[-2] + penalty) - unsplit
        if gain > best_gain:
            best_gain, best_cut, best_rows = gain, cut + 1, left[-1]
    return best_gain, best_cut, best_rows


@kernel
def _sort_categories(histogram: Array, total: Array, order: Array) -> None:
    """By their mean slope, for the class on which they differ most."""
    best_spread, best = -1.0, np.zeros(len(order))
    for output in range(len(total) - 2):
        keys, spread = np.empty(len(order)), 0.0
        for i, place in enumerate(order):
            excess = histogram[place, output] - histogram[place, -2] * total[output] / (total[-2] + PENALTY)
            keys[i] = excess / (histogram[place, -2] + CATEGORY_PENALTY)
            spread += keys[i] * excess
        if spread > best_spread:
            best_spread, best = spread, keys
    ranked = order[np.argsort(best)]
    for i in range(len(order)):
        order[i] = ranked[i]
