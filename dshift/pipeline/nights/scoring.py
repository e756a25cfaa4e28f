"""A job's [score]: each late label goes to the one recent batch that it is of."""

import datetime
import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.errors import InputError
from dshift.io.storage.history import History
from dshift.io.table import Table
from dshift.io.values import as_times
from dshift.pipeline.matching import Late, Match, label_column
from dshift.pipeline.nights.kept_predictions import KeptPredictions, kept_since

log = logging.getLogger("dshift")
Record = dict[str, Any]


@dataclass(frozen=True)
class Joining:
    """The keys of [score] that say how labels and predictions are joined."""

    key: str
    label: str | None
    date: str | None  # of the labels' batch: a date, or a column that has it
    days: int


@dataclass
class Outcome:
    first: str  # of the recent dates
    records: list[Record]  # of their batches that have predictions
    has_labels: bool
    warnings: list[str] = field(default_factory=list)
    refusal: InputError | None = None  # of some of the labels. The job ends with it, once it has done all else


def score_recent(history: History, labels: Table | None, joining: Joining) -> Outcome:
    """Even with no labels, it keeps tonight's predictions, and ends what a killed job left."""
    first = str(history.date - datetime.timedelta(joining.days))
    records = [each for each in history.records(first, str(history.date)) if "url" in (each["predictions"] or {})]
    kept, outcome = kept_since(history, records, joining.key, first), Outcome(first, records, labels is not None)
    if labels is not None and kept:
        _record(history, labels, joining, kept, outcome)
    scored = 0
    for each in kept:
        entries = history.labels_of(each.record["batch"]).entries()
        if len(entries) > (each.record["score"] or {}).get("entries", 0):
            figures = each.predicted().score_in(history)[0]
            outcome.warnings += figures["warnings"]
            date, count, accuracy = each.record["date"], f"{figures['matched']:,}", 100 * figures["accuracy"]
            log.info("%s: %s labels, of which %.1f%% were predicted", date, count, accuracy)
            scored += 1
    if scored:
        history.draw()
    return outcome


def _record(
    history: History, labels: Table, joining: Joining, kept: Sequence[KeptPredictions], outcome: Outcome
) -> None:
    key, date = labels.require(joining.key, "given to --key"), _as_date(joining.date)
    column = labels.require(joining.date, "given as score.date") if joining.date and not date else None
    label = joining.label or kept[-1].record["predictions"].get("label")
    label = label_column(labels, [key, column or key], label, kept[-1].predicted().table)
    late = Late.read(labels, key, label, column)
    dates = _dates(late, labels, column) if column else np.full(len(late.keys), date or "")
    matches, holders = list[tuple[KeptPredictions, Match]](), dict[str, Array]()
    for each in kept:
        among = (dates == each.record["date"]) if joining.date else None
        if among is None or among.any():
            match = late.match(each.hashes(late.meaning), each.meaning, among)
            if len(match.rows):
                matches.append((each, match))
                outcome.warnings += late.counts(match, each.meaning, among)["warnings"]
                holders[_night_of(each.record, outcome.records)] = match.lines
    held = np.zeros(len(late.keys), int)
    for lines in holders.values():
        held[lines] += 1
    for each, match in matches:
        if (is_plain := held[match.lines] == 1).any():
            truth = late.labels.take(match.lines[is_plain])
            each.predicted().record(history, match.rows[is_plain], truth, str(history.date))
    if not matches:
        outcome.warnings.append(
            f"No label of {labels.name} is of a batch of the last {joining.days} days. Check score.key and score.days."
        )
    elif len(kept) < len(outcome.records) and len(np.unique(late.hashes(kept[-1].meaning))) > np.sum(held > 0):
        outcome.warnings.append(
            f"Some labels of {labels.name} matched no prediction. Those of {len(outcome.records) - len(kept)} recent "
            "batches are gone or changed, or lack the key: score them with `dshift score`."
        )
    if count := int(np.sum(held > 1)):
        mend = 'Say which night they are of: set score.date to a column of that file, or to such as "{date-1}".'
        outcome.refusal = InputError(
            f"{count:,} keys of {labels.name} are in several batches, so their labels were not used. "
            + ("Those batches have one date: give a key that tells their rows apart." if joining.date else mend)
        )


def _night_of(record: Record, records: Sequence[Record]) -> str:
    """The batch; or the one that was sent in its place, on the same date and into the same output."""
    place = record["date"], record["predictions"]["url"]
    return [each["batch"] for each in records if (each["date"], each["predictions"]["url"]) == place][-1]


def learnable(records: Sequence[Record]) -> list[Record]:
    """One record for each batch that was neither broken nor replaced."""
    sound = (each for each in records if each["status"] != "broken" and _night_of(each, records) == each["batch"])
    return list({record["batch"]: record for record in sound}.values())


def _as_date(text: str | None) -> str | None:
    try:
        return str(datetime.date.fromisoformat(text or ""))
    except ValueError:
        return None


def _dates(late: Late, labels: Table, column: str) -> Array:
    assert late.dates is not None
    days = as_times(late.dates).cast(pa.date32(), safe=False)
    if days.null_count:
        cell = late.dates.filter(days.is_null())[0].as_py()
        raise InputError(f"{labels.name}: score.date {column!r} has {cell!r}. Write each batch's date as 2030-01-31.")
    return days.cast(pa.string()).to_numpy(zero_copy_only=False)
