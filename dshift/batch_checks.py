"""Checking a batch for the methods of `Model` that write no predictions to a file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from dshift import advice
from dshift.data.features.modality import external_fingerprints
from dshift.data.files.location import Location
from dshift.data.store.models import FittedModel
from dshift.data.store.runs import run_input_urls
from dshift.data.tables.table import Table
from dshift.decisions.rules import AcceptancePolicy
from dshift.in_process import draw_sample
from dshift.pipeline import check as check_pipeline
from dshift.pipeline.history_findings import with_history
from dshift.pipeline.prediction.columns import OutputColumns
from dshift.pipeline.prediction.history import BatchHistory, BatchVersion
from dshift.pipeline.prediction.missing_values import pad_missing_columns
from dshift.pipeline.prediction.predictor import Predictor
from dshift.pipeline.prediction.request import batch_fingerprint
from dshift.results.batches import CheckResult
from dshift.runtime.workers import ClusterOptions

MIN_ROWS_TO_CHECK = 3  # in fewer, no fault can be told from chance


@dataclass(frozen=True)
class BatchChecker:
    """Checks batches against one model, on a random sample of their rows.

    Attributes:
        model: The model.
        result: The result of its run.
        cache: A folder in which its encoders keep their output.
        load_predictor: Returns the model ready to predict. A batch that cannot be predicted does not need that.
    """

    model: FittedModel
    result: dict[str, Any]
    cache: Location | None
    load_predictor: Callable[[], Predictor]

    def check(
        self, table: Table, history: BatchHistory | None, exempt: Sequence[str], cluster: ClusterOptions
    ) -> CheckResult:
        """Return a batch's status, faults and estimated error, and record them in the history if there is one."""
        exempt = check_pipeline.resolve_exempt_columns(exempt, self.model, table)
        version = None
        if history:
            history.refuse_inputs([*table.locations, *map(Location.of, run_input_urls(self.result))])
            external = external_fingerprints(self.model.schema, table)
            version = BatchVersion(batch_fingerprint(table.fingerprint(), *external))
        checked = check_pipeline.check_unusable_batch(self.model, self.result, pad_missing_columns(self.model, table))
        if checked is None:
            counted, sample = draw_sample(self.model.with_cache(self.cache), table, cluster)
            track = history.track_record(version, self.result, self.model.classes) if history and version else None
            check = check_pipeline.BatchCheck(self.load_predictor(), self.result, counted, sample, exempt, track)
            if history and version:
                history.note_precedent(version, check.stored_record())
            checked = check.result()
        if history and version:
            checked = with_history(checked, history, version, self.model, exempt)
            history.add_batch(version, self.result["fingerprint"], table, checked)
        return CheckResult.from_dict(checked)

    def acceptance(self, table: Table, columns: OutputColumns) -> AcceptancePolicy | None:
        """Return a batch's thresholds for selective classification: the model's own, unless a column has moved."""
        if not columns.acceptance or (table.seekable and table.rows < MIN_ROWS_TO_CHECK):
            return columns.acceptance
        counted, sample = draw_sample(self.model.with_cache(self.cache), table)
        check = check_pipeline.BatchCheck(self.load_predictor(), self.result, counted, sample)
        if not check.findings(self.model):
            return columns.acceptance
        checked = check.result(columns=columns)
        assert checked.promise
        if checked.status == "broken":
            advice.warn(f"{checked.promise.note} {checked.columns[0].what}.")
        return AcceptancePolicy(**checked.promise)
