"""The error to expect on a target that has no labels, checked on the pseudo-targets."""

import numpy as np

from dshift.adapting.strategies import LEAVE_ALONE
from dshift.adapting.validation import Validation
from dshift.arrays import Array
from dshift.selection.target_error import LEVEL, TargetError

LEAST_SPREAD = 0.027  # a few domains can agree by luck
UNCHECKED_SPREAD = 0.04  # real shifts do what made-up ones do not


def from_source_alone(validation: Validation, guessing_error: float) -> TargetError:
    relevance, errors = validation.relevance(None), validation.column("errors")[:, LEAVE_ALONE]
    error = float(relevance @ errors)
    if validation.has_domains:
        note = (
            f"The mean error on {validation.whole.sum()} held-out domains of the source, with a {LEVEL:.0%} range from "
            "their spread. It holds if the target is one more domain like them."
        )
        return _around(error, _reach(errors, relevance, LEAST_SPREAD), "domains", note)
    rows = validation.column("rows")[validation.whole].sum()
    noise = 1.645 * np.sqrt((error * (1 - error) + 1 / rows) / rows)
    note = (
        "Not checked on any other domain: this is the error on held-out source rows. A shift could leave the model no "
        "better than guessing, so the range reaches that far."
    )
    high = max(float(np.quantile(errors, LEVEL)), error + noise + 2 * UNCHECKED_SPREAD, guessing_error)
    return TargetError(error, float(max(0.0, error - noise)), float(min(1.0, high)), "assumption", note)


def from_confidence(
    validation: Validation, signature: Array, number: int, temperature: int, doubt: float, rows: int
) -> TargetError:
    """The model's doubt, corrected by how far that missed on the pseudo-targets that are like this target.

    `number` is of the strategy, and `temperature` a place in TEMPERATURES.
    """
    misses = validation.column("errors")[:, number] - validation.column("doubts")[:, number, temperature]
    relevance = validation.relevance(signature)
    if validation.has_domains:  # every real domain is heard, since so few must give a spread
        relevance = (relevance + validation.relevance(None)) / 2
    optimism = validation.optimism if validation.has_domains and number != LEAVE_ALONE else 0.0
    error = float(np.clip(doubt + _weighted_median(misses, relevance) + optimism, doubt / 4, 1))
    noise = np.sqrt(error * (1 - error) / rows)
    if validation.has_domains:
        reach = _reach(misses, validation.relevance(None), np.hypot(noise, LEAST_SPREAD))
        note = (
            f"The model's confidence on the target, corrected by how far that missed on {validation.whole.sum()} "
            f"held-out domains of the source, with a {LEVEL:.0%} range from the spread of those misses."
        )
        return _around(error, reach, "domains", note)
    reach = _reach(misses, relevance, np.hypot(noise, UNCHECKED_SPREAD))
    note = (
        "Not checked on any other domain: this is the model's confidence on the target, corrected on made-up shifts. "
        "The true error can lie outside the range. Target labels, or --domain, would check it."
    )
    return TargetError(error, max(0.0, error - reach), min(1.0, error + 1.5 * reach), "assumption", note)


def _weighted_median(values: Array, weights: Array) -> float:
    order = np.argsort(values)
    return float(np.interp(0.5, np.cumsum(weights[order]) - weights[order] / 2, values[order]))


def _reach(values: Array, weights: Array, least_spread: float) -> float:
    """Half the width of a normal range for one more value."""
    spread = np.sqrt(weights @ (values - weights @ values) ** 2 + least_spread**2)
    return float(1.645 * spread * np.sqrt(1 + weights @ weights))


def _around(error: float, reach: float, basis: str, note: str) -> TargetError:
    return TargetError(error, max(0.0, error - reach), min(1.0, error + reach), basis, note)
