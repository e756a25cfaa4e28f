"""What a model keeps of its target so that cuts can be set, and the figures that those probabilities lead it to
expect. A row's answer then never depends on its batch."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.decide.rules import Decision, Promise, Rule, certified_cut, decision_for, estimated_cut, labels_needed
from dshift.evidence.calibration import tempered
from dshift.evidence.verdict import LEVEL, TargetError, Z
from dshift.stored import stored

RESERVED_FROM, MOST_RESERVED = 200, 2000  # of so many target labels, half are kept out of fitting
UNCHECKED_SHARE_SPREAD, LEAST_SHARE_SPREAD = 0.2, 0.04  # in units of a class's own deviation, √(s(1 − s))
CAUTION = 0.8  # of the way from the error's estimate to the top of its range: a one-sided bound at about LEVEL
Line = dict[str, Any]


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
            cut, basis = estimated_cut(confidence, accuracy, self.inflation, calibrated), "estimate"
            needed = max(RESERVED_FROM, 2 * labels_needed(accuracy, float(np.mean(confidence >= cut))))
            note = f"This is an estimate. About {needed:,} random target labels would make it a guarantee."
        else:
            guesses, basis = decision(self.labeled_proba), "guarantee"
            rows = slice(None) if self.labeled_supported is None else self.labeled_supported
            sureness = confidence_of(self.labeled_proba, guesses)[rows]
            cut = certified_cut(confidence, sureness, (guesses == self.labels)[rows], accuracy)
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


def shares_of(names: Sequence[Any], proba: Array, spread: float) -> list[Line]:
    estimates = proba.mean(axis=0)
    return _ranges(names, estimates, Z * np.sqrt(estimates * (1 - estimates) * (spread**2 + 1 / len(proba))))


def corrected_shares(
    names: Sequence[Any], estimates: Array, labeled_proba: Array, labels: Array, rows: int
) -> list[Line]:
    """The mean probabilities of so many rows, plus the mean mistake on a random few that have labels."""
    mistakes = (np.arange(len(names)) == labels[:, None]) - labeled_proba
    unlabeled = max(0.0, 1 - len(labels) / rows)
    noise = np.sqrt(unlabeled * (mistakes.var(axis=0) + 1 / len(labels)) / len(labels))
    return _ranges(names, np.clip(estimates + mistakes.mean(axis=0), 0, 1), Z * noise)


def _ranges(names: Sequence[Any], estimates: Array, reaches: Array) -> list[Line]:
    return [
        {"name": name, "estimate": estimate, "low": max(0.0, estimate - reach), "high": min(1.0, estimate + reach)}
        for name, estimate, reach in zip(names, estimates.tolist(), reaches.tolist(), strict=True)
    ]


def ranking_figures(scores: Array, positive: Array) -> tuple[float | None, float | None]:
    """AUC and average precision. `positive` is how far each row is of the class: a flag, or a probability."""
    level = np.unique(-scores, return_inverse=True)[1]
    ours, others = np.bincount(level, positive), np.bincount(level, 1.0 - positive)
    if ours.sum() <= 0 or others.sum() <= 0:
        return None, None
    auc = others @ (np.cumsum(ours) - ours / 2) / (ours.sum() * others.sum())
    return float(auc), float(ours @ (np.cumsum(ours) / np.cumsum(ours + others)) / ours.sum())


def expected_figures(names: Sequence[Any], proba: Array, codes: Array) -> list[Line]:
    """If the probabilities are right, and `codes` are the predictions."""
    lines = []
    for code, name in enumerate(names):
        chances, called = proba[:, code], codes == code
        hits, total = float(chances[called].sum()), float(chances.sum()) + 1e-12
        auc, average_precision = ranking_figures(chances, chances)
        lines.append(
            {"name": name, "precision": hits / int(called.sum()) if called.any() else None, "recall": hits / total}
            | {"f1": 2 * hits / (total + int(called.sum())), "auc": auc, "average_precision": average_precision}
        )
    return lines
