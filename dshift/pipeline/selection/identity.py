"""When a run's folder already holds this very `select`, so that running it again does nothing."""

import contextlib
from collections.abc import Mapping
from functools import partial
from typing import Any

from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.store import models
from dshift.data.store.runs import RunFolder, base_fingerprint
from dshift.data.tables.table import Table
from dshift.errors import InputError, StorageError, UserCodeError
from dshift.pipeline.prediction.columns import cost_file_fingerprints
from dshift.pipeline.scan.columns import user_code_fingerprints
from dshift.pipeline.scan.content import has_content, hash_content, hash_content_here
from dshift.pipeline.scan.row_copies import columns_to_copy
from dshift.pipeline.selection.request import Request
from dshift.policy import DEFAULT_POLICY
from dshift.runtime.attempt import refuse_changed_inputs
from dshift.runtime.executor import Executor, open_executor
from dshift.runtime.workers import ClusterOptions
from dshift.settings import Settings, fingerprint_of

CONTENT_FILE = "content.json"
CONTENT_FORMAT = 1
CELLS_PER_UNIT = 200  # that are hashed, in the units by which a cluster is judged worth starting


def run_fingerprint(request: Request, inputs: Mapping[str, Mapping[str, Any]], run: RunFolder, overwrite: bool) -> str:
    """Return a hash of all that decides the model: the tables that `inputs` describe, the options and users' files."""
    tables = {role: (record["fingerprint"], record["reading"]) for role, record in inputs.items()}
    others = user_code_fingerprints(request.settings)
    if not request.rule:
        others += cost_file_fingerprints(request.settings.decide)
    if request.policy != DEFAULT_POLICY:
        others.append(repr(request.policy))

    # Release 0.4 did not hash encoders and pictures, and a run that it finished stays finished.
    without_modalities = fingerprint_of("select", tables, request.settings.fingerprint_fields(), others)
    if request.is_update or (run.finished_result(without_modalities) and not overwrite):
        return without_modalities
    for modality in request.wanted.modalities:
        others += modality.fingerprints(list(request.tables.values()))
    return fingerprint_of("select", tables, request.settings.fingerprint_fields(), others)


def run_of_same_rows(
    request: Request, inputs: Mapping[str, Mapping[str, Any]], run: RunFolder, overwrite: bool
) -> str | None:
    """Return the fingerprint of the run's finished `select`, if only the order or the files of its rows differ."""
    result = run.intact_result() if _tracks_rows(request) and run.location.is_folder() else None
    if result is None:
        return None
    base = base_fingerprint(result)
    file = run.source_folder(base) / CONTENT_FILE
    noted = file.read_json() if file.exists() else {}
    if noted.get("format") != CONTENT_FORMAT or noted["inputs"].keys() != inputs.keys():
        return None
    as_they_were = {role: {**inputs[role], "fingerprint": noted["inputs"][role]["fingerprint"]} for role in inputs}
    if run_fingerprint(request, as_they_were, run, overwrite) != base:
        return None

    # A new column need not stop a job's nights. Anyone else who selects again means to use it.
    ignores_new_columns = request.is_scheduled and not overwrite
    for role, table in request.tables.items():
        was = noted["inputs"][role]
        if was["fingerprint"] == inputs[role]["fingerprint"]:
            continue
        has_same_columns = was["content"] and was["content"]["columns"] == _used_columns(table, request.settings)
        if not ((has_same_columns or ignores_new_columns) and has_content(table, was["content"])):
            return None
    return base


def note_rows(
    request: Request, inputs: Mapping[str, Mapping[str, Any]], folder: Location, options: ClusterOptions
) -> None:
    """Note a hash of each table's rows in the folder, for `run_of_same_rows`, unless that is done or not needed."""
    file = folder / CONTENT_FILE
    if not _tracks_rows(request) or file.exists():
        return
    noted = {}
    for role, table in request.tables.items():
        columns = _used_columns(table, request.settings)
        if table.seekable and table.locations:
            with open_executor(options, table.rows * len(columns) // CELLS_PER_UNIT) as executor:
                content = hash_content(executor, table, columns)
        else:
            content = hash_content_here(table, columns)
        noted[role] = {"fingerprint": inputs[role]["fingerprint"], "content": content}
    refuse_changed_inputs(list(request.tables.values()))
    with contextlib.suppress(StorageError):  # a finished run may be mounted read-only
        file.write_json({"format": CONTENT_FORMAT, "inputs": noted})


def _tracks_rows(request: Request) -> bool:
    """Return whether the rows are worth a pass to hash them: in a job, or if a query gave them in any order."""
    parts = [part for table in request.tables.values() for part in table.stacked_tables]
    return request.is_scheduled or any(part.is_query for part in parts)


def _used_columns(table: Table, settings: Settings) -> list[str]:
    """Return the sorted names of a table's columns, but for the ignored ones."""
    return sorted(columns_to_copy(table, [*table.types, *table.embeddings], settings))


def finished_result(run: RunFolder, fingerprint: str, overwrite: bool) -> dict[str, Any] | None:
    """Return the stored result of this very run, unless `overwrite` is set and its model is no longer sound."""
    result = run.finished_result(fingerprint)
    if result and overwrite and _is_unsound(run.model_folder(result["fingerprint"])):
        return None
    return result


def _is_unsound(model: Location) -> bool:
    """Return whether a model's files are damaged, or a map of the user's no longer gives what it gave."""
    if models.is_model_damaged(model):
        return True
    try:
        for part in records.walk_dataclasses(models.load_model(model)):
            if getattr(part, "runs_user_code", False):
                part.verify()
    except InputError:
        return True
    return False


def check_workers_code(executor: Executor, settings: Settings) -> None:
    """Raise a UserCodeError if a worker has another version of the module of one of the user's maps."""
    ours = user_code_fingerprints(settings)
    if not ours:
        return
    for worker, theirs in executor.backend.run_on_workers(partial(user_code_fingerprints, settings)).items():
        if theirs != ours:
            raise UserCodeError(
                f"The worker {worker} has another version of a `python:` map's module. Copy yours there."
            )
