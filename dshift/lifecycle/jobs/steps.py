"""Running a job: ingest, select, score, update and predict on one cluster, and then its gates."""

import datetime
import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from dshift import advice
from dshift.data.files.location import Location
from dshift.data.files.redaction import redact_address
from dshift.data.store.runs import RunFolder
from dshift.data.tables.addresses import DATABASE_URL, DELTA_PREFIX, ICEBERG_PREFIX, pinning_snapshots
from dshift.data.tables.csv_options import parse_csv_options
from dshift.data.tables.inputs import input_has_arrived, open_table
from dshift.data.tables.table import Table
from dshift.errors import GateError, InputError, UnusableBatchError, as_names
from dshift.integrations.prometheus import Metrics, reporting
from dshift.lifecycle.batches import REFERENCE_DATE, Addresses
from dshift.lifecycle.events import NightEvents
from dshift.lifecycle.history import History
from dshift.lifecycle.jobs import gates
from dshift.lifecycle.jobs.file import Ingest, Job, Predict, Select
from dshift.lifecycle.scoring.accounting import ROUTINE, counts_in_words
from dshift.model import Model
from dshift.opening import open_request
from dshift.pipeline import predict as predict_pipeline
from dshift.pipeline import select as select_pipeline
from dshift.pipeline.history_findings import with_measured_drop
from dshift.pipeline.prediction.destinations import is_delta, open_destination
from dshift.pipeline.prediction.request import PredictRequest
from dshift.pipeline.scan import survey
from dshift.pipeline.scan.ingest import ingest
from dshift.recording import open_history
from dshift.report.page import render_report
from dshift.runtime.executor import shared_cluster
from dshift.runtime.workers import ClusterOptions
from dshift.settings import Settings

if TYPE_CHECKING:
    from dshift.lifecycle.jobs.learning import Learning
    from dshift.lifecycle.scoring.nightly import NightlyScoring

log = logging.getLogger("dshift")
MAX_FAULTS_LOGGED = 5


@dataclass
class StepResults:
    """What the steps of a job gave. A field is None if its step did not run.

    Attributes:
        result: The result of the run that the job used.
        batch: The table that it predicted.
        receipt: What `predict` returned.
        scoring: What became of the late labels, and what they showed of recent batches.
        update_outcome: What came of the update, in words.
        has_taken_over: Whether the update replaced the model.
        breaches: Each breach of a gate, in words.
        is_report_due: Whether a step has added to the history, whose page must then be written.
        errors: The error of each step that failed, the one to end the job with first.
    """

    result: dict[str, Any] | None = None
    batch: Table | None = None
    receipt: dict[str, Any] | None = None
    scoring: "NightlyScoring | None" = None
    update_outcome: str | None = None
    has_taken_over: bool = False
    breaches: list[str] = field(default_factory=list)
    is_report_due: bool = False
    errors: list[Exception] = field(default_factory=list)

    def attempt(self, step: Callable[[], None], is_main: bool = False) -> bool:
        """Run a step, and return whether it succeeded. Its error is put off, since other steps do not depend on it.

        Labels may not come again, so a missing batch must not lose them. Nor may bad labels cost a night its batch.
        """
        try:
            step()
        except Exception as error:
            self.errors.insert(0 if is_main else len(self.errors), error)
            return False
        return True

    def request_report(self) -> None:
        """Note that the history's page is out of date."""
        self.is_report_due = True

    @property
    def check(self) -> dict[str, Any] | None:
        """The batch's check. A receipt of release 0.1 may have none."""
        return self.receipt.get("check") if self.receipt else None


