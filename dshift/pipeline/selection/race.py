"""Racing the k-NN votes of listed maps: each round indexes more of the source, and drops those that cannot win."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dshift.arrays import Array, normalise_rows, spans
from dshift.candidates.candidate import Candidate, TrainingRows
from dshift.candidates.encoders import Encoder
from dshift.data.features.rows import Partition
from dshift.learners.neighbors.choice_of_k import k_grid
from dshift.learners.neighbors.index import MAX_KDTREE_DIMENSIONS
from dshift.methods.cross_validation import NEVER, HeldOutRows
from dshift.methods.one_standard_error_rule import largest_k_within_standard_error
from dshift.methods.prior_correction import log_likelihood_ratios
from dshift.methods.racing import race_survivors, round_sizes
from dshift.pipeline.selection.evaluation import Evaluator
from dshift.pipeline.selection.evidence import (
    ALIGNED,
    UNALIGNED,
    Evidence,
    VariantScores,
    gather_evidence,
    measure_margins,
)
from dshift.pipeline.selection.folds import Folds
from dshift.pipeline.selection.points import EmbeddedRows, Indexer, SourceReader, read_chunks, write_chunks
from dshift.pipeline.selection.ranking import Reducer
from dshift.pipeline.selection.sample import Probes, SplitSample
from dshift.policy import Policy
from dshift.runtime.tasks import TaskOutput, load_inputs, own_side_file
from dshift.runtime.workers import sample_rows

CHUNKS_SUFFIX = "-chunks"  # of the side folder that holds one part of an embedding
FEW_CANDIDATES = 16
FIRST_ROUND_SCORED_ROWS = 3000  # of the held-out rows, if the candidates are more than a few
ENCODER_ROWS = 20_000
MAX_CANDIDATES_PER_TASK = 32
# These are nominal CPU seconds, by a formula, so that no clock decides a result.
ROUND_BUDGET = 10.0
FIRST_ROUND_BUDGET = 30.0
FIRST_ROUND_BUDGET_EACH = 0.4
READ_COST = 8e-8  # for each row of a table that is read to its end
FoldGroup = tuple[int, ...]  # folds that are left out of one index together


@dataclass(frozen=True)
class Round:
    """One round: it indexes the first `size` source rows, and scores the first `scored` held-out rows."""

    size: int
    scored: int


@dataclass(frozen=True)
class Runner:
    """A candidate in one round, with handles on what it needs there.

    Attributes:
        candidate: The candidate.
        encoders: Its encoder without each group of folds. A choice of columns has none, since that is quick to refit.
        chunks: For each part of the source, the number of chunks in its zarr embedding. There is one only if the round
            has more rows than the sample.
    """

    candidate: Candidate
    encoders: dict[FoldGroup, TaskOutput[Encoder]]
    chunks: Sequence[TaskOutput[int]] = ()

    def encoder(self, sample: SplitSample, group: FoldGroup) -> Encoder:
        """Return its encoder for scoring these folds."""
        left_out = _folds_left_out_of_encoder(self.candidate, sample.folds(), group)
        return self.encoders[left_out].load() if self.encoders else fit_encoder(sample, self.candidate, left_out)

    def source(self, reader: SourceReader, encoder: Encoder, size: int) -> Iterator[EmbeddedRows]:
        """Yield the source's first `size` rows under that encoder."""
        inputs = self.candidate.layout.names
        if self.chunks:
            folders = [output.side_file(CHUNKS_SUFFIX) for output in self.chunks]
            return itertools.chain.from_iterable(map(read_chunks, folders, load_inputs(self.chunks)))
        if size <= reader.sample_size:
            return reader.from_sample(encoder, inputs, size)
        return reader.from_table(encoder, inputs, (0, size))


