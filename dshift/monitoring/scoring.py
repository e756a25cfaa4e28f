"""Predictions beside the labels that came later."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.deciding.figures import ranking_figures
from dshift.selection.target_error import exact_interval

BINS = 10


def figures_of(
    classes: Sequence[Any], guesses: Array, truth: Array, confidence: Array, probabilities: dict[int, Array]
) -> dict[str, Any]:
    """`guesses` and `truth` are places in `classes`, and so are the keys of any `probabilities`."""
    right = guesses == truth
    true = np.bincount(truth, minlength=len(classes))
    error = 1 - float(right.mean())
    low, high = exact_interval(error, len(truth))
    return {
        "accuracy": float(right.mean()),
        "error": {"value": error, "low": low, "high": high},
        "baseline": float(true.max() / len(truth)),
        "classes": [
            {"label": label} | _of_class(guesses == code, truth == code, probabilities.get(code))
            for code, label in enumerate(classes)
        ],
        "calibration": _calibration(confidence, right),
    }


def _of_class(called: Array, positive: Array, scores: Array | None) -> dict[str, Any]:
    """Each figure, and under `ranges` its 90% interval."""
    hits, rows = int(np.sum(called & positive)), int(positive.sum())
    figures: dict[str, float | None] = dict.fromkeys(("recall", "precision", "f1", "auc", "average_precision"))
    ranges: dict[str, Any] = {}
    for name, among in (("recall", rows), ("precision", int(called.sum())), ("f1", int(np.sum(called | positive)))):
        if among:
            values = np.array([hits / among, *exact_interval(hits / among, among)])
            figures[name], *ranges[name] = (2 * values / (1 + values) if name == "f1" else values).tolist()
    auc, average_precision = (None, None) if scores is None else ranking_figures(scores, positive)
    if auc is not None and average_precision is not None:
        figures |= {"auc": auc, "average_precision": average_precision}
        # Each is at least as sure as a share of the smaller side's rows would be.
        ranges["auc"] = list(exact_interval(auc, min(rows, len(positive) - rows)))
        ranges["average_precision"] = list(exact_interval(average_precision, rows))
    return {"rows": rows, **figures, "ranges": ranges}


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
