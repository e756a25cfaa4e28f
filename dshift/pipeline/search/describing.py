"""The tasks that look at the sample beside the split: a search among columns, and pictures for the report."""

from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.maps import catalogue
from dshift.maps.recipe import Sample
from dshift.pipeline.search.problem import Problem
from dshift.selection import column_search, description
from dshift.selection.moved_columns import moved_columns

LEAST_SEARCHED_ROWS, SEARCHED_ROWS = 200, 4500


def searched_rows(rows: int) -> Array:
    """The rows that the search among columns sees. They are never scored, since the winner would flatter itself."""
    return np.arange(2, min(rows, SEARCHED_ROWS), 3) if rows >= 5 * LEAST_SEARCHED_ROWS else np.arange(0)


def _sample(problem: Problem, names: tuple[str, ...], rows: Array | slice, target_rows: int) -> Sample:
    source, target = problem.sample("source").take(rows), problem.target().take(slice(target_rows))
    cells, target_cells = (problem.rows_for(block)(names) for block in (source, target))
    return problem.full_schema.layout(names).sample(cells, source.labels, problem.classes, target_cells)


def search_columns(problem: Problem, pool: tuple[str, ...]) -> list[tuple[str, ...]]:
    """Subsets of the columns whose vote may beat the maps that read them all."""
    source = problem.sample("source")
    searched = searched_rows(len(source))
    if not len(searched) and len(source) >= LEAST_SEARCHED_ROWS and len(pool) <= column_search.FEW_COLUMNS:
        searched = np.arange(len(source))  # so few subsets cannot flatter their winner
    if len(pool) < 2 or not len(searched) or problem.classes > catalogue.MOST_TREE_CLASSES:
        return []
    numbers = tuple(name for name in pool if problem.schema.by_name[name].kind == "number")
    subsets: list[tuple[str, ...]] = []
    if len(numbers) > 1:
        sample, places = _sample(problem, numbers, searched, 250), problem.full_schema.only(numbers).places
        subsets = column_search.equally_good_subsets(sample, places)
    codes = [
        name
        for name in numbers
        if column_search.worth_looking_up(problem.rows_for(source)([name])[:, 0], source.labels)
    ]
    return list(dict.fromkeys([*subsets, *((name,) for name in codes[:3])]))


def describe_columns(problem: Problem) -> dict[str, Any]:
    columns = tuple(f.name for f in problem.full_schema.features if f.kind in ("number", "category"))
    if not columns:
        return {"before": None, "shifts": [], "leaks": {}}
    schema = problem.full_schema.only(columns)
    size = max(600, min(description.EXAMINED_ROWS, 2**21 // schema.width))
    views = description.of_columns(_sample(problem, columns, slice(size), size), schema.places)
    source, target = problem.sample("source").take(slice(size)), problem.target().take(slice(size))
    if not len(target):
        return views | {"shifts": []}
    assert source.weights is not None
    features = [problem.schema.by_name[name] for name in columns]
    categories = [feature.categories if feature.kind == "code" else None for feature in features]
    cells, target_cells = (problem.rows_for(block)(columns) for block in (source, target))
    return views | {"shifts": moved_columns(columns, categories, cells, source.weights, target_cells)}
