"""The race's rounds as tasks: the source loss of the best candidates, on more and more rows."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.io.schema import Schema
from dshift.maps.recipe import Recipe
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.search.plan import Plan, shares_of
from dshift.pipeline.search.study import Study, regrouped
from dshift.selection import race
from dshift.selection.evidence import Evidence, held_out, source_folds
from dshift.selection.loss import HeldOut, Mistakes, balancing, choose_k, k_ladder


def _held_out(study: Study, size: int) -> HeldOut:
    kept = study.blocks()["source"]
    blocks = [kept.take(slice(size))] if size <= study.kept_rows else study.source.scan(Schema(()), 0, size)
    labels = np.empty(-(-size // 4), np.int16)
    weights = None if kept.weights is None else np.empty(len(labels), np.float32)
    for block in blocks:
        scored = block.take(block.ranks % 4 == 0)
        labels[scored.ranks // 4] = scored.labels
        if weights is not None:
            weights[scored.ranks // 4] = scored.weights
    return HeldOut(labels, weights, balancing(kept.labels[: study.sample_rows], study.classes))


def _score(study: Study, recipe: Recipe, size: int, share: tuple[int, int]) -> tuple[int, Mistakes]:
    """Index three quarters of the first `size` rows, and vote on the held-out rows in a range."""
    sample = study.sample(recipe.inputs)
    indexed, tuning = source_folds(len(sample.labels))[0]
    fitted, balance = recipe.fit(sample, indexed), balancing(sample.labels, study.classes)
    index, k = study.index(fitted, 0, size, held_out=False), study.settings.k
    if k is None:
        ks = k_ladder(index.size)
        k = ks[choose_k(index.ladder(fitted.embed(sample.source[tuning], "source"), ks), held_out(sample))]
    wrong = np.zeros((2, -(-(share[1] - share[0]) // 4)), bool)
    for points in regrouped(study.points(fitted, *share, held_out=True)):
        wrong[:, (points.ranks - share[0]) // 4] = Mistakes.by_row(
            index.vote(points.coordinates, k), points.labels, balance
        )
    return k, Mistakes(*np.packbits(wrong, axis=1))


class Standings:
    """Each candidate's source loss, from the last round that it ran."""

    def __init__(self, evidence: Sequence[Evidence], scored: HeldOut, size: int) -> None:
        self.ks, self.rows = [found.k for found in evidence], [size] * len(evidence)
        self.indexed, self.errors = list(self.rows), np.zeros((len(evidence), 2))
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
    widths = [study.schema.only(recipe.inputs).load for recipe in recipes]
    costs = [race.cost(indexed, scored, width, found.dimensions) for width, found in zip(widths, evidence, strict=True)]
    return np.array(costs) + race.READ_COST * study.source.count * (indexed > study.kept_rows)


def _run_round(
    executor: Executor, study: Study, runners: dict[int, Recipe], indexed: int, rows: int, standings: Standings
) -> None:
    shares = shares_of(rows, executor.backend.slots, len(runners), unit=32)  # whole bytes of mistakes
    tasks: dict[str, Any] = {
        f"{i}-{a}-{b}": partial(_score, study, recipe, indexed, (a, b))
        for i, recipe in runners.items()
        for a, b in shares
    }
    tasks["labels"] = partial(_held_out, study, rows)
    stage = f"Scoring {len(runners):,} candidates on {rows:,} rows"
    *answers, scored = executor.map(stage, tasks, study.work / f"round-{rows}")
    by_runner = {i: answers[place * len(shares) : (place + 1) * len(shares)] for place, i in enumerate(runners)}
    standings.record(
        scored, indexed, rows, {i: (own[0][0], Mistakes.join([m for _, m in own])) for i, own in by_runner.items()}
    )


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
