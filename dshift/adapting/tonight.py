"""A saved classifier meets a later batch: its error on that batch, and sides fitted afresh to it."""

from dataclasses import astuple, replace

import numpy as np

from dshift.adapting.classifier import NO_DOMAIN, UNKNOWN, AdaptingClassifier, TargetDomains, some_rows
from dshift.adapting.fitting import SAMPLE_ROWS, adapt
from dshift.arrays import Array, groups_of
from dshift.maps.alignment import LEAST_ROWS
from dshift.maps.scored import RowsFor
from dshift.selection.target_error import TargetError, mean_error

MOST_ESTIMATED = 10  # of a batch's domains, the largest
ESTIMATE_ROWS = 2000


def domains_in(keys: Array | None, rows: int) -> list[tuple[int, Array]]:
    """The key and the rows of each domain that is large enough to adapt to, largest first; or all rows as one."""
    groups = [] if keys is None else sorted(groups_of(keys), key=lambda own: -len(own))
    large = [
        (int(keys[own[0]]), own) for own in groups if keys is not None and (len(own) >= LEAST_ROWS or len(groups) == 1)
    ]
    return large or [(NO_DOMAIN, np.arange(rows))]


def realigned(model: AdaptingClassifier, rows_for: RowsFor, keys: Array | None, total_rows: int) -> AdaptingClassifier:
    encoded = model.geometry.encoded(rows_for)
    domains = [(key, rows[:SAMPLE_ROWS]) for key, rows in domains_in(keys, len(encoded))]
    sides = tuple(adapt(model, some_rows(rows_for, rows), total_rows).side for _, rows in domains)
    routes = TargetDomains.of([key for key, _ in domains], [encoded[rows] for _, rows in domains], encoded.shape[1])
    if keys is None or NO_DOMAIN in model.domains.keys:
        return replace(model, domains=routes, sides=sides)
    # A known domain with too few rows tonight keeps its side.
    kept = np.flatnonzero(~np.isin(model.domains.keys, routes.keys))
    if NO_DOMAIN in routes.keys:
        return model if np.isin(keys, model.domains.keys).any() else replace(model, domains=routes, sides=sides)
    both = (np.concatenate([own, old[kept]]) for own, old in zip(astuple(routes), astuple(model.domains), strict=True))
    return replace(model, domains=TargetDomains(*both), sides=(*sides, *(model.sides[i] for i in kept)))


def error_tonight(
    model: AdaptingClassifier, rows_for: RowsFor, keys: Array | None, total_rows: int, unchanged: bool
) -> tuple[TargetError, Array, float]:
    """The error to expect, each class's share of the predictions, and the share of rows whose domain has no side.

    A stale side is confident and wrong, so its own confidence is no guide. Its predictions are judged by a side that
    is fitted to this very batch. If the batch is `unchanged`, the target's labels still speak for it.
    """
    encoded = model.geometry.encoded(rows_for)
    places, errors, sizes, guesses = model.domains.places(encoded, keys), [], [], []
    by_side = places if keys is None and len(model.sides) > 1 else keys
    for _, rows in domains_in(by_side, len(encoded))[:MOST_ESTIMATED]:
        shown, side = some_rows(rows_for, rows[:ESTIMATE_ROWS]), model.side_at(places[rows[0]])
        found = model.predict(shown, None if keys is None else keys[rows[:ESTIMATE_ROWS]])
        if unchanged and side.measured:
            error, doubt = side.measured
            excess = 1 - found.confidence.mean() - doubt
        else:
            fresh = adapt(model, shown, total_rows)
            error = fresh.error
            excess = (fresh.shares.max(axis=1) - fresh.shares[np.arange(len(found.codes)), found.codes]).mean()
        errors.append(error.moved(float(excess)))
        sizes.append(len(rows))
        guesses.append(np.bincount(found.codes, minlength=len(model.prior)) / len(found.codes))
    strangers = float(np.mean(places == UNKNOWN)) if model.sides else 0.0
    return mean_error(errors, sizes), np.average(guesses, axis=0, weights=sizes), strangers
