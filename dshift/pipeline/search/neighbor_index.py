"""The source's texts or embeddings, kept beside the model so that a row's nearest source rows can be found."""

from typing import Any

import numpy as np

from dshift.adapting.classifier import Classifier
from dshift.io import records
from dshift.io.columns.classes import Classes
from dshift.io.location import Location
from dshift.io.storage.model_file import NeighborIndex
from dshift.kinds import neighbors
from dshift.pipeline.search.problem import Problem

SHOWN = 3  # rows in the report, and neighbours of each


def write_neighbors(problem: Problem, model: Classifier, folder: Location) -> NeighborIndex | None:
    """In the space of the weightiest member that reads a text or a picture."""
    maps = [model.committee.maps[place] for place in np.argsort(-model.committee.weights, kind="stable")]
    name = neighbors.feature_to_index(problem.schema, (name for member in maps for name in member.inputs))
    if name is None:
        return None
    first, files = problem.sample("source"), []
    for number in range(problem.budget.parts):
        block = problem.sampler.later_part(number, problem.samples()) if number else first
        rows = problem.rows_for(block)([name])
        kept = neighbors.usable(rows) & ~(np.isin(block.positions, first.positions) & (number > 0))
        if kept.any():
            files.append(f"neighbors-{number}.npz")
            points = rows[kept] if rows.dtype == object else rows[kept].astype(np.float32)
            records.save(folder / files[-1], (block.positions[kept], points))
    return NeighborIndex(name, tuple(files))


def neighbor_examples(problem: Problem, index: NeighborIndex, classes: Classes) -> list[dict[str, Any]]:
    """A few of the target's rows, each with its nearest in the source's sample."""
    role = next((role for role in ("target", "labeled") if role in problem.tables), None)
    if role is None:
        return []
    feature, source, target = problem.schema.by_name[index.feature], problem.sample("source"), problem.sample(role)
    source, target = (
        block.take(neighbors.usable(problem.rows_for(block)([feature.name]))) for block in (source, target)
    )
    target = target.take(slice(SHOWN))
    if not len(target) or not len(source):
        return []
    queries, points = (problem.rows_for(block)([feature.name]) for block in (target, source))
    places = neighbors.nearest(queries, [(np.arange(len(source)), points)], SHOWN)
    near = neighbors.shown(feature, problem.source.table, source.positions[places.ravel()])
    near = [
        row | {"label": classes.values[code]} for row, code in zip(near, source.labels[places.ravel()], strict=True)
    ]
    rows, each = neighbors.shown(feature, problem.tables[role].table, target.positions), places.shape[1]
    return [row | {"nearest": near[i * each : (i + 1) * each]} for i, row in enumerate(rows)]
