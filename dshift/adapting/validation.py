"""From the trials on pseudo-targets to a strategy for one target. Pure functions of small statistics."""

from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any

import numpy as np

from dshift.adapting.pseudo_targets import FEW_CLASSES, WHOLE
from dshift.adapting.strategies import LEAVE_ALONE, STRATEGIES
from dshift.adapting.trials import Trial
from dshift.arrays import Array
from dshift.selection.pooling import LARGE_ROWS
from dshift.stored import stored

RESOLUTION = np.array([0.17, 0.25, 0.13, 0.1, 0.35, 0.3])  # signatures this far apart in one part are noticeably unlike
WHOLE_WEIGHT = 300.0  # of the whole pseudo-targets together, where each made-up pseudo-target has a weight of one
HARM = 1.5  # a loss counts for this much more than a gain
STEP_PRICE = 0.002  # what each step must gain, so that leaving the target alone wins ties
SKEWED = 0.35
TIME_PRICE = 0.005  # more, on a large target, for a step that doubles the time for each row
CLOSE_ON_DOMAINS, CLOSE_ON_MADE_UP = 0.01, 0.02  # of two strategies' merits


def close_to_best(scores: Array, close: float) -> tuple[Array, Array]:
    """The places of the few best scores, and weights that fall to 1/e at `close` behind the best."""
    best = np.argsort(-scores, kind="stable")[:5]
    weights = np.exp((scores[best] - scores.max()) / close)
    return best[weights > 0.1], weights[weights > 0.1] / weights[weights > 0.1].sum()


@stored("validation")
@dataclass(frozen=True)
class Validation:
    trials: tuple[Trial, ...]
    has_domains: bool  # whether the whole pseudo-targets are real domains, and not random rows

    @cached_property
    def column(self) -> Any:
        """One field of every trial, by its name."""
        return cache(lambda name: np.array([getattr(trial, name) for trial in self.trials]))

    @property
    def whole(self) -> Array:
        return self.column("kind") == WHOLE

    def relevance(self, signature: Array | None) -> Array:
        """How much each trial counts for a target. Without a signature, only the whole ones do."""
        rows = self.column("rows")
        weights = rows / (rows + 50)
        if signature is None:
            weights = weights * self.whole
        else:
            # A target whose mean has moved no further than those of random rows is most likely random rows itself.
            if self.has_domains or signature[1] <= self.column("signature")[self.whole, 1].max(initial=0):
                weights = weights * np.where(self.whole, WHOLE_WEIGHT / self.whole.sum(), 1)
            weights = weights * (1 + self.distances(signature) ** 2 / 4) ** -5  # Student's t: some always count
        return weights / weights.sum()

    def distances(self, signature: Array) -> Array:
        return np.linalg.norm((self.column("signature") - signature) / RESOLUTION, axis=1)

    def gains(self, relevance: Array) -> Array:
        """What each strategy is expected to gain on leaving the target alone, in the mean of error and Brier score."""
        losses = (self.column("errors") + self.column("briers")[:, :, 0]) / 2
        gains = losses[:, [LEAVE_ALONE]] - losses
        return relevance @ np.where(gains < 0, HARM * gains, gains)

    def may_lack_classes(self, signature: Array, small_sample: bool) -> bool:
        """True of a target whose predicted shares are further from the source's than any real domain's, and of a
        skewed one whose sample is too small for its signature to tell."""
        if self.has_domains:
            return bool(signature[0] > self.column("signature")[self.whole, 0].max() + RESOLUTION[0] / 2)
        return bool(small_sample and signature[0] > SKEWED)

    def merits(self, signature: Array, target_rows: int, small_sample: bool = False) -> Array:
        """The gains less their prices; -inf for a strategy that was not tried.

        Where the target may lack classes, a strategy must also do no harm on the pseudo-targets that do.
        """
        relevance, few_classes = self.relevance(signature), self.column("kind") == FEW_CLASSES
        gains = self.gains(relevance)
        if self.may_lack_classes(signature, small_sample) and few_classes.any():
            among_few = relevance * few_classes / (relevance @ few_classes)
            gains = np.minimum(gains, self.gains((relevance + among_few) / 2 if self.has_domains else among_few))
        slowing = TIME_PRICE * min(1.0, target_rows / LARGE_ROWS)
        prices = [
            STEP_PRICE * strategy.size + slowing * (bool(strategy.structure) + (strategy.scaling == "mixed"))
            for strategy in STRATEGIES
        ]
        return np.nan_to_num(gains - prices, nan=-np.inf, neginf=-np.inf)

    def choice(self, merits: Array, target_rows: int) -> tuple[Array, Array]:
        """The strategies to take, best first, and their weights.

        Leaving the target alone wins outright. Otherwise the strategies that come close to the best are averaged with
        it, since the trials cannot rank them surely; but not on a large target, where each costs time.
        """
        if merits.argmax() == LEAVE_ALONE or target_rows >= LARGE_ROWS:
            return np.array([merits.argmax()]), np.ones(1)
        return close_to_best(merits, CLOSE_ON_DOMAINS if self.has_domains else CLOSE_ON_MADE_UP)

    def best_temperature(self, relevance: Array, number: int) -> int:
        """The place in TEMPERATURES that calibrates this strategy best. The first, which changes nothing, wins ties."""
        briers = relevance @ self.column("briers")[:, number]
        return int(np.argmin(briers + STEP_PRICE / 2 * (np.arange(len(briers)) > 0)))

    def error_as_target(self, trial: Trial, blind: bool = True) -> float:
        """Of the strategy that would be chosen for this pseudo-target; if `blind`, without any trial of its domain."""
        others = Validation(tuple(other for other in self.trials if other.domain != trial.domain), self.has_domains)
        if blind and not (others.trials and others.whole.any()):
            return float(trial.errors[LEAVE_ALONE])
        return float(trial.errors[(others if blind else self).merits(trial.signature, 0).argmax()])

    @cached_property
    def optimism(self) -> float:
        """How much lower the held-out domains' errors look because they also chose the strategy."""
        whole = [trial for trial in self.trials if trial.kind == WHOLE]
        return max(0.0, float(np.mean([self.error_as_target(t) - self.error_as_target(t, False) for t in whole])))

    def __getstate__(self) -> dict[str, Any]:
        return {"trials": self.trials, "has_domains": self.has_domains}
