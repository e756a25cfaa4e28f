"""The maps that `--candidates auto` fits: a view of the rows, then a head."""

from dataclasses import dataclass, replace
from typing import ClassVar

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.maps.feature_map import Bend, Chain, FeatureMap, Linear
from dshift.maps.fits import class_moments, discriminant, domain_gap, logistic, surest, within_class
from dshift.maps.recipe import Recipe, Sample
from dshift.maps.views import AXES, View, view_of

LEADING_AXES = 30
SHRINKAGE = 0.1
POOLED_SOURCE_ROWS = 2000
LABELS_WEIGHT = 0.3  # of the target's labels together, as a share of the source
SELF_TRAINING_ROUNDS = 8


@dataclass(frozen=True)
class Viewed(Recipe):
    """The view itself; for a wide table, the direction of each row along the leading principal axes."""

    scaling: str
    alignment: str

    @property
    def shared_work(self) -> str:
        return self.scaling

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
        seen = [sample.source.min(axis=0), sample.source.max(axis=0)]
        if len(sample.seen_target):  # less its outliers
            seen.extend(np.quantile(sample.seen_target, [0.05, 0.95], axis=0))
        sample.memo["limits"] = np.array([np.min(seen, axis=0), np.max(seen, axis=0)])
    return sample.memo["limits"]


def _membership(sample: Sample, rows: Array | slice) -> Array:
    one_hot = np.eye(sample.classes)[sample.labels[rows]]
    return one_hot if sample.weights is None else one_hot * sample.weights[rows, None]


@dataclass(frozen=True)
class Scores(Viewed):
    """Linear class scores. Target labels refit the target's scores on both domains' rows together."""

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

    def tune(self, fitted: FeatureMap, sample: Sample, known: Array) -> Chain:
        return self._target_side(sample, self._pooled(sample, known)) if self.head == "logits" else fitted.target

    def _target_side(self, sample: Sample, scores: Linear) -> Chain:
        return (*self.view(sample).target_chain, scores, Bend("log-shares"))

    def _pooled(self, sample: Sample, known: Array) -> Linear:
        view, start, kept = self.view(sample), self.scores(sample), slice(POOLED_SOURCE_ROWS)
        source, membership = view.source[kept], _membership(sample, kept)
        each = max(1.0, len(source) * LABELS_WEIGHT / len(known))
        # One more column marks the target's rows, which gives them class shares of their own.
        mark = np.repeat([0.0, 1.0], [len(source), len(known)])
        pooled = logistic(
            np.column_stack([np.vstack([source, view.labeled[known]]), mark]),
            np.vstack([membership, each * np.eye(sample.classes)[sample.labeled_labels[known]]]),
            _penalty(source),
            Linear(np.vstack([start.matrix, np.zeros(sample.classes)]), start.offset),
            steps=25,
        )
        return Linear(pooled.matrix[:-1], pooled.offset + pooled.matrix[-1])


def _penalty(rows: Array) -> float:
    """Stronger for wide views, in which many weak columns would otherwise fit the source's quirks."""
    return max(1.0, 30 * (rows.shape[1] / AXES) ** 1.5)


@dataclass(frozen=True)
class SelfTrained(Scores):
    """Class scores whose target side follows the target's own clusters, starting from the rows it is surest of."""

    def fit(self, sample: Sample, rows: Array | None = None) -> FeatureMap:
        fitted = super().fit(sample, rows)
        if rows is not None:  # only the source side is scored on folds of the source
            return fitted
        return replace(fitted, target=self._follow(self.scores(sample), sample, np.arange(0)))

    def tune(self, fitted: FeatureMap, sample: Sample, known: Array) -> Chain:
        return self._follow(
            self._pooled(sample, known) if self.head == "logits" else self.scores(sample), sample, known
        )

    def _follow(self, scores: Linear, sample: Sample, known: Array) -> Chain:
        view, one_hot = self.view(sample), np.eye(sample.classes)
        key = (self.scaling, self.alignment, "moments")
        if key not in sample.memo:
            sample.memo[key] = class_moments(view.source, _membership(sample, slice(None)))
        source = sample.memo[key]
        source_means = source[1] / np.maximum(source[0], 1e-12)[:, None]
        target, rounds = view.target, SELF_TRAINING_ROUNDS
        each = max(1.0, 0.2 * len(target) / max(len(known), 1))
        labeled = class_moments(view.labeled[known], each * one_hot[sample.labeled_labels[known]])
        # Class shares come from real labels alone: guessed ones let a class swallow its neighbours.
        shares = 20 * (source[0] + 1) / (source[0] + 1).sum() + labeled[0] / each
        pull = 0.1 * len(target) / source[0].sum()  # the source steadies the covariance, not the means
        for step in range(1, rounds + 1):
            rows, guesses = surest(log_softmax(scores(target)), step / rounds)
            guessed = class_moments(target[rows], one_hot[guesses])
            mass, sums, second = (a + b for a, b in zip(guessed, labeled, strict=True))
            within = within_class(
                mass + pull * source[0], sums + pull * source[1], second + pull * source[2], SHRINKAGE
            )
            scores = discriminant((sums + 2 * source_means) / (mass + 2)[:, None], within, shares / shares.sum())
        # Self-training breeds confidence. Tempered to the source's, the target's rows land among the source's.
        temper = _typical_lead(self.scores(sample)(view.source)) / _typical_lead(scores(target))
        return self._target_side(sample, Linear(temper * scores.matrix, temper * scores.offset))


def _typical_lead(scores: Array) -> float:
    """Of a row's best class over its others."""
    return float(np.median(scores.max(axis=1) - scores.mean(axis=1))) + 1e-9
