"""`score`: late labels are joined to earlier predictions by a key, recorded in the batch's ledger, and measured."""

import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.data.features.labels import key_hashes
from dshift.data.files import overwriting
from dshift.data.files.location import Location
from dshift.data.store import outputs
from dshift.data.tables.arrow_types import logical_type
from dshift.data.tables.sampling import read_rows_at
from dshift.data.tables.table import Table
from dshift.errors import InputError, quoted_list
from dshift.lifecycle.drops import DropTests
from dshift.lifecycle.history import History
from dshift.lifecycle.scoring.joining import (
    REPEATED_KEYS,
    HashedKeys,
    LateLabels,
    Match,
    find_label_column,
    first_cells,
    join_by_hash,
    read_rows_by_key,
    stream_columns,
)
from dshift.lifecycle.scoring.label_selection import RANDOM
from dshift.lifecycle.scoring.origins import Origin, locate_predictions, reopen_batch
from dshift.lifecycle.scoring.predictions import PredictionTable, ScoredBatch, added_columns
from dshift.lifecycle.scoring.recorded import score_in_history
from dshift.lifecycle.scoring.slices import slice_warnings
from dshift.options import REVIEW_WEIGHT
from dshift.results.labels import ScoreResult

SHOWN_KEYS = 3  # of each table, in the message that none match


def score(
    predictions: Table,
    labels: Table,
    key: str,
    label: str | None,
    history: History | None,
    out: Location | None,
    by: Sequence[str] = (),
) -> ScoreResult:
    """Join late labels to earlier predictions, and measure how good those were.

    Args:
        predictions: What `predict` wrote, with the key kept.
        labels: A table with the key and the true label of some of those rows.
        key: The column that both tables have.
        label: The labels' column. By default it is the model's label.
        history: A history to add the labels to. The metrics then cover all the labels that the batch has had.
        out: A file for the labelled rows, ready for `update`.
        by: Columns for each of whose values the metrics are given too.
    """
    predictions, origin = locate_predictions(predictions, labels, key, history, history is None and out is None)
    if history and not origin:
        raise InputError(
            f"Nothing in {history.location} records {predictions.name}. Predict with --history, or score without it."
        )
    if out is not None:
        _check_output(out, predictions, labels, origin)
    if not predictions.find(key) and labels.find(key):
        raise InputError(f"{predictions.name} has no column {key!r} to join by. Predict again with --keep {key}.")
    prediction_key = predictions.require(key, "given to --key")
    label_key = labels.require(key, "given to --key")
    address = predictions.address

    with tempfile.TemporaryDirectory() as scratch:
        predictions = _on_storage(predictions, Location.of(scratch) / "0")
        labels = _on_storage(labels, Location.of(scratch) / "1")
        label = find_label_column(labels, [label_key], label or origin.get("label"), lambda: _classes(predictions))
        late = LateLabels.read(labels, label_key, label)
        predicted = PredictionTable(predictions, origin)
        match = _join(predictions, prediction_key, late, labels.name)
        rows = _RowReader(predicted, prediction_key)
        slice_tables = {column: _table_with(column, rows, labels) for column in by}

        counts = late.counts(match, logical_type(predictions.types[prediction_key]))
        matched_labels = late.labels.take(match.label_indices)
        if history:
            scored, notices, note, drops = score_in_history(
                history, predicted, address, prediction_key, match.rows, matched_labels
            )
        else:
            scored = predicted.score(match.rows, matched_labels)
            notices = []
            note = None
            drops = DropTests(None, None)
        warnings = counts.warnings + notices + scored.metrics.warnings
        is_scored = np.isin(match.rows, scored.positions)

        slices = {}
        monitored_slices = {}
        for column, table in slice_tables.items():
            if table is labels:  # it has nothing of the rows whose labels came earlier
                indices = np.searchsorted(scored.positions, match.rows[is_scored])
                cells = late.read_slice_column(labels, column).take(match.label_indices[is_scored])
            else:
                indices = np.arange(len(scored.positions))
                name = table.require(column, "given to --by")
                cells = table.exact_values(rows.read(table, [name], scored.positions)[name].combine_chunks())
            slices[column] = scored.slices(column, cells, indices)
            if scored.monitored:
                monitored_slices[column] = scored.monitored.slices(column, cells, indices)
            warnings += slice_warnings(column, slices[column])
        if out is not None:
            warnings += _write_labeled_rows(out, rows, scored, origin.get("label") or label, note)

    metrics = scored.metrics
    result = ScoreResult(
        predictions=match.prediction_count,
        labels=counts.labels,
        repeated_labels=counts.repeated_labels,
        unmatched_labels=counts.unmatched_labels,
        set_aside_labels=len(match.repeated) + int(np.sum(~is_scored)),
        blank_labels=counts.blank_labels,
        warnings=warnings,
        earlier_labels=len(scored.positions) - int(is_scored.sum()),
        matched=metrics.matched,
        picking=metrics.picking,
        accuracy=metrics.accuracy,
        error=metrics.error,
        baseline=metrics.baseline,
        classes=metrics.classes,
        calibration=metrics.calibration,
        shares=metrics.shares,
        estimated=metrics.estimated,
        usual_error=metrics.usual_error,
        effective_rows=metrics.effective_rows,
        accepted=metrics.accepted,
        by=slices,
        drop=drops.own,
    )
    if metrics.monitored is None:
        return result
    return result.updated(monitored=metrics.monitored.updated(by=monitored_slices, drop=drops.monitored))


