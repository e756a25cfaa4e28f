"""What a history's batches show over time: each class's metrics, and how often intervals and promises have held."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from dshift.data.tables.normalization import canonical_value

Json = Mapping[str, Any]
METRICS = {"precision": "Precision", "recall": "Recall", "f1": "F1", "auc": "AUC"}
MAX_CLASSES = 20
MAX_DOTS = 20  # a longer line is clearer without them
ROUNDING = 1e-9  # so that 90 right rows of 100 keep a promise of 0.9


class Line(NamedTuple):
    """One series of a chart, as the data of two SVG paths in per cent of the chart, and its last value."""

    line: str
    dots: str
    last: float | None


class Chart(NamedTuple):
    """Some lines on one axis, with its two ends."""

    lines: list[Line]
    bottom: float
    top: float


class Trend(NamedTuple):
    """The chart of one metric of one class, with the two ends of its axis."""

    metric: str
    estimated: Line
    measured: Line
    bottom: float
    top: float


class Tally(NamedTuple):
    """How often something that was said of a batch has held.

    Attributes:
        judged: The number of batches whose labels can tell.
        held: The number on which it held.
        clearly_failed: The number on which it failed by more than the labels' own sampling error.
    """

    judged: int
    held: int
    clearly_failed: int


def class_trends(batches: Sequence[Json]) -> dict[str, list[Trend]]:
    """Return the charts of each class that has metrics, with those of the latest batches first."""
    series = defaultdict[tuple[str, str, str], dict[int, float]](dict)
    names: dict[str, str] = {}  # by canonical spelling, since a model and its labels may spell a class differently
    for index, batch in reversed(list(enumerate(batches))):
        measured = (batch["score"] or {}).get("classes")
        for side, name_key, classes in (("estimated", "name", batch.get("expected")), ("measured", "label", measured)):
            for metrics in classes or ():
                spelling = canonical_value(metrics[name_key])
                names.setdefault(spelling, str(metrics[name_key]))
                for metric in METRICS:
                    if isinstance(metrics.get(metric), int | float):
                        series[spelling, metric, side][index] = metrics[metric]

    trends = defaultdict[str, list[Trend]](list)
    for spelling, name in list(names.items())[:MAX_CLASSES]:
        for metric, caption in METRICS.items():
            estimates = series[spelling, metric, "estimated"]
            measurements = series[spelling, metric, "measured"]
            if estimates or measurements:
                trends[name].append(_trend(caption, estimates, measurements, len(batches)))
    return dict(trends)


def _trend(metric: str, estimated: Mapping[int, float], measured: Mapping[int, float], batch_count: int) -> Trend:
    """Return the chart of a metric's values, which are by the index of their batch."""
    chart = _chart([estimated, measured], batch_count, ticks=10)
    return Trend(metric, chart.lines[0], chart.lines[1], chart.bottom, chart.top)


def policy_chart(policies: Sequence[Json], metric: str) -> Chart:
    """Return the chart of one metric over a backtest's periods, with a line for each policy."""
    series = [
        {index: period[metric] for index, period in enumerate(policy["periods"]) if period[metric] is not None}
        for policy in policies
    ]
    return _chart(series, len(policies[0]["periods"]), ticks=100)


def _chart(all_series: Sequence[Mapping[int, float]], count: int, ticks: int) -> Chart:
    """Draw some series of values from 0 to 1, by their indices below `count`. The axis ends on one of so many ticks."""
    values = [value for series in all_series for value in series.values()]
    bottom = min(ticks - 1, math.floor(ticks * min(values)))
    top = max(bottom + 1, math.ceil(ticks * max(values)))

    def line(series: Mapping[int, float]) -> Line:
        points = [
            f"{100 * (index + 0.5) / count:.1f} {86 - 72 * (ticks * value - bottom) / (top - bottom):.1f}"
            for index, value in sorted(series.items())
        ]
        dotted = points if len(points) <= MAX_DOTS else points[-1:]
        return Line(
            line="M" + "L".join(points) if points else "",
            dots="".join(f"M{point}h0" for point in dotted),
            last=series[max(series)] if series else None,
        )

    return Chart(list(map(line, all_series)), bottom / ticks, top / ticks)


def intervals_held(batches: Sequence[Json]) -> Tally:
    """Count the batches whose measured error lay in the interval that was estimated before their labels came."""
    judged = held = clearly_failed = 0
    for batch in batches:
        estimated = batch["target_error"]
        measured = (batch["score"] or {}).get("error")
        if not measured or estimated["high"] == 1:  # such an interval claims nothing
            continue
        judged += 1
        held += estimated["low"] <= measured["value"] <= estimated["high"]
        clearly_failed += measured["low"] > estimated["high"] or measured["high"] < estimated["low"]
    return Tally(judged, held, clearly_failed)


def promises_held(batches: Sequence[Json]) -> Tally:
    """Count the batches whose accepted rows were as accurate as `--accept` promised."""
    judged = held = clearly_failed = 0
    for batch in batches:
        accepted = (batch["score"] or {}).get("accepted")
        if not (accepted and batch.get("promise")):
            continue
        allowed_error = 1 - batch["promise"]["accuracy"] + ROUNDING
        judged += 1
        held += accepted["error"]["value"] <= allowed_error
        clearly_failed += accepted["error"]["low"] > allowed_error
    return Tally(judged, held, clearly_failed)
