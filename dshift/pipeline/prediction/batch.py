"""A random sample of a batch, on which it is checked.

A row is drawn by a hash of its position. So each part of a table can be sampled on its own, and the sample is the same
however the table is split.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from dshift.adaptation.fitting import SAMPLE_ROWS
from dshift.arrays import Array, hashed_uniform, indices_by_key
from dshift.data.features.checked import row_hashes
from dshift.data.features.encoding import EncodedBatch
from dshift.data.features.labels import domain_column, read_row_domains
from dshift.data.features.read_counts import ReadCounts
from dshift.data.features.rows import RowBlock, partition_spans
from dshift.data.features.schema import Schema
from dshift.data.store.models import FittedModel
from dshift.data.tables.table import Batch, Table
from dshift.runtime.executor import Executor
from dshift.stored import stored

MAX_SAMPLE_ROWS = 2 * SAMPLE_ROWS
MAX_SAMPLE_ROWS_WITH_DOMAINS = 100_000  # since each domain is judged on its own rows
MAX_SAMPLE_CELLS = 2**22
MIN_SAMPLE_ROWS = 1000  # however wide the table is
MIN_CHECKED_ROWS = 30  # of a batch or a domain, for it to be judged
MAX_DOMAINS = 100
_SAMPLING_STREAM = 9  # the number of the random stream that draws the rows


@stored("batch-sample", row_hashes="hashes")
@dataclass(frozen=True)
class BatchSample:
    """A random sample of a batch, or of a part of one.

    Attributes:
        block: The sampled rows, in random order once the parts have been joined.
        domain_names: The name of each domain among them, by its key.
        row_hashes: The hashes of a second sample, for counting duplicates. Its rows are picked by their content, so
            that it has all the copies of each.
        counts: What was amiss in the cells of all the rows that were read, sampled or not.
    """

    block: RowBlock
    domain_names: dict[int, str]
    row_hashes: Array
    counts: ReadCounts = field(default_factory=ReadCounts)

    @classmethod
    def concatenate(cls, samples: Sequence["BatchSample"]) -> "BatchSample":
        """Join the samples of a batch's parts into one."""
        domain_names: dict[int, str] = {}
        for sample in samples:
            domain_names |= sample.domain_names
        block = RowBlock.concat_by_rank(sample.block for sample in samples)
        counts = sum((sample.counts for sample in samples), ReadCounts())
        return cls(block, domain_names, np.concatenate([sample.row_hashes for sample in samples]), counts)


@dataclass(frozen=True)
class BatchSampler:
    """Takes a Bernoulli sample of a table's rows, as a model reads them.

    Attributes:
        schema: The model's schema.
        table: The batch, with its rows counted.
        domain_columns: The table's column of domains if it has one, and else nothing.
        rate: The probability with which each row is drawn.
        known_domains: The keys of the model's domains.
    """

    schema: Schema
    table: Table
    domain_columns: list[str]
    rate: float
    known_domains: frozenset[int]

    @classmethod
    def for_model(cls, model: FittedModel, table: Table) -> "BatchSampler":
        """Return the sampler that draws as many of the table's rows as a check against this model needs."""
        column = domain_column(table, model.domain)
        max_rows = MAX_SAMPLE_ROWS_WITH_DOMAINS if column else MAX_SAMPLE_ROWS
        rows_that_fit = MAX_SAMPLE_CELLS // max(model.schema.batch_width, len(model.classes))
        size = max(MIN_SAMPLE_ROWS, min(max_rows, rows_that_fit))
        return cls(
            schema=model.schema,
            table=table,
            domain_columns=[column] if column else [],
            rate=size / table.rows,
            known_domains=frozenset(model.classifier.domains.keys.tolist()),
        )

    def sample_span(self, span: tuple[int, int]) -> BatchSample:
        """Read a span of the table's rows, and return its share of the sample."""
        batches = self.schema.read(self.table, span, self.domain_columns, self._drawn_rows)
        return BatchSample.concatenate([self.sample_rows(encoded) for encoded in batches])

    def sample_rows(self, encoded: EncodedBatch) -> BatchSample:
        """Return the share of the sample that lies in some rows which have been read already."""
        batch = encoded.batch
        positions = batch.start + np.arange(len(batch))
        draws = hashed_uniform(positions, 0, _SAMPLING_STREAM)
        domain_keys = None
        domain_names: dict[int, str] = {}
        if self.domain_columns:
            domain_keys, domain_names = read_row_domains(self.table, batch, self.domain_columns[0], self.known_domains)
        no_labels = np.zeros(len(batch), np.int32)
        block = RowBlock(draws, positions, encoded.numbers, encoded.texts, no_labels, weights=None, domains=domain_keys)
        block = block.take(np.flatnonzero(draws < self.rate))
        sampled_domains = [] if block.domains is None else np.unique(block.domains).tolist()

        hashes = row_hashes(self.schema, encoded.numbers, encoded.texts)
        is_picked = hashes < MAX_SAMPLE_ROWS / self.table.rows * 2.0**64
        picked_hashes = hashes[is_picked][: 2 * MAX_SAMPLE_ROWS]  # capped, since every row may be a copy of one
        return BatchSample(block, {key: domain_names[key] for key in sampled_domains}, picked_hashes, encoded.counts)

    def _drawn_rows(self, batch: Batch) -> Array:
        """Return the indices of the rows that are drawn, which alone need their costly features derived."""
        positions = batch.start + np.arange(len(batch))
        return np.flatnonzero(hashed_uniform(positions, 0, _SAMPLING_STREAM) < self.rate)


def sample_batch(executor: Executor, model: FittedModel, table: Table) -> BatchSample:
    """Sample a seekable table in a pass of its own, with a task for each part."""
    sampler = BatchSampler.for_model(model, table)
    spans = partition_spans(table.rows, model.schema.batch_width)
    calls = {str(span[0]): partial(sampler.sample_span, span) for span in spans}
    return BatchSample.concatenate(executor.map("Sampling the batch", calls))


def large_domains(block: RowBlock) -> list[Array]:
    """Return the indices of the rows of each domain that is large enough to judge, largest first."""
    if block.domains is None:
        return []
    largest_first = sorted(indices_by_key(block.domains), key=len, reverse=True)
    return [rows for rows in largest_first[:MAX_DOMAINS] if len(rows) >= MIN_CHECKED_ROWS]


def domain_shares(block: RowBlock, names: Mapping[int, str]) -> dict[str, float]:
    """Return each domain's share of the rows, by its name; or nothing, if they are too many to keep track of."""
    if block.domains is None:
        return {}
    keys, counts = np.unique(block.domains, return_counts=True)
    shares = {names[key]: count / len(block) for key, count in zip(keys.tolist(), counts.tolist(), strict=True)}
    return shares if len(shares) <= MAX_DOMAINS else {}


def in_schema(schema: Schema, wider: Schema, block: RowBlock) -> RowBlock:
    """Return a block that the schema `wider` read, as the narrower `schema` would have read it."""
    names = [feature.name for feature in schema.features if feature.width]
    return replace(block, numbers=wider.take_inputs(block.numbers, {}, names) if names else block.numbers[:, :0])


def with_numbers_of(schema: Schema, wider: Schema, block: RowBlock, numbers: Array) -> RowBlock:
    """Return a block that the schema `wider` read, with these `numbers` in the features of the narrower `schema`."""
    changed = block.numbers.copy(order="K")
    for name, columns in schema.column_indices.items():
        changed[:, wider.column_indices[name]] = numbers[:, columns]
    return replace(block, numbers=changed)
