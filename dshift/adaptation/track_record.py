"""Estimating a batch's error from the labels of earlier batches.

The estimate is confidence-based performance estimation (CBPE), on probabilities that the newest labels have
recalibrated. Its interval comes from how far such estimates have missed before. Each miss is measured in units of its
own night's *scale*, which grows with the age of the newest labels and with how far the predictions have moved since.
"""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from dshift.adaptation.classifier import Prediction
from dshift.adaptation.error_estimate import ErrorEstimate
from dshift.arrays import Array
from dshift.methods.cbpe import prediction_confidence
from dshift.methods.confidence_intervals import CONFIDENCE_LEVEL, NORMAL_QUANTILE
from dshift.methods.forecast_interval import forecast_half_width
from dshift.methods.log_linear_pooling import LogLinearPool
from dshift.methods.top_label_recalibration import recalibrated_proba
from dshift.methods.total_variation import total_variation_distance
from dshift.policy import TrackRecordPolicy


class PredictionSummary(NamedTuple):
    """What a model predicted for some rows.

    Attributes:
        shares: The share of the rows that is predicted as each class.
        confidence: Their mean confidence.
        error: The share of them that is predicted wrongly, or is expected to be.
        rows: How many rows they are worth.
    """

    shares: Array
    confidence: float
    error: float
    rows: float

    @classmethod
    def of(
        cls, predictions: Array, confidence: Array, errors: Array, weights: Array, classes: int
    ) -> "PredictionSummary":
        """Summarise some predictions, whose weights say how many rows each counts for."""
        total = float(weights.sum())
        shares = np.bincount(predictions, weights, classes) / total
        return cls(shares, float(weights @ confidence / total), float(weights @ errors / total), total)

    def distance_to(self, other: "PredictionSummary") -> float:
        """Return how far the predicted class prior and the mean confidence differ, beyond their sampling noise."""
        noise = np.sqrt(self.shares * (1 - self.shares) * (1 / self.rows + 1 / other.rows)).sum() / 2
        distance = total_variation_distance(self.shares, other.shares) + abs(self.confidence - other.confidence)
        return max(0.0, distance - float(noise))


@dataclass(frozen=True)
class EarlierBatch:
    """What a history kept of one batch, as stored in `content`. The other fields are those of a `Precedent`."""

    content: bytes
    date: str
    is_of_today: bool
    is_sound: bool
    is_labeled: bool
    repaired: tuple[str, ...]


@dataclass(frozen=True)
class TrackRecord:
    """What the labels of earlier batches say of a model. By default there are none.

    Attributes:
        labeled: Its predictions of the newest labelled rows, if there are any.
        recalibration: What corrects its probabilities, by the labels that it has not learned from.
        misses: How far each earlier estimate from labels missed, over its scale, oldest first.
        unaided_misses: How far each missed that had no labels to go by.
        has_labels: Whether a history has labels, of this model's predictions or another's.
        age: How many batches later than the newest labelled one this batch is.
        domains: The keys of the domains that the labelled batches had.
        precedents: The latest earlier batches, oldest first.
        monitored: The misses of the estimates for the user's own model, if there is one.
    """

    labeled: PredictionSummary | None = None
    recalibration: LogLinearPool | None = None
    misses: Array = field(default_factory=lambda: np.zeros(0))
    unaided_misses: Array = field(default_factory=lambda: np.zeros(0))
    has_labels: bool = False
    age: float = 1.0
    domains: tuple[int, ...] = ()
    precedents: tuple[EarlierBatch, ...] = ()
    monitored: "TrackRecord | None" = None


class TrackedEstimate(NamedTuple):
    """A batch's error, the recalibrated probabilities of its sample, and the scale of its interval."""

    error: ErrorEstimate
    proba: Array
    scale: float


def estimate_from_track_record(
    track: TrackRecord, prediction: Prediction, batch_rows: int, policy: TrackRecordPolicy
) -> TrackedEstimate:
    """Estimate a batch's error by recalibrated CBPE, with an interval from the past misses.

    Args:
        track: The model's track record, which must have labelled rows.
        prediction: Its predictions of a random sample of the batch.
        batch_rows: The size of the whole batch.
        policy: The prior miss, and the growth of the scale.
    """
    assert track.labeled
    codes = prediction.codes
    proba = (
        recalibrated_proba(track.recalibration, prediction.proba, codes) if track.recalibration else prediction.proba
    )
    chance_wrong = 1 - prediction_confidence(proba, codes)
    tonight = PredictionSummary.of(codes, prediction.confidence, chance_wrong, np.ones(len(codes)), proba.shape[1])

    moved = track.labeled.distance_to(tonight)
    scale = float(
        np.sqrt(1 + policy.variance_per_batch * (min(track.age, policy.max_age) - 1) + (moved / policy.usual_move) ** 2)
    )
    method = "The model's confidence, recalibrated by the newest labels"
    return TrackedEstimate(interval_from_misses(tonight.error, method, track, scale, batch_rows, policy), proba, scale)


def interval_from_misses(
    estimate: float, method: str, track: TrackRecord, scale: float, batch_rows: int, policy: TrackRecordPolicy
) -> ErrorEstimate:
    """Give an estimate the Student interval of the past misses, at this scale. `method` starts its note."""
    assert track.labeled
    sampling_noise = NORMAL_QUANTILE * np.sqrt(estimate * (1 - estimate) * (1 / batch_rows + 1 / track.labeled.rows))
    half_width = max(scale * forecast_half_width(track.misses, policy.prior_miss), float(sampling_noise))
    batches = "batch" if len(track.misses) == 1 else "batches"
    note = (
        f"{method}, with a {CONFIDENCE_LEVEL:.0%} interval from how far that missed on {len(track.misses)} earlier "
        f"{batches}."
    )
    return ErrorEstimate(estimate, max(0.0, estimate - half_width), min(1.0, estimate + half_width), "labels", note)


def widen_for_past_misses(error: ErrorEstimate, track: TrackRecord, policy: TrackRecordPolicy) -> ErrorEstimate:
    """Widen an estimate that has no labels of its own model to the interval that the misses of earlier such give."""
    if not len(track.unaided_misses):
        return error
    half_width = forecast_half_width(track.unaided_misses, policy.prior_miss)
    low = max(0.0, min(error.low, error.estimate - half_width))
    return replace(error, low=low, high=min(1.0, max(error.high, error.estimate + half_width)))
