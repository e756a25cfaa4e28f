"""A table seen in its seeded order. Any range of that order can be read, a part of the table at a time."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array, spans, take_rows
from dshift.io.classes import UNLABELED, Classes
from dshift.io.schema import Encoded, Schema
from dshift.io.side_columns import weights_of
from dshift.io.table import Batch, Table, batch_rows
from dshift.selection.order import ranks_of
from dshift.stored import stored

LEAST_RATIO, NO_WEIGHT = 1e-6, np.float32(1e-30)  # so that every vote has some weight


@stored("block")
@dataclass(frozen=True)
class Block:
    ranks: Array
    positions: Array  # in the table
    numbers: Array
    texts: dict[str, Array]
    labels: Array
    weights: Array | None
    domains: Array | None = None  # keys
    times: Array | None = None

    def __len__(self) -> int:
        return len(self.ranks)

    def take(self, rows: Array | slice) -> "Block":
        texts = {name: text[rows] for name, text in self.texts.items()}
        arrays = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return dataclasses.replace(self, texts=texts, **arrays)

    @staticmethod
    def in_order(blocks: Iterable["Block"]) -> "Block":
        joined = Block.joined(list(blocks))
        return joined.take(np.argsort(joined.ranks))

    @staticmethod
    def joined(blocks: Sequence["Block"]) -> "Block":
        joined = {
            field.name: np.concatenate([getattr(block, field.name) for block in blocks])
            for field in dataclasses.fields(Block)
            if isinstance(getattr(blocks[0], field.name), np.ndarray)
        }
        texts = {name: np.concatenate([block.texts[name] for block in blocks]) for name in blocks[0].texts}
        return dataclasses.replace(blocks[0], texts=texts, **joined)


@dataclass(frozen=True)
class Part:
    start: int
    stop: int
    first: int  # how many usable rows come before it

    @property
    def span(self) -> tuple[int, int]:
        return self.start, self.stop


def part_spans(rows: int, width: int) -> list[tuple[int, int]]:
    """They depend on the table's shape alone, never on its files or on the cluster."""
    return list(spans(rows, max(8 * batch_rows(width), 8192)))


@dataclass(frozen=True)
class Rows:
    table: Table
    parts: tuple[Part, ...]
    count: int  # with a label, if there is a label column
    seed: int
    label: str | None = None
    classes: Classes | None = None
    weights: Table | None = None  # the ratios p_target / p_source
    weight: str | None = None  # the user's column, by which those are multiplied
    domain: str | None = None
    time: str | None = None

    @classmethod
    def unlabeled(cls, table: Table, width: int, seed: int) -> "Rows":
        return cls(
            table, tuple(Part(start, stop, start) for start, stop in part_spans(table.rows, width)), table.rows, seed
        )

    def labels_of(self, batch: Batch) -> Array:
        if self.label and self.classes:
            return self.classes.encode(self.table.exact_values(batch.others[self.label]))
        return np.zeros(len(batch), np.int32)

    def scan(self, schema: Schema, low: int, high: int, parts: Sequence[Part] = ()) -> Iterator[Block]:
        """The rows whose ranks are in [low, high), in the table's order."""
        return (block for block, _ in self.scan_counting(schema, low, high, parts))

    def scan_counting(
        self, schema: Schema, low: int, high: int, parts: Sequence[Part] = ()
    ) -> Iterator[tuple[Block, Encoded]]:
        parts = parts or self.parts
        span, first = (parts[0].start, parts[-1].stop), parts[0].first
        weights = self.weights.batches(*span, batch_rows(schema.batch_width), ["weight"], []) if self.weights else None
        for encoded in schema.read(
            self.table, span, list(filter(None, (self.label, self.weight, self.domain, self.time)))
        ):
            labels = self.labels_of(encoded.batch)
            usable = np.flatnonzero(labels != UNLABELED)
            ranks = ranks_of(first, first + len(usable), self.count, self.seed)
            first += len(usable)
            wanted = (low <= ranks) & (ranks < high)
            kept = usable[wanted]
            texts = {name: text[kept] for name, text in encoded.texts.items()}
            own = np.maximum(next(weights).numbers[kept, 0], LEAST_RATIO).astype(np.float32) if weights else None
            if self.weight:
                given = weights_of(self.table, encoded.batch, self.weight, kept).astype(np.float32)
                own = np.maximum(given if own is None else given * own, NO_WEIGHT)
            numbers = take_rows(encoded.numbers, kept)
            yield Block(ranks[wanted], encoded.batch.start + kept, numbers, texts, labels[kept], own), encoded

    def whole(self, schema: Schema) -> Block:
        """Every row in the seeded order, by column, with no second copy made on the way. Text is left out."""
        numbers = np.empty((self.count, schema.width), order="F")
        positions, labels = np.empty(self.count, np.int64), np.empty(self.count, np.int32)
        weights = np.empty(self.count, np.float32) if self.weights or self.weight else None
        for block in self.scan(schema, 0, self.count):
            numbers[block.ranks], positions[block.ranks] = block.numbers, block.positions
            labels[block.ranks] = block.labels
            if weights is not None:
                weights[block.ranks] = block.weights
        return Block(np.arange(self.count, dtype=np.uint32), positions, numbers, {}, labels, weights)
