"""The monitored model as a run stores it: which columns hold its answers, and how those are read."""

from collections.abc import Collection
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from dshift.arrays import Array, normalise_rows
from dshift.candidates.candidate import RowsFor
from dshift.candidates.encoders import UNSEEN_CODE
from dshift.data.features.feature import FIRST_CATEGORY_CODE
from dshift.data.features.labels import UNLABELED, Classes
from dshift.learners.examples import MISSING_CODE
from dshift.monitor.findings import DRIFTS, Finding, status_of
from dshift.stored import stored

SCORE_TOLERANCE = 1e-4  # by which rounding may put a probability outside 0 to 1
SUM_TOLERANCE = 0.02  # by which a row's probabilities may miss a sum of one
ROUNDING_PER_SCORE = 0.005  # and by so much more for each, since they may have been rounded to two decimals
MAX_SUM_TOLERANCE = 0.1


class Answers(NamedTuple):
    """What the monitored model said of some rows.

    Attributes:
        codes: The class that it chose for each row, or `UNLABELED` where its answer is missing or invalid.
        proba: Its probabilities, of shape (rows, classes). They are NaN in those rows.
    """

    codes: Array
    proba: Array

    @property
    def is_given(self) -> Array:
        """Whether each row has an answer."""
        return self.codes != UNLABELED

    @property
    def confidence(self) -> Array:
        """The probability of each row's chosen class, which is NaN if it has no answer."""
        return self.proba[np.arange(len(self.codes)), self.codes]


@stored("monitored-model")
@dataclass(frozen=True)
class MonitoredModel:
    """The user's own classifier, whose answers come with each row.

    Attributes:
        classes: Its classes: the source's, and any others that it has a score for.
        score_columns: The columns that hold its probabilities.
        score_codes: The class of each of those. Of two classes, one column is enough.
        decision_column: The column that holds its chosen class, as a category whose values are in the order of
            `classes`. Without one, it chooses the likeliest.
        is_in_sample: Whether the source's scores were made on its own training rows, so that nothing learns from them.
    """

    classes: Classes
    score_columns: tuple[str, ...]
    score_codes: tuple[int, ...]
    decision_column: str | None = None
    is_in_sample: bool = False

    @property
    def columns(self) -> list[str]:
        """The names of all its columns, which are also those of their features."""
        return [*self.score_columns, *filter(None, [self.decision_column])]

    def probabilities(self, scores: Array) -> Array:
        """Return a probability for each of its classes, given the cells of its score columns."""
        proba = np.zeros((len(scores), len(self.classes)))
        proba[:, self.score_codes] = np.clip(scores, 0, 1)
        if len(self.score_codes) == 1:
            proba[:, 1 - self.score_codes[0]] = 1 - proba[:, self.score_codes[0]]
        return proba

    def answers(self, rows_for: RowsFor) -> Answers:
        """Read its answers for some rows, in the codes of its own classes."""
        scores = rows_for(self.score_columns)
        is_given = ~(np.isnan(scores) | is_outside_unit_interval(scores)).any(axis=1) & ~has_wrong_sum(scores)
        proba = self.probabilities(scores)
        codes = proba.argmax(axis=1)
        if self.decision_column:
            codes = rows_for([self.decision_column])[:, 0].astype(int) - FIRST_CATEGORY_CODE
            is_given &= codes >= 0
        proba[~is_given] = np.nan
        return Answers(np.where(is_given, codes, UNLABELED), proba)

    def answers_in(self, classes: Classes, rows_for: RowsFor) -> Answers:
        """Read its answers in the codes of other classes. A chosen class that those lack has the next code."""
        own = self.answers(rows_for)
        codes = np.array(classes.codes_for(self.classes.values))
        codes[codes == UNLABELED] = len(classes)
        proba = self.probabilities_in(classes, own.proba)
        return Answers(np.where(own.is_given, codes[own.codes], UNLABELED), proba)

    def probabilities_in(self, classes: Classes, proba: Array) -> Array:
        """Lay its probabilities out over other classes. A class that it lacks gets next to none."""
        codes = np.array(self.classes.codes_for(classes.values))
        return normalise_rows(np.where(codes == UNLABELED, 0, proba[:, codes]) + 1e-12)

    def findings(self, rows_for: RowsFor, absent_columns: Collection[str]) -> list[Finding]:
        """Return the faults of a batch's scores and decisions. The harm of each is the share of rows that have it."""
        scores = rows_for(self.score_columns)
        faults = []
        for name, cells in zip(self.score_columns, scores.T, strict=True):
            faults.append((name, "blank", "is blank", np.isnan(cells)))
            faults.append((name, "invalid", "is no probability", is_outside_unit_interval(cells)))
        faults.append(
            (self.score_columns[0], "invalid", "and the other scores do not add up to 1", has_wrong_sum(scores))
        )
        if self.decision_column:
            codes = rows_for([self.decision_column])[:, 0]
            faults.append((self.decision_column, "blank", "is blank", codes == MISSING_CODE))
            faults.append((self.decision_column, "recoded", "names no class", codes == UNSEEN_CODE))

        findings = []
        for name, fault, words, is_faulty in faults:
            share = float(is_faulty.mean())
            if share and name in absent_columns:
                findings.append(Finding(name, "broken", "missing", f"`{name}` is missing", share))
            elif share >= DRIFTS:
                what = f"`{name}` {words} in {share:.0%} of rows, so the monitored model has no answer for them"
                findings.append(Finding(name, status_of(share), fault, what, share))
        return findings


def is_outside_unit_interval(scores: Array) -> Array:
    """Return whether each score is a number that cannot be a probability."""
    return (scores < -SCORE_TOLERANCE) | (scores > 1 + SCORE_TOLERANCE)


def has_wrong_sum(scores: Array) -> Array:
    """Return whether each row's scores are all there and do not add up to one. A single score has no sum."""
    if scores.shape[1] == 1:
        return np.zeros(len(scores), bool)
    tolerance = min(MAX_SUM_TOLERANCE, SUM_TOLERANCE + ROUNDING_PER_SCORE * scores.shape[1])
    return np.abs(scores.sum(axis=1) - 1) > tolerance
