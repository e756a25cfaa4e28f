"""The rules that turn probabilities into decisions: which class to predict, and which predictions to accept.

A `DecisionRule` is what the user asks for with `--decide`, such as a recall of 80% for one class. Fitting it to a
sample of the target gives a `Decision`, which has the threshold or the costs that meet it. An `AcceptancePolicy` is
the same for `--accept`: the confidence from which a prediction needs no review.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.errors import InputError
from dshift.methods.cost_sensitive import balanced_costs, min_expected_cost_classes
from dshift.methods.threshold_tuning import (
    UNLABELED_PSEUDO_COUNT,
    PrecisionRecallCurve,
    pool_soft_labels,
    thresholded_classes,
)
from dshift.stored import stored

RULE_FORMS = "accuracy, balanced, f1:CLASS, recall:CLASS=0.8, precision:CLASS=0.9 or costs:FILE"


@stored("decision-rule")
@dataclass(frozen=True)
class DecisionRule:
    """What the predictions should be good at, as `--decide` says it.

    Attributes:
        kind: "accuracy", "balanced", "f1", "recall", "precision" or "costs".
        subject: The name of the class that the rule is about, or the file of costs.
        goal: The recall or the precision to reach.
        code: The code of the class that `subject` names. It is filled in once the classes are known.
        costs: The cost matrix, of shape (true classes, predicted classes). It is filled in then too.
    """

    kind: str = "accuracy"
    subject: str = ""
    goal: float = 0.0
    code: int = 0
    costs: Array | None = None

    @property
    def names_a_class(self) -> bool:
        """This is true if the rule is about one class, and so sets a threshold on that class's probability."""
        return self.kind in ("f1", "recall", "precision")

    @classmethod
    def parse(cls, text: str) -> "DecisionRule":
        """Read a rule such as "recall:fraud=0.8", and raise an InputError if it has none of the `RULE_FORMS`."""
        kind, _, subject = str(text).partition(":")
        if text in ("accuracy", "balanced") or (kind in ("f1", "costs") and subject):
            return cls(kind, subject)
        class_name, _, goal = subject.rpartition("=")
        is_valid_goal = goal.replace(".", "", 1).isdecimal() and 0 < float(goal) <= 1
        if kind in ("recall", "precision") and class_name and is_valid_goal:
            return cls(kind, class_name, float(goal))
        shown = re.sub("://.*", "://…", str(text), flags=re.S)  # the rest of a URL may hold credentials
        raise InputError(f"--decide {shown!r} is not a RULE. Write {RULE_FORMS}, with a goal above 0 and at most 1.")


@dataclass(frozen=True)
class Decision:
    """A fitted decision rule: a function from probabilities to predicted classes, by default the likeliest.

    Attributes:
        costs: A cost matrix. With it, the prediction is the class of least expected cost.
        code: The class that has a threshold, if one does.
        threshold: That class is predicted from this probability up, and else the likeliest of the others.
        notices: Warnings for the user, if the rule's goal cannot be reached.
        is_tuned: Whether the threshold or the costs were fitted to the target, and so to any labels that were given.
    """

    costs: Array | None = None
    code: int = 0
    threshold: float | None = None
    notices: Sequence[str] = ()
    is_tuned: bool = False

    def __call__(self, proba: Array) -> Array:
        """Return the predicted class of each row, from probabilities of shape (rows, classes)."""
        if self.costs is not None:
            return min_expected_cost_classes(proba, self.costs)
        if self.threshold is not None:
            return thresholded_classes(proba, self.code, self.threshold)
        return proba.argmax(axis=1)


def fit_decision_rule(
    rule: DecisionRule,
    proba: Array,
    labeled_proba: Array,
    labels: Array,
    *,
    unlabeled_pseudo_count: float = UNLABELED_PSEUDO_COUNT,
) -> Decision:
    """Fit a decision rule to the target, by tuning its threshold or working out its costs.

    Args:
        rule: What the predictions should be good at.
        proba: The probabilities of a sample of the target, of shape (rows, classes). Each row counts towards every
            class by its probability.
        labeled_proba: The probabilities of the target's labelled rows, of shape (labels, classes). There may be none.
        labels: The true class of each of those.
        unlabeled_pseudo_count: The number of labels that all the rows of `proba` together count for.
    """
    if rule.kind in ("accuracy", "costs"):
        return Decision(rule.costs)
    soft_labels = pool_soft_labels(proba, labels, unlabeled_pseudo_count)
    if rule.kind == "balanced":
        return Decision(balanced_costs(soft_labels.class_weights.sum(axis=0)), is_tuned=True)

    scores = np.r_[proba[:, rule.code], labeled_proba[:, rule.code]]
    curve = PrecisionRecallCurve(scores, soft_labels.class_weights[:, rule.code], soft_labels.weights)
    notices = []
    if rule.kind == "f1":
        point = curve.best_f1()
    elif rule.kind == "recall":
        point = curve.at_recall(rule.goal)
    else:
        point = curve.at_precision(rule.goal)
        if point.precision < rule.goal:
            notices.append(
                f"A precision of {rule.goal:.0%} for {rule.subject!r} cannot be reached. The cut is set for the best "
                f"that can: {point.precision:.0%}, at a recall of {point.recall:.1%}."
            )
    return Decision(code=rule.code, threshold=point.threshold, notices=notices, is_tuned=True)


@dataclass(frozen=True)
class AcceptancePolicy:
    """The confidence thresholds of selective classification, which `--accept` asks for.

    The names of the fields are the keys of a result's `promise`.

    Attributes:
        accuracy: How often the accepted rows should be right.
        cut: The threshold on the confidence. If each class has its own, this is the lowest.
        share: The coverage: the share of the target's sample that is accepted.
        basis: "guarantee" if labels certified the thresholds, and else "estimate".
        note: The same, in words for the user.
        class_cuts: A threshold for each predicted class, if the accuracy must hold for each.
    """

    accuracy: float
    cut: float
    share: float
    basis: str
    note: str
    class_cuts: list[float] | None = None

    def accepts(self, predictions: Array, confidence: Array) -> Array:
        """Return whether each row's confidence reaches the threshold of its predicted class."""
        thresholds = self.cut if self.class_cuts is None else np.array(self.class_cuts)[predictions]
        return confidence.astype(np.float32) >= thresholds  # the thresholds were set in single precision
