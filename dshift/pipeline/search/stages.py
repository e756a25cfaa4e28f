"""A `select`, from its tables to its result: sample, split, race, fit, embed, evaluate, choose, pool, adapt, save."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dshift.adapting.validation import Validation
from dshift.arrays import spans
from dshift.io.location import Location
from dshift.maps import catalogue
from dshift.maps.candidate import Candidate
from dshift.maps.heads import SourceVoteHead
from dshift.maps.specs import subset
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.memory import SAMPLE_CELLS, index_memory, sample_rows
from dshift.pipeline.reading.sampling import Sampler
from dshift.pipeline.search import (
    choosing,
    describing,
    embedding,
    evaluating,
    finishing,
    fitting,
    indexing,
    locating,
    paper_rules,
    pooling,
    racing,
    result,
    splitting,
)
from dshift.pipeline.search.choosing import Ranking
from dshift.pipeline.search.deciding import Aims
from dshift.pipeline.search.intake import Intake
from dshift.pipeline.search.locating import TargetPart
from dshift.pipeline.search.plan import candidates_for, plan_of
from dshift.pipeline.search.request import Request
from dshift.pipeline.search.splitting import Splitting
from dshift.pipeline.search.workspace import WHOLE_SOURCE, MapKey, Workspace
from dshift.selection.pooling import Applicant

DOMAINS_TO_A_TASK = 16
MANY_DOMAINS_ROWS = 200_000  # that are sampled of a target which has a column of domains
Tasks = dict[str, Callable[[], Any]]


def search(executor: Executor, request: Request, intake: Intake, work: Location, model: Location) -> dict[str, Any]:
    """Saves the model in the folder `model`, and returns what `result.json` says of it."""
    space = _workspace(request, intake, executor.backend.memory, work, model)
    limits = space.sampler.limits
    if any(candidate.head.votes_with_whole_source for candidate in candidates_for(request, intake.features, 2)):
        limits["source"] = space.source.count
    for claim in intake.claims:
        claim.prepare(executor, intake.tables, limits)
    blanks, notices = space.sampler.sample(executor, intake.tables)
    split, candidates, views = _split(executor, space, request, intake)
    variants = 2 if split.whole_domains and request.others and not space.plain else 1

    ranked, finalists = _rank(executor, space, candidates, split, variants)
    committee, parts = _pool(executor, space, ranked, finalists, variants)
    members = {
        MapKey(place, WHOLE_SOURCE, bool(variant)): finalists[place]
        for variant in range(variants)
        for place in committee.members
    }
    validation = _validate_and_refine(executor, space, split, members)
    indexed = indexing.index_source(executor, space, members)
    skills = choosing.linear_and_best_skill(ranked, finalists, split.held)
    assembling = partial(finishing.assemble, space, members, indexed, validation, committee, skills)
    executor.one("Forming the committee", assembling, work / "assembled")

    step = max(1, min(DOMAINS_TO_A_TASK, len(parts) // 8))
    tasks = {
        str(low): partial(finishing.adapt_domains, space, parts[low:high], low) for low, high in spans(len(parts), step)
    }
    outcomes = [outcome for answer in executor.map("Adapting", tasks, work / "adapted") for outcome in answer]
    findings = result.Findings(candidates, split, ranked, committee, validation, parts, outcomes, indexed)
    rivals = [candidates[place] for place in findings.rivals[:10] if place not in committee.members]
    error = result.target_error(findings, space)
    aims = Aims(intake.rule, error, committee.share_spread, error.basis == "labels" or request.classes is not None)
    taught = [part for part in parts if len(part.labeled)]
    saving = partial(finishing.save, space, list(map(int, tasks)), taught, intake.classes, rivals, aims)
    views |= executor.one("Describing and saving the model", saving)
    described = result.describe(findings, space, intake, views)
    return described | {"warnings": described["warnings"] + notices, "imputed": blanks}


def _workspace(request: Request, intake: Intake, memory: int, work: Location, model: Location) -> Workspace:
    tables, classes, schema = intake.tables, len(intake.classes), intake.features.schema.compacted()
    plan = plan_of(request, intake.features, tables["source"].count, classes, memory)
    width = 2 * max(schema.batch_width, classes)
    sizes = {role: sample_rows(width) for role in tables} | {"source": plan.budget.rows}
    if "target" in tables and tables["target"].domain:
        sizes["target"] = max(2000, min(MANY_DOMAINS_ROWS, SAMPLE_CELLS // width))
    sampler = Sampler(schema, sizes, work, plan.budget.parts, intake.class_sizes)
    room = index_memory(memory, plan.fixed_memory)
    return Workspace(request.settings, intake.features.schema, sampler, tables, classes, plan.budget, room, work, model)


def _split(
    executor: Executor, space: Workspace, request: Request, intake: Intake
) -> tuple[Splitting, list[Candidate], dict[str, Any]]:
    """The folds, the candidates with any subsets that a search finds, and what the report shows of the columns."""
    features, named_rule = intake.features, space.settings.rule != "auto"
    search_columns = paper_rules.search_columns if named_rule else describing.search_columns
    tasks: Tasks = {
        "split": partial(splitting.split, space, features.pool, intake.claims),
        "subsets": partial(search_columns, space, features.pool if space.settings.automatic else ()),
        "columns": partial(describing.describe_columns, space),
    }
    split, subsets, views = executor.map("Splitting", tasks, space.work / "looks")
    candidates = candidates_for(request, features, space.classes, without=split.unusable)
    names = {candidate.name for candidate in candidates}
    for recipe in map(subset, subsets):
        if recipe.name not in names and not set(recipe.inputs) & set(split.unusable):
            vote = catalogue.small_vote(recipe, features.schema.layout(recipe.inputs), specialist=True)
            candidates.append(replace(vote, head=SourceVoteHead()) if named_rule else vote)
    return split, candidates, views


def _rank(
    executor: Executor, space: Workspace, candidates: Sequence[Candidate], split: Splitting, variants: int
) -> tuple[Ranking, dict[int, Candidate]]:
    """Every candidate's evidence, ranked; and the finalists, which are fitted on each fold and embedded."""
    settings, ranked = space.settings, None
    runners = {place: c for place, c in enumerate(candidates) if c.head.votes_with_whole_source}
    learners = {place: c for place, c in enumerate(candidates) if place not in runners}
    evidence = racing.run_race(executor, space, runners, split, variants)
    if settings.rule == "auto":
        winners = choosing.race_order(settings, evidence, split.held)[: settings.finalists]
    else:
        statistics = paper_rules.statistics_of(executor, space, candidates)
        ranked = choosing.by_named_rule(
            settings.rule, list(evidence.values()), statistics, split.held, space.source.count
        )
        winners = ranked.order[:1]
    finalists = learners | {
        place: replace(runners[place], head=SourceVoteHead(evidence[place].k, evidence[place].indexed_rows))
        for place in winners
    }
    executor.map("Fitting maps", fitting.fitting_tasks(space, finalists, split.folds, variants), space.work / "fitted")
    tasks: Tasks = {str(place): partial(embedding.embed, space, place, c) for place, c in finalists.items()}
    tasks |= {
        f"{place}-{fold}": partial(embedding.score, space, place, fold, variants)
        for place in finalists
        for fold in split.folds
    }
    executor.map("Embedding", tasks, space.work / "embedded")
    tasks = {str(place): partial(evaluating.evaluate, space, place, c, variants) for place, c in finalists.items()}
    weighed = executor.map(f"Weighing {len(finalists)} candidates", tasks, space.work / "evidence")
    evidence = dict(zip(finalists, weighed, strict=True)) | evidence  # a runner's stays the race's
    in_order = [evidence[place] for place in range(len(candidates))]
    return ranked or choosing.by_evidence(settings, in_order, split.held, list(finalists)), finalists


