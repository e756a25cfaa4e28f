"""The domain and the fold of each source row, in the sample or beyond it."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, scramble
from dshift.io.rows import Block
from dshift.selection.domains import period_of
from dshift.selection.held_out import HeldOutRows
from dshift.selection.split import NEVER, Split, content_hashes
from dshift.stored import stored

UNSAMPLED = -1  # the code of a domain that the sample lacks


def domain_marks(block: Block, period_starts: Array) -> Array:
    """A number that is the same for the rows of one domain. With a time too, each domain's every period is one."""
    keys = np.zeros(len(block), np.int64) if block.domains is None else block.domains
    return keys * 16 + (0 if block.times is None else period_of(block.times, period_starts) + 1)


def content_of(block: Block) -> Array:
    """What tells a row from the others."""
    return block.numbers if block.numbers.shape[1] or not block.texts else next(iter(block.texts.values()))[:, None]


def _looked_up(keys: Array, known: Array, values: Array, default: int) -> Array:
    order = np.argsort(known)
    nearest = order[np.minimum(np.searchsorted(known, keys, sorter=order), len(known) - 1)]
    return np.where(known[nearest] == keys, values[nearest], default)


@stored("folds")
@dataclass(frozen=True)
class Folds:
    split: Split  # these two are of the sample's rows
    domains: Array
    held: HeldOutRows
    period_starts: Array
    marks: Array  # of each domain
    held_marks: Array  # of each held-out row: its rank, or the hash of its content if the source repeats rows
    has_repeats: bool

    @classmethod
    def of(cls, sample: Block, split: Split, domains: Array, held: HeldOutRows, period_starts: Array) -> "Folds":
        marks = domain_marks(sample, period_starts)[np.unique(domains, return_index=True)[1]]
        has_repeats = np.mean(split.originals != np.arange(len(sample))) > 0.01
        held_marks = _row_marks(sample.take(held.rows), has_repeats)
        return cls(split, domains, held, period_starts, marks, held_marks, bool(has_repeats))

    def domains_of(self, block: Block) -> Array:
        if len(self.marks) == 1:
            return np.zeros(len(block), int)
        return _looked_up(domain_marks(block, self.period_starts), self.marks, np.arange(len(self.marks)), UNSAMPLED)

    def folds_of(self, block: Block) -> Array:
        """The fold that these rows must not inform. If the source repeats rows, the block needs every column."""
        if self.split.kind == "rows":
            return _looked_up(_row_marks(block, self.has_repeats), self.held_marks, self.held.folds, NEVER)
        by_domain = self.split.folds[np.unique(self.domains, return_index=True)[1]]
        return np.append(by_domain, self.split.count)[self.domains_of(block)]  # an unsampled one may be the latest


def _row_marks(block: Block, by_content: bool) -> Array:
    return content_hashes(content_of(block)) if by_content else scramble(block.ranks, 0, 0)