class Race:
    """Submits the rounds of one race, and waits for each. It stays on the driver."""

    def __init__(self, evaluator: Evaluator, reader: SourceReader, candidates: Mapping[int, Candidate]) -> None:
        self._executor = evaluator.executor
        self._work = evaluator.work
        self._folds = evaluator.folds
        self._reader = reader
        self._candidates = candidates
        self._scorer = VoteScorer(
            reader, evaluator.indexer, evaluator.trainer.options.k, evaluator.variants, evaluator.policy
        )
        self._encoders = dict[str, TaskOutput[Encoder]]()  # each is fitted once, for all the rounds that need it
        first_size = min(reader.sample_size, sample_rows(reader.sample.schema.batch_width))
        self._sizes = round_sizes(first_size, reader.table.usable_rows)
        self._first_scored = len(self._folds.held)
        if len(candidates) > FEW_CANDIDATES:
            self._first_scored = min(self._first_scored, FIRST_ROUND_SCORED_ROWS)

    def run(self, reducer: Reducer, finalists: int) -> dict[int, Evidence]:
        """Race until only so many finalists are left or paid for. Return each one's evidence from its last round."""
        if not self._candidates:
            return {}
        first_size = self._first_size(finalists)
        evidence = self._run_round(list(self._candidates), Round(first_size, self._first_scored))
        running = dict(evidence)
        all_held_out = len(self._folds.held)
        for size in self._sizes:
            if size < first_size or (size == first_size and self._first_scored == all_held_out):
                continue
            survivors = self._survivors(running, reducer, size, finalists)
            if not survivors:
                break
            running = self._run_round(survivors, Round(size, all_held_out))
            evidence |= running
        return evidence

    def run_on_every_row(self) -> dict[int, Evidence]:
        """Score every candidate on an index of the whole source, and drop none."""
        return self._run_round(list(self._candidates), Round(self._reader.table.usable_rows, len(self._folds.held)))

    def run_smallest_round(self) -> dict[int, Evidence]:
        """Score every candidate on the smallest index alone."""
        return self._run_round(list(self._candidates), Round(self._sizes[0], self._first_scored))

    def _first_size(self, finalists: int) -> int:
        """Return the largest index that every candidate can be given before any is dropped.

        Some maps are poor on a sample and best on the whole source, and an index costs far less than its queries.
        """
        if len(self._candidates) <= finalists:
            return self._sizes[0]
        budget = min(FIRST_ROUND_BUDGET, len(self._candidates) * FIRST_ROUND_BUDGET_EACH)

        def cost(size: int) -> float:
            return sum(self._cost(each, Round(size, self._first_scored)) for each in self._candidates.values())

        return max((size for size in self._sizes if cost(size) <= budget), default=self._sizes[0])

    def _survivors(self, running: Mapping[int, Evidence], reducer: Reducer, size: int, finalists: int) -> list[int]:
        """Return the candidates that go on to a round of this size, best first."""
        indices = list(running)
        evidence = list(running.values())
        scores = reducer.scores(evidence)
        leader = evidence[scores.argmax()]
        standard_errors = np.array([reducer.skill_gap(candidate, leader)[1] for candidate in evidence])
        next_round = Round(size, len(self._folds.held))
        survivors = race_survivors(
            scores,
            reducer.policy.race_standard_errors * standard_errors,
            np.array([self._cost(self._candidates[index], next_round) for index in indices]),
            indifference=reducer.policy.race_indifference,
            budget=ROUND_BUDGET,
            finalists=finalists,
        )
        return [indices[survivor] for survivor in survivors]

    def _cost(self, candidate: Candidate, this: Round) -> float:
        """Return the nominal seconds of one candidate in one round: reading, embedding, indexing and voting."""
        width = max(len(candidate.layout.indicators), 1)
        dimensions = candidate.training_size(this.size, self._reader.sample.classes, 1).columns
        indexes = len(_fold_groups(self._folds, this.size))
        scan = 4e-6 + this.size * (dimensions + 16) * 3e-11
        tree = 8e-6 * 1.5 ** max(dimensions - 3, 0) if dimensions <= MAX_KDTREE_DIMENSIONS else scan
        indexing_and_voting = this.size * (width * 4e-8 + 1e-7) + this.scored // indexes * min(scan, tree)
        reading = READ_COST * self._reader.table.usable_rows if this.size > self._reader.sample_size else 0.0
        return self._scorer.variants * indexes * (indexing_and_voting + reading)

    def _run_round(self, indices: Sequence[int], this: Round) -> dict[int, Evidence]:
        """Score these candidates in one round, a few to a task, and wait for their evidence."""
        if not indices:
            return {}
        runners = self._submit_embeddings(self._submit_encoders(indices, this), this)
        per_task = max(1, min(MAX_CANDIDATES_PER_TASK, len(indices) // 16))
        calls = {
            indices[low]: partial(self._scorer.race_round, [runners[index] for index in indices[low:high]], this)
            for low, high in spans(len(indices), per_task)
        }
        stage = f"Racing {len(indices):,} candidates on {this.size:,} rows"
        answers = self._executor.map(stage, calls, self._work / "rounds")
        return dict(zip(indices, (evidence for of_task in answers for evidence in of_task), strict=True))

    def _submit_encoders(self, indices: Sequence[int], this: Round) -> dict[int, Runner]:
        """Fit the encoders that these candidates need in this round, and that no earlier round has fitted."""
        names = {index: dict[FoldGroup, str]() for index in indices}
        calls = {}
        for index in indices:
            candidate = self._candidates[index]
            if candidate.columns:
                continue
            for group in _fold_groups(self._folds, this.size):
                left_out = _folds_left_out_of_encoder(candidate, self._folds, group)
                name = names[index][left_out] = "-".join(map(str, (index, *left_out)))
                if name not in self._encoders:
                    calls[name] = partial(fit_encoder, self._reader.sample, candidate, left_out)
        self._encoders |= self._executor.submit("Fitting the listed maps", calls, self._work / "encoders")
        return {
            index: Runner(
                candidate=self._candidates[index],
                encoders={left_out: self._encoders[name] for left_out, name in names[index].items()},
            )
            for index in indices
        }

    def _submit_embeddings(self, runners: dict[int, Runner], this: Round) -> dict[int, Runner]:
        """Embed the rows beyond the sample into zarr. A choice of columns is read as quickly in place."""
        if this.size <= self._reader.sample_size:
            return runners
        embedded = {
            index: runner for index, runner in runners.items() if runner.encoders and not runner.candidate.is_supervised
        }
        parts = self._reader.table.partitions
        calls = {
            f"{index}-{part.start}": partial(embed_runner, self._reader, runner, this.size, part)
            for index, runner in embedded.items()
            for part in parts
        }
        folder = self._work / "embedded"
        written = self._executor.submit(f"Embedding {this.size:,} rows", calls, folder)
        return runners | {
            index: replace(runner, chunks=[written[f"{index}-{part.start}"] for part in parts])
            for index, runner in embedded.items()
        }


def fit_encoder(sample: SplitSample, candidate: Candidate, left_out: FoldGroup) -> Encoder:
    """Fit a candidate's encoder without these folds. This is a task."""
    return candidate.fit_encoder(_encoder_rows(sample, candidate, left_out))


def embed_runner(reader: SourceReader, runner: Runner, size: int, part: Partition) -> int:
    """Write one part's share of the source's first `size` rows as zarr chunks, and count them. This is a task."""
    encoder = runner.encoder(reader.sample, ())
    chunks = reader.from_table(encoder, runner.candidate.layout.names, (0, size), [part])
    return write_chunks(chunks, own_side_file(CHUNKS_SUFFIX))


@dataclass(frozen=True)
class VoteScorer:
    """Cross-validates k-NN votes on a worker.

    Attributes:
        reader: Reads the source.
        indexer: Builds the indexes.
        fixed_k: The user's k. By default, several are tried.
        variants: 2 if the source's domains are also tried aligned, and else 1.
        policy: The tuned constants.
    """

    reader: SourceReader
    indexer: Indexer
    fixed_k: int | None
    variants: int
    policy: Policy

    def race_round(self, runners: Sequence[Runner], this: Round) -> list[Evidence]:
        """Measure each of a few runners in one round. This is a task."""
        return [self._evaluate(runner, this) for runner in runners]

    def _evaluate(self, runner: Runner, this: Round) -> Evidence:
        """Index the source without each group of folds in turn, and vote on that group's held-out rows."""
        sample = self.reader.sample
        candidate = runner.candidate
        inputs = candidate.layout.names
        held = sample.folds().held.take(slice(this.scored))
        held_features = sample.rows_for(sample.source().take(held.rows))(inputs)
        probes = Probes.from_sample(sample)
        ks = [self.fixed_k] if self.fixed_k else k_grid(this.size * 3 // 4)
        # The shares of each vote, by variant, k, row and class.
        held_votes = np.zeros((2, len(ks), len(held), sample.classes), np.float32)
        probe_votes = np.zeros((2, len(ks), len(probes.block), sample.classes), np.float32)

        groups = [group for group in _fold_groups(sample.folds(), this.size) if np.isin(held.folds, group).any()]
        for group in groups:
            encoder = runner.encoder(sample, group)
            training = _encoder_rows(sample, candidate, group)
            training_points = encoder.for_side("source").numbers(training.rows)
            moments = candidate.fit_source_moments(training_points, training)
            rows = np.flatnonzero(np.isin(held.folds, group))
            queries = encoder.for_side("source").numbers(held_features[rows])
            engine = self.indexer.engine_for(this.size, queries.shape[1], len(held))
            # The target is measured once, against the last group's index.
            is_last = group is groups[-1]
            targets = []
            if is_last and probes.unlabeled:
                targets = [each.numbers for each in probes.encoded(sample, encoder, inputs, moments)]

            for variant in range(self.variants):
                alignments = {}
                if variant == ALIGNED:
                    alignments = moments.alignments(training_points, training.domains)
                    moments.align_each_domain(queries, held.domains[rows])
                voters = (
                    chunk.aligned(alignments).take(np.flatnonzero(_may_vote(sample.folds(), chunk.folds, group)))
                    for chunk in runner.source(self.reader, encoder, this.size)
                )
                index, _, audit = self.indexer.build(engine, filter(len, voters), ks[-1], queries)
                held_votes[variant][:, rows] = [votes.shares for votes in index.vote_for_each_k(queries, ks)]
                if is_last and variant == UNALIGNED:
                    predictions = held_votes[UNALIGNED, len(ks) // 2, rows].argmax(axis=1)
                    unlabeled = [np.nan_to_num(own[: probes.unlabeled]) for own in targets] or [queries[:0]] * 2
                    margins = measure_margins(index, queries, predictions, unlabeled, self.policy.margins)
                for target_variant, points in enumerate(targets):
                    if target_variant == variant or self.variants == 1:
                        probe_votes[target_variant] = [votes.shares for votes in index.vote_for_each_k(points, ks)]

        held_votes[ALIGNED] = held_votes[self.variants - 1]
        best = largest_k_within_standard_error(held_votes[ALIGNED], held.labels, held.weights)
        scores = [
            VariantScores(
                _vote_ratios(ks[best], held_votes[variant, best], held), *probes.split(probe_votes[variant, best])
            )
            for variant in (UNALIGNED, ALIGNED)
        ]
        evidence = gather_evidence(held, scores, margins, sample.labeled().labels, self.policy.ranking)
        return replace(
            evidence,
            dimensions=queries.shape[1],
            k=ks[best],
            rows=this.size,
            indexed_rows=index.size,
            audit=audit,
            vote_error=evidence.source_error,
        )


def _vote_ratios(k: int, shares: Array, held: HeldOutRows) -> Array:
    """Turn the shares of k votes into log likelihood ratios, with the prior as one more vote, as the model does."""
    log_proba = np.log(normalise_rows(k * shares + np.exp(held.train_log_prior)))
    return log_likelihood_ratios(log_proba, held.train_log_prior)


def _fold_groups(folds: Folds, size: int) -> list[FoldGroup]:
    """Return the groups of folds that share an index. Random rows can all be left out of one that is large enough."""
    if not folds.has_domains and size >= 4 * len(folds.held):
        return [tuple(folds.scored)]
    return [(fold,) for fold in folds.scored]


def _may_vote(folds: Folds, row_folds: Array, group: FoldGroup) -> Array:
    """Return which source rows, by their folds, may be in the index that scores this group."""
    return folds.split.may_train(row_folds, group[0]) if len(group) == 1 else row_folds == NEVER


def _folds_left_out_of_encoder(candidate: Candidate, folds: Folds, group: FoldGroup) -> FoldGroup:
    """Return the folds that an encoder must not see: those that it scores if it is supervised, and else none.

    None is spelled as a fold beyond the last, so that one encoder serves every group.
    """
    return group if candidate.is_supervised else (folds.split.count,)


def _encoder_rows(sample: SplitSample, candidate: Candidate, left_out: FoldGroup) -> TrainingRows:
    """Return the sample's first rows outside these folds, to fit an encoder on."""
    may_train = _may_vote(sample.folds(), sample.source_folds()[: 2 * ENCODER_ROWS], left_out)
    rows = np.flatnonzero(may_train)[:ENCODER_ROWS] if may_train.any() else np.arange(2)
    return sample.training_rows(candidate.layout.names, rows, sample.source_weights()[rows])