def run_job(job: Job, overwrite: bool = False, **cluster: Any) -> dict[str, Any] | None:
    """Run a job's steps, and raise a GateError if it is then outside its gates.

    Args:
        job: The job file's content.
        overwrite: Replace finished results of other inputs, even if the file does not say so.
        **cluster: Options of the cluster, which override the file's.

    Returns:
        The run's result, with any batch's `status` and `target_error` and the counts of its `labels`, the
        `outcome_of_labels` and the `outcome_of_update` if it has those steps; or None if the job only ingests.
    """
    gauge_files = [step.metrics for step in (job.predict, job.score) if step]
    with reporting("run", *gauge_files, date=job.date) as gauges, pinning_snapshots():
        options = ClusterOptions(**job.cluster.model_dump(exclude_none=True) | cluster)
        done = StepResults()
        history = _open_history(job, done.request_report)
        with shared_cluster():
            _run_steps(job, done, history, options, overwrite or job.overwrite, gauges)
        _log_warnings(job, done)
        done.breaches = _breaches(job, done)
        if history:
            done.attempt(partial(_finish_history, history, done))
        _raise_failures(job, done)
    if done.result is None:
        return None
    summary = dict(done.result)
    if done.check:
        summary |= {"target_error": done.check["target_error"], "status": done.check["status"]}
        summary |= {key: done.check[key] for key in done.check.keys() & {"monitored"}}
    if done.scoring:
        summary |= {"labels": done.scoring.label_counts(), "outcome_of_labels": counts_in_words(done.scoring.counts)}
    if done.update_outcome:
        summary["outcome_of_update"] = done.update_outcome
    return summary


def _run_steps(
    job: Job, done: StepResults, history: History | None, cluster: ClusterOptions, overwrite: bool, gauges: Metrics
) -> None:
    """Run each step that the job has, in order, and fill in its results and its gauges as they go."""

    def prepare() -> None:
        for step in job.ingest:
            _ingest(job, step, cluster, overwrite)
        if job.select:
            done.result = _select(job, job.select, cluster, overwrite)

    def predict() -> None:
        if job.predict:
            done.result = RunFolder(Location.of(job.run)).select_result()
            gauges.record_model(done.result)
            gates.refuse_idle_gates(job.gates, done.result)
            done.batch = _open_batch(job, job.predict, done.result["settings"])
            done.receipt = _predict(job, job.predict, done.batch, done.result, history, cluster, overwrite)
        if done.receipt and done.check:
            gauges.record_batch(done.check, done.receipt["unsupported_share"])

    is_prepared = done.attempt(prepare, is_main=True)
    if not (job.score or job.update):
        if is_prepared:
            done.attempt(predict, is_main=True)
        return

    from dshift.lifecycle.jobs.learning import Learning  # pandas is slow to import

    learning = Learning(job, history, cluster, _events(history) if history else None)
    done.attempt(learning.score)
    done.attempt(learning.diagnose)
    done.attempt(learning.update)
    if is_prepared and job.predict and done.attempt(predict, is_main=True):
        learning.predicted = done.batch
        done.attempt(learning.score)
        done.attempt(learning.diagnose)
        done.attempt(learning.update)
    done.attempt(partial(_record_learning, job, learning, done, gauges))


def _record_learning(job: Job, learning: "Learning", done: StepResults, gauges: Metrics) -> None:
    """Add what the job's scoring and updates found to its results and its gauges."""
    done.update_outcome = learning.outcome
    done.has_taken_over = learning.has_taken_over
    for remark in learning.remarks:
        log.info("%s", remark)
    if learning.scoring:
        done.scoring = learning.scoring
        gauges.record_labels(done.scoring.label_counts())
        if done.scoring.measured:
            _record_scores(done.scoring, done, gauges)
        if not done.errors:  # an update that failed may not have removed its own copies
            done.scoring.remove_expired_copies()
    in_force = RunFolder(Location.of(job.update.run or job.run)).intact_result() if job.update else None
    if in_force and in_force["kind"] == "select":
        gauges.record_model(in_force)
        done.result = done.result or in_force


