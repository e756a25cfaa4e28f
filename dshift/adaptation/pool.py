"""What updates add to a classifier: maps that are refitted on late labels, pooled with the selected ensemble."""

from dataclasses import dataclass, replace

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.candidates.heads import Scorer
from dshift.learners.examples import Inputs
from dshift.learners.transforms import Scale
from dshift.methods.log_linear_pooling import LogLinearPool
from dshift.stored import stored


@stored("refitted-map")
@dataclass(frozen=True)
class RefittedMap:
    """A head that an update fitted on the classifier's geometry.

    Attributes:
        name: Its learner and its rows, such as "trees (recent rows)".
        head: The fitted head.
        rows: How many labelled rows it was fitted on, or on a sample of.
        alignment: If each batch was aligned to the source before it learned, the moment matching of the newest.
    """

    name: str
    head: Scorer
    rows: int
    alignment: Scale | None = None

    def __call__(self, inputs: Inputs) -> Array:
        """Return the probabilities of some encoded rows."""
        if self.alignment is not None:
            inputs = Inputs(self.alignment.in_single_precision(inputs.numbers), inputs.codes)
        return np.exp(log_softmax(self.head(inputs)))

    def aligned_by(self, alignment: Scale) -> "RefittedMap":
        """Return the map for a batch that has this moment matching, which is itself unless it aligns."""
        return self if self.alignment is None else replace(self, alignment=alignment)


@stored("map-pool")
@dataclass(frozen=True)
class MapPool:
    """The candidates of an updated model, and their weights. The selected ensemble is the first candidate.

    Attributes:
        maps: The other candidates. One with no weight is kept, since the next labels may give it some.
        stack: How the candidates are pooled.
        realigned_stack: The same once they are realigned to the very batch that they predict.
        domains: The keys of the domains whose labels they were pooled by.
    """

    maps: tuple[RefittedMap, ...]
    stack: LogLinearPool
    realigned_stack: LogLinearPool
    domains: tuple[int, ...] = ()

    def __call__(self, selected_proba: Array, inputs: Inputs | None) -> Array:
        """Return the pooled probabilities of some rows. `inputs` are needed only if there are maps."""
        member_proba: list[Array | None] = [selected_proba]
        for refitted, weight in zip(self.maps, self.stack.weights[1:], strict=True):
            member_proba.append(refitted(inputs) if weight and inputs is not None else None)
        return self.stack(member_proba)

    def realigned(self, alignment: Scale) -> "MapPool":
        """Return the pool for a batch that has this moment matching."""
        maps = tuple(refitted.aligned_by(alignment) for refitted in self.maps)
        return replace(self, maps=maps, stack=self.realigned_stack)
