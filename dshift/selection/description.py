"""What the report shows of the data, as plain values."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.maps.recipe import Sample, usable_spread
from dshift.selection.split import originals_of

SHOWN_ROWS = 300
LEAK_ACCURACY = 0.98
EXAMINED_ROWS = 4000


def scatter(source: Array, target: Array, labels: Array) -> dict[str, Any]:
    """Both domains on the two axes along which they vary most together."""
    both = np.vstack([source, target]).astype(np.float64)
    both -= both.mean(axis=0)
    flat = both @ np.linalg.svd(both, full_matrices=False)[2][:2].T if both.shape[1] > 2 else both
    flat = (flat / (np.abs(flat).max() or 1)).round(2)  # enough to draw, and too little to give a row away
    return {"source": flat[: len(source)].tolist(), "labels": labels.tolist(), "target": flat[len(source) :].tolist()}


def before(sample: Sample) -> dict[str, Any]:
    source, target = (
        (rows[:SHOWN_ROWS] - sample.mean) / usable_spread(sample.deviation) for rows in (sample.source, sample.target)
    )
    return scatter(source, target, sample.labels[:SHOWN_ROWS])


def of_columns(sample: Sample, layout: Mapping[str, Array]) -> dict[str, Any]:
    return {"before": before(sample), "leaks": leaks(sample, layout)}


def leaks(sample: Sample, layout: Mapping[str, Array]) -> dict[str, float]:
    """Columns from which alone the label follows almost perfectly, with that balanced accuracy."""
    rows = np.unique(originals_of(sample.source[:EXAMINED_ROWS]))  # a repeat would give any column away
    labels, leaking = sample.labels[rows], {}
    half = len(labels) // 2
    sizes = np.bincount(labels[half:], minlength=sample.classes)
    if np.sum(sizes >= 10) < 2:
        return {}
    for name, places in layout.items():
        column = sample.source[np.ix_(rows, places)]
        values = column.argmax(axis=1) if len(places) > 1 else column[:, 0]
        order = np.argsort(values[:half], kind="stable")
        known = values[:half][order]
        right = np.minimum(np.searchsorted(known, values[half:]), half - 1)
        nearest = right - (values[half:] - known[np.maximum(right - 1, 0)] < known[right] - values[half:]) * (right > 0)
        hits = np.bincount(labels[half:], labels[:half][order][nearest] == labels[half:], sample.classes)
        accuracy = float(np.mean(hits[sizes >= 10] / sizes[sizes >= 10]))
        if accuracy >= LEAK_ACCURACY:
            leaking[name] = accuracy
    return leaking
