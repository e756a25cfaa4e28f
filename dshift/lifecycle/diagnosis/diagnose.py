"""`diagnose` from end to end: choose the model, sample the labelled rows, analyse them, and write any page."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from dshift.data.files import overwriting, records
from dshift.data.files.location import Location
from dshift.data.store.held_out import FORMAT, HELD_OUT_FILE, HeldOutSample
from dshift.data.store.models import load_model
from dshift.data.store.runs import RunFolder, base_fingerprint, run_group_column
from dshift.data.tables.table import Table
from dshift.errors import InputError, quoted_list
from dshift.lifecycle.compare import MAX_LEARNED_SHARE
from dshift.lifecycle.diagnosis.analysis import MIN_ROWS, Analysis
from dshift.lifecycle.diagnosis.sampling import SamplingTasks
from dshift.lifecycle.updates.learned_rows import find_learned_rows
from dshift.options import REVIEW_WEIGHT
from dshift.pipeline.check import BatchCheck
from dshift.pipeline.predict import prediction_workload
from dshift.pipeline.prediction.batch import BatchSample, sample_batch
from dshift.pipeline.prediction.missing_values import pad_missing_columns
from dshift.pipeline.prediction.predictor import ModelOnStorage
from dshift.pipeline.scan import survey
from dshift.pipeline.scan.staging import stage_table
from dshift.report.page import render_diagnosis
from dshift.results.diagnosis import DiagnoseResult
from dshift.runtime.executor import Executor, open_executor
from dshift.runtime.workers import ClusterOptions

MAX_LISTED_FAULTS = 3
LEARNED_WARNING = (
    "The model in force has learned from {:,} of these rows, so this is a diagnosis of the model as it was selected."
)
UPDATED_WARNING = (
    "The model has been updated since its baseline was measured, so what the updates have gained is taken off the "
    "concept drift."
)
FAULT_WARNING = (
    "The feed may be at fault: {}. If it is, mend that first, and do not learn from these rows. The figures here take "
    "them as they came."
)
UNWEIGHTED_WARNING = (
    "The baseline is weighted by {!r}, which these rows lack. Unless they are a plain sample of what those weights "
    "stand for, add that column."
)
IN_SAMPLE_WARNING = "The monitored model has no baseline to be diagnosed against: its source scores are in-sample."
FEW_ANSWERS_WARNING = "The monitored model has too few answers among these rows to be diagnosed."


@dataclass(frozen=True)
class DiagnoseRequest:
    """A model, and the labelled rows to diagnose it on.

    Attributes:
        run: The model's run.
        result: The model's result.
        folder: The folder of its files, among which is its held-out sample unless it has been updated.
        table: The labelled rows.
        cache: A folder in which its encoders keep their output.
        is_checked: Whether a job has checked those rows already, with its history.
    """

    run: RunFolder
    result: Mapping[str, Any]
    folder: Location
    table: Table
    cache: Location | None = None
    is_checked: bool = False

    @property
    def selected_folder(self) -> Location:
        """The folder of the model as it was selected, from which every change is measured."""
        return self.run.model_folder(base_fingerprint(self.result)) if "update" in self.result else self.folder

    def held_out(self) -> HeldOutSample:
        """Read that model's held-out source rows, or raise an InputError if it has none."""
        file = self.selected_folder / HELD_OUT_FILE
        if not file.exists():
            raise InputError(
                "This model keeps no held-out source rows to measure a change from: it is from an earlier release, or "
                "its run has moved. Select again, or load it from where its run is now."
            )
        held_out = records.load(file)
        if held_out.format > FORMAT:
            raise InputError(f"{file} has format {held_out.format}; this dshift reads {FORMAT}. Upgrade dshift.")
        return held_out


