"""The columns that `predict` writes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.errors import InputError, as_names, listing
from dshift.io.columns.schema import Encoded
from dshift.io.storage.model_file import FittedModel
from dshift.io.table import Table
from dshift.pipeline.predictor import Predictor

OUTPUTS = ("prediction", "confidence", "supported")
PROBABILITY = "probability_"


@dataclass(frozen=True)
class Columns:
    """What the user wants written."""

    keep: Sequence[str] = ()
    probabilities: bool = False
    unassigned: str | None = None  # the prediction of a row that is not supported

    def checked(self, model: FittedModel, table: Table) -> "Columns":
        """With the table's own spelling of each kept column, and its key first."""
        asked = (table.require(name, "given to --keep") for name in as_names(self.keep))
        names = list(dict.fromkeys([*([table.key] if table.key else []), *asked]))
        ours = {*OUTPUTS, *self._probability_names(model)}
        keepable = {*table.types, *table.lists}
        if clash := [name for name in names if name in ours or name not in keepable]:
            raise InputError(
                f"--keep {listing(clash)} is an embedding, or has the name of an output column. Leave it out, or "
                "rename it."
            )
        if self.unassigned is not None and self.unassigned in map(str, model.classes.values):
            raise InputError(f"--unassigned {self.unassigned!r} is one of the classes. Choose other text.")
        return Columns(names, self.probabilities, self.unassigned)

    def _probability_names(self, model: FittedModel) -> list[str]:
        return [f"{PROBABILITY}{value}" for value in model.classes.values] if self.probabilities else []

    def schema(self, model: FittedModel, table: Table) -> pa.Schema:
        if rounded := [name for name in self.keep if name not in table.types and name not in table.lists]:
            raise InputError(
                f"--keep {listing(rounded)} would be rounded on its way to the workers. Save the table as Parquet."
            )
        prediction = model.classes.arrow_type if self.unassigned is None else pa.string()
        outputs = zip(OUTPUTS, (prediction, pa.float64(), pa.bool_()), strict=True)
        probabilities = ((name, pa.float64()) for name in self._probability_names(model))
        return pa.schema(
            [*((name, table.lists.get(name) or table.types[name]) for name in self.keep), *outputs, *probabilities]
        )

    def labelled(self, predictor: Predictor, table: Table, encoded: Encoded) -> Iterator[pa.Table]:
        schema, classes, start = self.schema(predictor.model, table), predictor.model.classes, 0
        columns = [encoded.batch.others[table.as_stored(name)] for name in self.keep]
        for prediction in predictor.predictions(table, encoded):
            kept = [column.slice(start, len(prediction.codes)) for column in columns]
            labels, start = classes.decode(prediction.codes), start + len(prediction.codes)
            if self.unassigned is not None:
                labels = pc.if_else(
                    prediction.supported, pa.array(map(str, classes.values)).take(prediction.codes), self.unassigned
                )
            probabilities = np.ascontiguousarray(prediction.proba.T).round(6) if self.probabilities else ()
            yield pa.table(
                [*kept, labels, prediction.confidence.round(6), prediction.supported, *probabilities], schema.names
            ).cast(schema)
