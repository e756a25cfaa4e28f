"""Trying every strategy on one pseudo-target, and the signature by which that is compared with the real target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.adapting.geometry import Geometry
from dshift.adapting.strategies import STRATEGIES, Adaptation, TargetRows
from dshift.arrays import Array, normalised
from dshift.stored import stored

TEMPERATURES = (1.0, 1 / 0.7, 1 / 1.4, 0.5)  # by which adapted probabilities may be calibrated


@stored("trial")
@dataclass(frozen=True)
class Trial:
    kind: str
    domain: str
    rows: int
    signature: Array
    errors: Array  # for each strategy; NaN for one that was not tried
    briers: Array  # (strategies, temperatures)
    doubts: Array  # likewise: one less the mean confidence, which is the error that the model expects


def signature_of(sample: TargetRows, encoded: Array, geometry: Geometry, prior: Array) -> Array:
    """Six numbers that need no label, and tell a drifted measurement from another part of the population."""
    source, means, numbers = geometry.source, geometry.class_means, np.nan_to_num(encoded)
    alone, aligned = sample.alone, sample.aligned
    change, moved = alone.mean(axis=0) - prior, numbers.mean(axis=0, dtype=np.float64) - source.mean
    by_shares, otherwise = np.linalg.norm(change @ means), np.linalg.norm(moved - change @ means)
    aligned_rows = np.nan_to_num(source.alignment(encoded)(encoded) - source.mean)
    separation = np.sum(aligned.T @ aligned_rows * means) / len(aligned) / (prior @ (means**2).sum(axis=1) + 1e-9)
    unit = np.sqrt(source.variance.sum()) or 1.0
    return np.array(
        [
            np.abs(change).sum() / 2 / np.sqrt(max(1 - prior @ prior, 1e-3)),  # how far the predicted shares moved
            np.arcsinh(np.linalg.norm(moved) / unit),  # how far the mean moved
            by_shares / (by_shares + otherwise + 1e-9),  # how much of that move the shares explain
            (_entropy(aligned) - _entropy(alone)) / np.log(len(prior)),  # how much less sure aligning makes the model
            np.log(numbers.var(axis=0, dtype=np.float64).sum() / unit**2 + 0.01),  # the spread
            np.log(max(separation, 0.02)),  # whether, once aligned, the classes lie as far apart as in the source
        ]
    )


def _entropy(proba: Array) -> float:
    return -float((proba * np.log(proba + 1e-12)).sum(axis=1).mean())


def tempered(proba: Array, temperature: float) -> Array:
    return proba if temperature == 1 else normalised(proba ** (1 / temperature))


def try_strategies(
    numbers: Sequence[int], sample: TargetRows, labels: Array, weights: Array, prior: Array
) -> tuple[Array, Array, Array]:
    """A `Trial`'s errors, Brier scores and doubts. The labels are used only to score."""
    errors = np.full(len(STRATEGIES), np.nan)
    briers, doubts = np.full((2, len(STRATEGIES), len(TEMPERATURES)), np.nan)
    weights, rows = weights / weights.sum(), np.arange(len(labels))
    for number in numbers:
        proba = np.ascontiguousarray(Adaptation.fit(number, sample, prior)(sample).T, np.float32) + np.float32(1e-9)
        errors[number] = weights @ (proba.argmax(axis=0) != labels)
        raised = np.exp(np.log(proba) / np.array(TEMPERATURES, np.float32)[:, None, None])  # (…, classes, rows)
        raised /= raised.sum(axis=1, keepdims=True)
        briers[number] = (((raised**2).sum(axis=1) + 1) / 2 - raised[:, labels, rows]) @ weights
        doubts[number] = 1 - raised.max(axis=1) @ weights
    return errors, briers, doubts
