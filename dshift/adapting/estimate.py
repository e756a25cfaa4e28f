"""The error to expect on a target that has no labels, checked on the stand-ins."""

import numpy as np

from dshift.adapting.reducer import Validation
from dshift.adapting.steps import LEAVE_ALONE
from dshift.arrays import Array
from dshift.selection.target_error import LEVEL, TargetError

LEAST_SPREAD = 0.027  # a few domains can agree by luck
UNCHECKED_SPREAD = 0.04  # real shifts do what made-up ones do not


def from_source_alone(validation: Validation) -> TargetError:
    say, errors = validation.say(None), validation.column("errors")[:, LEAVE_ALONE]
    error = float(say @ errors)
    if validation.has_domains:
        note = (
            f"The mean error on {validation.whole.sum()} held-out domains of the source, with a {LEVEL:.0%} range from "
            "their spread. It holds if the target is one more domain like them."
        )
        return _around(error, _reach(errors, say, LEAST_SPREAD), "domains", note)
    rows = validation.column("rows")[validation.whole].sum()
    noise = 1.645 * np.sqrt((error * (1 - error) + 1 / rows) / rows)
    note = (
        "Not checked on any other domain: this is the error on held-out source rows. The range reaches to the errors "
        "under made-up shifts, and a real one can lie outside it."
    )
    high = max(float(np.quantile(errors, LEVEL)), error + noise + 2 * UNCHECKED_SPREAD)
    return TargetError(error, float(max(0.0, error - noise)), float(min(1.0, high)), "assumption", note)


def from_confidence(
    validation: Validation, signature: Array, way: int, power: int, doubt: float, rows: int
) -> TargetError:
    """The model's own doubt, corrected by how far that missed on the stand-ins that are like this target."""
    misses = validation.column("errors")[:, way] - validation.column("doubts")[:, way, power]
    say = validation.say(signature)
    if validation.has_domains:  # every real domain is heard, since so few must give a spread
        say = (say + validation.say(None)) / 2
    error = float(np.clip(doubt + _weighted_median(misses, say), doubt / 4, 1))
    noise = np.sqrt(error * (1 - error) / rows)
    if validation.has_domains:
        strangeness = validation.distances(signature)[validation.whole].min()
        reach = _reach(misses, validation.say(None), np.hypot(noise, LEAST_SPREAD * max(1.0, min(strangeness, 5) / 2)))
        note = (
            f"The model's confidence on the target, corrected by how far that missed on {validation.whole.sum()} "
            f"held-out domains of the source, with a {LEVEL:.0%} range from the spread of those misses."
        )
        return _around(error, reach, "domains", note)
    reach = _reach(misses, say, np.hypot(noise, UNCHECKED_SPREAD))
    note = (
        "Not checked on any other domain: this is the model's confidence on the target, corrected on made-up shifts. "
        "The true error can lie outside the range. Target labels, or --domain, would check it."
    )
    return TargetError(error, max(0.0, error - reach), min(1.0, error + 1.5 * reach), "assumption", note)


def _weighted_median(values: Array, say: Array) -> float:
    order = np.argsort(values)
    return float(np.interp(0.5, np.cumsum(say[order]) - say[order] / 2, values[order]))


def _reach(values: Array, say: Array, least_spread: float) -> float:
    """Half the width of a normal range for one more value."""
    spread = np.sqrt(say @ (values - say @ values) ** 2 + least_spread**2)
    return float(1.645 * spread * np.sqrt(1 + say @ say))


def _around(error: float, reach: float, basis: str, note: str) -> TargetError:
    return TargetError(error, max(0.0, error - reach), min(1.0, error + reach), basis, note)
