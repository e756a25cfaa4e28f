"""A model's space says which rows lie near enough to the source to be supported, and what `transform` gives."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from dshift.adapting.adapter import Adapter
from dshift.adapting.domain_rows import DomainRows
from dshift.adapting.strategies import Strategy
from dshift.arrays import Array, normalised
from dshift.maps.feature_map import Side
from dshift.stored import stored


class Space(Protocol):
    def suits(self, strategy: Strategy) -> bool: ...

    def fitted(self, adapter: Adapter, sample: DomainRows) -> Adapter:
        """The adapter, with what this space must know of its domain."""

    def predict(self, rows: DomainRows) -> tuple[Array, Array]:
        """The rows' probabilities, and whether each is supported."""

    def coordinates(self, rows: DomainRows, side: Side) -> Array: ...


def _under_best_map(rows: DomainRows, side: Side) -> Array:
    best = rows.committee.maps[0]
    points = best.encoder.for_side(side).numbers(rows.rows_for(best.inputs))
    return rows.adapter.alignments[0](points).astype(np.float32) if rows.adapter.aligns else points


@stored("indexed-space")
@dataclass(frozen=True)
class IndexedSpace(Space):
    """A row is supported if the model's index of the source has a row near it."""

    gives_scores: bool  # as coordinates; or else those of φ̂'s encoder, if the user listed it

    def suits(self, strategy: Strategy) -> bool:
        return True

    def fitted(self, adapter: Adapter, sample: DomainRows) -> Adapter:
        return adapter

    def predict(self, rows: DomainRows) -> tuple[Array, Array]:
        assert rows.index
        return rows.corrected(rows.adapter), rows.index.supports(rows.points)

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
