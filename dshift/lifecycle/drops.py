"""The test of whether a job's labels show that its accuracy has dropped. It is a function of the history's records."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dshift.methods.confidence_intervals import NORMAL_QUANTILE, clopper_pearson_interval
from dshift.methods.cusum import ErrorSample, cusum_alarm_start
from dshift.results.labels import DropTest, MeasuredError
from dshift.results.monitored import monitored_records

TOLERATED_RISE = 0.05  # of the error, above its baseline
Json = Mapping[str, Any]


class DropTests(NamedTuple):
    """The test of dshift's own predictions, and that of any monitored model. Each needs a history."""

    own: DropTest | None
    monitored: DropTest | None

    def in_words(self) -> list[str]:
        """Return a sentence for each drop."""
        sentences = [f"{self.own.in_words()}."] if self.own and self.own.has_dropped else []
        if self.monitored and self.monitored.has_dropped:
            sentences.append(f"{self.monitored.of_monitored_in_words()}.")
        return sentences


def detect_drops(records: list[dict[str, Any]]) -> DropTests:
    """Run `detect_drop` for dshift's predictions, and for the monitored model if the latest batch has one."""
    has_monitored = records and records[-1].get("monitored")
    return DropTests(detect_drop(records), detect_drop(monitored_records(records)) if has_monitored else None)


def is_testable(record: Json) -> bool:
    """Return whether a batch's labels measure the model. Those of a broken batch measure its fault."""
    score = record["score"]
    return bool(score and score["error"]) and score["status"] != "broken"


def detect_drop(records: Sequence[Json]) -> DropTest:
    """Run the CUSUM test over one job's batches, given the record of each with its `score`, oldest first."""
    scored = [record for record in records if is_testable(record)]
    if not scored:
        return DropTest(has_dropped=False)
    scores = [record["score"] for record in scored]
    samples = [
        ErrorSample(score["error"]["value"], effective_rows(score), score["usual_error"] + TOLERATED_RISE)
        for score in scores
    ]
    start = cusum_alarm_start(samples)

    first = len(scored) - 1 if start is None else start
    pooled = samples[first:]
    rows = sum(sample.rows for sample in pooled)
    error = sum(sample.rows * sample.error for sample in pooled) / rows
    limit = sum(sample.rows * sample.limit for sample in pooled) / rows
    low, high = clopper_pearson_interval(error, rows)
    return DropTest(
        has_dropped=start is not None,
        first_date=scored[first]["date"],
        last_date=scored[-1]["date"],
        labels=sum(score["matched"] for score in scores[first:]),
        error=MeasuredError(value=error, low=low, high=high),
        last_error=samples[-1].error,
        usual_error=limit - TOLERATED_RISE,
        model=scored[-1]["model"],
        is_replaced=scored[-1]["model"] not in (None, records[-1]["model"]),
    )


def effective_rows(score: Json) -> float:
    """Return a score's effective sample size. An earlier release kept none, but its interval implies one."""
    if score.get("effective_rows"):
        return score["effective_rows"]
    error = score["error"]
    middle = (error["low"] + error["high"]) / 2
    standard_error = (error["high"] - error["low"]) / (2 * NORMAL_QUANTILE)
    return min(score["matched"], middle * (1 - middle) / standard_error**2)
