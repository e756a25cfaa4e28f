"""`score`: late labels joined to earlier predictions by a key, recorded in the batch's ledger, and measured."""

import re
import tempfile
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.decide.basis import corrected_shares, ranking_figures
from dshift.errors import InputError, listing
from dshift.evidence.verdict import exact_interval
from dshift.files import overwriting
from dshift.files.location import Location
from dshift.options import ADDED_OUTPUT, PROBABILITY, USUAL_OUTPUTS
from dshift.serve.keys import Late, columns_of, joined, key_hashes, label_column
from dshift.serve.predictions import receipt_of
from dshift.store import outputs
from dshift.store.history import History
from dshift.store.ledger import standing
from dshift.tables.inputs import reopened
from dshift.tables.table import Table, picked_rows
from dshift.tables.values import Meaning, canonical, meaning_of

BINS = 10
Json = dict[str, Any]


def figures_of(
    classes: Sequence[Any], guesses: Array, truth: Array, confidence: Array, probabilities: dict[int, Array]
) -> dict[str, Any]:
    """`guesses` and `truth` are places in `classes`, and so are the keys of any `probabilities`."""
    right = guesses == truth
    true = np.bincount(truth, minlength=len(classes))
    error = 1 - float(right.mean())
    low, high = exact_interval(error, len(truth))
    return {
        "accuracy": float(right.mean()),
        "error": {"value": error, "low": low, "high": high},
        "baseline": float(true.max() / len(truth)),
        "classes": [
            {"label": label} | _of_class(guesses == code, truth == code, probabilities.get(code))
            for code, label in enumerate(classes)
        ],
        "calibration": _calibration(confidence, right),
    }


def _of_class(called: Array, positive: Array, scores: Array | None) -> dict[str, Any]:
    """Each figure, and under `ranges` its 90% interval."""
    hits, rows = int(np.sum(called & positive)), int(positive.sum())
    figures: dict[str, float | None] = dict.fromkeys(("recall", "precision", "f1", "auc", "average_precision"))
    ranges: dict[str, Any] = {}
    for name, among in (("recall", rows), ("precision", int(called.sum())), ("f1", int(np.sum(called | positive)))):
        if among:
            values = np.array([hits / among, *exact_interval(hits / among, among)])
            figures[name], *ranges[name] = (2 * values / (1 + values) if name == "f1" else values).tolist()
    auc, average_precision = (None, None) if scores is None else ranking_figures(scores, positive)
    if auc is not None and average_precision is not None:
        figures |= {"auc": auc, "average_precision": average_precision}
        # Each is at least as sure as a share of the smaller side's rows would be.
        ranges["auc"] = list(exact_interval(auc, min(rows, len(positive) - rows)))
        ranges["average_precision"] = list(exact_interval(average_precision, rows))
    return {"rows": rows, **figures, "ranges": ranges}


def _calibration(confidence: Array, right: Array) -> dict[str, Any]:
    bins = np.minimum((confidence * BINS).astype(int), BINS - 1)
    rows, said, done = (np.bincount(bins, weights, BINS) for weights in (None, confidence, right))
    return {
        "confidence": float(confidence.mean()),
        "gap": float(np.abs(said - done).sum() / len(right)),
        "bins": [
            {"rows": int(count), "confidence": float(sure / count), "accuracy": float(hits / count)}
            for count, sure, hits in zip(rows, said, done, strict=True)
            if count
        ],
    }


