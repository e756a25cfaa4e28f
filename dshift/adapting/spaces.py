"""A model's space says which rows lie near enough to the source to be supported, and what `transform` gives."""

from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np

from dshift.adapting.adapter import Adapter
from dshift.adapting.domain_rows import DomainRows
from dshift.adapting.strategies import Strategy
from dshift.arrays import Array, gaps_to, normalised
from dshift.maps.feature_map import Side
from dshift.stored import stored

LANDMARKS = 64
SLACK = 1.5  # times the distance within which nearly all of the source's own rows lie


class Space(Protocol):
    def suits(self, strategy: Strategy) -> bool: ...

    def coverage(self, encoded: Array) -> float:
        """The share of these rows that lie as near to the source as its own rows do."""
        return 1.0

    def fitted(self, adapter: Adapter, sample: DomainRows) -> Adapter:
        """The adapter, with what this space must know of its domain."""

    def predict(self, rows: DomainRows) -> tuple[Array, Array]:
        """The rows' probabilities, and whether each is supported."""

    def coordinates(self, rows: DomainRows, side: Side) -> Array: ...


def _under_best_map(rows: DomainRows, side: Side) -> Array:
    best = rows.committee.maps[0]
    points = best.encoder.for_side(side).numbers(rows.rows_for(best.inputs))
    return rows.adapter.alignments[0](points).astype(np.float32) if rows.adapter.aligns else points


@stored("landmarks")
@dataclass(frozen=True)
class Landmarks(Space):
    points: Array  # source rows, spread out so that every source row has one near it
    radius: float  # a row with none within this is unsupported
    gives_scores: bool = True  # as coordinates; or else those of φ̂'s encoder, if the user listed it

    @classmethod
    def of(cls, encoded: Array, labels: Array, gives_scores: bool) -> "Landmarks":
        """The classes' means, and then each time the row farthest from all so far."""
        numbers = np.nan_to_num(encoded).astype(np.float64)
        chosen = [numbers[labels == label].mean(axis=0) for label in np.unique(labels)[:LANDMARKS]]
        offered, others = numbers[::2], numbers[1::2] if len(numbers) > 1 else numbers
        gaps = gaps_to(offered, np.array(chosen))
        for _ in range(min(LANDMARKS // 2, len(offered))):
            chosen.append(offered[gaps.argmax()])
            gaps = np.minimum(gaps, gaps_to(offered, chosen[-1][None]))
        least = 0.5 * np.sqrt(numbers.var(axis=0).mean()) if numbers.size else 0.0
        radius = max(SLACK * float(np.quantile(gaps_to(others, np.array(chosen)), 0.99)), float(least))
        return cls(np.array(chosen), radius, gives_scores)

    def suits(self, strategy: Strategy) -> bool:
        return True

    def coverage(self, encoded: Array) -> float:
        return float(np.mean(gaps_to(np.nan_to_num(encoded).astype(np.float64), self.points) <= self.radius / SLACK))

    def fitted(self, adapter: Adapter, sample: DomainRows) -> Adapter:
        return replace(
            adapter, geometry_alignment=sample.geometry.source.alignment(sample.encoded) if adapter.aligns else None
        )

    def predict(self, rows: DomainRows) -> tuple[Array, Array]:
        numbers = rows.moved(rows.adapter).astype(np.float64)
        return rows.corrected(rows.adapter), gaps_to(
            np.where(np.isnan(numbers), 0, numbers), self.points
        ) <= self.radius

    def coordinates(self, rows: DomainRows, side: Side) -> Array:
        if not self.gives_scores:
            return _under_best_map(rows, side)
        return np.arcsinh(np.log(rows.corrected(rows.adapter) + 1e-12)).astype(np.float32)  # the long tail drawn in


@stored("plain-vote")
@dataclass(frozen=True)
class PlainVote(Space):
    """The k-NN vote as the paper defines it, neither calibrated nor adapted. It is what a named rule asks for."""

    radii: tuple[float, ...]  # for each member: a row with no source row within this is unsupported

    def suits(self, strategy: Strategy) -> bool:
        return not any(strategy)

    def fitted(self, adapter: Adapter, sample: DomainRows) -> Adapter:
        return adapter

    def predict(self, rows: DomainRows) -> tuple[Array, Array]:
        proba, support, winners = [], [], []
        for member, weight, radius in zip(rows.committee.maps, rows.committee.weights, self.radii, strict=True):
            head: Any = member.head
            votes = head.vote(member.encoder.numbers(rows.rows_for(member.inputs)))
            proba.append(weight * votes.shares)
            support.append(weight * (votes.nearest <= radius))
            winners.append(votes.winner)
        return _with_ties_settled(np.sum(proba, axis=0), winners[0]), np.sum(support, axis=0) >= 0.5

    def coordinates(self, rows: DomainRows, side: Side) -> Array:
        return _under_best_map(rows, side)


def _with_ties_settled(proba: Array, winners: Array) -> Array:
    """A tie goes φ̂'s way, by just enough to outlast rounding to single precision."""
    rows = np.arange(len(proba))
    proba[rows, winners] += 1e-9
    best = proba.argmax(axis=1)
    proba[rows, best] += 2e-7 * (np.sum(proba > proba[rows, best, None] - 2e-7, axis=1) > 1)
    return normalised(proba)
