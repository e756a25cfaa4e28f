"""The candidates of a run that learns, its budget, and the memory that it will need."""

from collections.abc import Collection
from dataclasses import replace

from dshift.errors import InputError
from dshift.io.schema import GENES, Schema
from dshift.maps import catalogue
from dshift.maps.heads import UserHead
from dshift.maps.plain import Columns
from dshift.maps.scored import Candidate
from dshift.pipeline.learning.budget import Budget, budget_of
from dshift.pipeline.memory import MIB, SAMPLE_CELLS, sample_rows
from dshift.pipeline.reading.columns import Features, candidates_of
from dshift.pipeline.rows import part_spans
from dshift.pipeline.search.plan import Plan, refuse_misfit, refuse_too_many_rows
from dshift.pipeline.search.request import Request
from dshift.selection.split import FOLDS

MOST_GIVEN = 100  # beside the learned ones: each is fitted four times, and scores every stand-in


def candidates_for(
    request: Request, features: Features, classes: int, without: Collection[str] = ()
) -> list[Candidate]:
    settings, schema = request.settings, features.schema
    pool = tuple(name for name in features.pool if name not in without)
    found = catalogue.table_candidates(schema.layout(pool), classes) if settings.automatic and pool else []
    classifiers = [f"python:{path}" for spec in settings.specs for path in spec.classifiers()]
    for recipe in candidates_of(
        request.source, replace(features, pool=pool), settings, has_target=False, given_only=True
    ):
        layout = schema.layout(recipe.inputs)
        if recipe.name in classifiers and len(layout.indicators):
            feeding = Columns(recipe.name, recipe.inputs, settings.scale == "standard", named=False)
            found.append(Candidate(recipe.name, layout, feeding, UserHead(recipe.name.removeprefix("python:"))))
        elif recipe.inputs[0] not in without or schema.by_name[recipe.inputs[0]].kind != "embedding":
            found.append(replace(catalogue.given_candidate(recipe, layout), aligns_by_class=GENES in schema.by_name))
    for feature in schema.features if settings.automatic else ():
        if feature.kind != "embedding" or feature.name in without:
            continue
        layout = schema.layout([feature.name])
        if request.source.partial_overlap:
            found += catalogue.cell_candidates(
                layout, "genes" if feature.name == GENES else f"embedding:{feature.name}"
            )
        else:
            found += catalogue.embedding_candidates(layout)
    if len(found) > MOST_GIVEN:
        raise InputError(
            f"--candidates makes {len(found):,} maps, and beside `auto` or a classifier the limit is {MOST_GIVEN}. "
            "Give fewer, or give the list by itself, so that it is raced."
        )
    return found


def plan_learning(request: Request, features: Features, rows: int, classes: int, limit: int) -> tuple[Budget, Plan]:
    refuse_too_many_rows(rows)
    candidates, schema, wanted = (
        candidates_for(request, features, classes),
        features.schema.compacted(),
        request.wanted(),
    )
    variants = 2 if (wanted.domain or wanted.time) and request.others else 1
    budget = budget_of(request.settings.budget, candidates, rows, schema.batch_width, classes, variants)
    memory = _memory(budget, schema, classes)
    refuse_misfit("exact", limit, memory, 0)
    fits = len(candidates) * (variants * (FOLDS + 1) + FOLDS + 2)
    return budget, Plan(
        candidates=[candidate.name for candidate in candidates],
        sample_cap=sample_rows(schema.batch_width),
        kept_rows=budget.part_rows,
        holds_source=False,
        rounds=list(dict.fromkeys([min(budget.fold_rows, budget.part_rows), budget.rows])),
        tasks=(2 + len(request.tables)) * len(part_spans(rows, schema.batch_width)) + fits + budget.parts + 20,
        memory_limit=limit,
        fixed_memory=memory,
        index_memory=0,
        shards=1,
    )


def _memory(budget: Budget, schema: Schema, classes: int) -> int:
    """A part of the source, the copies that a learner makes of it, and the scores of the stand-ins."""
    cells = budget.part_rows * (schema.batch_width + 6)
    return 28 * cells + 8 * min(SAMPLE_CELLS, budget.part_rows * classes) + 16 * MIB
