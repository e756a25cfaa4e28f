"""Pseudo-targets: held-out source rows whose labels are hidden while the model adapts to them.

Whole held-out domains are the best. The others are made up, to show the kinds of shift that those may lack.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.maps.alignment import can_drift
from dshift.maps.encoders import mean_and_variance
from dshift.maps.linear import leading_axes
from dshift.maps.recipe import usable_spread

WHOLE, FEW_CLASSES = "whole", "classes"
KINDS = {
    WHOLE: "held-out rows as they are",
    FEW_CLASSES: "a few of the classes",
    "shares": "other class shares",
    "part": "a part of the population",
    "drift": "drifted measurements",
}
PER_FOLD = {FEW_CLASSES: 4, "shares": 2, "part": 4, "drift": 7}
CLASS_COUNTS = (1, 2, 2, 3)
DRIFTS = (0.25, 0.5, 3, 0.3, 0.6, 1, 1)  # in deviations
SMALLEST = 8


@dataclass(frozen=True)
class MadeUp:
    kind: str
    domain: int  # its place in the list given
    rows: Array
    numbers: Array  # of those rows, drifted or not


def made_up(
    domains: Sequence[Array], numbers: Array, numeric: Array, labels: Array, size: int, rng: np.random.Generator
) -> Iterator[MadeUp]:
    """Each is drawn from one of a fold's `domains`, which are positions in `numbers`, and has `size` rows at most."""
    measured = numbers[:3000, numeric]
    mean, variance = mean_and_variance(measured)
    deviation, movable, classes = usable_spread(np.sqrt(variance)), can_drift(measured), labels.max() + 1

    def standard(rows: Array) -> Array:
        return np.arcsinh(np.nan_to_num((numbers[np.ix_(rows, numeric)] - mean) / deviation))

    axes = leading_axes(standard(np.arange(min(len(measured), 1000))), 3) if len(numeric) else None
    turns = [(kind, turn) for kind, count in PER_FOLD.items() for turn in range(count)]
    for domain, (kind, turn) in zip(np.resize(rng.permutation(len(domains)), len(turns)), turns, strict=True):
        rows = domains[int(domain)]
        if kind == FEW_CLASSES:
            present = np.unique(labels[rows])
            rows = rows[
                np.isin(
                    labels[rows], rng.choice(present, max(1, min(CLASS_COUNTS[turn], len(present) - 1)), replace=False)
                )
            ]
        elif kind == "shares" or (kind == "drift" and rng.random() < 1 / 3):
            chances = rng.gamma(1 if kind == "shares" else 2, size=classes)[labels[rows]]
            rows = rows[rng.random(len(rows)) * chances.max() < chances]
        elif kind == "part" and axes is not None:
            rows = rows[: round(2.5 * size)]
            along = (
                axes[:, rng.integers(axes.shape[1])]
                if turn % 2
                else np.arange(len(numeric)) == rng.integers(len(numeric))
            )
            height = standard(rows) @ along
            height = rng.choice([-1, 1]) * height / (height.std() or 1) + 0.7 * rng.normal(size=len(rows))
            rows = rows[height >= np.quantile(height, 0.6)]
        rows = rows[:size]
        if len(rows) < SMALLEST:
            continue
        values = numbers[rows]
        if kind == "drift":  # each column is stretched and moved, and each class moves a little on its own
            reach = DRIFTS[turn] * movable
            stretch = np.exp(np.minimum(reach, 1) / 2 * rng.normal(size=len(mean)))
            moves = rng.normal(size=len(mean))
            if turn >= 3:  # columns that vary together also drift together
                some = standard(np.arange(min(len(measured), 200)))
                moves = moves / 2 + 1.5 * rng.normal(size=len(some)) @ some / np.sqrt(len(some))
            moves = moves + min(0.5, 0.5 / DRIFTS[turn]) * rng.normal(size=(classes, len(mean)))[labels[rows]]
            values[:, numeric] = (values[:, numeric] - mean) * stretch + mean + reach * deviation * moves
        yield MadeUp(kind, int(domain), rows, values)
