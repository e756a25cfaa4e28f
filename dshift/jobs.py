"""Running a job: ingest, select, predict, score and update on one cluster, then its gates."""

import logging
from dataclasses import replace
from typing import Any

from dshift import fronts
from dshift.api import request_of, update_order
from dshift.errors import GateError, as_names
from dshift.gates import breached
from dshift.inputs import open_table
from dshift.io.formats.csv_layout import csv_options
from dshift.io.location import Location
from dshift.io.storage import part_folder
from dshift.io.storage.history import History
from dshift.io.storage.run_folder import RunFolder
from dshift.job_file import Job, Predict, Score, Update
from dshift.model import Model, history_at
from dshift.pipeline import predicting, selecting
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.executor import one_cluster
from dshift.pipeline.ingesting import ingest
from dshift.pipeline.nights.scoring import Joining, Outcome, learnable, score_recent
from dshift.report.page import render

log = logging.getLogger("dshift")


def run_job(job: Job, overwrite: bool = False, **cluster: Any) -> dict[str, Any] | None:
    """Returns its run's result, with any batch's status and error. `cluster` overrides the file's."""
    options = ClusterOptions(**job.cluster.model_dump(exclude_none=True) | cluster)
    overwrite, csv = overwrite or job.overwrite, job.csv.model_dump()
    result = receipt = scored = outcome = None
    with one_cluster():
        for step in job.ingest:
            arrays = {name: open_table(path, name) for name, path in step.embeddings.items()}
            table = open_table(step.input, "input", csv_options(csv))
            ingest(table, Location.of(step.out), step.label, arrays, overwrite, options)
        if chosen := job.select:
            request = request_of(
                chosen.source, chosen.label, chosen.target, chosen.target_labeled, csv, **chosen.settings()
            )
            result = selecting.select(request, RunFolder(Location.of(chosen.out)), options, overwrite, render)
        if job.predict:
            result = RunFolder(Location.of(job.run)).selection()
            receipt = _predict(job, job.predict, result, options, overwrite)
        history = history_at(job.predict.history, job._date) if job.predict and job.score else None
        if job.score and history:
            scored = _score(job, job.score, history)
        if job.update:
            outcome = _update(job, job.update, history, scored, options)
            result = result or RunFolder(Location.of(job.update.run or job.run)).selection()
    for warning in [*(result["warnings"] if result and job.select else ()), *(receipt["warnings"] if receipt else ())]:
        log.warning("%s", fronts.job(warning))
    for column in receipt["check"]["columns"][:5] if receipt and "check" in receipt else ():
        log.warning("%s.", column["what"])
    if scored and scored.refusal:
        raise scored.refusal
    if result and (breaches := breached(job.gates, result, receipt)):
        raise GateError(f"The job's outputs are written, but {', and '.join(breaches)}.")
    batch = {key: receipt["check"][key] for key in ("target_error", "status")} if receipt and "check" in receipt else {}
    return result and result | batch | ({"outcome_of_update": outcome} if outcome else {})


def _predict(
    job: Job, step: Predict, result: dict[str, Any], options: ClusterOptions, overwrite: bool
) -> dict[str, Any]:
    table = open_table(step.input, "input", csv_options(job.csv.model_dump()), layer=result["settings"].get("layer"))
    cache, date = (
        step.cache or (job.select.settings()["cache"] if job.select else None),
        job._date if step.history else None,
    )
    asked = predicting.Order(
        run=RunFolder(Location.of(job.run)),
        result=result,
        table=table,
        out=Location.of(step.out),
        output=step.output_options(),
        realign=step.realign,
        history=history_at(step.history, date),
        cache=Location.of(cache) if cache else None,
        exempt=step.exempt,
        as_folder=part_folder.means_a_folder(step.out),
        monitored=job.gates.status is not None,
    )
    receipt = predicting.predict(asked, options, overwrite)
    if "check" not in receipt and (step.history or asked.monitored):  # release 0.1 finished this job
        receipt["check"] = Model(job.run).check(table, history=step.history, date=date)
    return receipt


def _has_come(path: str) -> bool:
    if not (present := Location.of(path).exists()):
        log.info("No labels have come: there is no %s", Location.of(path))
    return present


def _score(job: Job, step: Score, history: History) -> Outcome:
    labels = open_table(step.labels, "labels", csv_options(job.csv.model_dump())) if _has_come(step.labels) else None
    outcome = score_recent(history, labels, Joining(step.key, step.label, step.date, step.days))
    for warning in dict.fromkeys(outcome.warnings):
        log.warning("%s", fronts.job(warning))
    return outcome


def _update(
    job: Job, step: Update, history: History | None, scored: Outcome | None, options: ClusterOptions
) -> str | None:
    from dshift.pipeline.nights import learning  # pandas is slow to import
    from dshift.pipeline.updating.update import update

    files = list(filter(_has_come, as_names(step.labelled)))
    order = replace(update_order(step.run or job.run, files, step.source, job.csv.model_dump()), by_job=True)
    if not step.labelled and history and scored:
        learning.keep_batches(order, records := learnable(scored.records), scored.first, options)
        order = replace(order, labelled=learning.labelled_batches(order, history, records))
    words = update(order, options, render)
    return words if order.labelled or (scored and scored.has_labels) else None
