"""Which rows need no review: those from a cut on confidence up, which together are as right as was promised."""

import math
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.selection.target_error import LEVEL

CUTS = 50  # that labels test
NOTHING = 2.0  # a cut that no confidence reaches


@dataclass(frozen=True)
class Promise:
    accuracy: float
    cut: float
    share: float  # of the target's sample, that it accepts
    basis: str  # "guarantee" or "estimate"
    note: str


def expected_accuracies(confidence: Array, inflation: float, calibrated: Array | None = None) -> tuple[Array, Array]:
    """The confidences, highest first, and how right the rows down to each should be. The model is taken to be
    wrong `inflation` times as often as it expects."""
    order = np.argsort(-confidence, kind="stable")
    doubts = 1 - (confidence if calibrated is None else calibrated)[order]
    return confidence[order], 1 - inflation * np.cumsum(doubts) / np.arange(1, len(order) + 1)


def estimated_cut(confidence: Array, accuracy: float, inflation: float, calibrated: Array | None = None) -> float:
    """`calibrated` is each row's chance of being right before any shift, if that is not its confidence."""
    ordered, expected = expected_accuracies(confidence, inflation, calibrated)
    ends_ties = np.append(ordered[1:] < ordered[:-1], True)
    kept = np.flatnonzero((expected >= accuracy) & ends_ties)
    return NOTHING if not len(kept) else 0.0 if kept[-1] == len(ordered) - 1 else float(ordered[kept[-1]])


def certified_cut(confidence: Array, labeled_confidence: Array, right: Array, accuracy: float) -> float:
    """The promise is broken with a chance of at most 1 - LEVEL, if the labelled rows are a random sample that the
    model never saw.

    The cuts and their order are fixed by the unlabelled `confidence`, from the one that is likeliest to pass. Each is
    tested by the binomial tail, and the first failure ends it, so no correction for testing many is needed.
    """
    from scipy.special import bdtr

    ordered, expected = expected_accuracies(confidence, 1.0)
    places = np.unique(np.linspace(0, len(ordered) - 1, CUTS + 1).astype(int)[1:])
    rows = (places + 1) / len(ordered) * len(right)
    spread = np.sqrt(accuracy * (1 - accuracy) * rows)
    margins = ((expected[places] - accuracy) * rows - 1.3 * spread) / np.sqrt((1 - expected[places]) * rows + 1)
    passed = NOTHING
    for cut in ordered[places[margins.argmax() :]].tolist():
        accepted = labeled_confidence >= cut
        if not accepted.any() or bdtr(np.sum(accepted & ~right), accepted.sum(), 1 - accuracy) > 1 - LEVEL:
            break
        passed = cut
    return passed


def labels_needed(accuracy: float, share: float) -> int:
    """To certify about this share of the rows, if those are wrong half as often as the promise allows."""
    return 50 * math.ceil((1.3 * math.sqrt(accuracy) + 0.6) ** 2 * 4 / (1 - accuracy) / max(share, 0.05) / 50)
