"""What a result says of a model's decisions: its threshold, the metrics to expect, and the cost of each accuracy."""

from dataclasses import asdict

import numpy as np

from dshift.adaptation.error_estimate import ErrorEstimate
from dshift.arrays import Array
from dshift.data.features.labels import Classes
from dshift.decisions.estimates import estimated_class_priors, expected_class_metrics
from dshift.decisions.threshold_sample import ThresholdSample
from dshift.methods.temperature_scaling import match_expected_error
from dshift.policy import DecisionPolicy
from dshift.results.common import Promise
from dshift.results.selection import Decisions

SHOWN_ACCURACIES = (0.7, 0.8, 0.85, 0.9, 0.95, 0.98, 0.99)  # of the accepted rows, in selective classification


def summarise_decisions(
    sample: ThresholdSample, classes: Classes, prior: Array, error: ErrorEstimate, policy: DecisionPolicy
) -> Decisions:
    """Estimate each class's metrics by CBPE, from probabilities that are recalibrated to agree with `error`."""
    decision = sample.decision()
    proba = sample.proba.astype(np.float64)
    calibrated = match_expected_error(proba, error.estimate)
    return Decisions(
        rule=sample.rule.kind,
        class_=None if decision.threshold is None else classes.values[decision.code],
        cut=decision.threshold,
        notices=list(decision.notices),
        expected=expected_class_metrics(classes.values, calibrated, decision(proba)),
        shares=estimated_class_priors(classes.values, calibrated, sample.prior_spread, prior, policy),
        promises=[Promise(**asdict(sample.acceptance_policy(decision, accuracy))) for accuracy in SHOWN_ACCURACIES],
    )
