"""The sample of its target that a model keeps, on which the thresholds of `--decide` and `--accept` are set.

The sample is fixed when the model is selected or realigned. So a user can ask for another rule or accuracy at any
time, and yet a row's answer never depends on the batch that it comes in.

Learn-then-Test needs labels that are independent of the predictions that it certifies. So under a rule that is tuned,
such as the best F1, the reserved labels are split: one half tunes the decision, and the other certifies it.
"""

from dataclasses import dataclass, field, replace

import numpy as np

from dshift.adaptation.error_estimate import ErrorEstimate
from dshift.arrays import Array
from dshift.decisions.rules import AcceptancePolicy, Decision, DecisionRule, fit_decision_rule
from dshift.methods.cbpe import prediction_confidence
from dshift.methods.confidence_intervals import CONFIDENCE_LEVEL
from dshift.methods.effective_sample_size import inverse_design_effect
from dshift.methods.learn_then_test import labels_needed, learn_then_test_threshold
from dshift.methods.selective_classification import REJECT_ALL, estimated_threshold
from dshift.methods.temperature_scaling import apply_temperature
from dshift.policy import DecisionPolicy
from dshift.stored import stored

EXPECTED_ERROR_FLOOR = 0.01  # is added to a model's expected error, so that a very confident one's inflation is finite


