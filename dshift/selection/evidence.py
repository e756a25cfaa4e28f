"""What is measured of a candidate. Every rule is a pure function of this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.maps.linear import leading_axes
from dshift.neighbors.index import index_of
from dshift.selection.held_out import HeldOutRows
from dshift.selection.quality import brier_scores
from dshift.stored import stored

PROBE_ROWS = 500  # of the target, on which candidates are compared
GEOMETRY_ROWS, GEOMETRY_AXES = 1500, 16  # of the source, against which the margins are measured
ALIGNING_PRICE = 0.01  # in Brier score, so that between equals the map that needs no adapting wins


class Answers(NamedTuple):
    """A candidate's answers, with the rows either left alone or aligned domain by domain."""

    held_out: Array  # log likelihood ratios of the first held-out rows
    target: Array  # probabilities, of the probe rows
    labeled: Array  # and of the target's labelled rows


class Points(NamedTuple):
    """Rows under a candidate's encoder."""

    source: Array  # held-out rows
    guesses: Array  # of those
    target: Array  # the probe rows


@stored("evidence")
@dataclass(frozen=True)
class Evidence:
    source_loss: float  # the Brier score on held-out rows
    source_error: float
    source_margin: float  # the 5% quantile of distances between rows that are classed differently
    target_margin: float | None  # the distance within which 90% of the target finds the source
    coverage: float | None  # the share of the target that is as near to the source as the source's own rows are
    target_risk: float | None  # the error on the target's labels, with no adapting
    row_losses: Array  # these two are of the first held-out rows, so that candidates can be compared in pairs
    source_guesses: Array
    target_guesses: Array  # (2, probe rows): left alone, and aligned
    label_losses: Array  # these two are of the labelled rows, aligned if that clearly helps
    label_mistakes: Array
    dimensions: int
    k: int = 1
    rows: int = 0  # of the source, that it learned from
    indexed_rows: int = 0  # that its vote held
    engine: str = "exact"
    vote_error: float | None = None


def evidence_of(held: HeldOutRows, answers: Sequence[Answers], points: Points, truth: Array) -> Evidence:
    """`answers` are for rows that are left alone, and for aligned ones. `truth` is the target's labels."""
    alone, aligned = answers
    held = held.take(slice(len(alone.held_out)))
    by_variant = [held.brier_scores(variant.held_out) for variant in answers]
    best = _better_variant(by_variant, held.weights)
    guesses = log_softmax(answers[best].held_out + held.fitted_log_prior).argmax(axis=1)
    on_labels = [brier_scores(variant.labeled, truth) for variant in answers]
    best_on_labels = _better_variant(on_labels, None) if len(truth) else 0
    source_margin, target_margin, coverage = _margins(points)
    return Evidence(
        source_loss=float(np.average(by_variant[best], weights=held.weights)),
        source_error=float(np.average(guesses != held.labels, weights=held.weights)),
        source_margin=source_margin,
        target_margin=target_margin,
        coverage=coverage,
        target_risk=float(np.mean(alone.labeled.argmax(axis=1) != truth)) if len(truth) else None,
        row_losses=by_variant[best].astype(np.float16),
        source_guesses=guesses.astype(np.int16),
        target_guesses=np.argmax([alone.target, aligned.target], axis=2).astype(np.int16),
        label_losses=(on_labels[best_on_labels] + ALIGNING_PRICE * best_on_labels).astype(np.float16),
        label_mistakes=answers[best_on_labels].labeled.argmax(axis=1) != truth,
        dimensions=points.source.shape[1],
    )


def _better_variant(losses: list[Array], weights: Array | None) -> int:
    alone, aligned = np.average(losses, axis=1, weights=weights)
    return int(aligned + ALIGNING_PRICE < alone)


def spread_of(points: Array) -> float:
    """A typical distance from the centre, which outliers do not move."""
    distances = np.linalg.norm(points - np.median(points, axis=0), axis=1)
    return float(np.quantile(distances, 0.75) or distances.mean() or 1.0)


def _margins(points: Points) -> tuple[float, float | None, float | None]:
    """The paper's Algorithms 4 and 6, with quantiles for their extremes and in units of the source's spread, so that
    maps compare; and the coverage."""
    source, target = np.nan_to_num(points.source[:GEOMETRY_ROWS]), np.nan_to_num(points.target)
    if not source.shape[1]:  # it reads categories alone
        source, target = np.zeros((len(source), 1), np.float32), np.zeros((len(target), 1), np.float32)
    if source.shape[1] > GEOMETRY_AXES:
        axes = leading_axes(source, GEOMETRY_AXES)
        source, target = source @ axes, target @ axes
    spread, half = spread_of(source), len(source) // 2
    differ = points.guesses[:half] != points.guesses[half : 2 * half]
    apart = np.linalg.norm(source[:half] - source[half : 2 * half], axis=1)[differ]
    source_margin = float(np.quantile(apart, 0.05)) / spread if len(apart) else 0.0
    if not len(target):
        return source_margin, None, None
    cut = max(1, 2 * len(source) // 3)
    index = index_of(source[:cut], np.zeros(cut, int), 1)
    usual = index.vote(source[cut:], 1).nearest if len(source) > cut else np.zeros(1)
    # The floor keeps a column with a handful of values, whose distances are all zero, from refusing every new one.
    near, gaps = max(float(np.quantile(usual, 0.95)), 0.01 * spread), index.vote(target, 1).nearest
    return source_margin, float(np.quantile(gaps, 0.9)) / spread, min(1.0, float(np.mean(gaps <= near)) / 0.95)
