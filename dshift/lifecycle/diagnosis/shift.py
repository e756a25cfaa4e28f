"""The shift from the source to some labelled rows, in the columns that bear on a model's mistakes.

A column that has nothing to do with the mistakes may move anywhere and do no harm. So the density ratio and the support
are estimated without such columns, as the first paper's feature map would drop them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array, cached_property, hashed_uniform, nonzero_deviation
from dshift.candidates.encoders import UNSEEN_CODE
from dshift.learners.column_trees import LabeledCells
from dshift.methods.classifier_density_ratio import fit_classifier_ratio
from dshift.methods.discretisation import Bins
from dshift.methods.shift_decomposition import Decomposition, Mistakes, decompose_error_change
from dshift.methods.support_estimation import is_out_of_support

MIN_RELIANCE = 0.1  # of a column that the model leans on, as a share of the largest
# The chance that any idle column seems to predict the mistakes. If such a one has moved, it takes all the blame.
FALSE_RELEVANCE_RATE = 0.001
MAX_RELEVANT_COLUMNS = 16
PERMUTED_ROWS = 4000
RATIO_ROWS = 8000  # of each side, that the domain classifier learns from
MIN_RATIO_ROWS = 20
CATEGORY_BINS = 8
SAMPLING_STREAM = 43


class Rows(NamedTuple):
    """Labelled rows in a random order: a number or a code for each column, the labels, and a model's mistakes."""

    cells: Array
    labels: Array
    mistakes: Mistakes

    def take(self, rows: Array | slice) -> "Rows":
        """Return the rows that a mask, a slice or some indices select."""
        return Rows(self.cells[rows], self.labels[rows], Mistakes(*(array[rows] for array in self.mistakes)))

    def half(self, number: int) -> "Rows":
        """Return the first or the second of two halves, which share no group."""
        return self.take(self.mistakes.groups % 2 == number)


