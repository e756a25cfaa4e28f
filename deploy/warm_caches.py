"""Compile every kernel once, so that no job pays for it. Numba compiles again on another kind of CPU.

The arguments name approximate engines to compile too: pynndescent takes minutes.
"""

import sys

import numpy as np

from dshift import ShiftClassifier

rng = np.random.default_rng(0)
X, target = rng.normal(size=(2, 5000, 24))
engines = [{"candidates": "subsets:24", "engine": engine} for engine in sys.argv[1:]]
for settings in ({}, {"reweight": True}, *engines):
    ShiftClassifier(**settings).fit(X, X[:, 0] > 0, X_target=target).predict(target[:100])
ShiftClassifier().fit(X[:, :4], (X[:, :2] > 0).sum(axis=1), X_target=target[:, :4]).check(target[:, :4])
