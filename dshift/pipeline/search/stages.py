"""A search among given candidates, or by a named rule, from its tables to its result: sample, choose, save."""

from functools import partial
from typing import Any

import numpy as np

from dshift.io.location import Location
from dshift.io.schema import Schema
from dshift.maps.specs import subset
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.memory import index_memory
from dshift.pipeline.reading import survey
from dshift.pipeline.rows import Rows
from dshift.pipeline.search import auto_rule, paper_rules, result, saving
from dshift.pipeline.search.describing import describe
from dshift.pipeline.search.intake import Intake
from dshift.pipeline.search.plan import Plan
from dshift.pipeline.search.request import Request
from dshift.pipeline.search.study import Study
from dshift.pipeline.settings import Settings
from dshift.selection.column_search import search_columns

LEAST_SEARCHED_ROWS = 60


def search(executor: Executor, request: Request, intake: Intake, work: Location, model: Location) -> dict[str, Any]:
    """Saves the model in the folder `model`, and returns what `result.json` says of it."""
    settings, features, tables = request.settings, intake.features, intake.tables
    recipes, plan = request.plan(features, tables["source"].count, len(intake.classes), executor.backend.memory)
    imputed, notices = _sample(executor, tables, features.schema, plan, settings, work)
    study = Study(
        settings=settings,
        schema=features.schema,
        classes=len(intake.classes),
        source=tables["source"],
        target=tables.get("target"),
        labeled=tables.get("labeled"),
        work=work,
        sample_rows=plan.sample_cap,
        kept_rows=plan.kept_rows,
        holds_source=plan.holds_source,
        index_memory=index_memory(plan.memory_limit, plan.fixed_memory),
    )
    if settings.automatic and len(features.pool) > 1 and study.source.count >= LEAST_SEARCHED_ROWS:
        subsets = executor.one("Searching column subsets", partial(_subsets, study, features.pool), work / "search")
        recipes += [found for found in map(subset, subsets) if found.name not in plan.candidates]

    wide = features.wide or any(feature.kind in ("embedding", "text") for feature in features.schema.features)
    if settings.rule == "auto":
        choice, evidence = auto_rule.choose(executor, study, plan, recipes, wide)
    else:
        choice, evidence = paper_rules.choose(executor, study, recipes, wide)
    audits = saving.save(executor, study, choice, recipes, evidence, intake.classes, model)

    best = choice.seats[0].candidate
    rivals = [recipes[i] for i in choice.verdict.rivals[:10]]
    describing = partial(describe, study, len(choice.seats), recipes[best], evidence[best].k, rivals, model)
    views, chosen = executor.one("Describing the data", describing, work / "views"), evidence[best]
    quality = views.pop("quality")
    predicted = (
        np.bincount(chosen.target.guesses, minlength=study.classes) / len(chosen.target.guesses)
        if chosen.target
        else None
    )
    described = result.describe_choice(choice, recipes, evidence, audits) | {
        "warnings": result.model_warnings(chosen, audits, views.pop("leaks")) + notices,
        "classes": result.describe_classes(intake, quality, predicted, choice.label_truth, choice.label_mistakes),
        "imputed": imputed,
        "views": views,
        "validation": None,
    }
    return result.with_quality(described, quality, intake.classes)


def _sample(
    executor: Executor, tables: dict[str, Rows], schema: Schema, plan: Plan, settings: Settings, work: Location
) -> tuple[dict[str, Any], list[str]]:
    sizes = {role: (rows, plan.kept_rows if role == "source" else plan.sample_cap) for role, rows in tables.items()}
    imputed, notices = survey.gather(executor, dict(sorted(sizes.items())), schema, work)
    if "labeled" in tables and tables["labeled"].count > plan.sample_cap and settings.rule == "auto":
        notices.append(
            f"A random {plan.sample_cap:,} of the target's labels were used. With so many, add them to the source."
        )
    return imputed, notices


def _subsets(study: Study, pool: tuple[str, ...]) -> list[tuple[str, ...]]:
    return search_columns(study.sample(pool), study.layout(pool))
