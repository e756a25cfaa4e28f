"""Estimating the monitored model's metrics without labels.

This is confidence-based performance estimation (CBPE), with dshift's probabilities in place of the model's own. They
know its scores and the other columns, and follow any late labels, so they can tell where it has become wrong.
"""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any

import numpy as np

from dshift.adaptation import error_estimate
from dshift.adaptation.error_estimate import ErrorEstimate
from dshift.adaptation.track_record import TrackRecord, interval_from_misses, widen_for_past_misses
from dshift.arrays import Array
from dshift.data.features.labels import Classes
from dshift.data.store.held_out import HeldOutSample
from dshift.decisions.estimates import expected_class_metrics, predicted_shares
from dshift.methods.cbpe import prediction_confidence
from dshift.methods.confidence_intervals import NORMAL_QUANTILE
from dshift.methods.metrics import standard_error
from dshift.modalities.scores.model import Answers, MonitoredModel
from dshift.pipeline.prediction.performance import Performance
from dshift.policy import DEFAULT_POLICY
from dshift.results.batches import MonitoredCheck
from dshift.results.common import TargetError
from dshift.results.monitored import MonitoredSummary

NOTE = "dshift's probabilities that the monitored model's decisions are right."
NO_ANSWER_NOTE = "The batch has no answers of the monitored model, so this is its usual error."
SOURCE_NOTE = "The monitored model's error on the source, with an interval as wide as dshift's own."


def summarise(
    held_out: HeldOutSample,
    held_out_proba: Array,
    monitored: MonitoredModel,
    error: ErrorEstimate,
    on_target: tuple[Answers, Array, Array] | None,
) -> MonitoredSummary:
    """Measure the monitored model on the source, and estimate its error on the target.

    Args:
        held_out: Source rows, with both models' predictions.
        held_out_proba: dshift's out-of-fold probabilities of those.
        monitored: The monitored model.
        error: dshift's own estimated error on the target.
        on_target: If there is a target, its answers, dshift's calibrated probabilities and dshift's predictions there.
    """
    source_error = None
    bias = 0.0
    target_error = error
    if held_out.monitored is not None and (is_given := held_out.monitored >= 0).any():
        rows = held_out.take(is_given)
        assert rows.monitored is not None
        is_wrong = rows.monitored != rows.labels
        measured = error_estimate.from_newest_labels(is_wrong, rows.weights, rows.groups)
        source_error = TargetError(**asdict(replace(measured, note="From the source's labels.")))
        target_error = replace(error.shifted(measured.estimate - error.estimate), note=SOURCE_NOTE)
        if monitored.decision_column:  # they may rest on more than the scores, which is all that dshift reads
            measured_excess = is_wrong.astype(float) - (rows.predictions != rows.labels)
            expected_excess = _excess(held_out_proba[is_given], rows.predictions, rows.monitored)
            bias = _significant_mean(measured_excess - expected_excess, rows.weights)
    if on_target and on_target[0].is_given.any():
        target_error = _beside_own_error(error, *on_target, bias)
    return MonitoredSummary(
        source_error=source_error,
        target_error=TargetError(**asdict(target_error)),
        is_in_sample=monitored.is_in_sample,
        bias=bias,
    )


def estimate_batch(
    answers: Answers,
    performance: Performance,
    classes: Classes,
    summary: Mapping[str, Any],
    track: TrackRecord,
    rows: int,
) -> MonitoredCheck:
    """Estimate the monitored model's metrics on a batch.

    Args:
        answers: Its answers for the rows that `performance` predicted, in the codes of the run's classes.
        performance: What to expect of dshift's own predictions.
        classes: The run's classes.
        summary: What `select` found of the monitored model.
        track: What earlier batches' labels say of both.
        rows: The size of the whole batch.
    """
    usual = ErrorEstimate(**summary["target_error"])
    if not answers.is_given.any():
        return _without_classes(replace(error_estimate.error_of_unusable_batch(usual), note=NO_ANSWER_NOTE))
    own = track.monitored or TrackRecord()
    policy = DEFAULT_POLICY.track_record
    proba = performance.calibrated_proba
    error = _beside_own_error(performance.error, answers, proba, performance.prediction.codes, summary["bias"])
    if not performance.scale:
        error = widen_for_past_misses(error, own, policy)
    elif not performance.is_widened:
        own = replace(own, labeled=track.labeled)
        error = interval_from_misses(error.estimate, NOTE.removesuffix("."), own, performance.scale, rows, policy)
    error = _with_unanswered_rows(error, usual.estimate, float(answers.is_given.mean()))

    codes = answers.codes[answers.is_given]
    expected = expected_class_metrics(classes.values, proba[answers.is_given], codes, answers.proba[answers.is_given])
    return MonitoredCheck(
        target_error=TargetError(**asdict(error)), classes=predicted_shares(classes.values, codes), expected=expected
    )


def estimate_unpredicted(own_error: Mapping[str, Any], result: Mapping[str, Any]) -> MonitoredCheck:
    """Return the monitored model's usual error, moved and widened as dshift's was for a batch that gave no estimate."""
    difference = result["monitored"]["target_error"]["estimate"] - result["target_error"]["estimate"]
    error = ErrorEstimate(**own_error)
    shifted = error.shifted(difference)
    return _without_classes(replace(shifted, high=1.0) if error.high == 1 else shifted)


def _without_classes(error: ErrorEstimate) -> MonitoredCheck:
    """Return a check that has only an error."""
    return MonitoredCheck(target_error=TargetError(**asdict(error)), classes=[], expected=[])


def _with_unanswered_rows(error: ErrorEstimate, usual_error: float, answered_share: float) -> ErrorEstimate:
    """Extend the answered rows' error to the whole batch, with worst-case (Manski) bounds for the other rows."""
    unanswered_share = 1 - answered_share
    return replace(
        error,
        estimate=answered_share * error.estimate + unanswered_share * usual_error,
        low=answered_share * error.low,
        high=answered_share * error.high + unanswered_share,
    )


def _beside_own_error(
    error: ErrorEstimate, answers: Answers, proba: Array, predictions: Array, bias: float
) -> ErrorEstimate:
    """Estimate the monitored model's error as dshift's own, plus the excess to expect where the two disagree.

    Labels may yet favour either model on those rows, so the interval widens with their share.
    """
    given = answers.is_given
    excess = float(_excess(proba[given], predictions[given], answers.codes[given]).mean())
    disagreement = float(np.mean(answers.codes[given] != predictions[given]))
    shifted = error.shifted(excess + bias)
    margin = DEFAULT_POLICY.track_record.disagreement_margin * disagreement
    low = shifted.estimate - np.hypot(error.estimate - error.low, margin)
    high = shifted.estimate + np.hypot(error.high - error.estimate, margin)
    high = 1.0 if error.high == 1 else min(1.0, float(high))
    return replace(shifted, low=max(0.0, float(low)), high=high, note=f"{NOTE} {error.note}")


def _excess(proba: Array, predictions: Array, decisions: Array) -> Array:
    """Return how much likelier each of the monitored model's decisions is to be wrong than dshift's prediction."""
    with_unknown_class = np.column_stack([proba, np.zeros(len(proba))])
    return prediction_confidence(proba, predictions) - prediction_confidence(with_unknown_class, decisions)


def _significant_mean(values: Array, weights: Array) -> float:
    """Return a weighted mean, soft-thresholded by its sampling error."""
    mean = float(np.average(values, weights=weights))
    return float(np.sign(mean) * max(0.0, abs(mean) - NORMAL_QUANTILE * standard_error(values, weights)))
