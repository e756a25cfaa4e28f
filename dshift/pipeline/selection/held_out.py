"""Keeping some held-out source rows beside the model, against which `diagnose` later measures a change in error."""

import numpy as np

from dshift.arrays import Array
from dshift.data.features.checked import checked_values
from dshift.data.store.held_out import HeldOutSample
from dshift.data.store.models import FittedModel
from dshift.pipeline.selection.evidence import UNALIGNED
from dshift.pipeline.selection.sample import SplitSample
from dshift.pipeline.selection.stacking import Stack

MAX_ROWS = 16_000
MAX_CELLS = 2**19
MAX_FEATURES = 100  # the most important


def held_out_sample(sample: SplitSample, model: FittedModel, stack: Stack) -> tuple[HeldOutSample, Array]:
    """Return some of the rows on which the ensemble was cross-validated, and its out-of-fold probabilities of them."""
    folds = sample.folds()
    reference = model.reference
    kept = np.sort(np.argsort(-reference.reliance, kind="stable")[:MAX_FEATURES])
    names = tuple(reference.names[index] for index in kept)
    first = slice(min(MAX_ROWS, MAX_CELLS // max(len(names), 1)))
    rows = folds.held.rows[first]
    rows_for = sample.rows_for(sample.source().take(rows))
    proba = stack.variants[UNALIGNED].proba[first].astype(np.float64)

    monitored = None
    if model.monitored and not model.monitored.is_in_sample:
        monitored = model.monitored.answers_in(model.classes, rows_for).codes
    held_out = HeldOutSample(
        names=names,
        cells=checked_values(model.schema, names, rows_for, len(rows)),
        labels=folds.held.labels[first],
        weights=folds.held.weights[first].astype(np.float64),
        groups=folds.split.originals[rows],
        predictions=model.decision()(proba),
        confidence=proba.max(axis=1),
        monitored=monitored,
    )
    return held_out, proba
