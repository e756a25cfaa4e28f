"""From φ̂ to an ensemble: choosing the members, stacking and calibrating them, and validating each adaptation."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dshift.adaptation.source import Geometry, SourcePerformance, fit_domain_axes
from dshift.adaptation.strategies import NO_ADAPTATION, TargetRows
from dshift.adaptation.trials import Trial, run_trial
from dshift.arrays import Array, cached_property, indices_by_key, log_softmax, normalise_rows, spans
from dshift.candidates.candidate import Candidate, RowsFor
from dshift.decisions.rules import DecisionRule, fit_decision_rule
from dshift.methods.average_confidence import expected_error
from dshift.methods.calibration_slope import slope_z_score
from dshift.methods.cross_validation import HeldOutRows, Split
from dshift.methods.effective_sample_size import inverse_design_effect
from dshift.methods.ensemble_disagreement import ensemble_disagreement
from dshift.methods.metrics import HeldOutMetrics, brier_scores, held_out_metrics
from dshift.methods.platt_scaling import PlattScaling
from dshift.methods.quantification import class_prior_spread
from dshift.methods.stacking import BaseModel, residual_gram, select_members, stacking_weights
from dshift.methods.temperature_scaling import apply_temperature, fit_temperature
from dshift.pipeline.selection.evaluation import Evaluator, Finalist, FoldScores, held_out_ratios
from dshift.pipeline.selection.evidence import ALIGNED, UNALIGNED
from dshift.pipeline.selection.geometry import TargetLayout
from dshift.pipeline.selection.intake import Intake
from dshift.pipeline.selection.ranking import OUT_BY_COVERAGE, OUT_BY_TARGET_LABELS
from dshift.pipeline.selection.request import Request
from dshift.pipeline.selection.sample import SplitSample
from dshift.pipeline.selection.search import Choice
from dshift.policy import EnsemblePolicy, Policy
from dshift.runtime.tasks import TaskOutput
from dshift.stored import stored

RESAMPLED_ROWS = 4000  # of the held-out rows, by which thresholds are set if there is no target
TRIAL_ROWS = 2000  # of a held-out domain
MAX_TRIAL_TASKS = 12
INFORMATIVE_Z = 1.96  # labels that are pure noise exceed this z-score in one run of 40


@stored("variant-stack")
@dataclass(frozen=True)
class VariantStack:
    """The stacked ensemble of one variant: for rows as they are, or for aligned ones.

    Attributes:
        weights: The members' weights.
        platt_scaling: The calibration of the rare classes.
        proba: The held-out rows' probabilities, each from maps and weights that its fold had no part in.
    """

    weights: Array
    platt_scaling: PlattScaling
    proba: Array


@stored("stack")
@dataclass(frozen=True)
class Stack:
    """The ensemble's members, and what the held-out source rows say of it.

    Attributes:
        members: Their indices among the candidates, with φ̂ first.
        weights: Their weights in the variant by which they were chosen.
        variants: The stack of each variant.
        performance: Its skill, confidence and disagreement, which a target's are later compared with.
        calibration: The temperature for rows of which nothing is known.
        expected_error: One minus its average confidence at that temperature.
        metrics: Its accuracy, and each class's metrics.
        is_informative: Whether it clearly beats guessing by the class prior.
        prior_spread: How far its mean probabilities missed the held-out domains' class priors.
        resampled_proba: The probabilities of held-out rows that were drawn by their weights.
        effective_share: How many independent rows each held-out row is worth. It is under one where rows form groups.
    """

    members: list[int]
    weights: Array
    variants: list[VariantStack]
    performance: SourcePerformance
    calibration: float
    expected_error: float
    metrics: HeldOutMetrics
    is_informative: bool
    prior_spread: float
    resampled_proba: Array
    effective_share: float

    @property
    def shares(self) -> Array:
        """The members' weights as a result shows them: above zero, and summing to one."""
        weights = self.weights + 1e-12
        return weights / weights.sum()


