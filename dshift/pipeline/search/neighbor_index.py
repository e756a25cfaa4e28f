"""The source's texts or embeddings, kept beside the model so that a row's nearest source rows can be found."""

from typing import Any

import numpy as np

from dshift.adapting.classifier import Classifier
from dshift.io import records
from dshift.io.columns.classes import Classes
from dshift.io.storage.model_file import NeighborIndex
from dshift.kinds import neighbors
from dshift.pipeline.search.workspace import Workspace

SHOWN = 3  # rows in the report, and neighbours of each


def write(space: Workspace, model: Classifier) -> NeighborIndex | None:
    """In the space of the weightiest member that reads a text or a picture."""
    maps = [model.committee.maps[place] for place in np.argsort(-model.committee.weights, kind="stable")]
    name = neighbors.feature_to_index(space.schema, (name for member in maps for name in member.inputs))
    if name is None:
        return None
    first, files = space.sample("source"), []
    for number in range(space.budget.parts):
        block = space.sampler.later_part(number, space.samples()) if number else first
        rows = space.rows_for(block)([name])
        kept = neighbors.usable(rows) & ~(np.isin(block.positions, first.positions) & (number > 0))
        if kept.any():
            files.append(f"neighbors-{number}.npz")
            points = rows[kept] if rows.dtype == object else rows[kept].astype(np.float32)
            records.save(space.model / files[-1], (block.positions[kept], points))
    return NeighborIndex(name, tuple(files))


def examples(space: Workspace, index: NeighborIndex, classes: Classes) -> list[dict[str, Any]]:
    """A few of the target's rows, each with its nearest in the source's sample."""
    role = next((role for role in ("target", "labeled") if role in space.tables), None)
    if role is None:
        return []
    feature, source, target = space.schema.by_name[index.feature], space.sample("source"), space.sample(role)
    source, target = (block.take(neighbors.usable(space.rows_for(block)([feature.name]))) for block in (source, target))
    target = target.take(slice(SHOWN))
    if not len(target) or not len(source):
        return []
    queries, points = (space.rows_for(block)([feature.name]) for block in (target, source))
    places = neighbors.nearest(queries, [(np.arange(len(source)), points)], SHOWN)
    near = neighbors.shown(feature, space.source.table, source.positions[places.ravel()])
    near = [
        row | {"label": classes.values[code]} for row, code in zip(near, source.labels[places.ravel()], strict=True)
    ]
    rows, each = neighbors.shown(feature, space.tables[role].table, target.positions), places.shape[1]
    return [row | {"nearest": near[i * each : (i + 1) * each]} for i, row in enumerate(rows)]
