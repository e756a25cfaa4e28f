"""A job's `[score]` and `[update]`: what it does with late labels, before it predicts and again afterwards."""

import logging
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from dshift import advice
from dshift.data.files.location import Location
from dshift.data.files.redaction import redact_address
from dshift.data.store.runs import RunFolder
from dshift.data.tables.csv_options import parse_csv_options
from dshift.data.tables.inputs import input_has_arrived, open_table
from dshift.data.tables.table import Table
from dshift.errors import DshiftError, InputError, as_names
from dshift.lifecycle.diagnosis.batches import diagnose_batches
from dshift.lifecycle.events import NightEvents
from dshift.lifecycle.history import History
from dshift.lifecycle.jobs.file import Job, Score, Update
from dshift.lifecycle.scoring.accounting import LabelState
from dshift.lifecycle.scoring.deliveries import Delivery, read_delivery
from dshift.lifecycle.scoring.joining import HashedKeys, read_hashed_keys
from dshift.lifecycle.scoring.nightly import NightlyScoring
from dshift.lifecycle.updates import recent_batches
from dshift.lifecycle.updates.update import NOTHING_NEW, Order, update, update_order
from dshift.report.page import render_report
from dshift.runtime.workers import ClusterOptions

log = logging.getLogger("dshift")
NONE_SCORED = "No label was scored, so the update had none to learn from."
NONE_NEW = "The update had no new labels to learn from."


