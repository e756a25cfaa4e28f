"""Which encoders earn the cost of the rows that are left: pure functions of their vectors for a sample."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, gaps_to, log_softmax
from dshift.maps.linear import logistic
from dshift.selection.held_out import log_prior_of, log_ratios
from dshift.selection.quality import brier_scores
from dshift.selection.split import Split
from dshift.stored import stored

ROUNDS = (500, 2000, 8000)  # source rows
TARGET_ROWS = 300
MINUTE_PRICE, MOST_PRICE = 0.001, 0.005  # in Brier score: what a CPU minute must earn, and what any cost must
COVERAGE_WORTH = 0.1  # in Brier score, of covering the whole target


@stored("encoder-evidence")
@dataclass(frozen=True)
class Entrant:
    log_proba: Array  # of each source row, by logistic regression that did not see its fold
    labels: Array
    coverage: float | None
    mean: Array

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.log_proba.argmax(axis=1) == self.labels))


def entrant_of(source: Array, labels: Array, domains: Array, target: Array, classes: int) -> Entrant:
    mean = np.nansum(source, axis=0) / max(1, np.sum(~np.isnan(source[:, 0])))
    source, target = np.nan_to_num(source - mean), np.nan_to_num(target - mean)
    spread, originals = source.std() or 1.0, np.arange(len(labels))
    split = Split.by_domain(np.unique(domains, return_inverse=True)[1], originals)
    split = split if split.can_validate(labels) else Split.by_row(labels, originals)
    log_prior = log_prior_of(labels, np.ones(len(labels)), classes)
    log_proba, usual, gaps = np.tile(log_prior, (len(labels), 1)), [], []
    for fitted, scored in split.pairs():
        scores = logistic(source[fitted] / spread, np.eye(classes)[labels[fitted]], source.shape[1] / 4, steps=30)
        learned = log_prior_of(labels[fitted], np.ones(len(fitted)), classes)
        log_proba[scored] = log_softmax(log_ratios(log_softmax(scores(source[scored] / spread)), learned) + log_prior)
        usual.append(gaps_to(source[scored[:TARGET_ROWS]], source[fitted[:1000]]))
        gaps.append(gaps_to(target, source[fitted[:1000]]))
    near = np.quantile(np.concatenate(usual), 0.95)
    coverage = min(1.0, float(np.mean(np.concatenate(gaps) <= near)) / 0.95) if len(target) else None
    return Entrant(log_proba.astype(np.float32), labels, coverage, mean)


def survivors(entrants: Sequence[Entrant], seconds_left: Sequence[float], last: bool) -> list[int]:
    """The best for its price, and then each that adds more than its price to those before it. Until the `last`
    round, an encoder has the benefit of the doubt."""
    labels = entrants[0].labels

    def losses(log_proba: Array) -> Array:
        return brier_scores(np.exp(log_softmax(log_proba)), labels)

    prices = np.minimum(MINUTE_PRICE * np.array(seconds_left) / 60, MOST_PRICE)
    reaches = COVERAGE_WORTH * np.array([entrant.coverage or 0 for entrant in entrants])
    order = np.argsort([losses(entrant.log_proba).mean() for entrant in entrants] + prices - reaches).tolist()
    kept, pool = order[:1], entrants[order[0]].log_proba
    for place in order[1:]:
        blends = [pool + share * (entrants[place].log_proba - pool) for share in (0.25, 0.5)]
        blend = min(blends, key=lambda blend: losses(blend).mean())
        gains = losses(pool) - losses(blend)
        doubt = 0 if last else gains.std() / np.sqrt(len(gains))
        if gains.mean() + doubt + min(0, reaches[place] - reaches[order[0]]) / 2 > prices[place]:
            kept, pool = [*kept, place], blend
    return sorted(kept)
