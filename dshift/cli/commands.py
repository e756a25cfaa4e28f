"""The commands that work on users' data. Each imports what it needs late, so that `--help` is quick.

A command's docstring is its help. A parameter that is a `Group` stands for several options: see `with_groups`.
"""

import datetime
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import dshift
from dshift.cli import display
from dshift.cli.json_output import print_document, reserving_stdout
from dshift.cli.options import AsJson, Group, Label, Overwrite, Source, with_groups
from dshift.data.files.location import Location
from dshift.data.files.redaction import redact_address
from dshift.data.store.runs import RunFolder
from dshift.errors import GateError, InputError, UnusableBatchError

if TYPE_CHECKING:
    from dshift.model import Model

Run = Annotated[str, Argument(metavar="RUN", help="The folder that select wrote.")]
Input = Annotated[str, Argument(metavar="INPUT", help="Parquet, CSV, NumPy, zarr, AnnData, Delta, Iceberg or SQL.")]
HistoryFolder = Annotated[str | None, Option(metavar="DIR", help="Record the batch here, and redraw DIR/report.html.")]
BatchDate = Annotated[
    str | None, Option(metavar="YYYY-MM-DD", help="The batch's date, for a history or Delta. Default: today.")
]
MetricsFile = Annotated[str | None, Option(metavar="FILE", help="Write gauges here, for Prometheus to collect.")]
Exempt = Annotated[list[str] | None, Option(metavar="COL", help="A column that is known to move, and is not checked.")]


def _load_model(run: str, command: str, metrics: str | None) -> "Model":
    """Open a run's model. A failure to do so is written to the file of gauges as the command's own."""
    from dshift.recording import writing_gauges

    with writing_gauges(command, metrics, on_success=False):
        return dshift.load(run)


@with_groups
def ingest(
    data: Input,
    out: Annotated[str, Argument(metavar="OUT.zarr")],
    label: Annotated[str | None, Option(metavar="COL", help="Keep this column's values as they are typed.")] = None,
    embedding: Annotated[
        list[str] | None, Option(metavar="NAME=ARRAY", help="Store this array beside the rows.")
    ] = None,
    overwrite: Overwrite = False,
    *,
    csv: Group,
    cluster: Group,
) -> None:
    """Copy a table into a chunked, checksummed zarr dataset."""
    arrays = {}
    for text in embedding or ():
        name, _, path = text.partition("=")
        if not (name and path) or "://" in name:  # the "=" would be a part of a URL's query
            raise InputError("--embedding takes NAME=ARRAY, as in --embedding text=vectors.npy.")
        if name in arrays:
            raise InputError("--embedding gives one name to two arrays. Give each its own.")
        arrays[name] = path
    dshift.ingest(data, out, label=label, embeddings=arrays, overwrite=overwrite, csv=csv, **cluster)
    display.print_lines(f"Dataset: {redact_address(out)}")


@with_groups
def select(
    source: Annotated[list[str], Option(metavar="PATH", help="Labelled rows. Repeat it for each domain.")],
    label: Label,
    out: Annotated[str, Option(metavar="RUN", help="The folder for the model, the result and the report.")],
    target: Annotated[list[str] | None, Option(metavar="PATH", help="Unlabelled target rows. May be repeated.")] = None,
    target_labeled: Annotated[
        list[str] | None, Option(metavar="PATH", help="Labelled target rows. May be repeated.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and do nothing.")] = False,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    *,
    search: Group,
    csv: Group,
    cluster: Group,
) -> None:
    """Pick the feature map under which source and target line up, and save the model."""
    arguments: Group = {"target": target or None, "target_labeled": target_labeled or None, "csv": csv, **search}
    if dry_run and as_json:
        raise InputError("--dry-run makes no result for --json to print. Leave out one of them.")
    if dry_run:
        from dshift.opening import open_request
        from dshift.pipeline.select import plan_ahead
        from dshift.runtime.workers import ClusterOptions

        plan, _ = plan_ahead(open_request(source, label, **arguments), ClusterOptions(**cluster))
        display.print_plan(plan)
        return
    with reserving_stdout(as_json):
        model = dshift.select(source, label, out=out, overwrite=overwrite, **arguments, **cluster)
    if as_json:
        print_document(model.result)
    else:
        display.print_selection(model.result, out)


