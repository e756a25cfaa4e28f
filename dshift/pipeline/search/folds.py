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
    whole_domains: bool  # whether each is a population like a target, which can be aligned and scored on its own
    held_names: list[str]  # of the held-out rows' domains
    target_labels: Array  # of its labelled rows
    unusable: list[str]  # columns that stand in for the domain, or mean something else in the target
    notices: list[str]

    @property
    def scored(self) -> list[int]:
        """The folds that have rows to score."""
        return np.unique(self.held.folds).tolist()

    def domains_of(self, block: Block) -> Array:
        if len(self.marks) == 1:
            return np.zeros(len(block), int)
        return _looked_up(domain_marks(block, self.period_starts), self.marks, np.arange(len(self.marks)), UNSAMPLED)

    def folds_of(self, block: Block) -> Array:
        """The fold that these rows must not inform. If the source repeats rows, the block needs every column."""
        if self.split.kind == "rows":
            return _looked_up(row_marks(block, self.has_repeats), self.held_marks, self.held.folds, NEVER)
        by_domain = self.split.folds[np.unique(self.domains, return_index=True)[1]]
        return np.append(by_domain, self.split.count)[self.domains_of(block)]  # an unsampled one may be the latest


def row_marks(block: Block, by_content: bool) -> Array:
    return content_hashes(content_of(block)) if by_content else scramble(block.ranks, 0, 0)
