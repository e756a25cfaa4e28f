"""`update` and `rollback` from end to end."""

import logging
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from dshift.deciding.rules import Rule
from dshift.errors import ChangedError, InputError, listing
from dshift.inputs import record_of, reopened
from dshift.io.columns.classes import Classes
from dshift.io.formats.joined import StackedTable
from dshift.io.location import Location
from dshift.io.storage import model_file, overwriting
from dshift.io.storage.model_file import FittedModel
from dshift.io.storage.run_folder import RunFolder, base_of
from dshift.io.table import Table
from dshift.pipeline import selecting
from dshift.pipeline.execution.attempt import do_once, refuse_changed
from dshift.pipeline.execution.cluster_options import ClusterOptions
from dshift.pipeline.execution.executor import Executor, one_cluster
from dshift.pipeline.reading import survey
from dshift.pipeline.reading.staging import staged
from dshift.pipeline.search.deciding import decision_of
from dshift.pipeline.settings import Settings, fingerprint_of
from dshift.pipeline.updating import label_sets
from dshift.pipeline.updating.challenge import Answers, Challenge, judged, looks_like_noise
from dshift.pipeline.updating.label_sets import LabelSet
from dshift.pipeline.updating.splitting import newest_rows, usable_rows
from dshift.pipeline.updating.trial import Trial
from dshift.selection.target_error import from_newest_rows
from dshift.selection.verdict import is_narrow

LEAST_NEW_ROWS, JUDGED_ROWS = 100, 5000
GIVEN_TO_SELECT = "These were given to select."
Result = dict[str, Any]
Render = Callable[[Result], bytes]


@dataclass(frozen=True)
class Order:
    run: RunFolder
    result: Result  # the champion's
    labelled: Sequence[Table]  # oldest first
    source: Table | None = None  # in place of the run's own
    only_new: bool = (
        False  # whether labels that were judged before are passed over, so that a job never undoes a rollback
    )

    @property
    def settings(self) -> Settings:
        return Settings(**self.result["settings"])

    @property
    def labels_folder(self) -> Location:
        return self.run.location / "labels" / base_of(self.result)

    @property
    def learned(self) -> list[str]:
        """The sets that the champion had."""
        return self.result["update"]["labels"] if "update" in self.result else []


def rollback(run: RunFolder, render: Render) -> Result:
    for name in run.selection().get("earlier", ())[:1]:
        model_file.verify(run.model(name))
    overwriting.refuse_to_replace_page(run.report_file, "run", "run")
    run.write_report(render(result := run.roll_back()))
    return result


def update(order: Order, options: ClusterOptions, render: Render) -> str:
    """Returns what came of it, in words."""
    run, model = order.run, model_file.load_model(order.run.model(order.result["fingerprint"]))
    for table in order.labelled:
        survey.refuse_empty(table)
        table.require(model.label, "the label")
        model.schema.spellings(table)
    overwriting.refuse_to_replace_page(run.report_file, "run", "run")
    given = {label_sets.mark_of(table): table for table in order.labelled}
    stored = label_sets.stored_sets(order.labels_folder)
    done = {
        each.identity
        for each in stored
        if each.record["outcome"] and (order.only_new or each.identity in order.learned)
    }
    words = "The run has had these labels before. Nothing has changed."
    if given := {mark: table for mark, table in given.items() if mark not in done}:
        sources = _sources(order)
        inputs = [*sources, *given.values()]
        fingerprint = fingerprint_of(
            "update",
            order.result["fingerprint"],
            list(given),
            [each.identity for each in stored],
            [table.fingerprint() for table in sources],
        )
        cells = sum(table.rows for table in inputs) * max(model.schema.batch_width, 4) // 20
        with one_cluster():
            work = partial(_update, order, model, given, sources, options)
            words = do_once(work, lambda: None, run, fingerprint, inputs, options, cells)
    if not run.has_report_of((result := run.selection())["fingerprint"]):
        run.write_report(render(result))
    return words


def _sources(order: Order) -> list[Table]:
    if order.source is not None:
        return order.source.parts if isinstance(order.source, StackedTable) else [order.source]
    settings = order.settings
    return reopened(
        order.result["inputs"]["source"], "Pass the run's source as --source.", settings.label, settings.layer
    )


