"""The source's rows as points under one encoder, and the nearest-neighbour indexes that are built of them."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array, spans
from dshift.candidates.encoders import Encoder
from dshift.data.features.rows import Partition, RowBlock, ShuffledTable
from dshift.data.files import embeddings, records
from dshift.data.files.location import Location
from dshift.learners.neighbors.approximate import Approximation, Audit, build_and_audit, choose_engine
from dshift.learners.neighbors.index import Index, InMemoryIndex, Points, build_index, bytes_per_row
from dshift.learners.transforms import Scale
from dshift.methods.moment_matching import apply_alignments
from dshift.pipeline.selection.sample import SplitSample
from dshift.stored import stored

CHUNK_CELLS = 2**20  # that are embedded at once


@stored("embedded-rows")
@dataclass(frozen=True)
class EmbeddedRows:
    """A chunk of source rows under one encoder, with each row's domain and the fold that it must not inform."""

    points: Points
    domains: Array
    folds: Array

    def aligned(self, alignments: Mapping[int, Scale]) -> Points:
        """Return the points, with each domain that has an alignment moved by it."""
        coordinates = self.points.coordinates.copy() if alignments else self.points.coordinates
        apply_alignments(coordinates, self.domains, alignments)
        return replace(self.points, coordinates=coordinates)


@dataclass(frozen=True)
class SourceReader:
    """Reads the source under an encoder, in chunks: from the sample if that has the rows, and else from the table.

    Attributes:
        sample: The sampled rows.
        table: The whole source, in its seeded order.
        sample_size: The nominal size of the sample, which has more rows of any rare class.
    """

    sample: SplitSample
    table: ShuffledTable
    sample_size: int

    def from_sample(self, encoder: Encoder, inputs: tuple[str, ...], size: int) -> Iterator[EmbeddedRows]:
        """Yield the sample's first `size` rows."""
        source = self.sample.source()
        folds = self.sample.source_folds()
        domains = self.sample.folds().domains
        if size >= self.sample_size:
            size = len(source)
        chunk_rows = max(256, CHUNK_CELLS // max(self.sample.full_schema.subset(inputs).batch_width, 4))
        for low, high in spans(size, chunk_rows):
            block = source.take(slice(low, high))
            points = _as_points(encoder, self.sample.rows_for(block)(inputs), block)
            yield EmbeddedRows(points, domains[low:high], folds[low:high])

    def from_table(
        self, encoder: Encoder, inputs: tuple[str, ...], ranks: tuple[int, int], parts: Sequence[Partition] = ()
    ) -> Iterator[EmbeddedRows]:
        """Yield the rows whose ranks lie in a range, from these parts of the table or from all."""
        folds = self.sample.folds()
        source = self.sample.source()
        schema = self.sample.schema
        if len(source) == self.table.usable_rows and not parts:
            blocks = iter([source.take(slice(*ranks))])
        else:
            if not folds.has_duplicates:  # else a row's fold goes by all its columns
                schema = schema.subset(inputs)
            blocks = self.table.scan(schema, *ranks, parts)
        for block in filter(len, blocks):
            points = _as_points(encoder, schema.take_inputs(block.numbers, block.texts, inputs), block)
            yield EmbeddedRows(points, folds.domains_of(block), folds.folds_of(block))


def _as_points(encoder: Encoder, features: Array, block: RowBlock) -> Points:
    """Encode a block's features, and attach its labels, ranks and weights."""
    coordinates = np.nan_to_num(encoder.for_side("source").numbers(features))
    return Points(coordinates, block.labels, block.ranks, block.weights)


def write_chunks(chunks: Iterable[EmbeddedRows], folder: Location) -> int:
    """Write each chunk's coordinates as a zarr array, with the rest in a record beside it. Return their count."""
    count = 0
    for chunk in chunks:
        embeddings.write(folder / f"{count}.zarr", chunk.points.coordinates)
        records.save(folder / f"{count}.npz", replace(chunk, points=replace(chunk.points, coordinates=np.zeros(0))))
        count += 1
    return count


def read_chunks(folder: Location, count: int) -> Iterator[EmbeddedRows]:
    """Yield the `count` chunks that `write_chunks` wrote into this folder."""
    for number in range(count):
        chunk: EmbeddedRows = records.load(folder / f"{number}.npz")
        yield replace(chunk, points=replace(chunk.points, coordinates=embeddings.read(folder / f"{number}.zarr")))


class BuiltIndex(NamedTuple):
    """An index; its approximate structure, if one passed the audit; and that audit, if one was tried."""

    neighbors: Index
    approximation: Approximation | None
    audit: Audit | None


@dataclass(frozen=True)
class Indexer:
    """Builds nearest-neighbour indexes, exact or approximate.

    Attributes:
        engine: The option `engine`.
        classes: The number of classes that an index votes among.
        memory: The bytes that one may take. An exact index that needs more is searched in shards.
        seed: Fixes an approximate index's structure.
    """

    engine: str
    classes: int
    memory: int
    seed: int

    def engine_for(self, rows: int, dimensions: int, queries: int) -> str:
        """Return the user's engine; or by default the exact one, unless an approximate one pays at this size."""
        if self.engine != "auto":
            return self.engine
        if 2 * rows * bytes_per_row(dimensions) > self.memory:  # the audit needs an exact index beside it
            return "exact"
        return choose_engine(rows, dimensions, queries)

    def exact(self, chunks: Iterable[Points]) -> Index:
        """Build an exact index."""
        return build_index(chunks, self.classes, self.memory)

    def build(self, engine: str, chunks: Iterable[Points], k: int, queries: Array) -> BuiltIndex:
        """Build an index with this engine. An approximate one must agree with exact votes on `queries`."""
        if engine == "exact":
            return BuiltIndex(self.exact(chunks), None, None)
        points = Points.join(list(chunks)).sorted_by_rank()
        approximation, audit = build_and_audit(engine, points, self.classes, k, queries, self.seed)
        make_index = approximation.index if approximation else InMemoryIndex
        return BuiltIndex(make_index(points, self.classes), approximation, audit)
