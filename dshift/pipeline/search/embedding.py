"""The embed stage: each finalist's embedding of the source and the target, and its scores of the held-out rows.

Both go into chunked zarr arrays, from which any worker can read them.
"""

from dataclasses import dataclass

import numpy as np

from dshift.adapting.source_index import SourceIndex
from dshift.arrays import Array, groups_of, spans
from dshift.io import records
from dshift.io.storage import embeddings
from dshift.learners.examples import Inputs
from dshift.maps.candidate import Candidate, FittedMap
from dshift.maps.metric import FITTED_ROWS, Metric
from dshift.pipeline.search.fitting import joined_map
from dshift.pipeline.search.indexing import voting_map
from dshift.pipeline.search.probes import Probes
from dshift.pipeline.search.workspace import WHOLE_SOURCE, MapKey, Workspace
from dshift.selection.held_out import log_ratios
from dshift.selection.margins import MARGIN_ROWS
from dshift.stored import stored

ALONE, ALIGNED = 0, 1  # along the second axis of the held-out scores
EMBEDDED_ROWS = 2**14  # at once


@stored("embedded-tables")
@dataclass(frozen=True)
class EmbeddedTables:
    """What an embedding's array holds: these rows of the source, the target's probes, and those again, aligned."""

    rows: Array  # places in the source's sample
    blank: SourceIndex  # that embeds a row as these were. It has no points or radii yet

    @staticmethod
    def load(space: Workspace, place: int) -> "EmbeddedTables":
        return records.load(space.work / "embeddings" / f"{place}.npz")

    def read(self, space: Workspace, place: int) -> list[Array]:
        """The source's points, the target's, and the aligned target's."""
        source, probes = np.split(embeddings.read(space.embedding(place)), [len(self.rows)])
        return [source, *np.split(probes, 2)]


def unseen_rows(space: Workspace, place: int) -> tuple[Array, FittedMap]:
    """One held-out fold, and the map that was fitted without it. They stand in for the source under an encoder that
    learns class scores, since it gives wider ones to the rows that it learned from than to any others."""
    held = space.folds().held
    fold = int(held.folds[0])
    return held.rows[held.folds == fold], space.fitted(MapKey(place, fold, False))


def embed(space: Workspace, place: int, candidate: Candidate) -> None:
    key, source, held = MapKey(place, WHOLE_SOURCE, False), space.sample("source"), space.folds().held
    voting = candidate.head.votes_with_whole_source
    fitted = voting_map(space, key, candidate) if voting else joined_map(space, candidate, key)
    rows = np.union1d(np.arange(min(len(source), space.budget.index_rows)), held.rows[:MARGIN_ROWS])
    of_source = fitted.for_side("source")
    if candidate.is_supervised and not voting:
        rows, of_source = unseen_rows(space, place)
        rows = np.sort(rows)

    def encoded(chosen: Array) -> Inputs:
        return of_source.encoded(space.rows_for(source.take(chosen))(fitted.inputs))

    metric = Metric.of(of_source, encoded(rows[:FITTED_ROWS]), candidate.layout.code_counts[fitted.encoder.coded])
    points = [metric(encoded(rows[low:high])) for low, high in spans(len(rows), EMBEDDED_ROWS)]
    probes = Probes.of(space)
    if probes.unlabeled:
        variants = probes.encoded(space, fitted.encoder, fitted.inputs, fitted.source)
        points += [metric(variant.take(slice(probes.unlabeled))) for variant in variants]
    embeddings.write(space.embedding(place), np.concatenate(points))
    blank = SourceIndex(fitted.inputs, fitted.encoder, fitted.source, metric, np.zeros(0), None, 0.0, 0.0)
    records.save(space.work / "embeddings" / f"{place}.npz", EmbeddedTables(rows, blank))


def score(space: Workspace, place: int, fold: int, variants: int) -> None:
    """A fold's log likelihood ratios, as (rows, 2, classes): left alone, and with each domain aligned on its own."""
    alone = space.fitted(MapKey(place, fold, False)).for_side("source")
    aligned = space.fitted(MapKey(place, fold, True)) if variants > 1 else alone  # they share their encoder
    held = space.folds().held.take(space.folds().held.folds == fold)
    encoded = alone.encoded(space.rows_for(space.sample("source").take(held.rows))(alone.inputs))
    log_proba = np.empty((len(encoded), 2, space.classes), np.float32)
    log_proba[:] = alone.of_encoded(encoded)[:, None]
    if space.folds().split.kind != "rows":  # random rows need no aligning
        for rows in groups_of(held.domains):
            encoded.numbers[rows] = aligned.source.alignment(encoded.numbers[rows])(encoded.numbers[rows])
        log_proba[:, ALIGNED] = aligned.of_encoded(encoded)
    embeddings.write(space.held_out_scores(place, fold), log_ratios(log_proba, held.fold_log_priors[fold]))


def held_out_ratios(space: Workspace, place: int) -> Array:
    """Of shape (held-out rows, 2, classes)."""
    held = space.folds().held
    ratios = np.empty((len(held), 2, space.classes), np.float32)
    for fold in np.unique(held.folds).tolist():
        ratios[held.folds == fold] = embeddings.read(space.held_out_scores(place, fold))
    return ratios
