"""The estimate of the target's error, and its interval. All but those of `track_record` are made here.

An estimate starts from one of four kinds of evidence, of which the first that is at hand is used:

1. `from_labels`: cross-validation on target labels.
2. `from_domains`: average confidence, corrected by how far that missed on the source's held-out domains.
3. `from_confidence`: average confidence and ensemble disagreement alone, which nothing has checked.
4. `from_source`: the error on held-out source rows, when there is no target.

The first three are of one domain of the target, and `for_run` combines those into the estimate of a `select`. An
updated model's comes `from_newest_labels` instead. All are of the likeliest class, until `under_decision_rule` moves
them to the model's own predictions. The last functions widen or replace an estimate whose assumptions fail.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dshift.adaptation.trials import DomainValidation
from dshift.arrays import Array
from dshift.methods.average_confidence import expected_error
from dshift.methods.cbpe import excess_error
from dshift.methods.confidence_intervals import CONFIDENCE_LEVEL, NORMAL_QUANTILE, Estimate, clopper_pearson_interval
from dshift.methods.effective_sample_size import inverse_design_effect, kish_effective_size
from dshift.methods.ensemble_disagreement import disagreement_rate
from dshift.methods.prediction_interval import prediction_half_width, weighted_median
from dshift.methods.temperature_scaling import match_expected_error
from dshift.methods.total_variation import total_variation_distance
from dshift.methods.weighted_intervals import weighted_proportion_interval
from dshift.policy import ErrorPolicy
from dshift.stored import stored

MIN_ERROR_OF_FEW_BROKEN_ROWS = 0.5
AVOIDANCE_UNCERTAINTY = 0.25  # of the rise in error from doing without a column
GUESS_NOTE = "The batch is broken, so this is only a guess."


@stored("target-error")
@dataclass(frozen=True)
class ErrorEstimate:
    """An estimate of the share of rows that are predicted wrongly. Its fields are the keys of `target_error`.

    Attributes:
        estimate: The point estimate.
        low: The lower end of its 90% interval.
        high: The upper end.
        basis: What it rests on: "labels", "domains" or "assumption".
        note: The method, in words.
    """

    estimate: float
    low: float
    high: float
    basis: str
    note: str

    def shifted(self, by: float) -> "ErrorEstimate":
        """Return the estimate and its interval moved by a known bias, and kept between 0 and 1."""
        estimate, low, high = (min(1.0, max(0.0, value + by)) for value in (self.estimate, self.low, self.high))
        return replace(self, estimate=estimate, low=low, high=high)


def from_labels(mistakes: Array, groups: Array | None, expected: float | None, policy: ErrorPolicy) -> ErrorEstimate:
    """Estimate the error from cross-validated mistakes on target labels, with a Clopper–Pearson interval.

    Args:
        mistakes: Whether each labelled row was predicted wrongly without its fold.
        groups: The group of each, where some belong together.
        expected: One minus the average confidence, if the model is calibrated. A few mistakes are a noisy guide, so
            the estimate is shrunk towards this by pseudo-counts.
        policy: The pseudo-counts, and the discount for cross-validation.
    """
    error = float(mistakes.mean())
    effective_rows = policy.cross_validation_share * inverse_design_effect(mistakes, groups) * len(mistakes)
    low, high = clopper_pearson_interval(error, effective_rows)
    if expected is not None:
        shrunk = np.average([error, expected], weights=[len(mistakes), policy.confidence_pseudo_count])
        error = float(np.clip(shrunk, low, high))
    note = f"A {CONFIDENCE_LEVEL:.0%} interval from cross-validation on {len(mistakes):,} target labels."
    return ErrorEstimate(error, low, high, "labels", note)


def from_domains(
    validation: DomainValidation,
    strategy_index: int,
    *,
    expected: float,
    disagreement: float,
    rows: int,
    policy: ErrorPolicy,
) -> ErrorEstimate:
    """Estimate the error by average confidence, corrected by its median miss on the source's held-out domains.

    Args:
        validation: The trials on those domains.
        strategy_index: The strategy that the target was adapted by.
        expected: One minus the average confidence on the target.
        disagreement: How much more the ensemble's members disagree there than on held-out source rows.
        rows: The size of the target's sample.
        policy: The shrinkage of the correction, and the floor on the interval.
    """
    misses = validation.confidence_misses(strategy_index)
    weights = validation.weights
    correction = weighted_median(misses, weights) * len(misses) / (len(misses) + policy.pseudo_domains)
    error = float(np.clip(expected + correction + disagreement, expected / 4, 1))
    between_domains = prediction_half_width(misses, weights, policy.min_domain_spread)
    half_width = np.hypot(between_domains, _sampling_half_width(error, rows)) + disagreement
    note = (
        f"The model's confidence on the target, corrected by how far that missed on {len(misses)} held-out domains "
        f"of the source, with a {CONFIDENCE_LEVEL:.0%} range from the spread of those misses."
    )
    return _with_interval(error, half_width, half_width, "domains", note)


def from_confidence(
    *,
    expected: float,
    disagreement: float,
    contested: float,
    uncovered: float,
    rows: int,
    has_domains: bool,
    policy: ErrorPolicy,
) -> ErrorEstimate:
    """Estimate the error by average confidence plus ensemble disagreement, with a wider interval where more has moved.

    Args:
        expected: One minus the average confidence on the target.
        disagreement: How much more the ensemble's members disagree there than on held-out source rows.
        contested: The share of the rows whose class depends on the kind of shift.
        uncovered: The share of the rows that lie far from the source.
        rows: The size of the target's sample.
        has_domains: Whether the source has domains, though none of them is like this target.
        policy: The widths of the interval.
    """
    error = min(1.0, expected + disagreement)
    for_shift = disagreement + policy.contested_width * contested + policy.uncovered_width * uncovered
    below = np.hypot(policy.concept_drift_width, _sampling_half_width(error, rows)) + for_shift
    unchecked = "No domain of the source is like this target" if has_domains else "Not checked on any other domain"
    note = (
        f"{unchecked}: this is the model's confidence on the target, with a range that is wider where more has moved. "
        f"The true error can lie outside it. Target labels{'' if has_domains else ', or --domain,'} would check it."
    )
    return _with_interval(error, below, policy.upward_skew * below, "assumption", note)


def from_source(
    validation: DomainValidation, *, expected: float, guessing_error: float, effective_share: float, policy: ErrorPolicy
) -> ErrorEstimate:
    """Estimate the error on an unseen target by cross-validation on the source.

    Args:
        validation: The trials on the held-out domains, or on folds of random rows.
        expected: One minus the average confidence on the held-out rows.
        guessing_error: The error of always predicting the commonest class.
        effective_share: How many independent rows each held-out row is worth.
        policy: The widths of the interval.
    """
    errors = validation.unadapted_errors
    error = float(validation.weights @ errors)
    if validation.has_domains:
        note = (
            f"The mean error on {len(errors)} held-out domains of the source, with a {CONFIDENCE_LEVEL:.0%} range from "
            "their spread. It holds if the target is one more domain like them."
        )
        half_width = prediction_half_width(errors, validation.weights, policy.min_domain_spread)
        return _with_interval(error, half_width, half_width, "domains", note)

    rows = effective_share * validation.field_by_trial("rows").sum()
    noise = NORMAL_QUANTILE * np.sqrt((error * (1 - error) + 1 / rows) / rows)
    estimate = max(error, expected)
    high = max(estimate + noise + policy.upward_skew * policy.concept_drift_width, guessing_error)
    note = (
        "Not checked on any other domain: this is the error on held-out source rows, or the model's doubt of them if "
        "that is greater. A shift could leave the model no better than guessing, so the range reaches that far."
    )
    return _with_interval(estimate, estimate - error + noise, high - estimate, "assumption", note)


def from_newest_labels(is_wrong: Array, weights: Array, groups: Array | None) -> ErrorEstimate:
    """Estimate a model's error from its mistakes on the newest labelled rows, with a weighted interval.

    Args:
        is_wrong: Whether each row is predicted wrongly, of shape (rows,).
        weights: How many rows of its batch each stands for.
        groups: The group of each row, where some belong together. That can only widen the interval.
    """
    max_weight = weights.max()
    unknown = Estimate(0.0, low=0.0, high=1.0)
    estimate, low, high = (
        weighted_proportion_interval(weights, is_wrong, ~is_wrong, (max_weight, max_weight)) or unknown
    )
    effective_fraction = inverse_design_effect(is_wrong, groups)
    if effective_fraction < 1:
        grouped_low, grouped_high = clopper_pearson_interval(
            estimate, effective_fraction * kish_effective_size(weights)
        )
        low = min(low, grouped_low)
        high = max(high, grouped_high)
    note = (
        f"A {CONFIDENCE_LEVEL:.0%} interval from the {len(is_wrong):,} newest labelled rows, by which this model was "
        "pooled."
    )
    return ErrorEstimate(estimate, low, high, "labels", note)


def mean_over_domains(errors: Sequence[ErrorEstimate], sizes: Sequence[float]) -> ErrorEstimate:
    """Average the estimates of a target's domains by their sizes. The basis is the commonest among them."""
    intervals = [(error.estimate, error.low, error.high) for error in errors]
    estimate, low, high = np.average(intervals, axis=0, weights=sizes).tolist()
    basis = Counter(error.basis for error in errors).most_common(1)[0][0]
    note = next(error.note for error in errors if error.basis == basis)
    if len(errors) > 1:
        note += f" This is the mean over {len(errors):,} domains of the target."
    return ErrorEstimate(estimate, low, high, basis, note)


