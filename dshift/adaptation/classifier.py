"""The classifier that `select` saves: an ensemble fitted to the source, and an adapter for each domain of the target.

To predict, each row is routed to its domain, and passes through the ensemble and that domain's adapter. The
classifier's `Space` then says whether the row lies within the source's support, and what `transform` gives.
"""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np

from dshift.adaptation.adapter import Adapter, DomainRows
from dshift.adaptation.ensemble import Ensemble
from dshift.adaptation.pool import MapPool
from dshift.adaptation.refit import Refitter
from dshift.adaptation.source import Geometry, SourceIndex, SourcePerformance, SourceSample
from dshift.adaptation.strategies import STRATEGIES, Strategy
from dshift.adaptation.trials import DomainValidation
from dshift.arrays import Array, indices_by_key, look_up, mean_and_variance, normalise_rows
from dshift.candidates.candidate import RowsFor
from dshift.learners.transforms import Side
from dshift.stored import stored

NO_DOMAIN = 0  # the key of a target that is one unnamed domain
NO_ADAPTER = -1  # in place of an adapter's index, for a row whose domain has none
VARIANCE_FLOOR = np.float32(0.05)  # in routing, so that a column which is constant in one domain does not decide alone


class Space(Protocol):
    """The space in which a classifier compares rows with its source."""

    def suits(self, strategy: Strategy) -> bool:
        """Return whether a strategy of adaptation may be used with this space."""

    def fitted(self, adapter: Adapter, sample: DomainRows) -> Adapter:
        """Return the adapter, with whatever this space must know of its domain."""

    def predict(self, rows: DomainRows) -> tuple[Array, Array]:
        """Return the rows' probabilities, and whether each is supported."""

    def coordinates(self, rows: DomainRows, side: Side) -> Array:
        """Return the rows' coordinates, as `transform` gives them."""


@stored("indexed-space")
@dataclass(frozen=True)
class IndexedSpace(Space):
    """The usual space, in which a row is supported if the model's index of the source has a row near it.

    Attributes:
        gives_scores: Whether a row's coordinates are its class scores. If the user listed φ̂, they are its output.
    """

    gives_scores: bool

    def suits(self, strategy: Strategy) -> bool:
        """Allow every strategy."""
        return True

    def fitted(self, adapter: Adapter, sample: DomainRows) -> Adapter:
        """Return the adapter as it is."""
        return adapter

    def predict(self, rows: DomainRows) -> tuple[Array, Array]:
        """Return the rows' adapted probabilities, and whether the index has a source row near each."""
        assert rows.index
        return rows.final_proba(rows.adapter), rows.index.supports(rows.points)

    def coordinates(self, rows: DomainRows, side: Side) -> Array:
        """Return the rows' log probabilities, with their long tail compressed; or their coordinates under φ̂."""
        if not self.gives_scores:
            return _under_best_map(rows, side)
        return np.arcsinh(np.log(rows.final_proba(rows.adapter) + 1e-12)).astype(np.float32)


@stored("plain-vote")
@dataclass(frozen=True)
class PlainVote(Space):
    """The k-NN vote as the first paper defines it, neither calibrated nor adapted. Its three rules give this.

    Attributes:
        radii: For each member, the distance within which a supported row has a source row.
    """

    radii: tuple[float, ...]

    def suits(self, strategy: Strategy) -> bool:
        """Allow no step of adaptation."""
        return not any(strategy)

    def fitted(self, adapter: Adapter, sample: DomainRows) -> Adapter:
        """Return the adapter as it is."""
        return adapter

    def predict(self, rows: DomainRows) -> tuple[Array, Array]:
        """Return the shares of the members' weighted vote, and whether half of their weight supports each row."""
        proba = []
        support = []
        winners = []
        for member, weight, radius in zip(rows.ensemble.maps, rows.ensemble.weights, self.radii, strict=True):
            head: Any = member.head
            votes = head.vote(member.encoder.numbers(rows.rows_for(member.inputs)))
            proba.append(weight * votes.shares)
            support.append(weight * (votes.nearest <= radius))
            winners.append(votes.winner)
        return _break_ties(np.sum(proba, axis=0), winners[0]), np.sum(support, axis=0) >= 0.5

    def coordinates(self, rows: DomainRows, side: Side) -> Array:
        """Return the rows' coordinates under φ̂."""
        return _under_best_map(rows, side)


