"""Support estimation by nearest-neighbour distance: how much of the target lies where the source has no rows.

The source's support is taken to be the union of equal balls around its rows. Their radius is a little more than the
distance within which nearly every held-out source row finds another. Importance weighting assumes that the target lies
within that support, and a classifier's odds alone can miss that it does not. The distances are Euclidean, so the
columns must be standardised.
"""

import numpy as np

from dshift.arrays import Array
from dshift.learners.neighbors.index import exact_index

MAX_SOURCE_ROWS = 20_000  # any further source rows are ignored
MAX_QUERY_ROWS = 2500  # the most rows of each domain whose nearest source row is sought
RADIUS_QUANTILE = 0.999
RADIUS_SLACK = 1.5  # the radius is this many times that quantile of the source's own distances
MIN_RADIUS = 0.05  # in standard deviations. Rows that repeat each other are at a distance of zero


def out_of_support_share(source: Array, target: Array) -> float:
    """Estimate the share of the target outside the source's support, by nearest-neighbour novelty detection.

    The first half of the source, up to `MAX_QUERY_ROWS` rows, is held out to set the radius. The rest, up to row
    `MAX_SOURCE_ROWS`, is searched for neighbours. Only the first `MAX_QUERY_ROWS` target rows are tested.

    Args:
        source: Standardised source rows in random order, of shape (rows, columns).
        target: Target rows in random order, on the same scale.

    Returns:
        The share of the target's tested rows that have no searched source row within `support_radius`.

    Example:
        >>> source = np.random.default_rng(0).uniform(-1, 1, (1000, 1))
        >>> out_of_support_share(source, np.array([[-0.5], [0.0], [0.5], [9.0]]))
        0.25
    """
    return float(np.mean(is_out_of_support(source, target[:MAX_QUERY_ROWS])))


def is_out_of_support(source: Array, target: Array) -> Array:
    """Return whether each target row has no source row nearby. The arguments are as for `out_of_support_share`."""
    held_out_count = min(len(source) // 2, MAX_QUERY_ROWS)
    held_out = source[:held_out_count]
    indexed = source[held_out_count:MAX_SOURCE_ROWS]
    # The index is a k-NN classifier's. Only its distances are used, so every row is put in one dummy class.
    index = exact_index(indexed, np.zeros(len(indexed), np.int32), 1)
    radius = support_radius(index.vote(held_out, 1).nearest)
    return index.vote(target, 1).nearest > radius


def support_radius(source_distances: Array) -> float:
    """Return the threshold of nearest-neighbour novelty detection: the distance within which a row is in support.

    Args:
        source_distances: From each held-out source row to its nearest other source row.

    Returns:
        `RADIUS_SLACK` times the `RADIUS_QUANTILE` quantile of those distances, and at least `MIN_RADIUS`.

    Example:
        >>> float(support_radius(np.full(100, 2.0)))
        3.0
    """
    return max(RADIUS_SLACK * np.quantile(source_distances, RADIUS_QUANTILE), MIN_RADIUS)
