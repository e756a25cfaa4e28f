"""Decomposing a change in a classifier's error into covariate shift, concept drift and unsupported rows.

The target's rows are either within the source's support or outside it. For those within, importance weighting by the
density ratio says what the source's error would be on such rows. Its distance from the source's own error is due to
covariate shift. What remains of their error is concept drift: the same rows now have other labels. The rows outside
have no counterpart, so all of their excess error is a part of its own.

The weighted error is estimated doubly robustly (augmented inverse probability weighting): a model of the mistakes
gives a first answer, and its weighted residuals correct that. So it is right if either the ratio or that model is. The
intervals are normal, from the influence function, and are robust to groups of rows.
"""

from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.methods.confidence_intervals import NORMAL_QUANTILE, Estimate


class Mistakes(NamedTuple):
    """A classifier's mistakes on some rows.

    Attributes:
        is_wrong: Whether each row is predicted wrongly.
        weights: How many rows each stands for.
        groups: A number from zero, which rows that belong together share.
    """

    is_wrong: Array
    weights: Array
    groups: Array

    def mean(self, values: Array) -> float:
        """Return the weighted mean of a value for each row."""
        return float(np.average(values, weights=self.weights))

    def variance_of_mean(self, values: Array) -> float:
        """Return the cluster-robust variance of that mean."""
        influence = self.weights * (values - self.mean(values)) / self.weights.sum()
        return float(np.sum(np.bincount(self.groups, influence) ** 2))

    def estimate(self, values: Array, other_mean: float = 0.0, other_variance: float = 0.0) -> Estimate:
        """Return that mean with its normal interval, after adding any independent estimate."""
        value = self.mean(values) + other_mean
        margin = NORMAL_QUANTILE * float(np.sqrt(self.variance_of_mean(values) + other_variance))
        return Estimate(value, value - margin, value + margin)


class Decomposition(NamedTuple):
    """A change in error, and the three parts that add up to it. Each is a share of the target's rows."""

    total: Estimate
    covariate_shift: Estimate
    concept_shift: Estimate
    unsupported: Estimate


def decompose_error_change(
    source: Mistakes, target: Mistakes, ratios: Array, is_supported: Array, expected: tuple[Array, Array]
) -> Decomposition:
    """Split the change in error from the source to the target into its causes.

    Args:
        source: The mistakes on held-out source rows.
        target: The mistakes on the target's rows.
        ratios: For each source row, the density of the supported target over the source's, up to a constant.
        is_supported: Whether each target row lies within the source's support.
        expected: The chance of a mistake on each source row and on each target row, by a model of the source's
            mistakes that has not seen that row.

    Example:
        The second half of the source is always wrong, and is three times as common as the first in the target.

        >>> source = Mistakes(np.arange(100) >= 50, np.ones(100), np.arange(100))
        >>> target = Mistakes(np.arange(100) >= 25, np.ones(100), np.arange(100))
        >>> ratios, expected = np.repeat([1.0, 3.0], 50), (np.zeros(100), np.zeros(100))
        >>> parts = decompose_error_change(source, target, ratios, np.ones(100, bool), expected)
        >>> [round(abs(part.value), 2) for part in parts]
        [0.25, 0.25, 0.0, 0.0]
    """
    expected_in_source, expected_in_target = expected
    source_losses = source.is_wrong.astype(float)
    target_losses = target.is_wrong.astype(float)
    baseline = source.mean(source_losses)
    supported_share = target.mean(is_supported)

    # The self-normalised correction, as a value for each source row whose mean and variance are the correction's own.
    ratios = ratios / source.mean(ratios)
    residuals = source_losses - expected_in_source
    correction = source.mean(ratios * residuals)
    corrections = correction + ratios * (residuals - correction)
    baseline_noise = source_losses - baseline

    def estimate(of_target: Array, of_source: Array) -> Estimate:
        return target.estimate(of_target, source.mean(of_source), source.variance_of_mean(of_source))

    return Decomposition(
        total=estimate(target_losses - baseline, -baseline_noise),
        covariate_shift=estimate(
            is_supported * (expected_in_target - baseline), supported_share * (corrections - baseline_noise)
        ),
        concept_shift=estimate(is_supported * (target_losses - expected_in_target), -supported_share * corrections),
        unsupported=estimate(~is_supported * (target_losses - baseline), -(1 - supported_share) * baseline_noise),
    )
