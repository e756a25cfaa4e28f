"""The tuned constants of the statistics, as one frozen object that says where each came from.

`DEFAULT_POLICY` is what users get, and no option changes it. An ablation passes another policy:

    >>> without_skew_test = DEFAULT_POLICY.changed("adaptation", skew_slack=float("inf"))
    >>> without_skew_test.adaptation.skew_slack
    inf

The policy holds what decides which map is chosen, whether and how it is adapted, and what error is reported. Four
sorts of constant stay beside their code: a single method's or learner's own hyperparameters; limits on rows, time and
memory; those that a stored model's predictions depend on, which are part of the model format; and the thresholds of
`monitor/` and of the optional features.
"""

import enum
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

T = TypeVar("T")


class Origin(enum.Enum):
    """Where the value of a constant came from. The benchmarks are those of docs/accuracy.md."""

    PAPER = "It lies in the range that the first paper allows."
    CONVENTION = "It is a customary level or number of standard errors."
    JUDGEMENT = "It was set by judgement while the benchmarks guided the design. No search for it is on record."
    ABLATED = "It was set by judgement, and `benchmarks.accuracy` measures what switching its step off costs."
    NATURAL_SHIFTS = "It was tuned on the natural shifts that are not set aside, for intervals that hold 90%."
    STREAMS = "It was set on seven tables that were replayed in their order of time, and checked on three more."
    DOMAIN_TASKS = "It was tuned on the 18 tasks with domains."


def _constant(value: T, origin: Origin) -> T:
    """Return a dataclass field that has this default, and that records its origin."""
    return field(default=value, metadata={"origin": origin})


# A target is covered if at least half of it lies near the source, and fully covered from nine tenths.
COVERED = 0.5
FULLY_COVERED = 0.9
# Two classifiers that differ on more than this share of the target count as different answers.
MAX_DISAGREEMENT = 0.1


@dataclass(frozen=True)
class MarginPolicy:
    """How the first paper's margins are estimated, and what counts as near the source.

    Attributes:
        contraction: The paper's Λ. A row is near if it lies within the source margin divided by this.
        source_quantile: The quantile that replaces the paper's minimum in the source margin.
        target_quantile: The quantile that replaces its maximum in the target margin.
        near_quantile: A row is also near if it is as near as this share of the source's own rows.
        support_slack: A row is supported within this multiple of the source's 99th percentile of distance.
        min_support_radius: The floor on that radius, in units of the source's spread.
        min_vote_support_radius: The same floor for a plain k-NN vote.
    """

    contraction: float = _constant(3.0, Origin.PAPER)
    source_quantile: float = _constant(0.05, Origin.JUDGEMENT)
    target_quantile: float = _constant(0.9, Origin.JUDGEMENT)
    near_quantile: float = _constant(0.95, Origin.JUDGEMENT)
    support_slack: float = _constant(1.5, Origin.JUDGEMENT)
    min_support_radius: float = _constant(0.5, Origin.JUDGEMENT)
    min_vote_support_radius: float = _constant(0.25, Origin.JUDGEMENT)


@dataclass(frozen=True)
class GroupingPolicy:
    """When rows count as groups, such as one customer's, that must be held out together.

    Attributes:
        negligible_share: A share of the rows that is too small to matter.
        min_groups: The fewest groups of several rows that make a grouping which nobody named.
        min_groups_per_class: The same for each class. Fewer could be the classes themselves.
        max_group_share: A group with more of the rows is a placeholder, such as "guest".
        learnable_group_rows: With so many rows to a group, the group's id may serve as a feature.
    """

    negligible_share: float = _constant(0.1, Origin.JUDGEMENT)
    min_groups: int = _constant(20, Origin.JUDGEMENT)
    min_groups_per_class: int = _constant(3, Origin.JUDGEMENT)
    max_group_share: float = _constant(0.1, Origin.JUDGEMENT)
    learnable_group_rows: int = _constant(50, Origin.JUDGEMENT)


