"""Batches that a source of one domain could have sent. They show how far a sound batch may stray."""

from collections.abc import Iterator

import numpy as np

from dshift.arrays import Array
from dshift.maps.encoders import mean_and_variance
from dshift.maps.linear import leading_axes
from dshift.maps.recipe import usable_spread

OTHER_SHARES, PARTS = 2, 4
SMALLEST = 8


def stand_ins(numbers: Array, labels: Array, size: int, seed: int) -> Iterator[Array]:
    """The places of at most `size` rows each: the classes in other shares, and parts of the population."""
    rng = np.random.default_rng(seed)
    chosen = []
    for _ in range(OTHER_SHARES):
        chances = rng.gamma(1, size=labels.max() + 1)[labels]
        chosen.append(rng.random(len(labels)) * chances.max() < chances)
    if width := numbers.shape[1]:
        mean, variance = mean_and_variance(numbers)
        standard = np.arcsinh(np.nan_to_num((numbers - mean) / usable_spread(np.sqrt(variance))))
        axes = leading_axes(standard, 3)
        for turn in range(PARTS):  # along a column, or along a leading axis
            height = standard @ axes[:, rng.integers(axes.shape[1])] if turn % 2 else standard[:, rng.integers(width)]
            height = rng.choice([-1, 1]) * height / (height.std() or 1) + 0.7 * rng.normal(size=len(labels))
            chosen.append(height >= np.quantile(height, 0.6))
    return (np.flatnonzero(flags)[:size] for flags in chosen if flags.sum() >= SMALLEST)
