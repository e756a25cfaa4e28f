"""The paper's three rules: their splits, their statistics as chunk → combine, and their choices.

Bhattacharjee, Rittler and Chaudhuri, "Beyond Discrepancy". docs/papers.md lists the departures.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dshift.arrays import Array
from dshift.stored import stored

RULES = ("source-margin", "contraction", "target-risk")
LAMBDA = 3.0

Range = tuple[int, int]


@dataclass(frozen=True)
class Splits:
    """Ranges of the source's seeded order."""

    final: Range
    train: Range = (0, 0)
    loss: Range = (0, 0)
    margin: Range = (0, 0)
    target_margin: Range = (0, 0)

    @classmethod
    def of(cls, rule: str, rows: int) -> "Splits":
        if rule == "target-risk":
            return cls(final=(0, rows))
        parts = 4 if rule == "source-margin" else 5
        *others, final = ((i * rows // parts, (i + 1) * rows // parts) for i in range(parts))
        return cls(final, *others)


@stored("statistics")
@dataclass(frozen=True)
class Statistics:
    """Of a share of the rows. Adding the shares gives the statistics of the whole."""

    errors: float = 0.0
    scored: float = 0.0
    source_margin: float = math.inf
    target_margin: float | None = None
    target_mistakes: Array = field(default_factory=lambda: np.zeros(0, bool))

    def __add__(self, other: "Statistics") -> "Statistics":
        margins = [margin for margin in (self.target_margin, other.target_margin) if margin is not None]
        return Statistics(
            self.errors + other.errors,
            self.scored + other.scored,
            min(self.source_margin, other.source_margin),
            max(margins, default=None),
            np.concatenate([self.target_mistakes, other.target_mistakes]),
        )

    @property
    def source_loss(self) -> float:
        return self.errors / self.scored

    @property
    def target_risk(self) -> float:
        return float(self.target_mistakes.mean())


def gaps_between(first: Array, second: Array) -> Array:
    return np.linalg.norm(first.astype(np.float64) - second, axis=1)


def source_margin(first: Array, second: Array, first_votes: Array, second_votes: Array) -> float:
    """Algorithm 4: the least distance within a pair of rows that were voted differently."""
    return float(gaps_between(first, second)[first_votes != second_votes].min(initial=math.inf))


def preserving(statistics: Sequence[Statistics], rows: int) -> Array:
    """Φ_ε, relative to the least loss as in Lemma 18's proof: the printed rule admits nothing on noisy labels."""
    losses = np.array([found.source_loss for found in statistics])
    return losses <= losses.min() + rows ** (-1 / 3)


def objective(rule: str, found: Statistics) -> float:
    if rule == "target-risk":
        return -found.target_risk
    return found.source_margin - LAMBDA * (found.target_margin or 0.0)


def ranking(rule: str, statistics: Sequence[Statistics], rows: int) -> list[int]:
    """Best first. Equal candidates keep the order in which they were given."""
    admitted = np.ones(len(statistics), bool) if rule == "target-risk" else preserving(statistics, rows)
    return sorted(range(len(statistics)), key=lambda i: (not admitted[i], -objective(rule, statistics[i])))
