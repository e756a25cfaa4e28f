"""What to expect of a batch's predictions: from the model's track record if labels have come, and else without."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from dshift.adaptation import error_estimate
from dshift.adaptation.batches import BatchEstimate, estimate_batch, predicted_row_count, unadapted_share
from dshift.adaptation.classifier import Prediction, subset_of_rows
from dshift.adaptation.error_estimate import ErrorEstimate
from dshift.adaptation.track_record import (
    PredictionSummary,
    TrackRecord,
    estimate_from_track_record,
    widen_for_past_misses,
)
from dshift.arrays import Array, cached_property
from dshift.candidates.candidate import RowsFor
from dshift.data.features.rows import RowBlock
from dshift.data.store.models import FittedModel
from dshift.decisions import batch_acceptance
from dshift.decisions.rules import AcceptancePolicy, Decision
from dshift.methods.cbpe import excess_error, prediction_confidence
from dshift.methods.temperature_scaling import match_expected_error
from dshift.methods.total_variation import total_variation_distance
from dshift.monitor.findings import Finding, fault_harm
from dshift.policy import DEFAULT_POLICY

MAX_UNKNOWN_DOMAIN_SHARE = 0.25  # of the rows. With more in domains that have no adapter, the batch has drifted
EXTRAPOLATION_NOTE = (
    "An important column lies outside its usual range, where the model is surer but untested. So the estimate is the "
    "usual error."
)
LABEL_SHIFT_NOTE = "The batch has other class shares than the model's cuts were set for. --realign would set them anew."


def with_learned_labels(track: TrackRecord, model: FittedModel) -> TrackRecord:
    """Return a track record that has the labels by which an updated model was pooled, unless it has newer ones."""
    sample = model.threshold_sample
    if track.labeled or not (sample and model.classifier.pool):
        return track
    codes = model.decision()(sample.proba)
    confidence = prediction_confidence(sample.proba, codes)
    labeled = PredictionSummary.of(codes, confidence, 1 - confidence, np.ones(len(codes)), len(model.classes))
    return replace(track, labeled=labeled)


@dataclass(frozen=True)
class SampledPredictions:
    """A model's predictions of a random sample of a batch.

    Attributes:
        model: The model.
        block: The sample, as it came.
        keys: The keys of its rows' domains, if those are known.
        batch_rows: The size of the whole batch.
    """

    model: FittedModel
    block: RowBlock
    keys: Array | None
    batch_rows: int

    @cached_property
    def prediction(self) -> Prediction:
        """The likeliest classes of the sample's first rows, with their probabilities."""
        first = slice(predicted_row_count(len(self.model.classes)))
        block = self.block.take(first)
        keys = None if self.keys is None else self.keys[first]
        return self.model.predict(self.model.repairs.undone(block.numbers), block.texts, keys)

    @cached_property
    def sound_rows(self) -> RowsFor:
        """The sample as it might have been with no fault that the model repairs."""
        numbers = self.model.repairs.as_if_sound(self.block.numbers)
        return partial(self.model.schema.take_inputs, numbers, self.block.texts)

    def adapted_estimate(self, unchanged: bool) -> BatchEstimate:
        """Estimate the error without labels, by adapting afresh. `unchanged` is as for `estimate_batch`."""
        classifier = self.model.classifier
        proba = self.prediction.proba
        batch = estimate_batch(classifier, self.sound_rows, self.keys, proba, self.batch_rows, unchanged)
        if not any(repair.avoidance for repair in self.model.repairs.columns):
            return batch
        first = slice(len(proba))
        keys = None if self.keys is None else self.keys[first]
        sound_proba = classifier.predict(subset_of_rows(self.sound_rows, first), keys).proba
        return batch._replace(error=error_estimate.allow_for_avoided_columns(batch.error, sound_proba, proba))

    def widened(self, error: ErrorEstimate) -> ErrorEstimate:
        """Return an estimate whose interval allows that a repaired column had only drifted, if any may have."""
        if not any(repair.may_be_drift for repair in self.model.repairs.columns):
            return error
        as_given = replace(self, model=replace(self.model, repairs=self.model.repairs.certain))
        return error_estimate.widen_for_possible_drift(error, self.prediction.codes, as_given.prediction.codes)


