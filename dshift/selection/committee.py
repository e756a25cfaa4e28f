"""The reducer of `auto` among given candidates: a score for each candidate, and the few that vote."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dshift.arrays import Array
from dshift.selection.evidence import Evidence
from dshift.selection.labeled import FOLDS, LABEL_SHARES, folds_of

# A lead in score of this much gives a member e times the weight. Scores from a few labels are the noisier.
TEMPERATURE, LABELED_TEMPERATURE = 0.04, 0.3
# In log-likelihood over all the labels: with a few, a map's own labelled rows often seem the better voters by luck.
LABEL_SHARE_COST = 2.5
LEAST_WEIGHT = 0.05  # of a member, relative to φ̂


@dataclass(frozen=True)
class Seat:
    candidate: int
    weight: float
    label_share: float


def contraction_scores(evidence: Sequence[Evidence]) -> Array:
    """What unlabelled target rows add to each candidate's score. The margin only breaks ties."""
    margins = np.array([1e-4 * math.tanh(found.margin) for found in evidence])
    targets = [found.target for found in evidence if found.target]
    if not targets:
        return margins
    return margins + (np.array([target.coverage for target in targets]) - 1) / 4


def out_of_fold(evidence: Evidence, label_share: float, outer: Array | int, rows: Array) -> Array:
    """Class shares for labelled rows, from maps and voters that saw neither their fold nor the outer one."""
    assert evidence.labels
    from_source, from_labeled = evidence.labels.from_source[outer, rows], evidence.labels.from_labeled[outer, rows]
    return (1 - label_share) * from_source.astype(np.float64) + label_share * from_labeled.astype(np.float64)


def own_guesses(evidence: Evidence, label_share: float, truth: Array) -> Array:
    """Each labelled row's prediction by one candidate that did not see its fold."""
    return out_of_fold(evidence, label_share, folds_of(truth), np.arange(len(truth))).argmax(axis=1)


def label_scores(evidence: Sequence[Evidence], truth: Array, without: int | None = None) -> tuple[Array, Array]:
    """What the labels, or those outside one fold, add to each score; and the labelled rows' best share of the vote."""
    folds = folds_of(truth)
    rows = np.flatnonzero(folds != without)
    scores, shares = np.zeros(len(evidence)), np.zeros(len(evidence))
    for i, found in enumerate(evidence):
        if found.labels and len(rows):
            outer = folds[rows] if without is None else without
            right = [
                out_of_fold(found, share, outer, rows)[np.arange(len(rows)), truth[rows]] for share in LABEL_SHARES
            ]
            fit = np.log((np.array(right) + 0.05) / 1.05).mean(axis=1)
            fit -= LABEL_SHARE_COST * np.array(LABEL_SHARES) / len(rows)
            # Between maps that the labels can rescue, prefer the one under which the source is right as it is.
            scores[i] = min(len(rows) / 25, math.sqrt(len(rows) / 25)) * (
                fit.max() - found.labels.untuned_mistakes[rows].mean() / 4
            )
            shares[i] = LABEL_SHARES[fit.argmax()]
    return scores, shares


def as_voting(evidence: Evidence, label_share: float) -> Evidence:
    """The evidence, with the guesses that the candidate makes once the labelled rows have their share of the vote."""
    if not (evidence.target and evidence.labels):
        return evidence
    guesses = evidence.labels.guesses[LABEL_SHARES.index(label_share)]
    return replace(evidence, target=replace(evidence.target, guesses=guesses))


def seat(scores: Array, label_shares: Array, size: int, labeled: bool) -> list[Seat]:
    """The best `size` candidates, φ̂ first, weighted by how near they come to it. A score of -inf is out."""
    best = np.argsort(-scores, kind="stable")[:size]
    weights = np.exp((scores[best] - scores[best[0]]) / (LABELED_TEMPERATURE if labeled else TEMPERATURE))
    best, weights = best[weights >= LEAST_WEIGHT], weights[weights >= LEAST_WEIGHT]
    return [Seat(int(i), float(w / weights.sum()), float(label_shares[i])) for i, w in zip(best, weights, strict=True)]


def nested_guesses(evidence: Sequence[Evidence], label_free: Array, truth: Array, size: int) -> Array:
    """Each labelled row's prediction by a committee that was fitted and chosen without its fold."""
    guesses, folds = np.empty(len(truth), np.int64), folds_of(truth)
    for fold in range(min(FOLDS, len(truth))):
        scores, shares = label_scores(evidence, truth, without=fold)
        rows = np.flatnonzero(folds == fold)
        seats = seat(label_free + scores, shares, size, labeled=True)
        votes = [s.weight * out_of_fold(evidence[s.candidate], s.label_share, fold, rows) for s in seats]
        guesses[rows] = np.sum(votes, axis=0).argmax(axis=1)
    return guesses
