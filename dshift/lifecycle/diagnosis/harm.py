"""The harm that each column has done: its part in each of the three causes of a change in error."""

import numpy as np

from dshift.arrays import Array
from dshift.learners.column_trees import LabeledCells
from dshift.lifecycle.diagnosis.shift import PERMUTED_ROWS, Rows, Shift, permuted_misses
from dshift.methods.discretisation import Bins
from dshift.methods.total_variation import total_variation_distance

BINS = 10
MIN_SHARE = 1e-3  # is added to a bin's share, so that a ratio of two stays finite
MIN_RELIANCE = 0.05  # is added to a column's, so that one which the model ignores can still be at fault


class ColumnHarms:
    """Attributes a change in error to the columns. Each cause has its own measure, in shares of the rows.

    Args:
        shift: The source's rows and the target's.
        classes: The number of classes.
    """

    def __init__(self, shift: Shift, classes: int) -> None:
        self._shift = shift
        self._classes = classes
        self._source_bins = []
        self._target_bins = []
        for column, code_count in enumerate(shift.code_counts.tolist()):
            source = shift.source.cells[:, column]
            target = shift.target.cells[:, column]
            bins = Bins.fit(np.concatenate([source, target]), code_count, BINS)
            self._source_bins.append(bins(source))
            self._target_bins.append(bins(target))

    def harms(self) -> Array:
        """Return the rise in error that each column accounts for."""
        return self._by_covariate_shift() + self._by_concept_drift() + self._by_lost_support()

    def distances(self) -> Array:
        """Return how far each column has moved, as the total variation distance of its bins."""
        columns = range(len(self._source_bins))
        return np.array([total_variation_distance(*self._shares(column, 1.0)) for column in columns])

    def _shares(self, column: int, among: Array | float) -> tuple[Array, Array]:
        """Return the share of the source in each of a column's bins, and that of the target's rows `among` some."""
        source = self._shift.source.mistakes.weights
        target = self._shift.target.mistakes.weights
        return (
            np.bincount(self._source_bins[column], source, BINS + 1) / source.sum(),
            np.bincount(self._target_bins[column], target * among, BINS + 1) / target.sum(),
        )

    def _by_covariate_shift(self) -> Array:
        """Return the change in the source's error if it is reweighted to the target in each relevant column alone."""
        shift = self._shift
        mistakes = shift.source.mistakes
        excess = mistakes.weights * (mistakes.is_wrong - mistakes.mean(mistakes.is_wrong)) / mistakes.weights.sum()
        harms = np.zeros(len(self._source_bins))
        for column in shift.relevant:
            source_shares, target_shares = self._shares(column, shift.is_supported)
            ratios = target_shares / (source_shares + MIN_SHARE)
            harms[column] = ratios[self._source_bins[column]] @ excess
        return harms

    def _by_lost_support(self) -> Array:
        """Deal each unsupported row's excess error among the relevant columns in which such values have grown most."""
        shift = self._shift
        mistakes = shift.target.mistakes
        is_lost = ~shift.is_supported
        baseline = shift.source.mistakes.mean(shift.source.mistakes.is_wrong)
        excess = (mistakes.weights * (mistakes.is_wrong - baseline))[is_lost] / mistakes.weights.sum()
        blame = np.zeros((len(self._source_bins), is_lost.sum()))
        for column in shift.relevant:
            source_shares, target_shares = self._shares(column, 1.0)
            growth = np.maximum(np.log((target_shares + MIN_SHARE) / (source_shares + MIN_SHARE)), 0)
            blame[column] = growth[self._target_bins[column][is_lost]] ** 2 * (shift.reliance[column] + MIN_RELIANCE)
        return blame / (blame.sum(axis=0) + 1e-12) @ excess

    def _by_concept_drift(self) -> Array:
        """Return the larger of a column's lost importance and of the new mistakes that it locates.

        The first finds a column that no longer means what it did. The second finds one that says where labels changed.
        """
        shift = self._shift
        drift = shift.decomposition.concept_shift.value
        if drift <= 0 or not shift.is_supported.any():
            return np.zeros(len(self._source_bins))
        harms = np.maximum(np.maximum(self._lost_importance(), self._located_mistakes()), 0)
        return harms * min(1, drift / (harms.max() + 1e-12))

    def _lost_importance(self) -> Array:
        """Return how far each column's permutation importance has fallen, to trees that learned the source's labels."""
        shift = self._shift
        fitted = shift.source.half(0)
        reweighted = shift.source.mistakes._replace(weights=shift.source.mistakes.weights * shift.ratios)
        before = shift.source._replace(mistakes=reweighted).half(1)
        if not (len(fitted.labels) and len(before.labels)):
            return np.zeros(len(self._source_bins))
        examples = LabeledCells(fitted.cells, shift.code_counts, fitted.labels, fitted.mistakes.weights, self._classes)
        predict = examples.fit()

        def importance(rows: Rows) -> Array:
            rows = rows.take(slice(PERMUTED_ROWS))
            usual, permuted = permuted_misses(predict, rows.cells, rows.labels, fitted.cells)
            return np.average(permuted - usual, axis=1, weights=rows.mistakes.weights)

        lost = importance(before) - importance(shift.target.take(shift.is_supported))
        return lost * shift.target.mistakes.mean(shift.is_supported)

    def _located_mistakes(self) -> Array:
        """Return the unexpected mistakes that each column's worse bins have beyond their share, by cross-fitting."""
        shift = self._shift
        mistakes = shift.target.mistakes
        weights = mistakes.weights * shift.is_supported / mistakes.weights.sum()
        unexpected = mistakes.is_wrong - shift.expected_mistakes[1]
        unexpected = weights * (unexpected - np.average(unexpected, weights=weights))
        is_first = mistakes.groups % 2 == 0
        located = []
        for bins in self._target_bins:
            first, second = (np.bincount(bins[half], unexpected[half], BINS + 1) for half in (is_first, ~is_first))
            located.append(second[first > 0].sum() + first[second > 0].sum())
        return np.array(located)
