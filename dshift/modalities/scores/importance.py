"""The columns that the monitored model leans on, by the permutation importance of a surrogate."""

from collections.abc import Sequence

import numpy as np

from dshift.arrays import Array
from dshift.candidates.candidate import RowsFor
from dshift.learners.column_trees import LabeledCells
from dshift.methods.permutation_importance import permutation_importance, permute_columns
from dshift.modalities.scores.model import MonitoredModel

PERMUTED_ROWS = 500


def surrogate_importance(
    monitored: MonitoredModel,
    rows_for: RowsFor,
    cells: Array,
    code_counts: Array,
    columns: Sequence[int],
    noise_share: float,
) -> Array:
    """Return each column's permutation importance to boosted trees that imitate the monitored model.

    dshift may lean on a column only by way of the scores. A fault in it harms both models all the same.

    Args:
        monitored: The monitored model.
        rows_for: Some source rows, in a random order.
        cells: Their checked columns.
        code_counts: How many codes each of those can hold, or zero if it is numeric.
        columns: The indices of the columns that the trees may read. The others get no importance.
        noise_share: As in `permutation_importance`.

    Returns:
        The importance of each column of `cells`, as a share of the largest.
    """
    answers = monitored.answers(rows_for)
    importance = np.zeros(cells.shape[1])
    if not (len(columns) and answers.is_given.any()):
        return importance
    read = cells[answers.is_given][:, columns]
    likeliest = answers.proba[answers.is_given].argmax(axis=1)
    decisions = answers.codes[answers.is_given]
    imitated = decisions if len(np.unique(decisions)) > len(np.unique(likeliest)) else likeliest
    predict = LabeledCells(read, code_counts[columns], imitated, np.ones(len(read)), len(monitored.classes)).fit()
    first = read[:PERMUTED_ROWS]
    permuted = [predict(permute_columns(first, column)) for column in range(len(columns))]
    importance[columns] = permutation_importance(predict(first), np.array(permuted), noise_share)
    return importance / (importance.max() or 1)
