"""From a cell's counts to a short vector: normalised by library size, logged, variable genes, principal axes.

It is all fitted on source rows, and every matrix stays sparse.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.stored import stored

COUNTS, LOGGED, SCALED = "counts", "logged", "scaled"
MOST_GENES, MOST_MARKERS, MOST_AXES = 3000, 2400, 100
LEAST_AGREEMENT = 0.15  # a cosine
LIBRARY_SIZE = 1000  # over the variable genes alone
LEVELLING = 0.35  # each gene is divided by this power of its deviation. At 1, rare genes' noise drowns the markers
DISPERSION_BINS = 20
LARGEST_LOG = 21  # log2 of counts per million stays below this


def kind_of(cells: Array) -> str:
    """What a matrix holds, going by some of its cells that are not zero."""
    cells = cells[np.isfinite(cells) & (cells != 0)]
    if len(cells) and np.mean(cells < 0) > 0.05:
        return SCALED
    return COUNTS if np.all(cells == np.rint(cells)) or cells.max() > LARGEST_LOG else LOGGED


def prepared(rows: Any, kind: str) -> Any:
    """A CSR matrix with counts normalised and logged, and other kinds as they are. A blank cell is a zero."""
    rows = rows.astype(np.float32)
    np.nan_to_num(rows.data, copy=False, posinf=0, neginf=0)
    if kind == COUNTS:
        np.maximum(rows.data, 0, out=rows.data)
        sizes = np.maximum(rows @ np.ones(rows.shape[1], np.float32), 1e-9)
        rows.data = np.log1p(rows.data * np.repeat(LIBRARY_SIZE / sizes, np.diff(rows.indptr)))
    return rows


def _moments(rows: Any) -> tuple[Array, Array]:
    mean, square = (np.bincount(rows.indices, own, rows.shape[1]) / rows.shape[0] for own in (rows.data, rows.data**2))
    return mean, np.maximum(square - mean**2, 0)


def _class_means(rows: Any, labels: Array, classes: int) -> tuple[Any, Array]:
    """As a sparse matrix, with each class's count of rows."""
    from scipy import sparse

    sizes = np.bincount(labels, minlength=classes)
    shares = (1 / sizes[labels]).astype(np.float32)
    return sparse.csr_array((shares, (labels, np.arange(len(labels)))), (classes, len(labels))) @ rows, sizes


def variable_genes(rows: Any, labels: Array, kind: str) -> Array:
    """In order, the places of the genes that surely differ between the classes, and of those that vary most among
    genes of a like mean. The second kind may mark a class that the source lacks."""
    from scipy.stats import chi2

    rows = prepared(rows, kind)
    mean, variance = _moments(rows)
    varied = np.flatnonzero(variance > 1e-12)
    if len(varied) <= MOST_GENES:
        return varied
    excess = variance[varied]
    if kind != SCALED:
        excess = np.log(excess / np.maximum(mean[varied], 1e-12))
        for alike in np.array_split(np.argsort(mean[varied], kind="stable"), DISPERSION_BINS):
            excess[alike] -= np.median(excess[alike])
        seen = np.bincount(rows.indices, minlength=rows.shape[1])[varied]
        excess *= np.sqrt(seen)  # so that a few stray counts cannot outrank a marker

    means, sizes = _class_means(rows, labels, labels.max() + 1)
    between = (means.power(2).T @ sizes - len(labels) * mean**2)[varied] / variance[varied]
    markers = np.argsort(-between, kind="stable")[:MOST_MARKERS]
    excess[markers[between[markers] > chi2.isf(1 / len(varied), np.count_nonzero(sizes) - 1)]] = np.inf
    return np.sort(varied[np.argsort(-excess, kind="stable")[:MOST_GENES]])


def _class_axes(rows: Any, labels: Array, axes: Array) -> Array:
    """Further axes, along which classes differ and the principal ones do not reach, as close subtypes do.

    A class counts only if two halves of its rows agree on its direction. Otherwise that is their own noise, and they
    would look easier to classify than new rows are.
    """
    halves = []
    for half in (slice(0, None, 2), slice(1, None, 2)):
        means = _class_means(rows[half], labels[half], labels.max() + 1)[0].toarray()
        halves.append(_unit(means - means @ axes @ axes.T))
    sure = np.einsum("ij,ij->i", *halves) > LEAST_AGREEMENT
    _, lengths, directions = np.linalg.svd((halves[0] + halves[1])[sure], full_matrices=False)
    return directions[lengths > 0.1][: min(MOST_AXES, len(axes) - axes.shape[1])].T


def _unit(rows: Array) -> Array:
    return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-30)


@stored("gene-axes")
@dataclass(frozen=True)
class GeneAxes:
    genes: tuple[str, ...]
    kind: str  # of the source's values
    axes: Array  # (genes, axes), with each gene's weight included

    @classmethod
    def fit(cls, rows: Any, labels: Array, genes: list[str], kind: str, seed: int) -> "GeneAxes":
        """`rows` is a sample of the source in these genes."""
        from sklearn.preprocessing import normalize
        from sklearn.utils.extmath import randomized_svd

        rows = prepared(rows, kind)
        deviation = np.sqrt(_moments(rows)[1])
        weights = ((deviation + np.median(deviation) / 2) ** -LEVELLING).astype(np.float32)
        rows.data *= weights[rows.indices]
        count = max(1, min(MOST_AXES, len(genes), max(10, rows.shape[0] // 3), rows.shape[0]))
        # The axes are not centred, so that a shallow cell differs from a deep one of its type in length alone.
        rows = normalize(rows)
        axes = randomized_svd(rows, count, n_iter=7, random_state=seed)[2].T
        axes = np.hstack([axes, _class_axes(rows, labels, axes)])
        return cls(tuple(genes), kind, np.ascontiguousarray(weights[:, None] * axes, np.float32))

    def __call__(self, rows: Any, kind: str, present: Array) -> Array:
        """Vectors of length one, for a CSR matrix of the genes at the places `present`."""
        if (self.kind, kind) == (COUNTS, LOGGED):  # the query may have been normalised to any library size
            rows, kind = rows.astype(np.float32).expm1(), COUNTS
        return _unit((prepared(rows, kind) @ self.axes[present]).astype(np.float64))