def diagnose(request: DiagnoseRequest, options: ClusterOptions, page: Location | None = None) -> DiagnoseResult:
    """Split a model's change in error into its causes, columns and segments, and write the page if one is named."""
    table = request.table
    if page:
        if not page.name.lower().endswith((".html", ".htm")):
            raise InputError(f"--out {page} is to be a page. Give it a name that ends in .html.")
        overwriting.refuse_to_overwrite_inputs(page, table.locations)
        overwriting.refuse_to_replace_page(page, "diagnosis", "--out")
    held_out = request.held_out()
    model = load_model(request.folder)
    survey.refuse_empty(table)
    table.require(model.label, "the label")
    model.schema.match_columns(pad_missing_columns(model, table))
    if not (table.location and table.seekable):  # no folder is shared in which workers could find a copy
        options = ClusterOptions(in_process=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        open_executor(options, prediction_workload(model, table)) as executor,
    ):
        executor.backend.require_visible([request.folder, *table.locations])
        result = _diagnose(request, held_out, stage_table(executor, table, Location.of(scratch)), executor)
    if page:
        overwriting.write_sealed_page(page, render_diagnosis(result, table.name))
    return result


def _diagnose(request: DiagnoseRequest, held_out: HeldOutSample, table: Table, executor: Executor) -> DiagnoseResult:
    """Run the tasks on a seekable table."""
    folders = list(dict.fromkeys([request.selected_folder, request.folder]))
    fingerprint = request.result["fingerprint"]
    warnings = list(table.notices)
    if len(folders) > 1:
        learned = find_learned_rows(request.run, dict(request.result), None, executor, table)
        if len(learned) > MAX_LEARNED_SHARE * table.rows:
            folders = folders[:1]
            fingerprint = base_fingerprint(request.result)
            warnings.append(LEARNED_WARNING.format(len(learned)))
        else:
            warnings.append(UPDATED_WARNING)
    models = [load_model(folder) for folder in folders]
    selected = models[0]
    classes = models[-1].classes
    for model in models:
        table = pad_missing_columns(model, table)

    group = run_group_column(request.result)
    weight = request.result["settings"].get("weight")
    tasks = SamplingTasks(
        models=tuple(ModelOnStorage(folder, executor.backend.memory // 2, request.cache) for folder in folders),
        table=table,
        names=held_out.names,
        label=table.require(selected.label, "the label"),
        group=group and table.find(group),
        queue_weight=None if REVIEW_WEIGHT in selected.schema.columns else table.find(REVIEW_WEIGHT),
        weight=weight and table.find(weight),
    )
    if weight and not tasks.weight:
        warnings.append(UNWEIGHTED_WARNING.format(weight))
    if not request.is_checked:
        batch = sample_batch(executor, models[-1], table)
        warnings[:0] = executor.run_one("Checking", partial(_faults, tasks.models[-1], request.result, table, batch))
    sample, rows = tasks.run(executor, selected.schema.batch_width, len(classes))
    if sample is None or len(sample.labels) < MIN_ROWS:
        raise InputError(f"{table.name} has {rows} labelled rows, and a diagnosis needs {MIN_ROWS}. Label more.")
    unknown_share = float((sample.labels == len(classes)).mean())
    if unknown_share == 1:
        raise InputError(
            f"No label of {table.name} is among the classes {quoted_list(classes.values)}. Spell them alike."
        )
    if unknown_share:
        warnings.append(f"{unknown_share:.1%} of the labels are none of the model's classes, and count as mistakes.")

    analysis = Analysis.of(selected, held_out, classes, sample, rows)
    calls: dict[str, Any] = {"own": analysis.of_dshift, "monitored": analysis.of_monitored}
    own, monitored = executor.map("Diagnosing", calls)
    if selected.monitored and not monitored:
        warnings.append(IN_SAMPLE_WARNING if selected.monitored.is_in_sample else FEW_ANSWERS_WARNING)
    result = DiagnoseResult.from_dict(
        {**own, "model": fingerprint, "warnings": warnings + selected.schema.notices(table)}
    )
    return result.updated(monitored=monitored) if monitored else result


def _faults(stored: ModelOnStorage, result: Mapping[str, Any], table: Table, sample: BatchSample) -> list[str]:
    """Return a warning if `check` would call the rows broken, or would miss some of the monitored model's answers."""
    predictor = stored.predictor()
    model = predictor.model
    answers = model.monitored.columns if model.monitored else []
    faults: dict[str, str] = {}
    for finding in BatchCheck(predictor, result, table, sample).findings(model):
        if finding.status == "broken" or (finding.name in answers and finding.fault in ("blank", "invalid")):
            faults.setdefault(finding.name, finding.what)
    return [FAULT_WARNING.format("; ".join(list(faults.values())[:MAX_LISTED_FAULTS]))] if faults else []
