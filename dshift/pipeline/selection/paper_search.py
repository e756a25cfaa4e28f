"""The search by one of the first paper's three rules, which choose a map for a plain k-NN vote.

`methods/feature_map_selection.py` has the rules. Here their statistics are computed by tasks, exactly and on every row
that their splits name.
"""

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dshift.arrays import Array, spans
from dshift.candidates.candidate import Candidate
from dshift.candidates.encoders import Encoder, MapEncoder
from dshift.candidates.heads import FitOptions, SourceVoteHead
from dshift.candidates.recipes import Recipe, RecipeSample
from dshift.data.features.rows import RowBlock, ShuffledTable
from dshift.data.features.schema import Schema
from dshift.errors import InputError
from dshift.learners.neighbors.choice_of_k import log_squared_k
from dshift.learners.neighbors.index import Index, Points
from dshift.methods.beam_search import Subset
from dshift.methods.feature_map_selection import (
    TARGET_RISK,
    Range,
    RuleSplits,
    RuleStatistics,
    margin_objectives,
    target_risk_objectives,
)
from dshift.methods.margins import nearest_source_distances, source_margin
from dshift.pipeline.scan.features import ChosenFeatures
from dshift.pipeline.selection.column_subsets import score_subsets
from dshift.pipeline.selection.evaluation import Evaluator, Finalist
from dshift.pipeline.selection.evidence import Evidence
from dshift.pipeline.selection.points import Indexer, SourceReader
from dshift.pipeline.selection.race import Race
from dshift.pipeline.selection.ranking import Ranking
from dshift.pipeline.selection.sample import SampledRows
from dshift.pipeline.selection.search import Choice, Search, as_raced
from dshift.policy import MarginPolicy
from dshift.runtime.tasks import TaskOutput, cached_on_worker
from dshift.runtime.workers import sample_rows

MIN_SPLIT_ROWS = 10
MIN_SEARCHED_ROWS = 60
MIN_SHARE_ROWS = 20_000  # of the source, for each task that shares one candidate's statistics
PAIRED_CELLS = 2**22  # that are held at once for the source margin
Share = tuple[int, int]  # (i, n) is the i-th of n equal shares


