"""The evaluate stage: each finalist's evidence, from an index that a worker builds on its embedding."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dshift.adapting.source_index import SourceIndex
from dshift.arrays import Array
from dshift.neighbors.choosing_k import k_among_rows
from dshift.neighbors.index import Index, Points
from dshift.pipeline.execution.tasks import Output
from dshift.pipeline.search import source_points
from dshift.pipeline.search.embedding import ALIGNED, ALONE, Embedding, Scores, held_out_ratios
from dshift.pipeline.search.fitting import Fit, rows_learned
from dshift.pipeline.search.probes import Probes
from dshift.pipeline.search.problem import Problem
from dshift.selection.evidence import Answers, Evidence, evidence_of
from dshift.selection.margins import MARGIN_ROWS, Distances, Margins, margins_of
from dshift.stored import stored

VOTED_ROWS = 500


@stored("evaluation")
@dataclass(frozen=True)
class Evaluation:
    margins: Margins
    evidence: Evidence | None  # a candidate that raced keeps that of its last round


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


def evaluate(problem: Problem, variants: Sequence[Fit], embedding: Embedding, scores: Scores) -> Evaluation:
    """`variants` are the finalist's maps of the whole source."""
    held, sample, ratios = problem.folds().held, problem.sample("source"), held_out_ratios(problem, scores)
    candidate, (tables, (source, target, aligned)) = variants[0].candidate, embedding.load()
    asked, is_indexed = _asked_and_indexed(problem, tables.rows)
    rows, queries = tables.rows[is_indexed], source[np.searchsorted(tables.rows, held.rows[asked])]

    assert sample.weights is not None
    points = Points(source[is_indexed], sample.labels[rows], rows.astype(np.uint32), sample.weights[rows])
    k = min(len(points), problem.settings.k or k_among_rows(points.coordinates, problem.classes))
    engine = source_points.engine_for(problem, len(points), source.shape[1], len(queries))
    index, _, audit = source_points.index_with(problem, engine, [points], k, target if len(target) else queries)
    guesses = (ratios[asked, ALONE] + held.fitted_log_prior[asked]).argmax(axis=1)
    margins = measured(index, Placed(queries, guesses, target, aligned))
    if candidate.head.votes_with_whole_source:
        return Evaluation(margins, None)

    voted = held.take(asked[:VOTED_ROWS])
    wrong = index.vote(queries[:VOTED_ROWS], k).winner != voted.labels
    evidence = replace(
        evidence_of(held, _answers(problem, variants, ratios), margins, problem.sample("labeled").labels),
        dimensions=source.shape[1],
        k=k,
        rows=rows_learned(problem, candidate),
        indexed_rows=index.size,
        audit=audit,
        vote_error=float(np.average(wrong, weights=voted.weights)),
    )
    return Evaluation(margins, evidence)


def _asked_and_indexed(problem: Problem, embedded: Array) -> tuple[Array, Array]:
    """Places among the held-out rows of those that are measured against the index; and for each embedded row, whether
    it is in the index, which holds neither those nor their repeats."""
    held, originals = problem.folds().held, problem.folds().split.originals
    asked = np.flatnonzero(np.isin(held.rows, embedded))[: max(1, min(MARGIN_ROWS, len(embedded) // 4))]
    is_indexed = ~np.isin(originals[embedded], originals[held.rows[asked]])
    return asked, is_indexed if is_indexed.any() else ~is_indexed


def _answers(problem: Problem, variants: Sequence[Fit], ratios: Array) -> list[Answers]:
    probes, proba = Probes.of(problem), [np.zeros((0, problem.classes))] * 2
    if probes.unlabeled:
        maps = [variant.load() for variant in variants]
        inputs = probes.encoded(problem, maps[0].encoder, maps[0].inputs, maps[0].source)
        proba = [np.exp(maps[0].of_encoded(inputs[ALONE])), np.exp(maps[-1].of_encoded(inputs[ALIGNED]))]
    return [Answers(ratios[:, min(i, len(variants) - 1)], *probes.split(proba[i])) for i in (ALONE, ALIGNED)]


def source_index(problem: Problem, embedding: Embedding, evaluation: Output[Evaluation]) -> SourceIndex:
    """The model's index, of all the source rows that this finalist embedded."""
    (tables, (points, *_)), margins = embedding.load(), evaluation.load().margins
    positions = problem.sample("source").positions[tables.rows]
    narrow = positions.astype(np.min_scalar_type(positions.max()))
    return replace(tables.blank, points=points, positions=narrow, near=margins.near, radius=margins.radius)
