"""Printing each command's result on stdout, for people. Warnings go to the log."""

import logging
import math
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from dshift.bounds import Bound
from dshift.cli.logs import printable
from dshift.data.files.redaction import redact_address
from dshift.errors import format_mib
from dshift.report import words
from dshift.results.backtests import BacktestResult
from dshift.results.diagnosis import CAUSES, DiagnoseResult, Diagnosis

if TYPE_CHECKING:
    from dshift.lifecycle.jobs import Job
    from dshift.pipeline.selection.plan import Plan

Json = Mapping[str, Any]
MAX_LINES = 10  # of a list, such as the candidates or the columns that moved
MAX_PLANNED_CANDIDATES = 200
PIPED_WIDTH = 200  # of a table, when stdout is no terminal
CANDIDATE_METRICS = ("source_loss", "source_error", "source_margin", "target_margin", "coverage", "target_risk")


def print_lines(*lines: str) -> None:
    """Print lines of text, with their control characters made harmless."""
    print(*map(printable, lines), sep="\n")


def warn(warnings: Iterable[str]) -> None:
    """Write each warning to the log."""
    for warning in warnings:
        logging.getLogger("dshift").warning("%s", warning)


def print_selection(result: Json, run: str | None) -> None:
    """Print the best candidates, the verdict and the estimated error of a `select`. `run` is its folder, if kept."""
    _print_candidates(result["candidates"])
    warn(result["warnings"])
    members = len(result["committee"])
    ensemble = f", in a committee of {members}" if members > 1 else ""
    print_lines(
        "",
        f"Selected: {result['selected']['name']}{ensemble}",
        f"Verdict: {result['verdict']}. {result['verdict_reason']}",
        f"Next: {words.next_step(result)}",
    )
    if result.get("genes"):
        print_lines(words.describe_genes(result["genes"]))
    if result.get("quality"):
        print_lines(f"Held-out source rows: {words.describe_source_quality(result)}")
    rare_class = words.describe_rare_class(result)
    if rare_class:
        print_lines(rare_class)
    if result.get("shift"):
        print_lines(f"Shift: {words.describe_shift(result)}")
    validation = result.get("validation") or {}
    for target in validation.get("targets", [])[:MAX_LINES]:
        domain = f" to {target['domain']}" if target["domain"] else ""
        print_lines(f"Adapted{domain}: {words.describe_adaptation(target)}")
    _print_target_error(result)
    if run:
        _print_report_path(run)


def _print_candidates(candidates: Sequence[Json]) -> None:
    """Print the best candidates as a table of the metrics that were measured."""
    metrics = [key for key in CANDIDATE_METRICS if candidates[0][key] is not None]
    rows = []
    for candidate in candidates[:MAX_LINES]:
        values = [words.format_number(candidate[key]) for key in metrics]
        rows.append([candidate["name"], *values, words.describe_outcome(candidate)])
    _print_table(["candidate", *(key.replace("_", " ") for key in metrics), ""], rows)
    if len(candidates) > MAX_LINES:
        print_lines(f"… and {len(candidates) - MAX_LINES:,} more")


def print_predictions(result: Json, out: str) -> None:
    """Print the check of a batch that was labelled, and where its predictions are."""
    warn(result["warnings"])
    print_check(result["check"])
    unsupported = result["unsupported_share"]
    print_lines(
        f"Labelled {result['rows']:,} rows, of which {unsupported:.1%} lie far from the source: {redact_address(out)}"
    )


def print_check(result: Json) -> None:
    """Print a batch's status, its faults, its estimated error and class prior, and what `--accept` takes of it."""
    print_lines(f"Status: {result['status']}")
    for column in result["columns"][:MAX_LINES]:
        print_lines(f"  {column['what']} ({column['status']}).")
    for repair in result.get("repairs", [])[:MAX_LINES]:
        print_lines(f"  {repair['what']}")
    for note in result["notes"]:
        print_lines(f"  {note}")
    _print_target_error(result)
    priors = sorted(result.get("shares", []), key=lambda prior: -prior["estimate"])[:MAX_LINES]
    if priors:
        print_lines("Class shares: " + "; ".join(f"{each['name']} {words.format_estimate(each)}" for each in priors))
    promise = result.get("promise")
    if promise:
        taken = f"{promise['share']:.0%} of rows, to be {promise['accuracy']:.0%} right" if promise["share"] else "none"
        print_lines(f"Accepted: {taken}. {promise['note']}")


