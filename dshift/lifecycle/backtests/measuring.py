"""Measuring each night's predictions against all of its period's labels, and summing up each policy."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from dshift.arrays import Array
from dshift.data.files.location import Location
from dshift.data.store import outputs
from dshift.data.tables.parquet import ParquetTable
from dshift.lifecycle.backtests.feed import Night
from dshift.lifecycle.backtests.policies import ACCEPT, MONITORED
from dshift.lifecycle.scoring.measuring import ScoredRows
from dshift.lifecycle.scoring.predictions import PredictionTable
from dshift.report import trends
from dshift.results.backtests import HeldCount, PeriodMetrics, PolicyMetrics
from dshift.results.labels import Metrics


def measure_night(
    policy: str, night: Night, check: Mapping[str, Any], predictions: Location, truth: Location
) -> list[PeriodMetrics]:
    """Score one night's predictions as `score` does, and then any monitored model's. This is a task.

    Args:
        policy: The policy that made them.
        night: The night.
        check: The check of its batch.
        predictions: Their file.
        truth: The file that has a label or null for each of their rows.
    """
    table = ParquetTable(predictions)
    labels: pa.Array = outputs.read_own_parquet(truth).column(1).combine_chunks()
    positions = np.flatnonzero(labels.is_valid().to_numpy(zero_copy_only=False))
    unmeasured = PeriodMetrics(
        name=policy,
        period=night.period,
        date=night.date,
        rows=table.rows,
        labelled=0,
        accuracy=None,
        brier=None,
        error=None,
        target_error=check["target_error"],
        status=check["status"],
        finding=check["columns"][0]["what"] if check["columns"] else None,
        accepted=None,
        accepted_error=None,
    )
    own = unmeasured.updated(accepted=check["promise"]["share"])
    monitored = None
    if "monitored" in check:
        monitored = unmeasured.updated(name=MONITORED, target_error=check["monitored"]["target_error"])

    if len(positions):
        scored = PredictionTable(table, {}).score(positions, labels.drop_null())
        own = _with_metrics(own, scored.metrics, scored.rows)
        if scored.metrics.accepted:
            own = own.updated(accepted_error=scored.metrics.accepted.error)
        if monitored and scored.monitored and scored.metrics.monitored:
            monitored = _with_metrics(monitored, scored.metrics.monitored, scored.monitored.rows)
    return [own, monitored] if monitored else [own]


def _with_metrics(period: PeriodMetrics, metrics: Metrics, rows: ScoredRows) -> PeriodMetrics:
    """Return a period with what its labels show, if they represent it."""
    if metrics.error is None:
        return period
    labelled = len(rows.outcomes.labels)
    return period.updated(labelled=labelled, accuracy=metrics.accuracy, brier=_brier_score(rows), error=metrics.error)


def _brier_score(rows: ScoredRows) -> float:
    """Return the mean halved Brier score, from each class's column of probabilities."""
    labels = rows.outcomes.labels
    squares: Array = np.isin(labels, list(rows.class_proba), invert=True).astype(float)  # of a class that has no column
    for code, proba in rows.class_proba.items():
        squares += (proba - (labels == code)) ** 2
    return float(np.average(squares, weights=rows.outcomes.weights) / 2)


def summarise_policy(name: str, periods: Sequence[PeriodMetrics]) -> PolicyMetrics | None:
    """Return a policy's means over the periods that have labels, or None if none has."""
    measured = [period for period in periods if period.error]
    if not measured:
        return None
    as_batches = [
        {
            "target_error": period.target_error,
            "promise": {"accuracy": ACCEPT},
            "score": {"error": period.error, "accepted": period.accepted_error and {"error": period.accepted_error}},
        }
        for period in measured
    ]
    misses = [abs(period.target_error.estimate - period["error"]["value"]) for period in measured]
    sizes = [period.labelled for period in measured]
    accepted = None
    if name != MONITORED:
        accepted = sum(period["accepted"] * period.rows for period in periods) / sum(period.rows for period in periods)
    return PolicyMetrics(
        name=name,
        labelled=sum(sizes),
        accuracy=float(np.average([period["accuracy"] for period in measured], weights=sizes)),
        brier=float(np.average([period["brier"] for period in measured], weights=sizes)),
        estimate_miss=float(np.average(misses, weights=sizes)),
        intervals=HeldCount(**trends.intervals_held(as_batches)._asdict()),
        promises=HeldCount(**trends.promises_held(as_batches)._asdict()),
        accepted=accepted,
        alarms=sum(period.status == "broken" for period in periods),
        periods=list(periods),
    )
