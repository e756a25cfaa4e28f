"""The embed stage: each fold's pseudo-targets under each finalist, as a zarr array of log likelihood ratios."""

import numpy as np

from dshift.arrays import Array
from dshift.io.storage import embeddings
from dshift.pipeline.search.workspace import MapKey, Workspace
from dshift.selection.held_out import log_ratios

ALONE, ALIGNED = 0, 1  # along an embedding's second axis


def embed(space: Workspace, candidate: int, fold: int, variants: int) -> None:
    """The array is (rows, 2, classes): left alone, and with each pseudo-target aligned on its own."""
    alone = space.fitted(MapKey(candidate, fold, False)).for_side("source")
    aligned = space.fitted(MapKey(candidate, fold, True)) if variants > 1 else alone  # they share their encoder
    targets = space.pseudo_targets(fold)
    encoded = alone.encoded(space.rows_for(targets.block)(alone.inputs))
    log_proba = np.empty((len(encoded), 2, space.classes), np.float32)
    log_proba[:, ALONE] = alone.of_encoded(encoded)
    for target in targets.each:
        numbers = encoded.numbers[target.rows]
        numbers[:] = aligned.source.alignment(numbers)(numbers)
    log_proba[:, ALIGNED] = aligned.of_encoded(encoded)
    embeddings.write(space.embedding(candidate, fold), log_ratios(log_proba, space.folds().held.fold_log_priors[fold]))


def held_out_ratios(space: Workspace, candidate: int) -> Array:
    """Of shape (held-out rows, 2, classes)."""
    held = space.folds().held
    ratios = np.empty((len(held), 2, space.classes), np.float32)
    for fold in np.unique(held.folds).tolist():
        places = held.places[held.folds == fold]
        ratios[held.folds == fold] = embeddings.read(space.embedding(candidate, fold), slice(len(places)))[places]
    return ratios
