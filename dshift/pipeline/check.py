"""`check`: what a random sample of a batch says about the batch, with no labels.

It looks for faults in the columns and in the rows, predicts the sample to estimate the error, and gives the batch a
status: "ok", "drifted" or "broken".
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dshift import registry
from dshift.adaptation.error_estimate import (
    ErrorEstimate,
    error_of_few_broken_rows,
    error_of_unusable_batch,
    widen_for_few_rows,
)
from dshift.adaptation.track_record import TrackRecord
from dshift.arrays import cached_property
from dshift.candidates.candidate import RowsFor
from dshift.data.store.models import FittedModel
from dshift.data.tables.normalization import normalize_name
from dshift.data.tables.table import Table
from dshift.decisions.batch_acceptance import accepting_none
from dshift.decisions.estimates import estimated_class_priors, expected_class_metrics, predicted_shares
from dshift.decisions.rules import AcceptancePolicy
from dshift.errors import InputError, as_names, suggest_name
from dshift.monitor.batches import absent_domains, repeats, resent
from dshift.monitor.findings import LOSSES, ROWS, STATUSES, Finding, fault_harm
from dshift.pipeline.prediction.batch import MIN_CHECKED_ROWS, BatchSample, domain_shares
from dshift.pipeline.prediction.columns import OutputColumns
from dshift.pipeline.prediction.inspection import Inspection
from dshift.pipeline.prediction.next_steps import with_next_step
from dshift.pipeline.prediction.performance import Performance, PerformanceEstimator, with_learned_labels
from dshift.pipeline.prediction.predictor import Predictor
from dshift.pipeline.prediction.repair_reports import describe_repairs
from dshift.policy import DEFAULT_POLICY
from dshift.results.batches import CheckResult, ColumnFinding, LabelEvidence
from dshift.results.common import Promise, TargetError

MAX_LISTED_FINDINGS = 25
MAX_HARMLESS_NOTES = 3
MANY_ROWS = 10_000
BROKEN_PRIOR_SPREAD = 1.0  # so wide that the intervals of a broken batch's class priors say almost nothing

ROUGH_CHECK_NOTE = (
    "This model is from an earlier release, which kept only a summary of each column. So only large faults show, and "
    "no bad join does. Select again for the whole check."
)


@dataclass(frozen=True)
class BatchCheck:
    """Checks one batch against a stored model.

    Attributes:
        predictor: The stored model, ready to predict.
        run_result: The result of its `select`.
        table: The batch, with its rows counted.
        sample: A random sample of it.
        exempt: The columns whose faults are passed over.
        track: What a history says of the model and of earlier batches.
    """

    predictor: Predictor
    run_result: Mapping[str, Any]
    table: Table
    sample: BatchSample
    exempt: Collection[str] = ()
    track: TrackRecord | None = None

    @cached_property
    def inspection(self) -> Inspection:
        """The inspection of the batch's columns as they came."""
        model = self.predictor.model
        return Inspection(
            schema=model.schema,
            reference=model.reference,
            block=self.sample.block,
            has_target_labels=self.run_result["target_error"]["basis"] == "labels",
            domain_names=self.sample.domain_names,
            missing=self.table.absent_columns,
            exempt=self.exempt,
            earlier=self.track.precedents if self.track else (),
        )

    def repaired_model(self) -> FittedModel:
        """Return the model with the repairs that this batch needs. It is the stored model itself if that has them."""
        model = self.predictor.model
        if not model.classifier.can_adapt:  # a plain k-NN vote stays as the first paper defines it
            return model
        repairs = self.inspection.repairs(model.repairs)
        is_unchanged = list(map(id, repairs.columns)) == list(map(id, model.repairs.columns))
        return model if is_unchanged else replace(model, repairs=repairs)

    def findings(self, model: FittedModel) -> list[Finding]:
        """Return the faults that need no prediction, as they bear on the predictions of this form of the model."""
        findings = self.inspection.findings_under(model.repairs, are_its_own=model is not self.predictor.model)
        of_batch = resent(self.sample.row_hashes, self.inspection.precedents)
        if not any(finding.fault in LOSSES for finding in findings):  # such a loss makes rows alike
            of_batch += repeats(self.sample.row_hashes, self.table.rows, model.reference, self.inspection.precedents)
        domains = domain_shares(self.sample.block, self.sample.domain_names)
        of_batch += absent_domains(
            model.domain or "", domains, model.reference.domains, len(self.sample.block), "drifted"
        )
        of_scores = []
        if model.monitored:  # they come first, since an unimportant column's fault of the same name is only a note
            of_scores = model.monitored.findings(self._rows_for(slice(None)), self.table.absent_columns)
        return [finding for finding in (*of_scores, *findings, *of_batch) if finding.name not in self.exempt]

    def _rows_for(self, rows: slice) -> RowsFor:
        """Return the reader of some of the sample's rows, as they came."""
        block = self.sample.block.take(rows)
        return partial(self.predictor.model.schema.take_inputs, block.numbers, block.texts)

    def stored_record(self) -> bytes:
        """Return what a history keeps of the batch, to check later ones against."""
        return self.inspection.stored_record(self.sample.row_hashes)

    def result(
        self, model: FittedModel | None = None, is_realigned: bool = False, columns: OutputColumns | None = None
    ) -> CheckResult:
        """Return the batch's status, its faults and the error to expect of its predictions.

        The columns are judged as they came, against the stored model. The error is that of the model that predicts.

        Args:
            model: The model that predicts, if it is a repaired or a realigned copy.
            is_realigned: Whether its adapters were fitted to this batch.
            columns: The output's thresholds, if the batch is being predicted. Under `accept` the check has a
                `promise`, whose `share` is left for the caller to count.
        """
        stored_model = self.predictor.model
        model = model or stored_model
        table = self.table
        block = self.sample.block
        track = with_learned_labels(self.track or TrackRecord(), stored_model)
        usual_error = ErrorEstimate(**self.run_result["target_error"])
        acceptance = columns.acceptance if columns else None
        decision = columns.decision if columns else None

        # Look for faults, which needs no prediction.
        findings = self.findings(model)
        report = _clean_report(table.rows, usual_error).updated(
            notes=self.sample.counts.unreadable_notices() + _model_notes(stored_model, table),
            domains=domain_shares(block, self.sample.domain_names),
        )
        if model.repairs:
            report = report.updated(repairs=describe_repairs(model.schema, model.repairs))
        report = with_findings(report, findings)

        domain_keys = block.domains if is_realigned else self.predictor.domain_keys(table, block.domains, len(block))
        source_counts = np.array([line["source_rows"] for line in self.run_result["classes"]])
        estimator = PerformanceEstimator(model, usual_error, source_counts / source_counts.sum(), track, findings)

        # A few rows can show a gross fault, but support no estimate of their own.
        if table.rows < MIN_CHECKED_ROWS:
            if acceptance and track.labeled and track.has_labels:  # the promise is then of many such batches together
                acceptance = estimator.acceptance(
                    estimator.estimate(block, domain_keys, MANY_ROWS, decision), acceptance
                )
            report = _of_few_rows(report, usual_error, track, self.inspection.findings)
            return with_next_step(with_promise(_with_usual_monitored(report, self.run_result), acceptance))

        # Predict the sample, and estimate the error of those predictions.
        is_aligned = is_realigned and any(adapter.aligns for adapter in model.classifier.adapters)
        repaired = [model.reference.names.index(repair.feature) for repair in model.repairs.columns]
        has_left_range = any(each.extrapolates for each in findings) or self.inspection.comparison.is_off_centre(
            repaired
        )
        estimator = replace(estimator, is_out_of_range=has_left_range and not is_aligned)
        estimate = estimator.estimate(block, domain_keys, table.rows, decision)
        if acceptance:
            acceptance = estimator.acceptance(estimate, acceptance)

        report = _with_estimate(report, model, estimate, has_bad_column=bool(fault_harm(findings)))
        if estimate.scale:
            report = report.updated(evidence=LabelEvidence(age=track.age, scale=estimate.scale))
        if model.monitored:
            answers = model.monitored.answers_in(model.classes, self._rows_for(slice(len(estimate.prediction.codes))))
            monitored = registry.score_estimates.estimate_batch(
                answers, estimate, model.classes, self.run_result["monitored"], track, table.rows
            )
            report = report.updated(monitored=monitored)
        return with_next_step(with_promise(report, acceptance))


