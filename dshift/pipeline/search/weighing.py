"""The members' weights.

Random rows of one domain favour the maps that fit its quirks. So without real domains, the pseudo-targets whose
measurements were drifted share in setting the weights, and the rows as they are set only their total.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from dshift.arrays import Array
from dshift.io.storage import embeddings
from dshift.pipeline.search.embedding import ALONE
from dshift.pipeline.search.workspace import Workspace
from dshift.selection.held_out import HeldOutRows
from dshift.selection.pooling import EVENNESS, fit_weights

DRIFTED_WORTH = 3  # of the drifted rows together, where the held-out rows have one
SMALL_SOURCE = 10_000  # rows. A larger source has fewer quirks
MOST_DRIFTED_CELLS = 2**22  # of the held-out scores: past this, the drifted ones would not fit beside them


@dataclass(frozen=True)
class Scored:
    rows: HeldOutRows
    ratios: Array  # (members, rows, classes)

    def take(self, rows: Array) -> "Scored":
        return Scored(self.rows.take(rows), self.ratios[:, rows])


def quirks_of(space: Workspace) -> float:
    """One for a small source, and towards zero for a large one."""
    return min(1.0, SMALL_SOURCE / space.budget.rows)


def drifted_rows(space: Workspace, members: Sequence[int]) -> Scored | None:
    held, parts = space.folds().held, []
    if space.folds().split.kind != "rows" or len(members) * len(held) * space.classes > MOST_DRIFTED_CELLS:
        return None
    for fold in np.unique(held.folds).tolist():
        targets = space.pseudo_targets(fold)
        if drifted := [target for target in targets.each if target.kind == "drift"]:
            block = targets.block.take(rows := slice(drifted[0].start, drifted[-1].stop))
            ratios = np.array([embeddings.read(space.embedding(member, fold), rows)[:, ALONE] for member in members])
            parts.append((block.labels, block.weights, np.full(len(block), fold), ratios.swapaxes(0, 1)))
    if not parts:
        return None
    labels, weights, folds, ratios = map(np.concatenate, zip(*parts, strict=True))
    like_held = held.take(np.zeros(len(labels), int))
    return Scored(replace(like_held, labels=labels, weights=weights, folds=folds), ratios.swapaxes(0, 1))


def weights_of(space: Workspace, held: Scored, drifted: Scored | None) -> Array:
    members = len(held.ratios)
    if space.plain or not len(held.rows):
        return np.full(members, 1 / members)
    if members == 1 or drifted is None or not len(drifted.rows):
        return fit_weights(held.ratios, held.rows)[0]
    quirks = quirks_of(space)
    worth = DRIFTED_WORTH * quirks**2 * held.rows.weights.sum() / drifted.rows.weights.sum()
    both = replace(
        held.rows.take(np.zeros(len(held.rows) + len(drifted.rows), int)),
        labels=np.concatenate([held.rows.labels, drifted.rows.labels]),
        weights=np.concatenate([held.rows.weights, worth * drifted.rows.weights]),
    )
    shares = fit_weights(np.concatenate([held.ratios, drifted.ratios], axis=1), both, EVENNESS * quirks)[0] + 1e-9
    shares /= shares.sum()
    return shares * fit_weights(np.tensordot(shares, held.ratios, 1)[None], held.rows)[0]
