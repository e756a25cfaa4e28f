"""A member that votes with the whole source: its rows are embedded beside the model, and its engine is audited."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from dshift.io import records
from dshift.io.location import Location
from dshift.io.rows import Part
from dshift.learners.voting import SourceVote
from dshift.maps.heads import SourceVoteHead
from dshift.neighbors.audit import Audit
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.execution.tasks import Output, load_each
from dshift.pipeline.search import paper_rules, source_points
from dshift.pipeline.search.fitting import Fit, MapKey
from dshift.pipeline.search.probes import Probes
from dshift.pipeline.search.problem import Problem
from dshift.stored import stored

Files = dict[str, list[str]]  # by the key of each map


@stored("indexed")
@dataclass(frozen=True)
class Indexed:
    vote: SourceVote
    rows: int
    audit: Audit | None


def submit_indexes(
    executor: Executor, problem: Problem, members: Mapping[MapKey, Fit], model: Location, work: Location
) -> dict[MapKey, Output[Indexed]]:
    """Embed the source into the folder `model`, for each member that votes with all of it."""
    voting = {key: member for key, member in members.items() if member.candidate.head.votes_with_whole_source}
    embedding = {
        part.start: partial(embed_part, problem, voting, part, model) for part in problem.source.parts if voting
    }
    written = list(executor.submit("Embedding the source", embedding, work / "source-embedded").values())
    indexing = {key: partial(index_source, problem, key, member, written, model) for key, member in voting.items()}
    return executor.submit("Indexing the source", indexing, work / "indexed")


def _ranks(problem: Problem) -> tuple[int, int]:
    return (0, problem.source.count) if problem.settings.rule == "auto" else paper_rules.splits_of(problem).final


def embed_part(problem: Problem, voting: Mapping[MapKey, Fit], part: Part, model: Location) -> Files:
    files: Files = {str(key): [] for key in voting}
    for key, member in voting.items():
        fitted, alignments = member.load(), {}
        if key.aligned:
            sample = next(source_points.in_sample(problem, fitted.encoder, fitted.inputs, problem.budget.part_rows))
            alignments = fitted.source.alignments(sample.points.coordinates, sample.domains)
        for rows in source_points.streamed(problem, fitted.encoder, fitted.inputs, _ranks(problem), [part]):
            files[str(key)].append(f"rows-{key}-{part.start}-{len(files[str(key)])}.npz")
            records.save(model / files[str(key)][-1], rows.aligned(alignments))
    return files


def index_source(
    problem: Problem, key: MapKey, member: Fit, written: Sequence[Output[Files]], model: Location
) -> Indexed:
    files = [name for of_part in load_each(written) for name in of_part[str(key)]]
    fitted, (low, high), head = member.load(), _ranks(problem), member.candidate.head
    assert isinstance(head, SourceVoteHead)
    k = (
        head.k_among(high - low, problem.options)
        if problem.settings.rule == "auto"
        else paper_rules.k_of(problem, (low, high))
    )
    block = problem.target() if Probes.of(problem).unlabeled else problem.sample("source")
    queries = fitted.encoder.numbers(problem.rows_for(block.take(slice(5000)))(fitted.inputs))
    if key.aligned:
        queries = fitted.source.alignment(queries)(queries)
    expected = problem.tables["target"].count if "target" in problem.tables else 0
    engine, engine_file, audit = source_points.engine_for(problem, high - low, queries.shape[1], expected), None, None
    if engine != "exact":
        blocks = (records.load(model / name) for name in files)
        _, approximation, audit = source_points.index_with(problem, engine, blocks, k, np.nan_to_num(queries))
        if approximation:
            records.save(model / (engine_file := f"engine-{key}.npz"), approximation)
    return Indexed(SourceVote(tuple(files), engine_file, k, np.exp(problem.log_prior())), high - low, audit)
