"""`select`: from a labelled source and a shifted target to a saved model.

Data lives in chunked storage. Dask workers embed a sample of it into zarr under each candidate feature map, and build
its nearest-neighbour index. A reducer then picks φ̂ from the source loss, the margins and the loss on any target
labels. An ensemble is stacked around φ̂, adapted to the target, and saved.

`_run_steps` is that, from top to bottom, and each step's tasks are in `selection/`. This module runs on the driver,
which waits only where the rest of the task graph depends on an answer.
"""

import datetime
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from dshift.candidates.heads import FitOptions
from dshift.data.files.location import Location
from dshift.data.store.runs import RunFolder
from dshift.data.tables.inputs import rerun_input_record
from dshift.pipeline.scan import source_copy
from dshift.pipeline.scan.staging import stage_table
from dshift.pipeline.selection import assembly, identity, saving, stacking
from dshift.pipeline.selection.adapting import submit_adaptation
from dshift.pipeline.selection.evaluation import Evaluator
from dshift.pipeline.selection.final_votes import submit_final_votes
from dshift.pipeline.selection.findings import Findings
from dshift.pipeline.selection.fits import Trainer
from dshift.pipeline.selection.geometry import submit_layout
from dshift.pipeline.selection.intake import profile_tables, with_importance_weights
from dshift.pipeline.selection.learned_search import LearnedSearch
from dshift.pipeline.selection.paper_search import PaperSearch
from dshift.pipeline.selection.plan import Plan, look_ahead, make_plan
from dshift.pipeline.selection.points import Indexer
from dshift.pipeline.selection.reference import submit_description
from dshift.pipeline.selection.request import Request
from dshift.pipeline.selection.sample import submit_sample
from dshift.pipeline.selection.search import Search, learned_maps
from dshift.pipeline.selection.splitting import submit_split
from dshift.pipeline.selection.summary import RunRecord, summarise
from dshift.pipeline.selection.views import describe_columns
from dshift.results.base import strict_json
from dshift.results.common import InputRecord
from dshift.results.selection import SelectResult
from dshift.runtime.attempt import refuse_changed_inputs, run_once
from dshift.runtime.executor import Executor
from dshift.runtime.workers import ClusterOptions


def select(
    request: Request,
    run: RunFolder,
    options: ClusterOptions,
    overwrite: bool,
    render_report: Callable[[dict[str, Any]], bytes] | None,
) -> SelectResult:
    """Run `_run_steps` on a cluster and commit the model, unless the run's folder has this very result already.

    Args:
        request: The tables and the options.
        run: The folder for the model, its result and its report.
        options: The cluster to start or to join.
        overwrite: Whether a finished run of other inputs may be replaced.
        render_report: Draws the report's page from the result.
    """
    plan, width = plan_ahead(request, options)
    tables = list(request.tables.values())
    recorded = (run.intact_result() or {}).get("inputs", {})
    inputs = {role: rerun_input_record(table, recorded.get(role)) for role, table in request.tables.items()}
    own_fingerprint = identity.run_fingerprint(request, inputs, run, overwrite)
    fingerprint = identity.run_of_same_rows(request, inputs, run, overwrite) or own_fingerprint
    locations = [location for table in tables for location in table.locations]
    run.refuse_other_work(fingerprint, overwrite, locations)

    def run_and_commit(executor: Executor, work: Location) -> dict[str, Any]:
        identity.check_workers_code(executor, request.settings)
        # A table that workers cannot read by ranges, such as a CSV file, is first copied.
        staged_tables = {role: stage_table(executor, table, work / role) for role, table in request.tables.items()}
        staged = replace(request, tables=staged_tables)
        result = _run_steps(executor, staged, width, work, run.model_folder(fingerprint), fingerprint, inputs)
        if request.keeps_source:
            _keep_source(executor, staged, inputs["source"], run.source_folder(fingerprint), work / "kept")
        refuse_changed_inputs(tables)
        run.refuse_other_work(fingerprint, overwrite, locations)  # another job may have finished here meanwhile
        committed = run.commit(strict_json(result))
        source_copy.remove_unused_copies(run, committed)
        return committed

    finished = partial(identity.finished_result, run, fingerprint, overwrite)
    result = run_once(run_and_commit, finished, run, fingerprint, tables, options, _job_size(request, plan, width))
    if fingerprint == own_fingerprint:
        identity.note_rows(request, inputs, run.source_folder(fingerprint), options)
    if render_report and not run.has_report_of(result["fingerprint"]):
        run.write_report(render_report(result))
    return SelectResult.from_dict(result)


