"""Maps as a user would write them."""

import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.ensemble import RandomForestClassifier
from sklearn.preprocessing import StandardScaler
from sklearn.random_projection import GaussianRandomProjection


def product(rows):
    return rows[:, 0] * rows[:, 1]


def last(rows):
    rows[:, :-1] = 0  # writes to its input
    return rows


def short(rows):
    return rows[:1]


def failing(rows):
    raise KeyError("oops")


def lengths(texts):
    return np.array([len(text) for text in texts])


lengths.text_column = "note"
BOTH = [last, product]
unfitted = LinearDiscriminantAnalysis()
unseeded = GaussianRandomProjection(3)
fitted = StandardScaler().fit(np.array([[0.0] * 4, [4.0] * 4]))


FOREST = RandomForestClassifier(20)
