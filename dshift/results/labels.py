"""The results of `score` and `compare`, which measure predictions against labels."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dshift.results.base import Record, Result
from dshift.results.batches import ColumnFinding
from dshift.results.common import ClassPrior, Label, TargetError

if TYPE_CHECKING:
    import pandas as pd

CLASS_METRICS = ("recall", "precision", "f1", "auc", "average_precision")


class MeasuredError(Record):
    """The share of the rows that labels show to be predicted wrongly.

    Attributes:
        value: The error rate.
        low: The lower end of its 90% interval.
        high: The upper end.
    """

    value: float
    low: float
    high: float


class MetricIntervals(Record):
    """The 90% interval of each of a class's metrics, as its two ends. A metric that was not measured has no key.

    Attributes:
        recall: The interval of the recall.
        precision: The interval of the precision.
        f1: The interval of the F1 score.
        auc: The interval of the ROC AUC.
        average_precision: The interval of the average precision.
    """

    recall: list[float] | None = None
    precision: list[float] | None = None
    f1: list[float] | None = None
    auc: list[float] | None = None
    average_precision: list[float] | None = None


class ClassMetrics(Record):
    """The measured metrics of one class. One that the labels cannot support is None.

    Attributes:
        label: The class.
        rows: The number of labelled rows that are of it.
        recall: The share of its rows that are predicted as it.
        precision: The share of its predictions that are right.
        f1: The harmonic mean of those two.
        auc: The ROC AUC of its probability. It needs predictions that were made with `probabilities`.
        average_precision: The average precision of its probability, which needs the same.
        ranges: The interval of each metric.
    """

    label: Label
    rows: int
    recall: float | None
    precision: float | None
    f1: float | None
    auc: float | None
    average_precision: float | None
    ranges: MetricIntervals


class CalibrationBin(Record):
    """One point of a reliability diagram.

    Attributes:
        rows: The number of labelled rows whose confidence is in the bin.
        confidence: Their mean confidence.
        accuracy: Their accuracy.
    """

    rows: int
    confidence: float
    accuracy: float


class Calibration(Record):
    """How well the predictions' confidence matches their accuracy.

    Attributes:
        confidence: The mean confidence.
        gap: The expected calibration error (ECE).
        bins: The reliability diagram: those of ten bins of equal width that have rows.
    """

    confidence: float
    gap: float
    bins: list[CalibrationBin]


class Metrics(Record):
    """What labels show of some predictions. All but `classes` are None unless the labels represent all the rows.

    Attributes:
        accuracy: The share of the rows that are predicted rightly.
        error: The share that are not, with its interval.
        baseline: The accuracy of always predicting the majority class.
        classes: The metrics of each class.
        calibration: How well the confidence matches the accuracy.
    """

    accuracy: float | None
    error: MeasuredError | None
    baseline: float | None
    classes: list[ClassMetrics]
    calibration: Calibration | None


class Shortfall(Record):
    """A metric that is clearly worse in one slice than in the other rows.

    Attributes:
        figure: The metric: "accuracy", "recall" or "precision".
        class_: The class whose recall or precision it is, or None for the accuracy.
        here: The metric in the slice.
        elsewhere: The metric in all the other rows.
    """

    figure: str
    class_: Label | None
    here: float
    elsewhere: float


class SliceMetrics(Metrics):
    """The `Metrics` of the labelled rows that have one value in a column.

    Attributes:
        value: That value, or None where it is missing.
        rows: The number of those rows.
        worse: The metrics that are clearly worse there than elsewhere.
    """

    value: Label | None
    rows: int
    worse: list[Shortfall]


class AcceptedMetrics(Record):
    """What labels show of the rows that `accept` marked as needing no review.

    Attributes:
        rows: The number of those rows that have a label.
        error: The share of them that are predicted wrongly, with its interval.
    """

    rows: int
    error: MeasuredError


class DropTest(Record):
    """The outcome of the sequential test of whether a job's error is over five points above its baseline.

    The figures are of the batches since the drop began, or else of the newest that has labels. They are all None if no
    batch has labels that can measure its error.

    Attributes:
        has_dropped: Whether the labels show a drop in accuracy, and no recovery since.
        first_date: The date of the first of those batches.
        last_date: The date of the last.
        labels: The number of their labels.
        error: The error that those show.
        last_error: The error that the labels of the last batch alone show.
        usual_error: The baseline: the error that was estimated when their model was selected.
        model: The fingerprint of the model that predicted the last of them.
        is_replaced: Whether another model is known to have taken its place.
    """

    has_dropped: bool
    first_date: str | None = None
    last_date: str | None = None
    labels: int | None = None
    error: MeasuredError | None = None
    last_error: float | None = None
    usual_error: float | None = None
    model: str | None = None
    is_replaced: bool | None = None

    def labels_in_words(self) -> str:
        """Return which labels the figures are of, and the accuracy that they show."""
        assert self.error is not None
        dates = self.last_date if self.first_date == self.last_date else f"{self.first_date} to {self.last_date}"
        return f"{self.labels:,} labels of {dates} show {1 - self.error.value:.1%} right"

    def in_words(self) -> str:
        """Return the figures of a drop as a finding, which has no full stop."""
        assert self.usual_error is not None
        replaced = ". The model has been replaced since, and no labels have judged the new one yet"
        return (
            f"Accuracy has dropped: the {self.labels_in_words()}, "
            f"where {1 - self.usual_error:.1%} was expected when the model was selected"
            f"{replaced if self.is_replaced else ''}"
        )

    def of_monitored_in_words(self) -> str:
        """Return the figures of a drop of the monitored model as a finding, which has no full stop."""
        assert self.usual_error is not None
        return (
            f"The monitored model's accuracy has dropped: the {self.labels_in_words()}, "
            f"where {1 - self.usual_error:.1%} was expected"
        )


class DropFinding(ColumnFinding):
    """The finding of a check that labels show a drop in accuracy. Its `fault` is "dropped".

    Attributes:
        batch_status: The status that the batch has on its own, and has again if the drop ends.
    """

    batch_status: str


class MonitoredMetrics(Metrics):
    """The `Metrics` of the monitored model, on the labelled rows that it has an answer for.

    Attributes:
        matched: The number of those rows.
        effective_rows: Kish's effective sample size of them.
        estimated: Its error as it was estimated when the batch was predicted, if that was recorded.
        usual_error: Its error as it was estimated at `select`, if that was recorded.
        by: The metrics of each value of the columns that were given to `score` as `by`.
        drop: The test for a drop in its accuracy, if there is a history.
    """

    matched: int
    effective_rows: float
    estimated: TargetError | None
    usual_error: float | None
    by: dict[str, list[SliceMetrics]] | None = None
    drop: DropTest | None = None


class BatchMetrics(Metrics):
    """The `Metrics` of a whole batch, beside what was expected of it.

    Attributes:
        matched: The number of predictions that have a label.
        picking: How the labelled rows seem to have been selected: "random", "queue", "by-class" or "by-prediction".
            The metrics are weighted to undo any selection bias.
        warnings: What the user should know about the labels and the metrics.
        shares: The batch's class prior, by prediction-powered inference. It is empty unless the labels represent all
            the rows.
        estimated: The error that was estimated when the batch was predicted, if that was recorded.
        usual_error: The error that was estimated when the model was selected, if that was recorded.
        effective_rows: Kish's effective sample size of the labelled rows. It is `matched` unless they are weighted.
        accepted: What the labels show of the accepted rows. It is None if they cannot, or if no row was accepted.
        monitored: The same metrics of the user's own model, if the run has its scores.
    """

    matched: int
    picking: str
    warnings: list[str]
    shares: list[ClassPrior]
    estimated: TargetError | None
    usual_error: float | None
    effective_rows: float
    accepted: AcceptedMetrics | None
    monitored: MonitoredMetrics | None = None


class ScoreResult(BatchMetrics, Result):
    """What late labels show of earlier predictions.

    It has every field of `Metrics` (`accuracy`, `error`, `baseline`, `classes`, `calibration`) and of `BatchMetrics`
    (`matched`, `picking`, `warnings`, `shares`, `estimated`, `usual_error`, `effective_rows`, `accepted`,
    `monitored`), and these.

    Attributes:
        predictions: The number of predictions.
        labels: The number of distinct keys that have a label.
        repeated_labels: The number of labels that were left out because a later one has the same key.
        unmatched_labels: The number of labelled keys that no prediction has.
        set_aside_labels: The number whose key several predictions have, or whose row the model had learned already.
        blank_labels: The number of rows of the labels' table whose key or label is missing.
        earlier_labels: The number of further labelled rows that the history had for this batch.
        by: For each column that was given as `by`, the metrics of each of its values, the commonest first.
        drop: The test for a drop in accuracy, over the batches of the job that predicted this one. It needs a history.
    """

    predictions: int
    labels: int
    repeated_labels: int
    unmatched_labels: int
    set_aside_labels: int
    blank_labels: int
    earlier_labels: int
    by: dict[str, list[SliceMetrics]]
    drop: DropTest | None

    def _title(self) -> str:
        """Say how many predictions were scored."""
        return f"Score of {self.matched:,} labelled rows, among {self.predictions:,} predictions"

    def _summary_lines(self) -> Mapping[str, str]:
        """Return the measured error beside the estimated one, the class that is missed most, and the warnings."""
        lines = {}
        if self.error is None:
            lines["accuracy"] = "cannot be measured from these labels"
        else:
            lines["accuracy"] = f"{self.accuracy:.1%} (always guessing the commonest class: {self.baseline:.1%})"
            lines["error"] = f"{self.error.value:.1%} (90% interval {self.error.low:.1%} to {self.error.high:.1%})"
        if self.estimated is not None:
            lines["estimated error"] = self.estimated.in_words()
        if self.monitored and self.monitored.accuracy is not None:
            lines["monitored model"] = f"{self.monitored.accuracy:.1%} right"
        if self.accepted is not None:
            lines["accepted rows"] = f"{1 - self.accepted.error.value:.1%} right, of {self.accepted.rows:,} labelled"
        with_recall = [metrics for metrics in self.classes if metrics.recall is not None]
        if with_recall:
            worst = min(with_recall, key=lambda metrics: metrics.recall or 0.0)
            lines["lowest recall"] = f"{worst.recall:.1%}, of {worst.label!r}"
        return lines | _warning_lines(self.warnings)

    def to_frame(self) -> "pd.DataFrame":
        """Return each class's number of labelled rows and its metrics, indexed by its label."""
        import pandas as pd

        frame = pd.DataFrame(self.classes, columns=["label", "rows", *CLASS_METRICS])
        return frame.astype(dict.fromkeys(CLASS_METRICS, float)).set_index("label")


