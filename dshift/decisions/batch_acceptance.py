"""The thresholds of `--accept` for one batch, where its check knows better than the model's own sample."""

from dataclasses import replace

import numpy as np

from dshift.adaptation.classifier import Prediction
from dshift.arrays import Array
from dshift.decisions.rules import AcceptancePolicy
from dshift.decisions.threshold_sample import EXPECTED_ERROR_FLOOR
from dshift.methods.selective_classification import REJECT_ALL, estimated_threshold

NONE_ACCEPTED_NOTE = "The batch is broken, so no row is accepted."
FROM_LABELS_NOTE = "This is an estimate for this batch, from the newest labels."
OUT_OF_RANGE_NOTE = "This is an estimate for this batch, which lies outside the source's range in an important column."
NOTES = (NONE_ACCEPTED_NOTE, FROM_LABELS_NOTE, OUT_OF_RANGE_NOTE)  # of the policies that are not the model's own


def accepting_none(policy: AcceptancePolicy) -> AcceptancePolicy:
    """Return the policy for a broken batch, of whose rows nothing can be promised."""
    return _with_thresholds(policy, np.full(len(policy.class_cuts or [0]), REJECT_ALL), NONE_ACCEPTED_NOTE)


def from_labels(policy: AcceptancePolicy, prediction: Prediction, chance_right: Array, high: float) -> AcceptancePolicy:
    """Set a batch's confidence thresholds for selective classification, assuming the upper bound of its error.

    Args:
        policy: The model's own, which says what accuracy is wanted and whether of each class.
        prediction: The predictions of the sample.
        chance_right: The recalibrated probability that each is right.
        high: The top of the interval of the batch's error.
    """
    inflation = max(1.0, (high + EXPECTED_ERROR_FLOOR) / (1 - chance_right.mean() + EXPECTED_ERROR_FLOOR))
    confidence = (prediction.confidence * prediction.supported).astype(np.float32)
    chance_right = chance_right * prediction.supported
    classes = np.arange(prediction.proba.shape[1])
    thresholds = []
    for class_set in classes[:, None] if policy.class_cuts else [classes]:
        rows = np.isin(prediction.codes, class_set)
        thresholds.append(estimated_threshold(confidence[rows], policy.accuracy, inflation, chance_right[rows]))
    return _with_thresholds(policy, np.array(thresholds), FROM_LABELS_NOTE)


def out_of_range(
    policy: AcceptancePolicy, prediction: Prediction, chance_right: Array, high: float
) -> AcceptancePolicy:
    """Return the model's own policy, with each threshold raised to what `from_labels` would set."""
    cautious = from_labels(policy, prediction, chance_right, high)
    thresholds = np.maximum(policy.class_cuts or [policy.cut], cautious.class_cuts or [cautious.cut])
    return _with_thresholds(policy, thresholds, OUT_OF_RANGE_NOTE)


def _with_thresholds(policy: AcceptancePolicy, thresholds: Array, note: str) -> AcceptancePolicy:
    """Return the policy with other thresholds: one for each class if it has those, and else one."""
    class_cuts = thresholds.tolist() if policy.class_cuts else None
    return replace(policy, cut=float(thresholds.min()), class_cuts=class_cuts, basis="estimate", note=note)
