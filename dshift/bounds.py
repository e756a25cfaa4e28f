"""Both papers' bounds, as numbers. Each says what it assumes, and whether it is vacuous.

[BRC] Bhattacharjee, Rittler and Chaudhuri, "Beyond Discrepancy".
[PGL] Pagnoni, Gramatovici and Liu, "PAC Learning Guarantees Under Covariate Shift".
docs/papers.md checks the derivations, and says where a printed formula needs correcting.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from dshift.errors import InputError

__all__ = [
    "Bound",
    "chebyshev_support",
    "discrepancy",
    "distance_dimension_finite",
    "distance_dimension_linear",
    "distance_dimension_subsets",
    "error_by_total_variation",
    "error_by_weight_ratio",
    "estimation_rows",
    "rejection_rows",
    "target_labels",
    "target_labels_finite",
]

_UNAFFORDABLE_ROWS = 1e9
_COVARIATE_SHIFT = "one labelling function in both domains"


@dataclass(frozen=True)
class Bound:
    """`vacuous` is true of an error bound of 1 or more, and of a need for over a billion rows."""

    name: str
    value: float
    formula: str
    assumes: str
    vacuous: bool = False

    def __float__(self) -> float:
        return float(self.value)


def _check(low: float, high: float, *, ends: bool = True, **values: float) -> None:
    for name, value in values.items():
        if not (low <= value <= high if ends else low < value < high):
            span = f"[{low:g}, {high:g}]" if ends else f"({low:g}, {high:g})"
            raise InputError(f"{name} must lie in {span}, not {value!r}.")


def _rows(name: str, value: float, formula: str, assumes: str) -> Bound:
    return Bound(
        name, math.ceil(value) if math.isfinite(value) else value, formula, assumes, value > _UNAFFORDABLE_ROWS
    )


def distance_dimension_finite(candidates: int) -> Bound:
    """The distance dimension of any finite Φ: shattering d comparisons takes 2^d maps.

    Args:
        candidates: How many maps there are.
    """
    _check(1, math.inf, candidates=candidates)
    return Bound("distance dimension of a finite Φ", math.log2(candidates), "log₂|Φ|", "nothing")


def distance_dimension_subsets(columns: int, size: int) -> Bound:
    """The distance dimension of Cor_{D,K} ([BRC] Theorem 2).

    Args:
        columns: D, the number of columns.
        size: K, the columns that a map keeps.
    """
    _check(1, columns, size=size)
    return Bound("distance dimension of Cor(D,K)", size * math.log2(columns), "K·log₂D", "nothing")


def distance_dimension_linear(columns: int) -> Bound:
    """The distance dimension of Proj_{D,K}, for every K ([BRC] Theorem 2).

    Args:
        columns: D, the number of columns.
    """
    _check(1, math.inf, columns=columns)
    return Bound("distance dimension of Proj(D,K)", columns**2, "D²", "Euclidean distance")


def target_labels(dimension: float, source_rows: int, epsilon: float, delta: float, constant: float = 1.0) -> Bound:
    """Labels with which Algorithm 1 comes within ε of the Bayes risk ([BRC] Theorem 7), up to an unknown constant.

    Args:
        dimension: The distance dimension of the class of maps.
        source_rows: How many labelled source rows there are.
        epsilon: The excess that is allowed.
        delta: The chance that the bound may fail.
        constant: What to take for the unknown constant.
    """
    _check(0, math.inf, dimension=dimension, constant=constant)
    _check(1, math.inf, source_rows=source_rows)
    _check(1e-12, 1, ends=False, epsilon=epsilon, delta=delta)
    return _rows(
        "target labels (Theorem 7)",
        constant * (dimension * math.log(source_rows + dimension) + math.log(1 / delta)) / epsilon**2,
        "c·(∂·ln(n + ∂) + ln(1/δ)) / ε²",
        f"the Statistical IRM assumption, and n large enough. The paper leaves c open: with c = {constant:g} this is "
        "an order of growth, not a guarantee",
    )


def target_labels_finite(candidates: int, epsilon: float, delta: float) -> Bound:
    """Labels with which Algorithm 1 comes within ε of the best candidate, by Hoeffding and a union bound.

    Args:
        candidates: How many maps there are.
        epsilon: The excess that is allowed.
        delta: The chance that the bound may fail.
    """
    _check(1, math.inf, candidates=candidates)
    _check(1e-12, 1, ends=False, epsilon=epsilon, delta=delta)
    return _rows(
        "target labels (finite Φ)",
        2 * math.log(2 * candidates / delta) / epsilon**2,
        "2·ln(2|Φ|/δ) / ε²",
        "labels drawn at random from the target, and maps fixed before they are seen",
    )


def error_by_weight_ratio(source_error: float, weight_ratio: float) -> Bound:
    """The most that the target's error can be, given the weight ratio ([PGL] Theorem 1).

    Args:
        source_error: The classifier's error on the source.
        weight_ratio: w, the most that p_target / p_source can be.
    """
    _check(0, 1, source_error=source_error)
    _check(1, math.inf, weight_ratio=weight_ratio)
    value = weight_ratio * source_error if math.isfinite(weight_ratio) else math.inf
    assumes = f"{_COVARIATE_SHIFT}, and p_target ≤ w·p_source everywhere"
    return Bound("target error, by weight ratio", value, "w·error_S", assumes, value >= 1)


def error_by_total_variation(source_error: float, total_variation: float) -> Bound:
    """The most that the target's error can be, by [PGL] equation 7 as printed. It holds with d in place of 2d.

    Args:
        source_error: The classifier's error on the source.
        total_variation: d, the total variation distance between the domains.
    """
    _check(0, 1, source_error=source_error, total_variation=total_variation)
    value = source_error + 2 * total_variation
    assumes = f"{_COVARIATE_SHIFT}. The 2 can be dropped, which gives {source_error + total_variation:.4g}"
    return Bound("target error, by total variation", value, "error_S + 2d", assumes, value >= 1)


def discrepancy(source_errors: Sequence[float], target_errors: Sequence[float]) -> Bound:
    """The largest gap between a candidate's errors in the two domains ([PGL] Definition 4).

    Args:
        source_errors: Each candidate's error on the source.
        target_errors: Each one's error on the target, in the same order.
    """
    if not len(source_errors) or len(source_errors) != len(target_errors):
        raise InputError("discrepancy needs a source error and a target error for each candidate.")
    for error in (*source_errors, *target_errors):
        _check(0, 1, error=error)
    value = max(abs(source - target) for source, target in zip(source_errors, target_errors, strict=True))
    assumes = "that the errors are exact; the noise of measured ones inflates it"
    return Bound("discrepancy over the candidates", value, "max |error_S − error_T|", assumes, value >= 1)


def estimation_rows(cells: int, weight_ratio: float, epsilon: float, delta: float) -> Bound:
    """m₁: rows of each domain after which accepted rows are within ε of the target ([PGL] Lemma 1).

    Args:
        cells: How many values a row can take.
        weight_ratio: w, the most that p_target / p_source can be.
        epsilon: The excess that is allowed.
        delta: The chance that the bound may fail.
    """
    _check(1, math.inf, cells=cells, weight_ratio=weight_ratio)
    _check(1e-12, 1, ends=False, epsilon=epsilon, delta=delta)
    return _rows(
        "m₁, rows to estimate the ratio",
        math.log(4 * cells / delta) * 2**11 * cells * weight_ratio * weight_ratio / epsilon**3,
        "2¹¹·n·w²·ln(4n/δ) / ε³",
        "n cells, and p_target ≤ w·p_source. A worst case: real needs are far smaller",
    )


def rejection_rows(accepted_rows: int, weight_ratio: float, delta: float) -> Bound:
    """m₂: source rows from which so many are accepted, with probability 1 − δ/4 ([PGL] section 4.1).

    Args:
        accepted_rows: How many rows must be accepted.
        weight_ratio: w, the most that p_target / p_source can be.
        delta: The chance that the bound may fail.
    """
    _check(1, math.inf, accepted_rows=accepted_rows, weight_ratio=weight_ratio)
    _check(0, 1, ends=False, delta=delta)
    tail = math.log(4 / delta)
    chernoff = weight_ratio * (accepted_rows + tail + math.sqrt(tail**2 + 2 * accepted_rows * tail))
    return _rows(
        "m₂, rows to sample from",
        accepted_rows * weight_ratio * weight_ratio * tail,
        "m′·w²·ln(4/δ)",
        f"p_target ≤ w·p_source. Rows are accepted at the rate 1/w, not 1/w², so {chernoff:,.0f} suffice",
    )


def chebyshev_support(deviation: float, epsilon: float) -> Bound:
    """The width of a range about the mean that holds all but ε/2 of a distribution ([PGL] section 4.1).

    Args:
        deviation: The distribution's standard deviation.
        epsilon: The excess that is allowed.
    """
    _check(0, math.inf, deviation=deviation)
    _check(1e-12, 1, ends=False, epsilon=epsilon)
    return _rows(
        "n, cells that matter",
        2 * deviation * math.sqrt(2 / epsilon),
        "2s·√(2/ε)",
        "whole-number values with deviation at most s. It is for one domain: two with different means need twice "
        "as many",
    )
