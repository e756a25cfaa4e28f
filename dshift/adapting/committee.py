"""Several maps' class scores as one set of probabilities, and the k-NN vote among held-out rows in that space."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dshift.arrays import Array
from dshift.learners.voting import Voters
from dshift.maps.candidate import FittedMap, RowsFor
from dshift.maps.feature_map import Scale, Side
from dshift.selection.held_out import log_ratios
from dshift.selection.pooling import pooled
from dshift.stored import stored


def with_vote(log_proba: Array, voters: Voters | None) -> Array:
    """Probabilities: the pooled ones, averaged with the labels of the held-out rows that were scored most alike.

    The vote corrects what the scores get wrong on rows that they never saw. Alone it would rank rows coarsely.
    """
    proba = np.exp(log_proba)
    if voters is None:
        return proba
    votes, reach = voters.vote_on_proba(proba)
    # Voters that had to be sought far off, as around a rare class, speak of other rows.
    weight = (1 - 1 / voters.classes) / 2 * np.exp(-(np.square(np.square(reach.astype(np.float64) / 0.7))))
    return (1 - weight[:, None]) * proba + weight[:, None] * votes


@stored("committee")
@dataclass(frozen=True)
class Committee:
    maps: tuple[FittedMap, ...]  # φ̂ first
    weights: Array
    log_prior: Array
    voters: Voters | None

    def alignments(self, rows_for: RowsFor) -> tuple[Scale, ...]:
        return tuple(member.alignment(rows_for(member.inputs)) for member in self.maps)

    def log_proba(self, rows_for: RowsFor, alignments: Sequence[Scale] = (), side: Side = "target") -> Array:
        """Pooled, before the vote."""
        answers = (
            member.for_side(side).log_proba(rows_for(member.inputs), alignments[place] if alignments else None)
            for place, member in enumerate(self.maps)
        )
        return pooled([log_ratios(answer, self.log_prior) for answer in answers], self.weights, self.log_prior)

    def proba(self, rows_for: RowsFor, alignments: Sequence[Scale] = ()) -> Array:
        return with_vote(self.log_proba(rows_for, alignments), self.voters)
