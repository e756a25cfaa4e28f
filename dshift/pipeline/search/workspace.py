"""What every task of a `select` needs, and where each stage keeps what it made."""

import uuid
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.deciding.basis import reserved_of
from dshift.io import records
from dshift.io.columns.schema import Schema
from dshift.io.location import Location
from dshift.io.rows import Block, Rows
from dshift.io.table import ASKED
from dshift.maps.candidate import FittedMap, RowsFor, SourceRows
from dshift.maps.heads import FitOptions
from dshift.pipeline.execution.held import held
from dshift.pipeline.reading.sampling import Sampler, Samples
from dshift.pipeline.search.budget import Budget
from dshift.pipeline.search.folds import Folds
from dshift.pipeline.settings import Settings
from dshift.selection.split import watched_rows

WHOLE_SOURCE = -1  # in place of a fold


class MapKey(NamedTuple):
    candidate: int
    fold: int
    aligned: bool  # whether each of the source's domains was aligned before it was fitted
    strand: int = 0  # of a fit that several tasks share

    def __str__(self) -> str:
        fold = "all" if self.fold == WHOLE_SOURCE else self.fold
        return f"{self.candidate}-{fold}{'-aligned' * self.aligned}" + (f"-{self.strand}" if self.strand else "")


@dataclass(frozen=True)
class Workspace:
    settings: Settings
    full_schema: Schema
    sampler: Sampler
    tables: dict[str, Rows]
    classes: int
    budget: Budget
    index_memory: int  # the bytes that an index of the source may take
    work: Location
    model: Location
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def schema(self) -> Schema:
        """Compact."""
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
        return held("sample", self.token, lambda: records.load(self.sampler.file))

    def sample(self, role: str) -> Block:
        """With no rows, if the user has no such table."""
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
        return held("split", self.token, lambda: records.load(self.work / "folds.npz"))

    def sample_folds(self) -> Array:
        """For each row of the source's sample, the fold that it must not inform."""
        return held("sample-folds", self.token, lambda: self.folds().folds_of(self.sample("source")))

    def log_prior(self) -> Array:
        """Of the source's classes, and finite even for one that only the target has."""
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

    def fitted(self, key: MapKey) -> FittedMap:
        return records.load(self.map_file(key))

    def map_file(self, key: MapKey) -> Location:
        return self.work / "maps" / f"{key}.npz"

    def held_out_scores(self, candidate: int, fold: int) -> Location:
        return self.work / "scores" / f"{candidate}-{fold}.zarr"

    def embedding(self, candidate: int) -> Location:
        return self.work / "embeddings" / f"{candidate}.zarr"
