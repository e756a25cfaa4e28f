"""The names and the words for what the test of a column has found. Nothing here decides whether there is a fault."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array, cached_property
from dshift.candidates.encoders import UNSEEN_CODE
from dshift.monitor import distances
from dshift.monitor.comparison import Comparison, is_measured
from dshift.monitor.distributions import Distribution, filled_cells
from dshift.monitor.findings import LARGE_HARM, LOSSES, Finding
from dshift.monitor.reference import Summary, spread_of

MOST_ROWS = 0.6  # with fewer outside the range, it is those rows that have moved, and not the column


class Fault(NamedTuple):
    """A kind of fault, and the words that follow the column's name."""

    kind: str
    words: str


@dataclass(frozen=True)
class FaultNamer:
    """Describes how one column of a batch differs from what is usual.

    Attributes:
        cells: The column's values.
        known: The distribution of the nearest known batch.
        categories: The column's categories. A number has none.
        summary: The statistics of the source, or of a target that labels have shown to be sound.
        column: The column's index in those.
    """

    cells: Array
    known: Distribution
    categories: Sequence[str]
    summary: Summary
    column: int

    @cached_property
    def batch(self) -> Distribution:
        """The distribution of the cells."""
        return Distribution.of(self.cells, bool(self.categories))

    def blank(self) -> Fault:
        """Describe too many missing values."""
        usual = self.summary.blank[self.column]
        usually = "" if np.isnan(usual) else f", against {usual:.0%} as a rule"
        return Fault("blank", f"is blank in {self.batch.missing:.0%} of rows{usually}")

    def recoded(self) -> Fault:
        """Describe too many categories that the source lacks."""
        return Fault("recoded", f"has values that the source lacks in {self.batch.share_of(UNSEEN_CODE):.0%} of rows")

    def stuck(self) -> Fault:
        """Describe a spike at one value."""
        value = distances.highest_spike(self.batch, self.known)
        return Fault("stuck", f"is stuck at {self._shown(value)} in {self.batch.share_of(value):.0%} of rows")

    def more_frequent(self) -> Fault:
        """Describe a change in the frequencies of the values."""
        return Fault("shifted", f"has other frequencies than usual: {self._largest_gain()}")

    def negated(self) -> Fault:
        """Describe a change of sign."""
        return Fault("negated", "has the opposite of its usual sign")

    def renumbered(self) -> Fault:
        """Describe codes that have changed places."""
        return Fault("renumbered", f"seems to have had its codes exchanged: {self._largest_gain()}")

    def moved(self) -> Fault:
        """Describe any other change: of a category's frequencies, or of a number's range, scale, spread or mean."""
        if self.categories:
            return self.more_frequent()
        low, high = distances.usual_range(self.known)
        filled = filled_cells(self.cells, is_category=False)
        below = np.mean(filled < low)
        above = np.mean(filled > high)
        if distances.out_of_range(self.batch, self.known) and below + above < MOST_ROWS:
            side = "below" if below > above else "above"
            return Fault("shifted", f"is {side} its usual range in {max(below, above):.0%} of rows")

        mean, spread = spread_of(filled)
        usual_mean = self.summary.mean[self.column]
        usual_spread = self.summary.spread[self.column]
        means = f"{mean:.4g}, against {usual_mean:.4g}"
        if not (usual_spread > 0 and spread > 0):
            return Fault("shifted", f"has a mean of {means}")
        ratio = spread / usual_spread
        if 1 / 2 < ratio < 2:
            gap = _figure(abs(mean - usual_mean) / usual_spread)
            return Fault(
                "shifted", f"is {gap} deviations {'below' if mean < usual_mean else 'above'} its usual mean: {means}"
            )
        if abs(mean / ratio - usual_mean) < 1.5 * usual_spread:
            return Fault("rescaled", f"is {_figure(ratio)} times its usual size")
        return Fault("spread", f"has {_figure(ratio)} times its usual spread")

    def _largest_gain(self) -> str:
        """Return the words for the value that has gained most."""
        usual = self.known.share_of(self.batch.values)
        index = (self.batch.shares - usual).argmax()
        shown = self._shown(self.batch.values[index])
        return f"{shown} is {self.batch.shares[index]:.0%} of rows, against {usual[index]:.0%}"

    def _shown(self, value: float) -> str:
        """Return a value as the user knows it."""
        if not self.categories:
            return f"{value:.6g}"
        return "an unseen value" if value == UNSEEN_CODE else repr(self.categories[int(value) - UNSEEN_CODE - 1])


def column_finding(batch: Comparison, column: int, fault: Fault, share: float, status: str) -> Finding:
    """Return the finding of a fault that touches this share of a column's rows."""
    name = batch.reference.names[column]
    importance = float(batch.reference.reliance[column])
    measured = batch.known(column, is_measured)
    outside = min(distances.out_of_range(batch.distributions[column], known) for known in measured)
    return Finding(
        name=name,
        status=status,
        fault=fault.kind,
        what=f"`{name}` {fault.words}",
        harm=share * importance,
        column=column,
        extrapolates=fault.kind not in LOSSES and outside * importance >= LARGE_HARM,
        needs_repair=status == "broken",
    )


def _figure(value: float) -> str:
    """Format a number to two significant digits, and never in scientific notation."""
    return np.format_float_positional(value, precision=2, fractional=False, trim="-")
