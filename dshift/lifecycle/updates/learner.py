"""An update from the ledger to the next model: screen the new labels, select afresh if that pays, and pool.

Labels that would mislead any model are set aside first: unproven classes, labels with selection bias, and noise. All
others are learned. No contest decides whether they are, since a candidate that is no good gets no weight.
"""

import datetime
import itertools
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dshift.adaptation.error_estimate import from_newest_labels
from dshift.arrays import Array
from dshift.data.files.location import Location
from dshift.data.store import models
from dshift.data.store.models import FittedModel
from dshift.data.store.runs import RunFolder, base_fingerprint, baseline_error, learned_ledger_entries
from dshift.data.tables.table import Table
from dshift.decisions.comparison import METRIC_NAMES, describe_performance, single_metric
from dshift.decisions.labeled_predictions import LabeledPredictions
from dshift.decisions.rules import DecisionRule
from dshift.errors import quoted_list
from dshift.lifecycle.ledger import LedgerEntry, SetAsideReason
from dshift.lifecycle.updates import screening
from dshift.lifecycle.updates.challenger import Challenge, Trial
from dshift.lifecycle.updates.copies import Gathered, gather
from dshift.lifecycle.updates.forecasts import Forecasts
from dshift.lifecycle.updates.late_labels import LateLabels, was_given_to_select
from dshift.lifecycle.updates.marks import StoredMarks, class_hashes, is_among, stored_marks
from dshift.lifecycle.updates.new_classes import find_unproven
from dshift.lifecycle.updates.pooling import Pooled, Pooling
from dshift.lifecycle.updates.recorder import confirmed_labels, new_classes
from dshift.lifecycle.updates.refitting import RefitTasks, map_kinds
from dshift.pipeline import select as select_pipeline
from dshift.pipeline.decision_summary import summarise_decisions
from dshift.pipeline.prediction.predictor import ModelOnStorage
from dshift.pipeline.selection.verdict import is_narrow
from dshift.policy import DEFAULT_POLICY, FULLY_COVERED
from dshift.results.base import strict_json
from dshift.results.updates import UpdateRecord
from dshift.runtime.executor import Executor
from dshift.runtime.workers import ClusterOptions
from dshift.settings import Settings, fingerprint_of, package_versions

# A selection costs as much as ten nights of refitting. These are the new rows that pay for one, as a share of its own.
RESELECT_GROWTH = 1.0
RESELECT_GROWTH_WITHOUT_MAPS = 0.1  # where nothing else can learn from them
RESELECT_GAIN = 0.1  # the share of the ensemble's risk by which a refitted map must beat it, too
NOISE = "The labels look like noise: no model can predict them. The model stays, and they wait for more like them."
PICKED = (
    "Some labels were set aside: their rows lack a class, or a kind of row, that a usual batch has. Give them again "
    "together with the rest, or label the queue of `predict --review`. If the population has changed, select again."
)
UNPROVEN = (
    "{count:,} rows were not learned, since the labels {labels} look like respellings or placeholders, or are still "
    "too few to tell. Correct them; or if they are new classes, give them to `dshift update`."
)
TAKES_OVER = "The updated model takes over."
CONCEPT_DRIFT = "the labels show concept drift"
Result = dict[str, Any]


