"""Embedding and indexing the whole source, for each member of the ensemble that is a k-NN vote of all of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dshift.candidates.heads import SourceVoteHead
from dshift.data.features.rows import Partition, ShuffledTable
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.learners.neighbors.approximate import Audit
from dshift.learners.vote import SourceVote
from dshift.methods.feature_map_selection import Range
from dshift.pipeline.selection.evaluation import Evaluator
from dshift.pipeline.selection.fits import Fit, MapKey
from dshift.pipeline.selection.points import Indexer, SourceReader
from dshift.pipeline.selection.sample import SampledRows
from dshift.pipeline.selection.search import Search
from dshift.runtime.tasks import TaskOutput, load_inputs
from dshift.stored import stored

AUDIT_ROWS = 5000
Files = dict[str, list[str]]  # the names of the files of embedded rows, by the key of each map


@stored("final-vote")
@dataclass(frozen=True)
class FinalVote:
    """A k-NN vote over files in the model's folder, and the audit of its index if an approximate one was tried."""

    vote: SourceVote
    audit: Audit | None


def submit_final_votes(
    evaluator: Evaluator,
    search: Search,
    members: Mapping[MapKey, Fit],
    tables: Mapping[str, ShuffledTable],
    folder: Location,
) -> dict[MapKey, TaskOutput[FinalVote]]:
    """Embed the source into the model's `folder` and index it, for each member that votes with all of it."""
    sample = evaluator.trainer.sample
    source = tables["source"]
    voters = {}
    ks = {}
    ranks = (0, 0)
    for key, member in members.items():
        if isinstance(member.candidate.head, SourceVoteHead):
            voters[key] = member
            ranks, ks[key] = search.final_vote(member.candidate.head, source.usable_rows, evaluator.trainer.options)
    if not voters:
        return {}

    reader = SourceReader(sample, source, evaluator.trainer.budget.part_rows)
    embedding = {part.start: partial(embed_part, reader, voters, ranks, part, folder) for part in source.partitions}
    written = list(evaluator.executor.submit("Embedding the source", embedding, evaluator.work / "voters").values())
    indexing = {
        key: partial(
            index_source,
            sample,
            key,
            member,
            written,
            indexer=evaluator.indexer,
            k=ks[key],
            indexed_rows=ranks[1] - ranks[0],
            target_rows=tables["target"].usable_rows if "target" in tables else 0,
            folder=folder,
        )
        for key, member in voters.items()
    }
    return evaluator.executor.submit("Indexing the source", indexing, evaluator.work / "indexed")


def embed_part(
    reader: SourceReader, voters: Mapping[MapKey, Fit], ranks: Range, part: Partition, folder: Location
) -> Files:
    """Write one part's rows of a range of the source, under each member's encoder, into `folder`. This is a task."""
    files = Files()
    for key, member in voters.items():
        fitted = member.load()
        alignments = {}
        if key.aligned:
            first = next(reader.from_sample(fitted.encoder, fitted.inputs, reader.sample_size))
            alignments = fitted.source_moments.alignments(first.points.coordinates, first.domains)
        names = files[str(key)] = []
        for chunk in reader.from_table(fitted.encoder, fitted.inputs, ranks, [part]):
            names.append(f"rows-{key}-{part.start}-{len(names)}.npz")
            records.save(folder / names[-1], chunk.aligned(alignments))
    return files


def index_source(
    sample: SampledRows,
    key: MapKey,
    member: Fit,
    written: Sequence[TaskOutput[Files]],
    *,
    indexer: Indexer,
    k: int,
    indexed_rows: int,
    target_rows: int,
    folder: Location,
) -> FinalVote:
    """Return one member's vote. If an approximate index pays and passes its audit, save that too. This is a task."""
    files = [name for of_part in load_inputs(written) for name in of_part[str(key)]]
    fitted = member.load()
    block = sample.target() if len(sample.target()) else sample.source()
    queries = fitted.encoder.numbers(sample.rows_for(block.take(slice(AUDIT_ROWS)))(fitted.inputs))
    if key.aligned:
        queries = fitted.source_moments.alignment(queries)(queries)

    engine = indexer.engine_for(indexed_rows, queries.shape[1], target_rows)
    engine_file = None
    audit = None
    if engine != "exact":
        chunks = (records.load(folder / name) for name in files)
        _, approximation, audit = indexer.build(engine, chunks, k, np.nan_to_num(queries))
        if approximation:
            # The engine is tuned for k, and an attempt with other memory may have chosen another k.
            engine_file = f"engine-{key}-k{k}.npz"
            records.save(folder / engine_file, approximation)
    return FinalVote(SourceVote(tuple(files), engine_file, k, np.exp(sample.log_prior())), audit)
