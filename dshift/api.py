"""The public functions, which are also what the commands call.

Each opens the user's tables, validates the options, and hands them to its pipeline. An optional feature is imported
inside the function that needs it, so that a plain `select` loads none.
"""

# `@public` adds the shared parameters to each docstring, which ruff cannot see.
# ruff: noqa: D417

import contextlib
import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dshift import advice
from dshift.data.files.location import Location
from dshift.data.store.runs import RunFolder, run_group_column
from dshift.data.tables.csv_options import parse_csv_options
from dshift.data.tables.inputs import is_list_of_tables, open_table
from dshift.errors import as_names
from dshift.in_process import IN_PROCESS
from dshift.model import Csv, Model, run_folder_at
from dshift.opening import attach_labels, open_request
from dshift.options import Options
from dshift.pipeline import reweight as reweight_pipeline
from dshift.pipeline import select as select_pipeline
from dshift.public import public
from dshift.recording import Path, open_history, writing_gauges
from dshift.report.page import render_report
from dshift.results.backtests import BacktestResult
from dshift.results.labels import CompareResult, ScoreResult
from dshift.results.weighting import ReweightResult
from dshift.runtime.workers import ClusterOptions
from dshift.settings import Settings

log = logging.getLogger("dshift")


@public(Options)
def select(
    source: Any,
    label: Any = None,
    *,
    out: Path,
    target: Any = None,
    target_labeled: Any = None,
    overwrite: bool = False,
    csv: Csv = None,
    workers: int | None = None,
    memory_limit: str | int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> Model:
    """Learn to classify the target from the source, save the model in a folder, and return it.

    Each table is a path, a URL, a frame, an array or an AnnData; or a list of those, each of which is one domain.

    Args:
        source: The labelled rows.
        label: The name of their label's column, or the labels themselves.
        out: The folder for the model, its result and its report.
        target: Unlabelled rows of the population that is to be classified.
        target_labeled: Labelled ones: a table with the label's column, or a pair of rows and labels.
    """
    request = replace(open_request(source, label, target, target_labeled, csv, **options), keeps_source=True)
    cluster = ClusterOptions(workers, memory_limit, scheduler)
    select_pipeline.select(request, RunFolder(Location.of(out)), cluster, overwrite, render_report)
    return Model(out, request.settings.cache)


@public()
def load(run: Path | Model, *, cache: Path | None = None) -> Model:
    """Open the model that `select` saved. Nothing is unpickled; a `python:` map is imported when it is first used.

    Args:
        run: The folder that `select` wrote. A `Model` gives a copy of that very model, whatever its run now holds.
        cache: A folder in which its encoders, if it has any, keep their output.
    """
    return Model(run, cache)


@public()
def ingest(
    data: Any,
    out: Path,
    *,
    label: str | None = None,
    embeddings: Mapping[str, Any] | None = None,
    overwrite: bool = False,
    csv: Csv = None,
    workers: int | None = None,
    memory_limit: str | int | None = None,
    scheduler: str | None = None,
) -> None:
    """Copy a table into a checksummed zarr dataset, chunked by column.

    Args:
        out: The dataset's folder, which ends in .zarr.
        label: A column whose values are to be kept as they are typed.
        embeddings: Arrays to store beside the rows, by name. Each has a row for each of the table's.
    """
    from dshift.pipeline.scan import ingest as ingest_pipeline  # zarr is slow to import

    arrays = {name: open_table(array, f"embedding {name!r}") for name, array in (embeddings or {}).items()}
    table = open_table(data, "input", parse_csv_options(csv), label)
    cluster = ClusterOptions(workers, memory_limit, scheduler)
    ingest_pipeline.ingest(table, Location.of(out), label, arrays, overwrite, cluster)


@public(Options)
def reweight(
    source: Any,
    target: Any,
    label: Any = None,
    *,
    out: Path,
    discrete: Sequence[str] = (),
    run: Path | Model | None = None,
    ignore: Sequence[str] = (),
    categorical: Sequence[str] = (),
    seed: int = 0,
    overwrite: bool = False,
    csv: Csv = None,
    workers: int | None = None,
    memory_limit: str | int | None = None,
    scheduler: str | None = None,
) -> ReweightResult:
    """Weight and sample the source so that it looks like the target, and return the content of `out/result.json`.

    This corrects covariate shift by importance weighting and rejection sampling.

    Args:
        source: The labelled rows.
        target: Unlabelled rows of the population to match.
        label: The name of the source's label column, or the labels themselves.
        out: The folder for `weights.parquet`, which has each source row's weight and accept flag.
        discrete: Columns in whose cells the ratio p_target / p_source is counted. By default a classifier estimates it.
        run: A run or `Model` under whose selected map the ratio is estimated. By default it is in every column.
    """
    source, label = attach_labels(source, label)
    settings = Settings(label, ignore=as_names(ignore), categorical=as_names(categorical), seed=seed)
    reading = parse_csv_options(csv)
    with contextlib.ExitStack() as stack:
        model_folder = None
        layer = None
        if run is not None:
            model_folder, model_result = stack.enter_context(_stored_model(run))
            layer = model_result["settings"].get("layer")
        source_table = open_table(source, "source", reading, label, layer)
        target_table = open_table(target, "target", reading, layer=layer)
        cluster = _cluster_that_can_read([run], ClusterOptions(workers, memory_limit, scheduler))
        folder = RunFolder(Location.of(out))
        result = reweight_pipeline.reweight(
            source_table, target_table, settings, as_names(discrete), model_folder, folder, cluster, overwrite
        )
    return ReweightResult.from_dict(result)


@public()
def score(
    predictions: Any,
    labels: Any,
    *,
    key: str,
    label: str | None = None,
    history: Path | None = None,
    out: Path | None = None,
    by: str | Sequence[str] = (),
    metrics: Path | None = None,
    csv: Csv = None,
) -> ScoreResult:
    """Join late labels to earlier predictions, and return metrics of how good those were.

    Args:
        predictions: What `predict` wrote, with the key kept.
        labels: A table with the key and the true label of some of those rows.
        key: The column that both tables have.
        label: The labels' column. Default: the model's label.
        history: A history to add the labels to. The metrics then cover all that the batch has had.
        out: A file for the labelled rows, ready for `update`.
        by: Columns of the predictions, the labels or the batch, for each of whose values the metrics are given too.
    """
    from dshift.lifecycle.scoring import score as score_pipeline

    with writing_gauges("score", metrics) as gauges:
        predictions_table = open_table(predictions, "predictions")
        labels_table = open_table(labels, "labels", parse_csv_options(csv))
        file = None if out is None else Location.of(out)
        result = score_pipeline.score(
            predictions_table, labels_table, key, label, open_history(history), file, as_names(by)
        )
        if gauges:
            gauges.record_score(result)
    return ScoreResult.from_dict(result)


@public()
def update(
    run: Path | Model,
    labelled: Any,
    *,
    source: Any = None,
    dry_run: bool = False,
    csv: Csv = None,
    workers: int | None = None,
    memory_limit: str | int | None = None,
    scheduler: str | None = None,
) -> Model:
    """Refit and pool the run's maps by their risk on its newest labels, and return the model that is then in force.

    Args:
        run: The folder that `select` wrote, or the `Model` that is in force there.
        labelled: A table of rows with their late labels; or a list of tables, oldest first.
        source: The source to learn from, in place of the one that the run was selected on or its copy of that.
        dry_run: Log what would change, as a warning, and change nothing.
    """
    from dshift.lifecycle.updates import update as update_pipeline

    folder = _run_to_change(run)
    order = update_pipeline.update_order(
        folder, labelled if is_list_of_tables(labelled) else [labelled], source, csv, dry_run
    )
    outcome = update_pipeline.update(order, ClusterOptions(workers, memory_limit, scheduler), render_report)
    log.log(logging.WARNING if dry_run else logging.INFO, "%s", advice.reworded(outcome))
    return Model(folder.location)


@public()
def rollback(run: Path | Model) -> Model:
    """Put the run's last model but one in force again, and return it. The labels that only the last had are set aside.

    Args:
        run: The folder that `select` wrote, or the `Model` that is in force there.
    """
    from dshift.lifecycle.updates import update as update_pipeline

    folder = _run_to_change(run)
    set_aside = update_pipeline.rollback(folder, render_report)
    if set_aside:
        log.info("Set aside %d entries of labels. To learn from one, give it to update again.", set_aside)
    return Model(folder.location)


@public()
def compare(
    run: Path | Model,
    other: Path | Model,
    labelled: Any,
    *,
    csv: Csv = None,
    workers: int | None = None,
    memory_limit: str | int | None = None,
    scheduler: str | None = None,
) -> CompareResult:
    """Score two models on the same labelled rows. In the result, `better` is "run", "other" or None.

    Args:
        run: The run or `Model` by whose `decide` both are judged.
        other: The other run or `Model`.
        labelled: Labelled rows that neither has learned from. If an update gave them to one, `better` is None.
    """
    from dshift.lifecycle import compare as compare_pipeline
    from dshift.lifecycle.updates.learned_rows import find_learned_rows

    with _stored_model(run) as (folder, result), _stored_model(other) as (other_folder, other_result):
        settings = result["settings"]
        table = open_table(labelled, "labelled table", parse_csv_options(csv), settings["label"], settings.get("layer"))
        cluster = _cluster_that_can_read([run, other], ClusterOptions(workers, memory_limit, scheduler))
        finders = [
            partial(find_learned_rows, _run_folder(each), of_each, None)
            for each, of_each in ((run, result), (other, other_result))
        ]
        comparison = compare_pipeline.compare((folder, other_folder), table, run_group_column(result), finders, cluster)
    return CompareResult.from_dict(comparison)


@public(Options)
def backtest(
    source: Any,
    label: Any = None,
    *,
    out: Path,
    start: Any = None,
    period: str | float | None = None,
    delay: int = 1,
    overwrite: bool = False,
    csv: Csv = None,
    workers: int | None = None,
    memory_limit: str | int | None = None,
    scheduler: str | None = None,
    **options: Any,
) -> BacktestResult:
    """Replay a scheduled job over a table's past periods under each policy, and recommend one. It needs `time`.

    Args:
        source: The labelled rows of all the periods.
        label: The name of their label's column, or the labels themselves.
        out: The folder for the result, its page, the job file and each policy's run. A rerun resumes there.
        start: The first date or number to predict. Default: a third of the way in.
        period: A span such as "1D", "2W" or "1M" for dates, or a width for numbers. Default: one that gives up to 40.
        delay: The periods until a batch's labels can be used.
    """
    from dshift.lifecycle.backtests.backtest import Backtest
    from dshift.lifecycle.backtests.feed import Schedule

    request = open_request(source, label, None, None, csv, **options)
    given = {"workers": workers, "memory_limit": memory_limit, "scheduler": scheduler}
    cluster = {name: value for name, value in given.items() if value is not None}
    return Backtest(request, Schedule(start, period, delay), Location.of(out), dict(csv or {}), cluster).run(overwrite)


def _run_folder(run: Path | Model) -> RunFolder:
    """Return the folder of a run, or of the run that a `Model` came from."""
    return run._run if isinstance(run, Model) else run_folder_at(run)


def _run_to_change(run: Path | Model) -> RunFolder:
    """Return the folder of a run. A `Model` stands for its run only while it is in force there."""
    return run._run_to_change() if isinstance(run, Model) else run_folder_at(run)


@contextlib.contextmanager
def _stored_model(run: Path | Model) -> Iterator[tuple[Location, dict[str, Any]]]:
    """Give the folder of a model's files, and its result: those of this very `Model`, or of a run's model in force."""
    if isinstance(run, Model):
        with run._on_storage() as model_folder:
            yield model_folder, run.result
    else:
        folder = run_folder_at(run)
        result = folder.select_result()
        yield folder.model_folder(result["fingerprint"]), result


def _cluster_that_can_read(runs: Sequence[Path | Model | None], cluster: ClusterOptions) -> ClusterOptions:
    """Return the cluster that was asked for, unless it is on other machines and a model is only on this one."""
    if cluster.address and any(isinstance(run, Model) and not run._is_in_its_run() for run in runs):
        log.warning("The cluster cannot read a model that is in no run, so this process does the work.")
        return IN_PROCESS
    return cluster
