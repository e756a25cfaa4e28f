"""`predict` from end to end: refuse what would fail, predict and check a batch once, and publish one output."""

import logging
from dataclasses import replace
from functools import partial

from dshift import registry
from dshift.data.features.modality import external_fingerprints
from dshift.data.features.read_counts import ReadCounts
from dshift.data.files import overwriting
from dshift.data.files.location import Location
from dshift.data.store.models import FittedModel, load_model, save_model, source_votes
from dshift.data.store.runs import RunFolder, base_fingerprint, baseline_error, run_input_urls
from dshift.data.tables.inputs import rerun_input_record
from dshift.data.tables.table import Table
from dshift.decisions import batch_acceptance
from dshift.decisions.rules import AcceptancePolicy
from dshift.errors import InputError, UnusableBatchError
from dshift.methods.cbpe import excess_error
from dshift.pipeline import check as check_pipeline
from dshift.pipeline.history_findings import with_history
from dshift.pipeline.prediction.columns import OutputColumns, with_acceptance
from dshift.pipeline.prediction.destinations import PredictionParts
from dshift.pipeline.prediction.history import BatchVersion
from dshift.pipeline.prediction.missing_values import pad_missing_columns
from dshift.pipeline.prediction.parts import (
    PRECEDENT_SUFFIX,
    PredictionTasks,
    TaskFile,
    submit_predictions,
    submit_revision,
)
from dshift.pipeline.prediction.predictor import ModelOnStorage
from dshift.pipeline.prediction.receipts import is_receipt, recorded_batch, refuse_other_predictions, stored_receipt
from dshift.pipeline.prediction.request import PredictRequest, PredictWork, batch_fingerprint, used_options
from dshift.pipeline.realign import refuse_to_realign
from dshift.pipeline.scan import survey
from dshift.pipeline.scan.content import hash_content
from dshift.pipeline.scan.staging import stage_table
from dshift.results.batches import CheckResult, MonitoredOrigin, Origin, PredictResult
from dshift.results.common import ContentHash
from dshift.runtime.attempt import refuse_changed_inputs, run_once
from dshift.runtime.executor import Executor
from dshift.runtime.workers import ClusterOptions
from dshift.settings import package_versions

RECEIPT_FORMAT = 1

# The cost of predicting, in the units by which `executor_for` decides whether a cluster is worth starting.
CELLS_PER_UNIT = 50  # that are read, derived or written
UNITS_PER_VOTE = 10  # for one row's k-NN vote
UNITS_PER_INDEX_FILE = 10_000  # for loading source rows to vote with


def predict(request: PredictRequest, options: ClusterOptions, overwrite: bool | None = None) -> PredictResult:
    """Predict every row of a batch into its destination, check the batch, and return the receipt.

    Args:
        request: The model, the batch and the destination.
        options: Where the tasks run.
        overwrite: Whether a job may replace the predictions of other inputs. Only a job sets it, and then the receipt
            is stored beside the output. With None, the predictions are always made anew.
    """
    # Refuse all that can be refused before a cluster starts.
    model = request.realigned_model or load_model(request.model_folder)
    _refuse_output(request, overwrite)
    request = replace(request, exempt=check_pipeline.resolve_exempt_columns(request.exempt, model, request.table))
    _refuse_unusable_batch(request, model)
    columns = _output_columns(request, model)

    # Identify the work, so that a rerun can tell whether it is done.
    job = PredictWork(
        request=request,
        model=model,
        columns=columns,
        overwrite=overwrite,
        batch_record=rerun_input_record(request.table, recorded_batch(request, overwrite)),
        used_options=used_options(request, model),
        external_fingerprints=external_fingerprints(model.schema, request.table),
    )
    refuse_other_predictions(job)

    # Predict, check and publish, unless a receipt shows that this is done.
    receipt = run_once(
        partial(_predict_and_publish, job),
        partial(stored_receipt, job),
        RunFolder(request.destination.work_folder),
        job.fingerprint,
        [request.table],
        options,
        prediction_workload(model, request.table),
        request.destination.location,
    )
    return _record_in_history(job, receipt)


