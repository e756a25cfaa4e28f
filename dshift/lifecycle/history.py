"""The history of scheduled jobs: a small record of each revision of each batch, and each batch's late labels.

    batches/DATE-FILES-REVISION.json    what `check` or `predict` found. FILES is the fingerprint of the batch's files
    scores/BATCH-MODEL.json             what `score` measured, once labels came
    labels/BATCH/                       the ledger of those labels
    waiting/DATE/                       the labels that have no batch yet
    predictions/                        copies of recent predictions
    learned/REVISION.npz                any rows that the model had learned from before it predicted them
    outcomes/BATCH-MODEL.npz            a sample of the labelled predictions behind a score
    columns/FILES.npz                   a summary of a batch's important columns
    events/DATE-JOB-KIND.json           the gates that a job breached, each takeover, and each diagnosis of a drop
    report.html                         a page of the latest dates

A rerun rewrites its own files, and no job ever writes another's. Records are chosen by their names, so that a night
reads no more after a year than after a season.
"""

import datetime
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np

from dshift.adaptation.track_record import TrackRecord
from dshift.arrays import Array
from dshift.data.features.labels import Classes
from dshift.data.files import overwriting, records
from dshift.data.files.location import Location
from dshift.data.store.runs import RunFolder
from dshift.data.tables.table import Table
from dshift.errors import InputError
from dshift.lifecycle.batches import (
    REFERENCE_DATE,
    Addresses,
    AddressesOn,
    Batch,
    Owner,
    Revision,
    batches_of_job,
    group_into_batches,
    normalised_record,
)
from dshift.lifecycle.drops import DropTests, detect_drop, detect_drops
from dshift.lifecycle.events import event_files
from dshift.lifecycle.ledger import READER_THREADS
from dshift.lifecycle.scored_batches import ScoredBatches
from dshift.lifecycle.track_records import TrackRecordFiles
from dshift.pipeline.prediction.history import BatchVersion
from dshift.results.labels import BatchMetrics, DropTest
from dshift.settings import fingerprint_of

FORMAT = 3  # in 2, a batch is named by its files. In 1, a record also names no model, and its file has no date
MAX_RECORDED_CLASSES = 20
MAX_RECORDED_COLUMNS = 10
RECORD_NAME = re.compile(r"(?:(?P<date>\d{4}-\d\d-\d\d)-)?(?P<files>[0-9a-f]{20})(?:-[0-9a-f]{20})?\.json")
Json = dict[str, Any]


class _RecordFile(NamedTuple):
    """The file of one revision's record: its date, the fingerprint of the batch's files, and its name."""

    date: str
    fingerprint: str
    name: str