def for_run(
    errors: Sequence[ErrorEstimate], sizes: Sequence[float], *, selection_optimism: float, rival_disagreement: float
) -> ErrorEstimate:
    """Combine the estimates of a target's domains, and allow for how φ̂ was chosen.

    Args:
        errors: Each domain's estimate.
        sizes: Its share of the target.
        selection_optimism: How far the target's labels flatter a model that they helped to choose.
        rival_disagreement: How far a candidate that is as good on the source differs from the model on the target.
            Where nothing has checked the estimate, that candidate may be the right one.
    """
    error = mean_over_domains(errors, sizes)
    if error.basis == "labels":
        return error.shifted(selection_optimism)
    if error.basis == "assumption":
        return replace(error, high=min(1.0, error.high + rival_disagreement))
    return error


def under_decision_rule(error: ErrorEstimate, proba: Array, predictions: Array) -> ErrorEstimate:
    """Move the error of the likeliest class to that of other `predictions`, such as a tuned threshold's, by CBPE."""
    return error.shifted(excess_error(match_expected_error(proba, error.estimate), predictions))


def widen_for_lost_columns(error: ErrorEstimate, predicted_priors: Array, source_priors: Array) -> ErrorEstimate:
    """Raise the top of the interval to a guess at the error of a target that has lost an important column."""
    return replace(error, high=max(error.high, _error_if_broken(error.estimate, predicted_priors, source_priors)))


