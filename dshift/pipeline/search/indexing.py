"""A member that votes with the whole source: its rows are embedded beside the model, and its engine is audited."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dshift.io import records
from dshift.io.rows import Part
from dshift.learners.voting import SourceVote
from dshift.maps.candidate import Candidate, FittedMap
from dshift.maps.heads import SourceVoteHead
from dshift.neighbors.audit import Audit
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.search import paper_rules, source_points
from dshift.pipeline.search.probes import Probes
from dshift.pipeline.search.workspace import MapKey, Workspace
from dshift.stored import stored


@stored("indexed")
@dataclass(frozen=True)
class Indexed:
    vote: SourceVote
    rows: int
    audit: Audit | None


def index_source(executor: Executor, space: Workspace, members: Mapping[MapKey, Candidate]) -> dict[MapKey, Indexed]:
    voting = {key: candidate for key, candidate in members.items() if candidate.head.votes_with_whole_source}
    tasks = {str(part.start): partial(_embed_part, space, voting, part) for part in space.source.parts if voting}
    written = executor.map("Embedding the source", tasks, space.work / "source-embedded")
    preparing = {
        str(key): partial(_prepare, space, key, candidate, [name for part in written for name in part[str(key)]])
        for key, candidate in voting.items()
    }
    return dict(zip(voting, executor.map("Indexing the source", preparing, space.work / "indexed"), strict=True))


def voting_map(space: Workspace, key: MapKey, candidate: Candidate) -> FittedMap:
    """With the encoder that the final vote uses."""
    fitted = space.fitted(key)
    if space.settings.rule == "auto":
        return fitted
    return replace(fitted, encoder=paper_rules.encoder_of(space, key.candidate, candidate))


def _ranks(space: Workspace) -> tuple[int, int]:
    return (0, space.source.count) if space.settings.rule == "auto" else paper_rules.splits_of(space).final


def _embed_part(space: Workspace, voting: Mapping[MapKey, Candidate], part: Part) -> dict[str, list[str]]:
    files: dict[str, list[str]] = {str(key): [] for key in voting}
    for key, candidate in voting.items():
        fitted, alignments = voting_map(space, key, candidate), {}
        if key.aligned:
            sample = next(source_points.in_sample(space, fitted.encoder, fitted.inputs, space.budget.part_rows))
            alignments = fitted.source.alignments(sample.points.coordinates, sample.domains)
        for rows in source_points.streamed(space, fitted.encoder, fitted.inputs, _ranks(space), [part]):
            files[str(key)].append(f"rows-{key}-{part.start}-{len(files[str(key)])}.npz")
            records.save(space.model / files[str(key)][-1], rows.aligned(alignments))
    return files


def _prepare(space: Workspace, key: MapKey, candidate: Candidate, files: Sequence[str]) -> Indexed:
    fitted, (low, high), head = voting_map(space, key, candidate), _ranks(space), candidate.head
    assert isinstance(head, SourceVoteHead)
    k = (
        head.k_among(high - low, space.options)
        if space.settings.rule == "auto"
        else paper_rules.k_of(space, (low, high))
    )
    block = space.target() if Probes.of(space).unlabeled else space.sample("source")
    queries = fitted.encoder.numbers(space.rows_for(block.take(slice(5000)))(fitted.inputs))
    if key.aligned:
        queries = fitted.source.alignment(queries)(queries)
    expected = space.tables["target"].count if "target" in space.tables else 0
    engine, engine_file, audit = source_points.engine_for(space, high - low, queries.shape[1], expected), None, None
    if engine != "exact":
        blocks = (records.load(space.model / name) for name in files)
        _, approximation, audit = source_points.index_with(space, engine, blocks, k, np.nan_to_num(queries))
        if approximation:
            records.save(space.model / (engine_file := f"engine-{key}.npz"), approximation)
    return Indexed(SourceVote(tuple(files), engine_file, k, np.exp(space.log_prior())), high - low, audit)
