"""A job: its file's keys, its steps on one cluster, and the gates outside which it exits 3."""

import datetime
import logging
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, create_model, model_validator

from dshift import advice
from dshift.api import request_of, update_order
from dshift.errors import GateError, InputError, as_names
from dshift.evidence.verdict import exact_interval
from dshift.files.location import Location
from dshift.model import Model, history_at
from dshift.options import FLAGS, OPTIONS, OUTPUT_OPTIONS, OutputOptions
from dshift.report.page import render
from dshift.runtime.executor import one_cluster
from dshift.runtime.workers import ClusterOptions
from dshift.scan.ingest import ingest
from dshift.search import selection
from dshift.serve import predictions
from dshift.settings import Settings
from dshift.store import outputs
from dshift.store.history import History
from dshift.store.runs import RunFolder
from dshift.tables.csv_layout import csv_options
from dshift.tables.inputs import open_table
from dshift.tables.values import canonical
from dshift.updates.recent_predictions import Joining, Outcome, learnable, score_recent

FORMAT = 1
Verdict = Literal[
    "decided-by-source",
    "decided-by-unlabeled",
    "decided-by-labels",
    "needs-unlabeled",
    "needs-labels",
    "no-candidate-fits",
]
PLACEHOLDER = re.compile(r"\$\{(\w+)(?::-([^}]*))?\}|\{date([-+]\d{1,4})?(?::([^}]+))?\}")
LEAST_OF_A_CLASS = 5  # rows that a batch can be expected to have, for a figure of that class to mean anything
Json = dict[str, Any]
log = logging.getLogger("dshift")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class Ingest(Section):
    input: str
    out: str
    label: str | None = None
    embeddings: dict[str, str] = {}


class SelectTables(Section):
    source: str | list[str]
    label: str
    out: str
    target: str | list[str] | None = None
    target_labeled: str | list[str] | None = None

    def settings(self) -> dict[str, Any]:
        return self.model_dump(include=set(OPTIONS), warnings=False)


class PredictTables(Section):
    input: str
    out: str
    run: str | None = None
    realign: bool = False
    history: str | None = None
    cache: str | None = None
    exempt: list[str] = []

    def output_options(self) -> OutputOptions:
        return OutputOptions(**self.model_dump(include=set(OUTPUT_OPTIONS), warnings=False))


def _keys(options: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: (
            list[str] | str if option.type == Sequence[str] else option.type,
            Field(option.default, validation_alias=AliasChoices(name, FLAGS.get(name, name))),
        )
        for name, option in options.items()
    }


if TYPE_CHECKING:
    Select = SelectTables
    Predict = PredictTables
else:
    Select = create_model("Select", __base__=SelectTables, **_keys(OPTIONS))
    Predict = create_model("Predict", __base__=PredictTables, **_keys(OUTPUT_OPTIONS))


class Score(Section):
    labels: str
    key: str
    label: str | None = None
    date: str | None = None  # of the labels' batch, where keys recur: a date, or a column of the labels
    days: int = Field(default=60, ge=0)  # how far back the batches go that the labels may be of
    by: str | list[str] = []


class Update(Section):
    labelled: str | list[str] | None = None  # by default, the rows that [score] found labels for
    run: str | None = None
    source: str | list[str] | None = None


class Gates(Section):
    verdict: list[Verdict] | None = None
    status: list[Literal["ok", "drifted", "broken"]] | None = None
    max_unsupported: float | None = Field(default=None, ge=0, le=1)
    max_error: float | None = Field(default=None, ge=0, le=1)
    min_precision: dict[str, float] | None = None  # these five are by class
    min_recall: dict[str, float] | None = None
    min_f1: dict[str, float] | None = None
    min_auc: dict[str, float] | None = None
    min_average_precision: dict[str, float] | None = None


class Slurm(Section):
    cores: int = Field(default=1, ge=1)
    memory: str = "4GiB"
    walltime: str = "01:00:00"
    queue: str | None = None
    account: str | None = None
    interface: str | None = None
    log_directory: str | None = None
    job_extra_directives: list[str] = []
    job_script_prologue: list[str] = []
    worker_extra_args: list[str] = []


