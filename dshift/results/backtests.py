"""The result of `backtest`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dshift.results.base import Record, Result
from dshift.results.common import TargetError
from dshift.results.labels import MeasuredError

if TYPE_CHECKING:
    import pandas as pd


class PeriodMetrics(Record):
    """How one policy did in one period. What needs labels is None if none of the period's rows has one.

    Attributes:
        name: The policy.
        period: The period's first date or number.
        date: The date on which the job predicted it, which names its files. It is made up unless periods are days.
        rows: The number of its rows.
        labelled: How many of those have a label, and an answer of this policy, and represent the period.
        accuracy: The share of those that were predicted rightly.
        brier: Their Brier score, halved so that it runs from 0 to 1.
        error: The share that were predicted wrongly, with its interval.
        target_error: That error as the job estimated it, before the labels came.
        status: The batch's status: "ok", "drifted" or "broken".
        finding: The check's main finding, in words.
        accepted: The share of the rows that `accept` took. The monitored model has none.
        accepted_error: The error of those.
    """

    name: str
    period: str | float
    date: str
    rows: int
    labelled: int
    accuracy: float | None
    brier: float | None
    error: MeasuredError | None
    target_error: TargetError
    status: str
    finding: str | None
    accepted: float | None
    accepted_error: MeasuredError | None


class HeldCount(Record):
    """On how many periods a claim was `judged`, and `held`, and `clearly_failed` by more than sampling error."""

    judged: int
    held: int
    clearly_failed: int


class PolicyMetrics(Record):
    """How one policy did. In each mean, a period counts by its labelled rows.

    Attributes:
        name: "fixed", "updated", "updated-realigned" or "monitored".
        labelled: The number of rows that it was measured on.
        accuracy: The mean accuracy.
        brier: The mean Brier score.
        estimate_miss: The mean distance of the estimated error from the true one.
        intervals: How often the true error lay in the estimated interval.
        promises: How often the accepted rows were as accurate as promised.
        accepted: The mean share of the rows that were accepted. The monitored model has none.
        alarms: The number of periods whose batch was called broken.
        periods: The metrics of each period.
    """

    name: str
    labelled: int
    accuracy: float
    brier: float
    estimate_miss: float
    intervals: HeldCount
    promises: HeldCount
    accepted: float | None
    alarms: int
    periods: list[PeriodMetrics]


class BacktestResult(Result):
    """What a scheduled job would have done over a table's past periods, under each policy.

    Attributes:
        format: The version of this record.
        kind: "backtest".
        fingerprint: A hash of the table and the options.
        source: The table's name.
        delay: The periods until a batch's labels could be used.
        accept: The accuracy that the accepted rows were to have.
        policies: The metrics of each policy.
        recommended: The simplest policy whose Brier score is within 1% of the best.
        reason: Why, in words.
        job_policy: The policy of the job file. It is the recommended one, unless that is the monitored model.
        job: The path of that file.
        warnings: What the user should know.
    """

    format: int
    kind: str
    fingerprint: str
    source: str
    delay: int
    accept: float
    policies: list[PolicyMetrics]
    recommended: str
    reason: str
    job_policy: str
    job: str
    warnings: list[str]

    def headline(self) -> str:
        """Return the recommendation as a sentence."""
        if self.recommended == "monitored":
            return "Keep the model that you have, and let dshift monitor it."
        return f"Run the job under the policy {self.recommended}."

    def _title(self) -> str:
        """Say which policy is recommended."""
        return f"Backtest of {len(self.policies[0].periods)} periods. {self.headline()}"

    def _summary_lines(self) -> Mapping[str, str]:
        """Return each policy's accuracy and Brier score, and where the job file is."""
        lines = {each.name: f"{each.accuracy:.1%} right, Brier score {each.brier:.4f}" for each in self.policies}
        return lines | {"job file": self.job}

    def to_frame(self) -> "pd.DataFrame":
        """Return a row for each policy and period."""
        import pandas as pd

        rows = [{**period, **period.target_error} for policy in self.policies for period in policy.periods]
        columns = ["name", "period", "rows", "accuracy", "brier", "estimate", "low", "high", "status", "accepted"]
        return pd.DataFrame(rows, columns=columns)
