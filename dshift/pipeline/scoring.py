"""`score`: late labels joined to earlier predictions by a key."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.deciding.figures import corrected_shares
from dshift.errors import InputError, listing
from dshift.inputs import reopened
from dshift.io.formats.frames import FrameTable
from dshift.io.location import Location
from dshift.io.storage import outputs, overwriting
from dshift.io.storage.history import History
from dshift.io.table import Table, picked_rows
from dshift.io.values import canonical
from dshift.monitoring.scoring import figures_of
from dshift.pipeline.matching import columns_of, matched
from dshift.pipeline.output_columns import ACCEPTED, OUTPUTS, PROBABILITY, REASON
from dshift.pipeline.predicting import receipt_of


def score(
    predictions: Table, labels: Table, key: str, label: str | None, history: History | None, out: Location | None
) -> dict[str, Any]:
    origin = _origin(predictions, history)
    if out is not None:
        earlier = filter(None, [*origin.get("run_inputs", ()), origin.get("input", {}).get("url")])
        inputs = [*predictions.locations, *labels.locations, *map(Location.of, earlier)]
        outputs.check_output(out, (".parquet", ".csv"), inputs, kind="labelled rows")
    with tempfile.TemporaryDirectory() as scratch:
        # A Dask frame shows only its first rows until it is written out.
        predictions, labels = (
            table if table.location else table.stage(Location.of(scratch) / str(i))
            for i, table in enumerate((predictions, labels))
        )
        scored = scored_by(predictions, labels, key, label, history)
        if out is not None:
            if (batch := scored.batch()) is None:
                scored.figures["warnings"].append(
                    f"The batch was not found, so {out} has only the columns that were kept, and update may lack some. "
                    "Predict from a file, into Parquet or with --history; or --keep every feature."
                )
            joined = scored.joined(batch or predictions, () if batch else _added(predictions))
            with overwriting.sealing(out, "labelled rows"):
                outputs.write_tables(out, joined.schema, [joined], len(joined))
    return scored.figures


@dataclass(frozen=True)
class Scored:
    figures: dict[str, Any]
    origin: dict[str, Any]
    rows: Array  # the positions of the predictions that have a label
    truth: pa.Array
    label: str  # the model's name for it

    def batch(self) -> Table | None:
        """The table that was labelled, unless it is gone or has changed."""
        try:
            return reopened({"name": "", "url": None} | self.origin.get("input", {}), "")[0]
        except InputError:
            return None

    def joined(self, table: Table, without: Sequence[str] = ()) -> pa.Table:
        """The table's rows that have a label, with that label."""
        left_out = {table.find(self.label), *without}
        names = [name for name in (*table.types, *table.lists) if name not in left_out]
        return picked_rows(table, names, self.rows).append_column(self.label, self.truth)

    def for_update(self) -> Table | None:
        if (batch := self.batch()) is None:
            return None
        table = FrameTable(self.joined(batch), batch.name)
        table.typed, table.notation, table.copied_from = batch.typed, batch.notation, batch.origins
        table.annotations, table.partial_overlap = batch.annotations | {self.label}, batch.partial_overlap
        return table


