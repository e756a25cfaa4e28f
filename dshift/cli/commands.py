"""The commands that work on users' data. Each imports what it needs late, so that `--help` is quick."""

import datetime
from typing import Annotated, Any

from typer import Argument, Option

import dshift
from dshift.cli import display
from dshift.cli import options as o
from dshift.errors import InputError
from dshift.io.location import Location
from dshift.io.run_folder import RunFolder

Run = Annotated[str, Argument(metavar="RUN", help="The folder that select wrote.")]
Input = Annotated[str, Argument(metavar="INPUT", help="Parquet, CSV, NumPy, zarr or AnnData.")]


@o.with_groups
def ingest(
    data: Input,
    out: Annotated[str, Argument(metavar="OUT.zarr")],
    label: Annotated[str | None, Option(metavar="COL", help="Keep this column's values as they are typed.")] = None,
    embedding: Annotated[
        list[str] | None, Option(metavar="NAME=ARRAY", help="Store this array beside the rows.")
    ] = None,
    overwrite: o.Overwrite = False,
    *,
    csv: o.Group,
    cluster: o.Group,
) -> None:
    """Copy a table into a chunked, checksummed zarr dataset."""
    arrays = {name: path for name, _, path in (text.partition("=") for text in embedding or ())}
    if not all(arrays) or not all(arrays.values()):
        raise InputError("--embedding takes NAME=ARRAY, as in --embedding text=vectors.npy.")
    dshift.ingest(data, out, label=label, embeddings=arrays, overwrite=overwrite, csv=csv, **cluster)
    display.say(f"Dataset: {out}")


@o.with_groups
def select(
    source: o.Source,
    label: o.Label,
    out: Annotated[str, Option(metavar="RUN", help="The folder for the model, the result and the report.")],
    target: Annotated[str | None, Option(metavar="PATH", help="Unlabelled target rows.")] = None,
    target_labeled: Annotated[list[str] | None, Option(metavar="PATH", help="Labelled target rows.")] = None,
    candidates: Annotated[
        list[str] | None,
        Option(
            metavar="SPEC",
            help="`auto` (the default), `subsets:K`, `columns:a,b`, `linear:K`, `embedding:NAME` or "
            "`python:module:attribute`.",
        ),
    ] = None,
    rule: Annotated[str, Option(help="auto, source-margin, contraction or target-risk.")] = "auto",
    k: Annotated[int | None, Option("--k", help="Neighbours in a vote. Default: chosen by the rule.")] = None,
    engine: Annotated[str, Option(help="auto, exact, pynndescent or faiss.")] = "auto",
    ignore: o.Ignore = None,
    categorical: o.Categorical = None,
    scale: Annotated[str, Option(help="`none` leaves given columns unstandardised.")] = "standard",
    committee: Annotated[
        int | None, Option(help="The most maps that vote. Default: 9 for `auto` candidates, else 1.")
    ] = None,
    exhaustive: Annotated[
        bool, Option("--exhaustive", help="Score every candidate on every row, with no racing.")
    ] = False,
    reweight: Annotated[bool, Option("--reweight", help="Weight source rows by p_target / p_source.")] = False,
    seed: o.Seed = 0,
    dry_run: Annotated[bool, Option("--dry-run", help="Print the plan, and do nothing.")] = False,
    overwrite: o.Overwrite = False,
    *,
    csv: o.Group,
    cluster: o.Group,
) -> None:
    """Pick the feature map under which source and target line up, and save the model."""
    if len(target_labeled or ()) > 1:  # only the last would count, and labels are dear
        raise InputError("--target-labeled takes one table. Put the rows of every round of labels in one file.")
    labeled = target_labeled[0] if target_labeled else None
    settings: dict[str, Any] = {"candidates": candidates or "auto", "ignore": ignore, "categorical": categorical}
    settings |= {"rule": rule, "k": k, "engine": engine, "scale": scale, "committee": committee, "seed": seed}
    settings |= {"exhaustive": exhaustive, "reweight": reweight, "csv": csv}
    if dry_run:
        from dshift.api import request_of
        from dshift.pipeline.execution.cluster_options import ClusterOptions
        from dshift.pipeline.search.request import plan_ahead

        request = request_of(source, label, target, labeled, **settings)
        display.plan(plan_ahead(request, ClusterOptions(**cluster))[0])
        return
    model = dshift.select(
        source, label, out=out, target=target, target_labeled=labeled, overwrite=overwrite, **settings, **cluster
    )
    display.selection(model.result, out)


@o.with_groups
def predict(
    run: Run,
    data: Input,
    out: Annotated[str, Option(metavar="FILE", help="A .parquet, .csv or .zarr to write.")],
    keep: Annotated[list[str] | None, Option(metavar="COL", help="Copy this column into the output.")] = None,
    *,
    csv: o.Group,
    cluster: o.Group,
) -> None:
    """Label target rows with a saved model."""
    done = dshift.load(run).write_predictions(data, out, keep=keep or (), csv=csv, **cluster)
    display.warn(done["warnings"])
    display.say(
        f"Labelled {done['rows']:,} rows, of which {done['unsupported_share']:.1%} lie far from the source: {out}"
    )


@o.with_groups
def ask(
    run: Run,
    rows: Annotated[int, Option(help="How many rows you can label.")],
    out: Annotated[str, Option(metavar="FILE.csv")],
    overwrite: o.Overwrite = False,
    *,
    cluster: o.Group,
) -> None:
    """Write the target rows most worth labelling next."""
    asked = dshift.load(run).ask(rows, out, overwrite=overwrite, **cluster)
    display.say(
        f"Wrote {len(asked):,} rows to {out}. Fill in its last column, and pass it to select as --target-labeled."
    )


@o.with_groups
def reweight(
    source: o.Source,
    target: Annotated[str, Option(metavar="PATH", help="Unlabelled target rows.")],
    label: o.Label,
    out: Annotated[str, Option(metavar="DIR", help="The folder for weights.parquet and result.json.")],
    discrete: Annotated[
        list[str] | None, Option(metavar="COL", help="Count rows in the cells of these columns.")
    ] = None,
    run: Annotated[str | None, Option("--run", metavar="RUN", help="Estimate the ratio under this run's map.")] = None,
    ignore: o.Ignore = None,
    categorical: o.Categorical = None,
    seed: o.Seed = 0,
    overwrite: o.Overwrite = False,
    *,
    csv: o.Group,
    cluster: o.Group,
) -> None:
    """Weight and sample the source so that it looks like the target."""
    columns: dict[str, Any] = {"discrete": discrete, "ignore": ignore, "categorical": categorical}
    result = dshift.reweight(
        source, target, label, out=out, run=run, seed=seed, overwrite=overwrite, csv=csv, **columns, **cluster
    )
    display.weighting(result, out)


@o.with_groups
def run(
    job: Annotated[str, Argument(metavar="JOB.toml")],
    date: Annotated[
        datetime.datetime | None, Option(formats=["%Y-%m-%d"], help="What {date} stands for. Default: today.")
    ] = None,
    overwrite: o.Overwrite = False,
    *,
    cluster: o.Group,
) -> None:
    """Run a job file: ingest, select, predict, then its gates. A rerun does only what is missing."""
    from dshift.job_file import read_job
    from dshift.jobs import run_job

    steps = read_job(Location.of(job), date.date() if date else datetime.date.today())
    display.job(steps, run_job(steps, overwrite, **cluster))


def status(run: Run) -> None:
    """Say where a run stands."""
    display.status(RunFolder(Location.of(run)).status())
