"""A model's track record in a history: its labelled predictions, the past misses, and the sound batches so far.

Two small files serve it. `score` keeps a sample of each batch's labelled predictions, and `check` and `predict` keep a
summary of each batch's important columns.
"""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dshift.adaptation.track_record import PredictionSummary, TrackRecord
from dshift.arrays import Array, hashed_uniform
from dshift.data.features.labels import UNLABELED, Classes, domain_key
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.lifecycle.drops import effective_rows, is_testable
from dshift.lifecycle.precedents import read_precedents
from dshift.methods.effective_sample_size import scaled_to_effective_size
from dshift.methods.log_linear_pooling import batch_discounts
from dshift.methods.top_label_recalibration import fit_top_label_recalibration
from dshift.results.common import Label
from dshift.results.monitored import monitored_records

FORMAT = 1
MAX_OUTCOME_ROWS = 5000
MAX_OUTCOME_CELLS = 2**17  # rows times classes
MIN_OUTCOME_ROWS = 300
MIN_LABELS = 30  # that can recalibrate a model, or show that a class is missing
VANISHED_SHARE = 0.1  # of the rows that are predicted as a class
MAX_LABEL_NOISE = 0.06  # the most that the sampling error of a few labels can add to a miss, on average
SAMPLING_STREAM = 41
Json = dict[str, Any]


class Outcomes(NamedTuple):
    """Some labelled predictions of one batch.

    Attributes:
        classes: The classes that the codes below stand for.
        predictions: The code of each row's predicted class.
        confidence: Its probability.
        labels: The code of its true class.
        weights: How many rows of the batch it stands for.
    """

    classes: Sequence[Label]
    predictions: Array
    confidence: Array
    labels: Array
    weights: Array

    def take(self, rows: Array) -> "Outcomes":
        """Return the rows that a mask or some indices select."""
        return Outcomes(self.classes, *(array[rows] for array in self[1:]))

    def coded_by(self, classes: Classes) -> "Outcomes":
        """Return the rows in a model's codes. Another label has the next code, and another prediction is dropped."""
        codes = np.array(classes.codes_for(list(self.classes)))
        labels = np.where(codes == UNLABELED, len(classes), codes)[self.labels]
        recoded = Outcomes(classes.values, codes[self.predictions], self.confidence, labels, self.weights)
        return recoded.take((recoded.predictions != UNLABELED) & (self.weights > 0) & np.isfinite(self.confidence))


