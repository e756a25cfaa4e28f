"""This module runs an update or a rollback of a run's model from end to end."""

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from dshift.data.files import overwriting
from dshift.data.files.location import Location
from dshift.data.store import models
from dshift.data.store.models import FittedModel
from dshift.data.store.runs import RunFolder, base_fingerprint, learned_ledger_entries
from dshift.data.tables.csv_options import parse_csv_options
from dshift.data.tables.inputs import input_record, open_table, open_tables, reopen_input
from dshift.data.tables.table import Table
from dshift.errors import ChangedError, InputError
from dshift.lifecycle.ledger import Ledger, LedgerEntry, SetAsideReason
from dshift.lifecycle.updates.late_labels import was_given_to_select
from dshift.lifecycle.updates.learner import Learner
from dshift.lifecycle.updates.recorder import Labelled, Recorder
from dshift.lifecycle.updates.sources import Source, open_source, stand_in_source
from dshift.lifecycle.updates.successor import TAKES_OVER
from dshift.options import GIVEN_COLUMNS
from dshift.pipeline.scan import survey
from dshift.pipeline.scan.row_copies import open_copy
from dshift.pipeline.scan.source_copy import keep_source, open_source_copy
from dshift.pipeline.scan.staging import stage_table
from dshift.runtime.attempt import refuse_changed_inputs, run_once
from dshift.runtime.executor import Executor, shared_cluster
from dshift.runtime.workers import ClusterOptions
from dshift.settings import Settings, fingerprint_of

ATTEMPTS = 3  # while other updates replace the model
NOTHING_NEW = "The run has had these labels before. Nothing has changed."
SCRAMBLED = "The run has these rows with other labels, and the two agree only by chance. The new ones are set aside."
DRY_RUN = "This is a dry run, so nothing has changed."
WOULD_TAKE_OVER = "The updated model would take over."
Result = dict[str, Any]
Render = Callable[[Result], bytes]


@dataclass(frozen=True)
class Order:
    """An order is a request to update one run with some labelled tables."""

    run: RunFolder
    result: Result  # of the model in force
    labelled: Sequence[Labelled]  # oldest first
    source: Table | None = None  # in place of the run's own
    by_job: bool = False
    dry_run: bool = False  # whether to say what would change, and change nothing

    @property
    def settings(self) -> Settings:
        """Return the settings with which the run was selected."""
        return Settings(**self.result["settings"])

    @property
    def ledger(self) -> Ledger:
        """Return the run's ledger of late labels for this model and its updates."""
        return Ledger(self.run.ledger_folder(base_fingerprint(self.result)))

    @property
    def source_folder(self) -> Location:
        """Return the folder in which the run keeps its copy of the source."""
        return self.run.source_folder(base_fingerprint(self.result))

    @property
    def has_new_source(self) -> bool:
        """Return whether the order has a source, and it is not the one that the run has recorded."""
        recorded = self.result["inputs"]["source"].get("fingerprint")
        return self.source is not None and input_record(self.source)["fingerprint"] != recorded

    def load_model(self) -> FittedModel:
        """Load the model in force."""
        return models.load_model(self.run.model_folder(self.result["fingerprint"]))

    def open_source(self) -> Source:
        """Open the order's source if it has one, or else the run's."""
        if self.source is not None:
            return Source.of(self.source.stacked_tables)
        return open_source(self.result["inputs"]["source"], self.source_folder, self.settings)

    def known_columns(self) -> list[str]:
        """Return the source's columns, or the model's if nothing is left of the source."""
        copy = open_source_copy(self.source_folder, self.settings) if self.source is None else None
        tables = copy.tables if copy else self.open_source().tables
        for table in tables.values():
            return [*table.types, *table.embeddings]
        return self.load_model().schema.columns

    def given_to_select(self) -> list[Labelled]:
        """Return the target labels of the original selection, unless they are gone or were in memory."""
        if "update" in self.result or "labeled" not in self.result["inputs"]:
            return []
        try:
            advice = "To learn from it, pass it to update."
            tables = reopen_input(self.result["inputs"]["labeled"], advice, self.settings.label, self.settings.layer)
        except InputError as error:
            logging.getLogger("dshift").warning("%s", error)
            return []
        return [replace(Labelled.of(table), given_to_select=True) for table in tables]


