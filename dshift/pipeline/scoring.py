"""`score`: late labels joined to earlier predictions by a key."""

import unicodedata
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from dshift.arrays import Array
from dshift.deciding.figures import corrected_shares
from dshift.errors import InputError, listing
from dshift.inputs import open_table
from dshift.io.columns.classes import Classes
from dshift.io.formats.csv_layout import CsvOptions
from dshift.io.location import Location
from dshift.io.storage import outputs, overwriting
from dshift.io.storage.history import History
from dshift.io.table import BATCH_ROWS, Table, picked_rows
from dshift.io.values import identity_of, is_number
from dshift.monitoring.scoring import figures_of
from dshift.pipeline.output_columns import ACCEPTED, OUTPUTS, PROBABILITY, REASON
from dshift.pipeline.predicting import receipt_of


def score(
    predictions: Table, labels: Table, key: str, label: str | None, history: History | None, out: Location | None
) -> dict[str, Any]:
    origin = _origin(predictions, history)
    if out is not None:
        earlier = filter(None, [*origin.get("run_inputs", ()), origin.get("input", {}).get("url")])
        inputs = [*predictions.locations, *labels.locations, *map(Location.of, earlier)]
        outputs.check_output(out, (".parquet", ".csv"), inputs)
    if history and not origin:
        raise InputError(
            f"Nothing in {history.location} records {predictions.name}. Predict with --history, or score without it."
        )
    if not predictions.find(key) and labels.find(key):
        raise InputError(f"{predictions.name} has no column {key!r} to join by. Predict again with --keep {key}.")
    answers = [predictions.require(name, "which predict writes") for name in OUTPUTS[:2]]
    probabilities = [name for name in predictions.types if name.startswith(PROBABILITY)]
    our_key, their_key = predictions.require(key, "given to --key"), labels.require(key, "given to --key")
    predicted = _read(predictions, [our_key, *answers, *probabilities])
    label = label or origin.get("label")
    label = _label_column(labels, their_key, label, predicted[answers[0]])
    late = _read(labels, [their_key, label])

    if late[label].null_count == len(late[label]):
        raise InputError(
            f"The label {label!r} of {labels.name} is blank in every row. Score it once some are filled in."
        )
    matches, counts = _match(predicted[our_key], late[their_key], late[label])
    rows = np.flatnonzero(matches >= 0)
    if not len(rows):
        raise InputError(
            f"No key of {labels.name} is among the predictions: it has {listing(late[their_key][:3].to_pylist())}, and "
            f"they have {listing(predicted[our_key][:3].to_pylist())}. Check --key, and that the labels are of this "
            "batch."
        )
    truth = late[label].take(matches[rows])
    named = [name.removeprefix(PROBABILITY) for name in probabilities]
    classes, (guesses, true, with_probability) = _classes(
        [predicted[answers[0]].take(rows), truth, pa.array(named, pa.string())]
    )
    if strange := sorted(set(true.tolist()) - set(guesses.tolist()) - set(with_probability.tolist())):
        counts["warnings"].append(
            f"The labels {listing(classes[code] for code in strange)} were never predicted, and count as mistakes. "
            "Check that they are spelled as in the source."
        )

    def numbers(name: str) -> Array:
        return predictions.notation.numbers(predicted[name].take(rows))[0]

    shares = {int(code): numbers(name) for code, name in zip(with_probability, probabilities, strict=True)}
    scored = {"matched": len(rows), **counts, **figures_of(classes, guesses, true, numbers(answers[1]), shares)}
    scored["shares"] = _shares(predictions, predicted, classes, probabilities, rows, true)
    scored["estimated"] = origin.get("target_error")
    if out is not None:
        _write_joined(predictions, origin, rows, truth, origin.get("label") or label, out)
    if history:
        history.add_score(origin["batch"], scored)
    return scored


def _shares(
    table: Table, predicted: dict[str, pa.Array], classes: list[Any], columns: list[str], rows: Array, truth: Array
) -> list[dict[str, Any]]:
    """Of the whole batch. Without probabilities, each prediction counts in full."""
    codes = Classes(tuple(classes))
    if columns:
        beliefs = np.zeros((len(predicted[columns[0]]), len(classes)), np.float32)
        for name, code in zip(columns, codes.code_of([n.removeprefix(PROBABILITY) for n in columns]), strict=True):
            beliefs[:, code] = table.notation.numbers(predicted[name])[0]
        return corrected_shares(classes, beliefs.mean(axis=0, dtype=float), beliefs[rows], truth, len(beliefs))
    guesses = codes.encode(predicted[table.require(OUTPUTS[0], "which predict writes")])
    counted = np.bincount(guesses[guesses >= 0], minlength=len(classes)) / len(guesses)
    return corrected_shares(
        classes, counted, 1.0 * (guesses[rows, None] == np.arange(len(classes))), truth, len(guesses)
    )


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


def _read(table: Table, names: Sequence[str]) -> dict[str, pa.Array]:
    batches = list(
        table.batches(0, table.rows if table.seekable else 2**62, BATCH_ROWS, [], list(dict.fromkeys(names)))
    )
    if not batches:
        raise InputError(f"{table.name} has no rows. Check the export that made it.")
    return {name: table.exact_values(pa.concat_arrays([batch.others[name] for batch in batches])) for name in names}


