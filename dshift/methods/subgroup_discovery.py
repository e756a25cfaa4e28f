"""Subgroup discovery: finding rules of one or two columns that describe the rows on which a classifier got worse.

A segment has got worse if its error has risen above that of the source's rows under the same rule, and by more than the
other rows' error has (a difference in differences). Rows that the source has nothing like are held to its overall
error. The rule with the largest z-score is sought by a beam search, less a penalty for each condition.

So many rules are tried that the best is significant on any data. So the search sees half of the rows, and its rule is
tested once on the other half. Further segments are sought among the rows that remain (sequential covering).
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.methods.effective_sample_size import inverse_design_effect, scaled_to_effective_size
from dshift.methods.shift_decomposition import Mistakes

MAX_SEGMENTS = 3
QUANTILES = 32  # of a number, at which a rule may cut it
MAX_LISTED_CODES = 3  # of a category, in one condition
BEAM_WIDTH = 8
CONDITION_PENALTY = 9.0  # of the squared z-score, for each further threshold or value
MIN_IMPROVEMENT = 1.5  # the factor by which a rule of two columns must have risen further than each condition alone
CONFIRMING_Z = 2.33  # a one-sided test at 1%
MIN_RISE = 0.02  # of a segment's error
MIN_ROWS = 10  # inside a segment and outside it, in each half


class Condition(NamedTuple):
    """A condition on one column: that it has one of some codes, is missing, or lies above `low` and up to `high`."""

    column: int
    low: float = -np.inf
    high: float = np.inf
    codes: tuple[int, ...] = ()
    is_missing: bool = False

    def holds(self, cells: Array) -> Array:
        """Return whether each row of a matrix meets it."""
        values = cells[:, self.column]
        if self.codes:
            return np.isin(values, self.codes)
        return np.isnan(values) if self.is_missing else (values > self.low) & (values <= self.high)

    @property
    def size(self) -> int:
        """How many thresholds or values it names."""
        return len(self.codes) or self.is_missing or int(np.isfinite([self.low, self.high]).sum())


class Segment(NamedTuple):
    """A confirmed rule, with the rows that meet it.

    Attributes:
        conditions: Those that a row must all meet.
        in_target: Whether each target row meets them.
        baseline_error: The error of the source's rows under the same rule, or its overall error if it has none such.
    """

    conditions: tuple[Condition, ...]
    in_target: Array
    baseline_error: float


def find_segments(
    cells: tuple[Array, Array], code_counts: Array, source: Mistakes, target: Mistakes, is_supported: Array
) -> list[Segment]:
    """Return the segments that have got worse and are confirmed on held-out rows, in the order of their discovery.

    Args:
        cells: The source's rows and the target's, as a number or a category's code for each column.
        code_counts: How many codes each column can hold, or zero if it is numeric.
        source: The mistakes on held-out source rows.
        target: The mistakes on the target's rows.
        is_supported: Whether each target row lies within the source's support.

    Example:
        >>> before, after = np.random.default_rng(0).integers(10, size=(2, 2000, 3)).astype(float)
        >>> source = Mistakes(np.zeros(2000, bool), np.ones(2000), np.arange(2000))
        >>> target = source._replace(is_wrong=after[:, 1] > 7)
        >>> (segment,) = find_segments((before, after), np.zeros(3, int), source, target, np.ones(2000, bool))
        >>> [(condition.column, condition.low) for condition in segment.conditions]
        [(1, 7.0)]
    """
    pooled = np.vstack(cells)
    counts = np.vstack([_counts(source, None), _counts(target, is_supported)])
    overall_error = source.mean(source.is_wrong)
    is_searched = np.concatenate([source.groups, target.groups]) % 2 == 0
    is_target = np.arange(len(pooled)) >= len(cells[0])
    columns = [
        _Column.of(column, pooled[:, column], int(code_count), is_searched & is_target)
        for column, code_count in enumerate(code_counts)
    ]

    segments: list[Segment] = []
    remains = np.ones(len(pooled), bool)
    for _ in range(MAX_SEGMENTS):
        conditions = _Search(pooled, columns, counts, remains & is_searched, overall_error).best_rule()
        if not conditions:
            break
        is_inside = _meets(conditions, pooled)
        is_held_out = remains & ~is_searched
        inside = counts[is_held_out & is_inside].sum(axis=0)
        if _z_scores(inside, counts[is_held_out].sum(axis=0), overall_error) < CONFIRMING_Z:
            break
        baseline_error = float(_rise(counts[is_inside].sum(axis=0), overall_error).expected)
        if remains[is_inside & is_target].mean() > 0.5:  # or it is only an earlier segment with a wider edge
            segments.append(Segment(conditions, is_inside[is_target], baseline_error))
        remains &= ~is_inside
    return segments


def _counts(mistakes: Mistakes, is_supported: Array | None) -> Array:
    """Return what each row adds to the source's rows and mistakes, and to the target's rows, mistakes and new rows."""
    weights = scaled_to_effective_size(mistakes.weights) * inverse_design_effect(mistakes.is_wrong, mistakes.groups)
    zeros = np.zeros(len(weights))
    if is_supported is None:
        return np.column_stack([weights, weights * mistakes.is_wrong, zeros, zeros, zeros])
    return np.column_stack([zeros, zeros, weights, weights * mistakes.is_wrong, weights * ~is_supported])


class _Rise(NamedTuple):
    """How far some target rows' error lies above the one that is `expected` of them, and the variance of that."""

    value: Array
    variance: Array
    expected: Array


