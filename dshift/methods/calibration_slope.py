"""A likelihood-ratio test of whether cross-validated probabilities say anything about the labels.

The labels are regressed on the centred probabilities, by a multinomial logistic regression with one slope and with the
log class frequencies as its offsets. If the labels are noise, the slope is zero. The signed root of the deviance that
the slope explains is then nearly standard normal, even where a class has few rows, which a Wald statistic is not.

The deviance is divided by a design effect, as in the first-order Rao–Scott correction. That allows for weights, for
groups of rows, and for the dependence between folds, which the caller gives as a factor on the variance.
"""

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.methods.effective_sample_size import inverse_design_effect
from dshift.methods.quantification import class_frequencies

MIN_COVARIANCE = 1e-6  # of the labels with the probabilities. Less than this may be an error of rounding
MAX_SLOPE = 20  # in log odds for each standard deviation of the probabilities


def slope_z_score(
    proba: Array, labels: Array, weights: Array, groups: Array | None = None, variance_inflation: float = 1.0
) -> float:
    """Return the z-score of a one-sided likelihood-ratio test that the labels follow the probabilities.

    Args:
        proba: The probabilities of held-out rows, of shape (rows, classes).
        labels: The true class of each row.
        weights: The weight of each row.
        groups: The group of each row, or None if the rows are independent.
        variance_inflation: The factor by which the dependence between folds raises the variance of the slope.

    Returns:
        The root of the corrected deviance, or zero if the slope is not positive.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> chance = rng.random(1000)
        >>> proba = np.column_stack([1 - chance, chance])
        >>> labels = (rng.random(1000) < chance).astype(int)
        >>> [slope_z_score(proba, each, np.ones(1000)) > 3 for each in (labels, rng.permutation(labels))]
        [True, False]
    """
    from scipy.optimize import minimize_scalar

    rows = np.arange(len(labels))
    prior = class_frequencies(labels, weights, proba.shape[1])
    centred = proba - np.average(proba, axis=0, weights=weights)
    scores = centred[rows, labels] - centred @ prior  # each row's derivative of the log likelihood, at a slope of zero
    if np.average(scores, weights=weights) < MIN_COVARIANCE:
        return 0.0
    standardised = centred / np.sqrt(np.average(scores**2, weights=weights))
    log_prior = np.log(np.maximum(prior, np.finfo(float).tiny))

    def deviance(slope: float) -> float:
        """Return twice the negative weighted log likelihood of the labels at this slope."""
        log_proba = log_softmax(log_prior + slope * standardised)
        return -2 * float(weights @ log_proba[rows, labels])

    fit = minimize_scalar(deviance, bounds=(0, MAX_SLOPE), method="bounded", options={"xatol": 1e-4})
    explained = max(deviance(0) - fit.fun, 0)
    weighting_effect = (weights**2 @ scores**2) / (weights @ scores**2)
    grouping_effect = 1 / inverse_design_effect(weights * scores, groups)
    return float(np.sqrt(explained / (weighting_effect * grouping_effect * variance_inflation)))
