"""`compare`: which of two runs decides better on the same labelled rows.

Each task predicts a span of the rows with both models, and counts the distinct ways in which they came out. Only those
counts and a small sample come back, so the table may be of any size. The paired bootstrap then works on the counts.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from dshift.arrays import Array, hashed_uniform
from dshift.data.features.labels import (
    UNLABELED,
    Classes,
    domain_column,
    read_review_weights,
    read_row_domains,
    read_row_ids,
)
from dshift.data.features.rows import partition_spans
from dshift.data.files.location import Location
from dshift.data.store.models import FittedModel, load_model
from dshift.data.tables.table import BATCH_ROWS, Table
from dshift.decisions.comparison import METRIC_NAMES, PairedOutcomes, compare_outcomes, describe_performance
from dshift.decisions.labeled_predictions import LabeledPredictions, has_selection_bias
from dshift.decisions.rules import DecisionRule
from dshift.errors import InputError, quoted_list
from dshift.methods.bayesian_bootstrap import BOOTSTRAP_LEVEL
from dshift.methods.effective_sample_size import inverse_design_effect
from dshift.methods.grouping import MISSING_KEY
from dshift.methods.horvitz_thompson import usable_queue_weights
from dshift.options import REVIEW_WEIGHT
from dshift.pipeline.predict import prediction_workload
from dshift.pipeline.prediction.predictor import ModelOnStorage
from dshift.pipeline.scan import survey
from dshift.pipeline.scan.staging import stage_table
from dshift.results.labels import CompareResult, SubsetComparison
from dshift.runtime.executor import Executor, open_executor
from dshift.runtime.tasks import cached_on_worker
from dshift.runtime.workers import ClusterOptions

MAX_LISTED_SUBSETS = 100  # the most domains, and the most classes, that get a comparison of their own
SAMPLED_ROWS = 10_000  # about so many rows are tested for selection bias
SAMPLING_STREAM = 17  # the number of the random stream that draws them
MAX_LEARNED_SHARE = 0.01  # of the rows, so many may equal learned ones by chance
LEARNED_WARNING = "One of the models has learned from {:,} of these rows, so they cannot say which is better."
SELECTION_BIAS_WARNING = (
    "These rows lack a class, or a kind of row, that a usual batch has. The figures are theirs alone, and cannot say "
    "which model is better on a whole batch. Compare on a random sample, or on the queue of `predict --review`."
)


class _RowOutcome(NamedTuple):
    """How a labelled row came out. Each prediction is a code among its own model's classes."""

    domain: str
    label: Any
    first: int
    second: int
    queue_weight: float


class _RowAnnotations(NamedTuple):
    """What a table says of some rows besides their features: their labels, domains, weights and hashed groups."""

    labels: pa.Array
    domains: list[str]
    queue_weights: Array
    groups: Array


class _SpanCounts(NamedTuple):
    """What one task finds in its span of rows.

    Attributes:
        outcomes: The number of labelled rows that came out in each way.
        samples: Each model's outputs on a few of the labelled rows.
        discordant_groups: The group of each row that has one, and that only one of the models gets right.
        first_is_right: Whether that model is the first, for each of those rows.
    """

    outcomes: Counter[_RowOutcome]
    samples: list[LabeledPredictions]
    discordant_groups: Array
    first_is_right: Array


@dataclass(frozen=True)
class _ComparisonTask:
    """What a worker needs to compare two models on any span of a table: them, it, and the names of its columns."""

    models: tuple[ModelOnStorage, ...]
    table: Table
    label: str
    domain: str | None
    group: str | None
    weight: str | None

    def count_outcomes(self, span: tuple[int, int]) -> list[_SpanCounts]:
        """Predict a span of rows, and count how the first model came out against the other, and any monitored one."""
        predictors = cached_on_worker("bulk", self.models, lambda: [model.load() for model in self.models])
        rows = self._read_annotations(span)
        is_labeled = rows.labels.is_valid().to_numpy(zero_copy_only=False)
        draws = hashed_uniform(np.arange(*span), 0, SAMPLING_STREAM)
        is_sampled = is_labeled & (draws * self.table.rows < SAMPLED_ROWS)

        predictions = []
        is_right = []
        samples = []
        monitored = predictors[0].model.monitored
        decisions = []
        for predictor in predictors:
            labels = predictor.model.classes.encode(rows.labels)
            decision = predictor.model.decision()
            piece_predictions = []
            piece_samples = []
            for piece in predictor.read_chunks(self.table, span):
                predicted = piece.predict(decision)
                in_span = piece.positions - span[0]
                labeled = LabeledPredictions(
                    predicted.proba, predicted.codes, predicted.supported, labels[in_span], rows.queue_weights[in_span]
                )
                piece_predictions.append(labeled.predictions)
                piece_samples.append(labeled.take(is_sampled[in_span]))
                if monitored and predictor is predictors[0]:
                    decisions.append(monitored.answers(piece.given_rows_for).codes)
            predictions.append(np.concatenate(piece_predictions))
            is_right.append(predictions[-1] == labels)
            samples.append(LabeledPredictions.concatenate(piece_samples))

        counts = [_count_pairs(rows, predictions, is_right, samples)]
        if monitored:
            decided = np.concatenate(decisions)
            is_right[1] = decided == monitored.classes.encode(rows.labels)
            counts.append(_count_pairs(rows, [predictions[0], decided], is_right, samples[:1]))
        return counts

    def _read_annotations(self, span: tuple[int, int]) -> _RowAnnotations:
        """Read the labels, domains, weights and groups of a span of rows. Each but the label has a default."""
        table = self.table
        optional_columns = [name for name in (self.domain, self.group, self.weight) if name]
        columns = list(dict.fromkeys([self.label, *optional_columns]))
        labels = []
        domains: list[str] = []
        weights = []
        groups = []
        for batch in table.batches(*span, BATCH_ROWS, [], columns):
            labels.append(table.exact_values(batch.others[self.label]))
            if self.domain:
                keys, names = read_row_domains(table, batch, self.domain)
                domains += map(names.__getitem__, keys.tolist())
            else:
                domains += [""] * len(batch)
            weights.append(
                np.nan_to_num(read_review_weights(table, batch), nan=1.0) if self.weight else np.ones(len(batch))
            )
            groups.append(read_row_ids(table, batch, [self.group or ""], np.arange(len(batch)))[:, 0])
        return _RowAnnotations(pa.concat_arrays(labels), domains, np.concatenate(weights), np.concatenate(groups))