def _predict_and_publish(job: PredictWork, executor: Executor, work: Location) -> PredictResult:
    """Run the tasks of a `predict`, with their checkpoints in `work`. Publish the output, and any receipt."""
    request = job.request
    out = request.destination

    # Predict each part of the batch, and meanwhile check a sample of it.
    tasks = _prepare_tasks(job, executor, work)
    table = tasks.table
    schema = job.columns.schema(table)
    out.refuse_columns(schema)
    parts, pending_check = submit_predictions(executor, tasks, job.model, request.realign, out.part_ending, work)
    content = _hash_batch(job, executor, table)
    version = BatchVersion(job.batch_fingerprint, content.rows if content else None)
    check = with_history(executor.result(pending_check)[0], request.history, version, job.model, request.exempt)

    # Add what only the whole batch can say, and wait for every part.
    final_parts, check = _revise_for_whole_batch(job, executor, parts, check, work)
    unsupported_counts, _, read_counts = zip(*executor.results(part.output for part in parts), strict=True)
    _log_check(check)

    # Note the rows that can never judge this model, before there are predictions to score.
    if request.history:
        is_repeat = any(column.fault == "stale" for column in check.columns)
        date = None if is_repeat else str(request.history.date)
        learned = registry.learned_rows.find_learned_rows(request.run, request.run_result, date, executor, table)
        request.history.note_learned_rows(job.fingerprint, learned)
        request.history.note_precedent(version, pending_check.side_file(PRECEDENT_SUFFIX).read())

    # Publish the parts as one output.
    refuse_changed_inputs([request.table])
    origin = Origin(
        batch=job.batch_fingerprint,
        input=job.batch_record,
        model=request.run_result["fingerprint"],
        label=job.model.label,
        run_inputs=run_input_urls(request.run_result),
        target_error=check.target_error,
        usual_error=_usual_error(job),
        revision=job.fingerprint,
        content=content,
    )
    if check.monitored:
        usual_error = request.run_result["monitored"]["target_error"]["estimate"]
        origin = origin.updated(
            monitored=MonitoredOrigin(target_error=check.monitored.target_error, usual_error=usual_error)
        )
    predictions = PredictionParts(
        table=request.table,
        schema=schema,
        parts=[part.file for part in final_parts],
        rows=table.rows,
        keep=job.columns.options.keep,
        origin=origin.to_dict(),
        fingerprint=job.fingerprint,
    )
    out.publish(executor, predictions)

    # Write the receipt last, since it says that the job is finished.
    warnings = [
        *dict.fromkeys([*request.table.notices, *table.notices]),
        *job.model.schema.notices(table),
        *sum(read_counts, ReadCounts()).notices(table.name, table.rows),
    ]
    costs = executor.finish()
    receipt = PredictResult(
        format=RECEIPT_FORMAT,
        fingerprint=job.fingerprint,
        model=request.model_folder.name,
        base=base_fingerprint(request.run_result),
        rows=table.rows,
        unsupported_share=sum(unsupported_counts) / max(table.rows, 1),
        status=check.status,
        target_error=check.target_error,
        check=check,
        origin=origin,
        warnings=warnings,
        versions=package_versions(),
        timings=costs.timings,
        stages=costs.stages,
    )
    if job.overwrite is not None:
        out.receipt_file.write_json(receipt.updated(output=out.fingerprint()))
    for file in (out.location, out.receipt_file):
        file.remove_temporary_files()
    return receipt


def _log_check(check: CheckResult) -> None:
    """Log a batch's status and estimated error, any repairs, and who should do what."""
    log = logging.getLogger("dshift")
    log.info(
        "The batch is %s, with an estimated error of %.1f%%",
        check.status,
        100 * check.target_error.estimate,
        extra={"batch_status": check.status, "target_error": check.target_error.estimate},
    )
    if check.monitored:
        log.info("The monitored model's estimated error is %.1f%%", 100 * check.monitored.target_error.estimate)
    for repair in check.repairs or ():
        log.info("%s", repair.what)
    if check.status != "ok":
        log.info("%s", check.notes[0])


def _usual_error(job: PredictWork) -> float:
    """Return the baseline for a drop. Any accuracy that `decide` gives up, beyond the run's own rule, is no drop."""
    baseline = baseline_error(job.request.run_result)
    if not (job.request.output_options.decide and job.model.threshold_sample):
        return baseline
    proba = job.model.threshold_sample.proba
    given_up = excess_error(proba, job.columns.decision(proba)) - excess_error(proba, job.model.decision()(proba))
    return max(0.0, baseline + given_up)


def _hash_batch(job: PredictWork, executor: Executor, table: Table) -> ContentHash | None:
    """Hash the columns that decide the predictions, if a rerun or late labels may need to know the rows again."""
    request = job.request
    is_needed = job.overwrite is not None or request.history or request.table.is_query
    # A copy of an AnnData holds all of its input's columns.
    if not is_needed or request.destination.has_coordinates:
        return None
    domain = [job.model.domain] if job.model.domain else []
    columns = {*job.model.schema.columns, *domain, *job.columns.options.keep}
    return hash_content(executor, table, list(columns - {table.find(job.model.label)}))  # labels are filled in later


