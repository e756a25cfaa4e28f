"""A run that learns, from its tables to its result."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from dshift.adapting.reducer import Validation
from dshift.adapting.seating import Applicant
from dshift.adapting.steps import WAYS
from dshift.arrays import spans
from dshift.io.location import Location
from dshift.maps import catalogue
from dshift.maps.scored import Candidate
from dshift.maps.specs import subset
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.learning import (
    embedding,
    evaluating,
    finishing,
    fitting,
    looking,
    planning,
    result,
    sampling,
    splitting,
)
from dshift.pipeline.learning.workspace import Workspace
from dshift.pipeline.search.intake import Intake
from dshift.pipeline.search.request import Request
from dshift.pipeline.search.result import audit_warnings, leak_warnings

DOMAINS_TO_A_TASK = 16


def learn(executor: Executor, request: Request, intake: Intake, work: Location, model: Location) -> dict[str, Any]:
    """Saves the model in the folder `model`, and returns what `result.json` says of it."""
    features, tables, classes = intake.features, intake.tables, len(intake.classes)
    budget, _ = planning.plan_learning(request, features, tables["source"].count, classes, executor.backend.memory)
    space = Workspace(request.settings, features.schema, features.schema.compacted(), classes, budget, work)
    blanks, notices = sampling.sample(executor, space, tables, intake.class_sizes)

    looks: dict[str, Callable[[], Any]] = {
        "split": partial(splitting.split, space, features.pool, _unasked_entries(request, intake)),
        "subsets": partial(looking.search_columns, space, features.pool if request.settings.automatic else ()),
        "columns": partial(looking.describe_columns, space),
    }
    split, subsets, views = executor.map("Splitting", looks, work / "looks")
    candidates = planning.candidates_for(request, features, classes, without=split.giveaways)
    for columns in subsets:
        if not set(columns) & set(split.giveaways) and subset(columns).name not in [own.name for own in candidates]:
            candidates.append(
                catalogue.given_candidate(subset(columns), features.schema.layout(columns), specialist=True)
            )
    two_variants = split.kind != "rows" and bool(split.targets)
    variants = [False, True][: 1 + two_variants]
    executor.map("Fitting maps", fitting.fitting_tasks(space, candidates, split.folds, variants), work / "fitted")

    probes = _embed(executor, space, len(candidates), split, two_variants)
    barred = _barred(candidates, probes, features.pool)
    table_rows = max(rows.count for rows in tables.values())
    applicants = [_applicant(space, own, out) for own, out in zip(candidates, barred, strict=True)]
    weighing: dict[str, Callable[[], Any]] = {
        "pool": partial(evaluating.pool, space, applicants, split.folds, two_variants, table_rows)
    }
    weighing |= {str(i): partial(evaluating.evaluate, space, i, split.folds) for i in range(len(candidates))}
    pooling, *standings = executor.map(f"Weighing {len(candidates)} candidates", weighing, work / "evidence")

    seated = finishing.seated_keys(candidates, pooling.seats, variants)
    validation = _validate_and_refine(executor, space, intake, split, seated)
    k, audit = executor.one(
        "Seating the committee", partial(finishing.assemble, space, seated, validation), work / "seated"
    )

    target_rows = tables["target"].count if "target" in tables else 0
    adapting = {
        str(low): partial(finishing.adapt_domains, space, split.targets[low:high], low, target_rows)
        for low, high in spans(len(split.targets), max(1, min(DOMAINS_TO_A_TASK, len(split.targets) // 8)))
    }
    outcomes = [own for answer in executor.map("Adapting", adapting, work / "adapted") for own in answer]
    saving = partial(
        finishing.save, space, list(map(int, adapting)), intake.classes, tables["source"].label or "", model
    )
    views |= executor.one("Describing and saving the model", saving)

    found = result.Findings(candidates, split, standings, probes, barred, pooling, validation, outcomes, k, audit)
    described = result.describe(found, space, intake)
    leaks = {name: accuracy for name, accuracy in views.pop("leaks").items() if name not in split.giveaways}
    warnings = leak_warnings(leaks) + audit_warnings([audit], has_target=True) + split.notices + notices
    if (share := views.pop("unsupported_share", 0)) >= 0.02 and intake.genes:
        warnings.append(
            f"{share:.0%} of the target's cells are unlike every type of the source, and are not `supported`. The "
            "estimated error does not count those that are of a new type."
        )
    return described | {"warnings": warnings, "imputed": blanks, "dimensions": views.pop("dimensions"), "views": views}


def _unasked_entries(request: Request, intake: Intake) -> list[str]:
    asked = {request.source.find(spec.argument) for spec in request.settings.specs if spec.kind == "embedding"}
    entries = [f.name for f in intake.features.schema.features if f.kind == "embedding" and not f.genes]
    return [name for name in entries if name not in asked] if request.source.partial_overlap else []


def _embed(
    executor: Executor, space: Workspace, candidates: int, split: splitting.Splitting, two_variants: bool
) -> list[embedding.Probe]:
    tasks: dict[str, Callable[[], Any]] = {
        f"{i}-{fold}": partial(embedding.embed_stand_ins, space, i, fold, two_variants)
        for i in range(candidates)
        for fold in split.folds
    }
    for part in split.targets[:1]:
        tasks |= {f"{i}-target": partial(embedding.probe, space, i, part, two_variants) for i in range(candidates)}
    return list(filter(None, executor.map("Embedding", tasks, space.work / "embedded")))


def _barred(candidates: Sequence[Candidate], probes: Sequence[embedding.Probe], pool: tuple[str, ...]) -> list[bool]:
    """An embedding in which the target lies far from the source may be another space altogether, as each file's own
    principal axes are. No stand-in can show that, so it is left out if some other input covers the target."""
    covered = {own.layout.names for own, probe in zip(candidates, probes, strict=False) if probe.coverage >= 0.5}
    apart = {own.layout.names for own, probe in zip(candidates, probes, strict=False) if probe.coverage < 0.1}
    apart = {names for names in apart - covered if names[0] not in pool} if covered else set()
    return [own.layout.names in apart for own in candidates]


def _applicant(space: Workspace, candidate: Candidate, barred: bool) -> Applicant:
    shape = candidate.shape(space.budget.part_rows, space.classes, space.budget.effort)
    return Applicant(candidate.head.row_cost(shape, space.budget.effort), candidate.specialist, barred)


def _validate_and_refine(
    executor: Executor, space: Workspace, intake: Intake, split: splitting.Splitting, seated: dict[Any, Candidate]
) -> Validation:
    """Neither needs the other, so they share a stage."""
    structure = bool(split.targets) and space.classes <= catalogue.MOST_TREE_CLASSES
    # Made-up shifts keep the source's clusters whole, and so flatter self-training, unless the table is wide.
    clusters = split.kind != "rows" or intake.features.wide or not intake.features.pool
    tried = {None: True, "smoothed": structure, "self-trained": structure and clusters}
    ways = [way for way, steps in enumerate(WAYS) if tried[steps.structure]]
    if intake.genes:  # no two samples of cells need share their types' shares, or even their types
        ways = [way for way in ways if WAYS[way].shares != "held" and WAYS[way].structure != "self-trained"]
    source = intake.tables["source"]
    reach, starts = sampling.class_reach(space, source.count, intake.class_sizes), [part.start for part in source.parts]
    learning = {key: own for key, own in seated.items() if own.head.learns_in_parts}
    tasks: dict[str, Callable[[], Any]] = {
        f"part-{number}": partial(fitting.refine, space, number, starts, reach, learning)
        for number in range(1, space.budget.parts if learning else 1)
    }
    shares = min(8, -(-executor.backend.slots // len(split.folds)))
    for fold in split.folds:
        for i in range(shares):
            tasks[f"{fold}-{i}-of-{shares}"] = partial(evaluating.try_stand_ins, space, fold, (i, shares), ways)
    answers = executor.map("Scoring stand-ins, and learning from the rest", tasks, space.work / "trials")
    return Validation(tuple(trial for trials in filter(None, answers) for trial in trials), split.kind != "rows")
