"""What a `predict` is asked to do, and the fingerprint by which a rerun knows the same work."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from dshift.data.files import records
from dshift.data.files.location import Location
from dshift.data.store.models import FittedModel
from dshift.data.store.runs import RunFolder
from dshift.data.tables.table import Table
from dshift.options import OutputOptions
from dshift.pipeline.prediction.columns import OutputColumns, cost_file_fingerprints
from dshift.pipeline.prediction.destinations import Destination
from dshift.pipeline.prediction.history import BatchHistory
from dshift.pipeline.scan.content import has_content
from dshift.results.common import InputRecord
from dshift.settings import fingerprint_of, public_rule

# A fingerprint lists these options first, in this order, so that a finished job stays finished.
FIRST_OPTIONS = ("probabilities", "unassigned", "realign", "decide", "accept", "explain", "exempt", "costs", "model")


@dataclass(frozen=True)
class PredictRequest:
    """What the user asked of `predict`.

    Attributes:
        run: The folder that `select` wrote.
        run_result: The result of the model in force there.
        table: The batch to predict.
        destination: Where the predictions go.
        output_options: Which columns to write.
        realign: Whether to adapt the model to this batch first.
        history: The history to record the batch in, if any.
        realigned_model: A model that was realigned in memory, to use in place of the run's.
        cache: A folder in which encoders keep their output.
        exempt: The columns whose faults the check passes over.
        is_monitored: Whether a gate or a file of metrics waits for the batch's status.
    """

    run: RunFolder
    run_result: dict[str, Any]
    table: Table
    destination: Destination
    output_options: OutputOptions
    realign: bool = False
    history: BatchHistory | None = None
    realigned_model: FittedModel | None = None
    cache: Location | None = None
    exempt: Sequence[str] = ()
    is_monitored: bool = False

    @property
    def model_folder(self) -> Location:
        """The folder of the run's model in force, which is named by its fingerprint."""
        return self.run.model_folder(self.run_result["fingerprint"])


@dataclass(frozen=True)
class PredictWork:
    """A request that has been validated, with all that identifies its work.

    Attributes:
        request: What the user asked.
        model: The model that it is for.
        columns: The columns to write.
        overwrite: As `predict` takes it.
        batch_record: What identifies the batch's table.
        used_options: The options that go into the fingerprint.
        external_fingerprints: The fingerprints of the files that the batch's cells name, such as pictures.
    """

    request: PredictRequest
    model: FittedModel
    columns: OutputColumns
    overwrite: bool | None
    batch_record: InputRecord
    used_options: list[dict[str, Any]]
    external_fingerprints: Sequence[str]

    @cached_property
    def fingerprint(self) -> str:
        """The fingerprint of this work, under the model in force."""
        return self.fingerprint_under(self.request.model_folder.name)

    def fingerprint_under(self, model_name: str, with_external_files: bool = True, batch: str | None = None) -> str:
        """Return the fingerprint that this work would have under this model, and if its batch's were `batch`."""
        external = self.external_fingerprints if with_external_files else []
        table_key = (batch or self.batch_record.fingerprint, self.request.table.read_options)
        kept_columns = self.columns.options.keep
        return fingerprint_of("predict", model_name, *table_key, kept_columns, *self.used_options, *external)

    @property
    def batch_fingerprint(self) -> str:
        """The fingerprint of the batch's files, and of any that they name."""
        return batch_fingerprint(self.batch_record["fingerprint"], *self.external_fingerprints)

    def has_same_rows(self, origin: Mapping[str, Any]) -> bool:
        """Return whether the batch has the rows that some predictions are of, though its files may have changed.

        With no kept column, only its position ties a prediction to its row. The order must then be the same too.
        """
        recorded = origin.get("content")
        if not recorded:
            return False
        if recorded["order"] not in self._compared_contents:
            is_same = has_content(self.request.table, recorded, in_order=not self.columns.options.keep)
            self._compared_contents[recorded["order"]] = is_same
        return self._compared_contents[recorded["order"]]

    @cached_property
    def _compared_contents(self) -> dict[str, bool]:
        """A cache of the answers of `has_same_rows`, each of which takes a pass over the batch."""
        return {}


def used_options(request: PredictRequest, model: FittedModel) -> list[dict[str, Any]]:
    """Return the options for the fingerprint. An unused one is left out, so that a new option unfinishes no job."""
    values = dict.fromkeys(FIRST_OPTIONS) | vars(request.output_options)
    values["keep"] = None  # the fingerprint has these apart, as the table spells them
    values["decide"] = values["decide"] and public_rule(values["decide"])
    values["realign"] = request.realign
    values["exempt"] = request.exempt
    values["costs"] = cost_file_fingerprints(request.output_options.decide)
    values["model"] = hashlib.sha256(records.to_bytes(model)).hexdigest() if request.realigned_model else None
    return [{name: value} for name, value in values.items() if value not in (None, False, (), [])]


def batch_fingerprint(fingerprint: str, *external: str) -> str:
    """Return a batch's fingerprint, from those of its table and of any files that it names."""
    return hashlib.sha256("".join([fingerprint, *external]).encode()).hexdigest()[:20]
