"""The embed stage of a race: the source's rows under one candidate, in zarr arrays that any worker can index."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from dshift.io import embeddings, records
from dshift.io.location import Location
from dshift.maps.recipe import Recipe
from dshift.neighbors.index import Points
from dshift.pipeline.rows import Part
from dshift.pipeline.search.study import Study

PIECE_CELLS = 2**22


def worth_storing(study: Study, recipe: Recipe) -> bool:
    """A choice of columns is a view of the table, which is read as quickly as a copy would be."""
    return recipe.columns is None or study.settings.engine not in ("auto", "exact")


def write(study: Study, recipe: Recipe, rows: int, part: Part | None, folder: Location) -> list[str]:
    """The first `rows` of the seeded order; or those of them in one part of the table. Returns the pieces' names."""
    fitted, names = study.fit_for_race(recipe), list[str]()
    for points, held_out in _sides(study.points_by_side(fitted, 0, rows, part)):
        names.append(f"{'scored' if held_out else 'indexed'}-{part.start if part else 0}-{len(names)}")
        embeddings.write(folder / f"{names[-1]}.zarr", points.coordinates)
        records.save(folder / f"{names[-1]}.npz", replace(points, coordinates=np.zeros(0)))
    return names


def _sides(pairs: Iterator[tuple[Points, Points]]) -> Iterator[tuple[Points, bool]]:
    waiting: list[tuple[Points, Points]] = []

    def drained() -> list[tuple[Points, bool]]:
        joined = [(Points.join([pair[side] for pair in waiting]), bool(side)) for side in (0, 1) if waiting]
        waiting.clear()
        return [own for own in joined if len(own[0])]

    for pair in pairs:
        waiting.append(pair)
        if sum(own.coordinates.size for pair in waiting for own in pair) >= PIECE_CELLS:
            yield from drained()
    yield from drained()


def read(folder: Location, names: Sequence[str], low: int, high: int, held_out: bool) -> Iterator[Points]:
    """As `Study.points` would give them."""
    for name in names:
        if name.startswith("scored") == held_out:
            points: Points = records.load(folder / f"{name}.npz")
            if len(wanted := np.flatnonzero((low <= points.ranks) & (points.ranks < high))):
                points = replace(points, coordinates=embeddings.read(folder / f"{name}.zarr"))
                yield points if len(wanted) == len(points) else points.take(wanted)