@with_groups
def predict(
    run: Run,
    data: Input,
    out: Annotated[
        str,
        Option(
            metavar="FILE",
            help="A .parquet, .csv or .zarr; DIR/ for Parquet parts; delta:PATH; or for AnnData, a copy as .h5ad.",
        ),
    ],
    realign: Annotated[bool, Option("--realign", help="Fit the target's side to this batch first.")] = False,
    history: HistoryFolder = None,
    date: BatchDate = None,
    exempt: Exempt = None,
    metrics: MetricsFile = None,
    cache: Annotated[str | None, Option(metavar="DIR", help="Where encoders keep their output.")] = None,
    as_json: AsJson = False,
    *,
    output: Group,
    csv: Group,
    cluster: Group,
) -> None:
    """Label target rows with a saved model. Exits 3 if the batch is broken, once the output is written."""
    try:
        with reserving_stdout(as_json):
            model = _load_model(run, "predict", metrics)
            result = model.write_predictions(
                data,
                out,
                realign=realign,
                history=history,
                date=date,
                exempt=exempt or (),
                metrics=metrics,
                cache=cache,
                csv=csv,
                **output,
                **cluster,
            )
    except UnusableBatchError:
        if as_json:  # nothing was labelled, but status 3 always comes with a document that says why
            print_document({"status": "broken", "check": model.check(data, csv=csv)})
        raise
    if as_json:
        print_document(result)
    else:
        display.print_predictions(result, out)
    if result["status"] == "broken":
        fault = result["check"]["columns"][0]["what"]
        raise GateError(f"The predictions are written, but the batch is broken: {fault}.")


@with_groups
def check(
    run: Run,
    data: Input,
    history: HistoryFolder = None,
    date: BatchDate = None,
    exempt: Exempt = None,
    metrics: MetricsFile = None,
    as_json: AsJson = False,
    *,
    csv: Group,
    cluster: Group,
) -> None:
    """Say whether a batch is ok, drifted or broken, and estimate the error on it. Exits 3 if it is broken."""
    with reserving_stdout(as_json):
        model = _load_model(run, "check", metrics)
        result = model.check(data, history=history, date=date, exempt=exempt or (), metrics=metrics, csv=csv, **cluster)
    if as_json:
        print_document(result)
    else:
        display.print_check(result)
    if result["status"] == "broken":
        raise GateError(f"The batch is broken: {result['columns'][0]['what']}.")


@with_groups
def score(
    predictions: Annotated[str, Argument(metavar="PREDICTIONS", help="What predict wrote, with the key kept.")],
    labels: Annotated[str, Argument(metavar="LABELS", help="The key and the true label of some of those rows.")],
    key: Annotated[str, Option(metavar="COL", help="The column that both files have.")],
    label: Annotated[str | None, Option(metavar="COL", help="The labels' column. Default: the model's label.")] = None,
    history: HistoryFolder = None,
    out: Annotated[str | None, Option(metavar="FILE", help="Write the labelled rows, for update.")] = None,
    by: Annotated[list[str] | None, Option(metavar="COL", help="Also give the figures for each of its values.")] = None,
    metrics: MetricsFile = None,
    as_json: AsJson = False,
    *,
    csv: Group,
) -> None:
    """Join late labels to earlier predictions, and say how good those were."""
    with reserving_stdout(as_json):
        result = dshift.score(
            predictions, labels, key=key, label=label, history=history, out=out, by=by or (), metrics=metrics, csv=csv
        )
    if as_json:
        print_document(result)
    else:
        display.print_score(result)


@with_groups
def update(
    run: Run,
    labelled: Annotated[list[str], Argument(metavar="LABELLED...", help="Rows with their late labels, oldest first.")],
    source: Annotated[list[str] | None, Option(metavar="PATH", help="The run's source, if it has moved.")] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Say what would change, and change nothing.")] = False,
    as_json: AsJson = False,
    *,
    csv: Group,
    cluster: Group,
) -> None:
    """Learn from late labels: refit the maps, and pool them by their risk on the newest."""
    from dshift.lifecycle.updates import update as update_pipeline
    from dshift.report.page import render_report
    from dshift.runtime.workers import ClusterOptions

    if as_json:
        with reserving_stdout(as_json):  # the outcome is logged
            model = dshift.update(run, labelled, source=source or None, dry_run=dry_run, csv=csv, **cluster)
        print_document(model.result)
    else:
        order = update_pipeline.update_order(RunFolder(Location.of(run)), labelled, source or None, csv, dry_run)
        display.print_lines(update_pipeline.update(order, ClusterOptions(**cluster), render_report))


@with_groups
def compare(
    run: Run,
    other: Annotated[str, Argument(metavar="OTHER", help="Another run.")],
    labelled: Annotated[str, Argument(metavar="LABELLED", help="Labelled rows that neither has learned from.")],
    as_json: AsJson = False,
    *,
    csv: Group,
    cluster: Group,
) -> None:
    """Score two runs on the same labelled rows, and say which is better."""
    with reserving_stdout(as_json):
        result = dshift.compare(run, other, labelled, csv=csv, **cluster)
    if as_json:
        print_document(result)
    else:
        display.print_comparison(result, run, other)


