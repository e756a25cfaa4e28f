"""Encoders, which turn a table's cells into the numbers and category codes that a head takes.

Rows arrive as one matrix of floats. A numeric column has NaN for a missing value, and a categorical column holds codes:
0 for a missing value, 1 for a value that the source never had, and 2 upwards for the source's values.

There are two kinds of encoder. `ScalingEncoder` scales the numbers and passes the codes on, for heads that take
categories and missing values as they are. `MapEncoder` imputes and one-hot encodes, and then applies a feature map.
"""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from dshift.arrays import Array, mean_and_variance, nonzero_deviation
from dshift.candidates.recipes import RecipeSample
from dshift.candidates.scalings import ScalingSample, with_scaling, without_rounding_error
from dshift.learners.examples import MISSING_CODE, Inputs
from dshift.learners.transforms import Chain, FeatureMap, Scale, Side, Step, apply_chain
from dshift.methods.moment_matching import MAX_NARROW_COLUMNS
from dshift.stored import stored

UNSEEN_CODE = 1
FIRST_VALUE_CODE = 2
MAX_SCALED_VALUE = 1e6  # in standard deviations: far enough to count as far, and safe to square in float32


@stored("fill")
@dataclass(frozen=True)
class OneHotImputer:
    """A step that one-hot encodes each category's common values, and imputes missing values with the source's means."""

    widths: Array  # for each input column: 0 for a number, or how many columns its category becomes
    mean: Array  # for each output column

    def __call__(self, rows: Array) -> Array:
        """Return the rows with no codes and no missing values, of shape (rows, output columns)."""
        if self.widths.any():
            rows = np.hstack([_one_hot(column, width) for column, width in zip(rows.T, self.widths, strict=True)])
        return np.where(np.isnan(rows), self.mean, rows)


def _one_hot(column: Array, width: int) -> Array:
    """Return a column of codes as `width` indicators, with NaN for a missing value. A width of 0 leaves it as it is."""
    cells = column[:, None]
    if not width:
        return cells
    return np.where(cells == MISSING_CODE, np.nan, cells - FIRST_VALUE_CODE == np.arange(width))


@dataclass(frozen=True)
class ColumnLayout:
    """The columns that a candidate reads: which are numbers, which are categories, and their moments in the source."""

    names: tuple[str, ...]  # of the features. An embedding is one feature of many columns
    code_counts: Array  # for each column of the matrix: how many codes it can hold, or 0 if it holds numbers
    fill: OneHotImputer
    deviation: Array  # for each column after one-hot encoding: its standard deviation in the source
    indicators: Array  # for each column after one-hot encoding: whether it stands for a category's value
    aligns_by_class: bool = (
        False  # whether a domain is aligned class by class, since it may hold only a few of the classes
    )

    def sample(
        self, rows: Array, labels: Array, classes: int, target: Array, weights: Array | None = None
    ) -> RecipeSample:
        """Return source and target rows as a recipe is fitted to them: imputed and one-hot encoded, unless text."""
        is_text = rows.dtype == object
        if not is_text:
            rows = self.fill(rows)
            target = self.fill(target)
        return RecipeSample(rows, labels, classes, target, self.fill.mean, self.deviation, self.indicators, weights)

    @property
    def numeric(self) -> Array:
        """The indices of the columns that hold numbers."""
        return np.flatnonzero(self.code_counts == 0)

    @property
    def coded(self) -> Array:
        """The indices of the columns that hold category codes."""
        return np.flatnonzero(self.code_counts)

    @property
    def is_wide(self) -> bool:
        """Whether there are enough numeric columns for the candidates that suit wide tables."""
        return len(self.numeric) > MAX_NARROW_COLUMNS


