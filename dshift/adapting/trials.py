"""Trying every strategy on one held-out domain of the source, with its labels hidden."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.adapting.strategies import STRATEGIES, Adaptation, TargetRows
from dshift.arrays import Array
from dshift.selection.quality import brier_scores
from dshift.stored import stored


@stored("domain-trial")
@dataclass(frozen=True)
class Trial:
    domain: str
    rows: int
    skew: float
    errors: Array  # these three are for each strategy, and NaN for one that was not tried
    briers: Array
    doubts: Array


def skew_of(proba: Array, prior: Array) -> float:
    """How far the predicted class shares are from the source's."""
    return float(np.abs(proba.mean(axis=0) - prior).sum() / 2 / np.sqrt(max(1 - prior @ prior, 1e-3)))


def trial_of(
    domain: str, numbers: Sequence[int], sample: TargetRows, labels: Array, weights: Array, prior: Array
) -> Trial:
    """`numbers` are of the strategies to try. The labels are used only to score."""
    figures = np.full((3, len(STRATEGIES)), np.nan)
    for number in numbers:
        proba = Adaptation.fit(number, sample, prior)(sample)
        by_row = proba.argmax(axis=1) != labels, brier_scores(proba, labels), 1 - proba.max(axis=1)
        figures[:, number] = np.average(by_row, axis=1, weights=weights)
    return Trial(domain, len(labels), skew_of(sample.alone, prior), *figures)
