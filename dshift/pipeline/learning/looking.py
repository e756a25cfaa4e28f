"""The tasks that look at the sample beside the split: a search among columns, and pictures for the report."""

from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.maps import catalogue
from dshift.maps.recipe import Sample
from dshift.pipeline.learning.workspace import Workspace
from dshift.selection import column_search, description

LEAST_SEARCHED_ROWS, SEARCHED_ROWS = 1000, 4500


def searched_rows(rows: int) -> Array:
    """The rows that the search among columns sees. They are never scored, since the winner would flatter itself."""
    return np.arange(2, min(rows, SEARCHED_ROWS), 3) if rows >= LEAST_SEARCHED_ROWS else np.arange(0)


def _filled_sample(space: Workspace, names: tuple[str, ...], rows: Array | slice, target_rows: int) -> Sample:
    """Some of the sampled rows, as the maps that take no blanks or codes read them."""
    blocks, layout = space.samples().blocks, space.full_schema.layout(names)
    source = blocks["source"].take(rows)
    target = blocks.get("target", blocks.get("labeled", source.take(slice(0)))).take(slice(target_rows))
    own, other = (layout.fill(space.rows_for(block)(names)) for block in (source, target))
    columns = layout.fill.mean, layout.deviation, layout.indicators
    return Sample(own, source.labels, space.classes, other, own[:0], source.labels[:0], *columns)


def search_columns(space: Workspace, pool: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Subsets of the columns whose vote may beat the maps that read them all."""
    source = space.samples().blocks["source"]
    searched = searched_rows(len(source))
    if len(pool) < 2 or not len(searched) or space.classes > catalogue.MOST_TREE_CLASSES:
        return []
    numbers = tuple(name for name in pool if space.schema.by_name[name].kind == "number")
    found: list[tuple[str, ...]] = []
    if len(numbers) > 1:
        sample, places = _filled_sample(space, numbers, searched, 250), space.full_schema.only(numbers).places
        found = column_search.search_columns(sample, places, best=1, rows=np.arange(len(searched)))
    codes = [
        name for name in numbers if column_search.worth_looking_up(space.rows_for(source)([name])[:, 0], source.labels)
    ]
    return list(dict.fromkeys([*found, *((name,) for name in codes[:3])]))


def describe_columns(space: Workspace) -> dict[str, Any]:
    columns = tuple(f.name for f in space.full_schema.features if f.kind in ("number", "category"))
    if not columns:
        return {"before": None, "shifts": [], "leaks": {}}
    own = space.full_schema.only(columns)
    size = max(600, min(description.EXAMINED_ROWS, 2**21 // own.width))
    return description.of_columns(_filled_sample(space, columns, slice(size), size), own.places)
