"""What only a job's earlier batches can show of tonight's: that it is stale, short or incomplete."""

from collections.abc import Collection, Mapping
from typing import Any

from dshift.data.store.models import FittedModel
from dshift.monitor.findings import RECENT, against_history
from dshift.pipeline.check import with_findings
from dshift.pipeline.prediction.history import BatchHistory, BatchVersion
from dshift.results.batches import CheckResult


def with_history(
    report: Mapping[str, Any],
    history: BatchHistory | None,
    version: BatchVersion,
    model: FittedModel,
    exempt: Collection[str],
) -> CheckResult:
    """Return a check with the faults added that only earlier batches can show: a stale, short or incomplete batch.

    Args:
        report: The check so far. It may have come from a task or a receipt, as a plain dict.
        history: The record of earlier batches, if one is kept.
        version: What the batch holds.
        model: The model that it was checked against.
        exempt: The columns whose faults are passed over.
    """
    checked = CheckResult.from_dict(report)
    earlier = history.earlier(RECENT, version) if history and checked.rows else []
    if not earlier:
        return checked
    if any(record.get("domains") for record in earlier):  # it knows better than the model which domains to expect
        checked = _without_absent_domains(checked)
    repeated_dates = [record["date"] for record in earlier if version.is_recorded_in(record)]
    findings = against_history(checked, repeated_dates, model.domain, earlier)
    return with_findings(checked, [finding for finding in findings if finding.name not in exempt])


def _without_absent_domains(report: CheckResult) -> CheckResult:
    """Return a check without its findings of absent domains. It is "ok" again if nothing else was amiss."""
    columns = [column for column in report.columns if column.fault != "absent"]
    was_only_cause = report.columns and not columns and not report.notes
    return report.updated(columns=columns, status="ok" if was_only_cause else report.status)
