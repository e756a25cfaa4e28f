"""The source rows that a `select` keeps with their out-of-fold predictions, as the baseline of `diagnose`."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.stored import stored

HELD_OUT_FILE = "held-out.npz"
FORMAT = 1


@stored("held-out-sample")
@dataclass(frozen=True)
class HeldOutSample:
    """Labelled rows in a random order, with what models that had not learned from them predicted.

    Attributes:
        names: The features that are kept. A text or an embedding is kept as one number, as a batch's check sees it.
        cells: Those, of shape (rows, names).
        labels: Each row's class code. A class that the model lacks has a later code.
        weights: How many rows each stands for, up to a common factor.
        groups: A number that rows which belong together share.
        predictions: The class that dshift predicted, under the run's decision rule.
        confidence: dshift's probability of its likeliest class.
        monitored: The class that the monitored model chose, or -1 where it has no answer. It is None if there is no
            such model, or if it was trained on these rows.
        format: The version of this record.
    """

    names: tuple[str, ...]
    cells: Array
    labels: Array
    weights: Array
    groups: Array
    predictions: Array
    confidence: Array
    monitored: Array | None
    format: int = FORMAT

    def take(self, rows: Array) -> "HeldOutSample":
        """Return the rows that a mask or some indices select."""
        arrays: dict[str, Any] = {
            name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)
        }
        return replace(self, **arrays)

    def recoded(self, codes: Array) -> "HeldOutSample":
        """Return the rows with each class's code replaced by its entry in `codes`."""
        monitored = None if self.monitored is None else np.where(self.monitored < 0, -1, codes[self.monitored])
        return replace(self, labels=codes[self.labels], predictions=codes[self.predictions], monitored=monitored)
