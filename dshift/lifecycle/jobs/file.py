"""Reading a job file: a pydantic model of each section, and the dates and variables that its paths may hold."""

import datetime
import os
import re
import tomllib
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from pydantic import (
    AliasChoices,
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    create_model,
    model_validator,
)

from dshift.data.files.location import Location
from dshift.errors import InputError, as_names
from dshift.lifecycle.retention import DEFAULT_DAYS
from dshift.options import FLAGS, OPTIONS, OUTPUT_OPTIONS, OutputOptions
from dshift.settings import Settings

FORMAT = 1
Verdict = Literal[
    "decided-by-source",
    "decided-by-unlabeled",
    "decided-by-labels",
    "needs-unlabeled",
    "needs-labels",
    "no-candidate-fits",
]
# ${NAME}, ${NAME:-default}, {date}, {date-1} or {date:%Y/%m}.
PLACEHOLDER = re.compile(
    r"\$\{(?P<variable>\w+)(?::-(?P<default>[^}]*))?\}|\{date(?P<days>[-+]\d{1,4})?(?::(?P<format>[^}]+))?\}"
)
# The keys whose values are paths, addresses or dates. Placeholders are filled in there, and nowhere else.
PATH_KEYS = {
    *("input", "out", "source", "target", "target_labeled", "embeddings", "run", "history", "cache"),
    *("labels", "date", "labelled", "metrics", "scheduler", "ca_file", "cert", "key", "log_directory"),
}


class Section(BaseModel):
    """The base class of the sections. It refuses an unknown key, and a value of another type."""

    model_config = ConfigDict(extra="forbid", strict=True, hide_input_in_errors=True)


class Ingest(Section):
    """`[[ingest]]`: a table to copy into a zarr dataset."""

    input: str
    out: str
    label: str | None = None
    embeddings: dict[str, str] = {}


class SelectTables(Section):
    """The keys of `[select]` that name its tables and its folder. `Select` adds the options of the search."""

    source: str | list[str]
    label: str
    out: str
    target: str | list[str] | None = None
    target_labeled: str | list[str] | None = None

    def search_options(self) -> dict[str, Any]:
        """Return the options of the search, as keywords of `select`."""
        return self.model_dump(include=set(OPTIONS), warnings=False)


class PredictTables(Section):
    """The keys of `[predict]` that say what is read and written. `Predict` adds the options of the output's columns."""

    input: str
    out: str
    run: str | None = None
    realign: bool = False
    history: str | None = None
    cache: str | None = None
    exempt: list[str] = []
    metrics: str | None = None

    def output_options(self) -> OutputOptions:
        """Return the options that say which columns the predictions have."""
        return OutputOptions(**self.model_dump(include=set(OUTPUT_OPTIONS), warnings=False))


def _as_pydantic_fields(options: Mapping[str, Any]) -> dict[str, Any]:
    """Declare options as keys of a section. One text may stand for a list, and a flag's name for its keyword."""
    declared = {}
    for name, option in options.items():
        value_type = list[str] | str if option.type == Sequence[str] else option.type
        if name == "scores":
            value_type = dict[str, str] | list[str] | str | None
        aliases = AliasChoices(name, FLAGS.get(name, name))
        declared[name] = (value_type, Field(option.default, validation_alias=aliases))
    return declared


if TYPE_CHECKING:  # mypy cannot follow `create_model`
    Select = SelectTables
    Predict = PredictTables
else:
    Select = create_model("Select", __base__=SelectTables, **_as_pydantic_fields(OPTIONS))
    Predict = create_model("Predict", __base__=PredictTables, **_as_pydantic_fields(OUTPUT_OPTIONS))


class Score(Section):
    """`[score]`: late labels to join to the recent batches of the history."""

    labels: str
    key: str
    label: str | None = None
    date: str | None = None  # of the labels' batch, where keys recur: a date, or a column of the labels
    days: int = Field(default=DEFAULT_DAYS, ge=0)  # how far back the batches go that the labels may be of
    by: str | list[str] = []
    metrics: str | None = None


