"""The records that several results share."""

from dshift.results.base import Record

Label = str | int | float | bool


class TargetError(Record):
    """An estimate of the share of the target's rows that are predicted wrongly.

    Attributes:
        estimate: The point estimate.
        low: The lower end of its 90% interval.
        high: The upper end.
        basis: What it rests on: "labels" of the target, held-out "domains" of the source, or an "assumption".
        note: The method, in words.
    """

    estimate: float
    low: float
    high: float
    basis: str
    note: str | None = None

    def in_words(self) -> str:
        """Return the estimate and its interval as a phrase."""
        return f"{self.estimate:.1%} (90% interval {self.low:.1%} to {self.high:.1%}; basis: {self.basis})"


class ClassPrior(Record):
    """The estimated share of the rows that are of one class, with its 90% interval."""

    name: Label
    estimate: float
    low: float
    high: float


class ExpectedMetrics(Record):
    """The metrics to expect of one class, by confidence-based performance estimation (CBPE)."""

    name: Label
    precision: float | None
    recall: float
    f1: float
    auc: float | None
    average_precision: float | None


class Promise(Record):
    """The confidence threshold of selective classification at one accuracy, as `accept` would set it.

    Attributes:
        accuracy: How often the accepted rows should be right.
        cut: The threshold on the confidence.
        share: The share of the rows that it accepts: of a batch's, or in a run's result, of the target's sample.
        basis: "guarantee" if labels certified it by Learn-then-Test, and else "estimate".
        note: The method, in words.
        class_cuts: A threshold for each predicted class, if the accuracy holds for each.
    """

    accuracy: float
    cut: float
    share: float
    basis: str
    note: str
    class_cuts: list[float] | None = None


class InputRecord(Record):
    """What identifies a table that a job read, so that it can be found and known again.

    Attributes:
        name: Its name in messages.
        fingerprint: A hash that changes when it does. The tables that an update made for itself have none.
        reading: The options that it was read with, if its format has any.
        url: Where it is, or None if it was in memory.
        version: The version that was read, of a table that keeps its earlier ones.
        unread: A column that is no part of its fingerprint.
        parts: The same record of each part, if it was stacked from several tables.
    """

    name: str
    fingerprint: str | None = None
    reading: dict[str, object] | None = None
    url: str | None
    version: int | None = None
    unread: str | None = None
    parts: "list[InputRecord] | None" = None


class ContentHash(Record):
    """A hash of a table's rows, by which they are known again once their order or their files have changed.

    Attributes:
        columns: The columns that were hashed.
        rows: The hash of the rows, in any order.
        order: A hash that depends on their order too.
    """

    columns: list[str]
    rows: str
    order: str


class StageCosts(Record):
    """What one stage of a job's tasks cost. A task's number counts through all the stages.

    Attributes:
        stage: The stage's name.
        driver_seconds: The driver's own work since it submitted the stage before.
        awaited: The tasks that the driver waited for meanwhile.
        wall_seconds: From when its first task could start until its last one ended.
        answer_bytes: The size of what its tasks sent back to the driver.
        inputs: For each task, the tasks that it waited for.
        seconds: How long each task took.
        requests: How many requests each made to storage.
        bytes: How much each one's worker read and wrote meanwhile, where the system counts that.
    """

    stage: str
    driver_seconds: float
    awaited: list[int] | None = None
    wall_seconds: float
    answer_bytes: int | None = None
    inputs: list[list[int]] | None = None
    seconds: list[float] | None = None
    requests: list[int] | None = None
    bytes: list[int] | None = None


class ColumnRepair(Record):
    """What the predictions do about one bad column.

    Attributes:
        name: The column.
        fault: The kind of its fault.
        action: "undone" if its change is reversed, or "avoided" if the predictions do without it.
        avoided_share: The share of the rows that do without it.
        what: The repair, in words.
    """

    name: str
    fault: str
    action: str
    avoided_share: float
    what: str
