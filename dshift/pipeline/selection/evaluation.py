"""The map step of `select`: for each finalist, the workers fit it, embed the sample into zarr, index that, and measure.

    fit ─┬─ embed ──┬─ evaluate → Evidence
         └─ score ──┘

A finalist is a candidate that is fitted and validated in full. Every learned map is one. A listed map becomes one by
winning the race of `race.py`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dshift.adaptation.source import SourceIndex
from dshift.arrays import Array, indices_by_key, spans
from dshift.candidates.candidate import Candidate
from dshift.candidates.encoders import Encoder
from dshift.candidates.importance_embedding import EMBEDDING_FIT_ROWS, ImportanceEmbedding
from dshift.data.files import embeddings
from dshift.data.files.location import Location
from dshift.learners.examples import Inputs
from dshift.learners.neighbors.choice_of_k import k_for_sample_vote
from dshift.learners.neighbors.index import Points
from dshift.methods.margins import Margins
from dshift.methods.prior_correction import log_likelihood_ratios
from dshift.pipeline.selection.evidence import (
    ALIGNED,
    MARGIN_ROWS,
    UNALIGNED,
    Evidence,
    VariantScores,
    gather_evidence,
    measure_margins,
)
from dshift.pipeline.selection.fits import WHOLE_SOURCE, Fit, MapKey, Trainer
from dshift.pipeline.selection.folds import Folds
from dshift.pipeline.selection.points import Indexer
from dshift.pipeline.selection.sample import Probes, SplitSample
from dshift.policy import Policy
from dshift.runtime.executor import Executor
from dshift.runtime.tasks import TaskOutput, load_inputs, own_side_file
from dshift.stored import stored

ARRAY_SUFFIX = ".zarr"  # of the side file that holds an embedding
EMBEDDED_ROWS = 2**14  # at once
VOTED_ROWS = 500  # on which the k-NN vote of a finalist's index is scored
FoldScores = Sequence[TaskOutput[Array]]  # one candidate's outputs of `score`, for each fold in order


@stored("embedding-record")
@dataclass(frozen=True)
class EmbeddingRecord:
    """What goes with an embedding's zarr array, which holds some source rows, the target's probes, and those aligned.

    Attributes:
        rows: The indices of those source rows in the sample.
        empty_index: An index that embeds a row as these were embedded. It has no points or radii yet.
    """

    rows: Array
    empty_index: SourceIndex


class EmbeddedSample(NamedTuple):
    """The content of an embedding: its record, its source points, and its target points as they are and aligned."""

    record: EmbeddingRecord
    source: Array
    targets: list[Array]


@dataclass(frozen=True)
class Embedding:
    """A handle on the output of `embed`, and on the zarr array that it wrote."""

    record: TaskOutput[EmbeddingRecord]

    def load(self) -> EmbeddedSample:
        """Read the embedding."""
        record = self.record.load()
        points = embeddings.read(self.record.side_file(ARRAY_SUFFIX))
        source, probes = np.split(points, [len(record.rows)])
        return EmbeddedSample(record, source, np.split(probes, 2))


@stored("evaluation")
@dataclass(frozen=True)
class Evaluation:
    """A finalist's margins, and all its evidence. One that raced keeps the evidence of its last round, and has none."""

    margins: Margins
    evidence: Evidence | None


@dataclass(frozen=True)
class Finalist:
    """Handles on the outputs of one candidate's tasks.

    Attributes:
        whole: Its maps of the whole sample: unaligned, and then aligned if the run has that variant.
        cross_fitted: For a supervised encoder, its map without one fold. See `cross_fitted_rows`.
        embedding: The sample under it.
        scores: Its out-of-fold scores.
        evaluation: What was measured of it.
    """

    whole: list[Fit]
    cross_fitted: Fit | None
    embedding: Embedding
    scores: FoldScores
    evaluation: TaskOutput[Evaluation]

    @property
    def candidate(self) -> Candidate:
        """The candidate that it is."""
        return self.whole[0].candidate


