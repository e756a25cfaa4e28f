"""Keeping the source's texts or pictures beside the model, so that a row's most similar ones can be looked up."""

from collections.abc import Mapping

import numpy as np

from dshift import registry
from dshift.data.features.labels import Classes
from dshift.data.features.rows import RowBlock, ShuffledTable
from dshift.data.files import records
from dshift.data.store.models import NeighborIndex
from dshift.pipeline.selection.assembly import Assembled
from dshift.pipeline.selection.sample import SampledRows
from dshift.results.modalities import RowPreview

SHOWN = 3  # target rows in the report, and neighbours of each


def index_neighbors(sample: SampledRows, assembled: Assembled) -> NeighborIndex | None:
    """Save the source's values of the text or picture that the weightiest member reads, if any. This is a task."""
    if not any(feature.derived or feature.kind == "text" for feature in sample.schema.features):
        return None
    ensemble = assembled.open().ensemble
    weightiest_first = [ensemble.maps[index] for index in np.argsort(-ensemble.weights, kind="stable")]
    inputs = (name for member in weightiest_first for name in member.inputs)
    name = registry.neighbors.feature_to_index(sample.schema, inputs)
    if name is None:
        return None

    first = sample.source()
    # An attempt with other memory may have formed another ensemble, so the files are named for their feature.
    stem = f"neighbors-{list(sample.schema.by_name).index(name)}"
    files = []
    for number in range(sample.sampler.parts):
        block = sample.later_part(number) if number else first
        values = sample.rows_for(block)([name])
        is_kept = registry.neighbors.has_value(values)
        if number:  # a later part shares the first one's rows of the rare classes
            is_kept = is_kept & ~np.isin(block.positions, first.positions)
        if is_kept.any():
            files.append(f"{stem}-{number}.npz")
            points = values[is_kept] if values.dtype == object else values[is_kept].astype(np.float32)
            records.save(assembled.folder / files[-1], (block.positions[is_kept], points))
    return NeighborIndex(name, tuple(files))


def neighbor_examples(
    sample: SampledRows, tables: Mapping[str, ShuffledTable], index: NeighborIndex, classes: Classes
) -> list[RowPreview]:
    """Return a few of the target's rows for the report, each with its nearest rows in the source's sample."""
    neighbors = registry.neighbors
    feature = sample.schema.by_name[index.feature]

    def with_values(block: RowBlock) -> RowBlock:
        return block.take(neighbors.has_value(sample.rows_for(block)([feature.name])))

    role = "target" if "target" in tables else "labeled"
    if role not in tables:
        return []
    source = with_values(sample.source())
    target = with_values(sample.unlabeled() if role == "target" else sample.labeled()).take(slice(SHOWN))
    if not len(target) or not len(source):
        return []

    queries = sample.rows_for(target)([feature.name])
    points = sample.rows_for(source)([feature.name])
    nearest = neighbors.nearest_source_rows(queries, [(np.arange(len(source)), points)], SHOWN)
    source_rows = neighbors.preview_rows(feature, tables["source"].table, source.positions[nearest.ravel()])
    labels = [classes.values[code] for code in source.labels[nearest.ravel()]]
    source_rows = [row.updated(label=label) for row, label in zip(source_rows, labels, strict=True)]
    target_rows = neighbors.preview_rows(feature, tables[role].table, target.positions)
    each = nearest.shape[1]
    return [row.updated(nearest=source_rows[i * each : (i + 1) * each]) for i, row in enumerate(target_rows)]
