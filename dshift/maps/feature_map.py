"""A fitted map φ(row, side): a chain of steps for source rows, and one for target rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.stored import stored

Side = Literal["source", "target"]
LARGEST_COORDINATE = 1e15  # so that squared distances stay finite in float32


class Step(Protocol):
    def __call__(self, rows: Array, /) -> Array: ...


Chain = tuple[Step, ...]


def apply(chain: Sequence[Step], rows: Array) -> Array:
    for step in chain:
        rows = step(rows)
    return rows


@stored("scale")
@dataclass(frozen=True)
class Scale:
    centre: Array
    spread: Array

    def __call__(self, rows: Array) -> Array:
        return (rows - self.centre) / self.spread


@stored("linear")
@dataclass(frozen=True)
class Linear:
    matrix: Array
    offset: Array

    def __call__(self, rows: Array) -> Array:
        return rows @ self.matrix + self.offset


@stored("bend")
@dataclass(frozen=True)
class Bend:
    """A fixed function of each row."""

    kind: Literal["asinh", "root", "unit", "log-shares"]

    def __call__(self, rows: Array) -> Array:
        if self.kind == "asinh":
            return np.arcsinh(rows)
        if self.kind == "root":
            return np.sign(rows) * np.sqrt(np.abs(rows))
        if self.kind == "unit":
            return rows / np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), 1e-300)
        return np.arcsinh(log_softmax(rows))


@stored("feature-map")
@dataclass(frozen=True)
class FeatureMap:
    inputs: tuple[str, ...]
    source: Chain
    target: Chain
    # Least and greatest value of each input. A map that folds far rows back among the near ones
    # gets one more coordinate from these, which is zero inside them and leaves votes alone.
    limits: Array | None = None

    def embed(self, rows: Array, side: Side) -> Array:
        points = apply(self.source if side == "source" else self.target, rows)
        if self.limits is not None:
            points = np.column_stack([points, _overshoot(rows, self.limits)])
        if not -LARGEST_COORDINATE <= points.min(initial=0) <= points.max(initial=0) <= LARGEST_COORDINATE:
            points = np.clip(np.nan_to_num(points), -LARGEST_COORDINATE, LARGEST_COORDINATE)
        return points.astype(np.float32)


def _overshoot(rows: Array, limits: Array) -> Array:
    """Zero until a row is, on average over its columns, a quarter of their range beyond the limits."""
    least, most = limits
    beyond = np.abs(rows - np.clip(rows, least, most)) / np.where(most > least, most - least, np.inf)
    return np.clip(10 * (beyond.mean(axis=1) - 0.25), 0, 10)
