"""What every task of a `select` is given: the settings, the sampled rows, and how those are split."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dshift.arrays import Array
from dshift.deciding.basis import reserved_of
from dshift.io.columns.schema import Schema
from dshift.io.rows import Block, Rows
from dshift.io.table import ASKED
from dshift.maps.candidate import RowsFor, SourceRows
from dshift.maps.heads import FitOptions
from dshift.pipeline.execution.held import held
from dshift.pipeline.execution.tasks import Output
from dshift.pipeline.reading.sampling import Sampler, Samples
from dshift.pipeline.search.budget import Budget
from dshift.pipeline.search.folds import Folds
from dshift.pipeline.settings import Settings
from dshift.selection.split import watched_rows


@dataclass(frozen=True)
class Problem:
    """Its methods that give rows are for tasks. A worker keeps those rows from one task to the next."""

    settings: Settings
    full_schema: Schema
    sampler: Sampler
    tables: dict[str, Rows]
    classes: int
    budget: Budget
    index_memory: int  # the bytes that an index of the source may take
    sampled: Output[Samples]
    split: Output[Folds] | None = None  # the tasks that look at the sample before it is split have none

    @property
    def schema(self) -> Schema:
        """The schema of the sampled rows, in which blanks stay blank and a category is one column."""
        return self.sampler.schema

    @property
    def source(self) -> Rows:
        return self.tables["source"]

    @property
    def plain(self) -> bool:
        return self.settings.is_plain("labeled" in self.tables)

    @property
    def options(self) -> FitOptions:
        return FitOptions(self.budget.effort, self.settings.seed, self.settings.k, self.settings.engine)

    def samples(self) -> Samples:
        return held("sample", self.sampled.key, self.sampled.load)

    def sample(self, role: str) -> Block:
        """The sampled rows of a table; or no rows, if the user has no such table."""
        blocks = self.samples().blocks
        block = blocks[role] if role in blocks else blocks["source"].take(slice(0))
        return block.take(slice(len(self.reserved()), None)) if role == "labeled" else block

    def reserved(self) -> Block:
        """The target's labelled rows that nothing is fitted on, so that they can back a guarantee."""
        blocks = self.samples().blocks
        if "labeled" not in blocks or self.plain or self.tables["labeled"].table.find(ASKED):
            return blocks["source"].take(slice(0))
        return blocks["labeled"].take(slice(reserved_of(len(blocks["labeled"]))))

    def target(self) -> Block:
        """The target's rows that may be looked at: the unlabelled ones, unless the labelled ones are more."""
        return max(self.sample("target"), self.sample("labeled"), key=len)

    def folds(self) -> Folds:
        assert self.split
        return held("split", self.split.key, self.split.load)

    def sample_folds(self) -> Array:
        """For each row of the source's sample, the fold that it must not inform."""
        return held("sample-folds", self.sampled.key, lambda: self.folds().folds_of(self.sample("source")))

    def log_prior(self) -> Array:
        """The log share of each class in the source. It is finite even for one that only the target has."""
        source = self.sample("source")
        assert source.weights is not None
        mass = np.bincount(source.labels, source.weights / source.weights.mean(), self.classes) + 0.1
        return np.log(mass / mass.sum())

    def rows_for(self, block: Block) -> RowsFor:
        return partial(self.schema.take, block.numbers, block.texts)

    def source_rows(self, names: tuple[str, ...], rows: Array, weights: Array) -> SourceRows:
        """These rows of the source's sample, as a candidate on these columns learns from them."""
        source, folds = self.sample("source"), self.folds()
        block = source if len(rows) == len(source) else source.take(rows)
        watched = watched_rows(folds.split.originals[rows], block.labels, self.settings.seed)
        cells, target = (self.rows_for(table)(names) for table in (block, self.target().take(slice(10_000))))
        return SourceRows(cells, block.labels, weights, folds.domains[rows], watched, self.classes, target)
