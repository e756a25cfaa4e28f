"""Racing: how large each round is, and who goes on to it."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from dshift.neighbors.index import TREE_DIMENSIONS
from dshift.selection.evidence import Evidence
from dshift.selection.held_out import HeldOutRows
from dshift.selection.ranking import loss_gap

GROWTH = 4
INDIFFERENCE = 0.004  # in skill. A candidate is dropped once it cannot beat the leader by more than this
STANDARD_ERRORS = 2.5
# In the nominal CPU seconds of `cost`: a formula, so that no clock decides a result.
ROUND_BUDGET, FIRST_ROUND_BUDGET, FIRST_ROUND_BUDGET_EACH = 10.0, 30.0, 0.4
READ_COST = 8e-8  # for each row of a table that is read to its end


def round_sizes(first: int, rows: int) -> list[int]:
    """The source rows in each round."""
    sizes = [first]
    while sizes[-1] < rows:
        grown = sizes[-1] * GROWTH
        sizes.append(rows if grown > rows / 2 else grown)
    return sizes


def round_cost(indexed: int, scored: int, width: int, dimensions: int) -> float:
    """Of embedding and indexing so many rows of this width, and voting on the `scored` ones."""
    scan = 4e-6 + indexed * (dimensions + 16) * 3e-11
    tree = 8e-6 * 1.5 ** max(dimensions - 3, 0) if dimensions <= TREE_DIMENSIONS else scan
    return indexed * (width * 4e-8 + 1e-7) + scored * min(scan, tree)


def first_round_size(sizes: Sequence[int], cost_at: Callable[[int], float], candidates: int) -> int:
    """The largest index that every candidate can be given before any is dropped.

    Some maps are poor on a sample and best on the whole source, and an index costs far less than its queries.
    """
    budget = min(FIRST_ROUND_BUDGET, candidates * FIRST_ROUND_BUDGET_EACH)
    return max((size for size in sizes if cost_at(size) <= budget), default=sizes[0])


def survivors(
    evidence: Mapping[int, Evidence],
    scores: Mapping[int, float],
    costs: Mapping[int, float],
    held: HeldOutRows,
    finalists: int,
) -> list[int]:
    """Who goes on to a round that has these costs, best first; no one if the race is over."""
    order = sorted(evidence, key=lambda place: -scores[place])
    going = list[int]()
    for place in order:
        noise = STANDARD_ERRORS * loss_gap(evidence[place], evidence[order[0]], held)[1]
        if len(going) < finalists or scores[place] - scores[order[0]] + noise > INDIFFERENCE:
            going.append(place)
    affordable = int(np.searchsorted(np.cumsum([costs[place] for place in going]), ROUND_BUDGET, "right"))
    return going[:affordable] if affordable > finalists else []
