"""`check` and `realign`: what a random sample of a batch says about the batch, with no labels.

`check` looks for faults in the columns, predicts the sample to estimate the error, and gives the batch a status: "ok",
"drifted" or "broken". `realign` fits the model's adapters afresh to the sample.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from dshift.adaptation.batches import estimate_batch, realign_classifier
from dshift.adaptation.classifier import NO_DOMAIN
from dshift.adaptation.error_estimate import (
    ErrorEstimate,
    error_of_broken_batch,
    error_of_few_broken_rows,
    error_of_unusable_batch,
    widen_for_few_rows,
    widen_for_unknown_domains,
)
from dshift.adaptation.supervised import LabeledRows
from dshift.arrays import Array
from dshift.data.features.rows import RowBlock
from dshift.data.store.models import FittedModel
from dshift.data.tables.normalization import normalize_name
from dshift.data.tables.table import Table
from dshift.decisions.estimates import estimated_class_priors, expected_class_metrics
from dshift.decisions.rules import Decision
from dshift.decisions.threshold_sample import ThresholdSample, error_inflation
from dshift.errors import InputError, as_names, suggest_name
from dshift.methods.cbpe import excess_error
from dshift.methods.temperature_scaling import match_expected_error
from dshift.methods.total_variation import total_variation_distance
from dshift.monitor.faults import LOSSES
from dshift.monitor.findings import ROWS, STATUSES, Finding, absent_domains, repeats
from dshift.pipeline.prediction.batch import (
    MIN_CHECKED_ROWS,
    BatchSample,
    column_findings,
    domain_shares,
    summarise_columns,
)
from dshift.pipeline.prediction.predictor import Predictor
from dshift.policy import DEFAULT_POLICY
from dshift.results.batches import CheckResult, ColumnFinding, PredictedShare
from dshift.results.common import TargetError

MAX_LISTED_FINDINGS = 25
MAX_HARMLESS_NOTES = 3
MAX_UNKNOWN_DOMAIN_SHARE = 0.25  # of the rows. With more in domains that have no adapter, the batch has drifted
BROKEN_PRIOR_SPREAD = 1.0  # so wide that the intervals of a broken batch's class priors say almost nothing

LABEL_SHIFT_NOTE = "The batch has other class shares than the model's cuts were set for. --realign would set them anew."
GENERAL_LIMITS_NOTE = (
    "This model is from release 0.1, or of listed candidates from before 0.4. It keeps only each column's mean "
    "and deviation, so its limits are general ones. Select again for more."
)


def check(
    predictor: Predictor,
    result: Mapping[str, Any],
    table: Table,
    sample: BatchSample,
    exempt: Collection[str] = (),
    realigned_model: FittedModel | None = None,
    decision: Decision | None = None,
) -> CheckResult:
    """Return a batch's status, its faults and the error to expect of its predictions.

    The columns are judged as they came, against the stored model. The error is that of the model that predicts.

    Args:
        predictor: The stored model, ready to predict.
        result: The result of its `select`.
        table: The batch, with its rows counted.
        sample: A random sample of it.
        exempt: The columns whose faults are passed over.
        realigned_model: The model that predicts, if it was realigned to this batch.
        decision: How probabilities become classes, if not by the run's own rule.
    """
    stored_model = predictor.model
    usual_error = ErrorEstimate(**result["target_error"])

    # Look for faults, which needs no prediction.
    report = _clean_report(table.rows, usual_error).updated(
        notes=_model_notes(stored_model, table), domains=domain_shares(sample.block, sample.domain_names)
    )
    findings = [finding for finding in find_faults(stored_model, result, table, sample) if finding.name not in exempt]
    report = with_findings(report, findings)
    # Only a fault in a column's values has a severity. Repeated rows break a batch too, but each is predicted soundly.
    is_corrupt = any(finding.status == "broken" and finding.severity for finding in findings)

    # A few rows can show a gross fault, but support no estimate of their own.
    if table.rows < MIN_CHECKED_ROWS:
        error = error_of_few_broken_rows(usual_error) if is_corrupt else widen_for_few_rows(usual_error, table.rows)
        note = (
            f"The batch has {table.rows} rows. Under {MIN_CHECKED_ROWS}, only a gross fault shows, and no figure is "
            "estimated."
        )
        return report.updated(checked=False, target_error=_target_error(error), notes=[note, *report.notes])

    # Predict the sample, and estimate the error of those predictions.
    model = realigned_model or stored_model
    domain_keys = sample.block.domains
    if realigned_model is None:
        domain_keys = predictor.domain_keys(table, domain_keys, len(sample.block))
    estimate = _estimate_performance(
        model, sample.block, domain_keys, table.rows, usual_error, decision, is_unchanged=not report.columns
    )
    predicted_priors = np.bincount(estimate.codes, minlength=len(model.classes)) / len(estimate.codes)
    error = estimate.error
    policy = DEFAULT_POLICY.decisions
    prior_spread = model.threshold_sample.prior_spread if model.threshold_sample else policy.unchecked_prior_spread
    if is_corrupt:
        source_counts = np.array([line["source_rows"] for line in result["classes"]])
        error = error_of_broken_batch(error, usual_error, predicted_priors, source_counts / source_counts.sum())
        prior_spread = BROKEN_PRIOR_SPREAD

    # Report it, with what to expect of each class.
    labels = model.classes.values
    label_shares = zip(labels, predicted_priors.tolist(), strict=True)
    priors = estimated_class_priors(labels, estimate.calibrated_proba, prior_spread, model.classifier.prior, policy)
    metrics = expected_class_metrics(labels, estimate.calibrated_proba, estimate.codes)
    return CheckResult(
        status="drifted" if estimate.drift_notes and report.status == "ok" else report.status,
        checked=True,
        rows=table.rows,
        target_error=_target_error(error),
        columns=report.columns,
        classes=[PredictedShare(label=label, share=share) for label, share in label_shares],
        notes=report.notes + estimate.drift_notes,
        shares=priors,
        expected=metrics,
        domains=report.domains,
    )


def find_faults(model: FittedModel, result: Mapping[str, Any], table: Table, sample: BatchSample) -> list[Finding]:
    """Return the faults that need no prediction: those of the columns, repeated rows, and absent domains."""
    block = sample.block
    has_target_labels = result["target_error"]["basis"] == "labels"
    findings = column_findings(
        model.schema, model.reference, block, sample.domain_names, has_target_labels, table.absent_columns
    )
    has_lost_a_column = any(finding.fault in (*LOSSES, "missing") for finding in findings)
    if not has_lost_a_column:  # such a loss makes rows alike
        findings += repeats(sample.row_hashes, table.rows, model.reference)
    domains = domain_shares(block, sample.domain_names)
    return findings + absent_domains(model.domain or "", domains, model.reference.domains, len(block), "drifted")


class _Performance(NamedTuple):
    """What to expect of a batch's predictions, if its columns are sound.

    Attributes:
        error: The estimated error.
        codes: The predicted classes of some of its rows.
        calibrated_proba: The best estimate of those rows' true class probabilities, of shape (rows, classes).
        drift_notes: Any reasons to think the predictions worse than the model's usual ones.
    """

    error: ErrorEstimate
    codes: Array
    calibrated_proba: Array
    drift_notes: list[str]


def _estimate_performance(
    model: FittedModel,
    block: RowBlock,
    domain_keys: Array | None,
    batch_rows: int,
    usual_error: ErrorEstimate,
    decision: Decision | None,
    is_unchanged: bool,
) -> _Performance:
    """Estimate a batch's error from the sample `block`, by confidence-based performance estimation (CBPE).

    `is_unchanged` says that no column has moved, so that any labels of the model's target still speak for the batch.
    """
    rows_for = partial(model.schema.take_inputs, block.numbers, block.texts)
    batch = estimate_batch(model.classifier, rows_for, domain_keys, batch_rows, unchanged=is_unchanged)
    # A stale model's own probabilities would expect too few mistakes.
    calibrated_proba = match_expected_error(batch.corrected_proba, batch.error.estimate)

    # The usual error is under the run's own decision rule, so the batch is compared with it under that rule.
    run_decision = model.decision()
    excess_of_run_rule = excess_error(calibrated_proba, run_decision(batch.proba))
    error = batch.error.shifted(excess_of_run_rule)
    drift_notes = []
    is_adapted = any(adapter.adapts for adapter in model.classifier.adapters)
    if is_adapted and batch.unknown_domain_share > MAX_UNKNOWN_DOMAIN_SHARE:
        error = widen_for_unknown_domains(error, batch.unknown_domain_share, len(model.classes))
        drift_notes.append(
            f"{batch.unknown_domain_share:.0%} of the rows are of a domain that the model was not adapted to, and are "
            "labelled unadapted. --realign would adapt to them."
        )
    elif error.low > usual_error.estimate:
        drift_notes.append(f"The estimated error is clearly above the model's own, of {usual_error.estimate:.1%}.")

    label_shift = total_variation_distance(batch.corrected_proba.mean(axis=0), batch.proba.mean(axis=0))
    if label_shift > DEFAULT_POLICY.verdict.max_disagreement:
        drift_notes.append(LABEL_SHIFT_NOTE)

    # The error that is reported is under the rule that the predictions follow.
    codes = (decision or run_decision)(batch.proba)
    error = error.shifted(excess_error(calibrated_proba, codes) - excess_of_run_rule)
    return _Performance(error, codes, calibrated_proba, drift_notes)


def check_unusable_batch(model: FittedModel, result: Mapping[str, Any], table: Table) -> CheckResult | None:
    """Return the check of a batch that cannot be predicted, or None if it can.

    It cannot if it has no rows, or lacks a column that the model reads.
    """
    if table.rows:
        missing = model.schema.missing_from(table)
        findings = [Finding(name, "broken", "missing", f"`{name}` is missing") for name in missing]
    else:
        findings = [Finding(ROWS, "broken", "empty", "The batch has no rows")]
    if not findings:
        return None
    error = error_of_unusable_batch(ErrorEstimate(**result["target_error"]))
    return with_findings(_clean_report(table.rows, error), findings)


def resolve_exempt_columns(names: Sequence[str], model: FittedModel, table: Table) -> tuple[str, ...]:
    """Return the names given to --exempt as findings spell them, or raise an InputError for an unknown one."""
    known = [feature.column for feature in model.schema.features]
    if model.domain:
        known.append(model.domain)
    known.append(ROWS)
    spellings = {normalize_name(name): name for name in known}
    for name in as_names(names):
        if normalize_name(name) not in spellings and not table.find(name):
            raise InputError(f"--exempt {name!r} is no column of the model or the batch. {suggest_name(name, known)}")
    return tuple(sorted({spellings.get(normalize_name(name), name) for name in as_names(names)}))


def _clean_report(rows: int, error: ErrorEstimate) -> CheckResult:
    """Return the check of a batch in which nothing has been found yet."""
    return CheckResult(
        status="ok",
        checked=True,
        rows=rows,
        target_error=_target_error(error),
        columns=[],
        classes=[],
        notes=[],
        shares=[],
        expected=[],
        domains={},
    )


def _target_error(error: ErrorEstimate) -> TargetError:
    """Return an error estimate as a result holds it."""
    return TargetError(estimate=error.estimate, low=error.low, high=error.high, basis=error.basis, note=error.note)


def _model_notes(model: FittedModel, table: Table) -> list[str]:
    """Return the remarks on how the model reads this table, and on what an old model cannot check."""
    notes = list(model.schema.notices(table))
    if model.reference.basis == "moments":
        notes.append(GENERAL_LIMITS_NOTE)
    return notes


def with_findings(report: CheckResult, findings: Sequence[Finding]) -> CheckResult:
    """Return a check with these findings added, and with the worst status among them all.

    A finding that does no harm becomes a note. One of the same column and fault as an earlier one replaces that.
    """
    listed = {(column.name, column.fault): column for column in report.columns}
    harmless_notes = []
    for finding in findings:
        if finding.status == "ok":
            harmless_notes.append(f"{finding.what}, but the model hardly uses it.")
        else:
            listed[finding.name, finding.fault] = ColumnFinding(
                name=finding.name,
                status=finding.status,
                fault=finding.fault,
                what=finding.what,
                severity=finding.severity,
                domains=list(finding.domains),
            )
    worst_first = sorted(listed.values(), key=lambda column: -STATUSES.index(column.status))
    statuses = [report.status, *(column.status for column in worst_first)]
    return report.updated(
        status=max(statuses, key=STATUSES.index),
        columns=worst_first[:MAX_LISTED_FINDINGS],
        notes=report.notes + harmless_notes[:MAX_HARMLESS_NOTES],
    )


def refuse_to_realign(model: FittedModel) -> None:
    """Raise an InputError if the model is of a kind that cannot be adapted."""
    if not model.classifier.can_adapt:
        raise InputError(
            "This model is a plain k-NN vote, which is never adapted: it is from a named rule, a fixed --k or an "
            "earlier release. Leave out --realign, or select again."
        )


def realign(model: FittedModel, sample: BatchSample, rows: int) -> FittedModel:
    """Return a copy of the model that takes a batch of so many rows as its target.

    A batch that is too small to judge leaves the model as it is.
    """
    if rows < MIN_CHECKED_ROWS:
        return model
    block = sample.block
    rows_for = partial(model.schema.take_inputs, block.numbers, block.texts)

    # Fit an adapter to each of the batch's domains.
    classifier = realign_classifier(
        model.classifier, rows_for, block.domains, rows, partial(target_labels_for, model, block)
    )

    # Keep the batch's probabilities, from which thresholds are set.
    batch = estimate_batch(classifier, rows_for, block.domains, rows, unchanged=bool(model.target_labels))
    inflation = error_inflation(batch.error, batch.proba, DEFAULT_POLICY.decisions)
    thresholds = ThresholdSample(batch.proba.astype(np.float32), inflation)
    if earlier := model.threshold_sample:
        thresholds = replace(thresholds, rule=earlier.rule, prior_spread=earlier.prior_spread)
    adapted = replace(model, classifier=classifier, threshold_sample=thresholds)

    # Make the batch the reference for later checks, unless it is broken.
    findings = column_findings(model.schema, model.reference, block, sample.domain_names, has_target_labels=True)
    if any(finding.status == "broken" for finding in findings):
        return adapted
    usual = summarise_columns(model.schema.subset(model.reference.names), block, lambda _: rows_for)
    return replace(adapted, reference=replace(model.reference, target=usual))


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
