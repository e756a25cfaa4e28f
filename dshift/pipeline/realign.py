"""`realign`: repairing a batch's bad columns, and fitting the model's adapters afresh to a random sample of it."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from dshift.adaptation.batches import realign_classifier
from dshift.adaptation.classifier import NO_DOMAIN
from dshift.adaptation.error_estimate import ErrorEstimate
from dshift.adaptation.supervised import LabeledRows
from dshift.arrays import Array
from dshift.data.features.rows import RowBlock
from dshift.data.store.models import FittedModel
from dshift.data.store.runs import baseline_error
from dshift.decisions.threshold_sample import ThresholdSample, error_inflation
from dshift.errors import InputError
from dshift.pipeline.check import BatchCheck
from dshift.pipeline.decision_summary import summarise_decisions
from dshift.pipeline.prediction.batch import MIN_CHECKED_ROWS
from dshift.pipeline.prediction.performance import SampledPredictions
from dshift.pipeline.prediction.repair_reports import avoided_columns, describe_repairs
from dshift.policy import DEFAULT_POLICY

REALIGNED_WARNING = (
    "This model was realigned to a later batch. Its estimated error, metrics and thresholds are of that batch. The "
    "verdict, the shift and the candidates are those of the target that it was first fitted to."
)


def refuse_to_realign(model: FittedModel) -> None:
    """Raise an InputError if the model is of a kind that cannot be adapted."""
    if not model.classifier.can_adapt:
        raise InputError(
            "This model is a plain k-NN vote, which is never adapted: it is from a named rule, a fixed --k or an "
            "earlier release. Leave out --realign, or select again."
        )


def realign(check: BatchCheck) -> FittedModel:
    """Return a copy of the check's model that takes its batch as the target. A few rows are only repaired."""
    model = check.repaired_model()
    rows = check.table.rows
    if rows < MIN_CHECKED_ROWS:
        return model

    # Fit an adapter to each of the batch's domains, as it would be if it were sound.
    block = check.sample.block
    sound = replace(block, numbers=model.repairs.as_if_sound(block.numbers))
    rows_for = partial(model.schema.take_inputs, sound.numbers, sound.texts)
    labeled_for = partial(target_labels_for, model, sound)
    model = replace(model, classifier=realign_classifier(model.classifier, rows_for, block.domains, rows, labeled_for))

    # Keep the batch's probabilities, from which thresholds are set.
    sampled = SampledPredictions(model, block, block.domains, rows)
    _, proba, supported = sampled.prediction
    earlier = model.threshold_sample
    if earlier and model.classifier.pool:  # labels have calibrated it
        inflation = earlier.inflation
    else:
        error = sampled.adapted_estimate(unchanged=bool(model.target_labels)).error
        inflation = error_inflation(error, proba, DEFAULT_POLICY.decisions)
    thresholds = ThresholdSample(proba.astype(np.float32), inflation, supported=supported)
    if earlier:
        thresholds = replace(thresholds, rule=earlier.rule, prior_spread=earlier.prior_spread)
    model = replace(model, threshold_sample=thresholds)

    # Make the batch the reference for later checks, unless it is broken.
    if any(finding.needs_repair for finding in check.inspection.findings):
        return model
    return replace(model, reference=replace(model.reference, target=check.inspection.profile()))


def realigned_figures(check: BatchCheck, realigned_model: FittedModel, result: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keys of a model's result that change once it is realigned to a batch, which becomes its target."""
    repairs = describe_repairs(realigned_model.schema, realigned_model.repairs)
    figures: dict[str, Any] = {"repairs": repairs, "avoided_columns": avoided_columns(repairs)}
    thresholds = realigned_model.threshold_sample
    if thresholds is None or (check.table.rows < MIN_CHECKED_ROWS and not repairs):
        return figures
    checked = check.result(realigned_model, is_realigned=True)
    error = ErrorEstimate(**checked.target_error)
    decision = summarise_decisions(
        thresholds, realigned_model.classes, realigned_model.classifier.prior, error, DEFAULT_POLICY.decisions
    )
    return figures | {
        "target_error": checked.target_error,
        "baseline_error": baseline_error(result),
        "decision": decision.updated(expected=checked.expected, shares=checked.shares),
        "warnings": list(dict.fromkeys([*result["warnings"], REALIGNED_WARNING, *(each.what for each in repairs)])),
    }


def target_labels_for(model: FittedModel, block: RowBlock, domain_key: int, domain_rows: Array) -> LabeledRows | None:
    """Return the model's labelled target rows for one domain of a batch, rescaled to that domain's rows in `block`.

    They are the labels of this very domain, or else those of a target that was one domain.
    """
    labeled = model.target_labels.get(domain_key, model.target_labels.get(NO_DOMAIN))
    if labeled is None and domain_key == NO_DOMAIN and len(model.classifier.adapters) == 1:
        labeled = next(iter(model.target_labels.values()), None)
    if labeled is None:
        return None
    numbers = labeled.rescaled_to(block.numbers[domain_rows], model.schema.is_continuous)
    return LabeledRows(partial(model.schema.take_inputs, numbers, labeled.texts), labeled.labels)