@dataclass(frozen=True)
class TrackRecordFiles:
    """The files of the history in a folder from which track records are made."""

    history: Location

    def keep_outcomes(self, score_name: str, outcomes: Outcomes | None) -> None:
        """Keep a sample of the predictions behind a score, or none if its labels do not represent their batch."""
        file = self._outcomes_file(score_name)
        if outcomes is None:
            file.remove()
            return
        room = max(MIN_OUTCOME_ROWS, min(MAX_OUTCOME_ROWS, MAX_OUTCOME_CELLS // len(outcomes.classes)))
        # Sampling in proportion to the weights keeps the few rows that stand for many.
        chances = np.minimum(1, room * outcomes.weights / outcomes.weights.sum()) if len(outcomes.labels) > room else 1
        is_drawn = hashed_uniform(np.arange(len(outcomes.labels)), 0, SAMPLING_STREAM) < chances
        weights = outcomes.weights / np.maximum(chances, 1e-12)
        sample = outcomes._replace(classes=list(outcomes.classes), weights=weights).take(is_drawn)
        records.save(file, {"format": FORMAT} | sample._asdict())

    def keep_precedent(self, files: str, content: bytes) -> None:
        """Keep the summary of the columns of the batch whose files have this fingerprint."""
        self._precedent_file(files).write(content)

    def read(self, earlier: Sequence[Json], date: datetime.date, result: Json, classes: Classes) -> TrackRecord:
        """Return a model's track record.

        Args:
            earlier: The record of each of the job's earlier batches with its `score`, oldest first.
            date: The date of the batch that is being checked.
            result: The model's result.
            classes: Its classes.
        """
        scored = [record for record in earlier if record["score"] and record["score"]["error"]]
        scored = [record for record in scored if not _is_respelled(record, classes)]
        sound = [record for record in scored if record["score"]["status"] != "broken"]
        precedents = read_precedents(earlier, scored, date, self._precedent_file)
        if not sound:  # any labels that the model has are older than its first batch
            first = next(
                (index for index, record in enumerate(earlier) if record["model"] == result["fingerprint"]), None
            )
            return TrackRecord(age=1.0 if first is None else 1 + _age(earlier, first, date), precedents=precedents)

        labeled = recalibration = None
        outcomes = self._discounted_outcomes([record for record in sound if _speaks_for(record, result)], classes)
        if outcomes and outcomes.weights.sum() >= MIN_LABELS:
            _, predictions, confidence, labels, weights = outcomes
            labeled = PredictionSummary.of(predictions, confidence, predictions != labels, weights, len(classes))
            recalibration = fit_top_label_recalibration(predictions, confidence, labels, weights, len(classes))
        of_monitored = [record for record in monitored_records(sound) if is_testable(record)]
        return replace(
            _misses(sound),
            monitored=_misses(of_monitored) if of_monitored else None,
            labeled=labeled,
            recalibration=recalibration,
            has_labels=True,
            age=_age(earlier, earlier.index(sound[-1]), date),
            domains=tuple({domain_key(name): None for record in sound for name in record.get("domains", ())}),
            precedents=precedents,
        )

    def _discounted_outcomes(self, scored: Sequence[Json], classes: Classes) -> Outcomes | None:
        """Join the latest batches' labelled predictions, with weights that say how many labels each counts for."""
        discounts = batch_discounts(np.array([effective_rows(record["score"]) for record in scored]))
        pieces = []
        for record, discount in zip(scored, discounts, strict=True):
            file = self._outcomes_file(record["score"]["file"])
            if discount and file.exists():
                content = records.load(file)
                own = Outcomes(*(content[name] for name in Outcomes._fields)).coded_by(classes)
                if len(own.labels):
                    pieces.append(own._replace(weights=discount * scaled_to_effective_size(own.weights))[1:])
        return Outcomes(classes.values, *map(np.concatenate, zip(*pieces, strict=True))) if pieces else None

    def _outcomes_file(self, score_name: str) -> Location:
        """Return the file of the labelled predictions behind a score."""
        return self.history / "outcomes" / f"{score_name.removesuffix('.json')}.npz"

    def _precedent_file(self, files: str) -> Location:
        """Return the file of the summary of a batch's columns."""
        return self.history / "columns" / f"{files}.npz"


def _misses(scored: Sequence[Json]) -> TrackRecord:
    """Return a track record that has just the misses of these batches' estimates."""
    return TrackRecord(
        misses=np.array([_miss(record) / record["evidence"]["scale"] for record in scored if record["evidence"]]),
        unaided_misses=np.array([_miss(record) for record in scored if not record["evidence"]]),
    )


def _miss(record: Json) -> float:
    """Return how far a batch's estimate missed. It is shrunk where few labels have measured the error only roughly."""
    error = record["score"]["error"]["value"]
    estimate = record["target_error"]["estimate"]
    rate = (error + estimate) / 2
    label_variance = rate * (1 - rate) * max(0.0, 1 / effective_rows(record["score"]) - 1 / record["rows"])
    return (error - estimate) / np.sqrt(1 + label_variance / MAX_LABEL_NOISE**2)


def _speaks_for(record: Json, result: Json) -> bool:
    """Return whether a batch was predicted by this model, or by a predecessor and is newer than all that it learned."""
    if record["model"] == result["fingerprint"]:
        return True
    learned_until = result.get("update", {}).get("newest_date")
    return bool(learned_until and record["date"] > learned_until and record["model"] in result.get("earlier", ()))


def _is_respelled(record: Json, classes: Classes) -> bool:
    """Return whether a batch's labels have an unknown class, and hardly any of one that is often predicted."""
    measured = record["score"].get("classes", [])  # release 0.3 kept none
    codes = classes.codes_for([each["label"] for each in measured])
    counts = {code: each["rows"] for code, each in zip(codes, measured, strict=True)}
    if not counts.get(UNLABELED):
        return False
    predicted_codes = classes.codes_for([each["label"] for each in record["classes"]])
    for code, predicted in zip(predicted_codes, record["classes"], strict=True):
        expected = predicted["share"] * record["score"]["matched"]
        if code in counts and expected >= MIN_LABELS and counts[code] < VANISHED_SHARE * expected:
            return True
    return False


def _age(earlier: Sequence[Json], index: int, date: datetime.date) -> float:
    """Return how many batches have passed since the one of this index, or would have if the job had not paused."""
    days = [datetime.date.fromisoformat(record["date"]).toordinal() for record in earlier]
    gaps = np.sort(np.diff(np.unique([*days, date.toordinal()])))
    usual_gap = gaps[(len(gaps) - 1) // 2] if len(gaps) else 1
    return float(max(len(earlier) - index, (date.toordinal() - days[index]) / usual_gap))
