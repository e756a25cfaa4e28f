"""Random rows of a batch in a random order, compact, and the same however the work is spread."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dshift.adapting.fitting import SAMPLE_ROWS
from dshift.arrays import Array, uniform
from dshift.io.columns.checked import row_hashes
from dshift.io.columns.schema import Encoded, Schema
from dshift.io.columns.side_columns import domain_column, domains_of
from dshift.io.rows import Block, part_spans
from dshift.io.storage.model_file import FittedModel
from dshift.io.table import Batch, Table
from dshift.pipeline.execution.executor import Executor
from dshift.stored import stored

MOST_ROWS, MOST_ROWS_OF_DOMAINS, MOST_CELLS = 2 * SAMPLE_ROWS, 100_000, 2**22


@stored("batch-sample")
@dataclass(frozen=True)
class BatchSample:
    block: Block
    domain_names: dict[int, str]
    hashes: Array  # of other rows, which were picked by their content so that all the copies of a row are

    @classmethod
    def joined(cls, pieces: Sequence["BatchSample"]) -> "BatchSample":
        names = {key: name for piece in pieces for key, name in piece.domain_names.items()}
        return cls(Block.in_order(piece.block for piece in pieces), names, np.concatenate([p.hashes for p in pieces]))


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

    def pick(self, encoded: Encoded) -> BatchSample:
        positions = encoded.batch.start + np.arange(len(encoded.batch))
        draws = uniform(positions, 0, 9)
        keys, names = domains_of(self.table, encoded.batch, self.domains[0], self.known) if self.domains else (None, {})
        block = Block(draws, positions, encoded.numbers, encoded.texts, np.zeros(len(draws), np.int32), None, keys)
        block = block.take(np.flatnonzero(draws < self.share))
        hashes = row_hashes(self.schema, encoded.numbers, encoded.texts)
        hashes = hashes[hashes < MOST_ROWS / self.table.rows * 2.0**64][: 2 * MOST_ROWS]  # one row may be every row
        present = () if block.domains is None else np.unique(block.domains).tolist()
        return BatchSample(block, {key: names[key] for key in present}, hashes)

    def read(self, span: tuple[int, int]) -> BatchSample:
        def choose(batch: Batch) -> Array:
            return np.flatnonzero(uniform(batch.start + np.arange(len(batch)), 0, 9) < self.share)

        encoded = self.schema.read(self.table, span, self.domains, choose)
        return BatchSample.joined(list(map(self.pick, encoded)))


def sample_batch(executor: Executor, model: FittedModel, table: Table) -> BatchSample:
    """In a pass of its own over a seekable table."""
    sampler = BatchSampler.of(model, table)
    tasks = {str(span[0]): partial(sampler.read, span) for span in part_spans(table.rows, sampler.schema.batch_width)}
    return BatchSample.joined(executor.map("Sampling the batch", tasks))
