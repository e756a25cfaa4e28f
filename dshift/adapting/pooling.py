"""Several maps' class scores as one set of probabilities, and the k-NN vote among held-out rows in that space."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.learners.voting import Voters
from dshift.maps.feature_map import Scale
from dshift.maps.scored import RowsFor, ScoreMap
from dshift.stored import stored

EVENNESS = 0.01  # pulls the weights together: the map that is best in the source is seldom best under a shift
PRIOR_ROWS = 5  # pulls their sum to one


def evidence_of(log_shares: Array, log_prior: Array) -> Array:
    """A map's log shares less the classes' own. They have a floor, so that no one map can veto a class."""
    floor = np.minimum(np.exp(log_prior) / 25, 0.02).astype(log_shares.dtype)
    return np.log(np.exp(np.maximum(log_shares, -60)) + floor) - log_prior.astype(log_shares.dtype)


def pooled(evidence: Sequence[Array] | Array, map_weights: Array, log_prior: Array) -> Array:
    """Log probabilities of shape (rows, classes)."""
    return log_softmax(sum((weight * own for weight, own in zip(map_weights, evidence, strict=True)), log_prior))


def fit_weights(
    evidence: Array, labels: Array, weights: Array, log_prior: Array, evenness: float = EVENNESS
) -> tuple[Array, float]:
    """The maps' weights that make held-out rows likeliest, and that log loss. `evidence` is (maps, rows, classes)."""
    from scipy.optimize import minimize

    maps, rows = len(evidence), np.arange(len(labels))
    weights, prior = (weights / weights.sum()).astype(np.float32), log_prior.astype(np.float32)
    by_class = np.ascontiguousarray(evidence.transpose(0, 2, 1), np.float32)  # sums over classes then run along rows
    flat, of_truth = by_class.reshape(maps, -1), evidence[:, rows, labels] @ weights

    def loss_and_slope(map_weights: Array) -> tuple[float, Array]:
        logs = log_softmax((map_weights.astype(np.float32) @ flat).reshape(len(prior), -1).T + prior)
        slope = flat @ (np.exp(np.maximum(logs.T, -30)) * weights).ravel() - of_truth
        return -float(logs[rows, labels].astype(np.float64) @ weights), slope

    def objective(map_weights: Array) -> tuple[float, Array]:
        loss, slope = loss_and_slope(map_weights)
        uneven, excess, pull = map_weights - map_weights.mean(), map_weights.sum() - 1, PRIOR_ROWS / len(rows)
        penalty = evenness * maps * uneven @ uneven + pull * excess**2
        return loss + penalty, slope + 2 * evenness * maps * uneven + 2 * pull * excess

    start, bounds = np.full(maps, 1 / maps), [(0, None)] * maps
    best = minimize(objective, start, jac=True, bounds=bounds, method="L-BFGS-B", options={"maxiter": 25, "ftol": 1e-6})
    return best.x, loss_and_slope(best.x)[0]


def with_vote(log_shares: Array, voters: Voters | None) -> Array:
    """Probabilities: the pooled scores, averaged with the labels of the held-out rows that were scored most alike.

    The vote corrects what the scores get wrong on rows that they never saw. Alone it would rank rows coarsely.
    """
    shares = np.exp(log_shares)
    if voters is None:
        return shares
    votes, reach = voters.vote_on_shares(shares)
    # Voters that had to be sought far off, as around a rare class, speak of other rows.
    say = (1 - 1 / voters.classes) / 2 * np.exp(-(np.square(np.square(reach.astype(np.float64) / 0.7))))
    return (1 - say[:, None]) * shares + say[:, None] * votes


@stored("committee")
@dataclass(frozen=True)
class Committee:
    maps: tuple[ScoreMap, ...]  # φ̂ first
    weights: Array
    log_prior: Array
    voters: Voters

    def alignments(self, rows_for: RowsFor) -> tuple[Scale, ...]:
        return tuple(own.alignment(rows_for(own.inputs)) for own in self.maps)

    def scores(self, rows_for: RowsFor, alignments: Sequence[Scale] = ()) -> Array:
        """Pooled log probabilities, before the vote."""
        evidence = [
            evidence_of(own.log_shares(rows_for(own.inputs), alignments[i] if alignments else None), self.log_prior)
            for i, own in enumerate(self.maps)
        ]
        return pooled(evidence, self.weights, self.log_prior)

    def shares(self, rows_for: RowsFor, alignments: Sequence[Scale] = ()) -> Array:
        return with_vote(self.scores(rows_for, alignments), self.voters)
