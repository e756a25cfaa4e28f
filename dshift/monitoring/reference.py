"""What a model's columns usually look like, and how far the source's own domains stray from that."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array, groups_of
from dshift.maps.encoders import BLANK, UNSEEN
from dshift.stored import stored

SHUFFLED_COLUMNS = 48


@stored("column-summary")
@dataclass(frozen=True)
class Summary:
    """Of some rows. Each array has an entry for each column, and NaN where that is not known."""

    rows: int
    blank: Array  # the share of cells
    varied: Array  # the share of filled cells that differ from the commonest value
    typical: Array  # that value
    mean: Array
    spread: Array  # the standard deviation
    shares: dict[int, Array]  # of each code among the filled cells, for the columns that are categories

    @classmethod
    def of(cls, cells: Array, code_counts: Array) -> "Summary":
        """`cells` is compact: NaN or code 0 where blank."""
        blank, varied, typical, mean, spread = np.full((5, cells.shape[1]), np.nan)
        shares = {}
        for i, column in enumerate(np.asfortranarray(cells).T):
            filled = column[column != BLANK] if code_counts[i] else column[~np.isnan(column)]
            blank[i] = 1 - len(filled) / len(column)
            if not len(filled):
                continue
            values, counts = np.unique(filled, return_counts=True)
            varied[i], typical[i] = 1 - counts.max() / len(filled), values[counts.argmax()]
            if code_counts[i]:
                shares[i] = np.bincount(filled.astype(int), minlength=code_counts[i]) / len(filled)
            else:
                mean[i], spread[i] = filled.mean(), filled.std()
        return cls(len(cells), blank, varied, typical, mean, spread, shares)


class Gaps(NamedTuple):
    """How a summary differs from the usual one, for each column. Zero is no difference."""

    blank: Array  # the share of the usually filled cells that are blank
    stuck: Array  # the log of how many times fewer cells differ from the commonest value
    shrunk: Array  # the log of how many times smaller the spread is
    grown: Array
    shifted: Array  # in the usual deviations
    unseen: Array  # the share of cells in a category that the source lacks
    mixed: Array  # the total variation between the categories' shares

    @classmethod
    def between(cls, batch: Summary, usual: Summary) -> "Gaps":
        unseen, mixed = np.zeros((2, len(usual.mean)))
        for i in batch.shares.keys() & usual.shares.keys():
            unseen[i] = batch.shares[i][UNSEEN] - usual.shares[i][UNSEEN]
            mixed[i] = np.abs(batch.shares[i] - usual.shares[i]).sum() / 2
        scale = np.where(usual.spread > 0, usual.spread, np.nan)
        # A column that seldom varies may well not do so in a batch, so a few cells' worth is always allowed.
        stuck = np.log((usual.varied + 1 / usual.rows) / (batch.varied + 3 / batch.rows))
        lumpy = 3 / (np.nan_to_num(usual.varied, nan=1) * batch.rows + 1e-9)
        ratio = np.log(((batch.spread / scale) ** 2 + lumpy) / (1 + lumpy) + 1e-12) / 2
        blank = (batch.blank - np.nan_to_num(usual.blank)) / (1 - np.nan_to_num(usual.blank) + 10 / batch.rows)
        gaps = blank, stuck, -ratio, ratio, np.abs(batch.mean - usual.mean) / scale, unseen, mixed
        return cls(*np.maximum(np.nan_to_num(gaps), 0))


@stored("reference")
@dataclass(frozen=True)
class Reference:
    names: tuple[str, ...]
    code_counts: Array
    source: Summary
    target: Summary | None  # of the rows that the model was adapted to
    strays: Array  # (kinds of gap, columns): how far the source's domains go
    reliance: Array  # of the model on each column, from 0 to 1
    basis: str  # "domains", "stand-ins", or "moments" where only each column's mean and deviation were kept


def strays_of(domains: Sequence[Array], source: Summary, code_counts: Array) -> Array:
    """The widest gaps of these groups of source rows. Among many, the widest few are left out."""
    summaries = [Summary.of(cells, code_counts) for cells in domains]
    gaps = np.array([Gaps.between(summary, source) for summary in summaries] or [Gaps.between(source, source)])
    for i in np.flatnonzero(code_counts).tolist():  # a category that one domain alone has would be unseen in it
        present = [(row, summary.shares[i]) for row, summary in enumerate(summaries) if i in summary.shares]
        alone = np.sum([shares > 0 for _, shares in present], axis=0) == 1
        for row, shares in present if len(present) > 1 else ():
            gaps[row, Gaps._fields.index("unseen"), i] = shares[alone].sum()
    return np.quantile(gaps, 0.95, axis=0, method="higher")


def worth_shuffling(cells: Array, labels: Array) -> Array:
    """To see how much a model leans on them. In a wide table, the columns whose means differ most between classes."""
    cells = np.nan_to_num(cells)
    centred = (cells - cells.mean(axis=0)) / (cells.std(axis=0) + 1e-12)
    between = sum(len(rows) * centred[rows].mean(axis=0) ** 2 for rows in groups_of(labels))
    return np.sort(np.argsort(-between, kind="stable")[:SHUFFLED_COLUMNS])
