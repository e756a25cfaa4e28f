"""The monitored model as a candidate: its feature map gives its probabilities, and its head recalibrates them."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.candidates.candidate import Candidate
from dshift.candidates.heads import FitOptions, Head, Scorer, TrainingSize
from dshift.candidates.recipes import Recipe, RecipeSample
from dshift.data.features.labels import Classes
from dshift.data.features.schema import Schema
from dshift.learners.examples import Examples, Inputs
from dshift.learners.transforms import FeatureMap
from dshift.methods.log_linear_pooling import LogLinearPool, fit_log_linear_pool
from dshift.modalities.scores.model import MonitoredModel
from dshift.stored import stored

NAME = "monitored model"
MAX_CALIBRATION_CELLS = 2**17  # rows times classes
MIN_CALIBRATION_ROWS = 1000


def monitored_candidate(monitored: MonitoredModel, classes: Classes, schema: Schema) -> Candidate:
    """Return the candidate that predicts the run's classes from the monitored model's scores alone."""
    recipe = ScoresRecipe(NAME, monitored.score_columns, ScoresAsProbabilities(monitored, classes))
    return Candidate(NAME, schema.layout(monitored.score_columns), recipe, RecalibrationHead())


@stored("scores-as-probabilities")
@dataclass(frozen=True)
class ScoresAsProbabilities:
    """The step that lays the monitored model's scores out as probabilities of the run's classes."""

    monitored: MonitoredModel
    classes: Classes

    def __call__(self, rows: Array) -> Array:
        """Return the probabilities of rows that have no missing score, of shape (rows, classes)."""
        return self.monitored.probabilities_in(self.classes, self.monitored.probabilities(rows))


@dataclass(frozen=True)
class ScoresRecipe(Recipe):
    """The feature map whose coordinates are the monitored model's probabilities. It has nothing to learn."""

    step: ScoresAsProbabilities

    def dimensions(self, width: int, classes: int) -> int:
        """Return the number of classes."""
        return classes

    def fit(self, sample: RecipeSample, rows: Array | None = None) -> FeatureMap:
        """Return the map, which is the same for the source and the target."""
        return FeatureMap(self.inputs, (self.step,), (self.step,))


@stored("recalibrated-scores")
@dataclass(frozen=True)
class RecalibratedScores:
    """The fitted head that recalibrates the probabilities which it is given."""

    pool: LogLinearPool

    def __call__(self, inputs: Inputs) -> Array:
        """Return the recalibrated log probabilities."""
        return np.log(self.pool([inputs.numbers]) + 1e-30)


class RecalibrationHead(Head):
    """Bias-corrected temperature scaling of probabilities that are given."""

    is_penalised = False
    is_aligned = False  # moment matching would leave no probabilities

    def max_rows(self, columns: int, effort: float) -> float:
        """Return enough rows for a temperature and an intercept for each class."""
        return max(MIN_CALIBRATION_ROWS, MAX_CALIBRATION_CELLS / columns)

    def fit(self, examples: Examples, options: FitOptions) -> Scorer:
        """Fit a log-linear pool of the one classifier."""
        proba = examples.inputs.numbers.astype(np.float64)
        return RecalibratedScores(fit_log_linear_pool(proba[None], examples.labels, examples.weights, np.ones(1)))

    def fit_cost(self, size: TrainingSize, effort: float) -> float:
        """Return the seconds of forty steps of L-BFGS."""
        return 40 * size.rows * self.row_cost(size, effort)

    def row_cost(self, size: TrainingSize, effort: float) -> float:
        """Return the seconds of a logarithm and a softmax."""
        return size.classes * 3e-8
