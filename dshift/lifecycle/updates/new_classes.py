"""Telling a class that is really new from a respelling or a placeholder, when nobody is there to ask.

A respelled class has the rows of a known one, and a placeholder has rows of any. So a label that only jobs have brought
is a new class only if a classifier two-sample test tells its rows from the others that came with them, and from the
source's rows of any class that has vanished meanwhile. Until then its rows wait in the ledger, and the test is repeated
as more come.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.decisions.labeled_predictions import LabeledPredictions
from dshift.lifecycle.updates.challenger import Challenge, RowGroup
from dshift.lifecycle.updates.marks import class_hashes
from dshift.methods.two_sample_test import MIN_GROUP_ROWS

TESTED_ROWS = 2000  # of the new label, and twice as many of the others
RIVAL_CLASSES = 3  # that the model most takes the new label's rows for
MIN_AUC = 0.65  # so that a slight difference between large groups does not count
DISTINCT_AUC = 0.9  # by which a class that takes another's place must differ from it
VANISHED_SHARE = 0.1  # of the rows that the model expects of a class
MAX_RESPELLED_SHARE = 0.1  # of a class's rows in an entry. Without more, the rest would teach a wrong class prior


class Unproven(NamedTuple):
    """The new labels that have not shown themselves to be classes, and whether each row is withheld because of them."""

    labels: list[Any]
    is_withheld: Array


def find_unproven(challenge: Challenge, new_labels: Sequence[Any], batches: Array) -> Unproven:
    """Test each of some labels that the champion lacks. `batches` has a number for each row's batch or table."""
    labels = []
    is_withheld = np.zeros(len(challenge.rows.entries), bool)
    for label in new_labels:
        withheld = _rows_to_withhold(challenge, label, batches)
        if withheld.any():
            labels.append(label)
            is_withheld |= withheld
    return Unproven(labels, is_withheld)


def _rows_to_withhold(challenge: Challenge, label: Any, batches: Array) -> Array:
    """Return the rows that must not be learned because of one new label, which are none if it is a class.

    It is tested against the other rows of the batches that have it, so that drift is not taken for a class.
    """
    rows = challenge.rows
    has_label = rows.marks.labels == class_hashes([label])[0]
    is_own = rows.standing & has_label
    is_beside = rows.standing & ~has_label & np.isin(batches, batches[is_own])
    if is_own.sum() < MIN_GROUP_ROWS or not is_beside.any():
        return has_label
    draws = np.random.default_rng(0).random(len(is_own))
    own_rate = min(1.0, TESTED_ROWS / is_own.sum())
    other_rate = min(1.0, 2 * TESTED_ROWS / is_beside.sum())
    tested = (is_own & (draws < own_rate)) | (is_beside & (draws < other_rate))

    (code,) = challenge.classes.codes_for([label])
    answers = challenge.answers(None, tested)
    respelled = _vanished_classes(answers, weights=np.where(answers.labels == code, 1 / own_rate, 1 / other_rate))
    if respelled and _differs_from_source(challenge, answers, tested, code, respelled):
        respelled = []
    if not respelled:
        rivals = _rival_classes(answers, code)
        pairs = [(code, RowGroup(other)) for other in (None, *rivals)]
        auc_against_rest, *aucs = challenge.two_sample_aucs(tested, pairs)
        if auc_against_rest < MIN_AUC:  # a placeholder, whose rows are missing at random
            return has_label
        respelled = [rival for rival, auc in zip(rivals, aucs, strict=True) if auc < MIN_AUC]
    if not respelled:
        return np.zeros(len(has_label), bool)

    is_of_class = rows.standing & (rows.marks.labels == class_hashes([challenge.classes.values[respelled[0]]])[0])
    own_counts = np.bincount(rows.entries, is_own)
    is_skewed = own_counts > MAX_RESPELLED_SHARE * (own_counts + np.bincount(rows.entries, is_of_class))
    return has_label | is_skewed[rows.entries]


def _vanished_classes(answers: LabeledPredictions, weights: Array) -> list[int]:
    """Return the codes of the classes that the champion expects many of these rows to be, and that hardly any is."""
    expected = weights @ answers.proba
    found = np.bincount(answers.labels, weights, len(expected))
    return np.flatnonzero((expected >= MIN_GROUP_ROWS) & (found < VANISHED_SHARE * expected)).tolist()


def _differs_from_source(
    challenge: Challenge, answers: LabeledPredictions, tested: Array, code: int, vanished: Sequence[int]
) -> bool:
    """Return whether a label's rows are unlike the source's of each vanished class, and drift does not explain that.

    The control is the commonest class that is still there. If it too is unlike its source rows, nothing can be told.
    """
    counts = np.bincount(answers.labels, minlength=len(challenge.classes))
    counts[answers.proba.sum(axis=0) == 0] = 0  # the champion lacks those
    control = int(counts.argmax())
    if counts[control] < MIN_GROUP_ROWS:
        return False
    pairs = [(control, RowGroup(control, is_source=True)), *((code, RowGroup(old, is_source=True)) for old in vanished)]
    control_auc, *aucs = challenge.two_sample_aucs(tested, pairs)
    return min(aucs) >= DISTINCT_AUC and 1 - min(aucs) < (1 - control_auc) / 2


def _rival_classes(answers: LabeledPredictions, code: int) -> list[int]:
    """Return the codes of the classes among these rows that the label of this code is likeliest to be a spelling of."""
    is_own = answers.labels == code
    excess = answers.proba[is_own].mean(axis=0) - answers.proba[~is_own].mean(axis=0)
    counts = np.bincount(answers.labels, minlength=len(excess))
    counts[code] = 0
    return [int(rival) for rival in np.argsort(-excess) if counts[rival] >= MIN_GROUP_ROWS][:RIVAL_CLASSES]