class Tls(Section):
    ca_file: str
    cert: str
    key: str


class Cluster(Section):
    workers: int | None = None
    memory_limit: str | None = None
    scheduler: str | None = None
    timeout: float | None = Field(default=None, gt=0)
    host: str = "127.0.0.1"
    slurm: Slurm | None = None
    tls: Tls | None = None

    @model_validator(mode="after")
    def _one_kind(self) -> "Cluster":
        if self.scheduler and self.slurm:
            raise ValueError("give `scheduler` or `slurm`, not both")
        return self


class Csv(Section):
    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    skip_rows: int | None = Field(default=None, ge=0)
    missing: list[str] = []
    date_order: str | None = None


class Job(Section):
    format: int = FORMAT
    overwrite: bool = False
    ingest: list[Ingest] = []
    select: Select | None = None
    predict: Predict | None = None
    score: Score | None = None
    update: Update | None = None
    gates: Gates = Gates()
    cluster: Cluster = Cluster()
    csv: Csv = Csv()
    _date: datetime.date | None = None  # that it was read for

    @property
    def run(self) -> str:
        return (self.predict and self.predict.run) or (self.select.out if self.select else "")

    @model_validator(mode="after")
    def _complete(self) -> "Job":
        if not (self.ingest or self.select or self.predict or self.update):
            raise ValueError("there is nothing to do: add [[ingest]], [select], [predict] or [update]")
        kept = as_names(self.predict.output_options().keep) if self.predict and self.predict.history else ()
        if self.score and self.score.key not in kept:
            raise ValueError("[score] needs a [predict] that has a `history`, and keeps the key")
        if self.update and not (self.update.labelled or self.score):
            raise ValueError("[update] needs `labelled`, or a [score] before it")
        if self.update and not (self.update.run or self.run):
            raise ValueError("[update] needs `run`, or a [select] or a [predict] before it")
        if self.predict and not (self.predict.run or self.select):
            raise ValueError("[predict] needs `run`, or a [select] before it")
        for gate in ("max_unsupported", "status"):
            if getattr(self.gates, gate) is not None and not self.predict:
                raise ValueError(f"gates.{gate} needs a [predict]")
        if self.gates != Gates() and not (self.select or self.predict):
            raise ValueError("[gates] needs a [select] or a [predict]")
        return self


PATH_KEYS = {
    "input",
    "out",
    "source",
    "target",
    "target_labeled",
    "run",
    "history",
    "cache",
    "scheduler",
    "ca_file",
    "cert",
    "key",
    "labels",
    "date",
    "labelled",
    "log_directory",
}


def _expanded(value: Any, date: datetime.date, file: Location, is_path: bool = False) -> Any:
    """With the date and the environment filled in, in paths and addresses alone."""

    def fill(match: re.Match[str]) -> str:
        variable, default, days, pattern = match.groups()
        if variable is None:
            return (date + datetime.timedelta(int(days or 0))).strftime(pattern or "%Y-%m-%d")
        if not os.environ.get(variable) and default is None:
            raise InputError(
                f"{file} uses ${{{variable}}}, which is not set. Set it, or write ${{{variable}:-default}}."
            )
        return os.environ.get(variable) or default

    if isinstance(value, dict):
        return {
            key: _expanded(item, date, file, is_path or key in PATH_KEYS or key == "embeddings")
            for key, item in value.items()
        }
    if isinstance(value, list):
        return [_expanded(item, date, file, is_path) for item in value]
    return PLACEHOLDER.sub(fill, value) if is_path and isinstance(value, str) else value


def _in_words(fault: Mapping[str, Any]) -> str:
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"unknown key {key!r}"
    return (f"{key}: " if key else "") + fault["msg"].removeprefix("Value error, ")


