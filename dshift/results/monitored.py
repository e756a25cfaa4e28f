"""What results say of the monitored model: the user's own, whose answers are in the columns of `--scores`."""

from collections.abc import Mapping, Sequence
from typing import Any

from dshift.results.base import Record
from dshift.results.common import TargetError

Json = Mapping[str, Any]


class MonitoredSummary(Record):
    """What `select` found of the monitored model.

    Attributes:
        source_error: The error that the source's labels show. It is None if the scores are in-sample.
        target_error: Its estimated error on the target, or with no target on rows like the source's. Updates hand it
            on, since a drop is measured from it.
        is_in_sample: Whether the source's scores look as if they were made on its own training rows.
        bias: How much more often its `decisions` were wrong on held-out source rows than dshift's probabilities
            expected. Its estimates are corrected by this.
    """

    source_error: TargetError | None
    target_error: TargetError
    is_in_sample: bool
    bias: float


def as_monitored(record: Json) -> dict[str, Any]:
    """Return a history's record of a batch, with the monitored model's figures in place of dshift's.

    So whatever reads a history can read it for either model. The record must have `monitored`.
    """
    score = record["score"]
    if score and score.get("monitored"):
        score = {"status": score["status"], "file": score["file"], **score["monitored"]}
    else:
        score = None
    return {**record, **record["monitored"], "model": None, "promise": None, "score": score}


def monitored_records(records: Sequence[Json]) -> list[dict[str, Any]]:
    """Return those of a history's records that have a monitored model, each as `as_monitored` gives it."""
    return [as_monitored(record) for record in records if record.get("monitored")]
