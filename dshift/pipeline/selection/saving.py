"""The last task of a `select`: it sets the decision thresholds, saves the model, and draws what the report shows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dshift import registry
from dshift.adaptation.classifier import Classifier, Prediction
from dshift.adaptation.error_estimate import (
    ErrorEstimate,
    allow_for_extrapolation,
    under_decision_rule,
    widen_for_lost_columns,
)
from dshift.adaptation.source import TargetLabels
from dshift.arrays import mean_and_variance
from dshift.candidates.candidate import Candidate
from dshift.data.features.labels import Classes
from dshift.data.features.rows import RowBlock, ShuffledTable
from dshift.data.features.schema import Schema
from dshift.data.files import records
from dshift.data.store import models
from dshift.data.store.held_out import HELD_OUT_FILE
from dshift.data.store.models import QUERY_POOL_FILE, FittedModel, NeighborIndex
from dshift.decisions.rules import DecisionRule
from dshift.decisions.threshold_sample import ThresholdSample, error_inflation, tuning_half
from dshift.methods.active_learning import QueryPool, query_pool
from dshift.methods.temperature_scaling import apply_temperature, match_expected_error, temperature_for_error
from dshift.pipeline.decision_summary import summarise_decisions
from dshift.pipeline.prediction.batch import in_schema, with_numbers_of
from dshift.pipeline.prediction.performance import SampledPredictions
from dshift.pipeline.prediction.repair_reports import describe_repairs
from dshift.pipeline.selection.adapting import AdaptedDomains
from dshift.pipeline.selection.assembly import Assembled, schema_read_by
from dshift.pipeline.selection.evaluation import Evaluator
from dshift.pipeline.selection.findings import Findings
from dshift.pipeline.selection.fits import Trainer
from dshift.pipeline.selection.geometry import TargetDomain
from dshift.pipeline.selection.held_out import held_out_sample
from dshift.pipeline.selection.intake import Intake
from dshift.pipeline.selection.reference import SourceDescription
from dshift.pipeline.selection.request import Request
from dshift.pipeline.selection.sample import SampledRows
from dshift.pipeline.selection.similar_rows import index_neighbors, neighbor_examples
from dshift.pipeline.selection.stacking import Stack
from dshift.pipeline.selection.views import PLOTTED_ROWS, scatter_plot
from dshift.policy import DecisionPolicy
from dshift.results.common import ColumnRepair
from dshift.results.modalities import RowPreview
from dshift.results.monitored import MonitoredSummary
from dshift.results.selection import Decisions, Scatter
from dshift.runtime.tasks import TaskOutput, load_inputs

MAX_SCORED_ROWS = 40_000  # of the target, by which thresholds are set and rows are asked about
MAX_SCORED_CELLS = 2**19  # rows times classes
QUERY_MODELS = 3  # members, and as many rivals, whose disagreement says which rows are worth labelling
CONSIDERED_RIVALS = 10
RIVAL_ROWS = 4000  # that a rival is fitted on for that


@dataclass(frozen=True)
class ModelParts:
    """Handles on the outputs that the saved model is made of."""

    assembled: Assembled
    stack: TaskOutput[Stack]
    adapted: Sequence[TaskOutput[AdaptedDomains]]
    description: TaskOutput[SourceDescription]
    neighbors: TaskOutput[NeighborIndex | None]


@dataclass(frozen=True)
class SavedModel:
    """What the result says of the saved model.

    Attributes:
        error: The estimate of its error on the target, under its own decision rule.
        decisions: Its threshold and its expected metrics.
        faults: The kind of each fault of the target that would break a batch, by its description.
        repairs: What the model does about those.
        importances: Each column's share of the permutation importance.
        dimensions: The width of what `transform` gives.
        unsupported_share: The share of the target that lies outside the source's support.
        after: A scatter plot of the source and the target in the model's space.
        before: The same before adapting, if the model reads an embedding.
        neighbors: A few target rows with their nearest source rows, if the user asked for examples.
        monitored: What was found of the user's own model, if its scores were given.
    """

    error: ErrorEstimate
    decisions: Decisions
    faults: dict[str, str]
    repairs: list[ColumnRepair]
    importances: dict[str, float]
    dimensions: int
    unsupported_share: float
    after: Scatter
    before: Scatter | None
    neighbors: list[RowPreview]
    monitored: MonitoredSummary | None


def submit_model_parts(
    evaluator: Evaluator,
    assembled: Assembled,
    stack: TaskOutput[Stack],
    description: TaskOutput[SourceDescription],
    adapted: Sequence[TaskOutput[AdaptedDomains]],
) -> ModelParts:
    """Submit the task that keeps what `neighbors` needs of the source. It runs beside the adapting."""
    indexing = partial(index_neighbors, evaluator.trainer.sample, assembled)
    neighbors = evaluator.executor.submit_one("Keeping the source's neighbours", indexing, evaluator.work / "neighbors")
    return ModelParts(assembled, stack, adapted, description, neighbors)


def save(evaluator: Evaluator, request: Request, intake: Intake, findings: Findings, parts: ModelParts) -> SavedModel:
    """Run the task that saves the model, and wait for it."""
    error = findings.estimate_error()
    rivals = [index for index in findings.rivals[:CONSIDERED_RIVALS] if index not in findings.stack.members]
    saving = partial(
        save_model,
        evaluator.trainer,
        parts,
        error,
        classes=intake.classes,
        label=intake.tables["source"].label_column or "",
        domain_column=request.settings.domain,
        rule=intake.rule,
        labeled_domains=[domain for domain in findings.domains if len(domain.labeled)],
        rivals=[findings.candidates[index] for index in rivals[:QUERY_MODELS]],
        is_measured=error.basis == "labels" or request.is_update,
        is_plain_vote=request.is_plain_vote,
        example_tables=intake.tables if request.settings.examples else None,
        monitored=request.wanted.scores.model_given(findings.folds.notices) if request.wanted.scores else None,
        policy=request.policy.decisions,
    )
    return evaluator.executor.run_one("Saving the model", saving)


def save_model(
    trainer: Trainer,
    parts: ModelParts,
    error: ErrorEstimate,
    *,
    classes: Classes,
    label: str,
    domain_column: str | None,
    rule: DecisionRule,
    labeled_domains: Sequence[TargetDomain],
    rivals: Sequence[Candidate],
    is_measured: bool,
    is_plain_vote: bool,
    example_tables: Mapping[str, ShuffledTable] | None,
    monitored: "registry.score_model.MonitoredModel | None",
    policy: DecisionPolicy,
) -> SavedModel:
    """Save the model, and beside it the rows that `ask` and `diagnose` need. This is a task.

    Args:
        trainer: The sample, and the means to fit the rivals.
        parts: The model's parts.
        error: The estimate of how often the likeliest class is wrong on the target.
        classes: The label values.
        label: The label's column.
        domain_column: The column that names a row's domain.
        rule: The decision rule.
        labeled_domains: The target's domains that have labels.
        rivals: Candidates outside the ensemble that disagree with it on the target.
        is_measured: Whether labels measure the model on the target, here or in an update.
        is_plain_vote: Whether the model is φ̂'s k-NN vote, which is not calibrated.
        example_tables: The tables from which to show a few texts or pictures, if the user asked for those.
        monitored: The user's own model, if its scores were given.
        policy: How far the thresholds are held back.
    """
    sample = trainer.sample
    folder = parts.assembled.folder
    adapters = tuple(adapter for of_task in load_inputs(parts.adapted) for adapter in of_task.adapters)
    model = replace(parts.assembled.open(), adapters=adapters)
    schema = schema_read_by(model, sample)
    description = parts.description.load()
    neighbors = parts.neighbors.load()

    target = sample.unlabeled() if len(sample.unlabeled()) else sample.labeled()
    target = target.take(slice(max(500, min(MAX_SCORED_ROWS, MAX_SCORED_CELLS // sample.classes))))
    fitted = FittedModel(
        schema, classes, label, domain_column, model, description.reference, neighbors, repairs=description.repairs
    )
    prediction = None
    answers = None
    if len(target):
        answers = monitored and monitored.answers_in(classes, sample.rows_for(target))
        as_given = in_schema(schema, sample.schema, target)
        error = SampledPredictions(fitted, as_given, target.domains, len(target)).widened(error)
        undone = fitted.repairs.undone(as_given.numbers)
        prediction = fitted.predict(undone, target.texts, target.domains)
        target = with_numbers_of(schema, sample.schema, target, fitted.repairs.imputed(undone))
    if prediction and not is_measured:
        predicted_shares = np.bincount(prediction.codes, minlength=sample.classes) / len(target)
        if description.has_unrepaired_loss:
            error = widen_for_lost_columns(error, predicted_shares, model.prior)
        elif description.extrapolates and not any(adapter.aligns for adapter in adapters):
            held_out_error = float(model.validation.weights @ model.validation.unadapted_errors)
            error = allow_for_extrapolation(error, held_out_error, predicted_shares, model.prior)
    stack = parts.stack.load()
    thresholds = _threshold_sample(sample, model, prediction, stack, error, rule, is_plain_vote, policy)

    target_labels = {}
    if model.can_adapt:
        target_labels = {domain.key: _target_labels(sample, schema, domain) for domain in labeled_domains}
    fitted = replace(fitted, threshold_sample=thresholds, target_labels=target_labels, monitored=monitored)
    held_out, held_out_proba = held_out_sample(sample, fitted, stack)
    records.save(folder / HELD_OUT_FILE, held_out)
    models.save_model(folder, fitted)
    if fitted.files:  # what an earlier attempt wrote may have been damaged since
        models.verify_model(folder)
    if prediction and len(sample.unlabeled()):
        records.save(folder / QUERY_POOL_FILE, _query_pool(trainer, model, target, prediction, rivals))

    proba = thresholds.proba.astype(np.float64)
    decided = thresholds.decision()(proba)
    decided_error = under_decision_rule(error, proba, decided)
    summary = None
    if monitored:
        on_target = (answers, match_expected_error(proba, error.estimate), decided) if answers else None
        summary = registry.score_estimates.summarise(held_out, held_out_proba, monitored, decided_error, on_target)
    after, before, dimensions = _scatter_plots(sample, model, target.take(slice(PLOTTED_ROWS)), prediction)
    return SavedModel(
        error=decided_error,
        monitored=summary,
        decisions=summarise_decisions(thresholds, classes, model.prior, error, policy),
        faults={} if is_measured else description.faults,
        repairs=describe_repairs(schema, fitted.repairs),
        importances=description.importances,
        dimensions=dimensions,
        unsupported_share=float(1 - prediction.supported.mean()) if prediction else 0.0,
        after=after,
        before=before,
        neighbors=neighbor_examples(sample, example_tables, neighbors, classes) if neighbors and example_tables else [],
    )


def _threshold_sample(
    sample: SampledRows,
    model: Classifier,
    prediction: Prediction | None,
    stack: Stack,
    error: ErrorEstimate,
    rule: DecisionRule,
    is_plain_vote: bool,
    policy: DecisionPolicy,
) -> ThresholdSample:
    """Return the probabilities by which thresholds are set: the target's, or with no target, the held-out rows'."""
    proba = prediction.proba.astype(np.float32) if prediction else stack.resampled_proba
    prior_spread = stack.prior_spread
    if label_count := len(sample.labeled()):
        prior_spread = min(prior_spread, label_count**-0.5)
    temperature = 1.0
    if not prediction and not is_plain_vote:
        held_out_error = float(model.validation.weights @ model.validation.unadapted_errors)
        temperature = min(1.0, temperature_for_error(proba, held_out_error))
    inflation = error_inflation(error, apply_temperature(proba, temperature), policy)
    supported = prediction.supported if prediction else None
    thresholds = ThresholdSample(proba, inflation, prior_spread, rule, supported=supported, temperature=temperature)

    reserved = sample.reserved()
    if not len(reserved):
        return thresholds
    on_reserved = model.predict(sample.rows_for(reserved), reserved.domains)
    return replace(
        thresholds,
        labeled_proba=on_reserved.proba.astype(np.float32),
        labels=reserved.labels,
        labeled_supported=on_reserved.supported,
        label_groups=reserved.groups,
        is_tuning_label=tuning_half(len(reserved), reserved.groups),
    )


def _target_labels(sample: SampledRows, schema: Schema, domain: TargetDomain) -> TargetLabels:
    """Return one domain's labelled rows in the model's features, with the domain's moments."""
    labeled = in_schema(schema, sample.schema, sample.labeled().take(domain.labeled))
    mean, variance = mean_and_variance(in_schema(schema, sample.schema, sample.target().take(domain.rows)).numbers)
    return TargetLabels(labeled.numbers, labeled.texts, labeled.labels, mean, variance)


