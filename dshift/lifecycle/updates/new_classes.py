"""Telling a class that is really new from a respelling or a placeholder, when nobody is there to ask.

A respelled class has the rows of a known one, and a placeholder has rows of any. So a job takes a label for a new class
only if a classifier two-sample test tells its rows from the others that came with them, and no known class has vanished
from among those. Until then its rows wait in the ledger, and the test is repeated as more come.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.decisions.labeled_predictions import LabeledPredictions
from dshift.lifecycle.updates.challenger import Challenge
from dshift.lifecycle.updates.marks import class_hashes
from dshift.methods.two_sample_test import MIN_GROUP_ROWS

TESTED_ROWS = 2000  # of the new label, and twice as many of the others
RIVAL_CLASSES = 3  # that the model most takes the new label's rows for
VANISHED_SHARE = 0.1  # of the rows that the model expects of a class


def unproven_labels(challenge: Challenge, new_labels: Sequence[Any]) -> list[Any]:
    """Return those of some labels, which the champion lacks, that the rows do not show to be classes of their own."""
    return [label for label in new_labels if not _is_new_class(challenge, label)]


def _is_new_class(challenge: Challenge, label: Any) -> bool:
    """Test one label against the other rows of the entries that have it, so that drift is not taken for a class."""
    rows = challenge.rows
    has_label = rows.standing & (rows.marks.labels == class_hashes([label])[0])
    if has_label.sum() < MIN_GROUP_ROWS:
        return False
    is_beside = rows.standing & ~has_label & np.isin(rows.entries, rows.entries[has_label])
    draws = np.random.default_rng(0).random(len(has_label))
    own_rate = min(1.0, TESTED_ROWS / has_label.sum())
    other_rate = min(1.0, 2 * TESTED_ROWS / max(is_beside.sum(), 1))
    tested = (has_label & (draws < own_rate)) | (is_beside & (draws < other_rate))

    (code,) = challenge.classes.codes_for([label])
    answers = challenge.answers(None, tested)
    weights = np.where(answers.labels == code, 1 / own_rate, 1 / other_rate)
    if not is_beside.any() or _has_vanished_class(answers, weights):
        return False
    return challenge.tells_apart(tested, code, _rival_classes(answers, code))


def _has_vanished_class(answers: LabeledPredictions, weights: Array) -> bool:
    """Return whether the champion expects many of these rows to be of a class that hardly any has as its label."""
    expected = weights @ answers.proba
    found = np.bincount(answers.labels, weights, len(expected))
    return bool(np.any((expected >= MIN_GROUP_ROWS) & (found < VANISHED_SHARE * expected)))


def _rival_classes(answers: LabeledPredictions, code: int) -> list[int]:
    """Return the codes of the classes among these rows that the label of this code is likeliest to be a spelling of."""
    is_own = answers.labels == code
    excess = answers.proba[is_own].mean(axis=0) - answers.proba[~is_own].mean(axis=0)
    counts = np.bincount(answers.labels, minlength=len(excess))
    counts[code] = 0
    return [int(rival) for rival in np.argsort(-excess) if counts[rival] >= MIN_GROUP_ROWS][:RIVAL_CLASSES]
