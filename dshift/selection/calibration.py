"""Temperature: one number that makes probabilities surer or less sure, and never changes their order."""

import numpy as np

from dshift.arrays import Array, normalised
from dshift.selection.quality import brier_scores

SHARPEST, SOFTEST = 0.3, 8.0
HALVINGS = 12


def tempered(proba: Array, temperature: float) -> Array:
    return proba if temperature == 1 else normalised(proba ** (1 / temperature))


def doubt_of(proba: Array) -> float:
    """The error that these probabilities expect of their likeliest classes."""
    return 1 - float(proba.max(axis=1).mean())


def temperature_for(proba: Array, error: float) -> float:
    """At which they expect this error, or come nearest to it."""
    low, high = SHARPEST, SOFTEST
    for _ in range(HALVINGS):
        middle = np.sqrt(low * high)
        low, high = (middle, high) if doubt_of(tempered(proba, middle)) < error else (low, middle)
    return float(np.sqrt(low * high))


def expecting(proba: Array, error: float) -> Array:
    """These probabilities, made to expect this error. Where no temperature can, as for a unanimous vote, each row
    is also drawn towards even shares, or towards its likeliest class."""
    proba = tempered(proba.astype(np.float64), temperature_for(proba.astype(np.float64), error))
    doubt, classes = doubt_of(proba), proba.shape[1]
    if doubt > error:
        return proba + (1 - error / doubt) * ((proba.argmax(axis=1)[:, None] == np.arange(classes)) - proba)
    return proba + min(0.99, (error - doubt) / max(1 - 1 / classes - doubt, 1e-9)) * (1 / classes - proba)


def best_temperature(proba: Array, labels: Array, weights: Array) -> float:
    """By the Brier score on these rows. The fewer they are, the nearer it stays to one."""
    from scipy.optimize import minimize_scalar

    def loss(log: float) -> float:
        briers = brier_scores(tempered(proba, np.exp(log)), labels)
        return float(np.average(briers, weights=weights)) + log**2 / len(labels)

    bounds = np.log([SHARPEST, SOFTEST])
    return float(np.exp(minimize_scalar(loss, bounds=bounds, method="bounded", options={"xatol": 0.01}).x))
