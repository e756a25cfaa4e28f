"""Choosing an engine, and holding an approximate one to exact answers on a sample of the target."""

import functools
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.neighbors.graph import Graph
from dshift.neighbors.index import TREE_DIMENSIONS, Index, Points, WholeIndex
from dshift.neighbors.inverted_file import InvertedFile, faiss_installed
from dshift.neighbors.keys import rows_of
from dshift.stored import stored

ENGINES = ("auto", "exact", "pynndescent", "faiss")
AUDIT_ROWS = 1000
LEAST_AGREEMENT = 0.995  # in the audit, so that the target as a whole stays above 0.99
LEAST_RECALL = 0.9  # votes can agree by luck where one class abounds


def choose_engine(rows: int, dimensions: int, queries: int) -> str:
    """An approximate engine pays only where enough queries share the cost of its building and its audit."""
    if dimensions <= TREE_DIMENSIONS or rows < 100_000 or queries < 10_000:
        return "exact"
    if faiss_installed():
        return "faiss"
    return "pynndescent" if dimensions >= 64 and rows >= 500_000 and queries >= 150_000 else "exact"


@stored("approximation")
@dataclass(frozen=True)
class Approximation:
    """All that fixes an approximate engine's answers."""

    structure: Graph | InvertedFile
    effort: int

    def index(self, points: Points, classes: int) -> Index:
        return WholeIndex(points, classes, functools.partial(self.structure.engine, effort=self.effort))


@stored("audit")
@dataclass(frozen=True)
class Audit:
    engine: str  # "exact" if the one tried fell short
    tried: str
    agreement: float  # with exact votes, of the engine tried, at its last setting
    recall: float
    effort: int
    rows: int


def prepare(
    engine: str, points: Points, classes: int, k: int, target: Array, seed: int
) -> tuple[Approximation | None, Audit]:
    """Build an engine, and tighten it until it agrees with exact search on target rows that it was not shown."""
    points, k = points.in_order(), min(k, len(points))
    coordinates, target = np.ascontiguousarray(points.coordinates, np.float32), np.ascontiguousarray(target, np.float32)
    exact = WholeIndex(points, classes)
    audited = target[: min(AUDIT_ROWS, (len(target) + 1) // 2)]
    truth = exact.neighbors(audited, k)
    structure: Graph | InvertedFile
    if engine == "faiss":
        structure = InvertedFile.prepare(coordinates, seed)
    else:
        faced = rows_of(np.sort(exact.neighbors(target[len(audited) :][: 2 * AUDIT_ROWS], k).keys, axis=1))
        structure = Graph.prepare(coordinates, faced, seed)
    search = structure.engine(coordinates, 1)
    for effort in structure.efforts(len(points), k):
        search.effort = effort
        approximate = truth._replace(keys=search.search(audited, k))
        agreement = float(np.mean(approximate.votes(classes).winner == truth.votes(classes).winner))
        both = np.sort(np.hstack([rows_of(approximate.keys), rows_of(truth.keys)]), axis=1)
        recall = float(np.sum(both[:, 1:] == both[:, :-1]) / truth.keys.size)
        if agreement >= LEAST_AGREEMENT and recall >= LEAST_RECALL:
            return Approximation(structure, effort), Audit(engine, engine, agreement, recall, effort, len(audited))
    return None, Audit("exact", engine, agreement, recall, effort, len(audited))
