"""Approximate search in faiss's inverted file: only the cells nearest to a query are scanned."""

import importlib.util
from dataclasses import dataclass
from typing import Any

import numpy as np

from dshift.arrays import Array, spans
from dshift.errors import InputError
from dshift.neighbors.blas import BlockedSearch
from dshift.neighbors.keys import ID_BITS, rows_of
from dshift.stored import stored


def faiss_installed() -> bool:
    return importlib.util.find_spec("faiss") is not None


def require_faiss() -> None:
    if not faiss_installed():
        raise InputError("This needs the faiss engine. Install dshift's `faiss` extra, or select with --engine exact.")


def _faiss() -> Any:
    require_faiss()
    import faiss

    faiss.omp_set_num_threads(1)
    return faiss


@stored("inverted-file")
@dataclass(frozen=True)
class InvertedFile:
    centres: Array
    assigned: Array  # each row's cell

    @classmethod
    def prepare(cls, points: Array, seed: int) -> "InvertedFile":
        count = max(1, round(len(points) ** 0.5 / 2))
        means = _faiss().Kmeans(
            points.shape[1], count, niter=6, seed=seed % 2**31, min_points_per_centroid=1, max_points_per_centroid=48
        )
        means.train(points)
        return cls(means.centroids, means.assign(points)[1].astype(np.int32))

    def efforts(self, rows: int, k: int) -> list[int]:
        """Past a quarter of the cells, an exact scan is as fast."""
        return sorted({round(1.4**step) for step in range(30) if 1.4**step <= max(1, len(self.centres) / 4)})

    def engine(self, points: Array, effort: int) -> "CellSearch":
        return CellSearch(self, points, effort)


class CellSearch:
    def __init__(self, cells: InvertedFile, points: Array, effort: int) -> None:
        faiss, width = _faiss(), points.shape[1]
        self.points, self._centres = points, BlockedSearch.build(cells.centres)
        self._index = faiss.IndexIVFFlat(faiss.IndexFlatL2(width), width, len(cells.centres))
        self._index.quantizer.add(cells.centres)
        self._index.is_trained, self.effort = True, effort  # the cells probed
        for start, stop in spans(len(points), 2**16):
            assigned = cells.assigned[start:stop].astype(np.int64)
            self._index.add_core(stop - start, faiss.swig_ptr(points[start:stop]), None, faiss.swig_ptr(assigned))

    def search(self, queries: Array, k: int) -> Array:
        _faiss()  # the thread count is per thread
        self._index.nprobe = self.effort
        # faiss would choose the cells by one method for a small batch and by another for a large one.
        probed = rows_of(np.sort(self._centres.search(queries, self.effort), axis=1))
        order = np.argsort(probed[:, 0], kind="stable")  # so that one query's cells are in cache for the next
        squared, rows = np.empty((len(queries), k), np.float32), np.empty((len(queries), k), np.int64)
        squared[order], rows[order] = self._index.search_preassigned(queries[order], k, probed[order], None)
        keys = squared.view(np.uint32).astype(np.uint64) << ID_BITS | rows.view(np.uint64)
        if (short := (rows < 0).any(axis=1)).any():
            keys[short] = BlockedSearch.build(self.points).search(queries[short], k)
        return keys