def _under_best_map(rows: DomainRows, side: Side) -> Array:
    """Return the rows under φ̂'s encoder, aligned to the source if their adapter aligns."""
    best = rows.ensemble.maps[0]
    points = best.encoder.for_side(side).numbers(rows.rows_for(best.inputs))
    return rows.adapter.alignments[0](points).astype(np.float32) if rows.adapter.aligns else points


def _break_ties(proba: Array, winners: Array) -> Array:
    """Break a tied vote φ̂'s way, by just enough to outlast rounding to single precision."""
    rows = np.arange(len(proba))
    proba[rows, winners] += 1e-9
    best = proba.argmax(axis=1)
    is_close = np.sum(proba > proba[rows, best, None] - 2e-7, axis=1) > 1
    proba[rows, best] += 2e-7 * is_close
    return normalise_rows(proba)


class Prediction(NamedTuple):
    """Each row's predicted class index, its probabilities, and whether it lies within the source's support."""

    codes: Array
    proba: Array
    supported: Array

    @property
    def confidence(self) -> Array:
        """The probability of each row's predicted class."""
        return self.proba[np.arange(len(self.codes)), self.codes]


def subset_of_rows(rows_for: RowsFor, rows: Array | slice) -> RowsFor:
    """Return a reader of some of these rows, which takes each set of features once."""
    taken = cache(lambda inputs: rows_for(inputs)[rows])
    return lambda inputs: taken(tuple(inputs))


@stored("target-domains")
@dataclass(frozen=True)
class TargetDomains:
    """The domains of the target that have adapters, in the adapters' order.

    Attributes:
        keys: A hash of each one's name.
        means: The mean of its encoded columns, of shape (domains, columns).
        variances: Their variances.
    """

    keys: Array
    means: Array
    variances: Array

    @classmethod
    def from_samples(cls, keys: Sequence[int], samples: Sequence[Array], width: int) -> "TargetDomains":
        """Summarise each domain by the moments of a sample of its encoded rows."""
        moments = np.array([mean_and_variance(sample) for sample in samples], np.float32).reshape(len(keys), 2, width)
        return cls(np.array(keys, np.int64), moments[:, 0], moments[:, 1] + VARIANCE_FLOOR)

    def route(self, geometry: Geometry, rows_for: RowsFor, keys: Array | None) -> Array:
        """Return the index of each row's domain, or NO_ADAPTER. Rows with no `keys` go by Gaussian naive Bayes."""
        if not len(self.keys):
            return np.full(len(rows_for(geometry.inputs)), NO_ADAPTER)
        if len(self.keys) == 1 and (keys is None or self.keys[0] == NO_DOMAIN):
            return np.full(len(rows_for(geometry.inputs)), 0)
        if keys is not None:
            return look_up(keys, self.keys, np.arange(len(self.keys)), NO_ADAPTER)
        numbers = np.nan_to_num(geometry.encoded(rows_for)).astype(np.float64)
        precisions = 1 / self.variances.astype(np.float64)
        constants = (self.means**2 * precisions - np.log(precisions)).sum(axis=1)
        deviances = numbers**2 @ precisions.T - 2 * numbers @ (self.means * precisions).T + constants
        return deviances.argmin(axis=1)

    def joined(self, other: "TargetDomains", indices: Array) -> "TargetDomains":
        """Return these domains, followed by those of `other` that have these indices."""
        return TargetDomains(
            keys=np.concatenate([self.keys, other.keys[indices]]),
            means=np.concatenate([self.means, other.means[indices]]),
            variances=np.concatenate([self.variances, other.variances[indices]]),
        )