@dataclass(frozen=True)
class Evaluator:
    """Submits the tasks of finalists. It stays on the driver.

    Attributes:
        executor: Runs the tasks.
        work: The folder for their outputs.
        trainer: Fits a candidate to the sample.
        indexer: Builds its index.
        folds: The sample's folds.
        variants: 2 if each map is also fitted with the source's domains aligned, and else 1.
        policy: The tuned constants.
    """

    executor: Executor
    work: Location
    trainer: Trainer
    indexer: Indexer
    folds: Folds
    variants: int
    policy: Policy

    def submit(
        self, candidates: Mapping[int, Candidate], encoders: Mapping[int, TaskOutput[Encoder]] | None = None
    ) -> dict[int, Finalist]:
        """Fit, embed, score and evaluate these candidates, by index. Each goes on once its own maps are fitted."""
        executor = self.executor
        sample = self.trainer.sample
        folds = self.folds.scored
        fits = self.trainer.submit_fits(executor, candidates, folds, self.variants, encoders or {}, self.work / "maps")

        def maps_of(index: int, fold: int) -> list[Fit]:
            return [fits[MapKey(index, fold, aligned=bool(variant))] for variant in range(self.variants)]

        whole = {index: maps_of(index, WHOLE_SOURCE) for index in candidates}
        cross_fitted = {
            index: maps_of(index, int(self.folds.held.folds[0]))[UNALIGNED]
            for index, candidate in candidates.items()
            if candidate.is_supervised and not candidate.head.votes_with_whole_source
        }

        index_rows = self.trainer.budget.index_rows
        embedding_calls = {
            index: partial(embed, sample, whole[index][UNALIGNED], cross_fitted.get(index), index_rows)
            for index in candidates
        }
        records = executor.submit("Embedding", embedding_calls, self.work / "embeddings")
        embedded = {index: Embedding(records[index]) for index in candidates}

        scoring_calls = {
            f"{index}-{fold}": partial(score, sample, fold, maps_of(index, fold))
            for index in candidates
            for fold in folds
        }
        scored = executor.submit("Scoring held-out rows", scoring_calls, self.work / "scores")
        scores = {index: [scored[f"{index}-{fold}"] for fold in folds] for index in candidates}

        evaluating_calls = {
            index: partial(
                evaluate,
                sample,
                whole[index],
                embedded[index],
                scores[index],
                indexer=self.indexer,
                fixed_k=self.trainer.options.k,
                rows_learned=self.trainer.budget.rows_learned(candidate, sample.classes),
                policy=self.policy,
            )
            for index, candidate in candidates.items()
        }
        evaluated = executor.submit(
            f"Evaluating {len(candidates)} candidates", evaluating_calls, self.work / "evidence"
        )
        return {
            index: Finalist(whole[index], cross_fitted.get(index), embedded[index], scores[index], evaluated[index])
            for index in candidates
        }

    def evidence(self, finalists: Mapping[int, Finalist]) -> dict[int, Evidence]:
        """Wait for these finalists' evaluations, and return the evidence of those that have not raced."""
        evaluations = self.executor.results(finalist.evaluation for finalist in finalists.values())
        return {index: each.evidence for index, each in zip(finalists, evaluations, strict=True) if each.evidence}


def embed(sample: SplitSample, whole: Fit, cross_fitted: Fit | None, index_rows: int) -> EmbeddingRecord:
    """Write source rows and the target's probe rows, in one finalist's embedding, as a zarr array. This is a task.

    `ImportanceEmbedding` defines that embedding, from the map's encoded columns and their permutation importance.
    """
    source = sample.source()
    fitted = whole.load()
    if cross_fitted:
        rows = np.sort(cross_fitted_rows(sample))
        source_map = cross_fitted.load()
    else:
        rows = np.union1d(np.arange(min(len(source), index_rows)), sample.folds().held.rows[:MARGIN_ROWS])
        source_map = fitted.for_side("source")

    def encoded(indices: Array) -> Inputs:
        return source_map.encode(sample.rows_for(source.take(indices))(fitted.inputs))

    code_counts = whole.candidate.layout.code_counts[fitted.encoder.coded]
    metric = ImportanceEmbedding.fit(source_map, encoded(rows[:EMBEDDING_FIT_ROWS]), code_counts)
    points = [metric(encoded(rows[low:high])) for low, high in spans(len(rows), EMBEDDED_ROWS)]
    probes = Probes.from_sample(sample)
    if probes.unlabeled:
        variants = probes.encoded(sample, fitted.encoder, fitted.inputs, fitted.source_moments)
        points += [metric(variant.take(slice(probes.unlabeled))) for variant in variants]
    embeddings.write(own_side_file(ARRAY_SUFFIX), np.concatenate(points))
    empty_index = SourceIndex(fitted.inputs, fitted.encoder, fitted.source_moments, metric, np.zeros(0), None, 0.0, 0.0)
    return EmbeddingRecord(rows, empty_index)


def cross_fitted_rows(sample: SplitSample) -> Array:
    """Return the held-out rows of one fold, which stand for the source under a supervised encoder.

    Such an encoder spreads the rows that it learned from wider than any others. So the source is represented by these
    rows, under the encoder that was fitted without them.
    """
    held = sample.folds().held
    return held.rows[held.folds == held.folds[0]]


def score(sample: SplitSample, fold: int, variants: Sequence[Fit]) -> Array:
    """Return one fold's out-of-fold log likelihood ratios, of shape (rows, 2 variants, classes). This is a task."""
    folds = sample.folds()
    held = folds.held.take(folds.held.folds == fold)
    maps = [variant.load() for variant in variants]
    unaligned = maps[0].for_side("source")
    aligned = maps[-1]  # the two share their encoder
    encoded = unaligned.encode(sample.rows_for(sample.source().take(held.rows))(unaligned.inputs))
    log_proba = np.empty((len(encoded), 2, sample.classes), np.float32)
    log_proba[:] = unaligned.log_proba_of_encoded(encoded)[:, None]
    if folds.has_domains:  # random rows need no aligning
        for rows in indices_by_key(held.domains):
            encoded.numbers[rows] = aligned.source_moments.alignment(encoded.numbers[rows])(encoded.numbers[rows])
        log_proba[:, ALIGNED] = aligned.log_proba_of_encoded(encoded)
    return log_likelihood_ratios(log_proba, held.fold_log_priors[fold]).astype(np.float32)