def allow_for_avoided_columns(error: ErrorEstimate, sound_proba: Array, repaired_proba: Array) -> ErrorEstimate:
    """Raise the estimate for sound rows by the confidence that is lost in doing without some of their columns.

    Args:
        error: The estimate for rows in which those columns were imputed at random, and so look sound.
        sound_proba: Their probabilities.
        repaired_proba: The probabilities without the columns, which are the mean over such imputations.
    """
    lost = max(0.0, expected_error(repaired_proba) - expected_error(sound_proba))
    raised = error.shifted(lost)
    # The imputer is fitted to few rows, and the columns' dependence may have moved.
    low = max(0.0, raised.low - AVOIDANCE_UNCERTAINTY * lost)
    return replace(raised, low=low, high=min(1.0, raised.high + AVOIDANCE_UNCERTAINTY * lost))


def widen_for_possible_drift(error: ErrorEstimate, repaired: Array, as_given: Array) -> ErrorEstimate:
    """Raise the top of the interval by the share of predictions that a repair changed, which may not have been needed.

    Args:
        error: The estimate if the column was at fault.
        repaired: The likeliest classes of some rows under the repair.
        as_given: Those without it.
    """
    return replace(error, high=min(1.0, error.high + disagreement_rate(repaired, as_given)))


def allow_for_extrapolation(
    error: ErrorEstimate, usual_error: float, predicted_priors: Array, source_priors: Array
) -> ErrorEstimate:
    """Raise the estimate for rows whose important column has left the source's range, to the usual error at least.

    A model is often surest where it extrapolates. That may be right, or the column's meaning may have moved with it, so
    the interval also reaches the error that the rows would have if none of them had really changed class.
    """
    raised = error.shifted(max(0.0, usual_error - error.estimate))
    high = max(raised.high, _error_if_broken(usual_error, predicted_priors, source_priors))
    return replace(raised, low=error.low, high=high)


