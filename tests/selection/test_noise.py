"""Labels that are pure noise are said to fit as seldom as is claimed, and a real signal is still found."""

import numpy as np
import pytest
from scipy.special import xlogy

from dshift.methods.calibration_slope import slope_z_score
from dshift.methods.cross_validation import Split
from dshift.pipeline.selection.stacking import INFORMATIVE_Z

RUNS = 400


def cross_validated(split, X, labels):
    """Return the test rows, and the out-of-fold probabilities of a linear learner."""
    scores = np.zeros(len(X))
    for train, test in split.pairs():
        scores[test] = X[test] @ X[train].T @ (labels[train] - labels[train].mean()) / len(train)
    rows = np.concatenate([test for _, test in split.pairs()])
    return rows, 0.5 + np.outer(scores[rows], [-0.1, 0.1])


def share_found(signal=0.0, copies=1, by_period=False, weight_spread=0.0):
    rng = np.random.default_rng(0)
    originals = np.arange(200).repeat(copies) * copies
    found = 0
    for _ in range(RUNS):
        X = rng.normal(size=(200, 25)).repeat(copies, axis=0)
        labels = (signal * X[:, 0] + rng.logistic(size=200).repeat(copies) > 0).astype(int)
        split = Split.by_period(originals // 50, originals) if by_period else Split.by_row(labels, originals)
        rows, proba = cross_validated(split, X, labels)
        weights = rng.lognormal(sigma=weight_spread, size=len(rows))
        z = slope_z_score(proba, labels[rows], weights, originals[rows], split.variance_inflation(rows))
        found += z > INFORMATIVE_Z
    return found / RUNS


@pytest.mark.parametrize("shape", [{}, {"copies": 4}, {"by_period": True}, {"weight_spread": 1.0}], ids=str)
def test_noise_passes_in_about_one_run_of_forty(shape):
    assert share_found(**shape) <= 0.025 + 2.5 * np.sqrt(0.025 * 0.975 / RUNS)


def test_a_modest_signal_is_found():
    assert share_found(signal=1.2) > 0.9


def test_of_two_balanced_groups_the_z_score_is_the_root_of_the_g_statistic():
    table = np.array([[30, 20], [20, 30]])
    predicted, labels = np.divmod(np.arange(4).repeat(table.ravel()), 2)
    proba = np.array([[0.7, 0.3], [0.3, 0.7]])[predicted]
    assert slope_z_score(proba, labels, np.ones(100)) ** 2 == pytest.approx(2 * xlogy(table, table / 25).sum())
    assert slope_z_score(proba, 1 - labels, np.ones(100)) == 0


def test_a_few_rows_of_a_rare_class_that_stand_apart_are_found():
    labels = (np.arange(300) < 4).astype(int)
    proba = np.array([[0.99, 0.01], [0.5, 0.5]])[labels]
    assert slope_z_score(proba, labels, np.ones(300), variance_inflation=2) > INFORMATIVE_Z
