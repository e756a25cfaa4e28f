"""The evaluate stage: each finalist's evidence, from an index that a worker builds on its embedding."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from dshift.adapting.source_index import SourceIndex
from dshift.arrays import Array
from dshift.io import records
from dshift.maps.candidate import Candidate
from dshift.neighbors.choosing_k import k_among_rows
from dshift.neighbors.index import Index, Points
from dshift.pipeline.search import source_points
from dshift.pipeline.search.embedding import ALIGNED, ALONE, EmbeddedTables, held_out_ratios
from dshift.pipeline.search.fitting import joined_map, rows_learned
from dshift.pipeline.search.probes import Probes
from dshift.pipeline.search.workspace import WHOLE_SOURCE, MapKey, Workspace
from dshift.selection.evidence import Answers, Evidence, evidence_of
from dshift.selection.margins import MARGIN_ROWS, Distances, Margins, margins_of

VOTED_ROWS = 500


class Placed(NamedTuple):
    """Rows in one candidate's embedding, none of which is in its index."""

    source: Array
    guesses: Array  # the candidate's, of those
    target: Array
    aligned: Array  # the target again


def measured(index: Index, placed: Placed) -> Margins:
    """Every candidate's margins are measured so: a finalist's here, and a racing one's on its round's index."""
    source, guesses = placed.source[:MARGIN_ROWS], placed.guesses[:MARGIN_ROWS]
    rows = source, placed.target, placed.aligned
    distances = (index.vote(points, 1).nearest if len(points) else np.zeros(0) for points in rows)
    return margins_of(source, guesses, Distances(*distances))


def evaluate(space: Workspace, place: int, candidate: Candidate, variants: int) -> Evidence:
    """Also stores the margins, from which `source_index` makes the model's index if this candidate wins."""
    held, sample, ratios = space.folds().held, space.sample("source"), held_out_ratios(space, place)
    tables = EmbeddedTables.load(space, place)
    source, target, aligned = tables.read(space, place)
    asked, is_indexed = _asked_and_indexed(space, tables.rows)
    rows, queries = tables.rows[is_indexed], source[np.searchsorted(tables.rows, held.rows[asked])]

    assert sample.weights is not None
    points = Points(source[is_indexed], sample.labels[rows], rows.astype(np.uint32), sample.weights[rows])
    k = min(len(points), space.settings.k or k_among_rows(points.coordinates, space.classes))
    engine = source_points.engine_for(space, len(points), source.shape[1], len(queries))
    index, _, audit = source_points.index_with(space, engine, [points], k, target if len(target) else queries)
    guesses = (ratios[asked, ALONE] + held.fitted_log_prior[asked]).argmax(axis=1)
    margins = measured(index, Placed(queries, guesses, target, aligned))
    records.save(space.work / "margins" / f"{place}.npz", margins)

    voted = held.take(asked[:VOTED_ROWS])
    wrong = index.vote(queries[:VOTED_ROWS], k).winner != voted.labels
    answers = _answers(space, place, candidate, ratios, variants)
    return replace(
        evidence_of(held, answers, margins, space.sample("labeled").labels),
        dimensions=source.shape[1],
        k=k,
        rows=rows_learned(space, candidate),
        indexed_rows=index.size,
        audit=audit,
        vote_error=float(np.average(wrong, weights=voted.weights)),
    )


def _asked_and_indexed(space: Workspace, embedded: Array) -> tuple[Array, Array]:
    """Places among the held-out rows of those that are measured against the index; and for each embedded row, whether
    it is in the index, which holds neither those nor their repeats."""
    held, originals = space.folds().held, space.folds().split.originals
    asked = np.flatnonzero(np.isin(held.rows, embedded))[: max(1, min(MARGIN_ROWS, len(embedded) // 4))]
    is_indexed = ~np.isin(originals[embedded], originals[held.rows[asked]])
    return asked, is_indexed if is_indexed.any() else ~is_indexed


def _answers(space: Workspace, place: int, candidate: Candidate, ratios: Array, variants: int) -> list[Answers]:
    probes = Probes.of(space)
    maps = [
        joined_map(space, candidate, MapKey(place, WHOLE_SOURCE, variant == ALIGNED and variants > 1))
        for variant in (ALONE, ALIGNED)
    ]
    proba = [np.zeros((0, space.classes))] * 2
    if probes.unlabeled:
        inputs = probes.encoded(space, maps[ALONE].encoder, candidate.layout.names, maps[ALONE].source)
        proba = [np.exp(fitted.of_encoded(rows)) for fitted, rows in zip(maps, inputs, strict=True)]
    return [Answers(ratios[:, min(i, variants - 1)], *probes.split(proba[i])) for i in (ALONE, ALIGNED)]


def source_index(space: Workspace, place: int) -> SourceIndex:
    """Of all the source rows that this finalist embedded."""
    tables = EmbeddedTables.load(space, place)
    margins: Margins = records.load(space.work / "margins" / f"{place}.npz")
    positions = space.sample("source").positions[tables.rows]
    points, narrow = tables.read(space, place)[0], positions.astype(np.min_scalar_type(positions.max()))
    return replace(tables.blank, points=points, positions=narrow, near=margins.near, radius=margins.radius)
