"""From the trials on stand-ins to a choice for one target. Pure functions of small statistics."""

from dataclasses import dataclass

import numpy as np

from dshift.adapting.stand_ins import FEW_CLASSES, WHOLE
from dshift.adapting.steps import LEAVE_ALONE, WAYS
from dshift.adapting.trials import Trial
from dshift.arrays import Array
from dshift.stored import stored

RESOLUTION = np.array([0.17, 0.25, 0.13, 0.1, 0.35, 0.3])  # signatures this far apart in one part are noticeably unlike
REAL_DOMAINS_SAY = 300.0  # together, where each made-up stand-in has a say of one
HARM = 1.5  # a loss counts for this much more than a gain
STEP_PRICE = 0.002  # what each step must gain, so that leaving the target alone wins ties
SKEWED = 0.35
SHARES_PRICE = 0.015  # EM trusts the probabilities, which a real shift upsets more than any stand-in shows
TIME_PRICE, LARGE_ROWS = 0.005, 100_000  # more, on a large target, for a step that doubles the time for each row
CLOSE_ON_DOMAINS, CLOSE_ON_MADE_UP = 0.01, 0.02


def close_to_best(scores: Array, close: float) -> tuple[Array, Array]:
    """The places of the few best scores, and weights that fall to 1/e at `close` behind the best."""
    best = np.argsort(-scores, kind="stable")[:5]
    weights = np.exp((scores[best] - scores.max()) / close)
    return best[weights > 0.1], weights[weights > 0.1] / weights[weights > 0.1].sum()


@stored("validation")
@dataclass(frozen=True)
class Validation:
    trials: tuple[Trial, ...]
    has_domains: bool  # whether the whole stand-ins are real domains, and not random rows

    @property
    def whole(self) -> Array:
        return np.array([trial.kind == WHOLE for trial in self.trials])

    def column(self, name: str) -> Array:
        return np.array([getattr(trial, name) for trial in self.trials])

    def say(self, signature: Array | None) -> Array:
        """How much each stand-in counts for a target. Without a signature, only the whole ones do."""
        rows = self.column("rows")
        say = rows / (rows + 50)
        if signature is None:
            say = say * self.whole
        else:
            if self.has_domains:
                say = say * np.where(self.whole, REAL_DOMAINS_SAY / self.whole.sum(), 1)
            say = say * (1 + self.distances(signature) ** 2 / 4) ** -5  # Student's t, so that some always count
        return say / say.sum()

    def distances(self, signature: Array) -> Array:
        return np.linalg.norm((self.column("signature") - signature) / RESOLUTION, axis=1)

    def gains(self, say: Array) -> Array:
        """What each way is expected to gain on leaving the target alone, in the mean of error and Brier score."""
        losses = (self.column("errors") + self.column("briers")[:, :, 0]) / 2
        gains = losses[:, [LEAVE_ALONE]] - losses
        return say @ np.where(gains < 0, HARM * gains, gains)

    def merits(self, signature: Array, target_rows: int, small_sample: bool = False) -> Array:
        """The gains less their prices; -inf for a way that was not tried.

        A target whose predicted shares are further from the source's than any real domain's may hold only a few of
        the classes. So may a skewed one whose sample is too small for its signature to tell. A way must then also do
        no harm on the stand-ins that hold few.
        """
        say, few_classes = self.say(signature), self.column("kind") == FEW_CLASSES
        gains, usual_skew = self.gains(say), self.column("signature")[self.whole, 0].max()
        suspect = (
            signature[0] > usual_skew + RESOLUTION[0] / 2
            if self.has_domains
            else small_sample and signature[0] > SKEWED
        )
        if suspect and few_classes.any():
            among_few = say * few_classes / (say @ few_classes)
            gains = np.minimum(gains, self.gains((say + among_few) / 2 if self.has_domains else among_few))
        slowing = TIME_PRICE * min(1.0, target_rows / LARGE_ROWS)
        prices = np.array(
            [
                STEP_PRICE * steps.size
                + slowing * (bool(steps.structure) + (steps.scaling == "mixed"))
                + SHARES_PRICE * (steps.shares == "estimated")
                for steps in WAYS
            ]
        )
        return np.nan_to_num(gains - prices, nan=-np.inf, neginf=-np.inf)

    def choice(self, merits: Array, target_rows: int, only_best: bool = False) -> tuple[Array, Array]:
        """The ways to take, best first, and their weights.

        Leaving the target alone wins outright. Otherwise the ways that come close to the best are averaged with it,
        since the stand-ins cannot rank them surely; but not on a large target, where each costs time.
        """
        if merits.argmax() == LEAVE_ALONE or only_best or target_rows >= LARGE_ROWS:
            return np.array([merits.argmax()]), np.ones(1)
        return close_to_best(merits, CLOSE_ON_DOMAINS if self.has_domains else CLOSE_ON_MADE_UP)

    def best_power(self, say: Array, way: int) -> int:
        """The place in POWERS that calibrates this way best. The first, which changes nothing, wins ties."""
        briers = say @ self.column("briers")[:, way]
        return int(np.argmin(briers + STEP_PRICE / 2 * (np.arange(len(briers)) > 0)))
