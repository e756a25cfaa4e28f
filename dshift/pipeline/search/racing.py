"""The race's rounds as tasks: the source loss of the best candidates, on more and more rows."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.io.location import Location
from dshift.io.schema import Schema
from dshift.maps.recipe import Recipe
from dshift.neighbors.audit import prepare
from dshift.neighbors.choosing_k import best_rung, k_ladder
from dshift.neighbors.index import Index, Points, WholeIndex
from dshift.neighbors.sharded import build_index
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.search import stored_points
from dshift.pipeline.search.plan import Plan, shares_of
from dshift.pipeline.search.study import Study, regrouped
from dshift.selection import race
from dshift.selection.evidence import Evidence, source_folds
from dshift.selection.loss import HeldOut, Mistakes, balancing
from dshift.selection.split import QUARTERS


def _held_out(study: Study, size: int) -> HeldOut:
    """Every fourth rank has a place. One that is not scored, since a repeat of it is indexed, has no weight."""
    kept, repeats = study.blocks()["source"], study.hashes() is not None
    schema = study.schema if repeats else Schema(())
    blocks = [kept.take(slice(size))] if size <= study.kept_rows else study.source.scan(schema, 0, size)
    labels = np.zeros(-(-size // QUARTERS), np.int16)
    weights = np.zeros(len(labels), np.float32) if repeats or kept.weights is not None else None
    for block in blocks:
        scored = block.take(study.sides(block)[1])
        labels[scored.ranks // QUARTERS] = scored.labels
        if weights is not None:
            weights[scored.ranks // QUARTERS] = 1 if scored.weights is None else scored.weights
    return HeldOut(labels, weights, balancing(kept.labels[: study.sample_rows], study.classes))


def _index(study: Study, blocks: Iterator[Points], engine: str, probes: Array) -> tuple[Index, str]:
    """An approximate index is used only if it passes its audit on `probes`."""
    if engine == "exact":
        return build_index(blocks, study.classes, study.index_memory), engine
    points = Points.join(list(blocks)).in_order()
    k = study.settings.k or k_ladder(len(points))[-1]
    approximation, audit = prepare(engine, points, study.classes, k, probes, study.settings.seed)
    return (approximation.index if approximation else WholeIndex)(points, study.classes), audit.engine


def _score(
    study: Study,
    recipe: Recipe,
    size: int,
    share: tuple[int, int],
    engine: str,
    stored: tuple[Location, list[str]] | None,
) -> tuple[int, str, Mistakes]:
    """Index three quarters of the first `size` rows, and vote on the held-out rows in a range."""
    sample, fitted = study.sample(recipe.inputs), study.fit_for_race(recipe)
    points = partial(stored_points.read, *stored) if stored else partial(study.points, fitted)
    tuning, balance = source_folds(sample)[0][1], balancing(sample.labels, study.classes)
    probes = fitted.embed(sample.source[tuning], "source")
    (index, engine), k = _index(study, points(0, size, False), engine, probes), study.settings.k
    if k is None:
        ks = k_ladder(index.size)
        scored = HeldOut(sample.labels[tuning], None if sample.weights is None else sample.weights[tuning], balance)
        k = ks[best_rung(index.ladder(probes, ks), scored.labels, scored.even_weights)]
    wrong = np.zeros((2, -(-(share[1] - share[0]) // QUARTERS)), bool)
    for block in regrouped(points(*share, True)):
        votes = index.vote(block.coordinates, k)
        wrong[:, (block.ranks - share[0]) // QUARTERS] = Mistakes.by_row(votes, block.labels, balance)
    return k, engine, Mistakes(*np.packbits(wrong, axis=1))


class Standings:
    """Each candidate's source loss, from the last round that it ran."""

    def __init__(self, evidence: Sequence[Evidence], scored: HeldOut, size: int) -> None:
        self.ks, self.rows = [found.k for found in evidence], [size] * len(evidence)
        self.indexed, self.errors = list(self.rows), np.zeros((len(evidence), 2))
        self.dimensions, self.engines = [found.dimensions for found in evidence], ["exact"] * len(evidence)
        self.record(scored, size, size, {i: (found.k, found.mistakes) for i, found in enumerate(evidence)})

    def record(self, scored: HeldOut, indexed: int, size: int, found: dict[int, tuple[int, Mistakes]]) -> None:
        self.scored, self.mistakes = scored, {i: mistakes for i, (_, mistakes) in found.items()}
        if len(found) == len(self.ks):  # the last round that all ran, by which the verdict compares them
            self.common = self.scored, self.mistakes
        for i, (k, mistakes) in found.items():
            self.ks[i], self.indexed[i], self.rows[i] = k, indexed, size
            self.errors[i] = [part.sum() for part in scored.losses(mistakes)]

    @property
    def losses(self) -> Array:
        return self.errors.mean(axis=1)

    @property
    def out(self) -> Array:
        """-inf for the candidates that were dropped, and zero for the rest."""
        return np.array([0 if i in self.mistakes else -np.inf for i in range(len(self.ks))])

    def row_losses(self, candidate: int) -> Array:
        return self.scored.row_losses(self.mistakes[candidate])