def _earlier_labels(order: Order) -> list[Table]:
    """Those that `select` was given, unless they are gone or were in memory. An update keeps them as its first sets."""
    if "update" in order.result or "labeled" not in order.result["inputs"]:
        return []
    try:
        return reopened(
            order.result["inputs"]["labeled"],
            "To learn from it, pass it to update.",
            order.settings.label,
            order.settings.layer,
        )
    except InputError as error:
        logging.getLogger("dshift").warning("%s", error)
        return []


def _keep(order: Order, given: dict[str, Table], executor: Executor, work: Location) -> list[LabelSet]:
    """Copy the tables into the run. Returns every set."""
    stored, label = label_sets.stored_sets(order.labels_folder), order.settings.label or ""
    first = {} if stored else {label_sets.mark_of(table): table for table in _earlier_labels(order)}
    for mark, table in (first | given).items():
        if mark not in {each.identity for each in stored}:
            rows = staged(executor, table, work / mark)
            added = label_sets.store(
                executor, rows, mark, rows.require(label, "the label"), order.labels_folder, work / mark
            )
            if mark not in given:
                added.judged(GIVEN_TO_SELECT)
    return label_sets.stored_sets(order.labels_folder)


def _update(
    order: Order,
    model: FittedModel,
    given: dict[str, Table],
    sources: list[Table],
    options: ClusterOptions,
    executor: Executor,
    work: Location,
) -> str:
    sets = _keep(order, given, executor, work / "given")
    is_new = [
        each.identity in given or not each.record["outcome"] for each in sets
    ]  # a killed update may have left one
    new = [each for each, flag in zip(sets, is_new, strict=True) if flag]
    try:
        refuse_changed(list(given.values()))
        words, is_noise = _contest(order, model, sets, is_new, sources, options, executor, work)
    except (InputError, ChangedError):
        for each in new:
            if not each.record["outcome"]:
                each.remove()
        raise
    for each in new:
        if is_noise and not each.record["outcome"]:
            each.remove()
        else:
            each.judged(words)
    return words


def _challenge(
    order: Order, model: FittedModel, sets: list[LabelSet], sources: list[Table], executor: Executor, work: Location
) -> Challenge:
    settings, tables = order.settings, [each.table() for each in sets]
    cache = Location.of(settings.cache) if settings.cache else work / "encoded"
    trial = Trial(order.run.model(order.result["fingerprint"]), cache, settings.time, executor.backend.memory)
    marks = executor.map("Reading the labels", {str(i): partial(trial.marks, table) for i, table in enumerate(tables)})
    classes = model.classes
    for table, of_set in zip(tables, marks, strict=True):
        if not of_set.counts:
            raise InputError(
                f"The label {model.label!r} of {table.name} is blank in every row. Update once some are filled in."
            )
        classes = survey.with_target_classes(classes, table, Counter(dict(of_set.counts)))[0]
    costs = model.basis.rule if model.basis and model.basis.rule.kind == "costs" else None
    if costs and (new := _new_classes(model, classes)):
        raise InputError(f"The run has no costs for the labels {listing(new)}. Mend them, or select again.")
    sizes = order.result["update"]["source_sizes"] if "update" in order.result else _class_sizes(order.result)
    sources = [staged(executor, table, work / f"source{i}") for i, table in enumerate(sources)]
    return Challenge(
        executor,
        trial,
        replace(settings, cache=cache.url),
        classes,
        costs,
        dict(sizes),
        sources,
        tables,
        marks,
        usable_rows(marks),
        work,
    )


def _new_classes(model: FittedModel, classes: Classes) -> list[Any]:
    return [value for value in classes.values if value not in model.classes.values]


def _class_sizes(result: Result) -> list[tuple[Any, int]]:
    return [(line["label"], line["source_rows"]) for line in result["classes"]]