class Update(Section):
    """`[update]`: late labels to learn from."""

    labelled: str | list[str] | None = None  # by default, the rows that [score] found labels for
    run: str | None = None
    source: str | list[str] | None = None
    dry_run: bool = False


class ClassLimit(NamedTuple):
    """The least value that one metric of one class may have."""

    gate: str  # such as "min_recall"
    class_name: str
    minimum: float

    @property
    def metric(self) -> str:
        """The metric's name, such as "recall"."""
        return self.gate.removeprefix("min_")


class Limits(Section):
    """Limits on the metrics that can be both estimated and measured. Each `min_` key has a value for each class."""

    max_error: float | None = Field(default=None, ge=0, le=1)
    min_precision: dict[str, float] | None = None
    min_recall: dict[str, float] | None = None
    min_f1: dict[str, float] | None = None
    min_auc: dict[str, float] | None = None
    min_average_precision: dict[str, float] | None = None

    def class_limits(self) -> list[ClassLimit]:
        """Return every limit on a metric of one class."""
        limits = []
        for gate in Limits.model_fields:
            if gate.startswith("min_"):
                minimums = getattr(self, gate) or {}
                limits += [ClassLimit(gate, class_name, minimum) for class_name, minimum in minimums.items()]
        return limits


class ModelGates(Limits):
    """The limits on one model's estimated metrics. `measured` has those on the metrics that labels show."""

    measured: Limits = Limits()


class Gates(ModelGates):
    """`[gates]`: limits on the verdict, the batch and dshift's metrics. `monitored` has those on the user's model."""

    verdict: list[Verdict] | None = None
    status: list[Literal["ok", "drifted", "broken"]] | None = None
    max_unsupported: float | None = Field(default=None, ge=0, le=1)
    monitored: ModelGates = ModelGates()


class Slurm(Section):
    """`[cluster.slurm]`: the arguments of dask-jobqueue's `SLURMCluster`."""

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
    """`[cluster.tls]`: the files by which the scheduler and its clients authenticate each other."""

    ca_file: str
    cert: str
    key: str


class Cluster(Section):
    """`[cluster]`: where the work runs."""

    workers: int | None = None
    memory_limit: str | None = None
    scheduler: str | None = None
    timeout: float | None = Field(default=None, gt=0)
    host: str = "127.0.0.1"
    slurm: Slurm | None = None
    tls: Tls | None = None

    @model_validator(mode="after")
    def _refuse_two_clusters(self) -> "Cluster":
        """Refuse a section that would both join a cluster and start one."""
        if self.scheduler and self.slurm:
            raise ValueError("give `scheduler` or `slurm`, not both")
        return self


class Csv(Section):
    """`[csv]`: how every CSV file of the job is read."""

    separator: str | None = None
    decimal: str | None = None
    thousands: str | None = None
    encoding: str = "utf-8"
    header: bool | None = None
    skip_rows: int | None = Field(default=None, ge=0)
    missing: list[str] = []
    date_order: str | None = None


