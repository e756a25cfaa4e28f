"""A model's track record in a history: its labelled predictions, the past misses, and the sound batches so far.

Two small files serve it. `score` keeps a sample of each batch's labelled predictions, and `check` and `predict` keep a
summary of each batch's important columns.
"""

import datetime
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dshift.adaptation.track_record import PredictionSummary, TrackRecord
from dshift.arrays import Array, hashed_uniform
from dshift.data.features.labels import UNLABELED, Classes
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.lifecycle.drops import TOLERATED_RISE, effective_rows
from dshift.methods.effective_sample_size import scaled_to_effective_size
from dshift.methods.log_linear_pooling import batch_discounts
from dshift.methods.top_label_recalibration import fit_top_label_recalibration
from dshift.results.common import Label

FORMAT = 1
MAX_OUTCOME_ROWS = 5000
MAX_OUTCOME_CELLS = 2**17  # rows times classes
MIN_OUTCOME_ROWS = 300
MAX_PRECEDENTS = 30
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

    def read(self, earlier: Sequence[Json], date: datetime.date, model: str, classes: Classes) -> TrackRecord:
        """Return a model's track record.

        Args:
            earlier: The record of each of the job's earlier batches with its `score`, oldest first.
            date: The date of the batch that is being checked.
            model: The model's fingerprint.
            classes: Its classes.
        """
        scored = [record for record in earlier if record["score"] and record["score"]["error"]]
        sound = _sound_batches(scored)
        if not sound:
            return TrackRecord()
        misses = [(record["evidence"], _miss(record)) for record in sound if record["score"]["status"] != "broken"]
        checked = [record for record in sound if record["checked"]][-MAX_PRECEDENTS:]
        files = [self._precedent_file(record["fingerprint"]) for record in reversed(checked)]
        labeled = recalibration = None
        if outcomes := self._discounted_outcomes([record for record in sound if record["model"] == model], classes):
            _, predictions, confidence, labels, weights = outcomes
            labeled = PredictionSummary.of(predictions, confidence, predictions != labels, weights, len(classes))
            recalibration = fit_top_label_recalibration(predictions, confidence, labels, weights, len(classes))
        return TrackRecord(
            labeled=labeled,
            recalibration=recalibration,
            misses=np.array([miss / evidence["scale"] for evidence, miss in misses if evidence]),
            unaided_misses=np.array([miss for evidence, miss in misses if not evidence]),
            has_labels=True,
            age=_age(earlier, sound, date),
            precedents=tuple(file.read() for file in files if file.exists()),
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


def _miss(record: Json) -> float:
    """Return how far a batch's estimate missed. It is shrunk where few labels have measured the error only roughly."""
    error = record["score"]["error"]["value"]
    estimate = record["target_error"]["estimate"]
    rate = (error + estimate) / 2
    label_variance = rate * (1 - rate) * max(0.0, 1 / effective_rows(record["score"]) - 1 / record["rows"])
    return (error - estimate) / np.sqrt(1 + label_variance / MAX_LABEL_NOISE**2)


def _sound_batches(scored: Sequence[Json]) -> list[Json]:
    """Return the scored batches that speak for the next one.

    A broken batch does only while no sound one has followed it, and if its labels show that it did little harm.
    """
    sound = [record for record in scored if record["score"]["status"] != "broken"]
    latest = scored[scored.index(sound[-1]) + 1 :] if sound else scored
    for record in latest:
        usual_error = sound[-1]["score"]["error"]["value"] if sound else record["score"]["usual_error"]
        is_of_values = any(column["status"] == "broken" and column.get("severity") for column in record["columns"])
        if is_of_values and record["score"]["error"]["value"] <= usual_error + TOLERATED_RISE:
            sound.append(record)
    return sound


def _age(earlier: Sequence[Json], sound: Sequence[Json], date: datetime.date) -> float:
    """Return how many batches have passed since the newest labelled one, or would have if the job had not paused."""
    newest = sound[-1]
    days = sorted({datetime.date.fromisoformat(record["date"]).toordinal() for record in earlier} | {date.toordinal()})
    days_since = date.toordinal() - datetime.date.fromisoformat(newest["date"]).toordinal()
    usual_gap = np.sort(np.diff(days))[(len(days) - 2) // 2] if len(days) > 1 else 1
    return float(max(len(earlier) - earlier.index(newest), days_since / usual_gap))
