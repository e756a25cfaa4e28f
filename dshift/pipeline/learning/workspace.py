"""What every task of a run that learns needs, and where each stage keeps what it made."""

import uuid
from dataclasses import dataclass, field
from functools import partial
from typing import NamedTuple

from dshift.arrays import Array
from dshift.io import records
from dshift.io.location import Location
from dshift.io.schema import Schema
from dshift.maps.heads import Terms
from dshift.maps.scored import RowsFor, ScoreMap
from dshift.pipeline.execution.held import held
from dshift.pipeline.learning.budget import Budget
from dshift.pipeline.rows import Block
from dshift.pipeline.settings import Settings
from dshift.selection.split import Split
from dshift.stored import stored

WHOLE_SOURCE = -1  # in place of a fold


@stored("sample")
@dataclass(frozen=True)
class Samples:
    blocks: dict[str, Block]  # "source" is the first part of the source; "target" and "labeled" if given
    domain_names: dict[int, str]
    times_are_dates: bool


@stored("dealt")
@dataclass(frozen=True)
class Dealt:
    """For each row of the source's sample."""

    split: Split
    domains: Array
    period_starts: Array  # by which the rows of other parts find their domain


@stored("stand-in")
@dataclass(frozen=True)
class StandIn:
    kind: str
    domain: str
    start: int
    stop: int

    @property
    def rows(self) -> slice:
        return slice(self.start, self.stop)


@stored("stand-ins")
@dataclass(frozen=True)
class StandIns:
    """Of one fold. The whole ones come first."""

    block: Block
    each: list[StandIn]


class MapKey(NamedTuple):
    candidate: int
    fold: int
    aligned: bool  # whether each of the source's domains was aligned before it was fitted

    def __str__(self) -> str:
        return f"{self.candidate}-{'all' if self.fold == WHOLE_SOURCE else self.fold}{'-aligned' * self.aligned}"


@dataclass(frozen=True)
class Workspace:
    settings: Settings
    full_schema: Schema
    schema: Schema  # compact
    classes: int
    budget: Budget
    work: Location
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    @property
    def terms(self) -> Terms:
        return Terms(self.budget.effort, self.settings.seed, self.settings.k, self.settings.engine)

    def samples(self) -> Samples:
        return held("sample", self.token, lambda: records.load(self.sample_file))

    def dealt(self) -> Dealt:
        return held("split", self.token, lambda: records.load(self.split_file))

    def rows_for(self, block: Block) -> RowsFor:
        return partial(self.schema.take, block.numbers, block.texts)

    def fitted(self, key: MapKey) -> ScoreMap:
        return records.load(self.map_file(key))

    @property
    def sample_file(self) -> Location:
        return self.work / "sample.npz"

    @property
    def split_file(self) -> Location:
        return self.work / "split.npz"

    @property
    def geometry_file(self) -> Location:
        return self.work / "geometry.npz"

    @property
    def pools_file(self) -> Location:
        return self.work / "pools.npz"

    @property
    def classifier_file(self) -> Location:
        return self.work / "classifier.npz"

    def piece_file(self, role: str, part: int, start: int) -> Location:
        """The rows of one span of a table that belong to one part of its sample."""
        return self.work / "pieces" / f"{role}-{part}-{start}.npz"

    def stand_ins_file(self, fold: int) -> Location:
        return self.work / "stand-ins" / f"{fold}.npz"

    def held_out_file(self, fold: int) -> Location:
        """The labels and weights of the fold's whole stand-ins."""
        return self.work / "stand-ins" / f"{fold}-labels.npz"

    def map_file(self, key: MapKey) -> Location:
        return self.work / "maps" / f"{key}.npz"

    def refined_file(self, part: int) -> Location:
        return self.work / "refined" / f"{part}.npz"

    def embedding(self, candidate: int, fold: int) -> Location:
        return self.work / "embeddings" / f"{candidate}-{fold}.zarr"

    def sides_file(self, first: int) -> Location:
        return self.work / "sides" / f"{first}.npz"
