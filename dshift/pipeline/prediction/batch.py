"""A random sample of a batch, and the faults of its columns. A later batch and a run's target are checked alike.

A row is drawn by a hash of its position. So each part of a table can be sampled on its own, and the sample is the same
however the table is split.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dshift import registry
from dshift.adaptation.fitting import SAMPLE_ROWS
from dshift.arrays import Array, hashed_uniform, indices_by_key
from dshift.candidates.candidate import RowsFor
from dshift.data.features.checked import CHECKED_STATISTICS, checked_features, checked_values, row_hashes
from dshift.data.features.encoding import EncodedBatch
from dshift.data.features.feature import Feature
from dshift.data.features.labels import domain_column, read_row_domains
from dshift.data.features.rows import RowBlock, partition_spans
from dshift.data.features.schema import Schema
from dshift.data.files import records
from dshift.data.store.models import FittedModel
from dshift.data.tables.table import Batch, Table
from dshift.monitor.faults import ODDS, Column, excess
from dshift.monitor.findings import BEYOND_DRIFTS, BREAKS, Finding, findings_of, status_of
from dshift.monitor.precedents import Precedent
from dshift.monitor.reference import Reference, Usual
from dshift.runtime.executor import Executor
from dshift.settings import fingerprint_of
from dshift.stored import stored

MAX_SAMPLE_ROWS = 2 * SAMPLE_ROWS
MAX_SAMPLE_ROWS_WITH_DOMAINS = 100_000  # since each domain is judged on its own rows
MAX_SAMPLE_CELLS = 2**22
MIN_SAMPLE_ROWS = 1000  # however wide the table is
MIN_CHECKED_ROWS = 30  # of a batch or a domain, for it to be judged
MAX_DOMAINS = 100
USUAL_UNFAMILIAR_SHARE = 0.05  # of a sound batch's texts, at most, that have few of the source's words
MAX_CHECKED_TEXTS = 2000
PRECEDENT_FORMAT = 1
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
    """

    block: RowBlock
    domain_names: dict[int, str]
    row_hashes: Array

    @classmethod
    def concatenate(cls, samples: Sequence["BatchSample"]) -> "BatchSample":
        """Join the samples of a batch's parts into one."""
        domain_names: dict[int, str] = {}
        for sample in samples:
            domain_names |= sample.domain_names
        block = RowBlock.concat_by_rank(sample.block for sample in samples)
        return cls(block, domain_names, np.concatenate([sample.row_hashes for sample in samples]))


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
        return BatchSample(block, {key: domain_names[key] for key in sampled_domains}, picked_hashes)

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


def summarise_columns(schema: Schema, block: RowBlock, rows_for: Callable[[RowBlock], RowsFor]) -> Usual:
    """Summarise each column of a sample, and how it varies between domains, as a reference for later batches."""
    names, code_counts = checked_features(schema)
    cells = checked_values(schema, names, rows_for(block), len(block))
    return Usual.of(cells, [cells[rows] for rows in large_domains(block)], code_counts)


def numbers_in_schema(schema: Schema, wider: Schema, block: RowBlock) -> Array:
    """Return the numbers of a block that the schema `wider` read, as the narrower `schema` would have read them."""
    names = [feature.name for feature in schema.features if feature.width]
    return wider.take_inputs(block.numbers, {}, names) if names else block.numbers[:, :0]


def column_findings(
    schema: Schema,
    reference: Reference,
    block: RowBlock,
    domain_names: Mapping[int, str],
    has_target_labels: bool,
    missing: Collection[str] = (),
    precedents: Sequence[bytes] = (),
) -> list[Finding]:
    """Return the faults of a sample's columns: for each column, the worst of each kind.

    Args:
        schema: The schema that read the sample.
        reference: What the model keeps of its source and its target.
        block: The sample.
        domain_names: The name of each of its domains, by its key.
        has_target_labels: Whether labels have measured the model on its target, which then counts as sound.
        missing: The columns that the table lacks, which were read as missing values.
        precedents: Earlier batches that were sound, as `stored_precedent` gave them.
    """
    features = {name: schema.by_name[name] for name in reference.names}
    categories = [feature.categories for feature in features.values()]
    cells = checked_values(schema, reference.names, partial(schema.take_inputs, block.numbers, block.texts), len(block))
    rows_by_domain = {}
    if block.domains is not None and len(domain_names) > 1:
        rows_by_domain = {domain_names[block.domains[rows[0]]]: rows for rows in large_domains(block)}

    worst: dict[tuple[str, str], Finding] = {}
    for of_feature in findings_of(cells, rows_by_domain, reference, categories, has_target_labels):  # worst first
        feature = features[of_feature.name]
        finding = _as_column_finding(of_feature, feature, missing)
        if finding.status != "ok" and not finding.domains and finding.fault not in ("missing", "swapped"):
            earlier = _against_precedents(precedents, feature, cells[:, reference.names.index(feature.name)])
            if any(column.worst_fault(feature.name in reference.calendar) is None for column in earlier):
                finding = replace(finding, status="drifted", has_precedent=True)
        worst.setdefault((finding.name, finding.fault), finding)
    findings = list(worst.values())
    if not has_target_labels:
        findings += _unfamiliar_text_findings(reference, block)
    return findings


