"""Random rows of a batch in a random order, compact, and the same however the work is spread."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from dshift.adapting.fitting import SAMPLE_ROWS
from dshift.arrays import Array, uniform
from dshift.io.columns.schema import Encoded, Schema
from dshift.io.columns.side_columns import domain_column, domains_of
from dshift.io.location import Location
from dshift.io.rows import Block, part_spans
from dshift.io.storage.model_file import FittedModel
from dshift.io.table import Batch, Table
from dshift.pipeline.execution.executor import Executor

MOST_ROWS, MOST_ROWS_OF_DOMAINS, MOST_CELLS = 2 * SAMPLE_ROWS, 100_000, 2**22


@dataclass(frozen=True)
class BatchSampler:
    schema: Schema
    table: Table
    domains: list[str]  # the table's column of domains, if it has one
    share: float
    known: frozenset[int]  # the keys of the model's domains

    @classmethod
    def of(cls, model: FittedModel, table: Table) -> "BatchSampler":
        column = domain_column(table, model.domain)
        schema, most = model.schema, MOST_ROWS_OF_DOMAINS if column else MOST_ROWS
        size = max(1000, min(most, MOST_CELLS // max(schema.batch_width, len(model.classes))))
        known = model.classifier.domains.keys.tolist()
        return cls(schema, table, [column] if column else [], size / table.rows, frozenset(known))

    def pick(self, encoded: Encoded) -> Block:
        positions = encoded.batch.start + np.arange(len(encoded.batch))
        draws = uniform(positions, 0, 9)
        keys = domains_of(self.table, encoded.batch, self.domains[0], self.known)[0] if self.domains else None
        block = Block(draws, positions, encoded.numbers, encoded.texts, np.zeros(len(draws), np.int32), None, keys)
        return block.take(np.flatnonzero(draws < self.share))

    def read(self, span: tuple[int, int]) -> Block:
        def choose(batch: Batch) -> Array:
            return np.flatnonzero(uniform(batch.start + np.arange(len(batch)), 0, 9) < self.share)

        return Block.joined(list(map(self.pick, self.schema.read(self.table, span, self.domains, choose))))


def sample_batch(executor: Executor, model: FittedModel, table: Table, keep: Location | None = None) -> Block:
    """In a pass of its own over a seekable table."""
    sampler = BatchSampler.of(model, table)
    tasks = {str(span[0]): partial(sampler.read, span) for span in part_spans(table.rows, sampler.schema.batch_width)}
    return Block.in_order(executor.map("Sampling the batch", tasks, keep))
