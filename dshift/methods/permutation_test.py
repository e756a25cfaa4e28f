"""A permutation test of whether a model's probabilities say anything about some labels.

The statistic is the sum of the probabilities that the rows' true classes were given, each less its class's mean. If the
labels were shuffled, it would be zero on average. Nothing is really shuffled here: the variance under shuffling is
worked out as if each label were drawn anew from the labels' class prior, and the statistic is given as a z-score. That
assumes independent rows, and enough of them for the normal approximation.
"""

from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.methods.quantification import class_frequencies

SIGNIFICANT_Z = 3.0  # from this z-score up, a model clearly knows something of the labels
EPSILON = 1e-12  # is added to divisors that are zero if every row has the same probabilities


class Skill(NamedTuple):
    """How closely some labels follow a model's probabilities.

    Attributes:
        z: The permutation test's statistic, in standard deviations of what shuffled labels would give.
        slope: The calibration slope, by least squares. It is about 1 if the probabilities are right, and 0 if the
            labels are noise.
        slope_error: The slope's standard error: the greater of that for noise and that for right probabilities.
    """

    z: float
    slope: float
    slope_error: float


def permutation_test_of_skill(proba: Array, labels: Array) -> Skill:
    """Test whether labels depend on the probabilities, by the normal approximation to a permutation test.

    The statistic is the sum over the rows of the true class's probability less that class's mean probability. Its null
    variance takes each label as drawn independently from the labels' class frequencies, so nothing is shuffled.

    Args:
        proba: Predicted probabilities, of shape (rows, classes).
        labels: The true class of each row, of shape (rows,).

    Returns:
        The z-score, and the least-squares slope of the one-hot labels on the centred probabilities.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> chance = rng.random(1000)
        >>> proba = np.column_stack([1 - chance, chance])
        >>> labels = (rng.random(1000) < chance).astype(int)
        >>> [permutation_test_of_skill(proba, each).z > SIGNIFICANT_Z for each in (labels, rng.permutation(labels))]
        [True, False]
    """
    prior = class_frequencies(labels, np.ones(len(labels)), proba.shape[1])
    centred = proba - proba.mean(axis=0)
    statistic = centred[np.arange(len(labels)), labels].sum()
    null_variance = np.sum(centred**2 @ prior - (centred @ prior) ** 2)
    null_deviation = np.sqrt(max(null_variance, 0.0) + EPSILON)  # with one class, rounding can make it negative
    expected = np.sum(centred**2) + EPSILON
    calibrated_variance = np.sum(proba * centred**2) - np.sum(np.sum(proba * centred, axis=1) ** 2)
    deviation = np.sqrt(max(null_deviation**2, calibrated_variance))
    return Skill(float(statistic / null_deviation), float(statistic / expected), float(deviation / expected))
