"""`--rule auto` as tasks: weigh every candidate on the sample, race the best on more rows, and seat a committee."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.io.schema import Schema
from dshift.maps.recipe import Recipe
from dshift.pipeline.choice import Choice
from dshift.pipeline.executor import Executor
from dshift.pipeline.plan import Plan, batched, first_round_batch
from dshift.pipeline.study import Study, regrouped
from dshift.selection import committee, race
from dshift.selection.evidence import Evidence, held_out, source_folds, weigh
from dshift.selection.labeled import folds_of
from dshift.selection.loss import HeldOut, Mistakes, balancing, choose_k, k_ladder, papers_k
from dshift.selection.target_error import from_assumption, from_labels
from dshift.selection.verdict import judge

AFFORDABLE = 20.0  # nominal CPU seconds on the whole source, past which a member must not be much dearer than φ̂


def weigh_all(executor: Executor, study: Study, recipes: Sequence[Recipe]) -> tuple[list[Evidence], HeldOut, Array]:
    """The first round: each candidate's evidence, the source rows it speaks of, and the target's labels."""
    groups = batched(recipes, first_round_batch(len(recipes)))
    tasks = {str(group[0]): partial(_weigh_group, study, [recipes[i] for i in group]) for group in groups}
    answers = executor.map(f"Weighing {len(recipes):,} candidates", tasks, study.work / "evidence")
    found = {
        i: evidence
        for group, answer in zip(groups, answers, strict=True)
        for i, evidence in zip(group, answer, strict=True)
    }
    scored, truth = executor.one("Counting classes", partial(_sample_labels, study, recipes[0]), study.work / "labels")
    return [found[i] for i in range(len(recipes))], scored, truth


def _weigh_group(study: Study, recipes: Sequence[Recipe]) -> list[Evidence]:
    found, inputs, sample = [], None, None
    for recipe in recipes:
        if sample is None or recipe.inputs != inputs:
            inputs, sample = recipe.inputs, study.sample(recipe.inputs, target_labels=study.settings.rule == "auto")
        found.append(weigh(recipe, sample, study.settings.k))
    return found


def _sample_labels(study: Study, recipe: Recipe) -> tuple[HeldOut, Array]:
    sample = study.sample(recipe.inputs)
    return held_out(sample), sample.labeled_labels


def shares_of(size: int, slots: int, candidates: int, unit: int) -> list[tuple[int, int]]:
    """Ranges of [0, size) that start on a multiple of `unit`: several, if the candidates alone leave workers idle."""
    count = max(1, min(slots // candidates, size // 20_000))
    edges = [size * i // count // unit * unit for i in range(count)]
    return list(zip(edges, [*edges[1:], size], strict=True))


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


class _Standings:
    """Each candidate's source loss, from the last round that it ran."""

    def __init__(self, evidence: Sequence[Evidence], scored: HeldOut, size: int) -> None:
        self.ks, self.rows = [found.k for found in evidence], [size] * len(evidence)
        self.indexed, self.errors = list(self.rows), np.zeros((len(evidence), 2))
        self.record(scored, size, size, {i: (found.k, found.mistakes) for i, found in enumerate(evidence)})

    def record(self, scored: HeldOut, indexed: int, size: int, found: dict[int, tuple[int, Mistakes]]) -> None:
        self.scored, self.mistakes = scored, {i: mistakes for i, (_, mistakes) in found.items()}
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


def _costs(study: Study, recipes: Sequence[Recipe], evidence: Sequence[Evidence], indexed: int, scored: int) -> Array:
    widths = [study.schema.only(recipe.inputs).load for recipe in recipes]
    costs = [race.cost(indexed, scored, width, found.dimensions) for width, found in zip(widths, evidence, strict=True)]
    return np.array(costs) + race.READ_COST * study.source.count * (indexed > study.kept_rows)


def _run_round(
    executor: Executor, study: Study, runners: dict[int, Recipe], indexed: int, rows: int, standings: _Standings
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


def _race(
    executor: Executor,
    study: Study,
    plan: Plan,
    recipes: Sequence[Recipe],
    evidence: Sequence[Evidence],
    standings: _Standings,
    bonus: Array,
    seats: int,
) -> None:
    first, *later = plan.rounds
    costs, preview = partial(_costs, study, recipes, evidence), 0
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


def choose(
    executor: Executor, study: Study, plan: Plan, recipes: Sequence[Recipe], wide: bool
) -> tuple[Choice, list[Evidence], HeldOut]:
    settings, rows = study.settings, study.source.count
    evidence, scored, truth = weigh_all(executor, study, recipes)
    size = settings.committee or (committee.AUTOMATIC_COMMITTEE if settings.automatic else 1)
    contraction = committee.contraction_scores(evidence, settings.automatic, wide)
    from_target_labels, label_shares = committee.label_scores(evidence, truth)
    standings = _Standings(evidence, scored, plan.sample_rows)
    _race(executor, study, plan, recipes, evidence, standings, contraction + from_target_labels, size)

    scores = contraction + from_target_labels - standings.losses
    costs = _costs(study, recipes, evidence, rows, rows)
    barred = standings.out + np.where(
        costs > max(AFFORDABLE, 1.5 * costs[np.argmax(scores + standings.out)]), -np.inf, 0
    )
    seats = committee.seat(scores + barred, label_shares, size, labeled=len(truth) > 0)
    risks, mistakes = None, np.zeros(0, bool)
    if len(truth):
        own = np.arange(len(truth))
        risks = np.array(
            [
                committee.out_of_fold(e, s, folds_of(truth), own).argmax(axis=1) != truth
                for e, s in zip(evidence, label_shares, strict=True)
            ]
        )
        # Every candidate may be seated here: the race, too, has seen the labels.
        mistakes = committee.nested_guesses(evidence, contraction - standings.losses, truth, size) != truth
    evidence = [committee.as_voting(found, share) for found, share in zip(evidence, label_shares, strict=True)]
    verdict = judge(evidence, scored, seats[0].candidate, risks, truth, wide)
    source_error = float(sum(seat.weight * standings.errors[seat.candidate, 0] for seat in seats))
    error = (
        from_labels(mistakes)
        if len(truth)
        else from_assumption(source_error, len(standings.scored.labels), evidence, seats, verdict)
    )
    statistics = [
        {
            "source_loss": float(standings.losses[i]),
            "source_error": float(standings.errors[i, 0]),
            "source_margin": found.margin,
            "target_margin": found.target.margin if found.target else None,
            "target_risk": None if risks is None else float(risks[i].mean()),
            "score": float(scores[i]),
            "k": standings.ks[i],
            "rows": standings.rows[i],
            "indexed_rows": standings.indexed[i],
        }
        for i, found in enumerate(evidence)
    ]
    ks = [
        settings.k or round(standings.ks[s.candidate] * papers_k(rows) / papers_k(standings.indexed[s.candidate])) | 1
        for s in seats
    ]
    ranking = sorted(range(len(recipes)), key=lambda i: (-standings.rows[i], -scores[i]))
    return Choice(seats, ks, (0, rows), None, ranking, statistics, verdict, error, truth, mistakes), evidence, scored
