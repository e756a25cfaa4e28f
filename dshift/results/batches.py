"""The results of `check` and `predict`."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from dshift.results.base import Record, Result
from dshift.results.common import (
    ClassPrior,
    ColumnRepair,
    ContentHash,
    ExpectedMetrics,
    InputRecord,
    Label,
    Promise,
    StageCosts,
    TargetError,
)

if TYPE_CHECKING:
    import pandas as pd

MAX_SUMMARY_ITEMS = 3  # of the findings, the notes or the warnings


class ColumnFinding(Record):
    """One thing that is amiss in a batch.

    Attributes:
        name: The column, or "rows" if it is the batch as a whole.
        status: "drifted" or "broken", by the harm that it does to the predictions.
        fault: Its kind, such as "blank", "stuck", "shifted" or "missing".
        what: The finding, in words.
        severity: Its harm, where 1 is the limit of what breaks a batch. It is None for a fault that has no degrees.
        domains: The domains that it is in. It is empty if it is in all of them.
        may_be_drift: True if it breaks the batch only by being a sudden step, which a new population could also make.
    """

    name: str
    status: str
    fault: str
    what: str
    severity: float | None = None
    domains: list[str] | None = None
    may_be_drift: bool | None = None


class PredictedShare(Record):
    """How often one class is predicted in a batch.

    Attributes:
        label: The class.
        share: The share of the rows that are predicted as it.
    """

    label: Label
    share: float


class LabelEvidence(Record):
    """How far the labels of earlier batches speak for a batch.

    Attributes:
        age: How many batches later than the newest labelled one it is.
        scale: How many times the usual miss its estimate may be off by, for that age and for what has moved since.
    """

    age: float
    scale: float


class MonitoredCheck(Record):
    """What to expect of the monitored model on a batch.

    Attributes:
        target_error: The estimated error of its decisions.
        classes: How often it chooses each class.
        expected: The metrics to expect of each class, in the rows that it has an answer for.
    """

    target_error: TargetError
    classes: list[PredictedShare]
    expected: list[ExpectedMetrics]


class CheckResult(Result):
    """The result of `check`: whether a batch is sound, and the error to expect of its predictions.

    Attributes:
        status: "ok", "drifted" or "broken".
        checked: False if the batch has too few rows for any estimate of its own.
        rows: How many rows the batch has.
        target_error: The estimated error of its predictions.
        columns: What is amiss, worst first.
        classes: How often each class is predicted.
        notes: What to do, unless the status is "ok"; and remarks that are no fault of a column.
        shares: The estimated true share of each class. Release 0.3 stored none, nor the next two fields.
        expected: The metrics to expect of each class.
        domains: The share of the rows in each domain. It is empty if the batch has no column of domains, or too many.
        promise: The threshold that `accept` set. Only the check within a `predict` that was given `accept` has one.
        evidence: How far earlier labels speak for the batch, if the estimate rests on those.
        repairs: What the predictions do about any bad columns. The estimates are then of the repaired predictions.
        monitored: The same estimates of the user's own model, if the run has its scores.
    """

    status: str
    checked: bool
    rows: int
    target_error: TargetError
    columns: list[ColumnFinding]
    classes: list[PredictedShare]
    notes: list[str]
    shares: list[ClassPrior] | None = None
    expected: list[ExpectedMetrics] | None = None
    domains: dict[str, float] | None = None
    promise: Promise | None = None
    evidence: LabelEvidence | None = None
    repairs: list[ColumnRepair] | None = None
    monitored: MonitoredCheck | None = None

    def _title(self) -> str:
        """Return the first line of the summary."""
        return f"dshift check: the batch of {self.rows:,} rows is {self.status}"

    def _summary_lines(self) -> Mapping[str, str]:
        """Return the estimated error, any threshold, the worst findings and the first notes."""
        lines = {"estimated error": self.target_error.in_words()}
        if self.monitored:
            lines["monitored model"] = self.monitored.target_error.in_words()
        if self.promise:
            lines["accepted"] = (
                f"{self.promise.share:.1%} of the rows, for an accuracy of {self.promise.accuracy:.1%} "
                f"(basis: {self.promise.basis})"
            )
        findings = [f"{finding.what} ({finding.status})" for finding in self.columns]
        lines |= _numbered_lines("finding", findings)
        lines |= _numbered_lines("repair", [repair.what for repair in self.repairs or ()])
        return lines | _numbered_lines("note", self.notes)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each finding in `columns`, worst first. It is empty if nothing is amiss."""
        return _findings_frame(self.columns)