class Outcome(NamedTuple):
    """How an update ended.

    Attributes:
        words: That, for the user.
        result: The result of the model that is to take over, if there is one.
        folder: The folder that has its files.
    """

    words: str
    result: Result | None = None
    folder: Location | None = None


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
        unseen_count = labels.is_unseen.sum()
        if unseen_count < screening.LEAST_NEW_ROWS or not labels.rows.standing[labels.of_entries(self.new)].any():
            count = f"{unseen_count:,} rows are new to the model"
            return Outcome(f"The labels are kept. {count}, and an update needs {screening.LEAST_NEW_ROWS}.")
        look = screening.FirstLook.of(challenge)
        if picked := look.biased_entries(self.model):
            return self._without(picked, SetAsideReason.PICKED, PICKED)
        if noisy := look.noisy_entries_before_sound_ones(self.new):
            return self._without(noisy, SetAsideReason.NOISE, "Some labels look like noise, and were set aside.")

        newest = look.newest_batches()
        # A model that knows little but the class prior cannot tell noise from label shift. If that lasts, it is real.
        is_second_try = any(entry.set_aside_reason for entry in self.new)
        is_label_shift = is_second_try and self.model.classifier.source_performance.skill < screening.MIN_SKILL
        if is_label_shift or not screening.looks_like_noise(newest.predictions):
            reason = self._reason_to_select(challenge, newest.predictions)
            return self._select(challenge, look, reason) if reason else self._pool(challenge, look)
        if self.doubted:  # after concept drift, it may take them all to show what the labels now follow
            entries = sorted([*self.entries, *self.doubted], key=lambda entry: entry.folder.name)
            return replace(self, entries=entries, new=[*self.doubted, *self.new], doubted=()).learn()
        return self._select(challenge, look, CONCEPT_DRIFT, may_be_noise=True)

    def _without(self, entries: Sequence[LedgerEntry], reason: SetAsideReason, words: str) -> Outcome:
        """Set some entries aside, and learn without them if any new entry is left."""
        for entry in entries:
            entry.set_aside(reason)
        others, new = ([entry for entry in some if entry not in entries] for some in (self.entries, self.new))
        if not new:
            return Outcome(f"The model stays. {words}")
        outcome = replace(self, entries=others, new=new).learn()
        return outcome._replace(words=f"{outcome.words} {words}")

    def _reason_to_select(self, challenge: Challenge, newest: LabeledPredictions) -> str | None:
        """Return why the maps must be selected afresh, or None if pooling and refitting will do."""
        if screening.shows_concept_drift(newest):
            return CONCEPT_DRIFT
        if new_classes(self.model, challenge.classes):
            return "there is a new class"
        if self.has_new_source:
            return "the source is another"
        if not self.model.threshold_sample:
            return "the model is from before release 0.4"
        growth = RESELECT_GROWTH if map_kinds(self.model, challenge.settings) else RESELECT_GROWTH_WITHOUT_MAPS
        added_rows = len(challenge.rows.entries) - self._rows_at_selection(challenge.labels)
        if added_rows >= growth * self.result["rows"]["source"] and not _keeps_up(self.result):
            return f"{added_rows:,} labels have come since the last selection"
        usual = self.model.threshold_sample.supported
        if np.average(newest.supported, weights=newest.weights) < FULLY_COVERED * (
            1 if usual is None else usual.mean()
        ):
            return "many rows lie outside the source"
        return None

    def _rows_at_selection(self, labels: LateLabels) -> int:
        """Return how many rows the ledger had when the maps were last selected."""
        learned = set(learned_ledger_entries(self.result))
        known = [entry for entry in self.entries if entry.identity in learned or was_given_to_select(entry)]
        return self.result.get("update", {}).get("selected_labels", int(labels.of_entries(known).sum()))

    def _pool(self, challenge: Challenge, look: screening.FirstLook) -> Outcome:
        """Keep the selected ensemble, and pool it with the refitted maps."""
        labels = challenge.labels
        if not self.model.classifier.can_adapt:
            return Outcome("The labels are kept. A plain k-NN vote is selected again once its rows grow by a tenth.")
        pooling = self._pooling(challenge, self._folder, self.model, self._drift)
        if pooling.has_new_categories:
            return self._select(challenge, look, "a column has new categories")
        forecasts = self._forecasts(pooling)
        pooled = pooling.extend(forecasts) if forecasts else pooling.start(pooling.newest_quarter())

        fingerprint = fingerprint_of("pool", self.result["fingerprint"], [entry.identity for entry in self.entries])
        draft = self.work / "pooled"
        for name in self.model.files:
            (draft / name).write((self._folder / name).read())
        started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        result = self.result | {"fingerprint": fingerprint, "started": started, "versions": package_versions()}
        selection = {"selected_labels": self._rows_at_selection(labels), "drift": self._drift, "reselected": None}
        selection["rates"] = self.result.get("update", {}).get("rates", [1.0])
        return self._outcome(challenge, look, pooled, result, draft, selection)

    def _select(
        self, challenge: Challenge, look: screening.FirstLook, reason: str, may_be_noise: bool = False
    ) -> Outcome:
        """Select the maps afresh, and pool around them.

        The pool goes on from its forecasts, unless concept drift or a new class has outdated those. Then the newest
        quarter of the new rows is held out to start another. Labels that `may_be_noise` are learned alone, and are set
        aside unless the new model can predict those rows.
        """
        labels = challenge.labels
        drift = self._drift
        among = labels.is_unseen
        forecasts = None
        if reason == CONCEPT_DRIFT:
            is_drifted = labels.newest_batches(among) | (among & may_be_noise)
            first_batch = labels.batches[is_drifted].min()
            drift = self.entries[int(np.argmax(labels.entry_batches == first_batch))].identity
            among = among & (labels.batches >= first_batch)
        elif not new_classes(self.model, challenge.classes):
            forecasts = self._forecasts(self._pooling(challenge, self._folder, self.model, drift))
        held_out = np.zeros(len(among), bool) if forecasts else labels.newest_quarter(among)

        if may_be_noise:  # the model in force has learned all that the older rows can say of them, which is nothing
            rates = np.array([0.0, *(flags.any() for flags in challenge.rows.by_table(among))])
        elif drift or not map_kinds(self.model, challenge.settings):
            scored = labels.newest_quarter(among & ~held_out & labels.is_fair)
            rates = challenge.schedule(held_out, scored, self.model.schema.batch_width)
        else:  # the maps of recent rows do the forgetting
            rates = np.ones(len(challenge.rows.tables) + 1)
        request = challenge.request(rates, held_out, "target" in self.result["inputs"])
        draft = RunFolder(self.work / "selected")
        result: Result = select_pipeline.select(request, draft, self.options, True, None).to_dict()
        folder = draft.model_folder(result["fingerprint"])
        if may_be_noise and not screening.has_skill(challenge.answers(folder, held_out)):
            for entry in look.noisy_entries(self.new):
                entry.set_aside(SetAsideReason.NOISE)
            return Outcome(NOISE)

        pooling = self._pooling(challenge, folder, models.load_model(folder), drift)
        pooled = pooling.extend(forecasts) if forecasts else pooling.start(held_out)
        if added := new_classes(self.model, challenge.classes):
            notice = f"The classes {quoted_list(added)} are new to this model. If they are slips, roll back."
            logging.getLogger("dshift").warning("%s", notice)
            result["warnings"] = [*result["warnings"], notice]
        selection = {"selected_labels": len(held_out), "drift": drift, "reselected": reason, "rates": rates.tolist()}
        return self._outcome(challenge, look, pooled, result, folder, selection)

    def _pooling(self, challenge: Challenge, folder: Location, model: FittedModel, drift: str | None) -> Pooling:
        """Prepare to pool around the model in a folder. `drift` is the first entry after the last concept drift."""
        labels = challenge.labels
        is_first = np.array([entry.identity == drift for entry in self.entries])
        may_be_recent = labels.batches >= labels.entry_batches[is_first].max(initial=0)
        may_be_recent |= labels.is_unseen & (not may_be_recent[labels.is_unseen].any())
        tasks = RefitTasks(replace(challenge.trial.champion, folder=folder), challenge.settings)
        work = self.work / "rows" / folder.name
        return Pooling(self.executor, tasks, model, labels, challenge.source_tables(), may_be_recent, work)

    def _outcome(
        self,
        challenge: Challenge,
        look: screening.FirstLook,
        pooled: Pooled,
        result: Result,
        folder: Location,
        selection: Result,
    ) -> Outcome:
        """Save the updated model in a folder, and complete its result with what the newest labels show of it."""
        model = pooled.model
        assert model.threshold_sample
        models.save_model(folder, model)
        pooled.forecasts.save(folder)
        for entry in self.new:  # an overlapping update that had fewer labels may yet doubt it
            entry.clear_of_noise()

        rule = model.threshold_sample.rule
        new = pooled.newest
        old = look.newest_batches().predictions.with_classes_first(challenge.classes.codes_for(model.classes.values))
        record = UpdateRecord(
            base=base_fingerprint(self.result),
            labels=[entry.identity for entry in self.entries],
            source_sizes=[list(pair) for pair in challenge.source_sizes.items()],
            measure=METRIC_NAMES[rule.kind],
            rows=len(new.labels),
            challenger=single_metric(rule, new.labels, new.predictions, new.weights),
            champion=single_metric(rule, old.labels, old.predictions, old.weights),
            pool=pooled.candidates,
            **selection,
        )
        groups = challenge.labels.groups
        error = from_newest_labels(new.is_wrong, new.weights, None if groups is None else groups[pooled.newest_rows])
        reason = "The candidates were pooled by their risk on the newest labelled rows."
        result = result | {
            "verdict": "decided-by-labels" if is_narrow(error) else "needs-labels",
            "verdict_reason": reason if is_narrow(error) else f"{reason} They are too few to say how good it is.",
            "target_error": asdict(error),
            "decision": summarise_decisions(
                model.threshold_sample, model.classes, model.classifier.prior, pooled.error, DEFAULT_POLICY.decisions
            ),
            "baseline_error": baseline_error(self.result),
            "update": record,
        }

        return Outcome(_in_words(record, rule, old, new), strict_json(result), folder)

    def _forecasts(self, pooling: Pooling) -> Forecasts | None:
        """Return all the prequential predictions of the model in force, or None if it has no pool so far."""
        earlier = Forecasts.load(self._folder) if self.model.classifier.pool else None
        return pooling.with_new_rows(earlier) if earlier else None

    @property
    def _folder(self) -> Location:
        """The folder of the model in force."""
        return self.run.model_folder(self.result["fingerprint"])

    @property
    def _drift(self) -> str | None:
        """The first entry after the last concept drift so far."""
        return self.result.get("update", {}).get("drift")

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
        return Challenge(
            executor=self.executor,
            trial=Trial(ModelOnStorage(self._folder, self.executor.backend.memory, cache)),
            settings=replace(settings, cache=cache.secret_url),
            classes=self.model.classes.extended(list(itertools.compress(spelled, standing))),
            costs=basis.rule if basis and basis.rule.kind == "costs" else None,
            source_sizes=dict(self.result["update"]["source_sizes"] if "update" in self.result else sizes),
            labels=LateLabels(self.entries, rows, self.sources, self.result),
            work=self.work,
        )


def _keeps_up(result: Result) -> bool:
    """Return whether a model's selected ensemble has been compared with refitted maps, and is nearly as good."""
    risks = [candidate["risk"] for candidate in result.get("update", {}).get("pool") or ()]
    return len(risks) > 1 and min(risks) >= (1 - RESELECT_GAIN) * risks[0]


def _in_words(record: UpdateRecord, rule: DecisionRule, old: LabeledPredictions, new: LabeledPredictions) -> str:
    """Describe an update for the user, given the predictions of the newest rows before it and after."""
    sentences = [TAKES_OVER]
    if record.reselected:
        sentences.append(f"Its maps were selected afresh, since {record.reselected}.")
    before, after = (describe_performance(rule, own.labels, own.predictions, own.weights) for own in (old, new))
    sentences.append(f"On {len(old.labels):,} new rows, the model that was in force {before}.")
    sentences.append(f"On the {record.rows:,} newest rows, by which it was pooled, this one {after}.")
    if record.pool and len(record.pool) > 1:
        weights = ", ".join(f"{each.name} {each.weight:.2f}" for each in record.pool)
        sentences.append(f"The weights are: {weights}.")
    return " ".join(sentences)