def score(
    predictions: Table, labels: Table, key: str, label: str | None, history: History | None, out: Location | None
) -> Json:
    origin = _origin(predictions, history)
    if history and not origin:
        raise InputError(
            f"Nothing in {history.location} records {predictions.name}. Predict with --history, or score without it."
        )
    if out is not None:
        earlier = filter(None, [*origin.get("run_inputs", ()), origin.get("input", {}).get("url")])
        inputs = [*predictions.locations, *labels.locations, *map(Location.of, earlier)]
        outputs.check_output(out, (".parquet", ".csv"), inputs, kind="labelled rows")
    if not predictions.find(key) and labels.find(key):
        raise InputError(f"{predictions.name} has no column {key!r} to join by. Predict again with --keep {key}.")
    our_key, their_key = predictions.require(key, "given to --key"), labels.require(key, "given to --key")
    with tempfile.TemporaryDirectory() as scratch:
        # A Dask frame shows only its first rows until it is written out.
        predictions, labels = (
            table if table.location else table.stage(Location.of(scratch) / str(i))
            for i, table in enumerate((predictions, labels))
        )
        label = label_column(labels, [their_key], label or origin.get("label"), predictions)
        late, meaning = Late.read(labels, their_key, label), meaning_of(predictions.types[our_key])
        hashes = (key_hashes(columns[our_key], late.meaning) for columns in columns_of(predictions, [our_key]))
        if not len((match := late.match(hashes, meaning)).rows):
            raise InputError(
                f"No key of {labels.name} is among the predictions: it has {listing(late.keys[:3].to_pylist())}, and "
                f"they have {listing(next(columns_of(predictions, [our_key]))[our_key][:3].to_pylist())}. Check --key, "
                "and that the labels are of this batch."
            )
        predicted, rows, truth = Predicted(predictions, our_key, origin), match.rows, late.labels.take(match.lines)
        if history:
            entries = history.labels_of(origin["batch"]).entries()
            predicted.record(history, rows, truth, max([str(history.date), *(each.record["came"] for each in entries)]))
            figures, rows, truth = predicted.score_in(history)
            history.draw()
        else:
            figures = predicted.figures(rows, truth)
        counts = late.counts(match, meaning) | {"earlier_labels": len(rows) - len(match.rows)}
        figures = counts | figures | {"warnings": counts["warnings"] + figures["warnings"]}
        if out is not None:
            figures["warnings"] += _write_labelled(out, predicted, rows, truth, origin.get("label") or label)
    return figures


@dataclass(frozen=True)
class Predicted:
    table: Table
    key: str
    origin: Json  # what was noted when it was written
    is_hashed: bool = False  # whether its keys are hashes already

    def _at(self, rows: Array, names: Sequence[str]) -> dict[str, pa.Array]:
        pieces, count = [], 0
        for columns in columns_of(self.table, names):
            low, high = np.searchsorted(rows, [count, count + len(columns[names[0]])])
            pieces.append({name: column.take(rows[low:high] - count) for name, column in columns.items()})
            count += len(columns[names[0]])
        return joined(pieces)

    def _answers(self) -> list[str]:
        return [self.table.require(name, "which predict writes") for name in USUAL_OUTPUTS[:2]]

    def _hashed(self, keys: pa.Array) -> Array:
        return keys.to_numpy() if self.is_hashed else key_hashes(keys, Meaning.NUMBER)

    def record(self, history: History, rows: Array, truth: pa.Array, came: str) -> None:
        """Add these rows' labels to their batch's ledger."""
        ledger, (guess, confidence) = history.labels_of(self.origin["batch"]), self._answers()
        key = self.origin.get("key", self.key)
        if entries := [entry for entry in ledger.entries() if entry.record["key"] == key]:
            known = standing(entries)
            if not np.array_equal(self._hashed(self._at(known["row"].to_numpy(), [self.key])[self.key]), known["key"]):
                raise InputError(
                    f"The rows of {self.table.name} are not those that were scored before. Give the file as predict "
                    "wrote it, or score it without --history."
                )
        cells = self._at(rows, [self.key, guess, confidence])
        labelled = {"row": rows, "key": self._hashed(cells[self.key]), "label": truth, "prediction": cells[guess]}
        labelled["confidence"] = self.table.notation.numbers(cells[confidence])[0]
        ledger.add(pa.table(labelled), came, {"key": key, "model": self.origin.get("model")})

    def score_in(self, history: History) -> tuple[Json, Array, pa.Array]:
        """Measure all the labels in the batch's ledger. Returns the figures, and those rows and labels."""
        ledger = history.labels_of(self.origin["batch"])
        while True:
            labelled = standing(entries := ledger.entries())
            rows, truth = labelled["row"].to_numpy(), labelled["label"].combine_chunks()
            figures = self.figures(rows, truth)
            history.add_score(self.origin["batch"], self.origin.get("model"), figures, len(entries))
            if len(ledger.entries()) == len(entries):  # else another job's labels came meanwhile
                return figures, rows, truth

    def figures(self, rows: Array, truth: pa.Array) -> Json:
        (guess, confidence), notation = self._answers(), self.table.notation
        probabilities = [name for name in added_columns(self.table) if name.startswith(PROBABILITY)]
        all_guesses, totals, count = Counter[Any](), np.zeros(len(probabilities)), 0
        for columns in columns_of(self.table, [guess, *probabilities]):
            counted = pc.value_counts(columns[guess].drop_null()).to_pylist()
            all_guesses.update({entry["values"]: entry["counts"] for entry in counted})
            totals += [np.nansum(notation.numbers(columns[name])[0], dtype=float) for name in probabilities]
            count += len(columns[guess])
        cells = self._at(rows, [guess, confidence, *probabilities])
        named = pa.array([name.removeprefix(PROBABILITY) for name in probabilities], pa.string())
        classes, (guesses, true, with_probability, ever_guessed) = _classes(
            [cells[guess], truth, named, pa.array(list(all_guesses))]
        )
        warnings = []
        if strange := sorted(set(true.tolist()) - set(ever_guessed.tolist()) - set(with_probability.tolist())):
            warnings.append(
                f"The labels {listing(classes[code] for code in strange)} were never predicted, and count as mistakes. "
                "Check that they are spelled as in the source."
            )
        numbers = {name: notation.numbers(cells[name])[0] for name in (confidence, *probabilities)}
        by_class = {int(code): numbers[name] for code, name in zip(with_probability, probabilities, strict=True)}
        # Of the whole batch. Without probabilities, each prediction counts in full.
        codes, sums = (with_probability, totals) if by_class else (ever_guessed, list(all_guesses.values()))
        beliefs = np.column_stack(
            [by_class.get(code, (guesses == code) * float(not by_class)) for code in range(len(classes))]
        )
        return {
            "matched": len(true),
            "warnings": warnings,
            **figures_of(classes, guesses, true, numbers[confidence], by_class),
            "shares": corrected_shares(classes, np.bincount(codes, sums, len(classes)) / count, beliefs, true, count),
            "estimated": self.origin.get("target_error"),
        }