def _pool(
    executor: Executor, space: Workspace, ranked: Ranking, finalists: Mapping[int, Candidate], variants: int
) -> tuple[pooling.Pooling, list[TargetPart]]:
    def applicant(candidate: Candidate) -> Applicant:
        shape = candidate.shape(space.budget.part_rows, space.classes, space.budget.effort)
        head = candidate.head
        return Applicant(
            type(head).__name__, head.prior_weight, head.row_cost(shape, space.budget.effort), candidate.specialist
        )

    def breadth(place: int) -> tuple[bool, bool, int, int]:
        layout = finalists[place].layout
        return (
            layout.by_class,
            finalists[place].head.is_aligned,
            len(layout.names),
            len(layout.indicators) * (not finalists[place].head.votes_with_whole_source),
        )

    places = choosing.applicants(ranked, finalists)
    lead = max(places[: space.settings.committee_size], key=breadth)
    tasks: Tasks = {
        "pool": partial(pooling.pool, space, places, [applicant(finalists[place]) for place in places], variants),
        "locate": partial(locating.locate, space, lead, finalists[lead]),
    }
    committee, parts = executor.map("Pooling", tasks, space.work / "pooled")
    return committee, parts


def _validate_and_refine(
    executor: Executor, space: Workspace, split: Splitting, members: Mapping[MapKey, Candidate]
) -> Validation:
    """Run the trials, and beside them refine the members on the source's later parts."""
    learning = {key: candidate for key, candidate in members.items() if candidate.head.learns_in_parts}
    tasks: Tasks = {
        f"part-{number}": partial(fitting.refine, space, number, learning)
        for number in range(1, space.budget.parts if learning else 1)
    }
    names = list(enumerate(split.held_names))
    step = -(-len(names) // 12) if split.kind != "rows" else len(names)
    tasks |= {
        f"domains-{low}": partial(pooling.run_trials, space, dict(names[low:high]))
        for low, high in spans(len(names), step)
    }
    answers = executor.map("Trying held-out domains, and learning from the rest", tasks, space.work / "trials")
    return Validation(tuple(trial for trials in filter(None, answers) for trial in trials), split.kind != "rows")