def print_score(result: Json) -> None:
    """Print how many labels matched, and the metrics of each class, of all rows and of each slice."""
    warn(result["warnings"])
    earlier = f" The history had {result['earlier_labels']:,} more." if result["earlier_labels"] else ""
    set_aside = f" {result['set_aside_labels']:,} were set aside." if result["set_aside_labels"] else ""
    print_lines(
        f"Matched {result['matched']:,} of {result['predictions']:,} predictions. "
        f"Of {result['labels']:,} labelled keys, {result['unmatched_labels']:,} matched none; "
        f"{result['repeated_labels']:,} repeats and {result['blank_labels']:,} blanks were left out."
        f"{set_aside}{earlier}"
    )
    _print_metrics(result)
    if "monitored" in result:
        print_lines("", f"The monitored model, on {result['monitored']['matched']:,} labelled rows:")
        _print_metrics(result["monitored"])


def _print_metrics(result: Json) -> None:
    """Print what labels show of one model: the metrics of each class, of all rows and of each slice."""
    rows = [
        [
            str(metrics["label"]),
            f"{metrics['rows']:,}",
            _format_class_metric(metrics, "recall"),
            _format_class_metric(metrics, "precision"),
            words.format_number(metrics["f1"]),
            words.format_number(metrics["auc"]),
            words.format_number(metrics["average_precision"]),
        ]
        for metrics in result["classes"]
    ]
    _print_table(["class", "rows", "recall", "precision", "F1", "AUC", "average precision"], rows)
    if result["error"]:
        estimate = result["estimated"]
        estimated = f" Estimated at the time: {words.format_estimate(estimate)}." if estimate else ""
        calibration = result["calibration"]
        print_lines(
            "",
            f"Accuracy: {result['accuracy']:.1%}. Always guessing the commonest class: {result['baseline']:.1%}.",
            f"Error: {_format_measured_error(result['error'])}.{estimated}",
            f"Calibration: the mean confidence was {calibration['confidence']:.1%}, and is off by "
            f"{100 * calibration['gap']:.1f} points.",
        )
    for column, slices in result["by"].items():
        _print_slices(column, slices, result["classes"])


def _print_slices(column: str, slices: Sequence[Json], classes: Sequence[Json]) -> None:
    """Print the error for each value of a column, and the metrics of the rarest class, of which accuracy says least."""
    rarest = min(range(len(classes)), key=lambda index: classes[index]["rows"] or math.inf)
    rows = [
        [
            "(blank)" if each["value"] is None else str(each["value"]),
            f"{each['rows']:,}",
            _format_measured_error(each["error"]),
            _format_class_metric(each["classes"][rarest], "recall"),
            _format_class_metric(each["classes"][rarest], "precision"),
            "clearly worse" if each["worse"] else "",
        ]
        for each in slices
    ]
    label = classes[rarest]["label"]
    print_lines("")
    _print_table([column, "rows", "error", f"recall of {label}", f"precision of {label}", ""], rows)


def _format_class_metric(metrics: Json, name: str) -> str:
    """Format one metric of a class with its interval."""
    if metrics[name] is None:
        return words.UNKNOWN
    low, high = metrics["ranges"][name]
    return words.format_interval(metrics[name], low, high)


def _format_measured_error(error: Json | None) -> str:
    """Format an error that labels have measured, with its interval."""
    return words.format_interval(error["value"], error["low"], error["high"]) if error else words.UNKNOWN


