"""How many rows and rounds the budget buys. It is spent by a formula of cost, never by a clock."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from dshift.maps.candidate import Candidate
from dshift.pipeline.memory import SAMPLE_CELLS
from dshift.selection.split import FOLDS

DEFAULT_MINUTES, DEFAULT_EFFORT = 10, 3.0
ROWS_AT_EFFORT_ONE, FOLD_ROWS_AT_EFFORT_ONE = 250_000, 20_000
MOST_PART_ROWS = 500_000
SCORED_ROWS = 60_000  # by each map, while it is judged
INDEX_ROWS_AT_EFFORT_ONE = 40_000
EFFORTS = [2 ** (step / 4) for step in range(-16, 41)]


@dataclass(frozen=True)
class Budget:
    effort: float
    rows: int  # of the source, that the final maps learn from
    parts: int  # that those are cut into, each small enough for one worker
    fold_rows: int  # that a map which is only validated learns from

    @property
    def part_rows(self) -> int:
        return -(-self.rows // self.parts)

    @property
    def index_rows(self) -> int:
        """Of the source, that each finalist embeds and indexes."""
        return min(self.part_rows, round(INDEX_ROWS_AT_EFFORT_ONE * self.effort))

    @classmethod
    def at(cls, effort: float, source_rows: int, width: int) -> "Budget":
        rows = min(source_rows, max(2000, round(ROWS_AT_EFFORT_ONE * effort**2)))
        parts = -(-rows // max(2000, min(MOST_PART_ROWS, SAMPLE_CELLS // max(width, 1))))
        return cls(effort, rows, parts, max(1000, round(FOLD_ROWS_AT_EFFORT_ONE * min(effort, 3))))

    def seconds(self, candidates: Sequence[Candidate], classes: int, variants: int) -> float:
        """`variants` is 2 where each map is also fitted with the source's domains aligned."""
        total = 0.0
        for candidate in candidates:
            head = candidate.head
            whole = candidate.shape(self.part_rows, classes, self.effort)
            fold = candidate.shape(min(self.fold_rows, self.part_rows), classes, self.effort)
            fitting = head.fit_cost(whole, self.effort) + FOLDS * head.fit_cost(fold, self.effort)
            refining = 3 * (self.rows - self.part_rows) * head.row_cost(whole, self.effort) * head.learns_in_parts
            total += variants * (fitting + refining) + min(SCORED_ROWS, 6 * self.rows) * head.row_cost(
                fold, self.effort
            )
        return total


def budget_of(
    minutes: float | None,
    candidates: Sequence[Candidate],
    source_rows: int,
    width: int,
    classes: int,
    variants: int,
    row_seconds: float,
) -> Budget:
    """The greatest effort that the minutes pay for. Encoding a row takes `row_seconds`.

    By default it goes to rows first: past DEFAULT_EFFORT, more rounds gain little and slow every later prediction.
    """
    enough = math.inf if minutes else max(1.0, math.sqrt(source_rows / ROWS_AT_EFFORT_ONE) * 2**0.25)
    budgets = [Budget.at(effort, source_rows, max(width, classes)) for effort in EFFORTS if effort <= enough]
    if not minutes:
        budgets = [replace(budget, effort=min(budget.effort, DEFAULT_EFFORT)) for budget in budgets]
    seconds = 60 * (minutes or DEFAULT_MINUTES)
    paid = [b for b in budgets if b.seconds(candidates, classes, variants) + b.rows * row_seconds <= seconds]
    best = [budgets[0], *paid][-1]
    if any(candidate.head.learns_in_parts for candidate in candidates):
        return best
    return replace(best, rows=best.part_rows, parts=1)
