"""`backtest` from end to end: lay out the feed, run each policy's job night by night, and recommend one.

Its folder holds:

    backtest.json   the fingerprint of the table and the options, and then the nights
    data/           the feed
    POLICY/         that policy's job.toml, run, predictions and history, and nights/DATE.json for each finished night
    job.toml        the recommended job
    report.html
    result.json     which is written last

A job is idempotent, so a backtest that is killed resumes at the first night that has no record.
"""

import contextlib
import datetime
import logging
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dshift.data.files import overwriting
from dshift.data.files.location import Location
from dshift.data.store.models import load_model
from dshift.data.store.runs import RESULT_FILE, RunFolder
from dshift.data.tables.csv_options import CsvOptions
from dshift.data.tables.table import Table
from dshift.errors import GateError, InputError
from dshift.lifecycle.backtests.feed import FEED_NAMES, KEY, Feed, Night, Schedule, lay_out_feed
from dshift.lifecycle.backtests.measuring import measure_night, summarise_policy
from dshift.lifecycle.backtests.policies import ACCEPT, FIXED, MONITORED, REALIGNED, UPDATED, PolicyJob, recommend
from dshift.lifecycle.jobs.file import Job, job_on_date
from dshift.lifecycle.jobs.steps import run_job
from dshift.pipeline.prediction.destinations import Destination
from dshift.pipeline.scan import survey
from dshift.pipeline.scan.columns import user_code_fingerprints
from dshift.pipeline.scan.row_copies import role_columns
from dshift.pipeline.select import plan_ahead
from dshift.pipeline.selection.request import Request
from dshift.report.page import render_backtest
from dshift.results.backtests import BacktestResult, PeriodMetrics
from dshift.runtime.attempt import refuse_changed_inputs, run_once
from dshift.runtime.executor import Executor, open_executor, shared_cluster
from dshift.runtime.workers import ClusterOptions
from dshift.settings import Settings, check_count, fingerprint_of

FORMAT = 1
RECORD_FILE = "backtest.json"
JOB_FILE = "job.toml"
OWN_NAMES = (RESULT_FILE, "report.html", JOB_FILE, "work", FIXED, UPDATED, REALIGNED)
OWN_PATHS = (*OWN_NAMES, *(f"data/{name}" for name in FEED_NAMES))
CELLS_PER_UNIT = 20  # of the size by which the runtime decides whether worker processes are worth starting
STAGE = "Replaying the nights"

log = logging.getLogger("dshift")


