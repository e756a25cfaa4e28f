"""`Model`: a fitted model with its result, for use from Python."""

# `@public` adds the shared parameters to each docstring, which ruff cannot see.
# ruff: noqa: D417

import contextlib
import datetime
import html
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from os import PathLike
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import numpy as np
import pyarrow as pa

from dshift import advice, registry
from dshift.arrays import Array
from dshift.batch_checks import BatchChecker
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.store import legacy, models
from dshift.data.store.runs import RunFolder
from dshift.data.tables.csv_options import parse_csv_options
from dshift.data.tables.frames import class_has, is_text_column, texts_to_frame
from dshift.data.tables.inputs import open_table
from dshift.data.tables.table import Table
from dshift.decisions.review_queue import build_review_queue
from dshift.decisions.rules import Decision
from dshift.errors import DamagedError, GateError, InputError
from dshift.in_process import IN_PROCESS, draw_sample, map_pieces
from dshift.options import OutputOptions
from dshift.pipeline import ask as ask_pipeline
from dshift.pipeline import predict as predict_pipeline
from dshift.pipeline import realign as realign_pipeline
from dshift.pipeline.check import BatchCheck
from dshift.pipeline.prediction.columns import (
    OutputColumns,
    accepted_count,
    read_review_priorities,
    with_acceptance,
    with_review_queue,
)
from dshift.pipeline.prediction.destinations import is_delta, open_destination
from dshift.pipeline.prediction.missing_values import pad_missing_columns, refuse_missing_columns
from dshift.pipeline.prediction.predictor import Predictor, RowChunk
from dshift.pipeline.prediction.request import PredictRequest
from dshift.pipeline.scan import survey
from dshift.public import entry_point, public
from dshift.recording import Path, batch_date, open_history, writing_gauges
from dshift.results.batches import CheckResult, PredictResult
from dshift.results.diagnosis import DiagnoseResult
from dshift.results.selection import SelectResult
from dshift.runtime.executor import open_executor
from dshift.runtime.workers import ClusterOptions
from dshift.saving import ModelSnapshot, content_fingerprint, write_model
from dshift.settings import check_count

if TYPE_CHECKING:
    import pandas as pd

T = TypeVar("T")
Csv = Mapping[str, Any] | None


def run_folder_at(path: Path | Location) -> RunFolder:
    """Return the run at a path that the user gave, or explain what may stand for a run."""
    if not isinstance(path, str | PathLike | Location):
        fix = "Save the estimator, and pass what `save` returns." if class_has(path, "save") else "Pass one of those."
        raise InputError(f"A run is a folder or a `Model`, and not a {type(path).__name__}. {fix}")
    return RunFolder(Location.of(path))