def widen_for_few_rows(usual: ErrorEstimate, rows: int) -> ErrorEstimate:
    """Return the model's usual error, widened to the Clopper–Pearson interval of a batch of so few rows."""
    low, high = clopper_pearson_interval(usual.estimate, rows)
    note = "This is the model's own, with a range for so few rows."
    return replace(usual, low=min(low, usual.low), high=max(high, usual.high), note=note)


def widen_for_unknown_domains(error: ErrorEstimate, unknown_share: float, class_count: int) -> ErrorEstimate:
    """Raise the top of the interval to the error of guessing at random on the share of rows that have no adapter."""
    return replace(error, high=max(error.high, unknown_share * (1 - 1 / class_count)))


def error_of_broken_batch(
    error: ErrorEstimate, usual: ErrorEstimate, predicted_priors: Array, source_priors: Array
) -> ErrorEstimate:
    """Return a guess at the error of a batch with corrupt columns, whose interval reaches up to one.

    Args:
        error: The batch's error as it would be estimated if the columns were sound.
        usual: The model's error on its own target.
        predicted_priors: The share of the batch that is predicted as each class.
        source_priors: The source's class priors.
    """
    guess = _error_if_broken(usual.estimate, predicted_priors, source_priors)
    return ErrorEstimate(max(error.estimate, guess), usual.low, 1.0, "assumption", GUESS_NOTE)


def widen_for_faults(
    error: ErrorEstimate, usual_error: float, harm: float, predicted_priors: Array, usual_priors: Array
) -> ErrorEstimate:
    """Return a guess at the error of a batch with corrupt columns, where labels have measured the usual error.

    The guess is that half of the rows which must have changed class are now wrong. The interval reaches from the usual
    error to all of them, and then by the faults' harm towards one.

    Args:
        error: The batch's error as it would be estimated if the columns were sound.
        usual_error: The error on the newest labelled rows.
        harm: The share of the rows that the faults touch, times their columns' permutation importance.
        predicted_priors: The share of the batch that is predicted as each class.
        usual_priors: The same of the labelled rows.
    """
    changed = total_variation_distance(predicted_priors, usual_priors)
    low = error.shifted(min(0.0, usual_error - error.estimate)).low
    high = max(error.high, min(1.0, usual_error + changed))
    high += min(1.0, harm) * (1 - high)
    return ErrorEstimate(
        min(usual_error + min(changed, harm) / 2, high), min(low, usual_error), high, "assumption", GUESS_NOTE
    )


def error_of_few_broken_rows(usual: ErrorEstimate) -> ErrorEstimate:
    """Return a guess at the error of a batch that has corrupt columns, and too few rows to estimate anything from."""
    return ErrorEstimate(max(usual.estimate, MIN_ERROR_OF_FEW_BROKEN_ROWS), usual.low, 1.0, "assumption", GUESS_NOTE)


def error_of_unusable_batch(usual: ErrorEstimate) -> ErrorEstimate:
    """Return the model's usual error with an interval that reaches up to one, for a batch that cannot be predicted."""
    return replace(usual, high=1.0, note="This batch cannot be labelled.")


def _error_if_broken(usual_error: float, predicted_shares: Array, usual_shares: Array) -> float:
    """Guess the error on broken rows: the usual error, plus the least share of the rows that must have changed class.

    That share is the total variation distance between the predicted and the usual class priors. The model's confidence
    is no guide here, since it is often surest of broken rows.
    """
    return min(1.0, usual_error + total_variation_distance(predicted_shares, usual_shares))


def _sampling_half_width(error: float, rows: int) -> float:
    """Return the half-width of the normal interval for a share of so many rows."""
    return float(NORMAL_QUANTILE * np.sqrt(error * (1 - error) / rows))


def _with_interval(error: float, below: float, above: float, basis: str, note: str) -> ErrorEstimate:
    """Return an estimate whose interval reaches so far below and above it, within 0 and 1."""
    return ErrorEstimate(error, float(max(0.0, error - below)), float(min(1.0, error + above)), basis, note)
