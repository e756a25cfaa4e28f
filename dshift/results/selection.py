"""The result of `select`, which a run's folder holds as `result.json`. docs/formats.md describes that file."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

from dshift.results.base import Record, Result
from dshift.results.common import (
    ClassPrior,
    ColumnRepair,
    ExpectedMetrics,
    InputRecord,
    Label,
    Promise,
    StageCosts,
    TargetError,
)
from dshift.results.modalities import EncoderSummary, GenePreparation, RowPreview
from dshift.results.monitored import MonitoredSummary
from dshift.results.updates import UpdateRecord
from dshift.results.weighting import Weighting

if TYPE_CHECKING:
    import pandas as pd

# The field's term for each kind of shift that a result names.
SHIFT_TERMS = {"population": "covariate shift", "class-shares": "label shift", "measurements": "conditional shift"}


class SelectedMap(Record):
    """φ̂, the selected feature map: its name, its columns if it only keeps some, and the k of a vote on its index."""

    name: str
    columns: list[str] | None
    k: int


class IndexAudit(Record):
    """How an approximate nearest-neighbour index compared with exact search.

    Attributes:
        engine: The engine in use, which is "exact" if the one that was tried fell short.
        tried: The engine that was tried.
        agreement: The share of its votes that equalled the exact ones.
        recall: The share of the true neighbours that it found.
        effort: Its search parameter.
        rows: The rows that it was audited on.
    """

    engine: str
    tried: str
    agreement: float
    recall: float
    effort: int
    rows: int


class Member(Record):
    """One member of the ensemble, with its stacking weight and the engine of its index.

    Only a run of an earlier release has `label_share`, the weight of the target's labels in the member's vote.
    """

    name: str
    columns: list[str] | None
    k: int
    weight: float
    engine: str
    audit: IndexAudit | None
    label_share: float | None = None


class CandidateEvidence(Record):
    """What was measured of one candidate feature map. An infinite number is the text "inf" or "-inf".

    Attributes:
        name: The candidate's name.
        source_loss: Its Brier score on held-out source rows; or under one of the paper's rules, its error.
        source_error: Its error on those rows.
        vote_error: The error of a k-NN vote on its index.
        source_margin: The distance between rows that are classed differently.
        target_margin: The distance within which the target finds the source.
        target_risk: Its error on the target's labels.
        coverage: The share of the target that lies near the source.
        k: The neighbours in that vote.
        rows: The source rows that it learned from.
        indexed_rows: The rows that its index held.
        engine: The engine of that index.
        dimensions: The width of its embedding.
        score: What the rule maximises. It is None for a candidate that one of the paper's rules did not admit.
        fate: "selected", "committee", "survives", "disagrees", or the reason that it is out.
    """

    name: str
    source_loss: float
    source_error: float | None = None
    vote_error: float | None = None
    source_margin: float | str | None
    target_margin: float | str | None
    target_risk: float | None
    coverage: float | None
    k: int
    rows: int
    indexed_rows: int | None = None
    engine: str | None = None
    dimensions: int | None = None
    score: float | str | None
    fate: str


class Shift(Record):
    """The shift that most of the target shows.

    Attributes:
        kind: "none", "population" for covariate shift, "class-shares" for label shift, or "measurements" for
            conditional shift.
        columns: The columns that moved, the furthest first.
        avoided: Whether φ̂ does without the column that drifted.
    """

    kind: str
    columns: list[str]
    avoided: bool


class Quality(Record):
    """The ensemble's accuracy and mean AUC on held-out source rows, beside the `baseline` of the commonest class."""

    rows: int
    accuracy: float
    baseline: float
    auc: float | None
    ties_with_guessing: bool


class ClassSummary(Record):
    """One class: its held-out metrics in the source, its predicted share of the target, and its recall on labels."""

    label: Label
    source_rows: int
    source_recall: float | None
    source_precision: float | None = None
    source_auc: float | None = None
    target_share: float | None
    target_labels: int
    target_recall: float | None


class HeldOutGroups(Record):
    """The groups that were held out whole: their column, their count, and the share of the target that they have."""

    column: str | None
    count: int
    returning: float | None


