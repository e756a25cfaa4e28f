"""Finding out where some predictions came from.

When `predict` writes predictions, it notes their *origin*: the fingerprints of the batch and the model, where the batch
was, the model's label, and the error that was estimated. A Parquet, Delta or zarr output holds that itself. For a CSV
file it is in the job's receipt, or in the history.
"""

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from dshift.data.features.labels import key_hashes
from dshift.data.files import overwriting
from dshift.data.files.location import Location
from dshift.data.store import outputs
from dshift.data.tables.arrow_types import logical_type
from dshift.data.tables.csv_options import CsvOptions
from dshift.data.tables.inputs import open_table, reopen_input
from dshift.data.tables.stacked import StackedTable
from dshift.data.tables.table import Table
from dshift.errors import InputError, StorageError
from dshift.integrations.delta_predictions import Partition
from dshift.lifecycle.history import History
from dshift.lifecycle.scoring.joining import read_columns, stream_columns
from dshift.pipeline.prediction.destinations import Destination
from dshift.pipeline.scan.content import has_content

Origin = dict[str, Any]  # as it is stored. It is empty if none was found


def locate_predictions(
    predictions: Table, labels: Table, key: str, history: History | None, may_pool: bool
) -> tuple[Table, Origin]:
    """Return the predictions that some labels are of, and their origin.

    Args:
        predictions: The table that the user named. A Delta table may hold the predictions of many batches.
        labels: The late labels.
        key: The column that both tables have.
        history: A history in which the origin may be recorded.
        may_pool: Whether several batches of a Delta table may be scored together.
    """
    if predictions.version is None or not predictions.address:  # it is no Delta table
        return predictions, _recorded_origin(predictions, history)
    partitions = Partition.all_in(Location.of(predictions.address))
    if not partitions:
        return predictions, {}
    return _batches_with_keys(partitions, labels, key, may_pool)


def reopen_batch(origin: Origin, layer: str | None = None) -> Table | None:
    """Open the table that was predicted, or return None if it is gone, out of reach or has other rows.

    Those may have moved, so they must be found by their keys.
    """
    record = {"name": "", "url": None} | origin.get("input", {})
    with contextlib.suppress(InputError, StorageError):
        return reopen_input(record, "", layer=layer)[0]
    if record["url"] and origin.get("content"):
        with contextlib.suppress(InputError, StorageError):
            table = open_table(record["url"], "batch", CsvOptions(**(record["reading"] or {})), layer=layer)
            if has_content(table, origin["content"]):
                return table
    return None


def _recorded_origin(predictions: Table, history: History | None) -> Origin:
    """Look for the origin of some predictions in their file, then in its receipt, and then in the history."""
    location = predictions.location
    if location is None:
        return {}
    origin = outputs.read_origin(location)
    if origin:
        return origin

    fingerprints = overwriting.output_fingerprints(location)
    receipt_file = Destination(location).receipt_file
    if receipt_file.exists():
        receipt = receipt_file.read_json()
        if receipt.get("output") in fingerprints:
            return receipt.get("origin", {})

    if history is not None:
        for record in history.latest_first():
            if record["predictions"] and record["predictions"]["output"] in fingerprints:
                return record["predictions"]
    return {}


def _batches_with_keys(
    partitions: Sequence[Partition], labels: Table, key: str, may_pool: bool
) -> tuple[Table, Origin]:
    """Return the predictions of those batches of a Delta table that have the labels' keys, and their origin.

    If none has any, it is the last batch. Several are pooled only if that is allowed, and no key is in two of them.
    """
    label_key = labels.require(key, "given to --key")
    keys = read_columns(labels, [label_key])[label_key].drop_null()
    batches = {partition: partition.read() for partition in partitions}
    has_key = {}  # for each batch that has some of the keys, whether it has each
    for partition, (table, _) in batches.items():
        column = table.find(key)
        if not column:
            continue
        wanted = key_hashes(keys, logical_type(table.types[column]))
        is_found = np.zeros(len(wanted), bool)
        for piece in stream_columns(table, [column]):
            is_found |= np.isin(wanted, key_hashes(piece[column], logical_type(keys.type)))
        if is_found.any():
            has_key[partition] = is_found

    found = list(has_key)
    if len(found) < 2:
        return batches[found[0] if found else partitions[-1]]
    batches_per_key = np.sum(list(has_key.values()), axis=0)
    if not may_pool or batches_per_key.max() > 1:
        raise InputError(
            f"The keys of {labels.name} are in {len(found)} batches. Name one, as in {found[-1].location}, or "
            "score them with a job."
        )
    tables, origins = zip(*(batches[partition] for partition in found), strict=True)
    usual_errors = [origin["usual_error"] for origin in origins if "usual_error" in origin]
    return StackedTable(tables), {"label": origins[-1].get("label"), "usual_error": max(usual_errors, default=None)}