def costs_of(study: Study, recipes: Sequence[Recipe], evidence: Sequence[Evidence], indexed: int, scored: int) -> Array:
    widths = [study.schema.only(recipe.inputs).batch_width for recipe in recipes]
    costs = [race.cost(indexed, scored, width, found.dimensions) for width, found in zip(widths, evidence, strict=True)]
    return np.array(costs) + race.READ_COST * study.source.count * (indexed > study.kept_rows)


def _embed(
    executor: Executor, study: Study, runners: dict[int, Recipe], rows: int
) -> dict[int, tuple[Location, list[str]]]:
    """Each stored runner's folder, and the pieces in it."""
    parts = [None] if rows <= study.kept_rows else study.source.parts
    folders = {
        i: study.work / "embeddings" / f"{i}-{rows}"
        for i, own in runners.items()
        if stored_points.worth_storing(study, own)
    }
    tasks = {
        f"{i}-{part.start if part else 0}": partial(stored_points.write, study, runners[i], rows, part, folder)
        for i, folder in folders.items()
        for part in parts
    }
    written = iter(
        executor.map(f"Embedding {len(folders):,} candidates on {rows:,} rows", tasks, study.work / f"embedded-{rows}")
    )
    return {i: (folder, [name for _ in parts for name in next(written)]) for i, folder in folders.items()}


def _run_round(
    executor: Executor, study: Study, runners: dict[int, Recipe], indexed: int, rows: int, standings: Standings
) -> None:
    stored = _embed(executor, study, runners, indexed)
    engines = {i: study.engine_for(indexed * 3 // 4, standings.dimensions[i], rows // 4) for i in runners}
    shares = shares_of(rows, executor.backend.slots, len(runners), unit=32)  # whole bytes of mistakes
    tasks: dict[str, Any] = {
        f"{i}-{a}-{b}": partial(_score, study, recipe, indexed, (a, b), engines[i], stored.get(i))
        for i, recipe in runners.items()
        for a, b in shares
    }
    tasks["labels"] = partial(_held_out, study, rows)
    stage = f"Scoring {len(runners):,} candidates on {rows:,} rows"
    *answers, scored = executor.map(stage, tasks, study.work / f"round-{indexed}-{rows}")
    found = {}
    for place, i in enumerate(runners):
        ks, used, mistakes = zip(*answers[place * len(shares) : (place + 1) * len(shares)], strict=True)
        found[i], standings.engines[i] = (ks[0], Mistakes.join(list(mistakes))), used[0]
    standings.record(scored, indexed, rows, found)


def run_race(
    executor: Executor,
    study: Study,
    plan: Plan,
    recipes: Sequence[Recipe],
    evidence: Sequence[Evidence],
    standings: Standings,
    bonus: Array,
    seats: int,
) -> None:
    first, *later = plan.rounds
    costs, preview = partial(costs_of, study, recipes, evidence), 0
    if not study.settings.exhaustive and len(recipes) > seats:
        preview = race.preview_rows(later, lambda size: costs(size, first).sum(), len(recipes))
    if study.settings.engine not in ("auto", "exact") and not (study.settings.exhaustive and later):
        preview = max(preview, first)  # the first round was exact, and every candidate is to meet this engine
    if preview:
        _run_round(executor, study, dict(enumerate(recipes)), preview, first, standings)
    for rows in later:
        indexed, runners = max(rows, preview), list(range(len(recipes)))
        if not study.settings.exhaustive:
            runners = race.survivors(
                bonus - standings.losses + standings.out, standings.row_losses, costs(indexed, rows), seats
            )
        if not runners:
            return
        _run_round(executor, study, {i: recipes[i] for i in runners}, indexed, rows, standings)