def _record_scores(scoring: "NightlyScoring", done: StepResults, gauges: Metrics) -> None:
    """Set the gauges of tonight's scores, and bring the batch's check up to date with the test for a drop."""
    scores = [score for _, score in sorted(scoring.measured.items())]
    well_labelled = [score for score in scores if score["matched"] >= gates.MIN_LABELS]
    shown = (well_labelled or scores)[-1]  # the latest batch that has enough labels, or else the latest
    drop = scoring.history.drop_test()
    monitored_drop = scoring.history.monitored_drop_test() if shown.monitored else None
    if shown.monitored and monitored_drop:
        shown = shown.updated(monitored=shown.monitored.updated(drop=monitored_drop))
        if monitored_drop.has_dropped:
            log.warning("%s.", monitored_drop.of_monitored_in_words())
    gauges.record_score({**shown, "drop": drop})
    if done.receipt and done.check:  # the labels that waited for tonight's batch were scored after its check
        check = with_measured_drop(done.check, drop)
        done.receipt = {**done.receipt, "check": check, "status": check.status}
        gauges.record_batch(check, done.receipt["unsupported_share"])
    elif drop.has_dropped:
        log.warning("%s.", drop.in_words())


def _log_warnings(job: Job, done: StepResults) -> None:
    """Log the steps' warnings in the job's words, the batch's worst faults, and what became of the labels."""
    warnings = []
    if job.select and done.result:
        warnings += done.result["warnings"]
    if done.receipt:
        warnings += done.receipt["warnings"]
    if done.scoring:
        warnings += done.scoring.final_warnings()
    for warning in warnings:
        log.warning("%s", advice.for_job(warning))
    if done.check:
        for column in done.check["columns"][:MAX_FAULTS_LOGGED]:
            log.warning("%s.", column["what"])
    if done.scoring:
        counts = done.scoring.counts
        is_routine = not any(count for state, count in counts.items() if state not in ROUTINE)
        level = logging.INFO if is_routine else logging.WARNING
        log.log(level, "%s", counts_in_words(counts), extra={"labels": done.scoring.label_counts()})


def _breaches(job: Job, done: StepResults) -> list[str]:
    """Return each breach of the job's gates, by the steps that ran."""
    is_estimated = done.receipt or not job.predict
    breaches = gates.estimated_breaches(job.gates, done.result, done.receipt) if done.result and is_estimated else []
    if done.scoring:
        for batch, score in done.scoring.measured.items():
            breaches += gates.measured_breaches(job.gates, batch, score)
    return breaches


def _finish_history(history: History, done: StepResults) -> None:
    """Record the night's breaches, and write the history's page if anything has been added to it."""
    unusable = [str(error) for error in done.errors if isinstance(error, UnusableBatchError)]
    has_changed = _events(history).set_breaches(unusable + done.breaches, is_complete=not done.errors)
    if has_changed or done.is_report_due:
        replace(history, defer_report=None).write_report()


def _raise_failures(job: Job, done: StepResults) -> None:
    """Raise the first error that a step put off, if any, or else a GateError that names every breach."""
    ambiguity = done.scoring.ambiguity_error(is_dated=bool(job.score.date)) if done.scoring and job.score else None
    errors = [*done.errors, *filter(None, [ambiguity])]
    if errors:
        for message in dict.fromkeys(map(str, errors[1:])).keys() - {str(errors[0])}:
            log.warning("%s", advice.for_job(message))
        for breach in done.breaches:
            log.warning("A gate is breached too: %s.", breach)
        raise errors[0]
    if done.breaches:
        takeover = " Tonight's update has replaced the model." if done.has_taken_over else ""
        raise GateError(f"The job's outputs are written, but {', and '.join(done.breaches)}.{takeover}")


def _ingest(job: Job, step: Ingest, cluster: ClusterOptions, overwrite: bool) -> None:
    """Copy one table into a zarr dataset, unless it is gone and that dataset is the source of a finished run."""
    is_source = job.select and step.out in as_names(job.select.source) and _finished_result(job.select)
    if is_source and not input_has_arrived(step.input):
        return
    arrays = {name: open_table(path, name) for name, path in step.embeddings.items()}
    table = open_table(step.input, "input", parse_csv_options(job.csv.model_dump()), step.label)
    with advice.in_section("ingest", Ingest.model_fields):
        ingest(table, Location.of(step.out), step.label, arrays, overwrite, cluster)