def eligible_members(choice: Choice) -> dict[int, Finalist]:
    """Return the finalists that may join the ensemble, by index and with φ̂ first.

    A map that needs adapting is left out beside one that is as good without, and so is one that target labels refute.
    """
    ranking = choice.ranking
    return {
        index: choice.finalists[index]
        for index in ranking.order
        if index in choice.finalists
        and (index == ranking.best or ranking.statuses[index] not in (OUT_BY_COVERAGE, OUT_BY_TARGET_LABELS))
    }


def submit_stack(
    evaluator: Evaluator, eligible: Mapping[int, Finalist], request: Request, intake: Intake
) -> TaskOutput[Stack]:
    """Submit the task that stacks these finalists, of which φ̂ is the first."""
    sample = evaluator.trainer.sample
    budget = evaluator.trainer.budget

    def described(candidate: Candidate) -> BaseModel:
        head = candidate.head
        shape = candidate.training_size(budget.part_rows, sample.classes, budget.effort)
        return BaseModel(
            kind=type(head).__name__,
            prior_weight=head.prior_weight,
            row_seconds=head.row_cost(shape, budget.effort),
            is_specialist=candidate.is_specialist,
        )

    stacking = partial(
        stack_members,
        sample,
        {index: finalist.scores for index, finalist in eligible.items()},
        [described(finalist.candidate) for finalist in eligible.values()],
        variants=evaluator.variants,
        max_members=request.settings.max_ensemble_size,
        source_rows=budget.rows,
        table_rows=max(rows.usable_rows for rows in intake.tables.values()),
        is_plain_vote=request.is_plain_vote,
        rule=intake.rule,
        policy=request.policy,
    )
    return evaluator.executor.submit_one("Pooling", stacking, evaluator.work / "stack")


def stack_members(
    sample: SplitSample,
    scores: Mapping[int, FoldScores],
    models: Sequence[BaseModel],
    *,
    variants: int,
    max_members: int,
    source_rows: int,
    table_rows: int,
    is_plain_vote: bool,
    rule: DecisionRule,
    policy: Policy,
) -> Stack:
    """Choose the ensemble's members, stack and calibrate them, and score them on the held-out rows. This is a task.

    Args:
        sample: The sampled rows and their folds.
        scores: The out-of-fold scores of each eligible finalist, by its index and with φ̂ first.
        models: What stacking knows of each.
        variants: 2 if each was also fitted with the source's domains aligned, and else 1.
        max_members: The most that may join.
        source_rows: How many rows they learn from.
        table_rows: The rows of the largest table, by which their time is priced.
        is_plain_vote: Whether the model is φ̂'s k-NN vote, which is not calibrated.
        rule: The decision rule under which the metrics are given.
        policy: The tuned constants.
    """
    folds = sample.folds()
    held = folds.held
    ratios = np.array([held_out_ratios(sample, own) for own in scores.values()])  # (maps, rows, variants, classes)

    # Where the source's domains are so far apart that only aligned maps learn much, those speak for the candidates.
    grams = [_relative_gram(ratios[:, :, variant], held) for variant in (UNALIGNED, ALIGNED)]
    unaligned_skill, aligned_skill = (1 - np.diag(gram).min() for gram in grams)
    skill_to_beat = max(policy.ensemble.aligned_skill_ratio * unaligned_skill, policy.ensemble.min_aligned_skill)
    judged = ALIGNED if variants > 1 and aligned_skill > skill_to_beat else UNALIGNED
    chosen = select_members(
        grams[judged],
        held.guessing_loss,
        models,
        max_members=max_members,
        source_rows=source_rows,
        table_rows=table_rows,
        policy=policy.ensemble,
    )
    ratios = ratios[chosen]
    members = [models[index] for index in chosen]
    stacks = []
    for variant in (UNALIGNED, ALIGNED):
        fitted_on = ratios[:, :, min(variant, variants - 1)]
        stacks.append(
            _stack_variant(folds.split, held, ratios[:, :, variant], fitted_on, members, source_rows, policy.ensemble)
        )
    performance = _source_performance(held, ratios[:, :, UNALIGNED], stacks[UNALIGNED])

    # Rows of one small source flatter the maps, so its calibration would be too sure of any other rows. A held-out
    # domain is scored by maps that lack much of the source, so it would make the ensemble too unsure.
    trust = 1.0 if folds.has_domains else max(0.0, 1 - policy.ensemble.uncalibrated_rows / source_rows)
    calibration = 1.0 if is_plain_vote else min(1.0, performance.temperature**trust)
    proba = apply_temperature(stacks[judged].proba.astype(np.float64), calibration)

    prior_spread = policy.decisions.unchecked_prior_spread
    if folds.has_domains:
        prior_spread = class_prior_spread(
            proba, held.labels, held.weights, held.domains, policy.decisions.min_prior_spread
        )
    chances = normalise_rows(held.weights[None].astype(float))[0]
    resampled = proba[np.random.default_rng(0).choice(len(held), min(len(held), RESAMPLED_ROWS), p=chances)]
    groups = folds.split.originals[held.rows] if folds.grouping else None
    effective_share = inverse_design_effect(proba.argmax(axis=1) != held.labels, groups)
    predictions = fit_decision_rule(rule, resampled, resampled[:0], held.labels[:0])(proba)
    indices = list(scores)
    return Stack(
        members=[indices[index] for index in chosen],
        weights=stacks[judged].weights,
        variants=stacks,
        performance=performance,
        calibration=calibration,
        expected_error=0.0 if is_plain_vote else expected_error(resampled),
        metrics=held_out_metrics(proba, held.labels, held.weights, predictions, effective_share),
        is_informative=_beats_guessing(folds.split, held, stacks[judged].proba),
        prior_spread=prior_spread,
        resampled_proba=resampled.astype(np.float32),
        effective_share=effective_share,
    )


