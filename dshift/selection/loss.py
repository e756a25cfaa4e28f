"""The source loss of `auto`: half plain error and half class-balanced error, so that rare classes count."""

import math
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.neighbors.index import Votes


def papers_k(rows: int) -> int:
    return max(1, min(rows, math.ceil(math.log(max(rows, 1)) ** 2)))


def k_ladder(rows: int) -> list[int]:
    top = min(1.5 * papers_k(rows), rows / 4)
    return [k for k in (3, 7, 15, 31, 63, 127, 255) if k <= top] or [1]


def balancing(labels: Array, classes: int) -> Array:
    """A weight for each class that evens their shares. A class of a few rows is not lifted all the way."""
    return 1 / (np.bincount(labels, minlength=classes) + 10.0)


def choose_k(ladder: list[Votes], scored: "HeldOut") -> int:
    """The place in the ladder of the largest k whose Brier score is within a standard error of the best.

    A larger vote is steadier under shift, and near-duplicate rows flatter a small one.
    """
    labels, balance = scored.labels, scored.balance
    weights = (1 + balance[labels] / balance[labels].mean()) * (1 if scored.weights is None else scored.weights)
    truth = np.eye(len(balance))[labels]
    briers = np.array([weights * ((votes.shares - truth) ** 2).sum(axis=1) for votes in ladder])
    excess = briers - briers[briers.mean(axis=1).argmin()]
    close = excess.mean(axis=1) <= excess.std(axis=1) / math.sqrt(len(labels)) + 1e-3
    return int(np.flatnonzero(close)[-1])


@dataclass(frozen=True)
class Mistakes:
    """Which held-out rows a candidate got wrong, a bit each, so that two candidates can be compared in pairs."""

    plain: Array
    balanced: Array

    @staticmethod
    def by_row(votes: Votes, labels: Array, balance: Array) -> Array:
        """The plain vote's mistakes, and those of the vote with the classes' shares evened."""
        return np.array([votes.winner != labels, (votes.counts * balance).argmax(axis=1) != labels])

    @classmethod
    def join(cls, parts: list["Mistakes"]) -> "Mistakes":
        return cls(np.concatenate([part.plain for part in parts]), np.concatenate([part.balanced for part in parts]))


@dataclass(frozen=True)
class HeldOut:
    """The rows that `Mistakes` speak of."""

    labels: Array
    weights: Array | None
    balance: Array

    def losses(self, mistakes: Mistakes) -> tuple[Array, Array]:
        """Each row's part in the plain error and in the balanced error; each part sums to that error."""
        plain = np.ones(len(self.labels)) if self.weights is None else self.weights.astype(np.float64)
        balanced = plain * self.balance[self.labels]
        return (
            np.unpackbits(mistakes.plain, count=len(plain)) * plain / plain.sum(),
            np.unpackbits(mistakes.balanced, count=len(plain)) * balanced / balanced.sum(),
        )

    def row_losses(self, mistakes: Mistakes) -> Array:
        plain, balanced = self.losses(mistakes)
        return (plain + balanced) / 2

    def chance_loss(self) -> float:
        """The loss of the best vote that ignores the row."""
        plain = np.bincount(self.labels, self.weights, len(self.balance))
        balanced = plain * self.balance
        return float(1 - (plain.max() / plain.sum() + balanced.max() / balanced.sum()) / 2)
