"""Nearest-neighbour novelty detection for whole batches.

A batch is novel if it lies much further from its nearest known batch than any step between the known ones. So a trend
or a season, whose batches each lie near an earlier one, is never novel however far it goes, and a sudden step is. For a
batch in a sequence, the step is its distance from the nearest earlier one. Domains have no order, so their steps are
the edges of their minimum spanning tree. The test takes any distance, and needs no model of the batches.
"""

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T")
U = TypeVar("U")
MARGIN = 2  # times the largest known step


@dataclass(frozen=True)
class KnownBatches(Generic[T]):
    """The batches that a new one is compared with.

    Attributes:
        tables: A summary of the whole of each known table, such as a source and a target.
        domains: For each of those tables, its domains or periods, if it has several.
        later: Later batches, oldest first.
    """

    tables: Sequence[T]
    domains: Sequence[Sequence[T]] = ()
    later: Sequence[T] = ()

    def __len__(self) -> int:
        """Count the separate batches. A table that has domains is only their union."""
        return len(self.tables) + sum(max(0, len(of_table) - 1) for of_table in self.domains) + len(self.later)

    def __iter__(self) -> Iterator[T]:
        """Yield every known batch, starting with the likeliest to be near a new one."""
        yield from reversed(self.later)
        yield from reversed(self.tables)
        for of_table in self.domains:
            yield from of_table

    def mapped(self, function: Callable[[T], U | None]) -> "KnownBatches[U]":
        """Return what a function makes of each batch, without the batches of which it makes None."""

        def each(batches: Sequence[T]) -> list[U]:
            return [value for value in map(function, batches) if value is not None]

        return KnownBatches(each(self.tables), [each(of_table) for of_table in self.domains], each(self.later))

    def novelty(self, batch: T, distance: Callable[[T, T], float], floor: float) -> float:
        """Return a batch's distance from its nearest known batch if that is unprecedented, and otherwise zero.

        Args:
            batch: The new batch.
            distance: How far a batch lies from a known one. It need not be symmetric.
            floor: The largest distance that is never novel.

        Example:
            >>> def gap(batch, known):
            ...     return abs(batch - known)
            >>> trend = KnownBatches([0], later=[1, 2, 3, 4])
            >>> trend.novelty(5, gap, floor=0), trend.novelty(9, gap, floor=0)
            (0.0, 5.0)
        """
        distances = []
        for known in self:
            distances.append(distance(batch, known))
            if distances[-1] <= floor:
                return 0.0
        nearest = min(distances, default=0.0)
        step = nearest / MARGIN
        if not all(_are_connected(of_table, distance, step) for of_table in self.domains):
            return 0.0
        for index, known in enumerate(self.later):
            earlier = list(KnownBatches(self.tables, self.domains, self.later[:index]))
            if earlier and all(distance(known, other) >= step for other in earlier):
                return 0.0
        return float(nearest)


def _are_connected(batches: Sequence[T], distance: Callable[[T, T], float], step: float) -> bool:
    """Return whether steps shorter than `step` link all the batches, so that their spanning tree has no longer edge."""
    frontier = list(batches[:1])
    unreached = list(batches[1:])
    while frontier and unreached:
        batch = frontier.pop()
        is_near = [distance(other, batch) < step and distance(batch, other) < step for other in unreached]
        frontier += itertools.compress(unreached, is_near)
        unreached = [other for other, near in zip(unreached, is_near, strict=True) if not near]
    return not unreached