def _member_proba(ratios: Array, log_prior: Array) -> Array:
    """Return each map's probabilities under a class prior, of shape (maps, rows, classes)."""
    return np.array([np.exp(log_softmax(own + log_prior)) for own in ratios])


def _relative_gram(ratios: Array, held: HeldOutRows) -> Array:
    """Return the Gram matrix of the maps' residuals, in units of the Brier score of guessing."""
    return residual_gram(_member_proba(ratios, held.log_prior), held.labels, held.weights) / held.guessing_loss


def _stack_variant(
    split: Split,
    held: HeldOutRows,
    ratios: Array,
    fitted_on: Array,
    members: Sequence[BaseModel],
    source_rows: int,
    policy: EnsemblePolicy,
) -> VariantStack:
    """Stack one variant's `ratios` by nested cross-validation, with weights that are fitted to those in `fitted_on`."""

    def weights_on(is_used: Array) -> Array:
        gram = np.zeros((len(members), len(members)))
        if is_used.any():
            gram = _relative_gram(fitted_on[:, is_used], held.take(is_used))
        return stacking_weights(gram, members, source_rows, policy)

    fold_weights = np.array([weights_on(split.may_train(held.folds, fold)) for fold in range(split.count)])
    proba = np.einsum("rm,mrc->rc", fold_weights[held.folds], _member_proba(ratios, held.train_log_prior))
    platt_scaling = PlattScaling.fit(_at_source_prior(held, proba), held.labels, held.weights, np.exp(held.log_prior))
    return VariantStack(weights_on(np.ones(len(held), bool)), platt_scaling, platt_scaling(proba).astype(np.float32))


def _at_source_prior(held: HeldOutRows, proba: Array) -> Array:
    """Correct out-of-fold probabilities from their own fold's class prior to the whole source's."""
    factors = np.exp(np.minimum(held.log_prior - held.train_log_prior, 10))
    return normalise_rows(proba.astype(np.float64) * factors + 1e-12)


