"""Multiple imputation (Rubin, 1987) of one column, from its distribution given the other columns.

Boosted trees predict which of a few bins the column's value lies in, and a value is drawn from source rows in that bin.
A classifier's mean prediction over such draws is its prediction without the column, with no need to fit it again.
"""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.learners import boosting
from dshift.learners.examples import Examples, Inputs
from dshift.learners.trees import Trees
from dshift.methods.discretisation import Bins
from dshift.stored import stored

NUMBER_BINS = 10
CATEGORY_BINS = 24
DONORS = 16  # the source's values that are kept of each bin
BOOSTING_ROUNDS = 100  # at most. They stop early
EARLY_STOPPING_PERIOD = 6  # one row in so many is in the early-stopping set
MIN_BOOSTED_ROWS = 60


@stored("imputer")
@dataclass(frozen=True)
class Imputer:
    """The distribution of one column given some others.

    Attributes:
        donors: Evenly spaced quantiles of the source's values in each bin, of shape (bins, DONORS).
        prior: The share of the source in each bin.
        is_category: Whether each predictor holds a category's codes.
        trees: The classifier of the bins. With none, the column is taken to be independent of the others.

    Example:
        >>> x = np.random.default_rng(0).normal(size=2000)
        >>> imputer = Imputer.fit(x, 0, x[:, None], np.zeros(1, int))
        >>> proba = imputer.bin_proba(np.array([[-1.0], [1.0]]))
        >>> imputer.draw(proba, np.full(2, 0.5), DONORS // 2).round().tolist()
        [-1.0, 1.0]
    """

    donors: Array
    prior: Array
    is_category: Array
    trees: Trees | None

    @classmethod
    def fit(cls, column: Array, code_count: int, predictors: Array, predictor_code_counts: Array) -> "Imputer":
        """Fit the imputer to source rows in a random order.

        Args:
            column: The column to impute, of shape (rows,).
            code_count: How many codes it can hold, or zero if it is numeric.
            predictors: The other columns, of shape (rows, predictors). There may be none.
            predictor_code_counts: The same count for each of those.
        """
        bins = Bins.fit(column, code_count, CATEGORY_BINS if code_count else NUMBER_BINS)
        _, labels, counts = np.unique(bins(column), return_inverse=True, return_counts=True)
        levels = (np.arange(DONORS) + 0.5) / DONORS
        donors = [np.sort(column[labels == label])[(levels * count).astype(int)] for label, count in enumerate(counts)]
        is_category = predictor_code_counts > 0
        trees = None
        if len(counts) > 1 and predictors.shape[1] and len(column) >= MIN_BOOSTED_ROWS:
            examples = Examples(
                inputs=_as_inputs(predictors, is_category),
                labels=labels,
                weights=np.ones(len(labels), np.float32),
                is_early_stopping=np.arange(len(labels)) % EARLY_STOPPING_PERIOD == 0,
                code_counts=predictor_code_counts[is_category],
                classes=len(counts),
            )
            trees = boosting.fit_trees(examples, BOOSTING_ROUNDS, seed=0)
        return cls(np.array(donors), counts / counts.sum(), is_category, trees)

    def bin_proba(self, predictors: Array) -> Array:
        """Return each row's probability of each bin, of shape (rows, bins)."""
        if self.trees is None:
            return np.tile(self.prior, (len(predictors), 1))
        return np.exp(log_softmax(self.trees(_as_inputs(predictors, self.is_category))))

    def draw(self, proba: Array, levels: Array, donor: Array | int) -> Array:
        """Draw a value for each row by inverse transform sampling.

        Args:
            proba: What `bin_proba` gave.
            levels: For each row, the quantile of its distribution to take, between 0 and 1.
            donor: Which of the bin's donors to take.
        """
        bins = np.sum(np.cumsum(proba[:, :-1], axis=1) < levels[:, None], axis=1)
        return self.donors[bins, donor]


def _as_inputs(predictors: Array, is_category: Array) -> Inputs:
    """Return some columns as the trees take them."""
    largest = np.finfo(np.float32).max
    numbers = np.clip(predictors[:, ~is_category], -largest, largest)
    return Inputs(np.ascontiguousarray(numbers, np.float32), np.ascontiguousarray(predictors[:, is_category], np.int32))
