"""The halving policy: how large each round is, and who goes on to it."""

from collections.abc import Callable, Sequence

import numpy as np

from dshift.arrays import Array
from dshift.neighbors.index import TREE_DIMENSIONS

GROWTH = 4
INDIFFERENCE = 0.002  # a candidate is dropped once it cannot beat the leader by more than this
STANDARD_ERRORS = 2.5
ROUND_BUDGET = 10.0  # in the nominal CPU seconds of `cost`: a formula, so that no clock decides a result
PREVIEW_BUDGET, PREVIEW_BUDGET_EACH = 60.0, 0.4
READ_COST = 8e-8  # for each row of a table that is read to its end


def round_sizes(first: int, rows: int) -> list[int]:
    """The source rows in each round after the first."""
    sizes = [first]
    while sizes[-1] < rows:
        grown = sizes[-1] * GROWTH
        sizes.append(rows if grown > rows / 2 else grown)
    return sizes[1:]


def cost(indexed: int, scored: int, width: int, dimensions: int) -> float:
    """Of embedding and indexing so many rows of this width, and voting on a quarter of the `scored` ones."""
    scan = 1e-6 + indexed * (dimensions + 16) * 8e-12
    tree = 2e-6 * 1.5 ** max(dimensions - 3, 0) if dimensions <= TREE_DIMENSIONS else scan
    return indexed * (width * 4e-8 + 3e-8) + scored * min(scan, tree)


def preview_rows(sizes: Sequence[int], cost_at: Callable[[int], float], candidates: int) -> int:
    """The largest index that every candidate can be given before any is dropped; zero if there is none.

    Some maps are poor on a sample and best on the whole source, and an index costs far less than its queries.
    """
    budget = min(PREVIEW_BUDGET, candidates * PREVIEW_BUDGET_EACH)
    return max((size for size in sizes if cost_at(size) <= budget), default=0)


def survivors(scores: Array, row_losses: Callable[[int], Array], costs: Array, seats: int) -> list[int]:
    """Who goes on, best first; no one if the race is over. A score of -inf is out already.

    `row_losses` gives each held-out row's part in a candidate's loss, and `costs` are those of the next round.
    """
    order = [int(i) for i in np.argsort(-scores, kind="stable") if np.isfinite(scores[i])]
    leading, going, spent = row_losses(order[0]), list[int](), 0.0
    for candidate in order:
        if len(going) >= seats:
            gaps = row_losses(candidate) - leading
            noise = STANDARD_ERRORS * gaps.std() * np.sqrt(len(gaps))
            if scores[candidate] - scores[order[0]] + noise <= INDIFFERENCE:
                continue
        spent += costs[candidate]
        if spent > ROUND_BUDGET:
            break
        going.append(candidate)
    return going if len(going) > seats else []
