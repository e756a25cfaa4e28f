"""Each finalist's embedding of the source and the target, as a chunked zarr array; and its scores of held-out rows."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.adapting.source_index import SourceIndex
from dshift.arrays import Array, groups_of, spans
from dshift.io.location import Location
from dshift.io.storage import embeddings
from dshift.learners.examples import Inputs
from dshift.maps.candidate import FittedMap
from dshift.maps.metric import FITTED_ROWS, Metric
from dshift.pipeline.execution.tasks import Output, load_each
from dshift.pipeline.search.fitting import Fit
from dshift.pipeline.search.probes import Probes
from dshift.pipeline.search.problem import Problem
from dshift.selection.held_out import log_ratios
from dshift.selection.margins import MARGIN_ROWS
from dshift.stored import stored

ALONE, ALIGNED = 0, 1  # along the second axis of the held-out scores
EMBEDDED_ROWS = 2**14  # at once
Scores = Sequence[Output[Array]]  # one candidate's, of each fold in order


@stored("embedded-tables")
@dataclass(frozen=True)
class EmbeddedTables:
    """What an embedding's array holds: these rows of the source, the target's probes, and those again, aligned."""

    rows: Array  # places in the source's sample
    blank: SourceIndex  # that embeds a row as these were. It has no points or radii yet


@dataclass(frozen=True)
class Embedding:
    """The output of `embed`, and the array that it wrote."""

    tables: Output[EmbeddedTables]
    array: Location

    def load(self) -> tuple[EmbeddedTables, list[Array]]:
        """Also the source's points, the target's, and the aligned target's."""
        tables = self.tables.load()
        source, probes = np.split(embeddings.read(self.array), [len(tables.rows)])
        return tables, [source, *np.split(probes, 2)]


def unseen_rows(problem: Problem, stand_in: Fit) -> tuple[Array, FittedMap]:
    """One held-out fold, and the map that was fitted without it. They stand in for the source under an encoder that
    learns class scores, since it gives wider ones to the rows that it learned from than to any others."""
    held = problem.folds().held
    return held.rows[held.folds == held.folds[0]], stand_in.load()


def embed(problem: Problem, whole: Fit, stand_in: Fit | None, array: Location) -> EmbeddedTables:
    source, held, fitted = problem.sample("source"), problem.folds().held, whole.load()
    rows = np.union1d(np.arange(min(len(source), problem.budget.index_rows)), held.rows[:MARGIN_ROWS])
    of_source = fitted.for_side("source")
    if stand_in:
        rows, of_source = unseen_rows(problem, stand_in)
        rows = np.sort(rows)

    def encoded(chosen: Array) -> Inputs:
        return of_source.encoded(problem.rows_for(source.take(chosen))(fitted.inputs))

    code_counts = whole.candidate.layout.code_counts[fitted.encoder.coded]
    metric = Metric.of(of_source, encoded(rows[:FITTED_ROWS]), code_counts)
    points = [metric(encoded(rows[low:high])) for low, high in spans(len(rows), EMBEDDED_ROWS)]
    probes = Probes.of(problem)
    if probes.unlabeled:
        variants = probes.encoded(problem, fitted.encoder, fitted.inputs, fitted.source)
        points += [metric(variant.take(slice(probes.unlabeled))) for variant in variants]
    embeddings.write(array, np.concatenate(points))
    blank = SourceIndex(fitted.inputs, fitted.encoder, fitted.source, metric, np.zeros(0), None, 0.0, 0.0)
    return EmbeddedTables(rows, blank)


def score(problem: Problem, fold: int, variants: Sequence[Fit]) -> Array:
    """A fold's log likelihood ratios, as (rows, 2, classes): left alone, and with each domain aligned on its own."""
    maps = [variant.load() for variant in variants]
    alone, aligned = maps[0].for_side("source"), maps[-1]  # they share their encoder
    held = problem.folds().held.take(problem.folds().held.folds == fold)
    encoded = alone.encoded(problem.rows_for(problem.sample("source").take(held.rows))(alone.inputs))
    log_proba = np.empty((len(encoded), 2, problem.classes), np.float32)
    log_proba[:] = alone.of_encoded(encoded)[:, None]
    if problem.folds().split.kind != "rows":  # random rows need no aligning
        for rows in groups_of(held.domains):
            encoded.numbers[rows] = aligned.source.alignment(encoded.numbers[rows])(encoded.numbers[rows])
        log_proba[:, ALIGNED] = aligned.of_encoded(encoded)
    return log_ratios(log_proba, held.fold_log_priors[fold]).astype(np.float32)


def held_out_ratios(problem: Problem, scores: Scores) -> Array:
    """A candidate's scores of all the held-out rows, as (rows, 2, classes)."""
    folds = problem.folds()
    ratios = np.empty((len(folds.held), 2, problem.classes), np.float32)
    for fold, of_fold in zip(folds.scored, load_each(scores), strict=True):
        ratios[folds.held.folds == fold] = of_fold
    return ratios
