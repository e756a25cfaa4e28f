"""The fit stage: each candidate on each fold and on the whole source, fitted once and stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dshift.arrays import Array, scramble
from dshift.io import records
from dshift.maps.heads import Scorer
from dshift.maps.scored import Candidate, ScoreMap, SourceRows
from dshift.pipeline.learning.sampling import later_part
from dshift.pipeline.learning.splitting import domain_codes
from dshift.pipeline.learning.workspace import WHOLE_SOURCE, MapKey, Workspace
from dshift.selection.split import first_rows

WATCHED_SHARE, MOST_WATCHED = 1 / 8, 30_000
LEAST_ROWS_TO_WATCH = 400


def fitting_tasks(
    space: Workspace, candidates: Sequence[Candidate], folds: Sequence[int], variants: Sequence[bool]
) -> dict[str, Callable[[], None]]:
    """The longest first, so that no worker is left with one at the end."""

    def cost(key: MapKey) -> float:
        candidate, effort = candidates[key.candidate], space.budget.effort
        return candidate.head.fit_cost(
            candidate.shape(_row_limit(space, candidate, key.fold), space.classes, effort), effort
        )

    keys = [MapKey(i, fold, own) for i in range(len(candidates)) for fold in (WHOLE_SOURCE, *folds) for own in variants]
    return {
        str(key): partial(_fit, space, candidates[key.candidate], key) for key in sorted(keys, key=cost, reverse=True)
    }


def _row_limit(space: Workspace, candidate: Candidate, fold: int) -> int:
    budget = space.budget
    is_lookup = candidate.columns is not None and len(candidate.columns) == 1  # which shows nothing on fewer rows
    return budget.part_rows if fold == WHOLE_SOURCE or is_lookup else min(budget.fold_rows, budget.part_rows)


def rows_learned(space: Workspace, candidate: Candidate) -> int:
    if candidate.head.learns_in_parts:
        return space.budget.rows
    return candidate.shape(space.budget.part_rows, space.classes, space.budget.effort).rows


def _fit(space: Workspace, candidate: Candidate, key: MapKey) -> None:
    source, dealt = space.samples().blocks["source"], space.dealt()
    assert source.weights is not None
    allowed = np.arange(len(source)) if key.fold == WHOLE_SOURCE else dealt.split.fitted(key.fold)
    size = candidate.shape(_row_limit(space, candidate, key.fold), space.classes, space.budget.effort).rows
    rows, weights = first_rows(allowed, size, source.labels, source.weights)
    block = source if len(rows) == len(source) else source.take(rows)
    watched = _watched(dealt.split.originals[rows], block.labels, space.settings.seed)
    examples = SourceRows(
        space.rows_for(block)(candidate.layout.names),
        block.labels,
        weights,
        dealt.domains[rows],
        watched,
        space.classes,
    )
    records.save(space.map_file(key), candidate.fit(examples, space.terms, key.aligned))


def _watched(originals: Array, labels: Array, seed: int) -> Array:
    """Repeats of a row are watched together. A class of a few rows has none to spare."""
    if len(labels) < LEAST_ROWS_TO_WATCH:
        return np.zeros(len(labels), bool)
    share = min(WATCHED_SHARE, MOST_WATCHED / len(labels) / min(labels.max() + 1, 8) * 2)
    return (scramble(originals, seed, 7) < share * 2.0**64) & (np.bincount(labels)[labels] >= 10)


def refine(
    space: Workspace, number: int, starts: Sequence[int], reach: Array, seated: Mapping[MapKey, Candidate]
) -> None:
    """Store each seated head as it is after learning from one more part of the source."""
    block = later_part(space, number, starts, reach)
    assert block.weights is not None
    domains, heads = domain_codes(block, space.dealt().period_starts), {}
    for key, candidate in seated.items():
        rows = space.rows_for(block)(candidate.layout.names)
        source = SourceRows(rows, block.labels, block.weights, domains, np.zeros(len(block), bool), space.classes)
        terms = replace(space.terms, seed=space.terms.seed + number)
        heads[str(key)] = candidate.refine(space.fitted(key), source, terms, key.aligned)
    records.save(space.refined_file(number), heads)


def final_maps(space: Workspace, seated: Mapping[MapKey, Candidate]) -> dict[MapKey, ScoreMap]:
    """Each head that learns in parts becomes the mean of its copies, which is a model of the same size."""
    maps = {key: space.fitted(key) for key in seated}
    heads: dict[MapKey, Scorer] = {key: maps[key].head for key, own in seated.items() if own.head.learns_in_parts}
    for number in range(1, space.budget.parts if heads else 1):
        refined = records.load(space.refined_file(number))
        heads = {key: seated[key].head.blend(head, refined[str(key)], 1 / (number + 1)) for key, head in heads.items()}
    return maps | {key: replace(maps[key], head=head) for key, head in heads.items()}
