"""The columns that `predict` writes. A new one is an option in `options.py`, and an entry of `OUTPUTS` here.

Most columns of a row follow from that row alone. The review queue, and any thresholds of `accept` that its check sets,
depend on the whole batch, so the last functions here revise rows that have been written once.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift import registry
from dshift.adaptation.classifier import Prediction
from dshift.arrays import Array
from dshift.data.features.labels import UNLABELED, Classes
from dshift.data.files.redaction import redact_address
from dshift.data.store.models import FittedModel
from dshift.data.tables.csv_options import CsvOptions
from dshift.data.tables.inputs import open_table
from dshift.data.tables.table import Table
from dshift.decisions.review_queue import ReviewQueue, review_priorities
from dshift.decisions.rules import AcceptancePolicy, Decision, DecisionRule
from dshift.errors import InputError, as_names, quoted_list
from dshift.options import (
    ACCEPTED,
    CONFIDENCE,
    EFFECT,
    MONITORED,
    PREDICTION,
    PROBABILITY,
    REASON,
    REVIEW,
    REVIEW_WEIGHT,
    SUPPORTED,
    OutputOptions,
)
from dshift.pipeline.prediction.explanations import quoted_columns
from dshift.pipeline.prediction.predictor import RowChunk
from dshift.settings import check_count

MAX_REASONS = 20
MAX_COST_ROWS = 2**16  # of a file of costs, that are read
PROBABILITY_DECIMALS = 6
EFFECT_DECIMALS = 3

ColumnTypes = dict[str, pa.DataType]
ColumnValues = Sequence[Array | pa.Array]


@dataclass(frozen=True)
class OutputColumns:
    """The columns of an output: its options, validated against one model and one table.

    Attributes:
        options: The options, with the kept columns as the table spells them.
        classes: The model's classes.
        rule: The rule of `options.decide`, or the run's own. It is read here, so that no worker opens a file of costs.
        quoted: The columns whose cells the explanations quote, with the table's name for each.
        monitored: The user's own model, whose answers are written beside dshift's so that `score` can measure both.
        decision: How probabilities become classes under that rule, once the thresholds have been set.
        promise: The confidence threshold for `options.accept`, once the thresholds have been set.
    """

    options: OutputOptions
    classes: Classes
    rule: DecisionRule
    quoted: dict[str, str]
    monitored: "registry.score_model.MonitoredModel | None" = None
    decision: Decision = field(default_factory=Decision)
    acceptance: AcceptancePolicy | None = None

    @classmethod
    def of(cls, options: OutputOptions, model: FittedModel, table: Table) -> "OutputColumns":
        """Validate the options against a model and a table, and return their columns with no threshold set yet."""
        _validate_options(options)
        own_names = cls(options, model.classes, DecisionRule(), {}, model.monitored)._added_types
        kept = _kept_columns(options, table, own_names)
        if options.unassigned is not None and options.unassigned in map(str, model.classes.values):
            raise InputError(f"--unassigned {options.unassigned!r} is one of the classes. Choose other text.")
        if options.decide:
            rule = resolve_decision_rule(options.decide, model.classes)
        elif model.threshold_sample:
            rule = model.threshold_sample.rule
        else:
            rule = DecisionRule()
        quoted = quoted_columns(model.schema, table) if options.explain else {}
        return cls(replace(options, keep=kept), model.classes, rule, quoted, model.monitored)

    def with_thresholds(self, model: FittedModel) -> "OutputColumns":
        """Return a copy with the thresholds for deciding and accepting, set on the model's sample of its target."""
        accept = self.options.accept
        if model.threshold_sample is None:
            if accept or self.options.decide not in (None, "accuracy"):
                raise InputError(
                    "This model is from before release 0.4, and keeps nothing of its target to set a cut by. Pass "
                    "--realign, or select again."
                )
            return self
        decision = model.threshold_sample.decision(self.rule)
        promise = model.threshold_sample.acceptance_policy(decision, accept, self.options.per_class) if accept else None
        return replace(self, decision=decision, acceptance=promise)

    @property
    def _added_types(self) -> ColumnTypes:
        """The type of each column that dshift adds to the kept ones, in order."""
        types: ColumnTypes = {}
        for group in OUTPUTS:
            types |= group.types(self)
        return types

    def input_columns(self, table: Table) -> list[str]:
        """Return the table's columns that must be read beside the features: the kept ones and the quoted ones."""
        return [*map(table.stored_name, self.options.keep), *self.quoted.values()]

    def schema(self, table: Table) -> pa.Schema:
        """Return the output's Arrow schema, or raise an InputError if staging the table has lost a kept column."""
        rounded = [name for name in self.options.keep if name not in table.types and name not in table.list_types]
        if rounded:
            raise InputError(
                f"--keep {quoted_list(rounded)} would be rounded on its way to the workers. Save the table as Parquet."
            )
        kept_types = {name: table.stored_type(name) for name in self.options.keep}
        return pa.schema(kept_types | self._added_types)

    def predict_rows(self, table: Table, chunk: RowChunk) -> pa.Table:
        """Predict some rows of the table, and return their rows of the output."""
        schema = self.schema(table)
        prediction = chunk.predict(self.decision)
        arrays = [chunk.cells(table.stored_name(name)) for name in self.options.keep]
        for group in OUTPUTS:
            if group.types(self):
                arrays += group.values(self, chunk, prediction)
        return pa.table(arrays, schema.names).cast(schema)