class MonitoredOrigin(Record):
    """The monitored model's error, as it was estimated for one batch (`target_error`) and at `select`."""

    target_error: TargetError
    usual_error: float


class Origin(Record):
    """Where predictions came from. It is also kept in their file, for `score` to read.

    Attributes:
        batch: A fingerprint of the batch's files.
        input: The table that was predicted.
        model: The model's fingerprint. Release 0.3 stored none.
        label: The name of the model's label column.
        run_inputs: The paths and URLs of the tables that the model was selected on.
        target_error: The error that was estimated for these predictions.
        usual_error: The model's own estimated error, on its target. Earlier releases stored none.
        revision: A hash of the model, the batch and the options. Earlier releases stored none.
        content: A hash of the batch's rows. It is taken in a job, with a history, or of a database's table.
        monitored: What was estimated of the monitored model, if there is one.
    """

    batch: str
    input: InputRecord
    model: str | None = None
    label: str
    run_inputs: list[str]
    target_error: TargetError
    usual_error: float | None = None
    revision: str | None = None
    content: ContentHash | None = None
    monitored: MonitoredOrigin | None = None


class PredictResult(Result):
    """The result of writing predictions. A job stores it beside them, as its receipt.

    A fresh result has every field but `output`. One that is read from a receipt of release 0.1 lacks the check.

    Attributes:
        format: The version of the receipt's format.
        fingerprint: A hash of the model, the batch and the options, by which a rerun knows that it is finished.
        model: The fingerprint of the model that predicted.
        base: The fingerprint of the `select` from which updates led to that model.
        rows: How many rows were predicted.
        unsupported_share: The share of them that lie far from the source, or lack the values that the model needs.
        status: The check's status: "ok", "drifted" or "broken".
        target_error: The check's estimate of the predictions' error.
        check: The whole check of the batch.
        origin: Where the predictions came from.
        warnings: What was amiss in reading the batch.
        versions: The version of Python, and of each main package.
        timings: The seconds that each stage took.
        stages: What each stage's tasks cost.
        output: The fingerprint of the written predictions. Only a stored receipt has it.
    """

    format: int
    fingerprint: str
    model: str
    base: str | None = None
    rows: int
    unsupported_share: float
    status: str | None = None
    target_error: TargetError | None = None
    check: CheckResult | None = None
    origin: Origin | None = None
    warnings: list[str]
    versions: dict[str, str]
    timings: dict[str, float]
    stages: list[StageCosts] | None = None
    output: str | None = None

    def _title(self) -> str:
        """Return the first line of the summary."""
        status = f"the batch is {self.status}" if self.status else "the batch was not checked"
        return f"dshift predict: {self.rows:,} rows predicted, and {status}"

    def _summary_lines(self) -> Mapping[str, str]:
        """Return the check's summary, the share of unsupported rows and the first warnings."""
        lines = dict(self.check._summary_lines()) if self.check else {}
        lines["unsupported"] = f"{self.unsupported_share:.1%} of the rows"
        return lines | _numbered_lines("warning", self.warnings)

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each of the check's findings, worst first. The predictions themselves are in the output."""
        return _findings_frame(self.check.columns if self.check else [])


def _numbered_lines(caption: str, texts: Sequence[str]) -> dict[str, str]:
    """Return the first few texts as lines of a summary, and a line that counts any others."""
    lines = {f"{caption} {number}": text for number, text in enumerate(texts[:MAX_SUMMARY_ITEMS], 1)}
    if len(texts) > MAX_SUMMARY_ITEMS:
        lines[f"more {caption}s"] = f"{len(texts) - MAX_SUMMARY_ITEMS:,}"
    return lines


def _findings_frame(findings: Sequence[ColumnFinding]) -> "pd.DataFrame":
    """Return the findings as a frame, which has the same columns even if there are none."""
    import pandas as pd

    return pd.DataFrame(findings, columns=["name", "status", "fault", "what", "severity", "domains"])
