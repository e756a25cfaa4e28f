"""The distances that each column is tested on, and what each needs besides in order to break a batch."""

import enum
from collections.abc import Callable
from typing import NamedTuple

from dshift.methods.novelty_detection import KnownBatches
from dshift.monitor import distances
from dshift.monitor.comparison import MIN_STEP
from dshift.monitor.distributions import Distribution
from dshift.monitor.faults import Fault, FaultNamer
from dshift.monitor.findings import LARGE_HARM

MIN_SHARE = 0.05  # of the rows, that a fault must touch
DETACHED_HARM = 0.1  # drift seldom detaches some rows from the rest


class Evidence(enum.Enum):
    """What an unprecedented symptom needs besides, in order to be a fault of the feed and not another population."""

    NOTHING = "No population has such values."
    ALONE_OR_HISTORY = "Either no other column has changed, or many batches have never had it."
    ALONE = "No other column has changed."
    ALONE_AND_HISTORY = "No other column has changed, and many batches show how far this one can move."


class Symptom(NamedTuple):
    """One thing that a column is tested for.

    Attributes:
        distance: What must be unprecedented.
        describe: Gives the words for it.
        needs: What else it needs in order to break a batch.
        floor: The largest distance that is never novel.
        resembles: Whether the column is a known one after the fault, which must be so of some known batch.
        breaks: The least harm at which it breaks a batch, if it needs anything else.
    """

    distance: Callable[[Distribution, Distribution], float]
    describe: Callable[[FaultNamer], Fault]
    needs: Evidence
    floor: float = MIN_SHARE
    resembles: Callable[[Distribution, Distribution], bool] = lambda batch, known: True
    breaks: float = LARGE_HARM

    def share(self, batch: Distribution, known: KnownBatches[Distribution]) -> float:
        """Return the share of a column's rows that show the symptom if that is unprecedented, and otherwise zero."""
        share = known.novelty(batch, self.distance, self.floor)
        return share if share and any(self.resembles(batch, each) for each in known) else 0.0

    @property
    def is_gross(self) -> bool:
        """Whether it is more than a step, which sudden drift could also make."""
        return self.needs in (Evidence.NOTHING, Evidence.ALONE_OR_HISTORY)


MISSING_VALUES = Symptom(distances.missing_values, FaultNamer.blank, Evidence.NOTHING)
NEGATED = Symptom(distances.other_sign, FaultNamer.negated, Evidence.ALONE_OR_HISTORY, resembles=distances.is_negated)
RESCALED = Symptom(distances.other_scale, FaultNamer.moved, Evidence.NOTHING, resembles=distances.is_rescaled)
# A column that follows the calendar may have any values, but for these.
SEASONAL_SYMPTOMS = (
    MISSING_VALUES,
    RESCALED,
    Symptom(distances.other_sign, FaultNamer.moved, Evidence.NOTHING, resembles=distances.has_extreme_outliers),
)
# Among symptoms that are about as widespread, the first names the fault.
SYMPTOMS = (
    MISSING_VALUES,
    Symptom(distances.unseen_categories, FaultNamer.recoded, Evidence.NOTHING),
    Symptom(distances.new_spike, FaultNamer.stuck, Evidence.NOTHING),
    Symptom(distances.constant, FaultNamer.stuck, Evidence.ALONE_OR_HISTORY),
    NEGATED,
    RESCALED,
    Symptom(distances.extreme_outliers, FaultNamer.moved, Evidence.NOTHING),
    Symptom(distances.collapsed, FaultNamer.moved, Evidence.ALONE_OR_HISTORY),
    Symptom(distances.shift, FaultNamer.renumbered, Evidence.ALONE, MIN_STEP, distances.is_renumbered),
    Symptom(distances.spike, FaultNamer.stuck, Evidence.ALONE_AND_HISTORY),
    Symptom(
        distances.out_of_range,
        FaultNamer.moved,
        Evidence.ALONE_AND_HISTORY,
        MIN_STEP,
        distances.is_detached,
        DETACHED_HARM,
    ),
    Symptom(distances.shift, FaultNamer.moved, Evidence.ALONE_AND_HISTORY, MIN_STEP),
)
