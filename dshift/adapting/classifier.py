"""The model that `--rule auto` makes: a committee fitted to the source, and a side for each domain of the target."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from dshift.adapting.geometry import Geometry
from dshift.adapting.novelty import doubted
from dshift.adapting.pooling import Committee
from dshift.adapting.reducer import Validation
from dshift.adapting.side import Side
from dshift.adapting.steps import Seen
from dshift.arrays import Array, groups_of, normalised
from dshift.maps.encoders import mean_and_variance
from dshift.maps.feature_map import Domain
from dshift.maps.scored import RowsFor
from dshift.selection.classifier import Prediction
from dshift.stored import stored

NO_DOMAIN = 0  # the key of a target that is one unnamed domain
UNKNOWN = -1  # the place of a domain that has no side


def some_rows(rows_for: RowsFor, rows: Array | slice) -> RowsFor:
    taken = cache(lambda inputs: rows_for(inputs)[rows])
    return lambda inputs: taken(tuple(inputs))


def coordinates_of(shares: Array) -> Array:
    """Where rows lie under φ̂: their log probabilities, with the long tail drawn in."""
    return np.arcsinh(np.log(shares + 1e-12)).astype(np.float32)


@stored("target-domains")
@dataclass(frozen=True)
class TargetDomains:
    """Which of the target's domains a row belongs to."""

    keys: Array
    means: Array  # (domains, encoded columns)
    variances: Array

    @classmethod
    def of(cls, keys: Sequence[int], samples: Sequence[Array], width: int) -> "TargetDomains":
        moments = np.array([mean_and_variance(sample) for sample in samples], np.float32).reshape(len(keys), 2, width)
        return cls(np.array(keys, np.int64), moments[:, 0], moments[:, 1] + np.float32(0.05))

    def places(self, encoded: Array, keys: Array | None) -> Array:
        """By the row's own key. Without one, it is the domain under whose means and variances the row is likeliest."""
        if not len(self.keys):
            return np.full(len(encoded), UNKNOWN)
        if len(self.keys) == 1 and (keys is None or self.keys[0] == NO_DOMAIN):
            return np.zeros(len(encoded), int)
        if keys is not None:
            order = np.argsort(self.keys)
            found = order[np.minimum(np.searchsorted(self.keys, keys, sorter=order), len(order) - 1)]
            return np.where(self.keys[found] == keys, found, UNKNOWN)
        numbers, precisions = np.nan_to_num(encoded).astype(np.float64), 1 / self.variances.astype(np.float64)
        constant = (self.means**2 * precisions - np.log(precisions)).sum(axis=1)
        return (numbers**2 @ precisions.T - 2 * numbers @ (self.means * precisions).T + constant).argmin(axis=1)


@stored("adapting-classifier")
@dataclass(frozen=True)
class AdaptingClassifier:
    committee: Committee
    aligned_committee: Committee | None  # fitted with each of the source's domains aligned, if it has several
    geometry: Geometry
    validation: Validation
    domains: TargetDomains
    sides: tuple[Side, ...] = ()

    @cached_property
    def prior(self) -> Array:
        return np.exp(self.committee.log_prior)

    @property
    def for_aligned_rows(self) -> Committee:
        return self.aligned_committee or self.committee

    def side_at(self, place: int) -> Side:
        return Side.left_alone(len(self.prior)) if place == UNKNOWN else self.sides[place]

    def seen(self, rows_for: RowsFor, side: Side) -> Seen:
        def places() -> Array:
            assert side.axes is not None
            return side.axes(self.geometry.layers(rows_for)).astype(np.float32).astype(np.float64)

        return Seen(
            alone=lambda: self.committee.shares(rows_for),
            aligned=lambda: self.for_aligned_rows.shares(rows_for, side.alignments),
            places=places,
            neighborhoods=lambda: side.neighborhoods,
            cells=self.geometry.classes is not None,
        )

    def predict(self, rows_for: RowsFor, keys: Array | None = None) -> Prediction:
        """`keys` are of the rows' domains, if the table names them."""
        encoded = self.geometry.encoded(rows_for)
        places = self.domains.places(encoded, keys)
        shares, supported = np.empty((len(places), len(self.prior)), np.float32), np.empty(len(places), bool)
        for rows in groups_of(places):
            side = self.side_at(places[rows[0]])
            seen = self.seen(rows_for if len(rows) == len(places) else some_rows(rows_for, rows), side)
            shares[rows] = side(seen)
            if classes := self.geometry.classes:
                neighbors = None if side.novelty.sample is None else seen.neighbors
                familiarity = side.novelty.familiarity(classes.strangeness(side.aligned(encoded[rows])), neighbors)
                familiarity[~classes.known[shares[rows].argmax(axis=1)]] = 1  # the target's labels added that class
                shares[rows], supported[rows] = doubted(shares[rows], familiarity), familiarity >= 0.5
            else:
                supported[rows] = self.geometry.supports(encoded[rows], side.geometry_alignment)
        # Rounding to single precision removes what the size of a batch does to the last bits.
        exact = normalised(shares.astype(np.float64))
        return Prediction(exact.argmax(axis=1), exact, supported)

    def embed(self, rows_for: RowsFor, side: Domain, keys: Array | None = None) -> Array:
        """The rows in the space that source and target share."""
        if self.geometry.classes is None:
            shares = self.committee.shares(rows_for) if side == "source" else self.predict(rows_for, keys).shares
            return coordinates_of(shares)
        # Class scores would put all the sure rows of a class on one point, and hide a new class among the others.
        encoded = self.geometry.encoded(rows_for)
        places = self.domains.places(encoded, keys) if side == "target" else np.full(len(encoded), UNKNOWN)
        for rows in groups_of(places):
            encoded[rows] = self.side_at(places[rows[0]]).aligned(encoded[rows])
        return self.geometry.classes.coordinates(encoded)