def print_comparison(result: Json, run: str, other: str) -> None:
    """Print both runs' scores overall, for each domain and for each class, and which run is better."""
    warn(result["warnings"])
    run = redact_address(run)
    other = redact_address(other)
    of_run, of_other = result["in_words"]
    print_lines(f"{run} {of_run}.", f"{other} {of_other}.", "")
    subsets = [("all rows", result)]
    subsets += [(f"domain {scores['name']}", scores) for scores in result["domains"]]
    subsets += [(f"recall of {scores['name']}", scores) for scores in result["classes"]]
    rows = [
        [
            name,
            f"{scores['rows']:,}",
            f"{scores['run']:.3f}",
            f"{scores['other']:.3f}",
            f"{scores['low']:+.3f} to {scores['high']:+.3f}",
        ]
        for name, scores in subsets
    ]
    _print_table([result["measure"], "rows", run, other, f"difference, {result['confidence']:.0%} interval"], rows)
    better = {"run": run, "other": other}.get(result["better"])
    print_lines("", f"Better: {better}" if better else "These rows cannot tell which is better.")
    if monitored := result.get("monitored"):
        interval = f"{monitored['low']:+.3f} to {monitored['high']:+.3f}"
        change = f"the {monitored['measure']} by {monitored['difference']:+.3f}"
        gain = f"Switching to {run} would change {change} ({interval})."
        print_lines("", f"The monitored model {monitored['in_words'][1]}.")
        print_lines(gain if monitored["better"] else f"These rows cannot tell whether {run} is better.")


def print_diagnosis(result: DiagnoseResult, page: str | None) -> None:
    """Print the diagnosis of dshift's predictions and of any monitored model, and where its page is."""
    warn(result.warnings)
    _print_model_diagnosis(result, "dshift's predictions")
    if result.monitored:
        print_lines("")
        _print_model_diagnosis(result.monitored, "The monitored model")
    if page:
        print_lines("", f"Report: {redact_address(page)}")


def _print_model_diagnosis(diagnosis: Diagnosis, owner: str) -> None:
    """Print one model's causes, most harmful columns and worse segments, and whether retraining would help."""
    print_lines(f"{owner}, on {diagnosis.rows:,} labelled rows: {diagnosis.headline()}", "")
    causes = CAUSES | {"total": "total"}
    _print_table(
        ["cause", "change in error"], ([text, diagnosis.cause_in_words(name)] for name, text in causes.items())
    )
    print_lines("")
    columns = [[each.name, f"{100 * each.harm:+.1f}", f"{each.distance:.2f}"] for each in diagnosis.columns[:MAX_LINES]]
    _print_table(["column", "harm, in points", "distance moved"], columns)
    print_lines("")
    for segment in diagnosis.segments:
        print_lines(
            f"Worse where {segment.rule}: {segment.rows:,} rows, {segment.error:.1%} wrong against "
            f"{segment.baseline_error:.1%}."
        )
    print_lines(diagnosis.retraining_in_words())


def print_backtest(result: BacktestResult, out: str) -> None:
    """Print each policy's metrics, the recommendation, and where the page and the job file are."""
    warn(result.warnings)
    rows = [
        [
            policy.name,
            f"{policy.accuracy:.1%}",
            f"{policy.brier:.4f}",
            f"{100 * policy.estimate_miss:.1f} points",
            *(
                f"{each.held} of {each.judged}" if each.judged else words.UNKNOWN
                for each in (policy.intervals, policy.promises)
            ),
            str(policy.alarms),
        ]
        for policy in result.policies
    ]
    _print_table(
        ["policy", "accuracy", "Brier score", "estimate off by", "interval held", "accept held", "alarms"], rows
    )
    print_lines("", f"{result.headline()} {result.reason}", f"Job file: {result.job}")
    _print_report_path(out)


