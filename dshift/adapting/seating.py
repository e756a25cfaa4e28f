"""Which maps sit on the committee: a pure function of their scores on held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.adapting.pooling import fit_weights
from dshift.arrays import Array

MOST_SEATS = 9
LEAST_GAIN = 0.25  # over guessing, as a share of the best map's
SPECIALIST_GAIN = 0.97
# The log loss that a microsecond for each row must save, on a table of LARGE_ROWS or more.
PRICE, LARGE_ROWS = 5e-4, 100_000
LEAST_PRICE = 3e-3  # a cheaper map keeps its seat, since unlike maps are steadier under a shift
LEAST_WEIGHT = 0.02


@dataclass(frozen=True)
class Applicant:
    row_cost: float  # in seconds
    specialist: bool
    barred: bool


def seat(
    evidence: Array,
    labels: Array,
    weights: Array,
    log_prior: Array,
    applicants: Sequence[Applicant],
    most: int | None,
    table_rows: int,
) -> list[int]:
    """Places in `applicants`, φ̂ first. `evidence` is (maps, held-out rows, classes)."""

    def fitted(seats: Sequence[int]) -> tuple[Array, float]:
        return fit_weights(evidence[list(seats)], labels, weights, log_prior)

    guessing = -np.average(log_prior[labels], weights=weights)
    gains = np.array([-np.inf if own.barred else guessing - fitted([i])[1] for i, own in enumerate(applicants)])
    ranked = [int(i) for i in np.argsort(-gains, kind="stable")]
    least = [gains.max() * (SPECIALIST_GAIN if own.specialist else LEAST_GAIN) for own in applicants]
    seats = [i for i in ranked if i == ranked[0] or gains[i] >= least[i]][: most or MOST_SEATS]

    price = PRICE * 1e6 * min(1.0, table_rows / LARGE_ROWS) ** 2
    loss = fitted(seats)[1]
    for dear in sorted(seats[1:], key=lambda i: -applicants[i].row_cost):
        if price * applicants[dear].row_cost < LEAST_PRICE:
            break
        rest = [i for i in seats if i != dear]
        if (without := fitted(rest)[1]) - loss < price * applicants[dear].row_cost:
            seats, loss = rest, without
    return seats
