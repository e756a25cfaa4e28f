"""Repairs: feature maps that bring a batch with a bad column back within the source.

A repair undoes a change, such as another unit, or does without the column. This is the case of the first paper's
Theorem 5, in which a map that drops a column is the right one. The model is not fitted again without the column: its
predictions are averaged over the values that the other columns make likely, which is multiple imputation.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from dshift.adaptation.classifier import Prediction
from dshift.arrays import Array, hashed_uniform
from dshift.methods.multiple_imputation import DONORS, Imputer
from dshift.stored import stored

DRAWS = DONORS
DRAW_STREAM = 42


@stored("affine-undo")
@dataclass(frozen=True)
class Rescaling:
    """Undoes a change of a number's unit, origin or sign.

    Attributes:
        factor: What to multiply each value by.
        offset: What to add then.
        common_values: The source's frequent values, in order. A tree may split just there, so rounding matters.
        snap: A result this near to one of those becomes it.
    """

    factor: float = 1.0
    offset: float = 0.0
    common_values: Array = field(default_factory=lambda: np.zeros(0))
    snap: float = 0.0

    def __call__(self, cells: Array) -> Array:
        """Return the values as the source would have had them."""
        restored = cells * self.factor + self.offset
        if not len(self.common_values):
            return restored
        midpoints = (self.common_values[1:] + self.common_values[:-1]) / 2
        nearest = self.common_values[np.searchsorted(midpoints, restored)]
        return np.where(np.abs(nearest - restored) <= self.snap, nearest, restored)


@stored("code-undo")
@dataclass(frozen=True)
class Renumbering:
    """Undoes a permutation of a category's codes. `codes` has the source's code for each of the batch's."""

    codes: Array

    def __call__(self, cells: Array) -> Array:
        """Return the codes as the source would have had them."""
        return self.codes[cells.astype(int)].astype(cells.dtype)


@stored("faulty-cells")
@dataclass(frozen=True)
class FaultyCells:
    """Says which cells of a column are at fault. By default all are.

    Attributes:
        values: If given, just the cells that have one of these are. One may be NaN.
        sound_range: If given, just those outside this range are.
        genuine_share: The share of those that are sound all the same, since the source has that value too.
    """

    values: tuple[float, ...] = ()
    sound_range: tuple[float, float] | None = None
    genuine_share: float = 0.0

    @property
    def is_everything(self) -> bool:
        """Whether no cell of the column is used."""
        return not self.values and self.sound_range is None

    def __call__(self, cells: Array) -> Array:
        """Return whether each cell is at fault."""
        if self.sound_range:
            return (cells < self.sound_range[0]) | (cells > self.sound_range[1])
        if not self.values:
            return np.ones(len(cells), bool)
        return np.isin(cells, self.values) | (np.isnan(cells) & np.isnan(self.values).any())


@stored("avoidance")
@dataclass(frozen=True)
class Avoidance:
    """Does without some cells of a column.

    Attributes:
        faulty: Which cells.
        imputer: The column's distribution given its predictors.
        predictors: The position of each of those in the model's matrix of numbers.
        is_category: Whether the column holds a category's codes.
    """

    faulty: FaultyCells
    imputer: Imputer
    predictors: Array
    is_category: bool


@stored("column-repair")
@dataclass(frozen=True)
class Repair:
    """The repair of one feature: an undoing, an avoidance, or the first and then the second.

    Attributes:
        feature: Its name.
        fault: The kind of its fault.
        position: Its position in the model's matrix of numbers.
        origin: The position to read it from, which is another only if two columns were swapped.
        undo: What restores its values, if anything can.
        avoidance: What does without the values that are still at fault, if any are.
        avoided_share: The share of the rows that do without it, in the batch that it was chosen for.
        may_be_drift: Whether nothing rules out that the column had really moved, and was right as it came.
    """

    feature: str
    fault: str
    position: int
    origin: int
    undo: Rescaling | Renumbering | None = None
    avoidance: Avoidance | None = None
    avoided_share: float = 0.0
    may_be_drift: bool = False


