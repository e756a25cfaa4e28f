"""From a table's cells to what a learner takes. An encoder is fitted on source rows alone."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.learners.examples import Inputs
from dshift.maps.feature_map import Bend, Chain, Scale, apply
from dshift.maps.recipe import NARROW_COLUMNS, usable_spread
from dshift.stored import stored

BLANK, UNSEEN = 0, 1  # the codes below those of a category's values
LARGEST = 1e6  # in deviations: far enough to count as far, and safe to square in float32


@stored("fill")
@dataclass(frozen=True)
class Fill:
    """Blanks become the source's means, and each category's code becomes a column for each common value."""

    widths: Array  # for each input column: 0 for a number, or how many columns its category becomes
    mean: Array  # for each output column

    def __call__(self, rows: Array) -> Array:
        if self.widths.any():
            rows = np.hstack([_spread_out(column, width) for column, width in zip(rows.T, self.widths, strict=True)])
        return np.where(np.isnan(rows), self.mean, rows)


def _spread_out(column: Array, width: int) -> Array:
    if not width:
        return column[:, None]
    return np.where(column[:, None] == BLANK, np.nan, column[:, None] - 2 == np.arange(width))


@dataclass(frozen=True)
class Layout:
    """Some of the table's columns. A category is one column of codes: 0 if blank, 1 if unseen, and 2 upwards."""

    names: tuple[str, ...]
    code_counts: Array  # for each column of the matrix, 0 if it holds numbers
    fill: Fill
    deviation: Array  # these two are of the filled columns
    indicators: Array

    @property
    def numeric(self) -> Array:
        return np.flatnonzero(self.code_counts == 0)

    @property
    def coded(self) -> Array:
        return np.flatnonzero(self.code_counts)

    @property
    def wide(self) -> bool:
        return len(self.numeric) > NARROW_COLUMNS


@stored("encoder")
@dataclass(frozen=True)
class Encoder:
    taken: Array  # the columns that go through the steps
    steps: Chain
    coded: Array  # the columns that are passed on as codes

    def __call__(self, rows: Array) -> Inputs:
        return Inputs(self.numbers(rows), rows[:, self.coded].astype(np.int32))

    def numbers(self, rows: Array) -> Array:
        numbers = apply(
            self.steps, rows if len(self.taken) == rows.shape[1] else rows[:, self.taken].astype(np.float64, copy=False)
        )
        return np.clip(numbers, -LARGEST, LARGEST).astype(np.float32, order="C")


def mean_and_variance(numbers: Array) -> tuple[Array, Array]:
    """Of each column's cells that are not blank; zero where all are."""
    blank = np.isnan(numbers)
    if not blank.any() and len(numbers):
        return numbers.mean(axis=0, dtype=np.float64), numbers.var(axis=0, dtype=np.float64)
    counts = np.maximum(len(numbers) - blank.sum(axis=0), 1)
    mean = np.nansum(numbers, axis=0, dtype=np.float64) / counts
    return mean, np.nansum((numbers - mean) ** 2, axis=0) / counts


def _standard(numbers: Array) -> Chain:
    mean, variance = mean_and_variance(numbers)
    return (Scale(mean, usable_spread(np.sqrt(variance) * (variance > 1e-24 * mean**2))),)


def _centred(numbers: Array) -> Chain:
    """One scale for all the columns, which keeps the ratios of distances."""
    mean, variance = mean_and_variance(numbers)
    return (Scale(mean, usable_spread(np.sqrt(variance.sum(keepdims=True) / max(len(variance), 1)))),)


def _then_centred(steps: Chain, numbers: Array) -> Chain:
    return (*steps, *_centred(apply(steps, numbers)))


def _compressed(numbers: Array) -> Chain:
    """Long tails are drawn in. The scale is that of the cells off the median, so a rare flag stays a small number."""
    median = np.median(np.where(np.isnan(numbers), mean_and_variance(numbers)[0], numbers), axis=0)
    gaps = np.nan_to_num(numbers - median)
    typical = np.sqrt((gaps**2).sum(axis=0) / np.maximum(np.count_nonzero(gaps, axis=0), 1))
    return _then_centred((Scale(median, usable_spread(typical) / 2), Bend("asinh")), numbers)


def _filled(numbers: Array) -> Fill:
    return Fill(np.zeros(numbers.shape[1], int), mean_and_variance(numbers)[0])


def _hellinger(numbers: Array) -> Chain:
    """For counts and intensities, whose proportions say more than their total."""
    return _then_centred((_filled(numbers), Bend("root"), Bend("unit")), numbers)


def _levelled_hellinger(numbers: Array) -> Chain:
    """The same, once the columns are brought to one magnitude."""
    mean, variance = mean_and_variance(numbers)
    level = Scale(np.zeros_like(mean), usable_spread(np.sqrt(variance + mean**2)))
    return _then_centred((_filled(numbers), level, Bend("root"), Bend("unit")), numbers)


SCALINGS: dict[str, Callable[[Array], Chain]] = {
    "standard": _standard,
    "centred": _centred,
    "compressed": _compressed,
    "hellinger": _hellinger,
    "levelled-hellinger": _levelled_hellinger,
}


def fit_encoder(scaling: str, layout: Layout, rows: Array) -> Encoder:
    return Encoder(layout.numeric, SCALINGS[scaling](rows[:, layout.numeric]), layout.coded)
