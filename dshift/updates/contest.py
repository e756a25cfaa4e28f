"""The contest between the model in force, the champion, and a challenger that has all the labels."""

import datetime
import itertools
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dshift.arrays import Array
from dshift.decide.rules import Rule
from dshift.errors import listing
from dshift.evidence.verdict import from_newest_rows, is_narrow
from dshift.files.location import Location
from dshift.monitor.reference import follows_the_calendar
from dshift.runtime.executor import Executor
from dshift.runtime.workers import ClusterOptions
from dshift.search import selection
from dshift.search.assembly import decision_of
from dshift.serve.predictor import ModelOnStorage
from dshift.settings import Settings, fingerprint_of
from dshift.store import models
from dshift.store.ledger import Entry, Reason
from dshift.store.models import FittedModel
from dshift.store.runs import RunFolder, base_of, learned_by
from dshift.tables.table import Table
from dshift.updates.challenger import Answers, Challenge, Trial, judged, looks_like_noise
from dshift.updates.copies import gather
from dshift.updates.marks import Marks, class_hashes, is_among, row_ids
from dshift.updates.recorder import new_classes, stored_marks

HELD_OUT_SHARE, MOST_HELD_OUT = 0.25, 10_000
LEAST_NEW_ROWS, JUDGED_ROWS = 100, 5000
NOISE = "The labels look like noise: no model can predict them. The model stays, and they wait for more like them."
Result = dict[str, Any]


def recency_of(marks: Marks, entries: Array, dates: Array) -> Array:
    """A number for each row, which is larger the newer it is: by its time if all have one, and then by its batch's
    date, its entry and its place. `entries` has each row's entry, and `dates` each entry's date as a number."""
    places = marks.positions.copy()
    for rows in pd.Series(entries).groupby(entries).indices.values():
        if follows_the_calendar(pd.factorize(marks.labels[rows])[0], ()):  # it was sorted by its label, not by time
            places[rows] = marks.contents[rows]
    keys = [places, entries, dates[entries]]
    keys.insert(1 if np.isnan(marks.times).any() else 3, np.nan_to_num(marks.times))
    ranks = np.argsort(np.lexsort(keys))
    if 2 * len(pd.unique(marks.contents)) <= len(marks):  # rows are alike by chance
        return ranks
    return pd.Series(ranks).groupby(marks.contents).transform("min").to_numpy()  # copies stay together


def newest_rows(recency: Array, among: Array) -> Array:
    """Whether each row is in the newest quarter of those."""
    count = min(MOST_HELD_OUT, round(HELD_OUT_SHARE * among.sum()))
    return among & (recency >= np.sort(recency[among])[-count]) if count else among & False


def was_given_to_select(entry: Entry) -> bool:
    return bool(entry.record.get("given_to_select")) or entry.record.get("outcome") == "These were given to select."


class Outcome(NamedTuple):
    words: str
    challenger: Result | None  # if it is to take over
    draft: RunFolder  # that has its model


