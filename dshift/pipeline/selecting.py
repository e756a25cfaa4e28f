"""`select` from end to end: planned, searched once, and committed."""

import datetime
from collections.abc import Callable
from dataclasses import asdict, replace
from typing import Any

from dshift.io import model_file, run_folder
from dshift.io.location import Location
from dshift.io.run_folder import RunFolder
from dshift.io.table import Table
from dshift.pipeline.execution.attempt import do_once
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.executor import Executor
from dshift.pipeline.reading.columns import user_code_marks
from dshift.pipeline.reading.staging import staged
from dshift.pipeline.search import result
from dshift.pipeline.search.request import Request, plan_ahead
from dshift.pipeline.search.stages import search
from dshift.pipeline.settings import fingerprint_of, versions


def select(
    request: Request,
    run: RunFolder,
    options: ClusterOptions,
    overwrite: bool,
    report: Callable[[dict[str, Any]], bytes] | None,
) -> dict[str, Any]:
    plan, load = plan_ahead(request, options)
    inputs = {role: _record_of(table) for role, table in request.tables.items()}
    marks = {role: (given["fingerprint"], given["reading"]) for role, given in inputs.items()}
    fingerprint = fingerprint_of("select", marks, request.settings, user_code_marks(request.settings))
    run.refuse_other_work(fingerprint, overwrite)

    def finished() -> dict[str, Any] | None:
        found = run.result_of(fingerprint)
        return None if found and overwrite and model_file.damaged(run.model(fingerprint)) else found

    def work(executor: Executor, folder: Location) -> dict[str, Any]:
        started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        tables = {role: staged(executor, table, folder / role) for role, table in request.tables.items()}
        searched = search(executor, replace(request, tables=tables), load, folder, run.model(fingerprint))
        found = {"format": run_folder.FORMAT, "kind": "select", "fingerprint": fingerprint}
        found |= {"rule": request.settings.rule, **searched, "inputs": inputs, "settings": asdict(request.settings)}
        found = result.strict(found | {"versions": versions(), "started": started, "timings": executor.timings})
        run.refuse_other_work(fingerprint, overwrite)  # another job may have finished here meanwhile
        run.commit(found)
        return found

    tables = request.tables.values()
    cells = sum(table.rows for table in tables) * max(load, 4) + plan.sample_rows * len(plan.candidates)
    found = do_once(work, finished, run, fingerprint, [table.location for table in tables], options, cells)
    if report and not (run.report_file.exists() and fingerprint.encode() in run.report_file.read()):
        run.report_file.write(report(found))
    return found


def _record_of(table: Table) -> dict[str, Any]:
    return {
        "name": table.name,
        "fingerprint": table.fingerprint(),
        "reading": table.reading and vars(table.reading),
        "url": str(table.location) if table.location else None,
    }