@dataclass(frozen=True)
class _RowReader:
    """Reads the rows that some predictions are of, from those or from their batch.

    Attributes:
        predicted: The predictions.
        key: Their column of keys.
    """

    predicted: PredictionTable
    key: str

    @cached_property
    def batch(self) -> Table | None:
        """This is the table that was predicted, unless it is gone or no longer has the same rows."""
        return reopen_batch(self.predicted.origin)

    def read(self, table: Table, names: Sequence[str], positions: Array) -> pa.Table:
        """Read some columns of the rows whose predictions are at these sorted positions."""
        if table is self.predicted.table:
            return read_rows_at(table, names, positions)
        keys = HashedKeys.of(self.predicted.read_rows(positions, [self.key])[self.key])
        indices, rows = read_rows_by_key(table, names, self.key, keys.beside_text)
        if len(indices) < len(positions):
            raise InputError(
                f"The keys in {self.predicted.table.name} are not those of {table.name}. Give the file as predict "
                "wrote it."
            )
        return rows.take(np.argsort(indices))


def _check_output(out: Location, predictions: Table, labels: Table, origin: Origin) -> None:
    """Refuse an output that is of the wrong kind, or would replace an input of this score, the run or the batch."""
    earlier_urls = [*origin.get("run_inputs", ()), origin.get("input", {}).get("url")]
    earlier_inputs = [Location.of(url) for url in earlier_urls if url]
    inputs = [*predictions.locations, *labels.locations, *earlier_inputs]
    outputs.refuse_file_output(out, (".parquet", ".csv"), inputs, kind="labelled rows")


def _on_storage(table: Table, scratch: Location) -> Table:
    """Write a table out unless it is in a file already. A Dask frame shows only its first rows until then."""
    return table if table.location else table.stage(scratch)


def _classes(predictions: Table) -> list[Any]:
    """Return the classes that occur among the first predictions."""
    return first_cells(predictions, predictions.require("prediction", "which predict writes")).unique().to_pylist()


def _join(predictions: Table, key: str, late: LateLabels, labels_name: str) -> Match:
    """Join the labels to the predictions by their keys, and raise an InputError if none can be scored."""
    hashes = (key_hashes(piece[key], late.meaning) for piece in stream_columns(predictions, [key]))
    match = join_by_hash(late.hashes(logical_type(predictions.types[key])), hashes)
    if len(match.rows):
        return match
    if len(match.repeated):
        raise InputError(f"--key {key!r}: {REPEATED_KEYS.format(len(match.repeated))}")
    label_keys = quoted_list(late.keys[:SHOWN_KEYS].to_pylist())
    prediction_keys = quoted_list(first_cells(predictions, key)[:SHOWN_KEYS].to_pylist())
    raise InputError(
        f"No key of {labels_name} is among the predictions: it has {label_keys}, and "
        f"they have {prediction_keys}. Check --key, and that the labels are of this batch."
    )


def _table_with(column: str, rows: _RowReader, labels: Table) -> Table:
    """Return the first of the predictions, the labels and the batch that has a column which was given to `--by`."""
    predictions = rows.predicted.table
    for table in (predictions, labels):
        if table.find(column):
            return table
    if rows.batch and rows.batch.find(column):
        return rows.batch
    raise InputError(
        f"--by {column!r} is no column of {predictions.name}, of its batch or of {labels.name}. Check its name, or "
        f"predict again with --keep {column}."
    )


def _write_labeled_rows(
    out: Location, rows: _RowReader, scored: ScoredBatch, label: str, note: dict[str, Any] | None
) -> list[str]:
    """Write the batch's rows that have a label, with that label, and return any warnings.

    Unless the rows are a random sample, their weights are written too, where those can make them represent the batch.
    If the batch is gone, the columns that were kept with the predictions are all that there is. The file's seal keeps
    any `note` of which batch they are of.
    """
    table = rows.batch or rows.predicted.table
    left_out = {table.find(label), REVIEW_WEIGHT}
    warnings = []
    if not rows.batch:
        left_out.update(added_columns(table))
        warnings.append(
            f"The batch was not found, so {out} has only the columns that were kept, and update may lack some. "
            "Predict from a file, into Parquet or with --history; or --keep every feature."
        )
    names = [name for name in (*table.types, *table.list_types) if name not in left_out]
    labeled = rows.read(table, names, scored.positions)
    if scored.selection.mechanism != RANDOM and scored.selection.measurable.whole_batch:
        labeled = labeled.append_column(REVIEW_WEIGHT, pa.array(scored.selection.weights))
    labeled = labeled.append_column(label, scored.labels)
    with overwriting.sealing(out, "labelled rows", note):
        outputs.write_tables(out, labeled.schema, [labeled], len(labeled))
    return warnings