def _run_steps(
    executor: Executor,
    request: Request,
    width: int,
    work: Location,
    model_folder: Location,
    fingerprint: str,
    inputs: dict[str, InputRecord],
) -> SelectResult:
    """Build the task graph step by step, save the model in `model_folder`, and return its result.

    A `submit` returns handles on its tasks' outputs at once, and `executor.result` waits for one. The outputs are
    files under `work`, so a run that is killed resumes where it was.
    """
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    settings = request.settings

    # 1. Profile the tables, and sample them.
    search = search_for(request)
    intake = profile_tables(executor, request, width, work)
    if settings.reweight:
        intake = with_importance_weights(executor, intake, work / "weights")
    tables = intake.tables
    features = intake.features
    classes = len(intake.classes)
    planned = search.candidates(features, classes)  # step 2 may yet find that some features are unusable
    memory = executor.backend.memory
    plan = make_plan(
        request, features, planned, rows=tables["source"].usable_rows, classes=classes, memory_limit=memory
    )
    sample, sampling = submit_sample(executor, request, intake, planned, plan.budget, work)

    # 2. Split the source's sample into folds. Meanwhile, search for subsets of the columns, and test each for drift.
    split = submit_split(executor, sample, intake, settings, search.drops_domain_proxies, work / "folds")
    column_search = search.column_search(sample, tables, features.pool)
    subsets = executor.submit_one("Searching the columns", column_search, work / "subsets")
    column_views = executor.submit_one("Describing the columns", partial(describe_columns, sample), work / "columns")
    missing_values, reading_notices = sampling.missing_counts_and_notices(executor)
    folds = executor.result(split)

    # 3. Map. For each candidate the workers fit it, embed the sample into zarr, index that, and measure.
    fit_options = FitOptions(plan.budget.effort, settings.seed, settings.k, settings.engine)
    trainer = Trainer(sample.with_folds(split, settings.seed), plan.budget, fit_options)
    indexer = Indexer(settings.engine, classes, plan.index_room, settings.seed)
    fits_aligned_variant = folds.has_whole_domains and request.others and not request.is_plain_vote
    evaluator = Evaluator(executor, work, trainer, indexer, folds, 2 if fits_aligned_variant else 1, request.policy)
    candidates = search.candidates(features, classes, folds.unusable)
    finalists = evaluator.submit(learned_maps(candidates))
    on_subsets = search.subset_candidates(executor.result(subsets), features.schema, candidates, folds.unusable)
    finalists |= evaluator.submit(learned_maps(on_subsets, start=len(candidates)))
    candidates += on_subsets

    # 4. Reduce the losses on the source and on any target labels, and the margins, to φ̂: `choice.ranking.best`.
    choice = search.choose(evaluator, tables, candidates, finalists)

    # 5. Stack an ensemble around φ̂, and train it on the rest of the source. Try each adaptation on held-out domains.
    eligible = stacking.eligible_members(choice)
    stack = stacking.submit_stack(evaluator, eligible, request, intake)
    layout = submit_layout(evaluator, eligible, request)
    trials = stacking.submit_trials(evaluator, stack, layout)
    stacked = executor.result(stack)
    members = assembly.member_fits(choice, stacked, evaluator.variants)
    refined = trainer.submit_refinements(executor, members, work / "refined")
    votes = submit_final_votes(evaluator, search, members, tables, model_folder)
    classifier_parts = assembly.ClassifierParts(members, refined, votes, trials, stack, layout)
    classifier = assembly.submit_classifier(evaluator, choice, classifier_parts, settings.adapt, model_folder)

    # 6. Repair any bad column of the target. Adapt to each of its domains, and estimate its error.
    description = submit_description(evaluator, request, classifier)
    domains = executor.result(layout).domains
    target_rows = tables["target"].usable_rows if "target" in tables else 0
    adapted = submit_adaptation(evaluator, classifier, description, domains, target_rows)
    model_parts = saving.submit_model_parts(evaluator, classifier, stack, description, adapted)
    findings = Findings(
        search=search,
        candidates=candidates,
        folds=folds,
        ranking=choice.ranking,
        stack=stacked,
        validation=assembly.domain_validation(executor.results(trials), folds),
        votes=dict(zip(votes, executor.results(votes.values()), strict=True)),
        domains=domains,
        outcomes=[outcome for of_task in adapted for outcome in executor.result(of_task).outcomes],
    )

    # 7. Save the model, and write up the result.
    columns = executor.result(column_views)
    saved = saving.save(evaluator, request, intake, findings, model_parts)
    record = RunRecord(
        fingerprint=fingerprint,
        inputs=inputs,
        started=started,
        budget=plan.budget,
        sample_sizes=sample.sampler.sizes,
        missing_values=missing_values,
        reading_notices=reading_notices,
        costs=executor.finish(),
    )
    return summarise(record, intake, findings, saved, columns)


def _keep_source(executor: Executor, request: Request, record: InputRecord, folder: Location, work: Location) -> None:
    """Copy the source's rows into the run, so that an update needs nothing that may be gone."""
    records = record.parts or [record]
    names = source_copy.source_table_names([part.fingerprint or "" for part in records])
    tables = dict(zip(names, request.source.stacked_tables, strict=True))
    is_in_memory = not all(part.url for part in records)
    source_copy.keep_source(executor, folder, tables, request.settings, is_in_memory, work)


def search_for(request: Request) -> Search:
    """Return the default search, or the one by a rule of the first paper."""
    return LearnedSearch(request) if request.settings.rule == "auto" else PaperSearch(request)


def plan_ahead(request: Request, options: ClusterOptions) -> tuple[Plan, int]:
    """Check the request, and plan the run from the source's first rows. Also return the numbers in a row."""
    features = look_ahead(request)
    candidates = search_for(request).candidates(features, classes=2)  # the classes are not counted yet
    plan = make_plan(
        request, features, candidates, rows=request.source.rows, classes=2, memory_limit=options.worker_memory()
    )
    return plan, features.schema.compacted().batch_width


def _job_size(request: Request, plan: Plan, width: int) -> int:
    """Return the size by which the runtime decides whether worker processes are worth starting.

    Most of the time goes to compiled loops, which threads share as well as workers do, unless many candidates race.
    """
    cells = sum(table.rows for table in request.tables.values()) * max(width, 4)
    return cells // 20 + plan.rounds[0] * max(len(plan.candidates) - 50, 0)
