"""How much of the gap between the domains' means is only a change in the shares of the classes.

An alignment that closes the whole gap pushes a target that is mostly one class across the boundary. So the gap is
taken as a change of shares, which moves the mean along the classes' own means, plus an offset that is as likely in
any direction. The other directions show how large that offset is, and so how far to trust the rest.
"""

import numpy as np

from dshift.arrays import Array
from dshift.maps.linear import covariance, matrix_power

RIDGE = 0.05
PRIOR_SPREAD = 2.0  # over classes², scales a multinomial's covariance: two even shares may move by 0.35
LEAST_RATIO = 0.1


def share_ratios(source: Array, labels: Array, classes: int, target: Array) -> Array:
    """Each class's share of the target over its share of the source: the posterior mean of that model."""
    width, sizes = source.shape[1], np.bincount(labels, minlength=classes)
    free = width - np.count_nonzero(sizes) + 1  # directions along which no change of shares moves the mean
    if free < 2 or len(target) < 2:
        return np.ones(classes)
    pooled = (covariance(source) + covariance(target)) / 2
    whiten = matrix_power(pooled + RIDGE * np.trace(pooled) / width * np.eye(width), -0.5)
    centre, shares = source.mean(axis=0), sizes / len(labels)
    means = np.eye(classes)[labels].T @ (source - centre) / np.maximum(sizes, 1)[:, None] @ whiten
    gap = (target.mean(axis=0) - centre) @ whiten
    unexplained = gap - np.linalg.lstsq(means.T, gap, rcond=1e-6)[0] @ means
    noise = unexplained @ unexplained / free + 1 / len(target)
    prior = PRIOR_SPREAD / classes**2 * (np.diag(shares) - np.outer(shares, shares))
    change = prior @ means @ np.linalg.solve(means.T @ prior @ means + noise * np.eye(width), gap)
    ratios = np.maximum(1 + change / np.maximum(shares, 1e-12), LEAST_RATIO)
    return ratios / (ratios @ shares)