def _rise(totals: Array, overall_error: float) -> _Rise:
    """Return the rise in error of each set of rows, whose sums of `_counts` are along the last axis."""
    source_rows, source_mistakes, rows, mistakes, unsupported_rows = np.moveaxis(np.maximum(totals, 0), -1, 0)
    rows = np.maximum(rows, 1e-9)
    supported_share = 1 - unsupported_rows / rows
    source_error = (source_mistakes + overall_error) / (source_rows + 1)
    expected = supported_share * source_error + (1 - supported_share) * overall_error
    pooled_error = (source_mistakes + mistakes + 1) / (source_rows + rows + 2)
    variance = pooled_error * (1 - pooled_error) * (1 / rows + supported_share**2 / (source_rows + 1))
    return _Rise(mistakes / rows - expected, variance, expected)


def _z_scores(inside: Array, everything: Array, overall_error: float) -> Array:
    """Return for each set of rows the lesser z-score of its rise, and of that rise's lead over the other rows'."""
    outside = everything - inside
    own = _rise(inside, overall_error)
    rest = _rise(outside, overall_error)
    lead = (own.value - rest.value) / np.sqrt(own.variance + rest.variance)
    is_testable = (inside[..., 2] >= MIN_ROWS) & (outside[..., 2] >= MIN_ROWS) & (own.value >= MIN_RISE)
    return np.where(is_testable, np.maximum(0, np.minimum(own.value / np.sqrt(own.variance), lead)), 0)


def _meets(conditions: Sequence[Condition], cells: Array) -> Array:
    """Return whether each row meets all the conditions."""
    return np.logical_and.reduce([condition.holds(cells) for condition in conditions])


@dataclass(frozen=True)
class _Column:
    """A column in bins. Those of a number lie between `edges`, with one more for missing values. A code is its own."""

    index: int
    bins: Array
    edges: Array | None

    @classmethod
    def of(cls, index: int, values: Array, code_count: int, is_searched: Array) -> "_Column":
        """Bin a column, at rounded quantiles of the searched rows if it is numeric."""
        if code_count:
            return cls(index, values.astype(int), None)
        filled = values[is_searched & ~np.isnan(values)]
        cuts = np.unique(filled)
        if len(cuts) > QUANTILES:
            cuts = np.quantile(filled, np.arange(1, QUANTILES) / QUANTILES, method="lower")
        steps = np.diff(np.unique(cuts))
        decimals = 1 - int(np.floor(np.log10(steps.min()))) if len(steps) else 6
        edges = np.concatenate([[-np.inf], np.unique(cuts.round(decimals)), [np.inf]])
        return cls(index, np.where(np.isnan(values), len(edges) - 1, np.searchsorted(edges, values) - 1), edges)


