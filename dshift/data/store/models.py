"""The saved model: `model.npz`, and beside it the files of any source rows and indexes that it votes with."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from dshift import registry
from dshift.adaptation.classifier import Classifier, Prediction, subset_of_rows
from dshift.adaptation.source import TargetLabels
from dshift.arrays import Array
from dshift.candidates.user import UserCall
from dshift.data.features.labels import Classes
from dshift.data.features.schema import Schema
from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.store.held_out import HELD_OUT_FILE, HeldOutSample
from dshift.decisions.rules import Decision
from dshift.decisions.threshold_sample import ThresholdSample
from dshift.errors import DamagedError, InputError
from dshift.learners.vote import SourceVote
from dshift.methods.active_learning import QueryPool
from dshift.monitor.reference import Reference
from dshift.monitor.repairs import Repairs
from dshift.stored import stored

FORMAT = 6
MODEL_FILE = "model.npz"
QUERY_POOL_FILE = "pool.npz"  # the target rows that `ask` chooses among
# The files that a model may have beside those that it predicts with.
OPTIONAL_FILES = (QUERY_POOL_FILE, HELD_OUT_FILE)
# A file can name these, so they must be imported before it is read.
REGISTERED_CLASSES = (UserCall, QueryPool, HeldOutSample)
FileReader = Callable[[str], Any]  # from the name of one of a model's files to its content


@stored("neighbor-index")
@dataclass(frozen=True)
class NeighborIndex:
    """Where to find source rows by their text or picture, for `Model.neighbors`.

    Attributes:
        feature: The feature by which nearness is measured.
        files: The names of the files, each of which holds some source rows' positions and their values of it.
    """

    feature: str
    files: tuple[str, ...]


@stored("learned-model", target_labels="lessons", threshold_sample="basis")
@dataclass(frozen=True)
class FittedModel:
    """All that `select` learned, as `model.npz` holds it.

    Attributes:
        schema: How a table's columns are read as features.
        classes: The label's values.
        label: The name of the label's column.
        domain: The name of the column that gives a row's domain, if any.
        classifier: The selected maps, with their adapters to the target.
        reference: What is kept of the source and the target, for checking later batches.
        neighbors: The index of the source's texts or pictures, if it reads any.
        threshold_sample: The probabilities that thresholds are set on. A model from before release 0.4 has none.
        target_labels: The target's labelled rows, by the key of their domain, for realigning.
        repairs: What it does about any bad columns of its target, or of the batch that it was realigned to.
        monitored: The user's own model, if its scores were given.
    """

    schema: Schema
    classes: Classes
    label: str
    domain: str | None
    classifier: Classifier
    reference: Reference
    neighbors: NeighborIndex | None = None
    threshold_sample: ThresholdSample | None = None
    target_labels: dict[int, TargetLabels] = field(default_factory=dict)
    repairs: Repairs = field(default_factory=Repairs)
    monitored: "registry.score_model.MonitoredModel | None" = None

    @property
    def files(self) -> list[str]:
        """The names of the files that it needs beside `model.npz`."""
        names: list[str] = []
        for vote in source_votes(self.classifier):
            names += vote.files
        if self.neighbors:
            names += self.neighbors.files
        return names

    def decision(self) -> Decision:
        """Return how probabilities become classes under the run's own decision rule."""
        return self.threshold_sample.decision() if self.threshold_sample else Decision()

    def predict(self, numbers: Array, texts: dict[str, Array], keys: Array | None) -> Prediction:
        """Predict some rows, doing without any cells that its repairs avoid. Its indexes must have been opened.

        Args:
            numbers: The rows as its schema read them, once `repairs.undone` has restored them.
            texts: Their texts, by feature.
            keys: The keys of their domains, if those are known.
        """

        def predict_rows(values: Array, rows: Array | slice) -> Prediction:
            own_texts = {name: text[rows] for name, text in texts.items()}
            rows_for = subset_of_rows(partial(self.schema.take_inputs, values, own_texts), slice(None))
            return self.classifier.predict(rows_for, None if keys is None else keys[rows])

        return self.repairs.predict(numbers, predict_rows)

    def with_cache(self, folder: Location | None) -> "FittedModel":
        """Return a copy whose encoders keep their output in this folder, or with None, nowhere."""
        return replace(self, schema=self.schema.with_cache(folder))


def source_votes(classifier: Classifier) -> list[SourceVote]:
    """Return the members of a classifier that predict by a k-NN vote of source rows."""
    votes = []
    for ensemble in classifier.ensembles:
        votes += [member.head for member in ensemble.maps if isinstance(member.head, SourceVote)]
    return votes


def model_file_reader(folder: Location) -> FileReader:
    """Return the function that reads a model's files from this folder, by their names."""
    return lambda name: records.load(folder / name)


def open_indexes(classifier: Classifier, read: FileReader, memory: Callable[[], int]) -> Classifier:
    """Open a classifier's indexes of the source, if it has any, and return it ready to predict.

    Args:
        classifier: The classifier, as it was saved.
        read: Reads the indexes' files.
        memory: Returns the bytes that the indexes share between them.
    """
    votes = source_votes(classifier)
    for vote in votes:
        vote.open(read, lambda: memory() // len(votes))
    return classifier


def save_model(folder: Location, model: FittedModel) -> None:
    """Write `model.npz`. The path of any cache is left out, since it belongs to this job and not to the model."""
    records.save(folder / MODEL_FILE, {"format": FORMAT, "model": model.with_cache(None)})


def load_model(folder: Location) -> FittedModel:
    """Read `model.npz` as this release or any earlier one wrote it."""
    content = records.load(folder / MODEL_FILE)
    if content["format"] > FORMAT:
        raise InputError(f"{folder} has model format {content['format']}; this dshift reads {FORMAT}. Upgrade dshift.")
    return content["model"]


def verify_model(folder: Location) -> None:
    """Raise a DamagedError for the first of a model's files that is missing or corrupt."""
    for name in load_model(folder).files:
        records.load(folder / name)


def is_model_damaged(folder: Location) -> bool:
    """Return whether any of a model's files is missing or corrupt."""
    try:
        verify_model(folder)
    except DamagedError:
        return True
    return False
