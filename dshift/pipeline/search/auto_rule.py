"""`--rule auto` among given candidates: weigh each on the sample, race the best on more rows, seat a committee."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from dshift.arrays import Array
from dshift.maps.recipe import Recipe
from dshift.neighbors.choosing_k import k_for_all_rows
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.search.choice import Choice, Figures
from dshift.pipeline.search.first_round import weigh_all
from dshift.pipeline.search.plan import Plan
from dshift.pipeline.search.racing import Standings, costs_of, run_race
from dshift.pipeline.search.study import Study
from dshift.selection import committee
from dshift.selection.evidence import Evidence
from dshift.selection.target_error import from_assumption, from_labels
from dshift.selection.verdict import judge

AFFORDABLE = 20.0  # nominal CPU seconds on the whole source, past which a member must not be much dearer than φ̂


def choose(
    executor: Executor, study: Study, plan: Plan, recipes: Sequence[Recipe], wide: bool
) -> tuple[Choice, list[Evidence]]:
    settings, rows = study.settings, study.source.count
    evidence, scored, truth = weigh_all(executor, study, recipes)
    size = settings.committee or 1
    contraction = committee.contraction_scores(evidence)
    from_target_labels, label_shares = committee.label_scores(evidence, truth)
    standings = Standings(evidence, scored, plan.sample_rows)
    run_race(executor, study, plan, recipes, evidence, standings, contraction + from_target_labels, size)

    scores = contraction + from_target_labels - standings.losses
    costs = costs_of(study, recipes, evidence, rows, rows)
    barred = standings.out + np.where(
        costs > max(AFFORDABLE, 1.5 * costs[np.argmax(scores + standings.out)]), -np.inf, 0
    )
    seats = committee.seat(scores + barred, label_shares, size, labeled=len(truth) > 0)
    risks, mistakes = None, np.zeros(0, bool)
    if len(truth):
        risks = (
            np.array([committee.own_guesses(e, s, truth) for e, s in zip(evidence, label_shares, strict=True)]) != truth
        )
        # Every candidate may be seated here: the race, too, has seen the labels.
        mistakes = committee.nested_guesses(evidence, contraction - standings.losses, truth, size) != truth
    evidence = [committee.as_voting(found, share) for found, share in zip(evidence, label_shares, strict=True)]
    common, mistakes_of = standings.common
    compared = [replace(found, mistakes=mistakes_of[i]) for i, found in enumerate(evidence)]
    verdict = judge(compared, common, seats[0].candidate, risks, truth, wide)
    source_error = float(sum(seat.weight * standings.errors[seat.candidate, 0] for seat in seats))
    error = (
        from_labels(mistakes)
        if len(truth)
        else from_assumption(source_error, len(standings.scored.labels), evidence, seats, verdict)
    )
    figures = [_figures(i, found, standings, scores, risks) for i, found in enumerate(evidence)]
    ks = [settings.k or k_for_all_rows(standings.ks[s.candidate], standings.indexed[s.candidate], rows) for s in seats]
    ranking = sorted(range(len(recipes)), key=lambda i: (-standings.rows[i], -scores[i]))
    return Choice(seats, ks, (0, rows), None, ranking, figures, verdict, error, truth, mistakes), evidence


def _figures(i: int, found: Evidence, standings: Standings, scores: Array, risks: Array | None) -> Figures:
    return Figures(
        source_loss=float(standings.losses[i]),
        source_error=float(standings.errors[i, 0]),
        source_margin=found.margin,
        target_margin=found.target.margin if found.target else None,
        target_risk=None if risks is None else float(risks[i].mean()),
        score=float(scores[i]),
        k=standings.ks[i],
        rows=standings.rows[i],
        indexed_rows=standings.indexed[i],
        engine=standings.engines[i],
    )
