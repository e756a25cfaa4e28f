"""`select` from end to end: plan, survey, choose, save, commit."""

import datetime
import logging
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from typing import Any

from dshift.errors import InputError, StorageError, listing
from dshift.io import model_file, run_folder
from dshift.io.classes import Classes
from dshift.io.location import Location
from dshift.io.parquet import ParquetTable
from dshift.io.run_folder import RunFolder
from dshift.io.table import ASKED
from dshift.maps.specs import subset
from dshift.pipeline import auto_rule, paper_rules, result, saving, survey
from dshift.pipeline.attempt import attempt
from dshift.pipeline.cluster_options import ClusterOptions
from dshift.pipeline.columns import Features, Wanted, features_of, user_code_marks
from dshift.pipeline.describing import describe
from dshift.pipeline.executor import Executor, executor_for
from dshift.pipeline.plan import index_memory
from dshift.pipeline.request import Request, plan_ahead
from dshift.pipeline.reweighting import Space, weigh_source
from dshift.pipeline.rows import Rows
from dshift.pipeline.settings import fingerprint_of, versions
from dshift.pipeline.staging import staged
from dshift.pipeline.study import Study
from dshift.selection.column_search import search_columns

log = logging.getLogger("dshift")

LEAST_SEARCHED_ROWS = 60


def select(
    request: Request,
    run: RunFolder,
    options: ClusterOptions,
    overwrite: bool,
    report: Callable[[dict[str, Any]], bytes] | None,
) -> dict[str, Any]:
    plan, load = plan_ahead(request, options)
    inputs = {
        role: {"name": table.name, "fingerprint": table.fingerprint(), "reading": table.reading and vars(table.reading)}
        for role, table in request.tables.items()
    }
    marks = {role: (given["fingerprint"], given["reading"]) for role, given in inputs.items()}
    fingerprint = fingerprint_of("select", marks, request.settings, user_code_marks(request.settings))
    found = run.finished(fingerprint, overwrite)
    if found is not None and not (overwrite and _damaged(run.model(fingerprint))):
        log.info("%s is finished already", run.location)
        run.clear_work(fingerprint)
    else:
        rows = sum(table.rows for table in request.tables.values())
        with executor_for(options, rows * max(load, 4) + plan.sample_rows * len(plan.candidates)) as executor:
            found = _attempt(executor, request, run, fingerprint, load, inputs, overwrite, redo=found is not None)
    page = run.location / "report.html"
    if report and not (page.exists() and fingerprint.encode() in page.read()):
        page.write(report(found))
    return found


def _damaged(model: Location) -> bool:
    try:
        model_file.verify(model)
    except StorageError:
        return True
    return False


def _attempt(
    executor: Executor,
    request: Request,
    run: RunFolder,
    fingerprint: str,
    load: int,
    inputs: dict[str, Any],
    overwrite: bool,
    redo: bool,
) -> dict[str, Any]:
    started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    try:
        with attempt(run, fingerprint, executor, [table.location for table in request.tables.values()]) as work:
            for role, table in request.tables.items():
                inputs[role]["url"] = str(table.location) if table.location else None
            request = replace(
                request, tables={role: staged(executor, table, work / role) for role, table in request.tables.items()}
            )
            found = {
                "format": run_folder.FORMAT,
                "kind": "select",
                "fingerprint": fingerprint,
                "rule": request.settings.rule,
            }
            found |= _compute(executor, request, load, work, run.model(fingerprint))
            found |= {
                "inputs": inputs,
                "settings": asdict(request.settings),
                "versions": versions(),
                "started": started,
                "timings": executor.timings,
            }
            found = result.strict(found)
            run.finished(fingerprint, overwrite)  # another job may have finished here meanwhile
            run.commit(found)
            return found
    except (OSError, InputError):
        # A copy of this job that finishes first clears the work away from under this one.
        if redo or (theirs := run.result()) is None or theirs["fingerprint"] != fingerprint:
            raise
        run.clear_work(fingerprint)
        return theirs


