"""Finding the rows of a batch that a model has learned from already, so that they never judge it."""

from functools import partial
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.data.features.rows import partition_spans
from dshift.data.store.runs import RunFolder, base_fingerprint, learned_ledger_entries
from dshift.data.tables.table import Table
from dshift.lifecycle.ledger import Ledger
from dshift.lifecycle.updates.marks import MARKS_FILE, Marker, Marks, chance_of_a_twin, earlier_rows, stored_marks
from dshift.runtime.executor import Executor
from dshift.settings import fingerprint_of


def find_learned_rows(
    run: RunFolder, result: dict[str, Any], date: str | None, executor: Executor, table: Table
) -> Array:
    """Return the positions of a seekable table's rows that were among the late labels which a model learned from.

    Args:
        run: The model's run.
        result: The model's result.
        date: The batch's date. The rows of another date's batch are other rows, so most nights have nothing to look
            for. With None, they are looked for too.
        executor: Runs the tasks.
        table: The batch.
    """
    learned = set(learned_ledger_entries(result))
    ledger = Ledger(run.ledger_folder(base_fingerprint(result)))
    entries = [
        entry
        for entry in (ledger.entries() if learned else [])
        if entry.identity in learned and MARKS_FILE in entry.files
        if date is None or entry.record.get("date") in (None, date)
    ]
    if not entries:
        return np.arange(0)
    stored = stored_marks(entries)
    known = Marks.joined([each.marks for each in stored])
    known = known.take(known.standing)

    marker = Marker(stored[0].columns, label=None, time=None)
    series = fingerprint_of("batch")
    spans = partition_spans(table.rows, len(marker.columns))
    calls = {span: partial(marker.marks, table, span, series) for span in spans}
    batch = Marks.joined([marks for marks, _ in executor.map("Looking for learned rows", calls)])
    return np.flatnonzero(earlier_rows(batch, known, chance_of_a_twin(known, sampled=1.0)) >= 0)
