"""Making the next model from the labels that have passed screening, by pooling and perhaps a new selection."""

import datetime
import itertools
import logging
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from dshift.adaptation.error_estimate import from_newest_labels
from dshift.data.files.location import Location
from dshift.data.store import models
from dshift.data.store.models import FittedModel
from dshift.data.store.runs import RunFolder, base_fingerprint, baseline_error
from dshift.decisions.comparison import METRIC_NAMES, describe_performance, single_metric
from dshift.decisions.labeled_predictions import LabeledPredictions
from dshift.decisions.rules import DecisionRule
from dshift.errors import quoted_list
from dshift.lifecycle.drops import TOLERATED_RISE
from dshift.lifecycle.ledger import LedgerEntry, SetAsideReason
from dshift.lifecycle.updates import screening
from dshift.lifecycle.updates.challenger import Challenge
from dshift.lifecycle.updates.forecasts import Forecasts
from dshift.lifecycle.updates.pooling import Pooled, Pooling
from dshift.lifecycle.updates.recorder import new_classes
from dshift.lifecycle.updates.refitting import RefitTasks, map_kinds
from dshift.monitor.findings import MAIN_HARM
from dshift.pipeline import select as select_pipeline
from dshift.pipeline.decision_summary import summarise_decisions
from dshift.pipeline.selection.verdict import is_narrow
from dshift.policy import DEFAULT_POLICY, FULLY_COVERED
from dshift.results.base import strict_json
from dshift.results.updates import UpdateRecord
from dshift.runtime.workers import ClusterOptions
from dshift.settings import fingerprint_of, package_versions

