"""Drawing a random sample of each table, in one pass over it.

A sample is the rows whose ranks are below a limit (see `dshift.data.features.rows`). The source's sample may be too
large for one worker, so it is divided into *parts*. The first part has the lowest ranks, and is what the search works
on. The later parts are loaded one at a time, by the tasks that go on to learn from more rows.

One task reads each partition of a table, and writes one file of *pieces*. Its first piece is the partition's rows of
the first part. The rest of its sampled rows are dealt into a few random *slices*. A later part takes one slice from
each of a few partitions that lie evenly through the table. So nothing is shuffled between workers, and the files and
the reads grow in step with the rows.

A rare class is oversampled in the first part, and its rows' weights are lowered to match.
"""

import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dshift.arrays import Array
from dshift.data.features.read_counts import ReadCounts
from dshift.data.features.rows import NEGLIGIBLE_WEIGHT, Partition, RowBlock, ShuffledTable
from dshift.data.features.schema import Schema
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.errors import InputError
from dshift.runtime.executor import Executor
from dshift.runtime.tasks import TaskOutput, load_inputs, own_side_file
from dshift.stored import stored

# The bounds on how many rows of a rare class the first part aims to have, if the source has so many.
MIN_RARE_CLASS_ROWS = 10
MAX_RARE_CLASS_ROWS = 100
SLICES = 16  # of a partition, unless there are far more parts than partitions
READING_THREADS = 8
PARTITIONS_FOLDER = "dealt"  # has the output of each partition's task, and its side file of pieces

# These are stored in checkpoints, which give any tuple back as a plain one.
Piece = tuple[str, int, int]  # a file's name, and the start and the stop of the piece's bytes in it
SampledPartition = tuple[ReadCounts, list[Piece]]  # what was amiss in a partition's cells, and its pieces in order


@stored("sample")
@dataclass(frozen=True)
class Samples:
    """A random sample of each table. One piece of a partition is stored as one of these too.

    Attributes:
        blocks: Each table's rows, by its role. For "source", they are the first part.
        domain_names: The name of each of those rows' domains, by its key.
        times_are_dates: Whether the rows' times were read from dates.
        slices: Where the slices of the source's later parts are stored, in the table's order.
    """

    blocks: dict[str, RowBlock]
    domain_names: dict[int, str]
    times_are_dates: bool
    slices: Sequence[Piece] = ()

    def as_float64(self) -> "Samples":
        """Return the samples in double precision, to be worked on. They may have been stored in single precision."""
        return replace(self, blocks={role: _as_float64(block) for role, block in self.blocks.items()})


