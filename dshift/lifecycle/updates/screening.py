"""Screening new labels by the predictions of the model in force: for selection bias, noise and concept drift."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array, hashed_uniform
from dshift.data.store.models import FittedModel
from dshift.data.store.runs import learned_ledger_entries
from dshift.decisions.labeled_predictions import LabeledPredictions, has_selection_bias
from dshift.lifecycle.ledger import LedgerEntry
from dshift.lifecycle.updates.challenger import Challenge
from dshift.lifecycle.updates.late_labels import LateLabels
from dshift.lifecycle.updates.refitting import SAMPLING_STREAM
from dshift.methods.permutation_test import SIGNIFICANT_Z

LEAST_NEW_ROWS = 100  # that an update needs, and that one delivery needs to be judged alone
MIN_CORRECTED_SHARE = 0.1
LOOKED_AT_ROWS = 10_000
MIN_SKILL = 0.03  # in Brier score, or as a share of that of guessing. A model with less has little to lose
REFUTED_SLOPE = 0.4  # the calibration slope below which a model has lost most of its skill


def has_skill(predictions: LabeledPredictions) -> bool:
    """Return whether the labels clearly follow the probabilities, by a permutation test."""
    return predictions.skill.z >= SIGNIFICANT_Z


def is_refuted(predictions: LabeledPredictions) -> bool:
    """Return whether the calibration slope is below REFUTED_SLOPE, and significantly below one by a z-test."""
    skill = predictions.skill
    return skill.slope < min(REFUTED_SLOPE, 1 - SIGNIFICANT_Z * skill.slope_error)


def shows_concept_drift(predictions: LabeledPredictions) -> bool:
    """Return whether the calibration slope has collapsed, at a cost in Brier score. A weak model has none to lose."""
    expected_gain = predictions.proba.var(axis=0).sum()  # in Brier score, over predicting the class prior
    return is_refuted(predictions) and expected_gain * (1 - predictions.skill.slope) > MIN_SKILL


def looks_like_noise(predictions: LabeledPredictions) -> bool:
    """Return whether the labels show none of the skill that the model expects, as they also do after concept drift."""
    return is_refuted(predictions) and not has_skill(predictions)


def are_many_corrected(labels: LateLabels) -> bool:
    """Return whether so much of some learned batches has been relabelled that the model must be fitted again."""
    count = labels.is_correction.sum()
    in_those_batches = labels.is_learned & np.isin(labels.batches, labels.corrected_batches)
    return count >= max(LEAST_NEW_ROWS, MIN_CORRECTED_SHARE * in_those_batches.sum())


class Predicted(NamedTuple):
    """Some late rows, as their indices, and the predictions of them by the model in force."""

    rows: Array
    predictions: LabeledPredictions


@dataclass(frozen=True)
class FirstLook:
    """What the model in force predicts for a sample of the rows that are new to it."""

    challenge: Challenge
    sample: Predicted

    @classmethod
    def of(cls, challenge: Challenge) -> "FirstLook":
        """Predict an equal sample of each batch's new rows."""
        labels = challenge.labels
        sizes = np.bincount(labels.batches, labels.is_unseen)
        draws = hashed_uniform(labels.rows.marks.ids, 0, SAMPLING_STREAM)
        room = max(LOOKED_AT_ROWS / np.count_nonzero(sizes), LOOKED_AT_ROWS / 20)
        chosen = labels.is_unseen & (draws * sizes[labels.batches] < room)
        return cls(challenge, Predicted(np.flatnonzero(chosen), challenge.answers(None, chosen)))

    def _among(self, mask: Array) -> Predicted:
        """Return the part of the sample that a mask of all the late rows selects."""
        is_taken = mask[self.sample.rows]
        return Predicted(self.sample.rows[is_taken], self.sample.predictions.take(is_taken))

    @cached_property
    def newest_batches(self) -> Predicted:
        """The newest batch, with as many before it as it takes to have enough labels."""
        labels = self.challenge.labels
        return self._among(labels.newest_batches(labels.is_unseen))

    @property
    def is_backfill(self) -> bool:
        """Whether the model has learned from a later batch than any that is new to it."""
        labels = self.challenge.labels
        return labels.batches[labels.is_unseen].max() < labels.batches[labels.is_learned].max(initial=0)

    def noisy_entries(self, entries: Sequence[LedgerEntry]) -> list[LedgerEntry]:
        """Return those of some entries that the model in force cannot predict. An overlapping update's may be sound."""
        of_each = [self._among(self.challenge.labels.of_entries([entry])).predictions for entry in entries]
        return [entry for entry, own in zip(entries, of_each, strict=True) if len(own.labels) and not has_skill(own)]

    def noisy_entries_before_sound_ones(self, entries: Sequence[LedgerEntry]) -> list[LedgerEntry]:
        """Return the entries that look like noise, if the newest labels do not. No concept drift explains those."""
        if len(entries) < 2 or is_refuted(self.newest_batches.predictions):
            return []
        of_each = [self._among(self.challenge.labels.of_entries([entry])).predictions for entry in entries]
        return [
            entry
            for entry, own in zip(entries, of_each, strict=True)
            if len(own.labels) >= LEAST_NEW_ROWS and looks_like_noise(own)
        ]

    def biased_entries(self, model: FittedModel) -> list[LedgerEntry]:
        """Return the entries that show selection bias, so that their rows are not a fair sample.

        Batches that are biased on their own may be a fair sample together.
        """
        labels = self.challenge.labels
        is_whole = np.array([bool(entry.record.get("whole")) for entry in labels.entries])
        rows, predictions = self._among(~np.isin(labels.batches, labels.entry_batches[is_whole]))
        usual = model.threshold_sample
        if not usual or not len(rows):
            return []
        predictions = predictions.with_classes_first(self.challenge.classes.codes_for(model.classes.values))
        batches = labels.batches[rows]
        decision = model.decision()

        def are_unfair(some: Sequence[int]) -> bool:
            """Return whether the labelled rows of these batches, taken together, show selection bias."""
            return has_selection_bias(usual, decision, predictions.take(np.isin(batches, some)))

        everyone = np.unique(batches).tolist()
        failing = [batch for batch in everyone if are_unfair([batch])]
        failing = failing if len(failing) < 2 or are_unfair(failing) else []
        if len(others := sorted(set(everyone) - set(failing))) > 1 and are_unfair(others):  # each was too small to tell
            failing = everyone
        learned = set(learned_ledger_entries(labels.result))
        return [
            entry
            for entry, batch in zip(labels.entries, labels.entry_batches, strict=True)
            if batch in failing and entry.identity not in learned
        ]
