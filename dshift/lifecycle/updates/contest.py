"""This module runs the champion-challenger test that decides whether an update replaces the model.

The champion is the model in force, and the challenger is fitted with all the labels that have come. Both
are scored on the newest labelled rows, which are held out so that neither has seen them.
"""

import datetime
import itertools
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from dshift.adaptation.error_estimate import ErrorEstimate, correct_for_winners_curse, from_newest_labels
from dshift.arrays import Array, indices_by_key
from dshift.data.features.labels import read_review_weights, read_row_ids
from dshift.data.files.location import Location
from dshift.data.store import models
from dshift.data.store.models import FittedModel
from dshift.data.store.runs import RunFolder, base_fingerprint, learned_ledger_entries, run_group_column
from dshift.data.tables.table import Table
from dshift.decisions.champion_challenger import judge_challenger, looks_like_noise
from dshift.decisions.comparison import describe_performance
from dshift.decisions.labeled_predictions import LabeledPredictions, has_selection_bias
from dshift.decisions.rules import DecisionRule
from dshift.errors import quoted_list
from dshift.lifecycle.ledger import LedgerEntry, SetAsideReason
from dshift.lifecycle.updates.challenger import Challenge, Trial
from dshift.lifecycle.updates.copies import Gathered, gather
from dshift.lifecycle.updates.marks import StoredMarks, class_hashes, is_among, row_ids, stored_marks
from dshift.lifecycle.updates.new_classes import find_unproven
from dshift.lifecycle.updates.newest import newest_rows, recency_of
from dshift.lifecycle.updates.recorder import confirmed_labels, new_classes
from dshift.methods.grouping import MISSING_KEY, groups_by_key
from dshift.methods.horvitz_thompson import resample_by_weight, usable_queue_weights
from dshift.options import REVIEW_WEIGHT
from dshift.pipeline import select as select_pipeline
from dshift.pipeline.prediction.predictor import ModelOnStorage
from dshift.pipeline.selection.decision_summary import summarise_decisions
from dshift.pipeline.selection.verdict import is_narrow
from dshift.policy import DEFAULT_POLICY
from dshift.runtime.executor import Executor
from dshift.runtime.workers import ClusterOptions
from dshift.settings import Settings, fingerprint_of

LEAST_NEW_ROWS = 100
JUDGED_ROWS = 5000
NOISE = "The labels look like noise: no model can predict them. The model stays, and they wait for more like them."
PICKED = (
    "Some labels were set aside: their rows lack a class, or a kind of row, that a usual batch has. Give them again "
    "together with the rest, or label the queue of `predict --review`. If the population has changed, select again."
)
UNPROVEN = (
    "{count:,} rows were not learned, since the labels {labels} look like respellings or placeholders, or are still "
    "too few to tell. Correct them; or if they are new classes, give them to `dshift update`."
)
Result = dict[str, Any]


def was_given_to_select(entry: LedgerEntry) -> bool:
    """Return whether a ledger entry holds the target labels that the original selection was given."""
    return bool(entry.record.get("given_to_select")) or entry.record.get("outcome") == "These were given to select."


class Outcome(NamedTuple):
    """An outcome says in words how a contest ended, and holds the challenger's result if it won."""

    words: str
    challenger: Result | None  # if it is to take over
    draft: RunFolder  # that has its model


