"""What a batch's probabilities say of it, with no label: its class shares, and each class's figures."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from dshift.arrays import Array
from dshift.selection.target_error import Z

Line = dict[str, Any]


def shares_of(names: Sequence[Any], proba: Array, spread: float) -> list[Line]:
    estimates = proba.mean(axis=0)
    return _ranges(names, estimates, Z * np.sqrt(estimates * (1 - estimates) * (spread**2 + 1 / len(proba))))


def corrected_shares(
    names: Sequence[Any], estimates: Array, labeled_proba: Array, labels: Array, rows: int
) -> list[Line]:
    """The mean probabilities of so many rows, plus the mean mistake on a random few that have labels."""
    mistakes = (np.arange(len(names)) == labels[:, None]) - labeled_proba
    unlabeled = max(0.0, 1 - len(labels) / rows)
    noise = np.sqrt(unlabeled * (mistakes.var(axis=0) + 1 / len(labels)) / len(labels))
    return _ranges(names, np.clip(estimates + mistakes.mean(axis=0), 0, 1), Z * noise)


def _ranges(names: Sequence[Any], estimates: Array, reaches: Array) -> list[Line]:
    return [
        {"name": name, "estimate": estimate, "low": max(0.0, estimate - reach), "high": min(1.0, estimate + reach)}
        for name, estimate, reach in zip(names, estimates.tolist(), reaches.tolist(), strict=True)
    ]


def ranking_figures(scores: Array, positive: Array) -> tuple[float | None, float | None]:
    """AUC and average precision. `positive` is how far each row is of the class: a flag, or a probability."""
    level = np.unique(-scores, return_inverse=True)[1]
    ours, others = np.bincount(level, positive), np.bincount(level, 1.0 - positive)
    if ours.sum() <= 0 or others.sum() <= 0:
        return None, None
    auc = others @ (np.cumsum(ours) - ours / 2) / (ours.sum() * others.sum())
    return float(auc), float(ours @ (np.cumsum(ours) / np.cumsum(ours + others)) / ours.sum())


def expected_figures(names: Sequence[Any], proba: Array, codes: Array) -> list[Line]:
    """If the probabilities are right, and `codes` are the predictions."""
    lines = []
    for code, name in enumerate(names):
        chances, called = proba[:, code], codes == code
        hits, total = float(chances[called].sum()), float(chances.sum()) + 1e-12
        auc, average_precision = ranking_figures(chances, chances)
        lines.append(
            {"name": name, "precision": hits / int(called.sum()) if called.any() else None, "recall": hits / total}
            | {"f1": 2 * hits / (total + int(called.sum())), "auc": auc, "average_precision": average_precision}
        )
    return lines
