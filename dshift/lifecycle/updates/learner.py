"""An update from the ledger to the next model: which labels are learned from, and whether they show concept drift.

Labels that would mislead any model are set aside first: unproven classes, selection bias, noise and broken rows. All
others are learned. No contest decides whether they are, since a candidate that is no good gets no weight.
"""

import itertools
import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.data.files.location import Location
from dshift.data.store.models import FittedModel
from dshift.data.store.runs import RunFolder
from dshift.data.tables.table import Table
from dshift.errors import quoted_list
from dshift.lifecycle.ledger import LedgerEntry, SetAsideReason
from dshift.lifecycle.updates import screening
from dshift.lifecycle.updates.challenger import Challenge, Trial
from dshift.lifecycle.updates.copies import Gathered, gather
from dshift.lifecycle.updates.late_labels import LateLabels
from dshift.lifecycle.updates.marks import StoredMarks, class_hashes, is_among, stored_marks
from dshift.lifecycle.updates.new_classes import find_unproven
from dshift.lifecycle.updates.recorder import confirmed_labels
from dshift.lifecycle.updates.successor import CONCEPT_DRIFT, CORRECTED, Outcome, Successor
from dshift.pipeline.prediction.predictor import ModelOnStorage
from dshift.runtime.executor import Executor
from dshift.runtime.workers import ClusterOptions
from dshift.settings import Settings, fingerprint_of

PICKED = (
    "Some labels were set aside: their rows lack a class, or a kind of row, that a usual batch has. Give them again "
    "together with the rest, or label the queue of `predict --review`. If the population has changed, select again."
)
UNPROVEN = (
    "{count:,} rows were not learned, since the labels {labels} look like respellings or placeholders, or are still "
    "too few to tell. Correct them; or if they are new classes, give them to `dshift update`."
)
OUTDATED = "The labels are of an earlier batch, and the model cannot predict them. It stays, and they are set aside."
FAULTY = "A main column of the rows is broken, so the model stays, and they wait for more like them."
Result = dict[str, Any]


