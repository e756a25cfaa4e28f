"""The source loss of `auto`: half plain error and half class-balanced error, so that rare classes count."""

from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.neighbors.index import Votes
from dshift.stored import stored


def balancing(labels: Array, classes: int) -> Array:
    """A weight for each class that evens their shares. A class of a few rows is not lifted all the way."""
    return 1 / (np.bincount(labels, minlength=classes) + 10.0)


@stored("mistakes")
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


@stored("held-out")
@dataclass(frozen=True)
class HeldOut:
    """The rows that `Mistakes` speak of."""

    labels: Array
    weights: Array | None
    balance: Array

    @property
    def even_weights(self) -> Array:
        """Half plain, and half with the classes' shares evened."""
        balance = self.balance[self.labels]
        return (1 + balance / balance.mean()) * (1 if self.weights is None else self.weights)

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
