"""What a model keeps of its source and its target, to check later batches against."""

import calendar
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from dshift.arrays import Array, groups_of
from dshift.monitoring.envelope import Envelope
from dshift.monitoring.summary import Summary
from dshift.stored import stored

SHUFFLED_COLUMNS = 48
CALENDAR_WORDS = {
    name.casefold()
    for names in (calendar.month_name, calendar.month_abbr, calendar.day_name, calendar.day_abbr)
    for name in names
}


@stored("usual")
@dataclass(frozen=True)
class Usual:
    summary: Summary  # of all the rows
    envelopes: tuple[Envelope, ...]  # for each column

    @classmethod
    def of(cls, cells: Array, batches: Sequence[Array], code_counts: Array) -> "Usual":
        """`batches` are the parts of those rows, each of which could have come as one batch."""
        envelopes = (
            Envelope.of([batch[:, i] for batch in batches or [cells]], bool(codes))
            for i, codes in enumerate(code_counts)
        )
        return cls(Summary.of(cells, code_counts), tuple(envelopes))


@stored("batch-reference")
@dataclass(frozen=True)
class Reference:
    names: tuple[str, ...]
    code_counts: Array
    source: Usual
    target: Usual | None
    reliance: Array  # of the model on each column, from 0 to 1
    basis: str  # "domains", "stand-ins", or "moments" where only each column's mean and deviation were kept
    calendar: tuple[str, ...] = ()  # the columns that follow it, or are for another reason checked only for blanks
    # The largest share of repeated rows in a domain, the domains' usual size, and the rows that were looked at.
    repeats: tuple[float, int, int] | None = None
    domains: dict[str, float] = field(default_factory=dict)  # the share of each that a batch is expected to hold
    # For each text that is read by its words alone: their hashes, and the least share of them that is usual.
    words: dict[str, tuple[Array, float]] = field(default_factory=dict)

    @property
    def usuals(self) -> list[Usual]:
        return [self.source, *filter(None, [self.target])]


def follows_the_calendar(column: Array, categories: Sequence[str]) -> bool:
    """Whether it names months or weekdays; or, in the order of time, stays the same for many rows on end."""
    if categories and set(categories) <= CALENDAR_WORDS:
        return True
    shares = np.unique(column := np.nan_to_num(column), return_counts=True)[1] / len(column)
    return bool(np.mean(column[1:] != column[:-1]) < (1 - shares @ shares) / 10)


def worth_shuffling(cells: Array, labels: Array) -> Array:
    """To see how much a model leans on them. In a wide table, the columns whose means differ most between classes."""
    cells = np.nan_to_num(cells)
    centred = (cells - cells.mean(axis=0)) / (cells.std(axis=0) + 1e-12)
    between = sum(len(rows) * centred[rows].mean(axis=0) ** 2 for rows in groups_of(labels))
    return np.sort(np.argsort(-between, kind="stable")[:SHUFFLED_COLUMNS])