@dataclass(frozen=True)
class Contest:
    """A contest compares the model in force with a challenger fitted on the labels in the ledger."""

    executor: Executor
    run: RunFolder
    result: Result  # these two are the champion's
    model: FittedModel
    sources: dict[str, Table]  # seekable, and by the series of their rows
    entries: Sequence[LedgerEntry]  # that are not set aside
    new: Sequence[LedgerEntry]  # among those
    doubted: Sequence[LedgerEntry]  # that looked like noise since the champion took over
    attempt: Location  # its folder of work

    @cached_property
    def work(self) -> Location:
        """Return the working folder for this set of ledger entries."""
        return self.attempt / fingerprint_of([entry.identity for entry in self.entries])

    @property
    def draft(self) -> RunFolder:
        """Return the temporary run folder into which the challenger is fitted."""
        return RunFolder(self.work / "challenger")

    def hold(self, options: ClusterOptions) -> Outcome:
        """Fit a challenger, compare it with the champion on the newest rows, and return the outcome.

        No challenger is fitted if too few rows are new to the model. Entries that show selection bias, or whose
        labels look like noise, are set aside in the ledger. A new label that only jobs have brought must show itself
        to be a class.
        """
        challenge = self._challenge()
        if corrected := self._corrected_entries(challenge.rows):
            return replace(self, new=[*corrected, *self.new]).hold(options)
        confirmed = confirmed_labels(self.model, self.entries, self._stored)
        unconfirmed = [label for label in challenge.classes.values if label not in confirmed]
        unproven = find_unproven(challenge, unconfirmed, batches=self._units[challenge.rows.entries])
        if not unproven.labels:
            return self._hold(challenge, options)
        withheld_count = np.sum(unproven.is_withheld & self._is_new[challenge.rows.entries])
        outcome = self._hold(self._challenge(challenge.rows.without_labels(unproven.is_withheld)), options)
        notice = UNPROVEN.format(count=withheld_count, labels=quoted_list(unproven.labels))
        if not withheld_count or notice in outcome.words:  # it was held again without some entries
            return outcome
        logging.getLogger("dshift").warning("%s", notice)
        return outcome._replace(words=f"{outcome.words} {notice}")

    def _corrected_entries(self, rows: Gathered) -> list[LedgerEntry]:
        """Return the earlier entries whose unproven labels the new ones correct or confirm.

        Those may all be of one class, so they are judged together with the rows that they first came with.
        """
        is_new = self._is_new[rows.entries]
        is_class = is_among(rows.marks.labels, class_hashes(self.model.classes.values))
        is_corrected = ~is_new & ~is_class & is_among(rows.marks.ids, rows.marks.ids[is_new])
        return [self.entries[index] for index in np.unique(rows.entries[is_corrected])]

    def _hold(self, challenge: Challenge, options: ClusterOptions) -> Outcome:
        """Hold the contest on these rows."""
        rows = challenge.rows
        learned = set(learned_ledger_entries(self.result))
        was_learned = np.array([entry.identity in learned or was_given_to_select(entry) for entry in self.entries])
        seen = [
            rows.marks.ids[was_learned[rows.entries] & (rows.marks.labels != 0)],
            *(ids for ids, _ in self._corrected_in_source(rows.marks.ids)),
        ]
        unseen = rows.standing & (challenge.weights > 0) & ~is_among(rows.marks.ids, np.concatenate(seen))
        new = unseen & self._is_new[rows.entries]
        if unseen.sum() < LEAST_NEW_ROWS or not rows.standing[self._is_new[rows.entries]].any():
            count = f"{unseen.sum():,} rows are new to the model"
            return Outcome(f"The labels are kept. {count}, and a challenger needs {LEAST_NEW_ROWS}.", None, self.draft)
        if picked := self._picked(challenge, unseen):
            return self._without(picked, options)
        tried = new & (np.random.default_rng(0).random(len(new)) * new.sum() < JUDGED_ROWS)
        first_look = challenge.answers(None, tried) if new.sum() >= LEAST_NEW_ROWS else None
        is_strange = first_look is not None and looks_like_noise(first_look)
        if is_strange and self.doubted:  # if the labels' meaning has changed, it may take them all to show that
            entries = sorted([*self.entries, *self.doubted], key=lambda entry: entry.folder.name)
            return replace(self, entries=entries, new=[*self.doubted, *self.new], doubted=()).hold(options)
        unseen = new if is_strange else unseen  # such labels must prove themselves
        first_of_batch = np.unique(self._units, return_index=True)[1][self._units]  # a batch's labels trickle in
        recency = recency_of(rows.marks, first_of_batch[rows.entries], self._dates)
        groups = self._groups(rows)
        recency = recency if groups is None else pd.Series(recency).groupby(groups).transform("min").to_numpy()
        held_out = newest_rows(recency, unseen)
        if is_strange:  # the champion has learned all that the older rows can say of them, which is nothing
            rates = np.append(0.0, rows.ages == 0)
        else:
            scored = newest_rows(recency, unseen & ~held_out & challenge.fair)
            rates = challenge.schedule(held_out, scored, self.model.schema.batch_width)
        request = challenge.request(rates, held_out, "target" in self.result["inputs"])
        result = select_pipeline.select(request, self.draft, options, True, None)
        champion = challenge.answers(None, held_out)
        challenger = challenge.answers(self.draft.model_folder(result["fingerprint"]), held_out)
        rule = self.model.threshold_sample.rule if self.model.threshold_sample else DecisionRule()
        rule = replace(rule, code=challenge.classes.codes_for(self.model.classes.values)[rule.code])
        figures = judge_challenger(rule, champion, challenger)
        words = _in_words(rule, figures, champion, challenger)
        if first_look is not None and is_strange and not figures["skilled"]:
            self._set_noise_aside(first_look, rows.entries[tried])
            return Outcome(NOISE, None, self.draft)
        for entry in self.new:
            if (
                entry.set_aside_reason or figures["wins"]
            ):  # an overlapping update that had fewer labels may yet doubt it
                entry.clear_of_noise()
        if not figures["wins"]:
            return Outcome(words, None, self.draft)
        update = {"base": base_fingerprint(self.result), "labels": [entry.identity for entry in self.entries]}
        update |= {"rates": rates.tolist(), "source_sizes": list(challenge.source_sizes.items())}
        of_groups = None if groups is None else groups[held_out]
        result |= _measured(result, self.draft, champion, challenger, of_groups, figures["clearly"])
        result |= {"update": update | figures}
        if added := new_classes(self.model, challenge.classes):
            notice = f"The classes {quoted_list(added)} are new to this model. If they are slips, roll back."
            logging.getLogger("dshift").warning("%s", notice)
            result["warnings"] = [*result["warnings"], notice]
        return Outcome(words, result, self.draft)

    @cached_property
    def _stored(self) -> list[StoredMarks]:
        """Return each entry's marks and classes."""
        return stored_marks(self.entries)

    @cached_property
    def _units(self) -> Array:
        """Return a number for each entry, which the entries of one batch share."""
        return pd.factorize(pd.Series([entry.record.get("batch") or entry.identity for entry in self.entries]))[0]

    def _picked(self, challenge: Challenge, unseen: Array) -> list[LedgerEntry]:
        """Return the entries that show selection bias, so that their rows are not a fair sample.

        Entries that are biased on their own may be a fair sample together.
        """
        is_whole = np.array([bool(entry.record.get("whole")) for entry in self.entries])
        units = self._units[challenge.rows.entries]
        doubted = unseen & ~np.isin(units, self._units[is_whole])
        if not (basis := self.model.threshold_sample) or not doubted.any():
            return []
        tried = doubted & (np.random.default_rng(0).random(len(units)) * doubted.sum() < 2 * JUDGED_ROWS)
        answers = challenge.answers(None, tried).with_classes_first(
            challenge.classes.codes_for(self.model.classes.values)
        )
        units = units[tried]
        decision = self.model.decision()

        def are_unfair(some: Sequence[int]) -> bool:
            """Return whether the labelled rows of these batches, taken together, show selection bias."""
            return has_selection_bias(basis, decision, answers.take(np.isin(units, some)))

        everyone = np.unique(units).tolist()
        failing = [unit for unit in everyone if are_unfair([unit])]
        failing = failing if len(failing) < 2 or are_unfair(failing) else []
        if len(others := sorted(set(everyone) - set(failing))) > 1 and are_unfair(others):  # each was too small to tell
            failing = everyone
        learned = set(learned_ledger_entries(self.result))
        return [
            e
            for e, unit in zip(self.entries, self._units, strict=True)
            if unit in failing and e.identity not in learned
        ]

    def _without(self, picked: Sequence[LedgerEntry], options: ClusterOptions) -> Outcome:
        """Set the biased entries aside, and hold the contest without them if any new entry is left."""
        for entry in picked:
            entry.set_aside(SetAsideReason.PICKED)
        names = {entry.identity for entry in picked}
        entries, new = ([entry for entry in some if entry.identity not in names] for some in (self.entries, self.new))
        if not new:
            return Outcome(f"The model stays. {PICKED}", None, self.draft)
        outcome = replace(self, entries=entries, new=new).hold(options)
        return outcome._replace(words=f"{outcome.words} {PICKED}")

    def _groups(self, rows: Gathered) -> Array | None:
        """Return a group number for each row, or None if the run has no group column.

        Rows share a number only if they are of one group and of one entry. Where a group comes again in a later
        entry, it will do so in later batches too, so it need not be held out as a whole.
        """
        if not (column := run_group_column(self.result)):
            return None
        keys = rows.column(
            column, lambda table, batch: read_row_ids(table, batch, [column], np.arange(len(batch)))[:, 0], np.uint64(0)
        )
        return groups_by_key(
            np.where(keys == MISSING_KEY, keys, keys + rows.entries.astype(np.uint64)), keys[:0]
        ).originals

    def _weights(self, rows: Gathered) -> tuple[Array, Array]:
        """Return each row's Horvitz-Thompson weight, and whether the row is in a fair sample.

        A weight is the number of rows that the row represents. The sample is drawn from each batch by those
        weights.
        """
        is_drawn = np.ones(len(rows.entries), bool)
        is_the_users_own = any(source.find(REVIEW_WEIGHT) for source in self.sources.values())
        weights = (
            np.ones(len(is_drawn)) if is_the_users_own else rows.column(REVIEW_WEIGHT, read_review_weights, np.nan)
        )
        for unit in indices_by_key(self._units[rows.entries]):
            weights[unit] = usable_queue_weights(weights[unit])
            is_drawn[unit] = resample_by_weight(weights[unit], rows.marks.ids[unit])
        return weights, rows.standing & is_drawn

    @cached_property
    def _is_new(self) -> Array:
        """Return whether each entry is among the new ones."""
        names = {entry.identity for entry in self.new}
        return np.array([entry.identity in names for entry in self.entries])

    @property
    def _dates(self) -> Array:
        """Return the date of each entry's batch, as an ordinal.

        A table with no date counts as newer than all that came before it, so it takes the latest date so far.
        """
        days = [
            datetime.date.fromisoformat(entry.record.get("date") or "0001-01-01").toordinal() for entry in self.entries
        ]
        return np.array(
            [day if day > 1 else latest for day, latest in zip(days, itertools.accumulate(days, max), strict=True)]
        )

    def _corrected_in_source(self, ids: Array) -> list[tuple[Array, Array]]:
        """Find the rows of the source that are among `ids`, and so have corrected labels.

        Returns:
            For each table of the source, the ids of those rows and a mask that selects them.
        """
        if not any(entry.record.get("corrects_source", True) for entry in self.entries):
            return [(ids[:0], np.zeros(0, bool))] * len(self.sources)
        of_each = [row_ids(series, np.arange(table.rows)) for series, table in self.sources.items()]
        return [(own[flags := is_among(own, ids)], flags) for own in of_each]

    def _challenge(self, rows: Gathered | None = None) -> Challenge:
        """Gather the ledger's rows unless they are given, with all else that is needed to fit a challenger."""
        settings = Settings(**self.result["settings"])
        stored = self._stored
        newest = len(self.entries) - int(self._is_new.argmax())
        rows = rows or gather(
            self.executor, self.entries, [each.marks for each in stored], newest, self.work / "labels"
        )
        spelled = list({value: None for each in stored for value in each.classes})
        standing = is_among(class_hashes(spelled), rows.marks.labels[rows.standing])
        cache = Location.of(settings.cache) if settings.cache else self.work / "encoded"
        sizes = [(line["label"], line["source_rows"]) for line in self.result["classes"]]
        basis = self.model.threshold_sample
        (weights, fair) = self._weights(rows)
        return Challenge(
            executor=self.executor,
            trial=Trial(
                ModelOnStorage(self.run.model_folder(self.result["fingerprint"]), self.executor.backend.memory, cache)
            ),
            settings=replace(settings, cache=cache.secret_url),
            classes=self.model.classes.extended(list(itertools.compress(spelled, standing))),
            costs=basis.rule if basis and basis.rule.kind == "costs" else None,
            source_sizes=dict(self.result["update"]["source_sizes"] if "update" in self.result else sizes),
            sources=list(self.sources.values()),
            corrected=[flags for _, flags in self._corrected_in_source(rows.marks.ids)],
            rows=rows,
            weights=weights,
            fair=fair,
            work=self.work,
        )

    def _set_noise_aside(self, champion: LabeledPredictions, entries: Array) -> None:
        """Set aside each new entry whose labels look like noise.

        Each is judged on its own, since an overlapping update may have brought a sound one.
        """
        for place in np.unique(entries):
            if looks_like_noise(champion.take(entries == place)):
                self.entries[place].set_aside(SetAsideReason.NOISE)