class Job(Section):
    """A whole job file."""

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
    _date: datetime.date = PrivateAttr(default_factory=datetime.date.today)
    _on_date: Callable[[datetime.date], "Job"] = PrivateAttr()

    def on(self, date: datetime.date) -> "Job":
        """Return the same job, with its placeholders filled in for another date."""
        return self._on_date(date)

    @property
    def date(self) -> datetime.date:
        """The date that the file was read for, which `{date}` stands for."""
        return self._date

    @property
    def run(self) -> str:
        """The folder of the run that `[predict]` uses, or that `[select]` writes. It is empty if there is neither."""
        if self.predict and self.predict.run:
            return self.predict.run
        return self.select.out if self.select else ""

    @model_validator(mode="after")
    def _check_steps(self) -> "Job":
        """Refuse a job with no step, or with a step that lacks what it needs of another."""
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
        return self

    @model_validator(mode="after")
    def _check_gates(self) -> "Job":
        """Refuse a gate that no step of the job could be judged by."""
        for gate in ("max_unsupported", "status"):
            if getattr(self.gates, gate) is not None and not self.predict:
                raise ValueError(f"gates.{gate} needs a [predict]")
        if self.gates.monitored != ModelGates() and not self.predict:
            raise ValueError("[gates.monitored] needs a [predict]")
        for section, limits in (("gates", self.gates.measured), ("gates.monitored", self.gates.monitored.measured)):
            if limits != Limits() and not self.score:
                raise ValueError(f"[{section}.measured] needs a [score]")
            needs_probabilities = limits.min_auc or limits.min_average_precision
            if needs_probabilities and self.predict and not self.predict.output_options().probabilities:
                raise ValueError("measuring auc or average_precision needs predict.probabilities = true")
        if self.gates != Gates() and not (self.select or self.predict):
            raise ValueError("[gates] needs a [select] or a [predict]")
        return self


def read_job(file: Location, date: datetime.date) -> Job:
    """Read and validate a job file, with its placeholders filled in for this date."""
    if not file.exists():
        raise InputError(f"{file} does not exist. Check the path.")
    try:
        content = tomllib.loads(file.read().decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{file} is not valid UTF-8 TOML: {error}") from error
    if isinstance(content.get("format"), int) and content["format"] != FORMAT:
        raise InputError(f"{file} has job format {content['format']!r}; this dshift reads {FORMAT}. Upgrade dshift.")
    if isinstance(content.get("ingest"), dict):  # [ingest] in place of [[ingest]]
        content["ingest"] = [content["ingest"]]
    job = job_on_date(content, file, date)
    if job.select:
        Settings(job.select.label, **job.select.search_options())  # validates them before any ingest spends time
    return job


def job_on_date(content: dict[str, Any], file: Location, date: datetime.date) -> Job:
    """Validate a job file's content, with its placeholders filled in for this date."""
    try:
        job = Job.model_validate(_fill_placeholders(content, date, file))
    except ValidationError as error:
        faults = "; ".join(map(_describe_fault, error.errors()))
        raise InputError(f"{file}: {faults}. docs/jobs.md lists the keys.") from error
    job._date = date
    job._on_date = partial(job_on_date, content, file)
    return job


def _fill_placeholders(value: Any, date: datetime.date, file: Location, is_path: bool = False) -> Any:
    """Return parsed TOML with the date and the environment's variables filled in, in paths and addresses alone."""
    if isinstance(value, dict):
        return {key: _fill_placeholders(item, date, file, is_path or key in PATH_KEYS) for key, item in value.items()}
    if isinstance(value, list):
        return [_fill_placeholders(item, date, file, is_path) for item in value]
    if is_path and isinstance(value, str):
        return PLACEHOLDER.sub(lambda placeholder: _placeholder_value(placeholder, date, file), value)
    return value


def _placeholder_value(placeholder: re.Match[str], date: datetime.date, file: Location) -> str:
    """Return the text that one placeholder stands for. A variable that is empty counts as unset."""
    variable = placeholder["variable"]
    if variable is None:
        day = date + datetime.timedelta(days=int(placeholder["days"] or 0))
        return day.strftime(placeholder["format"] or "%Y-%m-%d")
    value = os.environ.get(variable) or placeholder["default"]
    if value is None:
        raise InputError(f"{file} uses ${{{variable}}}, which is not set. Set it, or write ${{{variable}:-default}}.")
    return value


def _describe_fault(fault: Mapping[str, Any]) -> str:
    """Return one of pydantic's validation errors as a phrase that names the key."""
    key = ".".join(map(str, fault["loc"]))
    if fault["type"] == "extra_forbidden":
        return f"unknown key {key!r}"
    message = fault["msg"].removeprefix("Value error, ")
    return f"{key}: {message}" if key else message