@dataclass(frozen=True)
class Learner:
    """Makes the next model from the one in force and the labels in the ledger.

    Attributes:
        executor: Runs the tasks.
        options: The cluster, for any selection.
        run: The run.
        result: The result of the model in force.
        model: That model.
        sources: The source's seekable tables, by the series of their rows.
        has_new_source: Whether the user gave another source than the run's.
        entries: The ledger's entries that are not set aside.
        new: Those among them that no update has judged.
        doubted: The entries that looked like noise since the model in force took over.
        attempt: The folder of work.
    """

    executor: Executor
    options: ClusterOptions
    run: RunFolder
    result: Result
    model: FittedModel
    sources: dict[str, Table]
    has_new_source: bool
    entries: Sequence[LedgerEntry]
    new: Sequence[LedgerEntry]
    doubted: Sequence[LedgerEntry]
    attempt: Location

    @cached_property
    def work(self) -> Location:
        """The working folder for this set of ledger entries."""
        return self.attempt / fingerprint_of([entry.identity for entry in self.entries])

    def learn(self) -> Outcome:
        """Learn from the labels. A new label that only jobs have brought must first show itself to be a class."""
        newest = len(self.entries) - min(map(self.entries.index, self.new))
        rows = gather(self.executor, self.entries, [each.marks for each in self._stored], newest, self.work / "labels")
        challenge = self._challenge(rows)
        is_new = challenge.labels.of_entries(self.new)
        if corrected := self._corrected_entries(rows, is_new):
            return replace(self, new=[*corrected, *self.new]).learn()
        confirmed = confirmed_labels(self.model, self.entries, self._stored)
        unconfirmed = [label for label in challenge.classes.values if label not in confirmed]
        unproven = find_unproven(challenge, unconfirmed, challenge.labels.batches)
        if not unproven.labels:
            return self._screen(challenge)
        withheld_count = np.sum(unproven.is_withheld & is_new)
        outcome = self._screen(self._challenge(rows.without_labels(unproven.is_withheld)))
        notice = UNPROVEN.format(count=withheld_count, labels=quoted_list(unproven.labels))
        if not withheld_count or notice in outcome.words:  # it was tried again without some entries
            return outcome
        logging.getLogger("dshift").warning("%s", notice)
        return outcome._replace(words=f"{outcome.words} {notice}")

    def _corrected_entries(self, rows: Gathered, is_new: Array) -> list[LedgerEntry]:
        """Return the earlier entries whose unproven labels the new ones correct or confirm.

        Those may all be of one class, so they are judged together with the rows that they first came with.
        """
        is_class = is_among(rows.marks.labels, class_hashes(self.model.classes.values))
        is_corrected = ~is_new & ~is_class & is_among(rows.marks.ids, rows.marks.ids[is_new])
        return [self.entries[index] for index in np.unique(rows.entries[is_corrected])]

    def _screen(self, challenge: Challenge) -> Outcome:
        """Wait if too few rows are new, set aside those with selection bias, and learn from the rest."""
        labels = challenge.labels
        if screening.are_many_corrected(labels):
            challenge = replace(challenge, labels=replace(labels, corrections_are_new=True))
            return self._successor(screening.FirstLook.of(challenge)).select(CORRECTED)
        unseen_count = labels.is_unseen.sum()
        if unseen_count < screening.LEAST_NEW_ROWS or not labels.rows.standing[labels.of_entries(self.new)].any():
            count = f"{unseen_count:,} rows are new to the model"
            return Outcome(f"The labels are kept. {count}, and an update needs {screening.LEAST_NEW_ROWS}.")
        look = screening.FirstLook.of(challenge)
        if picked := look.biased_entries(self.model):
            return self._without(picked, SetAsideReason.PICKED, PICKED)
        if noisy := look.noisy_entries_before_sound_ones(self.new):
            return self._without(noisy, SetAsideReason.NOISE, "Some labels look like noise, and were set aside.")

        return self._learn_unless_misleading(look)

    def _learn_unless_misleading(self, look: screening.FirstLook) -> Outcome:
        """Learn from the new labels, unless they may be noise or their rows are broken. Those wait until they recur."""
        labels = look.challenge.labels
        successor = self._successor(look)
        newest = look.newest_batches.predictions
        is_second_try = any(entry.set_aside_reason for entry in self.new)
        # A model that knows little but the class prior cannot tell noise from label shift. If that lasts, it is real.
        # Nor can a broken column explain its mistakes, since it gains nothing from any column.
        is_weak = self.model.classifier.source_performance.skill < screening.MIN_SKILL
        may_be_noise = screening.looks_like_noise(newest) and not (is_second_try and is_weak)
        has_bad_column = not is_weak and successor.is_faulty()
        is_faulty = has_bad_column and not is_second_try
        if (may_be_noise or is_faulty) and self.doubted and not look.is_backfill:  # what lasts may be the new norm
            entries = sorted([*self.entries, *self.doubted], key=lambda entry: entry.folder.name)
            return replace(self, entries=entries, new=[*self.doubted, *self.new], doubted=()).learn()
        if is_faulty or (may_be_noise and look.is_backfill):
            for entry in self.new:
                if np.any(labels.of_entries([entry]) & labels.newest_batches(labels.is_unseen)):
                    entry.set_aside(SetAsideReason.NOISE)
            return Outcome(FAULTY if is_faulty else OUTDATED)
        # A fault that has lasted has changed what its column means, so earlier predictions say nothing of the new rows.
        if may_be_noise or ((has_bad_column or screening.shows_concept_drift(newest)) and not look.is_backfill):
            return successor.select(CONCEPT_DRIFT, may_be_noise)
        reason = successor.reason_to_select()
        return successor.select(reason) if reason else successor.pool()

    def _successor(self, look: screening.FirstLook) -> Successor:
        """Prepare to make the next model from the rows that were looked at."""
        return Successor(self.options, self.run, self.result, self.model, self.has_new_source, self.new, look)

    def _without(self, entries: Sequence[LedgerEntry], reason: SetAsideReason, words: str) -> Outcome:
        """Set some entries aside, and learn without them if any new entry is left."""
        for entry in entries:
            entry.set_aside(reason)
        others, new = ([entry for entry in some if entry not in entries] for some in (self.entries, self.new))
        if not new:
            return Outcome(f"The model stays. {words}")
        outcome = replace(self, entries=others, new=new).learn()
        return outcome._replace(words=f"{outcome.words} {words}")

    @cached_property
    def _stored(self) -> list[StoredMarks]:
        """Each entry's marks and classes."""
        return stored_marks(self.entries)

    def _challenge(self, rows: Gathered) -> Challenge:
        """Return the ledger's rows with all else that is needed to fit a model to them."""
        settings = Settings(**self.result["settings"])
        spelled = list({value: None for each in self._stored for value in each.classes})
        standing = is_among(class_hashes(spelled), rows.marks.labels[rows.standing])
        cache = Location.of(settings.cache) if settings.cache else self.work / "encoded"
        sizes = [(line["label"], line["source_rows"]) for line in self.result["classes"]]
        basis = self.model.threshold_sample
        folder = self.run.model_folder(self.result["fingerprint"])
        return Challenge(
            executor=self.executor,
            trial=Trial(ModelOnStorage(folder, self.executor.backend.memory, cache)),
            settings=replace(settings, cache=cache.secret_url),
            classes=self.model.classes.extended(list(itertools.compress(spelled, standing))),
            costs=basis.rule if basis and basis.rule.kind == "costs" else None,
            source_sizes=dict(self.result["update"]["source_sizes"] if "update" in self.result else sizes),
            labels=LateLabels(self.entries, rows, self.sources, self.result),
            work=self.work,
        )