@dataclass(frozen=True)
class RankingPolicy:
    """How the default rule scores the candidates. Scores are Brier skill: 0 for guessing, and 1 for no mistake.

    Attributes:
        search_columns: Whether a beam search adds candidates on subsets of the columns.
        min_coverage: A candidate that brings less of the target near the source leaves it uncovered.
        full_coverage: Among learned maps, coverage rules one out only if φ̂ covers this much.
        uncovered_penalty: What leaving the target uncovered costs a learned map. Such a map may yet be adapted, so
            this only settles a near tie.
        listed_uncovered_penalty: What it costs where the user listed the maps, and so says that one removes the shift.
        margin_weight: The weight of the two margins, which is small enough only to break ties.
        source_pseudo_count: How many target labels the score on the source counts for.
        min_guessing_loss: The floor on the Brier score of guessing, by which a target label's loss is divided.
        alignment_penalty: In Brier score, so that of two equal variants the one that needs no aligning wins.
        equal_skill_slack: Candidates within this of each other classify the source equally well.
        race_indifference: A racing candidate is dropped once it cannot beat the leader by more than this.
        race_standard_errors: The width of the paired confidence bound by which it is dropped.
    """

    search_columns: bool = _constant(True, Origin.ABLATED)
    min_coverage: float = _constant(COVERED, Origin.ABLATED)
    full_coverage: float = _constant(FULLY_COVERED, Origin.JUDGEMENT)
    uncovered_penalty: float = _constant(0.03, Origin.JUDGEMENT)
    listed_uncovered_penalty: float = _constant(0.25, Origin.JUDGEMENT)
    margin_weight: float = _constant(1e-3, Origin.JUDGEMENT)
    source_pseudo_count: int = _constant(25, Origin.JUDGEMENT)
    min_guessing_loss: float = _constant(0.1, Origin.JUDGEMENT)
    alignment_penalty: float = _constant(0.01, Origin.JUDGEMENT)
    equal_skill_slack: float = _constant(0.02, Origin.JUDGEMENT)
    race_indifference: float = _constant(0.004, Origin.JUDGEMENT)
    race_standard_errors: float = _constant(2.5, Origin.JUDGEMENT)


@dataclass(frozen=True)
class EnsemblePolicy:
    """Which maps join the ensemble, and how far their stacking weights may leave their prior.

    Attributes:
        min_relative_skill: A member needs this share of the best map's skill.
        min_specialist_skill: The same for a map on a few columns that a search found.
        skill_noise: A map that is this near to the best is kept, however little skill that leaves it.
        aligned_skill_ratio: The members are chosen by their aligned variants if those have so many times the skill.
        min_aligned_skill: The least skill that those variants must then have.
        shrinkage: On a small source, the skill that the weights give up for each nat that they leave their prior by.
        small_source_rows: Beyond so many rows, the shrinkage fades.
        time_price: The Brier score that a member must save for each microsecond that it costs a row of a large table.
        large_table_rows: From so many rows, that price is paid in full.
        min_price: A member that costs less is always kept, since unlike maps are steadier under a shift.
        min_weight: A member with less weight is dropped.
        uncalibrated_rows: The temperature that is fitted on one domain counts only beyond so many rows.
    """

    min_relative_skill: float = _constant(0.25, Origin.JUDGEMENT)
    min_specialist_skill: float = _constant(0.97, Origin.JUDGEMENT)
    skill_noise: float = _constant(0.1, Origin.JUDGEMENT)
    aligned_skill_ratio: float = _constant(2.0, Origin.JUDGEMENT)
    min_aligned_skill: float = _constant(0.1, Origin.JUDGEMENT)
    shrinkage: float = _constant(0.3, Origin.JUDGEMENT)
    small_source_rows: int = _constant(10_000, Origin.JUDGEMENT)
    time_price: float = _constant(2e-4, Origin.JUDGEMENT)
    large_table_rows: int = _constant(100_000, Origin.JUDGEMENT)
    min_price: float = _constant(1.2e-3, Origin.JUDGEMENT)
    min_weight: float = _constant(0.02, Origin.JUDGEMENT)
    uncalibrated_rows: int = _constant(3000, Origin.JUDGEMENT)


@dataclass(frozen=True)
class ShiftPolicy:
    """The thresholds by which a target's shift is diagnosed as label, covariate or conditional shift.

    Attributes:
        min_coverage: A target with less coverage has left the source.
        partial_coverage: With less than this and no overlap in some column, it has left a separated source wholly.
        full_coverage: With this much after aligning, it is wholly back.
        min_coverage_gain: Aligning contracts the target if it gains this much coverage.
        max_overlap: Two distributions of a column that overlap less than this are disjoint.
        separated_skill: A source with more Brier skill has well separated classes.
        min_error_rise: A rise in the expected error that shows rows in the margin between separated classes.
        max_aligned_error_rise: The most of that rise that may remain after aligning, for the target to be wholly back.
        max_label_shift_residual: Label shift explains a distance if reweighting the classes leaves this share of it.
        min_information_gain: Aligning must raise the mutual information of rows and classes by more than this.
        consistency_slack: It may lower the agreement of neighbouring rows' classes by less than this.
        max_contested: Aligning changes the answer if it changes the class of more than this share of the rows.
    """

    min_coverage: float = _constant(COVERED, Origin.ABLATED)
    partial_coverage: float = _constant(0.75, Origin.ABLATED)
    full_coverage: float = _constant(FULLY_COVERED, Origin.JUDGEMENT)
    min_coverage_gain: float = _constant(COVERED, Origin.ABLATED)
    max_overlap: float = _constant(0.02, Origin.JUDGEMENT)
    separated_skill: float = _constant(0.75, Origin.JUDGEMENT)
    min_error_rise: float = _constant(0.03, Origin.ABLATED)
    max_aligned_error_rise: float = _constant(0.03, Origin.ABLATED)
    max_label_shift_residual: float = _constant(0.5, Origin.ABLATED)
    min_information_gain: float = _constant(0.0, Origin.ABLATED)
    consistency_slack: float = _constant(0.05, Origin.ABLATED)
    max_contested: float = _constant(MAX_DISAGREEMENT, Origin.JUDGEMENT)


