"""The classifier two-sample test (Lopez-Paz and Oquab, 2017): do two groups of rows come from different distributions?

Boosted trees are cross-fitted to tell the groups apart, and their held-out scores are compared by the Mann–Whitney
test. It assumes independent rows. dshift uses it to tell a new class from a respelling or a placeholder, whose rows
look like those of the known classes.
"""

import numpy as np

from dshift.arrays import Array, log_softmax
from dshift.learners import boosting
from dshift.learners.examples import Examples, Inputs

MIN_GROUP_ROWS = 10
ROUNDS = 40
SIGNIFICANCE = 1e-3  # low, since a job repeats the test every night


def significant_auc(inputs: Inputs, code_counts: Array, is_first: Array) -> float:
    """Return the held-out AUC of a classifier two-sample test, or one half if that is not significantly more.

    Args:
        inputs: The rows, in a random order.
        code_counts: For each categorical column, how many codes it can have.
        is_first: Whether each row is of the first group.

    Example:
        >>> numbers = np.random.default_rng(0).normal(size=(400, 2)).astype(np.float32)
        >>> inputs = Inputs(numbers, np.zeros((400, 0), np.int32))
        >>> significant_auc(inputs, np.zeros(0, int), numbers[:, 0] > 1) > 0.95
        True
        >>> significant_auc(inputs, np.zeros(0, int), np.arange(400) < 60)
        0.5
    """
    from scipy.stats import mannwhitneyu

    first_count = int(is_first.sum())
    other_count = len(is_first) - first_count
    if min(first_count, other_count) < MIN_GROUP_ROWS:
        return 0.5
    labels = is_first.astype(int)
    weights = np.where(is_first, 0.5 / first_count, 0.5 / other_count) * len(labels)
    is_early_stopping = np.zeros(len(labels), bool)
    examples = Examples(inputs, labels, weights.astype(np.float32), is_early_stopping, code_counts, classes=2)

    # Two folds, each with half of each group.
    folds = np.where(is_first, np.cumsum(is_first), np.cumsum(~is_first)) % 2
    scores = np.zeros(len(labels))
    for fold in range(2):
        trees = boosting.fit_trees(examples.take(folds != fold), ROUNDS, seed=0)
        scores[folds == fold] = log_softmax(trees(inputs.take(folds == fold)))[:, 1]
    test = mannwhitneyu(scores[is_first], scores[~is_first], alternative="greater")
    auc = test.statistic / (first_count * other_count)
    return float(auc) if test.pvalue < SIGNIFICANCE else 0.5