@dataclass(frozen=True)
class Shift:
    """The source's held-out rows beside the target's.

    Attributes:
        source: The source's rows.
        target: The target's.
        code_counts: How many codes each column can hold, or zero if it is numeric.
        reliance: Each column's permutation importance to the model, as a share of the largest.
    """

    source: Rows
    target: Rows
    code_counts: Array
    reliance: Array

    @cached_property
    def relevant(self) -> Array:
        """The indices of the columns that the model leans on, or that help to predict its mistakes on either side."""
        z = np.maximum(self._mistake_z_scores(self.source), self._mistake_z_scores(self.target))
        critical_z = -NormalDist().inv_cdf(FALSE_RELEVANCE_RATE / max(2 * len(z), 1))  # Bonferroni's correction
        relevance = np.maximum(self.reliance / MIN_RELIANCE, z / critical_z)
        best = np.argsort(-relevance, kind="stable")[:MAX_RELEVANT_COLUMNS]
        return np.sort(best[relevance[best] >= 1])

    @cached_property
    def is_supported(self) -> Array:
        """Whether each target row has known categories, a source row nearby, and odds that some source row reaches."""
        codes = self.target.cells[:, self.relevant[self.code_counts[self.relevant] > 0]]
        is_supported = ~(codes == UNSEEN_CODE).any(axis=1)
        source, target = self._points
        if not source.shape[1] or len(source) < MIN_RATIO_ROWS:
            return is_supported
        is_supported &= ~is_out_of_support(source, target)
        of_source, of_target = self._density_ratios(is_supported)
        return is_supported & (of_target <= of_source.max())

    @cached_property
    def ratios(self) -> Array:
        """For each source row, the density ratio of the supported target to the source."""
        return self._density_ratios(self.is_supported)[0]

    @cached_property
    def expected_mistakes(self) -> tuple[Array, Array]:
        """The chance of a mistake on each source row and each target row, by cross-fitted trees of the source's."""
        mistakes = self.source.mistakes
        cells = self.source.cells[:, self.relevant]
        examples = LabeledCells(cells, self.code_counts[self.relevant], mistakes.is_wrong * 1, mistakes.weights, 2)
        out_of_fold, predict = examples.cross_fit(mistakes.groups)
        return out_of_fold[:, 1], predict(self.target.cells[:, self.relevant])[:, 1]

    @cached_property
    def decomposition(self) -> Decomposition:
        """The change in error, and its causes."""
        return decompose_error_change(
            self.source.mistakes, self.target.mistakes, self.ratios, self.is_supported, self.expected_mistakes
        )

    def _mistake_z_scores(self, rows: Rows) -> Array:
        """Return the z-score of each column's permutation importance, to trees that predict these rows' mistakes."""
        fitted = rows.half(0)
        tested = rows.half(1).take(slice(PERMUTED_ROWS))
        if len(tested.labels) < MIN_RATIO_ROWS:
            return np.zeros(len(self.code_counts))
        examples = LabeledCells(
            fitted.cells, self.code_counts, fitted.mistakes.is_wrong * 1, fitted.mistakes.weights, 2
        )
        usual, permuted = permuted_misses(examples.fit(), tested.cells, tested.mistakes.is_wrong * 1, fitted.cells)
        rises = permuted**2 - usual**2
        return rises.mean(axis=1) * np.sqrt(len(usual)) / (rises.std(axis=1) + 1e-9)

    @cached_property
    def _points(self) -> tuple[Array, Array]:
        """The source's and the target's rows as points in the relevant columns, with long tails compressed."""
        cells = np.vstack([self.source.cells, self.target.cells])
        count = len(self.source.cells)
        coordinates = [np.zeros((len(cells), 0))]
        for column in self.relevant:
            values = cells[:, column]
            if self.code_counts[column]:
                bins = Bins.fit(values, int(self.code_counts[column]), CATEGORY_BINS)(values)
                coordinates.append(bins[:, None] == np.unique(bins)[1:])
                continue
            is_missing = np.isnan(values)
            known = values[:count][~is_missing[:count]]
            if len(known):
                z_scores = (values - np.median(known)) / nonzero_deviation(known.std())
                coordinates.append(2 * np.arcsinh(np.nan_to_num(z_scores) / 2)[:, None])
            if is_missing.any():
                coordinates.append(is_missing[:, None])
        points = np.hstack(coordinates)
        return points[:count], points[count:]

    def _density_ratios(self, among: Array) -> tuple[Array, Array]:
        """Fit the ratio of some target rows to the source. Return it at each source row, clipped, and target row."""
        source, target = self._points
        source_rows = _resampled(self.source.mistakes.weights)
        target_rows = _resampled(self.target.mistakes.weights * among)
        source_folds = self.source.mistakes.groups % 2
        target_folds = self.target.mistakes.groups % 2
        fold_sizes = [
            np.bincount(folds, minlength=2) for folds in (source_folds[source_rows], target_folds[target_rows])
        ]
        if not source.shape[1] or np.min(fold_sizes) < MIN_RATIO_ROWS / 2:
            return np.ones(len(source)), np.ones(len(target))
        ratio, _ = fit_classifier_ratio(
            source[source_rows], target[target_rows], source_folds[source_rows], target_folds[target_rows], seed=0
        )
        return ratio.weights_and_bins(source, source_folds)[0], ratio.weights_and_bins(target, target_folds)[0]


def permuted_misses(
    predict: Callable[[Array], Array], cells: Array, labels: Array, donors: Array
) -> tuple[Array, Array]:
    """Return the probability that a model gives to a wrong label: as the rows are, and with each column replaced.

    The second has the shape (columns, rows). Each column's values are replaced by those of the `donors`' rows.
    """
    rows = np.arange(len(cells))
    permuted = np.empty((cells.shape[1], len(cells)))
    for column in range(cells.shape[1]):
        changed = cells.copy()
        changed[:, column] = donors[rows % len(donors), column]
        permuted[column] = 1 - predict(changed)[rows, labels]
    return 1 - predict(cells)[rows, labels], permuted


def _resampled(weights: Array) -> Array:
    """Return the indices of an unweighted sample of some weighted rows, by rejection sampling."""
    draws = hashed_uniform(np.arange(len(weights)), 0, SAMPLING_STREAM)
    return np.flatnonzero(draws * weights.max() < weights)[:RATIO_ROWS]