@dataclass(frozen=True)
class Backtest:
    """One backtest.

    Attributes:
        request: The table and the options of `select`, which name its column of times.
        schedule: Its periods, and how late their labels come.
        out: Its folder.
        csv: The user's options for reading the table.
        cluster: The user's options of the cluster, by keyword.
    """

    request: Request
    schedule: Schedule
    out: Location
    csv: dict[str, Any]
    cluster: dict[str, Any]

    def run(self, overwrite: bool) -> BacktestResult:
        """Replay every night that has not been replayed yet, and return the result."""
        self._refuse_bad_input()
        settings = self.request.settings
        schedule = list(map(str, vars(self.schedule).values()))
        fingerprint = fingerprint_of(
            "backtest",
            self._table.fingerprint(),
            settings.fingerprint_fields(),
            schedule,
            *user_code_fingerprints(settings),
        )
        was_claimed = (self.out / RECORD_FILE).exists()
        self._claim_folder(fingerprint, overwrite)
        run = RunFolder(self.out)
        if finished := run.finished_result(fingerprint):
            log.info("%s is finished already", self.out)
            return BacktestResult.from_dict(finished)

        with shared_cluster():
            feed = self._feed(fingerprint, was_claimed)
            periods = self._replay(feed)
        result = self._summarise(fingerprint, feed, periods)
        job_file = self._job(result.job_policy, feed).text()
        if (file := self.out / JOB_FILE).exists() and file.read() != job_file.encode():
            raise InputError(f"{file} is not this backtest's. Move it, and run the backtest again to finish it.")
        file.write(job_file.encode())
        run.write_report(render_backtest(result, job_file))
        run.result_file.write_json(result)
        return result

    @property
    def _table(self) -> Table:
        """The table of all the periods."""
        return self.request.source

    def _refuse_bad_input(self) -> None:
        """Raise an InputError for whatever can be told before any row is copied."""
        settings = self.request.settings
        check_count("delay", self.schedule.delay, most=1000)
        if not settings.time:
            raise InputError("A backtest needs --time, the column of dates or numbers that it cuts into periods.")
        if settings.reweight or settings.rule in ("contraction", "target-risk"):
            raise InputError("A backtest selects with no target, which --reweight and that --rule need. Leave it out.")
        if self._table.find(KEY):
            raise InputError(f"{self._table.name} has a column {KEY!r}, which a backtest adds itself. Rename it.")
        survey.refuse_empty(self._table)
        plan_ahead(self.request, ClusterOptions(**self.cluster))

    def _claim_folder(self, fingerprint: str, overwrite: bool) -> None:
        """Make the folder this backtest's own. It must be empty, or another backtest's and to be overwritten."""
        file = self.out / RECORD_FILE
        if self.out.exists() and not self.out.is_folder():
            raise InputError(f"{self.out} is a file. Give --out a folder.")
        for name in OWN_PATHS:
            overwriting.refuse_to_overwrite_inputs(self.out / name, self._table.locations)
        record = file.read_json() if file.exists() else None
        if record is None:
            for name in {*OWN_NAMES, "data"}.intersection(self.out.names()):
                raise InputError(f"{self.out} has {name!r}, and holds no backtest. Choose another --out.")
        elif record["format"] > FORMAT:
            raise InputError(f"{file} has format {record['format']}; this dshift reads {FORMAT}. Upgrade dshift.")
        elif record["fingerprint"] == fingerprint:
            return
        elif not overwrite:
            raise InputError(
                f"{self.out} holds a backtest of other inputs or settings. Choose another --out, or replace it with "
                "--overwrite."
            )
        self._empty_folder()
        file.write_json({"format": FORMAT, "fingerprint": fingerprint})

    def _empty_folder(self) -> None:
        """Remove what a backtest writes, and nothing that the user has put beside it."""
        for name in OWN_PATHS:
            (self.out / name).remove()
        (self.out / "data").remove_if_empty()
        (self.out / RECORD_FILE).remove()

    def _feed(self, fingerprint: str, was_claimed: bool) -> Feed:
        """Lay the table out as a job's inputs, unless that is done. An earlier call may have claimed the folder."""
        file = self.out / RECORD_FILE
        wanted = self.request.wanted

        def finished() -> Feed | None:
            record = file.read_json()
            return Feed.from_dict(record["feed"]) if "feed" in record else None

        def lay_out(executor: Executor, work: Location) -> Feed:
            assert wanted.label and wanted.time
            feed = lay_out_feed(
                executor, self._table, wanted.label, wanted.time, self.schedule, self.out / "data", work
            )
            refuse_changed_inputs([self._table])
            file.write_json({"format": FORMAT, "fingerprint": fingerprint, "feed": feed})
            return feed

        size = self._table.rows * len(self._table.types) // CELLS_PER_UNIT
        options = ClusterOptions(**self.cluster)
        try:
            return run_once(
                lay_out, finished, RunFolder(self.out), fingerprint, [self._table], options, size, self.out / "data"
            )
        except InputError:
            if not was_claimed:  # so that corrected options need no --overwrite
                self._empty_folder()
            raise

    def _job(self, policy: str, feed: Feed) -> PolicyJob:
        """Return one policy's job."""
        given = self.csv | {"date_order": self.csv.get("date_order") or feed.date_order}
        csv = {key: value for key, value in given.items() if value not in (None, (), [], getattr(CsvOptions, key))}
        return PolicyJob(policy, self.out, self._settings_of_the_copies(), feed, csv)

    def _settings_of_the_copies(self) -> Settings:
        """Return the settings with what a copy forgets: a frame's numeric categories, and that its index is unused."""
        settings = self.request.settings
        wanted = self.request.wanted
        declared = [name for name in wanted.categorical if name in wanted.to_profile]
        named = [*role_columns(settings), *(settings.scores or {}).values(), settings.decisions or ""]
        used = {*map(self._table.find, named), *wanted.to_profile, *wanted.fitted_texts}
        return replace(
            settings,
            categorical=tuple(dict.fromkeys([*settings.categorical, *declared])),
            ignore=tuple(dict.fromkeys([*settings.ignore, *sorted(self._table.annotations - used)])),
        )

    def _replay(self, feed: Feed) -> dict[str, list[PeriodMetrics]]:
        """Run each policy's job on each night, and return the metrics of the counted periods by policy."""
        periods = defaultdict(list)
        policies = [FIXED, UPDATED, REALIGNED]
        done = 0
        for policy in policies:
            job = self._job(policy, feed)
            if policy != FIXED:
                _copy_selection(RunFolder(self.out / FIXED / "run"), RunFolder(job.folder / "run"))
            (job.folder / JOB_FILE).write(job.text().encode())
            for night in feed.nights:
                _log_progress(done, len(policies) * len(feed.nights))
                own, *monitored = self._night(job, night)
                done += 1
                if night.is_counted:
                    periods[policy].append(own)
                    periods[MONITORED] += monitored if policy == UPDATED else []  # its estimates are then at their best
            if policy == FIXED and not _can_realign(RunFolder(job.folder / "run")):
                policies.remove(REALIGNED)
        _log_progress(done, done)
        return periods

    def _night(self, job: PolicyJob, night: Night) -> list[PeriodMetrics]:
        """Run a job on one night and measure its predictions, unless that is done."""
        file = job.folder / "nights" / f"{night.date}.json"
        if not file.exists():
            dated = job_on_date(job.content(), job.folder / JOB_FILE, datetime.date.fromisoformat(night.date))
            predictions = job.folder / "predictions" / f"{night.date}.parquet"
            truth = self.out / "data" / "truth" / f"{night.date}.parquet"
            with _hiding_the_nights_log():
                self._run_job(dated)
                check = Destination(predictions).receipt_file.read_json()["check"]
                with open_executor(ClusterOptions(**self.cluster), 0) as executor:
                    metrics = executor.run_one(
                        "Measuring", partial(measure_night, job.policy, night, check, predictions, truth)
                    )
            file.write_json({"format": FORMAT, "metrics": metrics})
        return [PeriodMetrics.from_dict(each) for each in file.read_json()["metrics"]]

    def _run_job(self, job: Job) -> None:
        """Run one night, and say what the source is if `select` refuses it."""
        try:
            run_job(job, **self.cluster)
        except GateError:
            pass  # a broken batch is labelled all the same, and counts as an alarm
        except InputError as error:
            if RunFolder(self.out / FIXED / "run").result_file.exists():
                raise
            hint = "That source is the rows before --start. To backtest with other options, add --overwrite."
            raise InputError(f"{error} {hint}") from error

    def _summarise(self, fingerprint: str, feed: Feed, periods: dict[str, list[PeriodMetrics]]) -> BacktestResult:
        """Sum up each policy, and recommend one."""
        summaries = [summarise_policy(name, periods[name]) for name in (FIXED, UPDATED, REALIGNED, MONITORED)]
        policies = [summary for summary in summaries if summary]
        if not policies:
            raise InputError(
                f"No period from --start on has labels in {feed.label!r} that represent it, so none can be judged. "
                "Give an earlier --start, or label a random sample of each period."
            )
        selected = RunFolder(self.out / FIXED / "run").select_result()
        recommended, reason = recommend(policies, is_in_sample=selected.get("monitored", {}).get("is_in_sample", False))
        return BacktestResult(
            format=FORMAT,
            kind="backtest",
            fingerprint=fingerprint,
            source=self._table.name,
            delay=int(self.schedule.delay),
            accept=ACCEPT,
            policies=policies,
            recommended=recommended,
            reason=reason,
            job_policy=UPDATED if recommended == MONITORED else recommended,
            job=str(self.out / JOB_FILE),
            warnings=[*feed.warnings, *selected["warnings"]],
        )


def _copy_selection(selected: RunFolder, run: RunFolder) -> None:
    """Give a policy the run that the fixed one selected and never changes, since its own `select` would be the same."""
    if run.result_file.exists():
        return
    files = sorted(selected.location.files(), key=lambda file: file == selected.result_file)  # that commits the run
    for file in files:
        (run.location / file.url.removeprefix(f"{selected.location.url}/")).write(file.read())


def _can_realign(run: RunFolder) -> bool:
    """Return whether a run's model can be adapted to a batch, which a plain k-NN vote cannot."""
    return load_model(run.model_folder(run.select_result()["fingerprint"])).classifier.can_adapt


def _log_progress(done: int, total: int) -> None:
    """Log how many nights have been replayed."""
    log.info("%s: %d/%d", STAGE, done, total, extra={"stage": STAGE, "done": done, "total": total})


@contextlib.contextmanager
def _hiding_the_nights_log() -> Iterator[None]:
    """Keep a night's own lines from drowning the backtest's progress. Its history has what they would say."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno > logging.WARNING

    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)
