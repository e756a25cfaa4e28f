"""What a model keeps of its target so that cuts can be set. A row's answer then never depends on its batch."""

from dataclasses import dataclass, field

import numpy as np

from dshift.arrays import Array
from dshift.deciding import promise
from dshift.deciding.promise import Promise
from dshift.deciding.rules import Decision, Rule, decision_for
from dshift.selection.calibration import tempered
from dshift.selection.target_error import LEVEL, TargetError
from dshift.stored import stored

RESERVED_FROM, MOST_RESERVED = 200, 2000  # of so many target labels, half are kept out of fitting
UNCHECKED_SHARE_SPREAD, LEAST_SHARE_SPREAD = 0.2, 0.04  # in units of a class's own deviation, √(s(1 − s))
CAUTION = 0.8  # of the way from the error's estimate to the top of its range: a one-sided bound at about LEVEL


def reserved_of(labels: int) -> int:
    return min(labels // 2, MOST_RESERVED) if labels >= RESERVED_FROM else 0


def inflation_of(error: TargetError, proba: Array) -> float:
    """How many times as often the model may be wrong as it expects to be."""
    return max(1.0, (error.estimate + CAUTION * (error.high - error.estimate)) / (1 - proba.max(axis=1).mean() + 0.01))


@stored("decision-basis")
@dataclass(frozen=True)
class Basis:
    proba: Array  # of a sample of the target; or without one, of held-out source rows
    inflation: float
    share_spread: float = UNCHECKED_SHARE_SPREAD  # how far mean probabilities miss a domain's class shares
    rule: Rule = field(default_factory=Rule)  # the run's own
    labeled_proba: Array | None = None  # these two are of target labels that played no part in fitting
    labels: Array | None = None
    supported: Array | None = None  # of each row of `proba`, and of each labelled one. No other row is accepted
    labeled_supported: Array | None = None
    # With no target, `proba` is left unsure, to allow for a shift. So does `inflation`, which therefore starts from
    # the probabilities at this temperature.
    temperature: float = 1.0

    def decision(self, rule: Rule | None = None) -> Decision:
        if self.labeled_proba is None or self.labels is None:
            return decision_for(rule or self.rule, self.proba, self.proba[:0], np.arange(0))
        return decision_for(rule or self.rule, self.proba, self.labeled_proba, self.labels)

    def promise(self, decision: Decision, accuracy: float) -> Promise:
        confidence = confidence_of(self.proba, decision(self.proba))
        supported = np.ones(len(confidence), bool) if self.supported is None else self.supported
        confidence = confidence * supported
        if self.labeled_proba is None or self.labels is None:
            calibrated = confidence_of(tempered(self.proba, self.temperature), decision(self.proba)) * supported
            cut, basis = promise.estimated_cut(confidence, accuracy, self.inflation, calibrated), "estimate"
            needed = max(RESERVED_FROM, 2 * promise.labels_needed(accuracy, float(np.mean(confidence >= cut))))
            note = f"This is an estimate. About {needed:,} random target labels would make it a guarantee."
        else:
            guesses, basis = decision(self.labeled_proba), "guarantee"
            rows = slice(None) if self.labeled_supported is None else self.labeled_supported
            sureness = confidence_of(self.labeled_proba, guesses)[rows]
            cut = promise.certified_cut(confidence, sureness, (guesses == self.labels)[rows], accuracy)
            note = (
                f"This is a guarantee at {LEVEL:.0%} confidence, from {len(self.labels):,} labels that played no part "
                "in fitting, for rows that are drawn as those were."
            )
        return Promise(accuracy, cut, float(np.mean(supported & (confidence >= cut))), basis, note)


def confidence_of(proba: Array, codes: Array) -> Array:
    return proba[np.arange(len(codes)), codes]


def excess_error(proba: Array, codes: Array) -> float:
    """How much more often these predictions should be wrong than the likeliest classes are."""
    return float(np.mean(proba.max(axis=1) - confidence_of(proba, codes)))


def share_spread_of(proba: Array, labels: Array, weights: Array, domains: Array) -> float:
    """From the held-out domains' misses, for one more domain."""
    misses = []
    for domain in np.unique(domains):
        rows = domains == domain
        estimate = np.average(proba[rows], axis=0, weights=weights[rows])
        truth = np.bincount(labels[rows], weights[rows], proba.shape[1]) / weights[rows].sum()
        misses.append(np.sum((estimate - truth) ** 2) / (estimate @ (1 - estimate) + 1e-9))
    return float(np.sqrt(np.mean(misses) * (1 + 1 / len(misses)) + LEAST_SHARE_SPREAD**2))
