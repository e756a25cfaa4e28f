"""Encoding the rows that a search will read, each distinct one once, in tasks of a shard each."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dshift.arrays import Array, spans
from dshift.io.columns.derivation import Deriver, FromColumns
from dshift.io.columns.schema import Feature, Schema
from dshift.io.rows import Block, Part, Rows
from dshift.io.table import Table, picked_rows
from dshift.kinds.claim import Limits, Tasks
from dshift.kinds.encoders.embedded import SHARD_ROWS, Embedded, keys_of

TASK_SECONDS = 5  # at least, by the formula of cost, unless that is more than a shard


@dataclass(frozen=True)
class _Keys(FromColumns):
    """Each row's key, in two halves, since a float holds only 53 bits."""

    medium: str

    @property
    def title(self) -> str:
        return "keys"

    def deriver(self, table: Table, span: tuple[int, int], size: int) -> Deriver:
        name = self.columns(table)[0]
        return lambda batch, rows: keys_of(table, self.medium, batch.others[name].take(rows)).view("i4").reshape(-1, 2)


def _keys_and_positions(rows: Rows, column: str, medium: str, limit: int | Array, part: Part) -> tuple[Array, Array]:
    padding = Feature("padding", "text", (), optional=True)  # so that the batches are of a size that suits raw cells
    schema = Schema((Feature("keys", "embedding", (0, 0), derived=_Keys((column,), False, medium)), padding))
    block = Block.joined(list(rows.scan(schema.compacted(), 0, limit, [part])))
    return np.ascontiguousarray(block.numbers, "i4").view(np.int64)[:, 0], block.positions


def _encode(embedded: Embedded, table: Table, positions: Array) -> None:
    embedded.vectors(table, picked_rows(table, embedded.columns(table), positions)[0].combine_chunks())


def encode_once(tasks: Tasks, tables: Mapping[str, Rows], features: Sequence[Embedded], limits: Limits) -> None:
    """Fill the features' caches with the rows whose ranks are below each table's limit. The caches are the
    checkpoints."""
    columns = dict.fromkeys((embedded.inputs[0], embedded.encoder.medium) for embedded in features)
    places = [(column, role, part) for column in columns for role in limits for part in tables[role].parts]
    hashing = {
        f"{i}": partial(_keys_and_positions, tables[role], *column, limits[role], part)
        for i, (column, role, part) in enumerate(places)
    }
    hashed = tasks.map("Finding the distinct rows", hashing)
    encoding: dict[str, Callable[[], None]] = {}
    dealt: dict[str, Array] = {}  # by encoder: the keys that some task has
    for embedded in features:
        store, medium, name = embedded.store, embedded.encoder.medium, embedded.encoder.name
        assert store
        size = int(np.clip(TASK_SECONDS / (embedded.seconds + 1e-9), 64, SHARD_ROWS[medium]))
        for (column, role, _), (keys, positions) in zip(places, hashed, strict=True):
            if column != (embedded.inputs[0], medium):
                continue
            firsts = np.sort(np.unique(keys, return_index=True)[1])
            earlier = dealt.get(name, np.zeros(1, np.int64))  # zero is the key of a blank
            new = firsts[~np.isin(keys[firsts], earlier) & ~store.holds(keys[firsts])]
            dealt[name] = np.concatenate([earlier, keys[new]])
            for low, high in spans(len(new), size):
                encoding[str(len(encoding))] = partial(_encode, embedded, tables[role].table, positions[new[low:high]])
    tasks.map("Encoding", encoding)
