"""How wrong the model is on the target: measured where there are labels, and otherwise bound to an assumption."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dshift.arrays import Array
from dshift.stored import stored

LEVEL = 0.9
Z = 1.645  # the standard errors that a range of that level reaches
# Cross-validated mistakes are not independent, since each label also trains the other folds' models.
EFFECTIVE_SHARE = 2 / 3
DOUBT_WORTH = 25  # in labels


@stored("target-error")
@dataclass(frozen=True)
class TargetError:
    estimate: float
    low: float
    high: float
    basis: str  # "labels", "domains" or "assumption"
    note: str

    def moved(self, by: float) -> "TargetError":
        estimate, low, high = (min(1.0, max(0.0, value + by)) for value in (self.estimate, self.low, self.high))
        return replace(self, estimate=estimate, low=low, high=high)


def mean_error(errors: Sequence[TargetError], sizes: Sequence[float]) -> TargetError:
    """Over the domains of a target."""
    ranges = [(error.estimate, error.low, error.high) for error in errors]
    estimate, low, high = np.average(ranges, axis=0, weights=sizes).tolist()
    basis = Counter(error.basis for error in errors).most_common(1)[0][0]
    note = next(error.note for error in errors if error.basis == basis)
    over = f" This is the mean over {len(errors):,} domains of the target." if len(errors) > 1 else ""
    return TargetError(estimate, low, high, basis, note + over)


def exact_interval(error: float, rows: float) -> tuple[float, float]:
    """Clopper and Pearson's."""
    from scipy.special import betaincinv

    wrong, tail = error * rows, (1 - LEVEL) / 2
    low = betaincinv(wrong, rows - wrong + 1, tail) if wrong > 0 else 0.0
    return float(low), float(betaincinv(wrong + 1, rows - wrong, 1 - tail) if wrong < rows else 1.0)


def from_newest_rows(mistakes: Array) -> TargetError:
    error = float(mistakes.mean())
    note = f"A {LEVEL:.0%} interval from the {len(mistakes):,} newest labelled rows, on which this model took over."
    return TargetError(error, *exact_interval(error, len(mistakes)), "labels", note)


def from_labels(mistakes: Array, doubt: float | None = None) -> TargetError:
    """`mistakes` are cross-validated. A few of them are a noisy guide, so a calibrated model's `doubt` has a say."""
    error = float(mistakes.mean())
    low, high = exact_interval(error, EFFECTIVE_SHARE * len(mistakes))
    if doubt is not None:
        error = float(np.clip(np.average([error, doubt], weights=[len(mistakes), DOUBT_WORTH]), low, high))
    note = f"A {LEVEL:.0%} interval from cross-validation on {len(mistakes):,} target labels."
    return TargetError(error, low, high, "labels", note)