class HeldOutDomain(Record):
    """One held-out domain's error with no adaptation, and under the strategy that the other domains prove."""

    domain: str
    rows: int
    error_before: float
    error_after: float


class DeclinedStep(Record):
    """A step of adaptation that was not taken, and what it would have gained on the held-out domains."""

    step: str
    gain: float


class AdaptedTarget(Record):
    """One domain of the target.

    Attributes:
        domain: Its name, or None if the target is one domain.
        share: Its share of the target's rows.
        labels: How many of them are labelled.
        shift: The kind of its shift.
        adapted: The steps of adaptation that were taken.
        gain: What those gained on the held-out domains, if those chose them.
        declined: The steps that those domains declined.
        target_error: The estimate of its error.
    """

    domain: str | None
    share: float
    labels: int
    shift: str | None = None
    adapted: list[str]
    gain: float | None = None
    declined: list[DeclinedStep] | None = None
    target_error: TargetError


class Validation(Record):
    """How the source was cross-validated, by "rows", "domains" or "periods", and how the target was adapted to.

    Only a run of an earlier release has `stand_ins`, which counts its validation trials of each kind.
    """

    split: str
    groups: HeldOutGroups | None = None
    domains: int
    held_out: list[HeldOutDomain]
    targets: list[AdaptedTarget]
    stand_ins: dict[str, int] | None = None


class BudgetSpent(Record):
    """What the budget bought: the learners' `effort`, the source `rows` in so many `parts`, and each fold's rows."""

    effort: float
    rows: int
    parts: int
    fold_rows: int


class Decisions(Record):
    """How probabilities become predictions, and what to expect of those.

    Attributes:
        rule: The kind of decision rule, such as "accuracy" or "f1".
        class_: The class that the rule names, which is the key `class`.
        cut: The threshold on that class's probability.
        notices: Warnings of a goal that cannot be reached.
        expected: Each class's expected metrics.
        shares: The estimated class prior of the target.
        promises: The threshold that selective classification would set for each of several accuracies.
    """

    rule: str
    class_: Label | None
    cut: float | None
    notices: list[str]
    expected: list[ExpectedMetrics]
    shares: list[ClassPrior]
    promises: list[Promise]


class Importance(Record):
    """One column's share of the permutation importance."""

    name: str
    importance: float


class Bin(Record):
    """One bin of a column's histogram, with its share of the source and of the target."""

    label: str
    source: float
    target: float


class ColumnDrift(Record):
    """How far one column has moved from the source to the target.

    Attributes:
        name: The column.
        distance: Its Kolmogorov–Smirnov distance; or for a category, the largest change in one value's share.
        moved: Whether that is significant.
        mean_shift: The move of its mean, in the source's standard deviations.
        bins: Its histogram, if it is among the few that moved most.
    """

    name: str
    distance: float | None = None
    moved: bool | None = None
    mean_shift: float | None = None
    bins: list[Bin] | None = None


class Scatter(Record):
    """A few source and target rows in two dimensions, with the source's classes and the target's predicted ones."""

    source: list[list[float]]
    labels: list[int]
    target: list[list[float]]
    predicted: list[int] | None = None


class Views(Record):
    """What the report draws: the rows `before` and `after` the model, the columns' `shifts`, and `neighbors`."""

    before: Scatter | None
    shifts: list[ColumnDrift]
    after: Scatter
    neighbors: list[RowPreview] | None = None


