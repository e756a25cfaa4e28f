"""This module detects data-quality faults in one column of a batch, and the share of rows that each affects.

A column may have too many missing values or unseen categories, be stuck at one value, or have changed its
location, scale or spread. Each test compares the batch with the most extreme of the known batches, and
allows a margin beyond that.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.candidates.encoders import UNSEEN_CODE
from dshift.monitor.reference import LEVELS, Envelope, Usual, filled_cells, spread_of

# A new batch may go further than any that is known: so far, and no further.
ODDS = 3  # times the odds of a blank, or of one value
REACH = 1.5  # times the column's spread; or times the gap between the known batches, if that is wider
SHRINKING = 4  # times less spread
NEARLY_ALL = 0.95
USUAL_VALUE = 0.25  # of the rows
LOSSES = ("blank", "stuck", "recoded")  # the faults that no adapting can undo


class Fault(NamedTuple):
    """A fault describes one thing that is wrong with a column, and the share of rows that it affects."""

    kind: str
    share: float  # of the rows, that it has touched
    words: str
    natural: bool = False  # whether another part of the population could well look so. It then breaks no batch
    in_target: bool = False  # whether the model's target had it too


def excess(share: float, most: float, rows: int, odds: float = 1) -> float:
    """Return the share of rows that must be faulty for `share` of them to show a symptom.

    The result is zero if sampling noise could explain the share, by a binomial limit of three standard errors.

    Args:
        share: The share of the batch's rows that show the symptom.
        most: The largest share that is usual.
        rows: The number of rows over which `share` was measured.
        odds: The factor by which the odds of `most` may grow before the symptom counts.
    """
    limit = odds * most / (odds * most + 1 - most)
    return (
        float((share - most) / (1 - most))
        if share > limit + 3 * np.sqrt(limit * (1 - limit) / rows) + 2 / rows
        else 0.0
    )


@dataclass(frozen=True)
class Column:
    """This class tests one column of a batch against what is usual for that column.

    `cells` holds the column's values, and `place` is its index in `usual`. A numeric column has no
    `categories`.
    """

    cells: Array
    categories: Sequence[str]
    usual: Usual
    place: int

    @property
    def envelope(self) -> Envelope:
        """Return the extremes that this column reached in the known batches."""
        return self.usual.envelopes[self.place]

    @cached_property
    def filled(self) -> Array:
        """Return the column's non-missing values, sorted."""
        return filled_cells(self.cells, bool(self.categories))

    def worst_fault(self, follows_calendar: bool) -> Fault | None:
        """Return the fault that affects the most rows, or None if there is no fault.

        Among faults that affect about as many rows, the simplest is chosen. A column that follows the calendar is
        tested only for missing values.
        """
        faults = [self._blank()]
        if len(self.filled) and not follows_calendar:
            of_values = (self._recoded, self._stuck) if self.categories else (self._stuck, self._moved, self._shrunk)
            share_filled = len(self.filled) / len(self.cells)
            faults += [fault._replace(share=fault.share * share_filled) for fault in (test() for test in of_values)]
        most = max(fault.share for fault in faults)
        if not most:
            return None
        fault = next(fault for fault in faults if fault.share >= 0.8 * most)
        return fault if fault.kind in LOSSES else fault._replace(natural=self._keeps_its_values(fault.share))

    def _blank(self) -> Fault:
        """Test whether the column has more missing values than usual."""
        share = 1 - len(self.filled) / len(self.cells)
        usual = self.usual.summary.blank[self.place]
        usually = "" if np.isnan(usual) else f", against {usual:.0%} as a rule"
        touched = excess(share, self.envelope.blank, len(self.cells), ODDS)
        return Fault("blank", touched, f"is blank in {share:.0%} of rows{usually}")

    def _recoded(self) -> Fault:
        """Test whether more rows than usual have a category that the source lacks."""
        share = float(np.mean(self.filled == UNSEEN_CODE))
        touched = excess(share, self.envelope.most_share_of(UNSEEN_CODE), len(self.filled), ODDS)
        return Fault("recoded", touched, f"has values that the source lacks in {share:.0%} of rows")

    def _stuck(self) -> Fault:
        """Test whether one value fills more rows than usual, as a default value would."""
        values, counts = np.unique(self.filled, return_counts=True)
        commonest = np.argsort(-counts)[:3]
        values = values[commonest]
        shares = counts[commonest] / len(self.filled)
        usual = [self.envelope.most_share_of(value) for value in values]
        heaps = np.array(
            [excess(share, most, len(self.filled), ODDS) for share, most in zip(shares, usual, strict=True)]
        )
        value = values[worst := heaps.argmax()]
        share = shares[worst]
        shown = repr(("", "an unseen value", *self.categories)[int(value)]) if self.categories else f"{value:.6g}"
        # A default makes one heap. Rows that come in groups make several, and a usual value may just be more usual.
        is_one_of_several = np.sum(heaps >= heaps[worst] / 3) > 1
        is_usual = usual[worst] >= USUAL_VALUE or (value in self.envelope.values and self._is_mostly_one_value)
        natural = bool(share < NEARLY_ALL and (is_one_of_several or is_usual))
        return Fault("stuck", float(heaps[worst]), f"is stuck at {shown} in {share:.0%} of rows", natural)

    @property
    def _is_mostly_one_value(self) -> bool:
        """Return whether one value usually fills more than half of the non-missing rows."""
        return bool(self.usual.summary.varied[self.place] < 0.5)

    def _keeps_its_values(self, touched: float) -> bool:
        """Return whether the column is like a flag whose rare values have only changed in frequency.

        `touched` is the share of rows that the suspected fault affects.
        """
        if not len(self.envelope.low):
            return False
        low = self.envelope.low[0]
        high = self.envelope.high[-1]
        beyond = np.mean((self.filled < low) | (self.filled > high))
        has_its_range = self.usual.summary.typical[self.place] in self.filled and 2 * np.ptp(self.filled) > high - low
        return bool(self._is_mostly_one_value and has_its_range and beyond < touched / 2)

    def _moved(self) -> Fault:
        """Test whether the column's quantiles lie far outside those of the known batches."""
        low = self.envelope.low
        high = self.envelope.high
        summary = self.usual.summary
        if not len(low):
            return Fault("shifted", 0.0, "")
        usual_mean = summary.mean[self.place]
        usual_spread = summary.spread[self.place]
        reach = REACH * np.maximum(usual_spread, high - low)
        below, above = self._outside(low - reach, high + reach)
        if not (share := min(1.0, below + above)):
            return Fault("shifted", 0.0, "")
        (mean, spread) = spread_of(self.filled)
        side = "below" if below > above else "above"
        if share < 0.6 or not usual_spread:
            return Fault("shifted", share, f"is far {side} its usual range in at least {share:.0%} of rows")
        if not 1 / 2 < spread / usual_spread < 2:
            return self._resized(share)
        gap = _figure(abs(mean - usual_mean) / usual_spread)
        means = f"{mean:.4g}, against {usual_mean:.4g}"
        return Fault("shifted", share, f"is {gap} deviations {side} its usual mean: {means}")

    def _outside(self, low: Array, high: Array) -> tuple[float, float]:
        """Return the shares of rows that lie too low and too high.

        `low` and `high` are the limits within which the quantile at each of `LEVELS` should lie.
        """
        rows = len(self.filled)
        below = np.searchsorted(self.filled, low) / rows
        above = 1 - np.searchsorted(self.filled, high, "right") / rows
        return (
            max(excess(share, level, rows) for share, level in zip(below, LEVELS, strict=True)),
            max(excess(share, 1 - level, rows) for share, level in zip(above, LEVELS, strict=True)),
        )

    def _shrunk(self) -> Fault:
        """Test whether the column's standard deviation is far below that of any known batch."""
        # A column that seldom varies may well not do so in a small batch.
        enough = len(self.filled) * np.nan_to_num(self.usual.summary.varied[self.place], nan=1) >= 20
        shrunk = enough and SHRINKING * self.filled.std() < self.envelope.least_spread
        return self._resized(1.0) if shrunk else Fault("spread", 0.0, "")

    def _resized(self, share: float) -> Fault:
        """Describe a change of spread, as a change of units if the mean has scaled with it."""
        (mean, spread) = spread_of(self.filled)
        summary = self.usual.summary
        ratio = spread / summary.spread[self.place]
        if abs(mean / (ratio + 1e-300) - summary.mean[self.place]) < 1.5 * summary.spread[self.place]:
            return Fault("rescaled", share, f"is {_figure(ratio)} times its usual size")
        return Fault("spread", share, f"has {_figure(ratio)} times its usual spread")

    def is_off_centre(self) -> bool:
        """Return whether the column's median lies outside the interquartile range of every known batch."""
        low = self.envelope.low
        if not (len(low) and len(self.filled)):
            return False
        return not low[LEVELS == 0.25][0] <= np.median(self.filled) <= self.envelope.high[LEVELS == 0.75][0]

    def beyond_the_source(self) -> Fault | None:
        """Return a fault if too many rows lie outside the usual interval, and otherwise None.

        This is no fault of the data feed. It flags rows on which the model must extrapolate.
        """
        low = self.envelope.low
        high = self.envelope.high
        if not (len(low) and len(self.filled)):
            return None
        share = float(np.mean((self.filled < low[0]) | (self.filled > high[-1])))
        touched = excess(share, 2 * LEVELS[0], len(self.filled))
        return Fault("shifted", touched, f"is outside its usual range in {share:.0%} of rows") if touched else None


def _figure(value: float) -> str:
    """Format a number to two significant digits, and never in scientific notation."""
    return np.format_float_positional(value, precision=2, fractional=False, trim="-")