def held_out_ratios(sample: SplitSample, scores: FoldScores) -> Array:
    """Join a candidate's scores of each fold into one array for all the held-out rows, in their order."""
    folds = sample.folds()
    ratios = np.empty((len(folds.held), 2, sample.classes), np.float32)
    for fold, of_fold in zip(folds.scored, load_inputs(scores), strict=True):
        ratios[folds.held.folds == fold] = of_fold
    return ratios


def evaluate(
    sample: SplitSample,
    whole: Sequence[Fit],
    embedding: Embedding,
    scores: FoldScores,
    *,
    indexer: Indexer,
    fixed_k: int | None,
    rows_learned: int,
    policy: Policy,
) -> Evaluation:
    """Index a finalist's zarr embedding, and measure its margins and its losses. This is a task."""
    held = sample.folds().held
    ratios = held_out_ratios(sample, scores)
    record, points, targets = embedding.load()

    # Build the index, without the held-out rows that will be measured against it.
    queried, is_indexed = _query_and_index_rows(sample.folds(), record.rows)
    queries = points[np.searchsorted(record.rows, held.rows[queried])]
    rows = record.rows[is_indexed]
    indexed = Points(
        points[is_indexed], sample.source().labels[rows], rows.astype(np.uint32), sample.source_weights()[rows]
    )
    k = min(len(indexed), fixed_k or k_for_sample_vote(indexed.coordinates, sample.classes))
    engine = indexer.engine_for(len(indexed), points.shape[1], len(queries))
    audit_queries = targets[UNALIGNED] if len(targets[UNALIGNED]) else queries
    index, _, audit = indexer.build(engine, [indexed], k, audit_queries)

    predictions = (ratios[queried, UNALIGNED] + held.train_log_prior[queried]).argmax(axis=1)
    margins = measure_margins(index, queries, predictions, targets, policy.margins)
    if whole[UNALIGNED].candidate.head.votes_with_whole_source:
        return Evaluation(margins, None)

    voted = held.take(queried[:VOTED_ROWS])
    vote_mistakes = index.vote(queries[:VOTED_ROWS], k).winner != voted.labels
    variants = _variant_scores(sample, whole, ratios)
    evidence = replace(
        gather_evidence(held, variants, margins, sample.labeled().labels, policy.ranking),
        dimensions=points.shape[1],
        k=k,
        rows=rows_learned,
        indexed_rows=index.size,
        audit=audit,
        vote_error=float(np.average(vote_mistakes, weights=voted.weights)),
    )
    return Evaluation(margins, evidence)


def _query_and_index_rows(folds: Folds, embedded: Array) -> tuple[Array, Array]:
    """Split the embedded rows into queries and the index, which holds neither a query nor a duplicate of one.

    Returns:
        The queries' indices among the held-out rows; and for each embedded row, whether it is in the index.
    """
    originals = folds.split.originals
    max_queries = max(1, min(MARGIN_ROWS, len(embedded) // 4))
    queried = np.flatnonzero(np.isin(folds.held.rows, embedded))[:max_queries]
    is_indexed = ~np.isin(originals[embedded], originals[folds.held.rows[queried]])
    return queried, is_indexed if is_indexed.any() else ~is_indexed


def _variant_scores(sample: SplitSample, whole: Sequence[Fit], ratios: Array) -> list[VariantScores]:
    """Score the target's probe rows as they are and aligned, and pair each with the held-out rows' ratios."""
    probes = Probes.from_sample(sample)
    unaligned_proba = aligned_proba = np.zeros((0, sample.classes))
    if probes.unlabeled:
        maps = [variant.load() for variant in whole]
        unaligned, aligned = probes.encoded(sample, maps[0].encoder, maps[0].inputs, maps[0].source_moments)
        unaligned_proba = np.exp(maps[0].log_proba_of_encoded(unaligned))
        aligned_proba = np.exp(maps[-1].log_proba_of_encoded(aligned))
    last_variant = len(whole) - 1  # without an aligned map, the held-out rows are judged as they are
    return [
        VariantScores(ratios[:, UNALIGNED], *probes.split(unaligned_proba)),
        VariantScores(ratios[:, last_variant], *probes.split(aligned_proba)),
    ]


def source_index(sample: SplitSample, embedding: Embedding, evaluation: TaskOutput[Evaluation]) -> SourceIndex:
    """Return the index that the model keeps: all the source rows that this finalist embedded, with its radii."""
    record, points, _ = embedding.load()
    margins = evaluation.load().margins
    positions = sample.source().positions[record.rows]
    positions = positions.astype(np.min_scalar_type(positions.max()))
    return replace(record.empty_index, points=points, positions=positions, near=margins.near, radius=margins.radius)