def print_job(job: "Job", result: Json | None) -> None:
    """Print what came of a job, and where its outputs are. A job that only ingests has no result."""
    if result:
        print_lines(f"Done: {result['selected']['name']}, {result['verdict']}")
        if "status" in result:
            print_lines(f"Status of the batch: {result['status']}")
        _print_target_error(result)
        if "outcome_of_labels" in result:
            print_lines(result["outcome_of_labels"])
        if "outcome_of_update" in result:
            print_lines(result["outcome_of_update"])
    else:
        print_lines("Done")
    if job.select:
        _print_report_path(job.select.out)
    if job.predict:
        print_lines(f"Predictions: {redact_address(job.predict.out)}")
    if job.predict and job.predict.history:
        print_lines(f"History: {redact_address(job.predict.history).rstrip('/')}/report.html")


def print_plan(plan: "Plan") -> None:
    """Print the candidates that a `select` would try, and the tasks and memory that it would take."""
    print_lines(f"Candidates: {len(plan.candidates):,}")
    for name in plan.candidates[:MAX_PLANNED_CANDIDATES]:
        print_lines(f"  {name}")
    if len(plan.candidates) > MAX_PLANNED_CANDIDATES:
        print_lines(f"  … and {len(plan.candidates) - MAX_PLANNED_CANDIDATES:,} more")
    if "identity" in plan.candidates:
        print_lines("  and the best subsets of a column search")
    rounds = ", ".join(f"{rows:,}" for rows in plan.rounds)
    print_lines(
        f"Source rows in each round, about: {rounds}",
        f"Tasks, at most: about {plan.tasks:,}",
        f"Projected memory of each worker: {format_mib(plan.projected_memory)} of {format_mib(plan.memory_limit)}",
        f"Shards of the largest index: {plan.shards}",
    )


def print_weighting(result: Json, out: str) -> None:
    """Print the diagnostics of a `reweight`, and where its weights are."""
    warn(result["warnings"])
    before = result["total_variation"]
    after = result["total_variation_after"]
    print_lines(
        f"Ratio estimated by: {result['method']}",
        f"Weight ratio w: {result['weight_ratio']:.3g}",
        f"Total variation: {before:.3f} before sampling, {after:.3f} after",
        f"Target mass outside the source's support: {result['unsupported_mass']:.1%}",
        f"Rows: {result['rows']:,}; effective {result['effective_rows']:,.0f}; accepted {result['accepted_rows']:,}",
        f"Weights: {redact_address(out).rstrip('/')}/weights.parquet",
    )


def print_bounds(bounds: Sequence[Bound]) -> None:
    """Print each bound with its formula and what it assumes."""
    for bound in bounds:
        value = f"{bound.value:,.0f}" if 1000 <= bound.value < 1e9 else f"{bound.value:.4g}"
        remark = "  (vacuous)" if bound.vacuous else ""
        print_lines(f"{bound.name}: {value}{remark}", f"  {bound.formula}. Assumes {bound.assumes}.")


def print_status(status: Json) -> None:
    """Print a run's finished result, if it has one, and how far each unfinished attempt got."""
    result = status["result"]
    if result:
        detail = f": {result['selected']['name']}, {result['verdict']}" if result["kind"] == "select" else ""
        seconds = f" in {sum(result['timings'].values()):.0f} s" if "timings" in result else ""
        print_lines(f"finished{seconds}{detail}")
    for attempt in status["unfinished"]:
        state = f"failed ({attempt['error']})" if attempt["error"] else "unfinished (running, or killed)"
        print_lines(
            f"{state}: {attempt['stage']}, {attempt['done']} of {attempt['total']} tasks at {attempt['updated']}. "
            "Rerun it to resume."
        )


def _print_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Print a table of text. No cell is read as Rich's markup."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(Text(printable(header)), overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    Console(width=None if sys.stdout.isatty() else PIPED_WIDTH).print(table)


def _print_target_error(result: Json) -> None:
    """Print a result's estimated error, how it was estimated, and that of any monitored model."""
    error = result["target_error"]
    print_lines(f"Target error: {words.format_estimate(error)}. {error['note']}")
    if "monitored" in result:
        print_lines(f"The monitored model's error: {words.format_estimate(result['monitored']['target_error'])}.")


def _print_report_path(run: str) -> None:
    """Print where a run's report is."""
    print_lines(f"Report: {redact_address(run).rstrip('/')}/report.html")