def _source_performance(held: HeldOutRows, ratios: Array, stack: VariantStack) -> SourcePerformance:
    """Measure the unaligned ensemble's skill, confidence, disagreement and confusion on the held-out rows."""
    proba = _at_source_prior(held, stack.proba)
    confusion = np.eye(proba.shape[1], dtype=np.float32)  # a class with no held-out row keeps its row of this
    for rows in indices_by_key(held.labels):
        confusion[held.labels[rows[0]]] = np.average(proba[rows], axis=0, weights=held.weights[rows])
    return SourcePerformance(
        skill=1 - float(np.average(brier_scores(proba, held.labels), weights=held.weights)) / held.guessing_loss,
        expected_error=1 - float(np.average(proba.max(axis=1), weights=held.weights)),
        disagreement=ensemble_disagreement(_member_proba(ratios, held.log_prior), stack.weights),
        temperature=fit_temperature(proba, held.labels, held.weights),
        confusion=confusion,
    )


def _beats_guessing(split: Split, held: HeldOutRows, proba: Array) -> bool:
    """Test whether the held-out labels follow the probabilities, allowing for duplicates, groups and shared folds."""
    z = slope_z_score(
        _at_source_prior(held, proba),
        held.labels,
        held.weights,
        groups=split.originals[held.rows],
        variance_inflation=split.variance_inflation(held.rows),
    )
    return z > INFORMATIVE_Z


def submit_trials(
    evaluator: Evaluator, stack: TaskOutput[Stack], layout: TaskOutput[TargetLayout]
) -> list[TaskOutput[list[Trial]]]:
    """Submit the tasks that try each strategy of adaptation on the held-out domains, a few domains to a task."""
    names = list(enumerate(evaluator.folds.held_names))
    per_task = -(-len(names) // MAX_TRIAL_TASKS) if evaluator.folds.has_domains else len(names)
    calls = {
        low: partial(run_trials, evaluator.trainer.sample, stack, layout, dict(names[low:high]))
        for low, high in spans(len(names), per_task)
    }
    return list(evaluator.executor.submit("Trying held-out domains", calls, evaluator.work / "trials").values())


def run_trials(
    sample: SplitSample, stack: TaskOutput[Stack], layout: TaskOutput[TargetLayout], domains: Mapping[int, str]
) -> list[Trial]:
    """Try the strategies on these held-out domains. Random rows have not shifted, so get none. This is a task."""
    folds = sample.folds()
    held = folds.held
    variants = stack.load().variants
    target_layout = layout.load()
    strategies = target_layout.strategies if folds.has_domains else (NO_ADAPTATION,)
    trials = []
    for domain, name in domains.items():
        rows = np.flatnonzero(held.domains == domain)[: TRIAL_ROWS if folds.has_domains else None]
        unaligned, aligned = (normalise_rows(variant.proba[rows].astype(np.float64) + 1e-12) for variant in variants)
        rows_for = sample.rows_for(sample.source().take(held.rows[rows]))
        as_target = _HeldOutDomain(unaligned, aligned, target_layout.geometry, rows_for)
        prior = np.exp(held.fold_log_priors[held.folds[rows[0]]].astype(float))
        trials.append(run_trial(name, strategies, as_target, held.labels[rows], held.weights[rows], prior))
    return trials


class _HeldOutDomain(TargetRows):
    """A held-out domain of the source that plays the target, with its out-of-fold probabilities."""

    def __init__(self, unadapted: Array, aligned: Array, geometry: Geometry, rows_for: RowsFor) -> None:
        self._unadapted = unadapted
        self._aligned = aligned
        self._geometry = geometry
        self._rows_for = rows_for

    @property
    def unadapted(self) -> Array:
        """The out-of-fold probabilities of the rows as they are."""
        return self._unadapted

    @property
    def aligned(self) -> Array:
        """Their out-of-fold probabilities once they are aligned."""
        return self._aligned

    @cached_property
    def coordinates(self) -> Array:
        """The rows on their own principal axes."""
        scaled = self._geometry.stacked_scalings(self._rows_for)
        return fit_domain_axes(scaled)(scaled)
