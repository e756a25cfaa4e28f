"""This module chooses how much older rows should count when a model is retrained under concept drift.

Each choice is tried by a quick model, which is scored on newer rows than it learned from.
"""

from collections.abc import Sequence

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.candidates.catalogue import MAX_TREE_CLASSES
from dshift.learners import boosting
from dshift.learners.examples import Examples, Inputs
from dshift.methods.metrics import brier_scores

OLDER_RATES = (0.0, 0.15)
WORTH = 0.05  # of the Brier score: what forgetting must gain. A quick model on a sample makes light of the rows lost


def ages(entries: int, newest: int) -> Array:
    """Return the age band of each of a ledger's entries, oldest entry first.

    The last `newest` entries are of age zero, and each later band reaches three times as far back.
    """
    return np.searchsorted(newest * np.array([1, 3, 9]), np.arange(entries, 0, -1))


def schedules(ages: Array) -> list[Array]:
    """Return the schedules of sampling rates to choose from, of which the first keeps every row.

    A schedule has the rate at which the source's rows are kept, and then a rate for each table of these ages.
    """
    with_source = np.append(np.inf, ages)
    thinned = [np.where(with_source <= age, 1.0, rate) for age in np.unique(ages) for rate in OLDER_RATES]
    return [np.ones(len(with_source)), *thinned]


def losses(inputs: Inputs, code_counts: Array, labels: Array, weights: Array, scored: Array) -> Array:
    """Return the Brier score of each `scored` row, from boosted trees fitted on the other rows.

    The rows must be in a random order.
    """
    rank_of_class = np.argsort(np.argsort(-np.bincount(labels), kind="stable"))
    labels = np.minimum(rank_of_class[labels], MAX_TREE_CLASSES - 1)
    learned = np.flatnonzero(~scored & (weights > 0))
    if not len(learned):
        return np.ones(int(scored.sum()))
    watched = (np.arange(len(learned)) % 8 == 7) & (len(learned) >= 400)
    relative = (weights[learned] / weights[learned].mean()).astype(np.float32)
    examples = Examples(
        inputs.take(learned), labels[learned], relative, watched, code_counts, max(2, int(labels.max()) + 1)
    )
    return brier_scores(np.exp(log_softmax(boosting.fit_trees(examples, 80, 0)(inputs.take(scored)))), labels[scored])


def choose(losses_by_choice: Sequence[Array], has_drifted: bool) -> int:
    """Return the index of the schedule to use, which is the first unless another has a clearly lower loss.

    If the labels have just shown concept drift, the few rows that are scored need not show it a second time.
    """
    best = int(np.argmin([each.mean() for each in losses_by_choice]))
    gains = losses_by_choice[0] - losses_by_choice[best]
    noise = 0.0 if has_drifted else 2 * gains.std() / np.sqrt(len(gains))
    return best if gains.mean() > max(WORTH * losses_by_choice[0].mean(), noise) else 0
