"""Diagnosing the newest labelled batches of a job, from its history's labels and its run's copies of their rows."""

import tempfile
from collections.abc import Sequence

from dshift.data.files.location import Location
from dshift.data.tables.stacked import ORIGIN_COLUMN, StackedTable
from dshift.errors import InputError
from dshift.in_process import IN_PROCESS
from dshift.lifecycle.diagnosis.diagnose import DiagnoseRequest, diagnose
from dshift.lifecycle.scoring.batch_scorer import BatchScorer
from dshift.lifecycle.updates.recent_batches import labelled_rows
from dshift.lifecycle.updates.recorder import Labelled
from dshift.lifecycle.updates.update import Order
from dshift.pipeline.scan.staging import stage_table
from dshift.results.diagnosis import DiagnoseResult
from dshift.runtime.executor import open_executor

ENOUGH_LABELS = 2000  # for no older batch to be read


def diagnose_batches(order: Order, scorers: Sequence[BatchScorer], first_date: str) -> tuple[list[str], DiagnoseResult]:
    """Diagnose the run's model on the newest of some batches, back to a first date. Also return the dates of those."""
    labelled: list[Labelled] = []
    for scorer in reversed(scorers):
        if scorer.batch.date >= first_date and sum(len(each.labels or ()) for each in labelled) < ENOUGH_LABELS:
            labelled = labelled_rows(order, scorer, had=set())[0] + labelled
    if not labelled:
        raise InputError("The batches whose labels show it are gone or broken.")

    model = order.load_model()
    with tempfile.TemporaryDirectory() as scratch:
        with open_executor(IN_PROCESS, 0) as executor:
            staged = [stage_table(executor, each.table, Location.of(scratch) / each.mark) for each in labelled]
        table = StackedTable([each.joined_to(rows, model) for each, rows in zip(labelled, staged, strict=True)])
        del table.types[ORIGIN_COLUMN]  # a night is no domain
        folder = order.run.model_folder(order.result["fingerprint"])
        request = DiagnoseRequest(order.run, order.result, folder, table, is_checked=True)
        return sorted({str(each.date) for each in labelled}), diagnose(request, IN_PROCESS)
