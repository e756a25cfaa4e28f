"""A cell's counts, normalised by library size and logged; and which genes vary. Every matrix stays sparse."""

from typing import Any

import numpy as np

from dshift.arrays import Array

COUNTS, LOGGED, SCALED = "counts", "logged", "scaled"
MOST_GENES, MOST_MARKERS = 3000, 2400
LIBRARY_SIZE = 1000  # over the variable genes alone
DISPERSION_BINS = 20
LARGEST_LOG = 21  # log2 of counts per million stays below this


def kind_of(cells: Array) -> str:
    """What a matrix holds, going by some of its cells that are not zero."""
    cells = cells[np.isfinite(cells) & (cells != 0)]
    if len(cells) and np.mean(cells < 0) > 0.05:
        return SCALED
    return COUNTS if np.all(cells == np.rint(cells)) or cells.max() > LARGEST_LOG else LOGGED


def are_logged(rows: Any, usual: str) -> Array:
    """For each row of a CSR matrix. One with too few values to tell is of the table's `usual` kind."""
    owners, values = np.repeat(np.arange(rows.shape[0]), np.diff(rows.indptr)), np.nan_to_num(rows.data, posinf=0)
    filled, fractions, large = (
        np.bincount(owners, flags, rows.shape[0])
        for flags in (values != 0, values != np.rint(values), values > LARGEST_LOG)
    )
    if usual == LOGGED:
        return (filled < 5) | ((fractions > 0) & (large == 0))
    return (filled >= 5) & (fractions > filled / 2) & (large == 0)


def prepared(rows: Any, kind: str) -> Any:
    """A CSR matrix with counts normalised and logged, and other kinds as they are. A blank cell is a zero."""
    rows = rows.astype(np.float32)
    np.nan_to_num(rows.data, copy=False, posinf=0, neginf=0)
    if kind == COUNTS:
        np.maximum(rows.data, 0, out=rows.data)
        sizes = np.maximum(rows @ np.ones(rows.shape[1], np.float32), 1e-9)
        rows.data = np.log1p(rows.data * np.repeat(LIBRARY_SIZE / sizes, np.diff(rows.indptr)))
    return rows


def gene_moments(rows: Any) -> tuple[Array, Array]:
    mean, square = (
        np.bincount(rows.indices, values, rows.shape[1]) / rows.shape[0] for values in (rows.data, rows.data**2)
    )
    return mean, np.maximum(square - mean**2, 0)


def class_means(rows: Any, labels: Array, classes: int) -> tuple[Any, Array]:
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
    mean, variance = gene_moments(rows)
    varied = np.flatnonzero(variance > 1e-12)
    if len(varied) <= MOST_GENES:
        return varied
    excess = variance[varied]
    if kind != SCALED:
        excess = np.log(excess / np.maximum(mean[varied], 1e-12))
        for alike in np.array_split(np.argsort(mean[varied], kind="stable"), DISPERSION_BINS):
            excess[alike] -= np.median(excess[alike])
        cells_with = np.bincount(rows.indices, minlength=rows.shape[1])[varied]
        excess *= np.sqrt(cells_with)  # so that a few stray counts cannot outrank a marker

    means, sizes = class_means(rows, labels, labels.max() + 1)
    between = (means.power(2).T @ sizes - len(labels) * mean**2)[varied] / variance[varied]
    markers = np.argsort(-between, kind="stable")[:MOST_MARKERS]
    excess[markers[between[markers] > chi2.isf(1 / len(varied), np.count_nonzero(sizes) - 1)]] = np.inf
    return np.sort(varied[np.argsort(-excess, kind="stable")[:MOST_GENES]])