def _validate_options(options: OutputOptions) -> None:
    """Raise an InputError for an option that would be wrong for any model and any table."""
    check_count("explain", options.explain, most=MAX_REASONS)
    if options.accept is not None and not (isinstance(options.accept, numbers.Real) and 0 < options.accept < 1):
        raise InputError(f"--accept must be a share between 0 and 1, such as 0.9, not {options.accept!r}.")
    check_count("review", options.review)
    if options.per_class and options.accept is None:
        raise InputError("--per-class says how the promise of --accept is kept. Give --accept too, such as 0.9.")


def _kept_columns(options: OutputOptions, table: Table, own_names: ColumnTypes) -> list[str]:
    """Return the columns to copy to the output, as the table spells them. Any key of the table comes first."""
    names = [table.key] if table.key else []
    names += [table.require(name, "given to --keep") for name in as_names(options.keep)]
    kept = list(dict.fromkeys(names))
    keepable = {*table.types, *table.list_types}
    refused = [name for name in kept if name in own_names or name not in keepable]
    if refused:
        raise InputError(
            f"--keep {quoted_list(refused)} is an embedding, or has the name of an output column. Leave it out, or "
            "rename it."
        )
    return kept


def resolve_decision_rule(text: str, classes: Classes) -> DecisionRule:
    """Parse the rule that was given to --decide, and look up the class or read the file of costs that it names."""
    rule = DecisionRule.parse(text)
    if rule.kind == "costs":
        return replace(rule, subject=redact_address(rule.subject), costs=_read_cost_matrix(rule.subject, classes))
    if not rule.subject:
        return rule
    (code,) = classes.codes_for([rule.subject])
    if code == UNLABELED:
        raise InputError(
            f"--decide names the class {rule.subject!r}, and the classes are {quoted_list(classes.values)}."
        )
    return replace(rule, code=code)


def cost_file_fingerprints(text: str | None) -> list[str]:
    """Return the fingerprint of any file of costs that --decide names, so that an edit to it changes the settings."""
    rule = DecisionRule.parse(text or "accuracy")
    if rule.kind != "costs":
        return []
    return [open_table(rule.subject, "costs", CsvOptions(header=True)).fingerprint()]