def _query_pool(
    trainer: Trainer, model: Classifier, target: RowBlock, prediction: Prediction, rivals: Sequence[Candidate]
) -> QueryPool:
    """Return the pool for active learning, weighted by the disagreement of the model, its members and its rivals."""
    sample = trainer.sample
    rows = np.nan_to_num(sample.rows_for(target)(model.geometry.inputs))
    labeled = np.nan_to_num(sample.rows_for(sample.labeled())(model.geometry.inputs))
    if rows.dtype == object:  # a text is placed by its probabilities
        rows = prediction.proba
        labeled = prediction.proba[:0]
    source_rows = np.arange(len(sample.source()))
    fitted_rivals = [trainer.fit_on(rival, source_rows, RIVAL_ROWS, aligned=False) for rival in rivals]
    maps = [*model.ensemble.maps[:QUERY_MODELS], *fitted_rivals]
    proba = [np.exp(fitted.log_proba(sample.rows_for(target)(fitted.inputs))) for fitted in maps]
    return query_pool(target.positions, rows, labeled, [prediction.proba, *proba])


def _scatter_plots(
    sample: SampledRows, model: Classifier, target: RowBlock, prediction: Prediction | None
) -> tuple[Scatter, Scatter | None, int]:
    """Plot the rows in the model's space, and in the embedding that it reads, if any. Also return the space's width."""
    source = sample.source().take(slice(PLOTTED_ROWS))
    source_points = model.embed(sample.rows_for(source), "source")
    target_points = model.embed(sample.rows_for(target), "target", target.domains) if prediction else source_points[:0]
    after = scatter_plot(source_points, target_points, source.labels)
    if prediction:
        after = after.updated(predicted=np.where(prediction.supported, prediction.codes, -1)[: len(target)].tolist())

    before = None
    if sample.schema.by_name[model.geometry.inputs[0]].kind == "embedding":
        source_rows = np.nan_to_num(model.geometry.encoded(sample.rows_for(source)))
        target_rows = np.nan_to_num(model.geometry.encoded(sample.rows_for(target))) if prediction else source_rows[:0]
        before = scatter_plot(source_rows, target_rows, source.labels)
    return after, before, source_points.shape[1]
