"""The geometry of the pages' SVG charts. Every position is in per cent of its chart, and y runs downwards."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from dshift.pipeline.history_findings import DROPPED

Json = Mapping[str, Any]
STACKED_COLOURS = 8  # these suit colour-blind readers
SCATTER_COLOURS = 20  # the first eight are those. A tissue has more cell types than that
MAX_MOVED_COLUMNS = 12
UNSUPPORTED = -1  # in place of a target row's predicted class


class Dot(NamedTuple):
    """A point of a scatter plot, with its CSS classes and its tooltip."""

    x: float
    y: float
    style: str
    title: str = ""


class Bar(NamedTuple):
    """A bar of a histogram, with its CSS class and its tooltip."""

    x: float
    width: float
    height: float
    style: str
    title: str


class Segment(NamedTuple):
    """One class's part of a stacked bar. Its start and its share are fractions of the bar."""

    label: Any
    start: float
    share: float


class SignedBar(NamedTuple):
    """A bar from the middle of a chart, where zero is, with the two ends of its interval."""

    start: float
    width: float
    low: float
    high: float


def largest_magnitude(intervals: Iterable[Sequence[float]]) -> float:
    """Return the farthest that any interval reaches from zero, and at least a point."""
    return max(0.01, *(abs(end) for interval in intervals for end in interval))


def signed_bar(value: float, interval: Sequence[float], reach: float) -> SignedBar:
    """Return the bar of a value on an axis that runs from minus `reach` to `reach`."""
    x, low, high = (round(50 + 48 * number / reach, 1) for number in (value, *interval))
    return SignedBar(min(50, x), round(abs(x - 50), 1), low, high)


def scatter_dots(view: Json | None) -> list[Dot]:
    """Return a dot for each source and target row of a result's view, coloured by label or by prediction."""
    if not view:
        return []
    points = view["source"] + view["target"]
    styles = [f"c{label % SCATTER_COLOURS}" for label in view["labels"]]
    predicted = view.get("predicted", [UNSUPPORTED] * len(view["target"]))
    styles += ["target" if label < 0 else f"target c{label % SCATTER_COLOURS}" for label in predicted]
    across = _scale_to_chart([point[0] for point in points])
    if len(points[0]) > 1:
        heights = _scale_to_chart([point[1] for point in points])
    else:
        heights = [_height_in_band(index, style.startswith("target")) for index, style in enumerate(styles)]
    return [Dot(x, 100 - height, style) for x, height, style in zip(across, heights, styles, strict=True)]


def _scale_to_chart(values: Sequence[float]) -> list[float]:
    """Scale the 1st to 99th percentiles to 5 to 95. Outliers are drawn at the edge, and do not squeeze the rest."""
    ordered = sorted(values)
    outliers = len(values) // 100
    low = ordered[outliers]
    high = ordered[-1 - outliers]
    if not high > low:
        return [50] * len(values)
    return [round(min(98, max(2, 5 + 90 * (value - low) / (high - low))), 1) for value in values]


def _height_in_band(index: int, is_target: bool) -> float:
    """Return a height for a point of one dimension: the source and the target each get a band, with fixed jitter."""
    jitter = index * 37 % 30
    return (15 if is_target else 55) + jitter


def trade_off_dots(candidates: Sequence[Json]) -> tuple[list[Dot], float]:
    """Return a dot for each candidate by source loss and coverage, the best last; and the loss at the right edge."""
    measured = [each for each in candidates if each["source_loss"] is not None and each["coverage"] is not None]
    max_loss = max((candidate["source_loss"] for candidate in measured), default=0) * 1.05 + 0.01
    dots = [
        Dot(
            x=round(2 + 96 * candidate["source_loss"] / max_loss, 1),
            y=round(97 - 94 * candidate["coverage"], 1),
            style=candidate["fate"],
            title=candidate["name"],
        )
        for candidate in reversed(measured)
    ]
    return dots, max_loss


def paired_bars(bins: Sequence[Json]) -> list[Bar]:
    """Return two bars for each bin of a column's histogram: the source's share, and beside it the target's."""
    bin_width = 100 / len(bins)
    tallest = max(max(shares["source"], shares["target"]) for shares in bins)
    bars = []
    for bin_index, shares in enumerate(bins):
        for side_index, side in enumerate(("source", "target")):
            bar = Bar(
                x=round(bin_width * (bin_index + 0.1 + 0.4 * side_index), 2),
                width=round(0.4 * bin_width, 2),
                height=round(94 * shares[side] / tallest, 2),
                style=f"c{side_index}",
                title=f"{shares['label']}: {shares[side]:.1%} of the {side}",
            )
            bars.append(bar)
    return bars


def error_axis_top(batches: Sequence[Json]) -> float:
    """Return the top of the history's axis of errors, rounded up to a tenth."""
    errors = []
    for batch in batches:
        # A broken batch's interval reaches 100%, and would flatten the rest.
        errors.append(batch["target_error"]["estimate" if batch["status"] == "broken" else "high"])
        if batch["score"] and batch["score"]["error"]:
            errors.append(batch["score"]["error"]["value"])
    return max(1, math.ceil(10 * max(errors))) / 10


def error_y(error: float, axis_top: float) -> float:
    """Return the y at which an error is drawn."""
    return round(max(0.0, 96 - 88 * error / axis_top), 2)


def commonest_classes(batches: Sequence[Json]) -> list[Any]:
    """Return the classes that were predicted most over all the batches, as many as there are colours, by name."""
    totals = Counter[Any]()
    for batch in batches:
        totals.update(_predicted_shares(batch))
    return sorted((label for label, _ in totals.most_common(STACKED_COLOURS)), key=str)


def stacked_segments(batch: Json, labels: Sequence[Any]) -> list[Segment]:
    """Return each of these classes' segment in the stacked bar of a batch's predictions."""
    shares = _predicted_shares(batch)
    segments = []
    start = 0.0
    for label in labels:
        share = shares.get(label, 0.0)
        segments.append(Segment(label, start, share))
        start += share
    return segments


def _predicted_shares(batch: Json) -> dict[Any, float]:
    """Return the share of a batch's rows that were predicted as each class."""
    return {each["label"]: each["share"] for each in batch["classes"]}


def column_findings(batch: Json) -> list[Json]:
    """Return the findings about a batch's own rows. A drop in accuracy is a finding about labels."""
    return [finding for finding in batch["columns"] if finding.get("fault") != DROPPED]


def moved_columns(batches: Sequence[Json]) -> list[str]:
    """Return the columns to chart: first those that were ever broken, then those that drifted most often."""
    counts = Counter[str]()
    for batch in batches:
        findings = column_findings(batch)
        counts.update({each["name"]: len(batches) if each["status"] == "broken" else 1 for each in findings})
    return [name for name, _ in counts.most_common(MAX_MOVED_COLUMNS)]