def _read_cost_matrix(file: str, classes: Classes) -> Array:
    """Return the costs in a file as a matrix of shape (true class, predicted class), in the classes' own order.

    The file has a row for each true class, which is named in the first column, and a column for each predicted one.
    """
    table = open_table(file, "costs", CsvOptions(header=True))
    names = list(table.types)
    class_column, *predicted_names = names
    batch = next(table.batches(0, MAX_COST_ROWS, MAX_COST_ROWS, [], names), None)
    true_names = table.exact_values(batch.others[class_column]).to_pylist() if batch else []
    true_codes = classes.codes_for(true_names)
    predicted_codes = classes.codes_for(predicted_names)
    all_codes = list(range(len(classes)))
    if not batch or sorted(true_codes) != all_codes or sorted(predicted_codes) != all_codes:
        raise InputError(
            f"{table.name} must have one row for each true class, named in its first column, and one column for each "
            f"predicted class: {quoted_list(classes.values)}. Its rows are {quoted_list(true_names)}, and its columns "
            f"{quoted_list(predicted_names)}."
        )
    costs = np.column_stack([table.notation.parse_numbers(batch.others[name])[0] for name in predicted_names])
    if not math.isfinite(costs.sum()):
        row, column = np.argwhere(~np.isfinite(costs))[0]
        cell = batch.others[predicted_names[column]][int(row)].as_py()
        raise InputError(
            f"{table.name} has {repr(cell) if cell else 'no cost'} in row {true_names[row]!r}, column "
            f"{predicted_names[column]!r}. Write a plain number."
        )
    return costs[np.ix_(np.argsort(true_codes), np.argsort(predicted_codes))]


class ColumnGroup(NamedTuple):
    """The output columns that one option adds.

    Attributes:
        types: Returns the type of each, by its name. It returns nothing if they were not asked for.
        values: Returns an array for each, for some predicted rows.
    """

    types: Callable[[OutputColumns], ColumnTypes]
    values: Callable[[OutputColumns, RowChunk, Prediction], ColumnValues]


def _prediction_types(columns: OutputColumns) -> ColumnTypes:
    """Return the prediction's type: the label's own, or text if it must also hold the text of --unassigned."""
    return {PREDICTION: columns.classes.arrow_type if columns.options.unassigned is None else pa.string()}


def _prediction_values(columns: OutputColumns, chunk: RowChunk, prediction: Prediction) -> ColumnValues:
    """Return the predicted labels, with any text of --unassigned for the unsupported rows."""
    if columns.options.unassigned is None:
        return [columns.classes.decode(prediction.codes)]
    as_text = pa.array(map(str, columns.classes.values)).take(prediction.codes)
    return [pc.if_else(prediction.supported, as_text, columns.options.unassigned)]


def _confidence_types(columns: OutputColumns) -> ColumnTypes:
    """Return the types of the confidence and the supported flag, which every output has."""
    return {CONFIDENCE: pa.float64(), SUPPORTED: pa.bool_()}


def _confidence_values(columns: OutputColumns, chunk: RowChunk, prediction: Prediction) -> ColumnValues:
    """Return each row's confidence, and whether it is supported."""
    return [prediction.confidence.round(PROBABILITY_DECIMALS), prediction.supported]


def _probability_types(columns: OutputColumns) -> ColumnTypes:
    """Return a column for each class, under --probabilities."""
    if not columns.options.probabilities:
        return {}
    return {f"{PROBABILITY}{label}": pa.float64() for label in columns.classes.values}


def _probability_values(columns: OutputColumns, chunk: RowChunk, prediction: Prediction) -> ColumnValues:
    """Return the rows' probabilities of each class."""
    return list(np.ascontiguousarray(prediction.proba.T).round(PROBABILITY_DECIMALS))


def _accepted_types(columns: OutputColumns) -> ColumnTypes:
    """Return the accepted flag's column, under --accept."""
    return {ACCEPTED: pa.bool_()} if columns.options.accept else {}


def _accepted_values(columns: OutputColumns, chunk: RowChunk, prediction: Prediction) -> ColumnValues:
    """Return whether selective classification accepts each row: it must be both confident and supported."""
    assert columns.acceptance
    return [columns.acceptance.accepts(prediction.codes, prediction.confidence) & prediction.supported]


def _review_types(columns: OutputColumns) -> ColumnTypes:
    """Return the columns of the review queue, under --review."""
    return {REVIEW: pa.bool_(), REVIEW_WEIGHT: pa.float64()} if columns.options.review else {}


def _review_values(columns: OutputColumns, chunk: RowChunk, prediction: Prediction) -> ColumnValues:
    """Return placeholders. Until the queue is filled from the whole batch, each row's weight holds its priority."""
    return [np.zeros(len(prediction.codes), bool), review_priorities(columns.rule, prediction.proba)]


