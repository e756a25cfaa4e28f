"""Theorems 3 to 6 made practical: do the candidates that survive disagree on the target, and what would settle it?"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.selection.evidence import Evidence
from dshift.selection.loss import HeldOut

LOSS_SLACK = 0.02
STAND_IN = 0.25
LEAST_COVERAGE = 0.5
NEAR = 0.5  # in many dimensions a target can be uncovered, yet within this share of the source's spread
DISAGREEMENT = 0.1  # on the target, beyond that on the source, where it is only noise


@dataclass(frozen=True)
class Verdict:
    name: str
    reason: str
    fates: list[str]  # why each candidate is out, or "survives"
    rivals: list[int]  # survivors that disagree with φ̂ on the target, most first
    disagreement: float | None


def judge(
    evidence: Sequence[Evidence], held: HeldOut, chosen: int, label_mistakes: Array | None, truth: Array, wide: bool
) -> Verdict:
    """`label_mistakes` has a row for each candidate, and a column for each of the target's labels in `truth`."""
    losses = np.array([held.row_losses(found.mistakes).sum() for found in evidence])
    least, chance = held.row_losses(evidence[int(losses.argmin())].mistakes), held.chance_loss()
    informative = losses.min() + 2 * least.std() * np.sqrt(len(least)) < chance
    preserves = _as_good_as(int(losses.argmin()), evidence, held, losses)
    # The source's best maps may lean on a column that moves. One that keeps most of their gain can stand in.
    useful = preserves | (losses <= losses.min() + STAND_IN * (chance - losses.min()))
    targets = [found.target for found in evidence if found.target]
    coverage = np.array([target.coverage for target in targets] or [1.0] * len(evidence))
    contracts = (coverage >= LEAST_COVERAGE) & (coverage >= coverage[useful].max() - 0.3)
    if wide and targets:
        contracts |= np.array([target.margin <= NEAR for target in targets])
    reference = int(np.where(useful & contracts, losses, losses + 1).argmin())
    fits = _as_good_as(reference, evidence, held, losses)
    fates = np.where(fits, np.where(contracts, "survives", "target-uncovered"), "source-loss")
    if label_mistakes is not None:
        # The labels overrule the other tests: a map that they favour stays, whatever its source loss.
        as_good = label_mistakes.sum(axis=1) <= label_mistakes[chosen].sum()
        fates = np.where(_refuted(label_mistakes, chosen), "target-labels", np.where(as_good, "survives", fates))
    apart = _disagreement(evidence, chosen) if targets else np.zeros(len(evidence))
    alive = fates == "survives"
    rivals = [int(i) for i in np.argsort(-apart, kind="stable") if alive[i] and apart[i] > DISAGREEMENT]

    def verdict(name: str, reason: str) -> Verdict:
        return Verdict(name, reason, fates.tolist(), rivals, float(apart[alive].max(initial=0)) if targets else None)

    if label_mistakes is not None and no_better_than_chance(label_mistakes[chosen], truth, informative):
        return verdict("no-candidate-fits", "No candidate predicts the target's labels better than a guess.")
    if label_mistakes is None and not informative:
        return verdict("no-candidate-fits", "No candidate predicts the source's labels better than a guess.")
    if not targets:
        if np.sum(preserves | (np.arange(len(losses)) == chosen)) == 1:
            return verdict("decided-by-source", "Only one candidate classifies the source well.")
        return verdict(
            "needs-unlabeled", "Several candidates classify the source equally well, and may differ on the target."
        )
    if not alive.any():
        return verdict(
            "no-candidate-fits", "Every candidate that classifies the source well leaves the target far from it."
        )
    if rivals:
        return verdict("needs-labels", "Candidates that fit all the data at hand disagree on the target.")
    if label_mistakes is not None:
        return verdict("decided-by-labels", "The candidates that fit the target's labels agree on the target.")
    if apart[preserves].max() <= DISAGREEMENT and contracts[preserves].all():
        return verdict("decided-by-source", "The candidates that classify the source well agree on the target.")
    return verdict(
        "decided-by-unlabeled", "The candidates that classify the source well and bring the target near it agree."
    )


def _as_good_as(reference: int, evidence: Sequence[Evidence], held: HeldOut, losses: Array) -> Array:
    own = held.row_losses(evidence[reference].mistakes)
    noise = np.array([(held.row_losses(found.mistakes) - own).std() for found in evidence]) * np.sqrt(len(own))
    return losses <= losses[reference] + LOSS_SLACK + 2 * noise


def _disagreement(evidence: Sequence[Evidence], chosen: int) -> Array:
    ours = evidence[chosen]
    assert ours.target
    on_target = np.array([np.mean(found.target.guesses != ours.target.guesses) for found in evidence if found.target])
    return np.maximum(on_target - [np.mean(found.guesses != ours.guesses) for found in evidence], 0)


def _refuted(mistakes: Array, chosen: int) -> Array:
    """A one-sided sign test at 5%, on the rows where a candidate and φ̂ differ."""
    from scipy.special import bdtr

    worse, better = (mistakes & ~mistakes[chosen]).sum(axis=1), (~mistakes & mistakes[chosen]).sum(axis=1)
    return bdtr(better, worse + better, 0.5) < 0.05


def no_better_than_chance(mistakes: Array, truth: Array, informative: bool) -> bool:
    """With an informative source, true only if the error is two standard errors above chance.

    With an uninformative one, true unless it is two standard errors below.
    """
    noise = 1 / np.sqrt(len(truth))  # two standard errors, at most
    chance = 1 - (np.bincount(truth).max() + 1) / (len(truth) + 2)
    return bool(mistakes.mean() + (-noise if informative else noise) >= chance)
