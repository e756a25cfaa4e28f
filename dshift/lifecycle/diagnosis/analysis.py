"""The task that diagnoses each model, from a sample of the labelled rows and the source's held-out ones."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.adaptation.error_estimate import from_newest_labels
from dshift.arrays import Array
from dshift.data.features.checked import CHECKED_STATISTICS, checked_features
from dshift.data.features.feature import FIRST_CATEGORY_CODE, Feature
from dshift.data.features.labels import Classes
from dshift.data.store.held_out import HeldOutSample
from dshift.data.store.models import FittedModel
from dshift.learners.column_trees import LabeledCells
from dshift.lifecycle.diagnosis.harm import ColumnHarms
from dshift.lifecycle.diagnosis.sampling import LabeledSample
from dshift.lifecycle.diagnosis.shift import Rows, Shift
from dshift.methods.effective_sample_size import scaled_to_effective_size
from dshift.methods.log_linear_pooling import fit_log_linear_pool
from dshift.methods.shift_decomposition import Mistakes
from dshift.methods.subgroup_discovery import Condition, find_segments
from dshift.results.diagnosis import ColumnHarm, Diagnosis, ErrorChange, Retraining, WorseSegment
from dshift.results.labels import MeasuredError

MIN_ROWS = 30
MIN_GAIN = 0.005  # of the error, for retraining to be worth it
CODE_NAMES = ("missing", "a new value")  # of the codes below FIRST_CATEGORY_CODE


@dataclass(frozen=True)
class Analysis:
    """Diagnoses dshift's predictions and the monitored model's alike.

    Attributes:
        features: The features that the rows have a column for.
        code_counts: How many codes each can hold, or zero if it is numeric.
        reliance: Each one's permutation importance.
        is_described: Whether each describes the rows. The monitored model's answers do not.
        source: The held-out source rows, with their classes in the target's codes.
        target: The sample of the labelled rows.
        rows: How many labelled rows that is a sample of.
    """

    features: Sequence[Feature]
    code_counts: Array
    reliance: Array
    is_described: Array
    source: HeldOutSample
    target: LabeledSample
    rows: int

    @classmethod
    def of(
        cls, selected: FittedModel, held_out: HeldOutSample, classes: Classes, target: LabeledSample, rows: int
    ) -> "Analysis":
        """Prepare the analysis against the held-out rows of a model as it was selected. `classes` are the target's."""
        schema = selected.schema.subset(held_out.names)
        answers = selected.monitored.columns if selected.monitored else []
        is_described = np.array([name not in answers for name in held_out.names], bool)
        reference = selected.reference
        codes = np.array([*classes.codes_for(selected.classes.values), len(classes)])
        return cls(
            features=schema.features,
            code_counts=checked_features(schema)[1],
            reliance=reference.reliance[[reference.names.index(name) for name in held_out.names]],
            is_described=is_described if is_described.any() else ~is_described,
            source=held_out.recoded(codes),
            target=target,
            rows=rows,
        )

    def of_dshift(self) -> Diagnosis:
        """Diagnose dshift's predictions."""
        return self._diagnose(
            self.source, self.source.predictions, self.target, self.target.predictions, self.target.proba
        )

    def of_monitored(self) -> Diagnosis | None:
        """Diagnose the monitored model's decisions, unless too few rows have one on either side."""
        if self.source.monitored is None or self.target.monitored is None:
            return None
        source = self.source.take(self.source.monitored >= 0)
        target = self.target.take(self.target.monitored >= 0)
        assert source.monitored is not None and target.monitored is not None and target.monitored_proba is not None
        if min(len(source.labels), len(target.labels)) < MIN_ROWS:
            return None
        return self._diagnose(source, source.monitored, target, target.monitored, target.monitored_proba)

    def _diagnose(
        self, source: HeldOutSample, decided_then: Array, target: LabeledSample, decided: Array, proba: Array
    ) -> Diagnosis:
        """Diagnose one model, given its decisions on both sides and its probabilities on the target."""
        before = _rows(source.cells[:, self.is_described], source, decided_then)
        after = _rows(target.cells[:, self.is_described], target, decided)
        features = [feature for feature, is_kept in zip(self.features, self.is_described, strict=True) if is_kept]
        shift = self._shift(before, after, source.confidence, target.proba.max(axis=1))
        parts = shift.decomposition._asdict()
        rows = round(self.rows * len(target.labels) / len(self.target.labels))
        return Diagnosis(
            rows=rows,
            error=_measured_error(after.mistakes),
            baseline_error=_measured_error(before.mistakes),
            error_change=ErrorChange(
                **{name: part.value for name, part in parts.items()},
                intervals={name: [part.low, part.high] for name, part in parts.items()},
            ),
            unsupported_share=after.mistakes.mean(~shift.is_supported),
            columns=_ranked_columns(features, ColumnHarms(shift, proba.shape[1] + 1)),
            segments=_segments(features, before, after, shift, rows),
            retraining=self._retraining(target, after.mistakes, proba),
        )

    def _shift(self, before: Rows, after: Rows, confidence_before: Array, confidence_after: Array) -> Shift:
        """Return the shift in the described columns. dshift's confidence stands for what a text or a picture says."""
        code_counts = self.code_counts[self.is_described]
        reliance = self.reliance[self.is_described]
        reliance = reliance / (reliance.max(initial=0) or 1)
        if len(self.features) and not any(feature.kind in CHECKED_STATISTICS for feature in self.features):
            return Shift(before, after, code_counts, reliance)
        return Shift(
            before._replace(cells=np.column_stack([before.cells, confidence_before])),
            after._replace(cells=np.column_stack([after.cells, confidence_after])),
            np.append(code_counts, 0),
            np.append(reliance, 1.0),
        )

    def _retraining(self, target: LabeledSample, mistakes: Mistakes, proba: Array) -> Retraining:
        """Cross-validate what an update does: pool the model with trees that learn from these rows."""
        proba = np.column_stack([proba, np.zeros(len(proba))])  # for any class that the model lacks
        examples = LabeledCells(target.cells, self.code_counts, target.labels, mistakes.weights, proba.shape[1])
        members = np.array([proba, examples.cross_fit(mistakes.groups)[0]])
        weights = scaled_to_effective_size(mistakes.weights)
        retrained = np.empty(len(proba), int)
        for half in (mistakes.groups % 2 == 0, mistakes.groups % 2 == 1):
            pool = fit_log_linear_pool(members[:, ~half], target.labels[~half], weights[~half], np.array([1.0, 0.0]))
            retrained[half] = pool(members[:, half]).argmax(axis=1)
        gains = (proba.argmax(axis=1) != target.labels).astype(float) - (retrained != target.labels)
        gain = mistakes.estimate(gains)
        return Retraining(
            would_help=gain.low > 0 and gain.value >= MIN_GAIN, gain=gain.value, low=gain.low, high=gain.high
        )


