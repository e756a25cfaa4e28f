"""Which target rows are most worth labelling."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.maps.fits import principal_axes
from dshift.maps.recipe import usable_spread

AXES = 20


@dataclass(frozen=True)
class Pool:
    """A random sample of the target, from which to ask."""

    positions: Array  # in the target table
    places: Array  # rows that one label would speak for lie together here
    worth: Array


def pool_of(positions: Array, rows: Array, shares: Sequence[Array]) -> Pool:
    """`shares` are the votes on these rows of the committee's members and of φ̂'s rivals."""
    guesses = np.mean([np.eye(own.shape[1])[own.argmax(axis=1)] for own in shares], axis=0)
    features = np.arcsinh((rows - np.median(rows, axis=0)) / usable_spread(rows.std(axis=0)))
    features = features @ principal_axes([features], AXES)
    parts = [part / (np.sqrt(part.var(axis=0).sum()) or 1) for part in (features, np.mean(shares, axis=0))]
    return Pool(positions, np.hstack(parts).astype(np.float32), 0.1 + 1 - guesses.max(axis=1))


def most_worth_labelling(pool: Pool, count: int, seed: int) -> Array:
    """A typical row from each of `count` clusters, which crowd where the candidates disagree. Most disputed first."""
    from sklearn.cluster import KMeans

    clusters = min(count, len(np.unique(pool.places, axis=0)))
    fitted = KMeans(clusters, n_init=3 if count <= 100 else 1, random_state=seed).fit(
        pool.places, sample_weight=pool.worth
    )
    gaps = np.linalg.norm(pool.places - fitted.cluster_centers_[fitted.labels_], axis=1)
    by_gap = np.argsort(gaps, kind="stable")
    typical = np.zeros(len(gaps), bool)
    typical[by_gap[np.unique(fitted.labels_[by_gap], return_index=True)[1]]] = True
    return pool.positions[np.lexsort((-pool.worth, ~typical))[:count]]
