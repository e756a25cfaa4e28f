"""The evaluate stage: each learned candidate's evidence, from an index that a worker builds on its embedding."""

from dataclasses import replace

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.learners.voting import Voters
from dshift.maps.candidate import Candidate
from dshift.neighbors.choosing_k import k_among_scores
from dshift.pipeline.search.embedding import ALIGNED, ALONE, held_out_ratios
from dshift.pipeline.search.fitting import joined_map, rows_learned
from dshift.pipeline.search.probes import Probes
from dshift.pipeline.search.workspace import WHOLE_SOURCE, MapKey, Workspace
from dshift.selection.evidence import GEOMETRY_ROWS, Answers, Evidence, Points, evidence_of
from dshift.selection.split import first_rows

VOTER_CELLS, LEAST_VOTERS = 100_000, 3000  # the first is voters times classes: a search in many dimensions is a scan
VOTED_ROWS = 600  # of each fold, by each candidate's own vote


def voters_of(space: Workspace, proba: Array, for_fold: int | None, engine: str = "exact") -> Voters | None:
    """The held-out rows that may inform a fold, placed by their out-of-fold probabilities."""
    folds = space.folds()
    held = folds.held
    rows = np.arange(len(held)) if for_fold is None else np.flatnonzero(folds.split.may_inform(held.folds, for_fold))
    if not len(rows):
        return None
    rows, weights = first_rows(rows, max(LEAST_VOTERS, VOTER_CELLS // space.classes), held.labels, held.weights)
    k = space.settings.k or k_among_scores(len(rows), space.classes)
    return Voters.of(proba[rows], held.labels[rows], weights, space.classes, k, engine, space.settings.seed)


def evaluate(space: Workspace, place: int, candidate: Candidate, variants: int) -> Evidence:
    held, probes, ratios = space.folds().held, Probes.of(space), held_out_ratios(space, place)
    maps = [
        joined_map(space, candidate, MapKey(place, WHOLE_SOURCE, variant == ALIGNED and variants > 1))
        for variant in (ALONE, ALIGNED)
    ]
    proba = [np.zeros((0, space.classes))] * 2
    if probes.unlabeled:
        inputs = probes.encoded(space, maps[ALONE].encoder, candidate.layout.names, maps[ALONE].source)
        proba = [np.exp(fitted.of_encoded(rows)) for fitted, rows in zip(maps, inputs, strict=True)]
    answers = [Answers(ratios[:, min(i, variants - 1)], *probes.split(proba[i])) for i in (ALONE, ALIGNED)]
    points = _points(space, place, candidate, probes, (ratios[:, ALONE] + held.fitted_log_prior).argmax(axis=1))
    evidence = evidence_of(held, answers, points, space.sample("labeled").labels)
    return _with_own_vote(space, replace(evidence, rows=rows_learned(space, candidate)), ratios[:, ALONE])


def _points(space: Workspace, place: int, candidate: Candidate, probes: Probes, guesses: Array) -> Points:
    """An encoder that sees labels sets its own rows apart, so it is measured on a fold that it did not see."""
    held = space.folds().held
    fold = int(held.folds[0]) if candidate.is_supervised else WHOLE_SOURCE
    rows = np.flatnonzero((held.folds == fold) | (fold == WHOLE_SOURCE))[:GEOMETRY_ROWS]
    encoder, names = space.fitted(MapKey(place, fold, False)).encoder, candidate.layout.names
    source = encoder.for_side("source").numbers(space.rows_for(space.sample("source").take(held.rows[rows]))(names))
    target = probes.block.take(slice(probes.unlabeled))
    return Points(source, guesses[rows], encoder.numbers(space.rows_for(target)(names)) if len(target) else source[:0])


def _with_own_vote(space: Workspace, evidence: Evidence, ratios: Array) -> Evidence:
    """Each fold is voted on by an index of the others, in the space of this candidate's probabilities."""
    held, wrong, weights = space.folds().held, [], []
    places, proba = (np.exp(log_softmax(ratios + log_prior)) for log_prior in (held.log_prior, held.fitted_log_prior))
    for fold in np.unique(held.folds).tolist():
        rows, voters = (
            np.flatnonzero(held.folds == fold)[:VOTED_ROWS],
            voters_of(space, places, fold, space.settings.engine),
        )
        votes = voters.vote_on_proba(proba[rows])[0] if voters else proba[rows]
        wrong.append(votes.argmax(axis=1) != held.labels[rows])
        weights.append(held.weights[rows])
        if voters:
            engine = voters.audit.engine if voters.audit else "exact"
            evidence = replace(evidence, k=voters.k, indexed_rows=len(voters.points), engine=engine)
    return replace(evidence, vote_error=float(np.average(np.concatenate(wrong), weights=np.concatenate(weights))))
