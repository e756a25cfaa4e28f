"""Precedents: what a history keeps of each earlier batch, and how far each may be taken as normal."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dshift.arrays import Array
from dshift.monitor.distributions import BatchProfile
from dshift.stored import stored

LASTING = 2  # batches in a row make a lasting change


@stored("batch-record")
@dataclass(frozen=True)
class BatchRecord:
    """What one batch held.

    Attributes:
        keys: For each column of the profile, a key that two models share only if they encode it in the same way.
        profile: The distributions of its important columns.
        rows: The least hashes of its distinct rows, in order, which is a MinHash sketch.
        new_share: The least share of those rows that any earlier batch lacked, if that could be measured.
        repeated_share: The share of its rows that repeat another of its own.
    """

    keys: tuple[str, ...]
    profile: BatchProfile
    rows: Array = field(default_factory=lambda: np.zeros(0, np.uint64))
    new_share: float | None = None
    repeated_share: float = 0.0

    def for_columns(self, keys: Sequence[str]) -> "BatchRecord":
        """Return the record with its columns numbered as these keys are. Any other column is numbered -1."""
        indices = {key: index for index, key in enumerate(keys)}
        columns = np.array([indices.get(key, -1) for key in self.keys], int)
        return replace(self, profile=replace(self.profile, columns=columns))


@dataclass(frozen=True)
class Precedent:
    """An earlier batch of the same job.

    Attributes:
        record: What it held.
        date: Its date.
        is_of_today: Whether it has the date of the batch that is being checked, of which it may be another copy.
        is_sound: Whether it counts as normal: it was not broken, or its change has lasted or comes every week.
        is_labeled: Whether labels have measured its predictions.
        repaired: The features that were repaired to predict it. Its labels say nothing of those as they came.
    """

    record: BatchRecord
    date: str
    is_of_today: bool = False
    is_sound: bool = True
    is_labeled: bool = False
    repaired: frozenset[str] = frozenset()