def _count_pairs(
    rows: _RowAnnotations, predictions: Sequence[Array], is_right: Sequence[Array], samples: list[LabeledPredictions]
) -> _SpanCounts:
    """Count how two models came out on the rows that have a label, and an answer of both."""
    # The rows are counted as plain tuples, which are much quicker to make.
    first, second = (codes.tolist() for codes in predictions)
    counts = Counter(
        zip(rows.domains, rows.labels.to_pylist(), first, second, rows.queue_weights.tolist(), strict=True)
    )
    outcomes = {_RowOutcome(*fields): count for fields, count in counts.items()}
    is_discordant = (is_right[0] != is_right[1]) & (rows.groups != MISSING_KEY) & (predictions[1] != UNLABELED)
    return _SpanCounts(
        outcomes=Counter(
            {each: count for each, count in outcomes.items() if each.label is not None and each.second != UNLABELED}
        ),
        samples=samples,
        discordant_groups=rows.groups[is_discordant],
        first_is_right=is_right[0][is_discordant],
    )


def compare(
    folders: tuple[Location, Location],
    table: Table,
    group: str | None,
    learned_row_finders: Sequence[Callable[[Executor, Table], Array]],
    options: ClusterOptions,
) -> CompareResult:
    """Compare two models on the same labelled rows, by the metric of the first one's decision rule.

    Args:
        folders: The folders of the two models.
        table: The labelled rows.
        group: The first model's column that says which rows belong together, if it has one.
        learned_row_finders: Each gives the positions of the rows that one model has learned as late labels.
        options: Where the tasks run.
    """
    run, other = map(load_model, folders)
    survey.refuse_empty(table)
    label = table.find(run.label) or table.find(other.label) or table.require(run.label, "the label")
    for model in (run, other):
        model.schema.match_columns(table)  # this refuses a table that lacks one of the model's columns
    if not (table.location and table.seekable):  # no folder is shared in which workers could find a copy
        options = ClusterOptions(in_process=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_executor(options, prediction_workload(run, table) + prediction_workload(other, table)) as executor,
    ):
        executor.backend.require_visible([*folders, *table.locations])
        rows = stage_table(executor, table, Location.of(scratch))
        learned = [find(executor, rows) for find in learned_row_finders]
        task = _ComparisonTask(
            models=tuple(ModelOnStorage(folder, executor.backend.memory // 2) for folder in folders),
            table=rows,
            label=label,
            domain=domain_column(rows, run.domain or other.domain),
            group=group and rows.find(group),
            # If the model reads a column of this name, it is the user's own and holds no queue's weights.
            weight=None if REVIEW_WEIGHT in run.schema.columns else rows.find(REVIEW_WEIGHT),
        )
        spans = partition_spans(rows.rows, max(run.schema.batch_width, other.schema.batch_width))
        counted = executor.map("Comparing", {str(span[0]): partial(task.count_outcomes, span) for span in spans})

    against_other, *against_monitored = zip(*counted, strict=True)
    labels = list(dict.fromkeys(outcome.label for span in against_other for outcome in span.outcomes))
    if not labels:
        raise InputError(f"The label {label!r} of {table.name} is blank in every row. Compare once some are filled in.")
    if set(run.classes.codes_for(labels)) == {UNLABELED}:
        raise InputError(
            f"{table.name} has the labels {quoted_list(labels)}, and the run {quoted_list(run.classes.values)}. "
            "Spell them alike."
        )
    result = _compare_counts([run, other], other.classes, against_other, len(np.unique(np.concatenate(learned))))
    if run.monitored and any(span.outcomes for span in against_monitored[0]):
        return result.updated(
            monitored=_compare_counts([run], run.monitored.classes, against_monitored[0], len(learned[0]))
        )
    return result


def _compare_counts(
    models: Sequence[FittedModel], other_classes: Classes, counted: Sequence[_SpanCounts], learned_rows: int
) -> CompareResult:
    """Compare the first of some models with a second, which may be the monitored one, from each span's counts."""
    counts = sum((span.outcomes for span in counted), Counter[_RowOutcome]())
    # Only the rows on which the models differ bear on the difference, so theirs is the design effect that matters.
    effective_fraction = inverse_design_effect(
        np.concatenate([span.first_is_right for span in counted]),
        np.concatenate([span.discordant_groups for span in counted]),
    )
    is_biased = any(
        _has_selection_bias(model, [span.samples[index] for span in counted]) for index, model in enumerate(models)
    )
    result = _build_result(models[0], other_classes, counts, effective_fraction, is_biased)
    # Leaving learned rows out would be no cure: the rest need not be a fair sample, as after a review queue.
    if learned_rows > MAX_LEARNED_SHARE * result.rows:
        return result.updated(better=None, warnings=[*result.warnings, LEARNED_WARNING.format(learned_rows)])
    return result


def _has_selection_bias(model: FittedModel, samples: Sequence[LabeledPredictions]) -> bool:
    """Return whether the sampled rows lack a class, or a kind of row, that this model's usual batch has."""
    if model.threshold_sample is None:
        return False
    labeled = LabeledPredictions.concatenate(samples)
    labeled = labeled._replace(weights=usable_queue_weights(labeled.weights))
    return has_selection_bias(model.threshold_sample, model.decision(), labeled.take(labeled.labels != UNLABELED))


def _build_result(
    run: FittedModel, other_classes: Classes, counts: Counter[_RowOutcome], effective_fraction: float, is_biased: bool
) -> CompareResult:
    """Compare the models on all the counted rows, in each domain and for each class. Biased rows name no winner."""
    rule = run.threshold_sample.rule if run.threshold_sample else DecisionRule()
    labels = [outcome.label for outcome in counts]
    classes = _with_further_classes(run.classes, [*other_classes.values, *labels])
    codes_of_other_classes = np.array(classes.codes_for(other_classes.values))
    row_counts = np.array(list(counts.values()))
    outcomes = PairedOutcomes(
        labels=np.array(classes.codes_for(labels)),
        first=np.array([outcome.first for outcome in counts]),
        second=codes_of_other_classes[[outcome.second for outcome in counts]],
        counts=row_counts,
        weights=usable_queue_weights(np.array([outcome.queue_weight for outcome in counts]), row_counts),
    )
    domains = np.array([outcome.domain for outcome in counts], object)
    has_domains = any(domains)
    has_weight = outcomes.weights > 0
    outcomes = outcomes.take(has_weight)
    domains = domains[has_weight]

    overall = compare_outcomes(rule, outcomes, effective_fraction)
    by_domain = _compare_subsets(rule, outcomes, domains, str, effective_fraction) if has_domains else []
    # The default rule measures accuracy, which among the rows of one class is that class's recall.
    by_class = _compare_subsets(
        DecisionRule(), outcomes, outcomes.labels, classes.values.__getitem__, effective_fraction
    )
    return CompareResult(
        measure=METRIC_NAMES[rule.kind],
        confidence=BOOTSTRAP_LEVEL,
        rows=overall.rows,
        run=overall.run,
        other=overall.other,
        difference=overall.difference,
        low=overall.low,
        high=overall.high,
        better=None if is_biased else overall.better,
        in_words=[
            describe_performance(rule, outcomes.labels, predictions, outcomes.total_weights)
            for predictions in (outcomes.first, outcomes.second)
        ],
        domains=by_domain,
        classes=by_class,
        warnings=[SELECTION_BIAS_WARNING] if is_biased else [],
    )


def _with_further_classes(classes: Classes, values: Sequence[Any]) -> Classes:
    """Return these classes, followed by each of the values that is not among them."""
    unknown = [value for value in dict.fromkeys(values) if classes.codes_for([value]) == [UNLABELED]]
    by_spelling = {str(value): value for value in unknown}
    return Classes((*classes.values, *by_spelling.values()))


def _compare_subsets(
    rule: DecisionRule, outcomes: PairedOutcomes, keys: Array, name_of: Callable[[Any], Any], effective_fraction: float
) -> list[SubsetComparison]:
    """Compare the models within each of the largest subsets of the outcomes that share a key, in order of key."""
    distinct_keys, subset_of_outcome = np.unique(keys, return_inverse=True)
    sizes = np.bincount(subset_of_outcome, outcomes.counts)
    largest = np.argsort(-sizes, kind="stable")[:MAX_LISTED_SUBSETS]
    comparisons = []
    for subset in np.sort(largest):
        comparison = compare_outcomes(rule, outcomes.take(subset_of_outcome == subset), effective_fraction)
        comparisons.append(SubsetComparison(name=name_of(distinct_keys[subset]), **comparison))
    return comparisons