class PairedComparison(Record):
    """Two models' values of one metric on the same labelled rows. Higher is better.

    Attributes:
        rows: The number of rows.
        run: The first model's metric.
        other: The other model's metric.
        difference: The first less the other.
        low: The lower end of the difference's interval, by the paired Bayesian bootstrap.
        high: The upper end.
        better: "run" or "other", or None if the rows cannot tell.
    """

    rows: int
    run: float
    other: float
    difference: float
    low: float
    high: float
    better: str | None


class SubsetComparison(PairedComparison):
    """A `PairedComparison` on the rows of one domain, or of one class.

    Attributes:
        name: The domain or the class.
    """

    name: Label


class CompareResult(PairedComparison, Result):
    """Which of two runs decides better on the same labelled rows.

    It has every field of `PairedComparison` (`rows`, `run`, `other`, `difference`, `low`, `high`, `better`), for all
    the rows, and these. `better` is also None if the rows are no fair sample of a usual batch, or were learned.

    Attributes:
        measure: The name of the metric, which the first run's decision rule sets.
        confidence: The level of the intervals.
        in_words: How the first run does and how the other does, each as a phrase.
        domains: The comparison in each domain, or in the 100 largest. It is empty if the rows have no domains.
        classes: The comparison of each class's recall, or of the 100 largest classes'.
        warnings: What the user should know about the rows.
        monitored: The same comparison of the first run with its monitored model as the other, if it has one.
    """

    measure: str
    confidence: float
    in_words: list[str]
    domains: list[SubsetComparison]
    classes: list[SubsetComparison]
    warnings: list[str]
    monitored: "CompareResult | None" = None

    def _title(self) -> str:
        """Say which run is better."""
        outcomes = {"run": "the first is better", "other": "the other is better", None: "these rows cannot tell"}
        return f"Comparison of two runs on {self.rows:,} labelled rows: {outcomes[self.better]}"

    def _summary_lines(self) -> Mapping[str, str]:
        """Return how each run does, their difference with its interval, and the warnings."""
        interval = f"{self.confidence:.0%} interval {self.low:+.3f} to {self.high:+.3f}"
        lines = {
            "run": self.in_words[0],
            "other": self.in_words[1],
            "difference": f"{self.difference:+.3f} in {self.measure} ({interval})",
        }
        if self.monitored:
            lines["monitored model"] = self.monitored.in_words[1]
        return lines | _warning_lines(self.warnings)

    def to_frame(self) -> "pd.DataFrame":
        """Return the comparison on all the rows, then in each domain, and then of each class's recall."""
        import pandas as pd

        rows: list[dict[str, object]] = [{**self, "subset": "all", "name": ""}]
        rows += [{**domain, "subset": "domain", "measure": self.measure} for domain in self.domains]
        rows += [{**of_class, "subset": "class", "measure": "recall"} for of_class in self.classes]
        columns = ["subset", "name", "measure", "rows", "run", "other", "difference", "low", "high", "better"]
        return pd.DataFrame(rows, columns=columns)


def _warning_lines(warnings: list[str]) -> dict[str, str]:
    """Return a summary's line for the first warning, which also says how many more there are."""
    if not warnings:
        return {}
    more = f" ({len(warnings) - 1} more in `warnings`)" if len(warnings) > 1 else ""
    return {"warning": warnings[0] + more}