# A selection costs as much as ten nights of refitting. These are the new rows that pay for one, as a share of its own.
RESELECT_GROWTH = 1.0
RESELECT_GROWTH_WITHOUT_MAPS = 0.1  # where nothing else can learn from them
RESELECT_GAIN = 0.1  # the share of the ensemble's risk by which a refitted map must beat it, too
NOISE = "The labels look like noise: no model can predict them. The model stays, and they wait for more like them."
TAKES_OVER = "The updated model takes over."
CONCEPT_DRIFT = "the labels show concept drift"
CORRECTED = "many labels have been corrected"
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
class Successor:
    """Makes the model that follows the one in force.

    Attributes:
        options: The cluster, for any selection.
        run: The run.
        result: The result of the model in force.
        model: That model.
        has_new_source: Whether the user gave another source than the run's.
        new: The ledger's entries that no update has judged.
        look: What the model in force predicts for the rows that are new to it.
    """

    options: ClusterOptions
    run: RunFolder
    result: Result
    model: FittedModel
    has_new_source: bool
    new: Sequence[LedgerEntry]
    look: screening.FirstLook

    @property
    def challenge(self) -> Challenge:
        """The source and the late labels."""
        return self.look.challenge

    def is_faulty(self) -> bool:
        """Return whether a main column of the newest rows is broken, and more are wrong or unsupported than usual."""
        newest = self.look.newest_batches.predictions
        error = from_newest_labels(newest.is_wrong, newest.weights, None)
        if error.low <= self.result["target_error"]["estimate"] + TOLERATED_RISE and not self._has_lost_support:
            return False
        if new_classes(self.model, self.challenge.classes) or self.model.repairs:  # which may explain both
            return False
        harm = self._pooling_in_force.harm_of_newest()
        return harm >= MAIN_HARM

    def reason_to_select(self) -> str | None:
        """Return why the maps must be selected afresh, or None if pooling and refitting will do."""
        if new_classes(self.model, self.challenge.classes):
            return "there is a new class"
        if self.has_new_source:
            return "the source is another"
        if not self.model.threshold_sample:
            return "the model is from before release 0.4"
        if self.model.repairs:  # which were chosen for want of labels
            return "the model repairs a column of its target"
        growth = RESELECT_GROWTH if self._has_refitted_maps else RESELECT_GROWTH_WITHOUT_MAPS
        added_rows = len(self.challenge.rows.entries) - self._rows_at_selection()
        if added_rows >= growth * self.result["rows"]["source"] and not _keeps_up(self.result):
            return f"{added_rows:,} labels have come since the last selection"
        if self._has_lost_support:
            return "many rows lie outside the source"
        return None

    @property
    def _has_lost_support(self) -> bool:
        """Whether a tenth fewer of the newest rows are supported than of the model's own target."""
        newest = self.look.newest_batches.predictions
        usual = self.model.threshold_sample.supported if self.model.threshold_sample else None
        usual_share = 1.0 if usual is None else usual.mean()
        return np.average(newest.supported, weights=newest.weights) < FULLY_COVERED * usual_share

    def _rows_at_selection(self) -> int:
        """Return how many rows the ledger had when the maps were last selected."""
        return self.result.get("update", {}).get("selected_labels", int(self.challenge.labels.is_learned.sum()))

    def pool(self) -> Outcome:
        """Keep the selected ensemble, and combine it with the refitted maps in a log-linear pool (stacking)."""
        if not self.model.classifier.can_adapt:
            return Outcome("The labels are kept. A plain k-NN vote is selected again once its rows grow by a tenth.")
        pooling = self._pooling_in_force
        if pooling.description.has_new_categories:
            return self.select("a column has new categories")
        forecasts = self._forecasts()
        pooled = pooling.extend(forecasts) if forecasts else pooling.start(pooling.newest_quarter())

        fingerprint = fingerprint_of(
            "pool", self.result["fingerprint"], [entry.identity for entry in self.challenge.labels.entries]
        )
        draft = self.challenge.work / "pooled"
        for name in self.model.files:
            (draft / name).write((self._folder / name).read())
        started = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
        result = self.result | {"fingerprint": fingerprint, "started": started, "versions": package_versions()}
        selection = {"selected_labels": self._rows_at_selection(), "drift": self._drift, "reselected": None}
        selection["rates"] = self.result.get("update", {}).get("rates", [1.0])
        return self._outcome(pooled, result, draft, selection)

    def select(self, reason: str, may_be_noise: bool = False) -> Outcome:
        """Run model selection again with the late labels, and fit a log-linear pool around the new ensemble.

        The pool's weights are fitted on the stored prequential predictions. Those are of no use after concept drift,
        corrected labels or a new class, or if the ensemble that is being replaced made them all. The weights are then
        fitted on a holdout set: the newest quarter of the new rows.

        Args:
            reason: Why selection is repeated, for the user.
            may_be_noise: Whether the new labels may be random. The model is then trained on them alone, and they are
                set aside unless it passes a permutation test on the holdout set.
        """
        labels = self.challenge.labels
        drift = self._drift
        among = labels.is_unseen
        forecasts = None
        if reason == CONCEPT_DRIFT:
            is_drifted = labels.newest_batches(among) | (among & may_be_noise)
            first_batch = labels.batches[is_drifted].min()
            drift = labels.entries[int(np.argmax(labels.entry_batches == first_batch))].identity
            among = among & (labels.batches >= first_batch)
        elif reason == CORRECTED:  # the wrong labels may be what looked like concept drift
            is_corrected = np.isin(labels.entry_batches, labels.corrected_batches)
            was_mistaken = any(entry.identity == drift for entry in itertools.compress(labels.entries, is_corrected))
            drift = None if was_mistaken else drift
        elif self._has_refitted_maps and not new_classes(self.model, self.challenge.classes):
            forecasts = self._forecasts()
        held_out = np.zeros(len(among), bool) if forecasts else labels.newest_quarter(among)

        if may_be_noise:  # the model in force has learned all that the older rows can say of them, which is nothing
            rates = np.array([0.0, *(flags.any() for flags in self.challenge.rows.by_table(among))])
        elif drift or not self._has_refitted_maps:
            scored = labels.newest_quarter(among & ~held_out & labels.is_fair)
            rates = self.challenge.schedule(held_out, scored, self.model.schema.batch_width, reason == CONCEPT_DRIFT)
        else:  # the maps of recent rows do the forgetting
            rates = np.ones(len(self.challenge.rows.tables) + 1)
        request = self.challenge.request(rates, held_out, "target" in self.result["inputs"])
        request = replace(request, monitored=self.model.monitored)
        draft = RunFolder(self.challenge.work / "selected")
        result: Result = select_pipeline.select(request, draft, self.options, True, None).to_dict()
        folder = draft.model_folder(result["fingerprint"])
        if may_be_noise and not screening.has_skill(self.challenge.answers(folder, held_out)):
            for entry in self.look.noisy_entries(self.new):
                entry.set_aside(SetAsideReason.NOISE)
            return Outcome(NOISE)

        pooling = self._pooling(folder, models.load_model(folder), drift)
        pooled = pooling.extend(forecasts) if forecasts else pooling.start(held_out)
        if added := new_classes(self.model, self.challenge.classes):
            notice = f"The classes {quoted_list(added)} are new to this model. If they are slips, roll back."
            logging.getLogger("dshift").warning("%s", notice)
            result["warnings"] = [*result["warnings"], notice]
        selection = {"selected_labels": len(held_out), "drift": drift, "reselected": reason, "rates": rates.tolist()}
        return self._outcome(pooled, result, folder, selection)

    @property
    def _has_refitted_maps(self) -> bool:
        """Whether updates refit any maps beside this run's selected ensemble."""
        return bool(map_kinds(self.model, self.challenge.settings))

    @cached_property
    def _pooling_in_force(self) -> Pooling:
        """The pooling around the model in force, which is shared so that its rows are read once."""
        return self._pooling(self._folder, self.model, self._drift)

    def _pooling(self, folder: Location, model: FittedModel, drift: str | None) -> Pooling:
        """Prepare a log-linear pool for the model in a folder. `drift` is the first entry after any concept drift."""
        labels = self.challenge.labels
        is_first = np.array([entry.identity == drift for entry in labels.entries])
        may_be_recent = labels.batches >= labels.entry_batches[is_first].max(initial=0)
        may_be_recent |= labels.is_unseen & (not may_be_recent[labels.is_unseen].any())
        tasks = RefitTasks(replace(self.challenge.trial.champion, folder=folder), self.challenge.settings)
        work = self.challenge.work / "rows" / folder.name
        return Pooling(
            self.challenge.executor, tasks, model, labels, self.challenge.source_tables(), may_be_recent, work
        )

    def _outcome(
        self,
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
        old = self.look.newest_batches.predictions.with_classes_first(
            self.challenge.classes.codes_for(model.classes.values)
        )
        record = UpdateRecord(
            base=base_fingerprint(self.result),
            labels=[entry.identity for entry in self.challenge.labels.entries],
            source_sizes=[list(pair) for pair in self.challenge.source_sizes.items()],
            measure=METRIC_NAMES[rule.kind],
            rows=len(new.labels),
            challenger=single_metric(rule, new.labels, new.predictions, new.weights),
            champion=single_metric(rule, old.labels, old.predictions, old.weights),
            pool=pooled.candidates,
            newest_date=self.challenge.labels.newest_date,
            **selection,
        )
        groups = self.challenge.labels.groups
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
        if "monitored" in self.result:  # it has not been selected again, and keeps its baseline
            result["monitored"] = self.result["monitored"]

        return Outcome(_in_words(record, rule, old, new), strict_json(result), folder)

    def _forecasts(self) -> Forecasts | None:
        """Return all the prequential predictions of the model in force, or None if it has no pool so far."""
        earlier = Forecasts.load(self._folder) if self.model.classifier.pool else None
        return self._pooling_in_force.with_new_rows(earlier) if earlier else None

    @property
    def _folder(self) -> Location:
        """The folder of the model in force."""
        return self.run.model_folder(self.result["fingerprint"])

    @property
    def _drift(self) -> str | None:
        """The first entry after the last concept drift so far."""
        return self.result.get("update", {}).get("drift")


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
