"""Labelled target rows as voters, and the folds that keep their use honest."""

import math

import numpy as np

from dshift.arrays import Array
from dshift.neighbors.index import Index

FOLDS = 5
LABEL_SHARES = (0.0, 0.25, 0.5, 1.0)  # of a member's vote that labelled target rows may cast


def folds_of(labels: Array) -> Array:
    """Each row's fold, with every class spread evenly over the folds."""
    folds = np.empty(len(labels), np.int64)
    folds[np.argsort(labels, kind="stable")] = np.arange(len(labels)) % FOLDS
    return folds


def labeled_shares(index: Index, points: Array) -> Array:
    """The vote of a few labelled rows: a mean over several k, so that nearer rows count for more."""
    k = math.ceil(math.sqrt(index.size))
    return np.mean([votes.shares for votes in index.ladder(points, [math.ceil(k / 5), math.ceil(k / 2), k])], axis=0)