def batch_of(origin: Json, layer: str | None = None) -> Table | None:
    """The table that was labelled, unless it is gone or has changed."""
    try:
        return reopened({"name": "", "url": None} | origin.get("input", {}), "", layer=layer)[0]
    except InputError:
        return None


def _write_labelled(out: Location, predicted: Predicted, rows: Array, truth: pa.Array, label: str) -> list[str]:
    """The batch's rows that have a label, with that label. Returns any warnings."""
    batch = batch_of(predicted.origin)
    table = batch or predicted.table
    left_out = {table.find(label), *(() if batch else added_columns(table))}
    names = [name for name in (*table.types, *table.lists) if name not in left_out]
    labelled = picked_rows(table, names, rows).append_column(label, truth)
    with overwriting.sealing(out, "labelled rows"):
        outputs.write_tables(out, labelled.schema, [labelled], len(labelled))
    lacking = (
        f"The batch was not found, so {out} has only the columns that were kept, and update may lack some. "
        "Predict from a file, into Parquet or with --history; or --keep every feature."
    )
    return [] if batch else [lacking]


def added_columns(predictions: Table) -> list[str]:
    """The columns that `predict` wrote. They follow the kept ones, which may be named much like them."""
    names = list(predictions.types)
    later = names[names.index(predictions.require(USUAL_OUTPUTS[0], "which predict writes")) :]
    return [*USUAL_OUTPUTS, *(name for name in later if re.fullmatch(ADDED_OUTPUT, name, re.DOTALL))]


def _origin(predictions: Table, history: History | None) -> Json:
    """What was noted when these predictions were written, in the file itself, its receipt or the history."""
    if predictions.location is None:
        return {}
    location = predictions.location
    if noted := outputs.origin_of(location):
        return noted
    marks = overwriting.marks_of(location)
    if receipt_of(location).exists() and (receipt := receipt_of(location).read_json()).get("output") in marks:
        return receipt.get("origin", {})
    noted_in_history = (record["predictions"] for record in history.latest_first()) if history else ()
    return next((noted for noted in noted_in_history if noted and noted["output"] in marks), {})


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