@dataclass
class Learning:
    """The steps of one job that take in late labels, with what they have found so far.

    Attributes:
        job: The job.
        history: Its history, if it keeps one.
        cluster: Where its tasks run.
        events: Where its takeovers are recorded, if it keeps a history.
        predicted: Tonight's batch, once it has been predicted.
        has_labels: Whether a table of labels has come.
        outcomes: What came of each update, in words.
        offered: The marks of the batches' labels that its updates have had.
        left_out: Why some labels could not be learned from, in words, by the name of their batch.
        has_taken_over: Whether one of its updates has replaced the model.
        diagnosed: The batches that had new labels when it last looked for a drop to diagnose.
    """

    job: Job
    history: History | None
    cluster: ClusterOptions
    events: NightEvents | None = None
    predicted: Table | None = None
    has_labels: bool = False
    outcomes: list[str] = field(default_factory=list)
    offered: set[str] = field(default_factory=set)
    left_out: dict[str, str] = field(default_factory=dict)
    has_taken_over: bool = False
    diagnosed: set[str] = field(default_factory=set)

    @property
    def outcome(self) -> str | None:
        """This is what came of the job's updates, in words, or None if no labels have come."""
        eventful = [outcome for outcome in self.outcomes if outcome != NOTHING_NEW]
        return " ".join(eventful + self.remarks) or None

    @property
    def remarks(self) -> list[str]:
        """These sentences say why tonight's labels were left out of the update, or why it had nothing to do."""
        scoring = self.scoring if self.job.update and not self.job.update.labelled else None
        tonights = scoring.measured_batches if scoring else set()
        left_out = [reason for batch, reason in self.left_out.items() if batch in tonights]
        if left_out or set(self.outcomes) != {NOTHING_NEW}:
            return left_out
        if not scoring:
            return [NOTHING_NEW]
        scored = scoring.counts[LabelState.SCORED]
        if not scored:
            return [NONE_SCORED]
        # The run has never had the labels that wait or were set aside.
        return [NOTHING_NEW if scored == scoring.counts.total() and not self.left_out else NONE_NEW]

    @cached_property
    def _result(self) -> dict[str, Any] | None:
        """This is the result of the job's model, unless its `select` has failed."""
        result = RunFolder(Location.of(self.job.run)).intact_result()
        return result if result and result["kind"] == "select" else None

    @cached_property
    def scoring(self) -> NightlyScoring | None:
        """This is the job's scoring, if it has a `[score]`."""
        step = self.job.score
        if not (step and self.history):
            return None
        label = self._result["settings"]["label"] if self._result else None
        return NightlyScoring(self.history, step.key, step.days, label, as_names(step.by))

    @advice.in_section("score", Score.model_fields)
    def score(self) -> None:
        """Join labels to the recent batches, and measure those: first tonight's labels, and later the waiting ones."""
        step = self.job.score
        if not (step and self.scoring):
            return
        self.scoring.open()
        if self.predicted:
            self.scoring.receive(None)
        else:
            self.scoring.receive(self._read_delivery(step, self.scoring), lambda: self._upcoming_keys(step.key))
        self.scoring.measure()

    def _read_delivery(self, step: Score, scoring: NightlyScoring) -> Delivery | None:
        """Read tonight's table of labels, if there is one."""
        if not _labels_have_come(step.labels):
            return None
        self.has_labels = True
        table = open_table(step.labels, "labels", parse_csv_options(self.job.csv.model_dump()))
        label = step.label or scoring.label
        classes = [each["label"] for each in self._result["classes"]] if self._result else []
        if not self._result and scoring.open_batches:
            record = scoring.open_batches[-1].batch.latest.record
            label = label or record["predictions"].get("label")
            classes = [each["label"] for each in record["classes"]]
        return read_delivery(table, step.key, label, step.date, classes)

    def _upcoming_keys(self, key: str) -> HashedKeys | None:
        """Read the keys of tonight's batch. If that cannot be done, predicting it will say why."""
        assert self.job.predict
        layer = self._result["settings"].get("layer") if self._result else None
        try:
            table = open_table(
                self.job.predict.input, "input", parse_csv_options(self.job.csv.model_dump()), layer=layer
            )
            return read_hashed_keys(table, table.require(key, "the key"))
        except DshiftError:
            return None

    def diagnose(self) -> None:
        """Put a diagnosis on the history's page, if tonight's labels leave either model with a drop."""
        scoring = self.scoring
        if not (scoring and self.events and self._result) or scoring.measured_batches <= self.diagnosed:
            return
        self.diagnosed |= scoring.measured_batches
        tests = (scoring.history.drop_test(), scoring.history.monitored_drop_test())
        first_dates = [test.first_date for test in tests if test and test.has_dropped and test.first_date]
        if not first_dates:
            return
        order = update_order(RunFolder(Location.of(self.job.run)), [], None, self.job.csv.model_dump())
        try:
            dates, diagnosis = diagnose_batches(order, scoring.open_batches, min(first_dates))
        except InputError as error:  # the job's outputs do not depend on it
            log.warning("The drop in accuracy was not diagnosed. %s", advice.for_job(str(error)))
            return
        self.events.add_diagnosis(dates, diagnosis)
        scoring.history.write_report()

    @advice.in_section("update", Update.model_fields)
    def update(self) -> None:
        """Update the run from the step's files, or else from the labels that the history has."""
        step = self.job.update
        if not step or (step.labelled and self.predicted):
            return
        run = RunFolder(Location.of(step.run or self.job.run))
        files = [path for path in as_names(step.labelled) if _labels_have_come(path)]
        order = replace(update_order(run, files, step.source, self.job.csv.model_dump(), step.dry_run), by_job=True)
        if self.scoring and not step.labelled:
            recent_batches.keep_batches(order, self.scoring.open_batches, self.predicted, self.cluster)
            recent_batches.remove_batches(order, self.scoring.expired)
            labelled, self.left_out = recent_batches.labelled_batches(order, self.scoring.open_batches, self.offered)
            self.offered.update(each.mark for each in labelled)
            order = replace(order, labelled=labelled)
        if order.labelled or not self.predicted:
            outcome = update(order, self.cluster, render_report)
            if order.labelled or self.has_labels:
                self.outcomes.append(outcome)
            if outcome != NOTHING_NEW:
                self._announce(order, outcome)

    def _announce(self, order: Order, outcome: str) -> None:
        """Log an update's outcome and record any takeover at once, since a later step may fail or be killed."""
        log.info("%s", advice.for_job(outcome))
        replaced = order.result["fingerprint"]
        in_force = order.run.select_result()["fingerprint"]
        if in_force == replaced:
            return
        self.has_taken_over = True
        if self.events and self.history:
            self.events.add_takeover(replaced, in_force, outcome)
            self.history.write_report()


def _labels_have_come(path: str) -> bool:
    """Tell whether there are labels at this path, and log it if there are none."""
    if input_has_arrived(path):
        return True
    log.info("No labels have come in %s", redact_address(path))
    return False
