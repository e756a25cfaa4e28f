"""The effective sample size: how many independent, equally weighted rows would give a mean that is as precise.

Two things make a sample count for less than its number of rows. Unequal weights do, which Kish's formula measures. So
do rows that come in groups and resemble each other, such as one customer's payments, which the design effect of cluster
sampling measures. Kish's formula assumes that the weights are unrelated to the values. The design effect assumes that
the groups are independent of each other, and here it is never allowed to make a sample seem larger than it is.
"""

import numpy as np

from dshift.arrays import Array


def inverse_design_effect(values: Array, groups: Array | None) -> float:
    """Return the effective sample size of a mean of grouped rows, as a fraction of their number.

    This is one over the design effect of cluster sampling: the variance of the mean if the rows were independent,
    divided by its cluster-robust variance. Other functions take it as `effective_fraction`.

    Args:
        values: The values whose mean is wanted, of shape (rows,).
        groups: The group of each row, or None if the rows are independent.

    Returns:
        A fraction that is capped at 1, and is 1 without groups or rows. If all the values are equal, it is the number
        of groups over the number of rows.

    Example:
        Each group's two rows are copies, so the sample is half as large as it seems.

        >>> inverse_design_effect(np.array([0, 0, 1, 1]), groups=np.array([7, 7, 8, 8]))
        0.5
    """
    if groups is None or not len(values):
        return 1.0
    centred = values - np.mean(values)
    group_codes = np.unique(groups, return_inverse=True)[1]
    if not centred.any():  # nothing shows that a group's rows ever differ, so each group counts as one row
        return float(group_codes.max() + 1) / len(values)
    independent_variance = np.sum(centred**2)
    clustered_variance = np.sum(np.bincount(group_codes, centred) ** 2)
    return float(independent_variance / max(clustered_variance, independent_variance))


def kish_effective_size(weights: Array) -> float:
    """Return Kish's effective sample size of weighted rows: the squared sum of the weights over the sum of squares.

    Args:
        weights: The weight of each row, of shape (rows,).

    Returns:
        The number of rows if the weights are equal, less if they are not, and zero if all are zero.

    Example:
        >>> kish_effective_size(np.array([1.0, 1.0, 4.0]))
        2.0
    """
    if not weights.any():
        return 0.0
    return float(weights.sum() ** 2 / (weights @ weights))


def scaled_to_effective_size(weights: Array) -> Array:
    """Rescale some weights so that they sum to their effective sample size, and a likelihood counts them as it should.

    Example:
        >>> scaled_to_effective_size(np.array([10.0, 10.0])).tolist()
        [1.0, 1.0]
    """
    return weights * kish_effective_size(weights) / weights.sum()