class SelectResult(Result):
    """What `select` chose and measured. A field that defaults to None may be absent from an earlier release's run.

    Attributes:
        format: The version of the run's format.
        kind: Always "select".
        fingerprint: A hash of the inputs and the options, which names the model.
        rule: The rule that chose φ̂.
        selected: φ̂, the selected feature map.
        verdict: Whether the data sufficed to decide, such as "decided-by-unlabeled" or "needs-labels".
        verdict_reason: Why, in words.
        disagreement: The most by which a candidate that is as good on the source differs from φ̂ on the target.
        target_error: The estimate of the error on the target.
        shift: The target's shift.
        quality: The accuracy on held-out source rows.
        committee: The members of the ensemble.
        candidates: Every candidate's evidence, best first.
        classes: Each class's metrics.
        rare_class: The class of most interest, if one is rare or the decision rule names one.
        validation: The cross-validation, and the adaptation to each domain of the target.
        budget: What the budget bought.
        decision: The decision rule, and the metrics to expect under it.
        importances: Each column's permutation importance, largest first.
        repairs: What the model does about each bad column of its target.
        avoided_columns: Those of them that it does without, in all rows or in those at fault.
        warnings: What the user should know.
        dimensions: The width of what `transform` gives.
        views: What the report draws.
        imputed: The count of missing values in each column of each table.
        rows: The rows of each table.
        weighting: The diagnostics of importance weighting, if the source was reweighted.
        genes: How gene counts were prepared, if there are any.
        encoders: How each pretrained encoder did.
        inputs: The name and the fingerprint of each table.
        settings: The options.
        versions: The versions of dshift and of its main dependencies.
        started: When the run started, in ISO format.
        timings: The seconds of each stage.
        stages: The cost of each task, by which a run can be replayed.
        earlier: The fingerprints of the earlier models that the run keeps, the latest first.
        baseline_error: Of an updated or realigned model, the error that `select` estimated. A drop is measured from it.
        monitored: What was found of the user's own model, if `scores` was given.
        update_: What the update that made this model found, which is the key `update`.
    """

    format: int
    kind: str
    fingerprint: str
    rule: str
    selected: SelectedMap
    verdict: str
    verdict_reason: str
    disagreement: float | None
    target_error: TargetError
    shift: Shift | None = None
    quality: Quality | None = None
    committee: list[Member]
    candidates: list[CandidateEvidence]
    classes: list[ClassSummary]
    rare_class: Label | None = None
    validation: Validation | None = None
    budget: BudgetSpent | None = None
    decision: Decisions | None = None
    importances: list[Importance] | None = None
    repairs: list[ColumnRepair] | None = None
    avoided_columns: list[str] | None = None
    warnings: list[str]
    dimensions: int | None = None
    views: Views
    imputed: dict[str, dict[str, int]]
    rows: dict[str, int]
    weighting: Weighting | None
    genes: GenePreparation | None = None
    encoders: list[EncoderSummary] | None = None
    inputs: dict[str, InputRecord]
    settings: dict[str, object]
    versions: dict[str, str]
    started: str
    timings: dict[str, float]
    stages: list[StageCosts] | None = None
    earlier: list[str] | None = None
    baseline_error: float | None = None
    monitored: MonitoredSummary | None = None
    update_: UpdateRecord | None = None

    def to_frame(self) -> "pd.DataFrame":
        """Return each candidate's evidence as a row, best first."""
        import pandas as pd

        frame = pd.DataFrame(self.candidates).set_index("name")
        numeric = [name for name in ("source_margin", "target_margin", "score") if name in frame]
        return frame.astype(dict.fromkeys(numeric, float))

    def _title(self) -> str:
        """Return the verdict as the summary's first line."""
        return f"SelectResult: {self.verdict}"

    def _summary_lines(self) -> Mapping[str, str]:
        """Return why the verdict is what it is, the error to expect, the model, and the shift."""
        model = self.selected.name
        if len(self.committee) > 1:
            model += f", in an ensemble of {len(self.committee)}"
        lines = {"reason": self.verdict_reason, "target error": self.target_error.in_words(), "selected": model}
        if self.monitored:
            lines["monitored model"] = self.monitored.target_error.in_words()
        if self.shift:
            lines["shift"] = _shift_in_words(self.shift)
        if self.warnings:
            lines["warnings"] = f"{len(self.warnings)}, in .warnings"
        return lines


def _shift_in_words(shift: Shift) -> str:
    """Name a shift by the field's term and by its key, with the first columns that moved."""
    if shift.kind not in SHIFT_TERMS:
        return shift.kind
    words = f"{SHIFT_TERMS[shift.kind]} ({shift.kind})"
    if shift.columns:
        words += f" in {', '.join(shift.columns[:3])}"
    if len(shift.columns) > 3:
        words += f" and {len(shift.columns) - 3} more"
    return words
