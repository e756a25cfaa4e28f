"""Where the report's marks go, in per cent of each chart."""

from collections.abc import Sequence
from typing import Any, NamedTuple

COLOURS = 8


class Dot(NamedTuple):
    x: float
    y: float
    style: str
    title: str = ""


def _spread(values: Sequence[float]) -> list[float]:
    """Outliers are drawn at the edge, and do not squeeze the rest."""
    ordered, cut = sorted(values), len(values) // 100
    low, high = ordered[cut], ordered[-1 - cut]
    return [round(min(98, max(2, 5 + 90 * (value - low) / (high - low))), 1) if high > low else 50 for value in values]


def domains(view: dict[str, Any] | None) -> list[Dot]:
    if not view:
        return []
    points = view["source"] + view["target"]
    styles = [f"c{label % COLOURS}" for label in view["labels"]] + ["target"] * len(view["target"])
    if len(points[0]) > 1:
        heights = _spread([point[1] for point in points])
    else:  # one dimension: a band for each domain
        heights = [(15 if style == "target" else 55) + i * 37 % 30 for i, style in enumerate(styles)]
    return [
        Dot(x, 100 - y, style)
        for x, y, style in zip(_spread([point[0] for point in points]), heights, styles, strict=True)
    ]


def trade_off(candidates: Sequence[dict[str, Any]]) -> tuple[list[Dot], float]:
    """Each candidate by source loss and coverage, the best drawn last; and the loss at the right edge."""
    known = [c for c in candidates if c["source_loss"] is not None and c["coverage"] is not None]
    edge = max((c["source_loss"] for c in known), default=0) * 1.05 + 0.01
    dots = [
        Dot(round(2 + 96 * c["source_loss"] / edge, 1), round(97 - 94 * c["coverage"], 1), c["fate"], c["name"])
        for c in reversed(known)
    ]
    return dots, edge
