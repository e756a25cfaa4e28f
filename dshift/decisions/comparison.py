"""Which of two models decides better on the same labelled rows, by the metric that a decision rule cares for."""

from functools import partial
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.decisions.rules import DecisionRule
from dshift.methods.bayesian_bootstrap import paired_bootstrap_interval
from dshift.methods.cost_sensitive import mean_cost
from dshift.methods.metrics import balanced_accuracy, class_counts, weighted_accuracy
from dshift.results.labels import PairedComparison

# What `rule_metric` measures, for each kind of rule.
METRIC_NAMES = {
    "accuracy": "accuracy",
    "balanced": "balanced accuracy",
    "f1": "F1",
    "costs": "mean cost, negated",
    "recall": "precision, marked down for too little recall",
    "precision": "recall, marked down for too little precision",
}
SHORTFALL_PENALTY = 2  # for each point by which a goal is missed, so that a model cannot win by missing it
OTHER_MISTAKE = -1  # stands for every wrong prediction that a rule does not tell apart


class PairedOutcomes(NamedTuple):
    """The distinct ways in which labelled rows came out under two models. Each array has an entry for each way.

    Attributes:
        labels: The true class.
        first: The first model's prediction.
        second: The second model's prediction.
        counts: The number of rows that came out so.
        weights: How many rows of the batch each of those stands for.
    """

    labels: Array
    first: Array
    second: Array
    counts: Array
    weights: Array

    @classmethod
    def merged(
        cls, labels: Array, first: Array, second: Array, counts: Array, weights: Array | float = 1.0
    ) -> "PairedOutcomes":
        """Merge the entries that have the same label, predictions and weight, and add up their counts."""
        columns = [labels, first, second, np.broadcast_to(weights, len(labels))]
        distinct, outcome_of_entry = np.unique(columns, axis=1, return_inverse=True)
        return cls(
            labels=distinct[0].astype(int),
            first=distinct[1].astype(int),
            second=distinct[2].astype(int),
            counts=np.bincount(outcome_of_entry.ravel(), counts),
            weights=distinct[3].astype(float),
        )

    @property
    def total_weights(self) -> Array:
        """This is how many rows of the batch each outcome stands for in all."""
        return self.counts * self.weights

    def take(self, selection: Array) -> "PairedOutcomes":
        """Return the outcomes that a mask or some indices select."""
        return PairedOutcomes(*(column[selection] for column in self))


def rule_metric(rule: DecisionRule, labels: Array, predictions: Array, weights: Array) -> Array:
    """Measure some predictions by the metric that a decision rule cares for. Higher is better.

    Args:
        rule: The rule. `METRIC_NAMES` says what is measured for each kind.
        labels: The true class of each row, of shape (rows,).
        predictions: The predicted class of each row.
        weights: Several weightings of the rows, of shape (draws, rows).

    Returns:
        The metric under each weighting, of shape (draws,).
    """
    if rule.costs is not None:
        return -mean_cost(labels, predictions, weights, rule.costs)
    if rule.kind == "accuracy":
        return weighted_accuracy(labels, predictions, weights)
    if rule.kind == "balanced":
        return balanced_accuracy(labels, predictions, weights)
    counts = class_counts(labels, predictions, weights, rule.code)
    if rule.kind == "f1":
        return counts.f1
    if rule.kind == "recall":
        return counts.precision - SHORTFALL_PENALTY * np.maximum(rule.goal - counts.recall, 0)
    return counts.recall - SHORTFALL_PENALTY * np.maximum(rule.goal - counts.precision, 0)


def single_metric(rule: DecisionRule, labels: Array, predictions: Array, weights: Array) -> float:
    """Return the rule's metric under one weighting, of shape (rows,)."""
    return float(rule_metric(rule, labels, predictions, weights[None])[0])


def describe_performance(rule: DecisionRule, labels: Array, predictions: Array, weights: Array) -> str:
    """Say how some weighted predictions do by the rule's metric, in a phrase such as "gets 91.0% right"."""
    if rule.names_a_class:
        counts = class_counts(labels, predictions, weights, rule.code)
        return (
            f"finds {counts.recall:.0%} of {rule.subject!r}, and is right about {counts.precision:.0%} of the rows "
            "that it calls so"
        )
    metric = single_metric(rule, labels, predictions, weights)
    if rule.kind == "costs":
        return f"costs {-metric:.3g} a row"
    if rule.kind == "balanced":
        return f"gets {metric:.1%} of each class on average right"
    return f"gets {metric:.1%} right"


def compare_outcomes(rule: DecisionRule, outcomes: PairedOutcomes, effective_fraction: float = 1.0) -> PairedComparison:
    """Compare two models by a rule's metric, with an interval for the difference from the paired Bayesian bootstrap.

    Args:
        rule: The rule by whose metric both are measured.
        outcomes: How the labelled rows came out. The result calls the first model `run`, and the second `other`.
        effective_fraction: The effective sample size, as a fraction of the number of rows.
    """
    outcomes = _merge_equivalent_mistakes(rule, outcomes)
    first_metric = single_metric(rule, outcomes.labels, outcomes.first, outcomes.total_weights)
    second_metric = single_metric(rule, outcomes.labels, outcomes.second, outcomes.total_weights)
    low, high = paired_bootstrap_interval(
        partial(rule_metric, rule),
        outcomes.labels,
        outcomes.first,
        outcomes.second,
        counts=outcomes.counts,
        weights=outcomes.weights,
        prior_per_class=rule.kind != "accuracy",
        effective_fraction=effective_fraction,
    )
    better = None
    if low > 0:
        better = "run"
    elif high < 0:
        better = "other"
    return PairedComparison(
        rows=int(outcomes.counts.sum()),
        run=first_metric,
        other=second_metric,
        difference=first_metric - second_metric,
        low=low,
        high=high,
        better=better,
    )


def _merge_equivalent_mistakes(rule: DecisionRule, outcomes: PairedOutcomes) -> PairedOutcomes:
    """Return the outcomes with all the mistakes that the rule does not tell apart counted as one kind."""

    def simplified(predictions: Array) -> Array:
        """Return one model's predictions, with `OTHER_MISTAKE` for each such mistake."""
        if rule.costs is not None:
            return predictions
        matters = (predictions == outcomes.labels) | (predictions == rule.code)
        return np.where(matters, predictions, OTHER_MISTAKE)

    first = simplified(outcomes.first)
    second = simplified(outcomes.second)
    return PairedOutcomes.merged(outcomes.labels, first, second, outcomes.counts, outcomes.weights)
