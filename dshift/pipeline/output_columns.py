"""The columns that `predict` writes."""

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.deciding.promise import Promise
from dshift.deciding.rules import Decision, Rule
from dshift.errors import InputError, as_names, listing
from dshift.io.columns.schema import Encoded
from dshift.io.storage.model_file import FittedModel
from dshift.io.table import Table
from dshift.pipeline.decision_rules import rule_for
from dshift.pipeline.predictor import Predictor
from dshift.pipeline.settings import check_count

OUTPUTS = ("prediction", "confidence", "supported")
PROBABILITY, REASON, ACCEPTED = "probability_", "reason_", "accepted"
MOST_REASONS = 20
NONE_ACCEPTED = "The batch is broken, so no row is accepted."


@dataclass(frozen=True)
class Columns:
    """What the user wants written."""

    keep: Sequence[str] = ()
    probabilities: bool = False
    unassigned: str | None = None  # the prediction of a row that is not supported
    decide: str | None = None  # in place of the run's own rule
    accept: float | None = None
    explain: int | None = None
    rule: Rule | None = None  # `decide` as `checked` read it, so that no worker opens a file of costs
    decision: Decision = field(default_factory=Decision)  # these two are what `decided` makes of them
    promise: Promise | None = None

    def checked(self, model: FittedModel, table: Table) -> "Columns":
        """With the table's own spelling of each kept column, and its key first."""
        check_count("explain", self.explain, most=MOST_REASONS)
        if self.accept is not None and not (isinstance(self.accept, numbers.Real) and 0 < self.accept < 1):
            raise InputError(f"--accept must be a share between 0 and 1, such as 0.9, not {self.accept!r}.")
        asked = (table.require(name, "given to --keep") for name in as_names(self.keep))
        names = list(dict.fromkeys([*([table.key] if table.key else []), *asked]))
        ours = {*OUTPUTS, *self._probability_names(model), *dict(self._extras)}
        keepable = {*table.types, *table.lists}
        if clash := [name for name in names if name in ours or name not in keepable]:
            raise InputError(
                f"--keep {listing(clash)} is an embedding, or has the name of an output column. Leave it out, or "
                "rename it."
            )
        if self.unassigned is not None and self.unassigned in map(str, model.classes.values):
            raise InputError(f"--unassigned {self.unassigned!r} is one of the classes. Choose other text.")
        return replace(self, keep=names, rule=rule_for(self.decide, model.classes) if self.decide else None)

    def decided(self, model: FittedModel) -> "Columns":
        """With the cuts that this model's target calls for."""
        if model.basis is None:
            if self.accept or self.decide not in (None, "accuracy"):
                raise InputError(
                    "This model is from before release 0.4, and keeps nothing of its target to set a cut by. Pass "
                    "--realign, or select again."
                )
            return self
        decision = model.basis.decision(self.rule)
        return replace(
            self, decision=decision, promise=model.basis.promise(decision, self.accept) if self.accept else None
        )

    @property
    def _extras(self) -> list[tuple[str, pa.DataType]]:
        reasons = [(f"{REASON}{number + 1}", pa.string()) for number in range(self.explain or 0)]
        return [*([(ACCEPTED, pa.bool_())] if self.accept else []), *reasons]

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
            [
                *((name, table.stored_type(name)) for name in self.keep),
                *outputs,
                *probabilities,
                *self._extras,
            ]
        )

    def labelled(self, predictor: Predictor, table: Table, encoded: Encoded) -> Iterator[pa.Table]:
        schema, classes, start = self.schema(predictor.model, table), predictor.model.classes, 0
        columns = [encoded.batch.others[table.as_stored(name)] for name in self.keep]
        for piece in predictor.pieces(table, encoded):
            prediction = predictor.predict(piece, self.decision)
            kept = [column.slice(start, len(prediction.codes)) for column in columns]
            labels, start = classes.decode(prediction.codes), start + len(prediction.codes)
            if self.unassigned is not None:
                labels = pc.if_else(
                    prediction.supported, pa.array(map(str, classes.values)).take(prediction.codes), self.unassigned
                )
            probabilities = np.ascontiguousarray(prediction.proba.T).round(6) if self.probabilities else ()
            outputs = [labels, prediction.confidence.round(6), prediction.supported, *probabilities]
            if self.promise:  # the cut was set in single precision
                sure = prediction.confidence.astype(np.float32) >= self.promise.cut
                outputs.append(sure & prediction.supported)
            if self.explain:
                outputs += predictor.reasons(piece, prediction, self.explain)
            yield pa.table([*kept, *outputs], schema.names).cast(schema)


def none_accepted(predictions: pa.Table) -> pa.Table:
    """For a broken batch, of whose rows nothing can be promised."""
    place = predictions.schema.get_field_index(ACCEPTED)
    return predictions.set_column(place, ACCEPTED, pa.repeat(False, len(predictions)))
