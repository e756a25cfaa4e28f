"""What a `select` is asked to do."""

from dataclasses import dataclass
from functools import cached_property

from dshift import registry
from dshift.data.features.labels import Classes
from dshift.data.tables.table import Table
from dshift.decisions.rules import DecisionRule
from dshift.pipeline.scan.columns import WantedColumns, wanted_columns
from dshift.policy import DEFAULT_POLICY, Policy
from dshift.settings import Settings


@dataclass(frozen=True)
class Request:
    """The tables and the options of one `select`.

    Attributes:
        tables: The "source", and perhaps the unlabelled "target" and its "labeled" rows.
        settings: The user's options.
        classes: The classes of the model that this one is to replace. Only an update passes them, so that both models
            mean the same by them, however the late labels are spelled.
        rule: That model's decision rule, likewise, since its file of costs may have moved.
        monitored: Its monitored model, likewise, since a new class does not change what the scores mean.
        policy: The tuned constants.
        keeps_source: Whether the run keeps a copy of the source, for later updates.
        is_scheduled: Whether a job makes the request, and so will make it again every night.
    """

    tables: dict[str, Table]
    settings: Settings
    classes: Classes | None = None
    rule: DecisionRule | None = None
    monitored: "registry.score_model.MonitoredModel | None" = None
    policy: Policy = DEFAULT_POLICY
    keeps_source: bool = False
    is_scheduled: bool = False

    @property
    def source(self) -> Table:
        """The labelled source table."""
        return self.tables["source"]

    @property
    def others(self) -> list[Table]:
        """The target's tables, labelled or not."""
        return [table for role, table in self.tables.items() if role != "source"]

    @property
    def is_update(self) -> bool:
        """Whether an update makes this request, and will itself measure the model on late labels."""
        return self.classes is not None

    @property
    def is_plain_vote(self) -> bool:
        """Whether the model is φ̂'s k-NN vote as it stands, with no calibration or adaptation."""
        return self.settings.is_plain_vote("labeled" in self.tables)

    @cached_property
    def wanted(self) -> WantedColumns:
        """The source's columns that the run reads, by their uses."""
        return wanted_columns(self.source, self.others, self.settings, self.monitored)
