"""The ratio from a classifier of source against target: the best of a few by held-out log loss, cross-fitted."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from dshift.arrays import Array, spans
from dshift.maps.feature_map import Linear, Scale
from dshift.maps.linear import logistic
from dshift.maps.recipe import usable_spread
from dshift.neighbors.index import Index, index_of
from dshift.stored import stored
from dshift.weighting.sampling import Estimate

CLIP_QUANTILE = 0.999
BINS = 20
SUPPORT_ROWS = 10_000


def _expand(basis: str, points: Array) -> Array:
    if basis == "constant":
        return points[:, :0]
    if basis == "quadratic":
        first, second = np.triu_indices(points.shape[1])
        return np.hstack([points, points[:, first] * points[:, second] / 2])
    if basis == "additive":
        return np.hstack(
            [points, points**2 / 2, *(np.exp(-2 * (points - knot) ** 2) * 2 for knot in (-1.5, -0.75, 0, 0.75, 1.5))]
        )
    return points


@stored("logistic-odds")
@dataclass(frozen=True)
class LogisticOdds:
    basis: str
    scores: Linear

    def __call__(self, points: Array) -> Array:
        scores = [self.scores(_expand(self.basis, points[a:b])) for a, b in spans(len(points), 2**13)]
        return np.diff(np.vstack(scores), axis=1)[:, 0]


@stored("neighbor-odds")
@dataclass(frozen=True)
class NeighborOdds:
    points: Array
    domains: Array
    k: int

    @cached_property
    def _index(self) -> Index:
        return index_of(self.points, self.domains, 2)

    def __call__(self, points: Array) -> Array:
        return np.diff(np.log(self._index.vote(points, self.k).counts + 0.5, dtype=np.float64), axis=1)[:, 0]


Odds = LogisticOdds | NeighborOdds


def _fit(method: str, points: Array, domains: Array) -> Odds:
    if method == "k-NN":
        return NeighborOdds(points.astype(np.float32), domains.astype(np.int32), math.ceil(math.sqrt(len(points))))
    return LogisticOdds(
        method, logistic(_expand(method, points), np.eye(2)[domains], 1 + points.shape[1] / 2, steps=200)
    )


@stored("ratio-model")
@dataclass(frozen=True)
class RatioModel:
    scale: Scale
    odds: list[Odds]  # for each half, fitted on the other
    offset: float  # makes the source's weights average one
    edges: Array  # of the bins of the log ratio that total variation is measured on

    def weigh(self, points: Array, halves: Array) -> tuple[Array, Array]:
        """Each row's weight before clipping, and its bin."""
        logs = _cross_fitted(self.odds, _tamed(self.scale, points), halves)
        return np.exp(np.minimum(logs + self.offset, 50)), np.searchsorted(self.edges, logs)


def _tamed(scale: Scale, points: Array) -> Array:
    return np.clip(scale(points), -6, 6)


def _cross_fitted(odds: list[Odds], points: Array, halves: Array) -> Array:
    logs = np.empty(len(points))
    for half, model in enumerate(odds):
        if (halves == half).any():
            logs[halves == half] = model(points[halves == half])
    return logs


def fit_ratio(
    source: Array, target: Array, source_halves: Array, target_halves: Array, seed: int
) -> tuple[RatioModel, Estimate]:
    """Each domain's rows come in its seeded order."""
    both, width = np.vstack([source, target]), source.shape[1]
    scale = Scale(both.mean(axis=0), usable_spread(both.std(axis=0)))
    mixed = np.random.default_rng(seed).permutation(len(both))  # so that ties favour neither domain
    points, domains = _tamed(scale, both)[mixed], (mixed >= len(source)).astype(np.int64)
    halves = np.concatenate([source_halves, target_halves])[mixed]
    widest = {"constant": math.inf, "linear": math.inf, "quadratic": 16, "additive": 40, "k-NN": 6}  # simplest first
    best: tuple[Array, str, list[Odds], Array] | None = None
    for method in (name for name, most in widest.items() if width <= most):
        odds = [_fit(method, points[halves != half], domains[halves != half]) for half in (0, 1)]
        logs = _cross_fitted(odds, points, halves)
        losses = np.logaddexp(0, np.where(domains, -logs, logs))
        if best is None or (best[0] - losses).mean() > (best[0] - losses).std() / math.sqrt(len(losses)):
            best = losses, method, odds, logs
    assert best
    _, method, odds, logs = best
    of_source, of_target = logs[domains == 0], logs[domains == 1]
    top = np.quantile(of_source, CLIP_QUANTILE)
    offset = -top - math.log(np.exp(np.minimum(of_source - top, 0)).mean())
    edges = np.unique(np.quantile(logs, np.arange(1, BINS) / BINS)) if method != "constant" else np.zeros(0)
    cells = [np.bincount(np.searchsorted(edges, side), minlength=len(edges) + 1) for side in (of_source, of_target)]
    outside = max(float(np.mean(of_target > of_source.max())), _far_share(scale(source), scale(target)))
    ceiling = math.exp(top + offset)
    name = method if method == "k-NN" else f"logistic regression ({method})"
    return RatioModel(scale, odds, float(offset), edges), Estimate(name, ceiling, ceiling, outside, *cells)


def _far_share(source: Array, target: Array) -> float:
    """The target rows that are far from the source, by the distances between its own rows."""
    source, cut = source[: 2 * SUPPORT_ROWS], min(len(source) // 2, SUPPORT_ROWS // 4)
    index = index_of(source[cut:], np.zeros(len(source) - cut, np.int32), 1)
    radius = max(1.5 * np.quantile(index.vote(source[:cut], 1).nearest, 0.999), 0.05)
    return float(np.mean(index.vote(target[: SUPPORT_ROWS // 4], 1).nearest > radius))
