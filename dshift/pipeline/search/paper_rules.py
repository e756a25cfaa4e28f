"""The paper's three rules as tasks, on every row that their splits name."""

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dshift.arrays import spans
from dshift.errors import InputError
from dshift.maps.feature_map import FeatureMap
from dshift.maps.recipe import Recipe
from dshift.neighbors.choosing_k import papers_k
from dshift.neighbors.index import Points
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.search.choice import Choice, Figures
from dshift.pipeline.search.first_round import weigh_all
from dshift.pipeline.search.plan import shares_of
from dshift.pipeline.search.study import Study, embed, regrouped
from dshift.selection import paper
from dshift.selection.committee import Seat
from dshift.selection.evidence import Evidence
from dshift.selection.paper import Splits, Statistics
from dshift.selection.target_error import cross_validated_minimum, from_assumption, from_labels
from dshift.selection.verdict import judge

LEAST_ROWS = 10
PAIRED_CELLS = 2**22


def _k(study: Study, ranks: tuple[int, int]) -> int:
    return study.settings.k or papers_k(ranks[1] - ranks[0])


def _portion(low: int, high: int, share: int, shares: int) -> tuple[int, int]:
    return low + (high - low) * share // shares, low + (high - low) * (share + 1) // shares


def _statistics(study: Study, recipe: Recipe, splits: Splits, share: int, shares: int) -> Statistics:
    sample = study.sample(recipe.inputs, target_labels=False)
    fitted = study.fit(
        recipe,
        sample,
        np.arange(min(splits.train[1], len(sample.labels))) if recipe.supervised and splits.train[1] else None,
    )
    found = _on_source(study, fitted, splits, share, shares) if splits.train[1] else Statistics()
    if splits.target_margin[1] and share == 0:
        margin = _target_margin(study, fitted, fitted.embed(sample.target, "target"), *splits.target_margin)
        found = replace(found, target_margin=margin)
    if study.labeled:
        schema, index = study.schema.only(recipe.inputs), study.index(fitted, *splits.final)
        low, high = _portion(0, study.labeled.count, share, shares)
        wrong = np.zeros(high - low, bool)
        for block in filter(len, study.labeled.scan(schema, low, high)):
            votes = index.vote(embed(fitted, schema, block, "target").coordinates, _k(study, splits.final))
            wrong[block.ranks - low] = votes.winner != block.labels
        found = replace(found, target_mistakes=wrong)
    return found


def _on_source(study: Study, fitted: FeatureMap, splits: Splits, share: int, shares: int) -> Statistics:
    """Algorithms 3 and 4."""
    index, k, found, width = study.index(fitted, *splits.train), _k(study, splits.train), Statistics(), 1
    for points in regrouped(study.points(fitted, *_portion(*splits.loss, share, shares))):
        # Whole multiples of 2⁻¹⁶ add exactly, so the loss does not depend on how the rows were shared out.
        weights = (
            np.ones(len(points)) if points.weights is None else np.ceil(points.weights * 2.0**16, dtype=float) / 2**16
        )
        found += Statistics(
            float(weights[index.vote(points.coordinates, k).winner != points.labels].sum()), float(weights.sum())
        )
        width = points.coordinates.shape[1]
    start, half = splits.margin[0], (splits.margin[1] - splits.margin[0]) // 2
    low, high = _portion(start, start + half, share, shares)
    for a, b in spans(high, PAIRED_CELLS // (width + 4), low):
        pair = [Points.join(list(study.points(fitted, a + gap, b + gap))).in_order().coordinates for gap in (0, half)]
        found += Statistics(source_margin=paper.source_margin(*pair, *(index.vote(side, k).winner for side in pair)))
    return found


def _target_margin(study: Study, fitted: FeatureMap, target: np.ndarray, low: int, high: int) -> float:
    """Algorithm 6: each of l target rows has l source rows of its own to find a near one among."""
    size = min(len(target), math.isqrt(high - low))
    nearest = np.full(size, np.inf)
    for points in study.points(fitted, low, low + size * size):
        owner = (points.ranks - low) // size
        np.minimum.at(nearest, owner, paper.gaps_between(points.coordinates, target[owner]))
    return float(nearest.max())


def choose(executor: Executor, study: Study, recipes: Sequence[Recipe], wide: bool) -> tuple[Choice, list[Evidence]]:
    rule, rows = study.settings.rule, study.source.count
    if rule != "target-risk" and rows < LEAST_ROWS:
        raise InputError(
            f"--rule {rule} splits the source, and needs {LEAST_ROWS} labelled rows; it has {rows}. Use --rule auto."
        )
    evidence, scored, truth = weigh_all(executor, study, recipes)  # for the verdict, which the paper's rules lack
    splits, shares = Splits.of(rule, rows), len(shares_of(rows, executor.backend.slots, len(recipes), unit=1))
    tasks = {
        f"{i}-{j}-of-{shares}": partial(_statistics, study, recipe, splits, j, shares)
        for i, recipe in enumerate(recipes)
        for j in range(shares)
    }
    answers = executor.map(f"Applying {rule}", tasks, study.work / rule)
    found = [functools.reduce(Statistics.__add__, answers[a:b]) for a, b in spans(len(answers), shares)]
    ranking = paper.ranking(rule, found, rows)
    best, seats = ranking[0], [Seat(ranking[0], 1.0, 0.0)]

    risks = np.array([own.target_mistakes[: len(truth)] for own in found]) if len(truth) else None
    verdict, mistakes = judge(evidence, scored, best, risks, truth, wide), np.zeros(0, bool)
    if risks is None:
        error = from_assumption(found[best].source_loss, splits.loss[1] - splits.loss[0], evidence, seats, verdict)
    else:
        mistakes = cross_validated_minimum(risks, truth) if rule == "target-risk" else risks[best]
        error = from_labels(mistakes)
    on_source = rule != "target-risk"
    admitted = paper.preserving(found, rows) if on_source else np.ones(len(found), bool)
    figures = [
        Figures(
            source_loss=own.source_loss if on_source else None,
            source_error=own.source_loss if on_source else None,
            source_margin=own.source_margin if on_source else None,
            target_margin=own.target_margin,
            target_risk=own.target_risk if len(truth) else None,
            score=paper.objective(rule, own) if admitted[i] else None,
            k=_k(study, splits.train if on_source else splits.final),
            rows=rows,
            indexed_rows=rows,
        )
        for i, own in enumerate(found)
    ]
    ks, fitted_on = [_k(study, splits.final)], splits.train[1] or None
    choice = Choice(seats, ks, splits.final, fitted_on, ranking, figures, verdict, error, truth, mistakes)
    return choice, evidence