def update_order(
    run: RunFolder, labelled: Sequence[Any], source: Any, csv: Mapping[str, Any] | None, dry_run: bool = False
) -> Order:
    """Open the tables of an update as the run's own settings say, and return what the update is to do."""
    result = run.select_result()
    settings = Settings(**result["settings"])
    reading = parse_csv_options(csv)
    tables = [open_table(data, "labelled table", reading, settings.label, settings.layer) for data in labelled]
    source_table = None
    if source is not None:
        source_table = open_tables(source, "source", reading, settings.label, settings.ignore, settings.layer)
    for option, column in GIVEN_COLUMNS.items():
        if getattr(settings, option) == column and source_table is not None and not source_table.find(column):
            raise InputError(
                f"This run's estimator was fitted with `{column.strip('()')}`. Give --source those values in a column "
                f"called {column!r}."
            )
    return Order(run, result, [Labelled.of(table) for table in tables], source_table, dry_run=dry_run)


def had_tables(entries: Sequence[LedgerEntry], by_job: bool) -> set[str]:
    """Return the fingerprints of the tables that would add nothing if they were given again."""
    settled = (
        (None, SetAsideReason.ROLLBACK, SetAsideReason.SCRAMBLED, SetAsideReason.NOISE, SetAsideReason.PICKED)
        if by_job
        else (None,)
    )
    return {entry.record.get("table", entry.identity) for entry in entries if entry.set_aside_reason in settled}


def waiting(entries: Sequence[LedgerEntry]) -> list[LedgerEntry]:
    """Return the entries that no update has judged, because it is still under way or was killed."""
    return [entry for entry in entries if not (entry.is_judged or entry.set_aside_reason or was_given_to_select(entry))]


def rollback(run: RunFolder, render: Render) -> int:
    """Restore the run's previous model, and return how many entries of labels were set aside."""
    current = run.select_result()
    brought = list[LedgerEntry]()
    overwriting.refuse_to_replace_page(run.report_file, "run", "run")
    for name in current.get("earlier", ())[:1]:
        models.verify_model(run.model_folder(name))
        names = set(learned_ledger_entries(current)) - set(learned_ledger_entries(run.archived_result(name)))
        entries = Ledger(run.ledger_folder(base_fingerprint(current))).entries()
        brought = [entry for entry in entries if entry.identity in names and not was_given_to_select(entry)]
    for entry in brought:  # first, so that no kill leaves them to the next update
        entry.set_aside(SetAsideReason.ROLLBACK)
    run.write_report(render(run.roll_back()))
    return len(brought)


def update(order: Order, options: ClusterOptions, render: Render) -> str:
    """Record the order's labels, put the model that has learned them in force, and return the outcome in words.

    An attempt that fails is repeated if another update has ended meanwhile, up to `ATTEMPTS` in all.
    """
    overwriting.refuse_to_replace_page(order.run.report_file, "run", "run")
    with shared_cluster():
        for attempts_left in reversed(range(ATTEMPTS)):
            before = _state(order)
            try:
                words = _attempt(order, options)
                break
            except Exception:
                order = replace(order, result=order.run.select_result())
                if not attempts_left or _state(order) == before:
                    raise
    if order.dry_run:
        return f"{DRY_RUN} {words.replace(TAKES_OVER, WOULD_TAKE_OVER)}"
    if not order.run.has_report_of((result := order.run.select_result())["fingerprint"]):
        order.run.write_report(render(result))
    return words


def _state(order: Order) -> list[str]:
    """Return a value that changes whenever another update of the run ends.

    That update may have replaced the model, or cleared this one's work away.
    """
    return [order.result["fingerprint"], *(entry.identity for entry in order.ledger.entries() if entry.is_judged)]


def _attempt(order: Order, options: ClusterOptions) -> str:
    """Validate the labelled tables, and try the update once if any labels are new or waiting."""
    model = order.load_model()
    entries = order.ledger.entries()
    for labelled in order.labelled:
        survey.refuse_empty(labelled.table)
        if labelled.labels is None:
            model.schema.match_columns(labelled.table)
            labelled.table.require(model.label, "the label")
            if group := order.settings.group:
                labelled.table.require(group, "the run's --group: add it")
    had = had_tables(entries, order.by_job)
    given = list({each.mark: each for each in order.labelled if each.mark not in had}.values())
    if not (given or waiting(entries)):
        return NOTHING_NEW
    source = order.open_source()
    if not any(map(was_given_to_select, entries)):
        given = [*order.given_to_select(), *given]
    marks = [each.mark for each in order.labelled]
    fingerprint = fingerprint_of("update", order.result["fingerprint"], marks, list(source.tables), order.dry_run)
    inputs = [*source.tables.values(), *(each.table for each in given)]
    cells = sum(table.rows for table in inputs) * max(model.schema.batch_width, 4) // 20
    work = partial(_update, order, model, given, source, options)
    return run_once(work, lambda: None, order.run, fingerprint, inputs, options, cells, keep_other_work=True)