class Performance(NamedTuple):
    """What to expect of a batch's predictions.

    Attributes:
        error: The estimated error.
        prediction: The predictions of some of its rows.
        calibrated_proba: The best estimate of those rows' true class probabilities, of shape (rows, classes).
        drift_notes: Any reasons to think the predictions worse than the model's usual ones.
        scale: The scale of the interval, if the estimate rests on the labels of earlier batches.
        is_extrapolated: Whether the estimate was raised, since the model is surer where it has never been tested.
        prior_proba: The probabilities from which to estimate the class prior, if label shift calls for others.
        is_widened: Whether a fault, a repair or an unknown domain has widened the interval that earlier labels gave.
    """

    error: ErrorEstimate
    prediction: Prediction
    calibrated_proba: Array
    drift_notes: list[str]
    scale: float | None = None
    is_extrapolated: bool = False
    prior_proba: Array | None = None
    is_widened: bool = False


@dataclass(frozen=True)
class PerformanceEstimator:
    """Estimates a batch's error by confidence-based performance estimation (CBPE).

    Attributes:
        model: The model that predicts.
        usual_error: Its error on its own target, under the run's decision rule.
        source_priors: The class prior of its source.
        track: What the labels of earlier batches say of it.
        findings: The batch's faults, as they bear on this model's predictions.
        is_out_of_range: Whether an important column has left the range of the source, and of every labelled batch.
    """

    model: FittedModel
    usual_error: ErrorEstimate
    source_priors: Array
    track: TrackRecord
    findings: Sequence[Finding]
    is_out_of_range: bool = False

    def estimate(self, block: RowBlock, keys: Array | None, batch_rows: int, decision: Decision | None) -> Performance:
        """Estimate from a sample of a batch, whose domains have these `keys`. `decision` replaces the run's own."""
        sampled = SampledPredictions(self.model, block, keys, batch_rows)
        likeliest = sampled.prediction
        by_run = likeliest._replace(codes=self.model.decision()(likeliest.proba))
        prediction = likeliest._replace(codes=decision(likeliest.proba)) if decision else by_run
        if self.track.labeled:
            performance = self._from_labels(prediction, sampled)
        else:
            performance = self._without_labels(prediction, sampled)
        plain_error = performance.error
        performance = performance._replace(error=sampled.widened(performance.error))
        performance = self._with_unknown_domains(performance, sampled)
        if self.is_out_of_range and not fault_harm(self.findings):
            performance = self._extrapolated(performance)
        performance = performance._replace(is_widened=performance.error != plain_error or fault_harm(self.findings) > 0)

        # The usual error is under the run's own decision rule, so the batch is compared with it under that rule.
        proba = performance.calibrated_proba
        low = performance.error.low + excess_error(proba, by_run.codes) - excess_error(proba, prediction.codes)
        if low > self.usual_error.estimate:
            note = f"The estimated error is clearly above the model's own, of {self.usual_error.estimate:.1%}."
            performance = performance._replace(drift_notes=[*performance.drift_notes, note])
        return performance

    def acceptance(self, performance: Performance, policy: AcceptancePolicy) -> AcceptancePolicy:
        """Return the thresholds of `accept` for the batch, given the model's own.

        Those stand unless a history has labels, or a column is out of range, and not by label shift.
        """
        prediction = performance.prediction
        chance_right = prediction_confidence(performance.calibrated_proba, prediction.codes)
        if self.track.labeled and self.track.has_labels:
            return batch_acceptance.from_labels(policy, prediction, chance_right, performance.error.high)
        has_moved = any(finding.status != "ok" and not finding.is_label_shift for finding in self.findings)
        if performance.is_extrapolated and has_moved:
            return batch_acceptance.out_of_range(policy, prediction, chance_right, performance.error.high)
        return policy

    def _from_labels(self, prediction: Prediction, sampled: SampledPredictions) -> Performance:
        """Estimate the error by CBPE, on probabilities that the labels of earlier batches have recalibrated."""
        labeled = self.track.labeled
        assert labeled
        error, proba, scale = estimate_from_track_record(
            self.track, prediction, sampled.batch_rows, DEFAULT_POLICY.track_record
        )
        if harm := fault_harm(self.findings):
            predicted_priors = self._predicted_priors(prediction)
            error = error_estimate.widen_for_faults(error, labeled.error, harm, predicted_priors, labeled.shares)
        performance = Performance(error, prediction, proba, [], scale)
        moved = total_variation_distance(self._predicted_priors(prediction), labeled.shares)
        if harm or moved <= DEFAULT_POLICY.verdict.max_disagreement:
            return performance

        # If that is label shift, the probabilities understate it.
        batch = sampled.adapted_estimate(unchanged=False)
        notes = _label_shift_notes(batch.corrected_proba, prediction.proba)
        return performance._replace(drift_notes=notes, prior_proba=batch.corrected_proba if notes else None)

    def _without_labels(self, prediction: Prediction, sampled: SampledPredictions) -> Performance:
        """Estimate the error by CBPE, on probabilities that are adapted to the batch without labels."""
        batch = sampled.adapted_estimate(unchanged=all(finding.status == "ok" for finding in self.findings))
        # A stale model's own probabilities would expect too few mistakes.
        proba = match_expected_error(batch.corrected_proba, batch.error.estimate)
        error = batch.error.shifted(excess_error(proba, prediction.codes))
        error = widen_for_past_misses(error, self.track, DEFAULT_POLICY.track_record)

        notes = _label_shift_notes(batch.corrected_proba, prediction.proba)
        priors = (self._predicted_priors(prediction), self.source_priors)
        if fault_harm(self.findings):
            error = error_estimate.error_of_broken_batch(error, self.usual_error, *priors)
        return Performance(error, prediction, proba, notes)

    def _with_unknown_domains(self, performance: Performance, sampled: SampledPredictions) -> Performance:
        """Widen the interval, with a note, if an adapted model has never met the domain of many of the rows."""
        share = unadapted_share(self.model.classifier, sampled.sound_rows, sampled.keys, self.track.domains)
        if share <= MAX_UNKNOWN_DOMAIN_SHARE:
            return performance
        note = (
            f"{share:.0%} of the rows are of a domain that the model was not adapted to, and are labelled unadapted. "
            "--realign would adapt to them."
        )
        error = error_estimate.widen_for_unknown_domains(performance.error, share, len(self.model.classes))
        return performance._replace(error=error, drift_notes=[note, *performance.drift_notes])

    def _extrapolated(self, performance: Performance) -> Performance:
        """Undo any gain in confidence that has come with a column's leaving its range."""
        labeled = self.track.labeled
        usual_error, usual_priors = (
            (labeled.error, labeled.shares) if labeled else (self.usual_error.estimate, self.source_priors)
        )
        if performance.error.estimate >= usual_error:
            return performance
        predicted_priors = self._predicted_priors(performance.prediction)
        return performance._replace(
            error=error_estimate.allow_for_extrapolation(
                performance.error, usual_error, predicted_priors, usual_priors
            ),
            calibrated_proba=match_expected_error(performance.calibrated_proba, usual_error),
            drift_notes=[*performance.drift_notes, EXTRAPOLATION_NOTE],
            is_extrapolated=True,
        )

    def _predicted_priors(self, prediction: Prediction) -> Array:
        """Return the share of the rows that is predicted as each class."""
        return np.bincount(prediction.codes, minlength=len(self.model.classes)) / len(prediction.codes)


def _label_shift_notes(corrected_proba: Array, proba: Array) -> list[str]:
    """Return a note if correcting the probabilities for label shift moves the class prior far."""
    label_shift = total_variation_distance(corrected_proba.mean(axis=0), proba.mean(axis=0))
    return [LABEL_SHIFT_NOTE] if label_shift > DEFAULT_POLICY.verdict.max_disagreement else []
