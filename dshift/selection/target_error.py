"""How wrong the model is on the target: measured where there are labels, and otherwise bound to an assumption."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dshift.arrays import Array
from dshift.selection.committee import Seat
from dshift.selection.evidence import Evidence
from dshift.selection.labeled import FOLDS, folds_of
from dshift.selection.verdict import Verdict
from dshift.stored import stored

LEVEL = 0.9
# Cross-validated mistakes are not independent, since each label also trains the other folds' models.
EFFECTIVE_SHARE = 2 / 3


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
    estimate, low, high = np.average(
        [(own.estimate, own.low, own.high) for own in errors], axis=0, weights=sizes
    ).tolist()
    basis = Counter(own.basis for own in errors).most_common(1)[0][0]
    note = next(own.note for own in errors if own.basis == basis)
    over = f" This is the mean over {len(errors):,} domains of the target." if len(errors) > 1 else ""
    return TargetError(estimate, low, high, basis, note + over)


def exact_interval(error: float, rows: float) -> tuple[float, float]:
    """Clopper and Pearson's."""
    from scipy.special import betaincinv

    wrong, tail = error * rows, (1 - LEVEL) / 2
    low = betaincinv(wrong, rows - wrong + 1, tail) if wrong > 0 else 0.0
    return float(low), float(betaincinv(wrong + 1, rows - wrong, 1 - tail) if wrong < rows else 1.0)


def from_labels(mistakes: Array) -> TargetError:
    note = f"A {LEVEL:.0%} interval from {len(mistakes):,} target labels, each scored by a model chosen without it."
    error = float(mistakes.mean())
    return TargetError(error, *exact_interval(error, EFFECTIVE_SHARE * len(mistakes)), "labels", note)


def cross_validated_minimum(mistakes: Array, truth: Array) -> Array:
    """Algorithm 1's mistakes on each fold when it chooses on the others. The least risk itself is optimistic."""
    folds, honest = folds_of(truth), np.empty(len(truth), bool)
    for fold in range(FOLDS):
        honest[folds == fold] = mistakes[mistakes[:, folds != fold].sum(axis=1).argmin(), folds == fold]
    return honest


def from_assumption(
    source_error: float, scored: int, evidence: Sequence[Evidence], seats: Sequence[Seat], verdict: Verdict
) -> TargetError:
    """The error that the voters' confidence and agreement on the target suggest."""
    low, high = exact_interval(source_error, scored)
    targets = [target for seat in seats if (target := evidence[seat.candidate].target)]
    if not targets:
        note = "Not measured on the target: this is the source's error, and holds only if the map removes the shift."
        return TargetError(source_error, low, high, "assumption", note)
    guesses = np.array([target.guesses for target in targets])
    support = np.array(
        [seat.weight * target.confidence.astype(float) for seat, target in zip(seats, targets, strict=True)]
    )
    estimate = 1 - float(np.max([((guesses == own) * support).sum(axis=0) for own in guesses], axis=0).mean())
    estimate = min(max(estimate, 0.0), 1.0)
    noise = 1.645 * math.sqrt(estimate * (1 - estimate) / guesses.shape[1])
    doubt = 1.0 if verdict.name == "no-candidate-fits" else verdict.disagreement or 0.0
    note = (
        "Not measured: no target labels were given. It assumes that the voters are as well calibrated on the target "
        "as on the source, and the true error can lie outside the range."
    )
    return TargetError(
        estimate,
        max(0.0, min(low, estimate - noise)),
        min(1.0, max(high, estimate + noise) + doubt),
        "assumption",
        note,
    )