def _select(job: Job, step: Select, cluster: ClusterOptions, overwrite: bool) -> dict[str, Any]:
    """Select a model, unless its run is finished already, and return the run's result."""
    csv = job.csv.model_dump()
    run = RunFolder(Location.of(step.out))
    try:
        request = open_request(step.source, step.label, step.target, step.target_labeled, csv, **step.search_options())
        for table in request.tables.values():
            survey.refuse_empty(table)
    except InputError as error:
        result = _finished_result(step)
        if result is None:
            raise
        log.warning("%s The job goes on with the model that %s has.", error, run.location)
        return result
    request = replace(request, keeps_source=True, is_scheduled=True)
    return select_pipeline.select(request, run, cluster, overwrite, render_report)


def _finished_result(step: Select) -> dict[str, Any] | None:
    """Return the result of the step's run, if that was selected with these very settings."""
    run = RunFolder(Location.of(step.out))
    result = run.intact_result() if run.location.is_folder() else None
    if result is None or result["kind"] != "select":
        return None
    settings = Settings(step.label, **step.search_options())
    return result if settings.fingerprint_fields() == Settings(**result["settings"]).fingerprint_fields() else None


@advice.in_section("predict", Predict.model_fields)
def _open_batch(job: Job, step: Predict, settings: dict[str, Any]) -> Table:
    """Open tonight's batch, as the run's settings say."""
    table = open_table(step.input, "input", parse_csv_options(job.csv.model_dump()), layer=settings.get("layer"))
    return table.with_label_unhashed(settings.get("label"))


@advice.in_section("predict", Predict.model_fields)
def _predict(
    job: Job,
    step: Predict,
    table: Table,
    result: dict[str, Any],
    history: History | None,
    cluster: ClusterOptions,
    overwrite: bool,
) -> dict[str, Any]:
    """Label and check the batch with the model whose result this is, and return the receipt."""
    cache = step.cache
    if not cache and job.select:
        cache = job.select.search_options()["cache"]
    has_gauges = bool(step.metrics or (job.score and job.score.metrics))
    is_monitored = has_gauges or job.gates.status is not None
    order = PredictRequest(
        run=RunFolder(Location.of(job.run)),
        run_result=result,
        table=table,
        destination=open_destination(step.out, Location.of(job.run), table, job.date),
        output_options=step.output_options(),
        realign=step.realign,
        history=history,
        cache=Location.of(cache) if cache else None,
        exempt=step.exempt,
        is_monitored=is_monitored,
    )
    receipt = predict_pipeline.predict(order, cluster, overwrite)
    if "check" not in receipt and (step.history or is_monitored):  # release 0.1 finished this job
        receipt["check"] = Model(job.run).check(table, history=step.history, date=job.date if history else None)
    return receipt


def _open_history(job: Job, defer_report: Callable[[], None]) -> History | None:
    """Return the history as this job sees it, if it keeps one."""
    history = (
        open_history(job.predict.history, job.date, Location.of(job.run))
        if job.predict and job.predict.history
        else None
    )
    if history is None:
        return None
    addresses_on = cache(partial(_addresses_on, job, history.location))
    return replace(history, addresses_on=addresses_on, defer_report=defer_report)


def _events(history: History) -> NightEvents:
    """Return the record of tonight's events of the job whose history this is."""
    assert history.addresses_on
    job = history.addresses_on(REFERENCE_DATE).fingerprint()
    return NightEvents(history.location, str(history.date), job, history.addresses_on(history.date).input or "")


def _addresses_on(job: Job, history: Location, date: datetime.date) -> Addresses:
    """Return where a job reads and writes on a date. Many jobs share a Delta table, so that output tells none apart."""
    dated = job.on(date)
    assert dated.predict
    output = None if is_delta(dated.predict.out) else str(Location.of(dated.predict.out))
    batch = dated.predict.input.removeprefix(DELTA_PREFIX)
    is_path = not (DATABASE_URL.match(batch) or batch.startswith(ICEBERG_PREFIX))
    batch = str(Location.of(batch)) if is_path else redact_address(batch)
    return Addresses(str(history), str(Location.of(dated.run)), batch, output, is_scheduled=True)
