"""What a target's own rows say without labels: its class shares, its clusters and its neighbourhoods."""

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.maps.feature_map import Linear
from dshift.maps.linear import class_moments, discriminant, surest, within_class
from dshift.neighbors.index import exact_engine
from dshift.neighbors.keys import rows_of

NEIGHBORS = 10
SELF_TRAINING_ROUNDS = 6
SHRINKAGE = 0.1


def holding_factors(proba: Array, prior: Array) -> Array:
    """What to multiply each class's probability by, so that the mean prediction is the source's class shares."""
    factors = np.ones(len(prior))
    for _ in range(30):
        mass = factors * (proba.T @ (1 / (proba @ factors)))
        factors = factors * prior * (len(proba) + 10) / (mass + 10 * prior)
    return factors


def self_trained(
    places: Array, log_proba: Array, labeled: tuple[Array, Array] | None = None, shares: Array | None = None
) -> Linear:
    """Class scores that follow the target's clusters, grown from the rows that `log_proba` is surest of.

    Each round is held to the class `shares`, if they are given, so that no class swallows its neighbour's cluster.
    """
    classes, current = log_proba.shape[1], log_proba
    one_hot, prior = np.eye(classes), np.exp(log_proba).mean(axis=0) + 1e-4
    known: tuple[Array | int, ...] = (0, 0, 0)
    if labeled is not None:  # together they weigh a fifth of the target
        known = class_moments(labeled[0], one_hot[labeled[1]] * max(1, 0.2 * len(places) / len(labeled[1])))
    for step in range(1, SELF_TRAINING_ROUNDS + 1):
        rows, guesses = surest(current, step / SELF_TRAINING_ROUNDS)
        mass, sums, second = (a + b for a, b in zip(class_moments(places[rows], one_hot[guesses]), known, strict=True))
        scores = discriminant(sums / (mass + 1)[:, None], within_class(mass, sums, second, SHRINKAGE), prior)
        scores.offset[mass == 0] -= 50
        current = log_softmax(scores(places) + log_proba / 2)
        if shares is not None:
            current = log_softmax(current + np.log(holding_factors(np.exp(current) + 1e-30, shares)))
    return scores


class Neighborhoods:
    """The nearest rows of a target's sample, for any row of that target."""

    def __init__(self, places: Array) -> None:
        self._engine, self._k = exact_engine(np.ascontiguousarray(places, np.float32)), min(NEIGHBORS, len(places))

    def of(self, places: Array) -> Array:
        return rows_of(np.sort(self._engine.search(np.ascontiguousarray(places, np.float32), self._k), axis=1))


def neighborhood_mean(values: Array, neighbors: Array) -> Array:
    return (
        sum((values[column] for column in neighbors.T[1:]), values[neighbors[:, 0]].astype(np.float64))
        / neighbors.shape[1]
    )
