"""Linear maps that are fitted to the source and to the target's unlabelled rows together: a view, then class scores."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.maps.feature_map import Bend, Chain, FeatureMap, Linear
from dshift.maps.linear import class_moments, discriminant, domain_gap, logistic, surest, within_class
from dshift.maps.recipe import Recipe, Sample
from dshift.maps.views import AXES, View, view_of

LEADING_AXES = 30
SHRINKAGE = 0.1
SELF_TRAINING_ROUNDS = 8


@dataclass(frozen=True)
class Viewed(Recipe):
    """The view itself; for a wide table, the direction of each row along the leading principal axes."""

    scaling: str
    alignment: str

    def view(self, sample: Sample) -> View:
        return view_of(sample, self.scaling, self.alignment)

    def dimensions(self, width: int, classes: int) -> int:
        return min(width, AXES) + 1

    def fit(self, sample: Sample, rows: Array | None = None) -> FeatureMap:
        view = self.view(sample)
        width = view.source.shape[1]
        head: Chain = ()
        if sample.wide:
            head = (Linear(np.eye(width, LEADING_AXES), np.zeros(LEADING_AXES)), Bend("unit"))
        return FeatureMap(self.inputs, view.source_chain + head, view.target_chain + head, _limits(sample))


def _limits(sample: Sample) -> Array:
    if "limits" not in sample.memo:
        extremes = [sample.source.min(axis=0), sample.source.max(axis=0)]
        if len(sample.target):  # less its outliers
            extremes.extend(np.quantile(sample.target, [0.05, 0.95], axis=0))
        sample.memo["limits"] = np.array([np.min(extremes, axis=0), np.max(extremes, axis=0)])
    return sample.memo["limits"]


def _membership(sample: Sample, rows: Array | slice) -> Array:
    one_hot = np.eye(sample.classes)[sample.labels[rows]]
    return one_hot if sample.weights is None else one_hot * sample.weights[rows, None]


@dataclass(frozen=True)
class Scores(Viewed):
    """Linear class scores. `shift-lda` is a discriminant that shuns the directions in which the two tables differ."""

    head: str  # logits or shift-lda

    supervised: ClassVar[bool] = True

    def dimensions(self, width: int, classes: int) -> int:
        return classes + 1

    def fit(self, sample: Sample, rows: Array | None = None) -> FeatureMap:
        scores = self.scores(sample, rows)
        source = (*self.view(sample).source_chain, scores, Bend("log-shares"))
        return FeatureMap(self.inputs, source, self._target_side(sample, scores), _limits(sample))

    def scores(self, sample: Sample, rows: Array | None = None) -> Linear:
        key = (self.scaling, self.alignment, self.head, None if rows is None else rows.tobytes())
        if key not in sample.memo:
            sample.memo[key] = self._fit_scores(sample, slice(None) if rows is None else rows)
        return sample.memo[key]

    def _fit_scores(self, sample: Sample, rows: Array | slice) -> Linear:
        view = self.view(sample)
        source, membership = view.source[rows], _membership(sample, rows)
        if self.head == "logits":
            return logistic(source, membership, _penalty(source))
        mass, sums, second = class_moments(source, membership)
        within = within_class(mass, sums, second, SHRINKAGE) + domain_gap(view.source, view.like_target, view.target)
        axes = discriminant(sums / np.maximum(mass, 1e-12)[:, None], within, np.ones(sample.classes)).matrix
        calibration = logistic(source @ axes, membership, penalty=1.0, steps=30)
        return Linear(axes @ calibration.matrix, calibration.offset)

    def _target_side(self, sample: Sample, scores: Linear) -> Chain:
        return (*self.view(sample).target_chain, scores, Bend("log-shares"))


def _penalty(rows: Array) -> float:
    """Stronger for wide views, in which many weak columns would otherwise fit the source's quirks."""
    return max(1.0, 30 * (rows.shape[1] / AXES) ** 1.5)


@dataclass(frozen=True)
class SelfTrained(Scores):
    """Class scores whose target side follows the target's own clusters, starting from the rows it is surest of."""

    def fit(self, sample: Sample, rows: Array | None = None) -> FeatureMap:
        fitted = super().fit(sample, rows)
        if rows is not None:  # the paper's rules split the source, and keep the target's side as it is
            return fitted
        return replace(fitted, target=self._target_side(sample, self._follow_clusters(sample)))

    def _follow_clusters(self, sample: Sample) -> Linear:
        view, one_hot, scores = self.view(sample), np.eye(sample.classes), self.scores(sample)
        source_mass, source_sums, source_second = class_moments(view.source, _membership(sample, slice(None)))
        source_means = source_sums / np.maximum(source_mass, 1e-12)[:, None]
        # The class shares stay the source's: guessed ones let a class swallow its neighbours.
        prior = (source_mass + 1) / (source_mass + 1).sum()
        pull = 0.1 * len(view.target) / source_mass.sum()  # the source steadies the covariance, not the means
        for step in range(1, SELF_TRAINING_ROUNDS + 1):
            rows, guesses = surest(log_softmax(scores(view.target)), step / SELF_TRAINING_ROUNDS)
            mass, sums, second = class_moments(view.target[rows], one_hot[guesses])
            within = within_class(
                mass + pull * source_mass, sums + pull * source_sums, second + pull * source_second, SHRINKAGE
            )
            scores = discriminant((sums + 2 * source_means) / (mass + 2)[:, None], within, prior)
        # Self-training breeds confidence. Tempered to the source's, the target's rows land among the source's.
        temper = _typical_lead(self.scores(sample)(view.source)) / _typical_lead(scores(view.target))
        return Linear(temper * scores.matrix, temper * scores.offset)


def _typical_lead(scores: Array) -> float:
    """Of a row's best class over its others."""
    return float(np.median(scores.max(axis=1) - scores.mean(axis=1))) + 1e-9
