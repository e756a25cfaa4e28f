"""Precedents: summaries of earlier batches' columns. A fault that a labelled and sound batch had too is only drift."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.monitor.faults import Column
from dshift.monitor.findings import DRIFTS
from dshift.monitor.reference import Reference, Usual
from dshift.stored import stored


@stored("precedent")
@dataclass(frozen=True)
class Precedent:
    """What one batch had in the columns that its model relies on.

    Attributes:
        places: Each column's index in `usual`, by a key that is the same only where it is encoded in the same way.
        usual: The summary of those columns.
    """

    places: dict[str, int]
    usual: Usual

    @classmethod
    def of(cls, cells: Array, reference: Reference, keys: Sequence[str]) -> "Precedent":
        """Summarise a batch's sample, whose columns and `keys` are in the order of the reference's."""
        important = np.flatnonzero(reference.reliance >= DRIFTS)
        places = {keys[column]: place for place, column in enumerate(important.tolist())}
        return cls(places, Usual.of(cells[:, important], [], reference.code_counts[important]))

    def column(self, key: str, cells: Array, categories: Sequence[str]) -> Column | None:
        """Return another batch's column, to be tested against this batch's. It is None if that was not kept."""
        return Column(cells, categories, self.usual, self.places[key]) if key in self.places else None