def has_column_off_centre(
    schema: Schema, reference: Reference, block: RowBlock, precedents: Sequence[bytes] = ()
) -> bool:
    """Return whether an important number mostly lies in a tail of the source, of the target and of each precedent."""
    cells = checked_values(schema, reference.names, partial(schema.take_inputs, block.numbers, block.texts), len(block))
    for place in np.flatnonzero(reference.reliance >= BEYOND_DRIFTS).tolist():
        feature = schema.by_name[reference.names[place]]
        known = (Column(cells[:, place], feature.categories, usual, place) for usual in reference.usuals)
        columns = itertools.chain(known, _against_precedents(precedents, feature, cells[:, place]))
        if feature.name not in reference.calendar and all(column.is_off_centre() for column in columns):
            return True
    return False


def _against_precedents(precedents: Sequence[bytes], feature: Feature, cells: Array) -> Iterator[Column]:
    """Yield a feature's cells beside each precedent that has it. One is only parsed once it is needed."""
    for content in precedents:
        precedent = records.from_bytes(content, "A batch's summary in the history")["precedent"]
        if column := precedent.column(_encoding_key(feature), cells, feature.categories):
            yield column


def stored_precedent(schema: Schema, reference: Reference, block: RowBlock) -> bytes:
    """Summarise the important columns of a batch's sample, in the form in which a history keeps them."""
    cells = checked_values(schema, reference.names, partial(schema.take_inputs, block.numbers, block.texts), len(block))
    keys = [_encoding_key(schema.by_name[name]) for name in reference.names]
    return records.to_bytes({"format": PRECEDENT_FORMAT, "precedent": Precedent.of(cells, reference, keys)})


def _encoding_key(feature: Feature) -> str:
    """Return a hash that two models share for a column only if they give its values the same codes."""
    return fingerprint_of(feature.name, feature.kind, feature.categories)


def _as_column_finding(finding: Finding, feature: Feature, missing: Collection[str]) -> Finding:
    """Reword a feature's finding to name the user's column, and of a text or a picture, the number that was checked."""
    missing_inputs = [name for name in feature.inputs if name in missing]
    if missing_inputs:
        name = missing_inputs[0]
        return replace(finding, name=name, fault="missing", what=f"`{name}` is missing", domains=())
    what = finding.what
    if feature.kind in CHECKED_STATISTICS:
        subject = f"`{feature.column}`"
        if finding.fault != "blank":
            subject += f"'s {CHECKED_STATISTICS[feature.kind]}"
        what = subject + what.removeprefix(f"`{feature.name}`")
    return replace(finding, name=feature.column, what=what)


def _unfamiliar_text_findings(reference: Reference, block: RowBlock) -> list[Finding]:
    """Return a finding for each column of text in which too many rows are mostly out of the source's vocabulary."""
    findings = []
    for name, (word_hashes, min_known_share) in reference.words.items():
        texts = block.texts[name][:MAX_CHECKED_TEXTS]
        unfamiliar_share = registry.ngrams.is_unfamiliar(texts, word_hashes, min_known_share).mean()
        faulty_share = excess(unfamiliar_share, USUAL_UNFAMILIAR_SHARE, len(texts), ODDS)
        if faulty_share:
            harm = faulty_share * float(reference.reliance[reference.names.index(name)])
            what = f"`{name}` has few of the source's words in {unfamiliar_share:.0%} of rows"
            findings.append(Finding(name, status_of(harm), "recoded", what, harm / BREAKS))
    return findings