def _label_column(labels: Table, key: str, label: str | None, predicted: pa.Array) -> str:
    """Where nothing records the model's label, it is the one column that holds the predicted classes."""
    if label and (labels.find(label) or not label.startswith("(")):
        return labels.require(label, "the label: name another with --label")
    others = [name for name in labels.types if name != key]
    if len(others) > 1:
        first, classes = (
            next(labels.batches(0, labels.rows, 1000, [], others)),
            set(map(identity_of, pc.unique(predicted).to_pylist())),
        )
        others = [
            name
            for name in others
            if (values := pc.unique(labels.exact_values(first.others[name]).drop_null()))
            and set(map(identity_of, values.to_pylist())) <= classes
        ]
    if len(others) != 1:
        raise InputError(
            f"Say which column of {labels.name} is the label, with --label. It has {listing(labels.types)}."
        )
    return others[0]


def _as_keys(column: pa.Array, as_numbers: bool) -> pa.Array:
    """As text in which 7, 7.0 and "7" agree. So does "007", but only if the other file holds numbers."""
    if pa.types.is_floating(column.type) and pc.all(pc.equal(pc.floor(column), column)).as_py():
        column = column.cast(pa.int64(), safe=False)
    text = pc.utf8_trim_whitespace(column.cast(pa.string()))
    text = pc.replace_substring_regex(text, r"^(-?\d+)\.0*$|^(\d{4}-\d\d-\d\d)[ T]00:00:00(\.0+)?$", r"\1\2")
    return pc.replace_substring_regex(text, r"^0+(\d)", r"\1") if as_numbers else text


def _match(ours: pa.Array, theirs: pa.Array, labels: pa.Array) -> tuple[Array, dict[str, Any]]:
    """For each prediction, the row of its label or -1; and counts. Of a key's several labels, the last one holds."""
    as_numbers = is_number(ours.type) or is_number(theirs.type)
    ours, theirs = _as_keys(ours, as_numbers), _as_keys(theirs, as_numbers)
    usable = np.flatnonzero(pc.and_(theirs.is_valid(), labels.is_valid()).to_numpy(zero_copy_only=False))[::-1]
    keys = theirs.take(usable)
    places = pc.index_in(ours, value_set=keys, skip_nulls=True).fill_null(-1).to_numpy()
    last = pc.index_in(keys, value_set=keys).to_numpy()
    differs = pc.not_equal(labels.take(usable), labels.take(usable[last])).to_numpy(zero_copy_only=False)
    distinct, conflicts, matched = len(np.unique(last)), len(np.unique(last[differs])), places[places >= 0]
    warnings = [f"{conflicts:,} keys have labels that differ. The last of each was used."] if conflicts else []
    if shared := len(matched) - len(np.unique(matched)):
        warnings.append(f"{shared:,} predictions repeat another's key, and were scored against the same label.")
    counts = {"predictions": len(ours), "labels": distinct, "repeated_labels": len(usable) - distinct}
    counts |= {"unmatched_labels": distinct - len(np.unique(matched)), "blank_labels": len(theirs) - len(usable)}
    return np.append(usable, -1)[places], counts | {"warnings": warnings}


def _classes(columns: Sequence[pa.Array]) -> tuple[list[Any], list[Array]]:
    """The classes of all these columns, matched by exact spelling or else loosely, and each column as codes."""
    values, exact, loose, coded = list[Any](), dict[str, int](), dict[str, int](), []
    for column in columns:
        cells, codes, earlier = column.dictionary_encode(), [], dict(loose)
        for value in cells.dictionary.to_pylist():
            spelling = identity_of(unicodedata.normalize("NFKC", str(value)))
            code = exact.get(str(value), earlier.get(spelling))
            if code is None:
                code = exact[str(value)] = loose[spelling] = len(values)
                values.append(value)
            codes.append(code)
        coded.append(np.array(codes, int)[cells.indices.to_numpy()])
    order = sorted(range(len(values)), key=lambda code: str(values[code]))
    return [values[code] for code in order], [np.argsort(order)[codes] for codes in coded]


def _write_joined(
    predictions: Table, origin: dict[str, Any], rows: Array, truth: pa.Array, label: str, out: Location
) -> None:
    """The batch's own rows with their labels. If the batch is gone, the columns that the predictions kept."""
    table, batch = predictions, origin.get("input")
    if batch and batch["url"] and Location.of(batch["url"]).exists():
        original = open_table(batch["url"], "batch", CsvOptions(**batch["reading"] or {}))
        table = original if original.fingerprint() == batch["fingerprint"] else predictions
    ours = (
        (lambda name: name in (*OUTPUTS, ACCEPTED) or name.startswith((PROBABILITY, REASON)))
        if table is predictions
        else (lambda _: False)
    )
    names = [name for name in (*table.types, *table.lists) if name != table.find(label) and not ours(name)]
    joined = picked_rows(table, names, rows).append_column(label, truth)
    with overwriting.sealing(out):
        outputs.write_tables(out, joined.schema, [joined], len(joined))
