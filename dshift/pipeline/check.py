"""`check` and `realign`: what a random sample of a batch says about the batch, with no labels.

`check` looks for faults in the columns, predicts the sample to estimate the error, and gives the batch a status: "ok",
"drifted" or "broken". `realign` fits the model's adapters afresh to the sample.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import numpy as np

from dshift.adaptation.batches import estimate_batch, predict_sample, realign_classifier
from dshift.adaptation.classifier import NO_DOMAIN
from dshift.adaptation.error_estimate import (
    ErrorEstimate,
    error_of_few_broken_rows,
    error_of_unusable_batch,
    widen_for_few_rows,
)
from dshift.adaptation.supervised import LabeledRows
from dshift.adaptation.track_record import TrackRecord
from dshift.arrays import Array
from dshift.data.features.rows import RowBlock
from dshift.data.store.models import FittedModel
from dshift.data.store.runs import baseline_error
from dshift.data.tables.normalization import normalize_name
from dshift.data.tables.table import Table
from dshift.decisions.batch_acceptance import accepting_none
from dshift.decisions.estimates import estimated_class_priors, expected_class_metrics
from dshift.decisions.rules import AcceptancePolicy
from dshift.decisions.threshold_sample import ThresholdSample, error_inflation
from dshift.errors import InputError, as_names, suggest_name
from dshift.monitor.faults import LOSSES
from dshift.monitor.findings import ROWS, STATUSES, Finding, absent_domains, is_out_of_range, repeats
from dshift.pipeline.decision_summary import summarise_decisions
from dshift.pipeline.prediction.batch import (
    MIN_CHECKED_ROWS,
    BatchSample,
    column_findings,
    domain_shares,
    has_column_off_centre,
    summarise_columns,
)
from dshift.pipeline.prediction.columns import OutputColumns
from dshift.pipeline.prediction.performance import PerformanceEstimator, fault_harm, with_learned_labels
from dshift.pipeline.prediction.predictor import Predictor
from dshift.policy import DEFAULT_POLICY
from dshift.results.batches import CheckResult, ColumnFinding, LabelEvidence, PredictedShare
from dshift.results.common import Promise, TargetError

MAX_LISTED_FINDINGS = 25
MAX_HARMLESS_NOTES = 3
MANY_ROWS = 10_000
BROKEN_PRIOR_SPREAD = 1.0  # so wide that the intervals of a broken batch's class priors say almost nothing

REALIGNED_WARNING = (
    "This model was realigned to a later batch. Its estimated error, metrics and thresholds are of that batch. The "
    "verdict, the shift and the candidates are those of the target that it was first fitted to."
)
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
    track: TrackRecord | None = None,
    realigned_model: FittedModel | None = None,
    columns: OutputColumns | None = None,
) -> CheckResult:
    """Return a batch's status, its faults and the error to expect of its predictions.

    The columns are judged as they came, against the stored model. The error is that of the model that predicts.

    Args:
        predictor: The stored model, ready to predict.
        result: The result of its `select`.
        table: The batch, with its rows counted.
        sample: A random sample of it.
        exempt: The columns whose faults are passed over.
        track: What a history's labels say of the model.
        realigned_model: The model that predicts, if it was realigned to this batch.
        columns: The output's thresholds, if the batch is being predicted. Under `accept` the check has a `promise`,
            whose `share` is left for the caller to count.
    """
    stored_model = predictor.model
    track = with_learned_labels(track or TrackRecord(), stored_model)
    usual_error = ErrorEstimate(**result["target_error"])
    acceptance = columns.acceptance if columns else None

    # Look for faults, which needs no prediction.
    report = _clean_report(table.rows, usual_error).updated(
        notes=_model_notes(stored_model, table), domains=domain_shares(sample.block, sample.domain_names)
    )
    findings = find_faults(stored_model, result, table, sample, track.precedents)
    findings = [finding for finding in findings if finding.name not in exempt]
    report = with_findings(report, findings)

    model = realigned_model or stored_model
    decision = columns.decision if columns else None
    domain_keys = sample.block.domains
    if realigned_model is None:
        domain_keys = predictor.domain_keys(table, domain_keys, len(sample.block))
    source_counts = np.array([line["source_rows"] for line in result["classes"]])
    estimator = PerformanceEstimator(model, usual_error, source_counts / source_counts.sum(), track, findings)

    # A few rows can show a gross fault, but support no estimate of their own.
    if table.rows < MIN_CHECKED_ROWS:
        if acceptance and track.labeled and track.has_labels:  # the promise is then of many such batches together
            acceptance = estimator.acceptance(
                estimator.estimate(sample.block, domain_keys, MANY_ROWS, decision), acceptance
            )
        return with_promise(_of_few_rows(report, usual_error, track, findings), acceptance)

    # Predict the sample, and estimate the error of those predictions.
    is_aligned = realigned_model is not None and any(adapter.aligns for adapter in model.classifier.adapters)
    has_left_range = not is_aligned and (
        any(map(is_out_of_range, findings))
        or has_column_off_centre(stored_model.schema, stored_model.reference, sample.block, track.precedents)
    )
    estimator = replace(estimator, is_out_of_range=has_left_range)
    estimate = estimator.estimate(sample.block, domain_keys, table.rows, decision)
    if acceptance:
        acceptance = estimator.acceptance(estimate, acceptance)

    # Report it, with what to expect of each class.
    labels = model.classes.values
    codes = estimate.prediction.codes
    label_shares = zip(labels, (np.bincount(codes, minlength=len(labels)) / len(codes)).tolist(), strict=True)
    policy = DEFAULT_POLICY.decisions
    prior_spread = model.threshold_sample.prior_spread if model.threshold_sample else policy.unchecked_prior_spread
    if fault_harm(findings):
        prior_spread = BROKEN_PRIOR_SPREAD
    prior_proba = estimate.calibrated_proba if estimate.prior_proba is None else estimate.prior_proba
    report = report.updated(
        status="drifted" if estimate.drift_notes and report.status == "ok" else report.status,
        target_error=_target_error(estimate.error),
        classes=[PredictedShare(label=label, share=share) for label, share in label_shares],
        notes=report.notes + estimate.drift_notes,
        shares=estimated_class_priors(labels, prior_proba, prior_spread, model.classifier.prior, policy),
        expected=expected_class_metrics(labels, estimate.calibrated_proba, codes),
    )
    if estimate.scale:
        report = report.updated(evidence=LabelEvidence(age=track.age, scale=estimate.scale))
    return with_promise(report, acceptance)


def _of_few_rows(
    report: CheckResult, usual_error: ErrorEstimate, track: TrackRecord, findings: Sequence[Finding]
) -> CheckResult:
    """Return the check of a batch that is too small to estimate from. It has the error of any newest labels."""
    if track.labeled and track.recalibration:
        usual_error = usual_error.shifted(track.labeled.error - usual_error.estimate)
    error = (
        error_of_few_broken_rows(usual_error) if fault_harm(findings) else widen_for_few_rows(usual_error, report.rows)
    )
    note = (
        f"The batch has {report.rows} rows. Under {MIN_CHECKED_ROWS}, only a gross fault shows, and no figure is "
        "estimated."
    )
    return report.updated(checked=False, target_error=_target_error(error), notes=[note, *report.notes])


def with_promise(report: CheckResult, acceptance: AcceptancePolicy | None) -> CheckResult:
    """Return a check with any thresholds of `accept`. If the batch is broken, they accept no row."""
    if acceptance is None:
        return report
    if report.status == "broken":
        acceptance = accepting_none(acceptance)
    return report.updated(promise=Promise.from_dict(asdict(acceptance)))


def find_faults(
    model: FittedModel, result: Mapping[str, Any], table: Table, sample: BatchSample, precedents: Sequence[bytes] = ()
) -> list[Finding]:
    """Return the faults that need no prediction: those of the columns, repeated rows, and absent domains."""
    block = sample.block
    has_target_labels = result["target_error"]["basis"] == "labels"
    findings = column_findings(
        model.schema, model.reference, block, sample.domain_names, has_target_labels, table.absent_columns, precedents
    )
    has_lost_a_column = any(finding.fault in (*LOSSES, "missing") for finding in findings)
    if not has_lost_a_column:  # such a loss makes rows alike
        findings += repeats(sample.row_hashes, table.rows, model.reference)
    domains = domain_shares(block, sample.domain_names)
    return findings + absent_domains(model.domain or "", domains, model.reference.domains, len(block), "drifted")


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
    _, proba, supported = predict_sample(classifier, rows_for, block.domains)
    earlier = model.threshold_sample
    if earlier and classifier.pool:  # labels have calibrated it
        inflation = earlier.inflation
    else:
        batch = estimate_batch(classifier, rows_for, block.domains, proba, rows, unchanged=bool(model.target_labels))
        inflation = error_inflation(batch.error, proba, DEFAULT_POLICY.decisions)
    thresholds = ThresholdSample(proba.astype(np.float32), inflation, supported=supported)
    if earlier:
        thresholds = replace(thresholds, rule=earlier.rule, prior_spread=earlier.prior_spread)
    adapted = replace(model, classifier=classifier, threshold_sample=thresholds)

    # Make the batch the reference for later checks, unless it is broken.
    findings = column_findings(model.schema, model.reference, block, sample.domain_names, has_target_labels=True)
    if any(finding.status == "broken" for finding in findings):
        return adapted
    usual = summarise_columns(model.schema.subset(model.reference.names), block, lambda _: rows_for)
    return replace(adapted, reference=replace(model.reference, target=usual))


def realigned_figures(
    predictor: Predictor, result: Mapping[str, Any], table: Table, sample: BatchSample, realigned_model: FittedModel
) -> dict[str, Any]:
    """Return the keys of a model's result that change once it is realigned to a batch, which becomes its target."""
    thresholds = realigned_model.threshold_sample
    if realigned_model is predictor.model or thresholds is None:
        return {}
    checked = check(predictor, result, table, sample, realigned_model=realigned_model)
    error = ErrorEstimate(**checked.target_error)
    decision = summarise_decisions(
        thresholds, realigned_model.classes, realigned_model.classifier.prior, error, DEFAULT_POLICY.decisions
    )
    return {
        "target_error": checked.target_error,
        "baseline_error": baseline_error(result),
        "decision": decision.updated(expected=checked.expected, shares=checked.shares),
        "warnings": list(dict.fromkeys([*result["warnings"], REALIGNED_WARNING])),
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
