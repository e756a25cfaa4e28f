"""What a model keeps of its source, to hold a target against."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array, normalised
from dshift.learners.examples import Inputs
from dshift.selection.gaps import chance_gap, column_gaps
from dshift.stored import stored

SAMPLE_ROWS, SAMPLE_CELLS = 3000, 2**18
SHARE_ROUNDS = 300


@stored("baseline")
@dataclass(frozen=True)
class Baseline:
    """How the committee does on held-out source rows."""

    skill: float  # by the Brier score: 0 for guessing, and 1 for no mistake
    doubt: float
    disagreement: float  # among its members
    temperature: float  # that calibrates it there
    class_proba: Array | None = None  # the mean probabilities of each class's rows. From format 4 on

    def shares_in(self, proba: Array, prior: Array) -> Array:
        """The class shares at which the source would have had these rows' mean probabilities (Lipton, Wang and
        Smola's black-box estimate, by EM). It needs no calibration."""
        assert self.class_proba is not None
        shares, mean = prior, proba.mean(axis=0)
        for _ in range(SHARE_ROUNDS):
            shares = shares * (self.class_proba @ (mean / (shares @ self.class_proba + 1e-12)))
        return normalised((len(proba) * shares + len(prior) * prior)[None])[0]  # no class is ruled out


class Gaps(NamedTuple):
    excess: float  # the largest gap in any column, in units of the largest that chance would leave
    overlap: float  # the least in any numeric column


@stored("source-sample")
@dataclass(frozen=True)
class SourceSample:
    """Some of the source's rows, under the geometry's first encoder."""

    numbers: Array
    codes: Array
    code_counts: Array
    labels: Array
    weights: Array

    def gaps(self, target: Inputs, class_factors: Array) -> Gaps:
        """Between the target and these rows, with each class weighted by its factor."""
        source, rows = np.hstack([self.numbers, self.codes]), np.hstack([target.numbers, target.codes])
        weights = self.weights * class_factors[self.labels]
        is_category = np.arange(source.shape[1]) >= self.numbers.shape[1]
        gaps = column_gaps(source, weights, rows, is_category)
        return Gaps(
            excess=float(gaps.max(initial=0)) / chance_gap(weights, len(rows), len(gaps)),
            overlap=1 - float(gaps[~is_category].max(initial=0)),
        )
