"""What every task of a run needs: its tables, its schema, and the way to its sample."""

import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dshift.arrays import Array, spans
from dshift.io.location import Location
from dshift.io.schema import Schema
from dshift.maps.feature_map import Domain, FeatureMap
from dshift.maps.recipe import Sample
from dshift.neighbors.index import Index, Points
from dshift.neighbors.sharded import build_index
from dshift.pipeline.execution import checkpoints
from dshift.pipeline.execution.held import held
from dshift.pipeline.rows import Block, Rows
from dshift.pipeline.settings import Settings

EMBEDDED_CELLS = 2**20


def embed(fitted: FeatureMap, schema: Schema, block: Block, domain: Domain) -> Points:
    coordinates = fitted.embed(schema.take(block.numbers, block.texts, fitted.inputs), domain)
    return Points(coordinates, block.labels, block.ranks, block.weights)


@dataclass(frozen=True)
class Study:
    settings: Settings
    schema: Schema
    classes: int
    source: Rows
    target: Rows | None
    labeled: Rows | None
    work: Location
    sample_rows: int
    kept_rows: int
    holds_source: bool
    index_memory: int
    token: str = field(default_factory=lambda: uuid.uuid4().hex)

    def blocks(self) -> dict[str, Block]:
        return held("sample", self.token, lambda: checkpoints.load(self.work / "sample.npz"))

    def sample(self, inputs: Sequence[str], target_labels: bool = True) -> Sample:
        blocks = {role: block.take(slice(self.sample_rows)) for role, block in self.blocks().items()}
        source, nothing = blocks["source"], blocks["source"].take(slice(0))
        labeled = blocks.get("labeled", nothing) if target_labels else nothing
        target = blocks.get("target", blocks.get("labeled", nothing))
        rows = [self.schema.take(block.numbers, block.texts, inputs) for block in (source, target, labeled)]
        own = self.schema.only(inputs)
        return Sample(
            rows[0],
            source.labels,
            self.classes,
            rows[1],
            rows[2],
            labeled.labels,
            own.mean,
            own.deviation,
            own.indicators,
            source.weights,
        )

    def layout(self, inputs: Sequence[str]) -> dict[str, Array]:
        return self.schema.only(inputs).places

    def points(self, fitted: FeatureMap, low: int, high: int, held_out: bool | None = None) -> Iterator[Points]:
        """The source rows ranked in [low, high) under a map; or only every fourth of them, or only the others."""
        blocks: Iterator[Block]
        if kept := self._kept(high):
            step = max(1, EMBEDDED_CELLS // max(self.schema.only(fitted.inputs).load, 4))
            schema, blocks = self.schema, (kept.take(slice(a, b)) for a, b in spans(high, step, low))
        else:
            schema = self.schema.only(fitted.inputs)
            blocks = self.source.scan(schema, low, high)
        for block in blocks:
            rows = schema.take(block.numbers, block.texts, fitted.inputs)
            wanted = slice(None) if held_out is None else np.flatnonzero((block.ranks % 4 == 0) == held_out)
            raw = Points(rows, block.labels, block.ranks, block.weights).take(wanted)
            if len(raw):
                yield replace(raw, coordinates=fitted.embed(raw.coordinates, "source"))

    def _kept(self, rows: int) -> Block | None:
        """At least so many of the source's first rows, if a worker keeps them."""
        if rows <= self.kept_rows:
            return self.blocks()["source"]
        return held("bulk", self.token, lambda: self.source.whole(self.schema)) if self.holds_source else None

    def index(self, fitted: FeatureMap, low: int, high: int, held_out: bool | None = None) -> Index:
        return build_index(self.points(fitted, low, high, held_out), self.classes, self.index_memory)


def regrouped(blocks: Iterator[Points], cells: int = EMBEDDED_CELLS) -> Iterator[Points]:
    """Larger blocks, in which a query has nearer predecessors and is answered sooner."""
    waiting: list[Points] = []
    for block in blocks:
        waiting.append(block)
        if sum(points.coordinates.size for points in waiting) >= cells:
            yield Points.join(waiting)
            waiting = []
    if waiting:
        yield Points.join(waiting)
