"""Telling a class that is really new from a respelling or a placeholder, when nobody is there to ask.

A respelled class has the rows of a known one, and a placeholder has rows of any. So a job takes a label for a new class
only if a classifier two-sample test tells its rows from the others that came with them, and no known class has vanished
from among those. Until then its rows wait in the ledger, and the test is repeated as more come.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dshift.arrays import Array
from dshift.decisions.labeled_predictions import LabeledPredictions
from dshift.lifecycle.updates.challenger import Challenge
from dshift.lifecycle.updates.marks import class_hashes
from dshift.methods.two_sample_test import MIN_GROUP_ROWS

TESTED_ROWS = 2000  # of the new label, and twice as many of the others
RIVAL_CLASSES = 3  # that the model most takes the new label's rows for
VANISHED_SHARE = 0.1  # of the rows that the model expects of a class
MAX_RESPELLED_SHARE = 0.1  # of a class's rows in an entry. Without more, the rest would teach a wrong class prior


class Unproven(NamedTuple):
    """The new labels that have not shown themselves to be classes, and whether each row is withheld because of them."""

    labels: list[Any]
    is_withheld: Array


def find_unproven(challenge: Challenge, new_labels: Sequence[Any]) -> Unproven:
    """Test each of some labels that the champion lacks."""
    labels = []
    is_withheld = np.zeros(len(challenge.rows.entries), bool)
    for label in new_labels:
        withheld = _rows_to_withhold(challenge, label)
        if withheld.any():
            labels.append(label)
            is_withheld |= withheld
    return Unproven(labels, is_withheld)


def _rows_to_withhold(challenge: Challenge, label: Any) -> Array:
    """Return the rows that must not be learned because of one new label, which are none if it is a class.

    It is tested against the other rows of the entries that have it, so that drift is not taken for a class.
    """
    rows = challenge.rows
    has_label = rows.marks.labels == class_hashes([label])[0]
    is_own = rows.standing & has_label
    is_beside = rows.standing & ~has_label & np.isin(rows.entries, rows.entries[is_own])
    if is_own.sum() < MIN_GROUP_ROWS or not is_beside.any():
        return has_label
    draws = np.random.default_rng(0).random(len(is_own))
    own_rate = min(1.0, TESTED_ROWS / is_own.sum())
    other_rate = min(1.0, 2 * TESTED_ROWS / is_beside.sum())
    tested = (is_own & (draws < own_rate)) | (is_beside & (draws < other_rate))

    (code,) = challenge.classes.codes_for([label])
    answers = challenge.answers(None, tested)
    respelled = _vanished_classes(answers, weights=np.where(answers.labels == code, 1 / own_rate, 1 / other_rate))
    if not respelled:
        rivals = _rival_classes(answers, code)
        differs_from_rest, *differs_from_rival = challenge.tells_apart(tested, code, rivals)
        if not differs_from_rest:  # a placeholder, whose rows are missing at random
            return has_label
        respelled = [rival for rival, differs in zip(rivals, differs_from_rival, strict=True) if not differs]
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


def _rival_classes(answers: LabeledPredictions, code: int) -> list[int]:
    """Return the codes of the classes among these rows that the label of this code is likeliest to be a spelling of."""
    is_own = answers.labels == code
    excess = answers.proba[is_own].mean(axis=0) - answers.proba[~is_own].mean(axis=0)
    counts = np.bincount(answers.labels, minlength=len(excess))
    counts[code] = 0
    return [int(rival) for rival in np.argsort(-excess) if counts[rival] >= MIN_GROUP_ROWS][:RIVAL_CLASSES]
