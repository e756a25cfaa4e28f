"""What only a job's earlier batches can show of tonight's: that it is stale, short or incomplete, or less accurate."""

from collections.abc import Collection, Mapping
from typing import Any

from dshift.data.store.models import FittedModel
from dshift.monitor.batches import RECENT, against_history
from dshift.monitor.findings import ROWS
from dshift.pipeline.check import with_findings
from dshift.pipeline.prediction.history import BatchHistory, BatchVersion
from dshift.pipeline.prediction.next_steps import with_next_step, without_next_step
from dshift.results.batches import CheckResult
from dshift.results.labels import DropFinding, DropTest

DROPPED = "dropped"  # the `fault` of the finding that labels show a drop in accuracy


def with_history(
    report: Mapping[str, Any],
    history: BatchHistory | None,
    version: BatchVersion,
    model: FittedModel,
    exempt: Collection[str],
) -> CheckResult:
    """Return a check with the faults added that only earlier batches and their labels can show.

    Applying it again adds nothing twice.

    Args:
        report: The check so far. It may have come from a task or a receipt, as a plain dict.
        history: The record of earlier batches, if one is kept.
        version: What the batch holds.
        model: The model that it was checked against.
        exempt: The columns whose faults are passed over.
    """
    checked = CheckResult.from_dict(report)
    if not (history and checked.rows):
        return checked
    checked = _without_drop(without_next_step(checked))
    checked = _with_batch_faults(checked, history, version, model, exempt)
    return with_measured_drop(checked, history.drop_test())


def with_measured_drop(report: Mapping[str, Any], drop: DropTest) -> CheckResult:
    """Return a check with the outcome of this test for a drop in accuracy, in place of any earlier test's."""
    checked = _without_drop(CheckResult.from_dict(report))
    if not drop.has_dropped:
        return with_next_step(checked)
    finding = DropFinding(
        name=ROWS,
        status="drifted",
        fault=DROPPED,
        what=drop.in_words(),
        severity=None,
        domains=[],
        batch_status=checked.status,
    )
    # It leads the findings of its status, since only the first few are shown.
    columns = sorted([finding, *checked.columns], key=lambda column: column.status != "broken")
    return with_next_step(
        checked.updated(columns=columns, status="broken" if checked.status == "broken" else "drifted")
    )


def _without_drop(report: CheckResult) -> CheckResult:
    """Return a check as it was before any finding of a drop in accuracy was added."""
    drop = next((column for column in report.columns if column.get("fault") == DROPPED), None)
    if drop is None:
        return report
    columns = [column for column in report.columns if column is not drop]
    was_only_cause = report.status == "drifted" and not columns
    return report.updated(columns=columns, status=drop["batch_status"] if was_only_cause else report.status)


def _with_batch_faults(
    checked: CheckResult, history: BatchHistory, version: BatchVersion, model: FittedModel, exempt: Collection[str]
) -> CheckResult:
    """Return a check with the findings added that the batch is stale, short or incomplete."""
    earlier = history.earlier(RECENT, version)
    if not earlier:
        return checked
    if any(record.get("domains") for record in earlier):  # it knows better than the model which domains to expect
        checked = _without_absent_domains(checked)
    repeated_dates = [record["date"] for record in earlier if version.is_recorded_in(record)]
    findings = against_history(checked, history.date, repeated_dates, model.domain, earlier)
    return with_findings(checked, [finding for finding in findings if finding.name not in exempt])


def _without_absent_domains(report: CheckResult) -> CheckResult:
    """Return a check without its findings of absent domains. It is "ok" again if nothing else was amiss."""
    columns = [column for column in report.columns if column.fault != "absent"]
    was_only_cause = report.columns and not columns and not report.notes
    return report.updated(columns=columns, status="ok" if was_only_cause else report.status)