def _with_estimate(report: CheckResult, model: FittedModel, estimate: Performance, has_bad_column: bool) -> CheckResult:
    """Return a check with its estimated error, and what to expect of each class."""
    labels = model.classes.values
    codes = estimate.prediction.codes
    policy = DEFAULT_POLICY.decisions
    prior_spread = model.threshold_sample.prior_spread if model.threshold_sample else policy.unchecked_prior_spread
    if has_bad_column:
        prior_spread = BROKEN_PRIOR_SPREAD
    prior_proba = estimate.calibrated_proba if estimate.prior_proba is None else estimate.prior_proba
    return report.updated(
        status="drifted" if estimate.drift_notes and report.status == "ok" else report.status,
        target_error=_target_error(estimate.error),
        classes=predicted_shares(labels, codes),
        notes=report.notes + estimate.drift_notes,
        shares=estimated_class_priors(labels, prior_proba, prior_spread, model.classifier.prior, policy),
        expected=expected_class_metrics(labels, estimate.calibrated_proba, codes),
    )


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


def _with_usual_monitored(report: CheckResult, result: Mapping[str, Any]) -> CheckResult:
    """Return a check that has no estimate of its own, with the usual error of any monitored model."""
    if not result.get("monitored"):
        return report
    return report.updated(monitored=registry.score_estimates.estimate_unpredicted(report.target_error, result))


def with_promise(report: CheckResult, acceptance: AcceptancePolicy | None) -> CheckResult:
    """Return a check with any thresholds of `accept`. If the batch is broken, they accept no row."""
    if acceptance is None:
        return report
    if report.status == "broken":
        acceptance = accepting_none(acceptance)
    return report.updated(promise=Promise.from_dict(asdict(acceptance)))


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
    report = _with_usual_monitored(_clean_report(table.rows, error), result)
    return with_next_step(with_findings(report, findings))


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
    if model.reference.profiler.sample is None:
        notes.append(ROUGH_CHECK_NOTE)
    return notes


def with_findings(report: CheckResult, findings: Sequence[Finding]) -> CheckResult:
    """Return a check with these findings added, and with the worst status among them all.

    A finding that does no harm becomes a note. One of the same column and fault as an earlier one replaces that.
    """
    listed = {(column.name, column.fault): column for column in report.columns}
    harmless_notes = []
    first_of_kind: dict[tuple[str, str], Finding] = {}
    for finding in findings:  # a column may give several features, as a date does
        first_of_kind.setdefault((finding.name, finding.fault), finding)
    for finding in first_of_kind.values():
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
            if finding.may_be_drift and finding.status == "broken":
                listed[finding.name, finding.fault] = listed[finding.name, finding.fault].updated(may_be_drift=True)
    worst_first = sorted(listed.values(), key=lambda column: -STATUSES.index(column.status))
    statuses = [report.status, *(column.status for column in worst_first)]
    return report.updated(
        status=max(statuses, key=STATUSES.index),
        columns=worst_first[:MAX_LISTED_FINDINGS],
        notes=report.notes + harmless_notes[:MAX_HARMLESS_NOTES],
    )