def _reason_types(columns: OutputColumns) -> ColumnTypes:
    """Return the columns of the reasons, and then those of their effects, under --explain."""
    ranks = range(1, (columns.options.explain or 0) + 1)
    return {f"{REASON}{rank}": pa.string() for rank in ranks} | {f"{EFFECT}{rank}": pa.float64() for rank in ranks}


def _reason_values(columns: OutputColumns, chunk: RowChunk, prediction: Prediction) -> ColumnValues:
    """Return each row's reasons in words, and then their effects. A row with too few has nulls for the rest."""
    count = columns.options.explain or 0
    reasons_by_row = chunk.explainer(prediction, columns.quoted).reasons(count)
    word_columns = []
    effect_columns = []
    for rank in range(count):
        reasons = [of_row[rank] if rank < len(of_row) else None for of_row in reasons_by_row]
        words = [reason.words if reason else None for reason in reasons]
        effects = [round(reason.effect, EFFECT_DECIMALS) if reason else None for reason in reasons]
        word_columns.append(pa.array(words, pa.string()))
        effect_columns.append(pa.array(effects, pa.float64()))
    return word_columns + effect_columns


def _monitored_types(columns: OutputColumns) -> ColumnTypes:
    """Return the columns of the monitored model's answers, under the run's --scores."""
    if columns.monitored is None:
        return {}
    classes = columns.monitored.classes
    types = {PREDICTION: classes.arrow_type, CONFIDENCE: pa.float64()}
    if columns.options.probabilities:
        types |= {f"{PROBABILITY}{label}": pa.float64() for label in classes.values}
    return {MONITORED + name: kind for name, kind in types.items()}


def _monitored_values(columns: OutputColumns, chunk: RowChunk, prediction: Prediction) -> ColumnValues:
    """Return the monitored model's class, its confidence and any probabilities. They are null where it has none."""
    assert columns.monitored
    answers = columns.monitored.answers(chunk.given_rows_for)
    numbers = [answers.confidence, *(answers.proba.T if columns.options.probabilities else ())]
    labels = columns.monitored.classes.decode(pa.array(answers.codes, mask=~answers.is_given))
    return [labels, *(pa.array(column, mask=~answers.is_given) for column in numbers)]


OUTPUTS = [
    ColumnGroup(_prediction_types, _prediction_values),
    ColumnGroup(_confidence_types, _confidence_values),
    ColumnGroup(_probability_types, _probability_values),
    ColumnGroup(_accepted_types, _accepted_values),
    ColumnGroup(_review_types, _review_values),
    ColumnGroup(_reason_types, _reason_values),
    ColumnGroup(_monitored_types, _monitored_values),
]


def with_acceptance(predictions: pa.Table, classes: Classes, policy: AcceptancePolicy) -> pa.Table:
    """Return the predictions with the rows accepted that the batch's own thresholds accept."""
    codes = np.zeros(len(predictions), int)
    if policy.class_cuts:  # the text of --unassigned is no class, but its rows are unsupported
        codes = np.maximum(classes.encode(predictions[PREDICTION].combine_chunks()), 0)
    is_accepted = policy.accepts(codes, predictions[CONFIDENCE].to_numpy()) & predictions[SUPPORTED].to_numpy()
    return predictions.set_column(predictions.schema.get_field_index(ACCEPTED), ACCEPTED, pa.array(is_accepted))


def accepted_count(predictions: pa.Table) -> int:
    """Return how many of some predictions are accepted, which is none if they have no such column."""
    return pc.sum(predictions[ACCEPTED], min_count=0).as_py() if ACCEPTED in predictions.column_names else 0


def read_review_priorities(predictions: pa.Table) -> Array:
    """Return each row's priority for review, from predictions whose queue has not been filled yet."""
    return predictions[REVIEW_WEIGHT].to_numpy()


def with_review_queue(predictions: pa.Table, start: int, queue: ReviewQueue) -> pa.Table:
    """Return the predictions of the batch's rows from `start` on, with their flags and weights in its review queue."""
    weights = queue.weights(start, start + len(predictions))
    index = predictions.schema.get_field_index(REVIEW)
    predictions = predictions.set_column(index, REVIEW, pa.array(weights > 0))
    return predictions.set_column(index + 1, REVIEW_WEIGHT, pa.array(weights))