def read_job(file: Location, date: datetime.date) -> Job:
    if not file.exists():
        raise InputError(f"{file} does not exist. Check the path.")
    try:
        content = tomllib.loads(file.read().decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{file} is not valid UTF-8 TOML: {error}") from error
    if isinstance(content.get("format"), int) and content["format"] != FORMAT:
        raise InputError(f"{file} has job format {content['format']!r}; this dshift reads {FORMAT}. Upgrade dshift.")
    if isinstance(content.get("ingest"), dict):
        content["ingest"] = [content["ingest"]]
    try:
        job = Job.model_validate(_expanded(content, date, file))
    except ValidationError as error:
        raise InputError(
            f"{file}: {'; '.join(map(_in_words, error.errors()))}. docs/jobs.md lists the keys."
        ) from error
    job._date = date
    if job.select:
        Settings(job.select.label, **job.select.settings())  # before any ingest spends time
    return job


def breached(gates: Gates, result: Json, receipt: Json | None) -> list[str]:
    breaches, error, check = [], result["target_error"]["estimate"], (receipt or {}).get("check")
    if check and check["status"] not in (("ok", "drifted") if gates.status is None else gates.status):
        why = "".join(f"; {column['what']}" for column in check["columns"][:3])
        breaches.append(
            f"the batch is {check['status']}{', which is not among gates.status' * bool(gates.status)}{why}"
        )
    if check:
        error = check["target_error"]["estimate"]
    if gates.verdict is not None and result["verdict"] not in gates.verdict:
        breaches.append(f"the verdict {result['verdict']} is not among gates.verdict")
    if gates.max_error is not None and error > gates.max_error:
        breaches.append(f"the estimated error {error:.3f} is over gates.max_error = {gates.max_error:g}")
    if receipt and gates.max_unsupported is not None:
        share = least = receipt["unsupported_share"]
        if check and not check["checked"]:  # one odd row of a few is chance
            least = exact_interval(share, receipt["rows"])[0]
        if least > gates.max_unsupported:
            breaches.append(
                f"the unsupported share {share:.3f} is over gates.max_unsupported = {gates.max_unsupported:g}"
            )
    return breaches + _figures_breached(gates, result, check)


def _figures_breached(gates: Gates, result: Json, check: Json | None) -> list[str]:
    """A figure that could not be estimated counts as a breach, unless the batch is too small to give it."""
    expected = {canonical(line["name"]): line for line in (check or result.get("decision", {})).get("expected", [])}
    too_few, breaches = _too_few(result, check) if check else set(), []
    for gate, limits in gates.model_dump(exclude_none=True).items():
        for name, least in limits.items() if gate.startswith("min_") else ():
            value = expected.get(canonical(name), {}).get(figure := gate.removeprefix("min_"))
            if canonical(name) in too_few:
                logging.getLogger("dshift").info("The batch is too small to judge gates.%s for %r", gate, name)
            elif value is None or value < least:
                shown = "is unknown" if value is None else f"is {value:.3f}"
                breaches.append(f"the estimated {figure} of {name!r} {shown}, and gates.{gate} is {least:g}")
    return breaches


def _too_few(result: Json, check: Json) -> set[str]:
    """The classes of which the batch has too few rows, going by their shares of the source."""
    rows = check["rows"] * check["checked"] / sum(line["source_rows"] for line in result["classes"])
    return {canonical(line["label"]) for line in result["classes"] if rows * line["source_rows"] < LEAST_OF_A_CLASS}


def run_job(job: Job, overwrite: bool = False, **cluster: Any) -> dict[str, Any] | None:
    """Returns its run's result, with any batch's status and error. `cluster` overrides the file's."""
    options = ClusterOptions(**job.cluster.model_dump(exclude_none=True) | cluster)
    overwrite, csv = overwrite or job.overwrite, job.csv.model_dump()
    result = receipt = scored = outcome = None
    with one_cluster():
        for step in job.ingest:
            arrays = {name: open_table(path, name) for name, path in step.embeddings.items()}
            table = open_table(step.input, "input", csv_options(csv), step.label)
            with advice.in_section("ingest", Ingest.model_fields):
                ingest(table, Location.of(step.out), step.label, arrays, overwrite, options)
        if chosen := job.select:
            request = request_of(
                chosen.source, chosen.label, chosen.target, chosen.target_labeled, csv, **chosen.settings()
            )
            result = selection.select(request, RunFolder(Location.of(chosen.out)), options, overwrite, render)
        if job.predict:
            result = RunFolder(Location.of(job.run)).selection()
            receipt = _predict(job, job.predict, result, options, overwrite)
        history = history_at(job.predict.history, job._date) if job.predict and job.score else None
        if job.score and history:
            scored = _score(job, job.score, history)
        if job.update:
            outcome = _update(job, job.update, history, scored, options)
            result = result or RunFolder(Location.of(job.update.run or job.run)).selection()
    for warning in [*(result["warnings"] if result and job.select else ()), *(receipt["warnings"] if receipt else ())]:
        log.warning("%s", advice.job(warning))
    for column in receipt["check"]["columns"][:5] if receipt and "check" in receipt else ():
        log.warning("%s.", column["what"])
    if scored and scored.refusal:
        raise scored.refusal
    if result and (breaches := breached(job.gates, result, receipt)):
        raise GateError(f"The job's outputs are written, but {', and '.join(breaches)}.")
    batch = {key: receipt["check"][key] for key in ("target_error", "status")} if receipt and "check" in receipt else {}
    return result and result | batch | ({"outcome_of_update": outcome} if outcome else {})


@advice.in_section("predict", Predict.model_fields)
def _predict(
    job: Job, step: Predict, result: dict[str, Any], options: ClusterOptions, overwrite: bool
) -> dict[str, Any]:
    table = open_table(step.input, "input", csv_options(job.csv.model_dump()), layer=result["settings"].get("layer"))
    cache, date = (
        step.cache or (job.select.settings()["cache"] if job.select else None),
        job._date if step.history else None,
    )
    asked = predictions.Order(
        run=RunFolder(Location.of(job.run)),
        result=result,
        table=table,
        out=Location.of(step.out),
        output=step.output_options(),
        realign=step.realign,
        history=history_at(step.history, date),
        cache=Location.of(cache) if cache else None,
        exempt=step.exempt,
        as_folder=outputs.means_a_folder(step.out),
        monitored=job.gates.status is not None,
    )
    receipt = predictions.predict(asked, options, overwrite)
    if "check" not in receipt and (step.history or asked.monitored):  # release 0.1 finished this job
        receipt["check"] = Model(job.run).check(table, history=step.history, date=date)
    return receipt


def _has_come(path: str) -> bool:
    if not (present := Location.of(path).exists()):
        log.info("No labels have come: there is no %s", Location.of(path))
    return present


@advice.in_section("score", Score.model_fields)
def _score(job: Job, step: Score, history: History) -> Outcome:
    labels = open_table(step.labels, "labels", csv_options(job.csv.model_dump())) if _has_come(step.labels) else None
    outcome = score_recent(history, labels, Joining(step.key, step.label, step.date, step.days, as_names(step.by)))
    for warning in dict.fromkeys(outcome.warnings):
        log.warning("%s", advice.job(warning))
    return outcome


@advice.in_section("update", Update.model_fields)
def _update(
    job: Job, step: Update, history: History | None, scored: Outcome | None, options: ClusterOptions
) -> str | None:
    from dshift.updates import recent_batches  # pandas is slow to import
    from dshift.updates.update import update

    files = list(filter(_has_come, as_names(step.labelled)))
    order = replace(update_order(step.run or job.run, files, step.source, job.csv.model_dump()), by_job=True)
    if not step.labelled and history and scored:
        recent_batches.keep_batches(order, records := learnable(scored.records), scored.first, options)
        order = replace(order, labelled=recent_batches.labelled_batches(order, history, records))
    words = update(order, options, render)
    return words if order.labelled or (scored and scored.has_labels) else None
