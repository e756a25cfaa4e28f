"""The columns that moved most between the source and the target, with both distributions, as plain values."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.maps.encoders import BLANK, mean_and_variance
from dshift.selection.gaps import chance_gap, column_gaps

BINS = 12
DRAWN = 6  # columns
LEAST_NAMED = 10  # rows of a value. A rarer one could be someone's name


def moved_columns(
    names: Sequence[str], categories: Sequence[Sequence[str] | None], source: Array, weights: Array, target: Array
) -> list[dict[str, Any]]:
    """Every column, by its gap. A category is a column of codes, and a number has None for its `categories`."""
    gaps = column_gaps(source, weights, target, np.array([values is not None for values in categories]))
    chance, lines = chance_gap(weights, len(target), len(names)), list[dict[str, Any]]()
    (source_mean, variance), target_mean = mean_and_variance(source), mean_and_variance(target)[0]
    for place in np.argsort(-gaps, kind="stable"):
        values, moved = categories[place], bool(gaps[place] > chance)
        has_mean = values is None and variance[place] > 0 and not np.isnan(target[:, place]).all()
        mean_shift = float((target_mean[place] - source_mean[place]) / np.sqrt(variance[place])) if has_mean else None
        line = {"name": names[place], "distance": float(gaps[place]), "moved": moved, "mean_shift": mean_shift}
        if moved and len(lines) < DRAWN:
            line["bins"] = _bins(source[:, place], weights, target[:, place], values)
        lines.append(line)
    return lines


def _bins(source: Array, weights: Array, target: Array, categories: Sequence[str] | None) -> list[dict[str, Any]]:
    """Each with its `label`, and its share of the `source` and of the `target`."""
    cells = np.concatenate([source, target])
    places, labels = _of_numbers(cells) if categories is None else _of_categories(cells.astype(int), categories)
    of_source = np.bincount(places[: len(source)], weights / weights.sum(), len(labels))
    of_target = np.bincount(places[len(source) :], minlength=len(labels)) / len(target)
    bins = [
        {"label": label, "source": round(float(before), 4), "target": round(float(after), 4)}
        for label, before, after in zip(labels, of_source, of_target, strict=True)
    ]
    return bins if of_source[-1] or of_target[-1] else bins[:-1]


def _of_numbers(cells: Array) -> tuple[Array, list[str]]:
    """Even bins, of which the outer ones take the tails; or a bin for each of a few values. The last is for blanks."""
    filled = cells[~np.isnan(cells)]
    values = np.unique(filled)
    if len(values) <= BINS:
        places, labels = np.searchsorted(values, cells), [f"{value:.4g}" for value in values]
    else:
        low, high = np.quantile(filled, [0.01, 0.99])
        low, high = (low, high) if low < high else (values[0], values[-1])
        edges = np.linspace(low, high, BINS + 1)[1:-1]
        between = [f"{start:.4g} to {stop:.4g}" for start, stop in pairwise(edges)]
        places, labels = np.searchsorted(edges, cells), [f"to {edges[0]:.4g}", *between, f"over {edges[-1]:.4g}"]
    return np.where(np.isnan(cells), len(labels), places), [*labels, "blank"]


def _of_categories(codes: Array, categories: Sequence[str]) -> tuple[Array, list[str]]:
    """A bin for each of the commonest values. The last is for the rest."""
    counts = np.bincount(codes, minlength=BLANK + 1)
    common = [code for code in np.argsort(-counts, kind="stable")[: BINS - 1] if counts[code] >= LEAST_NAMED]
    places = np.full(len(counts), len(common))
    places[common] = np.arange(len(common))
    return places[codes], [*(("blank", "new values", *categories)[code] for code in common), "others"]