def _measured(
    result: Result,
    run: RunFolder,
    champion: LabeledPredictions,
    challenger: LabeledPredictions,
    groups: Array | None,
    clearly: bool,
) -> Result:
    """Return the keys of a challenger's result that are replaced by its measured error on the newest rows."""
    model = models.load_model(run.model_folder(result["fingerprint"]))
    own = ErrorEstimate(**result["target_error"])
    errors = [from_newest_labels(answers.is_wrong, answers.weights, groups) for answers in (challenger, champion)]
    error = correct_for_winners_curse(errors[0], errors[1], own, challenger.skill.z, clearly)
    of_likeliest = from_newest_labels(challenger.proba.argmax(axis=1) != challenger.labels, challenger.weights, groups)
    assert model.threshold_sample
    decision = summarise_decisions(
        model.threshold_sample,
        model.classes,
        model.classifier.prior,
        of_likeliest.shifted(error.estimate - errors[0].estimate),
        DEFAULT_POLICY.decisions,
    )
    reason = "The model beat the one before it on the newest labelled rows."
    return {
        "verdict": "decided-by-labels" if is_narrow(error) else "needs-labels",
        "verdict_reason": reason if is_narrow(error) else f"{reason} They are too few to say how good it is.",
        "target_error": asdict(error),
        "decision": decision,
    }


def _in_words(rule: DecisionRule, figures: Result, champion: LabeledPredictions, challenger: LabeledPredictions) -> str:
    """Describe the contest's outcome, and both models' metrics, for the user."""
    outcome = "The challenger takes over" if figures["wins"] else "The model stays, and the labels are kept"
    unsure = not figures["wins"] and figures["challenger"] > figures["champion"]
    old, new = (
        describe_performance(rule, answers.labels, answers.predictions, answers.weights)
        for answers in (champion, challenger)
    )
    return (
        f"{outcome}. On the {figures['rows']:,} newest rows, which neither had seen, the challenger {new}. The model "
        f"that was in force {old}."
        + " But the challenger's probabilities are worse, or no better than chance."
        * unsure
    )
