"""The one interface to every engine: labelled rows in, votes and distances out."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import numpy as np

from dshift.arrays import Array, spans, take_rows
from dshift.kernels import at, kernel
from dshift.neighbors.blas import BlockedSearch
from dshift.neighbors.kdtree import KDTree, spatial_order
from dshift.neighbors.keys import ID_MASK, distances_of, rows_of
from dshift.stored import stored

TREE_DIMENSIONS = 16  # past this, a scan beats the tree unless the rows are clustered
QUERY_BLOCK = 512


class Engine(Protocol):
    def search(self, queries: Array, k: int) -> Array:
        """The keys of each query's k nearest rows, in any order."""


def exact_engine(points: Array) -> Engine:
    return KDTree.build(points) if points.shape[1] <= TREE_DIMENSIONS else BlockedSearch.build(points)


def bytes_per_row(width: int) -> int:
    """The peak while an exact index is built: three copies of the coordinates, and the bookkeeping."""
    return 12 * width + 48


@stored("points")
@dataclass(frozen=True)
class Points:
    """Source rows in a feature space."""

    coordinates: Array  # float32
    labels: Array  # int32 class codes
    ranks: Array  # uint32 places in the seeded order, which settle ties
    weights: Array | None = None  # float32

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Array | slice) -> "Points":
        weights = None if self.weights is None else self.weights[rows]
        return Points(take_rows(self.coordinates, rows), self.labels[rows], self.ranks[rows], weights)

    def in_order(self) -> "Points":
        if (self.ranks[1:] > self.ranks[:-1]).all():
            return self
        # Sorting rank and position as one integer is several times faster than an argsort.
        return self.take(rows_of(np.sort(self.ranks.astype(np.uint64) << 32 | np.arange(len(self), dtype=np.uint64))))

    @staticmethod
    def join(blocks: Sequence["Points"]) -> "Points":
        if len(blocks) == 1:
            return blocks[0]
        weights = [block.weights for block in blocks if block.weights is not None]
        return Points(
            np.concatenate([block.coordinates for block in blocks]),
            np.concatenate([block.labels for block in blocks]),
            np.concatenate([block.ranks for block in blocks]),
            np.concatenate(weights) if weights else None,
        )


class Votes(NamedTuple):
    counts: Array  # (queries, classes): the neighbours' total weight in each class
    winner: Array  # a tied vote goes to the tied class with the nearest row
    nearest: Array  # distance to the nearest neighbour
    farthest: Array  # and to the k-th

    @property
    def shares(self) -> Array:
        return self.counts / self.counts.sum(axis=1, keepdims=True, dtype=np.float64)


class Neighbors(NamedTuple):
    """Keys of shape (queries, k), whose low bits index the labels and weights."""

    keys: Array
    labels: Array
    weights: Array | None

    def votes(self, classes: int) -> Votes:
        counts, winner, ends = _tally(self.keys, self.labels, self.weights, classes)
        return Votes(counts, winner, *distances_of(ends))


class Index(ABC):
    size: int
    classes: int

    @abstractmethod
    def neighbors(self, queries: Array, k: int) -> Neighbors:
        """The k ≤ size nearest rows to each of a block of queries."""

    def vote(self, queries: Array, k: int) -> Votes:
        return self.ladder(queries, [k])[0]

    def ladder(self, queries: Array, ks: Sequence[int]) -> list[Votes]:
        """The votes for several k, from one search. Neighbours are counted a cache-sized block at a time."""
        rows = len(queries)
        ladder = [
            Votes(
                np.empty((rows, self.classes), np.float32), np.empty(rows, np.int32), *np.empty((2, rows), np.float32)
            )
            for _ in ks
        ]
        for block, neighbors in self._blocks(queries, max(ks)):
            keys = np.sort(neighbors.keys, axis=1) if len(ks) > 1 else neighbors.keys
            for k, votes in zip(ks, ladder, strict=True):
                nearest = neighbors._replace(keys=np.ascontiguousarray(keys[:, :k]))
                for whole, part in zip(votes, nearest.votes(self.classes), strict=True):
                    whole[block] = part
        return ladder

    def _blocks(self, queries: Array, k: int) -> Iterator[tuple[Array, Neighbors]]:
        queries = np.asarray(queries, np.float32)
        local = len(queries) > 16 and queries.shape[1] <= TREE_DIMENSIONS
        order = spatial_order(queries) if local else np.arange(len(queries), dtype=np.uint32)
        for start, stop in spans(len(queries), QUERY_BLOCK):
            rows = order[start:stop]
            yield rows, self.neighbors(np.ascontiguousarray(queries[rows]), min(k, self.size))


class WholeIndex(Index):
    """An index that fits in memory."""

    def __init__(self, points: Points, classes: int, engine: Callable[[Array], Engine] = exact_engine) -> None:
        points = points.in_order()
        self.size, self.classes = len(points), classes
        self.labels, self.weights = points.labels.astype(np.min_scalar_type(classes)), points.weights
        self.engine = engine(np.require(points.coordinates, np.float32, ["C", "W"]))

    def neighbors(self, queries: Array, k: int) -> Neighbors:
        return Neighbors(self.engine.search(queries, k), self.labels, self.weights)


def index_of(coordinates: Array, labels: Array, classes: int, weights: Array | None = None) -> WholeIndex:
    """An exact index of rows that already stand in the order that settles ties."""
    return WholeIndex(Points(coordinates, labels, np.arange(len(labels), dtype=np.uint32), weights), classes)


@kernel
def _tally(keys: Array, labels: Array, weights: Array | None, classes: int) -> tuple[Array, Array, Array]:
    counts, winner = np.empty((len(keys), classes), np.float32), np.empty(len(keys), np.int32)
    ends = np.empty((2, len(keys)), np.uint64)
    # Four sets of counters, so that a run of one class does not wait on a single one.
    partial = np.empty((4, classes), np.float64)
    for query in range(len(keys)):
        partial[:] = 0
        least = most = keys[query, 0]
        for i in range(keys.shape[1]):
            key = keys[at(query), at(i)]
            least, most = min(least, key), max(most, key)
            partial[at(i & 3), at(labels[key & ID_MASK])] += 1.0 if weights is None else weights[key & ID_MASK]
        ends[0, query], ends[1, query] = least, most
        best, tied = 0, False
        for label in range(classes):
            counts[query, label] = partial[0, label] + partial[1, label] + partial[2, label] + partial[3, label]
            if label and counts[query, label] >= counts[query, best]:
                best, tied = label, counts[query, label] == counts[query, best]
        if tied:
            for key in keys[query]:
                label = labels[key & ID_MASK]
                if key <= most and counts[query, label] == counts[query, best]:
                    best, most = label, key
        winner[query] = best
    return counts, winner, ends
