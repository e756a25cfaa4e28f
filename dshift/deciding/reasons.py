"""The features that moved each row's prediction most."""

from collections.abc import Callable

import numpy as np

from dshift.arrays import Array

LEAST_TRIED = 8


def strongest(
    suspicion: Array, proba_without: Callable[[Array], Array], proba: Array, codes: Array, count: int
) -> Array:
    """For each row, the places of `count` features, strongest first.

    Each row's few most suspect features are put back to their usual values, one at a time, and are ranked by how far
    that lowers the log odds of its prediction. So the cost does not grow with the table's width. `suspicion` is
    (rows, features), and `proba_without` takes one feature's place for each row.
    """
    rows = np.arange(len(codes))

    def log_odds(chances: Array) -> Array:
        return np.log(chances[rows, codes] + 1e-9) - np.log1p(1e-9 - chances[rows, codes])

    tried = np.argsort(-suspicion, axis=1, kind="stable")[:, : max(LEAST_TRIED, count + 3)]
    falls = np.column_stack([log_odds(proba) - log_odds(proba_without(places)) for places in tried.T])
    return np.take_along_axis(tried, np.argsort(-falls, axis=1, kind="stable")[:, :count], 1)