def _update(
    order: Order,
    model: FittedModel,
    given: Sequence[Labelled],
    source: Source,
    options: ClusterOptions,
    executor: Executor,
    work: Location,
) -> str:
    """Add the labels to the ledger, learn from them, and return the outcome in words."""
    copies = _stage_source(order, model, given, source, executor, work)
    ledger = order.ledger.with_drafts_in(work / "ledger") if order.dry_run else order.ledger
    added = Recorder(executor, ledger, model, order.settings, copies, work, order.by_job).record(given)
    own = {entry.identity for entry in added}
    entries = ledger.entries()
    # An overlapping update that met bad input may have set this one's aside with its own.
    entries = [
        replace(entry, files=entry.files - {SetAsideReason.REFUSED.file}) if entry.identity in own else entry
        for entry in entries
    ]
    if not (new := waiting(entries)):
        is_scrambled = any(
            entry.identity in own and entry.set_aside_reason == SetAsideReason.SCRAMBLED for entry in entries
        )
        return SCRAMBLED if is_scrambled else NOTHING_NEW
    if source.warning:
        logging.getLogger("dshift").warning("%s", source.warning)
    live = [entry for entry in entries if not entry.set_aside_reason]
    learned = set(learned_ledger_entries(order.result))
    since = max((place for place, entry in enumerate(entries) if entry.identity in learned), default=0)
    doubted = [entry for entry in entries[since:] if entry.set_aside_reason == SetAsideReason.NOISE]
    learner = Learner(
        executor, options, order.run, order.result, model, copies, order.has_new_source, live, new, doubted, work
    )
    try:
        words, result, folder = learner.learn()
    except InputError:
        for entry in new:
            entry.set_aside(SetAsideReason.REFUSED)
        raise
    if result and folder and not order.dry_run:
        _take_over(order, folder, result, list(source.tables.values()))
    for entry in new:
        entry.judge(words)
    return words


def _stage_source(
    order: Order, model: FittedModel, given: Sequence[Labelled], source: Source, executor: Executor, work: Location
) -> dict[str, Table]:
    """Return the source's tables in a form that workers can seek in, and make sure that the run has a copy of them."""
    if not source.tables:
        entries = order.ledger.entries()
        first = open_copy(entries[0].folder, entries[0].record) if entries else given[0].table
        return stand_in_source(stage_table(executor, first, work / "first"), model, order.settings)
    staged = {name: stage_table(executor, table, work / name) for name, table in source.tables.items()}
    if source.is_original and not order.dry_run:
        is_in_memory = not all(table.address for table in source.tables.values())
        keep_source(executor, order.source_folder, staged, order.settings, is_in_memory, work / "kept")
    return staged


def _take_over(order: Order, folder: Location, result: Result, sources: list[Table]) -> None:
    """Copy the updated model from its folder into the run, and commit it as the model in force.

    It fails if the source has changed, or another update has replaced the model meanwhile.
    """
    run = order.run
    for file in folder.files():
        (run.model_folder(result["fingerprint"]) / file.url[len(folder.url) + 1 :]).write(file.read())
    models.verify_model(run.model_folder(result["fingerprint"]))  # a copy of this job may have cleared the draft away
    source = input_record(order.source) if order.source else order.result["inputs"]["source"]
    # Its target is rows that have labels, so there is nothing to `ask` about.
    inputs = {role: {"name": given["name"], "url": None} for role, given in result["inputs"].items()}
    refuse_changed_inputs(sources)
    if (in_force := run.select_result())["fingerprint"] != order.result["fingerprint"]:
        if result["fingerprint"] not in (in_force["fingerprint"], *in_force["earlier"]):
            run.model_folder(result["fingerprint"]).remove()
        raise ChangedError(f"The model of {run.location} was replaced during this update. Run it again.")
    run.commit(result | {"inputs": inputs | {"source": source}, "settings": order.result["settings"]})
