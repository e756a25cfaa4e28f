"""An exact index larger than memory: shards are paged in from scratch files and their neighbours merged."""

import dataclasses
import itertools
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from dshift.arrays import Array, spans
from dshift.neighbors.index import Index, Neighbors, Points, WholeIndex, bytes_per_row, exact_engine
from dshift.neighbors.keys import ID_MASK, rows_of


def build_index(blocks: Iterable[Points], classes: int, memory: int) -> Index:
    """An exact index of the blocks that needs about `memory` bytes at most."""
    shards = _shards(blocks, memory)
    first, more = next(shards)
    if not more:
        return WholeIndex(first, classes)
    index = ShardedIndex(classes)
    index.add(first)
    del first
    for shard, _ in shards:
        index.add(shard)
        del shard  # before the next is gathered
    return index


def _shards(blocks: Iterable[Points], memory: int) -> Iterator[tuple[Points, bool]]:
    """The blocks regrouped to fit, each group with whether another follows."""
    held: list[Points] = []

    def drain() -> Points:
        joined = Points.join(held)
        held.clear()
        return joined

    for block in blocks:
        most = max(1, memory // bytes_per_row(block.coordinates.shape[1]))
        for start, stop in spans(len(block), most):
            if sum(map(len, held)) + stop - start > most:
                yield drain(), True
            held.append(block.take(slice(start, stop)))
    yield drain(), False


class ShardedIndex(Index):
    def __init__(self, classes: int) -> None:
        self.size, self.classes = 0, classes
        self._scratch = tempfile.TemporaryDirectory(prefix="dshift-shards-")
        self._names = itertools.count()
        self._shards: list[tuple[type, dict[str, Any], dict[str, Any]]] = []

    def add(self, points: Points) -> None:
        points = points.in_order()
        engine = exact_engine(np.require(points.coordinates, np.float32, ["C", "W"]))
        rows = dataclasses.replace(points, coordinates=np.empty(0))
        self._shards.append((type(engine), self._page_out(engine), self._page_out(rows)))
        self.size += len(points)

    def _page_out(self, record: object) -> dict[str, Any]:
        fields = dict(vars(record))
        for name, value in fields.items():
            if isinstance(value, np.ndarray) and value.size:
                path = Path(self._scratch.name, str(next(self._names)))
                value.tofile(path)
                fields[name] = (path, value.dtype, value.shape)
        return fields

    @staticmethod
    def _page_in(fields: dict[str, Any]) -> dict[str, Any]:
        """Mapped afresh for each block, so that only the pages in use count as the worker's memory."""
        return {
            name: np.asarray(np.memmap(value[0], value[1], "c", shape=value[2])) if isinstance(value, tuple) else value
            for name, value in fields.items()
        }

    def neighbors(self, queries: Array, k: int) -> Neighbors:
        keys, labels, weights = [], [], []
        for kind, engine, rows in self._shards:
            points = Points(**self._page_in(rows))
            closest = kind(**self._page_in(engine)).search(queries, min(k, len(points)))
            local = rows_of(closest)
            keys.append(closest & ~ID_MASK | points.ranks[local])
            labels.append(points.labels[local])
            if points.weights is not None:
                weights.append(points.weights[local])
        merged = np.hstack(keys)
        best = np.argsort(merged, axis=1)[:, :k]
        # Once sorted, a neighbour's place in the block can stand in for its rank.
        places = np.arange(best.size, dtype=np.uint64).reshape(best.shape)
        return Neighbors(
            np.take_along_axis(merged, best, axis=1) & ~ID_MASK | places,
            np.take_along_axis(np.hstack(labels), best, axis=1).ravel(),
            np.take_along_axis(np.hstack(weights), best, axis=1).ravel() if weights else None,
        )
