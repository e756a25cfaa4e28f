"""The part of an updated model's result that says what it learned from, and how its candidates were pooled."""

from dshift.results.base import Record
from dshift.results.common import Label


class PooledCandidate(Record):
    """One candidate of an updated model.

    Attributes:
        name: "selected ensemble", or a refitted map's learner and rows.
        weight: The weight of its log probabilities. The weights need not sum to one, since they also recalibrate.
        risk: Its Brier score on recent rows, which it predicted before it learned from them.
    """

    name: str
    weight: float
    risk: float


class UpdateRecord(Record):
    """What an update did. Before release 0.6 the fields from `pool` to `newest_date` were not stored.

    Attributes:
        base: The fingerprint of the model that `select` made, from which the updates descend.
        labels: The ledger entries that the model has learned from.
        rates: The sampling rate of each table that its maps were last selected on, the source first.
        source_sizes: Pairs of a class and its number of rows in the source.
        measure: The name of the metric of the run's decision rule.
        rows: The number of newest labelled rows on which that was measured.
        challenger: This model's metric there.
        champion: The metric of the model that it replaced, on the newest labels.
        pool: The candidates, with the selected ensemble first.
        reselected: Why the maps were selected afresh, or None if they were not.
        selected_labels: How many rows the ledger had when they last were.
        drift: The first ledger entry after the last concept drift, if there has been any.
        newest_date: The date of the newest batch that it has learned from, if that is known.
        skilled: Before release 0.6, whether the challenger was clearly better than chance.
        wins: Before release 0.6, whether it beat the champion.
        clearly: Before release 0.6, whether the whole interval of the difference was in its favour.
    """

    base: str
    labels: list[str]
    rates: list[float]
    source_sizes: list[list[Label]]
    measure: str
    rows: int
    challenger: float
    champion: float
    pool: list[PooledCandidate] | None = None
    reselected: str | None = None
    selected_labels: int | None = None
    drift: str | None = None
    newest_date: str | None = None
    skilled: bool | None = None
    wins: bool | None = None
    clearly: bool | None = None
