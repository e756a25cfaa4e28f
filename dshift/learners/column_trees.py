"""Quick boosted trees on a matrix of plain columns, for the analyses that need a model other than the selected one."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.learners import boosting
from dshift.learners.examples import Examples, Inputs

ROUNDS = 100  # at most. They stop early
EARLY_STOPPING_PERIOD = 8  # one row in so many is in the early-stopping set
MAX_CLASSES = 32  # the rarer ones are learned as one, since each leaf has a score for every class
FOLDS = 3
MIN_ROWS = 20  # from fewer, only the class prior is learned


@dataclass(frozen=True)
class LabeledCells:
    """Labelled rows in a random order.

    Attributes:
        cells: A number or a category's code for each row and column. A missing number is NaN.
        code_counts: How many codes each column can hold, or zero if it is numeric.
        labels: The class code of each row.
        weights: The weight of each row.
        classes: The number of classes.
    """

    cells: Array
    code_counts: Array
    labels: Array
    weights: Array
    classes: int

    def take(self, rows: Array) -> "LabeledCells":
        """Return the rows that a mask or some indices select."""
        return replace(self, cells=self.cells[rows], labels=self.labels[rows], weights=self.weights[rows])

    def fit(self) -> Callable[[Array], Array]:
        """Fit gradient-boosted trees, and return the function from any rows' cells to their class probabilities."""
        mass = np.bincount(self.labels, self.weights, self.classes) + 1e-9
        if len(self.labels) < MIN_ROWS or not self.cells.shape[1]:
            return lambda cells: np.tile(mass / mass.sum(), (len(cells), 1))
        learned_as = np.minimum(np.argsort(np.argsort(-mass, kind="stable")), MAX_CLASSES - 1)
        share_within = mass / np.bincount(learned_as, mass)[learned_as]
        examples = Examples(
            inputs=self._inputs(self.cells),
            labels=learned_as[self.labels].astype(np.int32),
            weights=(self.weights / self.weights.mean()).astype(np.float32),
            is_early_stopping=np.arange(len(self.labels)) % EARLY_STOPPING_PERIOD == EARLY_STOPPING_PERIOD - 1,
            code_counts=self.code_counts[self.code_counts > 0],
            classes=min(self.classes, MAX_CLASSES),
        )
        trees = boosting.fit_trees(examples, ROUNDS, seed=0)
        return lambda cells: np.exp(log_softmax(trees(self._inputs(cells))))[:, learned_as] * share_within

    def cross_fit(self, groups: Array) -> tuple[Array, Callable[[Array], Array]]:
        """Fit trees without each fold in turn, with the rows of one of these numbered groups in one fold.

        Returns:
            Each row's out-of-fold probabilities, and the function that gives the trees' mean for any other rows.
        """
        folds = groups % FOLDS
        proba = np.empty((len(self.labels), self.classes))
        fits = []
        for fold in np.unique(folds):
            fits.append(self.take(folds != fold).fit())
            proba[folds == fold] = fits[-1](self.cells[folds == fold])
        return proba, lambda cells: np.mean([predict(cells) for predict in fits], axis=0)

    def _inputs(self, cells: Array) -> Inputs:
        """Return some rows as the trees take them."""
        is_category = self.code_counts > 0
        return Inputs(
            np.ascontiguousarray(cells[:, ~is_category], np.float32),
            np.ascontiguousarray(cells[:, is_category], np.int32),
        )
