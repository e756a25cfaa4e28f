"""One pass over each table, which takes a random sample of it. The source's sample is dealt into parts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dshift.arrays import Array, groups_of
from dshift.errors import InputError
from dshift.io import records
from dshift.io.columns.read_counts import ReadCounts
from dshift.io.columns.schema import Schema
from dshift.io.location import Location
from dshift.io.rows import NO_WEIGHT, Block, Part, Rows
from dshift.pipeline.execution.executor import Executor
from dshift.stored import stored

RARE_CLASS_ROWS = (10, 100)  # the least and the most that the first part has of each class, if the source has them


@stored("sample")
@dataclass(frozen=True)
class Samples:
    blocks: dict[str, Block]  # by role. "source" is the first part of the source
    domain_names: dict[int, str]
    times_are_dates: bool


@dataclass(frozen=True)
class Sampler:
    schema: Schema
    sizes: dict[str, int]  # by role
    work: Location
    parts: int = 1  # of the source's sample
    class_sizes: Sequence[int] = ()  # in the source, if its rare classes are to be sampled further

    @property
    def file(self) -> Location:
        return self.work / "sample.npz"

    @property
    def part_rows(self) -> int:
        return -(-self.sizes["source"] // self.parts)

    @property
    def reach(self) -> Array:
        """For each class, the rank below which its rows are in the first part. It is further for a rare class."""
        if not self.class_sizes:
            return np.array([self.part_rows])
        rows, wanted = sum(self.class_sizes), np.clip(self.part_rows // (4 * len(self.class_sizes)), *RARE_CLASS_ROWS)
        return np.clip(wanted * rows / np.maximum(self.class_sizes, 1), self.part_rows, max(rows, self.part_rows))

    @property
    def limits(self) -> dict[str, int | Array]:
        """For each table, the rank below which its rows are sampled."""
        source = np.maximum(self.reach, self.sizes["source"]) if self.class_sizes else self.sizes["source"]
        return {**self.sizes, "source": source}

    def sample(self, executor: Executor, tables: dict[str, Rows]) -> tuple[dict[str, Any], list[str]]:
        """Writes `file`. Returns each table's counts of blank cells, and notices."""
        parts = [(role, part) for role, rows in sorted(tables.items()) for part in rows.parts]
        tasks = {f"{role}-{part.start}": partial(self._deal, role, tables[role], part) for role, part in parts}
        counts = executor.map("Sampling", tasks, self.work / "counts")
        executor.one("Merging the sample", partial(self._merge, parts), self.work / "merged")
        blanks, notices = {}, []
        for role, rows in sorted(tables.items()):
            total = sum((count for count, (r, _) in zip(counts, parts, strict=True) if r == role), ReadCounts())
            blanks[role] = total.blank
            notices += total.notices(rows.table.name, rows.table.rows)
        return blanks, notices

    def later_part(self, number: int, source: Rows, first: Block) -> Block:
        """A part of the source after the first. It shares the first one's rows of the rare classes."""
        rare = self.reach > self.part_rows
        pieces = (records.load(self._piece_file("source", number, part)).blocks["source"] for part in source.parts)
        common = (piece.take(~rare[piece.labels]) for piece in pieces)
        return _widened(Block.joined([*common, first.take(rare[first.labels])]))

    def _piece_file(self, role: str, number: int, part: Part) -> Location:
        """The rows of one span of a table that belong to one part of its sample."""
        return self.work / "pieces" / f"{role}-{number}-{part.start}.npz"

    def _deal(self, role: str, rows: Rows, part: Part) -> ReadCounts:
        reach, is_source = self.reach, role == "source"
        blocks, names, are_dates, counts = [], dict[int, str](), False, ReadCounts()
        for scanned in rows.scan_fully(self.schema, 0, self.limits[role], [part]):
            block, names, are_dates = scanned.block, names | scanned.domain_names, scanned.times_are_dates
            counts += scanned.encoded.counts
            if is_source:
                weights = np.ones(len(block), np.float32) if block.weights is None else block.weights
                wanted = weights > NO_WEIGHT
                block = replace(block, weights=weights).take(slice(None) if wanted.all() else wanted)
            blocks.append(_narrowed(block))
        block = Block.joined(blocks)
        blocks.clear()
        numbers = np.zeros(len(block), int)
        if is_source:
            numbers = np.where(block.ranks < reach[block.labels], 0, block.ranks // self.part_rows)
        by_number = {int(numbers[group[0]]): group for group in groups_of(numbers)}
        for number in range(self.parts if is_source else 1):
            piece = block.take(by_number.get(number, np.arange(0)))
            present = () if piece.domains is None or number else np.unique(piece.domains).tolist()
            content = Samples({role: piece}, {key: names[key] for key in present}, are_dates)
            records.save(self._piece_file(role, number, part), content)
        return counts

    def _merge(self, parts: Sequence[tuple[str, Part]]) -> None:
        blocks, names, are_dates = {}, dict[int, str](), False
        for role in dict(parts):
            pieces: list[Samples] = [records.load(self._piece_file(role, 0, part)) for r, part in parts if r == role]
            names |= {key: name for piece in pieces for key, name in piece.domain_names.items()}
            are_dates |= any(piece.times_are_dates for piece in pieces)
            blocks[role] = _widened(Block.in_order(piece.blocks[role] for piece in pieces))
        source = blocks["source"]
        if len(source) < 2:
            raise InputError(
                "The weights are zero in all the source's rows, or all but one. Give them a weight above zero."
            )
        assert source.weights is not None
        weights = source.weights * (self.part_rows / self.reach)[source.labels]  # a rare class was sampled further
        blocks["source"] = replace(source, weights=weights.astype(np.float32))
        records.save(self.file, Samples(blocks, names, are_dates))


def _narrowed(block: Block) -> Block:
    """In single precision, if that loses nothing: the pieces of a large source are most of a run's scratch files."""
    with np.errstate(over="ignore"):
        numbers = block.numbers.astype(np.float32)
    lossless = ((numbers == block.numbers) | np.isnan(numbers)).all()
    return replace(block, numbers=np.ascontiguousarray(numbers)) if lossless else block


def _widened(block: Block) -> Block:
    return replace(block, numbers=block.numbers.astype(np.float64, copy=False))