@dataclass(frozen=True)
class Sampler:
    """The plan for sampling a run's tables, with the tasks that carry it out.

    Attributes:
        schema: How the rows are encoded.
        sizes: The number of rows to sample from each table, by its role: "source", "target" or "labeled".
        folder: The folder for the pieces, and for the tasks' outputs.
        parts: The number of parts that the source's sample is divided into.
        class_sizes: The number of source rows in each class, if rare classes are to be oversampled.
    """

    schema: Schema
    sizes: dict[str, int]
    folder: Location
    parts: int = 1
    class_sizes: Sequence[int] = ()

    @property
    def part_rows(self) -> int:
        """The number of rows in one part of the source's sample, before any oversampling."""
        return -(-self.sizes["source"] // self.parts)

    @property
    def first_part_limits(self) -> Array:
        """For each class, the rank below which its rows are in the first part. It is higher for a rare class."""
        if not self.class_sizes:
            return np.array([self.part_rows])
        source_rows = sum(self.class_sizes)
        quarter_of_even_share = self.part_rows // (4 * len(self.class_sizes))
        wanted_rows = np.clip(quarter_of_even_share, MIN_RARE_CLASS_ROWS, MAX_RARE_CLASS_ROWS)
        limits = wanted_rows * source_rows / np.maximum(self.class_sizes, 1)
        return np.clip(limits, self.part_rows, max(source_rows, self.part_rows))

    @property
    def rank_limits(self) -> dict[str, int | Array]:
        """For each table's role, the rank below which its rows are sampled. The source may have one for each class."""
        limits: dict[str, int | Array] = dict(self.sizes)
        if self.class_sizes:
            limits["source"] = np.maximum(self.first_part_limits, self.sizes["source"])
        return limits

    def submit(self, executor: Executor, tables: dict[str, ShuffledTable]) -> "SamplingOutputs":
        """Start a task for each partition of each table, and one that merges their rows. This does not wait."""
        roles = sorted(tables)
        calls = {}
        for role in roles:
            for partition in tables[role].partitions:
                calls[_partition_name(role, partition)] = partial(self.sample_partition, role, tables[role], partition)
        outputs = executor.submit("Sampling", calls, self.folder / PARTITIONS_FOLDER)
        by_role = {
            role: [outputs[_partition_name(role, partition)] for partition in tables[role].partitions] for role in roles
        }
        merged = executor.submit_one("Merging the sample", partial(self.merge, by_role), self.folder / "sample")
        return SamplingOutputs(merged, tables, by_role)

    def sample_partition(self, role: str, rows: ShuffledTable, partition: Partition) -> SampledPartition:
        """Read one partition of a table, and write its sampled rows as one file of pieces. This is a task."""
        is_source = role == "source"
        # Ids are needed only in the first part. All of another table's sample counts as that.
        classes = len(rows.classes) if rows.classes else 1
        ids_below = self.first_part_limits if is_source else np.full(classes, self.sizes[role])
        blocks = []
        domain_names: dict[int, str] = {}
        times_are_dates = False
        counts = ReadCounts()
        for scanned in rows.scan_batches(self.schema, 0, self.rank_limits[role], [partition], ids_below):
            domain_names |= scanned.domain_names
            times_are_dates = scanned.times_are_dates
            counts += scanned.encoded.counts
            block = _with_positive_weights(scanned.block) if is_source else scanned.block
            blocks.append(_as_float32_if_lossless(block))
        sampled = RowBlock.concat(blocks)
        blocks.clear()  # so that the rows are in memory only once while the pieces are cut

        slices = self._slices_per_partition(len(rows.partitions)) if is_source else 0
        piece_of_row = np.zeros(len(sampled))
        if slices:
            is_in_first_part = sampled.ranks < self.first_part_limits[sampled.labels]
            piece_of_row = np.where(is_in_first_part, 0, 1 + sampled.ranks % slices)

        def piece(number: int) -> Samples:
            """Return one piece's rows. Only the first piece keeps their ids and their domains' names."""
            taken = sampled.take(np.flatnonzero(piece_of_row == number))
            if number:
                return Samples({role: replace(taken, ids=None)}, {}, times_are_dates)
            keys = [] if taken.domains is None else np.unique(taken.domains).tolist()
            return Samples({role: taken}, {key: domain_names[key] for key in keys}, times_are_dates)

        file = own_side_file(".pieces")
        offsets = records.save_many(file, map(piece, range(1 + slices)))
        return counts, [(file.name, start, stop) for start, stop in itertools.pairwise(offsets)]

    def _slices_per_partition(self, partitions: int) -> int:
        """Return the number of slices to cut from each of the source's partitions.

        It is enough for every later part to get several, and is never more than the later parts.
        """
        parts_per_partition = -(-self.parts // partitions)
        return min(self.parts - 1, max(SLICES, SLICES // 2 * parts_per_partition))

    def merge(self, outputs: Mapping[str, Sequence[TaskOutput[SampledPartition]]]) -> Samples:
        """Join the first pieces of each table's partitions into its sample, sorted by rank. This is a task."""
        blocks = {}
        domain_names: dict[int, str] = {}
        times_are_dates = False
        slices: list[Piece] = []
        for role, partitions in outputs.items():
            first_pieces = []
            for _, pieces in load_inputs(partitions):
                first_pieces.append(pieces[0])
                slices += pieces[1:]  # only the source has any
            loaded = self._load(first_pieces)
            for piece in loaded:
                domain_names |= piece.domain_names
                times_are_dates |= piece.times_are_dates
            blocks[role] = RowBlock.concat_by_rank(piece.blocks[role] for piece in loaded)

        source = blocks["source"]
        if len(source) < 2:
            raise InputError(
                "The weights are zero in all the source's rows, or all but one. Give them a weight above zero."
            )
        assert source.weights is not None
        # Inverse-probability weights undo the oversampling of the rare classes.
        class_weights = self.part_rows / self.first_part_limits
        weights = source.weights * class_weights[source.labels]
        blocks["source"] = replace(source, weights=weights.astype(np.float32))
        return Samples(blocks, domain_names, times_are_dates, slices)

    def later_part(self, number: int, samples: Samples) -> RowBlock:
        """Load a part of the source's sample after the first, which is part 0.

        Its rows of the rare classes are those of the first part, with their weights.
        """
        is_rare_class = self.first_part_limits > self.part_rows
        later_parts = self.parts - 1
        blocks = [piece.blocks["source"] for piece in self._load(samples.slices[number - 1 :: later_parts])]
        blocks = [block.take(~is_rare_class[block.labels]) for block in blocks]
        first_part = samples.blocks["source"]
        blocks.append(first_part.take(is_rare_class[first_part.labels]))
        part = RowBlock.concat(blocks)
        blocks.clear()  # before the numbers double in size
        return _as_float64(part)

    def _load(self, pieces: Sequence[Piece]) -> list[Samples]:
        """Read pieces, several at a time to hide the storage's latency, and return them in order."""

        def load(piece: Piece) -> Samples:
            name, start, stop = piece
            return records.load_range(self.folder / PARTITIONS_FOLDER / name, start, stop)

        with ThreadPoolExecutor(READING_THREADS) as pool:
            return list(pool.map(load, pieces))


@dataclass(frozen=True)
class SamplingOutputs:
    """The outputs of the tasks that a `Sampler` has submitted.

    Attributes:
        samples: The output of the merge, which later tasks take as an input.
        tables: The tables that are being sampled, by role.
        partitions: The output of each partition's task, by the table's role.
    """

    samples: TaskOutput[Samples]
    tables: dict[str, ShuffledTable]
    partitions: dict[str, list[TaskOutput[SampledPartition]]]

    def missing_counts_and_notices(self, executor: Executor) -> tuple[dict[str, dict[str, int]], list[str]]:
        """Wait until every table has been read, and report what was amiss in its cells.

        Returns:
            The number of missing values, by role and then by column; and notices for the user.
        """
        missing = {}
        notices: list[str] = []
        for role, outputs in self.partitions.items():
            table = self.tables[role].table
            total = sum((counts for counts, _ in executor.results(outputs)), ReadCounts())
            total.refuse_unreadable_columns(table.rows)
            missing[role] = total.missing
            notices += total.notices(table.name, table.rows)
        return missing, notices


def _partition_name(role: str, partition: Partition) -> str:
    """Return the name of a partition's task."""
    return f"{role}-{partition.start}"


def _with_positive_weights(block: RowBlock) -> RowBlock:
    """Return the rows whose weight is not zero. If they have no weights, each is given a weight of 1."""
    weights = np.ones(len(block), np.float32) if block.weights is None else block.weights
    is_positive = weights > NEGLIGIBLE_WEIGHT
    weighted = replace(block, weights=weights)
    return weighted if is_positive.all() else weighted.take(is_positive)


def _as_float32_if_lossless(block: RowBlock) -> RowBlock:
    """Return the block in single precision, if that loses nothing: the pieces are most of a run's scratch files."""
    with np.errstate(over="ignore"):
        numbers = block.numbers.astype(np.float32)
    is_lossless = ((numbers == block.numbers) | np.isnan(numbers)).all()
    return replace(block, numbers=np.ascontiguousarray(numbers)) if is_lossless else block


def _as_float64(block: RowBlock) -> RowBlock:
    """Return the block with its numbers in double precision."""
    return replace(block, numbers=block.numbers.astype(np.float64, copy=False))