@dataclass(frozen=True)
class History:
    """The folder that `--history` names, as one job or command sees it.

    Attributes:
        location: The folder. It need not exist yet.
        render: Makes the report's page from the records of some batches and of some events.
        date: The date of the batch that is being added.
        is_dated: Whether the user gave that date. If not, a day may have many batches, told apart by their rows.
        run: The run that checks or predicts.
        addresses_on: Gives a job file's addresses on any date. A command has none.
        defer_report: Is called in place of writing the page, by a job that writes that once, at its end.
    """

    location: Location
    render: Callable[[list[Json], list[Json]], bytes]
    date: datetime.date = field(default_factory=datetime.date.today)
    is_dated: bool = False
    run: Location | None = None
    addresses_on: AddressesOn | None = None
    defer_report: Callable[[], None] | None = None

    def __post_init__(self) -> None:
        """Refuse a location in which a history would replace something else."""
        if self.location.exists() and not self.location.is_folder():
            raise InputError(f"--history {self.location} is a file. Give it a folder.")
        if (self.location / "result.json").exists():
            raise InputError(
                f"--history {self.location} holds a run, whose report it would replace. Give it a folder of its own."
            )
        overwriting.refuse_to_replace_page(self._report_file, "history", "--history")

    def refuse_inputs(self, inputs: Sequence[Location]) -> None:
        """Raise an InputError if the history's report would be written over one of these inputs."""
        overwriting.refuse_to_overwrite_inputs(self._report_file, inputs, "--history")

    # Adding to it.

    def add_batch(
        self, version: BatchVersion, model: str | None, table: Table, check: Json, predictions: Json | None = None
    ) -> None:
        """Record what was found of this date's batch, as a revision of it if it has a record, and rewrite the report.

        Args:
            version: What the batch holds.
            model: The model's fingerprint. It is None for predictions that release 0.3 wrote.
            table: The batch.
            check: The result of checking it.
            predictions: Where its predictions went and what they are of, if it was predicted and not only checked.
        """
        job = self._own_addresses(table, predictions)
        batch = self._revised_batch(job, version, model)
        revisions = batch.revisions if batch else ()
        alike = [each for each in revisions if each.record["model"] == model and version.is_recorded_in(each.record)]
        has_predictions = any(each.origin for each in alike)
        if predictions or not has_predictions:  # a later check must not replace what was estimated at the time
            name = batch.name if batch else self._new_name(job, version)
            record = {"format": FORMAT, "seen": _now(), "date": str(self.date), "batch": name, "model": model}
            record |= {"fingerprint": version.fingerprint, "content": version.content, "job": job.to_json()}
            record |= {"name": table.name, "predictions": predictions} | _recorded_part(check)
            if self.addresses_on:
                record["reference_job"] = self.addresses_on(REFERENCE_DATE).to_json()
            self._write_revision(record, alike, batch)
        self.write_report()

    def _write_revision(self, record: Json, alike: Sequence[Revision], batch: Batch | None) -> None:
        """Write a revision's record, in place of an earlier one of the same work or of a mere check of it."""
        work = (record["predictions"] or {}).get("revision")
        file = f"{self.date}-{record['fingerprint']}-{fingerprint_of(record['batch'], record['model'], work)}.json"
        for earlier in alike:
            is_same_work = earlier.origin and earlier.origin.get("revision") == work
            if earlier.is_legacy and (is_same_work or not earlier.origin):  # it may have given the batch its name
                file = earlier.file
                record = record | {key: earlier.record[key] for key in ("format", "seen", "batch", "job")}
            elif earlier.file == file and batch and earlier is batch.latest:
                record = record | {"seen": earlier.record["seen"]}
        (self.location / "batches" / file).write_json(record)
        for earlier in alike:
            if not earlier.origin and earlier.file != file:
                (self.location / "batches" / earlier.file).remove()

    def _own_addresses(self, table: Table, predictions: Json | None) -> Addresses:
        """Return the addresses of the job or command that is adding a batch."""
        output = predictions["url"] if predictions else None
        if self.addresses_on:
            return replace(self.addresses_on(self.date), output=output)
        return Addresses(str(self.location), str(self.run), table.address, output)

    def _revised_batch(self, job: Addresses, version: BatchVersion, model: str | None) -> Batch | None:
        """Return the batch of this date that a job is adding a revision of, if it has one."""
        found = []
        for batch in self.batches([str(self.date)]):
            for revision in batch.revisions:
                recorded = revision.addresses(self.location)
                is_same_model = revision.record["model"] == model if revision.is_legacy else job.shares(recorded, "run")
                is_by_rows = is_same_model and version.is_recorded_in(revision.record)
                are_both_jobs = job.is_scheduled and recorded.is_scheduled
                if (self.is_dated and job.revises(recorded)) or (is_by_rows and not are_both_jobs):
                    found.append((job.likeness(recorded), batch))
        return max(found, key=lambda pair: pair[0])[1] if found else None

    def _new_name(self, job: Addresses, version: BatchVersion) -> str:
        """Return the name of a new batch, on which copies of a job that run at once agree."""
        batch = job.input if self.is_dated and job.input else version.fingerprint
        return fingerprint_of(str(self.date), job.run, batch, job.output if job.is_scheduled else None)

    def note_learned_rows(self, revision: str, positions: Array) -> None:
        """Note which rows of some predictions their model had learned from already."""
        if len(positions):
            records.save(self.location / "learned" / f"{revision}.npz", {"format": FORMAT, "rows": positions})

    def note_precedent(self, version: BatchVersion, content: bytes) -> None:
        """Keep the summary of a batch's columns."""
        self.track_record_files.keep_precedent(version.fingerprint, content)

    @property
    def track_record_files(self) -> TrackRecordFiles:
        """These are the samples and the summaries that track records are made of."""
        return TrackRecordFiles(self.location)

    def learned_rows(self, revision: Revision) -> Array:
        """Return the positions of a revision's rows that its model had learned from already."""
        file = self.location / "learned" / f"{revision.name}.npz"
        return records.load(file)["rows"] if file.exists() else np.arange(0)

    def add_score(self, revision: Revision, metrics: BatchMetrics, entry_count: int) -> None:
        """Record what late labels show of a batch.

        Args:
            revision: The first of its revisions to be scored.
            metrics: What the labels show.
            entry_count: The number of entries of the batch's ledger that those labels came from.
        """
        record: Json = {
            "format": FORMAT,
            "batch": revision.record["batch"],
            "model": revision.record["model"],
            "revision": revision.name,
            "classes": metrics.classes[:MAX_RECORDED_CLASSES],
            "matched": metrics.matched,
            "accuracy": metrics.accuracy,
            "error": metrics.error,
            "baseline": metrics.baseline,
            "effective_rows": metrics.effective_rows,
            "accepted": metrics.accepted,
        }
        if metrics.monitored:
            kept = ("matched", "accuracy", "error", "effective_rows", "usual_error")
            record["monitored"] = {key: metrics.monitored[key] for key in kept}
            record["monitored"]["classes"] = metrics.monitored.classes[:MAX_RECORDED_CLASSES]
        earlier = self.score_of(revision)
        # Releases before the ledger kept a score and not its labels, so theirs may rest on more of them.
        if earlier and earlier["matched"] > metrics.matched:
            record = earlier
        entries = max(entry_count, record.get("entries", 0))
        (self.location / "scores" / revision.score_name).write_json(record | {"entries": entries})

    # Reading it.

    def score_of(self, revision: Revision) -> Json | None:
        """Read the score that is recorded under a revision, if there is one."""
        file = self.location / "scores" / revision.score_name
        return self._read(file) if file.exists() else None

    def dates(self) -> list[str]:
        """Return the dates that have a record, in order."""
        return sorted({file.date for file in self._list_files()})

    def batches(self, dates: Collection[str]) -> list[Batch]:
        """Read every job's batches of these dates, oldest first."""
        return self._read_batches([file for file in self._list_files() if file.date in dates])

    def batches_with_files(self, fingerprint: str) -> list[Batch]:
        """Read the batches of each date on which some revision had the files of this fingerprint."""
        return self.batches({file.date for file in self._list_files() if file.fingerprint == fingerprint})

    def own(self, batches: Sequence[Batch], label: str | None = None) -> list[Batch]:
        """Return those of some batches that are this job's, whose model has this label.

        A command cannot tell what its input was called on other dates. It takes its run's batches, or else all.
        """
        if self.addresses_on:
            return batches_of_job(batches, self.location, self.addresses_on, label, str(self.date))
        command = Addresses(str(self.location), str(self.run))
        of_run = [batch for batch in batches if command.shares(batch.latest.addresses(self.location), "run")]
        legacy = [batch for batch in batches if batch.latest.is_legacy]
        return [batch for batch in batches if not of_run or batch in of_run or batch in legacy]

    def earlier(self, dates: int, version: BatchVersion) -> list[Json]:
        """Read this job's records of so many earlier dates, and the latest one of the same files, oldest first."""
        files = [file for file in self._list_files() if file.date < str(self.date)]
        wanted = set(_latest_dates(files, dates))
        wanted.update([file.date for file in files if file.fingerprint == version.fingerprint][-1:])
        batches = self._read_batches([file for file in files if file.date in wanted])
        return [batch.latest.record for batch in self.own(batches)]

    def latest_first(self) -> Iterator[Json]:
        """Read the records one at a time, from the latest date backwards."""
        return (self._read(self.location / "batches" / file.name) for file in reversed(self._list_files()))

    def drop_test(self) -> DropTest:
        """Test this job's or run's batches for a drop in accuracy. A backfill is not judged by those of later dates."""
        drop = detect_drop(self._own_records())
        in_force = RunFolder(self.run).intact_result() if self.run and drop.has_dropped and drop.model else None
        return drop.updated(is_replaced=in_force["fingerprint"] != drop.model) if in_force else drop

    def track_record(self, version: BatchVersion, result: Json, classes: Classes) -> TrackRecord:
        """Return what this job's earlier batches say of the model that has this result. A batch never judges itself."""
        date = str(self.date)
        earlier = [
            record
            for record in self._own_records()
            if not (record["date"] == date and (self.is_dated or version.is_recorded_in(record)))
        ]
        return self.track_record_files.read(earlier, self.date, result, classes)

    def _own_records(self) -> list[Json]:
        """Read the records of this job's or run's latest batches up to its date, each with its `score` or None."""
        reference = self.addresses_on(REFERENCE_DATE) if self.addresses_on else None
        owner = Owner(Addresses(str(self.location), str(self.run)), reference)
        return self._scored_batches(str(self.date) if self.is_dated else None).records_of(owner)

    def monitored_drop_test(self) -> DropTest | None:
        """Test this job's or run's batches for a drop in the monitored model's accuracy, if it has one."""
        return detect_drops(self._own_records()).monitored

    def drop_tests_of(self, revision: Revision) -> DropTests:
        """Test the batches of the job that made some predictions for a drop in accuracy."""
        return detect_drops(self._scored_batches().records_of(revision.owner(self.location)))

    def reported_records(self) -> list[Json]:
        """Read the standing record of each batch of the latest dates, with its `score`, oldest first."""
        return self._scored_batches().reported_records()

    def write_report(self) -> None:
        """Write the page of the latest dates.

        It is written again if another job added a record meanwhile. Whichever page lands last then has them all.
        """
        if self.defer_report:
            self.defer_report()
            return
        written = None
        while reported := self.reported_records():
            events = self._read_all(event_files(self.location, reported[0]["date"]))
            if (reported, events) == written:
                return
            overwriting.write_sealed_page(self._report_file, self.render(reported, events))
            written = (reported, events)

    def _scored_batches(self, last_date: str | None = None) -> ScoredBatches:
        """Return a reader of the latest batches and their scores, up to any last date."""
        dates = [date for date in self.dates() if last_date is None or date <= last_date]
        return ScoredBatches(self.location, dates, self.batches, self._read_all)

    @property
    def _report_file(self) -> Location:
        """This is the history's page."""
        return self.location / "report.html"

    def _list_files(self) -> list[_RecordFile]:
        """List the files of the revisions' records, by date. Only those of format 1 must be read for their dates."""
        folder = self.location / "batches"
        files = []
        for name in folder.names():
            match = RECORD_NAME.fullmatch(name)
            if match:
                date = match["date"] or self._read(folder / name)["date"]
                files.append(_RecordFile(date, match["files"], name))
        return sorted(files)

    def _read_batches(self, files: Sequence[_RecordFile]) -> list[Batch]:
        """Read these records, and group them into batches."""
        read = self._read_all([self.location / "batches" / file.name for file in files])
        return group_into_batches(
            Revision(file.name, normalised_record(record)) for file, record in zip(files, read, strict=True)
        )

    def _read_all(self, files: Sequence[Location]) -> list[Json]:
        """Read several records, at the same time if the storage is remote."""
        if self.location.is_local:
            return list(map(self._read, files))
        with ThreadPoolExecutor(READER_THREADS) as pool:
            return list(pool.map(self._read, files))

    def _read(self, file: Location) -> Json:
        """Read the record of a revision or of a score, and refuse one of a later format."""
        record = file.read_json()
        if record.get("format") not in range(1, FORMAT + 1):
            raise InputError(
                f"{file} has history format {record.get('format')}; this dshift reads {FORMAT}. Upgrade dshift."
            )
        return record


def _now() -> str:
    """Return the time, as text that sorts in its order."""
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="microseconds")


def _recorded_part(check: Json) -> Json:
    """Return what a record keeps of a check's result, whose long lists are cut short."""
    recorded = {
        **{key: check[key] for key in ("status", "checked", "rows", "notes")},
        **_recorded_estimates(check),
        "columns": check["columns"][:MAX_RECORDED_COLUMNS],
        "domains": check.get("domains", {}),
        "promise": check.get("promise"),
        "evidence": check.get("evidence"),
        "repairs": check.get("repairs"),
    }
    return recorded | {"monitored": _recorded_estimates(check["monitored"])} if "monitored" in check else recorded


def _recorded_estimates(check: Json) -> Json:
    """Return what a record keeps of the estimates for one model."""
    commonest_first = sorted(check["classes"], key=lambda of_class: -of_class["share"])
    return {
        "target_error": check["target_error"],
        "classes": commonest_first[:MAX_RECORDED_CLASSES],
        "expected": check.get("expected", [])[:MAX_RECORDED_CLASSES],
    }


def _latest_dates(files: Sequence[_RecordFile], count: int) -> list[str]:
    """Return the latest `count` dates that these files have."""
    return sorted({file.date for file in files})[-count:]
