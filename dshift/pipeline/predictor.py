"""A saved model with its indexes built, ready to label batches of rows."""

from collections.abc import Callable, Iterable
from typing import Any

from dshift.io import model_file, records
from dshift.io.location import Location
from dshift.io.model_file import SavedModel
from dshift.io.schema import Encoded
from dshift.neighbors.index import Index, Points
from dshift.neighbors.sharded import build_index
from dshift.pipeline.memory import index_memory, streaming_memory
from dshift.selection.classifier import Classifier, Prediction


def reader_of(folder: Location) -> Callable[[str], Any]:
    return lambda name: records.load(folder / name, model_file.KINDS)


class Predictor:
    def __init__(self, model: SavedModel, read: Callable[[str], Any], memory_limit: int) -> None:
        """`read` gives the content of one of the model's files."""
        self.model, classes = model, len(model.classes)
        room = index_memory(memory_limit, streaming_memory(model.schema)) // len(model.members)

        def index(blocks: Iterable[Points], engine: str | None) -> Index:
            return (
                read(engine).index(Points.join(list(blocks)), classes) if engine else build_index(blocks, classes, room)
            )

        indexes = [index(map(read, files), engine) for files, engine in zip(model.rows, model.engines, strict=True)]
        self._classifier = Classifier(model.members, indexes)

    def predict(self, encoded: Encoded) -> Prediction:
        return self._classifier.predict(lambda inputs: self.model.schema.take(encoded.numbers, encoded.texts, inputs))
