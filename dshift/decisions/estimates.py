"""The records of what is estimated about each class of a batch: its share of the rows, and the metrics to expect."""

from collections.abc import Sequence

import numpy as np

from dshift.arrays import Array
from dshift.methods.cbpe import cbpe_class_metrics
from dshift.methods.confidence_intervals import Estimate
from dshift.methods.quantification import probabilistic_classify_and_count
from dshift.policy import DecisionPolicy
from dshift.results.batches import PredictedShare
from dshift.results.common import ClassPrior, ExpectedMetrics, Label


def class_prior_records(names: Sequence[Label], prior: Sequence[Estimate]) -> list[ClassPrior]:
    """Return each class's estimated share as a record that has the class's name."""
    return [
        ClassPrior(name=name, estimate=share.value, low=share.low, high=share.high)
        for name, share in zip(names, prior, strict=True)
    ]


def estimated_class_priors(
    names: Sequence[Label], proba: Array, spread: float, source_prior: Array, policy: DecisionPolicy
) -> list[ClassPrior]:
    """Estimate each class's share of some unlabelled rows, by probabilistic classify and count.

    Args:
        names: The name of each class.
        proba: The rows' probabilities, of shape (rows, classes).
        spread: How far the estimate tends to miss on a new domain, in units of √(s(1 − s)) for a share s.
        source_prior: The class prior of the source, of shape (classes,).
        policy: How much a share's distance from the source's widens its interval.
    """
    prior = probabilistic_classify_and_count(proba, spread, source_prior, policy.label_shift_spread)
    return class_prior_records(names, prior)


def predicted_shares(names: Sequence[Label], predictions: Array) -> list[PredictedShare]:
    """Return how often each of these classes is predicted. A later code is of some other class."""
    shares = np.bincount(predictions, minlength=len(names))[: len(names)] / len(predictions)
    return [PredictedShare(label=name, share=share) for name, share in zip(names, shares.tolist(), strict=True)]


def expected_class_metrics(
    names: Sequence[Label], proba: Array, predictions: Array, scores: Array | None = None
) -> list[ExpectedMetrics]:
    """Estimate each class's metrics on some unlabelled rows by CBPE, which takes their probabilities to be right.

    Args:
        names: The name of each class.
        proba: The rows' probabilities, of shape (rows, classes).
        predictions: The predicted class of each row, of shape (rows,).
        scores: The probabilities of the model that predicted, by which it ranks the rows, if those are not `proba`.
    """
    scores = proba if scores is None else scores
    records = []
    for code, name in enumerate(names):
        metrics = cbpe_class_metrics(proba[:, code], predictions == code, scores[:, code])
        record = ExpectedMetrics(
            name=name,
            precision=metrics.precision,
            recall=metrics.recall,
            f1=metrics.f1,
            auc=metrics.auc,
            average_precision=metrics.average_precision,
        )
        records.append(record)
    return records