def _prepare_tasks(job: PredictWork, executor: Executor, work: Location) -> PredictionTasks:
    """Put the model and the batch where every worker can read them, and return what each task needs."""
    request = job.request
    executor.backend.require_visible([request.model_folder])
    model_folder = request.model_folder
    if request.realigned_model:
        model_folder = work / "model"
        save_model(model_folder, job.model)
    stored_model = ModelOnStorage(
        folder=model_folder,
        memory=executor.backend.memory,
        cache=request.cache or work / "encoded",
        index_folder=request.model_folder,
    )
    track = None
    if request.history:
        version = BatchVersion(job.batch_fingerprint)
        track = request.history.track_record(version, request.run_result, job.model.classes)
    return PredictionTasks(
        model=stored_model,
        table=pad_missing_columns(job.model, stage_table(executor, request.table, work / "input")),
        columns=job.columns,
        with_coordinates=request.destination.has_coordinates,
        run_result={key: request.run_result.get(key) for key in ("target_error", "classes", "monitored")},
        exempt=request.exempt,
        track=track,
    )


def _revise_for_whole_batch(
    job: PredictWork, executor: Executor, parts: list[TaskFile], check: CheckResult, work: Location
) -> tuple[list[TaskFile], CheckResult]:
    """Fill any review queue, and accept rows by the check's thresholds. Return the parts and the check as they are."""
    accept = None
    if check.promise:  # the history may have shown the batch to be broken since
        check = check_pipeline.with_promise(check, AcceptancePolicy(**check.promise))
    if check.promise and check.promise.note in batch_acceptance.NOTES:
        accept = partial(with_acceptance, classes=job.model.classes, policy=AcceptancePolicy(**check.promise))
    review_rows = job.request.output_options.review
    if accept or review_rows:
        parts = submit_revision(executor, parts, review_rows, accept, work / "revised")
        accepted_counts = executor.results(part.output for part in parts)
    else:
        accepted_counts = [accepted for _, accepted, _ in executor.results(part.output for part in parts)]
    if check.promise:
        check = check.updated(promise=check.promise.updated(share=sum(accepted_counts) / check.rows))
    return parts, check


def _record_in_history(job: PredictWork, receipt: PredictResult) -> PredictResult:
    """Add the batch to any history, and return the receipt with what that history says of the batch."""
    request = job.request
    origin = receipt.origin
    if not (request.history and origin and receipt.check):  # a receipt of release 0.1 has no check
        return receipt
    predictions_record = origin | {
        "output": request.destination.fingerprint(),
        "url": str(request.destination.location),
    }
    # The history is consulted again, since a finished job may be rerun for a later date.
    version = BatchVersion(origin.batch, origin.content.rows if origin.content else None)
    check = with_history(receipt.check, request.history, version, job.model, request.exempt)
    request.history.add_batch(version, origin.model, request.table, check, predictions_record)
    return receipt.updated(check=check, status=check.status)


def _refuse_output(request: PredictRequest, overwrite: bool | None) -> None:
    """Raise an InputError if the output, the receipt or the history would replace something that it may not."""
    inputs = [*request.table.locations, *map(Location.of, run_input_urls(request.run_result))]
    request.destination.refuse_output(request.table, inputs, bool(overwrite))
    if overwrite is not None:
        overwriting.refuse_to_replace(request.destination.receipt_file, is_receipt)
    if request.history:
        request.history.refuse_inputs(inputs)


def _refuse_unusable_batch(request: PredictRequest, model: FittedModel) -> None:
    """Raise an InputError if the batch is empty, or lacks a column that the model cannot do without.

    If a history or a gate waits for its status, it is an UnusableBatchError instead, and the history records it.
    """
    table = request.table
    try:
        survey.refuse_empty(table)
        model.schema.match_columns(pad_missing_columns(model, table))
    except InputError as error:
        needs_status = request.history or request.is_monitored
        check = check_pipeline.check_unusable_batch(model, request.run_result, table) if needs_status else None
        if check is None:
            raise
        if request.history:
            version = BatchVersion(batch_fingerprint(table.fingerprint()))
            request.history.add_batch(version, request.run_result["fingerprint"], table, check)
        raise UnusableBatchError(f"The batch is broken, and was not labelled. {error}") from error


def _output_columns(request: PredictRequest, model: FittedModel) -> OutputColumns:
    """Validate the options against the model and the batch, and return the columns to write."""
    if request.realign:
        refuse_to_realign(model)
    columns = OutputColumns.of(request.output_options, model, request.table)
    if request.realign and model.threshold_sample is None:  # only realigning will give it a sample to set them by
        return columns
    return columns.with_thresholds(model)


def prediction_workload(model: FittedModel, table: Table) -> int:
    """Return the cost of predicting a table, by which `executor_for` decides whether a cluster is worth starting."""
    derivation_cells = sum(derivation.row_cost for derivation in model.schema.derivations.values())
    cells = table.rows * (model.schema.batch_width + derivation_cells + len(model.classes))
    votes = table.rows * len(source_votes(model.classifier))
    index_files = 0 if model.neighbors else len(model.files)
    return cells // CELLS_PER_UNIT + UNITS_PER_VOTE * votes + UNITS_PER_INDEX_FILE * index_files