class Model:
    """A fitted model, as `select` and `load` return it.

    Its methods take a path, a URL, a frame, an array or an AnnData of target rows. It stays the model that it was when
    it was opened, even if its run is updated later.

    Attributes:
        result: The content of the run's `result.json`.
        classes: The label values, in the order of `predict_proba`'s columns.

    Args:
        run: The folder that `select` wrote, or a `Model` to copy.
        cache: A folder in which its encoders, if it has any, keep their output.
    """

    result: SelectResult
    classes: Array
    _run: RunFolder
    _folder: Location  # of this model's files in the run
    _saved: models.FittedModel
    _cache: Location | None
    _files: dict[str, Any] | None  # their content by name, once the model is detached from its folder
    _realigned: bool
    _predictor: Predictor | None  # built on first use

    @entry_point()
    def __init__(self, run: "Path | Location | Model", cache: Path | None = None) -> None:
        if isinstance(run, Model):
            self._assign(run._run, run.result, run._saved, cache or run._cache)
            self._files = run._files
            self._realigned = run._realigned
        else:
            folder = run_folder_at(run)
            result = folder.select_result()
            self._assign(folder, result, models.load_model(folder.model_folder(result["fingerprint"])), cache)

    def _assign(
        self, run: RunFolder, result: Mapping[str, Any], fitted: models.FittedModel, cache: Path | Location | None
    ) -> None:
        """Set every attribute, for a model that is as its run has it."""
        self.result = SelectResult.from_dict(result)
        self.classes = pa.array(fitted.classes.values).to_numpy(zero_copy_only=False)
        self._run = run
        self._folder = run.model_folder(result["fingerprint"])
        self._saved = fitted
        self._cache = None if cache is None else Location.of(cache)
        self._files = None
        self._realigned = False
        self._predictor = None

    def __repr__(self) -> str:
        """Return the selected map, the verdict and the estimated error on one line."""
        error = self.result["target_error"]["estimate"]
        state = f"{'realigned, ' if self._realigned else ''}target error {error:.1%}"
        return f"<dshift model: {self.result['selected']['name']}, {self.result['verdict']}, {state}>"

    def _repr_html_(self) -> str:
        """Return the result's view, for a notebook."""
        return f"<div><code>{html.escape(repr(self))}</code>{self.result._repr_html_()}</div>"

    def __getstate__(self) -> dict[str, Any]:
        """Return plain values, and the model in its own versioned format, so that a pickle names no other class.

        The credentials of its run and its cache are left out.
        """
        stored = {"format": models.FORMAT, "model": self._saved.with_cache(None), "files": self._files}
        return {
            "run": self._run.location.url,
            "cache": self._cache and self._cache.url,
            "result": self.result.to_dict(),
            "realigned": self._realigned,
            "stored": records.to_bytes(stored),
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Restore a pickle of this release or of any earlier one."""
        state = legacy.model_state(state)
        stored = records.from_bytes(state["stored"], "This pickle")
        self._assign(RunFolder(Location.of(state["run"])), state["result"], stored["model"], state["cache"])
        self._files = stored["files"]
        self._realigned = state["realigned"]

    @public()
    def predict(self, data: Any, *, csv: Csv = None) -> Array:
        """Return each row's label, by the run's own `decide`."""
        return self.classes[self._decide(self.predict_proba(data, csv=csv))]

    @public()
    def predict_proba(self, data: Any, *, csv: Csv = None) -> Array:
        """Return each row's probability of each class, in the order of `classes`."""
        return np.vstack(
            self._map_pieces(self._open_rows_to_label(data, csv), lambda _, piece: piece.predict(Decision()).proba)
        )

    @public(OutputOptions)
    def predict_frame(self, data: Any, *, csv: Csv = None, **options: Any) -> "pd.DataFrame":
        """Return a pandas frame of `prediction`, `confidence` and `supported`, and whatever the options add."""
        table = self._open_rows_to_label(data, csv)
        columns = OutputColumns.of(OutputOptions(**options), self._saved, table).with_thresholds(self._saved)
        for notice in columns.decision.notices:
            advice.warn(notice)
        predictions = pa.concat_tables(self._map_pieces(table, columns.predict_rows, columns.input_columns(table)))

        promise = self._checker().acceptance(table, columns)
        if promise and promise != columns.acceptance:
            predictions = with_acceptance(predictions, self._saved.classes, promise)
        if promise:
            promise = replace(promise, share=accepted_count(predictions) / len(predictions))
        if columns.options.review:
            predictions = with_review_queue(
                predictions, 0, build_review_queue([read_review_priorities(predictions)], columns.options.review)
            )

        frame = predictions.to_pandas(integer_object_nulls=True)
        indexed = data.obs if class_has(data, "obsm") else data
        if class_has(indexed, "set_axis"):
            frame = frame.set_axis(indexed.index)
        frame.attrs = {"promise": asdict(promise)} if promise else {}
        return frame

    @public()
    def transform(self, data: Any, *, side: Literal["source", "target"] = "target", csv: Csv = None) -> Array:
        """Return the rows' coordinates in the space that the source and the target share.

        Args:
            side: "source" for rows of the source, which are never adapted.
        """
        if side not in ("source", "target"):
            raise InputError(f"`side` must be 'source' or 'target', not {side!r}.")
        return np.vstack(
            self._map_pieces(self._open_rows_to_label(data, csv), lambda _, piece: piece.coordinates(side))
        )

    @public()
    def neighbors(self, data: Any, k: int = 5, *, csv: Csv = None) -> Array:
        """Return the positions in the source, from zero, of each row's nearest rows, nearest first.

        Nearness is by the row's text or picture if the model reads one, and otherwise in the selected map's embedding.
        Of a large source, only the rows that the budget indexed can be found.

        Args:
            k: How many to find for each row.
        """
        check_count("k", k)
        encoder_index = self._saved.neighbors
        if encoder_index is not None:
            values = self._map_pieces(
                self._open_rows_to_label(data, csv), lambda _, piece: piece.rows_for([encoder_index.feature])
            )
            return registry.neighbors.nearest_source_rows(
                np.vstack(values), map(self._read_file, encoder_index.files), k
            )
        map_index = self._saved.classifier.index
        if not map_index or map_index.positions is None:
            raise InputError("This model is from a release that kept no index of its source's rows. Select again.")
        return np.vstack(self._map_pieces(self._open_rows_to_label(data, csv), lambda _, piece: piece.neighbors(k)))

    @public(OutputOptions)
    def write_predictions(
        self,
        data: Any,
        out: Path,
        *,
        realign: bool = False,
        history: Path | None = None,
        date: datetime.date | str | None = None,
        exempt: Sequence[str] = (),
        metrics: Path | None = None,
        cache: Path | None = None,
        csv: Csv = None,
        workers: int | None = None,
        memory_limit: str | int | None = None,
        scheduler: str | None = None,
        **options: Any,
    ) -> PredictResult:
        """Label any number of rows into a file, as `dshift predict` does, and return the batch's status and check.

        Args:
            out: A .parquet, .csv or .zarr; a folder, ending in /, for Parquet parts; delta:PATH; or for AnnData, a
                copy as .h5ad.
            realign: Adapt the model to this batch first. The run is not changed.
            cache: A folder in which encoders keep their output.
        """
        day = batch_date(date)
        is_date_for_delta_alone = is_delta(out) and history is None
        with writing_gauges("predict", metrics, day) as gauges:
            if gauges:
                gauges.record_model(self.result)
            table = self._open_table(data, "input", csv)
            order = PredictRequest(
                run=self._run,
                run_result=self.result,
                table=table,
                destination=open_destination(out, self._run.location, table, day),
                output_options=OutputOptions(**options),
                realign=realign,
                history=open_history(history, None if is_date_for_delta_alone else date, self._run.location),
                exempt=exempt,
                realigned_model=self._saved if self._realigned else None,
                cache=Location.of(cache) if cache else self._cache,
                is_monitored=metrics is not None,
            )
            receipt = predict_pipeline.predict(order, ClusterOptions(workers, memory_limit, scheduler))
            if gauges:
                gauges.record_batch(receipt["check"], receipt["unsupported_share"])
                gauges.exit_status = _exit_status(receipt["status"])
        return PredictResult.from_dict(receipt)

    @public()
    def check(
        self,
        data: Any,
        *,
        history: Path | None = None,
        date: datetime.date | str | None = None,
        exempt: Sequence[str] = (),
        metrics: Path | None = None,
        csv: Csv = None,
        workers: int | None = None,
        memory_limit: str | int | None = None,
        scheduler: str | None = None,
    ) -> CheckResult:
        """Return the batch's `status`, its estimated `target_error`, and the `columns` that moved, worst first."""
        with writing_gauges("check", metrics, batch_date(date)) as gauges:
            if gauges:
                gauges.record_model(self.result)
            cluster = ClusterOptions(workers, memory_limit, scheduler)
            checked = self._checker().check(
                self._open_table(data, "batch", csv), open_history(history, date, self._run.location), exempt, cluster
            )
            if gauges:
                gauges.record_batch(checked)
                gauges.exit_status = _exit_status(checked["status"])
        return checked

    @public()
    def realign(self, data: Any, *, csv: Csv = None) -> "Model":
        """Return a copy that repairs this batch's bad columns, and adapts to it where the evidence allows.

        The copy's result has its `repairs`, its `avoided_columns`, and its `target_error` on this batch. The run is not
        changed.
        """
        realign_pipeline.refuse_to_realign(self._saved)
        table = self._open_table(data, "input", csv)
        survey.refuse_empty(table)
        table, sample = draw_sample(self._saved.with_cache(self._cache), table)
        check = BatchCheck(self._loaded_predictor(), self.result, table, sample)
        realigned = Model(self)
        realigned._saved = realign_pipeline.realign(check)
        realigned._realigned = True
        figures = realign_pipeline.realigned_figures(check, realigned._saved, self.result)
        realigned.result = SelectResult.from_dict(self.result | figures)
        return realigned

    @public()
    def diagnose(
        self,
        labelled: Any,
        out: Path | None = None,
        *,
        csv: Csv = None,
        workers: int | None = None,
        memory_limit: str | int | None = None,
        scheduler: str | None = None,
    ) -> DiagnoseResult:
        """Split the change in error on some labelled rows into covariate shift, concept drift and unsupported rows.

        The result also has the most harmful `columns`, the `segments` that got worse, and whether `retraining` helps.

        Args:
            labelled: A random sample of later rows, or a review queue: a table with the label's column, or a pair of
                rows and labels.
            out: An .html file for a page of the result.
        """
        layer = self.result["settings"].get("layer")
        table = open_table(labelled, "labelled table", parse_csv_options(csv), self._saved.label, layer)
        cluster = ClusterOptions(workers, memory_limit, scheduler) if self._is_in_its_run() else IN_PROCESS
        with self._on_storage() as folder:
            request = registry.diagnosis.DiagnoseRequest(self._run, self.result, folder, table, self._cache)
            return registry.diagnosis.diagnose(request, cluster, None if out is None else Location.of(out))

    @public()
    def ask(
        self,
        rows: int,
        out: Path | None = None,
        *,
        overwrite: bool = False,
        workers: int | None = None,
        memory_limit: str | int | None = None,
        scheduler: str | None = None,
    ) -> Array:
        """Return the positions, from zero, of the target's rows that are most worth labelling (active learning).

        Args:
            rows: How many you can label.
            out: A CSV file to copy them to, with an empty column for the labels.
            overwrite: Replace an earlier such file.
        """
        had_target = "target" in self.result["inputs"] and "update" not in self.result
        if had_target and not (self._folder / models.QUERY_POOL_FILE).exists():
            raise DamagedError(
                f"{self._folder / models.QUERY_POOL_FILE}, which ranks the target's rows, is missing. If the run has "
                "moved, load it from where it is now. Otherwise fit or select again."
            )
        positions = ask_pipeline.rows_to_ask(self.result, self._folder, rows)
        if out is None:  # a file has a column by which `select` knows such rows, and positions have none
            advice.warn(ask_pipeline.SELECTION_BIAS_WARNING)
            return positions
        file = Location.of(out)
        ask_pipeline.refuse_output(file, self.result, overwrite)
        task = partial(
            ask_pipeline.write_labelling_sheet, self.result["inputs"]["target"], self._saved.label, positions, file
        )
        with open_executor(ClusterOptions(workers, memory_limit, scheduler), 0) as executor:
            executor.run_one("Copying rows", task)
        return positions

    # Reading and checking rows.

    def _open_table(self, data: Any, role: str, csv: Csv) -> Table:
        """Open the user's rows as they are. `role` names a table that is in memory in messages."""
        columns = self._saved.schema.columns
        if is_text_column(data) and len(columns) == 1:
            data = texts_to_frame(data, columns[0])
        table = open_table(data, role, parse_csv_options(csv), layer=self.result["settings"].get("layer"))
        return table.with_label_unhashed(self._saved.label)

    def _open_rows_to_label(self, data: Any, csv: Csv) -> Table:
        """Open rows to label, with any unimportant missing column padded. Refuse rows that cannot be labelled."""
        table = self._open_table(data, "input", csv)
        survey.refuse_empty(table)
        padded_table = pad_missing_columns(self._saved, table)
        refuse_missing_columns(self._saved, table, padded_table.absent_columns)
        return padded_table

    def _loaded_predictor(self) -> Predictor:
        """Return the predictor, which is built on first use."""
        if self._predictor is None:
            fitted = self._saved.with_cache(self._cache)
            self._predictor = Predictor(fitted, self._read_file, ClusterOptions(workers=1).worker_memory)
        return self._predictor

    def _map_pieces(
        self, table: Table, function: Callable[[Table, RowChunk], T], others: Sequence[str] = ()
    ) -> list[T]:
        """Return the function's answer for each piece of the table. `others` are columns to read beside features."""
        return map_pieces(self._loaded_predictor(), table, function, others)

    def _decide(self, proba: Array) -> Array:
        """Return the index of the class that the run's own rule gives each row of probabilities."""
        return self._saved.decision()(proba)

    def _checker(self) -> BatchChecker:
        """Return what checks batches against this model."""
        return BatchChecker(self._saved, self.result, self._cache, self._loaded_predictor)

    # The model's files, and its place in its run.

    def _read_file(self, name: str) -> Any:
        """Return the content of one of the files that lie beside the model."""
        return records.load(self._folder / name) if self._files is None else self._files[name]

    def _all_files(self) -> dict[str, Any]:
        """Return the content of each file that lies beside the model, by name."""
        if self._files is not None:
            return self._files
        names = [*self._saved.files, *(name for name in models.OPTIONAL_FILES if (self._folder / name).exists())]
        return {name: self._read_file(name) for name in names}

    def _detach(self) -> None:
        """Read every file into memory, so that the run's folder is needed no more."""
        self._files = self._all_files()

    def _snapshot(self) -> ModelSnapshot:
        """Return all that it takes to write this very model elsewhere."""
        return ModelSnapshot(self._saved, self._all_files(), self.result.to_dict(), self._realigned)

    def _write_model(self, folder: Location) -> None:
        """Write this very model into a folder, with just the files that it predicts with."""
        files = {name: self._read_file(name) for name in self._saved.files}
        write_model(folder, self._saved, files)

    def _is_described_by(self, result: Mapping[str, Any] | None) -> bool:
        """Tell whether a stored result is this model's. A later `select` of the same inputs shares its fingerprint."""
        return result is not None and all(result[key] == self.result[key] for key in ("fingerprint", "started"))

    def _is_in_its_run(self) -> bool:
        """Tell whether the run still holds this very model, in force or as an earlier one."""
        if self._realigned:
            return False
        if self._is_described_by(self._run.intact_result()):
            return True
        kept_result = self._folder / "result.json"
        return kept_result.exists() and self._is_described_by(kept_result.read_json())

    def _run_to_change(self) -> RunFolder:
        """Return the model's run for `update` or `rollback`, which act on the model in force. This must be that one."""
        location = self._run.location
        if self._realigned:
            raise InputError(f"A realigned copy is in no run. Pass the model that it was made from, or {location}.")
        in_force = self._run.result()
        if in_force is None:
            raise InputError(f"This model's run is no longer in {location}. Pass the folder where it is now.")
        if not self._is_described_by(in_force):
            raise InputError(
                f"This model is no longer in force in {location}, which has been updated, rolled back or replaced "
                "since. To act on the model that is in force now, pass that folder."
            )
        return self._run

    @contextlib.contextmanager
    def _on_storage(self) -> Iterator[Location]:
        """Give a folder that holds this very model: its own, or a temporary one if its run does not have it."""
        if self._is_in_its_run():
            yield self._folder
            return
        name = content_fingerprint(self._saved, self.result)  # `reweight` makes its own fingerprint of this
        with tempfile.TemporaryDirectory() as scratch:
            folder = Location.of(scratch) / name
            write_model(folder, self._saved, self._all_files())
            yield folder


def _exit_status(batch_status: str) -> int:
    """Return the status with which the command would exit on a batch of this status."""
    return GateError.exit_status if batch_status == "broken" else 0
