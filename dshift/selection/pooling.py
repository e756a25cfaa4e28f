"""Which maps form the committee, and with what weights: pure functions of their answers on the held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.selection.held_out import HeldOutRows

MOST_MEMBERS = 9
LEAST_GAIN, SPECIALIST_GAIN = 0.25, 0.97  # over guessing, as a share of the best map's
EVENNESS = 0.01  # pulls the weights together: the map that is best in the source is seldom best under a shift
PRIOR_ROWS = 5  # pulls their sum to one
# The log loss that a microsecond for each row must save, on a table of LARGE_ROWS or more.
PRICE, LARGE_ROWS = 5e-4, 100_000
LEAST_PRICE = 3e-3  # a cheaper map is kept, since unlike maps are steadier under a shift


@dataclass(frozen=True)
class Applicant:
    row_cost: float  # in seconds
    specialist: bool


def pooled(ratios: Sequence[Array] | Array, weights: Array, log_prior: Array) -> Array:
    """Log probabilities of shape (rows, classes), from each map's log likelihood ratios."""
    return log_softmax(sum((weight * ratio for weight, ratio in zip(weights, ratios, strict=True)), log_prior))


def fit_weights(ratios: Array, held: HeldOutRows, evenness: float = EVENNESS) -> tuple[Array, float]:
    """The maps' weights that make these rows likeliest, and that log loss. `ratios` is (maps, rows, classes)."""
    from scipy.optimize import minimize

    maps, rows, labels = len(ratios), np.arange(len(held)), held.labels
    row_weights = (held.weights / held.weights.sum()).astype(np.float32)
    # Classes first, so that sums over them run along whole rows.
    flat = np.ascontiguousarray(ratios.transpose(0, 2, 1), np.float32).reshape(maps, -1)
    log_prior, of_truth = held.log_prior[:, None], ratios[:, rows, labels] @ row_weights

    def loss_and_slope(weights: Array) -> tuple[float, Array]:
        logs = log_softmax(((weights.astype(np.float32) @ flat).reshape(-1, len(rows)) + log_prior).T)
        slope = flat @ (np.exp(np.maximum(logs.T, -30)) * row_weights).ravel() - of_truth
        return -float(logs[rows, labels].astype(np.float64) @ row_weights), slope

    def objective(weights: Array) -> tuple[float, Array]:
        loss, slope = loss_and_slope(weights)
        uneven, excess, pull = weights - weights.mean(), weights.sum() - 1, PRIOR_ROWS / len(rows)
        penalty = evenness * maps * uneven @ uneven + pull * excess**2
        return loss + penalty, slope + 2 * evenness * maps * uneven + 2 * pull * excess

    start, bounds = np.full(maps, 1 / maps), [(0, None)] * maps
    best = minimize(objective, start, jac=True, bounds=bounds, method="L-BFGS-B", options={"maxiter": 25, "ftol": 1e-6})
    return best.x, loss_and_slope(best.x)[0]


def members_of(
    ratios: Array, held: HeldOutRows, applicants: Sequence[Applicant], most: int, table_rows: int
) -> list[int]:
    """Places in `applicants`, which are ranked with φ̂ first. `ratios` is (maps, held-out rows, classes)."""

    def loss_of(members: Sequence[int]) -> float:
        return fit_weights(ratios[list(members)], held)[1]

    guessing = -np.average(held.log_prior[held.labels], weights=held.weights)
    gains = np.array([guessing - loss_of([place]) for place in range(len(applicants))])
    least = [gains.max() * (SPECIALIST_GAIN if applicant.specialist else LEAST_GAIN) for applicant in applicants]
    members = [0, *(place for place in range(1, len(applicants)) if gains[place] >= least[place])][:most]
    prices = [PRICE * 1e6 * min(1.0, table_rows / LARGE_ROWS) ** 2 * applicant.row_cost for applicant in applicants]
    for dear in sorted(members[1:], key=lambda place: -prices[place]):
        others = [place for place in members if place != dear]
        if prices[dear] >= LEAST_PRICE and loss_of(others) - loss_of(members) < prices[dear]:
            members = others
    return members
