"""Trying every way of adapting on one stand-in, and the signature by which it is compared with the target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.adapting.geometry import Geometry
from dshift.adapting.steps import WAYS, Adaptation, Seen
from dshift.arrays import Array, normalised
from dshift.stored import stored

POWERS = (1.0, 0.7, 1.4, 2.0)  # to which probabilities may be raised, to calibrate them


@stored("trial")
@dataclass(frozen=True)
class Trial:
    kind: str
    domain: str
    rows: int
    signature: Array
    errors: Array  # for each way; NaN for one that was not tried
    briers: Array  # (ways, powers), halved so that they run from 0 to 1
    doubts: Array  # (ways, powers): one less the mean confidence, which is the error that the model expects


def signature_of(sample: Seen, encoded: Array, geometry: Geometry, prior: Array) -> Array:
    """Six numbers that need no label, and tell a drifted measurement from another part of the population."""
    source, means, numbers = geometry.source, geometry.class_means, np.nan_to_num(encoded)
    alone, aligned = sample.shares(None), sample.shares("aligned")
    change, moved = alone.mean(axis=0) - prior, numbers.mean(axis=0, dtype=np.float64) - source.mean
    by_shares, otherwise = np.linalg.norm(change @ means), np.linalg.norm(moved - change @ means)
    aligned_rows = np.nan_to_num(source.alignment(encoded)(encoded) - source.mean)
    separation = np.sum(aligned.T @ aligned_rows * means) / len(aligned) / (prior @ (means**2).sum(axis=1) + 1e-9)
    return np.array(
        [
            np.abs(change).sum() / 2 / np.sqrt(max(1 - prior @ prior, 1e-3)),  # how far the predicted shares moved
            np.arcsinh(np.linalg.norm(moved) / np.sqrt(max(len(moved), 1))),  # how far the mean moved
            by_shares / (by_shares + otherwise + 1e-9),  # how much of that move the shares explain
            (_entropy(aligned) - _entropy(alone)) / np.log(len(prior)),  # how much less sure aligning makes the model
            np.log(numbers.var(axis=0, dtype=np.float64).sum() / (source.variance.sum() + 1e-9) + 0.01),  # the spread
            np.log(max(separation, 0.02)),  # whether, once aligned, the classes lie as far apart as in the source
        ]
    )


def _entropy(shares: Array) -> float:
    return -float((shares * np.log(shares + 1e-12)).sum(axis=1).mean())


def sharpened(shares: Array, power: float) -> Array:
    return shares if power == 1 else normalised(shares**power)


def try_ways(
    ways: Sequence[int], sample: Seen, labels: Array, weights: Array, prior: Array
) -> tuple[Array, Array, Array]:
    """A `Trial`'s errors, Brier scores and doubts. The labels are used only to score."""
    errors, (briers, doubts) = np.full(len(WAYS), np.nan), np.full((2, len(WAYS), len(POWERS)), np.nan)
    weights, rows = weights / weights.sum(), np.arange(len(labels))
    for way in ways:
        shares = np.ascontiguousarray(Adaptation.fit(way, sample, prior)(sample).T, np.float32) + np.float32(1e-9)
        errors[way] = weights @ (shares.argmax(axis=0) != labels)
        raised = np.exp(np.array(POWERS, np.float32)[:, None, None] * np.log(shares))  # (powers, classes, rows)
        raised /= raised.sum(axis=1, keepdims=True)
        briers[way] = (((raised**2).sum(axis=1) + 1) / 2 - raised[:, labels, rows]) @ weights
        doubts[way] = 1 - raised.max(axis=1) @ weights
    return errors, briers, doubts
