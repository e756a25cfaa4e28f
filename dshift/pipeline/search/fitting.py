"""The fit stage: each finalist on each fold and on the whole source, fitted once and stored."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from dshift.io import records
from dshift.maps.candidate import Candidate, FittedMap, SourceRows
from dshift.maps.heads import FitOptions, Scorer
from dshift.pipeline.search.workspace import WHOLE_SOURCE, MapKey, Workspace
from dshift.selection.split import first_rows


def fitting_tasks(
    space: Workspace, finalists: Mapping[int, Candidate], folds: Sequence[int], variants: int
) -> dict[str, Callable[[], None]]:
    """The longest first, so that no worker is left with one at the end."""

    def cost(key: MapKey) -> float:
        candidate, effort = finalists[key.candidate], space.budget.effort
        shape = candidate.shape(_row_limit(space, candidate, key.fold), space.classes, effort)
        return candidate.head.fit_cost(shape, effort) / _strands(space, candidate, key.fold)

    keys = [
        MapKey(place, fold, bool(variant), strand)
        for place, candidate in finalists.items()
        for fold in (WHOLE_SOURCE, *folds)
        for variant in range(variants)
        for strand in range(_strands(space, candidate, fold))
    ]
    return {
        str(key): partial(_fit, space, finalists[key.candidate], key) for key in sorted(keys, key=cost, reverse=True)
    }


def _strands(space: Workspace, candidate: Candidate, fold: int) -> int:
    """All the later parts wait for the fit on the first, so several workers share it."""
    budget = space.budget
    return candidate.head.strands(budget.part_rows, budget.effort) if fold == WHOLE_SOURCE and budget.parts > 1 else 1


def _row_limit(space: Workspace, candidate: Candidate, fold: int) -> int:
    """A column that is looked up shows nothing on fewer rows, and a vote's k was chosen among more."""
    budget, is_lookup = space.budget, len(candidate.columns or ()) == 1
    needs_all = fold == WHOLE_SOURCE or is_lookup or candidate.head.votes_with_whole_source
    return budget.part_rows if needs_all else min(budget.fold_rows, budget.part_rows)


def rows_learned(space: Workspace, candidate: Candidate) -> int:
    if candidate.head.learns_in_parts:
        return space.budget.rows
    return candidate.shape(space.budget.part_rows, space.classes, space.budget.effort).rows


def fit_on(
    space: Workspace,
    candidate: Candidate,
    rows: np.ndarray,
    most: int,
    aligned: bool,
    options: FitOptions | None = None,
) -> FittedMap:
    """On the first of these rows of the sample."""
    source = space.sample("source")
    assert source.weights is not None
    rows, weights = first_rows(
        rows, candidate.shape(most, space.classes, space.budget.effort).rows, source.labels, source.weights
    )
    return candidate.fit(space.source_rows(candidate.layout.names, rows, weights), options or space.options, aligned)


def _fit(space: Workspace, candidate: Candidate, key: MapKey) -> None:
    split = space.folds().split
    rows = np.arange(len(split.folds)) if key.fold == WHOLE_SOURCE else split.fitted(key.fold)
    options = replace(space.options, seed=space.options.seed + key.strand, strands=_strands(space, candidate, key.fold))
    fitted = fit_on(space, candidate, rows, _row_limit(space, candidate, key.fold), key.aligned, options)
    records.save(space.map_file(key), fitted)


def joined_map(space: Workspace, candidate: Candidate, key: MapKey) -> FittedMap:
    """A map with all its strands, which differ only in their heads."""
    strands = [space.fitted(key._replace(strand=strand)) for strand in range(_strands(space, candidate, key.fold))]
    return replace(strands[0], head=candidate.head.join([strand.head for strand in strands]))


def refine(space: Workspace, number: int, members: Mapping[MapKey, Candidate]) -> None:
    """Store each member's head as it is after learning from one more part of the source."""
    block = space.sampler.later_part(number, space.samples())
    assert block.weights is not None
    domains, options, heads = (
        space.folds().domains_of(block),
        replace(space.options, seed=space.options.seed + number),
        {},
    )
    for key, candidate in members.items() if len(block) > 1 else ():
        rows = space.rows_for(block)(candidate.layout.names)
        source = SourceRows(
            rows, block.labels, block.weights, domains, np.zeros(len(block), bool), space.classes, rows[:0]
        )
        heads[str(key)] = candidate.refine(joined_map(space, candidate, key), source, options, key.aligned)
    records.save(space.work / "refined" / f"{number}.npz", (len(block), heads))


def final_maps(space: Workspace, members: Mapping[MapKey, Candidate]) -> dict[MapKey, FittedMap]:
    """Each head that learns in parts becomes the mean of its copies by their rows: a model of the same size."""
    maps = {key: joined_map(space, candidate, key) for key, candidate in members.items()}
    heads: dict[MapKey, Scorer] = {key: maps[key].head for key in members if members[key].head.learns_in_parts}
    files = [space.work / "refined" / f"{number}.npz" for number in range(1, space.budget.parts if heads else 1)]
    total = space.budget.part_rows
    for rows, refined in filter(lambda copy: copy[1], records.load_each(files)):
        total += rows
        heads = {key: members[key].head.blend(head, refined[str(key)], rows / total) for key, head in heads.items()}
    return maps | {key: replace(maps[key], head=head) for key, head in heads.items()}