@stored("shift-classifier", ensemble="committee", aligned_ensemble="aligned_committee", source_performance="baseline")
@dataclass(frozen=True)
class Classifier:
    """A fitted classifier, with all that it needs to adapt to a later batch.

    Attributes:
        ensemble: The ensemble that was fitted to the source.
        aligned_ensemble: The same members, fitted with each of the source's domains aligned, if it has several.
        geometry: The features in which a target's structure is sought.
        space: What decides support and coordinates.
        validation: How each strategy did on the held-out domains.
        source_performance: How the ensemble did on held-out source rows.
        domains: The target's domains.
        strategies: The indices of the strategies that may be taken.
        adapters: One for each of the target's domains.
        refitter: The source rows on which linear classifiers can be refitted, where that is worth it.
        index: The nearest-neighbour index of the source in φ̂'s embedding.
        sample: A sample of the source, to test columns against and to retrain on.
        adapting: The option `adapt`: "auto", "never" or "always".
        calibration: The temperature for rows that have no adapter.
        pool: What updates have added, if any have. It comes last, and changes the probabilities alone.
    """

    ensemble: Ensemble
    aligned_ensemble: Ensemble | None
    geometry: Geometry
    space: Space
    validation: DomainValidation
    source_performance: SourcePerformance
    domains: TargetDomains
    strategies: tuple[int, ...]
    adapters: tuple[Adapter, ...] = ()
    refitter: Refitter | None = None
    index: SourceIndex | None = None
    sample: SourceSample | None = None
    adapting: str = "auto"
    calibration: float = 1.0
    pool: MapPool | None = None

    def predict(self, rows_for: RowsFor, keys: Array | None = None) -> Prediction:
        """Predict some target rows. `keys` are the hashes of their domains, if their table names those."""
        routes = self.domains.route(self.geometry, rows_for, keys)
        proba = np.empty((len(routes), len(self.prior)), np.float32)
        supported = np.empty(len(routes), bool)
        for indices, rows in self._by_domain(rows_for, routes):
            proba[indices], supported[indices] = self.space.predict(rows)
        if self.pool:
            inputs = self.geometry.encoders[0](rows_for(self.geometry.inputs)) if self.pool.maps else None
            proba = self.pool(proba, inputs).astype(np.float32)
        # Rounding to single precision has removed what the size of a batch does to the last bits.
        exact = normalise_rows(proba.astype(np.float64))
        return Prediction(exact.argmax(axis=1), exact, supported)

    def embed(self, rows_for: RowsFor, side: Side, keys: Array | None = None) -> Array:
        """Return the rows' coordinates in the classifier's space. Source rows are never adapted."""
        routes = self.domains.route(self.geometry, rows_for, keys)
        if side == "source":
            routes = np.full_like(routes, NO_ADAPTER)
        return self._map_domains(rows_for, routes, lambda rows: self.space.coordinates(rows, side))

    def neighbors(self, rows_for: RowsFor, k: int, keys: Array | None = None) -> Array:
        """Return the positions in the source of each row's k nearest rows in φ̂'s embedding."""
        assert self.index
        routes = self.domains.route(self.geometry, rows_for, keys)
        return self.index.nearest(self._map_domains(rows_for, routes, lambda rows: rows.points), k)

    @cached_property
    def prior(self) -> Array:
        """The source's class prior."""
        return np.exp(self.ensemble.log_prior)

    @property
    def ensembles(self) -> list[Ensemble]:
        """The ensemble, and then the aligned one if there is one. The last serves aligned rows."""
        return [self.ensemble, self.aligned_ensemble] if self.aligned_ensemble else [self.ensemble]

    @property
    def can_adapt(self) -> bool:
        """Whether its space allows any step of adaptation, which a plain k-NN vote does not."""
        return any(map(self.space.suits, STRATEGIES[1:]))

    def adapter_at(self, route: int) -> Adapter:
        """Return the adapter for a row that has this route."""
        return Adapter.identity(len(self.prior), self.calibration) if route == NO_ADAPTER else self.adapters[route]

    def domain_rows(self, rows_for: RowsFor, adapter: Adapter) -> DomainRows:
        """Return some rows of one domain, ready to pass through this classifier and that adapter."""
        return DomainRows(rows_for, adapter, self.ensemble, self.ensembles[-1], self.geometry, self.index)

    def without_steps(self, steps: Collection[str]) -> "Classifier":
        """Return a copy that takes none of these steps of adaptation."""
        if not steps:
            return self
        excluded = [index for index, strategy in enumerate(STRATEGIES) if not set(steps).isdisjoint(strategy)]
        return replace(
            self,
            validation=self.validation.without(excluded),
            strategies=tuple(index for index in self.strategies if index not in excluded),
            refitter=None if "refitted" in steps else self.refitter,
        )

    def _by_domain(self, rows_for: RowsFor, routes: Array) -> Iterator[tuple[Array, DomainRows]]:
        """Yield the indices and the rows of each domain among them."""
        for indices in indices_by_key(routes):
            own_rows = rows_for if len(indices) == len(routes) else subset_of_rows(rows_for, indices)
            yield indices, self.domain_rows(own_rows, self.adapter_at(routes[indices[0]]))

    def _map_domains(self, rows_for: RowsFor, routes: Array, function: Callable[[DomainRows], Array]) -> Array:
        """Apply a function to each domain's rows, and return its answers in the rows' own order."""
        domains = list(self._by_domain(rows_for, routes))
        answers = np.concatenate([function(rows) for _, rows in domains])
        return answers[np.argsort(np.concatenate([indices for indices, _ in domains]))]