@stored("repairs")
@dataclass(frozen=True)
class Repairs:
    """The repairs of a model, which it applies to a matrix of numbers before it predicts. By default there are none."""

    columns: tuple[Repair, ...] = ()

    def __bool__(self) -> bool:
        return bool(self.columns)

    @property
    def certain(self) -> "Repairs":
        """The repairs of the changes that cannot be drift."""
        return Repairs(tuple(repair for repair in self.columns if not repair.may_be_drift))

    def undone(self, numbers: Array) -> Array:
        """Return some rows with every change undone that can be."""
        if not any(repair.undo for repair in self.columns):
            return numbers
        restored = numbers.copy(order="K")
        for repair in self.columns:
            if repair.undo:
                restored[:, repair.position] = repair.undo(numbers[:, repair.origin])
        return restored

    def imputed(self, undone: Array, at_random: bool = False) -> Array:
        """Return rows that are `undone` already, with one value in place of each faulty cell (single imputation).

        That is the median of its distribution; or `at_random` a draw, so that the rows look like a sound batch.
        """
        imputed = undone
        for stream, cells in enumerate(self._faulty_cells(undone)):
            levels = np.full(len(cells.rows), 0.5)
            donors = np.full(len(cells.rows), DONORS // 2)
            if at_random:
                levels = hashed_uniform(cells.rows, 2 * stream, DRAW_STREAM)
                donors = (DONORS * hashed_uniform(cells.rows, 2 * stream + 1, DRAW_STREAM)).astype(int)
            imputed = imputed.copy(order="K") if imputed is undone else imputed
            imputed[cells.rows, cells.position] = cells.draw(levels, donors)
        return imputed

    def as_if_sound(self, numbers: Array) -> Array:
        """Return some rows as they might have been with no fault: each change undone, and each faulty cell redrawn."""
        return self.imputed(self.undone(numbers), at_random=True)

    def predict(self, undone: Array, predict: Callable[[Array, Array | slice], Prediction]) -> Prediction:
        """Return the mean prediction of rows that are `undone` already, over the likely values of their faulty cells.

        The draws are a Latin hypercube, and the same for every row, so a row's answer does not depend on its batch.

        Args:
            undone: The rows.
            predict: Takes the numbers of some of the rows, and which rows those are.
        """
        faulty = list(self._faulty_cells(undone))
        if not faulty:
            return predict(undone, slice(None))
        orders = [
            np.arange(DRAWS),
            *(np.random.default_rng(seed).permutation(DRAWS) for seed in range(len(faulty) - 1)),
        ]
        numbers = undone.copy(order="K")
        proba = supported = None
        total_proba: Array | float = 0.0
        support_votes = np.zeros(len(undone), int)
        for draw in range(DRAWS):
            has_changed = np.zeros(len(undone), bool)
            for cells, order in zip(faulty, orders, strict=True):
                # A bin's middle value serves a number. A category's last bin has unlike values, which take turns.
                donor = (7 * draw) % DONORS if cells.avoidance.is_category else DONORS // 2
                values = cells.draw(np.full(len(cells.rows), (order[draw] + 0.5) / DRAWS), donor)
                earlier = numbers[cells.rows, cells.position]
                has_changed[cells.rows] |= (values != earlier) & ~(np.isnan(values) & np.isnan(earlier))
                numbers[cells.rows, cells.position] = values
            if proba is None or supported is None:
                _, proba, supported = predict(numbers, slice(None))
            elif has_changed.any():
                rows = np.flatnonzero(has_changed)
                _, proba[rows], supported[rows] = predict(numbers[rows], rows)
            total_proba = total_proba + proba
            support_votes += supported
        mean_proba = np.asarray(total_proba) / DRAWS
        return Prediction(mean_proba.argmax(axis=1), mean_proba, 2 * support_votes >= DRAWS)

    def _faulty_cells(self, undone: Array) -> Iterator["_CellsToImpute"]:
        """Yield the cells to impute in each column that has some."""
        for repair in self.columns:
            if avoidance := repair.avoidance:
                rows = np.flatnonzero(avoidance.faulty(undone[:, repair.position]))
                if len(rows):
                    proba = avoidance.imputer.bin_proba(undone[np.ix_(rows, avoidance.predictors)])
                    given = undone[rows, repair.position]
                    yield _CellsToImpute(avoidance, repair.position, rows, given, proba)


@dataclass(frozen=True)
class _CellsToImpute:
    """One column's faulty cells: their rows, the values that they were `given`, and the probabilities of their bins."""

    avoidance: Avoidance
    position: int
    rows: Array
    given: Array
    bin_proba: Array

    def draw(self, levels: Array, donor: Array | int) -> Array:
        """Return each cell's value at this quantile of a mixture: of the given value, and of the imputer's."""
        genuine = self.avoidance.faulty.genuine_share
        drawn = self.avoidance.imputer.draw(self.bin_proba, (levels - genuine) / (1 - genuine), donor)
        return np.where(levels < genuine, self.given, drawn)
