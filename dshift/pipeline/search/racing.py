"""The race's rounds as tasks: the listed candidates' evidence, from larger and larger indexes of the source."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from dshift.arrays import Array, normalised, spans
from dshift.io.rows import Part
from dshift.maps.candidate import Candidate, SourceRows
from dshift.maps.encoders import Encoder
from dshift.neighbors.choosing_k import best_rung, k_ladder
from dshift.pipeline.execution.checkpoints import Checkpointed
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.memory import sample_rows
from dshift.pipeline.search import source_points
from dshift.pipeline.search.evaluating import Placed, measured
from dshift.pipeline.search.probes import Probes
from dshift.pipeline.search.source_points import Embedded
from dshift.pipeline.search.splitting import Splitting
from dshift.pipeline.search.workspace import Workspace
from dshift.selection import race, ranking
from dshift.selection.evidence import Answers, Evidence, evidence_of
from dshift.selection.held_out import HeldOutRows, log_ratios
from dshift.selection.split import NEVER

FIRST_ROUND_SCORED = 3000  # held-out rows, if the candidates are many
FEW_CANDIDATES = 16
ENCODER_ROWS = 20_000


@dataclass(frozen=True)
class Round:
    size: int  # the source's first so many rows are indexed
    scored: int  # and the first so many held-out rows are scored
    variants: int  # 2 if the source's domains are also tried aligned


def fold_groups(kind: str, held: HeldOutRows, size: int) -> list[list[int]]:
    """The folds that share an index. Random rows can all be left out of one, if they are few beside it."""
    folds = np.unique(held.folds).tolist()
    return [folds] if kind == "rows" and size >= 4 * len(held) else [[fold] for fold in folds]


def _may_vote(space: Workspace, folds: Array, group: Sequence[int]) -> Array:
    return space.folds().split.may_inform(folds, group[0]) if len(group) == 1 else folds == NEVER


def _fitted_on(space: Workspace, candidate: Candidate, group: Sequence[int]) -> SourceRows:
    rows = np.flatnonzero(_may_vote(space, space.sample_folds()[: 2 * ENCODER_ROWS], group))
    rows, weights = rows[:ENCODER_ROWS] if len(rows) else np.arange(2), space.sample("source").weights
    assert weights is not None
    return space.source_rows(candidate.layout.names, rows, weights[rows])


def _encoder(space: Workspace, place: int, candidate: Candidate, group: Sequence[int]) -> Encoder:
    """One that sees labels is fitted without the folds that it scores. A choice of columns is not worth storing."""
    group = group if candidate.is_supervised else [space.folds().split.count]
    name = f"{place}-{'-'.join(map(str, group))}.npz"

    def fit() -> Encoder:
        return candidate.fit_encoder(_fitted_on(space, candidate, group))

    return fit() if candidate.columns else Checkpointed(space.work / "encoders" / name, fit)()


def _embed(space: Workspace, place: int, candidate: Candidate, size: int, part: Part) -> list[str]:
    rows = source_points.streamed(
        space, _encoder(space, place, candidate, ()), candidate.layout.names, (0, size), [part]
    )
    return source_points.write(rows, space.work / "embeddings" / f"{place}-of-{size}", part)


def _source(
    space: Workspace, place: int, encoder: Encoder, inputs: tuple[str, ...], size: int, pieces: Sequence[str]
) -> Iterator[Embedded]:
    if pieces:
        return source_points.read(space.work / "embeddings" / f"{place}-of-{size}", pieces)
    if size <= space.budget.part_rows:
        return source_points.in_sample(space, encoder, inputs, size)
    return source_points.streamed(space, encoder, inputs, (0, size))


def _weigh(space: Workspace, place: int, candidate: Candidate, this: Round, pieces: Sequence[str]) -> Evidence:
    """Index the source without each group of folds in turn, and vote on that group's held-out rows."""
    folds, probes, inputs = space.folds(), Probes.of(space), candidate.layout.names
    held = folds.held.take(slice(this.scored))
    held_cells = space.rows_for(space.sample("source").take(held.rows))(inputs)
    ks = [space.settings.k] if space.settings.k else k_ladder(this.size * 3 // 4)
    counts = np.zeros((2, len(ks), len(held), space.classes), np.float32)
    probe_counts = np.zeros((2, len(ks), len(probes.block), space.classes), np.float32)
    groups = [
        group for group in fold_groups(folds.split.kind, folds.held, this.size) if np.isin(held.folds, group).any()
    ]
    for group in groups:
        encoder, fitted_on = _encoder(space, place, candidate, group), _fitted_on(space, candidate, group)
        numbers = encoder.for_side("source").numbers(fitted_on.rows)
        moments, rows = candidate.moments_of(numbers, fitted_on), np.flatnonzero(np.isin(held.folds, group))
        queries = encoder.for_side("source").numbers(held_cells[rows])
        targets = (
            [variant_rows.numbers for variant_rows in probes.encoded(space, encoder, inputs, moments)]
            if probes.unlabeled
            else []
        )
        engine = source_points.engine_for(space, this.size, queries.shape[1], len(held))
        for variant in range(this.variants):
            alignments = moments.alignments(numbers, fitted_on.domains) if variant else {}
            if variant:
                moments.align_each(queries, held.domains[rows])
            voters = (
                piece.aligned(alignments).take(np.flatnonzero(_may_vote(space, piece.folds, group)))
                for piece in _source(space, place, encoder, inputs, this.size, pieces)
            )
            index, _, audit = source_points.index_with(space, engine, filter(len, voters), ks[-1], queries)
            counts[variant][:, rows] = [votes.shares for votes in index.ladder(queries, ks)]
            if group is groups[-1] and not variant:
                guesses = counts[0, len(ks) // 2, rows].argmax(axis=1)
                target, aligned = (np.nan_to_num(own[: probes.unlabeled]) for own in targets or [queries, queries])
                margins = measured(index, Placed(queries, guesses, target, aligned))
            for kind in ({variant} if this.variants > 1 else {0, 1}) if targets and group is groups[-1] else ():
                probe_counts[kind] = [votes.shares for votes in index.ladder(targets[kind], ks)]
    counts[1] = counts[this.variants - 1]
    rung = best_rung(counts[this.variants - 1], held.labels, held.weights)
    answers = [_answers(ks[rung], counts[i, rung], probe_counts[i, rung], held, probes) for i in (0, 1)]
    evidence = evidence_of(held, answers, margins, space.sample("labeled").labels)
    return replace(
        evidence,
        dimensions=queries.shape[1],
        k=ks[rung],
        rows=this.size,
        indexed_rows=index.size,
        audit=audit,
        vote_error=evidence.source_error,
    )


def _answers(k: int, held_shares: Array, probe_shares: Array, held: HeldOutRows, probes: Probes) -> Answers:
    """As `NearestRows` would give them."""
    log_proba = np.log(normalised(k * held_shares + np.exp(held.fitted_log_prior)))
    return Answers(log_ratios(log_proba, held.fitted_log_prior), *probes.split(probe_shares))


def _weigh_each(
    space: Workspace, runners: Mapping[int, Candidate], this: Round, pieces: Mapping[int, list[str]]
) -> list[Evidence]:
    return [_weigh(space, place, candidate, this, pieces.get(place, ())) for place, candidate in runners.items()]


def _run_round(
    executor: Executor, space: Workspace, runners: Mapping[int, Candidate], this: Round
) -> dict[int, Evidence]:
    """Rows beyond the sample are embedded into zarr first. A choice of columns is read as quickly in place."""
    beyond_sample, name = this.size > space.budget.part_rows, f"{this.size}-{this.scored}"
    stored = [place for place, c in runners.items() if beyond_sample and not c.columns and not c.is_supervised]
    tasks: dict[str, Callable[[], list]] = {
        f"{place}-{part.start}": partial(_embed, space, place, runners[place], this.size, part)
        for place in stored
        for part in space.source.parts
    }
    written = iter(executor.map(f"Embedding {this.size:,} rows", tasks, space.work / f"embedded-{name}"))
    pieces = {place: [piece for _ in space.source.parts for piece in next(written)] for place in stored}
    places = list(runners)
    batches = [places[low:high] for low, high in spans(len(places), max(1, min(32, len(places) // 16)))]
    tasks = {
        str(batch[0]): partial(
            _weigh_each, space, {p: runners[p] for p in batch}, this, {p: pieces[p] for p in batch if p in pieces}
        )
        for batch in batches
    }
    answers = executor.map(
        f"Racing {len(places):,} candidates on {this.size:,} rows", tasks, space.work / f"round-{name}"
    )
    return dict(zip(places, (evidence for batch in answers for evidence in batch), strict=True))


def run_race(
    executor: Executor, space: Workspace, runners: Mapping[int, Candidate], split: Splitting, variants: int
) -> dict[int, Evidence]:
    """Each candidate's evidence, from the last round that it ran."""
    settings, held, rows = space.settings, split.held, space.source.count
    if not runners:
        return {}
    if settings.exhaustive and settings.rule == "auto":
        return _run_round(executor, space, runners, Round(rows, len(held), variants))
    sizes = race.round_sizes(min(space.budget.part_rows, sample_rows(space.schema.batch_width)), rows)
    scored = len(held) if len(runners) <= FEW_CANDIDATES else min(len(held), FIRST_ROUND_SCORED)

    def cost(candidate: Candidate, size: int, queries: int) -> float:
        width = max(len(candidate.layout.indicators), 1)
        indexes = len(fold_groups(split.kind, held, size))
        dimensions = candidate.shape(size, space.classes, 1).columns
        reading = race.READ_COST * rows * (size > space.budget.part_rows)
        return variants * indexes * (race.cost(size, queries // indexes, width, dimensions) + reading)

    first = sizes[0]
    if len(runners) > settings.finalists and settings.rule == "auto":
        first = race.first_round_size(
            sizes, lambda size: sum(cost(c, size, scored) for c in runners.values()), len(runners)
        )
    evidence = _run_round(executor, space, runners, Round(first, scored, variants))
    running = dict(evidence)
    for size in (size for size in sizes if size > first or (size == first and scored < len(held))):
        scores = ranking.scores_of(list(running.values()), held, settings.uncovered_price)
        costs = {place: cost(runners[place], size, len(held)) for place in running}
        going = race.survivors(running, dict(zip(running, scores, strict=True)), costs, held, settings.finalists)
        if not going or settings.rule != "auto":
            break
        running = _run_round(
            executor, space, {place: runners[place] for place in going}, Round(size, len(held), variants)
        )
        evidence |= running
    return evidence