def _rows(cells: Array, sample: HeldOutSample | LabeledSample, decisions: Array) -> Rows:
    """Return a sample's rows with the mistakes of these decisions."""
    groups = np.unique(sample.groups, return_inverse=True)[1]
    return Rows(cells, sample.labels, Mistakes(decisions != sample.labels, sample.weights, groups))


def _measured_error(mistakes: Mistakes) -> MeasuredError:
    """Return the share of mistakes, with its interval."""
    error = from_newest_labels(*mistakes)
    return MeasuredError(value=error.estimate, low=error.low, high=error.high)


def _ranked_columns(features: Sequence[Feature], harms: ColumnHarms) -> list[ColumnHarm]:
    """Return the user's columns, the most harmful first. One that gives several features has the sum of their harms."""
    totals = defaultdict[str, float](float)
    distances = defaultdict[str, float](float)
    for feature, harm, distance in zip(features, harms.harms().tolist(), harms.distances().tolist(), strict=False):
        totals[feature.column] += harm
        distances[feature.column] = max(distances[feature.column], distance)
    ranked = sorted(totals, key=lambda name: -totals[name])
    return [ColumnHarm(name=name, harm=totals[name], distance=distances[name]) for name in ranked]


def _segments(features: Sequence[Feature], before: Rows, after: Rows, shift: Shift, rows: int) -> list[WorseSegment]:
    """Find the segments that have got worse among so many labelled rows, and put their rules into words."""
    code_counts = shift.code_counts[: len(features)]
    found = find_segments((before.cells, after.cells), code_counts, before.mistakes, after.mistakes, shift.is_supported)
    segments = []
    for conditions, is_inside, baseline_error in found:
        inside = after.take(is_inside).mistakes
        segment = WorseSegment(
            rule=" and ".join(_in_words(condition, features[condition.column]) for condition in conditions),
            columns=list(dict.fromkeys(features[condition.column].column for condition in conditions)),
            rows=round(rows * float(is_inside.mean())),
            error=inside.mean(inside.is_wrong),
            baseline_error=baseline_error,
        )
        segments.append(segment)
    return segments


def _in_words(condition: Condition, feature: Feature) -> str:
    """Return a condition on a feature as a phrase."""
    name = feature.name
    if feature.kind in CHECKED_STATISTICS:
        name = f"{feature.column}'s {CHECKED_STATISTICS[feature.kind]}"
    if condition.codes:
        values = [
            CODE_NAMES[code] if code < FIRST_CATEGORY_CODE else feature.categories[code - FIRST_CATEGORY_CODE]
            for code in condition.codes
        ]
        return f"{name} is {' or '.join(values)}"
    if condition.is_missing:
        return f"{name} is missing"
    if condition.high == np.inf:
        return f"{name} > {condition.low:.12g}"
    return (
        f"{name} ≤ {condition.high:.12g}"
        if condition.low == -np.inf
        else f"{condition.low:.12g} < {name} ≤ {condition.high:.12g}"
    )
