"""The fitted model: a committee of k-NN votes, each in its own feature space."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.maps.feature_map import FeatureMap
from dshift.neighbors.index import Index, index_of
from dshift.selection.labeled import labeled_shares
from dshift.stored import stored


@stored("member")
@dataclass(frozen=True)
class Member:
    name: str
    map: FeatureMap
    dimensions: int
    k: int
    weight: float
    radius: float
    label_share: float
    labeled: Array  # the labelled target rows in this space
    labeled_labels: Array


class Prediction(NamedTuple):
    codes: Array
    shares: Array
    supported: Array

    @property
    def confidence(self) -> Array:
        return self.shares[np.arange(len(self.codes)), self.codes]


class Classifier:
    def __init__(self, members: Sequence[Member], indexes: Sequence[Index]) -> None:
        self.members, self.indexes = members, indexes
        self._labeled = [
            index_of(member.labeled, member.labeled_labels, index.classes) if len(member.labeled) else None
            for member, index in zip(members, indexes, strict=True)
        ]

    def predict(self, rows_for: Callable[[Sequence[str]], Array]) -> Prediction:
        """`rows_for` gives one batch of rows in the columns that a map reads."""
        shares, support, winners = [], [], []
        for member, index, labeled in zip(self.members, self.indexes, self._labeled, strict=True):
            points = member.map.embed(rows_for(member.map.inputs), "target")
            votes = index.vote(points, member.k)
            own = votes.shares.astype(np.float64)
            if labeled and member.label_share:
                own = (1 - member.label_share) * own + member.label_share * labeled_shares(labeled, points)
            shares.append(member.weight * own)
            support.append(member.weight * (votes.nearest <= member.radius))
            winners.append(votes.winner)
        total = sum(shares[1:], shares[0])
        total[np.arange(len(total)), winners[0]] += 1e-9  # a tie goes φ̂'s way, in the shares too
        total /= total.sum(axis=1, keepdims=True)
        return Prediction(total.argmax(axis=1), total, np.sum(support, axis=0) >= 0.5)
