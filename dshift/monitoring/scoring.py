"""Predictions beside the labels that came later."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.selection.quality import auc
from dshift.selection.target_error import exact_interval

BINS = 10


def figures_of(
    classes: Sequence[Any], guesses: Array, truth: Array, confidence: Array, probabilities: dict[int, Array]
) -> dict[str, Any]:
    """`guesses` and `truth` are places in `classes`, and so are the keys of any `probabilities`."""
    right = guesses == truth
    true, guessed, hits = (np.bincount(codes, minlength=len(classes)) for codes in (truth, guesses, truth[right]))
    error = 1 - float(right.mean())
    low, high = exact_interval(error, len(truth))
    return {
        "accuracy": float(right.mean()),
        "error": {"value": error, "low": low, "high": high},
        "baseline": float(true.max() / len(truth)),
        "classes": [
            {
                "label": label,
                "rows": int(true[code]),
                "recall": float(hits[code] / true[code]) if true[code] else None,
                "precision": float(hits[code] / guessed[code]) if guessed[code] else None,
                "auc": auc(probabilities[code], truth == code, np.ones(len(truth))) if code in probabilities else None,
            }
            for code, label in enumerate(classes)
        ],
        "calibration": _calibration(confidence, right),
    }


def _calibration(confidence: Array, right: Array) -> dict[str, Any]:
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    rows, said, done = (np.bincount(bins, weights, BINS) for weights in (None, confidence, right))
    return {
        "confidence": float(confidence.mean()),
        "gap": float(np.abs(said - done).sum() / len(right)),
        "bins": [
            {"rows": int(count), "confidence": float(sure / count), "accuracy": float(hits / count)}
            for count, sure, hits in zip(rows, said, done, strict=True)
            if count
        ],
    }
