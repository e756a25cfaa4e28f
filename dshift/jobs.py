"""Running a job: ingest, select and predict on one cluster, then its gates."""

import logging
from dataclasses import replace
from typing import Any

from dshift import fronts
from dshift.api import request_of
from dshift.errors import GateError
from dshift.inputs import open_table
from dshift.io.formats.csv_layout import csv_options
from dshift.io.location import Location
from dshift.io.storage.run_folder import RunFolder
from dshift.io.values import identity_of
from dshift.job_file import Gates, Job
from dshift.model import Model, history_at
from dshift.pipeline import predicting, selecting
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.executor import one_cluster
from dshift.pipeline.ingesting import ingest
from dshift.pipeline.output_columns import Columns
from dshift.report.page import render

log = logging.getLogger("dshift")


def run_job(job: Job, overwrite: bool = False, **cluster: Any) -> dict[str, Any] | None:
    """Returns its run's result, with any batch's status and error. `cluster` overrides the file's."""
    options = ClusterOptions(**job.cluster.model_dump(exclude_none=True) | cluster)
    overwrite, csv = overwrite or job.overwrite, job.csv.model_dump()
    result = receipt = None
    with one_cluster():
        for step in job.ingest:
            arrays = {name: open_table(path, name) for name, path in step.embeddings.items()}
            ingest(
                open_table(step.input, "input", csv_options(csv)),
                Location.of(step.out),
                step.label,
                arrays,
                overwrite,
                options,
            )
        if chosen := job.select:
            request = request_of(
                chosen.source, chosen.label, chosen.target, chosen.target_labeled, csv, **chosen.settings()
            )
            result = selecting.select(request, RunFolder(Location.of(chosen.out)), options, overwrite, render)
        if scoring := job.predict:
            run = RunFolder(Location.of(scoring.run or (chosen.out if chosen else "")))
            result = run.selection()
            table = open_table(scoring.input, "input", csv_options(csv), layer=result["settings"].get("layer"))
            columns = Columns(
                scoring.keep, scoring.probabilities, scoring.unassigned, scoring.decide, scoring.accept, scoring.explain
            )
            history = history_at(scoring.history, job._date)
            cache = scoring.cache or (chosen.settings()["cache"] if chosen else None)
            asked = predicting.Order(run, result, table, Location.of(scoring.out), columns, scoring.realign, history)
            asked = replace(asked, cache=Location.of(cache) if cache else None)
            receipt = predicting.predict(asked, options, overwrite)
            if "check" not in receipt and (history or job.gates.status is not None):  # release 0.1 finished this job
                receipt["check"] = Model(run.location.url).check(table, history=history)
    for warning in [*(result["warnings"] if result and job.select else ()), *(receipt["warnings"] if receipt else ())]:
        log.warning("%s", fronts.job(warning))
    for column in receipt["check"]["columns"][:5] if receipt and "check" in receipt else ():
        log.warning("%s.", column["what"])
    if result and (breaches := breached(job.gates, result, receipt)):
        raise GateError(f"The job's outputs are written, but {', and '.join(breaches)}.")
    return result and result | (
        {"target_error": receipt["check"]["target_error"], "status": receipt["check"]["status"]}
        if receipt and "check" in receipt
        else {}
    )


def breached(gates: Gates, result: dict[str, Any], receipt: dict[str, Any] | None) -> list[str]:
    breaches, error = [], result["target_error"]["estimate"]
    if receipt and gates.status is not None:
        check = receipt["check"]
        error = check["target_error"]["estimate"]
        if check["status"] not in gates.status:
            why = "".join(f"; {column['what']}" for column in check["columns"][:3])
            breaches.append(f"the batch is {check['status']}, which is not among gates.status{why}")
    if gates.verdict is not None and result["verdict"] not in gates.verdict:
        breaches.append(f"the verdict {result['verdict']} is not among gates.verdict")
    if gates.max_error is not None and error > gates.max_error:
        breaches.append(f"the estimated error {error:.3f} is over gates.max_error = {gates.max_error:g}")
    if receipt and gates.max_unsupported is not None and receipt["unsupported_share"] > gates.max_unsupported:
        breaches.append(
            f"the unsupported share {receipt['unsupported_share']:.3f} is over gates.max_unsupported = "
            f"{gates.max_unsupported:g}"
        )
    expected = (receipt or {}).get("check", result.get("decision", {})).get("expected", [])
    return breaches + _figures_breached(gates, {identity_of(line["name"]): line for line in expected})


def _figures_breached(gates: Gates, expected: dict[str, dict[str, Any]]) -> list[str]:
    """A figure that could not be estimated counts as a breach."""
    breaches = []
    for gate, limits in gates.model_dump(exclude_none=True).items():
        for name, least in limits.items() if gate.startswith("min_") else ():
            value = expected.get(identity_of(name), {}).get(figure := gate.removeprefix("min_"))
            if value is None or value < least:
                shown = "is unknown" if value is None else f"is {value:.3f}"
                breaches.append(f"the estimated {figure} of {name!r} {shown}, and gates.{gate} is {least:g}")
    return breaches
