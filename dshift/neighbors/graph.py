"""Approximate search on pynndescent's neighbour graph.

pynndescent builds the graph; the walk is done here. Its own query starts from random rows, so an
answer would depend on its batch, and it cannot be stored without pickle. This walk starts from the
exact nearest of a set of landmarks, which reach every cluster and the side that faces the target.
"""

import heapq
import threading
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.kernels import cached_by_dshift, kernel
from dshift.neighbors.index import exact_engine
from dshift.neighbors.keys import ID_MASK, keep_smallest, rows_of, score_rows
from dshift.stored import stored

DEGREE = 24
_building = threading.Lock()  # numba's default threading layer aborts on concurrent builds


@stored("graph")
@dataclass(frozen=True)
class Graph:
    starts: Array  # row i's edges are edges[starts[i]:starts[i + 1]]
    edges: Array
    landmarks: Array

    @classmethod
    def prepare(cls, points: Array, exact_neighbors: Array, seed: int) -> "Graph":
        """`exact_neighbors` are the true neighbours of a sample of the target, nearest first."""
        from scipy.sparse import coo_array

        rng = np.random.default_rng(seed)
        _, first, group = np.unique(
            points.view(f"V{points.strides[0]}").ravel(), return_index=True, return_inverse=True
        )
        first = np.sort(first)
        # Copies of a row would fill its list and cut the graph, so they hang from it in a chain.
        by_group = np.argsort(group, kind="stable")
        same = group[by_group[1:]] == group[by_group[:-1]]
        pairs = [np.array([by_group[:-1][same], by_group[1:][same]]), first[_descend(points[first], seed)]]
        # Rows that are neighbours of one target row need not be neighbours of each other.
        pairs += [np.array([exact_neighbors[:, :-step].ravel(), exact_neighbors[:, step:].ravel()]) for step in (1, 7)]
        ends = np.hstack([*pairs, *(pair[::-1] for pair in pairs)])
        links = coo_array((np.ones(ends.shape[1], bool), ends), shape=(len(points),) * 2).tocsr()
        spread = rng.choice(first, min(len(first), max(256, len(points) // 100)), replace=False)
        landmarks = np.union1d(spread, exact_neighbors[:, :2])
        return cls(links.indptr.astype(np.int64), links.indices.astype(np.int32), landmarks)

    def efforts(self, rows: int, k: int) -> list[int]:
        return [min(rows, max(k, 32) * factor) for factor in (1, 2, 4, 8, 16)]

    def engine(self, points: Array, effort: int) -> "GraphSearch":
        return GraphSearch(self, points, effort)


def _descend(points: Array, seed: int) -> Array:
    """Pairs of near rows."""
    if len(points) <= 4 * DEGREE:
        return np.array(np.triu_indices(len(points), 1))
    with _building:
        with cached_by_dshift():
            from pynndescent import NNDescent  # late: importing it compiles for many seconds

        built = NNDescent(points - points.mean(axis=0), n_neighbors=DEGREE, random_state=seed, n_jobs=1)
        neighbors, distances = built.neighbor_graph
    rows, places = np.nonzero((neighbors >= 0) & np.isfinite(distances))  # it marks a missing neighbour so
    return np.array([rows, neighbors[rows, places]])


class GraphSearch:
    def __init__(self, graph: Graph, points: Array, effort: int) -> None:
        self.graph, self.points, self.effort = graph, points, effort  # the width of the beam
        self._landmarks = exact_engine(points[graph.landmarks])

    def search(self, queries: Array, k: int) -> Array:
        graph = self.graph
        entries = graph.landmarks[rows_of(self._landmarks.search(queries, min(32, len(graph.landmarks))))]
        keys, short = _walk(self.points, graph.starts, graph.edges, entries, queries, k, max(k, self.effort))
        if short.any():  # islands of fewer than k rows
            keys[short] = exact_engine(self.points).search(queries[short], k)
        return keys


@kernel
def _walk(
    points: Array, starts: Array, edges: Array, entries: Array, queries: Array, k: int, beam: int
) -> tuple[Array, Array]:
    nearest, short = np.zeros((len(queries), k), np.uint64), np.zeros(len(queries), np.bool_)
    visited = np.full(len(points), -1, np.int32)
    fresh = np.empty(max(entries.shape[1], np.max(starts[1:] - starts[:-1])), np.int64)
    scored, closest = np.empty(len(fresh), np.uint64), np.empty(2 * beam + len(fresh), np.uint64)
    for query in range(len(queries)):
        count, bound, frontier = 0, ~np.uint64(0), [np.uint64(0)][:0]
        waiting = entries.shape[1]
        fresh[:waiting] = entries[query]
        visited[fresh[:waiting]] = query
        while True:
            score_rows(points, queries[query], fresh, waiting, scored, np.int64(0))
            for key in scored[:waiting]:
                if key < bound:
                    heapq.heappush(frontier, key)
                    closest[count] = key
                    count += 1
            if count > beam + beam // 4:
                keep_smallest(closest, count, beam)
                count, bound = beam, closest[beam - 1]
            if not frontier or frontier[0] > bound:
                break
            row, waiting = np.int64(heapq.heappop(frontier) & ID_MASK), 0
            for other in edges[starts[row] : starts[row + 1]]:
                if visited[other] != query:
                    visited[other], fresh[waiting] = query, other
                    waiting += 1
        short[query] = count < k
        if count >= k:
            keep_smallest(closest, count, k)
            nearest[query] = closest[:k]
    return nearest, short