def scored_by(predictions: Table, labels: Table, key: str, label: str | None, history: History | None) -> Scored:
    origin = _origin(predictions, history)
    if history and not origin:
        raise InputError(
            f"Nothing in {history.location} records {predictions.name}. Predict with --history, or score without it."
        )
    if not predictions.find(key) and labels.find(key):
        raise InputError(f"{predictions.name} has no column {key!r} to join by. Predict again with --keep {key}.")
    guess, confidence = (predictions.require(name, "which predict writes") for name in OUTPUTS[:2])
    probabilities = [name for name in _added(predictions) if name.startswith(PROBABILITY)]
    our_key, their_key = predictions.require(key, "given to --key"), labels.require(key, "given to --key")
    first_guesses = next(columns_of(predictions, [guess]))[guess]
    label = _label_column(labels, their_key, label or origin.get("label"), first_guesses)
    match = matched(predictions, our_key, [guess, confidence], probabilities, labels, their_key, label)

    named = pa.array([name.removeprefix(PROBABILITY) for name in probabilities], pa.string())
    classes, (guesses, true, with_probability, counted) = _classes(
        [match.columns[guess], match.truth, named, pa.array(list(match.guesses))]
    )
    if strange := sorted(set(true.tolist()) - set(counted.tolist()) - set(with_probability.tolist())):
        match.counts["warnings"].append(
            f"The labels {listing(classes[code] for code in strange)} were never predicted, and count as mistakes. "
            "Check that they are spelled as in the source."
        )
    numbers = {name: predictions.notation.numbers(match.columns[name])[0] for name in (confidence, *probabilities)}
    by_class = {int(code): numbers[name] for code, name in zip(with_probability, probabilities, strict=True)}
    figures = {
        "matched": len(true),
        **match.counts,
        **figures_of(classes, guesses, true, numbers[confidence], by_class),
    }

    # Of the whole batch. Without probabilities, each prediction counts in full.
    codes, totals = (with_probability, match.totals) if by_class else (counted, list(match.guesses.values()))
    beliefs = np.column_stack(
        [by_class.get(code, (guesses == code) * float(not by_class)) for code in range(len(classes))]
    )
    rows = match.counts["predictions"]
    figures["shares"] = corrected_shares(classes, np.bincount(codes, totals, len(classes)) / rows, beliefs, true, rows)
    figures["estimated"] = origin.get("target_error")
    if history:
        history.add_score(origin["batch"], origin.get("model"), figures)
    return Scored(figures, origin, match.rows, match.truth, origin.get("label") or label)


def _added(predictions: Table) -> list[str]:
    """The columns that `predict` wrote. They follow the kept ones, which may be named much like them."""
    names = list(predictions.types)
    later = names[names.index(predictions.require(OUTPUTS[0], "which predict writes")) :]
    return [*OUTPUTS, *(name for name in later if name == ACCEPTED or name.startswith((PROBABILITY, REASON)))]


def _origin(predictions: Table, history: History | None) -> dict[str, Any]:
    """What was noted when these predictions were written, in the file itself, its receipt or the history."""
    if predictions.location is None:
        return {}
    location = predictions.location
    if noted := outputs.origin_of(location):
        return noted
    written = location.fingerprint()
    if receipt_of(location).exists() and (receipt := receipt_of(location).read_json()).get("output") == written:
        return receipt.get("origin", {})
    noted_in_history = (record["predictions"] for record in history.records()) if history else ()
    return next((noted for noted in noted_in_history if noted and noted["output"] == written), {})


def _label_column(labels: Table, key: str, label: str | None, predicted: pa.Array) -> str:
    """Where nothing records the model's label, it is the one column that holds the predicted classes."""
    if label and (labels.find(label) or not label.startswith("(")):
        return labels.require(label, "the label: name another with --label")
    others = [name for name in labels.types if name != key]
    if len(others) > 1:
        first, classes = (
            next(labels.batches(0, labels.rows, 1000, [], others)),
            set(map(canonical, pc.unique(predicted).to_pylist())),
        )
        others = [
            name
            for name in others
            if (values := pc.unique(labels.exact_values(first.others[name]).drop_null()))
            and set(map(canonical, values.to_pylist())) <= classes
        ]
    if len(others) != 1:
        raise InputError(
            f"Say which column of {labels.name} is the label, with --label. It has {listing(labels.types)}."
        )
    return others[0]


def _classes(columns: Sequence[pa.Array]) -> tuple[list[Any], list[Array]]:
    """The classes of all these columns, matched by exact spelling or else loosely, and each column as codes."""
    values, exact, loose, coded = list[Any](), dict[str, int](), dict[str, int](), []
    for column in columns:
        cells, codes, earlier = column.dictionary_encode(), [], dict(loose)
        for value in cells.dictionary.to_pylist():
            spelling = canonical(value)
            code = exact.get(str(value), earlier.get(spelling))
            if code is None:
                code = exact[str(value)] = loose[spelling] = len(values)
                values.append(value)
            codes.append(code)
        coded.append(np.array(codes, int)[cells.indices.to_numpy()])
    order = sorted(range(len(values)), key=lambda code: str(values[code]))
    return [values[code] for code in order], [np.argsort(order)[codes] for codes in coded]