@with_groups
def diagnose(
    run: Run,
    labelled: Annotated[str, Argument(metavar="LABELLED", help="Later rows with their labels, as score --out writes.")],
    out: Annotated[str | None, Option(metavar="PAGE.html", help="Write a page of the result.")] = None,
    as_json: AsJson = False,
    *,
    csv: Group,
    cluster: Group,
) -> None:
    """Say why the error has changed: its causes, the most harmful columns, and the segments that got worse."""
    with reserving_stdout(as_json):
        result = dshift.load(run).diagnose(labelled, out, csv=csv, **cluster)
    if as_json:
        print_document(result)
    else:
        display.print_diagnosis(result, out)


@with_groups
def backtest(
    source: Annotated[str, Option(metavar="PATH", help="The labelled rows of all the periods, with a --time column.")],
    label: Label,
    out: Annotated[str, Option(metavar="DIR", help="The folder for the page, the job file and each policy's run.")],
    start: Annotated[
        str | None, Option(metavar="WHEN", help="The first date or number to predict. Default: a third of the way in.")
    ] = None,
    period: Annotated[
        str | None,
        Option(metavar="SPAN", help="Such as 1D, 2W or 1M, or a width for numbers. Default: one that gives up to 40."),
    ] = None,
    delay: Annotated[int, Option(metavar="N", help="The periods until a batch's labels can be used.")] = 1,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    *,
    search: Group,
    csv: Group,
    cluster: Group,
) -> None:
    """Replay a scheduled job over a table's past periods under each policy, and recommend one. A rerun resumes."""
    options = search | cluster
    with reserving_stdout(as_json):
        result = dshift.backtest(
            source, label, out=out, start=start, period=period, delay=delay, overwrite=overwrite, csv=csv, **options
        )
    if as_json:
        print_document(result)
    else:
        display.print_backtest(result, out)


@with_groups
def rollback(run: Run) -> None:
    """Put the run's last model but one in force again, and set aside the labels that only the last one had."""
    result = dshift.rollback(run).result
    display.print_lines(
        f"In force: the model {result['fingerprint']} of {result['started']}. Earlier ones: {len(result['earlier'])}."
    )


@with_groups
def ask(
    run: Run,
    rows: Annotated[int, Option(help="How many rows you can label.")],
    out: Annotated[str, Option(metavar="FILE.csv")],
    overwrite: Overwrite = False,
    *,
    cluster: Group,
) -> None:
    """Write the target rows most worth labelling next."""
    positions = dshift.load(run).ask(rows, out, overwrite=overwrite, **cluster)
    display.print_lines(
        f"Wrote {len(positions):,} rows to {redact_address(out)}. Fill in its last column, and pass it to select as "
        "--target-labeled."
    )


@with_groups
def reweight(
    source: Source,
    target: Annotated[str, Option(metavar="PATH", help="Unlabelled target rows.")],
    label: Label,
    out: Annotated[str, Option(metavar="DIR", help="The folder for weights.parquet and result.json.")],
    discrete: Annotated[
        list[str] | None, Option(metavar="COL", help="Count rows in the cells of these columns.")
    ] = None,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Estimate the ratio under this run's map.")] = None,
    overwrite: Overwrite = False,
    as_json: AsJson = False,
    *,
    columns: Group,
    randomness: Group,
    csv: Group,
    cluster: Group,
) -> None:
    """Weight and sample the source so that it looks like the target."""
    options = columns | randomness | cluster
    with reserving_stdout(as_json):
        result = dshift.reweight(
            source, target, label, out=out, run=run, discrete=discrete or (), overwrite=overwrite, csv=csv, **options
        )
    if as_json:
        print_document(result)
    else:
        display.print_weighting(result, out)


@with_groups
def run(
    job: Annotated[str, Argument(metavar="JOB.toml")],
    date: Annotated[
        datetime.datetime | None, Option(formats=["%Y-%m-%d"], help="What {date} stands for. Default: today.")
    ] = None,
    overwrite: Overwrite = False,
    *,
    cluster: Group,
) -> None:
    """Run a job file: ingest, select, score, update, predict, then its gates. A rerun does only what is missing."""
    from dshift.lifecycle.jobs import read_job, run_job

    parsed = read_job(Location.of(job), date.date() if date else datetime.date.today())
    display.print_job(parsed, run_job(parsed, overwrite, **cluster))


def status(run: Run) -> None:
    """Say where a run stands."""
    display.print_status(RunFolder(Location.of(run)).status())