@dataclass(frozen=True)
class AdaptationPolicy:
    """How a strategy of adaptation is chosen: by the source's held-out domains, and by any target labels.

    Attributes:
        excluded_steps: Steps that are never taken, by their names in `adaptation/strategies.py`.
        corrections: The corrections that target labels are used for, by their names in `adaptation/corrections.py`.
        gain_standard_errors: A strategy is proven if its mean gain on the held-out domains is so many standard errors.
        min_gain_spread: A spread of those gains that is always assumed, since a few domains can agree by chance.
        close_gain: The scale on which proven strategies that come close to the best are averaged with it.
        skew_slack: The held-out domains speak for a target whose predicted class prior is at most this much further
            from the source's than any of theirs.
        prior_pseudo_count: How many target labels everything that is known without them counts for.
        head_start: In Brier score, the lead of the strategy that would be taken without labels.
        close_score: As `close_gain`, for strategies that labels compare.
        min_refit_weight: Linear maps are refitted to the target only if they would get more weight than this.
        correction_shrinkage: In one label's Brier score, the pull of the corrections' weights towards equal shares.
        min_correction_weight: A correction with less weight is dropped.
    """

    excluded_steps: tuple[str, ...] = _constant((), Origin.ABLATED)
    corrections: tuple[str, ...] = _constant(("gaussian-process", "logistic", "clusters", "retrained"), Origin.ABLATED)
    gain_standard_errors: float = _constant(2.0, Origin.CONVENTION)
    min_gain_spread: float = _constant(0.02, Origin.JUDGEMENT)
    close_gain: float = _constant(0.01, Origin.JUDGEMENT)
    skew_slack: float = _constant(0.085, Origin.ABLATED)
    prior_pseudo_count: int = _constant(50, Origin.JUDGEMENT)
    head_start: float = _constant(0.02, Origin.JUDGEMENT)
    close_score: float = _constant(0.005, Origin.JUDGEMENT)
    min_refit_weight: float = _constant(0.05, Origin.JUDGEMENT)
    correction_shrinkage: float = _constant(0.5, Origin.JUDGEMENT)
    min_correction_weight: float = _constant(0.02, Origin.JUDGEMENT)


@dataclass(frozen=True)
class ErrorPolicy:
    """How the target's error is estimated, and how wide its interval is.

    Attributes:
        min_domain_spread: A spread of the error between domains that is always assumed, since a few can agree by luck.
        pseudo_domains: Domains that are taken to have missed by nothing, so that two or three real ones cannot swing
            the estimate.
        aligned_disagreement_weight: How much of the ensemble's disagreement counts for a target that is aligned.
        concept_drift_width: The half-width that is allowed for concept drift, which no unlabelled row shows.
        contested_width: The half-width that is added for each share of the rows whose class depends on aligning.
        uncovered_width: The same for each share of the rows that lie far from the source.
        upward_skew: A shift more often makes a model worse than it expects, so the upper half is so much wider.
        calibration_transfer: How far the source's calibration is taken to hold on a target that has moved.
        cross_validation_share: The effective share of cross-validated mistakes. They are not independent, since each
            label also trains the other folds' models.
        confidence_pseudo_count: How many labels a calibrated model's own confidence counts for beside them.
    """

    min_domain_spread: float = _constant(0.027, Origin.JUDGEMENT)
    pseudo_domains: int = _constant(4, Origin.JUDGEMENT)
    aligned_disagreement_weight: float = _constant(0.5, Origin.JUDGEMENT)
    concept_drift_width: float = _constant(0.07, Origin.NATURAL_SHIFTS)
    contested_width: float = _constant(0.1, Origin.NATURAL_SHIFTS)
    uncovered_width: float = _constant(0.05, Origin.NATURAL_SHIFTS)
    upward_skew: float = _constant(1.5, Origin.NATURAL_SHIFTS)
    calibration_transfer: float = _constant(1 / 3, Origin.JUDGEMENT)
    cross_validation_share: float = _constant(2 / 3, Origin.JUDGEMENT)
    confidence_pseudo_count: int = _constant(25, Origin.JUDGEMENT)


