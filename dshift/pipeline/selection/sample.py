"""The random sample of each table, on which the candidates are fitted and compared.

A task is given a small handle on it. Its worker loads the rows once, and keeps them from one task to the next.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dshift import registry
from dshift.adaptation.batches import adaptable_domains
from dshift.arrays import Array, hash_integers
from dshift.candidates.candidate import Candidate, RowsFor, TrainingRows
from dshift.candidates.encoders import Encoder
from dshift.data.features.rows import RowBlock
from dshift.data.features.schema import Schema
from dshift.data.files.location import Location
from dshift.data.tables.table import ASKED_ROW_COLUMN
from dshift.decisions.threshold_sample import reserved_label_count
from dshift.learners.examples import Inputs
from dshift.methods.cross_validation import LABEL_FOLDS, early_stopping_rows
from dshift.methods.grouping import groups_by_key
from dshift.methods.moment_matching import SourceMoments, apply_alignments
from dshift.methods.stratified_sampling import stratified_prefix
from dshift.pipeline.scan.sampler import Sampler, Samples, SamplingOutputs
from dshift.pipeline.selection.budget import Budget
from dshift.pipeline.selection.folds import Folds
from dshift.pipeline.selection.intake import Intake
from dshift.pipeline.selection.request import Request
from dshift.policy import DecisionPolicy, GroupingPolicy
from dshift.runtime.executor import Executor
from dshift.runtime.tasks import TaskOutput, cached_on_worker
from dshift.runtime.workers import MAX_SAMPLE_CELLS, sample_rows

MANY_DOMAINS_ROWS = 200_000  # that are sampled of a target which has a column of domains
PROBE_ROWS = 500  # of the target, on which the candidates are compared
RECIPE_TARGET_ROWS = 10_000  # that an encoder may look at
_GROUP_ORDER_STREAM = 14  # the purpose of a seeded random stream. Results depend on this number


@dataclass(frozen=True)
class SampledRows:
    """A handle on the sampled rows. Only a task can read them.

    Attributes:
        sampler: What drew them, which can also read the source's later parts.
        output: The output of the task that merged them.
        full_schema: The features, with missing values imputed and categories one-hot encoded.
        classes: The number of classes.
        reserving: How many of the target's labels are kept out of fitting, to certify thresholds. None keeps none.
        grouping: When labelled rows count as groups.
        monitored: The user's own model, if its answers are among the features.
    """

    sampler: Sampler
    output: TaskOutput[Samples]
    full_schema: Schema
    classes: int
    reserving: DecisionPolicy | None
    grouping: GroupingPolicy
    monitored: "registry.score_model.MonitoredModel | None"

    @property
    def schema(self) -> Schema:
        """The features as they are sampled: missing values stay missing, and a category is one column of codes."""
        return self.sampler.schema

    def load(self) -> Samples:
        """Return the samples of all the tables."""
        return cached_on_worker(
            "sample", self.output.key, lambda: self._with_labels_in_groups(self.output.load().as_float64())
        )

    def source(self) -> RowBlock:
        """Return the source's sample, which is the first of its parts."""
        return self._block("source")

    def source_weights(self) -> Array:
        """Return the weight of each row of the source's sample."""
        weights = self.source().weights
        assert weights is not None
        return weights

    def later_part(self, number: int) -> RowBlock:
        """Return one of the source's parts after the first."""
        return self.sampler.later_part(number, self.load())

    def unlabeled(self) -> RowBlock:
        """Return the target's unlabelled sample, which has no rows if the user gave no such table."""
        return self._block("target")

    def labeled(self) -> RowBlock:
        """Return the target's labelled rows that may be fitted on."""
        return self._block("labeled").take(slice(len(self.reserved()), None))

    def reserved(self) -> RowBlock:
        """Return the target's labelled rows that nothing is fitted on, so that they can back a guarantee."""
        labeled = self._block("labeled")
        return labeled.take(slice(reserved_label_count(len(labeled), self.reserving) if self.reserving else 0))

    def target(self) -> RowBlock:
        """Return the target's rows that may be looked at: the unlabelled ones, unless the labelled ones are more."""
        return max(self.unlabeled(), self.labeled(), key=len)

    def rows_for(self, block: RowBlock) -> RowsFor:
        """Return a reader of these rows, in any features that are named."""
        return partial(self.schema.take_inputs, block.numbers, block.texts)

    def log_prior(self) -> Array:
        """Return the source's log class prior, smoothed so that it is finite for a class that only the target has."""
        weights = self.source_weights()
        mass = np.bincount(self.source().labels, weights / weights.mean(), self.classes) + 0.1
        return np.log(mass / mass.sum())

    def with_folds(self, split: TaskOutput[Folds], seed: int) -> "SplitSample":
        """Return a handle on these rows together with their folds."""
        return SplitSample(**vars(self), split=split, seed=seed)

    def _block(self, role: str) -> RowBlock:
        """Return the sample of one table, or no rows if there is no such table."""
        blocks = self.load().blocks
        return blocks[role] if role in blocks else blocks["source"].take(slice(0))

    def _with_labels_in_groups(self, samples: Samples) -> Samples:
        """If the target's labelled rows repeat an id that its other rows lack, put the rows of each id together."""
        labeled = samples.blocks.get("labeled")
        target = samples.blocks.get("target")
        if labeled is None or labeled.ids is None:
            return samples
        later_ids = labeled.ids[:0] if target is None or target.ids is None else target.ids
        by_column = [groups_by_key(keys, later) for keys, later in zip(labeled.ids.T, later_ids.T, strict=True)]
        negligible = self.grouping.negligible_share
        leaking = [groups for groups in by_column if groups.leak > negligible and groups.number >= LABEL_FOLDS]
        if not leaking:
            return samples
        originals = max(leaking, key=lambda groups: groups.leak).originals_for_group_kfold(self.grouping)
        order = np.argsort(hash_integers(originals, 0, _GROUP_ORDER_STREAM), kind="stable")
        return replace(samples, blocks=samples.blocks | {"labeled": replace(labeled, groups=originals).take(order)})


