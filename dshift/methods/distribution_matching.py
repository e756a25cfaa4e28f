"""Estimating a class prior by distribution matching on the columns' histograms, as HDx does.

Under label shift, each column's histogram is a mixture of its histograms in the source's classes. Non-negative least
squares finds the mixture that is nearest to a batch's (González-Castro, Alaiz-Rodríguez and Alegre, 2013). It needs no
classifier, so a faulty column cannot mislead it about the others.
"""

import numpy as np
from scipy.optimize import nnls

from dshift.arrays import Array, indices_by_key
from dshift.methods.discretisation import Bins, one_hot_bins

BINS = 8


def resample_to_match(source: Array, labels: Array, batch: Array, code_counts: Array) -> Array:
    """Return the indices of a systematic resample of the source, at the class prior that best explains a batch.

    Args:
        source: Source rows in a random order, of shape (rows, columns).
        labels: Their classes.
        batch: Other rows, in the same columns.
        code_counts: How many codes each column can hold, or zero if it is numeric.

    Example:
        >>> labels = np.arange(1000) % 2
        >>> rows = resample_to_match(labels[:, None] * 1.0, labels, np.array([[0.0], [1], [1], [1]]), np.zeros(1, int))
        >>> round(float(labels[rows].mean()), 2)
        0.75
    """
    bins = [Bins.fit(column, codes, BINS) for column, codes in zip(source.T, code_counts, strict=True)]
    indicators = one_hot_bins(source, bins).reshape(len(source), -1)
    classes = indices_by_key(labels)
    histograms = np.column_stack([indicators[rows].mean(axis=0) for rows in classes])
    prior, _ = nnls(histograms, one_hot_bins(batch, bins).mean(axis=0).ravel(), maxiter=50 * len(classes))
    if not prior.any():  # the batch has nothing in common with any class
        return np.arange(len(source))

    weights = np.concatenate(
        [np.full(len(rows), share / len(rows)) for rows, share in zip(classes, prior, strict=True)]
    )
    levels = (np.arange(len(source)) + 0.5) / len(source)
    return np.concatenate(classes)[np.searchsorted(np.cumsum(weights) / weights.sum(), levels)]
