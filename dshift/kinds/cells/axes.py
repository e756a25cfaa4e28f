"""From a cell's genes to a short vector, along axes that are fitted on the source."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.io.columns import gene_names
from dshift.io.columns.derivation import Derivation, Deriver
from dshift.io.table import Table
from dshift.kinds.cells import expression
from dshift.kinds.cells.counts import COUNTS, LOGGED, SCALED, are_logged, class_means, gene_moments, prepared
from dshift.stored import stored

GENES = "(genes)"  # the name of the feature that they become
MOST_AXES = 100
LEAST_AGREEMENT = 0.15  # a cosine
LEVELLING = 0.35  # each gene is divided by this power of its deviation. At 1, rare genes' noise drowns the markers


def _class_axes(rows: Any, labels: Array, axes: Array) -> Array:
    """Further axes, along which classes differ and the principal ones do not reach, as close subtypes do.

    A class counts only if two halves of its rows agree on its direction. Otherwise that is their own noise, and they
    would look easier to classify than new rows are.
    """
    halves = []
    for half in (slice(0, None, 2), slice(1, None, 2)):
        means = class_means(rows[half], labels[half], labels.max() + 1)[0].toarray()
        halves.append(_unit(means - means @ axes @ axes.T))
    sure = np.einsum("ij,ij->i", *halves) > LEAST_AGREEMENT
    _, lengths, directions = np.linalg.svd((halves[0] + halves[1])[sure], full_matrices=False)
    return directions[lengths > 0.1][: min(MOST_AXES, len(axes) - axes.shape[1])].T


def _unit(rows: Array) -> Array:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


@stored("gene-axes")
@dataclass(frozen=True)
class GeneAxes(Derivation):
    genes: tuple[str, ...]
    kind: str  # of the source's values
    axes: Array  # (genes, axes), with each gene's weight included

    @classmethod
    def fit(cls, rows: Any, labels: Array, genes: list[str], kind: str, seed: int) -> "GeneAxes":
        """`rows` is a sample of the source in these genes."""
        from sklearn.preprocessing import normalize
        from sklearn.utils.extmath import randomized_svd

        rows = prepared(rows, kind)
        deviation = np.sqrt(gene_moments(rows)[1])
        weights = ((deviation + np.median(deviation) / 2) ** -LEVELLING).astype(np.float32)
        rows.data *= weights[rows.indices]
        count = max(1, min(MOST_AXES, len(genes), max(10, rows.shape[0] // 3), rows.shape[0]))
        # The axes are not centred, so that a shallow cell differs from a deep one of its type in length alone.
        rows = normalize(rows)
        axes = randomized_svd(rows, count, n_iter=7, random_state=seed)[2].T
        axes = np.hstack([axes, _class_axes(rows, labels, axes)])
        return cls(tuple(genes), kind, np.ascontiguousarray(weights[:, None] * axes, np.float32))

    def __call__(self, rows: Any, kind: str, present: Array, by_cell: bool) -> Array:
        """Vectors of length one, for a CSR matrix of the genes at the places `present`.

        A table may join samples of counts and of logs, so `by_cell`, each cell's own values say which it holds.
        """
        if kind == SCALED or not by_cell:
            return self._projected(rows, kind, present)
        vectors, logged = np.empty((rows.shape[0], self.axes.shape[1])), are_logged(rows, kind)
        for cells, own_kind in ((np.flatnonzero(logged), LOGGED), (np.flatnonzero(~logged), COUNTS)):
            if len(cells):
                vectors[cells] = self._projected(rows if len(cells) == len(logged) else rows[cells], own_kind, present)
        return vectors

    def _projected(self, rows: Any, kind: str, present: Array) -> Array:
        if (self.kind, kind) == (COUNTS, LOGGED):  # the query may have been normalised to any library size
            rows, kind = rows.astype(np.float32).expm1(), COUNTS
        return _unit((prepared(rows, kind) @ self.axes[present]).astype(np.float64))

    @property
    def title(self) -> str:
        return "genes"

    @property
    def row_cost(self) -> int:
        return len(self.genes) // 10

    def require(self, table: Table) -> None:
        gene_names.columns_for(self.genes, table)
        expression.refuse_unlike_values(self.kind, "The model's source", table)

    def notices(self, table: Table) -> list[str]:
        return gene_names.notices_of(self.genes, table)

    def deriver(self, table: Table, span: tuple[int, int], size: int) -> Deriver:
        batches = self._batches(table, span, size)
        return lambda _, rows: next(batches)[rows]

    def _batches(self, table: Table, span: tuple[int, int], size: int) -> Iterator[Array]:
        columns, kind = gene_names.matched(self.genes, table), expression.values_of(table)
        present, step = np.flatnonzero([column is not None for column in columns]), min(size, expression.GENE_ROWS)
        batches = expression.gene_batches(table, span, step, list(filter(None, columns)))
        by_cell = kind == LOGGED or expression.has_whole_counts(table)  # corrected counts have fractions too
        pieces = (self(rows, kind, present, by_cell) for rows in batches)
        while some := list(itertools.islice(pieces, size // step)):
            yield np.concatenate(some)