class PaperSearch(Search):
    """The search that applies "source-margin", "contraction" or "target-risk" to the k-NN vote of each listed map."""

    drops_domain_proxies = False

    @property
    def learns_maps(self) -> bool:
        """Always false: the paper assumes that one of the listed maps removes the shift."""
        return False

    @property
    def chooses_by_target_labels(self) -> bool:
        """Whether the rule is "target-risk". The other two never look at the target's labels."""
        return self.settings.rule == TARGET_RISK

    def choose(
        self,
        evaluator: Evaluator,
        tables: Mapping[str, ShuffledTable],
        candidates: Sequence[Candidate],
        finalists: dict[int, Finalist],
    ) -> Choice:
        """Compute the rule's statistics for every candidate, and take the one that the rule prefers as φ̂."""
        executor = evaluator.executor
        reader = SourceReader(evaluator.trainer.sample, tables["source"], evaluator.trainer.budget.part_rows)
        by_index = dict(enumerate(candidates))
        # The rule does not use this evidence. The verdict does, to say whether other candidates fit as well.
        evidence = list(Race(evaluator, reader, by_index).run_smallest_round().values())
        rule = RuleEvaluator(self._splits(reader.table.usable_rows), self.settings.k, reader, tables, evaluator.indexer)

        def submit_encoders(indices: Sequence[int]) -> dict[int, TaskOutput[Encoder]]:
            calls = {index: partial(rule.fit_encoder, candidates[index]) for index in indices}
            return executor.submit("Fitting the rule's maps", calls, evaluator.work / "rule-encoders")

        # A choice of columns is quicker to fit again than to store.
        encoders = submit_encoders([index for index, candidate in by_index.items() if not candidate.columns])
        statistics = self._statistics(evaluator, rule, candidates, encoders)
        reported = [rule.as_reported(*pair) for pair in zip(evidence, statistics, strict=True)]
        scores, order = self._objectives(reported, reader.table.usable_rows)
        best = order[0]
        statuses = self.reducer(evaluator.folds).statuses(evidence, best, self.learns_maps)

        if best not in encoders:
            encoders |= submit_encoders([best])
        finalists = evaluator.submit({best: as_raced(candidates[best], evidence[best])}, encoders)
        return Choice(Ranking(evidence, reported, scores, order, statuses), finalists)

    def candidates(self, features: ChosenFeatures, classes: int, unusable: Collection[str] = ()) -> list[Candidate]:
        """Return a k-NN vote of the whole source under each listed map."""
        return [
            Candidate(recipe.name, features.schema.layout(recipe.inputs), recipe, SourceVoteHead())
            for recipe in self.listed_recipes(features, unusable)
        ]

    def subset_candidates(
        self, subsets: Sequence[Subset], schema: Schema, others: Sequence[Candidate], unusable: Collection[str]
    ) -> list[Candidate]:
        """Return a k-NN vote of the whole source for each new subset of the columns."""
        small_votes = super().subset_candidates(subsets, schema, others, unusable)
        return [replace(candidate, head=SourceVoteHead()) for candidate in small_votes]

    def column_search(
        self, sample: SampledRows, tables: Mapping[str, ShuffledTable], pool: tuple[str, ...]
    ) -> Callable[[], list[Subset]]:
        """Return the task of a beam search on the source's first rows."""
        return partial(search_columns, sample, tables, pool if self.searches_columns else (), self.policy.margins)

    def final_vote(self, head: SourceVoteHead, source_rows: int, options: FitOptions) -> tuple[Range, int]:
        """Index the rule's final split, with the paper's k."""
        final = self._splits(source_rows).final
        return final, _k_for(final, self.settings.k)

    def _splits(self, source_rows: int) -> RuleSplits:
        """Return the rule's splits of the source, or raise an InputError if it has too few rows to split."""
        rule = self.settings.rule
        if rule != TARGET_RISK and source_rows < MIN_SPLIT_ROWS:
            raise InputError(
                f"--rule {rule} splits the source, and needs {MIN_SPLIT_ROWS} labelled rows; it has {source_rows}. "
                "Use --rule auto."
            )
        return RuleSplits.for_rule(rule, source_rows)

    def _statistics(
        self,
        evaluator: Evaluator,
        rule: "RuleEvaluator",
        candidates: Sequence[Candidate],
        encoders: Mapping[int, TaskOutput[Encoder]],
    ) -> list[RuleStatistics]:
        """Wait for each candidate's statistics. Several tasks share one, if the candidates would leave workers idle."""
        executor = evaluator.executor
        shares = max(1, min(executor.backend.slots // len(candidates), rule.reader.table.usable_rows // MIN_SHARE_ROWS))
        calls = {
            f"{index}-{share}": partial(rule.apply_rule, candidate, encoders.get(index), (share, shares))
            for index, candidate in enumerate(candidates)
            for share in range(shares)
        }
        answers = executor.map(f"Applying {self.settings.rule}", calls, evaluator.work / "statistics")
        return [
            functools.reduce(RuleStatistics.__add__, answers[low:high]) for low, high in spans(len(answers), shares)
        ]

    def _objectives(self, reported: Sequence[Evidence], source_rows: int) -> tuple[Array, list[int]]:
        """Return what the rule maximises for each candidate, and their indices, best first."""
        if self.settings.rule == TARGET_RISK:
            return target_risk_objectives(np.array([each.target_risk for each in reported]))
        return margin_objectives(
            losses=np.array([each.source_loss for each in reported]),
            source_margins=np.array([each.source_margin for each in reported]),
            target_margins=np.array([each.target_margin or 0.0 for each in reported]),
            rows=source_rows,
            contraction=self.policy.margins.contraction,
        )


def search_columns(
    sample: SampledRows, tables: Mapping[str, ShuffledTable], pool: tuple[str, ...], policy: MarginPolicy
) -> list[Subset]:
    """Return the two best subsets of the features in `pool`, by a beam search. This is a task."""
    if len(pool) < 2 or tables["source"].usable_rows < MIN_SEARCHED_ROWS:
        return []
    imputed = _first_rows(sample, tables, pool)
    rows = np.flatnonzero(np.arange(len(imputed.labels)) % 4)
    return list(score_subsets(imputed, sample.full_schema.subset(pool).column_indices, rows, policy))[:2]


@dataclass(frozen=True)
class RuleEvaluator:
    """Computes a rule's statistics on a worker.

    Attributes:
        splits: The rule's ranges of the source.
        fixed_k: The user's k, in place of the paper's.
        reader: Reads the source.
        tables: Each table in its seeded order, by role.
        indexer: Builds the indexes, which are always exact.
    """

    splits: RuleSplits
    fixed_k: int | None
    reader: SourceReader
    tables: Mapping[str, ShuffledTable]
    indexer: Indexer

    def fit_encoder(self, candidate: Candidate) -> Encoder:
        """Fit a candidate's map. One that is supervised sees the training split's labels alone. This is a task."""
        recipe = candidate.encoding
        assert isinstance(recipe, Recipe)
        imputed = _first_rows(self.reader.sample, self.tables, candidate.layout.names)
        training_rows = min(self.splits.train[1], len(imputed.labels))
        rows = np.arange(training_rows) if recipe.supervised and training_rows else None
        return MapEncoder(candidate.layout.fill, recipe.fit(imputed, rows))

    def apply_rule(self, candidate: Candidate, fitted: TaskOutput[Encoder] | None, share: Share) -> RuleStatistics:
        """Compute one share of the statistics that the rule needs of one candidate. This is a task."""
        encoder = fitted.load() if fitted else self.fit_encoder(candidate)
        assert isinstance(encoder, MapEncoder)
        inputs = candidate.layout.names
        statistics = RuleStatistics()
        if self.splits.train[1]:
            statistics += self._source_loss_and_margin(encoder, inputs, share)
        if self.splits.target_margin[1] and share[0] == 0:
            statistics += RuleStatistics(target_margin=self._target_margin(encoder, inputs))
        if "labeled" in self.tables:
            statistics += RuleStatistics(target_mistakes=self._target_mistakes(encoder, inputs, share))
        return statistics

    def as_reported(self, evidence: Evidence, statistics: RuleStatistics) -> Evidence:
        """Put the rule's statistics in place of the sample's. Its loss is the error, and its margins are unscaled."""
        low, high = voters = self.splits.train if self.splits.train[1] else self.splits.final
        k = _k_for(voters, self.fixed_k)
        evidence = replace(evidence, k=k, rows=self.reader.table.usable_rows, indexed_rows=high - low)
        if statistics.scored:
            loss = statistics.errors / statistics.scored
            evidence = replace(
                evidence,
                source_loss=loss,
                source_error=loss,
                source_margin=statistics.source_margin,
                target_margin=statistics.target_margin,
            )
        if len(statistics.target_mistakes):
            evidence = replace(evidence, target_risk=float(statistics.target_mistakes.mean()))
        return evidence

    def _points(self, encoder: Encoder, inputs: tuple[str, ...], ranks: Range) -> Iterator[Points]:
        """Yield one range of the source under a map, in chunks."""
        return (chunk.points for chunk in self.reader.from_table(encoder, inputs, ranks))

    def _index(self, encoder: Encoder, inputs: tuple[str, ...], ranks: Range) -> Index:
        """Build an exact index of one range of the source under a map."""
        return self.indexer.exact(self._points(encoder, inputs, ranks))

    def _source_loss_and_margin(self, encoder: Encoder, inputs: tuple[str, ...], share: Share) -> RuleStatistics:
        """Compute a share of the source loss (Algorithm 3) and of the source margin (Algorithm 4)."""
        index = self._index(encoder, inputs, self.splits.train)
        k = _k_for(self.splits.train, self.fixed_k)
        statistics = RuleStatistics()
        width = 1
        for points in self._points(encoder, inputs, _share_of(self.splits.loss, share)):
            weights = np.ones(len(points))
            if points.weights is not None:  # multiples of 2⁻¹⁶ add exactly, however the rows were shared out
                weights = np.ceil(points.weights * 2.0**16, dtype=float) / 2**16
            is_wrong = index.vote(points.coordinates, k).winner != points.labels
            statistics += RuleStatistics(errors=float(weights[is_wrong].sum()), scored=float(weights.sum()))
            width = points.coordinates.shape[1]

        def in_order(low: int, high: int) -> Array:
            return Points.join(list(self._points(encoder, inputs, (low, high)))).sorted_by_rank().coordinates

        # Each row of the split's first half is paired with one of its second.
        start, stop = self.splits.margin
        half = (stop - start) // 2
        first_rank, last_rank = _share_of((start, start + half), share)
        for low, high in spans(last_rank, PAIRED_CELLS // (width + 4), first_rank):
            first = in_order(low, high)
            second = in_order(low + half, high + half)
            margin = source_margin(first, second, index.vote(first, k).winner, index.vote(second, k).winner)
            statistics += RuleStatistics(source_margin=margin)
        return statistics

    def _target_margin(self, encoder: MapEncoder, inputs: tuple[str, ...]) -> float:
        """Compute the target margin (Algorithm 6): each of l target rows has l source rows to find a near one among."""
        target = encoder.map.embed(_first_rows(self.reader.sample, self.tables, inputs).target, "target")
        low, high = self.splits.target_margin
        size = min(len(target), math.isqrt(high - low))
        nearest = np.full(size, np.inf)
        for points in self._points(encoder, inputs, (low, low + size * size)):
            owners = (points.ranks - low) // size
            nearest = np.minimum(nearest, nearest_source_distances(target[:size], points.coordinates, owners))
        return float(nearest.max())

    def _target_mistakes(self, encoder: Encoder, inputs: tuple[str, ...], share: Share) -> Array:
        """Return whether the final classifier errs on each of a share of the target's labelled rows (Algorithm 1)."""
        labeled = self.tables["labeled"]
        schema = self.reader.sample.schema.subset(inputs)
        index = self._index(encoder, inputs, self.splits.final)
        k = _k_for(self.splits.final, self.fixed_k)
        low, high = _share_of((0, labeled.usable_rows), share)
        is_wrong = np.zeros(high - low, bool)
        for block in filter(len, labeled.scan(schema, low, high)):
            points = encoder.numbers(schema.take_inputs(block.numbers, block.texts, inputs))
            is_wrong[block.ranks - low] = index.vote(points, k).winner != block.labels
        return is_wrong


def _k_for(ranks: Range, fixed_k: int | None) -> int:
    """Return the user's k, or the paper's for an index of this range."""
    return fixed_k or log_squared_k(ranks[1] - ranks[0])


def _share_of(ranks: Range, share: Share) -> Range:
    """Return one of several equal shares of a range."""
    start, stop = ranks
    number, count = share
    return start + (stop - start) * number // count, start + (stop - start) * (number + 1) // count


def _first_rows(sample: SampledRows, tables: Mapping[str, ShuffledTable], names: tuple[str, ...]) -> RecipeSample:
    """Return the first rows of the source and the target in their seeded orders, with no regard to class or weight."""

    def read() -> tuple[RowBlock, RowBlock]:
        size = sample_rows(sample.full_schema.batch_width)
        source = RowBlock.concat_by_rank(tables["source"].scan(sample.schema, 0, size))
        target = tables.get("target", tables.get("labeled"))
        return source, RowBlock.concat_by_rank(target.scan(sample.schema, 0, size)) if target else source.take(slice(0))

    source, target = cached_on_worker("bulk", (sample.output.key, "first rows"), read)
    source_features = sample.rows_for(source)(names)
    target_features = sample.rows_for(target)(names)
    layout = sample.full_schema.layout(names)
    return layout.sample(source_features, source.labels, sample.classes, target_features, source.weights)
