"""What the report shows of the data: each column's drift, any leaks of the label, and scatter plots of the rows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from dshift.arrays import Array, mean_and_variance, nonzero_deviation
from dshift.candidates.recipes import RecipeSample
from dshift.learners.examples import MISSING_CODE
from dshift.methods.duplicate_detection import first_occurrences
from dshift.methods.kolmogorov_smirnov import column_distances, critical_distance
from dshift.methods.leakage import single_column_accuracy
from dshift.pipeline.selection.column_subsets import imputed_sample
from dshift.pipeline.selection.sample import SampledRows
from dshift.results.selection import Bin, ColumnDrift, Scatter
from dshift.stored import stored

EXAMINED_ROWS = 4000
PLOTTED_ROWS = 300
HISTOGRAM_COLUMNS = 6
BINS = 12
MIN_NAMED_ROWS = 10  # of a category's value. A rarer one could be someone's name
LEAK_ACCURACY = 0.98


@stored("column-views")
@dataclass(frozen=True)
class ColumnViews:
    """What the ordinary columns show, before any map. A checkpoint gives the records in it back as plain dicts.

    Attributes:
        scatter: A `Scatter` of the source and the target, if there are such columns.
        drifts: A `ColumnDrift` for each column, the furthest moved first.
        leaks: The balanced accuracy of each column that alone gives the label away.
    """

    scatter: dict[str, Any] | None
    drifts: Sequence[dict[str, Any]]
    leaks: dict[str, float]


def describe_columns(sample: SampledRows) -> ColumnViews:
    """Test each number and category for drift and for leakage, and plot the rows. This is a task."""
    names = tuple(feature.name for feature in sample.full_schema.features if feature.kind in ("number", "category"))
    if not names:
        return ColumnViews(None, [], {})
    schema = sample.full_schema.subset(names)
    size = max(600, min(EXAMINED_ROWS, 2**21 // schema.width))
    imputed = imputed_sample(sample, names, slice(size), size)
    spread = nonzero_deviation(imputed.deviation)
    plotted_source = (imputed.source[:PLOTTED_ROWS] - imputed.mean) / spread
    plotted_target = (imputed.target[:PLOTTED_ROWS] - imputed.mean) / spread
    return ColumnViews(
        scatter=scatter_plot(plotted_source, plotted_target, imputed.labels[:PLOTTED_ROWS]),
        drifts=_column_drifts(sample, names, size) if len(sample.target()) else [],
        leaks=_leaks(imputed, schema.column_indices),
    )


def scatter_plot(source: Array, target: Array, labels: Array) -> Scatter:
    """Project source and target rows onto the first two principal components of both together."""
    both = np.vstack([source, target]).astype(np.float64)
    both -= both.mean(axis=0)
    if both.shape[1] > 2:
        both = both @ np.linalg.svd(both, full_matrices=False)[2][:2].T
    both = (both / (np.abs(both).max() or 1)).round(2)  # enough to draw, and too little to give a row away
    return Scatter(source=both[: len(source)].tolist(), labels=labels.tolist(), target=both[len(source) :].tolist())


def _leaks(imputed: RecipeSample, columns: Mapping[str, Array]) -> dict[str, float]:
    """Return the columns from which alone the label follows almost perfectly, with that balanced accuracy."""
    rows = np.unique(first_occurrences(imputed.source[:EXAMINED_ROWS]))  # a duplicate would give any column away
    leaks = {}
    for name, indices in columns.items():
        encoded = imputed.source[np.ix_(rows, indices)]
        values = encoded.argmax(axis=1) if len(indices) > 1 else encoded[:, 0]
        accuracy = single_column_accuracy(values, imputed.labels[rows], imputed.classes)
        if accuracy is not None and accuracy >= LEAK_ACCURACY:
            leaks[name] = accuracy
    return leaks


def _column_drifts(sample: SampledRows, names: Sequence[str], size: int) -> list[ColumnDrift]:
    """Return each column's Kolmogorov–Smirnov test, largest distance first, with histograms of the first that moved."""
    source = sample.rows_for(sample.source().take(slice(size)))(names)
    target = sample.rows_for(sample.target().take(slice(size)))(names)
    weights = sample.source_weights()[:size]
    features = [sample.schema.by_name[name] for name in names]
    is_category = np.array([feature.kind == "code" for feature in features])
    distances = column_distances(source, weights, target, is_category)
    critical = critical_distance(weights, len(target), len(names))
    source_mean, variance = mean_and_variance(source)
    target_mean, _ = mean_and_variance(target)

    drifts = list[ColumnDrift]()
    for index in np.argsort(-distances, kind="stable"):
        mean_shift = None
        if not is_category[index] and variance[index] > 0 and not np.isnan(target[:, index]).all():
            mean_shift = float((target_mean[index] - source_mean[index]) / np.sqrt(variance[index]))
        moved = bool(distances[index] > critical)
        drift = ColumnDrift(name=names[index], distance=float(distances[index]), moved=moved, mean_shift=mean_shift)
        if moved and len(drifts) < HISTOGRAM_COLUMNS:
            categories = features[index].categories if is_category[index] else None
            drift = drift.updated(bins=_histogram(source[:, index], weights, target[:, index], categories))
        drifts.append(drift)
    return drifts


def _histogram(source: Array, weights: Array, target: Array, categories: Sequence[str] | None) -> list[Bin]:
    """Return one column's histogram in the source and in the target. The last bin is left out if it is empty."""
    values = np.concatenate([source, target])
    bin_indices, labels = _bin_numbers(values) if categories is None else _bin_codes(values.astype(int), categories)
    source_shares = np.bincount(bin_indices[: len(source)], weights / weights.sum(), len(labels))
    target_shares = np.bincount(bin_indices[len(source) :], minlength=len(labels)) / len(target)
    bins = [
        Bin(label=label, source=round(float(in_source), 4), target=round(float(in_target), 4))
        for label, in_source, in_target in zip(labels, source_shares, target_shares, strict=True)
    ]
    return bins if source_shares[-1] or target_shares[-1] else bins[:-1]


def _bin_numbers(values: Array) -> tuple[Array, list[str]]:
    """Return each number's bin, and the bins' labels. The last bin is for missing values.

    The bins are even, and the outer ones take the tails. If the distinct values are few, each has a bin.
    """
    known = values[~np.isnan(values)]
    distinct = np.unique(known)
    if len(distinct) <= BINS:
        edges = distinct
        labels = [f"{value:.4g}" for value in distinct]
    else:
        low, high = np.quantile(known, [0.01, 0.99])
        if not low < high:
            low, high = distinct[[0, -1]]
        edges = np.linspace(low, high, BINS + 1)[1:-1]
        between = [f"{start:.4g} to {stop:.4g}" for start, stop in pairwise(edges)]
        labels = [f"to {edges[0]:.4g}", *between, f"over {edges[-1]:.4g}"]
    return np.where(np.isnan(values), len(labels), np.searchsorted(edges, values)), [*labels, "blank"]


def _bin_codes(codes: Array, categories: Sequence[str]) -> tuple[Array, list[str]]:
    """Return each code's bin, and the bins' labels. Each of the commonest values has one, and the last has the rest."""
    counts = np.bincount(codes, minlength=MISSING_CODE + 1)
    common = [code for code in np.argsort(-counts, kind="stable")[: BINS - 1] if counts[code] >= MIN_NAMED_ROWS]
    bin_of_code = np.full(len(counts), len(common))
    bin_of_code[common] = np.arange(len(common))
    names = ("blank", "new values", *categories)
    return bin_of_code[codes], [*(names[code] for code in common), "others"]
