"""`compare`: two runs on the same labelled rows, a span of rows to a task."""

import tempfile
from collections import Counter
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.decide.comparison import CONFIDENCE, MEASURES, Outcomes, paired
from dshift.decide.queue import usable_weights
from dshift.decide.rules import Rule
from dshift.errors import InputError, listing
from dshift.features.labels import UNLABELED, Classes, domain_column, domains_of, queue_weights
from dshift.features.rows import part_spans
from dshift.files.location import Location
from dshift.options import REVIEW_WEIGHT
from dshift.runtime.executor import executor_for
from dshift.runtime.tasks import held
from dshift.runtime.workers import ClusterOptions
from dshift.scan import survey
from dshift.scan.staging import staged
from dshift.serve.predictions import work_of
from dshift.serve.predictor import ModelOnStorage, Predictor
from dshift.store.models import load_model
from dshift.tables.table import BATCH_ROWS, Table

MOST_LISTED = 100  # domains, and classes
# A row's domain, its label, each model's code for its prediction, and its weight in a queue.
Outcome = tuple[str, Any, int, int, float]


@dataclass(frozen=True)
class _Pair:
    models: tuple[ModelOnStorage, ...]
    table: Table
    label: str
    domain: str | None

    def count(self, span: tuple[int, int]) -> Counter[Outcome]:
        predictors = held("bulk", self.models, lambda: [model.load() for model in self.models])
        first, second = (self._predictions(predictor, span) for predictor in predictors)
        labels, domains, weights, weight = list[Any](), list[str](), list[float](), self.table.find(REVIEW_WEIGHT)
        for batch in self.table.batches(*span, BATCH_ROWS, [], [self.label, *filter(None, [self.domain, weight])]):
            weights += np.nan_to_num(queue_weights(self.table, batch), nan=1.0).tolist()
            labels += self.table.exact_values(batch.others[self.label]).to_pylist()
            keys, names = (
                domains_of(self.table, batch, self.domain) if self.domain else (np.zeros(len(batch), int), {0: ""})
            )
            domains += map(names.__getitem__, keys.tolist())
        return Counter(
            row
            for row in zip(domains, labels, first.tolist(), second.tolist(), weights, strict=True)
            if row[1] is not None
        )

    def _predictions(self, predictor: Predictor, span: tuple[int, int]) -> Array:
        decision = predictor.model.decision()
        return np.concatenate([piece.predict(decision).codes for piece in predictor.pieces(self.table, span)])


def compare(folders: tuple[Location, Location], table: Table, options: ClusterOptions) -> dict[str, Any]:
    """The folders are of the two models. They are judged by the first one's rule."""
    run, other = map(load_model, folders)
    survey.refuse_empty(table)
    label = table.find(run.label) or table.find(other.label) or table.require(run.label, "the label")
    for model in (run, other):
        model.schema.spellings(table)
    if not (table.location and table.seekable):  # no folder is shared in which workers could find a copy
        options = ClusterOptions(in_process=True)
    with (
        tempfile.TemporaryDirectory() as scratch,
        executor_for(options, work_of(run, table) + work_of(other, table)) as executor,
    ):
        executor.backend.require([*folders, *table.locations])
        rows = staged(executor, table, Location.of(scratch))
        models = tuple(ModelOnStorage(folder, executor.backend.memory // 2) for folder in folders)
        pair = _Pair(models, rows, label, domain_column(rows, run.domain or other.domain))
        spans = part_spans(rows.rows, max(run.schema.batch_width, other.schema.batch_width))
        counts = sum(
            executor.map("Comparing", {str(span[0]): partial(pair.count, span) for span in spans}), Counter[Outcome]()
        )
    if not counts:
        raise InputError(f"The label {label!r} of {table.name} is blank in every row. Compare once some are filled in.")
    labels = list(dict.fromkeys(row[1] for row in counts))
    if set(run.classes.code_of(labels)) == {UNLABELED}:
        raise InputError(
            f"{table.name} has the labels {listing(labels)}, and the run {listing(run.classes.values)}. "
            "Spell them alike."
        )
    return _report(run.basis.rule if run.basis else Rule(), run.classes, other.classes, counts)


def _report(rule: Rule, classes: Classes, others: Classes, counts: Counter[Outcome]) -> dict[str, Any]:
    domains, labels, first, second, given = zip(*counts, strict=True)
    rows = np.array(list(counts.values()))
    weights = usable_weights(np.array(given), rows)
    unknown = [value for value in dict.fromkeys([*others.values, *labels]) if classes.code_of([value]) == [UNLABELED]]
    everyone = Classes((*classes.values, *{str(value): value for value in unknown}.values()))
    codes = np.array(everyone.code_of(labels)), np.array(first), np.array(everyone.code_of(others.values))[list(second)]
    outcomes, domain_names = Outcomes(*codes, rows, weights).take(weights > 0), np.array(domains, object)[weights > 0]

    def lines(by: Rule, marks: Array, names: Any) -> list[dict[str, Any]]:
        distinct, places = np.unique(marks, return_inverse=True)
        largest = np.sort(np.argsort(-np.bincount(places, outcomes.counts), kind="stable")[:MOST_LISTED])
        return [{"name": names(distinct[place]), **paired(by, outcomes.take(places == place))} for place in largest]

    return {
        "measure": MEASURES[rule.kind],
        "confidence": CONFIDENCE,
        **paired(rule, outcomes),
        "domains": lines(rule, domain_names, str) if any(domains) else [],
        "classes": lines(Rule(), outcomes.truth, everyone.values.__getitem__),  # a class's accuracy is its recall
    }