def _labeled_rows(
    executor: Executor, request: Request, wanted: Wanted, load: int, work: Location
) -> tuple[Features, dict[str, Rows], list[int], list[str]]:
    """Profile the source and the target's labels. Returns the features, the tables, the class sizes, and notices."""
    source, seed, label = request.source, request.settings.seed, wanted.label or ""
    profile, parts = survey.profiled(executor, source, wanted, load, work / "profile")
    counts = survey.label_counts(source, label, profile)
    if len(counts) < 2:
        raise InputError(
            f"The label {label!r} of {source.name} has only one class, {next(iter(counts))!r}. Two or more are needed."
        )
    classes, notices = Classes.of(counts, source.typed), survey.label_notices(source, counts)
    if lone := [value for value, count in counts.items() if count == 1]:
        notices.append(
            f"The classes {listing(lone)} have one source row each. Remove any that is a slip or a totals row."
        )
    tables = {}
    if labeled := request.tables.get("labeled"):
        own = replace(wanted, label=labeled.require(label, "the label"), columns=[], categorical=[])
        own_profile, own_parts = survey.profiled(executor, labeled, own, load, work / "labeled-profile")
        own_counts = survey.label_counts(labeled, own.label or "", own_profile)
        classes, new = survey.with_target_classes(classes, labeled, own_counts)
        notices += new + survey.label_notices(labeled, own_counts)
        if labeled.find(ASKED):
            notices.append(
                "The target's labels were chosen by `ask`. They are no random sample, so target_error is biased, "
                "most likely upward."
            )
        tables["labeled"] = Rows(labeled, own_parts, own_profile.rows, seed, own.label, classes)
    if target := request.tables.get("target"):
        survey.refuse_empty(target)
        tables["target"] = Rows.unlabeled(target, load, seed)
    tables["source"] = Rows(source, parts, profile.rows, seed, label, classes)
    sizes = dict(zip(classes.code_of(list(counts)), counts.values(), strict=True))
    features = features_of(source, wanted, profile, request.settings)
    return features, tables, [sizes.get(code, 0) for code in range(len(classes))], features.notices + notices


def _search(study: Study, pool: tuple[str, ...]) -> list[tuple[str, ...]]:
    return search_columns(study.sample(pool), study.layout(pool))


def _compute(executor: Executor, request: Request, load: int, work: Location, model: Location) -> dict[str, Any]:
    settings = request.settings
    features, tables, sizes, warnings = _labeled_rows(executor, request, request.wanted(), load, work)
    source, schema, limit = tables["source"], features.schema, executor.backend.memory
    classes = source.classes
    assert classes
    recipes, plan = request.plan(features, source.count, len(sizes), limit)
    weighting = None
    if settings.reweight:
        weights = work / "weights"
        weighting = weigh_source(
            executor, source, tables["target"].table, Space(schema), weights, weights / "weights.parquet"
        )
        tables["source"] = source = replace(source, weights=ParquetTable(weights / "weights.parquet"))
        warnings += weighting.pop("warnings")
    gathered = {
        role: (rows, plan.kept_rows if role == "source" else plan.sample_cap) for role, rows in sorted(tables.items())
    }
    imputed, notices = survey.gather(executor, gathered, schema, work)
    warnings += notices
    if "labeled" in tables and tables["labeled"].count > plan.sample_cap and settings.rule == "auto":
        warnings.append(
            f"A random {plan.sample_cap:,} of the target's labels were used. With so many, add them to the source."
        )
    room = index_memory(limit, plan.fixed_memory)
    study = Study(
        settings,
        schema,
        len(sizes),
        source,
        tables.get("target"),
        tables.get("labeled"),
        work,
        plan.sample_cap,
        plan.kept_rows,
        room,
    )

    if settings.automatic and len(features.pool) > 1 and source.count >= LEAST_SEARCHED_ROWS:
        subsets = executor.one("Searching column subsets", partial(_search, study, features.pool), work / "search")
        recipes += [found for found in map(subset, subsets) if found.name not in plan.candidates]
    wide = features.wide or any(feature.kind in ("embedding", "text") for feature in schema.features)
    if settings.rule == "auto":
        choice, evidence, scored = auto_rule.choose(executor, study, plan, recipes, wide)
    else:
        choice, evidence, scored = paper_rules.choose(executor, study, recipes, wide)
    audits = saving.save(executor, study, choice, recipes, evidence, classes, model)
    rivals = [recipes[i] for i in choice.verdict.rivals[:10]]
    views = executor.one(
        "Describing the data", partial(describe, study, len(choice.seats), rivals, model), work / "views"
    )
    chosen = evidence[choice.seats[0].candidate]
    return result.describe_choice(choice, recipes, evidence, audits) | {
        "warnings": result.model_warnings(chosen, audits, views.pop("leaks")) + warnings,
        "classes": result.describe_classes(classes, sizes, choice, chosen, scored),
        "rows": {role: rows.count for role, rows in tables.items()},
        "imputed": imputed,
        "weighting": weighting,
        "views": views,
    }