@dataclass(frozen=True)
class SplitSample(SampledRows):
    """A handle on the sampled rows and their folds. A task that is given it waits for both."""

    split: TaskOutput[Folds]
    seed: int

    def folds(self) -> Folds:
        """Return the cross-validation folds."""
        return cached_on_worker("split", self.split.key, self.split.load)

    def source_folds(self) -> Array:
        """Return, for each row of the source's sample, the fold that it must not inform."""
        return cached_on_worker("sample-folds", self.output.key, lambda: self.folds().folds_of(self.source()))

    def stratified(self, rows: Array, size: int) -> tuple[Array, Array]:
        """Return a stratified sample of about `size` of these source rows, and its weights."""
        return stratified_prefix(rows, size, self.source().labels, self.source_weights())

    def training_rows(self, names: tuple[str, ...], rows: Array, weights: Array) -> TrainingRows:
        """Return these rows of the source's sample as a candidate on the named features learns from them."""
        source = self.source()
        folds = self.folds()
        block = source if len(rows) == len(source) else source.take(rows)
        early_stopping = early_stopping_rows(folds.split.originals[rows], block.labels, self.seed)
        features = self.rows_for(block)(names)
        target = self.rows_for(self.target().take(slice(RECIPE_TARGET_ROWS)))(names)
        return TrainingRows(features, block.labels, weights, folds.domains[rows], early_stopping, self.classes, target)


class Probes(NamedTuple):
    """The target rows on which the candidates are compared: some of its largest domain, and then its labelled rows.

    Attributes:
        block: The rows.
        unlabeled: How many of them come before the labelled ones.
    """

    block: RowBlock
    unlabeled: int

    @classmethod
    def from_sample(cls, sample: SampledRows) -> "Probes":
        """Return the probe rows of a sample. There are none if it has no target."""
        target = sample.target()
        labeled = sample.labeled()
        if not len(target):
            return cls(target, 0)
        _, largest_domain = adaptable_domains(target.domains, len(target))[0]
        first = target.take(largest_domain[:PROBE_ROWS])
        return cls(RowBlock.concat([first, labeled]) if len(labeled) else first, len(first))

    def encoded(
        self, sample: SampledRows, encoder: Encoder, inputs: tuple[str, ...], moments: SourceMoments
    ) -> list[Inputs]:
        """Return the rows under an encoder: as they are, and with each domain aligned. There must be some rows."""
        unaligned = encoder(sample.rows_for(self.block)(inputs))
        alignment = moments.alignment(unaligned.numbers[: self.unlabeled])
        aligned = alignment(unaligned.numbers).astype(np.float32)
        domains = self.block.domains
        if domains is not None and (domains != domains[0]).any():  # labelled rows of other domains
            others = np.flatnonzero(domains != domains[0])
            numbers = unaligned.numbers[others]
            apply_alignments(numbers, domains[others], moments.alignments(numbers, domains[others]))
            aligned[others] = numbers
        return [unaligned, Inputs(aligned, unaligned.codes)]

    def split(self, answers: Array) -> list[Array]:
        """Split answers for these rows into those of the unlabelled rows and those of the labelled ones."""
        return np.split(answers, [self.unlabeled])


def submit_sample(
    executor: Executor,
    request: Request,
    intake: Intake,
    candidates: Sequence[Candidate],
    budget: Budget,
    work: Location,
) -> tuple[SampledRows, SamplingOutputs]:
    """Sample each table in one pass, and deal the source into parts.

    Returns:
        A handle on the sample; and the pass's own outputs, which count what was amiss in the tables.
    """
    tables = intake.tables
    classes = len(intake.classes)
    schema = intake.features.schema.compacted()
    width = 2 * max(schema.batch_width, classes)
    sizes = {role: sample_rows(width) for role in tables} | {"source": budget.rows}
    if "target" in tables and tables["target"].domain_column:
        sizes["target"] = max(2000, min(MANY_DOMAINS_ROWS, MAX_SAMPLE_CELLS // width))
    sampler = Sampler(schema, sizes, work, budget.parts, intake.class_sizes)

    # A pretrained encoder first encodes, once, every row that will be read.
    limits = sampler.rank_limits
    if any(candidate.head.votes_with_whole_source for candidate in candidates):
        limits["source"] = tables["source"].usable_rows
    for modality in intake.modalities:
        modality.prepare(executor, tables, limits)

    sampling = sampler.submit(executor, tables)
    has_random_labels = "labeled" in tables and not tables["labeled"].table.find(ASKED_ROW_COLUMN)
    sample = SampledRows(
        sampler=sampler,
        output=sampling.samples,
        full_schema=intake.features.schema,
        classes=classes,
        reserving=request.policy.decisions if has_random_labels and not request.is_plain_vote else None,
        grouping=request.policy.grouping,
        monitored=request.wanted.scores.model if request.wanted.scores else None,
    )
    return sample, sampling