@stored("encoder", numeric="taken")
@dataclass(frozen=True)
class ScalingEncoder:
    """An encoder that scales the numeric columns, and passes the category codes on as they are."""

    numeric: Array  # the indices of the columns that go through the steps
    steps: Chain  # the last is always a `Scale`
    coded: Array  # the indices of the columns that are passed on as codes

    def __call__(self, rows: Array) -> Inputs:
        """Return the rows as a head takes them."""
        return Inputs(self.numbers(rows), rows[:, self.coded].astype(np.int32))

    def numbers(self, rows: Array) -> Array:
        """Return the scaled numeric columns alone, in float32."""
        *earlier_steps, last_step = self.steps
        assert isinstance(last_step, Scale)
        numbers = rows if len(self.numeric) == rows.shape[1] else rows[:, self.numeric]
        numbers = apply_chain(earlier_steps, numbers.astype(np.float64, copy=False))
        return last_step.in_single_precision(numbers, MAX_SCALED_VALUE)

    def for_side(self, side: Side) -> "ScalingEncoder":
        """Return this same encoder, which treats the source's and the target's rows alike."""
        return self


@stored("map-encoder")
@dataclass(frozen=True)
class MapEncoder:
    """An encoder that applies a recipe's fitted feature map, which may treat the source and the target differently."""

    fill: OneHotImputer
    map: FeatureMap
    side: Side = "target"  # which of the two the rows are taken to come from

    @property
    def coded(self) -> Array:
        """The indices of the columns that are passed on as codes. There are none, as categories are one-hot encoded."""
        return np.arange(0)

    def __call__(self, rows: Array) -> Inputs:
        """Return the rows as a head takes them."""
        return Inputs(self.numbers(rows), np.empty((len(rows), 0), np.int32))

    def numbers(self, rows: Array) -> Array:
        """Return the rows' coordinates under the map, in float32."""
        is_text = rows.dtype == object
        return self.map.embed(rows if is_text else self.fill(rows), self.side)

    def for_side(self, side: Side) -> "MapEncoder":
        """Return the encoder for the source's rows, or for the target's."""
        return replace(self, side=side)


Encoder = ScalingEncoder | MapEncoder


@dataclass(frozen=True)
class _SourceNumbers(ScalingSample):
    """The source's numeric columns as a scaling measures them. Every statistic skips missing values.

    The steps are applied only when a statistic is asked for, so the last one never is.
    """

    unscaled: Array
    steps: Chain = ()

    standardises_after_asinh = False

    def then(self, step: Step) -> Self:
        """Return the sample with one more step."""
        return replace(self, steps=(*self.steps, step))

    def imputed(self) -> Self:
        """Return the sample with a step that replaces each missing value with its column's mean."""
        mean, _ = self._mean_and_variance()
        return self.then(OneHotImputer(np.zeros(len(mean), int), mean))

    def scale_of_each_column(self) -> Scale:
        """Return the step that standardises each column."""
        mean, variance = self._mean_and_variance()
        return Scale(mean, nonzero_deviation(np.sqrt(without_rounding_error(variance, mean))))

    def common_scale(self) -> Scale:
        """Return the step that centres each column, and divides all by the root of their mean variance."""
        mean, variance = self._mean_and_variance()
        mean_variance = variance.sum(keepdims=True) / max(len(variance), 1)
        return Scale(mean, nonzero_deviation(np.sqrt(mean_variance)))

    def median_and_spread(self) -> tuple[Array, Array]:
        """Return each column's median, and the root mean square gap to it of the cells that differ from it.

        Leaving out the cells at the median keeps a rare flag a small number.
        """
        numbers = apply_chain(self.steps, self.unscaled)
        mean, _ = mean_and_variance(numbers)
        median = np.median(np.where(np.isnan(numbers), mean, numbers), axis=0)
        gaps = np.nan_to_num(numbers - median)
        cells_off_median = np.maximum(np.count_nonzero(gaps, axis=0), 1)
        return median, nonzero_deviation(np.sqrt((gaps**2).sum(axis=0) / cells_off_median))

    def root_mean_square(self) -> Array:
        """Return each column's magnitude, measured from zero."""
        mean, variance = self._mean_and_variance()
        return np.sqrt(variance + mean**2)

    def _mean_and_variance(self) -> tuple[Array, Array]:
        """Return each column's mean and variance after the steps so far."""
        return mean_and_variance(apply_chain(self.steps, self.unscaled))


def fit_encoder(scaling: str, layout: ColumnLayout, rows: Array) -> ScalingEncoder:
    """Fit the scaling of this name to the numeric columns of some source rows."""
    scaled = with_scaling(scaling, _SourceNumbers(rows[:, layout.numeric]))
    return ScalingEncoder(layout.numeric, scaled.steps, layout.coded)