def _contest(
    order: Order,
    model: FittedModel,
    sets: list[LabelSet],
    is_new: list[bool],
    sources: list[Table],
    options: ClusterOptions,
    executor: Executor,
    work: Location,
) -> tuple[str, bool]:
    """What came of it, and whether the new labels are noise."""
    challenge = _challenge(order, model, sets, sources, executor, work)
    is_unseen = [each.identity not in order.learned and each.record["outcome"] != GIVEN_TO_SELECT for each in sets]
    unseen, new = challenge.usable_in(is_unseen), challenge.usable_in(is_new)
    if (count := sum(int(flags.sum()) for flags in unseen)) < LEAST_NEW_ROWS or not any(flags.any() for flags in new):
        return (
            f"The labels are kept. {count:,} rows are new to the model, and a challenger needs {LEAST_NEW_ROWS}.",
            False,
        )
    first_rows = [flags & (flags.cumsum() <= JUDGED_ROWS) for flags in new]
    is_strange = sum(flags.sum() for flags in new) >= LEAST_NEW_ROWS and looks_like_noise(
        challenge.answers(None, first_rows)
    )
    unseen = new if is_strange else unseen  # such labels must prove themselves
    held_out, newest = newest_rows(challenge.marks, unseen), len(sets) - is_new.index(True)
    rates = challenge.schedule(held_out, unseen, newest, model.schema.batch_width)
    request = challenge.request(rates, held_out, "target" in order.result["inputs"], newest)
    draft = RunFolder(work / "challenger")
    result = selecting.select(request, draft, options, True, None)
    champion, challenger = (
        challenge.answers(folder, held_out) for folder in (None, draft.model(result["fingerprint"]))
    )
    figures = judged(model.basis.rule if model.basis else Rule(), champion, challenger)
    if is_strange and not figures["skilled"]:
        return (
            "The labels look like noise: no model can predict them. They were not kept, and the model stays.",
            True,
        )
    if figures["wins"]:
        update = {"base": base_of(order.result), "labels": [each.identity for each in sets], "rates": rates.tolist()}
        result |= _measured(result, draft, challenger) | {
            "update": update | figures | {"source_sizes": list(challenge.source_sizes.items())},
        }
        if added := _new_classes(model, challenge.classes):
            notice = f"The classes {listing(added)} are new to this model. If they are slips, roll back."
            logging.getLogger("dshift").warning("%s", notice)
            result["warnings"] = [*result["warnings"], notice]
        _take_over(order, draft, result, sources)
    return _in_words(figures), False


def _measured(result: dict[str, Any], run: RunFolder, challenger: Answers) -> dict[str, Any]:
    """The keys of a challenger's result that its mistakes on the newest rows replace."""
    error, model = (
        from_newest_rows(challenger.codes != challenger.labels),
        model_file.load_model(run.model(result["fingerprint"])),
    )
    assert model.basis
    of_likeliest = from_newest_rows(challenger.proba.argmax(axis=1) != challenger.labels)
    decision = decision_of(model.basis, model.classes, of_likeliest)
    del decision["excess_error"]
    reason = "The model beat the one before it on the newest labelled rows."
    return {
        "verdict": "decided-by-labels" if is_narrow(error) else "needs-labels",
        "verdict_reason": reason if is_narrow(error) else f"{reason} They are too few to say how good it is.",
        "target_error": asdict(error),
        "decision": decision,
    }


def _in_words(figures: dict[str, Any]) -> str:
    outcome = "The challenger takes over" if figures["wins"] else "The model stays, and the labels are kept"
    unsure = not figures["wins"] and figures["challenger"] > figures["champion"]
    return (
        f"{outcome}. On the {figures['rows']:,} newest rows, which neither had seen, the {figures['measure']} is "
        f"{figures['challenger']:.3f} for the challenger and {figures['champion']:.3f} for the model that was in force."
        + " But the challenger's probabilities are worse, or no better than chance."
        * unsure
    )


def _take_over(order: Order, draft: RunFolder, result: Result, sources: list[Table]) -> None:
    run, folder = order.run, draft.model(result["fingerprint"])
    for file in folder.files():
        (run.model(result["fingerprint"]) / file.url[len(folder.url) + 1 :]).write(file.read())
    source = record_of(order.source) if order.source else order.result["inputs"]["source"]
    # Its target is rows that have labels, so there is nothing to `ask` about.
    inputs = {role: {"name": given["name"], "url": None} for role, given in result["inputs"].items()} | {
        "source": source
    }
    refuse_changed(sources)
    if run.selection()["fingerprint"] != order.result["fingerprint"]:
        raise ChangedError(f"The model of {run.location} was replaced during this update. Run it again.")
    run.commit(result | {"inputs": inputs, "settings": order.result["settings"]})