@dataclass(frozen=True)
class Contest:
    executor: Executor
    run: RunFolder
    result: Result  # these two are the champion's
    model: FittedModel
    sources: dict[str, Table]  # seekable, and by the series of their rows
    entries: Sequence[Entry]  # that are not set aside
    new: Sequence[Entry]  # among those
    doubted: Sequence[Entry]  # that looked like noise since the champion took over
    attempt: Location  # its folder of work

    @cached_property
    def work(self) -> Location:
        return self.attempt / fingerprint_of([entry.identity for entry in self.entries])

    @property
    def draft(self) -> RunFolder:
        return RunFolder(self.work / "challenger")

    def hold(self, options: ClusterOptions) -> Outcome:
        challenge = self._challenge()
        rows, learned = challenge.rows, set(learned_by(self.result))
        was_learned = np.array([entry.identity in learned or was_given_to_select(entry) for entry in self.entries])
        seen = [
            rows.marks.ids[was_learned[rows.entries]],
            *(ids for ids, _ in self._corrected_in_source(rows.marks.ids)),
        ]
        unseen = rows.standing & ~is_among(rows.marks.ids, np.concatenate(seen))
        new = unseen & self._is_new[rows.entries]
        if unseen.sum() < LEAST_NEW_ROWS or not rows.standing[self._is_new[rows.entries]].any():
            count = f"{unseen.sum():,} rows are new to the model"
            return Outcome(f"The labels are kept. {count}, and a challenger needs {LEAST_NEW_ROWS}.", None, self.draft)
        tried = new & (np.random.default_rng(0).random(len(new)) * new.sum() < JUDGED_ROWS)
        first_look = challenge.answers(None, tried) if new.sum() >= LEAST_NEW_ROWS else None
        is_strange = first_look is not None and looks_like_noise(first_look)
        if is_strange and self.doubted:  # if the labels' meaning has changed, it may take them all to show that
            entries = sorted([*self.entries, *self.doubted], key=lambda entry: entry.folder.name)
            return replace(self, entries=entries, new=[*self.doubted, *self.new], doubted=()).hold(options)
        unseen = new if is_strange else unseen  # such labels must prove themselves
        recency = recency_of(rows.marks, rows.entries, self._dates)
        held_out = newest_rows(recency, unseen)
        if is_strange:  # the champion has learned all that the older rows can say of them, which is nothing
            rates = np.append(0.0, rows.ages == 0)
        else:
            scored = newest_rows(recency, unseen & ~held_out)
            rates = challenge.schedule(held_out, scored, self.model.schema.batch_width)
        request = challenge.request(rates, held_out, "target" in self.result["inputs"])
        result = selection.select(request, self.draft, options, True, None)
        champion = challenge.answers(None, held_out)
        challenger = challenge.answers(self.draft.model(result["fingerprint"]), held_out)
        figures = judged(self.model.basis.rule if self.model.basis else Rule(), champion, challenger)
        if first_look is not None and is_strange and not figures["skilled"]:
            self._set_noise_aside(first_look, rows.entries[tried])
            return Outcome(NOISE, None, self.draft)
        for entry in self.new:
            if entry.aside_for or figures["wins"]:  # an overlapping update that had fewer labels may yet doubt it
                entry.clear_of_noise()
        if not figures["wins"]:
            return Outcome(_in_words(figures), None, self.draft)
        update = {"base": base_of(self.result), "labels": [entry.identity for entry in self.entries]}
        update |= {"rates": rates.tolist(), "source_sizes": list(challenge.source_sizes.items())}
        result |= _measured(result, self.draft, challenger) | {"update": update | figures}
        if added := new_classes(self.model, challenge.classes):
            notice = f"The classes {listing(added)} are new to this model. If they are slips, roll back."
            logging.getLogger("dshift").warning("%s", notice)
            result["warnings"] = [*result["warnings"], notice]
        return Outcome(_in_words(figures), result, self.draft)

    @cached_property
    def _is_new(self) -> Array:
        names = {entry.identity for entry in self.new}
        return np.array([entry.identity in names for entry in self.entries])

    @property
    def _dates(self) -> Array:
        """Of each entry's batch. A table is newer than all that came before it."""
        days = [
            datetime.date.fromisoformat(entry.record.get("date") or "0001-01-01").toordinal() for entry in self.entries
        ]
        return np.array(
            [day if day > 1 else latest for day, latest in zip(days, itertools.accumulate(days, max), strict=True)]
        )

    def _corrected_in_source(self, ids: Array) -> list[tuple[Array, Array]]:
        """For each table of the source, the ids of its rows that are among these, and whether each row is."""
        if not any(entry.record.get("corrects_source", True) for entry in self.entries):
            return [(ids[:0], np.zeros(0, bool))] * len(self.sources)
        of_each = [row_ids(series, np.arange(table.rows)) for series, table in self.sources.items()]
        return [(own[flags := is_among(own, ids)], flags) for own in of_each]

    def _challenge(self) -> Challenge:
        settings, stored = Settings(**self.result["settings"]), stored_marks(self.entries)
        newest = len(self.entries) - int(self._is_new.argmax())
        rows = gather(self.executor, self.entries, [each.marks for each in stored], newest, self.work / "labels")
        spelled = list({value: None for each in stored for value in each.classes})
        standing = is_among(class_hashes(spelled), rows.marks.labels[rows.standing])
        cache = Location.of(settings.cache) if settings.cache else self.work / "encoded"
        sizes = [(line["label"], line["source_rows"]) for line in self.result["classes"]]
        basis = self.model.basis
        return Challenge(
            executor=self.executor,
            trial=Trial(
                ModelOnStorage(self.run.model(self.result["fingerprint"]), self.executor.backend.memory, cache)
            ),
            settings=replace(settings, cache=cache.url),
            classes=self.model.classes.extended(list(itertools.compress(spelled, standing))),
            costs=basis.rule if basis and basis.rule.kind == "costs" else None,
            source_sizes=dict(self.result["update"]["source_sizes"] if "update" in self.result else sizes),
            sources=list(self.sources.values()),
            corrected=[flags for _, flags in self._corrected_in_source(rows.marks.ids)],
            rows=rows,
            work=self.work,
        )

    def _set_noise_aside(self, champion: Answers, entries: Array) -> None:
        """Each new entry answers for itself, since an overlapping update may have brought a sound one."""
        for place in np.unique(entries):
            if looks_like_noise(Answers(*(array[entries == place] for array in champion))):
                self.entries[place].set_aside(Reason.NOISE)


def _measured(result: dict[str, Any], run: RunFolder, challenger: Answers) -> dict[str, Any]:
    """The keys of a challenger's result that its mistakes on the newest rows replace."""
    error, model = (
        from_newest_rows(challenger.codes != challenger.labels),
        models.load_model(run.model(result["fingerprint"])),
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