def reserved_label_count(label_count: int, policy: DecisionPolicy) -> int:
    """Return how many of the target's labels to keep out of fitting, so that they can certify thresholds."""
    if label_count < policy.min_labels_to_reserve:
        return 0
    return min(label_count // 2, policy.max_reserved_labels)


def tuning_half(label_count: int, groups: Array | None) -> Array:
    """Flag the half of the reserved labels that may tune a decision rule. A group is never split between the halves.

    The rows must be in a random order. Their groups, from the largest down, are dealt to the two halves in turn.
    """
    if groups is None:
        groups = np.arange(label_count)
    _, firsts, group_index, sizes = np.unique(groups, return_index=True, return_inverse=True, return_counts=True)
    order = np.lexsort((firsts, -sizes))
    ranks = np.argsort(order)
    return ranks[group_index] % 2 == 1


def error_inflation(error: ErrorEstimate, proba: Array, policy: DecisionPolicy) -> float:
    """Return how many times as often the model may be wrong as its own confidence expects, which is at least once.

    Args:
        error: The estimate of the model's error on the target.
        proba: Its probabilities on the target, of shape (rows, classes).
        policy: How far to go from the error's estimate to the top of its interval.
    """
    cautious_error = error.estimate + policy.caution * (error.high - error.estimate)
    expected_error = 1 - proba.max(axis=1).mean()
    return max(1.0, cautious_error / (expected_error + EXPECTED_ERROR_FLOOR))


@stored("decision-basis", prior_spread="share_spread")
@dataclass(frozen=True)
class ThresholdSample:
    """A model's probabilities on a sample of its target, and on any labelled rows that were kept out of fitting.

    Attributes:
        proba: The probabilities of a sample of the target, of shape (rows, classes). With no target, they are of
            held-out source rows.
        inflation: How many times as often the model may be wrong as it expects to be.
        prior_spread: How far the mean probabilities tend to miss a domain's class prior.
        rule: The decision rule that the run was selected with.
        labeled_proba: The probabilities of the target's labelled rows that played no part in fitting.
        labels: The true class of each of those.
        supported: Whether each row of `proba` lies near the source. A row that does not is never accepted.
        labeled_supported: The same for each labelled row.
        temperature: With no target, `proba` is left underconfident to allow for a shift. `inflation` allows for one
            too, so it applies to the probabilities at this temperature, which undoes the first allowance.
        label_groups: The group of each labelled row, where some rows belong together.
        is_tuning_label: Whether each labelled row tunes the decision rule, and so cannot certify it. An older model
            has no such split. All its labels tune the rule, so that it keeps its predictions.
    """

    proba: Array
    inflation: float
    prior_spread: float = DecisionPolicy.unchecked_prior_spread
    rule: DecisionRule = field(default_factory=DecisionRule)
    labeled_proba: Array | None = None
    labels: Array | None = None
    supported: Array | None = None
    labeled_supported: Array | None = None
    temperature: float = 1.0
    label_groups: Array | None = None
    is_tuning_label: Array | None = None

    def decision(self, rule: DecisionRule | None = None) -> Decision:
        """Fit a decision rule to this sample. By default it is the run's own rule."""
        rule = rule or self.rule
        if self.labeled_proba is None or self.labels is None:
            return fit_decision_rule(rule, self.proba, labeled_proba=self.proba[:0], labels=np.arange(0))
        tuning = slice(None) if self.is_tuning_label is None else self.is_tuning_label
        return fit_decision_rule(rule, self.proba, self.labeled_proba[tuning], self.labels[tuning])

    def acceptance_policy(self, decision: Decision, accuracy: float, per_class: bool = False) -> AcceptancePolicy:
        """Set the confidence thresholds of selective classification.

        With reserved labels they are certified by Learn-then-Test, and else they are estimated from the confidences.
        Where the same labels have tuned the decision, as in an older model, the result is only an estimate too.

        Args:
            decision: What makes the predictions.
            accuracy: How often the accepted rows should be right.
            per_class: Whether that must hold among the predictions of each class, which then gets its own threshold.
        """
        classes = np.arange(self.proba.shape[1])
        class_sets = list(classes[:, None]) if per_class else [classes]
        thresholds = [self._threshold(decision, accuracy, class_set) for class_set in class_sets]
        class_thresholds = thresholds if per_class else None
        policy = AcceptancePolicy(accuracy, min(thresholds), share=0.0, basis="", note="", class_cuts=class_thresholds)

        predictions = decision(self.proba)
        is_accepted = policy.accepts(predictions, prediction_confidence(self.proba, predictions)) & self._is_supported
        coverage = float(np.mean(is_accepted))
        if self.labels is None:
            reserved_labels = labels_needed(accuracy, coverage / len(thresholds))
            if decision.is_tuned:
                reserved_labels *= 2  # half of them tune the decision
            # Only half of the labels are reserved, and none of a few.
            needed = max(DecisionPolicy.min_labels_to_reserve, 2 * reserved_labels)
            note = f"This is an estimate. About {needed:,} random target labels would make it a guarantee."
            return replace(policy, share=coverage, basis="estimate", note=note)
        if decision.is_tuned and self.is_tuning_label is None:
            note = (
                "This is an estimate, since the labels that tested it also tuned this model's decision rule. A model "
                "that is selected anew keeps the two apart, and gives a guarantee."
            )
            return replace(policy, share=coverage, basis="estimate", note=note)
        label_count = np.count_nonzero(self._is_certifying(decision))
        scope = " for each class" if per_class else ""
        note = (
            f"This is a guarantee at {CONFIDENCE_LEVEL:.0%} confidence{scope}, from {label_count:,} "
            "labels that played no part in fitting, for rows that are drawn as those were."
        )
        return replace(policy, share=coverage, basis="guarantee", note=note)

    @property
    def _is_supported(self) -> Array:
        """Whether each row of the sample lies near the source. Where that was not recorded, all do."""
        return np.ones(len(self.proba), bool) if self.supported is None else self.supported

    def _is_certifying(self, decision: Decision) -> Array:
        """Flag the labelled rows on which a decision is tested: all but any that were set apart to tune it."""
        assert self.labels is not None
        if decision.is_tuned and self.is_tuning_label is not None:
            return ~self.is_tuning_label
        return np.ones(len(self.labels), bool)

    def _threshold(self, decision: Decision, accuracy: float, classes: Array) -> float:
        """Return the confidence threshold for the rows that are predicted as one of these classes."""
        predictions = decision(self.proba)
        in_classes = np.isin(predictions, classes)
        if not in_classes.any():
            return REJECT_ALL

        def supported_confidence(proba: Array) -> Array:
            """Return those rows' confidences. An unsupported row's is zero, since it is never accepted."""
            return (prediction_confidence(proba, predictions) * self._is_supported)[in_classes]

        confidence = supported_confidence(self.proba)
        if self.labeled_proba is None or self.labels is None:
            calibrated = supported_confidence(apply_temperature(self.proba, self.temperature))
            return estimated_threshold(confidence, accuracy, self.inflation, calibrated)

        labeled_predictions = decision(self.labeled_proba)
        is_tested = np.isin(labeled_predictions, classes) & self._is_certifying(decision)
        if self.labeled_supported is not None:
            is_tested = is_tested & self.labeled_supported
        labeled_confidence = prediction_confidence(self.labeled_proba, labeled_predictions)[is_tested]
        is_right = (labeled_predictions == self.labels)[is_tested]
        groups = None if self.label_groups is None else self.label_groups[is_tested]
        effective_fraction = inverse_design_effect(is_right, groups)
        return learn_then_test_threshold(confidence, labeled_confidence, is_right, accuracy, effective_fraction)
