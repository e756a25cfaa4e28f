"""The result of `diagnose`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dshift.results.base import Record, Result
from dshift.results.labels import MeasuredError

if TYPE_CHECKING:
    import pandas as pd

CAUSES = {
    "covariate_shift": "covariate shift",
    "concept_shift": "concept drift",
    "unsupported": "rows outside the source's support",
}


class ErrorChange(Record):
    """A change in error and its causes, each as a share of the rows. A rise is positive.

    Attributes:
        total: The error now, less the baseline. It is the sum of the next three.
        covariate_shift: The part that is due to harder or easier rows having become commoner.
        concept_shift: The part that is due to concept drift: the same kind of row has other labels than it had.
        unsupported: The part that is due to rows unlike any of the source's.
        intervals: The two ends of the 90% interval of each of those four, by its name.
    """

    total: float
    covariate_shift: float
    concept_shift: float
    unsupported: float
    intervals: dict[str, list[float]]


class ColumnHarm(Record):
    """The harm that one column has done.

    Attributes:
        name: The column.
        harm: The rise in error that it accounts for, as a share of the rows. Related columns' harms overlap.
        distance: How far it has moved, from 0 to 1, as the total variation distance of its bins.
    """

    name: str
    harm: float
    distance: float


class WorseSegment(Record):
    """Some rows whose error has risen more than the others' has.

    Attributes:
        rule: What they have in common, in words.
        columns: The one or two columns of that rule.
        rows: How many of the labelled rows meet it. Of a table that was sampled, it is an estimate.
        error: Their error.
        baseline_error: The error of such rows in the source, or its overall error if it has none.
    """

    rule: str
    columns: list[str]
    rows: int
    error: float
    baseline_error: float


class Retraining(Record):
    """What learning from the labelled rows would gain, by cross-validation on them.

    Attributes:
        would_help: Whether the gain is beyond doubt, and at least half a point.
        gain: The fall in the error of the likeliest class, as a share of the rows.
        low: The lower end of its 90% interval.
        high: The upper end.
    """

    would_help: bool
    gain: float
    low: float
    high: float


class Diagnosis(Record):
    """Why one model's error on some labelled rows differs from its baseline.

    Attributes:
        rows: The number of labelled rows.
        error: Its error on them.
        baseline_error: Its error on held-out source rows.
        error_change: The difference, split into its causes.
        unsupported_share: The share of the rows that lie outside the source's support.
        columns: The columns, the most harmful first.
        segments: The segments that have got worse, the clearest first. Each is confirmed on held-out rows.
        retraining: Whether learning from these rows would help.
    """

    rows: int
    error: MeasuredError
    baseline_error: MeasuredError
    error_change: ErrorChange
    unsupported_share: float
    columns: list[ColumnHarm]
    segments: list[WorseSegment]
    retraining: Retraining

    def has_risen(self) -> bool:
        """Return whether the error has risen by more than chance explains."""
        return self.error_change.intervals["total"][0] > 0

    def headline(self) -> str:
        """Return whether the error has changed, and the largest cause of any rise."""
        change = self.error_change
        errors = f"from {self.baseline_error.value:.1%} to {self.error.value:.1%}"
        if change.intervals["total"][1] < 0:
            return f"The error has fallen {errors}."
        if not self.has_risen():
            return f"The error has gone {errors}, which chance can explain."
        cause = max(CAUSES, key=change.__getitem__)
        if change.intervals[cause][0] <= 0:
            return f"The error has risen {errors}. These rows cannot tell why."
        return f"The error has risen {errors}. The largest cause is {CAUSES[cause]}."

    def retraining_in_words(self) -> str:
        """Return whether retraining would help."""
        retraining = self.retraining
        change = _in_points(-retraining.gain, -retraining.high, -retraining.low)
        verdict = "would help" if retraining.would_help else "would not clearly help"
        return f"Retraining {verdict}: learning from these rows changes the error by {change}."

    def cause_in_words(self, name: str) -> str:
        """Return the total or one cause in points, with its interval."""
        return _in_points(self.error_change[name], *self.error_change.intervals[name])


def _in_points(value: float, low: float, high: float) -> str:
    """Return a change in error and its interval in percentage points."""
    return f"{100 * value:+z.1f} points ({100 * low:+z.1f} to {100 * high:+z.1f})"


class DiagnoseResult(Diagnosis, Result):
    """The result of `diagnose`. It has every field of `Diagnosis` for dshift's predictions, and these.

    Attributes:
        model: The fingerprint of the model that was diagnosed.
        warnings: What the user should know.
        monitored: The same diagnosis of the user's own model, if the run has its scores.
    """

    model: str
    warnings: list[str]
    monitored: Diagnosis | None = None

    def _title(self) -> str:
        """Say how the error has changed."""
        return f"Diagnosis of {self.rows:,} labelled rows. {self.headline()}"

    def _summary_lines(self) -> Mapping[str, str]:
        """Return the causes, the worst column and segment, and whether retraining would help."""
        lines = {words: self.cause_in_words(name) for name, words in CAUSES.items()}
        if self.segments:
            lines["worst segment"] = f"{self.segments[0].rule}: {self.segments[0].error:.1%} wrong"
        lines["retraining"] = self.retraining_in_words()
        if self.monitored:
            lines["monitored model"] = self.monitored.headline()
        return lines | {f"warning {number}": text for number, text in enumerate(self.warnings, 1)}

    def to_frame(self) -> "pd.DataFrame":
        """Return each column's harm and distance, the most harmful first."""
        import pandas as pd

        return pd.DataFrame(self.columns, columns=["name", "harm", "distance"]).set_index("name")