@dataclass(frozen=True)
class _Search:
    """The beam search for one rule, among the rows that `is_searched` selects."""

    cells: Array
    columns: Sequence[_Column]
    counts: Array
    is_searched: Array
    overall_error: float

    def best_rule(self) -> tuple[Condition, ...]:
        """Return the conditions of the rule with the best penalised score, or none if no rule has any."""
        singles = sorted(self._best_conditions((), self.columns), key=lambda scored: -scored[0])[:BEAM_WIDTH]
        rules: list[tuple[float, tuple[Condition, ...]]] = [(score, (first,)) for score, first in singles]
        for _, first in singles:
            others = [column for column in self.columns if column.index != first.column]
            for _, second in sorted(self._best_conditions((first,), others), key=lambda scored: -scored[0])[:1]:
                # The first threshold was set while the second column's other rows still diluted it.
                for score, refined in self._best_conditions((second,), [self.columns[first.column]]):
                    if self._improves_on_its_parts((refined, second)):
                        rules.append((score, (refined, second)))
        return max(rules, key=lambda scored: scored[0])[1] if rules else ()

    def _improves_on_its_parts(self, rule: tuple[Condition, ...]) -> bool:
        """Test a rule by the minimum improvement constraint, so that a second column does not merely trim a segment."""
        return self._lead(rule) >= MIN_IMPROVEMENT * max(self._lead((condition,)) for condition in rule)

    def _lead(self, rule: tuple[Condition, ...]) -> float:
        """Return the difference in differences: the rise in error under a rule, less that of the other rows."""
        is_inside = _meets(rule, self.cells)
        inside, outside = (self.counts[self.is_searched & rows].sum(axis=0) for rows in (is_inside, ~is_inside))
        return float(_rise(inside, self.overall_error).value - _rise(outside, self.overall_error).value)

    def _best_conditions(
        self, given: tuple[Condition, ...], columns: Sequence[_Column]
    ) -> Iterator[tuple[float, Condition]]:
        """Yield each column's best condition to add to the `given` ones, with the score of that rule."""
        rows = np.flatnonzero(self.is_searched & _meets(given, self.cells) if given else self.is_searched)
        counts = np.ascontiguousarray(self.counts[rows].T)
        everything = self.counts[self.is_searched].sum(axis=0)
        given_size = sum(condition.size for condition in given)
        for column in columns:
            bin_count = 1 if column.edges is None else len(column.edges)
            bins = column.bins[rows]
            by_bin = np.column_stack([np.bincount(bins, count, bin_count) for count in counts])
            z, condition = (
                self._best_codes(column, by_bin, everything)
                if column.edges is None
                else self._best_range(column, by_bin, everything)
            )
            if z:
                yield z**2 - CONDITION_PENALTY * (given_size + condition.size), condition

    def _best_codes(self, column: _Column, by_code: Array, everything: Array) -> tuple[float, Condition]:
        """Return the best condition on a category, which lists the few values that are worst alone, and its z-score."""
        worst = np.argsort(-_z_scores(by_code, everything, self.overall_error), kind="stable")[:MAX_LISTED_CODES]
        z = _z_scores(np.cumsum(by_code[worst], axis=0), everything, self.overall_error)
        best = int(np.argmax(z**2 - CONDITION_PENALTY * np.arange(len(z))))
        return float(z[best]), Condition(column.index, codes=tuple(sorted(worst[: best + 1].tolist())))

    def _best_range(self, column: _Column, by_bin: Array, everything: Array) -> tuple[float, Condition]:
        """Return the best condition on a number, which is a range of it or that it is missing, and its z-score."""
        assert column.edges is not None
        below = np.vstack([np.zeros(by_bin.shape[1]), np.cumsum(by_bin[:-1], axis=0)])
        starts, stops = np.triu_indices(len(column.edges), 1)
        sizes = np.isfinite(column.edges[starts]).astype(int) + np.isfinite(column.edges[stops])
        z = _z_scores(below[stops] - below[starts], everything, self.overall_error) * (sizes > 0)
        best = int(np.argmax(z**2 - CONDITION_PENALTY * np.maximum(sizes, 1)))
        z_if_missing = float(_z_scores(by_bin[-1], everything, self.overall_error))
        if z_if_missing > z[best]:
            return z_if_missing, Condition(column.index, is_missing=True)
        return float(z[best]), Condition(
            column.index, float(column.edges[starts[best]]), float(column.edges[stops[best]])
        )