@dataclass(frozen=True)
class TrackRecordPolicy:
    """How wide the interval is of an estimate that rests on the labels of earlier batches.

    Attributes:
        prior_miss: The miss that is expected before any has been measured.
        variance_per_batch: What each batch since the newest labels adds to a miss's variance. One is a random walk.
        max_age: The batches after which it grows no more, since an error stays within bounds.
        usual_move: A change in the predictions that doubles that variance.
        disagreement_margin: How far the monitored model's error may be from its estimate, for each row on which it
            disagrees with dshift.
    """

    prior_miss: float = _constant(0.025, Origin.STREAMS)
    variance_per_batch: float = _constant(1.0, Origin.CONVENTION)
    max_age: float = _constant(16.0, Origin.JUDGEMENT)
    usual_move: float = _constant(0.12, Origin.STREAMS)
    disagreement_margin: float = _constant(0.3, Origin.JUDGEMENT)


@dataclass(frozen=True)
class DecisionPolicy:
    """How far the thresholds of selective classification are held back, and how wide a class prior's interval is.

    A prior's spread is the standard deviation of its miss, in units of √(s(1 − s)) for a class whose share is s.

    Attributes:
        caution: Without labels, the error is taken to lie this far along the way from its estimate to the top of its
            interval. About 90% of the thresholds then reach their accuracy.
        min_labels_to_reserve: From so many target labels up, half are kept out of fitting, to certify thresholds.
        max_reserved_labels: The most that are ever kept so.
        unchecked_prior_spread: The spread of the class prior, where the source has no domains to measure it on.
        min_prior_spread: What is added in quadrature to the spread that held-out domains show.
        label_shift_spread: A further standard deviation, as a fraction of a share's distance from the source's.
    """

    caution: float = _constant(0.6, Origin.DOMAIN_TASKS)
    min_labels_to_reserve: int = _constant(200, Origin.JUDGEMENT)
    max_reserved_labels: int = _constant(2000, Origin.JUDGEMENT)
    unchecked_prior_spread: float = _constant(0.2, Origin.JUDGEMENT)
    min_prior_spread: float = _constant(0.04, Origin.JUDGEMENT)
    label_shift_spread: float = _constant(0.08, Origin.JUDGEMENT)


@dataclass(frozen=True)
class VerdictPolicy:
    """When the data count as having decided on a model.

    Attributes:
        max_disagreement: The share of the target on which two answers may differ, and still count as one.
        max_interval_width: From this width of the error's interval, the data have not settled what to expect.
        few_labels: Fewer target labels cannot tell apart candidates that disagree.
        rare_class_share: Of two classes, one with less of the source is judged by its AUC, and not by accuracy.
    """

    max_disagreement: float = _constant(MAX_DISAGREEMENT, Origin.JUDGEMENT)
    max_interval_width: float = _constant(0.25, Origin.JUDGEMENT)
    few_labels: int = _constant(20, Origin.JUDGEMENT)
    rare_class_share: float = _constant(0.2, Origin.JUDGEMENT)


@dataclass(frozen=True)
class Policy:
    """The tuned constants, in one section for each step of `select`."""

    grouping: GroupingPolicy = GroupingPolicy()
    margins: MarginPolicy = MarginPolicy()
    ranking: RankingPolicy = RankingPolicy()
    ensemble: EnsemblePolicy = EnsemblePolicy()
    shift: ShiftPolicy = ShiftPolicy()
    adaptation: AdaptationPolicy = AdaptationPolicy()
    error: ErrorPolicy = ErrorPolicy()
    track_record: TrackRecordPolicy = TrackRecordPolicy()
    decisions: DecisionPolicy = DecisionPolicy()
    verdict: VerdictPolicy = VerdictPolicy()

    def changed(self, section: str, **constants: Any) -> "Policy":
        """Return a copy in which these constants of one section have other values."""
        return replace(self, **{section: replace(getattr(self, section), **constants)})

    def origins(self) -> dict[str, Origin]:
        """Return the origin of every constant, by a name such as "margins.contraction"."""
        return {
            f"{section.name}.{constant.name}": constant.metadata["origin"]
            for section in fields(self)
            for constant in fields(getattr(self, section.name))
        }


DEFAULT_POLICY = Policy()
