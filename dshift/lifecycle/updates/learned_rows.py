"""Finding the rows of a batch that a model has learned from already, so that they never judge it."""

from functools import partial
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.data.features.rows import partition_spans
from dshift.data.store.runs import RunFolder, base_fingerprint, learned_ledger_entries
from dshift.data.tables.table import Table
from dshift.lifecycle.ledger import Ledger
from dshift.lifecycle.updates.marks import (
    MARKS_FILE,
    Marker,
    Marks,
    chance_of_a_twin,
    dated,
    earlier_rows,
    stored_marks,
)
from dshift.runtime.executor import Executor
from dshift.settings import fingerprint_of

RECENT_DATES = 7


def find_learned_rows(
    run: RunFolder, result: dict[str, Any], date: str | None, executor: Executor, table: Table
) -> Array:
    """Return the positions of a seekable table's rows that were among the late labels which a model learned from.

    Args:
        run: The model's run.
        result: The model's result.
        date: The batch's date, if it has one. Of other dates' rows, only the latest are looked for then.
        executor: Runs the tasks.
        table: The batch.
    """
    learned = set(learned_ledger_entries(result))
    ledger = Ledger(run.ledger_folder(base_fingerprint(result)))
    entries = [entry for entry in ledger.entries() if entry.identity in learned] if learned else []
    entries = [entry for entry in entries if MARKS_FILE in entry.files]
    if date:
        latest = sorted({entry.record.get("date") or "" for entry in entries})[-RECENT_DATES:]
        entries = [entry for entry in entries if entry.record.get("date") in (None, date, *latest)]
    if not entries:
        return np.arange(0)
    stored = stored_marks(entries)
    known = Marks.joined(
        [dated(each.marks, entry.record.get("date")) for entry, each in zip(entries, stored, strict=True)]
    )
    known = known.take(known.standing)

    marker = Marker(stored[0].columns, label=None, time=None)
    series = fingerprint_of("batch")
    spans = partition_spans(table.rows, len(marker.columns))
    calls = {span: partial(marker.marks, table, span, series) for span in spans}
    batch = Marks.joined([marks for marks, _ in executor.map("Looking for learned rows", calls)])
    return np.flatnonzero(earlier_rows(dated(batch, date), known, chance_of_a_twin(known, sampled=1.0)) >= 0)
