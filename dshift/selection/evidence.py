"""What is measured of a candidate. Every rule is a pure function of this."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.neighbors.audit import Audit
from dshift.selection.held_out import HeldOutRows
from dshift.selection.margins import Margins
from dshift.selection.quality import brier_scores
from dshift.stored import stored

PROBE_ROWS = 500  # of the target, on which candidates are compared
ALIGNING_PRICE = 0.01  # in Brier score, so that between equals the map that needs no adapting wins


class Answers(NamedTuple):
    """A candidate's answers, with the rows either left alone or aligned domain by domain."""

    held_out: Array  # log likelihood ratios of the first held-out rows
    target: Array  # probabilities, of the probe rows
    labeled: Array  # and of the target's labelled rows


@stored("evidence")
@dataclass(frozen=True)
class Evidence:
    source_loss: float  # the Brier score on held-out rows
    source_error: float
    source_margin: float  # these four are its `Margins`
    target_margin: float | None
    coverage: float | None
    aligned_coverage: float | None
    target_risk: float | None  # the error on the target's labels, with no adapting
    row_losses: Array  # these two are of the first held-out rows, so that candidates can be compared in pairs
    source_guesses: Array
    target_guesses: Array  # (2, probe rows): left alone, and aligned
    label_losses: Array  # these two are of the labelled rows, aligned if that clearly helps
    label_mistakes: Array
    dimensions: int = 0  # of its embedding
    k: int = 1
    rows: int = 0  # of the source, that it learned from
    indexed_rows: int = 0  # that its vote held
    audit: Audit | None = None  # of its index, if an approximate engine was tried
    vote_error: float | None = None

    @property
    def engine(self) -> str:
        return self.audit.engine if self.audit else "exact"


def evidence_of(held: HeldOutRows, answers: Sequence[Answers], margins: Margins, truth: Array) -> Evidence:
    """`answers` are for rows that are left alone, and for aligned ones. `truth` is the target's labels."""
    alone, aligned = answers
    held = held.take(slice(len(alone.held_out)))
    by_variant = [held.brier_scores(variant.held_out) for variant in answers]
    best = _better_variant(by_variant, held.weights)
    guesses = log_softmax(answers[best].held_out + held.fitted_log_prior).argmax(axis=1)
    on_labels = [brier_scores(variant.labeled, truth) for variant in answers]
    best_on_labels = _better_variant(on_labels, None) if len(truth) else 0
    return Evidence(
        source_loss=float(np.average(by_variant[best], weights=held.weights)),
        source_error=float(np.average(guesses != held.labels, weights=held.weights)),
        source_margin=margins.source,
        target_margin=margins.target,
        coverage=margins.coverage,
        aligned_coverage=margins.aligned_coverage,
        target_risk=float(np.mean(alone.labeled.argmax(axis=1) != truth)) if len(truth) else None,
        row_losses=by_variant[best].astype(np.float16),
        source_guesses=guesses.astype(np.int16),
        target_guesses=np.argmax([alone.target, aligned.target], axis=2).astype(np.int16),
        label_losses=(on_labels[best_on_labels] + ALIGNING_PRICE * best_on_labels).astype(np.float16),
        label_mistakes=answers[best_on_labels].labeled.argmax(axis=1) != truth,
    )


def _better_variant(losses: list[Array], weights: Array | None) -> int:
    alone, aligned = np.average(losses, axis=1, weights=weights)
    return int(aligned + ALIGNING_PRICE < alone)
