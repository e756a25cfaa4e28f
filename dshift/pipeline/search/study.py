"""What every task of a run needs: its tables, its schema, and the way to its sample."""

import hashlib
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from dshift.arrays import Array, spans
from dshift.io import records
from dshift.io.location import Location
from dshift.io.schema import Schema
from dshift.maps.feature_map import Domain, FeatureMap
from dshift.maps.recipe import Recipe, Sample
from dshift.neighbors.audit import choose_engine
from dshift.neighbors.index import Index, Points, bytes_per_row
from dshift.neighbors.sharded import build_index
from dshift.pipeline.execution.checkpoints import Checkpointed
from dshift.pipeline.execution.held import held
from dshift.pipeline.rows import Block, Part, Rows
from dshift.pipeline.settings import Settings
from dshift.selection.evidence import source_folds
from dshift.selection.split import content_hashes, hashes_if_repeated, indexed_and_scored

EMBEDDED_CELLS = 2**20


def embed(fitted: FeatureMap, schema: Schema, block: Block, domain: Domain) -> Points:
    coordinates = fitted.embed(schema.take(block.numbers, block.texts, fitted.inputs), domain)
    return Points(coordinates, block.labels, block.ranks, block.weights)


def _content(block: Block) -> Array:
    return block.numbers if block.numbers.shape[1] else next(iter(block.texts.values()))[:, None]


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
        return held("sample", self.token, lambda: records.load(self.work / "sample.npz"))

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
            self.hashes(),
        )

    def hashes(self) -> Array | None:
        """Of the sample's rows, if many are repeats."""
        source = self.blocks()["source"].take(slice(self.sample_rows))
        return held("split", self.token, lambda: hashes_if_repeated(_content(source)))

    def fit(self, recipe: Recipe, sample: Sample, rows: Array | None) -> FeatureMap:
        """`recipe.fit`, done once and stored. A choice of columns has nothing to fit."""
        if recipe.columns is not None:
            return recipe.fit(sample, rows)
        seen = rows.tobytes() if recipe.supervised and rows is not None else b""
        name = hashlib.sha256(repr((recipe.name, len(sample.labeled))).encode() + seen).hexdigest()[:16]
        return Checkpointed(self.work / "maps" / f"{name}.npz", lambda: recipe.fit(sample, rows))()

    def fit_for_race(self, recipe: Recipe) -> FeatureMap:
        sample = self.sample(recipe.inputs)
        return self.fit(recipe, sample, source_folds(sample)[0][0])

    def sides(self, block: Block) -> tuple[Array, Array]:
        """Which of a block's rows are indexed, and which scored. With repeats, the block must have every column."""
        return indexed_and_scored(block.ranks, None if self.hashes() is None else content_hashes(_content(block)))

    def layout(self, inputs: Sequence[str]) -> dict[str, Array]:
        return self.schema.only(inputs).places

    def points(self, fitted: FeatureMap, low: int, high: int, held_out: bool | None = None) -> Iterator[Points]:
        """The source rows ranked in [low, high) under a map; or only those that are scored, or indexed."""
        for schema, block in self._blocks(fitted, low, high, None):
            rows = schema.take(block.numbers, block.texts, fitted.inputs)
            wanted = slice(None) if held_out is None else np.flatnonzero(self.sides(block)[held_out])
            raw = Points(rows, block.labels, block.ranks, block.weights).take(wanted)
            if len(raw):
                yield replace(raw, coordinates=fitted.embed(raw.coordinates, "source"))

    def points_by_side(
        self, fitted: FeatureMap, low: int, high: int, part: Part | None
    ) -> Iterator[tuple[Points, Points]]:
        """The rows that are indexed and those that are scored, a block at a time."""
        for schema, block in self._blocks(fitted, low, high, part):
            points, (indexed, scored) = embed(fitted, schema, block, "source"), self.sides(block)
            yield points.take(np.flatnonzero(indexed)), points.take(np.flatnonzero(scored))

    def _blocks(self, fitted: FeatureMap, low: int, high: int, part: Part | None) -> Iterator[tuple[Schema, Block]]:
        if part is None and (kept := self._kept(high)):
            step = max(1, EMBEDDED_CELLS // max(self.schema.only(fitted.inputs).batch_width, 4))
            return ((self.schema, kept.take(slice(a, b))) for a, b in spans(high, step, low))
        schema = self.schema.only(fitted.inputs) if self.hashes() is None else self.schema
        return ((schema, block) for block in self.source.scan(schema, low, high, [part] if part else ()) if len(block))

    def _kept(self, rows: int) -> Block | None:
        """At least so many of the source's first rows, if a worker keeps them."""
        if rows <= self.kept_rows:
            return self.blocks()["source"]
        return held("bulk", self.token, lambda: self.source.whole(self.schema)) if self.holds_source else None

    def engine_for(self, rows: int, dimensions: int, queries: int) -> str:
        if self.settings.engine != "auto":
            return self.settings.engine
        fits = 2 * rows * bytes_per_row(dimensions) <= self.index_memory
        return choose_engine(rows, dimensions, queries) if fits else "exact"

    def index(self, fitted: FeatureMap, low: int, high: int) -> Index:
        return build_index(self.points(fitted, low, high), self.classes, self.index_memory)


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
