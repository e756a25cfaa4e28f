"""Adapting a classifier to one domain of the target: diagnose, adapt, correct by labels, estimate and calibrate."""

from dataclasses import dataclass, replace

import numpy as np

from dshift.adaptation import error_estimate
from dshift.adaptation.adapter import Adapter, DomainRows
from dshift.adaptation.classifier import Classifier
from dshift.adaptation.error_estimate import ErrorEstimate
from dshift.adaptation.shift_statistics import disagreement_rise
from dshift.adaptation.source import fit_domain_axes
from dshift.adaptation.supervised import LabeledRows, adapt_with_labels
from dshift.adaptation.unsupervised import UnsupervisedChoice, adapt_without_labels
from dshift.arrays import Array
from dshift.candidates.candidate import RowsFor
from dshift.methods.average_confidence import expected_error
from dshift.methods.ensemble_disagreement import disagreement_rate
from dshift.methods.shift_diagnosis import LABEL_SHIFT, NO_SHIFT, Diagnosis
from dshift.methods.temperature_scaling import apply_temperature, temperature_for_error
from dshift.policy import ErrorPolicy, Policy

SAMPLE_ROWS = 4000  # of a target's domain, that an adapter is fitted to


@dataclass(frozen=True)
class AdaptedDomain:
    """The outcome of adapting to one domain.

    Attributes:
        adapter: The fitted adapter.
        diagnosis: The kind of shift.
        by_domains: Whether the source's held-out domains chose its strategy.
        error: The estimate of its error.
        proba: The final probabilities of the domain's sample.
        label_mistakes: For each labelled row, whether an adapter that was fitted without its fold got it wrong.
    """

    adapter: Adapter
    diagnosis: Diagnosis
    by_domains: bool
    error: ErrorEstimate
    proba: Array
    label_mistakes: Array


def adapt(
    model: Classifier, rows_for: RowsFor, total_rows: int, labeled: LabeledRows | None, policy: Policy
) -> AdaptedDomain:
    """Fit an adapter to one domain of the target, and estimate its error.

    Args:
        model: The classifier. Its own adapters play no part.
        rows_for: An unlabelled sample of the domain.
        total_rows: The size of the whole target, by which costly strategies are ruled out.
        labeled: The domain's labelled rows, if it has any.
        policy: The tuned constants.
    """
    model = model.without_steps(policy.adaptation.excluded_steps)
    sample = _prepare_sample(model, rows_for)
    choice = adapt_without_labels(model, sample, total_rows, policy)

    adapter = choice.adapter
    mistakes = np.zeros(0, bool)
    if labeled is None:
        error = _estimate_without_labels(model, sample, choice, policy.error)
    elif model.can_adapt:
        adapter, mistakes = adapt_with_labels(model, sample, choice, labeled, policy.adaptation)
        expected = expected_error(sample.final_proba(adapter))
        error = error_estimate.from_labels(mistakes, labeled.groups, expected, policy.error)
    else:  # a plain vote learns nothing from the labels, which only score it
        voted, _ = model.space.predict(model.domain_rows(labeled.rows_for, adapter))
        mistakes = voted.argmax(axis=1) != labeled.labels
        error = error_estimate.from_labels(mistakes, labeled.groups, None, policy.error)

    # Temperature scaling makes the rows' confidence agree with the estimate.
    calibration = model.calibration
    if model.can_adapt and (model.adapting != "never" or labeled is not None):
        calibration = temperature_for_error(sample.final_proba(adapter), error.estimate)
    adapter = replace(adapter, calibration=calibration)
    sample.adapter = adapter
    proba = sample.final_proba(adapter) if model.can_adapt else model.space.predict(sample)[0]

    if labeled is not None:
        adapter = replace(adapter, measured=(error, expected_error(proba)))
    if model.index and adapter.aligns:
        adapter = replace(adapter, index_alignment=model.index.moments.alignment(sample.index_inputs.numbers))
    adapter = _without_unused_parts(model.space.fitted(adapter, sample))
    return AdaptedDomain(adapter, choice.diagnosis, choice.by_domains, error, proba.astype(np.float32), mistakes)


def _prepare_sample(model: Classifier, rows_for: RowsFor) -> DomainRows:
    """Return the sample under an adapter that takes no step, and holds what all steps share: alignments and axes."""
    scaled = model.geometry.stacked_scalings(rows_for)
    axes = fit_domain_axes(scaled)
    shared = replace(
        Adapter.identity(len(model.prior)),
        alignments=model.ensembles[-1].alignments(rows_for),
        axes=axes,
        sample_coordinates=axes(scaled).astype(np.float32),
    )
    return model.domain_rows(rows_for, shared)


def _estimate_without_labels(
    model: Classifier, sample: DomainRows, choice: UnsupervisedChoice, policy: ErrorPolicy
) -> ErrorEstimate:
    """Measure the confidence, disagreement and coverage from which an unlabelled domain's error is estimated."""
    adapter = choice.adapter
    statistics = choice.statistics
    proba = sample.adapted_proba(adapter)
    disagreement = disagreement_rise(model, sample, adapter.aligns)
    if adapter.aligns:  # the steps that follow settle much of what the members dispute
        disagreement *= policy.aligned_disagreement_weight
    if choice.by_domains:
        return error_estimate.from_domains(
            model.validation,
            adapter.strategy_index,
            expected=expected_error(proba),
            disagreement=disagreement,
            rows=len(proba),
            policy=policy,
        )

    temperature = model.source_performance.temperature
    if choice.diagnosis.kind in (NO_SHIFT, LABEL_SHIFT):  # each class is as it was, so the source's calibration holds
        disagreement = 0
        contested = disagreement_rate(proba.argmax(axis=1), sample.unadapted.argmax(axis=1))
    else:
        temperature = model.calibration * (temperature / model.calibration) ** policy.calibration_transfer
        contested = statistics.contested
    return error_estimate.from_confidence(
        expected=expected_error(apply_temperature(proba, temperature)),
        disagreement=disagreement,
        contested=contested,
        uncovered=1 - (statistics.aligned_coverage if adapter.aligns else statistics.coverage),
        rows=len(proba),
        has_domains=model.validation.has_domains,
        policy=policy,
    )


def _without_unused_parts(adapter: Adapter) -> Adapter:
    """Drop a refit that has no weight, and the domain's sample unless a step looks up a row's neighbours in it."""
    if not adapter.refit_weight:
        adapter = replace(adapter, refit=None)
    uses_structure = any(adaptation.strategy.structure for adaptation in adapter.adaptations)
    if uses_structure or adapter.corrections or adapter.novelty:
        return adapter
    return replace(adapter, axes=None, sample_coordinates=None)
